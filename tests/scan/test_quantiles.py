import itertools

import numpy as np
import pytest

import rlstats
from builders import write_hdf5
from rlstats.scan import quantile_passes
from rlstats.scan.feeds import StoredFeed
from rlstats.stats import quantiles, tallies
from rlstats.stats.tables import CountedRows
from rlstats.tuning import TUNING

LEVELS = [0, 0.01, 0.1, 0.5, 0.9, 0.99, 1]


def awkward_columns(rows, dtype):
    random = np.random.default_rng(rows)
    normal = random.normal(size=rows)
    columns = [
        normal,
        1000 + normal * (1e-3 if dtype == "f4" else 1e-11),
        np.where(np.arange(rows) == rows // 3, 1e9, normal),
        np.where(normal > 0.3, 1.0, -1.0),
        random.standard_cauchy(rows) ** 3,
        np.exp(normal * 12),
        np.full(rows, 0.7),
        np.arange(rows),
        np.where(normal > 2, normal, np.where(normal > 0, 0.0, -0.0)),
        np.arange(rows) % 8,
    ]
    return np.stack(columns, axis=1).astype(dtype)


def check(path, values, **options):
    """Returns how many passes it took."""
    passes = []
    stats = rlstats.fit(
        path,
        keys="x",
        quantiles=LEVELS,
        progress=lambda _, done, total: passes.append(done == total),
        **options,
    )
    expected = np.nanquantile(np.where(np.isfinite(values), values.astype(float), np.nan), LEVELS, axis=0)
    assert np.array_equal([stats["x"].quantiles[level] for level in LEVELS], expected)
    assert stats["x"].quantile_rank_error is None
    for ranks, column in zip(stats["x"].distribution.columns, values.reshape(len(values), -1).T, strict=True):
        assert_sound(ranks, column)
    return sum(passes)


@pytest.mark.parametrize(
    ("dtype", "chunks", "memory", "passes"),
    [("f8", None, "512MB", 2), ("f4", (50_000, 3), "512MB", 1), ("f4", (50_000, 3), "12MB", 2)],
)
def test_awkward_columns_take_two_passes_at_most(tmp_path, monkeypatch, dtype, chunks, memory, passes):
    monkeypatch.setattr(TUNING, "quantile_held_values", 100_000)
    values = awkward_columns(540_000, dtype)[:, 1:4] if memory == "12MB" else awkward_columns(150_000, dtype)
    assert check(write_hdf5(tmp_path / "x.h5", {"x": values}, chunks=chunks), values, memory=memory) == passes


@pytest.mark.parametrize(("dtype", "memory"), [("f4", "1MB"), ("f8", "4MB")])
def test_a_poor_sample_and_little_memory_cost_passes_not_accuracy(tmp_path, monkeypatch, dtype, memory):
    monkeypatch.setattr(quantile_passes, "SAMPLE_SIZE", 8)
    monkeypatch.setattr(TUNING, "quantile_held_values", 8)
    monkeypatch.setattr(quantiles, "_MARGIN", 0)
    values = awkward_columns(120_000, dtype)
    values[::7, 0], values[5, 2] = np.nan, -np.inf
    assert check(write_hdf5(tmp_path / "x.h5", {"x": values}), values, memory=memory, nonfinite="skip") > 2


@pytest.mark.parametrize("dtype", ["?", "u1", "i1", ">i2", "u2", "i4", "u4", "i8", "u8", "f2", ">f4", "f8"])
@pytest.mark.parametrize("rows", [1001, 20_000])
def test_every_dtype(tmp_path, small_samples, dtype, rows):
    values = np.frombuffer(np.random.default_rng(0).bytes(rows * np.dtype(dtype).itemsize), dtype)
    if values.dtype.kind in "fb":
        values = np.random.default_rng(0).normal(size=rows).clip(0, None).astype(dtype)
    passes = check(write_hdf5(tmp_path / "x.h5", {"x": values}), values)
    assert passes == (2 if rows > 1001 and values.itemsize > 1 else 1)


def test_images_take_one_pass(tmp_path):
    values = np.random.default_rng(0).integers(0, 256, (30, 48, 48, 3), np.uint8) // np.uint8([1, 2, 50])
    assert check(write_hdf5(tmp_path / "x.h5", {"x": values}), values.reshape(-1, 3)) == 1


def test_wide_fields_go_in_batches(tmp_path):
    values = np.random.default_rng(0).normal(size=(300, 700)).astype("f4")
    assert check(write_hdf5(tmp_path / "x.h5", {"x": values}, chunks=(64, 100)), values, memory="1MB") == 2


def rank_error(values, field):
    worst = 0.0
    for level, estimates in field.quantiles.items():
        for column, estimate in zip(values.T, estimates, strict=True):
            position = level * (len(column) - 1)
            worst = max(
                worst, (column < estimate).sum() - 1 - position, position - (column <= estimate).sum()
            )
    return worst / len(values)


def test_repeated_merges_stay_within_their_rank_error_and_stay_small(tmp_path):
    random, merged, parts = np.random.default_rng(0), None, []
    for number in range(8):
        parts.append(
            awkward_columns(int(random.integers(500, 9000)), "f8") * random.uniform(0.5, 2) + number % 5
        )
        stats = rlstats.fit(
            write_hdf5(tmp_path / f"{number}.h5", {"x": parts[-1]}), quantiles=np.linspace(0, 1, 41)
        )
        merged = (
            stats if merged is None else rlstats.Stats.from_json(rlstats.merge([merged, stats]).to_json())
        )
    assert merged["x"].quantile_rank_error == 0.001
    assert 0 < rank_error(np.concatenate(parts), merged["x"]) <= 0.001
    assert max(len(column.values) for column in merged["x"].distribution.columns) < 4000


def test_shards_give_approximate_quantiles(tmp_path, small_samples, monkeypatch):
    monkeypatch.setattr(TUNING, "least_block_bytes", 1 << 14)
    values = awkward_columns(60_000, "f4")[:, [0, 3, 7]]
    path = write_hdf5(tmp_path / "x.h5", {"x": values}, chunks=(1000, 3))
    merged = rlstats.merge([rlstats.fit(path, quantiles=True, shard=(i, 7)) for i in range(7)])
    assert rank_error(values, merged["x"]) <= 0.001
    assert '"quantiles_approximate": true' in merged.to_json()


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [([10] * 900, [50] * 100, {0.01: 10, 0.99: 50}), ([0] * 99 + [1], [2], {0.01: 0, 0.99: 1})],
)
def test_quantiles_are_never_averaged(tmp_path, first, second, expected):
    parts = [
        rlstats.fit(write_hdf5(tmp_path / f"{len(x)}.h5", {"x": x}), quantiles=list(expected))
        for x in (first, second)
    ]
    for order in (parts, parts[::-1]):
        assert rlstats.merge(order)["x"].quantiles == expected


