"""Whatever goes wrong, the input is untouched and the output is absent, the old one or the new one."""

import errno
import itertools
import os
import shutil
import signal
import subprocess
import sys

import h5py
import pytest

import rlstats
from builders import make_episodes, write_act, write_d4rl, write_hdf5, write_replay_buffer, write_zarr
from pipelines.apply.copies import assert_same, checksum, noise, normalize, read_all
from pipelines.apply.interruptions import interrupt, leftovers, long_input
from rlstats import RlstatsError
from rlstats.files import staging
from rlstats.storage.guard import GuardedOutput
from rlstats.storage.hdf5 import writer as hdf5_writer
from rlstats.tuning import TUNING
from support import rlstats_here, run

STEPS = [(os, name) for name in ("pwrite", "copy_file_range", "ftruncate", "fsync", "rename", "replace")]
# The last is called while the HDF5 library has the file half laid out.
STEPS += [(staging, "_rename_with"), (hdf5_writer, "set_attributes")]


def fail_at(patch, count, fail):
    """Call `fail` in place of the count-th write, flush or rename. A write gets half done."""
    reached = []

    def guarded(name, real):
        def step(*arguments):
            reached.append(name)
            if len(reached) == count:
                if name == "pwrite":
                    real(arguments[0], arguments[1][: len(arguments[1]) // 2], arguments[2])
                fail()
            return real(*arguments)

        return step

    for owner, name in STEPS:
        patch.setattr(owner, name, guarded(name, getattr(owner, name)))
    return reached


def struck_by_error(count, write):
    def fail():
        raise OSError(errno.EIO, "Input/output error")

    with pytest.MonkeyPatch.context() as patch:
        reached = fail_at(patch, count, fail)
        try:
            write()
        except RlstatsError as error:
            assert "Input/output error" in str(error)
            return True
    assert len(reached) < count, f"a failed {reached[count - 1]} went unreported"
    return False


def struck_by_kill(count, write):
    child = os.fork()
    if not child:
        try:
            fail_at(pytest.MonkeyPatch(), count, lambda: os.kill(os.getpid(), signal.SIGKILL))
            write()
            os._exit(0)
        finally:
            os._exit(1)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, -signal.SIGKILL)
    return status != 0


def cloned(path):
    write_hdf5(path, {"obs/packed": noise(4, 2), "ballast": noise(3000)}, compression="gzip")
    with h5py.File(path, "a") as file:
        file["obs/plain"] = noise(4, 2)
    return path


INPUTS = {
    "cloned": cloned,
    "rebuilt": lambda path: write_hdf5(
        path, {"obs": noise(4000), "x": noise(2)}, compression="gzip", chunks=True
    ),
    "folder": lambda path: write_act(path, make_episodes((2, 2))),
    "shards": lambda path: write_zarr(path, {"obs": noise(3), "x": noise(1)}, 3, chunks=(1,), shards=(2,)),
    "zip": lambda path: shutil.make_archive(
        str(path), "zip", write_zarr(path.with_name("z"), {"obs": noise(4)})
    ),
}


def contents(path):
    """Without zarr, whose threads do not survive a fork. The same plan gives the same bytes."""
    return checksum(path) if path.exists() else None


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize(
    ("kind", "struck", "in_one_go"),
    [
        *itertools.product(
            ["cloned", "rebuilt", "shards", "zip"], [struck_by_error, struck_by_kill], [False]
        ),
        ("cloned", struck_by_kill, True),
        ("folder", struck_by_kill, True),
        ("folder", struck_by_error, True),
    ],
)
def test_a_fault_at_each_step_then_resume(tmp_path, monkeypatch, kind, struck, in_one_go, record_property):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)  # Only a power cut would need the real one.
    if not in_one_go:
        monkeypatch.setattr(TUNING, "least_write_bytes", 8)
    (tmp_path / "there").mkdir()
    source, output = tmp_path / INPUTS[kind](tmp_path / "in"), tmp_path / "there/out"
    before, stats = checksum(source), rlstats.fit(source)

    def write():
        rlstats.apply(source, stats, output, force=True, resume=True, workers=1)

    write()
    new = contents(output)
    rlstats.apply(source, stats, tmp_path / "old", preset="minmax")
    old = contents(tmp_path / "old")
    for count in itertools.count(1):
        staging.remove(output)
        if count % 2:
            (shutil.copytree if (tmp_path / "old").is_dir() else shutil.copy)(tmp_path / "old", output)
        if not struck(count, write):
            break
        assert contents(output) in (old if count % 2 else None, new)
        assert all(name == "out" or name.startswith(".") for name in os.listdir(output.parent))
        write()
        assert (contents(output), os.listdir(output.parent)) == (new, ["out"]), count
    assert count > (8 if in_one_go else 15)
    assert checksum(source) == before
    record_property("faults", count - 1)


