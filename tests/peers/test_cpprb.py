"""Probabilities and weights against cpprb, which works in float32 and adds its epsilon on push too."""

import cpprb
import numpy as np
import pytest

import rlstats
from index.support import make_index

ROWS, EPSILON = 300, 1e-4
GENERATOR = np.random.default_rng(0)
PRIORITIES = GENERATOR.uniform(0.1, 5, ROWS).astype(np.float32).astype(float)
UPDATED, ERRORS = GENERATOR.integers(0, ROWS, 200), GENERATOR.uniform(0.2, 9, 200)


def their_buffer(alpha, capacity=ROWS):
    return cpprb.PrioritizedReplayBuffer(capacity, {"x": {"dtype": np.int64}}, alpha=alpha, eps=EPSILON)


@pytest.mark.parametrize("alpha", [0.3, 0.6, 1.0])
@pytest.mark.parametrize("beta", [0.4, 1.0])
def test_an_index_before_and_after_updates(tmp_path, alpha, beta):
    path = make_index(tmp_path, PRIORITIES, alpha=alpha, epsilon=EPSILON)
    ours, theirs = rlstats.PriorityIndex.open(path, seed=0, writable=True), their_buffer(alpha)
    theirs.add(x=np.arange(ROWS), priorities=PRIORITIES)
    for _ in range(2):
        # Its draws cannot be seeded, but they are stratified: each count is within 2 of its expectation.
        batch, draws = theirs.sample(200_000, beta), ours.sample(200_000, beta)
        counts = np.bincount(batch["indexes"].astype(int), minlength=ROWS)
        np.testing.assert_allclose(counts, 200_000 * ours.probabilities(), atol=2.5)
        weights = np.zeros(ROWS)
        weights[batch["indexes"]] = batch["weights"]
        np.testing.assert_allclose(draws.weights, weights[draws.rows], rtol=1e-5)
        ours.update(UPDATED, ERRORS)
        theirs.update_priorities(UPDATED, ERRORS)


def test_a_ring_with_default_priorities():
    ours, theirs = rlstats.PrioritizedReplayBuffer(64, epsilon=0, seed=0), their_buffer(0.6, 64)
    for step in range(150):
        ours.push({"x": step})
        theirs.add(x=step)
        if step % 10 == 9:
            rows, errors = np.arange(step - 5, step), np.linspace(1, 1 + step / 20, 5)
            ours.update(rows, errors)
            theirs.update_priorities(rows % 64, errors)
    batch, draws = theirs.sample(50_000, 0.4), ours.sample(50_000, 0.4)
    weights = dict(zip(batch["x"].ravel().tolist(), batch["weights"].tolist(), strict=True))
    np.testing.assert_allclose(draws.weights, [weights[x] for x in draws.data["x"].tolist()], rtol=1e-4)
    np.testing.assert_allclose(np.bincount(draws.data["x"]), np.bincount(batch["x"].ravel()), atol=4.5)


def test_the_benchmark_runs(tmp_path):
    from benchmarks import sampling

    assert sampling.beside_cpprb(tmp_path, 0.001)["rows"] == 10_000
    (tmp_path / "large").mkdir()
    assert sampling.billion(tmp_path / "large", 0.0001)["tree_bytes_per_row"] <= 11
