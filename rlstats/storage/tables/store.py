"""What the stores of table files share, and the store of plain parquet files."""

from __future__ import annotations

import functools
import itertools
import operator
import re
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rlstats.aliases import Shape
from rlstats.errors import RlstatsError
from rlstats.files.buffers import DECODED_CACHE, Scratch
from rlstats.files.location import Location
from rlstats.files.threads import thread_map, threads_for
from rlstats.storage.base import Array, Box, Run, Spec, Store, is_within
from rlstats.storage.discovery import natural_key
from rlstats.storage.registry import is_minari_episode
from rlstats.storage.shards import Shards, shards_due
from rlstats.storage.tables.columns import TableColumn, describe, nesting, pa
from rlstats.storage.tables.table_files import OBJECT_ROWS, ParquetFile, TableFile, parts_holding


class FilePart(NamedTuple):
    """Rows `start` to `stop` of a file, which holds `rows` rows of an array from the array's row `first`."""

    table: TableFile
    start: int
    stop: int
    rows: int
    first: int = 0


class TableStore(Store):
    """A store whose arrays are columns of table files."""

    _absent: frozenset[Location] = frozenset()
    """Files that were not downloaded. That is an error only for whoever reads their rows."""

    def __init__(self, location: Location) -> None:
        super().__init__(location)
        self.owner = object()
        """The key of this store's entries in the cache. Unlike the store itself, it keeps nothing alive."""

    @abstractmethod
    def _parts(self, array: Array, start: int, stop: int) -> Iterator[FilePart]:
        """Yield the files that hold these rows of an array, in order."""

    def prefetch(self, runs: Sequence[Run]) -> None:
        """Use several threads, since each file has a footer to wait for."""
        wanted = [
            functools.partial(part.table.prefetch, array.spec.decoding, part.start, part.stop)
            for array, start, stop in runs
            if isinstance(array.spec.decoding, TableColumn)
            for part in self._parts(array, start, stop)
            if part.table.path not in self._absent
        ]
        thread_map(operator.call, wanted)

    def read_into(self, array: Array, start: int, out: NDArray[Any]) -> None:
        column = self._readable(array).decoding
        assert isinstance(column, TableColumn)
        if self.is_remote:
            self.prefetch([(array, start, start + len(out))])
        for part in self._parts(array, start, start + len(out)) if out.size else ():
            at = part.first + part.start - start
            self._read_part(column, part, out[at : at + part.stop - part.start])

    def _read_part(self, column: TableColumn, part: FilePart, out: NDArray[Any]) -> None:
        part.table.read(column, part.start, out, part.rows)

    def tile_shape(self, array: Array) -> Shape:
        """Return whole rows, since that is how they are decoded."""
        height = OBJECT_ROWS if array.spec.dtype.hasobject else super().tile_shape(array)[0]
        return (height, *array.spec.shape[1:])

    def read_box(self, array: Array, box: Box, scratch: Scratch) -> NDArray[Any]:
        spec, rows = array.spec, box[0]
        if spec.dtype.hasobject:
            return self.read(array, rows.start, rows.stop)
        out = scratch.array("stored", (rows.stop - rows.start, *spec.shape[1:]), spec.dtype)
        self.read_into(array, rows.start, out)
        return out[(slice(None), *box[1:])]

    def close(self) -> None:
        DECODED_CACHE.forget(self.owner)


class JoinedTables(TableStore):
    """Parquet files whose rows follow one another, as one array for each column."""

    format = "parquet"
    _tables: list[ParquetFile]
    _starts: list[int]
    """The first row of each file, and the total of rows."""

    @abstractmethod
    def _list_arrays(self) -> Iterable[Array]: ...

    @functools.cached_property
    def _arrays(self) -> list[Array]:
        # pandas may store its own index, which is no field.
        arrays = (array for array in self._list_arrays() if not array.path.startswith("__index_level_"))
        return sorted(arrays, key=lambda array: array.path)

    def arrays(self, path: str = "") -> list[Array]:
        return [array for array in self._arrays if is_within(array.path, path)]

    def _parts(self, array: Array, start: int, stop: int) -> Iterator[FilePart]:
        for number in parts_holding(self._starts, start, stop):
            first, last = self._starts[number : number + 2]
            low, high = max(start, first) - first, min(stop, last) - first
            if low < high:
                yield FilePart(self._tables[number], low, high, last - first, first)


