"""`--help`, and a first-ever run with its compilation."""

from __future__ import annotations

import shutil

from benchmarks.harness import ROOT, data_folder, in_turn, median, parse_arguments, report, rlstats


def main() -> None:
    rounds = parse_arguments(__doc__).rounds
    with data_folder() as folder:
        fit = rlstats("fit", ROOT / "sample_data/pendulum.hdf5", "-o", folder / "stats.json", "--force")
        commands = {
            "help_s": rlstats("--help"),
            "fit_help_s": rlstats("fit", "--help"),
            "first_fit_s": fit,
            "second_fit_s": fit,
        }

        def empty_cache(name: str) -> None:
            if name == "first_fit_s":
                shutil.rmtree(folder / "cache", ignore_errors=True)

        runs = in_turn(commands, rounds, empty_cache, {"RLSTATS_CACHE_DIR": str(folder / "cache")})
    report({"case": "start-up"} | {name: median(own) for name, own in runs.items()})


if __name__ == "__main__":
    main()
