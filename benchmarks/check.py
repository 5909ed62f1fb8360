"""`check` against `fit --quantiles`, as whole commands. The target is at most twice the time."""

from __future__ import annotations

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from benchmarks import datasets, harness

TARGET = 2.0


def _d4rl(path: Path, rows: int, *, glitches: bool = False, **options: Any) -> Path:
    """With next observations, which `check` reads and `fit` does not."""
    datasets.write_d4rl(path, rows, **options)
    with h5py.File(path, "a") as file:
        values = file["observations"][:]
        if glitches:
            # One in each block, so that all of the observations are read a second time.
            values[np.arange(0, rows, 5000), np.arange(0, rows, 5000) // 5000 % datasets.WIDTH] = 1e3
            file["observations"][:] = values
        file.create_dataset("next_observations", data=np.roll(values, -1, axis=0), **options)
    return path


# name: how to write it at a scale, and further options of check
CASES: dict[str, tuple[Callable[[Path, float], Path], list[str]]] = {
    "contiguous": (lambda path, scale: _d4rl(path, int(2e6 * scale)), []),
    "glitches": (lambda path, scale: _d4rl(path, int(2e6 * scale), glitches=True), []),
    "quantile preset": (lambda path, scale: _d4rl(path, int(2e6 * scale)), ["--preset", "openvla"]),
    "gzip": (lambda path, scale: _d4rl(path, int(8e5 * scale), compression=1), []),
    "episodes": (lambda path, scale: datasets.write_episodes(path, max(2, int(2000 * scale))), []),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=float, default=1.0, help="of the data's size")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    for name, (write, options) in CASES.items():
        with harness.data_folder() as folder:
            path = write(folder / "data.hdf5", arguments.scale)
            commands = {
                "check": harness.rlstats("check", path, "--json", *options),
                "fit": harness.rlstats("fit", path, "--quantiles", "-o", folder / "stats.json", "--force"),
            }
            runs = harness.in_turn(commands, arguments.rounds)
            kinds = {finding["kind"] for finding in runs["check"][0].report["findings"]}
            if ("huge" in kinds) != (name == "glitches"):
                raise RuntimeError(f"{name}: check found {sorted(kinds)}")
            harness.report(
                {
                    "case": name,
                    "file_mb": path.stat().st_size / 1e6,
                    "seconds": {key: harness.median(own) for key, own in runs.items()},
                    "peak_mb": {key: harness.peak_mb(own) for key, own in runs.items()},
                    "check_over_fit": harness.ratio(runs["check"], runs["fit"]),
                    "target": TARGET,
                }
            )


if __name__ == "__main__":
    main()
