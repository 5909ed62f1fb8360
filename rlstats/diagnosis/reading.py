"""Read a field to its end, past chunks that fail and values that no sum can hold."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rlstats.datasets.stream import Stream
from rlstats.diagnosis.hits import Hits, PlacedTable
from rlstats.diagnosis.report import MAX_LISTED, ColumnLabels
from rlstats.errors import RlstatsError
from rlstats.kernels.strays import LARGEST
from rlstats.scan.chunk_feed import ActionChunkFeed
from rlstats.scan.feeds import StoredFeed
from rlstats.scan.options import Pooling
from rlstats.stats.naming import Names
from rlstats.stats.reduction import Table
from rlstats.storage.base import Tile


class Gap(NamedTuple):
    """Rows of a stream that cannot be read."""

    start: int
    stop: int
    cause: str


@dataclass
class Damage:
    nonfinite: Hits = field(default_factory=Hits)
    enormous: Hits = field(default_factory=Hits)
    gaps: list[Gap] = field(default_factory=list)
    """The first few."""
    lost_rows: int = 0

    def merge(self, other: Damage) -> None:
        self.nonfinite.merge(other.nonfinite)
        self.enormous.merge(other.enormous)
        self.gaps = (self.gaps + other.gaps)[:MAX_LISTED]
        self.lost_rows += other.lost_rows


class CheckedFeed(StoredFeed):
    """Blocks that the first pass found `damaged` are read with care from then on."""

    def __init__(self, stream: Stream, pooling: Pooling, names: Names = None) -> None:
        super().__init__(stream, pooling)
        self.damaged: frozenset[int] = frozenset()
        self.kept: dict[int, NDArray[Any]] | None = None
        """Blocks that need not be decoded again, if this field is to keep any."""
        # A field that is pooled whole has no columns to name, whatever the shape of its statistic.
        self.columns = ColumnLabels(
            self.reduction.kept, names if len(names or ()) == self.reduction.width > 1 else None
        )

    def follow(self, other: CheckedFeed) -> None:
        """Take the blocks of a field with the same rows, so that the two can be read side by side."""
        self.cuts, self.costs = other.cuts, np.diff(other.cuts) * self.stream.field.row_bytes

    def tables(self, block: int) -> Iterator[Table]:
        return (rowed.table for rowed in self.rowed(block))

    def rowed(self, block: int) -> Iterator[PlacedTable]:
        if block in self.damaged:
            return self.salvaged(block, Damage())
        if self.kept and block in self.kept:
            return self.rowed_from(block, self.kept[block])
        return self._sound(block)

    def _sound(self, block: int) -> Iterator[PlacedTable]:
        return map(self.as_rowed, self.stream.tiles(*self.span(block)))

    def _readable(self, block: int, damage: Damage) -> Iterator[PlacedTable]:
        return map(self.as_rowed, self._readable_tiles(block, damage))

    def read(self, start: int, stop: int) -> NDArray[Any]:
        """Rows of the stream, from the kept blocks if those have them."""
        blocks = range(int(self.cuts.searchsorted(start, "right")) - 1, int(self.cuts.searchsorted(stop)))
        if not (self.kept and all(block in self.kept for block in blocks)):
            return self.stream.read(start, stop)
        return np.concatenate(
            [self.kept[b][max(start - self.cuts[b], 0) : stop - self.cuts[b]] for b in blocks]
        )

    def rowed_from(self, block: int, held: NDArray[Any]) -> Iterator[PlacedTable]:
        """A block that is in memory, in pieces that fit the processor's cache."""
        step, corner = max(1, (1 << 20) // self.stream.field.row_bytes), (0,) * (held.ndim - 1)
        for at in range(0, len(held), step):
            yield self.as_rowed(Tile((self.span(block)[0] + at, *corner), held[at : at + step]))

    def as_rowed(self, tile: Tile) -> PlacedTable:
        table = self.reduction.table(*tile)
        return PlacedTable(table, tile.origin[0], len(table.values) // len(tile.values))

    def salvaged(self, block: int, damage: Damage) -> Iterator[PlacedTable]:
        """What can be read of a block, with NaN for what is enormous. What is wrong goes into `damage`."""
        for rowed in self._readable(block, damage):
            values, width = rowed.table.values, self.reduction.width
            if values.dtype.kind == "f":
                finite = np.isfinite(values)
                damage.nonfinite.add_marked(self.stream, rowed, ~finite, width)
                if values.itemsize >= 8 and (enormous := finite & (abs(values) >= LARGEST)).any():
                    damage.enormous.add_marked(self.stream, rowed, enormous, width)
                    rowed = rowed._replace(
                        table=Table(np.where(enormous, np.nan, values), rowed.table.columns)
                    )
            yield rowed

    def _readable_tiles(self, block: int, damage: Damage) -> Iterator[Tile]:
        """One band of chunks at a time, so that a bad chunk costs its own rows only."""
        for store, array, low, high, position in self.stream.pieces(*self.span(block)):
            height = (array.spec.chunks or store.tile_shape(array))[0]
            edges = [low, *range(low - low % height + height, high, height), high]
            for start, stop in itertools.pairwise(edges):
                first = position + start - low
                try:
                    tiles = [Tile(at, values.copy()) for at, values in store.tiles(array, start, stop)]
                except RlstatsError as error:
                    damage.merge(
                        Damage(gaps=[Gap(first, first + stop - start, str(error))], lost_rows=stop - start)
                    )
                    continue
                for (top, *rest), values in tiles:
                    yield Tile((first + top - start, *rest), values)


class CheckedChunks(CheckedFeed):
    """The action chunks that a model sees. A value's place is the step at which its chunk begins."""

    def __init__(self, chunks: ActionChunkFeed, pooling: Pooling, names: Names) -> None:
        super().__init__(chunks.stream, pooling)
        self._chunks, self.reduction, self.row_shape = chunks, chunks.reduction, chunks.row_shape
        self.dtype, self.rows, self.per_step = chunks.dtype, chunks.rows, chunks.per_step
        self.cuts, self.costs, self.bytes_each = chunks.cuts, chunks.costs, chunks.bytes_each
        self.columns = ColumnLabels(self.reduction.kept, names)

    def _sound(self, block: int) -> Iterator[PlacedTable]:
        for table, rows in self._chunks.placed(block):
            yield PlacedTable(table, 0, len(table.values) // len(rows), rows)

    def _readable(self, block: int, damage: Damage) -> Iterator[PlacedTable]:
        # What cannot be read is reported for the stored fields.
        with contextlib.suppress(RlstatsError):
            yield from self._sound(block)
