"""Choose the steps of a batch, and copy their rows out of tables.

A table has a row, or *slot*, for each step and one more after each episode, for its final observation.
Random numbers are hashes of a key and a counter, so any batch can be made without those before it.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from rlstats.aliases import Flags, Floats, Ints
from rlstats.kernels.compiler import Kernel, kernel

# The columns of `episodes`. Rows count as an index does, and places count the steps that can be drawn.
ROW_END, PLACE_END, FIRST_ROW, FIRST_SLOT, STEPS, FIRST_DRAWN, STOP_DRAWN, TRANSITIONS = range(8)
# The entries of `settings`. A guide has an entry for each 2 ** shift rows or places.
ROW_SHIFT, PLACE_SHIFT, PLACES, N_STEP, RANK, RANKS = range(6)
# The lines of `picks`, each with an entry for every draw. Each goal adds its own first four.
ROW, SLOT, START, LAST, NEXT, OUTCOME, GOAL_LINES = range(7)
# The columns of `goals`: two cumulative probabilities, and the log of the geometric parameter or else 0.
CURRENT, FUTURE, LOG_GEOMETRIC = range(3)
# The columns of `views`. AT, LOW and HIGH name lines. TARGET and MASK are offsets into a buffer.
# PREFETCH bytes from the address PREFETCH_AT are loaded ahead of their use, which may serve later views too.
SOURCE, STRIDE, SIZE, AT, LOW, HIGH, BEYOND, OFFSETS, COUNT, IS_RUN, ZERO_PAD, TARGET, MASK = range(13)
PREFETCH_AT, PREFETCH = 13, 14
IN_ORDER, SHUFFLED, RANDOM, GIVEN = range(4)
REFUSED = -1
CACHE_LINE = 64
# Draws are gathered so many at a time, which keeps their rows in the cache from one view to the next.
_TILE = 64


class Instruction(Kernel[..., None]):
    """A processor instruction that kernels call like a function. It takes addresses, and checks nothing.

    The decorated function gets llvmlite's builder and the arguments, as 64-bit integers.
    """

    def twin(self, decorate: Callable[[Any], Any]) -> Any:
        from numba import extending, types

        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            self.python(builder, *arguments)
            return context.get_dummy_value()

        if self.python.__code__.co_argcount == 2:
            return extending.intrinsic(lambda _, a: (types.void(types.int64), generate))
        return extending.intrinsic(lambda _, a, b, c: (types.void(*[types.int64] * 3), generate))


def _pointer(builder: Any, address: Any) -> Any:
    from llvmlite import ir

    return builder.inttoptr(address, ir.IntType(8).as_pointer())


@Instruction
def prefetch(builder: Any, address: Any) -> None:
    """Start to load a cache line, without waiting for it."""
    from llvmlite import ir
    from numba.core import cgutils

    pointer, word = _pointer(builder, address), ir.IntType(32)
    kind = ir.FunctionType(ir.VoidType(), [pointer.type, word, word, word])
    function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
    builder.call(function, [pointer, word(0), word(2), word(1)])  # To read, into the second level, data.


@Instruction
def copy(builder: Any, target: Any, source: Any, size: Any) -> None:
    from numba.core import cgutils

    cgutils.raw_memcpy(builder, _pointer(builder, target), _pointer(builder, source), size, 1)


@Instruction
def fill(builder: Any, target: Any, byte: Any, size: Any) -> None:
    from llvmlite import ir
    from numba.core import cgutils

    cgutils.memset(builder, _pointer(builder, target), size, builder.trunc(byte, ir.IntType(8)))


@kernel
def scramble(key: int, counter: int) -> int:
    """Return SplitMix64's output number `counter`, without its lowest bit."""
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
    """Map each place through one random permutation of `count` numbers.

    A Feistel network permutes somewhat more numbers, and is applied again until the result is in range.
    """
    bits = 2
    while 1 << 2 * bits < count:
        bits += 1
    height = max(((count - 1) >> bits) + 1, 4)
    feistel(places, bits, height, key)
    for i in range(places.shape[0]):
        while places[i] >= count:
            feistel(places[i : i + 1], bits, height, key)


