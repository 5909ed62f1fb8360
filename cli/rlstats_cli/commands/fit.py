from __future__ import annotations

from typing import Any

import click

import rlstats
from rlstats_cli import options
from rlstats_cli.progress import progress_display
from rlstats_cli.summary import report_stats


@click.command()
@options.datasets
@options.output("The statistics file to write.", "STATS.json")
@options.fields
@options.layout
@options.episodes
@click.option(
    "--per",
    type=click.Choice(["element", "channel", "field"]),
    help="One statistic for each position of a row, each channel, or the whole field. [default: element; "
    "channel for images]",
)
@click.option(
    "--row-axes", type=int, default=1, metavar="N", help="The first N axes are all rows. [default: 1]"
)
@click.option(
    "--nonfinite",
    type=click.Choice(["error", "skip"]),
    default="error",
    help="Stop at NaN or infinity, or leave them out and count them. [default: error]",
)
@click.option("--quantiles", is_flag=True, help="Also the exact 0.01, 0.1, 0.5, 0.9 and 0.99 quantiles.")
@click.option(
    "-q", "--quantile", "levels", type=float, multiple=True, metavar="P", help="This quantile. Repeats."
)
@click.option("--ewma", type=float, metavar="BETA", help="Also the debiased moving mean and variance.")
@click.option("--ewma-batch", type=int, default=1, metavar="ROWS", help="Rows in one update. [default: 1]")
@click.option("--ewma-per-element", is_flag=True, help="Decay by BETA for each row, not for each batch.")
@click.option(
    "--gamma", type=float, default=0.99, metavar="G", help="The running return's discount. [default: 0.99]"
)
@click.option("--horizon", type=int, metavar="H", help="Fit the actions as chunks of H steps.")
@click.option("--delta-from", metavar="FIELD", help="Subtract this field, at a chunk's first step, from it.")
@click.option(
    "--delta-columns", metavar="RANGES", help="On these columns only, as in 0:6,7:13. [default: all]"
)
@click.option(
    "--tail",
    type=click.Choice(["repeat", "drop"]),
    default="repeat",
    help="Past an episode's end, repeat its last action or drop the chunk. [default: repeat]",
)
@options.images
@click.option("--shard", metavar="I/N", help="Do share I of N (from 0), for `rlstats merge` to finish.")
@click.option(
    "--update", type=options.PATH, metavar="STATS.json", help="Add the files that this has not counted."
)
@click.option("--resume", is_flag=True, help="Carry on from an interrupted run's checkpoints, if any.")
@options.long_running
@options.as_json
def command(
    datasets: tuple[str, ...], quantiles: bool, levels: tuple[float, ...], as_json: bool, **rest: Any
) -> None:
    """Compute count, mean, variance, minimum and maximum in one streaming pass.

    Without -k it takes every per-step numeric field except flags, images and next observations.

    \b
    Example:
      rlstats fit hopper.hdf5 -o stats.json
      rlstats fit demos/ -k 'obs/*' -k actions --quantiles -o stats.json
    """
    from rlstats.scan.options import DEFAULT_LEVELS

    with progress_display() as progress:
        stats = rlstats.fit(
            datasets, quantiles=DEFAULT_LEVELS * quantiles + levels, progress=progress, **rest
        )
    report_stats(stats, rest["output"], as_json)
