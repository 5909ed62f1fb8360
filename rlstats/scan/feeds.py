"""Feeds: the values that one statistic is taken over, in numbered blocks.

A feed reads a stored field, a camera's decoded frames, or the output of the user's transform. It hands each
block over as tables, whose columns are those of the statistic.
"""

from __future__ import annotations

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from rlstats.aliases import Ints, Shape
from rlstats.datasets.cameras import Camera, CameraError
from rlstats.datasets.stream import Stream
from rlstats.errors import RlstatsError
from rlstats.files.threads import READS_ONCE
from rlstats.images import channel_axis
from rlstats.scan.groups import Grouping
from rlstats.scan.options import Pooling
from rlstats.stats.tables import CountedRows, Reduction, Runs, Table, reduction_for
from rlstats.storage.frames import Frame
from rlstats.tuning import TUNING

MAX_WIDTH = 1 << 20


class TooFewError(RlstatsError):
    """Some episodes cannot be fitted apart from the others, although a fit of all of them may succeed."""


class Feed(ABC):
    costs: Ints
    """The bytes of values in each block."""
    rows: int | None
    bytes_each: int
    per_step = False
    is_read_once = False
    """Whether the job needs its stored bytes for one pass of this feed, and for nothing else."""
    is_packed = False
    """Whether reading a value costs more than sorting it."""

    def __init__(
        self, name: str, shape: Shape, dtype: np.dtype[Any], role: str | None, image: bool, pooling: Pooling
    ) -> None:
        """Work out which values share a statistic. `shape` is that of the field without its first axis."""
        if len(shape) < pooling.row_axes - 1:
            raise RlstatsError(
                f"{name} has {len(shape) + 1} axes, too few for --row-axes {pooling.row_axes}. Leave it out "
                f"with --exclude {name}."
            )
        self.name, self.dtype, self.role = name, dtype, role
        self.row_shape = row = shape[pooling.row_axes - 1 :]
        self.per = pooling.per or ("channel" if image else "element")
        channel = channel_axis(row) if image else len(row) - 1 if row else None
        self.reduction: Reduction = reduction_for(self.per, pooling.row_axes, row, channel)
        if self.reduction.width > MAX_WIDTH:
            raise RlstatsError(
                f"{name} would get {self.reduction.width:,} statistics, one for each position of a row, and "
                f"the limit is {MAX_WIDTH:,}. Use --per channel or --row-axes, or --exclude {name}."
            )

    @abstractmethod
    def tables(self, block: int) -> Iterator[Table]:
        """Yield the tables of a block. Each is valid only until the next one is asked for."""

    def counted_rows(self, block: int) -> Iterator[CountedRows]:
        """Yield the same values in any order. A value that repeats may be listed once, with its count."""
        return (CountedRows(*table) for table in self.tables(block))

    def grouped(self, block: int, grouping: Grouping) -> Iterator[tuple[Table, Runs]]:
        """Yield the same tables, each with the groups of its rows. Only a feed that is summed needs this."""
        raise NotImplementedError

    def find_nonfinite(self, block: int) -> str | None:
        """Return, for a message, where the block's first NaN or infinity is. Only a sum asks for this."""
        raise NotImplementedError


class RowFeed(Feed):
    """A feed whose values each come from one row of a stream. Block i is rows `cuts[i]` to `cuts[i + 1]`."""

    stream: Stream
    cuts: Ints
    rows: int

    def span(self, block: int) -> tuple[int, int]:
        return int(self.cuts[block]), int(self.cuts[block + 1])

    @abstractmethod
    def placed(self, block: int) -> Iterator[tuple[Table, range | Ints]]:
        """Yield each table with the ascending rows of the stream that it was made from.

        Each of those rows gives the same number of the table's rows.
        """

    def tables(self, block: int) -> Iterator[Table]:
        return (table for table, _ in self.placed(block))

    def grouped(self, block: int, grouping: Grouping) -> Iterator[tuple[Table, Runs]]:
        runs = grouping.runs(self.stream, *self.span(block))
        runs = runs._replace(ends=runs.ends + self.cuts[block])
        return ((table, runs.over(rows, table)) for table, rows in self.placed(block))


