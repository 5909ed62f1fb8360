"""Moments for groups of rows. Rows of one group mostly follow each other, so groups are told as runs."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rlstats.aliases import Ints
from rlstats.kernels.moments import M2, merge_states
from rlstats.kernels.runs import PIECE_ROWS, RUN_LANES, summarize_runs
from rlstats.stats.moments import PARTS, Moments, as_kernel_input
from rlstats.stats.reduction import Table

# In values. A short run costs more to begin than to move, and a long one is worth a call of its own.
_SHORT_RUN, _LONG_RUN = 64, 1 << 16


class Runs(NamedTuple):
    """Rows up to `ends[0]` are of group `groups[0]`, and so on."""

    ends: Ints
    groups: NDArray[Any]

    @classmethod
    def of(cls, groups: NDArray[Any], lengths: Ints | None = None) -> Runs:
        """From the group of each row, or of each stretch of so many rows."""
        lasts = np.flatnonzero(np.append(groups[1:] != groups[:-1], True)[: len(groups)])
        return cls(lasts + 1 if lengths is None else np.cumsum(lengths)[lasts], groups[lasts])

    @property
    def lengths(self) -> Ints:
        lengths = self.ends.copy()
        lengths[1:] -= self.ends[:-1]
        return lengths

    def over(self, rows: range | Ints, table: Table) -> Runs:
        """For a table that was made from these ascending rows, as many of its rows from each."""
        first, last = self.ends.searchsorted([rows[0], rows[-1]], "right").tolist()
        ends = self.ends[first : last + 1]
        own = np.minimum(ends - rows[0], len(rows)) if isinstance(rows, range) else rows.searchsorted(ends)
        return Runs(own * (len(table.values) // len(rows)), self.groups[first : last + 1])

    def gathered(self, table: Table, short: int) -> tuple[Table, Runs]:
        """With the rows sorted by group, if runs have under `short` values and that spares half of them."""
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
        """The group and the rows of each run."""
        start = 0
        for stop, group in zip(self.ends.tolist(), self.groups.tolist(), strict=True):
            if stop > start:
                yield group, values[start:stop]
            start = stop

    def split(self, table: Table, width: int) -> Iterator[Table]:
        """The table as parts of a statistic in which group g has the `width` columns from g * width."""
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
        """Like `Moments.add`, or with `skip` like `add_finite`. The whole is summed from the runs: one
        sweep.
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
        state, places = (
            np.empty((len(PARTS), pieces * len(columns))),
            np.empty(pieces * len(columns), np.int64),
        )
        scratch = np.empty(3 * RUN_LANES), np.empty(2 * RUN_LANES, values.dtype)
        summarize_runs(values, columns, runs.ends, (runs.groups + 1) * self.width, *scratch, state, places)
        merge_states(self.moments.state, state, places)
        places.reshape(pieces, len(columns))[:] = columns
        merge_states(self.moments.state, state, places)
        return bool(np.isfinite(state[M2]).all())

    @property
    def seen(self) -> NDArray[np.float64]:
        """Each group's values, finite or not. It is kept only where some may be skipped."""
        return self.moments.count[self.width * (self.groups + 1) :]

    def whole(self) -> Moments:
        return Moments.from_state(self.moments.state[:, : self.width]) if self.groups else self.moments

    def of_groups(self) -> Moments:
        return Moments.from_state(self.moments.state[:, self.width : self.width * (self.groups + 1)])


def _is_plain(values: NDArray[Any], skip: bool) -> bool:
    """Whether all values count, and float64 holds them exactly."""
    if values.dtype.kind == "f":
        return not skip or bool(np.isfinite(values).all())
    return values.itemsize < 8 or not values.size or max(-int(values.min()), int(values.max())) < 2**53
