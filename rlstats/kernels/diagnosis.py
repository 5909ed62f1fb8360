"""The loops of `check`: how each episode moves, which values are outliers, and which fills a column."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from rlstats.aliases import Floats, Ints
from rlstats.kernels.compiler import kernel

# The rows of `known`: each column's minimum and maximum in the dataset, and its tolerance.
# A change of up to TOLERANCE is no movement.
FLOOR, CEILING, TOLERANCE = range(3)
# The measures of each column of an episode: its extremes, its largest step, how many steps change it, the
# present and the longest run of steps that do not, and how many steps it spends at FLOOR or CEILING.
LOWEST, HIGHEST, JUMP, CHANGES, RUN, LONGEST_RUN, AT_LIMIT = range(7)
# The counts of each episode: steps in pauses, steps in the present idle run, and steps that are not idle.
IDLE, IDLE_RUN, ACTIVE = range(3)
# As in openpi's filter, a shorter pause is part of the motion.
PAUSE = 7
# A value within this many tolerances of FLOOR or CEILING is taken to rest against a stop.
_STOP = 30.0
_ROWS_AT_ONCE = 128


@kernel
def mark_pauses(
    x: NDArray[Any], owners: Ints, actions: int, observed: int, known: Floats, active: Floats, counts: Ints
) -> None:
    """Set `active` to 0 or 1 for rows 1 and on of `x`, and count them for their `owners`.

    Row 0 is the one before them. The columns are `actions` actions, observations up to `observed`, then
    rewards.
    """
    for row in range(1, x.shape[0]):
        e = owners[row]
        if owners[row - 1] != e:
            continue
        changed, moved, inside = False, False, False
        for i in range(actions):
            value = np.float64(x[row, i])
            step = abs(value - np.float64(x[row - 1, i]))
            changed |= step != 0.0
            moved |= not step <= known[TOLERANCE, i]
            inside |= (known[FLOOR, i] < value) & (value < known[CEILING, i])
            if changed and moved:
                break
        # A command that is held at its limits is full effort, and a lone column repeats by chance.
        idle = not changed and inside and actions > 1
        if not idle and not moved:
            stirred = 0
            for i in range(actions, x.shape[1]):
                if not abs(np.float64(x[row, i]) - np.float64(x[row - 1, i])) <= known[TOLERANCE, i]:
                    stirred += 1 if i < observed else x.shape[1]
            idle = 2 * stirred < max(observed - actions, 1)
        run = counts[e, IDLE_RUN] + 1 if idle else 0
        counts[e, IDLE_RUN] = run
        counts[e, IDLE] += PAUSE if run == PAUSE else int(run > PAUSE)
        counts[e, ACTIVE] += 0 if idle else 1
        active[row] = 0.0 if idle else 1.0


@kernel
def follow_columns(x: NDArray[Any], owners: Ints, active: Floats, known: Floats, columns: Floats) -> None:
    """Add rows 1 and on of `x` to the measures of their `owners`."""
    start = 1
    while start < x.shape[0]:
        # A column at a time keeps its measures in registers, and a few rows at a time keep `x` in the cache.
        e, stop = owners[start], start + 1
        while stop < min(x.shape[0], start + _ROWS_AT_ONCE) and owners[stop] == e:
            stop += 1
        first = start + 1 if owners[start - 1] != e else start
        for i in range(columns.shape[2]):
            floor, ceiling, margin = known[FLOOR, i], known[CEILING, i], _STOP * known[TOLERANCE, i]
            low, high, jump = columns[e, LOWEST, i], columns[e, HIGHEST, i], columns[e, JUMP, i]
            changes, run = columns[e, CHANGES, i], columns[e, RUN, i]
            longest, at_limit = columns[e, LONGEST_RUN, i], columns[e, AT_LIMIT, i]
            value = np.float64(x[first - 1, i])
            low, high = value if value < low else low, value if value > high else high
            for row in range(np.uint64(first), np.uint64(stop)):
                before, value = value, np.float64(x[row, np.uint64(i)])
                low, high = value if value < low else low, value if value > high else high
                if value == before:
                    # At the end of its range, a body rests against a stop.
                    run = run + active[row] if floor + margin < value < ceiling - margin else 0.0
                    longest = max(longest, run)
                else:
                    jump = abs(value - before) if abs(value - before) > jump else jump
                    changes, run = changes + active[row], 0.0
                if (value == floor) | (value == ceiling):
                    at_limit += active[row]
            columns[e, LOWEST, i], columns[e, HIGHEST, i], columns[e, JUMP, i] = low, high, jump
            columns[e, CHANGES, i], columns[e, RUN, i] = changes, run
            columns[e, LONGEST_RUN, i], columns[e, AT_LIMIT, i] = longest, at_limit
        start = stop


@kernel
def digest_rows(
    words: NDArray[np.uint32], owners: Ints, weights: NDArray[np.uint64], digests: NDArray[np.uint64]
) -> None:
    """Hash the first `len(weights)` words of each row into the digest of its episode. The weights are odd."""
    for row in range(words.shape[0]):
        total = digests[owners[row]] + np.uint64(1)
        for i in range(weights.shape[0]):
            total += np.uint64(words[row, i]) * weights[i]
        total = (total ^ (total >> np.uint64(31))) * np.uint64(0x9E3779B97F4A7C15)
        digests[owners[row]] = total ^ (total >> np.uint64(29))


@kernel
def find_outliers(x: NDArray[Any], bounds: Floats, at: Ints, excess: Floats) -> int:
    """List the finite values whose (x - shift) / divisor + offset is outside low to high. Return how many.

    `bounds` has the rows low, high, shift, divisor and offset. `at` gets each value's flat position, and
    `excess` how far it lies above high, or with a minus below low.
    """
    count = 0
    for row in range(x.shape[0]):
        for i in range(x.shape[1]):
            value = np.float64(x[row, i])
            scaled = (value - bounds[2, i]) / bounds[3, i] + bounds[4, i]
            if (scaled < bounds[0, i] or scaled > bounds[1, i]) and abs(value) < np.inf:
                at[count] = row * x.shape[1] + i
                excess[count] = scaled - (bounds[0, i] if scaled < bounds[0, i] else bounds[1, i])
                count += 1
    return count


@kernel
def vote(x: NDArray[Any], step: int, columns: Ints, leaders: Floats, leads: Ints) -> None:
    """Run Boyer and Moore's vote over every `step`-th row. A value with a majority ends as the leader."""
    for row in range(0, x.shape[0], step):
        for i in range(x.shape[1]):
            column, value = np.uint64(columns[i]), np.float64(x[row, i])
            lead = leads[column]
            leader = value if lead == 0 else leaders[column]
            leaders[column] = leader
            leads[column] = lead + (1 if value == leader else -1)
