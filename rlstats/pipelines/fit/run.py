"""`rlstats.fit`."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from rlstats.aliases import Ints, PathLike
from rlstats.datasets.dataset import Dataset, as_paths, open_dataset
from rlstats.datasets.notices import count_absent_chunks, warn_about
from rlstats.datasets.reading import Reading, Roles
from rlstats.datasets.selection import episodes_text, select_episodes
from rlstats.errors import RlstatsError, UsageError, whole_number
from rlstats.files.location import Location
from rlstats.files.places import Paths
from rlstats.formats.stats import SourceRecord, Stats, as_stats, input_paths, stats_output
from rlstats.parallel.job import Job, Progress, start_job
from rlstats.parallel.output import staged_together
from rlstats.pipelines.fit.plan import Work, plan_work
from rlstats.pipelines.fit.update import inherited_options, open_uncounted
from rlstats.pipelines.merge import combine
from rlstats.scan.derived_feeds import Transform
from rlstats.scan.options import FitOptions, parse_shard, quantile_levels
from rlstats.scan.quantile_passes import QuantileFinder
from rlstats.scan.results import finish
from rlstats.scan.run import BlockOrder, Scan
from rlstats.selectors import Numbers, Patterns, as_list, as_text, format_ranges
from rlstats.stats.field import FieldStats
from rlstats.stats.moments import Moments


def fit(
    datasets: Paths,
    *,
    keys: Patterns = None,
    exclude: Patterns = None,
    layout: str | None = None,
    episode_ends: str | None = None,
    episode_pattern: str | None = None,
    roles: Roles = None,
    episodes: Numbers = None,
    split: str | None = None,
    per: str | None = None,
    row_axes: int = 1,
    nonfinite: str = "error",
    quantiles: bool | Iterable[float] = False,
    ewma: float | None = None,
    ewma_batch: int = 1,
    ewma_per_element: bool = False,
    gamma: float = 0.99,
    horizon: int | None = None,
    delta_from: str | None = None,
    delta_columns: Numbers = None,
    tail: str = "repeat",
    transform: Transform | None = None,
    shard: str | tuple[int, int] | None = None,
    update: Stats | PathLike | None = None,
    output: PathLike | None = None,
    force: bool = False,
    resume: bool = False,
    workers: int | None = None,
    memory: int | str | None = None,
    comm: Any = None,
    progress: Progress | None = None,
) -> Stats:
    """Stream one or more datasets and return their statistics. The options are those of `rlstats fit`.

    `transform` takes one episode as a dict of the selected fields, and returns the arrays to fit instead.
    It is called from worker threads, and more than once an episode, so it must be a pure function.
    `output` also saves the result, with checkpoints on the way for `resume`.
    `comm` is an mpi4py communicator, all of whose ranks make the same call and get the same result.
    `progress(phase, done, total)` is told of the bytes read.
    """
    with start_job(workers, memory, comm, progress) as job, contextlib.ExitStack() as stack:
        options = FitOptions(
            keys=as_list(keys) or None,
            exclude=as_list(exclude) or None,
            **Reading.of(layout, episode_ends, episode_pattern, roles).record(),  # type: ignore[arg-type]
            episodes=episodes_text(episodes, "--episodes"),
            split=split,
            per=per,
            row_axes=whole_number(row_axes, "row_axes"),
            nonfinite=nonfinite,
            quantiles=quantile_levels(quantiles),
            ewma=None if ewma is None else float(ewma),
            ewma_batch=whole_number(ewma_batch, "ewma_batch"),
            ewma_per_element=bool(ewma_per_element),
            gamma=float(gamma),
            horizon=None if horizon is None else whole_number(horizon, "horizon"),
            delta_from=delta_from,
            delta_columns=as_text(delta_columns, "--delta-columns"),
            tail=tail,
            transform=transform and getattr(transform, "__qualname__", type(transform).__name__),
        )
        paths, share = as_paths(datasets), None if shard is None else parse_shard(shard)
        if resume and output is None:
            raise UsageError("`resume` needs `output`, beside which the checkpoints are kept.")
        if share and update is not None:
            raise UsageError("--shard does not go with --update. Fit the new files in shards, then merge.")
        if output is not None:
            job.team.on_root(stats_output(output, paths, force).check)
        earlier, dataset = None if update is None else as_stats(update), None
        if earlier is None:
            dataset = open_dataset(paths, job, options.reading)
        else:
            options = inherited_options(earlier, options)
            dataset = open_uncounted(paths, earlier, options, job)
        inputs: list[PathLike | Location] = [*paths, *(() if earlier is None else input_paths(earlier))]
        if dataset:
            inputs += stack.enter_context(dataset).input_paths()
        stage = None
        if output is not None:
            keep_on = (BaseException,) if resume else (KeyboardInterrupt,)
            staging = staged_together(
                job, stats_output(output, inputs, force), resume=resume, keep_on=keep_on
            )
            stage = stack.enter_context(staging)
        parts = [] if earlier is None else [earlier]
        if dataset:
            parts.append(
                _fit_dataset(
                    dataset, options, transform, share, stage.scratch if stage else None, resume, job
                )
            )
        stats = job.team.on_root(lambda: combine(parts))
        if stage and job.team.is_root:
            stage.output.write_text(stats.to_json())
        return stats


def _fit_dataset(
    dataset: Dataset,
    options: FitOptions,
    transform: Transform | None,
    share: tuple[int, int] | None,
    checkpoints: Path | None,
    resume: bool,
    job: Job,
) -> Stats:
    """The result is whole on the root only."""
    chosen = select_episodes(dataset, options.episodes, options.split)
    work = plan_work(dataset, chosen, options, transform, job.workers)
    warn_about(dataset, work.fields)
    sources = _records(dataset, chosen)
    plan = BlockOrder.of(work.sums, [options.to_selection(), [source.fingerprint for source in sources]])
    scan = Scan(plan.shard(*share) if share else plan, share or (0, 1), checkpoints)
    if resume:
        scan.resume(job)
    finders = _quantile_finders(work, scan, options.quantiles, job) if options.quantiles else {}
    try:
        scan.run(job)
        absent = count_absent_chunks(dataset, work.fields, job)
        totals = job.team.on_root(
            lambda: [
                _total(tree.roots.values(), one.recipe)
                for tree, one in zip(scan.trees, work.sums, strict=True)
            ]
        )
        if share:
            fields = {
                feed.name: FieldStats.from_moments(feed.name, feed.reduction.shape, total)
                for feed, total in zip(work.feeds, totals, strict=False)
            }
            episodes: dict[str, FieldStats] = {}
        else:
            fields, episodes = finish(zip((one.recipe for one in work.sums), totals, strict=True))
        for (name, finder), total in zip(finders.items(), totals, strict=False):
            fields[name] = finder.add_to(fields[name], total)
    except RlstatsError:
        if job.team.size == 1:
            dataset.verify_unchanged(job)  # If a file changed, that is the cause worth telling.
        raise
    dataset.verify_unchanged(job)
    origin = {"layout": dataset.layout.name} | ({"absent_chunks": absent} if absent else {})
    shard = replace(scan.as_shard(), partial=fields if finders else {}) if share else None
    return Stats(
        {} if share else fields,
        episodes,
        options.to_selection(),
        sources,
        origin,
        shard,
        f"the fit of {dataset.name}",
    )


def _total(roots: Iterable[Moments], recipe: dict[str, Any]) -> Moments:
    """A whole fit has one root. A shard has several, whose total only its quantiles need."""
    total = Moments(int(np.prod(recipe["shape"])))
    for root in roots:
        total.merge(root)
    return total


def _quantile_finders(work: Work, scan: Scan, levels: Sequence[float], job: Job) -> dict[str, QuantileFinder]:
    finders, room = {}, job.memory // 2
    for owner, feed in enumerate(work.feeds):
        finder = finders[feed.name] = QuantileFinder(feed, scan.plan.blocks_of(owner), levels, job)
        if not scan.resumed and finder.first_bytes <= room:
            room -= finder.first_bytes
            work.watchers[feed.name] = finder.ride_along()
    return finders


def _records(dataset: Dataset, chosen: Ints | None) -> tuple[SourceRecord, ...]:
    bounds = (
        dataset.part_sources[dataset.episodes.part].searchsorted(np.arange(len(dataset.sources) + 1)).tolist()
    )
    records = []
    for source, first, last in zip(dataset.sources, bounds, bounds[1:], strict=False):
        mark, episodes = source.fingerprint, ""
        assert mark
        if chosen is not None:
            own = chosen[chosen.searchsorted(first) : chosen.searchsorted(last)] - first
            episodes = "" if len(own) == last - first else format_ranges(own) or "0:0"
        identity = mark.stamp if mark.sampled else ""
        records.append(
            SourceRecord(str(source.location.absolute()), mark.size, mark.digest, identity, episodes)
        )
    return tuple(records)
