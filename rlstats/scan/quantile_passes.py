"""Run the passes over the data that exact quantiles need. `stats.quantiles` explains the method."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from rlstats.aliases import Floats, Ints
from rlstats.errors import RlstatsError
from rlstats.files.waiting import side_by_side
from rlstats.kernels.quantiles import CELLS
from rlstats.parallel.job import Job
from rlstats.scan.feeds import Feed
from rlstats.scan.folds import Tallies
from rlstats.scan.groups import Grouping
from rlstats.scan.sums import Watcher, table_seeds
from rlstats.stats import quantiles
from rlstats.stats.distribution import Distribution
from rlstats.stats.field import FieldStats
from rlstats.stats.moments import Moments, kernel_dtype
from rlstats.stats.quantiles import ColumnResult, ColumnSearch, MixtureSearch, Search
from rlstats.stats.reduction import CountedRows, Runs, Table
from rlstats.stats.tallies import Allowance, ByteCounts, GapCounts, Gaps, Grid, Sample, sorted_finite
from rlstats.tuning import TUNING

MAX_WIDTH = 1 << 16
SAMPLE_SIZE = 1 << 16
# A compressed column is held up to this many times the usual size, since a second pass costs more.
_PACKED_FACTOR = 8


class QuantileFinder:
    """Finds the quantiles of some blocks of a feed, for as many columns at a time as fit in memory.

    With a grouping, the groups lie side by side: group g has the columns from g times the feed's width.
    Every rank must make the same calls, and gets the same results.
    """

    def __init__(
        self, feed: Feed, blocks: Ints, levels: Sequence[float], job: Job, grouping: Grouping | None = None
    ) -> None:
        self._feed, self._blocks, self._levels, self._job = feed, blocks, levels, job
        self._grouping = grouping
        self._width = feed.reduction.width * (len(grouping.names) if grouping else 1)
        self._dtype = np.promote_types(kernel_dtype(feed.dtype), np.float32)
        if self._width > MAX_WIDTH:
            raise RlstatsError(
                f"{feed.name} has {self._width:,} columns, and quantiles are limited to {MAX_WIDTH:,}. Use "
                f"--per channel, or --exclude {feed.name}."
            )
        # Ranks may differ in their threads, and must agree on the batches.
        self._threads = max(job.team.all_gather(job.threads(feed.bytes_each)))
        self._choose_method(int(feed.costs[blocks].sum()) // (feed.dtype.itemsize * self._width))
        self._watched: Tallies[Any] | None = None

    def _choose_method(self, count: int) -> None:
        """Decide whether columns of about `count` values are held or sampled, and how many at a time."""
        itemsize, room = self._feed.dtype.itemsize, self._job.memory // 2
        held, sampled = max(count, 1) * itemsize, 2 * SAMPLE_SIZE * itemsize + TUNING.quantile_search_bytes
        most = TUNING.quantile_held_values * (_PACKED_FACTOR if self._feed.is_packed else 1)
        if itemsize == 1:
            self._rate, each = 1.0, 2048 * (self._threads + 1)
        # A column is copied to be sorted, for which the other half of the memory serves.
        elif 2 * held <= sampled or (count <= most and held * max(self._width, 2) <= room):
            self._rate, each = 1.0, held
        else:
            self._rate, each = SAMPLE_SIZE / count, sampled + 8 * CELLS * self._threads
        self._batch = max(1, min(self._width, room // each))
        self.first_bytes = self._batch * each
        """The memory that the first pass needs."""

    def watch_scan(self) -> Watcher:
        """Return a function for the scan to call with each table. That saves the first pass."""
        self._watched = self._first_tallies(range(self._batch))
        return self._watcher(self._watched)

    def add_to(self, field: FieldStats, moments: Moments) -> FieldStats:
        """Return the field with its quantiles and distribution. `moments` are those of the same blocks."""
        results: list[ColumnResult] = []
        while (done := len(results)) < self._width:
            results += self._results(range(done, min(done + self._batch, self._width)), moments)
        found = self._by_level([result.quantiles for result in results], field)
        distribution = Distribution([result.ranks for result in results])
        return replace(field, quantiles=found, distribution=distribution)

    def add_to_mixture(self, mixture: FieldStats, moments: Moments, weights: Sequence[float]) -> FieldStats:
        """Return the mixture of the groups with exact quantiles. `moments` are those of the groups."""
        assert mixture.distribution
        width, searches = self._feed.reduction.width, {}
        for column, rough in enumerate(mixture.distribution.columns):
            own = zip(range(column, self._width, width), weights, strict=True)
            parts = {i: (int(moments.count[i]), weight) for i, weight in own if weight and moments.count[i]}
            if parts:
                searches[column] = MixtureSearch(parts, rough, self._dtype, self._levels)
        self._finish(range(self._width), list(searches.values()))
        none = np.full(len(self._levels), np.nan)
        rows = self._job.team.on_root(
            lambda: [searches[column].quantiles() if column in searches else none for column in range(width)]
        )
        return replace(mixture, quantiles=self._by_level(rows, mixture), quantile_rank_error=None)

    def _results(self, columns: range, moments: Moments) -> list[ColumnResult]:
        """Return the results of some columns, or none if they must be tried again in smaller batches."""
        tallies, self._watched = self._watched or self._first_pass(columns), None
        first = tallies.total(self._job)
        if self._job.team.broadcast(first and first.overflowed):
            guessed = 2 * int(SAMPLE_SIZE / self._rate) if self._rate < 1 else 0
            self._choose_method(max(int(moments.count.max()), guessed))
            return []
        begun = self._begin(first, columns, moments) if first else []
        del first
        self._finish(columns, [one for one in begun if isinstance(one, ColumnSearch)])
        return self._job.team.on_root(
            lambda: [one.result() if isinstance(one, ColumnSearch) else one for one in begun]
        )

    def _begin(
        self, first: Sample | ByteCounts, columns: range, moments: Moments
    ) -> Sequence[ColumnResult | ColumnSearch]:
        """Return each column's result if the first pass has settled it, and otherwise its search."""
        if isinstance(first, ByteCounts):
            is_signed = self._feed.dtype.kind == "i"
            return [quantiles.from_byte_counts(row, is_signed, self._levels) for row in first.counts]
        pieces = first.by_column()

        def begin(column: int) -> ColumnResult | ColumnSearch:
            values, count = sorted_finite(pieces[column]), moments.count[column]
            if not first.histograms or not count:
                if len(values) != count:
                    raise self._changed()
                return quantiles.from_sorted(values, self._levels)
            place = column - columns.start
            grid, counts = Grid(*first.histograms.grids[place].tolist()), first.histograms.counts[place]
            counts[[0, -1]] = 0  # These cells hold what is not finite.
            extremes = np.array([moments.min[column], moments.max[column]], self._dtype)
            if counts.sum() != count or not np.array_equal(first.histograms.extremes[:, place], extremes):
                raise self._changed()
            return ColumnSearch(column, grid, counts, extremes, values.astype(self._dtype), self._levels)

        # Each thread sorts a copy of a column.
        return side_by_side(begin, columns, self._job.threads(4 * self.first_bytes // self._batch))

    def _finish(self, columns: range, searches: Sequence[Search]) -> None:
        """Make passes until the root's searches are done."""
        room = _room(self._job, self._dtype)

        def next_pass() -> Gaps | None:
            pending[:] = sorted((one for one in searches if not one.done), key=lambda one: one.cost)
            # If another pass must follow in any case, keep only what costs little.
            left = room if sum(one.cost for one in pending) <= room else room // 4
            for one in pending:
                left -= one.cost
                if left < 0:
                    one.keep_nothing()
            return Gaps(columns, [one.request() for one in pending]) if pending else None

        pending: list[Search] = []
        while gaps := self._job.team.on_root(next_pass):
            if total := self._count(gaps, Allowance(math.ceil(1.5 * room * (self._dtype.itemsize + 2)))):
                counts, kept = total.by_column()
                for one in pending:
                    values = None if total.overflowed else [kept[column] for column in one.columns]
                    if not one.learn([counts[column] for column in one.columns], values):
                        raise self._changed()

    def _count(self, gaps: Gaps, allowance: Allowance) -> GapCounts | None:
        tallies = Tallies(lambda: GapCounts(gaps, allowance))

        def count(block: int) -> None:
            grouped = (CountedRows(*part) for pair in self._tables(block) for part in self._by_group(*pair))
            for rows in grouped if self._grouping else self._feed.counted_rows(block):
                tallies.own().add(rows)

        self._pass(count)
        return tallies.total(self._job)

    def _first_pass(self, columns: range) -> Tallies[Any]:
        watch = self._watcher(tallies := self._first_tallies(columns))

        def look(block: int) -> None:
            for (table, runs), seed in zip(self._tables(block), table_seeds(block), strict=False):
                watch(table, runs, seed)

        self._pass(look)
        return tallies

    def _first_tallies(self, columns: range) -> Tallies[Any]:
        if self._feed.dtype.itemsize == 1:
            return Tallies(lambda: ByteCounts(columns))
        allowance = Allowance(max(self.first_bytes, 1 << 20))
        return Tallies(lambda: Sample(columns, self._rate, self._dtype, allowance))

    def _watcher(self, tallies: Tallies[Any]) -> Watcher:
        def watch(table: Table, runs: Runs | None, seed: int) -> None:
            for number, part in enumerate(self._by_group(table, runs)):
                tallies.own().add(part, seed + 257 * number)

        return watch

    def _tables(self, block: int) -> Iterator[tuple[Table, Runs | None]]:
        return self._feed.with_groups(block, self._grouping)

    def _by_group(self, table: Table, runs: Runs | None) -> Iterable[Table]:
        return runs.split(table, self._feed.reduction.width) if runs and self._grouping else [table]

    def _pass(self, work: Callable[[int], None]) -> None:
        feed, blocks = self._feed, self._blocks.tolist()
        phase, costs = f"quantiles of {feed.name}", feed.costs[self._blocks]
        self._job.run(phase, costs, lambda item: work(blocks[item]), bytes_each=2 * feed.bytes_each)

    def _by_level(self, by_column: ArrayLike, field: FieldStats) -> dict[float, Floats]:
        table = np.array(by_column).T.copy()
        return {level: row.reshape(field.shape) for level, row in zip(self._levels, table, strict=True)}

    def _changed(self) -> RlstatsError:
        return RlstatsError(
            f"{self._feed.name} gave other values on a second pass. Leave the data alone during a fit, and "
            "keep a transform free of randomness."
        )


def _room(job: Job, dtype: np.dtype[Any]) -> int:
    """Return how many values a pass may keep. They exist several times while they are sorted."""
    return job.memory // (4 * (dtype.itemsize + 2))
