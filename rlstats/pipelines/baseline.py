"""What `--stats` names for a check: our own statistics, a trainer's file, or the earlier dataset itself."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import numpy as np

from rlstats.aliases import PathLike
from rlstats.datasets.dataset import Dataset
from rlstats.errors import RlstatsError
from rlstats.files.places import locate
from rlstats.formats.stats import Stats, as_stats
from rlstats.pipelines.fit import fit
from rlstats.pipelines.stats_files import import_stats
from rlstats.stats.field import take_columns
from rlstats.storage.discovery import kind_of
from rlstats.trainers import lerobot
from rlstats.trainers.fields import USUAL_NAMES, main_field


def baseline(given: Stats | PathLike, group: str | None) -> Stats:
    """Return the statistics to compare with. In a trainer's file, `group` names one dataset of a mixture."""
    if isinstance(given, Stats):
        return given.complete().group(group)
    place = locate(given)
    is_json = place.name.endswith((".json", ".jsonl"))
    if not is_json and (place.is_folder() or (place.stat() and kind_of(place, required=False))):
        return replace(fit(given, nonfinite="skip"), label=str(place)).group(group)
    try:
        stats = as_stats(given)
    except RlstatsError:
        if (trainer := _trainer_of(lerobot.load(place))) is None:
            raise
        return import_stats(given, trainer=trainer, name=group)
    return stats.group(group)


def _trainer_of(document: Any) -> str | None:
    """Return whose statistics a document holds, by its keys, or None if they are ours or nobody's."""
    if not isinstance(document, dict) or not document or "format" in document:
        return None
    record = document.get("norm_stats", document)
    entries = [one for one in record.values() if isinstance(one, dict)] if isinstance(record, dict) else []
    keys = {key for entry in entries for key in entry}
    if any(key.endswith("normalization_stats") for key in document):
        return "robomimic"
    if "config" in document or "observation_scaler" in document:
        return "d3rlpy"
    if (
        "num_transitions" in document
        or "num_transitions" in keys
        or (record is not document and "action" in keys)
    ):
        return "octo" if "p99" in str(document) or "q99" not in str(document) else "openvla"
    if record is not document:
        return "openpi"
    if lerobot.FINGERPRINTS in document or keys & {"state", "action"}:
        return "groot"
    return "lerobot" if "mean" in keys else None


def under_own_names(stats: Stats, dataset: Dataset) -> Stats:
    """Give a trainer's state and actions the dataset's names for them, and cut off their padding."""
    if "imported_from" not in stats.origin:
        return stats
    fields, formulas = dict(stats.fields), dict(stats.origin.get("formulas", {}))
    for role in ("observation", "action"):
        own = [field.name for field in dataset.with_role(role) if field.kind == "numeric"]
        ours = next((name for name in USUAL_NAMES[role] if name in own), own[0] if len(own) == 1 else None)
        if ours is None or (theirs := ours if ours in stats else main_field(stats, role)) is None:
            continue
        if theirs == ours or theirs not in dataset.fields:
            entry, width = fields.pop(theirs), math.prod(dataset.fields[ours].row_shape)
            if (
                entry.shape
                and entry.shape[-1] > width
                and entry.has("std")
                and not entry.std[..., width:].any()
            ):
                columns = np.arange(entry.std.size).reshape(entry.shape)[..., :width]
                entry = take_columns(entry, columns, row_shape=columns.shape)
            fields[ours], formulas[ours] = replace(entry, name=ours), formulas.pop(theirs, {})
    return replace(stats, fields=fields, origin={**stats.origin, "formulas": formulas})
