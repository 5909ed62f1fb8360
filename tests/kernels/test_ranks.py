import sys

import numpy as np
import pytest

from rlstats.kernels.ranks import count_bytes, look_up, sift, thin_out

LARGEST = sys.float_info.max


def cells_of(values, middle, spread, count=256):
    cells = np.empty(len(values), np.uint32)
    look_up(values, len(values), middle, spread, count, cells)
    return cells.astype(int)


@pytest.mark.parametrize("middle", [0.0, 1e-300, -3.7, 1e16, LARGEST, -LARGEST])
@pytest.mark.parametrize("spread", [sys.float_info.min, 1e-9, 1.0, LARGEST])
def test_the_look_up_keeps_any_floats_in_order_and_in_bounds(middle, spread):
    random = np.random.default_rng(0)
    anywhere = np.frombuffer(random.bytes(80_000))
    with np.errstate(over="ignore"):
        near = middle + spread * random.standard_cauchy(10_000)
    values = np.sort(np.concatenate([anywhere, near, [middle, -np.inf, np.inf, np.nan]]))
    cells = cells_of(values, middle, spread)
    assert (np.diff(cells[~np.isnan(values)]) >= 0).all()
    assert (cells[0], cells.max()) == (0, 255)


def test_heavy_tails_do_not_crowd_the_look_up():
    splitters = np.tan(np.linspace(-1.57, 1.57, 1536))
    assert np.bincount(cells_of(splitters, 0.0, 1.0, 16384)).max() == 1


@pytest.mark.parametrize(("gap", "kept"), [(0, [0, 1, 2, 3, 4, 5, 6]), (1, [0, 2, 3, 5, 6]), (9, [0, 6])])
def test_thinning_keeps_the_ends_and_leaves_no_gap_too_wide(gap, kept):
    at_most, found = np.array([1, 2, 5, 7, 8, 9, 10]), np.empty(7, np.int64)
    below = np.array([0, 1, 2, 5, 7, 8, 9])
    assert found[: thin_out(below, at_most, gap, found)].tolist() == kept


def test_bytes_are_counted_in_their_places():
    count_bytes(np.uint8([[1, 2, 3], [1, 4, 255]]), np.array([1, -1, 0]), counts := np.zeros((2, 256), int))
    assert np.argwhere(counts).tolist() == [[0, 3], [0, 255], [1, 1]] and counts.sum() == 4


def test_sifting_counts_up_to_each_bracket_and_keeps_what_lies_strictly_within():
    x = np.random.default_rng(0).integers(0, 9, (2, 70)).astype(float)
    x[0, :3], x[1, 32:64] = (-np.inf, np.nan, np.inf), 5
    lows, highs = np.array([[2.0, 4, -1], [0, 5, 2]]), np.array([[5.0, 4, 1], [9, 8, 5]])
    found, (counts, ends) = np.empty(421), np.empty((2, 2, 3), np.int64)
    sift(x, lows, highs, counts, found, ends)
    for (i, j), kept in zip(np.ndindex(2, 3), np.split(found, ends.ravel()), strict=False):
        assert np.array_equal(kept, x[i][(lows[i, j] < x[i]) & (x[i] < highs[i, j])])
        assert counts[i, j] == (x[i][np.isfinite(x[i])] <= lows[i, j]).sum() * (lows[i, j] < highs[i, j])
