"""The rules of `copy`, with a case on each side of each."""

import json
import re

import h5py
import numpy as np
import pytest
import zarr

import builders
import rlstats
from cameras.footage import scene, still
from rlstats import RlstatsError
from rlstats.describe.purposes import Purpose
from rlstats.storage.writer import object_array
from rlstats.tuning import TUNING
from rlstats.writers import extras, trees
from rlstats.writers.targets import TARGETS
from storage.tables.builders import edit_json
from support import rlstats_here
from writers.test_lerobot import meta, with_tasks
from writers.test_meaning import EPISODES, demos, to_lerobot

LEROBOT = {"to": "lerobot", "fps": 30, "task": "Lift"}


def filled(*row, value=1.0, dtype=None):
    return lambda n, steps: np.full((steps, *row), value, dtype)


def uneven(n, steps):
    return np.ones((steps, 2 + n))


def as_bytes(cells):
    cells = [np.frombuffer(cell, np.uint8) for cell in cells]
    return object_array(cells, (-1,)).astype(h5py.vlen_dtype(np.uint8))


def with_bytes(path, name, make):
    with h5py.File(path, "a") as file:
        for n, demo in enumerate(file["data"].values()):
            cells = as_bytes(make(n, len(demo["actions"])))
            demo.create_dataset(name, cells.shape, cells.dtype).write_direct(cells)
    return path


@pytest.mark.parametrize(
    ("purpose", "names"),
    [
        (("observation", "q", 0, 1, 1), "~s obs/q state ~s/qpos ~s ~.state"),
        (("observation", "q", 0, 1, 0), "~s/q obs/q state ~s/qpos ~s/q ~.state"),
        (("observation", "a/b"), "~s/a/b obs/a_b a_b ~s/a_b ~s/a/b ~.a.b"),
        (("observation", "c", 1), "~s/c obs/c c ~s/images/c ~s/c ~.images.c"),
        (("action", "u", 0, 1, 1), "~s ~s ~ ~ ~s ~"),
        (("action", "u"), "~_dict/u ~_dict/u u u ~s/u ~.u"),
        (("reward", "r", 0, 1, 1), "~s ~s ~ ~ ~s next.~"),
        (("reward", "r"), "r r r r infos/r r"),
        (("info", "infos/i", 0, 1, 1), "infos/i infos/i infos_i infos/i infos/i infos.i"),
        (("info", "index"), "index index index index infos/index source.index"),
    ],
)
def test_each_layout_names_a_field_by_its_purpose(purpose, names):
    """A tilde stands for the role."""
    layouts = ("d4rl", "robomimic", "replay-buffer", "act", "minari", "lerobot")
    assert [TARGETS[to].name_of(Purpose(*purpose)) for to in layouts] == names.replace(
        "~", purpose[0]
    ).split()


@pytest.mark.parametrize(
    ("more", "options", "named"),
    [
        ({}, {"exclude": "*"}, "no per-step field"),
        ({}, {"fps": 0}, "--fps.* not 0"),
        ({}, {"to": "minari", "exclude": "actions"}, "needs actions.*--role FIELD=action\\."),
        ({}, {"to": "minari", "episodes": "1", "keep_steps": {1: (2, 3)}}, "no step before their last"),
        ({}, {"to": "act", "exclude": "obs"}, "--role FIELD=observation"),
        ({}, {"rename": {"rewards": "x", "obs/pos": "x"}}, "obs/pos.* rewards would all be named x"),
        ({}, {"rename": {"pos+speed": "x"}}, "needs speed once"),
        ({}, {"rename": {"rewards": "."}}, "'\\.' cannot be"),
        ({}, LEROBOT | {"fps": 25, "every": 2}, "gives 12.5 steps"),
        ({}, LEROBOT | {"rename": {"rewards": "a/b"}}, "a/b cannot be a name in LeRobot"),
        ({}, LEROBOT | {"rename": {"rewards": "index"}}, "name index .*--rename rewards=NAME"),
        ({"obs/m": filled(2, 2)}, {"rename": {"pos+m": "x"}}, "obs/m is neither"),
        ({"said": filled(value=b"a")}, {"rename": {"pos+said": "x"}}, "said is neither"),
        ({"said": filled(value=b"\xe9")}, {}, "UTF-8.*--exclude said"),
        ({"said": filled(2, value=b"a")}, LEROBOT, "--allow-loss.*said: .*one text a step"),
        ({"wide": filled(*[1] * 6)}, LEROBOT, r"--allow-loss.*wide: .*\(1, 1, 1, 1, 1, 1\)"),
        ({"long": filled(dtype=np.longdouble)}, LEROBOT, "--allow-loss.*long: .*float128"),
        ({"wave": filled(value=1j)}, {}, "--allow-loss.*wave: .*neither numbers nor text"),
        (
            {"initial_state/a_b": lambda *_: [[1]], "initial_state/a/b": lambda *_: [[2]]},
            {"to": "replay-buffer"},
            "--allow-loss.*stored at meta/initial_state_a_b",
        ),
        ({"states": uneven}, {"to": "act"}, "--allow-loss.*states: .*differ in shape"),
        (
            {"obs/cam_image": lambda n, steps: np.zeros((steps + 1, 8, 8, 3), "u1")},
            LEROBOT,
            "--allow-loss.*obs/cam_image: only the frame after",
        ),
        (
            {"cam_image": lambda n, steps: np.zeros((steps + 1, 8, 8, 3), "u1")},
            {"roles": {"cam_image": "info"}},
            "--allow-loss.*cam_image: the frame after",
        ),
    ],
)
def test_a_copy_that_cannot_be_right_names_its_cause(tmp_path, more, options, named):
    path = demos(tmp_path / "in", **more)
    with pytest.raises(RlstatsError, match=f"(?s){named}"):
        rlstats.copy(path, tmp_path / "out", **options)
    assert list(tmp_path.iterdir()) == [path]


