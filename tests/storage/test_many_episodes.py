"""Files of many groups, whose headers and chunks are read in bulk, against h5py."""

import json
import os
import resource
from contextlib import closing

import h5py
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import rlstats
from properties import seeded
from rlstats.datasets.stream import Stream
from rlstats.describe.opening import open_dataset
from rlstats.errors import RlstatsError
from rlstats.files.places import locate
from rlstats.storage import batches
from rlstats.storage.columns import ArrayColumn
from rlstats.storage.hdf5 import headers
from rlstats.storage.hdf5.store import Hdf5Store
from rlstats.tuning import TUNING

STORAGES = [
    {},
    {"chunks": True},
    {"chunks": True, "compression": "gzip"},
    {"chunks": True, "compression": "gzip", "shuffle": True},
    {"chunks": True, "fletcher32": True},
]


@pytest.fixture(params=["interpreted", "compiled"])
def parser(request, monkeypatch):
    monkeypatch.setattr(TUNING, "kernel_from_objects", 0 if request.param == "compiled" else 1 << 60)


@pytest.fixture(scope="module")
def compiled():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(TUNING, "kernel_from_objects", 0)
        yield


def write_minari(path, lengths, **storage):
    random = np.random.default_rng(0)
    with h5py.File(path, "w") as file:
        for number, steps in enumerate(lengths):
            group = file.create_group(f"episode_{number}")
            group.attrs.update(id=number, total_steps=steps)
            arrays = {
                "observations": random.normal(size=(steps + 1, 40)),
                "actions": random.normal(size=(steps, 3)).astype("f4"),
                "rewards": random.normal(size=steps),
                "terminations": np.arange(steps) == steps - 1,
            }
            for name, values in arrays.items():
                limits = {"maxshape": (None, *values.shape[1:])} if storage else {}
                group.create_dataset(name, data=values, **storage, **limits)
            group.create_group("infos")
    return path


def stored(path, name):
    with h5py.File(path) as file:
        return np.concatenate([file[f"episode_{number}/{name}"][()] for number in range(len(file))])


