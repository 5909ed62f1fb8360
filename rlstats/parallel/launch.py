"""Notice a launch by mpirun or srun from the environment, without importing mpi4py."""

from __future__ import annotations

import os
import warnings
from collections.abc import Mapping
from typing import NamedTuple

from rlstats.errors import RlstatsError, import_extra
from rlstats.parallel.team import Team

# SLURM_NTASKS is not here: a plain batch script has it too, while running one process.
_LAUNCHERS = (
    ("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK"),
    ("PMI_SIZE", "PMI_RANK"),
    ("SLURM_STEP_NUM_TASKS", "SLURM_PROCID"),
)
_OFF_SWITCH = "To run each process on its own, pass --no-mpi or set RLSTATS_MPI=0."


class Launch(NamedTuple):
    variable: str
    rank: int
    size: int | None


def detect(environment: Mapping[str, str] = os.environ) -> Launch | None:
    """None unless this process may be one of several."""
    if environment.get("RLSTATS_MPI", "").lower() in ("0", "off", "no", "false"):
        return None
    for size_name, rank_name in _LAUNCHERS:
        size, rank = environment.get(size_name, ""), environment.get(rank_name, "")
        if size.isdecimal():
            return (
                Launch(size_name, int(rank) if rank.isdecimal() else 0, int(size)) if int(size) > 1 else None
            )
    rank = environment.get("PMIX_RANK", "")
    return Launch("PMIX_RANK", int(rank), None) if rank.isdecimal() else None


def join(launch: Launch) -> Team:
    """Start MPI, and make sure that it sees the job that the launcher started."""
    from rlstats.parallel.mpi import MpiTeam

    try:
        with warnings.catch_warnings(action="ignore"):
            mpi = import_extra("mpi4py.MPI", "mpi", f"Running under a launcher ({launch.variable} is set)")
    except RuntimeError as error:
        raise RlstatsError(
            f"mpi4py finds no MPI library ({str(error).splitlines()[0]}). Load your cluster's MPI module, or "
            f"name the library in MPI4PY_LIBMPI. {_OFF_SWITCH}"
        ) from error
    size = mpi.COMM_WORLD.Get_size()
    if launch.rank >= size or launch.size not in (None, size):
        vendor, version = mpi.get_vendor()
        raise RlstatsError(
            f"the launcher does not match the MPI library: {launch.variable}={os.environ[launch.variable]}, "
            f"but {vendor} {'.'.join(map(str, version))} sees {size} process(es), so each would write the "
            "same output. Use that library's own mpirun, or srun with --mpi=pmi2 or --mpi=pmix. "
            f"{_OFF_SWITCH}"
        )
    return MpiTeam(mpi.COMM_WORLD)


def without_launcher(environment: Mapping[str, str]) -> dict[str, str]:
    """For a child process, which must not take itself for a rank."""
    kept = {name: value for name, value in environment.items() if not name.startswith(("PMI", "OMPI_"))}
    return kept | {"RLSTATS_MPI": "0"}
