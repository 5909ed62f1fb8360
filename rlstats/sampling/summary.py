"""How uneven a set of priorities is."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from rlstats.aliases import Floats
from rlstats.sampling.tree import Chances
from rlstats.segments import Segments

_BLOCK, _HEAVIEST = 1 << 18, 10


def probability_blocks(tree: Chances) -> Iterator[tuple[int, Floats]]:
    """Each run of rows' start and probabilities; zeros if nothing can be drawn."""
    for start in range(0, tree.size, _BLOCK):
        yield start, as_probabilities(tree.leaves_at(range(start, min(start + _BLOCK, tree.size))), tree)


def as_probabilities(leaves: Floats, tree: Chances) -> Floats:
    return np.abs(leaves) / (tree.total or 1.0)  # A barred row's zero is negative.


def summarize(tree: Chances, episodes: Segments, datasets: Segments, beta: float) -> dict[str, Any]:
    squares, drawable, largest = 0.0, 0, 0.0
    by_episode, by_dataset = np.zeros(len(episodes)), np.zeros(len(datasets))
    for start, block in probability_blocks(tree):
        leaves = tree.leaves_at(range(start, start + len(block)))
        squares += float(np.square(block).sum())
        drawable += int(np.count_nonzero(leaves))
        largest = max(largest, float(leaves.max()))
        for totals, segments in ((by_episode, episodes), (by_dataset, datasets)):
            touched, sums = segments.sums(start, block)
            totals[touched] += sums
    heaviest = [e for e in np.argsort(-by_episode, kind="stable")[:_HEAVIEST].tolist() if by_episode[e]]
    return {
        "effective_sample_size": 1 / squares if drawable else 0.0,
        "drawable_rows": drawable,
        "undrawable_share": (tree.size - drawable) / tree.size,
        "probability_range": [tree.smallest / tree.total, largest / tree.total] if drawable else None,
        "weight_range": [(tree.smallest / largest) ** beta, 1.0] if drawable else None,
        "heaviest_episodes": [
            {"episode": e, "rows": int(episodes.lengths[e]), "share": float(by_episode[e])} for e in heaviest
        ],
        "dataset_shares": by_dataset.tolist(),
    }
