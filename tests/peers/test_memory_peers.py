"""Tensors and data frames as datasets."""

import numpy as np
import pytest

import rlstats
from rlstats.storage.memory import in_memory


def test_tensors():
    torch = pytest.importorskip("torch")
    values = torch.arange(12.0).reshape(6, 2)
    data = {"grad": values.clone().requires_grad_(), "narrow": values.bfloat16()}
    stats = rlstats.fit(in_memory(data | {"steps": list(data["grad"] * 1)}))
    assert [stats[name].mean.tolist() for name in ("grad", "narrow", "steps")] == [[5, 6]] * 3


def test_a_data_frame_in_memory_and_as_parquet(tmp_path):
    pandas = pytest.importorskip("pandas")
    cells = {"obs": [[0.0, 1.0], [2.0, 3.0], [4.0, 5.0]], "task": list("abc"), "info": [{"x": 2}] * 3}
    frame = pandas.DataFrame(cells, index=[7, 3, 9])
    frame.to_parquet(tmp_path / "d.parquet")
    for source in (in_memory(frame), tmp_path / "d.parquet"):
        stats = rlstats.fit(source)
        assert sorted(stats) == ["info/x", "obs"]
        np.testing.assert_array_equal(stats["obs"].mean, [2, 3])
