"""Habits of sound recordings that resemble defects, each beside the defect that it resembles."""

import re
import shlex

import numpy as np
import pytest

import rlstats
from builders import write_hdf5
from rlstats_cli.main import run


def waves(count=24, width=6):
    """Return smooth paths, shaped (steps, width), that begin in motion."""
    rng = np.random.default_rng(0)
    return [
        np.sin(np.arange(steps)[:, None] * rng.uniform(0.05, 0.09, width) + rng.uniform(0, 6, width))
        for steps in rng.integers(100, 120, count)
    ]


def followed(paths):
    return [{"observations": path[:-2].copy(), "actions": path[2:].copy()} for path in paths]


def reasons(episodes):
    return {one.episode: one.reasons for one in rlstats.check(episodes).suspects}


@pytest.mark.parametrize(("axes", "found"), [([0, 2, 4], {}), ([0, 1, 2], {5: ("units",)})])
def test_unused_axes_are_not_in_other_units(axes, found):
    paths = waves()
    paths[5][:, axes] /= 1000
    assert reasons(followed(paths)) == found


def test_a_hand_that_jerks_alone_has_dropped_no_frames():
    paths = waves(width=10)
    paths[3][50:, :2] += 0.3
    paths[8] = np.delete(paths[8], range(50, 54), axis=0)
    assert reasons(followed(paths)) == {8: ("dropped",)}


@pytest.mark.parametrize(("bonus", "found"), [(10, {}), (0, {4: ("aborted",)})])
def test_an_early_success_is_not_aborted(bonus, found):
    paths = waves()
    paths[4] = paths[4][:30]
    episodes = followed(paths)
    for number, one in enumerate(episodes):
        one["rewards"] = np.append(np.full(len(one["actions"]) - 1, -0.1), bonus if number == 4 else 10)
    assert reasons(episodes) == found


@pytest.mark.parametrize(("goal", "found"), [(0.5, {}), (2 / 24, {9: ("duplicated",)})])
def test_the_same_motion_in_another_scene_is_no_copy(goal, found):
    paths = waves()
    paths[9] = paths[2] + np.random.default_rng(0).normal(0, 1e-3, paths[2].shape)
    episodes = followed(paths)
    for number, one in enumerate(episodes):
        own = np.full(len(one["actions"]), goal if number == 9 else number / 24)
        one["observations"] = np.column_stack([one["observations"], own])
    assert reasons(episodes) == found


@pytest.mark.parametrize(("peak", "found"), [(25, {}), (250, {7: ("jumping", "range")})])
def test_a_knock_in_a_rough_observation_is_no_glitch(peak, found):
    rng = np.random.default_rng(0)
    episodes = [{key: rng.normal(size=(60, 3)) for key in ("observations", "actions")} for _ in range(24)]
    episodes[7]["observations"][30, 1] = peak
    assert reasons(episodes) == found


def test_a_held_target_is_no_pause_while_the_robot_moves():
    episodes = [{"observations": path, "actions": path[::20].repeat(20, 0)[: len(path)]} for path in waves()]
    report = rlstats.check(episodes)
    assert "idle" not in {one.kind for one in report.findings} and report.suspects == ()


def test_a_remedy_reads_the_dataset_as_the_check_did(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path = np.concatenate([one[:100] for one in waves(8)])
    path[250, 1] = np.nan
    write_hdf5(tmp_path / "d.h5", {"observations": path, "u": path / 2})
    report = rlstats.check("d.h5", episode_ends="every:100", roles={"u": "action"})
    commands = re.findall("`rlstats ([^`]+)`", report.findings[0].remedy)
    assert [run(shlex.split(command)) for command in commands] == [3, 0]
    cleaned = rlstats.check("OUT")
    assert (cleaned.episodes, cleaned.faults) == (7, 0)


def test_episodes_with_the_same_values_in_another_order_are_no_copies():
    # A scripted switch has the same extremes, sums and changes wherever its pulse lies.
    pulses = [np.roll(np.arange(40) < 10, 5 + shift)[:, None] * [1.0, 2.0] for shift in (0, 4, 8, 0)]
    pulses[3][0] = -0.0
    report = rlstats.check([{"observations": pulse, "actions": pulse} for pulse in pulses])
    copies = {one.episode: one.details[0] for one in report.suspects if "duplicated" in one.reasons}
    assert copies == {3: "the same steps as episode 0"}
