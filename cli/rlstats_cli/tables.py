"""A statistics file as tables that fit the terminal."""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from rlstats.errors import counted
from rlstats.stats.outline import column_label, constant_columns, histogram, level_name
from rlstats_cli import console
from rlstats_cli.columns import Columns, aligned, label_columns
from rlstats_cli.groups import render_groups
from rlstats_cli.wording import UNKNOWN, number, paragraph

if TYPE_CHECKING:
    from rlstats import FieldStats, Stats

_WHOLE_UP_TO, _HEAD, _TAIL = 64, 16, 4
_FEWEST_BINS, _MOST_BINS = 10, 24
_BLOCKS, _ASCII = "▁▂▃▄▅▆▇█", ".:-=+*#@"
_EPISODES = {"length": "length", "return": "return", "discounted_return": "running return"}


def render_stats(stats: Stats, everything: bool) -> None:
    _say(_heading(stats), "1")
    hidden: set[float] = set()
    for field in stats.values():
        console.echo()
        hidden |= field.quantiles.keys() - set(_field(field, everything))
    _episodes(stats)
    notes = render_groups(stats, everything)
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
        _say(note)


def _say(text: str, style: str | None = None) -> None:
    for line in paragraph(text):
        console.echo(console.styled(line, style) if style else line)


def _heading(stats: Stats) -> str:
    names = {*stats}.union(*stats.groups.values())
    text = f"{stats.label}: {counted(len(names), 'field')}"
    if trainer := stats.origin.get("imported_from"):
        return f"{text}, imported from {trainer}"
    layout = f" ({stats.origin['layout']})" if stats.origin.get("layout") else ""
    shaping = (
        "group_by",
        "weights",
        "episodes",
        "split",
        "horizon",
        "stride",
        "delta_from",
        "relative_pose",
        "transform",
    )
    chosen = [
        f"{key.replace('_', '-')} {_worded(stats.selection[key])}"
        for key in shaping
        if key in stats.selection
    ]
    origin = f" from {counted(len(stats.sources), 'source')}{layout}" * bool(stats.sources)
    return ", ".join([text + origin, *chosen])


def _worded(option: Any) -> str:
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
    _say(f"{field.name}  {_facts(field)}", "1")
    levels, digits = _most_that_fits(field, shown, everything)
    lines = aligned(_columns(field, shown, levels, digits))
    bins = min(_MOST_BINS, max(_FEWEST_BINS, console.width() - len(lines[0]) - 2))
    console.echo(console.styled(lines[0] + "  histogram" * bool(field.distribution), "2"))
    for row, (column, line) in enumerate(zip(shown, lines[1:], strict=True)):
        if row and column > shown[row - 1] + 1:
            _say(_elision(field, slice(row, column)), "2")
        if constant[column]:
            console.echo(console.styled(f"{line}  constant", "33"))
        else:
            console.echo(f"{line}  {_sparkline(field, column, bins)}".rstrip())
    if len(shown) < width and constant.any():
        _say(
            f"{counted(int(constant.sum()), 'constant column')}: {_runs(field, np.flatnonzero(constant))}",
            "33",
        )
    if lacking := [key for key in ("count", "mean", "std", "min", "max") if not field.has(key)]:
        _say(f"The file has no {', '.join(lacking)} for this field.")
    if field.quantile_rank_error is not None and field.quantiles:
        _say(f"Its quantiles are approximate, within {field.quantile_rank_error:.2%} in rank.")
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
    """The quantile levels and the digits. The outermost quantiles and the median stay longest."""
    levels, room = sorted(field.quantiles), console.width() - _FEWEST_BINS - 2
    if everything:
        return levels, 4
    ends = sorted({*levels[:1], *levels[-1:]})
    middle = sorted({*ends, *(level for level in levels if level == 0.5)})
    for kept, digits in ((levels, 4), (middle, 4), (middle, 3), (ends, 3)):
        if len(aligned(_columns(field, shown, kept, digits))[0]) <= room:
            return kept, digits
    return [], 3


def _columns(field: FieldStats, shown: Sequence[int], levels: Sequence[float], digits: int) -> Columns:
    arrays: dict[str, Any] = {key: field.values.get(key) for key in ("mean", "std", "min")}
    arrays |= {level_name(level): field.quantiles[level] for level in sorted(levels)}
    arrays["max"] = field.values.get("max")
    columns = label_columns(field, shown)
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
    rows = [
        [
            title,
            f"{field.count.flat[0]:,}" if field.has("count") else UNKNOWN,
            *(
                number(field.values[k].flat[0]) if field.has(k) else UNKNOWN
                for k in ("mean", "std", "min", "max")
            ),
        ]
        for title, field in present.items()
    ]
    console.echo()
    console.table(["episodes", "count", "mean", "std", "min", "max"], rows, "<>>>>>")
