"""Work that mostly waits for distant bytes."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from typing import TypeVar

from rlstats.files.location import Location
from rlstats.files.stopping import STOP

T = TypeVar("T")
R = TypeVar("R")

WAITING_THREADS = 32


def threads_for(*places: Location) -> int:
    return 1 if all(place.is_local for place in places) else WAITING_THREADS


def side_by_side(work: Callable[[T], R], items: Sequence[T], threads: int = WAITING_THREADS) -> list[R]:
    """In order. The earliest error is raised, and what has not begun by then is dropped."""
    if len(items) < 2 or threads < 2:
        return [work(item) for item in items]
    from concurrent.futures import ThreadPoolExecutor

    abandoned = threading.Event()
    pool = ThreadPoolExecutor(threads, initializer=STOP.set, initargs=(abandoned,))
    try:
        return list(pool.map(work, items))
    finally:
        abandoned.set()
        pool.shutdown(cancel_futures=True)
