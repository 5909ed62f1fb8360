"""Whatever happens to a writer, the index holds the old priorities or the new ones."""

import errno
import fcntl
import itertools
import os
import select
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from index.support import (
    FAULTS,
    cli,
    contents,
    fault_at,
    fork,
    make_index,
    normalized,
    probabilities,
    wait,
)
from rlstats.errors import RlstatsError
from rlstats.index.build import build_index
from rlstats.index.priority_index import PriorityIndex

OLD = np.arange(1.0, 5001)
ROWS = np.arange(0, 5000, 7)
NEW = np.where(np.arange(5000) % 7, OLD, 2.0)
STATUS = {"io-error": {0, 1}, "ctrl-c": {130}, "sigkill": {-signal.SIGKILL}}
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


def every_fault(arguments, fault, reset):
    """Run a command once for each of its steps, striking there. Yields the exit status of each run."""
    arguments = [*arguments, "--json"]  # Drawing a table under the profiler would take most of the time.
    reset()
    with fault_at(None, fault) as steps:
        assert cli(*arguments) == 0
    assert {"fsync"} < set(steps) and {"replace", "_rename_with"} & set(steps)
    for step in range(len(steps)):

        def run(step=step):
            with fault_at(step, fault):
                return cli(*arguments)

        reset()
        status = wait(fork(run)) if fault == "sigkill" else run()
        assert status in STATUS[fault], steps[step]
        yield status


def restorer(path):
    """A function that puts the index back as it is now."""
    whole = contents(path)

    def restore():
        shutil.rmtree(path, ignore_errors=True)
        path.mkdir()
        for name, content in whole.items():
            (path / name).write_bytes(content)

    return restore


@pytest.mark.parametrize(("fault", "pending"), [("sigkill", False), *((fault, True) for fault in FAULTS)])
def test_a_fault_at_each_step_of_update(path, fault, pending):
    if pending:
        with PriorityIndex.open(path), PriorityIndex.open(path, writable=True) as index:
            index.update([1, 7], OLD[[1, 7]])
            index.save()
    command = ["index", "update", path, "--rows", path.parent / "rows.npy"]
    versions = []
    for status in every_fault(
        [*command, "--priorities", path.parent / "priorities.npy"], fault, restorer(path)
    ):
        versions.append(version_of(path))
        assert status != 0 or versions[-1] == "new"
        save_new(path)
        assert version_of(path) == "new" and set(contents(path)) == INDEX_FILES
    assert [name for name, _ in itertools.groupby(versions)] == ["old", "new"]


@pytest.mark.parametrize(("fault", "replacing"), [("ctrl-c", False), ("io-error", True), ("sigkill", True)])
def test_a_fault_at_each_step_of_build(path, fault, replacing):
    dataset = path.parent / "data.h5"
    command = ["index", "build", dataset, "-o", path, "--by", f"file:{path.parent / 'new.npy'}", "--alpha", 1]
    reset = restorer(path) if replacing else lambda: shutil.rmtree(path, ignore_errors=True)
    names, data, versions = set(os.listdir(path.parent)), dataset.read_bytes(), []

    def start_clean():
        shutil.rmtree(path.with_name(f".{path.name}.rlstats-partial"), ignore_errors=True)
        reset()

    for status in every_fault([*command, "--force", "--workers", 1, "--quiet"], fault, start_clean):
        versions.append(version_of(path) if path.exists() else "absent")
        assert status != 0 or versions[-1] == "new"
        assert all(name.startswith(".") for name in set(os.listdir(path.parent)) - names)
    assert [name for name, _ in itertools.groupby(versions)] == ["old" if replacing else "absent", "new"]
    assert dataset.read_bytes() == data


@pytest.mark.parametrize(
    ("fault", "command"), [("sigkill", ["weights"]), ("io-error", ["sample", "-n", 9, "--seed", 0])]
)
def test_a_fault_at_each_step_of_sample_and_weights(path, fault, command):
    output, before = path.parent / "out", contents(path)
    arguments = ["index", *command, path, "-o", output, "--force"]
    assert cli(*arguments) == 0
    whole = output.read_bytes()

    def reset():
        shutil.rmtree(output.with_name(".out.rlstats-partial"), ignore_errors=True)
        output.write_bytes(b"old")

    for status in every_fault(arguments, fault, reset):
        assert output.read_bytes() in ((b"old", whole) if status else (whole,))
    assert contents(path) == before


