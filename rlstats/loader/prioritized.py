"""Batches whose rows come from an index."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from rlstats.aliases import Batch, Floats
from rlstats.errors import RlstatsError
from rlstats.kernels import batches
from rlstats.loader.maker import BatchMaker
from rlstats.sampling.sampler import Draws

_MOST_DRAWS, _MOST_TRIES = 1 << 20, 24
DrawRows = Callable[[int, "CountedRandom", int], Draws]
"""Given how many, the random numbers, and the batch's number in the schedule of beta."""


class CountedRandom(NamedTuple):
    """What a tree asks of a NumPy generator, which would take longer to seed than the batch to draw."""

    key: int
    batch: int

    def random(self, *, out: Floats) -> None:
        batches.uniforms(out, self.key, self.batch)


def prioritized_batch(maker: BatchMaker, draw: DrawRows, n: int, key: int, number: int) -> Batch:
    """An index may draw a step that has no next observation or no whole window. Another takes its place."""
    draws = draw(n, CountedRandom(key, number), number)
    rows, weights = draws.rows, draws.weights
    batch = maker(n, batches.GIVEN, key ^ 1, number * n, rows)
    if not batch:
        refused = np.flatnonzero(~maker.picker.admits(rows))
        for attempt in range(_MOST_TRIES):
            more = draw(
                min(len(refused) + (8 << attempt), _MOST_DRAWS),
                CountedRandom(key + 2 + attempt, number),
                number,
            )
            good = np.flatnonzero(maker.picker.admits(more.rows))[: len(refused)]
            places, refused = refused[: len(good)], refused[len(good) :]
            rows[places], weights[places] = more.rows[good], more.weights[good]
            if not len(refused):
                break
        else:
            raise RlstatsError(
                f"the index draws hardly any step but those without a next observation or a whole window, "
                f"such as row {rows[refused[0]]}. Delete those rows from it, or build it with --window."
            )
        batch = maker(n, batches.GIVEN, key ^ 1, number * n, rows)
    batch["weights"] = weights.astype(np.float32)
    return batch
