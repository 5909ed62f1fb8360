"""GR00T's meta/stats.json and meta/relative_stats.json, with the fingerprints that keep it from redoing
them.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterator, Mapping
from pathlib import PurePosixPath
from typing import NamedTuple

import numpy as np

from rlstats.aliases import Json
from rlstats.errors import RlstatsError, UsageError, log, some, suggest
from rlstats.files.documents import read_json
from rlstats.files.location import Location
from rlstats.pairing import derivation_of
from rlstats.stats.field import FieldStats
from rlstats.trainers.export import Export, json_bytes, statistic
from rlstats.trainers.fields import along_last_axis, pieces
from rlstats.trainers.imported import Imported, chosen_record, read_field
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

OPTIONS = ("actions", "name", "state-key")
_ABSOLUTE, _RELATIVE = "stats.json", "relative_stats.json"
_KEYS: dict[str, str | float] = {key: key for key in ("mean", "std", "min", "max")} | {
    "q01": 0.01,
    "q99": 0.99,
}
_FEATURES = {"state": "observation.state", "action": "action"}
_POSES = {"xyz-rot6d": "XYZ_ROT6D", "xyz-rotvec": "XYZ_ROTVEC"}
_SECTIONS = {"state": "observation", "action": "action", "relative_action": "action"}
# Of GR00T's own configs, only this one spells out a state_key that is the action's name.
_DROID = "oxe_droid_relative_eef_relative_joint"
_FIT_AGAIN = "Run `rlstats fit` again with --quantiles --horizon H --per-step --tail drop --delta-from STATE"


def main_file(output: Location) -> Location:
    """The output may be a file, a dataset, or any other folder."""
    if PurePosixPath(output.name).suffix and not output.is_folder():
        return output
    return (output.child("meta") if holds(output.child("meta"), "info.json") else output).child(_ABSOLUTE)


def write(export: Export) -> bytes:
    meta, *others = meta_folders(export) or [None]
    if meta is None or others:
        raise RlstatsError(
            f"GR00T's files belong to one dataset, whose meta/info.json they cite, and {export.stats.label} "
            "does not lead to one. Write into that folder: -o DATASET/meta."
        )
    fields = export.renamed({name: name for name in export.stats})
    export.refuse_formula(fields)
    origins, export.written = export.written, {}
    relative = {
        group: entry
        for name, field in fields.items()
        if _is_relative(export, name, field)
        for group, entry in _relative_entries(export, meta, field, origins[name])
    }
    if export.output.name == _RELATIVE and not relative:
        raise RlstatsError(f"{export.stats.label} has no relative actions for {_RELATIVE}. {_FIT_AGAIN}.")
    for group in set(export.state_keys) - relative.keys():
        raise UsageError(f"--state-key: there is no relative group {group!r}. {suggest(group, relative)}")
    if export.output.name == _RELATIVE:
        return json_bytes(_updated(export, meta, _RELATIVE, relative))
    if relative:
        export.beside[_RELATIVE] = json_bytes(_updated(export, meta, _RELATIVE, relative))
    return json_bytes(_absolute_document(export, meta, fields, origins))


class _Entry(NamedTuple):
    statistics: Json
    recipe: Json
    """What GR00T hashes."""


def _updated(export: Export, meta: Location, name: str, entries: Mapping[str, _Entry]) -> Json:
    """The dataset's own file, with these entries in it."""
    kept = read_statistics(meta.child(name)) if holds(meta, name) else {}
    with reading(meta.child(name), "GR00T's statistics"):
        document = {key: checked_entry(one) for key, one in entries_of(kept).items() if key not in entries}
        fingerprints = {**kept.get(FINGERPRINTS, {})}
    for key, (statistics, recipe) in entries.items():
        text = json.dumps(recipe, sort_keys=True, separators=(",", ":"))
        fingerprints[key] = f"sha256:{hashlib.sha256(text.encode()).hexdigest()}"
        document[key] = with_earlier(statistics, kept.get(key, {}))
    return document | {FINGERPRINTS: fingerprints}


def _absolute_document(
    export: Export, meta: Location, fields: Mapping[str, FieldStats], origins: Mapping[str, str]
) -> Json:
    with reading(meta.child("info.json"), "a dataset's features"):
        features = read_json(meta.child("info.json"))["features"]
        floats = {
            name: (one["dtype"], [*one["shape"]]) for name, one in features.items() if "float" in one["dtype"]
        }
    entries = {}
    for name in (
        name for name in floats if name in fields and (fields[name].stored or not fields[name].per_step)
    ):
        field, (dtype, shape) = along_last_axis(fields[name].stored or fields[name]), floats[name]
        if (width := (field.row_shape or field.shape or (1,))[-1]) != (shape or [1])[-1]:
            raise RlstatsError(
                f"{name} has {width} columns in {export.stats.label}, but the shape {shape} in "
                f"{meta.child('info.json')}. Fit on that dataset, or correct the file."
            )
        # LeRobot reads the same file, and needs the count and its other quantiles.
        keys = _KEYS | quantiles_of(field)
        statistics: Json = {
            label: np.broadcast_to(statistic(field, key), width) for label, key in keys.items()
        }
        statistics |= {} if field.rows is None else {"count": [field.rows]}
        entries[name] = _Entry(statistics, {"feature": name, "dtype": dtype, "shape": shape})
        export.written[name] = origins[name]
    if not entries:
        raise RlstatsError(
            f"{export.stats.label} has none of the dataset's float features ({some(floats)}). Fit on that "
            "dataset, or rename fields with --field FEATURE=FIELD."
        )
    document = _updated(export, meta, _ABSOLUTE, entries)
    if not takes_fingerprints(meta):
        log.warning("GR00T reads datasets of version 2 only. Once this one is converted, export again")
        return entries_of(document)
    if lacking := [name for name in floats if name not in document[FINGERPRINTS]]:
        log.warning("GR00T will read the data again for %s, which the fit left out", some(lacking))
    return document


