"""Parse the headers of many HDF5 objects in one call.

The structures are those that h5py writes by default: version 1 in the HDF5 file format specification. They
consist of 8-byte words. Nothing in a file is trusted, so every size is checked before it is used, and
whatever is unexpected is reported as unknown. The caller then asks the library, which words the error.
"""

import numpy as np

from rlstats.aliases import Ints
from rlstats.kernels.compiler import call_c, kernel

# A `file` holds a descriptor, the offsets at which it begins and ends there, and the address of `pread`.
DESCRIPTOR, BEGIN, END, PREAD = range(4)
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
    left = file[END] - file[BEGIN] - offset
    if size < 0 or size > 8 * (len(words) - at) or offset < 0 or left < 0:
        return -1
    size, offset = size if size < left else left, offset + file[BEGIN]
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
