"""Read a field to its end, past damaged chunks and values, and keep examples of what is wrong."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rlstats.aliases import Flags, Floats, Ints, Shape
from rlstats.datasets.stream import Stream
from rlstats.diagnosis.report import MAX_LISTED, Column, ColumnLabels, Finding, Place, finding, listing
from rlstats.errors import RlstatsError
from rlstats.scan.chunk_feed import ActionChunkFeed
from rlstats.scan.feeds import StoredFeed
from rlstats.scan.options import Pooling
from rlstats.stats.naming import Names
from rlstats.stats.tables import Table
from rlstats.storage.base import Array, Store

LARGEST = np.float64(1e145)
"""Beyond this, a sum of squares may not fit float64."""

Placed = tuple[Table, range | Ints]
"""A table, and the rows of the stream that it was made from. Each row gives equally many of its lines."""


def has_episodes(stream: Stream) -> bool:
    """Return whether a stream's rows lie in episodes. If not, each file only passes for one."""
    return stream.dataset.has_episodes and stream.field.per_step


def place_of(stream: Stream, row: int, column: Column | None = None, value: float | None = None) -> Place:
    at = stream.locate(row)
    stored = value if value is None or math.isfinite(value) else str(value).replace("nan", "NaN")
    number = int(stream.dataset.episodes.numbers[at.episode])
    episode, step = (number, at.step) if has_episodes(stream) else (None, None)
    return Place(at.file, episode, step, at.row, column, stored, at.path or None)


class Example(NamedTuple):
    """One offending value. The worst sorts first, and among equals the earliest."""

    rank: float
    row: int
    column: int
    episode: int
    value: float


@dataclass
class Examples:
    """The count of some offending values, and a few of them. Merging gives one result in any order."""

    total: int = 0
    counts: Ints = field(default_factory=lambda: np.zeros((2, 1), np.int64))
    """How many values of each column are too low (row 0) and too high (row 1). It broadcasts while empty."""
    episodes: Ints = field(default_factory=lambda: np.empty(0, np.int64))
    """The numbers of all episodes that hold any."""
    worst: list[Example] = field(default_factory=list)
    """The worst value of each of the worst episodes."""
    every: list[Example] = field(default_factory=list)
    """All the values, as long as there are no more than `MAX_LISTED`."""

    def __bool__(self) -> bool:
        return self.total > 0

    def add(self, stream: Stream, width: int, placed: Placed, at: Ints, excess: Floats | None = None) -> None:
        """Add the values at some flat positions of a table, whose field has `width` columns in all.

        `excess` says how far each is too high, or with a minus too low. Without it, all are equally bad.
        """
        if not len(at):
            return
        (values, columns), source = placed
        (lines, places), excess = np.divmod(at, len(columns)), np.ones(len(at)) if excess is None else excess
        rows, columns = lines // (len(values) // len(source)), columns[places]
        rows = rows + source.start if isinstance(source, range) else source[rows]
        positions = stream.episodes[stream.bounds.searchsorted(rows, "right") - 1]
        episodes, sizes = stream.dataset.episodes.numbers[positions], abs(excess)

        def example(i: int, rank: float) -> Example:
            value = float(values[lines[i], places[i]])
            return Example(rank, int(rows[i]), int(columns[i]), int(episodes[i]), value)

        counts = np.bincount(columns + width * (excess > 0), minlength=2 * width).reshape(2, width)
        edges = np.flatnonzero(np.diff(episodes, prepend=-1, append=-1))
        found, peaks = Examples(len(at), counts, episodes[edges[:-1]]), np.maximum.reduceat(sizes, edges[:-1])
        for run in np.argsort(-peaks, kind="stable")[:MAX_LISTED]:
            found.worst.append(example(edges[run] + sizes[edges[run] : edges[run + 1]].argmax(), -peaks[run]))
        found.every = [example(i, 0.0) for i in range(len(at))] if len(at) <= MAX_LISTED else []
        self.merge(found)

    def merge(self, other: Examples) -> Examples:
        if other:
            self.total, self.counts = self.total + other.total, self.counts + other.counts
            both = np.sort(np.concatenate([self.episodes, other.episodes]), kind="stable")
            self.episodes = both[np.diff(both, prepend=-1) > 0]
            by_episode = {one.episode: one for one in sorted(self.worst + other.worst, reverse=True)}
            self.worst = sorted(by_episode.values())[:MAX_LISTED]
            self.every = sorted(self.every + other.every) if self.total <= MAX_LISTED else []
        return self

    @property
    def columns(self) -> list[int]:
        return [int(column) for column in np.flatnonzero(self.counts.any(axis=0))]

    def finding(self, stream: Stream, labels: ColumnLabels, kind: str, what: str, more: str = "") -> Finding:
        """Return a finding whose message is `what`, where the values are, a full stop, and then `more`."""
        where = labels.phrase(self.columns)
        episodes = [one.episode for one in self.worst] if has_episodes(stream) else []
        if episodes:
            where += f" {'of' if where else 'in'} {listing('episode', episodes, len(self.episodes))}"
            episodes += self.episodes.tolist()
        shown = sorted(self.every, key=lambda one: one[1:3] != self.worst[0][1:3]) or self.worst
        places = (place_of(stream, one.row, labels.at(one.column), one.value) for one in shown)
        lists: dict[str, Any] = {"columns": labels.listed(self.columns), "episodes": episodes}
        return finding(kind, stream.field.name, f"{what}{where}.{more}", self.total, places=places, **lists)


