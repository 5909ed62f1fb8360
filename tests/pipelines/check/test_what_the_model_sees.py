"""Action chunks, stored quantiles, groups and the names of columns."""

import dataclasses
import json

import numpy as np
import pytest

import rlstats
from builders import write_hdf5
from trainers import arm

EPISODES = arm.make_episodes()


def kinds(report):
    return [(f.severity, f.kind, f.field) for f in report.findings]


@pytest.mark.parametrize("per_step", [True, False])
def test_chunks_are_judged_as_the_statistics_or_the_options_say(tmp_path, per_step):
    dataset, options = arm.write_arm(tmp_path / "arm", EPISODES), arm.RELATIVE | {"per_step": per_step}
    stats = rlstats.fit(dataset, quantiles=True, **options)
    rlstats.export_stats(stats, tmp_path / "norm.json", to="openpi", actions="delta")
    theirs = rlstats.import_stats(
        tmp_path / "norm.json", trainer="openpi", fields={"action": "actions", "observation.state": "state"}
    )
    for report in (rlstats.check(dataset, stats=stats), rlstats.check(dataset, stats=theirs, **options)):
        found = report.comparisons["action"]
        assert report.findings == () and found.names == tuple(arm.NAMES) * (4 if per_step else 1)
        np.testing.assert_allclose(
            [found.shift, found.ratio], [[0] * len(found.shift), [1] * len(found.shift)], atol=1e-9
        )
    finding = rlstats.check(dataset, stats=theirs).findings[0]
    assert finding.severity == "fault" and "--horizon" in finding.remedy
    assert kinds(rlstats.check(dataset, stats=rlstats.fit(dataset), **options))[0][::2] == ("fault", "action")


def test_outliers_of_chunks_are_placed_where_the_chunk_begins(tmp_path):
    episodes = arm.make_episodes()
    episodes[3]["observation.state"][20, 2] += 0.9
    dataset = arm.write_arm(tmp_path / "arm", episodes)
    (finding,) = rlstats.check(
        dataset, keys="action", max_value=6, **arm.RELATIVE | {"per_step": False}
    ).findings
    chunks = arm.relative_chunks(episodes).reshape(-1, 9)
    assert (finding.kind, finding.count) == ("huge", np.sum(abs(chunks - chunks.mean(0)) > 6 * chunks.std(0)))
    assert {(p.episode, p.step, p.column) for p in finding.places} == {
        (3, 20, 7)
    } and "7 (elbow)" in finding.message


def test_a_nan_is_reported_once_and_not_for_each_chunk(tmp_path):
    episodes = arm.make_episodes()
    episodes[1]["action"][9, 6] = np.nan
    (finding,) = rlstats.check(arm.write_arm(tmp_path / "arm", episodes), **arm.RELATIVE).findings
    assert (finding.kind, finding.count, finding.places[0].step) == ("nonfinite", 1, 9)


def test_columns_in_another_order_are_a_fault(tmp_path):
    one = arm.write_arm(tmp_path / "one", EPISODES)
    other = arm.write_arm(tmp_path / "other", EPISODES[:2], ["y", "x", *arm.NAMES[2:]])
    assert ("fault", "column-order", "action") in kinds(rlstats.check([one, other], keys="action"))
    report = rlstats.check(other, keys="action", stats=rlstats.fit(one))
    (found,) = (one for one in report.findings if one.kind == "column-order")
    assert (found.severity, found.count) == ("warning", 2) and " y, x " in found.message


def test_a_group_is_compared_alone(tmp_path):
    values, ends = np.random.default_rng(0).normal(size=(200, 2)), np.arange(200) % 50 == 49
    paths = [
        write_hdf5(tmp_path / f"{n}.h5", {"observations": values + n, "terminals": ends}) for n in (0, 9)
    ]
    stats = rlstats.fit(paths, group_by="dataset")
    assert [rlstats.check(paths[0], stats=stats, group=group).faults for group in ("0", "9")] == [0, 1]


@pytest.mark.parametrize(
    ("levels", "moved", "expected"),
    [
        ((0.01, 0.99), 0, []),
        ((0.08, 0.92), 0, ["fault"]),
        ((0, 1), 0, ["warning"]),
        ((0.08, 0.92), 0.2, ["warning"]),
        ((0.01, 0.99), 0.2, []),
    ],
)
def test_stored_quantiles_are_held_to_the_data(tmp_path, levels, moved, expected):
    values = np.random.default_rng(0).normal(size=(4000, 3))
    values[:, 2] = values[:, 2] > 0
    path = write_hdf5(tmp_path / "d.h5", {"observations": values, "terminals": np.arange(4000) % 100 == 99})
    own, (low, high) = rlstats.fit(path)["observations"], np.quantile(values, levels, axis=0)
    high[2] -= 2e-4  # As a histogram leaves the quantile of a gripper.
    field = dataclasses.replace(
        own, quantiles={0.01: low, 0.99: high}, values={**own.values, "mean": own.mean + moved}
    )
    report = rlstats.check(path, stats=rlstats.Stats({"observations": field}))
    due = [(severity, "stats-quantiles", "observations") for severity in expected]
    assert [one for one in kinds(report) if one[1] != "drift"] == due
    assert all(finding.columns == (0, 1) for finding in report.findings if finding.field)
    outside = ((values < low) | (values > high)).mean(0)
    np.testing.assert_allclose(report.comparisons["observations"].outside, outside, atol=0.003)


def test_episodes_go_by_the_datasets_own_numbers(tmp_path):
    episodes = arm.make_episodes()
    for episode, number in zip(episodes, (0, 2, 5, 7), strict=True):
        episode["episode_index"][:] = number
    episodes[1]["action"][9, 6] = np.nan
    dataset, listed = arm.write_arm(tmp_path / "arm", episodes), tmp_path / "suspects.txt"
    report = rlstats.check(dataset, suspects=listed)
    (finding,) = report.findings
    assert (finding.episodes, finding.places[0].episode, report.suspects[0].episode) == ((2,), 2, 2)
    assert rlstats.check(dataset, exclude_episodes=f"@{listed}").steps == 40 + 5 + 48
    rlstats.export_stats(
        rlstats.fit(dataset, group_by="episode", nonfinite="skip"), tmp_path / "lines.jsonl", to="lerobot"
    )
    lines = map(json.loads, (tmp_path / "lines.jsonl").read_text().splitlines())
    assert {line["episode_index"]: line["stats"]["action"]["count"] for line in lines} == {
        0: [40],
        2: [55],
        5: [5],
        7: [48],
    }
