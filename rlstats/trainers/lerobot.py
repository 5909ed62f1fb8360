"""LeRobot's meta/stats.json: {feature: {min, max, mean, std, count, q01, ...}}.

Version 2.1 has meta/episodes_stats.jsonl instead, with such a document for each episode.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from rlstats.aliases import Json
from rlstats.errors import RlstatsError, counted, log
from rlstats.files.documents import read_json_lines
from rlstats.files.location import Location
from rlstats.formats import jsonfile
from rlstats.formats.field_json import whole
from rlstats.formats.stats import Stats
from rlstats.stats.field import FieldStats
from rlstats.trainers.export import Export, json_bytes, statistic, warn_without_quantiles
from rlstats.trainers.fields import along_last_axis, assemble, is_image, main_field, row_shape
from rlstats.trainers.imported import Imported
from rlstats.trainers.meta_folder import (
    FINGERPRINTS,
    checked_entry,
    entries_of,
    holds,
    meta_folders,
    quantiles_of,
    read_feature,
    read_statistics,
    reading,
    takes_fingerprints,
    with_earlier,
)

OPTIONS = ("actions", "base")
_WHOLE, _BY_EPISODE = "stats.json", "episodes_stats.jsonl"
_WHAT = "LeRobot statistics"


def write(export: Export) -> bytes:
    if export.output.name.endswith(".jsonl"):
        return _write_episodes(export)
    kept = _existing(export)
    fields = export.renamed(_features(export.stats, kept))
    export.refuse_formula(fields)
    export.written |= {name: "kept from the dataset" for name in entries_of(kept) if name not in fields}
    entries = {
        name: _entry(field if is_image(field) or field.per_step else along_last_axis(field), quantiles=True)
        for name, field in fields.items()
    }
    with reading(export.base or "the dataset's stats.json", _WHAT):
        for name in entries_of(kept).keys() - entries.keys():
            checked_entry(kept[name])
    entries = {name: with_earlier(entry, kept.get(name, {})) for name, entry in entries.items()}
    warn_without_quantiles(
        {name: field for name, field in fields.items() if "q01" not in entries[name]},
        "policies that normalize by quantiles, such as pi0.5, will refuse this file",
    )
    return json_bytes(kept | entries)


def _write_episodes(export: Export) -> bytes:
    stats = export.stats
    if stats.selection.get("group_by") != "episode" or len(stats.sources) > 1:
        raise RlstatsError(
            f"{export.output.name} has a line for each episode of one dataset, which {stats.label} has not. "
            "Run `rlstats fit` on that dataset with --group-by episode."
        )
    file = export.base or next(
        (meta.child(_BY_EPISODE) for meta in _folders(export) if holds(meta, _BY_EPISODE)), None
    )
    lines = _by_episode(file) if file else {}
    export.refuse_formula(export.renamed(_features(stats, next(iter(lines.values()), {}))))
    for name, group in stats.groups.items():
        number = int(name)
        fields = {feature: assemble(group, feature, source) for feature, source in export.sources.items()}
        lines[number] = lines.get(number, {}) | {
            key: _entry(one, quantiles=False) for key, one in fields.items()
        }
    export.written |= {
        name: "kept from the dataset"
        for line in lines.values()
        for name in line
        if name not in export.sources
    }
    if kept := len(lines) - len(stats.groups):
        log.warning("%s that the fit left out kept their lines from %s", counted(kept, "episode"), file)
    return "".join(
        jsonfile.compact({"episode_index": number, "stats": lines[number]}) + "\n" for number in sorted(lines)
    ).encode()


def _features(stats: Stats, existing: Json) -> dict[str, str]:
    """Each feature's field. Names that are LeRobot's already stay, however unusual."""
    names = {name: name for name in stats}
    if not _is_lerobot(stats.origin.get("layout", stats.origin.get("imported_from"))):
        for feature, role in (("observation.state", "observation"), ("action", "action")):
            field = main_field(stats, role)
            if field and field not in existing and "." not in field and feature not in names:
                names[feature] = names.pop(field)
    return names


def _is_lerobot(origin: object) -> bool:
    return str(origin).startswith("lerobot")


def _entry(field: FieldStats, quantiles: bool) -> Json:
    keys: dict[str, str | float] = {key: key for key in ("min", "max", "mean", "std")}
    keys |= quantiles_of(field) if quantiles else {}
    arrays = {name: statistic(field, key) for name, key in keys.items()}
    if is_image(field):
        if field.per != "channel":
            raise RlstatsError(
                f"LeRobot keeps image statistics per channel, and those of {field.name!r} are per "
                f"{field.per}. Run `rlstats fit` again without --per."
            )
        white = _white(field)
        entry: Json = {name: array.reshape(-1, 1, 1) / white for name, array in arrays.items()}
    else:
        entry = {name: np.broadcast_to(array, row_shape(field) or (1,)) for name, array in arrays.items()}
    return entry if field.rows is None else entry | {"count": [field.rows]}


def _white(field: FieldStats) -> float:
    """Colours run from 0 to 1 in LeRobot. Depths and coordinates keep their units."""
    is_colour = field.max.size in (3, 4) and field.min.min() >= 0 and 1 < field.max.max() <= 255
    return 255.0 if field.dtype == "uint8" or is_colour else 1.0


def _folders(export: Export) -> list[Location]:
    folders = meta_folders(export)
    if not all(folders) and _is_lerobot(export.stats.origin.get("layout")):
        raise RlstatsError(
            f"the LeRobot dataset of {export.stats.label} is no longer where it was fitted, so its image "
            "statistics cannot be kept. Pass its meta/stats.json as --base."
        )
    return [folder for folder in folders if folder]


def _existing(export: Export) -> Json:
    """The dataset's own statistics. Those of its videos cannot be had in any other way."""
    files = (
        [export.base]
        if export.base
        else [file for meta in _folders(export) for file in _statistics_file(meta)]
    )
    with reading(", ".join(map(str, files)), _WHAT):
        documents = [load(file) for file in files]
        # GR00T's fingerprints describe the stored features, and not the numbers, so they still hold.
        folders = meta_folders(export) if export.actions != "delta" else []
        is_groots = any(meta and takes_fingerprints(meta) for meta in folders[:1])
        marks = {key: one[key] for one in documents[:1] for key in one.keys() & {FINGERPRINTS} if is_groots}
        return _pooled_documents([entries_of(document) for document in documents]) | marks


