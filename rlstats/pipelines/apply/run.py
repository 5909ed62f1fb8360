"""The order of the steps of `rlstats.apply`."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from rlstats import __version__
from rlstats.datasets.dataset import Dataset, as_paths, open_dataset
from rlstats.datasets.selection import Patterns, as_list
from rlstats.errors import RlstatsError, UsageError, io_errors, log, some
from rlstats.formats.stats import Stats, as_stats
from rlstats.parallel.job import Job, Progress, start_job
from rlstats.pipelines.apply import steps
from rlstats.pipelines.apply.changes import Change, Request, plan_changes
from rlstats.pipelines.apply.journal import Journal
from rlstats.pipelines.apply.metadata import Metadata
from rlstats.pipelines.apply.placement import Placement, check_format, place, refuse_inside
from rlstats.pipelines.apply.returns import ReturnsToGo
from rlstats.pipelines.apply.values import Producer, Transform
from rlstats.pipelines.notices import count_absent_chunks
from rlstats.pipelines.output import staged_together
from rlstats.pipelines.provenance import read_records
from rlstats.stats.normalizer import output_dtype
from rlstats.storage.base import Array
from rlstats.storage.scratch import Scratch
from rlstats.storage.staging import PathLike, Stage, check_target
from rlstats.storage.writers.base import Compression, NewArray, Order, Writer
from rlstats.storage.writers.files import copies_of, write_whole

_MOST_NOTES = 10


@dataclass(frozen=True)
class FieldResult:
    preset: str
    formula: str
    dtype: str
    clipped: int
    """How many values the clip changed; for an inverse, how many sat at one of its bounds."""


@dataclass(frozen=True)
class Applied:
    output: str
    format: str
    inverse: bool
    fields: Mapping[str, FieldResult]
    added: Mapping[str, Mapping[str, Any]]
    notes: Sequence[str]
    """What the copy could not keep as it was."""

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)


def apply(
    dataset: PathLike,
    stats: Stats | PathLike | None,
    output: PathLike,
    *,
    keys: Patterns = None,
    exclude: Patterns = None,
    layout: str | None = None,
    episode_ends: str | None = None,
    preset: str | Mapping[str, str] | None = None,
    inverse: bool = False,
    returns_to_go: float | None = None,
    nonfinite: str | None = None,
    dtype: DTypeLike | None = None,
    format: str | None = None,
    compression: str | None = None,
    force: bool = False,
    resume: bool = False,
    workers: int | None = None,
    memory: int | str | None = None,
    comm: Any = None,
    progress: Progress | None = None,
    **parts: Any,
) -> Applied:
    """Write a normalized copy of a dataset, whole or not at all. The options are those of `rlstats apply`.

    `stats` may be None for an `inverse` of a copy, and to add `returns_to_go` (a discount) and nothing else.
    `parts`, such as `clip`, `eps` and `columns`, override the preset's. Each of these, and `preset`, is one value
    or a mapping from patterns of fields to values.
    `comm` is an mpi4py communicator, all of whose ranks make the same call and get the same result.
    `progress(phase, done, total)` is told of the bytes written.
    """
    with start_job(workers, memory, comm, progress) as job, contextlib.ExitStack() as stack:
        formula = parts | ({} if preset is None else {"preset": preset})
        _check_usage(stats, inverse, returns_to_go, nonfinite, bool(formula or as_list(keys) or dtype))
        check_format(format)
        how, wanted = compression and Compression.parse(compression), _float_dtype(dtype)
        given, target = _one_path(dataset), Path(os.path.abspath(os.path.expanduser(output)))
        inputs: list[PathLike] = [given, *([] if stats is None or isinstance(stats, Stats) else [stats])]
        job.team.on_root(lambda: _check_early(target, given, inputs, force))
        loaded = None if stats is None else as_stats(stats)
        data = stack.enter_context(open_dataset(given, job, layout=layout, episode_ends=episode_ends))
        records = read_records(data, job)
        request = Request(loaded, as_list(keys), as_list(exclude), formula, wanted, inverse)
        changes = plan_changes(data, records, request) if loaded is not None or inverse else []
        returns = None if returns_to_go is None else ReturnsToGo(data, float(returns_to_go))
        usual = "skip" if inverse else loaded.selection.get("nonfinite") if loaded is not None else None
        skip = (nonfinite or usual) == "skip"
        transforms = {change.field.name: Transform(change, skip) for change in changes}

        def producer(source: int, scratch: Scratch) -> Producer:
            return Producer(data, source, transforms, returns, scratch)

        metadata = Metadata(data, records, changes, returns, producer)
        placement = job.team.on_root(lambda: place(data, given, target, format))
        inputs += [*data.input_paths(), *placement.files.values()]
        job.team.on_root(lambda: _check_sidecars(placement, target, inputs, force))
        stage = stack.enter_context(
            staged_together(
                job,
                target,
                force=force,
                inputs=inputs,
                replaceable_folder=placement.may_replace,
                resume=resume,
                keep_on=(BaseException,) if resume else (KeyboardInterrupt,),
            )
        )
        options = [[(c.field.name, c.maker) for c in changes], metadata.entries, metadata.added, skip, how]
        options += [data.layout.name, data.boundary, placement.stores]
        outcome = _write(data, changes, returns, metadata, placement, how or None, options, stage, job)
        return _report(target, placement, changes, metadata, outcome, inverse)


def _check_usage(
    stats: Any, inverse: bool, gamma: float | None, nonfinite: str | None, chooses: bool
) -> None:
    if stats is None and not inverse and (gamma is None or chooses):
        raise UsageError("--stats is needed. Make the file with `rlstats fit`.")
    if gamma is not None and (isinstance(gamma, bool) or not 0 <= gamma <= 1):
        raise UsageError(f"--returns-to-go takes a discount from 0 to 1, not {gamma}.")
    if nonfinite not in (None, "error", "skip"):
        raise UsageError("--nonfinite is error or skip.")


def _float_dtype(dtype: DTypeLike | None) -> np.dtype[Any] | None:
    with contextlib.suppress(TypeError):
        if dtype is None or np.dtype(dtype).name in ("float16", "float32", "float64"):
            return None if dtype is None else np.dtype(np.dtype(dtype).name)
    raise UsageError(f"--dtype is float16, float32 or float64, not {dtype!r}.")


def _one_path(dataset: PathLike) -> Path:
    paths = as_paths(dataset)
    if len(paths) > 1:
        raise UsageError("apply takes one dataset. Name the folder that holds the files, or apply to each.")
    return paths[0]


def _check_early(target: Path, given: Path, inputs: list[PathLike], force: bool) -> None:
    """What can be refused before the dataset is opened."""
    check_target(target, force=force, inputs=inputs, replaceable_folder=lambda folder: True)
    refuse_inside(target, given)


def _check_sidecars(placement: Placement, target: Path, inputs: list[PathLike], force: bool) -> None:
    for sidecar in (path for path in placement.files if len(path.parts) == 1):
        check_target(target.with_name(sidecar.name), force=force, inputs=inputs)
    for source in inputs:
        refuse_inside(target, Path(source))


def _write(
    data: Dataset,
    changes: Sequence[Change],
    returns: ReturnsToGo | None,
    metadata: Metadata,
    placement: Placement,
    how: Compression | None,
    options: object,
    stage: Stage,
    job: Job,
) -> steps.Outcome:
    home, team = stage.output.parent, job.team
    files = team.on_root(lambda: _states(placement.files.values()))
    marks = [
        s.fingerprint and (s.fingerprint.digest, s.fingerprint.sampled and s.fingerprint.stamp)
        for s in data.sources
    ]
    identity = {"input": [marks, files], "statistics or options": options, "version of rlstats": __version__}
    journal = Journal(stage, {name: _digest(value) for name, value in identity.items()}, job)
    try:
        writers = _plan_writers(data, changes, returns, placement, how, stage, job)
        rewritten = metadata.rewritten_files(placement)
        sizes = {
            path: size
            for path, (size, _) in zip(placement.files, files, strict=True)
            if path not in rewritten
        }
        needed = sum(writer.needed for writer in writers) + sum(sizes.values())
        team.on_root(lambda: stage.require_space(needed - _used(stage.folder)))
        for field in (change.field for change in changes):
            for caution in sorted({array.spec.caution or "" for array in field.arrays} - {""}):
                log.warning("%s: %s: %s", data.name, field.name, caution)
        count_absent_chunks(data, [change.field for change in changes], job)
        others = [
            c
            for path, size in sizes.items()
            for c in copies_of(str(placement.files[path]), str(home / path), 0, size)
        ]
        outcome = steps.write_all(data, writers, others, metadata.producer, metadata.edits, journal, job)
    except RlstatsError:
        if team.size == 1:
            data.verify_unchanged(job)  # If a file changed, that is the cause worth telling.
        raise
    data.verify_unchanged(job)
    if team.is_root:
        if _states(placement.files.values()) != files:
            raise RlstatsError(f"a file beside {data.name} changed while it was being copied. Run again.")
        for path, content in rewritten.items():
            write_whole(home / path, content, journal.unflushed)
        for path in placement.folders:
            (home / path).mkdir(parents=True, exist_ok=True)
    journal.close()
    return outcome


def _plan_writers(
    data: Dataset,
    changes: Sequence[Change],
    returns: ReturnsToGo | None,
    placement: Placement,
    how: Compression | None,
    stage: Stage,
    job: Job,
) -> list[Writer]:
    known: list[list[Array]] = [[] for _ in data.sources]
    new: list[list[NewArray]] = [[] for _ in data.sources]
    by_name = {change.field.name: change for change in changes}
    for field in data.fields.values():
        change = by_name.get(field.name)
        for array, source in zip(field.arrays, data.part_sources[field.parts].tolist(), strict=True):
            known[source].append(array)
            # An episode without rows may hold an array of any shape or type.
            if change and array.spec.numeric and array.spec.shape:
                dtype = change.dtype_of(array.spec.dtype)
                new[source].append(NewArray(array.path, array, dtype, change.maker, field.name))
    if returns:
        scaled = by_name.get(returns.rewards.name)
        for source, added in returns.arrays(scaled.dtype_of if scaled else output_dtype):
            new[source].append(added)

    def plan(source: int) -> Writer:
        path, kind, zipped = placement.stores[source]
        scratch = stage.scratch / str(source)
        order = Order(stage.output.parent / path, scratch, kind, zipped, how, new[source], known[source])
        if kind == "hdf5":
            from rlstats.storage.writers.hdf5_writer import Hdf5Writer

            return Hdf5Writer(data.store(source), order)
        from rlstats.storage.writers.zarr_writer import ZarrWriter

        return ZarrWriter(data.store(source), order)

    return job.map("", np.array([len(arrays) for arrays in known], np.int64), plan)


def _states(files: Iterable[Path]) -> list[tuple[int, int]]:
    states = []
    for file in files:
        with io_errors(f"read {file}"):
            status = file.stat()
        states.append((status.st_size, status.st_mtime_ns))
    return states


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, default=str).encode()).hexdigest()


def _used(folder: Path) -> int:
    """By the work of an earlier run."""
    return sum(os.lstat(f"{at}/{name}").st_blocks * 512 for at, _, names in os.walk(folder) for name in names)


def _report(
    target: Path,
    placement: Placement,
    changes: Sequence[Change],
    metadata: Metadata,
    outcome: steps.Outcome,
    inverse: bool,
) -> Applied:
    fields, notes = {}, [*placement.notes, *outcome.notes]
    for change in changes:
        name, normalizer, clipped = change.field.name, change.normalizer, outcome.clipped[change.field.name]
        fields[name] = FieldResult(
            normalizer.preset, normalizer.formula, change.dtype_of(change.field.dtype).name, clipped
        )
        if inverse and clipped:
            log.warning(
                "%s: clipping lost information: %s values sat at a bound of the clip, and come back as that bound",
                name,
                f"{clipped:,}",
            )
    for note in notes[:_MOST_NOTES]:
        log.warning("%s", note)
    if len(notes) > _MOST_NOTES:
        log.warning("and %s more such notes, which --json lists", f"{len(notes) - _MOST_NOTES:,}")
    kinds = some(sorted({store.format for store in placement.stores}))
    return Applied(str(target), kinds, inverse, fields, metadata.added, notes)
