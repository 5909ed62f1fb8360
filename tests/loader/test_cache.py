import json
import os
import shutil

import h5py
import numpy as np
import pytest

import rlstats
from index.support import cli, fork, wait, write_d4rl
from loader.naive import epoch
from rlstats import Loader, RlstatsError
from rlstats.loader import gathering

OBSERVATIONS = np.random.default_rng(0).normal(size=(3000, 100))


@pytest.fixture(autouse=True)
def data(in_a_folder_of_its_own):
    write_d4rl("data.h5", [1000] * 3, observations=OBSERVATIONS)


def decodes(**options):
    phases = set()
    loader = Loader("data.h5", progress=lambda phase, done, total: phases.add(phase), **options)
    assert np.array_equal(epoch(loader)["observations"], OBSERVATIONS)
    return len(phases)


def no_room(monkeypatch):
    usage = shutil.disk_usage(".")._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)


def test_eight_processes_decode_once():
    assert decodes(keys="observations") == 1  # The children inherit the kernels.
    children = [fork(decodes) for _ in range(8)]
    assert sorted(map(wait, children)) == [0] * 7 + [1] and decodes() == 0


def test_an_edit_that_keeps_size_time_and_fingerprint_is_seen(cache_home):
    before, status = Loader("data.h5"), os.stat("data.h5")
    fitted = rlstats.fit("data.h5").sources[0].fingerprint
    with h5py.File("data.h5", "r+") as file:
        file["observations"][30, 0] = 99
    os.utime("data.h5", ns=(status.st_atime_ns, status.st_mtime_ns))
    assert rlstats.fit("data.h5").sources[0].fingerprint == fitted
    assert epoch(Loader("data.h5"))["observations"][30, 0] == 99
    assert len(list(cache_home.glob("*/*.table"))) == 1
    assert np.array_equal(epoch(before)["observations"], OBSERVATIONS)


def test_other_statistics_give_other_numbers():
    for stats in (rlstats.fit("data.h5"), rlstats.fit("data.h5", episodes="0")):
        expected = stats.normalizer("observations")(OBSERVATIONS)
        assert np.array_equal(epoch(Loader("data.h5", stats=stats))["observations"], expected)


def test_a_build_that_is_killed_or_cut_short_is_done_again(cache_home):
    assert decodes() == 1
    (table,) = cache_home.glob("*/*.table")
    os.truncate(table, 1000)
    killed = fork(
        lambda: Loader("data.h5", progress=lambda _, done, total: done == total and os.kill(os.getpid(), 9))
    )
    assert wait(killed) == -9 and list(cache_home.glob("*/*.partial"))
    assert decodes() == 1 and not list(cache_home.glob("*/*.partial"))


def test_space_is_checked_first(monkeypatch, cache_home):
    no_room(monkeypatch)
    with pytest.raises(RlstatsError, match=r"needs 2\.4 MB.*RLSTATS_CACHE_DIR"):
        Loader("data.h5")
    assert {file.name for file in cache_home.glob("*/*")} == {"lock", "about.json"}


@pytest.mark.parametrize("room", [True, False])
def test_the_reader_caches_what_its_memory_does_not_hold(room, monkeypatch, cache_home, caplog):
    index = rlstats.build_index("data.h5", "index", "uniform")
    if not room:
        no_room(monkeypatch)
    assert np.array_equal(
        index.reader(memory="1MB")[[2999, 5, 1000]]["observations"], OBSERVATIONS[[2999, 5, 1000]]
    )
    assert len(list(cache_home.glob("*/*.table"))) == room and ("slow" in caplog.text) != room


def test_reading_ahead_changes_nothing(monkeypatch):
    options = {"n_step": 2, "steps": {"observations": [-2000, 0, 2000], "actions": range(-3, 3)}}
    expected = epoch(Loader("data.h5", 3000, **options))
    monkeypatch.setattr(gathering, "_READ_AHEAD_FROM_BYTES", 0)
    assert all(
        np.array_equal(values, expected[name])
        for name, values in epoch(Loader("data.h5", 3000, **options)).items()
    )


def test_the_command_lists_and_clears(cache_home, capsys):
    loader = Loader("data.h5", n_step=1)
    (cache_home / "notes.txt").write_text("mine")
    assert cli("cache", "--json") == 0
    (entry,) = json.loads(capsys.readouterr().out)["caches"]
    assert entry["datasets"] == [os.path.realpath("data.h5")] and entry["bytes"] > OBSERVATIONS.nbytes
    assert cli("cache", "--clear") == 0 and "Removed 1 cache" in capsys.readouterr().out
    assert os.listdir(cache_home) == ["notes.txt"]
    batch = loader.sample()
    assert np.array_equal(batch["observations"], OBSERVATIONS[batch["rows"]])


def test_a_dataset_that_changes_during_the_build_is_not_cached(cache_home):
    with pytest.raises(RlstatsError, match="changed while"):
        Loader("data.h5", progress=lambda *_: os.utime("data.h5", ns=(0, 0)))
    assert not list(cache_home.glob("*/*.table"))
