"""Epochs and samples as numbered batches. Each follows from the seed, so a state is a few counters."""

from __future__ import annotations

import functools
import operator
import os
import sys
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar

import cachetools

from rlstats.aliases import Batch
from rlstats.errors import RlstatsError, UsageError, log
from rlstats.loader.columns import digest_of
from rlstats.loader.workers import Ledger, Position, WorkerPlace, batches_taken, calling_iterator, torch_data
from rlstats.parallel.launch import detect
from rlstats.sampling.sampler import bad_state
from rlstats.sampling.tree import check_count

if TYPE_CHECKING:
    from rlstats.loader.maker import BatchMaker

T = TypeVar("T")
Pending = Callable[[], Batch]
"""A batch that has been begun. Call it once, to get the batch."""
# Batches are begun ahead for the epochs, and for samples of up to two sizes.
_MOST_STREAMS = 3
_alive: weakref.WeakSet[BatchSequence] = weakref.WeakSet()


@functools.lru_cache(maxsize=256)
def random_key(*labels: object) -> int:
    return int(digest_of(*labels)[:15], 16)


def read_state(
    state: Mapping[str, Any], counters: Sequence[str], shape: Mapping[str, Any], identity: Mapping[str, str]
) -> list[int]:
    """Return the `counters` of a state. Refuse one that was taken with other options, episodes or data."""
    try:
        numbers = [check_count(key, state[key], 0) for key in counters]
        other = {key: state[key] for key in shape if state[key] != shape[key]}
    except (KeyError, TypeError, ValueError) as error:
        raise bad_state(error) from None
    if other:
        own = {key: shape[key] for key in other}
        ranks = f", and world_size={other['ranks']}" if "ranks" in other else ""
        raise RlstatsError(
            f"this state was taken with {other}, not {own}. Use the same data and options{ranks}."
        )
    for key, digest in identity.items():
        if state.get(key, digest) != digest:  # States of earlier releases lack these keys.
            raise RlstatsError(
                f"this state was taken on other {key}, so other batches would follow it. Use the same data "
                f"and options, or delete the key {key!r} from the state to keep only its place."
            )
    return numbers


