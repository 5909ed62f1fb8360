"""Roll out Gymnasium's Pendulum-v1 and store it as a D4RL-style file and as a Zarr replay buffer.

The policy is a noisy swing-up controller whose noise grows from episode to episode, so returns vary.
Run it with the `gymnasium` extra installed: python sample_data/make_sample_data.py [FOLDER]
"""

import sys
from pathlib import Path

import gymnasium
import h5py
import numpy as np
import zarr
from numcodecs import Blosc

SEED, EPISODES = 2024, 40
KEYS = ("observations", "actions", "rewards", "next_observations", "terminals", "timeouts")


def swing_up(observation: np.ndarray) -> float:
    cosine, sine, speed = observation
    if cosine > 0.85:
        return -10.0 * np.arctan2(sine, cosine) - 2.0 * speed
    energy = speed**2 / 2 + 15.0 * (cosine - 1)
    return -0.5 * energy * speed


def roll_out() -> dict[str, np.ndarray]:
    random, environment, steps = np.random.default_rng(SEED), gymnasium.make("Pendulum-v1"), []
    for episode in range(EPISODES):
        observation, over = environment.reset(seed=SEED + episode)[0], False
        while not over:
            torque = np.clip(swing_up(observation), -2, 2) + random.normal(0, 0.2 + episode / 16)
            action = np.clip([torque], -2, 2).astype(np.float32)
            following, reward, terminated, truncated, _ = environment.step(action)
            steps.append((observation, action, np.float32(reward), following, terminated, truncated))
            observation, over = following, terminated or truncated
    return {key: np.array(column) for key, column in zip(KEYS, zip(*steps, strict=True), strict=True)}


def write(folder: Path) -> None:
    data = roll_out()
    with h5py.File(folder / "pendulum.hdf5", "w") as file:
        for key, values in data.items():
            file.create_dataset(key, data=values, compression="gzip")
    arrays = {"data/state": "observations", "data/action": "actions", "data/reward": "rewards"}
    buffer = {path: data[key] for path, key in arrays.items()}
    buffer["meta/episode_ends"] = np.flatnonzero(data["terminals"] | data["timeouts"]) + 1
    root = zarr.open_group(folder / "pendulum.zarr", mode="w", zarr_format=2)
    for path, values in buffer.items():
        chunks = (min(len(values), 4000), *values.shape[1:])
        root.create_array(path, data=values, chunks=chunks, compressors=Blosc("lz4", 5))


if __name__ == "__main__":
    write(Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).parent)
