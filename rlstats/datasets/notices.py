"""What a user should hear about the fields that a command reads."""

from __future__ import annotations

import logging
from collections.abc import Sequence

import numpy as np

from rlstats.datasets.dataset import Dataset
from rlstats.datasets.field import Field
from rlstats.errors import log, some
from rlstats.parallel.job import Job, share_of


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
    warn_about_boundaries(dataset)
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


def warn_about_assumptions(dataset: Dataset) -> None:
    for text, weight in dataset.assumptions:
        if weight != "detail":
            log.log(logging.INFO if weight == "matters" else logging.WARNING, "%s: %s.", dataset.name, text)


def warn_about_boundaries(dataset: Dataset) -> None:
    """In antmaze `terminals` is set on every step near the goal, and each would pass for an episode."""
    warn_about_assumptions(dataset)
    single, count = int(np.count_nonzero(dataset.episodes.length == 1)), len(dataset.episodes)
    if dataset.boundary == "none":
        log.info("%s: no flag ends episodes, so each file is one. See --episode-ends.", dataset.name)
    if dataset.boundary == "terminals+timeouts" and count < 2 * single < 2 * count:
        log.warning(
            "%s: %s of %s episodes have one step, since end flags are set on consecutive rows. If "
            "`terminals` marks success, as in antmaze, pass --episode-ends timeouts.",
            dataset.name,
            f"{single:,}",
            f"{count:,}",
        )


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


def count_absent_chunks(dataset: Dataset, fields: Sequence[Field], job: Job) -> dict[str, int]:
    """For each field that has any. Every rank must call this."""
    own = np.zeros(len(fields), np.int64)
    for number, field in enumerate(fields):
        parts = field.parts.tolist()
        for i in share_of(field.lengths, job.team.rank, job.team.size):
            # An address that is a number is that of unchunked data, all there.
            if type(field.arrays[i].address) is not int:
                own[number] += dataset.store_of_part(parts[i]).absent_chunks(field.arrays[i])
                job.team.poll()
    totals = np.sum(job.team.all_gather(own), axis=0).tolist()
    absent = {field.name: total for field, total in zip(fields, totals, strict=True) if total}
    for name, total in absent.items():
        log.warning(
            "%s: %s chunk%s absent and read as the fill value. Writers leave out chunks that hold nothing "
            "else, but lost ones look the same.",
            name,
            f"{total:,}",
            " is" if total == 1 else "s are",
        )
    return absent
