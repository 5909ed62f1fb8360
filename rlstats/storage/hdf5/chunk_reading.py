"""Read and decode HDF5 chunks without the library, neighbours in one call."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rlstats.aliases import Bytes, Ints
from rlstats.files.location import Blob
from rlstats.files.scratch import PIECE_BYTES, Scratch
from rlstats.storage import decoders
from rlstats.storage.base import Box, Spec


class StoredChunk(NamedTuple):
    data: Bytes
    steps: Sequence[str]
    """The filters that it went through."""

    def values(self, spec: Spec, box: Box, scratch: Scratch) -> NDArray[Any] | None:
        """None where the library must be asked."""
        assert spec.chunks
        shape, due = tuple([side.stop - side.start for side in box]), _chunk_bytes(spec)
        if shape != spec.chunks and self.steps and len(self.data) == due:
            return None  # A file may store its edge chunks unfiltered, unmarked.
        try:
            data = decoders.decode(self.data, self.steps, due, spec.dtype.itemsize, scratch)
        except decoders.ChecksumError:
            return None  # Early versions of HDF5 wrote the sum in another byte order. The library knows both.
        chunk: NDArray[Any] = np.ndarray(spec.chunks, spec.dtype, data)
        return chunk if shape == spec.chunks else chunk[tuple(map(slice, shape))]


def chunks_at_once(spec: Spec) -> int:
    return max(1, PIECE_BYTES // _chunk_bytes(spec))


def read_chunks(
    blob: Blob, spec: Spec, table: Ints, boxes: Sequence[Box], scratch: Scratch
) -> list[StoredChunk | None]:
    """The chunk of each box, or None if the `table` has none. One call spares threads turns at the GIL."""
    assert isinstance(spec.decoding, tuple)
    entries, due = [_entry(table, spec, box) for box in boxes], _chunk_bytes(spec)
    spans = [(offset, size) for offset, size, _ in filter(None, entries)]
    for _, size in spans:
        if not 0 < size <= 2 * due + 4096:
            raise ValueError(f"a chunk of {due:,} bytes is recorded as {size:,}")
    stored, chunks = scratch.bytes("stored", sum(size for _, size in spans)), list[StoredChunk | None]()
    if len(spans) == 1:
        blob.read_into(spans[0][0], stored)
    else:
        blob.read_joined(spans, stored)
    for entry in entries:
        _, size, skipped = entry or (0, 0, 0)
        steps = [step for i, step in enumerate(spec.decoding) if not skipped >> i & 1]
        chunks.append(StoredChunk(stored[:size], steps) if entry else None)
        stored = stored[size:]
    return chunks


def _entry(table: Ints, spec: Spec, box: Box) -> list[int]:
    """A chunk's offset, size and mask of skipped filters. Empty if it is not stored."""
    number = 0
    for side, length, n in zip(box, spec.chunks or (), spec.shape, strict=True):
        number = number * -(-n // length) + side.start // length
    # Where no chunk is absent, each is in the row of its number.
    row = number if number < len(table) and table[number, 0] == number else table[:, 0].searchsorted(number)
    found: list[int] = table[row].tolist() if row < len(table) else [-1]
    return found[1:] if found[0] == number else []


def _chunk_bytes(spec: Spec) -> int:
    return math.prod(spec.chunks or ()) * spec.dtype.itemsize
