"""Make the sample data. Every run gives the same numbers.

Run it with the `gymnasium` and `video` extras installed: python sample_data/make_sample_data.py [FOLDER]

`pendulum.hdf5` and `pendulum.zarr` hold Gymnasium's Pendulum-v1, as a D4RL-style file and as a replay buffer.
The policy is a noisy swing-up controller whose noise grows from episode to episode, so returns vary.

`arm/` holds 20 episodes in which the arm of `toy_arm.py` brings a block to a mat, stored as ALOHA's recorder
stores them. `arm.rlstats.json` gives the names of the joints and the frame rate. Four episodes have a defect:

- In episode 3 the arm rests for three seconds before it starts.
- In episode 7 the joints are in degrees instead of radians.
- In episode 12 the camera freezes at step 15.
- Episode 16 is aborted after 12 steps.
"""

import io
import json
import sys
from pathlib import Path

import gymnasium
import h5py
import numpy as np
import zarr
from numcodecs import Blosc
from PIL import Image
from toy_arm import FPS, JOINTS, MAT, ToyArm, joints_for

SEED, EPISODES = 2024, 40
KEYS = ("observations", "actions", "rewards", "next_observations", "terminals", "timeouts")
ARM_EPISODES = 20
IDLE_START, IN_DEGREES, FROZEN_CAMERA, ABORTED = 3, 7, 12, 16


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


def write_pendulum(folder: Path) -> None:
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


def demonstration(arm: ToyArm, rest: int) -> np.ndarray:
    """Return the actions of an operator who rests, reaches, grasps, carries the block and lets it go."""
    at_block, at_mat = joints_for(arm.block), joints_for(MAT + complex(*arm.random.normal(0, 1.5, 2)))
    poses = [arm.qpos, [*at_block, 1.0], [*at_block, 0.2], [*at_mat, 0.2], [*at_mat, 1.0]]
    lengths = np.round(np.array([22, 7, 18, 7]) * arm.random.uniform(0.8, 1.25)).astype(int)
    moves = []
    for start, end, length in zip(poses[:-1], poses[1:], lengths, strict=True):
        progress = np.sin(np.linspace(0, np.pi / 2, length + 1)[1:, None]) ** 2
        moves.append(start + progress * np.subtract(end, start))
    path = np.concatenate(moves)
    time = np.arange(len(path))[:, None] / FPS
    path[:, :3] += 0.012 * np.sin(2 * np.pi * arm.random.uniform(0.3, 1.0, 3) * time)
    path += arm.random.normal(0, 0.001, path.shape)
    return np.concatenate([np.tile(arm.qpos, (rest, 1)), path]).astype(np.float32)


def as_jpeg(frame: np.ndarray) -> bytes:
    """Encode a frame as ALOHA's recorder does, which exchanges red and blue."""
    file = io.BytesIO()
    Image.fromarray(frame[..., ::-1]).save(file, "JPEG", quality=72, optimize=True)
    return file.getvalue()


def write_arm_episode(path: Path, number: int) -> None:
    arm = ToyArm(SEED + number)
    actions = demonstration(arm, rest=3 * FPS if number == IDLE_START else 0)
    if number == ABORTED:
        actions = actions[:12]
    positions, frames = [], []
    for action in actions:
        position, frame = arm.observe()
        positions.append(position)
        frames.append(frames[-1] if number == FROZEN_CAMERA and len(frames) > 15 else as_jpeg(frame))
        arm.send(action)
    assert arm.succeeded or number == ABORTED
    units = np.array([180 / np.pi] * 3 + [1] if number == IN_DEGREES else [1] * 4, np.float32)
    longest = max(map(len, frames))
    padded = np.array([np.frombuffer(frame.ljust(longest, b"\0"), np.uint8) for frame in frames])
    with h5py.File(path, "w") as file:
        file.attrs["sim"], file.attrs["compress"] = True, True
        file["observations/qpos"] = np.array(positions) * units
        file.create_dataset("observations/images/top", data=padded, chunks=(1, longest))
        file["action"] = actions * units
        file["compress_len"] = np.array([[len(frame) for frame in frames]], np.float32)


def write_arm(folder: Path) -> None:
    (folder / "arm").mkdir(exist_ok=True)
    for number in range(ARM_EPISODES):
        write_arm_episode(folder / "arm" / f"episode_{number}.hdf5", number)
    fields = {name: {"columns": JOINTS} for name in ("observations/qpos", "action")}
    description = {"format": "rlstats-description", "version": 1, "fps": FPS, "fields": fields}
    (folder / "arm.rlstats.json").write_text(json.dumps(description, indent=2) + "\n")


if __name__ == "__main__":
    target = Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).parent
    write_pendulum(target)
    write_arm(target)
