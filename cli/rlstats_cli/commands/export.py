from __future__ import annotations

from typing import Any

import click

import rlstats
from rlstats.trainers import WRITABLE
from rlstats_cli import console, options
from rlstats_cli.field_option import field_option
from rlstats_cli.preset_options import preset_options
from rlstats_cli.wording import echo_pairs


@options.command
@click.argument("stats", type=options.PATH, metavar="STATS.json")
@click.option(
    "--to",
    required=True,
    type=click.Choice(WRITABLE),
    metavar="FORMAT",
    help=f"One of: {', '.join(WRITABLE)}.",
)
@options.output("The file to write. For groot, the dataset or another folder.", "FILE")
@field_option("Fill the trainer's entry NAME with a field")
@options.group
@options.as_json
@options.quiet
@options.section(
    "For some formats",
    click.option(
        "--actions",
        type=click.Choice(["absolute", "delta"]),
        help="Whether the trainer normalizes actions as stored, or after subtracting the state. openpi "
        "needs it.",
    ),
    click.option(
        "--name",
        metavar="NAME",
        help="OpenVLA, Octo: the dataset's key. GR00T: the embodiment tag, if not new_embodiment.",
    ),
    click.option(
        "--state-key",
        "state_keys",
        multiple=True,
        metavar="GROUP",
        help="GR00T: the config of this action group sets state_key to the group's own name. Repeats.",
    ),
    click.option(
        "--base",
        type=options.PATH,
        metavar="FILE",
        help="LeRobot: the file whose other entries are kept. [default: the dataset's own]",
    ),
)
@preset_options
@options.anonymous
def command(stats: str, output: str, formula: dict[str, Any], as_json: bool, **arguments: Any) -> None:
    """Write the statistics file that a trainer loads.

    \b
    Examples:
      rlstats export stats.json --to lerobot -o demos/meta/stats.json --force
      rlstats export stats.json --to groot -o demos --force
      rlstats export stats.json --to openpi --actions delta -o norm_stats.json
      rlstats export stats.json --to openvla --columns 0:6 -o statistics.json
      rlstats export stats.json --to npz --preset td3bc -o normalizer.npz
    """
    entries = rlstats.export_stats(stats, output, **arguments, **formula)
    if as_json:
        console.echo_json({"output": output, "format": arguments["to"], "entries": entries})
    elif not console.state.quiet:
        echo_pairs(entries)
        console.echo(f"Wrote {console.printable(output)}")
