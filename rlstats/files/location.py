"""`Location`, a place where files lie, and `Blob`, an open file, and both for the local disk."""

from __future__ import annotations

import contextlib
import errno
import io
import os
import stat
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import IO, Any, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from rlstats.aliases import Bytes, PathLike
from rlstats.errors import RlstatsError
from rlstats.files.buffers import PAGE_BYTES, PIECE_BYTES, borrow, copies_slowly

MAX_DEPTH = 64
# Without O_NONBLOCK a named pipe would wait for a writer.
READ_FLAGS = os.O_RDONLY | os.O_NONBLOCK | os.O_CLOEXEC


class Entry(NamedTuple):
    """A name in a folder."""

    name: str
    is_folder: bool


class FileState(NamedTuple):
    """The size of a file, and what tells whether it has changed."""

    size: int
    version: Hashable
    """It changes when the file is written or replaced."""
    identity: Hashable
    """It is equal for two names of one file."""
    tag: str = ""
    """A remote service's name for the content, such as its ETag.

    Fingerprints use it in place of the bytes.
    """
    run: str = ""
    """If the service tells no versions apart, a name of this run. Stamps use it, so none is met again."""


class OnDisk(NamedTuple):
    """Where all bytes of a blob lie end to end, for a kernel to read."""

    descriptor: int
    start: int
    stop: int = 1 << 62
    """Other bytes may follow those of a remote file."""


class Blob(ABC):
    """An open file. It is safe under threads, and is closed with its last reference."""

    @property
    def is_whole(self) -> bool:
        """Whether all of a remote file has been requested, and is still kept."""
        return False

    @property
    @abstractmethod
    def size(self) -> int: ...

    @abstractmethod
    def read_into(self, offset: int, out: NDArray[Any]) -> None:
        """Fill a contiguous array. A file that ends before it is full raises EOFError."""

    def as_file(self) -> IO[bytes]:
        """Return a new seekable reader, for a library that parses the file itself."""
        return cast("IO[bytes]", BlobReader(self))

    def read(self, offset: int, size: int) -> Bytes:
        out = np.empty(size, np.uint8)
        self.read_into(offset, out)
        return out

    def read_up_to(self, offset: int, size: int) -> bytes:
        """Return `size` bytes, or fewer where the file ends."""
        size = min(size, self.size - offset)
        return self.read(offset, size).tobytes() if size > 0 else b""

    def read_ranges(self, ranges: Iterable[range]) -> Iterator[Bytes]:
        """Yield the bytes of each range, in the order given. A remote file requests them all at once."""
        self.prefetch(spans := list(ranges))
        return (self.read(span.start, len(span)) for span in spans)

    def prefetch(self, ranges: Iterable[range]) -> None:  # noqa: B027
        """Start to fetch these ranges of a remote file, which will be read from the first to the last."""

    def expect_episodes(self, count: int) -> None:  # noqa: B027
        """Tell a remote file how many episodes it holds. If they are many and small, it is fetched whole."""

    def on_disk(self) -> OnDisk | None:
        """Return where its bytes lie, if they are all on this machine or on their way there.

        Those of a remote file may be displaced. What was read counts only if the answer is still the same.
        """
        return None

    def has(self, span: range) -> bool:
        """Return whether a read would not have to wait. If it would, start to fetch the bytes."""
        return True


class BlobReader(io.RawIOBase):
    """A blob as a Python file. It has no buffer, so it reads no more than it is asked for."""

    def __init__(self, blob: Blob) -> None:
        self.blob, self._offset = blob, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        offset += (0, self._offset, self.blob.size)[whence]
        if offset < 0:
            raise OSError(errno.EINVAL, "Invalid argument")
        self._offset = offset
        return offset

    def read(self, size: int | None = -1) -> bytes:
        content = self.blob.read_up_to(self._offset, self.blob.size if size is None or size < 0 else size)
        self._offset += len(content)
        return content

    def readinto(self, buffer: Any) -> int:
        out = np.frombuffer(buffer, np.uint8)[: max(0, self.blob.size - self._offset)]
        if len(out):
            self.blob.read_into(self._offset, out)
        self._offset += len(out)
        return len(out)


