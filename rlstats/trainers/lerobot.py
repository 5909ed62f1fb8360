"""LeRobot's meta/stats.json, and what GR00T's files in that folder share with it.

The file is {feature: {min, max, mean, std, count, q01, ...}}. Version 2.1 has meta/episodes_stats.jsonl
instead, with such a document for each episode.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from rlstats.aliases import Json
from rlstats.errors import RlstatsError, counted, io_errors, log
from rlstats.files.location import Location
from rlstats.files.places import locate, metadata_json, read_json, read_json_lines, reporting_damage
from rlstats.formats import jsonfile
from rlstats.formats.field_json import whole
from rlstats.formats.stats import DAMAGE, Stats
from rlstats.pairing import in_order, listed_names
from rlstats.selectors import matches
from rlstats.stats.field import FieldStats
from rlstats.stats.naming import Names, matched_names
from rlstats.trainers.export import Export, Fields, json_bytes, quantile_keys, statistic
from rlstats.trainers.fields import (
    Imported,
    along_last_axis,
    assemble,
    is_image,
    main_field,
    read_field,
    row_shape,
)

INFO, WHOLE, BY_EPISODE, RELATIVE = "info.json", "stats.json", "episodes_stats.jsonl", "relative_stats.json"
FINGERPRINTS = "__fingerprints__"
"""GR00T's key beside the entries."""
MOMENTS = ("min", "max", "mean", "std")
# Trainers compute their statistics in float32, so equal data agrees only to this share of its range.
_SAME_SHARE = 1e-3


def holds(folder: Location, name: str) -> bool:
    with io_errors(f"read {folder}"):
        return folder.is_folder() and folder.child(name).stat() is not None


def meta_folders(export: Export) -> list[Location | None]:
    """Return the folder that the output lies in, or else that of each source, or None where it has none."""
    if holds(export.output.parent, INFO):
        return [export.output.parent]
    folders = (locate(source.path).child("meta") for source in export.stats.sources)
    return [folder if holds(folder, INFO) else None for folder in dict.fromkeys(folders)]


def is_statistics_file(file: Location, trainer: str) -> bool:
    """Tell by its name and place whether a file is a dataset's statistics, even if only a placeholder."""
    names = {"lerobot": (WHOLE, BY_EPISODE), "groot": (WHOLE, RELATIVE)}.get(trainer, ())
    return file.name in names and holds(file.parent, INFO)


def read_statistics(file: Location) -> Any:
    """Return the document, or an empty one for a placeholder: a blank file, `null` or `[]`."""
    state = file.stat()
    is_blank = state and state.size < 16 and not file.read_bytes().strip()
    return {} if is_blank else read_json(file) or {}


def takes_fingerprints(meta: Location) -> bool:
    """Return whether GR00T reads this dataset. Its key crashes the LeRobot that reads later versions."""
    with metadata_json(meta.child(INFO)) as info:
        return str(info.get("codebase_version", "v2")).startswith(("v2", "v1"))


def target_names(export: Export) -> tuple[str, dict[str, Names]]:
    """Return the dataset that the output or `--base` lies in, and the names of its features' columns.

    There are none if the statistics were fitted on that dataset alone, and so have its order already.
    """
    meta = next((f.parent for f in (export.output, export.base) if f and holds(f.parent, INFO)), None)
    fitted = (locate(source.path).resolved() for source in export.stats.sources)
    if not meta or {*fitted} == {root := meta.resolved().parent}:
        return "", {}
    with metadata_json(meta.child(INFO)) as info:
        names = {feature: listed_names(one.get("names")) for feature, one in info.get("features", {}).items()}
    # The names that `inspect --column-names --save` states take the place of the dataset's own.
    if root.local and holds(root.parent, saved := f"{root.name}.rlstats.json"):
        with metadata_json(root.parent.child(saved)) as description:
            for pattern, stated in description.get("fields", {}).items():
                names |= {f: stated.get("columns") or own for f, own in names.items() if matches(f, pattern)}
    return str(root), {feature: tuple(map(str, own)) for feature, own in names.items()}


def in_target_order(export: Export, fields: Fields, target: tuple[str, dict[str, Names]]) -> Fields:
    """Return the entries with their columns in the order of `target_names`. Other names are an error."""
    dataset, names = target
    for name, field in fields.items():
        if len(field.names or ()) == len(names.get(name) or ()):
            matched_names(name, {export.stats.label: field.names, dataset: names.get(name)})
    return in_order(replace(export.stats, fields=dict(fields), groups={}), names).fields


def entries_of(document: Json) -> Json:
    return {name: one for name, one in document.items() if name != FINGERPRINTS and one not in ({}, None)}


