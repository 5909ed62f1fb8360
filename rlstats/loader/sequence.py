"""Epochs and samples as numbered batches: any of them follows from the seed, so a state is a few counters."""

from __future__ import annotations

import functools
import os
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any, Self

from rlstats.aliases import Batch
from rlstats.errors import RlstatsError, log
from rlstats.loader.columns import digest_of
from rlstats.loader.workers import Ledger, Position, batches_taken, calling_iterator, torch_data
from rlstats.sampling.sampler import bad_state
from rlstats.sampling.tree import check_count

_alive: weakref.WeakSet[BatchSequence] = weakref.WeakSet()


@functools.lru_cache(maxsize=256)
def random_key(*labels: object) -> int:
    return int(digest_of(*labels)[:15], 16)


class BatchSequence(ABC):
    _prioritized = False
    _gamma: float | None = None
    """Of its transitions, if it makes any."""
    _rows_an_epoch = 0

    def __init__(self, batch_size: int, seed: int) -> None:
        self._batch_size, self._seed = check_count("batch_size", batch_size), check_count("seed", seed, 0)
        self._next = self._reached = 0, 0  # Where a loop would start; where training is.
        self._samples, self._process = 0, os.getpid()
        self._ledger: Ledger | None = None
        self._consumer: tuple[dict[str, Any], int] | None = None
        """The iterator of a DataLoader with workers, and the first pass that is its own."""
        self._lock = threading.Lock()
        _alive.add(self)

    @abstractmethod
    def __len__(self) -> int:
        """The batches of an epoch."""

    @abstractmethod
    def _batch(self, epoch: int, number: int) -> Batch: ...

    @abstractmethod
    def _sample(self, n: int, key: int, number: int) -> Batch:
        """Batch `number` of the stream of samples that `key` stands for."""

    @abstractmethod
    def _shape(self) -> dict[str, Any]:
        """What must be equal for a state to lead to the same batches."""

    @property  # type: ignore[misc]
    def __class__(self) -> type[Self]:
        """DataLoader asks `isinstance`, and torch may have been imported only just now."""
        if data := torch_data():
            data.IterableDataset.register(BatchSequence)
        return type(self)

    def __iter__(self) -> Iterator[Batch]:
        """One epoch. In a DataLoader's worker, that worker's share of it."""
        if (worker := self._worker()) and self._ledger:
            epoch, first = self._ledger.join(worker.num_workers, worker.id)
            return (self._batch(epoch, n) for n in range(first + worker.id, len(self), worker.num_workers))
        return self._epoch()

    def _epoch(self) -> Iterator[Batch]:
        passes = self._ledger.passes() if self._ledger else 0
        epoch, first = self._ledger.start_of(passes) if self._ledger else self._next
        self._move((epoch + 1, 0), (epoch, first))
        count = len(self)
        if not count:
            log.warning("%r has too few rows for a batch. Lower batch_size, or leave out drop_last.", self)
        for number in range(first, count):
            batch = self._batch(epoch, number)
            self._reached = (epoch, number + 1) if number + 1 < count else (epoch + 1, 0)
            yield batch

    def sample(self, batch_size: int | None = None) -> Batch:
        """One batch, with replacement. It leaves the epochs where they are."""
        with self._lock:
            number, self._samples = self._samples, self._samples + 1
        worker = self._worker()
        n = self._batch_size if batch_size is None else check_count("batch_size", batch_size)
        return self._sample(n, random_key(self._seed, "samples", worker and worker.seed), number)

    def set_epoch(self, epoch: int) -> None:
        """Choose the next loop. The epoch that a loaded state is in goes on from where it stopped."""
        upcoming = self._ledger.start_of(self._ledger.passes()) if self._ledger else self._next
        if check_count("epoch", epoch, 0) != upcoming[0]:
            self._move((int(epoch), 0), (int(epoch), 0))

    def state_dict(self) -> dict[str, Any]:
        """The place after the last batch that the loop has seen, as plain values that suit JSON."""
        epoch, batch = self._seen()
        return {"seed": self._seed, "epoch": epoch, "batch": batch, "samples": self._samples, **self._shape()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on with the very batches that would have followed `state`."""
        try:
            seed, epoch, batch, samples = (
                check_count(k, state[k], 0) for k in ("seed", "epoch", "batch", "samples")
            )
            other = {key: state[key] for key, value in self._shape().items() if state[key] != value}
        except (KeyError, TypeError, ValueError) as error:
            raise bad_state(error) from None
        if other:
            own = {key: self._shape()[key] for key in other}
            raise RlstatsError(
                f"this state is of a loader with {other}, not {own}. Use the same data and options."
            )
        self._seed, self._samples = seed, samples
        self._move((epoch, batch), (epoch, batch))

    def __getstate__(self) -> dict[str, Any]:
        _prepare_for_workers()
        counters = {name: getattr(self, name) for name in ("_seed", "_next", "_reached", "_samples")}
        if calling_iterator() is not None:
            return counters | {"_process": self._process, "_ledger": self._ledger}
        return counters | {"_next": self._seen(), "_reached": self._seen()}

    def _move(self, upcoming: Position, reached: Position) -> None:
        self._next, self._reached = upcoming, reached
        if self._ledger:
            self._ledger.restart(upcoming)
            self._consumer = self._consumer and (self._consumer[0], -1)

    def _seen(self) -> Position:
        latest = (
            max(self._ledger.passes() - 1, self._consumer[1] if self._consumer else -1)
            if self._ledger
            else -1
        )
        if not self._ledger or latest < 0:
            return self._reached
        epoch, first = self._ledger.start_of(latest)
        if not self._consumer:
            log.warning(
                "the DataLoader does not hold this loader itself, so the state is that of the next epoch"
            )
            return epoch + 1, 0
        batch = first + batches_taken(self._consumer[0])
        return (epoch, batch) if batch < len(self) else (epoch + 1, 0)

    def _worker(self) -> Any:
        """torch's description of it. A loader that was made within a worker is that worker's alone."""
        data = torch_data() if self._process != os.getpid() else None
        return data and data.get_worker_info()


def _prepare_for_workers() -> None:
    """Called just before a process is forked, or a loader pickled for one."""
    iterator = calling_iterator() if _alive else None
    for sequence in list(_alive) if iterator else ():
        ledger = sequence._ledger = sequence._ledger or Ledger(sequence._next)
        is_known = sequence._consumer and sequence._consumer[0] is iterator
        if iterator and iterator["_dataset"] is sequence and not is_known:
            sequence._consumer = iterator, ledger.passes()


os.register_at_fork(before=_prepare_for_workers)
