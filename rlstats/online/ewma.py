"""Debiased exponentially weighted statistics, as a weighted merge of moments.

The textbook form keeps moving averages of x and x squared, and subtracts. This one never subtracts, so it
holds far from zero; the total weight of the moments is the debiasing term.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from rlstats.aliases import PathLike
from rlstats.errors import RlstatsError, UsageError
from rlstats.formats.stats import Stats, as_stats
from rlstats.kernels.moments import COUNT, M2, MEAN
from rlstats.online.running import Gather, ShapeLike, Tracker, distinct_states, not_finite, online_shape
from rlstats.stats.coefficients import moving_stats
from rlstats.stats.moments import PARTS, Moments

DEFAULT_BETA = 0.99999


class EwmaStats(Tracker):
    """Moving mean and variance of samples of one `shape`, in float64.

    Each update multiplies the weight of the past by `beta`, or with `per_element` by `beta ** rows`. The rows
    of one batch weigh the same. The default preset floors the variance at 0.01 when it normalizes.

    ```pycon
    >>> moving = EwmaStats(beta=0.5)
    >>> moving.update(0.0), moving.update(3.0), float(moving.mean)
    (None, None, 2.0)

    ```
    """

    def __init__(
        self,
        shape: ShapeLike = (),
        beta: float = DEFAULT_BETA,
        *,
        per_element: bool = False,
        preset: str = "ewma",
        **parts: Any,
    ) -> None:
        super().__init__(shape, preset, parts)
        if self._formula.ddof or self._formula.prior_count:
            raise UsageError(
                f"the preset {preset} has a ddof or a prior, and moving statistics have no count to apply "
                "them to. Pass ddof=0 and prior_count=0, or choose another preset."
            )
        self._beta, self._per_element = _checked_beta(beta), bool(per_element)
        self._batch = Moments(self._width)
        self._empty = self._batch.state.copy()
        self._restart(Moments(self._width))

    def _restart(self, shared: Moments) -> None:
        """Begin again from moments that every rank knows.

        From then on the state is `_shared`, faded by exp(`_log_decay`), plus `_fresh`, which holds the
        `_rows_seen` rows that this rank has added.
        """
        self._shared, self._fresh = shared, Moments(self._width)
        self._log_decay = self._rows_seen = 0.0
        self._changed()

    @classmethod
    def from_stats(cls, stats: Stats | PathLike, key: str, *, preset: str = "ewma", **parts: Any) -> Self:
        """Carry on from a field of `fit --ewma`, with the beta of that fit."""
        field = as_stats(stats)[key]
        fit = moving_stats(field)
        moving = cls(online_shape(field), fit.beta, per_element=fit.per_element, preset=preset, **parts)
        for row, values in ((COUNT, fit.weight), (MEAN, fit.mean), (M2, fit.var * fit.weight)):
            moving._shared.state[row] = np.where(fit.weight > 0, values, 0.0).ravel()
        return moving

    def __repr__(self) -> str:
        return f"EwmaStats(shape={self.shape}, beta={self.beta}, per_element={self.per_element})"

    @property
    def beta(self) -> float:
        return self._beta

    @property
    def per_element(self) -> bool:
        return self._per_element

    @property
    def total_weight(self) -> float:
        """The debiasing term: 0 at first, tending to 1."""
        with self.lock:
            return float(self._visible().count.max())

    def update(self, values: ArrayLike) -> None:
        """Add one batch: a sample, or samples along any leading axes. A bad batch is refused whole."""
        rows = self._rows(values)
        if not rows.size:
            return
        with self.lock:
            self._batch.state[:] = self._empty
            if not self._batch.add(rows):
                raise not_finite()
            self._absorb(self._batch)

    def _absorb(self, batch: Moments) -> None:
        rows = float(batch.count[0])
        with self.lock:
            log_decay = (math.log(self.beta) if self.beta else -math.inf) * (rows if self.per_element else 1)
            self._fresh.reweight(math.exp(log_decay)).merge(batch.reweight(-math.expm1(log_decay) / rows))
            self._log_decay += log_decay
            self._rows_seen += rows
            self._changed()

    def _combined(self) -> Moments:
        return self._shared.copy().reweight(math.exp(self._log_decay)).merge(self._fresh)

    def _settings(self) -> tuple[float, float]:
        return self.beta, float(self.per_element)

    def _exchange(self, gather: Gather) -> None:
        """Count the ranks' batches as if they had been joined, step by step, into one batch."""
        states = [self._shared.state, self._fresh.state]
        everyone = gather(np.append([self._log_decay, self._rows_seen], states))
        log_decays, rows = everyone[:, 0], everyone[:, 1]
        shared, fresh = everyone[:, 2:].reshape(-1, 2, len(PARTS), self._width).swapaxes(0, 1)
        log_decay = log_decays.sum() if self.per_element else log_decays.min()
        # These differ only if the ranks loaded checkpoints of their own.
        pasts = distinct_states(shared)
        total = Moments(self._width)
        for state in pasts:
            total.merge(Moments.from_state(state).reweight(math.exp(log_decay) / len(pasts)))
        for state, seen in zip(fresh, rows, strict=True):
            if seen:
                share = -math.expm1(log_decay) * seen / rows.sum()
                total.merge(Moments.from_state(state).reweight(share / state[COUNT, 0]))
        self._restart(total)

    def state_dict(self) -> dict[str, NDArray[Any]]:
        """Return the whole state, with beta and per_element, as plain arrays that `np.savez` can store."""
        with self.lock:
            settings = {"beta": np.array(self.beta), "per_element": np.array(self.per_element)}
            return {"moments": self._to_save(self._visible())} | settings

    def load_state_dict(self, state: Mapping[str, ArrayLike]) -> None:
        moments = self._saved(state, "moments")
        if not {"beta", "per_element"} <= state.keys():
            raise RlstatsError("this state has no beta. Pass what EwmaStats.state_dict() returned.")
        with self.lock:
            self._beta, self._per_element = _checked_beta(state["beta"]), bool(state["per_element"])
            self._restart(moments)


def _checked_beta(beta: Any) -> float:
    if not 0 <= beta < 1:
        raise UsageError(f"beta must be at least 0 and below 1, as in {DEFAULT_BETA}, not {beta!r}.")
    return float(beta)
