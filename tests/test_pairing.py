"""Whoever normalizes gives a field the same numbers, or refuses for the same reason."""

import numpy as np
import pytest

import builders
import rlstats
from index.support import write_d4rl
from rlstats import RlstatsError, Stats
from rlstats.pairing import Target, derivation_of, listed_names, mismatch, normalizers_for
from stats.fitted import fitted, stats_of

EPISODES = builders.make_episodes([4, 6, 5], width=2)


def apply(path, stats, key, folder):
    rlstats.apply(path, stats, folder / "out.h5", keys=key)


def reader(path, stats, key, folder):
    with rlstats.build_index(path, folder / "index", "uniform") as index:
        index.reader(stats=stats, normalize=key)


@pytest.fixture
def path(tmp_path):
    return builders.write_d4rl(tmp_path / "d.h5", EPISODES)


@pytest.mark.parametrize("use", [apply, reader])
def test_a_normalized_copy_is_not_normalized_again(path, tmp_path, use):
    stats = rlstats.fit(path)
    rlstats.apply(path, stats, tmp_path / "copy.h5")
    with pytest.raises(RlstatsError, match="normalized already"):
        use(tmp_path / "copy.h5", stats, "observations", tmp_path)


@pytest.mark.parametrize("use", [apply, reader])
def test_deltas_do_not_describe_absolute_actions(path, tmp_path, use):
    with pytest.raises(RlstatsError, match="does not describe the stored values"):
        use(path, rlstats.fit(path, horizon=2, delta_from="observations"), "actions", tmp_path)


@pytest.mark.parametrize("use", [apply, reader])
@pytest.mark.parametrize("shape", [(9,), (9, 1)])
def test_one_column_is_not_spread_over_several(path, tmp_path, use, shape):
    narrow = builders.write_hdf5(tmp_path / "narrow.h5", {"observations": np.arange(9.0).reshape(shape)})
    with pytest.raises(RlstatsError, match=r"rows have shape \(2,\)"):
        use(path, rlstats.fit(narrow), "observations", tmp_path)


def test_chunks_without_deltas_serve_a_reader(path, tmp_path):
    stats = rlstats.fit(path, horizon=3)
    with rlstats.build_index(path, tmp_path / "index", "uniform") as index:
        batch = index.reader(stats=stats, normalize="actions")[[0, 1]]
    np.testing.assert_array_equal(batch["actions"], stats.normalizer("actions")(EPISODES[0]["actions"][:2]))


def test_check_honours_an_imported_mask(path, tmp_path):
    rlstats.export_stats(rlstats.fit(path, quantiles=True), tmp_path / "vla.json", to="openvla", columns="0")
    stats = rlstats.import_stats(tmp_path / "vla.json", trainer="openvla", fields={"actions": "action"})
    arrays = builders.flat_arrays(EPISODES)
    arrays["actions"][:, 1] += 100
    report = rlstats.check(
        builders.write_hdf5(tmp_path / "shifted.h5", arrays), stats=stats, preset="openvla", keys="actions"
    )
    assert report.comparisons["actions"].shift[1] is None
    assert not [finding for finding in report.findings if finding.kind == "stats-mismatch"]


def served(path, **options):
    return next(iter(rlstats.Loader(path, 99, shuffle=False, n_step=1, **options)))


def copied(path, stats=None, **options):
    result = rlstats.apply(path, stats, copy := path.with_name("copy.h5"), **options)
    return list(result.fields), served(copy)


@pytest.mark.parametrize("pattern", ["*", "observations"])
def test_the_preset_none_leaves_fields_as_they_are(path, pattern):
    options = {"stats": rlstats.fit(path), "preset": {pattern: "none", "rewards": "zscore"}}
    stored, rewards = served(path), builders.joined(EPISODES, "rewards")
    changed, copy = copied(path, **options)
    assert changed == ["rewards"]
    for batch in (copy, served(path, **options)):
        for name in ("observations", "next_observations", "actions"):
            np.testing.assert_array_equal(batch[name], stored[name])
        expected = (stored["rewards"] - rewards.mean()) / rewards.std()
        np.testing.assert_allclose(batch["rewards"], expected, atol=1e-5)


def test_a_misspelled_field_is_refused_even_for_the_preset_none(path):
    with pytest.raises(RlstatsError, match="observatons"):
        copied(path, rlstats.fit(path), preset={"observatons": "none", "rewards": "iql"})


@pytest.mark.parametrize(
    "options",
    [{"preset": "iql-antmaze"}, {"preset": {"rewards": "iql-antmaze"}}, {"preset": "affine", "add": -1}],
)
def test_presets_that_need_no_statistics_ask_for_none(path, options):
    stored = served(path)
    for batch in (served(path, **options), copied(path, **options)[1]):
        np.testing.assert_array_equal(batch["observations"], stored["observations"])
        np.testing.assert_array_equal(batch["rewards"], stored["rewards"] - 1)
    rlstats.apply(path.with_name("copy.h5"), None, path.with_name("back.h5"), inverse=True)
    np.testing.assert_allclose(served(path.with_name("back.h5"))["rewards"], stored["rewards"], atol=1e-6)


@pytest.mark.parametrize("use", [served, copied])
@pytest.mark.parametrize("options", [{"preset": {"*": "td3bc", "rewards": "affine"}}, {"clip": 5}])
def test_other_presets_still_ask_for_statistics(path, use, options):
    with pytest.raises(RlstatsError, match="stats"):
        use(path, **options)


