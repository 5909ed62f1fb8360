"""A small robot dataset's arrays, and its statistics by NumPy."""

import functools

import numpy as np

from stats.fitted import fitted, stats_of

_RNG = np.random.default_rng(0)
STEPS, EPISODES = 120, 4
POSITION, GRIPPER = _RNG.normal(1, 0.3, (STEPS, 3)), _RNG.integers(0, 2, (STEPS, 1)).astype(float)
STATE = np.hstack([POSITION, GRIPPER])
ACTIONS = np.hstack([_RNG.standard_t(3, (STEPS, 2)), np.full((STEPS, 1), 0.25), GRIPPER])
REWARDS = _RNG.uniform(-1, 3, STEPS)
_ROLES = {
    "obs/position": "observation",
    "obs/gripper": "observation",
    "actions": "action",
    "rewards": "reward",
}
_EPISODES = {
    "length": fitted(np.full(EPISODES, STEPS // EPISODES)),
    "return": fitted(REWARDS.reshape(EPISODES, -1).sum(1)),
}


def flat(**details):
    fields = {"observations": STATE, "actions": ACTIONS, "rewards": REWARDS}
    return stats_of(fields, _ROLES | {"observations": "observation"}, episodes=_EPISODES, **details)


@functools.cache
def nested():
    fields = {"obs/position": POSITION, "obs/gripper": GRIPPER, "actions": ACTIONS, "rewards": REWARDS}
    return stats_of(fields, _ROLES, episodes=_EPISODES)


def described(data, *keys):
    """The named statistics, where q01 and p01 are the 1% quantile."""
    return {
        key: (
            np.quantile(data, int(key[1:]) / 100, axis=0) if key[1].isdigit() else getattr(data, key)(0)
        ).tolist()
        for key in keys
    }


def assert_same(found, expected):
    """Equal keys, shapes and types all the way down, and equal numbers up to rounding."""
    if isinstance(expected, dict):
        assert found.keys() == expected.keys()
        for key in expected:
            assert_same(found[key], expected[key])
    elif expected is None or isinstance(expected, str):
        assert found == expected
    else:
        np.testing.assert_allclose(np.array(found), np.array(expected), rtol=1e-12, atol=1e-15, strict=True)
