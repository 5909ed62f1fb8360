"""The groups of a statistics file, side by side."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping
from typing import TYPE_CHECKING

from rlstats_cli import console
from rlstats_cli.columns import Columns, aligned, label_columns
from rlstats_cli.wording import UNKNOWN, number

if TYPE_CHECKING:
    from rlstats import FieldStats, Stats

_MOST_GROUPS, _MOST_COLUMNS = 12, 32


def list_groups(stats: Stats, most: int | None = _MOST_GROUPS) -> None:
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


def render_groups(stats: Stats, everything: bool) -> list[str]:
    """Returns notes on what was left out."""
    if not stats.groups:
        return []
    console.echo()
    list_groups(stats, None if everything else _MOST_GROUPS)
    shown = dict(itertools.islice(stats.groups.items(), None if everything else _MOST_GROUPS))
    for name in dict.fromkeys(name for group in shown.values() for name in group):
        console.echo()
        console.echo(console.styled(f"{console.printable(name)}  mean (std) by group", "1"))
        fields = {label: group[name] for label, group in shown.items() if name in group}
        _compare(fields, everything, one_band=len(shown) < len(stats.groups))
    more = "Pass --all for every group, or" if len(shown) < len(stats.groups) else "Pass"
    return [f"{more} --group NAME for the ranges and quantiles of one."]


def _compare(fields: Mapping[str, FieldStats], everything: bool, one_band: bool) -> None:
    """As many groups in a band as fit the terminal."""
    widest = max(fields.values(), key=lambda field: math.prod(field.shape))
    width = math.prod(widest.shape)
    shown = range(width if everything else min(width, _MOST_COLUMNS))
    labels = label_columns(widest, shown)
    if any(field.names != widest.names for field in fields.values()):
        labels.pop("name", None)
    bands: list[Columns] = [{}]
    for group, field in fields.items():
        # The space keeps a group's name apart from those of the labels.
        own = {f" {console.printable(group)}": [_cell(field, column) for column in shown]}
        if bands[-1] and len(aligned(labels | bands[-1] | own)[0]) > console.width():
            bands.append({})
        bands[-1] |= own
    for band in bands[: 1 if one_band else None]:
        heading, *lines = aligned(labels | band)
        console.echo("\n".join([console.styled(heading, "2"), *map(str.rstrip, lines)]))
    if len(shown) < width:
        console.echo(console.styled(f"... {width - len(shown):,} more (see --all)", "2"))


def _cell(field: FieldStats, column: int) -> str:
    if column >= math.prod(field.shape):
        return ""
    mean, std = (
        number(field.values[k].flat[column], 3) if field.has(k) else UNKNOWN for k in ("mean", "std")
    )
    return f"{mean} ({std})"
