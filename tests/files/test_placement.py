"""Reads that go round a slow alignment give the same bytes as those that do not."""

import os

import numpy as np
import pytest

from rlstats.files.buffers import PAGE_BYTES, PIECE_BYTES, Scratch, copies_slowly
from rlstats.files.location import OpenFile, read_exactly

CONTENT = np.random.default_rng(0).integers(0, 256, 2 * PIECE_BYTES + 9000, np.uint8)


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    CONTENT.tofile(path := tmp_path_factory.mktemp("placement") / "bytes")
    return OpenFile(path)


def placed(size, place):
    memory = np.zeros(size + PAGE_BYTES, np.uint8)
    return memory[(place - memory.ctypes.data) % PAGE_BYTES :][:size]


@pytest.mark.parametrize(("size", "dtype"), [(400, "u1"), (PIECE_BYTES, "?"), (2 * PIECE_BYTES + 400, ">f4")])
@pytest.mark.parametrize(("offset", "place"), [(0, 0), (0, 16), (4090, 8), (2049, 2080), (2048, 2080)])
def test_any_alignment_reads_the_files_bytes(file, offset, place, size, dtype):
    out = placed(size, place).view(dtype).reshape(-1, 4)
    read_exactly(file.descriptor, offset, out)
    assert out.tobytes() == CONTENT[offset : offset + size].tobytes()


@pytest.mark.parametrize("place", [0, 16])
def test_a_short_file_is_an_error_at_any_alignment(file, place):
    with pytest.raises(EOFError, match="truncated"):
        read_exactly(file.descriptor, 0, placed(len(CONTENT) + 1, place))


@pytest.mark.parametrize("place", [0, 16])
def test_a_strided_array_is_refused_not_left_unfilled(file, place):
    with pytest.raises((BufferError, ValueError), match="contiguous"):
        read_exactly(file.descriptor, 0, placed(PIECE_BYTES, place).reshape(-1, 4)[:, :2])


@pytest.mark.parametrize("size", [10, 200_000, PIECE_BYTES])
def test_scratch_memory_needs_no_detour_for_a_chunk_file_or_a_first_hdf5_array(size):
    buffer = Scratch().bytes("stored", size)
    assert len(buffer) == size and buffer.ctypes.data % PAGE_BYTES == 1024
    assert not any(copies_slowly(offset, buffer.ctypes.data) for offset in (0, 2048))


@pytest.mark.parametrize(
    ("pages", "ahead", "goes_round"),
    [(16, 0, False), (16, 1, True), (16, 31, True), (16, 32, False), (16, -1, False), (15, 1, False)],
)
def test_a_large_read_to_just_ahead_in_the_page_goes_half_a_page_round(
    file, monkeypatch, pages, ahead, goes_round
):
    real, distances = os.preadv, []

    def noted(descriptor, targets, offset):
        distances.append((targets[0].ctypes.data - offset) % PAGE_BYTES)
        return real(descriptor, targets, offset)

    monkeypatch.setattr(os, "preadv", noted)
    read_exactly(file.descriptor, 100, placed(pages * PAGE_BYTES, 100 + ahead))
    assert distances == [PAGE_BYTES // 2 if goes_round else ahead % PAGE_BYTES]


@pytest.mark.skipif(not hasattr(os, "posix_fadvise"), reason="this system takes no advice on files")
def test_the_first_read_of_a_mebibyte_asks_for_more_read_ahead_where_that_can_be_had(file, monkeypatch):
    advice, fresh = [], OpenFile(file._path)
    monkeypatch.setattr(os, "posix_fadvise", lambda *words: advice.append(words))
    for size, count in [((1 << 20) - 1, 0), (1 << 20, 1), (1 << 20, 1)]:
        fresh.read(0, size)
        assert advice == [(fresh.descriptor, 0, 0, os.POSIX_FADV_SEQUENTIAL)] * count
    monkeypatch.delattr(os, "posix_fadvise")
    assert OpenFile(file._path).read(0, 1 << 20)[-1] == CONTENT[(1 << 20) - 1]
