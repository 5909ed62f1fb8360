"""Sets up the two kernels that make a batch: one picks its steps, and one gathers their rows."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from rlstats.aliases import Batch, Flags, Ints, Shape
from rlstats.kernels import batches
from rlstats.kernels.batches import CACHE_LINE, LAST, SLOT, START
from rlstats.loader.cache import ReadAhead, use_huge_pages
from rlstats.loader.columns import Slots, digest_of
from rlstats.loader.request import BatchRequest
from rlstats.loader.tables import ColumnData
from rlstats.segments import Segments
from rlstats.tuning import TUNING

# Arrays up to this size share one allocation. A larger one has its own, so that it can be freed alone.
_SHARED_BYTES = 1 << 20
# A window that spans more is asked of the disk row by row.
_READ_AHEAD_BYTES = 1 << 20
# The processor itself fetches the rest of a longer run.
_MOST_PREFETCHED_BYTES = 1536


class StepPicker:
    """Picks steps. Rows number the steps of all episodes, and places number those that can be drawn.

    `terminals` has a flag for each slot if the request has an `n_step`. `has_final` says which chosen
    episodes store their final observation, and `offsets` are those of all windows.
    """

    def __init__(
        self, slots: Slots, request: BatchRequest, terminals: Flags, has_final: Flags, offsets: Iterable[int]
    ) -> None:
        self._slots, rows, chosen = slots, slots.numbering, slots.chosen
        table = np.zeros((len(rows), 8), np.int64)
        self._first = table[:, batches.FIRST_DRAWN]
        self._stop = table[:, batches.STOP_DRAWN]
        steps = transitions = slots.steps[chosen]
        if request.n_step:  # A last step needs its next observation, unless it terminates.
            transitions = steps - ~(has_final | terminals[slots.first_slots + steps - 1])
        needed = [0, *offsets] if request.pad == "drop" else [0]
        stop = np.min([transitions, steps - max(needed), slots.numbered_steps[chosen]], axis=0)
        self._first[chosen], self._stop[chosen] = -min(needed), np.maximum(stop, -min(needed))
        places = Segments.of_lengths(self._stop - self._first)
        table[:, batches.ROW_END], table[:, batches.FIRST_ROW] = rows.ends, slots.first_rows
        table[:, batches.PLACE_END], table[:, batches.STEPS] = places.ends, slots.steps
        table[chosen, batches.FIRST_SLOT] = slots.first_slots
        table[chosen, batches.TRANSITIONS] = transitions
        self.places, self.lines = places.rows, batches.GOAL_LINES + 4 * len(request.goals)
        self.n_step = min(request.n_step, int(steps.max()))
        # A guide has about an entry for each episode, so it leads to a number's episode without a search.
        shifts = [max((numbering.rows // len(rows)).bit_length() - 1, 0) for numbering in (rows, places)]
        entries = np.arange(2 * len(rows) + 1)
        guides = np.array([rows.holding(entries << shifts[0]), places.holding(entries << shifts[1])])
        goals = np.zeros((len(request.goals), 3))
        for line, goal in zip(goals, request.goals.values(), strict=True):
            chances = np.cumsum([goal.current, goal.future, goal.random])
            line[:] = *chances[:2] / chances[2], math.log(goal.geometric or 1)
        self._settings = np.array([*shifts, self.places, self.n_step, 0, 1], np.int64)
        self.pick = batches.pick.bind(table, guides, self._settings, goals, terminals)
        drawn = places.lengths > 0
        self.digest = digest_of((slots.first_rows + self._first)[drawn], places.lengths[drawn])
        """Identifies the rows that can be drawn."""

    def share(self, rank: int, ranks: int) -> None:
        """Pick only this rank's share. With fewer places than ranks, the last ranks repeat the first."""
        self._settings[[batches.RANK, batches.RANKS]] = rank % self.places, ranks

    def admits(self, rows: Ints) -> Flags:
        """Return whether each row can be drawn."""
        episodes, steps = self._slots.steps_of(rows)
        return (self._first[episodes] <= steps) & (steps < self._stop[episodes])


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
    """The slots to skip in a column that is stored shifted."""

    @property
    def mask_name(self) -> str | None:
        return f"{self.name}_mask" if self.mask and self.offsets else None


