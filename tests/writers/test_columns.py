"""Which columns a copy has, under which names, and what they hold at each kept step."""

import json
import re

import h5py
import numpy as np
import pytest

import builders
import rlstats
from cameras.footage import in_aloha, scene, still
from rlstats import RlstatsError
from rlstats.tuning import TUNING
from rlstats.writers import minari, trees
from rlstats.writers.recording import Column
from writers.test_meaning import EPISODES, demos
from writers.test_rules import filled, uneven

FLAT = builders.flat_arrays(EPISODES)
HALVED = {"preset": "affine", "multiply": 0.5}


def following(n, steps):
    return EPISODES[n]["observations"][1:]


def stated(path):
    with h5py.File(path) as file:
        return json.loads(file.attrs["rlstats"])["stated"]


@pytest.mark.parametrize(
    ("options", "due"),
    [
        ({"rename": {"obs/pos": "obs/q"}}, {"obs/q": "obs/pos", "next_obs/q": "next_obs/pos"}),
        ({"rename": {"next_obs/pos": "later"}}, {"obs/pos": "obs/pos", "later": "next_obs/pos"}),
        ({"rename": {"a": "b", "b": "a"}}, {"a": "b", "b": "a"}),
        (
            {"to": "d4rl", "rename": {"pos": "q"}},
            {"observations/q": "obs/pos", "next_observations/q": "next_obs/pos"},
        ),
        (
            {"to": "replay-buffer", "format": "hdf5", "rename": {"pos": "q"}},
            {"q": "obs/pos", "next_q": "next_obs/pos"},
        ),
    ],
)
def test_next_observations_are_named_after_theirs_unless_they_are_renamed(tmp_path, options, due):
    path = demos(tmp_path / "in", a=filled(), b=filled(value=2), **{"next_obs/pos": following})
    assert rlstats.copy(path, tmp_path / "out", **options).fields.items() >= due.items()


def test_a_flat_file_gets_d4rl_s_names_and_leaves_only_its_last_episode_unfinished(tmp_path):
    arrays = {name.replace("observations", "obs"): values[:-1] for name, values in FLAT.items()}
    source = builders.write_hdf5(tmp_path / "in", arrays)
    rlstats.copy(source, tmp_path / "out")
    with h5py.File(tmp_path / "out") as file:
        assert {name: own[:].tolist() for name, own in file.items()} == {
            k: v[:-1].tolist() for k, v in FLAT.items()
        }
    rlstats.copy(source, tmp_path / "demos", to="robomimic")
    with h5py.File(tmp_path / "demos") as file:
        ends = [(demo["dones"][-1], demo["timeouts"][-1]) for demo in file["data"].values()]
    assert ends == [(True, False), (False, True), (False, True)]


def test_a_lower_rate_in_small_blocks_picks_adds_up_and_clips_as_a_loop_does(tmp_path, monkeypatch):
    monkeypatch.setattr(TUNING, "copy_block_bytes", 1536)
    monkeypatch.setattr(trees, "_CHUNK_BYTES", 16)
    rows = np.arange(14.0)
    arrays = {"obs/x": rows[:-1], "next_obs/x": rows[1:], "actions": rows[1:, None], "speed": rows[1:]}
    arrays |= {"rewards": np.full(13, 100, "i1"), "masks": np.arange(13) != 12}
    source = builders.write_hdf5(
        tmp_path / "in", {f"data/demo_{n}/{k}": v for n in (0, 1) for k, v in arrays.items()}
    )
    options = {"keys": "obs/x", "clip": 3.2, "every": 2, "returns_to_go": 1, **HALVED}
    firsts, lasts = rows[:13:2], np.minimum(rows[:13:2] + 2, 13)
    due = {"obs/x": (firsts / 2).clip(0, 3.2), "next_obs/x": (lasts / 2).clip(0, 3.2), "speed": firsts + 1}
    due |= {"rewards": [200] * 6 + [100], "returns_to_go": 1300 - 100 * firsts}
    for compression, level in (("none", None), ("gzip:7", 7)):
        result = rlstats.apply(source, None, tmp_path / "out", compression=compression, force=True, **options)
        assert {name: own.clipped for name, own in result.fields.items()} == {"obs/x": 6, "next_obs/x": 8}
        with h5py.File(tmp_path / "out") as file:
            for name, values in due.items():
                np.testing.assert_array_equal(file["data/demo_1"][name], values, name)
            assert file["data/demo_1/speed"].compression_opts == level


