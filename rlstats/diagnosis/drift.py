"""Whether the data has drifted from what some statistics were fitted on.

The steps of an episode are not independent, so each episode gives one figure, and a change is held against
how much those figures differ. A fit records neither speeds nor, by default, cameras. For those the earlier
dataset is read, if it is still where it was.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np

from rlstats.aliases import Flags, Floats, Ints
from rlstats.datasets.episode_choice import narrowed
from rlstats.datasets.names import column_names
from rlstats.datasets.stream import Stream
from rlstats.describe.opening import open_as_fitted, open_dataset
from rlstats.diagnosis.cameras import brightness, by_channel, holds_shares
from rlstats.diagnosis.cohorts import PEERS, Cohort, StepTable, centre_and_spread, marked
from rlstats.diagnosis.comparison import basis_of
from rlstats.diagnosis.defects import Flagged
from rlstats.diagnosis.passes import first_pass
from rlstats.diagnosis.reading import CheckedFeed
from rlstats.diagnosis.report import Change
from rlstats.diagnosis.suspects import Judgement
from rlstats.errors import RlstatsError, counted
from rlstats.files.places import locate
from rlstats.formats.stats import Stats
from rlstats.kernels.diagnosis import GLIDE_STEPS
from rlstats.parallel.job import Job
from rlstats.scan.identity import episodes_by_source
from rlstats.scan.options import Pooling
from rlstats.selectors import format_ranges, parse_ranges
from rlstats.stats.field import FieldStats
from rlstats.trainers import lerobot

_FEWEST_EPISODES, _EARLIER_EPISODES, _FILMED_EPISODES = 48, 256, 24
# How often chance may pass for drift, in the columns of all fields together, and in each other figure.
_CHANCE, _CHANCE_EACH = 0.005, 0.001
# A change must also be this large: a shift in stds of the column, a spread as a ratio, the rest as shares.
_LEAST_SHIFT, _LEAST_START, _LEAST_RATIO, _LEAST_SHARE = 0.1, 0.25, 1.25, 0.05
_WORDS = {"shift": "positions", "length": "episode length", "camera": "cameras"}


class _Sample(NamedTuple):
    """A figure over some episodes. The spread is None where only the centre was recorded."""

    centre: Any
    spread: Any
    episodes: float

    @classmethod
    def of(cls, values: Floats, weights: Ints | None = None) -> _Sample:
        centre, count = np.average(values, 0, weights), len(values)
        spread = np.sqrt(np.average((values - centre) ** 2, 0, weights) * count / (count - 1))
        return cls(centre, spread, count if weights is None else weights.sum() ** 2 / np.sum(weights**2))

    @classmethod
    def robust(cls, values: Floats) -> _Sample:
        """Take the figures with those that lie far out drawn in, so that a few episodes are no drift."""
        centre, spread = centre_and_spread(values)
        return cls.of(values.clip(centre - 4 * spread, centre + 4 * spread))


def _score(old: _Sample, new: _Sample, least: Any, chance: float) -> Any:
    """Return how far the centres lie apart, where 1 is the most that may be chance or too small to matter."""
    spread = new.spread if old.spread is None else old.spread
    error = np.sqrt(spread**2 / old.episodes + new.spread**2 / new.episodes)
    # Few episodes give a poor estimate of their spread. This is close to Student's t.
    z = NormalDist().inv_cdf(1 - chance / 2)
    known = new.episodes if old.spread is None else min(old.episodes, new.episodes)
    chance_allows = z * (1 + z**2 / (3 * max(known - 1, 1))) * error
    allowed = np.maximum(np.maximum(chance_allows, (spread + new.spread) / 4), least)
    return np.nan_to_num(abs(new.centre - old.centre) / allowed, posinf=0)


def drift(
    table: StepTable,
    flagged: Sequence[Flagged],
    cameras: Sequence[Stream],
    stats: Stats,
    given: Mapping[str, FieldStats],
) -> tuple[str, list[Change]]:
    """Return the verdict, and the changes, worst first. `given` has the statistics of each stored field."""
    with contextlib.ExitStack() as stack, np.errstate(all="ignore"):
        if (new := _sound_sample(table, flagged)) is None:
            return f"Drift was not judged, since that takes {PEERS} sound episodes.", []
        old = None
        with contextlib.suppress(RlstatsError, OSError):
            old = _earlier(stats, table, stack)
        unknown = [] if old else ["speed"] + ["episode length"] * ("length" not in stats.episodes)
        changes = list(_of_episodes(new, old, stats))
        # Statistics are of whole episodes, and say nothing of how the long ones begin.
        if old or (new.lengths == table.dataset.episodes.length[new.positions]).all():
            changes += _of_columns(new, old, stats, given)
        else:
            unknown.append("the columns")
        for camera in cameras:
            if (found := _of_camera(camera, new, old, stats)) is None:
                unknown.append(camera.field.name)
            changes += found or []
    changes.sort(key=lambda change: -change.score)
    kinds = ", ".join(dict.fromkeys(_WORDS.get(change.kind, change.kind) for change in changes))
    verdict = f"The data has drifted from {stats.label} in: {kinds}."
    more = f" To compare {', '.join(unknown)} too, give the earlier dataset as --stats." * bool(unknown)
    return (verdict if changes else f"No drift from {stats.label}.") + more, changes


def _sound_sample(table: StepTable, flagged: Sequence[Flagged]) -> Cohort | None:
    """Measure one cohort's worth of the episodes that are no suspects. Return None if those are too few."""
    sound = np.setdiff1d(table.positions, [one.episode for one in flagged])
    if len(sound) < PEERS:
        return None
    return Cohort(table, sound[:: min(len(table.cohorts()), len(sound) // _FEWEST_EPISODES + 1)])


def _earlier(stats: Stats, table: StepTable, stack: contextlib.ExitStack) -> Cohort | None:
    """Measure a sample of the sound episodes that were fitted, if those are local and unchanged."""
    paths = [locate(source.path) for source in stats.sources]
    if stats.origin.get("imported_from") and lerobot.holds(locate(stats.label).parent, lerobot.INFO):
        paths = [locate(stats.label).resolved().parent.parent]
    if not paths or not all(path.local for path in paths) or "group" in stats.selection:
        return None
    whole = stack.enter_context(open_as_fitted(lambda said: open_dataset(paths, fallback=said), stats))
    positions = np.arange(len(whole.episodes))
    if stats.sources:
        digests = [source.fingerprint and source.fingerprint.digest for source in whole.sources]
        if digests != [source.fingerprint for source in stats.sources]:
            return None
        pairs = zip((one.episodes or "0:" for one in stats.sources), episodes_by_source(whole), strict=True)
        spans = [(own, span) for text, own in pairs for span in parse_ranges(text, len(own), "")]
        positions = np.array([own[number] for own, span in spans for number in span])
    listed = format_ranges(positions[:: len(positions) // _EARLIER_EPISODES + 1])
    steps = {name: stats.selection.get(name) for name in ("trim_idle", "keep_steps")}
    dataset, chosen = narrowed(whole, steps | {"episodes": f"positions={listed}"})
    streams = [Stream(dataset, dataset.field(feed.name), chosen) for feed in table.feeds]
    feeds = [CheckedFeed(stream, Pooling()) for stream in streams]
    then = StepTable(dataset, feeds, first_pass([[feed] for feed in feeds], Job()))
    is_alike = _columns_of(then) == _columns_of(table)
    return _sound_sample(then, Judgement(then, Job()).flagged) if is_alike else None


def _columns_of(table: StepTable) -> list[object]:
    return [(f.name, f.row_shape, column_names(table.dataset, f.stream.field).names) for f in table.feeds]


def _of_columns(
    new: Cohort, old: Cohort | None, stats: Stats, given: Mapping[str, FieldStats]
) -> Iterator[Change]:
    """Yield the worst change of each column: in its mean, in where episodes start, or in its spread."""
    table, steps, mean = new.table, new.lengths, _Sample.of(new.mean, new.lengths)
    if old:
        was = _Sample.of(old.mean, old.lengths)
        var = _Sample.of(old.var + (old.mean - was.centre) ** 2, old.lengths)
    else:
        if stats.origin.get("imported_from") == "robomimic":  # It keeps a scale for actions, and no moments.
            given = {name: one for name, one in given.items() if one.role != "action"}
        known = [_moments(given.get(feed.name), feed.reduction.width) for feed in table.feeds]
        rows = max((one.rows or 0 for one in given.values()), default=0)
        # Where a trainer's file does not say how much data there was, it is taken to be as much as now.
        count = stats.episodes["length"].count.item() if "length" in stats.episodes else rows / steps.mean()
        was, var = (_Sample(centre, None, count or len(steps)) for centre in np.hstack(known))
    wide = _Sample.of(new.var + (new.mean - mean.centre) ** 2, steps)
    stds = np.sqrt([var.centre, wide.centre])
    logs = [
        _Sample(np.log(s.centre), None if s.spread is None else s.spread / s.centre, s.episodes)
        for s in (var, wide)
    ]
    chance, unit = _CHANCE / len(table.columns), np.nan_to_num(stds.max(axis=0))
    # A joint that is hardly used owes its mean and spread to a few accidents.
    least = new.of_field(unit) / 10
    is_used, unit = unit >= least, np.maximum(unit, least) + 1e-5 * abs(mean.centre)
    widening = _score(logs[0], logs[1], 2 * math.log(_LEAST_RATIO), chance / 20) * is_used
    tests = [
        ("shift", "has a mean of", was.centre, mean.centre, _score(was, mean, _LEAST_SHIFT * unit, chance)),
        ("spread", "has a std of", *stds, widening),
    ]
    if old:
        starts = _Sample.robust(old.first), _Sample.robust(new.first)
        score = _score(*starts, _LEAST_START * unit, chance / 20)
        tests.append(("shift", "starts at", starts[0].centre, starts[1].centre, score))
    scores = np.array([test[-1] for test in tests])
    for column in marked(scores.max(axis=0) > 1):
        kind, words, before, after, score = tests[scores[:, column].argmax()]
        (feed, own), then, now = table.columns[column], float(before[column]), float(after[column])
        shift = f"{now - then:+.3g}, or {abs(now - then) / stds[:, column].max():.2g} stds"
        size = shift if kind == "shift" else _percent(then, now)
        message = f"{table.label(column)} {words} {now:.4g}, where it was {then:.4g} ({size})."
        yield Change(kind, feed.name, feed.columns.at(own), then, now, float(score[column]), message)


def _moments(given: FieldStats | None, width: int) -> Floats:
    """Return the means and the variances, shaped (2, width), or NaN if they are not known."""
    if given and basis_of(given) == "mean and std":
        return np.array([given.mean.ravel(), given.std.ravel() ** 2])
    return np.full((2, width), np.nan)


def _percent(old: float, new: float) -> str:
    return f"{new / old - 1:+.0%}" if old else "up from none"


def _of_episodes(new: Cohort, old: Cohort | None, stats: Stats) -> Iterator[Change]:
    """Yield the changes in the length of episodes, and in the speed of the robot."""
    length, now = stats.episodes.get("length"), _lengths(new)
    then = length and _Sample(length.mean.item(), length.std.item(), length.count.item())
    then = _lengths(old) if old else then
    if then and (score := float(_score(then, now, _LEAST_SHARE * then.centre, _CHANCE_EACH))) > 1:
        message = f"Episodes last {counted(round(now.centre), 'step')}, where they lasted {then.centre:,.0f}"
        message += f" ({_percent(then.centre, now.centre)})."
        if not old:  # The length is then the only sign of speed.
            pace = "faster" if now.centre < then.centre else "slower"
            message += f" If the task is the same, the motion is {pace}."
        yield Change("length", None, None, float(then.centre), float(now.centre), score, message)
    if old and (columns := old.paced & new.paced).any():
        speeds = [_speeds(old, columns), _speeds(new, columns)]
        then, now = (_Sample.robust(np.log((x / speeds[0].mean(axis=0)).mean(axis=1))) for x in speeds)
        if (score := float(_score(then, now, _LEAST_SHARE, _CHANCE_EACH))) > 1:
            ratio = math.exp(now.centre - then.centre)
            message = f"The motion is {'faster' if ratio > 1 else 'slower'} ({_percent(1, ratio)})."
            yield Change("speed", None, None, 1.0, ratio, score, message)


def _lengths(cohort: Cohort) -> _Sample:
    """Return the lengths of the whole episodes. The cohort may hold only their first steps."""
    return _Sample.of(cohort.table.dataset.episodes.length[cohort.positions].astype(float))


def _speeds(cohort: Cohort, columns: Flags) -> Floats:
    """Return how far the columns go in a few steps, on average between the rests of each episode."""
    moves = (cohort.moving(episode)[:, columns].astype(float) for episode in range(len(cohort.positions)))
    changes = (abs(rows[GLIDE_STEPS:] - rows[:-GLIDE_STEPS]) for rows in moves)
    return np.array([own.sum(axis=0) / max(len(own), 1) for own in changes])


def _of_camera(camera: Stream, later: Cohort, earlier: Cohort | None, stats: Stats) -> list[Change] | None:
    """Return the change in a camera's colours, if any, or None if there is nothing to compare with."""
    name, given = camera.field.name, stats.fields.get(camera.field.name)

    def sample(cohort: Cohort) -> _Sample | None:
        dataset, episodes = cohort.table.dataset, cohort.positions
        field, own = dataset.fields.get(name), episodes[:: len(episodes) // _FILMED_EPISODES + 1]
        means = brightness(Stream(dataset, field, own)) if field and not field.problem else np.empty(0)
        return _Sample.robust(means) if len(means) >= PEERS else None

    old, are_shares = sample(earlier) if earlier else None, False
    if old is None and given and given.has("mean"):
        old, are_shares = _Sample(given.mean.ravel(), None, _FILMED_EPISODES), holds_shares(given)
    if old is None or (new := sample(later)) is None or new.centre.shape != old.centre.shape:
        return None
    if are_shares and new.centre.max() > 1:
        old = old._replace(centre=255 * old.centre)
    score = float(_score(old, new, _LEAST_SHARE * old.centre.mean(), _CHANCE_EACH).max())
    then, now = float(old.centre.mean()), float(new.centre.mean())
    how = f"is {'darker' if now < then else 'brighter'} ({_percent(then, now)})"
    how = how if abs(now - then) > _LEAST_SHARE * abs(then) else "has other colours"
    means = f"means of {by_channel(new.centre)}, where they had {by_channel(old.centre)}"
    message = f"{name} {how}: its channels have {means}."
    return [Change("camera", name, None, then, now, score, message)] * (score > 1)
