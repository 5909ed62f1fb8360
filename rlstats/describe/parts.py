"""List the parts of one store, count their steps, and cut them into episodes."""

from __future__ import annotations

import collections
import dataclasses
import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple, overload

import numpy as np

from rlstats.aliases import Ints
from rlstats.datasets.dataset import CORE_ROLES, Layout, Part
from rlstats.datasets.description import Description, Fact, Guess, Question
from rlstats.datasets.views import ViewStore
from rlstats.describe import layouts
from rlstats.describe.boundaries import (
    close_episodes,
    marked_ends,
    owners_numbers,
    parse_rule,
    steps_implied,
    tables_of_ends,
)
from rlstats.describe.conventions import GivenRoles, likely_role, role_of
from rlstats.describe.layouts.episode_axis import FOLDED
from rlstats.describe.layouts.patterns import GroupedLayout
from rlstats.describe.layouts.step_files import STEP_FILES
from rlstats.describe.markers import flags_within, usual_length
from rlstats.describe.padding import NO_PADDING, last_step, without_tail
from rlstats.storage.base import Array, Store
from rlstats.storage.columns import ArrayColumn, lengths_of
from rlstats.tuning import TUNING

_SAMPLED_GROUPS = 64
# A shape costs a file nothing to declare, and a plan grows with it.
MAX_ARRAY_BYTES = 10**14


class ListedPart(NamedTuple):
    name: str
    fields: tuple[str, ...]
    arrays: tuple[Array, ...]
    steps: int
    rule: str | None = None
    ends: Ints | None = None
    """None if the part is one episode."""
    unfinished: tuple[int, ...] = ()
    """The ends at which the recording stops within an episode."""
    numbers: Ints | None = None
    """What the data calls its episodes, if that may differ from their positions."""
    padding: Fact | Question | None = None
    """Why the arrays of a group are cut short, or may need to be."""


@dataclasses.dataclass(frozen=True, eq=False)
class PartTable(Sequence[ListedPart]):
    """Groups that are one episode each and have the same fields, held without an object for each."""

    names: list[str]
    fields: tuple[str, ...]
    columns: list[ArrayColumn]
    steps: Ints

    def __len__(self) -> int:
        return len(self.names)

    @overload
    def __getitem__(self, index: int) -> ListedPart: ...
    @overload
    def __getitem__(self, index: slice) -> list[ListedPart]: ...
    def __getitem__(self, index: int | slice) -> ListedPart | list[ListedPart]:
        if isinstance(index, slice):
            return [self[number] for number in range(len(self))[index]]
        arrays = tuple([column[index] for column in self.columns])
        return ListedPart(self.names[index], self.fields, arrays, int(self.steps[index]))


def joined(several: Sequence[Sequence[ListedPart]]) -> Sequence[ListedPart]:
    """Return the parts of several stores end to end. Tables with the same fields stay a table."""
    tables = [parts for parts in several if isinstance(parts, PartTable)]
    if len(several) == 1:
        return several[0]
    if len(tables) < len(several) or len({table.fields for table in tables}) > 1:
        return [part for parts in several for part in parts]
    names = [name for table in tables for name in table.names]
    columns = [ArrayColumn.joined(own, names) for own in zip(*(t.columns for t in tables), strict=True)]
    return PartTable(names, tables[0].fields, columns, np.concatenate([table.steps for table in tables]))


def that_may_differ(parts: Sequence[ListedPart]) -> Sequence[ListedPart]:
    """Return the parts that have to be asked for their rule, ends or padding. None of a table's has any."""
    return () if isinstance(parts, PartTable) else parts


def names_and_steps(parts: Sequence[ListedPart]) -> tuple[list[str], Ints]:
    if isinstance(parts, PartTable):
        return parts.names, parts.steps
    return [part.name for part in parts], np.array([part.steps for part in parts], np.int64)


