"""How uneven a set of priorities is."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rlstats.aliases import Floats, Ints
from rlstats.sampling.tree import Tree

_BLOCK, _HEAVIEST = 1 << 18, 10


def probability_blocks(tree: Tree) -> Iterator[tuple[int, Floats]]:
    """Each run of rows' start and probabilities; zeros if nothing can be drawn."""
    for start in range(0, tree.size, _BLOCK):
        yield start, as_probabilities(tree.leaves[start : min(start + _BLOCK, tree.size)], tree)


def as_probabilities(leaves: Floats, tree: Tree) -> Floats:
    return np.abs(leaves) / (tree.total or 1.0)  # A barred row's zero is negative.


def summarize(tree: Tree, episode_ends: Ints, dataset_ends: Ints, beta: float) -> dict[str, Any]:
    squares, drawable, largest = 0.0, 0, 0.0
    by_episode, by_dataset = np.zeros(len(episode_ends)), np.zeros(len(dataset_ends))
    for start, block in probability_blocks(tree):
        leaves = tree.leaves[start : start + len(block)]
        squares += float(np.square(block).sum())
        drawable += int(np.count_nonzero(leaves))
        largest = max(largest, float(leaves.max()))
        for totals, ends in ((by_episode, episode_ends), (by_dataset, dataset_ends)):
            first, sums = segment_sums(ends, start, block)
            totals[first : first + len(sums)] += sums
    lengths = np.diff(episode_ends, prepend=0)
    heaviest = [e for e in np.argsort(-by_episode, kind="stable")[:_HEAVIEST].tolist() if by_episode[e]]
    return {
        "effective_sample_size": 1 / squares if drawable else 0.0,
        "drawable_rows": drawable,
        "undrawable_share": (tree.size - drawable) / tree.size,
        "probability_range": [tree.smallest / tree.total, largest / tree.total] if drawable else None,
        "weight_range": [(tree.smallest / largest) ** beta, 1.0] if drawable else None,
        "heaviest_episodes": [
            {"episode": e, "rows": int(lengths[e]), "share": float(by_episode[e])} for e in heaviest
        ],
        "dataset_shares": by_dataset.tolist(),
    }


def segment_sums(ends: Ints, start: int, values: Floats) -> tuple[int, Floats]:
    """For the rows from `start`: the first segment that they touch, and their sum in it and each next one."""
    first, counts = segments_in(ends, start, start + len(values))
    sums, filled = np.zeros(len(counts)), counts > 0
    with np.errstate(over="ignore", invalid="ignore"):
        sums[filled] = np.add.reduceat(values, (np.cumsum(counts) - counts)[filled])
    return first, sums


def spread(by_segment: NDArray[Any], ends: Ints, rows: range) -> NDArray[Any]:
    """For each row, the entry of its segment."""
    first, counts = segments_in(ends, rows.start, rows.stop)
    return np.repeat(by_segment[first : first + len(counts)], counts)


def segments_in(ends: Ints, start: int, stop: int) -> tuple[int, Ints]:
    """The first segment that rows `start` to `stop` touch, and how many lie in it and in each next one."""
    first, last = np.searchsorted(ends, [start, stop - 1], "right")
    return int(first), np.diff(np.minimum(ends[first : last + 1], stop), prepend=start)
