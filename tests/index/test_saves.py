"""A save changes the index for those who open it afterwards, and for nobody else."""

import errno
import fcntl
import itertools
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

from index.support import (
    cli,
    contents,
    fork,
    make_index,
    normalized,
    probabilities,
    wait,
)
from rlstats import Loader
from rlstats.errors import RlstatsError
from rlstats.index.build import build_index
from rlstats.index.files import REAL, ArrayFile, read_header
from rlstats.index.priority_index import PriorityIndex, _attach

OLD = np.arange(1.0, 5001)
ROWS = np.arange(0, 5000, 7)
NEW = np.where(np.arange(5000) % 7, OLD, 2.0)
INDEX_FILES = {"index.json", "leaves.npy", "sums.npy", "minima.npy", "episode_ends.npy"}


@pytest.fixture
def path(tmp_path):
    np.save(tmp_path / "rows.npy", ROWS)
    np.save(tmp_path / "priorities.npy", NEW[ROWS])
    np.save(tmp_path / "new.npy", NEW)
    return make_index(tmp_path, OLD)


def version_of(path):
    found = probabilities(path)
    (name,) = (name for name, v in (("old", OLD), ("new", NEW)) if np.array_equal(found, normalized(v)))
    return name


def save_new(path):
    with PriorityIndex.open(path, writable=True) as index:
        index.update(ROWS, NEW[ROWS])
        index.save()


def restorer(path):
    """A function that puts the index back as it is now."""
    whole = contents(path)

    def restore():
        shutil.rmtree(path, ignore_errors=True)
        path.mkdir()
        for name, content in whole.items():
            (path / name).write_bytes(content)

    return restore


def test_a_reader_keeps_its_snapshot_and_pending_changes_stay_few(path):
    with PriorityIndex.open(path) as reader, PriorityIndex.open(path, writable=True) as writer:
        for rows in np.array_split(ROWS, 64):
            writer.update(rows, NEW[rows])
            writer.save()
        assert np.array_equal(reader.probabilities(), normalized(OLD)) and version_of(path) == "new"
        assert 1 <= len(set(contents(path)) - INDEX_FILES) <= 7
        reader.close()
        writer.save()
    assert np.array_equal(np.load(path / "leaves.npy"), NEW) and set(contents(path)) == INDEX_FILES


def test_a_forked_worker_keeps_its_snapshot_but_not_the_right_to_write(path):
    def worker():
        os.read(waiting, 1)
        with pytest.raises(RlstatsError, match="main process"):
            index.update([0], [1])
        assert np.array_equal(index.probabilities(), normalized(OLD))

    index, (waiting, go) = PriorityIndex.open(path, writable=True), os.pipe()
    child = fork(worker)
    try:
        index.update(ROWS, NEW[ROWS])
        index.save()
        index.close()
        PriorityIndex.open(path, writable=True).close()
    finally:
        os.write(go, b"x")
    assert wait(child) == 0


def test_a_copy_made_of_hard_links_is_left_alone(path):
    copy = shutil.copytree(path, path.with_name("copy"), copy_function=os.link)
    save_new(path)
    assert (version_of(path), version_of(copy)) == ("new", "old")


