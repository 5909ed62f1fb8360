"""What a LeRobot dataset's meta/ folder says: its features, its episodes, and the files that hold them."""

from __future__ import annotations

import itertools
from collections.abc import Hashable
from pathlib import PurePosixPath
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rlstats.aliases import Ints, Shape
from rlstats.errors import RlstatsError, counted, some
from rlstats.files.documents import interpreting, metadata_json, read_json_lines
from rlstats.files.location import Location
from rlstats.files.waiting import side_by_side, threads_for
from rlstats.storage.discovery import natural_key
from rlstats.storage.tables.columns import TableColumn
from rlstats.storage.tables.store import disagreement
from rlstats.storage.tables.table_files import ParquetFile

# The files of meta/ that say what the data means. The others hold statistics, which an export replaces.
_DESCRIBING = ("info.json", "episodes.jsonl", "tasks.jsonl", "tasks.parquet", "modality.json")


class Feature(NamedTuple):
    dtype: str
    """NumPy's name, or image, video, string, ..."""
    shape: Shape

    @property
    def numeric(self) -> bool:
        return self.dtype.startswith(("float", "int", "uint", "bool"))


class Info(NamedTuple):
    version: int
    features: dict[str, Feature]
    episodes: int
    frames: int
    data_path: str
    """A template."""
    chunk_size: int
    video_path: str
    """A template, or empty."""


class Contents(NamedTuple):
    episode_ids: Ints
    episode_ends: Ints
    files: list[Location]
    file_rows: list[int]
    absent: frozenset[Location] = frozenset()
    """Files that were not downloaded. That is a fault only for whoever reads their rows."""


def read_info(root: Location) -> Info:
    path = root.child("meta/info.json")
    with metadata_json(path) as info:
        version = int(info["codebase_version"].lstrip("v").partition(".")[0])
        if version not in (2, 3):
            remedy = "Convert it with LeRobot's own scripts." if version < 2 else "Upgrade rlstats."
            raise RlstatsError(
                f"{path} is of format {info['codebase_version']}, and rlstats reads v2 and v3. {remedy}"
            )
        if (storage := info.get("storage_format") or "lerobot") != "lerobot":
            raise RlstatsError(
                f"{root} keeps its frames in the storage format {storage!r}, and rlstats reads LeRobot "
                "datasets only from parquet files. Name the parquet dataset that it was converted from."
            )
        features = {
            name: Feature(str(feature["dtype"]), tuple(map(int, feature.get("shape") or ())))
            for name, feature in info["features"].items()
        }
        totals = int(info["total_episodes"]), int(info["total_frames"])
        numbers = ("episode_chunk", "episode_index") if version == 2 else ("chunk_index", "file_index")
        info["data_path"].format(**dict.fromkeys(numbers, 0))  # A bad template is damage to this file.
        chunk_size = max(1, int(info.get("chunks_size", 1000)))
        return Info(version, features, *totals, info["data_path"], chunk_size, info.get("video_path") or "")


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
    present = _files_below(root.child("data"))
    absent = _absent(root, info, files, present)
    if unlisted := sorted(set(present) - set(files), key=str):
        raise disagreement(
            root, some(_relative(root, unlisted), 3), "meta/episodes.jsonl has no such episode"
        )
    ids, lengths = np.array(listed, np.int64).reshape(-1, 2).T
    return Contents(ids, np.cumsum(lengths), files, lengths.tolist(), absent)