class StoredFeed(RowFeed):
    """Gives a field as it is stored."""

    def __init__(self, stream: Stream, pooling: Pooling) -> None:
        field = stream.field
        super().__init__(field.name, field.row_shape, field.dtype, field.role, field.kind == "image", pooling)
        self.stream, self.cuts, self.costs = stream, stream.cuts, stream.costs
        self.bytes_each = stream.bytes_to_read
        self.rows = stream.rows * math.prod(field.row_shape[: pooling.row_axes - 1])
        self.is_packed = any(array.spec.chunks or array.spec.codecs for array in field.arrays[:1])

    def placed(self, block: int) -> Iterator[tuple[Table, range]]:
        READS_ONCE.set(self.is_read_once)
        try:
            for origin, values in self.stream.tiles(*self.span(block)):
                yield self.reduction.table(origin, values), range(origin[0], origin[0] + len(values))
        finally:
            READS_ONCE.set(False)

    def find_nonfinite(self, block: int) -> str | None:
        return first_nonfinite(self.stream, *self.span(block))


class GroupsFeed(Feed):
    """The groups of another feed side by side, as one wide statistic. Quantile passes need know no more."""

    def __init__(self, feed: Feed, grouping: Grouping) -> None:
        shape = (len(grouping.names), *feed.reduction.shape)
        super().__init__(feed.name, shape, feed.dtype, feed.role, False, Pooling())
        self._feed, self._grouping = feed, grouping
        self.costs, self.rows, self.bytes_each = feed.costs, None, feed.bytes_each

    def tables(self, block: int) -> Iterator[Table]:
        for table, runs in self._feed.grouped(block, self._grouping):
            yield from runs.split(table, self._feed.reduction.width)


def first_nonfinite(stream: Stream, start: int, stop: int) -> str | None:
    """Return, for a message, where the first NaN or infinity in some rows is stored."""
    found = []
    # A subclass may put the columns in another dataset's order, and the user will look in the file.
    for origin, values in Stream.tiles(stream, start, stop):
        finite = np.isfinite(values)
        if not finite.all():
            at = np.unravel_index(finite.argmin(), values.shape)
            found.append((np.add(origin, at).tolist(), float(values[at])))
    if not found:
        return None
    (row, *column), value = min(found, key=lambda entry: entry[0])
    return f"{stream.describe(row)}{describe_value(column, value)}"


def describe_value(column: list[int], value: float) -> str:
    where = f", column {column[0] if len(column) == 1 else tuple(column)}" if column else ""
    return f"{where} is {'NaN' if np.isnan(value) else value}"


# A block of video begins by opening a file and decoding from a keyframe, which should be a small part of it.
_BLOCK_ROWS = {"video": 1024, "encoded": 256, "image": 256}
# A decoder holds this many frames to predict others from.
_FRAMES_HELD = 16


