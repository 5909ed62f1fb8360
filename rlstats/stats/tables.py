"""Turn boxes of an array into tables with the columns of a statistic, and sum their rows by group."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rlstats.aliases import Ints, Shape
from rlstats.kernels.moments import M2, PIECE_ROWS, RUN_LANES, merge_states, summarize_runs
from rlstats.stats.moments import PARTS, Moments, as_kernel_input


class Table(NamedTuple):
    """Some rows of some of a statistic's columns."""

    values: NDArray[Any]
    """(rows, len(columns))"""
    columns: NDArray[np.int64]
    """Each one's flat position in the statistic, ascending."""


class CountedRows(NamedTuple):
    """A table in which a value may count several times."""

    values: NDArray[Any]
    columns: NDArray[np.int64]
    repeats: NDArray[np.int64] = np.empty(0, np.int64)
    """How often each value of the flattened table counts; once, if this is empty."""


class RepeatingTable(Table):
    """One of several tables that repeat a few rows. Together, their `counted` list each row once."""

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
        """Return the table of a box of the array, whose first corner is at `origin`."""
        axes = slice(self.first, self.first + len(self.kept))
        columns = _columns(self.kept, origin[axes], values.shape[axes])
        values = values.reshape(-1, len(columns), math.prod(values.shape[axes.stop :])).swapaxes(1, 2)
        return Table(values.reshape(-1, len(columns)), columns)


def reduction_for(per: str, row_axes: int, row_shape: Shape, channel: int | None) -> Reduction:
    """Return the reduction that `per` asks for. `channel` is an axis of `row_shape`."""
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


# In values. A short run costs more to begin than to move, and a long one is worth a call of its own.
_SHORT_RUN, _LONG_RUN = 64, 1 << 16


class Runs(NamedTuple):
    """The groups of a table's rows: those up to `ends[0]` are of group `groups[0]`, and so on.

    Rows of one group mostly follow each other, so this is far shorter than a group for each row.
    """

    ends: Ints
    groups: NDArray[Any]

    @classmethod
    def of(cls, groups: NDArray[Any], lengths: Ints | None = None) -> Runs:
        """Make runs from the group of each row, or from that of each stretch of `lengths` rows."""
        lasts = np.flatnonzero(np.append(groups[1:] != groups[:-1], True)[: len(groups)])
        return cls(lasts + 1 if lengths is None else np.cumsum(lengths)[lasts], groups[lasts])

    @property
    def lengths(self) -> Ints:
        lengths = self.ends.copy()
        lengths[1:] -= self.ends[:-1]
        return lengths

    def over(self, rows: range | Ints, table: Table) -> Runs:
        """Return the runs of a table that was made from these ascending rows, equally many from each."""
        first, last = self.ends.searchsorted([rows[0], rows[-1]], "right").tolist()
        ends = self.ends[first : last + 1]
        own = np.minimum(ends - rows[0], len(rows)) if isinstance(rows, range) else rows.searchsorted(ends)
        return Runs(own * (len(table.values) // len(rows)), self.groups[first : last + 1])

    def gathered(self, table: Table, short: int) -> tuple[Table, Runs]:
        """Sort the rows by group, if runs have under `short` values and sorting halves their number."""
        if table.values.size >= short * len(self.ends) or len(self.ends) < 8:
            return table, self
        lengths, low = self.lengths, self.groups.min()
        sizes = np.bincount(self.groups - low, lengths).astype(np.int64)
        present = np.flatnonzero(sizes)
        if 2 * len(present) > len(lengths):
            return table, self
        # Narrow integers get a radix sort.
        keys = np.repeat((self.groups - low).astype(np.min_scalar_type(len(sizes))), lengths)
        values = table.values.take(keys.argsort(kind="stable"), axis=0)
        return Table(values, table.columns), Runs(np.cumsum(sizes[present]), present + low)

    def cut(self, values: NDArray[Any]) -> Iterator[tuple[int, NDArray[Any]]]:
        """Yield the group and the rows of each run."""
        start = 0
        for stop, group in zip(self.ends.tolist(), self.groups.tolist(), strict=True):
            if stop > start:
                yield group, values[start:stop]
            start = stop

    def split(self, table: Table, width: int) -> Iterator[Table]:
        """Yield the table as parts of a statistic in which group g has the `width` columns from g * width."""
        table, runs = self.gathered(table, _LONG_RUN // 4)
        return (Table(rows, table.columns + group * width) for group, rows in runs.cut(table.values))


class GroupedMoments:
    """One `Moments` that holds, side by side: the whole, each group, and a count of each group's values.

    To merge trees, shards and checkpoints it is no different from a wide field.
    """

    def __init__(self, width: int, groups: int, moments: Moments | None = None) -> None:
        self.width, self.groups = width, groups
        self.moments = Moments(self.columns(width, groups)) if moments is None else moments

    @staticmethod
    def columns(width: int, groups: int) -> int:
        return width + groups * (width + 1)

    def add(self, table: Table, runs: Runs | None, skip: bool = False) -> bool:
        """Add a table as `Moments.add` does, or with `skip` as `add_finite` does.

        The whole is summed from the runs, so one sweep serves both it and the groups.
        """
        add = Moments.add_finite if skip else Moments.add
        if runs is None:
            return add(self.moments, *table)
        table, runs = runs.gathered(table, _SHORT_RUN)
        values, columns = table
        if skip:
            np.add.at(self.seen, runs.groups, runs.lengths * len(columns))
        if values.size < _LONG_RUN * len(runs.ends) and len(columns) <= RUN_LANES and _is_plain(values, skip):
            return self._add_short_runs(table, runs)
        for group, rows in runs.cut(values):
            own = Moments(len(columns))
            if not add(own, rows):
                return False
            self.moments.merge(own, columns).merge(own, columns + self.width * (group + 1))
        return True

    def _add_short_runs(self, table: Table, runs: Runs) -> bool:
        values, columns = as_kernel_input(table.values).ravel(), table.columns
        pieces = int((-(-runs.lengths // PIECE_ROWS)).sum())
        state = np.empty((len(PARTS), pieces * len(columns)))
        places = np.empty(pieces * len(columns), np.int64)
        scratch = np.empty(3 * RUN_LANES), np.empty(2 * RUN_LANES, values.dtype)
        summarize_runs(values, columns, runs.ends, (runs.groups + 1) * self.width, *scratch, state, places)
        merge_states(self.moments.state, state, places)
        places.reshape(pieces, len(columns))[:] = columns
        merge_states(self.moments.state, state, places)
        return bool(np.isfinite(state[M2]).all())

    @property
    def seen(self) -> NDArray[np.float64]:
        """How many values each group had, finite or not. It is counted only with `skip`."""
        return self.moments.count[self.width * (self.groups + 1) :]

    def whole(self) -> Moments:
        return Moments.from_state(self.moments.state[:, : self.width]) if self.groups else self.moments

    def of_groups(self) -> Moments:
        return Moments.from_state(self.moments.state[:, self.width : self.width * (self.groups + 1)])


def _is_plain(values: NDArray[Any], skip: bool) -> bool:
    """Return whether no value is to be skipped, and float64 holds them all exactly."""
    if values.dtype.kind == "f":
        return not skip or bool(np.isfinite(values).all())
    return values.itemsize < 8 or max(-int(values.min()), int(values.max())) < 2**53
