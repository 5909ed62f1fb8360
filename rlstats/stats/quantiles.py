"""Find exact quantiles in bounded memory, by narrowing down where each wanted value lies.

A value's *rank* is its position among the sorted values of its column. The first pass gathers a histogram,
which shows the *cell* (bin) that holds each wanted rank, and a random sample. The next pass looks only at the
*marked* cells: those that hold a wanted rank or an extreme, and those that are *crowded*, which means too
full for the summary of the distribution that is stored with the statistics.

Values from the sample serve as *splitters*, and the stretch between two neighbouring splitters is a *gap*.
The pass counts the values at each splitter and in each gap, which gives the splitters' exact ranks, and it
keeps the values of the few gaps near each quantile. If a wanted rank falls in another gap, a further pass
keeps that gap, or splits it a thousandfold if it is too large. So the sample decides the number of passes,
and never the answer.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rlstats.aliases import Flags, Floats, Ints
from rlstats.kernels.cells import CELLS
from rlstats.stats.distribution import FRESH_GAP, Ranks, interpolate, neighbours
from rlstats.stats.tallies import MAX_SPLITTERS, Grid, Request

SAMPLE_SIZE = 1 << 16
# With this few, most entries of the splitters' look-up table hold at most one, so no search is needed.
_SPLITTERS = 1536
_SUBDIVISIONS = 1024
_SIDES: tuple[Literal["left", "right"], ...] = ("left", "right")
# Values are kept on each side of a quantile's estimate, as far as this many standard errors of its rank.
_MARGIN = 4.2


class ColumnResult(NamedTuple):
    quantiles: list[float]
    ranks: Ranks


class DataChangedError(Exception):
    """Two passes did not see the same values."""


def from_sorted(values: NDArray[Any], levels: Sequence[float]) -> ColumnResult:
    """Return the quantiles and the summary of a column whose values are all in memory, sorted."""
    ranks = _ranks_within(values, 0, step=max(1, int(len(values) * FRESH_GAP)))
    return _result(ranks, {rank: float(values[rank]) for rank in _targets(len(values), levels)}, levels)


def from_constant(value: float, count: int, levels: Sequence[float]) -> ColumnResult:
    return ColumnResult([value] * len(levels), Ranks(np.array([value]), np.array([0]), np.array([count])))


def from_histogram(counts: Ints, signed: bool, levels: Sequence[float]) -> ColumnResult:
    """Return the result for a column of bytes, from the count of each of its 256 bit patterns."""
    counts = np.roll(counts, 128) if signed else counts
    seen = np.flatnonzero(counts)
    at_most = np.cumsum(counts[seen])
    ranks = Ranks((seen - 128 * signed).astype(np.float64), at_most - counts[seen], at_most)
    return _result(ranks, {rank: ranks.value_at(rank) for rank in _targets(ranks.count, levels)}, levels)


class Search:
    """Holds what is known of one column between passes, and says what the next pass must find out."""

    def __init__(
        self,
        sample: NDArray[Any],
        grid: Grid,
        counts: Ints,
        extremes: tuple[float, float],
        levels: Sequence[float],
    ) -> None:
        """Plan the second pass from the column's sorted `sample` and the `counts` of its cells."""
        self._grid, self._levels, self._single = grid, levels, sample.dtype == np.float32
        self._cells = np.flatnonzero(counts)
        counts, total = counts[self._cells].astype(np.int64), int(counts.sum())
        self._before = np.cumsum(counts) - counts
        # The summary that is stored for merges needs narrow gaps everywhere.
        self._widest_gap = 1.5 * FRESH_GAP * total
        self._crowded = counts > self._widest_gap
        ranks = np.array(sorted(_targets(total, levels)))
        holders = self._before.searchsorted(ranks, "right") - 1
        marked = self._crowded.copy()
        marked[[0, -1, *holders]] = True
        # If over 40% of the values are marked, it is quicker to take them all than to pick them out.
        self._marked = np.full(CELLS, counts[marked].sum() > 0.4 * total)
        marked |= self._marked[0]
        self._marked[self._cells[marked]] = True
        # From here on, ranks are those among the marked values.
        self._passed_over, self._count = np.cumsum(counts * ~marked), int(counts[marked].sum())
        self._wanted = dict(zip(ranks.tolist(), (ranks - self._passed_over[holders]).tolist(), strict=True))
        self._known: dict[int, float] = {}
        self._ranks: Ranks | None = None
        self._slots: Ints | None = None
        step = max(1, len(sample) // _SPLITTERS)
        sample = sample[self._marked[grid.cells_of(sample).clip(0, CELLS - 1)]]
        self.splitters = _distinct(np.append(sample[::step], extremes))
        self.keep = np.zeros(len(self.splitters), bool)
        """For each splitter, whether the next pass keeps the values between it and the one before."""
        below, at_most = (sample.searchsorted(self.splitters.astype(sample.dtype), side) for side in _SIDES)
        after_previous = np.append(0, at_most[:-1])
        for share in (rank / self._count for rank in self._wanted.values()):
            middle, margin = share * len(sample), _MARGIN * np.sqrt(len(sample) * share * (1 - share)) + 8
            self.keep |= (below >= middle - margin) & (after_previous <= middle + margin)
        self.keep[0] = False
        self.cost = int(((below - after_previous)[self.keep].sum() + 1) * self._count / (len(sample) + 1))
        """How many values `keep` asks for: a guess before the first pass, and exact after it."""

    @property
    def done(self) -> bool:
        return self._ranks is not None and not self.keep.any()

    def request(self, column: int) -> Request:
        """Return what the next pass is to count and keep in this column."""
        marked = self._marked
        if self._slots is not None:
            # The counts at these splitters are known, so the pass need only fetch what is kept.
            cells, marked = self._grid.cells_of(self.splitters), np.zeros(CELLS, bool)
            for gap in np.flatnonzero(self.keep).tolist():
                marked[cells[gap - 1] : cells[gap] + 1] = True
        return Request(column, self._grid, marked & self._marked, self.splitters, self.keep)

    def keep_nothing(self) -> None:
        """Split the wanted gaps further in the next pass, since their values would not fit in memory."""
        if self._ranks is not None:
            gaps = np.flatnonzero(self.keep)
            parts = max(2, min(_SUBDIVISIONS, (MAX_SPLITTERS - len(self.splitters)) // (8 * len(gaps))))
            inner = [
                evenly_between(self.splitters[gap - 1], self.splitters[gap], parts, self._single)
                for gap in gaps
            ]
            self.splitters = _distinct(np.concatenate([self.splitters, *inner]))
        self.keep, self.cost, self._slots = np.zeros(len(self.splitters), bool), 0, None

    def learn(self, slots: Ints, found: NDArray[Any] | None) -> None:
        """Take in the result of a pass, and decide which gaps the next one must keep.

        For each splitter, `slots` has the count of the gap below it and then the count of values equal to it.
        `found` has the values that were kept, or is None if they did not fit in memory.
        """
        if self._slots is None:
            self._slots = slots
        elif not np.array_equal(slots[0::2][self.keep], self._slots[0::2][self.keep]):
            raise DataChangedError
        between, equal = self._slots[0::2].copy(), self._slots[1::2]
        between[0] = 0  # Only what is not finite lies outside the extremes.
        at_most = np.cumsum(between + equal)
        if at_most[-1] != self._count or not equal[0] or not equal[-1]:
            raise DataChangedError
        ranks = Ranks(self.splitters, at_most - equal, at_most)
        kept = np.where(self.keep & (found is not None), between, 0)
        values, kept_before = np.sort(found) if found is not None else np.empty(0), np.cumsum(kept) - kept
        self.keep = np.zeros(len(between), bool)
        for rank in set(self._wanted.values()) - set(self._known):
            k = int(at_most.searchsorted(rank, "right"))
            if rank >= ranks.below[k]:
                self._known[rank] = float(self.splitters[k])
            elif kept[k]:
                self._known[rank] = float(values[kept_before[k] + rank - at_most[k - 1]])
            else:
                self.keep[k] = True
        too_wide = (between > self._widest_gap) & self._touches_a_crowd()
        inner = [
            _ranks_within(values[kept_before[k] :][: kept[k]], at_most[k - 1])
            for k in np.flatnonzero(too_wide & (kept > 0))
        ]
        self.keep |= too_wide & (kept == 0)
        self.cost = int(between[self.keep].sum())
        self._ranks = Ranks(*(np.sort(np.concatenate(part)) for part in zip(ranks, *inner, strict=True)))
        self.keep |= too_wide & self.keep.any()

    def _holders(self, values: Floats) -> Ints:
        """Return, for each value, the position of the last occupied cell that begins at or below it."""
        return self._cells.searchsorted(self._grid.cells_of(values), "right") - 1

    def _touches_a_crowd(self) -> Flags:
        """Return, for each splitter, whether the gap below it overlaps a crowded cell."""
        holders, crowds = self._holders(self.splitters), np.append(0, np.cumsum(self._crowded))
        return np.append(False, crowds[holders[1:] + 1] > crowds[holders[:-1]])

    def result(self) -> ColumnResult:
        """Return the quantiles and the summary of the distribution, once the search is done.

        The summary's points are the extremes, the edges of the cells, and the values in crowded cells whose
        ranks are known.
        """
        assert self._ranks is not None
        values, below, at_most = self._ranks
        holders = self._holders(values)
        own = self._crowded[holders] & (self._cells[holders] == self._grid.cells_of(values))
        own[[0, -1]] = True
        shift, edges = self._passed_over[holders[own]], self._grid.edges_of(self._cells[1:])
        points, first = np.unique(np.append(values[own], edges), return_index=True)
        bounds = (np.append(ranks[own] + shift, self._before[1:])[first] for ranks in (below, at_most))
        known = {rank: self._known[marked_rank] for rank, marked_rank in self._wanted.items()}
        return _result(Ranks(points + 0.0, *bounds), known, self._levels)


def _ranks_within(values: NDArray[Any], before: int, step: int = 1) -> Ranks:
    """Return the ranks of every `step`th of some sorted values, given how many others lie `before` them."""
    points = _distinct(np.append(values[::step], values[-1:]))
    below, at_most = (before + values.searchsorted(points, side) for side in _SIDES)
    return Ranks(points.astype(np.float64) + 0.0, below, at_most)


def _targets(count: int, levels: Sequence[float]) -> set[int]:
    """Return the ranks of the values between which the quantiles are interpolated."""
    return {rank for level in levels for rank in neighbours(level, count)[:2]} if count else set()


def _result(ranks: Ranks, known: dict[int, float], levels: Sequence[float]) -> ColumnResult:
    if not ranks.count:
        return ColumnResult([np.nan] * len(levels), ranks)
    around = [neighbours(level, ranks.count) for level in levels]
    return ColumnResult(
        [interpolate(known[a], known[b], share) for a, b, share in around], ranks.thinned(FRESH_GAP)
    )


def _distinct(values: NDArray[Any]) -> NDArray[Any]:
    values = np.sort(values)
    return values[np.append(True, values[1:] != values[:-1])] if len(values) else values


def evenly_between(low: float, high: float, parts: int, single: bool = False) -> Floats:
    """Return splitters that cut a gap into `parts` pieces, each with equally many possible floats.

    Unlike pieces of equal width, these narrow any gap down to one value within a few passes.
    """
    floats, integers = (np.float32, np.int32) if single else (np.float64, np.int64)
    first, last = (int(np.sign(end)) * int(floats(abs(end)).view(integers)) for end in (low, high))
    keys = np.array([first + (last - first) * i // parts for i in range(1, parts)], integers)
    inner: Floats = (np.sign(keys) * np.abs(keys).view(floats)).astype(np.float64)
    return inner
