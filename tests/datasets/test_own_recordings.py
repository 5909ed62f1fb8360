"""Shapes that people's own recording scripts write, beside look-alikes that hold no episodes."""

import re

import h5py
import numpy as np
import pytest

import rlstats
from builders import write_hdf5
from rlstats.describe.opening import open_dataset

ROWS, LENGTHS = np.arange(30), np.array([5, 7, 18])
ENDS = np.cumsum(LENGTHS)
STARTS, LAST = ENDS - LENGTHS, np.isin(ROWS, ENDS - 1)


def noise(*shape):
    return np.random.default_rng(shape).normal(size=shape)


def walk(*shape, axis=0):
    """Smooth along one axis, and far apart along the others."""
    values = noise(*shape)
    return 0.1 * values.cumsum(axis) + 5 * values.take([0], axis)


def episode(steps, final=0, **more):
    return {"obs": walk(steps + final, 4), "actions": noise(steps, 2), **more}


def grouped(episodes):
    return {f"{group}/{name}": values for group, own in episodes.items() for name, values in own.items()}


def padded(fill, lengths):
    is_step = np.arange(20) < np.array(lengths)[:, None]
    return {
        name: np.where(is_step[..., None], noise(3, 20, n), fill) for name, n in (("obs", 4), ("actions", 2))
    }


def lengths(path):
    with open_dataset(path) as dataset:
        return dataset.episodes.length.tolist() if dataset.has_episodes else None


