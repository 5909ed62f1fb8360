"""Which statistics a field is held to, whose they are, and what is said of them."""

import dataclasses
import json

import numpy as np
import pytest

import rlstats
from pipelines.check.test_thresholds import EVEN, STANDARD, about_statistics, kinds, stated
from rlstats.errors import UsageError
from rlstats.pipelines.check import _trainer_of

MOMENTS = {"mean": [0, 0], "std": [1, 1]}
STEPS = np.random.default_rng(0).normal(size=(41, 2))
ENDS = {"terminals": np.arange(40) % 20 == 19, "rewards": STEPS[1:, 0]}
FLAT = ENDS | {"observations": STEPS[:-1], "actions": STEPS[:0:-1]}


def table(data, stats, name="x", **options):
    return rlstats.check(data, stats=stats, workers=1, **options).comparisons[name]


@pytest.mark.parametrize(
    ("document", "trainer"),
    [
        ({"config": {}}, "d3rlpy"),
        ({"observation_scaler": None}, "d3rlpy"),
        ({"action": MOMENTS, "num_transitions": 9}, "octo"),
        ({"action": {"q99": 1}, "num_transitions": 9}, "openvla"),
        ({"action": {"q99": 1, "p99": 1}, "num_transitions": 9}, "octo"),
        ({"norm_stats": {"bridge": {"action": {"q99": 1}}}}, "openvla"),
        ({"norm_stats": {"actions": MOMENTS}}, "openpi"),
        ({"new_embodiment": {"action": {}}}, "groot"),
        ({"action": MOMENTS, "__fingerprints__": {}}, "groot"),
        ({"action": MOMENTS}, "lerobot"),
    ],
)
def test_a_trainers_file_is_known_by_its_keys(document, trainer):
    assert _trainer_of(document) == trainer


def imported(tmp_path, entries):
    (tmp_path / "norm.json").write_text(json.dumps({"norm_stats": entries}))
    return tmp_path / "norm.json"


def test_a_trainers_state_is_the_only_observation_or_the_one_with_a_usual_name(tmp_path):
    file, data = imported(tmp_path, {"state": MOMENTS, "actions": MOMENTS}), ENDS | {"actions": STEPS[1:]}
    for names, due in ((["obs/a"], ["actions", "obs/a"]), (["obs/a", "obs/b"], ["actions"])):
        assert sorted(rlstats.check(data | dict.fromkeys(names, STEPS[:-1]), stats=file).comparisons) == due


def test_only_a_trainers_misfit_of_stored_actions_is_put_down_to_deltas(tmp_path):
    far = {"mean": [9, 9], "std": [1, 1]}
    file = imported(tmp_path, {"state": far, "actions": far})
    for stats, options, due in (
        (file, {}, {"actions": True, "observations": False}),
        (file, {"horizon": 2}, {"actions": False, "observations": False}),
        (stated("actions", **far), {}, {"actions": False}),
    ):
        found = [
            one for one in rlstats.check(FLAT, stats=stats, **options).findings if "mismatch" in one.kind
        ]
        assert {one.field: "--delta-from STATE" in one.remedy for one in found} == due


def test_statistics_for_each_step_of_a_chunk_ask_for_its_horizon_and_no_more():
    stats = rlstats.fit(FLAT, keys="actions", horizon=3, per_step=True)
    bare = rlstats.Stats({"actions": dataclasses.replace(stats["actions"], derivation=None)})
    (finding,) = rlstats.check(FLAT, stats=bare).findings
    assert finding.kind == "stats-shape" and "--horizon 3," in finding.remedy
    assert kinds(FLAT, stats=bare, horizon=3) == []
    for options in ({"horizon": 4}, {"delta_from": "observations"}):
        (finding,) = rlstats.check(FLAT, stats=stats, **options).findings
        assert finding.kind == "stats-shape" and "Pass --horizon" not in finding.remedy


def test_statistics_of_other_columns_or_of_a_transform_are_not_compared():
    assert kinds(FLAT, stats=rlstats.fit(FLAT, keys="actions", per="field"), per="element") == [
        ("fault", "stats-shape", "actions")
    ]
    stats = rlstats.fit(FLAT, keys="actions", transform=lambda episode: {"actions": episode["actions"]})
    assert kinds(FLAT, stats=stats, horizon=2) == [("warning", "unchecked", "actions")]


