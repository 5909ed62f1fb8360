"""The range that a field had in training, and the live values that lie outside it."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rlstats.stats.field import FieldStats, column_name

# Where statistics have no minimum and maximum, the range reaches this many stds from the mean.
_STDS = 5
# The bound of a column that had no finite value.
_FAR = 1e150


class Outside(NamedTuple):
    """A column that is beyond its training range, or not finite. Of several values, this gives the worst."""

    field: str
    column: int
    name: str
    """The column's name, or "" if it has none."""
    value: float
    low: float
    high: float
    by: float
    """How far the value is from the range, in the field's units, or infinity if it is not finite."""

    def __str__(self) -> str:
        column = f"{self.field} column {self.column}" + f" ({self.name})" * bool(self.name)
        if not math.isfinite(self.value):
            return f"{column} is {self.value}"
        where = f"{self.by:.3g} {'above' if self.value > self.high else 'below'} its training range"
        return f"{column} is {self.value:.4g}, which is {where} of {self.low:.4g} to {self.high:.4g}"


class TrainingRange:
    """The bounds of each column of a field. `shape` is that of the values whose columns are told apart."""

    def __init__(self, field: FieldStats, shape: tuple[int, ...]) -> None:
        if field.has("min") and field.has("max"):
            low, high = field.min, field.max
        elif field.has("mean") and field.has("std"):
            low, high = field.mean - _STDS * field.std, field.mean + _STDS * field.std
        else:
            low = high = np.full(field.shape, np.nan)
        self._field, self._shape = field, shape
        self._low, self._high = np.nan_to_num(low, nan=-_FAR), np.nan_to_num(high, nan=_FAR)

    def outside(self, values: NDArray[Any], margin: float) -> list[Outside]:
        """Return the columns that leave the range by more than the share `margin` of its width."""
        low, high = self._low, self._high
        if margin:
            low, high = low - margin * (high - low), high + margin * (high - low)
        within = (values >= low) & (values <= high)
        if within.all():
            return []
        # All steps of a chunk count as the same columns.
        row = self._shape[self._field.per_step :]
        parts = np.broadcast_arrays(np.arange(math.prod(row)).reshape(row), values, self._low, self._high)
        columns, found, low, high = (part[~within] for part in parts)
        by = np.where(np.isfinite(found), np.maximum(low - found, found - high), np.inf)
        worst_first = np.argsort(-by)
        worst = worst_first[np.unique(columns[worst_first], return_index=True)[1]]
        return [
            Outside(self._field.name, column, column_name(self._field, column), *numbers)
            for column, *numbers in zip(
                *(x[worst].tolist() for x in (columns, found, low, high, by)), strict=True
            )
        ]
