"""Everything that a fit measures is a sum: numbered blocks, each giving `Moments`, merged in a fixed tree."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from rlstats.aliases import Ints
from rlstats.datasets.stream import Stream
from rlstats.errors import RlstatsError
from rlstats.kernels.episodes import run_returns
from rlstats.scan.feeds import Feed, StoredFeed
from rlstats.stats.ewma import Decay, weighted_moments
from rlstats.stats.moments import Moments
from rlstats.stats.reduction import Table

Watcher = Callable[[Table, int], None]
_EWMA_VALUES = 1 << 19
_REWARD_ROWS, _REWARD_BLOCK_ROWS = 1 << 16, 1 << 19
_RETURN, _DISCOUNTED = np.array([0]), np.array([1])


@dataclass(frozen=True, eq=False)
class Sum:
    recipe: dict[str, Any]
    """Plain JSON: all that `results.finish` needs, so that shards can be merged without the data."""
    costs: Ints
    summarize: Callable[[int], Moments]
    bytes_each: int = 0


def table_seed(block: int, number: int) -> int:
    return block * 4099 + number


def field_sum(feed: Feed, skip: bool, watchers: dict[str, Watcher]) -> Sum:
    """`watchers` may come to hold one for this field, which then sees each table in passing."""

    def summarize(block: int) -> Moments:
        moments, watcher = Moments(feed.reduction.width), watchers.get(feed.name)
        add = moments.add_finite if skip and feed.dtype.kind == "f" else moments.add
        for number, table in enumerate(feed.tables(block)):
            if not add(*table):
                place = None if skip else feed.find_nonfinite(block)
                if place is None:
                    raise too_large(feed.name)
                raise RlstatsError(
                    f"{place}. Repair the data, or leave such values out with --nonfinite skip."
                )
            if watcher:
                watcher(table, table_seed(block, number))
        return moments

    recipe = {"kind": "field", "name": feed.name, "shape": list(feed.reduction.shape), "rows": feed.rows}
    recipe |= {
        "row_shape": list(feed.row_shape),
        "dtype": feed.dtype.name,
        "per": feed.per,
        "role": feed.role,
    }
    return Sum(recipe, feed.costs, summarize, feed.bytes_each + 1024 * feed.reduction.width)


def rows_sum(feed: Feed) -> Sum:
    """For a feed that does not know its rows. Once values are left out, no column's count tells them."""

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
    """Its blocks are counted in rows and ignore chunks, so the result does not depend on the storage."""
    stream, total = feed.stream, feed.rows or 0
    rows_within, step = total // stream.rows, max(1, _EWMA_VALUES // math.prod(stream.field.row_shape))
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
    return Sum(
        recipe, np.diff(cuts) * stream.field.row_bytes, summarize, stream.bytes_to_read + 48 * _EWMA_VALUES
    )


def length_sum(lengths: Ints) -> Sum:
    def summarize(block: int) -> Moments:
        return Moments.of(lengths.astype(np.float64))

    return Sum(
        {"kind": "length", "shape": [], "episodes": len(lengths)}, np.array([lengths.nbytes]), summarize
    )


def returns_sum(rewards: Stream, gamma: float, skip: bool) -> Sum:
    """Column 0 is each episode's return; column 1 is the running discounted return at each step."""
    cuts = rewards.episode_cuts(_REWARD_BLOCK_ROWS)

    def summarize(block: int) -> Moments:
        bounds = rewards.bounds[cuts[block] : cuts[block + 1] + 1]
        moments, carry, closed = Moments(2), np.zeros(2), 0
        first, last = int(bounds[0]), int(bounds[-1])
        step = _REWARD_BLOCK_ROWS * 2 if rewards.field.arrays[0].spec.chunks else _REWARD_ROWS
        for start, stop in itertools.pairwise([first, *range(first + step, last, step), last]):
            values = rewards.read(start, stop).astype(np.float64).ravel()
            if skip:
                values[~np.isfinite(values)] = 0.0
            ends = bounds[1 + closed : bounds.searchsorted(stop, "right")] - start
            returns, closed = np.empty(len(ends)), closed + len(ends)
            run_returns(values, ends, gamma, carry, returns)
            moments.merge(Moments.of(returns), _RETURN).merge(Moments.of(values), _DISCOUNTED)
            if not np.isfinite(moments.m2).all():
                return Moments(2)  # Nobody asked for these, so it is no error. The short count tells.
        return moments

    recipe = {
        "kind": "returns",
        "name": rewards.field.name,
        "shape": [2],
        "episodes": len(rewards.episodes),
        "rows": rewards.rows,
    }
    costs = np.diff(rewards.bounds[cuts]) * rewards.field.row_bytes
    return Sum(recipe, costs, summarize, rewards.bytes_to_read + 32 * _REWARD_BLOCK_ROWS)
