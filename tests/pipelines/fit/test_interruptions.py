"""Whatever goes wrong while a small file is written, the output is absent, the old one, or the new one."""

import errno
import itertools
import os
import signal
import subprocess
from pathlib import Path

import numpy as np
import pytest

import builders
import rlstats
from builders import make_episodes, write_hdf5
from pacing import signal_after_progress, stalled_command
from rlstats import RlstatsError
from rlstats.files import staging
from rlstats.storage.guard import GuardedOutput
from support import BIN, rlstats_command, rlstats_here, run

STEPS = [(os, name) for name in ("fsync", "rename", "replace", "mkdir")]
STEPS += [(Path, "write_text"), (Path, "write_bytes"), (staging, "_rename_with")]


def fail_at(patch, count, fail):
    """Call `fail` in place of the count-th write, flush or rename. Returns the steps that were reached."""
    reached = []

    def guarded(name, real):
        def step(*arguments, **options):
            reached.append(name)
            if len(reached) == count:
                if name.startswith("write"):
                    real(arguments[0], arguments[1][: len(arguments[1]) // 2])
                fail()
            return real(*arguments, **options)

        return step

    for owner, name in STEPS:
        patch.setattr(owner, name, guarded(name, getattr(owner, name)))
    # Statistics are written in pieces.
    pieces, midway = rlstats.Stats._json_pieces, guarded("piece", str)
    patch.setattr(
        rlstats.Stats, "_json_pieces", lambda s: (midway(p) if i == 9 else p for i, p in enumerate(pieces(s)))
    )
    return reached


def disk_error():
    raise OSError(errno.EIO, "Input/output error")


@pytest.fixture(scope="module")
def writers(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    data = builders.write_d4rl(folder / "x.h5", make_episodes())
    stats = rlstats.fit(data, output=folder / "s.json")
    shards = [rlstats.fit(data, shard=(i, 2)) for i in range(2)]
    rlstats.export_stats(stats, folder / "theirs.json", to="d3rlpy")
    before = {path: path.read_bytes() for path in folder.iterdir()}
    yield {
        "fit": lambda out: rlstats.fit(data, output=out, force=True),
        "merge": lambda out: rlstats.merge(shards, output=out, force=True),
        "export": lambda out: rlstats.export_stats(stats, out, to="csv", force=True),
        "import": lambda out: rlstats.import_stats(folder / "theirs.json", out, trainer="d3rlpy", force=True),
    }
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize(
    ("command", "old", "fault"),
    [
        *itertools.product(["fit", "merge", "export", "import"], [None, b"old"], ["error"]),
        # A killed process cleans nothing up, whichever command it ran.
        ("fit", b"old", "kill"),
        ("export", None, "kill"),
    ],
)
def test_a_fault_at_each_step(writers, tmp_path, command, old, fault, record_property):
    write, output = writers[command], tmp_path / "out"
    write(output)
    new = output.read_bytes()
    for count in itertools.count(1):
        output.write_bytes(old) if old else output.unlink(missing_ok=True)
        if fault == "kill":
            child = os.fork()
            if not child:
                try:
                    fail_at(pytest.MonkeyPatch(), count, lambda: os.kill(os.getpid(), signal.SIGKILL))
                    write(output)
                    os._exit(0)
                finally:
                    os._exit(1)
            status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
            assert status in (0, -signal.SIGKILL)
            struck = status != 0
        else:
            with pytest.MonkeyPatch.context() as patch:
                reached = fail_at(patch, count, disk_error)
                try:
                    write(output)
                except RlstatsError as error:
                    assert "Input/output error" in str(error)
            struck = len(reached) >= count
        assert (output.read_bytes() if output.exists() else None) in (old, new)
        assert all(name == "out" or name.startswith(".") for name in os.listdir(tmp_path))
        if not struck:
            break
    assert count > 6 and output.read_bytes() == new and os.listdir(tmp_path) == ["out"]
    record_property("faults", count - 1)


@pytest.mark.parametrize("atomic_exchange", [True, False])
def test_replacing_a_folder_never_loses_both(tmp_path, monkeypatch, atomic_exchange):
    if not atomic_exchange:
        monkeypatch.setattr(staging, "_rename_with", lambda *arguments: False)

    def write(text):
        with GuardedOutput(tmp_path / "out", [], True, bool).staged() as stage:
            stage.output.mkdir()
            for name in "ab":
                (stage.output / name).write_text(text)

    for count in range(1, 20):
        write("old")
        with pytest.MonkeyPatch.context() as patch:
            reached = fail_at(patch, count, disk_error)
            try:
                write("new")
            except RlstatsError:
                assert len(reached) >= count
        assert [(tmp_path / "out" / name).read_text() for name in "ab"] in (["old"] * 2, ["new"] * 2)
    assert len(reached) < count


def test_force_spares_folders_inputs_and_their_aliases(tmp_path):
    (tmp_path / "data").mkdir()
    data = write_hdf5(tmp_path / "data/x.h5", {"x": [1.0]})
    (tmp_path / "soft").symlink_to(data)
    os.link(data, tmp_path / "hard")
    (tmp_path / "papers").mkdir()
    (tmp_path / "papers/thesis.tex").touch()
    for name in ("data", "data/x.h5", "soft", "hard", "papers"):
        with pytest.raises(RlstatsError, match=r"never replaced|does not delete"):
            rlstats.fit(tmp_path / "data", output=tmp_path / name, force=True)
    assert rlstats.fit(data)["x"].mean == 1 and (tmp_path / "papers/thesis.tex").exists()


def test_two_runs_aimed_at_one_output(tmp_path):
    data = write_hdf5(tmp_path / "x.h5", {"x": [1.0]})
    with GuardedOutput(tmp_path / "s.json", [], False, bool).staged() as stage:
        assert (
            "another run is writing"
            in rlstats_command("fit", data, "-o", tmp_path / "s.json", status=1).stderr
        )
        stage.output.write_text("the first")
    assert (tmp_path / "s.json").read_text() == "the first"


@pytest.mark.parametrize(
    ("options", "message"), [("size=4k", "No space left"), ("ro", "Read-only file system")]
)
def test_a_really_full_or_read_only_disk(tmp_path, options, message):
    if subprocess.run("unshare -rm true", shell=True, capture_output=True).returncode:
        pytest.skip("a private file system cannot be mounted here")
    data, disk = write_hdf5(tmp_path / "x.h5", {"x": np.ones((2, 900))}), tmp_path / "disk"
    disk.mkdir()
    script = f'mount -t tmpfs -o {options} none "$1" && "$2" fit "$3" -o "$1/s.json"; echo $?; ls -A "$1"'
    result = run(["unshare", "-rm", "sh", "-c", script, "sh", disk, BIN / "rlstats", data])
    assert result.stdout == "1\n" and message in result.stderr


@pytest.fixture(scope="module")
def long_job(tmp_path_factory):
    path = write_hdf5(
        tmp_path_factory.mktemp("long") / "x.h5", {"x": np.random.default_rng(0).normal(size=(1_000_000, 4))}
    )
    return path, rlstats.fit(path, quantiles=[0.5]).to_json()


def interrupt(path, output, number, launcher=()):
    def saved():
        return [file.read_text() for file in output.parent.glob(".*/scratch/rank-0.checkpoint")]

    words = [*launcher, *stalled_command("fit", "fit", path, "-q", 0.5, "-o", output)]
    status = signal_after_progress(words, saved, number)
    assert not output.exists()
    return status


def test_resume_after_each_kind_of_signal(long_job, tmp_path):
    (path, expected), output = long_job, tmp_path / "s.json"
    for number, status in ((signal.SIGKILL, -9), (signal.SIGTERM, 143), (signal.SIGINT, 130)):
        assert interrupt(path, output, number) == status
    assert "cannot resume" in rlstats_here("fit", path, "--resume", "-o", output, status=1).stderr
    assert "resuming: " in rlstats_here("fit", path, "-q", 0.5, "--resume", "-o", output).stderr
    assert rlstats.Stats.load(output).to_json() == expected and os.listdir(tmp_path) == ["s.json"]


def test_resume_with_another_number_of_ranks(long_job, tmp_path):
    (path, expected), output = long_job, tmp_path / "s.json"
    interrupt(path, output, signal.SIGTERM, launcher=[BIN / "mpiexec", "-n", 3])
    assert "resuming: " in rlstats_command("fit", path, "-q", 0.5, "--resume", "-o", output, ranks=2).stderr
    assert output.read_text() == expected


def test_resume_with_nothing_to_resume_simply_starts(tmp_path):
    assert (
        rlstats.fit(write_hdf5(tmp_path / "x.h5", {"x": [2]}), output=tmp_path / "s.json", resume=True)[
            "x"
        ].mean
        == 2
    )
