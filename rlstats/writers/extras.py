"""Gather what a dataset holds beside its steps: attributes, small arrays and splits.

Each belongs to the episodes that it was found with. What all episodes have alike belongs to the dataset. What
a layout has no place for goes into the record of the origin, from which a later copy takes it back.
"""

from __future__ import annotations

import contextlib
import io
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rlstats.aliases import Json
from rlstats.copying.metadata import SUMMARIES
from rlstats.copying.placement import USUAL_COLUMNS
from rlstats.datasets.dataset import Field
from rlstats.datasets.description import Description
from rlstats.datasets.names import MODALITIES, stored_info
from rlstats.datasets.provenance import ATTRIBUTE, ORIGIN, ORIGIN_FORMAT, ORIGIN_VERSION, Record, read_origin
from rlstats.errors import RlstatsError, some, without_secrets
from rlstats.files.location import Location
from rlstats.files.places import read_json, read_json_lines, reporting_damage
from rlstats.storage.base import Array, Store
from rlstats.storage.writer import ancestors, to_json
from rlstats.writers.recording import ROOT, TASKS_ATTRIBUTE, Extras, Recording
from rlstats.writers.steps import FieldReader

MODALITY, EPISODE_COLUMNS = "lerobot_modality", "lerobot_episode"
"""The attributes that hold, as JSON, meta/modality.json and an episode's unusual columns in meta/episodes."""
COUNTS = "rlstats_pixels.jsonl"
"""The file in `meta` that has a line for each measured clip, with how often each of its values occurs."""
_WRITTEN_ANEW = re.compile(
    r"codebase_version|total_\w+|\w+_size(_in_mb)?|fps|splits|(data|video)_path|features|storage_format"
)
_USUAL_FILES = re.compile(
    r"\..*|episodes|(info|modality|tasks|episodes|rlstats\w*|\w*stats\w*)\.(jsonl?|parquet)"
)
_USUAL_KEYS = MODALITIES | {"video": "observation.images.{}", "annotation": "annotation.{}"}
_MOST_BYTES = 16 << 20
_OURS = {ATTRIBUTE, ORIGIN, TASKS_ATTRIBUTE, "lerobot_info", "rlds_splits", "pixel_type"}
# A layout's owner counts its contents in these, so they are false in a copy. By layout and holder.
_COUNTS = {
    ("robomimic", "dataset"): {"total"},
    ("robomimic", "episode"): {"num_samples"},
    ("minari", "dataset"): {
        "total_steps",
        "total_episodes",
        "dataset_id",
        "dataset_size",
        "data_format",
        "minari_version",
    },
    ("minari", "episode"): {"id", "total_steps", *(f"rewards_{name}" for name in SUMMARIES)},
    ("minari", "rewards"): {*SUMMARIES},
    ("act", "dataset"): {"compress"},
}
# A layout has room for one of each of these, and its trainers go by it.
_ONE_A_DATASET = ("robot_type", "env_args", "minari_metadata", MODALITY)


def gather_extras(recording: Recording, fields: Sequence[Field], names: Mapping[str, str]) -> None:
    """Add the extras. `fields` are those that are not per step, and `names` are the others' in the copy."""
    kept, dataset = recording.kept, recording.kept.dataset
    recording.episode_extras = [Extras() for _ in range(len(kept))]
    shared = {source: _add_source(recording, source, names) for source in np.unique(kept.sources).tolist()}
    for field in fields:
        for part, array in zip(field.parts.tolist(), field.arrays, strict=True):
            positions = range(*dataset.episodes.part.searchsorted([part, part + 1]).tolist())
            if kept.among(positions):
                own = shared[int(dataset.part_sources[part])]
                _add_array(recording, own, field.name, (dataset.store_of_part(part), array), positions)
    _share(recording, shared)
    _note_what_may_not_hold(recording)


