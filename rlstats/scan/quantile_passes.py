"""Drive the passes that exact quantiles need. The first rides along with the scan for the moments."""

from __future__ import annotations

import bisect
import math
import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any, Generic, TypeVar

import numpy as np

from rlstats.aliases import Floats, Ints
from rlstats.errors import RlstatsError
from rlstats.files.threads import thread_map
from rlstats.kernels.cells import CELLS
from rlstats.kernels.ranks import sift
from rlstats.parallel.job import Job
from rlstats.scan.feeds import Feed
from rlstats.scan.groups import Grouping
from rlstats.scan.sums import Watcher, table_seed
from rlstats.stats import quantiles
from rlstats.stats.distribution import Distribution, Ranks
from rlstats.stats.field import FieldStats
from rlstats.stats.moments import Moments, as_kernel_input, kernel_dtype
from rlstats.stats.quantiles import SAMPLE_SIZE, ColumnResult, DataChangedError, Search
from rlstats.stats.tallies import Allowance, ByteHistogram, RankCounts, Sample, Splitters, Tally, in_order
from rlstats.stats.weighted import shares_of
from rlstats.tuning import TUNING

T = TypeVar("T", bound=Tally)
MAX_WIDTH = 1 << 16
# A compressed column is held up to this many times the usual size, since a second pass costs more.
_PACKED_FACTOR = 8
_HISTOGRAM_BYTES = 8 * CELLS
_VALUES_AT_ONCE, _MOST_CELLS = 1 << 16, 1024
Within = Callable[[int, int, int, Floats], None]
"""Given a part, a column, the number of a level, and some of that part's values within that bracket."""


class Tallies(Generic[T]):
    """A tally for each worker thread."""

    def __init__(self, make: Callable[[], T]) -> None:
        self._make = make
        self._by_thread: dict[int, T] = {}

    def own(self) -> T:
        thread = threading.get_ident()
        if thread not in self._by_thread:
            self._by_thread[thread] = self._make()
        return self._by_thread[thread]

    def total(self, job: Job) -> T:
        """Of all threads and, on the root, of all ranks."""
        total = self._by_thread.popitem()[1] if self._by_thread else self._make()
        while self._by_thread:
            total.merge(self._by_thread.popitem()[1])
        for other in job.team.collect(None if job.team.is_root else total):
            if other is not None:
                total.merge(other)
        return total


