"""Stop a worker thread in the middle of a long read. Only the main thread receives signals."""

from __future__ import annotations

import threading
from contextvars import ContextVar

STOP: ContextVar[threading.Event | None] = ContextVar("stop", default=None)
"""A worker is given an event, which is set once nobody waits for its result."""


class Abandoned(BaseException):
    """Ends a worker. It is not an `Exception`, so that no handler takes it for damage to the data."""


def stop_if_asked() -> None:
    """Raise `Abandoned` if nobody waits for this thread's result any more."""
    if (event := STOP.get()) and event.is_set():
        raise Abandoned
