"""robomimic's layout: a group `data/demo_N` for each episode, and the splits as lists in `mask`."""

from __future__ import annotations

import json

import numpy as np

from rlstats.describe.purposes import Purpose
from rlstats.writers.recording import Recording, Target, Work
from rlstats.writers.trees import Tree, write_trees

# The training script reads these even if it evaluates in no environment. Type 2 is Gym.
_NO_ENVIRONMENT = json.dumps({"env_name": "", "type": 2, "env_kwargs": {}})


def _name(field: Purpose) -> str:
    if field.role == "observation":
        return f"obs/{field.key.replace('/', '_')}"
    if field.role == "action":
        return "actions" if field.is_main else f"action_dict/{field.key}"
    return "rewards" if field.role == "reward" and field.is_main else field.key


def _adapt(recording: Recording) -> None:
    actions = recording.require("actions", "action", ROBOMIMIC)
    if not actions.row_shape:  # robomimic's loader wants two axes.
        recording.change(actions, row_shape=(1,), read=lambda *steps: actions.read(*steps)[:, None])


def _write(recording: Recording, work: Work) -> None:
    lengths, extras = recording.kept.lengths.tolist(), recording.take_extras()
    tree = Tree(work.stage.output, range(len(lengths)), lambda name, episode: f"data/demo_{episode}/{name}")
    tree.attributes["data"] = {"env_args": _NO_ENVIRONMENT} | extras.attributes | {"total": sum(lengths)}
    tree.arrays = extras.arrays
    for episode, steps in enumerate(lengths):
        own = recording.take_extras(episode)
        tree.attributes[f"data/demo_{episode}"] = own.attributes | {"num_samples": steps}
        tree.arrays |= {tree.path_of(name, episode): values for name, values in own.arrays.items()}
    for name, members in recording.splits.items():
        tree.arrays[f"mask/{name}"] = np.array([f"demo_{episode}" for episode in sorted(members)], "S")
    recording.splits = {}
    write_trees(recording, work, [tree])


ROBOMIMIC = Target("robomimic", "robomimic", ("hdf5", "zarr"), _name, ("dones", "timeouts"), _adapt, _write)
