"""Gather a histogram of each column in one pass, without knowing the column's range beforehand.

The bins, called *cells*, are all the same power of two wide. A column's *grid* of cells depends only on its
minimum and maximum so far. When the range grows, each new cell is made of whole old cells, so the counts
carry over exactly. They therefore come out the same in any order of the data, and with any number of workers.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rlstats.aliases import Floats, Ints
from rlstats.kernels import cells as kernels
from rlstats.kernels.cells import CELLS, LANES
from rlstats.stats.moments import Moments, as_kernel_input
from rlstats.stats.tables import CountedRows

# A grid starts at a multiple of this, so that a falling minimum seldom moves it.
_ALIGNMENT = 1024
_VALUES_AT_ONCE, _NARROW_COUNTS = 1 << 19, 1 << 32


class Grid(NamedTuple):
    """Places the cells. Cell i begins at `(origin + i) * 2**exponent`, and ends where the next begins."""

    exponent: int
    origin: int

    def cells_of(self, values: NDArray[Any]) -> Ints:
        return _numbers(values.astype(np.float64), self.exponent) - self.origin

    def edges_of(self, cells: Ints) -> Floats:
        edges: Floats = np.ldexp((cells + self.origin).astype(np.float64), self.exponent)
        return edges


def _numbers(values: Floats, exponents: Any) -> Ints:
    """Return floor(value / 2**exponent). A tiny negative value gives -1 even if the quotient underflows."""
    with np.errstate(under="ignore"):
        scaled = values * np.ldexp(1.0, -exponents)
    return np.floor(np.where(scaled != 0, scaled, values)).astype(np.int64)


def _grids_for(low: Floats, high: Floats, dtype: np.dtype[Any]) -> Ints:
    """Return the exponent and the origin of the finest grid that covers each range, shaped (2, columns).

    Cells are wide enough that `dtype` holds their numbers exactly.
    """
    limits = np.finfo(dtype)
    with np.errstate(under="ignore"):
        finest = np.maximum(np.maximum(abs(low), abs(high)) * float(limits.eps), float(limits.tiny))
        needed = (high / 2 - low / 2) / (CELLS // 2 - _ALIGNMENT // 2 - 4)
    exponents = np.frexp(np.maximum(needed, finest))[1]
    return np.array([exponents, _numbers(low, exponents) // _ALIGNMENT * _ALIGNMENT - 1])


class Placer:
    """Finds the cells of values, given a grid for each column. Each thread needs its own."""

    def __init__(self, grids: Sequence[Grid] | Ints, dtype: np.dtype[Any]) -> None:
        exponents, origins = np.transpose(grids)
        self._grids = np.array([np.ldexp(1.0, -exponents.astype(np.int32)), origins], dtype)
        self._scratch = np.empty((3, LANES), dtype), np.zeros((4, LANES), np.uint32)

    def count(self, rows: CountedRows, counts: NDArray[Any]) -> None:
        """Add the values to `counts`, which is shaped (columns, cells)."""
        kernels.count_cells(
            rows.values, rows.repeats, rows.columns, self._grids, *self._scratch, counts.ravel()
        )

    def pick(self, rows: CountedRows, marked: NDArray[Any], picks: NDArray[Any]) -> Ints:
        """Write to `picks[i]` the positions of column i's values in `marked` cells. Return their counts."""
        sizes = np.zeros(len(rows.columns), np.int64)
        kernels.pick_from_cells(
            rows.values, rows.columns, self._grids, *self._scratch, marked.ravel(), picks, sizes
        )
        return sizes


