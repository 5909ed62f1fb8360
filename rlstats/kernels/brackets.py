"""The loop behind the quantiles of a mixture."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from rlstats.aliases import Floats, Ints
from rlstats.kernels.compiler import kernel


@kernel
def sift(x: NDArray[Any], lows: Floats, highs: Floats, counts: Ints, found: Floats, ends: Ints) -> None:
    """For row i of `x` and each of its brackets (i, j): count the finite values up to the bracket's low end,
    and copy those strictly within it to `found`, where they end at `ends[i, j]`. `found` needs one spare
    place.
    """
    held = np.uint64(0)
    for i in range(x.shape[0]):
        for j in range(lows.shape[1]):
            low, high, count = lows[i, j], highs[i, j], 0
            for top in range(0, x.shape[1] if low < high else 0, 32):
                first, size = np.uint64(top), np.uint64(min(32, x.shape[1] - top))
                within = 0
                for k in range(size):
                    value = x[i, first + k]
                    count += (value <= low) & (value > -np.inf)
                    within += (value > low) & (value < high)
                for k in range(size if within else np.uint64(0)):
                    found[held] = value = x[i, first + k]
                    held += np.uint64((value > low) & (value < high))
            counts[i, j], ends[i, j] = count, held
