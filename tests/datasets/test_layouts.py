import json
import shutil

import h5py
import numpy as np
import pytest

import builders
import rlstats
from builders import LAYOUTS, flat_arrays, joined, make_episodes, write_hdf5
from rlstats import RlstatsError
from rlstats.datasets.description import Description
from rlstats.describe.opening import open_dataset
from rlstats.tuning import TUNING
from robots import arm_episodes, write_robot
from support import rlstats_here

EPISODES = make_episodes()
LENGTHS = [len(episode["actions"]) for episode in EPISODES]


def lengths(path, **options):
    with open_dataset(path, said=Description.of(**options)) as dataset:
        return dataset.episodes.length.tolist(), dataset.episodes.finished.tolist()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_detection_order_and_statistics(tmp_path, layout, caplog):
    write, key, keeps_final = LAYOUTS[layout]
    path, rows = write(tmp_path / "data", EPISODES), slice(None if keeps_final else -1)
    report = rlstats.inspect(path)
    assert (report.layout, report.episodes, report.steps) == (layout, 12, sum(LENGTHS))
    assert lengths(path) == (LENGTHS, [True] * 12)
    assert [name for name, field in report.fields.items() if field.apply and "next" not in name] == [key]
    stats = rlstats.fit(path)
    assert set(stats) == {name for name, field in report.fields.items() if field.fit}
    assert not [
        name for name in stats if any(word in name for word in ("next", "image", "term", "done", "meta"))
    ]
    for choice, picked in ((None, range(12)), ("1:3,10", [1, 2, 10]), ([11, 0], [0, 11])):
        values = joined([EPISODES[i] for i in picked], "observations", rows).astype(float)
        field = rlstats.fit(path, episodes=choice)[key]
        assert field.rows == len(values)
        np.testing.assert_allclose([field.mean, field.var], [values.mean(0), values.var(0)], rtol=1e-12)
    assert not caplog.text


def test_large_stores_are_listed_by_several_processes(tmp_path, monkeypatch):
    episodes = make_episodes([2, 3] * 20)
    grouped, flat = (
        builders.write_robomimic(tmp_path / "a", episodes),
        builders.write_d4rl(tmp_path / "b", episodes),
    )
    expected = [rlstats.fit(path).to_json() for path in (grouped, flat)]
    monkeypatch.setattr(TUNING, "listed_parts", 8)
    monkeypatch.setattr(TUNING, "marked_steps", 7)
    assert [rlstats.fit(path, workers=3).to_json() for path in (grouped, flat)] == expected
    assert lengths(flat, episode_ends="jump")[0] == [2, 3] * 20


def test_split(tmp_path):
    path = builders.write_robomimic(tmp_path / "x.h5", EPISODES)
    assert rlstats.fit(path, split="train")["actions"].rows == LENGTHS[0] + LENGTHS[2]
    assert rlstats.fit(path, split="train", episodes="1:")["actions"].rows == LENGTHS[2]
    with pytest.raises(RlstatsError, match=r"no split 'trian'\. Did you mean train"):
        rlstats.fit(path, split="trian")


@pytest.mark.parametrize(
    ("rule", "expected", "finished"),
    [
        ("terminals", [1, 1, 2, 3], False),
        ("terminals+cut", [1, 1, 2, 1, 2], False),
        ("every:3", [3, 3, 1], False),
        ("cut+every:2", [2, 2, 1, 2], True),
        ("ids:episode", [2, 4, 1], True),
        ("starts:cut", [4, 3], True),
        ("ends:ends", [3, 4], True),
        ("none", [7], True),
    ],
)
def test_rules(tmp_path, rule, expected, finished):
    arrays = {"observations": np.ones((7, 2)), "terminals": [1, 1, 0, 1, 0, 0, 0], "cut": np.arange(7) == 4}
    path = write_hdf5(tmp_path / "x.h5", arrays | {"episode": [5, 5, 2, 2, 2, 2, 9], "ends": [3, 7]})
    assert lengths(path, episode_ends=rule) == (expected, [True] * (len(expected) - 1) + [finished])


def test_an_episode_that_lacks_its_final_observation_is_named(tmp_path, caplog):
    arrays = {
        "traj_0/obs": [0.0, 1, 2],
        "traj_1/obs": [10.0, 11],
        "traj_0/actions": [0, 0],
        "traj_1/actions": [0, 0],
    }
    assert rlstats.fit(write_hdf5(tmp_path / "x.h5", arrays))["obs"].mean == 4.8
    assert "obs: traj_1 of" in caplog.text and "has 2 rows, not 3" in caplog.text


