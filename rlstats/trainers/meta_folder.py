"""The meta/ folder of the LeRobot dataset that an export is for, and the entries that its files share."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from rlstats.aliases import Json
from rlstats.errors import RlstatsError, io_errors
from rlstats.files.documents import read_json
from rlstats.files.location import Location
from rlstats.files.places import locate
from rlstats.formats.stats import DAMAGE
from rlstats.stats.field import FieldStats
from rlstats.trainers.export import Export
from rlstats.trainers.imported import read_field

FINGERPRINTS = "__fingerprints__"
"""GR00T's key beside the entries."""
# Trainers compute their statistics in float32, so equal data agrees only to this share of its range.
_SAME_SHARE = 1e-3
_STATISTICS_FILES = {
    "lerobot": ("stats.json", "episodes_stats.jsonl"),
    "groot": ("stats.json", "relative_stats.json"),
}


def meta_folders(export: Export) -> list[Location | None]:
    """The one that the output lies in, or else each source's. None for a source that has none."""
    beside = export.output.parent
    if holds(beside, "info.json"):
        return [beside]
    folders = (locate(source.path).child("meta") for source in export.stats.sources)
    return [folder if holds(folder, "info.json") else None for folder in dict.fromkeys(folders)]


def holds(folder: Location, name: str) -> bool:
    with io_errors(f"read {folder}"):
        return folder.is_folder() and folder.child(name).stat() is not None


def is_statistics_file(file: Location, trainer: str) -> bool:
    """Tell by its name and place whether a file is a dataset's statistics, be it only a placeholder."""
    return file.name in _STATISTICS_FILES.get(trainer, ()) and holds(file.parent, "info.json")


def read_statistics(file: Location) -> Any:
    """Return the document, or an empty one for a placeholder: a blank file, `null` or `[]`."""
    state = file.stat()
    is_blank = state and state.size < 16 and not file.read_bytes().strip()
    return {} if is_blank else read_json(file) or {}


def takes_fingerprints(meta: Location) -> bool:
    """GR00T reads datasets of version 2 only, and its key crashes the LeRobot that reads later ones."""
    with reading(meta.child("info.json"), "a dataset's version"):
        return str(read_json(meta.child("info.json")).get("codebase_version", "v2")).startswith(("v2", "v1"))


@contextlib.contextmanager
def reading(file: object, what: str) -> Iterator[None]:
    try:
        yield
    except RlstatsError:
        raise
    except DAMAGE as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else str(error)
        raise RlstatsError(f"{file} does not hold {what} ({cause}). Restore it from a good copy.") from None


def entries_of(document: Json) -> Json:
    return {
        name: entry for name, entry in document.items() if name != FINGERPRINTS and entry not in ({}, None)
    }


def checked_entry(entry: Json) -> Json:
    for key, values in entry.items():
        if not np.isfinite(np.array(values, np.float64)).all():
            raise ValueError(f"a {key} is not finite")
    return entry


def quantiles_of(field: FieldStats) -> dict[str, float]:
    """Return the levels that LeRobot has a name for, such as `q01`, by that name."""
    return {f"q{n:02d}": n / 100 for n in range(100) if n / 100 in field.quantiles}


def with_earlier(entry: Json, earlier: Json) -> Json:
    """Add the statistics that only the earlier entry has, if it describes the same values."""
    with contextlib.suppress(*DAMAGE):
        extra = checked_entry({key: values for key, values in earlier.items() if key not in entry})
        margin = _SAME_SHARE * (np.asarray(entry["max"]) - entry["min"]) + _SAME_SHARE**2 * abs(entry["mean"])
        if earlier.get("count") in (None, entry.get("count")) and all(
            np.shape(earlier[key]) == np.shape(entry[key])
            and (abs(entry[key] - earlier[key]) <= margin).all()
            for key in ("min", "max", "mean", "std")
        ):
            return entry | extra
    return entry


def read_feature(feature: str, entry: Json) -> FieldStats:
    # The extremes of a flag are stored as true and false.
    entry = {key: np.array(values, np.float64).tolist() for key, values in entry.items()}
    if np.shape(entry["mean"])[1:] == (1, 1):
        # Its count is of sampled frames, which is not the count of the pixels.
        return read_field(feature, entry, "observation", per="channel")
    role = "observation" if feature.startswith("observation.") else "action" if feature == "action" else None
    return read_field(
        feature, entry, role, int(np.array(entry["count"]).item()) if "count" in entry else None
    )