def test_without_locks_the_trees_are_never_written_under_a_reader(path, monkeypatch, caplog):
    def refuse(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", refuse)
    reader = PriorityIndex.open(path)
    save_new(path)
    assert np.array_equal(reader.probabilities(), normalized(OLD)) and version_of(path) == "new"
    assert "has no locks" in caplog.text


def test_a_second_writer_is_refused(path, capfd):
    rows = path.parent / "rows.npy"
    with PriorityIndex.open(path, writable=True):
        assert wait(fork(lambda: cli("index", "update", path, "--rows", rows, "--priorities", rows))) == 1
        with pytest.raises(RlstatsError, match="another writer"):
            PriorityIndex.open(path, writable=True)
        with pytest.raises(RlstatsError, match="another writer"):
            build_index(path.parent / "data.h5", path, by="uniform", force=True)
        assert version_of(path) == "old"
    save_new(path)


def test_a_writer_never_saves_into_an_index_that_took_its_place(path):
    index = PriorityIndex.open(path, writable=True)
    index.update(ROWS, NEW[ROWS])
    restorer(path)()
    with pytest.raises(RlstatsError, match="replaced"):
        index.save()
    assert version_of(path) == "old"


def test_a_reader_outlives_a_rebuild(path):
    reader = PriorityIndex.open(path)
    build_index(path.parent / "data.h5", path, by=f"file:{path.parent / 'new.npy'}", alpha=1, force=True)
    assert np.array_equal(reader.probabilities(), normalized(OLD)) and version_of(path) == "new"


@pytest.mark.parametrize("own", [["notes.txt"], ["index.json"], ["leaves.npy"], [*INDEX_FILES, "notes.txt"]])
def test_force_spares_a_folder_that_is_not_just_an_index(path, own):
    folder = path.parent / "mine"
    folder.mkdir()
    for name in own:
        (folder / name).write_text("{}")
    with pytest.raises(RlstatsError, match="does not delete it"):
        build_index(path.parent / "data.h5", folder, by="uniform", force=True)
    assert contents(folder) == dict.fromkeys(own, b"{}")


def test_force_replaces_a_damaged_index_but_never_an_input(path):
    dataset, scores = path.parent / "data.h5", path.parent / "new.npy"
    before = contents(path), dataset.read_bytes(), scores.read_bytes()
    for output in (dataset, scores):
        with pytest.raises(RlstatsError, match="input"):
            build_index(dataset, output, by=f"file:{scores}", force=True)
    for output in (dataset, path, path / "leaves.npy", path / "weights.npy"):
        assert cli("index", "weights", path, "-o", output, "--force") == 1
    assert (contents(path), dataset.read_bytes(), scores.read_bytes()) == before
    (path / "index.json").write_text("{")
    build_index(dataset, path, by=f"file:{scores}", alpha=1, force=True)
    assert version_of(path) == "new"


def test_the_cost_of_a_save_follows_the_rows_changed(tmp_path):
    def bytes_written():
        return int(counters.read_text().split("wchar:")[1].split()[0])

    counters = Path("/proc/self/io")
    if not counters.exists():
        pytest.skip("this system does not count a process's writes")
    path, rows = make_index(tmp_path, np.ones(300_000)), [0, 495, 496, 150_000, 299_999]
    with PriorityIndex.open(path, writable=True) as index:
        index.update(rows, 2)
        before = bytes_written()
        index.save()
        assert bytes_written() - before < 120_000
    assert np.flatnonzero(np.load(path / "leaves.npy") == 2).tolist() == rows
    assert set(contents(path)) == INDEX_FILES and probabilities(path)[0] == 2 / 300_005


def test_a_pending_file_is_merged_unless_it_is_over_twice_as_long_as_the_next(path):
    expected, rows = OLD.copy(), iter(range(5000))
    with PriorityIndex.open(path), PriorityIndex.open(path, writable=True) as writer:
        for count, lengths in [(21, [21]), (5, [21, 5]), (2, [21, 5, 2]), (1, [21, 8]), (4, [33])]:
            expected[changed := list(itertools.islice(rows, count))] = 0.5
            writer.update(changed, 0.5), writer.save()
            assert [changes.rows for changes in read_header(path).pending] == lengths
            assert np.array_equal(probabilities(path), normalized(expected))


@pytest.mark.parametrize(
    ("flushes", "version", "added"), [(0, "old", []), (2, "old", []), (3, "new", ["changes-1.npy"])]
)
def test_a_failed_save_takes_its_files_back_unless_it_is_committed(
    flushes, version, added, path, monkeypatch
):
    def flush(_):
        if next(calls) == flushes:  # In turn: the changes, the folder, the next header, the folder.
            raise OSError(errno.ENOSPC, "No space left on device")

    calls = itertools.count()
    monkeypatch.setattr("rlstats.index.folder.flush_path", flush)
    with pytest.raises(RlstatsError, match="space"):
        save_new(path)
    assert version_of(path) == version and set(os.listdir(path)) == {*INDEX_FILES, *added}


def test_only_the_writer_s_own_process_shares_its_trees_and_they_stay_shared_after_a_save(path):
    with PriorityIndex.open(path, writable=True) as index:
        assert wait(fork(lambda: index._share_with_workers() or bool(index._folder.shared))) == 0
        index._share_with_workers(), index.update([1], [9]), index.save()
        worker = _attach(path, None, index._stream, index._folder.shared)
        # A batch that is begun ahead is drawn only when it is asked for.
        pending = Loader(worker, keys="actions")._sample(4, 0, 0)
        index.update(range(5000), np.arange(5000) == 17)
        assert not read_header(path).pending and pending()["rows"].tolist() == [17] * 4
        index.save()


@pytest.mark.parametrize(
    ("positions", "pages"),
    [([495], [0]), ([496], [1]), ([0, 1008, 1519], [0, 2]), ([500, 1008, 2499], [1, 2, 4])],
)
def test_only_the_pages_of_the_changed_values_are_written(positions, pages, tmp_path):
    (file := ArrayFile(tmp_path / "x.npy", REAL, 2500)).create()
    file.write_pages(whole := np.arange(1.0, 2501), np.array(positions))
    is_written = np.isin((128 + 8 * np.arange(2500)) // 4096, pages)
    assert np.array_equal(np.load(file.path), whole * is_written)


def test_space_is_claimed_at_once_where_the_file_system_can(tmp_path, monkeypatch):
    def refuse(descriptor, offset, size):
        claimed.append((offset, size))
        raise OSError(code, os.strerror(code))

    file, claimed, code = ArrayFile(tmp_path / "x.npy", REAL, 3), [], errno.EOPNOTSUPP
    monkeypatch.setattr(os, "posix_fallocate", refuse, raising=False)
    file.create()
    assert np.load(file.path).tolist() == [0] * 3 and claimed == [(0, file.path.stat().st_size)]
    code = errno.ENOSPC
    with pytest.raises(OSError, match="No space"):
        file.create()


def test_pending_changes_are_joined_only_with_those_of_at_least_half_their_size(tmp_path):
    path, found = make_index(tmp_path, [1] * 400), []
    with PriorityIndex.open(path), PriorityIndex.open(path, writable=True) as index:
        for rows in (range(7), range(7, 9), [9]):
            index.update(rows, [2] * len(rows))
            index.save()
            found.append([changes.rows for changes in read_header(path).pending])
    assert found == [[7], [7, 2], [7, 3]]


def test_no_row_has_a_chance_once_all_are_deleted(tmp_path):
    with PriorityIndex.open(make_index(tmp_path, [1, 2]), writable=True) as index:
        index.delete([0, 1])
        assert index.probabilities().tolist() == [0, 0]
