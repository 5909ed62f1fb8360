"""Minari's arrow and parquet formats, against the same episodes in its HDF5 format."""

import json
import shutil

import numpy as np
import pyarrow as pa
import pytest

import rlstats
from builders import joined, make_episodes, write_minari
from rlstats.errors import RlstatsError
from storage.tables.builders import edit_json, write_minari_tables, write_table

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
        (lambda root: shutil.copy(table_of(root, 1), table_of(root, 2)), "4 rows, but the 8 steps"),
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
