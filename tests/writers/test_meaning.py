"""What a copy keeps beside the values of its steps, and what it must not make up."""

import json

import h5py
import numpy as np
import pytest
import zarr

import builders
import rlstats
from cameras.footage import in_aloha, scene, still
from rlstats import RlstatsError
from storage.tables.builders import edit_column, edit_json
from support import rlstats_here
from writers.test_lerobot import data, listed, meta, with_tasks

EPISODES = builders.make_episodes((4, 6, 5), width=8)


def demos(path, **more):
    """`more` gives each further array of a demo, from its number and its steps."""
    arrays = {}
    for n, episode in enumerate(EPISODES):
        own = {
            "obs/pos": episode["observations"][:-1],
            "actions": episode["actions"],
            "rewards": episode["rewards"],
        }
        own |= {name: make(n, len(episode["actions"])) for name, make in more.items()}
        arrays |= {f"data/demo_{n}/{name}": values for name, values in own.items()}
    return builders.write_hdf5(path, arrays)


def to_lerobot(source, name="out", **options):
    rlstats.copy(source, root := source.with_name(name), to="lerobot", fps=30, **options)
    return root


@pytest.mark.parametrize("to", ["minari", "act"])
def test_tasks_survive_other_layouts_and_joins_there(tmp_path, to):
    for name, texts in (("a", ["Pick", "Place"]), ("b", ["Push"])):
        rlstats.copy(
            with_tasks(tmp_path / name, texts),
            tmp_path / f"{name}-v0",
            to=to,
            episodes="1,2",
            allow_loss=True,
        )
    rlstats.copy([tmp_path / "a-v0", tmp_path / "b-v0"], tmp_path / "both-v0")
    found = [row["tasks"] for row in listed(to_lerobot(tmp_path / "both-v0"))]
    assert found == [["Place"], ["Pick"], ["Push"], ["Push"]]


def test_a_given_task_fills_only_the_blank_instructions(tmp_path):
    path = demos(
        tmp_path / "in", language_instruction=lambda n, steps: np.array(["Lift" * (n != 1)] * steps, object)
    )
    with pytest.raises(RlstatsError, match="--task"):
        to_lerobot(path)
    assert [row["tasks"] for row in listed(to_lerobot(path, task="Wait"))] == [["Lift"], ["Wait"], ["Lift"]]


def test_libero_files_bring_their_own_instructions(tmp_path):
    (tmp_path / "suite").mkdir()
    for name in ("open", "shut"):
        with h5py.File(demos(tmp_path / f"suite/{name}.hdf5"), "a") as file:
            file["data"].attrs["problem_info"] = json.dumps({"language_instruction": f"{name} it"})
    assert [row["tasks"] for row in listed(to_lerobot(tmp_path / "suite"))][2:4] == [["open it"], ["shut it"]]


def test_only_declared_annotations_are_task_numbers_and_groups_follow_a_rename(tmp_path):
    source = with_tasks(tmp_path / "in", ["A", "B"], modality={"state": {"arm": (0, 2), "grip": (2, 3)}})
    rename = {"next.reward": "annotation.quality"}
    rlstats.copy(source, first := tmp_path / "first", rename=rename)
    for file in first.glob("data/*/*"):
        edit_column(file, "annotation.quality", lambda rows: [1] * len(rows))
    features = meta(first)["features"]
    features["annotation.quality"] |= {"dtype": "int64", "unit": "stars"}
    edit_json(first / "meta/info.json", features=features)
    rlstats.copy(
        first,
        root := tmp_path / "out",
        episodes="1",
        rename={"state": "joints"},
        roles={"annotation.*": "info"},
    )
    assert (data(root)["task_index"][0], data(root)["annotation.quality"][0]) == (0, 1)
    assert meta(root, "modality.json")["state"]["grip"] == {
        "start": 2,
        "end": 3,
        "original_key": "observation.joints",
    }
    assert meta(root)["features"]["annotation.quality"]["unit"] == "stars"
    edit_json(first / "meta/modality.json", annotation={"quality": {}})
    rlstats.copy(first, root := tmp_path / "declared", episodes="1", roles={"annotation.*": "info"})
    assert data(root)["annotation.quality"][0] == 0


def test_attributes_stay_with_their_own_arrays_groups_and_episodes(tmp_path):
    with h5py.File(path := demos(tmp_path / "in"), "a") as file:
        file.attrs["lab"], file["data"].attrs["dataset_id"], file["score"] = "north", "x-42", [0.1, 0.5, 0.9]
        file["data/demo_1"].attrs["id"], file["data/demo_1/obs"].attrs["frame"] = "uuid", "base"
        file["data/demo_0/obs/pos"].attrs["unit"], file["data/demo_1/obs/pos"].attrs["unit"] = "m", "mm"
    rlstats.copy(path, tmp_path / "flat", to="d4rl", episodes="1:")
    for source, options in ((path, {"episodes": "1:"}), (tmp_path / "flat", {})):
        rlstats.copy(source, tmp_path / "out", to="robomimic", force=True, **options)
        with h5py.File(tmp_path / "out") as file:
            (state,), (other,) = (demo["obs"].values() for demo in file["data"].values())
            assert (dict(state.attrs), dict(other.attrs)) == ({"unit": "mm"}, {})
            assert (state.parent.attrs["frame"], state.parent.parent.attrs["id"]) == ("base", "uuid")
            assert file["data"].attrs["dataset_id"] == "x-42"
            if source == path:
                assert (file.attrs["lab"], file["data/demo_0/score"][()]) == ("north", 0.5)