def test_lerobot_holds_five_axes_and_float_frames_as_numbers_and_leaves_out_what_is_allowed(tmp_path):
    more = {"deep": filled(1, 2, 1, 1, 2), "wide": filled(*[1] * 6), "obs/heat_image": filled(8, 8, 3)}
    result = rlstats.copy(demos(tmp_path / "in", **more), tmp_path / "out", allow_loss=True, **LEROBOT)
    features = meta(tmp_path / "out")["features"]
    assert features["deep"] == {"dtype": "float64", "shape": [1, 2, 1, 1, 2], "names": None}
    (heat,) = (name for name in features if "heat" in name)
    assert (features[heat]["dtype"], features[heat]["shape"]) == ("float64", [8, 8, 3])
    assert "wide" not in features and "wide" in result.notes[0]


def test_a_layout_that_is_only_read_needs_a_target_and_maniskill_s_seeds_follow_a_join(tmp_path):
    paths = [builders.write_maniskill(tmp_path / f"{name}.h5", EPISODES[:2]) for name in "ab"]
    for first, path in zip((10, 20), paths, strict=True):
        with h5py.File(path, "a") as file:
            del file["traj_0/truncated"], file["traj_1/truncated"]
            file["traj_0/truncated"], file["traj_1/truncated"] = np.zeros(4, bool), np.zeros(6, bool)
        edit_json(path.with_suffix(".json"), episodes=[{"episode_id": n, "seed": first + n} for n in (1, 0)])
    with pytest.raises(RlstatsError, match=r"maniskill layout.*--to"):
        rlstats.copy(paths, tmp_path / "out")
    words = ["copy", *paths, "-o", tmp_path / "out", "--to", "robomimic", "--episodes", "1:", "--json"]
    result = json.loads(rlstats_here(*words).stdout)
    assert (result["layout"], result["format"], result["episodes"], result["steps"]) == (
        "robomimic",
        "hdf5",
        3,
        16,
    )
    with h5py.File(tmp_path / "out") as file:
        assert [demo.attrs["seed"] for demo in file["data"].values()] == [11, 20, 21]


def test_a_join_finds_lerobot_s_splits_by_the_numbers_of_their_episodes(tmp_path):
    first = with_tasks(tmp_path / "a", ["A"], splits={"train": "0:2"})
    second = with_tasks(tmp_path / "b", ["A"], splits={"train": "1:3", "val": "4:5"})
    next(second.glob("data/*/*00.parquet")).unlink()
    lines = second / "meta/episodes.jsonl"
    lines.write_text(lines.read_text().partition("\n")[2])
    edit_json(second / "meta/info.json", total_episodes=4, total_frames=24)
    (note,) = rlstats.copy([first, second], tmp_path / "out", to="robomimic").notes
    assert note.startswith("4 of the episodes")
    with h5py.File(tmp_path / "out") as file:
        found = {name: [int(demo[5:]) for demo in own] for name, own in file["mask"].items()}
    assert found == {"train": [0, 1, 5, 6], "val": [8]}


