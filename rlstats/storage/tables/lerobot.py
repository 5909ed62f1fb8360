"""A LeRobot dataset (v2 or v3) as one array for each column, running through all of its parquet files.

A video is an array that cannot be read; `footage` says where its frames are.
"""

from __future__ import annotations

import bisect
import functools
import itertools
import json
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rlstats.aliases import Ints
from rlstats.files.documents import metadata_json
from rlstats.files.location import Location
from rlstats.storage.base import TEXT, Array, Run, Spec, is_within
from rlstats.storage.footage import Footage
from rlstats.storage.tables.columns import TableColumn, describe, nesting, pa
from rlstats.storage.tables.lerobot_metadata import (
    contradictions,
    lacking,
    read_contents,
    read_info,
    side_files,
)
from rlstats.storage.tables.lerobot_videos import read_footage
from rlstats.storage.tables.store import TableStore, disagreement, names_in
from rlstats.storage.tables.table_files import ParquetFile, prefetch_columns


class LeRobotStore(TableStore):
    format = "parquet"

    def __init__(self, location: Location) -> None:
        super().__init__(location)
        self._info = read_info(location)
        self._contents = contents = read_contents(location, self._info, self.owner)
        self._starts = [0, *itertools.accumulate(contents.file_rows)]

    def _table(self, number: int) -> ParquetFile:
        return ParquetFile(self._contents.files[number], self.owner, self._contents.file_rows[number])

    @functools.cached_property
    def _arrays(self) -> list[Array]:
        """As the first file has them. Each other file is held to that when it is read."""
        table, rows = self._table(self._contents.files.index(self.files()[0])), self._starts[-1]
        specs = {field.name: self._describe(field, rows) for field in table.outline()[0]}
        for name, feature in self._info.features.items():
            if feature.dtype == "video":  # The oldest datasets have a column that points at its frames.
                specs[name] = Spec((rows,), np.dtype(object), storage="video", content="video")
            elif name not in specs and feature.numeric:
                problem = (
                    f"meta/info.json lists it, but {table.path} has no such column. Correct the metadata."
                )
                specs[name] = Spec((rows,), np.dtype(object), storage="missing", problem=problem)
        # pandas may store its own index, which is no feature.
        return [Array(name, specs[name]) for name in sorted(specs) if not name.startswith("__index_level_")]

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

    def members(self, group: str = "") -> list[str]:
        return names_in(group, self._arrays)

    def arrays(self, path: str = "") -> list[Array]:
        return [array for array in self._arrays if is_within(array.path, path)]

    def attributes(self, path: str = "") -> dict[str, Any]:
        """The root has the text of meta/info.json, which holds the frame rate and the names of the joints."""
        if path:
            return {}
        with metadata_json(self.location.child("meta/info.json")) as info:
            return {"lerobot_info": json.dumps(info)}

    def footage(self, array: Array) -> Footage:
        column = self.arrays("timestamp")
        timestamps = functools.partial(self.read, column[0]) if column else None
        return read_footage(self.location, self._info, self._contents, array.path, self.owner, timestamps)

    def files(self) -> list[Location]:
        """Not meta/, which is checked against the data, and where an export of statistics goes."""
        return [file for file in self._contents.files if file not in self._contents.absent]

    def side_files(self) -> list[Location]:
        """Return the videos and the files of meta/ that shape results, as far as they exist."""
        return side_files(self.location, self._info)

    def contradictions(self) -> list[str]:
        return contradictions(self.location, self._contents, self.owner) if self._info.version >= 3 else []

    def prefetch(self, runs: Sequence[Run]) -> None:
        wanted = [
            (self._table(number), array.spec.decoding, max(0, start - first), stop - first)
            for array, start, stop in runs
            for number in range(
                bisect.bisect_right(self._starts, start) - 1, bisect.bisect_left(self._starts, stop)
            )
            for first in [self._starts[number]]
            if self._contents.files[number] not in self._contents.absent
        ]
        prefetch_columns(wanted)

    def read_column(self, array: Array, column: TableColumn, start: int, out: NDArray[Any]) -> None:
        stop = start + len(out)
        if self.is_distant:
            self.prefetch([(array, start, stop)])
        for number in range(
            bisect.bisect_right(self._starts, start) - 1, bisect.bisect_left(self._starts, stop)
        ):
            first, last = self._starts[number : number + 2]
            low, high = max(start, first), min(stop, last)
            table, part = self._table(number), out[low - start : high - start]
            if low >= high:
                continue
            if table.path not in self._contents.absent:
                table.read(column, low - first, part, last - first)
                if array.path == "episode_index":
                    self._check_episodes(table, part.ravel(), low, first)
            elif array.path == "episode_index":
                part[...] = self._listed_episodes(low, high).reshape(part.shape)
            else:
                raise lacking(self.location, table.path)

    def _listed_episodes(self, start: int, stop: int) -> Ints:
        """Of each row, according to meta/."""
        ids, ends = self._contents.episode_ids, self._contents.episode_ends
        first, last = ends.searchsorted([start, stop - 1], "right")
        counts = np.diff(np.minimum(ends[first : last + 1], stop), prepend=start)
        return np.repeat(ids[first : last + 1], counts)

    def _check_episodes(self, table: ParquetFile, found: NDArray[Any], start: int, file_start: int) -> None:
        due = self._listed_episodes(start, start + len(found))
        if (found != due).any():
            at = int((found != due).argmax())
            raise disagreement(
                table.path,
                f"episode_index {found[at]} in row {start + at - file_start}",
                f"the list of episodes in meta/ has episode {due[at]} there",
            )
