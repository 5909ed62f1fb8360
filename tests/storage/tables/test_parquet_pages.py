"""The parts of the parquet kernel, on bytes that are put together by the formats' specifications.

They are interpreted here, so that a read beyond a buffer raises.
"""

import os

import numpy as np
import pyarrow as pa
import pytest

from rlstats.kernels import parquet
from rlstats.kernels.compiler import c_address
from storage.rlds.writer import varint


def plain(function):
    return function


def padded(data):
    return np.array([*data, *bytes(parquet.SLACK)], np.int64)


def unsnapped(data, size):
    page = np.zeros(3 + size, np.int64)
    done = parquet._unsnap.twin(plain)(padded(b"x" + data), 1, 1 + len(data), page, 3, 3 + size)
    return bytes(page[3:].tolist()) if done else None


def test_snappy_gives_what_was_compressed():
    random = np.random.default_rng(0)
    noise = random.bytes(700)
    for data in (
        *(noise[:n] for n in (1, 60, 61, 256, 257)),
        b"ab" * 99,
        noise + noise[:9] + b"!" + noise[:80],
    ):
        packed = pa.compress(data, "snappy", asbytes=True)
        assert unsnapped(packed, len(data)) == data
        assert unsnapped(packed[:-1], len(data)) is unsnapped(packed, len(data) - 1) is None
        assert unsnapped(packed, len(data) + 1) is unsnapped(packed + b"\0x", len(data)) is None
    # After the size and a literal of two bytes comes a copy of four, with an offset of 1, 2 or 4 bytes.
    for tag, width in ((b"\x01", 1), (b"\x0e", 2), (b"\x0f", 4)):
        found = [unsnapped(b"\6\4ab" + tag + back.to_bytes(width, "little"), 6) for back in range(4)]
        assert found == [None, b"abbbbb", b"ababab", None]
    assert unsnapped(b"\7\4ab\1\2", 6) is None


def run(count, value, width=1):
    return varint(2 * count) + value.to_bytes(width, "little")


