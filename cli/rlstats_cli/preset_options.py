"""`--preset` and its parts, shared by apply, check and export."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import click
from click.shell_completion import CompletionItem

from rlstats.stats.formula import CONSTANT_RULES, EPS_MODES
from rlstats.stats.presets import EVERY_FIELD, PRESETS
from rlstats_cli.sections import section

_PARTS = {
    "columns": ("LIST", "Change only these columns, as in 0:6,8 (ends exclusive) or '!*gripper*'."),
    "clip": ("BOUND", "Clip the result to ±BOUND or to LOW,HIGH; none switches the clip off."),
    "eps": ("NUMBER", "Epsilon, which keeps the spread away from 0."),
    "eps_mode": ("MODE", f"Where epsilon goes: {', '.join(EPS_MODES)}."),
    "floor": ("NUMBER", "The smallest spread to divide by."),
    "ddof": ("NUMBER", "1 for the sample variance, 0 for the population's."),
    "prior_count": ("NUMBER", "The weight, in rows, of a prior with mean 0."),
    "prior_var": ("NUMBER", "The variance of that prior."),
    "target_range": ("LOW,HIGH", "What a range or quantile preset maps onto."),
    "quantile_range": ("LOW,HIGH", "The levels that a quantile preset maps from."),
    "constant": ("RULE", f"What a constant column gets: {', '.join(CONSTANT_RULES)}."),
    "multiply": ("NUMBER", "Multiply the result by this, before --add and --clip."),
    "add": ("NUMBER", "Add this to the result, before --clip."),
}
_SWITCHES = {"center": "Scale without centring.", "scale": "Centre without scaling."}


def preset_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Add the options, and hand the command one argument, `formula`, that holds only those that were given.

    Its keys are `preset` and the parts, and it can be passed on as `**formula` to anything that takes the
    arguments of `rlstats.stats.presets.assign_presets`.
    """

    @functools.wraps(command)
    def gathered(*args: Any, **options: Any) -> Any:
        given = {name: _by_pattern(name, options.pop(name)) for name in ("preset", *_PARTS)}
        formula: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
        formula |= {name: False for name in _SWITCHES if options.pop(f"no_{name}")}
        return command(*args, formula=formula, **options)

    options = [
        click.option(
            "--preset",
            multiple=True,
            metavar="[PATTERN=]NAME",
            shell_complete=_complete_preset,
            help="The formula. Repeat it with PATTERN= to give fields their own; the parts below take "
            f"PATTERN= too. One of: {', '.join(PRESETS)}.",
        ),
        *(
            click.option(f"--{name.replace('_', '-')}", multiple=True, metavar=metavar, help=text)
            for name, (metavar, text) in _PARTS.items()
        ),
        *(click.option(f"--no-{name}", is_flag=True, help=text) for name, text in _SWITCHES.items()),
    ]
    decorated: Callable[..., Any] = options[0](section("Parts of the formula", *options[1:])(gathered))
    return decorated


def _by_pattern(name: str, words: tuple[str, ...]) -> str | dict[str, str] | None:
    values: dict[str, str] = {}
    for word in words:
        pattern, _, value = word.rpartition("=")
        if values.setdefault(pattern or EVERY_FIELD, value) != value:
            raise click.UsageError(
                f"--{name.replace('_', '-')} is given twice for {pattern or 'all fields'}. Give it once, or "
                "name the fields, as PATTERN=VALUE."
            )
    return values[EVERY_FIELD] if list(values) == [EVERY_FIELD] else values or None


def _complete_preset(context: click.Context, parameter: click.Parameter, typed: str) -> list[CompletionItem]:
    pattern, equals, start = typed.rpartition("=")
    return [
        CompletionItem(pattern + equals + name, help=preset.follows)
        for name, preset in PRESETS.items()
        if name.startswith(start)
    ]
