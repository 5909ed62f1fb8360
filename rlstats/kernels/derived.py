"""Loops that turn stored rows into what a model sees: returns, action chunks and normalized values."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from rlstats.aliases import Floats, Ints
from rlstats.kernels.compiler import interpretable_kernel, kernel


@interpretable_kernel
def run_returns(rewards: Floats, ends: Ints, gamma: float, carry: Floats, returns: Floats) -> None:
    """Overwrite each reward with the running return R <- gamma * R + r, and sum those before each of `ends`.

    `carry` holds both sums of the episode under way, from one call to the next.
    """
    running, total, start = carry[0], carry[1], 0
    for episode in range(ends.shape[0] + 1):
        stop = ends[episode] if episode < ends.shape[0] else rewards.shape[0]
        for row in range(np.uint64(start), np.uint64(stop)):
            total += rewards[row]
            running = gamma * running + rewards[row]
            rewards[row] = running
        if episode < ends.shape[0]:
            returns[episode] = total
            running, total, start = 0.0, 0.0, stop
    carry[0], carry[1] = running, total


@kernel
def action_chunks(
    actions: Floats, starts: Ints, lasts: Ints, bases: Floats, stride: int, out: Floats
) -> None:
    """Fill in one column's chunks: out[i, h] = actions[starts[i] + h * stride] - bases[i].

    Past row `lasts[i]`, which ends the episode, that row is repeated.
    """
    horizon = np.uint64(out.shape[1])
    for i in range(out.shape[0]):
        start, base = np.uint64(starts[i]), bases[i]
        # Apart, so that consecutive steps are loaded as vectors.
        if stride == 1:
            within = min(horizon, np.uint64(lasts[i] - starts[i] + 1))
            for h in range(within):
                out[i, h] = actions[start + h] - base
        else:
            within = min(horizon, np.uint64((lasts[i] - starts[i]) // stride + 1))
            for h in range(within):
                out[i, h] = actions[start + h * np.uint64(stride)] - base
        for h in range(within, horizon):
            out[i, h] = actions[np.uint64(lasts[i])] - base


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