def packed(values, bits=1):
    groups, number = -(-len(values) // 8), sum(int(value) << bits * i for i, value in enumerate(values))
    return varint(2 * groups + 1) + number.to_bytes(groups * bits, "little")


def has_levels(data, count, level, width):
    return bool(parquet._has_levels.twin(plain)(padded(b"x" + data), 1, 1 + len(data), count, level, width))


@pytest.mark.parametrize("width", [0, 1, 2, 3, 7, 8, 9, 20])
def test_packed_levels_pass_only_if_each_is_right(width):
    for count in (max(width, 1) * rows for rows in (1, 3, 9)):
        levels = [int(not width or i % width > 0) for i in range(count)]
        assert has_levels(packed(levels), count, 1, width)
        assert has_levels(packed([*levels, 1, 0, 1]), count, 1, width)
        assert not has_levels(packed(levels)[:-1], count, 1, width)
        assert not has_levels(packed(levels), count, 2, width)
        for at in {0, count // 2, count - 1}:
            assert not has_levels(packed([*levels[:at], 1 - levels[at], *levels[at + 1 :]]), count, 1, width)


def test_runs_of_levels_pass_only_if_each_is_right():
    start = packed([0] + [1] * 7)
    for data, count, level, width, due in [
        (run(5, 3) + run(4, 3), 9, 3, 0, True),
        (run(5, 3) + run(4, 2), 9, 3, 0, False),
        (run(8, 3), 9, 3, 0, False),
        (run(9, 0), 9, 1, 1, True),
        (run(9, 0)[:1], 9, 1, 1, False),
        (run(9, 1), 9, 1, 1, False),
        (run(9, 0) + b"\2\1", 9, 1, 1, True),
        ((start + run(12, 1)) * 2, 40, 1, 20, True),
        (start + run(13, 1) + run(19, 1), 40, 1, 20, False),
        (run(4, 1), 4, 1, 2, False),
    ]:
        assert has_levels(data, count, level, width) == due, data


def looked_up(data, known, count, words):
    values, out = np.arange(known * words), np.full(2 + count * words, -1)
    done = parquet._look_up.twin(plain)(
        padded(b"x" + data), 1, 1 + len(data), values, known, words, out, 2, len(out)
    )
    return out[2:].tolist() if done else None


@pytest.mark.parametrize("words", [1, 2])
@pytest.mark.parametrize("bits", [0, 1, 3, 8, 9, 24])
def test_indices_into_a_dictionary(bits, words):
    known, width = min(2**bits, 300), (bits + 7) // 8
    some = np.random.default_rng(0).integers(0, known, 19).tolist()
    data = bytes([bits]) + packed(some[:8], bits) + run(3, known - 1, width) + packed(some[8:], bits)
    due = [
        words * index + word for index in (*some[:8], *[known - 1] * 3, *some[8:]) for word in range(words)
    ]
    assert looked_up(data, known, 22, words) == due
    unused = 2 * bits - (11 * bits + 7) // 8
    assert looked_up(data[: len(data) - unused], known, 22, words) == due
    assert looked_up(data[: len(data) - unused - 1], known, 22, words) is None
    assert looked_up(data, known - 1, 22, words) is looked_up(data, known, 28, words) is None
    assert looked_up(bytes([bits]) + run(4, 0, width), known, 3, words) == [*range(words)] * 3
    assert looked_up(bytes([bits]) + run(4, 0, width)[:-1], known, 3, words) is None
    assert looked_up(b"\x19" + run(3, 0, 4), known, 3, words) is None


def thrift(fields):
    """Encode a struct compactly. A key is a field's number, and an integer is an i32."""
    data, previous = b"", 0
    for number, value in sorted(fields.items()):
        if isinstance(value, bool):
            kind, body = 2 - value, b""
        elif isinstance(value, int):
            kind, body = 5, varint(2 * value if value >= 0 else -2 * value - 1)
        else:
            kind, body = (12, thrift(value)) if isinstance(value, dict) else (8, varint(len(value)) + value)
        data, previous = data + bytes([number - previous << 4 | kind]) + body, number
    return data + b"\0"


def header_of(data):
    header = np.full(parquet.HEADER_NUMBERS, 77)
    end = parquet._read_header.twin(plain)(padded(b"x" + data), 1, 1 + len(data), header)
    return (
        {n: int(value) for n, value in enumerate(header[:16]) if value != -1} if end == 1 + len(data) else end
    )


def test_a_header_gives_its_fields_by_number():
    inner = {1: 2**30, 2: True, 3: False, 7: 0, 8: 5, 9: {1: b"\0\0\0", 2: {1: 6}}}
    data = thrift({1: 3, 2: 200, 7: 9, 8: inner, 9: 4})
    assert header_of(data) == {1: 3, 2: 200, 7: 9, 9: 2**30, 10: 1, 11: 0, 15: 0}
    assert header_of(b"\x14\2\x16\4\0") == {1: 1, 2: 2}
    assert header_of(thrift({5: {1: 4, 2: {1: 40}, 3: 6}})) == {9: 4, 11: 6}
    assert min(header_of(thrift({1: -1, 2: 2**34})[:2] + b"\0").values()) > 2**31
    assert header_of(b"\x15" + b"\xff" * 5 + b"\0")[1] > 2**31
    assert header_of(b"\x1c" * 6 + b"\x15\2" + bytes(7)) == {}
    for bad in (data[:-1], b"\x05\2\0", b"\x13\0", b"\x17\0", b"\x19\0\0", b"\x1c" * 8 + bytes(9)):
        assert header_of(bad) == -1


def page(kind, body, inner, raw=b"", compress=True, **outer):
    stored = raw + (pa.compress(body, "snappy", asbytes=True) if compress else body)
    fields = {1: kind, 2: len(raw + body), 3: len(stored), {0: 5, 1: 6, 2: 7, 3: 8}[kind]: inner}
    return thrift(fields | {int(name[1:]): value for name, value in outer.items()}) + stored


def test_pages_are_decoded_only_if_their_headers_fit(tmp_path):
    values, repeated, defined = np.int32([5, 6, 7, 2**30]).tobytes(), packed([0, 1, 0, 1]), run(2, 3) * 2
    levels = b"".join(len(own).to_bytes(4, "little") + own for own in (repeated, defined))
    first, second = {1: 4, 2: 0, 3: 3, 4: 3}, {1: 4, 2: 0, 3: 2, 4: 0, 5: 4, 6: 2}
    words, indices = page(2, values, {1: 4, 2: 2}), b"\2" + packed([0, 1, 2, 3], 2)

    def is_read(data, rows=2, stored=0, room=32, known=4, out=4, cut=0):
        (tmp_path / "f").write_bytes(b"PAR1" + data[: len(data) - cut])
        descriptor = os.open(tmp_path / "f", os.O_RDONLY)
        column, found = np.array([descriptor, c_address("pread"), 1, 2, 1, 3]), np.zeros(out, "u4")
        scratch = [np.zeros(size + parquet.SLACK, "u1") for size in (len(data) + stored, room)]
        chunks, header = np.array([[4, len(data), rows]]), np.zeros(parquet.HEADER_NUMBERS, np.int64)
        done = parquet.read_chunks(column, chunks, header, *scratch, np.zeros(known, "u4"), found)
        os.close(descriptor)
        assert not done or found.tobytes() == values
        return bool(done)

    good = [
        page(0, levels + values, first),
        page(3, values, second, repeated + defined),
        page(3, values, second | {7: False}, repeated + defined, compress=False),
        *(words + page(0, levels + indices, first | {2: encoding}) for encoding in (2, 8)),
        page(2, values, {1: 4, 2: 0}) + page(3, indices, second | {4: 8}, repeated + defined),
    ]
    bad = [
        *(
            page(0, levels + values, first | change)
            for change in ({1: 2}, {1: 6}, {2: 5}, {2: 8}, {3: 4}, {4: 4})
        ),
        *(
            page(0, levels + values, first, **change)
            for change in ({"f4": 0}, {"f3": 0}, {"f3": 99}, {"f2": 29})
        ),
        *(page(0, levels + own, first) for own in (values[:-4], values + b"\0")),
        page(0, b"\x63" + levels[1:] + values, first),
        page(1, levels + values, first),
        *(page(3, values, second | change, repeated + defined) for change in ({5: 2}, {5: 99}, {6: 0})),
        words + page(0, levels + indices, first | {2: 3}),
        *(
            page(2, values, inner) + page(0, levels + indices, first | {2: 8})
            for inner in ({1: 4, 2: 8}, {1: 3, 2: 0})
        ),
        words,
    ]
    assert [is_read(data) for data in good + bad] == [True] * len(good) + [False] * len(bad)
    assert is_read(good[0], room=30)
    for wrong in (
        {"room": 29},
        {"stored": -1},
        {"out": 3},
        {"out": 5},
        {"rows": 1},
        {"rows": -1},
        {"cut": 1},
    ):
        assert not is_read(good[0], **wrong), wrong
    assert not is_read(good[3], known=3)
