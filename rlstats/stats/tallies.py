"""Gather what one pass over the data finds for quantiles. `quantiles.py` explains the method and its terms.

Each worker fills a *tally* of its own, and the tallies are merged at the end of the pass.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
from numpy.typing import NDArray

from rlstats.aliases import Flags, Floats, Ints
from rlstats.kernels.cells import CELLS
from rlstats.kernels.ranks import count_between, count_bytes, deal_out, look_up
from rlstats.stats.histograms import Grid, Histograms, Placer, slices_of
from rlstats.stats.moments import Moments, as_kernel_input
from rlstats.stats.tables import CountedRows, Table

_LOOKUP_CELLS = 16384
MAX_SPLITTERS = 60_000  # Their numbers must fit 16 bits.
_JITTERS = 16381
_RUN = 512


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
            if len(part.repeats) and len(found):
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
