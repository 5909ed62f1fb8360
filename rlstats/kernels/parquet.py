"""Decode many small column chunks of a parquet file in one call.

LeRobot writes a row group for each episode, and Arrow spends most of its time on setting each one up and on
nulls and lengths that never vary. This knows only what the usual writers make by default: snappy, plain or
dictionary pages, no checksums, no nulls and lists of one length. It gives up on anything else,
damage included, which Arrow then reads or reports.

Values are moved as 32-bit words. Each buffer of bytes has `SLACK` more than its content, so that a word may
be loaded at any byte of that.
"""

import numpy as np
from numpy.typing import NDArray

from rlstats.aliases import Bytes, Ints
from rlstats.kernels.compiler import call_c, kernel

Words = NDArray[np.uint32]

SLACK, HEADER_NUMBERS = 16, 24
# A `column` holds its file's descriptor, the address of `pread`, the words in a value, the values in a row,
# and the highest repetition and definition levels.
_DESCRIPTOR, _PREAD, _WORDS, _WIDTH, _REPEATED, _DEFINED = range(6)
# A `header` holds a page header's fields by their numbers, then those of the struct in it, then a stack.
_KIND, _SIZE, _STORED, _CHECKSUM, _COUNT, _STACK = 1, 2, 3, 4, 9, 16
_ENCODING, _OF_DEFINITION, _OF_REPETITION = 10, 11, 12
_ENCODING_2, _DEFINITION_BYTES, _REPETITION_BYTES, _IS_COMPRESSED = 12, 13, 14, 15
_DATA_PAGE, _DICTIONARY_PAGE, _DATA_PAGE_2 = 0, 2, 3
_PLAIN, _PLAIN_DICTIONARY, _RUNS, _RUNS_DICTIONARY = 0, 2, 3, 8
_FALSE, _INT16, _INT64, _BINARY, _STRUCT = 2, 4, 6, 8, 12
_MOST_INDEX_BITS = 24


@kernel
def _word(data: Bytes, at: int) -> int:
    low = np.int64(data[np.uint64(at)]) | np.int64(data[np.uint64(at + 1)]) << 8
    return int(low | np.int64(data[np.uint64(at + 2)]) << 16 | np.int64(data[np.uint64(at + 3)]) << 24)


@kernel
def _varint(data: Bytes, at: int) -> int:
    """Return 8 times the number at `at`, plus its length. Of one beyond 5 bytes, return a huge number."""
    value = 0
    for length in range(5):
        byte = int(data[np.uint64(at + length)])
        value |= (byte & 127) << 7 * length
        if byte < 128:
            return value << 3 | length + 1
    return 1 << 40 | 5


@kernel
def _read_header(data: Bytes, at: int, stop: int, header: Ints) -> int:
    """Parse Thrift's compact form, and return where the header ends, or -1. An absent field is -1."""
    for i in range(_STACK):
        header[i] = -1
    depth = header[_STACK] = 0
    while at < stop:
        step, kind, at = data[at] >> 4, data[at] & 15, at + 1
        header[_STACK + depth] += step
        if not kind:
            depth -= 1
            if depth < 0:
                return at
        elif not step or _STACK + depth + 1 == HEADER_NUMBERS:
            return -1
        elif kind == _STRUCT:
            depth += 1
            header[_STACK + depth] = 0
        else:
            number = 16 * (kind != _FALSE)
            if _INT16 <= kind <= _INT64 or kind == _BINARY:
                number = _varint(data, at)
                at += (number & 7) + (number >> 3 if kind == _BINARY else 0)
            elif kind > _FALSE:
                return -1
            if depth < 2 and header[_STACK + depth] < 8:
                # The lowest bit is the sign, and no field that is used here may be negative.
                header[8 * depth + header[_STACK + depth]] = 1 << 40 if number & 8 else number >> 4
    return -1


@kernel
def _unsnap(data: Bytes, at: int, stop: int, page: Bytes, first: int, size: int) -> int:
    """Decompress snappy into `page[first:size]`, and return whether that filled it."""
    number, done = _varint(data, at), first
    at += number & 7
    while at < stop:
        tag, following = int(data[np.uint64(at)]), _word(data, at + 1)
        length, kind = (tag >> 2) + 1, tag & 3
        if not kind:
            extra = length - 60 if length > 60 else 0
            length = (following & (1 << 8 * extra) - 1) + 1 if extra else length
            at += 1 + extra
            if length > stop - at or length > size - done:
                return 0
            for i in range(length):
                page[np.uint64(done + i)] = data[np.uint64(at + i)]
            at += length
        else:
            extra = 1 << kind - 1
            back = following & (1 << 8 * extra) - 1
            if kind == 1:
                length, back = (tag >> 2 & 7) + 4, back | tag >> 5 << 8
            at += 1 + extra
            if not 0 < back <= done - first or length > size - done:
                return 0
            for i in range(length):
                page[np.uint64(done + i)] = page[np.uint64(done - back + i)]
        done += length
    return int(at == stop and done == size == first + (number >> 3))


@kernel
def _has_levels(page: Bytes, at: int, stop: int, count: int, level: int, width: int) -> int:
    """Return whether `count` levels are all `level`, but for a 0 at the start of each row of `width`.

    A `width` of 0 says that no row starts.
    """
    to_row = 0 if width else count
    while count > 0 and at < stop:
        number = _varint(page, at)
        at, run = at + (number & 7), number >> 4
        if number & 8:  # Groups of eight levels, packed.
            if level != 1 or run > stop - at:
                return 0
            for _ in range(run):
                due, used = 255, 255 if count >= 8 else (1 << count) - 1 if count > 0 else 0
                while width and to_row < 8:
                    due, to_row = due ^ 1 << to_row, to_row + width
                if (page[np.uint64(at)] ^ due) & used:
                    return 0
                at, count, to_row = at + 1, count - 8, to_row - 8
        else:
            if width != 1:
                to_row -= run
            if to_row < 0 or page[np.uint64(at)] != (0 if width == 1 else level):
                return 0
            at, count = at + 1, count - run
    return int(count <= 0 and at <= stop)