class CameraFeed(RowFeed):
    """Gives a camera's decoded frames. No block spans two episodes."""

    def __init__(self, camera: Camera, pooling: Pooling) -> None:
        self.camera, self.stream = camera, (stream := camera.stream)
        field, lengths = stream.field, np.diff(stream.bounds)
        _, example = next(camera.frames(0, 1))
        super().__init__(field.name, example.shape, example.dtype, field.role, True, pooling)
        blocks = -(-lengths // _BLOCK_ROWS[field.kind])
        episode = np.repeat(np.arange(len(lengths)), blocks)
        within = np.arange(len(episode)) - (np.cumsum(blocks) - blocks)[episode]
        self.cuts = np.append(
            stream.bounds[episode] + lengths[episode] * within // blocks[episode], stream.rows
        )
        self.costs = np.diff(self.cuts) * example.nbytes // camera.stride
        self.rows = int((-(-lengths // camera.stride)).sum())
        self.bytes_each = stream.bytes_to_read * (field.kind == "image") + _FRAMES_HELD * example.nbytes

    def frames(self, block: int) -> Iterator[tuple[int, Frame]]:
        for row, frame in self.camera.frames(*self.span(block)):
            if (frame.shape, frame.dtype) != (self.row_shape, self.dtype):
                cause = (
                    f"is {frame.dtype} {frame.shape}, but the first frame is {self.dtype} {self.row_shape}"
                )
                raise CameraError(self.stream.describe(row), cause)
            yield row, frame

    def placed(self, block: int) -> Iterator[tuple[Table, range]]:
        corner = (0,) * (1 + len(self.row_shape))
        return (
            (self.reduction.table(corner, frame[None]), range(row, row + 1))
            for row, frame in self.frames(block)
        )

    def find_nonfinite(self, block: int) -> str | None:
        for row, frame in self.frames(block):
            for at in np.argwhere(~np.isfinite(frame))[:1].tolist():
                return f"{self.stream.describe(row)}{describe_value(at, float(frame[tuple(at)]))}"
        return None


Transform = Callable[[dict[str, NDArray[Any]]], Mapping[str, ArrayLike]]
_FLOAT64 = np.dtype(np.float64)


class TransformedEpisodes:
    """Runs the user's function on blocks of whole episodes, for the feeds of all its outputs."""

    def __init__(self, streams: Sequence[Stream], transform: Transform, workers: int) -> None:
        self.lead, self._streams, self._transform = max(streams, key=lambda s: s.nbytes), streams, transform
        for stream in streams:
            if not np.array_equal(stream.episodes, self.lead.episodes):
                raise RlstatsError(
                    f"{stream.dataset.name}: {stream.field.name} and {self.lead.field.name} are not in the "
                    "same episodes. Give the transform only fields that every episode has, with `keys`."
                )
        self.cuts = self.lead.episode_cuts(TUNING.transform_block_bytes // self.lead.field.row_bytes)
        self.example: dict[str, NDArray[Any]] = {}
        self.example = self._run(0, 1)[0]
        # The feeds of one block run close together, so a few remembered blocks spare most repeats.
        self.block = functools.lru_cache(maxsize=workers + 1)(
            lambda b: self._run(*self.cuts[b : b + 2].tolist())
        )

    def _run(self, first: int, last: int) -> list[dict[str, NDArray[Any]]]:
        inputs = {}
        for stream in self._streams:
            bounds = stream.bounds[first : last + 1]
            inputs[stream.field.name] = np.split(
                stream.read(int(bounds[0]), int(bounds[-1])), bounds[1:-1] - bounds[0]
            )
        results = (
            self._transform({name: parts[i] for name, parts in inputs.items()}) for i in range(last - first)
        )
        return [self._checked(result, first + i) for i, result in enumerate(results)]

    def _checked(self, result: object, index: int) -> dict[str, NDArray[Any]]:
        try:
            arrays = {str(k): np.array(v) for k, v in result.items()} if isinstance(result, Mapping) else {}
        except ValueError:  # Ragged lists.
            arrays = {}
        shapes = {name: array.shape[1:] for name, array in arrays.items()}
        if not arrays or not all(
            a.ndim and all(a.shape[1:]) and a.dtype.kind in "biuf" for a in arrays.values()
        ):
            problem = "did not return a dict of numeric arrays with rows"
        elif self.example and shapes != (first := {name: a.shape[1:] for name, a in self.example.items()}):
            problem = f"returned rows of {shapes}, but {first} for the first episode"
        else:
            return arrays
        raise RlstatsError(f"{self.describe(index)}: the transform {problem}. Mend the function.")

    def describe(self, index: int) -> str:
        return f"{self.lead.dataset.name}: {self.lead.dataset.describe_episode(self.lead.episodes[index])}"


class TransformFeed(Feed):
    """Gives one of the arrays that the user's function returns."""

    def __init__(self, name: str, episodes: TransformedEpisodes, pooling: Pooling) -> None:
        example, stored = episodes.example[name], episodes.lead.dataset.fields.get(name)
        # Episodes may differ in dtype, and float64 holds them all.
        super().__init__(name, example.shape[1:], _FLOAT64, stored.role if stored else None, False, pooling)
        self._episodes, self.rows, bounds = episodes, None, episodes.lead.bounds
        self.costs = np.diff(bounds[episodes.cuts]) * max(1, 8 * example.size // max(int(bounds[1]), 1))
        self.bytes_each = 3 * int(self.costs.max()) + episodes.lead.bytes_to_read

    def tables(self, block: int) -> Iterator[Table]:
        values = np.concatenate(
            [result[self.name] for result in self._episodes.block(block)], dtype=np.float64
        )
        yield self.reduction.table((0,) * values.ndim, values)

    def grouped(self, block: int, grouping: Grouping) -> Iterator[tuple[Table, Runs]]:
        if grouping.labels:
            raise RlstatsError(
                f"{grouping.labels[0].stream.field.name} changes within episodes, so the rows that a "
                "transform returns have no groups. Group by a field that is constant in each episode."
            )
        episodes = self._episodes.lead.episodes[slice(*self._episodes.cuts[block : block + 2])]
        lengths = np.array([len(result[self.name]) for result in self._episodes.block(block)], np.int64)
        runs, rows = Runs.of(grouping.of_episode[episodes], lengths), range(int(lengths.sum()))
        return ((table, runs.over(rows, table)) for table in self.tables(block) if rows)

    def find_nonfinite(self, block: int) -> str | None:
        for i, result in enumerate(self._episodes.block(block)):
            for row, *column in np.argwhere(~np.isfinite(result[self.name]))[:1].tolist():
                where = self._episodes.describe(self._episodes.cuts[block] + i)
                value = describe_value(column, result[self.name][(row, *column)])
                return f"{where}: the transform's {self.name}, row {row}{value}"
        return None
