"""The arrays of a flat store: how many steps they hold, and where they propose that episodes end."""

from __future__ import annotations

import collections
import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rlstats.aliases import Ints
from rlstats.datasets.dataset import CORE_ROLES
from rlstats.datasets.description import SHUFFLED
from rlstats.describe import evidence
from rlstats.describe.boundaries import (
    TABLES,
    are_whole,
    ends_listed,
    is_table_of_bounds,
    is_text,
    marked_ends,
    parse_rule,
)
from rlstats.describe.conventions import (
    BUFFER_SIZES,
    GivenRoles,
    given_role,
    hints_in,
    likely_role,
    names_episodes,
    role_of,
    signal_of,
    speaks_of_episodes,
)
from rlstats.errors import RlstatsError
from rlstats.storage.base import Array, Spec, Store

D4RL_STATIC = ("metadata/", "virtual/")
_MANY_ROWS = 8


def usual_length(lengths: Sequence[int]) -> int:
    """Return the commonest. Settings and values of whole episodes are far shorter, and have no vote."""
    longest = max(lengths)
    counts = collections.Counter(n for n in lengths if n > 1 or longest < _MANY_ROWS)
    return min(counts, key=lambda n: (-counts[n], 2 * n < longest, n))


def is_column(spec: Spec, row_axes: int = 1) -> bool:
    """Return whether an array has one readable number a row."""
    return spec.numeric and not spec.problem and bool(spec.shape) and math.prod(spec.shape[row_axes:]) == 1


class FlatArrays:
    def __init__(self, store: Store, fields: Mapping[str, Array], given: GivenRoles) -> None:
        self.store, self.given = store, given
        self.roles = {name: role_of(name, given) for name in fields}
        self.fields = {
            name: array
            for name, array in fields.items()
            if array.spec.shape and not name.startswith(D4RL_STATIC) and self.roles[name] != "metadata"
        }
        self.lengths = {name: array.spec.shape[0] for name, array in self.fields.items()}
        self.core = [name for name in self.fields if self.roles[name] in CORE_ROLES]
        self._stepping = self._lengths_of("action", "reward")
        self.steps = self._count_steps()
        self.per_step = {
            name: array
            for name, array in fields.items()
            if array.spec.problem or 2 * self.lengths.get(name, 0) > self.steps
        }
        """Or meant to be. Whatever is far shorter is a table of episodes."""
        self.settings = {
            name: array
            for name, array in fields.items()
            if array.spec.shape in ((), (1,)) and array.spec.numeric and not array.spec.problem
        }
        self._all = fields
        self.marked, self.ends = functools.cache(self._marked), functools.cache(self._ends)

    def _lengths_of(self, *roles: str) -> list[int]:
        return [length for name, length in self.lengths.items() if self.roles[name] in roles]

    def _count_steps(self) -> int:
        """Count the steps by the actions and rewards, since observations may have more rows."""
        if self._stepping:
            return usual_length(self._stepping + [n for n in self._lengths_of("flag") if n in self._stepping])
        longest = max(self.lengths.values(), default=0)
        long = [length for length in self.lengths.values() if 2 * length > longest]
        # A goal or a start pose may lie among the observations, and a point cloud beside them.
        likely = [n for name, n in self.lengths.items() if likely_role(name, self.given) in CORE_ROLES]
        known = self._lengths_of(*CORE_ROLES) or likely
        return min([n for n in known if 2 * n > max(known)] or long, default=0)

    @property
    def has_final_row(self) -> bool:
        return bool(self._stepping) and self.steps > 1 and self.steps + 1 in self.lengths.values()

    @property
    def has_uneven_lengths(self) -> bool:
        return any(self.lengths[name] != self.steps for name in self.core if name in self.per_step)

    def column(self, name: str, rows: int | None = None) -> NDArray[Any]:
        """Return the first values of a column, or all."""
        return self.store.read(self.fields[name], 0, min(self.lengths[name], rows or self.steps)).ravel()

    def _marked(self, rule: str) -> Ints:
        return marked_ends(self.store, self._all, rule, self.steps, range(self.steps), self.given)

    def _ends(self, rule: str) -> frozenset[int]:
        return frozenset([*self.marked(rule).tolist(), self.steps])

    def unexplained(self, rule: str) -> list[str]:
        """Return the arrays that should have a row a step, but whose lengths the rule does not explain."""
        odd = self._out_of_step()
        markers = {term.argument for term in parse_rule(rule, self._all) if term.kind not in TABLES}
        if not odd or not markers.isdisjoint(odd):
            return odd
        episodes = len(self.ends(rule))
        return [name for name in odd if not self.is_explained(name, episodes)]

    def is_explained(self, name: str, episodes: int) -> bool:
        length, role = self.lengths[name], self.roles[name]
        if length in (self.steps + episodes, self.steps + 1) and role in (None, "observation", "info"):
            return True
        return length == self.steps or (length == episodes and role not in ("observation", "action"))

    def _out_of_step(self) -> list[str]:
        known = [name for name in self.fields if name in self.core or signal_of(name, self.given)]
        filled = {self.roles[name] for name in known if name in self.per_step}

        def is_aside(name: str) -> bool:
            """Return whether it is short and others of its role are not, as `obs/goal` beside `obs/pos`."""
            return bool(self.core) and name not in self.per_step and self.roles[name] in filled

        return [
            name
            for name in known
            if self.lengths[name] != self.steps and not self.fields[name].spec.problem and not is_aside(name)
        ]

    @functools.cached_property
    def state(self) -> str | None:
        return evidence.state_among(self.fields, self.steps, self.given)

    @functools.cached_property
    def pairs(self) -> list[evidence.Pair]:
        at_steps = {name: array for name, array in self.fields.items() if self.lengths[name] == self.steps}
        return evidence.pairs_of_observations(at_steps, self.given)

    def motion_at(self, ends: frozenset[int]) -> evidence.Motion | None:
        """Return how the state moves over these ends and between them, if there is a state."""
        rows = np.array(sorted(ends), np.int64)
        return evidence.motion_at(self.store, self.fields[self.state], rows) if self.state else None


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
    if "done" in signals.values():
        signals = {name: own for name, own in signals.items() if "/" not in name.removeprefix("next/")}
    ends = sorted("zeros:" * (own == "alive") + name for name, own in signals.items() if own != "start")
    return "+".join(ends or [f"starts:{name}" for name in signals]) or "none"


