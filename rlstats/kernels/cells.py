"""Place values in the cells of even grids, a grid for each column.

Cells are a power of two wide, so placing rounds nothing. Rows are folded side by side into lanes, as in the
sweep for the moments: the arithmetic runs in vectors, and only the look-ups go one by one.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from rlstats.aliases import Ints, Words
from rlstats.kernels.compiler import kernel

Reals = NDArray[Any]


# The first and the last cell of a grid take what lies outside it, and what is not finite.
# With a power of two, the tied values of all columns would compete for the same few lines of the cache.
CELLS = 16384 + 16
LANES = 512
# The rows of two scratch arrays, each LANES long: `reals`, of the dtype of the values, and `words`.
SCALE, ORIGIN, BOUNDS = range(3)
CELL, GRID, COLUMN, OFFSET = range(4)
# Wider rows go in strips, whose counts stay in the cache.
_WIDEST, _STRIP = 32, 16
_UNROLL = 8


@kernel
def strip_from(first: int, width: int) -> int:
    return width if width <= _WIDEST else _STRIP if first + _STRIP < width else width - first


@kernel
def lay_lanes(
    x: Reals, first: int, strip: int, places: Ints, grids: Reals, reals: Reals, words: Words
) -> int:
    """Prepare for the strip of columns from `first` on. Returns how many rows the lanes hold."""
    width, lane, fold = x.shape[1], 0, LANES // strip // _UNROLL * _UNROLL
    reals[BOUNDS, 0], reals[BOUNDS, 1] = 0, CELLS - 1
    for row in range(fold):
        for column in range(first, first + strip):
            place = places[column]
            reals[SCALE, lane], reals[ORIGIN, lane] = grids[SCALE, place], grids[ORIGIN, place]
            words[GRID, lane], words[COLUMN, lane] = place * CELLS, column
            words[OFFSET, lane] = row * width + column
            lane += 1
    return fold


@kernel
def locate(x: Reals, top: int, fold: int, first: int, strip: int, reals: Reals, words: Words) -> int:
    """Find the cells of a strip in `fold` rows from `top` on. Returns the lanes that they fill."""
    width = x.shape[1]
    rows = fold if top + fold < x.shape[0] else x.shape[0] - top
    # Not constants, or the compiler would trade two quick instructions below for five.
    low, high = reals[BOUNDS, 0], reals[BOUNDS, 1]
    runs, length = (1, rows * strip) if strip == width else (rows, strip)
    for run in range(runs):
        source, lanes = np.uint64((top + run) * width + first), np.uint64(run * strip)
        for j in range(np.uint64(length)):
            value, lane = x[0, source + j], lanes + j  # Past the row's end come the next rows.
            scaled = value * reals[SCALE, lane]
            # A tiny negative value lies below zero even if the product underflows.
            cell = np.floor(scaled if scaled != 0 else value) - reals[ORIGIN, lane]
            cell = cell if cell > low else low
            cell = cell if cell < high else high
            words[CELL, lane] = words[GRID, lane] + np.int32(cell)
    return rows * strip


@kernel
def count_cells(
    x: Reals, repeats: Ints, places: Ints, grids: Reals, reals: Reals, words: Words, counts: NDArray[Any]
) -> None:
    """Add column i of `x` to grid `places[i]` of the flat `counts`. `repeats` is empty, or as long as flat
    `x`.
    """
    first = 0
    while first < x.shape[1]:
        strip = strip_from(first, x.shape[1])
        fold = lay_lanes(x, first, strip, places, grids, reals, words)
        for top in range(0, x.shape[0], fold):
            size, done = locate(x, top, fold, first, strip, reals, words), 0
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
        strip = strip_from(first, x.shape[1])
        fold = lay_lanes(x, first, strip, places, grids, reals, words)
        for top in range(0, x.shape[0], fold):
            size = locate(x, top, fold, first, strip, reals, words)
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
