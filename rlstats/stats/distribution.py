"""A compact, mergeable summary of each column's distribution, with a guaranteed error in rank.

It is a list of values from the data with bounds on their ranks, as in Greenwald and Khanna's summary. Merging
adds the bounds, so the share of values that may lie between two neighbours never grows; a quantile is off
by at most half of that share, however many merges went before.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from rlstats.aliases import Floats, Ints
from rlstats.kernels.ranks import thin_out

RANK_ERROR = 0.001
# A fresh summary is twice as fine as it need be. The slack is what lets a merged one shed points.
FRESH_GAP = RANK_ERROR
MERGED_GAP = 1.8 * RANK_ERROR


class Ranks(NamedTuple):
    """One column's summary: ascending `values` from minimum to maximum, with bounds on their ranks."""

    values: Floats
    below: Ints
    """No more than this many of the data are less than the value."""
    at_most: Ints
    """At least this many of the data are less than or equal to the value."""

    @property
    def count(self) -> int:  # type: ignore[override]
        return int(self.at_most[-1]) if len(self.values) else 0

    def thinned(self, gap: float) -> Ranks:
        """Return the fewest points that leave at most the share `gap` of the data between neighbours."""
        if not self.count:
            return self
        kept = np.empty(len(self.values), np.int64)
        kept = kept[: thin_out(self.below, self.at_most, int(gap * self.count), kept)]
        return Ranks(self.values[kept], self.below[kept], self.at_most[kept])

    def value_at(self, rank: int) -> float:
        """Return the value whose rank is surest to be near `rank`, which counts from 0."""
        return float(self.values[np.argmin(np.maximum(self.below - rank, rank + 1 - self.at_most))])

    def quantile(self, level: float) -> float:
        if not self.count:
            return np.nan
        lower, upper, fraction = neighbours(level, self.count)
        return interpolate(self.value_at(lower), self.value_at(upper), fraction)

    def histogram(self, edges: Floats) -> Floats:
        """Estimate the counts between ascending `edges`. As in NumPy, the last bin includes its end."""
        knots = np.repeat(self.values, 2)
        ranks = np.maximum.accumulate(np.sort([self.below, self.at_most], axis=0).T.ravel())
        # np.interp takes the upper side of a jump. Mirrored, it takes the lower: the count below an edge.
        cumulative = np.interp(-edges, -knots[::-1], ranks[::-1])
        cumulative[-1] = np.interp(edges[-1], knots, ranks)
        return np.diff(cumulative)


@dataclass(frozen=True, eq=False)
class Distribution:
    columns: Sequence[Ranks]
    """In the C order of the statistic's shape."""

    def quantile(self, level: float) -> Floats:
        return np.array([column.quantile(level) for column in self.columns])


def merge_distributions(parts: Sequence[Distribution]) -> Distribution:
    return Distribution([_merge(columns) for columns in zip(*(p.columns for p in parts), strict=True)])


def _merge(parts: Sequence[Ranks]) -> Ranks:
    values, where = np.unique(np.concatenate([part.values for part in parts]), return_inverse=True)
    # Each bound is a step function of the value, so add up the steps of all the parts.
    below, at_most = np.zeros((2, len(values) + 1), np.int64)
    np.add.at(at_most, where, np.concatenate([np.diff(p.at_most, prepend=0) for p in parts]))
    np.add.at(below, where + 1, np.concatenate([np.diff(p.below, append=p.count) for p in parts]))
    return Ranks(values, below[:-1].cumsum(), at_most[:-1].cumsum()).thinned(MERGED_GAP)


def neighbours(level: float, count: int) -> tuple[int, int, float]:
    """Return the two ranks that a linear quantile lies between, and how far it is from the first."""
    position = (count - 1) * level
    lower = int(position)
    return lower, min(lower + 1, count - 1), position - lower


def interpolate(low: float, high: float, fraction: float) -> float:
    """Interpolate from the nearer end, which gives the very bits of `np.quantile`."""
    step = high - low
    return (high - step * (1 - fraction) if fraction >= 0.5 else low + step * fraction) + 0.0
