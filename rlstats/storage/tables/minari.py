"""Minari's arrow and parquet formats, presented as the same tree of arrays as its HDF5 format.

Each episode is a table of T+1 rows. Only observations and infos have that many; the other columns are padded.
"""

from __future__ import annotations

import functools
import json
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from rlstats.aliases import Shape
from rlstats.errors import RlstatsError
from rlstats.files.location import Location
from rlstats.files.places import metadata_json
from rlstats.files.threads import thread_map, threads_for
from rlstats.storage.base import Array, Spec, is_within
from rlstats.storage.tables.columns import describe, nesting, pa
from rlstats.storage.tables.store import FilePart, TableStore, disagreement
from rlstats.storage.tables.table_files import ArrowFile, ParquetFile, TableFile

_PADDED = ("actions", "rewards", "terminations", "truncations")
Space = Shape | dict[str, "Space"] | list["Space"] | None
"""The shape of each leaf of a Gymnasium space, where it has one. A list stands for a tuple."""


class MinariTableStore(TableStore):
    """A Minari dataset. The location is its data/ folder."""

    def __init__(self, location: Location) -> None:
        super().__init__(location)
        self._specs: dict[Spec, Spec] = {}
        with metadata_json(location.child("metadata.json")) as metadata:
            self.format = metadata["data_format"]
            if self.format not in ("arrow", "parquet"):
                raise ValueError(f"its data_format is {self.format!r}, but the episodes are tables")
            self._episodes, self._steps = int(metadata["total_episodes"]), int(metadata["total_steps"])
            self._spaces = {
                f"{name}s": _space(json.loads(metadata[f"{name}_space"]))
                for name in ("observation", "action")
                if metadata.get(f"{name}_space")
            }

    def _file(self, episode: int) -> Location:
        return self.location.child(f"{episode}/part-0.{self.format}")

    def _table(self, episode: int) -> TableFile:
        return (ArrowFile if self.format == "arrow" else ParquetFile)(self._file(episode), self.owner)

    def _episode_of(self, path: str) -> int | None:
        name = path.partition("/")[0]
        number = name.removeprefix("episode_")
        return int(number) if number != name and number.isdecimal() and int(number) < self._episodes else None

    def _steps_of(self, episode: int) -> int:
        with metadata_json(self.location.child(f"{episode}/metadata.json")) as metadata:
            return int(metadata["total_steps"])

    @functools.cached_property
    def _groups(self) -> list[str]:
        """The names of the episodes.

        The totals are checked here, since that takes a look at every episode.
        """
        folders = {name for name, _ in self.location.entries() if name.isdecimal()}
        if len(folders) != self._episodes:
            raise disagreement(
                self.location, f"{len(folders):,} episodes", f"metadata.json says {self._episodes:,}"
            )
        steps = sum(thread_map(self._steps_of, range(self._episodes), threads_for(self.location)))
        if steps != self._steps:
            raise disagreement(self.location, f"{steps:,} steps", f"metadata.json says {self._steps:,}")
        return sorted(f"episode_{episode}" for episode in range(self._episodes))

    def members(self, group: str = "") -> list[str]:
        return super().members(group) if group else list(self._groups)

    def arrays(self, path: str = "") -> list[Array]:
        if not path:
            return [array for group in self._groups for array in self.arrays(group)]
        episode = self._episode_of(path)
        if episode is None:
            return []
        table, steps = self._table(episode), self._steps_of(episode)
        schema, rows = table.schema_and_rows()
        if rows != steps + 1:
            raise disagreement(
                table.path, f"{rows:,} rows", f"the {steps:,} steps in its metadata.json need {steps + 1:,}"
            )
        arrays = []
        for column in schema:
            length = steps if column.name in _PADDED else rows
            for inner, names, field, shape in _leaves(column, self._spaces.get(column.name)):
                if shape is None and None in nesting(field.type)[0]:
                    shape = table.first_row_shape(names)
                spec = describe(names, field.type, length, shape, "columnar")
                if spec.numeric:  # Equal specs share one object, which saves memory.
                    spec = self._specs.setdefault(spec, spec)
                arrays.append(Array(f"episode_{episode}/{column.name}{inner}", spec))
        return sorted((array for array in arrays if is_within(array.path, path)), key=lambda a: a.path)

    def attributes(self, path: str = "") -> dict[str, Any]:
        episode = self._episode_of(path)
        if episode is None or "/" in path:
            return {}
        with metadata_json(self.location.child(f"{episode}/metadata.json")) as metadata:
            return dict(_flattened(metadata))

    def files(self) -> list[Location]:
        files = [self._file(episode) for episode in range(self._episodes)]
        if missing := next((file for file in files if not file.stat()), None):
            raise RlstatsError(f"{missing} is missing. Download or copy the dataset again.")
        return files or [self.location.child("metadata.json")]

    def prefetch_listing(self, paths: Sequence[str]) -> None:
        thread_map(self.arrays, paths)

    def _parts(self, array: Array, start: int, stop: int) -> Iterator[FilePart]:
        if (episode := self._episode_of(array.path)) is not None:
            yield FilePart(self._table(episode), start, stop, array.spec.shape[0])


def _space(described: dict[str, Any]) -> Space:
    match described["type"]:
        case "Dict":
            return {name: _space(inner) for name, inner in described["subspaces"].items()}
        case "Tuple":
            return [_space(inner) for inner in described["subspaces"]]
        case "Box":
            return tuple(map(int, described["shape"]))
        case "MultiDiscrete":
            return tuple(np.shape(described["nvec"]))
        case "MultiBinary":
            return tuple(map(int, np.ravel(described["n"])))
    return None


def _leaves(field: Any, space: Space) -> Iterator[tuple[str, tuple[str, ...], Any, Shape | None]]:
    """Yield each column of numbers within a field.

    It is given as its HDF5 path below the field, its names in the table, its Arrow field, and the shape of a
    row.
    """
    if not pa.types.is_struct(field.type):
        yield "", (field.name,), field, space if isinstance(space, tuple) else _shape_in_metadata(field)
        return
    numbered = [child.name for child in field.type] == [str(i) for i in range(field.type.num_fields)]
    # Infos have no space, so only the names tell a tuple from a dict.
    is_tuple = numbered and not isinstance(space, dict)
    spaces = {str(i): inner for i, inner in enumerate(space)} if isinstance(space, list) else space
    for child in field.type:
        name = f"_index_{child.name}" if is_tuple else child.name
        inner = spaces.get(child.name) if isinstance(spaces, dict) else None
        for path, names, leaf, shape in _leaves(child, inner):
            yield f"/{name}{path}", (field.name, *names), leaf, shape


def _shape_in_metadata(field: Any) -> Shape | None:
    noted = (field.metadata or {}).get(b"shape")
    return None if noted is None else tuple(int(n) for n in noted.split(b",") if n.strip().isdigit())


def _flattened(document: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in document.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{key}/")
        elif value is not None:
            yield f"{prefix}{key}", value
