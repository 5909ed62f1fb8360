"""The exact quantiles of a mixture: the smallest value at which its cumulative weight reaches a level.

The parts' distributions bracket each quantile. A pass counts each part's values up to the bracket and keeps
the few within it. If those are too many to keep, passes that only count narrow the brackets first.
"""

from __future__ import annotations

import bisect
import math
import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any

import numpy as np

from rlstats.aliases import Floats, Ints
from rlstats.kernels.ranks import sift
from rlstats.parallel.job import Job
from rlstats.scan.feeds import Feed
from rlstats.scan.groups import Grouping
from rlstats.scan.sums import changed_between_passes
from rlstats.stats.distribution import Ranks
from rlstats.stats.field import FieldStats
from rlstats.stats.moments import as_kernel_input
from rlstats.stats.quantiles import evenly_between
from rlstats.stats.weighted import shares_of

_VALUES_AT_ONCE, _MOST_CELLS = 1 << 16, 1024
Within = Callable[[int, int, int, Floats], None]
"""Given a part, a column, the number of a level, and some of that part's values within that bracket."""


@dataclass
class _Bracket:
    """The quantile is above `low` and at most `high`."""

    low: float
    high: float
    within: int
    """At most so many values lie strictly between."""
    level: Fraction
    each: list[int]
    """The weight of one value of each part, in the units of `level`."""

    def reached(self, counts: Iterable[int]) -> bool:
        """Whether so many of each part's smallest values reach the level."""
        weight = sum(int(count) * each for count, each in zip(counts, self.each, strict=True))
        return weight >= self.level and weight > 0

    def first_reaching(self, size: int, counts: Callable[[int], Sequence[int]]) -> int:
        return bisect.bisect_left(range(size), True, key=lambda i: self.reached(counts(i)))

    def settle(self, value: float) -> None:
        self.low, self.high, self.within = value, value, 0


def _bracket(parts: Sequence[Ranks], weights: Sequence[float], level: float) -> _Bracket:
    shares = shares_of(weight * bool(part.count) for part, weight in zip(parts, weights, strict=True))
    each = [share / max(part.count, 1) for part, share in zip(parts, shares, strict=True)]
    whole = math.lcm(*(weight.denominator for weight in each))
    bracket = _Bracket(math.nan, math.nan, 0, Fraction(str(level)) * whole, [int(w * whole) for w in each])
    padded = [(p.values, np.append(0, p.at_most), np.append(p.below, p.count)) for p in parts]
    points = np.unique(np.concatenate([part.values for part in parts]))

    def fewest(i: int) -> list[int]:
        """Of each part's values, at least so many are at most point i."""
        return [int(at_most[values.searchsorted(points[i], "right")]) for values, at_most, _ in padded]

    def most(i: int) -> list[int]:
        return [int(below[values.searchsorted(points[i], "right")]) for values, _, below in padded]

    if len(points):
        high, low = bracket.first_reaching(len(points), fewest), bracket.first_reaching(len(points), most) - 1
        bracket.settle(float(points[high]))
        if high:
            bracket.low = float(points[low]) if low >= 0 else math.nextafter(points[0], -math.inf)
            before = sum(int(below[values.searchsorted(bracket.high)]) for values, _, below in padded)
            bracket.within = before - (sum(fewest(low)) if low >= 0 else 0)
    return bracket


def _room(job: Job) -> int:
    """How many values may be kept. They are in float64, and exist twice while they are put in order."""
    return job.memory // 32


