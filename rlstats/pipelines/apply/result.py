"""What `apply` returns, and what it has to say at the end."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from rlstats.copying import steps
from rlstats.copying.writing import CopyTask
from rlstats.errors import log, some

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


def report(target: Path, plan: CopyTask, outcome: steps.Outcome, inverse: bool) -> Applied:
    fields, notes = {}, [*plan.placement.notes, *outcome.notes]
    for change in plan.changes:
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
    formats = some(sorted({store.format for store in plan.placement.stores}))
    return Applied(str(target), formats, inverse, fields, plan.metadata.added, notes)
