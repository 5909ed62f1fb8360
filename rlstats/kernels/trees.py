"""A sum tree and a minimum tree over the same leaves, with eight children to a node: one cache line.

`sums` and `minima` hold the levels above the leaves, lowest first. Level k begins at `starts[k]` and is
padded to a multiple of eight; the last level is the root. A parent is always recomputed from its children,
left to right, so rounding cannot accumulate and any reader can check a parent bit for bit. The minimum is
over positive leaves, and infinite where there is none.

The arrays may come from a damaged file, so no value read from them is trusted as a position.
"""

import numpy as np

from rlstats.aliases import Floats, Ints
from rlstats.kernels.compiler import kernel

FAN = 8
# A batch moves one level at a time, in tiles whose nodes stay in the first-level cache.
TILE = 256
# What `assign` and `draw` return, other than the position of a row that they refuse.
DONE, DAMAGED = -1, -2


@kernel
def group_sum(nodes: Floats, at: int) -> float:
    total: float = nodes[np.uint64(at)]
    for i in range(1, FAN):
        total += nodes[np.uint64(at + i)]
    return total


@kernel
def group_minimum(nodes: Floats, at: int) -> float:
    # As unsigned integers less one, positive floats keep their order and both zeros come after them. That
    # spares the branches, which no predictor can learn.
    infinity = np.float64(np.inf).view(np.uint64)
    least = infinity - np.uint64(1)
    for i in range(FAN):
        least = min(least, np.float64(nodes[np.uint64(at + i)]).view(np.uint64) - np.uint64(1))
    return float(np.uint64(least + np.uint64(1)).view(np.float64))


