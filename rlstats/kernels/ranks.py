"""Loops over sorted values and their ranks."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from rlstats.kernels.compiler import kernel

Counts = NDArray[np.int64]
Floats = NDArray[np.float64]


@kernel
def thin_out(below: Counts, at_most: Counts, widest_gap: int, kept: Counts) -> int:
    """List in `kept` the fewest points, both ends included, that leave at most `widest_gap` values between."""
    count, last = 1, below.shape[0] - 1
    kept[0] = 0
    for i in range(1, last + 1):
        if i == last or below[i + 1] - at_most[kept[count - 1]] > widest_gap:
            kept[count] = i
            count += 1
    return count


@kernel
def count_bytes(x: NDArray[np.uint8], places: Counts, counts: Counts) -> None:
    """Add column i of `x` to the 256 counts in row `places[i]`, unless that is negative."""
    for row in range(x.shape[0]):
        for i in range(x.shape[1]):
            if places[i] >= 0:
                counts[np.uint64(places[i]), x[row, i]] += 1


@kernel
def count_between(
    x: NDArray[Any],
    places: Counts,
    grids: Floats,
    layout: Counts,
    first_in_cell: NDArray[np.uint16],
    splitters: Floats,
    wanted: NDArray[np.uint8],
    counts: Counts,
    found: NDArray[Any],
    found_ends: Counts,
) -> None:
    """Count each value of column i against the splitters of place `places[i]`, unless that is negative.

    Slot 2k counts the values just below splitter k, and slot 2k + 1 those equal to it. Values in `wanted` slots
    are also copied to `found`, where column i's end at `found_ends[i]`. A grid (origin, cells per unit) gives
    the first candidate; `layout` holds where a place's splitters begin and how far the search must then reach.
    The search takes the same steps for every value, which leaves the processor no branch to guess.
    """
    held, last_cell = np.uint64(0), first_in_cell.shape[1] - 1.0
    for i in range(x.shape[1]):
        place = places[i]
        if place >= 0:
            origin, scale = grids[place, 0], grids[place, 1]
            begin, reach = np.uint64(layout[place, 0]), np.uint64(layout[place, 1])
            for row in range(x.shape[0]):
                value = np.float64(x[row, i])
                cell = (value - origin) * scale
                cell = cell if cell > 0.0 else 0.0
                cell = cell if cell < last_cell else last_cell
                k, step = begin + first_in_cell[np.uint64(place), np.uint32(np.int32(cell))], reach
                while step:
                    k += step * np.uint64(splitters[k + step - np.uint64(1)] < value)
                    step >>= np.uint64(1)
                slot = k + k + np.uint64(splitters[k] == value)
                counts[slot] += 1
                found[held] = x[row, i]
                held += wanted[slot]
        found_ends[i] = held
