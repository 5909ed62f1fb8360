"""Recordings in which a width, a name or a value only looks like a sign of other episodes or roles."""

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet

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


def in_other_files(folder, episodes):
    return in_files(folder, episodes, "monday")


def end_to_end(folder, episodes):
    arrays = {name: np.concatenate([own[name] for own in episodes]) for name in episodes[0]}
    return write_hdf5(folder / "x.h5", arrays)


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
    assert reading(end_to_end(tmp_path, recorded(FLAGGED[case]))) == LENGTHS


@pytest.mark.parametrize("case", ["a swarm", "keypoints", "as many states as a chunk"])
def test_a_very_short_file_is_read_as_the_others_are(tmp_path, case):
    lengths = [1, 30, 2, 41]
    assert reading(in_files(tmp_path, recorded(RECORDINGS[case], lengths))) == lengths


def test_a_flag_that_stays_through_a_reset_does_not_join_episodes(tmp_path):
    episodes = recorded(FLAGGED["done for five steps"], [30, 4, 25, 30])
    assert isinstance(reading(end_to_end(tmp_path, episodes)), Question)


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


def team(final=0, rewards=1):
    return lambda r, n: {
        "obs": walk(r, n + final, 3, 5),
        "actions": walk(r, n, 3, 2),
        "rewards": r.random((n, rewards)) + np.zeros(3),
        "dones": np.stack([last(n)] * 3, 1),
    }


@pytest.mark.parametrize("store", [in_files, in_other_files, end_to_end])
@pytest.mark.parametrize("final", [0, 1])
@pytest.mark.parametrize(("rewards", "lengths"), [(1, LENGTHS), (3, LENGTHS), (1, [25] * 4)])
def test_agents_along_an_axis_share_their_episodes(tmp_path, store, final, rewards, lengths):
    path = store(tmp_path, recorded(team(final, rewards), lengths))
    assert offered(path)[0] == lengths


def test_columns_that_share_only_a_time_limit_are_environments_unless_a_name_speaks_of_agents(tmp_path):
    path = end_to_end(tmp_path, recorded(team(rewards=3), [25] * 4))
    assert offered(path) == [[25] * 12]
    assert offered(path.rename(path.with_stem("three_agents")))[0] == [25] * 4


def test_agents_that_finish_apart_are_refused(tmp_path):
    episodes = recorded(team(final=1))
    episodes[0]["dones"][20:, 1] = True
    with pytest.raises(rlstats.RlstatsError, match="its columns differ in row 20"):
        reading(end_to_end(tmp_path, episodes))


@pytest.mark.parametrize("store", [in_files, end_to_end])
@pytest.mark.parametrize("share", [0.1, 0.6])
def test_a_sensor_that_is_read_twice_ends_no_episode(tmp_path, store, share):
    def record(random, steps):
        states, noise = walk(random, steps + 1, 4), 0.01 * (random.random((steps, 1)) < share)
        return flagged(random, steps, obs=states[:-1], next_obs=states[1:] + noise)

    assert offered(store(tmp_path, recorded(record)))[0] == LENGTHS


def test_a_time_limit_without_a_reset_is_no_noise(tmp_path):
    random, kept = np.random.default_rng(0), np.flatnonzero(np.arange(120) % 30 < 29)
    states = walk(random, 121, 4)
    arrays = usual(random, 116, obs=states[kept], next_obs=states[kept + 1], terminals=np.zeros(116, bool))
    assert reading(end_to_end(tmp_path, [arrays])) == [29] * 4


@pytest.mark.parametrize("lengths", [[5, 7, 6, 4], [6] * 4])
def test_short_files_with_as_many_states_as_a_chunk(tmp_path, lengths):
    episodes = recorded(RECORDINGS["as many states as a chunk"], lengths)
    assert_true_or_offered(in_other_files(tmp_path, episodes), lengths)


@pytest.mark.parametrize(("counts", "expected"), [([5, 7, 6, 4], [5, 7, 6, 4]), ([5, 5, 3], [12] * 13)])
def test_short_files_are_batches_only_if_they_are_equally_large(tmp_path, counts, expected):
    def record(random, count):
        return {"obs": bundle(random, count, 12, 3), "actions": bundle(random, count, 12, 2)}

    assert offered(in_other_files(tmp_path, recorded(record, counts)))[0] == expected


def test_a_command_to_stand_still_may_be_a_step(tmp_path):
    episodes = recorded(lambda r, n: usual(r, n, actions=walk(r, n, 2) * ~last(n)[:, None]))
    question = reading(in_files(tmp_path, episodes))
    assert [choice["last_row"] for choice in question.choices] == ["final-observation", "step"]


def test_stacked_skeletons_are_no_images(tmp_path):
    skeletons = {"obs/a": (16, 17, 3), "obs/b": (3, 64, 25), "obs/keypoints_cam": (8, 17, 3)}
    images = {"obs/c": (16, 16, 3), "obs/d": (3, 48, 64), "obs/wrist_cam": (16, 17, 3)}
    arrays = {name: np.ones((20, *row), "f4") for name, row in (skeletons | images).items()}
    with open_dataset(end_to_end(tmp_path, [arrays | {"dones": last(20)}])) as dataset:
        assert {name for name, field in dataset.fields.items() if field.kind == "image"} == {*images}


@pytest.mark.parametrize("store", [in_files, in_groups, end_to_end])
def test_the_time_of_an_action_is_no_action(tmp_path, store):
    clocks = ["actions/timestamp", "actions/time_ns", "action.stamp", "rewards/timestamp"]
    actions = ["actions/arm", "actions/hold_time", "actions/index"]
    episodes = recorded(lambda r, n: {name: r.random(n) for name in clocks + actions} | {"dones": last(n)})
    fields = rlstats.inspect(store(tmp_path, episodes)).fields
    assert [fields[name].role for name in clocks + actions] == ["info"] * 4 + ["action"] * 3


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


def test_a_null_in_another_column_does_not_hide_the_episodes(tmp_path):
    columns = {"episode": np.repeat([0, 1, 2], 5), "action": np.arange(15.0), "x": [1] * 14 + [None]}
    parquet.write_table(pa.table(columns), tmp_path / "a.parquet")
    assert rlstats.fit(tmp_path / "a.parquet", exclude="x").episodes["length"].mean == 5


def test_numbers_of_episodes_are_not_taken_for_a_flag(tmp_path):
    np.savez(tmp_path / "a.npz", episode=np.repeat([0, 1, 2], 5), action=np.arange(15.0))
    with pytest.raises(rlstats.RlstatsError, match="ids:episode"):
        rlstats.fit(tmp_path / "a.npz", episode_ends="episode")


def test_next_observations_that_run_on_do_not_bear_out_a_phase(tmp_path):
    random = np.random.default_rng(0)
    states = walk(random, 41, 4)
    arrays = usual(random, 40, phase=np.arange(40) // 10) | {"obs": states[:-1], "next_obs": states[1:]}
    assert rlstats.inspect(write_hdf5(tmp_path / "episode_0.h5", arrays)).episodes == 1
