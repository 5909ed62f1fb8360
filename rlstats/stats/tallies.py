"""What one pass over the data gathers for quantiles. Each thread fills its own tally, and tallies add up.

The first pass gathers a `Sample` with its `Histograms`, or `ByteCounts`. Later passes gather `GapCounts`.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rlstats.aliases import Flags, Floats, Ints
from rlstats.kernels import quantiles as kernels
from rlstats.kernels.quantiles import CELLS, LANES
from rlstats.stats.moments import Moments, as_kernel_input
from rlstats.stats.reduction import CountedRows, Table

# A grid starts at a multiple of this many cells, so that a falling minimum seldom moves it.
_ALIGNMENT = 1024
_VALUES_AT_ONCE, _NARROW_COUNTS = 1 << 19, 1 << 32
_JITTERS = 16381


@dataclass
class Allowance:
    """The bytes that the threads of one process may still hold on to."""

    left: float

    def grants(self, size: int) -> bool:
        self.left -= size
        return self.left >= 0


class Grid(NamedTuple):
    """Cell i holds the values from `(origin + i) * 2**exponent` up to those of the next cell."""

    exponent: int
    origin: int

    def cells_of(self, values: NDArray[Any]) -> Ints:
        return _cell_numbers(values.astype(np.float64), self.exponent) - self.origin

    def edges_of(self, cells: Ints) -> Floats:
        return np.asarray(np.ldexp((cells + self.origin).astype(np.float64), self.exponent))


def _cell_numbers(values: Floats, exponents: Any) -> Ints:
    with np.errstate(under="ignore"):
        scaled = values * np.ldexp(1.0, -exponents)
    return np.floor(np.where(scaled != 0, scaled, values)).astype(np.int64)


def _grids_for(low: Floats, high: Floats, dtype: np.dtype[Any]) -> Ints:
    """Return an exponent and an origin for each column. Cell numbers stay exact in `dtype`."""
    limits = np.finfo(dtype)
    with np.errstate(under="ignore"):
        finest = np.maximum(np.maximum(abs(low), abs(high)) * float(limits.eps), float(limits.tiny))
        needed = (high / 2 - low / 2) / (CELLS // 2 - _ALIGNMENT // 2 - 4)
    exponents = np.frexp(np.maximum(needed, finest))[1]
    return np.transpose([exponents, _cell_numbers(low, exponents) // _ALIGNMENT * _ALIGNMENT - 1])


def _kernel_arguments(grids: Ints, dtype: np.dtype[Any]) -> tuple[Any, Any, Any]:
    """Return the grids as the kernels take them, and the kernels' two scratch arrays."""
    scales = np.array([np.ldexp(1.0, -grids[:, 0].astype(np.int32)), grids[:, 1]], dtype)
    return scales, np.empty((3, LANES), dtype), np.zeros((4, LANES), np.uint32)


def _pieces(rows: CountedRows, columns: range, dtype: np.dtype[Any]) -> Iterator[CountedRows]:
    """Yield the part that lies within `columns`, numbered from their start, as the kernels take it."""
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
    """A fine, even histogram of each column, gathered before the column's range is known.

    A column's grid depends on its extremes alone, and a grid for a wider range only joins whole cells. So the
    counts come out the same in whatever order the tables arrive, and whichever thread gets them.
    """

    def __init__(self, columns: range, dtype: np.dtype[Any]) -> None:
        self._columns, self._dtype = columns, dtype
        # The counts are narrow for as long as they cannot overflow, which halves the misses of the cache.
        self.counts: NDArray[Any] = np.zeros((len(columns), CELLS), np.uint32)
        self._most = 0
        self.extremes = np.repeat([[np.inf], [-np.inf]], len(columns), axis=1)
        self.grids = np.zeros((len(columns), 2), np.int64)
        self._arguments = _kernel_arguments(self.grids, dtype)

    def __getstate__(self) -> dict[str, Any]:
        """Send the counts to another rank in as few bytes as hold them."""
        return vars(self) | {"counts": self.counts.astype(np.min_scalar_type(self.counts.max()))}

    def add(self, rows: CountedRows) -> None:
        for values, places, repeats in _pieces(rows, self._columns, self._dtype):
            if not (moments := Moments(len(places))).add(values):
                (moments := Moments(len(places))).add_finite(values)
            self._make_room(places, moments.min, moments.max, int(repeats.sum()) or len(values))
            kernels.count_cells(values, repeats, places, *self._arguments, self.counts.ravel())

    def merge(self, other: Histograms) -> None:
        self._make_room(np.arange(len(self._columns)), other.extremes[0], other.extremes[1], other._most)
        for place, counts in enumerate(other.counts):
            self._pour(place, counts, Grid(*other.grids[place].tolist()))

    def _make_room(self, places: Ints, low: Floats, high: Floats, count: int) -> None:
        """Widen some columns' grids and counts, so that they can take `count` values from `low` to `high`."""
        self._most += count
        if self._most >= _NARROW_COUNTS:
            self.counts = self.counts.astype(np.int64, copy=False)
        wider = (low < self.extremes[0, places]) | (high > self.extremes[1, places])
        if not wider.any():
            return
        places = places[wider]
        low = self.extremes[0, places] = np.minimum(self.extremes[0, places], low[wider])
        high = self.extremes[1, places] = np.maximum(self.extremes[1, places], high[wider])
        before, self.grids[places] = self.grids[places], _grids_for(low, high, self._dtype)
        moved = (before != self.grids[places]).any(axis=1)
        for place, grid in zip(places[moved].tolist(), before[moved].tolist(), strict=True):
            if grid[1]:  # No origin is 0 once it has been set.
                counts, self.counts[place] = self.counts[place].copy(), 0
                self._pour(place, counts, Grid(*grid))
        if moved.any():
            self._arguments = _kernel_arguments(self.grids, self._dtype)

    def _pour(self, place: int, counts: Ints, finer: Grid) -> None:
        """Add counts that were taken on a finer grid to a column."""
        (exponent, origin), cells = self.grids[place].tolist(), np.flatnonzero(counts[1:-1]) + 1
        if len(cells):
            joined = ((cells + finer.origin) >> min(exponent - finer.exponent, 63)) - origin
            np.add.at(self.counts[place], joined, counts[cells].astype(self.counts.dtype))