@pytest.mark.parametrize("value", [np.nan, 3e38])
def test_a_new_dataset_gets_no_returns_that_are_not_finite(tmp_path, value):
    path = demos(tmp_path / "in", rewards=lambda n, steps: np.full(steps, value if n == 2 else 1, "f4"))
    with pytest.raises(RlstatsError, match=r"demo_2.*no finite return in float32"):
        rlstats.apply(path, None, tmp_path / "out", episodes="1:", returns_to_go=1)


def test_a_join_has_the_role_of_its_first_part_and_takes_nothing_that_changes_or_is_summed(tmp_path):
    path = demos(tmp_path / "in", speed=filled())
    rlstats.copy(path, tmp_path / "out", rename={"pos+speed": "both"})
    assert rlstats.inspect(tmp_path / "out").fields["both"].role == "observation"
    with pytest.raises(RlstatsError, match="normalized speed"):
        rlstats.apply(
            path, None, tmp_path / "x", keys="speed", episodes="0", rename={"pos+speed": "both"}, **HALVED
        )
    rlstats.apply(path, None, tmp_path / "added", returns_to_go=1)
    with pytest.raises(RlstatsError, match="--exclude returns_to_go"):
        rlstats.copy(tmp_path / "added", tmp_path / "x", rename={"speed+rewards": "both"})


def test_what_is_allowed_to_be_lost_is_left_out(tmp_path):
    path = demos(tmp_path / "in", states=uneven, wave=filled(value=1j))
    result = rlstats.copy(path, tmp_path / "out", to="d4rl", allow_loss=True)
    assert sorted(result.fields) == ["actions", "observations", "rewards", "terminals", "timeouts"]


def test_minari_s_final_observation_is_the_last_next_one_even_where_a_sensor_is_absent(tmp_path):
    rows = np.float32([[0, np.nan], [1, np.nan], [2, np.nan], [3, np.nan]])
    arrays = {"observations": rows[:-1], "next_observations": rows[1:], "actions": rows[1:, :1]}
    source = builders.write_hdf5(
        tmp_path / "in", arrays | {"rewards": rows[1:, 0], "terminals": rows[1:, 0] == 3}
    )
    assert not rlstats.copy(source, tmp_path / "out-v0", to="minari").notes
    with h5py.File(tmp_path / "out-v0/data/main_data.hdf5") as file:
        np.testing.assert_array_equal(file["episode_0/observations"], rows)
        assert (file["episode_0/terminations"][-1], file["episode_0/truncations"][-1]) == (True, False)


@pytest.mark.parametrize(
    ("former", "kind", "is_kept"),
    [
        ({"type": "Box", "shape": [2]}, "numbers", True),
        ({"type": "Box", "shape": [3]}, "numbers", False),
        ({"type": "Box", "shape": [8, 8, 3]}, "pictures", True),
        ({"type": "Dict", "subspaces": {}}, "numbers", False),
    ],
)
def test_minari_keeps_a_space_only_while_it_fits_its_column(former, kind, is_kept):
    new = {"type": "Box", "dtype": "uint8", "shape": (2,), "low": [0, 0], "high": [255, 255]}
    found = minari._leaf_space(Column("x", "observation", (2,), np.dtype("u1"), None, kind), former)
    np.testing.assert_equal(found, former if is_kept else new)


def test_a_normalized_field_does_not_take_over_the_space_of_the_one_that_it_replaces(tmp_path):
    source = builders.write_minari(tmp_path / "in", EPISODES[:1])
    box = {"type": "Box", "dtype": "float32", "shape": [2], "low": [0, 0], "high": [1, 1]}
    (source / "data/metadata.json").write_text(json.dumps({"action_space": json.dumps(box)}))
    with h5py.File(source / "data/main_data.hdf5", "a") as file:
        file["episode_0/infos/push"] = np.ones((4, 3))
    rename = {"actions": "infos/old", "infos/push": "actions"}
    rlstats.apply(source, None, tmp_path / "out-v0", keys="infos/push", to="minari", rename=rename, **HALVED)
    found = json.loads((tmp_path / "out-v0/data/metadata.json").read_text())
    assert json.loads(found["action_space"])["high"] == [np.inf] * 3


