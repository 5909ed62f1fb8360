"""Which fields change, and by which numbers."""

from __future__ import annotations

import functools
import hashlib
import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rlstats.aliases import Json
from rlstats.datasets.dataset import Dataset
from rlstats.datasets.fields import Field
from rlstats.datasets.provenance import Record
from rlstats.datasets.selection import Patterns, apply_verdict, as_list, matching, select_fields
from rlstats.errors import RlstatsError, UsageError, log, some, suggest
from rlstats.formats import jsonfile
from rlstats.formats.stats import Stats
from rlstats.stats.field import FieldStats
from rlstats.stats.normalizer import Normalizer, output_dtype
from rlstats.stats.presets import EVERY_FIELD, PRESETS, assign_presets, matches

_NUMBERS = ("shift", "divisor", "offset", "low", "high", "mask")
_REWARD_BASES = ("none", "return-range", "return-std")


@dataclass(frozen=True, eq=False)
class Change:
    field: Field
    normalizer: Normalizer
    inverse: bool
    dtype: np.dtype[Any] | None
    """None leaves it to each array: floats keep theirs."""
    statistics: Json

    def dtype_of(self, stored: np.dtype[Any]) -> np.dtype[Any]:
        return output_dtype(stored) if self.dtype is None else self.dtype

    @functools.cached_property
    def maker(self) -> str:
        """Equal for changes that give equal values."""
        digest = hashlib.sha256(repr((self.inverse, self.dtype, self.field.row_shape)).encode())
        for part in _NUMBERS:
            digest.update(repr(self.normalizer.shape).encode() + getattr(self.normalizer, part).tobytes())
        return digest.hexdigest()[:24]

    def to_json(self) -> Json:
        entry = {"dtype": self.field.dtype.name, "normalizer": self.normalizer.to_json()}
        return entry | {"statistics": self.statistics}


@dataclass(frozen=True)
class ChangeRequest:
    stats: Stats | None
    keys: Patterns
    exclude: Patterns
    formula: Mapping[str, Any]
    """The preset and its parts, as far as they were given."""
    dtype: np.dtype[Any] | None
    inverse: bool


def plan_changes(dataset: Dataset, records: Sequence[Record], request: ChangeRequest) -> list[Change]:
    if request.inverse and any(record.fields for record in records):
        return _recorded(dataset, records, request)
    if request.stats is None:
        raise RlstatsError(
            f"{dataset.name} holds no record of a normalization to undo. Pass the --stats and the "
            "preset that were used."
        )
    changes = _from_stats(dataset, request.stats, request)
    if request.inverse:
        log.warning("%s holds no record of a normalization; undoing the one that was described", dataset.name)
    for source, record in zip(dataset.sources, records, strict=True):
        if again := [change.field.name for change in changes if change.field.name in record.fields]:
            raise RlstatsError(
                f"{source.path}: {some(again)} is normalized already, and doing so again would give wrong "
                "numbers. Apply to the original, choose other fields with -k, or undo it with --inverse."
            )
    return changes


def _with_twins(dataset: Dataset, fields: Sequence[Field], exclude: Patterns) -> list[Field]:
    """An observation and its next observation change together, unless one is excluded by name."""
    names = {field.name for field in fields}
    excluded = {field.name for pattern in as_list(exclude) for field in matching(dataset, pattern)}
    names |= {f.name for f in dataset.fields.values() if f.twin in names and f.name not in excluded}
    chosen = [f for f in dataset.fields.values() if f.name in names and f.twin not in excluded]
    for field in chosen:
        if field.problem:
            raise RlstatsError(field.problem)
    return chosen


def _owner(field: Field, stats: Stats) -> str:
    """The name under which a field's statistics are."""
    return field.twin if field.twin and field.twin in stats.fields else field.name


def _chosen(dataset: Dataset, stats: Stats, request: ChangeRequest) -> list[Field]:
    preset = request.formula.get("preset")
    # Giving a field a preset of its own is asking for it, and so is a preset that is made for rewards.
    patterns = [p for p in preset if p != EVERY_FIELD] if isinstance(preset, Mapping) else []
    usual = preset.get(EVERY_FIELD) if isinstance(preset, Mapping) else preset
    for_rewards = usual in PRESETS and PRESETS[str(usual)].formula.basis in _REWARD_BASES

    def is_default(field: Field) -> bool:
        named = field.kind in ("numeric", "image") and any(matches(field.name, p) for p in patterns)
        suits = field.role == "reward" if for_rewards else apply_verdict(field)[0]
        return named or (suits and _owner(field, stats) in stats.fields)

    fields = _with_twins(
        dataset, select_fields(dataset, request.keys, request.exclude, is_default), request.exclude
    )
    if not fields:
        both = [name for name in dataset.fields if name in stats.fields]
        raise RlstatsError(
            f"{dataset.name} has no {'reward' if for_rewards else 'floating-point observation'} that "
            f"{stats.label} covers. "
            + (f"Name the fields with -k; both have: {some(both)}." if both else _unrelated(dataset, stats))
        )
    lacking = [field.name for field in fields if _owner(field, stats) not in stats.fields]
    # A glob or a group passes over what was not fitted, such as images, as long as something was.
    by_name = {pattern.strip("/") for pattern in (*as_list(request.keys), *patterns)}
    for name in lacking:
        if name in by_name or len(lacking) == len(fields):
            raise RlstatsError(
                f"{dataset.name}: {name} has no statistics in {stats.label}. Fit with -k {name}, or leave it "
                f"out. {suggest(name, stats)}"
            )
    if lacking:
        log.warning("%s: copied unchanged, for want of statistics", some(lacking))
    return [field for field in fields if field.name not in lacking]


