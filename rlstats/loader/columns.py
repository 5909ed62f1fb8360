"""The columns of the loader's tables: stored fields, returns-to-go, terminations and counters.

A table has a row, called a slot, for each step of an episode and one more for its final observation.
"""

from __future__ import annotations

import functools
import hashlib
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rlstats.aliases import Flags, Ints, Shape
from rlstats.datasets.cameras import DecodedFrames, is_read_by_frame
from rlstats.datasets.dataset import Dataset, Field
from rlstats.datasets.steps import StepReader, as_mask
from rlstats.describe.needs import absent_chunks, require_data
from rlstats.describe.saved import structure_of
from rlstats.describe.terminations import terminations_of
from rlstats.errors import RlstatsError, io_errors
from rlstats.files.fingerprints import stamp
from rlstats.images import Size
from rlstats.kernels.derived import returns_to_go
from rlstats.parallel.job import Job
from rlstats.segments import Segments
from rlstats.stats.normalizer import NUMBERS, BulkNormalizer, Normalizer, output_dtype
from rlstats.storage.frames import Frame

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
    numbering: Segments
    """The rows of every episode, as batches and indices number them. Trimmed steps keep their rows."""

    @classmethod
    def of(cls, dataset: Dataset, steps: Ints, chosen: Ints | None, numbering: Segments) -> Slots:
        chosen = np.flatnonzero(as_mask(chosen, len(steps)) & (steps > 0))
        if not len(chosen):
            raise RlstatsError(f"the chosen episodes of {dataset.name} have no steps. Widen the selection.")
        return cls(np.cumsum(steps[chosen] + 1), dataset, steps, chosen, numbering)

    @functools.cached_property
    def first_rows(self) -> Ints:
        """The row of every episode's first kept step."""
        return np.asarray(self.numbering.starts + self.dataset.episodes.first_step)

    @functools.cached_property
    def numbered_steps(self) -> Ints:
        """How many kept steps of every episode have a row. D4RL's numbering may leave out the last one."""
        return np.asarray(np.minimum(self.steps, self.numbering.ends - self.first_rows))

    def steps_of(self, rows: Ints) -> tuple[Ints, Ints]:
        """Return each row's episode, as its position in the dataset, and its step among the kept ones."""
        episodes = self.numbering.holding(rows)
        return episodes, rows - self.first_rows[episodes]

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

    @functools.cached_property
    def videos_stamp(self) -> list[str]:
        """A stamp of the videos, which fingerprints leave out. All count, so selections share a table."""
        dataset = self.dataset
        with io_errors(f"read the videos of {dataset.name}"):
            return [stamp(dataset.store(number).side_files()) for number in range(len(dataset.sources))]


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

    A camera is resized to `size`, if there is one. With `by_frame`, `frames` is used in place of `read`.
    """

    def __init__(
        self,
        slots: Slots,
        field: Field,
        normalizer: Normalizer | None = None,
        is_shifted: bool = False,
        opening: StoredColumn | None = None,
        by_frame: bool = False,
        size: Size | None = None,
    ) -> None:
        dataset, self._chosen, self._opening, self._shift = slots.dataset, slots.chosen, opening, -is_shifted
        stream = StepReader.of(dataset, field, as_mask(slots.chosen, len(slots.steps)), slots.steps).stream
        is_decoded = by_frame or size or is_read_by_frame(field)
        frames = DecodedFrames(stream, size, keeps_open=by_frame) if is_decoded else None
        self._slots, self._reader, self._frames = slots, StepReader(stream, frames), frames
        self._is_checked = np.zeros(len(field.parts), bool)
        """Whether each array of a camera is known to have lost no chunk."""
        self.field = frames.field if frames else field
        """The field as it is read. That of a compressed camera has the shape of its frames."""
        self.lengths = np.diff(stream.bounds)
        """The rows that are stored of each chosen episode."""
        self.name, self.row_shape, self.bytes_to_read = field.name, self.field.row_shape, stream.bytes_to_read
        self.dtype = output_dtype(self.field.dtype) if normalizer else self.field.dtype
        self._normalize = BulkNormalizer(normalizer, self.row_shape) if normalizer else np.asarray
        numbers = [getattr(normalizer, part) for part in NUMBERS] if normalizer else []
        videos = slots.videos_stamp if field.kind == "video" else None
        stored = field.arrays[0].path, field.parts, field.lengths, field.channel_order, videos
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
        if self._frames:
            return np.concatenate([self.read(*slot) for slot in np.stack([episodes, steps], 1)[..., None]])
        return self._normalize(self._reader.take(self._chosen[episodes], steps + self._shift))

    def frames(self, slots: Ints) -> Iterator[Frame]:
        """Yield the frames of a table's slots, which are in ascending order."""
        assert self._frames
        episodes, steps = self._slots.table_slots.locate(slots)
        positions, is_opening = self._slots.in_table[episodes], (steps == 0) & bool(self._opening)
        self._require_chunks(positions)
        own = self._frames.at(self._reader.rows(positions, steps + self._shift)[~is_opening])
        openings = self._opening.frames(slots[is_opening]) if self._opening else iter(())
        for opens in is_opening.tolist():
            yield next(openings if opens else own)
        yield from (*own, *openings)  # Only a read that runs to its end leaves its video open.

    def _require_chunks(self, positions: Ints) -> None:
        """Stop if these episodes' arrays have lost chunks, which would read as black frames.

        Looking at all arrays at the start would delay the first batch by a millisecond for each.
        """
        dataset, field = self._slots.dataset, self._reader.stream.field
        numbers = field.parts.searchsorted(dataset.episodes.part[positions])
        numbers = np.unique(numbers[~self._is_checked[numbers]])
        arrays = [field.arrays[number] for number in numbers.tolist()]
        own = replace(field, arrays=arrays, parts=field.parts[numbers], lengths=field.lengths[numbers])
        if arrays and absent_chunks(dataset, [own], Job())[field.name]:
            require_data(dataset, [field], self._chosen, Job())
            self._is_checked[:] = True
        self._is_checked[numbers] = True

    def decoded_with(self, slots: Ints) -> Ints:
        """Return the slots whose frames cost little more once these ascending ones are decoded."""
        assert self._frames
        episodes, steps = self._slots.table_slots.locate(slots)
        rows = self._reader.rows(self._slots.in_table[episodes], steps + self._shift)
        found, table = list[int](), self._slots.table_slots
        for slot, row, episode in zip(slots.tolist(), rows.tolist(), episodes.tolist(), strict=True):
            if not found or slot > found[-1]:
                near, shift = self._frames.camera.decoded_with(row), slot - row
                first, stop = int(table.starts[episode]), int(table.ends[episode])
                found += range(max(near.start + shift, first), min(near.stop + shift, stop))
        return np.array(found, np.int64)


