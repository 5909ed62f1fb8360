"""Statistics on each side of the thresholds in docs/reference/findings.md, on data with exact moments."""

import dataclasses
import json

import numpy as np
import pytest

import rlstats
from builders import flat_arrays, make_episodes, write_hdf5
from rlstats.diagnosis.report import ColumnLabels, Finding, most_telling
from rlstats.errors import UsageError
from rlstats.stats.field import FieldStats

STANDARD = np.tile([-2.0, 0, 0, 0, 0, 0, 0, 2], 5)
STRETCHED = np.tile([-1.0, 1, 1, 1], 10)
EVEN = np.linspace(0, 1, 2001)


def stated(name="x", quantiles=None, **values):
    values = {key: np.asarray(own, float) for key, own in values.items()}
    if "std" in values:
        values["var"] = values["std"] ** 2
    quantiles = {level: np.asarray(own, float) for level, own in (quantiles or {}).items()}
    shape = next(iter((values | quantiles).values())).shape
    return rlstats.Stats({name: FieldStats(name, shape, values, quantiles=quantiles)})


def about_statistics(values, stats, **options):
    findings = rlstats.check({"x": values}, stats=stats, workers=1, **options).findings
    return [one for one in findings if one.kind.startswith("stats") or one.kind == "unchecked"]


NO_CAUSE, TWICE = "the spread.", "already normalized."


@pytest.mark.parametrize(
    ("values", "mean", "std", "options", "ending"),
    [
        (10 + 2 * STANDARD, 4, 2, {}, None),
        (10 + 2 * STANDARD, 3.9, 2, {}, "It is off by 3.05 normalized units and has 1 times the spread."),
        (10 + 2 * STANDARD, 10, 9.9, {}, None),
        (10 + 2 * STANDARD, 10, 10.1, {}, "has 0.198 times the spread."),
        (10 + 2 * STANDARD, 10, 0.39, {}, "has 5.13 times the spread."),
        (10 + 5.1 * STANDARD, 10, 0, {}, "should be constant."),
        (9e-6 * STANDARD, 0, 1e-6, {"preset": "td3bc"}, None),
        (11e-6 * STANDARD, 0, 1e-6, {"preset": "td3bc"}, NO_CAUSE),
        (0 * STANDARD + 10, 10, 2, {}, None),
        (STANDARD, 0.75, 1, {}, None),
        (STANDARD, 0.8, 1, {}, TWICE),
        (0.09 + 1.09 * STANDARD, 5, 2, {}, TWICE),
        (0.11 + STANDARD, 5, 2, {}, None),
        (1.11 * STANDARD, 5, 2, {}, None),
        (STANDARD, 0.2, 1.2, {"max_shift": 0.1}, NO_CAUSE),
        (STANDARD, 0.25, 1.2, {"max_shift": 0.1}, TWICE),
        (STANDARD, 0.2, 1.25, {"max_shift": 0.1}, TWICE),
        (STRETCHED, 1, 2, {}, None),
        (STRETCHED, 1.1, 2, {}, TWICE),
        (STRETCHED, 1, 2.1, {}, TWICE),
        (STRETCHED, 1, 0.1, {}, TWICE),
        (STRETCHED.clip(-0.98, 1), 1.1, 2, {}, None),
        (STRETCHED.clip(-1, 0.98), 1.1, 2, {}, None),
        (1000 * (10 + STANDARD), 10.25, 1, {}, "millimetres in the data and metres in the statistics."),
        (1000 * (10 + STANDARD), 10.2, 1.2, {}, NO_CAUSE),
    ],
)
def test_a_mismatch_and_its_cause(values, mean, std, options, ending):
    found = about_statistics(values, stated(mean=mean, std=std), **options)
    assert [(one.kind, one.severity) for one in found] == [("stats-mismatch", "fault")] * bool(ending)
    assert not ending or found[0].message.endswith(ending)


