from __future__ import annotations

import click

import rlstats
from rlstats_cli import options
from rlstats_cli.summary import report_stats


@options.command
@click.argument("files", nargs=-1, required=True, type=options.PATH, metavar="STATS.json...")
@options.output("The statistics file to write.", "STATS.json")
@options.weights
@options.quiet
@options.as_json
@options.anonymous
def command(files: tuple[str, ...], output: str, weights: str | None, force: bool, as_json: bool) -> None:
    """Combine the shards of one fit, or the statistics of different datasets, by true counts or --weights.

    \b
    Example:
      rlstats merge shard-*.json -o stats.json
      rlstats merge real.json simulated.json --weights 3,1 -o stats.json
    """
    report_stats(rlstats.merge(files, weights=weights, output=output, force=force), output, as_json)
