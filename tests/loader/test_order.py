"""Which rows come when: epochs, ranks, states, priorities and mixtures."""

import itertools
import json
import pickle

import numpy as np
import pytest
from scipy.stats import chisquare

import rlstats
from index.support import make_index, write_d4rl
from loader.naive import rows_of
from rlstats import Goals, Loader, PriorityIndex, RlstatsError
from rlstats.kernels.batches import permute
from rlstats.loader.order import EpochOrder


def flat(batches):
    return list(itertools.chain(*rows_of(batches)))


def test_ranks_split_an_epoch_and_have_as_many_batches():
    write_d4rl("data.h5", [60, 1, 36])
    ranks = [Loader("data.h5", 8, rank=rank, world_size=3, seed=5) for rank in range(3)]
    epochs = [[flat(loader) for loader in ranks] for _ in range(2)]
    assert all(sorted(itertools.chain(*shares)) == list(range(97)) for shares in epochs)
    assert epochs[0][0] != epochs[1][0] and [len(list(loader)) for loader in ranks] == [5, 5, 5]
    assert len({tuple(loader.sample()["rows"]) for loader in ranks}) == 3
    assert flat(Loader("data.h5", 8, shuffle=False, drop_last=True)) == list(range(96))


def test_every_cut_of_an_epoch():
    for count, size, ranks, drop in itertools.product(range(4, 30), (2, 3, 5), (1, 2, 4), (False, True)):
        orders = [EpochOrder(size, True, drop, rank, ranks) for rank in range(ranks)]
        cuts = [[order.places(count, n) for n in range(order.batches(count))] for order in orders]
        places = sorted(p * ranks + rank for rank, own in enumerate(cuts) for p in itertools.chain(*own))
        assert len(set(map(len, cuts))) == 1 and all(0 < len(cut) <= size for own in cuts for cut in own)
        assert places == list(range(count - drop * (count % (size * ranks))))


@pytest.mark.parametrize("count", [1, 2, 5, 17, 64, 1000])
def test_a_shuffle_is_a_fair_permutation(count):
    orders = np.tile(np.arange(count), (2000, 1))
    for key, order in enumerate(orders):
        permute(order, count, key * 0x9E3779B97F4A7 % 2**60)
    assert (np.sort(orders) == np.arange(count)).all()
    if count > 2:
        gaps = (orders[:, 1] - orders[:, 0]) % count - 1
        assert chisquare(np.bincount(orders[:, 0], minlength=count)).pvalue > 1e-4
        assert chisquare(np.bincount(gaps, minlength=count - 1)).pvalue > 1e-4


