"""Layouts with a group, or a file, for each episode."""

from __future__ import annotations

from rlstats.datasets.layout import Layout
from rlstats.describe.layouts.patterns import DIGITS, EpisodePattern, grouped
from rlstats.storage.sidecars import maniskill_sidecar, minari_sidecar

MINARI = grouped("minari", "episode_", sidecar=minari_sidecar, owner="Minari")

MANISKILL = grouped("maniskill", "traj_", sidecar=maniskill_sidecar, owner="ManiSkill")

# Also LIBERO and Isaac Lab. Their `dones` mark success, not the end, and `states` is the simulator's.
ROBOMIMIC = grouped(
    "robomimic",
    "data/demo_",
    static=("initial_state/",),
    role=lambda name: "info" if name.partition("/")[0] == "states" else None,
    strays=EpisodePattern("data/demo_{episode}", DIGITS).strays,
    owner="robomimic",
    holds_only_steps=True,
)

ACT = Layout(
    "act",
    lambda store, names: "action" in names and "qpos" in store.members("observations"),
    boundary="one file each",
    static=("compress_len",),
    role=lambda name: "action" if name == "base_action" else None,
    owner="ALOHA",
    holds_only_steps=True,
)
