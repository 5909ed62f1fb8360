"""A second command reuses the listing of unchanged files, and never that of any other."""

import errno
import fcntl
import os
import pickle

import h5py
import numpy as np
import pytest

import rlstats
from rlstats.datasets.dataset import Layout
from rlstats.datasets.description import Description
from rlstats.describe import listing, listing_cache
from rlstats.describe.layouts import LAYOUTS
from rlstats.errors import RlstatsError
from rlstats.files.places import locate
from rlstats.parallel.job import Job


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr(listing_cache, "cache_folder", lambda purpose: tmp_path / "cache" / purpose)
    monkeypatch.setattr(listing_cache, "LEAST_PARTS", 1)
    monkeypatch.setattr(listing_cache, "SETTLED_SECONDS", -60)
    return tmp_path / "cache" / "listings"


@pytest.fixture
def listed(monkeypatch):
    """A function that fits, and returns the result with the names of the files that it had to list."""
    names, outline = [], listing._outline

    def spy(*arguments):
        names.append(arguments[-1].location.name)
        return outline(*arguments)

    def fit(path, **options):
        names.clear()
        return rlstats.fit(path, **options), sorted(names)

    monkeypatch.setattr(listing, "_outline", spy)
    return fit


def write(path, terminals):
    values = np.random.default_rng(len(terminals)).normal(size=(len(terminals), 3))
    np.savez(
        path, observations=values, actions=values, rewards=values[:, 0], terminals=np.array(terminals, bool)
    )


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "data").mkdir()
    for number in range(3):
        write(tmp_path / "data" / f"{number}.npz", [0] * (5 + number) + [1])
    return tmp_path / "data"


def test_only_new_files_are_listed_again(cache, listed, folder):
    (first, names), (second, none) = listed(folder), listed(folder)
    assert (len(names), none, first.to_json()) == (3, [], second.to_json())
    write(folder / "3.npz", [0, 0, 0, 1])
    (folder / "0.npz").unlink()
    stats, names = listed(folder)
    assert (names, stats["actions"].rows, listed(folder)[1]) == (["3.npz"], 7 + 8 + 4, [])