class QuantileFinder:
    """For some blocks of one feed. Columns go in batches, as many as fit in memory."""

    def __init__(self, feed: Feed, blocks: Ints, levels: Sequence[float], job: Job) -> None:
        self._feed, self._blocks, self._levels, self._job = feed, blocks, levels, job
        self._width, self._dtype = feed.reduction.width, kernel_dtype(feed.dtype)
        if self._width > MAX_WIDTH:
            raise RlstatsError(
                f"{feed.name} has {self._width:,} columns, and quantiles are limited to {MAX_WIDTH:,}. Use "
                f"--per channel, or --exclude {feed.name}."
            )
        # Ranks may differ in their threads, and must agree on the batches.
        self._threads = max(job.team.all_gather(job.threads(feed.bytes_each)))
        self._size_up(int(feed.costs[blocks].sum()) // (feed.dtype.itemsize * self._width))
        self._first: Tallies[Any] | None = None

    def _size_up(self, count: int) -> None:
        """Choose how to look at columns of about `count` values."""
        itemsize, room = self._feed.dtype.itemsize, self._job.memory // 2
        self._bytewise = itemsize == 1
        held, sampled = max(count, 1) * itemsize, 2 * SAMPLE_SIZE * itemsize + TUNING.quantile_search_bytes
        most = TUNING.quantile_held_values * (_PACKED_FACTOR if self._feed.is_packed else 1)
        # A column is copied to be put in order, for which the other half of the memory serves.
        whole = 2 * held <= sampled or (count <= most and held * max(self._width, 2) <= room)
        self._rate = 1.0 if whole else SAMPLE_SIZE / count
        kept = held if whole else sampled + _HISTOGRAM_BYTES * self._threads
        per_column = 2048 * (self._threads + 1) if self._bytewise else kept
        self._batch = max(1, min(self._width, room // per_column))
        self.first_bytes = self._batch * per_column

    def watch_scan(self) -> Watcher:
        """A watcher for the scan, which saves the first pass."""
        first = self._first = self._first_look(range(self._batch))
        return lambda table, seed, seen: first.own().add(table, seed, seen)

    def _first_look(self, columns: range) -> Tallies[Any]:
        if self._bytewise:
            return Tallies(lambda: ByteHistogram(columns))
        allowance = Allowance(max(self.first_bytes, 1 << 20))
        return Tallies(lambda: Sample(columns, self._rate, self._dtype, allowance))

    def add_to(self, field: FieldStats, moments: Moments) -> FieldStats:
        """Every rank must call this, with the moments of the same blocks. The root gets the quantiles."""
        results: list[ColumnResult] = []
        done = 0
        try:
            while done < self._width:
                columns = range(done, min(done + self._batch, self._width))
                tallies, self._first = self._first or self._look_now(columns, moments), None
                first = tallies.total(self._job)
                if not self._bytewise and self._job.team.broadcast(first.overflowed):
                    doubled = 2 * int(SAMPLE_SIZE / self._rate) if self._rate < 1 else 0
                    self._size_up(max(int(moments.count.max()), doubled))
                    continue
                results += self._resolve(first, moments)
                done = columns.stop
        except DataChangedError:
            raise _changed_between_passes(field.name) from None
        if not self._job.team.is_root:
            return field
        table = [
            row.reshape(field.shape) for row in np.array([result.quantiles for result in results]).T.copy()
        ]
        distribution = Distribution([result.ranks for result in results])
        return replace(
            field, quantiles=dict(zip(self._levels, table, strict=True)), distribution=distribution
        )

    def _resolve(self, first: Sample | ByteHistogram, moments: Moments) -> list[ColumnResult]:
        root, levels = self._job.team.is_root, self._levels
        if isinstance(first, ByteHistogram):
            return [
                quantiles.from_histogram(row, self._feed.dtype.kind == "i", levels)
                for row in first.counts
                if root
            ]
        pieces = first.take() if root else []

        def begin(place: int) -> ColumnResult | Search:
            column, values = first.columns[place], in_order(pieces[place])
            count, extremes = int(moments.count[column]), (moments.min[column], moments.max[column])
            if not first.histograms or not count:
                if len(values) != count:
                    raise DataChangedError
                return quantiles.from_sorted(values, levels)
            if extremes[0] == extremes[1]:
                return quantiles.from_constant(extremes[0], count, levels)
            grid, counts = first.histograms.grid(place), first.histograms.counts[place]
            counts[[0, -1]] = 0
            if counts.sum() != count:
                raise DataChangedError
            return Search(values.astype(self._dtype, copy=False), grid, counts, extremes, levels)

        # Each thread sorts a copy of a column.
        sorting = self._job.threads(4 * self.first_bytes // self._batch)
        begun = thread_map(begin, range(len(pieces)), sorting)
        first.histograms, pieces = None, []
        searches = {c: one for c, one in zip(first.columns, begun, strict=False) if isinstance(one, Search)}
        while self._narrow(
            first.columns, {column: search for column, search in searches.items() if not search.done}
        ):
            pass
        return [one.result() if isinstance(one, Search) else one for one in begun]

    def _narrow(self, columns: range, searches: dict[int, Search]) -> bool:
        """One more pass, if the root has searches left."""
        itemsize = self._dtype.itemsize
        left = room = self._job.memory // (4 * itemsize)
        if sum(search.cost for search in searches.values()) > room:
            # Another pass follows in any case, so keep only what costs little.
            left //= 4
        for search in sorted(searches.values(), key=lambda search: search.cost):
            left -= search.cost
            if left < 0:
                search.keep_nothing()
        requests = [search.request(column) for column, search in searches.items()]
        splitters = self._job.team.broadcast(Splitters(columns, requests) if requests else None)
        if splitters is None:
            return False
        allowance = Allowance(math.ceil(1.5 * room * itemsize))
        tallies = Tallies(lambda: RankCounts(splitters, self._dtype, allowance))

        def count(block: int) -> None:
            for rows in self._feed.counted_rows(block):
                tallies.own().add(rows)

        self._pass(count)
        counted = tallies.total(self._job)
        found = counted.found_by_place(len(searches)) if searches and not counted.overflowed else None
        for place, search in enumerate(searches.values()):
            slots = counted.counts[2 * splitters.layout[place, 0] :][: 2 * len(search.splitters)]
            search.learn(slots, found[place] if found else None)
        return True

    def _look_now(self, columns: range, moments: Moments) -> Tallies[Any]:
        tallies = self._first_look(columns)

        def look(block: int) -> None:
            for number, table in enumerate(self._feed.tables(block)):
                tallies.own().add(table, table_seed(block, number), moments)

        self._pass(look)
        return tallies

    def _pass(self, work: Callable[[int], None]) -> None:
        feed, blocks = self._feed, self._blocks.tolist()
        phase, costs = f"quantiles of {feed.name}", feed.costs[self._blocks]
        self._job.run(phase, costs, lambda item: work(blocks[item]), bytes_each=2 * feed.bytes_each)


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
        return sum(int(count) * each for count, each in zip(counts, self.each, strict=True)) >= self.level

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
    """Finds a mixture's exact quantiles: the smallest value at which its cumulative weight reaches a level.

    The parts' distributions bracket each quantile. A pass counts each part's values up to the bracket and
    keeps the few within it. If those are too many to keep, passes that only count narrow the brackets first.
    """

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
        found = {level: row.reshape(mixture.shape) for level, row in zip(levels, table, strict=True)}
        return replace(mixture, quantiles=found, quantile_rank_error=None)

    def _step(self, open_ones: dict[tuple[int, int], _Bracket], shape: tuple[int, int]) -> bool:
        """One more pass, if the root has brackets left."""
        bounds, left = np.zeros((2, *shape)), self._room
        edges: dict[tuple[int, int], Floats] = {}
        cells = max(2, min(_MOST_CELLS, self._room // (4 * self._parts * max(len(open_ones), 1))))
        for key, one in sorted(open_ones.items(), key=lambda item: item[1].within):
            bounds[:, *key], left = (one.low, one.high), left - one.within
            if left < 0:
                edges[key] = np.unique(
                    np.append(quantiles.evenly_between(one.low, one.high, cells), one.high)
                )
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
                raise _changed_between_passes(self._feed.name)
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


def _changed_between_passes(name: str) -> RlstatsError:
    return RlstatsError(
        f"{name} gave other values on a second pass. Leave the data alone during a fit, and keep a transform "
        "free of randomness."
    )
