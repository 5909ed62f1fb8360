"""What the user docs show stays. A name, argument or flag may be added to the snapshot, never taken from it.

To add, run: python tests/test_public_surface.py
"""

import inspect
import re
from pathlib import Path
from types import SimpleNamespace

import click

import rlstats
from rlstats_cli.main import cli

SNAPSHOT = Path(__file__).parent / "golden" / "public-surface.txt"
# The docs never showed these, so they may change. Users get such objects from functions, and never make one.
UNDOCUMENTED = re.compile(
    r"rlstats\.(Dataset|FieldStats|Normalizer|PriorityIndex|RlstatsError|Stats)\.__init__"
    r"|rlstats\.(FieldStats\.(from_moments|has|moments)|Normalizer\.check_shape|Stats\.(complete|label))\b"
    r"|rlstats\.RlstatsError\.exit_status|returned\.\w+$"
)


def arguments(name, function):
    yield name
    for place, parameter in enumerate(inspect.signature(function).parameters.values()):
        if parameter.kind is parameter.VAR_KEYWORD and hasattr(function, "__signature__"):
            continue  # Its record has listed the keywords one by one.
        where = place if parameter.kind is parameter.POSITIONAL_OR_KEYWORD else parameter.kind.description
        default = "" if parameter.default is parameter.empty else f" = {parameter.default!r}"
        yield f"{name}({where}: {parameter.name}{default})"


def python_surface(module, names):
    for name in names:
        item, label = getattr(module, name), f"{module.__name__}.{name}"
        if not inspect.isclass(item):
            yield from arguments(label, item)
            continue
        yield label
        for owner in (base for base in item.__mro__ if base.__module__.startswith("rlstats")):
            for member in {*vars(owner), *inspect.get_annotations(owner)}:
                value = inspect.getattr_static(item, member, None)
                is_function = inspect.isfunction(value) or isinstance(value, classmethod)
                if is_function and (member in ("__init__", "__call__") or member[0] != "_"):
                    yield from arguments(f"{label}.{member}", getattr(item, member))
                elif member[0] != "_":
                    yield f"{label}.{member}"


def returned_surface():
    """Nobody imports these classes, but programs use their members."""
    from rlstats.diagnosis.report import CheckReport, Finding
    from rlstats.index.reader import RowReader
    from rlstats.pipelines.apply import Applied
    from rlstats.pipelines.inspect import Inspection
    from rlstats.sampling.sampler import Draws
    from rlstats.writers.publishing import Copied

    returned = Applied, CheckReport, Copied, Draws, Finding, Inspection, RowReader
    classes = {cls.__name__: cls for cls in returned}
    lines = python_surface(SimpleNamespace(__name__="returned", **classes), classes)
    return [line for line in lines if ".__init__" not in line]


def flags(words, command):
    yield words
    for option in command.params:
        for name in [*option.opts, *option.secondary_opts] if isinstance(option, click.Option) else []:
            yield f"{words} {name}"
            yield from (f"{words} {name} {choice}" for choice in getattr(option.type, "choices", ()))
    if isinstance(command, click.Group):
        context = click.Context(command)
        for name in command.list_commands(context):
            yield from flags(f"{words} {name}", command.get_command(context, name))


def surface():
    from rlstats.describe.layouts import LAYOUTS
    from rlstats.stats.presets import PRESETS

    names = [*(f"layout {name}" for name in LAYOUTS), *(f"preset {name}" for name in PRESETS)]
    wrappers = python_surface(rlstats.gymnasium, rlstats.gymnasium.__all__)
    lines = {
        *python_surface(rlstats, rlstats.__all__),
        *wrappers,
        *returned_surface(),
        *flags("rlstats", cli),
        *names,
    }
    return {line for line in lines if not UNDOCUMENTED.match(line)}


def test_nothing_released_is_gone():
    assert set(SNAPSHOT.read_text().splitlines()) - surface() == set()


def test_nothing_is_released_by_accident():
    assert surface() - set(SNAPSHOT.read_text().splitlines()) == set()


if __name__ == "__main__":
    released = SNAPSHOT.read_text().splitlines() if SNAPSHOT.exists() else []
    SNAPSHOT.write_text("".join(f"{line}\n" for line in sorted({*released, *surface()})))
