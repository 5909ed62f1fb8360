"""Parquet and Arrow files, read one column at a time in bounded memory. Other columns are not touched."""

from __future__ import annotations

import bisect
import contextlib
import itertools
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rlstats.aliases import Shape
from rlstats.errors import RlstatsError
from rlstats.files.buffers import DECODED_CACHE, PAGE_BYTES, borrow
from rlstats.files.location import Location, OpenFile
from rlstats.files.places import LFS_POINTER, refuse_lfs_pointer
from rlstats.kernels import parquet as kernels
from rlstats.kernels.compiler import c_address
from rlstats.storage.tables.columns import (
    ARROW_ERRORS,
    BadRowError,
    TableColumn,
    member,
    nesting,
    pa,
    tensor_axes,
    to_rows,
)
from rlstats.tuning import TUNING

# Rows of pictures or text have no size that is known beforehand.
OBJECT_ROWS = 32
_BUFFER_BYTES, _CURSOR_BYTES, _FOOTER_GROWTH = 256 << 10, 6 << 20, 8
# These keep threads that want the same batch from each decoding it.
_LOCKS = [threading.Lock() for _ in range(251)]
_PHYSICAL = {"float32": "FLOAT", "float64": "DOUBLE", "int32": "INT32", "int64": "INT64"}
_PREAD = c_address("pread")


class Footer(NamedTuple):
    metadata: Any
    starts: list[int]
    """The first row of each row group, and the number of rows."""
    schema: Any


class Batch:
    """Decoded rows, with the number of rows that readers have taken from them."""

    def __init__(self, values: NDArray[Any]) -> None:
        self.values, self.rows_read = values, 0


class TableFile(ABC):
    """A small reference to a file, safe under threads. What it decodes is cached under the key `owner`."""

    def __init__(self, path: Location, owner: Hashable) -> None:
        self.path, self._owner = path, owner

    def _source(self, open_local: Callable[[str], Any]) -> Any:
        """Open the file for Arrow. A local one is opened by Arrow itself, which reads without the GIL."""
        return open_local(str(self.path)) if self.path.is_local else pa.PythonFile(self.path.as_file(), "r")

    @abstractmethod
    def schema_and_rows(self) -> tuple[Any, int]:
        """Return the schema and the number of rows."""

    @abstractmethod
    def _first_batch(self, names: tuple[str, ...]) -> Any:
        """Return a record batch with the start of a column."""

    def first_row_shape(self, names: tuple[str, ...]) -> Shape | None:
        """Return the shape of a column's first row, or None if that is null or ragged."""
        with self.faults("/".join(names)):
            values = member(self._first_batch(names), names)
            values.validate(full=True)
        with contextlib.suppress(ValueError):
            return np.shape(values[0].as_py()) if len(values) and values[0].is_valid else None
        return None

    @abstractmethod
    def runs(self, column: TableColumn, start: int, stop: int, rows: int) -> Iterator[NDArray[Any]]:
        """Yield rows `start` to `stop` in read-only pieces. The file's rows from `rows` on are padding."""

    def prefetch(self, column: TableColumn, start: int, stop: int) -> None:
        """Start to fetch these rows of a remote file."""
        self.path.open().prefetch([range(self.path.state().size)])

    def read(self, column: TableColumn, start: int, out: NDArray[Any], rows: int) -> None:
        """Fill `out` with a column's rows from `start`. The file's rows from `rows` on are padding."""
        done = 0
        with self.faults("/".join(column.names)):
            for run in self.runs(column, start, start + len(out), rows):
                out[done : done + len(run)] = run
                done += len(run)
            if done != len(out):
                raise OSError("it has fewer rows than it says")

    @contextlib.contextmanager
    def faults(self, field: str = "") -> Iterator[None]:
        """Turn Arrow's errors and bad rows into errors that name the file and the field."""
        where = f"{self.path}: {field}" if field else self.path
        try:
            yield
        except BadRowError as error:
            raise RlstatsError(
                f"{where}: row {error.row} {error}. Repair the file, or leave the field out with --exclude."
            ) from None
        except KeyError:
            raise RlstatsError(
                f"{where}: this file lacks the column. Repair it, or leave the field out with --exclude."
            ) from None
        except ARROW_ERRORS as error:
            self.path.raise_transfer_failure()
            raise RlstatsError(f"{where} {_cause_of(self.path, error)}") from error


