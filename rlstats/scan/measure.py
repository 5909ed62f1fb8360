"""Fit the statistics of one dataset: run its sums, keep checkpoints, and find the quantiles."""

from __future__ import annotations

import collections
import functools
import hashlib
import json
import os
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from dataclasses import field as default
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rlstats.aliases import Ints, Json
from rlstats.datasets.dataset import Dataset
from rlstats.datasets.description import Description, as_json, name_of
from rlstats.describe.needs import require_data, require_rows
from rlstats.describe.opening import open_dataset, with_row_axes
from rlstats.describe.saved import STRUCTURE, structure_of
from rlstats.describe.summary import warn_about
from rlstats.errors import RlstatsError, log, some
from rlstats.files.location import Location
from rlstats.files.staging import flush_path
from rlstats.formats.shard import Roots, Shard, Share
from rlstats.formats.stats import SourceRecord, Stats
from rlstats.parallel.folds import BlockOrder, Folding
from rlstats.parallel.job import DEFAULT_MEMORY, Job
from rlstats.scan.feeds import Feed, GroupsFeed, Transform
from rlstats.scan.groups import dataset_names, find_groups
from rlstats.scan.identity import change_between, content_of, records_of
from rlstats.scan.options import FitOptions
from rlstats.scan.plan import Work, plan_work
from rlstats.scan.results import NOTES, finish, quantiles_key
from rlstats.scan.sums import Sum, sizes_of, too_large
from rlstats.stats.field import FieldStats
from rlstats.stats.moments import Moments
from rlstats.stats.tables import GroupedMoments

if TYPE_CHECKING:
    from rlstats.scan.quantile_passes import QuantileFinder


@dataclass(frozen=True)
class FitTask:
    """What the user asked `fit` to do."""

    arguments: Sequence[Location]
    """The datasets, as the user named them."""
    options: FitOptions
    transform: Transform | None = None
    shard: tuple[int, int] | None = None
    checkpoints: Path | None = None
    resume: bool = False
    said: Description = default(default_factory=Description)

    def open(self, job: Job, layout: str | None = None) -> Dataset:
        """Open the datasets, in `layout` unless they state their own. Every rank must call this."""
        opener = functools.partial(open_dataset, self.arguments, job, self.said)
        return with_row_axes(opener, Description({"layout": layout} if layout else {}), self.options.row_axes)


class _Quantiles(NamedTuple):
    """The quantiles of one sum: those of the whole, or those of all its groups."""

    owner: int
    of_groups: bool
    feed: Feed
    finder: QuantileFinder


def measure(dataset: Dataset, chosen: Ints | None, task: FitTask, job: Job) -> Stats:
    """Return the statistics of the chosen episodes. Every rank must call this, and the root gets them."""
    options, selection = task.options, task.options.to_selection()
    by = options.group_by or ("dataset" if options.weights else None)
    grouping = find_groups(dataset, chosen, by, task.arguments, job) if by else None
    if grouping and options.weights and chosen is not None:
        drawn = set(grouping.of_episode[chosen].tolist())
        if unused := [name for i, name in enumerate(grouping.names) if options.weights[i] and i not in drawn]:
            raise RlstatsError(
                f"no episode of {some(unused)} is selected, so it cannot have its share of --weights. "
                "Select some, or give it 0."
            )
    work = plan_work(dataset, chosen, options, job, grouping, task.transform)
    absent, names = collections.Counter[str](), set[str]()
    for scope in work.scopes:
        fields = [stream.field for stream in scope.streams]
        absent.update(require_rows(scope.dataset, fields, scope.chosen, job, were_named=bool(options.keys)))
        names.update(field.name for field in fields)
    require_data(dataset, [field for field in work.rewards if field.name not in names], chosen, job)
    warn_about(dataset, [field for field in dataset.fields.values() if field.name in names])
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
    notes: Json = {"absent_chunks": dict(absent)} if absent else {}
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
    totals, recipes = job.team.on_root(scan.totals), [one.recipe for one in work.sums]
    quantiles = {}
    for one in finders:
        total = GroupedMoments(*sizes_of(recipes[one.owner]), totals[one.owner])
        moments = total.of_groups() if one.of_groups else total.whole()
        if not np.isfinite(moments.m2).all():
            raise too_large(one.feed.name)
        field = FieldStats.from_moments(one.feed.name, one.feed.reduction.shape, moments)
        quantiles[quantiles_key(recipes[one.owner], one.of_groups)] = one.finder.add_to(field, moments)
    if task.shard:
        return Stats({}, shard=replace(scan.as_shard(), partial=quantiles))
    shares = task.options.to_selection().get("weights")
    stats = finish(list(zip(recipes, totals, strict=True)), quantiles, shares)
    return _with_exact_mixtures(stats, work, task.options, job)


