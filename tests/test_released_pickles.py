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


def test_a_buffer_and_its_draws():
    then, now = unpickled("Draws"), unpickled("PrioritizedReplayBuffer").sample(4)
    assert then.rows.tolist() == now.rows.tolist() and then.weights.tolist() == now.weights.tolist()
    assert then.data["reward"].tolist() == now.data["reward"].tolist()


def test_an_index_and_its_reader():
    assert unpickled("PriorityIndex").sample(4).rows.tolist() == [0, 5, 8, 1]
    batch = unpickled("RowReader")[[0, 10]]
    assert batch["actions"][..., 0].tolist() == [[0, 1], [10, 11]]
    assert batch["observations"][1, 1].tolist() == [1, -1]


def test_results():
    assert unpickled("Applied").to_dict()["fields"]["observations"]["preset"] == "zscore"
    finding = unpickled("CheckReport").to_dict()["findings"][0]
    assert (finding["kind"], finding["places"][0]["row"]) == ("nonfinite", 3)
    assert isinstance(unpickled("RlstatsError"), rlstats.RlstatsError)


def test_wrappers():
    env = unpickled("wrappers")
    np.testing.assert_allclose(env.reset(seed=0)[0], [-0.06572363, 1.8236285, -0.1997319], rtol=1e-5)
    np.testing.assert_allclose(env.action(np.ones(1)), [1.3242673], rtol=1e-6)
