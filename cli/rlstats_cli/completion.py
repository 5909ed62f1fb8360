"""Shell completion of the sampling schemes. It runs at each press of Tab, so it loads no NumPy."""

from __future__ import annotations

import click
from click.shell_completion import CompletionItem

_SCHEMES = {
    "field:": "the values of a field",
    "file:": "the values in a .npy file",
    "rank:": "the ranks of a field's values",
    "uniform": "every step alike",
    "reward": "each step's reward",
    "return": "each episode's return",
    "rw": "return-weighted",
    "aw": "advantage-weighted",
    "top": "only the best episodes",
}


def complete_scheme(context: click.Context, parameter: click.Parameter, typed: str) -> list[CompletionItem]:
    return [CompletionItem(name, help=text) for name, text in _SCHEMES.items() if name.startswith(typed)]
