"""Loops over sorted values and their ranks."""

import numpy as np
from numpy.typing import NDArray

from rlstats.kernels.compiler import kernel

Counts = NDArray[np.int64]


@kernel
def thin_out(below: Counts, at_most: Counts, widest_gap: int, kept: Counts) -> int:
    """List in `kept` the fewest points, both ends included, that leave at most `widest_gap` values between."""
    count, last = 1, below.shape[0] - 1
    kept[0] = 0
    for i in range(1, last + 1):
        if i == last or below[i + 1] - at_most[kept[count - 1]] > widest_gap:
            kept[count] = i
            count += 1
    return count
