"""The commands, apart from those of `rlstats index`. Each makes one library call and prints its result.

What needs NumPy is imported inside the commands, so that `--help` does not wait for it.
"""

from __future__ import annotations

import datetime
from typing import Any

import click

import rlstats
from rlstats import arguments
from rlstats.errors import counted, some
from rlstats.trainers import READABLE, WRITABLE
from rlstats_cli import console, reports
from rlstats_cli.options import DATASETS, PATH, QUIET, command, output, path_option
from rlstats_cli.progress import size_text, with_progress

FOUND_FAULTS = 3
_STATS_FILE = click.Argument(["stats"], type=PATH, metavar="STATS.json")
_STATS_OUTPUT = output("STATS.json", "The statistics file to write.")


def _trainer(flags: list[str], names: tuple[str, ...], remark: str = "") -> click.Option:
    text = f"The trainer's format: {', '.join(names)}.{remark}"
    return click.Option(flags, required=True, type=click.Choice(names), metavar="FORMAT", help=text)


@command(
    DATASETS,
    path_option("-o --output", "FILE", "Keep the description in this file, for --description."),
    QUIET,
    arguments.InspectKeywords,
)
def inspect(**options: Any) -> None:
    """Show a dataset's layout, episodes and fields, and why they are read that way.

    If something is wrong or unknown, state it with an option, and add --save so that every command uses it.

    \b
    Examples:
      rlstats inspect hopper.hdf5
      rlstats inspect rollouts.npz --episode-ends every:200 --save
    """
    console.result(rlstats.inspect(**options), reports.print_inspection, is_written=False)


@command(
    DATASETS,
    _STATS_OUTPUT,
    click.Option(
        ["-q", "--quantile", "levels"],
        type=float,
        multiple=True,
        metavar="P",
        help="Also compute this quantile. Can be repeated.",
    ),
    QUIET,
    arguments.FitKeywords,
)
def fit(quantiles: bool, levels: tuple[float, ...], **options: Any) -> None:
    """Compute count, mean, variance, minimum and maximum in one streaming pass.

    Without -k it takes every field that has numbers for each step, except flags, images and next
    observations.

    \b
    Examples:
      rlstats fit hopper.hdf5 -o stats.json
      rlstats fit demos/ -k 'obs/*' -k actions --quantiles -o stats.json
      rlstats fit arm/ humanoid/ --group-by dataset -o stats.json
      rlstats fit arm/ --horizon 50 --delta-from observation.state -o s.json
    """
    from rlstats.scan.options import DEFAULT_LEVELS

    stats = with_progress(rlstats.fit, quantiles=DEFAULT_LEVELS * quantiles + levels, **options)
    _report_stats(stats, options["output"])


@command(
    click.Argument(["stats"], nargs=-1, required=True, type=PATH, metavar="STATS.json..."),
    _STATS_OUTPUT,
    QUIET,
    arguments.MergeKeywords,
)
def merge(**options: Any) -> None:
    """Combine statistics files: the shards of one fit, or the fits of different datasets.

    Every row counts once, unless you give --weights. To join the datasets themselves, use `rlstats copy`.

    \b
    Examples:
      rlstats merge shard-*.json -o stats.json
      rlstats merge real.json simulated.json --weights 3,1 -o stats.json
    """
    _report_stats(rlstats.merge(**options), options["output"])


def _report_stats(stats: rlstats.Stats, file: str) -> None:
    from rlstats_cli.tables import print_summary

    console.result(stats, lambda _: print_summary(stats, file))


