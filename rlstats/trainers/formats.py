"""The files of openpi, Octo, OpenVLA, robomimic, d3rlpy and ACT, plain arrays and tables, and their list."""

from __future__ import annotations

import csv
import io
import math
import pickle
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rlstats.aliases import Floats, Json
from rlstats.errors import RlstatsError, UsageError, log, printable, some, suggest
from rlstats.files.places import unpinned
from rlstats.formats.field_json import numbers, whole
from rlstats.pairing import is_singled_out
from rlstats.selectors import without_version
from rlstats.stats.coefficients import column_mask
from rlstats.stats.field import STATISTICS, FieldStats, column_name
from rlstats.stats.normalizer import narrowed
from rlstats.stats.presets import DEFAULT_PRESET, PRESETS, check_part
from rlstats.trainers import groot, lerobot
from rlstats.trainers.export import (
    Export,
    folded_shift,
    is_transparent,
    json_bytes,
    quantile_keys,
    statistic,
    vector,
)
from rlstats.trainers.fields import (
    Imported,
    chosen_record,
    is_image,
    main_field,
    mask_as_text,
    no_main_field,
    read_field,
    with_role,
)

# Each trainer's names for its entries, with the role of the field that fills each.
_OPENPI = {"state": "observation", "actions": "action"}
_OCTO = {"action": "action", "proprio": "observation"}
_D3RLPY = {"observations": "observation", "actions": "action", "rewards": "reward"}
_ACT = {"action": "action", "qpos": "observation"}
_ROBOMIMIC_OBSERVATIONS, _ROBOMIMIC_ACTIONS = "obs_normalization_stats", "action_normalization_stats"
# What robomimic and d3rlpy add to a std.
_EPS = 1e-3


def _write_openpi(export: Export) -> bytes:
    """Return norm_stats.json: {"norm_stats": {"state": {mean, std, q01, q99}, "actions": {...}}}."""
    if export.actions is None:
        raise UsageError(
            "openpi normalizes actions after its delta transform, and the statistics cannot tell whether "
            "your config has one. Pass --actions delta if it has DeltaActions, or --actions absolute if the "
            "model sees the actions as they are stored."
        )
    fields, selection = export.slots(_OPENPI), export.stats.selection
    export.refuse_formula(fields)
    if is_transparent(export.stats) and export.actions == "delta" and not selection.get("horizon"):
        raise RlstatsError(
            f"the deltas in {export.stats.label} span one step, and openpi's span a whole action chunk, so "
            "they are far wider. Run `rlstats fit` again with --horizon set to the model's action_horizon."
        )
    repeats = selection.get("horizon") and selection.get("tail", "repeat") == "repeat"
    if is_transparent(export.stats) and not repeats:
        log.warning(
            "openpi's own script counts whole action chunks and repeats the last action of each episode. "
            "`rlstats fit --horizon H --tail repeat` does the same"
        )
    entries = {}
    for name, field in fields.items():
        # openpi broadcasts over a chunk, so statistics for each step work as they are.
        values = statistic if field.per_step else vector
        known = ["mean", "std", *quantile_keys(field)]
        entries[name] = {k: values(field, k) if k in known else None for k in ("mean", "std", "q01", "q99")}
    if any(value is None for entry in entries.values() for value in entry.values()):
        log.warning("without quantiles only pi0 can use this file. `rlstats fit --quantiles` adds them")
    return json_bytes({"norm_stats": entries})


def _read_openpi(document: Json, name: str | None) -> Imported:
    found = Imported()
    for key, entry in document["norm_stats"].items():
        per_step = key == "actions" and np.ndim(entry.get("mean")) == 2
        found.add(read_field(key, entry, _OPENPI.get(key), per_step=per_step), preset="openpi")
    return found


def _octo_record(export: Export, *quantiles: str) -> Json:
    """Return the record of one dataset that Octo and OpenVLA share: action, proprio, and two counts."""
    fields = export.slots(_OCTO, optional="proprio")
    export.refuse_formula(fields, allow="columns")
    if "proprio" not in fields and (names := with_role(export.stats, "observation")):
        log.warning("no proprio statistics: choose among %s with --field proprio=FIELD+FIELD", some(names))
    keys = ("mean", "std", "max", "min", *quantiles)
    record: Json = {name: {key: vector(field, key) for key in keys} for name, field in fields.items()}
    for name, columns in export.columns(fields).items():
        record[name]["mask"] = np.broadcast_to(column_mask(fields[name], columns), record[name]["mean"].shape)
    steps, episodes = fields["action"].rows, export.stats.origin.get("episodes")
    if lengths := export.stats.episodes.get("length"):
        steps, episodes = round(float(lengths.mean * lengths.count)), int(lengths.count)
    counts = {"num_transitions": steps, "num_trajectories": episodes}
    return record | {key: count for key, count in counts.items() if count is not None}


