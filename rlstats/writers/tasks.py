"""Carry the frame rate and the tasks into a copy. Tasks of several datasets are unified by their texts."""

from __future__ import annotations

import contextlib
import json
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rlstats.aliases import Ints
from rlstats.datasets.dataset import Dataset, Field
from rlstats.datasets.names import TASK_FIELD, read_tasks
from rlstats.describe.purposes import Purpose, instruction_field, instruction_in, rate_of
from rlstats.errors import RlstatsError, UsageError
from rlstats.stats.naming import Tasks
from rlstats.storage.base import TEXT
from rlstats.writers.extras import MODALITY, modality_key
from rlstats.writers.recording import TASKS_ATTRIBUTE, Column, Recording, Target
from rlstats.writers.steps import FieldReader, KeptSteps, Read, by_episode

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
    # robomimic's rollouts would otherwise run the policy at the former rate, also after a later conversion.
    for extras in (recording.extras, *recording.episode_extras) if kept.every > 1 else ():
        with contextlib.suppress(ValueError, LookupError, TypeError):
            arguments = json.loads(extras.attributes["env_args"])
            arguments["env_kwargs"]["control_freq"] /= kept.every
            extras.attributes["env_args"] = json.dumps(arguments, indent=4)


def has_even_times(kept: KeptSteps) -> bool:
    """Return whether a LeRobot dataset's timestamps say no more than its rate does, within half a step."""
    dataset, rate = kept.dataset, rate_of(kept.dataset, int(kept.sources[0]))
    if not rate:
        return False
    stored = kept.picking(FieldReader(dataset, dataset.fields["timestamp"], kept.episodes, True).read)
    firsts = stored(np.arange(len(kept)), np.zeros(len(kept), np.int64)).ravel()

    def is_even(episodes: Ints, steps: Ints) -> NDArray[Any]:
        return np.asarray(
            abs((stored(episodes, steps).ravel() - firsts[episodes]) * rate - steps * kept.every) < 0.5
        )

    return False not in _distinct(Recording(kept, False), is_even)


def task_field(dataset: Dataset) -> Field | None:
    """Return the field of task numbers, if a list of tasks goes with it. Minari has it among its infos."""
    field = dataset.fields.get(TASK_FIELD) or dataset.fields.get(f"infos/{TASK_FIELD}")
    return (
        field if field and any(_tasks_of(dataset, source) for source in range(len(dataset.sources))) else None
    )


def _tasks_of(dataset: Dataset, source: int) -> Tasks:
    """Return a source's task texts by number: LeRobot's own, or those that a copy carries."""
    text = dataset.store(source).attributes().get(TASKS_ATTRIBUTE)
    return json.loads(text) if text else read_tasks(dataset.sources[source].location)


def add_tasks(recording: Recording, given: str | None, target: Target) -> None:
    """Number the tasks of the kept steps anew. `given` is for the steps without one, or else for all."""
    kept, dataset, numbered = recording.kept, recording.kept.dataset, task_field(recording.kept.dataset)
    if not (given or numbered or target.layout == "lerobot"):
        return
    sources, which = np.unique(kept.sources, return_inverse=True)
    tables = [_tasks_of(dataset, source) if numbered else {} for source in sources.tolist()]
    reads = [_stated_tasks(recording)] * len(tables)
    if numbered and any(tables):
        episodes = kept.episodes[np.array(list(map(bool, tables)))[which]]
        numbers = kept.picking(FieldReader(dataset, numbered, episodes, True).read)
        reads = [_as_texts(numbers, table) if table else reads[0] for table in tables]
    own = by_episode(which, reads)
    is_complete = "" not in _distinct(recording, own)
    if not (given or is_complete) and target.layout == "lerobot":
        raise RlstatsError(
            f"not every episode of {dataset.name} names its task. Say what the robot does, as in "
            '--task "Stack the cups".' + " Give its steps a second too, with --fps." * (not recording.fps)
        )

    def filled(episodes: Ints, steps: Ints) -> NDArray[Any]:
        texts = own(episodes, steps)
        return np.where((texts == "") | is_complete, given, texts) if given else texts

    column_name = TASK_FIELD if target.layout == "lerobot" else target.name_of(Purpose("info", TASK_FIELD))
    texts: dict[str, Read] = {column_name: filled}
    for column in _annotations(recording) if all(tables) else ():
        texts[column.name] = by_episode(which, [_as_texts(column.read, table) for table in tables])
        recording.notes += [f"--task leaves {column.name} as it is, which GR00T trains on."] * bool(given)
    used = dict.fromkeys(text for read in texts.values() for text in _distinct(recording, read))
    # Tasks keep the order that they had, so that a whole copy keeps their numbers too.
    known = [table[number] for table in tables for number in sorted(table, key=int)]
    recording.tasks = [text for text in dict.fromkeys([*known, *used]) if text in used]
    indices = {text: number for number, text in enumerate(recording.tasks)}
    for name, read in texts.items():
        if read is filled:
            recording.add(Column(name, "info", (), _INDEX, _as_numbers(read, indices)))
        else:
            recording.change(
                recording.columns[name], row_shape=(), dtype=_INDEX, read=_as_numbers(read, indices)
            )


def _stated_tasks(recording: Recording) -> Read:
    """Return what reads the instruction that a step has in a field, or else its episode beside it, or ""."""
    kept, shared = recording.kept, recording.extras
    if field := instruction_field(kept.dataset):
        return kept.picking(FieldReader(kept.dataset, field, kept.episodes, True).read)
    found = (
        shared.attributes | shared.arrays | own.attributes | own.arrays for own in recording.episode_extras
    )
    texts = np.array(list(map(instruction_in, found)), object)
    return lambda episodes, steps: texts[episodes]


def _annotations(recording: Recording) -> list[Column]:
    """Return the columns that GR00T's modality.json declares to be numbers in the list of tasks."""
    groups = json.loads(recording.extras.attributes.get(MODALITY, "{}")).get("annotation", {})
    keys = {modality_key("annotation", name, group) for name, group in groups.items()}
    return [
        column
        for column in recording.columns.values()
        if column.made_from in keys and column.dtype.kind in "iu"
    ]


def _as_texts(numbers: Read, table: Tasks) -> Read:
    def read(episodes: Ints, steps: Ints) -> NDArray[Any]:
        found, which = np.unique(numbers(episodes, steps).astype(_INDEX).ravel(), return_inverse=True)
        # A number that the list lacks is a step without a task.
        return np.array([table.get(str(number), "") for number in found.tolist()], object)[which]

    return read


def _as_numbers(texts: Read, numbers: dict[str, int]) -> Read:
    return lambda episodes, steps: np.fromiter(map(numbers.__getitem__, texts(episodes, steps)), _INDEX)


def _distinct(recording: Recording, read: Read) -> Iterator[Any]:
    column = Column("", "info", (), TEXT, read)
    for rows in recording.blocks(column):
        yield from dict.fromkeys(recording.read(column, rows).tolist())
