"""`rlstats fit` on many short episodes, as their owners store them, beside a loop over the episodes.

A first command lists the files, and a second one finds the listing in the cache. All are whole commands.
"""

from __future__ import annotations

import shutil
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import episodes_data as data
from benchmarks.fit import check_answers
from benchmarks.harness import (
    Run,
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
from rlstats.describe.listing_cache import SETTLED_SECONDS
from rlstats.files.places import cache_folder


class Case(NamedTuple):
    write: Callable[[Path, int], Path]
    """Given a path and the number of episodes."""
    peer: str | None
    key: str | None = None
    """A field that is also fitted alone."""
    episodes: int = 20_000


CASES = {
    "minari": Case(data.write_minari, "episode_loop", "observations"),
    "robomimic": Case(data.write_robomimic, "episode_loop", "obs/object"),
    "hdf5-files": Case(data.write_act_files, "file_loop"),
    "npz-files": Case(data.write_npz_files, "file_loop"),
    # Episodes as long as Minari's of MuJoCo, whose chunks are summed one by one.
    "minari-long": Case(lambda path, count: data.write_minari(path, count, 1000), "episode_loop", None, 2000),
    # Memory depends on the number of episodes, and not on their length.
    "memory": Case(lambda path, count: data.write_minari(path, count, 8), None, None, 200_000),
}


def processor_seconds(run: Run) -> float:
    return run.processor_seconds


def measure_fits(path: Path, case: Case, key: str | None, rounds: int, folder: Path) -> dict[str, Any]:
    keys, output, cache = ["-k", key] if key else [], folder / "stats.json", folder / "cache"
    fit = rlstats("fit", path, *keys, "-o", output, "--force")
    commands = {
        "whole": fit,
        "again": fit,
        "start": python("peers", "rlstats_until_scan", path, output, *keys),
    }
    commands |= {"loop": python("peers", case.peer, path, *keys)} if case.peer else {}

    def prepare(name: str) -> None:
        if name == "whole":
            shutil.rmtree(cache / "listings", ignore_errors=True)
            warm(path)

    environment = {"RLSTATS_CACHE_DIR": str(cache)}
    in_turn({"whole": fit}, 1, prepare, environment)  # It compiles the kernels that are missing.
    runs = in_turn(commands, rounds, prepare, environment)
    figures = {f"{name}_s": median(own) for name, own in runs.items()}
    if case.peer:
        check_answers({"loop": runs["loop"]}, output, loose=False)
        figures |= {f"{name}_ratio": ratio(runs["loop"], runs[name]) for name in ("whole", "again")}
        figures["processor_ratio"] = ratio(runs["loop"], runs["whole"], processor_seconds)
    return figures | {"peak_mb": peak_mb(runs["whole"]), "again_peak_mb": peak_mb(runs["again"])}


def main() -> None:
    arguments = parse_arguments(__doc__, cases=list(CASES))
    for name in arguments.cases:
        with data_folder() as folder:
            (folder / "cache").mkdir()
            for kernel in cache_folder("").glob("*.kernel"):
                shutil.copy(kernel, folder / "cache")
            case = CASES[name]
            path = case.write(folder / "data", max(2, int(case.episodes * arguments.scale)))
            time.sleep(SETTLED_SECONDS)  # The listing of a fresher file is not kept.
            for key in dict.fromkeys([None, case.key]):
                report({"case": name, "key": key} | measure_fits(path, case, key, arguments.rounds, folder))


if __name__ == "__main__":
    main()
