"""`Location`, a place where files lie, and `Blob`, an open file. A new kind of place implements both."""

from __future__ import annotations

import errno
import io
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import IO, Any, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from rlstats.aliases import Bytes

MAX_DEPTH = 64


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


class Blob(ABC):
    """An open file. It is safe under threads, and is closed with its last reference."""

    is_whole = False
    """Whether all of a remote file has been requested."""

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

    def read_joined(self, spans: Sequence[tuple[int, int]], out: Bytes) -> None:
        """Fill `out` with the bytes at each offset and of each size, end to end."""
        at = 0
        for offset, size in spans:
            self.read_into(offset, out[at : at + size])
            at += size

    def read_ranges(self, ranges: Iterable[range]) -> Iterator[Bytes]:
        """Yield the bytes of each range, in the order given. A remote file requests them all at once."""
        return (self.read(span.start, len(span)) for span in ranges)

    def prefetch(self, ranges: Iterable[range]) -> None:  # noqa: B027
        """Start to fetch these ranges of a remote file, which will be read from the first to the last."""

    def prefetch_whole(self) -> None:  # noqa: B027
        """Start to fetch all of a remote file that will be read in no order, if there is room to keep it."""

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

    def sound_entries(self, is_litter: Callable[[str], bool]) -> Iterator[Entry]:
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
        return self == other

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

    def raise_failure(self) -> None:  # noqa: B027
        """Raise the error of a failed transfer, if any. A library may have taken it for damage or absence."""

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
