import itertools
import json
import os
import shutil
from types import SimpleNamespace

import h5py
import numpy as np
import pytest

import rlstats
from builders import make_episodes, write_minari
from index.support import cli, fork, wait, write_d4rl
from loader.naive import epoch, examples, stacked
from rlstats import Loader, RlstatsError
from rlstats.loader.cache import CacheFolder, NoRoom, cache_limit, clear_caches, list_caches
from rlstats.loader.tables import _DecodingProgress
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


def test_selections_fill_in_one_set_of_tables(monkeypatch, cache_home):
    monkeypatch.setattr(TUNING, "table_block_slots", 37)  # A block holds parts of two to four episodes.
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
    frames = np.random.default_rng(0).integers(0, 256, (40, 4, 48, 48, 3), np.uint8)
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


def test_a_loader_makes_room_by_what_was_used_least_recently(monkeypatch):
    monkeypatch.setenv("RLSTATS_CACHE_LIMIT", "6MB")  # A table takes 2.4 MB.
    for name in "abc":
        shutil.copy("data.h5", f"{name}.h5")
    assert [wait(fork(lambda name=name: not Loader(f"{name}.h5"))) for name in "abac"] == [0] * 4
    assert [os.path.basename(entry.datasets[0]) for entry in list_caches()] == ["c.h5", "a.h5"]


@pytest.mark.parametrize(
    ("needed", "limit", "free", "fits", "left"),
    [
        (1, 4, 9, True, "abc"),
        (1 + 2**-16, 4, 9, True, "ac"),
        (2, 4, 9, True, "ac"),
        (3, 4, 9, True, "a"),
        (3 + 2**-16, 4, 9, False, "a"),
        (0, 1, 9, False, "abc"),
        (1, 9, 1, True, "abc"),
        (2, 9, 1, True, "ac"),
        (3, 9, 1, True, "a"),
        (4, 9, 1, None, "abc"),
    ],
)
def test_room_is_made_only_as_needed_and_never_from_an_open_table(
    needed, limit, free, fits, left, monkeypatch
):
    unit, folders, held = 1 << 16, [CacheFolder(name * 24, "v", [name]) for name in "abc"], []
    for number, folder in enumerate(folders):
        with folder.building(), folder.extending("r", unit) as (descriptor, pages):
            os.write(descriptor, b"x" * unit), os.utime(descriptor, (number, number))
        held.append(pages.close() if number else pages)
    usage = shutil.disk_usage(".")._replace(free=(free + 1) * unit)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    folders[0].limit = limit * unit
    if fits is None:
        with pytest.raises(RlstatsError, match=r"needs 0\.3 MB, but its disk has 0\.2 MB free"):
            folders[0].make_room(needed * unit, unit)
    else:
        assert folders[0].make_room(needed * unit, unit) == fits
    assert sorted(entry[1:4] for entry in list_caches()) == [([name], 1, unit) for name in left]


def test_the_default_limit_is_50_gb_or_a_quarter_of_the_disk(monkeypatch):
    monkeypatch.delenv("RLSTATS_CACHE_LIMIT", raising=False)
    usage = shutil.disk_usage(".")
    for total, limit in ((10**12, 50 * 10**9), (400, 100)):
        monkeypatch.setattr(shutil, "disk_usage", lambda _, total=total: usage._replace(total=total))
        assert cache_limit() == limit
    monkeypatch.setenv("RLSTATS_CACHE_LIMIT", "0")
    assert cache_limit() == 0
    monkeypatch.setenv("RLSTATS_CACHE_LIMIT", "lots")
    with pytest.raises(RlstatsError, match="RLSTATS_CACHE_LIMIT must be a size"):
        cache_limit()


