"""Rules that split a run of steps into episodes. docs/reference/layouts.md lists them."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rlstats.aliases import Ints
from rlstats.datasets.description import SHUFFLED
from rlstats.datasets.steps import words_of
from rlstats.describe import evidence
from rlstats.describe.conventions import GivenRoles, names_episodes
from rlstats.errors import RlstatsError, UsageError, suggest
from rlstats.storage.base import Array, Spec, Store

TABLES = ("ends", "lasts", "offsets", "lengths")
# These mark the last episode's end too, unless it is unfinished.
_CLOSING = {"flag", "zeros", "before", "every", "ends", "lasts", "lengths"}
# Whether a row begins an episode, from the value before and its own.
_BEGINS: dict[str, Callable[[NDArray[Any], NDArray[Any]], NDArray[Any]]] = {
    "starts": lambda before, own: own != 0,
    "restarts": lambda before, own: (own == 0) | (own < before),
    "clears": lambda before, own: (before != 0) & (own == 0),
    "ids": lambda before, own: own != before,
}


class Term(NamedTuple):
    kind: str
    argument: str


def parse_rule(rule: str, names: Iterable[str]) -> tuple[Term, ...]:
    terms = []
    for word in words_of(rule, names):
        kind, colon, argument = word.partition(":")
        if kind == "every" and not (re.fullmatch("[0-9]{1,18}", argument) and int(argument)):
            raise UsageError(f"--episode-ends every:N needs a positive number of steps, not {argument!r}.")
        if kind == "leaps" and not re.fullmatch(r".+@[0-9]*\.?[0-9]+(e-?[0-9]+)?", argument):
            raise UsageError(
                f"--episode-ends leaps:FIELD@FACTOR needs a field and a number, not {argument!r}."
            )
        if colon and kind in (*TABLES, *_BEGINS, "zeros", "before", "every", "leaps"):
            terms.append(Term(kind, argument))
        elif word not in ("none", SHUFFLED):
            terms.append(Term("jump", "") if word == "jump" else Term("flag", word))
    return tuple(terms)


def tables_of_ends(rule: str | None, names: Iterable[str]) -> set[str]:
    """Return the fields that a rule reads as tables with one row an episode."""
    return {argument for kind, argument in parse_rule(rule or "none", names) if kind in TABLES}


def marked_ends(
    store: Store, fields: Mapping[str, Array], rule: str, steps: int, rows: range, given: GivenRoles = ()
) -> Ints:
    """Return the exclusive ends that a rule marks within `rows`, a piece of a part of `steps` rows."""
    found = [np.empty(0, np.int64)]
    for kind, key in parse_rule(rule, fields):
        if kind in TABLES:
            found.append(_stored_ends(store, _array(store, fields, key, kind), kind, steps))
        elif kind == "jump":
            found.append(_jumps(store, fields, given))
        elif kind == "leaps":
            name, _, factor = key.rpartition("@")
            moves = evidence.leaps(store, _state(store, fields, name, steps), rows)
            found += [np.flatnonzero(moved > float(factor)) + start + 1 for start, moved in moves]
        elif kind in ("flag", "zeros"):
            values = _column(store, fields, key, steps, rows.start, rows.stop)
            if kind == "flag" and names_episodes(key) and (values > 1).any():
                raise store.fault(
                    fields[key], f"it holds numbers, and no flag. Pass --episode-ends ids:{key}."
                )
            is_set = values != 0
            found.append(np.flatnonzero(is_set if kind == "flag" else ~is_set) + rows.start + 1)
        elif kind == "before":
            first = max(rows.start - 1, 0)
            found.append(np.flatnonzero(_column(store, fields, key, steps, first, rows.stop - 1)) + first + 2)
        elif kind != "every":
            values = _column(store, fields, key, steps, rows.start, min(rows.stop + 1, steps), kind)
            found.append(np.flatnonzero(_BEGINS[kind](values[:-1], values[1:])) + rows.start + 1)
    ends = np.concatenate(found)
    return _distinct(ends[(ends > rows.start) & (ends <= rows.stop)])


def close_episodes(marked: Ints, terms: tuple[Term, ...], steps: int) -> tuple[Ints, bool]:
    """Return all ends of a part, and whether its last episode is finished. An unfinished one is kept."""
    finished = (len(marked) > 0 and marked[-1] == steps) or _CLOSING.isdisjoint(kind for kind, _ in terms)
    ends = _distinct(np.append(marked, steps))
    for limit in (int(argument) for kind, argument in terms if kind == "every" and steps):
        # A step limit counts from the end before, as the environment does.
        starts = np.append(0, ends[:-1])
        cuts = [np.arange(a + limit, b, limit) for a, b in zip(starts, ends, strict=True) if b - a > limit]
        finished = finished or (steps - starts[-1]) % limit == 0
        ends = _distinct(np.concatenate([ends, *cuts]))
    return ends, bool(finished)


def _distinct(rows: Ints) -> Ints:
    """Return the positive numbers in order, each once."""
    rows = np.sort(rows)
    return rows[np.diff(rows, prepend=0) > 0]


def _array(store: Store, fields: Mapping[str, Array], key: str, kind: str = "flag") -> Array:
    if key not in fields:
        raise RlstatsError(
            f"{store.location}: --episode-ends names no field: {key!r}. {suggest(key, fields)}"
        )
    array = fields[key]
    if array.spec.problem:
        raise store.fault(array, f"{array.spec.problem} To do without it, pass --episode-ends none.")
    spec, width = array.spec, math.prod(array.spec.shape[1:])
    if (kind == "ids" and is_text(spec)) or (kind == "offsets" and is_table_of_bounds(spec)):
        return array
    fits = width > 0 if kind in ("flag", "zeros", "before", "starts", "clears") else width == 1
    if not (spec.numeric and fits and (spec.shape or kind in TABLES)):
        raise store.fault(
            array, "it is not one number a row, so it cannot end episodes. Pass another --episode-ends."
        )
    return array


def _column(
    store: Store, fields: Mapping[str, Array], key: str, steps: int, start: int, stop: int, kind: str = "flag"
) -> NDArray[Any]:
    array = _array(store, fields, key, kind)
    if array.spec.shape[0] != steps:
        raise store.fault(
            array,
            f"it has {array.spec.shape[0]:,} rows for {steps:,} steps, so it cannot end episodes. Repair "
            "the file, or pass another --episode-ends (`none` for one episode).",
        )
    values = store.read(array, start, stop).reshape(-1, math.prod(array.spec.shape[1:]))
    if values.dtype.kind == "f" and np.isnan(values).any():
        row = start + int(np.isnan(values).any(axis=1).argmax())
        raise store.fault(
            array, f"row {row} is NaN, so the episode's end is unknown. Pass another --episode-ends."
        )
    # Agents that share their episodes each have a copy of the flag.
    if values.shape[1] > 1 and (differ := (values != values[:, :1]).any(axis=1)).any():
        raise store.fault(
            array,
            f"it is not one number a row, and its columns differ in row {start + int(differ.argmax())}, so "
            "it cannot end episodes. If they are agents, store one flag for all, or pass another "
            "--episode-ends.",
        )
    return values[:, 0]


def is_text(spec: Spec) -> bool:
    return len(spec.shape) == 1 and (spec.content == "text" or spec.dtype.kind in "SU") and not spec.problem


def is_table_of_bounds(spec: Spec) -> bool:
    """Return whether an array could hold each episode's first row and its last, or the one after."""
    return spec.shape[1:] == (2,) and spec.dtype.kind in "iu" and not spec.problem