class Sample:
    """A random share of each column's values, with its histogram; or all its values, if `rate` is 1."""

    def __init__(self, columns: range, rate: float, dtype: np.dtype[Any], allowance: Allowance) -> None:
        self.histograms = Histograms(columns, dtype) if rate < 1 else None
        self._columns, self._rate, self._allowance = columns, rate, allowance
        self.overflowed = False
        self._held: dict[bytes, list[NDArray[Any]]] = {}
        """Tables of shape (columns, rows), by the numbers of their columns."""

    def add(self, table: Table, seed: int) -> None:
        """`seed` identifies the table, so that the sample is the same whichever thread gets it."""
        values, columns = table
        if self.histograms:
            self.histograms.add(getattr(table, "counted", None) or CountedRows(values, columns))
            values = values.take(_sampled_rows(len(values), self._rate, seed), axis=0)
        inside = slice(*columns.searchsorted([self._columns.start, self._columns.stop]))
        values, columns = values[:, inside], columns[inside]
        self.overflowed |= not self._allowance.grants(values.nbytes)
        if values.size and not self.overflowed:
            self._held.setdefault(columns.tobytes(), []).append(values.T.copy())

    def merge(self, other: Sample) -> None:
        if self.histograms and other.histograms:
            self.histograms.merge(other.histograms)
        self.overflowed |= other.overflowed
        for key, tables in other._held.items():
            self._held.setdefault(key, []).extend(tables)

    def by_column(self) -> dict[int, list[NDArray[Any]]]:
        """Return the pieces of each column."""
        pieces: dict[int, list[NDArray[Any]]] = {column: [] for column in self._columns}
        for key, tables in self._held.items():
            for row, column in enumerate(np.frombuffer(key, np.int64).tolist()):
                pieces[column] += [table[row] for table in tables]
        return pieces


def sorted_finite(pieces: list[NDArray[Any]]) -> NDArray[Any]:
    values = as_kernel_input(np.concatenate(pieces or [np.empty(0)]))
    values.sort()
    infinity = values.dtype.type(np.inf)
    return values[values.searchsorted(-infinity, "right") : values.searchsorted(infinity)]


def _sampled_rows(rows: int, rate: float, seed: int) -> Ints:
    """Return one random row from each stretch of 1 / rate: as even as a stride, but blind to any period."""
    count, start = int(rows * rate) + 1, seed * 7919 % _JITTERS
    positions = _jittered(1 << (count + _JITTERS).bit_length())[start : start + count] - start
    chosen = (positions / rate).astype(np.int64)
    return chosen[chosen < rows]


