"""Fields that must have a row for every step."""

from __future__ import annotations

import numpy as np

from rlstats.aliases import Flags, Ints
from rlstats.datasets.dataset import Dataset
from rlstats.datasets.field import Field
from rlstats.datasets.stream import Stream
from rlstats.errors import RlstatsError


def as_mask(chosen: Ints | None, count: int) -> Flags:
    mask = np.full(count, chosen is None)
    mask[[] if chosen is None else chosen] = True
    return mask


def stream_of_steps(dataset: Dataset, field: Field, steps: Ints, needed: Flags) -> tuple[Stream, Ints]:
    """The field over the episodes needed, and where each starts in it. It must have a row for every step."""
    stream = Stream(dataset, field, None if needed.all() else np.flatnonzero(needed))
    starts, stored = np.zeros(len(steps), np.int64), np.zeros(len(steps), np.int64)
    starts[stream.episodes], stored[stream.episodes] = stream.bounds[:-1], np.diff(stream.bounds)
    wrong = np.flatnonzero(needed & ((stored < steps) | (stored > steps + field.extra_rows)))
    if len(wrong):
        episode = int(wrong[0])
        path = dataset.sources[dataset.part_sources[dataset.episodes.part[episode]]].location
        raise RlstatsError(
            f"{path}: {field.name}: {dataset.describe_episode(episode)} has {stored[episode]:,} rows for "
            f"{steps[episode]:,} steps. Choose a field with one row a step, or leave the episode out with "
            "--episodes."
        )
    return stream, starts


def step_counts(dataset: Dataset, key: str | None) -> Ints:
    """Where no episodes are known, arrays may differ in length, and the field named decides."""
    if dataset.has_episodes or key is None:
        return dataset.episodes.length
    field, lengths = dataset.field(key), np.zeros(len(dataset.episodes), np.int64)
    lengths[field.parts] = field.lengths
    return lengths