STEP = {"obs": noise(9), "action": noise(7)}
WINDOWS = np.lib.stride_tricks.sliding_window_view(walk(60, 4), 16, axis=0).swapaxes(1, 2)
STORES = {
    "short ids": (episode(30, 3, ep_idx=np.repeat([7, 8, 9], LENGTHS)), LENGTHS),
    "a count from one": (episode(30, 3, t=ROWS - np.repeat(STARTS, LENGTHS) + 1), LENGTHS),
    "negated flags": (episode(30, 3, not_dones=1.0 - LAST), LENGTHS),
    "masks": (episode(30, 3, masks=1.0 - LAST), LENGTHS),
    "both bounds": (episode(30, 3, episode_bounds=np.stack([STARTS, ENDS], 1)), LENGTHS),
    "a counter beside silent flags": (episode(30, terminals=ROWS < 0, step=ROWS % 10), [10] * 3),
    "offsets of observations": (episode(30, 3, obs_offsets=[0, 6, 14], lengths=LENGTHS), LENGTHS),
    "mostly single steps": (episode(30, episode_lengths=[1] * 26 + [4]), [1] * 26 + [4]),
    "an outcome an episode": (episode(30, dones=LAST, success=[True] * 3), LENGTHS),
    "nested flags": (grouped({"data": episode(30, dones=ROWS == 4, timeouts=ROWS == 11)}), LENGTHS),
    "tasks": (
        grouped({"lift/demo0": episode(4), "lift/demo1": episode(5), "push/demo0": episode(6)}),
        [4, 5, 6],
    ),
    "a reward an episode": (grouped({f"run{n}": episode(n, reward=[1.0]) for n in LENGTHS}), LENGTHS),
    "a group a step": (grouped({f"step_{t}": STEP for t in range(3)}), [3]),
    "steps in episodes": (grouped({f"episode_{n}/step_{t}": STEP for n in (2, 3) for t in range(n)}), [2, 3]),
    "discrete actions": ({"obs": noise(6, 20, 4), "actions": np.ones((6, 20, 1), int)}, [20] * 6),
    "one array": ({"demonstrations": walk(3, 40, 8, axis=1)}, [40] * 3),
    "environments": (
        {"obs": noise(2, 30, 4), "actions": noise(2, 30, 2), "dones": np.tile(LAST, (2, 1))},
        [*LENGTHS, *LENGTHS],
    ),
    "NaN padding": (padded(np.nan, [20, 5, 9]), [20, 5, 9]),
    "zero padding": (padded(0, [19, 5, 9]), [19, 5, 9]),
    "all masked": (padded(1, [12, 5, 9]) | {"mask": np.arange(20) < [[12], [5], [9]]}, [12, 5, 9]),
    "masked last steps": (padded(1, [20] * 3) | {"masks": np.arange(20) < [[19], [20], [19]]}, [20] * 3),
    "an empty episode": (padded(1, [12, 0, 9]) | {"lengths": [12, 0, 9]}, [12, 9]),
    "idle after a flag": (
        padded(0, [20, 5, 9]) | {"obs": noise(3, 20, 4), "dones": np.arange(20) == [[19], [4], [8]]},
        [20, 5, 9],
    ),
    "units beside a state": (grouped({"u0": episode(30), "u1": episode(30)}) | {"state": noise(30, 6)}, None),
    "phases": (episode(30, phase=ROWS // 10), None),
    "turns": (episode(30, player=ROWS % 3), None),
    "contacts": (episode(30, contact=LAST), None),
    "joint numbers": (episode(30, joint_indices=[0, 8, 16, 24]), None),
    "a picture's size": (episode(30, image_size=[10, 20]), None),
    "windows": ({"obs": WINDOWS, "actions": noise(45, 16, 2)}, None),
    "cameras": (
        grouped({f"cam_{c}/take{n}": {"x": noise(n, 2), "y": noise(n, 2)} for c in "ab" for n in (4, 5)}),
        [4, 5],
    ),
}


@pytest.mark.parametrize("case", STORES)
def test_one_store(tmp_path, case):
    arrays, expected = STORES[case]
    path = write_hdf5(tmp_path / "x.h5", arrays)
    assert lengths(path) == (None if expected is None else list(expected))
    assert rlstats.check(path).faults == 0


FOLDERS = {
    "a goal an episode": ({f"{n}": episode(n, goal=noise(3)) for n in LENGTHS}, LENGTHS),
    "success an episode": (
        {f"{n}/log": episode(n, 1, dones=ROWS[:n] == n - 1, success=[True]) for n in LENGTHS},
        LENGTHS,
    ),
    "scalar steps": (
        {f"{n}": {"obs": noise(11), "actions": noise(10), "rewards": noise(10) + n} for n in range(3)},
        [10] * 3,
    ),
    "a numbered group each": ({f"{n}": grouped({f"demo{n}": episode(n)}) for n in LENGTHS}, LENGTHS),
    "a picture a step": (
        {
            f"frame_{n}": {"image": np.zeros((20, 20, 3), "u1"), "qpos": noise(7), "action": noise(7)}
            for n in (0, 1, 7)
        },
        [2, 1],
    ),
}


@pytest.mark.parametrize("case", FOLDERS)
def test_a_folder(tmp_path, case):
    files, expected = FOLDERS[case]
    for name, arrays in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        np.savez(tmp_path / f"{name}.npz", **arrays)
    assert lengths(tmp_path) == list(expected)
    assert rlstats.check(tmp_path).faults == 0


@pytest.mark.parametrize(
    ("arrays", "answer", "stops_a_mean"),
    [
        (grouped({"ann": episode(5), "bob": episode(7)}), "--episode-pattern '{episode}/{field}'", False),
        ({"states": walk(3, 40, 8, axis=1)}, "--layout episode-axis", True),
        ({"robot_obs": noise(15), "actions": noise(7)}, "--layout step-files", True),
        (episode(30, episode_lengths=[10, 10, 12]), "episode_lengths does not fit", False),
    ],
)
def test_a_doubt_stops_the_work_that_depends_on_it(tmp_path, arrays, answer, stops_a_mean):
    path = write_hdf5(tmp_path / "x.h5", arrays)
    with pytest.raises(rlstats.RlstatsError, match=re.escape(answer)):
        rlstats.fit(path, episodes=None if stops_a_mean else 0)
    stats = rlstats.fit(path, layout="plain" if stops_a_mean else None)
    assert [stats[name].rows for name in arrays] == list(map(len, arrays.values()))


@pytest.mark.parametrize("fill", [0, np.nan])
def test_padding_is_neither_counted_nor_changed(tmp_path, fill):
    path, obs = write_hdf5(tmp_path / "x.h5", padded(fill, [20, 5, 9])), padded(np.nan, [20, 5, 9])["obs"]
    rlstats.apply(path, rlstats.fit(path), tmp_path / "copy.h5")
    expected = np.nan_to_num((obs - np.nanmean(obs, (0, 1))) / np.nanstd(obs, (0, 1)), nan=fill)
    with h5py.File(tmp_path / "copy.h5") as copy:
        np.testing.assert_allclose(copy["obs"], expected, atol=1e-5)


def test_groups_of_steps_are_normalized_together(tmp_path):
    obs = noise(12, 4)
    path = write_hdf5(
        tmp_path / "x.h5", grouped({f"t{t}": {"obs": obs[t], "action": noise(2)} for t in range(12)})
    )
    rlstats.apply(path, rlstats.fit(path), tmp_path / "copy.h5")
    with h5py.File(tmp_path / "copy.h5") as copy:
        stored = [copy[f"t{t}/obs"][()] for t in range(12)]
    np.testing.assert_allclose(stored, (obs - obs.mean(0)) / obs.std(0), atol=1e-5)


def test_pickles_that_no_model_sees_are_no_fault(tmp_path):
    np.savez(tmp_path / "x.npz", **episode(30, dones=LAST, infos=np.array([{}] * 30)))
    assert rlstats.check(tmp_path / "x.npz").faults == 0


@pytest.mark.parametrize(
    ("names", "normalized"),
    [
        (["expert_actions", "expert_observations", "state_mean"], ["expert_observations"]),
        (
            ["obs/index_finger", "obs/object_id", "obs/sim_time", "obs/time_left"],
            ["obs/index_finger", "obs/time_left"],
        ),
        (["train/actions", "train/obs", "val/actions", "val/obs"], []),
    ],
)
def test_observations_by_the_words_of_their_names(tmp_path, names, normalized):
    fields = rlstats.inspect(write_hdf5(tmp_path / "x.h5", dict.fromkeys(names, noise(30, 3)))).fields
    assert [name for name, field in fields.items() if field.apply] == normalized