def _write_octo(export: Export) -> bytes:
    """Return dataset_statistics.json: one record with p01 and p99, under a name only if one is given."""
    record = _octo_record(export, "p99", "p01")
    return json_bytes({export.name: record} if export.name else record)


def _write_openvla(export: Export) -> bytes:
    """Return dataset_statistics.json: a record with q01, q99 and a mask under each dataset's name."""
    stats, document = export.stats, {}
    paths = [without_version(unpinned(source.path)) for source in stats.sources]
    usual = stats.selection.get("group") or (Path(paths[0]).stem if len(paths) == 1 else "dataset")
    groups = [] if export.name else list(stats.groups)
    for name in groups or [export.name or usual]:
        part = replace(export, stats=stats.group(name) if groups else stats, written={}, sources={})
        document[name] = record = _octo_record(part, "q01", "q99")
        width = len(record["action"]["mean"])
        if "mask" not in record["action"]:
            but_last = f"--columns 0:{width - 1} if the gripper is the last, or " * (width > 1)
            raise UsageError(
                "OpenVLA leaves the gripper unnormalized, and the statistics cannot tell which column that "
                f"is. Name the action columns to normalize: {but_last}--columns 0:{width} for all."
            )
        # Its training code looks proprio up even where there is none, and stores zeros then.
        record.setdefault("proprio", {key: np.zeros(width) for key in record["action"] if key != "mask"})
        export.written |= {f"{name}/{entry}": source for entry, source in part.written.items()}
    return json_bytes(document)


def _read_octo(document: Json, name: str | None, preset: str = "octo") -> Imported:
    """Read Octo's or OpenVLA's file, or the config.json of a checkpoint, which has them as `norm_stats`."""
    record, found = document, Imported()
    if "mean" not in document.get("action", {}):
        datasets = document.get("norm_stats", document)
        if not datasets or not all(isinstance(one, dict) and "action" in one for one in datasets.values()):
            raise KeyError("action")
        record = chosen_record(datasets, name, "dataset")
    if "num_trajectories" in record:
        found.episodes = whole(record["num_trajectories"], "num_trajectories")
    # OpenVLA stores zeros for a dataset without proprio.
    for key in _OCTO if any(map(np.any, record.get("proprio", {}).values())) else ["action"]:
        field = read_field(key, record[key], _OCTO[key], record.get("num_transitions"))
        found.add(field, preset=preset)
        if "mask" in record[key]:
            mask = np.array(record[key]["mask"])
            if mask.dtype != bool or mask.shape != field.shape or not mask.any():
                raise ValueError(f"the mask of {key!r} needs true or false for each column, and some true")
            found.formulas[key]["columns"] = mask_as_text(mask)
    return found


def _write_robomimic(export: Export) -> bytes:
    """Return the two normalization entries of a checkpoint: {key: {offset, scale}}, shaped (1, ...)."""
    stats, observations, actions = export.stats, dict[str, Json](), dict[str, Json]()
    acted = with_role(stats, "action")
    # The two sections may share a key, so such an observation goes by its full name until it is written.
    keys = {name: name.removeprefix("obs/") for name in with_role(stats, "observation")}
    taken = {*acted, *(name for name in keys if not name.startswith("obs/"))}
    observed = {name if key in taken else key: name for name, key in keys.items()}
    fields = export.renamed(observed | {name: name for name in acted})
    if not fields:
        raise no_main_field(stats, "observation", "Name the keys with --field KEY=FIELD.")
    named = {n for n in fields if n.startswith("action") and observed.get(n) != export.sources[n]}
    is_action = {name: field.role == "action" or name in named for name, field in fields.items()}
    defaults = {name: "robomimic-minmax" if is_action[name] else "robomimic" for name in fields}
    for name, normalizer in export.normalizers(fields, defaults).items():
        if is_image(fields[name]):
            raise RlstatsError(f"robomimic rescales and transposes images such as {name!r}. Leave it out.")
        offset, scale = (values[None] for values in export.shift_and_scale(normalizer, fields[name]))
        if is_action[name]:
            actions[name] = {"offset": offset, "scale": scale}
        elif (key := keys.get(name, name)) in observations:
            raise RlstatsError(f"two observations have the key {key!r}. Rename one with --field KEY=FIELD.")
        else:
            # Up to version 0.4 the same numbers were called mean and std.
            observations[key] = {"offset": offset, "scale": scale, "mean": offset, "std": scale}
    return json_bytes({_ROBOMIMIC_OBSERVATIONS: observations or None, _ROBOMIMIC_ACTIONS: actions or None})


