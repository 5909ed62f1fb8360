"""The kinds of value that options take, and how a function takes a record of options as its keywords.

The records themselves are in `rlstats.arguments`. This module loads no NumPy, so that `--help` is quick.
"""

import dataclasses
import functools
import inspect
import math
import operator
import os
import reprlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, ParamSpec, TypeVar

from rlstats.errors import UsageError, option_name, suggest

P = ParamSpec("P")
R = TypeVar("R")


@dataclasses.dataclass(frozen=True, eq=False)
class Kind:
    """The values that an option takes."""

    wanted: str = "anything"
    holds: Callable[[Any], object] = lambda value: True
    """Return whether a value is of this kind. Raising TypeError or ValueError says that it is not."""
    plain: Callable[[Any], Any] = lambda value: value
    """Return the value as the library uses it, for example as an int in place of a NumPy integer."""
    choices: tuple[str, ...] = ()

    def checked(self, name: str, value: Any) -> Any:
        try:
            if self.holds(value):
                return self.plain(value)
        except (TypeError, ValueError):
            pass
        raise UsageError(f"{option_name(name)} takes {self.wanted}, not {reprlib.repr(value)}.")


def one_of(*words: str) -> Kind:
    wanted = f"{', '.join(words[:-1])} or {words[-1]}"
    return Kind(wanted, lambda value: isinstance(value, str) and value in words, choices=words)


def _is_number(value: Any) -> bool:
    """The text of a number counts too, since YAML gives 1e-3 as text."""
    return not isinstance(value, bool) and not getattr(value, "shape", ()) and isinstance(float(value), float)


def _are_numbers(value: Any) -> bool:
    return isinstance(value, Iterator) or all(map(_is_number, value))


def _are_levels(value: Any) -> bool:
    is_list = isinstance(value, Iterable) and not isinstance(value, str) and getattr(value, "ndim", 1) > 0
    return isinstance(value, bool) or _are_numbers(value if is_list else [value])


def _is_path(value: Any) -> bool:
    from rlstats.files.location import Location

    return isinstance(value, str | os.PathLike | Location)


def _are_names(value: Any) -> bool:
    """Return whether this is a dict from names to a name, or to a list of names."""
    return isinstance(value, Mapping) and all(
        isinstance(names, Sequence) and all(isinstance(name, str) for name in (key, *names))
        for key, names in value.items()
    )


def _dtype_name(value: Any) -> str:
    import numpy as np

    return str(np.dtype(value).name)


_FLOATS = one_of("float16", "float32", "float64")
# The code that uses these checks them. On the command line the first is one word, and the others repeat.
ANY, REPEATED, FOR_FIELDS = Kind(), Kind(), Kind()
SWITCH = Kind("True or False", plain=bool)
TEXT = Kind("text", lambda value: isinstance(value, str))
WHOLE = Kind("a whole number", lambda value: not isinstance(value, bool), operator.index)
COUNT = Kind("a whole number of at least 1", lambda value: 1 <= value < 2**62, operator.index)
NUMBER = Kind("a number", _is_number, lambda value: value if type(value) is int else float(value))
DISCOUNT = Kind("a discount from 0 to 1", lambda value: _is_number(value) and 0 <= float(value) <= 1, float)
SHARE = Kind("a share above 0 and up to 1", lambda value: _is_number(value) and 0 < float(value) <= 1, float)
POSITIVE = Kind(
    "a finite number above 0", lambda value: _is_number(value) and 0 < float(value) < math.inf, float
)
NUMBERS = Kind("a list of numbers", _are_numbers)
LEVELS = Kind("True, or levels from 0 to 1", _are_levels)
FLOAT_TYPE = Kind(
    _FLOATS.wanted, lambda value: _FLOATS.holds(_dtype_name(value)), _dtype_name, _FLOATS.choices
)
PRESET = Kind("a name, or a dict of names", lambda value: isinstance(value, str) or _are_names(value))
RENAMES = Kind('a dict of fields, such as {"state": "obs/pos+obs/grip"}', _are_names)
NEW_NAMES = Kind(
    'a dict from old names to new ones, such as {"obs/cam": "obs/top"}',
    lambda value: all(isinstance(name, str) for pair in dict(value).items() for name in pair),
)
DICT = Kind("a dict", lambda value: isinstance(value, Mapping))
PATH = Kind("a path", _is_path)
STATS = Kind("statistics, or their file", lambda value: _is_path(value) or hasattr(value, "normalizer"))
DESCRIPTION = Kind(
    "a path, or a dict", lambda value: _is_path(value) or DICT.holds(value) or hasattr(value, "answers")
)
FUNCTION = Kind("a function", lambda value: callable(value) or value is False)
COMM = Kind("an mpi4py communicator", lambda value: hasattr(value, "Idup") or hasattr(value, "all_gather"))
NONFINITE, POOLING = one_of("error", "skip"), one_of("element", "channel", "field")


@dataclasses.dataclass(frozen=True, eq=False)
class Option:
    help: str
    metavar: str | None = None
    """What stands for the value in `--help`."""
    kind: Kind = ANY
    default: Any = None


def options_of(record: type) -> dict[str, Option]:
    return {name: hint.__metadata__[0] for name, hint in record.__annotations__.items()}


def pick(options: Mapping[str, Any], record: type) -> dict[str, Any]:
    """Return the options that belong to one record, to pass on together."""
    return {name: options[name] for name in record.__annotations__}


def given(options: Mapping[str, Any], record: type) -> dict[str, Any]:
    """Return the options of one record that were given a value other than their default."""
    return {name: options[name] for name, o in options_of(record).items() if options[name] is not o.default}


def takes_options(record: type, **kinds: Kind) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Make a function check its keywords against a record, and get the defaults of those that are not given.

    `kinds` are for the arguments that the function names itself. `help()` and `inspect.signature` then show
    every keyword of the record.
    """
    options = options_of(record)
    defaults = {name: option.default for name, option in options.items()}
    kinds |= {name: option.kind for name, option in options.items()}

    def check(name: str, value: Any) -> Any:
        if value is None:  # It stands for the default, except that it switches a clip off.
            return None if name == "clip" else defaults.get(name)
        return kinds.get(name, ANY).checked(name, value)

    def decorate(function: Callable[P, R]) -> Callable[P, R]:
        own = inspect.signature(function)
        named = [one for one in own.parameters.values() if one.kind is not one.VAR_KEYWORD]

        @functools.wraps(function)
        def checked(*args: Any, **kwargs: Any) -> R:
            for name in kwargs.keys() - {*options, *(one.name for one in named)}:
                nor_part = f", and no part {name!r} of a preset" if "clip" in options else ""
                known = [*options, *own.parameters]
                raise UsageError(f"there is no option {name!r}{nor_part}. {suggest(name, known)}")
            positional = [*map(check, own.parameters, args), *args[len(own.parameters) :]]
            keywords = defaults | {name: check(name, value) for name, value in kwargs.items()}
            return function(*positional, **keywords)

        added = [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default)
            for name, default in defaults.items()
            if name not in own.parameters
        ]
        rest = list(own.parameters.values())[len(named) :]
        vars(checked)["__signature__"] = own.replace(parameters=[*named, *added, *rest])
        lines = (f"{name}: {option.help}" for name, option in options.items())
        checked.__doc__ = "\n".join([inspect.getdoc(function) or "", "", *lines])
        return checked

    return decorate