def test_histogram_of_a_distribution(tmp_path):
    values = awkward_columns(50_000, "f8")[:, [0, 3]]
    columns = rlstats.fit(write_hdf5(tmp_path / "x.h5", {"x": values}), quantiles=True)[
        "x"
    ].distribution.columns
    for ranks, column in zip(columns, values.T, strict=True):
        counts, edges = np.histogram(column, 10)
        assert abs(ranks.histogram(edges) - counts).max() <= 0.002 * len(column)


def assert_sound(ranks, column):
    """The bounds hold, and leave no wide gap."""
    column = np.sort(column[np.isfinite(column)].astype(float))
    assert ranks.values[[0, -1]].tolist() == column[[0, -1]].tolist() and ranks.count == len(column)
    assert (column.searchsorted(ranks.values) <= ranks.below).all()
    assert (column.searchsorted(ranks.values, "right") >= ranks.at_most).all()
    assert (ranks.below[1:] - ranks.at_most[:-1] <= 0.0015 * len(column)).all()


@pytest.fixture
def small_samples(monkeypatch):
    """So that small data takes the way of large."""
    monkeypatch.setattr(quantile_passes, "SAMPLE_SIZE", 2100)
    monkeypatch.setattr(TUNING, "quantile_held_values", 8)
    monkeypatch.setattr(TUNING, "quantile_search_bytes", 0)
    monkeypatch.setattr(tallies, "_NARROW_COUNTS", 10_000)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_the_distribution_is_sound_and_the_same_for_any_workers(tmp_path, small_samples, monkeypatch, dtype):
    random, rows, limits = np.random.default_rng(0), 16_000, np.finfo(dtype)
    normal = random.normal(size=rows)
    more = [
        -(np.arange(rows) ** 1.5),
        np.where(normal > 0, normal * 1e9, -limits.smallest_subnormal),
        normal * limits.smallest_normal,
        np.where(normal > 2.5, np.nan, normal.clip(-1, 1)),
        np.rint(normal * 900),
        np.full(rows, limits.max / 2),
    ]
    values = np.hstack([awkward_columns(rows, dtype), *[np.stack(more, axis=1).astype(dtype)] * 5])
    monkeypatch.setattr(TUNING, "least_block_bytes", 1 << 16)
    path = write_hdf5(tmp_path / "x.h5", {"x": values}, chunks=(3001, 37))
    check(path, values, nonfinite="skip")
    one, many = (rlstats.fit(path, quantiles=True, nonfinite="skip", workers=n) for n in (1, 3))
    assert one.to_json() == many.to_json()
    assert rlstats.Stats.from_json(one.to_json()).to_json() == one.to_json()