def test_a_rewrite_with_the_same_size_and_date_is_seen(cache, listed, folder):
    assert listed(folder)[0].episodes["length"].rows == 3
    before = os.stat(folder / "0.npz")
    while os.stat(folder / "0.npz").st_ctime_ns == before.st_ctime_ns:
        write(folder / "0.npz", [0, 0, 1, 0, 0, 1])
        os.utime(folder / "0.npz", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert os.stat(folder / "0.npz").st_size == before.st_size
    stats, names = listed(folder)
    assert (names, stats.episodes["length"].rows) == (["0.npz"], 4)


def test_a_file_that_could_change_within_one_tick_of_the_clock_is_not_kept(
    cache, listed, folder, monkeypatch
):
    monkeypatch.setattr(listing_cache, "SETTLED_SECONDS", 3600)
    assert listed(folder)[1] == listed(folder)[1] != []
    assert not cache.exists()


def test_options_and_descriptions_have_their_own_listings(cache, listed, folder):
    listed(folder)
    assert listed(folder, episode_ends="every:3")[0].episodes["length"].rows == 8
    rlstats_json = '{"format": "rlstats-description", "version": 1, "episode_ends": "every:4"}'
    folder.with_name("data.rlstats.json").write_text(rlstats_json)
    assert listed(folder)[0].episodes["length"].rows == 6


HARMS = ["cut", "flipped", "foreign", "open to others", "linked", "no folder", "another version"]


@pytest.mark.parametrize("harm", [*HARMS, "entry open to others", "entry linked", "another user"])
def test_a_cache_that_cannot_be_trusted_is_never_unpickled(
    cache, listed, folder, tmp_path, harm, monkeypatch
):
    expected = listed(folder)[0].to_json()
    (entry,) = cache.iterdir()
    content = entry.read_bytes()
    changed = {
        "cut": content[:-9],
        "flipped": content.replace(b"actions", b"auction"),
        "foreign": pickle.dumps({}),
    }
    entry.write_bytes(changed.get(harm, content))
    if harm == "open to others":
        cache.chmod(0o777)
    elif harm == "linked":
        cache.symlink_to(cache.rename(tmp_path / "elsewhere"))
    elif harm == "no folder":
        cache.parent.rename(tmp_path / "elsewhere")
        cache.parent.touch()
    elif harm == "entry open to others":
        entry.chmod(0o666)
    elif harm == "entry linked":
        entry.symlink_to(entry.rename(tmp_path / "elsewhere"))
    elif harm == "another user":
        monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    elif harm == "another version":
        monkeypatch.setattr(rlstats, "__version__", "99.0")
    monkeypatch.setattr(pickle, "load", lambda file: pytest.fail("The entry was unpickled."))
    stats, names = listed(folder)
    assert (stats.to_json(), len(names)) == (expected, 3)


def test_a_layout_that_a_program_adds_is_not_hidden_by_a_listing(cache, listed, folder, monkeypatch):
    assert listed(folder)[0].origin["layout"] == "d4rl"
    monkeypatch.setitem(LAYOUTS, "rlds", Layout("rlds", lambda store, names: True))
    assert listed(folder)[0].origin["layout"] == "rlds"


def test_clearing_removes_the_listings_and_nothing_else(cache, listed, folder):
    listed(folder)
    (cache / "notes.txt").touch()
    listing_cache.clear()
    assert [entry.name for entry in cache.iterdir()] == ["notes.txt"]
    assert len(listed(folder)[1]) == 3


def test_the_least_recently_used_listings_make_room(cache, listed, folder, monkeypatch):
    listed(folder)
    (oldest,) = cache.iterdir()
    os.utime(oldest, (1, 1))
    monkeypatch.setattr(listing_cache, "MOST_BYTES", oldest.stat().st_size * 5 // 2)
    for rule in ("none", "terminals"):
        listed(folder, episode_ends=rule)
    assert len(list(cache.iterdir())) == 2
    assert not oldest.exists()


def test_a_file_that_links_elsewhere_or_has_a_writer_is_listed_again(cache, listed, tmp_path):
    with h5py.File(tmp_path / "values.h5", "w") as file:
        file["x"] = np.arange(4.0)
    with h5py.File(tmp_path / "links.h5", "w") as file:
        file["x"] = h5py.ExternalLink("values.h5", "x")
    assert [listed(tmp_path / "links.h5")[1] for _ in range(2)] == [["links.h5"]] * 2
    assert [listed(tmp_path / "values.h5")[1] for _ in range(2)] == [["values.h5"], []]
    with h5py.File(tmp_path / "values.h5", "a"), pytest.raises(RlstatsError, match="writing"):
        rlstats.fit(tmp_path / "values.h5")


def test_a_listing_that_cannot_be_stored_leaves_no_draft(cache, listed, folder, monkeypatch):
    def full(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(pickle, "dump", full)
    assert (listed(folder)[0]["actions"].rows, list(cache.iterdir())) == (6 + 7 + 8, [])


def test_only_a_locked_file_or_one_with_a_fault_that_may_pass_is_listed_again(cache, listed, folder):
    (folder / "notes.txt").write_text("No data.")
    listed(folder)
    with open(folder / "1.npz") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        assert listed(folder)[1] == ["1.npz"]
    (found,) = listing.survey([locate(folder / "0.npz")], listing.ListingOptions(Description()), Job())
    part, array = found.parts[0], found.parts[0].arrays[0]
    specs = [{"elsewhere": True}, {"problem": "x"}, {"problem": "x", "storage": "pickled"}]
    parts = [part._replace(arrays=(array._replace(spec=array.spec._replace(**own)),)) for own in specs]
    assert [listing_cache._lasts(found._replace(parts=[own])) for own in parts] == [False, False, True]
    assert listing_cache._lasts(None)
    assert not listing_cache._lasts(found._replace(source=found.source._replace(kind="parquet")))
