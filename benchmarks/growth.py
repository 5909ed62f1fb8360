"""Time and memory at ten times the usual size. It needs 45 GB of disk."""

from __future__ import annotations

import json

from benchmarks.datasets import WIDTH, rows_for, write_episodes, write_hdf5
from benchmarks.fit import forget
from benchmarks.harness import data_folder, in_turn, median, parse_arguments, peak_mb, report, rlstats, warm


def main() -> None:
    arguments = parse_arguments(__doc__, rounds=1)
    for case in ("bytes", "episodes"):
        figures = {}
        for times in (1, 10):
            with data_folder() as folder:
                path, output, scale = folder / "x.h5", folder / "stats.json", times * arguments.scale
                if case == "bytes":
                    # The larger does not fit in the page cache, so both are read from the disk.
                    rows, prepare = rows_for(4e9 * scale), forget
                    write_hdf5(path, (rows, WIDTH))
                else:
                    rows, prepare = 200 * max(2, int(20_000 * scale)), warm
                    write_episodes(path, rows // 200)
                command = {"fit": rlstats("fit", path, "-o", output, "--force")}
                runs = in_turn(
                    command, arguments.rounds, lambda _, path=path, prepare=prepare: prepare(path)
                )["fit"]
                assert {field["rows"] for field in json.loads(output.read_text())["fields"].values()} == {
                    rows
                }
            figures |= {f"{times}x_s": median(runs), f"{times}x_peak_mb": peak_mb(runs)}
        report({"case": f"ten times the {case}"} | figures)


if __name__ == "__main__":
    main()