def test_normalized_rewards_are_never_added_up_but_restored_ones_are(tmp_path):
    path = demos(tmp_path / "in", rewards=filled(value=3.0))
    stats, shift = rlstats.fit(path), {"preset": "iql-antmaze"}
    rlstats.apply(path, stats, shifted := tmp_path / "shifted", episodes="1:", **shift)
    with pytest.raises(RlstatsError, match="--every adds up rewards"):
        rlstats.apply(path, stats, tmp_path / "out", every=2, **shift)
    with pytest.raises(RlstatsError, match="--every adds up rewards"):
        rlstats.copy(shifted, tmp_path / "out", every=2)
    rlstats.apply(path, stats, tmp_path / "scaled", keys="rewards", preset="affine", multiply=2)
    with pytest.raises(RlstatsError, match=r"rewards alike.*--inverse"):
        rlstats.copy([tmp_path / "scaled", shifted], tmp_path / "out")
    rlstats.copy(shifted, tmp_path / "last", episodes="1")
    rlstats.apply(tmp_path / "last", None, tmp_path / "out", every=2, inverse=True)
    assert rlstats.open(tmp_path / "out")[0]["rewards"].tolist() == [6, 6, 3]


def test_apply_to_a_new_dataset_names_a_bad_value_and_rewards_that_do_not_fit(tmp_path):
    path = demos(tmp_path / "in", rewards=filled(2))
    stats = rlstats.fit(path, keys="obs/pos")
    with h5py.File(path, "a") as file:
        file["data/demo_1/obs/pos"][3, 2] = np.nan
    with pytest.raises(RlstatsError, match=r"demo_1.*row 3, column 2: the value is NaN"):
        rlstats.apply(path, stats, tmp_path / "out", keep_steps={1: (2, 6)})
    with pytest.raises(RlstatsError, match="--returns-to-go needs one reward field"):
        rlstats.apply(path, None, tmp_path / "out", episodes="0", returns_to_go=1)


def test_joined_observations_bring_their_next_ones_and_the_names_of_their_columns(tmp_path):
    more = {
        "obs/grip": lambda n, steps: np.arange(steps, dtype="i1"),
        "next_obs/grip": lambda n, steps: np.arange(1, steps + 1, dtype="i1"),
        "next_obs/pos": lambda n, steps: EPISODES[n]["observations"][1:],
        "obs/a+b": filled(),
        "speed": filled(),
        "obs/speed": filled(),
        "other": filled(),
    }
    source = rlstats.open(
        demos(tmp_path / "in", **more), column_names={"obs/pos": ",".join("stuvwxyz"), "obs/grip": "g"}
    )
    rename = {"grip+pos": "obs/all", "obs/a+b": "obs/sum", "speed": "pace"}
    result = rlstats.copy(source, tmp_path / "out", rename=rename, keys=["obs", "actions", "speed"])
    assert result.fields == {
        "actions": "actions",
        "pace": "speed",
        "obs/speed": "obs/speed",
        "obs/sum": "obs/a+b",
        "obs/all": "obs/grip+obs/pos",
        "next_obs/all": "next_obs/grip+next_obs/pos",
    }
    due = np.column_stack([np.arange(7), EPISODES[1]["observations"]])
    with h5py.File(tmp_path / "out") as file:
        np.testing.assert_array_equal(file["data/demo_1/obs/all"], due[:-1])
        np.testing.assert_array_equal(file["data/demo_1/next_obs/all"], due[1:])
    assert rlstats.fit(tmp_path / "out")["obs/all"].names == tuple("gstuvwxyz")


def test_fields_of_different_shapes_are_not_made_one(tmp_path):
    paths = demos(tmp_path / "a", left=filled(2)), demos(tmp_path / "b", right=filled(3))
    with pytest.raises(RlstatsError, match=r"left has numbers shaped \(2,\), and right has .*\(3,\)"):
        rlstats.copy(paths, tmp_path / "out", rename={"right": "left"})


@pytest.mark.parametrize("name", ["out.hdf5", "out.zarr"])
def test_pictures_of_their_own_lengths_stay_as_they_are(tmp_path, name):
    files = [still(frame, "PNG") for frame in scene(6, size=16)]
    path = with_bytes(demos(tmp_path / "in"), "obs/cam", lambda n, steps: files[:steps])
    rlstats.copy(path, tmp_path / name, episodes="1", keep_steps={1: (2, 5)})
    root = h5py.File(tmp_path / name) if "hdf5" in name else zarr.open_group(tmp_path / name)
    assert list(map(bytes, root["data/demo_0/obs/cam"][:])) == files[2:5]


