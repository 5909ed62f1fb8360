"""NumPy archives, against np.load."""

import io
import json
import os
import tracemalloc
import zipfile
from contextlib import closing

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import rlstats
from builders import flat_arrays, make_episodes
from properties import seeded
from rlstats.errors import RlstatsError
from rlstats.files.location import OpenFile
from rlstats.files.places import locate
from rlstats.storage.npy import NpyStore, NpzStore
from support import rlstats_here

METHODS = {"stored": zipfile.ZIP_STORED, "deflated": zipfile.ZIP_DEFLATED, "bzip2": zipfile.ZIP_BZIP2}
both_methods = pytest.mark.parametrize("method", ["stored", "deflated"])


def write_npz(path, arrays, method="deflated"):
    with zipfile.ZipFile(path, "w", METHODS[method], compresslevel=1) as archive:
        for name, values in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, values)
    return path


def levels(shape, dtype="float32"):
    return np.random.default_rng(0).integers(0, 100, shape).astype(dtype)


def bytes_read():
    with open("/proc/self/io") as counters:
        return int(counters.readline().split()[1])


@seeded(25)
@given(
    shape=st.lists(st.integers(0, 6), min_size=1, max_size=4),
    dtype=st.sampled_from(["<f4", ">f8", "<f2", "u1", ">i2", "?", "U3"]),
    order=st.sampled_from("CF"),
    method=st.sampled_from(list(METHODS)),
    data=st.data(),
)
def test_any_rows_read_back(tmp_path_factory, shape, dtype, order, method, data):
    values = np.asarray(levels(shape, dtype), order=order)
    path = write_npz(tmp_path_factory.mktemp("npz") / "a.npz", {"group/x": values, "scalar": 2.5}, method)
    start, stop = sorted(data.draw(st.tuples(*[st.integers(0, shape[0])] * 2)))
    with closing(NpzStore(locate(path))) as store:
        array, scalar = store.arrays()
        assert (store.members(), store.members("group")) == (["group", "scalar"], ["x"])
        np.testing.assert_array_equal(store.read(array, start, stop), values[start:stop])
        assert store.read_whole(scalar) == 2.5


