"""Gather what a dataset holds beside its steps, and write the record of where a copy came from.

Attributes, small arrays and splits that the target's layout has no place for stay in that record, from which
a later copy takes them back.
"""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rlstats.aliases import Json
from rlstats.datasets.dataset import Dataset, Field
from rlstats.datasets.description import Description
from rlstats.datasets.names import stored_info
from rlstats.datasets.provenance import ATTRIBUTE, ORIGIN, ORIGIN_FORMAT, ORIGIN_VERSION, Record, read_origin
from rlstats.errors import RlstatsError, without_secrets
from rlstats.files.places import read_json, reporting_damage
from rlstats.storage.base import Array, Store
from rlstats.storage.writer import ancestors
from rlstats.writers.lerobot_source import lerobot_extras
from rlstats.writers.recording import Extras, Recording

_MOST_BYTES = 16 << 20
# These count or list what a dataset holds, so each target writes its own.
_COUNTED = re.compile(
    r"rlstats(_origin)?|rlds_splits|lerobot_(tasks|info)|total(_steps|_episodes)?|num_(samples|episodes)|id|pixel_type"
    r"|compress|dataset_(id|size)|data_format|minari_version|rewards_(sum|mean|std|min|max)"
)


def gather_extras(recording: Recording, fields: Sequence[Field]) -> None:
    """Add the attributes, the splits, and the `fields` that are not per step."""
    kept, dataset = recording.kept, recording.kept.dataset
    recording.episode_extras = [Extras() for _ in range(len(kept))]
    parts, in_files = dataset.episodes.part[kept.episodes], list[Json]()
    for source in np.unique(kept.sources).tolist():
        store, own = dataset.store(source), range(*kept.sources.searchsorted([source, source + 1]).tolist())
        positions = kept.episodes_of(source)
        first, count = positions.start, len(positions)
        whole, by_episode = read_origin(store, count)
        for name, members in _splits(dataset, source, by_episode, first).items():
            listed = [i for i in own if kept.episodes[i] in members]
            recording.splits.setdefault(name, []).extend(listed)
        found = _of_the_source(recording, source, whole, by_episode)
        for i in own:
            extras, name = recording.episode_extras[i], dataset.part_names[parts[i]]
            earlier = _from_json(by_episode[kept.episodes[i] - first])
            own_attributes = store.attributes(name) if name and store.members(name) else {}
            extras.attributes = earlier.attributes | plain_attributes(recording, own_attributes, name)
            extras.arrays = earlier.arrays
        # What a file with a single episode says, it says about that episode.
        is_an_episode = (
            count == 1 and not dataset.part_names[parts[own[0]]] and dataset.layout.name != "lerobot"
        )
        if is_an_episode and (len(dataset.sources) > 1 or dataset.layout.name == "act"):
            recording.episode_extras[own[0]].attributes |= found.attributes
            in_files.append(found.attributes)
            found.attributes = {}
        _join(recording, found, source)
    if len(in_files) == len(kept):  # What every episode's file says holds for the dataset.
        for name, value in in_files[0].items():
            if all(name in own and to_json(own[name]) == to_json(value) for own in in_files):
                recording.extras.attributes[name] = value
                for extras in recording.episode_extras:
                    del extras.attributes[name]
    if recording.splits.keys() == {"train"} and dataset.layout.name == "lerobot":
        # LeRobot calls all episodes `train`, often with a count that is out of date.
        recording.splits.clear()
    for field in fields:
        _add_field(recording, field)


def _splits(dataset: Dataset, source: int, by_episode: list[Json], first: int) -> dict[str, set[int]]:
    """Return the positions of the episodes in each of a source's splits. `first` is that of its first."""
    store, layout, found = dataset.store(source), dataset.layout, dict[str, set[int]]()
    own = range(first, first + len(by_episode))
    for position, entry in zip(own, by_episode, strict=True):
        for name in entry.get("splits", ()):
            found.setdefault(name, set()).add(position)
    if layout.name == "lerobot":
        numbers = dict(zip(dataset.episodes.numbers[own].tolist(), own, strict=True))
        ids = numbers if len(dataset.sources) == 1 else dict(enumerate(own))
        for name in stored_info(store).get("splits") or ():
            with contextlib.suppress(RlstatsError):  # LeRobot itself never reads them.
                spans = [range(*map(int, span.split(":"))) for span in layout.split(store, name)]
                found[name] = {
                    position for number, position in ids.items() if any(number in s for s in spans)
                }
        return found
    parts = {
        dataset.part_names[dataset.episodes.part[position]].rpartition("/")[2]: position for position in own
    }
    for name in store.members("mask") or json.loads(store.attributes().get("rlds_splits", "{}")):
        found[name] = {parts[part] for part in layout.split(store, name) if part in parts}
    return found


def _of_the_source(recording: Recording, source: int, whole: Json, by_episode: list[Json]) -> Extras:
    """Return what a source holds outside its episodes. Its notes on them go into `by_episode`."""
    dataset = recording.kept.dataset
    store, own, found = dataset.store(source), dataset.sources[source], _from_json(whole)
    paths = [path for part in dataset.layout.parts(store) for path in part.paths]
    above = {group for path in paths for group in ancestors(path)} | {""}
    for group in sorted(above):
        found.attributes |= plain_attributes(recording, store.attributes(group), group)
    outside = set(store.members()) - above - set(paths) - {"mask"} if "" not in paths else set()
    for array in (array for name in sorted(outside) for array in store.arrays(name)):
        if not _COUNTED.fullmatch(array.path) and (values := _small(recording, store, array)) is not None:
            found.arrays[array.path] = values
    recording.losses += [
        f"{stray} in {own.location}: it is not named like an episode." for stray in own.strays
    ]
    if dataset.layout.sidecar and (file := dataset.layout.sidecar(own.location)).stat():
        with reporting_damage(file):
            document = {**read_json(file)}
            listed = {entry["episode_id"]: entry for entry in document.pop("episodes", [])}
        numbers = dataset.episodes.numbers[recording.kept.episodes_of(source)]
        for entry, number in zip(by_episode, numbers.tolist(), strict=True):
            entry.setdefault("attributes", {}).update(listed.get(number, {}))
        found.attributes[f"{dataset.layout.name}_metadata"] = json.dumps(
            plain_attributes(recording, document, "")
        )
    if own.kind == "lerobot":
        found.attributes |= lerobot_extras(recording, own.location, stored_info(store), by_episode)
    return found


