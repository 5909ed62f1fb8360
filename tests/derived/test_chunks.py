"""Chunks for each step, with a stride, other state columns and poses, against a loop and SciPy."""

import json

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

import builders
import rlstats
from rlstats import RlstatsError, Stats
from rlstats.derived.chunks import ActionChunks, ChunkOptions
from rlstats.derived.poses import POSE_FORMATS
from rlstats.describe.opening import open_dataset
from rlstats.scan import chunk_feed
from rlstats.tuning import TUNING
from robots import arm_episodes, assert_describes, write_robot


def from_rot6d(rows):
    first = rows[..., :3] / np.linalg.norm(rows[..., :3], axis=-1, keepdims=True)
    third = np.cross(first, rows[..., 3:])
    third /= np.linalg.norm(third, axis=-1, keepdims=True)
    return Rotation.from_matrix(np.stack([first, np.cross(third, first), third], -2))


SCIPY = {
    "xyz-rotvec": (Rotation.from_rotvec, Rotation.as_rotvec),
    "xyz-rot6d": (from_rot6d, lambda r: r.as_matrix()[..., :2, :].reshape(-1, 6)),
    "xyz-euler": (lambda v: Rotation.from_euler("xyz", v), lambda r: r.as_euler("xyz")),
    "xyz-xyzw": (Rotation.from_quat, lambda r: r.as_quat(canonical=True)),
    "xyz-wxyz": (lambda v: Rotation.from_quat(np.roll(v, -1, -1)), lambda r: np.roll(r.as_quat(True), 1, -1)),
}


def relative_by_scipy(poses, frames, name):
    read, write = SCIPY[name]
    back = read(frames[..., 3:].copy()).inv()
    return np.hstack([back.apply(poses[:, :3] - frames[..., :3]), write(back * read(poses[:, 3:].copy()))])


def windows_of(episodes, horizon, stride=1, tail="repeat"):
    """The actions (chunks, horizon, columns), and the states (chunks, columns)."""
    pairs = [
        (
            e["actions"][np.minimum(t + stride * np.arange(horizon), len(e["actions"]) - 1)],
            e["observations"][t],
        )
        for e in episodes
        for t in range(len(e["actions"]) - (tail == "drop") * stride * (horizon - 1))
    ]
    return [np.array(side, float) for side in zip(*pairs, strict=True)]


@pytest.mark.parametrize("name", POSE_FORMATS)
def test_poses_agree_with_scipy(name):
    form, random = POSE_FORMATS[name], np.random.default_rng(0)
    poses, frames = random.normal(0, 2, (2, 2000, form.width))
    poses[:100] = frames[:100]
    poses[100:200] = frames[100:200] + random.normal(0, 1e-9, (100, form.width))
    found = np.transpose(form.relative(form.decode(poses.T), form.decode(frames.T)))
    np.testing.assert_allclose(found, relative_by_scipy(poses, frames, name), rtol=0, atol=1e-12)
    back = np.transpose(form.absolute(form.decode(found.T), form.decode(frames.T)))
    np.testing.assert_allclose(relative_by_scipy(back, frames, name), found, rtol=0, atol=1e-11)


@pytest.mark.filterwarnings("ignore:Gimbal lock")
@pytest.mark.parametrize("name", POSE_FORMATS)
def test_half_turns_and_gimbal_lock(name):
    form, (read, write) = POSE_FORMATS[name], SCIPY[name]
    angles = [
        [np.pi, 0, 0],
        [0, np.pi, 0],
        [0, 0, np.pi],
        [np.pi - 1e-7, 1e-7, -1e-7],
        [np.pi - 1e-7, -1e-7, 1e-7],
        [0.3, np.pi / 2, 1],
        [0.3, -np.pi / 2, 1],
        [0, 0, 0],
    ]
    turns = Rotation.from_euler("xyz", angles)
    decoded = form.decode(np.hstack([np.zeros((len(angles), 3)), write(turns)]).T)
    with np.errstate(all="raise"):
        found = np.transpose(form.relative(decoded, decoded[:, -1:]))
    assert (read(found[:, 3:]) * turns.inv()).magnitude().max() < 1e-12
    if name == "xyz-euler":
        np.testing.assert_allclose(found[[0, -3, -2], 3:], write(turns)[[0, -3, -2]], atol=1e-7)
    assert not np.signbit(form.relative(decoded[:, -1] * [-1, -1, -1, 1, 1, 1, 1], decoded[:, -1])[:3]).any()


