"""Write a copy of a store in which some arrays are new. This holds what the writers of all formats share.

Writers know nothing of fields or statistics: the caller produces the new values, a box at a time.
"""

from __future__ import annotations

import functools
import json
import math
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import deflate
import numpy as np
from numpy.typing import NDArray

from rlstats.aliases import Shape
from rlstats.errors import UsageError
from rlstats.files.writes import Copy, Unflushed, copy_bytes
from rlstats.storage.base import Array, Box, Content, Spec, Store, piece_shape
from rlstats.tuning import TUNING

_LEVELS = {"none": range(0), "gzip": range(1, 10), "lzf": range(0), "lz4": range(1, 10), "zstd": range(1, 23)}
_COMPRESSED = re.compile(r"gzip|zlib|deflate|blosc|zstd|lz|bz|szip|snappy|brotli|bitshuffle|pcodec|zfp|jpe?g")
_LEAST_CHUNK_BYTES = 16 << 10
# Hardly any codec shrinks data by more. This bounds the estimate for arrays that are mostly absent chunks.
_BEST_RATIO = 1000
_PROBES, _PROBE_BYTES, _NOISE_RATIO, _TOLERATED_GROWTH = 4, 4096, 0.85, 1.02

LEFT_OUT = " is left out: "
"""A note with these words, between a thing and the reason, tells of a loss that the user has to allow."""
Edits = Mapping[str, Mapping[str, Any]]
"""New attribute values by the path of their owner. None removes an attribute."""


class Document(dict[str, Any]):
    """An attribute's value that many files share, so that it is turned into JSON text only once."""

    @functools.cached_property
    def text(self) -> str:
        return json.dumps(self)


class Compression(NamedTuple):
    name: str
    level: int | None = None

    @classmethod
    def parse(cls, text: str | None) -> Compression | None:
        if not text:
            return None
        match = re.fullmatch(r"([a-z0-9]+)(?::([0-9]{1,2}))?", str(text).lower())
        if not match or match[1] not in _LEVELS or (match[2] and int(match[2]) not in _LEVELS[match[1]]):
            raise UsageError(
                f"--compression takes none, lzf, gzip[:1-9], lz4[:1-9] or zstd[:1-22], not {text!r}."
            )
        return cls(match[1], int(match[2]) if match[2] else None)


class NewArray(NamedTuple):
    """An array of the copy whose values the caller produces."""

    path: str
    like: Array
    """The array that it replaces or, at another path, is made from. It has that one's shape."""
    dtype: np.dtype[Any]
    formula: str = ""
    """Arrays that are made from one array by equal formulas are equal. Without one, values stay as stored."""
    field: str = ""
    """For the caller's own use."""

    @classmethod
    def unchanged(cls, array: Array) -> NewArray:
        return cls(array.path, array, array.spec.dtype.newbyteorder("="))

    @property
    def is_added(self) -> bool:
        return self.path != self.like.path


class WritePlan(NamedTuple):
    """What a writer is asked for."""

    destination: Path
    scratch: Path
    """A folder of the writer's own, which may not exist yet."""
    format: str
    zipped: bool
    compression: Compression | None
    arrays: Sequence[NewArray]