def test_a_field_missing_from_an_episode_is_named(tmp_path, caplog):
    with h5py.File(builders.write_robomimic(tmp_path / "x.h5", EPISODES), "a") as file:
        del file["data/demo_4/rewards"]
    assert rlstats.fit(tmp_path / "x.h5")["rewards"].rows == sum(LENGTHS) - LENGTHS[4]
    assert "rewards is missing from data/demo_4" in caplog.text


def test_plain_arrays_have_their_own_rows(tmp_path):
    path = write_hdf5(
        tmp_path / "x.h5", {"a/b": np.ones((4, 2)), "c": np.arange(9), "scalar": 1, "text": [b"x"]}
    )
    assert {name: field.rows for name, field in rlstats.fit(path).items()} == {"a/b": 4, "c": 9}
    assert rlstats.inspect(path).episodes == 0


def test_what_looks_like_a_feature_and_is_not(tmp_path):
    jpeg = np.tile(np.frombuffer(b"\xff\xd8\xff\xe0".ljust(64), np.uint8), (4, 1))
    arrays = {
        "observations/cam": jpeg,
        "observations/ram": jpeg[:, ::-1],
        "observations/img": np.ones((4, 96, 96, 3), "f4"),
    }
    arrays |= {
        "observations/keypoint": np.ones((4, 9, 2)),
        "terminals": np.ones(4),
        "metadata/w": np.ones((4, 4)),
    }
    assert list(rlstats.fit(write_hdf5(tmp_path / "x.h5", arrays))) == [
        "observations/keypoint",
        "observations/ram",
    ]


@pytest.mark.parametrize(
    "names",
    [
        {
            "observations": "obs",
            "next_observations": "next_obs",
            "terminals": "dones",
            "timeouts": "truncated",
        },
        {
            "observations": "states",
            "next_observations": "next_states",
            "actions": "action",
            "rewards": "reward",
        },
        {"observations": "Observations", "terminals": "Terminals", "rewards": "Rewards"},
    ],
)
def test_synonyms_and_float_column_flags(tmp_path, names):
    arrays = flat_arrays(EPISODES)
    clean = rlstats.fit(write_hdf5(tmp_path / "clean.h5", arrays))
    arrays |= {key: arrays[key][:, None].astype(np.float32) for key in ("terminals", "timeouts")}
    path = write_hdf5(tmp_path / "x.h5", {names.get(key, key): values for key, values in arrays.items()})
    stats = rlstats.fit(path)
    assert lengths(path)[0] == LENGTHS
    assert {names.get(k, k): f.mean.tolist() for k, f in clean.items()} == {
        k: f.mean.tolist() for k, f in stats.items()
    }
    assert stats.episodes["return"].max == clean.episodes["return"].max


def test_folders_as_people_have_them(tmp_path):
    clean = builders.write_act(tmp_path / "clean", EPISODES)
    messy = shutil.copytree(clean, tmp_path / "données d'été [v2]")
    (messy / "episode_2.hdf5").rename(messy / "Episode_2.H5")
    (messy / "episode_3.hdf5").rename(messy / "episode_3")
    (messy / "episode_4.hdf5").unlink()
    (messy / "episode_4.hdf5").symlink_to(clean / "episode_4.hdf5")
    for litter in (".DS_Store", "._episode_0.hdf5", "notes.txt"):
        (messy / litter).write_bytes(b"\x00\x05\x16\x07")
    shutil.copytree(clean, messy / ".out.rlstats-partial")
    (tmp_path / "link").symlink_to(messy)
    expected = json.loads(rlstats.fit(clean).to_json())["fields"]
    for path in (f"{messy}/", tmp_path / "link"):
        assert json.loads(rlstats.fit(path).to_json())["fields"] == expected


def test_names_stay_text_in_the_terminal(tmp_path):
    path = write_hdf5(tmp_path / "x.h5", {"[red]a\x1b[2J\nb": [np.nan]})
    for words, status in ((["inspect"], 0), (["fit", "-o", tmp_path / "s.json"], 1)):
        result = rlstats_here(*words, path, status=status)
        assert r"[red]a\x1b[2J\nb" in result.stdout + result.stderr


def test_inspect_json(tmp_path):
    report = json.loads(
        rlstats_here("inspect", builders.write_minari(tmp_path / "m", EPISODES), "--json").stdout
    )
    assert (report["layout"], report["episodes"], report["steps"]) == ("minari", 12, 57)
    field = report["fields"]["observations"]
    assert (field["rows"], field["shape"], field["dtype"]) == (69, [3], "float32")


