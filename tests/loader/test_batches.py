"""What a batch holds, against naive references."""

import itertools

import numpy as np
import pytest

import rlstats
from builders import LAYOUTS, flat_arrays, joined, make_episodes, write_d4rl, write_hdf5, write_minari
from loader.naive import epoch, examples, stacked, window
from rlstats import Goals, Loader, RlstatsError
from rlstats.tuning import TUNING

EPISODES = make_episodes()
LENGTHS = np.array([len(episode["actions"]) for episode in EPISODES])
ENDS = np.cumsum(LENGTHS)
ALL, NONE, EVEN = [True] * 12, [False] * 12, [True, False] * 6
# layout: which episodes its writer terminates, and whether it keeps their last next observation
ENDINGS = {
    "d4rl": (EVEN, True),
    "minari": (ALL, True),
    "maniskill": (ALL, True),
    "d3rlpy": (ALL, False),
    "d3rlpy-v1": (ALL, False),
    "act": (NONE, False),
    "replay-buffer": (NONE, False),
}


def assert_same(found, expected, names=None):
    for name in names or expected:
        values = found[name].reshape(expected[name].shape)
        assert values.dtype == expected[name].dtype, name
        assert values.dtype != bool or values.view(np.uint8).max() <= 1, name
        np.testing.assert_allclose(values, expected[name], rtol=1e-6 * (name == "rewards"), err_msg=name)


@pytest.mark.parametrize(("layout", "n_step"), [*zip(ENDINGS, itertools.cycle([3, 1]))])
def test_transitions_in_every_layout(layout, n_step):
    write, key, _ = LAYOUTS[layout]
    found = epoch(Loader(write("data", EPISODES), 16, n_step=n_step, gamma=0.9))
    found |= {"observations": found[key], "next_observations": found[f"next_{key}"]}
    expected = stacked(examples(EPISODES, *ENDINGS[layout], n_step, 0.9))
    assert_same(found, expected, expected.keys() - ({"actions", "rewards"} if "action" in found else set()))


