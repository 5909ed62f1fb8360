"""Moving statistics, action chunks and transforms, each against a plain loop."""

import numpy as np
import pytest

import builders
import rlstats
from builders import make_episodes, write_hdf5
from rlstats import RlstatsError
from rlstats.tuning import TUNING


def naive_ewma(rows, beta, batch, per_element):
    mean = square = debias = np.longdouble(0)
    for start in range(0, len(rows), batch):
        x = rows[start : start + batch].astype(np.longdouble)
        w = np.longdouble(beta) ** (len(x) if per_element else 1)
        mean, square = w * mean + (1 - w) * x.mean(0), w * square + (1 - w) * (x * x).mean(0)
        debias = w * debias + (1 - w)
    return (mean / debias).astype(float), (square / debias - (mean / debias) ** 2).astype(float)


@pytest.mark.parametrize(
    ("beta", "batch", "per_element"),
    [(0.0, 64, False), (0.5, 1, False), (0.5, 64, True), (0.99, 64, False), (0.999999, 5000, True)],
)
def test_ewma(tmp_path, monkeypatch, beta, batch, per_element):
    monkeypatch.setattr(TUNING, "ewma_block_values", 1000)
    values = np.random.default_rng(0).normal(5, 2, (301, 10, 3)) + np.arange(301)[:, None, None] / 50
    options = {"ewma": beta, "ewma_batch": batch, "ewma_per_element": per_element, "row_axes": 2}
    whole = rlstats.fit(write_hdf5(tmp_path / "a.h5", {"x": values}), **options)["x"].ewma
    expected = naive_ewma(values.reshape(-1, 3), beta, batch, per_element)
    np.testing.assert_allclose([whole.mean, whole.var], expected, rtol=1e-10, atol=1e-15)
    files = [
        write_hdf5(tmp_path / f"{i}.h5", {"x": x}, chunks=(7, 3, 2))
        for i, x in enumerate(np.split(values, [99]))
    ]
    split = rlstats.fit(files, workers=3, **options)["x"].ewma
    assert np.array_equal([split.mean, split.var], [whole.mean, whole.var])


@pytest.mark.parametrize(
    ("values", "options", "mean", "var"),
    [
        (np.float32([10000, 10001, 10002]), {"ewma": 0.99999, "ewma_batch": 3}, 10001, 2 / 3),
        ([5, 5], {"ewma": 0.999999, "ewma_batch": 2}, 5, 0),
        ([0, 0, 0, 4], {"ewma": 0.5}, 32 / 15, 896 / 225),
    ],
)
def test_ewma_known_answers(tmp_path, values, options, mean, var):
    moving = rlstats.fit(write_hdf5(tmp_path / "x.h5", {"x": values}), **options)["x"].ewma
    assert (moving.mean, moving.var) == pytest.approx((mean, var), rel=1e-12)


def test_ewma_carries_on_in_an_update(tmp_path):
    values = np.random.default_rng(0).normal(size=(100, 2))
    first, second = (write_hdf5(tmp_path / f"{i}.h5", {"x": x}) for i, x in enumerate(np.split(values, [80])))
    moving = rlstats.fit([first, second], update=rlstats.fit(first, ewma=0.9, ewma_batch=8))["x"].ewma
    np.testing.assert_allclose([moving.mean, moving.var], naive_ewma(values, 0.9, 8, False), rtol=1e-12)


def test_a_column_without_values_has_no_moving_statistics_alone_or_merged(tmp_path):
    options = {"ewma": 0.5, "nonfinite": "skip"}
    one = rlstats.fit(write_hdf5(tmp_path / "a.h5", {"x": [[1, np.nan, np.nan]]}), **options)
    other = rlstats.fit(write_hdf5(tmp_path / "b.h5", {"x": [[4, 5, np.nan]]}), **options)
    merged = rlstats.merge([one, other])["x"]
    np.testing.assert_allclose([one["x"].ewma.mean, merged.ewma.mean], [[1, np.nan, np.nan], [3, 5, np.nan]])
    np.testing.assert_array_equal([merged.mean, merged.min], [[2.5, 5, np.nan], [1, 5, np.nan]])


def naive_chunks(episodes, horizon, columns, tail):
    rows = []
    for episode in episodes:
        actions, steps = episode["actions"].astype(float), len(episode["actions"])
        for t in range(steps if tail == "repeat" else steps - horizon + 1):
            for h in range(horizon):
                rows.append(actions[min(t + h, steps - 1)].copy())
                rows[-1][columns] -= episode["observations"][t, columns]
    return np.array(rows)


