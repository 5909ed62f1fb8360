"""One loop that measures how each episode moves."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from rlstats.aliases import Floats, Ints
from rlstats.kernels.compiler import kernel

# What is known of a column beforehand. A change of up to TOLERANCE is no movement.
FLOOR, CEILING, TOLERANCE = range(3)
# Measures of each column of an episode.
LOWEST, HIGHEST, JUMP, CHANGES, RUN, LONGEST_RUN, AT_LIMIT = range(7)
# Counts of each episode.
IDLE, IDLE_RUN, ACTIVE = range(3)
# As in openpi's filter, a shorter pause is part of the motion.
PAUSE = 7
# In tolerances.
_STOP = 30.0


@kernel
def follow_episodes(
    x: NDArray[Any], owners: Ints, actions: int, observed: int, known: Floats, columns: Floats, counts: Ints
) -> None:
    """Add rows 1 and on of `x` to the measures of their `owners`. Row 0 is the one before them.

    The columns of `x` are `actions` actions, observations up to `observed`, and then rewards.
    """
    for row in range(1, x.shape[0]):
        e = owners[row]
        if owners[row - 1] != e:
            for i in range(observed):
                value = np.float64(x[row, i])
                if value == value:
                    columns[e, LOWEST, i] = columns[e, HIGHEST, i] = value
            continue
        changed, moved, inside = 0, 0, 0
        for i in range(actions):
            value = np.float64(x[row, i])
            step = abs(value - np.float64(x[row - 1, i]))
            changed += step != 0.0
            moved += not step <= known[TOLERANCE, i]
            inside += (known[FLOOR, i] < value) & (value < known[CEILING, i])
        # A command that is held at its limits is full effort, and a lone column repeats by chance.
        idle = changed == 0 and inside > 0 and actions > 1
        if not idle and moved == 0:
            stirred = 0
            for i in range(actions, x.shape[1]):
                if not abs(np.float64(x[row, i]) - np.float64(x[row - 1, i])) <= known[TOLERANCE, i]:
                    stirred += 1 if i < observed else x.shape[1]
            idle = 2 * stirred < max(observed - actions, 1)
        run = counts[e, IDLE_RUN] + 1 if idle else 0
        counts[e, IDLE_RUN] = run
        counts[e, IDLE] += PAUSE if run == PAUSE else run > PAUSE
        active = 0.0 if idle else 1.0
        counts[e, ACTIVE] += not idle
        for i in range(observed):
            value = np.float64(x[row, i])
            step = abs(value - np.float64(x[row - 1, i]))
            margin = _STOP * known[TOLERANCE, i]
            low, high, jump = columns[e, LOWEST, i], columns[e, HIGHEST, i], columns[e, JUMP, i]
            columns[e, LOWEST, i] = value if value < low else low
            columns[e, HIGHEST, i] = value if value > high else high
            columns[e, JUMP, i] = step if step > jump else jump
            columns[e, CHANGES, i] += active if step != 0.0 else 0.0
            # At the end of its range, a body rests against a stop.
            free = (known[FLOOR, i] + margin < value) & (value < known[CEILING, i] - margin)
            still = columns[e, RUN, i] + active if (step == 0.0) & free else 0.0
            longest = columns[e, LONGEST_RUN, i]
            columns[e, RUN, i] = still
            columns[e, LONGEST_RUN, i] = still if still > longest else longest
        for i in range(actions):
            value = np.float64(x[row, i])
            at_limit = (value == known[FLOOR, i]) | (value == known[CEILING, i])
            columns[e, AT_LIMIT, i] += active if at_limit else 0.0


@kernel
def digest_rows(
    words: NDArray[np.uint32], owners: Ints, weights: NDArray[np.uint64], digests: NDArray[np.uint64]
) -> None:
    """Stir the first words of each row, one for each of the odd `weights`, into the digest of its owner."""
    for row in range(words.shape[0]):
        total = digests[owners[row]] + np.uint64(1)
        for i in range(weights.shape[0]):
            total += np.uint64(words[row, i]) * weights[i]
        total = (total ^ (total >> np.uint64(31))) * np.uint64(0x9E3779B97F4A7C15)
        digests[owners[row]] = total ^ (total >> np.uint64(29))
