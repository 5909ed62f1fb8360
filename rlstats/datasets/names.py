"""Read what a dataset's own metadata calls its columns, its groups of columns, and its tasks."""

from __future__ import annotations

import functools
import io
import json
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from rlstats.aliases import Json
from rlstats.datasets.dataset import Dataset, Field
from rlstats.errors import RlstatsError, io_errors
from rlstats.files.location import Location
from rlstats.files.places import read_json, read_json_lines, reporting_damage
from rlstats.pairing import listed_names
from rlstats.stats.naming import Names, Tasks, pooled_names
from rlstats.storage.base import Store

MODALITIES = {"state": "observation.state", "action": "action"}


class ColumnNames(NamedTuple):
    names: Names
    groups: Mapping[str, Sequence[int]]


class _Metadata(NamedTuple):
    root: Location
    info: Json
    modality: Any


_METADATA: WeakKeyDictionary[Dataset, list[_Metadata]] = WeakKeyDictionary()


def stored_info(store: Store) -> Json:
    """Return LeRobot's meta/info.json, which copies in other formats carry too, or an empty dict."""
    text = store.attributes().get("lerobot_info")
    return _parsed(text) if isinstance(text, str | bytes) else {}


@functools.lru_cache(maxsize=64)
def _parsed(text: str | bytes) -> Json:
    try:
        return {**json.loads(text)}
    except (ValueError, TypeError):
        return {}


def column_names(dataset: Dataset, field: Field) -> ColumnNames:
    """Return the names and groups that all sources agree on. Names in another order are an error."""
    names = pooled_names(field.name, names_by_source(dataset, field))
    described = [_groups(one, field) for one in _metadata(dataset)]
    first = next((groups for groups in described if groups), {})
    shared = {name: span for name, span in first.items() if all(o.get(name) == span for o in described if o)}
    return ColumnNames(names, shared)


def names_by_source(dataset: Dataset, field: Field) -> dict[str, Names]:
    """Return each source's names: those that its description states, or else those in its own metadata."""
    found: dict[str, Names] = {}
    stored = _metadata(dataset)
    if not stored and not any(source.said.answers for source in dataset.sources):
        return found
    for number, source in enumerate(dataset.sources):
        feature = stored[number].info.get("features", {}).get(field.name, {}) if stored else {}
        names = source.said.about(field.name, "columns") or listed_names(feature.get("names"))
        # A picture's names are those of its axes.
        fits = len(names) == math.prod(field.row_shape) and all(isinstance(name, str) for name in names)
        found[str(source.location)] = tuple(names) if fits and names else None
    return found


def _metadata(dataset: Dataset) -> list[_Metadata]:
    """Return each source's LeRobot metadata. It is read once, since every field asks and it may be remote."""
    if dataset not in _METADATA:
        _METADATA[dataset] = [
            _Metadata(source.location, stored_info(dataset.store(number)), _modality(source.location))
            for number, source in enumerate(dataset.sources if dataset.layout.name == "lerobot" else ())
        ]
    return _METADATA[dataset]


def _modality(root: Location) -> Any:
    path = root.child("meta/modality.json")
    with io_errors(f"read {path}"):
        return read_json(path) if root.is_folder() and path.stat() else {}


def _groups(described: _Metadata, field: Field) -> dict[str, range]:
    try:
        return {
            name: range(math.prod(field.row_shape))[group["start"] : group["end"]]
            for modality, usual in MODALITIES.items()
            for name, group in described.modality.get(modality, {}).items()
            if (group.get("original_key") or usual) == field.name
        }
    except (AttributeError, KeyError, TypeError) as error:
        raise RlstatsError(
            f"meta/modality.json of {described.root} is damaged ({error!r}). Restore it from a good copy."
        ) from None


TASK_FIELD = "task_index"


def read_tasks(root: Location) -> Tasks:
    """Return the text of each task by its number. It is empty if the dataset lists none."""
    table, lines = root.child("meta/tasks.parquet"), root.child("meta/tasks.jsonl")
    with io_errors(f"read the tasks of {root}"):
        if root.is_folder() and table.stat():
            return _from_table(table)
        if root.is_folder() and lines.stat():
            with reporting_damage(lines):
                return {str(int(row[TASK_FIELD])): str(row["task"]) for row in read_json_lines(lines)}
    return {}


def _from_table(path: Location) -> Tasks:
    import pyarrow.parquet as pq

    with reporting_damage(path):
        columns = pq.ParquetFile(io.BytesIO(path.read_bytes())).read().to_pydict()
        # The text is the index of a pandas table, which older datasets leave unnamed.
        texts = columns["task" if "task" in columns else "__index_level_0__"]
        return {str(int(number)): str(text) for number, text in zip(columns[TASK_FIELD], texts, strict=True)}