def are_whole(values: NDArray[Any]) -> bool:
    """Return whether the values are integers, or floats that convert to 64-bit ones exactly."""
    return values.dtype.kind != "f" or bool(
        np.all((abs(values) < np.float64(2**63)) & (values == np.floor(values)))
    )


def ends_listed(table: NDArray[Any], kind: str) -> Ints:
    """Return the exclusive ends that a table of this kind stands for."""
    with np.errstate(invalid="ignore"):  # A table that is not whole is refused where it cuts episodes.
        numbers = (table[:, 0] if table.shape[1:] == (2,) else table.ravel()).astype(np.int64)
    return np.cumsum(numbers) if kind == "lengths" else numbers + (kind == "lasts")


def _stored_ends(store: Store, array: Array, kind: str, steps: int) -> Ints:
    stored = store.read_whole(array)
    ends = ends_listed(stored, kind)
    last = ends[-1] if len(ends) else 0
    if (
        not are_whole(stored)
        or np.any(np.diff(ends, prepend=0) < 0)
        or last > steps
        or (kind == "lengths" and last < steps)
    ):
        cause = (
            f"these lengths do not add up to the {steps:,} steps (their sum is {last})"
            if kind == "lengths"
            else f"these are not ascending {kind} within {steps:,} steps (the last is {last})"
        )
        raise store.fault(array, f"{cause}. Repair the store, or pass --episode-ends none.")
    return ends


def steps_implied(store: Store, fields: Mapping[str, Array], rule: str) -> int | None:
    """Return the number of steps that the rule's own fields imply, for a part whose names tell nothing."""
    lengths = {array.spec.shape[0] for array in fields.values() if array.spec.shape}
    for kind, key in parse_rule(rule, fields):
        if key in fields and fields[key].spec.shape and kind != "offsets":
            array = _array(store, fields, key, kind)
            steps = array.spec.shape[0]
            if kind in TABLES:
                steps = int(ends_listed(store.read_whole(array), kind).max(initial=0))
            if steps in lengths:
                return steps
    return None


def _jumps(store: Store, fields: Mapping[str, Array], given: GivenRoles) -> Ints:
    if not (pairs := evidence.pairs_of_observations(fields, given)):
        raise RlstatsError(
            f"{store.location}: --episode-ends jump needs next observations. Pass another rule."
        )
    return evidence.jumps(store, pairs)


def _state(store: Store, fields: Mapping[str, Array], name: str, steps: int) -> Array:
    if name not in fields or not fields[name].spec.numeric or fields[name].spec.shape[:1] != (steps,):
        raise RlstatsError(
            f"{store.location}: --episode-ends leaps: needs a field of numbers with a row for each step, not "
            f"{name!r}. {suggest(name, fields)}"
        )
    return fields[name]


def owners_numbers(store: Store, fields: Mapping[str, Array], rule: str, ends: Ints) -> Ints | None:
    """Return what the data calls each episode, where one field of ids or one table cuts them."""
    (kind, key), *others = parse_rule(rule, fields) or [Term("", "")]
    if others or not len(ends):
        return None
    if kind in ("ends", "lengths"):  # An empty episode has a number too.
        listed = ends_listed(store.read_whole(fields[key]), kind)
        return listed.searchsorted(ends)
    if kind != "ids" or not fields[key].spec.numeric:
        return None

    def ids_at(rows: list[int]) -> NDArray[Any]:
        return np.concatenate([store.read(fields[key], row, row + 1).ravel() for row in rows])

    starts = [0, *ends[:-1].tolist()]
    are_positions = ids_at([0, starts[-1]]).tolist() == [0, len(ends) - 1]
    return None if are_positions or not are_whole(ids := ids_at(starts)) else ids.astype(np.int64)
