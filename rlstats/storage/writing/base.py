"""What a writer is asked for, and the steps in which it works."""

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

import numpy as np
from numpy.typing import NDArray

from rlstats.aliases import Shape
from rlstats.errors import UsageError
from rlstats.files.writes import Copy, Unflushed, copy_bytes
from rlstats.storage.base import Array, Box, Store

_LEVELS = {"none": range(0), "gzip": range(1, 10), "lzf": range(0), "lz4": range(1, 10), "zstd": range(1, 23)}
# No codec shrinks by more, to speak of. It bounds the estimate for arrays that are mostly absent chunks.
BEST_RATIO = 1000
LEFT_OUT = " is left out: "
"""Stands between a thing and the reason in each note of a loss, which the user has to allow."""

Edits = Mapping[str, Mapping[str, Any]]
"""New attribute values by the path of their owner. None removes one."""


class JsonValue(dict[str, Any]):
    """An attribute that many stores get. Where it has to be text, that is made once."""

    @functools.cached_property
    def text(self) -> str:
        return json.dumps(self)


class Compression(NamedTuple):
    name: str
    level: int | None = None

    @classmethod
    def parse(cls, text: str) -> Compression:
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
    maker: str = ""
    """A name for how the values are made. Equal names make equal values, and none the stored ones."""
    label: str = ""
    """For the caller's own use."""


class Order(NamedTuple):
    destination: Path
    scratch: Path
    """A folder of the writer's own, which may not exist yet."""
    format: str
    zipped: bool
    compression: Compression | None
    arrays: Sequence[NewArray]
    known: Sequence[Array]
    """The arrays that the caller knows of, and whose values must not change unasked."""


@dataclass(frozen=True)
class Output:
    """A new array, cut into units that can be written at the same time."""

    array: NewArray
    unit: Shape
    recipe: Any
    late: bool = False
    """Whether it is written after `assemble`, which makes room for it, and not before."""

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
        sides = []
        for n, side in zip(reversed(self.shape), reversed(self.unit), strict=True):
            number, index = divmod(number, -(-n // side))
            sides.append(slice(index * side, min(index * side + side, n)))
        return tuple(reversed(sides))


class Run(NamedTuple):
    output: int
    units: range


Produce = Callable[[NewArray, Box], NDArray[Any]]
"""The values of a box, valid until the next call."""


class Writer(ABC):
    """A picklable plan for one store, which depends on the data and the order alone.

    The steps are: all `copy`; `write` for the early outputs; `assemble`; `locate`; `write` for the late ones.
    Calls within a step may come from any thread of any rank, and each may be repeated after a kill.
    """

    edits_copies = False
    """Whether `assemble` changes what `copy` wrote, which an interrupted call then leaves unusable."""

    def __init__(self, order: Order) -> None:
        self.destination, self.scratch = order.destination, order.scratch
        self.outputs: list[Output] = []
        self.copies: list[Copy] = []
        self.needed = 0
        """About how much disk it takes, scratch included."""
        self.assembly_bytes = 0
        self.notes: list[str] = []
        """What the copy cannot keep."""

    def copy(self, store: Store, copy: Copy, unflushed: Unflushed) -> None:
        copy_bytes(copy, unflushed)

    @abstractmethod
    def write(self, batch: int, runs: Sequence[Run], produce: Produce, unflushed: Unflushed) -> None:
        """Early batches are numbered from 0."""

    @abstractmethod
    def assemble(self, store: Store, batches: int, edits: Edits, unflushed: Unflushed) -> list[str]:
        """Put the structure in place, given the number of early batches. Returns more notes."""

    def locate(self, store: Store) -> Any:
        """What `write` needs as `places` for the late outputs."""
        return None

    places: Any = None

    def write_whole(self, store: Store, produce: Produce, edits: Edits, unflushed: Unflushed) -> list[str]:
        """All the steps, on this thread. Returns more notes."""
        runs = [Run(index, range(output.units)) for index, output in enumerate(self.outputs) if output.units]
        for copy in self.copies:
            self.copy(store, copy, unflushed)
        if early := [run for run in runs if not self.outputs[run.output].late]:
            self.write(0, early, produce, unflushed)
        notes = self.assemble(store, 1 if early else 0, edits, unflushed)
        if late := [run for run in runs if self.outputs[run.output].late]:
            self.places = self.locate(store)
            self.write(0, late, produce, unflushed)
        return notes


def padded(values: NDArray[Any], shape: Shape, dtype: np.dtype[Any]) -> NDArray[Any]:
    """A whole chunk in C order. Neither format can tell a short one from a sound one."""
    if values.shape == shape:
        return np.ascontiguousarray(values, dtype)
    chunk = np.zeros(shape, dtype)
    chunk[tuple(map(slice, values.shape))] = values
    return chunk


def clipped_to(chunks: Shape, shape: Shape) -> Shape:
    return tuple(max(1, min(side, n)) for side, n in zip(chunks, shape, strict=True))


def ancestors(path: str) -> Iterator[str]:
    """The groups above a path, innermost first, down to the root."""
    while path:
        path = path.rpartition("/")[0]
        yield path
