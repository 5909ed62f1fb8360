"""Moments for groups of rows. Rows of one group mostly follow each other, so groups are told as runs."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rlstats.aliases import Ints
from rlstats.kernels.moments import LANES, accumulate_runs
from rlstats.stats.moments import Moments, as_kernel_input
from rlstats.stats.reduction import Table

# A run costs about as much to begin as this many values cost to move.
_SHORT_RUN = 2048


class Runs(NamedTuple):
    """Rows up to `ends[0]` are of group `groups[0]`, and so on."""

    ends: Ints
    groups: NDArray[Any]

    @classmethod
    def of(cls, groups: NDArray[Any], lengths: Ints | None = None) -> Runs:
        """From the group of each row, or of each stretch of so many rows."""
        lasts = np.flatnonzero(np.append(groups[1:] != groups[:-1], True)[: len(groups)])
        return cls(lasts + 1 if lengths is None else np.cumsum(lengths)[lasts], groups[lasts])

    def over(self, rows: range | Ints, table: Table) -> Runs:
        """For a table that was made from these ascending rows, as many of its rows from each."""
        first, last = self.ends.searchsorted([rows[0], rows[-1]], "right").tolist()
        ends = self.ends[first : last + 1]
        own = np.minimum(ends - rows[0], len(rows)) if isinstance(rows, range) else rows.searchsorted(ends)
        return Runs(own * (len(table.values) // len(rows)), self.groups[first : last + 1])

    def gathered(self, table: Table) -> tuple[Table, Runs]:
        """With the rows sorted by group, if runs are so short and so many that this saves time."""
        if table.values.size >= _SHORT_RUN * len(self.ends) or len(self.ends) < 8:
            return table, self
        lengths, low = np.diff(self.ends, prepend=0), self.groups.min()
        sizes = np.bincount(self.groups - low, lengths).astype(np.int64)
        present = np.flatnonzero(sizes)
        if 2 * len(present) > len(lengths):
            return table, self
        # Narrow integers get a radix sort.
        keys = np.repeat((self.groups - low).astype(np.min_scalar_type(len(sizes))), lengths)
        values = table.values.take(keys.argsort(kind="stable"), axis=0)
        return Table(values, table.columns), Runs(np.cumsum(sizes[present]), present + low)

    def split(self, table: Table, width: int) -> Iterator[Table]:
        """Each run, as part of a statistic in which group g has the `width` columns from g * width."""
        start = 0
        for stop, group in zip(self.ends.tolist(), self.groups.tolist(), strict=True):
            if stop > start:
                yield Table(table.values[start:stop], table.columns + group * width)
            start = stop


class GroupedMoments:
    """One `Moments` that holds, side by side: the whole, each group, and a count of each group's values.

    To merge trees, shards and checkpoints it is no different from a wide field. Without groups it is the
    whole.
    """

    def __init__(self, width: int, groups: int, moments: Moments | None = None) -> None:
        self.width, self.groups = width, groups
        self.moments = Moments(self.columns(width, groups)) if moments is None else moments

    @staticmethod
    def columns(width: int, groups: int) -> int:
        return width + groups * (width + 1)

    def add_runs(self, table: Table, runs: Runs, skip: bool = False) -> bool:
        """To the groups alone. Like `Moments.add`, or with `skip` like `add_finite`."""
        values, columns = table.values, table.columns + self.width
        if skip:
            np.add.at(self.seen, runs.groups, np.diff(runs.ends, prepend=0) * len(columns))
        wide = values.itemsize == 8 and values.dtype.kind in "iu" and abs(values.astype(float)).max() >= 2**53
        if wide or (skip and not np.isfinite(values).all()):
            return all(
                self.moments.add_finite(*run) for run in runs.split(Table(values, columns), self.width)
            )
        values = as_kernel_input(values).ravel()
        sums = np.empty(3 * LANES, np.int32 if values.itemsize == 1 else np.float64)
        scratch = sums, np.empty(2 * LANES, values.dtype), np.empty_like(columns)
        return bool(
            accumulate_runs(
                self.moments.state, *scratch, columns, values, runs.ends, runs.groups * self.width
            )
        )

    @property
    def seen(self) -> NDArray[np.float64]:
        """Each group's values, finite or not. It is kept only where some may be skipped."""
        return self.moments.count[self.width * (self.groups + 1) :]

    def whole(self) -> Moments:
        return Moments.from_state(self.moments.state[:, : self.width])

    def of_groups(self, first: int = 0, stop: int | None = None) -> Moments:
        stop = self.groups if stop is None else stop
        return Moments.from_state(self.moments.state[:, self.width * (first + 1) : self.width * (stop + 1)])
