"""What copies in HDF5 and Zarr hold, read with h5py and zarr."""

import json

import h5py
import numpy as np
import pytest
import zarr

import builders
import rlstats
from cameras.footage import in_aloha, scene, still
from rlstats import RlstatsError
from rlstats.tuning import TUNING
from support import rlstats_here

EPISODES = builders.make_episodes((5, 3, 8, 4))


def origin_of(path):
    with h5py.File(path) as file:
        return json.loads(file.attrs["rlstats_origin"])


@pytest.fixture
def demos(tmp_path):
    path = builders.write_robomimic(tmp_path / "demos.hdf5", EPISODES)
    with h5py.File(path, "a") as file:
        file["data"].attrs["env_args"] = json.dumps({"env_name": "Lift", "env_kwargs": {"control_freq": 20}})
        file["data/demo_2/actions"].attrs["unit"] = "m"
        for number, episode in enumerate(EPISODES):
            demo = file[f"data/demo_{number}"]
            demo.attrs.update(model_file=f"<model {number}/>", num_samples=len(episode["actions"]))
            demo["initial_state/pose"] = np.full((1, 3), number)
            demo["said"] = np.array([f"é{step}" for step in range(len(episode["actions"]))], object)
    return path


@pytest.mark.parametrize("compression", [None, "gzip"])
def test_dropping_demos_renumbers_them_with_their_masks_and_attributes(demos, compression, monkeypatch):
    monkeypatch.setattr(TUNING, "copy_block_bytes", 300)
    copy = demos.with_name("copy.hdf5")
    rlstats.copy(demos, copy, exclude_episodes="demo_1", keep_steps={2: (3, 7)}, compression=compression)
    with h5py.File(demos) as old, h5py.File(copy) as new:
        assert len(new["data"]) == 3 and new["data"].attrs["env_args"] == old["data"].attrs["env_args"]
        assert new["data"].attrs["total"] == sum(demo.attrs["num_samples"] for demo in new["data"].values())
        assert (new["mask/train"][:].tolist(), len(new["mask/valid"])) == ([b"demo_0", b"demo_1"], 0)
        demo = new["data/demo_1"]
        assert dict(demo.attrs) == {"model_file": "<model 2/>", "num_samples": 4}
        assert demo["initial_state/pose"][:].tolist() == [[2, 2, 2]] and demo["actions"].attrs["unit"] == "m"
        for name in ("obs/eef_pos", "next_obs/eef_pos", "obs/agentview_image", "dones", "states", "said"):
            np.testing.assert_array_equal(demo[name], old["data/demo_2"][name][3:7])
        assert demo["actions"].compression == compression
    entry = origin_of(copy)["episodes"][1]
    assert (entry["dataset"], entry["name"], entry["steps"]) == (str(demos), "data/demo_2", [3, 7])


@pytest.mark.parametrize("to", ["d4rl", "replay-buffer", "act", "minari", "lerobot", "lerobot-v2"])
def test_attributes_splits_and_text_come_back_from_any_layout(demos, to):
    options = {"exclude": "*image", "task": "Lift it", "description": {"time_limit": "none"}}
    rlstats.copy(demos, demos.with_name("there"), to=to, **options)
    assert [episode.number for episode in rlstats.open(demos.with_name("there")).select(split="train")] == [
        0,
        2,
    ]
    rlstats.copy(demos.with_name("there"), demos.with_name("back.hdf5"), to="robomimic")
    with h5py.File(demos) as old, h5py.File(demos.with_name("back.hdf5")) as new:
        assert new["data"].attrs["env_args"] == old["data"].attrs["env_args"]
        assert new["mask/valid"][:].tolist() == [b"demo_1"]
        demo = new["data/demo_2"]
        assert demo.attrs["model_file"] == "<model 2/>"
        assert demo["infos/said" if to == "minari" else "said"].asstr()[-1] == "é7"
        np.testing.assert_array_equal(demo["dones"], old["data/demo_2/dones"])
        (state,) = demo["next_obs"].values()
        np.testing.assert_array_equal(state, EPISODES[2]["observations"][1:])
    assert rlstats.inspect(demos.with_name("back.hdf5")).to_dict()["description"]["fps"] == 20


