"""GR00T's meta/stats.json and meta/relative_stats.json.

Each entry has a fingerprint of the settings that it was computed with. GR00T computes an entry again unless
that is the one it expects.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterator, Mapping
from pathlib import PurePosixPath

import numpy as np

from rlstats.aliases import Json
from rlstats.errors import RlstatsError, UsageError, log, some, suggest
from rlstats.files.location import Location
from rlstats.files.places import metadata_json, reporting_damage
from rlstats.pairing import derivation_of
from rlstats.stats.field import FieldStats
from rlstats.trainers import lerobot
from rlstats.trainers.export import Export, Fields, json_bytes, quantile_keys, statistic
from rlstats.trainers.fields import Imported, along_last_axis, chosen_record, read_field, row_shape
from rlstats.trainers.lerobot import FINGERPRINTS, INFO, RELATIVE, WHOLE, entries_of, holds

_KEYS = ("mean", "std", "min", "max", "q01", "q99")
_FEATURES = {"state": "observation.state", "action": "action"}
_POSES = {"xyz-rot6d": "XYZ_ROT6D", "xyz-rotvec": "XYZ_ROTVEC"}
_SECTIONS = {"state": "observation", "action": "action", "relative_action": "action"}
# Of GR00T's own configs, only this one spells out a state_key that is the action's name.
_DROID = "oxe_droid_relative_eef_relative_joint"
_FIT_AGAIN = "Run `rlstats fit` again with --quantiles --horizon H --per-step --tail drop --delta-from STATE"


def main_file(output: Location) -> Location:
    """Return the file to write for an output that is a file, a dataset, or any other folder."""
    if PurePosixPath(output.name).suffix and not output.is_folder():
        return output
    return (output.child("meta") if holds(output.child("meta"), INFO) else output).child(WHOLE)


def write(export: Export) -> bytes:
    meta, *others = lerobot.meta_folders(export) or [None]
    if meta is None or others:
        raise RlstatsError(
            f"GR00T's files belong to one dataset, whose meta/info.json they cite, and {export.stats.label} "
            "does not lead to one. Write into that folder: -o DATASET/meta."
        )
    fields = lerobot.in_target_order(export, export.renamed(), lerobot.target_names(export))
    export.refuse_formula(fields)
    origins, export.written, relative = export.written, {}, dict[str, tuple[Json, Json]]()
    for name, field in fields.items():
        if _is_relative(export, field):
            relative.update(_relative_entries(export, meta, field, origins[name]))
    if export.output.name == RELATIVE and not relative:
        raise RlstatsError(f"{export.stats.label} has no relative actions for {RELATIVE}. {_FIT_AGAIN}.")
    for group in set(export.state_keys) - relative.keys():
        raise UsageError(f"--state-key: there is no relative group {group!r}. {suggest(group, relative)}")
    if relative:
        export.beside[RELATIVE] = json_bytes(_with_entries(meta, RELATIVE, relative))
    if export.output.name == RELATIVE:
        return export.beside.pop(RELATIVE)
    return json_bytes(_absolute_document(export, meta, fields, origins))


def _with_entries(meta: Location, name: str, entries: Mapping[str, tuple[Json, Json]]) -> Json:
    """Return the dataset's own file with new entries, each given as statistics and the settings to hash."""
    kept = lerobot.read_statistics(meta.child(name)) if holds(meta, name) else {}
    with reporting_damage(meta.child(name)):
        kept, fingerprints = entries_of(kept), {**kept.get(FINGERPRINTS, {})}
    for key, (_, settings) in entries.items():
        text = json.dumps(settings, sort_keys=True, separators=(",", ":"))
        fingerprints[key] = f"sha256:{hashlib.sha256(text.encode()).hexdigest()}"
    statistics = {key: entry for key, (entry, _) in entries.items()}
    return lerobot.updated(kept, statistics, meta.child(name)) | {FINGERPRINTS: fingerprints}


