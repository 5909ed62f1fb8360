"""`--field NAME=FIELD`, with which export and import rename, cut and join fields."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import click


def field_option(purpose: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Gives `fields`."""
    return click.option(
        "--field",
        "fields",
        multiple=True,
        metavar="NAME=FIELD",
        callback=_as_mapping,
        help=f"{purpose}, its columns (state[0:7]) or several joined (pos+grip). Repeats.",
    )


def _as_mapping(context: click.Context, parameter: click.Parameter, words: tuple[str, ...]) -> dict[str, str]:
    fields = {}
    for word in words:
        name, _, source = word.partition("=")
        if not name or not source:
            raise click.BadParameter(f"write NAME=FIELD, not {word!r}.")
        if name in fields:
            raise click.BadParameter(f"{name!r} is given twice. To join fields, write {name}=FIELD+FIELD.")
        fields[name] = source
    return fields
