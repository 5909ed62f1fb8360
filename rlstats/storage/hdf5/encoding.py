"""Choose the chunks and filters of a new HDF5 array, create it, and encode its chunks."""

from __future__ import annotations

import functools
import os
import threading
from typing import Any, NamedTuple

import h5py
import numpy as np
from h5py import h5d, h5p, h5s, h5t, h5z
from numpy.typing import NDArray

from rlstats.aliases import Shape
from rlstats.errors import import_extra
from rlstats.storage.base import Spec
from rlstats.storage.hdf5.chunks import BUILT_IN, FILTER_NAMES, load_plugins
from rlstats.storage.hdf5.opening import mark_as_ours
from rlstats.storage.writer import Compression, chunks_for, deflated

_CODES = {name: code for code, name in FILTER_NAMES.items()}
# Any other filter may round, with settings that were chosen for the values before they were normalized.
LOSSLESS = {*BUILT_IN, "szip", "bzip2", "blosc", "lz4", "bitshuffle", "zstd", "blosc2"}
_LIBRARY_LOCK = threading.Lock()


class Filter(NamedTuple):
    code: int
    flags: int
    options: tuple[int, ...]


class Storage(NamedTuple):
    """How the values of an array are stored."""

    dtype: np.dtype[Any]
    chunks: Shape | None = None
    filters: tuple[Filter, ...] = ()


def stored_filters(dataset: Any) -> tuple[Filter, ...]:
    properties = dataset.get_create_plist()
    filters = [Filter(*properties.get_filter(i)[:3]) for i in range(properties.get_nfilters())]
    # Bitshuffle puts three numbers before the user's, and would do so again for a new array.
    return tuple(f._replace(options=f.options[3:]) if f.code == _CODES["bitshuffle"] else f for f in filters)


def compressed(spec: Spec, dtype: np.dtype[Any], chunks: Shape | None, how: Compression) -> Storage:
    """Return the storage for an array like `spec` that has only the compression `how`."""
    if how.name == "none" or not all(spec.shape):
        return Storage(dtype, chunks)
    if how.name not in BUILT_IN:
        import_extra("hdf5plugin", "hdf5plugin", f"--compression {how.name} in HDF5")
    options = {"gzip": (how.level or 4,), "zstd": (how.level or 3,)}.get(how.name, ())
    step = Filter(_CODES[how.name], h5z.FLAG_OPTIONAL, options)
    return Storage(dtype, chunks or chunks_for(spec, dtype), (step,))


def create(
    parent: Any, name: bytes, shape: Shape, storage: Storage, old: Any = None, link: Any = None
) -> Any:
    """Create an empty array that can grow as the `old` one could.

    Without filters it gets its room in the file at once, so that values can be written straight to it.
    """
    properties, limits = h5p.create(h5p.DATASET_CREATE), shape
    properties.set_obj_track_times(False)
    if old is not None:
        properties.set_attr_creation_order(old.get_create_plist().get_attr_creation_order())
    if storage.chunks:
        properties.set_chunk(storage.chunks)
        former = old.get_space().get_simple_extent_dims(True) if old is not None else ()
        limits = (*former, *shape[len(former) :])
        limits = tuple(max(n, side) if n else n for n, side in zip(limits, storage.chunks, strict=True))
    for step in storage.filters:
        if not h5z.filter_avail(step.code):
            load_plugins()
        properties.set_filter(*step)
    if not storage.filters:
        properties.set_alloc_time(h5d.ALLOC_TIME_EARLY)
        properties.set_fill_time(h5d.FILL_TIME_NEVER)
    kind = h5t.py_create(storage.dtype, logical=True)
    return h5d.create(parent, name, kind, h5s.create_simple(shape, limits), dcpl=properties, lcpl=link)


def encode_chunk(storage: Storage, chunk: NDArray[Any]) -> tuple[int, Any]:
    """Return the mask of the filters that were skipped, and the bytes to store for a whole chunk.

    The usual filters run here, outside h5py's lock.
    """
    names = [FILTER_NAMES.get(step.code) for step in storage.filters]
    if names != [name for name in ("shuffle", "gzip", "fletcher32") if name in names]:
        return _encode_by_library(storage, chunk)
    data: Any = chunk.reshape(-1).view(np.uint8)
    if "shuffle" in names:
        data = np.ascontiguousarray(data.reshape(-1, chunk.itemsize).T).reshape(-1)
    if "gzip" in names:
        data = deflated("zlib", data, storage.filters[names.index("gzip")].options[0])
    if "fletcher32" in names:
        import numcodecs

        data = numcodecs.get_codec({"id": "fletcher32"}).encode(data)
    return 0, data


def _encode_by_library(storage: Storage, chunk: NDArray[Any]) -> tuple[int, Any]:
    """Run any filter, by writing the chunk to a file in memory and taking it out again as it is stored."""
    with _LIBRARY_LOCK:
        file = _file_in_memory()
        # A new array is made each time, since one that is overwritten keeps the mask of its first chunk.
        dataset = create(file.id, b"chunk", chunk.shape, storage)
        try:
            dataset.write(h5s.ALL, h5s.ALL, chunk)
            mask, data = dataset.read_direct_chunk((0,) * chunk.ndim)
        finally:
            file.id.unlink(b"chunk")
        return mask, data


@functools.cache
def _file_in_memory() -> h5py.File:
    return mark_as_ours(
        h5py.File(os.urandom(16).hex(), "w", driver="core", backing_store=False, rdcc_nbytes=0)
    )
