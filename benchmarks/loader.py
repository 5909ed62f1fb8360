"""The loader beside NumPy indexing of normalized arrays in memory, cpprb and TorchRL, on one core.

Contenders take turns in one process, and are timed by its processor time. A ratio is their time over ours.
The case `large` reads a dataset whose cache is dropped from memory again and again, and needs 5 GB of disk.
"""

from __future__ import annotations

import collections
import itertools
import os
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import h5py
import numpy as np

import rlstats
from benchmarks import harness
from benchmarks.sampling import private_mb
from rlstats.loader import cache

BATCH, EPISODE, WINDOW = 256, 1000, 20
SHAPES = {"hopper": (11, 3), "cheetah": (17, 6), "ant": (111, 8)}
Arrays = dict[str, Any]
Draw = Callable[[], Any]
random = np.random.default_rng(0)


def flat_file(path: Path, rows: int, shape: tuple[int, int]) -> tuple[Arrays, rlstats.Stats]:
    """A gzip file as D4RL's are. Returns its arrays, normalized."""
    rows = max(rows // EPISODE, 2) * EPISODE
    states, last = (
        random.integers(0, 16, (rows + 1, shape[0]), np.int8).astype(np.float32),
        np.arange(rows) % EPISODE == EPISODE - 1,
    )
    arrays = {
        "observations": states[:-1],
        "next_observations": states[1:],
        "actions": random.integers(0, 16, (rows, shape[1]), np.int8).astype(np.float32),
        "rewards": random.random(rows, np.float32),
        "terminals": last,
    }
    with h5py.File(path, "w") as file:
        for name, values in arrays.items():
            file.create_dataset(name, data=values, compression="gzip", compression_opts=1)
    rlstats.inspect(path, time_limit="none", save=True, force=True)
    stats = rlstats.fit(path, keys="observations")
    normalize = stats.normalizer("observations")
    return arrays | {name: normalize(arrays[name]) for name in ("observations", "next_observations")}, stats


def endless(loader: rlstats.Loader) -> Draw:
    batches: Iterator[Any] = itertools.chain.from_iterable(itertools.repeat(loader))
    return batches.__next__


def indexing(arrays: Arrays) -> Draw:
    count = len(arrays["rewards"])

    def draw() -> Arrays:
        rows = random.integers(0, count, BATCH)
        return {name: values[rows] for name, values in arrays.items()}

    return draw


def cpprb_buffer(arrays: Arrays, kind: str = "ReplayBuffer") -> Any:
    import cpprb

    layout = {
        name: {"shape": values.shape[1:] or 1, "dtype": values.dtype} for name, values in arrays.items()
    }
    buffer = getattr(cpprb, kind)(len(arrays["rewards"]), layout)
    buffer.add(**arrays)
    return buffer


def torchrl_buffer(arrays: Arrays, sampler: Any = None, batch_size: int = BATCH) -> Any:
    import torch
    from tensordict import TensorDict
    from torchrl.data import ReplayBuffer, TensorStorage

    torch.set_num_threads(1)
    data = TensorDict(
        {name: torch.from_numpy(values) for name, values in arrays.items()}, len(arrays["rewards"])
    )
    return ReplayBuffer(storage=TensorStorage(data), sampler=sampler, batch_size=batch_size)


def compare(ours: Draw, theirs: Mapping[str, Draw], rounds: int, seconds: float) -> dict[str, float]:
    def each(draw: Draw) -> float:
        began, calls = time.process_time(), 0
        while not calls or time.process_time() - began < seconds:
            for _ in range(10):
                draw()
            calls += 10
        return (time.process_time() - began) / calls

    times = [{name: each(draw) for name, draw in {"": ours, **theirs}.items()} for _ in range(rounds + 1)][1:]
    ratios = {f"{name}_ratio": statistics.median(one[name] / one[""] for one in times) for name in theirs}
    return {"batches_per_s": 1 / statistics.median(one[""] for one in times), **ratios}


def verified(loader: rlstats.Loader, arrays: Arrays) -> rlstats.Loader:
    """After two epochs, which fill the cache and map every page, as writing has done for NumPy."""
    collections.deque(loader, maxlen=0)
    batch = next(batch for number, batch in enumerate(loader) if number == len(loader) - 1)
    for name, values in arrays.items():
        assert np.array_equal(
            batch[name][:, 0] if f"{name}_mask" in batch else batch[name], values[batch["rows"]]
        )
    return loader


def transitions(path: Path, arrays: Arrays, stats: rlstats.Stats) -> tuple[Draw, dict[str, Draw]]:
    loader, buffer = (
        verified(rlstats.Loader(path, BATCH, stats=stats, n_step=1), arrays),
        cpprb_buffer(arrays),
    )
    theirs = {
        "numpy": indexing(arrays),
        "cpprb": lambda: buffer.sample(BATCH),
        "torchrl": torchrl_buffer(arrays).sample,
    }
    return endless(loader), theirs


def windows(path: Path, arrays: Arrays, stats: rlstats.Stats) -> tuple[Draw, dict[str, Draw]]:
    from torchrl.data import SliceSampler

    fields = {name: arrays[name] for name in ("observations", "actions", "rewards")}
    loader = rlstats.Loader(
        path, BATCH, list(fields), stats=stats, steps=dict.fromkeys(fields, range(WINDOW))
    )
    offsets, count = np.arange(WINDOW), len(arrays["rewards"])

    def numpy() -> Arrays:
        first = random.integers(0, count, (BATCH, 1))
        rows, last = first + offsets, first - first % EPISODE + EPISODE - 1
        padded = np.minimum(rows, last)
        return {name: values[padded] for name, values in fields.items()} | {"mask": rows <= last}

    sampler = SliceSampler(slice_len=WINDOW, traj_key="episode", cache_values=True, truncated_key=None)
    slices = torchrl_buffer(fields | {"episode": np.arange(count) // EPISODE}, sampler, BATCH * WINDOW)
    return endless(verified(loader, fields)), {"numpy": numpy, "torchrl": slices.sample}


def prioritized(path: Path, arrays: Arrays, stats: rlstats.Stats) -> tuple[Draw, dict[str, Draw]]:
    """A draw, its rows, and an update."""
    rlstats.build_index(path, path.with_suffix(".index"), "uniform").close()
    index = rlstats.PriorityIndex.open(path.with_suffix(".index"), writable=True)
    loader = verified(rlstats.Loader(index, BATCH, stats=stats, n_step=1), arrays)
    buffer, errors = cpprb_buffer(arrays, "PrioritizedReplayBuffer"), random.random(BATCH, np.float32)
    return lambda: loader.update(loader.sample()["rows"], errors), {
        "cpprb": lambda: buffer.update_priorities(buffer.sample(BATCH)["indexes"], errors)
    }


def image_file(path: Path, rows: int) -> Arrays:
    """Returns the first rows, which the file repeats."""
    pixels = random.integers(0, 256, (min(rows, 20_000), 84, 84, 3), np.uint8)
    with h5py.File(path, "w") as file:
        file["rewards"], file["terminals"] = np.ones(rows, np.float32), np.arange(rows) % 100 == 99
        stored = file.create_dataset("observations", (rows, 84, 84, 3), np.uint8, chunks=(10, 84, 84, 3))
        for start in range(0, rows, len(pixels)):
            stored[start : start + len(pixels)] = pixels[: rows - start]
        return {
            "observations": pixels,
            "rewards": file["rewards"][: len(pixels)],
            "terminals": file["terminals"][: len(pixels)],
        }


def images(path: Path, scale: float) -> tuple[Draw, dict[str, Draw]]:
    arrays = image_file(path, max(int(20_000 * min(scale, 1)), 2 * BATCH))
    loader, buffer = verified(rlstats.Loader(path, BATCH, drop_last=True), arrays), cpprb_buffer(arrays)
    theirs = {
        "numpy": indexing(arrays),
        "cpprb": lambda: buffer.sample(BATCH),
        "torchrl": torchrl_buffer(arrays).sample,
    }
    return endless(loader), theirs


def large(folder: Path, scale: float, rounds: int) -> dict[str, float]:
    """By the clock, with no row in memory, as in a dataset that is far larger. At --scale 20 it is 42 GB."""
    path, rows = folder / "large.h5", max(int(100_000 * scale), 2 * BATCH)
    image_file(path, rows)
    peaks = [private_mb()]
    build_s, _ = harness.timed(
        lambda: peaks.extend(private_mb() for _ in rlstats.Loader(path, shuffle=False))
    )

    def seconds_cold(draw: Draw) -> float:
        os.sync()
        for file in (path, *folder.rglob("*.table")):
            with file.open("rb") as stream:
                os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        return harness.timed(lambda: [len(draw()) for _ in range(10)])[0] / 10

    with h5py.File(path) as file:

        def h5py_rows() -> Any:
            return np.stack([file["observations"][row] for row in np.sort(random.integers(0, rows, BATCH))])

        pairs = [
            (seconds_cold(rlstats.Loader(path, seed=n).sample), seconds_cold(h5py_rows))
            for n in range(rounds)
        ]
    return {
        "gigabytes": path.stat().st_size / 1e9,
        "build_s": build_s,
        "private_mb": max(*peaks, private_mb()),
        "batches_per_s": 1 / statistics.median(ours for ours, _ in pairs),
        "h5py_ratio": statistics.median(theirs / ours for ours, theirs in pairs),
    }


def main() -> None:
    arguments = harness.parse_arguments(__doc__, 5, ["large", *SHAPES, "images"])
    timing = arguments.rounds, 0.1 * min(10 * arguments.scale, 1)
    for case in arguments.cases:
        with harness.data_folder() as folder:
            # RLSTATS_CACHE_DIR would move the compiled kernels too.
            cache.cache_home = folder.absolute
            if case == "large":
                harness.report({case: large(folder, arguments.scale, arguments.rounds)})
            elif case == "images":
                harness.report({case: compare(*images(folder / "images.h5", arguments.scale), *timing)})
            else:
                path = folder / f"{case}.h5"
                data = flat_file(path, int(1e6 * arguments.scale), SHAPES[case])
                for kind in (transitions, windows, prioritized):
                    harness.report({f"{case} {kind.__name__}": compare(*kind(path, *data), *timing)})


if __name__ == "__main__":
    main()
