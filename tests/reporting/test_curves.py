"""The band, the sample, the curves and the returns of a report, against plain loops."""

import json

import h5py
import numpy as np
import pytest

from builders import write_hdf5
from reporting.pages import unpack
from rlstats.describe.opening import open_dataset
from rlstats.parallel.job import Job
from rlstats.reporting import curves


@pytest.fixture
def opened(tmp_path):
    """Opens episodes, each of which is given as the values of one field."""

    def of(episodes, name="obs/x"):
        arrays = {f"data/demo_{n}/{name}": values for n, values in enumerate(episodes)}
        arrays |= {f"data/demo_{n}/actions": np.ones((len(x) or 1, 1)) for n, x in enumerate(episodes)}
        datasets.append(open_dataset(write_hdf5(tmp_path / f"{len(datasets)}.h5", arrays)))
        return datasets[-1]

    datasets = []
    yield of
    for dataset in datasets:
        dataset.close()


def signal_of(dataset, peers):
    return curves.Signal(dataset, dataset.field("obs/x"), np.arange(peers), Job())


def plain_band(episodes, step_at):
    band = np.full((3, episodes[0].shape[1], 64), np.nan)
    for column, point in np.ndindex(band.shape[1:]):
        steps = [round(step_at(len(x), point / 63)) for x in episodes]
        values = [x[step, column] for x, step in zip(episodes, steps, strict=True) if step < len(x)]
        if len(values := sorted(value for value in values if abs(value) <= 1e145)) >= 3:
            band[:, column, point] = [values[round(level * (len(values) - 1))] for level in (0.1, 0.5, 0.9)]
    return band


@pytest.mark.parametrize("seed", range(8))
def test_the_band_is_the_one_that_is_narrower_in_most_columns(opened, seed):
    random = np.random.default_rng(seed)
    lengths = random.integers(2, 40, 3 + seed) if seed else [9] * 4
    # A column grows with the steps or with the progress, or is noise.
    growth = random.integers(3, size=3)
    episodes = [
        np.arange(n)[:, None] * np.choose(growth, [1, 20 / n, 0]) + random.normal(size=(n, 3))
        for n in lengths
    ]
    episodes[0][1, 0], episodes[1][0, 2] = np.nan, 1e146
    longest, signal = sorted(lengths)[-3], signal_of(opened(episodes), len(lengths))
    by_step = plain_band(episodes, lambda _, share: share * (longest - 1))
    by_progress = plain_band(episodes, lambda length, share: share * (length - 1))
    wide, narrow = (np.nansum(high - low, axis=1) for low, _, high in (by_step, by_progress))
    expected = (by_progress, True, int(np.median(lengths)))
    expected = expected if sum(narrow < wide) > sum(narrow > wide) else (by_step, False, longest)
    found = signal.to_json()
    assert (found["isByProgress"], found["bandSteps"]) == expected[1:]
    np.testing.assert_allclose([list(map(unpack, level)) for level in found["band"]], expected[0], atol=1e-3)
    assert sorted(signal.sample[:, 1]) == sorted(np.concatenate(episodes)[:, 1])


def test_episodes_of_one_step_have_a_band(opened):
    found = signal_of(opened([np.full((1, 1), level) for level in (1.0, 2.0, 1e145)]), 3).to_json()
    assert (found["labels"], found["bandSteps"]) == (["obs/x"], 1)
    assert [set(unpack(curve)) for (curve,) in found["band"]] == [{1}, {2}, {1e145}]


def test_long_episodes_give_more_of_a_sample_and_no_row_twice(opened, monkeypatch):
    monkeypatch.setattr(curves, "_VALUES_AT_ONCE", 240)
    rows = np.arange(120.0)[:, None, None] + np.zeros((2, 2))
    signal = signal_of(opened([rows[:30], rows[30:]]), 2)
    drawn = np.unique(signal.sample)
    assert (len(signal.sample), sum(drawn < 30), sum(drawn >= 30)) == (60, 15, 45)
    assert signal.to_json()["labels"] == ["column 0,0", "column 0,1", "column 1,0", "column 1,1"]


@pytest.mark.parametrize(
    ("width", "is_by_progress", "steps"),
    [(48, False, 127), (49, False, 127), (49, False, 260), (49, True, 127)],
)
def test_of_many_columns_those_furthest_from_the_band_come_first_and_in_full(
    opened, width, is_by_progress, steps
):
    def ramp(length, level):
        """In widths of the band, which runs from level 0 to level 1."""
        return np.arange(length)[:, None] * 12 / (length if is_by_progress else 250) + np.full(width, level)

    peers = [ramp(250 + 60 * (n - 2) * is_by_progress, n / 4) for n in range(5)]
    odd = ramp(steps, 0.5)
    odd[-1 if steps < 250 else 240, [40, 20, 7]] += [3.5, -3, 2.5]
    odd[9, 30], scales = np.nan, np.where(np.arange(width) == 7, 10, 1)
    episodes = [1000 + np.pi * x * scales for x in [*peers, odd]]
    signal = signal_of(opened(episodes), 5)
    found = signal.curves(5, 100, {5})
    assert found["order"][:5] == ([5, 30, 40, 20, 7] if width > 48 else [0, 1, 2, 3, 4])
    points = [len(unpack(found["columns"][column])) for column in found["order"]]
    assert points == ([100] * 24 + [64] * 25 if width > 48 else [100] * 48)
    # What is set aside for the two ends of a curve is little more than they take.
    assert 0 < signal.size(np.array([5]), 100)[0] - len(json.dumps(found, separators=",:")) < 30 * width


def test_a_curve_is_thinned_once_if_it_is_read_at_once_and_keeps_its_spikes_if_not(opened, monkeypatch):
    values = np.random.default_rng(0).normal(size=(1003, 1))
    signal = signal_of(opened([values]), 1)
    np.testing.assert_allclose(
        unpack(signal.curves(0, 10, ())["columns"][0]), curves.outline(values, 10)[:, 0], atol=1e-3
    )
    for values_at_once in (400, 10):
        monkeypatch.setattr(curves, "_VALUES_AT_ONCE", values_at_once)
        curve = unpack(signal.curves(0, 10, ())["columns"][0])
        assert (len(curve), curve.min(), curve.max()) == pytest.approx((10, values.min(), values.max()))
    assert curves.outline(values[:3], 3).tolist() == values[:3].tolist()


@pytest.mark.parametrize("values_at_once", [1, 7, 100])
def test_returns_are_the_sums_of_the_chosen_episodes_however_they_are_read(
    opened, monkeypatch, values_at_once
):
    monkeypatch.setattr(curves, "_VALUES_AT_ONCE", values_at_once)
    dataset = opened([np.full(steps, 2.0) for steps in (3, 1, 9, 2, 4, 0)], "rewards")
    found = curves.episode_returns(dataset, np.array([0, 1, 2, 4, 5]), Job())
    np.testing.assert_equal(found, [6, 2, 18, np.nan, 8, 0])


@pytest.mark.parametrize(
    "arrays",
    [{"rewards": np.ones(4)}, {"rewards": h5py.SoftLink("/gone"), "terminals": np.arange(4) == 3}],
)
def test_there_is_no_return_without_episodes_or_readable_rewards(tmp_path, arrays):
    with h5py.File(tmp_path / "d.h5", "w") as file:
        file.update(arrays | {"observations": np.eye(4), "actions": np.eye(4)})
    with open_dataset(tmp_path / "d.h5") as dataset:
        np.testing.assert_equal(curves.episode_returns(dataset, np.arange(1), Job()), [np.nan])
