"""`--help`, and the first fit on a machine against the next: of the sample, and of enough data to compile
for.
"""

from __future__ import annotations

import shutil
from pathlib import Path

from benchmarks.datasets import write_d4rl
from benchmarks.harness import ROOT, data_folder, in_turn, median, parse_arguments, ratio, report, rlstats


def first_and_next(data: Path, folder: Path, rounds: int) -> dict[str, float]:
    def empty_cache(name: str) -> None:
        if name == "first":
            shutil.rmtree(folder / "cache", ignore_errors=True)

    fit = rlstats("fit", data, "-o", folder / "stats.json", "--force")
    runs = in_turn(
        {"first": fit, "next": fit}, rounds, empty_cache, {"RLSTATS_CACHE_DIR": str(folder / "cache")}
    )
    return {f"{name}_s": median(own) for name, own in runs.items()} | {
        "first_over_next": ratio(*runs.values())
    }


def main() -> None:
    arguments = parse_arguments(__doc__)
    runs = in_turn({"help_s": rlstats("--help"), "fit_help_s": rlstats("fit", "--help")}, arguments.rounds)
    report({"case": "start-up"} | {name: median(own) for name, own in runs.items()})
    with data_folder() as folder:
        d4rl = write_d4rl(folder / "d4rl.h5", int(1e6 * arguments.scale), compression="gzip")
        for name, data in (("sample", ROOT / "sample_data/pendulum.hdf5"), ("d4rl-size", d4rl)):
            report({"case": f"first-fit-{name}"} | first_and_next(data, folder, arguments.rounds))


if __name__ == "__main__":
    main()
