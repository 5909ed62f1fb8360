"""Columns side by side in the rows of a table, decoded once into the cache or into memory.

A table has room for the episodes of `Slots.in_table`, and holds those that some selection has needed. After
its rows comes a mark for each episode and column: whether it is written, and if it holds NaN or infinity.
"""

from __future__ import annotations

import functools
import itertools
import math
import mmap
import os
import sys
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

import rlstats
from rlstats.aliases import Bytes, Flags, Ints, Shape
from rlstats.datasets.dataset import Dataset
from rlstats.errors import RlstatsError, UsageError, some
from rlstats.files.writes import write_at
from rlstats.formats.stats import Stats
from rlstats.loader.cache import CacheFolder
from rlstats.loader.columns import Column, Slots, digest_of
from rlstats.parallel.job import Job, Progress
from rlstats.parallel.team import Team
from rlstats.tuning import TUNING


def allows_nonfinite(nonfinite: str | None, stats: Stats | None) -> bool:
    """Return whether batches may hold NaN. As in `apply`, the default is the option of the fit."""
    if nonfinite not in (None, "error", "skip"):
        raise UsageError(f"nonfinite is 'error' or 'skip', not {nonfinite!r}.")
    return (nonfinite or (stats is not None and stats.selection.get("nonfinite"))) == "skip"


def nonfinite_rows(values: NDArray[Any]) -> Ints:
    """Return the positions along the first axis that hold NaN or infinity."""
    if values.dtype.kind not in "fc" or np.isfinite(values).all():
        return np.zeros(0, np.int64)
    return np.flatnonzero(~np.isfinite(values).reshape(len(values), -1).all(axis=1))


def refuse_nonfinite(name: str, values: NDArray[Any], describe: Callable[[int], str]) -> None:
    """Raise if an array of a batch holds NaN or infinity. `describe` says where one of its rows is from."""
    if len(bad := nonfinite_rows(values)):
        kind = "NaN" if np.isnan(values[bad[0]]).any() else "infinity"
        raise RlstatsError(
            f"{describe(int(bad[0]))}: {name.strip(chr(0))} holds {kind}. Repair the data, leave that "
            "episode or field out, or pass nonfinite='skip' to let such values through."
        )


# Change it whenever the same recipe would give other bytes.
_FORMAT = 2
# Any other mark is 1 more than the episode's first step that holds NaN or infinity.
_UNWRITTEN, _FINITE = 0, np.iinfo(np.int64).max
_BLOCK_BYTES, _WORKING_BYTES = 12 << 20, 128 << 20
_FIRST_LINE_SECONDS, _LINE_SECONDS = 2.0, 10.0


@dataclass(frozen=True, eq=False)
class ColumnData:
    """Where the values of a column lie."""

    table: Bytes
    """The bytes of the whole table, with one row for each slot."""
    offset: int
    """Where the column starts in a row."""
    row_shape: Shape
    dtype: np.dtype[Any]
    pages: mmap.mmap | None = None
    nonfinite: Ints = field(default_factory=lambda: np.zeros((0, 2), np.int64))
    """The chosen episodes that hold NaN or infinity, each with its first such step."""

    @classmethod
    def over(cls, values: NDArray[Any]) -> ColumnData:
        return cls(values.reshape(len(values), -1).view(np.uint8), 0, values.shape[1:], values.dtype)

    @property
    def size(self) -> int:
        return math.prod(self.row_shape) * self.dtype.itemsize

    @functools.cached_property
    def values(self) -> NDArray[Any]:
        own = self.table[:, self.offset : self.offset + self.size]
        return own.view(self.dtype).reshape(-1, *self.row_shape)


