"""Seeded recordings of teleoperated robots, and the defects that real ones get, each at three strengths.

`python tests/pipelines/check/teleoperation.py FIRST STOP` prints how many defects
`check` finds, and how many sound episodes it flags, for those seeds.
"""

import io
import json
import sys
import tempfile
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

import rlstats


class Robot(NamedTuple):
    joints: int
    fps: int
    scale: float
    """The unit of its joints, in radians."""
    tick: float
    """The step of its encoders, in radians."""
    jitter: float
    lag: float
    """How many seconds the follower is behind the leader."""
    grip: tuple[float, float]
    """Closed and open."""
    is_delta: bool = False
    reach: float = 0.15
    """How much the places that it reaches for differ between episodes, in radians."""


ROBOTS = {
    "aloha": Robot(12, 50, 1.0, 2 * np.pi / 4096, 1e-3, 0.06, (0.0, 1.0)),
    "robomimic": Robot(3, 20, 0.3, 0.0, 5e-4, 0.08, (0.0, 0.04), is_delta=True),
    "lerobot": Robot(5, 30, 180 / np.pi, 2 * np.pi / 4096, 2e-3, 0.12, (2.0, 45.0), reach=0.3),
}


def minimum_jerk(steps):
    t = np.arange(1, steps + 1)[:, None] / steps
    return t**3 * (10 - 15 * t + 6 * t**2)


