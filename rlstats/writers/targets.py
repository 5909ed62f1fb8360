"""Every layout that can be written, and which of them, in which format, an output gets.

Minari and LeRobot, which have metadata beside their arrays, have modules of their own.
"""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rlstats.datasets.dataset import Dataset
from rlstats.datasets.names import stored_info
from rlstats.describe.purposes import Purpose
from rlstats.errors import UsageError, some
from rlstats.storage.registry import FORMATS, writable
from rlstats.writers.lerobot import LEROBOT, LEROBOT_V2
from rlstats.writers.minari import MINARI
from rlstats.writers.recording import Recording, Target, Work
from rlstats.writers.trees import Tree, write_trees

_FLAGS = ("terminals", "timeouts")
# robomimic's training script reads these even if it evaluates in no environment. Type 2 is Gym.
_NO_ENVIRONMENT = json.dumps({"env_name": "", "type": 2, "env_kwargs": {}})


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
    _stack_episode_arrays(recording, "metadata/", "/")


def _stack_episode_arrays(recording: Recording, group: str, separator: str) -> None:
    """Give each small array that all episodes have a row for each, and put all small arrays in one group."""
    own, whole = [extras.arrays for extras in recording.episode_extras], recording.extras.arrays
    for name, first in list(own[0].items()):
        if name not in whole and all(name in one and one[name].shape == first.shape for one in own):
            whole[name] = np.stack([one.pop(name) for one in own])
    recording.extras.arrays = placed = dict[str, NDArray[Any]]()
    for name, values in whole.items():
        if (path := group + name.removeprefix(group).replace("/", separator)) in placed:
            recording.losses.append(f"{name}: another small array is stored at {path}.")
        placed.setdefault(path, values)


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
    _stack_episode_arrays(recording, "meta/", "_")
    recording.extras.arrays["meta/episode_ends"] = np.cumsum(recording.kept.lengths)


D4RL = Target("D4RL", "d4rl", ("hdf5", "zarr"), _d4rl_name, _FLAGS, _adapt_to_d4rl, _write_flat, True)
REPLAY_BUFFER = Target(
    "a replay buffer",
    "replay-buffer",
    ("zarr", "hdf5"),
    _buffer_name,
    _FLAGS,
    _adapt_to_buffer,
    lambda recording, work: _write_flat(recording, work, "data/"),
)


def _robomimic_name(field: Purpose) -> str:
    return f"obs/{field.key.replace('/', '_')}" if field.role == "observation" else _d4rl_name(field)


def _adapt_to_robomimic(recording: Recording) -> None:
    actions = recording.require("actions", "action", ROBOMIMIC)
    if not actions.row_shape:  # robomimic's loader wants two axes.
        recording.change(actions, row_shape=(1,), read=lambda *steps: actions.read(*steps)[:, None])


def _write_robomimic(recording: Recording, work: Work) -> None:
    """Write a group `data/demo_N` for each episode, and the splits as lists in `mask`."""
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


ROBOMIMIC = Target(
    "robomimic",
    "robomimic",
    ("hdf5", "zarr"),
    _robomimic_name,
    ("dones", "timeouts"),
    _adapt_to_robomimic,
    _write_robomimic,
)


def _act_name(field: Purpose) -> str:
    if field.role == "observation":
        key = field.key.replace("/", "_")
        return f"observations/{'images/' + key if field.is_camera else 'qpos' if field.is_main else key}"
    return field.role if field.role in ("action", "reward") and field.is_main else field.key


def _adapt_to_act(recording: Recording) -> None:
    recording.require("action", "action", ACT)
    recording.require("observations/qpos", "observation", ACT)
    kept, cameras = recording.kept, sum(column.kind == "pictures" for column in recording.columns.values())
    for own, first, stop in zip(recording.episode_extras, kept.first, kept.stop, strict=True):
        # It has the bytes of each frame, and does not say which of its rows is which camera.
        if (sizes := own.arrays.pop("compress_len", None)) is not None and sizes.shape[:1] == (cameras,):
            own.arrays["compress_len"] = sizes[..., first : stop : kept.every]


def _write_act(recording: Recording, work: Work) -> None:
    """Write ALOHA's layout, which ACT trains on: a file `episode_N.hdf5` for each episode."""
    is_compressed = any(column.kind == "pictures" for column in recording.columns.values())
    shared, recording.extras.attributes = recording.extras.attributes, {}
    trees = []
    for episode in range(len(recording.kept)):
        own, file = recording.take_extras(episode), work.stage.output / f"episode_{episode}.hdf5"
        attributes = {"sim": False} | shared | own.attributes | {"compress": is_compressed}
        trees.append(
            Tree(file, range(episode, episode + 1), lambda name, _: name, True, {"": attributes}, own.arrays)
        )
    write_trees(recording, work, trees)


ACT = Target("ALOHA", "act", ("hdf5",), _act_name, _FLAGS, _adapt_to_act, _write_act, is_folder=True)
TARGETS = {one.layout: one for one in (D4RL, ROBOMIMIC, REPLAY_BUFFER, ACT, MINARI, LEROBOT)}
TARGETS["lerobot-v2"] = LEROBOT_V2


def stand_in(dataset: Dataset) -> str | None:
    """Return the target to suggest for a dataset whose own layout is not written, or None if it is."""
    return None if dataset.layout.name in (*TARGETS, "flat") else ROBOMIMIC.layout


def own_target(dataset: Dataset) -> str:
    """Return the target that keeps a dataset's layout. Flat arrays under any names are D4RL's."""
    name = "d4rl" if dataset.layout.name == "flat" else dataset.layout.name
    if stand_in(dataset):
        raise UsageError(
            f"{dataset.name} has the {name} layout, which rlstats reads but does not write. Choose one with "
            f"--to: {some(TARGETS)}."
        )
    is_old = name == "lerobot" and str(stored_info(dataset.store(0)).get("codebase_version")).startswith("v2")
    return "lerobot-v2" if is_old else name


def format_of(dataset: Dataset, target: Target, output: Path, asked: str | None) -> str:
    """Return the format that is asked for, or that the output is named like, or else the most fitting one."""
    named = next((row.name for row in FORMATS.values() if output.name.lower().endswith(row.suffixes)), None)
    if target.is_folder and named:
        raise UsageError(
            f"a copy for {target.title} is a folder. Name it without the ending of {output.name}."
        )
    own = dataset.sources[0].format if dataset.layout.name == target.layout else ""
    for choice in (asked, "zarr" if output.suffix == ".zip" else named):
        if choice and (choice if not (row := writable(choice)) else row.name) not in target.formats:
            raise UsageError(f"{target.title} is written as {' or '.join(target.formats)}, not as {choice}.")
        if choice:
            return own if own.startswith(choice) else choice
    return own if own.startswith(tuple(target.formats)) else target.formats[0]
