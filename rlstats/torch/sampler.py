"""A batch sampler for torch's DataLoader."""

from __future__ import annotations

import functools
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from torch.utils.data import DataLoader, Sampler

from rlstats.errors import UsageError
from rlstats.index.priority_index import PriorityIndex
from rlstats.loader.columns import digest_of
from rlstats.loader.sequence import EpochIterator, group_place, own_place, read_state
from rlstats.loader.workers import Position, batches_taken, calling_iterator
from rlstats.sampling import sampler
from rlstats.sampling.sampler import Draws
from rlstats.sampling.tree import check_count


class PrioritizedBatchSampler(Sampler[list[int]]):
    """Batches of rows from an index, for `DataLoader(dataset, batch_sampler=...)`.

    Rows are drawn in the training process, so workers neither repeat each other nor miss an update. A batch's
    random numbers follow from (seed, rank, epoch, batch) alone. The rank and the number of ranks come from
    torch.distributed or the launcher. An epoch has `batches` batches: by default as many as make all ranks
    together draw the index's number of rows. Each pass is a new epoch. Beta follows the index's schedule.
    """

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
        self._seed = check_count("seed", seed, 0)
        self._given: tuple[int | None, int | None] | None = rank, batches
        """The rank and the batches as they were passed, while a process group may yet decide on them."""
        self._take_place(*own_place(), rank, batches)
        self._move((0, 0))
        self._in_flight: deque[tuple[Draws, Position]] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_reached": self._seen(), "_consumer": None, "_fetched": None}

    def __len__(self) -> int:
        # A program may make its sampler before it joins a process group.
        if self._given and (place := group_place()):
            self._take_place(*place, *self._given)
            self._given = None
        return self._batches

    def __iter__(self) -> Iterator[list[int]]:
        return EpochIterator(self, self._begin, functools.partial(self._step, self._in_flight))

    def with_draws(self, loader: DataLoader[Any]) -> Iterator[tuple[Any, Draws]]:
        """Yield each batch of one epoch of `loader` with its draws, however far ahead the workers are."""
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
            self._move((int(epoch), 0))

    def state_dict(self) -> dict[str, Any]:
        """Return the place after the last batch that the loop has seen, however far ahead the workers are."""
        # A StatefulDataLoader asks as it fetches each batch, and itself keeps the answer for that batch.
        epoch, batch = (calling_iterator() and self._fetched) or self._seen()
        return {"seed": self._seed, "epoch": epoch, "batch": batch, **self._shape(), **self._identity()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._seed, epoch, batch = read_state(
            state, ("seed", "epoch", "batch"), self._shape(), self._identity()
        )
        self._move((epoch, batch))

    def _move(self, position: Position) -> None:
        self._next = self._reached = position
        """Where the next pass starts, and the position after the last batch that training has seen."""
        self._fetched: Position | None = None
        """The position after the last batch that was drawn."""
        self._consumer: tuple[dict[str, Any], int] | None = None
        """The iterator of the DataLoader in a plain loop, and the batches before its pass."""

    def _take_place(self, own_rank: int, ranks: int, rank: int | None, batches: int | None) -> None:
        self._rank = check_count("rank", own_rank if rank is None else rank, 0)
        default = -(-len(self._index) // (self._batch_size * ranks))
        self._batches = check_count("batches", default if batches is None else batches)

    def _upcoming(self) -> Position:
        return self._next

    def _begin(self) -> tuple[int, range]:
        (epoch, first), iterator, count = self._next, calling_iterator(), len(self)
        self._next, self._consumer = (epoch + 1, 0), None
        if iterator and iterator["_index_sampler"] is self and self._in_flight is None:
            self._consumer = iterator, epoch * count + first - batches_taken(iterator)
        return epoch, range(first, count)

    def _step(self, in_flight: deque[tuple[Draws, Position]] | None, epoch: int, batch: int) -> list[int]:
        random = sampler.generator_for(
            np.random.SeedSequence(self._seed, spawn_key=(self._rank, epoch, batch))
        )
        draws = self._index._sample_as(self._batch_size, random, epoch * self._batches + batch)
        self._fetched = after = divmod(epoch * self._batches + batch + 1, self._batches)
        if in_flight is None:
            self._reached = after
        else:
            in_flight.append((draws, after))
        rows: list[int] = draws.rows.tolist()
        return rows

    def _seen(self) -> tuple[int, int]:
        if self._consumer is None:
            return self._reached
        return divmod(self._consumer[1] + batches_taken(self._consumer[0]), self._batches)

    def _shape(self) -> dict[str, int]:
        return {"rows": len(self._index), "batch_size": self._batch_size, "batches": len(self)}

    def _identity(self) -> dict[str, str]:
        header = self._index._folder.header
        episodes = header.episodes_crc32, header.scheme.get("episodes"), header.scheme.get("window")
        data = [(source.size, source.fingerprint) for source in header.sources]
        return {"episodes": digest_of(episodes), "data": digest_of(data)}
