"""The processes that share a job: one alone, or the ranks of an MPI communicator.

A blocking MPI collective would hang when a rank fails, and keep a core busy while it waits. So ranks talk to
the root point to point, and sleep between looks. A rank that fails tells the root, which stops the others and
reports for all. A heartbeat notices a rank that can no longer be reached.
"""

from __future__ import annotations

import contextlib
import math
import os
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from rlstats.errors import RlstatsError, UsageError, log

T = TypeVar("T")


class Team:
    """A team of one process, and the interface of `MpiTeam`.

    Every rank must make the same calls in the same order, except for `poll`.
    """

    rank = 0
    size = 1

    @property
    def is_root(self) -> bool:
        return self.rank == 0

    def cores(self) -> int:
        """Return how many cores this process may use."""
        return min(len(own_cores()), _core_quota())

    def collect(self, value: T, while_waiting: Callable[[], None] | None = None) -> Iterator[T]:
        """Yield each rank's value in turn on the root, and nothing on other ranks. Always exhaust it."""
        yield value

    def broadcast(self, value: T) -> T:
        """Return the root's value on every rank, once all have arrived."""
        return value

    def all_gather(self, value: T) -> list[T]:
        return self.broadcast(list(self.collect(value)))

    def barrier(self) -> None:
        self.broadcast(None)

    def on_root(self, work: Callable[[], T]) -> T:
        """Do `work` on the root alone, and give its result to all."""
        result: T = self.broadcast(work() if self.is_root else None)  # type: ignore[assignment]
        return result

    def poll(self, phase: int = 0, done: int = 0) -> int:
        """Raise if another rank has failed. On the root, return what all ranks have `done` in this phase."""
        return done

    @contextlib.contextmanager
    def guard(self) -> Iterator[None]:
        """If any rank fails inside, stop them all and raise on each, before any clean-up outside runs."""
        yield


def own_cores() -> frozenset[int]:
    if hasattr(os, "sched_getaffinity"):
        return frozenset(os.sched_getaffinity(0))
    return frozenset(range(os.cpu_count() or 1))


def _core_quota() -> int:
    """Return how many cores a container is allowed, which may be fewer than it sees."""
    with contextlib.suppress(OSError, ValueError):
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return max(1, math.ceil(int(quota) / int(period)))
    return 1 << 20


_VALUE, _CONTROL, _BEAT = 1, 2, 3
_STOPPING_SECONDS = 8.0


