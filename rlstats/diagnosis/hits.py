"""A bounded record of offending values. Merges give the same record in any order."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rlstats.aliases import Floats, Ints
from rlstats.datasets.stream import Stream
from rlstats.diagnosis.report import (
    MAX_LISTED,
    ColumnLabels,
    Finding,
    Place,
    listing,
)
from rlstats.kernels.strays import DIVISOR, HIGH, LARGEST, LOW, OFFSET, SHIFT, find_strays
from rlstats.stats.moments import as_kernel_input
from rlstats.stats.reduction import Table

_UNNAMED = ColumnLabels()


class Hit(NamedTuple):
    """Sorts the worst first, and of equals the earliest."""

    rank: float
    row: int
    column: int
    episode: int
    value: float


class PlacedTable(NamedTuple):
    """A table that knows its place in a stream."""

    table: Table
    top: int
    per_row: int
    """How many of the table's rows one row of the stream makes: more than 1 where axes are pooled."""
    rows: Ints | None = None
    """The stream's rows, counted from `top`, if they do not simply follow one another."""

    def rows_at(self, lines: Ints) -> Ints:
        return self.top + (lines // self.per_row if self.rows is None else self.rows[lines // self.per_row])


def bounds_of(
    width: int, low: Any, high: Any, shift: Any = 0.0, divisor: Any = 1.0, offset: Any = 0.0
) -> Floats:
    """The bounds that `find_strays` takes."""
    return np.array(
        [np.broadcast_to(part, width) for part in (shift, divisor, offset, low, high)], np.float64
    )


def scaled(values: Any, bounds: Floats) -> Floats:
    with np.errstate(all="ignore"):
        result: Floats = (values - bounds[SHIFT]) / bounds[DIVISOR] + bounds[OFFSET]
    return result


def strays(values: Any, bounds: Floats) -> NDArray[np.bool_]:
    result = scaled(values, bounds)
    outside: NDArray[np.bool_] = (result < bounds[LOW]) | (result > bounds[HIGH])
    outside &= abs(values) < np.float64(LARGEST)
    return outside


def crosses(extremes: Floats, bounds: Floats) -> NDArray[np.bool_]:
    """Which columns, given their minima and maxima, have a value out of bounds."""
    ends = scaled(extremes, bounds)
    crossed: NDArray[np.bool_] = ((ends < bounds[LOW]) | (ends > bounds[HIGH])).any(axis=0)
    crossed &= extremes[0] <= extremes[1]
    return crossed


@dataclass
class Hits:
    counts: Ints | None = None
    """Below and above the bounds, in each column."""
    episodes: Ints = field(default_factory=lambda: np.empty(0, np.int64))
    worst: list[Hit] = field(default_factory=list)
    """One for each of the worst episodes."""
    every: list[Hit] = field(default_factory=list)
    """All of them, as long as they are few."""
    total: int = 0

    def __bool__(self) -> bool:
        return self.total > 0

    def add_marked(self, stream: Stream, rowed: PlacedTable, marked: NDArray[np.bool_], width: int) -> None:
        if marked.any():
            self.add_strays(stream, rowed, bounds_of(len(rowed.table.columns), 0, 0), width, marked)

    def add_strays(
        self, stream: Stream, rowed: PlacedTable, bounds: Floats, width: int, judged: Any = None
    ) -> None:
        """`bounds` are for the table's columns, and limit its values, or else those of `judged`."""
        values, columns = rowed.table
        judged = as_kernel_input(values if judged is None else judged)
        counts, bounds = np.zeros((2, len(columns)), np.int64), np.ascontiguousarray(bounds)
        excess, where = np.empty(len(values)), np.empty(len(values), np.int64)
        total = find_strays(judged, bounds, counts, excess, where)
        if not total:
            return
        lines = np.flatnonzero(excess)
        rows = rowed.rows_at(lines)
        owners = numbers_of(stream, stream.bounds.searchsorted(rows, "right") - 1)

        def hit(i: int, place: int, rank: float) -> Hit:
            return Hit(
                rank, int(rows[i]), int(columns[place]), int(owners[i]), float(values[lines[i], place])
            )

        starts = np.flatnonzero(np.diff(owners, prepend=-1))
        peaks, stops = np.maximum.reduceat(excess[lines], starts), np.append(starts[1:], len(lines))
        found = Hits(np.zeros((2, width), np.int64), owners[starts], total=total)
        assert found.counts is not None
        found.counts[:, columns] = counts
        for run in np.argsort(-peaks, kind="stable")[:MAX_LISTED].tolist():
            i = int(starts[run] + excess[lines[starts[run] : stops[run]]].argmax())
            found.worst.append(hit(i, where[lines[i]], -float(peaks[run])))
        if total <= MAX_LISTED:
            found.every = [hit(i, place, 0.0) for i, place in np.argwhere(strays(judged[lines], bounds))]
        self.merge(found)

    def merge(self, other: Hits) -> Hits:
        if other.counts is None:
            return self
        self.counts = other.counts if self.counts is None else self.counts + other.counts
        self.total += other.total
        both = np.sort(np.concatenate([self.episodes, other.episodes]), kind="stable")
        self.episodes = both[np.diff(both, prepend=-1) > 0]
        by_episode = {hit.episode: hit for hit in sorted(self.worst + other.worst, reverse=True)}
        self.worst = sorted(by_episode.values())[:MAX_LISTED]
        self.every = sorted(self.every + other.every) if self.total <= MAX_LISTED else []
        return self

    @property
    def columns(self) -> list[int]:
        return [] if self.counts is None else np.flatnonzero(self.counts.any(axis=0)).tolist()

    def whereabouts(self, stream: Stream, labels: ColumnLabels) -> str:
        """` in columns 1, 2 of episodes 3, 4`."""
        columns = labels.phrase(self.columns)
        if not stream.dataset.has_episodes:
            return columns
        episodes = listing("episode", [hit.episode for hit in self.worst], len(self.episodes))
        return f"{columns} {'of' if columns else 'in'} {episodes}"

    def finding(
        self, stream: Stream, labels: ColumnLabels, severity: str, kind: str, message: str, remedy: str
    ) -> Finding:
        first = [(hit.row, hit.column) for hit in self.worst[:1]]
        hits = sorted(self.every, key=lambda hit: (hit.row, hit.column) not in first) or self.worst
        places = tuple(place_of(stream, hit.row, hit.column, labels, hit.value) for hit in hits)
        episodes = episodes_of(stream, (hit.episode for hit in self.worst))
        columns = labels.listed(self.columns)
        return Finding(
            severity, kind, stream.field.name, message, remedy, self.total, columns, episodes, places
        )


def numbers_of(stream: Stream, which: Ints | slice) -> Ints:
    """What users call some of a stream's episodes."""
    return stream.dataset.episodes.numbers[stream.episodes[which]]


def episodes_of(stream: Stream, episodes: Iterable[int]) -> tuple[int, ...]:
    """In the plain layout files pass for episodes, which users are not to see."""
    return tuple(episodes)[:MAX_LISTED] if stream.dataset.has_episodes and stream.field.per_step else ()


def place_of(
    stream: Stream, row: int, column: int = 0, labels: ColumnLabels = _UNNAMED, value: float | None = None
) -> Place:
    found, stepped = stream.locate(row), stream.dataset.has_episodes and stream.field.per_step
    stored = value if value is None or math.isfinite(value) else str(value).replace("nan", "NaN")
    episode, step = (
        (int(stream.dataset.episodes.numbers[found.episode]), found.step) if stepped else (None, None)
    )
    return Place(found.file, episode, step, found.row, labels.at(column), stored, found.path or None)
