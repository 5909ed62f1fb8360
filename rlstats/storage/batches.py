"""Read the rows of many small HDF5 arrays in one call of a kernel, which also inflates their chunks."""

from __future__ import annotations

import ctypes
import functools
import math
import sys
from collections.abc import Sequence
from typing import Any

import deflate
import numpy as np
from numpy.typing import NDArray

from rlstats.aliases import Ints
from rlstats.files.buffers import PIECE_BYTES, borrow
from rlstats.files.location import Blob, OpenFile
from rlstats.kernels import hdf5 as kernels
from rlstats.storage.base import Run, Spec
from rlstats.storage.columns import CHUNK, ArrayColumn, is_whole
from rlstats.storage.hdf5.headers import kernel_file

_DECODED_HERE = (None, (), ("zlib",), ("shuffle", "zlib"))


@functools.cache
def _libdeflate() -> ctypes.CDLL:
    """Return the C library inside the package `deflate`. Its Python function needs the GIL."""
    library = ctypes.CDLL(sys.modules[deflate.zlib_decompress.__module__].__file__)
    library.libdeflate_alloc_decompressor.restype = ctypes.c_void_p
    return library


@functools.lru_cache(maxsize=1 << 13)
def _plan(spec: Spec, dtype: np.dtype[Any]) -> bytes:
    """Return how the kernel reads such an array as `dtype`, or nothing if it cannot."""
    sides, blanks = spec.chunks or spec.shape, (0,) * (kernels.MOST_AXES - len(spec.shape))
    size, steps = math.prod(sides) * dtype.itemsize, spec.decoding or ()
    is_plain = spec.decoding in _DECODED_HERE and spec.dtype == dtype and not spec.problem
    if not is_plain or not 0 < len(sides) <= kernels.MOST_AXES or (spec.chunks and size > PIECE_BYTES):
        return b""
    assert isinstance(steps, tuple)
    filters = ("zlib" in steps, "shuffle" in steps)
    words = (len(sides), size, *spec.shape, *blanks, *sides, *blanks, dtype.itemsize, *filters)
    return np.array(words, np.int64).tobytes()


def read_column(file: Blob, column: ArrayColumn, runs: Ints, out: NDArray[Any]) -> bool:
    """Fill `out` with runs: rows of an array's number, a first row and a stop. Return whether that worked."""
    runs = runs[runs[:, 1] < runs[:, 2]]
    firsts = column.bounds[runs[:, 0]]
    if not np.all(column.bounds[runs[:, 0] + 1] > firsts):
        return False
    used, kinds = np.unique(column.kinds[runs[:, 0]], return_inverse=True)
    specs = [column.specs[kind] for kind in used.tolist()]
    return _read(file, specs, column.places, np.column_stack([kinds, firsts, runs[:, 1:]]), out)


def read_runs(file: Blob, runs: Sequence[Run], out: NDArray[Any]) -> bool:
    """Do the same for separate arrays, whose addresses must tell where all their values lie."""
    rows, tables, first = [], [], 0
    for number, (array, start, stop) in enumerate(runs):
        if not is_whole(array):
            return False
        _, spec, address = array
        tables.append(address if spec.chunks else CHUNK.pack(0, address, spec.nbytes))
        rows.append((number, first, start, stop))
        first += len(tables[-1]) // CHUNK.size
    table = np.frombuffer(b"".join(tables), np.int64).reshape(-1, 4)
    specs, skips_filters = [run[0].spec for run in runs], table[:, 3].any()
    return not skips_filters and _read(file, specs, table[:, 1:3].copy(), np.array(rows, np.int64), out)


def _read(file: Blob, specs: Sequence[Spec], places: Ints, runs: Ints, out: NDArray[Any]) -> bool:
    plans = [_plan(spec, out.dtype) for spec in specs]
    if not (isinstance(file, OpenFile) and all(plans) and out.size and out.flags.c_contiguous):
        return False
    library, table = _libdeflate(), np.frombuffer(b"".join(plans), np.int64).reshape(len(plans), -1)
    inflater = ctypes.c_void_p(library.libdeflate_alloc_decompressor())
    try:
        inflate = ctypes.cast(library.libdeflate_zlib_decompress, ctypes.c_void_p)
        own = kernel_file(file, inflate.value or 0, inflater.value or 0)
        with borrow() as scratch:
            room, rows = scratch.bytes("stored", 2 * PIECE_BYTES), out.reshape(len(out), -1).view(np.uint8)
            return bool(inflater and kernels.read_rows(own, table, places, runs, room, rows))
    finally:
        library.libdeflate_free_decompressor(inflater)