@pytest.mark.parametrize("seed", range(12))
def test_windows_pads_and_n_steps_together(seed, monkeypatch):
    random = np.random.default_rng(seed)
    monkeypatch.setattr(TUNING, "table_block_slots", int(random.integers(1, 40)))
    episodes = make_episodes([12, *random.integers(1, 14, 11)], seed)
    steps = {
        "observations": range(-seed % 4 - 3, 1),
        "actions": [range(4), [2, -1, 0], range(0, 6, 2)][seed // 4],
    }
    options = {
        "n_step": [None, 1, 2, 50][seed % 4],
        "steps": steps,
        "pad": ["edge", "zero", "drop"][seed % 3],
    }
    arrays, form = flat_arrays(episodes), (seed + seed // 3) % 3
    if form == 0:
        path, endings = write_d4rl("twins.h5", episodes), (EVEN, True)
    elif form == 1:
        path, endings = write_minari("finals", episodes), (ALL, True)
    else:
        del arrays["next_observations"]
        path, endings = write_hdf5("bare.h5", arrays, compression="gzip", chunks=True), (EVEN, False)
    assert_same(epoch(Loader(path, 7, **options)), stacked(examples(episodes, *endings, **options)))


def test_a_termination_inside_an_episode_stops_the_sum():
    arrays = flat_arrays(make_episodes([6])) | {"rewards": np.ones(6), "terminals": np.arange(6) == 2}
    write_hdf5("maze.h5", arrays | {"timeouts": np.arange(6) == 5})
    found = epoch(Loader("maze.h5", n_step=4, gamma=0.5, episode_ends="timeouts"))
    assert found["rewards"].tolist() == [1.75, 1.5, 1, 1.75, 1.5, 1]
    assert found["discounts"].tolist() == [0, 0, 0, 0.125, 0.25, 0.5]
    assert np.array_equal(found["next_observations"], arrays["next_observations"][[2, 2, 2, 5, 5, 5]])


def test_done_at_a_timeout_is_no_termination():
    arrays = flat_arrays(EPISODES)
    terminals = arrays.pop("terminals")
    write_hdf5("data.h5", arrays | {"dones": terminals | arrays["timeouts"]})
    assert np.array_equal(epoch(Loader("data.h5", n_step=1))["terminals"], terminals)


@pytest.mark.parametrize("style", ["rlds", "dreamer-v2", "dreamer-v3", "v-d4rl", "td-mpc2"])
def test_a_last_row_that_is_only_an_observation(style):
    def rows(episode, ended):
        def blank(name, first):
            parts = [episode[name], (np.nan if style == "td-mpc2" else 0) * episode[name][:1]]
            return np.concatenate(parts[::-1] if first else parts)

        step = np.arange(len(episode["observations"]))
        first, last = step == 0, step == step[-1]
        flags = {"is_first": first, "is_last": last, "is_terminal": last & ended}
        if style == "v-d4rl":
            flags = {"step_type": 1 - first + last, "discount": 1.0 - (last & ended)}
        if style == "td-mpc2":
            flags = {"terminated": last & ended, "truncated": last & (not ended)}
        actions = blank("actions", style not in ("rlds", "dreamer-v3"))
        return {**episode, "actions": actions, "rewards": blank("rewards", style != "rlds"), **flags}

    write_hdf5("data.h5", stacked(map(rows, EPISODES, EVEN), np.concatenate))
    found = epoch(Loader("data.h5", n_step=2))
    expected = stacked(examples(EPISODES, EVEN, True, 2))
    assert_same(found, expected)


@pytest.mark.parametrize("preset", ["td3bc", {"*": "sb3", "actions": "minmax", "rewards": "iql"}])
def test_the_very_numbers_of_apply(preset, monkeypatch):
    monkeypatch.setattr(TUNING, "table_block_slots", 15)
    stats = rlstats.fit(write_d4rl("data.h5", EPISODES))
    rlstats.apply("data.h5", stats=stats, output="copy.h5", preset=preset, returns_to_go=0.9)
    options = {"keys": ["observations", "actions", "rewards", "returns_to_go"], "n_step": 3, "gamma": 0.9}
    options |= {"steps": {"observations": range(-2, 1), "returns_to_go": range(3)}, "pad": "zero"}
    expected = {name: values.tobytes() for name, values in epoch(Loader("copy.h5", **options)).items()}
    for size in (1 << 30, 0):  # Fields are cached normalized, and then normalized in each batch.
        monkeypatch.setattr(TUNING, "prenormalized_up_to_bytes", size)
        found = epoch(Loader("data.h5", stats=stats, preset=preset, **options))
        assert {name: values.tobytes() for name, values in found.items()} == expected
    with pytest.raises(RlstatsError, match="normalized already"):
        Loader("copy.h5", stats=stats)


def test_images_are_left_alone_unless_named():
    pixels = np.random.default_rng(0).integers(0, 256, (ENDS[-1], 28, 28, 3), np.uint8)
    write_hdf5("data.h5", flat_arrays(EPISODES) | {"obs/camera": pixels}, compression="lzf")
    stats = rlstats.fit("data.h5", keys=["obs/camera", "observations"])
    assert np.array_equal(epoch(Loader("data.h5", stats=stats))["obs/camera"], pixels)
    batch = Loader("data.h5", 64, stats=stats, preset={"obs/camera": "zscore"}).sample()
    assert np.array_equal(batch["obs/camera"], stats.normalizer("obs/camera")(pixels[batch["rows"]]))
    assert all(batch[name].ctypes.data % 64 == 0 for name in ("obs/camera", "observations", "rewards"))


@pytest.mark.parametrize("per_step", [False, True])
def test_statistics_of_deltas_give_deltas(per_step):
    write_d4rl("data.h5", EPISODES)
    stats = rlstats.fit(
        "data.h5", horizon=3, delta_from="observations", delta_columns="0:2", per_step=per_step
    )
    found = epoch(Loader("data.h5", stats=stats, preset={"actions": "zscore"}))
    deltas = np.array(
        [
            window(one["actions"], t, range(3), "edge")[0] - one["observations"][t, :2].astype(float)
            for one in EPISODES
            for t in range(len(one["actions"]))
        ]
    )
    axes = 0 if per_step else (0, 1)
    np.testing.assert_allclose(found["actions"], (deltas - deltas.mean(axes)) / deltas.std(axes), atol=1e-6)
    assert found["actions"].dtype == np.float32 and all(name.isprintable() for name in found)
    with pytest.raises(RlstatsError, match=r"range\(0, 3\)"):
        Loader("data.h5", stats=stats, preset={"actions": "zscore"}, steps={"actions": range(8)})


def test_goals_have_their_chances_and_stay_in_their_episode():
    write_d4rl("data.h5", episodes := make_episodes([40, 10]))
    goals = {"mixed": Goals(0.2, 0.5, 0.3, geometric=0.8), "later": Goals(future=1)}
    batch = Loader("data.h5", goals=goals, steps={"observations": [-1, 0]}).sample(200_000)
    stacks = stacked(examples(episodes, [0, 0], True, steps={"observations": [-1, 0]}))["observations"]
    for name in goals:
        assert np.array_equal(batch[name], stacks[batch[f"{name}_rows"]])
    assert np.all(
        (batch["later_rows"] >= batch["rows"]) & ((batch["later_rows"] < 40) == (batch["rows"] < 40))
    )
    expected = {"mixed": np.full(50, 0.3 / 50), "later": np.zeros(50)}
    expected["mixed"][35:40] += [0.2, *(0.5 * np.array([0.2, 0.16, 0.128, 0.512]))]
    expected["later"][36:40] = np.array([1, 2, 2, 1]) / 6
    for name, chances in expected.items():
        drawn = batch[f"{name}_rows"][batch["rows"] == 35]
        np.testing.assert_allclose(np.bincount(drawn, minlength=50) / len(drawn), chances, atol=0.025)


def test_chosen_episodes_keep_their_row_numbers():
    found = epoch(Loader(write_minari("data", EPISODES), keys="actions", episodes="1:4", exclude_episodes=2))
    assert found.keys() == {"rows", "actions"} and found["rows"].tolist() == [5, 6, 7, 16]
    assert np.array_equal(found["actions"], joined(EPISODES, "actions")[found["rows"]])


def test_a_batch_is_the_caller_s():
    loader = Loader(write_d4rl("data.h5", EPISODES), 100, shuffle=False)
    (first,), (second,) = loader, loader
    for values in first.values():
        values[...] = 0
    for batch in (second, *loader):
        assert np.array_equal(batch["actions"], joined(EPISODES, "actions"))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"keys": "action"}, "Did you mean actions"),
        ({"keys": "metadata/policy/weight"}, "no row for each step"),
        ({"steps": {"actions": 16}}, r"range\(16\)"),
        ({"steps": {"actions": [-1_000_001]}}, "within 1,000,000"),
        ({"steps": {"actions": [1_000_000]}, "pad": "drop"}, "longest episode has 9"),
        ({"keys": "actions", "exclude": "actions"}, "Name fields in keys"),
        ({"goals": {1: Goals(current=1)}}, "goals maps names"),
        ({"goals": {"goal": 0.5}}, "goals maps names"),
        ({"steps": {"actions": range(10)}, "pad": "drop"}, "longest episode has 9"),
        ({"steps": {"rewards": range(2)}, "n_step": 2}, "cannot be a window"),
        ({"pad": "zeros"}, "Did you mean zero"),
        ({"preset": "minmax"}, "without stats"),
        ({"shufle": False}, "no option 'shufle'"),
        ({"n_step": 0}, "at least 1"),
        ({"gamma": 1.5}, "between 0 and 1"),
        ({"rank": 2, "world_size": 2}, "below world_size"),
        ({"goals": {"actions": Goals(current=1)}}, "two arrays named actions"),
        ({"goals": {"goal": Goals(current=1)}, "keys": "actions"}, "the batch has none"),
    ],
)
def test_refusals(options, cause):
    with pytest.raises(RlstatsError, match=cause):
        Loader(write_d4rl("data.h5", EPISODES), **options)


