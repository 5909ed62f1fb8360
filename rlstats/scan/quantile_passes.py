"""Drive the passes that exact quantiles need. The first rides along with the scan for the moments."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Generic, TypeVar

import numpy as np

from rlstats.aliases import Ints
from rlstats.errors import RlstatsError
from rlstats.files.threads import thread_map
from rlstats.kernels.cells import CELLS
from rlstats.parallel.job import Job
from rlstats.scan.feeds import Feed
from rlstats.scan.sums import Watcher, changed_between_passes, table_seed
from rlstats.stats import quantiles
from rlstats.stats.distribution import Distribution
from rlstats.stats.field import FieldStats
from rlstats.stats.moments import Moments, kernel_dtype
from rlstats.stats.quantiles import SAMPLE_SIZE, ColumnResult, DataChangedError, Search
from rlstats.stats.tallies import Allowance, ByteHistogram, RankCounts, Sample, Splitters, Tally, in_order
from rlstats.tuning import TUNING

T = TypeVar("T", bound=Tally)
MAX_WIDTH = 1 << 16
# A compressed column is held up to this many times the usual size, since a second pass costs more.
_PACKED_FACTOR = 8
_HISTOGRAM_BYTES = 8 * CELLS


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
        per_column = 2048 * (self._threads + 1) if self._bytewise else held if whole else sampled
        per_column += 0 if whole or self._bytewise else _HISTOGRAM_BYTES * self._threads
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
            raise changed_between_passes(field.name) from None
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
