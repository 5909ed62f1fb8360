"""Plan what a mirror says about itself: its record, and the metadata that the changes would make false.

Most of that is Minari's, whose loader checks none of it.
"""

from __future__ import annotations

import functools
import json
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rlstats.aliases import Json
from rlstats.copying.changes import Change
from rlstats.copying.placement import Placement
from rlstats.copying.returns import ReturnsToGo
from rlstats.copying.values import Producer, Transform
from rlstats.datasets.dataset import Dataset
from rlstats.datasets.description import Description
from rlstats.datasets.names import read_tasks
from rlstats.datasets.provenance import ATTRIBUTE, Record
from rlstats.describe.layouts.named import MINARI
from rlstats.describe.saved import shown_about
from rlstats.errors import RlstatsError, log
from rlstats.files.buffers import Scratch
from rlstats.files.location import LocalPath, Location
from rlstats.files.places import local_path, read_json
from rlstats.storage.base import Array, Store
from rlstats.storage.discovery import MINARI_DATA, MINARI_METADATA, minari_sidecar
from rlstats.storage.writer import Document, Edits

_DATASET_ID = re.compile(r"[-\w/]+-v[0-9]+")
SPACES = {"observations": "observation_space", "actions": "action_space"}
_SCORES = ("ref_min_score", "ref_max_score")
SUMMARIES = ("sum", "mean", "std", "min", "max")


class MirrorPlan:
    """What changes in a mirror, and what it says about itself for that reason."""

    def __init__(
        self,
        dataset: Dataset,
        records: Sequence[Record],
        transforms: Mapping[str, Transform],
        returns: ReturnsToGo | None,
    ) -> None:
        self.dataset, self._records, self.transforms, self.returns = dataset, records, transforms, returns
        self.changes = changes = [transform.change for transform in transforms.values()]
        self._is_minari = dataset.layout is MINARI
        self.entries = {change.field.name: change.to_json() for change in changes if not change.inverse}
        self.added = {returns.name: returns.to_json()} if returns else {}
        self._latest: tuple[object, Json | None] = None, None

    def producer(self, source: int, scratch: Scratch) -> Producer:
        return Producer(self.dataset, source, self.transforms, self.returns, scratch)

    def edits(self, source: int) -> Edits:
        """Return the attributes to set in the copy of a source."""
        old, said = self._records[source], self.dataset.sources[source].said
        stated = {key: value for key, value in said.answers.items() if old.shown.answers.get(key) != value}
        shown = old.shown.over(shown_about(self.dataset, source))
        old, own = replace(old, stated=Description(stated), shown=shown), self.dataset.sources[source]
        if not self._is_minari:
            # Without their texts, the numbers in the column `task_index` would mean nothing.
            tasks = read_tasks(own.location) if own.kind == "lerobot" else {}
            texts = {"lerobot_tasks": json.dumps(tasks)} if tasks else {}
            return {"": {ATTRIBUTE: self._record(old, self.entries), **texts}}
        root = self.dataset.store(source).attributes()  # Before version 0.5 the metadata was here.
        edits = {"": _updated_metadata(root, self.changes, old.fields)}
        described = root | self._sidecar(source)
        formers = {change.field.name: _former_metadata(described, change) for change in self.changes}
        entries = {name: entry | {"minari": formers[name]} for name, entry in self.entries.items()}
        edits |= self._reward_attributes(source)
        edits[""][ATTRIBUTE] = self._record(old, entries)
        return edits

    def _record(self, old: Record, entries: Mapping[str, Json]) -> Json | None:
        """Return a source's new record. The files of a folder mostly share theirs."""
        if (latest := self._latest)[0] == (old, entries):
            return latest[1]
        undone = {change.field.name for change in self.changes if change.inverse}
        kept = {name: entry for name, entry in old.fields.items() if name not in undone}
        new = replace(old, fields={**kept, **entries}, added={**old.added, **self.added}).to_json()
        self._latest = latest = (old, entries), new and Document(new)
        return latest[1]

    def _reward_attributes(self, source: int) -> dict[str, Json]:
        store, produce = self.dataset.store(source), self.producer(source, Scratch())
        edits: dict[str, Json] = {}
        for field in (change.field for change in self.changes if change.field.role == "reward"):
            for owner, array in self.dataset.stored_arrays(field):
                if owner == source and any(array.spec.shape[:1]):
                    rewards = functools.partial(produce.rewards, field.name, array, 0, array.spec.shape[0])
                    edits |= _reward_summaries(store, array, rewards)
        return edits

    def _sidecar(self, source: int) -> Json:
        file = minari_sidecar(self.dataset.sources[source].location)
        document = read_json(file) if file.stat() else {}
        if not isinstance(document, dict):
            raise RlstatsError(f"{file} is not Minari's metadata. Restore it from a good copy.")
        return document

    def rewritten_files(self, placement: Placement) -> dict[Path, bytes]:
        """Return the new contents of the other files that cannot be copied as they are, by their places."""
        places, contents = {file: place for place, file in placement.files.items()}, {}
        for number, source in enumerate(self.dataset.sources) if self._is_minari else ():
            if (file := minari_sidecar(source.location)) not in places:
                continue
            document = self._sidecar(number)
            edits = _updated_metadata(document, self.changes, self._records[number].fields)
            for key in (key for key, value in edits.items() if value is None):
                log.warning("%s: %s is left out: it does not hold for shifted or clipped rewards", file, key)
            edits |= _new_identity(
                document, file, placement.output.parent / places[file], placement.stores[number].path
            )
            if edits:
                kept = {k: v for k, v in (document | edits).items() if edits.get(k, True) is not None}
                contents[places[file]] = json.dumps(kept).encode()
        return contents


