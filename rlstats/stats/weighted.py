"""Statistics in which rows have unequal weights: mixtures of datasets, and moving statistics."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rlstats.aliases import Floats
from rlstats.errors import UsageError, counted
from rlstats.kernels.moments import COUNT, M2, MEAN, RESIDUAL
from rlstats.stats.distribution import RANK_ERROR, Distribution, Ranks, merge_distributions
from rlstats.stats.field import FieldStats, MovingStats
from rlstats.stats.moments import Moments, sum_of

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


# Smaller weights are zero for every purpose, and would bring slow subnormal arithmetic.
_NEGLIGIBLE = 1e-280


class Decay(NamedTuple):
    """How the weights of earlier rows fade: by `beta` for each batch of rows, or for each row."""

    beta: float
    batch: int
    per_element: bool

    def over(self, rows: int) -> float:
        """Return what is left of a weight after that many more rows."""
        return float(self.beta ** (rows if self.per_element else -(-rows // self.batch)))

    def weights(self, rows: NDArray[np.int64], total: int) -> Floats:
        """Return the final weights of some of `total` rows. The last batch may be short."""
        batch_end = np.minimum((rows // self.batch + 1) * self.batch, total)
        size = batch_end - rows // self.batch * self.batch
        later = total - batch_end if self.per_element else -((batch_end - total) // self.batch)
        with np.errstate(under="ignore", divide="ignore"):
            taken = -np.expm1(np.log(self.beta) * (size if self.per_element else 1))
            weights = taken / size * self.beta ** later.astype(np.float64)
        return np.where(weights > _NEGLIGIBLE, weights, 0.0)


def weighted_moments(table: NDArray[Any], weights: Floats) -> Moments:
    """Return the moments of the finite values in a (rows, columns) table, with a weight for each row.

    Since a dataset's length is known, so is each row's final weight. That turns the recursion of moving
    statistics into a weighted sum, which can be split anywhere and merged like any other.
    """
    values = np.array(table.T, np.float64, order="C")
    finite = np.isfinite(values)
    weight = np.where(finite, weights, 0.0)
    values[~finite] = 0.0
    moments = Moments(len(values))
    total = moments.state[COUNT] = weight.sum(axis=1)
    weight /= np.where(total > 0, total, 1.0)[:, None]
    with np.errstate(all="ignore"):
        moments.state[MEAN] = (values * weight).sum(axis=1)
        values -= moments.mean[:, None]
        moments.state[RESIDUAL] = (values * weight).sum(axis=1)
        values -= moments.state[RESIDUAL][:, None]
        moments.state[M2] = (values * weight * values).sum(axis=1) * total
    return Moments(len(values)).merge(moments)


def moving_stats(decay: Decay, shape: tuple[int, ...], moments: Moments) -> MovingStats:
    mean, var = (
        np.where(moments.count > 0, part, np.nan).reshape(shape) for part in (moments.mean, moments.var)
    )
    return MovingStats(*decay, moments.count.reshape(shape), mean, var)


def in_succession(parts: Sequence[tuple[MovingStats, int]]) -> MovingStats:
    """Return the moving statistics of datasets that follow one another. Each begins a new batch.

    Each part is given with its number of rows.
    """
    first = parts[0][0]
    decay, total = Decay(first.beta, first.batch, first.per_element), Moments(first.mean.size)
    for moving, rows in parts:
        part = Moments(total.width)
        part.state[[COUNT, MEAN, M2]] = np.nan_to_num(
            [moving.weight, moving.mean, moving.var * moving.weight]
        ).reshape(3, -1)
        total.reweight(decay.over(rows)).merge(part)
    return moving_stats(decay, first.mean.shape, total)
