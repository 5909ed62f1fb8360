"""Time, memory and the floor at ten times the usual size. It needs 45 GB of disk."""

from __future__ import annotations

import json

from benchmarks import harness
from benchmarks.datasets import WIDTH, rows_for, write_episodes, write_hdf5
from benchmarks.fit import forget, scan_seconds


def measure_size(case: str, scale: float, rounds: int) -> dict[str, float]:
    with harness.data_folder() as folder:
        path, output = folder / "x.h5", folder / "stats.json"
        if case == "bytes":
            # The larger does not fit in the page cache, so both are read from the disk.
            rows, prepare = rows_for(4e9 * scale), forget
            write_hdf5(path, (rows, WIDTH))
        else:
            rows, prepare = 200 * max(2, int(20_000 * scale)), harness.warm
            write_episodes(path, rows // 200)
        commands = {
            "fit": harness.rlstats("fit", path, "-o", output, "--force"),
            "floor": harness.python("peers", "floor", path),
        }
        runs = harness.in_turn(commands, rounds, lambda _: prepare(path))
        assert {field["rows"] for field in json.loads(output.read_text())["fields"].values()} == {rows}
    return {
        "whole_s": harness.median(runs["fit"]),
        "floor_s": harness.median(runs["floor"], scan_seconds),
        "peak_mb": harness.peak_mb(runs["fit"]),
    }


def main() -> None:
    arguments = harness.parse_arguments(__doc__, rounds=1, cases=["bytes", "episodes"])
    for case in arguments.cases:
        sizes = {f"{n}x": measure_size(case, n * arguments.scale, arguments.rounds) for n in (1, 10)}
        harness.report({"case": f"ten times the {case}"} | sizes)


if __name__ == "__main__":
    main()
