"""What people use today, each written with care, and the floor. One runs per process and prints JSON.

Usage: python -m benchmarks.peers NAME PATH [-k KEY]
The time printed is that of the scan alone: from opening the data to the answer, after the imports.
"""

from __future__ import annotations

import json
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

CORES = len(os.sched_getaffinity(0))
KEY = "observations"
COMPARED = (KEY, "obs", "obs/object", "observations/qpos", "observation.state")
"""Whichever of these a dataset has, its statistics are printed."""
FITTED = (
    *("observations", "actions", "rewards", "obs/object", "obs/robot0_joint_pos", "states"),
    *("observations/qpos", "observations/qvel", "action"),
)
"""The fields of the benchmarks' episodes that `rlstats fit` takes by default."""
LEVELS = [0.01, 0.1, 0.5, 0.9, 0.99]
Work = Callable[[], dict[str, Any]]


def chosen_key() -> str | None:
    return sys.argv[-1] if "-k" in sys.argv else None


def opener(path: str) -> Callable[[], Any]:
    if os.path.isdir(path):
        import zarr

        return lambda: zarr.open_array(f"{path}/{KEY}", mode="r")
    import h5py

    return lambda: h5py.File(path, "r")[KEY]


def four_statistics(x: Any) -> dict[str, Any]:
    """Summed in float64: in float32 the answers are wrong from the third digit at these sizes."""
    axes = tuple(range(x.ndim - 1))
    return {
        "mean": x.mean(axes, dtype="f8"),
        "std": x.std(axes, dtype="f8"),
        "min": x.min(axes),
        "max": x.max(axes),
    }


class RunningMeanStd:
    """The chunked loop of Gymnasium and Stable-Baselines3, with extremes."""

    def __init__(self) -> None:
        self.count, self.mean, self.m2, self.min, self.max = 0, 0.0, 0.0, np.inf, -np.inf

    def update(self, x: Any) -> RunningMeanStd:
        # A column a row: NumPy reduces along long contiguous rows many times faster than down narrow ones.
        columns = x.reshape(-1, x.shape[-1]).T
        columns = columns.astype("f8", order="C" if len(columns) < 64 else "F")
        batch = RunningMeanStd()
        batch.count, batch.mean, batch.min, batch.max = (
            columns.shape[1],
            columns.mean(1),
            columns.min(1),
            columns.max(1),
        )
        columns -= batch.mean[:, None]
        batch.m2 = np.einsum("ij,ij->i", columns, columns)
        return self.merge(batch)

    def merge(self, other: RunningMeanStd) -> RunningMeanStd:
        delta, total = other.mean - self.mean, self.count + other.count
        self.m2 = self.m2 + other.m2 + delta**2 * self.count * other.count / total
        self.mean, self.count = self.mean + delta * other.count / total, total
        self.min, self.max = np.minimum(self.min, other.min), np.maximum(self.max, other.max)
        return self

    def answer(self) -> dict[str, Any]:
        return {"mean": self.mean, "std": np.sqrt(self.m2 / self.count), "min": self.min, "max": self.max}


def block_rows(array: Any, size: float) -> int:
    height = (getattr(array, "shards", None) or array.chunks or (1,))[0]
    return height * max(1, int(size / (height * np.prod(array.shape[1:]) * array.dtype.itemsize)))


def numpy_load_all(path: str) -> Work:
    open_array = opener(path)
    return lambda: four_statistics(open_array()[...])


def numpy_script(path: str) -> Work:
    """The three lines in every offline-RL repository, float32 sums and all."""
    open_array = opener(path)

    def work() -> dict[str, Any]:
        x = open_array()[...]
        return {"mean": x.mean(0), "std": x.std(0)}

    return work


def numpy_quantiles(path: str) -> Work:
    open_array = opener(path)
    return lambda: {"quantiles": np.quantile(open_array()[...], LEVELS, axis=0, overwrite_input=True)}


def chunked_loop(path: str) -> Work:
    open_array = opener(path)

    def work() -> dict[str, Any]:
        array, running = open_array(), RunningMeanStd()
        step = block_rows(array, 8e6 if os.path.isdir(path) else 2e6)
        for start in range(0, array.shape[0], step):
            running.update(array[start : start + step])
        return running.answer()

    return work


def dask_array(path: str) -> Work:
    import dask
    import dask.array

    open_array = opener(path)

    def work() -> dict[str, Any]:
        array = open_array()
        x = dask.array.from_array(array, chunks=(block_rows(array, 16e6), *array.shape[1:]))
        return dask.compute(four_statistics(x), num_workers=CORES)[0]

    return work


