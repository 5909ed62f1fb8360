"""Jobs, folds and launches, as far as one process can show them."""

import os
import socket
import subprocess
from pathlib import Path

import numpy as np
import pytest

from memory_location import MemoryLocation
from rlstats import RlstatsError
from rlstats.files.places import locate
from rlstats.parallel import launch, team
from rlstats.parallel.folds import BlockOrder, Fold, run_folds
from rlstats.parallel.job import Job, parse_size, start_job


@pytest.fixture
def environment(monkeypatch):
    def use(variables):
        monkeypatch.setattr(os, "environ", variables)

    return use


@pytest.mark.parametrize(
    ("workers", "is_remote", "each", "threads"),
    [
        (3, False, 0, 3),
        (3, False, 50, 2),
        (3, False, 101, 1),
        (3, True, 1, 24),
        (5, True, 1, 32),
        (40, True, 1, 40),
        (3, True, 20, 5),
    ],
)
def test_threads_are_bounded_by_workers_and_memory(workers, is_remote, each, threads):
    assert Job(workers=workers, memory=100, is_remote=is_remote).threads(each) == threads


def test_progress_runs_from_nothing_to_all_and_only_for_a_named_phase():
    seen, costs = [], np.array([3, 4])
    job = Job(workers=2, progress=lambda *words: seen.append(words))
    assert job.map("squares", costs, lambda item: item**2 + 1) == [1, 2] == job.map("", costs, (1).__add__)
    assert (seen[0], seen[-1]) == (("squares", 0, 7), ("squares", 7, 7))
    assert all(done < 7 for _, done, _ in seen[:-1])


def test_progress_is_complete_only_when_all_ranks_are_and_each_phase_is_counted_apart():
    seen, phases = [], []
    job = Job(progress=lambda phase, done, total: seen.append(done))
    job.team.poll = lambda phase, done: phases.append(phase) or 7
    for costs in ([3, 4], [0]):
        job.run("phase", np.array(costs), str)
    assert (list(dict.fromkeys(seen)), len(set(phases))) == ([6, 7, 0], 2)


@pytest.mark.parametrize(("is_remote", "holds_gil", "threads"), [(0, 0, 2), (0, 1, 1), (1, 1, 16)])
def test_work_that_holds_the_interpreter_gets_threads_only_to_wait_in(
    is_remote, holds_gil, threads, monkeypatch
):
    seen = []
    monkeypatch.setattr("rlstats.parallel.job.run_in_threads", lambda work, count, own, _: seen.append(own))
    with start_job(workers=2) as job:
        job.reach([MemoryLocation("d.h5", {})] * is_remote + [locate("d.h5")])
        job.run("", np.ones(9, int), str, holds_gil=holds_gil)
    assert seen == [threads]


@pytest.mark.parametrize("items", [0, 2, 10])
@pytest.mark.parametrize("is_remote", [False, True])
def test_ranks_take_each_item_once_and_evenly(items, is_remote):
    jobs = [Job(is_remote=is_remote) for _ in range(3)]
    for rank, job in enumerate(jobs):
        job.team.rank, job.team.size = rank, 3
    for shares in (
        [job.map("", np.ones(items, int), int) for job in jobs],
        [job.map_in_processes(int, range(items), 99) for job in jobs],
    ):
        assert [item for share in shares for item in share] == list(range(items))
        assert np.ptp([len(share) for share in shares]) <= 1


@pytest.mark.parametrize("size", ["999999", "0.9MB", "1 TiBs", "-1G", ""])
def test_a_memory_size_has_a_unit_that_is_known_and_at_least_a_megabyte(size):
    assert (parse_size("1MB"), parse_size("1024k"), parse_size("1tb")) == (10**6, 2**20, 10**12)
    with pytest.raises(RlstatsError, match="at least 1MB"):
        parse_size(size)


@pytest.mark.parametrize(("memory", "set_aside"), [(40, []), (39, ["0", "01", "2", "0123"])])
def test_summaries_are_set_aside_only_if_they_would_take_over_half_the_memory(memory, set_aside):
    seen, costs = [], np.ones(4, np.int64)
    folds = [Fold(costs, str, str.__add__, 0, 10, seen.append), Fold(costs[:3], str, str.__add__, 0, 99)]
    assert run_folds("", folds, Job(memory=memory)) == ["0123", "012"] and seen == set_aside
    assert run_folds("", [], Job()) == []


def test_folds_advance_together():
    order = BlockOrder.of([Fold(np.array(costs), str, max) for costs in ([1, 1, 1, 1], [30, 10], [0])])
    assert order.owners.tolist() == [0, 0, 1, 2, 0, 0, 1] and order.blocks.tolist() == [0, 1, 0, 0, 2, 3, 1]
    halves = [order.shard(index, 2) for index in range(2)]
    assert [half.blocks_of(0).tolist() for half in halves] == [[0, 1], [2, 3]]


