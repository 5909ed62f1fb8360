"""Recordings in which a width, a name or a value only looks like a sign of other episodes or roles."""

import numpy as np
import pytest

import rlstats
from builders import write_hdf5
from rlstats.datasets.description import Description, Question
from rlstats.describe.opening import open_dataset

LENGTHS = [23, 31, 40, 27]


def walk(random, steps, *row):
    return 3 * random.normal(size=(1, *row)) + 0.05 * random.normal(size=(steps, *row)).cumsum(0)


def bundle(random, steps, count, *row):
    """Points that move together, and lie closer to each other than one step takes them."""
    return walk(random, steps, 1, *row) + 0.002 * random.normal(size=(steps, count, *row)).cumsum(1)


def stacked(random, steps, count, width):
    values = walk(random, steps + count, width)
    return np.stack([values[first : first + steps] for first in range(count)], 1)


def last(steps, rows=1):
    return np.arange(steps) >= steps - rows


def usual(random, steps, **more):
    return {"obs": walk(random, steps, 4), "actions": walk(random, steps, 2), **more}


def board(random, steps, **more):
    return {"obs": random.integers(1, 4, (steps, 9)), "actions": random.integers(1, 9, steps), **more}


def flagged(random, steps, **more):
    return usual(random, steps, rewards=random.random(steps), dones=last(steps)) | more