def test_frames_of_another_size_and_bytes_that_are_no_frames_are_named(tmp_path):
    path = with_bytes(
        demos(tmp_path / "in"),
        "obs/cam",
        lambda n, steps: [still(scene(1, size=16 + 8 * (n == 2))[0], "PNG")] * steps,
    )
    with pytest.raises(RlstatsError, match=r"demo_2.*\(24, 40, 3\).*\(16, 32, 3\).*--exclude obs/cam"):
        rlstats.copy(path, tmp_path / "out", to="d4rl")
    with h5py.File(path, "a") as file:
        file["data/demo_0/obs/cam"][0] = file["data/demo_0/obs/cam"][0][:20]
    with pytest.raises(RlstatsError, match=r"demo_0.*--exclude obs/cam"):
        rlstats.copy(path, tmp_path / "out", to="d4rl")


def test_a_trimmed_rest_hands_its_flags_to_the_last_step(tmp_path):
    moves = np.arange(40.0).clip(0, 9)[:, None]
    more = {"obs/pos": moves, "actions": moves, "dones": np.arange(40) == 39}
    path = demos(
        tmp_path / "in", rewards=lambda *_: np.ones(40), **{k: lambda *_, v=v: v for k, v in more.items()}
    )
    rlstats.copy(path, tmp_path / "out", episodes="0", trim_idle=True)
    (episode,) = rlstats.open(tmp_path / "out")
    assert len(episode["dones"]) < 40 and episode["dones"].tolist()[-2:] == [False, True]
    assert set(episode["rewards"].tolist()) == {1}


def test_minari_gets_spaces_for_tuples_texts_flags_and_integers_and_scaled_scores(tmp_path):
    members = {
        "observations/_index_0": np.arange(4, dtype="i1"),
        "observations/_index_1": np.array([b"a", b"b", b"c", b"d"]),
        "observations/_index_2": np.ones((4, 2), bool),
        "actions": np.float32([[1], [2], [3]]),
        "rewards": np.float32([[1], [2], [4]]),
        "terminations": np.arange(3) == 2,
    }
    (tmp_path / "in/data").mkdir(parents=True)
    builders.write_hdf5(
        tmp_path / "in/data/main_data.hdf5", {f"episode_0/{k}": v for k, v in members.items()}
    )
    actions = {"type": "Box", "dtype": "float32", "shape": [1], "low": [0], "high": [5]}
    former = {"action_space": json.dumps(actions), "ref_max_score": 8, "author": "Ann"}
    (tmp_path / "in/data/metadata.json").write_text(json.dumps(former))
    formula = {"keys": "rewards", "preset": "affine", "multiply": 0.5}
    rlstats.apply(tmp_path / "in", None, tmp_path / "out-v1", to="minari", **formula)
    found = json.loads((tmp_path / "out-v1/data/metadata.json").read_text())
    space = json.loads(found["observation_space"])
    numbers, text, flags = space["subspaces"]
    assert numbers == {"type": "Box", "dtype": "int8", "shape": [], "low": -128, "high": 127}
    assert (space["type"], text["type"], text["min_length"]) == ("Tuple", "Text", 0)
    assert (flags["low"], flags["high"], json.loads(found["action_space"])) == ([0, 0], [1, 1], actions)
    assert (found["ref_max_score"], found["author"], found["jpeg_encoding"]) == (4, "Ann", False)
    with h5py.File(tmp_path / "out-v1/data/main_data.hdf5") as file:
        assert file["episode_0/rewards"][:].tolist() == [0.5, 1, 2]


def test_an_episode_that_minari_would_leave_without_a_step_is_counted(tmp_path):
    path = demos(tmp_path / "in")
    result = rlstats.copy(path, tmp_path / "out-v0", to="minari", keep_steps={0: (1, 2)}, allow_loss=True)
    assert (result.episodes, result.steps) == (2, 9) and result.notes[-1].startswith("1 episode without")


