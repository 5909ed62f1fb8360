"""Real mpiexec. `make test-slow` runs these under MPICH, and `make test-peers` under Open MPI."""

import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import builders
import rlstats
from builders import make_episodes, write_hdf5
from pacing import wait_until
from support import BIN, MPI_ENVIRONMENT, PATIENCE, SAMPLE_DATA, command_line, rlstats_command, run

OPTIONS = ["--quantiles", "--ewma", "0.9999"]


@pytest.fixture(scope="module")
def one_big_file(tmp_path_factory):
    episodes = make_episodes([200_000, 3, 350_000], width=5)
    return builders.write_d4rl(tmp_path_factory.mktemp("mpi") / "x.h5", episodes, chunks=True)


def test_ranks_give_the_same_file_as_one_process(one_big_file, tmp_path):
    result = rlstats_command("fit", one_big_file, *OPTIONS, "-o", tmp_path / "s.json", ranks=3)
    assert (tmp_path / "s.json").read_text() == rlstats.fit(
        one_big_file, quantiles=True, ewma=0.9999
    ).to_json()
    assert result.stdout.count("Wrote") == len(re.findall("fit: .*B in ", result.stderr)) == 1
    assert os.listdir(tmp_path) == ["s.json"]


def test_many_unequal_files_with_action_chunks_and_an_update(tmp_path):
    folder = builders.write_act(tmp_path / "act", make_episodes([1, 900, 40, 3, 5000, 7, 60], width=2))
    words = ["--horizon", 20, "--delta-from", "observations/qpos", "-q", 0.5]
    rlstats_command("fit", folder, *words, "-o", tmp_path / "s.json", ranks=3)
    expected = rlstats.fit(folder, horizon=20, delta_from="observations/qpos", quantiles=[0.5])
    assert (tmp_path / "s.json").read_text() == expected.to_json()
    builders.write_act(folder / "later", make_episodes([4, 9], seed=1, width=2))
    rlstats_command("fit", folder, "--update", tmp_path / "s.json", "-o", tmp_path / "t.json", ranks=2)
    assert (tmp_path / "t.json").read_text() == rlstats.fit(folder, update=expected).to_json()


def test_more_ranks_than_blocks(tmp_path):
    path = write_hdf5(tmp_path / "x.h5", {"x": [0, 0, 0, 10]})
    result = rlstats_command("fit", path, "--quantiles", "--json", "-o", tmp_path / "s.json", ranks=3)
    assert json.loads(result.stdout)["fields"]["x"]["var"] == 18.75


def in_script(script, folder):
    """Two ranks of a shell, in which `fit` and `$RANK` are defined."""
    start = f'fit() {{ rlstats fit "{SAMPLE_DATA}/pendulum.hdf5" "$@"; }}; RANK=${{PMI_RANK:-$PMIX_RANK}}\n'
    words = [BIN / "mpiexec", "-n", 2, "sh", "-c", start + script]
    return run(words, cwd=folder, env={"PATH": f"{BIN}:{os.environ['PATH']}"})


def test_several_commands_in_one_launch(tmp_path):
    result = in_script("fit -o s.json && rlstats merge s.json -o m.json && fit -o t.json", tmp_path)
    assert result.stdout.count("Wrote") == 3 and "rank 1 leaves this command to rank 0" in result.stderr
    assert (tmp_path / "s.json").read_text() == (tmp_path / "t.json").read_text()


def test_commands_on_the_first_rank_alone(tmp_path):
    result = in_script("[ $RANK != 0 ] || { fit -o s.json && rlstats show s.json; }", tmp_path)
    assert result.stdout.count("observations") >= 2 and result.stderr.count("so it runs alone") == 1


def test_the_library_takes_a_communicator(tmp_path):
    script = f"""
from mpi4py import MPI
import rlstats
pairs = MPI.COMM_WORLD.Split(MPI.COMM_WORLD.rank // 2)
stats = rlstats.fit({str(SAMPLE_DATA / "pendulum.hdf5")!r}, comm=pairs)
try:
    rlstats.fit("missing.h5", comm=pairs)
except rlstats.RlstatsError as error:
    with open(f"{{MPI.COMM_WORLD.rank}}.txt", "w") as file:
        file.write(f"{{stats['actions'].rows}} {{'missing.h5' in str(error)}}")
"""
    run([BIN / "mpiexec", "-n", 3, sys.executable, "-c", script], cwd=tmp_path)
    assert [(tmp_path / f"{rank}.txt").read_text() for rank in range(3)] == ["8000 True"] * 3


@pytest.mark.parametrize("row", [0, 1_499_999])
def test_an_error_on_one_rank_ends_the_job_with_one_message(tmp_path, row):
    path = write_hdf5(tmp_path / "x.h5", {"x": np.where(np.arange(1_500_000) == row, np.nan, 1)})
    result = rlstats_command("fit", path, "-o", tmp_path / "s.json", ranks=2 + bool(row), status=1)
    assert result.stderr.count("error: ") == 1 and f"row {row} is NaN" in result.stderr
    assert os.listdir(tmp_path) == ["x.h5"]


def test_a_usage_mistake_on_one_rank_or_on_all(tmp_path):
    good = command_line("fit", SAMPLE_DATA / "pendulum.hdf5", "-o", tmp_path / "s.json")
    for words in (["-n", 1, *good, ":", "-n", 1, *good, "--oops"], ["-n", 3, *good, "--oops"]):
        result = run([BIN / "mpiexec", *words], status=2)
        assert result.stderr.count("error: ") == 1 and "--oops" in result.stderr
    assert not os.listdir(tmp_path)


