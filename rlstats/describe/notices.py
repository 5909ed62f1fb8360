"""What a user should hear about the fields that a command reads."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from rlstats.datasets.dataset import Dataset
from rlstats.datasets.facts import Fact, Question
from rlstats.datasets.field import Field
from rlstats.describe.summary import in_words
from rlstats.errors import log, some


def warn_about(dataset: Dataset, fields: Sequence[Field]) -> None:
    for field in dataset.fields.values():
        if field.problem and (field.kind == "other" or field.optional):
            log.warning("passed over %s", field.problem)
        elif (
            field.kind == "other"
            and field.per_step
            and field.dtype.kind in "cVO"
            and field.arrays[0].spec.content == "values"
        ):
            log.warning(
                "passed over %s of %s: its type, %s, is not one of plain numbers",
                field.name,
                dataset.name,
                field.dtype,
            )
    warn_about_storage(dataset, fields)
    for field in fields:
        if field.per_step and dataset.has_episodes:
            _warn_about_lengths(dataset, field)
    tell_how_it_is_read(dataset)
    seen: dict[object, object] = {}
    for source in dataset.sources:
        earlier = seen.setdefault(
            source.fingerprint.digest if source.fingerprint else source.location, source.location
        )
        if earlier != source.location:
            log.warning("%s looks like a copy of %s; both are counted", source.location, earlier)


def warn_about_storage(dataset: Dataset, fields: Sequence[Field]) -> None:
    for field in fields:
        for caution in sorted({array.spec.caution or "" for array in field.arrays} - {""}):
            log.warning("%s: %s: %s", dataset.name, field.name, caution)


def notable_facts(dataset: Dataset) -> list[str]:
    """Return a sentence for each finding that changes the plain reading of the arrays."""
    facts = [(key, fact) for key, fact in dataset.facts.items() if isinstance(fact, Fact)]
    return [str(in_words(key, fact)) for key, fact in facts if fact.is_notable and fact.because]


def tell_how_it_is_read(dataset: Dataset) -> None:
    remarks = [text for source in dataset.sources for text in source.remarks]
    if isinstance(question := dataset.facts["episode_ends"], Question) and dataset.with_role("action"):
        remarks.append(f"{question.doubt}, so it has no known episodes. See `rlstats inspect`")
    for text in dict.fromkeys([*notable_facts(dataset), *remarks]):
        log.info("%s: %s.", dataset.name, text)


def _warn_about_lengths(dataset: Dataset, field: Field) -> None:
    due = dataset.due_rows(field)
    odd = np.flatnonzero(field.lengths != due)
    if len(odd):
        cases = [
            f"{_name(dataset, field.parts[i])} has {field.lengths[i]:,} rows, not {due[i]:,}" for i in odd[:3]
        ]
        more = f", and {len(odd) - 3:,} more" if len(odd) > 3 else ""
        log.warning("%s: %s%s. Every stored row is counted.", field.name, "; ".join(cases), more)
    if len(field.parts) < len(dataset.part_names):
        lacking = np.setdiff1d(np.arange(len(dataset.part_names)), field.parts)
        log.warning("%s is missing from %s", field.name, some((_name(dataset, part) for part in lacking), 3))


def _name(dataset: Dataset, part: int) -> str:
    path, name = dataset.sources[dataset.part_sources[part]].location, dataset.part_names[part]
    return f"{name} of {path}" if name else str(path)
