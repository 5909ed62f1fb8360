"""Plain file writes, at offsets, so that threads and ranks can share a file and any write can be repeated."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import os
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from rlstats.aliases import PathLike
from rlstats.errors import RlstatsError, io_errors
from rlstats.files.location import Blob, Location, OpenFile
from rlstats.files.places import locate
from rlstats.files.staging import flush_path, flushed_at_once

COPY_BYTES = 32 << 20
_BUFFER_BYTES = 8 << 20
_NO_KERNEL_COPY = (errno.EXDEV, errno.ENOSYS, errno.EINVAL, errno.EOPNOTSUPP, errno.EPERM)
_LEAST_EARLY_FLUSH_BYTES = 256 << 10
# Linux has it, and Python does not offer it.
_sync_file_range = getattr(ctypes.CDLL(None, use_errno=True), "sync_file_range", None)


class Copy(NamedTuple):
    """A range of bytes that is to be copied to the same offset of another file."""

    source: Location
    target: str
    start: int
    size: int


def copies_of(source: PathLike | Location, target: str, start: int, stop: int) -> list[Copy]:
    """Split a range of a file into copies. There is at least one, so that an empty file is made too."""
    starts = range(start, max(stop, start + 1), COPY_BYTES)
    return [Copy(locate(source), target, at, min(COPY_BYTES, stop - at)) for at in starts]


class Unflushed:
    """The files that have been written, and may not be on the disk yet."""

    def __init__(self) -> None:
        self._paths: set[str] = set()
        self._lock = threading.Lock()

    def add(self, path: PathLike) -> None:
        with self._lock:
            self._paths.add(os.fspath(path))

    def flush(self, below: Path) -> set[str]:
        """Flush the files, and their folders as far up as `below`. Return the files."""
        with self._lock:
            paths, self._paths = self._paths, set()
        if flushed_at_once(below, len(paths)):
            return paths
        folders: set[str] = set()
        for path in sorted(paths):
            flush_path(path)
            while len(path := os.path.dirname(path)) >= len(str(below)) and path not in folders:
                folders.add(path)
        for folder in folders:
            flush_path(folder)
        return paths


@contextlib.contextmanager
def opened(path: PathLike, unflushed: Unflushed, *, afresh: bool = False) -> Iterator[int]:
    """Open a file for writing, with its folders, and note it as unflushed. `afresh` empties it first."""
    flags = os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW | (os.O_TRUNC if afresh else 0)
    try:
        descriptor = os.open(path, flags, 0o666)
    except FileNotFoundError:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        descriptor = os.open(path, flags, 0o666)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
    unflushed.add(path)


def write_at(descriptor: int, offset: int, content: Any) -> int:
    """Write all of a contiguous buffer, and return the offset after it."""
    rest = memoryview(content.reshape(-1).view("u1") if hasattr(content, "dtype") else content)
    while len(rest):
        written = os.pwrite(descriptor, rest, offset)
        rest, offset = rest[written:], offset + written
    return offset


def write_whole(path: PathLike, content: Any, unflushed: Unflushed) -> None:
    with opened(path, unflushed, afresh=True) as descriptor:
        start_flush(descriptor, 0, write_at(descriptor, 0, content))


def start_flush(descriptor: int, start: int, stop: int) -> None:
    """Let the disk work while the next block is computed. The real flush reports any error."""
    if _sync_file_range and stop - start >= _LEAST_EARLY_FLUSH_BYTES:
        _sync_file_range(descriptor, ctypes.c_int64(start), ctypes.c_int64(stop - start), 2)


def copy_bytes(copy: Copy, unflushed: Unflushed) -> None:
    with io_errors(f"read {copy.source}"):
        source = copy.source.open()
    with opened(copy.target, unflushed) as target:
        at, stop = copy.start, copy.start + copy.size
        while at < stop:
            moved = _moved_by_kernel(source, target, at, stop - at)
            if not moved:
                with io_errors(f"read {copy.source}"):
                    piece = source.read_up_to(at, min(stop - at, _BUFFER_BYTES))
                moved = write_at(target, at, piece) - at
            if not moved:
                raise RlstatsError(
                    f"{copy.source} changed while it was being read. Run again when its writer is done."
                )
            at += moved
        start_flush(target, copy.start, stop)


def _moved_by_kernel(source: Blob, target: int, at: int, size: int) -> int:
    """Let the kernel copy, which may only share the blocks. Return the bytes copied, or 0 if it cannot."""
    if isinstance(source, OpenFile) and hasattr(os, "copy_file_range"):
        try:
            return os.copy_file_range(source.descriptor, target, size, at, at)
        except OSError as error:
            if error.errno not in _NO_KERNEL_COPY:
                raise
    return 0
