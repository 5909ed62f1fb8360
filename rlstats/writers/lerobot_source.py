"""What a LeRobot dataset's folder `meta` holds beside the facts that every reader needs."""

from __future__ import annotations

import contextlib
import io
import json
import re
from collections.abc import Iterator

from rlstats.aliases import Json
from rlstats.copying.placement import USUAL_COLUMNS
from rlstats.datasets.names import MODALITIES
from rlstats.errors import RlstatsError
from rlstats.files.location import Location
from rlstats.files.places import read_json, read_json_lines, reporting_damage
from rlstats.writers.recording import Recording

MODALITY, EPISODE_COLUMNS = "lerobot_modality", "lerobot_episode"
"""The attributes that hold, as JSON, meta/modality.json and an episode's unusual columns in meta/episodes."""
COUNTS = "rlstats_pixels.jsonl"
"""The file in `meta` that has a line for each measured clip, with how often each of its values occurs."""
_WRITTEN_ANEW = re.compile(
    r"codebase_version|total_\w+|\w+_size(_in_mb)?|fps|splits|(data|video)_path|features|storage_format"
)
_USUAL_FILES = re.compile(
    r"\..*|episodes|(info|modality|tasks|episodes|rlstats\w*|\w*stats\w*)\.(jsonl?|parquet)"
)
_USUAL_KEYS = MODALITIES | {"video": "observation.images.{}", "annotation": "annotation.{}"}


def modality_key(kind: str, name: str, group: Json) -> str:
    """Return the feature that a group of GR00T's modality.json stands for, or "" if its kind is unknown."""
    return str(group.get("original_key") or _USUAL_KEYS.get(kind, "").format(name))


def lerobot_extras(recording: Recording, root: Location, info: Json, by_episode: list[Json]) -> Json:
    """Return the dataset's attributes, and add those of each episode to `by_episode`."""
    found = {
        key: value for key, value in info.items() if value is not None and not _WRITTEN_ANEW.fullmatch(key)
    }
    for name, _ in root.child("meta").entries():
        if name == "modality.json":
            found[MODALITY] = json.dumps(read_json(root.child("meta/modality.json")))
        elif not _USUAL_FILES.fullmatch(name):
            recording.losses.append(
                f"{root}/meta/{name}: rlstats does not know whether it holds for the copy."
            )
    rows = _episode_rows(root, "episodes.jsonl", re.compile(f"(?!({USUAL_COLUMNS.pattern})$)"))
    for entry, row in zip(by_episode, rows, strict=False):
        if unusual := {key: value for key, value in row.items() if not USUAL_COLUMNS.fullmatch(key)}:
            entry.setdefault("attributes", {})[EPISODE_COLUMNS] = json.dumps(unusual, default=str)
    return found


def stored_statistics(root: Location, feature: str) -> list[Json]:
    """Return the statistics that the dataset keeps of a feature for each episode, in order, if it has any."""
    prefix = f"stats/{feature}/"
    return [
        row.get("stats", {}).get(feature)
        or {k.removeprefix(prefix): v for k, v in row.items() if k.startswith(prefix)}
        for row in _episode_rows(root, "episodes_stats.jsonl", re.compile(re.escape(prefix)))
    ]


def stored_counts(root: Location) -> dict[str, str]:
    """Return the packed counts by the identity of their clip. Without them, a clip is measured again."""
    with contextlib.suppress(RlstatsError, OSError, KeyError, TypeError):
        return {line["clip"]: line["counts"] for line in read_json_lines(root.child(f"meta/{COUNTS}"))}
    return {}


def _episode_rows(root: Location, lines: str, columns: re.Pattern[str]) -> list[Json]:
    """Return each episode's line in a file of version 2, or else its matching columns of meta/episodes."""
    import pyarrow.parquet as pq

    with reporting_damage(root.child("meta")):
        file = root.child(f"meta/{lines}")
        rows = read_json_lines(file) if file.stat() else []
        for file in () if rows else _tables(root.child("meta/episodes")):
            table = pq.ParquetFile(io.BytesIO(file.read_bytes()))
            wanted = [
                name for name in table.schema_arrow.names if columns.match(name) or name == "episode_index"
            ]
            rows += table.read(wanted, use_threads=False).to_pylist()
        return sorted(rows, key=lambda row: row.get("episode_index", 0))


def _tables(folder: Location) -> Iterator[Location]:
    for name, is_folder in folder.entries():
        if is_folder:
            yield from _tables(folder.child(name))
        elif name.endswith(".parquet") and not name.startswith("."):
            yield folder.child(name)
