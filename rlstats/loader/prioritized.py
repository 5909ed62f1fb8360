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
"""Draws rows, given how many, the random numbers, and the batch's number in the schedule of beta."""


class CountedRandom(NamedTuple):
    """Stands in for a NumPy generator, which would take longer to seed than the batch takes to draw."""

    key: int
    batch: int

    def random(self, *, out: Floats) -> None:
        batches.uniforms(out, self.key, self.batch)


def prioritized_batch(maker: BatchMaker, draw: DrawRows, n: int, key: int, number: int) -> Batch:
    """Return a batch of an index's draws. A step that the loader cannot serve is replaced by another draw."""
    draws = draw(n, CountedRandom(key, number), number)
    rows, weights, attempt = draws.rows, draws.weights, 0
    while not (batch := maker(n, batches.GIVEN, key ^ 1, number * n, rows)):
        refused = np.flatnonzero(~maker.picker.admits(rows))
        if attempt == _MOST_TRIES:
            raise RlstatsError(
                "the index draws hardly any step but those without a next observation or a whole window, "
                f"such as row {rows[refused[0]]}. Delete those rows from it, or build it with --window."
            )
        count = min(len(refused) + (8 << attempt), _MOST_DRAWS)
        more = draw(count, CountedRandom(key + 2 + attempt, number), number)
        good = np.flatnonzero(maker.picker.admits(more.rows))[: len(refused)]
        rows[refused[: len(good)]], weights[refused[: len(good)]] = more.rows[good], more.weights[good]
        attempt += 1
    batch["weights"] = weights.astype(np.float32)
    return batch
