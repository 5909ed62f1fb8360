"""The meta/ folder of the LeRobot dataset that an export is for, and the entries that its files share."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import numpy as np

from rlstats.aliases import Json
from rlstats.errors import RlstatsError, io_errors
from rlstats.files.location import Location
from rlstats.files.places import locate
from rlstats.formats.stats import DAMAGE
from rlstats.stats.field import FieldStats
from rlstats.trainers.export import Export
from rlstats.trainers.imported import read_field

FINGERPRINTS = "__fingerprints__"
"""GR00T's key beside the entries."""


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
    return {name: entry for name, entry in document.items() if name != FINGERPRINTS}


def checked_entry(entry: Json) -> Json:
    for key, values in entry.items():
        if not np.isfinite(np.array(values, np.float64)).all():
            raise ValueError(f"a {key} is not finite")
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
