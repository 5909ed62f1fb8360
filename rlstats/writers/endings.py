"""Say how each episode ends in the target's own way: by its flags and its form of final observations."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rlstats.aliases import Flags, Ints
from rlstats.datasets.dataset import Dataset, Field
from rlstats.datasets.steps import NONE, Terminations, fields_in
from rlstats.describe.purposes import is_a_discount
from rlstats.describe.terminations import terminations_of
from rlstats.writers.recording import Column, Recording, Target
from rlstats.writers.steps import Read, by_episode


def flags_behind_terminations(dataset: Dataset) -> set[str]:
    """Return the fields that the copy's own flags replace. A discount says more than they do, and stays."""
    rules = [rule for one in terminations_of(dataset) for rule in one.rules if isinstance(rule, str)]
    return {field.name for rule in rules for field in fields_in(dataset, rule) if not is_a_discount(field)}


def add_flags(recording: Recording, target: Target) -> None:
    """Add the flags for a step that terminates and for one that is cut short, as far as they say anything."""
    kept, dataset = recording.kept, recording.kept.dataset
    found = [one.among(kept.episodes) for one in terminations_of(dataset)]
    which = np.zeros(len(dataset.episodes), np.int64)
    for number, one in enumerate(found):
        which[one.episodes] = number
    terminates = kept.merging(by_episode(which, [one.read for one in found]), np.maximum, kept.flags_stop)
    parts = dataset.episodes.part[kept.episodes]
    stored = [f for f in dataset.fields.values() if f.signal == "timeout" and np.isin(parts, f.parts).all()]
    timed_out = Terminations(dataset, kept.episodes, "+".join(f.name for f in stored) or NONE, NONE)
    is_flagged = kept.merging(timed_out.read, np.maximum, kept.flags_stop)
    # Only at the end of a flat file can an episode be left unfinished.
    is_closed = np.ones(len(kept), bool)
    is_closed[-1] = target.layout != "d4rl" or dataset.episodes.finished[kept.episodes[-1]]

    def is_cut_short(episodes: Ints, steps: Ints) -> Flags:
        ends = (~terminates(episodes, steps) & is_closed[episodes]) | is_flagged(episodes, steps)
        return np.asarray(ends & kept.is_last(episodes, steps))

    terminal, timeout = target.flags
    has_terminals = target.needs_flags or any(one.rules[0] != NONE for one in found)
    if has_terminals:
        recording.add(_flag(terminal, terminates, dataset.fields.get(terminal)))
    if target.needs_flags or stored or any(one.rules[1] != NONE for one in found):
        recording.add(_flag(timeout, is_cut_short, dataset.fields.get(timeout)))
    recording.stated |= {"terminations": terminal if has_terminals else NONE, "time_limit": NONE}


def _flag(name: str, read: Read, former: Field | None) -> Column:
    dtype = former.dtype if former and former.kind == "numeric" else np.dtype(bool)
    return Column(name, "flag", (), dtype, lambda episodes, steps: read(episodes, steps).astype(dtype))


def as_transitions(recording: Recording, prefix: str) -> None:
    """Give each observation that has a final row a column of next observations instead.

    The final row of any other field is kept with its episode, as `final/NAME`.
    """
    for column in [column for column in recording.columns.values() if column.final_rows]:
        recording.change(column, final_rows=0)
        if column.role == "observation":
            later = replace(column, role="next_observation", final_rows=0, next_of=column.name)
            recording.add(replace(later, name=prefix + column.name, read=_one_step_on(column.read)))
        elif column.kind in ("numbers", "text"):
            for episode, steps in enumerate(recording.kept.lengths[:, None]):
                (row,) = column.read(np.array([episode]), steps)
                recording.episode_extras[episode].arrays[f"final/{column.name}"] = np.asarray(row)
        else:
            recording.losses.append(f"{column.name}: the frame after each episode's last step has no place.")


def _one_step_on(read: Read) -> Read:
    return lambda episodes, steps: read(episodes, steps + 1)


def with_final_rows(recording: Recording) -> None:
    """Give each observation a final row, from its last next observation or else from its last stored row."""
    for later in [column for column in recording.columns.values() if column.next_of]:
        column = recording.columns[str(later.next_of)]
        del recording.columns[later.name]
        if not column.final_rows:
            column = replace(column, final_rows=1, read=_ending_with(recording, column.read, later.read))
        shifted = replace(later, read=_one_step_on(column.read))
        for rows in recording.blocks(later):
            given, due = recording.read(later, rows), recording.read(shifted, rows)
            if not np.array_equal(given, due, equal_nan=later.dtype.kind == "f"):
                cause = f"some of its rows differ from the next row of {column.name}, and only those are kept"
                recording.losses.append(f"{later.name}: {cause}.")
                break
        recording.change(column)
    for column in [column for column in recording.columns.values() if column.role == "observation"]:
        recording.change(column, final_rows=1)


def _ending_with(recording: Recording, own: Read, later: Read) -> Read:
    def read(episodes: Ints, steps: Ints) -> NDArray[Any]:
        is_final = steps == recording.kept.lengths[episodes]
        parts = [(later, steps - 1, is_final), (own, steps, ~is_final)]
        values = [reading(episodes[where], at[where]) for reading, at, where in parts if where.any()]
        return np.concatenate(values)[np.argsort(np.argsort(~is_final, kind="stable"))]

    return read