def test_clearing_spares_what_is_being_written_or_is_not_the_cache_s(cache_home, tmp_path, caplog):
    busy, idle = (CacheFolder(name * 24, "v", [name]) for name in "ab")
    with idle.building():
        (
            (cache_home / ("c" * 24)).mkdir(),
            (cache_home / ("d" * 24)).touch(),
            (cache_home / ("e" * 24)).mkdir(),
        )
    (cache_home / ("c" * 24) / "killed.partial").write_bytes(b"12345")
    (tmp_path / "mine.table").touch(), (cache_home / ("f" * 24)).symlink_to(tmp_path)
    with busy.building():
        assert [entry[1:4] for entry in clear_caches()] == [(["b"], 0, 0), ([], 0, 5)]
    assert "the cache of a is being written" in caplog.text and (tmp_path / "mine.table").exists()
    assert sorted(name[0] for name in os.listdir(cache_home)) == list("adef")


def test_a_cache_that_cannot_be_written_is_explained(cache_home):
    cache_home.parent.mkdir(exist_ok=True), cache_home.touch()
    with pytest.raises(RlstatsError, match=r"cannot be written \(Not a directory\).*RLSTATS_CACHE_DIR"):
        Loader("data.h5")


def test_only_long_decoding_is_reported_now_and_then_and_at_its_end(monkeypatch, capsys):
    clock = SimpleNamespace(monotonic=lambda: now)
    monkeypatch.setattr("rlstats.loader.tables.time", clock)
    now = 100
    quick, slow = _DecodingProgress(), _DecodingProgress()
    quick("Decoding x", 8, 8)
    for now, done in ((101, 1), (102, 2), (111, 3), (112, 4), (113, 5), (114, 8)):  # noqa: B007
        slow("Decoding \x1b", done * 10**6, 8 * 10**6)
    lines = [f"rlstats: Decoding \\x1b, once: {share}% of 8 MB" for share in (25, 50, 100)]
    assert capsys.readouterr().err.splitlines() == lines


def test_a_sparse_table_counts_by_what_is_written_and_is_removed_alone(cache_home):
    unit, folder = 1 << 16, CacheFolder("a" * 24, "v", ["a"])
    for number in range(2):
        with folder.building(), folder.extending(str(number), 64 * unit) as (descriptor, pages):
            os.write(descriptor, b"x" * unit), os.utime(descriptor, (number, number))
            assert not os.fstat(descriptor).st_mode & 0o111
        pages.close()
    folder.limit = 2 * unit
    assert folder.make_room(unit) and [entry[1:4] for entry in list_caches()] == [(["a"], 1, unit)]


def test_a_damaged_table_of_another_size_is_written_anew(cache_home):
    assert decodes(keys="observations") == 1
    (table,) = cache_home.glob("*/*.table")
    table.write_bytes(b"\1" * (table.stat().st_size + 8))
    assert decodes(keys="observations") == 1


def test_a_folder_that_is_not_the_cache_s_own_is_left_alone(cache_home):
    (own := cache_home / "notes").mkdir(parents=True)
    (own / "mine.table").write_text("kept")
    clear_caches()
    assert (own / "mine.table").read_text() == "kept"


def test_a_limit_of_zero_refuses_frames_without_removing_the_tables_of_others(cache_home, monkeypatch):
    (other := cache_home / ("0" * 32)).mkdir(parents=True)
    decodes(keys="observations")
    tables = set(cache_home.glob("*/*.table"))
    monkeypatch.setenv("RLSTATS_CACHE_LIMIT", "0")
    with open("data.h5", "rb") as file, pytest.raises(NoRoom, match="limit of 0 MB"):
        CacheFolder(other.name, "v", []).adding(file.fileno(), 1).__enter__()
    assert tables and set(cache_home.glob("*/*.table")) == tables


def test_decoding_is_reported_by_default(monkeypatch, capsys):
    ticks = itertools.count(0, 100)
    monkeypatch.setattr("rlstats.loader.tables.time", SimpleNamespace(monotonic=lambda: next(ticks)))
    monkeypatch.setattr(TUNING, "table_block_slots", 1000)
    Loader("data.h5", keys="actions")
    assert "Decoding actions" in capsys.readouterr().err
