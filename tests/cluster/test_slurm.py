import os
import pty
import shlex
import subprocess
import sys
import time

import pytest

import builders
import rlstats
from support import BIN, SAMPLE_DATA, command_line, run

DATA = SAMPLE_DATA / "pendulum.hdf5"
RLSTATS = shlex.quote(str(BIN / "rlstats"))
FIT = f"{RLSTATS} fit {shlex.quote(str(DATA))} --quantiles"


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def expected():
    return rlstats.fit(DATA, quantiles=True).to_json()


def wait_until(holds):
    deadline = time.monotonic() + 60
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def queue():
    return run(["squeue", "-ho%T"]).stdout.split()


def test_srun_shares_the_first_command_of_a_script_and_runs_the_rest(tmp_path, expected):
    script = f"{FIT} -o s.json && {RLSTATS} show s.json && {FIT} -o t.json"
    result = run(["srun", "--mpi=pmi2", "-n", 3, "sh", "-c", script])
    assert (tmp_path / "s.json").read_text() == (tmp_path / "t.json").read_text() == expected
    assert result.stdout.count("Wrote") == 2 and result.stderr.count("rank 0 works alone") == 1


def test_srun_without_mpi_is_refused(tmp_path):
    result = run(["srun", "--mpi=none", "-n", 2, *command_line("fit", DATA, "-o", "s.json")], status=1)
    assert "launcher does not match" in result.stderr and not os.listdir(tmp_path)


def test_the_first_task_alone(tmp_path, expected):
    run(["srun", "--mpi=pmi2", "-n", 2, "sh", "-c", f'[ "$SLURM_PROCID" != 0 ] || {FIT} -o s.json'])
    assert (tmp_path / "s.json").read_text() == expected


def test_a_job_array_gives_the_same_bits(tmp_path):
    shard = (
        f"{RLSTATS} fit {shlex.quote(str(DATA))} --shard $SLURM_ARRAY_TASK_ID/3 -o $SLURM_ARRAY_TASK_ID.json"
    )
    run(["sbatch", "--array=0-2", "--wrap", shard])
    wait_until(lambda: not queue())
    assert rlstats.merge(sorted(tmp_path.glob("*.json"))).to_json() == rlstats.fit(DATA).to_json()


def test_an_interactive_shell_runs_commands_alone_and_can_launch_ranks(tmp_path, expected):
    ours, theirs = pty.openpty()
    typed = f"""
        {RLSTATS} --version > version.txt
        {FIT} -o alone.json 2> alone.txt
        srun --overlap --mpi=pmi2 -n 2 {FIT} -o shared.json 2> shared.txt < /dev/null
        exit
    """
    words = ["srun", "--pty", "--mpi=pmi2", "-n", "4", "sh"]
    with subprocess.Popen(words, stdin=theirs, stdout=theirs, stderr=theirs) as shell:
        try:
            wait_until(lambda: queue() == ["RUNNING"])
            wait_until(lambda: os.write(ours, b"touch ready\n") and (tmp_path / "ready").exists())
            os.write(ours, typed.encode())
            shell.wait(60)
        finally:
            shell.terminate()
            os.close(ours), os.close(theirs)
    assert rlstats.__version__ in (tmp_path / "version.txt").read_text()
    assert (tmp_path / "alone.json").read_text() == (tmp_path / "shared.json").read_text() == expected
    assert "rank" not in (tmp_path / "alone.txt").read_text() + (tmp_path / "shared.txt").read_text()


# Slow until it has been pre-empted once.
SLOWED = """
import os, time
from rlstats.datasets.stream import Stream
from rlstats_cli.main import main
tiles = Stream.tiles
def slowed(*arguments, **options):
    time.sleep(0 if os.environ.get("SLURM_RESTART_COUNT") else 0.5)
    return tiles(*arguments, **options)
Stream.tiles = slowed
main()
"""


def test_a_pre_empted_job_is_requeued_and_resumes_to_the_same_bits(tmp_path):
    store = builders.zarr.create_array("x.zarr", shape=(200 << 20,), chunks=(1 << 20,), dtype="f4")
    store[: 3 << 20] = builders.np.random.default_rng(0).normal(size=3 << 20)
    fit = [sys.executable, "-c", SLOWED, "fit", "x.zarr", "--workers", "1", "--resume", "-o", "s.json"]
    script = shlex.join(["srun", "-K", "--mpi=pmi2", *fit])
    submit = ["sbatch", "--parsable", "--requeue", "--exclusive", "-n", 2, "-o", "log.txt", "--wrap", script]
    job = run(submit, env={"RLSTATS_CHECKPOINT_SECONDS": "0.1"}).stdout.strip()
    wait_until(lambda: list(tmp_path.rglob("*.checkpoint")))
    run(["srun", "--partition=urgent", "--exclusive", "true"])
    assert queue()[:1] and not (tmp_path / "s.json").exists()
    # Slurm would hold a requeued job back for two minutes.
    run(["scontrol", "update", f"JobId={job}", "StartTime=now"])
    wait_until(lambda: not queue())
    assert "resuming: " in (tmp_path / "log.txt").read_text()
    assert (tmp_path / "s.json").read_text() == rlstats.fit("x.zarr").to_json()
