"""Where the chunks of an HDF5 array lie, and how many the library may be asked for at once."""

from __future__ import annotations

import array
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from h5py import h5s
from numpy.typing import NDArray

from rlstats.aliases import Shape
from rlstats.storage.base import Box, Spec
from rlstats.storage.hdf5.headers import Chunk

# Fewer chunks than this are located while the dataset is open anyway, so a scan need not open it again.
FEW_CHUNKS = 64
# Below this size the library, which loops over chunks in C, beats a call from Python for each.
_TINY_BYTES = 8 << 10
# The library takes about 6 kB for each chunk that one read touches, and cannot be interrupted.
_CHUNKS_AT_ONCE = 512


def has_tiny_chunks(spec: Spec, more_than: int = FEW_CHUNKS) -> bool:
    if spec.chunks is None or math.prod(spec.chunks) * spec.dtype.itemsize >= _TINY_BYTES:
        return False
    return math.prod(spec.grid) > more_than


def is_listed_rightly(dataset: Any) -> bool:
    """With one unlimited axis that is not the first, HDF5 reads rightly but lists chunks in wrong places."""
    limits = dataset.get_space().get_simple_extent_dims(True)
    return bool(limits.count(h5s.UNLIMITED) != 1 or limits[0] == h5s.UNLIMITED)


def chunk_table(for_each_chunk: Callable[[Callable[[Chunk], None]], object], spec: Spec) -> NDArray[np.int64]:
    """The stored chunks in order: number in the grid, offset, size, and the mask of filters skipped."""
    sides, rows = list(zip(spec.chunks or (), spec.grid, strict=True)), array.array("Q")

    def note(chunk: Chunk) -> None:
        origin, mask, offset, size = chunk
        number = 0
        for at, (side, count) in zip(origin, sides, strict=True):
            if at // side >= count:
                return
            number = number * count + at // side
        rows.extend((number, offset, size, mask))

    for_each_chunk(note)
    table = np.frombuffer(rows, np.int64).reshape(-1, 4)
    return table if len(table) < 2 else table[table[:, 0].argsort()]


def portions(box: Box, chunks: Shape) -> Iterator[Box]:
    """Cut a box along the edges of chunks, so that no part touches too many."""
    room, cuts = _CHUNKS_AT_ONCE, []
    for side, length in zip(reversed(box), reversed(chunks), strict=True):
        first, step = side.start - side.start % length, room * length
        cuts.append(
            [slice(max(at, side.start), min(at + step, side.stop)) for at in range(first, side.stop, step)]
        )
        room = max(1, room // max(1, len(range(first, side.stop, length))))
    return itertools.product(*reversed(cuts))