@dataclass
class Damage:
    """What is wrong with a run of blocks."""

    nonfinite: Examples = field(default_factory=Examples)
    enormous: Examples = field(default_factory=Examples)
    gaps: list[tuple[range, str]] = field(default_factory=list)
    """The runs of rows that cannot be read, each with the cause."""

    def merge(self, other: Damage) -> None:
        self.nonfinite.merge(other.nonfinite)
        self.enormous.merge(other.enormous)
        self.gaps += other.gaps

    def episodes(self, stream: Stream) -> Ints:
        """Return the numbers of the episodes that have any damage."""
        return np.concatenate([self.nonfinite.episodes, self.enormous.episodes, self.lost_episodes(stream)])

    def lost_episodes(self, stream: Stream) -> Ints:
        """Return the numbers of the episodes that have rows which cannot be read."""
        edges = [stream.bounds.searchsorted([rows[0], rows[-1]], "right") for rows, _ in self.gaps]
        own = sorted({episode for first, last in edges for episode in range(first - 1, last)})
        return np.asarray(stream.dataset.episodes.numbers[stream.episodes[own]])


class CheckedFeed(StoredFeed):
    """A stored field. Of the blocks that the first pass found `damaged`, it gives what can be salvaged."""

    def __init__(self, stream: Stream, pooling: Pooling, names: Names = None) -> None:
        super().__init__(stream, pooling)
        self.damaged: frozenset[int] = frozenset()
        self._kept: tuple[NDArray[Any], Flags] | None = None
        # A field that is pooled whole has no columns to name, whatever the shape of its statistic.
        is_named = len(names or ()) == self.reduction.width > 1
        self.columns = ColumnLabels(self.reduction.kept, names if is_named else None)

    def finding(self, kind: str, message: str, columns: Sequence[int], **unusual: Any) -> Finding:
        """Return a finding that counts columns, which are given by their flat positions."""
        listed = self.columns.listed(columns)
        return finding(kind, self.name, message, len(columns), columns=listed, **unusual)

    def keep_rows(self) -> None:
        """From now on keep each row that is read, so that a later pass need not decode it again."""
        rows = self.stream.rows
        self._kept = np.empty((rows, *self.stream.field.row_shape), self.dtype), np.zeros(rows, bool)

    def read(self, start: int, stop: int) -> NDArray[Any]:
        """Return rows of the stream, which the caller must not change."""
        if self._kept is None:
            return self.stream.read(start, stop)
        values, is_filled = self._kept
        if not is_filled[start:stop].all():
            values[start:stop] = self.stream.read(start, stop)
            is_filled[start:stop] = True
        return values[start:stop]

    def placed(self, block: int) -> Iterator[tuple[Table, Any]]:
        return self.salvaged(block, Damage()) if block in self.damaged else self._intact(block)

    def tables_of(self, block: int, values: NDArray[Any]) -> Iterator[Placed]:
        """Yield a block that is in memory, in pieces that fit the processor's cache."""
        step, corner = max(1, (1 << 20) // self.stream.field.row_bytes), (0,) * (values.ndim - 1)
        for at in range(0, len(values), step):
            yield self._place((self.span(block)[0] + at, *corner), values[at : at + step])

    def _place(self, origin: Shape, values: NDArray[Any]) -> Placed:
        return self.reduction.table(origin, values), range(origin[0], origin[0] + len(values))

    def salvaged(self, block: int, damage: Damage) -> Iterator[Placed]:
        """Yield what can be read of a block, with NaN for enormous values, and add the rest to `damage`."""
        for placed in self._readable(block, damage):
            (values, columns), rows = placed
            if values.dtype.kind == "f":
                finite = np.isfinite(values)
                damage.nonfinite.add(self.stream, self.reduction.width, placed, np.flatnonzero(~finite))
                if (enormous := finite & (abs(values) > LARGEST)).any():
                    damage.enormous.add(self.stream, self.reduction.width, placed, np.flatnonzero(enormous))
                    values = np.where(enormous, np.nan, values)
            yield Table(values, columns), rows

    def _intact(self, block: int) -> Iterator[Placed]:
        yield from (
            self.tables_of(block, self.read(*self.span(block))) if self._kept else super().placed(block)
        )

    def _readable(self, block: int, damage: Damage) -> Iterator[Placed]:
        for store, array, low, high, position in self.stream.pieces(*self.span(block)):
            height = store.tile_shape(array)[0]
            yield from self._bands(store, array, range(low, high), position - low, height, damage)

    def _bands(
        self, store: Store, array: Array, rows: range, shift: int, height: int, damage: Damage
    ) -> Iterator[Placed]:
        """Read one band at a time, and a bad one chunk by chunk, so that damage costs only its own rows."""
        edges = [rows.start, *range(rows.start - rows.start % height + height, rows.stop, height), rows.stop]
        least = array.spec.chunks[0] if array.spec.chunks else height
        for start, stop in itertools.pairwise(edges):
            try:
                tiles = [(at, values.copy()) for at, values in store.tiles(array, start, stop, height)]
            except RlstatsError as error:
                if least < height:
                    yield from self._bands(store, array, range(start, stop), shift, least, damage)
                else:
                    damage.gaps.append((range(start + shift, stop + shift), str(error)))
            else:
                yield from (self._place((top + shift, *rest), values) for (top, *rest), values in tiles)


class CheckedChunks(CheckedFeed):
    """The action chunks that a model sees. A value's place is the step at which its chunk begins."""

    def __init__(self, chunks: ActionChunkFeed, pooling: Pooling, names: Names) -> None:
        super().__init__(chunks.stream, pooling)
        self._chunks, self.reduction, self.row_shape = chunks, chunks.reduction, chunks.row_shape
        self.dtype, self.rows, self.per_step = chunks.dtype, chunks.rows, chunks.per_step
        self.cuts, self.costs, self.bytes_each = chunks.cuts, chunks.costs, chunks.bytes_each
        self.columns = ColumnLabels(self.reduction.kept, names)

    def _intact(self, block: int) -> Iterator[Placed]:
        return self._chunks.placed(block)

    def _readable(self, block: int, damage: Damage) -> Iterator[Placed]:
        # What cannot be read is reported for the stored fields.
        with contextlib.suppress(RlstatsError):
            yield from self._intact(block)