def perform(robot, task, rng, speed=1.0, shift=0.0):
    """One pick and place. The operator hesitates, trembles and varies; the follower lags and jitters."""
    home, places = task[0] + rng.normal(0, 0.02, robot.joints), task[1:]
    places = [*(places + rng.normal(0, robot.reach, places.shape)), home + rng.normal(0, 0.05, robot.joints)]
    pace = robot.fps / speed * rng.lognormal(0, 0.12)
    path, grip = [np.tile(home, (rng.integers(1, robot.fps // 3), 1))], []
    for number, place in enumerate(places):
        start = path[-1][-1]
        path.append(start + minimum_jerk(int(pace * rng.uniform(0.7, 1.2))) * (place - start))
        path.append(np.tile(place, (1 + int(pace * rng.exponential(0.08)), 1)))
        grip += [sum(map(len, path))] * (number in (0, 2))
    path = np.concatenate(path)
    time = np.arange(len(path))[:, None] / robot.fps
    is_moving = np.convolve(
        abs(np.diff(path, axis=0, prepend=path[:1])).sum(1) > 0, np.hanning(9) / 4, "same"
    )
    path += (
        0.008
        * is_moving[:, None]
        * np.sin(time * rng.uniform(4, 12, robot.joints) + rng.uniform(0, 6, robot.joints))
    )
    path[:, 2] += shift
    is_open = (np.arange(len(path)) < grip[0]) | (np.arange(len(path)) >= grip[1])
    leader = np.column_stack([path, is_open])
    follower, gain = leader.copy(), min(1, 1 / (robot.lag * robot.fps * rng.uniform(0.9, 1.1)))
    for step in range(1, len(leader)):
        follower[step] = follower[step - 1] + gain * (leader[step - 1] - follower[step - 1])
    follower[:, -1] = np.maximum(follower[:, -1], rng.uniform(0.15, 0.3))  # The fingers stop at the object.

    def measured(values):
        values = values + rng.normal(0, robot.jitter, values.shape)
        values = np.round(values / robot.tick) * robot.tick if robot.tick else values
        return np.column_stack([values[:, :-1] * robot.scale, np.interp(values[:, -1], [0, 1], robot.grip)])

    action = measured(leader)
    if robot.is_delta:
        action = np.column_stack([((leader - follower)[:, :-1] * 4).clip(-1, 1), 1 - 2.0 * is_open])
    return {
        "action": action,
        "state": measured(follower),
        "time": time[:, 0],
        "pose": follower[:, :2] - task[0, :2],
    }


def filmed(episode, rng, light=1.0):
    """Add a noisy camera of 24 by 24 pixels, which sees the arm as a bright spot."""
    x, y = 12 + 6 * episode["pose"].T[:, :, None, None]
    spot = np.exp(-((np.arange(24) - x) ** 2 + (np.arange(24)[:, None] - y) ** 2) / 12)
    scene = (np.array([110, 95, 80]) + 120 * spot[..., None]) * light * rng.normal(1, 0.03)
    return episode | {"frames": (scene + rng.integers(-2, 3, scene.shape)).clip(0, 255).astype("u1")}


def record(robot, count, seed, camera=False, session=0, light=1.0, **manner):
    """Return sound episodes. The seed decides the task, and another session repeats it with other luck."""
    task = np.random.default_rng(seed).uniform(-0.9, 0.9, (4, robot.joints))
    rng = np.random.default_rng([seed, session])
    episodes = [perform(robot, task, rng, **manner) for _ in range(count)]
    return [filmed(one, rng, light) for one in episodes] if camera else episodes


def taken(episode, rows, fps):
    return {key: x[rows] for key, x in episode.items()} | {"time": np.arange(len(rows)) / fps}


class Planter:
    """Each method spoils an episode at a level from 0, the faintest, to 2."""

    def __init__(self, robot, episodes, rng, gripper=-1):
        self.robot, self.episodes, self.rng, self.gripper = robot, episodes, rng, gripper
        self.sides = ("state",) if robot.is_delta else ("action", "state")

    def _rest(self, episode, level, at):
        steps, rest = len(episode["time"]), int([1.5, 3, 6][level] * self.robot.fps)
        rows = np.sort(np.append(np.arange(steps), np.full(rest, at % steps)))
        rested = taken(episode, rows, self.robot.fps)
        for key in self.sides:
            jitter = self.rng.normal(0, self.robot.jitter * self.robot.scale, rested[key][:, :-1].shape)
            rested[key][:, :-1] += jitter * (rows == at % steps)[:, None]
        if self.robot.is_delta:
            rested["action"][rows == at % steps, :-1] = 0
        return rested

    def idle_start(self, episode, level):
        return self._rest(episode, level, 0)

    def idle_end(self, episode, level):
        return self._rest(episode, level, -1)

    def units(self, episode, level):
        factor = np.pi / 180 if self.robot.scale > 10 else 1000 if self.robot.is_delta else 180 / np.pi
        for key in self.sides if level else ("state",):
            episode[key][:, : None if level == 2 else -1] *= factor
        return episode

    def negated(self, episode, level):
        for key in [["action"], ["state"], ["action", "state"]][level]:
            episode[key][:, self.gripper] *= -1
        return episode

    def inverted(self, episode, level):
        for key in [["action"], ["state"], ["action", "state"]][level]:
            ends = [np.median([f(one[key][:, self.gripper]) for one in self.episodes]) for f in (min, max)]
            episode[key][:, self.gripper] = sum(ends) - episode[key][:, self.gripper]
        return episode

    def copy(self, episode, level):
        original = self.episodes[level]
        steps = len(original["time"])
        again = taken(
            original, np.arange(steps // 8, steps - 5) if level == 0 else np.arange(steps), self.robot.fps
        )
        for key in ("action", "state"):
            noise = [0.005, 0.002, 0][level] * np.ptp(again[key], axis=0)
            again[key] = again[key] + noise * self.rng.normal(size=again[key].shape)
        return again

    def aborted(self, episode, level):
        return taken(episode, np.arange(int(len(episode["time"]) * [0.6, 0.4, 0.2][level])), self.robot.fps)

    def late_actions(self, episode, level):
        rows = np.arange(len(episode["time"])) - [2, 5, 10][level]
        return episode | {"action": episode["action"][rows.clip(0)]}

    def _without_frames(self, episode, level):
        state = episode["state"][:, :-1]
        speed = abs(np.diff(state, axis=0) / (np.ptp(state, axis=0).max())).sum(axis=1)[8:-16]
        at = 8 + self.rng.choice(np.flatnonzero(speed > np.median(speed)))
        return np.delete(np.arange(len(state)), slice(at, at + [2, 4, 10][level]))

    def dropped(self, episode, level):
        return taken(episode, self._without_frames(episode, level), self.robot.fps)

    def time_gap(self, episode, level):
        episode["time"][len(episode["time"]) // 2 :] += [1, 5, 60][level] / self.robot.fps
        return episode

    def time_reversal(self, episode, level):
        episode["time"][len(episode["time"]) // 3 :] -= [1, 3, 20][level] / self.robot.fps
        return episode

    def frozen_camera(self, episode, level):
        steps = len(episode["time"])
        episode["frames"][steps // 4 : steps // 4 + int(steps * [0.12, 0.3, 0.75][level])] = episode[
            "frames"
        ][steps // 4]
        return episode

    def short_camera(self, episode, level):
        return episode | {"frames": episode["frames"][: -[2, 10, 30][level]]}


REASONS = {
    **dict.fromkeys(["idle_start", "idle_end"], "idle"),
    **dict.fromkeys(["negated", "inverted"], "flipped"),
    **dict.fromkeys(["time_gap", "time_reversal"], "time"),
    "units": "units",
    "copy": "duplicated",
    "aborted": "aborted",
    "late_actions": "lag",
    "dropped": "dropped",
    "frozen_camera": "camera",
    "short_camera": "length",
}


def plant(robot, episodes, seed, **options):
    """Spoil one episode with each defect, and return {episode: (defect, level)}. 0 to 2 stay sound."""
    rng = np.random.default_rng(seed)
    planter, planted = Planter(robot, list(episodes), rng, **options), {}
    defects = [name for name in REASONS if "frames" in episodes[0] or "camera" not in name]
    for turn, (name, number) in enumerate(zip(defects, 3 + rng.permutation(len(episodes) - 3), strict=False)):
        level, own = (seed + turn) % 3, {key: x.copy() for key, x in episodes[number].items()}
        episodes[number], planted[int(number)] = getattr(planter, name)(own, level), (name, level)
    return planted


def jpeg(frame):
    file = io.BytesIO()
    Image.fromarray(frame).save(file, "JPEG", quality=90)
    return file.getvalue()


def write_aloha(root, episodes, fps=50):
    root.mkdir()
    for number, one in enumerate(episodes):
        with h5py.File(root / f"episode_{number}.hdf5", "w") as file:
            file["action"], file["observations/qpos"] = one["action"].astype("f4"), one["state"].astype("f4")
            file["observations/qvel"] = np.gradient(one["state"], axis=0).astype("f4") * fps
            file["timestamp"] = (
                1.7e9 + one["time"] + np.random.default_rng(number).normal(0, 5e-4, len(one["time"]))
            )
            if "frames" in one:
                files = list(map(jpeg, one["frames"]))
                file["compress_len"] = np.array([list(map(len, files))], "f4")
                padded = b"".join(frame.ljust(max(map(len, files)), b"\0") for frame in files)
                file["observations/images/top"] = np.frombuffer(padded, "u1").reshape(len(files), -1)
    return root


def write_robomimic(path, episodes, fps=20):
    with h5py.File(path, "w") as file:
        for number, one in enumerate(episodes):
            demo, ends = file.create_group(f"data/demo_{number}"), np.arange(len(one["time"]))[::-1] == 0
            demo["actions"], demo["rewards"], demo["dones"] = one["action"], ends * 1.0, ends * 1
            demo["obs/robot0_eef_pos"], demo["timestamps"] = one["state"][:, :-1], one["time"]
            demo["obs/robot0_gripper_qpos"] = one["state"][:, -1:] * [1, -1]
            if "frames" in one:
                demo["obs/agentview_image"] = one["frames"]
    return path


def write_lerobot(root, episodes, fps=30):
    """Version 3, as LeRobot writes it, but without cameras."""
    for folder in ("data/chunk-000", "meta/episodes/chunk-000"):
        (root / folder).mkdir(parents=True)
    lengths, names = (
        np.array([len(one["time"]) for one in episodes]),
        {"action": "action", "observation.state": "state"},
    )
    columns = {
        name: np.concatenate([e[key] for e in episodes]).astype("f4")
        for name, key in (names | {"timestamp": "time"}).items()
    }
    numbers, ends = np.arange(len(episodes)), np.cumsum(lengths)
    columns |= {"episode_index": numbers.repeat(lengths), "index": np.arange(ends[-1])}
    columns |= {
        "frame_index": np.concatenate(list(map(np.arange, lengths))),
        "task_index": np.array([e.get("task", 0) for e in episodes]).repeat(lengths),
    }
    table = {
        k: pa.FixedSizeListArray.from_arrays(x.ravel(), x.shape[1]) if x.ndim > 1 else x
        for k, x in columns.items()
    }
    pq.write_table(pa.table(table), root / "data/chunk-000/file-000.parquet")
    listed = {
        "episode_index": numbers,
        "length": lengths,
        "dataset_from_index": ends - lengths,
        "dataset_to_index": ends,
    }
    listed |= {"data/chunk_index": 0 * ends, "data/file_index": 0 * ends}
    pq.write_table(pa.table(listed), root / "meta/episodes/chunk-000/file-000.parquet")
    tasks = pa.table(
        {"task_index": [0, 1], "task": ["pick", "push"]},
        metadata={"pandas": json.dumps({"index_columns": ["task"]})},
    )
    pq.write_table(tasks, root / "meta/tasks.parquet")
    stats = {
        k: {f: getattr(np, f)(columns[k].astype(float), 0).tolist() for f in ("min", "max", "mean", "std")}
        | {"count": [int(ends[-1])]}
        for k in names
    }
    (root / "meta/stats.json").write_text(json.dumps(stats))
    features = {
        k: {"dtype": x.dtype.name, "shape": x.shape[1:] or [1], "names": None} for k, x in columns.items()
    }
    info = {
        "codebase_version": "v3.0",
        "fps": fps,
        "features": features,
        "total_episodes": len(episodes),
        "total_frames": int(ends[-1]),
    }
    (root / "meta/info.json").write_text(
        json.dumps(info | {"data_path": "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"})
    )
    return root


WRITERS = {"aloha": write_aloha, "robomimic": write_robomimic, "lerobot": write_lerobot}


def score(report, planted):
    """Return the defects that were not named, and the sound episodes that were flagged."""
    reasons = {one.episode: one.reasons for one in report.suspects}
    missed = {
        e: (*what, reasons.get(e))
        for e, what in planted.items()
        if REASONS[what[0]] not in reasons.get(e, ())
    }
    return missed, {e: why for e, why in reasons.items() if e not in planted}


def trial(folder, layout, seed, robot=None, count=40):
    robot = robot or ROBOTS[layout]
    episodes = record(robot, count, seed, camera=layout != "lerobot")
    planted = plant(robot, episodes, seed)
    return rlstats.check(WRITERS[layout](Path(folder) / "data", episodes, robot.fps)), planted


def drawn_robot(seed):
    """A robot of another build than any of `ROBOTS`, which the rules were tuned on."""
    rng = np.random.default_rng([seed, 1])
    joints, fps = int(rng.choice([4, 6, 7, 16])), int(rng.choice([15, 25, 60]))
    noise = rng.choice([0, 2 * np.pi / 1024]), rng.choice([2e-4, 4e-3]), rng.uniform(0.03, 0.2)
    return Robot(
        joints,
        fps,
        1.0,
        *noise,
        [(-1.0, 1.0), (0.8, 0.0), (0.0, 100.0)][seed % 3],
        seed % 4 == 0,
        rng.uniform(0.05, 0.4),
    )


if __name__ == "__main__":
    for build in ("tuned", "drawn"):
        tally, misses = Counter(), Counter()
        for seed in range(*map(int, sys.argv[1:3])):
            for layout in WRITERS:
                with tempfile.TemporaryDirectory() as folder:
                    robot = drawn_robot(3 * seed + list(WRITERS).index(layout)) if build == "drawn" else None
                    report, planted = trial(folder, layout, seed, robot)
                missed, flagged = score(report, planted)
                tally.update(
                    planted=len(planted),
                    named=len(planted) - len(missed),
                    sound=report.episodes - len(planted),
                    flagged=len(flagged),
                )
                misses.update(
                    (layout, *what)
                    for what in [*missed.values(), *(("sound", why) for why in flagged.values())]
                )
        print(
            f"{build} robots: {dict(tally)}",
            *(f"  {count} x {what}" for what, count in misses.most_common()),
            sep="\n",
        )