def _read_robomimic(document: Json, name: str | None) -> Imported:
    found = Imported()
    for key, entry in (document.get(_ROBOMIMIC_OBSERVATIONS) or {}).items():
        (mean,) = numbers(entry["offset"] if "offset" in entry else entry["mean"], "offset")
        (scale,) = numbers(entry["scale"] if "scale" in entry else entry["std"], "scale")
        # Take the epsilon back out, unless the scale is too small to hold one. Float32 may round it down.
        has_eps = bool((scale > _EPS * (1 - 1e-6)).all())
        std = np.maximum(scale - _EPS, 0) if has_eps else scale
        field = read_field(f"obs/{key}", {"mean": mean.tolist(), "std": std.tolist()}, "observation")
        found.add(field, preset="robomimic" if has_eps else "zscore")
    for key, entry in (document.get(_ROBOMIMIC_ACTIONS) or {}).items():
        # The mode is not recorded. As a mean and a std, the two numbers serve every mode.
        (mean,), (std,) = entry["offset"], entry["scale"]
        found.add(read_field(key, {"mean": mean, "std": std}, "action"), preset="zscore")
    return found


def _write_d3rlpy(export: Export) -> bytes:
    """Return the scalers of a config: {"observation_scaler": {"type": ..., "params": {...}}, ...}."""
    wanted = {
        name: role for name, role in _D3RLPY.items() if name in export.asked or _is_scaled(export, name)
    }
    fields, document = export.slots(wanted, optional="actions"), {}
    defaults = dict.fromkeys(fields, "d3rlpy") | {"actions": "d3rlpy-minmax"}
    for name, normalizer in export.normalizers(fields, defaults).items():
        field, formula = fields[name], PRESETS[normalizer.preset].formula
        shift, scale = export.shift_and_scale(normalizer, field)
        # d3rlpy's one action scaler is min_max, and any shift and scale can be written as that.
        if name == "actions" or (name == "observations" and formula.maps_a_range):
            params = _unit_bounds(field, shift, scale)
        elif normalizer.preset == "d3rlpy-minmax":
            # Unlike the others, its scaler for rewards maps onto [0, 1].
            params = {"minimum": shift, "maximum": shift + scale}
        elif field.has("std") and (field.std + formula.eps == scale).all():
            params = {"mean": shift, "std": np.broadcast_to(field.std, scale.shape), "eps": formula.eps}
        else:
            params = {"mean": shift, "std": scale, "eps": 0.0}
        if name == "rewards":
            if shift.size != 1:
                raise UsageError(f"d3rlpy's rewards are single numbers, and these have shape {shift.shape}.")
            params = {key: np.asarray(value).item() for key, value in params.items()}
        kind = "standard" if "mean" in params else "min_max"
        document[f"{_D3RLPY[name]}_scaler"] = {"type": kind, "params": params}
    return json_bytes(document)


def _is_scaled(export: Export, name: str) -> bool:
    """Return whether d3rlpy gets a scaler. Discrete actions get none, nor do rewards without a preset."""
    field = main_field(export.stats, _D3RLPY[name])
    if name == "rewards":
        return any(is_singled_out(export.formula, text) for text in (name, field or name))
    return name != "actions" or not field or (export.stats[field].dtype or "float").startswith("float")


def _unit_bounds(field: FieldStats, shift: Floats, scale: Floats) -> Json:
    """Return what maps to -1 and 1. They differ in a constant column too, where d3rlpy's fit gives NaN."""
    bounds = {"minimum": shift - scale, "maximum": shift + scale}
    rounding = np.spacing(abs(shift) + abs(scale))
    for key, rounded in bounds.items():
        exact = field.values.get(key[:3], rounded)
        bounds[key] = np.where(abs(exact - rounded) <= 4 * rounding, exact, rounded)
    return bounds


def _read_d3rlpy(document: Json, name: str | None) -> Imported:
    # The params.json of a training run nests the config.
    config, found = document["config"]["params"] if "config" in document else document, Imported()
    for field, role in _D3RLPY.items():
        scaler = config.get(f"{role}_scaler", {"type": "none"})
        kind, params, formula = scaler["type"], scaler.get("params", {}), dict[str, Any]()
        if kind == "standard":
            entry, preset = {"mean": params["mean"], "std": params["std"]}, "d3rlpy"
            formula |= {"eps": check_part("eps", params["eps"])} if params.get("eps", _EPS) != _EPS else {}
        elif kind == "min_max":
            entry, preset = {"min": params["minimum"], "max": params["maximum"]}, "d3rlpy-minmax"
        else:
            if kind != "none":
                log.warning("the %s scaler is left out, since its type %r holds no statistics", role, kind)
            continue
        if params.get("multiplier", 1) != 1:
            formula["multiply"] = check_part("multiply", params["multiplier"])
        found.add(read_field(field, entry, role), preset=preset, **formula)
    return found


