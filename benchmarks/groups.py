"""A fit with 100 groups against one without, as whole commands."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from benchmarks.datasets import WIDTH, rows_for, write_hdf5
from benchmarks.harness import data_folder, in_turn, median, parse_arguments, ratio, report, rlstats, warm

GROUPS = 100
# Bytes of observations, steps in a run of one group, how they are stored, and the options of both fits.
CASES: dict[str, tuple[float, int, dict[str, Any], list[str]]] = {
    "tasks": (1e9, 1000, {}, []),
    "short-episodes": (3e8, 200, {}, []),
    "gzip": (1e8, 200, {"compression": "gzip", "compression_opts": 1, "compressible": True}, []),
    "label-each-row": (3e8, 1, {}, []),
    "quantiles": (3e8, 1000, {}, ["--quantiles"]),
}


def write_tasks(path: Path, size: float, run: int, storage: dict[str, Any]) -> None:
    rows = max(rows_for(size), GROUPS * run)
    chunks = {"chunks": (min(rows, 8192), WIDTH)} if storage else {}
    write_hdf5(path, (rows, WIDTH), **storage, **chunks)
    tasks = np.random.default_rng(0).permutation(np.arange(-(-rows // run)) % GROUPS)
    with h5py.File(path, "a") as file:
        file["task"] = np.repeat(tasks, run)[:rows]
        file["terminals"] = np.arange(1, rows + 1) % max(run, 200) == 0


def verify(path: Path, document: dict[str, Any]) -> None:
    with h5py.File(path) as file:
        own = file["observations"][:, 0][file["task"][:] == 7].astype(float)
    found = document["groups"]["7"]["fields"]["observations"]
    assert len(document["groups"]) == GROUPS
    np.testing.assert_allclose([found["mean"][0], found["std"][0]], [own.mean(), own.std()], 1e-9)


def main() -> None:
    arguments = parse_arguments(__doc__, rounds=5, cases=list(CASES))
    for case in arguments.cases:
        size, run, storage, options = CASES[case]
        with data_folder() as folder:
            path, output = folder / "x.h5", folder / "stats.json"
            write_tasks(path, size * arguments.scale, run, storage)
            plain = rlstats("fit", path, *options, "-o", output, "--force")
            commands = {"plain": plain, "grouped": [*plain, "--group-by", "task"]}
            in_turn(commands, 1)
            runs = in_turn(commands, arguments.rounds, lambda _, path=path: warm(path))
            verify(path, json.loads(output.read_text()))
        times = {f"{name}_s": median(own) for name, own in runs.items()}
        report({"case": case} | times | {"grouped_over_plain": ratio(runs["grouped"], runs["plain"])})


if __name__ == "__main__":
    main()