@dataclass(frozen=True)
class Output:
    """A new array, cut into numbered units that can be written at the same time."""

    array: NewArray
    unit: Shape
    storage: Any
    """The format's own record of chunks and codecs."""
    in_place: bool = False
    """Whether it is written after `assemble`, into the room that this has made, and not before."""

    @property
    def shape(self) -> Shape:
        return self.array.like.spec.shape

    @functools.cached_property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.array.dtype.itemsize

    @functools.cached_property
    def units(self) -> int:
        return math.prod([-(-n // side) for n, side in zip(self.shape, self.unit, strict=True)])

    def box(self, number: int) -> Box:
        """Return the part of the array that a unit covers."""
        sides = []
        for n, side in zip(reversed(self.shape), reversed(self.unit), strict=True):
            number, index = divmod(number, -(-n // side))
            sides.append(slice(index * side, min(index * side + side, n)))
        return tuple(reversed(sides))

    def compressed_bytes(self, stored: int) -> int:
        """Estimate its size when compressed, given the bytes that its model is `stored` in."""
        return max(
            stored * self.array.dtype.itemsize // self.array.like.spec.dtype.itemsize,
            self.nbytes // _BEST_RATIO,
        )


Units = tuple[int, range]
"""The index of an output, and the numbers of some of its units."""
Produce = Callable[[NewArray, Box], NDArray[Any]]
"""Returns the values of a box, which are valid until the next call."""


class Writer(ABC):
    """The picklable steps that write one store. They depend on the data and the plan alone.

    In order: make the `copies`; `write` the outputs that are not written in place; `assemble`; `locate`;
    `write` the others. Calls within a step may run at the same time, and each may be repeated after a kill.
    """

    edits_copies = False
    """Whether `assemble` changes what was copied, which must then be copied again if it is cut short."""
    places: Any = None
    """What `locate` returned."""

    def __init__(self, plan: WritePlan) -> None:
        self.destination, self.scratch = plan.destination, plan.scratch
        self.outputs: list[Output] = []
        self.copies: list[Copy] = []
        self.disk_bytes = 0
        """About how much disk it takes, scratch included."""
        self.assembly_bytes = 0
        """About how much `assemble` writes."""
        self.notes: list[str] = []
        """What the copy cannot keep."""

    @abstractmethod
    def write(self, batch: int, units: Sequence[Units], produce: Produce, unflushed: Unflushed) -> None:
        """Write a batch of units. The batches before `assemble` are numbered from 0."""

    @abstractmethod
    def assemble(self, store: Store, batches: int, edits: Edits, unflushed: Unflushed) -> list[str]:
        """Put the structure in place, given the number of batches so far. Return more notes."""

    def locate(self, store: Store) -> Any:
        """Return where the outputs that are written in place lie."""
        return None

    def write_whole(self, store: Store, produce: Produce, edits: Edits, unflushed: Unflushed) -> list[str]:
        """Take all the steps on this thread. Return more notes."""
        units = [(index, range(output.units)) for index, output in enumerate(self.outputs) if output.units]
        for copy in self.copies:
            copy_bytes(copy, unflushed)
        if before := [own for own in units if not self.outputs[own[0]].in_place]:
            self.write(0, before, produce, unflushed)
        notes = self.assemble(store, 1 if before else 0, edits, unflushed)
        if after := [own for own in units if self.outputs[own[0]].in_place]:
            self.places = self.locate(store)
            self.write(0, after, produce, unflushed)
        return notes


class Conversion:
    """The contents of a store that is written in another format.

    They are `groups`, `arrays` of rows of numbers, which are streamed, and `others`, such as text.
    """

    def __init__(self, store: Store, plan: WritePlan) -> None:
        planned, everything = {new.path for new in plan.arrays}, store.arrays()
        self.arrays = list(plan.arrays)
        self.others: list[Array] = []
        self.notes: list[str] = []
        for array in everything:
            spec = array.spec
            if array.path in planned:
                continue
            if spec.content == "video":  # Whether that is a loss depends on its files being there.
                self.notes.append(f"{array.path} is a video, which is not converted.")
                continue
            if spec.problem and spec.numeric:
                raise store.fault(array, spec.problem)
            if spec.problem or spec.content == "nothing":
                self.notes.append(f"{array.path}{LEFT_OUT}{spec.problem or 'it has no shape or values.'}")
            elif spec.numeric and spec.shape and spec.dtype.itemsize <= 8:
                self.arrays.append(NewArray.unchanged(array))
            else:
                self.others.append(array)
        paths = {array.path for array in everything}
        groups = sorted({group for path in paths | planned for group in ancestors(path)})
        seen = {*groups, *paths}
        for group in groups:  # The list grows by the groups that hold no array.
            for name in store.members(group):
                if (path := f"{group}/{name}" if group else name) in seen:
                    continue
                if store.leads_back(path):
                    self.notes.append(f"{path}{LEFT_OUT}it is a link to a group above it.")
                else:
                    groups.append(path)
        self.groups = sorted(groups)


def read_other(store: Store, array: Array) -> Iterator[tuple[Any, Content, NDArray[Any]]]:
    """Yield the rows, the kind and the values of each part of one of a conversion's `others`.

    There is at least one part, and all are of one kind. The rows are `...` for the whole array.
    """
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
        yield rows, kind, values


def _parts(store: Store, array: Array) -> Iterator[tuple[Any, NDArray[Any]]]:
    """Encoded pictures can outweigh all else in a store, so objects are read a few rows at a time."""
    spec, step = array.spec, TUNING.converted_rows
    rows = spec.shape[0] if spec.shape else 0
    if spec.dtype.kind != "O" or rows <= step or store.format.startswith("zarr"):
        yield ..., store.read_whole(array)
        return
    for at in range(0, rows, step):
        yield slice(at, min(at + step, rows)), store.read(array, at, min(at + step, rows))


def _is_text(cell: str | bytes) -> bool:
    try:
        return "\0" not in (cell.decode() if isinstance(cell, bytes) else cell)
    except UnicodeDecodeError:
        return False


def to_json(value: Any) -> str:
    def plain(item: Any) -> Any:
        if isinstance(item, np.ndarray | np.generic) and not isinstance(item, np.longdouble):
            return item.tolist()
        if isinstance(item, bytes):
            return item.decode()
        raise TypeError(f"JSON has no type for {type(item).__name__}")

    return json.dumps(value, default=plain)


def object_array(cells: list[Any], shape: Shape) -> NDArray[np.object_]:
    return np.fromiter(cells, object, len(cells)).reshape(shape)


def is_compressed(spec: Spec) -> bool:
    return any(map(_COMPRESSED.search, spec.codecs))


def chunks_for(spec: Spec, dtype: np.dtype[Any]) -> Shape:
    """Return chunks for a new array: the stored ones, unless they are so small that a file for each hurts."""
    chunks = spec.chunks
    if not chunks or math.prod(chunks) * dtype.itemsize < _LEAST_CHUNK_BYTES:
        chunks = piece_shape(spec.shape, dtype.itemsize)
    return tuple(max(1, min(side, n)) for side, n in zip(chunks, spec.shape, strict=True))


def padded(values: NDArray[Any], shape: Shape, dtype: np.dtype[Any]) -> NDArray[Any]:
    """Return a whole chunk in C order. Both formats store the chunks at an array's edge at full size."""
    if values.shape == shape:
        return np.ascontiguousarray(values, dtype)
    chunk = np.zeros(shape, dtype)
    chunk[tuple(map(slice, values.shape))] = values
    return chunk


def deflated(container: str, content: Any, level: int) -> bytes:
    """Compress as `gzip` or `zlib`, with libdeflate or ISA-L, which release the GIL and far outrun zlib."""
    from isal import isal_zlib

    data = np.frombuffer(content, np.uint8)
    if 1 <= level <= 6 and len(data) >= 4 * _PROBES * _PROBE_BYTES:
        sample = data[: len(data) - len(data) % _PROBES].reshape(_PROBES, -1)[:, -_PROBE_BYTES:].tobytes()
        ratio = len(deflate.deflate_compress(sample, 1)) / len(sample)
        # Noisy floats hold few repeats, so looking harder gains nothing. ISA-L is three times as fast again,
        # and its result is kept if it is about as small as the sample promised.
        if ratio > _NOISE_RATIO:
            quick = isal_zlib.compress(data.data, 1, 31 if container == "gzip" else 15)
            if len(quick) <= _TOLERATED_GROWTH * ratio * len(data):
                return quick
            level = 1
    encoded: bytes = getattr(deflate, f"{container}_compress")(data, level)
    return encoded


def ancestors(path: str) -> Iterator[str]:
    """Yield the groups above a path, innermost first, down to the root."""
    while path:
        path = path.rpartition("/")[0]
        yield path
