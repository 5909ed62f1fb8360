"""Fill the stage with the copy: plan a writer for each source, refuse losses, and take the steps."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from rlstats import __version__
from rlstats.copying.changes import Change
from rlstats.copying.metadata import Metadata
from rlstats.copying.placement import Placement
from rlstats.copying.returns import ReturnsToGo
from rlstats.copying.steps import Journal, Outcome, Steps
from rlstats.datasets.dataset import Dataset
from rlstats.datasets.views import is_view
from rlstats.describe.saved import structure_of
from rlstats.describe.summary import tell_how_it_is_read, warn_about_storage
from rlstats.errors import RlstatsError, io_errors
from rlstats.files.location import Location
from rlstats.files.staging import Stage
from rlstats.files.writes import copies_of, write_whole
from rlstats.parallel.job import Job
from rlstats.stats.normalizer import output_dtype
from rlstats.storage.registry import imported, writable
from rlstats.storage.writer import LEFT_OUT, Compression, NewArray, WritePlan, Writer

_MOST_LOSSES = 20


@dataclass(frozen=True)
class CopyTask:
    """All that has been decided about a copy."""

    dataset: Dataset
    changes: Sequence[Change]
    returns: ReturnsToGo | None
    metadata: Metadata
    placement: Placement
    compression: Compression | None
    allow_nonfinite: bool
    allow_loss: bool


def write_copy(plan: CopyTask, stage: Stage, job: Job) -> Outcome:
    """Write the copy into the stage, or go on with the work that an earlier run left there."""
    dataset, placement, home = plan.dataset, plan.placement, stage.output.parent
    states = job.team.on_root(lambda: _states(placement.files.values()))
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
        steps = Steps(dataset, writers, plan.metadata, journal)
        _refuse_losses(plan, [*placement.notes, *steps.outcome.notes])
        needed = sum(writer.disk_bytes for writer in writers) + sum(copy.size for copy in others)
        job.team.on_root(lambda: stage.require_space(needed - _used(stage.folder)))
        warn_about_storage(dataset, [change.field for change in plan.changes])
        tell_how_it_is_read(dataset)
        steps.run(others, job)
    except RlstatsError:
        if job.team.size == 1:
            dataset.verify_unchanged(job)  # If a file changed, that is the cause worth telling.
        raise
    dataset.verify_unchanged(job)
    _refuse_losses(plan, steps.outcome.notes)  # Some show only when the library tries to write them.

    def finish() -> None:
        if _states(placement.files.values()) != states:
            raise RlstatsError(f"a file beside {dataset.name} changed while it was being copied. Run again.")
        for place, content in rewritten.items():
            write_whole(home / place, content, journal.unflushed)
        for place in placement.folders:
            (home / place).mkdir(parents=True, exist_ok=True)
        journal.close()

    job.team.on_root(finish)
    return steps.outcome


def _refuse_losses(plan: CopyTask, notes: Iterable[str]) -> None:
    losses = [note.replace(LEFT_OUT, ": ", 1) for note in notes if LEFT_OUT in note]
    refuse_losses(losses, plan.allow_loss, "Choose an output or a --format that can")


def refuse_losses(found: Iterable[str], are_allowed: bool, remedy: str) -> None:
    if (losses := list(dict.fromkeys(found))) and not are_allowed:
        listed = "".join(f"\n  {loss}" for loss in losses[:_MOST_LOSSES])
        more = f"\n  and {len(losses) - _MOST_LOSSES:,} more" * (len(losses) > _MOST_LOSSES)
        raise RlstatsError(
            f"the copy cannot hold all of the input. {remedy}, or pass --allow-loss to leave these out:"
            f"{listed}{more}"
        )


def _identity(plan: CopyTask, other_files: object) -> dict[str, str]:
    """Return digests of what must be the same for a run to be resumed, by the words that a refusal uses."""
    dataset, metadata = plan.dataset, plan.metadata
    marks = [source.fingerprint for source in dataset.sources if source.fingerprint]
    options = (
        [(change.field.name, change.digest) for change in plan.changes],
        metadata.entries,
        metadata.added,
    )
    storage = plan.compression, plan.placement.stores, list(plan.placement.files)
    return {
        "input": _digest([[(mark.digest, mark.sampled and mark.dates) for mark in marks], other_files]),
        "statistics or options": _digest(
            [options, storage, plan.allow_nonfinite, dataset.layout.name, structure_of(dataset)]
        ),
        "version of rlstats": __version__,
    }


def _plan_writers(plan: CopyTask, stage: Stage, job: Job) -> list[Writer]:
    dataset, changes = plan.dataset, {change.field.name: change for change in plan.changes}
    new: list[list[NewArray]] = [[] for _ in dataset.sources]
    for field in dataset.fields.values():
        change = None if plan.returns and field.name == plan.returns.name else changes.get(field.name)
        for source, array in dataset.stored_arrays(field) if change else ():
            if is_view(field.arrays[0]) and not array.spec.shape:
                message = f"{field.name} is stored as single numbers, which are only copied. Leave it out."
                raise RlstatsError(f"{dataset.name}: {message}")
            # An episode without rows may hold an array of any shape or type.
            if change and array.spec.numeric and array.spec.shape:
                dtype = change.dtype_of(array.spec.dtype)
                new[source].append(NewArray(array.path, array, dtype, change.digest, field.name))
    if plan.returns:
        scaled = changes.get(plan.returns.rewards.name)
        for source, added in plan.returns.arrays(scaled.dtype_of if scaled else output_dtype):
            new[source].append(added)

    def writer(source: int) -> Writer:
        path, kind, zipped = plan.placement.stores[source]
        folders, row = (stage.output.parent / path, stage.scratch / str(source)), writable(kind)
        assert row and row.writer
        own = WritePlan(*folders, kind, zipped, plan.compression, new[source])
        made: Writer = imported(row.writer)(dataset.store(source), own)
        return made

    return job.map("", np.array([len(arrays) + 1 for arrays in new], np.int64), writer, holds_gil=True)


def _states(files: Iterable[Location]) -> list[tuple[int, Hashable]]:
    """Return the size and version of each file, by which a change to it is noticed."""
    states = []
    for file in files:
        with io_errors(f"read {file}"):
            states.append(file.state()[:2])
    return states


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, default=str).encode()).hexdigest()


def _used(folder: Path) -> int:
    """Return the bytes that the work of an earlier run already takes."""
    return sum(os.lstat(f"{at}/{name}").st_blocks * 512 for at, _, names in os.walk(folder) for name in names)