@pytest.mark.parametrize(("layout", "tail"), [("d4rl", "drop"), ("minari", "repeat")])
@pytest.mark.parametrize("columns", [[], [0], [0, 1]])
def test_action_chunks(tmp_path, monkeypatch, layout, tail, columns):
    monkeypatch.setattr(TUNING, "chunk_block_bytes", 5 * 64)
    monkeypatch.setattr(TUNING, "chunk_table_bytes", 2 * 64)
    episodes = make_episodes()
    deltas = {"delta_from": "observations", "delta_columns": columns} if columns else {}
    path = builders.LAYOUTS[layout][0](tmp_path / "data", episodes)
    stats = rlstats.fit(path, horizon=4, tail=tail, quantiles=[0.1], episodes="0:4,6:", **deltas)
    expected, field = naive_chunks(episodes[:4] + episodes[6:], 4, columns, tail), stats["actions"]
    assert field.rows == len(expected)
    np.testing.assert_allclose([field.mean, field.std], [expected.mean(0), expected.std(0)], rtol=1e-12)
    assert np.array_equal(field.quantiles[0.1], np.quantile(expected, 0.1, axis=0))
    assert stats["rewards"].rows == 47


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"horizon": 2, "delta_from": "observations"}, "2 and 3 columns. Say which pair up"),
        ({"horizon": 2, "delta_from": "observations", "delta_columns": "0:3"}, "has 2 columns"),
        ({"horizon": 50, "tail": "drop"}, "no episode has the 50 steps"),
        ({"horizon": 2, "delta_from": "state"}, "no field 'state'"),
        ({"transform": lambda episode: 3}, "episode 0: the transform did not return a dict"),
        (
            {"transform": lambda episode: {"x": episode["actions"].T}},
            r"episode 1: the transform returned rows of",
        ),
        ({"transform": lambda episode: {"x": [1.0, np.nan]}}, "episode 0: the transform's x, row 1 is NaN"),
    ],
)
def test_refusals(tmp_path, options, message):
    with pytest.raises(RlstatsError, match=message):
        rlstats.fit(builders.write_d4rl(tmp_path / "x.h5", make_episodes()), **options)


def test_a_transform_never_pairs_rows_across_episodes(tmp_path):
    path = write_hdf5(tmp_path / "x.h5", {"observations": [0.0, 1, 100, 101], "terminals": [0, 1, 0, 1]})
    stats = rlstats.fit(
        path, transform=lambda e: {"step": np.diff(e["observations"]), "same": e["observations"]}
    )
    assert (stats["step"].rows, stats["step"].max, stats["same"].rows) == (2, 1, 4)


def test_quantiles_of_a_transform_whose_size_cannot_be_foreseen(tmp_path):
    episodes = make_episodes([1, 400, 600])

    def pairwise(episode):
        return {"gap": np.subtract.outer(episode["rewards"], episode["rewards"]).ravel()}

    field = rlstats.fit(
        builders.write_d4rl(tmp_path / "x.h5", episodes), transform=pairwise, quantiles=[0.9]
    )["gap"]
    assert field.quantiles[0.9] == np.quantile(
        np.concatenate([pairwise(e)["gap"] for e in episodes]).astype(float), 0.9
    )


def test_a_field_relative_to_itself(tmp_path):
    path = builders.write_zarr(tmp_path / "x", {"data/pose": [[1.0], [2.0], [6.0]], "meta/episode_ends": [3]})
    field = rlstats.fit(path, keys="pose", horizon=2, delta_from="pose", tail="drop")["pose"]
    assert (field.rows, field.mean, field.max) == (4, np.mean([0, 1, 0, 4]), 4)


def test_values_left_out_of_a_transform_are_counted(tmp_path):
    path = write_hdf5(tmp_path / "x.h5", {"x": [[1.0, np.nan], [np.nan, 2.0], [3.0, 4.0]]})
    options = {"transform": dict, "nonfinite": "skip"}
    shards = [rlstats.fit(path, shard=(i, 2), **options).to_json() for i in range(2)]
    for stats in (rlstats.fit(path, **options), rlstats.merge(map(rlstats.Stats.from_json, shards))):
        assert (stats["x"].rows, stats["x"].skipped, stats["x"].mean.tolist()) == (3, 2, [2, 3])


@pytest.mark.parametrize("result", [[[1], [1, 2]], np.zeros((3, 0))])
def test_a_transform_without_columns(tmp_path, result):
    with pytest.raises(RlstatsError, match="numeric arrays with rows"):
        rlstats.fit(write_hdf5(tmp_path / "x.h5", {"x": [1.0]}), transform=lambda episode: {"y": result})
