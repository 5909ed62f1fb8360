"""A second week of recording against the first."""

import dataclasses
import json
import re

import numpy as np
import pytest

import rlstats
from builders import write_hdf5
from pipelines.check import teleoperation as made
from pipelines.check.test_rules import PERIODS, circling
from pipelines.check.test_thresholds import stated
from rlstats.diagnosis.drift import _Sample, _score

ARM = made.ROBOTS["lerobot"]._replace(reach=0.15, scale=1.0)
STD = 0.5**0.5


def shifted(report):
    return {(one.field, one.column) for one in report.drift if one.kind == "shift"}


def test_a_changed_week_is_told_from_a_sound_one(tmp_path):
    for session, (name, manner) in enumerate(
        {"first": {}, "same": {}, "new": {"shift": 0.25, "speed": 1.3}}.items()
    ):
        made.write_lerobot(tmp_path / name, made.record(ARM, 24, 0, False, session, **manner))
    same = rlstats.check(tmp_path / "same", stats=tmp_path / "first")
    assert (same.drift, same.findings, same.verdict) == ((), (), f"No drift from {tmp_path / 'first'}.")
    report = rlstats.check(tmp_path / "new", stats=tmp_path / "first/meta/stats.json")
    assert [(one.kind, one.count) for one in report.findings] == [("drift", len(report.drift))]
    assert shifted(report) == {("action", 2), ("observation.state", 2)}
    ratios = {one.kind: one.new / one.old for one in report.drift}
    assert (ratios["speed"], ratios["length"]) == pytest.approx((1.3, 1 / 1.3), rel=0.1)
    assert [one.score for one in report.drift] == sorted((one.score for one in report.drift), reverse=True)


def week(count=6, steps=100, speed=1.0, phases=0.0, colour=None):
    """Episodes of whole turns, so alike that chance allows next to nothing and the least sizes decide."""
    random, time = np.random.default_rng(count), np.arange(steps + 2)[:, None] * speed
    paths = np.sin(time * 2 * np.pi / 25 + np.add(phases, [0, 0, 2, 4])) + random.normal(
        0, 1e-3, (count, steps + 2, 4)
    )
    arrays = {"observations": paths[:, :-2].reshape(-1, 4), "actions": paths[:, 2:].reshape(-1, 4)}
    if colour:
        noise = random.integers(-1, 2, (count * steps, 8, 8, 1))
        arrays["observations_image"] = (noise + colour).astype("u1")
    return arrays | {"timeouts": np.arange(count * steps) % steps == steps - 1}


def changes(new, stats, **options):
    return {
        (one.kind, one.field, one.column): one for one in rlstats.check(new, stats=stats, **options).drift
    }


def test_a_mean_drifts_from_a_tenth_of_a_std_and_a_std_from_a_quarter():
    new = week()
    new["observations"] = new["observations"] * [1, 1, 1.24, 1.26] + [0.09 * STD, -0.11 * STD, 0, 0]
    new["actions"] *= [1, 1 / 1.24, 1 / 1.26, 1]
    found = changes(new, rlstats.fit(week()))
    assert found.keys() == {
        ("shift", "observations", 1),
        ("spread", "observations", 3),
        ("spread", "actions", 2),
    }
    shift, spread = found["shift", "observations", 1], found["spread", "observations", 3]
    assert (shift.new - shift.old, shift.score, spread.old, spread.new) == pytest.approx(
        (-0.11 * STD, 1.1, STD, 1.26 * STD), rel=0.003
    )
    assert "(-0.0778, or 0.11 stds)" in shift.message and "(+26%)" in spread.message


@pytest.mark.parametrize(
    ("steps", "words"), [(104, None), (106, ("106 steps", "(+6%)", "slower")), (94, ("faster",))]
)
def test_the_length_drifts_from_a_twentieth(steps, words):
    report = rlstats.check(week(steps=steps), stats=rlstats.fit(week()))
    assert [(one.kind, one.old, one.new) for one in report.drift] == [("length", 100, steps)] * bool(words)
    assert all(word in report.drift[0].message for word in words or ())
    assert "To compare speed too" in report.verdict


