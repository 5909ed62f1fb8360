"""The rules that the arrays of a flat store propose: tables of episodes, and columns that mark them."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rlstats.aliases import Ints
from rlstats.datasets.description import SHUFFLED
from rlstats.describe.boundaries import ends_listed, is_table_of_bounds, is_text, parse_rule
from rlstats.describe.conventions import BUFFER_SIZES
from rlstats.describe.flat_arrays import FlatArrays, is_column
from rlstats.describe.roles import (
    GivenRoles,
    given_role,
    hints_in,
    likely_role,
    signal_of,
    speaks_of_episodes,
)
from rlstats.storage.base import Array

_LONGEST_TABLE = 1 << 26
_TABLE_HINTS = {
    "lengths": {"length"},
    "offsets": {"start"},
    "ends": {"end", "start", "terminal"},
    "lasts": {"end", "terminal"},
}


class Split(NamedTuple):
    rule: str
    named: bool
    """Whether the name of its field agrees with what the values say."""


def flag_rule(fields: Mapping[str, Array], given: GivenRoles = ()) -> str:
    """Return the rule that the flags with the usual names make.

    A scalar such as `timeout = 1000` is no flag.
    """
    signals = {
        name: signal
        for name, (_, spec, _) in fields.items()
        if (spec.shape or spec.problem)
        and not name.startswith("next.")
        and (signal := signal_of(name, given))
    }
    # Gym's `done` is set wherever the flag among its infos is.
    signals = {
        name: own
        for name, own in signals.items()
        if "/" not in name.removeprefix("next/") or "done" not in signals.values()
    }
    ends = sorted("zeros:" * (own == "alive") + name for name, own in signals.items() if own != "start")
    return "+".join(ends or [f"starts:{name}" for name in signals]) or "none"


def flags_within(fields: Mapping[str, Array], given: GivenRoles, steps: int) -> str | None:
    """Return the rule of a group's flags, which may cut it further: it could be a worker's whole log."""
    rule = flag_rule(fields, given)
    flags = [fields[term.argument].spec for term in parse_rule(rule)]
    return rule if flags and all(is_column(flag) and flag.shape[0] == steps for flag in flags) else None


def proposed_splits(arrays: FlatArrays, by_flags: str) -> Iterator[Split]:
    """Yield the rules that arrays propose. Beside the usual flags, only columns named as markers count."""
    taken = {*arrays.core, *(term.argument for term in parse_rule(by_flags))}
    for name, (_, spec, _) in arrays.fields.items():
        if name in taken or given_role(name, arrays.given):
            continue
        if signal_of(name, arrays.given) == "timeout":
            continue
        has_a_say = by_flags == "none" or hints_in(name) & {"episode", "clock"}
        if is_table(arrays, name):
            yield from _from_table(arrays, name)
        elif has_a_say and is_column(spec) and spec.shape[0] == arrays.steps > 2:
            yield from _from_column(arrays, name)
        elif _is_named_as_an_id(name) and is_text(spec) and spec.shape == (arrays.steps,):
            yield from _from_ids(name, np.unique(arrays.column(name), return_inverse=True)[1])


def is_table(arrays: FlatArrays, name: str) -> bool:
    """Return whether an array could have one row an episode."""
    spec, named = arrays.fields[name].spec, speaks_of_episodes(name)
    short = name not in arrays.per_step or (named and spec.shape[0] < arrays.steps)
    shaped = is_column(spec) or (named and is_table_of_bounds(spec))
    return (
        short
        and shaped
        and spec.dtype.kind != "b"
        and name not in BUFFER_SIZES
        and 0 < spec.shape[0] <= _LONGEST_TABLE
    )


def _are_whole(values: NDArray[Any]) -> bool:
    return bool(np.all(np.isfinite(values) & (values == np.floor(values))))


def _from_table(arrays: FlatArrays, name: str) -> Iterator[Split]:
    table, steps = arrays.store.read_whole(arrays.fields[name]), arrays.steps
    if not _are_whole(table) or table.min() < 0 or table.max() > steps:
        return
    if is_table_of_bounds(arrays.fields[name].spec):
        firsts, lasts = table.astype(np.int64).T
        if not firsts[0] and set((np.append(firsts[1:], steps) - lasts).tolist()) in ({0}, {1}):
            yield Split(f"offsets:{name}", True)
        return
    for kind, words in _TABLE_HINTS.items():
        ends, named = ends_listed(table, kind), bool(hints_in(name) & words) and speaks_of_episodes(name)
        # Only a table's name can vouch for an empty episode.
        if np.any(np.diff(ends) < (0 if named else 1)):
            continue
        if kind == "offsets":
            fits = _are_offsets(arrays, ends, named)
        else:
            fits = ends[-1] == steps and (named or len(ends) > 1) and (ends[0] > 0 or kind == "lengths")
        if fits:
            yield Split(f"{kind}:{name}", named)


def _are_offsets(arrays: FlatArrays, offsets: Ints, named: bool) -> bool:
    """Return whether ascending numbers are episodes' first rows, by their name or by what they explain."""
    steps, from_zero = arrays.steps, offsets[0] == 0
    if offsets[-1] == steps and not from_zero:
        return False
    gaps = np.diff(offsets[offsets > 0], prepend=0)
    if named or not len(gaps):
        return named
    explains_finals = steps + len(gaps) + 1 in arrays.lengths.values()
    covers_the_steps = from_zero and gaps.max() > 1 and steps - offsets[-1] <= 4 * gaps.max()
    return bool(explains_finals or covers_the_steps)


