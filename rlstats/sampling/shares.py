"""Datasets that keep their shares of the draws, whatever becomes of the priorities within them."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from rlstats.aliases import Floats, Ints
from rlstats.kernels.trees import summarize_segments
from rlstats.sampling.tree import Chances, Tree, Uniforms
from rlstats.segments import Segments

# A build leaves the shares this exact, and its draws are then those of the plain tree.
_ROUNDING = 1e-9


def with_shares(tree: Tree, datasets: Segments, shares: Floats) -> Chances:
    summaries = np.empty((2, len(datasets)))
    summarize_segments(tree.leaves, tree.sums, tree.minima, tree.starts, datasets.ends, summaries)
    totals, minima = summaries
    live = totals > 0  # A dataset with no row left to draw gives its share to the others.
    if not shares[live].any():
        return tree
    factors = np.ones(len(datasets))
    factors[live] = shares[live] / shares[live].sum() * tree.total / totals[live]
    if np.abs(factors - 1).max() < _ROUNDING:
        return tree
    return _Rescaled(tree, datasets, totals, factors, float((minima * factors)[live].min()))


@dataclass(frozen=True)
class _Rescaled:
    """A tree as it would be with each dataset's leaves multiplied by a factor."""

    tree: Tree
    datasets: Segments
    totals: Floats
    factors: Floats
    smallest: float

    @property
    def size(self) -> int:
        return self.tree.size

    @property
    def total(self) -> float:
        return self.tree.total

    def leaves_at(self, rows: Ints | range) -> Floats:
        owners = self.datasets.holding(np.arange(rows.start, rows.stop) if isinstance(rows, range) else rows)
        return self.tree.leaves_at(rows) * self.factors[owners]

    def draw(self, n: int, generator: Uniforms) -> tuple[Ints, Floats]:
        chances = np.empty((2, n))
        generator.random(out=chances)
        edges = np.cumsum(np.append(0, self.totals * self.factors)), np.cumsum(np.append(0, self.totals))
        rows = self.tree.find(np.interp((np.arange(n) + chances[0]) / n * edges[0][-1], *edges))[
            chances[1].argsort()
        ]
        return rows, self.leaves_at(rows)
