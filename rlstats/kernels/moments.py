"""Count, mean, M2, minimum and maximum: one sweep over a table, and Chan's merge.

A state is a float64 array of shape (6, columns). The mean is kept as a sum of two floats, because at epoch
timestamps the rounding of a single float would swamp the differences between the means that get merged.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from rlstats.aliases import Floats, Ints
from rlstats.kernels.compiler import interpretable_kernel, kernel

Table = NDArray[Any]

COUNT, MEAN, RESIDUAL, M2, MIN, MAX = range(6)

# Narrow rows are folded side by side into about this many lanes, so that any width fills the vector units.
LANES = 512
# Rows taken per visit to a lane's sums, which keeps the sweep bound by arithmetic instead of by stores.
UNROLL = 8
# A sweep's depth bounds both the cancellation in its shifted sums and the 32-bit sums of squared bytes.
DEPTH = 4096


@kernel
def absorb(state: Floats, column: int, n: float, mean: float, residual: float, m2: float) -> None:
    """Add `n` values whose mean is `mean + residual` to one column, by Chan's formula."""
    held = state[COUNT, column]
    if n == 0.0:
        return
    total = held + n
    other, other_residual, share = state[MEAN, column], state[RESIDUAL, column], held / total
    if held > n:
        # Step from the heavier side, so that the step is small and so is its rounding.
        mean, other, residual, other_residual, share = other, mean, other_residual, residual, n / total
    if held > 0.0:
        delta = (other - mean) + (other_residual - residual)
        residual += delta * share
        m2 += state[M2, column] + delta * (delta * (held * (n / total)))
    rounded = mean + residual
    taken = rounded - mean
    state[COUNT, column] = total
    state[MEAN, column] = rounded
    state[RESIDUAL, column] = (mean - (rounded - taken)) + (residual - taken)
    state[M2, column] = m2


@kernel
def widen(state: Floats, column: int, low: float, high: float) -> None:
    # Adding zero turns -0.0 into 0.0, whose sign would otherwise depend on the order of the rows.
    if low < state[MIN, column]:
        state[MIN, column] = low + 0.0
    if high > state[MAX, column]:
        state[MAX, column] = high + 0.0


@interpretable_kernel
def merge_states(state: Floats, other: Floats, columns: Ints) -> None:
    """Merge column i of `other` into column `columns[i]` of `state`."""
    for i in range(columns.shape[0]):
        c = columns[i]
        absorb(state, c, other[COUNT, i], other[MEAN, i], other[RESIDUAL, i], other[M2, i])
        widen(state, c, other[MIN, i], other[MAX, i])


