"""The arithmetic of the kernels for batches and pixels, interpreted, against plain definitions."""

import numpy as np
import pytest

from rlstats.kernels import batches
from rlstats.kernels.pixels import count_values


def plain(function):
    return function


@pytest.fixture(autouse=True)
def wrapping():
    with np.errstate(over="ignore"):
        yield


@pytest.mark.parametrize("channels", [1, 2, 3, 4])
def test_each_channel_counts_its_own_values(channels):
    pixels, counts = (
        np.random.default_rng(0).integers(0, 5, (30, channels), "u1"),
        np.ones((channels, 5), int),
    )
    count_values.twin(plain)(pixels, counts)
    assert counts.tolist() == [[1 + own.count(value) for value in range(5)] for own in pixels.T.tolist()]


def test_random_numbers_are_those_of_splitmix64():
    outputs = [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4, 0x06C45D188009454F]  # From the seed 0.
    scramble, uniform = batches.scramble.twin(plain), batches.uniform.twin(plain)
    assert [scramble(0, n) for n in (1, 2, 3)] == [output >> 1 for output in outputs]
    assert [uniform(0, n) for n in (1, 2, 3)] == [(output >> 11) / 2**53 for output in outputs]
    batches.uniforms.twin(plain)(out := np.empty((2, 3)), 0, 2)
    assert out.ravel().tolist() == [uniform(outputs[1] >> 1, n) for n in range(6)]


@pytest.mark.parametrize("shift", [0, 1, 4])
def test_a_row_is_found_in_its_episode_past_any_empty_ones(shift):
    ends = np.cumsum([3, 0, 0, 1, 1, 7, 0, 2])
    guide = ends.searchsorted(np.arange(0, 14, 1 << shift), "right")
    found = [batches.episode_of.twin(plain)(ends[:, None], guide, shift, 0, row) for row in range(14)]
    assert found == ends.searchsorted(range(14), "right").tolist()


def test_a_future_goal_is_uniform_or_geometric_and_stays_in_its_episode():
    future, chances = batches.future_step.twin(plain), (np.arange(16) + 0.5) / 16

    def counts(step, last, log_geometric):
        return np.bincount([future(step, last, log_geometric, chance) for chance in chances]).tolist()

    # As in OGBench, a uniform goal is rounded, so that either end has half a share.
    assert counts(1, 6, 0.0) == [0, 0, 2, 4, 4, 4, 2]
    assert counts(1, 5, np.log(0.5)) == [0, 0, 8, 4, 2, 2]
    assert counts(2, 2, 0.0) == counts(2, 2, np.log(0.5)) == [0, 0, 16]
