"""Which file, and which seconds of it, show each episode of a LeRobot dataset."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rlstats.aliases import Floats, Json
from rlstats.files.documents import metadata_json
from rlstats.files.location import Location
from rlstats.storage.footage import Clip, Footage
from rlstats.storage.tables.lerobot_metadata import Contents, Info, episode_tables, listed_numbers

DEPTH_CODES = 1 << 12
_DEPTH_DEFAULTS = {"depth_min": 0.01, "depth_max": 10.0, "shift": 3.5, "use_log": True}


def read_footage(
    root: Location,
    info: Info,
    contents: Contents,
    camera: str,
    owner: Hashable,
    read_timestamps: Callable[[int, int], NDArray[Any]] | None,
) -> Footage:
    """`read_timestamps` gives rows of the column `timestamp`. Without one, rows are 1 / fps apart."""
    with metadata_json(root.child("meta/info.json")) as document:
        template, feature, fps = document["video_path"], document["features"][camera], float(document["fps"])
        if not 0 < fps < math.inf:
            raise ValueError(f"fps is {fps}")

        def file(**numbers: int) -> Location:
            return root.child(template.format(video_key=camera, **numbers))

        def timestamps(rows: range) -> Floats:
            if read_timestamps is None:
                return np.arange(len(rows), dtype=np.float64) / fps
            return read_timestamps(rows.start, rows.stop).astype(np.float64).ravel()

        if info.version == 2:
            files = (
                file(episode_chunk=number // info.chunk_size, episode_index=number)
                for number in contents.episode_ids.tolist()
            )
            clips = [Clip(location, 0.0, math.inf, math.inf) for location in files]
        else:
            tables = episode_tables(root, owner)
            order = listed_numbers(tables, "episode_index").argsort(kind="stable")
            places = [
                listed_numbers(tables, f"videos/{camera}/{name}", float)[order].tolist()
                for name in ("chunk_index", "file_index", "from_timestamp", "to_timestamp")
            ]
            clips = _limited(
                [
                    Clip(file(chunk_index=int(chunk), file_index=int(number)), start, stop, math.inf)
                    for chunk, number, start, stop in zip(*places, strict=True)
                ]
            )
        return Footage(clips, contents.episode_ends, 1 / fps, timestamps, _depths(feature))


def _limited(clips: list[Clip]) -> list[Clip]:
    """Limit each clip by the next one in its file. LeRobot ignores `to_timestamp`, so that may be stale."""
    limited, following = list(clips), dict[Location, float]()
    for number, clip in sorted(enumerate(clips), key=lambda numbered: -numbered[1].start):
        limited[number] = clip._replace(limit=max(following.get(clip.location, math.inf), clip.stop))
        following[clip.location] = clip.start
    return limited


def _depths(feature: Json) -> Floats | None:
    """Return the inverse of LeRobot's quantization in the camera's unit, or None for a colour camera."""
    details, older = feature.get("info") or {}, feature.get("video_info")
    marks = [details.get("is_depth_map"), details.get("video.is_depth_map")]
    if not any(marks) and not (isinstance(older, dict) and older.get("video.is_depth_map")):
        return None
    low, high, shift, is_logarithmic = (
        usual if (given := details.get(f"video.{name}")) is None else given
        for name, usual in _DEPTH_DEFAULTS.items()
    )
    spacing = np.geomspace if is_logarithmic else np.linspace
    metres: Floats = spacing(low + shift, high + shift, DEPTH_CODES) - shift
    return metres if details.get("depth_unit") == "m" else metres * 1000
