"""Which rows come when: epochs, ranks, states, priorities and mixtures."""

import copy
import itertools
import json
import pickle
import shutil

import numpy as np
import pytest
from scipy.stats import chisquare

import rlstats
from index.support import make_index, write_d4rl
from loader.naive import epoch, rows_of
from released import GOLDEN
from rlstats import Goals, Loader, PriorityIndex, RlstatsError
from rlstats.kernels.batches import permute
from rlstats.loader.sequence import EpochOrder, own_place
from rlstats.tuning import TUNING
from robots import arm_episodes, write_robot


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
    orders = np.tile(np.arange(count), (max(1000, 2 * count), 1))
    for key, order in enumerate(orders):
        permute(order, count, key * 0x9E3779B97F4A7 % 2**60)
    assert (np.sort(orders) == np.arange(count)).all()
    if count > 2:
        gaps = (orders[:, 1] - orders[:, 0]) % count - 1
        assert chisquare(np.bincount(orders[:, 0], minlength=count)).pvalue > 1e-4
        assert chisquare(np.bincount(gaps, minlength=count - 1)).pvalue > 1e-4


@pytest.mark.parametrize(
    ("kind", "seen"),
    [("epochs", 3), ("epochs", 6), ("epochs", 9), ("index", 7), ("mixture", 3), ("mixture", 7)],
)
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


def test_prioritized_draws_weights_and_updates(tmp_path, monkeypatch):
    index = PriorityIndex.open(make_index(tmp_path, [1, 2, 50, 4, 0, 50], [3, 3]), writable=True, beta=1)
    loader = Loader(index, 7000, n_step=1)  # The last step of each episode has no next observation.
    batch = loader.sample()
    np.testing.assert_allclose(np.bincount(batch["rows"]), [1000, 2000, 0, 4000], atol=150)
    assert np.array_equal(batch["weights"], 1 / np.array([1, 2, 50, 4], np.float32)[batch["rows"]])
    assert np.array_equal(batch["next_observations"][:, 0], batch["rows"] + 1)
    loader.update([0, 1, 3, 4], [0, 0, 0, 100])
    assert set(flat(loader)) == {4}
    index.delete([4])
    monkeypatch.setattr("rlstats.loader.maker._MOST_DRAWS", 100)
    with pytest.raises(RlstatsError, match=r"hardly any step.* row [25]\."):
        loader.sample(1)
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
    write_d4rl("a.h5", [700]), write_d4rl("b.h5", [31]), write_d4rl("c.h5", [45, 45])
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


def test_a_mixture_refuses_the_same_joints_in_another_order(tmp_path):
    first, swapped, other = (
        Loader(write_robot(tmp_path / names, arm_episodes(2), state=["y", "x"], action=list(names)))
        for names in ("xy", "yx", "uv")
    )
    assert rlstats.mix([first, other]).sample()["action"].shape == (256, 2)
    with pytest.raises(RlstatsError, match="columns of action are x, y in one source, but y, x"):
        rlstats.mix([other, first, swapped])


def test_rewards_and_discounts_have_one_shape_if_the_buffer_comes_first():
    offline, buffer = Loader(write_d4rl("data.h5", [5]), n_step=1), rlstats.PrioritizedReplayBuffer(1)
    buffer.push({"observations": [0.0, 0.0], "rewards": [1.0], "terminals": False})
    batch = rlstats.mix([buffer, offline], batch_size=4).sample()
    assert (batch["rewards"] + batch["discounts"]).shape == (4,)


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
    monkeypatch.setattr(TUNING, "batches_ahead_bytes", 0)
    assert run() == ahead