def _cause_of(path: Location, error: Exception) -> str:
    try:
        with path.as_file() as file:
            refuse_lfs_pointer(file.read(len(LFS_POINTER)), path)
    except FileNotFoundError:
        return "is missing. Download or copy the dataset again."
    except OSError as failure:
        return f"does not open: {failure.strerror or failure}. Check the permissions and the disk."
    cause = " ".join(str(error).split()).rstrip(".")
    return f"is truncated, damaged or still being written ({cause}). Restore it from a good copy."


def _converted(batch: Any, column: TableColumn, first: int, rows: int) -> NDArray[Any]:
    """Return a column of a record batch as NumPy rows. The batch begins at row `first` of its file."""
    try:
        return to_rows(batch.slice(0, max(rows - first, 0)), column)
    except BadRowError as error:
        raise BadRowError(first + error.row, str(error)) from None


class ArrowFile(TableFile):
    """An Arrow file.

    Each read maps it, which is the only way to take a few rows from a large record batch.
    """

    def _batches(self) -> Iterator[Any]:
        with self._source(pa.memory_map) as source:
            reader = pa.ipc.open_file(source)
            for number in range(reader.num_record_batches):
                yield reader.get_batch(number)

    def schema_and_rows(self) -> tuple[Any, int]:
        with self.faults(), self._source(pa.memory_map) as source:
            reader = pa.ipc.open_file(source)
            return reader.schema, sum(reader.get_batch(i).num_rows for i in range(reader.num_record_batches))

    def _first_batch(self, names: tuple[str, ...]) -> Any:
        return next(self._batches())

    def runs(self, column: TableColumn, start: int, stop: int, rows: int) -> Iterator[NDArray[Any]]:
        first = 0
        for batch in self._batches():
            low, high = max(start, first), min(stop, first + batch.num_rows)
            if low < high:
                # Arrow trusts a file's offsets, and would follow damaged ones out of the map.
                wanted = batch.select([column.names[0]])
                wanted.validate()
                wanted = wanted.slice(low - first, high - low)
                wanted.validate(full=True)
                yield _converted(wanted, column, low, rows)
            first += batch.num_rows
            if first >= stop:
                return