def test_public_datasets(public_data):
    for name in ("d3rlpy-cartpole.h5", "maniskill", "minari-door-human-v2", "soccer-expert.hdf5"):
        # Each episode of the soccer data ends with a flag after 500 steps, which could be a termination.
        said = {"time_limit": 500} if name.startswith("soccer") else {}
        found = epoch(Loader(rlstats.open(public_data / "datasets" / name, **said), 4096, n_step=1))
        following = next(key for key in found if key.startswith("next_"))
        same = (found[following][:-1] == found[following[5:]][1:]).reshape(len(found["rows"]) - 1, -1).all(1)
        assert (~same).sum() < rlstats.inspect(public_data / "datasets" / name).episodes
        assert same.mean() > 0.8 and found["terminals"].mean() < 0.5


@pytest.mark.parametrize(
    ("chances", "cause"),
    [
        ({"current": 0.5, "future": 0.4}, "sum to 0.9"),
        ({"current": 1.5, "future": -0.5}, "current must be between 0 and 1"),
        *(({"future": 1, "geometric": odd}, f"not {odd}") for odd in (0, 1, 1.5)),
    ],
)
def test_the_chances_of_a_goal_are_checked(chances, cause):
    with pytest.raises(RlstatsError, match=cause):
        Goals(**chances)