def checked_entry(entry: Json) -> Json:
    for key, values in entry.items():
        if not np.isfinite(np.array(values, np.float64)).all():
            raise ValueError(f"a {key} is not finite")
    return entry


def feature_entry(field: FieldStats, keys: Iterable[str]) -> Json:
    """Return some statistics of a feature, each shaped like a row, and their count."""
    entry: Json = {key: np.broadcast_to(statistic(field, key), row_shape(field) or 1) for key in keys}
    return entry if field.rows is None else entry | {"count": [field.rows]}


def updated(document: Json, entries: Json, file: object) -> Json:
    """Return a dataset's own document with these entries in it. The entries that stay must be sound."""
    with reporting_damage(file):
        for name in entries_of(document).keys() - entries.keys():
            checked_entry(document[name])
    return document | {name: _with_earlier(entry, document.get(name, {})) for name, entry in entries.items()}


def _with_earlier(entry: Json, earlier: Json) -> Json:
    """Add the statistics that only the earlier entry has, if it describes the same values."""
    with contextlib.suppress(*DAMAGE):
        extra = checked_entry({key: values for key, values in earlier.items() if key not in entry})
        margin = _SAME_SHARE * (np.asarray(entry["max"]) - entry["min"]) + _SAME_SHARE**2 * abs(entry["mean"])
        pairs = [(entry[key], np.array(earlier[key])) for key in MOMENTS]
        is_close = all(new.shape == old.shape and (abs(new - old) <= margin).all() for new, old in pairs)
        if is_close and earlier.get("count") in (None, entry.get("count")):
            return entry | extra
    return entry


def read_feature(feature: str, entry: Json) -> FieldStats:
    # The extremes of a flag are stored as true and false.
    entry = {key: np.array(values, np.float64).tolist() for key, values in entry.items()}
    if np.shape(entry["mean"])[1:] == (1, 1):
        # An image's count is that of the sampled frames, and not of the pixels.
        return read_field(feature, entry, "observation", per="channel")
    role = "observation" if feature.startswith("observation.") else "action" if feature == "action" else None
    count = int(np.array(entry["count"]).item()) if "count" in entry else None
    return read_field(feature, entry, role, count)


_KEPT = "kept from the dataset"


def write(export: Export) -> bytes:
    if export.output.name.endswith(".jsonl"):
        return _write_episodes(export)
    kept, entries = _existing(export), {}
    fields = export.renamed(_features(export.stats, kept))
    export.refuse_formula(fields)
    export.written |= {name: _KEPT for name in entries_of(kept) if name not in fields}
    for name, field in in_target_order(export, fields, target_names(export)).items():
        pooled = field if is_image(field) or field.per_step else along_last_axis(field)
        entries[name] = _entry(pooled, [*MOMENTS, *quantile_keys(pooled)])
    document = updated(kept, entries, export.base or "the dataset's stats.json")
    if any("q01" not in document[name] for name in fields):
        log.warning(
            "the statistics have no quantiles, so policies that normalize by quantiles, such as pi0.5, will "
            "refuse this file. `rlstats fit --quantiles` adds them"
        )
    return json_bytes(document)


def _write_episodes(export: Export) -> bytes:
    stats, target = export.stats, target_names(export)
    if stats.selection.get("group_by") != "episode" or len(stats.sources) > 1:
        raise RlstatsError(
            f"{export.output.name} has a line for each episode of one dataset, which {stats.label} has not. "
            "Run `rlstats fit` on that dataset with --group-by episode."
        )
    file = export.base or next((f.child(BY_EPISODE) for f in _folders(export) if holds(f, BY_EPISODE)), None)
    lines = _by_episode(file) if file else {}
    export.refuse_formula(export.renamed(_features(stats, next(iter(lines.values()), {}))))
    export.written |= {name: _KEPT for line in lines.values() for name in line if name not in export.sources}
    for number, group in stats.groups.items():
        fields = {feature: assemble(group, feature, source) for feature, source in export.sources.items()}
        for feature, field in in_target_order(export, fields, target).items():
            lines.setdefault(int(number), {})[feature] = _entry(field, MOMENTS)
    if kept := len(lines) - len(stats.groups):
        log.warning("%s that the fit left out kept their lines from %s", counted(kept, "episode"), file)
    texts = (jsonfile.compact({"episode_index": number, "stats": lines[number]}) for number in sorted(lines))
    return "".join(f"{text}\n" for text in texts).encode()


def _features(stats: Stats, existing: Json) -> dict[str, str]:
    """Return the field of each feature. The main fields of other layouts get LeRobot's names."""
    names = {name: name for name in stats}
    if not str(stats.origin.get("layout", stats.origin.get("imported_from"))).startswith("lerobot"):
        for feature, role in (("observation.state", "observation"), ("action", "action")):
            field = main_field(stats, role)
            if field and field not in existing and "." not in field and feature not in names:
                names[feature] = names.pop(field)
    return names