def _add_source(recording: Recording, source: int, names: Mapping[str, str]) -> Extras:
    """Add what a file or store holds about its episodes, and return what it holds about all of them."""
    kept, dataset = recording.kept, recording.kept.dataset
    store, own, positions = dataset.store(source), dataset.sources[source], kept.episodes_of(source)
    whole, entries = read_origin(store, len(positions))
    shared, paths = _extras_in(whole), [path for part in dataset.layout.parts(store) for path in part.paths]
    above = sorted({group for path in paths for group in ancestors(path)} | {""})
    for group in above:
        found = _plain(recording, store.attributes(group), "dataset")
        if found and not group and len(above) > 1:
            shared.members[ROOT] = found
        else:
            shared.attributes |= found
    shared.attributes |= _beside_the_store(recording, source, entries)
    for i in kept.among(positions):
        part = int(dataset.episodes.part[kept.episodes[i]])
        recording.episode_extras[i] = extras = _extras_in(entries[kept.episodes[i] - positions.start])
        if (name := dataset.part_names[part]) and store.members(name):
            extras.attributes |= _plain(recording, store.attributes(name), "episode")
        if name or i == kept.among(positions)[0]:
            (extras if name else shared).members |= _of_members(recording, part, names)
        extras.members = {names.get(path, path): attributes for path, attributes in extras.members.items()}
    shared.members = {names.get(path, path): attributes for path, attributes in shared.members.items()}
    outside = set(store.members()) - {*above, *paths, *own.strays, "mask"} if "" not in paths else set()
    for array in (array for name in sorted(outside) for array in store.arrays(name)):
        if dataset.layout.name != "d3rlpy":  # There they only say how the file is laid out.
            _add_array(recording, shared, array.path, (store, array), positions)
    recording.losses += [
        f"{stray} in {own.location}: it is not named like an episode." for stray in own.strays
    ]
    for name, members in _splits(recording, source, entries).items():
        recording.splits.setdefault(name, set()).update(
            i for i in kept.among(positions) if kept.episodes[i] in members
        )
    return shared


def _beside_the_store(recording: Recording, source: int, entries: list[Json]) -> Json:
    """Return the attributes in a source's files of metadata. Those of its episodes go into `entries`."""
    dataset, location = recording.kept.dataset, recording.kept.dataset.sources[source].location
    if dataset.sources[source].kind == "lerobot":
        return _lerobot_extras(recording, location, stored_info(dataset.store(source)), entries)
    if not (dataset.layout.sidecar and (file := dataset.layout.sidecar(location)).stat()):
        return {}
    with reporting_damage(file):
        document = {**read_json(file)}
        listed = {f"traj_{entry['episode_id']}": entry for entry in document.pop("episodes", [])}
    for entry, part in zip(entries, dataset.episodes.part[recording.kept.episodes_of(source)], strict=True):
        entry.setdefault("attributes", {}).update(listed.get(dataset.part_names[part], {}))
    return {f"{dataset.layout.name}_metadata": json.dumps(_plain(recording, document, "dataset"))}


def modality_key(kind: str, name: str, group: Json) -> str:
    """Return the feature that a group of GR00T's modality.json stands for, or "" if its kind is unknown."""
    return str(group.get("original_key") or _USUAL_KEYS.get(kind, "").format(name))


def _lerobot_extras(recording: Recording, root: Location, info: Json, by_episode: list[Json]) -> Json:
    """Return the dataset's attributes, and add those of each episode to `by_episode`."""
    found = {
        key: value for key, value in info.items() if value is not None and not _WRITTEN_ANEW.fullmatch(key)
    }
    for name, _ in root.child("meta").entries():
        if name == "modality.json":
            found[MODALITY] = json.dumps(read_json(root.child("meta/modality.json")))
        elif not _USUAL_FILES.fullmatch(name):
            recording.losses.append(
                f"{root}/meta/{name}: rlstats does not know whether it holds for the copy."
            )
    rows = _episode_rows(root, "episodes.jsonl", re.compile(f"(?!({USUAL_COLUMNS.pattern})$)"))
    for entry, row in zip(by_episode, rows, strict=False):
        if unusual := {key: value for key, value in row.items() if not USUAL_COLUMNS.fullmatch(key)}:
            entry.setdefault("attributes", {})[EPISODE_COLUMNS] = json.dumps(unusual, default=str)
    return found


def stored_statistics(root: Location, feature: str) -> list[Json]:
    """Return the statistics that the dataset keeps of a feature for each episode, in order, if it has any."""
    prefix = f"stats/{feature}/"
    return [
        row.get("stats", {}).get(feature)
        or {k.removeprefix(prefix): v for k, v in row.items() if k.startswith(prefix)}
        for row in _episode_rows(root, "episodes_stats.jsonl", re.compile(re.escape(prefix)))
    ]


def stored_counts(root: Location) -> dict[str, str]:
    """Return the packed counts by the identity of their clip. Without them, a clip is measured again."""
    with contextlib.suppress(RlstatsError, OSError, KeyError, TypeError):
        return {line["clip"]: line["counts"] for line in read_json_lines(root.child(f"meta/{COUNTS}"))}
    return {}


