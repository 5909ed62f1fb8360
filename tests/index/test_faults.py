"""Whatever happens to a writer, the index holds the old priorities or the new ones."""

# ruff: noqa: F811
import itertools
import os
import select
import shutil
import signal
import subprocess
import sys
import time

import numpy as np
import pytest

from index.support import (
    FAULTS,
    cli,
    contents,
    fault_at,
    fork,
    wait,
)
from index.test_saves import INDEX_FILES, NEW, OLD, ROWS, path, restorer, save_new, version_of  # noqa: F401
from rlstats.errors import RlstatsError
from rlstats.index.priority_index import PriorityIndex

STATUS = {"io-error": {0, 1}, "ctrl-c": {130}, "sigkill": {-signal.SIGKILL}}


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