# Rank 1 meets its fate inside its first block, while a slow rank 0 stays in its own until it is stopped.
_FATE = """
import os, signal, sys
from rlstats.files.threads import STOP
from rlstats.scan.feeds import StoredFeed
from rlstats_cli.main import main
tables = StoredFeed.tables
def slowed(feed, block):
    if os.environ.get("PMI_RANK", os.environ.get("OMPI_COMM_WORLD_RANK")) == "1":
        exec(os.environ["FATE"])
    elif os.environ.get("SLOW"):
        STOP.get().wait()
    return tables(feed, block)
StoredFeed.tables = slowed
main()
"""


def fated(tmp_path, fate, **environment):
    path = tmp_path / "x.zarr"
    builders.zarr.create_array(path, shape=(8, 2**19), chunks=(1, 2**19), dtype="f4")
    fit = ["fit", path, "--per", "field", "-o", tmp_path / "s.json"]
    words = [BIN / "mpiexec", "-n", 2, sys.executable, "-c", _FATE, *fit]
    return [str(word) for word in words], os.environ | MPI_ENVIRONMENT | {"FATE": fate} | environment


@pytest.mark.parametrize(
    "fate",
    ["os.kill(os.getpid(), signal.SIGKILL)", "os.kill(os.getpid(), signal.SIGTERM)", "1 / 0", "sys.exit(0)"],
)
def test_the_death_of_one_rank_ends_the_job(tmp_path, fate):
    words, environment = fated(tmp_path, fate, SLOW="1")
    result = subprocess.run(words, env=environment, capture_output=True, text=True, timeout=PATIENCE)
    assert result.returncode != 0 and result.stderr.count("error: ") == ("KILL" not in fate)
    assert not (tmp_path / "s.json").exists()


def test_a_waiting_rank_does_not_spin(tmp_path):
    hold = f"open({str(tmp_path / 'held')!r}, 'a').close(); signal.pause()"
    words, environment = fated(tmp_path, hold)
    with subprocess.Popen(
        words, env=environment, stderr=subprocess.DEVNULL, stdout=subprocess.DEVNULL
    ) as job:
        try:
            wait_until((tmp_path / "held").exists)
            # Sleeping gives the processor up of its own accord. Spinning only ever has it taken away.
            root = next(pid for pid in descendants(job.pid) if is_rank(pid, 0))
            before = naps(root)
            wait_until(lambda: naps(root) >= before + 200)
        finally:
            for pid in descendants(job.pid):
                if is_rank(pid, 1):
                    os.kill(pid, signal.SIGKILL)


def descendants(pid):
    children = [
        int(n) for path in Path(f"/proc/{pid}/task").glob("*/children") for n in path.read_text().split()
    ]
    return [*children, *(below for child in children for below in descendants(child))]


def is_rank(pid, rank):
    variables = Path(f"/proc/{pid}/environ").read_bytes().split(b"\0")
    return bool({b"PMI_RANK=%d" % rank, b"OMPI_COMM_WORLD_RANK=%d" % rank} & set(variables))


def naps(pid):
    status = dict(line.split(":", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines())
    return int(status["voluntary_ctxt_switches"])


def test_ranks_share_out_the_cores(tmp_path):
    script = """
from rlstats.parallel import launch
team = launch.join(launch.detect())
cores = team.all_gather(team.cores())
if team.is_root:
    print(*cores)
"""
    cores = [int(n) for n in run([BIN / "mpiexec", "-n", 2, sys.executable, "-c", script]).stdout.split()]
    assert len(cores) == 2 and min(cores) >= 1 and sum(cores) <= max(2, len(os.sched_getaffinity(0)))


def test_a_launcher_that_the_library_does_not_know_is_refused(tmp_path):
    words = ["fit", SAMPLE_DATA / "pendulum.hdf5", "-o", tmp_path / "s.json"]
    stale = {"SLURM_STEP_NUM_TASKS": "4", "SLURM_PROCID": "0"}
    assert "launcher does not match" in rlstats_command(*words, env=stale, status=1).stderr
    assert not os.listdir(tmp_path)
    rlstats_command(*words, "--no-mpi", env=stale)


def test_a_busy_rank_is_waited_for_and_one_that_never_calls_is_not(tmp_path):
    script = f"""
import os, time
from mpi4py import MPI
import rlstats
from rlstats.parallel.job import start_job
MPI.COMM_WORLD.Barrier()
os.environ["RLSTATS_MPI_TIMEOUT"] = "1.5"
with start_job(comm=MPI.COMM_WORLD) as job:
    job.team.on_root(lambda: time.sleep(2))
open("waited", "w").close()
if MPI.COMM_WORLD.rank:
    time.sleep(9999)
rlstats.fit({str(SAMPLE_DATA / "pendulum.hdf5")!r}, comm=MPI.COMM_WORLD)
"""
    ended = run([BIN / "mpiexec", "-n", 2, sys.executable, "-c", script], cwd=tmp_path, status=None)
    assert (tmp_path / "waited").exists() and ended.returncode, ended.stderr
    assert "not all ranks have arrived after 1.5 seconds" in ended.stderr