@pytest.fixture(scope="module")
def earlier(tmp_path_factory):
    return write_hdf5(tmp_path_factory.mktemp("earlier") / "d.h5", week(7, colour=[100, 100, 100]))


@pytest.mark.parametrize(
    ("manner", "due"),
    [
        ({"speed": 1.04, "colour": [104, 96, 100], "phases": [0.16, 0, 0, 0]}, {}),
        ({"speed": 1.07}, {("speed", None, None): "faster (+7%)"}),
        ({"speed": 0.93}, {("speed", None, None): "slower (-6%)"}),
        ({"phases": [0.2, 0, 0, 0]}, {("shift", "observations", 0): "starts at 0.19"}),
        ({"colour": [94, 94, 94]}, {("camera", "observations_image", None): "darker (-6%)"}),
        ({"colour": [106, 106, 106]}, {("camera", "observations_image", None): "brighter (+6%)"}),
        ({"colour": [106, 94, 100]}, {("camera", "observations_image", None): "other colours"}),
    ],
)
def test_the_earlier_dataset_shows_speed_starts_and_colours(earlier, manner, due):
    found = changes(week(**manner), earlier)
    assert found.keys() == due.keys() and all(due[key] in found[key].message for key in due)


@pytest.mark.parametrize(
    ("mean", "dtype", "drifts"),
    [
        ([0.4] * 3, None, False),
        ([1.0] * 3, None, True),
        ([102] * 3, None, False),
        ([0.4] * 3, "uint8", True),
        ([9], None, None),
    ],
)
def test_statistics_of_a_camera_stand_in_for_the_earlier_dataset(mean, dtype, drifts):
    field = dataclasses.replace(stated(name := "observations_image", mean=mean)[name], dtype=dtype)
    report = rlstats.check(week(5, 25, colour=[102] * 3), stats=rlstats.Stats({name: field}))
    assert [one.old for one in report.drift] == [pytest.approx(mean[0] * (1 if dtype else 255))] * bool(
        drifts
    )
    assert ("episode length, observations_image too" in report.verdict) == (drifts is None)


def test_the_earlier_dataset_is_read_as_it_was_fitted_and_only_while_it_is_unchanged(tmp_path):
    fast, slow = week(5, speed=1.2), week(6)
    path = write_hdf5(tmp_path / "d.h5", {name: np.concatenate([fast[name], slow[name]]) for name in fast})
    first, second = (rlstats.fit(path, episodes=episodes) for episodes in ("0:5", "5:"))
    assert [("speed", None, None) in changes(slow, stats) for stats in (first, second)] == [True, False]
    assert "speed too" in rlstats.check(slow, stats=rlstats.fit(path, group_by="dataset"), group="d").verdict
    write_hdf5(path, week(11, speed=1.2))
    assert "speed too" in rlstats.check(slow, stats=second).verdict


def test_drift_takes_five_sound_episodes_and_one_bad_episode_is_none():
    stats, new = rlstats.fit(week(7)), week(6)
    new["observations"][300:400] *= 57.3
    assert rlstats.check(new, stats=stats).verdict.startswith("No drift")
    assert rlstats.check(new, stats=stats, episodes="0:5").verdict.startswith("Drift was not judged")


@pytest.mark.parametrize(("count", "under", "over"), [(6, 3.0, 6.0), (200, 0.48, 0.52)])
def test_a_shift_must_exceed_chance_and_half_of_how_episodes_differ(count, under, over):
    # With 6 episodes on each side, Student's t allows about 4.5 stds at this chance.
    old = week(count, 25)
    old["observations"] += np.resize([-0.5, 0.5], count).repeat(25)[:, None]
    new = old | {"observations": old["observations"] + np.multiply([under, over, 0, 0], 0.5)}
    assert list(changes(new, rlstats.fit(old))) == [("shift", "observations", 1)]