def _join(recording: Recording, found: Extras, source: int) -> None:
    """Add one source's extras to those of the others, with which they should agree."""
    ours, location = recording.extras, recording.kept.dataset.sources[source].location
    for held, new in ((ours.attributes, found.attributes), (ours.arrays, found.arrays)):
        for name, value in new.items():
            if name in held and to_json(held[name]) != to_json(value):
                recording.losses.append(
                    f"{name} of {location}: it differs from the first dataset's, which is kept."
                )
            held.setdefault(name, value)


def _add_field(recording: Recording, field: Field) -> None:
    """Add a field that is not per step to its episodes if it has a value for each, or to the dataset."""
    kept, dataset = recording.kept, recording.kept.dataset
    parts = dataset.episodes.part[kept.episodes]
    for part, array in zip(field.parts.tolist(), field.arrays, strict=True):
        own, count = range(*parts.searchsorted([part, part + 1]).tolist()), dataset.part_episodes[part]
        if not own or (values := _small(recording, dataset.store_of_part(part), array)) is None:
            continue
        is_an_episode = count == 1 and (len(dataset.part_names) > 1 or dataset.layout.name == "act")
        if is_an_episode or (count > 1 and values.shape[:1] == (count,)):
            for i in own:
                within = kept.episodes[i] - dataset.episodes.part.searchsorted(part)
                recording.episode_extras[i].arrays[field.name] = (
                    values if is_an_episode else values[within, ...]
                )
        else:
            _join(recording, Extras({}, {field.name: values}), int(dataset.part_sources[part]))


def _small(recording: Recording, store: Store, array: Array) -> NDArray[Any] | None:
    """Return an array of numbers or text, or None if it is lost."""
    spec = array.spec
    is_text = spec.dtype.kind in "SU" or spec.content == "text"
    if not spec.problem and spec.nbytes <= _MOST_BYTES and (spec.numeric or is_text):
        values = np.asarray(store.read_whole(array))
        if not is_text:
            return values
        cells = [cell.decode(errors="replace") if isinstance(cell, bytes) else cell for cell in values.flat]
        return np.array(cells, object).reshape(values.shape)
    recording.losses.append(
        f"{array.path} in {store.location}: it is not per step, nor a small array of numbers or text."
    )
    return None


def plain_attributes(recording: Recording, attributes: Json, owner: str) -> Json:
    """Return the attributes that every layout can hold."""
    kept = {}
    for name, value in attributes.items():
        try:
            if not _COUNTED.fullmatch(name):
                to_json(value)
                kept[name] = value
        except (TypeError, ValueError):
            recording.losses.append(f"the attribute {name} of /{owner}: it is neither numbers nor text.")
    return kept


def to_json(value: Any) -> str:
    def plain(item: Any) -> Any:
        if isinstance(item, np.ndarray | np.generic) and not isinstance(item, np.longdouble):
            return item.tolist()
        if isinstance(item, bytes):
            return item.decode()
        raise TypeError(f"JSON has no type for {type(item).__name__}")

    return json.dumps(value, default=plain)


def _from_json(entry: Json) -> Extras:
    try:
        arrays = {
            name: np.array(one["values"], one["dtype"]) for name, one in entry.get("arrays", {}).items()
        }
        return Extras({**entry.get("attributes", {})}, arrays)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise RlstatsError(
            f"the record {ORIGIN} is damaged ({error!r}). Restore it from a good copy."
        ) from None


def _as_json(extras: Extras) -> Json:
    arrays = {name: {"dtype": values.dtype.name, "values": values} for name, values in extras.arrays.items()}
    return {key: own for key, own in (("attributes", extras.attributes), ("arrays", arrays)) if own}


def records(recording: Recording, episodes: range) -> dict[str, str]:
    """Return the two records of a copy or one of its files: what its rows mean, and where they came from."""
    record = Record(recording.normalized, recording.added, Description(recording.stated)).to_json()
    origin = {"format": ORIGIN_FORMAT, "version": ORIGIN_VERSION, "every": recording.kept.every}
    origin |= _as_json(recording.extras) | {"episodes": list(_entries(recording, episodes))}
    return {ATTRIBUTE: json.dumps(record), ORIGIN: to_json(origin)}


def _entries(recording: Recording, episodes: range) -> Iterator[Json]:
    kept = recording.kept
    dataset: Dataset = kept.dataset
    splits: dict[int, list[str]] = {}
    for name, members in recording.splits.items():
        for i in members:
            splits.setdefault(i, []).append(name)
    for i in episodes:
        position = int(kept.episodes[i])
        entry = {
            "dataset": without_secrets(str(dataset.arguments[dataset.sources[kept.sources[i]].argument])),
            "episode": dataset.episodes.numbers[position],
            "name": without_secrets(dataset.episode_name(position)),
            "steps": [kept.first[i], kept.stop[i]],
        }
        yield entry | ({"splits": splits[i]} if i in splits else {}) | _as_json(recording.episode_extras[i])
