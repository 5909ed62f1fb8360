"""`rlstats apply` on a file for each episode, beside an h5py loop that also flushes what it writes."""

from __future__ import annotations

import json
import os
import sys
from pathlib import Path

import h5py
import numpy as np

from benchmarks import harness
from benchmarks.apply_peers import flush

KEYS = ("observations/qpos", "observations/qvel")


def h5py_loop(source: str, stats: str, output: str) -> None:
    fields = json.loads(Path(stats).read_text())["fields"]
    scales = {key: (np.float32(fields[key]["mean"]), np.float32(fields[key]["std"])) for key in KEYS}
    os.mkdir(output)
    for name in os.listdir(source):
        with h5py.File(f"{source}/{name}") as old, h5py.File(f"{output}/{name}", "w") as new:
            old.copy("action", new)
            for key, (mean, std) in scales.items():
                new[key] = (old[key][()] - mean) / std
    flush(output)


def main() -> None:
    from benchmarks.episodes_data import write_act_files
    from rlstats.files.staging import remove

    arguments = harness.parse_arguments(__doc__)
    with harness.data_folder() as folder:
        source = write_act_files(folder / "episodes", max(2, int(20_000 * arguments.scale)))
        stats = folder / "stats.json"
        harness.measure(harness.rlstats("fit", source, "-o", stats))
        commands = {
            "rlstats": harness.rlstats("apply", source, "--stats", stats, "-o", folder / "rlstats"),
            "loop": harness.python("small_files", "loop", source, stats, folder / "loop"),
        }
        runs = harness.in_turn(commands, arguments.rounds, lambda side: (remove(folder / side), os.sync()))
        ours, theirs = (h5py.File(folder / side / "episode_1.hdf5") for side in commands)
        with ours, theirs:
            for key in (*KEYS, "action"):
                np.testing.assert_allclose(ours[key], theirs[key], atol=1e-5)
    seconds = {f"{side}_s": harness.median(own) for side, own in runs.items()}
    harness.report(
        {"case": "apply-small-files", **seconds, "ratio": harness.ratio(runs["loop"], runs["rlstats"])}
    )


if __name__ == "__main__":
    h5py_loop(*sys.argv[2:]) if sys.argv[1:2] == ["loop"] else main()
