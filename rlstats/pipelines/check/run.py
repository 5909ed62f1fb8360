"""The steps of a check, in order."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from rlstats.aliases import Floats, PathLike
from rlstats.datasets.provenance import normalized_fields
from rlstats.datasets.reading import Reading, Roles
from rlstats.datasets.selection import select_episodes
from rlstats.diagnosis import values
from rlstats.diagnosis.comparison import Limits, Match, basis_of
from rlstats.diagnosis.hits import Hits
from rlstats.diagnosis.passes import OutlierSearch, Profile, first_pass, second_look
from rlstats.diagnosis.reading import CheckedFeed
from rlstats.diagnosis.report import FAULT, WARNING, CheckReport, Comparison, Finding, most_telling
from rlstats.diagnosis.scope import CheckRequest, CheckScope, make_plan, plain_choice
from rlstats.diagnosis.structure import Structure
from rlstats.errors import RlstatsError, UsageError
from rlstats.files.places import Paths, locate_datasets
from rlstats.formats.stats import Stats, as_stats
from rlstats.kernels.strays import HIGH, LOW
from rlstats.parallel.job import Job, Progress, start_job
from rlstats.pipelines.check.opening import open_despite_damage
from rlstats.scan.options import Pooling
from rlstats.scan.quantile_passes import QuantileFinder
from rlstats.selectors import Numbers, Patterns
from rlstats.stats.field import FieldStats
from rlstats.stats.normalizer import Normalizer
from rlstats.stats.presets import build_normalizer, preset_formula


def check(
    datasets: Paths,
    *,
    stats: Stats | PathLike | None = None,
    keys: Patterns = None,
    exclude: Patterns = None,
    layout: str | None = None,
    episode_ends: str | None = None,
    episode_pattern: str | None = None,
    roles: Roles = None,
    episodes: Numbers = None,
    split: str | None = None,
    per: str | None = None,
    row_axes: int | None = None,
    max_value: float = 10.0,
    max_shift: float = 3.0,
    max_ratio: float = 5.0,
    max_clipped: float = 0.2,
    workers: int | None = None,
    memory: int | str | None = None,
    comm: Any = None,
    progress: Progress | None = None,
    **formula: Any,
) -> CheckReport:
    """List what will go wrong in training. The options are those of `rlstats check`.

    Bad values raise nothing: look at `faults`, `warnings` and `findings`. Data that will not open does.
    `formula` is `preset` and its parts, each one value or a mapping from field patterns to values.
    `comm` is an mpi4py communicator, all of whose ranks make the same call and get the same report.
    """
    with start_job(workers, memory, comm, progress) as job:
        limits = Limits(max_value, max_shift, max_ratio, max_clipped)
        Pooling(per=per, row_axes=1 if row_axes is None else row_axes)  # Refuses what a fit would.
        given = None if stats is None else job.team.on_root(lambda: as_stats(stats))
        subset = episodes is not None or split is not None
        reading = Reading.of(layout, episode_ends, episode_pattern, roles, keys)
        dataset, findings = open_despite_damage(locate_datasets(datasets), job, reading, given, whole=subset)
        with dataset:
            chosen = select_episodes(dataset, episodes, split)
            plan = make_plan(dataset, chosen, CheckRequest(keys, exclude, per, row_axes, given, formula))
            groups = plan.groups(compare_twins=all(finding.kind != "episode-ends" for finding in findings))
            structure = Structure(dataset, chosen)
            findings += [finding for one in plan.fields for finding in structure.of_field(one)]
            subjects = _examine(plan, first_pass(groups, job), given, limits, job)
            comparisons: dict[str, Comparison] = {}
            findings += plan.findings
            marked = normalized_fields(dataset, job) if plan.given else set()
            findings += _judge(plan, subjects, limits, marked, comparisons)
            stored = [f for f in plan.fields if f.name in plan.feeds or (f.kind == "image" and not f.problem)]
            findings += [*structure.absent_chunks(stored, job), *structure.unfinished(), *structure.copies()]
            findings = structure.changes(job) + findings
            faults, lengths = sum(f.severity == FAULT for f in findings), dataset.episodes.length
            lengths = lengths if chosen is None else lengths[chosen]
            return CheckReport(
                faults,
                len(findings) - faults,
                most_telling(findings),
                comparisons,
                tuple(plan.feeds),
                plan.skipped,
                len(lengths) * dataset.has_episodes,
                int(lengths.sum()) * dataset.has_episodes,
            )


@dataclass
class _Subject:
    """All that is known about one field."""

    feed: CheckedFeed
    profile: Profile
    own: FieldStats
    normalizer: Normalizer | None = None
    frames: dict[str, Floats] = field(default_factory=dict)
    hits: dict[str, Hits] = field(default_factory=dict)


def _examine(
    plan: CheckScope, profiles: Mapping[str, Profile], stats: Stats | None, limits: Limits, job: Job
) -> dict[str, _Subject]:
    subjects = {name: _subject(plan, feed, profiles[name], stats, job) for name, feed in plan.feeds.items()}
    for name, subject in subjects.items():
        twin = subjects.get(subject.feed.stream.field.twin or "")
        if twin and not subject.normalizer and twin.own.shape == subject.own.shape:
            subject.normalizer = twin.normalizer
        normalizer, frames = subject.normalizer, subject.frames
        if name in plan.scaled and not twin:
            frames["majority"] = values.majority_frame(subject.feed, subject.profile)
        if normalizer and name in plan.scaled:
            frames["huge"] = values.huge_frame(normalizer, limits.max_value)
            if twin and twin.feed.name in plan.scaled and normalizer is twin.normalizer:
                values.leave_to_twin(frames["huge"], twin.profile)
        if normalizer and name in plan.given and normalizer.clips:
            frames["clipped"] = values.normalized_frame(
                normalizer, normalizer.low.ravel(), normalizer.high.ravel()
            )
    _look_again(list(subjects.values()), job)
    # Where only some of the suspects have equal quantiles, the others' values must leave the record.
    mixed = []
    for subject in subjects.values():
        if hits := subject.hits.get("majority"):
            frame = values.with_equal_quantiles(subject.frames["majority"], subject.profile, hits)
            if np.any(frame[LOW, hits.columns] != frame[HIGH, hits.columns]):
                subject.frames = {"majority": frame}
                mixed.append(subject)
    _look_again(mixed, job)
    return subjects


def _look_again(subjects: list[_Subject], job: Job) -> None:
    found = second_look([OutlierSearch(one.feed, one.profile, one.frames) for one in subjects], job)
    for subject, hits in zip(subjects, found, strict=True):
        subject.hits |= hits


def _subject(
    plan: CheckScope, feed: CheckedFeed, profile: Profile, stats: Stats | None, job: Job
) -> _Subject:
    name, moments = feed.name, profile.moments
    own = FieldStats.from_moments(name, feed.reduction.shape, moments, per=feed.per, row_shape=feed.row_shape)
    if name not in plan.choices or not moments.count.any():
        return _Subject(feed, profile, own)
    (preset, parts), given = plan.choices[name], plan.given.get(name)
    formula = preset_formula(preset, **{part: value for part, value in parts.items() if part != "columns"})
    if given and basis_of(given) == "quantiles":
        own = _with_quantiles(own, feed, profile, [min(given.quantiles), max(given.quantiles)], job)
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
    return _Subject(feed, profile, own, normalizer)


def _with_quantiles(
    own: FieldStats, feed: CheckedFeed, profile: Profile, levels: list[float], job: Job
) -> FieldStats:
    found = QuantileFinder(feed, np.arange(len(feed.costs)), levels, job).add_to(own, profile.moments)
    return replace(own, quantiles=job.team.broadcast(found.quantiles))


def _judge(
    plan: CheckScope,
    subjects: Mapping[str, _Subject],
    limits: Limits,
    marked: set[str],
    tables: dict[str, Comparison],
) -> Iterator[Finding]:
    """It also fills `tables`."""
    for name, subject in subjects.items():
        feed, profile, normalizer, hits = subject.feed, subject.profile, subject.normalizer, subject.hits
        yield from values.damage_findings(feed, profile)
        yield from values.continuity_findings(feed, profile)
        if normalizer and name in plan.given:
            match = Match(feed, subject.own, plan.given[name], normalizer, limits)
            clipped = match.clipped(hits.get("clipped"))
            tables[name] = match.table(clipped)
            # Clocks, counters and the like differ between datasets by their nature, and no network sees them.
            matters = name in plan.scaled or feed.role == "reward"
            for finding in match.findings(clipped, name in marked):
                yield finding if matters else replace(finding, severity=WARNING)
        if feed.role == "reward":
            yield from values.flat_reward_findings(feed, profile)
        elif "majority" in hits:
            yield from values.constant_findings(feed, profile)
        if "majority" in hits:
            yield from values.equal_quantile_findings(feed, hits["majority"])
        if normalizer and "huge" in hits:
            yield from values.huge_findings(feed, normalizer, limits.max_value, hits["huge"])
