"""Make click commands from the library's records of options, and lay out their help."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

import click
from click.shell_completion import CompletionItem

from rlstats import arguments, keywords
from rlstats.errors import flags_of
from rlstats.keywords import Kind, Option, options_of
from rlstats.stats.presets import EVERY_FIELD, PRESETS
from rlstats_cli import console, mistakes

# Existence is the library's business: a missing file is bad data (status 1), not wrong usage.
PATH = click.Path(readable=False)
# Options in no section come first. `--help` explains those and the first section, and names the rest.
_SECTIONS: dict[str, list[type]] = {
    "Choosing data": [arguments.FieldKeywords, arguments.EpisodeKeywords, arguments.CameraKeywords],
    "Splitting and trimming": [arguments.SubsetKeywords],
    "Converting": [arguments.ConversionKeywords],
    "Statistics": [arguments.StatisticKeywords, arguments.PoolingKeywords],
    "Thresholds": [arguments.ThresholdKeywords],
    "Action chunks": [arguments.ChunkKeywords],
    "Parts of the formula": [arguments.PartKeywords],
    "Writing the copy": [arguments.ChangeKeywords, arguments.StorageKeywords],
    "Reading the dataset": [arguments.ReadingKeywords],
    "Saying what the rows mean": [arguments.MeaningKeywords],
    "Running": [arguments.PiecewiseKeywords, arguments.JobKeywords],
}
_EVERYDAY = ("Options", "Choosing data")
SCHEMES = {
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


class Command(click.Command):
    """A command whose help has titled sections."""

    titles: Mapping[str | None, str] = {}
    """The section of each option, by its keyword."""
    everyday: tuple[str, ...] = ()
    """The sections that `--help` explains."""

    def invoke(self, ctx: click.Context) -> Any:
        mistakes.refuse_wrong_kinds(ctx.params)
        return super().invoke(ctx)

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        every = [one for one in self.get_params(ctx) if isinstance(one, click.Option)]
        named_only = []
        for title in ("Options", *_SECTIONS):
            options = [one for one in every if self.titles.get(one.name, "Options") == title]
            if not (records := [record for one in options if (record := one.get_help_record(ctx))]):
                continue
            if title in self.everyday or ctx.meta.get("help_all"):
                with formatter.section(title):
                    formatter.write_dl(records, col_max=24)
            else:
                flags = " ".join(one.opts[-1] for one in options)
                named_only += console.paragraph(f"{title}: {flags}", "  ", "    ")
        if named_only:
            formatter.write("\n".join(["", "More options, which --help-all explains:", *named_only, ""]))


def command(
    *parts: type | click.Parameter, everyday: tuple[str, ...] = ()
) -> Callable[[Callable[..., Any]], Command]:
    """Make a command that has these parameters, the options of these records, and `--json`.

    The function gets every option under the library's keyword, with the library's default if it is not given.
    """
    declared = {n: o for part in parts if isinstance(part, type) for n, o in options_of(part).items()}
    made = [_flag(name, option) for name, option in declared.items() if option.kind is not keywords.FUNCTION]
    titles: dict[str | None, str] = {
        name: title
        for title, records in _SECTIONS.items()
        for record in records
        for name, option in options_of(record).items()
        if declared.get(name) is option
    }
    own = [part for part in parts if isinstance(part, click.Parameter)]
    parameters = sorted([*own, *made], key=lambda one: one.name in ("force", "anonymous", "quiet"))
    parameters += [_JSON, _HELP_ALL] if {*titles.values()} - {*_EVERYDAY} else [_JSON]

    def decorate(function: Callable[..., Any]) -> Command:
        result = Command(function.__name__.rstrip("_"), None, function, parameters, function.__doc__)
        result.titles, result.everyday = titles, (*_EVERYDAY, *everyday)
        return result

    return decorate


def _flag(name: str, option: Option) -> click.Option:
    kind, flags = option.kind, flags_of(name)
    if kind is keywords.COMM:
        text = "Run alone, even under mpirun or srun."
        # `main` has acted on the flag already, and left the ranks' team, if any, in the context.
        return click.Option(["--no-mpi", name], is_flag=True, help=text, callback=lambda ctx, *_: ctx.obj)
    if name == "anonymous":  # It holds for the whole command, since not every function has the keyword.
        return _switch(flags, callback=_set_anonymous, help=option.help)
    is_off_switch = flags[0].startswith("--no-")
    is_flag = is_off_switch or option.default is False
    repeats = kind in (keywords.REPEATED, keywords.RENAMES, keywords.NEW_NAMES)

    def value_of(context: click.Context, parameter: click.Parameter, typed: Any) -> Any:
        if typed is None or typed is False or typed == ():
            return option.default
        return False if is_off_switch else _PARSERS[kind](typed) if kind in _PARSERS else typed

    shows_default = isinstance(option.default, str | int | float) and not is_flag
    return click.Option(
        [*flags, name],
        type=click.Choice(kind.choices) if kind.choices else _TYPES.get(kind),
        is_flag=is_flag or None,
        multiple=repeats or _PARSERS.get(kind) is _by_pattern,
        metavar=option.metavar,
        help=option.help + " Can be repeated." * repeats + f" [default: {option.default}]" * shows_default,
        callback=value_of,
        shell_complete=_COMPLETERS.get(name),
    )


def _by_pattern(words: tuple[str, ...]) -> str | dict[str, str]:
    """Read `VALUE` for all fields, and `PATTERN=VALUE` for some."""
    values: dict[str, str] = {}
    for word in words:
        pattern, _, value = word.rpartition("=")
        if values.setdefault(pattern or EVERY_FIELD, value) != value:
            raise click.BadParameter(
                f"it is given twice for {pattern or 'all fields'}. Give it once, or name the fields, as "
                "PATTERN=VALUE."
            )
    return values[EVERY_FIELD] if list(values) == [EVERY_FIELD] else values


def _renames(words: tuple[str, ...]) -> dict[str, str]:
    fields = {}
    for word in words:
        name, _, source = word.partition("=")
        if not name or not source:
            raise click.BadParameter(f"write two names with = between them, not {word!r}.")
        if name in fields:
            raise click.BadParameter(f"{name!r} is given twice. To join fields, put + between them.")
        fields[name] = source
    return fields


def _numbers(text: str) -> list[float]:
    try:
        return [float(word) for word in text.split(",")]
    except ValueError:
        raise click.BadParameter(f"it takes numbers and commas, as in 3,1, not {text!r}.") from None


def _complete_layout(context: click.Context, parameter: click.Parameter, typed: str) -> list[str]:
    from rlstats.describe.layouts import LAYOUTS

    return [name for name in LAYOUTS if name.startswith(typed)]


def complete(
    choices: Mapping[str, str], context: click.Context, parameter: click.Parameter, typed: str
) -> list[CompletionItem]:
    """Offer the choices that fit what is typed after any `PATTERN=`, each with its explanation."""
    pattern, equals, start = typed.rpartition("=")
    fitting = [name for name in choices if name.startswith(start)]
    return [CompletionItem(pattern + equals + name, help=choices[name]) for name in fitting]


def _help_all(context: click.Context, parameter: click.Parameter, wanted: bool) -> None:
    if wanted and not context.resilient_parsing:
        context.meta["help_all"] = True
        console.echo(context.get_help())
        context.exit()


def _set_anonymous(context: click.Context, parameter: click.Parameter, anonymous: bool) -> None:
    if anonymous:
        from rlstats.files.places import anonymously

        context.with_resource(anonymously())


def _set_state(context: click.Context, parameter: click.Parameter, value: bool) -> None:
    setattr(console.state, str(parameter.name), value)


_TYPES: dict[Kind, Any] = {
    **dict.fromkeys([keywords.WHOLE, keywords.COUNT], int),
    **dict.fromkeys([keywords.NUMBER, keywords.POSITIVE, keywords.DISCOUNT, keywords.SHARE], float),
    **dict.fromkeys([keywords.PATH, keywords.STATS, keywords.DESCRIPTION], PATH),
}
_PARSERS: dict[Kind, Callable[[Any], Any]] = {
    keywords.FOR_FIELDS: _by_pattern,
    keywords.PRESET: _by_pattern,
    keywords.RENAMES: _renames,
    keywords.NEW_NAMES: _renames,
    keywords.NUMBERS: _numbers,
}
_COMPLETERS: dict[str, Callable[..., Any]] = {
    "layout": _complete_layout,
    "preset": functools.partial(complete, {name: preset.follows for name, preset in PRESETS.items()}),
}
_switch = functools.partial(click.Option, is_flag=True, expose_value=False)
_JSON = _switch(["--json", "as_json"], callback=_set_state, help="Print the result as JSON.")
_HELP_ALL = _switch(["--help-all"], is_eager=True, callback=_help_all, help="Explain every option and exit.")
QUIET = _switch(["--quiet"], callback=_set_state, help="Show no progress, and no report of what was written.")
DATASETS = click.Argument(["datasets"], nargs=-1, type=PATH, required=True)


def path_option(flags: str, metavar: str, help: str, **settings: Any) -> click.Option:
    return click.Option(flags.split(), type=PATH, metavar=metavar, help=help, **settings)


def output(metavar: str, help: str) -> click.Option:
    return path_option("-o --output", metavar, help, required=True)