def test_jpeg_frames_stay_as_they_are_in_aloha_files_and_are_decoded_elsewhere(tmp_path):
    files = [[still(frame, "JPEG") for frame in scene(steps, steps)] for steps in (6, 9)]
    name = in_aloha(tmp_path / "in", files)
    for number, own in enumerate(files):
        with h5py.File(tmp_path / f"in/episode_{number}.hdf5", "a") as file:
            file["compress_len"], file.attrs["sim"] = [list(map(len, own))], True
    rlstats.copy(tmp_path / "in", tmp_path / "out", keep_steps={1: (1, 8)}, every=2)
    with h5py.File(tmp_path / "out/episode_1.hdf5") as file:
        sizes = file["compress_len"][0].tolist()
        assert [row[:size].tobytes() for row, size in zip(file[name], sizes, strict=True)] == files[1][1:8:2]
        assert file.attrs["sim"] and file.attrs["compress"]
    rlstats.copy(tmp_path / "in", tmp_path / "out.zarr.zip", to="replay-buffer")
    buffer = zarr.open_group(zarr.storage.ZipStore(tmp_path / "out.zarr.zip"), mode="r")
    assert buffer.metadata.zarr_format == 2 and buffer["meta/episode_ends"][:].tolist() == [6, 15]
    assert abs(buffer["data/top"][6:] - scene(9, 9)[..., ::-1].astype(int)).mean() < 5


def test_arrays_with_a_row_for_each_episode_follow_their_episodes(tmp_path):
    path = builders.write_d4rl(tmp_path / "in.hdf5", builders.make_episodes((5, 3, 8, 1, 4, 6)))
    with h5py.File(path, "a") as file:
        file["metadata/seeds"] = np.arange(6) + 100
    rlstats.copy(path, tmp_path / "out.hdf5", episodes="2,5")
    with h5py.File(tmp_path / "out.hdf5") as file:
        assert file["metadata/seeds"][:].tolist() == [102, 105] and file["metadata/iteration"][()] == 7
        assert file["metadata/policy/weight"].shape == (4, 3)


def test_minari_gets_no_invented_final_observation_or_reward_without_leave(tmp_path):
    source = builders.write_act(tmp_path / "in", EPISODES[:3])
    with pytest.raises(RlstatsError, match=r"(?s)--allow-loss.*last step.*rewards"):
        rlstats.copy(source, tmp_path / "arm-v0", to="minari")
    assert not list(tmp_path.glob("*arm-v0*"))
    result = rlstats.copy(source, tmp_path / "arm-v0", to="minari", allow_loss=True)
    metadata = json.loads((tmp_path / "arm-v0/data/metadata.json").read_text())
    assert (result.steps, metadata["total_steps"], metadata["dataset_id"]) == (13, 13, "arm-v0")
    assert json.loads(metadata["observation_space"])["subspaces"]["top"]["shape"] == [6, 5, 3]


def test_next_observations_that_are_not_the_next_rows_are_a_loss_for_minari(tmp_path):
    arrays = builders.flat_arrays(EPISODES)
    arrays["next_observations"][1] += 1
    path = builders.write_hdf5(tmp_path / "in.hdf5", arrays)
    with pytest.raises(RlstatsError, match="next_observations: some"):
        rlstats.copy(path, tmp_path / "out-v0", to="minari")


def test_fields_that_differ_between_datasets_are_refused_until_they_are_mapped(tmp_path):
    first, second = (builders.write_act(tmp_path / name, EPISODES[:2]) for name in "ab")
    for file in second.iterdir():
        with h5py.File(file, "a") as opened:
            opened.move("observations/images/top", "observations/images/high")
    words = ["copy", first, second, "-o", tmp_path / "out", "--to", "robomimic"]
    refusal = rlstats_here(*words, status=1).stderr
    mapping = refusal.partition("--rename ")[2].split()[0].rstrip(".")
    rlstats_here(*words, "--rename", mapping)
    with h5py.File(tmp_path / "out") as file:
        assert [len(demo["obs"]) for demo in file["data"].values()] == [2] * 4