def test_real_signals_then_resume(tmp_path_factory, tmp_path):
    """`ranks.py` kills the other kinds of writing."""
    words, due = long_input(tmp_path_factory.mktemp("long"), "gzip")
    output, left = tmp_path / "out", []
    for number, status in ((signal.SIGINT, 130), (signal.SIGTERM, 143), (signal.SIGKILL, -9)):
        assert interrupt([*words, "-o", output], number) == status
        assert leftovers(tmp_path) == [".out.rlstats-partial"]
        left.append(sum(path.stat().st_size for path in tmp_path.glob(".out*/scratch/done-*")))
    assert 0 < left[0] < left[1] < left[2]
    assert "resuming" in rlstats_here(*words, "-o", output, "--resume").stderr
    assert_same(read_all(output), due)
    assert leftovers(tmp_path) == ["out"]


@pytest.fixture
def interrupted(tmp_path, monkeypatch):
    """A run that was stopped by Ctrl-C in its last batch."""
    monkeypatch.setattr(TUNING, "least_write_bytes", 8)
    source = write_d4rl(tmp_path / "in.h5", make_episodes())
    stats, batches, write = rlstats.fit(source), [], hdf5_writer.Hdf5Writer.write

    def counted(writer, batch, *rest):
        batches.append(batch)
        if len(batches) == 2:
            raise KeyboardInterrupt
        write(writer, batch, *rest)

    monkeypatch.setattr(hdf5_writer.Hdf5Writer, "write", counted)
    with pytest.raises(KeyboardInterrupt):
        rlstats.apply(source, stats, tmp_path / "out.h5", clip=1, workers=1)
    return source, stats, batches


def test_resume_does_only_what_is_left_and_refuses_other_options(interrupted, tmp_path):
    source, stats, batches = interrupted
    for other, options in (
        (stats, {"clip": 2}),
        (stats, {"clip": 1, "format": "zarr"}),
        (rlstats.fit(source, episodes="0:3"), {"clip": 1}),
    ):
        with pytest.raises(RlstatsError, match=r"cannot resume .* statistics or options changed"):
            rlstats.apply(source, other, tmp_path / "out.h5", resume=True, **options)
    resumed = rlstats.apply(source, stats, tmp_path / "out.h5", clip=1, resume=True, workers=2)
    assert batches == [0, 1, 1]
    assert resumed.fields == rlstats.apply(source, stats, tmp_path / "whole.h5", clip=1).fields
    assert_same(read_all(tmp_path / "out.h5"), read_all(tmp_path / "whole.h5"))


def test_resume_refuses_a_changed_input_and_a_plain_run_starts_again(interrupted, tmp_path):
    source, stats, _ = interrupted
    write_d4rl(source, make_episodes(seed=1))
    with pytest.raises(RlstatsError, match="the input changed"):
        rlstats.apply(source, stats, tmp_path / "out.h5", clip=1, resume=True)
    for name in ("out.h5", "whole.h5"):
        rlstats.apply(source, stats, tmp_path / name)
    assert checksum(tmp_path / "out.h5") == checksum(tmp_path / "whole.h5")


def test_resume_starts_again_if_the_work_was_purged(interrupted, tmp_path, caplog):
    source, stats, _ = interrupted
    (tmp_path / ".out.h5.rlstats-partial/new/out.h5").unlink()
    for name in ("out.h5", "whole.h5"):
        rlstats.apply(source, stats, tmp_path / name, clip=1, resume=True)
    assert checksum(tmp_path / "out.h5") == checksum(tmp_path / "whole.h5")
    assert "has been deleted" in caplog.text


def test_an_input_that_changes_meanwhile(tmp_path):
    source = write_hdf5(tmp_path / "in.h5", {"obs": noise(9000, 3)})
    stats = rlstats.fit(source)
    with pytest.raises(RlstatsError, match="changed while it was being read"):
        rlstats.apply(source, stats, tmp_path / "out.h5", progress=lambda *_: os.truncate(source, 50_000))
    assert leftovers(tmp_path) == ["in.h5"]