def test_own_statistics_of_an_image_and_of_returns_are_compared():
    frames = {"x": np.random.default_rng(0).integers(256, size=(4, 16, 16, 3), dtype="u1")}
    assert table(frames, rlstats.fit(frames, keys="x"), keys="x").ratio == pytest.approx([1] * 3)
    stats = rlstats.fit(FLAT, gamma=0.9)
    assert table(FLAT, stats, "rewards", preset={"rewards": "sb3-reward"}).preset == "sb3-reward"


def test_a_next_observation_takes_statistics_of_its_own_if_its_observation_has_none():
    data = FLAT | {"next_observations": STEPS[1:]}
    found = kinds(data, stats=stated("next_observations", mean=[0, 20], std=[1, 1]))
    assert sorted(found) == [
        ("fault", "stats-mismatch", "next_observations"),
        ("warning", "huge", "next_observations"),
    ]
    far = data | {"observations": STEPS[:-1] * [1, 1e-3] + np.eye(40, 2, -9) * [0, 1]}
    found = kinds(far, stats=stated("next_observations", mean=[0, 0], std=[1, 0.01]), max_value=5)
    assert {field for _, kind, field in found if kind == "huge"} == {"observations", "next_observations"}


def test_next_observations_of_another_shape_are_neither_compared_nor_scaled():
    report = rlstats.check(FLAT | {"next_observations": STEPS[1:, [0, 1, 1]] * 99})
    assert report.findings == () and "do not correspond" in report.skipped["next_observations"]


def test_quantiles_are_judged_if_there_are_two_and_a_network_sees_the_field():
    data, ends = FLAT | {"infos/x": np.linspace(0, 1, 40)}, {0.25: 0.25, 0.75: 0.75}
    found = table(data, stated("infos/x", ends), "infos/x")
    assert (found.ratio, found.outside) == (pytest.approx([1]), ())
    assert table({"x": EVEN}, stated(quantiles={0.5: 0.5}, mean=0.5, std=0.3)).outside == ()
    assert kinds({"x": EVEN}, stats=stated(mean=0.5, std=0.3), preset="quantile") == [
        ("warning", "unchecked", "x")
    ]


@pytest.mark.parametrize("stats", [None, stated(**MOMENTS)])
def test_a_wrong_part_of_a_preset_is_an_error_with_or_without_statistics(stats):
    for options, error in (({"columns": "9"}, rlstats.RlstatsError), ({"floor": -1}, UsageError)):
        if stats is None or error is UsageError:
            with pytest.raises(error):
                rlstats.check({"x": STEPS}, stats=stats, **options)


def test_small_thresholds_are_allowed_and_a_clip_at_the_limit_leaves_nothing_huge():
    assert kinds({"x": STANDARD}, max_value=0.5, max_ratio=1.5, max_shift=0.5, clip=0.5) == []


def test_a_column_that_is_or_was_constant_has_no_misfit_within_one_unit():
    stats = stated(mean=[10, 10, 10], std=[1, 0, 0])
    assert table({"x": 10 + STANDARD[:, None] * [0, 0.5, 5]}, stats).misfit == pytest.approx([0, 0, 1])
    found = about_statistics(10 + STANDARD[:, None] * [1, 5, 6], stats)
    assert [(one.kind, one.columns) for one in found] == [("stats-mismatch", (2,)), ("stats-constant", (1,))]


def test_a_single_value_may_be_clipped_or_lie_outside_the_quantiles():
    found = table({"x": np.array([[5.0, 0.5]])}, stated(quantiles={0.01: [0, 0], 0.99: [1, 1]}), clip=1)
    assert (found.clipped, found.outside) == ((1, 0), (1, 0))


def test_a_constant_column_hides_neither_that_the_others_are_normalized_nor_which_is_worst():
    (found,) = about_statistics(np.c_[STANDARD, 0 * STANDARD + 7], stated(mean=[5, 7], std=[2, 0]))
    assert "Column 0 is off by -2.5 " in found.message and found.message.endswith("already normalized.")


def test_a_column_that_fits_exactly_breaks_no_swap_and_six_swaps_are_named():
    own, given = [10, 12, 12.125, *range(20, 32, 2)], [12.1875, 10, 12.125, *range(30, 18, -2)]
    (found,) = about_statistics(STANDARD[:, None] + own, stated(mean=given, std=[1] * 9))
    assert found.columns == (0, 1, *range(3, 9)) and found.message.count(" fits ") == 6


