"""Find exact quantiles in bounded memory.

The values of a column are known as counts in gaps: gap k holds the values from `edges[k]` up to, but not
including, `edges[k + 1]`. A gap that ends at the very next float is *single*, since it can hold one value
only. A quantile is found once its rank lies in a single gap.

The first gaps are the cells of a histogram. Each further pass looks at the *open* gaps: those that hold a
wanted rank, and those with too many values for the stored distribution. It keeps their values if there is
room, and otherwise counts them between finer edges. A random sample proposes those edges, so that one such
pass is nearly always enough. The sample decides the number of passes, never the answer.
"""

from __future__ import annotations

import bisect
import functools
import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rlstats.aliases import Flags, Floats, Ints
from rlstats.stats.distribution import FRESH_GAP, RANK_ERROR, Ranks, interpolate, neighbours
from rlstats.stats.mixture import shares_of
from rlstats.stats.tallies import Grid, Request

Reals = NDArray[Any]
"""An array of float32 or float64."""

# A sample is cut at this many of its values, which leaves gaps well below the widest that is allowed.
_SAMPLE_EDGES = 1536
# Values are kept within this many standard errors of where the sample puts a quantile.
_MARGIN = 4.2


class ColumnResult(NamedTuple):
    quantiles: list[float]
    ranks: Ranks


def from_sorted(values: NDArray[Any], levels: Sequence[float]) -> ColumnResult:
    """Return the result for a column that was held whole."""
    points = _distinct(values[:: max(1, int(len(values) * FRESH_GAP))], values[-1:])
    below, at_most = values.searchsorted(points), values.searchsorted(points, "right")
    ranks = Ranks(points.astype(np.float64) + 0.0, below, at_most)
    return _result(ranks, {rank: float(values[rank]) for rank in _wanted_ranks(len(values), levels)}, levels)


def from_byte_counts(counts: Ints, signed: bool, levels: Sequence[float]) -> ColumnResult:
    """Return the result for an 8-bit column, given how often each of the 256 bytes occurs."""
    counts = np.roll(counts, 128) if signed else counts
    seen = np.flatnonzero(counts)
    at_most = np.cumsum(counts[seen])
    return _from_ranks(
        Ranks((seen - 128 * signed).astype(np.float64), at_most - counts[seen], at_most), levels
    )