@pytest.mark.parametrize(
    ("own", "given", "swapped"),
    [
        ([10, 12], [12.2, 10.2], (0, 1)),
        ([10, 12], [12.25, 10.25], None),
        ([10, 11.1], [11.3, 10.2], (0, 1)),
        ([10, 10.95], [11.15, 10.2], None),
        ([10, 10.7], [10.7, 10], None),
        ([10, 12, 14], [12, 14, 16], None),
        ([10, 12, 12, 20], [12, 10, 14, 24], (0, 1, 3)),
    ],
)
def test_columns_are_swapped_if_they_fit_each_others_statistics_in_a_cycle(own, given, swapped):
    found = about_statistics(STANDARD[:, None] + own, stated(mean=given, std=np.ones(len(own))))
    assert [one.columns for one in found] == [swapped] * bool(swapped)
    assert not swapped or "column 0 fits 1, 1 fits 0 of the" in found[0].message


@pytest.mark.parametrize(("most", "columns"), [(0, (0, 1)), (0.2, (1,)), (1, None)])
def test_a_share_of_the_values_may_be_clipped(most, columns):
    values, stats = np.arange(100.0)[:, None] * [1, 1], stated(min=[0, 0], max=[79, 78])
    found = about_statistics(values, stats, preset="minmax", clip=1, max_clipped=most)
    assert [(one.kind, one.columns) for one in found] == [("stats-clipped", columns)] * bool(columns)
    assert not columns or ("clips up to 21.0%" if most == 0 else "clips 21.0%") in found[0].message


@pytest.mark.parametrize("options", [{"max_value": 0}, {"max_shift": 0}, {"max_clipped": -0.1}])
def test_thresholds_that_nothing_could_meet_are_refused(options):
    with pytest.raises(UsageError, match=next(iter(options)).replace("_", "-")):
        rlstats.check({"x": EVEN}, **options)


@pytest.mark.parametrize(
    ("inwards", "median", "moved", "changes", "due"),
    [
        (0.033, 0.5, 0, {}, None),
        (0.038, 0.5, 0.009, {}, ("fault", "of the values lie outside q01 to q99, where 2% should.")),
        (0.038, 0.5, 0.011, {}, None),
        (0.038, 0.5, 0, {"quantile_rank_error": 0.02}, None),
        (0.038, 0.5, 0, {"selection": {"weights": "return"}}, None),
        (0.068, 0.5, 0.1, {}, None),
        (0.073, 0.5, 0.1, {}, ("warning", "lie outside")),
        (0.01, 0.59, 0, {}, None),
        (0.01, 0.61, 0, {}, ("warning", "The data and the statistics differ in q50.")),
        (0.01, 0.39, 0, {}, ("warning", "The data and the statistics differ in q50.")),
    ],
)
def test_quantiles_are_held_more_closely_to_the_data_that_they_are_of(inwards, median, moved, changes, due):
    quantiles = {0.01: 1 + inwards, 0.5: 1 + median, 0.99: 2 - inwards}
    field = stated(mean=1.5 + moved * EVEN.std(), std=EVEN.std(), quantiles=quantiles)["x"]
    field = dataclasses.replace(field, quantile_rank_error=changes.get("quantile_rank_error"))
    found = about_statistics(1 + EVEN, rlstats.Stats({"x": field}, selection=changes.get("selection", {})))
    assert [one.severity for one in found] == ([due[0]] if due else [])
    assert not due or (due[1] in found[0].message and "Up to" not in found[0].message)


@pytest.mark.parametrize(
    ("stats", "basis"),
    [
        (stated(min=0, max=1, quantiles={0.5: 0.5}), "min and max"),
        (stated(min=0, max=1, std=0.3, quantiles={0.25: 0.25, 0.75: 0.75}), "quantiles"),
        (stated(min=0, mean=0.5), None),
        (stated(max=1, quantiles={0.5: 0.5}), None),
    ],
)
def test_centre_and_spread_come_from_the_best_pair_that_there_is(stats, basis):
    report = rlstats.check({"x": EVEN**2}, stats=stats)
    found = [(one.basis, *np.round([*one.shift, *one.ratio], 9)) for one in report.comparisons.values()]
    assert found == [(basis, -0.75 if basis == "quantiles" else 0, 1)] * bool(
        basis
    )  # Its quartiles are 1/16 and 9/16.
    assert ("unchecked" in {one.kind for one in report.findings}) == (not basis)


def test_a_table_keeps_the_worst_columns_in_their_order(monkeypatch):
    monkeypatch.setattr("rlstats.diagnosis.comparison.MAX_COMPARED", 2)
    stats = stated(mean=[10, 8.5, 9.7, 7], std=[1] * 4)
    table = rlstats.check({"x": STANDARD[:, None] + [10] * 4}, stats=stats).comparisons["x"]
    assert (table.columns, table.omitted_columns, table.shift, table.misfit) == (
        (1, 3),
        2,
        (1.5, 3),
        (0.5, 1),
    )


