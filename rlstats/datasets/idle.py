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
from rlstats.tuning import TUNING

# A rest has at least this many steps. Their median is where each column rests.
_SHORTEST_REST = 5
# The noise at rest is measured over this many steps.
_NOISE_STEPS = 24
# The median size of a second difference of normal noise, in standard deviations.
_MEDIAN_BEND = 1.65
# A column has moved once it leaves its rest by this share of its range, clipped to 8 to 50 times its noise.
_MOVED_SHARE, _MOVED_LEAST, _MOVED_MOST = 0.01, 8, 50
# A simulator has no noise, and settles for ever. This share of a column's range is taken for its noise.
_LEAST_NOISE = 1e-5
# Actions that vary at rest by more than this share of their range are exploring, and not jittering.
_MOST_NOISE = 0.02
# A column with less than this share of its field's widest range, and within this much noise, never moves.
_MINOR_SHARE, _MINOR_NOISE = 0.02, 40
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
    for i in np.flatnonzero(lengths > _SHORTEST_REST).tolist():
        own = [(one, at) for one in readers if (at := one.first_row(positions[i], lengths[i])) is not None]
        if any(one.field.role in ("action", "observation") for one, _ in own):
            with np.errstate(all="ignore"):
                found = _Episode(own, int(lengths[i]), has_cameras).moves()
            for column, value in zip(moves, found, strict=True):
                column[i] = value
    return Moves(moves.first[order], moves.stop[order], moves.is_still[order], moves.ends_rewarded[order])


def _is_judged(field: Field) -> bool:
    has_role = field.role in ("action", "observation", "reward", "flag") and field.kind == "numeric"
    return has_role and not field.problem and 0 < math.prod(field.row_shape) <= _MOST_COLUMNS


