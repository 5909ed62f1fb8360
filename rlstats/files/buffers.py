"""Memory that is reused: each thread's buffers, and one bounded cache of what was costly to decode.

Fresh memory costs a page fault every 4 kB, which takes longer than filling it.
"""

from __future__ import annotations

import math
import threading
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any

import cachetools
import numpy as np
from numpy.typing import NDArray

# A piece this large stays in the processor's last cache. At a quarter of it, the interpreter's work for each
# piece was a third of a scan.
PIECE_BYTES = 2 << 20
PAGE_BYTES = 4096
_KEEP_BYTES = 64 << 20
# Far from where files and malloc's large blocks begin in a page: see `copies_slowly`.
_PLACE_IN_PAGE = 1024
_spare = threading.local()


class Scratch:
    """Named buffers that grow as needed."""

    def __init__(self) -> None:
        self.buffers: dict[str, NDArray[np.uint8]] = {}

    def bytes(self, name: str, size: int) -> NDArray[np.uint8]:
        """Return uninitialized memory, which is valid until `name` is asked for again."""
        buffer = self.buffers.get(name)
        if buffer is None or len(buffer) < size:
            buffer = np.empty(size + size // 8 + PAGE_BYTES, np.uint8)
            buffer = self.buffers[name] = buffer[(_PLACE_IN_PAGE - buffer.ctypes.data) % PAGE_BYTES :]
        return buffer[:size]

    def array(self, name: str, shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
        return np.ndarray(shape, dtype, self.bytes(name, math.prod(shape) * dtype.itemsize))


def copies_slowly(source: int, target: int) -> bool:
    """Return whether AMD's Zen 3 copies between these addresses, or file offsets, at a tenth of its speed."""
    return 0 < (target - source) % PAGE_BYTES < 32


@contextmanager
def borrow() -> Iterator[Scratch]:
    """Lend one of this thread's `Scratch` objects for the length of the block."""
    spare: list[Scratch] = _spare.__dict__.setdefault("list", [])
    scratch = spare.pop() if spare else Scratch()
    try:
        yield scratch
    finally:
        if sum(map(len, scratch.buffers.values())) <= _KEEP_BYTES:
            spare.append(scratch)


Key = tuple[Hashable, ...]
"""The first item of a key is the owner of the entry."""


class Cache:
    """Holds `capacity` bytes, and drops what was used least recently. It is safe under threads."""

    def __init__(self, capacity: int) -> None:
        # An entry beyond the capacity is held alone.
        self.entries: cachetools.LRUCache[Key, tuple[Any, int]] = cachetools.LRUCache(
            capacity, lambda entry: min(entry[1] + _ENTRY_BYTES, capacity)
        )
        self._lock = threading.RLock()

    def get(self, key: Key) -> Any:
        with self._lock:
            return self.entries.get(key, (None, 0))[0]

    def take(self, key: Key) -> Any:
        """Remove an entry and return its value, or None."""
        with self._lock:
            return self.entries.pop(key, (None, 0))[0]

    def put(self, key: Key, value: Any, size: int) -> None:
        with self._lock:
            self.entries[key] = value, size

    def forget(self, owner: Hashable) -> None:
        """Drop all entries of one owner."""
        with self._lock:
            for key in [key for key in self.entries if key[0] is owner]:
                self.take(key)


_ENTRY_BYTES = 1024
DECODED_CACHE = Cache(96 << 20)
