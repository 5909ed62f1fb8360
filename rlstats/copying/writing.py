"""Fill the stage with the copy."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from rlstats import __version__
from rlstats.copying import steps
from rlstats.copying.changes import Change
from rlstats.copying.journal import Journal
from rlstats.copying.metadata import Metadata
from rlstats.copying.placement import Placement
from rlstats.copying.returns import ReturnsToGo
from rlstats.datasets.dataset import Dataset
from rlstats.datasets.views import is_view
from rlstats.describe.notices import tell_how_it_is_read, warn_about_storage
from rlstats.describe.saved import structure_of
from rlstats.errors import RlstatsError, io_errors
from rlstats.files.location import Location
from rlstats.files.staging import Stage
from rlstats.files.writes import copies_of, write_whole
from rlstats.parallel.job import Job
from rlstats.stats.normalizer import output_dtype
from rlstats.storage.base import Array
from rlstats.storage.registry import imported, writable
from rlstats.storage.writing.base import LEFT_OUT, Compression, NewArray, Order, Writer

_MOST_LOSSES = 20


@dataclass(frozen=True)
class CopyTask:
    dataset: Dataset
    changes: Sequence[Change]
    returns: ReturnsToGo | None
    metadata: Metadata
    placement: Placement
    compression: Compression | None
    allow_nonfinite: bool
    allow_loss: bool


def write_copy(plan: CopyTask, stage: Stage, job: Job) -> steps.Outcome:
    dataset, placement, home, team = plan.dataset, plan.placement, stage.output.parent, job.team
    states = team.on_root(lambda: _states(placement.files.values()))
    journal = Journal(stage, _identity(plan, states), job)
    rewritten = plan.metadata.rewritten_files(placement)
    others = [
        copy
        for (place, file), (size, _) in zip(placement.files.items(), states, strict=True)
        if place not in rewritten
        for copy in copies_of(file, str(home / place), 0, size)
    ]
    try:
        writers = _plan_writers(plan, stage, job)
        _refuse_losses(plan, steps.notes_of(dataset, writers))
        needed = sum(writer.needed for writer in writers) + sum(copy.size for copy in others)
        team.on_root(lambda: stage.require_space(needed - _used(stage.folder)))
        _warn_about_reading(plan)
        outcome = steps.write_all(
            dataset, writers, others, plan.metadata.producer, plan.metadata.edits, journal, job
        )
    except RlstatsError:
        if team.size == 1:
            dataset.verify_unchanged(job)  # If a file changed, that is the cause worth telling.
        raise
    dataset.verify_unchanged(job)
    _refuse_losses(plan, outcome.notes)  # Some show only when the library tries to write them.
    if team.is_root:
        if _states(placement.files.values()) != states:
            raise RlstatsError(f"a file beside {dataset.name} changed while it was being copied. Run again.")
        for place, content in rewritten.items():
            write_whole(home / place, content, journal.unflushed)
        for place in placement.folders:
            (home / place).mkdir(parents=True, exist_ok=True)
    journal.close()
    return outcome


def _refuse_losses(plan: CopyTask, notes: Iterable[str]) -> None:
    losses = [note for note in notes if LEFT_OUT in note]
    if losses and not plan.allow_loss:
        listed = "".join(f"\n  {note.replace(LEFT_OUT, ': ', 1)}" for note in losses[:_MOST_LOSSES])
        more = f"\n  and {len(losses) - _MOST_LOSSES:,} more" * (len(losses) > _MOST_LOSSES)
        raise RlstatsError(
            "the copy cannot hold all of the input. Choose a --format that can, or pass --allow-loss to "
            f"leave these out:{listed}{more}"
        )


def _identity(plan: CopyTask, other_files: object) -> dict[str, str]:
    """What must be the same for a run to be resumed, by the words that a refusal uses."""
    dataset, metadata = plan.dataset, plan.metadata
    marks = [source.fingerprint for source in dataset.sources if source.fingerprint]
    options = [(change.field.name, change.maker) for change in plan.changes], metadata.entries, metadata.added
    storage = plan.compression, plan.placement.stores, list(plan.placement.files)
    return {
        "input": _digest([[(mark.digest, mark.sampled and mark.dates) for mark in marks], other_files]),
        "statistics or options": _digest(
            [options, storage, plan.allow_nonfinite, dataset.layout.name, structure_of(dataset)]
        ),
        "version of rlstats": __version__,
    }


def _warn_about_reading(plan: CopyTask) -> None:
    fields = [change.field for change in plan.changes]
    warn_about_storage(plan.dataset, fields)
    tell_how_it_is_read(plan.dataset)


def _plan_writers(plan: CopyTask, stage: Stage, job: Job) -> list[Writer]:
    dataset, changes = plan.dataset, {change.field.name: change for change in plan.changes}
    known: list[list[Array]] = [[] for _ in dataset.sources]
    new: list[list[NewArray]] = [[] for _ in dataset.sources]
    for field in dataset.fields.values():
        change = None if plan.returns and field.name == plan.returns.name else changes.get(field.name)
        for source, array in dataset.stored_arrays(field):
            known[source].append(array)
            if change and is_view(field.arrays[0]) and not array.spec.shape:
                raise RlstatsError(
                    f"{dataset.name}: {field.name} is stored as single numbers, which are only copied. "
                    f"Leave it out."
                )
            # An episode without rows may hold an array of any shape or type.
            if change and array.spec.numeric and array.spec.shape:
                dtype = change.dtype_of(array.spec.dtype)
                new[source].append(NewArray(array.path, array, dtype, change.maker, field.name))
    if plan.returns:
        scaled = changes.get(plan.returns.rewards.name)
        for source, added in plan.returns.arrays(scaled.dtype_of if scaled else output_dtype):
            new[source].append(added)

    home, scratch = stage.output.parent, stage.scratch

    def writer(source: int) -> Writer:
        path, kind, zipped = plan.placement.stores[source]
        folders = home / path, scratch / str(source)
        order = Order(*folders, kind, zipped, plan.compression, new[source], known[source])
        row = writable(kind)
        assert row and row.writer
        made: Writer = imported(row.writer)(dataset.store(source), order)
        return made

    return job.map("", np.array([len(arrays) for arrays in known], np.int64), writer, holds_gil=True)


def _states(files: Iterable[Location]) -> list[tuple[int, Hashable]]:
    states = []
    for file in files:
        with io_errors(f"read {file}"):
            states.append(file.state()[:2])
    return states


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, default=str).encode()).hexdigest()


def _used(folder: Path) -> int:
    """By the work of an earlier run."""
    return sum(os.lstat(f"{at}/{name}").st_blocks * 512 for at, _, names in os.walk(folder) for name in names)