class ParquetFile(TableFile):
    """A parquet file, decoded in batches.

    Small row groups are taken together, and a large one is streamed.
    """

    def __init__(self, path: Location, owner: Hashable, rows: int | None = None) -> None:
        """`rows` is the number of rows according to the dataset's metadata, which the file must match."""
        super().__init__(path, owner)
        self._rows = rows

    def _open(self) -> tuple[Any, Footer]:
        from pyarrow import parquet

        footer = DECODED_CACHE.get((self._owner, self.path))
        file = parquet.ParquetFile(
            self._source(pa.OSFile),
            metadata=footer and footer.metadata,
            buffer_size=_BUFFER_BYTES,
            pre_buffer=False,
            page_checksum_verification=True,
        )
        if footer is None:
            metadata = file.metadata
            sizes = [metadata.row_group(i).num_rows for i in range(metadata.num_row_groups)]
            footer = Footer(metadata, [0, *itertools.accumulate(sizes)], file.schema_arrow)
            if self._rows not in (None, footer.starts[-1]):
                raise RlstatsError(
                    f"{self.path} has {footer.starts[-1]:,} rows, but the dataset's metadata says "
                    f"{self._rows:,}. Download the dataset again, or correct its metadata."
                )
            DECODED_CACHE.put((self._owner, self.path), footer, _FOOTER_GROWTH * metadata.serialized_size)
        return file, footer

    def _footer(self) -> Footer:
        return DECODED_CACHE.get((self._owner, self.path)) or self._open()[1]

    def schema_and_rows(self) -> tuple[Any, int]:
        with self.faults():
            footer = self._footer()
            return footer.schema, footer.starts[-1]

    def _first_batch(self, names: tuple[str, ...]) -> Any:
        return next(self._open()[0].iter_batches(1, columns=[".".join(names)], use_threads=False))

    def runs(self, column: TableColumn, start: int, stop: int, rows: int) -> Iterator[NDArray[Any]]:
        fitting = max(1, TUNING.parquet_batch_bytes // max(column.row_bytes, 1))
        height = OBJECT_ROWS if column.dtype.hasobject else fitting
        edges = self._stretches(height, rows)
        while start < min(stop, edges[-1]):
            number = bisect.bisect_right(edges, start) - 1
            stretch = range(edges[number], edges[number + 1])
            first = start - (start - stretch.start) % height
            batch = DECODED_CACHE.get(key := (self._owner, self.path, column.names, first))
            if batch is None:
                with _LOCKS[hash((self.path, column.names, stretch.start)) % len(_LOCKS)]:
                    batch = self._decode_up_to(column, stretch, first, height, rows)
            if not len(values := batch.values[start - first : stop - first]):
                return
            batch.rows_read += len(values)
            # A scan reads each row once, so keeping more would only fill memory. A batch of a larger row
            # group stays, since it could be decoded again only from that group's start.
            if batch.rows_read >= len(stretch) == len(batch.values):
                DECODED_CACHE.take(key)
            yield values
            start += len(values)

    def prefetch(self, column: TableColumn, start: int, stop: int) -> None:
        with self.faults():
            metadata, starts, _ = self._footer()
        groups, leaves = parts_holding(starts, start, stop), _leaves_of(metadata, column)
        self.path.open().prefetch(
            _span(metadata.row_group(g).column(leaf)) for leaf in leaves for g in groups
        )

    def _stretches(self, height: int, rows: int) -> list[int]:
        """Return the rows at which decoding may begin: starts of row groups, about a batch apart or more."""
        if rows <= height:
            return [0, rows]
        key = (self._owner, self.path, height)
        edges: list[int] | None = DECODED_CACHE.get(key)
        if edges is None:
            edges, starts = [0], self._footer().starts
            for first, following in itertools.pairwise(starts):
                if first > edges[-1] and following - edges[-1] > height:
                    edges.append(first)
            edges.append(starts[-1])
            DECODED_CACHE.put(key, edges, 40 * len(edges))
        return edges

    def _decode_up_to(
        self, column: TableColumn, stretch: range, wanted: int, height: int, rows: int
    ) -> Batch:
        """Decode and cache the batches of a stretch up to the one at row `wanted`, and return that one.

        A row group decodes only from its start, so this carries on where an earlier read has stopped, if any
        has.
        """
        key = (self._owner, self.path, column.names)
        if isinstance(known := DECODED_CACHE.get((*key, wanted)), Batch):  # Another thread has decoded it.
            return known
        for first in range(wanted, stretch.start - 1, -height):
            cursor: Iterator[NDArray[Any]] | None = DECODED_CACHE.take((*key, first, "cursor"))
            if cursor is not None:
                break
        cursor = cursor or self._cursor(column, stretch, height, rows)
        for at, values in zip(range(first, wanted + 1, height), cursor, strict=False):
            size = sum(len(row) + 128 for row in values) if values.dtype.hasobject else values.nbytes
            DECODED_CACHE.put((*key, at), batch := Batch(values), size)
            if at == wanted:
                if at + height < stretch.stop:
                    DECODED_CACHE.put((*key, at + height, "cursor"), cursor, _CURSOR_BYTES)
                return batch
        raise OSError("it has fewer rows than it says")

    def _cursor(self, column: TableColumn, stretch: range, height: int, rows: int) -> Iterator[NDArray[Any]]:
        """Yield batches of exactly `height` rows, except for the last. pyarrow may cut its own shorter."""
        footer = self._footer()
        groups = range(*(bisect.bisect_left(footer.starts, row) for row in (stretch.start, stretch.stop)))
        if not self.path.is_local:
            self.prefetch(column, stretch.start, stretch.stop)
        elif column.is_large and len(stretch) <= height and stretch.stop <= rows:
            values = np.empty((len(stretch), *column.row_shape), column.dtype)
            if _read_with_kernel(OpenFile(str(self.path)), footer, groups, column, values):
                yield values
                return
        held: list[NDArray[Any]] = []
        given = first = stretch.start
        for batch in self._open()[0].iter_batches(
            height, groups, [".".join(column.names)], use_threads=False
        ):
            held.append(_converted(batch, column, first, rows))
            first += batch.num_rows
            while held and (first - given >= height or first >= stretch.stop):
                joined = held[0] if len(held) == 1 else np.concatenate(held)
                held, given = [joined[height:]] if len(joined) > height else [], given + height
                yield joined[:height]


def _leaves_of(metadata: Any, column: TableColumn) -> dict[int, Any]:
    """Return the file's physical columns that make up a column, by their numbers."""
    from pyarrow import parquet

    # `metadata.schema` would make a cycle of references, which keeps a dropped footer in memory.
    name, leaves = ".".join(column.names), parquet.ParquetSchema(metadata)
    return {i: leaf for i, leaf in enumerate(leaves) if f"{leaf.path}.".startswith(f"{name}.")}


def _span(chunk: Any) -> range:
    first = chunk.dictionary_page_offset or chunk.data_page_offset
    return range(first, first + chunk.total_compressed_size)


def _read_with_kernel(
    file: OpenFile, footer: Footer, groups: range, column: TableColumn, out: NDArray[Any]
) -> bool:
    """Fill `out` with whole row groups of numbers, or of lists of them. Return False if Arrow has to."""
    metadata, starts, schema = footer
    number, leaves = schema.get_field_index(column.names[0]), _leaves_of(metadata, column)
    if number < 0 or len(leaves) != 1 or not out.size or tensor_axes(schema.field(number).type):
        return False
    (place, leaf), width = leaves.popitem(), out[0].size
    lengths, dtype = nesting(schema.field(number).type)
    is_flat = lengths in ((width,), (None,)) or (not lengths and width == 1)
    if not is_flat or dtype is None or dtype != out.dtype or leaf.physical_type != _PHYSICAL.get(dtype.name):
        return False
    chunks = [metadata.row_group(group).column(place) for group in groups]
    if any(chunk.compression != "SNAPPY" for chunk in chunks):
        return False
    spans = zip(map(_span, chunks), groups, strict=True)
    table = np.array([(span.start, len(span), starts[g + 1] - starts[g]) for span, g in spans], np.int64)
    levels = leaf.max_repetition_level, leaf.max_definition_level
    described = np.array([file.descriptor, _PREAD, dtype.itemsize // 4, width, *levels], np.int64)
    with borrow() as scratch:
        # A dictionary of values that never repeat, and the indices into it, take more than the values.
        room = 2 * max(TUNING.parquet_batch_bytes, PAGE_BYTES)
        stored, page, dictionary = (scratch.bytes(name, room) for name in ("stored", "page", "dictionary"))
        header, words = np.empty(kernels.HEADER_NUMBERS, np.int64), out.reshape(-1).view(np.uint32)
        return bool(kernels.read_chunks(described, table, header, stored, page, dictionary.view("u4"), words))


def parts_holding(starts: Sequence[int], start: int, stop: int) -> range:
    """Return which parts hold rows `start` to `stop`, given each part's first row and the total of rows."""
    return range(bisect.bisect_right(starts, start) - 1, bisect.bisect_left(starts, min(stop, starts[-1])))
