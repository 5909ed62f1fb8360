"""Findings about the values of each field: damage, constant columns, and outliers under its normalizer."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from rlstats.aliases import Flags
from rlstats.describe.clocks import may_be_clock
from rlstats.diagnosis.comparison import NEARLY_CONSTANT, Limits, StatsMatch, basis_of
from rlstats.diagnosis.passes import Bounds, Profile, first_pass, second_look
from rlstats.diagnosis.reading import LARGEST, CheckedFeed, Examples, has_episodes, place_of
from rlstats.diagnosis.report import WARNING, ColumnLabels, Comparison, Finding, finding
from rlstats.diagnosis.scope import CheckScope, plain_choice
from rlstats.diagnosis.structure import sole_rule, stating
from rlstats.errors import RlstatsError, UsageError, counted
from rlstats.formats.stats import Stats
from rlstats.parallel.job import Job
from rlstats.scan.quantile_passes import QuantileFinder
from rlstats.stats.coefficients import build_normalizer
from rlstats.stats.distribution import neighbours
from rlstats.stats.field import FieldStats
from rlstats.stats.normalizer import Normalizer
from rlstats.stats.presets import preset_formula


@dataclass
class Subject:
    """All that is known about one field."""

    feed: CheckedFeed
    profile: Profile
    own: FieldStats
    """The statistics of the data itself."""
    normalizer: Normalizer | None = None
    bounds: dict[str, Bounds] = field(default_factory=dict)
    """What to look for: "majority" (exceptions to a column's usual value), "huge" and "clipped"."""
    outliers: dict[str, Examples] = field(default_factory=dict)
    """What was found, under the same names."""


def examine(
    plan: CheckScope, profiles: Mapping[str, Profile], stats: Stats, limits: Limits, job: Job
) -> dict[str, Subject]:
    """Give each field its normalizer, and find its outliers. Every rank must call this."""
    seen = {**profiles, **first_pass([[feed] for feed in plan.chunked.values()], job)}
    feeds = plan.feeds | plan.chunked
    subjects = {name: _subject(plan, feed, seen[name], stats, job) for name, feed in feeds.items()}
    for name, subject in subjects.items():
        observation = subjects.get(subject.feed.stream.field.next_of or "")
        if observation and not subject.normalizer and observation.own.shape == subject.own.shape:
            subject.normalizer = observation.normalizer
        normalizer, bounds = subject.normalizer, subject.bounds
        if name in plan.scaled and not observation:
            bounds["majority"] = _majority_bounds(subject)
        if normalizer and name in plan.scaled:
            bounds["huge"] = huge = _huge_bounds(normalizer, limits.max_value)
            if observation and observation.feed.name in plan.scaled and normalizer is observation.normalizer:
                # Next observations repeat the observations, so skip the columns reported for those.
                bounds["huge"] = huge.only(~huge.crossed(observation.profile.extremes))
        if normalizer and name in plan.given and normalizer.clips:
            bounds["clipped"] = _clip_bounds(normalizer)
    _look_again(list(subjects.values()), job)
    # The counts now tell which columns have equal quantiles. The examples must come from those alone.
    mixed = []
    for subject in subjects.values():
        if examples := subject.outliers.get("majority"):
            proven = _with_equal_quantiles(subject.profile, examples)
            if not proven[examples.columns].all():
                subject.bounds = {"majority": subject.bounds["majority"].only(proven)}
                del subject.outliers["majority"]
                mixed.append(subject)
    _look_again(mixed, job)
    return subjects


def _look_again(subjects: list[Subject], job: Job) -> None:
    found = second_look([(one.feed, one.profile, one.bounds) for one in subjects], job)
    for subject, outliers in zip(subjects, found, strict=True):
        subject.outliers |= outliers


def _subject(plan: CheckScope, feed: CheckedFeed, profile: Profile, stats: Stats, job: Job) -> Subject:
    name, moments = feed.name, profile.moments
    own = FieldStats.from_moments(name, feed.reduction.shape, moments, per=feed.per, role=feed.role)
    own = replace(own, row_shape=feed.row_shape, names=feed.columns.names, per_step=feed.per_step)
    if name not in plan.choices or not moments.count.any():
        return Subject(feed, profile, own)
    (preset, parts), given, levels = plan.choices[name], plan.given.get(name), None
    formula = preset_formula(preset, **{part: value for part, value in parts.items() if part != "columns"})
    if given and len(given.quantiles) > 1 and (name in plan.scaled or basis_of(given) == "quantiles"):
        levels = sorted(given.quantiles)
    elif not given and formula.basis == "quantiles":
        levels = list(formula.quantile_range)
    if levels:
        finder = QuantileFinder(feed, np.arange(len(feed.costs)), levels, job)
        own = job.team.broadcast(finder.add_to(own, moments))
    try:
        known = stats if given else Stats({name: own}, stats.episodes)
        normalizer = known.normalizer((given or own).name, preset, **parts)
    except RlstatsError as error:
        if isinstance(error, UsageError) or not given:
            raise
        plain, plain_parts = plain_choice(given)
        normalizer = build_normalizer(given, plain, **plain_parts)
        message = f"It was compared under {plain}, since the statistics lack what {preset} needs."
        plan.findings.append(finding("unchecked", name, message, remedy=str(error)))
    if normalizer.mask.size != moments.width:
        raise UsageError(f"--columns cannot choose among the pooled columns of {name}. Leave it out.")
    return Subject(feed, profile, own, normalizer)


def _clip_bounds(normalizer: Normalizer) -> Bounds:
    """Return the range that a normalizer clips to, on the columns that it changes."""
    parts = (getattr(normalizer, part).ravel() for part in Bounds._fields)
    return Bounds(*parts).only(normalizer.mask.ravel())


def _huge_bounds(normalizer: Normalizer, limit: float) -> Bounds:
    """Return bounds at the limit, but for where the normalizer's clip keeps the values within it anyway."""
    clip = _clip_bounds(normalizer)
    low, high = np.where(clip.low < -limit, -limit, -np.inf), np.where(clip.high > limit, limit, np.inf)
    return clip._replace(low=low, high=high).only(normalizer.mask.ravel())


def _nearly_constant(subject: Subject) -> Flags:
    moments = subject.profile.moments
    faint = np.sqrt(moments.var) <= NEARLY_CONSTANT * np.maximum(abs(moments.mean), 1)
    return np.asarray(faint & (moments.min < moments.max) & (subject.feed.dtype.kind == "f"))


def _majority_bounds(subject: Subject) -> Bounds:
    """Return bounds around the one value that may fill a column from q01 to q99, as the vote suggests."""
    profile, moments = subject.profile, subject.profile.moments
    others = 0.02 * moments.count + 2 + profile.damage.nonfinite.counts.sum(axis=0)
    possible = (profile.leads >= profile.voters - 2 * others) & np.isfinite(profile.leaders)
    possible &= (moments.min < moments.max) & ~_nearly_constant(subject)
    zeros = np.zeros(moments.width)
    return Bounds(profile.leaders, profile.leaders, zeros, zeros + 1, zeros).only(possible)


def _with_equal_quantiles(profile: Profile, exceptions: Examples) -> Flags:
    """Return the columns in which the exceptions to the majority are so few that q01 equals q99."""
    proven = np.zeros(profile.moments.width, bool)
    for column in exceptions.columns:
        count, (below, above) = int(profile.moments.count[column]), exceptions.counts[:, column]
        first, (lower, upper, fraction) = neighbours(0.01, count)[0], neighbours(0.99, count)
        proven[column] = below <= first and (upper if fraction else lower) < count - above
    return proven


def judge(
    plan: CheckScope,
    profiles: Mapping[str, Profile],
    subjects: Mapping[str, Subject],
    stats: Stats,
    limits: Limits,
    marked: set[str],
    tables: dict[str, Comparison],
) -> Iterator[Finding]:
    """Yield the findings about values, and fill `tables`. `marked` are the fields that `apply` normalized."""
    is_intact = not any(one.damaged_blocks for one in profiles.values())
    for name, subject in subjects.items():
        feed, normalizer = subject.feed, subject.normalizer
        # Chunks repeat stored damage. But finite values that form no rotation give NaN in relative poses too.
        damaged = (feed, subject.profile) if is_intact else (plan.feeds[name], profiles[name])
        yield from _damage_findings(*damaged)
        yield from _continuity_findings(feed, subject.profile)
        if normalizer and name in plan.given:
            clipped = subject.outliers.get("clipped", Examples()).counts.sum(axis=0)
            match = StatsMatch(feed, subject.own, plan.given[name], normalizer, limits, clipped)
            tables[name], found = match.judge(stats, name in marked, name in plan.scaled)
            # Clocks and counters differ between datasets by their nature, and no network sees them.
            if name in plan.scaled or feed.role == "reward":
                yield from found
            elif not may_be_clock(feed.stream.field):
                yield from (replace(one, severity=WARNING) for one in found)
        if feed.role == "reward" or (name in plan.scaled and feed.stream.field.next_of not in subjects):
            yield from _constant_findings(subject)
        yield from _outlier_findings(subject, limits.max_value)


def _damage_findings(feed: CheckedFeed, profile: Profile) -> Iterator[Finding]:
    stream, damage = feed.stream, profile.damage
    if damage.gaps:
        episodes = damage.lost_episodes(stream) if has_episodes(stream) else ()
        places = (place_of(stream, rows.start) for rows, _ in damage.gaps)
        lost = sum(len(rows) for rows, _ in damage.gaps)
        text = f"{counted(lost, 'row')} cannot be read. The first error is: {damage.gaps[0][1]}"
        yield finding("unreadable-chunks", feed.name, text, lost, episodes=episodes, places=places)
    if found := damage.nonfinite:
        what = f"It has {counted(found.total, 'NaN or infinite value')}"
        yield found.finding(stream, feed.columns, "nonfinite", what)
    if found := damage.enormous:
        what = f"It has {counted(found.total, 'value')} beyond {LARGEST:g}"
        yield found.finding(stream, feed.columns, "overflow", what)


def _continuity_findings(feed: CheckedFeed, profile: Profile) -> Iterator[Finding]:
    stored, run = feed.stream.field, profile.continuity
    if not run.examples:
        return
    rows = f"{run.broken_rows:,} of {counted(run.compared_rows, 'row')}"
    what = f"{rows} differ from the following row of {stored.next_of}"
    labels = ColumnLabels(stored.row_shape, feed.columns.names)
    found = run.examples.finding(feed.stream, labels, "next-observation", what)
    dataset, remedy = feed.stream.dataset, found.remedy
    if 2 * run.broken_rows <= run.compared_rows:
        remedy = "Episodes probably end there without a flag, so returns and sequences run across those ends."
        if rule := sole_rule(dataset):
            remedy += f" End them there with {stating(dataset, [{'episode_ends': rule + '+jump'}])}."
    yield replace(found, count=run.broken_rows, remedy=remedy)


def _constant_findings(subject: Subject) -> Iterator[Finding]:
    feed, moments = subject.feed, subject.profile.moments
    columns = np.flatnonzero((moments.min == moments.max) & (moments.count > 1)).tolist()
    values = set(moments.min[columns].tolist())
    constant = f"It is constant at {min(values):.6g}" if len(values) == 1 else "It is constant"
    if feed.role == "reward":
        # A constant reward is still a signal, if it is not 0 and the episodes differ in length.
        if len(columns) == moments.width and (values == {0} or np.ptp(np.diff(feed.stream.bounds)) == 0):
            message = f"{constant}, so every episode has the same return."
            remedy = "Nothing can be learnt or prioritized by it. Relabel it, unless you need no rewards."
            yield feed.finding("constant", message, columns, remedy=remedy)
        return
    if columns:
        yield feed.finding("constant", f"{constant}{feed.columns.phrase(columns)}.", columns)
    if columns := np.flatnonzero(_nearly_constant(subject)).tolist():
        std, mean = np.sqrt(moments.var[columns[0]]), moments.mean[columns[0]]
        which, where = "The first" if len(columns) > 1 else "It", feed.columns.phrase(columns)
        message = f"It is nearly constant{where}. {which} has a mean of {mean:.6g} and a std of {std:.3g}."
        yield feed.finding("nearly-constant", message, columns)


def _outlier_findings(subject: Subject, limit: float) -> Iterator[Finding]:
    feed, normalizer = subject.feed, subject.normalizer
    if found := subject.outliers.get("majority"):
        what = f"Its 1% and 99% quantiles are equal, yet it has {counted(found.total, 'other value')}"
        yield found.finding(feed.stream, feed.columns, "equal-quantiles", what)
    if normalizer and (found := subject.outliers.get("huge")):
        worst, clip = found.worst[0], _clip_bounds(normalizer)
        result = clip.scaled(worst.value).clip(clip.low, clip.high)[worst.column]
        what = f"The preset {normalizer.preset} puts {counted(found.total, 'value')} beyond ±{limit:g}"
        more = f" The worst, {worst.value:.6g}, becomes {result:.4g}."
        yield found.finding(feed.stream, feed.columns, "huge", what, more)
