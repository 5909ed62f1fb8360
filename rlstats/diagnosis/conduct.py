"""Measure episodes: their actions, observations and rewards side by side, a window of steps at a time."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rlstats.aliases import Floats, Ints
from rlstats.datasets.steps import StepReader
from rlstats.diagnosis.hits import numbers_of
from rlstats.diagnosis.passes import Profile
from rlstats.diagnosis.reading import CheckedFeed
from rlstats.diagnosis.values import NEARLY_CONSTANT
from rlstats.kernels.conduct import (
    ACTIVE,
    AT_LIMIT,
    FLOOR,
    HIGHEST,
    LOWEST,
    TOLERANCE,
    digest_rows,
    follow_columns,
    mark_pauses,
)
from rlstats.tuning import TUNING

_ROLES = ("action", "observation", "reward")
_WIDEST = 4096
# A change within this share of a column's range is no movement.
_STILL = 1e-3


class Conduct(NamedTuple):
    """Of a run of episodes. `kernels.conduct` names the measures."""

    columns: Floats
    """Episode, measure, column."""
    counts: Ints
    """Episode, count."""
    digests: NDArray[np.uint64]


def comparable_feeds(feeds: Sequence[CheckedFeed], profiles: Mapping[str, Profile]) -> list[CheckedFeed]:
    """Actions, observations and rewards that can be read whole, and have a row for every step."""

    def suits(feed: CheckedFeed) -> bool:
        stream, field = feed.stream, feed.stream.field
        surplus = np.diff(stream.bounds) - stream.dataset.episodes.length[stream.episodes]
        return (
            stream.dataset.has_episodes
            and field.kind == "numeric"
            and feed.reduction.width == math.prod(field.row_shape)
            and not profiles[feed.name].damage.gaps
            and bool(np.all(surplus >= 0))
        )

    found = [feed for role in _ROLES for feed in feeds if feed.role == role and suits(feed)]
    most = max((feed.stream.episodes for feed in found), key=len, default=())
    found = [feed for feed in found if np.array_equal(feed.stream.episodes, most)]
    while sum(feed.reduction.width for feed in found) > _WIDEST:
        found.remove(max(found, key=lambda feed: feed.reduction.width))
    return found if any(feed.role != "reward" for feed in found) else []


class EpisodeGauge:
    """Episodes are counted by their position among the numbers in `episodes`, and columns run through the
    fields in turn.
    """

    def __init__(self, feeds: Sequence[CheckedFeed], profiles: Mapping[str, Profile]) -> None:
        self._feeds, lead = feeds, feeds[0].stream
        self._readers, self._positions = [StepReader(feed.stream, feed) for feed in feeds], lead.episodes
        self.episodes = numbers_of(lead, slice(None))
        self.lengths: Ints = lead.dataset.episodes.length[lead.episodes]
        self._bounds = np.append(0, np.cumsum(self.lengths))
        widths = [feed.reduction.width for feed in feeds]
        self._edges = np.cumsum([0, *widths])
        self._field_of: Ints = np.repeat(np.arange(len(feeds)), widths)
        roles = np.array([feed.role for feed in feeds])[self._field_of]
        self.actions, self.width = int(np.sum(roles == "action")), int(np.sum(roles != "reward"))
        low, high = (
            np.concatenate([getattr(profiles[feed.name].moments, end) for feed in feeds])
            for end in ("min", "max")
        )
        span = np.maximum(high - low, 0)
        is_float = np.array([feed.dtype.kind == "f" for feed in feeds])[self._field_of]
        varies = span > NEARLY_CONSTANT * np.maximum(abs(high), 1)
        self.continuous = (is_float & varies)[: self.width]
        """The columns whose sizes and steps mean something."""
        # While the reward changes, holding still is the task.
        self._known = np.array([low, high, np.where(roles == "reward", 0, _STILL * span)])
        if not self.continuous[: self.actions].any():
            # Discrete actions repeat by their nature, so none is ever taken to stand still.
            self._known[TOLERANCE, : self.actions] = -np.inf
        self._known[FLOOR, ~is_float] = np.inf
        narrow = all(np.can_cast(feed.dtype, np.float32) for feed in feeds if feed.role != "reward")
        self._dtype = np.dtype(np.float32 if narrow else np.float64)
        words = self.width * self._dtype.itemsize // 4
        self._weights = np.random.default_rng(0).integers(1 << 64, size=words, dtype=np.uint64) | np.uint64(1)
        self.step_bytes = len(roles) * self._dtype.itemsize
        self._window = max(1, TUNING.episode_window_bytes // self.step_bytes)
        self.bytes_each = 8 * TUNING.episode_window_bytes + max(feed.stream.bytes_to_read for feed in feeds)

    def blocks(self) -> list[range]:
        """Runs of whole episodes, whose steps and measures each take about one window."""
        weight = np.cumsum(self.lengths + 2 * (AT_LIMIT + 1)) // self._window
        cuts = [0, *(np.flatnonzero(np.diff(weight)) + 1).tolist(), len(weight)]
        return [range(*pair) for pair in itertools.pairwise(cuts)]

    def measure(self, block: range) -> Conduct:
        columns = np.zeros((len(block), AT_LIMIT + 1, self.width))
        columns[:, LOWEST], columns[:, HIGHEST] = np.inf, -np.inf
        found = Conduct(
            columns, np.zeros((len(block), ACTIVE + 1), np.int64), np.zeros(len(block), np.uint64)
        )
        for rows, owners in self._windows(block):
            active = np.zeros(len(rows))
            mark_pauses(rows, owners, self.actions, self.width, self._known, active, found.counts)
            follow_columns(rows, owners, active, self._known, columns)
            digest_rows(rows[1:].view(np.uint32), owners[1:], self._weights, found.digests)
        return found

    def _windows(self, block: range) -> Iterator[tuple[NDArray[Any], Ints]]:
        """Steps and their episodes within the block. Each window begins with the end of the one before."""
        bounds = self._bounds[block.start : block.stop + 1]
        height = min(2 * self._window, int(bounds[-1] - bounds[0]))
        rows, owners = np.empty((height + 1, self._edges[-1]), self._dtype), np.full(height + 1, -1)
        rows[-1] = 0
        for start in range(bounds[0], bounds[-1], max(height, 1)):
            count = min(height, int(bounds[-1]) - start)
            rows[0], owners[0] = rows[-1], owners[-1]
            own = np.repeat(np.arange(len(block)), np.diff(bounds.clip(start, start + count)))
            owners[1 : count + 1] = own
            steps = np.arange(start, start + count) - bounds[own]
            for reader, edge in zip(self._readers, self._edges, strict=False):
                values = reader.read(self._positions[block.start + own], steps).reshape(count, -1)
                with np.errstate(over="ignore"):
                    rows[1 : count + 1, edge : edge + values.shape[1]] = values
            yield rows[: count + 1], owners[: count + 1]

    def describe(self, column: int) -> str:
        number = int(self._field_of[column])
        feed = self._feeds[number]
        if feed.reduction.width == 1:
            return feed.name
        return f"{feed.name} column {feed.columns.label(column - self._edges[number])}"
