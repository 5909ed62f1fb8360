"""Which fields a command works on."""

from __future__ import annotations

from collections.abc import Callable

from rlstats.datasets.dataset import Dataset
from rlstats.datasets.field import CORE_ROLES, Field
from rlstats.errors import RlstatsError
from rlstats.selectors import (
    Patterns,
    as_list,
    matching_names,
)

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
    if field.twin:
        return False, f"takes the statistics of {field.twin}"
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
    return True, f"with the statistics of {field.twin}" if field.twin else "an observation"


def matching(dataset: Dataset, patterns: Patterns) -> list[Field]:
    return [dataset.fields[name] for name in matching_names(dataset.fields, patterns, dataset.name)]


def select_fields(
    dataset: Dataset, keys: Patterns, exclude: Patterns, default: Callable[[Field], bool]
) -> list[Field]:
    """Return the fields of numbers that `keys` choose, or else that `default` accepts, in the dataset's
    order.
    """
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
