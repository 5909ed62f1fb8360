"""The finished statistics of one field."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rlstats.aliases import Floats, Ints
from rlstats.errors import RlstatsError
from rlstats.kernels.moments import RESIDUAL
from rlstats.stats.distribution import Distribution
from rlstats.stats.moments import Moments

STATISTICS = ("count", "mean", "var", "std", "min", "max")


@dataclass(frozen=True, eq=False)
class MovingStats:
    """Debiased moving mean and variance (without a floor) after the last row."""

    beta: float
    batch: int
    per_element: bool
    weight: Floats
    """The debiasing term: the total weight of the values seen, which tends to 1."""
    mean: Floats
    var: Floats


@dataclass(frozen=True, eq=False)
class FieldStats:
    """Population statistics, with no epsilon or prior. All arrays have `shape`, which broadcasts over a row.

    A column without any finite value has count 0 and NaN elsewhere. Imported statistics may lack some values:
    ask `has` first, or get an error that says so.
    """

    name: str
    shape: tuple[int, ...]
    values: Mapping[str, NDArray[Any]] = field(repr=False)
    """Those of `STATISTICS` that are known."""
    rows: int | None = None
    row_shape: tuple[int, ...] | None = None
    dtype: str | None = None
    per: str = "element"
    role: str | None = None
    skipped: int = 0
    """How many values were left out for not being finite."""
    quantiles: Mapping[float, Floats] = field(default_factory=dict, repr=False)
    quantile_rank_error: float | None = None
    """None for exact quantiles; otherwise a bound on their error, as a share of the rows."""
    distribution: Distribution | None = field(default=None, repr=False)
    ewma: MovingStats | None = field(default=None, repr=False)
    mean_residual: Floats | None = field(default=None, repr=False)
    """What rounding took from the mean; merges need it far from zero."""
    names: tuple[str, ...] | None = None
    """Of the columns of one step, in C order, where the dataset names them."""
    column_groups: Mapping[str, Sequence[int]] | None = field(default=None, repr=False)
    """Names for several columns at once, from GR00T's modality.json."""
    per_step: bool = False
    """Whether the first axis counts the steps of an action chunk."""
    derivation: Mapping[str, Any] | None = field(default=None, repr=False)
    """How the values were made from stored ones, as `ActionChunks.record` writes it."""
    stored: FieldStats | None = field(default=None, repr=False)
    """Beside statistics for each step: those of the field as it is stored."""

    @classmethod
    def from_moments(cls, name: str, shape: tuple[int, ...], moments: Moments, **details: Any) -> FieldStats:
        empty = moments.count == 0
        values: dict[str, NDArray[Any]] = {"count": moments.count.astype(np.int64).reshape(shape)}
        parts = (moments.mean, moments.var, np.sqrt(moments.var), moments.min, moments.max)
        for key, part in zip(STATISTICS[1:], parts, strict=True):
            values[key] = np.where(empty, np.nan, part).reshape(shape)
        return cls(name, shape, values, mean_residual=moments.state[RESIDUAL].reshape(shape), **details)

    def moments(self) -> Moments:
        """Return a fresh accumulator that carries on from these statistics, with flat columns."""
        residual = np.zeros(self.shape) if self.mean_residual is None else self.mean_residual
        parts = [self.count, self.mean, residual, self.var * self.count, self.min, self.max]
        state = np.array(parts, np.float64).reshape(len(parts), -1)
        return Moments.from_state(np.where(self.count.ravel() > 0, state, Moments(1).state))

    def has(self, statistic: str) -> bool:
        return statistic in self.values

    def _value(self, statistic: str) -> NDArray[Any]:
        if statistic not in self.values:
            raise RlstatsError(
                f"the statistics of {self.name!r} have no {statistic}: the file that they came from did not "
                "hold one. Run `rlstats fit` on the dataset to get it."
            )
        return self.values[statistic]

    @property
    def count(self) -> NDArray[np.int64]:
        return self._value("count")

    @property
    def mean(self) -> Floats:
        return self._value("mean")

    @property
    def var(self) -> Floats:
        return self._value("var")

    @property
    def std(self) -> Floats:
        return self._value("std")

    @property
    def min(self) -> Floats:
        return self._value("min")

    @property
    def max(self) -> Floats:
        return self._value("max")

    def quantile(self, level: float) -> Floats:
        if level not in self.quantiles:
            how = "--quantiles" if level in (0.01, 0.1, 0.5, 0.9, 0.99) else f"-q {level}"
            raise RlstatsError(
                f"the statistics of {self.name!r} have no {level} quantile. Run `rlstats fit` again with "
                f"{how}."
            )
        return self.quantiles[level]


def take_columns(field: FieldStats, columns: Ints, **changes: Any) -> FieldStats:
    """Return the statistics at some flat positions, in the shape of `columns`, with other members changed."""

    def taken(array: NDArray[Any]) -> NDArray[Any]:
        return np.asarray(array.take(columns))

    moving, whole = field.ewma, field.distribution
    if moving:
        moving = replace(moving, weight=taken(moving.weight), mean=taken(moving.mean), var=taken(moving.var))
    return replace(
        field,
        shape=columns.shape,
        values={key: taken(array) for key, array in field.values.items()},
        mean_residual=None if field.mean_residual is None else taken(field.mean_residual),
        quantiles={level: taken(array) for level, array in field.quantiles.items()},
        distribution=whole and Distribution([whole.columns[i] for i in columns.ravel().tolist()]),
        ewma=moving,
        **changes,
    )