def _former_metadata(metadata: Mapping[str, Any], change: Change) -> Json:
    """Return what `_updated_metadata` replaces. It goes into the record, and --inverse puts it back."""
    if change.field.role == "reward":
        return {key: float(metadata[key]) for key in _SCORES if _is_finite(metadata.get(key))}
    key, _, path = change.field.name.partition("/")
    if not isinstance(metadata.get(SPACES.get(key, "")), str):
        return {}
    found: Json = {}
    _edited_space(metadata[SPACES[key]], path, lambda space: found.update(space=json.dumps(space)) or space)
    return found


def _updated_metadata(
    metadata: Mapping[str, Any], changes: Sequence[Change], recorded: Mapping[str, Json]
) -> dict[str, Any]:
    """Return the entries that change. None stands for one that can no longer be known."""
    edits: dict[str, Any] = {}
    for change in changes:
        former = recorded.get(change.field.name, {}).get("minari", {}) if change.inverse else {}
        key, _, path = change.field.name.partition("/")
        if change.field.role == "reward":
            scores = {name: former[name] for name in _SCORES if name in former}
            edits |= scores or new_scores(metadata, change)
        elif key in SPACES:
            text = edits.get(SPACES[key], metadata.get(SPACES[key]))
            if isinstance(text, str):
                is_restored = former and change.dtype == np.dtype(recorded[change.field.name]["dtype"])
                space = former.get("space") if is_restored else None
                edit = functools.partial(new_space, change=change, former=space)
                edits[SPACES[key]] = _edited_space(text, path, edit)
            elif not path and "env_spec" in metadata:
                # The loader would ask the environment, whose space is that of the raw values.
                edits[SPACES[key]] = json.dumps(new_space({}, change))
    return edits


def _new_identity(metadata: Mapping[str, Any], old: Location, new: Path, store: Path) -> Json:
    """Return the new id and format of a dataset whose metadata moves from `old` to `new`.

    Minari lists a dataset only if its id is its path below Minari's folder.
    """
    was_tables = store.name == MINARI_DATA and metadata.get("data_format", "hdf5") != "hdf5"
    edits = {"data_format": "hdf5"} if was_tables else {}
    former, folder = metadata.get("dataset_id"), new.parent.parent
    if not isinstance(former, str):
        return edits
    name = dataset_id(folder, str(old.parent.parent.absolute()).removesuffix(former))
    return edits | ({"dataset_id": name} if name else {})


def dataset_id(folder: Path, *homes: str) -> str | None:
    """Return the id of a Minari dataset in this folder: its path below Minari's home, if it is valid."""
    known = [os.environ.get("MINARI_DATASETS_PATH"), "~/.minari/datasets", *homes]
    roots = [LocalPath(str(local_path(home))).absolute().local for home in known if home]
    name = folder.relative_to(
        next((root for root in roots if root in folder.parents), folder.parent)
    ).as_posix()
    return name if _DATASET_ID.fullmatch(name) else None


def _is_finite(value: Any) -> bool:
    return isinstance(value, int | float | np.number) and bool(np.isfinite(value))


def new_scores(metadata: Mapping[str, Any], change: Change) -> dict[str, Any]:
    """Return the reference scores for scaled rewards. After a shift or a clip they cannot be known."""
    normalizer = change.normalizer
    factor = normalizer.divisor.ravel()[0] if change.inverse else 1 / normalizer.divisor.ravel()[0]
    is_scaling = not (normalizer.shift.any() or normalizer.offset.any() or normalizer.clips) and factor > 0
    present = [key for key in _SCORES if _is_finite(metadata.get(key))]
    return {key: float(metadata[key] * factor) if is_scaling else None for key in present}


def _edited_space(text: str, path: str, edit: Callable[[Json], Json]) -> str:
    """Return the JSON text of a space in which the subspace at `path` has been edited."""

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


def new_space(space: Json, change: Change, former: str | None = None) -> Json:
    """Return the space of the new values. The map is monotonic, so the old bounds lead to the new ones."""
    if former:
        return {**json.loads(former)}
    shape, dtype = change.field.row_shape, change.dtype_of(change.field.dtype)
    bounds: Any = -np.inf, np.inf
    if space.get("type") == "Box":
        bounds = [np.array(space[side], space["dtype"]).reshape(shape) for side in ("low", "high")]
    elif space.get("type") == "Discrete":
        bounds = space["start"], space["start"] + space["n"] - 1
    ends = np.array([np.broadcast_to(side, shape) for side in bounds], np.float64)
    with np.errstate(all="ignore"):
        mapped = (change.normalizer.inverse if change.inverse else change.normalizer)(ends, np.float64)
        mapped = np.sort(mapped.astype(dtype if dtype.kind == "f" else np.float64), axis=0)
    low, high = mapped.tolist()
    return {"type": "Box", "dtype": dtype.name, "shape": shape, "low": low, "high": high}


def _reward_summaries(store: Store, array: Array, rewards: Callable[[], NDArray[Any]]) -> dict[str, Json]:
    """Return new summaries of an episode's rewards, on its group or, before Minari 0.4, on the array."""
    edits: dict[str, Json] = {}
    values = None
    for path, prefix in ((array.path.rpartition("/")[0], "rewards_"), (array.path, "")):
        present = store.attributes(path)
        for name in SUMMARIES:
            if prefix + name in present:
                values = rewards().astype(np.float64) if values is None else values
                edits.setdefault(path, {})[prefix + name] = float(getattr(values, name)())
    return edits
