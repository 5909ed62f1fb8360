import gc
import json
import os
import shutil

import h5py
import numpy as np
import pytest

import rlstats
from builders import make_episodes, write_minari
from index.support import cli, fork, wait, write_d4rl
from loader.naive import epoch, examples, stacked
from rlstats import Loader, RlstatsError
from rlstats.loader.cache import list_caches
from rlstats.tuning import TUNING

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


def test_four_processes_decode_once():
    assert decodes(keys="observations") == 1  # The children inherit the kernels.
    children = [fork(decodes) for _ in range(4)]
    assert sorted(map(wait, children)) == [0] * 3 + [1] and decodes() == 0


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
    assert wait(killed) == -9 and table.stat().st_size > OBSERVATIONS.nbytes
    assert decodes() == 1 and list(cache_home.glob("*/*.table")) == [table]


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
    monkeypatch.setattr(TUNING, "read_ahead_from_bytes", 0)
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


@pytest.mark.parametrize("block", [7, 1 << 17])
def test_selections_fill_in_one_set_of_tables(block, monkeypatch, cache_home):
    monkeypatch.setattr(TUNING, "table_block_slots", block)
    episodes = make_episodes(list(range(8, 20)))
    write_minari("episodes", episodes)
    options = {"n_step": 2, "gamma": 0.9, "steps": {"actions": range(3)}}
    expected = stacked(examples(episodes, [True] * 12, True, **options))
    rewards = [episode["rewards"].astype(float) for episode in episodes]
    returns = np.array([own[t:] @ 0.9 ** np.arange(len(own) - t) for own in rewards for t in range(len(own))])
    owners, decoded = np.repeat(np.arange(12), range(8, 20)), []
    keys = ["observations", "actions", "rewards", "returns_to_go"]

    def note(*_):
        decoded[-1] = True

    for chosen in ([3, 4, 9], [0, 4, 5, 11], [0, 3, 11], range(12), [2, 7]):
        decoded.append(False)
        loader = Loader("episodes", keys=keys, episodes=chosen, progress=note, **options)
        found, rows = epoch(loader), np.isin(owners, chosen)
        for name, values in (expected | {"returns_to_go": returns}).items():
            np.testing.assert_allclose(found[name].reshape(values[rows].shape), values[rows], 1e-5, 1e-6)
    assert decoded == [True, True, False, True, False] and len(list(cache_home.glob("*/*.table"))) == 4


@pytest.mark.parametrize("chosen", [[5], [5, 7, 8, 20]])
def test_only_the_chosen_episodes_are_read_and_stored(chosen):
    frames = np.random.default_rng(0).integers(0, 256, (40, 4, 64, 64, 3), np.uint8)
    with h5py.File(write_d4rl("cameras.h5", [4] * 40, observations=None), "r+") as file:
        stored = file.create_dataset(
            "observations", data=np.concatenate(frames), chunks=frames.shape[1:], compression="gzip"
        )
        stored.id.write_direct_chunk((24, 0, 0, 0), b"episode 6 is unreadable")
    found = epoch(Loader("cameras.h5", episodes=chosen))["observations"]
    assert np.array_equal(found, np.concatenate(frames[chosen]))
    assert list_caches()[0].bytes < 2 * found.nbytes
    with pytest.raises(RlstatsError, match="observations"):
        epoch(Loader("cameras.h5"))
    assert np.array_equal(epoch(Loader("cameras.h5", episodes=chosen))["observations"], found)


def test_the_limit_removes_what_was_used_least_recently_and_is_not_open(monkeypatch, request):
    gc.freeze()  # Or each collection below would visit every object of the test run.
    request.addfinalizer(gc.unfreeze)
    monkeypatch.setenv("RLSTATS_CACHE_LIMIT", "8MB")  # A table takes 2.4 MB.
    for name in "abcde":
        shutil.copy("data.h5", f"{name}.h5")

    def kept_after(name):
        Loader(f"{name}.h5")
        gc.collect()
        return "".join(sorted(os.path.basename(entry.datasets[0])[0] for entry in list_caches()))

    running = Loader("a.h5")
    assert [kept_after(name) for name in "bcbde"] == ["ab", "abc", "abc", "abd", "ade"]
    monkeypatch.setenv("RLSTATS_CACHE_LIMIT", "1MB")
    assert kept_after("b") == "ab" and np.array_equal(epoch(running)["observations"], OBSERVATIONS)
    monkeypatch.setenv("RLSTATS_CACHE_LIMIT", "lots")
    with pytest.raises(RlstatsError, match="RLSTATS_CACHE_LIMIT must be a size"):
        Loader("c.h5")
