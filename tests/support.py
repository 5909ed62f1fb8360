"""Run the real command: here, in a process of its own, or under the real mpiexec."""

import contextlib
import io
import os
import subprocess
import sys
from pathlib import Path

from rlstats_cli import main

ROOT = Path(__file__).parents[1]
SAMPLE_DATA = ROOT / "sample_data"
BIN = Path(sys.executable).parent
# In seconds. Only a hang takes this long, however loaded the machine is.
PATIENCE = 600
# Open MPI needs these as root and beyond the number of cores. MPICH ignores them.
MPI_ENVIRONMENT = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "self,sm",
}


# A description by which absent chunks hold the fill value, as h5py and zarr read them.
AS_FILLED = {"fields": {"*": {"absent_chunks": "fill"}}}


def command_line(*arguments, ranks=None):
    launcher = [BIN / "mpiexec", "-n", ranks] if ranks else []
    return [str(word) for word in (*launcher, BIN / "rlstats", *arguments)]


def run(words, *, status=0, env=None, **options):
    """`status=None` accepts any."""
    environment = {**os.environ, **MPI_ENVIRONMENT, **(env or {})}
    words = [str(word) for word in words]
    result = subprocess.run(
        words, capture_output=True, text=True, env=environment, timeout=PATIENCE, **options
    )
    assert status in (None, result.returncode), f"{words} gave {result.returncode}:\n{result.stderr}"
    assert "Traceback" not in result.stderr, result.stderr
    return result


def rlstats_command(*arguments, ranks=None, **options):
    return run(command_line(*arguments, ranks=ranks), **options)


def rlstats_here(*arguments, status=0):
    """Like `rlstats_command`, for where a process is not the point. That saves half a second."""
    words, out, err = [str(word) for word in arguments], io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        result = subprocess.CompletedProcess(words, main.run(words), out.getvalue(), err.getvalue())
    assert result.returncode == status, result
    return result


def own_cache(folder):
    """The environment for decoded caches under `folder`, with the kernels that are compiled already."""
    usual = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "rlstats")
    compiled = Path(os.environ.get("RLSTATS_CACHE_DIR") or os.environ.get("NUMBA_CACHE_DIR") or usual)
    folder.mkdir()
    for kernel in compiled.glob("*.kernel"):
        (folder / kernel.name).symlink_to(kernel)
    return {"RLSTATS_CACHE_DIR": str(folder)}
