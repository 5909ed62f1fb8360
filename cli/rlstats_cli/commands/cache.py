from __future__ import annotations

import datetime

import click

from rlstats.errors import counted, some
from rlstats.loader.cache import cache_home, cache_limit, clear_caches, list_caches
from rlstats_cli import console, options
from rlstats_cli.progress import size_text


@options.command
@click.option("--clear", is_flag=True, help="Remove them. A running loader is not disturbed.")
@options.as_json
def command(clear: bool, as_json: bool) -> None:
    """List the decoded copies of datasets that loaders keep under RLSTATS_CACHE_DIR.

    Beyond RLSTATS_CACHE_LIMIT, a loader removes those that were used least recently.

    \b
    Example:
      rlstats cache
      rlstats cache --clear
    """
    entries = clear_caches() if clear else list_caches()
    size = sum(entry.bytes for entry in entries)
    if as_json:
        caches = [entry._asdict() for entry in entries]
        totals = {"folder": str(cache_home()), "bytes": size, "limit": cache_limit()}
        console.echo_json({**totals, "cleared": clear, "caches": caches})
        return
    if entries:
        rows = [
            (
                size_text(e.bytes),
                f"{datetime.datetime.fromtimestamp(e.last_used):%Y-%m-%d %H:%M}",
                some(e.datasets, 2),
            )
            for e in entries
        ]
        console.table(["size", "last used", "dataset"], rows, ">")
    summary = f"{counted(len(entries), 'cache')} ({size_text(size)})"
    kept = f"{summary} in {cache_home()}, whose limit is {size_text(cache_limit())}"
    console.echo(console.printable(f"Removed {summary} from {cache_home()}" if clear else kept))
