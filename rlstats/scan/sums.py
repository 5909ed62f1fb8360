"""Everything that a fit measures is a sum: numbered blocks, each giving `Moments`, merged in a fixed tree."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from rlstats.aliases import Ints, Json
from rlstats.datasets.stream import Stream
from rlstats.errors import RlstatsError
from rlstats.kernels.derived import run_returns
from rlstats.parallel.folds import Fold
from rlstats.scan.feeds import MAX_WIDTH, Feed, StoredFeed
from rlstats.scan.groups import Grouping
from rlstats.stats.moments import PARTS, Moments
from rlstats.stats.tables import GroupedMoments, Runs, Table
from rlstats.stats.weighted import Decay, weighted_moments
from rlstats.tuning import TUNING

Watcher = Callable[[Table, int, Moments | None], None]
"""Sees each table of a field, with its seed and, if they are at hand, moments that have counted it."""
_REWARD_ROWS, _REWARD_BLOCK_ROWS = 1 << 16, 1 << 19
_FIRST, _SECOND = np.array([0]), np.array([1])


@dataclass(frozen=True, eq=False)
class Sum:
    recipe: Json
    """Says what the sum is of. It is all that `results.finish` needs, so shards merge without the data."""
    costs: Ints
    summarize: Callable[[int], Moments]
    bytes_each: int = 0

    @property
    def fold(self) -> Fold[Moments]:
        held = 8 * len(PARTS) * GroupedMoments.columns(*sizes_of(self.recipe))
        return Fold(self.costs, self.summarize, Moments.merge, self.bytes_each, held, Moments.set_aside)


@dataclass
class Watchers:
    """What watches the scan of a field: for the quantiles of the whole, and for those of its groups."""

    whole: Watcher | None = None
    groups: Watcher | None = None


def sizes_of(recipe: Json) -> tuple[int, int]:
    """Return the width of a sum's statistic, and the number of its groups."""
    return math.prod(recipe["shape"]), len(recipe.get("groups", ()))


def _with_groups(recipe: Json, grouping: Grouping | None) -> Json:
    return recipe | {"groups": grouping.names} if grouping else recipe


def table_seed(block: int, number: int) -> int:
    return block * 4099 + number


def field_sum(feed: Feed, skip: bool, watchers: Watchers, grouping: Grouping | None = None) -> Sum:
    width, groups = feed.reduction.width, len(grouping.names) if grouping else 0
    if width * groups > MAX_WIDTH:
        raise RlstatsError(
            f"{feed.name} would get {width:,} statistics in each of {groups:,} groups, and the limit is "
            f"{MAX_WIDTH:,} in all. Choose fewer episodes, or --exclude {feed.name}."
        )
    skips = skip and feed.dtype.kind == "f"

    def summarize(block: int) -> Moments:
        total, seeds = GroupedMoments(width, groups), itertools.count(table_seed(block, 0))
        tables = (
            feed.grouped(block, grouping) if grouping else zip(feed.tables(block), itertools.repeat(None))
        )
        for table, runs in tables:
            if not total.add(table, runs, skips):
                place = None if skip else feed.find_nonfinite(block)
                if place is None:
                    raise too_large(feed.name)
                raise RlstatsError(
                    f"{place}. Repair the data, or leave such values out with --nonfinite skip."
                )
            if watchers.whole:
                watchers.whole(table, next(seeds), total.moments)
            if watchers.groups and runs:
                for run in runs.split(table, width):
                    watchers.groups(run, next(seeds), None)
        return total.moments

    recipe = {"kind": "field", "name": feed.name, "shape": list(feed.reduction.shape), "rows": feed.rows}
    recipe |= {"row_shape": list(feed.row_shape), "dtype": feed.dtype.name}
    recipe |= {"per": feed.per, "role": feed.role}
    recipe |= {"per_step": True} if feed.per_step else {}
    held = 1024 * width + 256 * width * groups
    return Sum(_with_groups(recipe, grouping), feed.costs, summarize, feed.bytes_each + held)


def rows_sum(feed: Feed) -> Sum:
    """Return a sum that counts the rows of a transform's output.

    Once values are left out for not being finite, no column's count tells how many rows there were.
    """

    def summarize(block: int) -> Moments:
        moments = Moments(1)
        values = sum(table.values.size for table in feed.tables(block))
        moments.count[0] = values // math.prod(feed.row_shape)
        return moments

    return Sum({"kind": "rows", "name": feed.name, "shape": []}, feed.costs, summarize, feed.bytes_each)


