"""The requests that a process has in flight, and the spool that they fill."""

from __future__ import annotations

import collections
import os
import threading
import weakref
from collections.abc import Callable

from rlstats.errors import RlstatsError, UsageError
from rlstats.files.remote.spool import Spool

FEWEST_REQUESTS, MOST_REQUESTS = 4, 64
# A response holds about 1 MiB while it streams to the spool, so they take an eighth of the memory.
_MEMORY_A_REQUEST = 8 << 20
_IDLE_SECONDS = 2


class Transfers:
    """Shared by all open places, and gone with the last."""

    def __init__(self) -> None:
        self.spool = Spool(setting("RLSTATS_SPOOL_MB", 0) * 1_000_000)
        self._waiting: collections.deque[Callable[[], None]] = collections.deque()
        self._arrived, self._idle = threading.Condition(), 0
        self._threads, self._limit = 0, MOST_REQUESTS

    @staticmethod
    def shared() -> Transfers:
        global _shared
        with _SHARING:
            transfers = _shared() or Transfers()
            _shared = weakref.ref(transfers)
        return transfers

    def allow(self, memory: int) -> None:
        self._limit = min(max(memory // _MEMORY_A_REQUEST, FEWEST_REQUESTS), MOST_REQUESTS)

    def start(self, work: Callable[[], None], is_awaited: bool = False) -> None:
        """On a daemon thread: an executor would hold up a failed command until all that it asked for came."""
        with self._arrived:
            (self._waiting.appendleft if is_awaited else self._waiting.append)(work)
            self._arrived.notify()
            if self._idle < len(self._waiting) and self._threads < self._limit:
                self._threads += 1
                threading.Thread(target=self._serve, daemon=True).start()

    def _serve(self) -> None:
        while work := self._next():
            work()

    def _next(self) -> Callable[[], None] | None:
        """None when this thread is to end."""
        with self._arrived:
            self._idle += 1
            self._arrived.wait_for(lambda: self._waiting, _IDLE_SECONDS)
            self._idle -= 1
            if self._waiting and self._threads <= self._limit:
                return self._waiting.popleft()
            self._threads -= 1
            if self._waiting:
                self._arrived.notify()
            return None


_SHARING = threading.Lock()
_shared: Callable[[], Transfers | None] = lambda: None  # noqa: E731
_HOME_PROCESS = os.getpid()


def refuse_forked(place: object) -> None:
    """The client's threads do not survive a fork, so a request would wait for ever."""
    if os.getpid() != _HOME_PROCESS:
        raise RlstatsError(
            f"{place} cannot be read in a process forked from one that has used URLs. Start processes with "
            "'spawn' (for a DataLoader: multiprocessing_context='spawn')."
        )


def setting(name: str, usual: int) -> int:
    text = os.environ.get(name, "").strip() or str(usual)
    if not text.isdecimal():
        raise UsageError(f"{name} must be a whole number, not {text!r}.")
    return int(text)
