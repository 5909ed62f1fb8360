"""A parquet file, or the shards of one table, as one array for each column."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from numpy.typing import NDArray

from rlstats.errors import RlstatsError
from rlstats.files.location import Location
from rlstats.files.waiting import side_by_side, threads_for
from rlstats.storage.base import Array, Run, is_within
from rlstats.storage.discovery import natural_key
from rlstats.storage.signatures import is_minari_episode
from rlstats.storage.tables.columns import TableColumn, describe, first_row_shape, nesting, pa
from rlstats.storage.tables.shards import Shards, shards_due
from rlstats.storage.tables.store import TableStore, names_in
from rlstats.storage.tables.table_files import ParquetFile, prefetch_columns


class ParquetStore(TableStore):
    format = "parquet"

    def __init__(self, location: Location) -> None:
        super().__init__(location)
        self.is_distant = not location.is_local
        if is_minari_episode(location.parent):
            raise RlstatsError(
                f"{location} is an episode of a Minari dataset, with a row of padding. Name the folder that "
                "holds data/metadata.json, and choose episodes with --episodes."
            )
        self._tables = [ParquetFile(file, self.owner) for file in self.files()]
        outlines = side_by_side(ParquetFile.outline, self._tables, threads_for(location))
        self._starts = [0, *itertools.accumulate(rows for _, rows in outlines)]
        # The first file with rows that has a column describes it. The others are held to that when read.
        found: dict[str, list[Array]] = {}
        for table, (schema, rows) in sorted(
            zip(self._tables, outlines, strict=True), key=lambda o: not o[1][1]
        ):
            for field in schema:
                if field.name not in found and not field.name.startswith("__index_level_"):
                    found[field.name] = list(self._leaves(table if rows else None, (field.name,), field.type))
        self._arrays = sorted(itertools.chain(*found.values()), key=lambda array: array.path)

    def _leaves(self, table: ParquetFile | None, names: tuple[str, ...], kind: Any) -> Iterator[Array]:
        path, rows = "/".join(names).strip("/"), self._starts[-1]
        if not pa.types.is_struct(kind):
            lengths, dtype = nesting(kind)
            shape = tuple(kind.shape) if isinstance(kind, pa.FixedShapeTensorType) else None
            if table and dtype is not None and None in lengths:
                shape = first_row_shape(table.first_rows(names))
            yield Array(path, describe(names, kind, rows, shape, "columnar"))
        elif {child.name for child in kind} == {"bytes", "path"}:  # Hugging Face stores pictures so.
            yield Array(path, describe((*names, "bytes"), kind.field("bytes").type, rows, None, "columnar"))
        else:
            for child in kind:
                yield from self._leaves(table, (*names, child.name), child.type)

    def files(self) -> list[Location]:
        if not isinstance(self.location, Shards):
            return [self.location]
        names = sorted((entry.name for entry in self.location.entries()), key=natural_key)
        if not names:
            raise RlstatsError(
                f"{self.location} matches no shards of a table. Name the folder that holds them."
            )
        if due := {shards_due(name) for name in names} - {None, len(names)}:
            raise RlstatsError(
                f"{self.location} is {len(names):,} files, but their names say that the table has "
                f"{due.pop():,}. Download it again, or name one file to read that alone."
            )
        return list(map(self.location.child, names))

    def members(self, group: str = "") -> list[str]:
        return names_in(group, self._arrays)

    def arrays(self, path: str = "") -> list[Array]:
        return [array for array in self._arrays if is_within(array.path, path)]

    def attributes(self, path: str = "") -> dict[str, Any]:
        return {}

    def _spans(self, start: int, stop: int) -> Iterator[tuple[int, int, int]]:
        """Yield each file that holds some of these rows: its number, and those rows as it counts them."""
        for number in range(
            bisect.bisect_right(self._starts, start) - 1, bisect.bisect_left(self._starts, stop)
        ):
            first, last = self._starts[number : number + 2]
            if first < last:
                yield number, max(start, first) - first, min(stop, last) - first

    def prefetch(self, runs: Sequence[Run]) -> None:
        prefetch_columns(
            [
                (self._tables[number], array.spec.decoding, low, high)
                for array, start, stop in runs
                for number, low, high in self._spans(start, min(stop, self._starts[-1]))
            ]
        )

    def read_column(self, array: Array, column: TableColumn, start: int, out: NDArray[Any]) -> None:
        for number, low, high in self._spans(start, start + len(out)):
            first, last = self._starts[number : number + 2]
            self._tables[number].read(
                column, low, out[first + low - start : first + high - start], last - first
            )
