"""The steps of a check, in order."""

from __future__ import annotations

import os
from typing import Any

from rlstats.aliases import PathLike
from rlstats.arguments import checks_arguments
from rlstats.datasets.cameras import chosen_cameras
from rlstats.datasets.description import ByField, Description, DescriptionSource
from rlstats.datasets.episode_choice import select_episodes
from rlstats.datasets.normalized import normalized_fields
from rlstats.derived.chunk_options import ChunkOptions, Poses, require
from rlstats.describe.survey import SurveyOptions
from rlstats.diagnosis.cameras import CameraCheck
from rlstats.diagnosis.comparison import Limits
from rlstats.diagnosis.conduct import comparable_feeds
from rlstats.diagnosis.examination import examine, judge
from rlstats.diagnosis.passes import first_pass
from rlstats.diagnosis.report import (
    FAULT,
    MAX_SUSPECTS,
    CheckReport,
    Comparison,
    most_telling,
)
from rlstats.diagnosis.resets import reset_findings
from rlstats.diagnosis.scope import CheckRequest, make_plan
from rlstats.diagnosis.structure import Structure
from rlstats.diagnosis.suspects import Lineup, is_suspect_list
from rlstats.episodes import Source, takes_datasets
from rlstats.errors import whole_number
from rlstats.files.places import anonymously, locate_datasets
from rlstats.formats.stats import Stats, as_stats
from rlstats.parallel.job import Progress, start_job
from rlstats.pipelines.check.opening import open_despite_damage
from rlstats.scan.options import Pooling
from rlstats.selectors import Numbers, Patterns, as_list
from rlstats.storage.guard import GuardedOutput


@takes_datasets
@checks_arguments
def check(
    datasets: Source,
    *,
    stats: Stats | PathLike | None = None,
    group: str | int | None = None,
    keys: Patterns = None,
    exclude: Patterns = None,
    layout: str | None = None,
    episode_ends: str | None = None,
    episode_pattern: str | None = None,
    roles: ByField = None,
    description: DescriptionSource = None,
    episodes: Numbers = None,
    exclude_episodes: Numbers = None,
    split: str | None = None,
    per: str | None = None,
    row_axes: int | None = None,
    horizon: int | None = None,
    stride: int = 1,
    per_step: bool = False,
    tail: str = "repeat",
    delta_from: str | None = None,
    delta_columns: Any = None,
    relative_pose: Poses = None,
    images: bool = False,
    image_stride: int = 1,
    suspects: PathLike | None = None,
    force: bool = False,
    max_value: float = 10.0,
    max_shift: float = 3.0,
    max_ratio: float = 5.0,
    max_clipped: float = 0.2,
    anonymous: bool = False,
    workers: int | None = None,
    memory: int | str | None = None,
    comm: Any = None,
    progress: Progress | None = None,
    **formula: Any,
) -> CheckReport:
    """List what will go wrong in training. The options are those of `rlstats check`.

    Bad values raise nothing: look at `faults`, `warnings` and `findings`. Data that will not open does.
    Action chunks are made as the options from `horizon` to `relative_pose` say, or else as `stats` were
    fitted.
    `suspects` is a file for the episodes that deserve a look, which `exclude_episodes="@FILE"` reads.
    `formula` is `preset` and its parts, each one value or a mapping from field patterns to values.
    `comm` is an mpi4py communicator, all of whose ranks make the same call and get the same report.
    """
    with start_job(workers, memory, comm, progress) as job, anonymously(anonymous):
        limits = Limits(max_value, max_shift, max_ratio, max_clipped)
        Pooling(
            per=per, row_axes=1 if row_axes is None else whole_number(row_axes, "row_axes")
        )  # Refuses what a fit would.
        chunks = ChunkOptions.of(horizon, stride, per_step, tail, delta_from, delta_columns, relative_pose)
        require(
            {"--image-stride must be at least 1": 1 <= whole_number(image_stride, "image_stride") < 2**62}
        )
        require({"--group needs --stats": group is None or stats is not None})
        given = None if stats is None else job.team.on_root(lambda: as_stats(stats).group(group))
        subset = any(choice is not None for choice in (episodes, split, exclude_episodes))
        said = Description.of(layout, episode_ends, episode_pattern, roles, description)
        options, axes = (
            SurveyOptions(said, wanted=tuple(as_list(keys))),
            row_axes or (given.selection.get("row_axes", 1) if given else 1),
        )
        dataset, findings = open_despite_damage(locate_datasets(datasets), job, options, given, axes, subset)
        with dataset:
            inputs = [*dataset.input_paths(), *([stats] if isinstance(stats, str | os.PathLike) else [])]
            listed = None if suspects is None else GuardedOutput(suspects, inputs, force, is_suspect_list)
            if listed:
                job.team.on_root(listed.check)
            chosen = select_episodes(dataset, episodes, split, exclude_episodes)
            plan = make_plan(
                dataset, chosen, CheckRequest(keys, exclude, per, row_axes, given, formula, chunks)
            )
            groups = plan.groups(compare_twins=all(finding.kind != "episode-ends" for finding in findings))
            structure = Structure(dataset, chosen)
            findings += [finding for one in plan.fields for finding in structure.of_field(one)]
            profiles, feeds = first_pass(groups, job), list(plan.feeds.values())
            subjects = examine(plan, profiles, given, limits, job)
            comparisons: dict[str, Comparison] = {}
            findings += plan.findings
            marked = normalized_fields(dataset, job) if plan.given else set()
            findings += judge(plan, profiles, subjects, given, limits, marked, comparisons)
            decoded = chosen_cameras(dataset, keys, exclude, images or image_stride > 1)
            cameras = CameraCheck(dataset, decoded, chosen, image_stride, job)
            findings += cameras.findings(given, limits)
            lineup = Lineup(dataset, feeds, profiles, cameras.troubled(), job)
            findings += [*reset_findings(comparable_feeds(feeds, profiles), profiles), *lineup.findings]
            stored = [f for f in plan.fields if f.name in plan.feeds or (f.kind == "image" and not f.problem)]
            findings += [*structure.absent_chunks(stored, job), *structure.unfinished(), *structure.copies()]
            findings += [*structure.contradictions(job), *structure.questions()]
            findings = structure.changes(job) + findings
            if listed:
                job.team.on_root(lambda: listed.write(lineup.as_list()))
            faults, lengths = sum(f.severity == FAULT for f in findings), dataset.episodes.length
            lengths = lengths if chosen is None else lengths[chosen]
            return CheckReport(
                faults,
                len(findings) - faults,
                most_telling(findings),
                comparisons,
                tuple(dict.fromkeys([*plan.feeds, *cameras.names])),
                {name: why for name, why in plan.skipped.items() if name not in cameras.names},
                len(lengths) * dataset.has_episodes,
                int(lengths.sum()) * dataset.has_episodes,
                lineup.worst(MAX_SUSPECTS),
                max(0, len(lineup.episodes) - MAX_SUSPECTS),
            )