@command(
    _STATS_FILE,
    click.Option(
        ["--all", "everything"], is_flag=True, help="Show every column, quantile and group, however many."
    ),
    path_option("--plot", "FILE", "Also draw the statistics, to a .png or .svg file."),
    QUIET,
    arguments.GroupKeyword,
    arguments.FieldKeywords,
    arguments.ForceKeyword,
    arguments.AnonymousKeyword,
)
def show(stats: str, everything: bool, plot: str | None, **options: Any) -> None:
    """Show a statistics file: each column's mean, std and range, and the episodes' lengths and returns.

    Statistics from `rlstats fit --quantiles` have quantiles and histograms too. Groups are compared side by
    side. --plot needs matplotlib. To look at a dataset instead, use `rlstats inspect` or `rlstats report`.

    \b
    Examples:
      rlstats show stats.json
      rlstats show stats.json -k 'obs/*' --plot distributions.png
    """
    from rlstats.pipelines.stats_files import load_fields, write_picture
    from rlstats_cli.tables import print_stats

    chosen = load_fields(stats, options["keys"], options["exclude"], options["group"])
    if plot is not None:
        write_picture(chosen, plot, source=stats, force=options["force"])
    console.result(chosen, lambda _: print_stats(chosen, everything), is_written=False)
    if plot is not None and not console.state.as_json:
        console.echo(f"\nWrote {console.printable(plot)}")


@command(
    DATASETS,
    output("OUT", "The dataset to write."),
    QUIET,
    arguments.CopyKeywords,
    everyday=("Splitting and trimming", "Converting"),
)
def copy(**options: Any) -> None:
    """Write a new dataset: drop, trim, split, join or convert episodes.

    The input is never changed, and the copy is read back and compared with it.

    \b
    Examples:
      rlstats copy demos/ -o clean/ --exclude-episodes @suspects.txt --trim-idle
      rlstats copy demos/ -o arm/ --to lerobot --fps 50 --task "Stack the cups"
      rlstats copy monday/ tuesday/ -o both/
    """

    def plain(result: Any) -> None:
        if renamed := [[old, new] for new, old in result.fields.items() if old not in (None, new)]:
            console.table(["field", "in the copy"], renamed, "")
        sizes = f"{counted(result.episodes, 'episode')}, {counted(result.steps, 'step')}"
        rate = f" at {result.fps:g} a second" if result.fps else ""
        console.echo(f"Wrote {console.printable(options['output'])} ({result.layout}): {sizes}{rate}")

    console.result(with_progress(rlstats.copy, **options), plain)


@command(
    click.Argument(["dataset"], nargs=-1, type=PATH, required=True, metavar="DATASET"),
    path_option("--stats", "STATS.json", "The statistics, from `rlstats fit`."),
    output("OUT", "The copy to write."),
    QUIET,
    arguments.ApplyKeywords,
)
def apply(**options: Any) -> None:
    """Write a normalized copy, by default with the same layout, attributes and storage.

    Without -k it normalizes the floating-point observations and next observations, and copies all else.
    The input is never changed.

    \b
    Examples:
      rlstats apply hopper.hdf5 --stats stats.json -o hopper-normalized.hdf5
      rlstats apply hopper.hdf5 --stats s.json --preset rewards=iql -o out.hdf5
      rlstats apply hopper-normalized.hdf5 --inverse -o hopper-restored.hdf5
    """
    result = with_progress(rlstats.apply, **options)
    console.result(result, lambda _: reports.print_applied(result, options["output"]))


@command(
    DATASETS,
    click.Option(["--strict"], is_flag=True, help="Exit with status 3 on warnings too."),
    QUIET,
    arguments.CheckKeywords,
)
def check(strict: bool, **options: Any) -> int:
    """List what will go wrong in training, and the episodes that deserve a look.

    Faults, such as NaN or lengths that disagree, give exit status 3. Warnings, such as constant columns or
    outliers, give 0. Only small cameras are searched for frozen frames, unless you pass --images. With
    --horizon, actions are judged in chunks.

    \b
    Examples:
      rlstats check hopper.hdf5
      rlstats check demos/ --suspects suspects.txt
      rlstats check new-demos/ --stats stats.json --preset openvla
    """
    report = with_progress(rlstats.check, **options)
    console.result(report, reports.print_check, is_written=False)
    return FOUND_FAULTS if report.faults or (strict and report.warnings) else 0


