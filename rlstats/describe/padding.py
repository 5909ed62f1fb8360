"""Rows that are no data: the unfilled end of a buffer, and what fills up short episodes."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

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


class Tails(NamedTuple):
    """What the end flags say about the last rows of some runs, which look like padding."""

    steps: Ints
    """Of each run. They include the first such row if its flag is the one that ends the episode."""
    show_padding: bool
    """Whether some follow a flag or are several. One row of zeros may well be a step."""
    lead_to_a_flag: bool

    @classmethod
    def of(cls, marks: Flags, filled: Ints) -> Tails:
        """Judge flags shaped (run, step), where the rows of each run look like padding from `filled` on."""
        spare, runs, marks = marks.shape[1] - filled, np.arange(len(marks)), np.pad(marks, ((0, 0), (2, 2)))
        before, first, second = (marks[runs, filled + by] for by in (1, 2, 3))
        is_a_step = (filled > 0) & (spare > 1) & first & ~before & ~second
        # Some writers set the flag throughout the padding, and then it says nothing on a last row.
        are_ends = ~(before | marks[:, -4])[(spare > 0) & marks[:, -3]]
        return cls(
            filled + is_a_step, bool((spare + before > 1).any()), bool(len(are_ends) and are_ends.all())
        )

    def are_padding(self, last_row: NDArray[Any], is_expected: bool = False) -> bool:
        """Return whether none can be steps. Padding is expected where like runs plainly have it."""
        is_shown = self.show_padding or is_expected
        return bool(np.isnan(last_row).any()) or (is_shown and not self.lead_to_a_flag)


def ask_about(rule: str, doubt: str) -> Question:
    return Question(doubt, [{"padding": rule}, {"padding": "none"}], spoils_rows=True)


def named_array(store: Store, fields: Mapping[str, Array], rule: str) -> Array:
    name = rule.partition(":")[2]
    if name not in fields or not fields[name].spec.numeric:
        raise RlstatsError(
            f"{store.location}: --padding {rule} names no field of numbers. {suggest(name, fields)}"
        )
    return fields[name]


def without_tail(
    store: Store,
    fields: Mapping[str, Array],
    given: GivenRoles,
    stated: str | None,
    is_expected: bool = False,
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
            rows, verdict = _shown_rows(arrays, readable, is_expected)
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
        return int(_tail(arrays, _filled_rows(arrays, readable, rule)).steps[0])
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


def _tail(arrays: FlatArrays, filled: int) -> Tails:
    marks, first = np.zeros(arrays.steps, bool), max(filled - 1, 0)
    for name, array in arrays.fields.items() if filled < arrays.steps else ():
        is_a_flag = signal_of(name, arrays.given) in ("terminal", "timeout", "done", "last")
        if is_a_flag and _is_readable(array) and arrays.lengths[name] == arrays.steps:
            marks[first:] |= ~is_blank(table(arrays.store, array, first, arrays.steps))
    return Tails.of(marks[None], np.array([filled]))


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


def _shown_rows(
    arrays: FlatArrays, readable: Sequence[Array], is_expected: bool
) -> tuple[int, Fact | Question]:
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
    if not blank.any() and (state.spec.dtype.kind == "f" or steps - filled > 1 or is_expected):
        if (tails := _tail(arrays, filled)).are_padding(table(store, state, steps - 1, steps), is_expected):
            return int(tails.steps[0]), Fact("zeros", f"{tail}, and no observation before them is", True)
        doubt += "they may as well be how the episode ends"
    else:
        longest_run = int(np.diff(np.flatnonzero(np.r_[True, ~blank, True])).max()) - 1
        if steps - filled <= max(2 * longest_run, 1):
            return steps, Fact("none", "blank rows occur among the steps too")
        doubt += "some observations before them are too"
    return steps, ask_about("zeros", doubt)
