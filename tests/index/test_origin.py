"""What an index records of its dataset, and how it knows that dataset again."""

import copy
import json
import zlib
from pathlib import Path

import h5py
import numpy as np
import pytest

from builders import make_episodes, write_hdf5, write_robomimic
from index.support import rewrite, write_d4rl
from rlstats import Loader, PriorityIndex, RlstatsError, build_index
from rlstats.index.files import read_header
from rlstats.tuning import TUNING


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch, cache_home):
    monkeypatch.chdir(tmp_path)


def recorded(dataset, by="uniform", **options):
    build_index(dataset, "index", by, force=True, **options).close()
    return json.loads(Path("index/index.json").read_text())


@pytest.mark.parametrize(
    ("by", "options", "names"),
    [
        ("uniform", {}, "rewards"),
        ("field:score", {}, "rewards score"),
        ("aw", {}, "rewards observations"),
        ("uniform", {"numbering": "d4rl"}, "rewards terminals timeouts"),
    ],
)
def test_a_large_file_is_known_by_the_checksums_of_the_fields_that_were_used(by, options, names, monkeypatch):
    monkeypatch.setattr(TUNING, "least_block_bytes", 512)
    values = np.random.default_rng(0).random((2, 400))
    write_d4rl("data.h5", [100] * 4, rewards=None, score=values[1], filler=np.zeros((400, 340)))
    with h5py.File("data.h5", "r+") as file:
        file.create_dataset("rewards", data=values[0], chunks=(64,), compression="lzf")
        expected = {name: f"{zlib.crc32(file[name][:].tobytes()):08x}" for name in names.split()}
    assert recorded("data.h5", by, **options)["checksums"] == expected


def test_a_split_must_hold_the_episodes_that_it_held():
    write_robomimic("data.h5", make_episodes([2, 3, 4, 2]))
    assert recorded("data.h5", split="train", hold_out=0.5)["split_episodes"] == ""
    document = recorded("data.h5", split="train")
    assert document["split_episodes"] == "0,2" and len(PriorityIndex.open("index", dataset="data.h5")) == 11
    rewrite(Path("index"), document | {"split_episodes": "0"})
    with pytest.raises(RlstatsError, match="split train now holds other episodes"):
        PriorityIndex.open("index", dataset="data.h5")


def test_only_a_trimmed_index_needs_version_2_and_it_keeps_the_endings_that_were_kept():
    write_d4rl("data.h5", [3, 3], terminal=[0, 1])
    assert [recorded("data.h5")[key] for key in ("version", "revision")] == [1, 0]
    document = recorded("data.h5", keep_steps={0: (1, 3), 1: (0, 2)})
    assert (document["version"], document["kept_steps"]) == (2, "0:1:3:1 1:0:2:0")
    batch = Loader("index", 64, n_step=1).sample()
    ended = dict(zip(batch["rows"].tolist(), batch["terminals"].tolist(), strict=True))
    assert ended == {1: False, 2: True, 3: False}


@pytest.mark.parametrize(
    ("options", "key"),
    [({"layout": "plain"}, "x"), ({"layout": "plain", "episode_ends": "end"}, None), ({}, None)],
)
def test_the_field_that_gave_the_rows_is_recorded_only_where_nothing_else_gives_them(options, key):
    values = np.random.default_rng(0).random((4, 4))
    arrays = dict(zip(["observations", "actions", "rewards", "x"], values, strict=True))
    write_hdf5("data.h5", arrays | {"end": np.arange(4) % 2 == 1})
    assert recorded("data.h5", "field:x", **options)["reading"].get("rows_of") == key


def test_an_episode_whose_idle_end_is_trimmed_still_terminates():
    moves = np.minimum(np.arange(30.0), 10)[:, None]
    write_d4rl("data.h5", [30], terminal=[0], observations=moves, actions=moves)
    _, _, stop, keeps_ending = map(int, recorded("data.h5", trim_idle=True)["kept_steps"].split(":"))
    batch = Loader("index", 64, n_step=1).sample()
    assert stop < 30 and keeps_ending and set(batch["rows"][batch["terminals"]]) == {stop - 1}


def test_an_index_of_a_held_out_split_knows_its_dataset_again():
    write_robomimic("data.h5", make_episodes([2, 3, 4, 2]))
    recorded("data.h5", split="train", hold_out=0.5)
    assert len(PriorityIndex.open("index", dataset="data.h5")) == 11


def test_a_dataset_is_recorded_by_its_real_place_and_relative_only_under_the_parent_of_the_index(tmp_path):
    Path("real").mkdir(), Path("link").symlink_to("real")
    write_d4rl("real/data.h5", [3])
    for output, due in (("index", "real/data.h5"), ("far/index", str(tmp_path.resolve() / "real/data.h5"))):
        build_index("link/data.h5", output, "uniform").close()
        assert [entry.path for entry in read_header(Path(output)).datasets] == [due]


def test_episode_ends_that_were_moved_fail_their_checksum():
    recorded(write_d4rl("data.h5", [3, 3]))
    np.load("index/episode_ends.npy", "r+")[0] = 2
    with pytest.raises(RlstatsError, match="fails its checksum"):
        PriorityIndex.open("index").summary()


@pytest.mark.parametrize("last", [0, 1])
def test_only_equal_rewards_are_said_to_give_a_uniform_index(last, caplog):
    recorded(write_d4rl("data.h5", [2], rewards=np.float32([0, last])), "reward")
    assert ("uniform" in caplog.text) == (not last)


def test_another_number_of_episodes_is_refused_even_if_each_has_the_recorded_length():
    recorded(write_d4rl("data.h5", [3, 3]))
    with PriorityIndex.open("index") as index, index._indexed().open() as dataset:
        other = copy.copy(index._indexed())
        object.__setattr__(other, "ends", np.array([3]))
        assert "other lengths" in other._other_episodes(dataset)
