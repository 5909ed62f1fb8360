"""`rlstats.check`, which lists everything about a dataset that will go wrong in training."""

from __future__ import annotations

import contextlib
import functools
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Unpack

import numpy as np

from rlstats.aliases import Ints, PathLike
from rlstats.arguments import (
    CheckKeywords,
    ChunkKeywords,
    EpisodeKeywords,
    FormulaKeywords,
    JobKeywords,
    ReadingKeywords,
    ThresholdKeywords,
)
from rlstats.datasets.cameras import Camera, chosen_cameras, is_camera
from rlstats.datasets.dataset import Dataset
from rlstats.datasets.description import Description
from rlstats.datasets.episode_choice import narrowed
from rlstats.datasets.field_choice import normalized_fields
from rlstats.datasets.stream import Stream
from rlstats.derived.chunks import ChunkOptions
from rlstats.describe.listing import (
    Candidate,
    ListingOptions,
    StoreListing,
    list_candidates,
    survey,
    without_linked,
)
from rlstats.describe.opening import assemble, open_as_fitted, open_dataset, with_row_axes
from rlstats.diagnosis.cameras import CameraCheck, glance_at
from rlstats.diagnosis.cohorts import StepTable
from rlstats.diagnosis.comparison import Limits
from rlstats.diagnosis.drift import drift
from rlstats.diagnosis.examination import examine, judge
from rlstats.diagnosis.lerobot import metadata_findings
from rlstats.diagnosis.passes import first_pass
from rlstats.diagnosis.report import (
    FAULT,
    MAX_FINDINGS,
    MAX_SUSPECTS,
    Change,
    CheckReport,
    Comparison,
    Finding,
    Place,
    Suspect,
    finding,
    most_telling,
)
from rlstats.diagnosis.scope import CheckRequest, make_plan
from rlstats.diagnosis.structure import Structure
from rlstats.diagnosis.suspects import Judgement, as_file, is_suspect_list, ranked, signs_of_faults
from rlstats.episodes import Source, takes_datasets
from rlstats.errors import RlstatsError, UsageError, without_keywords
from rlstats.files.location import Location
from rlstats.files.places import anonymously, locate, locate_datasets
from rlstats.formats.stats import Stats, as_stats
from rlstats.keywords import given, pick, takes_options
from rlstats.parallel.job import Job, start_job
from rlstats.pipelines.fit import fit
from rlstats.pipelines.remedies import filled_in
from rlstats.pipelines.stats_files import import_stats
from rlstats.stats.field import take_columns
from rlstats.storage.discovery import kind_of
from rlstats.storage.guard import GuardedOutput
from rlstats.trainers import lerobot
from rlstats.trainers.fields import USUAL_NAMES, main_field


@takes_datasets
@takes_options(CheckKeywords)
def check(datasets: Source, **options: Unpack[CheckKeywords]) -> CheckReport:
    """List what will go wrong in training. The options are those of `rlstats check`.

    Bad values raise no error: look at the report's `faults`, `warnings` and `findings`. Data that cannot be
    opened at all does raise one. Action chunks are made as the options from `horizon` to `relative_pose`
    say, or else as `stats` were fitted. `stats` may also be a trainer's own file, or the earlier dataset.
    """
    with checking(datasets, options) as checked:
        return checked.report


class Checked(NamedTuple):
    """The result of a check, with the dataset still open."""

    report: CheckReport
    dataset: Dataset
    """As narrowed by the options. `episodes.first_step` leads back to the original steps."""
    chosen: Ints | None
    """The positions of the episodes that were checked, or None for all."""
    stats: Stats
    """What `--stats` and `--group` name. It is empty without those."""
    job: Job


@contextlib.contextmanager
def checking(datasets: Any, options: Mapping[str, Any]) -> Iterator[Checked]:
    """Run a check, and keep its dataset open. Every rank must enter this.

    The caller is decorated with `takes_datasets`, and with `takes_options` of `ReportKeywords` or more.
    """
    with start_job(**pick(options, JobKeywords)) as job, anonymously(options["anonymous"]):
        stats = options["stats"]
        limits = Limits(**pick(options, ThresholdKeywords))
        chunks = ChunkOptions.of(**pick(options, ChunkKeywords))
        if options["group"] is not None and stats is None:
            raise UsageError("--group needs --stats.")
        fitted = None if stats is None else job.team.on_root(lambda: _baseline(stats, options["group"]))
        listing = ListingOptions(Description.of(**pick(options, ReadingKeywords)))
        axes = options["row_axes"] or (fitted.selection.get("row_axes", 1) if fitted else 1)
        paths, is_subset = locate_datasets(datasets), bool(given(options, EpisodeKeywords))
        damage: dict[Dataset, list[Finding]] = {}

        def opener(fallback: Description) -> Dataset:
            opened, damage[opened] = _open_despite_damage(
                paths, job, listing._replace(fallback=fallback), is_subset
            )
            return opened

        whole = open_as_fitted(lambda fallback: with_row_axes(opener, fallback, axes), fitted)
        with whole:
            stats_file = [stats] if isinstance(stats, str | os.PathLike) else []
            inputs = [*paths, *whole.input_paths(), *stats_file]
            file = options.get("suspects")
            listed = None if file is None else GuardedOutput(file, inputs, options["force"], is_suspect_list)
            if listed:
                job.team.on_root(listed.check)
            dataset, chosen = narrowed(whole, options)
            fitted = _under_own_names(fitted, whole) if fitted else Stats({})
            pooling, formula = (options["per"], options["row_axes"]), given(options, FormulaKeywords)
            request = CheckRequest(options["keys"], options["exclude"], *pooling, fitted, formula, chunks)
            report, suspects = _examine(dataset, chosen, damage[whole], request, limits, options, job)
            if listed:
                job.team.on_root(lambda: listed.write(as_file(dataset, suspects)))
            yield Checked(report, dataset, chosen, fitted, job)


