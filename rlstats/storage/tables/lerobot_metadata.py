"""What a LeRobot dataset's meta/ folder says: its features, its episodes, and the files that hold them."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rlstats.aliases import Ints, Shape
from rlstats.errors import RlstatsError, some
from rlstats.files.documents import interpreting, metadata_json, read_json_lines
from rlstats.files.location import Location
from rlstats.storage.discovery import natural_key
from rlstats.storage.tables.columns import Column
from rlstats.storage.tables.store import disagreement
from rlstats.storage.tables.table_files import ParquetFile


class Feature(NamedTuple):
    dtype: str
    """NumPy's name, or image, video, string, ..."""
    shape: Shape


class Info(NamedTuple):
    version: int
    features: dict[str, Feature]
    episodes: int
    frames: int
    data_path: str
    """A template."""
    chunk_size: int


class Contents(NamedTuple):
    episode_ids: Ints
    episode_ends: Ints
    files: list[Location]
    file_rows: list[int]


def read_info(root: Location) -> Info:
    path = root.child("meta/info.json")
    with metadata_json(path) as info:
        version = int(info["codebase_version"].lstrip("v").partition(".")[0])
        if version not in (2, 3):
            remedy = "Convert it with LeRobot's own scripts." if version < 2 else "Upgrade rlstats."
            raise RlstatsError(
                f"{path} is of format {info['codebase_version']}, and rlstats reads v2 and v3. {remedy}"
            )
        features = {
            name: Feature(str(feature["dtype"]), tuple(map(int, feature.get("shape") or ())))
            for name, feature in info["features"].items()
        }
        totals = int(info["total_episodes"]), int(info["total_frames"])
        numbers = ("episode_chunk", "episode_index") if version == 2 else ("chunk_index", "file_index")
        info["data_path"].format(**dict.fromkeys(numbers, 0))  # A bad template is damage to this file.
        return Info(version, features, *totals, info["data_path"], max(1, int(info.get("chunks_size", 1000))))


def read_contents(root: Location, info: Info, owner: Hashable) -> Contents:
    if not info.episodes:
        raise RlstatsError(f"{root} holds no episodes, according to its meta/info.json. Check the path.")
    contents = _one_file_an_episode(root, info) if info.version == 2 else _shared_files(root, info, owner)
    for found, said, what in (
        (len(contents.episode_ids), info.episodes, "episodes"),
        (int(contents.episode_ends[-1]) if len(contents.episode_ends) else 0, info.frames, "frames"),
    ):
        if found != said:
            raise disagreement(
                root, f"{found:,} {what} in its list of episodes", f"meta/info.json says {said:,}"
            )
    ids = contents.episode_ids
    if len(twice := ids[1:][ids[1:] == ids[:-1]]):
        raise RlstatsError(f"{root} lists episode {twice[0]} twice in meta/. Correct the list of episodes.")
    return contents


def _one_file_an_episode(root: Location, info: Info) -> Contents:
    path = root.child("meta/episodes.jsonl")
    with interpreting(path):
        entries = read_json_lines(path)
        listed = sorted((int(entry["episode_index"]), int(entry["length"])) for entry in entries)
        if any(length < 0 for _, length in listed):
            raise ValueError("a length is negative")
    files = [
        root.child(info.data_path.format(episode_chunk=number // info.chunk_size, episode_index=number))
        for number, _ in listed
    ]
    present = _parquet_files(root.child("data"))
    _refuse_missing(root, files, present)
    if unlisted := sorted(set(present) - set(files), key=str):
        raise disagreement(
            root, some(_relative(root, unlisted), 3), "meta/episodes.jsonl has no such episode"
        )
    ids, lengths = np.array(listed, np.int64).reshape(-1, 2).T
    return Contents(ids, np.cumsum(lengths), files, lengths.tolist())


def _shared_files(root: Location, info: Info, owner: Hashable) -> Contents:
    """Like LeRobot's loader, this takes the data files in order, wherever meta/ says that an episode is."""
    tables = episode_tables(root, owner)
    ids, lengths = listed_numbers(tables, "episode_index"), listed_numbers(tables, "length")
    files = _parquet_files(root.child("data"))
    rows = [ParquetFile(path, owner).outline()[1] for path in files]
    if sum(rows) != lengths.sum() or (lengths < 0).any():
        places = zip(
            listed_numbers(tables, "data/chunk_index"), listed_numbers(tables, "data/file_index"), strict=True
        )
        named = [root.child(info.data_path.format(chunk_index=c, file_index=f)) for c, f in set(places)]
        _refuse_missing(root, named, files)
        raise disagreement(root, f"{sum(rows):,} frames in data/", f"meta/episodes/ lists {lengths.sum():,}")
    order = np.argsort(ids, kind="stable")
    return Contents(ids[order], np.cumsum(lengths[order]), files, rows)


def episode_tables(root: Location, owner: Hashable) -> list[ParquetFile]:
    tables = [ParquetFile(path, owner) for path in _parquet_files(root.child("meta/episodes"))]
    if not tables:
        raise RlstatsError(f"{root} has no list of episodes in meta/episodes/. Download the dataset again.")
    return tables


def listed_numbers(tables: list[ParquetFile], name: str, dtype: type = np.int64) -> NDArray[Any]:
    parts = []
    for table in tables:
        schema, rows = table.outline()
        if name not in schema.names:
            raise RlstatsError(f"{table.path} is damaged (it lacks {name!r}). Restore it from a good copy.")
        values: NDArray[Any] = np.empty(rows, dtype)
        # pandas turns integers into floats when it joins tables with gaps.
        table.read(Column((name,), (), np.dtype(np.float64)), 0, values, rows)
        parts.append(values)
    return np.concatenate(parts)


def _parquet_files(folder: Location) -> list[Location]:
    found = []
    for name, is_folder in sorted(folder.entries(), key=lambda entry: natural_key(entry.name)):
        if name.startswith("."):
            continue
        if name.endswith(".parquet"):
            found.append(folder.child(name))
        elif is_folder:
            found += _parquet_files(folder.child(name))
    return found


def _refuse_missing(root: Location, named: list[Location], present: list[Location]) -> None:
    if missing := sorted((path for path in set(named) - set(present) if not path.stat()), key=str):
        raise RlstatsError(
            f"{root} lacks {some(_relative(root, missing), 3)}, which its metadata lists. Download all "
            "of data/ again; videos are not needed."
        )


def _relative(root: Location, paths: list[Location]) -> list[str]:
    return [path.path_below(root) or str(path) for path in paths]