class Table:
    """The layout of some columns in one file, and the work of filling it."""

    def __init__(self, slots: Slots, columns: Sequence[Column]) -> None:
        self._slots, self._columns = slots, columns
        *self._offsets, self._stride = itertools.accumulate((c.row_bytes for c in columns), initial=0)
        self._marks_at = -(-slots.table_slots.rows * self._stride // 8) * 8
        self.file_size = self._marks_at + 8 * len(slots.in_table) * len(columns)
        self.recipe = recipe_of(slots, [column.recipe for column in columns])

    def mapped(self, pages: mmap.mmap) -> dict[Column, ColumnData]:
        rows = np.frombuffer(pages, np.uint8, self._slots.table_slots.rows * self._stride)
        return self._columns_in(rows, self._marks(pages)[self._slots.table_entries], pages)

    def in_memory(self) -> dict[Column, ColumnData]:
        """Decode the chosen episodes into memory, where they lie end to end."""
        table, every = np.empty(self._slots.rows * self._stride, np.uint8), np.ones(len(self._slots), bool)

        def write(at: int, block: Bytes) -> None:
            table[at : at + len(block)] = block

        return self._columns_in(table, self._fill(write, every, self._slots.starts), None)

    def _missing(self, pages: mmap.mmap | None) -> Flags:
        """Return whether the table lacks each of the chosen episodes."""
        if pages is None:
            return np.ones(len(self._slots), bool)
        return np.asarray(np.any(self._marks(pages)[self._slots.table_entries] == _UNWRITTEN, axis=1))

    def bytes_missing(self, pages: mmap.mmap | None) -> int:
        return int(self._slots.lengths[self._missing(pages)].sum()) * self._stride

    def complete(self, descriptor: int, pages: mmap.mmap, progress: Progress) -> None:
        """Write the missing episodes, and mark them once they are on the disk and the data is unchanged."""
        missing, write = self._missing(pages), functools.partial(write_at, descriptor)
        found = self._fill(write, missing, self._slots.first_slots, progress)
        self._slots.dataset.verify_unchanged(Job())
        os.fsync(descriptor)
        marks = self._marks(pages).copy()
        marks[self._slots.table_entries[missing]] = found[missing]
        write(self._marks_at, marks)

    def _marks(self, pages: mmap.mmap) -> Ints:
        return np.frombuffer(pages, np.int64, offset=self._marks_at).reshape(-1, len(self._columns))

    def _columns_in(self, rows: Bytes, marks: Ints, pages: mmap.mmap | None) -> dict[Column, ColumnData]:
        found, table = {}, rows.reshape(-1, self._stride)
        for column, offset, own in zip(self._columns, self._offsets, marks.T, strict=True):
            episodes = np.flatnonzero(own != _FINITE)
            nonfinite = np.stack([episodes, own[episodes] - 1], axis=1)
            found[column] = ColumnData(table, offset, column.row_shape, column.dtype, pages, nonfinite)
        return found

    def _blocks(self, wanted: Flags) -> list[range]:
        """Cut the slots into runs that begin and end in wanted episodes."""
        height, slots = max(1, min(_BLOCK_BYTES // self._stride, TUNING.table_block_slots)), self._slots
        starts, ends, blocks = slots.starts[wanted], slots.ends[wanted], []
        for at in range(0, slots.rows, height):
            first, stop = ends.searchsorted(at, "right"), starts.searchsorted(at + height)
            if first < stop:
                blocks.append(range(max(at, starts[first]), min(at + height, ends[stop - 1])))
        return blocks

    def _fill(
        self,
        write: Callable[[int, Bytes], object],
        wanted: Flags,
        starts: Ints,
        progress: Progress | None = None,
    ) -> Ints:
        """Write the `wanted` episodes at their `starts`, and return the marks of all chosen ones.

        `write` gets the offset and bytes of each run of slots, on any thread.
        """
        backwards = any(column.backwards for column in self._columns)
        blocks = self._blocks(wanted)[:: -1 if backwards else 1]
        marks, lock = np.full((len(self._slots), len(self._columns)), _FINITE), threading.Lock()
        numbers = np.arange(len(self._slots))

        def fill_block(number: int) -> None:
            run = blocks[number]
            episodes = self._slots.spread(numbers, run)
            steps = np.arange(run.start, run.stop) - self._slots.starts[episodes]
            values = [column.read(episodes, steps) for column in self._columns]
            for own, bad in zip(marks.T, map(nonfinite_rows, values), strict=True):
                with lock:
                    np.minimum.at(own, episodes[bad], steps[bad] + 1)
            parts = [ColumnData.over(own).table for own in values]
            block = np.concatenate(parts, axis=1) if len(parts) > 1 else parts[0]
            places, kept = starts[episodes] + steps, wanted[episodes]
            cuts = np.flatnonzero((np.diff(places) != 1) | np.diff(kept)) + 1
            for low, high in itertools.pairwise([0, *cuts.tolist(), len(steps)]):
                if kept[low]:
                    write(int(places[low]) * self._stride, block[low:high].reshape(-1))

        Job(Team(), 1 if backwards else Team().cores(), _WORKING_BYTES, progress).run(
            f"Decoding {some([column.name for column in self._columns], 3)}",
            np.array([len(block) * self._stride for block in blocks], np.int64),
            fill_block,
            bytes_each=3 * _BLOCK_BYTES + max(column.bytes_to_read for column in self._columns),
        )
        return marks


def recipe_of(slots: Slots, contents: object) -> str:
    """Return the name of a table, which follows from its episodes and from what it holds of each."""
    dataset, table = slots.dataset, slots.dataset.episodes
    episodes = slots.in_table, slots.steps, dataset.part_names, table.part, table.start, table.keeps_ending
    return digest_of(_FORMAT, rlstats.__version__, dataset.layout.name, *episodes, contents)


def cache_folder_of(dataset: Dataset) -> CacheFolder:
    named = [str(location.absolute().resolved()) for location in dataset.arguments]
    places = [str(source.location.absolute().resolved()) for source in dataset.sources]
    return CacheFolder(digest_of(named), digest_of(places, [s.fingerprint for s in dataset.sources]), named)


def cached(
    folder: CacheFolder, tables: Sequence[Table], progress: Progress | None = None
) -> dict[Column, ColumnData]:
    """Map the tables, and first write the episodes that the cache lacks. Raises `NoRoom`."""
    found = {table: folder.find(table.recipe, table.file_size) for table in tables}
    if any(table.bytes_missing(pages) for table, pages in found.items()):
        with folder.building():
            # Another process may have written them while this one waited.
            found = {table: folder.find(table.recipe, table.file_size) for table in tables}
            missing = {table: table.bytes_missing(pages) for table, pages in found.items()}
            folder.make_room(sum(missing.values()))
            for table in filter(missing.get, tables):
                with folder.extending(table.recipe, table.file_size) as (descriptor, pages):
                    table.complete(descriptor, pages, progress or _DecodingProgress())
                found[table] = pages
    return {key: data for table, own in found.items() if own for key, data in table.mapped(own).items()}


class _DecodingProgress:
    """Reports progress on stderr, if the work takes more than a few seconds."""

    def __init__(self) -> None:
        self._due, self._spoke = time.monotonic() + _FIRST_LINE_SECONDS, False

    def __call__(self, phase: str, done: int, total: int) -> None:
        if time.monotonic() >= self._due or (self._spoke and done == total):
            self._due, self._spoke = time.monotonic() + _LINE_SECONDS, True
            line = f"rlstats: {ascii(phase)[1:-1]}, once: {done / total:.0%} of {total / 1e6:,.0f} MB"
            print(line, file=sys.stderr)