@pytest.mark.parametrize(
    ("own", "details", "suited", "unsuited"),
    [
        ((3,), {}, [(3,)], [(), (2,), (4, 3), (3, 1)]),
        ((3,), {"row_shape": None}, [(3,), (4, 3)], [(), (3, 4)]),
        ((3,), {"in_batches": True}, [(3,), (4, 3)], [(), (3, 4)]),
        ((3,), {"row_axes": 2}, [(3,), (4, 3)], [(5, 4, 3)]),
        ((3,), {"row_axes": {"x": 2}}, [(3,)], [(4, 3)]),
        ((), {"in_batches": True}, [(), (1,), (1, 1)], [(3,)]),
        ((1,), {}, [(), (1,)], [(3,)]),
        ((1, 1, 3), {"per": "channel"}, [(4, 5, 3), (2, 4, 5, 3)], [(3, 4, 5), (5, 3)]),
        ((1, 1), {"per": "field"}, [(), (3,), (4, 5)], []),
    ],
)
def test_statistics_suit_only_rows_that_they_describe(own, details, suited, unsuited):
    details = dict(details)
    selection, in_batches = {"row_axes": details.pop("row_axes", 1)}, details.pop("in_batches", False)
    stats = Stats({"x": fitted(np.ones((2, *own)), **details)}, selection=selection)
    found = [mismatch(stats, Target("x", row, in_batches=in_batches)) for row in suited + unsuited]
    assert [one and one.kind for one in found] == [None] * len(suited) + ["shape"] * len(unsuited)


@pytest.mark.parametrize(
    ("roles", "chunked"),
    [
        ({"state": None}, ["state"]),
        ({"state": None, "a": None, "b": None}, ["a", "b"]),
        ({"state": "action", "a": "action", "b": None}, ["a"]),
    ],
)
def test_statistics_of_the_first_release_took_the_actions_in_chunks(roles, chunked):
    options = {"delta_from": "state", "horizon": 2}
    stats = stats_of({name: [1, 2] for name in roles}, roles, selection=options)
    assert [name for name in roles if derivation_of(stats, name)] == chunked
    name = chunked[0]
    assert mismatch(stats, Target(name, (), derivation=options)) is None
    assert "'horizon': 2" in mismatch(stats, Target(name, (), derivation=options | {"horizon": 3})).cause


def test_one_number_serves_rewards_with_an_axis_and_without():
    stats, formula = stats_of({"x": [[1], [3]]}), {"preset": "zscore"}
    targets = [Target("x", (1,), in_batches=True), Target("x", (), in_batches=True), Target("x", (1,))]
    assert [normalizers_for(stats, [one], formula, "")["x"].shape for one in targets] == [(1,), (), ()]


def test_names_of_columns_come_in_any_of_lerobots_shapes():
    for names in (
        ["a", "b"],
        [["a"], ["b"]],
        {"motors": ["a", "b"]},
        {"b": 1, "a": 0},
        {"l": "a", "r": ["b"]},
    ):
        assert listed_names(names) == ["a", "b"]
    assert listed_names(None) == []


@pytest.mark.parametrize(
    ("names", "preset", "due"),
    [
        (["obs", "next"], {"obs": "minmax"}, "minmax"),
        (["obs", "next"], {"*": "minmax", "absent": "none"}, "minmax"),
        (["next"], {"obs": "minmax"}, "minmax"),
        (["next"], {"next": "minmax"}, "minmax"),
        (["obs", "next"], {"next": "minmax"}, None),
        (["obs"], {"absent": "minmax"}, None),
    ],
)
def test_a_next_observation_has_a_preset_of_its_own_only_without_its_observation(names, preset, due):
    targets = [Target(name, (), "obs" if name == "next" else None) for name in names]
    arguments = stats_of({"obs": [1, 2]}), targets, {"preset": preset}, ""
    if due:
        assert [one.preset for one in normalizers_for(*arguments).values()] == [due] * len(names)
    else:
        with pytest.raises(RlstatsError, match="matches none"):
            normalizers_for(*arguments)


def test_a_next_observation_takes_its_own_statistics_only_if_its_observation_has_none():
    for fields, due in (({"next": [1, 3]}, 1), ({"next": [1, 3], "obs": [0, 2]}, 2)):
        found = normalizers_for(stats_of(fields), [Target("next", (), "obs")], {"preset": "zscore"}, "")
        assert found["next"](3.0) == pytest.approx(due)
    assert "(none)" in mismatch(stats_of({"a": [1]}), Target("a", (), derivation={"horizon": 2})).cause


def test_a_reader_normalizes_an_observation_and_its_next_one_whichever_is_named(tmp_path):
    rows = np.arange(8.0).reshape(4, 2)
    stats = rlstats.fit(
        path := write_d4rl(tmp_path / "d.h5", [4], observations=rows, next_observations=rows + 2)
    )
    with rlstats.build_index(path, tmp_path / "index", "uniform") as index:
        for named in ("observations", "next_observations"):
            batch = index.reader(stats=stats, normalize=named)[0]
            found = [batch["observations"], batch["next_observations"]]
            np.testing.assert_allclose(found, (rows[:2] - rows.mean(0)) / rows.std(0), 1e-6)
