"""A job: numbered items of work, split by cost among ranks and taken in order by each rank's threads."""

from __future__ import annotations

import contextlib
import os
import pickle
import re
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np

from rlstats.aliases import Ints
from rlstats.errors import UsageError, io_errors
from rlstats.files.location import Location
from rlstats.files.staging import Stage
from rlstats.files.threads import WAITING_THREADS, run_in_threads, thread_map
from rlstats.parallel.team import MpiTeam, Team
from rlstats.storage.guard import GuardedOutput

T = TypeVar("T")
R = TypeVar("R")

Progress = Callable[[str, int, int], None]
"""A function that is called on the calling thread with a phase's name, the bytes done and the bytes in all.
"""

DEFAULT_MEMORY = 512 << 20
_THREADS_A_REMOTE_WORKER = 8


@dataclass
class Job:
    """The processes, threads and memory that one library call may use."""

    team: Team = field(default_factory=Team)
    workers: int = 1
    memory: int = DEFAULT_MEMORY
    """The working buffers that this process may hold, in bytes."""
    progress: Progress | None = None
    is_remote: bool = False
    """Whether some of the data is remote. Threads then mostly wait, so each worker gets several."""
    _phase: int = 0

    def reach(self, places: Iterable[Location]) -> None:
        """Tell the job where its data lies, and tell remote places how much memory the job has."""
        for place in places:
            place.allow(self.memory)
            self.is_remote |= not place.is_local

    def threads(self, bytes_each: int) -> int:
        """Return how many threads to use if each needs `bytes_each` of the memory. It is at least one."""
        waiting = min(_THREADS_A_REMOTE_WORKER * self.workers, WAITING_THREADS) if self.is_remote else 0
        return max(1, min(max(self.workers, waiting), self.memory // max(bytes_each, 1)))

    def run(
        self,
        phase: str,
        costs: Ints,
        work: Callable[[int], object],
        *,
        bytes_each: int = 0,
        tick: Callable[[], None] | None = None,
        holds_gil: bool = False,
    ) -> None:
        """Call `work(i)` for each item, on some thread of some rank. `costs` are bytes.

        A rank takes a run of consecutive items of about equal cost.
        `bytes_each` is the memory that one call needs. `tick` runs on this thread now and then. If calls
        fail, the earliest error is raised. The root returns when all ranks are done, the others at once.
        Work that `holds_gil` between quick system calls gets one thread: two would be slower.
        """
        self._phase += 1
        items = share_of(costs, self.team.rank, self.team.size)
        total, done, lock = int(costs.sum()), 0, threading.Lock()
        progress = self.progress if self.team.is_root and phase else None

        def do(number: int) -> None:
            nonlocal done
            work(items[number])
            with lock:
                done += int(costs[items[number]])

        def report() -> None:
            done_by_all = self.team.poll(self._phase, done)
            if progress:
                progress(phase, min(done_by_all, max(total - 1, 0)), total)

        def report_and_tick() -> None:
            report()
            if tick:
                tick()

        report()
        threads = 1 if holds_gil and not self.is_remote else self.threads(bytes_each)
        run_in_threads(do, len(items), threads, report_and_tick)
        list(self.team.collect(None, report))
        if progress:
            progress(phase, total, total)

    def map(
        self,
        phase: str,
        costs: Ints,
        work: Callable[[int], R],
        *,
        bytes_each: int = 0,
        holds_gil: bool = False,
    ) -> list[R]:
        """Do as `run` does, and return all the results in order on every rank. Keep them small."""
        results: dict[int, R] = {}

        def keep(item: int) -> None:
            results[item] = work(item)

        self.run(phase, costs, keep, bytes_each=bytes_each, holds_gil=holds_gil)
        return [part[i] for part in self.team.all_gather(results) for i in sorted(part)]

    def map_in_processes(self, work: Callable[[T], R], items: Sequence[T], least_each: int) -> list[R]:
        """Do as `map` does, for picklable work that holds the GIL, such as opening many small HDF5 objects.

        One process is used for every `least_each` items, as far as workers and memory allow.
        """
        rank, size = self.team.rank, self.team.size
        own = items[len(items) * rank // size : len(items) * (rank + 1) // size]
        count = max(1, min(self.threads(64 << 20), len(own) // least_each))
        if self.is_remote:  # Another process would not share what has been fetched.
            results = thread_map(work, own, self.threads(16 << 20))
        else:
            results = map_in_processes(work, own, count, self.team.poll)
        return [result for part in self.team.all_gather(results) for result in part]


def share_of(costs: Ints, index: int, count: int) -> range:
    """Split the items into `count` runs of about equal cost, and return the run of this `index`.

    An item belongs to the run in which the middle of its cost falls.
    """
    weights = np.maximum(costs, 1)
    middles = np.cumsum(weights) - weights / 2
    total = float(weights.sum())
    first, last = np.searchsorted(middles, [total * index / count, total * (index + 1) / count])
    return range(first, last)


@contextlib.contextmanager
def start_job(
    workers: int | None = None,
    memory: int | str | None = None,
    comm: Any = None,
    progress: Progress | None = None,
) -> Iterator[Job]:
    """Make a `Job` from the options of a library call. `comm` is an mpi4py communicator, or a `Team`."""
    is_own = comm is not None and not isinstance(comm, Team)
    with (
        contextlib.closing(MpiTeam(comm)) if is_own else contextlib.nullcontext(comm or Team()) as team,
        team.guard(),
    ):
        size = DEFAULT_MEMORY if memory is None else parse_size(memory)
        yield Job(team, workers or team.cores(), size, progress)


def parse_size(size: int | str) -> int:
    """Return the bytes in a size such as `512MiB` or `2G`, which are binary, or `300MB`, which is decimal."""
    match = re.fullmatch(r"\s*(\d+\.?\d*)\s*(?:([kmgt])(i?))?(b?)\s*", str(size).lower())
    if match:
        base = 1000 if match[4] and not match[3] else 1024
        count = int(float(match[1]) * base ** " kmgt".index(match[2] or " "))
        if count >= 1_000_000:
            return count
    raise UsageError(f"--memory must be a size of at least 1MB, such as 512MiB or 2GB, not {size!r}.")


# A child takes shares until none is left, and then writes out the results of all that it took.
_CHILD = """
import gc, os, pickle, sys
gc.disable()
sys.path[:] = pickle.load(sys.stdin.buffer)
work, shares, tickets = pickle.load(sys.stdin.buffer)
taken = (ticket[0] for ticket in iter(lambda: os.read(tickets, 1), b""))
pickle.dump({n: [work(item) for item in pickle.loads(shares[n])] for n in taken}, sys.stdout.buffer, 5)
sys.stdout.flush()
os._exit(0)
"""
_MOST_SHARES = 256


def map_in_processes(
    work: Callable[[T], R], items: Sequence[T], count: int, between: Callable[[], object]
) -> list[R]:
    """Return `work(item)` for each item, computed by `count` processes, of which this is one.

    The others are fresh interpreters: forking is unsafe beside threads and MPI, and `multiprocessing` would
    run the caller's script again. Each process takes its next share of the items by reading a number from a
    pipe, so nobody waits for a child to start. `between` is called after each item, and while waiting.
    """

    def do(share: Sequence[T]) -> list[R]:
        return [(work(item), between())[0] for item in share]

    if count < 2:
        return do(items)
    import subprocess
    import tempfile

    total = min(len(items), _MOST_SHARES)
    shares = [items[len(items) * i // total : len(items) * (i + 1) // total] for i in range(total)]
    done: dict[int, list[R]] = {}
    # A child must not take itself for an MPI rank.
    environment = {name: text for name, text in os.environ.items() if not name.startswith(("PMI", "OMPI_"))}
    environment |= {"RLSTATS_MPI": "0", "OPENBLAS_NUM_THREADS": "1"}
    # After any failure the missing shares are done again below, in order, which raises the earliest error.
    with contextlib.suppress(Exception), contextlib.ExitStack() as stack:
        tickets, inlet = os.pipe()
        stack.callback(os.close, tickets)
        with open(inlet, "wb") as pipe:
            pipe.write(bytes(range(total)))
        task = pickle.dumps(sys.path) + pickle.dumps((work, [*map(pickle.dumps, shares)], tickets))
        command, children = [sys.executable, "-P", "-c", _CHILD], []
        for _ in range(count - 1):
            # These are files, since a pipe would hold this process up until the child had started.
            given, answer = (stack.enter_context(tempfile.TemporaryFile()) for _ in range(2))
            given.write(task)
            given.seek(0)
            child = subprocess.Popen(
                command,
                stdin=given,
                stdout=answer,
                stderr=subprocess.DEVNULL,
                pass_fds=[tickets],
                env=environment,
            )
            stack.callback(stack.enter_context(child).kill)
            children.append((child, answer))
        while ticket := os.read(tickets, 1):
            done[ticket[0]] = do(shares[ticket[0]])
        for child, answer in children:
            while len(done) < total and child.poll() is None:
                between()
                time.sleep(0.005)
            if child.returncode == 0:
                answer.seek(0)
                done |= pickle.load(answer)
    return [result for n, share in enumerate(shares) for result in (done[n] if n in done else do(share))]


@contextlib.contextmanager
def staged_together(job: Job, target: GuardedOutput, **options: Any) -> Iterator[Stage]:
    """Stage an output on the root and give the stage to all ranks.

    Publish it when all have left the block.
    """
    with contextlib.ExitStack() as stack:
        stage = job.team.on_root(lambda: stack.enter_context(target.staged(**options)))
        with job.team.guard(), io_errors(f"write {target.path}"):
            yield stage
