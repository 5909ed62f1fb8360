from __future__ import annotations

from typing import Any

import click

import rlstats
from rlstats_cli import options
from rlstats_cli.progress import progress_display
from rlstats_cli.summary import report_stats


@options.command
@options.datasets
@options.output("The statistics file to write.", "STATS.json")
@options.fields
@options.layout
@options.episodes
@options.exclude_episodes
@options.images
@click.option("--quantiles", is_flag=True, help="Also the exact 0.01, 0.1, 0.5, 0.9 and 0.99 quantiles.")
@click.option(
    "-q", "--quantile", "levels", type=float, multiple=True, metavar="P", help="This quantile. Repeats."
)
@options.section(
    "Statistics",
    click.option(
        "--per",
        type=click.Choice(["element", "channel", "field"]),
        help="One statistic for each position of a row, each channel, or the whole field. [default: element; "
        "channel for images]",
    ),
    click.option(
        "--row-axes", type=int, default=1, metavar="N", help="The first N axes are all rows. [default: 1]"
    ),
    click.option(
        "--nonfinite",
        type=click.Choice(["error", "skip"]),
        default="error",
        help="Stop at NaN or infinity, or leave them out and count them. [default: error]",
    ),
    click.option("--ewma", type=float, metavar="BETA", help="Also the debiased moving mean and variance."),
    click.option(
        "--ewma-batch", type=int, default=1, metavar="ROWS", help="Rows in one update. [default: 1]"
    ),
    click.option("--ewma-per-element", is_flag=True, help="Decay by BETA for each row, not for each batch."),
    click.option(
        "--gamma",
        type=float,
        default=0.99,
        metavar="G",
        help="The running return's discount. [default: 0.99]",
    ),
)
@options.section(
    "Groups and mixtures",
    click.option(
        "--group-by",
        metavar="dataset|episode|FIELD",
        help="Also statistics for each dataset, episode or value.",
    ),
    options.weights,
)
@options.chunks
@options.section(
    "Running",
    click.option("--shard", metavar="I/N", help="Do share I of N (from 0), for `rlstats merge` to finish."),
    click.option(
        "--update",
        type=options.PATH,
        metavar="STATS.json",
        help="Add the files and episodes that this has not counted.",
    ),
    click.option("--resume", is_flag=True, help="Carry on from an interrupted run's checkpoints, if any."),
)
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
      rlstats fit arm/ humanoid/ --group-by dataset -o stats.json
      rlstats fit arm/ --horizon 50 --delta-from observation.state -o s.json
    """
    from rlstats.scan.options import DEFAULT_LEVELS

    with progress_display() as progress:
        stats = rlstats.fit(
            datasets, quantiles=DEFAULT_LEVELS * quantiles + levels, progress=progress, **rest
        )
    report_stats(stats, rest["output"], as_json)
