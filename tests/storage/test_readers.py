"""The fast readers against the libraries' own reads."""

import os
import random

import h5py
import hdf5plugin
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import rlstats
from builders import joined, make_episodes, write_act
from properties import seeded
from rlstats.datasets.stream import Stream
from rlstats.describe.opening import open_dataset
from rlstats.files.places import locate
from rlstats.storage.discovery import kind_of
from rlstats.storage.registry import open_store
from rlstats.tuning import TUNING
from support import AS_FILLED

DTYPES = ["?", "u1", "i1", "<i2", ">u2", "<i4", ">i4", "<u8", ">i8", "<f2", ">f2", "<f4", ">f4", "<f8", ">f8"]


@st.composite
def chunked_arrays(draw):
    """Values, a chunk shape, the box that gets written, and the rows that get read."""
    shape = (draw(st.integers(1, 40)), *draw(st.lists(st.integers(1, 7), max_size=2)))
    chunks = tuple(draw(st.integers(max(1, n // 5), n)) for n in shape)
    written = tuple(slice(draw(st.sampled_from([0, 0, n // 2])), n) for n in shape)
    start = draw(st.integers(0, shape[0]))
    values = np.random.default_rng(sum(shape)).integers(0, 120, shape).astype(draw(st.sampled_from(DTYPES)))
    return values, chunks, written, (start, draw(st.integers(start, shape[0])))


def assert_reads_like(path, expected, rows):
    store = open_store(locate(path), kind_of(locate(path), required=True))
    (array,) = store.arrays()
    assert np.array_equal(store.read(array, *rows), expected[slice(*rows)])
    store.close()
    stats = rlstats.fit(path, keys="*", workers=1, description=AS_FILLED)
    (field,) = stats.values()
    np.testing.assert_allclose(field.mean, expected.astype(float).mean(0), rtol=1e-13, atol=1e-14)
    np.testing.assert_allclose(field.var, expected.astype(float).var(0), rtol=1e-12, atol=1e-25)
    return stats


HDF5_FILTERS = [
    {"chunks": None},
    {},
    {"compression": "gzip"},
    {"compression": "gzip", "shuffle": True},
    {"compression": "gzip", "shuffle": True, "fletcher32": True},
    {"shuffle": True},
    {"fletcher32": True},
    {"compression": "lzf", "shuffle": True},
    dict(hdf5plugin.Blosc()),
    dict(hdf5plugin.Zstd()),
    dict(hdf5plugin.LZ4()),
]


@seeded(20)
@given(
    chunked_arrays(),
    st.sampled_from(HDF5_FILTERS),
    st.sampled_from(["earliest", "latest"]),
    st.sampled_from([0, 0, 512]),
)
def test_hdf5(tmp_path_factory, case, options, version, user_block):
    values, chunks, written, rows = case
    path = tmp_path_factory.mktemp("hdf5") / "data.h5"
    with h5py.File(path, "w", libver=version, userblock_size=user_block) as file:
        array = file.create_dataset(
            "x", values.shape, values.dtype, fillvalue=1, **{"chunks": chunks} | options
        )
        array[written] = values[written]
    with h5py.File(path) as file:
        expected = file["x"][:]
        absent = len(list(file["x"].iter_chunks())) - file["x"].id.get_num_chunks() if file["x"].chunks else 0
    assert assert_reads_like(path, expected, rows).origin.get("absent_chunks", {"x": 0}) == {"x": absent}


@pytest.mark.parametrize("chunks", [(1, 9), (3, 2), (1100, 1), (250, 9), None])
def test_many_chunks_and_several_blocks(tmp_path, monkeypatch, chunks):
    monkeypatch.setattr(TUNING, "least_block_bytes", 100_000)
    values = np.random.default_rng(0).normal(size=(7001 if chunks is None or chunks[0] > 3 else 1501, 9))
    with h5py.File(tmp_path / "x.h5", "w") as file:
        file.create_dataset("x", data=values, chunks=chunks, compression="gzip" if chunks else None)
    assert_reads_like(tmp_path / "x.h5", values, (7, len(values) - 3))


@pytest.mark.parametrize("seed", range(3))
def test_many_small_objects_that_differ_in_one_way_or_in_none(tmp_path, seed):
    chance = random.Random(seed)
    with h5py.File(tmp_path / "x.h5", "w", libver="earliest" if seed else "latest") as file:
        file["type"] = np.dtype("<i4")
        groups, paths = [file], []
        for number in range(90):
            parent = chance.choice(groups[-3:] + groups[:1])
            if chance.random() < 0.1:
                groups.append(parent.create_group(f"g{number}", track_order=chance.random() < 0.3))
            values = np.arange(12 * chance.choice([1, 1, 9])).reshape(-1, chance.choice([2, 2, 3])) + number
            options = chance.choice([{}, {}, {"chunks": (2, 2)}, {"chunks": (3, 1), "compression": "gzip"}])
            dtype = chance.choice(["<f4", "<f4", ">f4", "<i4", file["type"]])
            array = parent.create_dataset(
                f"é{number}", values.shape, dtype, fillvalue=chance.choice([0, 0, 7]), **options
            )
            written = chance.choice([len(values)] * 4 + [0, 2])
            array[:written] = values[:written]
            array.attrs.update({f"note{i}": "x" * 40 for i in range(chance.choice([0, 0, 9]))})
            paths.append(array.name[1:])
            if chance.random() < 0.1:
                parent[f"link{number}"] = chance.choice([array, h5py.SoftLink(f"/{chance.choice(paths)}")])
                paths.append(f"{parent.name}/link{number}".lstrip("/"))
    store = open_store(locate(tmp_path / "x.h5"), "hdf5")
    arrays = [array for name in store.members() for array in store.arrays(name)]
    assert sorted(array.path for array in arrays) == sorted(paths)
    with h5py.File(tmp_path / "x.h5") as file:
        for array in arrays:
            assert array.spec.dtype == file[array.path].dtype
            assert np.array_equal(store.read(array, 0, array.spec.shape[0]), file[array.path][:])


def test_a_row_too_large_for_one_piece(tmp_path):
    values = np.random.default_rng(0).normal(size=(2, 400_000, 3))
    with h5py.File(tmp_path / "x.h5", "w") as file:
        file["x"] = values
    field = rlstats.fit(tmp_path / "x.h5", row_axes=2)["x"]
    assert field.rows == 800_000
    np.testing.assert_allclose(field.std, values.reshape(-1, 3).std(0), rtol=1e-12)


def test_a_chunk_that_skipped_its_filter(tmp_path):
    values = np.arange(8.0)
    with h5py.File(tmp_path / "x.h5", "w") as file:
        array = file.create_dataset("x", data=values, chunks=(4,), compression="gzip")
        array.id.write_direct_chunk((0,), values[:4].tobytes(), filter_mask=1)
    assert_reads_like(tmp_path / "x.h5", values, (0, 8))


def test_equal_headers_in_other_files_that_mean_other_things(tmp_path):
    for number, dtype in enumerate(["<f4", "<i4", "<u4"]):
        with h5py.File(tmp_path / f"{number}.h5", "w") as file:
            file["type"] = np.dtype(dtype)
            file.create_dataset("x", data=[1, 2, 6], dtype=file["type"])
        assert rlstats.fit(tmp_path / f"{number}.h5")["x"].mean == 3


def test_small_files_of_a_known_kind_are_fitted_without_the_library(tmp_path, monkeypatch):
    episodes = make_episodes([4] * 5)
    files = sorted(write_act(tmp_path, episodes).iterdir())
    # Any open file turns the shortcut off, so those that earlier tests left open must not count.
    monkeypatch.setattr("rlstats.storage.hdf5.store.has_no_writer", lambda blob: True)
    rlstats.fit(files[0])
    monkeypatch.delattr("rlstats.storage.hdf5.store.open_hdf5")
    due = joined(episodes, "actions").mean(0, float)
    np.testing.assert_allclose(rlstats.fit(files, workers=1)["action"].mean, due, rtol=1e-13)


def test_many_episodes_stored_in_any_order(tmp_path):
    """Enough for a group's index to have levels, and for more neighbours than one call takes."""
    order, path = np.random.default_rng(0).permutation(700), tmp_path / "d.h5"
    with h5py.File(path, "w") as file:
        for number in order.tolist():
            file[f"data/demo_{number}/actions"] = np.full(
                (1 + number % 3, 2), number, ">f4" if number == 5 else "f4"
            )
            if number == order[-50]:
                file["gap"] = np.zeros(10_000)
    due = np.repeat(np.arange(700), 1 + np.arange(700) % 3)
    with open_dataset(path) as dataset:
        stream = Stream(dataset, dataset.field("actions"))
        for start in (0, 20):
            assert stream.read(start, len(due))[:, 1].tolist() == due[start:].tolist()
        os.truncate(path, path.stat().st_size // 2)
        with pytest.raises(rlstats.RlstatsError, match=r"demo_\d+/actions.*ends early"):
            stream.read(20, len(due))


def test_a_file_of_a_known_kind_that_is_cut_within_its_values(tmp_path, monkeypatch):
    path = write_act(tmp_path, make_episodes([2000])) / "episode_0.hdf5"
    monkeypatch.setattr("rlstats.storage.hdf5.store.has_no_writer", lambda blob: True)
    rlstats.inspect(path)
    os.truncate(path, path.stat().st_size - 8)
    with pytest.raises(rlstats.RlstatsError, match="is truncated: it is shorter than its header"):
        rlstats.inspect(path)
