"""The steps that a copy keeps, and the reading of a field at those steps."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rlstats.aliases import Flags, Ints, Shape
from rlstats.datasets.cameras import Camera, CameraError, is_camera
from rlstats.datasets.dataset import Dataset, Field
from rlstats.datasets.description import Fact
from rlstats.datasets.steps import StepReader, as_mask
from rlstats.describe.terminations import describe_endings
from rlstats.errors import RlstatsError
from rlstats.segments import Segments
from rlstats.storage.base import BYTES, TEXT
from rlstats.storage.frames import Frame
from rlstats.storage.writer import object_array
from rlstats.tuning import TUNING

Read = Callable[[Ints, Ints], NDArray[Any]]
"""Returns the rows of some steps, given in order as the episode of each and its step in that."""
# An encoded picture and a text are taken to weigh this much when blocks are planned.
_PICTURE_BYTES, _TEXT_BYTES = 256 << 10, 256


@dataclass(frozen=True, eq=False)
class KeptSteps:
    """Episode i of a copy has every `every`-th of the steps `first[i]` to `stop[i]` of `episodes[i]`."""

    dataset: Dataset
    episodes: Ints
    """Positions in the dataset."""
    first: Ints
    stop: Ints
    flags_stop: Ints
    """Like `stop`, but after the rest that was trimmed if the last step inherits how the episode ended."""
    every: int = 1

    def __len__(self) -> int:
        return len(self.episodes)

    @functools.cached_property
    def lengths(self) -> Ints:
        return -((self.first - self.stop) // self.every)

    @functools.cached_property
    def sources(self) -> Ints:
        return self.dataset.part_sources[self.dataset.episodes.part[self.episodes]]

    @functools.cached_property
    def ending_terms(self) -> set[str]:
        """The terms of the rules for terminations, such as `zeros:masks`, if any steps are merged."""
        if self.every == 1 and np.array_equal(self.flags_stop, self.stop):
            return set()
        rules = (rule for _, rule, _ in describe_endings(self.dataset))
        return {term for rule in rules if isinstance(rule, Fact) for term in str(rule.answer).split("+")}

    def episodes_of(self, source: int) -> range:
        """Return the positions of all episodes of one of the dataset's files or stores."""
        parts = self.dataset.part_sources.searchsorted([source, source + 1])
        return range(*self.dataset.episodes.part.searchsorted(parts).tolist())

    def among(self, positions: range) -> range:
        """Return the episodes of the copy that come from these of the dataset."""
        return range(*self.episodes.searchsorted([positions.start, positions.stop]).tolist())

    def is_cut_short(self, episodes: Ints, steps: Ints) -> Flags:
        """Return which steps end an episode that went on in the dataset."""
        is_cut = self.flags_stop[episodes] < self.dataset.episodes.length[self.episodes[episodes]]
        return np.asarray(is_cut & self.is_last(episodes, steps))

    def stored(self, episodes: Ints | int, steps: Ints) -> Ints:
        """Return the stored step of each step of the copy. After the last comes the final observation."""
        return np.asarray(np.minimum(self.first[episodes] + steps * self.every, self.stop[episodes]))

    def is_last(self, episodes: Ints, steps: Ints) -> Flags:
        return np.asarray(steps == self.lengths[episodes] - 1)

    def picking(self, read: Read, *, last: bool = False) -> Read:
        """Return what reads the first, or the `last`, of the stored steps that each step stands for."""
        return lambda episodes, steps: read(
            self.episodes[episodes], self.stored(episodes, steps + last) - last
        )

    def merging(self, read: Read, how: np.ufunc, stop: Ints) -> Read:
        """Return what reduces all the stored steps that each step stands for. The last goes up to `stop`."""
        if self.every == 1 and np.array_equal(stop, self.stop):
            return self.picking(read)

        def merged(episodes: Ints, steps: Ints) -> NDArray[Any]:
            starts = self.stored(episodes, steps)
            runs = Segments.of_lengths(
                np.where(self.is_last(episodes, steps), stop[episodes] - starts, self.every)
            )
            run, within = runs.locate(np.arange(runs.rows))
            values = read(self.episodes[episodes][run], starts[run] + within)
            return np.asarray(how.reduceat(values, runs.starts, dtype=values.dtype))

        return merged


def runs_of(*labels: NDArray[Any]) -> Iterator[slice]:
    """Yield the runs along which none of the labels changes."""
    changes = np.any([np.diff(one) != 0 for one in labels], axis=0)
    return itertools.starmap(slice, itertools.pairwise([0, *(np.flatnonzero(changes) + 1), len(labels[0])]))


def by_episode(which: Ints, reads: Sequence[Read]) -> Read:
    """Return what reads episode i with `reads[which[i]]`."""
    if len(reads) == 1:
        return reads[0]
    return lambda episodes, steps: np.concatenate(
        [reads[which[episodes[run][0]]](episodes[run], steps[run]) for run in runs_of(which[episodes])]
    )