def _episode_rows(root: Location, lines: str, columns: re.Pattern[str]) -> list[Json]:
    """Return each episode's line in a file of version 2, or else its matching columns of meta/episodes."""
    import pyarrow.parquet as pq

    with reporting_damage(root.child("meta")):
        file = root.child(f"meta/{lines}")
        rows = read_json_lines(file) if file.stat() else []
        for file in () if rows else _tables(root.child("meta/episodes")):
            table = pq.ParquetFile(io.BytesIO(file.read_bytes()))
            wanted = [
                name for name in table.schema_arrow.names if columns.match(name) or name == "episode_index"
            ]
            rows += table.read(wanted, use_threads=False).to_pylist()
        return sorted(rows, key=lambda row: row.get("episode_index", 0))


def _tables(folder: Location) -> Iterator[Location]:
    for name, is_folder in folder.entries():
        if is_folder:
            yield from _tables(folder.child(name))
        elif name.endswith(".parquet") and not name.startswith("."):
            yield folder.child(name)


def _of_members(recording: Recording, part: int, names: Mapping[str, str]) -> dict[str, Json]:
    """Return the attributes of a part's copied arrays, and of the groups around them, by name."""
    dataset, paths = recording.kept.dataset, dict[str, str]()
    for field in map(dataset.field, names):
        if (at := int(field.parts.searchsorted(part))) < len(field.parts) and field.parts[at] == part:
            path = field.arrays[at].path
            groups = zip(ancestors(field.name), ancestors(path), strict=False)
            paths |= {field.name: path} | {name: group for name, group in groups if name}
    store = dataset.store_of_part(part)
    return {
        name: own
        for name, path in paths.items()
        if path and (own := _plain(recording, store.attributes(path), name))
    }


def _plain(recording: Recording, attributes: Json, holder: str) -> Json:
    """Return the attributes that are to be kept. One that is neither numbers nor text is a loss."""
    kept, outdated = {}, _OURS | _COUNTS.get((recording.kept.dataset.layout.name, holder), set())
    for name in (name for name in attributes if name not in outdated):
        try:
            to_json(attributes[name])
            kept[name] = attributes[name]
        except (TypeError, ValueError):
            recording.losses.append(f"the attribute {name} ({holder}): it is neither numbers nor text.")
    return kept


def _splits(recording: Recording, source: int, entries: list[Json]) -> dict[str, set[int]]:
    """Return the positions of the episodes in each of a source's splits."""
    dataset, own, found = recording.kept.dataset, recording.kept.episodes_of(source), dict[str, set[int]]()
    store, layout = dataset.store(source), dataset.layout
    for position, entry in zip(own, entries, strict=True):
        for name in entry.get("splits", ()):
            found.setdefault(name, set()).add(position)
    if layout.name == "lerobot":
        kept = recording.kept.episodes[recording.kept.among(own)]
        reader = FieldReader(dataset, dataset.field("episode_index"), kept, as_stored=True)
        numbers = dict(
            zip(kept.tolist(), reader.read(kept, np.zeros_like(kept)).ravel().tolist(), strict=True)
        )
        for name in stored_info(store).get("splits") or ():
            with contextlib.suppress(RlstatsError):  # LeRobot itself never reads them.
                spans = [range(*map(int, span.split(":"))) for span in layout.split(store, name)]
                found[name] = {at for at, n in numbers.items() if any(n in span for span in spans)}
        return found
    parts = {dataset.part_names[dataset.episodes.part[at]].rpartition("/")[2]: at for at in own}
    for name in store.members("mask") or json.loads(store.attributes().get("rlds_splits", "{}")):
        found[name] = {parts[part] for part in layout.split(store, name) if part in parts}
    return found


def _add_array(
    recording: Recording, shared: Extras, name: str, stored: tuple[Store, Array], positions: range
) -> None:
    """Add a small array that lies with these episodes: to each if it has a row for each, and else to all."""
    kept, table = recording.kept, recording.kept.dataset.episodes
    if (values := _small(recording, *stored)) is None:
        return
    if len(positions) == 1 and (len(table) > 1 or kept.dataset.layout.name == "act"):
        recording.episode_extras[kept.among(positions)[0]].arrays[name] = values
    elif len(positions) > 1 and values.shape[:1] == (len(positions),):
        tables = zip(_tables_of(table.length[positions]), _tables_of(kept.lengths), strict=True)
        anew = next((new.astype(values.dtype) for old, new in tables if np.array_equal(values, old)), None)
        if anew is None and _may_be_by_column(recording, name, positions):
            shared.arrays[name] = values
            return
        for i in kept.among(positions):
            row = values[kept.episodes[i] - positions.start, ...] if anew is None else anew[i, ...]
            recording.episode_extras[i].arrays[name] = row
    else:
        shared.arrays[name] = values