def _absolute_document(export: Export, meta: Location, fields: Fields, origins: Mapping[str, str]) -> Json:
    """Return stats.json, which has the stored values of each float feature."""
    with metadata_json(info := meta.child(INFO)) as described:
        features = described["features"]
        shapes = {name: [*one["shape"]] for name, one in features.items() if "float" in one["dtype"]}
    entries = {}
    for name, shape in shapes.items():
        if name not in fields or (fields[name].per_step and not fields[name].stored):
            continue
        field = along_last_axis(fields[name].stored or fields[name])
        if (width := (row_shape(field) or (1,))[-1]) != (shape or [1])[-1]:
            raise RlstatsError(
                f"{name} has {width} columns in {export.stats.label}, but the shape {shape} in {info}. Fit "
                "on that dataset, or correct the file."
            )
        # LeRobot reads the same file, and needs the count and its other quantiles.
        entry = lerobot.feature_entry(field, [*_KEYS, *quantile_keys(field)])
        entries[name] = entry, {"feature": name, "dtype": features[name]["dtype"], "shape": shape}
        export.written[name] = origins[name]
    if not entries:
        raise RlstatsError(
            f"{export.stats.label} has none of the dataset's float features ({some(shapes)}). Fit on that "
            "dataset, or rename fields with --field FEATURE=FIELD."
        )
    document = _with_entries(meta, WHOLE, entries)
    if not lerobot.takes_fingerprints(meta):
        log.warning("GR00T reads datasets of version 2 only. Once this one is converted, export again")
        return entries_of(document)
    if lacking := [name for name in shapes if name not in document[FINGERPRINTS]]:
        log.warning("GR00T will read the data again for %s, which the fit left out", some(lacking))
    return document


def _is_relative(export: Export, field: FieldStats) -> bool:
    """Return whether an entry is relative to a state. Refuse chunks that GR00T would not compute."""
    made = field.derivation or {}
    chunked = any(
        derivation_of(export.stats, own).keys() - {"transform"} for own in export.origins(field.name)
    )
    if chunked and not (field.stored and (made["tail"] == "drop" or "state" not in made)):
        raise RlstatsError(
            "GR00T keeps statistics of whole features, for each step of complete chunks, unlike those of "
            f"{field.name} in {export.stats.label}. {_FIT_AGAIN}."
        )
    return "state" in made


def _groups(meta: Location, modality: str, feature: str) -> dict[str, list[int]]:
    """Return the columns of each group that modality.json has for a feature."""
    with metadata_json(meta.child("modality.json")) as modalities:
        return {
            name: list(range(group["start"], group["end"]))
            for name, group in modalities[modality].items()
            if (group.get("original_key") or _FEATURES[modality]) == feature
        }


def _relative_entries(
    export: Export, meta: Location, field: FieldStats, origin: str
) -> Iterator[tuple[str, tuple[Json, Json]]]:
    """Yield the entry of each group of relative columns. All relative columns must lie in such groups."""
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
                f"the action group {group} is relative to columns {some(paired)} of {made['state']}, which "
                f"form no group in modality.json. Fit again with --delta-columns {group}@STATE_GROUP."
            )
        settings = {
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
        source = f"{origin}[{columns[0]}:{columns[-1] + 1}] from state {state}"
        export.written[f"{RELATIVE}: {group}"] = source
        yield group, ({key: statistic(field, key)[:, columns] for key in _KEYS}, settings)
    if unplaced:
        raise RlstatsError(
            f"columns {some(sorted(unplaced))} of {field.name} are relative, but make up no whole group of "
            f"{meta.child('modality.json')} ({some(actions)}). Fit again and name whole groups in "
            "--delta-columns, or divide the group in that file."
        )


def read(document: Json, name: str | None) -> Imported:
    """Read either file of a dataset, or a checkpoint's statistics.json."""
    entries, found = entries_of(document), Imported()

    def add(field: FieldStats) -> None:
        # Whatever its settings, GR00T scales relative actions by their minimum and maximum.
        found.add(field, preset="groot-minmax" if field.per_step or not field.quantiles else "groot")

    if all("mean" in entry for entry in entries.values()):
        for key, entry in entries.items():
            if np.ndim(entry["mean"]) == 2:
                add(read_field(key, entry, "action", per_step=True))
            else:
                add(lerobot.read_feature(key, entry))
    elif all("state" in record or "action" in record for record in entries.values()):
        record = chosen_record(entries, name, "embodiment")
        for section, role in _SECTIONS.items():
            for group, entry in entries_of(record.get(section, {})).items():
                add(read_field(f"{section}.{group}", entry, role, per_step=np.ndim(entry["mean"]) == 2))
    else:
        raise KeyError("mean")
    return found