class ReturnsColumn(Column):
    """Each step's discounted sum of the rewards of its episode, bit for bit as `apply` gives it."""

    name, backwards = "returns_to_go", True

    def __init__(self, rewards: StoredColumn, steps: Ints, gamma: float) -> None:
        self._rewards, self._steps, self._gamma, self._carry = rewards, steps, gamma, 0.0
        self.row_shape, self.dtype = rewards.row_shape, np.promote_types(rewards.dtype, np.float32)
        self.recipe = self.name, rewards.recipe, gamma

    def read(self, episodes: Ints, steps: Ints) -> NDArray[Any]:
        sums, left = self._rewards.read(episodes, steps).astype(np.float64), self._steps[episodes] - steps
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


class CounterColumn(Column):
    """`timesteps` within the episode, the numbers of the `episodes`, or a table's `slots` counted from 1."""

    row_shape, dtype = (), np.dtype(np.int64)

    def __init__(self, slots: Slots, name: str) -> None:
        numbers = slots.dataset.episodes.numbers
        firsts = {"episodes": numbers[slots.chosen], "slots": slots.first_slots + 1}
        self.name, self.recipe = name, (name, digest_of(numbers))
        self._firsts = firsts.get(name, np.zeros(len(slots), np.int64))

    def read(self, episodes: Ints, steps: Ints) -> Ints:
        return np.asarray(self._firsts[episodes] + steps * (self.name != "episodes"), np.int64)


def digest_of(*parts: object) -> str:
    digest = hashlib.sha256()
    for part in parts:
        if isinstance(part, np.ndarray):
            digest.update(ascii(part.shape).encode() + part.tobytes())
        else:
            digest.update(ascii(part).encode())
    return digest.hexdigest()[:24]