def test_what_is_neither_a_small_array_nor_a_plain_attribute_is_a_loss(tmp_path, monkeypatch):
    monkeypatch.setattr(extras, "_MOST_BYTES", 80)
    with h5py.File(path := demos(tmp_path / "in"), "a") as file:
        file["fits"], file["large"], file["wave"], file["words"] = np.ones(10), np.ones(11), [1j], "é"
        file["data"].attrs["self"], file["data"].attrs["count"] = file.ref, 3
    notes = rlstats.copy(path, tmp_path / "out", allow_loss=True).notes
    assert [re.search("self|large|wave", note)[0] for note in notes] == ["self", "large", "wave"]
    with h5py.File(tmp_path / "out", "a") as file:
        assert (sorted(file), file["words"].asstr()[()]) == (["data", "fits", "words"], "é")
        assert file["data"].attrs["count"] == 3
        origin = json.loads(file.attrs["rlstats_origin"])
        file.attrs["rlstats_origin"] = json.dumps(origin | {"arrays": {"x": {"values": [1]}}})
    with pytest.raises(RlstatsError, match="rlstats_origin is damaged"):
        rlstats.copy(tmp_path / "out", tmp_path / "again")


def test_a_flat_copy_stacks_only_the_small_arrays_that_all_episodes_have_alike(tmp_path):
    more = {"all": lambda n, _: [[n]], "uneven": lambda n, _: [[n] * (n + 1)]}
    with h5py.File(
        path := demos(tmp_path / "in", **{f"initial_state/{k}": v for k, v in more.items()}), "a"
    ) as file:
        file["data/demo_0/initial_state/first"] = [[7]]
    rlstats.copy(path, tmp_path / "out.zarr", to="d4rl", format="zarr3", compression="zstd:12")
    root = zarr.open_group(tmp_path / "out.zarr")
    assert {k: v[:].tolist() for k, v in root["metadata/initial_state"].arrays()} == {
        "all": [[[0]], [[1]], [[2]]]
    }
    kept = [sorted(one["arrays"]) for one in json.loads(root.attrs["rlstats_origin"])["episodes"]]
    assert kept == [["initial_state/first", "initial_state/uneven"], *[["initial_state/uneven"]] * 2]
    (codec,) = root["actions"].compressors
    assert (root.metadata.zarr_format, codec.to_dict()["configuration"]["cname"], codec.clevel) == (
        3,
        "zstd",
        9,
    )