@seeded(40)
@given(
    row=st.lists(st.integers(1, 5), max_size=3),
    dtype=st.sampled_from(["<f4", "<f8", "u1", "<i2", "?"]),
    filters=st.sampled_from([{}, {"compression": "gzip"}, {"compression": "gzip", "shuffle": True}]),
    data=st.data(),
)
def test_the_kernel_reads_any_rows_of_any_chunks(tmp_path_factory, compiled, row, dtype, filters, data):
    path, random = tmp_path_factory.mktemp("groups") / "a.h5", np.random.default_rng(0)
    lengths = data.draw(st.lists(st.integers(1, 9), min_size=2, max_size=4))
    # No axis has more than two chunks, but for the first, and a resizable array may be smaller than one.
    sides = (data.draw(st.integers(2, 12)), *(data.draw(st.integers(-(-n // 2), n + 1)) for n in row))
    values = [random.integers(0, 200, (n, *row)).astype(dtype) for n in lengths]
    with h5py.File(path, "w") as file:
        for number, own in enumerate(values):
            file.create_dataset(f"{number}/x", data=own, chunks=sides, maxshape=(None,) * own.ndim, **filters)
    runs = np.array([(i, *sorted(random.choice(n + 1, 2, replace=False))) for i, n in enumerate(lengths)])
    expected = np.concatenate([values[number][start:stop] for number, start, stop in runs])
    with closing(Hdf5Store(locate(path))) as store:
        (column,), (one, other) = (
            store.columns([str(n) for n in range(len(values))]),
            np.ones((2, *expected.shape), dtype),
        )
        assert [(array.spec.shape, array.spec.chunks) for array in column] == [
            (v.shape, sides) for v in values
        ]
        assert batches.read_column(store.blob, column, runs, one)
        assert batches.read_runs(store.blob, [(column[n], a, b) for n, a, b in runs.tolist()], other)
    np.testing.assert_array_equal(one, expected)
    np.testing.assert_array_equal(other, expected)


@pytest.mark.parametrize("storage", STORAGES, ids=str)
def test_columns_hold_what_the_library_lists(tmp_path, parser, monkeypatch, storage):
    path = write_minari(tmp_path / "a.h5", [5, 130, 7, 64, 5, 300], **storage)
    groups = [f"episode_{number}" for number in range(6)]
    with closing(Hdf5Store(locate(path))) as store:
        columns = store.columns(groups)
    monkeypatch.setattr(headers, "read_header", lambda file, address: None)
    with closing(Hdf5Store(locate(path))) as store:
        assert [list(arrays) for arrays in zip(*columns, strict=True)] == list(map(store.arrays, groups))


@pytest.mark.parametrize("storage", [*STORAGES[::3], {"chunks": True, "compression": "lzf"}], ids=str)
def test_a_table_of_episodes_gives_the_bits_that_a_list_does(tmp_path, compiled, monkeypatch, storage):
    monkeypatch.setattr(TUNING, "least_block_bytes", 50_000)
    monkeypatch.setattr(TUNING, "gathered_below_bytes", 40_000)
    lengths = [*np.random.default_rng(1).integers(2, 60, 12), 200, 0, 3]
    paths = [write_minari(tmp_path / f"{i}.h5", lengths[i:], **storage) for i in range(2)]
    tabled = [rlstats.fit(paths, episodes=episodes) for episodes in (None, "3:9,11,13:20")]
    values = np.concatenate([stored(path, "observations") for path in paths])
    np.testing.assert_allclose(tabled[0]["observations"].var, values.var(0), rtol=1e-12)
    monkeypatch.setattr(Hdf5Store, "columns", lambda *arguments: None)
    for stats, episodes in zip(tabled, (None, "3:9,11,13:20"), strict=True):
        assert json.loads(stats.to_json()) == json.loads(rlstats.fit(paths, episodes=episodes).to_json())


def test_a_large_group_is_listed_by_several_threads(tmp_path, compiled):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        for number in range(3):
            file[f"kinds/{number}/x"] = np.full(number + 1, number)
        for number in range(2500):
            file[f"data/{'long' * 120}{number}"] = file[f"kinds/{number % 3}"]
    with closing(Hdf5Store(locate(tmp_path / "a.h5"))) as store:
        assert len(store.members("data")) == 2500
        (column,) = store.columns([f"data/{'long' * 120}{number}" for number in range(2500)], 3)
        assert isinstance(column, ArrayColumn)
        assert [store.read(array, 0, 1).item() for array in column] == [n % 3 for n in range(2500)]


@pytest.mark.parametrize("oddity", ["another name", "soft link", "link back", "absent chunk"])
def test_an_odd_episode_leaves_the_listing_to_the_library(tmp_path, parser, oddity):
    path = write_minari(tmp_path / "a.h5", [5, 6, 7], chunks=True)
    with h5py.File(path, "a") as file:
        if oddity == "absent chunk":
            del file["episode_1/rewards"]
            file.create_dataset("episode_1/rewards", (6,), "f8", chunks=(2,))[:2] = 1
        for number in [1] if oddity == "another name" else range(3) if "link" in oddity else ():
            target = {"soft link": h5py.SoftLink("/episode_0/rewards"), "link back": file["/episode_0"]}
            file[f"episode_{number}/more"] = target.get(oddity, np.ones(6))
    with closing(Hdf5Store(locate(path))) as store:
        assert store.columns(["episode_0", "episode_1", "episode_2"]) is None
    fitted = rlstats.fit(path, keys="actions", exclude="rewards")
    np.testing.assert_allclose(fitted["actions"].mean, stored(path, "actions").mean(0), 1e-5)


def test_a_damaged_chunk_is_named(tmp_path, compiled):
    path = write_minari(tmp_path / "a.h5", [20, 30, 40], chunks=True, compression="gzip")
    with h5py.File(path) as file:
        offset = file["episode_1/observations"].id.get_chunk_info(0).byte_offset
    content = bytearray(path.read_bytes())
    content[offset + 100] ^= 1
    path.write_bytes(content)
    with pytest.raises(RlstatsError, match=r"episode_1/observations: rows 0 to \d+ cannot be read"):
        rlstats.fit(path)


def test_a_damaged_name_loses_no_episode_in_silence(tmp_path, parser):
    path = write_minari(tmp_path / "a.h5", [5, 6, 7, 8], chunks=True)
    path.write_bytes(path.read_bytes().replace(b"episode_1", b"episode_3"))
    with pytest.raises(RlstatsError, match="a name occurs twice"):
        rlstats.fit(path)


def test_damaged_headers_keep_the_parser_within_its_arrays(tmp_path, monkeypatch):
    """The interpreter checks every index, so it raises where the compiled parser would stray."""
    path = write_minari(tmp_path / "a.h5", [2, 3], chunks=True)
    with h5py.File(path) as file:
        nodes = [file["/"], file["episode_1"], *file["episode_1"].values()]
        addresses = np.array([h5py.h5o.get_info(node.id).addr for node in nodes])
    content, random = path.read_bytes(), np.random.default_rng(0)
    starts = [
        *addresses,
        *(at for at in range(len(content)) if content[at : at + 4] in (b"TREE", b"SNOD", b"HEAP")),
    ]
    blob, unknown = locate(path).open(), 0
    for _ in range(100):
        damaged = bytearray(content)
        for at in random.choice(starts, 6) + random.integers(0, 150, 6):
            damaged[at : at + 1] = [random.choice([0, 1, 8, 127, 255])]
        path.write_bytes(damaged)
        results = []
        for threshold in (1 << 60, 0):
            monkeypatch.setattr(TUNING, "kernel_from_objects", threshold)
            results.append([headers.read_header(blob, address) for address in addresses.tolist()])
        assert results[0] == results[1]
        unknown += None in results[0]
    assert 25 < unknown < 100


def write_files(folder, kind):
    """Write a file for each episode, and return the observations of each."""
    random, written = np.random.default_rng(0), []
    for number, steps in enumerate([5, 40, 7, 1, 23, 9]):
        arrays = {
            "observations": random.normal(size=(steps, 5, 2)),
            "actions": random.normal(size=(steps, 2)),
        }
        written.append(arrays["observations"])
        if isinstance(kind, dict):
            with h5py.File(folder / f"episode_{number}.h5", "w") as file:
                for name, values in arrays.items():
                    file.create_dataset(name, data=values, **kind)
        else:
            kind(folder / f"episode_{number}.npz", **arrays)
    return written


@pytest.mark.parametrize("kind", [*STORAGES[:-1], np.savez, np.savez_compressed])
def test_the_kernel_reads_a_file_for_each_episode(tmp_path, compiled, monkeypatch, kind):
    written, answers, read_runs = write_files(tmp_path, kind), [], batches.read_runs
    monkeypatch.setattr(batches, "read_runs", lambda *given: answers.append(read_runs(*given)) or answers[-1])
    with open_dataset(tmp_path) as dataset:
        stream = Stream(dataset, dataset.fields["observations"], np.array([0, 1, 3, 5]))
        answers.clear()
        descriptors = len(os.listdir("/dev/fd"))
        expected = np.concatenate([written[number] for number in (0, 1, 3, 5)])
        np.testing.assert_array_equal(stream.read(2, stream.rows - 4), expected[2:-4])
        assert answers == [True] and len(os.listdir("/dev/fd")) <= descriptors


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("harm", ["a changed bit", "cut short", "removed"])
def test_a_harmed_file_among_many_is_named(tmp_path, compiled, save, harm):
    write_files(tmp_path, save)
    victim = tmp_path / "episode_1.npz"
    with open_dataset(tmp_path) as dataset:
        stream, content = Stream(dataset, dataset.fields["observations"]), bytearray(victim.read_bytes())
        content[1000] ^= 1
        victim.write_bytes(content[: 1000 if harm == "cut short" else None])
        if harm == "removed":
            victim.unlink()
        with pytest.raises(RlstatsError, match=victim.name):
            stream.read(0, stream.rows)


@pytest.mark.parametrize("spare", [0, 1])
def test_too_many_open_files_are_not_taken_for_damage(tmp_path, spare):
    path, limits = write_minari(tmp_path / "a.h5", [3]), resource.getrlimit(resource.RLIMIT_NOFILE)
    store, lowest = Hdf5Store(locate(path)), os.open(path, os.O_RDONLY)
    os.close(lowest)
    resource.setrlimit(resource.RLIMIT_NOFILE, (lowest + spare, limits[1]))
    try:
        with pytest.raises(RlstatsError, match="ulimit -n"):
            store.attributes("episode_0")
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_the_parser_finds_unchunked_values_where_the_library_does(tmp_path, parser):
    path = write_minari(tmp_path / "a.h5", [5])
    with h5py.File(path) as file:
        array = file["episode_0/actions"].id
        address, expected = h5py.h5o.get_info(array).addr, [array.get_offset(), array.get_storage_size()]
    assert headers.read_header(locate(path).open(), address).places == expected