@pytest.mark.parametrize(("quota", "cores"), [("150000 100000", 2), ("1000 100000", 1), ("max 100000", 6)])
def test_a_containers_quota_bounds_the_cores(quota, cores, monkeypatch):
    monkeypatch.delattr(os, "sched_getaffinity", raising=False)
    monkeypatch.setattr(os, "cpu_count", lambda: 6), monkeypatch.setattr(Path, "read_text", lambda _: quota)
    assert team.Team().cores() == cores


@pytest.mark.parametrize(
    ("text", "seconds"), [(" ", 120), ("0.5", 0.5), ("0", None), ("1.2.3", None), ("-1", None)]
)
def test_the_timeout_is_a_number_above_zero(text, seconds, environment):
    environment({"RLSTATS_MPI_TIMEOUT": text})
    if seconds:
        assert team.timeout_seconds() == seconds
    else:
        with pytest.raises(RlstatsError, match="RLSTATS_MPI_TIMEOUT"):
            team.timeout_seconds()


def test_only_mpichs_launcher_is_hung_up_on(environment):
    for variables, line in [({"PMI_FD": "7"}, None), ({"PMI_FD": "7", "MPI_LOCALNRANKS": "2"}, 7)]:
        environment(variables)
        assert team.mpich_descriptor() == line


def test_a_launch_has_several_ranks_and_an_open_line(environment):
    two = {"PMI_SIZE": "2"}
    assert (
        launch.detect(two) == ("PMI_SIZE", 0, 2)
        and launch.detect({"PMI_SIZE": "1", "PMIX_RANK": "0"}) is None
    )
    assert [launch.detect(two | {"PMI_FD": line}) for line in ("99999", "x")] == [None, None]
    ours, launcher = socket.socketpair()
    with ours, launcher:
        environment(variables := two | {"PMI_FD": str(ours.fileno())})
        assert launch.detect(variables) and not launch.has_used_mpi()
        launcher.close()
        assert launch.has_used_mpi()


@pytest.mark.parametrize(
    ("variables", "has_terminal", "daemon", "is_interactive"),
    [
        ([], True, None, False),
        (["SLURM_PTY_PORT"], True, Path(), True),
        (["SLURM_PTY_PORT"], False, Path(), False),
        (["SLURM_PTY_PORT"], False, None, True),
        (["SLURM_PTY_PORT", "MPI_LOCALNRANKS"], True, None, False),
        (["SLURM_PTY_PORT", "OMPI_COMM_WORLD_SIZE"], True, None, False),
    ],
)
def test_a_launch_from_an_interactive_shell_is_not_that_shell(
    variables, has_terminal, daemon, is_interactive, environment, monkeypatch
):
    environment(dict.fromkeys(variables, "2"))
    monkeypatch.setattr(os, "ctermid", lambda: os.devnull if has_terminal else "")
    monkeypatch.setattr(launch, "_local_daemon", lambda: daemon)
    assert launch.is_interactive() == is_interactive


@pytest.mark.parametrize(
    ("variables", "alive", "is_lost"),
    [
        ({"OMPI_COMM_WORLD_LOCAL_SIZE": "2"}, 1, True),
        ({"OMPI_COMM_WORLD_LOCAL_SIZE": "2"}, 2, False),
        ({"MPI_LOCALNRANKS": "3"}, 2, True),
        ({"MPI_LOCALNRANKS": "3"}, 0, False),
        ({"SLURM_GTIDS": "4,5"}, 1, True),
        ({}, 1, False),
    ],
)
def test_a_rank_is_lost_if_its_launcher_has_too_few_children(
    variables, alive, is_lost, environment, monkeypatch, tmp_path
):
    (tmp_path / "task/1").mkdir(parents=True)
    with subprocess.Popen(["true"]) as ended:
        os.waitid(os.P_PID, ended.pid, os.WEXITED | os.WNOWAIT)
        (tmp_path / "task/1/children").write_text(f"{os.getpid()} " * alive + str(ended.pid))
        environment(variables)
        monkeypatch.setattr(launch, "_local_daemon", lambda: tmp_path)
        monkeypatch.setattr(launch, "_STARTING_SECONDS", -1)
        assert launch.has_lost_a_rank() == is_lost


@pytest.mark.parametrize(
    ("workers", "megabytes", "items", "count"),
    [(3, 512, 30, 3), (3, 512, 29, 2), (3, 128, 30, 2), (3, 512, 9, 1)],
)
def test_processes_are_bounded_by_workers_memory_and_items(workers, megabytes, items, count, monkeypatch):
    monkeypatch.setattr("rlstats.parallel.job.map_in_processes", lambda work, own, count, _: [own, count])
    found = Job(workers=workers, memory=megabytes << 20).map_in_processes(str, range(items), 10)
    assert found == [range(items), count]
