"""Write the two records that a copy carries, and read an earlier copy's extras back from its own."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Any

import numpy as np

from rlstats.aliases import Json
from rlstats.datasets.description import Description
from rlstats.datasets.provenance import ATTRIBUTE, ORIGIN, ORIGIN_FORMAT, ORIGIN_VERSION, Record
from rlstats.errors import RlstatsError, without_secrets
from rlstats.writers.recording import Extras, Recording


def to_json(value: Any) -> str:
    def plain(item: Any) -> Any:
        if isinstance(item, np.ndarray | np.generic) and not isinstance(item, np.longdouble):
            return item.tolist()
        if isinstance(item, bytes):
            return item.decode()
        raise TypeError(f"JSON has no type for {type(item).__name__}")

    return json.dumps(value, default=plain)


def extras_in(entry: Json) -> Extras:
    """Return what a record, or its entry for an episode, keeps because the layout had no place for it."""
    try:
        arrays = {
            name: np.array(one["values"], one["dtype"]) for name, one in entry.get("arrays", {}).items()
        }
        return Extras({**entry.get("attributes", {})}, arrays, {**entry.get("members", {})})
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise RlstatsError(
            f"the record {ORIGIN} is damaged ({error!r}). Restore it from a good copy."
        ) from None


def _as_json(extras: Extras) -> Json:
    arrays = {name: {"dtype": values.dtype.name, "values": values} for name, values in extras.arrays.items()}
    parts = {"attributes": extras.attributes, "arrays": arrays, "members": extras.members}
    return {key: own for key, own in parts.items() if own}


def records(recording: Recording, episodes: range) -> dict[str, str]:
    """Return the two records of a copy or one of its files: what its rows mean, and where they came from."""
    record = Record(recording.normalized, recording.added, Description(recording.stated)).to_json()
    origin = {"format": ORIGIN_FORMAT, "version": ORIGIN_VERSION, "every": recording.kept.every}
    origin |= _as_json(recording.extras) | {"episodes": list(_entries(recording, episodes))}
    return {ATTRIBUTE: json.dumps(record), ORIGIN: to_json(origin)}


def _entries(recording: Recording, episodes: range) -> Iterator[Json]:
    kept, dataset = recording.kept, recording.kept.dataset
    for i in episodes:
        position, splits = int(kept.episodes[i]), [name for name, own in recording.splits.items() if i in own]
        entry = {
            "dataset": without_secrets(str(dataset.arguments[dataset.sources[kept.sources[i]].argument])),
            "episode": dataset.episodes.numbers[position],
            "name": without_secrets(dataset.episode_name(position)),
            "steps": [kept.first[i], kept.stop[i]],
        }
        yield entry | ({"splits": splits} if splits else {}) | _as_json(recording.episode_extras[i])
