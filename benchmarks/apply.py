"""`rlstats apply` beside a NumPy script, dask and `cp`, as whole commands. Every side flushes its output."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import numpy as np

import rlstats
from benchmarks import datasets, harness
from benchmarks.apply_peers import FIELD
from rlstats.files.staging import remove

IMAGE = (96, 96, 3)


def shape_of(size: float) -> datasets.Shape:
    return datasets.rows_for(size), datasets.WIDTH


def write_blosc(path: Path, size: float) -> Path:
    import numcodecs

    return datasets.write_zarr(path, shape_of(size), 2, compressors=numcodecs.Blosc("lz4", 5))


def write_images(path: Path, size: float) -> Path:
    rows = datasets.rows_for(size, IMAGE, "uint8")
    datasets.write_hdf5(path, (rows, datasets.WIDTH))
    return datasets.write_hdf5(path, (rows, *IMAGE), "uint8", name="images", chunks=(1, *IMAGE))


class Case(NamedTuple):
    size: float
    write: Callable[[Path, float], Path]
    targets: dict[str, float]
    """For each peer, the least ratio of its time to ours."""


CASES = {
    "contiguous": Case(
        2e9, lambda path, size: datasets.write_hdf5(path, shape_of(size)), {"numpy": 3, "copy": 1 / 2}
    ),
    "gzip": Case(
        5e8, lambda path, size: datasets.write_hdf5(path, shape_of(size), compression="gzip"), {"numpy": 4}
    ),
    "zarr2": Case(2e9, write_blosc, {"dask": 2}),
    "zarr3": Case(1e9, lambda path, size: datasets.write_zarr(path, shape_of(size), 3), {"dask": 2}),
    "images": Case(4e9, write_images, {"copy": 1 / 1.2}),
}


def open_array(path: Path, name: str = FIELD) -> Any:
    if path.is_file():
        return h5py.File(path)[name]
    import zarr

    return zarr.open_group(path, mode="r")[name]


def check(source: Path, stats: rlstats.Stats, outputs: dict[str, Path]) -> None:
    """On rows from the start, the middle and the end."""
    old, field = open_array(source), stats[FIELD]
    for start in np.linspace(0, max(old.shape[0] - 5000, 0), 5).astype(int).tolist():
        rows = slice(start, start + 5000)
        due = ((old[rows] - field.mean) / field.std).astype(np.float32)
        np.testing.assert_array_equal(open_array(outputs["rlstats"])[rows], due)
        for peer in outputs.keys() & {"numpy", "dask"}:
            np.testing.assert_allclose(open_array(outputs[peer])[rows], due, atol=1e-5)
        if source.name == "images":
            np.testing.assert_array_equal(
                *(open_array(p, "images")[start] for p in (source, outputs["rlstats"]))
            )


def size_of(path: Path) -> int:
    return sum(file.stat().st_size for file in (path, *path.rglob("*")) if file.is_file())


def run(name: str, folder: Path, scale: float, rounds: int) -> dict[str, Any]:
    case, stats_file = CASES[name], folder / "stats.json"
    source = case.write(folder / name, case.size * scale)
    stats = rlstats.fit(source, output=stats_file)
    outputs = {side: folder / f"by-{side}" for side in ("rlstats", *case.targets)}
    commands = {"rlstats": harness.rlstats("apply", source, "--stats", stats_file, "-o", outputs["rlstats"])}
    for peer in case.targets:
        copy = ["sh", "-c", 'cp "$0" "$1" && sync "$1"', source, outputs[peer]]
        script = harness.python("apply_peers", peer, source, stats_file, outputs[peer])
        commands[peer] = copy if peer == "copy" else script

    def prepare(side: str) -> None:
        remove(outputs[side])
        os.sync()
        harness.warm(source)

    harness.measure(commands["rlstats"])  # It compiles the kernel, which happens once on a machine.
    runs = harness.in_turn(commands, rounds, prepare)
    check(source, stats, outputs)
    figures: dict[str, Any] = {"case": name, "input_gb": size_of(source) / 1e9}
    for side, own in runs.items():
        figures[side] = {"seconds": harness.median(own), "peak_mb": harness.peak_mb(own)}
        if side != "rlstats":
            figures[side] |= {
                "ratio": harness.ratio(own, runs["rlstats"]),
                "target": float(case.targets[side]),
            }
            figures[side]["our_size_over_theirs"] = size_of(outputs["rlstats"]) / size_of(outputs[side])
    return figures


def main() -> None:
    arguments = harness.parse_arguments(__doc__, cases=list(CASES))
    for name in arguments.cases:
        with harness.data_folder() as folder:
            harness.report(run(name, folder, arguments.scale, arguments.rounds))


if __name__ == "__main__":
    main()
