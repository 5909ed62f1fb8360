"""The buffers of well-known libraries, under their own names, serve the transitions that were recorded."""

import h5py
import numpy as np
import pytest

import rlstats
from laws.conventions import after, last, timeouts
from laws.generator import draw_episode

pytestmark = pytest.mark.usefixtures("cache_home")
LIMIT = 50


def recorded(seed, lengths=(LIMIT, 17, LIMIT, LIMIT, 23, LIMIT, 9, LIMIT, LIMIT, 31, LIMIT, LIMIT), pad=None):
    """One environment's steps, end to end. `pad` adds a row to each episode, for its final observation."""
    random = np.random.default_rng(seed)
    episodes = [
        draw_episode(random, n, n < LIMIT, "dense", False, "any") for n in random.permutation(lengths)
    ]
    columns = {
        "action": lambda e: e["actions"],
        "reward": lambda e: e["rewards"],
        "terminated": lambda e: e["terminals"],
        "truncated": timeouts,
        "done": last,
        "next": lambda e: e["observations"][1:],
        "is_step": lambda e: np.ones(len(e["actions"]), bool),
    }
    rows = {name: np.concatenate([(pad or np.array)(f(e)) for e in episodes]) for name, f in columns.items()}
    return rows | {"state": np.concatenate([e["observations"][: None if pad else -1] for e in episodes])}


def stored(names, rows):
    return {name: rows[own] for name, own in names.items()}


def as_environments(environments):
    return {name: np.stack([rows[name] for rows in environments], axis=1) for name in environments[0]}


def assert_transitions(arrays, environments, names=("observations", "rewards"), lost=0):
    """`lost` steps have no next observation stored, and so are not served."""
    rows = {name: np.concatenate([one[name] for one in environments]) for name in environments[0]}
    where = {state.tobytes(): row for row, state in enumerate(rows["state"]) if rows["is_step"][row]}
    batch = next(iter(rlstats.Loader(arrays, 100_000, n_step=1)))
    served = [where[state.tobytes()] for state in batch[names[0]]]
    assert len(served) == len(where) - lost
    assert np.array_equal(batch[names[1]].ravel(), rows["reward"][served])
    assert np.array_equal(batch["terminals"], rows["terminated"][served])
    goes_on = ~batch["terminals"]
    assert np.array_equal(batch[f"next_{names[0]}"].reshape(-1, 3)[goes_on], rows["next"][served][goes_on])


@pytest.mark.parametrize(
    "names",
    [
        "_meta/obs _meta/rew _meta/obs_next _meta/act _meta/terminated _meta/truncated _meta/done",
        "observation next/reward next/observation action next/terminated next/truncated next/done",
        "obs rewards new_obs actions terminateds truncateds",
        "ant_state ant_reward ant_next_state ant_action ant_terminated",
    ],
    ids=["Tianshou", "TorchRL", "RLlib", "prefixed"],
)
def test_other_names(names):
    rows, meanings = recorded(0), ["state", "reward", "next", "action", "terminated", "truncated", "done"]
    assert_transitions(stored(dict(zip(names.split(), meanings, strict=False)), rows), [rows], names.split())


def test_not_dones_that_include_the_time_limit():
    rows, names = (
        recorded(0),
        {"obses": "state", "rewards": "reward", "next_obses": "next", "actions": "action"},
    )
    assert_transitions(stored(names, rows) | {"not_dones": 1.0 - rows["done"][:, None]}, [rows], list(names))


GYMNASIUM = {"observations": "state", "actions": "action", "rewards": "reward"}
GYMNASIUM |= {"terminations": "terminated", "truncations": "truncated"}


@pytest.mark.parametrize("count", [1, 3])
def test_a_vector_buffer_that_was_never_filled(count):
    environments = [recorded(seed) for seed in range(count)]
    arrays = stored(GYMNASIUM | {"next_observations": "next"}, as_environments(environments))
    filled = len(arrays["rewards"])
    arrays = {name: np.concatenate([values, np.zeros_like(values[:90])]) for name, values in arrays.items()}
    assert_transitions(arrays | {"pos": np.array(filled)}, environments)
    assert rlstats.fit(arrays)["observations"].rows == count * filled


@pytest.mark.parametrize("count", [1, 3])
def test_a_vector_environment_that_resets_on_the_next_step(count):
    environments = [recorded(seed, pad=after) for seed in range(count)]
    arrays = stored(GYMNASIUM, as_environments(environments))
    # The action of a step that only resets is whatever the policy gave.
    assert_transitions(arrays | {"actions": arrays["actions"] + 0.5}, environments)


def test_a_rollout_that_keeps_the_observations_after_its_last_step(tmp_path):
    environments = [recorded(seed) for seed in range(3)]
    arrays = stored(GYMNASIUM, as_environments(environments))
    arrays["observations"] = np.concatenate([arrays["observations"], arrays["observations"][:1]])
    assert_transitions(arrays, environments, lost=sum(one["truncated"].sum() for one in environments))
    stats = rlstats.fit(arrays)
    rlstats.apply(arrays, stats, tmp_path / "copy.h5", format="hdf5")
    with h5py.File(tmp_path / "copy.h5") as file:
        assert np.array_equal(file["observations"], stats.normalizer("observations")(arrays["observations"]))


@pytest.mark.parametrize(
    ("flag", "lengths", "answer"),
    [("terminals", [LIMIT] * 4, "time_limit=50"), ("d", [LIMIT, 9, 20, 31], "terminations='d'")],
)
def test_flags_that_may_or_may_not_terminate_are_asked_about(flag, lengths, answer):
    rows = recorded(0, lengths)
    arrays = stored({"observations": "state", "actions": "action", "rewards": "reward", flag: "done"}, rows)
    assert rlstats.fit(arrays).episodes["length"].rows == 4
    with pytest.raises(rlstats.RlstatsError, match=answer):
        rlstats.Loader(arrays, n_step=1)
    assert not rlstats.Loader(arrays, n_step=1, roles={flag: "timeout"}).sample()["terminals"].any()
