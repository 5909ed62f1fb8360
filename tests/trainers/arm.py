"""A LeRobot dataset in GR00T's manner: a pose, two joints and a gripper, in another order in the state."""

import json

import numpy as np
import pyarrow as pa
from scipy.spatial.transform import Rotation

from storage.tables.builders import write, write_table

ACTION = {"hand": (0, 6), "arm": (6, 8), "gripper": (8, 9)}
STATE = {"gripper": (0, 1), "joints": (1, 3), "hand": (3, 9)}
NAMES = ["x", "y", "z", "rx", "ry", "rz", "shoulder", "elbow", "gripper"]
ORDER = [8, 6, 7, 0, 1, 2, 3, 4, 5]
CAMERA = {key: [[[0.5]]] * 3 for key in ("min", "max", "mean", "std")} | {"count": [9]}
CHUNKS = {"horizon": 4, "stride": 2, "per_step": True, "tail": "drop", "delta_from": "observation.state"}
RELATIVE = CHUNKS | {"delta_columns": "arm@joints", "relative_pose": "hand=xyz-rotvec"}


def make_episodes(lengths=(40, 55, 5, 48)):
    rng, episodes = np.random.default_rng(0), []
    for number, length in enumerate(lengths):
        path = (rng.normal(0.5, 0.3, 9) + rng.normal(0, 0.02, (length + 1, 9)).cumsum(0)).astype("f4")
        episodes.append(
            {
                "observation.state": path[:-1, ORDER],
                "action": path[1:],
                "observation.grid": rng.normal(np.arange(12).reshape(4, 3), 1, (length, 4, 3)).astype("f4"),
                "frame_index": np.arange(length),
                "episode_index": np.full(length, number),
            }
        )
    return episodes


def write_arm(root, episodes, names=NAMES):
    features = {name: {"dtype": x.dtype.name, "shape": x.shape[1:] or [1]} for name, x in episodes[0].items()}
    features["action"]["names"], features["observation.state"]["names"] = names, [names[i] for i in ORDER]
    template = "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet"
    numbered = {int(episode["episode_index"][0]): episode for episode in episodes}
    listed = [
        {"episode_index": n, "tasks": ["pick"], "length": len(e["action"])} for n, e in numbered.items()
    ]
    (root / "data/chunk-000").mkdir(parents=True)
    for number, episode in numbered.items():
        columns = {name: pa.array(x.tolist(), _arrow_type(x)) for name, x in episode.items()}
        write_table(root / template.format(episode_chunk=0, episode_index=number), pa.table(columns))
    info = {"codebase_version": "v2.1", "chunks_size": 1000, "data_path": template, "features": features}
    info |= {"total_episodes": len(listed), "total_frames": sum(entry["length"] for entry in listed)}
    groups = {"state": STATE, "action": ACTION}
    modality = {
        key: {n: {"start": a, "end": b} for n, (a, b) in spans.items()} for key, spans in groups.items()
    }
    old = [{"episode_index": n, "stats": {"observation.images.top": CAMERA}} for n in numbered]
    for name, lines in {
        "info.json": [info],
        "modality.json": [modality],
        "episodes.jsonl": listed,
        "episodes_stats.jsonl": old,
    }.items():
        write(root / "meta" / name, "".join(json.dumps(line) + "\n" for line in lines))
    return root


def _arrow_type(values):
    return pa.list_(_arrow_type(values[0])) if values.ndim > 1 else pa.from_numpy_dtype(values.dtype)


def relative_chunks(episodes):
    """What `RELATIVE` describes, by SciPy, shaped (chunks, 4, 9)."""
    chunks = []
    for episode in episodes:
        states, actions = episode["observation.state"].astype(float), episode["action"].astype(float)
        for t in range(len(actions) - 6):
            chunk, back = actions[t : t + 7 : 2].copy(), Rotation.from_rotvec(states[t, 6:]).inv()
            chunk[:, :3] = back.apply(chunk[:, :3] - states[t, 3:6])
            chunk[:, 3:6] = (back * Rotation.from_rotvec(chunk[:, 3:6])).as_rotvec()
            chunk[:, 6:8] -= states[t, 1:3]
            chunks.append(chunk)
    return np.array(chunks)
