"""A live replay buffer as a source of a mixture."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from rlstats.aliases import Batch
from rlstats.describe.roles import role_by_name
from rlstats.errors import RlstatsError, some
from rlstats.formats.stats import Stats
from rlstats.loader.request import DISCOUNTS, TERMINALS
from rlstats.pairing import Target, is_for_rewards, normalizers_for, singled_out
from rlstats.sampling.sampler import Draws
from rlstats.selectors import matches
from rlstats.stats.normalizer import Normalizer


class LiveItems:
    """Makes a replay buffer's draws look like a loader's batch."""

    def __init__(self, stats: Stats | None, formula: Mapping[str, Any]) -> None:
        self._stats, self._formula = stats, formula
        self._normalizers: dict[tuple[str, ...], dict[str, Normalizer]] = {}

    def batch(self, draws: Draws, gamma: float | None) -> Batch:
        if not isinstance(draws.data, dict):
            raise RlstatsError(
                "the items of a mixed replay buffer must be dicts. Push them with a batch's names."
            )
        batch: Batch = draws.data
        if self._stats is not None:
            if tuple(batch) not in self._normalizers:
                self._normalizers[tuple(batch)] = self._pair(self._stats, batch)
            batch |= {name: one(batch[name]) for name, one in self._normalizers[tuple(batch)].items()}
        if gamma is not None and TERMINALS in batch:
            batch[TERMINALS] = batch[TERMINALS].astype(bool)
            batch.setdefault(DISCOUNTS, np.where(batch[TERMINALS], 0, gamma).astype(np.float32))
        return batch | {"rows": draws.rows, "weights": draws.weights.astype(np.float32)}

    def _pair(self, stats: Stats, batch: Batch) -> dict[str, Normalizer]:
        role, targets = "reward" if is_for_rewards(self._formula) else "observation", []
        for name, values in batch.items():
            own = name.removeprefix("next_")
            is_usual = (
                own in stats and (stats[own].role or role_by_name(own)) == role and values.dtype.kind == "f"
            )
            if is_usual or any(matches(own, pattern) for pattern in singled_out(self._formula)):
                targets.append(Target(name, values.shape[1:], own if own != name else None, in_batches=True))
        if not targets:
            raise RlstatsError(
                f"{stats.label} covers no observation of the replay buffer, whose items have "
                f"{some(batch)}. Name them alike."
            )
        return normalizers_for(stats, targets, self._formula, "the replay buffer")