def test_the_options_decide_which_arrays_a_batch_has():
    write_hdf5("data.h5", flat_arrays(EPISODES) | {"infos/x": np.ones(ENDS[-1])})
    stats, usual = rlstats.fit("data.h5"), " ".join(flat_arrays(EPISODES))
    for options, names in [
        ({}, usual),
        ({"steps": {"infos/x": [0]}}, f"{usual} infos/x infos/x_mask"),
        ({"keys": "actions", "stats": stats, "preset": {"rewards": "zscore"}}, "actions rewards"),
        ({"keys": ["timesteps", "rows"]}, "timesteps"),
        ({"keys": ["next_observations", "discounts"], "n_step": 1}, "observations next_observations"),
        ({"keys": "rewards", "n_step": 2, "stats": stats, "preset": "iql"}, "rewards"),
        (
            {"keys": "actions", "stats": rlstats.fit("data.h5", horizon=2), "preset": {"actions": "zscore"}},
            "actions",
        ),
    ]:
        expected = {*names.split(), "rows", *(["terminals", "discounts"] if "n_step" in options else [])}
        assert set(Loader("data.h5", **options).sample()) == expected


def test_text_is_passed_over_but_a_core_field_that_cannot_be_read_is_an_error():
    arrays = {
        "observations/x": np.ones((3, 2)),
        "observations/task": [b"lift"] * 3,
        "actions": np.ones((3, 2)),
    }
    episodes = {f"episode_{number}/{name}": values for number in (0, 1) for name, values in arrays.items()}
    write_hdf5(
        "sound.h5", episodes | {"episode_0/infos/y": np.ones((3, 1)), "episode_1/infos/y": np.ones((3, 2))}
    )
    assert set(Loader("sound.h5").sample()) == {"observations/x", "actions", "rows"}
    with pytest.raises(RlstatsError, match="actions"):
        Loader(write_hdf5("uneven.h5", episodes | {"episode_1/actions": np.ones((3, 4))}))
    flat, pickled = flat_arrays(make_episodes([3])), np.array([{}] * 3)
    np.savez("infos.npz", **flat, infos=pickled), np.savez("actions.npz", **flat | {"actions": pickled})
    assert set(Loader("infos.npz").sample()) == {*flat, "rows"}
    with pytest.raises(RlstatsError, match=r"actions.*pickle"):
        Loader("actions.npz")
    following = {f"episode_{number}/next_observations/x": np.ones((3, 2 + number)) for number in (0, 1)}
    with pytest.raises(RlstatsError, match="next_observations/x"):
        Loader(write_hdf5("next.h5", episodes | following), keys="observations/x", n_step=1)


def test_transitions_need_episodes_unless_every_next_observation_is_stored():
    values = np.random.default_rng(0).normal(size=(4, 6, 2))
    arrays = dict(zip(["obs/a", "next_obs/a", "actions"], values, strict=False)) | {"rewards": np.ones(6)}
    assert np.array_equal(epoch(Loader(write_hdf5("whole.h5", arrays), n_step=1))["next_obs/a"], values[1])
    write_hdf5("partly.h5", arrays | {"obs/b": values[3]})
    for path, options, cause in [
        ("whole.h5", {"n_step": 2}, "transitions of several steps"),
        ("partly.h5", {"n_step": 1}, "transitions(?! of)"),
        ("whole.h5", {"steps": {"actions": [1]}}, "windows"),
        ("whole.h5", {"goals": {"goal": Goals(future=1)}}, "goals"),
        ("whole.h5", {"keys": "timesteps"}, "timesteps"),
    ]:
        with pytest.raises(RlstatsError, match=cause):
            Loader(path, **options)


def test_statistics_of_each_step_of_a_chunk_need_no_state():
    stats = rlstats.fit(write_d4rl("data.h5", EPISODES), horizon=2, per_step=True)
    found = epoch(Loader("data.h5", keys="actions", stats=stats, preset={"actions": "zscore"}))
    chunks = stacked(examples(EPISODES, EVEN, True, steps={"actions": range(2)}))["actions"].astype(float)
    assert found.keys() == {"actions", "actions_mask", "rows"}
    np.testing.assert_allclose(found["actions"], (chunks - chunks.mean(0)) / chunks.std(0), atol=1e-5)