def disagreement(where: object, found: str, said: str) -> RlstatsError:
    """Return the error for data that does not match its metadata."""
    return RlstatsError(
        f"{where} has {found}, but {said}. Download the dataset again, or correct its metadata. If it is "
        "being recorded, wait until that is done."
    )


class ParquetStore(JoinedTables):
    """A parquet file, or the shards of one table."""

    def __init__(self, location: Location) -> None:
        super().__init__(location)
        if is_minari_episode(location.parent):
            raise RlstatsError(
                f"{location} is an episode of a Minari dataset, with a row of padding. Name the folder that "
                "holds data/metadata.json, and choose episodes with --episodes."
            )
        self._tables = [ParquetFile(file, self.owner) for file in self.files()]
        self._headers = thread_map(ParquetFile.schema_and_rows, self._tables, threads_for(location))
        self._starts = [0, *itertools.accumulate(rows for _, rows in self._headers)]

    def _list_arrays(self) -> Iterable[Array]:
        """Describe each column by the first file with rows that has it, in a type that holds all files'.

        Reading checks each file against that.
        """
        found: dict[str, tuple[tuple[str, ...], Spec]] = {}
        total, seen = self._starts[-1], set()
        for table, (schema, rows) in sorted(
            zip(self._tables, self._headers, strict=True), key=lambda file: not file[1][1]
        ):
            if len(set(schema.names)) < len(schema.names):
                raise RlstatsError(f"{table.path} has two columns of one name. Rename one of them.")
            for path, names, kind in _leaves(schema):
                if (names, str(kind)) in seen:
                    continue
                seen.add((names, str(kind)))
                lengths, dtype = nesting(kind)
                if path not in found:
                    shape = None
                    if isinstance(kind, pa.FixedShapeTensorType):
                        shape = tuple(kind.shape[i] for i in kind.permutation or range(len(kind.shape)))
                    if rows and dtype is not None and None in lengths:
                        shape = table.first_row_shape(names)
                    found[path] = names, describe(names, kind, total, shape, "columnar")
                    continue
                first, spec = found[path]
                if first != names:
                    raise RlstatsError(f"{table.path} has two columns called {path!r}. Rename one of them.")
                if rows and spec.numeric and dtype is not None and dtype.kind in "biuf":
                    column, wider = spec.decoding, np.promote_types(spec.dtype, dtype)
                    assert isinstance(column, TableColumn)
                    found[path] = names, spec._replace(dtype=wider, decoding=column._replace(dtype=wider))
        return (Array(path, spec) for path, (_, spec) in found.items())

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


def _leaves(fields: Any, above: tuple[str, ...] = ()) -> Iterator[tuple[str, tuple[str, ...], Any]]:
    """Yield the path, the names and the type of each column in a schema or a struct that is no struct."""
    for field in fields:
        names, kind = (*above, field.name), field.type
        # pandas names a column with several levels of headings by a tuple, as in "('obs', 'x')".
        headings = re.findall("'([^']+)'", names[0]) if re.fullmatch(r"\('.*', '.*'\)", names[0]) else []
        path = "/".join([*(headings or names[:1]), *names[1:]]).strip("/")
        if not pa.types.is_struct(kind):
            yield path, names, kind
        elif {child.name for child in kind} == {"bytes", "path"}:  # Hugging Face stores pictures like this.
            yield path, (*names, "bytes"), kind.field("bytes").type
        else:
            yield from _leaves(kind, names)
