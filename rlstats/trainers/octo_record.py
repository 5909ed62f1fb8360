"""The record of one dataset that Octo and OpenVLA share: action, proprio, and two counts."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from rlstats.aliases import Json
from rlstats.errors import log, some
from rlstats.formats.field_json import whole
from rlstats.stats.coefficients import column_mask
from rlstats.trainers.export import Export, vector
from rlstats.trainers.fields import mask_as_text, row_shape, with_role
from rlstats.trainers.imported import Imported, chosen_record, read_field

_ROLES = {"action": "action", "proprio": "observation"}


def write_record(export: Export, quantiles: Mapping[str, float]) -> Json:
    fields = export.slots(_ROLES, optional=("proprio",))
    export.refuse_formula(fields, allow=("columns",))
    if "proprio" not in fields and (candidates := with_role(export.stats, "observation")):
        log.warning(
            "no proprio statistics: choose among %s with --field proprio=FIELD+FIELD", some(candidates)
        )
    keys: dict[str, str | float] = {key: key for key in ("mean", "std", "max", "min")}
    record: Json = {
        name: {label: vector(field, key) for label, key in (keys | dict(quantiles)).items()}
        for name, field in fields.items()
    }
    for name, columns in export.columns(fields).items():
        record[name]["mask"] = np.broadcast_to(
            column_mask(fields[name], columns), row_shape(fields[name]) or 1
        )
    steps, episodes = fields["action"].rows, export.stats.origin.get("episodes")
    if lengths := export.stats.episodes.get("length"):
        steps, episodes = round(float(lengths.mean * lengths.count)), int(lengths.count)
    counts = {"num_transitions": steps, "num_trajectories": episodes}
    return record | {key: count for key, count in counts.items() if count is not None}


def read_record(document: Json, name: str | None, preset: str) -> Imported:
    record = _one_dataset(document, name)
    # OpenVLA stores zeros for a dataset without proprio.
    keys = [key for key in _ROLES if key == "action" or any(map(np.any, record.get(key, {}).values()))]
    fields = [read_field(key, record[key], _ROLES[key], record.get("num_transitions")) for key in keys]
    result = Imported(fields, {key: {"preset": preset} for key in keys})
    if "num_trajectories" in record:
        result.episodes = whole(record["num_trajectories"], "num_trajectories")
    for field in fields:
        if "mask" in record[field.name]:
            mask = np.array(record[field.name]["mask"])
            if mask.dtype != bool or mask.shape != field.shape or not mask.any():
                raise ValueError(
                    f"the mask of {field.name!r} is not one true or false a column, with some true"
                )
            result.formulas[field.name]["columns"] = mask_as_text(mask)
    return result


def _one_dataset(document: Json, name: str | None) -> Json:
    if "mean" in document.get("action", {}):
        return document
    # A checkpoint's config.json holds the same records under this key.
    datasets = document.get("norm_stats", document)
    if not datasets or not all(
        isinstance(record, dict) and "action" in record for record in datasets.values()
    ):
        raise KeyError("action")
    return chosen_record(datasets, name, "dataset")
