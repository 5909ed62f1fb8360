"""Moving statistics of a whole dataset.

Since the number of rows is known, so is each row's final weight. The recursion then becomes a weighted sum,
which can be split anywhere and merged like any other.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rlstats.aliases import Floats
from rlstats.kernels.moments import COUNT, M2, MEAN, RESIDUAL
from rlstats.stats.field import MovingStats
from rlstats.stats.moments import Moments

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