def _examine(
    dataset: Dataset,
    chosen: Ints | None,
    findings: list[Finding],
    request: CheckRequest,
    limits: Limits,
    options: Mapping[str, Any],
    job: Job,
) -> tuple[CheckReport, list[tuple[int, Suspect]]]:
    """Run every check on an open dataset, and add what they find to the findings of opening it.

    Return the report, and all suspects with their positions.
    """
    plan, fitted = make_plan(dataset, chosen, request), request.stats
    groups = plan.groups(compare_next_observations=all(one.kind != "episode-ends" for one in findings))
    structure = Structure(dataset.untrimmed, chosen)
    findings += [finding for one in plan.fields for finding in structure.of_field(one)]
    profiles = first_pass(groups, job)
    subjects = examine(plan, profiles, fitted, limits, job)
    comparisons: dict[str, Comparison] = {}
    findings += plan.findings
    marked = normalized_fields(dataset, job) if plan.given else set()
    findings += judge(plan, profiles, subjects, fitted, limits, marked, comparisons)

    stride = options["image_stride"]
    decoded = chosen_cameras(dataset, request.keys, request.exclude, options["images"] or stride > 1)
    filmed = decoded or [one for one in plan.fields if one.per_step and is_camera(dataset, one)]
    streams = [stream for one in filmed if not one.problem and (stream := Stream(dataset, one, chosen)).rows]
    asked, glanced = ([Camera(one, stride) for one in streams], []) if decoded else ([], glance_at(streams))
    table = StepTable(dataset, list(plan.feeds.values()), profiles)
    judgement = Judgement(table, job, for_cameras=bool(asked or glanced))
    cameras = CameraCheck(asked, glanced, judgement.moving, job)
    findings += [*judgement.findings(), *cameras.findings(dataset, fitted, limits)]
    # An episode in other units is bound to have huge values, and no glitch is to blame for them.
    rescaled = {number for one in findings if one.kind == "units" for number in one.episodes}
    findings = [one for one in findings if not (one.kind == "huge" and rescaled >= {*one.episodes} > set())]

    stored = [f for f in plan.fields if f.name in plan.feeds or f.kind == "image"]
    findings += [*structure.absent_chunks(stored, job), *structure.unfinished(), *structure.copies()]
    findings += job.team.on_root(lambda: list(metadata_findings(dataset, chosen, plan.feeds, profiles)))
    findings += structure.questions()
    flagged = [*judgement.flagged, *cameras.flagged, *signs_of_faults(dataset, findings)]
    verdict, changes = "", list[Change]()
    if fitted:
        compared = {name: one for name, one in plan.given.items() if name not in plan.chunked}
        verdict, changes = job.team.on_root(lambda: drift(table, flagged, streams, fitted, compared))
        # Statistics that do not fit at all have their fault already.
        if changes and not any(one.severity == FAULT and "stats" in one.kind for one in findings):
            message = f"The data has drifted, and this is the largest change. {changes[0].message}"
            findings.append(finding("drift", None, message, len(changes)))
    findings = structure.changes(job) + findings

    faults, lengths = sum(f.severity == FAULT for f in findings), dataset.episodes.length
    lengths, suspects = lengths if chosen is None else lengths[chosen], ranked(dataset, flagged)
    has_sound = len(suspects) < len(dataset.episodes)
    fill_in = functools.partial(filled_in, dataset, options, plan.chunks, findings, has_sound)
    for name, note in cameras.notes():
        plan.skip(name, note)
    return CheckReport(
        faults,
        len(findings) - faults,
        most_telling(findings, fill_in),
        comparisons,
        tuple(dict.fromkeys([*plan.feeds, *cameras.names])),
        {name: why for name, why in plan.skipped.items() if name not in cameras.names},
        len(lengths) * dataset.has_episodes,
        int(lengths.sum()) * dataset.has_episodes,
        tuple(suspect for _, suspect in suspects[:MAX_SUSPECTS]),
        max(0, len(suspects) - MAX_SUSPECTS),
        verdict,
        tuple(changes[:MAX_FINDINGS]),
    ), suspects


