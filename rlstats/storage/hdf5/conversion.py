"""Lay out an HDF5 file after a store of another format."""

from __future__ import annotations

from collections.abc import Sequence

import h5py
import numpy as np

from rlstats.storage.base import Array, Store
from rlstats.storage.hdf5.attributes import set_attributes
from rlstats.storage.hdf5.catalog import encode
from rlstats.storage.hdf5.slots import create
from rlstats.storage.writing.base import LEFT_OUT, Output
from rlstats.storage.writing.conversion import Conversion, object_array, slabs

BARE_ARRAY = "data"
"""The name for a store that is one array. Its attributes go to the root."""


def convert(store: Store, contents: Conversion, file: h5py.File, outputs: Sequence[Output]) -> list[str]:
    for path in contents.groups:
        set_attributes(file.require_group(encode(path)) if path else file, store.attributes(path))
    for output in outputs:
        array = output.array
        dataset = create(file.id, encode(array.path or BARE_ARRAY), output.shape, output.recipe)
        if array.path == array.like.path and (attributes := store.attributes(array.path)):
            set_attributes(h5py.Dataset(dataset) if array.path else file, attributes)
    lost = [other for other in contents.others if not _convert_other(store, other, file)]
    return [f"{other.path}{LEFT_OUT}HDF5 has no type for its values." for other in lost]


def _convert_other(store: Store, array: Array, file: h5py.File) -> bool:
    dataset = None
    for rows, kind, values in slabs(store, array):
        if kind == "text":
            values = values.astype(h5py.string_dtype())
        elif kind == "bytes":
            cells = [np.frombuffer(cell, np.uint8) for cell in values.ravel()]
            values = object_array(cells, values.shape).astype(h5py.vlen_dtype(np.uint8))
        if dataset is None:
            try:
                h5py.h5t.py_create(values.dtype, logical=True)
            except TypeError:
                return False
            shape = values.shape if rows is ... else array.spec.shape
            dataset = file.create_dataset(encode(array.path or BARE_ARRAY), shape, values.dtype)
        if values.size:
            # Plain assignment would take rows of equal length for one rectangular array.
            dataset.write_direct(np.array(values, order="C"), dest_sel=None if rows is ... else rows)
    set_attributes(dataset, store.attributes(array.path))
    return True
