"""NumPy's .npz archives, streamed member by member. Arrays of Python objects are listed, never loaded."""

from __future__ import annotations

import itertools
import math
import threading
import warnings
import zipfile
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from rlstats.aliases import Shape
from rlstats.errors import RlstatsError
from rlstats.files.location import Location
from rlstats.files.scratch import PIECE_BYTES, Scratch
from rlstats.files.zip_members import Member, open_archive, open_member, stored_range
from rlstats.storage.base import Array, Box, Run, Spec, Store, piece_shape

_DAMAGE = (ValueError, EOFError, OSError, RuntimeError, zipfile.BadZipFile, zlib.error)
_METHODS = {zipfile.ZIP_STORED: "stored", zipfile.ZIP_DEFLATED: "deflated"}
_HEADER_READERS = {1: npy.read_array_header_1_0, 2: npy.read_array_header_2_0, 3: npy.read_array_header_2_0}
# In Fortran order each column of a tile costs a read, so tiles are tall.
_COLUMN_BYTES = 64 << 10


class _Arrangement(NamedTuple):
    header_bytes: int
    fortran: bool


class NpzStore(Store):
    format = "npz"

    def __init__(self, location: Location) -> None:
        super().__init__(location)
        self._file = location.open()
        self._lock = threading.Lock()
        self._members: dict[str, Member] = {}
        self._archive = open_archive(location, self._file)
        self._infos = {
            info.filename.removesuffix(".npy").strip("/"): info
            for info in self._archive.infolist()
            if not info.is_dir() and not info.filename.startswith("__MACOSX/")
        }
        self._groups: dict[str, set[str]] = {}
        for name in self._infos:
            while name:
                name, _, last = name.rpartition("/")
                self._groups.setdefault(name, set()).add(last)

    def members(self, group: str = "") -> list[str]:
        return sorted(self._groups.get(group, ()))

    def scout(self, paths: Sequence[str]) -> None:
        below = [*paths]
        for path in below:
            below += [f"{path}/{name}".lstrip("/") for name in self._groups.get(path, ())]
        infos = [self._infos[path] for path in below if path in self._infos]
        self._file.prefetch(stored_range(info, range(zipfile.ZipExtFile.MIN_READ_SIZE)) for info in infos)

    def prefetch(self, runs: Sequence[Run]) -> None:
        """Whole members, since each is checked whole before its first read."""
        infos = [self._infos[array.path] for array, _, _ in runs if array.path not in self._members]
        self._file.prefetch(stored_range(info, range(info.compress_size)) for info in infos)

    def arrays(self, path: str = "") -> list[Array]:
        own = [Array(path, self._describe(self._infos[path]))] if path in self._infos else []
        return own + [a for name in self.members(path) for a in self.arrays(f"{path}/{name}".lstrip("/"))]

    def _describe(self, info: zipfile.ZipInfo) -> Spec:
        try:
            with self._lock, self._archive.open(info) as member, warnings.catch_warnings(action="ignore"):
                shape, fortran, dtype = _HEADER_READERS[npy.read_magic(member)[0]](member)
                header_bytes = member.tell()
        except Exception as error:  # Each decompressor fails in its own way, and so does NumPy's parser.
            problem = f"it does not open as a NumPy array ({error}). Restore the file from a good copy."
            return Spec((), np.dtype(object), storage="damaged", problem=problem)
        if dtype.hasobject:
            problem = (
                "it holds pickled Python objects, which are never loaded. Save it as an array of numbers."
            )
            return Spec(shape, np.dtype(object), storage="pickled", problem=problem)
        fortran = fortran and sum(n > 1 for n in shape) > 1
        storage = _METHODS.get(info.compress_type, "compressed") + ", Fortran order" * fortran
        codecs = ("deflate",) if info.compress_type == zipfile.ZIP_DEFLATED else ()
        spec = Spec(
            shape, dtype, storage=storage, decoding=_Arrangement(header_bytes, fortran), codecs=codecs
        )
        held = info.file_size - header_bytes
        if held != spec.nbytes or min(shape, default=0) < 0:
            problem = (
                f"it holds {held:,} bytes where {spec.nbytes:,} are due. Restore the file from a good copy."
            )
            return spec._replace(problem=problem)
        return spec

    def attributes(self, path: str = "") -> dict[str, Any]:
        return {}

    def read_whole(self, array: Array) -> NDArray[Any]:
        if self._readable(array).shape:
            return super().read_whole(array)
        return self.read_box(array, (), Scratch()).copy()

    def tile_shape(self, array: Array) -> Shape:
        spec = array.spec
        if not _arrangement(spec).fortran:
            return super().tile_shape(array)
        height = max(1, min(spec.shape[0], _COLUMN_BYTES // spec.dtype.itemsize))
        column_bytes = height * spec.dtype.itemsize
        if math.prod(spec.shape[1:]) * column_bytes <= 4 * PIECE_BYTES:
            return (height, *spec.shape[1:])
        return (height, *piece_shape(spec.shape[1:], column_bytes))

    def read_box(self, array: Array, box: Box, scratch: Scratch) -> NDArray[Any]:
        spec, (header_bytes, fortran) = array.spec, _arrangement(array.spec)
        order = slice(None, None, -1 if fortran else 1)
        sides = [side.stop - side.start for side in box[order]]
        data = scratch.bytes("stored", math.prod(sides) * spec.dtype.itemsize)
        if fortran:
            columns = itertools.product(*(range(side.start, side.stop) for side in box[:0:-1]))
            corners = [(*column, box[0].start) for column in columns]
        else:
            corners = [tuple(side.start for side in box)]
        try:
            member = self._member(array)
            for corner, run in zip(corners, data.reshape(len(corners), -1), strict=True):
                first = 0
                for at, n in zip(corner, spec.shape[order], strict=True):
                    first = first * n + at
                member.read(header_bytes + first * spec.dtype.itemsize, run)
        except RlstatsError:
            raise
        except _DAMAGE as error:
            raise self.fault(array, f"it is damaged ({error}). Restore the file from a good copy.") from error
        values: NDArray[Any] = np.ndarray(sides, spec.dtype, data)
        return values.T if fortran else values

    def _member(self, array: Array) -> Member:
        with self._lock:
            if array.path not in self._members:
                info, scattered = self._infos[array.path], _arrangement(array.spec).fortran
                self._members[array.path] = open_member(self.location, self._file, info, scattered=scattered)
            return self._members[array.path]

    def close(self) -> None:
        self._archive.close()
        self._members.clear()


def _arrangement(spec: Spec) -> _Arrangement:
    assert isinstance(spec.decoding, _Arrangement)
    return spec.decoding
