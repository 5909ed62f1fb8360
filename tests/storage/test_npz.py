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
from rlstats.files.places import locate
from rlstats.storage.npy import NpzStore
from support import rlstats_command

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


@seeded(40)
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


@both_methods
@pytest.mark.parametrize(
    ("shape", "order"), [((300_000, 5), "C"), ((40_000, 5), "F"), ((17_000, 40), "F"), ((900, 9, 70), "F")]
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
    arrays = flat_arrays(make_episodes([10, 40_000]))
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
    rlstats_command("fit", path, "-o", tmp_path / "stats.json", "--quantiles")
    stats = rlstats.Stats.load(tmp_path / "stats.json")
    with np.load(path) as arrays:
        for name in ("obs", "actions", "rewards"):
            values = arrays[name].astype(np.float64)
            np.testing.assert_allclose(stats[name].std, values.std(0), rtol=1e-12)
            np.testing.assert_allclose(stats[name].quantiles[0.99], np.quantile(values, 0.99, axis=0))
