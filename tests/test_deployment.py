"""Deployment against formulas that are written out here. tests/laws compares it with the Loader."""

import json
import pickle
import sys

import h5py
import numpy as np
import pytest

import builders
import rlstats
from rlstats import Deployment, RlstatsError, Stats
from robots import arm_episodes, write_robot
from stats.fitted import fitted, stats_of
from support import SAMPLE_DATA, run

STATE, ACTION, CAMERA = "observations/qpos", "action", "observations/images/top"
ARM, PRESET = SAMPLE_DATA / "arm", {STATE: "minmax", ACTION: "minmax"}
DELTAS = {"delta_from": STATE, "delta_columns": "!gripper", "exclude_episodes": "7"}
POSE = np.array([-1.5, 1.4, 0.3, 0.9], "f4")


@pytest.fixture(scope="module")
def stats():
    return rlstats.fit(ARM, horizon=5, images=True, image_stride=20, quantiles=True, **DELTAS)


def test_the_state_is_added_to_all_but_the_gripper(stats):
    sent = Deployment(stats, PRESET).actions(np.ones((5, 4), "f2"), {STATE: POSE.tolist()})
    assert sent.dtype == "f4"
    np.testing.assert_allclose(sent, np.tile(stats[ACTION].max + POSE * [1, 1, 1, 0], (5, 1)), 1e-6)


def test_what_the_loader_leaves_alone_passes_through(stats):
    given = {STATE: POSE, CAMERA: np.zeros((96, 128, 3), "u1"), "task": "fetch", "time": 3.5}
    found = Deployment(stats, PRESET).normalize(given)
    assert [name for name in given if found[name] is not given[name]] == [STATE]


def test_a_camera_of_any_size_takes_the_statistics_of_its_channels(stats):
    frames, camera = np.full((2, 9, 9, 3), 100, "u1"), stats[CAMERA]
    found = Deployment(stats, {CAMERA: "zscore"}).normalize({CAMERA: frames})[CAMERA]
    np.testing.assert_allclose(found, (frames - camera.mean) / camera.std, 1e-6)
    with pytest.raises(RlstatsError, match="order of the axes"):
        Deployment(stats, {CAMERA: "zscore"}).normalize({CAMERA: frames.transpose(0, 3, 1, 2)})


def test_resize_finds_the_cameras_that_have_no_statistics(cache_home):
    plain, options = rlstats.fit(ARM), {"keys": [STATE, CAMERA], "episodes": "16", "shuffle": False}
    (stored,), (served,) = (
        rlstats.Loader(ARM, **options),
        rlstats.Loader(ARM, stats=plain, resize=(24, 32), **options),
    )
    found = Deployment(plain, resize=(24, 32)).normalize(
        stored | {"task": "fetch", "text": np.ones((20, 20))}
    )
    assert found["text"].shape == (20, 20)
    for name, values in served.items():
        np.testing.assert_array_equal(found[name], values, strict=True)


@pytest.mark.parametrize(("size", "history"), [(3, None), (17, None), (2, [-2, -1, 0])])
def test_batches_and_histories_of_any_camera_are_resized_as_by_the_loader(tmp_path, size, history):
    random = np.random.default_rng(0)
    with h5py.File(path := tmp_path / "demos.hdf5", "w") as file:
        for name, row, dtype in [
            ("actions", (2,), "f4"),
            ("obs/state", (2,), "f4"),
            ("obs/grey", (20, 24), "u1"),
            ("obs/depth", (20, 24), "u2"),
            ("obs/depth_in_metres", (20, 24), "f4"),
            ("obs/depth_with_an_axis", (20, 24, 1), "f4"),
            ("obs/rgb", (3, 20, 24), "f4"),
        ]:
            file[f"data/demo_0/{name}"] = random.integers(0, 256, (9, *row)).astype(dtype)
    steps = history and {"obs": history}
    stored = rlstats.Loader(path, size, "obs", steps=steps).sample()
    for keys in ("obs/state", "obs"):
        options = {"stats": rlstats.fit(path, keys=keys), "resize": (9, 7), "steps": steps}
        found = Deployment(**options).normalize(stored)
        for name, values in rlstats.Loader(path, size, "obs", **options).sample().items():
            np.testing.assert_array_equal(found[name], values, name, strict=True)


