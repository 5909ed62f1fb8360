"""Whether the new arrays of a file can take the places of the old ones in a copy of its bytes."""

from __future__ import annotations

import collections
import math
from collections.abc import Sequence
from typing import Any

import h5py
import numpy as np
from h5py import h5o
from numpy.typing import NDArray

from rlstats.storage.base import Array
from rlstats.storage.hdf5 import slots as hdf5_slots
from rlstats.storage.hdf5.catalog import encode
from rlstats.storage.hdf5.store import Hdf5Store
from rlstats.storage.writing.base import Output

LEAST_SKIP_BYTES = 256 << 10
_REUSABLE = {hdf5_slots.GZIP, hdf5_slots.SHUFFLE, hdf5_slots.FLETCHER32, hdf5_slots.LZF}


def fits_its_place(store: Hdf5Store, output: Output) -> bool:
    array, slot = output.array.like, output.recipe
    spec = array.spec
    if (slot.dtype, slot.chunks) != (spec.dtype, spec.chunks):
        return False
    if not spec.chunks:
        return type(array.address) is int or not spec.nbytes
    if not slot.filters:
        return spec.decoding == () and len(store.chunk_table(array)) == output.units
    dataset = h5o.open(store.file.id, encode(array.path))
    if slot.filters != hdf5_slots.stored_filters(dataset) or any(
        f.code not in _REUSABLE for f in slot.filters
    ):
        return False
    # A file may have been told to leave its edge chunks unfiltered, and nothing else shows that.
    _, _, sizes, masks = store.chunk_table(array).T
    all_filtered = not np.any((sizes == math.prod(spec.chunks) * spec.dtype.itemsize) & (masks == 0))
    is_plain = dataset.get_type() == h5py.h5t.py_create(slot.dtype, logical=True)
    return all_filtered and is_plain and len(sizes) == output.units


def has_aliases(store: Hdf5Store, replaced: Sequence[Output], everything: Sequence[Array]) -> bool:
    """Whether an array that is to be replaced has a second name."""
    specs = {output.array.like.spec for output in replaced}

    def identity(array: Array) -> Any:
        return array.address or (hash(h5o.open(store.file.id, encode(array.path))),)

    names = collections.Counter(identity(array) for array in everything if array.spec in specs)
    return any(names[identity(output.array.like)] > 1 for output in replaced)


def replaced_extents(store: Hdf5Store, replaced: Sequence[Output]) -> list[tuple[int, int]]:
    """The long runs of bytes that need not be copied, in order."""
    likes = [output.array.like for output in replaced if output.units]
    parts: list[NDArray[np.int64]] = [store.chunk_table(like)[:, 1:3] for like in likes if like.spec.chunks]
    whole = [(like.address, like.spec.nbytes) for like in likes if not like.spec.chunks]
    table = np.concatenate([*parts, np.array(whole, np.int64).reshape(-1, 2)])
    starts, sizes = table[np.argsort(table[:, 0])].T
    breaks = np.flatnonzero(starts[1:] != (starts + sizes)[:-1])
    if not len(starts):
        return []
    runs = zip(
        starts[np.append(0, breaks + 1)].tolist(),
        (starts + sizes)[np.append(breaks, -1)].tolist(),
        strict=True,
    )
    return [(start, stop) for start, stop in runs if stop - start >= LEAST_SKIP_BYTES]
