"""LeRobot's meta/stats.json: {feature: {min, max, mean, std, count, q01, ...}}."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import numpy as np

from rlstats.aliases import Json
from rlstats.errors import RlstatsError, io_errors, log
from rlstats.formats import jsonfile
from rlstats.formats.field_json import numbers
from rlstats.formats.stats import DAMAGE, Stats
from rlstats.stats.field import FieldStats
from rlstats.trainers.export import Export, json_bytes, statistic, warn_without_quantiles
from rlstats.trainers.fields import is_image, main_field, row_shape
from rlstats.trainers.imported import Imported, read_field

OPTIONS = ("actions", "base")
_LEVELS = {"q01": 0.01, "q10": 0.1, "q50": 0.5, "q90": 0.9, "q99": 0.99}


def write(export: Export) -> bytes:
    kept = _existing(export)
    fields = export.renamed(_features(export.stats, kept))
    export.refuse_formula(fields)
    warn_without_quantiles(
        fields, "policies that normalize by quantiles, such as pi0.5, will refuse this file"
    )
    export.written |= {name: "kept from the dataset" for name in kept if name not in fields}
    return json_bytes(kept | {name: _entry(field) for name, field in fields.items()})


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


def _entry(field: FieldStats) -> Json:
    keys: dict[str, str | float] = {key: key for key in ("min", "max", "mean", "std")}
    keys |= {key: level for key, level in _LEVELS.items() if level in field.quantiles}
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


def _existing(export: Export) -> Json:
    """The dataset's own statistics. Those of its videos cannot be had in any other way."""
    if export.base:
        files = [export.base]
    else:
        folders = [_meta_folder(Path(source.path)) for source in export.stats.sources]
        if (export.output.parent / "info.json").is_file():
            folders = [export.output.parent]
        elif not all(folders) and _is_lerobot(export.stats.origin.get("layout")):
            raise RlstatsError(
                f"the LeRobot dataset of {export.stats.label} is no longer where it was fitted, so its image "
                "statistics cannot be kept. Pass its meta/stats.json as --base."
            )
        files = [_statistics_file(folder) for folder in dict.fromkeys(folders) if folder]
    documents = [
        document for file in files if file == export.base or file.exists() for document in _load(file)
    ]
    try:
        features = dict.fromkeys(feature for document in documents for feature in document)
        return {name: _pooled([d[name] for d in documents if name in d]) for name in features}
    except DAMAGE as error:
        raise RlstatsError(
            f"{', '.join(map(str, files))} does not hold LeRobot statistics ({error}). Restore it, or pass "
            "another file as --base."
        ) from None


def _meta_folder(source: Path) -> Path | None:
    # A source is the dataset's folder or one of its data/chunk-NNN/ files.
    folders = [parent / "meta" for parent in [source, *source.parents][:4]]
    return next((folder for folder in folders if (folder / "info.json").is_file()), None)


def _statistics_file(meta: Path) -> Path:
    by_episode = meta / "episodes_stats.jsonl"
    if by_episode.exists():
        log.warning("LeRobot's loader for version 2.1 datasets reads %s, and not stats.json", by_episode)
    if not by_episode.exists() and not (meta / "stats.json").exists():
        log.warning("%s has no stats.json, so the export has no statistics for its videos", meta)
    return by_episode if by_episode.exists() and not (meta / "stats.json").exists() else meta / "stats.json"


def _load(path: Path) -> list[Any]:
    if path.suffix != ".jsonl":
        return [jsonfile.read(path)]
    with io_errors(f"read {path}"), path.open("rb") as lines:
        try:
            return [json.loads(line)["stats"] for line in lines if line.strip()]
        except DAMAGE as error:
            raise RlstatsError(f"{path} is damaged ({error}). Restore it.") from None


def _pooled(entries: list[Json]) -> Json:
    """Several episodes' or datasets' entries as one. Quantiles cannot be pooled, and are left out."""
    if len(entries) == 1:
        return {key: _checked(values, key) for key, values in entries[0].items()}
    low, high, mean, std, count = (
        numbers([entry[key] for entry in entries], key) for key in ("min", "max", "mean", "std", "count")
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


def _checked(values: Any, key: str) -> Any:
    if not np.isfinite(np.array(values, np.float64)).all():
        raise ValueError(f"a {key} is not finite")
    return values


def read(document: Json, name: str | None) -> Imported:
    fields = [_field(feature, entry) for feature, entry in document.items()]
    return Imported(fields, {field.name: {"preset": "lerobot"} for field in fields})


def _field(feature: str, entry: Json) -> FieldStats:
    # The extremes of a flag are stored as true and false.
    entry = {key: np.array(values, np.float64).tolist() for key, values in entry.items()}
    if np.shape(entry["mean"])[1:] == (1, 1):
        # Its count is of sampled frames, which is not the count of the pixels.
        return read_field(feature, entry, "observation", per="channel")
    role = "observation" if feature.startswith("observation.") else "action" if feature == "action" else None
    return read_field(
        feature, entry, role, int(np.array(entry["count"]).item()) if "count" in entry else None
    )
