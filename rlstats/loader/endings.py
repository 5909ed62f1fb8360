"""How a dataset says that an episode terminated, and what its last row is."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rlstats.aliases import Flags, Ints
from rlstats.datasets.dataset import Dataset
from rlstats.datasets.field import Field
from rlstats.loader.columns import Column, Slots, StoredColumn
from rlstats.segments import Segments

_WITNESSES = 16


def _signalling(dataset: Dataset, signal: str) -> list[Field]:
    return [field for field in dataset.fields.values() if field.signal == signal]


def ends_with_an_observation(slots: Slots) -> bool:
    """Whether each episode's last row is no step, as in RLDS, Dreamer, V-D4RL and TD-MPC2."""
    fields = slots.dataset.fields.values()
    if any(field.twin or (field.extra_rows and field.role == "observation") for field in fields):
        return False
    rewards = [
        field for field in fields if field.role == "reward" and field.dtype.kind == "f" and not field.problem
    ]
    return any(field.name.lower() in ("is_last", "step_type") for field in fields) or any(
        np.isnan(_edge_rows(slots, field, last=False)).all() for field in rewards[:1]
    )


def _edge_rows(slots: Slots, field: Field, last: bool) -> NDArray[Any]:
    """The first or last row of a few episodes."""
    episodes = np.unique(np.linspace(0, len(slots) - 1, _WITNESSES).astype(np.int64))
    return StoredColumn(slots, field).take(episodes, (slots.steps[slots.chosen[episodes]] - 1) * last)


def led_here(slots: Slots, field: Field) -> bool:
    """Whether a row holds the reward or action that led to its observation, and not the one that follows.

    Dreamer and its like store them so, and leave the first row of every episode blank. RLDS never does.
    """
    if slots.dataset.layout.name == "rlds" or field.role not in ("reward", "action"):
        return False
    opens, closes = (np.nan_to_num(_edge_rows(slots, field, last)).any() for last in (False, True))
    return not opens and bool(closes or field.role == "reward")


class TerminalsColumn(Column):
    """True where a step terminates its episode, which a timeout does not.

    With `final_row`, the flags describe the observation of their row, and so the step before it.
    """

    name, row_shape, dtype = "terminals", (), np.dtype(bool)

    def __init__(self, slots: Slots, final_row: bool) -> None:
        dataset = slots.dataset
        ends, vetoes = _signalling(dataset, "terminal"), []
        if not ends:
            ends, vetoes = _signalling(dataset, "done"), _signalling(dataset, "timeout")
        # In dm_env's records, as V-D4RL's are, a discount of zero is the only sign.
        self._unless_vetoed = final_row and not ends and "discount" in dataset.fields
        if self._unless_vetoed:
            vetoes = [dataset.fields["discount"]]
        self._ends, self._vetoes = (
            [
                StoredColumn(slots, f, int(final_row)) if f.per_step else _EpisodeFlag(slots, f, final_row)
                for f in fields
            ]
            for fields in (ends, vetoes)
        )
        # Its flag is set on the last two rows of an episode.
        self._lasts = slots.steps[slots.chosen] - 1 if dataset.layout.name == "d3rlpy-v1" else None
        recipes = [[column.recipe for column in group] for group in (self._ends, self._vetoes)]
        self.recipe = self.name, recipes, self._unless_vetoed

    def read(self, episodes: Ints, steps: Ints) -> Flags:
        def is_set(columns: Sequence[Column]) -> Flags:
            flags = [column.read(episodes, steps).reshape(len(steps), -1).any(axis=1) for column in columns]
            return functools.reduce(np.logical_or, flags, np.zeros(len(steps), bool))

        ended = (is_set(self._ends) | self._unless_vetoed) & ~is_set(self._vetoes)
        return ended if self._lasts is None else ended & (steps == self._lasts[episodes])


class _EpisodeFlag(Column):
    """One flag for each episode, as d3rlpy's `terminated`, set on its last step."""

    def __init__(self, slots: Slots, field: Field, final_row: bool) -> None:
        self._slots, self._field, self.recipe = slots, field, (field.name, final_row)
        self._lasts = slots.steps[slots.chosen] - 1 - final_row

    @functools.cached_property
    def _flags(self) -> Flags:
        dataset, field = self._slots.dataset, self._field
        flags, episodes = np.zeros(len(dataset.episodes), bool), Segments.of_lengths(dataset.part_episodes)
        for part, array in zip(field.parts.tolist(), field.arrays, strict=True):
            stored = np.ravel(dataset.store_of_part(part).read_whole(array))
            # What has another length is a setting, such as `timeout = 1000`.
            if len(stored) == episodes.lengths[part] and array.spec.numeric and np.isin(stored, (0, 1)).all():
                flags[episodes.starts[part] : episodes.ends[part]] = stored
        return flags[self._slots.chosen]

    def read(self, episodes: Ints, steps: Ints) -> Flags:
        flags: Flags = self._flags[episodes] & (steps == self._lasts[episodes])
        return flags
