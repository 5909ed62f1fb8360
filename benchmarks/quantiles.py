"""Five exact quantiles, against loading the data and calling np.quantile, as whole commands."""

from __future__ import annotations

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from benchmarks import harness
from benchmarks.datasets import WIDTH, blocks, rows_for, write_hdf5

GB, D4RL_ROWS = 1e9, 1e6


def made_from_noise(change: Callable[[Any, Any], Any]) -> Callable[[Path, float], Path]:
    """1 GB. `change` gets a block of noise and the numbers of its rows."""

    def write(path: Path, scale: float) -> Path:
        shape = rows_for(GB * scale), WIDTH
        with h5py.File(path, "w") as file:
            array = file.create_dataset("observations", shape, "float32")
            for rows, noise in blocks(shape, "float32", 1):
                array[rows] = change(noise, np.arange(rows.start, rows.stop)[:, None])
        return path

    return write


CASES = {
    "noise": made_from_noise(lambda noise, rows: noise),
    "sorted": made_from_noise(lambda noise, rows: rows * np.arange(1.0, WIDTH + 1)),
    "constant": made_from_noise(lambda noise, rows: np.ones_like(noise)),
    "tied": made_from_noise(lambda noise, rows: np.rint(noise)),
    "heavy-tailed": made_from_noise(lambda noise, rows: np.sinh(noise * 2)),
    "d4rl-size": lambda path, scale: write_hdf5(path, (int(D4RL_ROWS * scale), WIDTH), compression="gzip"),
}


def measure_case(name: str, scale: float, rounds: int) -> dict[str, Any]:
    with harness.data_folder() as folder:
        path, output = CASES[name](folder / "x.h5", scale), folder / "stats.json"
        commands = {
            "moments": harness.rlstats("fit", path, "-o", output, "--force"),
            "rlstats": harness.rlstats("fit", path, "--quantiles", "-o", output, "--force"),
            "numpy": harness.python("peers", "numpy_quantiles", path),
        }
        harness.measure(commands["rlstats"])  # Compiles the kernels, which an installation does once.
        runs = harness.in_turn(commands, rounds, lambda _: harness.warm(path))
        found = json.loads(output.read_text())["fields"]["observations"]["quantiles"]
    due = runs["numpy"][0].report["quantiles"]
    np.testing.assert_allclose(list(found.values()), due, rtol=1e-6, atol=1e-6)
    return {
        "case": f"quantiles-{name}",
        "whole_s": harness.median(runs["rlstats"]),
        "whole_ratio": harness.ratio(runs["numpy"], runs["rlstats"]),
        "over_moments": harness.ratio(runs["rlstats"], runs["moments"]),
        "peak_mb": harness.peak_mb(runs["rlstats"]),
        "peer_peak_mb": harness.peak_mb(runs["numpy"]),
    }


def main() -> None:
    arguments = harness.parse_arguments(__doc__, cases=list(CASES))
    for name in arguments.cases:
        harness.report(measure_case(name, arguments.scale, arguments.rounds))


if __name__ == "__main__":
    main()
