"""Fits from a real S3 server on this machine, with 30 ms added to every request. Whole commands are timed.

The server and the delaying proxy share the cores with each contender. Each case runs twice: as fast as those
cores allow, and over a link of 1 Gbit/s, where the network is the limit as it is for most users.
"""

from __future__ import annotations

import json
import os
import shutil
import sys
from pathlib import Path

import numpy as np

from benchmarks import datasets
from benchmarks.episodes_data import write_robomimic
from benchmarks.harness import (
    ROOT,
    data_folder,
    in_turn,
    median,
    parse_arguments,
    peak_mb,
    python,
    ratio,
    report,
    rlstats,
)

DELAY, LINK_BYTES_A_SECOND = 0.03, 125e6
CASES = ("zarr", "hdf5", "episodes")
# With its default cache, "readahead", s3fs takes forty times as long as with these.
CACHES = ("blockcache", "all")


def write(case: str, folder: Path, scale: float) -> Path:
    shape = (datasets.rows_for(1e9 * scale), datasets.WIDTH)
    if case == "zarr":
        return datasets.write_zarr(folder / "data.zarr", shape, 2)
    if case == "hdf5":
        return datasets.write_hdf5(folder / "data.h5", shape, chunks=(min(15_000, shape[0]), datasets.WIDTH))
    return write_robomimic(folder / "episodes.h5", max(2, int(2000 * scale)))


def compare(case: str, path: Path, url: str, rounds: int, with_peers: bool) -> dict[str, float]:
    here, there, copy = (path.with_name(name) for name in ("here.json", "there.json", "copy"))
    peers = [f"h5py-{cache}" for cache in CACHES] if case == "episodes" else ["dask"]
    peers *= with_peers
    commands = {
        "local": rlstats("fit", path, "-o", here, "--force"),
        "remote": rlstats("fit", url, "-o", there, "--force"),
        "download": python("remote_peers", "download", url, copy),
        **{name: python("remote_peers", name, url) for name in peers},
    }
    runs = in_turn(commands, rounds, lambda name: shutil.rmtree(copy, ignore_errors=True))
    fields = json.loads(there.read_text())["fields"]
    assert fields == json.loads(here.read_text())["fields"]
    for name in peers:
        ours = fields["states" if case == "episodes" else "observations"]
        np.testing.assert_allclose(runs[name][0].report["mean"], ours["mean"], atol=1e-6)
    seconds = {name: median(own) for name, own in runs.items()}
    fastest = sorted(peers, key=seconds.__getitem__)[:1]
    return {f"{name}_seconds": value for name, value in seconds.items()} | {
        "over_download": ratio(runs["remote"], runs["download"]),
        "over_download_plus_local": seconds["remote"] / (seconds["download"] + seconds["local"]),
        **{f"times_as_fast_as_{best}": ratio(runs[best], runs["remote"]) for best in fastest},
        "peak_mb": peak_mb(runs["remote"]),
    }


def main() -> None:
    arguments = parse_arguments(__doc__, 1, CASES)
    sys.path.append(str(ROOT / "tests"))
    import servers

    with data_folder() as home, servers.Proxy(None, DELAY) as proxy:
        for name, value in servers.sealed_environment(home, proxy.url).items():
            os.environ.pop(name) if value is None else os.environ.update({name: value})
        with servers.s3_server(home) as proxy.upstream:
            for case in arguments.cases:
                with data_folder() as folder:
                    path = write(case, folder, arguments.scale)
                    url = proxy.upstream.upload(path, path.name)
                    os.sync()
                    for link, rate in (("unlimited", None), ("1 Gbit/s", LINK_BYTES_A_SECOND)):
                        proxy.rate = rate
                        figures = compare(case, path, url, arguments.rounds, with_peers=not rate)
                        report({"case": case, "link": link} | figures)


if __name__ == "__main__":
    main()
