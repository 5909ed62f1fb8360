"""Are the quantiles in some statistics those of the data? Averages of episodes' quantiles, for one, are
not.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from rlstats.aliases import Flags, Floats
from rlstats.diagnosis.report import FAULT, WARNING, ColumnLabels, Finding
from rlstats.stats.field import FieldStats
from rlstats.stats.outline import level_name

# Shares of the distance between the outermost quantiles: what rounding and histograms may cost, and what
# matters.
_ROUNDING, _MATERIAL = 0.01, 0.1
# The share of values, beyond the due one, that may lie outside in the fitted data, and in other data.
_SLACK_SAME, _SLACK_OTHER = 0.03, 0.1
# Means and stds this many stds apart are those of the same data.
_SAME = 0.01


class QuantileMatch:
    """`own` has the levels of `given`, and its distribution. `used` marks the columns that are normalized."""

    def __init__(self, own: FieldStats, given: FieldStats, used: Flags, weighted: bool) -> None:
        self._own, self._given, self._used = own, given, used
        self._low, self._high = min(given.quantiles), max(given.quantiles)
        self._span = (own.quantile(self._high) - own.quantile(self._low)).ravel()
        self._noise = 2 / np.maximum(own.count.ravel(), 1) + (given.quantile_rank_error or 0)
        self.same_data = not weighted and all(
            given.has(key) and self._agree(getattr(own, key), getattr(given, key)) for key in ("mean", "std")
        )
        self.outside = np.where(used, self._outside(0), np.nan)

    def _agree(self, own: Floats, given: Floats) -> bool:
        allowed = _SAME * self._own.std + 1e-5 * abs(self._own.mean) + 1e-7
        return bool(np.all((abs(own.ravel() - given.ravel()) <= allowed.ravel())[self._used]))

    def _shares(self, level: float, margin: float) -> tuple[Floats, Floats]:
        """Of the values, those that are surely below the stored quantile by the margin, and those above
        it.
        """
        assert self._own.distribution
        stored = self._given.quantile(level).ravel()
        gaps = margin * self._span + 1e-6 * abs(stored)
        shares = np.zeros((2, len(stored)))
        for i, ranks in enumerate(self._own.distribution.columns):
            below = np.append(0, ranks.at_most)[ranks.values.searchsorted(stored[i] - gaps[i])]
            rest = np.append(ranks.below, ranks.count)[
                ranks.values.searchsorted(stored[i] + gaps[i], "right")
            ]
            shares[:, i] = np.divide([below, ranks.count - rest], max(ranks.count, 1))
        return shares[0], shares[1]

    def _outside(self, margin: float) -> Floats:
        return self._shares(self._low, margin)[0] + self._shares(self._high, margin)[1]

    def _displaced(self, level: float) -> Flags:
        apart = abs(self._given.quantile(level) - self._own.quantile(level)).ravel()
        below, above = self._shares(level, _ROUNDING)
        # A quantile in a gap of the data may lie anywhere in it, so the ranks must tell too.
        off_rank = np.maximum(below - level, above - (1 - level)) > 0.005 + self._noise
        displaced: Flags = (apart > _MATERIAL * self._span) & off_rank & (self._span > 0)
        return displaced

    def findings(self, name: str, labels: ColumnLabels) -> Iterator[Finding]:
        due = self._low + 1 - self._high
        slack = (_SLACK_SAME if self.same_data else _SLACK_OTHER) + self._noise
        columns = np.flatnonzero(self._used & (self._outside(_ROUNDING) > due + slack)).tolist()
        severity = FAULT if self.same_data else WARNING
        if columns:
            message = (
                f"{'up to ' * (len(columns) > 1)}{self.outside[columns].max():.0%} of the values lie outside "
                f"{level_name(self._low)} to {level_name(self._high)}{labels.phrase(columns)}, where "
                f"{due:.0%} should."
            )
        elif self.same_data:
            displaced = {
                level: self._displaced(level) & self._used for level in sorted(self._given.quantiles)
            }
            columns, severity = np.flatnonzero(np.any(list(displaced.values()), axis=0)).tolist(), WARNING
            levels = ", ".join(level_name(level) for level, wrong in displaced.items() if wrong.any())
            message = f"the data has another {levels}{labels.phrase(columns)}."
        if columns:
            remedy = (
                "The means and stds are this data's, so the quantiles were miscalculated, as when those of "
                "episodes are combined. Export a `rlstats fit --quantiles`, unless a checkpoint depends "
                "on them."
                if self.same_data
                else "Quantile scaling puts them beyond ±1, or clips them. Fit again, with this data "
                "included."
            )
            yield Finding(
                severity, "stats-quantiles", name, message, remedy, len(columns), labels.listed(columns)
            )