@pytest.mark.parametrize("keys", [None, "*"])
def test_next_observations_and_goals_do_not_pass_as_they_are(keys):
    own = rlstats.fit(path := SAMPLE_DATA / "pendulum.hdf5", keys=keys)
    stored, served = (rlstats.Loader(path, 4, n_step=1, stats=one).sample() for one in (None, own))
    for name, values in Deployment(own).normalize(stored).items():
        np.testing.assert_array_equal(values, served[name], name, strict=True)
    with pytest.raises(RlstatsError, match="a call of its own for a goal"):
        Deployment(own).normalize(stored | {"goal": stored["observations"]})


def test_a_camera_without_statistics_can_be_scaled():
    scaled = Deployment(rlstats.fit(ARM), {"observations/images": "affine"}, multiply={"*/images*": 0.5})
    assert (scaled.normalize({CAMERA: np.full((4, 4, 3), 6, "u1")})[CAMERA] == 3).all()


@pytest.mark.parametrize(
    ("output", "state", "message"),
    [
        ((5, 4), None, "which is missing"),
        ((5, 3), (4,), r"have shape \(4,\)"),
        ((5, 4), (1,), r"have shape \(4,\)"),
        ((5, 4), (2, 4), "is a history"),
        ((5, 4), (5, 4), "is a history"),
        ((4,), (2, 4), "one whole state"),
        ((3, 5, 4), (4,), "one whole state"),
        ((3, 5, 4), (1, 4), "one whole state"),
        ((3, 5, 4), (5, 4), "one whole state"),
        ((3, 5, 4), (3, 5, 4), "one whole state"),
    ],
)
def test_shapes_that_would_broadcast_are_refused(stats, output, state, message):
    with pytest.raises(RlstatsError, match=message):
        Deployment(stats, PRESET).actions(np.zeros(output), state and {STATE: np.zeros(state)})


def test_the_first_actions_of_a_batch_or_a_chunk_serve_alone(stats):
    live, (output, state) = Deployment(stats, PRESET), np.random.default_rng(0).normal(size=(2, 3, 5, 4))
    whole = live.actions(output, {STATE: state[:, 0]})
    np.testing.assert_array_equal(live.actions(output[:, 0], {STATE: state[:, 0]}), whole[:, 0])
    np.testing.assert_array_equal(live.actions(output[0, 0], {STATE: state[0, 0]}), whole[0, 0])
    np.testing.assert_array_equal(live.actions(output[:, :2], {STATE: state[:, 0]}), whole[:, :2])
    np.testing.assert_array_equal(live.actions(output[:1], {STATE: state[0, 0]}), whole[:1], strict=True)
    np.testing.assert_array_equal(live.actions(output[0], {STATE: state[:1, 0]}), whole[0], strict=True)


def test_deltas_of_one_step_make_no_chunk():
    with pytest.raises(RlstatsError, match="state for each action"):
        Deployment(rlstats.fit(ARM, **DELTAS), PRESET).actions(np.zeros((5, 4)), {STATE: POSE})


def test_a_declared_history_is_required(stats):
    with pytest.raises(RlstatsError, match="steps -1, 0"):
        Deployment(stats, PRESET, steps={STATE: [-1, 0]}).actions(np.zeros((5, 4)), {STATE: POSE})


def test_a_state_without_statistics_is_still_added_and_checked():
    live = Deployment(only := rlstats.fit(ARM, keys=ACTION, **DELTAS), {ACTION: "zscore"})
    np.testing.assert_allclose(
        live.actions(np.zeros(4), {STATE: POSE}), only[ACTION].mean + POSE * [1, 1, 1, 0]
    )
    first, second = live.actions(np.zeros((2, 4)), {STATE: [POSE, 2 * POSE]})
    np.testing.assert_allclose(second - first, POSE * [1, 1, 1, 0], atol=1e-6)
    with pytest.raises(RlstatsError, match="one whole state"):
        live.actions(np.zeros(4), {STATE: POSE[:1]})


def test_slips_are_refused(stats):
    live, output = Deployment(stats, PRESET), np.zeros((5, 4))
    for slip, message in [
        (lambda: live.actions(output, live.normalize({STATE: POSE})), "came from `normalize`"),
        (lambda: live.normalize({"qpos": POSE}), f"If that is '{STATE}'"),
        (lambda: live.normalize(POSE), "dict of arrays"),
        (lambda: live.outside({"state": POSE[:2]}), "describes none of state"),
        (lambda: live.actions({"actions": output}, {STATE: POSE}), "no field 'actions'"),
        (lambda: Deployment(stats, "minmax").actions(output, {STATE: POSE}), "no preset names action"),
        (lambda: Deployment(stats, {"actoin": "minmax"}), "matches none"),
        (lambda: Deployment(stats, delta_from=STATE), "Leave out delta_from"),
        (lambda: Deployment(rlstats.fit(ARM, keys=ACTION, transform=lambda e: e)), "with a transform"),
    ]:
        with pytest.raises(RlstatsError, match=message):
            slip()


