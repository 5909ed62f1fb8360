"""Rank the episodes that deserve a look. Most rules compare an episode with what is usual in its dataset."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rlstats.aliases import Flags, Floats, Ints
from rlstats.datasets.dataset import Dataset
from rlstats.datasets.episode_choice import Marks
from rlstats.diagnosis import report
from rlstats.diagnosis.movement import EpisodeMetrics, StepTable, comparable_feeds, measure_episodes
from rlstats.diagnosis.passes import Profile
from rlstats.diagnosis.reading import CheckedFeed, has_episodes
from rlstats.diagnosis.report import Finding, Suspect, finding
from rlstats.errors import printable
from rlstats.kernels.diagnosis import (
    ACTIVE,
    AT_LIMIT,
    CHANGES,
    HIGHEST,
    IDLE,
    JUMP,
    LONGEST_RUN,
    LOWEST,
    PAUSE,
)
from rlstats.parallel.folds import Fold, run_folds
from rlstats.parallel.job import Job

# Where two reasons weigh the same, the earlier one is named first.
REASONS = ("nonfinite", "duplicated", "range", "jumping", "frozen", "saturated", "camera", "idle")
# What is usual is taken from a sample of episodes, and from no fewer than `_PEERS`.
_PEERS, _SAMPLE_BYTES, _SAMPLE_LEAST, _SAMPLE_MOST = 5, 8 << 20, 16, 128
# The share of idle steps from which an episode, and the whole dataset, is reported.
_IDLE_EPISODE, _IDLE_DATASET = 0.2, 0.1
# A frozen or saturated column is so for this share of the steps, and `_UNUSUAL` times as long as is usual.
_LONG_PART, _UNUSUAL = 0.25, 5.0
# One column alone has to be frozen for this many steps.
_LONE_FREEZE = 50
# A jump exceeds both this many of the usual largest steps and this share of the usual range, for either pair.
_JUMPS = ((_UNUSUAL, 1.0), (12.0, 0.1))
_HEADING = b"# Episodes that deserve a look, worst first. Delete the lines of those that are fine.\n"


class Sign(NamedTuple):
    """One reason to look at the episode with this number."""

    episode: int
    reason: str
    weight: float
    """From 0 to 1, but for values that are not finite, which outweigh everything."""
    detail: str


class Thresholds(NamedTuple):
    """For each column, the measure beyond which an episode stands out. It is infinite where none can."""

    jump: Floats
    still: Floats
    at_limit: Floats


def _thresholds(table: StepTable, job: Job) -> Thresholds:
    long = np.flatnonzero(table.lengths > 2 * PAUSE)
    if len(long) < _PEERS:
        return Thresholds(*np.full((3, table.width), np.inf))
    fitting = _SAMPLE_BYTES // (table.step_bytes * table.lengths[long].mean())
    count = min(len(long), int(np.clip(fitting, _SAMPLE_LEAST, _SAMPLE_MOST)))
    # The sample is taken in runs, since neighbours share their chunks.
    run = max(1, count // 8)
    starts = np.linspace(0, len(long) - run, -(-count // run)).astype(int)
    sample = long[np.unique(starts[:, None] + range(run))]
    blocks = [slice(r[0], r[-1] + 1) for r in np.split(sample, np.flatnonzero(np.diff(sample) > 1) + 1)]
    costs = np.ones(len(blocks), np.int64)
    found = job.map("", costs, lambda i: measure_episodes(table, blocks[i]), bytes_each=table.bytes_each)
    metrics = EpisodeMetrics(*map(np.concatenate, zip(*found, strict=True)))
    columns, (active, still) = metrics.columns, _activity(metrics)

    def usual(values: Floats, share: float = 0.75) -> Floats:
        """Return what that share of the episodes stay within."""
        return np.asarray(np.quantile(values, share, axis=0, method="lower"))

    step, span = usual(columns[:, JUMP]), usual(columns[:, HIGHEST]) + usual(-columns[:, LOWEST])
    jump = np.minimum(*(np.maximum(steps * step, share * span) for steps, share in _JUMPS))
    frozen = np.maximum(_UNUSUAL * usual(still / active, 0.9), _LONG_PART)
    saturated = np.maximum(_UNUSUAL * usual(columns[:, AT_LIMIT] / active), _LONG_PART)
    is_action, usually_moves = np.arange(table.width) < table.actions, usual(-columns[:, CHANGES]) < 0
    applies = np.array([step > 0, usually_moves & ~is_action, is_action]) & table.continuous
    return Thresholds(*np.where(applies, [jump, frozen, saturated], np.inf))


def _activity(metrics: EpisodeMetrics) -> tuple[Ints, Floats]:
    """Return each episode's steps that are not idle, and the most of those in a row that keep each column."""
    active = np.maximum(metrics.counts[:, ACTIVE], 1)[:, None]
    return active, np.where(metrics.columns[:, CHANGES] == 0, active, metrics.columns[:, LONGEST_RUN])


