"""The normalization entries of a robomimic checkpoint, as JSON: {key: {offset, scale}}, shaped (1, ...)."""

from __future__ import annotations

import numpy as np

from rlstats.aliases import Json
from rlstats.errors import RlstatsError
from rlstats.formats.field_json import numbers
from rlstats.trainers.export import Export, json_bytes
from rlstats.trainers.fields import is_image, no_main_field, with_role
from rlstats.trainers.imported import Imported, read_field

OPTIONS = ("actions",)
_OBSERVATIONS, _ACTIONS = "obs_normalization_stats", "action_normalization_stats"
_EPS = 1e-3


def write(export: Export) -> bytes:
    stats, document = export.stats, dict[str, Json]({_OBSERVATIONS: {}, _ACTIONS: {}})
    acted = with_role(stats, "action")
    # The two sections may share a key, so such an observation goes by its full name until it is written.
    keys = {name: name.removeprefix("obs/") for name in with_role(stats, "observation")}
    taken = {*acted, *(name for name in keys if not name.startswith("obs/"))}
    observed = {name if key in taken else key: name for name, key in keys.items()}
    fields = export.renamed(observed | {name: name for name in acted})
    if not fields:
        raise no_main_field(stats, "observation", "Name the keys with --field KEY=FIELD.")
    actions = {
        name
        for name, field in fields.items()
        if field.role == "action"
        or (name.startswith("action") and observed.get(name) != export.sources[name])
    }
    defaults = {name: "robomimic-minmax" if name in actions else "robomimic" for name in fields}
    for name, normalizer in export.normalizers(fields, defaults).items():
        if is_image(fields[name]):
            raise RlstatsError(
                f"{name!r} is an image, which robomimic rescales and transposes before it normalizes. Leave "
                "it out."
            )
        offset, scale = (values[None] for values in export.shift_and_scale(normalizer, fields[name]))
        if name in actions:
            document[_ACTIONS][name] = {"offset": offset, "scale": scale}
            continue
        key = keys.get(name, name)
        if key in document[_OBSERVATIONS]:
            raise RlstatsError(
                f"two observations would have the key {key!r}. Rename one with --field KEY=FIELD."
            )
        # Up to version 0.4 the same numbers were called mean and std.
        document[_OBSERVATIONS][key] = {"offset": offset, "scale": scale, "mean": offset, "std": scale}
    return json_bytes({key: section or None for key, section in document.items()})


def read(document: Json, name: str | None) -> Imported:
    if not document.get(_OBSERVATIONS) and not document.get(_ACTIONS):
        raise KeyError(_OBSERVATIONS)
    result = Imported([], {})
    for key, entry in (document.get(_OBSERVATIONS) or {}).items():
        (mean,), (scale,) = (
            numbers(entry[new] if new in entry else entry[old], new)
            for new, old in (("offset", "mean"), ("scale", "std"))
        )
        # Take the epsilon back out, unless the scale is too small to hold one. Float32 may round it down.
        padded = bool((scale > _EPS * (1 - 1e-6)).all())
        std = np.maximum(scale - _EPS, 0) if padded else scale
        result.fields.append(
            read_field(f"obs/{key}", {"mean": mean.tolist(), "std": std.tolist()}, "observation")
        )
        result.formulas[f"obs/{key}"] = {"preset": "robomimic" if padded else "zscore"}
    for key, entry in (document.get(_ACTIONS) or {}).items():
        # The mode is not recorded. As a mean and a std, the two numbers serve every mode.
        (mean,), (std,) = entry["offset"], entry["scale"]
        result.fields.append(read_field(key, {"mean": mean, "std": std}, "action"))
        result.formulas[key] = {"preset": "zscore"}
    return result