@pytest.mark.parametrize("trainer", ["lerobot", "openpi", "openvla", "octo", "robomimic", "d3rlpy"])
def test_a_trainers_own_file(tmp_path, trainer):
    same, changed = week(), week()
    changed["actions"][:, 2] += 0.1
    changed["observations"][:, 1] += 0.1
    answers = {"openpi": {"actions": "absolute"}, "openvla": {"columns": "0:3"}}.get(trainer, {})
    rlstats.export_stats(
        rlstats.fit(same, quantiles=True), file := tmp_path / "theirs.json", to=trainer, **answers
    )
    if trainer == "openpi":  # It pads to the width of its model.
        entries = json.loads(file.read_text())["norm_stats"]
        padded = {name: {key: x + [0] * 26 for key, x in one.items()} for name, one in entries.items()}
        file.write_text(json.dumps({"norm_stats": padded}))
    report = rlstats.check(changed, stats=file)
    assert report.faults == 0
    assert report.comparisons["actions"].preset.startswith("zscore" if trainer == "robomimic" else trainer)
    scaled_by_range = {("actions", 2)} if trainer in ("robomimic", "d3rlpy") else set()
    assert shifted(report) == {("observations", 1), ("actions", 2)} - scaled_by_range


def test_a_figure_over_episodes_is_weighted_or_has_its_outliers_drawn_in():
    values = np.array([1.0, 2, 3, 4, 99])
    assert _Sample.of(values) == pytest.approx((values.mean(), values.std(ddof=1), 5))
    centre, _, episodes = _Sample.of(values[:3], np.array([1, 1, 2]))
    assert (centre, episodes) == pytest.approx((9 / 4, 16 / 6))
    assert _Sample.robust(values).centre == pytest.approx((10 + 3 + 4 * 1.4826) / 5)


@pytest.mark.parametrize(
    ("old", "new", "allowed"),
    [
        ((1.0, 11), (1.0, 40), 3.169 * (1 / 11 + 1 / 40) ** 0.5),
        ((2.0, 40), (3.0, 11), 3.169 * (4 / 40 + 9 / 11) ** 0.5),
        ((None, 3), (2.0, 11), 3.169 * (4 / 3 + 4 / 11) ** 0.5),
        ((1.0, 1e6), (3.0, 1e6), 1),
        ((0.0, 9), (0.0, 9), np.inf),
    ],
)
def test_chance_allows_what_students_t_does_and_half_a_std_is_too_little(old, new, allowed):
    with np.errstate(all="ignore"):  # With 10 degrees of freedom, t exceeds 3.169 once in a hundred.
        assert _score(_Sample(2.0, *old), _Sample(7.0, *new), 0, 0.01) == pytest.approx(5 / allowed, rel=0.01)


def test_the_figures_of_a_change_are_those_of_all_steps(tmp_path):
    old, new = week(60, 25), week(60, 25)
    levels = np.resize([-2.0, 2], 60).repeat(25)
    old["observations"] += np.c_[levels, 0 * levels + 3, 0 * levels, 0 * levels]
    new["observations"] += np.c_[3 * levels, 0 * levels + 4, 0 * levels, 0 * levels]
    found = changes(new, write_hdf5(tmp_path / "d.h5", old))
    spread, shift = found["spread", "observations", 0], found["shift", "observations", 1]
    assert (spread.old, spread.new) == pytest.approx([one["observations"][:, 0].std() for one in (old, new)])
    assert "(+1, or 1.4 stds)" in shift.message and (shift.old, shift.new) == pytest.approx((3, 4), abs=0.01)


def test_a_column_with_under_a_tenth_of_its_fields_std_has_no_spread_to_change():
    old, new = week(6, 25), week(6, 25)
    old["actions"] *= [1, 1, 0.03, 0.03]
    new["actions"] *= [1, 1, 0.095, 0.105]
    new["observations"] += [1e6 + 0.9, 1e6 + 1.2, 0, 0]  # Ten millionths of a mean may be rounding.
    old["observations"] += [1e6, 1e6, 0, 0]
    assert changes(new, rlstats.fit(old)).keys() == {("spread", "actions", 3), ("shift", "observations", 1)}


