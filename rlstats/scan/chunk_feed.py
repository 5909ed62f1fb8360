"""The feed of what a policy predicts: chunks of future actions, perhaps relative to the state."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rlstats.aliases import Floats, Ints
from rlstats.datasets.field_choice import select_fields
from rlstats.datasets.steps import StepReader
from rlstats.datasets.stream import Stream
from rlstats.derived.chunks import ActionChunks, ChunkOptions
from rlstats.derived.poses import POSE_FORMATS
from rlstats.errors import RlstatsError
from rlstats.kernels.derived import action_chunks
from rlstats.scan.feeds import RowFeed, TooFewError, first_nonfinite
from rlstats.scan.options import Pooling
from rlstats.selectors import format_ranges
from rlstats.stats.tables import CountedRows, RepeatingTable, Table
from rlstats.tuning import TUNING

# A pose takes dozens of temporary arrays, which are to stay in the cache.
_POSES_AT_ONCE = 1 << 14


class _Windows(NamedTuple):
    """What the chunks of one block are made of."""

    first: int
    """The row of the stream at which `actions` begin."""
    actions: Floats
    """Shaped (columns, rows)."""
    states: Floats
    """Shaped (columns, chunks)."""
    starts: Ints
    """For each chunk, the row of `actions` at which it begins."""
    lasts: Ints
    """For each chunk, the row of `actions` that ends its episode."""
    steps: tuple[Ints, Ints]
    """The episode and the step of each chunk."""


class ActionChunkFeed(RowFeed):
    """Gives the values of `ActionChunks` at every step, one column at a time, without arranging windows."""

    def __init__(
        self, actions: Stream, states: Stream | None, chunks: ActionChunks, per_step: bool, pooling: Pooling
    ) -> None:
        field, horizon = actions.field, chunks.horizon
        shape = (horizon, *field.row_shape) if per_step else field.row_shape
        super().__init__(field.name, shape, np.dtype(np.float64), field.role, False, pooling)
        self.stream, self.chunks, self.per_step = actions, chunks, per_step
        self._states = StepReader(states) if states else None
        self._width, self._last_offset = math.prod(field.row_shape), chunks.offsets[-1]
        unused = self._last_offset if chunks.tail == "drop" else 0
        self.rows = int(np.maximum(np.diff(actions.bounds) - unused, 0).sum()) * (1 if per_step else horizon)
        if not self.rows:
            raise TooFewError(
                f"{actions.dataset.name}: no episode has the {self._last_offset + 1} steps of --horizon. "
                "Shorten it, or pass --tail repeat."
            )
        chunk_bytes = 8 * self._width * horizon
        step = max(
            1, min(TUNING.chunk_block_bytes // horizon, TUNING.chunk_source_bytes) // (8 * self._width)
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
        chunks = ActionChunks.of(dataset, actions.field, options)
        return cls(actions, states, chunks, options.per_step, pooling)

    def placed(self, block: int) -> Iterator[tuple[Table, Ints]]:
        if windows := self._load(block):
            repeated = self._repeated(windows)
            for column, part, values in self._expanded(windows):
                table = self._table(column, values)
                if column in repeated:
                    table = RepeatingTable(*table)
                    nothing = CountedRows(table.values[:0], table.columns)
                    table.counted = nothing if part.start else repeated[column]
                yield table, windows.first + windows.starts[part]

    def counted_rows(self, block: int) -> Iterator[CountedRows]:
        if windows := self._load(block):
            yield from (repeated := self._repeated(windows)).values()
            for column, _, values in self._expanded(windows, leaving_out=repeated):
                yield CountedRows(*self._table(column, values))

    def _load(self, block: int) -> _Windows | None:
        """Read what a block's chunks are made of, or return None if it has no chunk."""
        bounds, rows = self.stream.bounds, np.arange(*self.span(block))
        episode = bounds.searchsorted(rows, "right") - 1
        if self.chunks.tail == "drop":
            whole = rows + self._last_offset < bounds[episode + 1]
            rows, episode = rows[whole], episode[whole]
        if not len(rows):
            return None
        first, lasts = int(rows[0]), bounds[episode + 1] - 1
        actions = self.stream.read(first, int(min(rows[-1] + self._last_offset, lasts[-1])) + 1)
        steps = self.stream.episodes[episode], rows - bounds[episode]
        states = _by_column(self._states.read(*steps) if self._states else np.empty((len(rows), 0)))
        return _Windows(first, _by_column(actions), states, rows - first, lasts - first, steps)

    def _repeated(self, windows: _Windows) -> dict[int, CountedRows]:
        """Return the columns whose chunks only repeat stored values, with how often they hold each."""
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
        """Yield a column, some of the block's chunks, and their values in it, shaped (chunks, horizon).

        One column at a time, the chunks are runs of one array, and its quantile tables stay in the cache.
        """
        (_, actions, states, starts, lasts, _), chunks = windows, self.chunks
        plain = {*range(self._width)}.difference(leaving_out, *(pose.columns for pose in chunks.poses))
        deltas, step = dict(chunks.deltas), max(1, TUNING.chunk_table_bytes // (8 * chunks.horizon))
        buffer = np.empty((min(step, len(starts)), chunks.horizon))
        for column in sorted(plain):
            base = states[deltas[column]] if column in deltas else np.zeros(len(starts))
            for at in range(0, len(starts), step):
                part, values = slice(at, at + step), buffer[: len(starts) - at]
                action_chunks(actions[column], starts[part], lasts[part], base[part], chunks.stride, values)
                yield column, part, values
        for pose in chunks.poses:
            form, step = POSE_FORMATS[pose.format], max(1, _POSES_AT_ONCE // chunks.horizon)
            poses, frames = form.decode(actions[pose.columns]), form.decode(states[pose.state_columns])
            for part in (slice(at, at + step) for at in range(0, len(starts), step)):
                rows = np.minimum(starts[part, None] + np.array(chunks.offsets), lasts[part, None])
                relative = form.relative(poses.take(rows, axis=1), frames[:, part, None])
                yield from ((column, part, own) for column, own in zip(pose.columns, relative, strict=True))

    def _table(self, column: int, values: Floats) -> Table:
        if self.per_step:
            return Table(values, column + self._width * np.arange(self.chunks.horizon))
        position = map(int, np.unravel_index(column, self.row_shape))
        return self.reduction.table((0, *position), values.reshape(-1, *(1,) * len(self.row_shape)))

    def find_nonfinite(self, block: int) -> str | None:
        windows, poses = self._load(block), self.chunks.poses
        assert windows
        rows = windows.first + np.arange(windows.actions.shape[1])
        reads = [(self.stream, rows, windows.actions, [pose.columns for pose in poses])]
        if self._states:
            rows = self._states.rows(*windows.steps)
            reads.append((self._states.stream, rows, windows.states, [pose.state_columns for pose in poses]))
        for stream, rows, values, posed in reads:
            if place := first_nonfinite(stream, int(rows[0]), int(rows[-1]) + 1):
                return place
            for pose, columns in zip(poses, posed, strict=True):
                decoded = POSE_FORMATS[pose.format].decode(values[columns])
                for row in rows[~np.isfinite(decoded).all(axis=0)][:1].tolist():
                    return f"{stream.describe(row)}, columns {format_ranges(columns[3:])} hold no rotation"
        return None


def _by_column(rows: NDArray[Any]) -> Floats:
    return rows.reshape(len(rows), math.prod(rows.shape[1:])).T.astype(np.float64, order="C")


def _times_taken(windows: _Windows, horizon: int, stride: int) -> Ints:
    """Return how often the chunks hold each row of the actions."""
    starts, lasts, rows = windows.starts, windows.lasts, windows.actions.shape[1]
    within, stride = np.minimum(horizon, (lasts - starts) // stride + 1), min(stride, rows)
    # A chunk raises the count at its first row and lowers it past its last, among rows a stride apart.
    size = (rows // stride + 2) * stride
    steps = np.bincount(starts, minlength=size) - np.bincount(starts + within * stride, minlength=size)
    times: Ints = steps.reshape(-1, stride).cumsum(axis=0).ravel()[:rows]
    short = within < horizon
    np.add.at(times, lasts[short], horizon - within[short])
    return times
