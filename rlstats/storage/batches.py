"""Read the rows of many small arrays in one call of a kernel, which also inflates and checks them.

The arrays are those of HDF5 files and the members of .npz archives. Each function returns False if it cannot
read them all. The caller then reads them one by one, which tells which is damaged.
"""

from __future__ import annotations

import ctypes
import functools
import math
import os
import sys
from collections.abc import Sequence
from typing import Any

import deflate
import numpy as np
from numpy.typing import NDArray

from rlstats.aliases import Ints
from rlstats.files.buffers import PIECE_BYTES, borrow
from rlstats.files.location import READ_FLAGS, Blob, Location, OnDisk
from rlstats.kernels import rows as kernels
from rlstats.kernels.compiler import c_address
from rlstats.storage.base import NpyHeader, Run, Spec
from rlstats.storage.columns import CHUNK, ArrayColumn, is_whole
from rlstats.tuning import TUNING

_DECODED_HERE = (None, (), ("zlib",), ("shuffle", "zlib"))
_objects_met = 0


def is_worth_a_kernel(objects: int) -> bool:
    """Count some objects, and return whether this process has met so many that loading a kernel pays."""
    global _objects_met
    _objects_met += objects
    return _objects_met > TUNING.kernel_from_objects


@functools.cache
def _libdeflate() -> ctypes.CDLL:
    """Return the C library inside the package `deflate`. Its Python function needs the GIL."""
    library = ctypes.CDLL(sys.modules[deflate.zlib_decompress.__module__].__file__)
    library.libdeflate_alloc_decompressor.restype = ctypes.c_void_p
    return library


@functools.cache
def _functions() -> list[int]:
    """Return the addresses of the C functions that the kernel calls."""
    decoding = [f"libdeflate_{name}" for name in ("zlib_decompress", "deflate_decompress", "crc32")]
    of_files = map(c_address, ("open", "close", "pread", "memcpy"))
    return [*of_files, *(c_address(name, _libdeflate()) for name in decoding)]


@functools.lru_cache(maxsize=1 << 13)
def _plan(spec: Spec, dtype: np.dtype[Any]) -> bytes:
    """Return how the kernel reads such an array as `dtype`, or nothing if it cannot."""
    sides, blanks = spec.chunks or spec.shape, (0,) * (kernels.MOST_AXES - len(spec.shape))
    size, steps, header = math.prod(sides) * dtype.itemsize, spec.decoding, 0
    if isinstance(steps, NpyHeader) and not steps.fortran:
        header, filters = steps.header_bytes, (kernels.DEFLATE * bool(spec.codecs), False)
    elif steps in _DECODED_HERE:
        filters = kernels.ZLIB * bool(steps), steps == _DECODED_HERE[-1]
    else:
        return b""
    if spec.dtype != dtype or len(sides) > kernels.MOST_AXES or (spec.chunks and size > PIECE_BYTES):
        return b""
    sizes = len(sides), header + size, header, dtype.itemsize
    return np.array([*sizes, *filters, *spec.shape, *blanks, *sides, *blanks], np.int64).tobytes()


def read_column(file: Blob, column: ArrayColumn, runs: Ints, out: NDArray[Any]) -> bool:
    """Fill `out` with runs, which are rows of an array's number, a first row and a stop."""
    firsts = column.bounds[runs[:, 0]]
    if not np.all(column.bounds[runs[:, 0] + 1] > firsts):
        return False
    used, kinds = np.unique(column.kinds[runs[:, 0]], return_inverse=True)
    specs = [column.specs[kind] for kind in used.tolist()]
    table = np.column_stack([kinds, firsts, runs[:, 1:], np.full(len(runs), kernels.NO_CHECKSUM)])
    return _read(file, specs, column.places, table, out)


def read_runs(files: Blob | Sequence[Location], runs: Sequence[Run], out: NDArray[Any]) -> bool:
    """Fill `out` with runs of separate arrays, from an open file or from a local file for each run."""
    rows, tables, first = [], [], 0
    for number, (array, start, stop) in enumerate(runs):
        if not is_whole(array):
            return False
        _, spec, address = array
        offset, size, checksum = address[:3] if type(address) is tuple else (address, 0, kernels.NO_CHECKSUM)
        tables.append(address if spec.chunks else CHUNK.pack(0, offset, size or spec.nbytes))
        rows.append((number, first, start, stop, checksum))
        first += len(tables[-1]) // CHUNK.size
    table = np.frombuffer(b"".join(tables), np.int64).reshape(-1, 4)
    specs, skips_filters = [run[0].spec for run in runs], table[:, 3].any()
    return not skips_filters and _read(files, specs, table[:, 1:3].copy(), np.array(rows, np.int64), out)


def _read(
    files: Blob | Sequence[Location], specs: Sequence[Spec], places: Ints, runs: Ints, out: NDArray[Any]
) -> bool:
    plans = [_plan(spec, out.dtype) for spec in specs]
    place = files.on_disk() if isinstance(files, Blob) else OnDisk(-1, 0)
    if not (place and all(plans) and out.size and out.flags.c_contiguous):
        return False
    paths = b"" if isinstance(files, Blob) else os.fsencode("\0".join(map(str, files)) + "\0")
    library, table = _libdeflate(), np.frombuffer(b"".join(plans), np.int64).reshape(len(plans), -1)
    inflater = ctypes.c_void_p(library.libdeflate_alloc_decompressor())
    try:
        calls = np.array([*_functions(), inflater.value, READ_FLAGS], np.int64)
        given = calls, np.array(place, np.int64), np.frombuffer(paths, np.uint8), table, places, runs
        with borrow() as scratch:
            room, rows = scratch.bytes("stored", 2 * PIECE_BYTES), out.reshape(len(out), -1).view(np.uint8)
            was_read = bool(kernels.read_rows(*given, room, rows))
        return was_read and (not isinstance(files, Blob) or files.on_disk() == place)
    finally:
        library.libdeflate_free_decompressor(inflater)