def _from_stats(dataset: Dataset, stats: Stats, request: ChangeRequest) -> list[Change]:
    fields = _chosen(dataset, stats, request)
    names = {field.name for field in fields}
    _warn_of_the_rest(dataset, stats, names, request)
    leaders = {f.name: f.twin if f.twin and f.twin in names else f.name for f in fields}
    choices = assign_presets(dict.fromkeys(leaders.values()), **request.formula)
    changes = []
    for field in fields:
        preset, parts = choices[leaders[field.name]]
        _check_suits(dataset, field, stats[_owner(field, stats)], stats)
        normalizer = stats.normalizer(_owner(field, stats), preset, **parts)
        if math.prod(normalizer.shape) == 1:
            normalizer = _as_scalar(normalizer)
        statistics = _statistics(stats[_owner(field, stats)])
        changes.append(Change(field, normalizer, request.inverse, request.dtype, statistics))
    return changes


def _unrelated(dataset: Dataset, stats: Stats) -> str:
    return (
        f"It has {some(dataset.fields)}, and they have {some(stats)}. Fit this dataset, then choose with -k."
    )


def _warn_of_the_rest(dataset: Dataset, stats: Stats, names: set[str], request: ChangeRequest) -> None:
    rest = [f for f in dataset.fields.values() if f.name not in names]
    uncovered = [f.name for f in rest if apply_verdict(f)[0] and not f.twin and f.name not in stats.fields]
    if uncovered and not (as_list(request.keys) or as_list(request.exclude)):
        log.warning("%s: copied unchanged, for want of statistics", some(uncovered))
    for field in dataset.fields.values():
        if field.twin and (field.name in names) != (field.twin in names):
            log.warning("%s and %s are no longer in the same units", field.twin, field.name)


def _check_suits(dataset: Dataset, field: Field, entry: FieldStats, stats: Stats) -> None:
    selection, where = stats.selection, f"{dataset.name}: {field.name}"
    chunked = selection.get("horizon") is not None or selection.get("delta_from") is not None
    others = [name for name in stats if name != selection.get("delta_from")]
    has_actions = any(other.role == "action" for other in stats.values())
    if selection.get("transform") or (
        chunked and (entry.role == "action" if has_actions else entry.name in others)
    ):
        made = "a transform" if selection.get("transform") else "--horizon or --delta-from"
        raise RlstatsError(
            f"{where}: {stats.label} was fitted with {made}, so it does not describe the stored values. Fit "
            "again without that, or export the statistics to the trainer."
        )
    row, own = field.row_shape, entry.shape
    tail = row[max(len(row) - len(own), 0) :]
    if entry.per == "element":
        axes = selection.get("row_axes", 1)
        due = (
            row[axes - 1 :] if isinstance(axes, int) and entry.row_shape is not None else tail if own else row
        )
        suits = own == due or math.prod(own) == math.prod(row) == 1
    else:
        suits = math.prod(own) == 1 or (
            len(tail) == len(own) and all(n in (1, m) for n, m in zip(own, tail, strict=True))
        )
    if not suits:
        raise RlstatsError(
            f"{where}: its rows have shape {row}, but its statistics in {stats.label} have shape {own}. Fit "
            "them on this dataset, or on one of the same task."
        )


def _as_scalar(normalizer: Normalizer) -> Normalizer:
    """Rewards are stored as (N,) or as (N, 1), and one number serves both."""
    numbers = {part: getattr(normalizer, part).reshape(()) for part in _NUMBERS}
    labels = {key: getattr(normalizer, key) for key in ("name", "preset", "formula", "pooled")}
    return Normalizer(**numbers, **labels)


def _statistics(entry: FieldStats) -> Json:
    values: Json = {key: entry.values[key] for key in ("mean", "std", "min", "max") if entry.has(key)}
    if entry.quantiles:
        values["quantiles"] = {repr(float(level)): row for level, row in sorted(entry.quantiles.items())}
    plain: Json = json.loads(jsonfile.dumps({"rows": entry.rows} | values))
    return plain


def _recorded(dataset: Dataset, records: Sequence[Record], request: ChangeRequest) -> list[Change]:
    """What the copy says of itself decides. Statistics and a formula, if given, have to agree with it."""
    entries = {name: entry for record in records for name, entry in record.fields.items()}
    selected = select_fields(dataset, request.keys, request.exclude, lambda field: field.name in entries)
    asked = {field.name for field in selected}
    fields = [
        f for f in _with_twins(dataset, selected, request.exclude) if f.name in entries or f.name in asked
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
                    f"{dataset.sources[source].path}: {field.name} {how}, so --inverse would give wrong "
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
    owners = {change.normalizer.name for change in changes}
    choices = assign_presets(sorted(owners), **request.formula)
    for change in changes:
        name = change.normalizer.name
        same = name in stats and all(
            value == change.statistics.get(key)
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