@pytest.mark.parametrize(
    "names",
    [("RANK", "WORLD_SIZE"), ("PMI_RANK", "PMI_SIZE"), ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS")],
)
def test_the_launcher_gives_the_rank(names, monkeypatch):
    write_d4rl("data.h5", [20, 13])
    whole, pickled = flat(Loader("data.h5", 4)), pickle.dumps(Loader("data.h5", 4))
    monkeypatch.setenv(names[1], "3")
    for rank in range(3):
        monkeypatch.setenv(names[0], str(rank))
        assert flat(Loader("data.h5", 4)) == flat(pickle.loads(pickled)) == whole[rank::3]
        assert flat(Loader("data.h5", 4, world_size=1)) == whole


@pytest.mark.parametrize(("rows", "size", "batches"), [(9, 1, 3), (3, 1, 1), (2, 5, 1), (9, 2, 2)])
def test_a_rank_that_lacks_a_row_still_has_its_batch(rows, size, batches):
    write_d4rl("data.h5", [rows])
    epochs = [list(Loader("data.h5", size, rank=rank, world_size=4)) for rank in range(4)]
    assert [len(own) for own in epochs] == [batches] * 4
    served = flat(itertools.chain(*epochs))
    assert set(served) == set(range(rows)) and len(served) == max(rows, 4 * batches)


@pytest.mark.parametrize("wrap", [lambda loader: loader, lambda loader: rlstats.mix([loader])])
def test_a_state_belongs_to_its_episodes_and_data(wrap):
    write_d4rl("data.h5", [10] * 4), write_d4rl("other.h5", [10] * 4, rewards=np.ones(40, np.float32))
    first = wrap(Loader("data.h5", episodes="0:2", seed=1))
    state = first.state_dict()
    moved = wrap(Loader(shutil.copy("data.h5", "moved.h5"), episodes=[0, 1]))
    moved.load_state_dict(state)
    assert flat(moved) == flat(first)
    for path, episodes, key in (("data.h5", "2:4", "episodes"), ("other.h5", "0:2", "data")):
        with pytest.raises(RlstatsError, match=f"other {key}.*delete the key '{key}'"):
            wrap(Loader(path, episodes=episodes)).load_state_dict(state)
        wrap(Loader(path, episodes=episodes)).load_state_dict({k: v for k, v in state.items() if k != key})


@pytest.mark.parametrize("kind", ["loader", "mixture"])
def test_a_released_state_goes_on_with_the_same_batches(kind):
    golden = json.loads((GOLDEN / "loader-states-v1.json").read_text())[kind]
    loaders = [Loader(GOLDEN / "index-v1.hdf5", 2, n_step=1, seed=seed) for seed in (1, 2)]
    loader = loaders[0] if kind == "loader" else rlstats.mix(loaders, [1, 2], 6)
    loader.load_state_dict(golden["state"])
    assert rows_of([*loader, *loader, loader.sample()]) == golden["rows"]


def test_each_loader_s_seed_counts_in_a_mixture():
    write_d4rl("data.h5", [500])

    def rows(*seeds):
        return rlstats.mix([Loader("data.h5", seed=seed) for seed in seeds]).sample()["rows"].tolist()

    assert rows(1, 2) == rows(1, 2) and rows(1, 2)[::2] == rows(1, 3)[::2]
    assert rows(1, 2)[1::2] != rows(1, 3)[1::2] and rows(1, 1)[::2] != rows(1, 1)[1::2]


@pytest.mark.parametrize(
    "options",
    [
        {"preset": "minmax", "clip": 0.5},
        {"preset": {"observations": "td3bc", "actions": "minmax", "rewards": "iql"}},
        {"preset": "iql", "goals": {"goal": Goals(current=1)}},
        {"steps": {"observations": range(-2, 1)}, "pad": "zero", "goals": {"goal": Goals(current=1)}},
    ],
)
def test_a_transition_has_one_value_from_either_source(options):
    stats = rlstats.fit(write_d4rl("data.h5", [6, 6], terminal=[0, 1], rewards=np.arange(12, dtype="f4")))
    common = {key: options[key] for key in options.keys() & {"steps", "pad", "goals"}} | {"n_step": 1}
    buffer = rlstats.PrioritizedReplayBuffer(12, seed=0)
    buffer.extend(epoch(Loader("data.h5", **common)))
    offline = Loader("data.h5", stats=stats, **common | options)
    batch = rlstats.mix([offline, buffer], stats=stats).sample()
    for name, values in epoch(offline).items():
        assert np.array_equal(batch[name], values[batch["rows"]]), name


def test_a_buffer_that_would_be_on_another_scale_is_refused():
    stats, buffer = rlstats.fit(write_d4rl("data.h5", [6, 6])), rlstats.PrioritizedReplayBuffer(2)
    buffer.push({"observations": [1.0, 2.0]})
    usual, other = (Loader("data.h5", stats=stats, preset=preset) for preset in ("zscore", "minmax"))
    with pytest.raises(RlstatsError, match="stats to mix if they are raw, or normalized=True"):
        rlstats.mix([usual, buffer])
    for loaders, preset in (([usual], "minmax"), ([usual, other], None)):
        with pytest.raises(RlstatsError, match="observations in different ways"):
            rlstats.mix([*loaders, buffer], stats=stats, preset=preset).sample()
    assert rlstats.mix([usual, buffer], normalized=True).sample()["observations"][1].tolist() == [1, 2]
    batch = rlstats.mix([other, buffer], stats=stats, preset="minmax").sample()
    assert batch["observations"][1] == pytest.approx([2 / 11 - 1, 2 * 13 / 11 - 1])


def test_a_buffer_s_sums_of_rewards_can_be_scaled_but_not_shifted():
    stats = rlstats.fit(
        write_d4rl("data.h5", [6, 6], rewards=np.arange(12, dtype="f4"), next_observations=np.zeros((12, 3)))
    )
    options, buffer = {"keys": ["rewards", "returns_to_go"], "n_step": 3}, rlstats.PrioritizedReplayBuffer(12)
    buffer.extend(epoch(Loader("data.h5", **options)))
    scaled, shifted = (
        Loader("data.h5", stats=stats, preset={"rewards": p}, **options) for p in ("iql", "zscore")
    )
    batch = rlstats.mix([scaled, buffer], stats=stats).sample()
    for name in options["keys"]:
        np.testing.assert_allclose(batch[name], epoch(scaled)[name][batch["rows"]], rtol=1e-6)
    with pytest.raises(RlstatsError, match="works out its rewards"):
        rlstats.mix([shifted, buffer], stats=stats).sample()


@pytest.mark.parametrize(("before", "after"), [(4, 2), (1, 3)])
def test_a_run_resumes_on_other_ranks_with_the_same_global_batches(before, after):
    write_d4rl("data.h5", [60, 1, 45])

    def ranks(count, size=12):
        return [Loader("data.h5", size // count, seed=4, rank=n, world_size=count) for n in range(count)]

    def steps(loaders):
        return [sorted(flat(batches)) for _ in range(2) for batches in zip(*loaders, strict=True)]

    stopped, resumed = ranks(before), ranks(after)
    list(itertools.islice(stopped[0], 3))
    for loader in resumed:
        loader.load_state_dict(stopped[0].state_dict())
    assert steps(resumed) == steps(ranks(before))[3:]
    with pytest.raises(RlstatsError, match=f"global batch of 12 rows.*batch_size={12 // after}, or"):
        ranks(after, 24)[0].load_state_dict(stopped[0].state_dict())


@pytest.mark.parametrize(
    ("rows", "counts"), [(25, (6, 4)), (25, (12, 4)), (25, (4, 3, 2)), (25, (2, 6)), (29, (6, 1))]
)
def test_no_row_is_missed_when_other_ranks_resume_at_the_last_step(rows, counts):
    write_d4rl("data.h5", [rows])
    loaders, *later = ([Loader("data.h5", 12 // n, rank=r, world_size=n) for r in range(n)] for n in counts)
    seen = flat(batch for loader in loaders for batch in itertools.islice(loader, 2))
    (state := loaders[0].state_dict()), loaders[0].load_state_dict(state)
    assert loaders[0].state_dict() == state
    for resumed in later:
        for loader in resumed:
            loader.load_state_dict(json.loads(json.dumps(loaders[0].state_dict())))
        loaders = resumed
    rest = flat(batch for loader in loaders for batch in pickle.loads(pickle.dumps(loader)))
    assert {*seen, *rest} == set(range(rows))
    # Only a rank that would otherwise have no batch repeats a row.
    assert len(rest) == max(rows - len(seen), counts[-1])


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("finishes", [False, True])
def test_only_the_resumed_loop_makes_up_for_rows_that_were_kept_back(finishes, drop_last):
    def make(ranks):
        return Loader("data.h5", 12 // ranks, "actions", rank=0, world_size=ranks, drop_last=drop_last)

    write_d4rl("data.h5", [25 - drop_last])
    stopped, resumed, usual, later = make(6), make(2), make(2), make(2)
    epochs = [rows_of(usual) for _ in range(2)]
    list(itertools.islice(stopped, len(usual) - 1))
    resumed.load_state_dict(stopped.state_dict())
    twin = copy.copy(resumed)
    if finishes:
        list(resumed)
        assert rows_of(resumed) == epochs[1]
    resumed.set_epoch(1), resumed.set_epoch(0)
    before = rows_of(itertools.islice(loop := iter(resumed), len(usual) - 1))
    later.load_state_dict(resumed.state_dict())
    assert before + rows_of(loop) == before + rows_of(later) == epochs[0]
    # Six ranks leave six rows for the last step, of which this rank is due three.
    assert flat(twin) == list(itertools.chain(*epochs[0]))[-6 if drop_last else -3 :]


def test_a_mixture_resumes_on_other_ranks():
    write_d4rl("data.h5", [96])
    stopped, resumed = (rlstats.mix([Loader("data.h5", rank=0, world_size=n)], None, 16 // n) for n in (4, 2))
    list(itertools.islice(stopped, 2))
    resumed.load_state_dict(stopped.state_dict())
    assert [len(batch["rows"]) for batch in resumed] == [8] * 4


def test_the_path_of_an_index_opens_it(tmp_path, monkeypatch):
    path = make_index(tmp_path, np.arange(50) % 7, [30, 20])
    loader, expected = Loader(str(path), 16), Loader(PriorityIndex.open(path), 16)
    assert flat(loader) == flat(expected) and "weights" in pickle.loads(pickle.dumps(loader)).sample()
    monkeypatch.setenv("HOME", str(tmp_path))
    assert flat(Loader(f"~/{path.name}", 16)) == flat(Loader([path], 16)) == flat(Loader(path, 16))
    with pytest.raises(RlstatsError, match="writable=True"):
        loader.update([0], [1])
    with pytest.raises(RlstatsError, match="build_index"):
        Loader(path, hold_out=0.5)


def test_timesteps_and_episodes_have_windows_like_any_field():
    write_d4rl("data.h5", [2, 9, 3])
    steps = {"timesteps": [-1, 0, 1]}
    found = epoch(Loader("data.h5", keys=["actions", "episodes"], steps=steps, pad="zero", episodes=[0, 2]))
    assert found["episodes"].tolist() == [0, 0, 2, 2, 2]
    assert found["timesteps"].tolist() == [[0, 0, 1], [0, 1, 0], [0, 0, 1], [0, 1, 2], [1, 2, 0]]
    assert found["timesteps_mask"].sum(axis=1).tolist() == [2, 2, 2, 3, 2]
    assert "timesteps" not in Loader("data.h5").sample()
    write_d4rl("own.h5", [3], timesteps=np.array([7, 8, 9]))
    assert epoch(Loader("own.h5", keys="timesteps"))["timesteps"].tolist() == [7, 8, 9]


def test_a_mixture_maps_names_with_their_next_observations_goals_and_masks():
    write_d4rl("a.h5", [9]), write_d4rl("b.h5", [9], observations=None, state=np.full((9, 2), 50, "f4"))
    loaders = [
        Loader(path, n_step=1, steps={name: [-1, 0]}, goals={"goal": Goals(current=1)})
        for path, name in (("a.h5", "observations"), ("b.h5", "state"))
    ]
    for rename in ({"state": "observations"}, [None, {"state": "observations"}]):
        batch = pickle.loads(pickle.dumps(rlstats.mix(loaders, rename=rename))).sample()
        assert set(batch) == {*loaders[0].sample(), "source"}
        assert np.array_equal(batch["next_observations"][:, 1, 0] == 50, batch["source"])
    for rename, message in [
        ({"stat": "observations"}, "Did you mean state"),
        ([{"state": "observations"}], "each of the 2 sources"),
        ({"state": "actions"}, "same name"),
    ]:
        with pytest.raises(RlstatsError, match=message):
            rlstats.mix(loaders, rename=rename).sample()


@pytest.mark.parametrize("rename", [{"obs": "observations"}, {"observations": "obs"}])
def test_a_buffer_with_other_names_is_normalized_as_the_loader_is(rename):
    stats, buffer = rlstats.fit(write_d4rl("data.h5", [10])), rlstats.PrioritizedReplayBuffer(2)
    buffer.push({"obs": [9.0, -9.0], "next_obs": [0.0, 0.0]})
    offline, (name,) = Loader("data.h5", stats=stats, preset="minmax", n_step=1), rename.values()
    batch = rlstats.mix([offline, buffer], stats=stats, rename=rename).sample()
    assert batch[name][1] == pytest.approx([1, -1]) and batch[f"next_{name}"][1] == pytest.approx([-1, 1])


def test_a_state_belongs_to_its_kept_steps():
    early, late = (Loader(write_d4rl(f"{n}.h5", [4, 4]), keep_steps={1: (n, n + 1)}) for n in (0, 1))
    with pytest.raises(RlstatsError, match="other episodes"):
        late.load_state_dict(early.state_dict())


@pytest.mark.parametrize(
    ("environment", "place"),
    [
        ({"RANK": "2", "WORLD_SIZE": "3"}, (2, 3)),
        ({"RANK": "0", "WORLD_SIZE": "0"}, (0, 1)),
        ({"RANK": "2"}, (0, 1)),
        ({"WORLD_SIZE": "3"}, (0, 1)),
        ({"PMIX_RANK": "2"}, (0, 1)),
    ],
)
def test_a_rank_counts_only_with_the_number_of_ranks(environment, place, monkeypatch):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    assert own_place() == place


def test_a_stated_rank_outlasts_pickling_under_a_launcher(monkeypatch):
    monkeypatch.setenv("RANK", "1"), monkeypatch.setenv("WORLD_SIZE", "3")
    stated = pickle.dumps(Loader(write_d4rl("data.h5", [6]), keys="actions", shuffle=False, rank=2))
    assert flat(Loader("data.h5", shuffle=False, world_size=2)) == [1, 3, 5]
    assert "rank 1 of 2:" in repr(pickle.loads(pickle.dumps(Loader("data.h5", world_size=2))))
    monkeypatch.setenv("RANK", "0")
    assert repr(pickle.loads(stated)).endswith("data.h5, rank 2 of 3: actions, rows)")


def test_epochs_can_be_chosen_and_loops_have_states_of_their_own(caplog):
    loader = Loader(write_d4rl("data.h5", [8]), 4, "actions")
    assert repr(loader).startswith("Loader(8 steps of ") and repr(loader).endswith("data.h5: actions, rows)")
    assert [loader.state_dict()[key] for key in ("seed", "epoch", "batch", "samples")] == [0] * 4
    epochs = [rows_of(loader) for _ in range(3)]
    loader.set_epoch(1)
    assert [loader.state_dict()[key] for key in ("epoch", "batch")] == [1, 0]
    loop, states = iter(loader), []
    for _ in range(2):
        states.append(loop.state_dict())
        next(loop)
    for state, rest in zip([*states, loop.state_dict()], (epochs[1], epochs[1][1:], []), strict=True):
        (loop := iter(loader)).load_state_dict(state)
        assert rows_of(loop) == rest and rows_of(loader) == epochs[2]
    loader.set_epoch(0), next(iter(loader))
    assert iter(loader).state_dict()["owner"]["epoch"] == 1 and not caplog.text
    for state in (None, {}, loader.state_dict() | {"batch": -1}):
        with pytest.raises(RlstatsError, match="cannot load this state"):
            loader.load_state_dict(state)
    assert not list(Loader("data.h5", 9, "actions", drop_last=True)) and "too few rows" in caplog.text


def test_an_index_takes_no_options_that_would_change_its_rows(tmp_path):
    index = PriorityIndex.open(make_index(tmp_path, [1, 1]))
    for options in ({"shuffle": False}, {"episode_ends": "timeouts"}, {"episodes": [0]}):
        with pytest.raises(RlstatsError, match="build_index"):
            Loader(index, **options)


def test_beta_follows_the_number_of_the_batch(tmp_path):
    loader = Loader(PriorityIndex.open(make_index(tmp_path, [1, 4] * 10), beta=0, anneal=4), 10)
    least = [batch["weights"].min() for _ in range(3) for batch in loader]
    assert least == pytest.approx([4 ** -min(number / 4, 1) for number in range(6)])
