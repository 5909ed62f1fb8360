"""Find the chunks of an HDF5 array, and read and decode them without the library."""

from __future__ import annotations

import array
import contextlib
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from h5py import h5s, h5z
from numpy.typing import NDArray

from rlstats.aliases import Ints, Shape
from rlstats.files.buffers import Scratch
from rlstats.files.location import Blob
from rlstats.kernels.hdf5 import FEW_CHUNKS
from rlstats.storage import decoders
from rlstats.storage.base import Box, Spec

# Below this size the library, which loops over chunks in C, beats a call from Python for each.
_TINY_BYTES = 8 << 10
# The library takes about 6 kB for each chunk that one read touches, and cannot be interrupted.
_CHUNKS_AT_ONCE = 512

FILTER_NAMES = {
    1: "gzip",
    2: "shuffle",
    3: "fletcher32",
    4: "szip",
    5: "n-bit",
    6: "scale-offset",
    307: "bzip2",
    32000: "lzf",
    32001: "blosc",
    32004: "lz4",
    32008: "bitshuffle",
    32013: "zfp",
    32015: "zstd",
    32019: "jpeg",
    32026: "blosc2",
}
BUILT_IN = {"gzip", "shuffle", "fletcher32", "lzf"}
# What `decoders` calls the filters that it can undo.
_DECODERS = {1: "zlib", 2: "shuffle", 3: "fletcher32", 32001: "blosc", 32015: "zstd"}


def filter_codes(properties: Any) -> list[int]:
    """Return the numbers of the filters in a dataset's creation properties, in the order of writing."""
    return [properties.get_filter(i)[0] for i in range(properties.get_nfilters())]


def filter_name(code: int) -> str:
    return FILTER_NAMES.get(code, f"filter {code}")


def decoding_steps(codes: Sequence[int]) -> tuple[str, ...] | None:
    """Return the steps by which `decoders` undoes these filters, or None if only the library can."""
    steps = tuple(_DECODERS.get(code, "") for code in codes)
    return steps if decoders.is_supported(steps) else None


def missing_filter(codes: Sequence[int]) -> str | None:
    """Return a message about the first of these filters that is not installed, if there is one."""
    if not all(map(h5z.filter_avail, codes)):
        load_plugins()
    for code in itertools.filterfalse(h5z.filter_avail, codes):
        return (
            f"it needs the HDF5 filter {filter_name(code)}, which is not installed. Install it with: "
            "pip install hdf5plugin"
        )
    return None


def load_plugins() -> None:
    with contextlib.suppress(ImportError):
        import hdf5plugin  # noqa: F401


def has_tiny_chunks(spec: Spec, more_than: int = FEW_CHUNKS) -> bool:
    return spec.chunks is not None and chunk_bytes(spec) < _TINY_BYTES and math.prod(spec.grid) > more_than


def chunk_bytes(spec: Spec) -> int:
    return math.prod(spec.chunks or ()) * spec.dtype.itemsize


def is_listed_rightly(dataset: Any) -> bool:
    """Return whether the library tells the true places of a dataset's chunks.

    With one unlimited axis that is not the first, it reads the right values but lists wrong places.
    """
    limits = dataset.get_space().get_simple_extent_dims(True)
    return bool(limits.count(h5s.UNLIMITED) != 1 or limits[0] == h5s.UNLIMITED)


def chunk_table(for_each_chunk: Callable[[Callable[[Any], None]], object], spec: Spec) -> Ints:
    """Return a sorted row for each stored chunk: number in the grid, offset, size, and filters skipped."""
    sides, rows = list(zip(spec.chunks or (), spec.grid, strict=True)), array.array("Q")

    def note(chunk: Any) -> None:
        origin, mask, offset, size = chunk
        number = 0
        for at, (side, count) in zip(origin, sides, strict=True):
            if at // side >= count:
                return
            number = number * count + at // side
        rows.extend((number, offset, size, mask))

    for_each_chunk(note)
    table = np.frombuffer(rows, np.int64).reshape(-1, 4)
    return table[table[:, 0].argsort()]


def find_chunk(table: Ints, spec: Spec, origin: Sequence[int]) -> list[int]:
    """Return the offset, size and filter mask of the chunk that begins at `origin`, or [] if it is absent."""
    number = 0
    for at, side, n in zip(origin, spec.chunks or (), spec.shape, strict=True):
        number = number * -(-n // side) + at // side
    # Where no chunk is absent, each is in the row of its number.
    row = number if number < len(table) and table[number, 0] == number else table[:, 0].searchsorted(number)
    found: list[int] = table[row].tolist() if row < len(table) else [-1]
    return found[1:] if found[0] == number else []


def read_chunk(blob: Blob, spec: Spec, table: Ints, box: Box, scratch: Scratch) -> NDArray[Any] | None:
    """Return the values of one chunk, cropped to the array, or None where the library must be asked."""
    assert spec.chunks and isinstance(spec.decoding, tuple)
    if not (found := find_chunk(table, spec, [side.start for side in box])):
        return None
    (offset, size, skipped), due = found, chunk_bytes(spec)
    if not 0 < size <= 2 * due + 4096:
        raise ValueError(f"a chunk of {due:,} bytes is recorded as {size:,}")
    steps = [step for i, step in enumerate(spec.decoding) if not skipped >> i & 1]
    shape = tuple([side.stop - side.start for side in box])
    if shape != spec.chunks and steps and size == due:
        return None  # A file may store its edge chunks unfiltered, and not mark them so.
    stored = scratch.bytes("stored", size)
    blob.read_into(offset, stored)
    try:
        data = decoders.decode(stored, steps, due, spec.dtype.itemsize, scratch)
    except decoders.ChecksumError:
        return None  # Early versions of HDF5 wrote the sum in another byte order. The library knows both.
    chunk: NDArray[Any] = np.ndarray(spec.chunks, spec.dtype, data)
    return chunk if shape == spec.chunks else chunk[tuple(map(slice, shape))]


def portions(box: Box, chunks: Shape) -> Iterator[Box]:
    """Cut a box along the edges of chunks, so that no part touches too many of them."""
    room, cuts = _CHUNKS_AT_ONCE, []
    for side, length in zip(reversed(box), reversed(chunks), strict=True):
        first, step = side.start - side.start % length, room * length
        cuts.append(
            [slice(max(at, side.start), min(at + step, side.stop)) for at in range(first, side.stop, step)]
        )
        room = max(1, room // max(1, len(range(first, side.stop, length))))
    return itertools.product(*reversed(cuts))


def byte_offset(box: Box, shape: Shape, itemsize: int) -> int:
    """Return where a box begins within the bytes of an array that has no chunks."""
    first = 0
    for side, n in zip(box, shape, strict=True):
        first = first * n + side.start
    return first * itemsize
