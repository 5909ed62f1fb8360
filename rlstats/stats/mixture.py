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
from rlstats.stats.moments import sum_of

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
            "each, in their order."
        )


def shares_of(weights: Iterable[float]) -> list[Fraction]:
    """Return the weights as exact shares of 1, as they were typed: 0.1 is a tenth.

    Where a quantile lies on the edge between two parts, rounding would pick a side.
    """
    from fractions import Fraction

    exact = [Fraction(str(weight)) for weight in weights]
    return [weight / (sum(exact) or 1) for weight in exact]


def mixed(pooled: FieldStats, parts: Sequence[FieldStats], weights: Sequence[float]) -> FieldStats:
    """Return the statistics of a mixture of `parts`, each with a weight above 0.

    `pooled` has the statistics of the same parts by their true counts, and the result keeps those counts. If
    the parts have distributions, it has approximate quantiles too.
    """
    shares = list(map(float, shares_of(weights)))
    pairs = zip((part.moments() for part in parts), shares, strict=True)
    total = sum_of(moments.reweight(share / np.maximum(moments.count, 1)) for moments, share in pairs)
    mixture = FieldStats.from_moments(pooled.name, pooled.shape, total)
    values = {**mixture.values, "count": pooled.count}
    result = replace(pooled, values=values, mean_residual=mixture.mean_residual)
    if not parts[0].distribution:
        return result
    scaled = [
        Distribution([_scaled(ranks, share) for ranks in part.distribution.columns])
        for part, share in zip(parts, shares, strict=True)
        if part.distribution
    ]
    distribution = merge_distributions(scaled)
    quantiles = {level: _nearest(distribution, level).reshape(pooled.shape) for level in parts[0].quantiles}
    return replace(result, quantiles=quantiles, quantile_rank_error=RANK_ERROR, distribution=distribution)


def _scaled(ranks: Ranks, share: float) -> Ranks:
    factor = share * _MASS / max(ranks.count, 1)
    below, at_most = (np.ceil(bound * factor).astype(np.int64) for bound in (ranks.below, ranks.at_most))
    return Ranks(ranks.values, below, at_most)


def _nearest(distribution: Distribution, level: float) -> Floats:
    """Return a quantile as NumPy's `inverted_cdf` does. The slack is for the rounding in `_scaled`."""
    ranks = [(own, max(int(level * own.count) - 4096, 0)) for own in distribution.columns]
    return np.array([own.value_at(rank) if own.count else np.nan for own, rank in ranks])
