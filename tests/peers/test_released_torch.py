"""What is released of `rlstats.torch` stays.

To add, run: PYTHONPATH=tests python tests/peers/test_released_torch.py
"""

import pytest
import torch

import rlstats.torch
from released import GOLDEN, unpickled
from test_public_surface import python_surface

SNAPSHOT = GOLDEN / "public-surface-torch.txt"


def surface():
    return set(python_surface(rlstats.torch, rlstats.torch.__all__))


def test_the_surface_is_the_released_one():
    assert surface() == set(SNAPSHOT.read_text().splitlines())


@pytest.mark.parametrize(
    ("name", "mean"), [("RunningNormalizer", [3, 30]), ("EwmaNormalizer", [26 / 7, 260 / 7])]
)
def test_pickled_modules(name, mean):
    module = unpickled(name)
    module.update(torch.tensor([[5.0, 50.0]]))
    assert module.mean.tolist() == pytest.approx(mean)


if __name__ == "__main__":
    released = SNAPSHOT.read_text().splitlines() if SNAPSHOT.exists() else []
    SNAPSHOT.write_text("".join(f"{line}\n" for line in sorted({*released, *surface()})))