def _finders(work: Work, scan: Scan, options: FitOptions, job: Job) -> list[_Quantiles]:
    """Return the finders of all quantiles. As many as there is room for make their first pass in the scan."""
    if not options.quantiles:
        return []
    from rlstats.scan.quantile_passes import QuantileFinder

    owners = list(enumerate(work.measured))
    # A mixture's quantiles are found from those of its groups.
    wanted = [(owner, False, one.feed) for owner, one in owners if not (options.weights and one.grouping)]
    wanted += [(owner, True, GroupsFeed(one.feed, one.grouping)) for owner, one in owners if one.grouping]
    finders = [
        _Quantiles(
            owner, of_groups, feed, QuantileFinder(feed, scan.order.blocks_of(owner), options.quantiles, job)
        )
        for owner, of_groups, feed in wanted
    ]
    room = job.memory // 2
    for one in sorted(finders, key=lambda one: one.finder.first_bytes):
        if not scan.resumed and one.finder.first_bytes <= room:
            room -= one.finder.first_bytes
            watchers = work.measured[one.owner].watchers
            setattr(watchers, "groups" if one.of_groups else "whole", one.finder.watch_scan())
    return finders


def _with_exact_mixtures(stats: Stats, work: Work, options: FitOptions, job: Job) -> Stats:
    if not (options.weights and options.quantiles):
        return stats
    from rlstats.scan.quantile_passes import MixtureSearch

    fields = dict(stats.fields)
    for feed, grouping, recipe, _ in work.measured:
        if grouping:
            search, name = MixtureSearch(feed, grouping, options.weights, options.quantiles, job), feed.name
            parts = [stats.groups[g].fields.get(name) if g in stats.groups else None for g in grouping.names]
            if (stored := fields[name].stored) and recipe.get("stored"):
                stored = search.exact(stored, [part and part.stored for part in parts])
                fields[name] = replace(fields[name], stored=stored)
            else:
                fields[name] = search.exact(fields[name], parts)
    return replace(stats, fields=fields)


