"""The kind of value that each keyword of the public functions takes. A keyword means the same in all of
them.
"""

from __future__ import annotations

import contextlib
import functools
import os
import reprlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, ParamSpec, TypeVar

from rlstats.errors import UsageError
from rlstats.files.location import Location

P = ParamSpec("P")
R = TypeVar("R")


def _is_number(value: Any) -> bool:
    """Or its text, as YAML gives 1e-3."""
    with contextlib.suppress(TypeError, ValueError):
        return not getattr(value, "shape", ()) and isinstance(float(value), float)
    return False


def _are_numbers(value: Any) -> bool:
    return isinstance(value, Iterator) or (isinstance(value, Iterable) and all(map(_is_number, value)))


def _is_place(value: Any) -> bool:
    return isinstance(value, str | os.PathLike | Location)


def _is_stats(value: Any) -> bool:
    return _is_place(value) or hasattr(value, "normalizer")


def _is_text(value: Any) -> bool:
    return isinstance(value, str)


def _texts_by_name(value: Any) -> bool:
    return isinstance(value, Mapping) and all(
        _is_text(one) or (isinstance(one, Sequence) and all(map(_is_text, one))) for one in value.values()
    )


_KINDS: list[tuple[str, Callable[[Any], bool], str]] = [
    (
        "a number",
        _is_number,
        "alpha epsilon temperature top gamma ewma returns_to_go max_value max_shift max_ratio max_clipped",
    ),
    (
        "a whole number",
        lambda value: hasattr(value, "__index__"),
        "row_axes horizon stride image_stride window batch_size n_step",
    ),
    ("a list of numbers", _are_numbers, "dataset_weights"),
    ("True, or levels from 0 to 1", lambda value: _is_number(value) or _are_numbers(value), "quantiles"),
    (
        "text",
        _is_text,
        "by split per nonfinite tail delta_from group_by numbering to trainer actions name format",
    ),
    ("a name, or a dict of names", lambda value: _is_text(value) or _texts_by_name(value), "preset"),
    ("a dict of fields by name", _texts_by_name, "fields"),
    ("a dict", lambda value: isinstance(value, Mapping), "steps goals"),
    (
        "a path, or a dict",
        lambda value: _is_place(value) or isinstance(value, Mapping) or hasattr(value, "answers"),
        "description",
    ),
    ("a path", _is_place, "output file base suspects"),
    ("statistics, or the path of their file", _is_stats, "stats update"),
    ("a function", lambda value: callable(value) or value is False, "transform progress"),
    ("an mpi4py communicator", lambda value: hasattr(value, "Idup") or hasattr(value, "all_gather"), "comm"),
]
_BY_KEYWORD = {name: (kind, holds) for kind, holds, names in _KINDS for name in names.split()}


def check_argument(name: str, value: Any) -> None:
    """Only its kind. Whether the value makes sense is for whoever uses it to say."""
    if value is not None and name in _BY_KEYWORD and not _BY_KEYWORD[name][1](value):
        raise UsageError(f"`{name}` takes {_BY_KEYWORD[name][0]}, not {reprlib.repr(value)}.")


def checks_arguments(function: Callable[P, R]) -> Callable[P, R]:
    positional = function.__code__.co_varnames[: function.__code__.co_argcount]

    @functools.wraps(function)
    def checked(*args: P.args, **kwargs: P.kwargs) -> R:
        for name, value in (*zip(positional, args, strict=False), *kwargs.items()):
            check_argument(name, value)
        texts = [name for name, value in kwargs.items() if isinstance(value, str) and name in _BY_KEYWORD]
        kwargs.update(
            {name: float(str(kwargs[name])) for name in texts if _BY_KEYWORD[name][1] is _is_number}
        )
        return function(*args, **kwargs)

    return checked
