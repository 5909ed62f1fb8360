"""Small datasets in each layout, written with h5py and zarr as their owners write them."""

import json
from pathlib import Path

import h5py
import numpy as np
import zarr


def make_episodes(lengths=(5, 3, 8, 1, 4, 6, 2, 7, 3, 5, 9, 4), seed=0, width=3):
    """More than ten by default, so that a lexical order would show. `observations` has T+1 rows."""
    random = np.random.default_rng(seed)
    return [
        {
            "observations": random.normal(10 + number, 2, (steps + 1, width)).astype(np.float32),
            "actions": random.uniform(-1, 1, (steps, 2)).astype(np.float32),
            "rewards": random.normal(0, 1, steps).astype(np.float32),
        }
        for number, steps in enumerate(lengths)
    ]


def joined(episodes, key, rows=slice(None)):
    return np.concatenate([episode[key][rows] for episode in episodes])


def last_step(episode):
    return np.arange(len(episode["actions"])) == len(episode["actions"]) - 1


def write_hdf5(path, arrays, **options):
    with h5py.File(path, "w") as file:
        for name, values in arrays.items():
            file.create_dataset(name, data=values, **(options if np.ndim(values) and np.size(values) else {}))
    return Path(path)


def write_zarr(path, arrays, zarr_format=2, **options):
    root = zarr.open_group(path, mode="w", zarr_format=zarr_format)
    for name, values in arrays.items():
        root.create_array(name, data=np.asarray(values), **options)
    return Path(path)


def flat_arrays(episodes):
    ends = [last_step(episode) for episode in episodes]
    return {
        "observations": joined(episodes, "observations", slice(-1)),
        "next_observations": joined(episodes, "observations", slice(1, None)),
        "actions": joined(episodes, "actions"),
        "rewards": joined(episodes, "rewards"),
        "terminals": np.concatenate([end & (number % 2 == 0) for number, end in enumerate(ends)]),
        "timeouts": np.concatenate([end & (number % 2 == 1) for number, end in enumerate(ends)]),
    }


def write_d4rl(path, episodes, **options):
    extras = {"metadata/policy/weight": np.ones((4, 3), np.float32), "metadata/iteration": 7}
    return write_hdf5(path, flat_arrays(episodes) | extras, **options)


def write_d3rlpy_v1(path, episodes):
    arrays = flat_arrays(episodes)
    ends = arrays.pop("timeouts") | arrays["terminals"]
    doubled = (ends | np.roll(ends, -1)).astype(np.float32)
    del arrays["next_observations"]
    return write_hdf5(path, arrays | {"terminals": doubled, "episode_terminals": ends.astype(np.float32)})


def write_d3rlpy(path, episodes):
    arrays = {"columns": np.array([b"observations", b"actions", b"rewards", b"terminated"]), "version": "2.1"}
    for number, episode in enumerate(episodes):
        arrays[f"observations_{number}"] = episode["observations"][:-1]
        arrays[f"actions_{number}"] = episode["actions"]
        arrays[f"rewards_{number}"] = episode["rewards"][:, None]
        arrays[f"terminated_{number}"] = True
    return write_hdf5(path, arrays | {"num_episodes": len(episodes)})


def write_minari(folder, episodes):
    data = Path(folder) / "data"
    data.mkdir(parents=True)
    with h5py.File(data / "main_data.hdf5", "w", track_order=True) as file:
        for number, episode in enumerate(episodes):
            group = file.create_group(f"episode_{number}")
            group.attrs.update(id=number, total_steps=len(episode["actions"]))
            flags = {"terminations": last_step(episode), "truncations": np.zeros_like(last_step(episode))}
            for name, values in (episode | flags).items():
                group.create_dataset(name, data=values, chunks=True, maxshape=(None, *values.shape[1:]))
    steps = sum(len(episode["actions"]) for episode in episodes)
    (data / "metadata.json").write_text(json.dumps({"total_episodes": len(episodes), "total_steps": steps}))
    return Path(folder)


def write_robomimic(path, episodes, **options):
    arrays = {"mask/train": np.array([b"demo_0", b"demo_2"]), "mask/valid": np.array([b"demo_1"])}
    for number, episode in enumerate(episodes):
        steps = len(episode["actions"])
        demo = {
            "obs/eef_pos": episode["observations"][:-1],
            "next_obs/eef_pos": episode["observations"][1:],
            "obs/agentview_image": np.random.default_rng(number).integers(0, 256, (steps, 6, 5, 3), np.uint8),
            "actions": episode["actions"],
            "rewards": episode["rewards"],
            "dones": np.ones(steps, np.int64),
            "states": np.full((steps, 2), float(number)),
        }
        arrays |= {f"data/demo_{number}/{name}": values for name, values in demo.items()}
    return write_hdf5(path, arrays, **options)


def write_maniskill(path, episodes):
    arrays = {}
    for number, episode in enumerate(episodes):
        trajectory = {
            "obs": episode["observations"],
            "actions": episode["actions"],
            "rewards": episode["rewards"],
        }
        trajectory |= {"terminated": last_step(episode), "truncated": last_step(episode)}
        arrays |= {f"traj_{number}/{name}": values for name, values in trajectory.items()}
    listed = [{"episode_id": number} for number in range(len(episodes))]
    Path(path).with_suffix(".json").write_text(json.dumps({"episodes": listed}))
    return write_hdf5(path, arrays)


def write_act(folder, episodes, **options):
    Path(folder).mkdir(exist_ok=True)
    for number, episode in enumerate(episodes):
        images = np.full((len(episode["actions"]), 6, 5, 3), number % 256, np.uint8)
        arrays = {"observations/qpos": episode["observations"][:-1], "observations/images/top": images}
        write_hdf5(
            Path(folder) / f"episode_{number}.hdf5", arrays | {"action": episode["actions"]}, **options
        )
    return Path(folder)


def write_replay_buffer(path, episodes, **options):
    arrays = {
        "data/state": joined(episodes, "observations", slice(-1)),
        "data/action": joined(episodes, "actions"),
        "meta/episode_ends": np.cumsum([len(episode["actions"]) for episode in episodes]),
    }
    return write_zarr(path, arrays, **options)


# layout: its writer, its observation field, and whether that keeps the final observation
LAYOUTS = {
    "d4rl": (write_d4rl, "observations", False),
    "d3rlpy-v1": (write_d3rlpy_v1, "observations", False),
    "d3rlpy": (write_d3rlpy, "observations", False),
    "minari": (write_minari, "observations", True),
    "robomimic": (write_robomimic, "obs/eef_pos", False),
    "maniskill": (write_maniskill, "obs", True),
    "act": (write_act, "observations/qpos", False),
    "replay-buffer": (write_replay_buffer, "state", False),
}
