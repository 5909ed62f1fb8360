"""The step reader: a field's rows by episode and step."""

from __future__ import annotations

from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from rlstats.aliases import Flags, Ints
from rlstats.datasets.dataset import Dataset
from rlstats.datasets.field import Field
from rlstats.datasets.stream import Stream
from rlstats.errors import RlstatsError


class Rows(Protocol):
    """A stream, or what decodes one."""

    def read(self, start: int, stop: int) -> NDArray[Any]: ...


class StepReader:
    """Finds the rows of steps. Episodes are given by their positions in the dataset. Safe under threads.

    Step T of an episode of T steps is its final observation. A step that is not stored gives the nearest one.
    """

    def __init__(self, stream: Stream, source: Rows | None = None) -> None:
        self.stream, self._source, count = stream, source or stream, len(stream.dataset.episodes)
        self._starts, self.lengths = np.zeros(count, np.int64), np.zeros(count, np.int64)
        self._starts[stream.episodes], self.lengths[stream.episodes] = (
            stream.bounds[:-1],
            np.diff(stream.bounds),
        )

    @classmethod
    def of(cls, dataset: Dataset, field: Field, needed: Flags, steps: Ints | None = None) -> StepReader:
        """Return a reader, after checking that the field has a row for every step of the needed episodes."""
        reader = cls(Stream(dataset, field, None if needed.all() else np.flatnonzero(needed)))
        steps, stored = dataset.episodes.length if steps is None else steps, reader.lengths
        for episode in np.flatnonzero(needed & ((stored < steps) | (stored > steps + field.extra_rows)))[:1]:
            path = dataset.sources[dataset.part_sources[dataset.episodes.part[episode]]].location
            raise RlstatsError(
                f"{path}: {field.name}: {dataset.describe_episode(episode, with_file=False)} has "
                f"{stored[episode]:,} rows for {steps[episode]:,} steps. Choose a field with one row a step, "
                "or leave the episode out with --exclude-episodes."
            )
        return reader

    def rows(self, episodes: Ints, steps: Ints | int) -> Ints:
        """Return where these steps lie in the stream."""
        return np.asarray(self._starts[episodes] + np.clip(steps, 0, self.lengths[episodes] - 1))

    def read(self, episodes: Ints, steps: Ints) -> NDArray[Any]:
        """Return steps that are in order and close together, with one read."""
        rows = self.rows(episodes, steps)
        values = self._source.read(int(rows[0]), int(rows[-1]) + 1)
        is_a_run = len(values) == len(rows) and bool((np.diff(rows) == 1).all())
        return values if is_a_run else values.take(rows - rows[0], axis=0)

    def take(self, episodes: Ints, steps: Ints | int) -> NDArray[Any]:
        """Return scattered steps, in any order."""
        return self.stream.take(self.rows(episodes, steps))


def as_mask(chosen: Ints | None, count: int) -> Flags:
    mask = np.full(count, chosen is None)
    mask[[] if chosen is None else chosen] = True
    return mask


def step_counts(dataset: Dataset, key: str | None) -> Ints:
    """Return each episode's steps. In the plain layout arrays may differ in length, so `key` decides."""
    if dataset.layout.stepped or dataset.has_episodes or key is None:
        return dataset.episodes.length
    field, lengths = dataset.field(key), np.zeros(len(dataset.episodes), np.int64)
    lengths[field.parts] = field.lengths
    return lengths
