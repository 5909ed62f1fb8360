"""The record of what `apply` did, which a copy carries in its root attribute `rlstats`. See docs/apply.md."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass, field

from rlstats.aliases import Json
from rlstats.errors import RlstatsError
from rlstats.formats.jsonfile import check_header
from rlstats.storage.base import Store

ATTRIBUTE, FORMAT, VERSION = "rlstats", "rlstats-normalized", 1


@dataclass(frozen=True)
class Record:
    fields: Mapping[str, Json] = field(default_factory=dict)
    """For each normalized field: its normalizer, its statistics and its former dtype."""
    added: Mapping[str, Json] = field(default_factory=dict)
    """For each field that was computed from another: how."""

    def to_json(self) -> Json | None:
        """None if there is nothing to record."""
        if not (self.fields or self.added):
            return None
        return {"format": FORMAT, "version": VERSION, "fields": {**self.fields}, "added": {**self.added}}


def read_record(store: Store) -> Record:
    stored = store.attributes().get(ATTRIBUTE)
    if stored is None:
        return Record()
    label = f"the attribute {ATTRIBUTE!r} of {store.location}"
    try:
        document = json.loads(stored) if isinstance(stored, str | bytes) else stored
        check_header(document, label, FORMAT, VERSION)
        fields, added = (
            {name: {**entry} for name, entry in document[key].items()} for key in ("fields", "added")
        )
        json.dumps([fields, added], allow_nan=False)
    except RlstatsError:
        raise
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise RlstatsError(f"{label} is damaged ({error!r}). Restore the file from a good copy.") from None
    return Record(fields, added)