def arrays_by_field(parts: Sequence[ListedPart]) -> dict[str, tuple[Sequence[Array], Ints]]:
    """Return the arrays of each field, and the numbers of the parts that they belong to."""
    if isinstance(parts, PartTable):
        return dict(
            zip(parts.fields, zip(parts.columns, itertools.repeat(np.arange(len(parts)))), strict=True)
        )
    arrays, numbers = collections.defaultdict(list), collections.defaultdict(list)
    for number, part in enumerate(parts):
        for name, array in zip(part.fields, part.arrays, strict=True):
            arrays[name].append(array)
            numbers[name].append(number)
    return {name: (own, np.array(numbers[name], np.int64)) for name, own in arrays.items()}


def as_table(store: Store, layout: Layout, said: Description, threads: int) -> PartTable | None:
    """List all parts at once, if the store can, and no values have a say in what their episodes are."""
    is_cut = layout.rule or said.episode_ends or said.answers.get("padding") not in (None, "none")
    names = layout.groups.paths(store) if isinstance(layout, GroupedLayout) and not is_cut else []
    if len(names) < 2 or not (columns := store.columns(names, threads)):
        return None
    fields = tuple(layout.field_name(names[0], column[0].path) for column in columns)
    table = PartTable(names, fields, columns, np.zeros(len(names), np.int64))
    lengths = [lengths_of(columns[i]) for i in _witnesses(layout.name, None, said.roles, fields)[0]]
    table.steps[:] = lengths[0] if lengths else 0
    for number in np.flatnonzero(
        np.any([table.steps == 0, *(own != table.steps for own in lengths)], 0)
    ).tolist():
        table.steps[number] = _count_steps(store, layout, None, said.roles, table[number])
    first_lengths, most = lengths_of(columns[0]), TUNING.listed_parts
    for first in () if said.answers.get("padding") else range(0, len(names), most):
        batch = range(len(names))[first : first + most]
        sample = slice(first, batch.stop, len(batch) // _SAMPLED_GROUPS + 1)
        if not np.ptp(first_lengths[sample]) and _look_padded(store, table[sample], said):
            return None
    return table


def list_parts(store: Store, layout: Layout, parts: list[Part]) -> list[ListedPart]:
    if store.is_remote:
        store.prefetch_listing([path for part in parts for path in part.paths])
    return [_list_part(store, layout, part) for part in parts]


def _list_part(store: Store, layout: Layout, part: Part) -> ListedPart:
    arrays = tuple([array for path in part.paths for array in store.arrays(path)])
    if part.name and len(arrays) == 1 and arrays[0].path == part.name and arrays[0].spec.problem:
        raise store.fault(arrays[0], arrays[0].spec.problem)
    for array in arrays:
        if array.spec.nbytes > MAX_ARRAY_BYTES:
            raise store.fault(
                array,
                f"its shape {array.spec.shape} is beyond the limit of 100 TB for one array. Check its "
                "metadata, or split it among several files.",
            )
    names = _shared(tuple([layout.field_name(part.name, array.path) for array in arrays]))
    return ListedPart(part.name, names, arrays, 0)


def split_parts(store: Store, guess: Guess, said: Description, parts: list[ListedPart]) -> list[ListedPart]:
    layout, given = layouts.named(guess.layout), said.episode_ends or guess.rule
    if layout.name in (*FOLDED, STEP_FILES.name):
        return [part._replace(steps=1) for part in parts]  # Known only once the dataset is assembled.

    padding, own = said.answers.get("padding"), store
    sample = parts[:: len(parts) // _SAMPLED_GROUPS + 1]
    if padding != "none" and (padding or layout.name == "numbered" or _look_padded(store, sample, said)):
        parts = _unpadded(store, parts, said)
        store = ViewStore(lambda _: own, 0) if any(part.padding for part in parts) else store

    def split(part: ListedPart) -> ListedPart:
        rule = given or (layout.rule and layout.rule(fields_of(part)))
        steps = guess.steps or _count_steps(store, layout, rule, said.roles, part)
        if not rule and layout.name == "numbered":
            rule = flags_within(fields_of(part), said.roles, steps)
        part = ListedPart(part.name, part.fields, part.arrays, steps, rule, padding=part.padding)
        if rule is None or (steps > TUNING.marked_steps and not isinstance(store, ViewStore)):
            return part
        return closed(store, part, marked_ends(store, fields_of(part), rule, steps, range(steps), said.roles))

    return list(map(split, parts))


def _look_padded(store: Store, parts: list[ListedPart], said: Description) -> bool:
    """Return whether a sample of groups is padded. Known layouts never are, unless a script wrote them."""
    sample = [part for part in parts if part.arrays]
    are_equally_long = len(sample) > 1 and len({part.arrays[0].spec.shape for part in sample}) == 1
    return are_equally_long and any(part.padding for part in _unpadded(store, sample, said))


def _unpadded(store: Store, parts: list[ListedPart], said: Description) -> list[ListedPart]:
    """Return the parts, with the arrays of groups cut short where they are padded."""
    stated = said.answers.get("padding")

    def cut(part: ListedPart, is_expected: bool = False) -> ListedPart:
        fields = fields_of(part)
        kept, verdict = without_tail(store, fields, said.roles, stated, is_expected)
        if kept is not fields:
            padded.add(part.arrays[0].spec.shape)
            return part._replace(arrays=tuple(kept.values()), padding=verdict)
        if verdict is not NO_PADDING and not stated:
            unsure.add(part.name)
        return part if isinstance(verdict, Fact) else part._replace(padding=verdict)

    if store.is_remote:
        store.prefetch([run for part in parts if part.name and (run := last_step(fields_of(part)))])
    padded, unsure = set[tuple[int, ...]](), set[str]()
    found = [cut(part) if part.name else part for part in parts]
    # Groups that are plainly padded speak for the others of their size.
    return [
        cut(part, True) if part.name in unsure and part.arrays[0].spec.shape in padded else own
        for part, own in zip(parts, found, strict=True)
    ]


@functools.lru_cache(maxsize=256)
def _shared(names: tuple[str, ...]) -> tuple[str, ...]:
    """Return one tuple for all episodes with the same fields, to save memory."""
    return names


def _count_steps(store: Store, layout: Layout, rule: str | None, given: GivenRoles, part: ListedPart) -> int:
    """Count a part's steps by its actions, rewards and flags, since observations may have a row more."""
    first, last = _witnesses(layout.name, rule, given, part.fields)
    if stepping := [shape[0] for i in first if (shape := part.arrays[i].spec.shape)]:
        return stepping[0] if stepping.count(stepping[0]) == len(stepping) else usual_length(stepping)
    if rule and (steps := steps_implied(store, fields_of(part), rule)):
        return steps
    others = [shape[0] for i in last if (shape := part.arrays[i].spec.shape)]
    if layout.inferred and others:
        return max(others) - (max(others) - 1 in others)
    return usual_length(others or [0])


@functools.lru_cache(maxsize=256)
def _witnesses(
    layout: str, rule: str | None, given: GivenRoles, names: tuple[str, ...]
) -> tuple[list[int], list[int]]:
    static, tables = layouts.named(layout).static, tables_of_ends(rule, names)
    stepped = [i for i, name in enumerate(names) if not name.startswith(static) and name not in tables]
    stepping = [i for i in stepped if role_of(names[i], given) in ("action", "reward", "flag")]
    # A start pose, a goal or a point cloud may lie beside the steps, and has no say in their number.
    return stepping, [i for i in stepped if likely_role(names[i], given) in CORE_ROLES] or stepped


def fields_of(part: ListedPart) -> Mapping[str, Array]:
    return dict(zip(part.fields, part.arrays, strict=True))


def closed(store: Store, part: ListedPart, marked: Ints) -> ListedPart:
    """Return the part with its episodes, from the ends that its rule marks."""
    rule = part.rule or "none"
    ends, finished = close_episodes(marked, parse_rule(rule, part.fields), part.steps)
    numbers = owners_numbers(store, fields_of(part), rule, ends)
    return part._replace(ends=ends, unfinished=() if finished else (part.steps,), numbers=numbers)