def flags_within(fields: Mapping[str, Array], given: GivenRoles, steps: int) -> str | None:
    """Return the rule of a group's flags, which may cut it further: it could be a worker's whole log."""
    rule = flag_rule(fields, given)
    flags = [fields[term.argument].spec for term in parse_rule(rule, fields)]
    return rule if flags and all(is_column(flag) and flag.shape[0] == steps for flag in flags) else None


def proposed_rules(arrays: FlatArrays, by_flags: str) -> Iterator[Split]:
    """Yield the rules that arrays propose. Beside the usual flags, only columns named as markers count."""
    taken = {*arrays.core, *(term.argument for term in parse_rule(by_flags, arrays.fields))}
    for name, (_, spec, _) in arrays.fields.items():
        if name in taken or given_role(name, arrays.given) or signal_of(name) == "timeout":
            continue
        has_a_say = by_flags == "none" or hints_in(name) & {"episode", "clock"}
        if is_table(arrays, name):
            yield from _from_table(arrays, name)
        elif has_a_say and is_column(spec) and spec.shape[0] == arrays.steps > 2:
            try:
                yield from _from_column(arrays, name)
            except RlstatsError:  # Whoever reads the column will say so, and it can be excluded.
                if hints_in(name) & {"episode", "clock", "start", "end"}:
                    raise
        elif names_episodes(name) and is_text(spec) and spec.shape == (arrays.steps,):
            yield from _from_ids(name, np.unique(arrays.column(name), return_inverse=True)[1])


def is_table(arrays: FlatArrays, name: str) -> bool:
    """Return whether an array could have one row an episode."""
    spec, named = arrays.fields[name].spec, speaks_of_episodes(name)
    short = name not in arrays.per_step or (named and spec.shape[0] < arrays.steps)
    shaped = is_column(spec) or (named and is_table_of_bounds(spec))
    holds_rows = spec.dtype.kind != "b" and name not in BUFFER_SIZES
    return short and shaped and holds_rows and 0 < spec.shape[0] <= _LONGEST_TABLE


def _from_table(arrays: FlatArrays, name: str) -> Iterator[Split]:
    table, steps = arrays.store.read_whole(arrays.fields[name]), arrays.steps
    if not are_whole(table) or table.min() < 0 or table.max() > steps:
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
            # One number, such as a `start_frame`, is more likely a setting of the recording than a table.
            named &= len(ends) > 1 or not ends[0]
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
    # The first rows rule out most columns of floats.
    if not are_whole(arrays.column(name, 64)) or not are_whole(values := arrays.column(name)):
        return
    values, hints = values.astype(np.int8 if values.dtype.kind == "b" else np.int64), hints_in(name)
    if name == "step_type" or _counts_steps(values):
        is_a_clock = "clock" in hints and speaks_of_episodes(name)
        yield Split(f"restarts:{name}", is_a_clock or name == "step_type")
    elif names_episodes(name) and (values.max() > 1 or _are_ids(values)):
        yield from _from_ids(name, values)
    elif set(np.unique(values).tolist()) == {0, 1}:
        yield from _from_flags(arrays, name, values != 0)
    elif arrays.fields[name].spec.dtype.kind in "iu" and _counts_episodes(values, "episode" in hints):
        yield Split(f"ids:{name}", False)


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
    counts_up = first in (0, 1) and values.max() > first + 1 and np.all(restarts | (changes == 1))
    return bool(counts_up and restarts.any())


def _are_ids(values: NDArray[Any]) -> bool:
    """Return whether each value has one run of several rows. A ring buffer has one value at both ends."""
    runs = values[np.append(0, np.flatnonzero(np.diff(values)) + 1)]
    return len(np.unique(runs)) >= len(runs) - (runs[0] == runs[-1]) and 2 * len(runs) <= len(values)


def _counts_episodes(values: NDArray[Any], in_any_order: bool) -> bool:
    rises_by_one = values[0] in (0, 1) and np.isin(np.diff(values), (0, 1)).all()
    return bool((in_any_order or rises_by_one) and np.ptp(values) > 1 and _are_ids(values))


def _from_flags(arrays: FlatArrays, name: str, is_set: NDArray[np.bool_]) -> Iterator[Split]:
    hints, closes = hints_in(name), is_set[-1]
    if "negation" in hints or "mask" in hints:
        # `not_done` is named as a marker, and `not_grasping` is not.
        named = "mask" not in hints and not hints.isdisjoint(("terminal", "timeout", "end"))
        if named or "terminal" in hints or (_stand_alone(~is_set) and not closes):
            yield Split(f"zeros:{name}", named)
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
