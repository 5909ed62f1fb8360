"""NumPy's .npy files: alone, in a folder or in an .npz archive. Python objects are listed, never loaded."""

from __future__ import annotations

import contextlib
import functools
import io
import itertools
import math
import sys
import threading
import warnings
import zipfile
import zlib
from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from rlstats.aliases import Shape
from rlstats.files.buffers import PIECE_BYTES, Scratch
from rlstats.files.location import Location
from rlstats.files.places import LFS_POINTER, refuse_lfs_pointer
from rlstats.files.threads import thread_map
from rlstats.files.zip_members import (
    Place,
    Reader,
    open_archive,
    open_member,
    place_of,
    read_start,
    stored_range,
)
from rlstats.storage.base import Array, Box, ListedStore, NpyHeader, Run, Spec, piece_shape
from rlstats.storage.decoders import DECODING_ERRORS
from rlstats.storage.discovery import npy_files

_DAMAGE = (*DECODING_ERRORS, zipfile.BadZipFile, zlib.error)
_METHODS = {zipfile.ZIP_STORED: "stored", zipfile.ZIP_DEFLATED: "deflated"}
_HEADER_READERS = {1: npy.read_array_header_1_0, 2: npy.read_array_header_2_0, 3: npy.read_array_header_2_0}
# In Fortran order each column of a tile costs a read, so tiles are tall.
_COLUMN_BYTES = 64 << 10
# A small member is inflated whole for any read, and a tiny one even for its header.
_SMALL_BYTES, _TINY_BYTES, _USUAL_HEADER_BYTES = 1 << 20, 4096, 192