def _may_be_by_column(recording: Recording, name: str, positions: range) -> bool:
    """Return whether a field has as many columns as there are episodes, as with the limits of 7 joints.

    The array is then kept whole. That is right either way only if the copy has just these episodes.
    """
    kept, count = recording.kept, len(positions)
    fields = (f for f in kept.dataset.fields.values() if f.per_step and f.kind == "numeric")
    alike = next((field.name for field in fields if field.row_shape[-1:] == (count,)), None)
    if alike and not len(kept.among(positions)) == len(kept) == count:
        recording.losses.append(
            f"{name}: its {count} rows may be for the episodes or for the columns of {alike}. It is kept "
            "whole, so its rows do not follow the episodes."
        )
    return bool(alike)


def _tables_of(lengths: NDArray[Any]) -> list[NDArray[Any]]:
    """Return the lengths, starts and ends of episodes. Small arrays that list those are written anew."""
    return [lengths, np.cumsum(lengths) - lengths, np.cumsum(lengths)]


def _small(recording: Recording, store: Store, array: Array) -> NDArray[Any] | None:
    """Return an array of numbers or text, or None if it is lost."""
    spec = array.spec
    is_text = spec.dtype.kind in "SU" or spec.content == "text"
    if spec.problem or spec.nbytes > _MOST_BYTES or not (spec.numeric or is_text):
        cause = "it is not per step, nor a small array of numbers or text"
        recording.losses.append(f"{array.path} in {store.location}: {cause}.")
        return None
    values = np.asarray(store.read_whole(array))
    if not is_text:
        return values
    try:
        cells = [cell.decode() if isinstance(cell, bytes) else cell for cell in values.flat]
    except UnicodeDecodeError:
        recording.losses.append(f"{array.path} in {store.location}: its bytes are not UTF-8 text.")
        return None
    return np.array(cells, object).reshape(values.shape)


def _share(recording: Recording, shared: dict[int, Extras]) -> None:
    """Give the dataset what all sources have alike, and the episodes what only their own source has."""
    kept, ours = recording.kept, recording.extras
    for kind in ("attributes", "arrays", "members"):
        held = {source: vars(extras)[kind] for source, extras in shared.items()}
        vars(ours)[kind] = _take_common(list(held.values()))
        for extras, source in zip(recording.episode_extras, kept.sources.tolist(), strict=True):
            vars(extras)[kind] = held[source] | vars(extras)[kind]
    ours.members |= _take_common([extras.members for extras in recording.episode_extras])
    for name in _ONE_A_DATASET if recording.keeps_layout else ():
        if holders := [source for source, extras in shared.items() if name in extras.attributes]:
            ours.attributes[name] = shared[holders[0]].attributes[name]
            places = some(kept.dataset.sources[source].location for source in shared)
            if len(holders) > 1:
                recording.losses.append(f"{name}: it differs between {places}, and the first is kept.")


def _take_common(held: list[Json]) -> Json:
    """Remove the entries that all of these have alike, and return them."""
    common = {
        name: value
        for name, value in held[0].items()
        if all(name in own and (own[name] is value or to_json(own[name]) == to_json(value)) for own in held)
    }
    for own in held:
        for name in common:
            del own[name]
    return common


def _note_what_may_not_hold(recording: Recording) -> None:
    kept, splits = recording.kept, recording.splits
    if kept.dataset.layout.name == "lerobot" and splits == {"train": set(range(len(kept)))}:
        splits.clear()  # Every LeRobot dataset says that.
    unsplit = len(kept) - len(set().union(*splits.values()))
    if splits and unsplit and len(kept.dataset.arguments) > 1:
        recording.notes.append(f"{unsplit:,} of the episodes are in none of the splits {some(splits)}.")
    is_cut = kept.lengths != kept.dataset.episodes.length[kept.episodes]
    names = (name for i in np.flatnonzero(is_cut) for name in recording.episode_extras[i].arrays)
    if stale := [name for name in dict.fromkeys(names) if name != "compress_len"]:
        recording.notes.append(
            f"{some(stale)}: kept with each episode, and may not hold for one that was cut."
        )


def _extras_in(entry: Json) -> Extras:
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
