"""The cost of a live step: `python -m benchmarks.online [--scale S]`.

`RunningStats.update` runs beside Gymnasium's RunningMeanStd, and `Deployment` beside NumPy written by hand.
"""

from __future__ import annotations

import argparse
import json
import statistics
import time
from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np
from gymnasium.wrappers.utils import RunningMeanStd

import rlstats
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


STEP_TARGET_US = 50.0
STATE, ACTION = "observations", "actions"
_JOINTS = {"delta_from": STATE, "delta_columns": "0:6,7:13"}
_HAND = {"delta_from": STATE, "delta_columns": ":-1", "horizon": 16}
# The width of the state and of the action, and the options of the fit.
POLICIES: dict[str, tuple[int, dict[str, Any]]] = {
    "one action": (14, {}),
    "50 deltas of two arms": (14, _JOINTS | {"horizon": 50}),
    "16 deltas, statistics per step": (14, _JOINTS | {"horizon": 16, "per_step": True}),
    "16 poses, rotation vectors": (7, _HAND | {"relative_pose": "0:6=xyz-rotvec"}),
    "16 poses, rot6d": (10, _HAND | {"relative_pose": "0:9=xyz-rot6d"}),
}


def processor_us(work: Callable[[], Any], calls: int) -> float:
    began = time.process_time()
    for _ in range(calls):
        work()
    return 1e6 * (time.process_time() - began) / calls


def deploy(width: int, options: dict[str, Any], scale: float) -> dict[str, Any]:
    """Time a call of the policy, which is `normalize` and `actions`, and apart from that `outside`."""
    random = np.random.default_rng(0)
    episodes = [{key: random.normal(size=(200, width)).astype("f4") for key in (STATE, ACTION)} for _ in "ab"]
    stats = rlstats.fit(episodes, **options)
    run, seen = rlstats.Deployment(stats, {ACTION: "minmax"}), {STATE: episodes[0][STATE][0]}
    output = random.uniform(-1, 1, (options.get("horizon", 1), width)).astype("f4")
    mean, std, low, high = stats[STATE].mean, stats[STATE].std, stats[ACTION].min, stats[ACTION].max
    is_delta = (np.arange(width) % 7 < 6) & bool(options)

    def by_hand() -> tuple[Any, Any]:
        actions = (output + 1) / 2 * (high - low) + low + seen[STATE] * is_delta
        return ((seen[STATE] - mean) / std).astype("f4"), actions.astype("f4")

    works = {"step_us": lambda: (run.normalize(seen), run.actions(output, seen))}
    if "relative_pose" not in options:
        np.testing.assert_allclose(run.actions(output, seen), by_hand()[1], atol=1e-5)
        works["by_hand_us"] = by_hand
    timers: dict[str, Callable[[], Any]] = {**works, "outside_us": lambda: run.outside(seen)}
    calls = max(1, round(scale * CALLS / 4))
    rounds = [{name: processor_us(work, calls) for name, work in timers.items()} for _ in range(ROUNDS)]
    result = {name: statistics.median(one[name] for one in rounds) for name in timers}
    return result | {"met": result["step_us"] < STEP_TARGET_US}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=float, default=1.0, help="a factor on the number of calls")
    scale = parser.parse_args().scale
    cases = [compare(*case, scale) for case in CASES]
    met = all(case["ratio"] >= TARGET for case in cases[:2])
    policies = {name: deploy(*policy, scale) for name, policy in POLICIES.items()}
    report = {"gymnasium": gymnasium.__version__, "target": TARGET, "met": met, "cases": cases}
    print(json.dumps(report | {"deployment": {"target_us": STEP_TARGET_US, **policies}}, indent=1))


if __name__ == "__main__":
    main()
