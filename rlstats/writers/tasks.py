"""Carry the frame rate and the tasks into a copy. Tasks of several datasets are unified by their texts."""

from __future__ import annotations

import functools
import json
import math
from collections.abc import Iterator

import numpy as np

from rlstats.aliases import Ints
from rlstats.datasets.dataset import Dataset
from rlstats.datasets.names import TASK_FIELD, read_tasks
from rlstats.describe.purposes import instruction_field, rate_of
from rlstats.errors import RlstatsError, UsageError
from rlstats.stats.naming import Tasks
from rlstats.storage.base import TEXT
from rlstats.writers.recording import Column, Recording
from rlstats.writers.steps import FieldReader, Read, by_episode

TASKS_ATTRIBUTE = "lerobot_tasks"
_INDEX = np.dtype(np.int64)


def set_rate(recording: Recording, given: float | None) -> None:
    """Set the copy's steps a second. `given` is the recording's own rate, where it does not state one."""
    kept, dataset = recording.kept, recording.kept.dataset
    if given is not None and not 0 < given < math.inf:
        raise UsageError(f"--fps takes a positive number of steps a second, not {given}.")
    rates = {rate_of(dataset, source) or given: source for source in np.unique(kept.sources).tolist()}
    (rate, source), *others = rates.items()
    for other, theirs in others:
        raise RlstatsError(
            f"{dataset.sources[source].location} has {rate or 'an unknown number of'} steps a second, and "
            f"{dataset.sources[theirs].location} has {other or 'an unknown number'}. State a missing rate "
            "with --fps, or first lower the faster one with `rlstats copy --every N`."
        )
    if rate and given and given not in (rate, rate / kept.every):
        raise RlstatsError(
            f"{dataset.name} has {rate:g} steps a second, and --fps does not resample it. Lower the rate "
            "with --every N. If the rate is wrong, correct it with `rlstats inspect DATASET --fps "
            f"{given:g} --save`."
        )
    if rate:
        recording.fps = rate / kept.every if rate % kept.every else int(rate // kept.every)


def tasks_of(dataset: Dataset, source: int) -> Tasks:
    """Return a source's task texts by number: LeRobot's own, or those that a copy carries."""
    if TASK_FIELD not in dataset.fields:
        return {}
    text = dataset.store(source).attributes().get(TASKS_ATTRIBUTE)
    return json.loads(text) if text else read_tasks(dataset.sources[source].location)


def add_tasks(recording: Recording, given: str | None, are_needed: bool) -> None:
    """Number the tasks of the kept steps anew. `given` is for the episodes without one, or for all."""
    kept, dataset = recording.kept, recording.kept.dataset
    sources, which = np.unique(kept.sources, return_inverse=True)
    tables = [tasks_of(dataset, source) for source in sources.tolist()]
    spoken = instruction_field(dataset) if are_needed and not given and not any(tables) else None
    if not (given or any(tables) or are_needed):
        return
    if not (given or all(tables) or spoken):
        lacking = dataset.sources[sources[[bool(table) for table in tables].index(False)]].location
        raise RlstatsError(
            f'{lacking} names no task. Say what the robot does, as in --task "Stack the cups".'
        )
    texts: dict[str, Read] = {}
    if spoken:
        texts[TASK_FIELD] = kept.picking(FieldReader(dataset, spoken, kept.episodes, True).read)
    elif given and (all(tables) or not any(tables)):
        texts[TASK_FIELD] = functools.partial(_same_text, given)
    else:
        has_tasks = np.array([bool(table) for table in tables])[which]
        own = kept.picking(
            FieldReader(dataset, dataset.fields[TASK_FIELD], kept.episodes[has_tasks], True).read
        )
        reads = [_as_texts(recording, own, t) if t else functools.partial(_same_text, given) for t in tables]
        texts[TASK_FIELD] = by_episode(which, reads)
    # GR00T's annotations are numbers in the same list of tasks.
    for name, column in recording.columns.items():
        if name.startswith("annotation.") and column.dtype.kind in "iu" and all(tables):
            texts[name] = by_episode(which, [_as_texts(recording, column.read, table) for table in tables])
    used = dict.fromkeys(text for read in texts.values() for text in _distinct(recording, read))
    # Tasks keep the order that they had, so that a whole copy keeps their numbers too.
    known = [table[number] for table in tables for number in sorted(table, key=int)]
    recording.tasks = [text for text in dict.fromkeys([*known, *used]) if text in used]
    numbers = {text: number for number, text in enumerate(recording.tasks)}
    for name, read in texts.items():
        recording.add(Column(name, "info", (), _INDEX, _as_numbers(read, numbers)))


def _same_text(text: str | None, episodes: Ints, steps: Ints) -> np.ndarray:
    return np.full(len(steps), text, object)


def _as_texts(recording: Recording, numbers: Read, table: Tasks) -> Read:
    def read(episodes: Ints, steps: Ints) -> np.ndarray:
        found, which = np.unique(numbers(episodes, steps).astype(_INDEX).ravel(), return_inverse=True)
        for number in (number for number in found.tolist() if str(number) not in table):
            raise RlstatsError(
                f"{recording.kept.dataset.name} has steps of task {number}, which its list of tasks lacks. "
                "Repair the list, or give all episodes one task with --task."
            )
        return np.array([table[str(number)] for number in found.tolist()], object)[which]

    return read


def _as_numbers(texts: Read, numbers: dict[str, int]) -> Read:
    return lambda episodes, steps: np.fromiter(map(numbers.__getitem__, texts(episodes, steps)), _INDEX)


def _distinct(recording: Recording, read: Read) -> Iterator[str]:
    column = Column("", "info", (), TEXT, read)
    for rows in recording.blocks(column):
        yield from dict.fromkeys(recording.read(column, rows).tolist())
