"""Layouts with a group, or a file, for each episode."""

from __future__ import annotations

from rlstats.datasets.layouts.base import Layout, is_numbered, numbered_groups
from rlstats.storage.base import Store


def _has_groups(store: Store, names: list[str], prefix: str) -> bool:
    first = next((name for name in names if is_numbered(name, prefix)), None)
    return first is not None and [array.path for array in store.arrays(first) if not array.spec.problem] != [
        first
    ]


MINARI = Layout(
    "minari",
    lambda store, names: _has_groups(store, names, "episode_"),
    lambda store: numbered_groups(store, "", "episode_"),
    boundary="one group each (episode_N)",
)

MANISKILL = Layout(
    "maniskill",
    lambda store, names: _has_groups(store, names, "traj_"),
    lambda store: numbered_groups(store, "", "traj_"),
    boundary="one group each (traj_N)",
)

# Also LIBERO and Isaac Lab. Their `dones` mark success, not the end, and `states` is the simulator's.
ROBOMIMIC = Layout(
    "robomimic",
    lambda store, names: (
        "data" in names and any(is_numbered(name, "demo_") for name in store.members("data"))
    ),
    lambda store: numbered_groups(store, "data", "demo_"),
    boundary="one group each (data/demo_N)",
    static=("initial_state/",),
    role=lambda name: "info" if name.partition("/")[0] == "states" else None,
    strays=lambda store: [f"data/{name}" for name in store.members("data") if not is_numbered(name, "demo_")],
)

ACT = Layout(
    "act",
    lambda store, names: "action" in names and "qpos" in store.members("observations"),
    boundary="one file each",
    static=("compress_len",),
    role=lambda name: "action" if name == "base_action" else None,
)