def kinds(data, **options):
    return [(one.severity, one.kind, one.field) for one in rlstats.check(data, workers=1, **options).findings]


def test_values_are_enormous_beyond_1e145_and_nearly_constant_within_a_millionth():
    (finding,) = rlstats.check({"x": np.array([1e145, -1.001e145, -1e145, 0.5])}).findings
    assert (finding.kind, [place.row for place in finding.places]) == ("overflow", [1])
    values = STANDARD[:, None] * [0.9e-6, 1.1e-6, 0.9e-4, 1.1e-4] + [0.5, 0.5, 100, 100]
    (finding,) = rlstats.check({"x": values}).findings
    assert (finding.kind, finding.columns) == (
        "nearly-constant",
        (0, 2),
    ) and "first has a mean of 0.5 and a std of 9e-07" in finding.message
    assert kinds({"x": np.ones((1, 2))}) == [] and kinds({"x": np.ones((2, 2))}) == [
        ("warning", "constant", "x")
    ]


@pytest.fixture(scope="module")
def flat():
    arrays = flat_arrays(make_episodes([20] * 4))
    return arrays | {"infos/cost": np.random.default_rng(0).normal(size=80), "infos/goal": np.ones(7)}


def test_keys_choose_what_is_read_compared_and_missed(flat):
    stats = rlstats.fit(flat, keys=["observations", "actions"])
    assert "not one for each step" in rlstats.check(flat).skipped["infos/goal"]
    assert kinds(flat, keys=["infos/goal", "terminals"]) == [("warning", "constant", "infos/goal")]
    assert rlstats.check(flat, keys="infos/goal", episodes="0:2").checked == ()
    assert list(rlstats.check(flat, keys="next_observations", stats=stats).comparisons) == [
        "next_observations"
    ]
    assert list(rlstats.check(flat, stats=stats).comparisons) == ["actions", "observations"]
    without = {name: values for name, values in flat.items() if name != "actions"}
    assert kinds(without, stats=stats) == [("warning", "stats-missing", None)]
    assert kinds(without, stats=stats, keys="observations") == []
    assert kinds(flat, stats=stated(mean=0, std=1), keys="actions") == [("fault", "stats-missing", None)]
    with pytest.raises(rlstats.RlstatsError, match="no field is left"):
        rlstats.check(flat, exclude="*")


def test_a_preset_is_for_what_a_network_sees(flat):
    stats = rlstats.fit(flat, keys=["actions", "infos/cost"])
    for preset, due in (("minmax", ["minmax", "zscore"]), ({"infos/*": "minmax"}, ["zscore", "minmax"])):
        assert [
            one.preset for one in rlstats.check(flat, stats=stats, preset=preset).comparisons.values()
        ] == due
    with pytest.raises(UsageError, match="pooled columns of actions"):
        rlstats.check(flat, keys="actions", per="field", columns="0")


def test_what_cannot_be_compared_or_chunked_is_named(flat):
    assert kinds(flat, horizon=21, tail="drop") == [("warning", "unchecked", "actions")]
    assert ("warning", "unchecked", "rewards") in kinds(flat, keys="rewards", row_axes=2)
    blank = flat | {"actions": flat["actions"] * np.nan}
    assert kinds(blank, stats=rlstats.fit(flat)) == [("fault", "nonfinite", "actions")]
    frames = {"x": np.random.default_rng(0).integers(256, size=(4, 16, 16, 3), dtype="u1")}
    field = dataclasses.replace(rlstats.fit(frames, keys="x")["x"], dtype=None)
    assert kinds(frames, keys="x", stats=rlstats.Stats({"x": field})) == [("warning", "unchecked", "x")]


