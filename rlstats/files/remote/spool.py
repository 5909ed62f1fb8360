"""What has been fetched waits in one temporary file of bounded size, where the newest displaces the
oldest.
"""

from __future__ import annotations

import collections
import os
import shutil
import tempfile
import threading
import weakref
from collections.abc import Callable

from rlstats.aliases import Bytes
from rlstats.errors import RlstatsError, explain_os_error
from rlstats.files.local import read_exactly

_USUAL_BYTES, _LEAST_BYTES = 4 << 30, 32 << 20
_MOST_ENTRIES = 100_000


class Spool:
    """A ring. Positions only grow, so one that has been written over is known by its age. Safe under
    threads.
    """

    def __init__(self, capacity: int | None = None) -> None:
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        capacity = capacity or min(_USUAL_BYTES, shutil.disk_usage(tempfile.gettempdir()).free // 4)
        self.capacity = max(capacity, _LEAST_BYTES)
        self._end = 0
        self._lock = threading.Lock()
        self._entries: collections.deque[tuple[int, Callable[[], None]]] = collections.deque()

    def reserve(self, size: int, forget: Callable[[], None]) -> int:
        """A position with room for `size` bytes. `forget` is called when they have been displaced."""
        displaced = []
        with self._lock:
            room = self.capacity - self._end % self.capacity
            position = self._end + (room if room < size else 0)
            self._end = position + size
            self._entries.append((position, forget))
            while len(self._entries) > _MOST_ENTRIES or not self.holds(self._entries[0][0]):
                displaced.append(self._entries.popleft()[1])
        for call in displaced:
            call()
        return position

    def holds(self, position: int) -> bool:
        return position >= self._end - self.capacity

    def write(self, position: int, content: bytes) -> None:
        rest = memoryview(content)
        try:
            # A slow response must not write over a later one that has been given its room.
            with self._lock:
                while rest and self.holds(position):
                    written = os.pwrite(self._file.fileno(), rest, position % self.capacity)
                    rest, position = rest[written:], position + written
        except OSError as error:
            raise RlstatsError(
                f"cannot keep fetched data in {tempfile.gettempdir()} (set by TMPDIR, and bounded by "
                f"RLSTATS_SPOOL_MB): {explain_os_error(error)}"
            ) from None

    def read(self, position: int, skip: int, out: Bytes) -> bool:
        """From `skip` bytes into what was reserved at `position`. False if that has been displaced."""
        if self.holds(position):
            read_exactly(self._file.fileno(), position % self.capacity + skip, out)
        return self.holds(position)
