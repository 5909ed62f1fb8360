import os
import pty
import shlex
import subprocess

import pytest

import builders
import rlstats
from pacing import stalled_command, wait_until
from support import BIN, PATIENCE, SAMPLE_DATA, command_line, run

pytestmark = pytest.mark.usefixtures("slurm")
DATA = SAMPLE_DATA / "pendulum.hdf5"
RLSTATS = shlex.quote(str(BIN / "rlstats"))
FIT = f"{RLSTATS} fit {shlex.quote(str(DATA))} --quantiles"


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def expected():
    return rlstats.fit(DATA, quantiles=True).to_json()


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
            shell.wait(PATIENCE)
        finally:
            shell.terminate()
            os.close(ours), os.close(theirs)
    assert rlstats.__version__ in (tmp_path / "version.txt").read_text()
    assert (tmp_path / "alone.json").read_text() == (tmp_path / "shared.json").read_text() == expected
    assert "rank" not in (tmp_path / "alone.txt").read_text() + (tmp_path / "shared.txt").read_text()


def test_a_pre_empted_job_is_requeued_and_resumes_to_the_same_bits(tmp_path):
    store = builders.zarr.create_array("x.zarr", shape=(6 << 20,), chunks=(1 << 20,), dtype="f4")
    store[:] = builders.np.random.default_rng(0).normal(size=6 << 20)
    srun, fit = ["srun", "-K", "--mpi=pmi2"], ["fit", "x.zarr", "-o", "s.json"]
    stalled, resumed = (
        shlex.join(srun + words) for words in (stalled_command("fit", *fit), command_line(*fit, "--resume"))
    )
    # A step of another number, since MPICH would take up the shared memory that the killed one has left.
    script = f'if [ "$SLURM_RESTART_COUNT" ]; then srun true; {resumed}; else {stalled}; fi'
    submit = ["sbatch", "--parsable", "--requeue", "--exclusive", "-n", 2, "-o", "log.txt", "--wrap", script]
    job = run(submit).stdout.strip()
    wait_until(lambda: list(tmp_path.rglob("*.checkpoint")))
    run(["srun", "--partition=urgent", "--exclusive", "true"])
    assert queue()[:1] and not (tmp_path / "s.json").exists()
    # Slurm would hold it back for two minutes, and kills one that starts in the second of its pre-emption.
    run(["scontrol", "update", f"JobId={job}", "StartTime=now+2seconds"])
    wait_until(lambda: not queue())
    assert "resuming: " in (tmp_path / "log.txt").read_text()
    assert (tmp_path / "s.json").read_text() == rlstats.fit("x.zarr").to_json()