class Gatherer:
    """Copies the picked rows of each view into new arrays. `slots` is the rows in use of each table."""

    def __init__(self, views: Sequence[tuple[View, ColumnData]], slots: int) -> None:
        self._views = views
        self._buffers = functools.lru_cache(64)(functools.partial(_buffers_for, views))
        self.row_bytes = sum(data.size * len(view.offsets or (0,)) for view, data in views)
        mapped = {data.pages: data.table.shape[1] for _, data in views if data.pages}
        self._is_large, self._ahead = slots * sum(mapped.values()) > TUNING.read_ahead_from_bytes, ReadAhead()
        for pages in () if self._is_large else mapped:
            use_huge_pages(pages)

    def __call__(self, picks: Ints, n: int) -> Batch:
        if self._is_large and self._ahead.is_needed():
            self._read_ahead(picks.reshape(-1, n))
        batch = {}
        for layout in self._buffers(n):
            buffer = np.empty((layout.nbytes + CACHE_LINE) // 8, np.int64)
            skipped = layout.fill(picks, buffer)
            for name, shape, dtype, offset in layout.arrays:
                batch[name] = np.ndarray(shape, dtype, buffer, skipped + offset)
        return batch

    def _read_ahead(self, picks: Ints) -> None:
        asked = set()
        for view, data in self._views:
            offsets, (slots, stride) = view.offsets or (0,), data.table.shape
            span = max(offsets) - min(offsets) + 1
            firsts, count = ([min(offsets)], span) if span * stride <= _READ_AHEAD_BYTES else (offsets, 1)
            for first in firsts:
                if data.pages and (key := (data.pages, view.at, first + view.ahead, count)) not in asked:
                    asked.add(key)
                    rows = np.clip(picks[view.at] + first + view.ahead, 0, slots - 1)
                    self._ahead.request(data.pages, rows * stride, count * stride)


class OutputBuffer:
    """Where the arrays of some views lie in one allocation, and the kernel call that fills it."""

    def __init__(self, views: Sequence[tuple[View, ColumnData]], n: int) -> None:
        self.arrays: list[tuple[str, Shape, np.dtype[Any], int]] = []
        self.nbytes, table, offsets, prefetched = 0, [], list[int](), _prefetched(views)
        for view, data in views:
            own, stride = view.offsets or (), data.table.shape[1]
            axes = (n, len(own)) if own else (n,)
            is_run = bool(own) and stride == data.size and own == tuple(range(own[0], own[0] + len(own)))
            source = data.table.ctypes.data + view.ahead * stride + data.offset, stride, data.size
            window = view.at, view.low, view.high, view.beyond, len(offsets), len(own), is_run, view.zero_pad
            target = self._place(view.name, axes + data.row_shape, data.dtype)
            mask = self._place(view.mask_name, axes, np.dtype(bool)) if view.mask_name else -1
            table.append([*source, *window, target, mask, *prefetched.get(view.name, (0, 0))])
            offsets += own
        self.fill = batches.gather.bind(np.array(table, np.int64), np.array([*offsets, 0], np.int64), n)

    def _place(self, name: str, shape: Shape, dtype: np.dtype[Any]) -> int:
        self.arrays.append((name, shape, dtype, start := self.nbytes))
        self.nbytes += -(-math.prod(shape) * dtype.itemsize // CACHE_LINE) * CACHE_LINE
        return start


def _buffers_for(views: Sequence[tuple[View, ColumnData]], n: int) -> list[OutputBuffer]:
    groups: dict[str, list[tuple[View, ColumnData]]] = {"": []}
    for view, data in views:
        is_small = n * data.size * len(view.offsets or (0,)) <= _SHARED_BYTES
        groups.setdefault("" if is_small else view.name, []).append((view, data))
    return [OutputBuffer(group, n) for group in groups.values() if group]


def _prefetched(views: Sequence[tuple[View, ColumnData]]) -> dict[str, tuple[int, int]]:
    """Return the address and the size of the bytes to prefetch for slot 0, by the name of a view.

    Of the views that take the same slots of one table, the first prefetches for all. Without prefetching, a
    batch of narrow rows takes 1.7 times as long.
    """
    spans: dict[tuple[int, int], tuple[str, int, int]] = {}
    for view, data in views:
        if data.pages:
            offsets, stride, origin = view.offsets or (0,), data.table.shape[1], data.table.ctypes.data
            low, high = (origin + data.offset + (view.ahead + end(offsets)) * stride for end in (min, max))
            name, first, last = spans.get((origin, view.at), (view.name, low, high))
            spans[origin, view.at] = name, min(first, low), max(last, high + data.size)
    return {name: (low, min(high - low, _MOST_PREFETCHED_BYTES)) for name, low, high in spans.values()}
