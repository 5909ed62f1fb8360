"""`--help` in titled sections. Options that are in none come first."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import click

F = TypeVar("F", bound=Callable[..., Any])
# The order of the sections in every command, the more common first.
TITLES = (
    "Options",
    "Choosing data",
    "Statistics",
    "Groups and mixtures",
    "Action chunks",
    "Parts of the formula",
    "Reading the dataset",
    "Running",
)
_TITLE_OF: WeakKeyDictionary[click.Parameter, str] = WeakKeyDictionary()


def section(title: str, *decorators: Callable[[Any], Any]) -> Callable[[F], F]:
    """Add the options, under this title unless they have one. A title that is not in `TITLES` comes
    second.
    """

    def decorate(function: F) -> F:
        before = len(getattr(function, "__click_params__", ()))
        for decorator in reversed(decorators):
            function = decorator(function)
        for option in function.__click_params__[before:]:  # type: ignore[attr-defined]
            _TITLE_OF.setdefault(option, title)
        return function

    return decorate


class SectionedCommand(click.Command):
    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        sections: dict[str, list[tuple[str, str]]] = {}
        for option in self.get_params(ctx):
            if isinstance(option, click.Option) and (record := option.get_help_record(ctx)):
                sections.setdefault(_TITLE_OF.get(option, TITLES[0]), []).append(record)
        for title in sorted(sections, key=lambda title: TITLES.index(title) if title in TITLES else 0.5):
            with formatter.section(title):
                formatter.write_dl(sections[title], col_max=24)