@kernel
def hash32(word: int) -> int:
    """Hash the low 32 bits. The processor does such multiplications for many numbers at once."""
    word = (word & 0xFFFFFFFF) * 0x21F0AAAD & 0xFFFFFFFF
    word = (word ^ word >> 15) * 0x735A2D97 & 0xFFFFFFFF
    return word ^ word >> 15


@kernel
def feistel(numbers: Ints, bits: int, height: int, key: int) -> None:
    """Permute the numbers below `height` << `bits`."""
    mask = (1 << bits) - 1
    for turn in range(3):
        first, second = scramble(key, 2 * turn), scramble(key, 2 * turn + 1)
        for i in range(numbers.shape[0]):
            high = numbers[i] >> bits
            low = (numbers[i] ^ hash32(high ^ first)) & mask
            high += hash32(low ^ second) * (height & 0x7FFFFFFF) >> 32
            numbers[i] = (high - height if high >= height else high) << bits | low


@kernel
def episode_of(episodes: Ints, guide: Ints, shift: int, numbering: int, number: int) -> int:
    """Return the episode that holds a row or a place. `numbering` is ROW_END or PLACE_END."""
    episode: int = guide[np.uint64(number >> shift)]
    episode += int(episodes[np.uint64(episode), np.uint64(numbering)] <= number)
    while episodes[np.uint64(episode), np.uint64(numbering)] <= number:
        episode += 1
    return episode


@kernel
def write_lines(picks: Ints, n: int, at: int, episode: Ints, step: int) -> None:
    """Write the first four lines for one draw or goal."""
    row, slot, steps = episode[FIRST_ROW], episode[FIRST_SLOT], episode[STEPS]
    picks[np.uint64(at + ROW * n)] = row + step
    picks[np.uint64(at + SLOT * n)] = slot + step
    picks[np.uint64(at + START * n)] = slot
    picks[np.uint64(at + LAST * n)] = slot + steps - 1


@kernel
def future_step(step: int, last: int, log_geometric: float, chance: float) -> int:
    if log_geometric:
        return step + int(min(1 + math.log(1 - chance) / log_geometric, last - step))
    return int(min(step + 1, last) * chance + last * (1 - chance) + 0.5)


@kernel
def choose(episodes: Ints, guides: Ints, settings: Ints, picks: Ints, n: int, numbering: int) -> int:
    """Fill `picks` for the rows or places that its first line holds.

    Until `advance` has run, NEXT is the furthest slot that a transition may reach and OUTCOME is the episode.
    """
    guide, shift, n_step = guides[numbering], settings[numbering], settings[N_STEP]
    for i in range(n):
        episode = episode_of(episodes, guide, shift, numbering, picks[i])
        own = episodes[np.uint64(episode)]
        step = picks[i] - (own[FIRST_ROW] if numbering == ROW_END else own[PLACE_END] - own[STOP_DRAWN])
        if not own[FIRST_DRAWN] <= step < own[STOP_DRAWN]:
            return REFUSED
        picks[np.uint64(NEXT * n + i)] = own[FIRST_SLOT] + min(step + n_step, own[TRANSITIONS])
        picks[np.uint64(OUTCOME * n + i)] = episode
        write_lines(picks, n, i, own, step)
    return 0


@kernel
def choose_goals(
    episodes: Ints,
    guides: Ints,
    settings: Ints,
    goal: Floats,
    picks: Ints,
    n: int,
    line: int,
    key: int,
    position: int,
) -> None:
    for i in range(n):
        own = episodes[picks[OUTCOME * n + i]]
        step = picks[ROW * n + i] - own[FIRST_ROW]
        kind, chance = uniform(key, 2 * (position + i)), uniform(key, 2 * (position + i) + 1)
        if kind >= goal[FUTURE]:
            place = min(int(chance * settings[PLACES]), settings[PLACES] - 1)
            own = episodes[episode_of(episodes, guides[PLACE_END], settings[PLACE_SHIFT], PLACE_END, place)]
            step = place - own[PLACE_END] + own[STOP_DRAWN]
        elif kind >= goal[CURRENT]:
            step = future_step(step, own[STOP_DRAWN] - 1, goal[LOG_GEOMETRIC], chance)
        write_lines(picks, n, line * n + i, own, step)


