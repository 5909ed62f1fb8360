"""Run benchmarks one after another. Each also runs alone, as `python -m benchmarks.NAME`."""

from __future__ import annotations

import argparse
import subprocess
import sys

from benchmarks.harness import ROOT

USUAL = (
    "startup",
    "fit",
    "episodes",
    "quantiles",
    "groups",
    "apply",
    "small_files",
    "check",
    "cluster",
    "sampling",
    "loader",
    "online",
    "lerobot",
    "rlds",
    "remote",
    "cameras",
    "camera_batches",
    "copy",
    "report",
)

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument(
    "names", nargs="*", default=USUAL, help=f"from: {', '.join(USUAL)}; or growth, which needs 45 GB"
)
parser.add_argument("--scale", default="1", help="multiplies the size of the data")
arguments = parser.parse_args()
for name in arguments.names:
    print(f"# {name}", flush=True)
    subprocess.run(
        [sys.executable, "-m", f"benchmarks.{name}", "--scale", arguments.scale], cwd=ROOT, check=True
    )
