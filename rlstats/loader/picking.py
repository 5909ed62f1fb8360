"""Which steps can be drawn, where their slots are, and the choice of them for a batch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rlstats.aliases import Flags, Ints
from rlstats.kernels import batches
from rlstats.loader.columns import Slots, digest_of
from rlstats.loader.goals import Goals, as_table
from rlstats.segments import Segments


class Reach(NamedTuple):
    """For each chosen episode."""

    steps: Ints
    """Without a last row that is only an observation."""
    transitions: Ints
    """How many steps have a next observation, or need none."""
    first: Ints
    stop: Ints
    """The steps from `first` to `stop` can be drawn."""


class StepPicker:
    """`rows` numbers the steps of all episodes. `terminals` has a flag for each slot, if there is an
    `n_step`.
    """

    def __init__(
        self,
        slots: Slots,
        rows: Segments,
        reach: Reach,
        terminals: Flags,
        goals: Sequence[Goals],
        n_step: int,
    ) -> None:
        table = np.zeros((len(rows), 8), np.int64)
        for column, values in {
            batches.FIRST_SLOT: slots.first_slots,
            batches.STEPS: reach.steps,
            batches.REACH: reach.transitions,
            batches.FIRST_DRAWN: reach.first,
            batches.STOP_DRAWN: np.maximum(np.minimum(reach.stop, rows.lengths[slots.chosen]), reach.first),
        }.items():
            table[slots.chosen, column] = values
        self._first, self._stop = table[:, batches.FIRST_DRAWN], table[:, batches.STOP_DRAWN]
        places = Segments.of_lengths(self._stop - self._first)
        table[:, batches.ROW_END], table[:, batches.FIRST_ROW] = rows.ends, rows.starts
        table[:, batches.PLACE_END] = places.ends
        self._rows, self.places = rows, places.rows
        self.lines = batches.GOAL_LINES + 4 * len(goals)
        # With about an entry for each episode, a guide leads straight to a number's episode or the one
        # before.
        shifts = [(numbering.rows // len(rows)).bit_length() - 1 for numbering in (rows, places)]
        shifts = [max(shift, 0) for shift in shifts]
        entries = np.arange(2 * len(rows) + 1)
        guides = np.array(
            [n.holding(entries << shift) for n, shift in zip((rows, places), shifts, strict=True)]
        )
        self._settings = np.array([*shifts, self.places, n_step, 0, 1], np.int64)
        self.pick = batches.pick.bind(table, guides, self._settings, as_table(goals), terminals)
        drawn = places.lengths > 0
        self.digest = digest_of((rows.starts + self._first)[drawn], places.lengths[drawn])
        """Of the rows that can be drawn."""

    def share(self, rank: int, ranks: int) -> None:
        """With fewer places than ranks, the last ranks repeat those of the first."""
        self._settings[[batches.RANK, batches.RANKS]] = rank % self.places, ranks

    def admits(self, rows: Ints) -> Flags:
        episodes, steps = self._rows.locate(rows)
        return (self._first[episodes] <= steps) & (steps < self._stop[episodes])
