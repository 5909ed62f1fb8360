"""A store of another format, seen through the storage protocol alone, as something to be written anew."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rlstats.storage.base import Array, Shape, Spec, Store, piece_shape
from rlstats.storage.writers.base import Edits, NewArray, Order, ancestors, clipped_to

_COMPRESSED = re.compile(r"gzip|zlib|deflate|blosc|zstd|lz|bz|szip|snappy|brotli|bitshuffle|pcodec|zfp|jpe?g")
_LEAST_CHUNK_BYTES = 16 << 10
_EMPTY_GROUP_DEPTH = 4


class Foreign:
    """Sorts the contents into groups, arrays of rows of numbers, which are streamed, and `others`."""

    def __init__(self, store: Store, order: Order) -> None:
        ordered = {new.path for new in order.arrays}
        self.arrays: list[NewArray] = list(order.arrays)
        self.others: list[Array] = []
        self.notes: list[str] = []
        everything = store.arrays()
        for array in everything:
            spec = array.spec
            if array.path in ordered:
                continue
            if spec.problem and spec.numeric:
                raise store.fault(array, spec.problem)
            if spec.problem or spec.storage == "no dataspace":
                self.notes.append(f"{array.path} is left out: {spec.problem or 'it has no shape or values.'}")
            elif spec.numeric and spec.shape and spec.dtype.itemsize <= 8:
                self.arrays.append(NewArray(array.path, array, spec.dtype.newbyteorder("=")))
            else:
                self.others.append(array)
        paths = {array.path for array in everything}
        groups = {group for path in paths | ordered for group in ancestors(path)}
        self.groups = sorted(groups.union(*(self._empty_groups(store, g, groups | paths) for g in groups)))

    def _empty_groups(self, store: Store, group: str, seen: set[str], depth: int = 0) -> Iterator[str]:
        for name in store.members(group):
            path = f"{group}/{name}" if group else name
            if path in seen:
                continue
            if depth > _EMPTY_GROUP_DEPTH or store.arrays(path):
                self.notes.append(f"{path} is left out: it is a link to a group above it.")
            else:
                yield path
                yield from self._empty_groups(store, path, seen, depth + 1)


def attributes_of(store: Store, path: str, edits: Edits) -> dict[str, Any]:
    merged = {**store.attributes(path), **edits.get(path, {})}
    return {
        name: value for name, value in merged.items() if value is not None or name not in edits.get(path, {})
    }


def is_compressed(spec: Spec) -> bool:
    return bool(_COMPRESSED.search(spec.storage))


def chunks_for(spec: Spec, dtype: np.dtype[Any]) -> Shape:
    """The stored chunks, unless they are so small that a file for each would hurt."""
    if spec.chunks and math.prod(spec.chunks) * dtype.itemsize >= _LEAST_CHUNK_BYTES:
        return clipped_to(spec.chunks, spec.shape)
    return clipped_to(piece_shape(spec.shape, dtype.itemsize), spec.shape)


def as_text(values: NDArray[Any]) -> NDArray[np.object_] | None:
    """The values as Python strings, if all are text."""
    if values.dtype.kind not in "OUT":
        return None
    cells = values.ravel().tolist()
    try:
        cells = [cell.decode() if isinstance(cell, bytes) else cell for cell in cells]
    except UnicodeDecodeError:
        return None
    return object_array(cells, values.shape) if all(isinstance(cell, str) for cell in cells) else None


def as_bytes(values: NDArray[Any]) -> list[bytes] | None:
    """The values as strings of bytes, if that is what all are: encoded pictures, as a rule."""
    cells = values.ravel().tolist() if values.dtype.kind == "O" else [None]
    if all(isinstance(cell, bytes) or getattr(cell, "dtype", None) == np.uint8 for cell in cells):
        return [bytes(cell) for cell in cells]
    return None


def object_array(cells: list[Any], shape: Shape) -> NDArray[np.object_]:
    return np.fromiter(cells, object, len(cells)).reshape(shape)