def test_outside_names_the_columns_and_the_distance(stats):
    live, high = Deployment(stats), stats[STATE].max
    assert live.outside({STATE: [stats[STATE].min, high]}) == []
    states = np.array([POSE, high + np.array([0, 0.5, 0, 0]), high + np.array([0, 2, 0, np.nan])])
    elbow, gripper = live.outside({STATE: states, "task": "fetch"})
    assert elbow == (STATE, 1, "elbow", high[1] + 2, stats[STATE].min[1], high[1], pytest.approx(2))
    assert "column 1 (elbow)" in str(elbow) and "2 above its training range" in str(elbow)
    assert (gripper.name, gripper.by) == ("gripper", np.inf)
    assert live.outside({STATE: states[1]}, margin=0.6) == []
    assert [one.name for one in live.outside({STATE: POSE * [57.3, 57.3, 57.3, 1]})] == [
        "shoulder",
        "elbow",
        "wrist",
    ]


def test_outside_judges_relative_actions_as_deltas(stats):
    live = Deployment(stats, PRESET)
    assert live.outside({STATE: POSE, ACTION: np.tile(POSE, (5, 1))}) == []
    (jump,) = live.outside({STATE: POSE, ACTION: POSE + np.array([[0, 0, 0, 0], [-1, 0, 0, 0]])})
    assert (jump.field, jump.name, jump.value) == (ACTION, "shoulder", -1)


def test_robots_of_different_widths_need_a_group(tmp_path):
    roots = [write_robot(tmp_path / f"r{n}", arm_episodes(n, n)) for n in (2, 3)]
    both = rlstats.fit(roots, group_by="dataset", horizon=2, delta_from="observation.state")
    with pytest.raises(RlstatsError, match="Choose one with --group"):
        Deployment(both)
    live = Deployment(both, {ACTION: "zscore"}, group="r3")
    sent = live.actions(np.zeros((2, 3)), {"observation.state": [1, 2, 3]})
    np.testing.assert_allclose(sent[1], both.group("r3")[ACTION].mean + np.arange(1, 4))


def test_a_pose_that_is_relative_to_itself(tmp_path, cache_home):
    path = builders.write_d4rl(tmp_path / "d.h5", episodes := arm_episodes(6, lengths=[9]))
    options = {"delta_from": "observations", "relative_pose": "0:6=xyz-rotvec", "horizon": 2}
    own = rlstats.fit(path, keys="observations", **options)
    served = next(iter(rlstats.Loader(path, 1, "observations", stats=own, shuffle=False)))["observations"][0]
    with_goal = rlstats.Loader(
        path, 4, "observations", stats=own, goals={"goal": rlstats.Goals(current=1)}
    ).sample()
    np.testing.assert_array_equal(with_goal["goal"], with_goal["observations"])
    live, poses = Deployment(own), episodes[0]["observations"][:2]
    np.testing.assert_array_equal(live.normalize({"observations": poses})["observations"], served)
    np.testing.assert_allclose(
        live.actions(served, {"observations": poses[0]})[:, :3], poses[:, :3], atol=1e-4
    )


@pytest.mark.parametrize(("pose", "turn"), [("xyz-rotvec", [3.2, 0, 0]), ("xyz-xyzw", [0.96, 0, 0, -0.28])])
def test_a_rotation_does_not_jump_away_from_the_state(tmp_path, pose, turn):
    state = np.array([1, 2, 3, *turn])
    path = builders.write_d4rl(tmp_path / "d.h5", arm_episodes(len(state), len(state)))
    own = rlstats.fit(path, delta_from="observations", relative_pose={":": pose})
    stay = np.arange(len(state)) == 6
    sent = Deployment(own, {"actions": "affine"}).actions(-1.0 * stay, {"observations": state})
    np.testing.assert_allclose(sent, state)


def test_rewards_and_returns_of_a_decision_transformer():
    own = rlstats.fit(SAMPLE_DATA / "pendulum.hdf5")
    live = Deployment(own, {"rewards": "affine"}, multiply={"rewards": 0.001})
    assert live.normalize({"rewards": -2.0, "returns_to_go": -100}) == pytest.approx(
        {"rewards": -0.002, "returns_to_go": -0.1}
    )
    assert live.actions([1.5]) == [1.5]
    with pytest.raises(RlstatsError, match="sum the normalized rewards"):
        Deployment(own, "iql-antmaze").normalize({"returns_to_go": -100})


