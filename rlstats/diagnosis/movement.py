"""Measure how episodes move, and check that observations start afresh where the episodes do."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rlstats.aliases import Floats, Ints
from rlstats.datasets.steps import StepReader
from rlstats.diagnosis.comparison import NEARLY_CONSTANT
from rlstats.diagnosis.passes import Profile
from rlstats.diagnosis.reading import CheckedFeed, episode_numbers, place_of
from rlstats.diagnosis.report import Finding, finding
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
        self.readers = [StepReader(feed.stream, feed) for feed in feeds]
        self.positions = feeds[0].stream.episodes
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


# A seam is where two episodes meet in one array. This many rows are read on each side of each seam examined.
_SEAM_ROWS, _FEWEST_SEAMS, _MOST_SEAMS = 3, 2, 24
# A reset is a step this many times as long as every step near it, at this share of the seams.
_RESET_RATIO, _RESET_SHARE = 3.0, 0.6


def reset_findings(feeds: Sequence[CheckedFeed], profiles: Mapping[str, Profile]) -> Iterator[Finding]:
    """Report resets that lie one row before or after the ends of episodes, given the `comparable_feeds`."""
    feeds = [feed for feed in feeds if feed.role == "observation" and not feed.stream.field.final_rows]
    if not feeds:
        return
    stream = feeds[0].stream
    table, episodes = stream.dataset.episodes, stream.episodes
    long = table.length[episodes] >= _SEAM_ROWS
    joined = (np.diff(episodes) == 1) & (np.diff(table.part[episodes]) == 0) & long[1:] & long[:-1]
    seams = np.flatnonzero(joined) + 1
    if len(seams) < _FEWEST_SEAMS:
        return
    seams = seams[np.linspace(0, len(seams) - 1, min(len(seams), _MOST_SEAMS)).astype(int)]
    around = np.arange(-_SEAM_ROWS, _SEAM_ROWS)
    owners = episodes[seams, None] - (around < 0)
    steps, squares = around % table.length[owners], np.zeros((len(seams), len(around) - 1))
    for feed in feeds:
        reader = StepReader(feed.stream, feed)
        rows = np.array([reader.read(*seam) for seam in zip(owners, steps, strict=True)], np.float64)
        with np.errstate(all="ignore"):
            moves = np.diff(rows.reshape(*steps.shape, -1), axis=1) ** 2 / profiles[feed.name].moments.var
        squares += np.where(np.isfinite(moves), moves, 0).sum(axis=2)
    for offset, side in ((-1, "before"), (1, "after")):
        at = _SEAM_ROWS - 1 + offset
        is_reset = squares[:, at] > _RESET_RATIO**2 * np.delete(squares, at, axis=1).max(axis=1)
        if len(starts := stream.bounds[seams[is_reset]]) >= max(_FEWEST_SEAMS, _RESET_SHARE * len(seams)):
            message = (
                f"The observations start afresh one row {side} the episodes do, under the rule "
                f"`{stream.dataset.boundary}`, at {len(starts)} of the {len(seams)} ends that were examined."
            )
            places = (place_of(stream, row + offset) for row in starts.tolist())
            numbers = episode_numbers(stream, starts)
            yield finding(
                "reset-offset", feeds[0].name, message, len(starts), episodes=numbers, places=places
            )
