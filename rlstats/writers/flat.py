"""The layouts whose arrays run through all episodes: D4RL's, and the replay buffer of diffusion-policy."""

from __future__ import annotations

import numpy as np

from rlstats.describe.purposes import Purpose
from rlstats.writers.recording import Recording, Target, Work
from rlstats.writers.trees import Tree, write_trees


def _d4rl_name(field: Purpose) -> str:
    if field.role == "observation":
        return "observations" if field.is_alone else f"observations/{field.key}"
    if field.role == "action":
        return "actions" if field.is_main else f"action_dict/{field.key}"
    return "rewards" if field.role == "reward" and field.is_main else field.key


def _adapt_to_d4rl(recording: Recording) -> None:
    """Where a goal's flag is set within episodes, as in antmaze, `timeouts` alone must end them all."""
    kept, terminals, timeouts = recording.kept, *(recording.columns[name] for name in D4RL.flags)
    ends = recording.rows(terminals).ends - 1
    blocks = recording.blocks(terminals)
    flagged = (np.flatnonzero(recording.read(terminals, rows)) + rows.start for rows in blocks)
    is_within = any(not np.isin(rows, ends).all() for rows in flagged)
    if is_within:
        recording.change(timeouts, read=lambda *steps: kept.is_last(*steps).astype(timeouts.dtype))
    recording.stated["episode_ends"] = "timeouts" if is_within else "terminals+timeouts"
    _stack_episode_arrays(recording, "metadata/")


def _stack_episode_arrays(recording: Recording, group: str) -> None:
    """Give each small array that all episodes have a row for each, and put all small arrays in one group."""
    own, whole = [extras.arrays for extras in recording.episode_extras], recording.extras.arrays
    for name, first in list(own[0].items()):
        if name not in whole and all(name in one and one[name].shape == first.shape for one in own):
            whole[name] = np.stack([one.pop(name) for one in own])
    recording.extras.arrays = {group + name.removeprefix(group): values for name, values in whole.items()}


def _write_flat(recording: Recording, work: Work, group: str = "") -> None:
    everything, extras = range(len(recording.kept)), recording.take_extras()
    attributes = {"": extras.attributes}
    tree = Tree(work.stage.output, everything, lambda name, _: group + name, True, attributes, extras.arrays)
    write_trees(recording, work, [tree])


def _buffer_name(field: Purpose) -> str:
    main = {"observation": "state", "action": "action", "reward": "reward"}.get(field.role)
    # diffusion-policy takes every member of the group `data` for an array.
    return main if main and field.is_main else field.key.replace("/", "_")


def _adapt_to_buffer(recording: Recording) -> None:
    _stack_episode_arrays(recording, "meta/")
    arrays = {
        f"meta/{name[5:].replace('/', '_')}": values for name, values in recording.extras.arrays.items()
    }
    recording.extras.arrays = arrays | {"meta/episode_ends": np.cumsum(recording.kept.lengths)}


D4RL = Target(
    "D4RL", "d4rl", ("hdf5", "zarr"), _d4rl_name, ("terminals", "timeouts"), _adapt_to_d4rl, _write_flat, True
)
REPLAY_BUFFER = Target(
    "a replay buffer",
    "replay-buffer",
    ("zarr", "hdf5"),
    _buffer_name,
    ("terminals", "timeouts"),
    _adapt_to_buffer,
    lambda recording, work: _write_flat(recording, work, "data/"),
)