class _Reader:
    """Reads a field a window at a time, so that a chunk of many episodes is not decoded for each."""

    def __init__(self, stream: Stream) -> None:
        self._stream, self.field, self.width = stream, stream.field, math.prod(stream.field.row_shape)
        self._start, self._held = 0, np.zeros((0, self.width))

    def first_row(self, episode: int, steps: int) -> int | None:
        """Return where an episode begins, or None if the field lacks some of its steps."""
        start, stop = self._stream.bounds[self._stream.episodes.searchsorted([episode, episode + 1])].tolist()
        # A flag with a row for the final observation describes the step that leads there.
        return start + self.field.final_rows * (self.field.role == "flag") if stop - start >= steps else None

    def read(self, start: int, stop: int) -> Floats:
        if start < self._start or stop > self._start + len(self._held):
            ahead = min(start + TUNING.episode_window_bytes // self.field.row_bytes, self._stream.rows)
            self._start, self._held = (
                start,
                self._stream.read(start, max(stop, ahead)).reshape(-1, self.width),
            )
        return self._held[start - self._start : stop - self._start]


class _Spread(NamedTuple):
    """How each column of an episode varies."""

    span: Floats
    """The highest value less the lowest."""
    speed: Floats
    """The root mean square of its changes."""
    roughness: Floats
    """The noise, if all that is not smooth were noise."""
    tick: Floats
    """The step of a quantized column, and 0 for any other."""
    is_switch: Flags
    """Whether its lowest and highest values are among -1, 0 and 1, as those of a gripper's command are."""


class _Episode:
    """The actions, observations, rewards and flags of one episode, as a table with a row for each step."""

    def __init__(self, readers: Sequence[tuple[_Reader, int]], steps: int, has_cameras: bool) -> None:
        self._readers, self._steps = readers, steps
        widths = [reader.width for reader, _ in readers]
        self._roles = np.repeat([reader.field.role for reader, _ in readers], widths)
        self._widths, self._fields = widths, np.cumsum([0, *widths[:-1]])
        self._is_unseen = has_cameras and "observation" not in self._roles
        self._is_flag = self._roles == "flag"
        self._is_event = self._is_flag | (self._roles == "reward")
        self._window = max(4096, TUNING.episode_window_bytes // (8 * sum(widths)))

    def _read(self, start: int, stop: int, is_backwards: bool = False) -> Floats:
        """Return rows, which are counted from the end if `is_backwards`. Infinities become NaN."""
        stop = min(stop, self._steps)
        if is_backwards:
            return self._read(self._steps - stop, self._steps - start)[::-1]
        rows = np.concatenate([one.read(at + start, at + stop) for one, at in self._readers], 1, dtype=float)
        # Flags on the first and the last step only mark the episode, and the kept steps inherit them.
        if start == 0 and stop > 1:
            rows[0, self._is_flag] = rows[1, self._is_flag]
        if stop == self._steps and len(rows) > 1:
            rows[-1, self._is_flag] = rows[-2, self._is_flag]
        rows[np.isinf(rows)] = np.nan
        return rows

    def _windows(self, is_backwards: bool = False) -> Iterator[tuple[int, Floats]]:
        """Yield runs of rows with their first step. They overlap by two, so that no difference is missed."""
        for start in range(0, self._steps - 2, self._window):
            yield start, self._read(start, start + self._window + 2, is_backwards)

    def _widest(self, values: Floats) -> Floats:
        """Return, for each column, the largest value among the columns of its field."""
        return np.repeat(np.fmax.reduceat(values, self._fields), self._widths)

    @functools.cached_property
    def _spread(self) -> _Spread:
        low, high, least, most = np.full((4, len(self._roles)), np.nan)
        squares, bends, ticks, undone = np.zeros((4, len(self._roles)))
        for _, rows in self._windows():
            changes = np.diff(rows, axis=0)
            sizes = abs(changes)
            low, high = np.fmin(low, np.fmin.reduce(rows)), np.fmax(high, np.fmax.reduce(rows))
            least = np.fmin(least, np.fmin.reduce(np.where(sizes > 0, sizes, np.nan)))
            most = np.fmax(most, np.fmax.reduce(sizes))
            squares += np.nansum(changes**2, axis=0)
            bends += np.nansum(np.diff(changes, axis=0) ** 2, axis=0)
            ticks += (abs(sizes - least) < least / 20).sum(axis=0)
            undone += (changes[1:] * changes[:-1] < 0).sum(axis=0)
        # A move at one speed has a least step too, but it takes no larger ones, and does not flicker.
        is_quantized = (high - low > 16 * least) & (ticks > 2) & ((most > 1.9 * least) | (undone > 1))
        is_switch = (low * abs(low) == low) & (high * abs(high) == high)
        # A joint that hardly moves has the same kind of encoder as the others.
        sibling = self._widest(np.where(is_quantized, least, 0))
        is_alike = (least <= 3 * sibling) & ((undone > 0) | (high - low > least))
        is_quantized |= (is_alike | (abs(least - sibling) < sibling / 20)) & ~is_switch
        tick = np.where(is_quantized & ~self._is_event, least, 0)
        speed, roughness = np.sqrt(np.array([squares, bends / 6]) / (self._steps - 2))
        return _Spread(high - low, speed, roughness, tick, is_switch)

    def moves(self) -> tuple[int, int, bool, bool]:
        """Return this episode's entries of `Moves`."""
        start, end = self._rest(False), self._rest(True)
        if start[0] + end[0] >= self._steps + 2:  # The two rests overlap.
            return 0, self._steps, start[0] == end[0] == self._steps, False
        first, spare = (min(rest) - 1 if min(rest) >= _SHORTEST_REST else 0 for rest in (start, end))
        return first, self._steps - spare, False, end[0] - end[1] >= _SHORTEST_REST

    def _rest(self, is_backwards: bool) -> tuple[int, int]:
        """Return how many steps rest at one end, and how many pass there before a reward or flag changes."""
        (span, speed, roughness, tick, is_switch), is_event = self._spread, self._is_event
        edge = self._read(0, _NOISE_STEPS, is_backwards)
        level = np.sort(edge[:_SHORTEST_REST], axis=0)[_SHORTEST_REST // 2]
        bends = np.nan_to_num(abs(np.diff(edge, 2, axis=0))) / _MEDIAN_BEND
        # Half of the steps may understate the noise by chance, and all of them may take in the move.
        near, far = (np.sort(own, axis=0)[len(own) // 2] for own in (bends[: _NOISE_STEPS // 2 - 2], bends))
        jitter = np.clip(far, near, 4 * near)
        # So few steps give a poor estimate, so the whole episode's is used where the two are alike.
        jitter = np.where(jitter > roughness / 8, roughness, jitter)
        noise = np.maximum(np.maximum(jitter, tick), _LEAST_NOISE * span)
        moved = np.clip(_MOVED_SHARE * span * ~is_event, _MOVED_LEAST * noise, _MOVED_MOST * noise)
        is_minor = (span <= _MINOR_SHARE * self._widest(span)) & (span <= _MINOR_NOISE * jitter) & ~is_switch
        is_moving = (span > moved) & ~is_minor & ~is_event
        if not is_moving.any():
            return self._steps, 0
        own = self._roles == ("action" if "action" in self._roles else "observation")
        if np.median(jitter[own]) > _MOST_NOISE * np.fmax.reduce(span[own]):
            return 0, 0
        # Where only cameras show the robot, an action that stays the same may be a steady speed.
        if self._is_unseen and (abs(level[own]) > moved[own]).any():
            return 0, 0
        event = self._steps
        for start, rows in self._windows(is_backwards):
            has_left = ~(abs(rows - level) <= moved) & (span >= 0)
            for row in np.flatnonzero(has_left[:, is_event].any(axis=1))[:1].tolist():
                event = min(event, start + row)
            for row in np.flatnonzero(has_left[:, is_moving].any(axis=1))[:1].tolist():
                first = max(0, start + row - self._window)
                leaving = (self._read(first, start + row + 1, is_backwards) - level)[:, is_moving]
                rest = _onset(leaving, noise[is_moving]) if start + row >= _SHORTEST_REST else 0
                is_rest = rest >= _SHORTEST_REST and _is_calm(leaving[:rest], speed[is_moving])
                return first + rest * is_rest, event
        return self._steps, 0


def _is_calm(rows: Floats, speeds: Floats) -> bool:
    """Tell a rest from a slow moment of a rough move, given each column's speed in the whole episode."""
    squares = (np.diff(rows, axis=0) ** 2).mean(axis=0)
    # The variance of noise is half that of its changes, while that of a walk grows with its length.
    goes_nowhere = len(rows) >= _LONG_REST and np.median(rows.var(axis=0) - squares) <= 0
    return bool(goes_nowhere or np.median(np.sqrt(squares) / speeds) * _CALMER < 1)


def _onset(leaving: Floats, noise: Floats) -> int:
    """Return the row on which a move began, given each column's distance from its rest.

    The move is plain by the last row. It is followed back into the noise, and from there as far again as it
    took to grow fourfold, since a smooth start lies hidden for about that long.
    """
    # The first half tells the level better than a few steps did, and shows noise that wanders slowly.
    early = leaving[: len(leaving) // 2 + 1]
    times, middle = np.arange(len(early)) - (len(early) - 1) / 2, early.mean(axis=0)
    trend = np.outer(times, times @ early / (times @ times))
    noise = np.maximum(noise, 1.5 * (early - middle - trend).std(axis=0))
    distances = (leaving - np.clip(middle, -noise, noise)) / noise
    farthest = np.fmax.reduce(abs(distances[-1]))
    back = (distances * np.sign(distances[-1]))[::-1, abs(distances[-1]) >= np.clip(farthest / 4, 4, 12)]
    back = np.vstack([back, np.zeros(back.shape[1])])
    faint, plain = (back <= 1.01).argmax(axis=0), (back <= 4).argmax(axis=0)
    return len(distances) - int((2 * faint - plain).max(initial=1))
