from __future__ import annotations

import click

import rlstats
from rlstats_cli import options
from rlstats_cli.summary import report_stats


@click.command()
@click.argument("files", nargs=-1, required=True, type=options.PATH, metavar="STATS.json...")
@options.output("The statistics file to write.", "STATS.json")
@options.quiet
@options.as_json
def command(files: tuple[str, ...], output: str, force: bool, as_json: bool) -> None:
    """Combine the shards of one fit, or the statistics of different datasets, by their true counts.

    \b
    Example:
      rlstats merge shard-*.json -o stats.json
    """
    report_stats(rlstats.merge(files, output=output, force=force), output, as_json)
