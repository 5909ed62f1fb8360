"""`rlstats.open`, its views, and data in memory."""

import pickle

import numpy as np
import pytest

import rlstats
from builders import flat_arrays, joined, make_episodes, write_robomimic
from rlstats import RlstatsError

EPISODES = make_episodes()
pytestmark = pytest.mark.usefixtures("cache_home")


@pytest.fixture(params=["list", "dict", "file"])
def dataset(request, tmp_path):
    sources = {"list": lambda: EPISODES, "dict": lambda: flat_arrays(EPISODES)}
    with rlstats.open(
        sources.get(request.param, lambda: write_robomimic(tmp_path / "d.h5", EPISODES))()
    ) as own:
        yield own


def test_it_is_a_sequence_of_episodes(dataset):
    assert len(dataset) == len(list(dataset)) == 12
    assert np.array_equal(dataset[-2]["actions"], EPISODES[10]["actions"])
    assert (dataset[np.int64(10)].steps, "rewards" in dataset[0], dataset[0].get("nothing")) == (
        9,
        True,
        None,
    )
    with pytest.raises(IndexError):
        dataset[12]
    with pytest.raises(RlstatsError, match="Did you mean actions"):
        dataset[0]["action"]


def test_a_view_serves_every_function(dataset, tmp_path):
    view = pickle.loads(pickle.dumps(dataset.select("2:9").select(exclude_episodes=[3, 11])))
    assert [episode.number for episode in view] == [2, 4, 5, 6, 7, 8]
    actions = joined([EPISODES[episode.number] for episode in view], "actions")
    np.testing.assert_allclose(rlstats.fit(view)["actions"].mean, actions.mean(0, float))
    assert np.array_equal(next(iter(rlstats.Loader(view, shuffle=False)))["actions"], actions)
    assert rlstats.check(view, episodes="0:5").episodes == 2
    with rlstats.build_index(view, tmp_path / "i", "uniform") as index:
        assert np.count_nonzero(index.probabilities()) == len(actions)
    with pytest.raises(RlstatsError, match="whole dataset"):
        rlstats.inspect(view)


def test_holding_out_divides_the_episodes(dataset):
    def numbers(**choice):
        return [episode.number for episode in dataset.select(hold_out=0.25, **choice)]

    assert sorted(numbers() + numbers(split="val")) == list(range(12)) and len(numbers(split="val")) == 3
    assert numbers() == numbers(split="train") != numbers(split_seed=1)


def test_data_in_memory_needs_no_opening(tmp_path):
    stats = rlstats.fit(EPISODES)
    np.testing.assert_allclose(stats["observations"].std, joined(EPISODES, "observations").std(0, float))
    rlstats.apply(EPISODES, stats, tmp_path / "copy.h5")
    np.testing.assert_allclose(rlstats.fit(tmp_path / "copy.h5")["observations"].std, 1, 1e-6)
    assert len(rlstats.Loader(EPISODES[:1], 1, n_step=1)) == 5


def test_a_view_is_refused_once_the_dataset_has_other_episodes(tmp_path):
    view = rlstats.open(write_robomimic(tmp_path / "d.h5", EPISODES)).select("2:4")
    view.close()
    write_robomimic(tmp_path / "d.h5", EPISODES[1:])
    with pytest.raises(RlstatsError, match="12"):
        rlstats.fit(view)
