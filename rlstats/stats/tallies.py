"""Gather what one pass over the data finds for quantiles. `quantiles.py` explains the method and its terms.

Each worker fills a *tally* of its own, and the tallies are merged at the end of the pass.

A histogram is gathered without knowing its column's range beforehand. Its cells are all the same power of two
wide, and its *grid* of cells depends only on the minimum and maximum so far. When the range grows, each new
cell is made of whole old cells, so the counts carry over exactly. They therefore come out the same in any
order of the data, and with any number of workers.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
from numpy.typing import NDArray

from rlstats.aliases import Flags, Floats, Ints
from rlstats.kernels.cells import CELLS, LANES, count_cells, pick_from_cells
from rlstats.kernels.ranks import count_between, count_bytes, deal_out, look_up
from rlstats.stats.moments import Moments, as_kernel_input
from rlstats.stats.tables import CountedRows, Table

_LOOKUP_CELLS = 16384
MAX_SPLITTERS = 60_000  # Their numbers must fit 16 bits.
_JITTERS = 16381
_RUN = 512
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
        count_cells(rows.values, rows.repeats, rows.columns, self._grids, *self._scratch, counts.ravel())

    def pick(self, rows: CountedRows, marked: NDArray[Any], picks: NDArray[Any]) -> Ints:
        """Write to `picks[i]` the positions of column i's values in `marked` cells. Return their counts."""
        sizes = np.zeros(len(rows.columns), np.int64)
        pick_from_cells(rows.values, rows.columns, self._grids, *self._scratch, marked.ravel(), picks, sizes)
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


class Tally(Protocol):
    def merge(self, other: Self) -> None: ...


@dataclass
class Allowance:
    """Counts down the bytes of values that the workers of one process may still keep in memory."""

    left: float

    def grants(self, size: int) -> bool:
        self.left -= size
        return self.left >= 0


class Sample:
    """Keeps a random share `rate` of each column's values, and a histogram of all of them.

    If `rate` is 1, it keeps every value and needs no histogram.
    """

    def __init__(self, columns: range, rate: float, dtype: np.dtype[Any], allowance: Allowance) -> None:
        self.histograms = Histograms(columns, dtype) if rate < 1 else None
        self.columns, self.rate, self._allowance = columns, rate, allowance
        self.overflowed = False
        self._groups: dict[bytes, list[NDArray[Any]]] = {}

    def add(self, table: Table, seed: int, seen: Moments | None = None) -> None:
        """Add a table's rows. `seen`, if given, are moments that already include them.

        `seed` depends on the table alone, so the sample is the same whichever worker gets it.
        """
        if self.histograms and (counted := getattr(table, "counted", None)):
            self.histograms.add(counted)
        elif self.histograms:
            self.histograms.add(CountedRows(*table), seen)
        values, columns = table
        if self.rate < 1:
            values = values.take(_one_from_each_stretch(len(values), self.rate, seed), axis=0)
        if columns[0] < self.columns.start or columns[-1] >= self.columns.stop:
            inside = (columns >= self.columns.start) & (columns < self.columns.stop)
            values, columns = values[:, inside], columns[inside]
        self.overflowed |= not self._allowance.grants(values.nbytes)
        if values.size and not self.overflowed:
            self._groups.setdefault(columns.tobytes(), []).append(values.T.copy())

    def merge(self, other: Sample) -> None:
        if self.histograms and other.histograms:
            self.histograms.merge(other.histograms)
        self.overflowed |= other.overflowed
        for key, pieces in other._groups.items():
            self._groups.setdefault(key, []).extend(pieces)

    def take(self) -> list[list[NDArray[Any]]]:
        """Return each column's values as a list of arrays, and empty the sample."""
        rows: list[list[NDArray[Any]]] = [[] for _ in self.columns]
        while self._groups:
            key, pieces = self._groups.popitem()
            for i, column in enumerate(np.frombuffer(key, np.int64).tolist()):
                rows[column - self.columns.start] += [piece[i] for piece in pieces]
        return rows


def in_order(pieces: list[NDArray[Any]]) -> NDArray[Any]:
    """Return the finite values of several arrays as one sorted array."""
    values = as_kernel_input(np.concatenate(pieces or [np.empty(0)]))
    values.sort()
    if len(values) and not np.isfinite(values[[0, -1]]).all():
        return values[values.searchsorted(-np.inf, "right") : values.searchsorted(np.inf)]
    return values


def _one_from_each_stretch(rows: int, rate: float, seed: int) -> NDArray[np.int64]:
    """Choose one row at random from every 1 / `rate` consecutive rows.

    That covers the table as evenly as a fixed stride would, but cannot fall into step with periodic data.
    """
    count = int(rows * rate) + 1
    start = seed * 7919 % _JITTERS
    positions = _jittered(1 << (count + _JITTERS).bit_length())[start : start + count] - start
    chosen = (positions / rate).astype(np.int64)
    return chosen[chosen < rows]


