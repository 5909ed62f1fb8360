"""openpi's norm_stats.json: {"norm_stats": {"state": {mean, std, q01, q99}, "actions": {...}}}."""

from __future__ import annotations

import numpy as np

from rlstats.aliases import Json
from rlstats.errors import RlstatsError, UsageError, log
from rlstats.stats.field import FieldStats
from rlstats.trainers.export import (
    Export,
    is_transparent,
    json_bytes,
    statistic,
    vector,
    warn_without_quantiles,
)
from rlstats.trainers.imported import Imported, read_field

OPTIONS = ("actions",)
_ROLES = {"state": "observation", "actions": "action"}


def write(export: Export) -> bytes:
    if export.actions is None:
        raise UsageError(
            "openpi normalizes actions after its delta transform, and the statistics cannot tell whether "
            "your config has one. Pass --actions delta if it has DeltaActions, or --actions absolute if the "
            "model sees the actions as they are stored."
        )
    fields = export.slots(_ROLES)
    export.refuse_formula(fields)
    warn_without_quantiles(fields, "only pi0 can use this file")
    if is_transparent(export.stats):
        _check_chunks(export)
    return json_bytes({"norm_stats": {name: _entry(field) for name, field in fields.items()}})


def _check_chunks(export: Export) -> None:
    selection = export.stats.selection
    if export.actions == "delta" and not selection.get("horizon"):
        raise RlstatsError(
            f"the deltas in {export.stats.label} span one step, and openpi's span a whole action chunk, so "
            "they are far wider. Run `rlstats fit` again with --horizon set to the model's action_horizon."
        )
    if not selection.get("horizon") or selection.get("tail", "repeat") != "repeat":
        log.warning(
            "openpi's own script counts whole action chunks and repeats the last action of each episode. "
            "`rlstats fit --horizon H --tail repeat` does the same"
        )


def _entry(field: FieldStats) -> Json:
    levels = {"q01": 0.01, "q99": 0.99}
    # openpi broadcasts over a chunk, so statistics for each step work as they are.
    values = statistic if field.per_step else vector
    quantiles = {key: values(field, p) if p in field.quantiles else None for key, p in levels.items()}
    return {"mean": values(field, "mean"), "std": values(field, "std")} | quantiles


def read(document: Json, name: str | None) -> Imported:
    fields = [
        read_field(key, entry, _ROLES.get(key), per_step=key == "actions" and np.ndim(entry.get("mean")) == 2)
        for key, entry in document["norm_stats"].items()
    ]
    return Imported(fields, {field.name: {"preset": "openpi"} for field in fields})
