"""The arrays of one name in many groups, held in a few NumPy arrays instead of an object for each."""

from __future__ import annotations

import dataclasses
import itertools
import math
import struct
from collections.abc import Sequence
from typing import Any, overload

import numpy as np
from numpy.typing import NDArray

from rlstats.aliases import Ints
from rlstats.storage.base import Array, Spec

CHUNK = struct.Struct("=qqq8x")
"""A row of a table of chunks: number in the grid, offset, size, and no filter skipped."""


@dataclasses.dataclass(frozen=True, eq=False)
class ArrayColumn(Sequence[Array]):
    """A sequence that makes each array when it is first asked for. Code for many episodes need not ask."""

    groups: Sequence[str]
    name: str
    """Of each array, below its group."""
    specs: list[Spec]
    kinds: NDArray[np.int32]
    """For each array, the number of its spec."""
    bounds: NDArray[np.signedinteger[Any]]
    """Array i has the places from `bounds[i]` to `bounds[i + 1]`: one for each chunk, or none if unknown."""
    places: Ints
    """Rows of an offset in the file and a size."""
    _made: dict[int, Array] = dataclasses.field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.kinds)

    @overload
    def __getitem__(self, index: int) -> Array: ...
    @overload
    def __getitem__(self, index: slice) -> list[Array]: ...
    def __getitem__(self, index: int | slice) -> Array | list[Array]:
        if isinstance(numbers := range(len(self))[index], range):
            return [self[number] for number in numbers]
        if numbers not in self._made:
            spec, (first, stop) = self.specs[self.kinds[numbers]], self.bounds[numbers : numbers + 2].tolist()
            address = address_of(spec, self.places[first:stop].ravel().tolist())
            self._made.setdefault(numbers, Array(f"{self.groups[numbers]}/{self.name}", spec, address))
        return self._made[numbers]

    @property
    def is_located(self) -> bool:
        """Whether the places of all arrays are known, in which case none lacks a chunk."""
        return bool(np.diff(self.bounds).all())

    @classmethod
    def joined(cls, columns: Sequence[ArrayColumn], groups: Sequence[str]) -> ArrayColumn:
        """Return columns of one name end to end, given all their groups."""
        shifts = itertools.accumulate((len(column.specs) for column in columns), initial=0)
        counts = np.concatenate([[0], *(np.diff(column.bounds) for column in columns)])
        return cls(
            groups,
            columns[0].name,
            [spec for column in columns for spec in column.specs],
            np.concatenate([column.kinds + shift for column, shift in zip(columns, shifts, strict=False)]),
            np.cumsum(counts),
            np.concatenate([column.places for column in columns]),
        )


def address_of(spec: Spec, places: Sequence[int]) -> Any:
    """Return an array's address, from the offset and the size of each of its chunks in turn.

    That is the offset of unchunked values, or else a table of chunks.
    """
    if spec.chunks is None or not places:
        return places[0] if places else None
    return b"".join(map(CHUNK.pack, itertools.count(), places[::2], places[1::2]))


def specs_of(arrays: Sequence[Array]) -> list[Spec]:
    """Return the specs that some arrays have. One that they share comes once."""
    if isinstance(arrays, ArrayColumn):
        return arrays.specs
    return list({id(array.spec): array.spec for array in arrays}.values())


def first_of_each_spec(arrays: Sequence[Array]) -> dict[int, Spec]:
    """Return those specs in order, each by the number of the first array that has it."""
    if isinstance(arrays, ArrayColumn):
        firsts = np.unique(arrays.kinds, return_index=True)[1].tolist()
    else:
        firsts = list({id(arrays[i].spec): i for i in reversed(range(len(arrays)))}.values())
    return {first: arrays[first].spec for first in sorted(firsts)}


def lengths_of(arrays: Sequence[Array]) -> Ints:
    """Return the rows of each array. A scalar has none."""
    specs = arrays.specs if isinstance(arrays, ArrayColumn) else [array.spec for array in arrays]
    lengths = np.array([spec.shape[0] if spec.shape else 0 for spec in specs], np.int64)
    return lengths[arrays.kinds] if isinstance(arrays, ArrayColumn) else lengths


def is_whole(array: Array) -> bool:
    """Return True if an array's address shows that it lacks no chunk, so that its store need not be asked."""
    _, spec, address = array
    if type(address) is bytes:
        return len(address) == CHUNK.size * math.prod(spec.grid)
    # A number is the offset of unchunked values, and a tuple their place in an archive.
    return type(address) in (int, tuple)