@pytest.mark.parametrize(
    ("stride", "per_step", "tail", "name"),
    [
        (1, True, "drop", "xyz-rot6d"),
        (3, True, "repeat", "xyz-rotvec"),
        (3, True, "drop", "xyz-euler"),
        (2, False, "repeat", "xyz-rot6d"),
    ],
)
def test_a_fit_and_the_derivation_agree_with_a_loop(tmp_path, monkeypatch, tail, stride, per_step, name):
    monkeypatch.setattr(TUNING, "chunk_block_bytes", 2000)
    monkeypatch.setattr(TUNING, "chunk_table_bytes", 100)
    monkeypatch.setattr(chunk_feed, "_POSES_AT_ONCE", 10)
    size = POSE_FORMATS[name].width
    episodes = arm_episodes(state=size + 3, action=size + 2)
    path = builders.write_minari(tmp_path, episodes)
    options = {
        "horizon": 3,
        "stride": stride,
        "per_step": per_step,
        "tail": tail,
        "delta_from": "observations",
    }
    options |= {"relative_pose": f"1:{size + 1}@3:={name}", "delta_columns": "0@2"}
    stats = Stats.from_json(rlstats.fit(path, quantiles=[0.1], group_by="episode", **options).to_json())
    for own, found in ((episodes[2:3], stats.group(2)), (episodes, stats)):
        actions, states = windows_of(own, 3, stride, tail)
        expected = actions.copy()
        expected[..., 0] -= states[:, 2:3]
        for chunk, state in zip(expected, states, strict=True):
            chunk[:, 1:-1] = relative_by_scipy(chunk[:, 1:-1], state[3:], name)
        assert_describes(found["actions"], expected if per_step else expected.reshape(-1, size + 2))
        if per_step:
            assert_describes(found["actions"].stored, builders.joined(own, "actions"))
    with open_dataset(path) as dataset:
        chunks = ActionChunks.of(dataset, dataset.field("actions"), ChunkOptions.from_record(stats.selection))
    assert chunks.record() == stats["actions"].derivation
    derived = chunks({"actions": actions, "observations": states[:, None]})["actions"]
    np.testing.assert_allclose(derived, expected, atol=1e-12)
    assert json.loads(stats.to_json())["version"] == 2


@pytest.fixture(scope="module")
def arm(tmp_path_factory):
    episodes = arm_episodes(state=5, action=3)
    names = {
        "state": ["base", "left_gripper", "elbow", "wrist", "speed"],
        "action": ["elbow", "wrist", "left_gripper"],
    }
    groups = {"state": {"arm": (2, 4), "hand": (1, 2)}, "action": {"arm": (0, 2), "hand": (2, 3)}}
    return write_robot(tmp_path_factory.mktemp("arm"), episodes, modality=groups, **names), episodes


@pytest.mark.parametrize(
    ("state", "columns", "pairs"),
    [
        ("", None, {0: 2, 1: 3, 2: 1}),
        ("", "!*gripper*", {0: 2, 1: 3}),
        ("", ["wrist"], {1: 3}),
        ("", "arm", {0: 2, 1: 3}),
        ("", "0,1@0,1", {0: 0, 1: 1}),
        ("", "0:2@3:5", {0: 3, 1: 4}),
        ("", "wrist,elbow@base,speed", {1: 0, 0: 4}),
        ("", "hand@base,0@4", {2: 0, 0: 4}),
        ("[2:5]", None, {0: 2, 1: 3, 2: 4}),
        ("[2:5]", "1", {1: 3}),
        ("[arm]", "1:3", {1: 2, 2: 3}),
    ],
)
def test_which_columns_pair_up(arm, state, columns, pairs):
    stats = rlstats.fit(arm[0], keys="action", delta_from=f"observation.state{state}", delta_columns=columns)
    actions, states = windows_of(arm[1], 1)
    actions[:, 0, list(pairs)] -= states[:, list(pairs.values())]
    assert_describes(stats["action"], actions[:, 0])


def test_numbers_do_not_pair_columns_whose_namesakes_lie_elsewhere(arm):
    with pytest.raises(rlstats.RlstatsError, match="0,1@0,1"):
        rlstats.fit(arm[0], keys="action", delta_from="observation.state", delta_columns="0:2")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"delta_columns": "knee"}, "no column of 'action' is named 'knee'"),
        ({"delta_columns": "0:2@0"}, "pairs 2 columns of action with 1"),
        ({"delta_columns": "0@0,0@1"}, "pairs column 0 with two"),
        ({"delta_from": "observation.state[0:9]"}, "does not fit 'observation.state'"),
        ({"relative_pose": "0:3@0:3=xyz-rotvec"}, "names 3 columns, but xyz-rotvec has 6"),
        ({"horizon": 3, "stride": 6, "tail": "drop"}, "no episode has the 13 steps"),
    ],
)
def test_refusals(arm, options, message):
    with pytest.raises(RlstatsError, match=message):
        rlstats.fit(arm[0], **{"delta_from": "observation.state"} | options)


def test_a_quaternion_of_zeros_is_named(tmp_path):
    episodes = arm_episodes(7, 7)
    episodes[2]["observations"][5, 3:] = 0
    path = builders.write_d4rl(tmp_path / "x.h5", episodes)
    options = {"delta_from": "observations", "relative_pose": {"0:7": "xyz-wxyz"}, "horizon": 2}
    with pytest.raises(
        RlstatsError, match=r"observations: episode 2, row 18 \(step 5\), columns 3:7 hold no rotation"
    ):
        rlstats.fit(path, **options)
    assert rlstats.fit(path, nonfinite="skip", **options)["actions"].skipped == 2 * 7
