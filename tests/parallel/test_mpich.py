import sys

import pytest

from parallel.mpi_cases import *  # noqa: F403
from rlstats.parallel.launch import detect
from support import BIN, SAMPLE_DATA, rlstats_command, run


@pytest.mark.parametrize(
    ("environment", "size"),
    [
        ({"OMPI_COMM_WORLD_SIZE": "4", "OMPI_COMM_WORLD_RANK": "1", "SLURM_STEP_NUM_TASKS": "1"}, 4),
        ({"PMI_SIZE": "3", "PMI_RANK": "1"}, 3),
        ({"SLURM_STEP_NUM_TASKS": "8", "SLURM_PROCID": "1"}, 8),
        ({"PMIX_RANK": "1"}, None),
    ],
)
def test_launchers(environment, size):
    assert detect(environment)[1:] == (1, size)
    assert detect(environment | {"RLSTATS_MPI": "0"}) is None


def test_a_batch_script_is_no_launch():
    assert detect({"SLURM_NTASKS": "8", "SLURM_PROCID": "0"}) is None


def test_the_child_of_a_rank_is_no_rank():
    with open(__file__) as no_socket:
        assert detect({"PMI_SIZE": "3", "PMI_RANK": "1", "PMI_FD": str(no_socket.fileno())}) is None


def test_an_interactive_slurm_shell_runs_alone(tmp_path):
    shell = {"SLURM_STEP_NUM_TASKS": "4", "SLURM_PROCID": "0", "SLURM_PTY_PORT": "1"}
    result = rlstats_command("fit", SAMPLE_DATA / "pendulum.hdf5", "-o", tmp_path / "s.json", env=shell)
    assert "Wrote" in result.stdout and "rank" not in result.stderr


def test_a_rank_that_waits_for_the_others_says_so(tmp_path):
    fit = "from rlstats_cli import main; main.launch._REMINDER_SECONDS = 0.1; main.main()"
    late = '[ $PMI_RANK = 0 ] || until [ -s said ]; do sleep 0.1; done; "$@" 2>> said'
    words = [sys.executable, "-c", fit, "inspect", SAMPLE_DATA / "pendulum.hdf5"]
    run([BIN / "mpiexec", "-n", 2, "sh", "-c", late, "-", *words], cwd=tmp_path)
    assert "still waiting for the other ranks" in (tmp_path / "said").read_text()


def test_a_missing_mpi4py_gives_the_install_line(tmp_path):
    script = "import sys; sys.modules['mpi4py'] = None; from rlstats_cli.main import main; main()"
    words = [BIN / "mpiexec", "-n", 2, sys.executable, "-c", script, "inspect", SAMPLE_DATA / "pendulum.hdf5"]
    assert run(words, status=1).stderr.count("pip install mpi4py") == 1
