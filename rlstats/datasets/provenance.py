"""The record of what `apply` did, which a copy carries in its root attribute `rlstats`. See docs/apply.md."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from rlstats.aliases import Json
from rlstats.datasets.dataset import Dataset
from rlstats.errors import RlstatsError
from rlstats.formats.jsonfile import check_header
from rlstats.parallel.job import Job, share_of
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


def read_records(dataset: Dataset, job: Job | None = None) -> list[Record]:
    """One for each source. With a job, every rank must call this, and they share the reading."""
    team, own = (job or Job()).team, list[Record]()
    for source in share_of(np.ones(len(dataset.sources), np.int64), team.rank, team.size):
        record = read_record(dataset.store(source))
        own.append(own[-1] if own and own[-1] == record else record)
    return [record for part in team.all_gather(own) for record in part]


def normalized_fields(dataset: Dataset, job: Job | None = None) -> set[str]:
    """The fields that `apply` has normalized in any file of the dataset."""
    return {name for record in read_records(dataset, job) for name in record.fields}
