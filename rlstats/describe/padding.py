"""Rows that are no data: the unfilled end of a buffer, and what fills up short episodes."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rlstats.aliases import Flags, Floats, Ints
from rlstats.datasets.dataset import CORE_ROLES
from rlstats.datasets.description import Fact, Question
from rlstats.datasets.views import Cropped, is_blank
from rlstats.describe.conventions import (
    BUFFER_POINTERS,
    BUFFER_SIZES,
    GivenRoles,
    likely_role,
    role_by_name,
    signal_of,
)
from rlstats.describe.evidence import block_rows, remembered, table
from rlstats.describe.like_files import judged
from rlstats.describe.markers import FlatArrays
from rlstats.errors import RlstatsError, suggest
from rlstats.storage.base import Array, Run, Store

BY_VALUES = ("zeros", "constant", "repeats", "value")
NO_PADDING = Fact("none", "the last rows hold data")
Filler = Callable[[NDArray[Any]], Flags]
"""From rows shaped (..., step, column) to whether each is padding."""


def filler(rule: str) -> Filler:
    """Return the test of a rule that goes by values. A blank row passes all of them."""
    kind, _, number = rule.partition(":")

    def is_filler(values: NDArray[Any]) -> Flags:
        fills = is_blank(values)
        if kind == "repeats":
            fills[..., 1:] |= (values[..., 1:, :] == values[..., :-1, :]).all(axis=-1)
        elif kind == "constant":
            fills |= (values == values[..., :1]).all(axis=-1)
        elif kind == "value":
            fills |= (values == float(number)).all(axis=-1)
        return fills

    return is_filler


def before_filler(fills: Flags) -> Ints:
    """Return how many steps come before the last run of padding, along the last axis."""
    return np.asarray(fills.shape[-1] - np.logical_and.accumulate(fills[..., ::-1], axis=-1).sum(axis=-1))


def named_array(store: Store, fields: Mapping[str, Array], rule: str) -> Array:
    name = rule.partition(":")[2]
    if name not in fields or not fields[name].spec.numeric:
        raise RlstatsError(
            f"{store.location}: --padding {rule} names no field of numbers. {suggest(name, fields)}"
        )
    return fields[name]


def without_tail(
    store: Store, fields: Mapping[str, Array], given: GivenRoles, stated: str | None
) -> tuple[Mapping[str, Array], Fact | Question]:
    """Return flat arrays as views that stop where their rows were never filled, and why."""
    if stated == "none" or (not stated and _ends_with_a_step(store, fields)):
        return fields, Fact(stated) if stated else NO_PADDING
    arrays = FlatArrays(store, fields, given)
    own = {
        name: array
        for name, array in arrays.fields.items()
        if array.spec.shape[0] in (arrays.steps, arrays.steps + 1)
    }
    usable = {name: array for name, array in own.items() if _is_readable(array)}
    # Other arrays may have been made with ones, as masks and priorities are.
    telling = [array for name, array in usable.items() if likely_role(name, given) in CORE_ROLES]
    readable = sorted(telling or usable.values(), key=lambda array: array.spec.nbytes)
    verdict: Fact | Question = Fact(stated) if stated else NO_PADDING
    rows = arrays.steps
    if stated:
        rows = _stated_rows(arrays, fields, readable, stated)
    elif readable:
        with contextlib.suppress(RlstatsError):  # Whoever reads the damaged values will say so.
            rows, verdict = _shown_rows(arrays, readable)
    if rows == arrays.steps:
        return fields, verdict

    def cropped(array: Array) -> Array:
        kept = rows + array.spec.shape[0] - arrays.steps
        return Array(
            array.path, array.spec._replace(shape=(kept, *array.spec.shape[1:])), Cropped(array, kept)
        )

    return {name: cropped(array) if name in own else array for name, array in fields.items()}, verdict


def _is_readable(array: Array) -> bool:
    return bool(array.spec.numeric and array.spec.shape and array.spec.nbytes and not array.spec.problem)


def last_step(fields: Mapping[str, Array]) -> Run | None:
    """Return the last row of the rewards, or else of the actions. Reading it settles most files."""
    for name in _first_to_ask(tuple(fields))[:1]:
        if _is_readable(array := fields[name]) and (rows := array.spec.shape[0]) > 1:
            return array, rows - 1, rows
    return None


def _ends_with_a_step(store: Store, fields: Mapping[str, Array]) -> bool:
    with contextlib.suppress(RlstatsError):
        if run := last_step(fields):
            return judged(store, run, lambda row: not is_blank(row.ravel()))
    return False


@functools.lru_cache(maxsize=64)
def _first_to_ask(names: tuple[str, ...]) -> list[str]:
    if any(name.lstrip("_") in (*BUFFER_SIZES, *BUFFER_POINTERS) for name in names):
        return []
    return [name for role in ("reward", "action") for name in names if role_by_name(name) == role]


def _stated_rows(
    arrays: FlatArrays, fields: Mapping[str, Array], readable: Sequence[Array], rule: str
) -> int:
    kind, steps = rule.partition(":")[0], arrays.steps
    if kind in BY_VALUES:
        return _with_flagged_row(arrays, _filled_rows(arrays, readable, rule))
    if kind == "leading":
        raise RlstatsError(f"{arrays.store.location}: --padding leading is for the layout episode-axis.")
    values = np.atleast_1d(arrays.store.read_whole(named_array(arrays.store, fields, rule)))
    is_set = values.reshape(len(values), -1) != 0
    if kind == "after":  # The flag may stay set throughout the padding.
        rises = np.flatnonzero(np.diff(is_set.any(axis=1), prepend=0) > 0)
        return int(rises[-1]) + 1 if len(rises) else steps
    rows = values.sum() if kind == "lengths" else before_filler(~is_set.any(axis=1))
    if not 0 < rows <= steps or (kind == "mask" and not is_set[:rows].all()):
        raise RlstatsError(
            f"{arrays.store.location}: --padding {rule} does not give one run of steps at the start of its "
            f"{steps:,} rows. Name another rule."
        )
    return int(rows)


def _end_marks(arrays: FlatArrays, first: int) -> list[bool]:
    """Return whether an end flag is set in each row from `first` on."""
    marks = np.zeros(arrays.steps - first, bool)
    for name, array in arrays.fields.items():
        is_a_flag = signal_of(name, arrays.given) in ("terminal", "timeout", "done", "last")
        if is_a_flag and _is_readable(array) and arrays.lengths[name] == arrays.steps:
            marks |= ~is_blank(table(arrays.store, array, first, arrays.steps))
    return list(marks)


def _with_flagged_row(arrays: FlatArrays, filled: int) -> int:
    """Count in the first row that looks like padding, if its flag is the one that ends the episode."""
    return filled + (0 < filled < arrays.steps and _end_marks(arrays, filled - 1)[:3] == [False, True, False])


def _filled_rows(arrays: FlatArrays, readable: Sequence[Array], rule: str) -> int:
    """Return the steps up to the last that is not padding in some array. Most files take one small read."""
    store, steps, is_filler = arrays.store, arrays.steps, filler(rule)
    for array in readable:
        rows = array.spec.shape[0]
        last = array, max(rows - 1 - (rule == "repeats"), 0), rows
        if not judged(store, last, lambda values: bool(is_filler(values.reshape(len(values), -1))[-1])):
            return steps

    def find() -> Floats:
        filled = 0
        for array in readable:
            spare, height = array.spec.shape[0] - steps, block_rows(array.spec)
            for top in reversed(range(filled // height * height, array.spec.shape[0], height)):
                first = max(top - 1, 0)
                kept = first + int(before_filler(is_filler(table(store, array, first, top + height))))
                if kept > top:
                    filled = max(filled, kept - spare)
                    break
        return np.array([float(filled)])

    return int(remembered(store, readable, f"rows before {rule}", find)[0])


def _shown_rows(arrays: FlatArrays, readable: Sequence[Array]) -> tuple[int, Fact | Question]:
    store, steps = arrays.store, arrays.steps
    counters = {
        name: value
        for name, array in arrays.settings.items()
        if name.lstrip("_") in (*BUFFER_SIZES, *BUFFER_POINTERS)
        if type(value := store.read_whole(array).item()) is int and 0 < value < steps
    }
    observed = [a for name, a in arrays.fields.items() if likely_role(name, arrays.given) == "observation"]
    states = [array for array in readable if any(array is other for other in observed)]
    if not counters and not states:
        return steps, NO_PADDING
    filled = _filled_rows(arrays, readable, "zeros")
    for name, size in counters.items():
        # A buffer that was made with `np.empty` has anything in its tail, but its size and pointer agree.
        agrees = name.lstrip("_") in BUFFER_SIZES and sum(size == other for other in counters.values()) > 1
        if agrees or 0 < filled <= size:
            return size, Fact(
                f"lengths:{name}", f"{name} says that {size:,} of {steps:,} rows are filled", True
            )
    if filled in (0, steps) or not states:
        return steps, NO_PADDING
    tail = f"the last {steps - filled:,} of {steps:,} rows are all 0 or NaN"
    state = states[-1]
    tops = range(0, filled, block_rows(state.spec))
    blank = np.concatenate([is_blank(table(store, state, top, min(top + tops.step, filled))) for top in tops])
    doubt = f"{tail}, as in a buffer that was never filled, but "
    if not blank.any() and (state.spec.dtype.kind == "f" or steps - filled > 1):
        marks, has_nan = _end_marks(arrays, filled - 1), np.isnan(table(store, state, steps - 1, steps)).any()
        # One row of zeros may well be a step, and so may rows that lead up to the episode's flag.
        if marks[0] or has_nan or (len(marks) > 2 and marks[-2:] != [False, True]):
            because = f"{tail}, and no observation before them is"
            return _with_flagged_row(arrays, filled), Fact("zeros", because, True)
        doubt += "they may as well be how the episode ends"
    else:
        longest_run = int(np.diff(np.flatnonzero(np.r_[True, ~blank, True])).max()) - 1
        if steps - filled <= max(2 * longest_run, 1):
            return steps, Fact("none", "blank rows occur among the steps too")
        doubt += "some observations before them are too"
    return steps, Question(doubt, [{"padding": "zeros"}, {"padding": "none"}], spoils_rows=True)
