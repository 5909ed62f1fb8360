"""The requests that a process has in flight, and the spool that they fill."""

from __future__ import annotations

import itertools
import os
import queue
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
        self._waiting: queue.PriorityQueue[tuple[bool, int, Callable[[], None]]] = queue.PriorityQueue()
        self._order = itertools.count()
        self._lock = threading.Lock()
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
        with self._lock:
            self._waiting.put((not is_awaited, next(self._order), work))
            if self._threads < self._limit:
                self._threads += 1
                threading.Thread(target=self._serve, daemon=True).start()

    def _serve(self) -> None:
        while True:
            with self._lock:
                if self._threads > self._limit:
                    self._threads -= 1
                    return
            try:
                self._waiting.get(timeout=_IDLE_SECONDS)[2]()
            except queue.Empty:
                with self._lock:
                    if self._waiting.empty():
                        self._threads -= 1
                        return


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
