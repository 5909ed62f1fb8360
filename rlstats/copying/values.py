"""Compute the values of a copy's new arrays, a box at a time."""

from __future__ import annotations

import collections
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rlstats.aliases import Flags
from rlstats.copying.changes import Change
from rlstats.copying.returns import ReturnsToGo
from rlstats.datasets.dataset import Dataset, Field
from rlstats.datasets.provenance import read_record
from rlstats.datasets.views import Stacked, Unfolded, is_blank, is_view
from rlstats.errors import RlstatsError
from rlstats.files.buffers import Cache, Scratch
from rlstats.kernels.derived import normalize
from rlstats.stats.normalizer import KERNEL_TYPES, kernel_parts, kernel_table, rounded
from rlstats.storage.base import Array, Box
from rlstats.storage.writer import NewArray
from rlstats.tuning import TUNING


class Transform:
    """Applies a change to boxes of values. Threads may share it."""

    def __init__(self, change: Change, allow_nonfinite: bool) -> None:
        self.change, self.allow_nonfinite = change, allow_nonfinite
        self._is_large = change.field.rows * change.field.row_bytes >= TUNING.kernel_from_bytes
        self._tables = Cache(32 << 20)
        self._parts = kernel_parts(change.normalizer, change.inverse)

    def __call__(
        self, values: NDArray[Any], box: Box, dtype: np.dtype[Any], scratch: Scratch
    ) -> tuple[NDArray[Any], int]:
        """Return the new values, and how many of them a clip has touched. Raises `BadValue`."""
        if self._is_large and not self.change.inverse and {values.dtype, dtype} <= KERNEL_TYPES:
            out = scratch.array("normalized", values.shape, dtype)
            clipped = normalize(np.ascontiguousarray(values).reshape(-1), self._table(box), out.reshape(-1))
            if clipped >= 0:
                return out, clipped
        return self._with_numpy(values, box, dtype, scratch)

    def keeping_padding(
        self, padding: Flags, values: NDArray[Any], box: Box, dtype: np.dtype[Any], scratch: Scratch
    ) -> tuple[NDArray[Any], int]:
        """Do the same, but let padding keep its values, by which loaders know it."""
        shift, _, offset, _, _ = self._columns(box)
        harmless = np.where(padding, offset if self.change.inverse else shift, values)
        out, clipped = self._with_numpy(harmless, box, dtype, scratch)
        np.copyto(out, values, "unsafe", padding)
        return out, clipped

    def _aligned(self, box: Box) -> NDArray[np.float64]:
        """Return the five parts of the formula, lined up with the last axes of a box."""
        return self._parts.reshape(5, *(1,) * (len(box) + 1 - self._parts.ndim), *self._parts.shape[1:])

    def _columns(self, box: Box) -> NDArray[np.float64]:
        """Return those parts for the columns that a box covers."""
        parts = self._aligned(box)
        sides = zip(box, parts.shape[1:], strict=True)
        return parts[(slice(None), *(side if n > 1 else slice(None) for side, n in sides))]

    def _table(self, box: Box) -> NDArray[np.float64]:
        """Return the parts along the flattened box, for as long as it takes them to repeat."""
        varying = next((axis for axis, n in enumerate(self._aligned(box).shape[1:]) if n > 1), len(box))
        key = tuple([(side.start, side.stop) for side in box[varying:]])
        table: NDArray[np.float64] | None = self._tables.get(key)
        if table is None:
            table = kernel_table(
                self._columns(box), (*(1,) * varying, *(stop - start for start, stop in key))
            )
            self._tables.put(key, table, table.nbytes)
        return table

    @np.errstate(all="ignore")
    def _with_numpy(
        self, values: NDArray[Any], box: Box, dtype: np.dtype[Any], scratch: Scratch
    ) -> tuple[NDArray[Any], int]:
        shift, divisor, offset, low, high = self._columns(box)
        result, clipped = scratch.array("wide", values.shape, np.dtype(np.float64)), 0
        result[...] = values
        if self.change.inverse:
            if self.change.normalizer.clips:
                at_bound = (values <= low.astype(values.dtype)) | (values >= high.astype(values.dtype))
                clipped = int(np.count_nonzero(at_bound & (low < high) & np.isfinite(values)))
            result -= offset
            result *= divisor
            result += shift
        else:
            result -= shift
            result /= divisor
            result += offset
            if self.change.normalizer.clips:
                clipped = int(np.count_nonzero((result < low) | (result > high)))
                np.copyto(result, low, where=result < low)
                np.copyto(result, high, where=result > high)
        out = result.astype(dtype) if dtype.kind == "f" else rounded(result, dtype)
        sound = np.isfinite(out if dtype.kind == "f" else result)
        given = np.isfinite(values)
        if not (sound.all() and given.all()):
            bad = given & ~sound if self.allow_nonfinite and dtype.kind == "f" else ~(given & sound)
            if bad.any():
                index = np.unravel_index(bad.argmax(), bad.shape)
                position = [side.start + int(i) for side, i in zip(box, index, strict=True)]
                raise BadValue(position, values[index], dtype)
        return out, clipped


class BadValue(Exception):
    """A stored value, at `index`, that is not finite or gives a result that is not."""

    def __init__(self, index: list[int], value: Any, dtype: np.dtype[Any]) -> None:
        self.index, self.value, self.dtype = index, float(value), dtype

    @property
    def cause(self) -> str:
        """The end of a message that has named the row."""
        column = f", column {','.join(map(str, self.index[1:]))}" if self.index[1:] else ""
        if math.isfinite(self.value):
            remedy = "Pass a wider --dtype, or --clip."
            return f"{column}: {self.value:g} gives a result too large for {self.dtype}. {remedy}"
        name = "NaN" if math.isnan(self.value) else f"{'-' * (self.value < 0)}infinity"
        return f"{column}: the value is {name}. Repair the data, or pass --nonfinite skip to let it through."


