"""Run sums over their blocks: on threads, on ranks, for one shard, or carrying on from checkpoints."""

from __future__ import annotations

import hashlib
import json
import os
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from rlstats.errors import RlstatsError, log
from rlstats.files.staging import flush_one
from rlstats.formats.shard import Roots, Shard, Share
from rlstats.formats.stats import Stats
from rlstats.parallel.job import DEFAULT_MEMORY, Job
from rlstats.scan.folds import BlockOrder, Folding
from rlstats.scan.results import NOTES
from rlstats.scan.sums import Sum, sizes_of
from rlstats.stats.moments import Moments
from rlstats.stats.runs import GroupedMoments


class Scan:
    def __init__(
        self, sums: Sequence[Sum], heading: Stats, shard: tuple[int, int], checkpoints: Path | None
    ) -> None:
        """`heading` has the options, the sources and the origin, on which checkpoints must agree."""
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
        done = job.team.on_root(self._load_checkpoints)
        self._to_do, self.resumed = self.order.only(~done), bool(done.any())
        if self.resumed:
            log.info("resuming: %s of %s blocks are done", f"{done.sum():,}", f"{len(done):,}")

    def run(self, job: Job) -> None:
        """Afterwards the root's trees hold everything."""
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
        """A whole fit has one root for each sum. A shard has several, whose total only its quantiles need."""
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
            flush_one(draft)
            draft.replace(draft.with_suffix(".checkpoint"))

    def _sound_checkpoints(self) -> list[Shard]:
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
        if all(shard.plan == self._digest for shard in shards) and all(
            (one.origin, _counted(one)) == (now.origin, _counted(now)) for one in saved
        ):
            return shards
        log.warning(
            "counting everything again, since the data may have changed after the run was interrupted"
        )
        for path in paths:
            path.unlink()
        return []

    def _load_checkpoints(self) -> NDArray[np.bool_]:
        saved = self._sound_checkpoints()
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


def _counted(stats: Stats) -> list[tuple[str, str, str]]:
    return [(source.fingerprint, source.identity, source.episodes) for source in stats.sources]