class Location(ABC):
    """A file or a folder, which need not exist. It is picklable and hashable, and `str` gives its name.

    Failures raise OSError. Only what is surely absent counts as absent: a denied read is an error.
    """

    @property
    def local(self) -> Path | None:
        """The path on this machine, if there is one."""
        return None

    @property
    def is_local(self) -> bool:
        return self.local is not None

    @property
    def name(self) -> str:
        return PurePosixPath(str(self)).name

    @property
    @abstractmethod
    def parent(self) -> Location: ...

    @abstractmethod
    def child(self, name: str) -> Location:
        """Return a place below this folder. `name` may lead through several folders."""

    @abstractmethod
    def is_folder(self) -> bool: ...

    @abstractmethod
    def entries(self) -> Iterator[Entry]:
        """Yield the names in this folder, in any order. There are none if it does not exist."""

    @abstractmethod
    def stat(self) -> FileState | None:
        """Return the state of this file, or None if it is absent or a folder."""

    @abstractmethod
    def open(self) -> Blob: ...

    def path_below(self, folder: Location) -> str | None:
        """Return the name for which `folder.child` gives this place, or None. Links are not followed."""
        text, prefix = str(self), str(folder.child("*")).removesuffix("*")
        return text[len(prefix) :] if self != folder and text.startswith(prefix) else None

    def checked_entries(self, is_litter: Callable[[str], bool]) -> Iterator[Entry]:
        """Yield the entries that are not litter. A link that leads nowhere, or in a circle, is an error."""
        return (entry for entry in self.entries() if not is_litter(entry.name))

    def absolute(self) -> Location:
        """Return the place as outputs record it, so that it is found from any working folder."""
        return self

    def resolved(self) -> Location:
        """Return the place with its links followed, so that two routes to it are equal."""
        return self

    def is_same(self, other: Location) -> bool:
        """Return whether two places that exist are the same."""
        return self.absolute() == other.absolute()

    def state(self) -> FileState:
        """Return the state of a file that must exist."""
        state = self.stat()
        if state is None:
            raise FileNotFoundError(errno.ENOENT, f"{self} is missing")
        return state

    def states(self, files: Sequence[Location]) -> list[FileState]:
        """Return the states of files in the same kind of place. A remote one asks for them all at once."""
        return [file.state() for file in files]

    def allow(self, memory: int) -> None:  # noqa: B027
        """Tell a remote place the bytes of memory that the job has, which bound the requests in flight."""

    def refresh(self) -> None:  # noqa: B027
        """Make a remote place look again. Until then it answers from what it first saw."""

    def raise_transfer_failure(self) -> None:  # noqa: B027
        """Raise the error of a failed transfer, if any. A library may have taken it for damage or absence."""

    @property
    def has_address(self) -> bool:
        """Whether a command can name this place by a path or a URL, as it cannot name data in memory."""
        return bool(self.local) or "://" in str(self)

    @property
    def is_bucket(self) -> bool:
        """Whether `publish` can write here. Local outputs are staged instead."""
        return False

    def publish(self, content: bytes, replace: bool) -> None:
        """Write a file to a bucket, whole or not at all. Use it through `GuardedOutput`."""
        raise NotImplementedError

    def as_file(self) -> IO[bytes]:
        return self.open().as_file()

    def read_bytes(self) -> bytes:
        with self.as_file() as file:
            return file.read()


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

    def checked_entries(self, is_litter: Callable[[str], bool]) -> Iterator[Entry]:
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
        # A `..` after a link leads to the folder above the link's target, so it cannot be cancelled as text.
        start, up, rest = f"{self.text}/".rpartition("/../")
        text = os.path.join(os.path.realpath(start + up), f"./{rest}") if up else self.text
        return LocalPath(os.path.abspath(text))

    def resolved(self) -> LocalPath:
        return LocalPath(os.path.realpath(self.text))


def _check_link(link: Path) -> None:
    if not link.exists():
        raise RlstatsError(f"{link} is a dangling link. Restore its target, or remove it.")
    if any(link.samefile(above) for above in LocalPath(str(link)).absolute().local.parents):
        raise RlstatsError(f"{link} links back to a folder above it. Remove the link.")


class OpenFile(Blob):
    """A local file. It closes with its last reference, so a cache may drop it while a thread still reads."""

    descriptor, _is_scanned = -1, False

    def __init__(self, path: PathLike) -> None:
        self._path, self.descriptor = path, os.open(path, READ_FLAGS)

    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        if self.descriptor >= 0:
            close(self.descriptor)

    @property
    def size(self) -> int:
        return os.fstat(self.descriptor).st_size

    def read_into(self, offset: int, out: NDArray[Any]) -> None:
        if out.nbytes >= _SCAN_BYTES and not self._is_scanned and hasattr(os, "posix_fadvise"):
            self._is_scanned = True
            # This doubles the kernel's read-ahead. Naming the exact bytes to come was slower.
            os.posix_fadvise(self.descriptor, 0, 0, os.POSIX_FADV_SEQUENTIAL)
        read_exactly(self.descriptor, offset, out)

    def on_disk(self) -> OnDisk:
        return OnDisk(self.descriptor, 0)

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
    while got < out.nbytes:  # One call reads at most 2 GiB.
        if not (more := os.preadv(descriptor, [np.frombuffer(out.data, np.uint8)[got:].data], offset + got)):
            raise EOFError("the file ends early: it is truncated, or was changed while being read")
        got += more