class _Tally(NamedTuple):
    """What a run of episodes adds up to."""

    signs: list[Sign]
    digests: list[NDArray[np.uint64]]
    idle_steps: int
    peaks: Floats
    """The two highest maxima of episodes for each column, and then the same of the negated columns."""
    holders: Ints
    """The episode of each peak."""

    def merge(self, other: _Tally) -> _Tally:
        peaks = _top_two(np.vstack([self.peaks, other.peaks]), np.vstack([self.holders, other.holders]))
        idle_steps = self.idle_steps + other.idle_steps
        return _Tally(self.signs + other.signs, self.digests + other.digests, idle_steps, *peaks)


def _top_two(peaks: Floats, holders: Ints) -> tuple[Floats, Ints]:
    order = np.argsort(-peaks, axis=0, kind="stable")[:2]
    return np.take_along_axis(peaks, order, 0), np.take_along_axis(holders, order, 0)


def _tally(table: StepTable, block: slice, usual: Thresholds) -> _Tally:
    metrics, numbers = measure_episodes(table, block), table.numbers[block]
    idle = metrics.counts[:, IDLE] / np.maximum(table.lengths[block], 1)
    signs = [
        Sign(int(numbers[i]), "idle", idle[i], f"{idle[i]:.0%} of the steps are pauses")
        for i in np.flatnonzero(idle >= _IDLE_EPISODE)
    ]
    signs += _unusual_columns(table, metrics, numbers, usual)
    peaks = np.hstack([metrics.columns[:, HIGHEST], -metrics.columns[:, LOWEST]])
    peaks[~np.isfinite(peaks)] = -np.inf
    highest = _top_two(peaks, np.broadcast_to(numbers[:, None], peaks.shape))
    return _Tally(signs, [metrics.digests], int(metrics.counts[:, IDLE].sum()), *highest)


def _unusual_columns(
    table: StepTable, metrics: EpisodeMetrics, numbers: Ints, usual: Thresholds
) -> Iterator[Sign]:
    """Yield the worst column of each episode that jumps, is frozen or is saturated."""
    jumps = metrics.columns[:, JUMP]
    at_limit = metrics.columns[:, AT_LIMIT]
    (active, still) = _activity(metrics)
    jumping = (jumps > usual.jump) & (jumps < np.inf)
    saturated, shares = (at_limit > usual.at_limit * active) & (at_limit > 2 * PAUSE), at_limit / active
    frozen = (still > usual.still * active) & (still > 2 * PAUSE)
    # For a while, one coordinate alone may stay as it is, as in a straight corridor.
    frozen &= (still >= _LONE_FREEZE) | (frozen.sum(axis=1, keepdims=True) > 1)
    with np.errstate(all="ignore"):
        rules: dict[str, tuple[Flags, Floats, Floats, str]] = {
            "jumping": (jumping, 1 - usual.jump / jumps / 2, jumps, "{} changes by {:.3g} in one step"),
            "frozen": (frozen, still / active, still, "{} does not change for {:.0f} steps"),
            "saturated": (saturated, shares, shares, "{} is at its limit for {:.0%} of the steps"),
        }
    for reason, (applies, weights, amounts, wording) in rules.items():
        for row in np.flatnonzero(applies.any(axis=1)):
            column = np.where(applies[row], weights[row], 0).argmax()
            detail = wording.format(table.labels[column], amounts[row, column])
            yield Sign(int(numbers[row]), reason, weights[row, column], detail)


def _duplicates(table: StepTable, digests: NDArray[np.uint64]) -> Iterator[Sign]:
    """Yield all but the first of equal episodes. Short or wholly discrete ones may be equal by chance."""
    long = (table.lengths >= PAUSE) & table.continuous.any()
    _, firsts, which = np.unique(digests[long], return_index=True, return_inverse=True)
    numbers = table.numbers[long]
    for again, first in np.column_stack([numbers, numbers[firsts[which]]])[numbers != numbers[firsts[which]]]:
        yield Sign(int(again), "duplicated", 1.0, f"the same steps as episode {first}")


