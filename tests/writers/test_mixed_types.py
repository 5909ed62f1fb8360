"""Integers that a copy joins with floats arrive unchanged, or stop the copy."""

import h5py
import numpy as np
import pytest

import rlstats
from builders import write_hdf5
from rlstats import RlstatsError


def demo(path, **observations):
    arrays = {f"obs/{name}": np.array(values) for name, values in observations.items()}
    arrays["actions"] = np.arange(6.0).reshape(3, 2)
    return write_hdf5(path, {f"data/demo_0/{name}": values for name, values in arrays.items()})


@pytest.mark.parametrize("join", ["one name", "renamed", "side by side"])
@pytest.mark.parametrize("large", [2**60, 2**60 + 1, -(2**53) - 1])
def test_large_integers_beside_floats(tmp_path, join, large):
    floats, integers, out = [0.5, 1e18, 2.5], [1, 2, large], tmp_path / "out.hdf5"
    if join == "side by side":
        sources, rename = demo(tmp_path / "a.hdf5", x=floats, y=integers), {"obs/x+obs/y": "obs/x"}
    else:
        name, rename = ("x", {}) if join == "one name" else ("y", {"obs/y": "obs/x"})
        sources = [demo(tmp_path / "a.hdf5", x=floats), demo(tmp_path / "b.hdf5", **{name: integers})]
    if float(large) != large:
        with pytest.raises(RlstatsError, match=f"(?=.*round).* {large}"):
            rlstats.copy(sources, out, to="robomimic", rename=rename)
        assert not out.exists()
        return
    rlstats.copy(sources, out, to="robomimic", rename=rename)
    with h5py.File(out) as file:
        found = [value for own in file["data"].values() for value in own["obs/x"][()].T.ravel().tolist()]
    assert found == floats + integers
