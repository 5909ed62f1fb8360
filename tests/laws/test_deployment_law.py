"""What the Loader serves, Deployment makes from the stored values and turns back into the stored actions.

Each seed takes the next preset, and draws chunks, deltas, poses, masks, groups, histories and a camera.
"""

import os

import h5py
import numpy as np
import pytest

import rlstats
from derived.test_chunks import SCIPY
from rlstats.stats.presets import PRESETS

SEEDS = range(*map(int, os.environ.get("RLSTATS_LAW_SEEDS", f"0:{len(PRESETS)}").split(":")))
POSES = {"xyz-rotvec": 6, "xyz-rot6d": 9, "xyz-euler": 6, "xyz-xyzw": 7, "xyz-wxyz": 7}
STATE, SPEED, CAMERA, ACTION = "obs/state", "obs/speed", "obs/image", "actions"


class Robot:
    """Episodes in a file. An action is a pose, if any, and four joints. A state has two columns more."""

    def __init__(self, path, random, pose):
        self.path, self.size, self.episodes = path, POSES.get(pose, 0), []
        dtype = random.choice(["f4", "f8"])
        with h5py.File(path, "w") as file:
            for number, length in enumerate(random.integers(12, 18, 3)):
                state, action = (random.normal(number, 2, (length, self.size + extra)) for extra in (6, 4))
                for columns in (state[:, 5 : 2 + self.size], action[:, 3 : self.size]) if pose else ():
                    read, write = SCIPY[pose]
                    columns[:] = write(read(columns.copy()))
                episode = {
                    STATE: state.astype(dtype),
                    ACTION: action.astype(dtype),
                    SPEED: random.normal(size=(length, 2, 2)).astype("f4") * [1, 0],
                    CAMERA: random.integers(0, [99, 199, 256], (length, 16, 16, 3)).astype("u1"),
                    "rewards": random.normal(size=length).astype(dtype),
                }
                self.episodes.append(episode)
                for name, values in episode.items():
                    file[f"data/demo_{number}/{name}"] = values

    def stored(self, name, rows, offsets):
        """The values at these rows of the dataset, with a window of offsets if there is one."""
        places = [(episode[name], step) for episode in self.episodes for step in range(len(episode[name]))]
        steps = 0 if offsets is None else np.array(offsets)
        return np.array([x[np.clip(t + steps, 0, len(x) - 1)] for x, t in (places[row] for row in rows)])


def draw_chunks(random, pose):
    size, options = POSES.get(pose, 0), {}
    if random.random() < 0.8:
        options = {"horizon": int(random.integers(1, 5)), "stride": int(random.integers(1, 3))}
        options |= {"per_step": bool(random.integers(2)), "tail": str(random.choice(["repeat", "drop"]))}
    if pose or random.random() < 0.7:
        pairs = zip(size + random.permutation(4)[:3], size + 2 + random.permutation(4), strict=False)
        in_a_row = f"{size}:{size + 3}@{size + 2}:{size + 5}"
        columns = random.choice([",".join(f"{own}@{other}" for own, other in pairs), in_a_row])
        options |= {"delta_from": STATE, "delta_columns": str(columns)}
    return options | ({"relative_pose": f"0:{size}@2:{size + 2}={pose}"} if pose else {})


def as_matrices(actions, pose):
    """Actions with their rotations as matrices, since several numbers may stand for one rotation."""
    rows, size = actions.reshape(-1, actions.shape[-1]).astype(float), POSES.get(pose, 0)
    turns = [SCIPY[pose][0](rows[:, 3:size].copy()).as_matrix().reshape(-1, 9)] if pose else []
    return np.hstack([rows[:, :3], *turns, rows[:, max(size, 3) :]])


@pytest.mark.parametrize("seed", SEEDS)
def test_deployment_mirrors_the_loader(seed, tmp_path, cache_home):
    random, preset = np.random.default_rng(seed), list(PRESETS)[seed % len(PRESETS)]
    pose = [*POSES, None, None, None, None][seed % 9]
    robot, chunks = Robot(tmp_path / "demos.hdf5", random, pose), draw_chunks(random, pose)
    basis = PRESETS[preset].formula.basis
    # A group is one episode, which has no range of returns.
    group = 1 if basis not in ("ewma", "return-range") and random.random() < 0.4 else None
    fitting = {"quantiles": basis == "quantiles", "group_by": group and "episode"}
    if basis == "ewma":  # Moving statistics are of the stored rows, as a whole.
        pose, chunks, fitting = None, {}, {"ewma": 0.9}
    rlstats.fit(robot.path, keys=[*robot.episodes[0]], output=tmp_path / "stats.json", **fitting, **chunks)
    formula = {"preset": {"*": preset, ACTION: preset}}
    if preset != "none" and random.random() < 0.5:
        formula["preset"][CAMERA] = preset
    if preset != "none" and random.random() < 0.5:
        formula["columns"] = {ACTION: ":-1"}
    if random.random() < 0.3:
        formula["resize"] = [(8, 12), {"obs": (20, 20)}][random.integers(2)]
    steps = {"obs": [-2, 0, 1]} if random.random() < 0.4 else {}
    if "horizon" in chunks:
        steps[ACTION] = range(0, chunks["horizon"] * chunks["stride"], chunks["stride"])
    print(formula, chunks, steps, group)

    stats = rlstats.Stats.load(tmp_path / "stats.json").group(group)
    loader = rlstats.Loader(robot.path, 999, stats=stats, steps=steps, episodes=group, **formula)
    run = rlstats.Deployment(tmp_path / "stats.json", group=group, steps=steps, **formula)
    (batch,) = loader
    raw = {name: robot.stored(name, batch["rows"], steps.get(name.split("/")[0])) for name in stats}

    for name, values in run.normalize(raw).items():
        np.testing.assert_array_equal(values, batch[name], name, strict=True)
    # The last chunks of an episode are not among those that were fitted with `drop`.
    assert (
        run.outside({name: raw[name] for name in raw if name != ACTION or chunks.get("tail") != "drop"}) == []
    )

    sent = run.actions(batch[ACTION], raw)
    assert (sent.shape, sent.dtype) == (raw[ACTION].shape, raw[ACTION].dtype)
    np.testing.assert_allclose(run.actions(batch[ACTION][0], {STATE: raw[STATE][0]}), sent[0], 1e-6, 1e-6)
    bounds = stats.normalizer(ACTION, preset)
    # An extreme may land on a bound without being clipped. It is passed over as well.
    is_free = ((bounds.low < batch[ACTION]) & (batch[ACTION] < bounds.high)).reshape(-1, sent.shape[-1])
    # The numbers of a pose depend on each other, so one that is clipped changes them all.
    size = POSES.get(pose, 0)
    is_pose_free = is_free[:, :size].all(axis=1)
    assert is_free[:, size:].any()
    tolerance = 1e-4 if sent.dtype == "f4" else 1e-9
    found, expected = (one.reshape(is_free.shape) for one in (sent, raw[ACTION]))
    np.testing.assert_allclose(*(one[:, size:][is_free[:, size:]] for one in (found, expected)), 0, tolerance)
    if pose:
        poses = (as_matrices(one[:, :size], pose)[is_pose_free] for one in (found, expected))
        np.testing.assert_allclose(*poses, 0, tolerance)