class _NumpyStore(ListedStore):
    """A store in which each array is the bytes of one .npy file."""

    @abstractmethod
    def _reader(self, array: Array) -> Reader:
        """Return a function that fills a buffer with the bytes at an offset of the array's file."""

    def tile_shape(self, array: Array) -> Shape:
        spec = array.spec
        if not _header_of(spec).fortran:
            return super().tile_shape(array)
        height = max(1, min(spec.shape[0], _COLUMN_BYTES // spec.dtype.itemsize))
        column_bytes = height * spec.dtype.itemsize
        if math.prod(spec.shape[1:]) * column_bytes <= 4 * PIECE_BYTES:
            return (height, *spec.shape[1:])
        return (height, *piece_shape(spec.shape[1:], column_bytes))

    def read_box(self, array: Array, box: Box, scratch: Scratch) -> NDArray[Any]:
        spec, (header_bytes, fortran) = array.spec, _header_of(array.spec)
        order = slice(None, None, -1 if fortran else 1)
        sides = [side.stop - side.start for side in box[order]]
        data = scratch.bytes("stored", math.prod(sides) * spec.dtype.itemsize)
        if fortran:
            columns = itertools.product(*(range(side.start, side.stop) for side in box[:0:-1]))
            corners = [(*column, box[0].start) for column in columns]
        else:
            corners = [tuple(side.start for side in box)]
        try:
            read = self._reader(array)
            for corner, run in zip(corners, data.reshape(len(corners), -1), strict=True):
                first = 0
                for at, n in zip(corner, spec.shape[order], strict=True):
                    first = first * n + at
                read(header_bytes + first * spec.dtype.itemsize, run)
        except _DAMAGE as error:
            raise self.damaged(array, box, error) from error
        values: NDArray[Any] = np.ndarray(sides, spec.dtype, data)
        return values.T if fortran else values


class NpyStore(_NumpyStore):
    """A folder whose .npy files are the arrays, or one such file, whose array is called `data`."""

    format = "npy"

    def __init__(self, location: Location) -> None:
        self._files = npy_files(location) if location.is_folder() else {"data": location}
        super().__init__(location, self._files)

    def files(self) -> list[Location]:
        return list(self._files.values())

    def prefetch_listing(self, paths: Sequence[str]) -> None:
        thread_map(self._array, [one for path in paths for one in self._below(path)])

    def prefetch(self, runs: Sequence[Run]) -> None:
        for array, start, stop in runs:
            (header_bytes, fortran), rows = _header_of(array.spec), array.spec.shape[0]
            if rows and not fortran:
                first, last = (header_bytes + row * array.spec.nbytes // rows for row in (start, stop))
                self._files[array.path].open().prefetch([range(first, last)])

    def _array(self, path: str) -> Array:
        file = self._files[path]
        blob = file.open()
        refuse_lfs_pointer(blob.read_up_to(0, len(LFS_POINTER)), file)
        return Array(path, _read_header(blob.as_file, blob.size, "contiguous"))

    def _reader(self, array: Array) -> Reader:
        # A folder may have more files than a process may keep open.
        return self._files[array.path].open().read_into


class NpzStore(_NumpyStore):
    """A zip archive of .npy files. A small member's place is its array's address."""

    format = "npz"

    def __init__(self, location: Location) -> None:
        super().__init__(location, ())
        self._lock = threading.RLock()
        self._members: dict[str, Reader] = {}
        self._locks: dict[str, threading.Lock] = {}
        self._arrays: dict[str, Array] = {}
        self._latest: tuple[Place | None, bytes] = None, b""
        self._directory: tuple[zipfile.ZipFile, dict[str, zipfile.ZipInfo]] | None = None

    def _opened(self) -> tuple[zipfile.ZipFile, dict[str, zipfile.ZipInfo]]:
        """Return the archive and its members. Reading its directory takes longer than a small array does."""
        with self._lock:
            if self._directory is None:
                archive = open_archive(self.location, self.blob)
                infos = {
                    sys.intern(info.filename.removesuffix(".npy").strip("/")): info
                    for info in archive.infolist()
                    if not info.is_dir() and not info.filename.startswith("__MACOSX/")
                }
                self._index(infos)
                self._directory = archive, infos
            return self._directory

    @property
    def _infos(self) -> dict[str, zipfile.ZipInfo]:
        return (self._directory or self._opened())[1]  # Taking the lock is slow on thousands of files.

    def members(self, group: str = "") -> list[str]:
        return super().members(group) if self._infos else []

    def arrays(self, path: str = "") -> list[Array]:
        return super().arrays(path) if self._infos else []

    def prefetch_listing(self, paths: Sequence[str]) -> None:
        infos = [self._infos[one] for path in paths for one in self._below(path)]
        self.blob.prefetch(stored_range(info, range(zipfile.ZipExtFile.MIN_READ_SIZE)) for info in infos)

    def prefetch(self, runs: Sequence[Run]) -> None:
        """Prefetch whole members, since each is checked whole before its first read."""
        infos = [self._infos[array.path] for array, _, _ in runs if array.path not in self._members]
        self.blob.prefetch(stored_range(info, range(info.compress_size)) for info in infos)

    def _array(self, path: str) -> Array:
        return self._arrays.get(path) or self._arrays.setdefault(path, self._listed(path, self._infos[path]))

    def _listed(self, path: str, info: zipfile.ZipInfo) -> Array:
        size, storage = info.file_size, _METHODS.get(info.compress_type, "compressed")
        with contextlib.suppress(*_DAMAGE):  # `zipfile` says below what is wrong.
            if place := place_of(self.blob, info):
                start = read_start(
                    self.blob, place, _TINY_BYTES if size <= _TINY_BYTES else _USUAL_HEADER_BYTES
                )
                spec = _parsed(start[: 10 + int.from_bytes(start[8:10], "little")], size, storage)
                if not spec.problem:
                    return Array(path, spec, place if size <= _SMALL_BYTES else None)
        with self._lock:
            return Array(path, _read_header(lambda: self._opened()[0].open(info), size, storage))

    def _small(self, place: Place) -> bytes:
        """Return all of a small member. The latest is kept, since its rows may be read a few at a time."""
        if (latest := self._latest)[0] != place:
            self._latest = latest = place, read_start(self.blob, place, _SMALL_BYTES)
        return latest[1]

    def read_into(self, array: Array, start: int, out: NDArray[Any]) -> None:
        spec = array.spec
        if not array.address or _header_of(spec).fortran:
            super().read_into(array, start, out)
            return
        try:
            content = self._small(array.address)
        except _DAMAGE as error:
            raise self.damaged(array, (slice(start, start + len(out)),), error) from error
        values: NDArray[Any] = np.ndarray(spec.shape, spec.dtype, content, _header_of(spec).header_bytes)
        out[...] = values[start : start + len(out)]

    def _reader(self, array: Array) -> Reader:
        if array.address:
            content = np.frombuffer(self._small(array.address), np.uint8)
            return lambda offset, out: np.copyto(out, content[offset : offset + len(out)])
        with self._locks.setdefault(array.path, threading.Lock()):
            if array.path not in self._members:
                info, scattered = self._infos[array.path], _header_of(array.spec).fortran
                self._members[array.path] = open_member(self.location, self.blob, info, scattered=scattered)
            return self._members[array.path]

    def close(self) -> None:
        super().close()
        self._directory = None
        self._members.clear()


@functools.lru_cache(maxsize=1 << 13)
def _parsed(header: bytes, size: int, storage: str) -> Spec:
    """Describe a member by its header. NumPy's parser is slow, and episodes of one length have equal ones."""
    return _read_header(lambda: io.BytesIO(header), size, storage)


def _read_header(opener: Callable[[], IO[bytes]], size: int, storage: str) -> Spec:
    """Describe the array in a .npy file of `size` bytes."""
    try:
        with opener() as file, warnings.catch_warnings(action="ignore"):
            shape, fortran, dtype = _HEADER_READERS[npy.read_magic(file)[0]](file)
            header_bytes = file.tell()
    except Exception as error:  # Each decompressor fails in its own way, and so does NumPy's parser.
        problem = f"it does not open as a NumPy array ({error}). Restore the file from a good copy."
        return Spec((), np.dtype(object), storage="damaged", problem=problem)
    if dtype.hasobject:
        problem = "it holds pickled Python objects, which are never loaded. Save it as an array of numbers."
        return Spec(shape, np.dtype(object), storage="pickled", problem=problem)
    fortran, codecs = fortran and sum(n > 1 for n in shape) > 1, ("deflate",) * (storage == "deflated")
    storage += ", Fortran order" * fortran
    spec = Spec(shape, dtype, storage=storage, decoding=NpyHeader(header_bytes, fortran), codecs=codecs)
    held = size - header_bytes
    if held != spec.nbytes or min(shape, default=0) < 0:
        problem = f"it holds {held:,} bytes where {spec.nbytes:,} are due. Restore the file from a good copy."
        return spec._replace(problem=problem)
    return spec


def _header_of(spec: Spec) -> NpyHeader:
    assert isinstance(spec.decoding, NpyHeader)
    return spec.decoding
