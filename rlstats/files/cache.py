"""One bounded cache, for the whole process, of what was costly to decode and is likely to be read again."""

from __future__ import annotations

import threading
from collections.abc import Hashable
from typing import Any

import cachetools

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
DECODED = Cache(96 << 20)