def _shared_files(root: Location, info: Info, owner: Hashable) -> Contents:
    """Like LeRobot's loader, this takes the data files in order, wherever meta/ says that an episode is."""
    tables = episode_tables(root, owner)
    ids, lengths = listed_numbers(tables, "episode_index"), listed_numbers(tables, "length")
    files = _files_below(root.child("data"))
    rows = side_by_side(lambda path: ParquetFile(path, owner).outline()[1], files, threads_for(root))
    order = np.argsort(ids, kind="stable")
    contents = Contents(ids[order], np.cumsum(lengths[order]), files, rows)
    if (lengths >= 0).all():
        if sum(rows) == lengths.sum():
            return contents
        # Only the metadata can tell which rows the missing files hold.
        chunks, numbers = (
            listed_numbers(tables, f"data/{name}_index")[order].tolist() for name in ("chunk", "file")
        )
        runs = itertools.groupby(
            zip(chunks, numbers, lengths[order].tolist(), strict=True), lambda row: row[:2]
        )
        due = [
            (
                root.child(info.data_path.format(chunk_index=chunk, file_index=number)),
                sum(row[2] for row in run),
            )
            for (chunk, number), run in runs
        ]
        named = [file for file, _ in due]
        absent = _absent(root, info, named, files)
        if absent and len(set(named)) == len(named) and set(zip(files, rows, strict=True)) <= set(due):
            return contents._replace(files=named, file_rows=[count for _, count in due], absent=absent)
    raise disagreement(root, f"{sum(rows):,} frames in data/", f"meta/episodes/ lists {lengths.sum():,}")


def contradictions(root: Location, contents: Contents, owner: Hashable) -> list[str]:
    """LeRobot 3 cuts windows at each episode's first and last row, as meta/episodes/ gives them."""
    tables, ends, found = episode_tables(root, owner), contents.episode_ends, []
    order = np.argsort(listed_numbers(tables, "episode_index"), kind="stable")
    for name, due in (("dataset_from_index", np.append(0, ends[:-1])), ("dataset_to_index", ends)):
        if name in tables[0].outline()[0].names:
            said = listed_numbers(tables, name)[order]
            if len(wrong := np.flatnonzero(said != due)):
                found.append(
                    f"{root}: meta/episodes/ gives episode {contents.episode_ids[wrong[0]]} the {name} "
                    f"{said[wrong[0]]}, but by episode_index it is {due[wrong[0]]}. It is wrong for "
                    f"{counted(len(wrong), 'episode')}."
                )
    return found


def side_files(root: Location, info: Info) -> list[Location]:
    """Return the files beside data/ that shape results, as far as they exist. None is opened."""
    files = [root.child(f"meta/{name}") for name in _DESCRIBING]
    files = [file for file in files if file.stat()] + _files_below(root.child("meta/episodes"))
    if info.video_path and any(feature.dtype == "video" for feature in info.features.values()):
        folder = info.video_path.partition("{")[0].rpartition("/")[0]
        files += _files_below(root.child(folder) if folder else root, PurePosixPath(info.video_path).suffix)
    return files


def episode_tables(root: Location, owner: Hashable) -> list[ParquetFile]:
    tables = [ParquetFile(path, owner) for path in _files_below(root.child("meta/episodes"))]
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
        table.read(TableColumn((name,), (), np.dtype(np.float64)), 0, values, rows)
        parts.append(values)
    return np.concatenate(parts)


def _files_below(folder: Location, suffix: str = ".parquet") -> list[Location]:
    found = []
    for name, is_folder in sorted(folder.entries(), key=lambda entry: natural_key(entry.name)):
        if name.startswith("."):
            continue
        if name.endswith(suffix):
            found.append(folder.child(name))
        elif is_folder:
            found += _files_below(folder.child(name), suffix)
    return found


def _absent(
    root: Location, info: Info, named: list[Location], present: list[Location]
) -> frozenset[Location]:
    absent = frozenset(path for path in set(named) - set(present) if not path.stat())
    if named and absent == set(named):
        if present:
            raise RlstatsError(
                f"{root} holds {some(_relative(root, present), 1)}, but the data_path in meta/info.json, "
                f"{info.data_path!r}, names none of its files. Correct data_path."
            )
        raise lacking(root, named[0])
    return absent


def lacking(root: Location, file: Location) -> RlstatsError:
    return RlstatsError(
        f"{root} lacks {_relative(root, [file])[0]}, which its metadata lists. Download all of data/ (videos "
        "are not needed), or name only episodes that are there with --episodes."
    )


def _relative(root: Location, paths: list[Location]) -> list[str]:
    return [path.path_below(root) or str(path) for path in paths]
