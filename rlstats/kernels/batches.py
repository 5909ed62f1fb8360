"""Choose the steps of a batch, and copy their rows out of tables.

A table has a row, or *slot*, for each step and one more after each episode, for its final observation.
Random numbers are hashes of a key and a counter, so any batch can be made without those before it.
"""

from __future__ import annotations

import math

import numpy as np

from rlstats.aliases import Flags, Floats, Ints
from rlstats.kernels.compiler import kernel
from rlstats.kernels.memory import copy, fill, prefetch

# The columns of `episodes`. Rows count as an index does, and places count the steps that can be drawn.
ROW_END, PLACE_END, FIRST_ROW, FIRST_SLOT, STEPS, FIRST_DRAWN, STOP_DRAWN, REACH = range(8)
# The entries of `settings`. A guide has an entry for each 2 ** shift rows or places.
ROW_SHIFT, PLACE_SHIFT, PLACES, N_STEP, RANK, RANKS = range(6)
# The lines of `picks`, each with an entry for every draw. Each goal adds its own first four.
ROW, SLOT, START, LAST, NEXT, OUTCOME, GOAL_LINES = range(7)
# The columns of `goals`: two cumulative probabilities, and the log of the geometric parameter or else 0.
CURRENT, FUTURE, LOG_GEOMETRIC = range(3)
# The columns of `views`. AT, LOW and HIGH name lines. TARGET and MASK count the bytes of a buffer.
SOURCE, STRIDE, SIZE, AT, LOW, HIGH, BEYOND, OFFSETS, COUNT, IS_RUN, ZERO_PAD, TARGET, MASK = range(13)
IN_ORDER, SHUFFLED, RANDOM, GIVEN = range(4)
REFUSED = -1
CACHE_LINE = 64
# So many cache lines are asked for ahead of their use. A long row's later ones are left to the processor.
_LINES_AHEAD, _LINES_A_ROW = 48, 24


@kernel
def scramble(key: int, counter: int) -> int:
    """SplitMix64's output number `counter`, less its lowest bit."""
    z = np.uint64(key) + np.uint64(counter) * np.uint64(0x9E3779B97F4A7C15)
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return int(np.int64((z ^ (z >> np.uint64(31))) >> np.uint64(1)))


@kernel
def uniform(key: int, counter: int) -> float:
    return (scramble(key, counter) >> 10) * 2.0**-53


@kernel
def uniforms(out: Floats, key: int, batch: int) -> None:
    own = scramble(key, batch)
    for line in range(out.shape[0]):
        for i in range(out.shape[1]):
            out[line, i] = uniform(own, line * out.shape[1] + i)


@kernel
def permute(places: Ints, count: int, key: int) -> None:
    """Map each through one random permutation of `count` numbers: a Feistel network, walked until it fits."""
    bits = 2
    while 1 << 2 * bits < count:
        bits += 1
    mask, height = (1 << bits) - 1, max(((count - 1) >> bits) + 1, 4)
    for i in range(places.shape[0]):
        places[i] = feistel(places[i], bits, mask, height, key)
    for i in range(places.shape[0]):
        while places[i] >= count:
            places[i] = feistel(places[i], bits, mask, height, key)


@kernel
def feistel(number: int, bits: int, mask: int, height: int, key: int) -> int:
    high, low = number >> bits, number & mask
    for turn in range(0, 6, 2):
        low ^= scramble(key, 8 * high + turn) & mask
        high += (scramble(key, 8 * low + turn + 1) >> 32) * height >> 31
        high -= height * (high >= height)
    return high << bits | low


@kernel
def episode_of(episodes: Ints, guides: Ints, settings: Ints, numbering: int, number: int) -> int:
    """`numbering` is ROW_END or PLACE_END."""
    episode: int = guides[numbering, np.uint64(number >> settings[numbering])]
    episode += episodes[np.uint64(episode), numbering] <= number
    while episodes[np.uint64(episode), numbering] <= number:
        episode += 1
    return episode


@kernel
def note(picks: Ints, n: int, at: int, episodes: Ints, episode: int, step: int) -> None:
    """Write the first four lines for one draw or goal."""
    own = np.uint64(episode)
    first = episodes[own, FIRST_SLOT]
    picks[np.uint64(at + ROW * n)] = episodes[own, FIRST_ROW] + step
    picks[np.uint64(at + SLOT * n)] = first + step
    picks[np.uint64(at + START * n)] = first
    picks[np.uint64(at + LAST * n)] = first + episodes[own, STEPS] - 1


@kernel
def future_step(step: int, last: int, log_geometric: float, chance: float) -> int:
    if log_geometric:
        return step + int(min(1 + math.log(1 - chance) / log_geometric, last - step))
    return int(min(step + 1, last) * chance + last * (1 - chance) + 0.5)


@kernel
def choose(
    episodes: Ints, guides: Ints, settings: Ints, goals: Floats, picks: Ints, n: int, mode: int, key: int
) -> int:
    """From the rows or places in the first line of `picks`. NEXT gets the slot that the steps may reach."""
    numbering = ROW_END if mode == GIVEN else PLACE_END
    for i in range(n):
        episode = episode_of(episodes, guides, settings, numbering, picks[i])
        own = episodes[np.uint64(episode)]
        step = picks[i] - own[FIRST_ROW] if mode == GIVEN else picks[i] - own[PLACE_END] + own[STOP_DRAWN]
        if not own[FIRST_DRAWN] <= step < own[STOP_DRAWN]:
            return REFUSED
        note(picks, n, i, episodes, episode, step)
        picks[np.uint64(NEXT * n + i)] = own[FIRST_SLOT] + min(step + settings[N_STEP], own[REACH])
        for goal in range(goals.shape[0]):
            counter, chosen, at = n + 2 * (goal * n + i), episode, step
            kind, chance = uniform(key, counter), uniform(key, counter + 1)
            if kind >= goals[goal, FUTURE]:
                place = min(int(chance * settings[PLACES]), settings[PLACES] - 1)
                chosen = episode_of(episodes, guides, settings, PLACE_END, place)
                at = place - episodes[chosen, PLACE_END] + episodes[chosen, STOP_DRAWN]
            elif kind >= goals[goal, CURRENT]:
                at = future_step(step, own[STOP_DRAWN] - 1, goals[goal, LOG_GEOMETRIC], chance)
            note(picks, n, (GOAL_LINES + 4 * goal) * n + i, episodes, chosen, at)
    return 0


