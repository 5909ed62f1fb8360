"""What well-known writers mean by their names. Each row says whose convention it is."""

from __future__ import annotations

from typing import NamedTuple

from rlstats.aliases import Ints
from rlstats.datasets.dataset import Dataset


class Flag(NamedTuple):
    signal: str
    """What it marks: terminal, timeout, done (either of those), alive (0 at a termination), last or start."""
    source: str


FLAGS = {
    **dict.fromkeys(("terminals", "terminal"), Flag("terminal", "D4RL")),
    **dict.fromkeys(("terminations", "terminated"), Flag("terminal", "Gymnasium")),
    "terminateds": Flag("terminal", "RLlib"),
    "truncateds": Flag("timeout", "RLlib"),
    "is_terminal": Flag("terminal", "RLDS"),
    **dict.fromkeys(("timeouts", "timeout"), Flag("timeout", "D4RL")),
    **dict.fromkeys(("truncations", "truncated"), Flag("timeout", "Gymnasium")),
    "timelimit.truncated": Flag("timeout", "Gym's TimeLimit wrapper"),
    **dict.fromkeys(("dones", "done"), Flag("done", "Gym")),
    **dict.fromkeys(("not_done", "not_dones"), Flag("alive", "TD3's replay buffer")),
    "dones_float": Flag("last", "jaxrl"),
    "is_last": Flag("last", "RLDS"),
    "episode_terminals": Flag("last", "d3rlpy"),
    "episode_starts": Flag("start", "Stable Baselines"),
    "is_first": Flag("start", "RLDS"),
}
BOOTSTRAP_MASKS = ("masks", "mask")
"""In jaxrl, RLPD and OGBench these are 0 where the value is not bootstrapped, and flags only end episodes."""
TIME_STEP_FIELDS = ("is_first", "is_last", "step_type", "discount")
"""RLDS, Dreamer and dm_env store a row for each observation, the final one too, with some of these."""
BUFFER_SIZES = ("size", "crt_size", "current_size", "num_in_buffer")
BUFFER_POINTERS = ("ptr", "pos", "idx", "top", "pointer", "insert_index")
"""Replay buffers keep how many rows they have filled, and the row that they write next."""

_OGBENCH = {"observations", "actions", "terminals"}
_OGBENCH_STATES = {"qpos", "qvel", "button_states"}


def is_ogbench(dataset: Dataset, episodes: Ints) -> bool:
    """Return whether the arrays are those that `ogbench.utils.load_dataset` reads as T+1 rows an episode."""
    names, lengths = (
        {n for n, field in dataset.fields.items() if field.per_step},
        dataset.episodes.length[episodes],
    )
    if not _OGBENCH <= names <= _OGBENCH | _OGBENCH_STATES:
        return False
    return "qpos" in names or (len(lengths) > 1 and lengths.min() == lengths.max() > 1)
