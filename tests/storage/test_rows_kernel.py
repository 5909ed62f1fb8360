"""The kernel that reads many small arrays gives their very rows, or says that it cannot."""

import os
from contextlib import closing

import h5py
import numpy as np
import pytest

from rlstats.files.places import locate
from rlstats.storage.batches import read_runs
from rlstats.storage.hdf5.store import Hdf5Store

VALUES = np.arange(5 * 4 * 3, dtype="f4").reshape(5, 4, 3)


def read(path, rows=(1, 5), shape=(4, 4, 3), harm=lambda offset, size: None, **storage):
    """Write the values, `harm` their last chunk, and return those rows, or None."""
    with h5py.File(path, "w") as file:
        stored = file.create_dataset(
            "x", data=VALUES, maxshape=(None,) * 3, **{"chunks": (2, 4, 3)} | storage
        )
        last = stored.id.get_chunk_info(stored.id.get_num_chunks() - 1)
    with closing(Hdf5Store(locate(path))) as store:
        (array,), out = store.arrays(), np.zeros(shape, "f4")
        harm(last.byte_offset, last.size)
        return out if read_runs(store.blob, [(array, *rows)], out) else None


@pytest.mark.parametrize("filters", [{}, {"compression": "gzip", "shuffle": True}], ids=str)
@pytest.mark.parametrize(
    "chunks", [(2, 4, 3), (2, 2, 6), (2, 4, 4), (3, 3, 2), (1, 5, 1), (6, 3, 3), (2, 1, 1)], ids=str
)
def test_chunks_may_cut_any_axis_and_reach_beyond_it(chunks, filters, tmp_path):
    assert np.array_equal(read(tmp_path / "a.h5", chunks=chunks, **filters), VALUES[1:])


@pytest.mark.parametrize(
    ("rows", "shape"),
    [
        ((1, 5), (3, 4, 3)),
        ((1, 5), (4, 4, 2)),
        ((2, 6), (4, 4, 3)),
        ((-1, 3), (4, 4, 3)),
        ((3, 2), (4, 4, 3)),
    ],
)
def test_rows_that_do_not_exist_or_do_not_fit_are_refused(rows, shape, tmp_path):
    assert read(tmp_path / "a.h5", rows, shape) is None


@pytest.mark.parametrize("storage", [{}, {"chunks": (2, 2, 3)}, {"compression": "gzip"}], ids=str)
def test_a_chunk_that_is_cut_short_is_refused(storage, tmp_path):
    path = tmp_path / "a.h5"
    assert read(path, harm=lambda offset, size: os.truncate(path, offset + 1), **storage) is None


def test_a_chunk_that_does_not_inflate_is_refused(tmp_path):
    def spoil(offset, size):
        with open(tmp_path / "a.h5", "r+b") as file:
            os.pwrite(file.fileno(), bytes(size), offset)

    assert read(tmp_path / "a.h5", harm=spoil, compression="gzip") is None
