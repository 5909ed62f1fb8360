"""The loader's batches against those that trainers make of the same episodes, and the examples."""

import importlib.util
import runpy
import sys

import gymnasium
import numpy as np
import pytest
import torch

import rlstats
from builders import flat_arrays, last_step, make_episodes, write_d4rl
from loader.naive import epoch
from support import ROOT

EPISODES = make_episodes()
pytestmark = pytest.mark.usefixtures("cache_home")


@pytest.mark.parametrize("n_step", [1, 4])
def test_n_step_returns_of_stable_baselines3(n_step, tmp_path):
    from stable_baselines3.common.buffers import NStepReplayBuffer

    found, arrays = (
        epoch(rlstats.Loader(write_d4rl(tmp_path / "d.h5", EPISODES), n_step=n_step, gamma=0.9)),
        flat_arrays(EPISODES),
    )
    spaces = [gymnasium.spaces.Box(-99, 99, (width,)) for width in (3, 2)]
    buffer = NStepReplayBuffer(100, *spaces, device="cpu", n_steps=n_step, gamma=0.9)
    for observation, following, action, reward, terminal, timeout in zip(*arrays.values(), strict=True):
        buffer.add(
            observation, following, action, reward, terminal | timeout, [{"TimeLimit.truncated": timeout}]
        )
    theirs = buffer._get_samples(np.arange(buffer.size()))
    assert np.array_equal(found["next_observations"], theirs.next_observations)
    assert np.array_equal(found["terminals"], theirs.dones[:, 0])
    np.testing.assert_allclose(found["rewards"], theirs.rewards[:, 0], atol=1e-6)
    np.testing.assert_allclose(found["discounts"], (theirs.discounts * (1 - theirs.dones))[:, 0], rtol=1e-6)


def test_transitions_and_frame_stacks_of_d3rlpy(tmp_path):
    from d3rlpy import dataset

    episodes = [
        dataset.Episode(one["observations"][:-1], one["actions"], one["rewards"][:, None], number % 2 == 0)
        for number, one in enumerate(EPISODES)
    ]
    with (tmp_path / "dump.h5").open("w+b") as file:
        dataset.dump(episodes, file)

    def picked(picker):
        return [picker(one, t) for one in episodes for t in range(one.transition_count)]

    found, theirs = (
        epoch(rlstats.Loader(tmp_path / "dump.h5", n_step=3, gamma=0.9)),
        picked(dataset.MultiStepTransitionPicker(3, 0.9)),
    )
    goes_on = ~found["terminals"]
    assert found["terminals"].tolist() == [bool(one.terminal) for one in theirs]
    assert np.array_equal(
        found["next_observations"][goes_on], [one.next_observation for one in theirs if not one.terminal]
    )
    np.testing.assert_allclose(found["rewards"], [one.reward[0] for one in theirs], atol=1e-6)
    np.testing.assert_allclose(
        found["discounts"], [0.9**one.interval * (1 - one.terminal) for one in theirs], rtol=1e-6
    )
    found = epoch(
        rlstats.Loader(tmp_path / "dump.h5", n_step=1, steps={"observations": range(-2, 1)}, pad="zero")
    )
    theirs, goes_on = picked(dataset.FrameStackTransitionPicker(3)), ~found["terminals"]
    assert np.array_equal(found["observations"].reshape(-1, 9), [one.observation for one in theirs])
    assert np.array_equal(
        found["next_observations"].reshape(-1, 9)[goes_on],
        [one.next_observation for one in theirs if not one.terminal],
    )


def test_transitions_of_ogbench(tmp_path, monkeypatch):
    # Its loader, without the simulators that the package would import.
    monkeypatch.setitem(
        sys.modules, "ogbench", importlib.util.module_from_spec(importlib.util.find_spec("ogbench"))
    )
    from ogbench.utils import load_dataset

    arrays = {name: flat_arrays(EPISODES)[name] for name in ("observations", "actions")}
    np.savez(tmp_path / "maze.npz", **arrays, terminals=np.concatenate([last_step(one) for one in EPISODES]))
    goals = {"goals": rlstats.Goals(future=1, geometric=0.99)}
    found = epoch(
        rlstats.Loader(tmp_path / "maze.npz", n_step=1, goals=goals, roles={"terminals": "timeout"})
    )
    theirs, compact = (load_dataset(tmp_path / "maze.npz", compact_dataset=flag) for flag in (False, True))
    assert all(
        np.array_equal(found[name], theirs[name]) for name in ("observations", "actions", "next_observations")
    )
    assert np.array_equal(found["rows"], np.flatnonzero(compact["valids"]))
    finals = np.flatnonzero(compact["terminals"])
    farthest = finals[finals.searchsorted(found["rows"])]
    assert np.all(found["goals_rows"] <= farthest) and np.mean(found["goals_rows"] == farthest) > 0.9


def run_example(name, monkeypatch, capsys, *arguments):
    monkeypatch.setattr(sys, "argv", [name, *arguments])
    threads = torch.get_num_threads()
    runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
    torch.set_num_threads(threads)
    return [float(line.split()[-1]) for line in capsys.readouterr().out.splitlines()]


def test_td3_bc_learns_to_swing_up(monkeypatch, capsys):
    _, policy = run_example("td3_bc.py", monkeypatch, capsys, "1000")
    assert policy > -700  # Random torques get about -1,200.


def test_the_action_chunk_policy_learns(monkeypatch, capsys):
    errors = run_example("action_chunks.py", monkeypatch, capsys)
    assert errors[-1] < errors[0]
