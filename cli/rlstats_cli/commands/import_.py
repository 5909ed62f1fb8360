from __future__ import annotations

import shlex
from typing import Any

import click

import rlstats
from rlstats.stats.formula import flag
from rlstats.trainers import READABLE
from rlstats_cli import console, options
from rlstats_cli.field_option import field_option
from rlstats_cli.wording import echo_pairs


@options.command
@click.argument("file", type=options.PATH)
@click.option(
    "--from",
    "trainer",
    required=True,
    type=click.Choice(READABLE),
    metavar="FORMAT",
    help=f"One of: {', '.join(READABLE)}. Pickles, such as ACT's, are never read.",
)
@options.output("The statistics file to write.", "STATS.json")
@field_option("Give your dataset's field NAME the statistics of one of the file's fields")
@click.option(
    "--name", metavar="NAME", help="Which dataset of an OpenVLA or Octo file, or embodiment of GR00T's."
)
@options.quiet
@options.as_json
@options.anonymous
def command(file: str, output: str, as_json: bool, **arguments: Any) -> None:
    """Read a trainer's statistics file, so that apply and check use a checkpoint's own numbers.

    \b
    Examples:
      rlstats import demos/meta/stats.json --from lerobot -o stats.json
      rlstats import norm_stats.json --from openpi -o stats.json \\
          --field 'observation.state=state[0:14]' --field 'action=actions[0:14]'
    """
    stats = rlstats.import_stats(file, output, **arguments)
    if as_json:
        console.echo(stats.to_json().rstrip())
    elif not console.state.quiet:
        echo_pairs({name: _description(field) for name, field in stats.items()})
        console.echo("\nThe trainer's default formula:")
        formulas = stats.origin["formulas"]
        if len(formulas) > 3 and len(set(map(repr, formulas.values()))) == 1:
            formulas = {"": next(iter(formulas.values()))}
        for name, formula in formulas.items():
            console.echo(f"  {console.printable(_flags(name, formula))}")
        console.echo(f"Wrote {console.printable(output)}")


def _description(field: rlstats.FieldStats) -> str:
    held = [*(key for key in field.values if key != "var"), *["quantiles"] * bool(field.quantiles)]
    return f"{console.shape_text(field.shape)}: {' '.join(held)}"


def _flags(field: str, formula: dict[str, Any]) -> str:
    return shlex.join(
        word for part, value in formula.items() for word in (flag(part), f"{field}={value}".removeprefix("="))
    )
