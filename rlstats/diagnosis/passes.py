"""The pass over all values, and the second look at the blocks that it shows to hold outliers."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rlstats.aliases import Flags, Floats, Ints
from rlstats.datasets.stream import Stream
from rlstats.diagnosis.reading import LARGEST, CheckedChunks, CheckedFeed, Damage, Examples, Placed
from rlstats.errors import RlstatsError
from rlstats.kernels.diagnosis import find_outliers, vote
from rlstats.parallel.folds import Fold, run_folds
from rlstats.parallel.job import Job
from rlstats.stats.moments import Moments, as_kernel_input
from rlstats.stats.tables import Table

# A value that fills 98% of a column has most of the votes even if all the other 2% fall on the voting rows.
_VOTING_STEP = 8
# A field keeps the minima and maxima of its blocks only if that takes no more than this many numbers.
_EXTREMES = 1 << 20
# A next observation may differ by this much from the following observation.
_TOLERANCE = 1e-6
# Observations are compared in pieces of this many values, which fit the processor's cache.
_VALUES_AT_ONCE = 1 << 18


@dataclass
class Continuity:
    """Compares the next observations of a run of rows with the observations of the following rows."""

    examples: Examples = field(default_factory=Examples)
    broken_rows: int = 0
    compared_rows: int = 0
    head: NDArray[Any] | None = None
    """The run's first observation, which waits to be compared with the run before."""
    tail: tuple[int, NDArray[Any]] | None = None
    """The run's last row and its next observation, which waits to be compared with the run after."""

    @classmethod
    def of(cls, stream: Stream, top: int, observed: NDArray[Any], following: NDArray[Any]) -> Continuity:
        """Compare one block. `stream` holds the next observations, and both arrays begin at its row `top`."""
        observed, following = observed.reshape(len(observed), -1), following.reshape(len(following), -1)
        result = cls(head=observed[:1].copy(), tail=(top + len(following) - 1, following[-1:].copy()))
        step = max(1, _VALUES_AT_ONCE // observed.shape[1])
        for at in range(0, len(observed) - 1, step):
            later = observed[at + 1 : at + 1 + step]
            result._compare(stream, top + at, following[at : at + len(later)], later)
        return result

    def merge(self, stream: Stream, following: Continuity) -> None:
        if self.tail is not None and following.head is not None:
            self._compare(stream, *self.tail, following.head)
        self.examples.merge(following.examples)
        self.broken_rows += following.broken_rows
        self.compared_rows += following.compared_rows
        self.tail = following.tail

    def _compare(self, stream: Stream, top: int, promised: NDArray[Any], found: NDArray[Any]) -> None:
        rows, width = range(top, top + len(found)), found.shape[1]
        first, last = stream.bounds.searchsorted([rows.start, rows.stop], "right")
        last_steps = np.unique(stream.bounds[first:last]) - 1 - top
        differs = promised != found
        differs[last_steps] = False
        self.compared_rows += len(found) - len(last_steps)
        if not differs.any():
            return
        if floats := [side.dtype for side in (promised, found) if side.dtype.kind == "f"]:
            # The two may be stored in different widths. NaN and infinity have a finding of their own.
            relative = max(_TOLERANCE, *(float(np.finfo(dtype).eps) for dtype in floats))
            with np.errstate(invalid="ignore", over="ignore"):
                gap = abs(promised.astype(np.float64) - found)
                differs &= (gap > _TOLERANCE + relative * abs(found.astype(np.float64))) & np.isfinite(gap)
        self.broken_rows += int(np.count_nonzero(differs.any(axis=1)))
        self.examples.add(stream, width, (Table(promised, np.arange(width)), rows), np.flatnonzero(differs))


class Profile:
    """What the first pass learns about a run of blocks of one field."""

    def __init__(self, width: int) -> None:
        self.moments, self.damage, self.continuity = Moments(width), Damage(), Continuity()
        self.leaders: Floats = np.zeros(width)
        """In each column, the value that wins a majority vote among `voters` rows, by `leads` votes."""
        self.leads, self.voters = np.zeros(width, np.int64), np.zeros(width, np.int64)
        self.damaged_blocks: list[int] = []
        self.block_extremes: list[Floats] = []
        """The `extremes` of each block, or nothing if they would take too much memory."""

    @property
    def extremes(self) -> Floats:
        """The minima and the maxima, shaped (2, columns)."""
        return np.array([self.moments.min, self.moments.max])

    def count_votes(self, table: Table) -> None:
        vote(as_kernel_input(table.values), _VOTING_STEP, table.columns, self.leaders, self.leads)
        self.voters[table.columns] += -(-len(table.values) // _VOTING_STEP)

    def merge(self, stream: Stream, other: Profile) -> Profile:
        self.moments.merge(other.moments)
        agree = self.leaders == other.leaders
        self.leaders = np.where(self.leads >= other.leads, self.leaders, other.leaders)
        self.leads = np.where(agree, self.leads + other.leads, abs(self.leads - other.leads))
        self.voters += other.voters
        self.damage.merge(other.damage)
        self.damaged_blocks += other.damaged_blocks
        self.block_extremes += other.block_extremes
        self.continuity.merge(stream, other.continuity)
        return self


def first_pass(groups: Sequence[Sequence[CheckedFeed]], job: Job) -> dict[str, Profile]:
    """Read every value once. A group is one field, or an observation and its next observation."""
    profiles, room = {}, job.memory // 4
    # Observations and actions are read again, so compressed ones stay decoded as long as they fit. On gzip
    # data that makes a check 1.7 times as fast, and 3 times with quantiles.
    for feed, *_ in groups:
        is_reread = feed.role in ("observation", "action") and not isinstance(feed, CheckedChunks)
        if is_reread and feed.per == "element" and feed.is_packed and feed.stream.nbytes <= room:
            feed.keep_rows()
            room -= feed.stream.nbytes
    for feeds, results in zip(groups, run_folds("check", [_profiling(g) for g in groups], job), strict=True):
        for feed, profile in zip(feeds, results, strict=True):
            feed.damaged, profiles[feed.name] = frozenset(profile.damaged_blocks), profile
    return profiles


def _profiling(feeds: Sequence[CheckedFeed]) -> Fold[list[Profile]]:
    def summarize(block: int) -> list[Profile]:
        with contextlib.suppress(RlstatsError):  # Then each is read alone, for what can be salvaged.
            if len(feeds) > 1:
                return _profile_pair(feeds, block)
        return [_profile(feed, block, feed.placed(block)) for feed in feeds]

    def merge(left: list[Profile], right: list[Profile]) -> list[Profile]:
        return [a.merge(feed.stream, b) for feed, a, b in zip(feeds, left, right, strict=True)]

    costs = np.sum([feed.costs for feed in feeds], axis=0)
    held = int(costs.max()) if len(feeds) > 1 or feeds[0].is_packed else 0
    return Fold(costs, summarize, merge, held + sum(f.bytes_each + 1024 * f.reduction.width for f in feeds))


def _profile_pair(feeds: Sequence[CheckedFeed], block: int) -> list[Profile]:
    """Profile a block of an observation and of its next observation, and compare the two."""
    start, stop = feeds[0].span(block)
    arrays = [feed.read(start, stop) for feed in feeds]
    profiles = [
        _profile(feed, block, feed.tables_of(block, x)) for feed, x in zip(feeds, arrays, strict=True)
    ]
    profiles[1].continuity = Continuity.of(feeds[1].stream, start, *arrays)
    return profiles


def _profile(feed: CheckedFeed, block: int, tables: Iterable[Placed]) -> Profile:
    width = feed.reduction.width
    profile = Profile(width)
    if not _add_if_intact(profile, tables):
        profile = Profile(width)
        profile.damaged_blocks.append(block)
        for table, _ in feed.salvaged(block, profile.damage):
            profile.moments.add_finite(*table)
            profile.count_votes(table)
    if 2 * width * len(feed.costs) <= _EXTREMES:
        profile.block_extremes.append(profile.extremes)
    return profile


def _add_if_intact(profile: Profile, tables: Iterable[Placed]) -> bool:
    """Add tables the quick way. At the first sign of damage, return False and leave the profile useless."""
    try:
        for table, _ in tables:
            if not profile.moments.add(*table):
                return False
            profile.count_votes(table)
    except RlstatsError:
        return False
    return bool(max(-profile.moments.min.min(), profile.moments.max.max()) <= LARGEST)


class Bounds(NamedTuple):
    """For each column, the range in which (x - shift) / divisor + offset should lie.

    Those are the very steps of a normalizer, so that a value which lands on a bound does not cross it.
    """

    low: Floats
    high: Floats
    shift: Floats
    divisor: Floats
    offset: Floats

    def scaled(self, values: Any) -> Floats:
        with np.errstate(all="ignore"):
            return np.asarray((values - self.shift) / self.divisor + self.offset)

    def crossed(self, extremes: Floats) -> Flags:
        """Return which columns have a value out of bounds, given their minima and maxima."""
        ends = self.scaled(extremes)
        return np.asarray(((ends < self.low) | (ends > self.high)).any(axis=0) & (extremes[0] <= extremes[1]))

    def only(self, columns: Flags) -> Bounds:
        """Return these bounds with no limits on the other columns."""
        low, high = np.where(columns, self.low, -np.inf), np.where(columns, self.high, np.inf)
        return self._replace(low=low, high=high)

    def find(self, table: Table) -> tuple[Ints, Floats]:
        """Return the flat positions of a table's outliers, and how far above or below its bounds each is."""
        at, excess = np.empty(table.values.size, np.int64), np.empty(table.values.size)
        count = find_outliers(as_kernel_input(table.values), np.take(self, table.columns, axis=1), at, excess)
        return at[:count], excess[:count]


def second_look(
    searches: Sequence[tuple[CheckedFeed, Profile, Mapping[str, Bounds]]], job: Job
) -> list[dict[str, Examples]]:
    """Find the outliers of each of a field's bounds. Only blocks whose extremes cross one are read again."""
    folds = [_searching(*search) for search in searches]
    results = iter(run_folds("outliers", [fold for fold in folds if len(fold.costs)], job))
    return [next(results) if len(fold.costs) else {} for fold in folds]


def _searching(feed: CheckedFeed, profile: Profile, named: Mapping[str, Bounds]) -> Fold[dict[str, Examples]]:
    def crossed_in(block: int) -> dict[str, Flags]:
        extremes = profile.block_extremes[block] if profile.block_extremes else profile.extremes
        return {name: cut for name, bounds in named.items() if (cut := bounds.crossed(extremes)).any()}

    blocks = [block for block in range(len(feed.costs)) if crossed_in(block)]

    def summarize(item: int) -> dict[str, Examples]:
        crossed, found = crossed_in(blocks[item]), {name: Examples() for name in named}
        for (values, columns), rows in feed.placed(blocks[item]):
            for name, wanted in crossed.items():
                if (own := wanted[columns]).any():
                    table = Table(values if own.all() else values.compress(own, axis=1), columns[own])
                    found[name].add(feed.stream, len(wanted), (table, rows), *named[name].find(table))
        return found

    def merge(left: dict[str, Examples], right: dict[str, Examples]) -> dict[str, Examples]:
        return {name: examples.merge(right[name]) for name, examples in left.items()}

    return Fold(feed.costs[blocks], summarize, merge, 4 * feed.bytes_each)