class MixtureSearch:
    def __init__(
        self, feed: Feed, grouping: Grouping, weights: Sequence[float], levels: Sequence[float], job: Job
    ) -> None:
        self._feed, self._grouping, self._job = feed, grouping, job
        self._weights, self._levels, self._parts = weights, levels, len(weights)
        self._room = _room(job)

    def exact(self, mixture: FieldStats, parts: Sequence[FieldStats | None]) -> FieldStats:
        """`parts` has one entry for each group. Every rank must call this; the root gets the result."""
        team, levels, weights, width = self._job.team, self._levels, self._weights, self._feed.reduction.width
        brackets: dict[tuple[int, int], _Bracket] = {}
        nothing = Ranks(np.empty(0), *np.empty((2, 0), np.int64))
        for column in range(width if team.is_root else 0):
            ranks = [
                part.distribution.columns[column] if part and part.distribution and weight else nothing
                for part, weight in zip(parts, weights, strict=True)
            ]
            brackets |= {(column, i): _bracket(ranks, weights, level) for i, level in enumerate(levels)}
        while self._step({key: one for key, one in brackets.items() if one.within}, (width, len(levels))):
            pass
        if not team.is_root:
            return mixture
        table = np.reshape([one.high + 0.0 for one in brackets.values()], (width, len(levels))).T.copy()
        quantiles = {level: row.reshape(mixture.shape) for level, row in zip(levels, table, strict=True)}
        return replace(mixture, quantiles=quantiles, quantile_rank_error=None)

    def _step(self, open_ones: dict[tuple[int, int], _Bracket], shape: tuple[int, int]) -> bool:
        """One more pass, if the root has brackets left."""
        bounds, left = np.zeros((2, *shape)), self._room
        edges: dict[tuple[int, int], Floats] = {}
        cells = max(2, min(_MOST_CELLS, self._room // (4 * self._parts * max(len(open_ones), 1))))
        for key, one in sorted(open_ones.items(), key=lambda item: item[1].within):
            bounds[:, *key], left = (one.low, one.high), left - one.within
            if left < 0:
                edges[key] = np.unique(np.append(evenly_between(one.low, one.high, cells), one.high))
        plan = self._job.team.broadcast((bounds, edges) if open_ones else None)
        if plan is None:
            return False
        (bounds, edges), lock = plan, threading.Lock()
        # For each part: the values that were kept, or how many lie in each cell.
        seen: dict[tuple[int, int, int], list[Any]] = {}

        def take(part: int, column: int, level: int, values: Floats) -> None:
            own = edges.get((column, level))
            found = (
                values.copy() if own is None else np.bincount(own.searchsorted(values), minlength=len(own))
            )
            with lock:
                held = seen.setdefault((part, column, level), [])
                held.append(found if own is None or not held else held.pop() + found)

        below = self._pass(bounds, take)
        for their_below, theirs in filter(
            None, self._job.team.collect(None if self._job.team.is_root else (below, seen))
        ):
            below += their_below
            for place, held in theirs.items():
                seen.setdefault(place, []).extend(held)
        for key, one in open_ones.items():
            pieces = [seen.pop((part, *key), []) for part in range(self._parts)]
            if one.reached(below[:, *key]):
                raise changed_between_passes(self._feed.name)
            if key in edges:
                _narrow(one, below[:, *key], edges[key], pieces)
            else:
                _settle(one, below[:, *key], [np.sort(np.concatenate([[], *own])) for own in pieces])
        return True

    def _pass(self, bounds: Floats, take: Within) -> Ints:
        """For each part and bracket, this rank's values up to the low end."""
        feed, lock, levels = self._feed, threading.Lock(), bounds.shape[2]
        below = np.zeros((self._parts, *bounds.shape[1:]), np.int64)

        def work(block: int) -> None:
            for table, runs in feed.grouped(block, self._grouping):
                (lows, highs) = bounds[:, table.columns].copy()
                step = max(64, _VALUES_AT_ONCE // len(table.columns))
                counts, ends = np.empty((2, *lows.shape), np.int64)
                for part, values in runs.cut(table.values):
                    for top in range(0, len(values) if self._weights[part] else 0, step):
                        turned = as_kernel_input(values[top : top + step].T)
                        found = np.empty(turned.size * levels + 1)
                        sift(turned, lows, highs, counts, found, ends)
                        with lock:
                            below[part, table.columns] += counts
                        flat = np.append(0, ends)
                        for i in np.flatnonzero(np.diff(flat)).tolist():
                            column, level = divmod(i, levels)
                            take(part, int(table.columns[column]), level, found[flat[i] : flat[i + 1]])

        self._job.run(f"mixture of {feed.name}", feed.costs, work, bytes_each=2 * feed.bytes_each)
        return below


def _settle(bracket: _Bracket, below: Ints, kept: Sequence[Floats]) -> None:
    points = np.unique(np.concatenate(kept))
    at = bracket.first_reaching(
        len(points), lambda i: list(below + [own.searchsorted(points[i], "right") for own in kept])
    )
    bracket.settle(float(points[at]) if at < len(points) else bracket.high)


def _narrow(bracket: _Bracket, below: Ints, edges: Floats, cells: Sequence[list[Ints]]) -> None:
    counts = np.array([sum(own, np.zeros(len(edges), np.int64)) for own in cells])
    at_most = below[:, None] + counts.cumsum(axis=1)
    at = bracket.first_reaching(len(edges) - 1, lambda i: list(at_most[:, i]))
    bracket.low, bracket.high = float(edges[at - 1]) if at else bracket.low, float(edges[at])
    bracket.within = int(counts[:, at].sum()) * (math.nextafter(bracket.low, math.inf) < bracket.high)
