"""What the tables of a field's columns share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from rlstats.stats.outline import column_label, column_name
from rlstats_cli import console

if TYPE_CHECKING:
    from rlstats import FieldStats

Columns = dict[str, list[str]]


def label_columns(field: FieldStats, shown: Sequence[int]) -> Columns:
    title = "step,col" if field.per_step else "ch" if field.per == "channel" else "col"
    columns = {title: [column_label(field, i) for i in shown]}
    return columns | (
        {"name": [console.printable(column_name(field, i)) for i in shown]} if field.names else {}
    )


def aligned(columns: Columns) -> list[str]:
    """The heading, then the rows."""
    padded = []
    for key, cells in columns.items():
        size = max(map(len, [key, *cells]))
        padded.append([cell.ljust(size) if key == "name" else cell.rjust(size) for cell in (key, *cells)])
    return ["  ".join(row) for row in zip(*padded, strict=True)]
