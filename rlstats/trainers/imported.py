"""What the readers of trainers' files share. Damage raises ValueError, KeyError or TypeError."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from rlstats.aliases import Json
from rlstats.errors import UsageError, some, suggest
from rlstats.formats.field_json import field_from_json, numbers, whole
from rlstats.stats.field import FieldStats


class Imported:
    """What a trainer's file holds."""

    def __init__(self) -> None:
        self.fields: list[FieldStats] = []
        self.formulas: dict[str, dict[str, Any]] = {}
        """For each field, the `preset` and parts that give the trainer's numbers, in its default mode."""
        self.episodes: int | None = None

    def add(self, field: FieldStats, **formula: Any) -> None:
        self.fields.append(field)
        self.formulas[field.name] = formula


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