def tensorstore_loop(path: str) -> Work:
    """It decodes the next blocks on its own threads while NumPy reduces this one."""
    import tensorstore

    def work() -> dict[str, Any]:
        driver = "zarr3" if os.path.exists(f"{path}/zarr.json") else "zarr"
        array = tensorstore.open(
            {"driver": driver, "kvstore": f"file://{os.path.abspath(path)}/{KEY}"}
        ).result()
        step, rows, running = array.chunk_layout.read_chunk.shape[0], array.shape[0], RunningMeanStd()
        reading = []
        for start in range(0, rows, step):
            reading.append(array[start : min(start + step, rows)].read())
            if len(reading) > 2 * CORES:
                running.update(reading.pop(0).result())
        for block in reading:
            running.update(block.result())
        return running.answer()

    return work


def _gathered(arrays: dict[str, list[Any]]) -> dict[str, Any]:
    """Return the statistics of the first field, after working out those of all."""
    joined = (np.concatenate(own) for own in arrays.values())
    return [four_statistics(x.reshape(len(x), -1)) for x in joined][0]  # noqa: RUF015


def _fields(episode: Any) -> dict[str, list[Any]]:
    """Return a list for each field that rlstats fits too, the compared one first."""
    wanted = [name for name in FITTED if name in episode and hasattr(episode[name], "shape")]
    wanted = [name for name in wanted if chosen_key() in (None, name)]
    return {name: [] for name in sorted(wanted, key=lambda name: name not in COMPARED)}


def episode_loop(path: str) -> Work:
    """Read group after group, as Minari's and robomimic's own loaders do."""
    import h5py

    def work() -> dict[str, Any]:
        with h5py.File(path, "r") as file:
            episodes = file.get("data", file)
            first = episodes[next(iter(episodes))]
            arrays = _fields(first)
            for episode in episodes.values():
                for name, own in arrays.items():
                    own.append(episode[name][()])
        return _gathered(arrays)

    return work


def file_loop(path: str) -> Work:
    """Read file after file, as ACT's `get_norm_stats` does."""
    files = sorted(Path(path).iterdir())
    opener = np.load if files[0].suffix == ".npz" else __import__("h5py").File

    def work() -> dict[str, Any]:
        with opener(files[0]) as first:
            arrays = _fields(first)
        for name in files:
            with opener(name) as file:
                for key, own in arrays.items():
                    own.append(file[key][()])
        return _gathered(arrays)

    return work


def polars_query(path: str) -> Work:
    """One lazy query for all columns, on all cores."""
    import polars

    def work() -> dict[str, Any]:
        frame, wanted = polars.scan_parquet(f"{path}/data/*/*.parquet"), {}
        for name, kind in frame.collect_schema().items():
            column = polars.col(name)
            columns = [column.arr.get(i) for i in range(kind.size)] if kind == polars.Array else [column]
            for i, x in enumerate(one.cast(polars.Float64) for one in columns):
                four = {"mean": x.mean(), "std": x.std(ddof=0), "min": x.min(), "max": x.max()}
                wanted |= {f"{name} {key} {i}": value for key, value in four.items()}
        row = frame.select(**wanted).collect(engine="streaming").row(0, named=True)
        return {
            key: [value for name, value in row.items() if name.startswith(f"observation.state {key} ")]
            for key in ("mean", "std", "min", "max")
        }

    return work


def rlstats_scan(path: str) -> Work:
    import rlstats
    import rlstats.pipelines.fit

    modules = ["rlstats.storage.hdf5.store", "rlstats.storage.zarr.store", "numcodecs", "llvmlite.binding"]
    for module in modules + ["rlstats.storage.tables.lerobot", "pyarrow.parquet"] * is_lerobot(path):
        __import__(module)

    def work() -> dict[str, Any]:
        stats = rlstats.fit(path, keys=chosen_key())
        return dict(next(stats[key] for key in COMPARED if key in stats).values)

    return work


def rlstats_until_scan(path: str) -> Work:
    """End the process when the scan begins. The argument after the path names the output."""
    import rlstats

    def leave(phase: str, done: int, total: int) -> None:
        if phase == "fit":
            os._exit(0)

    return lambda: dict(rlstats.fit(path, keys=chosen_key(), output=sys.argv[3], force=True, progress=leave))


def floor(path: str) -> Work:
    from benchmarks.floor import read_all

    if is_lerobot(path):
        __import__("pyarrow.parquet")
    return lambda: read_all(Path(path)) or {}


def is_lerobot(path: str) -> bool:
    return os.path.exists(f"{path}/meta/info.json")


if __name__ == "__main__":
    prepared = globals()[sys.argv[1]](sys.argv[2])
    began = time.perf_counter()
    answer = prepared()
    print(
        json.dumps(
            {"seconds": time.perf_counter() - began} | {k: np.asarray(v).tolist() for k, v in answer.items()}
        )
    )