def slices_of(rows: CountedRows, columns: range, dtype: np.dtype[Any]) -> Iterator[CountedRows]:
    """Yield the values in `columns`, with those numbered from 0, in pieces that suit the kernels."""
    values, places, repeats = rows
    if columns.start or places[-1] >= columns.stop:
        inside = slice(*places.searchsorted([columns.start, columns.stop]))
        repeats = repeats.reshape(-1, len(places))[:, inside].ravel()
        values, places = values[:, inside], places[inside] - columns.start
    width = len(places)
    step = max(1, _VALUES_AT_ONCE // max(width, 1))
    for top in range(0, len(values) if width else 0, step):
        part = as_kernel_input(values[top : top + step].astype(dtype, copy=False))
        yield CountedRows(part, places, repeats[top * width : (top + step) * width])


class Histograms:
    """Holds a histogram for each of a range of columns, and widens their grids as values arrive."""

    def __init__(self, columns: range, dtype: np.dtype[Any]) -> None:
        """`dtype` is float32 or float64."""
        self.columns, self._dtype = columns, dtype
        # The counts have 32 bits for as long as they cannot overflow, which halves the cache misses.
        self.counts: NDArray[Any] = np.zeros((len(columns), CELLS), np.uint32)
        self._most = 0
        self._low, self._high = np.full(len(columns), np.inf), np.full(len(columns), -np.inf)
        self._grids = np.zeros((len(columns), 2), np.int64)
        self._placer = Placer(self._grids, dtype)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"counts": self.counts.astype(np.min_scalar_type(self.counts.max()))}

    def grid(self, place: int) -> Grid:
        return Grid(*self._grids[place].tolist())

    def add(self, rows: CountedRows, seen: Moments | None = None) -> None:
        """Count the rows. Moments that already include them may be passed as `seen`, for their extremes."""
        for part in slices_of(rows, self.columns, self._dtype):
            if seen:
                columns = part.columns + self.columns.start
                self._cover(part.columns, seen.min[columns], seen.max[columns])
            else:
                self._cover(part.columns, *_extremes(part.values))
            self._expect(int(part.repeats.sum()) if len(part.repeats) else len(part.values))
            self._placer.count(part, self.counts)

    def merge(self, other: Histograms) -> None:
        self._expect(other._most)
        self._cover(np.arange(len(self.columns)), other._low, other._high)
        for place, counts in enumerate(other.counts):
            self._pour(place, counts, other.grid(place))

    def _expect(self, more: int) -> None:
        """Switch to 64-bit counts if `more` values could overflow a 32-bit one."""
        self._most += more
        if self._most >= _NARROW_COUNTS:
            self.counts = self.counts.astype(np.int64, copy=False)

    def _cover(self, places: Ints, low: Floats, high: Floats) -> None:
        """Widen the grids of some columns to hold these extremes, and move their counts to the new cells."""
        wider = (low < self._low[places]) | (high > self._high[places])
        if not wider.any():
            return
        places = places[wider]
        low = self._low[places] = np.minimum(self._low[places], low[wider])
        high = self._high[places] = np.maximum(self._high[places], high[wider])
        before, self._grids[places] = self._grids[places], _grids_for(low, high, self._dtype).T
        moved = (before != self._grids[places]).any(axis=1)
        for place, grid in zip(places[moved].tolist(), before[moved].tolist(), strict=True):
            if grid[1]:  # No origin is 0 once it has been set.
                counts, self.counts[place] = self.counts[place].copy(), 0
                self._pour(place, counts, Grid(*grid))
        if moved.any():
            self._placer = Placer(self._grids, self._dtype)

    def _pour(self, place: int, counts: Ints, finer: Grid) -> None:
        """Add counts that were made on a finer grid to the histogram of one column."""
        grid, cells = self.grid(place), np.flatnonzero(counts[1:-1]) + 1
        if len(cells):
            joined = ((cells + finer.origin) >> min(grid.exponent - finer.exponent, 63)) - grid.origin
            np.add.at(self.counts[place], joined, counts[cells].astype(self.counts.dtype))


def _extremes(values: NDArray[Any]) -> tuple[Floats, Floats]:
    """Return the least and the greatest finite value of each column."""
    moments = Moments(values.shape[1])
    if not moments.add(values):
        moments = Moments(values.shape[1])
        moments.add_finite(values)
    return moments.min, moments.max
