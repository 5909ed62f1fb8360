"""Choose the fields that a command fits or normalizes, and match their columns with the statistics."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np

from rlstats.datasets.dataset import CORE_ROLES, Dataset, Field
from rlstats.datasets.names import names_by_source, read_tasks
from rlstats.datasets.provenance import Record, read_record
from rlstats.errors import RlstatsError, log, some
from rlstats.formats.stats import Stats
from rlstats.pairing import Target, in_order, is_for_rewards, needs_no_stats, owner_of, preset_of, singled_out
from rlstats.parallel.job import Job, share_of
from rlstats.selectors import Patterns, as_list, matches, matching_names
from rlstats.stats.naming import Names, matched_names, pooled_names
from rlstats.stats.presets import NO_PRESET

Verdict = tuple[bool, str]

_UNSUITED = {"encoded": "encoded bytes", "video": "a video", "other": "not rows of numbers"}


def fit_verdict(field: Field) -> Verdict:
    """Return whether `fit` takes the field when no key is named, and why."""
    if field.problem and field.kind == "other":
        return field.role in CORE_ROLES, "unreadable"
    if field.kind in _UNSUITED:
        return False, _UNSUITED[field.kind]
    if field.optional:
        return False, "its rows differ between files"
    if not field.rows:
        return False, "no rows"
    if not field.per_step:
        return False, "not per step"
    if field.next_of:
        return False, f"takes the statistics of {field.next_of}"
    if field.kind == "image" or field.role == "flag":
        return False, "an image" if field.kind == "image" else "a flag"
    return True, "numeric"


def apply_verdict(field: Field) -> Verdict:
    """Return whether `apply` normalizes the field when no key is named, and why."""
    if field.kind != "numeric":
        return False, _UNSUITED.get(field.kind, "an image")
    if field.role not in ("observation", "next_observation"):
        return False, "not an observation"
    if field.dtype.kind != "f":
        return False, "not floating point"
    return True, f"with the statistics of {field.next_of}" if field.next_of else "an observation"


def matching(dataset: Dataset, patterns: Patterns) -> list[Field]:
    return [dataset.fields[name] for name in matching_names(dataset.fields, patterns, dataset.name)]


def select_fields(
    dataset: Dataset, keys: Patterns, exclude: Patterns, default: Callable[[Field], bool]
) -> list[Field]:
    """Return the fields of numbers that `keys` choose, or without keys those that `default` accepts."""
    chosen = set() if as_list(keys) else {name for name, field in dataset.fields.items() if default(field)}
    excluded = {field.name for field in matching(dataset, exclude)}
    for pattern in as_list(keys):
        found = matching(dataset, pattern)
        # A glob passes over what cannot be normalized, as long as it finds something that can.
        usable = [
            field
            for field in found
            if field.kind not in _UNSUITED or (field.problem and field.kind == "other")
        ]
        if not usable:
            raise RlstatsError(
                f"{dataset.name}: {found[0].name} is {_UNSUITED[found[0].kind]}. Choose another field."
            )
        chosen |= {field.name for field in usable}
    fields = [field for name, field in dataset.fields.items() if name in chosen - excluded]
    for field in fields:
        if field.problem:
            raise RlstatsError(field.problem)
    return fields


def with_next_observations(dataset: Dataset, fields: Sequence[Field], exclude: Patterns) -> list[Field]:
    """Add the next observations of the chosen observations, unless one of the two is excluded by name."""
    names = {field.name for field in fields}
    excluded = {field.name for field in matching(dataset, exclude)}
    names |= {f.name for f in dataset.fields.values() if f.next_of in names and f.name not in excluded}
    chosen = [f for f in dataset.fields.values() if f.name in names and f.next_of not in excluded]
    for field in chosen:
        if field.problem:
            raise RlstatsError(field.problem)
    return chosen


def fields_to_normalize(
    dataset: Dataset,
    stats: Stats,
    formula: Mapping[str, Any],
    keys: Patterns = None,
    exclude: Patterns = None,
) -> list[Field]:
    """Return the chosen fields. By default they are the fitted float observations and those with a preset."""
    patterns, for_rewards = singled_out(formula), is_for_rewards(formula)

    def is_covered(field: Field) -> bool:
        is_fitted = owner_of(stats, field.name, field.next_of) in stats.fields
        return is_fitted or needs_no_stats(preset_of(formula, field.next_of or field.name))

    def is_default(field: Field) -> bool:
        named = field.kind in ("numeric", "image") and any(matches(field.name, p) for p in patterns)
        return named or (
            (field.role == "reward" if for_rewards else apply_verdict(field)[0]) and is_covered(field)
        )

    for field in select_fields(dataset, keys, exclude, lambda f: apply_verdict(f)[0]) if stats.groups else ():
        if not is_covered(field) and any(field.name in group for group in stats.groups.values()):
            raise RlstatsError(
                f"only the groups of {stats.label} have statistics for {field.name}. Choose one with "
                f"--group: {some(stats.groups)}."
            )
    fields = with_next_observations(dataset, select_fields(dataset, keys, exclude, is_default), exclude)
    if not fields:
        both = [name for name in dataset.fields if name in stats.fields]
        raise RlstatsError(
            f"{dataset.name} has no {'reward' if for_rewards else 'floating-point observation'} that "
            f"{stats.label} covers. "
            + (
                f"Name the fields with -k, or give them their role with --role. Both have: {some(both)}."
                if both
                else f"The dataset has the fields {some(dataset.fields)}, and the statistics have "
                f"{some(stats)}. Fit this dataset."
            )
        )
    # A misspelled name must not leave its field to the default preset.
    matching(dataset, [pattern for pattern in patterns if formula["preset"][pattern] == NO_PRESET])
    fields = [field for field in fields if preset_of(formula, field.next_of or field.name) != NO_PRESET]
    # A glob or a group passes over what was not fitted, such as images, as long as something was.
    by_name = {pattern.strip("/") for pattern in (*as_list(keys), *patterns)}
    lacking = [field.name for field in fields if not is_covered(field) and field.name not in by_name]
    if lacking and len(lacking) < len(fields):
        log.warning("%s: copied unchanged, for want of statistics", some(lacking))
        return [field for field in fields if field.name not in lacking]
    return fields


def matched_to(dataset: Dataset, stats: Stats, fields: Sequence[Field]) -> Stats:
    """Return the statistics with the columns of `fields` in the order that the dataset stores them.

    Columns with other names are refused, and so is a group whose number is another task in this dataset.
    """
    owners = {owner_of(stats, field.name, field.next_of): field for field in fields}
    # Actions that are relative to a state depend on its order too, whether or not it is normalized.
    states = [(stats[owner].derivation or {}).get("state") for owner in owners if owner in stats]
    owners |= {name: field for name, field in dataset.fields.items() if name in owners or name in states}
    wanted: dict[str, Names] = {}
    for owner, field in owners.items():
        found = names_by_source(dataset, field)
        wanted[owner] = pooled_names(field.name, found)
        fitted = stats[owner].names if owner in stats else None
        if len(fitted or ()) == len(wanted[owner] or ()):  # Another width is reported as another shape.
            matched_names(field.name, {stats.label: fitted} | found)
    _refuse_another_task(dataset, stats)
    return in_order(stats, wanted)


def _refuse_another_task(dataset: Dataset, stats: Stats) -> None:
    group = str(stats.selection.get("group"))
    text = stats.origin.get("tasks", {}).get(group)
    for source in dataset.sources if text else ():
        if (own := read_tasks(source.location).get(group, text)) != text:
            raise RlstatsError(
                f"task {group} is {own!r} in {source.location}, but {text!r} in {stats.label}. Choose the "
                "group by the text of the task that you mean."
            )


def target_of(field: Field, normalized: Collection[str] = (), *, in_batches: bool = False) -> Target:
    """Describe a field for pairing. `normalized` names the fields that the dataset records as normalized."""
    return Target(field.name, field.row_shape, field.next_of, None, field.name in normalized, in_batches)


def read_records(dataset: Dataset, job: Job | None = None) -> list[Record]:
    """Return each source's record. With a job, every rank must call this, and they share the reading."""
    team, own = (job or Job()).team, list[Record]()
    for source in share_of(np.ones(len(dataset.sources), np.int64), team.rank, team.size):
        record = read_record(dataset.store(source))
        own.append(own[-1] if own and own[-1] == record else record)
    return [record for part in team.all_gather(own) for record in part]


def normalized_fields(dataset: Dataset, job: Job | None = None) -> set[str]:
    """Return the fields that `apply` has normalized in any file of the dataset."""
    return {name for record in read_records(dataset, job) for name in record.fields}
