"""`rlstats.fit`."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from rlstats.aliases import PathLike
from rlstats.arguments import checks_arguments
from rlstats.datasets.description import ByField, Description, DescriptionSource
from rlstats.datasets.episode_choice import select_episodes
from rlstats.datasets.episode_lists import episodes_text
from rlstats.derived.chunk_options import ChunkOptions, Poses
from rlstats.episodes import Source, takes_datasets
from rlstats.errors import UsageError, whole_number
from rlstats.files.location import Location
from rlstats.files.places import anonymously, locate_datasets
from rlstats.formats.stats import Stats, as_stats, input_paths, stats_output, write_stats
from rlstats.parallel.job import Job, Progress, start_job
from rlstats.parallel.output import staged_together
from rlstats.scan.measure import FitTask, measure
from rlstats.scan.options import FitOptions, parse_shard, quantile_levels
from rlstats.scan.transform_feed import Transform
from rlstats.scan.update import inherited_options, opened_with_counted, updated
from rlstats.selectors import Numbers, Patterns, as_list
from rlstats.stats.mixture import Weights, parse_weights, require_one_each


@takes_datasets
@checks_arguments
def fit(
    datasets: Source,
    *,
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
    row_axes: int = 1,
    nonfinite: str = "error",
    quantiles: bool | Iterable[float] = False,
    ewma: float | None = None,
    ewma_batch: int = 1,
    ewma_per_element: bool = False,
    gamma: float = 0.99,
    group_by: str | None = None,
    weights: Weights = None,
    horizon: int | None = None,
    stride: int = 1,
    per_step: bool = False,
    delta_from: str | None = None,
    delta_columns: Numbers | Iterable[str] = None,
    relative_pose: Poses = None,
    tail: str = "repeat",
    images: bool = False,
    image_stride: int = 1,
    transform: Transform | None = None,
    shard: str | tuple[int, int] | None = None,
    update: Stats | PathLike | None = None,
    output: PathLike | None = None,
    force: bool = False,
    resume: bool = False,
    anonymous: bool = False,
    workers: int | None = None,
    memory: int | str | None = None,
    comm: Any = None,
    progress: Progress | None = None,
) -> Stats:
    """Stream one or more datasets and return their statistics. The options are those of `rlstats fit`.

    `group_by` is "dataset", "episode" or a field: see `Stats.groups` and `Stats.group`.
    `weights` has each dataset's share of a mixture. `relative_pose` maps columns to formats of poses.
    `transform` takes one episode as a dict of the selected fields, and returns the arrays to fit instead.
    It is called from worker threads, and more than once an episode, so it must be a pure function.
    `output` also saves the result, with checkpoints on the way for `resume`.
    `comm` is an mpi4py communicator, all of whose ranks make the same call and get the same result.
    `progress(phase, done, total)` is told of the bytes read.
    """
    with start_job(workers, memory, comm, progress) as job, anonymously(anonymous):
        chunking = ChunkOptions.of(horizon, stride, per_step, tail, delta_from, delta_columns, relative_pose)
        said = Description.of(layout, episode_ends, episode_pattern, roles, description)
        options = FitOptions(
            keys=as_list(keys) or None,
            exclude=as_list(exclude) or None,
            **said.record(),
            episodes=episodes_text(episodes, "--episodes"),
            exclude_episodes=episodes_text(exclude_episodes, "--exclude-episodes") or None,
            split=split,
            per=per,
            row_axes=whole_number(row_axes, "row_axes"),
            nonfinite=nonfinite,
            quantiles=quantile_levels(quantiles),
            ewma=None if ewma is None else float(ewma),
            ewma_batch=whole_number(ewma_batch, "ewma_batch"),
            ewma_per_element=bool(ewma_per_element),
            gamma=float(gamma),
            group_by=group_by,
            weights=parse_weights(weights),
            images=bool(images) or None,
            image_stride=None if image_stride == 1 else whole_number(image_stride, "image_stride"),
            **chunking.record(),
            transform=transform and getattr(transform, "__qualname__", type(transform).__name__),
        )
        share = None if shard is None else parse_shard(shard)
        task = FitTask(locate_datasets(datasets), options, transform, share, resume=resume, said=said)
        return _run(task, update, output, force, job)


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
            options = task.options
            chosen = select_episodes(dataset, options.episodes, options.split, options.exclude_episodes)
            stats = job.team.broadcast(measure(dataset, chosen, task, job))
        else:
            stats = job.team.broadcast(updated(earlier, dataset, task, job))
        if stage and job.team.is_root:
            write_stats(stats, stage.output)
        return stats