def test_columns_are_joined_by_their_names(tmp_path):
    for name, columns in (("a", "x,y"), ("b", "y,x"), ("c", "x,z")):
        builders.write_act(tmp_path / name, EPISODES[:2])
        rlstats.inspect(tmp_path / name, column_names={"action": columns}, save=True)
    rlstats.copy([tmp_path / "a", tmp_path / "b"], tmp_path / "out")
    np.testing.assert_array_equal(
        rlstats.open(tmp_path / "out")[2]["action"], EPISODES[0]["actions"][:, ::-1]
    )
    assert rlstats.fit(tmp_path / "out")["action"].names == ("x", "y")
    with pytest.raises(RlstatsError, match="--column-names"):
        rlstats.copy([tmp_path / "a", tmp_path / "c"], tmp_path / "other")


def test_fields_can_be_put_side_by_side(tmp_path):
    episodes = [
        {"obs/pos": e["observations"], "obs/grip": e["observations"][:, 0] * 2, "actions": e["actions"]}
        for e in EPISODES
    ]
    with pytest.raises(RlstatsError, match=r"--rename obs/grip\+obs/pos=observations/qpos"):
        rlstats.copy(episodes, tmp_path / "out", to="act")
    rlstats.copy(episodes, tmp_path / "out", to="act", rename={"obs/grip+obs/pos": "observations/qpos"})
    with h5py.File(tmp_path / "out/episode_2.hdf5") as file:
        expected = np.column_stack([episodes[2]["obs/grip"], episodes[2]["obs/pos"]])
        np.testing.assert_array_equal(file["observations/qpos"], expected[:-1])
        np.testing.assert_array_equal(file["next_observations/qpos"], expected[1:])


@pytest.mark.parametrize(
    ("output", "options", "named"),
    [
        ("out.npz", {}, "npz"),
        ("out.hdf5", {"to": "act"}, "folder"),
        ("out", {"to": "minari", "format": "zarr"}, "zarr"),
        ("out", {"rename": {"action": "a"}}, "actions"),
        ("out", {"rename": {"actions": "obs"}, "to": "robomimic"}, "actions"),
        ("out", {"rename": {"states": "obs"}}, "obs"),
        ("out", {"fps": 10}, "--every"),
        ("out", {"to": "lerobot"}, "--task"),
        ("out", {"to": "lerobot", "task": "Lift", "every": 3}, "whole number"),
        ("out", {"compression": "lzf"}, "lzf"),
    ],
)
def test_what_cannot_be_written_is_refused(demos, output, options, named):
    with pytest.raises(RlstatsError, match=named):
        rlstats.copy(demos, demos.with_name(output), description={"time_limit": "none"}, **options)
    assert [path.name for path in demos.parent.iterdir()] == [demos.name]


@pytest.mark.parametrize("to", ["d4rl", "act", "minari", "lerobot"])
def test_a_normalized_copy_in_any_layout_can_be_restored(tmp_path, to):
    source = builders.write_minari(tmp_path / "in-v0", EPISODES)
    options = {"to": to, "task": "Walk", "fps": 10, "clip": 1.5, "returns_to_go": 1.0}
    result = rlstats.apply(source, rlstats.fit(source), tmp_path / "out-v0", episodes="1:", **options)
    rows = builders.joined(EPISODES, "observations").astype("f8")
    scores = [(episode["observations"] - rows.mean(0)) / rows.std(0) for episode in EPISODES[1:]]
    assert result.fields["observations"].clipped == (abs(np.concatenate(scores)) > 1.5).sum()
    rlstats.apply(tmp_path / "out-v0", None, tmp_path / "back-v0", inverse=True)
    name = next(
        name
        for name, field in rlstats.inspect(tmp_path / "out-v0").fields.items()
        if field.role == "observation"
    )
    normalized, restored = (rlstats.open(tmp_path / folder)[1] for folder in ("out-v0", "back-v0"))
    np.testing.assert_allclose(normalized[name][:2], scores[1][:2].clip(-1.5, 1.5), atol=1e-5)
    due = scores[1][:2].clip(-1.5, 1.5) * rows.std(0) + rows.mean(0)
    np.testing.assert_allclose(restored[name][:2], due, atol=1e-4)
    (added,) = result.added
    np.testing.assert_allclose(restored[added], EPISODES[2]["rewards"][::-1].cumsum()[::-1], atol=1e-6)
