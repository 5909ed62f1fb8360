"""Action-chunk statistics of a LeRobot dataset, with exact quantiles.

With deltas they are set against a NumPy script, and without against a horizon of 1.
    python -m benchmarks.lerobot [--scale S] [--rounds R] [--version v2.1]

At full size the script needs about 12 GB of memory.
"""

from __future__ import annotations

import argparse
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks import harness

FRAMES, WIDTH, HORIZON = 3_800_000, 14, 50
# Two arms of six joints. Their grippers, columns 6 and 13, stay absolute.
DELTAS = "0,1,2,3,4,5,7,8,9,10,11,12"
EPISODE_STEPS, FILE_BYTES = (400, 1100), 100 << 20
# The servos of ALOHA and the SO-100 report one of 4,096 positions a turn.
TICK = 2 * np.pi / 4096
_TEMPLATES = {
    "v2.1": "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet",
    "v3.0": "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet",
}


def episode_tables(frames: int) -> Iterator[Any]:
    """Joints wander in the steps of their encoders, and each state trails its action."""
    random, first, number = np.random.default_rng(0), 0, 0
    while first < frames:
        steps = np.arange(min(random.integers(*EPISODE_STEPS), frames - first))
        path = random.normal(0, 0.5, WIDTH) + random.normal(0, 0.01, (len(steps) + 1, WIDTH)).cumsum(axis=0)
        vectors = {
            "observation.state": path[:-1] + random.normal(0, 0.002, path[1:].shape),
            "action": path[1:],
        }
        vectors = {name: np.round(values / TICK) * TICK for name, values in vectors.items()}
        yield pa.table(
            {
                k: pa.FixedSizeListArray.from_arrays(v.astype(np.float32).ravel(), WIDTH)
                for k, v in vectors.items()
            }
            | {"timestamp": (steps / 50).astype(np.float32), "frame_index": steps, "index": first + steps}
            | {"episode_index": np.full_like(steps, number), "task_index": np.zeros_like(steps)}
        )
        first, number = first + len(steps), number + 1


def write_dataset(root: Path, frames: int, version: str) -> None:
    """As LeRobot records: snappy, dictionaries, a row group for each episode, and files of 100 MB."""
    listed, writer, template, file = [], None, _TEMPLATES[version], 0
    for number, table in enumerate(episode_tables(frames)):
        path = root / template.format(
            episode_chunk=number // 1000, episode_index=number, chunk_index=0, file_index=file
        )
        if not path.exists():
            if writer:
                writer.close()
            path.parent.mkdir(parents=True, exist_ok=True)
            writer = pq.ParquetWriter(path, table.schema, compression="snappy", use_dictionary=True)
        assert writer
        writer.write_table(table)
        listed.append(
            {"episode_index": number, "length": len(table), "data/chunk_index": 0, "data/file_index": file}
        )
        file += path.stat().st_size >= FILE_BYTES
    assert writer
    writer.close()
    _write_metadata(root / "meta", version, listed)
    os.sync()


def _write_metadata(meta: Path, version: str, listed: list[dict[str, int]]) -> None:
    meta.mkdir()
    if version == "v2.1":
        (meta / "episodes.jsonl").write_text("".join(json.dumps(entry) + "\n" for entry in listed))
    else:
        (meta / "episodes/chunk-000").mkdir(parents=True)
        pq.write_table(pa.Table.from_pylist(listed), meta / "episodes/chunk-000/file-000.parquet")
    features = {name: {"dtype": "float32", "shape": [WIDTH]} for name in ("observation.state", "action")}
    features["timestamp"] = {"dtype": "float32", "shape": [1]}
    for name in ("frame_index", "episode_index", "index", "task_index"):
        features[name] = {"dtype": "int64", "shape": [1]}
    totals = {"total_episodes": len(listed), "total_frames": sum(entry["length"] for entry in listed)}
    info = {"codebase_version": version, "fps": 50, "chunks_size": 1000, "data_path": _TEMPLATES[version]}
    (meta / "info.json").write_text(json.dumps(info | totals | {"features": features}))


def check_answers(ours: dict[str, Any], theirs: dict[str, Any]) -> None:
    """The script subtracts in float32 and rlstats in float64, so they differ by a rounding of that size."""
    for name, due in theirs.items():
        pairs = [(ours[name][key], due[key]) for key in ("mean", "std", "min", "max")]
        pairs += [(ours[name]["quantiles"][level], values) for level, values in due["quantiles"].items()]
        for found, values in pairs:
            np.testing.assert_allclose(found, values, rtol=5e-7, atol=1e-8, err_msg=name)


def run(scale: float, rounds: int, version: str = "v3.0") -> harness.Runs:
    with harness.data_folder() as folder:
        root, output = folder / "robot", folder / "stats.json"
        write_dataset(root, max(HORIZON, int(FRAMES * scale)), version)
        fit = ["fit", root, "-o", output, "--force", "--quiet", "--quantiles"]
        fit += ["-k", "observation.state", "-k", "action", "--horizon"]
        ours = {
            "horizon_1": harness.rlstats(*fit, 1),
            "no_deltas": harness.rlstats(*fit, HORIZON),
            "deltas": harness.rlstats(
                *fit, HORIZON, "--delta-from", "observation.state", "--delta-columns", DELTAS
            ),
        }
        harness.measure(ours["deltas"])  # Compiles the kernels, which an installation does once.
        runs = harness.in_turn(
            ours | {"numpy": harness.python("lerobot_numpy", root, HORIZON, DELTAS)}, rounds
        )
        check_answers(json.loads(output.read_text())["fields"], runs["numpy"][-1].report)
    return runs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--scale", type=float, default=1.0, help=f"a share of {FRAMES:,} frames")
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--version", choices=list(_TEMPLATES), default="v3.0")
    options = parser.parse_args()
    runs = run(options.scale, options.rounds, options.version)
    harness.report(
        {
            "case": f"lerobot-{options.version}",
            "whole_s": {name: harness.median(own) for name, own in runs.items()},
            "peak_mb": {name: harness.peak_mb(own) for name, own in runs.items()},
            "deltas_ratio": harness.ratio(runs["numpy"], runs["deltas"]),
            "no_deltas_over_horizon_1": harness.ratio(runs["no_deltas"], runs["horizon_1"]),
        }
    )


if __name__ == "__main__":
    main()