def _open_despite_damage(
    paths: Sequence[Location], job: Job, options: ListingOptions, must_be_whole: bool
) -> tuple[Dataset, list[Finding]]:
    """Open the files that can be opened, and return a finding for each of the others.

    With `must_be_whole` a damaged file is an error, for a caller that needs episodes to keep their numbers.
    """
    # Each rank tries for itself, since an error that only one of them met would end the whole team.
    alone = Job(workers=job.workers, memory=job.memory, progress=job.progress if job.team.is_root else None)
    job.reach(paths)
    try:
        return open_dataset(paths, alone, options.said, options.fallback), []
    except RlstatsError as error:
        if must_be_whole or isinstance(error, UsageError):
            raise
        listed = list_candidates(paths, options.said, job)
        outcomes = job.map_in_processes(functools.partial(_survey_alone, options), listed, 200)
        listings = without_linked([one for own, _ in outcomes for one in own], set(paths))
        findings = [found for _, found in outcomes if found]
        if not (listings and findings):
            raise
    return assemble(paths, listings, options), findings


def _survey_alone(options: ListingOptions, candidate: Candidate) -> tuple[list[StoreListing], Finding | None]:
    path, argument, was_named, _ = candidate

    def under(said: Description) -> list[StoreListing]:
        own = options._replace(said=said)
        listings = survey([path], own, Job()) if kind_of(path, required=was_named) else []
        if listings:
            assemble([path], listings, own).close()
        return [one._replace(source=one.source._replace(argument=argument)) for one in listings]

    try:
        return under(options.said), None
    except RlstatsError as error:
        cause, place = without_keywords(str(error)), (Place(str(path)),)
    if options.said.episode_ends is None:
        with contextlib.suppress(RlstatsError):
            without_ends = under(Description({"episode_ends": "none"}).over(options.said))
            remedy = "Until then the file counts as one episode, and next observations are not compared."
            return without_ends, Finding(FAULT, "episode-ends", None, cause, remedy, places=place)
    remedy = "Restore it, or move it away. The others were checked, and their episodes numbered, without it."
    return [], Finding(FAULT, "unreadable-file", None, cause, remedy, places=place)


def _baseline(given: Stats | PathLike, group: str | None) -> Stats:
    """Return the statistics to compare with. In a trainer's file, `group` names one dataset of a mixture."""
    if isinstance(given, Stats):
        return given.complete().group(group)
    place = locate(given)
    is_json = place.name.endswith((".json", ".jsonl"))
    if not is_json and (place.is_folder() or kind_of(place, required=False)):
        return replace(fit(given, nonfinite="skip"), label=str(place)).group(group)
    try:
        stats = as_stats(given)
    except RlstatsError:
        if (trainer := _trainer_of(lerobot.load(place))) is None:
            raise
        return import_stats(given, trainer=trainer, name=group)
    return stats.group(group)


def _trainer_of(document: Any) -> str | None:
    """Return whose statistics a document holds, by its keys, or None if they are ours or nobody's."""
    if not isinstance(document, dict) or "format" in document:
        return None
    record = document.get("norm_stats", document)
    entries = [one for one in record.values() if isinstance(one, dict)] if isinstance(record, dict) else []
    keys = {key for entry in entries for key in entry}
    if any(key.endswith("normalization_stats") for key in document):
        return "robomimic"
    if "config" in document or "observation_scaler" in document:
        return "d3rlpy"
    if "num_transitions" in {*document, *keys} or (record is not document and "action" in keys):
        return "octo" if "p99" in str(document) or "q99" not in str(document) else "openvla"
    if record is not document:
        return "openpi"
    if lerobot.FINGERPRINTS in document or keys & {"state", "action"}:
        return "groot"
    return "lerobot" if "mean" in keys else None


def _under_own_names(stats: Stats, dataset: Dataset) -> Stats:
    """Give a trainer's state and actions the dataset's names for them, and cut off their padding."""
    if "imported_from" not in stats.origin:
        return stats
    fields, formulas = dict(stats.fields), dict(stats.origin.get("formulas", {}))
    for role in ("observation", "action"):
        own = [field.name for field in dataset.with_role(role) if field.kind == "numeric"]
        ours = next((name for name in USUAL_NAMES[role] if name in own), own[0] if len(own) == 1 else None)
        if ours is None or (theirs := ours if ours in stats else main_field(stats, role)) is None:
            continue
        if theirs == ours or theirs not in dataset.fields:
            entry, width = fields.pop(theirs), math.prod(dataset.fields[ours].row_shape)
            is_wider = entry.shape[-1:] > (width,)
            if is_wider and entry.has("std") and not entry.std[..., width:].any():
                columns = np.arange(entry.std.size).reshape(entry.shape)[..., :width]
                entry = take_columns(entry, columns, row_shape=columns.shape)
            fields[ours], formulas[ours] = replace(entry, name=ours), formulas.pop(theirs, {})
    return replace(stats, fields=fields, origin={**stats.origin, "formulas": formulas})
