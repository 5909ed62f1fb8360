"""Parse the headers of many HDF5 objects, and read many small arrays, in one call each.

The structures are those that h5py writes by default: version 1 in the HDF5 file format specification. They
consist of 8-byte words. Nothing in a file is trusted, so every size is checked before it is used, and
whatever is unexpected is reported as unknown. The caller then asks the library, which words the error.
"""

import numpy as np

from rlstats.aliases import Bytes, Ints
from rlstats.kernels.compiler import call_c, kernel

# A `file` holds its descriptor, the addresses of these C functions, and that of libdeflate's working memory.
DESCRIPTOR, PREAD, MEMCPY, INFLATE, INFLATER = range(5)
# Fewer chunks than this are located while a dataset is listed, so a scan need not open it again.
FEW_CHUNKS, MOST_AXES = 64, 6

# An object's *form* is all that its header says, but for addresses. Its first word counts an array's axes.
AXES, GROUP = 0, -1
# An array's form goes on with the size of unchunked values, the shape, the shape of a chunk, and its kind.
SIZE, SHAPE, SIDES, KIND = 1, 2, 2 + MOST_AXES, 2 + 2 * MOST_AXES
# A group's goes on with the words of its header if it has attributes, the words of its heap of names, that
# heap, and where in the heap each member's name begins.
HEADER_WORDS, HEAP_WORDS, HEAP = 1, 2, 3

_KNOWN, _UNKNOWN, _NO_ROOM = 1, 0, -1
_DATASPACE, _DATATYPE, _LAYOUT, _ATTRIBUTE, _CONTINUATION, _SYMBOL_TABLE = 1, 3, 8, 12, 16, 17
# Sets of messages: those that an array needs; its type, fill values and filters; padding, comments and times.
_NEEDED, _OF_THE_KIND = 1 << _DATASPACE | 1 << _DATATYPE | 1 << _LAYOUT, 1 << 3 | 1 << 4 | 1 << 5 | 1 << 11
_IRRELEVANT = 1 | 1 << _ATTRIBUTE | 1 << 13 | 1 << 14 | 1 << 18
_CONTIGUOUS, _CHUNKED, _SHARED, _SOFT_LINK = 0x0103, 0x0203, 2, 2
_TREE, _SYMBOLS, _HEAP = (int.from_bytes(word, "little") for word in (b"TREE", b"SNOD\1\0", b"HEAP"))
_FIRST_READ, _LONGEST_KIND, _HALF, _SHORT = 512, 256, 0xFFFFFFFF, 0xFFFF


@kernel
def read_words(file: Ints, words: Ints, at: int, size: int, offset: int) -> int:
    """Read `size` bytes into `words[at:]`. Return how many came, or -1 if they would not fit."""
    if size < 0 or size > 8 * (len(words) - at):
        return -1
    return call_c(file[PREAD], file[DESCRIPTOR], np.int64(words.ctypes.data) + 8 * at, size, offset, 0, 0)