class EpochIterator(Generic[T]):
    """One loop over an epoch. Nothing happens before its first batch, since DataLoaders make spare ones.

    `begin` gives the epoch and the numbers of its batches. The state is for torchdata's StatefulDataLoader:
    after a last batch the owner is at the next epoch, but a restored loop has yet to end.
    """

    def __init__(
        self, owner: Any, begin: Callable[[], tuple[int, range]], make: Callable[[int, int], T]
    ) -> None:
        self._owner, self._begin, self._make = owner, begin, make
        self._numbers: Iterator[int] | None = None
        self._epoch = 0

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> T:
        if self._numbers is None:
            self._epoch, numbers = self._begin()
            self._numbers = iter(numbers)
        return self._make(self._epoch, next(self._numbers))

    def state_dict(self) -> dict[str, Any]:
        state = self._owner.state_dict()
        if self._numbers is None:  # After a `break` the owner is still in the epoch before.
            state["epoch"], state["batch"] = self._owner._upcoming()
        return {
            "owner": state,
            "is_over": self._numbers is not None and not operator.length_hint(self._numbers),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._owner.load_state_dict(state["owner"])
        self._numbers = iter(()) if state["is_over"] else None


class BatchSequence(ABC):
    """Keeps a loader's or a mixture's position, in one process or across a DataLoader's workers."""

    _prioritized = False
    _maker: BatchMaker
    """Only a loader has one."""
    _ahead = 0
    """How many batches are begun before they are asked for."""

    def __init__(self, batch_size: int, seed: int) -> None:
        self._batch_size, self._seed = check_count("batch_size", batch_size), check_count("seed", seed, 0)
        self._next = self._reached = 0, 0
        """Where the next loop starts, and the position after the last batch that training has seen."""
        self._samples, self._process = 0, os.getpid()
        self._count = 0
        """The batches of the epoch that was begun last."""
        self._ledger: Ledger | None = None
        self._team: str | None = None
        """Names the workers that were started last."""
        self._place: WorkerPlace | None = None
        self._consumer: tuple[dict[str, Any], str] | None = None
        """The iterator of the DataLoader that holds this loader, and its team."""
        self._lock = threading.Lock()
        self._pending = cachetools.LRUCache[int, dict[Any, Pending]](_MOST_STREAMS)
        _alive.add(self)

    @abstractmethod
    def __len__(self) -> int:
        """Return the number of batches in an epoch."""

    @abstractmethod
    def _rows_an_epoch(self) -> int:
        """Return the most rows that one rank gets of an epoch."""

    @abstractmethod
    def _ranks(self) -> int:
        """Return the number of ranks that share an epoch."""

    def _batch(self, epoch: int, number: int) -> Pending:
        """Begin a batch of an epoch. Unless a subclass has an order, it is drawn with replacement."""
        return self._sample(self._batch_size, random_key(self._seed, "epochs"), epoch * len(self) + number)

    @abstractmethod
    def _sample(self, n: int, key: int, number: int) -> Pending:
        """Begin batch `number` of the stream of samples that `key` stands for."""

    @abstractmethod
    def _shape(self) -> dict[str, Any]:
        """Return the options that must be equal for a state to lead to the same batches."""

    @abstractmethod
    def _identity(self) -> dict[str, str]:
        """Return digests of the episodes and of the data, which must be equal too."""

    @property  # type: ignore[misc]
    def __class__(self) -> type[Self]:
        """Register as an IterableDataset when `isinstance` asks, since torch may be imported at any time."""
        if data := torch_data():
            data.IterableDataset.register(BatchSequence)
        return type(self)

    def __iter__(self) -> Iterator[Batch]:
        """Loop over one epoch, or in a DataLoader's worker over that worker's share of it."""
        if place := self._worker_place():
            worker, count = self._worker(), len(self)
            positions, start = place.begin(worker, count), place.state()
            self._start_at((start["epoch"], start["batch"]))
            return (self._made(0, epoch, range(at, count, worker.num_workers)) for epoch, at in positions)
        return EpochIterator(self, self._begin, self._step)

    def sample(self, batch_size: int | None = None) -> Batch:
        """Draw one batch with replacement. The epochs stay where they are."""
        with self._lock:
            number, self._samples = self._samples, self._samples + 1
        worker = self._worker()
        n = self._batch_size if batch_size is None else check_count("batch_size", batch_size)
        return self._made(
            n, random_key(self._seed, "samples", worker and worker.seed), range(number, sys.maxsize)
        )

    def set_epoch(self, epoch: int) -> None:
        """Choose the next loop. The epoch that a loaded state is in goes on from where it stopped."""
        epoch = check_count("epoch", epoch, 0)
        if place := self._worker_place():
            place.set_epoch(epoch)
        elif epoch != self._upcoming()[0]:
            self._move((epoch, 0), (epoch, 0))
            self._start_at((epoch, 0))

    def _start_at(self, position: Position) -> None:  # noqa: B027
        """Forget what holds only for a loop that starts elsewhere."""

    def state_dict(self) -> dict[str, Any]:
        """Return the place after the last batch that the loop has seen, as plain values that suit JSON."""
        place = self._worker_place()
        position = place.state() if place else dict(zip(("epoch", "batch"), self._seen(), strict=True))
        counters = {"seed": self._seed, **position, "samples": self._samples}
        return counters | self._shape() | {"ranks": self._ranks()} | self._identity()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on with the very batches that would have followed `state`.

        The number of ranks may have changed, if all of them together take as many rows in a step as before.
        """
        counters, shape = ("seed", "epoch", "batch", "samples"), self._shape()
        if self._is_resharded(state):
            shape = {key: shape[key] for key in shape.keys() - {"batch_size", "batches"}}
        self._seed, epoch, batch, self._samples = read_state(state, counters, shape, self._identity())
        self._pending.clear()
        if place := self._worker_place():
            place.move((epoch, batch), state.get("first", batch))
        else:
            self._move((epoch, batch), (epoch, batch))

    def _is_resharded(self, state: Mapping[str, Any]) -> bool:
        """Return whether a state is of another number of ranks. Refuse it if its global batch differs."""
        ranks = self._ranks()
        if not isinstance(state, Mapping) or state.get("ranks", ranks) == ranks:
            return False
        before, size = read_state(state, ("ranks", "batch_size"), {}, {})
        if before * size != ranks * self._batch_size:
            fitting = f"batch_size={before * size // ranks}, or " if before * size % ranks == 0 else ""
            raise RlstatsError(
                f"this state was taken with a global batch of {before * size:,} rows, and this loader's is "
                f"{ranks * self._batch_size:,}. Use {fitting}world_size={before} and batch_size={size}."
            )
        return True

    def __getstate__(self) -> dict[str, Any]:
        counters = {"_seed": self._seed, "_samples": self._samples}
        if iterator := calling_iterator():
            self._prepare_for_workers(iterator)
            return counters | {"_process": self._process, "_ledger": self._ledger, "_team": self._team}
        return counters | dict.fromkeys(("_next", "_reached"), self._seen())

    def _begin(self) -> tuple[int, range]:
        (epoch, first), self._count = self._upcoming(), len(self)
        self._move((epoch + 1, 0), (epoch, first))
        if not self._count:
            log.warning("%r has too few rows for a batch. Lower batch_size, or leave out drop_last.", self)
        return epoch, range(first, self._count)

    def _step(self, epoch: int, number: int) -> Batch:
        batch = self._made(0, epoch, range(number, self._count))
        self._reached = (epoch, number + 1) if number + 1 < self._count else (epoch + 1, 0)
        return batch

    def _made(self, n: int, stream: int, numbers: range) -> Batch:
        """Return the first of these batches, and begin the next few.

        They are samples of `n` rows with the key `stream`. If `n` is 0, they are of the epoch `stream`.
        """
        if not self._ahead:
            return (self._sample(n, stream, numbers.start) if n else self._batch(stream, numbers.start))()
        begin = functools.partial(self._sample, n) if n else self._batch
        keys = [(stream, number, self._ranks()) for number in (numbers.start, *numbers[1 : 1 + self._ahead])]
        with self._lock:
            before = self._pending.pop(n, {})
            self._pending[n] = {key: before[key] if key in before else begin(*key[:2]) for key in keys}
            before.clear()  # This stops the work on batches that will not be asked for.
            wanted = self._pending[n].pop(keys[0])
        return wanted()

    def _upcoming(self) -> Position:
        ledger = self._own_ledger()
        return ledger.upcoming() if ledger else self._next

    def _move(self, upcoming: Position, reached: Position) -> None:
        if ledger := self._own_ledger():
            ledger.restart(upcoming)
        self._next, self._reached = upcoming, reached

    def _seen(self) -> Position:
        """Return the position after the last batch that the loop has taken, however far ahead workers are."""
        ledger = self._own_ledger()
        if not ledger or not (latest := ledger.latest()):
            return self._reached
        team, (epoch, first) = latest
        if self._consumer and self._consumer[1] == team:
            batch = first + batches_taken(self._consumer[0])
            return (epoch, batch) if batch < len(self) else (epoch + 1, 0)
        if not self._consumer or ledger.knows(self._consumer[1]):  # Otherwise its workers are yet to start.
            log.warning(
                "the DataLoader does not hold this loader itself, so the state is that of the next epoch; "
                "torchdata's StatefulDataLoader can give the exact one"
            )
        return epoch + 1, 0

    def _own_ledger(self) -> Ledger | None:
        """Return the ledger if this process made it. A forked one that is no worker goes on by itself."""
        if self._ledger and self._ledger.owner != os.getpid():
            self._next = self._reached = self._ledger.upcoming()
            self._ledger = self._consumer = None
        return self._ledger

    def _worker(self) -> Any:
        """Return torch's description of this worker, unless the loader was made in this very process."""
        data = torch_data() if self._process != os.getpid() else None
        return data and data.get_worker_info()

    def _worker_place(self) -> WorkerPlace | None:
        if self._place is None and self._worker():
            if self._ledger is None or self._team is None:
                raise RlstatsError(
                    "this worker cannot agree with the others on their shares of the epoch, since no "
                    "DataLoader was seen to start it, or TMPDIR cannot be written. Use num_workers=0."
                )
            self._place = WorkerPlace(self._ledger, self._team)
        return self._place

    def _prepare_for_workers(self, iterator: dict[str, Any]) -> None:
        """Set up the ledger, as a DataLoader is about to fork a worker or to pickle this loader for one."""
        self._ledger = self._own_ledger() or Ledger(self._next)
        self._team = iterator.setdefault("_rlstats_team", os.urandom(8).hex())
        if iterator["_dataset"] is self:
            self._consumer = iterator, iterator["_rlstats_team"]


def _before_fork() -> None:
    if _alive and (iterator := calling_iterator()):
        sequences = [sequence for sequence in _alive if not sequence._worker()]
        for sequence in sequences:
            sequence._team = None  # Python only prints an error in this hook, so the worker must notice it.
        for sequence in sequences:
            sequence._prepare_for_workers(iterator)


os.register_at_fork(before=_before_fork)


def group_place() -> tuple[int, int] | None:
    """Return this process's rank and the number of ranks in torch.distributed, once it has joined a group."""
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    return None


def own_place() -> tuple[int, int]:
    """Return the rank and the number of ranks from torch.distributed, or from torchrun, mpirun or srun."""
    if place := group_place():
        return place
    rank, ranks = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    if rank.isdecimal() and ranks.isdecimal():
        return int(rank), max(int(ranks), 1)
    launch = detect()
    return (launch.rank, launch.size) if launch and launch.size else (0, 1)


@dataclass
class EpochOrder:
    """Rank r gets the places r, r + `ranks`, ... of the epoch's order."""

    batch_size: int
    shuffle: bool
    drop_last: bool
    rank: int
    ranks: int
    is_automatic: bool = False
    """Whether the rank and the number of ranks are those of whichever process uses the order."""
    resumed_last_step: tuple[int, int] = -1, 0
    """An epoch that more ranks left just before its last step, and the fewest rows that are due in that."""

    @classmethod
    def of(
        cls, batch_size: int, shuffle: bool, drop_last: bool, rank: int | None, ranks: int | None
    ) -> EpochOrder:
        """Check the options. A rank or a number of ranks that is None comes from `own_place`."""
        is_automatic, own = rank is None and ranks is None, (0, 1) if ranks == 1 else own_place()
        rank = check_count("rank", own[0] if rank is None else rank, 0)
        ranks = check_count("world_size", own[1] if ranks is None else ranks)
        if rank >= ranks:
            raise UsageError(f"rank counts from 0, so it must be below world_size={ranks}, not {rank}.")
        size = check_count("batch_size", batch_size)
        return cls(size, bool(shuffle), bool(drop_last), rank, ranks, is_automatic)

    def batches(self, count: int) -> int:
        """Return the batches in an epoch of `count` rows. Every rank has as many, or some would wait."""
        if self.drop_last:
            return count // self.ranks // self.batch_size
        return -(-count // (self.ranks * self.batch_size))

    def places(self, count: int, number: int, epoch: int = 0) -> range:
        """Return the places of a batch, counted among those of this rank.

        A rank that would have no row for its last batch keeps one back. If batches are of one row, it
        repeats one.
        """
        start, own = number * self.batch_size, max(len(range(self.rank, count, self.ranks)), 1)
        if start + self.batch_size < own:
            return range(start, start + self.batch_size)
        if epoch == self.resumed_last_step[0] and number + 1 == self.batches(count):
            start = min(start, len(range(self.rank, count - self.resumed_last_step[1], self.ranks)))
        keeps_one = self.batch_size > 1 and number + 1 < self.batches(count)
        return range(min(start, own - 1), own - keeps_one)