class Producer:
    """Makes the boxes of one source's new arrays, on one thread."""

    def __init__(
        self,
        dataset: Dataset,
        source: int,
        transforms: Mapping[str, Transform],
        returns: ReturnsToGo | None,
        scratch: Scratch,
    ) -> None:
        self._dataset, self._source, self._store = dataset, source, dataset.store(source)
        self._transforms, self._returns, self._scratch = transforms, returns, scratch
        self._numbers: dict[str, dict[str, int]] = {}
        self._band: tuple[str, int, NDArray[Any]] = ("", 0, np.empty(0))
        self.clipped = collections.Counter[str]()
        """The number of clipped values by field."""

    def __call__(self, new: NewArray, box: Box) -> NDArray[Any]:
        if self._returns and new.field == self._returns.name:
            return self._returns.values(self._source, new, box[0], self.rewards)
        if not new.formula:
            return self._read(new.like, box)
        values, clipped = self._changed(new.field, new.like, box, new.dtype)
        self.clipped[new.field] += clipped
        return values

    def rewards(self, field: str, array: Array, start: int, stop: int) -> NDArray[Any]:
        """Return whole rows of rewards, as the copy will hold them."""
        if field not in self._transforms:
            return self._store.read(array, start, stop)
        box = (slice(start, stop), *(slice(0, n) for n in array.spec.shape[1:]))
        dtype = self._transforms[field].change.dtype_of(array.spec.dtype)
        return self._changed(field, array, box, dtype, self._store.read(array, start, stop))[0]

    def _changed(
        self, field: str, array: Array, box: Box, dtype: np.dtype[Any], values: NDArray[Any] | None = None
    ) -> tuple[NDArray[Any], int]:
        transform, values = self._transforms[field], self._read(array, box) if values is None else values
        try:
            if (padding := self._padding(transform.change, array, box)) is not None and padding.any():
                return transform.keeping_padding(padding, values, box, dtype, self._scratch)
            return transform(values, box, dtype, self._scratch)
        except BadValue as bad:
            place = f"{self._episode(field, array, bad.index[0])}row {bad.index[0]}"
            raise RlstatsError(f"{self._store.location}: {field}: {place}{bad.cause}") from None

    def _padding(self, change: Change, array: Array, box: Box) -> Flags | None:
        """Return where a box keeps its values, by which readers know padding and blank rows."""
        dataset, field = self._dataset, change.field
        if not (field.blank_rows or dataset.has_views) or isinstance(field.arrays[0].address, Stacked):
            return None
        number, source = self._number(field, array), dataset.sources[self._source]
        own = field.arrays[number]
        # An older copy kept only the padding of an axis of episodes.
        is_older = change.inverse and not read_record(self._store).description.answers
        if (is_older and not isinstance(own.address, Unfolded)) or not (field.blank_rows or is_view(own)):
            return None
        kept = dataset.is_no_data(field, number, box)
        padding = source.guess.facts.get("padding")
        if kept.any() and (not is_view(own) or (padding and padding[0] == "repeats")):
            # A row that holds values is normalized with the others, and so still repeats the one before.
            axes = len(array.spec.shape) - len(field.row_shape)
            rows = self._store.read(array, box[0].start, box[0].stop)[(slice(None), *box[1:axes])]
            kept = kept & is_blank(rows.reshape(*rows.shape[:axes], -1)).reshape(kept.shape)
        return kept

    def _number(self, field: Field, array: Array) -> int:
        """Return which of a field's arrays a stored one is."""
        if field.name not in self._numbers:
            sources = self._dataset.part_sources
            parts = sources.searchsorted([self._source, self._source + 1])
            own = range(*field.parts.searchsorted(parts).tolist())
            self._numbers[field.name] = {field.arrays[number].path: number for number in own}
        return self._numbers[field.name][array.path]

    def _episode(self, name: str, array: Array, row: int) -> str:
        """Name the episode of a stored row, for a message, if that can be told."""
        dataset, field = self._dataset, self._dataset.fields[name]
        if not (dataset.has_episodes and field.per_step) or is_view(field.arrays[0]):
            return ""
        part = field.parts[self._number(field, array)]
        own = np.flatnonzero(dataset.episodes.part == part)
        starts = dataset.episodes.start[own] + (field.final_rows + field.blank_rows) * np.arange(len(own))
        begun = own[starts <= row]
        return f"{dataset.describe_episode(int(begun[-1]), with_file=False)}, " if len(begun) else ""

    def _read(self, array: Array, box: Box) -> NDArray[Any]:
        store, spec, rows = self._store, array.spec, box[0]
        tile = store.tile_shape(array)
        sides = zip(box, tile, spec.shape, strict=True)
        is_tile = all(side.start % n == 0 and side.stop == min(side.start + n, end) for side, n, end in sides)
        # In HDF5, any box of an array without chunks that a writer asks for is one run of bytes.
        if is_tile or (store.format == "hdf5" and not spec.chunks):
            return store.read_box(array, box, self._scratch)
        # The copy is cut up in another way than the input, so keep what was decoded for the next boxes.
        path, top, band = self._band
        if path != array.path or not top <= rows.start <= rows.stop <= top + len(band):
            height = tile[0] if spec.chunks else 1
            top = rows.start - rows.start % height
            band = store.read(array, top, min(-(-rows.stop // height) * height, spec.shape[0]))
            self._band = (array.path, top, band)
        return band[(slice(rows.start - top, rows.stop - top), *box[1:])]
