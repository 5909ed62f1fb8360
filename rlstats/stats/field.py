"""The finished statistics of one field, and ways to pick, reorder, label and bin its columns."""

from __future__ import annotations

import math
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
from rlstats.stats.naming import Names, order_of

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
    stored_dtype: str | None = field(default=None, repr=False)
    """The type of the integers or booleans that action chunks were made from. Their `dtype` is float64."""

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


def reordered(field: FieldStats, names: Names) -> FieldStats:
    """Return the field with its columns in the order of `names`, or as it is if it has other names."""
    if not (order := order_of(field.names, names)):
        return field
    columns = np.arange(math.prod(field.shape)).reshape(-1, len(order))[:, order].reshape(field.shape)
    groups = {name: list(map(order.index, own)) for name, own in (field.column_groups or {}).items()}
    stored = field.stored and reordered(field.stored, names)
    return take_columns(field, columns, names=names, column_groups=groups or None, stored=stored)


def constant_columns(field: FieldStats) -> NDArray[np.bool_]:
    """Return which flat columns are constant. Imported statistics may have only their std to go by."""
    if field.has("min") and field.has("max"):
        return np.ravel(field.min == field.max)
    return np.ravel(field.std == 0) if field.has("std") else np.zeros(field.shape, bool).ravel()


def column_label(field: FieldStats, flat: int) -> str:
    """Return a column's position as `3`, or as `1,2` if a row has several axes that are not pooled."""
    shape = field.shape if field.per == "element" else tuple(n for n in field.shape if n > 1)
    return ",".join(map(str, np.unravel_index(flat, shape))) if shape else ""


def column_name(field: FieldStats, flat: int) -> str:
    """Return the dataset's name for a column, at any step of a chunk, or "" if it has none."""
    return field.names[flat % len(field.names)] if field.names else ""


def level_name(level: float) -> str:
    return f"q{f'{100 * level:.10g}'.zfill(2)}"


def histogram(field: FieldStats, column: int, bins: int) -> tuple[Floats, Floats]:
    """Return the edges of bins from minimum to maximum, and the share of the values in each.

    The distribution knows only that a thousandth of the values lie somewhere between two of its points.
    Spread evenly, they would fill the empty stretch before an outlier. So a bin is empty unless it holds one
    of the points.
    """
    assert field.distribution
    ranks = field.distribution.columns[column]
    low, high = ranks.values[[0, -1]]
    edges, stretch = np.linspace(low, high, bins + 1), np.ones(bins)
    if (field.dtype or "").startswith(("int", "uint")) and high - low < 4096 and abs(low) < 2**50:
        # Bins that hold unequal numbers of integers would show a comb that is not in the data.
        step = -(-(high - low + 1) // bins)
        bins = int((high - low) // step) + 1
        edges = np.minimum(low - 0.5 + step * np.arange(bins + 1), high + 0.5)
        stretch = step / np.diff(edges)
    seen = np.zeros(bins, bool)
    seen[np.clip(edges.searchsorted(ranks.values, "right") - 1, 0, bins - 1)] = True
    return edges, np.where(seen, np.maximum(ranks.histogram(edges), 1), 0) * stretch / ranks.count
