"""Write a mirror, which has the stores and files of its input: plan a writer for each, and take the steps."""

from __future__ import annotations

import os
from collections.abc import Hashable, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from rlstats.copying.metadata import MirrorPlan
from rlstats.copying.placement import Placement
from rlstats.copying.steps import Journal, Outcome, Steps, journaled, refuse_losses
from rlstats.datasets.views import is_view
from rlstats.describe.saved import structure_of
from rlstats.describe.summary import tell_how_it_is_read, warn_about_storage
from rlstats.errors import RlstatsError, io_errors
from rlstats.files.location import Location
from rlstats.files.writes import copies_of, write_whole
from rlstats.parallel.job import Job
from rlstats.stats.normalizer import output_dtype
from rlstats.storage.guard import GuardedOutput
from rlstats.storage.registry import imported, writable
from rlstats.storage.writer import LEFT_OUT, Compression, NewArray, WritePlan, Writer


def write_mirror(
    plan: MirrorPlan, placement: Placement, guard: GuardedOutput, options: Mapping[str, Any], job: Job
) -> Outcome:
    """Write the copy, or go on with the work that an earlier run left."""
    dataset, files = plan.dataset, placement.files
    compression = Compression.parse(options["compression"])
    values = [(name, own.change.digest, own.allow_nonfinite) for name, own in plan.transforms.items()]
    storage = compression, placement.stores, list(files)
    settings = values, plan.entries, plan.added, storage, dataset.layout.name, structure_of(dataset)

    def refuse(notes: Iterable[str]) -> None:
        losses = [note.replace(LEFT_OUT, ": ", 1) for note in notes if LEFT_OUT in note]
        refuse_losses(losses, options["allow_loss"], "Choose an output or a --format that can")

    with journaled(
        dataset, guard, job, options["resume"], settings, lambda: _states(files.values())
    ) as journal:
        stage, home = journal.stage, journal.stage.output.parent
        states, rewritten = job.team.on_root(lambda: _states(files.values())), plan.rewritten_files(placement)
        others = [
            copy
            for (place, file), (size, _) in zip(files.items(), states, strict=True)
            if place not in rewritten
            for copy in copies_of(file, str(home / place), 0, size)
        ]
        writers = _plan_writers(plan, placement, compression, journal)
        steps = Steps(writers, plan, journal)
        steps.outcome.notes[:0] = placement.notes
        refuse(steps.outcome.notes)
        needed = sum(writer.disk_bytes for writer in writers) + sum(copy.size for copy in others)
        job.team.on_root(lambda: stage.require_space(needed - _used(stage.folder)))
        warn_about_storage(dataset, [change.field for change in plan.changes])
        tell_how_it_is_read(dataset)
        steps.run(others)
        refuse(steps.outcome.notes)  # Some show only when the library tries to write them.

        def finish() -> None:
            for place, content in rewritten.items():
                write_whole(home / place, content, journal.unflushed)
            for place in placement.folders:
                (home / place).mkdir(parents=True, exist_ok=True)

        job.team.on_root(finish)
    return steps.outcome


def _plan_writers(
    plan: MirrorPlan, placement: Placement, compression: Compression | None, journal: Journal
) -> list[Writer]:
    dataset, stage, changes = plan.dataset, journal.stage, {own.field.name: own for own in plan.changes}
    new: list[list[NewArray]] = [[] for _ in dataset.sources]
    for name, change in changes.items():
        field, is_remade = change.field, plan.returns and name == plan.returns.name
        for source, array in () if is_remade else dataset.stored_arrays(field):
            if is_view(field.arrays[0]) and not array.spec.shape:
                message = f"{field.name} is stored as single numbers, which are only copied. Leave it out."
                raise RlstatsError(f"{dataset.name}: {message}")
            # An episode without rows may hold an array of any shape or type.
            if array.spec.numeric and array.spec.shape:
                dtype = change.dtype_of(array.spec.dtype)
                new[source].append(NewArray(array.path, array, dtype, change.digest, field.name))
    if plan.returns:
        scaled = changes.get(plan.returns.rewards.name)
        for source, added in plan.returns.arrays(scaled.dtype_of if scaled else output_dtype):
            new[source].append(added)

    def writer(source: int) -> Writer:
        path, kind, zipped = placement.stores[source]
        folders, row = (stage.output.parent / path, stage.scratch / str(source)), writable(kind)
        assert row and row.writer
        own = WritePlan(*folders, kind, zipped, compression, new[source])
        made: Writer = imported(row.writer)(dataset.store(source), own)
        return made

    costs = np.array([len(arrays) + 1 for arrays in new], np.int64)
    return journal.job.map("", costs, writer, holds_gil=True)


def _states(files: Iterable[Location]) -> list[tuple[int, Hashable]]:
    """Return the size and version of each file, by which a change to it is noticed."""
    states = []
    for file in files:
        with io_errors(f"read {file}"):
            states.append(file.state()[:2])
    return states


def _used(folder: Path) -> int:
    """Return the bytes that the work of an earlier run already takes."""
    return sum(os.lstat(f"{at}/{name}").st_blocks * 512 for at, _, names in os.walk(folder) for name in names)