@pytest.mark.parametrize(("lost", "named"), [("data/demo_2", "the episodes"), ("data/*/rewards", "rewards")])
def test_a_copy_that_lacks_an_episode_or_a_field_is_not_published(tmp_path, monkeypatch, lost, named):
    write = trees._write_hdf5

    def losing(recording, work, planned):
        write(recording, work, planned)
        with h5py.File(work.stage.output, "a") as file:
            for name in {lost.replace("*", f"demo_{n}") for n in range(3)}:
                del file[name]

    monkeypatch.setattr(trees, "_write_hdf5", losing)
    with pytest.raises(RlstatsError, match=f"{named} of the copy did not read back"):
        rlstats.copy(demos(tmp_path / "in"), tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_force_spares_a_folder_that_is_no_dataset(tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/notes.txt").write_text("mine")
    with pytest.raises(RlstatsError, match="--force does not delete"):
        to_lerobot(demos(tmp_path / "in"), task="Lift", force=True)


def test_lerobot_2_describes_itself_as_its_owner_and_groot_expect(tmp_path):
    path = demos(tmp_path / "in", **{"obs/force": filled(2), "obs/grip": filled()})
    options = LEROBOT | {"to": "lerobot-v2", "fps": 12.5}
    rlstats.copy(path, root := tmp_path / "out", rename={"obs/pos": "observation.state"}, **options)
    info = meta(root)
    due = {"total_episodes": 3, "total_frames": 15, "total_tasks": 1, "total_videos": 0, "total_chunks": 1}
    assert info.items() >= (due | {"fps": 12.5, "video_path": None, "robot_type": None}).items()
    assert info["features"]["next.reward"] == {"dtype": "float32", "shape": [1], "names": None}
    assert meta(root, "modality.json") == {
        "state": {
            "force": {"start": 0, "end": 2, "original_key": "observation.force"},
            "state": {"start": 0, "end": 8, "original_key": "observation.state"},
        },
        "action": {"action": {"start": 0, "end": 2, "original_key": "action"}},
        "video": {},
        "annotation": {"human.task_description": {"original_key": "task_index"}},
    }
    lines = [json.loads(line) for line in (root / "meta/episodes.jsonl").read_text().splitlines()]
    assert lines == [{"episode_index": n, "tasks": ["Lift"], "length": m} for n, m in enumerate((4, 6, 5))]
    stats = json.loads((root / "meta/episodes_stats.jsonl").read_text().splitlines()[1])["stats"]
    assert (stats["index"]["min"], stats["frame_index"]["max"], stats["index"]["count"]) == ([4], [5], [6])
    assert stats["timestamp"]["max"] == pytest.approx([0.4])


def test_tasks_are_asked_for_only_by_lerobot_and_timestamps_without_a_rate_are_kept(tmp_path):
    source = with_tasks(tmp_path / "in", ["A", "B"])
    (source / "meta/tasks.jsonl").write_text('{"task_index": 1, "task": "B"}')
    edit_json(source / "meta/info.json", fps=None)
    with pytest.raises(RlstatsError, match=r"--task.*--fps"):
        rlstats.copy(source, tmp_path / "out")
    result = rlstats.copy(source, tmp_path / "out", to="robomimic", episodes=":2")
    assert result.fps is None and "timestamp" in result.fields
    with h5py.File(tmp_path / "out") as file:
        texts = json.loads(file.attrs["lerobot_tasks"])
        assert [texts[str(demo["task_index"][0])] for demo in file["data"].values()] == ["", "B"]


def test_the_small_arrays_of_a_lone_episode_belong_to_its_dataset(tmp_path):
    arrays = builders.flat_arrays(EPISODES[:1]) | {"metadata/seed": [5]}
    rlstats.copy(builders.write_hdf5(tmp_path / "in", arrays), tmp_path / "out", to="robomimic")
    with h5py.File(tmp_path / "out") as file:
        assert file["metadata/seed"][:].tolist() == [5]


def test_returns_to_go_replace_no_field_of_the_dataset_and_never_outlive_a_change_of_rewards(tmp_path):
    own = demos(tmp_path / "own", returns_to_go=filled())
    with pytest.raises(RlstatsError, match="--rename returns_to_go=NAME"):
        rlstats.apply(own, None, tmp_path / "out", episodes="0", returns_to_go=1)
    rlstats.apply(demos(tmp_path / "in"), None, added := tmp_path / "added", returns_to_go=1)
    with pytest.raises(RlstatsError, match="--exclude returns_to_go"):
        rlstats.apply(added, None, tmp_path / "out", episodes="0", keys="rewards", preset="affine", add=1)
    assert "returns_to_go" in rlstats.copy(added, tmp_path / "out", episodes="0", exclude="rewards").fields


@pytest.mark.parametrize("goal_from", [3, 4], ids=["within an episode", "at its end"])
def test_a_flat_join_in_small_blocks_keeps_rows_seeds_types_and_goals(tmp_path, monkeypatch, goal_from):
    monkeypatch.setattr(TUNING, "copy_block_bytes", 2048)
    steps = np.arange(15)
    arrays = builders.flat_arrays(EPISODES) | {"rewards": steps.astype("i1")}
    arrays |= {"terminals": steps >= 10 + goal_from, "timeouts": np.isin(steps, [3, 9, 14])}
    paths = [
        builders.write_hdf5(tmp_path / f"{n}.h5", arrays | {"metadata/seed": n + steps[:3]}) for n in (10, 20)
    ]
    source = rlstats.open(paths, episode_ends="timeouts", terminations="terminals")
    rlstats.copy(source, tmp_path / "out", episodes="1:")
    assert [len(episode["rewards"]) for episode in rlstats.open(tmp_path / "out")] == [6, 5, 4, 6, 5]
    with h5py.File(tmp_path / "out") as file:
        for name, values in arrays.items():
            np.testing.assert_array_equal(file[name], np.concatenate([values[4:], values]), name, strict=True)
        assert file["metadata/seed"][:].tolist() == [11, 12, 20, 21, 22]
        assert file["observations"].compression is None
        stated = json.loads(file.attrs["rlstats"])["stated"]["episode_ends"]
    assert stated == ("timeouts" if goal_from == 3 else "terminals+timeouts")


def test_a_zarr_copy_stores_its_chunks_of_zeros(tmp_path):
    rlstats.copy(demos(tmp_path / "in", rewards=filled(value=0.0)), tmp_path / "out.zarr", episodes="0")
    assert (tmp_path / "out.zarr/data/demo_0/rewards/0").exists()
