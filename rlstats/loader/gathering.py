"""From the steps that were picked to the arrays of a batch."""

from __future__ import annotations

import contextlib
import functools
import math
import mmap
import resource
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from rlstats.aliases import Batch, Ints, Shape
from rlstats.kernels import batches
from rlstats.kernels.batches import CACHE_LINE, LAST, SLOT, START
from rlstats.loader.tables import Cells
from rlstats.tuning import TUNING

# Arrays up to this size share one allocation. A larger one is freed on its own.
_SHARED_BYTES = 1 << 20
# Tables that together are smaller soon lie in memory, helped by the system's reading around each fault.
_READ_AHEAD_ROW_BYTES = 1 << 20
_MOST_SIZES = 64
# The processor itself fetches the rest of a longer run.
_MOST_WANTED_BYTES = 1536


class View(NamedTuple):
    """One array of a batch: the slots in line `at` of the picks, or a window around each."""

    name: str
    at: int = SLOT
    offsets: tuple[int, ...] | None = None
    low: int = START
    high: int = LAST
    beyond: int = 0
    """A window is padded outside the slots from line `low` to line `high` plus this."""
    zero_pad: bool = False
    mask: bool = True
    ahead: int = 0
    """Slots to skip, in a column that is stored shifted."""

    @property
    def mask_name(self) -> str | None:
        return f"{self.name}_mask" if self.mask and self.offsets else None


class _Parcel(NamedTuple):
    """Arrays in one buffer."""

    words: int
    fill: Callable[..., int]
    arrays: list[tuple[str, Shape, np.dtype[Any], int]]


class Gatherer:
    def __init__(self, views: Sequence[tuple[View, Cells]], slots: int) -> None:
        """`slots` is the number of rows that are in use of each table."""
        self._views = views
        self._parcels = functools.lru_cache(_MOST_SIZES)(functools.partial(_parcels, views))
        self.row_bytes = sum(cells.size * len(view.offsets or (0,)) for view, cells in views)
        mapped = {cells.pages: cells.table.shape[1] for _, cells in views if cells.pages}
        size, self._blocks_read = slots * sum(mapped.values()), -1
        self._may_wait = size > TUNING.read_ahead_from_bytes
        for pages in mapped if sys.platform == "linux" and not self._may_wait else ():
            # Rows that have left memory come back in huge pages, which are quicker to reach at random.
            with contextlib.suppress(OSError):
                pages.madvise(mmap.MADV_HUGEPAGE)

    def __call__(self, picks: Ints, n: int) -> Batch:
        if self._may_wait:
            self._read_ahead(picks.reshape(-1, n))
        batch = {}
        for words, fill, arrays in self._parcels(n):
            buffer = np.empty(words, np.int64)
            skipped = fill(picks, buffer)
            for name, shape, dtype, offset in arrays:
                batch[name] = np.ndarray(shape, dtype, buffer, skipped + offset)
        return batch

    def _read_ahead(self, picks: Ints) -> None:
        """While this process reads from the disk, ask for all rows at once, and for nothing around them."""
        before, self._blocks_read = self._blocks_read, resource.getrusage(resource.RUSAGE_SELF).ru_inblock
        if before == self._blocks_read:
            return
        asked = set()
        for view, cells in self._views:
            offsets, (slots, stride) = view.offsets or (0,), cells.table.shape
            low, high = min(offsets) + view.ahead, max(offsets) + view.ahead + 1
            runs = (
                [(low, high)]
                if (high - low) * stride <= _READ_AHEAD_ROW_BYTES
                else [(o, o + 1) for o in offsets]
            )
            for run in runs:
                if cells.pages and (key := (id(cells.pages), view.at, run)) not in asked:
                    asked.add(key)
                    starts = np.clip(picks[view.at] + run[0], 0, slots - 1) * stride
                    for start, spare in zip(starts.tolist(), (starts % mmap.PAGESIZE).tolist(), strict=True):
                        cells.pages.madvise(
                            mmap.MADV_WILLNEED, start - spare, spare + (run[1] - run[0]) * stride
                        )


def _parcels(views: Sequence[tuple[View, Cells]], n: int) -> list[_Parcel]:
    shared = [pair for pair in views if n * pair[1].size * len(pair[0].offsets or (0,)) <= _SHARED_BYTES]
    names = {view.name for view, _ in shared}
    groups = [shared, *([pair] for pair in views if pair[0].name not in names)]
    return [_parcel(group, n) for group in groups if group]


def _parcel(views: Sequence[tuple[View, Cells]], n: int) -> _Parcel:
    arrays: list[tuple[str, Shape, np.dtype[Any], int]] = []
    used = 0

    def place(name: str, shape: Shape, dtype: np.dtype[Any]) -> int:
        nonlocal used
        arrays.append((name, shape, dtype, used))
        used += -(-math.prod(shape) * dtype.itemsize // CACHE_LINE) * CACHE_LINE
        return arrays[-1][-1]

    table, wanted = [], _wanted(views)
    offsets: list[int] = []
    for view, cells in views:
        own, stride = view.offsets or (), cells.table.shape[1]
        axes = (n, len(own)) if own else (n,)
        is_run = bool(own) and stride == cells.size and own == tuple(range(own[0], own[0] + len(own)))
        table.append(
            [
                *(cells.table.ctypes.data + view.ahead * stride + cells.offset, stride, cells.size),
                *(view.at, view.low, view.high, view.beyond, len(offsets), len(own), is_run, view.zero_pad),
                place(view.name, axes + cells.row_shape, cells.dtype),
                place(view.mask_name, axes, np.dtype(bool)) if view.mask_name else -1,
                *wanted.get(view.name, (0, 0)),
            ]
        )
        offsets += own
    fill = batches.gather_aligned.bind(np.array(table, np.int64), np.array([*offsets, 0], np.int64), n)
    return _Parcel((used + CACHE_LINE) // 8, fill, arrays)


def _wanted(views: Sequence[tuple[View, Cells]]) -> dict[str, tuple[int, int]]:
    """The bytes to prefetch for slot 0, as an address and a size. One view asks for all that share its
    rows.
    """
    spans: dict[tuple[int, int], tuple[str, int, int]] = {}
    for view, cells in views:
        if cells.pages:
            offsets, stride, origin = view.offsets or (0,), cells.table.shape[1], cells.table.ctypes.data
            low, high = (origin + cells.offset + (view.ahead + end(offsets)) * stride for end in (min, max))
            name, first, last = spans.get((origin, view.at), (view.name, low, high))
            spans[origin, view.at] = name, min(first, low), max(last, high + cells.size)
    return {name: (low, min(high - low, _MOST_WANTED_BYTES)) for name, low, high in spans.values()}