class _PortableArray:
    """Unpickles as `numpy.array(list)`. NumPy 2's own pickles name modules that ACT's NumPy 1 lacks."""

    def __init__(self, values: Floats, name: str) -> None:
        self.values = narrowed(values, np.dtype(np.float32), name).tolist()

    def __reduce__(self) -> tuple[Any, ...]:
        return np.array, (self.values, "float32")


def _write_act(export: Export) -> bytes:
    """Return dataset_stats.pkl: a pickled dict of float32 means and floored stds."""
    fields, document = export.slots(_ACT), dict[str, _PortableArray]()
    for name, normalizer in export.normalizers(fields, dict.fromkeys(fields, "act")).items():
        vector(fields[name], "mean")  # This refuses rows of several axes, and columns without values.
        mean, std = export.shift_and_scale(normalizer, fields[name])
        document |= {f"{name}_mean": _PortableArray(mean, name), f"{name}_std": _PortableArray(std, name)}
    return pickle.dumps(document, protocol=4)


def _write_npz(export: Export) -> bytes:
    """Return arrays for `np.clip((x - z["FIELD/shift"]) / z["FIELD/divisor"], *z["FIELD/clip"])`."""
    fields, arrays, file = export.renamed(), dict[str, Any](), io.BytesIO()
    for name, normalizer in export.normalizers(fields, dict.fromkeys(fields, DEFAULT_PRESET)).items():
        arrays[f"{name}/shift"] = folded_shift(normalizer)
        arrays[f"{name}/divisor"] = normalizer.divisor
        arrays[f"{name}/clip"] = np.array([normalizer.low, normalizer.high])
        if derivation := export.derivation(name):
            arrays[f"{name}/derived"] = np.array(derivation)
    np.savez(file, **arrays)
    return file.getvalue()


def _write_csv(export: Export) -> bytes:
    """Return a table with one line for each column of each field."""
    fields, text = export.renamed(), io.StringIO()
    export.refuse_formula(fields)
    levels = sorted({level for field in fields.values() for level in field.quantiles})
    heads = ["field", "column", *STATISTICS, *(f"q{level}" for level in levels)]
    heads += ["name"] * any(field.names for field in fields.values())
    table = csv.DictWriter(text, heads + ["derived"] * any(map(export.derivation, fields)), "", "ignore")
    table.writeheader()
    for name, field in fields.items():
        arrays = {**field.values, **{f"q{level}": array for level, array in field.quantiles.items()}}
        shared = {"field": _as_text(name), "derived": export.derivation(name)}
        for column in range(math.prod(field.shape)):
            line = {key: x.item(column) for key, x in arrays.items() if not math.isnan(x.item(column))}
            table.writerow(shared | line | {"column": column, "name": _as_text(column_name(field, column))})
    return text.getvalue().encode()


def _as_text(name: str) -> str:
    """Return a name as a cell that a spreadsheet does not run as a formula, nor a terminal as a command."""
    is_risky = name[:1].isspace() or name.startswith(("=", "+", "-", "@", "'"))
    # CSV quotes tabs and line breaks, and a terminal takes no orders from them.
    return "'" * is_risky + "\t".join(printable(part, lines=True) for part in name.split("\t"))


class TrainerFormat(NamedTuple):
    write: Callable[[Export], bytes]
    read: Any = None
    """For the formats in `READABLE`, it takes a parsed document and `--name`, and returns `Imported`."""
    options: tuple[str, ...] = ("actions",)
    """The options of `export` that it takes."""


FORMATS = {
    "lerobot": TrainerFormat(lerobot.write, lerobot.read, ("actions", "base")),
    "openpi": TrainerFormat(_write_openpi, _read_openpi),
    "groot": TrainerFormat(groot.write, groot.read, ("actions", "name", "state-key")),
    "openvla": TrainerFormat(_write_openvla, partial(_read_octo, preset="openvla"), ("actions", "name")),
    "octo": TrainerFormat(_write_octo, _read_octo, ("actions", "name")),
    "robomimic": TrainerFormat(_write_robomimic, _read_robomimic),
    "d3rlpy": TrainerFormat(_write_d3rlpy, _read_d3rlpy),
    "act": TrainerFormat(_write_act),
    "npz": TrainerFormat(_write_npz),
    "csv": TrainerFormat(_write_csv),
}


def trainer_format(name: str) -> TrainerFormat:
    if name not in FORMATS:
        raise UsageError(f"there is no format {name!r}. {suggest(name, FORMATS)}")
    return FORMATS[name]
