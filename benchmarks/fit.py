"""`rlstats fit` beside its peers and the floor, on each kind of storage and shape."""

from __future__ import annotations

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks import datasets
from benchmarks.datasets import WIDTH, rows_for, write_hdf5, write_zarr
from benchmarks.harness import (
    Run,
    Runs,
    data_folder,
    in_turn,
    median,
    parse_arguments,
    peak_mb,
    python,
    ratio,
    report,
    rlstats,
    warm,
)
from benchmarks.peers import COMPARED

GB = 1e9
HDF5_PEERS = ("numpy_load_all", "chunked_loop", "dask_array")
ZARR_PEERS = (*HDF5_PEERS, "tensorstore_loop")
IMAGE = (96, 96, 3)


class Case(NamedTuple):
    write: Callable[[Path, float], Path]
    """Given a path and a scale."""
    peers: tuple[str, ...]
    cold: bool = False
    key: str | None = None


def table(
    size: float, width: int = WIDTH, dtype: str = "float32", **options: Any
) -> Callable[[Path, float], Path]:
    return lambda path, scale: write_hdf5(
        path, (rows_for(size * scale, (width,), dtype), width), dtype, **options
    )


def store(size: float, zarr_format: int, shuffle: int = 0, **options: Any) -> Callable[[Path, float], Path]:
    if zarr_format == 2:
        options["compressors"] = {"id": "blosc", "cname": "lz4", "clevel": 5, "shuffle": shuffle}
    return lambda path, scale: write_zarr(path, (rows_for(size * scale), WIDTH), zarr_format, **options)


def lerobot(path: Path, scale: float) -> Path:
    from benchmarks.lerobot import FRAMES, write_dataset

    write_dataset(path, max(2, int(FRAMES * scale)), "v3.0")
    return path


CASES = {
    "contiguous": Case(table(4 * GB), HDF5_PEERS),
    "gzip": Case(table(GB, compression="gzip"), HDF5_PEERS),
    "zarr2-lz4": Case(store(4 * GB, 2), ZARR_PEERS),
    # Unshuffled noise does not shrink, so Blosc stores it as it is. Shuffled noise has to be decoded.
    "zarr2-shuffled": Case(store(4 * GB, 2, shuffle=1), ZARR_PEERS),
    "zarr3-zstd": Case(store(4 * GB, 3), ZARR_PEERS),
    "zarr3-sharded": Case(store(4 * GB, 3, shards=(480_000, WIDTH)), ZARR_PEERS),
    "parquet": Case(lerobot, ("polars_query",)),
    # Loading these whole would take eight times their size in float64.
    "images": Case(
        lambda path, scale: write_hdf5(path, (rows_for(4 * GB * scale, IMAGE, "uint8"), *IMAGE), "uint8"),
        HDF5_PEERS[1:],
        key="observations",
    ),
    "d4rl-size": Case(
        lambda path, scale: datasets.write_d4rl(path, int(1e6 * scale), compression="gzip"), ("numpy_script",)
    ),
    **{f"{width}-columns": Case(table(GB, width), HDF5_PEERS) for width in (1, 3, 376, 10_000)},
    "float64": Case(table(GB, dtype="float64"), HDF5_PEERS),
    "compressible": Case(store(GB, 3, compressible=True), ZARR_PEERS),
    "cold-cache": Case(table(GB), HDF5_PEERS, cold=True),
}


def scan_seconds(run: Run) -> float:
    return float(run.report["seconds"])


def forget(path: Path) -> None:
    """Drop a file from the page cache."""
    with path.open("rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def measure_case(name: str, scale: float, rounds: int) -> dict[str, Any]:
    case = CASES[name]
    with data_folder() as folder:
        path, output = case.write(folder / "data", scale), folder / "stats.json"
        keys = ["-k", case.key] if case.key else []
        ours = {
            "whole": rlstats("fit", path, *keys, "-o", output, "--force"),
            "scan": python("peers", "rlstats_scan", path, *keys),
            "floor": python("peers", "floor", path),
        }
        before_each = lambda _: forget(path) if case.cold else warm(path)  # noqa: E731
        # Every peer runs once, which also warms the caches. The best by each clock goes on to the rounds.
        peers = {peer: python("peers", peer, path, *keys) for peer in case.peers}
        heats = in_turn({"whole": ours["whole"]} | peers, 1, before_each)
        check_answers(heats, output, loose="numpy_script" in peers)
        best_whole = min(peers, key=lambda peer: heats[peer][0].seconds)
        best_scan = min(peers, key=lambda peer: scan_seconds(heats[peer][0]))
        runs = in_turn(ours | {peer: peers[peer] for peer in (best_whole, best_scan)}, rounds, before_each)
    return {
        "case": name,
        "fastest_peer": best_whole if best_whole == best_scan else f"{best_whole} / {best_scan}",
        "whole_s": median(runs["whole"]),
        "whole_ratio": ratio(runs[best_whole], runs["whole"]),
        "scan_s": median(runs["scan"], scan_seconds),
        "scan_ratio": ratio(runs[best_scan], runs["scan"], scan_seconds),
        "over_floor": ratio(runs["scan"], runs["floor"], scan_seconds),
        "peak_mb": peak_mb(runs["whole"]),
        "peer_scan_s": {peer: scan_seconds(heats[peer][0]) for peer in peers},
        "peer_peak_mb": {peer: peak_mb(heats[peer]) for peer in peers},
    }


def check_answers(heats: Runs, output: Path, loose: bool) -> None:
    fields = json.loads(output.read_text())["fields"]
    ours = next(fields[key] for key in COMPARED if key in fields)
    for peer in set(heats) - {"whole"}:
        for key in set(heats[peer][0].report) - {"seconds"}:
            np.testing.assert_allclose(
                heats[peer][0].report[key], ours[key], rtol=1e-2 if loose else 1e-8, atol=1e-9, err_msg=peer
            )


def main() -> None:
    arguments = parse_arguments(__doc__, cases=list(CASES))
    for name in arguments.cases:
        report(measure_case(name, arguments.scale, arguments.rounds))


if __name__ == "__main__":
    main()