@kernel
def _number(words: Ints, at: int, size: int) -> int:
    """Return the number of `size` bytes at byte `at`, or -1 if it is too large to be an address."""
    value = 0
    for i in range(size):
        byte = words[(at + i) // 8] >> (at + i) % 8 * 8 & 0xFF
        if i == 7 and byte:
            return -1
        value |= byte << 8 * i
    return value


@kernel
def _group(
    file: Ints, tree: int, heap: int, stack: Ints, node: Ints, forms: Ints, found: Ints, ends: Ints
) -> int:
    """Add a group's names to `forms`, and the addresses of its members to `found`: -1 for a soft link."""
    if read_words(file, node, 0, 32, heap) != 32 or node[0] & _HALF != _HEAP or node[1] < 0 or node[1] % 8:
        return _UNKNOWN
    at, size = ends[0], node[1]
    if size // 8 > len(forms) - at - HEAP:
        return _NO_ROOM
    if read_words(file, forms, at + HEAP, size, node[3]) != size:
        return _UNKNOWN
    forms[at + AXES], forms[at + HEAP_WORDS] = GROUP, size // 8
    ends[0] += HEAP + size // 8
    # Each entry is a node's address and the level of its parent. Below level 0 lie the lists of members.
    stack[0], stack[1], depth = tree, -1, 2
    while depth:
        depth -= 2
        address, above = stack[depth], stack[depth + 1]
        got = read_words(file, node, 0, _FIRST_READ, address)
        count, level = node[0] >> 48 & _SHORT, node[0] >> 40 & 0xFF
        due = 8 + 40 * count if above == 0 else 24 + 16 * count
        if got < 8 or (got < due and read_words(file, node, 0, due, address) != due):
            return _UNKNOWN
        if above == 0:
            if node[0] & 0xFFFFFFFFFFFF != _SYMBOLS or not count:
                return _UNKNOWN
            if ends[0] + count > len(forms) or ends[1] + count > len(found):
                return _NO_ROOM
            for i in range(count):
                forms[ends[0] + i] = node[1 + 5 * i]
                found[ends[1] + i] = -1 if node[3 + 5 * i] & _HALF == _SOFT_LINK else node[2 + 5 * i]
            ends[0] += count
            ends[1] += count
        else:
            is_out_of_place = above > 0 and (level != above - 1 or not count)
            if node[0] & 0xFFFFFFFFFF != _TREE or is_out_of_place or depth + 2 * count > len(stack):
                return _UNKNOWN
            for i in range(count):
                stack[depth], stack[depth + 1] = node[2 + 2 * (count - i)], level
                depth += 2
    return _KNOWN


@kernel
def _chunks(file: Ints, tree: int, node: Ints, forms: Ints, at: int, found: Ints, ends: Ints) -> int:
    """Add the offset and size of each chunk to `found`, if they are few. All must be there, and filtered."""
    axes, count = forms[at + AXES], 1
    for axis in range(axes):
        along = -(-forms[at + SHAPE + axis] // forms[at + SIDES + axis])
        count = FEW_CHUNKS + 1 if along > FEW_CHUNKS or count * along > FEW_CHUNKS else count * along
    if not 0 < count <= FEW_CHUNKS:
        return _KNOWN
    due = 24 + 8 * (axes + 3) * count
    if read_words(file, node, 0, due, tree) != due or node[0] != _TREE | 1 << 32 | count << 48:
        return _UNKNOWN
    for number in range(count):
        key, rest = 3 + (axes + 3) * number, number
        for axis in range(axes - 1, -1, -1):
            along = -(-forms[at + SHAPE + axis] // forms[at + SIDES + axis])
            if node[key + 1 + axis] != rest % along * forms[at + SIDES + axis]:
                return _UNKNOWN
            rest //= along
        if node[key] >> 32 or node[key + axes + 2] <= 0:
            return _UNKNOWN
        found[ends[1]], found[ends[1] + 1] = node[key + axes + 2], node[key]
        ends[1] += 2
    return _KNOWN


@kernel
def _shape(header: Ints, body: int, words: int, forms: Ints, at: int) -> int:
    """Put a dataspace's shape into the form. Return the set of its unlimited axes, or -1."""
    axes, has_limits, unlimited = header[body] >> 8 & 0xFF, header[body] >> 16 & 0xFF, 0
    if header[body] & 0xFF != 1 or axes > MOST_AXES or has_limits > 1 or words <= axes * (1 + has_limits):
        return -1
    forms[at + AXES] = axes
    for axis in range(axes):
        length, limit = header[body + 1 + axis], header[body + 1 + axis + axes * has_limits]
        if length < 0 or (length > limit and limit != -1):
            return -1
        forms[at + SHAPE + axis] = length
        unlimited |= (limit == -1) << axis
    return unlimited


@kernel
def _layout(
    file: Ints, header: Ints, body: int, node: Ints, forms: Ints, at: int, found: Ints, ends: Ints
) -> int:
    """Put the size of an array, or of its chunks, into the form, and where the values lie into `found`."""
    axes, size = forms[at + AXES], header[body - 1] >> 16 & _SHORT
    if header[body] & _SHORT == _CONTIGUOUS and size >= 18:
        address, stored = _number(header, 8 * body + 2, 8), _number(header, 8 * body + 10, 8)
        forms[at + SIZE] = stored
        if stored:
            found[ends[1]], found[ends[1] + 1] = address, stored
            ends[1] += 2
        return _KNOWN if address > 0 or not stored else _UNKNOWN
    if header[body] & 0xFFFFFF != _CHUNKED | (axes + 1) << 16 or size < 15 + 4 * axes or not axes:
        return _UNKNOWN
    for axis in range(axes):
        forms[at + SIDES + axis] = _number(header, 8 * body + 11 + 4 * axis, 4)
        if not forms[at + SIDES + axis]:
            return _UNKNOWN
    forms[at + KIND + 1] = _number(header, 8 * body + 11 + 4 * axes, 4)
    return _chunks(file, _number(header, 8 * body + 3, 8), node, forms, at, found, ends)


@kernel
def _object(
    file: Ints,
    address: int,
    whole: int,
    header: Ints,
    stack: Ints,
    node: Ints,
    forms: Ints,
    found: Ints,
    ends: Ints,
) -> int:
    at = ends[0]
    if at + KIND + _LONGEST_KIND > len(forms) or ends[1] + 2 * FEW_CHUNKS > len(found):
        return _NO_ROOM
    got = read_words(file, header, 0, _FIRST_READ, address)
    remaining, due = header[0] >> 16 & _SHORT, 16 + (header[1] & _HALF)
    if got < 16 or header[0] & 0xFF != 1 or due % 8:
        return _UNKNOWN
    if got < due and read_words(file, header, 0, due, address) != due:
        return _UNKNOWN
    for i in range(KIND + 2):
        forms[at + i] = 0
    place, end, seen, layout, table, filled = 2, due // 8, 0, 0, 0, at + KIND + 2
    while place < end and (whole or not table):
        message, size, body = header[place] & _SHORT, header[place] >> 16 & _SHORT, place + 1
        place, remaining = body + size // 8, remaining - 1
        if size % 8 or place > end or remaining < 0 or message > 31:
            return _UNKNOWN
        if message == _CONTINUATION and size >= 16:
            more = header[body + 1]
            if more % 8 or read_words(file, header, end, more, header[body]) != more:
                return _UNKNOWN
            end += more // 8
        elif not _IRRELEVANT >> message & 1:
            # A shared message is an address, which means something else in another file.
            if not size or seen >> message & 1 or header[body - 1] >> 32 & _SHARED:
                return _UNKNOWN
            if message == _SYMBOL_TABLE and size >= 16:
                table = body
            elif message == _LAYOUT:
                layout = body
            elif message == _DATASPACE:
                forms[at + KIND] = _shape(header, body, size // 8, forms, at)
            elif _OF_THE_KIND >> message & 1 and filled + place - body < at + KIND + _LONGEST_KIND:
                for i in range(body - 1, place):
                    forms[filled] = header[i]
                    filled += 1
            else:
                return _UNKNOWN
        seen |= 1 << message
    if table and not seen & (_NEEDED | _OF_THE_KIND) and not (whole and remaining):
        forms[at + HEADER_WORDS] = end if whole and seen >> _ATTRIBUTE & 1 else 0
        return _group(file, header[table], header[table + 1], stack, node, forms, found, ends)
    if table or remaining or seen & _NEEDED != _NEEDED or forms[at + KIND] < 0:
        return _UNKNOWN
    ends[0] = filled
    return _layout(file, header, layout, node, forms, at, found, ends)


@kernel
def read_objects(
    addresses: Ints,
    header: Ints,
    stack: Ints,
    node: Ints,
    forms: Ints,
    found: Ints,
    edges: Ints,
    ends: Ints,
    file: Ints,
    count: int,
    whole: int,
) -> int:
    """Lay the forms of `count` objects end to end in `forms`, and the addresses that they hold in `found`.

    `edges` gets where each begins in both, in turn. An unknown object has an empty form. Unless the headers
    are to be read `whole`, attributes are passed over. The other arrays are scratch; the last header is left
    in `header`. Return 0 if there is not enough room.
    """
    ends[0] = ends[1] = edges[0] = edges[1] = 0
    for i in range(count):
        outcome = _object(file, addresses[i], whole, header, stack, node, forms, found, ends)
        if outcome == _NO_ROOM:
            return 0
        if outcome == _UNKNOWN:
            ends[0], ends[1] = edges[2 * i], edges[2 * i + 1]
        edges[2 * i + 2], edges[2 * i + 3] = ends[0], ends[1]
    return 1


# A row of `plans` says how arrays of one spec are stored. It is laid out like a form, with the bytes of a
# decoded chunk as its size, and goes on with the bytes of an element and these filters.
ITEM, DEFLATED, SHUFFLED = KIND, KIND + 1, KIND + 2


@kernel
def _decoded(file: Ints, plan: Ints, offset: int, stored: int, scratch: Bytes) -> int:
    """Read and decode a chunk into one half of `scratch`. Return where it lies there, or -1."""
    base, half, size, at = np.int64(scratch.ctypes.data), len(scratch) // 2, plan[SIZE], 0
    if size > half or not 0 < stored <= half:
        return -1
    if call_c(file[PREAD], file[DESCRIPTOR], base, stored, offset, 0, 0) != stored:
        return -1
    if plan[DEFLATED]:
        at = half
        if call_c(file[INFLATE], file[INFLATER], base, stored, base + at, size, 0) & _HALF:
            return -1
    if plan[SHUFFLED]:
        item, count = plan[ITEM], size // plan[ITEM]
        for byte in range(item):
            for i in range(count):
                scratch[np.uint64(half - at + i * item + byte)] = scratch[np.uint64(at + byte * count + i)]
        at = half - at
    return at


@kernel
def _scatter(file: Ints, plan: Ints, number: int, source: int, target: int, rows: int) -> None:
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
            call_c(file[MEMCPY], target + row * row_bytes + place, origin, size, 0, 0, 0)


@kernel
def read_rows(file: Ints, plans: Ints, places: Ints, runs: Ints, scratch: Bytes, out: Bytes) -> int:
    """Fill `out`, a table of bytes, with runs of rows. Return 0 if any of them cannot be read here.

    A run is the number of its plan, that of its array's first chunk in `places`, its first row, and the row
    after its last. A place is an offset and a size. `scratch` has room for two chunks.
    """
    filled, row_bytes = 0, out.shape[1]
    for run in range(len(runs)):
        plan, first, row, stop = plans[runs[run, 0]], runs[run, 1], runs[run, 2], runs[run, 3]
        height, across, width = plan[SIDES], 1, plan[ITEM]
        for axis in range(1, plan[AXES]):
            across *= -(-plan[SHAPE + axis] // plan[SIDES + axis])
            width *= plan[SHAPE + axis]
        if row < stop and (
            width != row_bytes or row < 0 or stop > plan[SHAPE] or filled + stop - row > len(out)
        ):
            return 0
        while row < stop:
            top, target = row % height, np.int64(out.ctypes.data) + filled * row_bytes
            rows = height - top if height - top < stop - row else stop - row
            for number in range(across):
                chunk = first + row // height * across + number
                offset, stored = places[chunk, 0], places[chunk, 1]
                if not plan[DEFLATED] and stored != plan[SIZE]:
                    return 0
                if across == 1 and plan[SIZE] == height * row_bytes and not plan[DEFLATED]:
                    size, offset = rows * row_bytes, offset + top * row_bytes
                    if call_c(file[PREAD], file[DESCRIPTOR], target, size, offset, 0, 0) != size:
                        return 0
                else:
                    at = _decoded(file, plan, offset, stored, scratch)
                    if at < 0:
                        return 0
                    source = np.int64(scratch.ctypes.data) + at + top * (plan[SIZE] // height)
                    _scatter(file, plan, number, source, target, rows)
            row, filled = row + rows, filled + rows
    return 1
