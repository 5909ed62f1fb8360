"""The scalers of a d3rlpy config: {"observation_scaler": {"type": ..., "params": {...}}, ...}."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from rlstats.aliases import Floats, Json
from rlstats.errors import UsageError, log
from rlstats.selectors import matches
from rlstats.stats.field import FieldStats
from rlstats.stats.formula import check_part
from rlstats.stats.normalizer import Normalizer
from rlstats.stats.presets import EVERY_FIELD, PRESETS
from rlstats.trainers.export import Export, json_bytes
from rlstats.trainers.fields import main_field
from rlstats.trainers.imported import Imported, read_field

OPTIONS = ("actions",)
_ROLES = {"observations": "observation", "actions": "action", "rewards": "reward"}
_DEFAULTS = {"observations": "d3rlpy", "actions": "d3rlpy-minmax", "rewards": "d3rlpy"}
_EPS = 1e-3


def write(export: Export) -> bytes:
    wanted = {name: role for name, role in _ROLES.items() if name in export.asked or _is_due(export, name)}
    fields = export.slots(wanted, optional=("actions",))
    document = {}
    for name, normalizer in export.normalizers(fields, _DEFAULTS).items():
        shift, scale = export.shift_and_scale(normalizer, fields[name])
        # d3rlpy's one action scaler is min_max, and any shift and scale can be written as that.
        if name == "actions" or (name == "observations" and PRESETS[normalizer.preset].formula.maps_a_range):
            kind, params = "min_max", _bounds(fields[name], shift, scale)
        elif normalizer.preset == "d3rlpy-minmax":
            # Unlike the others, its scaler for rewards maps onto [0, 1].
            kind, params = "min_max", {"minimum": shift, "maximum": shift + scale}
        else:
            kind, params = "standard", _standard(fields[name], normalizer, shift, scale)
        if name == "rewards":
            if shift.size != 1:
                raise UsageError(f"d3rlpy's rewards are single numbers, and these have shape {shift.shape}.")
            params = {key: np.asarray(value).item() for key, value in params.items()}
        document[f"{_ROLES[name]}_scaler"] = {"type": kind, "params": params}
    return json_bytes(document)


def _is_due(export: Export, name: str) -> bool:
    """Discrete actions take no scaler, and rewards take one only if a preset is given for them."""
    field = main_field(export.stats, _ROLES[name])
    if name == "actions":
        return field is None or (export.stats[field].dtype or "float").startswith("float")
    if name == "rewards":
        presets = export.formula.get("preset")
        patterns = presets.keys() - {EVERY_FIELD} if isinstance(presets, Mapping) else ()
        return any(matches(text, pattern) for pattern in patterns for text in (name, field or name))
    return True


def _bounds(field: FieldStats, shift: Floats, scale: Floats) -> Json:
    """What maps to -1 and 1. They differ in a constant column too, where d3rlpy's own fit leads to NaN."""
    bounds = {"minimum": shift - scale, "maximum": shift + scale}
    for key, rounded in bounds.items():
        exact = field.values.get(key[:3], rounded)
        bounds[key] = np.where(
            abs(exact - rounded) <= 4 * np.spacing(abs(shift) + abs(scale)), exact, rounded
        )
    return bounds


def _standard(field: FieldStats, normalizer: Normalizer, shift: Floats, scale: Floats) -> Json:
    eps = PRESETS[normalizer.preset].formula.eps
    if field.has("std") and (field.std + eps == scale).all():
        return {"mean": shift, "std": np.broadcast_to(field.std, scale.shape), "eps": eps}
    return {"mean": shift, "std": scale, "eps": 0.0}


def read(document: Json, name: str | None) -> Imported:
    # The params.json of a training run nests the config.
    config = document["config"]["params"] if "config" in document else document
    result = Imported([], {})
    for field, role in _ROLES.items():
        scaler = config.get(f"{role}_scaler", {"type": "none"})
        kind, params = scaler["type"], scaler.get("params", {})
        formula: Json = {}
        if kind == "standard":
            entry, formula["preset"] = {"mean": params["mean"], "std": params["std"]}, "d3rlpy"
            if params.get("eps", _EPS) != _EPS:
                formula["eps"] = check_part("eps", params["eps"])
        elif kind == "min_max":
            entry, formula["preset"] = {"min": params["minimum"], "max": params["maximum"]}, "d3rlpy-minmax"
            if field == "rewards":
                formula["target_range"] = "0,1"
        else:
            if kind != "none":
                log.warning(
                    "the %s scaler, of type %r, holds no statistics of a field and is left out", role, kind
                )
            continue
        if params.get("multiplier", 1) != 1:
            formula["multiply"] = check_part("multiply", params["multiplier"])
        result.fields.append(read_field(field, entry, role))
        result.formulas[field] = formula
    return result