def test_next_observations_may_differ_by_a_millionth_and_must_have_the_same_rows(tmp_path):
    walk = np.column_stack([np.linspace(0, 1e-3, 21), np.linspace(100, 101, 21)])
    following = walk[1:].copy()
    following[[2, 4, 6, 8], [0, 0, 1, 1]] += [0.9e-6, 1.1e-6, 0.9e-4, 1.1e-4]
    arrays = {"observations": walk[:-1], "next_observations": following, "terminals": np.arange(20) == 19}
    (finding,) = rlstats.check(arrays, episode_ends="terminals").findings
    assert [place.row for place in finding.places] == [4, 8] and finding.message.startswith("2 of 19 rows")
    episodes = [{"obs": walk[:-1], "next_obs": walk[1:], "actions": walk[1:] + n} for n in range(3)]
    arrays = {f"data/demo_{n}/{name}": x for n, one in enumerate(episodes) for name, x in one.items()}
    for changes in (
        {"data/demo_1/next_obs": walk[2:]},
        {"data/demo_1/next_obs": None, "data/demo_2/obs": None},
    ):
        path = write_hdf5(
            tmp_path / "d.h5", {name: x for name, x in (arrays | changes).items() if x is not None}
        )
        assert "do not correspond" in rlstats.check(path).skipped["next_obs"]


@pytest.mark.parametrize(
    "content", ["[1]", "{}", '{"a": {"b": 1}}', '{"format": 1, "fields": {"action": {}}}']
)
def test_a_file_of_nobodys_statistics_is_refused_as_ours_would_be(tmp_path, content):
    (file := tmp_path / "stats.json").write_text(content)
    with pytest.raises(rlstats.RlstatsError) as as_ours:
        rlstats.Stats.load(file)
    with pytest.raises(rlstats.RlstatsError) as refused:
        rlstats.check({"x": EVEN}, stats=file)
    assert str(refused.value) == str(as_ours.value)


@pytest.mark.parametrize(("padding", "found"), [(0, []), (1, [("fault", "stats-shape", "actions")])])
def test_only_columns_without_any_spread_are_taken_for_padding(tmp_path, flat, padding, found):
    entry = {"mean": [0, 0, 0], "std": [0.6, 0.6, padding]}
    (tmp_path / "norm.json").write_text(json.dumps({"norm_stats": {"actions": entry}}))
    assert kinds(flat, stats=tmp_path / "norm.json") == found


@pytest.mark.parametrize(
    ("wrong", "command"), [(10, "episode_ends='terminals+jump'"), (11, "--exclude next_obs")]
)
def test_a_few_wrong_next_observations_are_ends_and_most_are_a_wrong_field(wrong, command):
    walk = np.random.default_rng(0).normal(size=(22, 2))
    arrays = {"observations": walk[:-1], "next_observations": walk[1:] + (np.arange(21) < wrong)[:, None]}
    arrays |= {"actions": walk[1:], "terminals": np.arange(21) == 20, "rewards": walk[1:, 0]}
    (finding,) = rlstats.check(arrays, episode_ends="terminals").findings
    assert finding.count == wrong and command in finding.remedy


def test_huge_next_observations_are_reported_only_in_columns_where_the_observations_are_not():
    walk = np.random.default_rng(0).uniform(-1, 1, (201, 2))
    walk[50, 0] = walk[200, 1] = 99
    arrays = {"observations": walk[:-1], "next_observations": walk[1:], "timeouts": np.arange(200) == 199}
    found = [(one.kind, one.field, one.columns) for one in rlstats.check(arrays).findings]
    assert sorted(found) == [("huge", "next_observations", (1,)), ("huge", "observations", (0,))]


@pytest.mark.parametrize(
    ("labels", "columns", "phrase"),
    [
        (ColumnLabels(()), [0], ""),
        (ColumnLabels((2,)), [0, 1], " in all 2 columns"),
        (ColumnLabels((9,)), range(6), " in columns 0, 1, 2, 3, 4, 5"),
        (ColumnLabels((30,)), range(25), " in columns 0, 1, 2, 3, 4, 5 and 19 more"),
        (ColumnLabels((2, 3), ("x", "y", "z")), [4], " in column (1, 1) (y)"),
    ],
)
def test_columns_are_listed_by_position_and_name(labels, columns, phrase):
    assert labels.phrase(columns) == phrase


def test_kinds_take_turns_in_a_full_report_and_faults_come_first(monkeypatch):
    monkeypatch.setattr("rlstats.diagnosis.report.MAX_FINDINGS", 3)
    kinds = [("warning", "huge")] * 3 + [("fault", "length")] * 3
    findings = [Finding(*kind, None, str(number), "") for number, kind in enumerate(kinds)]
    assert [one.message for one in most_telling(findings, str)] == ["3", "4", "0"]