@functools.cache
def _jittered(count: int) -> Floats:
    """Return each whole number below `count`, plus a pseudo-random fraction.

    The fractions come from SplitMix64, since importing NumPy's generators takes as long as scanning 200 MB.
    """
    state = np.arange(1, count + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        state = (state ^ (state >> np.uint64(shift))) * np.uint64(factor)
    return np.arange(count) + (state >> np.uint64(40)) / 2.0**24


class ByteHistogram:
    """Counts how often each of the 256 values occurs, which gives exact quantiles of 8-bit columns."""

    def __init__(self, columns: range) -> None:
        self.columns = columns
        self.counts: Ints = np.zeros((len(columns), 256), np.int64)

    def add(self, table: Table, seed: int, seen: Moments | None = None) -> None:
        places = np.where(table.columns < self.columns.stop, table.columns - self.columns.start, -1)
        count_bytes(np.ascontiguousarray(table.values).view(np.uint8), places, self.counts)

    def merge(self, other: ByteHistogram) -> None:
        self.counts += other.counts


class Request(NamedTuple):
    """Says what a pass is to count and keep in one column."""

    column: int
    grid: Grid
    marked: Flags
    """For each cell of the grid, whether the pass looks at its values."""
    splitters: Floats
    keep: Flags
    """For each splitter, whether to keep the values in the gap below it."""


class Splitters:
    """Holds the requests for some of `columns` as the flat arrays that the kernels take.

    A column's *place* is the position of its request. A look-up table for each place leads from a value to
    the few splitters that it has to be compared with.
    """

    def __init__(self, columns: range, requests: Sequence[Request]) -> None:
        self.columns, self.places = columns, np.zeros(len(columns), np.int64)
        self.cell_grids, self.marked = [Grid(0, 0)] * len(columns), np.zeros((len(columns), CELLS), np.uint8)
        self.grids, self.layout = np.zeros((len(requests), 2)), np.zeros((len(requests), 2), np.int64)
        lookups = _LOOKUP_CELLS if max(len(request.splitters) for request in requests) > 64 else 256
        self.first_in_cell = np.zeros((len(requests), lookups), np.uint16)
        values, wanted, begin = [], [], 0
        for place, (column, grid, marked, own, keep) in enumerate(requests):
            at = column - columns.start
            self.places[at], self.cell_grids[at], self.marked[at] = place, grid, marked
            low, middle, high = own[np.arange(1, 4) * len(own) // 4].tolist()
            spread, cells = max(high / 2 - low / 2, sys.float_info.min), np.empty(len(own), np.uint32)
            look_up(own, len(own), middle, spread, lookups, cells)
            in_cell = np.bincount(cells, minlength=lookups)
            reach = (1 << (int(in_cell.max()) - 1).bit_length()) // 2
            self.grids[place], self.layout[place] = (middle, spread), (begin, reach)
            self.first_in_cell[place] = np.cumsum(in_cell) - in_cell
            values.append(np.append(own, np.full(2 * reach + 1, np.inf)))
            wanted.append(np.zeros(2 * len(values[-1]), np.uint8))
            wanted[-1][: 2 * len(own) : 2] = keep
            begin += len(values[-1])
        self.wholly_marked = np.asarray(self.marked.all(axis=1))
        """For each column, whether all its cells are marked, so that its values need not be picked out."""
        self.marked[self.wholly_marked] = 0
        self.values, self.wanted = np.concatenate(values), np.concatenate(wanted)


class RankCounts:
    """Counts the marked values at and between splitters, and keeps those in the wanted gaps."""

    def __init__(self, splitters: Splitters, dtype: np.dtype[Any], allowance: Allowance) -> None:
        self._splitters, self._dtype, self._allowance = splitters, dtype, allowance
        self._placer = Placer(splitters.cell_grids, dtype)
        self.counts: Ints = np.zeros(len(splitters.wanted), np.int64)
        self.overflowed = False
        self._found: list[tuple[NDArray[np.int64], Ints, NDArray[Any]]] = []
        self._picks = np.empty((2, 0), np.uint32)
        self._scratch = np.empty(_RUN), np.empty(_RUN, np.uint32)

    def __getstate__(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("counts", "overflowed", "_found")}

    def add(self, rows: CountedRows) -> None:
        plan = self._splitters
        layout = (plan.grids, plan.layout, plan.first_in_cell, plan.values, plan.wanted)
        for part in slices_of(rows, plan.columns, self._dtype):
            flat, places = part.values.ravel(), plan.places[part.columns]
            if self._picks.shape[1] < len(flat):
                self._picks = np.empty((2, len(flat)), np.uint32)
            picks: NDArray[Any] = self._picks[0, : len(flat)].reshape(len(places), -1)
            found = self._picks[1]
            whole = plan.wholly_marked[part.columns]
            sizes = np.zeros_like(places) if whole.all() else self._placer.pick(part, plan.marked, picks)
            for i in np.flatnonzero(whole).tolist():
                picks[i], sizes[i] = np.arange(i, len(flat), len(places), dtype=np.uint32), len(part.values)
            count_between(
                flat, part.repeats, picks, sizes, places, *layout, self.counts, found, *self._scratch
            )
            found, used = found[: sizes.sum()], np.flatnonzero(sizes)
            sizes, times = sizes[used], part.repeats[found] if len(part.repeats) else 1
            if len(part.repeats):
                sizes = np.add.reduceat(times, sizes.cumsum() - sizes)
            self.overflowed |= not self._allowance.grants(int(sizes.sum()) * flat.itemsize)
            if len(found) and not self.overflowed:
                self._found.append((places[used], sizes, flat[found].repeat(times)))

    def merge(self, other: RankCounts) -> None:
        self.counts += other.counts
        self.overflowed |= other.overflowed
        self._found += other._found

    def found_by_place(self, places: int) -> list[NDArray[Any]]:
        """Return the values that were kept for each request, unsorted, and empty the tally."""
        totals = np.zeros(places, np.int64)
        for own, sizes, _ in self._found:
            totals[own] += sizes
        cursors = np.cumsum(totals) - totals
        values = np.empty(totals.sum(), self._dtype)
        while self._found:
            own, sizes, found = self._found.pop()
            deal_out(found, own, sizes, cursors, values)
        return np.split(values, cursors[:-1])