class Scan:
    """Runs sums over the blocks of one shard, or of the whole fit, and saves checkpoints on the way."""

    def __init__(
        self, sums: Sequence[Sum], heading: Stats, shard: tuple[int, int], checkpoints: Path | None
    ) -> None:
        """Plan the scan. `heading` holds the options, sources and origin, which checkpoints must share."""
        self._sums, self._heading, self._shard, self._folder = sums, heading, shard, checkpoints
        identity = [heading.selection, [source.fingerprint for source in heading.sources]]
        folds = [one.fold for one in sums]
        order, self._folding = BlockOrder.of(folds), Folding(folds)
        recipes = [{key: value for key, value in one.recipe.items() if key not in NOTES} for one in sums]
        described = json.dumps([identity, recipes], sort_keys=True).encode()
        self._digest = hashlib.sha256(described + order.costs.tobytes()).hexdigest()[:32]
        self.order = self._to_do = order.shard(*shard)
        self.trees, self.resumed = self._folding.trees, False

    def resume(self, job: Job) -> None:
        """Take over what the checkpoints hold, so that `run` skips those blocks."""
        done = job.team.on_root(self._load_checkpoints)
        self._to_do, self.resumed = self.order.only(~done), bool(done.any())
        if self.resumed:
            log.info("resuming: %s of %s blocks are done", f"{done.sum():,}", f"{len(done):,}")

    def run(self, job: Job) -> None:
        """Sum the blocks that are left. Afterwards the root's trees hold everything."""
        interval = float(os.environ.get("RLSTATS_CHECKPOINT_SECONDS", 30))
        saved_at, skipped = time.monotonic(), False

        def tick() -> None:
            nonlocal saved_at, skipped
            if not self._folder or time.monotonic() - saved_at < interval:
                return
            with self._folding.lock:
                held = sum(root.state.nbytes for tree in self.trees for root in tree.roots.values())
            # On its way into text, a checkpoint exists about four times.
            if 4 * held <= max(job.memory, DEFAULT_MEMORY):
                self._save(f"rank-{job.team.rank}")
            elif not skipped:
                skipped = True
                log.warning("some checkpoints are too large to save: raise --memory to keep them all")
            saved_at = time.monotonic()

        self._folding.run("fit", self._to_do, job, tick)

    def totals(self) -> list[Moments]:
        """Return the total of each sum. That of a shard is needed only for its quantiles."""
        totals = [Moments(GroupedMoments.columns(*sizes_of(one.recipe))) for one in self._sums]
        for total, tree in zip(totals, self.trees, strict=True):
            for root in tree.roots.values():
                total.merge(root)
        return totals

    def as_shard(self) -> Shard:
        with self._folding.lock:
            roots = [{key: tree.roots[key].copy() for key in sorted(tree.roots)} for tree in self.trees]
        shares = [Share(one.recipe, len(one.costs), own) for one, own in zip(self._sums, roots, strict=True)]
        return Shard(*self._shard, self._digest, shares, {})

    def _save(self, name: str) -> None:
        if self._folder and any(tree.roots for tree in self.trees):
            draft = self._folder / f"{name}.draft"
            draft.write_text(replace(self._heading, shard=self.as_shard()).to_json())
            flush_path(draft)
            draft.replace(draft.with_suffix(".checkpoint"))

    def _valid_checkpoints(self) -> list[Shard]:
        """Return the checkpoints if they surely are of this very data. Otherwise remove them."""
        paths = list(self._folder.glob("*.checkpoint")) if self._folder else []
        saved, now = [Stats.load(path) for path in paths], self._heading
        shards = [one.shard for one in saved if one.shard]
        # Older checkpoints do not record their options.
        if any(one.selection not in ({}, now.selection) for one in saved) or any(
            (shard.index, shard.total) != self._shard for shard in shards
        ):
            raise RlstatsError(
                "cannot resume: the options are not those of the run that was interrupted. Give those, or "
                "run without --resume to start afresh."
            )
        # The plan covers the number of sources and their fingerprints.
        pairs = (pair for one in saved for pair in zip(one.sources, now.sources, strict=False))
        is_alike = all(one.origin == now.origin for one in saved)
        is_same_plan = all(shard.plan == self._digest for shard in shards)
        if is_alike and is_same_plan and not any(change_between(*pair) for pair in pairs):
            return shards
        log.warning("counting everything again, since the data may have changed after the interruption")
        for path in paths:
            path.unlink()
        return []

    def _load_checkpoints(self) -> NDArray[np.bool_]:
        """Put the checkpoints' subtrees into the trees, and return which blocks they cover."""
        saved = self._valid_checkpoints()
        done = np.zeros(len(self.order.costs), bool)
        for owner, tree in enumerate(self.trees):
            roots: Roots = {key: root for shard in saved for key, root in shard.shares[owner].roots.items()}
            covered = np.zeros(tree.leaves, bool)
            # Checkpoints of several runs may overlap. Subtrees nest, so the largest go first.
            for (level, position), moments in sorted(roots.items(), reverse=True):
                if not covered[tree.span(level, position)].any():
                    covered[tree.span(level, position)] = True
                    tree.add(position, moments, level)
            done[self.order.owners == owner] = covered[self.order.blocks_of(owner)]
        if saved:
            self._save("resumed")  # Before any rank writes over its old checkpoint.
        return done