def _statistics_file(meta: Location) -> list[Location]:
    if holds(meta, _BY_EPISODE):
        log.warning(
            "LeRobot's loader for version 2.1 datasets reads %s, and not stats.json. To write that file, fit "
            "with --group-by episode and name it in -o",
            meta.child(_BY_EPISODE),
        )
    files = [meta.child(name) for name in (_WHOLE, _BY_EPISODE) if holds(meta, name)]
    if not files:
        log.warning("%s has no stats.json, so the export has no statistics for its videos", meta)
    return files[:1]


def load(file: Location) -> Any:
    """Either file, as one document."""
    if not file.name.endswith(".jsonl"):
        return read_statistics(file)
    with reading(file, _WHAT):
        return _pooled_documents(list(_by_episode(file).values()))


def stored_features(meta: Location, names: Iterable[str]) -> list[Stats]:
    """What each of a dataset's own files says of these features."""
    stored = []
    for file in (meta.child(name) for name in (_WHOLE, _BY_EPISODE) if holds(meta, name)):
        with reading(file, _WHAT):
            entries = load(file)
            fields = {name: read_feature(name, entries[name]) for name in names if name in entries}
        stored.append(Stats(fields, label=str(file)))
    return stored


def _by_episode(file: Location) -> dict[int, Json]:
    with reading(file, f"{_WHAT} for each episode"):
        return {
            whole(line.get("episode_index", position), "episode_index"): {
                name: checked_entry(one) for name, one in line["stats"].items()
            }
            for position, line in enumerate(read_json_lines(file))
        }


def _pooled_documents(documents: list[Json]) -> Json:
    features = dict.fromkeys(feature for document in documents for feature in document)
    return {name: _pooled([one[name] for one in documents if name in one]) for name in features}


def _pooled(entries: list[Json]) -> Json:
    """Several episodes' or datasets' entries as one. Quantiles cannot be pooled, and are left out."""
    if len(entries) == 1:
        return entries[0]
    low, high, mean, std, count = (
        np.array([checked_entry(entry)[key] for entry in entries], np.float64)
        for key in ("min", "max", "mean", "std", "count")
    )
    total = np.average(mean, axis=0, weights=count.ravel())
    var = np.average(std**2 + (mean - total) ** 2, axis=0, weights=count.ravel())
    return {
        "min": low.min(0),
        "max": high.max(0),
        "mean": total,
        "std": np.sqrt(var),
        "count": [int(count.sum())],
    }


def read(document: Json, name: str | None) -> Imported:
    fields = [read_feature(feature, entry) for feature, entry in entries_of(document).items()]
    return Imported(fields, {field.name: {"preset": "lerobot"} for field in fields})
