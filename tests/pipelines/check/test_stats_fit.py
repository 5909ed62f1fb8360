"""`check --stats`."""

import json

import numpy as np
import pytest

import rlstats
from builders import write_hdf5
from support import SAMPLE_DATA

MEAN, STD = np.array([0.6, -0.5, 0.1, 0.9]), np.array([0.4, 0.5, 0.3, 0.45])


def joints(seed, rows=2000):
    return np.random.default_rng(seed).normal(MEAN, STD, (rows, 4))


def dataset(folder, values, name="new.h5", **others):
    arrays = {"observations": values, "terminals": np.arange(len(values)) % 100 == 99}
    return write_hdf5(folder / name, arrays | others)


@pytest.fixture(scope="module")
def stats(tmp_path_factory):
    return rlstats.fit(dataset(tmp_path_factory.mktemp("old"), joints(0)), quantiles=True)


def mismatch(report):
    (finding,) = [f for f in report.findings if f.kind == "stats-mismatch"]
    assert finding.severity == "fault"
    return finding


def with_only(stats, *keys):
    entry = json.loads(stats.to_json())["fields"]["observations"]
    fields = {"observations": {key: entry[key] for key in keys}}
    return rlstats.Stats.from_json(json.dumps({"format": "rlstats-stats", "version": 1, "fields": fields}))


def test_the_numbers_are_those_of_the_definitions(tmp_path, stats):
    old, new = joints(0), joints(1) * 1.05 + 0.02
    report = rlstats.check(dataset(tmp_path, new), stats=stats, preset="openvla")
    found, (low, high) = report.comparisons["observations"], np.quantile(old, [0.01, 0.99], axis=0)
    assert [one.kind for one in report.findings] == ["drift"]
    np.testing.assert_allclose(found.shift, 2 * (new.mean(0) - old.mean(0)) / (high - low + 1e-8))
    np.testing.assert_allclose(found.ratio, new.std(0) / old.std(0))
    np.testing.assert_allclose(found.clipped, ((new < low) | (new > high)).mean(0))


def test_a_value_on_the_bound_is_not_clipped(tmp_path, stats):
    report = rlstats.check(dataset(tmp_path, joints(0)), stats=stats, preset="minmax", clip=1)
    assert report.comparisons["observations"].clipped == (0, 0, 0, 0)


@pytest.mark.parametrize(
    ("change", "columns", "words"),
    [
        (np.degrees, (0, 1, 2, 3), "degrees in the data"),
        (np.radians, (0, 1, 2, 3), "radians in the data"),
        (lambda x: x[:, [1, 0, 2, 3]], (0, 1), "swapped"),
        (lambda x: x[:, [0, 2, 3, 1]], (1, 2, 3), "swapped"),
        (lambda x: (x - MEAN) / STD, (0, 1, 2, 3), "already normalized"),
        (lambda x: np.add(x, [0, 0, 1.2, 0]), (2,), "Column 2 is off by"),
    ],
)
def test_gross_mismatches_are_faults(tmp_path, stats, change, columns, words):
    path = dataset(tmp_path, change(joints(1)))
    found = mismatch(rlstats.check(path, stats=stats))
    assert found.columns == columns and words in found.message


@pytest.mark.parametrize("seed", range(1, 3))
def test_a_mild_drift_is_no_fault(tmp_path, stats, seed):
    random = np.random.default_rng(seed)
    values = (joints(seed, 200) - MEAN) * random.uniform(0.6, 1.6, 4) + MEAN + random.normal(0, 0.4, 4) * STD
    assert rlstats.check(dataset(tmp_path, values), stats=stats).faults == 0


def test_a_column_that_was_constant(tmp_path):
    stats = rlstats.fit(dataset(tmp_path, joints(0) * [1, 1, 0, 1], "old.h5"))
    path = dataset(tmp_path, joints(1))
    report = rlstats.check(path, stats=stats)
    assert [(f.severity, f.kind, f.columns) for f in report.findings] == [
        ("warning", "stats-constant", (2,)),
        ("warning", "drift", ()),
    ]
    assert report.comparisons["observations"].ratio[2] is None
    assert mismatch(rlstats.check(path, stats=stats, preset="td3bc")).columns == (2,)


