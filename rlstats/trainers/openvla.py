"""OpenVLA's dataset_statistics.json: one record under each dataset's name, with q01, q99 and a mask."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

import numpy as np

from rlstats.aliases import Json
from rlstats.errors import UsageError
from rlstats.files.places import unpinned
from rlstats.selectors import without_version
from rlstats.trainers.export import Export, json_bytes
from rlstats.trainers.imported import Imported
from rlstats.trainers.octo_record import read_record, write_record

OPTIONS = ("actions", "name")


def write(export: Export) -> bytes:
    stats = export.stats
    if stats.groups and not export.name:
        parts = {
            name: replace(export, stats=stats.group(name), written={}, sources={}) for name in stats.groups
        }
    else:
        paths = [without_version(unpinned(source.path)) for source in stats.sources]
        usual = Path(paths[0]).stem if len(paths) == 1 else "dataset"
        parts = {export.name or stats.selection.get("group") or usual: export}
    document = {name: _record(part) for name, part in parts.items()}
    export.written = {
        f"{name}/{entry}": source for name, part in parts.items() for entry, source in part.written.items()
    }
    return json_bytes(document)


def _record(export: Export) -> Json:
    record = write_record(export, {"q01": 0.01, "q99": 0.99})
    width = len(record["action"]["mean"])
    if "mask" not in record["action"]:
        raise UsageError(
            "OpenVLA leaves the gripper unnormalized, and the statistics cannot tell which column that is. "
            f"Name the action columns to normalize: --columns 0:{width - 1 or 1} if the gripper is the last, "
            f"or --columns 0:{width} for all."
        )
    # Its training code looks proprio up even where there is none, and stores zeros then.
    record.setdefault("proprio", {key: np.zeros(width) for key in record["action"] if key != "mask"})
    return record


def read(document: Json, name: str | None) -> Imported:
    return read_record(document, name, "openvla")