@pytest.mark.parametrize(("stride", "tail"), [(1, "repeat"), (3, "repeat"), (2, "drop"), (9000, "repeat")])
def test_chunks_that_repeat_rows_count_each_as_often_as_they_hold_it(
    tmp_path, small_samples, monkeypatch, stride, tail
):
    monkeypatch.setattr(TUNING, "chunk_source_bytes", 30_000)
    monkeypatch.setattr(TUNING, "chunk_table_bytes", 30_000)
    actions, ends = awkward_columns(5000, "f4")[:, [0, 3, 4]], [0, 1, 8, 2100, 2130, 5000]
    path = write_hdf5(
        tmp_path / "x.h5", {"actions": actions, "terminals": np.isin(np.arange(5000) + 1, ends)}
    )
    steps = [(np.arange(a, b)[:, None] + np.arange(12) * stride, b - 1) for a, b in itertools.pairwise(ends)]
    taken = [np.minimum(rows, last)[(rows[:, -1] <= last) | (tail == "repeat")] for rows, last in steps]
    chunks = actions[np.concatenate(taken).ravel()].astype(float)
    found = rlstats.fit(path, quantiles=LEVELS, horizon=12, stride=stride, tail=tail)["actions"]
    assert np.array_equal(list(found.quantiles.values()), np.quantile(chunks, LEVELS, axis=0))
    for ranks, column in zip(found.distribution.columns, chunks.T, strict=True):
        assert_sound(ranks, column)


@pytest.mark.parametrize("change", [lambda x: x + 1e-3, lambda x: np.where(abs(x) < 0.3, 0.4, x)])
def test_values_that_differ_on_the_second_pass_are_refused(tmp_path, small_samples, monkeypatch, change):
    def changed(feed, block):
        return (CountedRows(change(values), columns) for values, columns in feed.tables(block))

    monkeypatch.setattr(StoredFeed, "counted_rows", changed)
    path = write_hdf5(tmp_path / "x.h5", {"x": np.random.default_rng(0).normal(size=20_000)})
    with pytest.raises(rlstats.RlstatsError, match="other values on a second pass"):
        rlstats.fit(path, quantiles=True)


@pytest.mark.parametrize("dtype", ["f4", "f8", "u1"])
def test_large_groups_and_their_mixture(tmp_path, small_samples, dtype):
    parts = [awkward_columns(rows, "f8") for rows in (30_000, 600, 6000)]
    parts = [(abs(part) % 200 if dtype == "u1" else part).astype(dtype) for part in parts]
    paths = [write_hdf5(tmp_path / f"{i}.h5", {"x": part}) for i, part in enumerate(parts)]
    stats = rlstats.fit(paths, group_by="dataset", weights=[1, 2, 5], quantiles=LEVELS)
    for group, part in zip(stats.groups.values(), parts, strict=True):
        assert np.array_equal(list(group["x"].quantiles.values()), np.quantile(part.astype(float), LEVELS, 0))
    each = np.repeat([1, 100, 25], list(map(len, parts)))
    expected = np.quantile(np.concatenate(parts), LEVELS, 0, method="inverted_cdf", weights=each)
    assert np.array_equal(list(stats["x"].quantiles.values()), expected)


def test_groups_and_deltas_that_are_sampled_may_lack_values(tmp_path, small_samples):
    actions, state = np.random.default_rng(0).normal(size=(2, 20_000, 3))
    actions[::9, 0], actions[:, 1] = np.inf, np.nan
    episodes = [{"actions": actions[rows], "state": state[rows]} for rows in (slice(9000), slice(9000, None))]
    options = {"keys": "actions", "delta_from": "state", "quantiles": LEVELS, "nonfinite": "skip"}
    stats, deltas = rlstats.fit(episodes, group_by="episode", **options), actions - state
    for field, own in ((stats["actions"], deltas), (stats.group(0)["actions"], deltas[:9000])):
        expected = [np.quantile(x[np.isfinite(x)], LEVELS) for x in own.T[::2]]
        found = np.transpose(list(field.quantiles.values()))
        assert np.array_equal(found[::2], expected) and np.isnan(found[1]).all()


@pytest.mark.parametrize("rows", [100, 20_000])
def test_a_transform_that_is_not_pure_is_refused(monkeypatch, small_samples, rows):
    monkeypatch.setattr(quantile_passes.QuantileFinder, "watch_scan", lambda _: None)  # As after a resume.
    monkeypatch.setattr(TUNING, "transform_block_bytes", 8)
    random, calls = np.random.default_rng(0), itertools.count()
    episodes = [{"actions": random.random(rows // 4)} for _ in range(4)]
    with pytest.raises(rlstats.RlstatsError, match="other values on a second pass"):
        rlstats.fit(
            episodes, quantiles=True, workers=1, transform=lambda e: {"x": e["actions"][next(calls) :]}
        )
