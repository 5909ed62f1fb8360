"""A store of another format, seen through the storage protocol alone, as something to be written anew."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rlstats.aliases import Shape
from rlstats.storage.base import Array, Content, Spec, Store, piece_shape
from rlstats.storage.writing.base import LEFT_OUT, NewArray, Order, ancestors, clipped_to
from rlstats.tuning import TUNING

_COMPRESSED = re.compile(r"gzip|zlib|deflate|blosc|zstd|lz|bz|szip|snappy|brotli|bitshuffle|pcodec|zfp|jpe?g")
_LEAST_CHUNK_BYTES = 16 << 10
_EMPTY_GROUP_DEPTH = 4


class Conversion:
    """Sorts the contents into groups, arrays of rows of numbers, which are streamed, and `others`."""

    def __init__(self, store: Store, order: Order) -> None:
        ordered = {new.path for new in order.arrays}
        self.arrays: list[NewArray] = list(order.arrays)
        self.others: list[Array] = []
        self.notes: list[str] = []
        everything = store.arrays()
        for array in everything:
            spec = array.spec
            if array.path in ordered or spec.content == "video":
                continue
            if spec.problem and spec.numeric:
                raise store.fault(array, spec.problem)
            if spec.problem or spec.content == "nothing":
                self.notes.append(f"{array.path}{LEFT_OUT}{spec.problem or 'it has no shape or values.'}")
            elif spec.numeric and spec.shape and spec.dtype.itemsize <= 8:
                self.arrays.append(NewArray(array.path, array, spec.dtype.newbyteorder("=")))
            else:
                self.others.append(array)
        first_names: dict[Any, str] = {}
        for array in everything if store.format == "hdf5" else ():
            if array.address and (first := first_names.setdefault(array.address, array.path)) != array.path:
                self.notes.append(f"{array.path} was a link to {first}, and is now a copy of its own.")
        paths = {array.path for array in everything}
        groups = {group for path in paths | ordered for group in ancestors(path)}
        seen = groups | paths
        empty = [path for group in sorted(groups) for path in self._empty_groups(store, group, seen)]
        self.groups = sorted([*groups, *empty])

    def _empty_groups(self, store: Store, group: str, seen: set[str], depth: int = 0) -> Iterator[str]:
        for name in store.members(group):
            path = f"{group}/{name}" if group else name
            if path in seen:
                continue
            if depth > _EMPTY_GROUP_DEPTH or store.arrays(path):
                self.notes.append(f"{path}{LEFT_OUT}it is a link to a group above it.")
            else:
                yield path
                yield from self._empty_groups(store, path, seen, depth + 1)


def is_compressed(spec: Spec) -> bool:
    return any(map(_COMPRESSED.search, spec.codecs))


def chunks_for(spec: Spec, dtype: np.dtype[Any]) -> Shape:
    """The stored chunks, unless they are so small that a file for each would hurt."""
    if spec.chunks and math.prod(spec.chunks) * dtype.itemsize >= _LEAST_CHUNK_BYTES:
        return clipped_to(spec.chunks, spec.shape)
    return clipped_to(piece_shape(spec.shape, dtype.itemsize), spec.shape)


class Slab(NamedTuple):
    """Some rows of one of the `others`."""

    rows: Any
    kind: Content
    values: NDArray[Any]


def slabs(store: Store, array: Array) -> Iterator[Slab]:
    """At least one, all of one kind. Encoded pictures can outweigh all else, so they come a few at a time."""
    kind: Content = "text" if array.spec.dtype.kind == "U" else array.spec.content
    # Nothing makes an HDF5 string keep to its encoding, and Zarr and HDF5 end a text at a zero byte.
    if kind == "text" and not all(_is_text(cell) for _, part in _parts(store, array) for cell in part.flat):
        kind = "bytes"
    for rows, values in _parts(store, array):
        cells = values.ravel().tolist() if kind != "values" else []
        if kind == "text":
            values = object_array([c.decode() if isinstance(c, bytes) else c for c in cells], values.shape)
        elif kind == "bytes":
            values = object_array(
                [c.encode() if isinstance(c, str) else bytes(c) for c in cells], values.shape
            )
        yield Slab(rows, kind, values)


def _parts(store: Store, array: Array) -> Iterator[tuple[Any, NDArray[Any]]]:
    spec = array.spec
    rows = spec.shape[0] if spec.shape else 0
    if spec.dtype.kind != "O" or rows <= TUNING.converted_rows or store.format.startswith("zarr"):
        yield ..., store.read_whole(array)
        return
    for at in range(0, rows, TUNING.converted_rows):
        stop = min(at + TUNING.converted_rows, rows)
        yield slice(at, stop), store.read(array, at, stop)


def _is_text(cell: str | bytes) -> bool:
    try:
        return "\0" not in (cell.decode() if isinstance(cell, bytes) else cell)
    except UnicodeDecodeError:
        return False


def object_array(cells: list[Any], shape: Shape) -> NDArray[np.object_]:
    return np.fromiter(cells, object, len(cells)).reshape(shape)