def test_an_episode_without_its_final_observation_lacks_only_its_last_transition():
    episodes = make_episodes([3, 3, 3])
    episodes[1]["observations"] = episodes[1]["observations"][:-1]
    flags = {"terminations": np.zeros(3, bool), "truncations": np.arange(3) == 2}
    arrays = {f"episode_{n}/{k}": v for n, one in enumerate(episodes) for k, v in (one | flags).items()}
    found = epoch(Loader(write_hdf5("data.h5", arrays), n_step=1))
    assert found["rows"].tolist() == [0, 1, 2, 3, 4, 6, 7, 8]
    assert np.array_equal(found["next_observations"], joined(episodes, "observations", slice(1, None)))
    arrays |= {
        f"episode_{n}/next_observations": one["observations"][1:]
        for n, one in enumerate(make_episodes([3] * 3))
    }
    assert epoch(Loader(write_hdf5("stored.h5", arrays), n_step=1))["rows"].tolist() == list(range(9))


def test_only_the_rewards_of_transitions_lose_their_axis_of_one():
    arrays = flat_arrays(make_episodes([4])) | dict.fromkeys(["actions", "rewards"], np.ones((4, 1)))
    write_hdf5("data.h5", arrays)
    for options, shape in [
        ({}, (1,)),
        ({"n_step": 1}, ()),
        ({"n_step": 1, "steps": {"rewards": [0, 1]}}, (2,)),
    ]:
        batch = Loader("data.h5", **options).sample(3)
        assert (batch["rewards"].shape, batch["actions"].shape) == ((3, *shape), (3, 1))


def test_the_longest_window_is_whole_and_a_longer_one_is_refused(monkeypatch):
    monkeypatch.setattr("rlstats.loader.request.MAX_WINDOW", 4)
    write_d4rl("data.h5", EPISODES)
    assert Loader("data.h5", steps={"actions": range(-2, 2)}).sample(1)["actions"].shape == (1, 4, 2)
    with pytest.raises(RlstatsError, match="within 4 of 0"):
        Loader("data.h5", steps={"actions": range(-2, 3)})


def test_episodes_without_steps_are_passed_over():
    write_minari("data", episodes := make_episodes([2, 0, 3]))
    assert_same(epoch(Loader("data", n_step=2)), stacked(examples(episodes, [True] * 3, True, 2)))
    with pytest.raises(RlstatsError, match="have no steps"):
        Loader("data", episodes=[1])


def test_only_arrays_of_up_to_a_mebibyte_share_their_memory():
    loader = Loader(write_hdf5("data.h5", flat_arrays(make_episodes([2], width=256))))
    for size, is_shared in ((1024, True), (1025, False)):
        batch = loader.sample(size)
        assert batch["actions"].base is batch["rewards"].base
        assert (batch["observations"].base is batch["actions"].base) == is_shared


@pytest.mark.parametrize(("offset", "rows"), [(-2, [2, 5, 6]), (2, [0, 3, 4])])
def test_a_step_is_dropped_only_if_its_window_leaves_the_episode(offset, rows):
    path = write_d4rl("data.h5", make_episodes([3, 4]))
    assert epoch(Loader(path, steps={"actions": [offset]}, pad="drop"))["rows"].tolist() == rows


@pytest.mark.parametrize("stored", [("observations",), ("observations", "next_observations"), ()])
def test_steps_without_episodes_make_transitions_only_with_stored_next_observations(stored):
    rows = np.random.default_rng(0).random((6, 2))
    write_hdf5("data.h5", dict.fromkeys([*stored, "actions", "extra"], rows) | {"rewards": rows[:, 0]})
    assert set(Loader("data.h5", layout="d4rl").sample()) == {*stored, "actions", "rewards", "rows"}
    if len(stored) < 2:
        with pytest.raises(RlstatsError, match="transitions"):
            Loader("data.h5", n_step=1, layout="d4rl")


def test_one_size_for_all_cameras_leaves_other_fields_as_they_are():
    arrays = {
        "infos/goal": np.ones(3),
        "observations": np.ones((3, 16, 16, 3), "u1"),
        "actions": np.ones((3, 1)),
        "rewards": np.ones(3),
    }
    batch = Loader(write_hdf5("data.h5", arrays | {"terminals": np.arange(3) == 2}), resize=(4, 5)).sample(2)
    assert (batch["observations"].shape, batch["actions"].shape) == ((2, 4, 5, 3), (2, 1))
    assert "infos/goal" not in batch
