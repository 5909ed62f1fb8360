"""Where bytes lie. A new place for data, such as an object store, is one `Location` and its `Blob`."""

from __future__ import annotations

import errno
import io
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rlstats.aliases import Bytes

MAX_DEPTH = 64


class Entry(NamedTuple):
    """A name in a folder."""

    name: str
    is_folder: bool


class FileState(NamedTuple):
    size: int
    version: Hashable
    """Writing or replacing the file changes it."""
    identity: Hashable
    """Equal for two names of one file."""
    tag: str = ""
    """What a distant place knows the content by. It stands in for bytes that would have to be fetched."""


class Blob(ABC):
    """An open file. Safe under threads, and closed with its last reference."""

    is_whole = False
    """Whether all of a distant file has been sent for."""

    @property
    @abstractmethod
    def size(self) -> int: ...

    @abstractmethod
    def read_into(self, offset: int, out: NDArray[Any]) -> None:
        """Fill a contiguous array. A file that ends before it is full raises EOFError."""

    @abstractmethod
    def as_file(self) -> IO[bytes]:
        """A new seekable reader, for a library that parses the file itself."""

    def read(self, offset: int, size: int) -> Bytes:
        out = np.empty(size, np.uint8)
        self.read_into(offset, out)
        return out

    def read_up_to(self, offset: int, size: int) -> bytes:
        """Fewer bytes where the file ends."""
        size = min(size, self.size - offset)
        return self.read(offset, size).tobytes() if size > 0 else b""

    def read_joined(self, spans: Sequence[tuple[int, int]], out: Bytes) -> None:
        """Fill `out` with the bytes at each offset and of each size, end to end."""
        at = 0
        for offset, size in spans:
            self.read_into(offset, out[at : at + size])
            at += size

    def read_ranges(self, ranges: Iterable[range]) -> Iterator[Bytes]:
        """In the order given. A distant place may ask for them all at once."""
        return (self.read(span.start, len(span)) for span in ranges)

    def prefetch(self, ranges: Iterable[range]) -> None:  # noqa: B027
        """These will be read soon, from the first to the last. A distant place starts to fetch them."""

    def prefetch_whole(self) -> None:  # noqa: B027
        """For a file of which most is read, in no order. It is fetched only if all of it can be kept."""

    def has(self, span: range) -> bool:
        """Whether a read would not have to wait. If it would, the bytes are sent for."""
        return True


class BlobReader(io.RawIOBase):
    """Unbuffered, so it asks for no more than its user does."""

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
    """A file or a folder, which need not exist. Picklable and hashable; `str` gives it as the user would.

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
        """`name` may lead through several folders."""

    @abstractmethod
    def is_folder(self) -> bool: ...

    @abstractmethod
    def entries(self) -> Iterator[Entry]:
        """In any order; none if there is no such folder."""

    @abstractmethod
    def stat(self) -> FileState | None:
        """None if there is no such file. A folder is no file."""

    @abstractmethod
    def open(self) -> Blob: ...

    def path_below(self, folder: Location) -> str | None:
        """What `folder.child` takes to get here, going by the names alone."""
        text, prefix = str(self), str(folder.child("*")).removesuffix("*")
        return text[len(prefix) :] if self != folder and text.startswith(prefix) else None

    def sound_entries(self, is_litter: Callable[[str], bool]) -> Iterator[Entry]:
        """Without the litter. A link that leads nowhere, or in a circle, is refused."""
        return (entry for entry in self.entries() if not is_litter(entry.name))

    def absolute(self) -> Location:
        """As it is recorded, to be found again from another working folder."""
        return self

    def resolved(self) -> Location:
        """Without links, so that two routes to one place are equal."""
        return self

    def is_same(self, other: Location) -> bool:
        """Whether two places that exist are one."""
        return self == other

    def state(self) -> FileState:
        """Of a file that has to be there."""
        state = self.stat()
        if state is None:
            raise FileNotFoundError(errno.ENOENT, f"{self} is missing")
        return state

    def states(self, files: Sequence[Location]) -> list[FileState]:
        """Of files that lie where this does. A distant place may ask after them all at once."""
        return [file.state() for file in files]

    def allow(self, memory: int) -> None:  # noqa: B027
        """Tell a distant place of the job's memory, which bounds the requests in flight."""

    def refresh(self) -> None:  # noqa: B027
        """A distant place answers from what it first saw. This makes it look again."""

    def raise_failure(self) -> None:  # noqa: B027
        """Raise for a failed transfer, which a library may have taken for damage or absence."""

    @property
    def is_bucket(self) -> bool:
        """Whether `publish` can write here. Local outputs are staged instead."""
        return False

    def publish(self, content: bytes, replace: bool) -> None:
        """Whole or not at all. Use it through `GuardedOutput`."""
        raise NotImplementedError

    def as_file(self) -> IO[bytes]:
        return self.open().as_file()

    def read_bytes(self) -> bytes:
        with self.as_file() as file:
            return file.read()