def test_what_force_does_and_does_not_replace(tmp_path):
    source = write_act(tmp_path / "in", make_episodes((2, 3)))
    stats = rlstats.fit(source, output=tmp_path / "stats.json")
    (tmp_path / "soft").symlink_to(source)
    os.link(source / "episode_0.hdf5", tmp_path / "hard")
    write_hdf5(write_act(tmp_path / "others", make_episodes((2,))) / "precious.h5", {"x": [1]})
    (write_act(tmp_path / "project", make_episodes((2,))) / "train.py").touch()
    before = checksum(tmp_path)
    for name, message in {
        "in": "never replaced",
        ".": "never replaced",
        "soft": "never replaced",
        "hard": "never replaced",
        "stats.json": "never replaced",
        "in/episode_1.hdf5": "inside the input",
        "in/new": "inside the input",
        "soft/new": "inside the input",
        "others": "does not delete",
        "project": "does not delete",
    }.items():
        with pytest.raises(RlstatsError, match=message):
            rlstats.apply(source, tmp_path / "stats.json", tmp_path / name, force=True)
    assert checksum(tmp_path) == before
    rlstats.apply(source, stats, tmp_path / "out", format="zarr")
    with pytest.raises(RlstatsError, match="already exists"):
        rlstats.apply(source, stats, tmp_path / "out")
    rlstats.apply(source, stats, tmp_path / "out", force=True)
    assert leftovers(tmp_path / "out") == leftovers(source)


def test_a_store_cannot_be_written_into_itself(tmp_path):
    source = write_replay_buffer(tmp_path / "in", make_episodes())
    with pytest.raises(RlstatsError, match="inside the input"):
        normalize(source, source / "data/state", force=True)


def test_two_runs_aimed_at_one_output(tmp_path):
    source = write_hdf5(tmp_path / "in.h5", {"obs": noise(3)})
    with GuardedOutput(tmp_path / "out", [], False, bool).staged() as stage:
        with pytest.raises(RlstatsError, match="another run is writing"):
            normalize(source, tmp_path / "out", resume=True)
        stage.output.write_text("the first")
    assert (tmp_path / "out").read_text() == "the first"


# Every size of disk from none to enough. Unchecked, it stands for a disk that something else fills meanwhile.
_ON_SMALL_DISKS = """
import os, subprocess, sys, rlstats
from rlstats.files.staging import Stage
source, disk, format, checked = sys.argv[1:]
stats = rlstats.fit(source)
if checked == "unchecked":
    Stage.require_space = lambda *arguments: None
for options in ["ro", *(f"size={size}k" for size in range(4, 400, 20))]:
    subprocess.run(["mount", "-t", "tmpfs", "-o", options, "none", disk], check=True)
    try:
        rlstats.apply(source, stats, f"{disk}/out", format=format)
        break
    except rlstats.RlstatsError as error:
        print(error, os.listdir(disk))
print(rlstats.fit(f"{disk}/out")["obs"].std.round(5))
"""


@pytest.mark.parametrize(
    ("compression", "format", "checked"),
    [
        (None, "hdf5", "checked"),
        (None, "hdf5", "unchecked"),
        ("gzip", "hdf5", "unchecked"),
        ("gzip", "zarr", "unchecked"),
    ],
)
def test_a_really_full_or_read_only_disk(tmp_path, compression, format, checked, record_property):
    if subprocess.run("unshare -rm true", shell=True, capture_output=True).returncode:
        pytest.skip("a private file system cannot be mounted here")
    source = write_hdf5(
        tmp_path / "in.h5", {"obs": noise(15_000), "x": noise(15_000)}, compression=compression
    )
    (tmp_path / "disk").mkdir()
    words = [
        "unshare",
        "-rm",
        sys.executable,
        "-c",
        _ON_SMALL_DISKS,
        source,
        tmp_path / "disk",
        format,
        checked,
    ]
    result = run(words)
    read_only, *full, enough = result.stdout.splitlines()
    assert ("Read-only file system" in read_only, enough, result.stderr) == (True, "1.0", "")
    assert all(line.endswith("Free some space or write elsewhere. []") for line in full), full
    assert ("needs about" in full[2]) == (checked == "checked")
    record_property("faults", len(full) + 1)
