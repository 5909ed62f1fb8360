"""Ways to fill up episodes that the generator of the laws does not draw."""

import numpy as np
import pytest

import rlstats
from builders import write_hdf5

pytestmark = pytest.mark.usefixtures("cache_home")
LENGTHS = [30, 30, 12, 30, 19, 7, 30, 28]
RANDOM = np.random.default_rng(0)
STATES = [RANDOM.normal(0, 3, 3) + RANDOM.normal(0, 0.05, (n, 3)).cumsum(0) for n in LENGTHS]
ACTIONS = [RANDOM.normal(size=(n, 2)) for n in LENGTHS]
DONES = [np.arange(n) == n - 1 for n in LENGTHS]


def padded(episodes, value=0, at_start=False):
    return np.stack([np.insert(e, [0 if at_start else len(e)] * (30 - len(e)), value, 0) for e in episodes])


def in_groups(pattern):
    fields = {"obs/pos": padded(STATES), "actions": padded(ACTIONS)}
    return {f"{pattern}{n}/{name}": values[n] for name, values in fields.items() for n in range(len(LENGTHS))}


def end_to_end(episodes, spare=0):
    return np.concatenate([*episodes, np.zeros((spare, *episodes[0].shape[1:]))])


FLAT = {"obs/pos": end_to_end(STATES), "actions": end_to_end(ACTIONS)}
STORED = {
    "zeros first": {"obs/pos": padded(STATES, 0, True), "actions": padded(ACTIONS, 0, True)},
    "a number for each field": {"obs/pos": padded(STATES), "actions": padded(ACTIONS, -10)},
    "steps first": {
        name: padded(values).swapaxes(0, 1)
        for name, values in {"obs/pos": STATES, "actions": ACTIONS, "dones": DONES}.items()
    },
    "groups": in_groups("run"),
    "robomimic's groups": in_groups("data/demo_"),
    "an interrupted replay buffer": {
        "data/obs/pos": end_to_end(STATES, 9),
        "data/action": end_to_end(ACTIONS, 9),
        "meta/episode_ends": np.cumsum(LENGTHS),
    },
    "no padding, and ids as text": FLAT | {"episode": np.repeat(list("cadbefgh"), LENGTHS).astype("S")},
    "no padding, and clocks": FLAT | {"timestamp": end_to_end([np.arange(n) / 30 for n in LENGTHS])},
}


@pytest.mark.parametrize("name", STORED)
def test_only_the_steps_are_read_and_a_copy_reads_alike(name, tmp_path):
    path = write_hdf5(tmp_path / "data.h5", STORED[name])
    stats = rlstats.fit(path)
    np.testing.assert_allclose(stats["obs/pos"].mean, end_to_end(STATES).mean(0))
    rlstats.apply(path, stats, tmp_path / "copy.h5")
    for source, scale in ((path, np.array), (tmp_path / "copy.h5", stats.normalizer("obs/pos"))):
        for episode, states in zip(rlstats.open(source), STATES, strict=True):
            np.testing.assert_allclose(episode["obs/pos"], scale(states))


def test_interleaved_episodes_are_not_cut_at_their_flags():
    order = np.argsort(end_to_end([np.arange(n) for n in LENGTHS]), kind="stable")
    arrays = FLAT | {"dones": np.concatenate(DONES), "episode_id": np.repeat(np.arange(8), LENGTHS)}
    with pytest.raises(rlstats.RlstatsError, match="shuffled"):
        len(rlstats.open({name: values[order] for name, values in arrays.items()}))
