"""A second week of recording against the first."""

import json
import shutil

import pytest

import rlstats
from pipelines.check import teleoperation as made

ARM = made.ROBOTS["lerobot"]._replace(reach=0.15, scale=1.0)
CHANGES = {"shift": 0.25, "speed": 1.3, "light": 0.8}


@pytest.fixture(scope="module")
def weeks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("weeks")
    for session, (name, manner) in enumerate({"first": {}, "same": {}, "changed": CHANGES}.items()):
        made.write_aloha(folder / name, made.record(ARM, 24, 0, True, session, **manner))
    rlstats.fit(folder / "first", output=folder / "stats.json")
    return folder


def shifted(report):
    return {(one.field, one.column) for one in report.drift if one.kind == "shift"}


@pytest.mark.parametrize("earlier", ["stats.json", "first"])
def test_a_changed_week_is_told_from_a_sound_one(weeks, earlier):
    same = rlstats.check(weeks / "same", stats=weeks / earlier)
    assert (same.drift, same.findings) == ((), ()) and same.verdict.startswith("No drift")
    report = rlstats.check(weeks / "changed", stats=weeks / earlier)
    assert [one.kind for one in report.findings] == ["drift"]
    assert shifted(report) == {("action", 2), ("observations/qpos", 2)}
    ratios = {one.kind: one.new / one.old for one in report.drift}
    due = {"speed": 1.3, "length": 1 / 1.3, "camera": 0.8}
    assert {kind: ratios[kind] for kind in due} == pytest.approx(due, rel=0.1)
    assert [one.score for one in report.drift] == sorted((one.score for one in report.drift), reverse=True)


def test_without_the_earlier_data_the_verdict_says_what_is_left_out(weeks, tmp_path):
    stats = rlstats.fit(shutil.copytree(weeks / "first", tmp_path / "gone"))
    (tmp_path / "gone/episode_3.hdf5").unlink()
    report = rlstats.check(weeks / "changed", stats=stats)
    assert shifted(report) == {("action", 2), ("observations/qpos", 2)}
    assert "faster" in next(one.message for one in report.drift if one.kind == "length")
    assert "speed, observations/images/top" in report.verdict
    assert rlstats.check(weeks / "same", stats=stats).drift == ()


def test_one_bad_episode_is_no_drift(weeks, tmp_path):
    episodes = made.record(ARM, 24, 0, session=7)
    episodes[3]["state"] *= 57.3
    assert rlstats.check(made.write_aloha(tmp_path / "d", episodes), stats=weeks / "stats.json").drift == ()


@pytest.mark.parametrize("trainer", ["lerobot", "openpi", "openvla", "octo", "robomimic", "d3rlpy"])
def test_a_trainers_own_file(weeks, tmp_path, trainer):
    stats = rlstats.fit(weeks / "first", keys=["action", "observations/qpos"], quantiles=True)
    answers = {"openpi": {"actions": "absolute"}, "openvla": {"columns": "0:5"}}.get(trainer, {})
    rlstats.export_stats(stats, file := tmp_path / "theirs.json", to=trainer, **answers)
    if trainer == "openpi":  # It pads to the width of its model.
        entries = json.loads(file.read_text())["norm_stats"]
        padded = {name: {key: x + [0] * 26 for key, x in one.items()} for name, one in entries.items()}
        file.write_text(json.dumps({"norm_stats": padded}))
    same, changed = (
        rlstats.check(weeks / name, stats=file, exclude="*images*") for name in ("same", "changed")
    )
    assert (same.faults, same.drift) == (0, ()) and "action" in same.comparisons
    assert trainer in ("robomimic", "d3rlpy") or ("action", 2) in shifted(changed)
