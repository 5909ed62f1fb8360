"""Only the main thread hears a signal. This is how it gets a worker out of a long read."""

from __future__ import annotations

import threading
from contextvars import ContextVar

STOP: ContextVar[threading.Event | None] = ContextVar("stop", default=None)
"""A worker is given an event, which is set once nobody waits for its result."""


class Abandoned(BaseException):
    """Not an Exception, so that it is never taken for damage to the data."""


def stop_if_asked() -> None:
    if (event := STOP.get()) and event.is_set():
        raise Abandoned
