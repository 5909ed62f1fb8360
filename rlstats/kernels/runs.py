"""Moments of many short runs of rows. The sweep for whole tables costs too much to set up for each."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from rlstats.aliases import Floats, Ints
from rlstats.kernels.compiler import kernel

# The rows of a run are folded side by side into at most this many lanes. It is also the widest row.
RUN_LANES = 256
# It bounds the cancellation in sums that are shifted by a piece's first row.
PIECE_ROWS = 4096
_UNROLL = 4


@kernel
def _sweep(x: NDArray[Any], at: int, size: int, lanes: int, sums: Floats, ends: NDArray[Any]) -> None:
    """Add `size` values to the lanes in turn. `sums` holds their shifts, then both sums; `ends` the
    extremes.
    """
    for _ in range(size // (_UNROLL * lanes)):
        for j in range(lanes):
            shift, first, second = sums[j], sums[RUN_LANES + j], sums[2 * RUN_LANES + j]
            for r in range(_UNROLL):
                deviation = x[np.uint64(at + r * lanes + j)] - shift
                first += deviation
                second += deviation * deviation
            sums[RUN_LANES + j], sums[2 * RUN_LANES + j] = first, second
        for j in range(lanes):
            low, high = ends[j], ends[RUN_LANES + j]
            for r in range(_UNROLL):
                value = x[np.uint64(at + r * lanes + j)]
                low = low if low < value else value
                high = high if high > value else value
            ends[j], ends[RUN_LANES + j] = low, high
        at += _UNROLL * lanes
    left = size % (_UNROLL * lanes)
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
            while 2 * fold * width <= RUN_LANES and 8 * _UNROLL * fold <= rows:
                for j in range(fold * width):
                    twin = np.uint64(fold * width + j)
                    sums[twin], ends[twin], ends[np.uint64(RUN_LANES) + twin] = sums[j], ends[j], ends[j]
                fold *= 2
            for j in range(fold * width):
                sums[RUN_LANES + j] = sums[2 * RUN_LANES + j] = 0.0
            _sweep(x, at, rows * width, fold * width, sums, ends)
            while fold > 1:
                fold //= 2
                for j in range(fold * width):
                    sums[RUN_LANES + j] += sums[np.uint64(RUN_LANES + fold * width + j)]
                    sums[2 * RUN_LANES + j] += sums[np.uint64(2 * RUN_LANES + fold * width + j)]
                    ends[j] = min(ends[j], ends[np.uint64(fold * width + j)])
                    ends[RUN_LANES + j] = max(
                        ends[RUN_LANES + j], ends[np.uint64(RUN_LANES + fold * width + j)]
                    )
            for c in range(width):
                offset = sums[RUN_LANES + c] / rows
                m2 = sums[2 * RUN_LANES + c] - sums[RUN_LANES + c] * offset
                state[0, out], state[1, out], state[2, out] = rows, sums[c], offset
                state[3, out], state[4, out], state[5, out] = (
                    0.0 if m2 < 0.0 else m2,
                    ends[c],
                    ends[RUN_LANES + c],
                )
                places[out] = columns[c] + shifts[run]
                out += np.uint64(1)
            row += rows
