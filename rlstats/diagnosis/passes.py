"""The pass over all values, and the second look at the blocks that it shows to hold outliers."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rlstats.aliases import Floats
from rlstats.diagnosis.hits import Hits, PlacedTable, crosses
from rlstats.diagnosis.reading import CheckedFeed, Damage
from rlstats.diagnosis.twins import Continuity
from rlstats.errors import RlstatsError
from rlstats.kernels.strays import LARGEST, vote
from rlstats.parallel.job import Job
from rlstats.scan.folds import Fold, run_folds
from rlstats.stats.moments import Moments, as_kernel_input
from rlstats.stats.reduction import Table

# A value that fills 98% of a column has most of the votes even if all the other 2% fall on the voting rows.
_VOTING_STEP = 8
# The numbers that may be kept, for each field, about the extremes of its blocks.
_EXTREMES = 1 << 20


@dataclass
class Profile:
    """What the first pass learns about a run of blocks of one field."""

    moments: Moments
    leaders: Floats
    leads: NDArray[np.int64]
    """With `leaders`, a majority vote in each column."""
    voters: NDArray[np.int64]
    damage: Damage = field(default_factory=Damage)
    damaged: list[int] = field(default_factory=list)
    extremes: list[Floats] = field(default_factory=list)
    """The minima and maxima of each block, unless that would be too many."""
    continuity: Continuity = field(default_factory=Continuity)

    @classmethod
    def empty(cls, width: int) -> Profile:
        return cls(Moments(width), np.zeros(width), np.zeros(width, np.int64), np.zeros(width, np.int64))

    def count_votes(self, table: Table) -> None:
        vote(as_kernel_input(table.values), _VOTING_STEP, table.columns, self.leaders, self.leads)
        self.voters[table.columns] += -(-len(table.values) // _VOTING_STEP)

    def merge(self, feed: CheckedFeed, other: Profile) -> Profile:
        self.moments.merge(other.moments)
        agree = self.leaders == other.leaders
        self.leaders = np.where(self.leads >= other.leads, self.leaders, other.leaders)
        self.leads = np.where(agree, self.leads + other.leads, abs(self.leads - other.leads))
        self.voters += other.voters
        self.damage.merge(other.damage)
        self.damaged += other.damaged
        self.extremes += other.extremes
        self.continuity.merge(feed.stream, other.continuity)
        return self


def first_pass(groups: Sequence[Sequence[CheckedFeed]], job: Job, keep: bool = True) -> dict[str, Profile]:
    """A group is one field, or an observation and its next observation."""
    profiles, room = {}, job.memory // 4 * keep
    # Observations and actions are looked at again, so compressed ones stay decoded as long as they fit.
    for feed in (feeds[0] for feeds in groups if feeds[0].role in ("observation", "action")):
        if feed.per == "element" and feed.stream.field.arrays[0].spec.chunks and feed.stream.nbytes <= room:
            feed.kept, room = {}, room - feed.stream.nbytes
    for feeds, results in zip(groups, run_folds("check", [_profiling(g) for g in groups], job), strict=True):
        for feed, profile in zip(feeds, results, strict=True):
            feed.damaged, profiles[feed.name] = frozenset(profile.damaged), profile
    return profiles


def _profiling(feeds: Sequence[CheckedFeed]) -> Fold[list[Profile]]:
    whole = len(feeds) > 1 or feeds[0].kept is not None

    def summarize(block: int) -> list[Profile]:
        return _profile_whole(feeds, block) if whole else [_profile(feeds[0], block)]

    def merge(left: list[Profile], right: list[Profile]) -> list[Profile]:
        return [a.merge(feed, b) for feed, a, b in zip(feeds, left, right, strict=True)]

    costs = np.sum([feed.costs for feed in feeds], axis=0)
    held = int(costs.max()) * whole
    return Fold(costs, summarize, merge, held + sum(f.bytes_each + 1024 * f.reduction.width for f in feeds))


def _profile_whole(feeds: Sequence[CheckedFeed], block: int) -> list[Profile]:
    start, stop = feeds[0].span(block)
    try:
        arrays = [feed.stream.read(start, stop) for feed in feeds]
    except RlstatsError:
        return [_profile(feed, block) for feed in feeds]
    profiles = [_profile(feed, block, held) for feed, held in zip(feeds, arrays, strict=True)]
    if feeds[0].kept is not None:
        feeds[0].kept[block] = arrays[0]
    if len(feeds) > 1:
        profiles[1].continuity = Continuity.of(feeds[1].stream, start, *arrays)
    return profiles


def _profile(feed: CheckedFeed, block: int, held: NDArray[Any] | None = None) -> Profile:
    width = feed.reduction.width
    tables = feed.tables(block) if held is None else (rowed.table for rowed in feed.rowed_from(block, held))
    profile = _if_sound(tables, width)
    if profile is None:
        profile = Profile.empty(width)
        profile.damaged.append(block)
        for rowed in feed.salvaged(block, profile.damage):
            profile.moments.add_finite(*rowed.table)
            profile.count_votes(rowed.table)
    if 2 * width * len(feed.costs) <= _EXTREMES:
        profile.extremes.append(np.array([profile.moments.min, profile.moments.max]))
    return profile


def _if_sound(tables: Iterable[Table], width: int) -> Profile | None:
    """The quick way, which gives up at the first sign of damage."""
    profile = Profile.empty(width)
    try:
        for table in tables:
            if not profile.moments.add(*table):
                return None
            profile.count_votes(table)
    except RlstatsError:
        return None
    return profile if max(-profile.moments.min.min(), profile.moments.max.max()) < LARGEST else None


class OutlierSearch(NamedTuple):
    feed: CheckedFeed
    profile: Profile
    named_bounds: Mapping[str, Floats]
    """Named bounds, each of which gets its `Hits`."""


def second_look(searches: Sequence[OutlierSearch], job: Job) -> list[dict[str, Hits]]:
    """Read again only the blocks whose extremes cross a bound."""
    folds = [_searching(search) for search in searches]
    results = iter(run_folds("outliers", [fold for fold in folds if len(fold.costs)], job))
    return [
        {name: Hits() for name in search.named_bounds} | (next(results) if len(fold.costs) else {})
        for search, fold in zip(searches, folds, strict=True)
    ]


def _searching(search: OutlierSearch) -> Fold[dict[str, Hits]]:
    feed, profile, named_bounds = search
    whole = np.array([profile.moments.min, profile.moments.max])

    def suspects(block: int) -> dict[str, NDArray[np.bool_]]:
        extremes = profile.extremes[block] if profile.extremes else whole
        crossed = {name: crosses(extremes, bounds) for name, bounds in named_bounds.items()}
        return {name: columns for name, columns in crossed.items() if columns.any()}

    blocks = [block for block in range(len(feed.costs)) if suspects(block)]

    def summarize(item: int) -> dict[str, Hits]:
        wanted, found = suspects(blocks[item]), {name: Hits() for name in named_bounds}
        for rowed in feed.rowed(blocks[item]):
            for name, columns in wanted.items():
                if own := _narrowed(rowed, columns):
                    bounds = named_bounds[name][:, own.table.columns]
                    found[name].add_strays(feed.stream, own, bounds, feed.reduction.width)
        return found

    def merge(left: dict[str, Hits], right: dict[str, Hits]) -> dict[str, Hits]:
        return {name: hits.merge(right[name]) for name, hits in left.items()}

    return Fold(feed.costs[blocks], summarize, merge, 3 * feed.bytes_each)


def _narrowed(rowed: PlacedTable, wanted: NDArray[np.bool_]) -> PlacedTable | None:
    values, columns = rowed.table
    inside = wanted[columns]
    if 2 * np.count_nonzero(inside) > len(inside):
        return rowed
    return rowed._replace(table=Table(values[:, inside], columns[inside])) if inside.any() else None
