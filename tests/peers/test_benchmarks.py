"""Each benchmark checks its answers against its peers', so a tiny run is a test."""

import sys

import pytest

from support import ROOT, run

ONE_ROUND = ["--rounds", 1]
OPTIONS = {
    "startup": ONE_ROUND,
    "fit": [
        "gzip",
        "zarr2-lz4",
        "zarr3-sharded",
        "parquet",
        "images",
        "d4rl-size",
        *ONE_ROUND,
    ],
    "episodes": ["minari", "robomimic", "hdf5-files", "npz-files", *ONE_ROUND],
    "quantiles": ["noise", "d4rl-size", *ONE_ROUND],
    "groups": ["short-episodes", *ONE_ROUND],
    "apply": ONE_ROUND,
    "small_files": ONE_ROUND,
    "check": ONE_ROUND,
    "cluster": ONE_ROUND,
    "growth": [],
    "sampling": [],
    "loader": ["large", "hopper", "images", *ONE_ROUND],
    "online": [],
    "lerobot": [],
    "rlds": ONE_ROUND,
    "remote": ONE_ROUND,
    "cameras": ONE_ROUND,
    "camera_batches": ["small"],
    "report": ONE_ROUND,
    "copy": ["drop", "join", "aloha-jpeg", *ONE_ROUND],
}


@pytest.mark.parametrize("name", OPTIONS)
def test_it_runs_and_its_answers_agree(name, tmp_path):
    words = [sys.executable, "-m", f"benchmarks.{name}", *OPTIONS[name], "--scale", 0.003]
    assert run(words, cwd=ROOT, env={"RLSTATS_BENCH_DIR": str(tmp_path)}).stdout
    assert not list(tmp_path.iterdir())