def too_large(name: str) -> RlstatsError:
    return RlstatsError(
        f"{name} has values beyond about 1e150, whose variance does not fit float64. Repair the data, or "
        f"leave the field out with --exclude {name}."
    )


def ewma_sum(feed: StoredFeed, decay: Decay) -> Sum:
    """Return the sum of a field's moving statistics.

    Its blocks are counted in rows and ignore stored chunks, so the result does not depend on the storage.
    """
    stream, total = feed.stream, feed.rows
    rows_within = total // stream.rows
    step = max(1, TUNING.ewma_block_values // math.prod(stream.field.row_shape))
    cuts = np.append(np.arange(0, stream.rows, step), stream.rows)
    # Early rows have faded to nothing, and need not be read.
    cuts = cuts[(decay.weights(cuts[1:] * rows_within - 1, total) > 0).argmax() :]

    def summarize(block: int) -> Moments:
        start, stop = cuts[block : block + 2].tolist()
        values = stream.read(start, stop)
        table = feed.reduction.table((0,) * values.ndim, values).values
        weights = decay.weights(np.arange(start * rows_within, stop * rows_within), total)
        pooled = len(table) // len(weights)
        return weighted_moments(table, np.repeat(weights / pooled, pooled))

    recipe = {"kind": "ewma", "name": feed.name, "shape": list(feed.reduction.shape), "decay": list(decay)}
    bytes_each = stream.bytes_to_read + 48 * TUNING.ewma_block_values
    return Sum(recipe, np.diff(cuts) * stream.field.row_bytes, summarize, bytes_each)


def length_sum(lengths: Ints, chosen: Ints | None, grouping: Grouping | None = None) -> Sum:
    """Return the sum of the episodes' lengths. With a grouping, each episode must be of one group."""
    episodes = slice(None) if chosen is None else chosen
    own = lengths[episodes].astype(np.float64)

    def summarize(block: int) -> Moments:
        if not grouping:
            return Moments.of(own)
        total = GroupedMoments(1, len(grouping.names))
        total.add(Table(own[:, None], _FIRST), Runs.of(grouping.of_episode[episodes]))
        return total.moments

    recipe = {"kind": "length", "shape": [], "episodes": len(own)}
    return Sum(_with_groups(recipe, grouping), np.array([own.nbytes]), summarize)


def returns_sum(rewards: Stream, gamma: float, skip: bool, grouping: Grouping | None = None) -> Sum:
    """Return a sum of two columns: each episode's return, and the running discounted return at each step."""
    cuts, groups = rewards.episode_cuts(_REWARD_BLOCK_ROWS), len(grouping.names) if grouping else 0

    def summarize(block: int) -> Moments:
        bounds = rewards.bounds[cuts[block] : cuts[block + 1] + 1]
        total, carry, closed = GroupedMoments(2, groups), np.zeros(2), 0
        first, last = int(bounds[0]), int(bounds[-1])
        step = _REWARD_BLOCK_ROWS * 2 if rewards.field.arrays[0].spec.chunks else _REWARD_ROWS
        for start, stop in itertools.pairwise([first, *range(first + step, last, step), last]):
            values = rewards.read(start, stop).astype(np.float64).ravel()
            if skip:
                values[~np.isfinite(values)] = 0.0
            ends = bounds[1 + closed : bounds.searchsorted(stop, "right")] - start
            returns, closed = np.empty(len(ends)), closed + len(ends)
            run_returns(values, ends, gamma, carry, returns)
            if grouping:
                ended = rewards.episodes[cuts[block] + closed - len(ends) :][: len(ends)]
                sound = total.add(Table(returns[:, None], _FIRST), Runs.of(grouping.of_episode[ended]))
                sound &= total.add(Table(values[:, None], _SECOND), grouping.runs(rewards, start, stop))
            else:
                total.moments.merge(Moments.of(returns), _FIRST).merge(Moments.of(values), _SECOND)
                sound = bool(np.isfinite(total.moments.m2).all())
            if not sound:
                # The user did not ask for returns, so this is no error. `finish` warns of it.
                return GroupedMoments(2, groups).moments
        return total.moments

    recipe = {"kind": "returns", "name": rewards.field.name, "shape": [2]}
    recipe = _with_groups(recipe | {"episodes": len(rewards.episodes), "rows": rewards.rows}, grouping)
    costs = np.diff(rewards.bounds[cuts]) * rewards.field.row_bytes
    return Sum(recipe, costs, summarize, rewards.bytes_to_read + 32 * _REWARD_BLOCK_ROWS)
