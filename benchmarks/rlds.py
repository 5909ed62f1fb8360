"""Octo's and OpenVLA's statistics of 2 GB of RLDS, against TensorFlow Datasets. Both are whole commands."""

from __future__ import annotations

import json
import math
import shutil
from pathlib import Path

from benchmarks import harness
from benchmarks.lerobot import check_answers

BYTES, EPISODES_A_SHARD = 2e9, 48
TFDS = [harness.BIN.parents[1] / ".venv-tfds/bin/python", "-m", "benchmarks.rlds_tfds"]
OFFLINE = {"NO_GCE_CHECK": "true"}


def write_dataset(root: Path, scale: float) -> int:
    """TFDS writes slowly, so its one shard is copied. Returns the size."""
    root.mkdir()
    harness.measure([*TFDS, "write", root, max(2, int(EPISODES_A_SHARD * min(1, 20 * scale)))], OFFLINE)
    info, shard = json.loads((root / "dataset_info.json").read_text()), root / "robot-train.tfrecord-00000"
    (split,) = info["splits"]
    copies = math.ceil(BYTES * scale / shard.stat().st_size)
    for number in range(1, copies):
        shutil.copyfile(shard, root / f"robot-train.tfrecord-{number:05}")
    split |= {"shardLengths": split["shardLengths"] * copies, "numBytes": int(split["numBytes"]) * copies}
    (root / "dataset_info.json").write_text(json.dumps(info))
    return shard.stat().st_size * copies


def main() -> None:
    options = harness.parse_arguments(__doc__)
    with harness.data_folder() as folder:
        root, output = folder / "robot", folder / "stats.json"
        size = write_dataset(root, options.scale)
        ours = harness.rlstats("fit", root, "-o", output, "--force", "--quiet", "-q", 0.01, "-q", 0.99)
        ours = [*ours, "-k", "action", "-k", "observation/state"]
        harness.measure(ours)  # Compiles the kernels, which an installation does once.
        commands = {"rlstats": ours, "tfds": [*TFDS, "fit", root]}
        runs = harness.in_turn(commands, options.rounds, lambda name: harness.warm(root), OFFLINE)
        check_answers(json.loads(output.read_text())["fields"], runs["tfds"][-1].report)
    harness.report(
        {"gb": size / 1e9, "times_as_fast": harness.ratio(runs["tfds"], runs["rlstats"])}
        | {
            name: {"seconds": harness.median(own), "peak_mb": harness.peak_mb(own)}
            for name, own in runs.items()
        }
    )


if __name__ == "__main__":
    main()
