"""Summarize numbered blocks on many threads and ranks, with a result that does not depend on who did what."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from rlstats.aliases import Flags, Ints
from rlstats.parallel.job import Job, share_of
from rlstats.parallel.tree import MergeTree

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class Fold(Generic[T]):
    """Numbered blocks that are each summarized alone. The summaries merge in a fixed tree."""

    costs: Ints
    """The bytes of each block."""
    summarize: Callable[[int], T]
    merge: Callable[[T, T], T]
    """`merge(left, right)` may reuse `left`."""
    bytes_each: int = 0
    """The memory that one call of `summarize` needs."""
    held_bytes: int = 0
    set_aside: Callable[[T], None] | None = None
    """Frees the `held_bytes` of a summary that waits for its sibling, where those would not fit in memory."""


class BlockOrder(NamedTuple):
    """The blocks of several folds in one order. Any stretch of it has consecutive blocks of each fold.

    The folds advance together, so the fields of one file are read at about the same time, by one rank.
    """

    owners: Ints
    blocks: Ints
    costs: Ints

    @classmethod
    def of(cls, folds: Sequence[Fold[T]]) -> BlockOrder:
        weights = [np.maximum(fold.costs, 1) for fold in folds]
        progress = np.concatenate([(np.cumsum(weight) - weight / 2) / weight.sum() for weight in weights])
        owners = np.repeat(np.arange(len(folds)), [len(fold.costs) for fold in folds])
        blocks = np.concatenate([np.arange(len(fold.costs)) for fold in folds])
        costs = np.concatenate([fold.costs for fold in folds]).astype(np.int64)
        return cls(owners, blocks, costs).only(np.argsort(progress, kind="stable"))

    def only(self, items: slice | Flags | NDArray[np.intp]) -> BlockOrder:
        return BlockOrder(self.owners[items], self.blocks[items], self.costs[items])

    def shard(self, index: int, total: int) -> BlockOrder:
        own = share_of(self.costs, index, total)
        return self.only(slice(own.start, own.stop))

    def blocks_of(self, owner: int) -> Ints:
        return np.compress(self.owners == owner, self.blocks)


class Folding(Generic[T]):
    """Folds that are under way. Hold `lock` to look at the `trees` while they grow."""

    def __init__(self, folds: Sequence[Fold[T]]) -> None:
        self._folds, self.lock = folds, threading.Lock()
        self.trees = [MergeTree(len(fold.costs), fold.merge) for fold in folds]

    def run(self, phase: str, order: BlockOrder, job: Job, tick: Callable[[], None] | None = None) -> None:
        """Summarize the blocks in `order`. Every rank must call this, and the root's trees get everything."""

        def work(item: int) -> None:
            owner, block = int(order.owners[item]), int(order.blocks[item])
            fold, tree = self._folds[owner], self.trees[owner]
            summary = fold.summarize(block)
            with self.lock:
                summary = tree.add(block, summary)
                if fold.set_aside and fold.held_bytes * tree.height > job.memory // 2:
                    fold.set_aside(summary)

        job.run(phase, order.costs, work, bytes_each=max(fold.bytes_each for fold in self._folds), tick=tick)
        for theirs in job.team.collect([] if job.team.is_root else [tree.roots for tree in self.trees]):
            for tree, roots in zip(self.trees, theirs, strict=False):
                for (level, position), summary in roots.items():
                    tree.add(position, summary, level)


def run_folds(phase: str, folds: Sequence[Fold[T]], job: Job) -> list[T]:
    """Return the result of each fold, on every rank. Each fold must have at least one block."""
    if not folds:
        return []
    folding = Folding(folds)
    folding.run(phase, BlockOrder.of(folds), job)
    return job.team.on_root(lambda: [tree.root for tree in folding.trees])
