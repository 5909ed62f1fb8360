"""Real mpiexec. `make test-slow` runs these under MPICH, and `make test-peers` under Open MPI."""

import signal
from pathlib import Path

import numpy as np
import pytest

import rlstats
from builders import make_episodes, write_act
from pipelines.apply.copies import assert_same, checksum, read_all
from pipelines.apply.interruptions import interrupt, leftovers, long_input
from storage.tables.builders import write_lerobot
from support import BIN, rlstats_command


def a_rank(launcher):
    """A process that the launcher started, by way of any helpers."""
    pid = launcher.pid
    while children := [
        child
        for task in Path(f"/proc/{pid}/task").iterdir()
        for child in (task / "children").read_text().split()
    ]:
        pid = int(children[-1])
    return pid


@pytest.mark.parametrize(("kind", "first", "then"), [("contiguous", 2, 3), ("gzip", 2, 1), ("zarr", 3, 2)])
def test_a_killed_job_resumes_with_other_ranks(tmp_path_factory, tmp_path, kind, first, then):
    words, due = long_input(tmp_path_factory.mktemp("long"), kind)
    words += ["-o", tmp_path / "out"]
    assert interrupt(words, signal.SIGKILL, [BIN / "mpiexec", "-n", first], a_rank) != 0
    assert leftovers(tmp_path) == [".out.rlstats-partial"]
    result = rlstats_command(*words, "--resume", ranks=then)
    assert result.stderr.count("resuming") == result.stdout.count("Wrote") == 1
    assert_same(read_all(tmp_path / "out"), due)
    assert leftovers(tmp_path) == ["out"]


@pytest.mark.parametrize(("ranks", "compression"), [(1, None), (3, "gzip")])
def test_a_folder_gets_the_bytes_that_one_process_gives(tmp_path, ranks, compression):
    source = write_act(tmp_path / "in", make_episodes([1, 900, 40, 3, 5000]), compression=compression)
    (source / "README").write_text("five episodes")
    rlstats.apply(source, rlstats.fit(source, output=tmp_path / "stats.json"), tmp_path / "alone")
    rlstats_command("apply", source, "--stats", tmp_path / "stats.json", "-o", tmp_path / "out", ranks=ranks)
    assert checksum(tmp_path / "out") == checksum(tmp_path / "alone")


def test_bad_data_on_the_last_rank_ends_all_with_one_message(tmp_path):
    episodes = make_episodes([50] * 3)
    rlstats.fit(write_act(tmp_path / "in", episodes), output=tmp_path / "stats.json")
    episodes[2]["observations"][4, 1] = np.nan
    words = [
        "apply",
        write_act(tmp_path / "in", episodes),
        "--stats",
        tmp_path / "stats.json",
        "-o",
        tmp_path / "out",
    ]
    result = rlstats_command(*words, ranks=3, status=1)
    assert result.stderr.count("episode_2.hdf5: observations/qpos: episode 2, row 4, column 1") == 1
    assert leftovers(tmp_path) == ["in", "stats.json"]


def test_a_conversion_from_tables(tmp_path):
    source = write_lerobot(tmp_path / "in", make_episodes(), "v3.0")
    rlstats.apply(source, rlstats.fit(source, output=tmp_path / "stats.json"), tmp_path / "alone.h5")
    rlstats_command("apply", source, "--stats", tmp_path / "stats.json", "-o", tmp_path / "out.h5", ranks=2)
    assert_same(read_all(tmp_path / "out.h5"), read_all(tmp_path / "alone.h5"))
