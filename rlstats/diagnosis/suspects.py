"""Which episodes deserve a look. Most rules compare an episode with what is usual in its dataset."""

from __future__ import annotations

import io
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rlstats.aliases import Flags, Floats, Ints
from rlstats.datasets.dataset import Dataset
from rlstats.datasets.episode_choice import Marks
from rlstats.diagnosis.conduct import Conduct, EpisodeGauge, comparable_feeds
from rlstats.diagnosis.passes import Profile
from rlstats.diagnosis.reading import CheckedFeed
from rlstats.diagnosis.report import MAX_LISTED, WARNING, Finding, Suspect
from rlstats.errors import printable
from rlstats.kernels.conduct import ACTIVE, AT_LIMIT, CHANGES, HIGHEST, IDLE, JUMP, LONGEST_RUN, LOWEST, PAUSE
from rlstats.parallel.job import Job
from rlstats.scan.folds import Fold, run_folds

# What is usual is taken from some episodes, evenly spaced, and from no fewer than `_PEERS`.
_PEERS, _SAMPLE_BYTES, _SAMPLE_LEAST, _SAMPLE_MOST = 5, 8 << 20, 16, 128
_IDLE_EPISODE, _IDLE_DATASET = 0.2, 0.1
_LONG_PART, _LONE_FREEZE = 0.25, 50
_UNUSUAL = 5.0
# A jump is this many of the usual largest steps, and this share of the usual range.
_JUMPS = ((_UNUSUAL, 1.0), (12.0, 0.1))
_HEADING = b"# Episodes that deserve a look, worst first. Delete the lines of those that are fine.\n"
_WORDING = {
    "nonfinite": "{column} holds NaN, infinite or enormous values",
    "duplicated": "the same steps as episode {other}",
    "range": "it alone makes the range of {column} {amount:.3g} times as wide",
    "jumping": "{column} changes by {amount:.3g} in one step",
    "frozen": "{column} does not change for {amount:.0f} steps",
    "saturated": "{column} is at its limit for {amount:.0%} of the steps",
    "camera": "{column} is missing, miscounted, black or frozen",
    "idle": "{amount:.0%} of the steps are pauses",
}
REASONS = tuple(_WORDING)
# `weight` is from 0 to 1. `subject` is a column, or the number of an episode or field.
_SIGN = np.dtype([("episode", "i8"), ("reason", "i1"), ("weight", "f8"), ("amount", "f8"), ("subject", "i8")])
Signs = NDArray[np.void]


def _signs(reason: str, episodes: Ints, weight: object, amount: object, subject: object) -> Signs:
    signs = np.empty(len(episodes), _SIGN)
    for name, values in zip(
        _SIGN.names or (), (episodes, REASONS.index(reason), weight, amount, subject), strict=True
    ):
        signs[name] = values
    return signs


class _Usual(NamedTuple):
    """For each column, the measure beyond which an episode stands out. Infinite where none can."""

    jump: Floats
    still: Floats
    at_limit: Floats


