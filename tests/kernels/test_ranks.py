import sys

import numpy as np
import pytest

from rlstats.kernels.ranks import look_up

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
