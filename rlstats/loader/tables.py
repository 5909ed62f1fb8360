"""Columns side by side in the rows of a table, decoded once into the cache or into memory."""

from __future__ import annotations

import functools
import itertools
import math
import mmap
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import rlstats
from rlstats.aliases import Bytes, Shape
from rlstats.datasets.dataset import Dataset
from rlstats.errors import RlstatsError, io_errors, some
from rlstats.files.places import Paths, locate_datasets
from rlstats.files.writes import write_at
from rlstats.loader.cache import CacheFolder
from rlstats.loader.columns import Column, Slots, digest_of
from rlstats.parallel.job import Job, Progress
from rlstats.parallel.team import Team

# Change it whenever the same recipe would give other bytes.
_FORMAT = 1
_BLOCK_BYTES, _BLOCK_SLOTS, _WORKING_BYTES = 12 << 20, 1 << 17, 128 << 20
_FIRST_LINE_SECONDS, _LINE_SECONDS = 2.0, 10.0


class Cells(NamedTuple):
    """Where the values of a column lie."""

    table: Bytes
    """With one row a slot."""
    offset: int
    row_shape: Shape
    dtype: np.dtype[Any]
    pages: mmap.mmap | None = None

    @classmethod
    def over(cls, values: NDArray[Any]) -> Cells:
        return cls(values.reshape(len(values), -1).view(np.uint8), 0, values.shape[1:], values.dtype)

    @property
    def size(self) -> int:
        return math.prod(self.row_shape) * self.dtype.itemsize

    @property
    def values(self) -> NDArray[Any]:
        return (
            self.table[:, self.offset : self.offset + self.size].view(self.dtype).reshape(-1, *self.row_shape)
        )


class PackedRows:
    def __init__(self, slots: Slots, columns: Sequence[Column]) -> None:
        self._slots, self._columns = slots, columns
        *self._offsets, self._stride = itertools.accumulate((c.row_bytes for c in columns), initial=0)
        self.nbytes = slots.rows * self._stride
        table = slots.dataset.episodes
        episodes = slots.chosen, slots.ends, table.part, table.start
        recipes = [column.recipe for column in columns]
        self.recipe = digest_of(_FORMAT, rlstats.__version__, slots.dataset.layout.name, *episodes, recipes)

    def cells(self, pages: mmap.mmap | Bytes) -> dict[Column, Cells]:
        table = np.frombuffer(pages, np.uint8).reshape(-1, self._stride)
        mapped = pages if isinstance(pages, mmap.mmap) else None
        return {
            column: Cells(table, offset, column.row_shape, column.dtype, mapped)
            for column, offset in zip(self._columns, self._offsets, strict=True)
        }

    def in_memory(self) -> dict[Column, Cells]:
        table = np.empty(self.nbytes, np.uint8)
        self.fill(lambda at, block: np.copyto(table[at : at + len(block)], block), None)
        return self.cells(table)

    def fill(self, write: Callable[[int, Bytes], object], progress: Progress | None) -> None:
        """`write` gets the offset and bytes of each block, on any thread."""
        height, count = max(1, min(_BLOCK_BYTES // self._stride, _BLOCK_SLOTS)), self._slots.rows
        backwards = any(column.backwards for column in self._columns)
        blocks = [range(at, min(at + height, count)) for at in range(0, count, height)][
            :: -1 if backwards else 1
        ]

        def fill_block(number: int) -> None:
            episodes, steps = self._slots.of_run(blocks[number])
            parts = [Cells.over(column.read(episodes, steps)).table for column in self._columns]
            block = np.concatenate(parts, axis=1) if len(parts) > 1 else parts[0]
            write(blocks[number].start * self._stride, block.reshape(-1))

        Job(Team(), 1 if backwards else Team().cores(), _WORKING_BYTES, progress).run(
            f"Decoding {some([column.name for column in self._columns], 3)}",
            np.array([len(block) * self._stride for block in blocks], np.int64),
            fill_block,
            bytes_each=3 * _BLOCK_BYTES + max(column.bytes_to_read for column in self._columns),
        )


def cached(
    dataset: Dataset, paths: Paths, tables: Sequence[PackedRows], progress: Progress | None = None
) -> dict[Column, Cells]:
    """Map the tables, and first write those that the cache lacks. Raises `NoRoom`."""
    folder = _folder_for(dataset, paths)
    found = {table: folder.find(table.recipe, table.nbytes) for table in tables}
    if None in found.values():
        with folder.building():
            found = {table: folder.find(table.recipe, table.nbytes) for table in tables}
            missing = [table for table in tables if found[table] is None]
            folder.require_space(sum(table.nbytes for table in missing))
            for table in missing:
                with folder.new_table(table.recipe) as descriptor:
                    table.fill(functools.partial(write_at, descriptor), progress or _DecodingProgress())
                    dataset.verify_unchanged(Job())
                found[table] = folder.find(table.recipe, table.nbytes)
    cells: dict[Column, Cells] = {}
    for table, pages in found.items():
        if pages is None:
            raise RlstatsError(f"{folder.path} was cleared while it was being written. Try again.")
        cells |= table.cells(pages)
    return cells


def _folder_for(dataset: Dataset, paths: Paths) -> CacheFolder:
    places = [str(source.location.absolute().resolved()) for source in dataset.sources]
    marks = [(source.fingerprint, _change_times(dataset, i)) for i, source in enumerate(dataset.sources)]
    named = [str(location.absolute().resolved()) for location in locate_datasets(paths)]
    return CacheFolder(digest_of(named), digest_of(places, marks), named)


def _change_times(dataset: Dataset, number: int) -> list[int]:
    """A fingerprint samples a large file, and `cp -p` or rsync can edit one and restore its other time."""
    source = dataset.sources[number]
    if not source.location.local:
        return []
    files = dataset.store(number).files() if source.location.is_folder() else [source.location]
    with io_errors(f"read {source.location}"):
        return [file.local.stat().st_ctime_ns for file in (*files, *source.linked_files) if file.local]


class _DecodingProgress:
    """Progress on stderr, of work that takes long enough to wonder about."""

    def __init__(self) -> None:
        self._due, self._spoke = time.monotonic() + _FIRST_LINE_SECONDS, False

    def __call__(self, phase: str, done: int, total: int) -> None:
        if time.monotonic() >= self._due or (self._spoke and done == total):
            self._due, self._spoke = time.monotonic() + _LINE_SECONDS, True
            print(
                f"rlstats: {ascii(phase)[1:-1]}, once: {done / total:.0%} of {total / 1e6:,.0f} MB",
                file=sys.stderr,
            )
