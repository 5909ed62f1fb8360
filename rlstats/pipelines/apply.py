"""`rlstats.apply`, which writes a normalized copy, and the result that it returns."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Unpack

import numpy as np

from rlstats.aliases import Json, PathLike
from rlstats.arguments import ApplyKeywords, ConversionKeywords, FormulaKeywords, JobKeywords, ReadingKeywords
from rlstats.copying.changes import Change, ChangeRequest, plan_changes
from rlstats.copying.metadata import MirrorPlan
from rlstats.copying.placement import named_format, place
from rlstats.copying.returns import plan_returns
from rlstats.copying.steps import Outcome
from rlstats.copying.values import Transform
from rlstats.copying.writing import write_mirror
from rlstats.datasets.dataset import Dataset
from rlstats.datasets.description import Description
from rlstats.datasets.episode_choice import recorded_choice
from rlstats.datasets.field_choice import read_records
from rlstats.describe.needs import require_data, require_rows
from rlstats.describe.opening import open_as_fitted, open_dataset
from rlstats.episodes import Source, takes_datasets
from rlstats.errors import UsageError, log, some
from rlstats.files.location import Location
from rlstats.files.places import anonymously, locate_datasets
from rlstats.formats.stats import Stats, as_stats
from rlstats.keywords import PATH, STATS, given, pick, takes_options
from rlstats.pairing import stats_for
from rlstats.parallel.job import start_job
from rlstats.pipelines.fit import fit
from rlstats.selectors import as_list
from rlstats.storage.guard import GuardedOutput
from rlstats.writers.publishing import guard_for, write_dataset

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


@takes_datasets
@takes_options(ApplyKeywords, stats=STATS, output=PATH)
def apply(
    dataset: Source, stats: Stats | PathLike | None, output: PathLike, **options: Unpack[ApplyKeywords]
) -> Applied:
    """Write a normalized copy of a dataset, whole or not at all. The options are those of `rlstats apply`.

    `stats` may be None for the `inverse` of a copy, or to add `returns_to_go` and change nothing else.
    `preset` and its parts, such as `clip`, `eps` and `columns`, each take one value or a mapping from
    patterns of fields to values.
    """
    with (
        start_job(**pick(options, JobKeywords)) as job,
        anonymously(options["anonymous"]),
        contextlib.ExitStack() as stack,
    ):
        keys, formula = as_list(options["keys"]), given(options, FormulaKeywords)
        inverse, force = options["inverse"], options["force"]
        only_adds_returns = options["returns_to_go"] is not None and not (formula or keys or options["dtype"])
        if stats is None and not (inverse or only_adds_returns) and stats_for(None, formula) is None:
            raise UsageError("--stats is needed. Make the file with `rlstats fit`.")
        if options["group"] is not None and stats is None:
            raise UsageError("--group picks from --stats. Give both, or neither.")
        dtype = None if options["dtype"] is None else np.dtype(options["dtype"])
        path, *others = locate_datasets(dataset)
        if others:
            raise UsageError(
                "apply takes one dataset. Name the folder that holds the files, run it once for each, or "
                "join them first with `rlstats copy`."
            )
        inputs: list[PathLike | Location] = [path] if isinstance(stats, Stats | None) else [path, stats]
        # Which folders may be replaced is known only once the dataset is open.
        guard = GuardedOutput(output, inputs, force, Path.is_dir, sealed=inputs)
        target = guard.local
        job.team.on_root(guard.check)
        loaded = None if stats is None else as_stats(stats).group(options["group"])
        loaded = loaded if inverse else stats_for(loaded, formula)
        said = Description.of(**pick(options, ReadingKeywords))
        opener = functools.partial(open_dataset, path, job, said)
        data = stack.enter_context(open_as_fitted(opener, loaded))
        require_rows(data, [], None, job, were_named=bool(keys))
        records = read_records(data, job)
        request = ChangeRequest(loaded, keys, as_list(options["exclude"]), formula, dtype, inverse)
        changes = plan_changes(data, records, request) if loaded is not None or inverse else []
        usual = "skip" if inverse else loaded.selection.get("nonfinite") if loaded is not None else None
        skip = (options["nonfinite"] or usual) == "skip"
        transforms = {change.field.name: Transform(change, skip) for change in changes}
        if _is_written_anew(data, target, options):
            guard = guard_for(output, [*inputs, *data.input_paths()], force)
            # Here the keys choose what to normalize, and every field is copied.
            everything = {**options, "keys": None, "exclude": None}
            copied, recording = write_dataset(data, guard, everything, records, transforms, job, fit)
            outcome = Outcome(recording.clipped, [*copied.notes])
            return _report(target, copied.format, changes, recording.added, outcome, inverse)
        returns = plan_returns(data, records, changes, options["returns_to_go"])
        # A copy would store lost chunks as if they were data, in the fields that it leaves unchanged too.
        numbers = [field for field in data.fields.values() if field.kind in ("numeric", "image")]
        require_data(data, numbers, None, job)
        changed = [change.field for change in changes] + ([returns.rewards] if returns else [])
        require_rows(data, changed, None, job, were_named=True)
        plan = MirrorPlan(data, records, transforms, returns)
        placement = job.team.on_root(lambda: place(data, path, target, options["format"]))
        inputs += [*data.input_paths(), *placement.files.values()]
        guard = GuardedOutput(output, inputs, force, placement.may_replace, sealed=inputs)
        sidecars = [target.with_name(file.name) for file in placement.files if len(file.parts) == 1]
        job.team.on_root(lambda: list(map(guard.check, sidecars)))
        outcome = write_mirror(plan, placement, guard, options, job)
    formats = some(sorted({store.format for store in placement.stores}))
    return _report(target, formats, changes, plan.added, outcome, inverse)


def _is_written_anew(dataset: Dataset, output: Path, options: Mapping[str, Any]) -> bool:
    """Return whether the writers of `copy` make the output, which otherwise mirrors the input's stores."""
    is_asked = options["to"] or given(options, ConversionKeywords) or recorded_choice(options)
    is_in_tables = dataset.sources[0].kind in ("lerobot", "minari")
    return bool(is_asked or (is_in_tables and not (options["format"] or named_format(output.name))))


def _report(
    target: Path,
    formats: str,
    changes: Sequence[Change],
    added: Mapping[str, Json],
    outcome: Outcome,
    inverse: bool,
) -> Applied:
    """Return the result, and warn of what the copy lost."""
    fields, notes = {}, outcome.notes
    for change in changes:
        name, normalizer, dtype = change.field.name, change.normalizer, change.dtype_of(change.field.dtype)
        fields[name] = FieldResult(normalizer.preset, normalizer.formula, dtype.name, outcome.clipped[name])
        if inverse and outcome.clipped[name]:
            log.warning(
                "%s: clipping lost information: %s values sat at a bound of the clip, and come back as that",
                name,
                f"{outcome.clipped[name]:,}",
            )
    for note in notes[:_MOST_NOTES]:
        log.warning("%s", note)
    if len(notes) > _MOST_NOTES:
        log.warning("and %s more such notes, which --json lists", f"{len(notes) - _MOST_NOTES:,}")
    return Applied(str(target), formats, inverse, fields, added, notes)
