"""Bring up to date what a Minari dataset says about its values. Its loader checks none of it."""

from __future__ import annotations

import functools
import json
import os
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rlstats.aliases import Json
from rlstats.copying.changes import Change
from rlstats.errors import RlstatsError
from rlstats.files.location import Location
from rlstats.files.places import local_path
from rlstats.storage.base import Array, Store
from rlstats.storage.sidecars import MINARI_DATA, MINARI_METADATA

_DATASET_ID = re.compile(r"[-\w/]+-v[0-9]+")
_SPACES = {"observations": "observation_space", "actions": "action_space"}
_SCORES = ("ref_min_score", "ref_max_score")
_SUMMARIES: dict[str, Callable[..., Any]] = {
    "sum": np.sum,
    "mean": np.mean,
    "std": np.std,
    "min": np.min,
    "max": np.max,
}


def former_metadata(metadata: Mapping[str, Any], change: Change) -> Json:
    """What `updated_metadata` replaces, for the record: --inverse puts it back."""
    if change.field.role == "reward":
        return {key: float(metadata[key]) for key in _SCORES if _is_finite(metadata.get(key))}
    key, _, path = change.field.name.partition("/")
    if not isinstance(metadata.get(_SPACES.get(key, "")), str):
        return {}
    found: Json = {}
    _edited(metadata[_SPACES[key]], path, lambda space: found.update(space=json.dumps(space)) or space)
    return found


def updated_metadata(
    metadata: Mapping[str, Any], changes: Sequence[Change], recorded: Mapping[str, Json]
) -> dict[str, Any]:
    """The entries that change. None stands for one that can no longer be told."""
    edits: dict[str, Any] = {}
    for change in changes:
        former = recorded.get(change.field.name, {}).get("minari", {}) if change.inverse else {}
        key, _, path = change.field.name.partition("/")
        if change.field.role == "reward":
            edits |= {name: former[name] for name in _SCORES if name in former} or _scores(metadata, change)
        elif key in _SPACES:
            text = edits.get(_SPACES[key], metadata.get(_SPACES[key]))
            if isinstance(text, str):
                restores = "space" in former and change.dtype == np.dtype(
                    recorded[change.field.name]["dtype"]
                )
                edit = functools.partial(_box, change=change, former=former["space"] if restores else None)
                edits[_SPACES[key]] = _edited(text, path, edit)
            elif not path and "env_spec" in metadata:
                # The loader would ask the environment, whose space is that of the raw values.
                edits[_SPACES[key]] = json.dumps(_box({}, change))
    return edits


def new_identity(metadata: Mapping[str, Any], old: Location, new: Path, store: Path) -> Json:
    """Minari lists a dataset only if its id is its path below Minari's folder. `old` and `new` hold the
    metadata.
    """
    edits = (
        {"data_format": "hdf5"}
        if store.name == MINARI_DATA and metadata.get("data_format", "hdf5") != "hdf5"
        else {}
    )
    former, folder = metadata.get("dataset_id"), new.parent.parent
    if not isinstance(former, str):
        return edits
    homes = [
        os.environ.get("MINARI_DATASETS_PATH"),
        "~/.minari/datasets",
        str(old.parent.parent.absolute()).removesuffix(former),
    ]
    roots = [Path(os.path.abspath(local_path(home))) for home in homes if home]
    name = next(
        (folder.relative_to(root).as_posix() for root in roots if root in folder.parents), folder.name
    )
    return edits | ({"dataset_id": name} if _DATASET_ID.fullmatch(name) else {})


def _is_finite(value: Any) -> bool:
    return isinstance(value, int | float | np.number) and bool(np.isfinite(value))


def _scores(metadata: Mapping[str, Any], change: Change) -> dict[str, Any]:
    """Returns follow a scaling of the rewards. After a shift or a clip they depend on the episodes."""
    normalizer = change.normalizer
    factor = 1 / normalizer.divisor.ravel()[0] if not change.inverse else normalizer.divisor.ravel()[0]
    is_scaling = not (normalizer.shift.any() or normalizer.offset.any() or normalizer.clips) and factor > 0
    present = [key for key in _SCORES if _is_finite(metadata.get(key))]
    return {key: float(metadata[key] * factor) if is_scaling else None for key in present}


def _edited(text: str, path: str, edit: Callable[[Json], Json]) -> str:
    def descend(space: Json, names: list[str]) -> Json:
        if not names:
            return edit(space)
        inner = space["subspaces"]
        key = int(names[0].removeprefix("_index_")) if isinstance(inner, list) else names[0]
        inner[key] = descend(inner[key], names[1:])
        return space

    try:
        return json.dumps(descend(json.loads(text), path.split("/") if path else []))
    except (ValueError, LookupError, TypeError) as error:
        raise RlstatsError(
            f"the Minari metadata declares a space that does not fit {path or 'the data'} ({error!r}), so "
            f"its bounds cannot be brought up to date. Repair {MINARI_METADATA}."
        ) from None


def _box(space: Json, change: Change, former: str | None = None) -> Json:
    """The space of the new values. The map is monotonic, so the old bounds lead to the new ones."""
    if former:
        return {**json.loads(former)}
    shape, dtype = change.field.row_shape, change.dtype_of(change.field.dtype)
    low: Any = -np.inf
    high: Any = np.inf
    if space.get("type") == "Box":
        low, high = (np.array(space[side], space["dtype"]).reshape(shape) for side in ("low", "high"))
    elif space.get("type") == "Discrete":
        low, high = space["start"], space["start"] + space["n"] - 1
    ends = np.array([np.broadcast_to(side, shape) for side in (low, high)], np.float64)
    with np.errstate(all="ignore"):
        mapped = (change.normalizer.inverse if change.inverse else change.normalizer)(ends, np.float64)
        mapped = np.sort(mapped.astype(dtype if dtype.kind == "f" else np.float64), axis=0)
    return {
        "type": "Box",
        "dtype": dtype.name,
        "shape": shape,
        "low": mapped[0].tolist(),
        "high": mapped[1].tolist(),
    }


def reward_attributes(store: Store, array: Array, rewards: Callable[[], NDArray[Any]]) -> dict[str, Json]:
    """Minari keeps summaries of the rewards on each episode; before version 0.4 it kept them on the array."""
    edits: dict[str, Json] = {}
    values = None
    for path, prefix in ((array.path.rpartition("/")[0], "rewards_"), (array.path, "")):
        present = store.attributes(path)
        for name, summary in _SUMMARIES.items():
            if prefix + name in present and array.spec.shape[0]:
                values = rewards().astype(np.float64) if values is None else values
                edits.setdefault(path, {})[prefix + name] = float(summary(values))
    return edits
