import os
import sys

from parallel.mpi_cases import *  # noqa: F403
from support import BIN, ROOT, SAMPLE_DATA, command_line, run


def test_this_is_open_mpi():
    assert "Open MPI" in run([BIN / "mpiexec", "--version"]).stdout


def test_mpich_s_launcher_with_open_mpi_s_library_is_refused(tmp_path):
    words = command_line("fit", SAMPLE_DATA / "pendulum.hdf5", "-o", tmp_path / "s.json")
    result = run([ROOT / ".venv/bin/mpiexec", "-n", 2, *words], status=1)
    assert result.stderr.count("the launcher does not match the MPI library: PMI_SIZE=2") == 1
    assert not list(tmp_path.iterdir())


def test_a_cold_a_damaged_and_an_unwritable_kernel_cache(tmp_path):
    script = "import numpy as np; from rlstats.kernels.moments import *; s = np.zeros((6, 1))\n"
    script += "widen(s, 0, -1.0, 7.0); assert s[MAX] == 7"

    def use(folder, *launcher):
        run([*launcher, sys.executable, "-c", script], env={"RLSTATS_CACHE_DIR": str(folder)})

    use(tmp_path, BIN / "mpiexec", "-n", 2)
    (entry,) = tmp_path.iterdir()
    whole = entry.stat().st_size
    os.truncate(entry, whole // 2)
    use(tmp_path)
    assert entry.stat().st_size > whole // 2
    use(entry / "a file is no folder")