class MpiTeam(Team):
    """The ranks of an mpi4py communicator."""

    def __init__(self, comm: Any) -> None:
        from mpi4py import MPI

        self._any_source = MPI.ANY_SOURCE
        # A communicator of our own, so that no message of the caller's is mistaken for ours.
        self._comm, ready = comm.Idup()
        self.rank, self.size = comm.Get_rank(), comm.Get_size()
        if not _sleep_until(ready.Test, timeout := timeout_seconds()):
            give_up(never_arrived(timeout))
        has_threads = MPI.Query_thread() == MPI.THREAD_MULTIPLE
        watched = range(1, self.size) if self.is_root else [0]
        self._heartbeat = Heartbeat(self._comm, watched if has_threads else [])
        self._sending: list[Any] = []
        self._done: dict[int, tuple[int, int]] = {}
        self._reported_at = 0.0
        self._released = 0
        self._stopped: set[int] = set()
        self._failure: tuple[str, int] | None = None
        self._ended = False
        host, cores = os.uname().nodename, own_cores()
        places = self.all_gather((host, cores))
        self._neighbours = sum(h == host and bool(c & cores) for h, c in places)
        self._heartbeat.hosts = [h for h, _ in places]

    def close(self) -> None:
        """Free the communicator. Every rank must call this."""
        self._heartbeat.close()
        self._comm.Free()

    def cores(self) -> int:
        return max(1, super().cores() // self._neighbours)

    def collect(self, value: T, while_waiting: Callable[[], None] | None = None) -> Iterator[T]:
        if not self.is_root:
            self._send(value, 0, _VALUE)
            self._wait(lambda: not self._sending)
            return
        yield value
        for rank in range(1, self.size):
            self._wait(lambda rank=rank: self._comm.iprobe(rank, _VALUE), while_waiting)  # type: ignore[misc]
            yield self._comm.recv(source=rank, tag=_VALUE)

    def broadcast(self, value: T) -> T:
        list(self.collect(None))
        if self.is_root:
            self._tell_all("go")
        else:
            self._wait(lambda: self._released > 0)
            self._released -= 1
        result: T = self._comm.bcast(value)
        return result

    def poll(self, phase: int = 0, done: int = 0) -> int:
        self._listen()
        if self._failure:
            error = RlstatsError(self._failure[0])
            error.exit_status = self._failure[1]
            raise error
        if self.is_root:
            return done + sum(amount for its_phase, amount in self._done.values() if its_phase == phase)
        if done and time.monotonic() - self._reported_at > max(0.2, self.size / 500):
            self._reported_at = time.monotonic()
            self._send(("done", self.rank, (phase, done)), 0, _CONTROL)
        return done

    @contextlib.contextmanager
    def guard(self) -> Iterator[None]:
        try:
            yield
            self.barrier()
        except BaseException as error:
            if not self._ended:
                self._ended = True
                failure = self._failure or _describe(error, self.rank)
                if not (self._stop_others(failure) if self.is_root else self._await_stop(failure)):
                    give_up(*failure)
            raise

    def _stop_others(self, failure: tuple[str, int]) -> bool:
        """On the root, tell all ranks of a failure. Return whether they all stopped in time."""

        def all_stopped() -> bool:
            self._listen()
            while self._comm.iprobe(self._any_source, _VALUE):
                self._comm.recv(source=self._any_source, tag=_VALUE)
            return len(self._stopped) == self.size - 1 and not self._sending

        self._tell_all("failed", failure)
        return _sleep_until(all_stopped, _STOPPING_SECONDS)

    def _await_stop(self, failure: tuple[str, int]) -> bool:
        """On another rank, report a failure and confirm the order to stop.

        Return whether the root answered.
        """
        if not self._failure:
            self._send(("failed", self.rank, failure), 0, _CONTROL)
            # The limits are staggered, so that if the root does not answer only one rank prints the error.
            limit = _STOPPING_SECONDS + self.rank / 4
            if not _sleep_until(lambda: self._listen() and bool(self._failure), limit):
                return False
        self._send(("stopped", self.rank, None), 0, _CONTROL)
        return _sleep_until(lambda: self._listen() and not self._sending, 2 * _STOPPING_SECONDS)

    def _listen(self) -> bool:
        """Take in the control messages that have arrived. It returns True, to be used in conditions."""
        self._sending = [request for request in self._sending if not request.Test()]
        while self._comm.iprobe(self._any_source, _CONTROL):
            kind, rank, content = self._comm.recv(source=self._any_source, tag=_CONTROL)
            if kind == "go":
                self._released += 1
            elif kind == "done":
                self._done[rank] = content
            elif kind == "stopped":
                self._stopped.add(rank)
            else:
                self._failure = self._failure or content
        return True

    def _wait(self, ready: Callable[[], bool], meanwhile: Callable[[], None] | None = None) -> None:
        def look() -> bool:
            self._listen()
            # Whatever is ready comes first: a rank that was released must join the broadcast.
            if ready():
                return True
            (meanwhile or self.poll)()
            return False

        _sleep_until(look)

    def _send(self, content: object, rank: int, tag: int) -> None:
        self._sending.append(self._comm.isend(content, rank, tag))

    def _tell_all(self, kind: str, content: object = None) -> None:
        for rank in range(1, self.size):
            self._send((kind, 0, content), rank, _CONTROL)


def _describe(error: BaseException, rank: int) -> tuple[str, int]:
    """Return the message and the exit status that the other ranks report for this error."""
    if isinstance(error, RlstatsError):
        return f"{error} (on rank {rank})" if rank else str(error), error.exit_status
    if isinstance(error, KeyboardInterrupt):
        return f"rank {rank} was interrupted", getattr(error, "exit_status", 130)
    return f"rank {rank} failed:\n{''.join(traceback.format_exception(error))}", 1


def _sleep_until(ready: Callable[[], bool], seconds: float = float("inf")) -> bool:
    deadline, nap = time.monotonic() + seconds, 2e-5
    while not ready():
        if time.monotonic() > deadline:
            return False
        time.sleep(nap)
        nap = min(nap * 1.1, 5e-3)
    return True


TIMEOUT_VARIABLE = "RLSTATS_MPI_TIMEOUT"
_USUAL_TIMEOUT, _LONGEST_BEAT = "120", 3.0
_FEWEST_BEATS = 20
# When a rank ends, MPICH's launcher waits to hear from every host, even one that is cut off. A command that
# it does not know makes it stop all ranks and exit at once. Before that, it needs time to print our message.
HANG_UP, PRINTING_SECONDS = b"cmd=rlstats_gives_up\n", 0.5


def timeout_seconds() -> float:
    """Return how long a rank may be absent or silent before the job ends."""
    text = os.environ.get(TIMEOUT_VARIABLE, "").strip() or _USUAL_TIMEOUT
    if not text.replace(".", "", 1).isdecimal() or not float(text):
        raise UsageError(f"{TIMEOUT_VARIABLE} must be a number of seconds above 0, not {text!r}.")
    return float(text)


def never_arrived(seconds: float) -> str:
    """Return the error message for ranks that have not joined the job in time."""
    return (
        f"not all ranks have arrived after {seconds:g} seconds. Check that every host is reachable and runs "
        f"the same command. If they are only slow to start, raise {TIMEOUT_VARIABLE}."
    )


def mpich_descriptor() -> int | None:
    """Return the descriptor on which this rank talks to MPICH's launcher, if that has started it."""
    return int(os.environ["PMI_FD"]) if {"PMI_FD", "MPI_LOCALNRANKS"} <= os.environ.keys() else None


def give_up(message: str, status: int = 1) -> NoReturn:
    """End this process, and so the job. MPI_Abort would wait for an answer over a link that may be dead."""
    log.error("%s", message)
    if (line := mpich_descriptor()) is not None:
        time.sleep(PRINTING_SECONDS)
        with contextlib.suppress(OSError):
            os.write(line, HANG_UP)
    os._exit(status)


class Heartbeat:
    """The root and each other rank tell one another that they are there, however busy they are.

    Both sides of a cut link give up, so no rank goes on writing to an output that a later job resumes.
    """

    def __init__(self, comm: Any, ranks: Sequence[int]) -> None:
        """Start to beat and to listen for `ranks`.

        Unless there are none, MPI must allow calls from any thread.
        """
        self._comm, self._ranks, self._timeout = comm, ranks, timeout_seconds()
        self.hosts: list[str] = []
        """The host of each rank, once it is known."""
        self._beats = max(_FEWEST_BEATS, math.ceil(self._timeout / _LONGEST_BEAT))
        self._interval = self._timeout / self._beats
        # The root ends the job, so it gives up last, when those that are cut off have stopped writing.
        self._beats += 3 * (comm.Get_rank() == 0)
        self._missed = dict.fromkeys(ranks, 0)
        self._sending: list[Any] = []
        self._closed_ranks: set[int] = set()
        self._leaving, self._left = threading.Event(), threading.Event()
        self._beating = threading.Thread(target=self._beat, daemon=True)
        self._beating.start()
        threading.Thread(target=self._watch, daemon=True).start()

    def close(self) -> None:
        """Return once the ranks that this one listens for have closed too, so that no beat is left over."""
        self._leaving.set()
        self._beating.join()
        self._left.set()

    def _beat(self) -> None:
        while not self._leaving.wait(self._interval):
            self._send(is_last=False)
            self._listen()
        self._send(is_last=True)
        while self._sending or len(self._closed_ranks) < len(self._ranks):
            self._listen()
            time.sleep(1e-3)

    def _send(self, is_last: bool) -> None:
        self._sending += [self._comm.isend(is_last, rank, _BEAT) for rank in self._ranks]

    def _listen(self) -> None:
        self._sending = [request for request in self._sending if not request.Test()]
        for rank in self._ranks:
            while rank not in self._closed_ranks and (message := self._comm.improbe(rank, _BEAT)):
                self._missed[rank] = 0
                if message.recv():
                    self._closed_ranks.add(rank)

    def _watch(self) -> None:
        """End the process if a rank misses too many beats.

        This has a thread of its own, since a dead link may block `_beat`. It counts beats and not seconds, so
        the time for which a job is suspended does not count.
        """
        while not self._left.wait(self._interval):
            for rank in set(self._ranks) - self._closed_ranks:
                self._missed[rank] += 1
                if self._missed[rank] > self._beats:
                    host = f" on {self.hosts[rank]}" if self.hosts else ""
                    give_up(
                        f"rank {rank}{host} has been silent for {self._timeout:g} seconds "
                        f"({TIMEOUT_VARIABLE}). Check that host and the network, and run again. `fit` and "
                        "`apply` carry on with --resume."
                    )
