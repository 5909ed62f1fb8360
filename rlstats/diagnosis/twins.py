"""Compare next observations with the observations of the following rows, reading each only once."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rlstats.datasets.stream import Stream
from rlstats.diagnosis.hits import Hits, PlacedTable
from rlstats.stats.reduction import Table

_TOLERANCE = 1e-6
_VALUES_AT_ONCE = 1 << 18


@dataclass
class Continuity:
    """Of a run of rows. Its two ends wait for the neighbouring runs."""

    hits: Hits = field(default_factory=Hits)
    broken_rows: int = 0
    compared_rows: int = 0
    head: NDArray[Any] | None = None
    """The first observation."""
    tail: NDArray[Any] | None = None
    """The last next observation."""
    stop: int = 0

    @classmethod
    def of(cls, stream: Stream, top: int, observed: NDArray[Any], following: NDArray[Any]) -> Continuity:
        """`stream` is that of the next observations, and both arrays begin at its row `top`."""
        observed, following = observed.reshape(len(observed), -1), following.reshape(len(following), -1)
        result = cls(head=observed[:1].copy(), tail=following[-1:].copy(), stop=top + len(observed))
        step = max(1, _VALUES_AT_ONCE // observed.shape[1])
        for at in range(0, len(observed) - 1, step):
            later = observed[at + 1 : at + 1 + step]
            result._compare(stream, top + at, following[at : at + len(later)], later)
        return result

    def merge(self, stream: Stream, other: Continuity) -> None:
        """`other` is the run that follows."""
        if self.tail is not None and other.head is not None:
            self._compare(stream, self.stop - 1, self.tail, other.head)
        self.hits.merge(other.hits)
        self.broken_rows += other.broken_rows
        self.compared_rows += other.compared_rows
        self.tail, self.stop = other.tail, other.stop

    def _compare(self, stream: Stream, top: int, promised: NDArray[Any], found: NDArray[Any]) -> None:
        first, last = stream.bounds.searchsorted([top, top + len(found)], "right")
        finals = np.unique(stream.bounds[first:last]) - 1 - top
        differs = promised != found
        differs[finals] = False
        self.compared_rows += len(found) - len(finals)
        if not differs.any():
            return
        if floats := [side.dtype for side in (promised, found) if side.dtype.kind == "f"]:
            # The two may be stored in different widths. NaN and infinity have a finding of their own.
            relative = max(_TOLERANCE, *(float(np.finfo(dtype).eps) for dtype in floats))
            with np.errstate(invalid="ignore", over="ignore"):
                gap = abs(promised.astype(np.float64) - found)
                differs &= (gap > _TOLERANCE + relative * abs(found.astype(np.float64))) & np.isfinite(gap)
        width = found.shape[1]
        self.broken_rows += int(np.count_nonzero(differs.any(axis=1)))
        self.hits.add_marked(stream, PlacedTable(Table(promised, np.arange(width)), top, 1), differs, width)
