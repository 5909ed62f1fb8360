"""Mixtures against NumPy's weighted averages and quantiles."""

import json
import math

import numpy as np
import pytest

import builders
import rlstats
from builders import joined, make_episodes, write_hdf5
from rlstats import RlstatsError, Stats
from rlstats.scan import quantile_passes
from rlstats.stats.distribution import Ranks
from robots import numbers_of

LEVELS = [0, 0.01, 0.25, 0.5, 0.75, 0.99, 1]


def written(folder, parts):
    return [write_hdf5(folder / f"{i}.h5", {"x": x}) for i, x in enumerate(parts)]


def row_weights(parts, weights):
    """Whole numbers, so that NumPy's cumulative sum is exact."""
    common = math.lcm(*map(len, parts))
    return np.concatenate(
        [np.full(len(x), w * common // len(x)) for x, w in zip(parts, weights, strict=True)]
    )


def assert_is_mixture(field, parts, weights, exact=True):
    each = row_weights(parts, weights)
    values, each = np.concatenate(parts).astype(float)[each > 0], each[each > 0]
    mean = np.average(values, 0, each)
    np.testing.assert_allclose(field.mean, mean, 1e-12, 1e-15)
    np.testing.assert_allclose(field.var, np.average((values - mean) ** 2, 0, each), 1e-10)
    assert np.array_equal([field.min, field.max], [values.min(0), values.max(0)])
    assert field.rows == len(values)
    for level, found in field.quantiles.items():
        assert (field.quantile_rank_error is None) == exact
        if exact:
            assert np.array_equal(found, np.quantile(values, level, 0, method="inverted_cdf", weights=each))
        else:
            assert np.all(np.average(values < found, 0, each) <= level + field.quantile_rank_error)
            assert np.all(np.average(values <= found, 0, each) >= level - field.quantile_rank_error)


def random_parts(seed):
    random = np.random.default_rng(seed)

    def part(rows):
        columns = [random.normal(random.normal(0, 3), 1, rows), random.integers(-2, 3, rows), np.zeros(rows)]
        rare = np.where(random.random(rows) < 0.97, 0.0, random.standard_cauchy(rows))
        return np.stack([*columns, rare], 1).astype(["f4", "f8"][seed % 2])

    sizes = random.choice([1, 8, 100, 4000, 15_000], random.integers(2, 5))
    return [part(rows) for rows in sizes], [1, *random.choice([0, 1, 3, 1000], len(sizes) - 1).tolist()]


@pytest.mark.parametrize("seed", range(4))
def test_a_fit_is_exact_and_a_merge_is_within_its_bound(tmp_path, seed):
    parts, weights = random_parts(seed)
    paths = written(tmp_path, parts)
    stats = rlstats.fit(paths, weights=weights, quantiles=LEVELS)
    assert_is_mixture(Stats.from_json(stats.to_json())["x"], parts, weights)
    assert not stats.groups
    merged = rlstats.merge([rlstats.fit(path, quantiles=LEVELS) for path in paths], weights=weights)
    assert_is_mixture(Stats.from_json(merged.to_json())["x"], parts, weights, exact=False)


def test_brackets_that_are_too_full_to_keep(tmp_path, monkeypatch):
    monkeypatch.setattr(quantile_passes, "_room", lambda job: 40)
    random = np.random.default_rng(0)
    parts = [random.normal(size=(9000, 2)), random.normal(size=(20_000, 2)).round(3)]
    stats = rlstats.fit(written(tmp_path, parts), weights=[1, 2], quantiles=[0.1, 0.5])
    assert_is_mixture(stats["x"], parts, [1, 2])


@pytest.mark.parametrize("seed", range(6))
def test_a_bracket_holds_its_quantile_and_narrows_down_to_it(seed):
    random, weights = np.random.default_rng(seed), [1, 3]
    parts = [np.sort(random.integers(0, 40, size)).astype(float) for size in (12, 30)]
    values, summaries = np.concatenate(parts), []
    for part in parts:
        points = np.unique(np.append(part[:: seed + 1], part[-1]))
        summaries.append(Ranks(points, part.searchsorted(points), part.searchsorted(points, "right")))
    for level in (0, 1 / 32, 1 / 16, 0.125, 0.25, 0.5, 0.875, 1):
        due = np.quantile(values, level, method="inverted_cdf", weights=row_weights(parts, weights))
        one = quantile_passes._bracket(summaries, weights, level)
        for _ in range(2):
            inside = [part[(one.low < part) & (part < one.high)] for part in parts]
            assert one.low < due <= one.high or one.low == due == one.high
            assert sum(map(len, inside)) <= one.within <= sum(map(len, inside)) + 4 * seed + 4
            if one.within:
                below = np.array([(part <= one.low).sum() for part in parts])
                edges = np.linspace(one.low, one.high, 4)[1:]
                cells = [[np.bincount(edges.searchsorted(own), minlength=3)] for own in inside]
                quantile_passes._narrow(one, below, edges, cells)


@pytest.mark.parametrize("room", [1, 1000])
def test_cells_are_counted_over_all_blocks_and_zero_has_no_sign(tmp_path, monkeypatch, room):
    monkeypatch.setattr(quantile_passes, "_room", lambda job: room)
    monkeypatch.setattr(quantile_passes, "_VALUES_AT_ONCE", 500)
    shuffled = np.random.default_rng(0).permutation(3000)
    parts = [-(shuffled - 1502.0), -(shuffled - 1500.0)]
    level = (1497 + 1499 + 1) / 6000
    field = rlstats.fit(written(tmp_path, parts), weights=[1, 1], quantiles=[0.3001, level])["x"]
    assert field.quantiles == {0.3001: -598, level: 0} and not np.signbit(field.quantiles[level])


def test_a_level_on_the_edge_between_two_datasets(tmp_path):
    paths = written(tmp_path, [np.arange(7.0), 100 + np.arange(3.0)])
    assert rlstats.fit(paths, weights="0.1, 0.9", quantiles=[0.1, 0.4])["x"].quantiles == {0.1: 6, 0.4: 100}
    merged = rlstats.merge([rlstats.fit(path, quantiles=[0.1, 0.4]) for path in paths], weights=[0.1, 0.9])
    assert merged["x"].quantiles == {0.1: 6, 0.4: 100}


def test_values_that_are_left_out_do_not_lower_a_share(tmp_path):
    paths = written(tmp_path, [[[1, np.nan], [3, 2], [-np.inf, np.nan]], [[10, np.nan]]])
    field = rlstats.fit(paths, weights=[1, 1], nonfinite="skip", quantiles=[0.5])["x"]
    assert (field.mean.tolist(), field.quantiles[0.5].tolist(), field.skipped) == ([6, 2], [3, 2], 4)


def test_chunks_for_each_step_in_a_mixture_and_in_shards(tmp_path):
    episodes = [make_episodes(lengths, seed) for seed, lengths in enumerate([(5, 9), (30, 2, 8)])]
    paths = [builders.write_d4rl(tmp_path / f"{i}.h5", own) for i, own in enumerate(episodes)]
    options = {"weights": [3, 1], "horizon": 2, "per_step": True, "tail": "drop", "group_by": "dataset"}
    stats = rlstats.fit(paths, quantiles=LEVELS, **options)
    chunks = [
        np.stack([joined(own, "actions", rows) for rows in (slice(-1), slice(1, None))], 1)
        for own in episodes
    ]
    assert_is_mixture(stats["actions"], chunks, [3, 1])
    assert_is_mixture(stats["actions"].stored, [joined(own, "actions") for own in episodes], [3, 1])
    assert (stats.selection["weights"], json.loads(stats.to_json())["version"]) == ([0.75, 0.25], 2)
    shards = [Stats.from_json(rlstats.fit(paths, shard=(i, 2), **options).to_json()) for i in range(2)]
    assert numbers_of(rlstats.merge(shards)) == numbers_of(rlstats.fit(paths, **options))


def test_bad_weights(tmp_path):
    paths = written(tmp_path, [[1.0], [2.0]])
    fits = list(map(rlstats.fit, paths))
    for weights in ("1", "1,2,3", "0,0", "-1,2", "nan,1", "inf,1", "a,b", 3):
        with pytest.raises(RlstatsError, match="--weights"):
            rlstats.fit(paths, weights=weights)
        with pytest.raises(RlstatsError, match="--weights"):
            rlstats.merge(fits, weights=weights)


def test_a_mixture_has_no_true_count_to_merge_by(tmp_path):
    paths = written(tmp_path, [[0.0] * 9, [4.0], [8.0]])
    mixture, last = rlstats.fit(paths[:2], weights=[1, 1]), rlstats.fit(paths[2])
    with pytest.raises(RlstatsError, match="is a mixture"):
        rlstats.merge([last, mixture])
    with pytest.raises(RlstatsError, match="does not go with --weights"):
        rlstats.fit(paths, update=mixture)
    assert rlstats.merge([mixture, last], weights=[2, 1])["x"].mean == pytest.approx(4)


def test_a_dataset_without_chosen_episodes_cannot_have_a_share(tmp_path):
    paths = [
        builders.write_d4rl(tmp_path / f"{name}.h5", make_episodes([3, 4], len(name))) for name in ("a", "bb")
    ]
    with pytest.raises(RlstatsError, match="no episode of bb is selected"):
        rlstats.fit(paths, weights=[1, 1], episodes="0:2")
    assert rlstats.fit(paths, weights=[1, 0], episodes="0:2").episodes["length"].mean == 3.5


def test_a_mixture_of_one_input_follows_the_rule_of_mixtures(tmp_path):
    (path,) = written(tmp_path, [[0.0, 10]])
    alone = rlstats.fit(path, quantiles=[0.25, 0.75])
    assert rlstats.merge(alone)["x"].quantiles == {0.25: 2.5, 0.75: 7.5}
    for stats in (rlstats.merge(alone, weights=[3]), rlstats.fit(path, weights=[3], quantiles=[0.25, 0.75])):
        assert (stats["x"].quantiles, stats.selection["weights"]) == ({0.25: 0, 0.75: 10}, [1])


def test_a_column_without_values_has_no_quantile_in_a_mixture(tmp_path):
    paths, options = (
        written(tmp_path, [[[1, np.nan]], [[3, np.nan]]]),
        {"nonfinite": "skip", "quantiles": [1]},
    )
    merged = rlstats.merge([rlstats.fit(path, **options) for path in paths], weights=[1, 1])
    for stats in (merged, rlstats.fit(paths, weights=[1, 1], **options)):
        np.testing.assert_array_equal([stats["x"].mean, stats["x"].quantile(1)], [[2, np.nan], [3, np.nan]])


def test_of_the_episodes_only_the_discounted_return_is_weighted():
    rewards = [[[1.0], [3.0], [5.0]], [[6.0, 1.0]], [[99.0]]]
    fits = [rlstats.fit([{"actions": np.add(r, 1), "rewards": r} for r in own], gamma=0) for own in rewards]
    episodes = rlstats.merge(fits, weights=[1, 3, 0]).episodes
    means = {name: field.mean for name, field in episodes.items()}
    assert means == pytest.approx({"length": 5 / 4, "return": 4, "discounted_return": (3 + 3 * 3.5) / 4})
