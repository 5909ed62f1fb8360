"""Options that several commands share. Each has the name of the library's argument."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import click

from rlstats_cli import console
from rlstats_cli.sections import F as F
from rlstats_cli.sections import SectionedCommand
from rlstats_cli.sections import section as section

# Existence is the library's business: a missing file is bad data (status 1), not wrong usage.
PATH = click.Path(readable=False)


def together(*decorators: Callable[[Any], Any]) -> Callable[[F], F]:
    def decorate(function: F) -> F:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return decorate


def _layout_names(context: click.Context, parameter: click.Parameter, begun: str) -> list[str]:
    from rlstats.describe.layouts import LAYOUTS

    return [name for name in LAYOUTS if name.startswith(begun)]


def _set_quiet(context: click.Context, parameter: click.Parameter, quiet: bool) -> None:
    console.state.quiet = quiet


def _set_anonymous(context: click.Context, parameter: click.Parameter, anonymous: bool) -> None:
    if anonymous:
        from rlstats.files.places import anonymously

        context.with_resource(anonymously())


def _team(context: click.Context, parameter: click.Parameter, value: bool) -> object:
    """`main` has acted on the flag already, and left the ranks' team, if any, in the context."""
    return context.obj


def command(function: Callable[..., Any]) -> click.Command:
    return click.command(cls=SectionedCommand)(function)


datasets = click.argument("datasets", nargs=-1, required=True, type=PATH)
force = click.option("--force", is_flag=True, help="Replace an existing output.")
as_json = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
quiet = click.option(
    "--quiet",
    is_flag=True,
    expose_value=False,
    callback=_set_quiet,
    help="Show no progress, and no report of what was written.",
)
anonymous = click.option(
    "--anonymous",
    is_flag=True,
    expose_value=False,
    callback=_set_anonymous,
    help="Send no credentials to URLs.",
)
fields = section(
    "Choosing data",
    click.option(
        "-k", "--key", "keys", multiple=True, metavar="PATTERN", help="A field, group or glob. Repeats."
    ),
    click.option("--exclude", multiple=True, metavar="PATTERN", help="Fields to leave out. Repeats."),
)
layout = section(
    "Reading the dataset",
    click.option(
        "--description",
        type=PATH,
        metavar="FILE",
        help="What the dataset means, from `rlstats inspect -o`. [default: DATASET.rlstats.json]",
    ),
    click.option(
        "--layout", metavar="NAME", shell_complete=_layout_names, help="Override the detected layout."
    ),
    click.option(
        "--episode-ends",
        metavar="RULE",
        help="Override where episodes end: flag fields, ends:FIELD, offsets:FIELD, lengths:FIELD, "
        "lasts:FIELD, starts:FIELD, restarts:FIELD, zeros:FIELD, ids:FIELD, every:N, jump, "
        "leaps:FIELD@FACTOR or none, joined by +; or shuffled.",
    ),
    click.option(
        "--episode-pattern",
        metavar="PATTERN",
        help="How paths name episodes and fields, as in 'run{episode}/{field}' or '{field}_{episode}'.",
    ),
    click.option(
        "--role",
        "roles",
        multiple=True,
        metavar="PATTERN=ROLE",
        help="Override what fields are: observation, next-observation, action, reward, terminal, timeout, "
        "flag, info or metadata. Repeats.",
    ),
    anonymous,
)
episodes = section(
    "Choosing data",
    click.option(
        "--episodes", metavar="RANGES", help="Only these: 0:100,120 (ends are exclusive), demo_12 or @FILE."
    ),
    click.option("--split", metavar="NAME", help="Only this split of robomimic, LeRobot or RLDS data."),
)
images = section(
    "Choosing data",
    click.option("--images", is_flag=True, help="Decode cameras too: videos, and JPEG or PNG frames."),
    click.option(
        "--image-stride",
        type=int,
        default=1,
        metavar="N",
        help="Take every Nth frame of each episode. [default: 1]",
    ),
)
exclude_episodes = section(
    "Choosing data",
    click.option("--exclude-episodes", metavar="RANGES|@FILE", help="Leave these out. A file lists them."),
)
group = click.option("--group", metavar="NAME", help="Use this group's statistics, from `fit --group-by`.")
weights = click.option(
    "--weights", metavar="W,...", help="Each dataset's share of the mixture, whatever its size, as in 3,1."
)
chunks = section(
    "Action chunks",
    click.option("--horizon", type=int, metavar="H", help="Take the actions as chunks of H steps."),
    click.option("--stride", type=int, default=1, metavar="N", help="Every Nth step. [default: 1]"),
    click.option("--per-step", is_flag=True, help="A statistic for each step of the chunk, shaped (H, D)."),
    click.option(
        "--tail",
        type=click.Choice(["repeat", "drop"]),
        default="repeat",
        help="Past an episode's end, repeat its last action or drop the chunk. [default: repeat]",
    ),
    click.option(
        "--delta-from",
        metavar="FIELD",
        help="Subtract this field, or columns of it (state[7:14]), as it is at the chunk's first step.",
    ),
    click.option(
        "--delta-columns",
        metavar="COLUMNS",
        help="On these only: 0:6,7:13 or '!*gripper*', or ACTION@STATE as in 0:6@7:13. [default: all]",
    ),
    click.option(
        "--relative-pose",
        multiple=True,
        metavar="COLUMNS=FORMAT",
        help="These columns are a pose, to be put in the state's frame: xyz-rotvec, xyz-rot6d, xyz-euler, "
        "xyz-xyzw or xyz-wxyz. Repeats.",
    ),
)
workers = section(
    "Running",
    click.option("--workers", type=int, metavar="N", help="Threads in each process. [default: its cores]"),
    click.option(
        "--no-mpi", "comm", is_flag=True, callback=_team, help="Run alone, even under mpirun or srun."
    ),
)
long_running = section(
    "Running",
    workers,
    click.option("--memory", metavar="SIZE", help="Working buffers in each process. [default: 512MiB]"),
    quiet,
)
"""Gives `workers`, `comm` and `memory`."""


def output(what: str, metavar: str) -> Callable[[F], F]:
    """Gives `output` and `force`."""
    return together(
        click.option("-o", "--output", required=True, type=PATH, metavar=metavar, help=what), force
    )
