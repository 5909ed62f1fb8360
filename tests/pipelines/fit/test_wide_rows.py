import json

import h5py
import numpy as np
import pytest

import rlstats
from builders import write_hdf5
from pacing import run_with_a_checkpoint_after_each_item
from rlstats.datasets import provenance
from rlstats.parallel.job import Job
from rlstats.scan import measure
from rlstats.stats.moments import Moments
from rlstats.tuning import TUNING


@pytest.fixture
def wide(tmp_path, monkeypatch):
    """In 13 blocks."""
    monkeypatch.setattr(TUNING, "least_block_bytes", 1)
    values = np.random.default_rng(0).normal(size=(13, 5000)).astype("f4")
    return write_hdf5(tmp_path / "x.h5", {"observations": values}, chunks=(1, 5000)), values


def test_sums_that_wait_on_the_disk_give_the_same_bits(wide, monkeypatch):
    expected, set_aside, moved = rlstats.fit(wide[0]).to_json(), Moments.set_aside, []
    monkeypatch.setattr(Moments, "set_aside", lambda m: (set_aside(m), moved.append(m.state.flags.owndata)))
    assert rlstats.fit(wide[0], memory="1MB").to_json() == expected and moved == [False] * 13


def test_a_checkpoint_that_would_break_the_memory_is_left_out(wide, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("RLSTATS_CHECKPOINT_SECONDS", "0")
    monkeypatch.setattr(measure, "DEFAULT_MEMORY", 0)
    monkeypatch.setattr(Job, "run", run_with_a_checkpoint_after_each_item)
    rlstats.fit(wide[0], memory="1MB", output=tmp_path / "s.json")
    assert caplog.text.count("too large to save") == 1


def test_a_packed_record_undoes_the_copy_like_a_listed_one(wide, tmp_path, monkeypatch):
    stats, restored = rlstats.fit(wide[0]), []
    for version, least in ((1, 5001), (2, 5000)):
        monkeypatch.setattr(provenance, "PACKED_FROM", least)
        rlstats.apply(wide[0], stats, tmp_path / "copy.h5", clip=9, force=True)
        rlstats.apply(tmp_path / "copy.h5", stats, tmp_path / "back.h5", inverse=True, force=True)
        with h5py.File(tmp_path / "copy.h5") as copy, h5py.File(tmp_path / "back.h5") as back:
            assert json.loads(copy.attrs["rlstats"])["version"] == version
            restored.append(back["observations"][()])
    assert np.array_equal(*restored) and np.allclose(restored[1], wide[1], atol=1e-6)
