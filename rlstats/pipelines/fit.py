"""`rlstats.fit`, which streams datasets into statistics."""

from __future__ import annotations

import contextlib
from dataclasses import replace
from typing import Unpack

from rlstats.aliases import PathLike
from rlstats.arguments import (
    ChunkKeywords,
    EpisodeKeywords,
    FitKeywords,
    JobKeywords,
    ReadingKeywords,
    StatisticKeywords,
)
from rlstats.datasets.description import Description
from rlstats.datasets.episode_choice import narrowed, recorded_choice
from rlstats.derived.chunks import ChunkOptions
from rlstats.episodes import Source, takes_datasets
from rlstats.errors import UsageError
from rlstats.files.location import Location
from rlstats.files.places import anonymously, locate_datasets
from rlstats.formats.stats import Stats, as_stats, input_paths, stats_output, write_stats
from rlstats.keywords import PATH, pick, takes_options
from rlstats.parallel.job import Job, staged_together, start_job
from rlstats.scan.measure import FitTask, measure
from rlstats.scan.options import FitOptions, parse_shard, quantile_levels
from rlstats.scan.update import inherited_options, opened_with_counted, updated
from rlstats.selectors import as_list
from rlstats.stats.weighted import parse_weights, require_one_each


@takes_datasets
@takes_options(FitKeywords, output=PATH)
def fit(datasets: Source, *, output: PathLike | None = None, **options: Unpack[FitKeywords]) -> Stats:
    """Stream one or more datasets and return their statistics. The options are those of `rlstats fit`.

    `output` also saves the result, with checkpoints on the way for `resume`. `quantiles` may list its own
    levels. The statistics of `group_by` are in `Stats.groups`. `transform` is called from worker threads,
    and more than once an episode, so it must be a pure function.
    """
    with start_job(**pick(options, JobKeywords)) as job, anonymously(options["anonymous"]):
        said, transform = Description.of(**pick(options, ReadingKeywords)), options["transform"]
        recorded = FitOptions(
            **said.record(),
            **pick(options, StatisticKeywords),
            **ChunkOptions.of(**pick(options, ChunkKeywords)).record(),
            keys=as_list(options["keys"]) or None,
            exclude=as_list(options["exclude"]) or None,
            **recorded_choice(pick(options, EpisodeKeywords)),
            quantiles=quantile_levels(options["quantiles"]),
            group_by=options["group_by"],
            weights=parse_weights(options["weights"]),
            images=options["images"] or None,
            image_stride=None if options["image_stride"] == 1 else options["image_stride"],
            transform=getattr(transform, "__qualname__", type(transform).__name__) if transform else None,
        )
        shard = None if options["shard"] is None else parse_shard(options["shard"])
        task = FitTask(
            locate_datasets(datasets), recorded, transform, shard, resume=options["resume"], said=said
        )
        return _run(task, options["update"], output, options["force"], job)


def _run(
    task: FitTask, update: Stats | PathLike | None, output: PathLike | None, force: bool, job: Job
) -> Stats:
    if task.resume and output is None:
        raise UsageError("`resume` needs `output`, beside which the checkpoints are kept.")
    if task.shard and update is not None:
        raise UsageError("--shard does not go with --update. Fit the new files in shards, then merge.")
    if task.options.weights:
        require_one_each(task.options.weights, len(task.arguments), "dataset")
    if output is not None:
        job.team.on_root(stats_output(output, task.arguments, force).check)
    earlier, inputs = None if update is None else as_stats(update), list[PathLike | Location](task.arguments)
    with contextlib.ExitStack() as stack:
        if earlier is None:
            dataset = stack.enter_context(task.open(job))
        else:
            task = replace(task, options=inherited_options(earlier, task.options))
            task = replace(task, said=task.said.over(task.options.said))
            dataset, task = stack.enter_context(opened_with_counted(earlier, task, job))
            inputs += input_paths(earlier)
        inputs += dataset.input_paths()
        stage = None
        if output is not None:
            keep_on = (BaseException,) if task.resume else (KeyboardInterrupt,)
            target = stats_output(output, inputs, force)
            stage = stack.enter_context(staged_together(job, target, resume=task.resume, keep_on=keep_on))
            task = replace(task, checkpoints=stage.scratch)
        if earlier is None:
            stats = job.team.broadcast(measure(*narrowed(dataset, vars(task.options), job), task, job))
        else:
            stats = job.team.broadcast(updated(earlier, dataset, task, job))
        if stage and job.team.is_root:
            write_stats(stats, stage.output)
        return stats
