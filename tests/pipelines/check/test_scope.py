"""Which fields a check reads, which it takes a network to see, and which have a row for each step."""

import dataclasses

import h5py
import numpy as np
import pytest

import rlstats
from builders import make_episodes, write_hdf5, write_minari
from pipelines.check.test_given_statistics import FLAT, STEPS
from pipelines.check.test_thresholds import stated

ONES, NOISE = np.ones(40), STEPS[1:, 1]
PAIRED = FLAT | {"next_observations": STEPS[1:]}


def found(data, **options):
    return [(one.kind, one.field) for one in rlstats.check(data, workers=1, **options).findings]


@pytest.mark.parametrize(
    ("data", "options", "constant"),
    [
        (FLAT | {"infos/x": ONES}, {}, []),
        (FLAT | {"infos/x": ONES}, {"keys": "infos/x"}, ["infos/x"]),
        (FLAT | {"timeouts": ONES < 0}, {"keys": "timeouts"}, []),
        ({"actions": NOISE, "terminals": FLAT["terminals"], "infos/x": ONES}, {}, ["infos/x"]),
        ({"x": NOISE, "y": ONES}, {"layout": "plain", "roles": {"x": "observation"}}, ["y"]),
        (FLAT | {"observations": ONES, "next_observations": ONES}, {}, ["observations"]),
    ],
)
def test_a_constant_field_counts_once_if_a_network_may_see_it(data, options, constant):
    assert found(data, **options) == [("constant", name) for name in constant]


def test_equal_quantiles_are_not_reported_again_for_next_observations():
    values, ends = 1.0 * (np.arange(401) == 9), np.arange(400) == 399
    data = {"observations": values[:-1], "next_observations": values[1:], "timeouts": ends}
    assert [field for kind, field in found(data) if kind == "equal-quantiles"] == ["observations"]


def test_what_is_empty_or_describes_the_dataset_is_passed_over_in_silence(tmp_path):
    extras = {"metadata/weights": np.arange(39.0), "empty": np.zeros((0, 2)), "table": np.eye(3)}
    report = rlstats.check(write_hdf5(tmp_path / "d.h5", FLAT | extras))
    assert (report.findings, list(report.skipped)) == ((), ["table"])


def test_a_field_without_a_row_for_each_step_has_no_episodes(tmp_path):
    path = write_hdf5(tmp_path / "d.h5", FLAT | {"table": np.array([1, np.nan, 2])})
    report = rlstats.check(path, keys="table")
    assert [(p.episode, p.step, p.row) for p in report.findings[0].places] == [(None, None, 1)]
    assert report.suspects == ()


def test_plain_arrays_have_neither_episodes_nor_a_due_length(tmp_path):
    with h5py.File(path := write_hdf5(tmp_path / "d.h5", {"x": NOISE, "y": NOISE[1:]}), "a") as file:
        file["gone"] = h5py.ExternalLink("gone.h5", "/x")
    (finding,) = rlstats.check(path).findings
    assert (finding.kind, [place.episode for place in finding.places]) == ("unreadable-field", [None])


def test_steps_without_any_mark_of_an_end_raise_no_question():
    assert found({name: FLAT[name] for name in ("observations", "actions")}) == []


def test_a_flag_has_no_final_row(tmp_path):
    name, path = "truncations", write_minari(tmp_path / "d", make_episodes([4, 5]))
    with h5py.File(path / "data/main_data.hdf5", "a") as file:
        for group in file.values():
            group[name].resize(len(group[name]) + 1, axis=0)
    report = rlstats.check(path)
    assert [(one.kind, one.field) for one in report.findings] == [("length", name)]
    assert [(one.steps, "early" in one.details[0]) for one in report.suspects] == [((), False)] * 2


def test_a_warning_makes_no_suspect():
    report = rlstats.check(FLAT, max_value=1)
    assert report.findings[0].episodes and report.suspects == ()


def test_a_field_without_one_finite_value_is_not_compared():
    report = rlstats.check({"x": ONES * np.nan}, stats=stated(mean=0, std=1))
    assert ([one.kind for one in report.findings], report.comparisons) == (["nonfinite"], {})


def test_quantiles_are_searched_for_only_if_the_preset_needs_them():
    phases = {"zscore": set(), "quantile": set()}
    for preset, own in phases.items():
        rlstats.check(FLAT, preset=preset, progress=lambda phase, *_, own=own: own.add(phase))
    assert phases["zscore"] < phases["quantile"]


@pytest.mark.parametrize("per", ["element", "field"])
def test_next_observations_alone_are_held_to_the_statistics_of_the_observations(per):
    stats = rlstats.fit(PAIRED, keys="observations", per=per)
    report = rlstats.check(PAIRED, stats=stats, keys="next_observations")
    table, axis = report.comparisons["next_observations"], 0 if per == "element" else None
    assert report.findings == ()
    assert table.ratio == pytest.approx(np.ravel(STEPS[1:].std(axis) / STEPS[:-1].std(axis)))


def test_only_what_a_network_sees_is_said_to_lack_statistics():
    assert list(rlstats.check(PAIRED, stats=rlstats.fit(PAIRED, keys="actions")).skipped) == ["observations"]


def test_only_fields_of_the_statistics_are_taken_in_the_chunks_of_a_transform():
    stats = rlstats.fit(FLAT, keys="actions", horizon=2)
    stats = dataclasses.replace(stats, selection={**stats.selection, "transform": "scaled"})
    assert list(rlstats.check(FLAT, stats=stats).skipped) == ["observations"]


def test_each_step_of_a_chunk_has_its_own_columns_if_that_is_asked_for():
    data = FLAT | {"actions": np.c_[NOISE, ONES]}
    assert rlstats.check(data, horizon=2, per_step=True).findings[0].columns == ((0, 1), (1, 1))


def test_a_misfit_of_rewards_is_a_fault_and_a_preset_is_not_for_what_no_network_sees():
    fields = {**stated("rewards", mean=99, std=1).fields, **stated("infos/x", min=-2, max=2).fields}
    report = rlstats.check(FLAT | {"infos/x": NOISE}, stats=rlstats.Stats(fields), preset="td3bc")
    assert [(one.severity, one.field) for one in report.findings] == [("fault", "rewards")]
    assert report.comparisons["infos/x"].preset == "minmax"


def test_statistics_of_another_width_do_not_ask_for_a_horizon():
    (finding,) = rlstats.check(FLAT, stats=stated("actions", mean=[0] * 3, std=[1] * 3)).findings
    assert finding.kind == "stats-shape" and "--horizon" not in finding.remedy
