"""Release 0.2.0 took OGBench's final rows for steps. What it stored of such a file opens, and says so."""

import shutil

import numpy as np
import pytest

import rlstats
from support import ROOT

pytestmark = pytest.mark.usefixtures("cache_home")


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """Three episodes of six rows. Row r has the observation (r, -r) and the action r + 1."""
    shutil.copytree(ROOT / "tests/golden/ogbench-0.2.0", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


def test_its_index_still_gives_each_stored_row(folder, caplog):
    with rlstats.PriorityIndex.open("index") as index:
        assert index.reader()[[0, 5, 6, 17]]["actions"].ravel().tolist() == [1, 6, 7, 18]
        batch = rlstats.Loader(index, 64, n_step=1).sample()
    assert "earlier release" in caplog.text
    assert (batch["rows"] % 6 != 5).all() and not batch["terminals"].any()
    assert np.array_equal(batch["next_observations"][:, 0], batch["rows"] + 1)


def test_its_statistics_apply_and_an_update_counts_again(folder, caplog):
    rlstats.apply("data.hdf5", "stats.json", "copy.hdf5")
    assert "earlier release" in caplog.text and rlstats.Stats.load("stats.json")["actions"].rows == 18
    assert rlstats.fit("data.hdf5", update="stats.json")["actions"].rows == 15
