"""One bounded memory, for the whole process, of what was costly to decode and is likely to be read again."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Hashable
from typing import Any

Key = tuple[Hashable, ...]
"""Its first item is the owner."""


class Cache:
    """Forgets what was used least recently. Safe under threads."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._entries: OrderedDict[Key, tuple[Any, int]] = OrderedDict()
        self._held = 0
        self._lock = threading.RLock()

    def get(self, key: Key) -> Any:
        with self._lock:
            if key not in self._entries:
                return None
            self._entries.move_to_end(key)
            return self._entries[key][0]

    def take(self, key: Key) -> Any:
        with self._lock:
            value, size = self._entries.pop(key, (None, 0))
            self._held -= size
            return value

    def put(self, key: Key, value: Any, size: int) -> None:
        with self._lock:
            self.take(key)
            self._entries[key] = value, size + _ENTRY_BYTES
            self._held += size + _ENTRY_BYTES
            while self._held > self.capacity and len(self._entries) > 1:
                self.take(next(iter(self._entries)))

    def forget(self, owner: Hashable) -> None:
        with self._lock:
            for key in [key for key in self._entries if key[0] is owner]:
                self.take(key)


_ENTRY_BYTES = 1024
DECODED = Cache(96 << 20)
