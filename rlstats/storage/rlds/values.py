"""From a feature's list to NumPy. What disagrees with features.json raises ValueError."""

from __future__ import annotations

import functools
import math
import zlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rlstats.aliases import Shape
from rlstats.storage.base import BYTES, MAX_CHUNK_BYTES, TEXT
from rlstats.storage.rlds.examples import listed_values, string_sizes
from rlstats.storage.rlds.features import Leaf


@functools.cache
def dtype_of(leaf: Leaf) -> np.dtype[Any]:
    if leaf.encoding == "picture" or leaf.dtype == "string":
        return BYTES if leaf.encoding == "picture" else TEXT
    return np.dtype("int64" if leaf.lengths else "float32" if leaf.dtype == "bfloat16" else leaf.dtype)


def shape_of(leaf: Leaf, feature: memoryview) -> Shape:
    """With as little decoding as will tell."""
    kind = _list_kind(leaf)
    if kind == "integers":
        return _shaped(leaf, len(listed_values(feature, kind)))
    sizes = string_sizes(feature, kind)
    if kind == "floats":
        return _shaped(leaf, sum(sizes) // 4)
    if leaf.lengths:
        return (len(sizes),)
    if leaf.encoding not in ("bytes", "zlib"):
        return _shaped(leaf, len(sizes))
    if leaf.item_size is None:
        return _shaped(leaf, sum(_unpacked(leaf, item).size for item in listed_values(feature, kind)))
    return _shaped(leaf, len(sizes) * leaf.item_size)


def decode(leaf: Leaf, feature: memoryview) -> NDArray[Any]:
    items, dtype = listed_values(feature, _list_kind(leaf)), dtype_of(leaf)
    if leaf.lengths:
        return np.array([_shaped(leaf, _unpacked(leaf, item).size)[0] for item in items], dtype)
    values: NDArray[Any]
    if dtype.hasobject:
        cells = (np.frombuffer(item, np.uint8) for item in items) if leaf.encoding == "picture" else items
        values = np.fromiter(cells, dtype, len(items))
    elif leaf.encoding != "none":
        values = np.concatenate([np.empty(0, dtype), *(_unpacked(leaf, item) for item in items)])
    elif dtype.kind == "f":  # Even float64 is stored as float32.
        values = np.frombuffer(b"".join(items), "<f4").astype(dtype, copy=False)
    else:  # And uint64 by its bits, which this cast restores.
        values = np.array(items, np.int64).astype(dtype, copy=False)
    return values.reshape(_shaped(leaf, values.size))


def _list_kind(leaf: Leaf) -> str:
    kind = dtype_of(leaf).kind
    return "bytes" if kind == "O" or leaf.encoding != "none" else "floats" if kind == "f" else "integers"


def _shaped(leaf: Leaf, count: int) -> Shape:
    width = math.prod(leaf.row_shape or ())
    if count % max(width, 1) or (leaf.row_shape is None and count != 1):
        raise ValueError(f"its {count:,} values do not fit the shape {leaf.row_shape or ()} in features.json")
    return () if leaf.row_shape is None else (count // max(width, 1), *leaf.row_shape)


def _unpacked(leaf: Leaf, item: bytes) -> NDArray[Any]:
    """One step's tensor, in the encoding `bytes` or `zlib`."""
    stored = np.dtype("uint16" if leaf.dtype == "bfloat16" else leaf.dtype).newbyteorder("<")
    due = None if leaf.item_size is None else leaf.item_size * stored.itemsize
    if leaf.encoding == "zlib":
        inflater = zlib.decompressobj()
        try:
            item = inflater.decompress(item, MAX_CHUNK_BYTES if due is None else due + 1)
        except zlib.error as error:
            raise ValueError(error) from None
        if not inflater.eof:
            raise ValueError("a step is cut short, or inflates to more than its shape allows")
    if due not in (None, len(item)):
        raise ValueError(f"a step has {len(item):,} bytes where features.json calls for {due:,}")
    values = np.frombuffer(item, stored)
    return (values.astype(np.uint32) << 16).view(np.float32) if leaf.dtype == "bfloat16" else values
