"""Find the field that a trainer means, and make fields from columns of others or from a trainer's file."""

from __future__ import annotations

import dataclasses
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rlstats.aliases import Json
from rlstats.errors import RlstatsError, UsageError, log, some, suggest
from rlstats.formats.field_json import field_from_json, numbers, whole
from rlstats.formats.stats import Stats
from rlstats.stats.coefficients import column_mask
from rlstats.stats.distribution import Distribution, merge_distributions
from rlstats.stats.field import FieldStats, column_name
from rlstats.stats.moments import Moments

FieldNames = str | Sequence[str]
"""A field, some of its columns as in `state[0:7]`, or several of those: a list, or joined by `+`."""

# What trainers call their main fields, best first. These names settle a choice among several fields of one
# role, and stand in for the role in statistics that record none, such as those of a transform.
USUAL_NAMES = {
    "observation": ("observation.state", "state", "observations/qpos", "observations", "obs", "proprio"),
    "action": ("action", "actions"),
    "reward": ("rewards", "reward", "next.reward"),
}


def with_role(stats: Stats, role: str) -> list[str]:
    """Return the fields that play `role`, without images."""
    usual = [name for name in stats if not stats[name].role and name.partition("/")[0] in USUAL_NAMES[role]]
    return [n for n, field in stats.items() if (field.role == role or n in usual) and not is_image(field)]


def is_image(field: FieldStats) -> bool:
    axes, pooled, is_bytes = len(row_shape(field)), field.per != "element", field.dtype == "uint8"
    return (axes > 2 and (pooled or is_bytes)) or (axes == 2 and pooled and is_bytes)


def may_be_deltas(stats: Stats, name: str) -> bool:
    """Return whether imported statistics of actions may be of deltas. No trainer records that."""
    trainer, state = stats.origin.get("imported_from"), main_field(stats, "observation")
    if trainer != "lerobot" or stats[name].per_step or not state:
        return trainer == "openpi" or bool(trainer and stats[name].per_step)
    # LeRobot seldom subtracts the state. If it does, most columns are far smaller than the state's.
    own, theirs = (np.hypot(stats[one].mean, stats[one].std).ravel() for one in (name, state))
    return len(own) <= len(theirs) and bool(np.mean(own < theirs[: len(own)] / 2) >= 0.5)


def main_field(stats: Stats, role: str) -> str | None:
    """Return the one field that plays `role`, or None if there is none or the user has to choose."""
    names = with_role(stats, role)
    usual = [name for name in USUAL_NAMES[role] if name in names]
    return usual[0] if usual else names[0] if len(names) == 1 else None


def no_main_field(stats: Stats, role: str, remedy: str) -> RlstatsError:
    names = with_role(stats, role)
    found = f"several {role} fields ({some(names)})" if names else f"no {role} field among {some(stats)}"
    return RlstatsError(f"there {'are' if names else 'is'} {found} in {stats.label}. {remedy}")


def pieces(stats: Stats, source: FieldNames) -> list[tuple[str, str | None]]:
    """Return (field, columns) for each part of a source. The name of a field is never taken apart."""
    words = ([source] if source in stats else source.split("+")) if isinstance(source, str) else source
    if not words:
        raise UsageError("--field needs at least one field after the equals sign.")
    found = [None if word in stats else re.fullmatch(r"(.+)\[(.*)\]", word) for word in words]
    return [(match[1], match[2]) if match else (word, None) for word, match in zip(words, found, strict=True)]


def origins(stats: Stats, source: FieldNames) -> list[str]:
    """Return the fields that a source is made from."""
    return [field for field, _ in pieces(stats, source)]


def with_the_others(
    stats: Stats, asked: Mapping[str, FieldNames], defaults: Mapping[str, str] | None = None
) -> dict[str, FieldNames]:
    """Return the sources that were asked for, after all other fields under their own or `defaults` names."""
    placed = {field for source in asked.values() for field in origins(stats, source)}
    usual = {name: name for name in stats} if defaults is None else defaults
    return {**{name: field for name, field in usual.items() if field not in placed}, **asked}


def assemble(stats: Stats, name: str, source: FieldNames) -> FieldStats:
    """Return the field that `source` describes, under a new name. Joined or cut fields come out flat."""
    parts = [(stats[field], columns) for field, columns in pieces(stats, source)]
    first = parts[0][0]
    if len(parts) == 1 and parts[0][1] is None:
        return dataclasses.replace(first, name=name)
    steps = {field.shape[: field.per_step] for field, _ in parts}
    if len(steps) > 1:
        raise UsageError(f"the pieces of {name} differ in the steps of their chunks. Join only like fields.")
    lead = steps.pop()
    masks = [np.broadcast_to(column_mask(field, columns), row_shape(field)) for field, columns in parts]
    names = []
    for (field, columns), mask in zip(parts, masks, strict=True):
        _require_ascending(field, columns)
        names += [column_name(field, int(column)) for column in np.flatnonzero(mask[0] if lead else mask)]

    def join(tables: Sequence[Mapping[Any, NDArray[Any]]]) -> dict[Any, NDArray[Any]]:
        """Put side by side the chosen columns of the statistics that all parts have."""
        joined = {}
        for key in (key for key in tables[0] if all(key in table for table in tables)):
            chosen = [np.broadcast_to(t[key], m.shape)[m] for t, m in zip(tables, masks, strict=True)]
            joined[key] = np.hstack([values.reshape(*lead, -1) for values in chosen])
        return joined

    shape = (*lead, len(names))
    errors = [field.quantile_rank_error for field, _ in parts if field.quantile_rank_error is not None]
    return FieldStats(
        name,
        shape,
        join([field.values for field, _ in parts]),
        rows=first.rows,
        row_shape=shape,
        dtype=first.dtype if all(field.dtype == first.dtype for field, _ in parts) else None,
        role=first.role,
        quantiles=join([field.quantiles for field, _ in parts]),
        quantile_rank_error=max(errors, default=None),
        names=tuple(names) if all(names) else None,
        per_step=bool(lead),
    )


