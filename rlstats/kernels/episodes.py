"""Loops that must stop at the end of an episode."""

import numpy as np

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
