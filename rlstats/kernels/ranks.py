"""Loops over sorted values and their ranks."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from rlstats.aliases import Floats, Ints, Words
from rlstats.kernels.compiler import kernel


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


@kernel
def count_bytes(x: NDArray[np.uint8], places: Ints, counts: Ints) -> None:
    """Add column i of `x` to the 256 counts in row `places[i]`, unless that is negative."""
    for row in range(x.shape[0]):
        for i in range(x.shape[1]):
            if places[i] >= 0:
                counts[np.uint64(places[i]), x[row, i]] += 1


@kernel
def look_up(values: Floats, size: int, middle: float, spread: float, cells: int, out: Words) -> None:
    """The cells of the first `size` values. They widen away from the middle, so that no tail crowds the rest.

    No step's rounding can put a larger value in an earlier cell.
    """
    half = (cells - 1) / 2
    for j in range(np.uint64(size)):
        beyond = half * (spread / (abs(values[j] - middle) + spread))
        cell = beyond if values[j] < middle else 2 * half - beyond
        out[j] = np.int32(cell if cell > 0.0 else 0.0)


@kernel
def count_between(
    x: NDArray[Any],
    repeats: Ints,
    picks: Words,
    sizes: Ints,
    places: Ints,
    grids: Floats,
    layout: Ints,
    first_in_cell: NDArray[np.uint16],
    splitters: Floats,
    wanted: NDArray[np.uint8],
    counts: Ints,
    found: Words,
    values: Floats,
    ks: Words,
) -> None:
    """Count the `sizes[i]` values of flat `x` at `picks[i]` against the splitters of place `places[i]`.

    Slot 2k counts the values just below splitter k, and slot 2k + 1 those equal to it. The picks in `wanted`
    slots go to `found`, one column after another, and `sizes` then says how many. A look-up gives the
    first candidate, and `grids` holds its middle and spread. `layout` holds where a place's splitters begin
    and how far the search must then reach. `repeats` is empty, or as long as `x`.

    A run of values takes each step together, in the scratch arrays `values` and `ks`. That is three times as
    fast as a value at a time, whose loads each wait for the one before.
    """
    held, one = np.uint64(0), np.uint64(1)
    for i in range(sizes.shape[0]):
        place, before = np.uint64(places[i]), held
        for top in range(0, sizes[i], values.shape[0]):
            middle, spread = grids[place, 0], grids[place, 1]
            begin, step = np.uint64(layout[place, 0]), np.uint64(layout[place, 1])
            size, first = np.uint64(min(values.shape[0], sizes[i] - top)), np.uint64(top)
            for j in range(size):
                values[j] = x[picks[i, first + j]]
            look_up(values, int(size), middle, spread, first_in_cell.shape[1], ks)
            for j in range(size):
                ks[j] = begin + first_in_cell[place, ks[j]]
            while step:
                for j in range(size):
                    k = np.uint64(ks[j])
                    ks[j] = k + step * np.uint64(splitters[k + step] <= values[j])
                step >>= one
            for j in range(size):
                k = np.uint64(ks[j])
                ks[j] = k + k + np.uint64(splitters[k] <= values[j]) + np.uint64(splitters[k] < values[j])
            for j in range(size):
                slot, pick = ks[j], picks[i, first + j]
                counts[slot] += repeats[pick] if repeats.shape[0] else 1
                if wanted[slot]:
                    found[held] = pick
                    held += one
        sizes[i] = held - before


@kernel
def deal_out(found: NDArray[Any], places: Ints, sizes: Ints, cursors: Ints, out: NDArray[Any]) -> None:
    """Copy the i-th run of `found`, `sizes[i]` long, to `out` at `places[i]`'s cursor, and advance it."""
    source = np.uint64(0)
    for i in range(places.shape[0]):
        target, size = np.uint64(cursors[places[i]]), np.uint64(sizes[i])
        for j in range(size):
            out[target + j] = found[source + j]
        cursors[places[i]] += sizes[i]
        source += size


@kernel
def sift(x: NDArray[Any], lows: Floats, highs: Floats, counts: Ints, found: Floats, ends: Ints) -> None:
    """For row i of `x` and each of its brackets (i, j): count the finite values up to the bracket's low end,
    and copy those strictly within it to `found`, where they end at `ends[i, j]`. `found` needs one spare
    place.
    """
    held = np.uint64(0)
    for i in range(x.shape[0]):
        for j in range(lows.shape[1]):
            low, high, count = lows[i, j], highs[i, j], 0
            for top in range(0, x.shape[1] if low < high else 0, 32):
                first, size = np.uint64(top), np.uint64(min(32, x.shape[1] - top))
                within = 0
                for k in range(size):
                    value = x[i, first + k]
                    count += (value <= low) & (value > -np.inf)
                    within += (value > low) & (value < high)
                for k in range(size if within else np.uint64(0)):
                    found[held] = value = x[i, first + k]
                    held += np.uint64((value > low) & (value < high))
            counts[i, j], ends[i, j] = count, held