def assembled(stats: Stats, sources: Mapping[str, FieldNames]) -> Stats:
    """Return statistics of the fields that `sources` describe, with their part of an imported mask."""
    fields = {name: assemble(stats, name, source) for name, source in sources.items()}
    formulas = {name: {"columns": remembered_columns(stats, source)} for name, source in sources.items()}
    return Stats(fields, stats.episodes, origin={"formulas": formulas}, label=stats.label)


def along_last_axis(field: FieldStats) -> FieldStats:
    """Return the field pooled over all axes of a row but the last, as LeRobot and GR00T keep it."""
    row = row_shape(field)
    if len(row) < 2:
        return field
    width = row[-1]
    details: Json = {"rows": field.rows, "row_shape": (width,), "dtype": field.dtype, "role": field.role}
    if math.prod(field.shape[:-1]) == 1:
        values = {key: np.broadcast_to(array.ravel(), width) for key, array in field.values.items()}
        levels = {key: np.broadcast_to(array.ravel(), width) for key, array in field.quantiles.items()}
        return FieldStats(field.name, (width,), values, quantiles=levels, **details)
    pooled, starts, state = Moments(width), range(0, math.prod(field.shape), width), field.moments().state
    for start in starts:
        pooled.merge(Moments.from_state(state[:, start : start + width]))
    quantiles = {}
    if field.distribution:
        merged = merge_distributions(
            [Distribution(field.distribution.columns[i : i + width]) for i in starts]
        )
        quantiles = {level: merged.quantile(level) for level in field.quantiles}
        log.warning("the quantiles of %s are approximate. `rlstats fit --per channel` is exact", field.name)
    return FieldStats.from_moments(field.name, (width,), pooled, quantiles=quantiles, **details)


def _require_ascending(field: FieldStats, columns: str | None) -> None:
    """Refuse `[3,0]`, which would quietly come out as `[0,3]`, since a mask has no order."""
    words = [word for word in (columns or "").split(",") if word and "!" not in word]
    chosen = [i for word in words for i in np.flatnonzero(column_mask(field, word)).tolist()]
    if chosen != sorted(set(chosen)):
        raise UsageError(
            f"the columns in {field.name}[{columns}] must ascend. To reorder or repeat columns, join pieces, "
            f"as in {field.name}[3]+{field.name}[0]."
        )


def mask_as_text(mask: NDArray[np.bool_]) -> str:
    edges = np.flatnonzero(np.diff(mask, prepend=False, append=False)).reshape(-1, 2)
    return ",".join(f"{start}:{stop}" for start, stop in edges)


def remembered_columns(stats: Stats, source: FieldNames) -> str | None:
    """Return the columns of `source` that an imported checkpoint normalizes, or None if that is all."""
    formulas, masks = stats.origin.get("formulas"), []
    if not formulas:
        return None
    for name, columns in pieces(stats, source):
        kept = column_mask(stats[name], formulas.get(name, {}).get("columns"))
        masks.append(np.extract(*np.broadcast_arrays(column_mask(stats[name], columns), kept)))
    mask = np.concatenate(masks)
    if not mask.any():
        raise UsageError(f"the checkpoint normalizes no column of {source}. Leave it out.")
    return None if mask.all() else mask_as_text(mask)


def row_shape(field: FieldStats) -> tuple[int, ...]:
    return field.shape if field.row_shape is None else field.row_shape


class Imported:
    """What a trainer's file holds."""

    def __init__(self) -> None:
        self.fields: dict[str, FieldStats] = {}
        self.formulas: dict[str, dict[str, Any]] = {}
        """For each field, the `preset` and parts that give the trainer's numbers, in its default mode."""
        self.episodes: int | None = None

    def add(self, field: FieldStats, **formula: Any) -> None:
        self.fields[field.name], self.formulas[field.name] = field, formula


def read_field(
    name: str, entry: Mapping[str, Any], role: str | None, count: Any = None, **details: Any
) -> FieldStats:
    """Return a field from what `entry` has of mean, std, min, max, and quantiles such as q01 or p99.

    As in all readers of trainers' files, damage raises ValueError, KeyError or TypeError.
    """
    known: Json = {key: entry[key] for key in ("mean", "std", "min", "max") if entry.get(key) is not None}
    levels = [key for key in entry if re.fullmatch(r"[pq]\d\d", key) and entry[key] is not None]
    if not known:
        raise ValueError(f"{name!r} has no mean, std, min or max")
    shape = numbers(next(iter(known.values())), f"a statistic of {name!r}").shape
    known |= {"quantiles": {str(int(key[1:]) / 100): entry[key] for key in levels}, "role": role, **details}
    if known.get("per", "element") == "element":
        known["row_shape"] = list(shape)
    if count is not None:
        if not whole(count, f"the count of {name!r}"):
            raise ValueError(f"the count of {name!r} is 0")
        known |= {"rows": count, "count": np.full(shape, count).tolist()}
    try:
        return field_from_json(name, known, {})
    except ValueError as error:
        raise ValueError(f"{name!r}: {error}") from None


def chosen_record(records: Mapping[str, Json], name: str | None, noun: str) -> Json:
    """Return the record that `--name` asks for, or the only one."""
    if name is None and len(records) > 1:
        raise UsageError(f"the file holds several {noun}s. Choose one with --name: {some(records, 64)}.")
    if name is not None and name not in records:
        raise UsageError(f"the file has no {noun} {name!r}. {suggest(name, records)}")
    return next(iter(records.values())) if name is None else records[name]
