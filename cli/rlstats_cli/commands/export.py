from __future__ import annotations

from typing import Any

import click

import rlstats
from rlstats.trainers import WRITABLE
from rlstats_cli import console, options
from rlstats_cli.field_option import field_option
from rlstats_cli.preset_options import preset_options


@options.command
@click.argument("stats", type=options.PATH, metavar="STATS.json")
@click.option("--to", required=True, type=click.Choice(WRITABLE), help="The trainer or file type.")
@options.output("The file to write.", "FILE")
@field_option("Fill the trainer's entry NAME with a field")
@click.option(
    "--actions",
    type=click.Choice(["absolute", "delta"]),
    help="Whether the trainer normalizes actions as stored, or after subtracting the state. openpi needs it.",
)
@click.option("--name", metavar="NAME", help="The dataset's key in an OpenVLA or Octo file.")
@click.option(
    "--base",
    type=options.PATH,
    metavar="FILE",
    help="The LeRobot stats.json whose other entries are kept. [default: the dataset's own]",
)
@preset_options
@options.quiet
@options.as_json
def command(stats: str, output: str, formula: dict[str, Any], as_json: bool, **arguments: Any) -> None:
    """Write the statistics file that a trainer loads.

    \b
    Examples:
      rlstats export stats.json --to lerobot -o meta/stats.json --force
      rlstats export stats.json --to openpi --actions delta -o norm_stats.json
      rlstats export stats.json --to openvla --columns 0:6 --field proprio=obs/pos+obs/grip -o out.json
      rlstats export stats.json --to npz --preset td3bc -o normalizer.npz
    """
    entries = rlstats.export_stats(stats, output, **arguments, **formula)
    if as_json:
        console.echo_json({"output": output, "format": arguments["to"], "entries": entries})
    else:
        console.table(["entry", "from"], entries.items())
        console.echo(f"Wrote {console.printable(output)}")
