"""Read and decode the rows of many small arrays in one call, from one file or from a file each."""

import numpy as np

from rlstats.aliases import Bytes, Ints
from rlstats.kernels.compiler import call_c, kernel

# `calls` holds the addresses of these C functions and of libdeflate's memory, and the flags of `open`.
OPEN, CLOSE, PREAD, MEMCPY, ZLIB, DEFLATE, CRC32, INFLATER, FLAGS = range(9)
# A `file` holds a descriptor, and the offsets at which it begins and ends there.
DESCRIPTOR, BEGIN, END = range(3)
MOST_AXES = 6
# A plan says how arrays of one spec are stored: their number of axes, the bytes of a decoded chunk, those of
# them that come before the values, and those of an element. Then come the function that inflates a chunk or
# else 0, whether its bytes are shuffled, the shape of the array, and that of a chunk.
AXES, SIZE, HEADER, ITEM, INFLATE, SHUFFLED, SHAPE = range(7)
SIDES = SHAPE + MOST_AXES
# A run has the number of its plan, that of its array's first chunk among the places, its first row, the row
# after its last, and the CRC-32 of its array's only chunk.
PLAN, FIRST_CHUNK, START, STOP, CHECKSUM = range(5)
NO_CHECKSUM = -1
# A C function that returns an `int` leaves the upper half of the result undefined.
_INT, _NEGATIVE = 0xFFFFFFFF, 0x80000000


@kernel
def _decoded(calls: Ints, file: Ints, plan: Ints, offset: int, stored: int, scratch: Bytes) -> int:
    """Read and decode a chunk into one half of `scratch`. Return its address, or 0."""
    base, half, size, at = np.int64(scratch.ctypes.data), len(scratch) // 2, plan[SIZE], 0
    if size > half or not 0 < stored <= half:
        return 0
    if call_c(calls[PREAD], file[DESCRIPTOR], base, stored, offset, 0, 0) != stored:
        return 0
    if plan[INFLATE]:
        at = half
        if call_c(calls[plan[INFLATE]], calls[INFLATER], base, stored, base + at, size, 0) & _INT:
            return 0
    if plan[SHUFFLED]:
        item, count = plan[ITEM], size // plan[ITEM]
        for byte in range(item):
            for i in range(count):
                scratch[np.uint64(half - at + i * item + byte)] = scratch[np.uint64(at + byte * count + i)]
        at = half - at
    return int(base + at)


@kernel
def _scatter(calls: Ints, plan: Ints, number: int, source: int, target: int, rows: int) -> None:
    """Copy `rows` rows of the `number`-th chunk of a band to the places that they have in whole rows."""
    last, run = plan[AXES] - 1, plan[ITEM]
    while last and plan[SIDES + last] == plan[SHAPE + last]:
        run, last = run * plan[SHAPE + last], last - 1
    # Each line of the chunk, along axis `last`, is one piece of a row.
    lines, row_bytes, line_bytes = 1, run, run * plan[SIDES + last] if last else run
    for axis in range(1, last + 1):
        lines *= plan[SIDES + axis] if axis < last else 1
        row_bytes *= plan[SHAPE + axis]
    for line in range(lines):
        place, stride, size, chunk, within = 0, run, run, number, line
        for axis in range(last, 0, -1):
            length, side = plan[SHAPE + axis], plan[SIDES + axis]
            along = -(-length // side)
            index, chunk = chunk % along * side, chunk // along
            if axis == last:
                size = run * (side if index + side < length else length - index)
            else:
                index, within = index + within % side, within // side
            size = size if index < length else 0
            place, stride = place + index * stride, stride * length
        for row in range(rows if size else 0):
            origin = source + (row * lines + line) * line_bytes
            call_c(calls[MEMCPY], target + row * row_bytes + place, origin, size, 0, 0, 0)


@kernel
def _read_run(
    calls: Ints, file: Ints, plan: Ints, places: Ints, run: Ints, scratch: Bytes, target: int, row_bytes: int
) -> int:
    """Put the rows of one run at the address `target`. Return 0 if they cannot be read here."""
    row, stop, height, across, width = run[START], run[STOP], plan[SIDES], 1, plan[ITEM]
    for axis in range(1, plan[AXES]):
        across *= -(-plan[SHAPE + axis] // plan[SIDES + axis])
        width *= plan[SHAPE + axis]
    if width != row_bytes or row < 0 or stop > plan[SHAPE]:
        return 0
    is_as_stored = not plan[INFLATE] and run[CHECKSUM] == NO_CHECKSUM
    while row < stop:
        top = row % height
        rows = height - top if height - top < stop - row else stop - row
        for number in range(across):
            chunk = run[FIRST_CHUNK] + row // height * across + number
            offset, stored = places[chunk, 0], places[chunk, 1]
            is_within = 0 <= offset <= file[END] - file[BEGIN] - stored
            if not is_within or (not plan[INFLATE] and stored != plan[SIZE]):
                return 0
            offset += file[BEGIN]
            if is_as_stored and across == 1 and plan[SIZE] == height * row_bytes:
                size, offset = rows * row_bytes, offset + top * row_bytes
                if call_c(calls[PREAD], file[DESCRIPTOR], target, size, offset, 0, 0) != size:
                    return 0
                continue
            source, size, checksum = (
                _decoded(calls, file, plan, offset, stored, scratch),
                plan[SIZE],
                run[CHECKSUM],
            )
            if not source:
                return 0
            if checksum != NO_CHECKSUM and call_c(calls[CRC32], 0, source, size, 0, 0, 0) & _INT != checksum:
                return 0
            source += plan[HEADER] + top * ((size - plan[HEADER]) // height)
            _scatter(calls, plan, number, source, target, rows)
        row, target = row + rows, target + rows * row_bytes
    return 1


@kernel
def read_rows(
    calls: Ints, file: Ints, paths: Bytes, plans: Ints, places: Ints, runs: Ints, scratch: Bytes, out: Bytes
) -> int:
    """Fill `out`, a table of bytes, with runs of rows. Return 0 if any of them cannot be read here.

    They lie in the open `file`, unless there are `paths`: one for each run, each ending with a zero. A place
    is the offset and the size of a chunk. `scratch` has room for two chunks.
    """
    filled, row_bytes, at = 0, out.shape[1], 0
    for number in range(len(runs)):
        run, target = runs[number], np.int64(out.ctypes.data) + filled * row_bytes
        filled += run[STOP] - run[START]
        if filled > len(out) or run[STOP] < run[START]:
            return 0
        if len(paths):
            path = np.int64(paths.ctypes.data) + at
            file[DESCRIPTOR] = call_c(calls[OPEN], path, calls[FLAGS], 0, 0, 0, 0) & _INT
            if file[DESCRIPTOR] & _NEGATIVE:
                return 0
            while paths[at]:
                at += 1
            at += 1
        was_read = _read_run(calls, file, plans[run[PLAN]], places, run, scratch, target, row_bytes)
        if len(paths):
            call_c(calls[CLOSE], file[DESCRIPTOR], 0, 0, 0, 0, 0)
        if not was_read:
            return 0
    return 1
