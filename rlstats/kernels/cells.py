"""Place values in the cells of even grids, a grid for each column.

Cells are a power of two wide, so placing rounds nothing. Rows are folded side by side into lanes, as in the
sweep for the moments: the arithmetic runs in vectors, and only the look-ups go one by one.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from rlstats.aliases import Ints
from rlstats.kernels.compiler import kernel

Reals = NDArray[Any]
Words = NDArray[np.uint32]

# The first and the last cell of a grid take what lies outside it, and what is not finite.
CELLS = 16384
LANES = 256
# The rows of two scratch arrays, each LANES long: `reals`, of the dtype of the values, and `words`.
SCALE, ORIGIN = range(2)
CELL, GRID, COLUMN, OFFSET = range(4)
# Wider rows go in strips, whose counts stay in the cache.
_WIDEST, _STRIP = 32, 16
_UNROLL = 8


@kernel
def lay_lanes(x: Reals, first: int, places: Ints, grids: Reals, reals: Reals, words: Words) -> int:
    """Prepare for the strip of columns from `first` on. Returns its width."""
    width = x.shape[1]
    strip = width if width <= _WIDEST else _STRIP if first + _STRIP < width else width - first
    lane = 0
    for row in range(LANES // strip):
        for column in range(first, first + strip):
            place = places[column]
            reals[SCALE, lane], reals[ORIGIN, lane] = grids[SCALE, place], grids[ORIGIN, place]
            words[GRID, lane], words[COLUMN, lane] = place * CELLS, column
            words[OFFSET, lane] = row * width + column
            lane += 1
    return strip


@kernel
def locate(x: Reals, top: int, first: int, strip: int, reals: Reals, words: Words) -> int:
    """Find the cells of as many rows from `top` on as the lanes hold. Returns the lanes that they fill."""
    real, width = x.dtype.type, x.shape[1]
    rows = LANES // strip if top + LANES // strip < x.shape[0] else x.shape[0] - top
    runs, length = (1, rows * strip) if strip == width else (rows, strip)
    for run in range(runs):
        source, lanes = np.uint64((top + run) * width + first), np.uint64(run * strip)
        for j in range(np.uint64(length)):
            value, lane = x[0, source + j], lanes + j  # Past the row's end come the next rows.
            scaled = value * reals[SCALE, lane]
            # A tiny negative value lies below zero even if the product underflows.
            cell = np.floor(scaled if scaled != 0 else value) - reals[ORIGIN, lane]
            cell = cell if cell > 0 else real(0)
            cell = cell if cell < CELLS - 1 else real(CELLS - 1)
            words[CELL, lane] = words[GRID, lane] + np.int32(cell)
    return rows * strip


@kernel
def count_cells(
    x: Reals, repeats: Ints, places: Ints, grids: Reals, reals: Reals, words: Words, counts: Ints
) -> None:
    """Add column i of `x` to grid `places[i]` of the flat `counts`. `repeats` is empty, or as long as flat
    `x`.
    """
    first = 0
    while first < x.shape[1]:
        strip = lay_lanes(x, first, places, grids, reals, words)
        for top in range(0, x.shape[0], LANES // strip):
            size, done = locate(x, top, first, strip, reals, words), 0
            if repeats.shape[0] == 0:
                done = size - size % _UNROLL
                for lane in range(0, done, _UNROLL):
                    for k in range(_UNROLL):
                        counts[words[CELL, np.uint64(lane + k)]] += 1
            for lane in range(done, size):
                times = repeats[top * x.shape[1] + words[OFFSET, lane]] if repeats.shape[0] else 1
                counts[words[CELL, lane]] += times
        first += strip


@kernel
def pick_from_cells(
    x: Reals,
    places: Ints,
    grids: Reals,
    reals: Reals,
    words: Words,
    marked: NDArray[np.uint8],
    picks: Words,
    sizes: Ints,
) -> None:
    """Append to `picks[i]`, which holds `sizes[i]`, where in flat `x` column i falls in `marked` cells."""
    first = 0
    while first < x.shape[1]:
        strip = lay_lanes(x, first, places, grids, reals, words)
        for top in range(0, x.shape[0], LANES // strip):
            size = locate(x, top, first, strip, reals, words)
            for start in range(0, size, _UNROLL):
                # Lanes past the end hold cells from before, which cost a second look at most.
                hit = 0
                for k in range(_UNROLL):
                    hit |= marked[words[CELL, np.uint64(start + k)]]
                if hit:
                    stop = start + _UNROLL if start + _UNROLL < size else size
                    for lane in range(np.uint64(start), np.uint64(stop)):
                        column = words[COLUMN, lane]
                        picks[column, np.uint64(sizes[column])] = top * x.shape[1] + words[OFFSET, lane]
                        sizes[column] += marked[words[CELL, lane]]
        first += strip