@kernel
def advance(terminals: Flags, picks: Ints, n: int) -> None:
    """Stop NEXT after the first termination. OUTCOME is the number of steps taken, or 0 if there is one."""
    slots, stops, outcomes = picks[SLOT * n :], picks[NEXT * n :], picks[OUTCOME * n :]
    for i in range(n):
        prefetch(np.int64(terminals.ctypes.data) + slots[i])
    for i in range(n):
        at, stop = slots[i], stops[i]
        while at + 1 < stop and not terminals[np.uint64(at)]:
            at += 1
        stops[i], outcomes[i] = at + 1, 0 if terminals[np.uint64(at)] else at + 1 - slots[i]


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
def prefetch_rows(address: int, stride: int, size: int, slots: Ints) -> None:
    for i in range(slots.shape[0]):
        first = address + slots[i] * stride
        # As many requests for each row, wherever it starts in a line: that keeps the loop predictable.
        for offset in range(0, size - 1, CACHE_LINE):
            prefetch(first + offset)
        prefetch(first + size - 1)


@kernel
def gather(views: Ints, offsets: Ints, n: int, picks: Ints, buffer: Ints) -> int:
    """Copy the picked rows into a buffer from its first whole cache line, and return the bytes before that.

    A view with no COUNT has one row a draw. Any other is a window, padded outside LOW to HIGH + BEYOND.
    """
    address: int = np.int64(buffer.ctypes.data)  # type: ignore[assignment]
    skipped = -address & (CACHE_LINE - 1)
    for start in range(0, n, _TILE):
        stop = min(start + _TILE, n)
        for view in views:
            if view[PREFETCH]:
                prefetch_rows(
                    view[PREFETCH_AT], view[STRIDE], view[PREFETCH], picks[view[AT] * n :][start:stop]
                )
        for view in views:
            slots, size, count = picks[view[AT] * n :], view[SIZE], view[COUNT]
            target = address + skipped + view[TARGET]
            if not count:
                source, stride = view[SOURCE], view[STRIDE]
                for i in range(start, stop):
                    copy(target + size * i, source + slots[i] * stride, size)
                continue
            for i in range(start, stop):
                low, high = picks[view[LOW] * n + i], picks[view[HIGH] * n + i] + view[BEYOND]
                mask = address + skipped + view[MASK] + i * count if view[MASK] >= 0 else 0
                own = offsets[view[OFFSETS] :]
                copy_window(view, own, slots[i], low, high, target + i * count * size, mask)
    return skipped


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
    """Fill `picks` with the draws from number `position` on, or refuse a row GIVEN in its first line."""
    places, rank, ranks = settings[PLACES], settings[RANK], settings[RANKS]
    own = scramble(key, rank)
    if mode == RANDOM:
        for i in range(n):
            picks[i] = min(int(uniform(own, position + i) * places), places - 1)
    elif mode != GIVEN:
        for i in range(n):
            picks[i] = (position + i) * ranks + rank
        if mode == SHUFFLED:
            permute(picks[:n], places, key)
    if choose(episodes, guides, settings, picks, n, ROW_END if mode == GIVEN else PLACE_END) == REFUSED:
        return REFUSED
    for goal in range(goals.shape[0]):
        line = GOAL_LINES + 4 * goal
        choose_goals(episodes, guides, settings, goals[goal], picks, n, line, scramble(own, -line), position)
    if settings[N_STEP]:
        advance(terminals, picks, n)
    return 0
