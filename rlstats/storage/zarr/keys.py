"""The files of a Zarr store, in a folder or in a zip archive."""

from __future__ import annotations

import os
import weakref
import zipfile
import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import deflate
import numpy as np

from rlstats.aliases import Bytes
from rlstats.errors import RlstatsError
from rlstats.files.buffers import Scratch
from rlstats.files.location import MAX_DEPTH, Location
from rlstats.files.zip_members import data_offset, open_archive, stored_range
from rlstats.storage.registry import ZARR_NODE_FILES

METADATA_FILES = (*ZARR_NODE_FILES, ".zattrs")


def is_litter(name: str) -> bool:
    """Return whether a file manager, an archiver or an interrupted write left a file of this name."""
    return (
        name.startswith("._")
        or name in (".DS_Store", "__MACOSX", "Thumbs.db", "desktop.ini")
        or name.endswith((".partial", ".rlstats-partial"))
    )


class Keys(ABC):
    """The files of a store. A key is a file's path below the root."""

    @abstractmethod
    def entries(self, folder: str) -> Iterator[tuple[str, bool]]:
        """Yield each name in a folder, in any order, and whether it is a folder."""

    @abstractmethod
    def size(self, key: str) -> int | None:
        """Return the size of a file, or None if there is no such file."""

    @abstractmethod
    def read(self, key: str, start: int, size: int, scratch: Scratch) -> Bytes: ...

    @abstractmethod
    def prefetch(self, wanted: Mapping[str, Sequence[range]]) -> None:
        """Request ranges of remote files. They may reach beyond the end, and the files need not exist."""

    def below(self, folder: str, depth: int = 0) -> Iterator[str]:
        """Yield the keys of all files under a folder."""
        for name, is_folder in self.entries(folder):
            if not is_folder:
                yield join(folder, name)
            elif depth < MAX_DEPTH:
                yield from self.below(join(folder, name), depth + 1)


class FolderKeys(Keys):
    def __init__(self, root: Location) -> None:
        self.root = root

    def entries(self, folder: str) -> Iterator[tuple[str, bool]]:
        return self.root.child(folder).checked_entries(is_litter)

    def size(self, key: str) -> int | None:
        state = self.root.child(key).stat()
        return None if state is None else state.size

    def read(self, key: str, start: int, size: int, scratch: Scratch) -> Bytes:
        out = scratch.bytes("stored", size)
        self.root.child(key).open().read_into(start, out)
        return out

    def prefetch(self, wanted: Mapping[str, Sequence[range]]) -> None:
        for key, spans in wanted.items():
            if (file := self.root.child(key)).stat():
                file.open().prefetch(spans)


class ZipKeys(Keys):
    def __init__(self, path: Location) -> None:
        self._file = path.open()
        self._archive = open_archive(path, self._file)
        # A rewritten key appears twice, and the later entry counts.
        members = {
            member.filename: member
            for member in self._archive.infolist()
            if not member.is_dir() and not any(map(is_litter, member.filename.split("/")))
        }
        roots = [name.rpartition("/")[0] for name in members if name.rpartition("/")[2] in ZARR_NODE_FILES]
        self.root = os.path.commonpath([root.lstrip("/") for root in roots]) if roots else ""
        """The folder that was zipped, if any."""
        prefix = join(self.root, "")
        self.members = {
            name[len(prefix) :]: info for name, info in members.items() if name.startswith(prefix)
        }
        self._folders: dict[str, dict[str, bool]] = {}
        for key in self.members:
            parts = key.split("/")
            if {"", ".", ".."} & set(parts) or len(parts) > 2 * MAX_DEPTH:
                raise RlstatsError(f"{path} holds the unsafe name {key[:80]!r}. Zip the store again.")
            for depth, name in enumerate(parts):
                self._folders.setdefault("/".join(parts[:depth]), {})[name] = depth < len(parts) - 1

    def entries(self, folder: str) -> Iterator[tuple[str, bool]]:
        return iter(self._folders.get(folder, {}).items())

    def size(self, key: str) -> int | None:
        return self.members[key].file_size if key in self.members else None

    def read(self, key: str, start: int, size: int, scratch: Scratch) -> Bytes:
        member = self.members[key]
        if member.compress_type != zipfile.ZIP_STORED or member.flag_bits & 1:
            try:
                with self._archive.open(member) as file:
                    file.seek(start)
                    return np.frombuffer(file.read(size), np.uint8)
            except (zipfile.BadZipFile, zlib.error) as error:
                raise ValueError(str(error)) from error
        out = scratch.bytes("stored", size)
        self._file.read_into(data_offset(self._file, member) + start, out)
        if size == member.file_size and deflate.crc32(out) != member.CRC:
            raise ValueError("its checksum in the zip fails")
        return out

    def prefetch(self, wanted: Mapping[str, Sequence[range]]) -> None:
        known = [(self.members[key], spans) for key, spans in wanted.items() if key in self.members]
        self._file.prefetch(stored_range(member, span) for member, spans in known for span in spans)


def join(folder: str, name: str) -> str:
    return f"{folder}/{name}" if folder else name


def open_with_zarr(keys: Keys, path: str, version: Any) -> Any:
    """Open an array whose codecs only zarr itself knows. It reads the same keys as the direct reader."""
    import asyncio

    import zarr

    keys = weakref.proxy(keys)  # The class below lives until a garbage collection, and the file must not.

    def read(key: str, prototype: Any, wanted: Any) -> Any:
        if (size := keys.size(key)) is None:
            return None
        # zarr asks for a whole file, a range, all from an offset, or a suffix.
        start = getattr(wanted, "start", getattr(wanted, "offset", size - getattr(wanted, "suffix", size)))
        span = range(size)[max(start, 0) : getattr(wanted, "end", size)]
        return prototype.buffer.from_bytes(keys.read(key, span.start, len(span), Scratch()).tobytes())

    class KeysForZarr(zarr.storage.MemoryStore):
        async def get(self, key: str, prototype: Any = None, byte_range: Any = None) -> Any:
            return await asyncio.to_thread(read, key, prototype, byte_range)

    return zarr.open_array(KeysForZarr(read_only=True), path=path, mode="r", zarr_format=version)
