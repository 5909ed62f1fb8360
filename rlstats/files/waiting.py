"""Work that mostly waits for distant bytes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

WAITING_THREADS = 32


def side_by_side(work: Callable[[T], R], items: Sequence[T], threads: int = WAITING_THREADS) -> list[R]:
    """In order. The earliest error is raised, and what has not begun by then is dropped."""
    from concurrent.futures import ThreadPoolExecutor

    if len(items) < 2 or threads < 2:
        return [work(item) for item in items]
    pool = ThreadPoolExecutor(threads)
    try:
        return list(pool.map(work, items))
    finally:
        pool.shutdown(cancel_futures=True)
