"""Read the episodes as one table of steps, and measure them against their neighbours.

A cohort is a run of episodes that are held in memory together and judged against each other. What is usual in
it is taken from medians and ranks, so that a few bad episodes do not move it.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rlstats.aliases import Flags, Floats, Ints
from rlstats.datasets.dataset import Dataset
from rlstats.datasets.idle import find_moves
from rlstats.datasets.steps import StepReader
from rlstats.describe.clocks import may_be_clock
from rlstats.diagnosis.comparison import NEARLY_CONSTANT
from rlstats.diagnosis.passes import Profile
from rlstats.diagnosis.reading import CheckedFeed, has_episodes
from rlstats.kernels import diagnosis as kernels

PEERS = 5
"""Fewer episodes than this show nothing to be usual."""
PAUSE = 7
"""As in openpi's filter, a shorter pause is part of the motion."""
_ROLES = ("action", "observation", "reward")
_MOST_COLUMNS, _EPISODE_BYTES, _COHORT_BYTES, _COHORT_EPISODES = 1024, 6 << 20, 32 << 20, 1024
# A change within this share of a column's usual range is no movement.
_STILL = 1e-3
# A smooth column's neighbouring values correlate by this much or more.
_SMOOTH = 0.9
_COURSE_POINTS = 32


def near_top(values: NDArray[Any]) -> Any:
    """Return what nearly all episodes stay within, along the first axis.

    It is exceeded by a fifth of few episodes, and by a twentieth of a thousand.
    """
    beyond = min(-(-len(values) // 5), round(1.5 * math.sqrt(len(values))), len(values) - 1)
    return np.partition(values, -1 - beyond, axis=0)[-1 - beyond]


def centre_and_spread(values: NDArray[Any]) -> tuple[Any, Any]:
    """Return the median along the first axis, and the median distance from it, scaled to match a std."""
    centre = np.median(values, axis=0)
    return centre, 1.4826 * np.median(abs(values - centre), axis=0)


def marked(flags: Flags) -> list[int]:
    return list(np.flatnonzero(flags).tolist())


def runs_of(flags: Flags) -> Ints:
    """Return the start and stop of each run of true values, shaped (runs, 2)."""
    return np.flatnonzero(np.diff(flags, prepend=False, append=False)).reshape(-1, 2)


class StepTable:
    """The actions, observations and rewards side by side, in the episodes that have them all undamaged."""

    def __init__(
        self, dataset: Dataset, feeds: Sequence[CheckedFeed], profiles: Mapping[str, Profile]
    ) -> None:
        self.dataset, table, sound = dataset, dataset.episodes, {}
        for feed in (one for one in feeds if has_episodes(one.stream)):
            stream, field = feed.stream, feed.stream.field
            own = stream.episodes[np.diff(stream.bounds) >= table.length[stream.episodes]]
            damaged = profiles[feed.name].damage.episodes(stream)
            own = own[~np.isin(table.numbers[own], damaged) & (table.length[own] > 1)]
            if field.kind == "numeric" and feed.reduction.width == math.prod(field.row_shape):
                sound[feed] = own
        most = max(map(len, sound.values()), default=0)
        usable = [feed for feed, own in sound.items() if 2 * len(own) > most]
        clocks = (feed for feed in usable if may_be_clock(feed.stream.field))
        self.clocks = sorted(clocks, key=lambda feed: feed.dtype.kind != "f")
        self.feeds = [f for role in _ROLES for f in usable if f.role == role and f not in self.clocks]
        while sum(feed.reduction.width for feed in self.feeds) > _MOST_COLUMNS:
            self.feeds.remove(max(self.feeds, key=lambda feed: feed.reduction.width))
        self.columns = [(feed, column) for feed in self.feeds for column in range(feed.reduction.width)]
        self.roles = np.array([feed.role for feed, _ in self.columns])
        self.positions: Ints = np.empty(0, np.int64)
        if any(feed.role != "reward" for feed in self.feeds):
            self.positions = functools.reduce(np.intersect1d, (sound[f] for f in self.feeds + self.clocks))
        self.readers = {feed: StepReader(feed.stream, feed) for feed in self.feeds + self.clocks}
        is_narrow = all(np.can_cast(feed.dtype, np.float32) for feed in self.feeds if feed.role != "reward")
        self.dtype = np.dtype(np.float32 if is_narrow else np.float64)
        self.step_bytes = max(1, len(self.columns)) * self.dtype.itemsize
        self.lengths: Ints = np.minimum(table.length, _EPISODE_BYTES // self.step_bytes)
        """The steps that are looked at of each episode of the dataset."""
        self.bytes_each = 3 * min(_COHORT_BYTES, int(self.lengths.sum()) * self.step_bytes)

    def cohorts(self) -> list[Ints]:
        """Return the positions of the episodes of each cohort. The cohorts are about equally large."""
        if not len(self.positions):
            return []
        shares = self.lengths[self.positions] * max(self.step_bytes, 64) / _COHORT_BYTES
        filled = np.cumsum(shares := np.maximum(shares, 1 / _COHORT_EPISODES))
        numbers = (filled - shares / 2) // (filled[-1] / math.ceil(filled[-1]))
        return np.split(self.positions, np.flatnonzero(np.diff(numbers)) + 1)

    def label(self, column: int) -> str:
        """Return a phrase such as `action column 6 (gripper)`."""
        feed, own = self.columns[column]
        return feed.name + f" column {feed.columns.label(own)}" * (feed.reduction.width > 1)

    def read(self, feed: CheckedFeed, positions: Ints) -> NDArray[Any]:
        """Return the steps of some episodes end to end, shaped (steps, columns)."""
        starts = self.readers[feed].rows(positions, 0)
        stops, parts = starts + self.lengths[positions], []
        # Episodes that lie close together are read at once, since they share their chunks.
        for own in np.split(np.arange(len(starts)), np.flatnonzero(starts[1:] - stops[:-1] > PAUSE) + 1):
            first, stop = int(starts[own[0]]), int(stops[own[-1]])
            rows, lengths = feed.read(first, stop).reshape(stop - first, -1), stops[own] - starts[own]
            if len(rows) > lengths.sum():
                skipped = np.repeat(stops[own] - first - np.cumsum(lengths), lengths)
                rows = rows.take(np.arange(len(skipped)) + skipped, axis=0)
            parts.append(rows)
        return np.concatenate(parts) if len(parts) > 1 else parts[0]


class Cohort:
    """Some episodes of a table, with their measures. Unless noted, an array is (episodes, columns)."""

    def __init__(self, table: StepTable, positions: Ints) -> None:
        self.table, self.positions, self.lengths = table, positions, table.lengths[positions]
        self.bounds: Ints = np.append(0, np.cumsum(self.lengths))
        parts = [table.read(feed, positions) for feed in table.feeds]
        self.rows = np.concatenate(parts, axis=1, dtype=table.dtype, casting="unsafe")
        self.measures = np.zeros((len(positions), kernels.JUMP + 1, len(table.columns)))
        kernels.measure_columns(self.rows, self.bounds, self.measures)
        self.low, self.high, sums, squares, changes, self.jump = self.measures.swapaxes(0, 1)
        self.first, self.last = self.rows[self.bounds[:-1]].astype(float), self.rows[self.bounds[1:] - 1]
        steps = self.lengths[:, None]
        self.mean, self.var = self.first + sums / steps, np.maximum(squares / steps - (sums / steps) ** 2, 0)
        self.step, self.span = np.sqrt(changes / (steps - 1)), self.high - self.low

        # From here on, arrays have one entry a column.
        self.floor, self.ceiling = -near_top(-self.low), near_top(self.high)
        self.usual_span, self.width = np.median(self.span, axis=0), self.ceiling - self.floor
        self.is_action, self.is_state, self.is_reward = (table.roles == role for role in _ROLES)
        is_fine = np.array([feed.dtype.kind == "f" for feed, _ in table.columns]) | (self.usual_span > 32)
        varies = self.usual_span > NEARLY_CONSTANT * np.maximum(abs(self.ceiling), abs(self.floor))
        self.continuous = is_fine & varies & (self.is_action | self.is_state)
        """The columns whose sizes and steps mean something."""
        roughness = np.median(np.nan_to_num(self.step**2 / self.var / 2), axis=0)
        self.smooth = self.continuous & (roughness < 1 - _SMOOTH)
        self.unit = np.where(self.continuous, np.maximum(self.usual_span, self.width / 4), np.inf)
        """How far a column usually moves. It is infinite for those that are not continuous."""
        self.fields = [np.array([one is feed for one, _ in table.columns]) for feed in table.feeds]
        self.notable = np.maximum(self.unit, self.of_field(self.usual_span) / 4)
        """A distance that matters. It is more than `unit` in a joint that barely moves."""
        self.gliding = self.smooth & (np.median(self.jump, axis=0) < 0.4 * self.unit)
        """The smooth columns that never switch at once, as a gripper's command may."""
        self.is_rewarded = np.mean(self.rows[::PAUSE, self.is_reward].any(axis=1)) > 0.5
        """Whether most steps have a reward."""
        self._follow()

    def _follow(self) -> None:
        """Measure how fast each step moves, and find the pauses and the rests at both ends.

        `pace` is how far the robot goes in a step, and `glide` how far in the last few, over which jitter
        cancels out. `speed` is an episode's mean glide. It moves from step `start` up to step `stop`.
        """
        # While the reward changes at all, holding still is the task.
        tolerance = np.where(self.is_action | self.is_state, _STILL * self.width, 0)
        floor = self.floor
        if not (self.continuous & self.is_action).any():
            # Discrete actions repeat by their nature, so none is ever taken to stand still.
            tolerance, floor = np.where(self.is_action, [[-np.inf], [np.inf]], [tolerance, floor])
        # Columns that often jerk, as fingers do, count for less.
        weights = self.gliding / np.maximum(np.median(self.jump, axis=0), self.notable / 50)
        commands, followers, is_delta = self.tracking
        if self.gliding[followers].sum() > 2:  # These are positions. Speeds and forces would blur their pace.
            positions = followers if is_delta else np.append(followers, commands)
            weights *= np.isin(np.arange(len(floor)), positions)
        self.paced: Flags = weights > 0
        """The columns by which the robot's speed is measured."""
        usual = np.array([floor, self.ceiling, tolerance, weights])
        motion, actions = np.zeros((3, len(self.rows))), int(self.is_action.sum())
        kernels.follow_steps(
            self.rows, self.bounds, actions, actions + int(self.is_state.sum()), usual, motion
        )
        self.pace, self.glide = motion[kernels.PACE], motion[kernels.GLIDE]
        self.speed = self.sums(self.glide) / self.lengths
        self.start, self.stop = self._moves()
        # A command that is held is no pause while the robot is still on its way there.
        pauses, travel = runs_of(motion[kernels.IDLE] > 0), np.append(0, np.cumsum(self.glide))
        pauses = pauses[(np.diff(travel[pauses]) <= np.diff(pauses) * np.median(self.speed) / 2).ravel()]
        ends = self.bounds[:-1, None] + np.column_stack([0 * self.start, self.start, self.stop, self.lengths])
        spans = np.vstack([pauses, ends.reshape(-1, 2)])
        self.idle: Flags = np.zeros(len(self.rows), bool)
        """For each row, whether it lies in a pause or in the rest at either end."""
        for start, stop in spans[spans[:, 1] - spans[:, 0] >= PAUSE].tolist():
            self.idle[start:stop] = True
        rests = np.maximum(motion[kernels.IDLE], self.idle)
        runs = np.zeros((len(self.positions), 3, len(floor)))
        kernels.count_runs(self.rows, self.bounds, rests, usual, self.measures, runs)
        self.active_steps = self.lengths - 1 - self.sums(rests)
        self.longest_run, self.at_limit = runs[:, kernels.LONGEST_RUN], runs[:, kernels.AT_LIMIT]

    def _moves(self) -> tuple[Ints, Ints]:
        """Return the first step of each episode that moves, and the step after the last."""
        dataset, lasts = self.table.dataset, self.bounds[1:] - 1
        start, stop = np.zeros_like(self.lengths), self.lengths.copy()
        # Searching for rests is slow, so it is done only where an end is calm.
        edges = self.glide[[np.minimum(self.bounds[:-1] + PAUSE, lasts), lasts]]
        is_calm = edges < np.maximum(self.speed, np.median(self.speed)) / 3
        if len(own := np.flatnonzero(is_calm.any(axis=0) & (self.lengths > PAUSE))):
            moves = find_moves(dataset, self.positions[own])
            ends = np.array([moves.first, np.where(moves.is_still, 0, moves.stop)])
            ends -= dataset.episodes.first_step[self.positions[own]]
            start[own], stop[own] = ends.clip(0, stop[own])
        # Trimming keeps a rest that ends with the reward for the task, but it is a rest all the same.
        is_kept = self.last[:, self.is_reward].any(axis=1) & (stop == self.lengths)
        for episode in marked(is_kept & is_calm[1] & (not self.is_rewarded)):
            glide = self.own(self.glide, episode)
            if (jitter := np.median(glide[-2 * PAUSE :])) < self.speed[episode] / 4:
                rest = (glide > 2 * jitter + self.speed[episode] / 20)[::-1].argmax()
                stop[episode] = max(len(glide) - rest, start[episode])
        return start, stop

    def of_field(self, of_columns: Floats) -> Floats:
        """Return, for each column, the upper quartile of a figure among the columns of its field."""
        quartiles = [np.quantile(of_columns[own], 0.75, method="lower") for own in self.fields]
        return np.repeat(quartiles, np.sum(self.fields, axis=1))

    def sums(self, of_rows: NDArray[Any]) -> Floats:
        """Return each episode's sum of a figure that every row has."""
        return np.add.reduceat(of_rows, self.bounds[:-1], dtype=np.float64)

    def own(self, of_rows: NDArray[Any], episode: int) -> NDArray[Any]:
        return of_rows[self.bounds[episode] : self.bounds[episode + 1]]

    def moving(self, episode: int) -> NDArray[Any]:
        """Return an episode's rows without the rest at either end."""
        return self.own(self.rows, episode)[self.start[episode] : self.stop[episode]]

    @functools.cached_property
    def courses(self) -> Floats:
        """Evenly spaced rows from the first move to the last, shaped (episodes, points, columns)."""
        steps = np.linspace(self.start, np.maximum(self.stop - 1, self.start), _COURSE_POINTS, axis=1)
        rows = np.minimum(self.bounds[:-1, None] + steps.round().astype(int), self.bounds[1:, None] - 1)
        return np.asarray(self.rows[rows], np.float64)

    @functools.cached_property
    def tracking(self) -> tuple[Ints, Ints, bool]:
        """The action columns that a state column follows, those state columns, and whether they are deltas.

        The pairs are found from how the columns move, so neither names nor order matter.
        """
        actions = np.flatnonzero(self.continuous & self.is_action)
        states, long = np.flatnonzero(self.smooth & self.is_state), np.flatnonzero(self.lengths > 4 * PAUSE)
        found: list[tuple[float, Ints, Ints, bool]] = [(0.0, actions[:0], states[:0], False)]
        if len(states) and len(actions) and len(long):
            sample = long[np.unique(np.linspace(0, len(long) - 1, 9).astype(int))]
            for is_delta in (False, True):
                pairs = [self.velocities(e, actions, states, is_delta) for e in sample]
                fits = [[_correlations(a, b, lag) for a, b in pairs] for lag in (-8, -4, 0, 2, 5, 10)]
                best = np.median(np.max(fits, axis=0), axis=0)
                good = best.max(axis=1) > 0.75
                found.append(
                    (best.max(axis=1)[good].sum(), actions[good], states[best.argmax(axis=1)[good]], is_delta)
                )
        _, own, partners, is_delta = max(found, key=lambda one: one[0])
        # A policy's torque may resemble one observation by chance.
        is_enough = len(own) >= max(2, (self.smooth & self.is_action).sum() / 3, len(actions) / 5)
        return (own, partners, is_delta) if is_enough else (own[:0], partners[:0], False)

    def velocities(self, episode: int, actions: Ints, states: Ints, is_delta: bool) -> list[Floats]:
        """Return how far some commands and states go in a few steps, over which their jitter cancels out."""
        rows, apart = self.own(self.rows, episode)[:4096], kernels.GLIDE_STEPS
        commands, reached = rows[:, actions].astype(float), rows[:, states].astype(float)
        return [x[apart:] - x[:-apart] for x in (commands.cumsum(axis=0) if is_delta else commands, reached)]

    @functools.cached_property
    def is_demonstration(self) -> bool:
        """Whether this looks like a robot that is led through a task, and not like an agent's tries."""
        moves = self.is_state if self.is_state.any() else self.is_action
        is_led = not self.is_rewarded and (self.smooth & self.is_action).any()
        return bool((self.gliding & moves).any() and (is_led or len(self.tracking[0])))


def _correlations(commands: Floats, reached: Floats, lag: int) -> Floats:
    """Return the correlation of each command with each state `lag` steps later."""
    first, stop = max(0, -lag), len(commands) - max(0, lag)
    return standardized(commands[first:stop], 0).T @ standardized(reached[first + lag : stop + lag], 0)


def standardized(values: Floats, axis: int) -> Floats:
    """Return the values with a mean of 0 and a length of 1 along an axis, or 0 where they are constant."""
    centred = values - values.mean(axis, keepdims=True)
    return np.asarray(centred / np.maximum(np.linalg.norm(centred, axis=axis, keepdims=True), 1e-150))
