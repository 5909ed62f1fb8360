"""A LeRobot dataset (v2 or v3) as one array for each column, running through all of its parquet files.

A video is an array that cannot be read. The store only says which file, and which seconds of it, show each
episode.
"""

from __future__ import annotations

import functools
import itertools
import json
import math
from collections.abc import Iterable
from pathlib import PurePosixPath
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rlstats.aliases import Floats, Ints, Json, Shape
from rlstats.errors import RlstatsError, counted, some
from rlstats.files.location import Location
from rlstats.files.places import metadata_json, read_json_lines, reporting_damage
from rlstats.files.threads import thread_map, threads_for
from rlstats.storage.base import TEXT, Array, Clip, Spec, VideoIndex
from rlstats.storage.discovery import natural_key
from rlstats.storage.tables.columns import TableColumn, describe, nesting, pa
from rlstats.storage.tables.store import FilePart, JoinedTables, disagreement
from rlstats.storage.tables.table_files import ParquetFile

# The files of meta/ that say what the data means. The others hold statistics, which an export replaces.
_DESCRIBING = ("info.json", "episodes.jsonl", "tasks.jsonl", "tasks.parquet", "modality.json", "rlstats.json")
# What rlstats records as attributes in other formats lies in these files of meta/.
_RECORDS = ("rlstats", "rlstats_origin")
_CLIP_COLUMNS = ("chunk_index", "file_index", "from_timestamp", "to_timestamp")


class Feature(NamedTuple):
    dtype: str
    """NumPy's name for the type, or one such as image, video or string."""
    shape: Shape

    @property
    def numeric(self) -> bool:
        return self.dtype.startswith(("float", "int", "uint", "bool"))


class Info(NamedTuple):
    """What meta/info.json says."""

    version: int
    features: dict[str, Feature]
    episodes: int
    frames: int
    data_path: str
    """The template of the data files' paths."""
    chunk_size: int
    video_path: str
    """The template of the videos' paths, or empty."""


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
        if not totals[0]:
            raise RlstatsError(f"{root} holds no episodes, according to its meta/info.json. Check the path.")
        chunk_size = max(1, int(info.get("chunks_size", 1000)))
        return Info(version, features, *totals, info["data_path"], chunk_size, info.get("video_path") or "")


def _files_below(folder: Location, suffix: str = ".parquet") -> list[Location]:
    """Return the files in and below a folder that have this suffix, in natural order."""
    found = []
    for name, is_folder in sorted(folder.entries(), key=lambda entry: natural_key(entry.name)):
        if name.startswith("."):
            continue
        if name.endswith(suffix):
            found.append(folder.child(name))
        elif is_folder:
            found += _files_below(folder.child(name), suffix)
    return found


