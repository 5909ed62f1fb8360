"""The entry point: find the command, run it, and turn whatever goes wrong into one message and a status."""

from __future__ import annotations

import atexit
import contextlib
import gc
import os
import signal
import sys
import time
from collections.abc import Sequence
from importlib import import_module
from typing import NoReturn

import click

import rlstats
from rlstats.errors import RlstatsError, UsageError, explain_os_error, lacks_memory, log
from rlstats.parallel import launch
from rlstats.parallel.team import Team
from rlstats_cli import console, mistakes

COMMANDS = {
    "inspect": "Show a dataset's layout, episodes and fields.",
    "fit": "Compute statistics in one streaming pass.",
    "merge": "Combine shards, or the statistics of several datasets.",
    "show": "Show a statistics file as tables or a picture.",
    "copy": "Drop, trim, split, join or convert episodes.",
    "apply": "Write a normalized copy.",
    "check": "List what will go wrong in training.",
    "report": "Write a page that shows the episodes and the findings.",
    "export": "Write the statistics file that a trainer loads.",
    "import": "Read a trainer's statistics file.",
    "index": "Build and use an index for prioritized sampling.",
    "cache": "List or clear the loader's decoded copies of datasets.",
}
# Under a launcher all ranks run these. Any other command runs on the first rank, without MPI.
SHARED = (["inspect"], ["fit"], ["apply"], ["check"], ["report"], ["copy"], ["index", "build"])


class Commands(mistakes.Group):
    """Imports the commands only when one is named, so that `rlstats --help` is quick."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        module = import_module(f"rlstats_cli.{'index_commands' if cmd_name == 'index' else 'commands'}")
        command: click.Command = getattr(module, "import_" if cmd_name == "import" else cmd_name)
        command.short_help = COMMANDS[cmd_name]
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(COMMANDS.items()))


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(rlstats.__version__, prog_name="rlstats")
def cli() -> None:
    """Check, clean, convert and normalize offline-RL and robot datasets.

    \b
    Example:
      rlstats inspect demos/
      rlstats check demos/ --suspects suspects.txt
      rlstats copy demos/ -o clean/ --exclude-episodes @suspects.txt
      rlstats fit clean/ -o stats.json
    """


class Terminated(KeyboardInterrupt):
    """SIGTERM, with which a scheduler pre-empts a job. It unwinds like Ctrl-C."""

    exit_status = 128 + signal.SIGTERM


def _terminate(number: int, frame: object) -> NoReturn:
    raise Terminated


def main() -> NoReturn:
    # NumPy's BLAS would start a spinning thread for each core, and nothing here uses it.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Arrow's own allocator keeps about 40 MB more, and is no faster here.
    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")
    # Imports make many objects and no garbage, so look for it rarely, and not at all on the way out.
    gc.set_threshold(200_000)
    signal.signal(signal.SIGTERM, _terminate)
    ended: list[int] = []
    atexit.register(_leave_at_once, ended)  # The first to be registered is the last to run.
    ended.append(run(sys.argv[1:]))
    gc.freeze()
    sys.exit(ended[0])


def _leave_at_once(ended: list[int]) -> None:
    """Spare taking the interpreter and its libraries apart, which is a tenth of a short command.

    By now all other threads and exit handlers of Python are done. MPI has one in C, which must run too.
    """
    if ended and "mpi4py.MPI" not in sys.modules:
        with contextlib.suppress(OSError, ValueError, AttributeError):
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(ended[0])


def run(arguments: Sequence[str]) -> int:
    started = None if "--no-mpi" in arguments else launch.detect()
    if started and started.rank == 0 and launch.is_interactive():
        started = None
    shares = any(list(arguments[: len(words)]) == words for words in SHARED)
    shares &= not {"-h", "--help", "--help-all"} & set(arguments)
    with console.attached(speaks=not started or started.rank == 0, launched=bool(started)):
        try:
            if not started:
                return _dispatch(arguments, None)
            if not shares or launch.is_interactive():
                return _on_first_rank(started, arguments)
            if launch.has_used_mpi():
                log.warning("MPI starts only once in a launch, so rank 0 works alone. Launch each command.")
                return _on_first_rank(started, arguments)
            if launch.has_lost_a_rank():
                console.state.speaks = True
                log.warning("another rank has ended without running this command, so it runs alone")
                return _dispatch(arguments, None)
            # MPI starts before anything can fail: a rank that left without it would hang the others.
            team = _join(started)
            with team.guard():
                _require_same_arguments(team, arguments)
                return team.broadcast(_dispatch(arguments, team))
        except RlstatsError as error:
            console.error(str(error))
            return error.exit_status
        except KeyboardInterrupt as interrupt:
            console.error("interrupted")
            return int(getattr(interrupt, "exit_status", 130))


def _on_first_rank(started: launch.Launch, arguments: Sequence[str]) -> int:
    if started.rank == 0:
        return _dispatch(arguments, None)
    console.state.speaks = True
    log.info("rank %d leaves this command to rank 0. To run it here, set RLSTATS_MPI=0.", started.rank)
    return 0


def _join(started: launch.Launch) -> Team:
    try:
        return launch.join(started)
    except RlstatsError:
        if started.rank:
            time.sleep(1)  # The launcher kills the job at the first exit, so let the first rank speak.
        raise


def _require_same_arguments(team: Team, arguments: Sequence[str]) -> None:
    first = team.broadcast(list(arguments))
    if first != list(arguments):
        raise UsageError(
            f"the ranks were given different arguments: `{' '.join(arguments)}` against "
            f"`{' '.join(first)}`. To run each process on its own, pass --no-mpi."
        )
    team.barrier()


def _dispatch(arguments: Sequence[str], team: Team | None) -> int:
    try:
        status = cli.main(list(arguments), "rlstats", standalone_mode=False, obj=team)
        sys.stdout.flush()
    except click.exceptions.NoArgsIsHelpError as error:
        console.echo(error.format_message())
        return 2
    except click.UsageError as error:
        raise UsageError(mistakes.reworded(error)) from error
    except click.Abort as abort:
        raise abort.__cause__ or KeyboardInterrupt from None
    except BrokenPipeError:
        with contextlib.suppress(OSError):
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except Exception as error:
        if lacks_memory(error):
            raise RlstatsError(
                "out of memory. Lower --memory or --workers, or give the job more (see also `ulimit -v`)."
            ) from error
        if isinstance(error, OSError):
            raise RlstatsError(f"{error.filename or 'I/O failed'}: {explain_os_error(error)}") from error
        raise
    return status if isinstance(status, int) else 0
