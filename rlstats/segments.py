"""Rows that are cut into consecutive segments: the episodes of a dataset, or the datasets of an index."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rlstats.aliases import Floats, Ints


@dataclass(frozen=True, eq=False)
class Segments:
    """A segment may be empty. Nothing here checks that a row exists.

    >>> Segments.of_lengths(np.array([2, 0, 3])).locate(np.array([1, 2, 4]))
    (array([0, 2, 2]), array([1, 0, 2]))
    """

    ends: Ints
    """One past the last row of each."""

    @classmethod
    def of_lengths(cls, lengths: Ints) -> Segments:
        return cls(np.cumsum(lengths))

    def __len__(self) -> int:
        return len(self.ends)

    @property
    def rows(self) -> int:
        return int(self.ends[-1])

    @functools.cached_property
    def lengths(self) -> Ints:
        return np.diff(self.ends, prepend=0)

    @functools.cached_property
    def starts(self) -> Ints:
        return self.ends - self.lengths

    def holding(self, rows: Ints) -> Ints:
        """Return the segment of each row. The last segment takes the rows beyond it."""
        return self.ends[:-1].searchsorted(rows, "right")

    def locate(self, rows: Ints) -> tuple[Ints, Ints]:
        """Return the segment of each row, and its place in that segment."""
        segments = self.holding(rows)
        return segments, rows - self.rows_at(segments, 0)

    def rows_at(self, segments: Ints, steps: Ints | int) -> Ints:
        # Without `starts`, which would cost an index with many episodes its instant opening.
        return np.asarray(np.where(segments > 0, self.ends[segments - 1], 0) + steps, np.int64)

    def touched(self, rows: range) -> tuple[slice, Ints]:
        """Return the segments that a run of rows touches, and how many of the rows lie in each."""
        first, last = self.ends.searchsorted([rows.start, rows.stop - 1], "right").tolist()
        counts = np.diff(np.minimum(self.ends[first : last + 1], rows.stop), prepend=rows.start)
        return slice(first, first + len(counts)), counts

    def spread(self, by_segment: NDArray[Any], rows: range) -> NDArray[Any]:
        """Return, for each of a run of rows, the entry of its segment."""
        segments, counts = self.touched(rows)
        return np.repeat(by_segment[segments], counts)

    def sums(self, start: int, values: Floats) -> tuple[slice, Floats]:
        """Return the segments that the rows from `start` touch, and the sum of their values in each."""
        segments, counts = self.touched(range(start, start + len(values)))
        sums, filled = np.zeros(len(counts)), counts > 0
        with np.errstate(over="ignore", invalid="ignore"):
            sums[filled] = np.add.reduceat(values, (np.cumsum(counts) - counts)[filled])
        return segments, sums
