"""Minari's arrow and parquet formats, against the same episodes in its HDF5 format."""

import json
import shutil

import numpy as np
import pyarrow as pa
import pytest

import rlstats
from builders import joined, make_episodes, write_minari
from rlstats.errors import RlstatsError
from rlstats.files.places import locate
from rlstats.storage.tables.minari import MinariTableStore
from storage.tables.builders import box, edit_json, fixed_lists, write, write_minari_tables, write_table

EPISODES = make_episodes()


@pytest.fixture(params=["arrow", "parquet"])
def root(request, tmp_path):
    return write_minari_tables(tmp_path / "tables", EPISODES, request.param)


def table_of(root, episode):
    return next(root.glob(f"data/{episode}/part-0.*"))


def test_the_padding_row_is_left_out(root, tmp_path):
    found = rlstats.inspect(root)
    assert (found.layout, found.format) == ("minari", table_of(root, 0).suffix[1:])
    assert (found.episodes, found.steps, found.fields["observations"].final_rows) == (12, 57, 1)
    stats = rlstats.fit(root, quantiles=True)
    for name in ("observations", "actions", "rewards"):
        np.testing.assert_allclose(stats[name].mean, joined(EPISODES, name).mean(0, dtype=np.float64))
    in_hdf5 = rlstats.fit(write_minari(tmp_path / "hdf5", EPISODES), quantiles=True)
    assert json.loads(stats.to_json())["fields"] == json.loads(in_hdf5.to_json())["fields"]


def test_episodes_are_in_numeric_order(root):
    stats = rlstats.fit(root, episodes="2")
    np.testing.assert_array_equal(stats["actions"].max, EPISODES[2]["actions"].max(0))


def cut(path):
    path.write_bytes(path.read_bytes()[:-20])


def with_a_null_reward(path):
    write_table(path, pa.table({"rewards": pa.array([1, 2, 3, 4, 5, None, 7, 8, None], pa.float32())}))


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (lambda root: shutil.rmtree(root / "data/2"), "data/2/part-0.* is missing"),
        (lambda root: shutil.copytree(root / "data/2", root / "data/12"), "13 episodes, but .* says 12"),
        (lambda root: cut(table_of(root, 2)), "data/2/part-0.* is truncated"),
        (lambda root: table_of(root, 2).write_text("version https://git-lfs.github.com/"), "git lfs pull"),
        (lambda root: shutil.copy(table_of(root, 1), table_of(root, 2)), "4 rows, but the 8 steps .* need 9"),
        (lambda root: edit_json(root / "data/metadata.json", total_steps=5), "57 steps, but .* says 5"),
        (lambda root: cut(root / "data/metadata.json"), "metadata.json is (damaged|not valid)"),
        (lambda root: (root / "data/metadata.json").unlink(), "cannot read .*metadata.json"),
        (lambda root: with_a_null_reward(table_of(root, 2)), "rewards: row 5 has a null"),
    ],
)
def test_damage_is_refused(root, harm, message):
    harm(root)
    with pytest.raises(RlstatsError, match=message):
        rlstats.fit(root)


@pytest.mark.parametrize("suffix", ["arrow", "parquet"])
def test_spaces_give_the_paths_and_shapes_of_the_hdf5_format(tmp_path, suffix):
    rows = np.arange(18).reshape(3, 6)
    flat = fixed_lists(rows)

    def struct(names, *members):
        return pa.StructArray.from_arrays(members, list(names))

    noted = pa.field("grid", flat.type, metadata={"shape": "3,2"})
    table = {
        "observations": struct("01", flat, struct("ab", flat, pa.array(rows[:, 0]))),
        "actions": struct("01", flat, flat),
        "infos": pa.StructArray.from_arrays([flat], fields=[noted]),
        "lists": struct("0", pa.array(rows.reshape(3, 2, 3).tolist())),
    }
    discrete, binary = {"type": "MultiDiscrete", "nvec": [[9] * 3] * 2}, {"type": "MultiBinary", "n": [6, 1]}
    inner = {"type": "Dict", "subspaces": {"a": binary, "b": {"type": "Discrete"}}}
    spaces = {
        "observation_space": json.dumps({"type": "Dict", "subspaces": {"0": discrete, "1": inner}}),
        "action_space": json.dumps({"type": "Tuple", "subspaces": [binary, json.loads(box([1, 2, 3]))]}),
    }
    totals = {"total_episodes": 1, "total_steps": 2}
    write(tmp_path / "metadata.json", json.dumps({"data_format": suffix} | spaces | totals))
    write(
        tmp_path / "0/metadata.json", json.dumps({"total_steps": 2, "seed": None, "options": {"a": {"b": 1}}})
    )
    write_table(tmp_path / f"0/part-0.{suffix}", pa.table(table))
    store = MinariTableStore(locate(tmp_path))
    assert {
        array.path.removeprefix("episode_0/"): store.read_whole(array).tolist() for array in store.arrays()
    } == {
        "observations/0": rows.reshape(3, 2, 3).tolist(),
        "observations/1/a": rows.reshape(3, 6, 1).tolist(),
        "observations/1/b": [0, 6, 12],
        "actions/_index_0": rows[:2].reshape(2, 6, 1).tolist(),
        "actions/_index_1": rows[:2].reshape(2, 1, 2, 3).tolist(),
        "infos/grid": rows.reshape(3, 3, 2).tolist(),
        "lists/_index_0": rows.reshape(3, 2, 3).tolist(),
    }
    assert store.attributes("episode_0") == {"total_steps": 2, "options/a/b": 1}
    for path in ("episode_0/infos", "episode_1", "episode_x", "0"):
        assert store.attributes(path) == {} and bool(store.arrays(path)) == ("/" in path)
    edit_json(tmp_path / "metadata.json", data_format="hdf5")
    with pytest.raises(RlstatsError, match="data_format is 'hdf5'"):
        MinariTableStore(locate(tmp_path))


def test_the_space_outranks_the_first_row_and_the_tables_are_the_files(tmp_path):
    root = write_minari_tables(tmp_path, EPISODES[:1], "arrow")
    rows = len(EPISODES[0]["observations"])
    write_table(table_of(root, 0), pa.table({"observations": [[1.0] * 6] * rows, "infos": [[1] * 4] * rows}))
    edit_json(root / "data/metadata.json", observation_space=box((2, 3)))
    store = MinariTableStore(locate(root / "data"))
    assert [array.spec.shape for array in store.arrays()] == [(rows, 4), (rows, 2, 3)]
    assert store.files() == [locate(table_of(root, 0))]
