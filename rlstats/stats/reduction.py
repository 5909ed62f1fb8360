"""Which axes of an array a statistic keeps, and how a box of the array becomes a table of its columns."""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rlstats.aliases import Shape


class Table(NamedTuple):
    values: NDArray[Any]
    """(rows, len(columns))"""
    columns: NDArray[np.int64]
    """Each one's flat position in the statistic, ascending."""


class CountedRows(NamedTuple):
    """A table for those who only count its values."""

    values: NDArray[Any]
    columns: NDArray[np.int64]
    repeats: NDArray[np.int64] = np.empty(0, np.int64)
    """How often each value of the flattened table counts; once, if this is empty."""


class RepeatingTable(Table):
    """One of several tables that together repeat a few rows, which their `counted` together list once."""

    counted: CountedRows


class Reduction(NamedTuple):
    """Keeps the consecutive axes from `first` on, whose sizes are `kept`, and pools all others."""

    first: int
    kept: Shape
    shape: Shape
    """Of the statistic: `kept`, padded so that it broadcasts over a row."""

    @property
    def width(self) -> int:
        return math.prod(self.kept)

    def table(self, origin: Shape, values: NDArray[Any]) -> Table:
        axes = slice(self.first, self.first + len(self.kept))
        columns = _columns(self.kept, origin[axes], values.shape[axes])
        inner = math.prod(values.shape[axes.stop :])
        if inner > 1 and len(columns) > 1:
            values = values.reshape(-1, len(columns), inner).swapaxes(1, 2)
        return Table(values.reshape(-1, len(columns)), columns)


def reduction_for(per: str, row_axes: int, row_shape: Shape, channel: int | None) -> Reduction:
    """`row_shape` is what follows the row axes, and `channel` is an axis of it."""
    if per == "element":
        return Reduction(row_axes, row_shape, row_shape)
    if per == "field" or channel is None:
        return Reduction(row_axes, (), (1,) if per == "channel" and row_shape else ())
    kept = (row_shape[channel],)
    return Reduction(row_axes + channel, kept, kept + (1,) * (len(row_shape) - channel - 1))


@functools.lru_cache(maxsize=512)
def _columns(kept: Shape, origin: Shape, sides: Shape) -> NDArray[np.int64]:
    columns = np.zeros(1, np.int64)
    for size, at, side in zip(kept, origin, sides, strict=True):
        columns = (columns[:, None] * size + np.arange(at, at + side)).ravel()
    return columns