def imported(stats, folder, trainer, **options):
    rlstats.export_stats(stats, folder / "theirs.json", to=trainer, **options)
    return rlstats.import_stats(folder / "theirs.json", trainer=trainer)


def test_openpi_must_be_told_about_its_deltas(stats, tmp_path):
    theirs, output = imported(stats, tmp_path, "openpi", actions="delta"), np.ones((5, 4))
    deltas = np.tile(stats[ACTION].mean + stats[ACTION].std + 1e-6, (5, 1))
    preset = {"state": "openpi", "actions": "openpi"}
    with pytest.raises(RlstatsError, match="openpi-quantile"):
        Deployment(theirs, delta_from="none")
    with pytest.raises(RlstatsError, match="delta_from='none'"):
        Deployment(theirs, preset).actions(output, {"state": POSE})
    with pytest.raises(RlstatsError, match="no preset names actions"):
        Deployment(theirs, "openpi-quantile", delta_from="none").actions(output)
    np.testing.assert_allclose(Deployment(theirs, preset, delta_from="none").actions(output), deltas)
    live = Deployment(theirs, preset, delta_from="state", delta_columns="0:3")
    np.testing.assert_allclose(live.actions(output, {"state": POSE}), deltas + POSE * [1, 1, 1, 0])
    assert live.outside({"state": POSE}) == [] and live.outside({"state": POSE * 57})


def test_lerobot_is_asked_only_if_its_actions_look_like_deltas(stats, tmp_path):
    relative = Deployment(imported(stats, tmp_path, "lerobot", actions="delta"))
    with pytest.raises(RlstatsError, match="holds deltas"):
        relative.actions(np.zeros(4))
    plain = rlstats.fit(ARM, exclude_episodes="7")
    live = Deployment(imported(plain, tmp_path, "lerobot", force=True))
    np.testing.assert_allclose(live.actions(np.zeros(4)), plain[ACTION].mean)


def test_bytes_are_refused_by_lerobots_camera_statistics(stats, tmp_path):
    live = Deployment(imported(stats, tmp_path, "lerobot", actions="delta"), {CAMERA: "lerobot"})
    found = live.normalize({CAMERA: np.ones((3, 8, 8))})[CAMERA][:, 0, 0]
    np.testing.assert_allclose(found, (255 - stats[CAMERA].mean) / stats[CAMERA].std, 1e-5)
    with pytest.raises(RlstatsError, match="by 255"):
        live.normalize({CAMERA: np.ones((3, 8, 8), "u1")})


def test_openvla_keeps_its_mask(tmp_path):
    plain = rlstats.fit(ARM, quantiles=True)
    sent = Deployment(imported(plain, tmp_path, "openvla", columns="0:3")).actions([-1, -1, -1, 0.5])
    np.testing.assert_allclose(sent, [*plain[ACTION].quantile(0.01)[:3], 0.5])


def test_a_groot_checkpoint_has_relative_and_absolute_groups(tmp_path):
    def entry(*shape):
        levels = {"min": -2, "q01": -1, "mean": 0, "std": 1, "q99": 1, "max": 2}
        return {key: np.full(shape, value).tolist() for key, value in levels.items()}

    sections = {"state": {"arm": entry(2)}, "action": {"arm": entry(2), "hand": entry(1)}}
    (file := tmp_path / "s.json").write_text(
        json.dumps({"r": sections | {"relative_action": {"arm": entry(3, 2)}}})
    )
    theirs = rlstats.import_stats(file, trainer="groot")
    output = {"relative_action.arm": np.ones((3, 2)), "action.hand": np.ones((3, 1))}
    with pytest.raises(RlstatsError, match="holds deltas"):
        Deployment(theirs).actions(output)
    with pytest.raises(RlstatsError, match="pass a dict"):
        Deployment(theirs).actions(np.ones((3, 2)))
    sent = Deployment(theirs, delta_from="state.arm").actions(output, {"state.arm": [10, 20]})
    assert [one.tolist() for one in sent.values()] == [[[12, 22]] * 3, [[1]] * 3]


