"""Normalizers and online statistics on what the real scan writes."""

import json

import h5py
import numpy as np
import pytest

import rlstats
from rlstats.online.ewma import EwmaStats
from rlstats.online.running import RunningStats

RNG = np.random.default_rng(0)
STATES, PIXELS = RNG.normal(1e4, 1, (96, 3)), RNG.integers(0, 256, (96, 16, 16, 3), dtype=np.uint8)


def fit(folder, rows, **options):
    with h5py.File(folder / f"{rows}.hdf5", "w") as file:
        file.update(observations=STATES[:rows], pixels=PIXELS[:rows])
    return rlstats.fit(folder / f"{rows}.hdf5", **options)


@pytest.mark.parametrize("per_element", [False, True])
def test_half_offline_and_half_online_is_one_fit(tmp_path, per_element):
    options = {"keys": "observations", "ewma": 0.9, "ewma_batch": 8, "ewma_per_element": per_element}
    half, whole = fit(tmp_path, 48, **options), fit(tmp_path, 96, **options)
    for tracker, preset in ((RunningStats, "zscore"), (EwmaStats, "ewma")):
        online = tracker.from_stats(half, "observations")
        for batch in np.split(STATES[48:], 6):
            online.update(batch)
        expected = whole.normalizer("observations", preset)(STATES)
        np.testing.assert_allclose(online.normalize(STATES), expected, atol=1e-10)


def test_images_are_normalized_and_exported_per_channel(tmp_path):
    stats = fit(tmp_path, 96, keys="pixels")
    mean, std = PIXELS.mean((0, 1, 2)), PIXELS.std((0, 1, 2))
    for normalize in (stats.normalizer("pixels"), RunningStats.from_stats(stats, "pixels").normalize):
        np.testing.assert_allclose(normalize(PIXELS), np.float32((PIXELS - mean) / std), 1e-6, strict=True)
        with pytest.raises(rlstats.RlstatsError, match="shape"):
            normalize(PIXELS.transpose(0, 3, 1, 2))
    rlstats.export_stats(stats, tmp_path / "out.json", to="lerobot")
    entry = json.loads((tmp_path / "out.json").read_text())["pixels"]
    np.testing.assert_allclose(entry["std"], std.reshape(3, 1, 1) / 255, strict=True)