@pytest.mark.parametrize(
    ("method", "shape", "order"),
    [
        ("stored", (240_000, 5), "C"),
        ("deflated", (240_000, 5), "C"),
        ("deflated", (17_000, 16), "F"),
        ("stored", (900, 9, 40), "F"),
    ],
)
def test_large_members_give_the_same_bits_on_any_workers(tmp_path, method, shape, order):
    values = np.asarray(levels(shape), order=order)
    path = write_npz(tmp_path / "a.npz", {"x": values}, method)
    one, many = (rlstats.fit(path, workers=workers) for workers in (1, 3))
    assert json.loads(one.to_json())["fields"] == json.loads(many.to_json())["fields"]
    np.testing.assert_allclose(one["x"].mean, values.mean(0, dtype=np.float64), rtol=1e-12)
    np.testing.assert_allclose(one["x"].var, values.var(0, dtype=np.float64), rtol=1e-10)
    with closing(NpzStore(locate(path))) as store:
        for start in (len(values) - 50, len(values) // 2, 3, len(values) // 2 + 60):
            found = store.read(store.arrays()[0], start, start + 50)
            np.testing.assert_array_equal(found, values[start : start + 50])


@pytest.mark.skipif(not os.path.exists("/proc/self/io"), reason="needs Linux's I/O counters")
def test_a_deflated_member_is_neither_held_whole_nor_inflated_over_and_over(tmp_path):
    values = levels((2_000_000, 4))
    path = write_npz(tmp_path / "a.npz", {"x": values})
    with closing(NpzStore(locate(path))) as store:
        (array,), before = store.arrays(), bytes_read()
        tracemalloc.start()
        for start in range(1_750_000, -1, -250_000):  # The worst order for a stream.
            for (top, _), tile in store.tiles(array, start, start + 250_000):
                assert np.array_equal(tile, values[top : top + len(tile)])
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert bytes_read() - before < 3 * path.stat().st_size
    assert peak < values.nbytes / 4


@pytest.mark.parametrize("method", METHODS)
def test_damage_is_caught_even_outside_the_rows_that_are_read(tmp_path, method):
    arrays = flat_arrays(make_episodes([10, 4000 if method == "bzip2" else 40_000]))
    path = write_npz(tmp_path / "a.npz", {k: arrays[k] for k in ("observations", "terminals")}, method)
    data = bytearray(path.read_bytes())
    data[len(data) * 3 // 4] ^= 1
    path.write_bytes(data)
    with pytest.raises(RlstatsError, match=r"a\.npz: observations: .*Restore"):
        rlstats.fit(path, episodes="0")


def test_truncated_archives_and_members_are_refused(tmp_path):
    path = write_npz(tmp_path / "a.npz", {"x": levels((500, 3))})
    path.write_bytes(path.read_bytes()[:-40])
    with pytest.raises(RlstatsError, match="truncated"):
        rlstats.fit(path)
    np.save(member := io.BytesIO(), levels((500, 3)))
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("x.npy", member.getvalue()[:-12])
    with pytest.raises(RlstatsError, match="x: it holds 5,988 bytes where 6,000 are due"):
        rlstats.fit(path)


def test_a_member_that_is_no_array_is_passed_over_aloud(tmp_path, caplog):
    path = write_npz(tmp_path / "a.npz", {"x": levels((5, 3))})
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("notes.txt", "recorded on Monday")
    assert list(rlstats.fit(path).fields) == ["x"]
    assert "notes.txt: it does not open as a NumPy array" in caplog.text


class Tripwire:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_object_arrays_are_skipped_and_never_unpickled(tmp_path, caplog):
    arrays = flat_arrays(make_episodes())
    infos = np.array([Tripwire(tmp_path / "tripped")] * len(arrays["rewards"]))
    np.savez(tmp_path / "a.npz", infos=infos, **arrays)
    assert list(rlstats.fit(tmp_path / "a.npz").fields) == ["actions", "observations", "rewards"]
    assert "infos: it holds pickled Python objects" in caplog.text
    with pytest.raises(RlstatsError, match="never loaded"):
        rlstats.fit(tmp_path / "a.npz", keys="infos")
    assert not (tmp_path / "tripped").exists()


def test_ogbench_episodes_keep_their_last_stored_row(tmp_path):
    observations, actions = levels((33, 4)), levels((33, 2)) / 100
    terminals = np.arange(33) % 11 == 10
    path = tmp_path / "antmaze-navigate-v0.npz"
    np.savez_compressed(path, observations=observations, actions=actions, terminals=terminals, qpos=actions)
    found = rlstats.inspect(path)
    assert (found.format, found.episodes, found.steps, found.unfinished_episodes) == ("npz", 3, 30, 0)
    assert [name for name, field in found.fields.items() if field.apply] == ["observations"]
    stats = rlstats.fit(path, episodes="1")
    np.testing.assert_allclose(stats["observations"].mean, observations[11:22].mean(0, dtype=np.float64))


def test_gail_pendulum(public_data, tmp_path):
    path = public_data / "datasets" / "gail-pendulum.npz"
    found = rlstats.inspect(path)
    assert (found.episodes, found.steps, found.boundary) == (100, 20_000, "starts:episode_starts")
    assert found.fields["episode_returns"].role == "metadata"
    rlstats_here("fit", path, "-o", tmp_path / "stats.json", "--quantiles")
    stats = rlstats.Stats.load(tmp_path / "stats.json")
    with np.load(path) as arrays:
        for name in ("obs", "actions", "rewards"):
            values = arrays[name].astype(np.float64)
            np.testing.assert_allclose(stats[name].std, values.std(0), rtol=1e-12)
            np.testing.assert_allclose(stats[name].quantiles[0.99], np.quantile(values, 0.99, axis=0))


def saved(values, version=None):
    np.lib.format.write_array(file := io.BytesIO(), values, version)
    return file.getvalue()


@pytest.mark.parametrize("method", [*METHODS, "folder"])
def test_headers_of_every_version_and_length(tmp_path, method):
    values = levels((700, 3))
    records = np.arange(60, dtype="f4").view([(f"member{n}", "f4") for n in range(30)])
    due = {f"v{n}": values for n in (1, 2, 3)} | {"records": records, "row": np.asfortranarray(values[:1])}
    files = {
        f"{name}.npy": saved(own, (int(name[1]), 0) if name[0] == "v" else None) for name, own in due.items()
    }
    files |= {
        "negative.npy": files["v1.npy"].replace(b"(700, 3), }  ", b"(-700, -3), }"),
        "twice.npy": saved(values) * 2,
    }
    with zipfile.ZipFile(tmp_path / "a.npz", "w", METHODS.get(method, 0)) as archive:
        for name, content in (files | {"__MACOSX/._v1.npy": b"", "folder/": b""}).items():
            archive.writestr(name, content)
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    store = NpyStore(locate(tmp_path)) if method == "folder" else NpzStore(locate(tmp_path / "a.npz"))
    with closing(store):
        arrays = {array.path: array for array in store.arrays()}
        assert list(arrays) == sorted([*due, "negative", "twice"])
        assert (
            "holds 16,928 bytes where 8,400" in arrays["twice"].spec.problem
            and arrays["negative"].spec.problem
        )
        for name, own in due.items():
            assert store.read_whole(arrays[name]).tobytes() == own.tobytes()
            assert arrays[name].spec.codecs == (("deflate",) if method == "deflated" else ())


@pytest.mark.parametrize("shape", [(8200, 129), (3, 2, 5)])
def test_a_wide_array_in_fortran_order_is_read_in_tiles_of_a_bounded_size(tmp_path, shape):
    values = np.arange(np.prod(shape)).reshape(shape[::-1]).T
    np.save(tmp_path / "x.npy", values)
    store = NpyStore(locate(tmp_path / "x.npy"))
    assert store.tile_shape(array := store.arrays()[0]) == {8200: (8192, 128), 3: shape}[shape[0]]
    assert np.array_equal(store.read(array, len(values) - 2, len(values)), values[-2:])


def test_a_remote_array_is_asked_for_the_bytes_of_the_rows(tmp_path, monkeypatch):
    for name, values in {"c": levels((6, 2)), "f": levels((2, 6)).T, "none": levels((0, 2))}.items():
        np.save(tmp_path / name, values)
    asked, store = [], NpyStore(locate(tmp_path))
    monkeypatch.setattr(OpenFile, "prefetch", lambda _, ranges: asked.extend(ranges))
    store.prefetch([(array, 2, 5) for array in store.arrays()])
    assert asked == [range(128 + 2 * 8, 128 + 5 * 8)]


@both_methods
@pytest.mark.parametrize("rows", [9, 9000])
def test_a_changed_bit_in_a_small_member_is_caught(tmp_path, method, rows):
    content = bytearray(write_npz(tmp_path / "a.npz", {"x": levels(rows)}, method).read_bytes())
    content[content.index(b"PK\1\2") - 9] ^= 1
    (tmp_path / "a.npz").write_bytes(content)
    with (
        closing(NpzStore(locate(tmp_path / "a.npz"))) as store,
        pytest.raises(RlstatsError, match=r"x: .*Restore"),
    ):
        store.read(store.arrays()[0], 0, 1)


@pytest.mark.parametrize(("shape", "due"), [((3, 1), False), ((1, 3, 1), False), ((2, 3), True)])
def test_fortran_order_counts_only_with_two_long_axes(tmp_path, shape, due):
    values = np.arange(np.prod(shape), dtype="<i2").reshape(shape)
    with open(tmp_path / "x.npy", "wb") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "<i2", "fortran_order": True, "shape": shape})
        file.write(values.tobytes("F"))
    store = NpyStore(locate(tmp_path / "x.npy"))
    (array,) = store.arrays()
    assert ("Fortran" in array.spec.storage) == due and np.array_equal(store.read_whole(array), values)


def test_small_members_are_located_while_they_are_listed_and_damage_names_its_rows(tmp_path, monkeypatch):
    monkeypatch.setattr("rlstats.storage.npy._SMALL_BYTES", 128 + 8000)
    arrays = {"large": np.zeros(8001, "u1"), "small": np.full(8000, 65, "u1")}
    path = write_npz(tmp_path / "a.npz", arrays, "stored")
    path.write_bytes(path.read_bytes().replace(b"AAAAPK", b"AAABPK"))
    with closing(NpzStore(locate(path))) as store:
        large, small = store.arrays()
        assert small.address and not large.address
        with pytest.raises(RlstatsError, match="small: rows 3 to 4 cannot be read"):
            store.read(small, 3, 5)
    (tmp_path / "x.npy").write_text("version https://git-lfs.github.com/spec/v1")
    with pytest.raises(RlstatsError, match="git lfs pull"):
        NpyStore(locate(tmp_path)).arrays()
