"""The loops that find where an episode rests. NaN stands for a value that is not known."""

from __future__ import annotations

import numpy as np

from rlstats.aliases import Floats, Ints
from rlstats.kernels.compiler import kernel

# The rows of `kinds`: each column's field, and whether it is a reward or flag, or shows what the agent does.
FIELD, IS_EVENT, IS_OWN = range(3)
# The rows of `known` that `add_changes` fills: a column's extremes, its least and its largest change, the
# sums of its squared first and second differences, and how many changes are the least one, or turn back.
LOW, HIGH, LEAST, MOST, SQUARES, BENDS, TICKS, UNDONE = range(8)
# Those that `find_limits` fills: the step of a quantized column, where a column rests, its noise, how far
# from there it has moved, and whether it moves at all. The last row is room to work in.
TICK, LEVEL, NOISE, MOVED, IS_MOVING, _SPARE, KNOWN_ROWS = range(8, 15)
# What `find_limits` returns.
STILL, RESTLESS, MOVES = range(3)

# A rest has at least this many steps. Their median is where each column rests.
SHORTEST_REST = 5
# The noise at rest is measured over this many steps.
NOISE_STEPS = 24
# The median size of a second difference of normal noise, in standard deviations.
_MEDIAN_BEND = 1.65
# A column has moved once it leaves its rest by this share of its range, clipped to 8 to 50 times its noise.
_MOVED_SHARE, _MOVED_LEAST, _MOVED_MOST = 0.01, 8, 50
# A simulator has no noise, and settles for ever. This share of a column's range is taken for its noise.
_LEAST_NOISE = 1e-5
# Actions that vary at rest by more than this share of their range are exploring, and not jittering.
_MOST_NOISE = 0.02
# A column with less than this share of its field's widest range, and within this much noise, never moves.
_MINOR_SHARE, _MINOR_NOISE = 0.02, 40


@kernel
def add_changes(known: Floats, rows: Floats) -> None:
    """Add a run of rows to `known`, which begins as zeros with LOW and LEAST at inf and HIGH at -inf."""
    low, high, least, most = known[LOW], known[HIGH], known[LEAST], known[MOST]
    squares, bends, ticks, undone = known[SQUARES], known[BENDS], known[TICKS], known[UNDONE]
    for row in range(rows.shape[0]):
        now, before = rows[row], rows[max(row - 1, 0)]
        for i in range(rows.shape[1]):
            value, size = now[i], abs(now[i] - before[i])
            size = size if size > 0 else 0.0
            low[i], high[i] = value if value < low[i] else low[i], value if value > high[i] else high[i]
            least[i], most[i] = min(least[i], size if size > 0 else np.inf), max(most[i], size)
            squares[i] += size * size
    for row in range(1, rows.shape[0]):
        now, before, earlier = rows[row], rows[row - 1], rows[max(row - 2, 0)]
        for i in range(rows.shape[1]):
            change, last = now[i] - before[i], before[i] - earlier[i]
            bend = (change - last) ** 2
            bends[i] += bend if (bend > 0) & (row > 1) else 0.0
            ticks[i] += 1.0 if 20 * abs(abs(change) - least[i]) < least[i] else 0.0
            undone[i] += 1.0 if change * last < 0 else 0.0


@kernel
def _insert(ordered: Floats, count: int, value: float) -> None:
    """Put a value among the first `count`, which are in ascending order."""
    while count > 0 and ordered[count - 1] > value:
        ordered[count], count = ordered[count - 1], count - 1
    ordered[count] = value


@kernel
def _widest(values: Floats, fields: Ints) -> None:
    """Replace each value with the largest among the columns of its field."""
    for i in range(1, values.shape[0]):
        values[i] = max(values[i], values[i - 1]) if fields[i] == fields[i - 1] else values[i]
    for i in range(values.shape[0] - 2, -1, -1):
        values[i] = values[i + 1] if fields[i] == fields[i + 1] else values[i]


@kernel
def _is_switch(low: float, high: float) -> int:
    """Return whether both extremes are among -1, 0 and 1, as those of a gripper's command are."""
    return 1 if low * abs(low) == low and high * abs(high) == high else 0


@kernel
def _find_ticks(known: Floats, kinds: Ints) -> None:
    """Fill the row TICK, which is 0 for a column that is not quantized."""
    least, tick, sibling = known[LEAST], known[TICK], known[_SPARE]
    for i in range(known.shape[1]):
        # A move at one speed has a least step too, but it takes no larger ones, and does not flicker.
        is_uneven = known[MOST, i] > 1.9 * least[i] or known[UNDONE, i] > 1
        is_quantized = known[HIGH, i] - known[LOW, i] > 16 * least[i] and known[TICKS, i] > 2 and is_uneven
        tick[i] = sibling[i] = least[i] if is_quantized else 0.0
    # A joint that hardly moves has the same kind of encoder as the others.
    _widest(sibling, kinds[FIELD])
    for i in range(known.shape[1]):
        low, high = known[LOW, i], known[HIGH, i]
        is_alike = least[i] <= 3 * sibling[i] and (known[UNDONE, i] > 0 or high - low > least[i])
        if (is_alike or abs(least[i] - sibling[i]) < sibling[i] / 20) and not _is_switch(low, high):
            tick[i] = least[i]
        tick[i] = 0.0 if kinds[IS_EVENT, i] else tick[i]