@kernel
def sweep(x: Table, at: int, stride: int, depth: int, lanes: int, sums: Table, ends: Table) -> None:
    """Find each lane's first value, the sums of the deviations from it and of their squares, and its
    extremes.
    """
    # Without these casts numba would widen bytes to 64 bits, at a third of the speed.
    summed = sums.dtype.type
    # Unsigned indices spare numba's wrap-around of negative ones, which would stop vectorization.
    for j in range(lanes):
        sums[j] = ends[j] = ends[LANES + j] = x[np.uint64(at + j)]
        sums[LANES + j] = sums[2 * LANES + j] = 0
    for _ in range(depth // UNROLL):
        for j in range(lanes):
            shift, value = sums[j], x[np.uint64(at + j)]
            s1 = summed(value - shift)
            s2 = summed(s1 * s1)
            for r in range(1, UNROLL):
                value = x[np.uint64(at + r * stride + j)]
                deviation = summed(value - shift)
                s1 = summed(s1 + deviation)
                s2 = summed(s2 + summed(deviation * deviation))
            sums[LANES + j] += s1
            sums[2 * LANES + j] += s2
        # Apart from the wider sums, the extremes fill whole vectors. They start from the stored ones, since a
        # comparison at the end would compile to a masked store, which is slow on AMD.
        for j in range(lanes):
            low, high = ends[j], ends[LANES + j]
            for r in range(UNROLL):
                value = x[np.uint64(at + r * stride + j)]
                low = low if low < value else value
                high = high if high > value else value
            ends[j], ends[LANES + j] = low, high
        at += UNROLL * stride
    for _ in range(depth % UNROLL):
        for j in range(lanes):
            value = x[np.uint64(at + j)]
            deviation = value - sums[j]
            sums[LANES + j] += deviation
            sums[2 * LANES + j] += deviation * deviation
            ends[j] = value if value < ends[j] else ends[j]
            ends[LANES + j] = value if value > ends[LANES + j] else ends[LANES + j]
        at += stride


@interpretable_kernel
def accumulate(state: Floats, sums: Table, ends: Table, columns: Ints, x: Table) -> int:
    """Add the flat table `x`, whose column i is column `columns[i]` of `state`.

    `sums` (3 * LANES; float64, or int32 for bytes) and `ends` (2 * LANES, the dtype of `x`) are scratch.
    Returns 0, leaving `state` spoilt, if a value is not finite or its square overflows.
    """
    width = columns.shape[0]
    row, rows = 0, x.shape[0] // width
    while row < rows:
        # The built-in `min` and `max` would each take numba 50 ms to compile, wherever they stand.
        fold = np.maximum(1, np.minimum(LANES // width, (rows - row) // UNROLL))
        fold -= fold % (32 if fold >= 32 else 8 if fold >= 8 else 1)
        depth = np.minimum(DEPTH, (rows - row) // fold)
        for first in range(0, width, LANES):
            strip = np.minimum(LANES, width - first)
            sweep(x, row * width + first, fold * width, depth, fold * strip, sums, ends)
            for c in range(strip):
                origin = np.float64(sums[c])
                low, high, offsets, m2 = ends[c], ends[LANES + c], 0.0, 0.0
                for f in range(fold):
                    j = c + f * strip
                    offsets += (sums[j] - origin) * depth + sums[LANES + j]
                offset = offsets / (fold * depth)
                for f in range(fold):
                    j = c + f * strip
                    step = sums[LANES + j] / depth
                    apart = ((sums[j] - origin) + step) - offset
                    m2 += (sums[2 * LANES + j] - sums[LANES + j] * step) + apart * apart * depth
                    low = ends[j] if ends[j] < low else low
                    high = ends[LANES + j] if ends[LANES + j] > high else high
                if not m2 < np.inf:
                    return 0
                column = columns[first + c]
                absorb(state, column, np.float64(fold * depth), origin, offset, m2 if m2 > 0.0 else 0.0)
                widen(state, column, np.float64(low), np.float64(high))
        row += fold * depth
    return 1


# For groups there is a second sweep, since the one above costs too much to set up for each short run.
# The rows of a run are folded side by side into at most this many lanes. It is also the widest row.
RUN_LANES = 256
# It bounds the cancellation in sums that are shifted by a piece's first row.
PIECE_ROWS = 4096
_RUN_UNROLL = 4


@kernel
def _sweep_run(x: NDArray[Any], at: int, size: int, lanes: int, sums: Floats, ends: NDArray[Any]) -> None:
    """Add `size` values to the lanes in turn.

    `sums` holds the lanes' shifts, then both their sums. `ends` holds their extremes.
    """
    for _ in range(size // (_RUN_UNROLL * lanes)):
        for j in range(lanes):
            shift, first, second = sums[j], sums[RUN_LANES + j], sums[2 * RUN_LANES + j]
            for r in range(_RUN_UNROLL):
                deviation = x[np.uint64(at + r * lanes + j)] - shift
                first += deviation
                second += deviation * deviation
            sums[RUN_LANES + j], sums[2 * RUN_LANES + j] = first, second
        for j in range(lanes):
            low, high = ends[j], ends[RUN_LANES + j]
            for r in range(_RUN_UNROLL):
                value = x[np.uint64(at + r * lanes + j)]
                low = low if low < value else value
                high = high if high > value else value
            ends[j], ends[RUN_LANES + j] = low, high
        at += _RUN_UNROLL * lanes
    left = size % (_RUN_UNROLL * lanes)
    while left > 0:
        for j in range(min(left, lanes)):
            value = x[np.uint64(at + j)]
            deviation = value - sums[j]
            sums[RUN_LANES + j] += deviation
            sums[2 * RUN_LANES + j] += deviation * deviation
            ends[j] = min(value, ends[j])
            ends[RUN_LANES + j] = max(value, ends[RUN_LANES + j])
        at, left = at + lanes, left - lanes


@kernel
def summarize_runs(
    x: NDArray[Any],
    columns: Ints,
    stops: Ints,
    shifts: Ints,
    sums: Floats,
    ends: NDArray[Any],
    state: Floats,
    places: Ints,
) -> None:
    """Fill `state` with the moments of each column of each piece, and `places` with `columns + shifts[run]`.

    `x` is a flat table whose runs end at the rows `stops`, and a run is cut into pieces of `PIECE_ROWS`.
    `sums` (3 * RUN_LANES) and `ends` (2 * RUN_LANES, the dtype of `x`) are scratch.
    """
    width, row, out = columns.shape[0], 0, np.uint64(0)
    for run in range(stops.shape[0]):
        while row < stops[run]:
            rows, fold, at = min(PIECE_ROWS, stops[run] - row), 1, row * width
            for c in range(width):
                sums[c] = ends[c] = ends[RUN_LANES + c] = x[np.uint64(at + c)]
            while 2 * fold * width <= RUN_LANES and 8 * _RUN_UNROLL * fold <= rows:
                for j in range(fold * width):
                    twin = np.uint64(fold * width + j)
                    sums[twin], ends[twin], ends[np.uint64(RUN_LANES) + twin] = sums[j], ends[j], ends[j]
                fold *= 2
            for j in range(fold * width):
                sums[RUN_LANES + j] = sums[2 * RUN_LANES + j] = 0.0
            _sweep_run(x, at, rows * width, fold * width, sums, ends)
            while fold > 1:
                fold //= 2
                for j in range(fold * width):
                    sums[RUN_LANES + j] += sums[np.uint64(RUN_LANES + fold * width + j)]
                    sums[2 * RUN_LANES + j] += sums[np.uint64(2 * RUN_LANES + fold * width + j)]
                    ends[j] = min(ends[j], ends[np.uint64(fold * width + j)])
                    high = ends[np.uint64(RUN_LANES + fold * width + j)]
                    ends[RUN_LANES + j] = max(ends[RUN_LANES + j], high)
            for c in range(width):
                offset = sums[RUN_LANES + c] / rows
                m2 = sums[2 * RUN_LANES + c] - sums[RUN_LANES + c] * offset
                state[COUNT, out], state[MEAN, out], state[RESIDUAL, out] = rows, sums[c], offset
                state[M2, out] = 0.0 if m2 < 0.0 else m2
                state[MIN, out], state[MAX, out] = ends[c], ends[RUN_LANES + c]
                places[out] = columns[c] + shifts[run]
                out += np.uint64(1)
            row += rows
