"""Layouts that hold all episodes end to end in each array."""

from __future__ import annotations

import math

from rlstats.datasets.layout import Layout, Part, never
from rlstats.describe.flat_arrays import D4RL_STATIC
from rlstats.describe.roles import END_FLAGS, START_FLAGS, role_by_name
from rlstats.storage.base import Array, Store


def _is_setting(array: Array) -> bool:
    """A scalar, such as `timeout = 1000`, is no flag."""
    return not array.spec.shape and not array.spec.problem


def _is_d4rl(store: Store, names: list[str]) -> bool:
    roles = {role_by_name(name) for name in names}
    flags = [name for name in names if name.lower() in END_FLAGS | START_FLAGS]
    flags = [name for name in flags if not any(map(_is_setting, store.arrays(name)))]
    if not roles & {"observation", "action", "reward"} or not (
        flags or roles >= {"observation", "action", "reward"}
    ):
        return False
    # Arrays shaped (episode, step, ...) have the same names, but a row of theirs is no step.
    scalars = flags or [name for name in names if role_by_name(name) == "reward"]
    specs = [array.spec for name in scalars for array in store.arrays(name)]
    return all(spec.problem or (spec.shape and math.prod(spec.shape[1:]) == 1) for spec in specs)


D4RL = Layout("d4rl", _is_d4rl, boundary="one file each", static=D4RL_STATIC)
# Its rule comes from the evidence in each file.
FLAT = Layout("flat", never, boundary="one file each", static=D4RL_STATIC, inferred=True)


def _replay_role(name: str) -> str | None:
    if name.lower() in ("timestamp", "timestamps", "stage"):
        return "info"
    return role_by_name(name) or ("action" if "action" in name.lower() else "observation")


# Of diffusion-policy and UMI.
REPLAY_BUFFER = Layout(
    "replay-buffer",
    lambda store, names: "data" in names and "episode_ends" in store.members("meta"),
    lambda store: [Part("", ("data", "meta"))],
    lambda part, path: path.removeprefix("data/"),
    rule=lambda fields: "ends:meta/episode_ends",
    static=("meta/",),
    role=_replay_role,
    owner="diffusion-policy",
    holds_only_steps=True,
)

PLAIN = Layout("plain", lambda store, names: True, boundary="none known", stepped=False)
