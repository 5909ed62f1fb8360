"""The loops of `check`: how each episode moves, which values are outliers, and which fills a column."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from rlstats.aliases import Floats, Ints
from rlstats.kernels.compiler import kernel

# The measures of each column of an episode: its extremes, the sums of its distances from its first value and
# of their squares, the sum of its squared changes, and its largest change.
LOWEST, HIGHEST, SUM, SQUARES, CHANGES, JUMP = range(6)
# The rows of `usual`: the range that most episodes keep to, the largest change that is no movement, and the
# weight of a column in an episode's pace.
FLOOR, CEILING, TOLERANCE, WEIGHT = range(4)
# The rows of `motion`: whether a step is idle, how far it goes, and how far the last `GLIDE_STEPS` went.
IDLE, PACE, GLIDE = range(3)
GLIDE_STEPS = 4
# The runs of each column of an episode: the present and the longest run of steps that do not change it, and
# how many steps it spends at its own extremes, where those reach FLOOR or CEILING.
RUN, LONGEST_RUN, AT_LIMIT = range(3)
# A value within this many tolerances of FLOOR or CEILING is taken to rest against a stop.
_STOP = 30.0


@kernel
def measure_columns(x: NDArray[Any], bounds: Ints, measures: Floats) -> None:
    """Fill `measures`, which is zeros of shape (episodes, 6, columns). Episode e begins at `bounds[e]`."""
    for e in range(bounds.shape[0] - 1):
        first, own = x[bounds[e]], measures[e]
        low, high, sums, squares = own[LOWEST], own[HIGHEST], own[SUM], own[SQUARES]
        changes, jumps = own[CHANGES], own[JUMP]
        for i in range(x.shape[1]):
            low[i] = high[i] = first[i]
        for row in range(bounds[e] + 1, bounds[e + 1]):
            now, before = x[row], x[row - 1]
            for i in range(x.shape[1]):
                value = np.float64(now[i])
                away, change = value - first[i], abs(value - before[i])
                low[i], high[i], jumps[i] = min(low[i], value), max(high[i], value), max(jumps[i], change)
                sums[i] += away
                squares[i] += away * away
                changes[i] += change * change


@kernel
def follow_steps(
    x: NDArray[Any], bounds: Ints, actions: int, seen: int, usual: Floats, motion: Floats
) -> None:
    """Fill `motion`, which is zeros of shape (3, rows).

    The columns are `actions` actions, observations up to `seen`, and then rewards. PACE leaves out the column
    that moves most, so that it shows only what several columns do at once.
    """
    tolerance, weights = usual[TOLERANCE], usual[WEIGHT]
    for e in range(bounds.shape[0] - 1):
        for row in range(bounds[e] + 1, bounds[e + 1]):
            now, before, earlier = x[row], x[row - 1], x[max(row - GLIDE_STEPS, bounds[e])]
            pace, most, glide = 0.0, 0.0, 0.0
            for i in range(seen):
                step = abs(np.float64(now[i]) - before[i]) * weights[i]
                pace, most = pace + step, max(most, step)
                glide += abs(np.float64(now[i]) - earlier[i]) * weights[i]
            motion[PACE, row], motion[GLIDE, row] = pace - most, glide
            changed, moved, inside = False, False, False
            for i in range(actions):
                changed |= now[i] != before[i]
                moved |= abs(np.float64(now[i]) - before[i]) > tolerance[i]
                inside |= (usual[FLOOR, i] < now[i]) & (now[i] < usual[CEILING, i])
                if changed and moved:
                    break
            # A command that is held at its limits is full effort, and a lone column repeats by chance.
            idle = not changed and inside and actions > 1
            if not idle and not moved:
                stirred = 0
                for i in range(actions, x.shape[1]):
                    if abs(np.float64(now[i]) - before[i]) > tolerance[i]:
                        stirred += 1 if i < seen else x.shape[1]
                idle = 2 * stirred < max(seen - actions, 1)
            motion[IDLE, row] = 1.0 if idle else 0.0


@kernel
def count_runs(
    x: NDArray[Any], bounds: Ints, idle: Floats, usual: Floats, ends: Floats, runs: Floats
) -> None:
    """Fill `runs`, which is zeros of shape (episodes, 3, columns), given `measures` as `ends`.

    Steps that are idle do not count.
    """
    floor, ceiling, tolerance = usual[FLOOR], usual[CEILING], usual[TOLERANCE]
    for e in range(bounds.shape[0] - 1):
        low, high = ends[e, LOWEST], ends[e, HIGHEST]
        run, longest, at_limit = runs[e, RUN], runs[e, LONGEST_RUN], runs[e, AT_LIMIT]
        for row in range(bounds[e] + 1, bounds[e + 1]):
            now, before, active = x[row], x[row - 1], 1.0 - idle[row]
            for i in range(x.shape[1]):
                if now[i] != before[i]:
                    run[i] = 0.0
                    continue
                value, margin = np.float64(now[i]), _STOP * tolerance[i]
                # At the end of its range, a body rests against a stop.
                run[i] = run[i] + active if floor[i] + margin < value < ceiling[i] - margin else 0.0
                longest[i] = max(longest[i], run[i])
                if value == low[i] <= floor[i] or value == high[i] >= ceiling[i]:
                    at_limit[i] += active


@kernel
def line_up(commands: Floats, reached: Floats, fit: Floats) -> None:
    """Fill `fit` with the cosine of `commands[:, t]` and `reached[:, t + shift]`, for shifts around 0.

    Both have a row for each column. `fit` is zeros of shape (3, shifts), and its last two rows are spare.
    """
    (width, steps), count = commands.shape, fit.shape[1]
    most, products, own, theirs = count // 2, fit[0], fit[1], fit[2]
    for i in range(width):
        for step in range(steps):
            first, stop = max(most - step, 0), min(count, most + steps - step)
            command, sums, others = commands[i, step], products[first:stop], reached[i, step + first - most :]
            for shift in range(stop - first):
                sums[shift] += command * others[shift]
    # A shift leaves out steps at both ends. The sums grow from the largest shifts inwards, so none cancels.
    for side in (-1, 1):
        ours, others_squared, done = 0.0, 0.0, 0
        for size in range(most, -1, -1):
            for step in range(done, steps - size):
                here, there = (step, steps - 1 - step) if side > 0 else (steps - 1 - step, step)
                for i in range(width):
                    ours, others_squared = (
                        ours + commands[i, here] ** 2,
                        others_squared + reached[i, there] ** 2,
                    )
            own[most + side * size], theirs[most + side * size], done = ours, others_squared, steps - size
    for shift in range(count):
        length = np.sqrt(own[shift] * theirs[shift])
        products[shift] = products[shift] / length if length > 0 else 0.0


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
            is_open = leads[column] == 0
            leaders[column] = value if is_open else leaders[column]
            leads[column] += 1 if is_open | (value == leaders[column]) else -1