def test_a_copy_states_just_what_its_names_and_values_do_not_show(tmp_path):
    more = {"obs/a_image": filled(4, 4, 3, dtype="u1"), "obs/b_image": filled(4, 4, 3, dtype="u1")}
    path = demos(tmp_path / "in", stop=lambda n, steps: np.arange(steps) == steps - 1, **more)
    with h5py.File(path, "a") as file:
        file["score"] = [1, 2, 4.5]
        file["data/demo_0/initial_state/x"] = [[1]]
    said = {
        "channel_order": {"obs/a_image": "bgr"},
        "terminations": "stop",
        "column_names": {"actions": "x,y"},
    }
    source = rlstats.open(path, **said)
    rlstats.copy(source, tmp_path / "out", fps=20, rename={"stop": "halt"}, episodes=":2", allow_loss=True)
    found = stated(tmp_path / "out")
    assert (found["terminations"], found["fps"]) == ("halt", 20)
    assert {name: own for name, own in found["fields"].items() if name != "halt"} == {
        "obs/a_image": {"channel_order": "bgr"},
        "actions": {"columns": ["x", "y"]},
        "score": {"role": "metadata"},
    }
    rlstats.copy(source, tmp_path / "less", exclude="stop")
    assert "terminations" not in stated(tmp_path / "less")
    rlstats.copy(source, tmp_path / "flat", to="d4rl")
    assert "channel_order" not in str(stated(tmp_path / "flat"))


def test_small_arrays_go_with_their_episodes_through_a_join_and_a_cut_is_noted(tmp_path):
    for n in (0, 1):
        arrays = builders.flat_arrays(EPISODES[:2]) | {"metadata/seed": [10 * n + 1, 10 * n + 2]}
        arrays["actions"] = np.ones((10, 2, 3))
        with h5py.File(builders.write_hdf5(tmp_path / f"{n}.h5", arrays), "a") as file:
            file.attrs["lab"], file["rewards"].attrs["unit"] = "north", f"unit {n}"
        assert not rlstats.copy(tmp_path / f"{n}.h5", tmp_path / f"{n}.demos", to="robomimic").notes
    sources = [tmp_path / "0.demos", tmp_path / "1.demos"]
    (note,) = rlstats.copy(sources, tmp_path / "out", episodes="1:", keep_steps={3: (0, 2)}).notes
    assert note.startswith("metadata/seed:")
    with h5py.File(tmp_path / "out") as file:
        found = [(demo["metadata/seed"][()], demo["rewards"].attrs["unit"]) for demo in file["data"].values()]
        assert (found, file["data"].attrs["lab"]) == (
            [(2, "unit 0"), (11, "unit 1"), (12, "unit 1")],
            "north",
        )


@pytest.mark.parametrize(
    ("splits", "joins", "unsplit"),
    [([], True, []), ([0], False, []), ([0], True, ["4"]), ([0, 1, 2], True, [])],
)
def test_episodes_in_no_split_are_counted_only_in_a_join(tmp_path, splits, joins, unsplit):
    paths = [demos(tmp_path / name) for name in "ab"[: 1 + joins]]
    for path in paths if splits else ():
        with h5py.File(path, "a") as file:
            file["mask/train"] = np.array([f"demo_{n}" for n in splits], "S")
    assert re.findall(r"\d+", " ".join(rlstats.copy(paths, tmp_path / "out").notes)) == unsplit
    with h5py.File(tmp_path / "out") as file:
        assert len(file.get("mask/train", ())) == len(splits) * len(paths)


@pytest.mark.parametrize(("cameras", "due"), [(1, [[11, 12]]), (2, None)])
def test_aloha_s_sizes_of_frames_are_cut_with_them_if_it_is_clear_whose_they_are(tmp_path, cameras, due):
    name = in_aloha(tmp_path / "in", [[still(frame, "JPEG") for frame in scene(4, size=16)]])
    with h5py.File(tmp_path / "in/episode_0.hdf5", "a") as file:
        file["compress_len"] = [[10, 11, 12, 13]] * cameras
    rlstats.copy(tmp_path / "in", tmp_path / "out", keep_steps={0: (1, 3)})
    with h5py.File(tmp_path / "out/episode_0.hdf5") as file:
        assert (file["compress_len"][:].tolist() if "compress_len" in file else None) == due
        assert (file.attrs["sim"], file.attrs["compress"], file[name].compression) == (False, True, None)
    rlstats.copy(tmp_path / "in", tmp_path / "raw", to="robomimic")
    with h5py.File(tmp_path / "raw") as file:
        frames, actions = file["data/demo_0/obs/top"], file["data/demo_0/actions"]
        assert (frames.chunks, frames.compression, actions.compression) == ((1, 16, 32, 3), "gzip", None)


