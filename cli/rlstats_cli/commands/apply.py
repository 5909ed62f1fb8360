from __future__ import annotations

from typing import Any

import click

import rlstats
from rlstats.storage.registry import writable_names
from rlstats_cli import console, options
from rlstats_cli.preset_options import preset_options
from rlstats_cli.progress import progress_display


@options.command
@click.argument("dataset", type=options.PATH)
@click.option("--stats", type=options.PATH, metavar="STATS.json", help="The statistics, from `rlstats fit`.")
@options.group
@options.output("The copy to write.", "OUT")
@options.fields
@options.layout
@preset_options
@click.option("--inverse", is_flag=True, help="Undo a normalization. A copy's own record needs no --stats.")
@click.option(
    "--returns-to-go", type=float, metavar="GAMMA", help="Add the field returns_to_go, with this discount."
)
@click.option(
    "--nonfinite",
    type=click.Choice(["error", "skip"]),
    help="Stop at NaN or infinity, or let them through. [default: as in the fit]",
)
@click.option(
    "--dtype",
    type=click.Choice(["float16", "float32", "float64"]),
    help="Of the changed fields. [default: floats keep theirs; integers become float32]",
)
@click.option(
    "--format",
    type=click.Choice(writable_names()),
    help="Convert to this. [default: the input's, unless OUT has the other's suffix]",
)
@click.option(
    "--compression",
    metavar="NAME[:LEVEL]",
    help="Of the arrays that are written anew: none, gzip, lzf, lz4 or zstd. [default: the input's]",
)
@click.option(
    "--allow-loss", is_flag=True, help="Leave out arrays and attributes that the copy's format cannot hold."
)
@click.option("--resume", is_flag=True, help="Carry on from an interrupted run, if there is one.")
@options.long_running
@options.as_json
def command(formula: dict[str, Any], as_json: bool, **rest: Any) -> None:
    """Write a normalized copy with the same layout, attributes, chunks and compression.

    Without -k it normalizes the floating-point observations that the statistics cover, and their next
    observations with the same numbers. All else is copied. The input is never changed.

    \b
    Example:
      rlstats apply hopper.hdf5 --stats stats.json -o hopper-normalized.hdf5
      rlstats apply hopper.hdf5 --stats s.json --preset rewards=iql -o out.hdf5
      rlstats apply hopper-normalized.hdf5 --inverse -o hopper-restored.hdf5
    """
    with progress_display() as progress:
        result = rlstats.apply(progress=progress, **rest, **formula)
    if as_json:
        console.echo_json(result.to_dict())
        return
    if console.state.quiet:
        return
    undone = "inverse of " * result.inverse
    rows = [
        [name, field.dtype, field.preset, f"{field.clipped:,}", undone + field.formula]
        for name, field in result.fields.items()
    ]
    rows += [
        [name, "", "", "", f"added, with discount {how['gamma']:g}"] for name, how in result.added.items()
    ]
    console.table(["field", "dtype", "preset", "clipped", "formula"], rows, "<<<>")
    console.echo(f"Wrote {console.printable(rest['output'])}")
