"""The columns of the loader's tables: stored fields, returns-to-go and terminations.

A table has a row, called a slot, for each step of an episode and one more for its final observation.
"""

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
from rlstats.datasets.cameras import DecodedFrames, is_read_by_frame
from rlstats.datasets.dataset import Dataset, Field
from rlstats.datasets.steps import StepReader, as_mask
from rlstats.describe.saved import structure_of
from rlstats.describe.terminations import terminations_of
from rlstats.errors import RlstatsError, io_errors
from rlstats.files.fingerprints import stamp
from rlstats.kernels.derived import returns_to_go
from rlstats.segments import Segments
from rlstats.stats.normalizer import NUMBERS, BulkNormalizer, Normalizer, output_dtype

# A selection that is smaller than this share of its dataset gets tables of its own.
_LEAST_SHARED = 1 / 16


@dataclass(frozen=True, eq=False)
class Slots(Segments):
    """The chosen episodes, each with a slot for every step and one more for its final observation."""

    dataset: Dataset
    steps: Ints
    """The steps of every episode of the dataset."""
    chosen: Ints
    """The positions of the chosen episodes in the dataset."""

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


class Column(ABC):
    name: str
    row_shape: Shape
    dtype: np.dtype[Any]
    recipe: tuple[Any, ...]
    """Equal recipes give equal bytes for an episode, whichever other episodes are chosen."""
    backwards = False
    """Whether blocks must be read one at a time, from the last to the first."""
    bytes_to_read = 0

    @abstractmethod
    def read(self, episodes: Ints, steps: Ints) -> NDArray[Any]:
        """Return the values of consecutive slots. Their episodes are counted among the chosen ones."""

    @property
    def row_bytes(self) -> int:
        return math.prod(self.row_shape) * self.dtype.itemsize


class StoredColumn(Column):
    """A field's rows, normalized if there is a normalizer. A slot without a row repeats the nearest one.

    With `is_shifted`, a next observation lies one slot on, where the observation of that moment does. The
    column `opening`, of those observations, then fills each episode's first slot.
    """

    def __init__(
        self,
        slots: Slots,
        field: Field,
        normalizer: Normalizer | None = None,
        is_shifted: bool = False,
        opening: StoredColumn | None = None,
    ) -> None:
        dataset, self._chosen, self._opening, self._shift = slots.dataset, slots.chosen, opening, -is_shifted
        stream = StepReader.of(dataset, field, as_mask(slots.chosen, len(slots.steps)), slots.steps).stream
        frames = DecodedFrames(stream) if is_read_by_frame(field) else None
        self._reader, self._is_decoded = StepReader(stream, frames), bool(frames)
        self.field = frames.field if frames else field
        """The field as it is read. That of a compressed camera has the shape of its frames."""
        self.lengths = np.diff(stream.bounds)
        """The rows that are stored of each chosen episode."""
        self.name, self.row_shape, self.bytes_to_read = field.name, self.field.row_shape, stream.bytes_to_read
        self.dtype = output_dtype(self.field.dtype) if normalizer else self.field.dtype
        self._normalize = BulkNormalizer(normalizer, self.row_shape) if normalizer else np.asarray
        numbers = [getattr(normalizer, part) for part in NUMBERS] if normalizer else []
        videos = _videos_stamp(dataset) if field.kind == "video" else None
        stored = [array.path for array in field.arrays], frames and field.channel_order, videos, field.lengths
        self.recipe = (
            (self.name, self.dtype.str, self.row_shape, self._shift, opening and opening.recipe),
            (field.blank_rows, field.offset, dataset.answer("padding")),
            digest_of(*stored, *numbers),
        )

    def read(self, episodes: Ints, steps: Ints) -> NDArray[Any]:
        values = self._normalize(self._reader.read(self._chosen[episodes], steps + self._shift))
        if self._opening and (first := steps == 0).any():
            values[first] = self._opening.take(episodes[first], steps[first])
        return values

    def take(self, episodes: Ints, steps: Ints) -> NDArray[Any]:
        """Return scattered slots, straight from the dataset."""
        if self._is_decoded:
            return np.concatenate([self.read(*slot) for slot in np.stack([episodes, steps], 1)[..., None]])
        return self._normalize(self._reader.take(self._chosen[episodes], steps + self._shift))


class ReturnsColumn(Column):
    """Each step's discounted sum of the rewards of its episode, bit for bit as `apply` gives it."""

    name, backwards = "returns_to_go", True

    def __init__(self, rewards: StoredColumn, steps: Ints, gamma: float) -> None:
        self._rewards, self._steps, self._gamma, self._carry = rewards, steps, gamma, 0.0
        self.row_shape, self.dtype = rewards.row_shape, np.promote_types(rewards.dtype, np.float32)
        self.recipe = self.name, rewards.recipe, gamma

    def read(self, episodes: Ints, steps: Ints) -> NDArray[Any]:
        sums, left = self._rewards.read(episodes, steps).astype(np.float64), self._steps[episodes] - steps
        sums[left <= 0] = 0
        returns_to_go(sums.reshape(-1), left <= 1, self._gamma, self._carry)
        self._carry = sums.item(0)
        return sums.astype(self.dtype)


class TerminalsColumn(Column):
    """True where a step terminates its episode, which running out of time does not."""

    name, row_shape, dtype = "terminals", (), np.dtype(bool)

    def __init__(self, slots: Slots) -> None:
        self._chosen = slots.chosen
        whole = terminations_of(slots.dataset)
        self._readers = [one.among(slots.chosen) for one in whole]
        rules = [(one.rules, digest_of(one.episodes)) for one in whole]
        self.recipe = self.name, rules, digest_of(structure_of(slots.dataset))

    def read(self, episodes: Ints, steps: Ints) -> Flags:
        ended, positions = np.zeros(len(steps), bool), self._chosen[episodes]
        for reader in self._readers:
            if (own := np.isin(positions, reader.episodes)).any():
                ended[own] = reader.read(positions[own], steps[own])
        return ended


def _videos_stamp(dataset: Dataset) -> list[str]:
    """Return a stamp of the videos, which fingerprints leave out. All count, so selections share a table."""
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
