"""The records that a copy carries in its root attributes: what `apply` did, and where it came from."""

from __future__ import annotations

import functools
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rlstats.aliases import Json
from rlstats.datasets.description import Description, as_json, from_json
from rlstats.errors import RlstatsError
from rlstats.files.places import reporting_damage
from rlstats.formats.jsonfile import check_header, pack, unpack
from rlstats.stats.normalizer import as_lists
from rlstats.storage.base import Store

ATTRIBUTE, FORMAT, VERSION = "rlstats", "rlstats-normalized", 3
ORIGIN, ORIGIN_FORMAT, ORIGIN_VERSION = "rlstats_origin", "rlstats-origin", 1
"""The attribute in which `copy` records where each episode came from."""
# As lists of numbers, larger arrays would take many times their size in memory. Packing them needs version 2.
PACKED_FROM = 1 << 18


@dataclass(frozen=True)
class Record:
    fields: Mapping[str, Json] = field(default_factory=dict)
    """For each normalized field: its normalizer, its statistics and its former dtype."""
    added: Mapping[str, Json] = field(default_factory=dict)
    """For each field that was computed from another: how."""
    stated: Description = field(default_factory=Description)
    shown: Description = field(default_factory=Description)
    """What the original's values showed, which normalized ones may not."""

    @functools.cached_property
    def description(self) -> Description:
        return self.stated.over(self.shown)

    def to_json(self) -> Json | None:
        """Return the record as it is stored, or None if there is nothing to record."""
        changes: Json = {"fields": {**self.fields}, "added": {**self.added}}
        shown = self.shown if any(changes.values()) else Description()
        pairs = (("stated", self.stated), ("shown", shown))
        described = {key: as_json(own.answers) for key, own in pairs if own.answers}
        if not (described or any(changes.values())):
            return None
        # A release that knows no descriptions would take padding and blank rows for normalized values.
        version = VERSION if described else 2 if _has_packed(self.fields) else 1
        return {"format": FORMAT, "version": version, **changes, **described}


_NO_RECORD = Record()


def recorded(entry: Any) -> Any:
    """Return an entry with its arrays as lists, or packed if they are large."""
    if isinstance(entry, Mapping):
        return {key: recorded(value) for key, value in entry.items()}
    if not isinstance(entry, np.ndarray | np.generic):
        return entry
    if entry.size < PACKED_FROM:
        return as_lists(np.asarray(entry))
    return {
        "packed": pack(np.asarray(entry), entry.dtype),
        "dtype": entry.dtype.name,
        "shape": list(entry.shape),
    }


def _has_packed(entry: Any) -> bool:
    return isinstance(entry, Mapping) and (_is_packed(entry) or any(map(_has_packed, entry.values())))


def _is_packed(entry: Mapping[str, Any]) -> bool:
    return isinstance(entry.get("packed"), str)


def _unpacked(entry: Any) -> Any:
    if not isinstance(entry, Mapping):
        return entry
    if _is_packed(entry):
        return as_lists(unpack(entry["packed"], entry["dtype"], tuple(entry["shape"])))
    return {key: _unpacked(value) for key, value in entry.items()}


def read_record(store: Store) -> Record:
    stored = store.attributes().get(ATTRIBUTE) if store.may_have_attribute(ATTRIBUTE) else None
    if stored is None:
        return _NO_RECORD
    label = f"the attribute {ATTRIBUTE!r} of {store.location}"
    try:
        document = json.loads(stored) if isinstance(stored, str | bytes) else stored
        check_header(document, label, FORMAT, VERSION)
        fields, added = (
            {name: {**_unpacked(entry)} for name, entry in document[key].items()}
            for key in ("fields", "added")
        )
        json.dumps([fields, added], allow_nan=False)
        stated, shown = (from_json(document.get(key, {}), label) for key in ("stated", "shown"))
    except RlstatsError:
        raise
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise RlstatsError(f"{label} is damaged ({error!r}). Restore the file from a good copy.") from None
    return Record(fields, added, stated, shown)


def read_origin(store: Store, episodes: int) -> tuple[Json, list[Json]]:
    """Return where a copy came from, and its entry for each episode, unless its episodes have changed."""
    text = store.attributes().get(ORIGIN)
    with reporting_damage(store.location):
        document = json.loads(text) if text else {}
        if document:
            check_header(document, f"{ORIGIN} of {store.location}", ORIGIN_FORMAT, ORIGIN_VERSION)
        listed = document.get("episodes", [])
    return document, listed if len(listed) == episodes else [{} for _ in range(episodes)]
