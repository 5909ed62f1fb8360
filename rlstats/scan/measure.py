"""The statistics of one dataset: plan, scan, quantile passes, and the record of what was counted."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from dataclasses import field as default
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from rlstats.aliases import Ints, Json
from rlstats.datasets.dataset import Dataset
from rlstats.datasets.description import Description, as_json, name_of
from rlstats.describe.needs import require_rows
from rlstats.describe.notices import warn_about
from rlstats.describe.opening import open_dataset, with_row_axes
from rlstats.describe.saved import STRUCTURE, structure_of
from rlstats.errors import RlstatsError, some
from rlstats.files.location import Location
from rlstats.formats.stats import SourceRecord, Stats
from rlstats.parallel.job import Job
from rlstats.scan.groups import dataset_names, find_groups
from rlstats.scan.options import FitOptions
from rlstats.scan.plan import Work, plan_work
from rlstats.scan.results import finish, group_weights, ranked_key
from rlstats.scan.run import Scan
from rlstats.scan.sources import content_of, records_of
from rlstats.scan.sums import sizes_of, too_large
from rlstats.scan.transform_feed import Transform
from rlstats.stats.field import FieldStats
from rlstats.stats.runs import GroupedMoments

if TYPE_CHECKING:
    from rlstats.scan.quantile_passes import QuantileFinder


@dataclass(frozen=True)
class FitTask:
    arguments: Sequence[Location]
    """The datasets, as the user named them."""
    options: FitOptions
    transform: Transform | None = None
    shard: tuple[int, int] | None = None
    checkpoints: Path | None = None
    resume: bool = False
    said: Description = default(default_factory=Description)

    def open(self, job: Job, fallback: Description | None = None) -> Dataset:
        """Every rank must call this."""

        def opener(own: Description) -> Dataset:
            return open_dataset(self.arguments, job, self.said, own, wanted=self.options.keys)

        return with_row_axes(opener, fallback or Description(), self.options.row_axes)


class _Quantiles(NamedTuple):
    """The quantiles of one sum: those of the whole, or those of all its groups."""

    owner: int
    of_groups: bool
    finder: QuantileFinder


def measure(dataset: Dataset, chosen: Ints | None, task: FitTask, job: Job) -> Stats:
    """Every rank must call this. The result is whole on the root only."""
    options, selection = task.options, task.options.to_selection()
    by = options.group_by or ("dataset" if options.weights else None)
    grouping = find_groups(dataset, chosen, by, task.arguments, job) if by else None
    if grouping and options.weights and chosen is not None:
        drawn = set(grouping.of_episode[chosen].tolist())
        if unused := [name for i, name in enumerate(grouping.names) if options.weights[i] and i not in drawn]:
            raise RlstatsError(
                f"no episode of {some(unused)} is selected, so it cannot have its share of --weights. "
                f"Select some, or give it 0."
            )
    work = plan_work(dataset, chosen, options, job, grouping, task.transform)
    absent = require_rows(dataset, work.fields, chosen, job, were_named=bool(options.keys))
    warn_about(dataset, work.fields)
    sources = tuple(identify(dataset, chosen, task, job))
    heading = Stats({}, selection=selection, sources=sources, origin=origin_of(dataset))
    scan = Scan(work.sums, heading, task.shard or (0, 1), task.checkpoints)
    if task.resume:
        scan.resume(job)
    finders = _finders(work, scan, options, job)
    try:
        scan.run(job)
        stats = _finished(work, scan, finders, task, job)
        if stats.shard:
            content = job.team.on_root(lambda: content_of(dataset, options))
            stats = replace(stats, shard=replace(stats.shard, content=content))
    except RlstatsError:
        if job.team.size == 1:
            dataset.verify_unchanged(job)  # If a file changed, that is the cause worth telling.
        raise
    dataset.verify_unchanged(job)
    notes: Json = {"absent_chunks": absent} if absent else {}
    if grouping and grouping.tasks is not None:
        notes["tasks"] = grouping.tasks
    return replace(
        stats,
        groups=stats.groups if options.group_by else {},
        selection=selection,
        sources=sources,
        origin={**heading.origin, **notes},
        label=f"the fit of {dataset.name}",
    )


def origin_of(dataset: Dataset) -> Json:
    """Return how the dataset is read, as JSON gives it back. Results that differ here are not added up."""
    stated = {k: v for k, v in dataset.sources[0].said.answers.items() if name_of(k) in (*STRUCTURE, "role")}
    origin: Json = {"layout": dataset.layout.name, "description": structure_of(dataset)}
    return origin | ({"stated": as_json(stated)} if stated else {})


def identify(dataset: Dataset, chosen: Ints | None, task: FitTask, job: Job) -> list[SourceRecord]:
    """Return the record of each source. Every rank must call this."""
    groups = dataset_names(task.arguments) if task.options.group_by == "dataset" else None
    return job.team.on_root(lambda: records_of(dataset, chosen, task.options, groups))


def _finished(work: Work, scan: Scan, finders: Sequence[_Quantiles], task: FitTask, job: Job) -> Stats:
    """Find the quantiles, and turn the finished sums into statistics or a shard."""
    totals, recipes = job.team.on_root(scan.totals), [one.recipe for one in work.sums]
    ranked = {}
    for owner, of_groups, finder in finders:
        recipe, total = recipes[owner], GroupedMoments(*sizes_of(recipes[owner]), totals[owner])
        moments = total.of_groups() if of_groups else total.whole()
        if not np.isfinite(moments.m2).all():
            raise too_large(recipe["name"])
        field = FieldStats.from_moments(
            recipe["name"], (*[total.groups] * of_groups, *recipe["shape"]), moments
        )
        ranked[ranked_key(recipe, of_groups)] = finder.add_to(field, moments)
    if task.shard:
        return Stats({}, shard=replace(scan.as_shard(), partial=ranked))
    weights, shares = task.options.weights, task.options.to_selection().get("weights")
    stats = finish(zip(recipes, totals, strict=True), ranked, group_weights(recipes, shares))
    fields = dict(stats.fields)
    for owner, of_groups, finder in finders:
        if weights and of_groups:
            name, is_stored = recipes[owner]["name"], recipes[owner].get("stored")
            field, parts = fields[name], ranked[ranked_key(recipes[owner], True)].moments()
            exact = finder.add_to_mixture(
                field.stored if is_stored and field.stored else field, parts, weights
            )
            fields[name] = replace(field, stored=exact) if is_stored else exact
    return replace(stats, fields=fields)


def _finders(work: Work, scan: Scan, options: FitOptions, job: Job) -> list[_Quantiles]:
    """Return the finders of all quantiles. As many as there is room for make their first pass in the scan."""
    if not options.quantiles:
        return []
    from rlstats.scan.quantile_passes import QuantileFinder

    finders = []
    for owner, (feed, grouping, _) in enumerate(work.measured):
        # A mixture's quantiles are found from those of its groups.
        for own in [None] if not grouping else [grouping] if options.weights else [None, grouping]:
            finder = QuantileFinder(feed, scan.order.blocks_of(owner), options.quantiles, job, own)
            finders.append(_Quantiles(owner, own is not None, finder))
    room = job.memory // 2
    for owner, _, finder in sorted(finders, key=lambda one: one.finder.first_bytes):
        if not scan.resumed and finder.first_bytes <= room:
            room -= finder.first_bytes
            work.measured[owner].watchers.append(finder.watch_scan())
    return finders