@kernel
def _jitter(edge: Floats, i: int, roughness: float, ordered: Floats) -> float:
    """Return a column's noise in the rows at one end. `roughness` is that of the whole episode."""
    count, near = edge.shape[0] - 2, 0.0
    for row in range(count):
        bend = abs((edge[row + 2, i] - edge[row + 1, i]) - (edge[row + 1, i] - edge[row, i]))
        _insert(ordered, row, bend if bend > 0 else 0.0)
        near = ordered[(row + 1) // 2] if row < NOISE_STEPS // 2 - 2 else near
    # Half of the steps may understate the noise by chance, and all of them may take in the move.
    jitter = float(min(max(ordered[count // 2], near), 4 * near)) / _MEDIAN_BEND
    # So few steps give a poor estimate, so the whole episode's is used where the two are alike.
    return roughness if jitter > roughness / 8 else jitter


@kernel
def find_limits(known: Floats, kinds: Ints, room: Floats, edge: Floats, steps: int) -> int:
    """Fill the rest of `known` from the rows at one end, and return STILL, RESTLESS or MOVES.

    `room` has `NOISE_STEPS` values, and one more for each column.
    """
    _find_ticks(known, kinds)
    widest, jitters, own, own_span, moving = known[_SPARE], room[NOISE_STEPS:], 0, -np.inf, 0.0
    for i in range(edge.shape[1]):
        widest[i] = known[HIGH, i] - known[LOW, i]
    _widest(widest, kinds[FIELD])
    for i in range(edge.shape[1]):
        for row in range(SHORTEST_REST):
            _insert(room, row, edge[row, i] if edge[row, i] < np.inf else np.inf)
        known[LEVEL, i] = room[SHORTEST_REST // 2] if room[SHORTEST_REST // 2] < np.inf else np.nan
        low, high, is_event = known[LOW, i], known[HIGH, i], kinds[IS_EVENT, i] > 0
        span, jitter = high - low, _jitter(edge, i, np.sqrt(known[BENDS, i] / 6 / (steps - 2)), room)
        noise = max(jitter, known[TICK, i], _LEAST_NOISE * span)
        moved = min(max(0.0 if is_event else _MOVED_SHARE * span, _MOVED_LEAST * noise), _MOVED_MOST * noise)
        is_minor = span <= min(_MINOR_SHARE * widest[i], _MINOR_NOISE * jitter) and not _is_switch(low, high)
        known[NOISE, i], known[MOVED, i] = noise, moved
        known[IS_MOVING, i] = 1.0 if span > moved and not is_minor and not is_event else 0.0
        moving += known[IS_MOVING, i]
        if kinds[IS_OWN, i]:
            _insert(jitters, own, jitter)
            own, own_span = own + 1, max(own_span, span)
    if moving == 0:
        return STILL
    return (
        RESTLESS if (jitters[(own - 1) // 2] + jitters[own // 2]) / 2 > _MOST_NOISE * own_span >= 0 else MOVES
    )


@kernel
def first_to_leave(known: Floats, watched: Floats, rows: Floats) -> int:
    """Return the first row on which a watched column is away from its rest, or else the number of rows."""
    first = rows.shape[0]
    for i in range(rows.shape[1]):
        for row in range(first if watched[i] and known[HIGH, i] >= known[LOW, i] else 0):
            if not abs(rows[row, i] - known[LEVEL, i]) <= known[MOVED, i]:
                first = row
                break
    return int(first)


@kernel
def find_onset(known: Floats, room: Floats, rows: Floats) -> int:
    """Return the row on which a move began. `room` has two values for each column.

    The move is plain by the last row. It is followed back into the noise, and from there as far again as it
    took to grow fourfold, since a smooth start lies hidden for about that long.
    """
    count, width = rows.shape
    half, levels, noises, farthest, longest = count // 2 + 1, room[:width], room[width:], 0.0, 1
    for i in range(width):
        # The first half tells the level better than a few steps did, and shows noise that wanders slowly.
        middle, slope, squares, centre = 0.0, 0.0, 0.0, (half - 1) / 2
        for row in range(half):
            away = rows[row, i] - known[LEVEL, i]
            middle, slope = middle + away, slope + (row - centre) * away
        middle, slope = middle / half, slope / (half * (half * half - 1) / 12)
        for row in range(half):
            squares += (rows[row, i] - known[LEVEL, i] - middle - slope * (row - centre)) ** 2
        noises[i] = levels[i] = np.nan
        if known[IS_MOVING, i] and squares >= 0:
            noises[i] = max(known[NOISE, i], 1.5 * np.sqrt(squares / half))
            levels[i] = min(max(middle, -noises[i]), noises[i])
        distance = abs(rows[count - 1, i] - known[LEVEL, i] - levels[i]) / noises[i]
        farthest = distance if distance > farthest else farthest
    for i in range(width):
        last = (rows[count - 1, i] - known[LEVEL, i] - levels[i]) / noises[i]
        if abs(last) >= min(max(farthest / 4, 4.0), 12.0):
            faint = plain = count
            for back in range(count):
                distance = (
                    np.sign(last) * (rows[count - 1 - back, i] - known[LEVEL, i] - levels[i]) / noises[i]
                )
                plain = min(plain, back) if distance <= 4 else plain
                if distance <= 1.01:
                    faint = back
                    break
            longest = max(longest, 2 * faint - plain)
    return int(count - longest)
