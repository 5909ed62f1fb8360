"""Arrays whose rows are not the stored ones: some of them, episodes laid end to end, or stacked files."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rlstats.aliases import Flags, Ints, Shape
from rlstats.files.buffers import Scratch
from rlstats.files.location import Location
from rlstats.segments import Segments
from rlstats.storage.base import Array, Box, Run, Store
from rlstats.storage.decoders import first_rounded

Stores = Callable[[int], Store]


@dataclass(frozen=True, eq=False)
class Unfolded:
    """The address of a view of an array shaped (episode, step, ...), without its padding."""

    array: Array
    episodes: Segments
    firsts: Ints
    """For each episode, the padding that comes before its steps."""

    def rows_of(self, box: Box) -> Ints:
        """Return the view's row for each place of a box of the stored array, or -1 for padding."""
        steps = np.arange(box[1].start, box[1].stop) - self.firsts[box[0], None]
        is_step = (steps >= 0) & (steps < self.episodes.lengths[box[0], None])
        return np.where(is_step, self.episodes.starts[box[0], None] + steps, -1)

    def read_into(self, store: Store, start: int, out: NDArray[Any]) -> None:
        touched, _ = self.episodes.touched(range(start, start + len(out)))
        values = store.read(self.array, touched.start, touched.stop)
        episodes, steps = self.episodes.locate(np.arange(start, start + len(out)))
        out[...] = values[episodes - touched.start, self.firsts[episodes] + steps]


@dataclass(frozen=True, eq=False)
class Transposed:
    """The address of a view of an array shaped (step, environment, ...), one environment after another."""

    array: Array
    environments: Segments
    spare: int
    """1 if the observation after each environment's last step is stored, which is data but no row."""

    def rows_of(self, box: Box) -> Ints:
        steps, own = np.ogrid[box[0], box[1]]
        starts, lengths = self.environments.starts[own], self.environments.lengths[own]
        return np.where(steps < lengths + self.spare, starts + np.minimum(steps, lengths - 1), -1)

    def read_into(self, store: Store, start: int, out: NDArray[Any]) -> None:
        touched, _ = self.environments.touched(range(start, start + len(out)))
        starts, lengths = self.environments.starts - start, self.environments.lengths
        top = -int(starts[touched.start])
        span = (top, top + len(out)) if touched.stop == touched.start + 1 else (0, int(lengths.max()))
        for tile in store.tiles(self.array, *span):
            rows, environments, *columns = tile.box
            for own in range(max(environments.start, touched.start), min(environments.stop, touched.stop)):
                at = starts[own] + rows.start
                stop = max(min(len(out) - at, lengths[own] - rows.start), 0)
                values = tile.values[max(-at, 0) : stop, own - environments.start]
                out[(slice(max(at, 0), max(at, 0) + len(values)), *columns)] = values


@dataclass(frozen=True, eq=False)
class Stacked:
    """The address of a view whose rows are whole arrays, each with its source."""

    rows: list[tuple[int, Array]]

    def read_into(self, stores: Stores, start: int, out: NDArray[Any]) -> None:
        for row, (source, array) in enumerate(self.rows[start : start + len(out)]):
            out[row] = unrounded(stores(source), array, stores(source).read_whole(array), out.dtype)


def unrounded(store: Store, array: Array, values: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    """Return values of an array, unless some would change in the type that they share with other arrays."""
    if (at := first_rounded(values, dtype)) is not None:
        raise store.fault(
            array,
            f"other episodes make the field {dtype}, which would round its value {values.flat[at]}. Store "
            "all with one type, read them apart, or leave the field out with --exclude.",
        )
    return values


@dataclass(frozen=True, eq=False)
class Cropped:
    """The address of a view of an array's first rows, without the padding after them."""

    array: Array
    rows: int

    def rows_of(self, box: Box) -> Ints:
        rows = np.arange(box[0].start, box[0].stop)
        return np.where(rows < self.rows, rows, -1)

    def read_into(self, store: Store, start: int, out: NDArray[Any]) -> None:
        store.read_into(self.array, start, out)


def is_view(array: Array) -> bool:
    return isinstance(array.address, Unfolded | Transposed | Stacked | Cropped)


def stored(source: int, array: Array) -> list[tuple[int, Array]]:
    """Return the stored arrays behind an array of a source, which may be a view, each with its own source."""
    if isinstance(array.address, Stacked):
        return array.address.rows
    return [(source, array.address.array if is_view(array) else array)]


class ViewStore(Store):
    """Reads views, and hands any other array to the store of its source."""

    def __init__(self, stores: Stores, source: int) -> None:
        self._stores, self._source, self._own = stores, source, stores(source)
        super().__init__(self._own.location)
        self.format, self.linked_files = self._own.format, self._own.linked_files

    def files(self) -> list[Location]:
        return self._own.files()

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
            elif isinstance(array.address, Cropped):
                own.append((array.address.array, start, stop))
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
        array.address.read_into(
            self._stores if isinstance(array.address, Stacked) else self._own, rows.start, out
        )
        return out

    def absent_chunks(self, array: Array) -> int:
        return sum(self._stores(source).absent_chunks(one) for source, one in stored(self._source, array))


def is_blank(values: NDArray[Any]) -> Flags:
    """Return which rows, along the last axis, hold nothing but 0 or NaN."""
    return np.asarray(((values == 0) | (values != values)).all(axis=-1))