@pytest.mark.parametrize("fault", ["io-error", "ctrl-c"])
def test_a_failed_save_can_be_tried_again(path, fault):
    restore = restorer(path)
    for step in itertools.count():
        restore()
        with PriorityIndex.open(path, writable=True) as index:
            index.update(ROWS[:100], NEW[ROWS[:100]])
            try:
                with fault_at(step, fault) as reached:
                    index.save()
            except (RlstatsError, KeyboardInterrupt):
                assert len(reached) > step
            index.update(ROWS[100:], NEW[ROWS[100:]])
            index.save()
        assert version_of(path) == "new" and set(contents(path)) == INDEX_FILES
        if len(reached) <= step:
            break
    assert step > 10


def test_power_lost_while_the_trees_are_written(path):
    """Any subset of the changed bytes may have reached the disk."""
    with PriorityIndex.open(path):
        save_new(path)
    before, restore, generator = contents(path), restorer(path), np.random.default_rng(0)
    save_new(path)
    after = contents(path)
    for _ in range(20):
        restore()
        for name in ("leaves.npy", "sums.npy", "minima.npy"):
            old, new = (np.frombuffer(files[name], np.uint8) for files in (before, after))
            np.where(generator.random(len(old)) < 0.5, old, new).tofile(path / name)
        assert version_of(path) == "new"


def test_kills_at_random_moments_beside_a_reader(path):
    def flip_for_ever():
        index = PriorityIndex.open(path, writable=True)
        os.write(ready, b"x")
        for values in itertools.cycle([NEW, OLD]):
            index.update(ROWS, values[ROWS])
            index.save()

    generator, (started, ready) = np.random.default_rng(0), os.pipe()
    for _ in range(10):
        child = fork(flip_for_ever)
        try:
            assert select.select([started], [], [], 60)[0] and os.read(started, 1)
            for pause in generator.uniform(0, 0.01, 4):
                time.sleep(pause)
                assert version_of(path) in ("old", "new")
            time.sleep(generator.uniform(0, 0.01))
        finally:
            os.kill(child, signal.SIGKILL)
        assert wait(child) == -signal.SIGKILL
        assert version_of(path) in ("old", "new")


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


ON_A_SMALL_DISK = """
import contextlib, os, shutil, subprocess, sys
from pathlib import Path
from index.support import cli, contents
disk, home = Path(sys.argv[1]), Path(sys.argv[1]).parent
index = shutil.copytree(home / "data.index", disk / "index")
before = contents(index)
with contextlib.suppress(OSError):
    (disk / "filler").write_bytes(bytes(1 << 20))
commands = [
    ["build", home / "data.h5", "--by", "uniform", "-o", index, "--force"],
    ["update", index, "--rows", home / "rows.npy", "--priorities", home / "priorities.npy"],
    ["weights", index, "-o", disk / "out"],
    ["sample", index, "-n", 9999, "--seed", 0, "-o", disk / "out"],
]
assert [cli("index", *command) for command in commands] == [1] * 4
assert contents(index) == before and sorted(os.listdir(disk)) == ["filler", "index"]
subprocess.run(["mount", "--bind", "-o", "ro", disk, disk], check=True)
assert [cli("index", *command) for command in commands] == [1] * 4
assert cli("index", "show", index) == 0
"""


def test_a_really_full_disk_and_a_read_only_one(path):
    disk = path.parent / "disk"
    disk.mkdir()
    mounted = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=256k none "$0" && exec "$@"', disk]
    if not shutil.which("unshare") or subprocess.run([*mounted, "true"], capture_output=True).returncode:
        pytest.skip("a private mount needs Linux user namespaces")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    result = subprocess.run(
        [*mounted, sys.executable, "-c", ON_A_SMALL_DISK, disk],
        capture_output=True,
        text=True,
        env=environment,
    )
    assert result.returncode == 0, result.stderr
    words = " ".join(result.stderr.split())
    assert words.count("Free some space") == 4 and words.count("Read-only file system") == 4
