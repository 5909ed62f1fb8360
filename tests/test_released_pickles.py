"""Checkpoints hold these objects. Each must load, and go on as it did in the release that wrote it."""

import numpy as np
import pytest

import rlstats
from released import GOLDEN, unpickled


def test_statistics(tmp_path):
    stats = unpickled("Stats")
    stats.save(tmp_path / "stats.json")
    for field in (unpickled("FieldStats"), rlstats.Stats.load(tmp_path / "stats.json")["observations"]):
        assert field.mean.tolist() == [5.5, -5.5] and field.quantile(0.5).tolist() == [5.5, -5.5]
    for normalizer in (unpickled("Normalizer"), stats.normalizer("observations", "minmax")):
        assert normalizer([0, 0]).tolist() == [-1, 1] and normalizer.inverse([1, 1]).tolist() == [11, 0]
    assert rlstats.check(GOLDEN / "index-v1.hdf5", stats=stats).faults == 0


def test_a_shard():
    first, second = (rlstats.Stats.load(GOLDEN / f"shard-v1-{i}.json") for i in range(2))
    assert (
        rlstats.merge([unpickled("Stats-shard"), second]).to_json()
        == rlstats.merge([first, second]).to_json()
    )


@pytest.mark.parametrize(("name", "mean"), [("RunningStats", [3, 30]), ("EwmaStats", [26 / 7, 260 / 7])])
def test_live_statistics(name, mean):
    tracker = unpickled(name)
    tracker.update([[5, 50]])
    np.testing.assert_allclose(tracker.mean, mean)


def test_a_filter():
    np.testing.assert_allclose(unpickled("ObservationFilter")([5, 50]), [1, 1], rtol=1e-6)


def test_a_buffer_draws_what_it_drew_then():
    draws = unpickled("PrioritizedReplayBuffer").sample(4)
    assert draws.rows.tolist() == [0, 1, 2, 1]
    assert draws.weights.tolist() == [1.0, 0.8467453123625271, 0.7682293563943735, 0.8467453123625271]
    assert draws.data["reward"].tolist() == [1.0, 2.0, 3.0, 2.0]


def test_wrappers():
    env = unpickled("wrappers")
    np.testing.assert_allclose(env.reset(seed=0)[0], [-0.06572363, 1.8236285, -0.1997319], rtol=1e-5)
    np.testing.assert_allclose(env.action(np.ones(1)), [1.3242673], rtol=1e-6)
