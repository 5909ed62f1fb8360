"""The loops behind exact quantiles.

Values are placed in the cells of even grids, one grid for each column. Cells are a power of two wide, so
placing rounds nothing. Several rows lie side by side in "lanes", as in the sweep for the moments: the
arithmetic runs in vectors, and only the look-ups go one by one.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from rlstats.aliases import Flags, Ints, Words
from rlstats.kernels.compiler import kernel

Reals = NDArray[Any]
Bytes = NDArray[np.uint8]


# The first and the last cell of a grid take what lies outside it, and what is not finite.
# With a power of two, the tied values of all columns would compete for the same few lines of the cache.
CELLS = 16384 + 16
LANES = 512
# The rows of two scratch arrays, each LANES long: `reals`, of the dtype of the values, and `words`.
SCALE, ORIGIN, BOUNDS = range(3)
CELL, GRID, PLACE, OFFSET = range(4)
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
            words[GRID, lane], words[PLACE, lane] = place * CELLS, place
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
    """Add column i of `x` to grid `places[i]` of the flat `counts`.

    `repeats` says how often each value of the flat `x` counts. If it is empty, each counts once.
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
    x: Reals, places: Ints, grids: Reals, reals: Reals, words: Words, marked: Bytes, picks: Words
) -> int:
    """List the values that fall in `marked` cells, or all if that is empty. Return how many they are.

    `picks[0]` gets their positions in the flat `x`, and `picks[1]` the places of their columns.
    """
    first, found, takes_all = 0, 0, marked.shape[0] == 0
    while first < x.shape[1]:
        strip = strip_from(first, x.shape[1])
        fold = lay_lanes(x, first, strip, places, grids, reals, words)
        for top in range(0, x.shape[0], fold):
            size = locate(x, top, fold, first, strip, reals, words)
            for start in range(0, size, _UNROLL):
                # Lanes past the end hold cells from before, which cost a second look at most.
                hit = 0
                if not takes_all:
                    for k in range(_UNROLL):
                        hit |= marked[words[CELL, np.uint64(start + k)]]
                if hit or takes_all:
                    for lane in range(np.uint64(start), np.uint64(min(start + _UNROLL, size))):
                        picks[0, np.uint64(found)] = top * x.shape[1] + words[OFFSET, lane]
                        picks[1, np.uint64(found)] = words[PLACE, lane]
                        found += 1 if takes_all else marked[words[CELL, lane]]
        first += strip
    return found


@kernel
def count_in_gaps(
    x: Reals,
    repeats: Ints,
    picks: Words,
    size: int,
    starts: Ints,
    edges: Reals,
    keep: Flags,
    counts: Ints,
    values: Reals,
    spans: Words,
) -> int:
    """Count the first `size` picks of the flat `x`, each at the last of its column's edges that it reaches.

    The edges of place p begin at `starts[p]`. The picks at edges with `keep` move to the front of `picks`,
    and their number is returned. Many values take each step of the binary search together, in the scratch
    arrays `values` and `spans`. That is three times as fast as one at a time, where each load waits.
    """
    kept = 0
    for top in range(0, size, LANES):
        first, lanes, longest = np.uint64(top), np.uint64(min(LANES, size - top)), 0
        for j in range(lanes):
            place = picks[1, first + j]
            values[j], spans[0, j], spans[1, j] = x[picks[0, first + j]], starts[place], starts[place + 1] - 1
            longest |= starts[place + 1] - 1 - starts[place]
        step = 1
        while 2 * step <= longest:
            step *= 2
        while step:
            for j in range(lanes):
                edge = spans[0, j]
                ahead = min(np.uint32(edge + step), spans[1, j])
                spans[0, j] = ahead if edges[ahead] <= values[j] else edge
            step >>= 1
        for j in range(lanes):
            edge, pick = spans[0, j], picks[0, first + j]
            counts[edge] += repeats[pick] if repeats.shape[0] else 1
            if keep[edge]:
                picks[0, kept], picks[1, kept] = pick, picks[1, first + j]
                kept += 1
    return kept


@kernel
def deal_out(values: Reals, places: NDArray[np.uint16], cursors: Ints, out: Reals) -> None:
    """Copy each value to `out` at the cursor of its place, and advance that cursor."""
    for i in range(values.shape[0]):
        out[cursors[places[i]]] = values[i]
        cursors[places[i]] += 1


@kernel
def count_bytes(x: Bytes, places: Ints, counts: Ints) -> None:
    """Add column i of `x` to the 256 counts in row `places[i]`, unless that is negative."""
    for row in range(x.shape[0]):
        for i in range(x.shape[1]):
            if places[i] >= 0:
                counts[np.uint64(places[i]), x[row, i]] += 1


@kernel
def thin_out(below: Ints, at_most: Ints, widest_gap: int, kept: Ints) -> int:
    """List in `kept` the fewest points, ends included, that leave at most `widest_gap` values between."""
    count, last = 1, below.shape[0] - 1
    kept[0] = 0
    for i in range(1, last + 1):
        if i == last or below[i + 1] - at_most[kept[count - 1]] > widest_gap:
            kept[count] = i
            count += 1
    return count