# These have flags, so they can lie end to end too.
FLAGGED = {
    "as many keypoints as joints": lambda r, n: flagged(r, n, obs=bundle(r, n, 7, 3), actions=walk(r, n, 7)),
    "as many channels as actions": lambda r, n: flagged(
        r, n, obs=bundle(r, n, 3, 16, 16), actions=walk(r, n, 3)
    ),
    "a swarm": lambda r, n: flagged(r, n, obs=bundle(r, n, 3, 5), actions=r.normal(size=(n, 3, 2))),
    "done for two steps": lambda r, n: flagged(r, n, dones=last(n, 2)),
    "done for five steps": lambda r, n: flagged(r, n, dones=last(n, 5)),
    "a success that stays": lambda r, n: flagged(r, n, episode_success=last(n, 3)),
    "lives": lambda r, n: flagged(r, n, episode_lives=3 - np.arange(n) * 3 // n),
}
RECORDINGS = FLAGGED | {
    "keypoints": lambda r, n: {"keypoints": bundle(r, n, 7, 3), "actions": walk(r, n, 7)},
    "as many states as a chunk": lambda r, n: {"state": walk(r, n, 10), "actions": bundle(r, n, 10, 7)},
    "a state more than a chunk": lambda r, n: {"obs": walk(r, n, 11), "actions": stacked(r, n, 10, 7)},
    "a frame more than a chunk": lambda r, n: {"obs": stacked(r, n, 3, 6), "actions": stacked(r, n, 2, 7)},
    "a frame more than buttons": lambda r, n: {
        "obs": stacked(r, n, 4, 6),
        "actions": r.integers(1, 3, (n, 3)),
    },
    "phases": lambda r, n: board(r, n, phase=np.arange(n) * 4 // n),
    "turns": lambda r, n: board(r, n, player=np.arange(n) % 2),
    "key frames": lambda r, n: board(r, n, keyframe=np.arange(n) % 5 == 0),
    "a first frame": lambda r, n: usual(r, n, start_frame=[n // 4]),
    "a command to stop": lambda r, n: usual(r, n, terminate_episode=last(n, 2)),
    "done beside a final observation": lambda r, n: flagged(r, n, obs=walk(r, n + 1, 4), dones=last(n, 3)),
}


def recorded(record, lengths=LENGTHS):
    random = np.random.default_rng(1)
    return [record(random, steps) for steps in lengths]


def in_files(folder, episodes, word="episode"):
    for number, arrays in enumerate(episodes):
        np.savez(folder / f"{word}_{number}.npz", **arrays)
    return folder


def in_groups(folder, episodes):
    arrays = {f"run{n}/{name}": values for n, own in enumerate(episodes) for name, values in own.items()}
    return write_hdf5(folder / "x.h5", arrays)


def reading(path, **said):
    """Return the lengths of the episodes, or the first open question."""
    with open_dataset(path, said=Description.of(**said)) as dataset:
        questions = (fact for fact in dataset.facts.values() if isinstance(fact, Question))
        return next(questions, dataset.episodes.length.tolist())


def offered(path, **said):
    """Return the lengths that the answers to any questions lead to."""
    found = reading(path, **said)
    if not isinstance(found, Question):
        return [found]
    return [lengths for choice in found.choices for lengths in offered(path, **said | choice)]


def assert_true_or_offered(path, lengths):
    assert lengths in offered(path)


@pytest.mark.parametrize("case", RECORDINGS)
@pytest.mark.parametrize("store", [in_files, in_groups])
def test_what_is_named_as_an_episode_is_one(tmp_path, case, store):
    assert reading(store(tmp_path, recorded(RECORDINGS[case]))) == LENGTHS


@pytest.mark.parametrize("case", RECORDINGS)
def test_files_of_other_names_give_the_truth_or_offer_it(tmp_path, case):
    assert_true_or_offered(in_files(tmp_path, recorded(RECORDINGS[case]), "monday"), LENGTHS)


@pytest.mark.parametrize("case", FLAGGED)
def test_end_to_end(tmp_path, case):
    episodes = recorded(FLAGGED[case])
    arrays = {name: np.concatenate([own[name] for own in episodes]) for name in episodes[0]}
    assert reading(write_hdf5(tmp_path / "x.h5", arrays)) == LENGTHS


@pytest.mark.parametrize("case", ["a swarm", "keypoints", "as many states as a chunk"])
def test_a_very_short_file_is_read_as_the_others_are(tmp_path, case):
    lengths = [1, 30, 2, 41]
    assert reading(in_files(tmp_path, recorded(RECORDINGS[case], lengths))) == lengths


def test_a_flag_that_stays_through_a_reset_does_not_join_episodes(tmp_path):
    episodes = recorded(FLAGGED["done for five steps"], [30, 4, 25, 30])
    arrays = {name: np.concatenate([own[name] for own in episodes]) for name in episodes[0]}
    assert isinstance(reading(write_hdf5(tmp_path / "x.h5", arrays)), Question)


def test_several_rewards_a_step_make_no_episodes(tmp_path):
    def record(random, steps):
        return {name: walk(random, steps, 3) for name in ("obs", "actions", "rewards")}

    (alone,) = recorded(record, [20])
    assert_true_or_offered(write_hdf5(tmp_path / "x.h5", alone), [20])
    assert_true_or_offered(
        write_hdf5(tmp_path / "y.h5", alone | {"dones": np.arange(20) % 10 == 9}), [10, 10]
    )


def two_of(path):
    return lambda r, n: {path.format(name, i): walk(r, n, 3) for name in ("obs", "action") for i in (0, 1)}


def test_agents_are_no_episodes(tmp_path):
    assert_true_or_offered(in_files(tmp_path, recorded(two_of("{}_{}")), "monday"), LENGTHS)
    assert reading(in_groups(tmp_path, recorded(two_of("drone{1}/{0}")))) == LENGTHS


def test_a_sensor_that_is_read_twice_ends_no_episode(tmp_path):
    def record(random, steps):
        states, noise = walk(random, steps + 1, 4), 0.01 * (random.random((steps, 1)) < 0.1)
        return flagged(random, steps, obs=states[:-1], next_obs=states[1:] + noise)

    assert_true_or_offered(in_files(tmp_path, recorded(record)), LENGTHS)


def test_what_is_derived_from_actions_and_rewards_is_neither(tmp_path):
    random = np.random.default_rng(0)
    names = ["prev_action", "action_logits", "reward_to_go", "cumulative_reward", "arm_action", "step_reward"]
    arrays = {name: random.random(30) for name in names} | {"obs": walk(random, 30, 3), "dones": last(30)}
    fields = rlstats.inspect(write_hdf5(tmp_path / "x.h5", arrays)).fields
    assert [fields[name].role for name in names] == [*["info"] * 4, "action", "reward"]


def test_a_flag_that_stays_serves_every_command(tmp_path):
    episodes = recorded(FLAGGED["done for five steps"])
    arrays = {name: np.concatenate([own[name] for own in episodes]) for name in episodes[0]}
    path = write_hdf5(tmp_path / "x.h5", arrays)
    rlstats.apply(path, rlstats.fit(path), tmp_path / "normalized.h5")
    rlstats.copy(path, tmp_path / "copy.h5", to="robomimic")
    assert reading(tmp_path / "normalized.h5") == reading(tmp_path / "copy.h5") == LENGTHS
    batch = next(iter(rlstats.Loader(path, sum(LENGTHS), n_step=1, shuffle=False)))
    assert np.array_equal(batch["terminals"].ravel(), arrays["dones"][batch["rows"]])
    assert rlstats.check(path).faults == 0
