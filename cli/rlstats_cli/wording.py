"""Numbers and paragraphs that fit a terminal."""

from __future__ import annotations

import itertools
import math
import textwrap
from collections.abc import Mapping

from rlstats_cli import console

UNKNOWN = "-"


def number(value: float | None, digits: int = 4) -> str:
    """In at most `digits` + 3 characters where the exponent allows, so that a table keeps its width."""
    if value is None or math.isnan(value):
        return UNKNOWN
    if 10**digits - 0.5 <= abs(value) < 10 ** (digits + 2) - 0.5:
        return f"{value:.0f}"
    for kept in range(digits, 1, -1):
        plain = f"{value + 0.0:.{kept}g}"
        if "e" not in plain and len(plain) <= digits + 3:
            return plain
        if len(short := _scientific(value, kept)) <= digits + 3:
            return short
    return short


def _scientific(value: float, digits: int) -> str:
    mantissa, _, exponent = f"{value:.{digits - 1}e}".partition("e")
    return f"{mantissa.rstrip('0').rstrip('.')}e{int(exponent or 0)}"


def column_text(column: int | tuple[int, ...] | None) -> str:
    return ",".join(map(str, column)) if isinstance(column, tuple) else "" if column is None else str(column)


def paragraph(text: str, first: str = "", rest: str = "  ") -> list[str]:
    """Lines of printable text. Names, paths and flags are never broken."""
    return textwrap.wrap(
        console.printable(text),
        min(console.width(), 100),
        initial_indent=first,
        subsequent_indent=rest,
        break_long_words=False,
        break_on_hyphens=False,
    )


def echo_pairs(pairs: Mapping[str, str], most: int = 40) -> None:
    """Each name with its text beside it, wrapped to the terminal."""
    shown = {console.printable(name): text for name, text in itertools.islice(pairs.items(), most)}
    indent = min(max(map(len, shown), default=0), 36) + 2
    for name, text in shown.items():
        console.echo("\n".join(paragraph(text, f"{name}  ".ljust(indent), " " * indent)))
    if len(pairs) > most:
        console.echo(f"and {len(pairs) - most:,} more")
