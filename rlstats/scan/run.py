"""Run sums over their blocks: on threads, on ranks, for one shard, or carrying on from checkpoints."""

from __future__ import annotations

import hashlib
import json
import os
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from rlstats.aliases import Ints
from rlstats.errors import RlstatsError, log
from rlstats.files.staging import flush_one
from rlstats.formats.shard import Roots, Shard, Share
from rlstats.formats.stats import Stats
from rlstats.parallel.job import Job, share_of
from rlstats.parallel.tree import MergeTree
from rlstats.scan.sums import Sum
from rlstats.stats.moments import Moments


@dataclass(frozen=True, eq=False)
class BlockOrder:
    """The blocks of all sums in one order, in which any run holds consecutive blocks of each sum.

    The sums advance side by side, so the fields of one file are read at about the same time, by one rank.
    """

    sums: Sequence[Sum]
    owners: Ints
    blocks: Ints
    costs: Ints
    digest: str

    @classmethod
    def of(cls, sums: Sequence[Sum], identity: object) -> BlockOrder:
        weights = [np.maximum(one.costs, 1) for one in sums]
        progress = np.concatenate([(np.cumsum(weight) - weight / 2) / weight.sum() for weight in weights])
        order = np.argsort(progress, kind="stable")
        owners = np.repeat(np.arange(len(sums)), [len(one.costs) for one in sums])[order]
        blocks = np.concatenate([np.arange(len(one.costs)) for one in sums])[order]
        costs = np.concatenate([one.costs for one in sums]).astype(np.int64)[order]
        described = json.dumps([identity, [one.recipe for one in sums]], sort_keys=True).encode()
        return cls(sums, owners, blocks, costs, hashlib.sha256(described + costs.tobytes()).hexdigest()[:32])

    def shard(self, index: int, total: int) -> BlockOrder:
        own = share_of(self.costs, index, total)
        part = slice(own.start, own.stop)
        return BlockOrder(self.sums, self.owners[part], self.blocks[part], self.costs[part], self.digest)

    def blocks_of(self, owner: int) -> Ints:
        return np.compress(self.owners == owner, self.blocks)


class Scan:
    def __init__(self, plan: BlockOrder, shard: tuple[int, int], checkpoints: Path | None) -> None:
        self.plan, self._shard, self._folder = plan, shard, checkpoints
        self.trees = [MergeTree(len(one.costs), Moments.merge) for one in plan.sums]
        self._lock = threading.Lock()
        self._to_do = np.arange(len(plan.costs))
        self.resumed = False

    def resume(self, job: Job) -> None:
        done = job.team.on_root(self._load_checkpoints)
        self._to_do, self.resumed = np.flatnonzero(~done), bool(done.any())
        if self.resumed:
            log.info("resuming: %s of %s blocks are done", f"{done.sum():,}", f"{len(done):,}")

    def run(self, job: Job) -> None:
        """Afterwards the root's trees hold everything."""
        plan, items = self.plan, self._to_do
        interval = float(os.environ.get("RLSTATS_CHECKPOINT_SECONDS", 30))
        saved_at = time.monotonic()

        def work(item: int) -> None:
            owner, block = int(plan.owners[items[item]]), int(plan.blocks[items[item]])
            moments = plan.sums[owner].summarize(block)
            with self._lock:
                self.trees[owner].add(block, moments)

        def tick() -> None:
            nonlocal saved_at
            if time.monotonic() - saved_at >= interval:
                self._save(f"rank-{job.team.rank}")
                saved_at = time.monotonic()

        job.run(
            "fit", plan.costs[items], work, bytes_each=max(one.bytes_each for one in plan.sums), tick=tick
        )
        own = [] if job.team.is_root else [tree.roots for tree in self.trees]
        for theirs in job.team.collect(own):
            for tree, roots in zip(self.trees, theirs, strict=False):
                for (level, position), moments in roots.items():
                    tree.add(position, moments, level)

    def as_shard(self) -> Shard:
        with self._lock:
            roots = [{key: tree.roots[key].copy() for key in sorted(tree.roots)} for tree in self.trees]
        shares = [
            Share(one.recipe, len(one.costs), own) for one, own in zip(self.plan.sums, roots, strict=True)
        ]
        return Shard(*self._shard, self.plan.digest, shares, {})

    def _save(self, name: str) -> None:
        if self._folder and any(tree.roots for tree in self.trees):
            draft = self._folder / f"{name}.draft"
            draft.write_text(Stats({}, shard=self.as_shard()).to_json())
            flush_one(draft)
            draft.replace(draft.with_suffix(".checkpoint"))

    def _load_checkpoints(self) -> NDArray[np.bool_]:
        saved = [Stats.load(path).shard for path in self._folder.glob("*.checkpoint")] if self._folder else []
        if any(
            not shard or (shard.plan, shard.index, shard.total) != (self.plan.digest, *self._shard)
            for shard in saved
        ):
            raise RlstatsError(
                "cannot resume: the data or the options are not those of the run that was interrupted. Run "
                "without --resume to start afresh."
            )
        done = np.zeros(len(self.plan.costs), bool)
        for owner, tree in enumerate(self.trees):
            roots: Roots = {
                key: root for shard in saved if shard for key, root in shard.shares[owner].roots.items()
            }
            covered = np.zeros(tree.leaves, bool)
            # Checkpoints of several runs may overlap. Subtrees nest, so the largest go first.
            for (level, position), moments in sorted(roots.items(), reverse=True):
                if not covered[tree.span(level, position)].any():
                    covered[tree.span(level, position)] = True
                    tree.add(position, moments, level)
            done[self.plan.owners == owner] = covered[self.plan.blocks_of(owner)]
        if saved:
            self._save("resumed")  # Before any rank writes over its old checkpoint.
        return done