def test_an_episode_has_its_whole_length_though_only_its_start_is_looked_at(monkeypatch):
    monkeypatch.setattr("rlstats.diagnosis.cohorts._EPISODE_BYTES", 50 * 64)
    assert changes(week(), rlstats.fit(week())) == {}


def test_the_starts_of_long_episodes_are_not_held_against_statistics_of_whole_ones(monkeypatch):
    monkeypatch.setattr("rlstats.diagnosis.cohorts._EPISODE_BYTES", 20 * 64)
    data = week()
    data["observations"][:, 0] += np.concatenate([np.arange(e.steps) for e in rlstats.open(data)]) / 10
    report = rlstats.check(data, stats=rlstats.fit(data))
    assert not report.drift and "the columns" in report.verdict


def test_a_camera_is_compared_with_the_earlier_dataset_or_else_named_in_the_verdict(tmp_path, earlier):
    new, name = week(5, 25, colour=[50, 60, 70]), "observations_image"
    blind = write_hdf5(tmp_path / "d.h5", week(5, 25))
    for stats in (blind, stated(name, min=[0] * 3, max=[1] * 3)):
        assert f"{name} too" in rlstats.check(new, stats=stats).verdict
    found = changes(new, earlier)["camera", name, None]
    assert re.search(r"of (49\.9|50|50\.1)/.* had (99\.9|100)/", found.message)
    shares = new | {name: (new[name] / 255).astype("f4")}
    assert changes(shares, stated(name, mean=np.divide([50, 60, 70], 255))) == {}


def test_drift_is_a_finding_unless_the_statistics_have_a_fault():
    stats, new = rlstats.fit(week(7, 25)), week(7, 25)
    new["actions"][0, 0] = np.nan
    for shift, due in ((0.5, ["nonfinite", "drift"]), (5, ["nonfinite", "stats-mismatch"])):
        report = rlstats.check(new | {"observations": new["observations"] + shift}, stats=stats)
        assert [one.kind for one in report.findings] == due and report.drift


def test_statistics_that_do_not_say_their_size_are_taken_to_be_of_as_much_data():
    new = week(200, 25)
    new["observations"] += np.resize([-0.5, 0.5], 200).repeat(25)[:, None]
    stats = stated("observations", mean=[0.24, 0.26, 0, 0], std=new["observations"].std(0))
    assert list(changes(new, stats)) == [("shift", "observations", 1)]
    of_ten_episodes = dataclasses.replace(stats["observations"], rows=250)
    assert changes(new, rlstats.Stats({"observations": of_ten_episodes})) == {}


def test_many_episodes_are_sampled_evenly(monkeypatch, tmp_path):
    monkeypatch.setattr("rlstats.diagnosis.drift._EARLIER_EPISODES", 10)
    monkeypatch.setattr("rlstats.diagnosis.drift._FILMED_EPISODES", 10)
    old, new = (week(12, 25, colour=[level] * 3) for level in (100, 50))
    for data in (old, new):
        data["observations_image"].reshape(12, -1)[1::2] = 0
    (found,) = changes(new, write_hdf5(tmp_path / "d.h5", old)).values()
    assert (found.old, found.new) == pytest.approx((100, 50), abs=0.1)


def test_a_folder_is_the_earlier_dataset_only_of_the_statistics_that_lerobot_keeps_in_it(tmp_path):
    episodes = [
        {"state": one["observations"], "action": one["actions"], "time": np.arange(100) / 30}
        for one in circling(8, PERIODS)
    ]
    root = made.write_lerobot(tmp_path / "d", episodes)
    dataclasses.replace(rlstats.fit(root), sources=()).save(root / "meta/ours.json")
    (root / "other").mkdir()
    (root / "other/stats.json").write_bytes((root / "meta/stats.json").read_bytes())
    files = ("meta/stats.json", "meta/ours.json", "other/stats.json")
    assert ["compare speed" in rlstats.check(root, stats=root / one).verdict for one in files] == [
        False,
        True,
        True,
    ]