@kernel
def advance(terminals: Flags, picks: Ints, n: int) -> None:
    """Stop NEXT after the first termination. OUTCOME is the number of steps taken, or 0 if there is one."""
    for i in range(n):
        prefetch(np.int64(terminals.ctypes.data) + picks[np.uint64(SLOT * n + i)])
    for i in range(n):
        slot, stop = picks[np.uint64(SLOT * n + i)], picks[np.uint64(NEXT * n + i)]
        outcome = stop - slot
        for at in range(slot, stop):
            if terminals[np.uint64(at)]:
                picks[np.uint64(NEXT * n + i)], outcome = at + 1, 0
                break
        picks[np.uint64(OUTCOME * n + i)] = outcome


@kernel
def ask_for(address: int, size: int) -> None:
    for line in range(address & -CACHE_LINE, address + size, CACHE_LINE):
        prefetch(line)


@kernel
def copy_rows(source: int, stride: int, size: int, slots: Ints, target: int) -> None:
    for i in range(slots.shape[0]):
        # Of a size that is known when compiling, a copy is one instruction and no call.
        if size == 1:
            copy(target + i, source + slots[i] * stride, 1)
        elif size == 4:
            copy(target + 4 * i, source + slots[i] * stride, 4)
        else:
            copy(target + size * i, source + slots[i] * stride, size)


@kernel
def copy_window(view: Ints, offsets: Ints, slot: int, low: int, high: int, target: int, mask: int) -> None:
    size, count = view[SIZE], view[COUNT]
    if view[IS_RUN] and low <= slot + offsets[0] and slot + offsets[count - 1] <= high:
        copy(target, view[SOURCE] + (slot + offsets[0]) * size, count * size)
        if mask:
            fill(mask, 1, count)
        return
    for j in range(count):
        nearest = max(low, min(slot + offsets[j], high))
        is_real = nearest == slot + offsets[j]
        if is_real or not view[ZERO_PAD]:
            copy(target + j * size, view[SOURCE] + nearest * view[STRIDE], size)
        else:
            fill(target + j * size, 0, size)
        if mask:
            fill(mask + j, is_real, 1)


@kernel
def gather(views: Ints, offsets: Ints, picks: Ints, n: int, buffer: int) -> None:
    """A view with no COUNT is one row a draw. Any other is a window, padded outside LOW to HIGH + BEYOND."""
    for number in range(views.shape[0]):
        view = views[number]
        source, stride, size, count = view[SOURCE], view[STRIDE], view[SIZE], view[COUNT]
        slots, own = picks[view[AT] * n : (view[AT] + 1) * n], offsets[view[OFFSETS] :]
        first = source + (own[0] * stride if count else 0)
        wanted = min(size * (count if view[IS_RUN] else 1), _LINES_A_ROW * CACHE_LINE)
        ahead, target = max(_LINES_AHEAD * CACHE_LINE // (wanted + CACHE_LINE), 2), buffer + view[TARGET]
        for i in range(-ahead, n):
            if i + ahead < n:
                ask_for(first + slots[np.uint64(i + ahead)] * stride, wanted)
            if i < 0:
                continue
            if count:
                low, high = picks[view[LOW] * n + i], picks[view[HIGH] * n + i] + view[BEYOND]
                mask = buffer + view[MASK] + i * count if view[MASK] >= 0 else 0
                copy_window(view, own, slots[i], low, high, target + i * count * size, mask)
            else:
                copy_rows(source, stride, size, slots[i : i + 1], target + i * size)


@kernel
def pick(
    episodes: Ints,
    guides: Ints,
    settings: Ints,
    goals: Floats,
    terminals: Flags,
    picks: Ints,
    n: int,
    mode: int,
    key: int,
    position: int,
) -> int:
    """Fill `picks`, or refuse a row that is GIVEN in its first line. An epoch's places start at
    `position`.
    """
    own, places = scramble(key, position), settings[PLACES]
    if mode == RANDOM:
        for i in range(n):
            picks[i] = min(int(uniform(own, i) * places), places - 1)
    elif mode != GIVEN:
        for i in range(n):
            picks[i] = (position + i) * settings[RANKS] + settings[RANK]
        if mode == SHUFFLED:
            permute(picks[:n], places, key)
    if choose(episodes, guides, settings, goals, picks, n, mode, scramble(own, settings[RANK])) == REFUSED:
        return REFUSED
    if settings[N_STEP]:
        advance(terminals, picks, n)
    return 0


@kernel
def gather_aligned(views: Ints, offsets: Ints, n: int, picks: Ints, buffer: Ints) -> int:
    """`gather`, from the first whole cache line of a buffer. Returns how many bytes come before that."""
    address = np.int64(buffer.ctypes.data)
    skipped: int = -address & (CACHE_LINE - 1)
    gather(views, offsets, picks, n, address + skipped)
    return skipped