class LeRobotStore(JoinedTables):
    """A LeRobot dataset. The location is the folder that holds meta/ and data/."""

    def __init__(self, location: Location) -> None:
        super().__init__(location)
        self._info = info = read_info(location)
        ids, lengths = self._episode_lines() if info.version == 2 else self._listed("episode_index", "length")
        if len(wrong := ids[lengths < 0]):
            raise RlstatsError(f"{location} gives episode {wrong[0]} a negative length in meta/. Correct it.")
        self._ids, self._ends = ids, np.cumsum(lengths)
        files = self._files_of_v2(lengths) if info.version == 2 else self._files_of_v3(lengths)
        totals = {"episodes": (len(ids), info.episodes), "frames": (int(lengths.sum()), info.frames)}
        for what, (found, said) in totals.items():
            if found != said:
                listed = f"{found:,} {what} in its list of episodes"
                raise disagreement(location, listed, f"meta/info.json says {said:,}")
        if len(twice := ids[1:][ids[1:] == ids[:-1]]):
            raise RlstatsError(f"{location} lists episode {twice[0]} twice in meta/. Correct the list.")
        self._tables = [ParquetFile(file, self.owner, rows) for file, rows in files]
        self._starts = [0, *itertools.accumulate(rows for _, rows in files)]

    def _episode_lines(self) -> Ints:
        """Return the numbers and the lengths of the episodes of v2, in order, with shape (2, episodes)."""
        with reporting_damage(path := self.location.child("meta/episodes.jsonl")):
            listed = sorted((int(one["episode_index"]), int(one["length"])) for one in read_json_lines(path))
            return np.array(listed, np.int64).reshape(-1, 2).T

    @functools.cached_property
    def _episode_tables(self) -> list[ParquetFile]:
        if not (files := _files_below(self.location.child("meta/episodes"))):
            raise RlstatsError(
                f"{self.location} has no list of episodes in meta/episodes/. Download it again."
            )
        return [ParquetFile(file, self.owner) for file in files]

    def _listed(self, *names: str, dtype: type = np.int64) -> list[NDArray[Any]]:
        """Return columns of the list of episodes of v3, in the order of the episodes' numbers."""
        ids, *columns = (
            np.concatenate([_numbers(table, name, dtype) for table in self._episode_tables])
            for name in ("episode_index", *names)
        )
        return [column[ids.argsort(kind="stable")] for column in columns]

    def _file(self, template: str, **values: object) -> Location:
        return self.location.child(template.format(**values))

    def _episode_files(self, template: str, **values: object) -> list[Location]:
        """Return the file of each episode of v2."""
        size, ids = self._info.chunk_size, self._ids.tolist()
        return [self._file(template, episode_chunk=n // size, episode_index=n, **values) for n in ids]

    def _files_of_v2(self, lengths: Ints) -> list[tuple[Location, int]]:
        """Return each data file with its number of rows. There is one for each episode."""
        files, present = self._episode_files(self._info.data_path), _files_below(self.location.child("data"))
        self._absent = self._absent_among(files, present)
        if unlisted := sorted(map(self._relative, set(present) - set(files))):
            raise disagreement(self.location, some(unlisted, 3), "meta/episodes.jsonl has no such episode")
        return list(zip(files, lengths.tolist(), strict=True))

    def _files_of_v3(self, lengths: Ints) -> list[tuple[Location, int]]:
        """Return each data file with its number of rows.

        Like LeRobot's loader, this takes the files in order, wherever meta/ says that an episode is.
        """
        root, files = self.location, _files_below(self.location.child("data"))
        rows = thread_map(
            lambda file: ParquetFile(file, self.owner).schema_and_rows()[1], files, threads_for(root)
        )
        found = list(zip(files, rows, strict=True))
        if sum(rows) == lengths.sum():
            return found
        # Some files may be missing. Only the metadata can tell which rows those hold.
        places = np.transpose([*self._listed("data/chunk_index", "data/file_index"), lengths]).tolist()
        due = []
        for (chunk, number), run in itertools.groupby(places, lambda row: row[:2]):
            file = self._file(self._info.data_path, chunk_index=chunk, file_index=number)
            due.append((file, sum(row[2] for row in run)))
        self._absent = self._absent_among([file for file, _ in due], files)
        if self._absent and len(dict(due)) == len(due) and set(found) <= set(due):
            return due
        raise disagreement(root, f"{sum(rows):,} frames in data/", f"meta/episodes/ lists {lengths.sum():,}")

    def _absent_among(self, named: list[Location], present: list[Location]) -> frozenset[Location]:
        """Return the files that the metadata names and that do not exist. It is an error if none exists."""
        absent = frozenset(file for file in set(named) - set(present) if not file.stat())
        if not named or absent != set(named):
            return absent
        if present:
            raise RlstatsError(
                f"{self.location} holds {some(map(self._relative, present), 1)}, but the data_path in "
                f"meta/info.json, {self._info.data_path!r}, names none of its files. Correct data_path."
            )
        raise self._lacking(named[0])

    def _lacking(self, file: Location) -> RlstatsError:
        return RlstatsError(
            f"{self.location} lacks {self._relative(file)}, which its metadata lists. Download all of data/ "
            "(videos are not needed), or name only episodes that are there with --episodes."
        )

    def _relative(self, file: Location) -> str:
        return file.path_below(self.location) or str(file)

    def _list_arrays(self) -> Iterable[Array]:
        """Describe the columns as the first file has them. Reading checks the other files."""
        table, rows = next(one for one in self._tables if one.path not in self._absent), self._starts[-1]
        specs = {field.name: self._describe(field, rows) for field in table.schema_and_rows()[0]}
        for name, feature in self._info.features.items():
            if feature.dtype == "video":  # The oldest datasets have a column that points at its frames.
                specs[name] = Spec((rows,), np.dtype(object), storage="video", content="video")
            elif name not in specs and feature.numeric:
                problem = f"meta/info.json lists it, but {table.path} has no such column. Correct the list."
                specs[name] = Spec((rows,), np.dtype(object), storage="missing", problem=problem)
        return itertools.starmap(Array, specs.items())

    def _describe(self, field: Any, rows: int) -> Spec:
        kind, feature = field.type, self._info.features.get(field.name)
        if pa.types.is_struct(kind) and kind.get_field_index("bytes") >= 0:  # A picture and its file name.
            return describe((field.name, "bytes"), kind.field("bytes").type, rows, None, "columnar")
        if feature and not feature.numeric and nesting(kind)[1] is None:  # Annotations, as a rule.
            column = TableColumn((field.name,), (), TEXT, as_json=True)
            return Spec((rows,), TEXT, storage="columnar", decoding=column, content="text")
        declared = feature.shape if feature and feature.shape else None
        if declared == (1,) and not nesting(kind)[0]:
            declared = ()
        return describe((field.name,), kind, rows, declared, "columnar")

    def attributes(self, path: str = "") -> dict[str, Any]:
        """Give the root the texts of rlstats's own records, and of meta/info.json with its joints' names."""
        if path:
            return {}
        with metadata_json(self.location.child("meta/info.json")) as info:
            found = {"lerobot_info": json.dumps(info)}
        for name in _RECORDS:
            with reporting_damage(file := self.location.child(f"meta/{name}.json")):
                found |= {name: file.read_bytes().decode()} if file.stat() else {}
        return found

    def files(self) -> list[Location]:
        """Return the data files. meta/ is checked against them, and exports of statistics write to it."""
        return [table.path for table in self._tables if table.path not in self._absent]

    def side_files(self) -> list[Location]:
        """Return the videos and the files of meta/ that shape results, as far as they exist."""
        root, template = self.location, self._info.video_path
        files = [root.child(f"meta/{name}") for name in _DESCRIBING]
        files = [file for file in files if file.stat()] + _files_below(root.child("meta/episodes"))
        if template and any(feature.dtype == "video" for feature in self._info.features.values()):
            folder = template.partition("{")[0].rpartition("/")[0]
            files += _files_below(root.child(folder), PurePosixPath(template).suffix)
        return files

    def contradictions(self) -> list[str]:
        """Check each episode's first and last row in meta/episodes/, at which LeRobot 3 cuts its windows."""
        names = self._episode_tables[0].schema_and_rows()[0].names if self._info.version == 3 else []
        bounds = {"dataset_from_index": np.append(0, self._ends[:-1]), "dataset_to_index": self._ends}
        found = []
        for name, due in bounds.items():
            said = self._listed(name)[0] if name in names else due
            if len(wrong := np.flatnonzero(said != due)):
                found.append(
                    f"{self.location}: meta/episodes/ gives episode {self._ids[wrong[0]]} the {name} "
                    f"{said[wrong[0]]}, but by episode_index it is {due[wrong[0]]}. It is wrong for "
                    f"{counted(len(wrong), 'episode')}."
                )
        return found

    def video_index(self, array: Array) -> VideoIndex:
        column = self.arrays("timestamp")

        def timestamps(rows: range) -> Floats:
            if not column:
                return np.arange(len(rows), dtype=np.float64) / fps
            return self.read(column[0], rows.start, rows.stop).astype(np.float64).ravel()

        with metadata_json(self.location.child("meta/info.json")) as info:
            if not 0 < (fps := float(info["fps"])) < math.inf:
                raise ValueError(f"fps is {fps}")
            clips, feature = self._clips(info["video_path"], array.path), info["features"][array.path]
            return VideoIndex(clips, self._ends, 1 / fps, timestamps, _depths(feature))

    def _clips(self, template: str, camera: str) -> list[Clip]:
        if self._info.version == 2:
            files = self._episode_files(template, video_key=camera)
            return [Clip(file, 0.0, math.inf, math.inf) for file in files]
        names, clips = [f"videos/{camera}/{name}" for name in _CLIP_COLUMNS], []
        for chunk, number, start, stop in np.transpose(self._listed(*names, dtype=float)).tolist():
            file = self._file(template, video_key=camera, chunk_index=int(chunk), file_index=int(number))
            clips.append(Clip(file, start, stop, math.inf))
        return _limited(clips)

    def _read_part(self, column: TableColumn, part: FilePart, out: NDArray[Any]) -> None:
        """Check episode_index against the list of episodes, which also gives it for absent files."""
        is_absent = part.table.path in self._absent
        if not is_absent:
            super()._read_part(column, part, out)
        if column.names == ("episode_index",):
            start, stop = part.first + part.start, part.first + part.stop
            first, last = self._ends.searchsorted([start, stop - 1], "right")
            counts = np.diff(np.minimum(self._ends[first : last + 1], stop), prepend=start)
            due = np.repeat(self._ids[first : last + 1], counts)
            if is_absent:
                out[...] = due.reshape(out.shape)
            elif (wrong := out.ravel() != due).any():
                at = int(wrong.argmax())
                found = f"episode_index {out.flat[at]} in row {part.start + at}"
                raise disagreement(
                    part.table.path, found, f"the list of episodes in meta/ has episode {due[at]} there"
                )
        elif is_absent:
            raise self._lacking(part.table.path)


def _numbers(table: ParquetFile, name: str, dtype: type) -> NDArray[Any]:
    """Read a whole column of a list of episodes."""
    schema, rows = table.schema_and_rows()
    if name not in schema.names:
        raise RlstatsError(f"{table.path} is damaged (it lacks {name!r}). Restore it from a good copy.")
    values = np.empty(rows, np.float64)
    # pandas turns integers into floats when it joins tables with gaps.
    table.read(TableColumn((name,), (), np.dtype(np.float64)), 0, values, rows)
    if np.isnan(values).any():
        raise RlstatsError(
            f"{table.path}: {name}: row {np.isnan(values).argmax()} has a null. Restore it from a good copy."
        )
    return values.astype(dtype)


_DEPTH_CODES = 1 << 12
_DEPTH_DEFAULTS = {"depth_min": 0.01, "depth_max": 10.0, "shift": 3.5, "use_log": True}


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
    metres: Floats = spacing(low + shift, high + shift, _DEPTH_CODES) - shift
    return metres if details.get("depth_unit") == "m" else metres * 1000
