"""Arrays whose rows are not the stored ones: some of them, episodes laid end to end, or stacked files."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rlstats.aliases import Flags, Shape
from rlstats.files.scratch import Scratch
from rlstats.segments import Segments
from rlstats.storage.base import Array, Box, Run, Store

Stores = Callable[[int], Store]


@dataclass(frozen=True, eq=False)
class Unfolded:
    """The address of a view of an array shaped (episode, step, ...), without its padding."""

    source: int
    array: Array
    episodes: Segments

    def stored(self) -> list[tuple[int, Array]]:
        return [(self.source, self.array)]

    def padding(self, box: Box) -> Flags:
        """Where a box of the stored array holds no step. It broadcasts to the box."""
        is_beyond = np.arange(box[1].start, box[1].stop) >= self.episodes.lengths[box[0], None]
        return is_beyond.reshape(*is_beyond.shape, *(1,) * len(box[2:]))

    def read_into(self, stores: Stores, start: int, out: NDArray[Any]) -> None:
        touched, _ = self.episodes.touched(range(start, start + len(out)))
        values = stores(self.source).read(self.array, touched.start, touched.stop)
        episodes, steps = self.episodes.locate(np.arange(start, start + len(out)))
        out[...] = values[episodes - touched.start, steps]


@dataclass(frozen=True, eq=False)
class Stacked:
    """The address of a view whose rows are whole arrays, each with its source."""

    rows: list[tuple[int, Array]]

    def stored(self) -> list[tuple[int, Array]]:
        return self.rows

    def read_into(self, stores: Stores, start: int, out: NDArray[Any]) -> None:
        for row, (source, array) in enumerate(self.rows[start : start + len(out)]):
            out[row] = stores(source).read_whole(array)


@dataclass(frozen=True, eq=False, slots=True)
class Cropped:
    """The address of a view of an array's rows from `first` on."""

    source: int
    array: Array
    first: int

    def stored(self) -> list[tuple[int, Array]]:
        return [(self.source, self.array)]

    def read_into(self, stores: Stores, start: int, out: NDArray[Any]) -> None:
        stores(self.source).read_into(self.array, self.first + start, out)


def is_view(array: Array) -> bool:
    return isinstance(array.address, Unfolded | Stacked | Cropped)


class ViewStore(Store):
    """Reads views, and hands any other array to the store of its source."""

    def __init__(self, stores: Stores, source: int) -> None:
        self._stores, self._own = stores, stores(source)
        super().__init__(self._own.location)
        self.format = self._own.format

    def members(self, group: str = "") -> list[str]:
        return self._own.members(group)

    def arrays(self, path: str = "") -> list[Array]:
        return self._own.arrays(path)

    def attributes(self, path: str = "") -> dict[str, Any]:
        return self._own.attributes(path)

    def read_whole(self, array: Array) -> NDArray[Any]:
        return super().read_whole(array) if is_view(array) else self._own.read_whole(array)

    def read_into(self, array: Array, start: int, out: NDArray[Any]) -> None:
        (super().read_into if is_view(array) else self._own.read_into)(array, start, out)

    def prefetch(self, runs: Sequence[Run]) -> None:
        own = [run for run in runs if not is_view(run[0])]
        for array, start, stop in runs:
            if isinstance(array.address, Unfolded):
                touched, _ = array.address.episodes.touched(range(start, stop))
                own.append((array.address.array, touched.start, touched.stop))
        self._own.prefetch(own)

    def tile_shape(self, array: Array) -> Shape:
        if not is_view(array):
            return self._own.tile_shape(array)
        return (super().tile_shape(array)[0], *array.spec.shape[1:])

    def read_box(self, array: Array, box: Box, scratch: Scratch) -> NDArray[Any]:
        if not is_view(array):
            return self._own.read_box(array, box, scratch)
        spec, rows = array.spec, box[0]
        out = np.empty((rows.stop - rows.start, *spec.shape[1:]), spec.dtype)
        array.address.read_into(self._stores, rows.start, out)
        return out

    def absent_chunks(self, array: Array) -> int:
        if not is_view(array):
            return self._own.absent_chunks(array)
        return sum(
            self._stores(source).absent_chunks(one)
            for source, one in array.address.stored()
            if one.spec.chunks
        )
