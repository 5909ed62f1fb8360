"""Episodes of unequal length, stored just as their owners' writers store them."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

Episode = dict[str, NDArray[Any]]
_POOL_STEPS = 1 << 16


def rollouts(count: int, steps: int = 200) -> Iterator[Episode]:
    """Yield episodes of a quarter to twice `steps`, with a final observation.

    The state moves smoothly at full precision, so gzip takes off a few per cent, as of a simulator's. Actions
    often rest at their limits, and flags are nearly all zero.
    """
    random = np.random.default_rng(0)
    # Drawing is slower than any contender, so episodes are windows of one pool.
    phases = np.arange(_POOL_STEPS)[:, None] * random.uniform(0.02, 0.3, 17) + random.uniform(0, 6, 17)
    states = np.sin(phases) * random.uniform(0.1, 5, 17) + random.normal(0, 0.01, phases.shape)
    actions = np.clip(1.3 * np.cos(phases[:, :6]) + random.normal(0, 0.2, (_POOL_STEPS, 6)), -1, 1)
    actions, rewards = actions.astype(np.float32), 1 + states[:, 0] ** 2
    for length in np.clip(random.gamma(6, steps / 6, count), steps // 4, 2 * steps).astype(int).tolist():
        start = int(random.integers(_POOL_STEPS - length - 1))
        is_last, timed_out = np.arange(length) == length - 1, length == 2 * steps
        yield {
            "observations": states[start : start + length + 1],
            "actions": actions[start : start + length],
            "rewards": rewards[start : start + length],
            "terminations": is_last & (not timed_out),
            "truncations": is_last & timed_out,
        }


def write_minari(folder: Path, count: int, steps: int = 200) -> Path:
    """Make the calls of Minari's `HDF5Storage`: every array is chunked and resizable."""
    (folder / "data").mkdir(parents=True)
    path, total = folder / "data" / "main_data.hdf5", 0
    path.touch()
    with h5py.File(path, "a", track_order=True) as file:
        for number, episode in enumerate(rollouts(count, steps)):
            group, length = file.create_group(f"episode_{number}"), len(episode["rewards"])
            group.attrs.update(id=number, seed=number, total_steps=length)
            for name, values in episode.items():
                group.create_dataset(name, data=values, chunks=True, maxshape=(None, *values.shape[1:]))
            group.create_group("infos")
            rewards, total = episode["rewards"], total + length
            summary = {"sum": np.sum, "mean": np.mean, "std": np.std, "max": np.max, "min": np.min}
            group.attrs.update({f"rewards_{name}": reduce(rewards) for name, reduce in summary.items()})
    path.with_name("metadata.json").write_text(json.dumps({"total_episodes": count, "total_steps": total}))
    os.sync()
    return path


def write_robomimic(path: Path, count: int, steps: int = 200) -> Path:
    """Make the calls of robomimic's `dataset_states_to_obs.py --compress`, which gzips the observations."""
    with h5py.File(path, "w") as file:
        data = file.create_group("data")
        for number, episode in enumerate(rollouts(count, steps)):
            group, states = data.create_group(f"demo_{number}"), episode["observations"]
            group["actions"], group["states"] = episode["actions"].astype(np.float64), states[:-1]
            group["rewards"], group["dones"] = episode["rewards"], episode["terminations"].astype(np.int64)
            for name, columns in (("object", slice(10)), ("robot0_joint_pos", slice(10, None))):
                group.create_dataset(f"obs/{name}", data=states[:-1, columns], compression="gzip")
                group.create_dataset(f"next_obs/{name}", data=states[1:, columns], compression="gzip")
            group.attrs.update(num_samples=len(states) - 1, model_file="<mujoco/>")
        data.attrs["env_args"] = json.dumps({"env_name": "Lift", "type": 1, "env_kwargs": {}})
    os.sync()
    return path


def write_act_files(folder: Path, count: int, steps: int = 200) -> Path:
    """Write an HDF5 file for each episode, as ACT's recorder does."""
    folder.mkdir()
    for number, episode in enumerate(rollouts(count, steps)):
        states = episode["observations"].astype(np.float32)
        with h5py.File(folder / f"episode_{number}.hdf5", "w") as file:
            file.attrs["sim"] = True
            file["observations/qpos"], file["observations/qvel"] = (
                states[:-1, :14],
                np.diff(states, axis=0)[:, :14],
            )
            file["action"] = states[1:, :14]
    os.sync()
    return folder


def write_npz_files(folder: Path, count: int, steps: int = 200, *, compressed: bool = True) -> Path:
    """Write an .npz file for each episode, as recording scripts do."""
    folder.mkdir()
    save: Any = np.savez_compressed if compressed else np.savez
    for number, episode in enumerate(rollouts(count, steps)):
        episode["observations"] = episode["observations"][:-1].astype(np.float32)
        save(folder / f"episode_{number}.npz", **episode)
    os.sync()
    return folder
