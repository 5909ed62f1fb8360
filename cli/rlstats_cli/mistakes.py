"""What to tell someone who typed the wrong command, or gave a command the wrong kind of file."""

from __future__ import annotations

import contextlib
import os
import re
import shlex
from collections.abc import Iterator, Mapping
from typing import Any

import click

from rlstats.errors import RlstatsError, UsageError, suggest

# What other tools call the commands.
_OTHER_WORDS = {
    "inspect": "info ls list describe",
    "fit": "stats compute",
    "show": "plot print",
    "copy": "convert filter trim split join concat clean",
    "apply": "normalize normalise denormalize",
    "check": "validate lint verify diff compare",
    "report": "view visualize",
    "--help": "help",
    "--version": "version",
}
_ABOUT = {
    "stats": "holds statistics. `rlstats show {0}` prints them, `rlstats merge` combines them, "
    "`rlstats export` writes them for a trainer, and apply, check and report take them as `--stats {0}`.",
    "index": "is a sampling index. `rlstats index show {0}` describes it, and `rlstats index sample` draws "
    "from it.",
    "description": "is the description of a dataset. Name the dataset itself. If the description does not "
    "lie beside it, add `--description {0}`.",
}
# The kind of rlstats's own files that each parameter takes, if any.
_TAKES = {"datasets": None, "dataset": None, "file": None} | {kind: kind for kind in _ABOUT}


def refuse_wrong_kinds(parameters: Mapping[str, Any]) -> None:
    """Stop if statistics, an index or a description stand in the place of something else."""
    for name, wanted in _TAKES.items():
        given = parameters.get(name) or ()
        paths = [given] if isinstance(given, str) else given
        described = {f"{path}.rlstats.json" for path in paths}  # A glob finds these beside their datasets.
        for path in paths:
            if path not in described and (kind := _kind_of(path)) in _ABOUT and kind != wanted:
                whole = os.path.dirname(path) if kind == "index" and os.path.isfile(path) else path
                raise RlstatsError(f"{whole or '.'} {_ABOUT[kind].format(shlex.quote(whole or '.'))}")


def _kind_of(path: str) -> str | None:
    file = os.path.join(path, "index.json") if os.path.isdir(path) else path
    if file.endswith(".json") and os.path.isfile(file):
        with contextlib.suppress(OSError), open(file, "rb") as opened:
            if found := re.match(rb'\{\s*"format":\s*"rlstats-([a-z]+)"', opened.read(64)):
                return found[1].decode()
    return None


def _unknown_command(word: str, context: click.Context) -> str:
    """Return the message for a word that is no command of this group."""
    known = [name for name, _ in _commands(context.find_root())]
    meant = [name for name, words in _OTHER_WORDS.items() if word in words.split()]
    meant += [name for name in known if name.split()[-1] == word]
    if meant:
        advice = f"Did you mean `rlstats {meant[0]}`?"
    elif os.path.exists(word):
        example = {"stats": "show", "index": "index show"}.get(_kind_of(word) or "")
        example = example or ("index build" if context.parent else "inspect")
        advice = f"The command comes before the path, as in `rlstats {example} {shlex.quote(word)}`."
    else:
        advice = suggest(word, [name for name, _ in _commands(context)])
    return f"there is no command {word!r}. {advice}"


def reworded(error: click.UsageError) -> str:
    """Return the message for a mistake that click found, naming any command that would take what is typed."""
    text, context = " ".join(error.format_message().split()), error.ctx
    if context is None:
        return text
    options = [(name, one) for name, command in _commands(context.find_root()) for one in command.params]
    if isinstance(error, click.NoSuchOption):
        if error.option_name == "-q":
            return "-q is short for --quantile, an option of fit. For less output, write --quiet."
        if owners := [name for name, one in options if error.option_name in one.opts]:
            return f"{error.option_name} is not an option of this command, but of {', '.join(owners)}."
    text += "" if text.endswith((".", "?", ")")) else "."
    if isinstance(error, click.BadParameter) and error.param and "--to" in error.param.opts:
        for name, one in options:
            choices = getattr(one.type, "choices", ()) if {"--to", "--format"} & {*one.opts} else ()
            if typed := [choice for choice in choices if error.message.startswith(repr(choice))]:
                return f"{text} Did you mean `rlstats {name} {one.opts[0]} {typed[0]}`?"
    return f"{text} See `{context.command_path} --help`."


def _commands(context: click.Context) -> Iterator[tuple[str, click.Command]]:
    """Yield each command of a group with its name, such as `fit` or `index build`."""
    group = context.command
    assert isinstance(group, click.Group)
    for name in group.list_commands(context):
        command = group.get_command(context, name)
        if isinstance(command, click.Group):
            yield from ((f"{name} {own}", one) for own, one in command.commands.items())
        elif command:
            yield name, command


class Group(click.Group):
    """A group of commands that says which one an unknown word may have meant."""

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        if not ctx.resilient_parsing and self.get_command(ctx, args[0]) is None:
            raise UsageError(_unknown_command(args[0], ctx))
        return super().resolve_command(ctx, args)
