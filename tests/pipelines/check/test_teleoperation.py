"""The defects of real recordings, planted in generated ones."""

import re
import shlex

import numpy as np
import pytest

import rlstats
from pipelines.check import teleoperation as made
from rlstats.diagnosis import cohorts
from rlstats_cli.main import run
from support import SAMPLE_DATA

ARM = made.ROBOTS["lerobot"]


def signs(report):
    return {(one.episode, sign.reason): sign for one in report.suspects for sign in one.signs}


def spoil(episodes, number, defect, level=1, robot=ARM):
    planter = made.Planter(robot, list(episodes), np.random.default_rng(0))
    episodes[number] = getattr(planter, defect)(episodes[number], level)


def test_nine_in_ten_defects_are_named_and_sound_episodes_stay_quiet(tmp_path):
    missed, flagged, defects, sound = {}, {}, 0, 0
    for seed, layout in enumerate(made.WRITERS, 100):
        (tmp_path / layout).mkdir()
        report, planted = made.trial(tmp_path / layout, layout, seed, count=32)
        missed[layout], flagged[layout] = made.score(report, planted)
        defects, sound = defects + len(planted), sound + report.episodes - len(planted)
        assert "compress_len" not in {finding.field for finding in report.findings}
    assert sum(map(len, missed.values())) <= defects / 10, missed
    assert sum(map(len, flagged.values())) <= sound / 50, flagged


def test_a_suspect_has_its_name_steps_column_and_cause():
    sizes = {}
    report = rlstats.check(SAMPLE_DATA / "arm", progress=lambda phase, _, total: sizes.update({phase: total}))
    found = signs(report)
    assert list(found) == [(7, "units"), (12, "camera"), (16, "aborted"), (3, "idle")]
    assert report.suspects[0].name == "episode_7.hdf5" and found[7, "units"].columns == (0, 1, 2)
    assert "(elbow)" in found[7, "units"].detail and "degrees and not radians" in found[7, "units"].detail
    assert [one.kind for one in report.findings] == ["units", "camera-frozen"]
    assert report.suspects[1].steps[0][0] == 15 and report.suspects[3].steps == ((0, 45),)
    assert sizes["cameras"] <= sum(file.stat().st_size for file in (SAMPLE_DATA / "arm").iterdir())


def test_steps_are_the_original_ones_and_excluded_episodes_are_not_judged(tmp_path):
    episodes = made.record(ARM, 14, 1)
    spoil(episodes, 4, "idle_start")
    episodes[4]["time"][130:] += 1
    spoil(episodes, 9, "units")
    root = made.write_aloha(tmp_path / "d", episodes)
    assert {(4, "idle"), (4, "time"), (9, "units")} == signs(rlstats.check(root)).keys()
    trimmed = rlstats.check(root, trim_idle=True, exclude_episodes="episode_9.hdf5")
    assert [(one.episode, one.reasons, one.steps) for one in trimmed.suspects] == [
        (4, ("time",), ((130, 131),))
    ]


def test_every_faulty_episode_is_listed_and_the_remedies_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    episodes = made.record(ARM, 44, 2, speed=1.5)
    for episode in episodes[10:31]:
        episode["action"][5, 1] = np.nan
    episodes[4]["state"] = episodes[4]["state"][:-9]
    spoil(episodes, 5, "late_actions")
    made.write_aloha(tmp_path / "my demos", episodes)
    report = rlstats.check("my demos")
    assert {one.episode for one in report.suspects} == {*range(10, 31), 4, 5}
    steps = len(episodes[4]["action"])
    assert signs(report)[4, "length"].steps == ((steps - 9, steps),)
    assert "ends 9 steps early" in signs(report)[4, "length"].detail
    commands = re.findall("`rlstats ([^`]+)`", report.findings[0].remedy)
    assert [run(shlex.split(command)) for command in commands] == [3, 0]
    cleaned = rlstats.check("OUT")
    assert (cleaned.episodes, cleaned.findings, cleaned.suspects) == (21, (), ())


def test_a_short_task_among_others_is_not_aborted(tmp_path):
    short = [one | {"task": 1} for one in made.record(ARM, 4, 4, session=1, speed=3)]
    episodes = made.record(ARM, 26, 4) + short
    assert rlstats.check(made.write_lerobot(tmp_path / "d", episodes)).suspects == ()


def test_cohorts_are_judged_apart_but_copies_are_found_across_them(tmp_path, monkeypatch):
    episodes = made.record(ARM, 30, 5)
    episodes[28] = episodes[1]
    spoil(episodes, 20, "negated", 2)
    monkeypatch.setattr(cohorts, "_COHORT_EPISODES", 16)
    root = made.write_lerobot(tmp_path / "d", episodes)
    report = rlstats.check(root, workers=2)
    assert list(signs(report)) == [(20, "flipped"), (28, "duplicated")]
    assert report == rlstats.check(root, workers=1)


@pytest.mark.parametrize("images", [False, True])
def test_a_camera_may_stand_still_while_the_robot_does(tmp_path, images):
    episodes = made.record(ARM, 8, 6, camera=True)
    spoil(episodes, 2, "idle_start")
    spoil(episodes, 5, "frozen_camera", 0)
    found = signs(rlstats.check(made.write_robomimic(tmp_path / "d.h5", episodes), images=images))
    steps = len(episodes[5]["time"])
    assert found.keys() == {(2, "idle"), (5, "camera")}
    assert found[5, "camera"].steps == ((steps // 4, steps // 4 + int(0.12 * steps)),)