@command(DATASETS, output("REPORT.html", "The page to write."), QUIET, arguments.ReportKeywords)
def report(**options: Any) -> None:
    """Write one HTML file that shows the episodes, and what `check` finds in them.

    Open it in a browser; it needs no network. There you can mark episodes to drop and steps to keep, and it
    gives you the `rlstats copy` command that writes the cleaned dataset.

    \b
    Examples:
      rlstats report demos/ -o report.html
      rlstats report week2/ --stats week1.json -o report.html
    """
    found = with_progress(rlstats.report, **options)
    faults, warnings = counted(found.faults, "fault"), counted(found.warnings, "warning")
    console.result(found, f"Wrote {options['output']}: {faults}, {warnings}")


@command(
    _STATS_FILE,
    _trainer(["--to"], WRITABLE),
    output("FILE", "The file to write. For groot, the dataset or another folder."),
    QUIET,
    arguments.ExportKeywords,
    arguments.AnonymousKeyword,
)
def export(**options: Any) -> None:
    """Turn statistics from `rlstats fit` into the file that a trainer, such as LeRobot, loads.

    \b
    Examples:
      rlstats export stats.json --to lerobot -o demos/meta/stats.json --force
      rlstats export stats.json --to groot -o demos --force
      rlstats export stats.json --to openpi --actions delta -o norm_stats.json
      rlstats export stats.json --to openvla --columns 0:6 -o statistics.json
      rlstats export stats.json --to npz --preset td3bc -o normalizer.npz
    """
    entries = rlstats.export_stats(**options)

    def plain(_: object) -> None:
        console.echo_pairs(entries)
        console.echo(f"Wrote {console.printable(options['output'])}")

    console.result({"output": options["output"], "format": options["to"], "entries": entries}, plain)


@command(
    click.Argument(["file"], type=PATH),
    _trainer(["--from", "trainer"], READABLE, " Pickles, such as ACT's, are never read."),
    _STATS_OUTPUT,
    QUIET,
    arguments.ImportKeywords,
    arguments.AnonymousKeyword,
)
def import_(**options: Any) -> None:
    """Read a trainer's statistics file, so that apply and check use a checkpoint's own numbers.

    \b
    Examples:
      rlstats import demos/meta/stats.json --from lerobot -o stats.json
      rlstats import norm_stats.json --from openpi -o stats.json \\
          --field 'observation.state=state[0:14]' --field 'action=actions[0:14]'
    """
    stats = rlstats.import_stats(**options)
    console.result(stats, lambda _: reports.print_imported(stats, options["output"]))


@command(
    click.Option(["--clear"], is_flag=True, help="Remove the copies. A running loader is not disturbed.")
)
def cache(clear: bool) -> None:
    """List the decoded copies of datasets that loaders keep under RLSTATS_CACHE_DIR.

    When they take more space than RLSTATS_CACHE_LIMIT, a loader removes those that were used least recently.

    \b
    Examples:
      rlstats cache
      rlstats cache --clear
    """
    from rlstats.describe import listing_cache
    from rlstats.loader.cache import cache_home, cache_limit, clear_caches, list_caches

    if clear:
        listing_cache.clear()
    entries = clear_caches() if clear else list_caches()
    size = sum(entry.bytes for entry in entries)
    rows = []
    for entry in entries:
        last_used = datetime.datetime.fromtimestamp(entry.last_used)
        rows.append([size_text(entry.bytes), f"{last_used:%Y-%m-%d %H:%M}", some(entry.datasets, 2)])
    if rows and not console.state.as_json:
        console.table(["size", "last used", "dataset"], rows, ">")
    summary = f"{counted(len(entries), 'cache')} ({size_text(size)})"
    kept = f"{summary} in {cache_home()}, whose limit is {size_text(cache_limit())}"
    totals = {"folder": str(cache_home()), "bytes": size, "limit": cache_limit(), "cleared": clear}
    caches = [entry._asdict() for entry in entries]
    console.result(totals | {"caches": caches}, f"Removed {summary} from {cache_home()}" if clear else kept)
