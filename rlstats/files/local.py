"""Files and folders of this machine."""

from __future__ import annotations

import contextlib
import errno
import os
import stat
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rlstats.aliases import PathLike
from rlstats.errors import RlstatsError
from rlstats.files.location import Blob, Entry, FileState, Location
from rlstats.files.scratch import PAGE_BYTES, PIECE_BYTES, borrow, copies_slowly

_SCAN_BYTES = 1 << 20


class Times(NamedTuple):
    """The version of a local file, in nanoseconds."""

    modified: int
    """The time of modification. `cp -p` keeps it, and a program can set it back after an edit."""
    changed: int
    """The time of change. Only the kernel sets it, at every write."""


@dataclass(frozen=True, slots=True)
class LocalPath(Location):
    """A file or a folder of this machine."""

    # This is text, since a Zarr store makes one for each chunk and `Path` costs more than a small read.
    text: str
    is_local = True

    def __reduce__(self) -> tuple[type[LocalPath], tuple[str]]:
        return LocalPath, (self.text,)

    def __str__(self) -> str:
        return self.text

    def __fspath__(self) -> str:
        return self.text

    @property
    def local(self) -> Path:
        return Path(self.text)

    @property
    def name(self) -> str:
        return "" if self.text == "." else self.text.rstrip("/").rpartition("/")[2]

    @property
    def parent(self) -> LocalPath:
        return LocalPath(str(self.local.parent))

    def child(self, name: str) -> LocalPath:
        return LocalPath(name if self.text == "." else f"{self.text.rstrip('/')}/{name}") if name else self

    def is_folder(self) -> bool:
        return os.path.isdir(self.text)

    def entries(self) -> Iterator[Entry]:
        try:
            with os.scandir(self.text) as listing:
                yield from (Entry(entry.name, entry.is_dir()) for entry in listing)
        except (FileNotFoundError, NotADirectoryError):
            return

    def sound_entries(self, is_litter: Callable[[str], bool]) -> Iterator[Entry]:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError), os.scandir(self.text) as listing:
            for entry in listing:
                if not is_litter(entry.name):
                    if entry.is_symlink():
                        _check_link(Path(entry.path))
                    yield Entry(entry.name, entry.is_dir())

    def stat(self) -> FileState | None:
        try:
            status = os.stat(self.text)
        except (FileNotFoundError, NotADirectoryError):
            if os.path.islink(self.text):
                raise FileNotFoundError(errno.ENOENT, f"{self} is a dangling link") from None
            return None
        if not stat.S_ISREG(status.st_mode):
            return None
        return FileState(status.st_size, Times(status.st_mtime_ns, status.st_ctime_ns), status.st_ino)

    def as_file(self) -> IO[bytes]:
        return open(self.text, "rb")  # It is opened only once, since it may be a pipe.

    def open(self) -> OpenFile:
        return OpenFile(self.text)

    def is_same(self, other: Location) -> bool:
        return isinstance(other, LocalPath) and os.path.samefile(self, other)

    def absolute(self) -> LocalPath:
        return LocalPath(os.path.abspath(self.text))

    def resolved(self) -> LocalPath:
        return LocalPath(os.path.realpath(self.text))


def _check_link(link: Path) -> None:
    if not link.exists():
        raise RlstatsError(f"{link} is a dangling link. Restore its target, or remove it.")
    if link.is_dir() and any(link.samefile(above) for above in link.absolute().parents):
        raise RlstatsError(f"{link} links back to a folder above it. Remove the link.")


class OpenFile(Blob):
    """A local file. It closes with its last reference, so a cache may drop it while a thread still reads."""

    descriptor = -1

    def __init__(self, path: PathLike) -> None:
        # Without O_NONBLOCK a named pipe would wait for a writer.
        self._path, self.descriptor = path, os.open(path, os.O_RDONLY | os.O_NONBLOCK)

    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        if self.descriptor >= 0:
            close(self.descriptor)

    @property
    def size(self) -> int:
        return os.fstat(self.descriptor).st_size

    def read_into(self, offset: int, out: NDArray[Any]) -> None:
        if out.nbytes >= _SCAN_BYTES and hasattr(os, "posix_fadvise"):
            # This doubles the kernel's read-ahead. Naming the exact bytes to come was slower.
            os.posix_fadvise(self.descriptor, 0, 0, os.POSIX_FADV_SEQUENTIAL)
        read_exactly(self.descriptor, offset, out)

    def read_up_to(self, offset: int, size: int) -> bytes:
        return os.pread(self.descriptor, size, offset)

    def as_file(self) -> IO[bytes]:
        return open(self._path, "rb")


def read_exactly(descriptor: int, offset: int, out: NDArray[Any]) -> None:
    """Fill a contiguous array from a file. Unlike a memory map, a file cut short raises EOFError."""
    if out.nbytes < 16 * PAGE_BYTES or not copies_slowly(offset, out.ctypes.data):
        _fill(descriptor, offset, out)
        return
    # Make two quick copies, by way of memory that lies half a page from both addresses.
    target = np.frombuffer(out.data, np.uint8)  # Never a copy: it refuses a strided array.
    with borrow() as scratch:
        detour = scratch.bytes("detour", PIECE_BYTES + PAGE_BYTES)
        detour = detour[(offset + PAGE_BYTES // 2 - detour.ctypes.data) % PAGE_BYTES :]
        for at in range(0, len(target), PIECE_BYTES):
            piece = detour[: min(PIECE_BYTES, len(target) - at)]
            _fill(descriptor, offset + at, piece)
            target[at : at + len(piece)] = piece


def _fill(descriptor: int, offset: int, out: Any) -> None:
    got = os.preadv(descriptor, [out], offset)
    if got < out.nbytes:
        rest = memoryview(out).cast("B")
        while got < len(rest):
            more = os.preadv(descriptor, [rest[got:]], offset + got)
            if not more:
                raise EOFError("the file ends early: it is truncated, or was changed while being read")
            got += more
