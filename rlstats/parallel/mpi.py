"""A team of MPI ranks that never hangs and never spins.

A blocking collective would do both, so ranks talk to the root point to point and sleep between looks. A rank
that fails tells the root, which stops the others and speaks for all. Only a rank that does not answer makes
the job abort.
"""

from __future__ import annotations

import contextlib
import socket
import time
import traceback
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from rlstats.errors import RlstatsError
from rlstats.parallel.heartbeat import Heartbeat, give_up, never_arrived, timeout_seconds
from rlstats.parallel.team import Team, own_cores

T = TypeVar("T")
_VALUE, _CONTROL, _BEAT = 1, 2, 3
_PATIENCE_SECONDS = 8.0


class MpiTeam(Team):
    def __init__(self, comm: Any) -> None:
        from mpi4py import MPI

        self._any_source = MPI.ANY_SOURCE
        # Our own channel, so that no message of the caller's is mistaken for ours.
        self._comm, ready = comm.Idup()
        self.rank, self.size = comm.Get_rank(), comm.Get_size()
        if not _sleep_until(ready.Test, timeout := timeout_seconds()):
            give_up(never_arrived(timeout))
        has_threads = MPI.Query_thread() == MPI.THREAD_MULTIPLE
        watched = range(1, self.size) if self.is_root else [0]
        self._heartbeat = Heartbeat(self._comm, _BEAT, watched if has_threads else [])
        self._sending: list[Any] = []
        self._done: dict[int, tuple[int, int]] = {}
        self._reported_at = 0.0
        self._released = 0
        self._stopped: set[int] = set()
        self._failure: tuple[str, int] | None = None
        self._ended = False
        host, cores = socket.gethostname(), own_cores()
        places = self.all_gather((host, cores))
        self._neighbours = sum(h == host and bool(c & cores) for h, c in places)
        self._heartbeat.hosts = [h for h, _ in places]

    def close(self) -> None:
        """Every rank must call this."""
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
            raise self._as_error(self._failure)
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
        def all_stopped() -> bool:
            self._listen()
            while self._comm.iprobe(self._any_source, _VALUE):
                self._comm.recv(source=self._any_source, tag=_VALUE)
            return len(self._stopped) == self.size - 1 and not self._sending

        self._tell_all("failed", failure)
        return _sleep_until(all_stopped, _PATIENCE_SECONDS)

    def _await_stop(self, failure: tuple[str, int]) -> bool:
        if not self._failure:
            self._send(("failed", self.rank, failure), 0, _CONTROL)
            # Staggered, so that if the root is deaf only one rank speaks.
            if not _sleep_until(
                lambda: self._listen() and bool(self._failure), _PATIENCE_SECONDS + self.rank / 4
            ):
                return False
        self._send(("stopped", self.rank, None), 0, _CONTROL)
        return _sleep_until(lambda: self._listen() and not self._sending, 2 * _PATIENCE_SECONDS)

    def _listen(self) -> bool:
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

    @staticmethod
    def _as_error(failure: tuple[str, int]) -> RlstatsError:
        error = RlstatsError(failure[0])
        error.exit_status = failure[1]
        return error


def _describe(error: BaseException, rank: int) -> tuple[str, int]:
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
