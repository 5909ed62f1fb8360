"""Decide which fields of a copy change, and by which numbers."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rlstats.aliases import Json
from rlstats.datasets.dataset import Dataset, Field
from rlstats.datasets.field_choice import (
    apply_verdict,
    fields_to_normalize,
    matched_to,
    select_fields,
    target_of,
    with_next_observations,
)
from rlstats.datasets.provenance import Record, recorded
from rlstats.errors import RlstatsError, UsageError, log, some
from rlstats.formats.stats import Stats
from rlstats.pairing import normalizers_for
from rlstats.selectors import Patterns, as_list
from rlstats.stats.field import FieldStats
from rlstats.stats.normalizer import NUMBERS, Normalizer, as_lists, output_dtype, parts_of
from rlstats.stats.presets import assign_presets


@dataclass(frozen=True, eq=False)
class Change:
    """The normalization of one field, or its undoing."""

    field: Field
    normalizer: Normalizer
    inverse: bool
    dtype: np.dtype[Any] | None
    """The dtype to write. With None floats keep theirs, and integers become float32."""
    statistics: Json

    def dtype_of(self, stored: np.dtype[Any]) -> np.dtype[Any]:
        return output_dtype(stored) if self.dtype is None else self.dtype

    @functools.cached_property
    def digest(self) -> str:
        """A hash that is equal for changes that give equal values."""
        digest = hashlib.sha256(repr((self.inverse, self.dtype, self.field.row_shape)).encode())
        for part in NUMBERS:
            digest.update(repr(self.normalizer.shape).encode() + getattr(self.normalizer, part).tobytes())
        return digest.hexdigest()[:24]

    def to_json(self) -> Json:
        entry = {"dtype": self.field.dtype.name, "normalizer": recorded(parts_of(self.normalizer))}
        return entry | {"statistics": recorded(self.statistics)}


@dataclass(frozen=True)
class ChangeRequest:
    """What the user asked for."""

    stats: Stats | None
    keys: Patterns
    exclude: Patterns
    formula: Mapping[str, Any]
    """The preset and its parts, as far as they were given."""
    dtype: np.dtype[Any] | None
    inverse: bool


def plan_changes(dataset: Dataset, records: Sequence[Record], request: ChangeRequest) -> list[Change]:
    """Return a change for each field that is to be normalized or restored."""
    if request.inverse and any(record.fields for record in records):
        return _from_records(dataset, records, request)
    if request.stats is None:
        raise RlstatsError(
            f"{dataset.name} holds no record of a normalization to undo. Pass the --stats and the "
            "preset that were used."
        )
    normalized = {name for record in records for name in record.fields}
    changes = _from_stats(dataset, request.stats, normalized, request)
    if request.inverse:
        log.warning("%s holds no record of a normalization; undoing the one that was described", dataset.name)
    return changes


def _from_stats(dataset: Dataset, stats: Stats, normalized: set[str], request: ChangeRequest) -> list[Change]:
    fields = fields_to_normalize(dataset, stats, request.formula, request.keys, request.exclude)
    stats = matched_to(dataset, stats, fields)
    if swapped := [field.name for field in fields if field.channel_order == "bgr"]:
        raise RlstatsError(
            f"{some(swapped)}: the frames are stored as BGR, and statistics are of RGB. Leave them out with "
            "--exclude, and let the loader normalize them."
        )
    normalizers = normalizers_for(
        stats, [target_of(field, normalized) for field in fields], request.formula, dataset.name
    )
    _warn_of_the_rest(dataset, stats, set(normalizers), request)
    return [
        Change(field, normalizer, request.inverse, request.dtype, _statistics(stats.get(normalizer.name)))
        for field, normalizer in zip(fields, normalizers.values(), strict=True)
    ]


def _warn_of_the_rest(dataset: Dataset, stats: Stats, names: set[str], request: ChangeRequest) -> None:
    """Warn of fields that stay unchanged, where the user may expect otherwise."""
    rest = [f for f in dataset.fields.values() if f.name not in names]
    uncovered = [f.name for f in rest if apply_verdict(f)[0] and not f.next_of and f.name not in stats.fields]
    if uncovered and stats.fields and not (as_list(request.keys) or as_list(request.exclude)):
        log.warning("%s: copied unchanged, since the statistics do not cover them", some(uncovered))
    for field in dataset.fields.values():
        if field.next_of and (field.name in names) != (field.next_of in names):
            log.warning("%s and %s are no longer in the same units", field.next_of, field.name)


def _statistics(entry: FieldStats | None) -> Json:
    if entry is None:
        return {}
    values: Json = {key: entry.values[key] for key in ("mean", "std", "min", "max") if entry.has(key)}
    if entry.quantiles:
        values["quantiles"] = {repr(float(level)): row for level, row in sorted(entry.quantiles.items())}
    return {"rows": entry.rows} | values


def _from_records(dataset: Dataset, records: Sequence[Record], request: ChangeRequest) -> list[Change]:
    """Return the changes that undo what a copy records. Statistics and a formula, if given, must agree."""
    entries = {name: entry for record in records for name, entry in record.fields.items()}
    selected = select_fields(dataset, request.keys, request.exclude, lambda field: field.name in entries)
    asked = {field.name for field in selected}
    fields = [
        f
        for f in with_next_observations(dataset, selected, request.exclude)
        if f.name in entries or f.name in asked
    ]
    if not fields:
        raise RlstatsError(f"{dataset.name}: no field is left to restore. Its record has: {some(entries)}.")
    changes = []
    for field in fields:
        for source in np.unique(dataset.part_sources[field.parts]).tolist():
            entry = records[source].fields.get(field.name)
            if entry is None or entry != entries[field.name]:
                how = "is not normalized" if entry is None else "was not normalized as in the other files"
                raise RlstatsError(
                    f"{dataset.sources[source].location}: {field.name} {how}, so --inverse would give wrong "
                    "numbers. Leave it out, or restore each file on its own."
                )
        changes.append(_from_entry(dataset, field, entries[field.name], request.dtype))
    if request.stats is not None:
        _check_agrees(dataset, changes, request.stats, request)
    elif request.formula:
        raise UsageError(
            "--inverse takes its formula from the copy's record. Leave out the preset and its parts."
        )
    return changes


def _from_entry(dataset: Dataset, field: Field, entry: Json, dtype: np.dtype[Any] | None) -> Change:
    try:
        normalizer, former = Normalizer.from_json(entry["normalizer"]), np.dtype(str(entry["dtype"]))
        fits = np.broadcast_shapes(normalizer.shape, field.row_shape) == field.row_shape
        if former.kind not in "biuf" or not fits:
            raise ValueError("it does not fit the field")
        return Change(field, normalizer, True, former if dtype is None else dtype, {**entry["statistics"]})
    except (KeyError, TypeError, ValueError, SyntaxError) as error:
        raise RlstatsError(
            f"{dataset.name}: {field.name}: the record of its normalization is damaged ({error}). Restore "
            "the file from a good copy."
        ) from None


def _check_agrees(dataset: Dataset, changes: Sequence[Change], stats: Stats, request: ChangeRequest) -> None:
    """Refuse statistics or a formula other than those that the copy was made with."""
    stats = matched_to(dataset, stats, [change.field for change in changes])
    owners = {change.normalizer.name for change in changes}
    choices = assign_presets(sorted(owners), **request.formula)
    for change in changes:
        name = change.normalizer.name
        same = name in stats and all(
            (value if key == "rows" else as_lists(np.asarray(value))) == change.statistics.get(key)
            for key, value in _statistics(stats[name]).items()
            if key != "quantiles"
        )
        if same and request.formula:
            given = stats.normalizer(name, choices[name].preset, **choices[name].parts)
            same = all(
                np.array_equal(getattr(given, part).ravel(), getattr(change.normalizer, part).ravel())
                for part in ("shift", "divisor", "offset")
            )
        if not same:
            raise RlstatsError(
                f"{dataset.name}: {change.field.name} was normalized with other statistics or another "
                f"formula ({change.normalizer.preset}: {change.normalizer.formula}). Pass --inverse alone, "
                "which uses the copy's own record."
            )