def test_statistics_of_the_first_release_record_only_their_options(stats):
    document = json.loads(stats.to_json())
    del document["fields"][ACTION]["derivation"]
    old, new = (Deployment(one, PRESET) for one in (rlstats.Stats.from_json(json.dumps(document)), stats))
    old, given = pickle.loads(pickle.dumps(old)), (np.ones((5, 4)), {STATE: POSE})
    np.testing.assert_array_equal(old.actions(*given), new.actions(*given))


def test_no_compiler_or_storage_library_is_imported(stats, tmp_path):
    stats.save(tmp_path / "stats.json")
    script = f"""
import sys, numpy, rlstats
live = rlstats.Deployment("stats.json", {PRESET | {CAMERA: "zscore"}})
seen = {{{STATE!r}: numpy.ones(4), {CAMERA!r}: numpy.zeros((480, 640, 3), "u1")}}
live.normalize(seen), live.outside(seen), live.actions(numpy.zeros((5, 4)), seen)
print(sorted({{"numba", "llvmlite", "h5py", "zarr", "numcodecs", "pyarrow", "torch"}} & sys.modules.keys()))
"""
    assert run([sys.executable, "-c", script], cwd=tmp_path).stdout == "[]\n"


def test_actions_under_a_wrong_name_are_not_passed_as_within_range(stats):
    with pytest.raises(RlstatsError, match=ACTION):
        Deployment(stats).outside({STATE: POSE, "actions": np.full((5, 4), 99.0)})
    assert Deployment(stats).outside({STATE: POSE, "qvel": np.full(4, 99.0)}) == []


TWO = np.array([[0.0, 2.0], [2.0, 6.0]])


def test_an_output_needs_a_name_only_if_a_normalized_field_could_be_meant():
    own = stats_of({"obs": TWO, "next_obs": TWO, "torque": TWO}, {"next_obs": "next_observation"})
    assert Deployment(own).actions(TWO) is TWO
    live = Deployment(own, {"torque": "zscore"})
    with pytest.raises(RlstatsError, match=r"from torque\.$"):
        live.actions(TWO)
    assert live.actions({"torque": [1, 1]})["torque"].tolist() == [2, 6]


@pytest.mark.parametrize(
    ("name", "shape", "resized"),
    [
        ("front", (16, 16, 4), (5, 6, 4)),
        ("front", (16, 16, 5), (5, 6, 5)),
        ("front", (15, 16, 3), (15, 16, 3)),
        ("front", (2, 16, 16), (2, 5, 6)),
        ("next_obs/top", (8, 8, 3), (5, 6, 3)),
        ("obs/cloud", (16, 16, 3), (5, 6, 3)),
        ("obs/grid", (16, 16), (16, 16)),
        ("obs/heights", (16, 16), (5, 6)),
        ("obs/heights", (16, 16, 4), (5, 6, 4)),
        ("obs/heights", (7, 16, 5), (7, 5, 6)),
        ("obs/cube", (4, 4, 4), (4, 4, 4)),
    ],
)
def test_only_pictures_are_resized(name, shape, resized):
    fields = {
        "obs/top": fitted(np.ones((2, 1, 1, 3), "u1"), per="channel", row_shape=(8, 8, 3)),
        "obs/cloud": fitted(np.ones((2, 16, 16, 3))),
        "obs/grid": fitted(np.ones((2, 16, 16))),
        "obs/heights": fitted(np.ones((2, 1, 1)), per="channel", row_shape=(16, 16)),
        "obs/cube": fitted(np.ones((2, 4, 4, 4))),
    }
    given = {"obs/grid": np.ones((16, 16)), "obs/cube": np.ones((4, 4, 4)), name: np.ones(shape, "u1")}
    assert Deployment(Stats(fields), resize=(5, 6)).normalize(given)[name].shape == resized


def test_bytes_are_refused_only_by_statistics_that_end_at_one():
    def live(high, *lacking, dtype=None):
        field = fitted(
            np.array([0, high]).reshape(2, 1, 1, 1), per="channel", row_shape=(4, 4, 1), dtype=dtype
        )
        for key in lacking:
            del field.values[key]
        return Deployment(Stats({"top": field}), {"top": "zscore"})

    frame = {"top": np.full((2, 2, 1), 2, "u1")}
    assert live(2).normalize(frame)["top"][0, 0] == 1 and live(1, "max").normalize(frame)["top"][0, 0] == 3
    assert live(1, dtype="uint8").normalize(frame)["top"][0, 0] == 3
    with pytest.raises(RlstatsError, match="by 255"):
        live(1).normalize(frame)
    with pytest.raises(RlstatsError, match="does not end in that"):
        live(2).normalize({"top": np.ones((2, 1))})


