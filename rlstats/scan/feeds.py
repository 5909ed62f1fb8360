"""Feeds: numbered blocks of the values that one statistic is taken over."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

import numpy as np

from rlstats.aliases import Ints, Shape
from rlstats.datasets import roles
from rlstats.datasets.stream import Stream
from rlstats.errors import RlstatsError
from rlstats.scan.options import FitOptions
from rlstats.stats.reduction import Reduction, Table, reduction_for

MAX_WIDTH = 1 << 20


class Feed(ABC):
    costs: Ints
    """The bytes of values in each block."""
    rows: int | None
    bytes_each: int

    def __init__(
        self,
        name: str,
        shape: Shape,
        dtype: np.dtype[Any],
        role: str | None,
        image: bool,
        options: FitOptions,
    ) -> None:
        """`shape` is what follows the first axis."""
        if len(shape) < options.row_axes - 1:
            raise RlstatsError(
                f"{name} has {len(shape) + 1} axes, too few for --row-axes {options.row_axes}. Leave it out "
                f"with --exclude {name}."
            )
        self.name, self.dtype, self.role = name, dtype, role
        self.row_shape = row = shape[options.row_axes - 1 :]
        self.per = options.per or ("channel" if image else "element")
        channel = roles.channel_axis(row) if image else len(row) - 1 if row else None
        self.reduction: Reduction = reduction_for(self.per, options.row_axes, row, channel)
        if self.reduction.width > MAX_WIDTH:
            raise RlstatsError(
                f"{name} would get {self.reduction.width:,} statistics, one for each position of a row, and "
                f"the limit is {MAX_WIDTH:,}. Use --per channel or --row-axes, or --exclude {name}."
            )

    @abstractmethod
    def tables(self, block: int) -> Iterator[Table]:
        """Each is valid until the next."""

    @abstractmethod
    def find_nonfinite(self, block: int) -> str | None:
        """Where the block's first NaN or infinity is, and which it is."""


class StoredFeed(Feed):
    """A field as it is stored."""

    def __init__(self, stream: Stream, options: FitOptions) -> None:
        field = stream.field
        rows_within = field.row_shape[: options.row_axes - 1]
        image = field.kind == "image"
        super().__init__(field.name, field.row_shape, field.dtype, field.role, image, options)
        self.stream, self.costs, self.bytes_each = stream, stream.costs, stream.bytes_to_read
        self.rows = stream.rows * math.prod(rows_within)

    def tables(self, block: int) -> Iterator[Table]:
        for origin, values in self.stream.tiles(*self.stream.cuts[block : block + 2].tolist()):
            yield self.reduction.table(origin, values)

    def find_nonfinite(self, block: int) -> str | None:
        return first_nonfinite(self.stream, *self.stream.cuts[block : block + 2].tolist())


def first_nonfinite(stream: Stream, start: int, stop: int) -> str | None:
    found = []
    for origin, values in stream.tiles(start, stop):
        finite = np.isfinite(values)
        if not finite.all():
            at = np.unravel_index(finite.argmin(), values.shape)
            found.append((np.add(origin, at).tolist(), float(values[at])))
    if not found:
        return None
    (row, *column), value = min(found, key=lambda entry: entry[0])
    return f"{stream.describe(row)}{describe_value(column, value)}"


def describe_value(column: list[int], value: float) -> str:
    where = f", column {column[0] if len(column) == 1 else tuple(column)}" if column else ""
    return f"{where} is {'NaN' if np.isnan(value) else value}"