def test_tables_of_starts_and_lengths_are_written_anew(tmp_path):
    root = zarr.open_group(source := builders.write_replay_buffer(tmp_path / "in.zarr", EPISODES))
    root["meta/first_rows"], root["meta/sizes"], root["meta/score"] = (
        np.array([0, 4, 10]),
        np.array([4, 6, 5]),
        np.array([7, 8, 9]),
    )
    (note,) = rlstats.copy(source, tmp_path / "out.zarr", episodes="1:", keep_steps={1: (3, 6)}).notes
    found = {name: array[:].tolist() for name, array in zarr.open_group(tmp_path / "out.zarr/meta").arrays()}
    assert found == {"episode_ends": [3, 8], "first_rows": [0, 3], "sizes": [3, 5], "score": [8, 9]}
    assert "meta/score" in note


def test_an_array_that_may_be_by_episode_or_by_column_is_never_cut(tmp_path):
    arrays = builders.flat_arrays(builders.make_episodes((4, 6, 5), width=3))
    source = builders.write_hdf5(tmp_path / "in.hdf5", arrays | {"metadata/limits": [1, 2, 3]})
    with pytest.raises(RlstatsError, match="limits: its 3 rows"):
        rlstats.copy(source, tmp_path / "out", episodes="1:")
    for options in ({"episodes": "1:", "allow_loss": True}, {"to": "robomimic"}):
        rlstats.copy(source, tmp_path / "out", force=True, **options)
        with h5py.File(tmp_path / "out") as file:
            assert file["metadata/limits"][:].tolist() == [1, 2, 3]


def test_a_small_text_in_another_encoding_is_not_garbled(tmp_path):
    with h5py.File(path := demos(tmp_path / "in"), "a") as file:
        file["operator"] = np.bytes_("André".encode("latin-1"))
    with pytest.raises(RlstatsError, match=r"operator.*UTF-8"):
        rlstats.copy(path, tmp_path / "out")


def test_next_observations_follow_the_columns_of_joined_observations(tmp_path):
    rows = np.random.default_rng(0).random((11, 3))
    for name, order in (("a", [0, 1, 2]), ("b", [2, 0, 1])):
        arrays = {"observations": rows[:-1, order], "next_observations": rows[1:, order], "actions": rows[1:]}
        path = builders.write_hdf5(tmp_path / f"{name}.hdf5", arrays | {"timeouts": np.arange(10) == 9})
        rlstats_here(
            "inspect", path, "--column-names", f"observations={','.join('xyz'[i] for i in order)}", "--save"
        )
    rlstats.copy([tmp_path / "a.hdf5", tmp_path / "b.hdf5"], tmp_path / "out")
    with h5py.File(tmp_path / "out") as file:
        np.testing.assert_array_equal(file["observations"][10:], rows[:-1])
        np.testing.assert_array_equal(file["next_observations"][10:], rows[1:])


def test_a_lower_rate_keeps_returns_discounts_and_the_rate_of_the_environment(tmp_path):
    path = demos(
        tmp_path / "in",
        rewards=lambda n, steps: np.full(steps, 100, "i1"),
        discounts=lambda n, steps: np.full(steps, 0.5),
    )
    with h5py.File(path, "a") as file:
        file["data"].attrs["env_args"] = json.dumps({"env_kwargs": {"control_freq": 20}})
    rlstats.copy(path, tmp_path / "flat", every=4, to="replay-buffer")
    rlstats.copy(tmp_path / "flat", tmp_path / "out", to="robomimic")
    with h5py.File(tmp_path / "out") as file:
        assert file["data/demo_1/rewards"][:].tolist() == [400, 200]
        assert file["data/demo_1/discounts"][:].tolist() == [0.0625, 0.25]
        assert json.loads(file["data"].attrs["env_args"])["env_kwargs"]["control_freq"] == 5


def test_returns_to_go_are_copied_only_while_they_are_the_sums_of_the_rewards(tmp_path):
    source, whole, half = demos(tmp_path / "in"), tmp_path / "whole", tmp_path / "half"
    rlstats.apply(source, None, whole, returns_to_go=1)
    rlstats.apply(source, None, half, returns_to_go=0.5)
    for sources, options in ((whole, {"keep_steps": {1: (0, 3)}}), ([whole, half], {})):
        with pytest.raises(RlstatsError, match="--exclude returns_to_go"):
            rlstats.copy(sources, tmp_path / "out", **options)
    rlstats.copy(whole, tmp_path / "late", keep_steps={1: (2, 6)})
    rlstats.apply(whole, None, tmp_path / "anew", keep_steps={1: (0, 3)}, returns_to_go=1)
    for name in ("late", "anew"):
        episode = rlstats.open(tmp_path / name)[1]
        np.testing.assert_allclose(episode["returns_to_go"][0], episode["rewards"].sum(), 1e-6)