def test_a_small_array_never_takes_the_place_of_a_column(tmp_path):
    with h5py.File(path := demos(tmp_path / "in"), "a") as file:
        file["data/demo_0/initial_state/x"] = [[1]]
    with pytest.raises(RlstatsError, match="stored at data/demo_0/initial_state/x"):
        rlstats.copy(path, tmp_path / "out", rename={"rewards": "initial_state/x"})


@pytest.mark.parametrize("name", ["metadata/policy/weight", "terminals"])
def test_a_field_that_a_new_dataset_cannot_change_is_not_said_to_be_normalized(tmp_path, name):
    source = builders.write_d4rl(tmp_path / "in", EPISODES)
    with pytest.raises(RlstatsError, match=f"^{name}: .*--exclude"):
        rlstats.apply(source, None, tmp_path / "out", keys=[name, "rewards"], episodes=":2", **HALVED)


@pytest.mark.parametrize(
    ("name", "ending", "rule"),
    [("masks", 0, None), ("not_done", 0, None), ("dones", 1, None), ("stop", 1, "stop")],
)
def test_a_lower_rate_keeps_a_termination_within_a_step(tmp_path, name, ending, rule):
    arrays = {
        "obs/x": np.arange(6.0),
        "actions": np.ones((6, 1)),
        name: np.float32([1 - ending] * 5 + [ending]),
        "rewards": np.ones(6),
        "timeouts": np.zeros(6, bool),
    }
    source = builders.write_hdf5(tmp_path / "in", {f"data/demo_0/{k}": v for k, v in arrays.items()})
    rlstats.copy(rlstats.open(source, terminations=rule), tmp_path / "out", every=4)
    with h5py.File(tmp_path / "out") as file:
        assert file[f"data/demo_0/{name}"][:].tolist() == [1 - ending, ending]


def test_a_flag_that_is_written_anew_keeps_its_type(tmp_path):
    source = builders.write_hdf5(tmp_path / "flat", FLAT | {"terminals": FLAT["terminals"].astype("f4")})
    rlstats.copy(source, tmp_path / "out")
    with h5py.File(tmp_path / "out") as file:
        assert (file["terminals"].dtype, file["timeouts"].dtype) == ("f4", bool)


def test_minari_holds_no_uneven_rows_even_from_its_own_layout(tmp_path):
    source = builders.write_minari(tmp_path / "in", EPISODES[:2])
    with h5py.File(source / "data/main_data.hdf5", "a") as file:
        file["episode_0/infos/x"], file["episode_1/infos/x"] = uneven(0, 4), uneven(1, 6)
    with pytest.raises(RlstatsError, match="infos/x: its rows differ in shape"):
        rlstats.copy(source, tmp_path / "out-v0")


def test_what_only_the_origin_holds_comes_back_to_its_episode_in_a_join(tmp_path):
    for n in (0, 1):
        with h5py.File(demos(tmp_path / f"{n}.h5"), "a") as file:
            for number, demo in enumerate(file["data"].values()):
                demo.attrs["seed"] = 10 * n + number
            file["mask/valid"] = np.array([b"demo_1"])
        rlstats.copy(tmp_path / f"{n}.h5", tmp_path / f"{n}.flat", to="d4rl")
    rlstats.copy([tmp_path / "0.flat", tmp_path / "1.flat"], tmp_path / "out", to="robomimic", episodes="2:")
    with h5py.File(tmp_path / "out") as file:
        assert [demo.attrs["seed"] for demo in file["data"].values()] == [2, 10, 11, 12]
        assert file["mask/valid"][:].tolist() == [b"demo_2"]


def test_an_environment_that_only_one_dataset_names_is_the_join_s(tmp_path):
    with h5py.File(demos(tmp_path / "b"), "a") as file:
        file["data"].attrs["env_args"] = '{"env_name": "Lift"}'
    assert not rlstats.copy([demos(tmp_path / "a"), tmp_path / "b"], tmp_path / "out").notes
    with h5py.File(tmp_path / "out") as file:
        assert file["data"].attrs["env_args"] == '{"env_name": "Lift"}'