@pytest.mark.parametrize("seen", [0, 3, 7, 9])
@pytest.mark.parametrize("kind", ["epochs", "index", "mixture"])
def test_a_state_resumes_at_the_next_batch(kind, seen, tmp_path):
    index = make_index(tmp_path, np.arange(50) % 7, [30, 20])

    def make(seed):
        source = "data.h5" if kind == "epochs" else PriorityIndex.open(index, anneal=20)
        loader = Loader(source, 8, n_step=2, goals={"goal": Goals(0.2, 0.5, 0.3)}, seed=seed)
        return rlstats.mix([loader, loader], [1, 1], 14, seed) if kind == "mixture" else loader

    def rest(loader):
        return [{k: v.tolist() for k, v in batch.items()} for batch in (*loader, *loader, loader.sample())]

    whole, stopped, resumed = make(1), make(1), make(2)
    whole.sample(), stopped.sample()
    expected = rest(whole)[seen:]
    for _ in itertools.islice(itertools.chain(stopped, stopped), seen):
        pass
    resumed.load_state_dict(json.loads(json.dumps(stopped.state_dict())))
    resumed.set_epoch(seen // len(whole))
    for loader in (resumed, pickle.loads(pickle.dumps(stopped))):
        found = rest(loader)
        assert found[: len(expected) - 1] == expected[:-1] and found[-1] == expected[-1]
    with pytest.raises(RlstatsError, match="batch_size"):
        Loader("data.h5", 4).load_state_dict(Loader("data.h5", 8).state_dict())


def test_prioritized_draws_weights_and_updates(tmp_path):
    index = PriorityIndex.open(make_index(tmp_path, [1, 2, 50, 4, 0, 50], [3, 3]), writable=True, beta=1)
    loader = Loader(index, 7000, n_step=1)  # The last step of each episode has no next observation.
    batch = loader.sample()
    np.testing.assert_allclose(np.bincount(batch["rows"]), [1000, 2000, 0, 4000], atol=150)
    assert np.array_equal(batch["weights"], 1 / np.array([1, 2, 50, 4], np.float32)[batch["rows"]])
    assert np.array_equal(batch["next_observations"][:, 0], batch["rows"] + 1)
    loader.update([0, 1, 3, 4], [0, 0, 0, 100])
    assert set(flat(loader)) == {4}
    index.delete([4])
    with pytest.raises(RlstatsError, match="hardly any step"):
        loader.sample(4)
    with pytest.raises(RlstatsError, match="PriorityIndex"):
        Loader("data.h5").update([0], [1])


def test_rows_are_numbered_as_the_index_numbers_them():
    write_d4rl("data.h5", [3, 3, 3], terminal=[1])
    index = rlstats.build_index("data.h5", "index", "uniform", numbering="d4rl", episodes="1:")
    goals = Loader(index, goals={"goal": Goals(future=0.5, random=0.5)}).sample()
    assert set(goals["goal_rows"]) == set(range(2, 7)) and np.array_equal(
        goals["goal"][:, 0], goals["goal_rows"] + 1
    )
    batch = Loader(index, n_step=1).sample()
    assert set(zip(batch["rows"].tolist(), batch["actions"][:, 0].tolist(), strict=True)) == {
        (r, r + 1) for r in range(2, 7)
    }


def test_dataset_shares_outlast_updates():
    write_d4rl("a.h5", [700]), write_d4rl("b.h5", [31]), write_d4rl("c.h5", [90])
    rlstats.build_index(
        ["a.h5", "b.h5", "c.h5"], "index", "uniform", dataset_weights=[2, 1, 1], alpha=1, epsilon=0
    ).close()
    priorities = np.random.default_rng(0).uniform(1, 2, 821) * np.repeat([1e-3, 50, 1], [700, 31, 90])
    with PriorityIndex.open("index", writable=True) as index:
        index.update(np.arange(821), priorities)
        index.save()
    index, parts = PriorityIndex.open("index", beta=1), np.split(priorities, [700, 731])
    expected = np.concatenate(
        [share * part / part.sum() for share, part in zip([0.5, 0.25, 0.25], parts, strict=True)]
    )
    np.testing.assert_allclose(index.probabilities(), expected)
    assert [entry["share"] for entry in index.summary()["datasets"]] == pytest.approx([0.5, 0.25, 0.25])
    draws = index.sample(100_000)
    np.testing.assert_allclose(np.bincount(draws.rows), expected * 100_000, atol=2)
    np.testing.assert_allclose(draws.weights, expected.min() / expected[draws.rows])
    assert np.histogram(Loader(index, 64).sample()["rows"], [0, 700, 731, 821])[0].tolist() == [32, 16, 16]


def test_a_mixture_has_exact_shares_and_each_source_s_statistics():
    paths = [write_d4rl(f"{n}.h5", [n]) for n in (10, 100, 1000)]
    loaders = [Loader(path, stats=rlstats.fit(path)) for path in paths]
    batch = rlstats.mix(loaders, [0.1, 0.2, 0.7], 100).sample()
    assert [np.bincount(part).tolist() for part in np.split(batch["source"], 10)] == [[1, 2, 7]] * 10
    sizes = np.array([10, 100, 1000])[batch["source"]]
    expected = (batch["rows"] - (sizes - 1) / 2) / np.sqrt((sizes**2 - 1) / 12)
    np.testing.assert_allclose(batch["observations"][:, 0], expected, atol=1e-6)
    counts = np.array([np.bincount(batch["source"]) for batch in rlstats.mix(loaders, batch_size=8)])
    assert set(counts.ravel()) == {2, 3} and np.abs(counts.sum(0) - 1000).max() < 4


def test_a_live_buffer_beside_offline_data():
    stats = rlstats.fit(write_d4rl("data.h5", [5, 5]))
    buffer = rlstats.PrioritizedReplayBuffer(100, alpha=1, epsilon=0, seed=0)
    mixture = rlstats.mix(
        [Loader("data.h5", stats=stats, n_step=1, gamma=0.5), buffer], batch_size=64, stats=stats
    )
    with pytest.raises(RlstatsError, match="empty"):
        mixture.sample()
    for step in range(2):
        item = {"observations": [4.5, -4.5], "next_observations": [4.5, 0], "actions": 7, "rewards": 1.0}
        buffer.push(item | {"terminals": step})
    batch = mixture.sample()
    live = {name: values[batch["source"] == 1] for name, values in batch.items()}
    assert batch["source"].tolist() == [0, 1] * 32 and batch["actions"].dtype == np.float32
    assert not live["observations"].any() and live["next_observations"][0] == pytest.approx(
        [0, 4.5 / 8.25**0.5]
    )
    assert np.array_equal(live["discounts"], 0.5 * (live["rows"] == 0)) and live["actions"].shape == (32, 1)
    mixture.update(batch["rows"], batch["rows"] == 1, batch["source"])
    assert set(mixture.sample()["rows"][1::2]) == {1}


def test_batches_that_are_made_ahead_are_the_same(monkeypatch):
    write_d4rl("data.h5", [300, 1, 500])

    def run():
        loader = Loader("data.h5", 64, n_step=2, goals={"goal": Goals(0.2, 0.5, 0.3)}, rank=1, world_size=2)
        batches = [*loader, *(loader.sample(n) for n in (64, 64, 128, 64)), *loader]
        assert all(batch["terminals"].ctypes.data % 64 == 0 for batch in batches)
        return [{name: values.tolist() for name, values in batch.items()} for batch in batches]

    ahead = run()
    monkeypatch.setattr("rlstats.loader.maker._AHEAD_BYTES", 0)
    assert run() == ahead
