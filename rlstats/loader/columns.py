"""What a table holds for each slot: a stored field, or something that is worked out from stored fields."""

from __future__ import annotations

import functools
import hashlib
import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rlstats.aliases import Flags, Ints, Shape
from rlstats.datasets.cameras import is_read_by_frame
from rlstats.datasets.dataset import Dataset
from rlstats.datasets.field import Field
from rlstats.datasets.steps import StepReader, as_mask
from rlstats.errors import RlstatsError, io_errors
from rlstats.files.fingerprints import stamp
from rlstats.kernels.normalize import returns_to_go
from rlstats.loader.frames import DecodedFrames
from rlstats.segments import Segments
from rlstats.stats.bulk import BulkNormalizer
from rlstats.stats.normalizer import NUMBERS, Normalizer, output_dtype

# A selection that is smaller than this share of its dataset gets tables of its own.
_LEAST_SHARED = 1 / 16


@dataclass(frozen=True, eq=False)
class Slots(Segments):
    """The chosen episodes, each with a slot for every step and one more for its final observation."""

    dataset: Dataset
    steps: Ints
    """Of every episode of the dataset."""
    chosen: Ints

    @classmethod
    def of(cls, dataset: Dataset, steps: Ints, selected: Flags) -> Slots:
        chosen = np.flatnonzero(selected & (steps > 0))
        if not len(chosen):
            raise RlstatsError(f"the chosen episodes of {dataset.name} have no steps. Widen the selection.")
        return cls(np.cumsum(steps[chosen] + 1), dataset, steps, chosen)

    @functools.cached_property
    def in_table(self) -> Ints:
        """The episodes that a cached table has room for: as a rule all, so that selections can share it."""
        is_small = self.rows < _LEAST_SHARED * (self.steps + 1).sum()
        return self.chosen if is_small else np.arange(len(self.steps))

    @functools.cached_property
    def table_slots(self) -> Segments:
        return Segments.of_lengths(self.steps[self.in_table] + 1)

    @functools.cached_property
    def table_entries(self) -> Ints:
        """The position of each chosen episode among those of a table."""
        return self.in_table.searchsorted(self.chosen)

    @functools.cached_property
    def first_slots(self) -> Ints:
        """Where each chosen episode starts in a table."""
        return self.table_slots.starts[self.table_entries]

    def of_run(self, slots: range) -> tuple[Ints, Ints]:
        """The episode of each, counted among the chosen ones, and its step."""
        touched, counts = self.touched(slots)
        episodes = np.repeat(np.arange(touched.start, touched.stop), counts)
        return episodes, np.arange(slots.start, slots.stop) - self.starts[episodes]


class Column(ABC):
    name: str
    row_shape: Shape
    dtype: np.dtype[Any]
    recipe: tuple[Any, ...]
    """Equal recipes give equal bytes for an episode, whichever other episodes are chosen."""
    backwards = False
    """Whether runs must be read one at a time, from the last to the first."""
    bytes_to_read = 0

    @abstractmethod
    def read(self, episodes: Ints, steps: Ints) -> NDArray[Any]:
        """The values of a run of slots, as `Slots.of_run` describes it."""

    @property
    def row_bytes(self) -> int:
        return math.prod(self.row_shape) * self.dtype.itemsize


class StoredColumn(Column):
    """Slot s holds the field's row s + `shift`, or else the nearest one of its episode.

    A next observation has a shift of -1, and so lies where the observation of that moment does. With an
    `opening`, that column fills its first slots.
    """

    def __init__(
        self,
        slots: Slots,
        field: Field,
        shift: int = 0,
        normalizer: Normalizer | None = None,
        opening: StoredColumn | None = None,
    ) -> None:
        needed = as_mask(slots.chosen, len(slots.steps))
        stream = StepReader.of(slots.dataset, field, needed, slots.steps).stream
        frames = DecodedFrames(stream) if is_read_by_frame(field) else None
        self._source, self._chosen, self._opening = frames or stream, slots.chosen, opening
        self._reader = StepReader(stream, frames)
        self.field, self.lengths = self._source.field, np.diff(stream.bounds)
        """The field as it is read, and the rows that are stored of each episode."""
        self.name, self.row_shape, self._shift = field.name, self.field.row_shape, shift
        self.dtype = output_dtype(self.field.dtype) if normalizer else self.field.dtype
        self._normalize = normalizer and BulkNormalizer(normalizer, self.row_shape)
        self.bytes_to_read = stream.bytes_to_read
        numbers = [getattr(normalizer, part) for part in NUMBERS] if normalizer else []
        videos = _videos_stamp(slots.dataset) if field.kind == "video" else None
        stored = [array.path for array in field.arrays], frames and field.channel_order, videos, field.lengths
        self.recipe = (
            (self.name, self.dtype.str, self.row_shape, shift, opening and opening.recipe),
            (field.blank_rows, field.offset, slots.dataset.answer("padding")),
            digest_of(*stored, *numbers),
        )

    def read(self, episodes: Ints, steps: Ints) -> NDArray[Any]:
        values = self._finished(self._reader.read(self._chosen[episodes], steps + self._shift))
        if self._opening:
            first = steps == 0
            values[first] = self._opening.take(episodes[first], steps[first])
        return values

    def take(self, episodes: Ints, steps: Ints) -> NDArray[Any]:
        """Scattered slots, straight from the dataset."""
        return self._finished(
            self._source.take(self._reader.rows(self._chosen[episodes], steps + self._shift))
        )

    def _finished(self, values: NDArray[Any]) -> NDArray[Any]:
        return self._normalize(values) if self._normalize else values


class ReturnsColumn(Column):
    """Each step's discounted sum of the rewards of its episode, with the bits of `apply`."""

    name, backwards = "returns_to_go", True

    def __init__(self, rewards: StoredColumn, steps: Ints, gamma: float) -> None:
        self._rewards, self._steps, self._gamma, self._carry = rewards, steps, gamma, 0.0
        self.row_shape, self.dtype = rewards.row_shape, np.promote_types(rewards.dtype, np.float32)
        self.recipe = self.name, rewards.recipe, gamma

    def read(self, episodes: Ints, steps: Ints) -> NDArray[Any]:
        sums, over = self._rewards.read(episodes, steps).astype(np.float64), self._steps[episodes] - steps
        sums[over <= 0] = 0
        returns_to_go(sums.reshape(-1), over <= 1, self._gamma, self._carry)
        self._carry = sums.item(0)
        return sums.astype(self.dtype)


def _videos_stamp(dataset: Dataset) -> list[str]:
    """A source's fingerprint leaves its videos out. All of them count, so that selections share a table."""
    with io_errors(f"read the videos of {dataset.name}"):
        return [stamp(dataset.store(number).side_files()) for number in range(len(dataset.sources))]


def digest_of(*parts: object) -> str:
    digest = hashlib.sha256()
    for part in parts:
        if isinstance(part, np.ndarray):
            digest.update(ascii(part.shape).encode() + part.tobytes())
        else:
            digest.update(ascii(part).encode())
    return digest.hexdigest()[:24]
