from __future__ import annotations

import shlex
from typing import Any

import click

import rlstats
from rlstats.stats.formula import flag
from rlstats.trainers import READABLE
from rlstats_cli import console, options
from rlstats_cli.field_option import field_option


@options.command
@click.argument("file", type=options.PATH)
@click.option(
    "--from",
    "trainer",
    required=True,
    type=click.Choice(READABLE),
    help="Whose JSON file it is. Pickles, such as ACT's, are never read.",
)
@options.output("The statistics file to write.", "STATS.json")
@field_option("Give your dataset's field NAME the statistics of one of the file's fields")
@click.option("--name", metavar="NAME", help="Which dataset of an OpenVLA or Octo mixture.")
@options.quiet
@options.as_json
def command(file: str, output: str, as_json: bool, **arguments: Any) -> None:
    """Read a trainer's statistics file, so that apply and check use a checkpoint's own numbers.

    \b
    Example:
      rlstats import norm_stats.json --from openpi --field 'observation.state=state[0:14]' -o stats.json
    """
    stats = rlstats.import_stats(file, output, **arguments)
    if as_json:
        console.echo(stats.to_json().rstrip())
        return
    rows = [
        [
            name,
            console.shape_text(field.shape),
            " ".join(
                [*(key for key in field.values if key != "var"), *["quantiles"] * bool(field.quantiles)]
            ),
            _flags(name, stats.origin["formulas"][name]),
        ]
        for name, field in stats.items()
    ]
    console.table(["field", "shape", "holds", "the trainer's default formula"], rows)
    console.echo(f"Wrote {console.printable(output)}")


def _flags(field: str, formula: dict[str, Any]) -> str:
    return shlex.join(word for part, value in formula.items() for word in (flag(part), f"{field}={value}"))