class Search:
    """The gaps of one column between passes. A mixture has several parts, each with its own counts."""

    def __init__(self, columns: list[int], edges: Reals, below: Ints, grid: Grid | None = None) -> None:
        """`below[p, k]` is how many values of `columns[p]` are less than `edges[k]`.

        With the `grid` of the column's histogram, a pass looks only at the cells of the open gaps.
        """
        self.columns, self._edges, self._below, self._grid = columns, edges, below, grid
        self._plan()

    def _open(self) -> Flags:
        """Return which gaps must be single before the search is done."""
        raise NotImplementedError

    def _values_to_isolate(self, kept: Sequence[Reals], before: Ints) -> Reals:
        """Return those of the sorted `kept` values that should get a single gap each.

        `before[p, k]` is how many of `kept[p]` are less than edge k.
        """
        raise NotImplementedError

    def _plan(self) -> None:
        """Plan the next pass to keep all values of the open gaps."""
        self._unsettled = self._open() & ~_is_single(self._edges)
        self._next_edges, self._keep, self._is_guess = self._edges, self._unsettled, False
        self.done = not self._unsettled.any()
        self.cost = int(np.diff(self._below)[:, self._keep].sum())
        """How many values the next pass would keep."""

    def keep_nothing(self) -> None:
        """Plan the next pass to cut the open gaps finer instead, since there is no room for their values."""
        if not self._is_guess:
            gaps = np.flatnonzero(self._unsettled)
            parts = min(max(8192 // len(gaps), 2), 1024)
            self._next_edges = _distinct(self._edges, *(_evenly(self._edges[k : k + 2], parts) for k in gaps))
        self._keep = np.zeros(len(self._next_edges) - 1, bool)

    def request(self) -> Request:
        """Return what the next pass is to find out."""
        lows = self._next_edges[:-1]
        if self._grid is None:
            self._asked = np.ones(len(lows), bool)
            return Request(self.columns, self._next_edges, self._keep, None, None)
        cells = self._grid.cells_of(self._edges[:-1][self._unsettled])
        self._asked = np.isin(self._grid.cells_of(lows), cells)
        edges = np.append(lows[self._asked], self._next_edges[-1:])
        return Request(self.columns, edges, self._keep[self._asked], self._grid, cells)

    def learn(self, counted: Sequence[Ints], kept: Sequence[Reals] | None) -> bool:
        """Take each part's counts in the requested gaps, and its kept values unless they overflowed.

        Return False if the counts contradict those of the earlier passes.
        """
        edges, known = self._next_edges, self._next_edges.searchsorted(self._edges)
        counts = np.zeros((len(self.columns), len(edges) - 1), np.int64)
        counts[:, known[:-1]] = np.diff(self._below)
        counts[:, self._asked] = counted
        below = _running_sums(counts)
        if not np.array_equal(below[:, known], self._below):
            return False
        self._edges, self._below = edges, below
        if kept is not None and self._keep.any():
            kept, before = [np.sort(own) for own in kept], _running_sums(counts * self._keep)
            self._edges = _distinct(edges, _with_next(self._values_to_isolate(kept, before)))
            # Of the values below a new edge, those that were not kept lie below the old edge before it.
            not_kept = (below - before)[:, edges.searchsorted(self._edges, "right") - 1]
            self._below = not_kept + [own.searchsorted(self._edges) for own in kept]
        self._plan()
        return True


class ColumnSearch(Search):
    """Finds the quantiles of `np.quantile`, and the distribution that is stored for merges."""

    def __init__(
        self, column: int, grid: Grid, counts: Ints, extremes: Reals, sample: Reals, levels: Sequence[float]
    ) -> None:
        """`counts` are those of the cells of `grid`. `sample` is sorted, and has the dtype of `extremes`."""
        cells, total = np.flatnonzero(counts), int(counts.sum())
        self._levels, self._widest = levels, 1.5 * FRESH_GAP * total
        self._wanted = np.array([0, total - 1, *_wanted_ranks(total, levels)])
        inner = grid.edges_of(cells[1:]).astype(extremes.dtype)
        edges = np.concatenate([extremes[:1], inner, _next(extremes[1:])])
        super().__init__([column], edges, _running_sums(counts[None, cells]), grid)
        if len(sample):
            self._plan_from(sample)

    def _plan_from(self, sample: Reals) -> None:
        """Plan to cut the crowded cells at sampled values, and to keep only what is near a wanted rank."""
        edges, below = self._edges, self._below[0]
        counts, total = np.diff(below), below[-1]
        points = sample[:: max(1, len(sample) // _SAMPLE_EDGES)]
        points = points[counts[edges.searchsorted(points, "right") - 1] > self._widest]
        ties = points[sample.searchsorted(points, "right") - sample.searchsorted(points) > 1]
        self._next_edges = finer = _distinct(edges, points, _next(ties))
        # Guess the rank of each new edge from the share of its cell's sample that is less.
        cell, sampled = edges[:-1].searchsorted(finer, "right") - 1, sample.searchsorted(edges)
        share = (sample.searchsorted(finer) - sampled[cell]) / np.maximum(np.diff(sampled), 1)[cell]
        guess = np.append((below[cell] + counts[cell] * share)[:-1], total)
        levels = self._wanted / total
        margins = (_MARGIN * np.sqrt(len(sample) * levels * (1 - levels)) + 8) * total / len(sample)
        # A small sample, as of a small group, would leave some gaps too wide. Then all are kept.
        near = np.full(len(finer) - 1, len(sample) < 16 * _SAMPLE_EDGES)
        for rank, margin in zip(self._wanted, margins, strict=True):
            near[guess[1:].searchsorted(rank - margin) : guess.searchsorted(rank + margin, "right")] = True
        self._keep, self._is_guess = near & self._unsettled[cell[:-1]] & ~_is_single(finer), True
        self.cost = int(np.diff(guess)[self._keep].sum())

    def _open(self) -> Flags:
        is_open: Flags = np.diff(self._below[0]) > self._widest
        is_open[self._below[0].searchsorted(self._wanted, "right") - 1] = True
        return is_open

    def _values_to_isolate(self, kept: Sequence[Reals], before: Ints) -> Reals:
        below, starts, step = self._below[0], before[0], max(1, int(self._widest / 2))
        gaps = below.searchsorted(self._wanted, "right") - 1
        places = [(starts[gaps] + self._wanted - below[gaps])[self._keep[gaps]]]
        for gap in np.flatnonzero(np.diff(starts) > self._widest):
            places.append(np.arange(starts[gap], starts[gap + 1], step))
        return kept[0].take(np.concatenate(places))

    def result(self) -> ColumnResult:
        below, at_most = self._below[0, :-1], self._below[0, 1:]
        filled = below < at_most
        # The values of a wider gap may all lie above its edge.
        at_most = np.where(_is_single(self._edges), at_most, below)
        values = self._edges[:-1].astype(np.float64) + 0.0
        return _from_ranks(Ranks(values[filled], below[filled], at_most[filled]), self._levels)


class MixtureSearch(Search):
    """Finds the smallest value at which the cumulative weight of several parts reaches each level."""

    def __init__(
        self, parts: dict[int, tuple[int, float]], rough: Ranks, dtype: np.dtype[Any], levels: Sequence[float]
    ) -> None:
        """`parts` gives the count and the weight of each column. `rough` is the mixture's distribution."""
        counts, weights = zip(*parts.values(), strict=True)
        # In whole numbers, since rounding would pick a side where a level lies on the edge between two parts.
        each = [share / count for share, count in zip(shares_of(weights), counts, strict=True)]
        whole = math.lcm(*(weight.denominator for weight in each))
        self._each = [int(weight * whole) for weight in each]
        self._goals = [max(math.ceil(Fraction(str(level)) * whole), 1) for level in levels]
        points = rough.values.astype(dtype)
        edges = np.append(points[:1], _next(points[-1:]))
        super().__init__(list(parts), edges, _running_sums(np.array(counts)[:, None]))
        # The distribution puts each quantile between two of its points.
        goals = np.array(levels) * rough.count
        firsts = (rough.below.searchsorted(goals * (1 - 1e-6)) - 1).clip(0)
        lasts = rough.at_most.searchsorted(goals * (1 + 1e-6)).clip(0, len(points) - 1)
        near = [points[first : last + 1] for first, last in zip(firsts, lasts, strict=True)]
        self._next_edges = finer = _distinct(edges, *map(_with_next, near))
        within = (finer[:-1, None] >= points[firsts]) & (finer[:-1, None] < points[lasts])
        self._keep, self._is_guess = within.any(axis=1) & ~_is_single(finer), True
        self.cost = int(4 * RANK_ERROR * len(levels) * sum(counts))

    def _weight(self, counts: Ints) -> int:
        return sum(count * each for count, each in zip(counts.tolist(), self._each, strict=True))

    def _gaps(self) -> list[int]:
        """Return the gap that holds each quantile."""
        return [bisect.bisect_left(self._below.T, goal, key=self._weight) - 1 for goal in self._goals]

    def _open(self) -> Flags:
        return np.isin(np.arange(len(self._edges) - 1), self._gaps())

    def _values_to_isolate(self, kept: Sequence[Reals], before: Ints) -> Reals:
        def weight_up_to(gap: int, value: float) -> int:
            at_most = [own.searchsorted(value, "right") for own in kept]
            return self._weight(self._below[:, gap] - before[:, gap] + at_most)

        found = []
        for gap, goal in zip(self._gaps(), self._goals, strict=True):
            if self._keep[gap]:
                inside = _distinct(
                    *(own[a:b] for own, (a, b) in zip(kept, before[:, gap : gap + 2], strict=True))
                )
                found.append(
                    inside[bisect.bisect_left(inside, goal, key=functools.partial(weight_up_to, gap))]
                )
        return np.array(found, self._edges.dtype)

    def quantiles(self) -> Floats:
        return self._edges[self._gaps()].astype(np.float64) + 0.0


def _wanted_ranks(count: int, levels: Sequence[float]) -> set[int]:
    return {rank for level in levels for rank in neighbours(level, count)[:2]} if count else set()


def _from_ranks(ranks: Ranks, levels: Sequence[float]) -> ColumnResult:
    """Return the result from a distribution that is exact at the wanted ranks."""
    wanted = _wanted_ranks(ranks.count, levels)
    known = {rank: float(ranks.values[ranks.at_most.searchsorted(rank, "right")]) for rank in wanted}
    return _result(ranks, known, levels)


def _result(ranks: Ranks, known: dict[int, float], levels: Sequence[float]) -> ColumnResult:
    if not ranks.count:
        return ColumnResult([np.nan] * len(levels), ranks)
    around = [neighbours(level, ranks.count) for level in levels]
    quantiles = [interpolate(known[lower], known[upper], share) for lower, upper, share in around]
    return ColumnResult(quantiles, ranks.thinned(FRESH_GAP))


def _running_sums(counts: Ints) -> Ints:
    """Turn (parts, gaps) counts into (parts, edges) counts of the values below each edge."""
    return np.insert(counts.cumsum(axis=1, dtype=np.int64), 0, 0, axis=1)


def _distinct(*arrays: NDArray[Any]) -> NDArray[Any]:
    """Do as `np.unique` does, whose first call takes long to import what it needs."""
    values = np.sort(np.concatenate(arrays))
    return values[np.append(True, values[1:] != values[:-1])] if len(values) else values


def _next(values: Reals) -> Reals:
    with np.errstate(all="ignore"):
        following: Reals = np.nextafter(values, values.dtype.type(np.inf))
    return following


def _with_next(values: Reals) -> Reals:
    """Return the edges that give each value a single gap."""
    return np.append(values, _next(values))


def _is_single(edges: Reals) -> Flags:
    return _next(edges[:-1]) >= edges[1:]


def _evenly(ends: Reals, parts: int) -> Reals:
    """Cut a gap into parts that can hold equally many floats, so that any gap closes within a few passes."""
    integers = np.dtype(f"i{ends.itemsize}")
    first, last = (np.sign(ends).astype(integers) * abs(ends).view(integers)).tolist()
    keys = np.array([first + (last - first) * i // parts for i in range(1, parts)], integers)
    return np.asarray(np.sign(keys).astype(ends.dtype) * abs(keys).view(ends.dtype))
