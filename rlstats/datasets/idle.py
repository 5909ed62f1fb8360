"""Find the rest at the start and the end of episodes. docs/reference/choosing.md gives the rule.

Each episode is judged by its own values alone, so no other episode, key or choice changes the answer.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from rlstats.aliases import Flags, Floats, Ints
from rlstats.datasets.dataset import Dataset, Field
from rlstats.datasets.stream import Stream
from rlstats.kernels import rests
from rlstats.kernels.rests import NOISE_STEPS, SHORTEST_REST
from rlstats.tuning import TUNING

# A rest changes _CALMER times less than the whole episode, or has _LONG_REST steps and does not drift.
_CALMER, _LONG_REST = 3, 15
# Wider fields are pictures or point clouds.
_MOST_COLUMNS = 1024


class Moves(NamedTuple):
    first: Ints
    """The step from which the first move begins, counted in the untrimmed dataset."""
    stop: Ints
    """The step after the one on which the last move ends."""
    is_still: Flags
    """Whether nothing moves in the whole episode."""
    ends_rewarded: Flags
    """Whether some rest at the end stays because a reward or a flag changes in it."""


def find_moves(dataset: Dataset, episodes: Ints) -> Moves:
    """Return where the episodes at these positions move. One in which nothing moves is given whole."""
    dataset, (positions, order) = dataset.untrimmed, np.unique(episodes, return_inverse=True)
    lengths = dataset.episodes.length[positions]
    moves = Moves(np.zeros_like(lengths), lengths.copy(), *np.zeros((2, len(lengths)), bool))
    fields = [field for field in dataset.fields.values() if _is_judged(field)]
    actions = [field for field in fields if field.role == "action"]
    # An agent that repeats a discrete action is not resting.
    is_discrete = bool(actions) and all(
        f.dtype.kind != "f" and f.row_bytes == f.dtype.itemsize for f in actions
    )
    readers = [] if is_discrete else [_Reader(Stream(dataset, field, positions)) for field in fields]
    has_cameras = not all(map(_is_judged, dataset.with_role("observation")))
    firsts = [one.first_rows(positions, lengths) for one in readers]
    finder = functools.cache(lambda own: _Finder(own, has_cameras))
    for i in np.flatnonzero(lengths > SHORTEST_REST).tolist():
        own = {one: rows[i] for one, rows in zip(readers, firsts, strict=True) if rows[i] >= 0}
        if any(one.field.role in ("action", "observation") for one in own):
            with np.errstate(all="ignore"):
                found = finder(tuple(own)).moves([*own.values()], int(lengths[i]))
            for column, value in zip(moves, found, strict=True):
                column[i] = value
    return Moves(moves.first[order], moves.stop[order], moves.is_still[order], moves.ends_rewarded[order])


def _is_judged(field: Field) -> bool:
    has_role = field.role in ("action", "observation", "reward", "flag") and field.kind == "numeric"
    return has_role and not field.problem and math.prod(field.row_shape) <= _MOST_COLUMNS


class _Reader:
    """Reads a field a window at a time, so that a chunk of many episodes is not decoded for each."""

    def __init__(self, stream: Stream) -> None:
        self._stream, self.field, self.width = stream, stream.field, math.prod(stream.field.row_shape)
        self._start, self._held = 0, np.zeros((0, self.width))

    def first_rows(self, episodes: Ints, steps: Ints) -> list[int]:
        """Return where each episode begins, or -1 if the field lacks some of its steps."""
        start, stop = self._stream.bounds[self._stream.episodes.searchsorted([episodes, episodes + 1])]
        # A flag with a row for the final observation describes the step that leads there.
        skipped = self.field.final_rows * (self.field.role == "flag")
        return list(np.where(stop - start >= steps, start + skipped, -1).tolist())

    def read(self, start: int, stop: int) -> Floats:
        if start < self._start or stop > self._start + len(self._held):
            ahead = min(start + TUNING.episode_window_bytes // self.field.row_bytes, self._stream.rows)
            self._start, self._held = start, self._stream.read(start, max(stop, ahead))
        return self._held[start - self._start : stop - self._start].reshape(-1, self.width)


class _Finder:
    """Goes through episodes that have the same fields, each as a table with a row for each step."""

    def __init__(self, readers: Sequence[_Reader], has_cameras: bool) -> None:
        self._readers, widths = readers, [reader.width for reader in readers]
        roles = np.repeat([reader.field.role for reader in readers], widths)
        self._is_unseen = has_cameras and "observation" not in roles
        self._flags, is_event = np.flatnonzero(roles == "flag"), np.isin(roles, ["flag", "reward"])
        self._is_own = roles == ("action" if "action" in roles else "observation")
        kinds = np.array([np.arange(len(widths)).repeat(widths), is_event, self._is_own])
        self._known = known = np.empty((rests.KNOWN_ROWS, len(roles)))
        room = np.empty(NOISE_STEPS + 2 * len(roles))
        self._add_changes = rests.add_changes.bind(known)
        self._find_limits = rests.find_limits.bind(known, kinds, room, is_brief=True)
        self._first_event = rests.first_to_leave.bind(known, is_event.astype(float), is_brief=True)
        self._first_move = rests.first_to_leave.bind(known, known[rests.IS_MOVING], is_brief=True)
        self._find_onset = rests.find_onset.bind(known, room, is_brief=True)
        self._window = max(4096, TUNING.episode_window_bytes // (8 * len(roles)))

    def moves(self, firsts: Sequence[int], steps: int) -> tuple[int, int, bool, bool]:
        """Return the entries of `Moves` for the episode that begins at these rows of the fields."""
        self._firsts, self._steps, self._known[:] = firsts, steps, 0
        self._known[rests.LOW] = self._known[rests.LEAST] = np.inf
        self._known[rests.HIGH] = -np.inf
        self._whole = self._gather(0, steps) if steps <= self._window else None
        for _, rows in self._windows(False):
            self._add_changes(rows)
        start, end = self._rest(False), self._rest(True)
        if start[0] + end[0] >= steps + 2:  # The two rests overlap.
            return 0, steps, start[0] == end[0] == steps, False
        first, spare = (min(rest) - 1 if min(rest) >= SHORTEST_REST else 0 for rest in (start, end))
        return first, steps - spare, False, end[0] - end[1] >= SHORTEST_REST

    def _gather(self, start: int, stop: int) -> Floats:
        """Return rows of all fields side by side. Infinities become NaN."""
        parts = [one.read(at + start, at + stop) for one, at in zip(self._readers, self._firsts, strict=True)]
        rows = np.concatenate(parts, 1, dtype=float)
        # Flags on the first and the last step only mark the episode, and the kept steps inherit them.
        rows[0, self._flags] = rows[int(start == 0), self._flags]
        rows[-1, self._flags] = rows[-1 - (stop == self._steps), self._flags]
        rows[np.isinf(rows)] = np.nan
        return rows

    def _read(self, start: int, stop: int, is_backwards: bool) -> Floats:
        """Return rows, which are counted from the end if `is_backwards`."""
        stop = min(stop, self._steps)
        start, stop = (self._steps - stop, self._steps - start) if is_backwards else (start, stop)
        rows = self._gather(start, stop) if self._whole is None else self._whole[start:stop]
        return np.ascontiguousarray(rows[::-1] if is_backwards else rows)

    def _windows(self, is_backwards: bool) -> Iterator[tuple[int, Floats]]:
        """Yield runs of rows with their first step. They overlap by two, so that no difference is missed."""
        for start in range(0, self._steps - 2, self._window):
            yield start, self._read(start, start + self._window + 2, is_backwards)

    def _rest(self, is_backwards: bool) -> tuple[int, int]:
        """Return how many steps rest at one end, and how many pass there before a reward or flag changes."""
        steps, known, edge = self._steps, self._known, self._read(0, NOISE_STEPS, is_backwards)
        if (verdict := self._find_limits(edge, steps)) != rests.MOVES:
            return steps * (verdict == rests.STILL), 0
        # Where only cameras show the robot, an action that stays the same may be a steady speed.
        if self._is_unseen and (abs(known[rests.LEVEL]) > known[rests.MOVED])[self._is_own].any():
            return 0, 0
        event = steps
        for start, rows in self._windows(is_backwards):
            if (row := self._first_event(rows)) < len(rows):
                event = min(event, start + row)
            if (row := self._first_move(rows)) < len(rows):
                if start + row < SHORTEST_REST:
                    return 0, event
                first = max(0, start + row - self._window)
                leaving = self._read(first, start + row + 1, is_backwards)
                rest = self._find_onset(leaving)
                is_rest = rest >= SHORTEST_REST and self._is_calm(leaving[:rest])
                return first + rest * is_rest, event
        return steps, 0

    def _is_calm(self, rows: Floats) -> bool:
        """Tell a rest from a slow moment of a rough move, by each column's speed in the whole episode."""
        is_moving = self._known[rests.IS_MOVING] > 0
        rows, speeds = rows[:, is_moving], np.sqrt(self._known[rests.SQUARES, is_moving] / (self._steps - 2))
        squares = (np.diff(rows, axis=0) ** 2).mean(axis=0)
        # The variance of noise is half that of its changes, while that of a walk grows with its length.
        goes_nowhere = len(rows) >= _LONG_REST and np.median(rows.var(axis=0) - squares) <= 0
        return bool(goes_nowhere or np.median(np.sqrt(squares) / speeds) * _CALMER < 1)