def _from_column(arrays: FlatArrays, name: str) -> Iterator[Split]:
    if name.lower() in ("time", "times", "timestamp", "timestamps"):
        times = arrays.column(name)
        if times[0] == 0 and {*times[1:][times[1:] <= times[:-1]].tolist()} == {0}:
            yield Split(f"restarts:{name}", True)
            return
    if not _are_whole(arrays.column(name, 64)):  # Most columns of floats end here.
        return
    values, hints = arrays.column(name), hints_in(name)
    if not _are_whole(values):
        return
    values = values.astype(np.int8 if values.dtype.kind == "b" else np.int64)
    if name == "step_type" or _counts_steps(values):
        yield Split(
            f"restarts:{name}", name == "step_type" or ("clock" in hints and speaks_of_episodes(name))
        )
    elif (
        "episode" in hints
        and not hints & {"start", "end", "length", "terminal", "reward"}
        and _are_ids(values)
    ):
        yield Split(f"ids:{name}", True)
    elif _is_named_as_an_id(name) and values.max() > 1:
        yield from _from_ids(name, values)
    elif set(np.unique(values).tolist()) == {0, 1}:
        yield from _from_flags(arrays, name, values != 0)
    elif arrays.fields[name].spec.dtype.kind in "iu" and _counts_episodes(values):
        yield Split(f"ids:{name}", False)


def _is_named_as_an_id(name: str) -> bool:
    return bool(re.fullmatch(r"(?i)(.*/)?(episode|eps?|traj|trajectory|demo)_?(ids?|idx|index|name)?", name))


def _from_ids(name: str, ids: NDArray[Any]) -> Iterator[Split]:
    """Propose the ids' runs as episodes. Ids that recur and change on most rows show interleaved steps."""
    if _are_ids(ids):
        yield Split(f"ids:{name}", True)
    elif 2 * len(np.unique(ids)) <= len(ids) < 2 * np.count_nonzero(np.diff(ids)):
        yield Split(SHUFFLED, True)


def _counts_steps(values: NDArray[Any]) -> bool:
    """Return whether the values count up from 0 or 1, again and again."""
    first, changes = values[0], np.diff(values)
    restarts = (values[1:] == first) & ((changes < 0) | (first == 0))
    return bool(
        first in (0, 1) and values.max() > first + 1 and restarts.any() and np.all(restarts | (changes == 1))
    )


def _are_ids(values: NDArray[Any]) -> bool:
    """Return whether each value has one run of several rows. A ring buffer has one value at both ends."""
    runs = values[np.append(0, np.flatnonzero(np.diff(values)) + 1)]
    return len(np.unique(runs)) >= len(runs) - (runs[0] == runs[-1]) and 2 * len(runs) <= len(values)


def _counts_episodes(values: NDArray[Any]) -> bool:
    rises_by_one = values[0] in (0, 1) and np.isin(np.diff(values), (0, 1)).all()
    return bool(rises_by_one and values[-1] > values[0] + 1 and _are_ids(values))


def _from_flags(arrays: FlatArrays, name: str, is_set: NDArray[np.bool_]) -> Iterator[Split]:
    hints, steps = hints_in(name), arrays.steps
    closes = bool(arrays.store.read(arrays.fields[name], steps - 1, steps).any())
    if "negation" in hints or "mask" in hints:
        if hints & {"terminal", "negation"} or (_stand_alone(~is_set) and not closes):
            yield Split(f"zeros:{name}", "mask" not in hints)
    elif _is_named_as_an_end(arrays, name):
        # Terminations and truncations end episodes together.
        yield Split("+".join(other for other in arrays.fields if _is_named_as_an_end(arrays, other)), True)
    elif "start" in hints and speaks_of_episodes(name) and is_set[0]:
        yield Split(f"starts:{name}", True)
    elif _stand_alone(is_set) and not arrays.roles[name]:
        if closes:
            yield Split(name, False)
        if is_set[0]:
            yield Split(f"starts:{name}", False)


def _stand_alone(is_set: NDArray[np.bool_]) -> bool:
    """Return whether set rows are mostly single, as boundaries are. A gripper or a contact stays set."""
    count, in_runs = np.count_nonzero(is_set), np.count_nonzero(is_set[1:] & is_set[:-1])
    return bool(1 < count <= len(is_set) / 2 and 3 * in_runs <= count)


def _is_named_as_an_end(arrays: FlatArrays, name: str) -> bool:
    hints, spec, group = hints_in(name), arrays.fields[name].spec, name.rpartition("/")[0]
    named = hints & {"terminal", "timeout"} or ("end" in hints and speaks_of_episodes(name))
    if not named or hints & {"negation", "mask"} or not is_column(spec) or spec.shape[0] != arrays.steps:
        return False
    # `infos/done` is some part's own.
    beside_actions = not group or any(
        other.rpartition("/")[0] == group and likely_role(other, arrays.given) == "action"
        for other in arrays.fields
    )
    return beside_actions and bool(np.isin(arrays.column(name), (0, 1)).all())