@kernel
def summarize(child_sums: Floats, child_minima: Floats, sums: Floats, minima: Floats) -> None:
    """Fill a run of parents from a run of children that is eight times as long."""
    for i in range(child_sums.shape[0] // FAN):
        sums[i] = group_sum(child_sums, i * FAN)
        minima[i] = group_minimum(child_minima, i * FAN)


@kernel
def preload(nodes: Floats, start: int, rows: Ints, shift: int, sink: Floats) -> None:
    """Load one value for each row. So short a loop keeps many cache misses in flight at once."""
    total = 0.0
    for i in range(rows.shape[0]):
        total += nodes[np.uint64(start + (rows[i] >> shift if shift >= 0 else rows[i] << -shift))]
    sink[0] = total


@kernel
def step_down(
    nodes: Floats, start: int, end: int, prefix: Floats, at: Ints, mass: Floats, own: Floats
) -> int:
    """Move each draw from its node to the first child whose running sum exceeds its mass."""
    for i in range(at.shape[0]):
        if start + at[i] * FAN >= end:
            return DAMAGED
    preload(nodes, start, at, -3, prefix)
    prefix[0] = 0.0
    for i in range(at.shape[0]):
        first = start + at[i] * FAN
        # Rounding may have left the mass at or past the node's sum. Stopping short of that sum keeps the
        # draw away from empty children at the end.
        below_own = np.uint64(np.float64(own[i]).view(np.uint64) - np.uint64(1)).view(np.float64)
        wanted = min(mass[i], below_own)
        running, child = 0.0, 0
        for j in range(FAN - 1):
            running += nodes[np.uint64(first + j)]
            prefix[j + 1] = running
            child += running <= wanted
        chosen = nodes[np.uint64(first + child)]
        if running + nodes[np.uint64(first + FAN - 1)] != own[i] or not chosen > 0.0:
            return DAMAGED
        at[i], mass[i], own[i] = at[i] * FAN + child, wanted - prefix[np.uint64(child)], chosen
    return DONE


@kernel
def descend(leaves: Floats, sums: Floats, starts: Ints, scratch: Floats, rows: Ints, table: Floats) -> int:
    """Find the row of each mass in `table[0]`, and put its leaf in `table[2]`."""
    top = starts.shape[0] - 2
    for first in range(0, rows.shape[0], TILE):
        at, mass, own = rows[first : first + TILE], table[0][first:], table[2][first:]
        for i in range(at.shape[0]):
            at[i], own[i] = 0, sums[starts[top]]
        for level in range(top - 1, -1, -1):
            if step_down(sums, starts[level], starts[level + 1], scratch, at, mass, own) != DONE:
                return DAMAGED
        if step_down(leaves, 0, leaves.shape[0], scratch, at, mass, own) != DONE:
            return DAMAGED
    return DONE


@kernel
def draw(leaves: Floats, sums: Floats, starts: Ints, scratch: Floats, rows: Ints, table: Floats) -> int:
    """Draw one row from each of as many equal slices of the total, shuffled, with its leaf in `table[2]`.

    `table[:2]` comes in as uniform numbers in [0, 1).
    """
    n = rows.shape[0]
    total = sums[starts[starts.shape[0] - 2]]
    for i in range(n):
        table[0, i] = (i + table[0, i]) / n * total
    if descend(leaves, sums, starts, scratch, rows, table) != DONE:
        return DAMAGED
    for i in range(1, n):
        j = min(int(table[1, i] * (i + 1)), i)
        rows[i], rows[j] = rows[j], rows[i]
        table[2, i], table[2, j] = table[2, j], table[2, i]
    return DONE


@kernel
def check_paths(
    leaves: Floats, sums: Floats, minima: Floats, starts: Ints, scratch: Floats, rows: Ints
) -> int:
    """Refuse barred rows, and damage on their paths, which recomputing the parents would cover up."""
    preload(leaves, 0, rows, 0, scratch)
    preload(sums, 0, rows, 3, scratch)
    preload(minima, 0, rows, 3, scratch)
    for i in range(rows.shape[0]):
        first, parent = rows[i] & -FAN, np.uint64(rows[i] >> 3)
        if group_sum(leaves, first) != sums[parent] or group_minimum(leaves, first) != minima[parent]:
            return DAMAGED
        if np.float64(leaves[np.uint64(rows[i])]).view(np.int64) < 0:
            return i
    for level in range(1, starts.shape[0] - 1):
        below, start, shift = starts[level - 1], starts[level], 3 * level + 3
        parents = (start - below) // FAN
        if parents > rows.shape[0]:
            preload(sums, start, rows, shift, scratch)
            preload(minima, start, rows, shift, scratch)
        for i in range(min(rows.shape[0], parents)):
            node = rows[i] >> shift if parents > rows.shape[0] else i
            first, parent = below + node * FAN, np.uint64(start + node)
            if group_sum(sums, first) != sums[parent] or group_minimum(minima, first) != minima[parent]:
                return DAMAGED
    return DONE


@kernel
def store(
    leaves: Floats, sums: Floats, minima: Floats, starts: Ints, scratch: Floats, rows: Ints, values: Floats
) -> None:
    """Set leaves, the last of a repeated row winning, and recompute their ancestors."""
    for first in range(0, rows.shape[0], TILE):
        tile = rows[first : first + TILE]
        for i in range(tile.shape[0]):
            leaves[np.uint64(tile[i])] = values[np.uint64(first + i)]
        for i in range(tile.shape[0]):
            node = tile[i] >> 3
            sums[np.uint64(node)] = group_sum(leaves, node * FAN)
            minima[np.uint64(node)] = group_minimum(leaves, node * FAN)
        for level in range(1, starts.shape[0] - 1):
            below, start, shift = starts[level - 1], starts[level], 3 * level + 3
            parents = (start - below) // FAN
            # Near the root a level has fewer nodes than the tile has rows, so all of it is recomputed.
            for i in range(min(tile.shape[0], parents)):
                node = tile[i] >> shift if parents > tile.shape[0] else i
                sums[np.uint64(start + node)] = group_sum(sums, below + node * FAN)
                minima[np.uint64(start + node)] = group_minimum(minima, below + node * FAN)


@kernel
def assign(
    leaves: Floats,
    sums: Floats,
    minima: Floats,
    starts: Ints,
    scratch: Floats,
    size: int,
    rows: Ints,
    values: Floats,
) -> int:
    """Call `store`, or else change nothing and return DAMAGED or the position of an absent or barred row."""
    for i in range(rows.shape[0]):
        if not 0 <= rows[i] < size:
            return i
    for first in range(0, rows.shape[0], TILE):
        verdict = check_paths(leaves, sums, minima, starts, scratch, rows[first : first + TILE])
        if verdict != DONE:
            return verdict if verdict == DAMAGED else first + verdict
    store(leaves, sums, minima, starts, scratch, rows, values)
    return DONE


@kernel
def summarize_segments(
    leaves: Floats, sums: Floats, minima: Floats, starts: Ints, ends: Ints, out: Floats
) -> None:
    """Put in `out` the sum and the smallest positive leaf of each run of rows."""
    for segment in range(ends.shape[0]):
        low, high, level = ends[segment - 1] if segment else 0, ends[segment], -1
        total, least = 0.0, np.inf
        while low < high:
            if low % FAN == 0 and high % FAN == 0:
                low, high, level = low // FAN, high // FAN, level + 1
                continue
            if low % FAN:
                node, low = low, low + 1
            else:
                node = high = high - 1
            mass = leaves[node] if level < 0 else sums[starts[level] + node]
            if mass > 0:
                total, least = total + mass, min(least, mass if level < 0 else minima[starts[level] + node])
        out[0, segment], out[1, segment] = total, least
