"""Measure how episodes move, with their actions, observations and rewards side by side."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rlstats.aliases import Floats, Ints
from rlstats.datasets.steps import StepReader
from rlstats.diagnosis.comparison import NEARLY_CONSTANT
from rlstats.diagnosis.passes import Profile
from rlstats.diagnosis.reading import CheckedFeed
from rlstats.kernels import diagnosis as kernels
from rlstats.tuning import TUNING

_ROLES = ("action", "observation", "reward")
_MAX_COLUMNS = 4096
# A change within this share of a column's range is no movement.
_STILL = 1e-3
_MEASURES, _COUNTS = kernels.AT_LIMIT + 1, kernels.ACTIVE + 1


def comparable_feeds(feeds: Sequence[CheckedFeed], profiles: Mapping[str, Profile]) -> list[CheckedFeed]:
    """Return the actions, observations and rewards that can be read whole and have a row for every step."""

    def suits(feed: CheckedFeed) -> bool:
        stream, field = feed.stream, feed.stream.field
        is_whole = feed.reduction.width == math.prod(field.row_shape) and not profiles[feed.name].damage.gaps
        has_steps = np.all(np.diff(stream.bounds) >= stream.dataset.episodes.length[stream.episodes])
        return bool(stream.dataset.has_episodes and field.kind == "numeric" and is_whole and has_steps)

    found = [feed for role in _ROLES for feed in feeds if feed.role == role and suits(feed)]
    most = max((feed.stream.episodes for feed in found), key=len, default=())
    found = [feed for feed in found if np.array_equal(feed.stream.episodes, most)]
    while sum(feed.reduction.width for feed in found) > _MAX_COLUMNS:
        found.remove(max(found, key=lambda feed: feed.reduction.width))
    return found if any(feed.role != "reward" for feed in found) else []


class StepTable:
    """The `comparable_feeds` as one table with a row for each step: actions, observations, then rewards."""

    def __init__(self, feeds: Sequence[CheckedFeed], profiles: Mapping[str, Profile]) -> None:
        self.readers, self.positions = (
            [StepReader(feed.stream, feed) for feed in feeds],
            feeds[0].stream.episodes,
        )
        episodes = feeds[0].stream.dataset.episodes
        self.numbers: Ints = episodes.numbers[self.positions]
        self.lengths: Ints = episodes.length[self.positions]
        columns = [(feed, column) for feed in feeds for column in range(feed.reduction.width)]
        self.labels = [f.name + f" column {f.columns.label(i)}" * (f.reduction.width > 1) for f, i in columns]
        roles = np.array([feed.role for feed, _ in columns])
        is_float = np.array([feed.dtype.kind == "f" for feed, _ in columns])
        self.actions, self.width = int(np.sum(roles == "action")), int(np.sum(roles != "reward"))
        """How many columns hold actions, and how many hold actions or observations."""
        low, high = np.hstack([profiles[feed.name].extremes for feed in feeds])
        span = np.maximum(high - low, 0)
        self.continuous = (is_float & (span > NEARLY_CONSTANT * np.maximum(abs(high), 1)))[: self.width]
        """The columns whose sizes and steps mean something."""
        # While the reward changes at all, holding still is the task.
        tolerance = np.where(roles == "reward", 0, _STILL * span)
        if not self.continuous[: self.actions].any():
            # Discrete actions repeat by their nature, so none is ever taken to stand still.
            tolerance[: self.actions] = -np.inf
        self.known = np.array([np.where(is_float, low, np.inf), high, tolerance])
        is_narrow = all(np.can_cast(feed.dtype, np.float32) for feed in feeds if feed.role != "reward")
        self.dtype = np.dtype(np.float32 if is_narrow else np.float64)
        words = self.width * self.dtype.itemsize // 4
        self.weights = np.random.default_rng(0).integers(1 << 64, size=words, dtype=np.uint64) | np.uint64(1)
        self.step_bytes = len(columns) * self.dtype.itemsize
        self.window = max(1, TUNING.episode_window_bytes // self.step_bytes)
        """About this many steps are read at a time."""
        self.bytes_each = 8 * TUNING.episode_window_bytes + max(feed.stream.bytes_to_read for feed in feeds)

    def blocks(self) -> list[slice]:
        """Return runs of whole episodes, whose steps and measures together take about one window."""
        windows = np.cumsum(self.lengths + 2 * _MEASURES) // self.window
        cuts = [0, *(np.flatnonzero(np.diff(windows)) + 1).tolist(), len(windows)]
        return list(itertools.starmap(slice, itertools.pairwise(cuts)))


class EpisodeMetrics(NamedTuple):
    """The measures of a run of episodes, which `kernels.diagnosis` names."""

    columns: Floats
    """Shaped (episodes, measures, columns)."""
    counts: Ints
    """Shaped (episodes, counts)."""
    digests: NDArray[np.uint64]
    """A hash of each episode's actions and observations."""


def measure_episodes(table: StepTable, block: slice) -> EpisodeMetrics:
    """Measure a run of the table's episodes, a window of steps at a time."""
    positions, bounds = table.positions[block], np.append(0, np.cumsum(table.lengths[block]))
    columns = np.zeros((len(positions), _MEASURES, table.width))
    columns[:, kernels.LOWEST], columns[:, kernels.HIGHEST] = np.inf, -np.inf
    counts, digests = np.zeros((len(positions), _COUNTS), np.int64), np.zeros(len(positions), np.uint64)
    for start in range(0, bounds[-1], 2 * table.window):
        # The kernels take the step before the window as row 0. For the first window, that row is blank.
        first, stop, blank = max(start - 1, 0), min(start + 2 * table.window, bounds[-1]), int(start == 0)
        owners = np.repeat(np.arange(len(positions)), np.diff(bounds.clip(first, stop)))
        steps = np.arange(first, stop) - bounds[owners]
        parts = [reader.read(positions[owners], steps).reshape(len(steps), -1) for reader in table.readers]
        rows = np.zeros((blank + len(steps), len(table.labels)), table.dtype)
        with np.errstate(over="ignore"):
            np.concatenate(parts, axis=1, out=rows[blank:], casting="unsafe")
        owners, active = np.append(np.full(blank, -1), owners), np.zeros(len(rows))
        kernels.mark_pauses(rows, owners, table.actions, table.width, table.known, active, counts)
        kernels.follow_columns(rows, owners, active, table.known, columns)
        kernels.digest_rows(rows[1:].view(np.uint32), owners[1:], table.weights, digests)
    return EpisodeMetrics(columns, counts, digests)
