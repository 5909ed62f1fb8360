"""RunningStats.update beside Gymnasium's RunningMeanStd: `python -m benchmarks.online [--scale S]`."""

from __future__ import annotations

import argparse
import json
import statistics
from typing import Any

import gymnasium
import numpy as np
from gymnasium.wrappers.utils import RunningMeanStd

from benchmarks.harness import timed
from rlstats.online.running import RunningStats

ROUNDS, CALLS, TARGET = 15, 2000, 3.0
# The target is for the first two.
CASES = [(64, 17, "float32"), (64, 17, "float64"), (1, 17, "float32"), (4096, 376, "float32")]


def compare(rows: int, width: int, dtype: str, scale: float) -> dict[str, Any]:
    batches = list(np.random.default_rng(0).normal(3, 2, (4, rows, width)).astype(dtype))
    repeats = max(1, round(scale * CALLS / len(batches) / max(1, rows * width / 4000)))
    ours, theirs = RunningStats(width), RunningMeanStd(shape=(width,))

    def per_call(running: Any) -> float:
        def work() -> None:
            for batch in batches * repeats:
                running.update(batch)

        return timed(work)[0] / (len(batches) * repeats)

    # In turn, so that noise hits both alike. The first round loads the kernel, and is not counted.
    times = [(per_call(ours), per_call(theirs)) for _ in range(1 + ROUNDS)][1:]
    data = np.concatenate(batches, dtype=np.float64)
    np.testing.assert_allclose([ours.mean, ours.var], [data.mean(0), data.var(0)], rtol=1e-9)
    np.testing.assert_allclose(theirs.mean, ours.mean, rtol=1e-3)
    return {
        "batch": [rows, width],
        "dtype": dtype,
        "rlstats_us": 1e6 * statistics.median(own for own, _ in times),
        "gymnasium_us": 1e6 * statistics.median(other for _, other in times),
        "ratio": statistics.median(other / own for own, other in times),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=float, default=1.0, help="a factor on the number of calls")
    scale = parser.parse_args().scale
    cases = [compare(*case, scale) for case in CASES]
    met = all(case["ratio"] >= TARGET for case in cases[:2])
    print(
        json.dumps(
            {"gymnasium": gymnasium.__version__, "target": TARGET, "met": met, "cases": cases}, indent=1
        )
    )


if __name__ == "__main__":
    main()
