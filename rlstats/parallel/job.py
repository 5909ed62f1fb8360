"""A job: numbered items of work, split by cost among ranks and taken in order by each rank's threads."""

from __future__ import annotations

import contextlib
import re
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np

from rlstats.aliases import Ints
from rlstats.errors import UsageError, whole_number
from rlstats.files.location import Location
from rlstats.files.stopping import STOP
from rlstats.files.waiting import WAITING_THREADS, side_by_side
from rlstats.parallel.team import Team

T = TypeVar("T")
R = TypeVar("R")

Progress = Callable[[str, int, int], None]
"""Called on the calling thread with a phase's name, the bytes done and the bytes in all."""

DEFAULT_MEMORY = 512 << 20
_TICK_SECONDS = 0.05
_WAITERS = 8


@dataclass
class Job:
    team: Team = field(default_factory=Team)
    workers: int = 1
    memory: int = DEFAULT_MEMORY
    """The working buffers that this process may hold, in bytes."""
    progress: Progress | None = None
    is_distant: bool = False
    """Threads then mostly wait for bytes, so each worker has several."""
    _phase: int = 0

    def reach(self, places: Iterable[Location]) -> None:
        """Suit the work to where its data lies."""
        for place in places:
            place.allow(self.memory)
            self.is_distant |= place.local is None

    def threads(self, bytes_each: int) -> int:
        """How many workers fit in memory; always one."""
        workers = (
            max(self.workers, min(_WAITERS * self.workers, WAITING_THREADS))
            if self.is_distant
            else self.workers
        )
        return max(1, min(workers, self.memory // max(bytes_each, 1)))

    def run(
        self,
        phase: str,
        costs: Ints,
        work: Callable[[int], object],
        *,
        bytes_each: int = 0,
        tick: Callable[[], None] | None = None,
        mine: Sequence[int] | None = None,
        holds_gil: bool = False,
    ) -> None:
        """Call `work(i)` for each item, on some thread of some rank. `costs` are bytes.

        A rank takes a run of consecutive items of about equal cost, unless it is told which are `mine`.
        `bytes_each` is the memory that one call needs. `tick` runs on this thread now and then. If calls
        fail, the earliest error is raised. The root returns when all ranks are done, the others at once.
        Work that `holds_gil` between quick system calls gets one thread: two would be slower.
        """
        self._phase += 1
        items = share_of(costs, self.team.rank, self.team.size) if mine is None else mine
        pool, total = _Pool(items, costs, work), int(costs.sum())

        def report() -> None:
            done = self.team.poll(self._phase, pool.done)
            if self.progress and self.team.is_root and phase:
                self.progress(phase, min(done, max(total - 1, 0)), total)

        report()
        threads = 1 if holds_gil and not self.is_distant else self.threads(bytes_each)
        with pool.running(min(threads, len(items))):
            while not pool.finished.wait(_TICK_SECONDS):
                report()
                if tick:
                    tick()
        list(self.team.collect(None, report))
        if self.progress and self.team.is_root and phase:
            self.progress(phase, total, total)

    def map(
        self,
        phase: str,
        costs: Ints,
        work: Callable[[int], R],
        *,
        bytes_each: int = 0,
        holds_gil: bool = False,
    ) -> list[R]:
        """Like `run`, and every rank gets all the results, in order. Keep them small."""
        results: dict[int, R] = {}
        self.run(
            phase,
            costs,
            lambda i: results.__setitem__(i, work(i)),
            bytes_each=bytes_each,
            holds_gil=holds_gil,
        )
        return [part[i] for part in self.team.all_gather(results) for i in sorted(part)]

    def map_in_processes(self, work: Callable[[T], R], items: Sequence[T], least_each: int) -> list[R]:
        """Like `map`, for picklable work that holds the GIL. A process is started for `least_each` items."""
        from rlstats.parallel.processes import map_in_processes

        rank, size = self.team.rank, self.team.size
        own = items[len(items) * rank // size : len(items) * (rank + 1) // size]
        count = max(1, min(self.threads(64 << 20), len(own) // least_each))
        if self.is_distant:  # Another process would not share what has been fetched.
            results = side_by_side(work, own, self.threads(16 << 20))
        else:
            results = map_in_processes(work, own, count, self.team.poll)
        return [result for part in self.team.all_gather(results) for result in part]


def share_of(costs: Ints, index: int, count: int) -> range:
    """The `index`-th of `count` runs of about equal cost. An item goes where its middle falls."""
    weights = np.maximum(costs, 1)
    middles = np.cumsum(weights) - weights / 2
    total = float(weights.sum())
    first, last = np.searchsorted(middles, [total * index / count, total * (index + 1) / count])
    return range(first, last)


class _Pool:
    def __init__(self, items: Sequence[int], costs: Ints, work: Callable[[int], object]) -> None:
        self._items, self._costs, self._work = enumerate(items), costs, work
        self._lock = threading.Lock()
        self._errors: dict[int, BaseException] = {}
        self._stopping = False
        self._busy = 0
        self.done = 0
        self.finished, self._abandoned = threading.Event(), threading.Event()

    @contextlib.contextmanager
    def running(self, count: int) -> Iterator[None]:
        self._busy = count
        threads = [threading.Thread(target=self._serve, daemon=True) for _ in range(count)]
        if not threads:
            self.finished.set()
        try:
            for thread in threads:
                thread.start()
            yield
        finally:
            self._stopping = True
            self._abandoned.set()
            for thread in threads:
                if thread.ident is not None:
                    thread.join()
        if self._errors:
            raise self._errors[min(self._errors)]

    def _serve(self) -> None:
        STOP.set(self._abandoned)
        cost = 0
        while True:
            with self._lock:
                self.done += cost
                order, item = (-1, -1) if self._stopping else next(self._items, (-1, -1))
                if order < 0:
                    self._busy -= 1
                    if not self._busy:
                        self.finished.set()
                    return
            try:
                self._work(item)
                cost = int(self._costs[item])
            except BaseException as error:
                self._errors[order], self._stopping, cost = error, True, 0


@contextlib.contextmanager
def start_job(
    workers: int | None = None,
    memory: int | str | None = None,
    comm: Any = None,
    progress: Progress | None = None,
) -> Iterator[Job]:
    """From the options that every long library call has. `comm` is an mpi4py communicator, or a `Team`."""
    if comm is None or isinstance(comm, Team):
        team, own_team = comm or Team(), None
    else:
        from rlstats.parallel.mpi import MpiTeam

        team = own_team = MpiTeam(comm)
    try:
        with team.guard():
            if workers is not None and whole_number(workers, "workers") < 1:
                raise UsageError(f"--workers must be at least 1, not {workers}.")
            yield Job(
                team,
                workers or team.cores(),
                DEFAULT_MEMORY if memory is None else parse_size(memory),
                progress,
            )
    finally:
        if own_team:
            own_team.close()


def parse_size(size: int | str) -> int:
    """Bytes, from `512MiB`, `2G` (binary too) or `300MB` (decimal)."""
    match = re.fullmatch(r"\s*(\d+\.?\d*)\s*(?:([kmgt])(i?))?(b?)\s*", str(size).lower())
    if match:
        base = 1000 if match[4] and not match[3] else 1024
        count = int(float(match[1]) * base ** " kmgt".index(match[2] or " "))
        if count >= 1_000_000:
            return count
    raise UsageError(f"--memory must be a size of at least 1MB, such as 512MiB or 2GB, not {size!r}.")
