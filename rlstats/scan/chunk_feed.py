"""The feed of what a model really predicts: chunks of future actions."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from rlstats.aliases import Floats, Ints
from rlstats.datasets.selection import select_fields
from rlstats.datasets.steps import StepReader
from rlstats.datasets.stream import Stream
from rlstats.derived.chunk_options import ChunkOptions
from rlstats.derived.chunks import ActionChunks, Pose
from rlstats.derived.poses import POSE_FORMATS
from rlstats.errors import RlstatsError
from rlstats.kernels.episodes import action_chunks
from rlstats.scan.feeds import RowFeed, first_nonfinite
from rlstats.scan.options import Pooling
from rlstats.selectors import format_ranges
from rlstats.stats.reduction import CountedRows, RepeatingTable, Table
from rlstats.tuning import TUNING

# A pose takes dozens of temporary arrays, which are to stay in the cache.
_POSES_AT_ONCE = 1 << 14


class _Windows(NamedTuple):
    actions: Floats
    """(columns, rows)"""
    states: Floats
    """(columns, chunks)"""
    starts: Ints
    lasts: Ints
    """For each chunk, the row of `actions` that ends its episode."""


class ActionChunkFeed(RowFeed):
    """What `ActionChunks` gives at every step, a column at a time and without arranging windows."""

    def __init__(
        self, actions: Stream, states: Stream | None, chunks: ActionChunks, per_step: bool, pooling: Pooling
    ) -> None:
        field, horizon = actions.field, chunks.horizon
        shape = (horizon, *field.row_shape) if per_step else field.row_shape
        super().__init__(field.name, shape, np.dtype(np.float64), field.role, False, pooling)
        self.stream, self._states, self.chunks, self.per_step = actions, states, chunks, per_step
        self._state_steps = StepReader(states or actions)
        self._width, self._last_offset = math.prod(field.row_shape), chunks.offsets[-1]
        unused = self._last_offset if chunks.tail == "drop" else 0
        self.rows = int(np.maximum(np.diff(actions.bounds) - unused, 0).sum()) * (1 if per_step else horizon)
        if not self.rows:
            raise RlstatsError(
                f"{actions.dataset.name}: no episode has the {self._last_offset + 1} steps of "
                f"--horizon. Shorten "
                "it, or pass --tail repeat."
            )
        chunk_bytes = 8 * self._width * horizon
        step = max(
            1, min(TUNING.chunk_block_bytes // chunk_bytes, TUNING.chunk_source_bytes // (8 * self._width))
        )
        self.cuts = np.append(np.arange(0, actions.rows, step), actions.rows)
        self.costs = np.diff(self.cuts) * chunk_bytes
        self.bytes_each = actions.bytes_to_read + 6 * TUNING.chunk_source_bytes

    @classmethod
    def of(
        cls, actions: Stream, chosen: Ints | None, options: ChunkOptions, pooling: Pooling
    ) -> ActionChunkFeed:
        dataset, states = actions.dataset, None
        if options.delta_from:
            name = dataset.field(options.delta_from).name
            states = Stream(dataset, select_fields(dataset, name, None, bool)[0], chosen)
            aligned = np.array_equal(actions.episodes, states.episodes)
            if not aligned or not np.isin(np.diff(states.bounds) - np.diff(actions.bounds), (0, 1)).all():
                raise RlstatsError(
                    f"{dataset.name}: {actions.field.name} and {name} do not have a row each for every step. "
                    "Run `rlstats check` to see where."
                )
        return cls(
            actions, states, ActionChunks.of(dataset, actions.field, options), options.per_step, pooling
        )

    def _windows(self, block: int) -> tuple[Ints, Ints, Ints]:
        """Of each chunk: its first row, its episode's last row, and the row of its state."""
        bounds, rows = self.stream.bounds, np.arange(*self.span(block))
        episode = bounds.searchsorted(rows, "right") - 1
        if self.chunks.tail == "drop":
            whole = rows + self._last_offset < bounds[episode + 1]
            rows, episode = rows[whole], episode[whole]
        steps = rows - bounds[episode]
        state_rows = self._state_steps.rows(self.stream.episodes[episode], steps) if self._states else rows
        return rows, bounds[episode + 1] - 1, state_rows

    def _reach(self, rows: Ints, lasts: Ints) -> tuple[int, int]:
        return int(rows[0]), int(min(rows[-1] + self._last_offset, lasts[-1])) + 1

    def placed(self, block: int) -> Iterator[tuple[Table, Ints]]:
        if not (loaded := self._load(block)):
            return
        rows, windows = loaded
        repeated = self._repeated(windows)
        for column, part, values in self._expanded(windows):
            table = self._table(column, values)
            if column in repeated:
                table = RepeatingTable(*table)
                table.counted = (
                    CountedRows(table.values[:0], table.columns) if part.start else repeated[column]
                )
            yield table, rows[part]

    def counted_rows(self, block: int) -> Iterator[CountedRows]:
        if loaded := self._load(block):
            repeated = self._repeated(loaded[1])
            yield from repeated.values()
            for column, _, values in self._expanded(loaded[1], leaving_out=repeated):
                yield CountedRows(*self._table(column, values))

    def _load(self, block: int) -> tuple[Ints, _Windows] | None:
        """The first row of each chunk of a block, if it has any, and what the chunks are made of."""
        rows, lasts, state_rows = self._windows(block)
        if not len(rows):
            return None
        start, stop = self._reach(rows, lasts)
        actions, states = _columns(self.stream, start, stop), np.empty((0, len(rows)))
        if self._states:
            states = _columns(self._states, int(state_rows[0]), int(state_rows[-1]) + 1)
            states = (
                states if states.shape[1] == len(rows) else states.take(state_rows - state_rows[0], axis=1)
            )
        return rows, _Windows(actions, states, rows - start, lasts - start)

    def _repeated(self, windows: _Windows) -> dict[int, CountedRows]:
        """The columns whose chunks only repeat stored values, with how often they take each."""
        changed = {*dict(self.chunks.deltas)}.union(*(pose.columns for pose in self.chunks.poses))
        if self.per_step or self.chunks.horizon == 1 or len(changed) == self._width:
            return {}
        repeats = _times_taken(windows, self.chunks.horizon, self.chunks.stride)
        taken = slice(None) if repeats.all() else repeats > 0
        return {
            column: CountedRows(*self._table(column, windows.actions[column, taken]), repeats[taken])
            for column in range(self._width)
            if column not in changed
        }

    def _expanded(
        self, windows: _Windows, leaving_out: Iterable[int] = ()
    ) -> Iterator[tuple[int, slice, Floats]]:
        poses = self.chunks.poses
        plain = {*range(self._width)}.difference(leaving_out, *(pose.columns for pose in poses))
        yield from self._subtracted(sorted(plain), *windows)
        for pose in poses:
            yield from self._posed(pose, *windows)

    def _subtracted(
        self, columns: list[int], actions: Floats, states: Floats, rows: Ints, lasts: Ints
    ) -> Iterator[tuple[int, slice, Floats]]:
        """A column at a time: its chunks are runs of one array, and its quantile tables stay in the cache."""
        horizon, deltas, nothing = self.chunks.horizon, dict(self.chunks.deltas), np.zeros(len(rows))
        step = max(1, TUNING.chunk_table_bytes // (8 * horizon))
        buffer = np.empty((min(step, len(rows)), horizon))
        for column in columns:
            base = states[deltas[column]] if column in deltas else nothing
            for at in range(0, len(rows), step):
                part, values = slice(at, at + step), buffer[: len(rows) - at]
                action_chunks(
                    actions[column], rows[part], lasts[part], base[part], self.chunks.stride, values
                )
                yield column, part, values

    def _posed(
        self, pose: Pose, actions: Floats, states: Floats, rows: Ints, lasts: Ints
    ) -> Iterator[tuple[int, slice, Floats]]:
        form, offsets = POSE_FORMATS[pose.format], np.array(self.chunks.offsets)
        poses, frames = form.decode(actions[pose.columns]), form.decode(states[pose.state_columns])
        step = max(1, _POSES_AT_ONCE // len(offsets))
        for part in (slice(at, at + step) for at in range(0, len(rows), step)):
            window = np.minimum(rows[part, None] + offsets, lasts[part, None])
            relative = form.relative(poses.take(window, axis=1), frames[:, part, None])
            yield from ((column, part, values) for column, values in zip(pose.columns, relative, strict=True))

    def _table(self, column: int, values: Floats) -> Table:
        if self.per_step:
            return Table(values, column + self._width * np.arange(self.chunks.horizon))
        position = map(int, np.unravel_index(column, self.row_shape))
        return self.reduction.table((0, *position), values.reshape(-1, *(1,) * len(self.row_shape)))

    def find_nonfinite(self, block: int) -> str | None:
        rows, lasts, state_rows = self._windows(block)
        reads = [(self.stream, self._reach(rows, lasts), [pose.columns for pose in self.chunks.poses])]
        if self._states:
            span = int(state_rows[0]), int(state_rows[-1]) + 1
            reads.append((self._states, span, [pose.state_columns for pose in self.chunks.poses]))
        for stream, span, posed in reads:
            if place := first_nonfinite(stream, *span):
                return place
            for pose, columns in zip(self.chunks.poses, posed, strict=True):
                decoded = POSE_FORMATS[pose.format].decode(_columns(stream, *span)[columns])
                for row in np.flatnonzero(~np.isfinite(decoded).all(axis=0))[:1].tolist():
                    return (
                        f"{stream.describe(span[0] + row)}, columns {format_ranges(columns[3:])} "
                        f"hold no rotation"
                    )
        return None


def _columns(stream: Stream, start: int, stop: int) -> Floats:
    """Shaped (columns, rows)."""
    return stream.read(start, stop).reshape(stop - start, -1).T.astype(np.float64, order="C")


def _times_taken(windows: _Windows, horizon: int, stride: int) -> Ints:
    """For each row of the actions, how often the chunks hold it."""
    actions, _, starts, lasts = windows
    rows = actions.shape[1]
    within, stride = np.minimum(horizon, (lasts - starts) // stride + 1), min(stride, rows)
    # A chunk raises the count at its first row and lowers it past its last, among rows a stride apart.
    size = (rows // stride + 2) * stride
    steps = np.bincount(starts, minlength=size) - np.bincount(starts + within * stride, minlength=size)
    times: Ints = steps.reshape(-1, stride).cumsum(axis=0).ravel()[:rows]
    short = within < horizon
    np.add.at(times, lasts[short], horizon - within[short])
    return times
