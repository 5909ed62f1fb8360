from parallel.mpi_cases import *  # noqa: F403
from support import BIN, ROOT, SAMPLE_DATA, command_line, run


def test_this_is_open_mpi():
    assert "Open MPI" in run([BIN / "mpiexec", "--version"]).stdout


def test_mpich_s_launcher_with_open_mpi_s_library_is_refused(tmp_path):
    words = command_line("fit", SAMPLE_DATA / "pendulum.hdf5", "-o", tmp_path / "s.json")
    result = run([ROOT / ".venv/bin/mpiexec", "-n", 2, *words], status=1)
    assert result.stderr.count("the launcher does not match the MPI library: PMI_SIZE=2") == 1
    assert not list(tmp_path.iterdir())
