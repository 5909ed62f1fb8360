"""The column that says which steps terminate."""

from __future__ import annotations

import numpy as np

from rlstats.aliases import Flags, Ints
from rlstats.describe.saved import structure_of
from rlstats.describe.terminations import terminations_of
from rlstats.loader.columns import Column, Slots, digest_of


class TerminalsColumn(Column):
    """True where a step terminates its episode, which running out of time does not."""

    name, row_shape, dtype = "terminals", (), np.dtype(bool)

    def __init__(self, slots: Slots) -> None:
        self._chosen = slots.chosen
        whole = terminations_of(slots.dataset)
        self._readers = [one.among(slots.chosen) for one in whole]
        self.recipe = (
            self.name,
            [(one.rules, digest_of(one.episodes)) for one in whole],
            digest_of(structure_of(slots.dataset)),
        )

    def read(self, episodes: Ints, steps: Ints) -> Flags:
        ended, positions = np.zeros(len(steps), bool), self._chosen[episodes]
        for reader in self._readers:
            if (own := np.isin(positions, reader.episodes)).any():
                ended[own] = reader.read(positions[own], steps[own])
        return ended
