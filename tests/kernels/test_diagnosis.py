"""The kernels of `check`, against NumPy."""

import numpy as np
import pytest

from rlstats.kernels.diagnosis import line_up


@pytest.mark.parametrize(("steps", "most"), [(18, 6), (100, 30)])
def test_line_up_gives_the_cosine_at_each_shift(steps, most):
    commands, reached = np.random.default_rng(steps).normal(size=(2, 3, steps))
    commands[:, : steps - 4] = 0  # At the largest shifts nothing is left of them.
    line_up(commands, reached, fit := np.zeros((3, 2 * most + 1)))
    for shift, found in zip(range(-most, most + 1), fit[0], strict=True):
        own = np.arange(max(0, -shift), min(steps, steps - shift))
        one, other = commands[:, own].ravel(), reached[:, own + shift].ravel()
        assert found == pytest.approx(one @ other / (np.linalg.norm(one) * np.linalg.norm(other) or 1))