@kernel
def _look_up(
    page: Bytes, at: int, size: int, values: Words, known: int, words: int, out: Words, to: int, end: int
) -> int:
    """Fill `out[to:end]` by a page's indices into `known` values. Return whether that worked."""
    bits, at = int(page[at]), at + 1
    while to < end and at < size and bits <= _MOST_INDEX_BITS:
        number = _varint(page, at)
        at, run = at + (number & 7), number >> 4
        # A run of one index is like packed ones that all lie at the same bit.
        count, stride, length = (8 * run, bits, run * bits) if number & 8 else (run, 0, (bits + 7) // 8)
        count = count if count * words <= end - to else (end - to) // words
        if at + (count * stride + 7) // 8 > size or (not stride and at + length > size):
            return 0
        for i in range(count):
            index = _word(page, at + (i * stride >> 3)) >> (i * stride & 7) & (1 << bits) - 1
            if index >= known:
                return 0
            if words == 1:
                out[np.uint64(to + i)] = values[np.uint64(index)]
            else:
                out[np.uint64(to + 2 * i)] = values[np.uint64(2 * index)]
                out[np.uint64(to + 2 * i + 1)] = values[np.uint64(2 * index + 1)]
        at, to = at + length, to + count * words
    return int(to == end)


@kernel
def _take_plain(page: Bytes, at: int, size: int, out: Words, to: int, end: int) -> int:
    if size - at != 4 * (end - to) or end > len(out):
        return 0
    for i in range(end - to):
        out[np.uint64(to + i)] = _word(page, at + 4 * i)
    return 1


@kernel
def _unpack(column: Ints, header: Ints, stored: Bytes, at: int, stop: int, page: Bytes) -> int:
    """Decompress a page and check its levels. Return where its values begin, or -1."""
    kind, size, raw, start = header[_KIND], header[_SIZE], 0, 0
    if kind == _DATA_PAGE_2:  # It has its levels outside of what is compressed.
        raw = header[_REPETITION_BYTES] + header[_DEFINITION_BYTES] if header[_IS_COMPRESSED] else size
    elif (kind != _DATA_PAGE) & (kind != _DICTIONARY_PAGE):
        return -1
    if not (0 <= raw <= size and raw <= stop - at):
        return -1
    for i in range(raw):
        page[np.uint64(i)] = stored[np.uint64(at + i)]
    if raw < size and not _unsnap(stored, at + raw, stop, page, raw, size):
        return -1
    for which in range(0 if kind == _DICTIONARY_PAGE else 2):  # Repetition, and then definition.
        level, length = column[_REPEATED + which], header[_REPETITION_BYTES - which]
        if kind == _DATA_PAGE:
            if level and header[_OF_REPETITION - which] != _RUNS:
                return -1
            length, start = (_word(page, start), start + 4) if level else (0, start)
        if not 0 <= length <= size - start:
            return -1
        width = 0 if which else column[_WIDTH]
        if level and not _has_levels(page, start, start + length, header[_COUNT], level, width):
            return -1
        start += length
    return start


@kernel
def read_chunks(
    column: Ints, chunks: Ints, header: Ints, stored: Bytes, page: Bytes, dictionary: Words, out: Words
) -> int:
    """Fill `out` from chunks, which are rows of an offset, a size and a number of rows.

    Return whether that worked. The four arrays before `out` are scratch.
    """
    words, width, to, address = column[_WORDS], column[_WIDTH], 0, np.int64(stored.ctypes.data)
    for chunk in range(len(chunks)):
        offset, stop, rows = chunks[chunk, 0], chunks[chunk, 1], chunks[chunk, 2]
        at, known, last = 0, 0, to + rows * width * words
        if not (0 <= stop <= len(stored) - SLACK and to <= last <= len(out)):
            return 0
        if call_c(column[_PREAD], column[_DESCRIPTOR], address, stop, offset, 0, 0) != stop:
            return 0
        while to < last:
            at = _read_header(stored, at, stop, header)
            kind, size, count, after = header[_KIND], header[_SIZE], header[_COUNT], at + header[_STORED]
            is_sound = 0 <= at < after <= stop and 0 <= size <= len(page) - SLACK and count >= 0
            if not is_sound or header[_CHECKSUM] != -1:
                return 0
            start = _unpack(column, header, stored, at, after, page)
            encoding, end = header[_ENCODING_2 if kind == _DATA_PAGE_2 else _ENCODING], to + count * words
            is_plain = encoding == _PLAIN or (encoding == _PLAIN_DICTIONARY and kind == _DICTIONARY_PAGE)
            if start < 0:
                return 0
            if kind == _DICTIONARY_PAGE:
                known, end = count, to
                is_sound = is_plain and _take_plain(page, start, size, dictionary, start, count * words) > 0
            elif end > last or count % width:
                return 0
            elif is_plain:
                is_sound = _take_plain(page, start, size, out, to, end) > 0
            else:
                is_sound = (encoding == _RUNS_DICTIONARY) | (encoding == _PLAIN_DICTIONARY)
                is_sound &= _look_up(page, start, size, dictionary, known, words, out, to, end) > 0
            if not is_sound:
                return 0
            at, to = after, end
    return int(to == len(out))
