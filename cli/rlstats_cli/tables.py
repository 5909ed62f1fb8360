"""Print statistics as tables that fit the terminal."""

from __future__ import annotations

import itertools
import math
import sys
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from rlstats.errors import counted
from rlstats.stats.field import column_label, column_name, constant_columns, histogram, level_name
from rlstats_cli import console
from rlstats_cli.console import UNKNOWN, echo_paragraph, number

if TYPE_CHECKING:
    from rlstats import FieldStats, Stats

_WHOLE_UP_TO, _HEAD, _TAIL = 64, 16, 4
_FEWEST_BINS, _MOST_BINS = 10, 24
_MOST_GROUPS, _MOST_COLUMNS = 12, 32
# The heading names these options of the fit.
_SHAPING = (
    "group_by",
    "weights",
    "episodes",
    "split",
    "hold_out",
    "best",
    "trim_idle",
    "keep_steps",
    "horizon",
    "stride",
    "delta_from",
    "relative_pose",
    "transform",
)
Columns = dict[str, list[str]]
_BLOCKS, _ASCII = "▁▂▃▄▅▆▇█", ".:-=+*#@"
_EPISODES = {"length": "length", "return": "return", "discounted_return": "running return"}


def print_summary(stats: Stats, output: str) -> None:
    """Print the short table that follows a fit or a merge."""
    if stats.shard:
        console.echo(f"Wrote shard {stats.shard.index}/{stats.shard.total} to {console.printable(output)}")
        return
    rows = [
        [name, f"{field.rows or 0:,}", console.shape_text(field.shape), _span(field.mean), _span(field.std)]
        for name, field in stats.items()
    ]
    if rows:
        console.table(["field", "rows", "shape", "mean", "std"], rows, "<>")
    if stats.groups:
        _list_groups(stats)
    console.echo(f"Wrote {console.printable(output)}")


def _span(values: Any) -> str:
    known = values[values == values]  # Without NaN, the mark of an empty column.
    low, high = f"{known.min():.4g}", f"{known.max():.4g}"
    return low if low == high else f"{low} to {high}"


def print_stats(stats: Stats, everything: bool) -> None:
    echo_paragraph(_heading(stats), style="1")
    hidden: set[float] = set()
    for field in stats.values():
        console.echo()
        hidden |= field.quantiles.keys() - set(_field(field, everything))
    _episodes(stats)
    notes = _groups(stats, everything)
    if hidden:
        names = ", ".join(map(level_name, sorted(hidden)))
        notes.append(f"Left out where there was no room: {names}. Pass --all to see them.")
    if any(not field.distribution for field in stats.values()):
        notes.append("Histograms need statistics from `rlstats fit --quantiles`.")
    if absent := stats.origin.get("absent_chunks"):
        names = ", ".join(absent) if isinstance(absent, dict) else "some fields"
        notes.append(f"Chunks of {names} were absent, and counted as the fill value.")
    if notes:
        console.echo()
    for note in notes:
        echo_paragraph(note)


def _heading(stats: Stats) -> str:
    names = {*stats}.union(*stats.groups.values())
    text = f"{stats.label}: {counted(len(names), 'field')}"
    if trainer := stats.origin.get("imported_from"):
        return f"{text}, imported from {trainer}"
    layout = f" ({stats.origin['layout']})" if stats.origin.get("layout") else ""
    chosen = [
        f"{k.replace('_', '-')} {_worded(stats.selection[k])}".rstrip()
        for k in _SHAPING
        if k in stats.selection
    ]
    origin = f" from {counted(len(stats.sources), 'source')}{layout}" * bool(stats.sources)
    return ", ".join([text + origin, *chosen])


def _worded(option: Any) -> str:
    if option is True or isinstance(option, dict):
        return "" if option is True else f"for {counted(len(option), 'episode')}"
    if isinstance(option, list):
        return " ".join(map(_worded, option))
    return f"{option:.3g}" if isinstance(option, float) else str(option)


