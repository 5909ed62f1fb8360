"""Prioritized sampling beside cpprb: `python -m benchmarks.sampling [--scale S] [--billion]`."""

from __future__ import annotations

import argparse
import json
import os
import statistics
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import h5py
import numpy as np

import rlstats
from benchmarks import harness
from benchmarks.harness import timed

BATCH, ALPHA, BETA, ROUNDS, EPISODE = 256, 0.6, 0.4, 5, 1000
TARGETS = {"build": 3.0, "draw": 4.0, "update": 1.3}


def write_scores(path: Path, rows: int) -> float:
    """A flat dataset with one score a step. Returns the sum of score ** alpha."""
    pool = np.random.default_rng(0).uniform(0.01, 1, min(rows, 10_000_000)).astype(np.float32)
    leaves, total = pool.astype(np.float64) ** ALPHA, 0.0
    with h5py.File(path, "w") as file:
        scores = file.create_dataset("rewards", (rows,), np.float32)
        timeouts = file.create_dataset("timeouts", (rows,), bool)
        flags = np.arange(len(pool)) % EPISODE == EPISODE - 1
        for start in range(0, rows, len(pool)):
            size = min(len(pool), rows - start)
            scores[start : start + size], timeouts[start : start + size] = pool[:size], flags[:size]
            total += leaves[:size].sum()
    os.sync()
    return total


def per_call(calls: int, work: Callable[[int], object]) -> float:
    def repeat() -> None:
        for call in range(calls):
            work(call)

    return timed(repeat)[0] / calls


def beside_cpprb(folder: Path, scale: float) -> dict[str, Any]:
    """In turn, in one process. A build runs from the file to a flushed index, or to a buffer in memory."""
    import cpprb

    rows, calls = max(EPISODE, int(10_000_000 * scale)), max(20, int(2000 * min(scale, 1)))
    dataset, path, generator = folder / "scores.hdf5", folder / "scores.index", np.random.default_rng(1)
    write_scores(dataset, rows)

    def read_scores() -> Any:
        with h5py.File(dataset) as file:
            return file["rewards"][:]

    def build_theirs() -> Any:
        # It cannot hold priorities alone, so it gets the smallest item there is.
        buffer = cpprb.PrioritizedReplayBuffer(rows, {"x": {"dtype": np.uint8}}, alpha=ALPHA, eps=0)
        buffer.add(x=np.zeros(rows, np.uint8), priorities=read_scores())
        return buffer

    def build_ours() -> None:
        rlstats.build_index(dataset, path, "field:rewards", epsilon=0, force=True).close()

    seconds: dict[str, list[tuple[float, float]]] = {name: [] for name in TARGETS}
    build_ours()  # Loads the kernels, as importing has loaded theirs.
    for _ in range(ROUNDS):
        ours, (theirs, buffer) = timed(build_ours)[0], timed(build_theirs)
        seconds["build"].append((ours, theirs))

    index, scores = rlstats.PriorityIndex.open(path, seed=0, writable=True), read_scores()
    index.update([0], scores[:1])
    for _ in range(ROUNDS):
        ours = per_call(calls, lambda _: index.sample(BATCH, BETA))
        seconds["draw"].append((ours, per_call(calls, lambda _: buffer.sample(BATCH, BETA))))
    for _ in range(ROUNDS):
        # Each gets the dtypes that it works in.
        numbers = generator.integers(0, rows, (calls, BATCH))
        unsigned, errors = (
            numbers.astype(np.uint64),
            generator.uniform(0.01, 1, numbers.shape).astype(np.float32),
        )
        ours = per_call(calls, lambda i, n=numbers, e=errors: index.update(n[i], e[i]))
        theirs = per_call(calls, lambda i, n=unsigned, e=errors: buffer.update_priorities(n[i], e[i]))
        seconds["update"].append((ours, theirs))
        scores[numbers.ravel()] = errors.ravel()

    leaves, draws, batch = (
        scores.astype(np.float64) ** ALPHA,
        index.sample(BATCH, BETA),
        buffer.sample(BATCH, BETA),
    )
    np.testing.assert_allclose(index.probabilities(), leaves / leaves.sum(), rtol=1e-12)
    np.testing.assert_allclose(draws.weights, (leaves.min() / leaves[draws.rows]) ** BETA, rtol=1e-12)
    np.testing.assert_allclose(batch["weights"], (leaves.min() / leaves[batch["indexes"]]) ** BETA, rtol=1e-4)
    index.save()
    index.close()
    result: dict[str, Any] = {"rows": rows, "first_update_round_s": seconds["update"][0][0]}
    for name, pairs in seconds.items():
        result[name] = {
            "rlstats_s": statistics.median(ours for ours, _ in pairs),
            "cpprb_s": statistics.median(theirs for _, theirs in pairs),
            "ratio": statistics.median(theirs / ours for ours, theirs in pairs),
            "target": TARGETS[name],
        }
    return result


def private_mb() -> float:
    """Resident memory that no file backs. Linux only."""
    line = next(line for line in Path("/proc/self/status").read_text().splitlines() if "RssAnon" in line)
    return int(line.split()[1]) / 1000


def billion(folder: Path, scale: float) -> dict[str, Any]:
    """Needs 16 GB of disk at full scale. Private memory is read every 5 ms, through build and draws."""
    rows, calls = max(EPISODE, int(1e9 * scale)), max(20, int(20_000 * min(scale, 1)))
    dataset, path, peaks, done = folder / "scores.hdf5", folder / "scores.index", [0.0], threading.Event()
    total = write_scores(dataset, rows)

    def watch() -> None:
        while not done.wait(0.005):
            peaks[0] = max(peaks[0], private_mb())

    threading.Thread(target=watch, daemon=True).start()
    build_s, _ = timed(lambda: rlstats.build_index(dataset, path, "field:rewards").close())
    open_s, index = timed(lambda: rlstats.PriorityIndex.open(path, seed=0))
    index.sample(BATCH)
    rates = [BATCH / per_call(calls, lambda _: index.sample(BATCH)) for _ in range(ROUNDS)]
    done.set()
    drawn = index.sample(BATCH)
    with h5py.File(dataset) as file:
        scores = np.array([file["rewards"][row] for row in drawn.rows], np.float64)
    np.testing.assert_allclose(drawn.probabilities, scores**ALPHA / total, rtol=1e-10)
    tree_bytes = sum((path / f"{name}.npy").stat().st_size for name in ("leaves", "sums", "minima"))
    return {
        "rows": rows,
        "build_s": build_s,
        "open_s": open_s,
        "tree_bytes_per_row": tree_bytes / rows,
        "peak_private_mb": max(peaks[0], private_mb()),
        "first_round_draws_per_s": rates[0],
        "draws_per_s": statistics.median(rates),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=float, default=1.0, help="a factor on the number of rows")
    parser.add_argument("--billion", action="store_true", help="build and draw from 10^9 rows instead")
    arguments = parser.parse_args()
    with harness.data_folder() as folder:
        print(json.dumps((billion if arguments.billion else beside_cpprb)(folder, arguments.scale), indent=1))


if __name__ == "__main__":
    main()
