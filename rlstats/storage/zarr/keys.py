"""The files of a Zarr store, in a folder or in a zip archive."""

from __future__ import annotations

import os
import struct
import zipfile
import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import deflate
import numpy as np

from rlstats.aliases import Bytes
from rlstats.errors import RlstatsError
from rlstats.files.local import OpenFile, read_exactly
from rlstats.files.location import MAX_DEPTH
from rlstats.files.scratch import Scratch

NODE_FILES = ("zarr.json", ".zarray", ".zgroup")
METADATA_FILES = (*NODE_FILES, ".zattrs")


def is_litter(name: str) -> bool:
    """Left by a file manager, an archiver or an interrupted write."""
    return (
        name.startswith("._")
        or name in (".DS_Store", "__MACOSX", "Thumbs.db", "desktop.ini")
        or name.endswith((".partial", ".rlstats-partial"))
    )


class Keys(ABC):
    @abstractmethod
    def entries(self, folder: str) -> Iterator[tuple[str, bool]]:
        """Each name in a folder, in any order, and whether it is a folder."""

    @abstractmethod
    def size(self, key: str) -> int | None:
        """None if there is no such file."""

    @abstractmethod
    def read(self, key: str, start: int, size: int, scratch: Scratch) -> Bytes: ...

    @abstractmethod
    def library_store(self) -> tuple[Any, str]:
        """The same files as zarr's own store, and the path of the root in it."""

    def below(self, folder: str, depth: int = 0) -> Iterator[str]:
        """The keys of all files under a folder."""
        for name, is_folder in self.entries(folder):
            if not is_folder:
                yield join(folder, name)
            elif depth < MAX_DEPTH:
                yield from self.below(join(folder, name), depth + 1)


class FolderKeys(Keys):
    def __init__(self, root: Path) -> None:
        self.root = str(root)

    def entries(self, folder: str) -> Iterator[tuple[str, bool]]:
        try:
            with os.scandir(f"{self.root}/{folder}") as found:
                for entry in found:
                    if entry.is_symlink():
                        self._check_link(Path(entry.path))
                    if not is_litter(entry.name):
                        yield entry.name, entry.is_dir()
        except (FileNotFoundError, NotADirectoryError):
            return

    def _check_link(self, link: Path) -> None:
        if not link.exists() and not is_litter(link.name):
            raise RlstatsError(f"{link} is a dangling link. Restore its target, or remove it.")
        if link.is_dir() and any(link.samefile(above) for above in link.absolute().parents):
            raise RlstatsError(f"{link} links back to a folder above it. Remove the link.")

    def size(self, key: str) -> int | None:
        try:
            return os.stat(f"{self.root}/{key}").st_size
        except (FileNotFoundError, NotADirectoryError):
            if os.path.islink(f"{self.root}/{key}"):
                raise OSError(f"{key} is a dangling link") from None
            return None

    def read(self, key: str, start: int, size: int, scratch: Scratch) -> Bytes:
        out = scratch.bytes("stored", size)
        descriptor = os.open(f"{self.root}/{key}", os.O_RDONLY)
        try:
            read_exactly(descriptor, start, out)
        finally:
            os.close(descriptor)
        return out

    def library_store(self) -> tuple[Any, str]:
        from zarr.storage import LocalStore

        return LocalStore(self.root, read_only=True), ""


class ZipKeys(Keys):
    def __init__(self, path: Path) -> None:
        self.path, self._file = path, OpenFile(path)
        try:
            self._archive = zipfile.ZipFile(path)
        except zipfile.BadZipFile as error:
            raise RlstatsError(f"{path} is a truncated or damaged zip ({error}). Copy it again.") from error
        # A rewritten key appears twice, and the later entry counts.
        members = {
            member.filename: member
            for member in self._archive.infolist()
            if not member.is_dir() and not any(map(is_litter, member.filename.split("/")))
        }
        roots = [name.rpartition("/")[0] for name in members if name.rpartition("/")[2] in NODE_FILES]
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
        header = os.pread(self._file.descriptor, 30, member.header_offset)
        out = scratch.bytes("stored", size)
        skipped = member.header_offset + 30 + sum(struct.unpack_from("<HH", header, 26))
        read_exactly(self._file.descriptor, skipped + start, out)
        if size == member.file_size and deflate.crc32(out) != member.CRC:
            raise ValueError("its checksum in the zip fails")
        return out

    def library_store(self) -> tuple[Any, str]:
        from zarr.storage import ZipStore

        return ZipStore(self.path, mode="r"), self.root


def join(folder: str, name: str) -> str:
    return f"{folder}/{name}" if folder else name
