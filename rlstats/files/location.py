"""Where bytes lie. A new place for data, such as an object store, is one `Location` and its `Blob`."""

from __future__ import annotations

import errno
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator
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


class Blob(ABC):
    """An open file. Safe under threads, and closed with its last reference."""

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

    def read_ranges(self, ranges: Iterable[range]) -> Iterator[Bytes]:
        """In the order given. A distant place may ask for them all at once."""
        return (self.read(span.start, len(span)) for span in ranges)


class Location(ABC):
    """A file or a folder, which need not exist. Picklable and hashable; `str` gives it as the user would.

    Failures raise OSError. Only what is surely absent counts as absent: a denied read is an error.
    """

    @property
    def local(self) -> Path | None:
        """The path on this machine, if there is one."""
        return None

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

    def as_file(self) -> IO[bytes]:
        return self.open().as_file()

    def read_bytes(self) -> bytes:
        with self.as_file() as file:
            return file.read()