def _is_relative(export: Export, name: str, field: FieldStats) -> bool:
    made = field.derivation or {}
    options = [derivation_of(export.stats, own) for own, _ in pieces(export.stats, export.sources[name])]
    chunked = any(one.keys() - {"transform"} for one in options)
    if chunked and not (field.stored and (made["tail"] == "drop" or "state" not in made)):
        raise RlstatsError(
            f"GR00T keeps statistics for each step of complete chunks, of whole features, unlike those "
            f"of {name} "
            f"in {export.stats.label}. {_FIT_AGAIN}."
        )
    return "state" in made


def _groups(meta: Location, modality: str, feature: str) -> dict[str, list[int]]:
    with reading(meta.child("modality.json"), "groups of columns"):
        return {
            name: list(range(group["start"], group["end"]))
            for name, group in read_json(meta.child("modality.json"))[modality].items()
            if (group.get("original_key") or _FEATURES[modality]) == feature
        }


def _relative_entries(
    export: Export, meta: Location, field: FieldStats, origin: str
) -> Iterator[tuple[str, _Entry]]:
    made, tag = field.derivation or {}, (export.name or "new_embodiment").lower()
    states, actions = _groups(meta, "state", made["state"]), _groups(meta, "action", field.name)
    deltas, poses = dict(map(tuple, made["deltas"])), {tuple(pose["columns"]): pose for pose in made["poses"]}
    unplaced = {*deltas, *(column for columns in poses for column in columns)}
    for group, columns in actions.items():
        pose = poses.get(tuple(columns))
        if not (pose or (columns and deltas.keys() >= set(columns))):
            continue
        if pose and pose["format"] not in _POSES:
            raise RlstatsError(f"GR00T has no poses of the format {pose['format']}. It takes {some(_POSES)}.")
        paired = pose["state_columns"] if pose else [deltas[column] for column in columns]
        state = next((name for name in (group, *states) if states.get(name) == paired), None)
        if state is None:
            raise RlstatsError(
                f"the action group {group} is relative to columns {some(paired)} of {made['state']}, "
                f"which are "
                f"no group in {meta.child('modality.json')}. Fit again with --delta-columns "
                f"{group}@STATE_GROUP."
            )
        recipe = {
            "embodiment_tag": tag,
            "action_key": group,
            "action_delta_indices": [step * made["stride"] for step in range(made["horizon"])],
            "state_delta_indices": [0],
            "rep": "RELATIVE",
            "type": "EEF" if pose else "NON_EEF",
            "format": _POSES[pose["format"]] if pose else "DEFAULT",
            "state_key": state if state != group or group in export.state_keys or tag == _DROID else None,
        }
        unplaced -= set(columns)
        export.written[f"{_RELATIVE}: {group}"] = (
            f"{origin}[{columns[0]}:{columns[-1] + 1}] from state {state}"
        )
        yield (
            group,
            _Entry({label: statistic(field, key)[:, columns] for label, key in _KEYS.items()}, recipe),
        )
    if unplaced:
        raise RlstatsError(
            f"columns {some(sorted(unplaced))} of {field.name} are relative, but make up no whole group of "
            f"{meta.child('modality.json')} ({some(actions)}). Fit again, and name groups in --delta-columns."
        )


def read(document: Json, name: str | None) -> Imported:
    """Either file of a dataset, or a checkpoint's statistics.json."""
    entries = entries_of(document)
    if all("mean" in entry for entry in entries.values()):
        fields = [
            read_field(key, entry, "action", per_step=True)
            if np.ndim(entry["mean"]) == 2
            else read_feature(key, entry)
            for key, entry in entries.items()
        ]
    elif all("state" in record or "action" in record for record in entries.values()):
        record = chosen_record(entries, name, "embodiment")
        fields = [
            read_field(f"{section}.{group}", entry, role, per_step=np.ndim(entry["mean"]) == 2)
            for section, role in _SECTIONS.items()
            for group, entry in entries_of(record.get(section, {})).items()
        ]
    else:
        raise KeyError("mean")
    # Whatever its settings, GR00T scales relative actions by their minimum and maximum.
    by_range = {field.name: field.per_step or not field.quantiles for field in fields}
    return Imported(
        fields, {key: {"preset": "groot-minmax" if by_range[key] else "groot"} for key in by_range}
    )
