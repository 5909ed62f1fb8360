"""A batch sampler for torch's DataLoader."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Sampler

from rlstats.errors import RlstatsError, UsageError
from rlstats.index.priority_index import PriorityIndex
from rlstats.loader.workers import batches_taken, calling_iterator
from rlstats.sampling import sampler
from rlstats.sampling.sampler import Draws
from rlstats.sampling.tree import check_count


class PrioritizedBatchSampler(Sampler[list[int]]):
    """Batches of rows from an index, for `DataLoader(dataset, batch_sampler=...)`.

    Rows are drawn in the training process, so workers neither repeat each other nor miss an update. A batch's
    random numbers follow from (seed, rank, epoch, batch) alone. The rank and the number of ranks come from
    torch.distributed or torchrun. An epoch has `batches` batches: by default as many as make all ranks
    together draw the index's number of rows. Each pass is a new epoch. Beta follows the index's schedule.
    """

    _consumer: tuple[dict[str, Any], int] | None = None
    """The iterator of the DataLoader in a plain loop, and the batches before its pass."""

    def __init__(
        self,
        index: PriorityIndex,
        batch_size: int,
        *,
        batches: int | None = None,
        seed: int = 0,
        rank: int | None = None,
    ) -> None:
        self._index, self._batch_size = index, check_count("batch_size", batch_size)
        own_rank, ranks = _place()
        self._seed = check_count("seed", seed, 0)
        self._rank = check_count("rank", own_rank if rank is None else rank, 0)
        default = -(-len(index) // (self._batch_size * ranks))
        self._batches = check_count("batches", default if batches is None else batches)
        self._next = self._reached = 0, 0  # As (epoch, batch): where a pass would start; where training is.
        self._in_flight: deque[tuple[Draws, tuple[int, int]]] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_reached": self._seen(), "_consumer": None}

    def __len__(self) -> int:
        return self._batches

    def __iter__(self) -> Iterator[list[int]]:
        # A generator, so nothing happens before the first batch: DataLoader makes spare iterators.
        (epoch, first), in_flight = self._next, self._in_flight
        self._next, iterator = (epoch + 1, 0), calling_iterator()
        is_plain = iterator is not None and iterator["_index_sampler"] is self and in_flight is None
        self._consumer = (iterator, epoch * self._batches + first) if iterator and is_plain else None
        for batch in range(first, self._batches):
            draws, after = self._draw(epoch, batch), divmod(epoch * self._batches + batch + 1, self._batches)
            if in_flight is None:
                self._reached = after
            else:
                in_flight.append((draws, after))
            yield draws.rows.tolist()

    def with_draws(self, loader: DataLoader[Any]) -> Iterator[tuple[Any, Draws]]:
        """One epoch of `loader`, each batch with its rows and weights, however far ahead the workers are."""
        if loader.batch_sampler is not self and loader.sampler is not self:
            raise UsageError("this loader does not use this sampler. Make it with batch_sampler=sampler.")
        if not getattr(loader, "in_order", True):
            raise UsageError("batches that arrive out of order cannot be paired. Drop in_order=False.")
        in_flight = self._in_flight = deque()
        try:
            for batch in loader:
                draws, self._reached = in_flight.popleft()
                yield batch, draws
        finally:
            if self._in_flight is in_flight:
                self._in_flight = None

    def set_epoch(self, epoch: int) -> None:
        """Choose the next pass. The epoch that a loaded state is in goes on from where it stopped."""
        if check_count("epoch", epoch, 0) != self._next[0]:
            self._next = self._reached = int(epoch), 0
            self._consumer = None

    def state_dict(self) -> dict[str, int]:
        """The place after the last batch that the loop has seen, however far ahead the workers are."""
        epoch, batch = self._seen()
        return {"seed": self._seed, "epoch": epoch, "batch": batch, **self._shape()}

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        try:
            seed, epoch, batch = (check_count(key, state[key], 0) for key in ("seed", "epoch", "batch"))
            shape = {key: state[key] for key in self._shape()}
        except (KeyError, TypeError, ValueError) as error:
            raise sampler.bad_state(error) from None
        if shape != self._shape():
            raise RlstatsError(f"this state is of a sampler with {shape}, not {self._shape()}. Use the same.")
        self._seed, self._next, self._reached = seed, (epoch, batch), (epoch, batch)
        self._consumer = None

    def _seen(self) -> tuple[int, int]:
        if self._consumer is None:
            return self._reached
        return divmod(self._consumer[1] + batches_taken(self._consumer[0]), self._batches)

    def _shape(self) -> dict[str, int]:
        return {"rows": len(self._index), "batch_size": self._batch_size, "batches": self._batches}

    def _draw(self, epoch: int, batch: int) -> Draws:
        seed = np.random.SeedSequence(self._seed, spawn_key=(self._rank, epoch, batch))
        return self._index._sample_as(
            self._batch_size, sampler.generator_for(seed), epoch * self._batches + batch
        )


def _place() -> tuple[int, int]:
    """This process's rank and the number of ranks. torchrun's variables serve before the group is made."""
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    rank, ranks = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    return (int(rank), max(int(ranks), 1)) if rank.isdecimal() and ranks.isdecimal() else (0, 1)