@pytest.mark.parametrize(
    ("moments", "options", "due"),
    [
        ({"mean": [0.5, 1000.005, 5e-8], "std": [EVEN.std(), 0, 0]}, {}, "fault"),
        ({"mean": [0.5, 1000, 0], "std": [EVEN.std(), 0, 0]}, {"clip": 9}, "fault"),
        ({"mean": [0.5, 1000, 0], "std": [1.02 * EVEN.std(), 0, 0]}, {}, None),
        ({}, {}, None),
    ],
)
def test_the_data_is_that_of_the_statistics_if_means_and_stds_agree_but_for_rounding(moments, options, due):
    stats = stated(quantiles={0.01: [0.05, 1000.0005, 0], 0.99: [0.95, 1000.0005, 0]}, **moments)
    found = about_statistics(EVEN[:, None] * [1, 0, 0] + [0, 1000, 0], stats, **options)
    assert [(one.severity, one.columns) for one in found] == [(due, (0,))] * bool(due)


@pytest.mark.parametrize(
    ("mean", "options", "due"), [(0.6, {}, ["quantiles"]), (0.6, {"clip": 9}, []), (9, {}, ["mismatch"])]
)
def test_quantiles_of_other_data_count_unless_the_preset_clips_or_a_fault_explains_them(mean, options, due):
    stats = stated(mean=[2 + mean] * 2, std=[0.3] * 2, quantiles={0.01: [2.2, 2.3], 0.99: [2.9, 2.9]})
    found = about_statistics(2 + np.c_[EVEN, EVEN], stats, **options)
    assert [one.kind.removeprefix("stats-") for one in found] == due
    assert due != ["quantiles"] or found[0].message.startswith("Up to 40% ")


def test_a_quantile_may_lie_anywhere_in_a_gap_of_the_data():
    values = np.c_[np.r_[EVEN[:100], 1 - EVEN[:100]], np.r_[EVEN[:101], 1 - EVEN[:99]], EVEN[:2000:10]]
    levels = {level: np.quantile(values, level, axis=0) for level in (0.01, 0.99)} | {0.5: [0.8] * 3}
    (found,) = about_statistics(values, stated(quantiles=levels, mean=values.mean(0), std=values.std(0)))
    assert (found.severity, found.columns) == ("warning", (2,))


@pytest.mark.parametrize("count", [101, 200, 201])
def test_quantiles_are_equal_where_numpy_finds_them_so(count):
    rows = np.arange(count)[:, None]
    low, high = np.divmod(np.arange(1, 16), 4)
    values = (
        5.0 - (rows % 8 == 0) * (rows < 8 * low) + (rows % 8 == 0) * (rows >= 40) * (rows < 40 + 8 * high)
    )
    (found,) = [one for one in rlstats.check({"x": values}).findings if one.kind == "equal-quantiles"]
    assert (
        list(found.columns) == np.flatnonzero(np.equal(*np.quantile(values, [0.01, 0.99], axis=0))).tolist()
    )


def test_a_finding_about_one_column_of_several_speaks_of_that_one():
    found = rlstats.check({"x": STANDARD[:, None] * [1, 0, 1e-8] + [0, 0.25, 3]}).findings
    assert [one.message for one in found] == [
        "It is constant at 0.25 in column 1.",
        "It is nearly constant in column 2. It has a mean of 3 and a std of 1e-08.",
    ]


@pytest.mark.parametrize(("outside", "found"), [(3, []), (4, ["fault"])])
def test_among_few_values_two_more_may_lie_outside_the_quantiles(outside, found):
    values = np.arange(25.0)
    stats = stated(mean=12, std=values.std(), quantiles={0.01: outside - 0.5, 0.99: 24})
    assert [one.severity for one in about_statistics(values, stats)] == found


def test_the_median_of_a_constant_column_may_be_rounded():
    stats = stated(mean=5, std=0, quantiles={0.01: 5, 0.5: 5.001, 0.99: 5})
    assert about_statistics(0 * STANDARD + 5, stats) == []


def test_quantiles_are_equal_though_many_values_are_nan():
    values = np.full(800, 5.0)
    values[:240:8], values[1] = np.nan, 6
    assert ("warning", "equal-quantiles", "x") in kinds({"x": values})
