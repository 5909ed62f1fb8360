"""Which file, and which seconds of it, show each episode of a LeRobot dataset."""

from __future__ import annotations

import math
from collections.abc import Hashable

import numpy as np

from rlstats.aliases import Floats, Json
from rlstats.files.documents import metadata_json
from rlstats.files.location import Location
from rlstats.storage.footage import Clip, Footage
from rlstats.storage.tables.lerobot_metadata import Contents, Info, episode_tables, listed_numbers

DEPTH_CODES = 1 << 12


def read_footage(root: Location, info: Info, contents: Contents, camera: str, owner: Hashable) -> Footage:
    with metadata_json(root.child("meta/info.json")) as document:
        template, details = document["video_path"], document["features"][camera].get("info") or {}

        def file(**numbers: int) -> Location:
            return root.child(template.format(video_key=camera, **numbers))

        if info.version == 2:
            clips = [
                Clip(file(episode_chunk=number // info.chunk_size, episode_index=number), -math.inf, math.inf)
                for number in contents.episode_ids.tolist()
            ]
        else:
            tables, columns = (
                episode_tables(root, owner),
                ("chunk_index", "file_index", "from_timestamp", "to_timestamp"),
            )
            order = listed_numbers(tables, "episode_index").argsort(kind="stable")
            places = [
                listed_numbers(tables, f"videos/{camera}/{name}", float)[order].tolist() for name in columns
            ]
            # The times are sums of rounded durations, so each edge is put between two frames.
            half = 0.5 / float(document["fps"])
            clips = [
                Clip(file(chunk_index=int(chunk), file_index=int(number)), start - half, stop - half)
                for chunk, number, start, stop in zip(*places, strict=True)
            ]
        is_depth = details.get("is_depth_map") or details.get("video.is_depth_map")
        return Footage(clips, contents.episode_ends, _depths(details) if is_depth else None)


def _depths(details: Json) -> Floats:
    """The inverse of LeRobot's quantization, with its defaults, in the unit that the camera recorded."""
    low, high, shift, is_logarithmic = (
        details.get(f"video.{name}", usual)
        for name, usual in {"depth_min": 0.01, "depth_max": 10.0, "shift": 3.5, "use_log": True}.items()
    )
    spacing = np.geomspace if is_logarithmic else np.linspace
    metres: Floats = spacing(low + shift, high + shift, DEPTH_CODES) - shift
    return metres if details.get("depth_unit") == "m" else metres * 1000
