"""The rows of one field over the chosen episodes, as one long array, and the blocks that it is read in."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rlstats.aliases import Ints
from rlstats.datasets.dataset import Dataset, Field
from rlstats.datasets.views import unrounded
from rlstats.errors import RlstatsError
from rlstats.files.buffers import PIECE_BYTES, borrow
from rlstats.files.location import Location
from rlstats.files.threads import thread_map
from rlstats.storage import batches
from rlstats.storage.base import AHEAD_BYTES, WIDE_PIECE_BYTES, Array, Run, Store, Tile, piece_shape
from rlstats.storage.columns import ArrayColumn, specs_of
from rlstats.tuning import TUNING

# Blocks grow with the field, so that a plan stays small and a large job still splits evenly.
# These numbers shape the merge tree: changing one changes the last bits of results.
MAX_BLOCK_BYTES, BLOCKS_WANTED = 64 << 20, 256
# Reading this much between two rows costs less than a second read.
_NEAR_BYTES = 64 << 10
_STORES_AHEAD = 16


class Piece(NamedTuple):
    """Rows `start` to `stop` of one array, which begin at row `position` of the stream."""

    store: Store
    array: Array
    start: int
    stop: int
    position: int


class _Gatherer:
    """Lays pieces end to end, and gives each store all of its own at once."""

    def __init__(self, out: NDArray[Any]) -> None:
        self._out, self._runs, self._filled, self.rows = out, list[Run](), 0, 0
        self._store: Store | None = None

    def add(self, piece: Piece) -> None:
        if piece.store is not self._store:
            self.take()
            self._store = piece.store
        self._runs.append(piece[1:4])
        self.rows += piece.stop - piece.start

    def take(self) -> NDArray[Any]:
        """Return all rows that were added so far."""
        runs, out = self._runs, self._out[self._filled : self.rows]
        if self._store and any(map(_are_near, runs, runs[1:])):
            # Run by run, a chunk that holds many would be decoded once for each.
            breaks = [i + 1 for i, is_near in enumerate(map(_are_near, runs, runs[1:])) if not is_near]
            for first, stop in itertools.pairwise([0, *breaks, len(runs)]):
                out = out[_read_near(self._store, runs[first:stop], out) :]
        elif self._store:
            self._store.read_runs(runs, out)
        self._runs, self._filled = [], self.rows
        return self._out[: self.rows]


def _are_near(run: Run, following: Run) -> bool:
    """Return whether a run starts a row after another, or in the chunk in which that one ends."""
    (array, _, stop), start = run, following[1]
    if array is not following[0] or start < stop:
        return False
    chunks = array.spec.chunks
    return start == stop + 1 or bool(chunks and start // chunks[0] == (stop - 1) // chunks[0])


def _read_near(store: Store, runs: list[Run], out: NDArray[Any]) -> int:
    """Fill the start of `out` with ascending runs of one array, in one pass. Return the number of rows."""
    rows = np.concatenate([np.arange(start, stop) for _, start, stop in runs])
    for tile in store.tiles(runs[0][0], runs[0][1], runs[-1][2]):
        band, *columns = tile.box
        low, high = rows.searchsorted([band.start, band.stop]).tolist()
        out[(slice(low, high), *columns)] = tile.values[rows[low:high] - band.start]
    return len(rows)


class RowAddress(NamedTuple):
    file: str
    path: str
    """Of the array within the file."""
    episode: int
    step: int
    """As the untrimmed dataset counts it."""
    row: int
    """Within the array."""


class Stream:
    """Holds every row of data of the chosen episodes, a final observation included. Safe under threads.

    Of a trimmed dataset it holds the kept steps. The final observation is then the next one that is stored.
    Flags go on marking the episode: one for its start is taken from its first stored row, and any other from
    its last stored row, if the episode `keeps_ending`.
    """

    def __init__(self, dataset: Dataset, field: Field, chosen: Ints | None = None) -> None:
        if field.problem:
            raise RlstatsError(field.problem)
        if chosen is not None and not field.per_step:
            raise RlstatsError(
                f"{dataset.name}: {field.name} is not per step, so episodes cannot be chosen from it. Leave "
                "it out."
            )
        self.dataset, self.field = dataset, field
        self.episodes: Ints = field.parts
        """The chosen episodes that have this field."""
        self.bounds: Ints = np.append(0, np.cumsum(field.lengths))
        """`episodes[i]` has rows `bounds[i]` to `bounds[i + 1]`."""
        # A span is as many runs of rows as lie end to end in one array.
        self._arrays, self._span_bounds = field.parts, self.bounds
        self._starts: Ints = np.broadcast_to(np.int64(0), len(field.parts))
        # All that holds if each episode is a whole array, and then even a million take little memory.
        is_in_all = len(field.parts) == len(dataset.part_names) and np.all(dataset.part_episodes == 1)
        if chosen is not None or dataset is not dataset.untrimmed or field.blank_rows or not is_in_all:
            self._find_spans(chosen)
        self.rows = int(self.bounds[-1])
        self.nbytes = self.rows * field.row_bytes

    def _find_spans(self, chosen: Ints | None) -> None:
        dataset, field = self.dataset, self.field
        table, kept = dataset.untrimmed.episodes, dataset.episodes
        array_of_part = np.full(len(dataset.part_names), -1)
        array_of_part[field.parts] = np.arange(len(field.parts))
        episodes = np.arange(len(table)) if chosen is None else chosen
        self.episodes = episodes[array_of_part[table.part[episodes]] >= 0]
        parts = table.part[self.episodes]
        arrays = array_of_part[parts]
        stored = field.lengths[arrays] + field.blank_rows * dataset.part_episodes[parts]
        # Final observations and blank rows lie between the episodes of a part.
        between = (field.final_rows + field.blank_rows) * (self.episodes - table.part.searchsorted(parts))
        starts = np.minimum(table.start[self.episodes] + between + field.offset, stored)
        # A part's last episode takes all that remains, so that no stored row is ever dropped.
        is_last = np.diff(table.part, append=-1)[self.episodes] != 0
        due = starts + table.length[self.episodes] + field.final_rows
        stops = np.where(is_last, stored - field.blank_rows + field.offset, due).clip(starts, stored)
        runs = [(starts, stops)] if kept is table or not field.per_step else self._kept_runs(starts, stops)
        starts, stops = (np.stack(side, axis=1).ravel() for side in zip(*runs, strict=True))
        edges, arrays = np.append(0, np.cumsum(stops - starts)), np.repeat(arrays, len(runs))
        self.bounds = edges[:: len(runs)].copy()
        spans = np.flatnonzero((np.diff(arrays, prepend=-1) != 0) | (starts != np.roll(stops, 1)))
        self._arrays, self._starts = arrays[spans], starts[spans]
        self._span_bounds = np.append(edges[spans], edges[-1])

    def _kept_runs(self, starts: Ints, stops: Ints) -> list[tuple[Ints, Ints]]:
        """Narrow each episode's stored rows to its kept steps. A flag takes two runs of rows."""
        kept, own, field = self.dataset.episodes, self.episodes, self.field
        is_cut = kept.first_step[own] + kept.length[own] < self.dataset.untrimmed.episodes.length[own]
        low = np.minimum(starts + kept.first_step[own], stops)
        high = np.where(is_cut, np.minimum(low + kept.length[own] + field.final_rows, stops), stops)
        if field.role != "flag":
            return [(low, high)]
        taken = np.minimum(high - low, 1)
        if field.signal == "start":
            return [(starts, starts + taken), (low + taken, high)]
        ends = np.where(kept.keeps_ending[own], stops, high)
        return [(low, high - taken), (ends - taken, ends)]

    def _spans_within(self, start: int, stop: int) -> tuple[slice, Ints]:
        """Return the spans that these rows touch, and their edges."""
        if not 0 <= start <= stop <= self.rows:
            raise IndexError(f"rows {start}:{stop} are outside {self.field.name}")
        first, last = self._span_bounds.searchsorted([start + 1, stop]).tolist()
        return slice(first - 1, last), self._span_bounds[first - 1 : last + 1]

    def pieces(self, start: int, stop: int) -> Iterator[Piece]:
        start, stop = int(start), int(stop)
        spans, bounds = self._spans_within(start, stop)
        edges = bounds.tolist()
        numbers = self._arrays[spans]
        parts = self.field.parts[numbers]
        # Plain integers: most blocks have one span, and each NumPy call holds the other threads up.
        columns = (numbers, parts, self.dataset.part_sources[parts], self._starts[spans])
        current = -1
        for i, (number, part, source, origin) in enumerate(zip(*(c.tolist() for c in columns), strict=True)):
            low, high, shift = max(start, edges[i]), min(stop, edges[i + 1]), origin - edges[i]
            if low < high:
                if source != current:
                    store, current = self.dataset.store_of_part(part), source
                yield Piece(store, self.field.arrays[number], low + shift, high + shift, low)

    def _fetched_pieces(self, start: int, stop: int) -> Iterator[Piece]:
        """Yield the pieces. Remote ones are requested in batches, one batch ahead of the reader."""
        pieces, ready = self.pieces(start, stop), list[Piece]()
        if not self.dataset.is_remote:
            yield from pieces
            return
        while batch := self._send_for(pieces):
            yield from ready
            ready = batch
        yield from ready

    def _send_for(self, pieces: Iterator[Piece]) -> list[Piece]:
        batch: list[Piece] = []
        runs: dict[Location, tuple[Store, list[Run]]] = {}
        room = max(1, AHEAD_BYTES // max(self.field.row_bytes, 1))
        for piece in pieces:
            store, array, start, stop, _ = piece
            batch.append(piece)
            if store.is_remote:
                runs.setdefault(store.location, (store, []))[1].append(
                    (array, start, min(stop, start + room))
                )
            room -= stop - start
            if room <= 0 or len(runs) == _STORES_AHEAD:
                break
        thread_map(lambda own: own[0].prefetch(own[1]), list(runs.values()))
        return batch

    def read(self, start: int, stop: int, out: NDArray[Any] | None = None) -> NDArray[Any]:
        """Return rows in C order, in the field's dtype or that of `out`."""
        out = np.empty((stop - start, *self.field.row_shape), self.field.dtype) if out is None else out
        self._fill(start, stop, out)
        if self.field.may_round and out.dtype == self.field.dtype and (abs(out) >= 2**53).any():
            for store, array, low, high, _ in self.pieces(start, stop):
                unrounded(store, array, store.read(array, low, high), out.dtype)
        return out

    def _fill(self, start: int, stop: int, out: NDArray[Any]) -> NDArray[Any]:
        if isinstance(self.field.arrays, ArrayColumn):
            self._read_column(self.field.arrays, start, stop, out)
        elif not (self.dataset.is_in_many_files and self._read_files(start, stop, out)):
            gatherer = _Gatherer(out)
            for piece in self._fetched_pieces(start, stop):
                gatherer.add(piece)
            gatherer.take()
        return out

    def _runs_within(self, start: int, stop: int) -> tuple[Ints, Ints]:
        """Return the runs of these rows (an array's number, a first row, a stop), and their sources."""
        spans, edges = self._spans_within(start, stop)
        shifts, clipped = self._starts[spans] - edges[:-1], edges.clip(start, stop)
        runs = np.column_stack([self._arrays[spans], clipped[:-1] + shifts, clipped[1:] + shifts])
        runs = runs[runs[:, 1] < runs[:, 2]]
        return runs, self.dataset.part_sources[self.field.parts[runs[:, 0]]]

    def _read_column(self, column: ArrayColumn, start: int, stop: int, out: NDArray[Any]) -> None:
        """Give each store all of its runs at once, without a step of the interpreter for each."""
        runs, sources = self._runs_within(start, stop)
        edges = np.append(0, np.cumsum(runs[:, 2] - runs[:, 1]))
        firsts = np.flatnonzero(np.diff(sources, prepend=-1)).tolist()
        for first, last in itertools.pairwise([*firsts, len(runs)]):
            rows = out[edges[first] : edges[last]]
            self.dataset.store(int(sources[first])).read_column(column, runs[first:last], rows)

    def _read_files(self, start: int, stop: int, out: NDArray[Any]) -> bool:
        """Read a run from each of several files without opening their stores, and say if that worked."""
        runs, sources = self._runs_within(start, stop)
        if len(runs) < 2 or not np.diff(sources).all() or not batches.is_worth_a_kernel(len(runs)):
            return False
        arrays, files = self.field.arrays, [self.dataset.sources[i].location for i in sources.tolist()]
        return batches.read_runs(files, [(arrays[i], low, high) for i, low, high in runs.tolist()], out)

    def take(self, rows: Ints) -> NDArray[Any]:
        """Return scattered rows in the order given. Each stored chunk that they touch is decoded once."""
        out, order = np.empty((len(rows), *self.field.row_shape), self.field.dtype), np.argsort(rows)
        spans = self._span_bounds.searchsorted(rows[order], "right") - 1
        for in_span, span in _runs(order, spans):
            chunks = self.field.arrays[self._arrays[span]].spec.chunks
            height = chunks[0] if chunks else max(1, _NEAR_BYTES // self.field.row_bytes)
            stored = rows[in_span] - self._span_bounds[span] + self._starts[span]
            for near, _ in _runs(in_span, stored // height):
                low, high = int(rows[near[0]]), int(rows[near[-1]])
                out[near] = self.read(low, high + 1)[rows[near] - low]
        return out

    def tiles(self, start: int, stop: int) -> Iterator[Tile]:
        """Yield rows as boxes in their stored shape and dtype, which saves the cost of arranging them."""
        field = self.field
        row_bytes, corner = field.row_bytes, (0,) * len(field.row_shape)
        capacity = max(1, (PIECE_BYTES + TUNING.gathered_below_bytes) // row_bytes)
        with borrow() as scratch:
            if isinstance(field.arrays, ArrayColumn) or self.dataset.is_in_many_files:
                edges = self._spans_within(start, stop)[1].clip(start, stop)
                if np.diff(edges).max(initial=0) * row_bytes < TUNING.gathered_below_bytes:
                    while start < stop:  # These are the tiles that the loop below would gather.
                        end = int(edges[edges.searchsorted(start + capacity, "right") - 1])
                        room = scratch.array("gathered", (end - start, *field.row_shape), field.dtype)
                        yield Tile((start, *corner), self._fill(start, end, room))
                        start = end
                    return
            first, gatherer = start, None
            for piece in self._fetched_pieces(start, stop):
                store, array, low, high, position = piece
                small = (high - low) * row_bytes < TUNING.gathered_below_bytes
                if gatherer and (not small or gatherer.rows + high - low > capacity):
                    yield Tile((first, *corner), gatherer.take())
                    gatherer = None
                if not small:
                    for (top, *rest), values in store.tiles(array, low, high):
                        yield Tile((top - low + position, *rest), values)
                    continue
                if not gatherer:
                    room = scratch.array("gathered", (capacity, *field.row_shape), field.dtype)
                    first, gatherer = position, _Gatherer(room)
                gatherer.add(piece)
            if gatherer:
                yield Tile((first, *corner), gatherer.take())

    def locate(self, row: int) -> RowAddress:
        i = int(self.bounds.searchsorted(row, "right")) - 1
        span = int(self._span_bounds.searchsorted(row, "right")) - 1
        number, episode = self._arrays[span], int(self.episodes[i])
        step = int(row - self.bounds[i] + self.dataset.episodes.first_step[episode])
        source = self.dataset.sources[self.dataset.part_sources[self.field.parts[number]]]
        path = self.field.arrays[number].path
        stored = int(row - self._span_bounds[span] + self._starts[span])
        return RowAddress(str(source.location), path, episode, step, stored)

    def describe(self, row: int) -> str:
        """Say where a row is, for a message."""
        place = self.locate(row)
        own = self.dataset.describe_episode(place.episode, with_file=False)
        episode = f"{own}, " if self.dataset.has_episodes else ""
        step = f" (step {place.step})" if place.step != place.row else ""
        return f"{place.file}: {self.field.name}: {episode}row {place.row}{step}"

    @functools.cached_property
    def cuts(self) -> Ints:
        """Block i is rows `cuts[i]` to `cuts[i + 1]`. Cuts follow stored chunks, and nothing else."""
        if not self.rows:
            return np.zeros(1, np.int64)
        size = min(max(self.nbytes // BLOCKS_WANTED, TUNING.least_block_bytes), MAX_BLOCK_BYTES)
        wanted = np.arange(0, self.rows, max(1, size // self.field.row_bytes))
        span = self._span_bounds.searchsorted(wanted, "right") - 1
        edge = self._span_bounds[span]
        numbers, which = np.unique(self._arrays[span], return_inverse=True)
        specs = [self.field.arrays[number].spec for number in numbers.tolist()]
        height = np.array([(s.chunks or piece_shape(s.shape, s.dtype.itemsize))[0] for s in specs])[which]
        cuts = np.maximum(wanted - (wanted - edge + self._starts[span]) % height, edge)
        return np.append(cuts[np.diff(cuts, prepend=-1) > 0], self.rows)

    @property
    def costs(self) -> Ints:
        """The bytes of each block."""
        return np.diff(self.cuts) * self.field.row_bytes

    def episode_cuts(self, rows_wanted: int) -> Ints:
        """Return the edges of blocks of whole episodes, as indices into `episodes` and `bounds`."""
        cuts = self.bounds[:-1].searchsorted(np.arange(0, max(self.rows, 1), max(1, rows_wanted)))
        cuts = np.append(cuts, len(self.episodes))
        return cuts[np.diff(cuts, prepend=-1) > 0]

    @functools.cached_property
    def bytes_to_read(self) -> int:
        """The memory that one worker needs for `tiles`, with room to convert a tile to float64."""
        specs = specs_of(self.field.arrays)
        shapes = [s.chunks or piece_shape(s.shape, s.dtype.itemsize) for s in specs if s.shape]
        largest = max(map(math.prod, shapes), default=0)
        return WIDE_PIECE_BYTES // 4 + largest * (2 * self.field.dtype.itemsize + 8)


def _runs(items: Ints, labels: Ints) -> Iterator[tuple[Ints, int]]:
    """Yield each run of items that have the same label, with that label."""
    firsts = np.flatnonzero(np.diff(labels, prepend=-1))
    return zip(np.split(items, firsts[1:]), labels[firsts].tolist(), strict=False)
