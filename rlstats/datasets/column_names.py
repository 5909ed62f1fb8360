"""What a dataset calls its columns: LeRobot's names of joints, and GR00T's groups of them."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from rlstats.datasets.dataset import Dataset
from rlstats.datasets.field import Field
from rlstats.datasets.layouts.lerobot import stored_info
from rlstats.errors import RlstatsError, io_errors
from rlstats.files.documents import read_json
from rlstats.files.location import Location
from rlstats.stats.naming import Names, pooled_names

_MODALITIES = {"state": "observation.state", "action": "action"}


class ColumnNames(NamedTuple):
    names: Names
    groups: Mapping[str, Sequence[int]]


def column_names(dataset: Dataset, field: Field) -> ColumnNames:
    """What all of the dataset's sources agree on. Names in another order are an error."""
    names = pooled_names(field.name, names_by_source(dataset, field), warn=False)
    described = [_groups(dataset.sources[source].location, field) for source in _described(dataset)]
    first = next((groups for groups in described if groups), {})
    shared = {name: span for name, span in first.items() if all(o.get(name) == span for o in described if o)}
    return ColumnNames(names, shared)


def names_by_source(dataset: Dataset, field: Field) -> dict[str, Names]:
    found: dict[str, Names] = {}
    for source in _described(dataset):
        feature = stored_info(dataset.store(source)).get("features", {}).get(field.name, {})
        names = _flattened(feature.get("names"))
        # A picture's names are those of its axes.
        fits = len(names) == math.prod(field.row_shape) and all(isinstance(name, str) for name in names)
        found[str(dataset.sources[source].location)] = tuple(names) if fits and names else None
    return found


def _described(dataset: Dataset) -> range:
    return range(len(dataset.sources) if dataset.layout.name == "lerobot" else 0)


def _flattened(names: Any) -> list[Any]:
    """A list, a list of lists, or as in `{"motors": [...]}`."""
    if isinstance(names, dict):
        numbered = all(type(value) is int for value in names.values())
        return sorted(names, key=names.__getitem__) if numbered else _flattened(list(names.values()))
    if isinstance(names, list):
        return [name for item in names for name in _flattened(item)]
    return [] if names is None else [names]


def _groups(root: Location, field: Field) -> dict[str, range]:
    path = root.child("meta/modality.json")
    with io_errors(f"read {path}"):
        if not root.is_folder() or not path.stat():
            return {}
    document = read_json(path)
    try:
        return {
            name: range(math.prod(field.row_shape))[group["start"] : group["end"]]
            for modality, usual in _MODALITIES.items()
            for name, group in document.get(modality, {}).items()
            if (group.get("original_key") or usual) == field.name
        }
    except (AttributeError, KeyError, TypeError) as error:
        raise RlstatsError(f"{path} is damaged ({error!r}). Restore it from a good copy.") from None