def _range_setters(table: StepTable, tally: _Tally) -> Iterator[Sign]:
    """Yield the episodes without which a column's range would be less than half as wide."""
    if len(table.numbers) < _PEERS:
        return
    (first, second), holders = tally.peaks.reshape(2, 2, -1), tally.holders[0].reshape(2, -1)
    opposite = np.where(holders == holders[::-1], second[::-1], first[::-1])
    with np.errstate(all="ignore"):
        rest = second + opposite
        stretch = np.where((rest > 0) & table.continuous, first.sum(axis=0) / rest, 0)
    # Among a few episodes, one often has a range of its own by chance.
    for side, column in np.argwhere(stretch > (2 if len(table.numbers) >= 2 * _PEERS else 4)):
        detail = (
            f"it alone makes the range of {table.labels[column]} {stretch[side, column]:.3g} times as wide"
        )
        yield Sign(int(holders[side, column]), "range", 1 - 1 / stretch[side, column], detail)


class SuspectRanking:
    """The episodes that deserve a look, worst first, and the finding about idle steps."""

    def __init__(
        self,
        dataset: Dataset,
        feeds: Sequence[CheckedFeed],
        profiles: Mapping[str, Profile],
        cameras: Mapping[str, Ints],
        job: Job,
    ) -> None:
        """Every rank must call this. `cameras` has the episodes in which each camera has any trouble."""
        self._dataset, self.findings, signs = dataset, list[Finding](), list[Sign]()
        for name, episodes in cameras.items():
            detail = f"{name} is missing, miscounted, black or frozen"
            signs += [Sign(episode, "camera", 1.0, detail) for episode in episodes.tolist()]
        for feed in (feed for feed in feeds if has_episodes(feed.stream)):
            damage, detail = profiles[feed.name].damage, f"{feed.name} holds NaN, infinite or enormous values"
            episodes = np.append(damage.nonfinite.episodes, damage.enormous.episodes)
            signs += [Sign(episode, "nonfinite", len(REASONS), detail) for episode in episodes.tolist()]
        if compared := comparable_feeds(feeds, profiles):
            signs += self._compare(StepTable(compared, profiles), job)
        # Of each reason, an episode keeps the sign that weighs most.
        self._signs: dict[int, dict[str, Sign]] = {}
        for sign in sorted(signs, key=lambda one: (one.episode, -one.weight, REASONS.index(one.reason))):
            self._signs.setdefault(sign.episode, {}).setdefault(sign.reason, sign)
        self.episodes = sorted(self._signs, key=lambda e: -sum(one.weight for one in self._signs[e].values()))

    def _compare(self, table: StepTable, job: Job) -> list[Sign]:
        blocks, usual = table.blocks(), _thresholds(table, job)
        costs = np.add.reduceat(table.lengths, [block.start for block in blocks]) * table.step_bytes
        fold = Fold(costs, lambda i: _tally(table, blocks[i], usual), _Tally.merge, table.bytes_each)
        (tally,) = run_folds("episodes", [fold], job)
        if (share := tally.idle_steps / max(table.lengths.sum(), 1)) >= _IDLE_DATASET:
            idle = sorted((-sign.weight, sign.episode) for sign in tally.signs if sign.reason == "idle")
            message = f"{share:.0%} of the steps are idle: the action stands still for {PAUSE} steps or more."
            worst = (episode for _, episode in idle)
            self.findings.append(finding("idle", None, message, tally.idle_steps, episodes=worst))
        duplicates = _duplicates(table, np.concatenate(tally.digests))
        return [*tally.signs, *duplicates, *_range_setters(table, tally)]

    def worst(self, count: int) -> tuple[Suspect, ...]:
        suspects = []
        for episode in self.episodes[:count]:
            signs, position = self._signs[episode], int(self._dataset.episodes.numbers.searchsorted(episode))
            details = tuple(sign.detail for sign in signs.values())
            name, own = self._dataset.episode_name(position), tuple(map(report.Sign, signs, details))
            suspects.append(Suspect(episode, tuple(signs), details, name, (), own))
        return tuple(suspects)

    def as_list(self) -> bytes:
        """Return all of them as the file that `--exclude-episodes @FILE` reads, each with its mark."""
        numbers, marks, lines = self._dataset.episodes.numbers, Marks(self._dataset), []
        for one in self.worst(len(self.episodes)):
            mark = marks.of(int(numbers.searchsorted(one.episode))) + "+" * ("duplicated" in one.reasons)
            name = f"{printable(one.name)}: " if one.name else ""
            lines.append(f"{one.episode}  # {name}{', '.join(one.reasons)} [{mark}]\n")
        # Where the dataset's numbers have gaps, a line that the user adds could be taken for a position.
        has_gaps = bool(self.episodes) and bool(numbers[-1] >= len(numbers))
        return _HEADING + "".join(["numbers=\n" * has_gaps, *lines]).encode()


def is_suspect_list(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(_HEADING)) == _HEADING
