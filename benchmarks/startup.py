"""`--help`, and the first fit on a machine against the next.

If RLSTATS_BENCH_RELEASE names a folder with the source of an earlier release, whole fits are set against its.
"""

from __future__ import annotations

import json
import os
import shutil
from pathlib import Path

from benchmarks.datasets import write_d4rl
from benchmarks.fit import CASES
from benchmarks.harness import (
    ROOT,
    data_folder,
    in_turn,
    median,
    parse_arguments,
    ratio,
    report,
    rlstats,
    warm,
)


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


def against_release(data: Path, release: str, rounds: int) -> dict[str, float]:
    folder, fit = data.parent, rlstats("fit", data, "-k", "observations", "--force", "-o")
    commands = {
        name: ["env", f"PYTHONPATH={home}:{home}/cli", *fit, folder / f"{name}.json"]
        for name, home in (("now", ROOT), ("then", release))
    }
    in_turn(commands, 1)  # Each compiles its kernels and its bytecode.
    runs = in_turn(commands, rounds, lambda _: warm(data))
    now, then = (json.loads((folder / f"{name}.json").read_text())["fields"] for name in commands)
    assert all(now["observations"][key] == then["observations"][key] for key in ("mean", "std"))
    seconds = {f"{name}_s": median(own) for name, own in runs.items()}
    return seconds | {"speed_up": ratio(runs["then"], runs["now"])}


def main() -> None:
    arguments = parse_arguments(__doc__)
    runs = in_turn({"help_s": rlstats("--help"), "fit_help_s": rlstats("fit", "--help")}, arguments.rounds)
    report({"case": "start-up"} | {name: median(own) for name, own in runs.items()})
    with data_folder() as folder:
        d4rl = write_d4rl(folder / "d4rl.h5", int(1e6 * arguments.scale), compression="gzip")
        for name, data in (("sample", ROOT / "sample_data/pendulum.hdf5"), ("d4rl-size", d4rl)):
            report({"case": f"first-fit-{name}"} | first_and_next(data, folder, arguments.rounds))
    release = os.environ.get("RLSTATS_BENCH_RELEASE", "")
    for case in ("contiguous", "zarr2-lz4") if release else ():
        with data_folder() as folder:
            data = CASES[case].write(folder / "data", arguments.scale)
            report({"case": f"{case}-against-release"} | against_release(data, release, arguments.rounds))


if __name__ == "__main__":
    main()