@pytest.mark.parametrize("parts", [{"preset": "zscore"}, {"preset": "affine", "clip": 5}])
def test_returns_follow_only_a_plain_scaling_of_rewards(parts):
    live = Deployment(
        stats_of({"rewards": [1.0, 3.0]}), **{key: {"rewards": one} for key, one in parts.items()}
    )
    with pytest.raises(RlstatsError, match="sum the normalized rewards"):
        live.normalize({"returns_to_go": 1.0})


def test_rewards_of_several_columns_keep_their_shape():
    live = Deployment(stats_of({"rewards": TWO}, {"rewards": "reward"}), {"rewards": "zscore"})
    with pytest.raises(RlstatsError, match="does not end in that"):
        live.normalize({"rewards": np.ones((2, 1))})


def test_unknown_entries_pass_unless_they_have_the_shape_of_a_missing_field():
    own = stats_of({"obs/arm": TWO, "obs/grip": TWO[:, 0], "action": TWO})
    live, given = (
        Deployment(own, {"cameras": "affine"}, add={"cameras": 1}),
        {"time": 1.0, "three": [1, 2, 3]},
    )
    assert live.normalize(given) == given
    with pytest.raises(RlstatsError, match="If that is 'action'"):
        live.outside({"obs/arm": [1, 2], "act": [1, 2]})


@pytest.mark.parametrize(("offsets", "shape"), [([-1, 0], (3, 4)), ([-2, -1], (2, 4)), ([-1, 0, 1, 2], (4,))])
def test_a_history_has_a_row_for_each_step_and_the_present_among_them(stats, offsets, shape):
    live = Deployment(stats, PRESET, steps={STATE: offsets})
    with pytest.raises(RlstatsError, match="a row for each of the steps"):
        live.actions(np.zeros((5, 4)), {STATE: np.zeros(shape)})
    with pytest.raises(RlstatsError, match="which is missing"):
        live.actions(np.zeros((5, 4)), {"other": POSE})


def test_deltas_of_imported_statistics_need_one_action_field():
    origin = {"imported_from": "groot"}
    own = stats_of(
        {"state": TWO, "left": TWO, "right": TWO}, {"left": "action", "right": "action"}, origin=origin
    )
    with pytest.raises(RlstatsError, match="has 2: left, right"):
        Deployment(own, "zscore", delta_from="state")


def test_of_several_actions_the_only_normalized_one_is_the_output_and_integers_are_rounded():
    own = stats_of({"arm": TWO, "gear": np.int8([0, 4])}, {"arm": "action", "gear": "action"})
    live = Deployment(own, {"gear": "zscore"})
    np.testing.assert_array_equal(live.actions([0.2, 0.3]), np.int8([2, 3]), strict=True)
    with pytest.raises(RlstatsError, match="no NaN"):
        live.actions([np.nan])


def test_actions_that_may_be_deltas_pass_as_they_are_under_the_preset_none():
    own = stats_of({"state": TWO, "actions": TWO}, origin={"imported_from": "openpi"})
    assert Deployment(own, {"actions": "none"}).actions([1, 2]).tolist() == [1, 2]


def test_statistics_for_each_step_need_a_preset_that_names_them():
    with pytest.raises(RlstatsError, match="no preset names action"):
        Deployment(Stats({"action": fitted([TWO, -TWO], per_step=True)})).actions(TWO)


@pytest.mark.parametrize(
    ("options", "shape", "resized"),
    [
        ({}, (3, 16, 20), (3, 5, 6)),
        ({}, (16, 16, 2, 2), (16, 16, 2, 2)),
        ({"steps": {"top": [-2, -1, 0]}}, (2, 3, 16, 20), (2, 3, 5, 6)),
        ({"resize": {"top": (5, 6)}}, (8, 8, 3), (5, 6, 3)),
        ({"resize": {"top": (5, 6)}}, (20,), (20,)),
        ({"resize": {"side": (5, 6)}}, (16, 16, 3), (16, 16, 3)),
        ({}, (20, 16, 16), (20, 5, 6)),
    ],
)
def test_a_camera_without_statistics_is_known_by_its_size_or_by_being_named(options, shape, resized):
    live = Deployment(stats_of({"state": TWO}), **{"resize": (5, 6)} | options)
    assert live.normalize({"state": [1, 2], "top": np.ones(shape, "u1")})["top"].shape == resized
