"""From the first pass to findings: give each field its normalizer, look again where needed, and judge."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from rlstats.aliases import Floats
from rlstats.diagnosis import values
from rlstats.diagnosis.comparison import Limits, Match, basis_of
from rlstats.diagnosis.hits import Hits
from rlstats.diagnosis.passes import OutlierSearch, Profile, first_pass, second_look
from rlstats.diagnosis.reading import CheckedFeed
from rlstats.diagnosis.report import FAULT, WARNING, Comparison, Finding
from rlstats.diagnosis.scope import CheckScope, plain_choice
from rlstats.diagnosis.stored_quantiles import QuantileMatch
from rlstats.errors import RlstatsError, UsageError
from rlstats.formats.stats import Stats
from rlstats.kernels.strays import HIGH, LOW
from rlstats.parallel.job import Job
from rlstats.scan.quantile_passes import QuantileFinder
from rlstats.stats.field import FieldStats
from rlstats.stats.normalizer import Normalizer
from rlstats.stats.presets import build_normalizer, preset_formula


@dataclass
class Subject:
    """All that is known about one field."""

    feed: CheckedFeed
    profile: Profile
    own: FieldStats
    normalizer: Normalizer | None = None
    named_bounds: dict[str, Floats] = field(default_factory=dict)
    hits: dict[str, Hits] = field(default_factory=dict)


def examine(
    plan: CheckScope, profiles: Mapping[str, Profile], stats: Stats | None, limits: Limits, job: Job
) -> dict[str, Subject]:
    seen = {**profiles, **first_pass([[feed] for feed in plan.chunked.values()], job, keep=False)}
    feeds = plan.feeds | plan.chunked
    subjects = {name: _subject(plan, feed, seen[name], stats, job) for name, feed in feeds.items()}
    for name, subject in subjects.items():
        twin = subjects.get(subject.feed.stream.field.twin or "")
        if twin and not subject.normalizer and twin.own.shape == subject.own.shape:
            subject.normalizer = twin.normalizer
        normalizer, named_bounds = subject.normalizer, subject.named_bounds
        if name in plan.scaled and not twin:
            named_bounds["majority"] = values.majority_bounds(subject.feed, subject.profile)
        if normalizer and name in plan.scaled:
            named_bounds["huge"] = values.huge_bounds(normalizer, limits.max_value)
            if twin and twin.feed.name in plan.scaled and normalizer is twin.normalizer:
                values.leave_to_twin(named_bounds["huge"], twin.profile)
        if normalizer and name in plan.given and normalizer.clips:
            named_bounds["clipped"] = values.normalized_bounds(
                normalizer, normalizer.low.ravel(), normalizer.high.ravel()
            )
    _look_again(list(subjects.values()), job)
    # Where only some of the suspects have equal quantiles, the others' values must leave the record.
    mixed = []
    for subject in subjects.values():
        if hits := subject.hits.get("majority"):
            bounds = values.with_equal_quantiles(subject.named_bounds["majority"], subject.profile, hits)
            if np.any(bounds[LOW, hits.columns] != bounds[HIGH, hits.columns]):
                subject.named_bounds = {"majority": bounds}
                mixed.append(subject)
    _look_again(mixed, job)
    return subjects


def _look_again(subjects: list[Subject], job: Job) -> None:
    found = second_look([OutlierSearch(one.feed, one.profile, one.named_bounds) for one in subjects], job)
    for subject, hits in zip(subjects, found, strict=True):
        subject.hits |= hits


def _subject(plan: CheckScope, feed: CheckedFeed, profile: Profile, stats: Stats | None, job: Job) -> Subject:
    name, moments = feed.name, profile.moments
    own = FieldStats.from_moments(
        name,
        feed.reduction.shape,
        moments,
        per=feed.per,
        role=feed.role,
        row_shape=feed.row_shape,
        names=feed.columns.names,
        per_step=feed.per_step,
    )
    if name not in plan.choices or not moments.count.any():
        return Subject(feed, profile, own)
    (preset, parts), given = plan.choices[name], plan.given.get(name)
    formula = preset_formula(preset, **{part: value for part, value in parts.items() if part != "columns"})
    if given and len(given.quantiles) > 1 and (name in plan.scaled or basis_of(given) == "quantiles"):
        own = _with_quantiles(own, feed, profile, sorted(given.quantiles), job)
    elif not given and formula.basis == "quantiles":
        own = _with_quantiles(own, feed, profile, list(formula.quantile_range), job)
    try:
        known = stats if stats and given else Stats({name: own}, stats.episodes if stats else {})
        normalizer = known.normalizer((given or own).name, preset, **parts)
    except RlstatsError as error:
        if isinstance(error, UsageError) or not given:
            raise
        plain, plain_parts = plain_choice(given)
        normalizer = build_normalizer(given, plain, **plain_parts)
        message = f"compared under {plain}, since {preset} cannot be worked out."
        plan.findings.append(Finding(WARNING, "unchecked", name, message, str(error)))
    if normalizer.mask.size != moments.width:
        raise UsageError(
            f"--columns cannot single out columns of {name}, whose statistics pool them. Leave it out."
        )
    return Subject(feed, profile, own, normalizer)


def _with_quantiles(
    own: FieldStats, feed: CheckedFeed, profile: Profile, levels: list[float], job: Job
) -> FieldStats:
    found = QuantileFinder(feed, np.arange(len(feed.costs)), levels, job).add_to(own, profile.moments)
    return job.team.broadcast(found)


def judge(
    plan: CheckScope,
    profiles: Mapping[str, Profile],
    subjects: Mapping[str, Subject],
    stats: Stats | None,
    limits: Limits,
    marked: set[str],
    tables: dict[str, Comparison],
) -> Iterator[Finding]:
    """It also fills `tables`."""
    for name, subject in subjects.items():
        feed, profile, normalizer, hits = subject.feed, subject.profile, subject.normalizer, subject.hits
        yield from values.damage_findings(plan.feeds[name], profiles[name])
        # Sound values can still be no rotation.
        if name in plan.chunked and not any(one.damaged for one in profiles.values()):
            yield from values.damage_findings(feed, profile)
        yield from values.continuity_findings(feed, profile)
        if stats and normalizer and name in plan.given:
            tables[name], findings = _compare(plan, subject, normalizer, stats, limits, name in marked)
            yield from findings
        if feed.role == "reward":
            yield from values.flat_reward_findings(feed, profile)
        elif "majority" in hits:
            yield from values.constant_findings(feed, profile)
        if "majority" in hits:
            yield from values.equal_quantile_findings(feed, hits["majority"])
        if normalizer and "huge" in hits:
            yield from values.huge_findings(feed, normalizer, limits.max_value, hits["huge"])


def _compare(
    plan: CheckScope, subject: Subject, normalizer: Normalizer, stats: Stats, limits: Limits, marked: bool
) -> tuple[Comparison, list[Finding]]:
    feed, name = subject.feed, subject.feed.name
    match = Match(feed, subject.own, plan.given[name], normalizer, limits)
    clipped, outside = match.clipped(subject.hits.get("clipped")), None
    findings = list(match.findings(clipped, marked))
    mismatched = any(finding.kind == "stats-mismatch" for finding in findings)
    if subject.own.distribution and name in plan.scaled:
        quantiles = QuantileMatch(
            subject.own, plan.given[name], normalizer.mask.ravel(), "weights" in stats.selection
        )
        outside = quantiles.outside
        # Other faults of the statistics explain what lies outside their quantiles.
        if not any(finding.severity == FAULT for finding in findings):
            # Under a preset that clips, --max-clipped says how much of other data may lie outside.
            findings += (
                quantiles.findings(name, feed.columns) if quantiles.same_data or not normalizer.clips else []
            )
    if mismatched and feed.role == "action" and name not in plan.chunked and "imported_from" in stats.origin:
        advice = " If the trainer subtracts the state from its actions, pass --horizon H --delta-from STATE."
        findings[0] = replace(findings[0], remedy=findings[0].remedy + advice)
    # Clocks, counters and the like differ between datasets by their nature, and no network sees them.
    if name not in plan.scaled and feed.role != "reward":
        findings = [replace(finding, severity=WARNING) for finding in findings]
    return match.table(clipped, outside), findings