def test_a_cut_sets_the_timeout_that_the_layout_has(tmp_path):
    path = demos(tmp_path / "in", timeouts=lambda n, steps: np.zeros(steps, bool))
    rlstats.copy(path, tmp_path / "out", keep_steps={1: (0, 3)})
    assert [episode["timeouts"].tolist()[-2:] for episode in rlstats.open(tmp_path / "out")][:2] == [
        [False, False],
        [False, True],
    ]


def test_uneven_timestamps_are_kept_where_there_is_room(tmp_path):
    source = with_tasks(tmp_path / "in", ["A"])
    rlstats.copy(source, tmp_path / "even", to="robomimic")
    file = next(source.glob("data/*/*2.parquet"))
    edit_column(file, "timestamp", lambda times: np.float32(times) * np.float32(1.2))
    rlstats.copy(source, tmp_path / "slow", to="robomimic")
    assert "timestamp" not in rlstats.open(tmp_path / "even")[2]
    np.testing.assert_allclose(rlstats.open(tmp_path / "slow")[2]["timestamp"], np.arange(12) * 0.04, 1e-6)


def test_episodes_outside_the_only_split_stay_outside(tmp_path):
    source = with_tasks(tmp_path / "in", ["A"], splits={"train": "0:3"})
    rlstats.copy(source, tmp_path / "out", episodes="1:")
    assert meta(tmp_path / "out")["splits"] == {"train": "0:2"}


def test_members_of_a_minari_tuple_are_observations(tmp_path):
    arrays = {
        f"episode_{n}/{name}": values
        for n, one in enumerate(EPISODES)
        for name, values in {
            "observations/_index_0": one["observations"],
            "observations/_index_1": -one["observations"],
            "actions": one["actions"],
            "rewards": one["rewards"],
        }.items()
    }
    path = builders.write_hdf5(tmp_path / "in.hdf5", arrays)
    assert "next_obs/_index_1" in rlstats.copy(path, tmp_path / "out", to="robomimic").fields


def test_uneven_bgr_and_absent_sensors_are_copied_as_they_are(tmp_path):
    more = {
        "states": lambda n, steps: np.ones((steps, 2 + n)),
        "obs/cam_image": lambda n, steps: scene(steps, n, 16),
    }
    path = demos(tmp_path / "in", **more, force=lambda n, steps: np.full((steps, 2), np.nan))
    rlstats.copy(rlstats.open(path, channel_order={"obs/cam_image": "bgr"}), tmp_path / "out")
    np.testing.assert_array_equal(
        rlstats.open(tmp_path / "out")[1]["obs/cam_image"], scene(6, 1, 16)[..., ::-1]
    )
    with h5py.File(tmp_path / "out") as file:
        assert file["data/demo_2/states"].shape == (5, 4)
    root = to_lerobot(path, "lerobot", task="Lift", exclude="states", rename={"cam_image": "top"})
    assert "force" not in meta(root, "stats.json") and "observation.images.top" in meta(root)["features"]


def test_jpeg_and_raw_cameras_are_not_mixed(tmp_path):
    for name, arrange in (("a", lambda files: np.array(files, "S")), ("b", lambda files: scene(3))):
        in_aloha(tmp_path / name, [[still(frame, "JPEG") for frame in scene(3)]], arrange)
    with pytest.raises(RlstatsError, match="--to robomimic"):
        rlstats.copy([tmp_path / "a", tmp_path / "b"], tmp_path / "out")


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"task": "Lift"}, "--rename task_index"),
        ({"to": "d4rl", "rename": {"rewards": "terminals"}}, "--rename rewards"),
        ({"rename": {"obs/pos": "a//b"}}, "a//b"),
        ({"rename": {"pos+pos": "x"}}, "once"),
        ({"rename": {"obs/pos": 1}}, "old names"),
    ],
)
def test_no_field_is_overwritten_or_given_an_impossible_name(tmp_path, options, named):
    path = demos(tmp_path / "in", task_index=lambda n, steps: np.full(steps, 7))
    with pytest.raises(RlstatsError, match=named):
        rlstats.copy(path, tmp_path / "out", **options)


def test_normalized_fields_are_not_put_side_by_side(tmp_path):
    path = demos(tmp_path / "in")
    rlstats.apply(path, rlstats.fit(path), tmp_path / "normalized")
    with pytest.raises(RlstatsError, match="normalized obs/pos"):
        rlstats.copy(tmp_path / "normalized", tmp_path / "out", rename={"pos+actions": "obs/both"})