def row_bytes(row_shape: Shape, dtype: np.dtype[Any]) -> int:
    cell = _PICTURE_BYTES if dtype.metadata == BYTES.metadata else _TEXT_BYTES
    each = cell if dtype.hasobject else dtype.itemsize
    return max(1, math.prod(row_shape) * each)


class FieldReader:
    """Reads a field by the positions of episodes and their stored steps. Safe under threads.

    `kind` says what the rows are: numbers, text, frames (as pixels, in RGB), or pictures (as they are
    encoded). Cameras are read as frames unless they are wanted `as_stored`.
    """

    def __init__(self, dataset: Dataset, field: Field, episodes: Ints, as_stored: bool) -> None:
        self.field, self.row_shape, self.dtype = field, field.row_shape, field.dtype
        self.steps = StepReader.of(
            dataset, replace(field, problem=None), as_mask(episodes, len(dataset.episodes))
        )
        self._camera = Camera(self.steps.stream)
        self.is_camera = is_camera(dataset, field)
        self.is_decoded = self.is_camera and (field.kind == "video" or not as_stored)
        self.kind = "frames" if self.is_camera else "numbers"
        if self.is_decoded:
            try:
                _, frame = next(self._camera.frames(0, 1))
            except CameraError as error:
                raise RlstatsError(f"{error} Or leave the camera out with --exclude {field.name}.") from None
            self.row_shape, self.dtype = frame.shape, frame.dtype.newbyteorder("=")
        elif field.kind == "encoded":
            self.kind, self.dtype = "pictures", BYTES if field.dtype.kind in "OS" else field.dtype
        elif field.dtype.kind in "OSU":
            self.kind, self.dtype = "text", TEXT
        self.is_ragged = field.uneven or (self.kind == "pictures" and self.dtype.kind != "O")
        """Whether the rows differ in shape between episodes, which are then read one at a time."""

    def row_shape_in(self, episode: int) -> Shape:
        row = int(self.steps.rows(np.array([episode]), 0)[0])
        return next(self.steps.stream.pieces(row, row + 1)).array.spec.shape[1:]

    def frames(self, episode: int, steps: Ints) -> Iterator[Frame]:
        """Yield a camera's frames at some steps of one episode, in RGB."""
        rows = self.steps.rows(np.full(len(steps), episode), steps)
        for row, frame in zip(rows.tolist(), self._camera.at(rows), strict=True):
            if self.is_decoded and (frame.shape, frame.itemsize) != (self.row_shape, self.dtype.itemsize):
                found, first = f"{frame.dtype} {frame.shape}", f"{self.dtype} {self.row_shape}"
                raise RlstatsError(
                    f"{self.steps.stream.describe(row)} is {found}, but the first frame is {first}, and a "
                    "copy needs one size. Leave out those episodes, or the camera with --exclude "
                    f"{self.field.name}."
                )
            yield frame

    def read(self, episodes: Ints, steps: Ints) -> NDArray[Any]:
        if self.is_decoded:
            frames = (f for run in runs_of(episodes) for f in self.frames(episodes[run][0], steps[run]))
            return np.fromiter(frames, np.dtype((self.dtype, self.row_shape)), len(steps))
        # The rows between the wanted ones are read too, so no one read may span many.
        most = max(1, TUNING.copy_block_bytes // row_bytes(self.row_shape, self.dtype))
        spans = self.steps.rows(episodes, steps) // most
        if self.kind in ("numbers", "frames") and not self.is_ragged:
            parts = [self.steps.read(episodes[run], steps[run]) for run in runs_of(spans)]
        else:
            parts = [self._cells(episodes[run], steps[run]) for run in runs_of(spans, episodes)]
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def _cells(self, episodes: Ints, steps: Ints) -> NDArray[Any]:
        """Read from the one array of an episode, whose shape and type may be its own."""
        rows = self.steps.rows(episodes, steps)
        (piece,) = self.steps.stream.pieces(rows[0], rows[-1] + 1)
        values: NDArray[Any] = piece.store.read(piece.array, piece.start, piece.stop)[rows - rows[0]]
        if self.dtype.kind != "O":
            return values
        cells = values.ravel().tolist()
        if self.kind == "pictures":
            return object_array([bytes(cell) for cell in cells], values.shape)
        try:
            return object_array([c if isinstance(c, str) else bytes(c).decode() for c in cells], values.shape)
        except UnicodeDecodeError:
            raise RlstatsError(
                f"{self.steps.stream.describe(rows[0])}: near here are bytes that are neither a picture nor "
                f"UTF-8 text, which cannot be copied. Leave them out with --exclude {self.field.name}."
            ) from None