@functools.cache
def _jittered(count: int) -> Floats:
    """Return i plus a random fraction, for each i.

    This is SplitMix64, since importing NumPy's generators takes as long as scanning 200 MB.
    """
    state = np.arange(1, count + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        state = (state ^ (state >> np.uint64(shift))) * np.uint64(factor)
    return np.arange(count) + (state >> np.uint64(40)) / 2.0**24


class ByteCounts:
    """How often each of the 256 bytes occurs, which is all there is to know about an 8-bit column."""

    overflowed = False

    def __init__(self, columns: range) -> None:
        self._columns = columns
        self.counts: Ints = np.zeros((len(columns), 256), np.int64)

    def add(self, table: Table, seed: int) -> None:
        places = np.where(table.columns < self._columns.stop, table.columns - self._columns.start, -1)
        kernels.count_bytes(np.ascontiguousarray(table.values).view(np.uint8), places, self.counts)

    def merge(self, other: ByteCounts) -> None:
        self.counts += other.counts


class Request(NamedTuple):
    """Asks a pass to count the values of some columns between `edges`, and to keep those of some gaps."""

    columns: list[int]
    edges: NDArray[Any]
    keep: Flags
    grid: Grid | None
    cells: Ints | None
    """If there is a grid, only the values in these cells of it are counted."""


class Gaps:
    """The requests for a range of columns, laid end to end for the kernels. All or none have a grid."""

    def __init__(self, columns: range, requests: Sequence[Request]) -> None:
        self.columns, self.dtype = columns, requests[0].edges.dtype
        self.grids = np.zeros((len(columns), 2), np.int64)
        self.marked = np.zeros((len(columns) if requests[0].grid else 0, CELLS), np.uint8)
        # Each column has a gap before its first edge and one after its last, for what is not finite.
        edges, keep = [np.array([-np.inf], self.dtype)] * len(columns), [np.zeros(1, bool)] * len(columns)
        for request in requests:
            for place in (column - columns.start for column in request.columns):
                edges[place] = np.append(edges[place], request.edges)
                keep[place] = np.pad(request.keep, 1)
                if request.grid:
                    self.grids[place], self.marked[place, request.cells] = request.grid, 1
        self.starts = np.cumsum([0, *map(len, edges)])
        self.edges, self.keep = np.concatenate(edges), np.concatenate(keep)


class GapCounts:
    """How many values lie in each of the requested gaps, and the values themselves where they are wanted."""

    def __init__(self, gaps: Gaps, allowance: Allowance) -> None:
        self._gaps, self._allowance = gaps, allowance
        self._arguments = _kernel_arguments(gaps.grids, gaps.dtype)
        self._picks = np.empty((2, _VALUES_AT_ONCE), np.uint32)
        self._scratch = np.empty(LANES, gaps.dtype), np.empty((2, LANES), np.uint32)
        self._counts: Ints = np.zeros(len(gaps.edges), np.int64)
        self._kept: list[tuple[NDArray[Any], NDArray[np.uint16]]] = []
        """Values, with the column of each."""
        self.overflowed = False

    def __getstate__(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("_counts", "_kept", "overflowed")}

    def add(self, rows: CountedRows) -> None:
        gaps, picks = self._gaps, self._picks
        for values, places, repeats in _pieces(rows, gaps.columns, gaps.dtype):
            size = kernels.pick_from_cells(values, places, *self._arguments, gaps.marked.ravel(), picks)
            layout = (gaps.starts, gaps.edges, gaps.keep, self._counts, *self._scratch)
            size = kernels.count_in_gaps(values.ravel(), repeats, picks, size, *layout)
            kept = picks[:, :size].repeat(repeats[picks[0, :size]], 1) if len(repeats) else picks[:, :size]
            self.overflowed |= not self._allowance.grants(kept.shape[1] * (values.itemsize + 2))
            if size and not self.overflowed:
                self._kept.append((values.take(kept[0]), kept[1].astype(np.uint16)))

    def merge(self, other: GapCounts) -> None:
        self._counts += other._counts
        self._kept += other._kept
        self.overflowed |= other.overflowed

    def by_column(self) -> tuple[dict[int, Ints], dict[int, NDArray[Any]]]:
        """Return the counts in each column's requested gaps, and its kept values. It empties the tally."""
        gaps = self._gaps
        sizes = np.add.reduceat(self._counts * gaps.keep * (not self.overflowed), gaps.starts[:-1])
        cursors, values = np.cumsum(sizes) - sizes, np.empty(sizes.sum(), gaps.dtype)
        while self._kept and not self.overflowed:
            kernels.deal_out(*self._kept.pop(), cursors, values)
        counts = [own[1:-1] for own in np.split(self._counts, gaps.starts[1:-1])]
        kept = np.split(values, cursors[:-1])
        return dict(zip(gaps.columns, counts, strict=True)), dict(zip(gaps.columns, kept, strict=True))
