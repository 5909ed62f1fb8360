"""Buffers that each thread reuses. Fresh memory costs a page fault every 4 kB, more than filling it."""

from __future__ import annotations

import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

_KEEP_BYTES = 64 << 20
_spare = threading.local()


class Scratch:
    def __init__(self) -> None:
        self.buffers: dict[str, NDArray[np.uint8]] = {}

    def bytes(self, name: str, size: int) -> NDArray[np.uint8]:
        """Uninitialized memory, valid until `name` is asked for again."""
        buffer = self.buffers.get(name)
        if buffer is None or len(buffer) < size:
            buffer = self.buffers[name] = np.empty(size + size // 8, np.uint8)
        return buffer[:size]

    def array(self, name: str, shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
        return np.ndarray(shape, dtype, self.bytes(name, math.prod(shape) * dtype.itemsize))


@contextmanager
def borrow() -> Iterator[Scratch]:
    spare: list[Scratch] = _spare.__dict__.setdefault("list", [])
    scratch = spare.pop() if spare else Scratch()
    try:
        yield scratch
    finally:
        if sum(map(len, scratch.buffers.values())) <= _KEEP_BYTES:
            spare.append(scratch)
