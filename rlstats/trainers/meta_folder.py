"""The meta/ folder of a LeRobot dataset, and the entries that LeRobot's and GR00T's files there share."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from rlstats.aliases import Json
from rlstats.errors import RlstatsError, io_errors
from rlstats.files.documents import read_json
from rlstats.files.location import Location
from rlstats.files.places import locate
from rlstats.formats.stats import DAMAGE
from rlstats.pairing import in_order, listed_names
from rlstats.selectors import matches
from rlstats.stats.field import FieldStats
from rlstats.stats.naming import Names, matched_names
from rlstats.trainers.export import Export, Fields, statistic
from rlstats.trainers.fields import row_shape
from rlstats.trainers.imported import read_field

INFO, WHOLE, BY_EPISODE, RELATIVE = "info.json", "stats.json", "episodes_stats.jsonl", "relative_stats.json"
FINGERPRINTS = "__fingerprints__"
"""GR00T's key beside the entries."""
MOMENTS = ("min", "max", "mean", "std")
# Trainers compute their statistics in float32, so equal data agrees only to this share of its range.
_SAME_SHARE = 1e-3


def holds(folder: Location, name: str) -> bool:
    with io_errors(f"read {folder}"):
        return folder.is_folder() and folder.child(name).stat() is not None


def meta_folders(export: Export) -> list[Location | None]:
    """Return the folder that the output lies in, or else that of each source, or None where it has none."""
    if holds(export.output.parent, INFO):
        return [export.output.parent]
    folders = (locate(source.path).child("meta") for source in export.stats.sources)
    return [folder if holds(folder, INFO) else None for folder in dict.fromkeys(folders)]


def is_statistics_file(file: Location, trainer: str) -> bool:
    """Tell by its name and place whether a file is a dataset's statistics, even if only a placeholder."""
    names = {"lerobot": (WHOLE, BY_EPISODE), "groot": (WHOLE, RELATIVE)}.get(trainer, ())
    return file.name in names and holds(file.parent, INFO)


def read_statistics(file: Location) -> Any:
    """Return the document, or an empty one for a placeholder: a blank file, `null` or `[]`."""
    state = file.stat()
    is_blank = state and state.size < 16 and not file.read_bytes().strip()
    return {} if is_blank else read_json(file) or {}


def takes_fingerprints(meta: Location) -> bool:
    """Return whether GR00T reads this dataset. Its key crashes the LeRobot that reads later versions."""
    with reading(meta.child(INFO), "a dataset's version"):
        return str(read_json(meta.child(INFO)).get("codebase_version", "v2")).startswith(("v2", "v1"))


@contextlib.contextmanager
def reading(file: object, what: str = "LeRobot statistics") -> Iterator[None]:
    """Report the errors that a damaged document causes as a fault of its file."""
    try:
        yield
    except RlstatsError:
        raise
    except DAMAGE as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else str(error)
        raise RlstatsError(f"{file} does not hold {what} ({cause}). Restore it from a good copy.") from None


def target_names(export: Export) -> tuple[str, dict[str, Names]]:
    """Return the dataset that the output or `--base` lies in, and the names of its features' columns.

    There are none if the statistics were fitted on that dataset alone, and so have its order already.
    """
    meta = next((f.parent for f in (export.output, export.base) if f and holds(f.parent, INFO)), None)
    root = meta and meta.resolved().parent
    if not meta or not root or {locate(source.path).resolved() for source in export.stats.sources} == {root}:
        return "", {}
    with reading(meta.child(INFO), "a dataset's features"):
        features = read_json(meta.child(INFO)).get("features", {})
        names = {feature: listed_names(one.get("names")) for feature, one in features.items()}
    # The names that `inspect --column-names --save` states take the place of the dataset's own.
    if root.local and holds(root.parent, saved := f"{root.name}.rlstats.json"):
        with reading(root.parent.child(saved), "a description"):
            for pattern, stated in read_json(root.parent.child(saved)).get("fields", {}).items():
                names |= {
                    f: stated["columns"] for f in names if stated.get("columns") and matches(f, pattern)
                }
    return str(root), {feature: tuple(map(str, own)) for feature, own in names.items()}


def in_target_order(export: Export, fields: Fields, target: tuple[str, dict[str, Names]]) -> Fields:
    """Return the entries with their columns in the order of `target_names`. Other names are an error."""
    dataset, names = target
    for name, field in fields.items():
        if len(field.names or ()) == len(names.get(name) or ()):
            matched_names(name, {export.stats.label: field.names, dataset: names.get(name)})
    return in_order(replace(export.stats, fields=dict(fields), groups={}), names).fields


def entries_of(document: Json) -> Json:
    return {name: one for name, one in document.items() if name != FINGERPRINTS and one not in ({}, None)}


def checked_entry(entry: Json) -> Json:
    for key, values in entry.items():
        if not np.isfinite(np.array(values, np.float64)).all():
            raise ValueError(f"a {key} is not finite")
    return entry


def feature_entry(field: FieldStats, keys: Iterable[str]) -> Json:
    """Return some statistics of a feature, each shaped like a row, and their count."""
    entry: Json = {key: np.broadcast_to(statistic(field, key), row_shape(field) or 1) for key in keys}
    return entry if field.rows is None else entry | {"count": [field.rows]}


def updated(document: Json, entries: Json, file: object) -> Json:
    """Return a dataset's own document with these entries in it. The entries that stay must be sound."""
    with reading(file, "statistics"):
        for name in entries_of(document).keys() - entries.keys():
            checked_entry(document[name])
    return document | {name: _with_earlier(entry, document.get(name, {})) for name, entry in entries.items()}


def _with_earlier(entry: Json, earlier: Json) -> Json:
    """Add the statistics that only the earlier entry has, if it describes the same values."""
    with contextlib.suppress(*DAMAGE):
        extra = checked_entry({key: values for key, values in earlier.items() if key not in entry})
        margin = _SAME_SHARE * (np.asarray(entry["max"]) - entry["min"]) + _SAME_SHARE**2 * abs(entry["mean"])
        pairs = [(entry[key], np.array(earlier[key])) for key in MOMENTS]
        is_close = all(new.shape == old.shape and (abs(new - old) <= margin).all() for new, old in pairs)
        if is_close and earlier.get("count") in (None, entry.get("count")):
            return entry | extra
    return entry


def read_feature(feature: str, entry: Json) -> FieldStats:
    # The extremes of a flag are stored as true and false.
    entry = {key: np.array(values, np.float64).tolist() for key, values in entry.items()}
    if np.shape(entry["mean"])[1:] == (1, 1):
        # An image's count is that of the sampled frames, and not of the pixels.
        return read_field(feature, entry, "observation", per="channel")
    role = "observation" if feature.startswith("observation.") else "action" if feature == "action" else None
    count = int(np.array(entry["count"]).item()) if "count" in entry else None
    return read_field(feature, entry, role, count)
