"""A dataset that has grown is never counted twice, and sound merges still go through."""

import shutil

import numpy as np
import pytest

import builders
import rlstats
from builders import joined, make_episodes, write_hdf5
from rlstats import RlstatsError, Stats
from robots import assert_describes, write_robot

EPISODES = make_episodes()
WRITERS = {
    "hdf5": builders.write_d4rl,
    "zarr": builders.write_replay_buffer,
    "minari": builders.write_minari,
    "folder": builders.write_act,
    "npz": lambda path, episodes: np.savez(path.open("wb"), **builders.flat_arrays(episodes)) or path,
    "lerobot 2": write_robot,
    "lerobot 3": lambda path, episodes, **info: write_robot(path, episodes, "v3.0", **info),
}


def rewritten(write, path, episodes, **options):
    shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
    return write(path, episodes, **options)


def saved(path, **options):
    return Stats.from_json(rlstats.fit(path, **options).to_json())


@pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)
def test_merge_refuses_a_dataset_that_has_grown(tmp_path, write):
    before = saved(write(tmp_path / "data", EPISODES[:7]))
    path = rewritten(write, tmp_path / "data", EPISODES)
    grown, moved = saved(path), path.rename(tmp_path / "elsewhere")
    for parts in ([before, grown], [saved(moved, episodes="6:"), before]):
        with pytest.raises(RlstatsError, match="would count twice"):
            rlstats.merge(parts)
    assert rlstats.merge([before, saved(moved, episodes="7:")]).episodes["length"].rows == len(EPISODES)


def test_a_grown_copy_in_another_format_is_known(tmp_path):
    before = saved(builders.write_zarr(tmp_path / "x.zarr", builders.flat_arrays(EPISODES[:7])))
    with pytest.raises(RlstatsError, match="has grown"):
        rlstats.merge([before, saved(builders.write_d4rl(tmp_path / "x.h5", EPISODES))])


@pytest.mark.parametrize("write", [builders.write_d4rl, builders.write_act])
def test_a_path_that_is_used_again_for_other_data(tmp_path, caplog, write):
    fits = [saved(rewritten(write, tmp_path / "scratch", make_episodes(seed=seed))) for seed in range(2)]
    assert rlstats.merge(fits).episodes["length"].rows == 24
    assert "held other data at each fit" in caplog.text


def test_merge_refuses_a_dataset_whose_first_rows_were_edited(tmp_path):
    edited = [episode | {"observations": episode["observations"] * 2} for episode in EPISODES]
    fits = [saved(builders.write_d4rl(tmp_path / "x.h5", own)) for own in (EPISODES, edited)]
    with pytest.raises(RlstatsError, match="would count twice"):
        rlstats.merge(fits)


@pytest.mark.parametrize("opening", [np.zeros((300, 8)), np.random.default_rng(9).normal(size=(300, 8))])
def test_runs_that_only_begin_alike_may_merge(tmp_path, opening):
    tails = [np.random.default_rng(seed).normal(0, 3, (500, 8)) for seed in range(2)]
    fits = [
        saved(write_hdf5(tmp_path / f"{i}.h5", {"x": np.r_[opening, tail]})) for i, tail in enumerate(tails)
    ]
    assert rlstats.merge(fits)["x"].rows == 1600


@pytest.mark.parametrize("write", [WRITERS["lerobot 2"], WRITERS["lerobot 3"]], ids=["v2", "v3"])
def test_update_follows_a_dataset_that_grows_and_moves(tmp_path, write):
    path = write(tmp_path / "data", EPISODES[:3])
    stats = saved(path, group_by="episode", keys="action")
    for count, folder in ((7, "data"), (7, "data"), (12, "moved")):
        path = rewritten(write, path.rename(tmp_path / folder), EPISODES[:count])
        stats = saved(path, update=stats)
        assert_describes(stats["action"], joined(EPISODES[:count], "actions"))
    assert list(stats.groups) == list(map(str, range(12)))
    assert stats.sources == rlstats.fit(path, keys="action").sources


@pytest.mark.parametrize(
    ("write", "change"),
    [(WRITERS["lerobot 2"], "removed"), (WRITERS["lerobot 3"], "edited")],
    ids=["v2", "v3"],
)
def test_update_sees_a_change_beside_growth(tmp_path, write, change):
    stats, episodes = saved(write(tmp_path / "data", EPISODES[:7])), list(EPISODES)
    episodes[3:4] = [episodes[3] | {"actions": -episodes[3]["actions"]}] * (change == "edited")
    stats = rlstats.fit(rewritten(write, tmp_path / "data", episodes), update=stats)
    assert_describes(stats["action"], joined(episodes, "actions"))


def test_splits_of_lerobot_and_their_growth(tmp_path):
    path = write_robot(tmp_path / "data", EPISODES[:7], splits={"val": "0:2", "train": "2:7"})
    stats = saved(path, split="train")
    assert_describes(stats["action"], joined(EPISODES[2:7], "actions"))
    with pytest.raises(RlstatsError, match=r"no split 'test'. Choose from: val, train"):
        rlstats.fit(path, split="test")
    for first, stop in ((2, 11), (3, 12)):
        rewritten(write_robot, path, EPISODES, splits={"train": f"{first}:{stop}"})
        assert_describes(rlstats.fit(path, update=stats)["action"], joined(EPISODES[first:stop], "actions"))
