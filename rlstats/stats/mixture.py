"""The statistics of a mixture, in which each part has its share whatever its size."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from rlstats.aliases import Floats
from rlstats.errors import UsageError, counted
from rlstats.stats.distribution import RANK_ERROR, Distribution, Ranks, merge_distributions
from rlstats.stats.field import FieldStats
from rlstats.stats.moments import Moments

if TYPE_CHECKING:
    from fractions import Fraction

Weights = str | Iterable[float] | None
# A mixture's distribution counts in units of one part in this many.
_MASS = 1 << 40


def parse_weights(weights: Weights) -> list[float] | None:
    if weights is None:
        return None
    try:
        numbers = [float(str(word)) for word in (weights.split(",") if isinstance(weights, str) else weights)]
    except (TypeError, ValueError):
        numbers = []
    if not any(numbers) or not all(0 <= number < math.inf for number in numbers):
        raise UsageError(f"--weights takes numbers from 0, not all 0, as in 3,1, not {weights!r}.")
    return numbers


def require_one_each(weights: Sequence[float], count: int, what: str) -> None:
    if len(weights) != count:
        raise UsageError(
            f"--weights has {counted(len(weights), 'number')} for {counted(count, what)}. Give one for "
            f"each, in "
            "their order."
        )


def shares_of(weights: Iterable[float]) -> list[Fraction]:
    """Exact, and as they were typed: 0.1 is a tenth. On the edge between two parts, rounding would pick a
    side.
    """
    from fractions import Fraction

    exact = [Fraction(str(weight)) for weight in weights]
    return [weight / (sum(exact) or 1) for weight in exact]


def mixed(pooled: FieldStats, parts: Sequence[FieldStats], weights: Sequence[float]) -> FieldStats:
    """`pooled` is of the same `parts` by their true counts, which it keeps. Each weight is above 0.

    Where the parts have distributions, the quantiles are as near as those tell.
    """
    weighed = []
    for part, share in zip(parts, shares_of(weights), strict=True):
        moments = part.moments()
        weighed.append(moments.reweight(float(share) / np.maximum(moments.count, 1)))  # type: ignore[arg-type]
    total = Moments(weighed[0].width)
    for moments in sorted(weighed, key=lambda moments: moments.state.tobytes()):
        total.merge(moments)
    mixture = FieldStats.from_moments(pooled.name, pooled.shape, total)
    values = {**mixture.values, "count": pooled.count}
    result = replace(pooled, values=values, mean_residual=mixture.mean_residual)
    if not parts[0].distribution:
        return result
    distribution = merge_distributions(
        [
            Distribution([_scaled(ranks, float(share)) for ranks in part.distribution.columns])
            for part, share in zip(parts, shares_of(weights), strict=True)
            if part.distribution
        ]
    )
    quantiles = {level: _nearest(distribution, level).reshape(pooled.shape) for level in parts[0].quantiles}
    return replace(result, quantiles=quantiles, quantile_rank_error=RANK_ERROR, distribution=distribution)


def _scaled(ranks: Ranks, share: float) -> Ranks:
    factor = share * _MASS / max(ranks.count, 1)
    below, at_most = (np.ceil(bound * factor).astype(np.int64) for bound in (ranks.below, ranks.at_most))
    return Ranks(ranks.values, below, at_most)


def _nearest(distribution: Distribution, level: float) -> Floats:
    """Without interpolation, as in NumPy's `inverted_cdf`. The slack is for the rounding of `_scaled`."""
    return np.array(
        [
            ranks.value_at(max(int(level * ranks.count) - 4096, 0)) if ranks.count else np.nan
            for ranks in distribution.columns
        ]
    )