def test_other_shapes_and_names(tmp_path, stats):
    assert [f.kind for f in rlstats.check(dataset(tmp_path, joints(1)[:, :3]), stats=stats).findings] == [
        "stats-shape"
    ]
    report = rlstats.check(SAMPLE_DATA / "pendulum.zarr", stats=stats)
    assert [(f.severity, f.kind) for f in report.findings] == [("fault", "stats-missing")]
    assert "no statistics" in report.skipped["state"]


def test_a_field_that_no_network_sees_gives_a_warning_and_a_counter_none(tmp_path):
    old, new = ({"index": x, "battery": x / 100} for x in (np.arange(2000), np.arange(9000, 11000)))
    stats = rlstats.fit(dataset(tmp_path, joints(0), "old.h5", **old))
    report = rlstats.check(dataset(tmp_path, joints(1), **new), stats=stats)
    assert [(f.severity, f.field) for f in report.findings] == [("warning", "battery")]


@pytest.mark.parametrize(
    ("keys", "basis"),
    [(("mean", "std"), "mean and std"), (("min", "max"), "min and max"), (("quantiles",), "quantiles")],
)
def test_partial_statistics_do_what_they_can(tmp_path, stats, keys, basis):
    partial = with_only(stats, *keys)
    report = rlstats.check(dataset(tmp_path, joints(1)), stats=partial)
    assert (report.findings, report.comparisons["observations"].basis) == ((), basis)
    assert (
        "degrees" in mismatch(rlstats.check(dataset(tmp_path, np.degrees(joints(1))), stats=partial)).message
    )


def test_partial_statistics_say_what_they_cannot(tmp_path, stats):
    path = dataset(tmp_path, joints(1))
    (found,) = rlstats.check(path, stats=with_only(stats, "min", "max"), preset="td3bc").findings
    assert (
        found.kind == "unchecked" and "compared under minmax" in found.message and "no mean" in found.remedy
    )
    report = rlstats.check(path, stats=with_only(stats, "mean"))
    assert ([f.kind for f in report.findings], report.comparisons) == (["unchecked"], {})


def test_imported_statistics_bring_their_trainers_formula(tmp_path):
    path = SAMPLE_DATA / "pendulum.hdf5"
    fields = {"action": "actions", "proprio": "observations"}
    file = tmp_path / "dataset_statistics.json"
    rlstats.export_stats(
        rlstats.fit(path, quantiles=True),
        file,
        to="openvla",
        fields=fields,
        name="pendulum",
        columns={"actions": "0:1"},
    )
    imported = rlstats.import_stats(file, trainer="openvla", fields={v: k for k, v in fields.items()})
    report = rlstats.check(path, stats=imported)
    assert (report.findings, report.comparisons["observations"].preset) == ((), "openvla")


@pytest.mark.parametrize("options", [{"per": "field"}, {"per": "channel"}, {"row_axes": 2}])
def test_statistics_decide_what_a_column_is(tmp_path, options):
    path = write_hdf5(tmp_path / "d.h5", {"x": joints(0).reshape(100, 20, 4)})
    report = rlstats.check(path, stats=rlstats.fit(path, **options))
    assert report.findings == ()
    np.testing.assert_allclose(report.comparisons["x"].ratio, 1)


def test_statistics_of_a_transform_are_not_compared_with_stored_values():
    path = SAMPLE_DATA / "pendulum.hdf5"
    stats = rlstats.fit(path, keys="actions", transform=lambda episode: {"actions": episode["actions"] * 99})
    assert [(f.kind, f.field) for f in rlstats.check(path, stats=stats).findings] == [
        ("unchecked", "actions")
    ]
