"""The arithmetic of `Normalizer` in one pass, with the same bits."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from rlstats.kernels.compiler import kernel

SHIFT, DIVISOR, OFFSET, LOW, HIGH = range(5)


@kernel
def normalize(values: NDArray[Any], table: NDArray[np.float64], out: NDArray[Any]) -> int:
    """Return how many values were clipped, or -1 if a value or a result is not finite.

    The arrays are flat. The columns of `table` repeat along them, and are enough for the loop to vectorize.
    """
    clipped, broken, lanes = 0, False, table.shape[1]
    for start in range(0, values.shape[0], lanes):
        for lane in range(np.uint64(min(lanes, values.shape[0] - start))):
            at = np.uint64(start) + np.uint64(lane)
            value = values[at]
            free = (np.float64(value) - table[SHIFT, lane]) / table[DIVISOR, lane] + table[OFFSET, lane]
            low, high = table[LOW, lane], table[HIGH, lane]
            result = low if free < low else free
            result = high if result > high else result
            out[at] = result
            clipped += result != free
            broken |= (free - free != 0) | (out[at] - out[at] != 0)
    return -1 if broken else clipped


@kernel
def returns_to_go(rewards: NDArray[np.float64], lasts: NDArray[np.bool_], gamma: float, carry: float) -> None:
    """Overwrite each reward with G <- r + gamma * G, backwards. `carry` is the G after the last row."""
    for row in range(rewards.shape[0] - 1, -1, -1):
        carry = rewards[row] if lasts[row] else rewards[row] + gamma * carry
        rewards[row] = carry
