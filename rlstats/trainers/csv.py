"""A table with one line for each column of each field."""

from __future__ import annotations

import csv
import io
import math
from collections.abc import Iterator

from rlstats.errors import printable
from rlstats.stats.field import STATISTICS, FieldStats
from rlstats.stats.outline import column_name
from rlstats.trainers.export import Export

OPTIONS = ("actions",)


def write(export: Export) -> bytes:
    fields = export.renamed({name: name for name in export.stats})
    export.refuse_formula(fields)
    levels = sorted({level for field in fields.values() for level in field.quantiles})
    text = io.StringIO()
    table = csv.writer(text)
    named = any(field.names for field in fields.values())
    derivations = {name: export.derivation(name) for name in fields}
    derived = any(derivations.values())
    heads = ["field", "column", *STATISTICS, *(f"q{level}" for level in levels)]
    table.writerow(heads + ["name"] * named + ["derived"] * derived)
    for name, field in fields.items():
        for column, line in enumerate(_lines(field, levels)):
            table.writerow(
                line + [_as_text(column_name(field, column))] * named + [derivations[name]] * derived
            )
    return text.getvalue().encode()


def _lines(field: FieldStats, levels: list[float]) -> Iterator[list[object]]:
    arrays = [*map(field.values.get, STATISTICS), *map(field.quantiles.get, levels)]
    columns = [[math.nan] * math.prod(field.shape) if a is None else a.ravel().tolist() for a in arrays]
    for column, values in enumerate(zip(*columns, strict=True)):
        yield [_as_text(field.name), column, *("" if math.isnan(value) else value for value in values)]


def _as_text(name: str) -> str:
    """A spreadsheet runs a cell that starts like a formula, unless an apostrophe comes first."""
    risky = name[:1].isspace() or name.startswith(("=", "+", "-", "@", "'"))
    # CSV quotes tabs and line breaks, and a terminal takes no orders from them.
    return "'" * risky + "\t".join(printable(part, lines=True) for part in name.split("\t"))
