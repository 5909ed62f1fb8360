"""Run work on several threads, and stop them when nobody waits for it any more."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import TypeVar

from rlstats.files.location import Location

STOP: ContextVar[threading.Event | None] = ContextVar("stop", default=None)
"""A worker is given an event, which is set once nobody waits for its result."""
READS_ONCE: ContextVar[bool] = ContextVar("reads_once", default=False)
"""Whether nothing else needs the bytes that this worker reads, so that fetched ones need not be kept."""


class Abandoned(BaseException):
    """Ends a worker. It is not an `Exception`, so that no handler takes it for damage to the data."""


def stop_if_asked() -> None:
    """Raise `Abandoned` if nobody waits for this thread's result any more."""
    if (event := STOP.get()) and event.is_set():
        raise Abandoned


T = TypeVar("T")
R = TypeVar("R")

WAITING_THREADS = 32
"""The number of threads for work that mostly waits for remote data."""
_TICK_SECONDS = 0.05


def threads_for(*places: Location) -> int:
    """Return how many threads should open or list these places: one, unless some are remote."""
    return 1 if all(place.is_local for place in places) else WAITING_THREADS


def thread_map(work: Callable[[T], R], items: Sequence[T], threads: int = WAITING_THREADS) -> list[R]:
    """Return `work(item)` for each item, in order, as `run_in_threads` computes them."""
    if min(len(items), threads) < 2:
        return [work(item) for item in items]
    results: dict[int, R] = {}
    run_in_threads(lambda i: results.__setitem__(i, work(items[i])), len(items), threads, stop_if_asked)
    return [results[i] for i in range(len(items))]


def run_in_threads(work: Callable[[int], object], count: int, threads: int, tick: Callable[[], None]) -> None:
    """Call `work(i)` for each i below `count`, and call `tick` on this thread now and then meanwhile.

    Items begin in order. After an error no further item begins, and the error of the earliest item is raised.
    If this thread is interrupted, the others are asked to stop. None of them outlives the call.
    """
    numbers, errors = itertools.count(), dict[int, BaseException]()
    abandoned, finished = threading.Event(), threading.Semaphore(0)

    def serve() -> None:
        STOP.set(abandoned)
        while not errors and not abandoned.is_set() and (number := next(numbers)) < count:
            try:
                work(number)
            except BaseException as error:
                errors[number] = error
        finished.release()

    pool = [threading.Thread(target=serve, daemon=True) for _ in range(min(threads, count))]
    try:
        for thread in pool:
            thread.start()
        for _ in pool:
            # Not `join`: when Ctrl-C interrupts that, Python takes the thread for finished.
            while not finished.acquire(timeout=_TICK_SECONDS):
                tick()
    finally:
        abandoned.set()
        for thread in filter(threading.Thread.is_alive, pool):
            thread.join()
    if errors:
        raise errors[min(errors)]
