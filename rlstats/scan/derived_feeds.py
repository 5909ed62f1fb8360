"""Feeds of what a model really sees: chunks of future actions, or the output of the user's own function."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from rlstats.aliases import Floats, Ints
from rlstats.datasets.stream import Stream
from rlstats.errors import RlstatsError
from rlstats.kernels.episodes import action_chunks
from rlstats.scan.feeds import Feed, describe_value, first_nonfinite
from rlstats.scan.options import FitOptions
from rlstats.selectors import select_columns
from rlstats.stats.reduction import Table

Transform = Callable[[dict[str, NDArray[Any]]], Mapping[str, ArrayLike]]
_FLOAT64 = np.dtype(np.float64)
_TABLE_BYTES, _CHUNK_BLOCK_BYTES, _EPISODE_BLOCK_BYTES = 2 << 20, 128 << 20, 4 << 20


class ActionChunkFeed(Feed):
    """For each step, the next `horizon` actions of its episode, less that step's state on some columns."""

    def __init__(self, actions: Stream, states: Stream | None, options: FitOptions) -> None:
        field = actions.field
        super().__init__(field.name, field.row_shape, _FLOAT64, field.role, False, options)
        self._actions, self._states, self._horizon = actions, states, options.horizon or 1
        self._width, self._drop = math.prod(field.row_shape), options.tail == "drop"
        self._deltas = _delta_columns(actions, states, options.delta_columns) if states else []
        lengths = np.diff(actions.bounds)
        self.rows = int(np.maximum(lengths - self._drop * (self._horizon - 1), 0).sum()) * self._horizon
        if not self.rows:
            raise RlstatsError(
                f"{actions.dataset.name}: no episode has the {self._horizon} steps of --horizon. Shorten "
                "it, or pass --tail repeat."
            )
        self._chunk_bytes = 8 * self._width * self._horizon
        step = max(1, min(_CHUNK_BLOCK_BYTES // self._chunk_bytes, _EPISODE_BLOCK_BYTES // (8 * self._width)))
        self._cuts = np.append(np.arange(0, actions.rows, step), actions.rows)
        self.costs = np.diff(self._cuts) * self._chunk_bytes
        self.bytes_each = actions.bytes_to_read + 6 * _EPISODE_BLOCK_BYTES

    def _windows(self, block: int) -> tuple[Ints, Ints, Ints]:
        """Of each chunk: its first row, its episode's last row, and the row of its state."""
        bounds, rows = self._actions.bounds, np.arange(*self._cuts[block : block + 2])
        episode = bounds.searchsorted(rows, "right") - 1
        if self._drop:
            whole = rows + self._horizon <= bounds[episode + 1]
            rows, episode = rows[whole], episode[whole]
        state_rows = self._states.bounds[episode] + rows - bounds[episode] if self._states else rows
        return rows, bounds[episode + 1] - 1, state_rows

    def _reach(self, rows: Ints, lasts: Ints) -> tuple[int, int]:
        return int(rows[0]), int(min(rows[-1] + self._horizon, lasts[-1] + 1))

    def tables(self, block: int) -> Iterator[Table]:
        rows, lasts, state_rows = self._windows(block)
        if not len(rows):
            return
        start, stop = self._reach(rows, lasts)
        actions, bases = _read(self._actions, start, stop), np.zeros((len(rows), self._width))
        if self._states:
            states = _read(self._states, int(state_rows[0]), int(state_rows[-1]) + 1)
            bases[:, self._deltas] = states[state_rows - state_rows[0]][:, self._deltas]
        rows, lasts, step = rows - start, lasts - start, max(1, _TABLE_BYTES // (8 * self._horizon))
        buffer, ones = np.empty((min(step, len(rows)), self._horizon)), (1,) * len(self.row_shape)
        # A column at a time: its chunks are runs of one array, and its quantile tables stay in the cache.
        columns = zip(np.ndindex(self.row_shape), actions.T.copy(), bases.T.copy(), strict=True)
        for position, column, base in columns:
            for at in range(0, len(rows), step):
                part, chunks = slice(at, at + step), buffer[: len(rows) - at]
                action_chunks(column, rows[part], lasts[part], base[part], chunks)
                yield self.reduction.table((0, *position), chunks.reshape(-1, *ones))

    def find_nonfinite(self, block: int) -> str | None:
        rows, lasts, state_rows = self._windows(block)
        return first_nonfinite(self._actions, *self._reach(rows, lasts)) or (
            first_nonfinite(self._states, int(state_rows[0]), int(state_rows[-1]) + 1)
            if self._states
            else None
        )


def _read(stream: Stream, start: int, stop: int) -> Floats:
    return stream.read(start, stop, np.empty((stop - start, *stream.field.row_shape))).reshape(
        stop - start, -1
    )


def _delta_columns(actions: Stream, states: Stream, choice: str | None) -> list[int]:
    names = f"{actions.dataset.name}: {actions.field.name} and {states.field.name}"
    aligned = np.array_equal(actions.episodes, states.episodes)
    if not aligned or not np.isin(np.diff(states.bounds) - np.diff(actions.bounds), (0, 1)).all():
        raise RlstatsError(
            f"{names} do not have a row each for every step. Run `rlstats check` to see where."
        )
    widths = [math.prod(stream.field.row_shape) for stream in (actions, states)]
    if choice is None and widths[0] != widths[1]:
        raise RlstatsError(
            f"{names} have {widths[0]} and {widths[1]} columns. Say which pair up with --delta-columns."
        )
    columns = select_columns(choice or ":", widths[0], actions.field.name, "--delta-columns")
    if max(columns) >= widths[1]:
        raise RlstatsError(
            f"{names} have {widths[0]} and {widths[1]} columns. Keep --delta-columns within 0:{min(widths)}."
        )
    return sorted(columns)


class TransformedEpisodes:
    """Runs the user's function on blocks of whole episodes, for the feeds of all its outputs."""

    def __init__(self, streams: Sequence[Stream], transform: Transform, workers: int) -> None:
        self.lead, self._streams, self._transform = max(streams, key=lambda s: s.nbytes), streams, transform
        for stream in streams:
            if not np.array_equal(stream.episodes, self.lead.episodes):
                raise RlstatsError(
                    f"{stream.dataset.name}: {stream.field.name} and {self.lead.field.name} are not in the "
                    "same episodes. Give the transform only fields that every episode has, with `keys`."
                )
        self.cuts = self.lead.episode_cuts(_EPISODE_BLOCK_BYTES // self.lead.field.row_bytes)
        self.example: dict[str, NDArray[Any]] = {}
        self.example = self._run(0, 1)[0]
        # The feeds of one block run close together, so a few remembered blocks spare most repeats.
        self.block = functools.lru_cache(maxsize=workers + 1)(
            lambda b: self._run(*self.cuts[b : b + 2].tolist())
        )

    def _run(self, first: int, last: int) -> list[dict[str, NDArray[Any]]]:
        inputs = {}
        for stream in self._streams:
            bounds = stream.bounds[first : last + 1]
            inputs[stream.field.name] = np.split(
                stream.read(int(bounds[0]), int(bounds[-1])), bounds[1:-1] - bounds[0]
            )
        results = (
            self._transform({name: parts[i] for name, parts in inputs.items()}) for i in range(last - first)
        )
        return [self._checked(result, first + i) for i, result in enumerate(results)]

    def _checked(self, result: object, index: int) -> dict[str, NDArray[Any]]:
        try:
            arrays = {str(k): np.array(v) for k, v in result.items()} if isinstance(result, Mapping) else {}
        except ValueError:  # Ragged lists.
            arrays = {}
        shapes = {name: array.shape[1:] for name, array in arrays.items()}
        if not arrays or not all(
            a.ndim and all(a.shape[1:]) and a.dtype.kind in "biuf" for a in arrays.values()
        ):
            problem = "did not return a dict of numeric arrays with rows"
        elif self.example and shapes != (first := {name: a.shape[1:] for name, a in self.example.items()}):
            problem = f"returned rows of {shapes}, but {first} for the first episode"
        else:
            return arrays
        raise RlstatsError(f"{self.describe(index)}: the transform {problem}. Mend the function.")

    def describe(self, index: int) -> str:
        return f"{self.lead.dataset.name}: {self.lead.dataset.describe_episode(self.lead.episodes[index])}"


class TransformFeed(Feed):
    def __init__(self, name: str, episodes: TransformedEpisodes, options: FitOptions) -> None:
        example, stored = episodes.example[name], episodes.lead.dataset.fields.get(name)
        # Episodes may differ in dtype, and float64 holds them all.
        super().__init__(name, example.shape[1:], _FLOAT64, stored.role if stored else None, False, options)
        self._episodes, self.rows, bounds = episodes, None, episodes.lead.bounds
        self.costs = np.diff(bounds[episodes.cuts]) * max(1, 8 * example.size // max(int(bounds[1]), 1))
        self.bytes_each = 3 * int(self.costs.max()) + episodes.lead.bytes_to_read

    def tables(self, block: int) -> Iterator[Table]:
        values = np.concatenate(
            [result[self.name] for result in self._episodes.block(block)], dtype=np.float64
        )
        yield self.reduction.table((0,) * values.ndim, values)

    def find_nonfinite(self, block: int) -> str | None:
        for i, result in enumerate(self._episodes.block(block)):
            for row, *column in np.argwhere(~np.isfinite(result[self.name]))[:1].tolist():
                where = self._episodes.describe(self._episodes.cuts[block] + i)
                value = describe_value(column, result[self.name][(row, *column)])
                return f"{where}: the transform's {self.name}, row {row}{value}"
        return None
