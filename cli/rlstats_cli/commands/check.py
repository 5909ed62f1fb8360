from __future__ import annotations

from collections.abc import Callable
from typing import Any

import click

import rlstats
from rlstats_cli import console, options
from rlstats_cli.findings import render_report
from rlstats_cli.preset_options import preset_options
from rlstats_cli.progress import progress_display

FOUND_FAULTS = 3


def _threshold(name: str, metavar: str, text: str) -> Callable[[options.F], options.F]:
    return click.option(f"--max-{name}", type=float, metavar=metavar, help=text)


@options.command
@options.datasets
@click.option("--stats", type=options.PATH, metavar="STATS.json", help="Also ask whether these fit the data.")
@options.group
@click.option(
    "--suspects",
    type=options.PATH,
    metavar="FILE",
    help="List the episodes that deserve a look, for --exclude-episodes @FILE.",
)
@options.force
@click.option("--strict", is_flag=True, help="Exit with status 3 on warnings too.")
@options.as_json
@preset_options
@options.fields
@options.images
@options.episodes
@options.exclude_episodes
@options.section(
    "Statistics",
    click.option(
        "--per",
        type=click.Choice(["element", "channel", "field"]),
        help="What counts as a column, as in fit. [default: as in the statistics, or in fit]",
    ),
    click.option(
        "--row-axes", type=int, metavar="N", help="The first N axes are all rows. [default: likewise]"
    ),
    _threshold("value", "UNITS", "Warn of normalized values beyond this. [default: 10]"),
    _threshold("shift", "UNITS", "With --stats, a mean this far off is a fault. [default: 3]"),
    _threshold(
        "ratio", "FACTOR", "With --stats, a spread this much wider or narrower is a fault. [default: 5]"
    ),
    _threshold("clipped", "SHARE", "With --stats, clipping more of a column is a fault. [default: 0.2]"),
)
@options.chunks
@options.layout
@options.long_running
def command(
    datasets: tuple[str, ...], strict: bool, as_json: bool, formula: dict[str, Any], **rest: Any
) -> int:
    """List what will go wrong in training, and the episodes that deserve a look.

    Faults, such as NaN or lengths that disagree, give exit status 3. Warnings, such as constant columns or
    outliers, give 0. Actions are judged as the model sees them: in chunks, if the options or the statistics
    say so. Cameras are read only with --images, or if -k names them.

    \b
    Examples:
      rlstats check hopper.hdf5
      rlstats check demos/ --suspects suspects.txt
      rlstats check new-demos/ --stats stats.json --preset openvla
    """
    given = {name: value for name, value in rest.items() if value is not None}
    with progress_display() as progress:
        report = rlstats.check(datasets, progress=progress, **given, **formula)
    if as_json:
        console.echo_json(report.to_dict())
    else:
        render_report(report)
    return FOUND_FAULTS if report.faults or (strict and report.warnings) else 0
