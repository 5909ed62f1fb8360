"""Loops that look for values which do not belong."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from rlstats.aliases import Floats, Ints
from rlstats.kernels.compiler import kernel

SHIFT, DIVISOR, OFFSET, LOW, HIGH = range(5)
# Beyond this, a sum of squares may not fit float64.
LARGEST = 1e145


@kernel
def find_strays(x: NDArray[Any], bounds: Floats, counts: Ints, excess: Floats, where: Ints) -> int:
    """Count the values whose (x - shift) / divisor + offset is below low (counts[0]) or above high ([1]).

    `bounds` has those five numbers for each column. Each row's `excess` becomes the farthest that it strays,
    or 0, and `where` that column. NaN and what is beyond `LARGEST` never stray. Returns the number of strays.
    """
    total = 0
    for row in range(x.shape[0]):
        worst, place = 0.0, 0
        for i in range(x.shape[1]):
            value = np.float64(x[row, i])
            # The very steps of a normalizer, so that a value which lands on a bound is not taken to cross it.
            scaled = (value - bounds[SHIFT, i]) / bounds[DIVISOR, i] + bounds[OFFSET, i]
            under, over = bounds[LOW, i] - scaled, scaled - bounds[HIGH, i]
            beyond = under if under > over else over
            if beyond > 0.0 and abs(value) < LARGEST:
                counts[0 if under > over else 1, i] += 1
                total += 1
                if beyond > worst:
                    worst, place = beyond, i
        excess[row], where[row] = worst, place
    return total


@kernel
def vote(x: NDArray[Any], step: int, columns: Ints, leaders: Floats, leads: Ints) -> None:
    """Boyer and Moore's majority vote, over every `step`-th row. A majority ends as the leader."""
    for row in range(0, x.shape[0], step):
        for i in range(x.shape[1]):
            column, value = np.uint64(columns[i]), np.float64(x[row, i])
            lead = leads[column]
            leader = value if lead == 0 else leaders[column]
            leaders[column] = leader
            leads[column] = lead + (1 if value == leader else -1)
