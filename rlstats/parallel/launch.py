"""Notice a launch by mpirun or srun from the environment, without importing mpi4py."""

from __future__ import annotations

import atexit
import contextlib
import os
import select
import stat
import sys
import time
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from rlstats.errors import RlstatsError, import_extra
from rlstats.parallel.team import (
    HANG_UP,
    PRINTING_SECONDS,
    MpiTeam,
    Team,
    mpich_descriptor,
    never_arrived,
    timeout_seconds,
)

# SLURM_NTASKS is not here: a plain batch script has it too, while running one process.
_LAUNCHERS = (
    ("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK"),
    ("PMI_SIZE", "PMI_RANK"),
    ("SLURM_STEP_NUM_TASKS", "SLURM_PROCID"),
)
_DAEMONS = ("hydra_pmi_proxy", "prte", "orted", "mpirun", "mpiexec", "slurmstepd")
_STARTING_SECONDS, _REMINDER_SECONDS = 2.0, 10
_OFF_SWITCH = "To run each process on its own, pass --no-mpi or set RLSTATS_MPI=0."


class Launch(NamedTuple):
    """The environment variable that shows a launch, this process's rank, and the number of ranks if known."""

    variable: str
    rank: int
    size: int | None


def detect(environment: Mapping[str, str] = os.environ) -> Launch | None:
    """Return how this process was launched, or None if it is not one of several."""
    if environment.get("RLSTATS_MPI", "").lower() in ("0", "off", "no", "false"):
        return None
    if "PMI_FD" in environment and not _is_socket(environment["PMI_FD"]):
        return None  # A rank ran this as a child of its own, and kept the line to the launcher.
    for size_name, rank_name in _LAUNCHERS:
        size, rank = environment.get(size_name, ""), environment.get(rank_name, "")
        if size.isdecimal():
            return (
                Launch(size_name, int(rank) if rank.isdecimal() else 0, int(size)) if int(size) > 1 else None
            )
    rank = environment.get("PMIX_RANK", "")
    return Launch("PMIX_RANK", int(rank), None) if rank.isdecimal() else None


def _is_socket(descriptor: str) -> bool:
    try:
        return stat.S_ISSOCK(os.fstat(int(descriptor)).st_mode)
    except (OSError, ValueError):
        return False


def is_interactive() -> bool:
    """Return whether this runs in the shell of `srun --pty`, whose other tasks never see what is typed."""
    if "SLURM_PTY_PORT" not in os.environ or {"OMPI_COMM_WORLD_SIZE", "MPI_LOCALNRANKS"} & set(os.environ):
        return False
    # A further srun from that shell hands the variable on, to tasks that have no terminal.
    with contextlib.suppress(OSError), open(os.ctermid()):
        return True
    return _local_daemon() is None


def has_used_mpi() -> bool:
    """Return whether this rank has run an MPI program already. MPICH and Slurm's PMI-2 allow only one."""
    if "PMI_FD" not in os.environ:
        return False
    line = select.poll()
    line.register(int(os.environ["PMI_FD"]), select.POLLIN)
    return bool(line.poll(0))


def has_lost_a_rank() -> bool:
    """Return whether a rank on this host has ended already, so that MPI would wait for it for ever."""
    expected = os.environ.get("OMPI_COMM_WORLD_LOCAL_SIZE") or os.environ.get("MPI_LOCALNRANKS")
    count = int(expected) if expected else len(os.environ.get("SLURM_GTIDS", "").split(","))
    daemon, deadline = _local_daemon(), time.monotonic() + _STARTING_SECONDS
    # The launcher may still be starting them.
    while daemon and 0 < _count_children(daemon) < count:
        if time.monotonic() > deadline:
            return True
        time.sleep(0.05)
    return False


def _local_daemon() -> Path | None:
    """Return the folder in /proc of the nearest ancestor that is named like a launcher."""
    process = Path("/proc", str(os.getppid()))
    with contextlib.suppress(OSError):
        while not (process / "comm").read_text().startswith(_DAEMONS):
            process = Path("/proc", (process / "stat").read_text().rpartition(")")[2].split()[1])
        return process
    return None


def _count_children(process: Path) -> int:
    with contextlib.suppress(OSError):
        children = [pid for file in process.glob("task/*/children") for pid in file.read_text().split()]
        # A rank that has ended and is yet to be reaped has no command line.
        return sum(bool(Path("/proc", pid, "cmdline").read_bytes()) for pid in children)
    return 0


# MPI holds the interpreter while it starts, so a child keeps the time. Its input ends when the wait does.
# At the timeout it does for the rank what `team.give_up` does.
_TIMER = f"""
import os, select, signal, sys, time
rank_pid, line, first, reminder, rest, error = sys.argv[1:]
for seconds, text in ((first, reminder), (rest, error)):
    if select.select([0], [], [], float(seconds))[0]:
        sys.exit()
    if text:
        print(text, flush=True)
try:
    time.sleep({PRINTING_SECONDS})
    if line:
        os.write(int(line), {HANG_UP!r})
finally:
    os.kill(int(rank_pid), signal.SIGKILL)
"""


@contextlib.contextmanager
def _awaiting_ranks(rank: int) -> Iterator[None]:
    """Say so if the block takes long, and end this process if it takes too long."""
    import subprocess

    timeout = timeout_seconds()
    first = min(_REMINDER_SECONDS, timeout)
    reminder = f"warning: still waiting for the other ranks to run this command too. {_OFF_SWITCH}"
    # The first rank reports for all, unless it is the one that is missing.
    rest = timeout - first + (_STARTING_SECONDS if rank else 0)
    line, error = mpich_descriptor(), f"error: {never_arrived(timeout)}"
    words = [os.getpid(), line or "", first, "" if rank else reminder, rest, error]
    command = [sys.executable, "-IS", "-c", _TIMER, *map(str, words)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=2, pass_fds=[line] if line else []):
        yield


def join(launch: Launch) -> Team:
    """Start MPI, and make sure that it sees the job that the launcher started."""
    try:
        with _awaiting_ranks(launch.rank), warnings.catch_warnings(action="ignore"):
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
    team = MpiTeam(mpi.COMM_WORLD)
    atexit.register(team.close)
    return team
