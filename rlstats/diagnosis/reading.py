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

from rlstats.aliases import Ints, Shape
from rlstats.datasets.stream import Stream
from rlstats.diagnosis.report import MAX_LISTED, Column, ColumnLabels, Finding, Place, finding, listing
from rlstats.errors import RlstatsError
from rlstats.scan.chunk_feed import ActionChunkFeed
from rlstats.scan.feeds import StoredFeed
from rlstats.scan.options import Pooling
from rlstats.stats.naming import Names
from rlstats.stats.reduction import Table

LARGEST = np.float64(1e145)
"""Beyond this, a sum of squares may not fit float64."""

Placed = tuple[Table, range | Ints]
"""A table, and the rows of the stream that it was made from. Each row gives equally many of its lines."""


def episode_numbers(stream: Stream, rows: Ints) -> Ints:
    """Return the number, as users know it, of the episode that each row of a stream lies in."""
    return stream.dataset.episodes.numbers[stream.episodes[stream.bounds.searchsorted(rows, "right") - 1]]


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

    def add(self, stream: Stream, width: int, placed: Placed, lines: Ints, excess: NDArray[Any]) -> None:
        """Add offending values from some lines of a table, whose field has `width` columns in all.

        `excess` has a row for each of `lines`. It is 0 for a sound value, and negative for one that is too
        low. Its size ranks the values.
        """
        if not len(lines):
            return
        (values, columns), source = placed
        rows = lines // (len(values) // len(source))
        rows = rows + source.start if isinstance(source, range) else source[rows]
        episodes, sizes = episode_numbers(stream, rows), abs(excess)

        def example(i: int, j: int, rank: float) -> Example:
            return Example(rank, int(rows[i]), int(columns[j]), int(episodes[i]), float(values[lines[i], j]))

        counts = np.zeros((2, width), np.int64)
        counts[:, columns] = [np.count_nonzero(side, axis=0) for side in (excess < 0, excess > 0)]
        edges = np.flatnonzero(np.diff(episodes, prepend=-1, append=-1))
        found = Examples(int(counts.sum()), counts, episodes[edges[:-1]])
        peaks = np.maximum.reduceat(sizes.ravel(), edges[:-1] * len(columns)).astype(np.float64)
        for run in np.argsort(-peaks, kind="stable")[:MAX_LISTED]:
            i, j = divmod(int(sizes[edges[run] : edges[run + 1]].argmax()), len(columns))
            found.worst.append(example(edges[run] + i, j, -peaks[run]))
        if found.total <= MAX_LISTED:
            found.every = [example(i, j, 0.0) for i, j in np.argwhere(excess)]
        self.merge(found)

    def add_marked(self, stream: Stream, width: int, placed: Placed, marked: NDArray[np.bool_]) -> None:
        """Add the values of a table that are marked True, all as equally bad."""
        lines = np.flatnonzero(marked.any(axis=1))
        self.add(stream, width, placed, lines, marked[lines])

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
    """The first few runs of rows that cannot be read, each with the cause."""
    lost_rows: int = 0

    def merge(self, other: Damage) -> None:
        self.nonfinite.merge(other.nonfinite)
        self.enormous.merge(other.enormous)
        self.gaps = (self.gaps + other.gaps)[:MAX_LISTED]
        self.lost_rows += other.lost_rows


class CheckedFeed(StoredFeed):
    """A stored field. Of the blocks that the first pass found `damaged`, it gives what can be salvaged."""

    def __init__(self, stream: Stream, pooling: Pooling, names: Names = None) -> None:
        super().__init__(stream, pooling)
        self.damaged: frozenset[int] = frozenset()
        # A field that is pooled whole has no columns to name, whatever the shape of its statistic.
        is_named = len(names or ()) == self.reduction.width > 1
        self.columns = ColumnLabels(self.reduction.kept, names if is_named else None)

    def finding(self, kind: str, message: str, columns: Sequence[int], **unusual: Any) -> Finding:
        """Return a finding that counts columns, which are given by their flat positions."""
        listed = self.columns.listed(columns)
        return finding(kind, self.name, message, len(columns), columns=listed, **unusual)

    def placed(self, block: int) -> Iterator[tuple[Table, Any]]:
        return self.salvaged(block, Damage()) if block in self.damaged else self._intact(block)

    def place(self, origin: Shape, values: NDArray[Any]) -> Placed:
        """Return a box of the stream's values as a table."""
        return self.reduction.table(origin, values), range(origin[0], origin[0] + len(values))

    def salvaged(self, block: int, damage: Damage) -> Iterator[Placed]:
        """Yield what can be read of a block, with NaN for enormous values, and add the rest to `damage`."""
        for placed in self._readable(block, damage):
            (values, columns), rows = placed
            if values.dtype.kind == "f":
                finite = np.isfinite(values)
                damage.nonfinite.add_marked(self.stream, self.reduction.width, placed, ~finite)
                if values.itemsize >= 8 and (enormous := finite & (abs(values) >= LARGEST)).any():
                    damage.enormous.add_marked(self.stream, self.reduction.width, placed, enormous)
                    values = np.where(enormous, np.nan, values)
            yield Table(values, columns), rows

    def _intact(self, block: int) -> Iterator[Placed]:
        return super().placed(block)

    def _readable(self, block: int, damage: Damage) -> Iterator[Placed]:
        """Read one band of chunks at a time, so that a bad chunk costs only its own rows."""
        for store, array, low, high, position in self.stream.pieces(*self.span(block)):
            height, shift = (array.spec.chunks or store.tile_shape(array))[0], position - low
            edges = [low, *range(low - low % height + height, high, height), high]
            for start, stop in itertools.pairwise(edges):
                try:
                    tiles = [(origin, values.copy()) for origin, values in store.tiles(array, start, stop)]
                except RlstatsError as error:
                    rows = range(start + shift, stop + shift)
                    damage.merge(Damage(gaps=[(rows, str(error))], lost_rows=len(rows)))
                else:
                    yield from (self.place((top + shift, *rest), values) for (top, *rest), values in tiles)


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