def _field(field: FieldStats, everything: bool) -> list[float]:
    """Print one field, and return the levels of the quantiles that had room."""
    width, constant = math.prod(field.shape), constant_columns(field)
    shown = list(range(width))
    if width > _WHOLE_UP_TO and not everything:
        # Of a chunk, its first step and its last.
        head, tail = (
            [width // field.shape[0]] * 2 if field.per_step and field.shape[0] > 2 else (_HEAD, _TAIL)
        )
        shown = shown[:head] + shown[-tail:]
    echo_paragraph(f"{field.name}  {_facts(field)}", style="1")
    levels, digits = _most_that_fits(field, shown, everything)
    lines = _aligned(_columns(field, shown, levels, digits))
    bins = min(_MOST_BINS, max(_FEWEST_BINS, console.width() - len(lines[0]) - 2))
    console.echo(console.styled(lines[0] + "  histogram" * bool(field.distribution), "2"))
    for row, (column, line) in enumerate(zip(shown, lines[1:], strict=True)):
        if column > shown[row - 1] + 1:
            echo_paragraph(_elision(field, slice(row, column)), style="2")
        if constant[column]:
            console.echo(console.styled(f"{line}  constant", "33"))
        else:
            console.echo(f"{line}  {_sparkline(field, column, bins)}".rstrip())
    if len(shown) < width and constant.any():
        count = counted(int(constant.sum()), "constant column")
        echo_paragraph(f"{count}: {_runs(field, np.flatnonzero(constant))}", style="33")
    if lacking := [key for key in ("count", "mean", "std", "min", "max") if not field.has(key)]:
        echo_paragraph(f"The file has no {', '.join(lacking)} for this field.")
    if field.quantile_rank_error is not None and field.quantiles:
        echo_paragraph(f"Its quantiles are approximate, within {field.quantile_rank_error:.2%} in rank.")
    return levels


def _facts(field: FieldStats) -> str:
    facts = [] if field.rows is None else [counted(field.rows, "row")]
    shape = field.shape if field.row_shape is None else field.row_shape
    facts += filter(None, [f"{'shape ' * bool(shape)}{console.shape_text(shape)}", field.dtype])
    facts += ["for each step"] * field.per_step
    facts += {"element": [], "field": ["pooled"]}.get(field.per, [f"per {field.per}"])
    if field.has("count") and not _counts_differ(field) and field.count.flat[0] != field.rows:
        facts.append(f"count {field.count.flat[0]:,}")
    return ", ".join(facts + [f"{field.skipped:,} not finite"] * bool(field.skipped))


def _counts_differ(field: FieldStats) -> bool:
    return field.has("count") and bool(field.count.min() != field.count.max())


def _most_that_fits(field: FieldStats, shown: Sequence[int], everything: bool) -> tuple[list[float], int]:
    """Return the quantile levels and the digits that fit. The outermost and the median stay longest."""
    levels, room = sorted(field.quantiles), console.width() - _FEWEST_BINS - 2
    if everything:
        return levels, 4
    ends = sorted({*levels[:1], *levels[-1:]})
    middle = sorted({*ends, *(level for level in levels if level == 0.5)})
    for kept, digits in ((levels, 4), (middle, 4), (middle, 3), (ends, 3)):
        if len(_aligned(_columns(field, shown, kept, digits))[0]) <= room:
            return kept, digits
    return [], 3


def _columns(field: FieldStats, shown: Sequence[int], levels: Sequence[float], digits: int) -> Columns:
    arrays: dict[str, Any] = {key: field.values.get(key) for key in ("mean", "std", "min")}
    arrays |= {level_name(level): field.quantiles[level] for level in sorted(levels)}
    arrays["max"] = field.values.get("max")
    columns = _label_columns(field, shown)
    if _counts_differ(field):
        columns["count"] = [f"{count:,}" for count in field.count.ravel()[shown].tolist()]
    for key, array in arrays.items():
        if array is not None:
            columns[key] = [number(value, digits) for value in array.ravel()[shown].tolist()]
    return columns


def _sparkline(field: FieldStats, column: int, bins: int) -> str:
    if field.has("count") and not field.count.flat[column]:
        return "no values"
    if not field.distribution or not field.distribution.columns[column].count:
        return ""
    shares = histogram(field, column, bins)[1]
    marks = _BLOCKS if "utf" in (sys.stdout.encoding or "utf-8").lower() else _ASCII
    heights = np.ceil(shares / shares.max() * len(marks)).astype(int).tolist()
    return "".join(f" {marks}"[height] for height in heights)


def _elision(field: FieldStats, left_out: slice) -> str:
    spans = []
    for key in ("mean", "std"):
        hidden = field.values[key].ravel()[left_out] if field.has(key) else np.empty(0)
        if len(known := hidden[~np.isnan(hidden)]):
            spans.append(f", {key} {number(known.min(), 3)} to {number(known.max(), 3)}")
    return f"... {left_out.stop - left_out.start:,} more (see --all){''.join(spans)}"


def _runs(field: FieldStats, columns: Any, most: int = 24) -> str:
    runs = np.split(columns, np.flatnonzero(np.diff(columns) > 1) + 1)
    ends = [dict.fromkeys(column_label(field, end) for end in run[[0, -1]]) for run in runs[:most]]
    separator = "; " if "," in column_label(field, 0) else ", "
    return separator.join("-".join(pair) for pair in ends) + " ..." * (len(runs) > most)


def _episodes(stats: Stats) -> None:
    present = {title: stats.episodes[key] for key, title in _EPISODES.items() if key in stats.episodes}
    if not present:
        return
    rows = []
    for title, field in present.items():
        count = f"{field.count.flat[0]:,}" if field.has("count") else UNKNOWN
        rows.append([title, count, *(_value(field, key, 0, 4) for key in ("mean", "std", "min", "max"))])
    console.echo()
    console.table(["episodes", "count", "mean", "std", "min", "max"], rows, "<>>>>>")


def _list_groups(stats: Stats, most: int | None = _MOST_GROUPS) -> None:
    rows = [
        [
            name,
            f"{group.episodes['length'].rows:,}" if "length" in group.episodes else UNKNOWN,
            f"{max((_steps(field) for field in group.values()), default=0):,}",
            ", ".join(f"{key} {console.shape_text(f.shape)}" for key, f in group.items() if key not in stats),
        ]
        for name, group in itertools.islice(stats.groups.items(), most)
    ]
    if len(rows) < len(stats.groups):
        rows.append([f"... {len(stats.groups) - len(rows):,} more", "", "", ""])
    alone = "fields of its own" * any(row[-1] for row in rows)
    console.table(["group", "episodes", "rows", alone], rows, "<>>")


def _steps(field: FieldStats) -> int:
    chunk = (field.derivation or {}).get("horizon", 1)
    return (field.rows or 0) // (1 if field.per_step or not isinstance(chunk, int) else max(chunk, 1))


def _groups(stats: Stats, everything: bool) -> list[str]:
    """Print the groups side by side, and return notes on what was left out."""
    if not stats.groups:
        return []
    console.echo()
    _list_groups(stats, most := None if everything else _MOST_GROUPS)
    shown = dict(itertools.islice(stats.groups.items(), most))
    for name in dict.fromkeys(name for group in shown.values() for name in group):
        console.echo()
        console.echo(console.styled(f"{console.printable(name)}  mean (std) by group", "1"))
        fields = {label: group[name] for label, group in shown.items() if name in group}
        _compare(fields, everything, one_band=len(shown) < len(stats.groups))
    more = "Pass --all for every group, or" if len(shown) < len(stats.groups) else "Pass"
    return [f"{more} --group NAME for the ranges and quantiles of one."]


def _compare(fields: Mapping[str, FieldStats], everything: bool, one_band: bool) -> None:
    """Print one field of several groups, in bands of as many groups as fit the terminal."""
    widest = max(fields.values(), key=lambda field: math.prod(field.shape))
    width = math.prod(widest.shape)
    shown = range(width if everything else min(width, _MOST_COLUMNS))
    labels = _label_columns(widest, shown)
    if any(field.names != widest.names for field in fields.values()):
        labels.pop("name", None)
    bands: list[Columns] = [{}]
    for group, field in fields.items():
        # The space keeps a group's name apart from those of the labels.
        own = {f" {console.printable(group)}": [_cell(field, column) for column in shown]}
        if bands[-1] and len(_aligned(labels | bands[-1] | own)[0]) > console.width():
            bands.append({})
        bands[-1] |= own
    for band in bands[: 1 if one_band else None]:
        heading, *lines = _aligned(labels | band)
        console.echo("\n".join([console.styled(heading, "2"), *map(str.rstrip, lines)]))
    if len(shown) < width:
        console.echo(console.styled(f"... {width - len(shown):,} more (see --all)", "2"))


def _cell(field: FieldStats, column: int) -> str:
    if column >= math.prod(field.shape):
        return ""
    return f"{_value(field, 'mean', column, 3)} ({_value(field, 'std', column, 3)})"


def _value(field: FieldStats, key: str, column: int, digits: int) -> str:
    return number(field.values[key].flat[column], digits) if field.has(key) else UNKNOWN


def _label_columns(field: FieldStats, shown: Sequence[int]) -> Columns:
    title = "step,col" if field.per_step else "ch" if field.per == "channel" else "col"
    columns = {title: [column_label(field, i) for i in shown]}
    if field.names:
        columns["name"] = [console.printable(column_name(field, i)) for i in shown]
    return columns


def _aligned(columns: Columns) -> list[str]:
    """Return the heading and then the rows, with the cells of each column padded to one width."""
    padded = []
    for key, cells in columns.items():
        size = max(map(len, [key, *cells]))
        padded.append([cell.ljust(size) if key == "name" else cell.rjust(size) for cell in (key, *cells)])
    return ["  ".join(row) for row in zip(*padded, strict=True)]
