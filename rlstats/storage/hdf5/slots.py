"""How a new HDF5 array is stored: its chunks and filters, creating it, and encoding a chunk of it."""

from __future__ import annotations

import functools
import os
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import h5py
import numpy as np
from h5py import h5d, h5p, h5s, h5t, h5z
from numpy.typing import NDArray

from rlstats.aliases import Shape
from rlstats.errors import import_extra
from rlstats.storage.base import Spec
from rlstats.storage.hdf5.filters import load_plugins
from rlstats.storage.hdf5.opening import accounted_for
from rlstats.storage.writing.base import Compression
from rlstats.storage.writing.conversion import chunks_for
from rlstats.storage.writing.deflating import deflated

GZIP, SHUFFLE, FLETCHER32, SZIP, LZF = 1, 2, 3, 4, 32000
_BZIP2, _BLOSC, _LZ4, _BITSHUFFLE, _ZSTD, _BLOSC2 = 307, 32001, 32004, 32008, 32015, 32026
# Any other filter may round, with settings that were chosen for the values before they were normalized.
_LOSSLESS = {GZIP, SHUFFLE, FLETCHER32, SZIP, LZF, _BZIP2, _BLOSC, _LZ4, _BITSHUFFLE, _ZSTD, _BLOSC2}
_DEFAULT_GZIP_LEVEL = 4


class Filter(NamedTuple):
    code: int
    flags: int
    options: tuple[int, ...]


class Slot(NamedTuple):
    dtype: np.dtype[Any]
    chunks: Shape | None = None
    filters: tuple[Filter, ...] = ()


def stored_filters(dataset: Any) -> tuple[Filter, ...]:
    properties = dataset.get_create_plist()
    filters = [Filter(*properties.get_filter(i)[:3]) for i in range(properties.get_nfilters())]
    # Bitshuffle puts three numbers before the user's, and would do so again for a new array.
    return tuple(f._replace(options=f.options[3:]) if f.code == _BITSHUFFLE else f for f in filters)


def is_lossless(filters: tuple[Filter, ...]) -> bool:
    return all(step.code in _LOSSLESS for step in filters)


def compressed_slot(spec: Spec, dtype: np.dtype[Any], chunks: Shape | None, how: Compression) -> Slot:
    if how.name == "none" or not all(spec.shape):
        return Slot(dtype, chunks)
    if how.name in ("lz4", "zstd"):
        import_extra("hdf5plugin", "hdf5plugin", f"--compression {how.name} in HDF5")
    code, options = {
        "gzip": (GZIP, (how.level or _DEFAULT_GZIP_LEVEL,)),
        "lzf": (LZF, ()),
        "lz4": (_LZ4, ()),
        "zstd": (_ZSTD, (how.level or 3,)),
    }[how.name]
    return Slot(dtype, chunks or chunks_for(spec, dtype), (Filter(code, h5z.FLAG_OPTIONAL, options),))


def create(parent: Any, name: bytes, shape: Shape, slot: Slot, old: Any = None, link: Any = None) -> Any:
    """An empty array. It can grow as the `old` one could. Unfiltered, it has its room in the file at once."""
    properties, limits = h5p.create(h5p.DATASET_CREATE), shape
    properties.set_obj_track_times(False)
    if old is not None:
        properties.set_attr_creation_order(old.get_create_plist().get_attr_creation_order())
    if slot.chunks:
        properties.set_chunk(slot.chunks)
        former = old.get_space().get_simple_extent_dims(True) if old is not None else ()
        limits = (*former, *shape[len(former) :])
        limits = tuple(max(n, side) if n else n for n, side in zip(limits, slot.chunks, strict=True))
    for step in slot.filters:
        if not h5z.filter_avail(step.code):
            load_plugins()
        properties.set_filter(*step)
    if not slot.filters:
        properties.set_alloc_time(h5d.ALLOC_TIME_EARLY)
        properties.set_fill_time(h5d.FILL_TIME_NEVER)
    kind = h5t.py_create(slot.dtype, logical=True)
    return h5d.create(parent, name, kind, h5s.create_simple(shape, limits), dcpl=properties, lcpl=link)


Encoder = Callable[[NDArray[Any]], tuple[int, Any]]
"""From a whole chunk to the mask of the filters that were skipped, and the bytes to store."""


@functools.lru_cache(maxsize=64)
def encoder(slot: Slot) -> Encoder:
    codes = [step.code for step in slot.filters]
    if codes == [code for code in (SHUFFLE, GZIP, FLETCHER32) if code in codes]:
        return functools.partial(_encode, slot.filters)
    return _LibraryEncoder(slot)


def _encode(filters: tuple[Filter, ...], chunk: NDArray[Any]) -> tuple[int, Any]:
    """The usual filters, outside h5py's lock."""
    data: Any = chunk.reshape(-1).view(np.uint8)
    for code, _, options in filters:
        if code == SHUFFLE:
            data = np.ascontiguousarray(data.reshape(-1, chunk.itemsize).T).reshape(-1)
        elif code == GZIP:
            data = deflated("zlib", data, options[0])
        else:
            import numcodecs

            data = numcodecs.get_codec({"id": "fletcher32"}).encode(data)
    return 0, data


class _LibraryEncoder:
    """Runs any filter by writing the chunk to a file in memory, and taking it out again as stored."""

    def __init__(self, slot: Slot) -> None:
        assert slot.chunks
        self._lock = threading.Lock()
        self._file = h5py.File(os.urandom(16).hex(), "w", driver="core", backing_store=False, rdcc_nbytes=0)
        accounted_for(self._file)
        self._slot, self._shape = slot, slot.chunks

    def __call__(self, chunk: NDArray[Any]) -> tuple[int, bytes]:
        with self._lock:
            # A new array each time: one that is overwritten keeps the mask of its first chunk.
            dataset = create(self._file.id, b"chunk", self._shape, self._slot)
            try:
                dataset.write(h5s.ALL, h5s.ALL, chunk)
                mask, data = dataset.read_direct_chunk((0,) * chunk.ndim)
            finally:
                self._file.id.unlink(b"chunk")
            return mask, data