@pytest.mark.parametrize("name", ["obs_next", "next.obs", "nextobs", "next_observations"])
def test_every_spelling_of_a_next_observation_is_a_twin(tmp_path, name):
    path = write_hdf5(tmp_path / "x.h5", {"obs": np.ones((4, 3)), name: np.ones((4, 3))})
    assert rlstats.inspect(path).fields[name].apply_reason == "with the statistics of obs"
    assert list(rlstats.fit(path)) == ["obs"]


def test_next_states_are_left_alone_with_the_simulators_states(tmp_path):
    arrays = flat_arrays(EPISODES)
    states = {"states": arrays["observations"], "next_states": arrays["next_observations"]}
    fields = rlstats.inspect(write_hdf5(tmp_path / "x.h5", arrays | states)).fields
    assert [name for name, field in fields.items() if field.apply] == ["next_observations", "observations"]


def test_camera_matrices_are_not_images(tmp_path):
    arrays = {"camera_extrinsics": np.ones((5, 2, 4, 4)), "depth": np.ones((5, 8, 8, 1))}
    assert list(rlstats.fit(write_hdf5(tmp_path / "x.h5", arrays))) == ["camera_extrinsics"]


def test_a_table_of_ends_in_a_plain_file_is_not_per_step(tmp_path):
    path = write_hdf5(tmp_path / "x.h5", {"x": np.arange(9.0), "stops": [4, 9]})
    stats = rlstats.fit(path, episode_ends="ends:stops", episodes=[1])
    assert {name: field.mean for name, field in stats.items()} == {"x": 6}


def test_antmaze_terminals_end_no_episodes_even_without_observations(tmp_path):
    rows = np.arange(100)
    near_goal = rows % 50 >= 40
    arrays = {"rewards": near_goal * 1.0, "terminals": near_goal, "timeouts": rows % 50 == 49}
    assert rlstats.fit(write_hdf5(tmp_path / "x.h5", arrays)).episodes["return"].mean == 10


def test_a_scalar_named_like_a_flag_ends_no_episode(tmp_path):
    path = write_hdf5(tmp_path / "x.h5", flat_arrays(EPISODES) | {"timeout": 1000})
    assert lengths(path)[0] == LENGTHS


def test_a_demo_with_another_name_is_pointed_out(tmp_path, caplog):
    arrays = {"data/demo_0/actions": [1.0, 3.0], "data/demo_0_retry/actions": [9.0]}
    assert rlstats.fit(write_hdf5(tmp_path / "x.h5", arrays))["actions"].mean == 2
    assert "data/demo_0_retry of" in caplog.text


def as_lerobot(path, info):
    write_hdf5(path, {"action": np.ones((4, 2)), "episode_index": [0, 0, 1, 1], "frame_index": [0, 1, 0, 1]})
    with h5py.File(path, "a") as file:
        file.attrs["lerobot_info"] = json.dumps(info)
    return path


@pytest.mark.parametrize(
    ("stored", "names"), [(["a", "b"], ("a", "b")), (["a"], None), ([1, 2], None), (None, None)]
)
def test_columns_have_names_only_if_the_metadata_has_a_text_for_each(tmp_path, stored, names):
    info = {"features": {"action": {"names": stored}}} if stored else "damaged"
    assert rlstats.fit(as_lerobot(tmp_path / "x.h5", info))["action"].names == names


def test_a_split_of_lerobot_is_a_range(tmp_path):
    dataset = rlstats.open(as_lerobot(tmp_path / "x.h5", {"splits": {"val": "1:2", "test": "1-2"}}))
    assert [episode.number for episode in dataset.select(split="val")] == [1]
    with pytest.raises(RlstatsError, match="the split test is '1-2'"):
        dataset.select(split="test")


def test_damaged_groups_of_columns_are_named(tmp_path):
    write_robot(tmp_path / "robot", arm_episodes(), modality={"action": {"arm": (0, "two")}})
    with pytest.raises(RlstatsError, match=r"meta/modality\.json of .*robot is damaged"):
        rlstats.fit(tmp_path / "robot")


def test_an_episode_is_described_by_its_name_only_if_that_says_more(tmp_path):
    assert repr(rlstats.open(builders.write_d3rlpy(tmp_path / "a.h5", EPISODES[:2]))[1]) == "episode 1"
    assert repr(rlstats.open(EPISODES[:2])[1]) == "episode 1 (episode_1)"