def _usual(gauge: EpisodeGauge, job: Job) -> _Usual:
    never = np.full(gauge.width, np.inf)
    long = np.flatnonzero(gauge.lengths > 2 * PAUSE)
    if len(long) < _PEERS:
        return _Usual(never, never, never)
    fitting = _SAMPLE_BYTES // (gauge.step_bytes * gauge.lengths[long].mean())
    count = min(len(long), int(np.clip(fitting, _SAMPLE_LEAST, _SAMPLE_MOST)))
    # In runs, since neighbours share their chunks.
    run = max(1, count // 8)
    sample = long[
        np.unique(np.linspace(0, len(long) - run, -(-count // run)).astype(int)[:, None] + range(run))
    ]
    blocks = [range(r[0], r[-1] + 1) for r in np.split(sample, np.flatnonzero(np.diff(sample) > 1) + 1)]
    found = job.map(
        "", np.ones(len(blocks), np.int64), lambda i: gauge.measure(blocks[i]), bytes_each=gauge.bytes_each
    )
    columns = np.concatenate([one.columns for one in found])
    active = np.maximum(np.concatenate([one.counts[:, ACTIVE] for one in found]), 1)[:, None]

    def upper(values: Floats, share: float = 0.75) -> Floats:
        """What that share of the episodes stay within."""
        return np.asarray(np.quantile(values, share, axis=0, method="lower"))

    jump, span = upper(columns[:, JUMP]), upper(columns[:, HIGHEST]) + upper(-columns[:, LOWEST])
    is_action = np.arange(gauge.width) < gauge.actions
    lively = -upper(-columns[:, CHANGES] / active) > 0
    limits = (
        (jump > 0, np.minimum(*(np.maximum(steps * jump, share * span) for steps, share in _JUMPS))),
        (
            lively & ~is_action,
            np.maximum(_UNUSUAL * upper(_stillness(columns, active) / active, 0.9), _LONG_PART),
        ),
        (is_action, np.maximum(_UNUSUAL * upper(columns[:, AT_LIMIT] / active), _LONG_PART)),
    )
    return _Usual(*(np.where(applies & gauge.continuous, limit, np.inf) for applies, limit in limits))


def _stillness(columns: Floats, active: Ints) -> Floats:
    """The most steps in a row, pauses aside, that leave a column as it is."""
    return np.where(columns[:, CHANGES] == 0, active, columns[:, LONGEST_RUN])


@dataclass
class _Tally:
    """Of a run of episodes."""

    signs: list[Signs]
    digests: list[NDArray[np.uint64]]
    idle_steps: int
    peaks: Floats
    """The two episodes' values that reach furthest, for each column upwards and then, negated, downwards."""
    holders: Ints

    def merge(self, other: _Tally) -> _Tally:
        peaks = _furthest(np.vstack([self.peaks, other.peaks]), np.vstack([self.holders, other.holders]))
        idle_steps = self.idle_steps + other.idle_steps
        return _Tally(self.signs + other.signs, self.digests + other.digests, idle_steps, *peaks)


def _furthest(peaks: Floats, holders: Ints) -> tuple[Floats, Ints]:
    order = np.argsort(-peaks, axis=0, kind="stable")[:2]
    return np.take_along_axis(peaks, order, 0), np.take_along_axis(holders, order, 0)


def _tally(gauge: EpisodeGauge, block: range, usual: _Usual) -> _Tally:
    conduct, episodes = gauge.measure(block), gauge.episodes[block.start : block.stop]
    lengths = gauge.lengths[block.start : block.stop]
    peaks = np.hstack([conduct.columns[:, HIGHEST], -conduct.columns[:, LOWEST]])
    peaks[~np.isfinite(peaks)] = -np.inf
    return _Tally(
        [np.concatenate(list(_standing_out(conduct, episodes, lengths, usual)))],
        [conduct.digests],
        int(conduct.counts[:, IDLE].sum()),
        *_furthest(peaks, np.broadcast_to(episodes[:, None], peaks.shape)),
    )


def _standing_out(conduct: Conduct, episodes: Ints, lengths: Ints, usual: _Usual) -> Iterator[Signs]:
    idle = conduct.counts[:, IDLE] / np.maximum(lengths, 1)
    hit = idle >= _IDLE_EPISODE
    yield _signs("idle", episodes[hit], idle[hit], idle[hit], 0)
    active = np.maximum(conduct.counts[:, ACTIVE], 1)[:, None]
    jumps, at_limit = conduct.columns[:, JUMP], conduct.columns[:, AT_LIMIT]
    still = _stillness(conduct.columns, active)
    shares = at_limit / active
    frozen = (still > usual.still * active) & (still > 2 * PAUSE)
    # For a while, one coordinate alone may stay as it is, as in a straight corridor.
    frozen &= (still >= _LONE_FREEZE) | (frozen.sum(axis=1, keepdims=True) > 1)
    with np.errstate(all="ignore"):
        rules: dict[str, tuple[Flags, Floats, Floats]] = {
            "jumping": ((jumps > usual.jump) & (jumps < np.inf), 1 - usual.jump / jumps / 2, jumps),
            "frozen": (frozen, still / active, still),
            "saturated": ((at_limit > usual.at_limit * active) & (at_limit > 2 * PAUSE), shares, shares),
        }
    for reason, (beyond, weights, amounts) in rules.items():
        rows = np.flatnonzero(beyond.any(axis=1))
        worst = np.where(beyond[rows], weights[rows], 0).argmax(axis=1)
        yield _signs(reason, episodes[rows], weights[rows, worst], amounts[rows, worst], worst)


def _duplicates(gauge: EpisodeGauge, digests: NDArray[np.uint64]) -> Signs:
    """All but the first of equal episodes. Short or wholly discrete ones are equal by chance."""
    long = np.flatnonzero((gauge.lengths >= PAUSE) & gauge.continuous.any())
    _, firsts, which = np.unique(digests[long], return_index=True, return_inverse=True)
    originals = long[firsts[which]]
    again = originals != long
    return _signs("duplicated", gauge.episodes[long[again]], 1.0, 0.0, gauge.episodes[originals[again]])


def _range_setters(gauge: EpisodeGauge, tally: _Tally) -> Signs:
    """Without one of these, a column's range would be less than half as wide."""
    if len(gauge.episodes) < _PEERS:
        return np.empty(0, _SIGN)
    (first, second), holders = tally.peaks.reshape(2, 2, -1), tally.holders[0].reshape(2, -1)
    opposite = np.where(holders == holders[::-1], second[::-1], first[::-1])
    with np.errstate(all="ignore"):
        rest = second + opposite
        stretch = np.where((rest > 0) & gauge.continuous, first.sum(axis=0) / rest, 0)
    # Among a few episodes, one often has a range of its own by chance.
    side, column = np.nonzero(stretch > (2 if len(gauge.episodes) >= 2 * _PEERS else 4))
    return _signs(
        "range", holders[side, column], 1 - 1 / stretch[side, column], stretch[side, column], column
    )


class Lineup:
    """The episodes that deserve a look, worst first."""

    def __init__(
        self,
        dataset: Dataset,
        feeds: Sequence[CheckedFeed],
        profiles: Mapping[str, Profile],
        cameras: Mapping[str, Ints],
        job: Job,
    ) -> None:
        """Every rank must call this. `cameras` has the episodes in which each is in trouble."""
        self._names, self.findings = [*cameras, *(feed.name for feed in feeds)], list[Finding]()
        self._dataset, signs = dataset, [np.empty(0, _SIGN)]
        signs += [_signs("camera", own, 1.0, 0.0, number) for number, own in enumerate(cameras.values())]
        for number, feed in enumerate(feeds, len(cameras)):
            if feed.stream.dataset.has_episodes and feed.stream.field.per_step:
                damage = profiles[feed.name].damage
                hits = (damage.nonfinite, damage.enormous)
                signs += [_signs("nonfinite", one.episodes, len(REASONS), 0.0, number) for one in hits]
        if compared := comparable_feeds(feeds, profiles):
            self._gauge = EpisodeGauge(compared, profiles)
            signs += self._compare(job)
        found = np.concatenate(signs)
        found = found[np.lexsort((-found["weight"], found["reason"], found["episode"]))]
        # Of each reason, an episode keeps its weightiest sign.
        self._signs = found[np.diff(found["episode"] * len(REASONS) + found["reason"], prepend=-1) > 0]
        episodes, which = np.unique(self._signs["episode"], return_inverse=True)
        self.episodes: Ints = episodes[np.argsort(-np.bincount(which, self._signs["weight"]), kind="stable")]

    def _compare(self, job: Job) -> list[Signs]:
        gauge, blocks = self._gauge, self._gauge.blocks()
        usual = _usual(gauge, job)
        costs = np.add.reduceat(gauge.lengths, [block.start for block in blocks]) * gauge.step_bytes
        fold = Fold(costs, lambda i: _tally(gauge, blocks[i], usual), _Tally.merge, gauge.bytes_each)
        (tally,) = run_folds("episodes", [fold], job)
        signs = np.concatenate(tally.signs)
        if (share := tally.idle_steps / max(gauge.lengths.sum(), 1)) >= _IDLE_DATASET:
            idle = signs[signs["reason"] == REASONS.index("idle")]
            worst = idle["episode"][np.argsort(-idle["weight"], kind="stable")][:MAX_LISTED]
            message = f"{share:.0%} of the steps are idle: the action stands still for {PAUSE} steps or more."
            remedy = (
                "A policy that imitates pauses learns to get stuck in them. Trim them, or leave out the "
                "worst "
                "episodes, unless waiting is part of the task."
            )
            self.findings.append(
                Finding(
                    WARNING, "idle", None, message, remedy, tally.idle_steps, episodes=tuple(worst.tolist())
                )
            )
        return [signs, _duplicates(gauge, np.concatenate(tally.digests)), _range_setters(gauge, tally)]

    def worst(self, count: int) -> tuple[Suspect, ...]:
        owners = np.ascontiguousarray(self._signs["episode"])
        return tuple(
            self._suspect(episode, self._signs[slice(*owners.searchsorted([episode, episode + 1]))])
            for episode in self.episodes[:count].tolist()
        )

    def as_list(self) -> bytes:
        """Return all of them, as `--exclude-episodes @FILE` reads them, each with its mark."""
        numbers, marks, lines = self._dataset.episodes.numbers, Marks(self._dataset), []
        for one in self.worst(len(self.episodes)):
            mark = marks.of(int(numbers.searchsorted(one.episode))) + "+" * ("duplicated" in one.reasons)
            name = f"{printable(one.name)}: " if one.name else ""
            lines.append(f"{one.episode}  # {name}{', '.join(one.reasons)} [{mark}]\n")
        # Where the dataset's numbers have gaps, a line that the user adds could be taken for a position.
        gaps = len(self.episodes) and numbers[-1] >= len(numbers)
        return _HEADING + "".join(["numbers=\n" * bool(gaps), *lines]).encode()

    def _suspect(self, episode: int, signs: Signs) -> Suspect:
        details = {}
        for _, number, _, amount, subject in sorted(signs.tolist(), key=lambda sign: -sign[2]):
            reason, column = REASONS[number], ""
            if "{column}" in _WORDING[reason]:
                column = (
                    self._names[subject]
                    if reason in ("nonfinite", "camera")
                    else self._gauge.describe(subject)
                )
            details[reason] = _WORDING[reason].format(column=column, amount=amount, other=subject)
        name = self._dataset.episode_name(int(self._dataset.episodes.numbers.searchsorted(episode)))
        return Suspect(episode, tuple(details), tuple(details.values()), name)


def is_suspect_list(path: Path) -> bool:
    with path.open("rb") if path.is_file() else io.BytesIO() as file:
        return file.read(len(_HEADING)) == _HEADING
