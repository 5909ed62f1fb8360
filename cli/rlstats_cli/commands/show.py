from __future__ import annotations

import click

from rlstats_cli import console, options


@options.command
@click.argument("path", metavar="STATS.json", type=options.PATH)
@options.group
@options.fields
@click.option("--all", "everything", is_flag=True, help="Every column, quantile and group, however many.")
@click.option("--plot", type=options.PATH, metavar="FILE", help="Also draw them, to a .png or .svg file.")
@options.force
@options.quiet
@options.as_json
@options.anonymous
def command(
    path: str,
    group: str | None,
    keys: tuple[str, ...],
    exclude: tuple[str, ...],
    everything: bool,
    plot: str | None,
    force: bool,
    as_json: bool,
) -> None:
    """Show each column's count, mean, std and range, and the lengths and returns of episodes.

    Statistics from `rlstats fit --quantiles` have quantiles and histograms too. Groups are
    compared side by side. --plot needs matplotlib.

    \b
    Example:
      rlstats show stats.json
      rlstats show stats.json -k 'obs/*' --plot distributions.png
    """
    from rlstats.pipelines.show import load_fields, write_picture
    from rlstats_cli.tables import render_stats

    stats = load_fields(path, keys, exclude, group)
    if plot is not None:
        write_picture(stats, plot, source=path, force=force)
    if as_json:
        console.echo(stats.to_json().rstrip())
        return
    render_stats(stats, everything)
    if plot is not None:
        console.echo(f"\nWrote {console.printable(plot)}")