def _entry(field: FieldStats, keys: Iterable[str]) -> Json:
    if not is_image(field):
        return feature_entry(field, keys)
    if field.per != "channel":
        raise RlstatsError(
            f"LeRobot keeps image statistics per channel, and those of {field.name!r} are per {field.per}. "
            "Run `rlstats fit` again without --per."
        )
    # Colours run from 0 to 1 in LeRobot. Depths and coordinates keep their units.
    is_colour = field.max.size in (3, 4) and field.min.min() >= 0 and 1 < field.max.max() <= 255
    white = 255.0 if field.dtype == "uint8" or is_colour else 1.0
    return {key: statistic(field, key).reshape(-1, 1, 1) / white for key in keys} | feature_entry(field, ())


def _folders(export: Export) -> list[Location]:
    folders = meta_folders(export)
    if not all(folders) and str(export.stats.origin.get("layout")).startswith("lerobot"):
        raise RlstatsError(
            f"the LeRobot dataset of {export.stats.label} is no longer where it was fitted, so its image "
            "statistics cannot be kept. Pass its meta/stats.json as --base."
        )
    return [folder for folder in folders if folder]


def _existing(export: Export) -> Json:
    """Return the dataset's own statistics, so that those of its videos are not lost."""
    files = [export.base] if export.base else [f for meta in _folders(export) for f in _statistics_file(meta)]
    with reporting_damage(", ".join(map(str, files))):
        documents = [load(file) for file in files]
        # GR00T's fingerprints describe the stored features, and not the numbers, so they still hold.
        folders = meta_folders(export) if export.actions != "delta" else []
        is_groots = any(meta and takes_fingerprints(meta) for meta in folders[:1])
        marks = {key: one[key] for one in documents[:1] for key in one.keys() & {FINGERPRINTS} if is_groots}
        return _pooled_documents([entries_of(document) for document in documents]) | marks


def _statistics_file(meta: Location) -> list[Location]:
    if holds(meta, BY_EPISODE):
        log.warning(
            "LeRobot's loader for version 2.1 datasets reads %s, and not stats.json. To write that file, fit "
            "with --group-by episode and name it in -o",
            meta.child(BY_EPISODE),
        )
    files = _own_files(meta)
    if not files:
        log.warning("%s has no stats.json, so the export has no statistics for its videos", meta)
    return files[:1]


def _own_files(meta: Location) -> list[Location]:
    return [meta.child(name) for name in (WHOLE, BY_EPISODE) if holds(meta, name)]


def load(file: Location) -> Any:
    """Return either of LeRobot's files as one document."""
    if not file.name.endswith(".jsonl"):
        return read_statistics(file)
    with reporting_damage(file):
        return _pooled_documents(list(_by_episode(file).values()))


def stored_features(meta: Location, names: Iterable[str]) -> list[Stats]:
    """Return what each of a dataset's own files says of these features."""
    stored = []
    for file in _own_files(meta):
        with reporting_damage(file):
            entries = load(file)
            fields = {name: read_feature(name, entries[name]) for name in names if name in entries}
        stored.append(Stats(fields, label=str(file)))
    return stored


def _by_episode(file: Location) -> dict[int, Json]:
    lines = {}
    with reporting_damage(file):
        for position, line in enumerate(read_json_lines(file)):
            number = whole(line.get("episode_index", position), "episode_index")
            lines[number] = {name: checked_entry(entry) for name, entry in line["stats"].items()}
    return lines


def _pooled_documents(documents: list[Json]) -> Json:
    features = dict.fromkeys(feature for document in documents for feature in document)
    return {name: _pooled([one[name] for one in documents if name in one]) for name in features}


def _pooled(entries: list[Json]) -> Json:
    """Return several episodes' or datasets' entries as one. Quantiles cannot be pooled, and are left out."""
    if len(entries) == 1:
        return entries[0]
    entries = list(map(checked_entry, entries))
    low, high, mean, std, count = (np.array([e[key] for e in entries], float) for key in (*MOMENTS, "count"))
    centre = np.average(mean, axis=0, weights=count.ravel())
    spread = np.sqrt(np.average(std**2 + (mean - centre) ** 2, axis=0, weights=count.ravel()))
    return {"min": low.min(0), "max": high.max(0), "mean": centre, "std": spread, "count": [int(count.sum())]}


def read(document: Json, name: str | None) -> Imported:
    found = Imported()
    for feature, entry in entries_of(document).items():
        found.add(read_feature(feature, entry), preset="lerobot")
    return found
