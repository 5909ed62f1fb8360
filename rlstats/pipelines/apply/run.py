"""The order of the steps of `rlstats.apply`."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from rlstats.aliases import PathLike
from rlstats.arguments import checks_arguments
from rlstats.copying.changes import ChangeRequest, plan_changes
from rlstats.copying.metadata import Metadata
from rlstats.copying.placement import check_format, place
from rlstats.copying.returns import plan_returns
from rlstats.copying.values import Producer, Transform
from rlstats.copying.writing import CopyTask, write_copy
from rlstats.datasets.description import ByField, Description, DescriptionSource
from rlstats.datasets.normalized import read_records
from rlstats.describe.needs import require_data, require_rows
from rlstats.describe.opening import open_as_fitted, open_dataset
from rlstats.episodes import Source, takes_datasets
from rlstats.errors import UsageError, log
from rlstats.files.location import Location
from rlstats.files.places import anonymously, locate_datasets
from rlstats.files.scratch import Scratch
from rlstats.formats.stats import Stats, as_stats
from rlstats.parallel.job import Progress, start_job
from rlstats.parallel.output import staged_together
from rlstats.pipelines.apply.result import Applied, report
from rlstats.selectors import Patterns, as_list
from rlstats.storage.guard import GuardedOutput
from rlstats.storage.writing.base import Compression


@takes_datasets
@checks_arguments
def apply(
    dataset: Source,
    stats: Stats | PathLike | None,
    output: PathLike,
    *,
    group: str | None = None,
    keys: Patterns = None,
    exclude: Patterns = None,
    layout: str | None = None,
    episode_ends: str | None = None,
    episode_pattern: str | None = None,
    roles: ByField = None,
    description: DescriptionSource = None,
    preset: str | Mapping[str, str] | None = None,
    inverse: bool = False,
    returns_to_go: float | None = None,
    nonfinite: str | None = None,
    dtype: DTypeLike | None = None,
    format: str | None = None,
    compression: str | None = None,
    allow_loss: bool = False,
    force: bool = False,
    resume: bool = False,
    anonymous: bool = False,
    workers: int | None = None,
    memory: int | str | None = None,
    comm: Any = None,
    progress: Progress | None = None,
    **parts: Any,
) -> Applied:
    """Write a normalized copy of a dataset, whole or not at all. The options are those of `rlstats apply`.

    `stats` may be None for an `inverse` of a copy, and to add `returns_to_go` (a discount) and nothing else.
    `parts`, such as `clip`, `eps` and `columns`, override the preset's. Each of these, and `preset`, is one
    value or a mapping from patterns of fields to values.
    `allow_loss` leaves out arrays and attributes that the copy cannot hold, which otherwise stop it.
    `comm` is an mpi4py communicator, all of whose ranks make the same call and get the same result.
    `progress(phase, done, total)` is told of the bytes written.
    """
    with (
        start_job(workers, memory, comm, progress) as job,
        anonymously(anonymous),
        contextlib.ExitStack() as stack,
    ):
        formula = parts | ({} if preset is None else {"preset": preset})
        _check_usage(stats, inverse, returns_to_go, nonfinite, bool(formula or as_list(keys) or dtype))
        if group is not None and stats is None:
            raise UsageError("--group picks from --stats. Give both, or neither.")
        check_format(format)
        how, wanted = compression and Compression.parse(compression), _float_dtype(dtype)
        given = _one_path(dataset)
        inputs: list[PathLike | Location] = [
            given,
            *([] if stats is None or isinstance(stats, Stats) else [stats]),
        ]
        # Which folders may be replaced is known only once the dataset is open.
        guard = GuardedOutput(output, inputs, force, Path.is_dir, sealed=inputs)
        target = guard.local
        job.team.on_root(guard.check)
        loaded = None if stats is None else as_stats(stats).group(group)
        said = Description.of(layout, episode_ends, episode_pattern, roles, description)
        data = stack.enter_context(
            open_as_fitted(functools.partial(open_dataset, given, job, said, wanted=keys), loaded)
        )
        require_rows(data, [], None, job, were_named=bool(as_list(keys)))
        records = read_records(data, job)
        request = ChangeRequest(loaded, as_list(keys), as_list(exclude), formula, wanted, inverse)
        changes = plan_changes(data, records, request) if loaded is not None or inverse else []
        returns = plan_returns(data, records, changes, returns_to_go)
        # A copy would store lost chunks as if they were data, in the fields that it leaves unchanged too.
        numbers = [field for field in data.fields.values() if field.kind in ("numeric", "image")]
        require_data(data, numbers, None, job)
        require_rows(
            data,
            [change.field for change in changes] + ([returns.rewards] if returns else []),
            None,
            job,
            were_named=True,
        )
        usual = "skip" if inverse else loaded.selection.get("nonfinite") if loaded is not None else None
        skip = (nonfinite or usual) == "skip"
        transforms = {change.field.name: Transform(change, skip) for change in changes}

        def producer(source: int, scratch: Scratch) -> Producer:
            return Producer(data, source, transforms, returns, scratch)

        metadata = Metadata(data, records, changes, returns, producer)
        placement = job.team.on_root(lambda: place(data, given, target, format))
        inputs += [*data.input_paths(), *placement.files.values()]
        guard = GuardedOutput(output, inputs, force, placement.may_replace, sealed=inputs)
        sidecars = [target.with_name(path.name) for path in placement.files if len(path.parts) == 1]
        job.team.on_root(lambda: list(map(guard.check, sidecars)))
        keep_on = (BaseException,) if resume else (KeyboardInterrupt,)
        stage = stack.enter_context(staged_together(job, guard, resume=resume, keep_on=keep_on))
        plan = CopyTask(data, changes, returns, metadata, placement, how or None, skip, allow_loss)
        try:
            outcome = write_copy(plan, stage, job)
        except KeyboardInterrupt:
            log.info("the work so far is in %s; pass --resume to carry on", stage.folder)
            raise
    return report(target, plan, outcome, inverse)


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


def _one_path(dataset: Source) -> Location:
    paths = locate_datasets(dataset)
    if len(paths) > 1:
        raise UsageError("apply takes one dataset. Name the folder that holds the files, or apply to each.")
    return paths[0]
