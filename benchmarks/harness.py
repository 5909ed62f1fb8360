"""Run contenders in turn, in fresh processes, and compare them by the medians of their ratios."""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).parents[1]
BIN = Path(sys.executable).parent
Command = Sequence[object]


class Run(NamedTuple):
    seconds: float
    """Of the whole command, start-up included."""
    peak_mb: float
    """The largest resident size of any of its processes."""
    output: str
    processor_seconds: float = 0.0
    """Of all its processes and threads, in user and system mode."""

    @property
    def report(self) -> Any:
        """What it printed, as JSON."""
        return json.loads(self.output)


Runs = dict[str, list[Run]]


def rlstats(*arguments: object) -> Command:
    return [BIN / "rlstats", *arguments]


def python(module: str, *arguments: object) -> Command:
    return [sys.executable, "-m", f"benchmarks.{module}", *arguments]


# A child inherits its parent's peak memory, so a small process in between does the measuring.
_MEASURE = """
import os, sys, time
began = time.perf_counter()
_, status, usage = os.wait4(os.posix_spawnp(sys.argv[2], sys.argv[2:], os.environ), 0)
seconds, processor = time.perf_counter() - began, usage.ru_utime + usage.ru_stime
open(sys.argv[1], "w").write(f"{seconds} {usage.ru_maxrss} {processor}")
sys.exit(os.waitstatus_to_exitcode(status))
"""


def measure(command: Command, environment: Mapping[str, str] | None = None) -> Run:
    # Installed packages have their bytecode cached, so the checkout gets to cache its own too.
    inherited = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    with tempfile.NamedTemporaryFile("r") as figures:
        words = [sys.executable, "-S", "-c", _MEASURE, figures.name, *map(str, command)]
        done = subprocess.run(
            words, capture_output=True, text=True, cwd=ROOT, env=inherited | {**(environment or {})}
        )
        if done.returncode:
            raise RuntimeError(f"{' '.join(words[5:])} failed:\n{done.stderr}")
        seconds, kilobytes, processor = figures.read().split()
    return Run(float(seconds), int(kilobytes) / 1000, done.stdout, float(processor))


def in_turn(
    commands: Mapping[str, Command],
    rounds: int,
    before_each: Callable[[str], object] | None = None,
    environment: Mapping[str, str] | None = None,
) -> Runs:
    """Alternating means that a noisy moment hits all contenders alike."""
    runs: Runs = {name: [] for name in commands}
    for _ in range(rounds):
        for name, command in commands.items():
            if before_each:
                before_each(name)
            runs[name].append(measure(command, environment))
    return runs


def warm(path: Path) -> None:
    """Read it, since the system may have dropped some of it from the page cache meanwhile."""
    buffer = bytearray(1 << 20)
    for file in path.rglob("*") if path.is_dir() else [path]:
        if file.is_file():
            with file.open("rb", buffering=0) as stream:
                while stream.readinto(buffer):
                    pass


def median(runs: Sequence[Run], seconds: Callable[[Run], float] = lambda run: run.seconds) -> float:
    return statistics.median(map(seconds, runs))


def ratio(
    top: Sequence[Run], bottom: Sequence[Run], seconds: Callable[[Run], float] = lambda run: run.seconds
) -> float:
    """The median, over the rounds, of one's time divided by the other's."""
    return statistics.median(seconds(a) / seconds(b) for a, b in zip(top, bottom, strict=True))


def peak_mb(runs: Sequence[Run]) -> float:
    return max(run.peak_mb for run in runs)


def timed(work: Callable[[], Any]) -> tuple[float, Any]:
    began = time.perf_counter()
    result = work()
    return time.perf_counter() - began, result


@contextlib.contextmanager
def data_folder() -> Iterator[Path]:
    """On the checkout's disk, unless RLSTATS_BENCH_DIR names another. It is deleted afterwards."""
    parent = Path(os.environ.get("RLSTATS_BENCH_DIR", ROOT / "benchmarks" / "data"))
    parent.mkdir(parents=True, exist_ok=True)
    folder = Path(tempfile.mkdtemp(dir=parent))
    try:
        yield folder
    finally:
        shutil.rmtree(folder)


def parse_arguments(
    description: str | None, rounds: int = 3, cases: Sequence[str] = ()
) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    if cases:
        parser.add_argument("cases", nargs="*", default=cases, help=f"from: {', '.join(cases)}")
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the size of the data")
    parser.add_argument("--rounds", type=int, default=rounds)
    return parser.parse_args()


def report(figures: Mapping[str, Any]) -> None:
    """One line of JSON, to three digits."""

    def rounded(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {key: rounded(item) for key, item in value.items()}
        return float(f"{value:.3g}") if isinstance(value, float) else value

    print(json.dumps(rounded(figures)), flush=True)
