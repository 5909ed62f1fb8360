"""Findings about whether given statistics fit the data: its centre, its spread and its quantiles."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from rlstats.aliases import Flags, Floats, Ints
from rlstats.derived.chunks import require
from rlstats.diagnosis.reading import CheckedChunks, CheckedFeed
from rlstats.diagnosis.report import (
    FAULT,
    FIT_AGAIN,
    FIT_QUANTILES,
    MAX_COMPARED,
    RESTORE,
    WARNING,
    Comparison,
    Finding,
)
from rlstats.formats.stats import Stats
from rlstats.stats.field import FieldStats, level_name
from rlstats.stats.normalizer import Normalizer

NEARLY_CONSTANT = 1e-6
"""About eight steps of a float32, and the size of the epsilons that trainers add to a spread."""
# Where the cause of a misfit is recognised, this share of a threshold is enough for a fault.
_WITH_A_CAUSE = 0.25
# Spreads below this, in normalized units, make no difference to a network, whatever their ratio.
_NEGLIGIBLE = 0.01
# Shares of the distance between the outermost quantiles. Rounding and histograms may move a quantile by the
# first, and moving it by the second matters.
_ROUNDING, _MATERIAL = 0.01, 0.1
# This share of the values more than is due may lie outside the quantiles: in the fitted data, and in other.
_SLACK_SAME, _SLACK_OTHER = 0.03, 0.1
# Means and stds that agree to this share of the std are taken to be those of the same data.
_SAME = 0.01
UNITS = {
    180 / math.pi: ("degrees", "radians"),
    1000.0: ("millimetres", "metres"),
    100.0: ("centimetres or percent", "metres or shares"),
    255.0: ("0 to 255", "0 to 1"),
    2048 / math.pi: ("encoder ticks", "radians"),
}
"""Units that get mixed up, by the factor by which the first gives larger numbers than the second."""


@dataclass(frozen=True)
class Limits:
    max_value: float
    max_shift: float
    max_ratio: float
    max_clipped: float

    def __post_init__(self) -> None:
        rules = {
            "--max-value must be above 0": self.max_value > 0,
            "--max-shift must be above 0": self.max_shift > 0,
            "--max-ratio must be above 1": self.max_ratio > 1,
            "--max-clipped is a share, from 0 to 1": 0 <= self.max_clipped <= 1,
        }
        require(rules)


def basis_of(given: FieldStats) -> str:
    """Return which of the statistics best stand for centre and spread, or nothing if there are too few."""
    if given.has("mean") and given.has("std"):
        return "mean and std"
    if len(given.quantiles) > 1:
        return "quantiles"
    return "min and max" if given.has("min") and given.has("max") else ""


class _Summary(NamedTuple):
    centre: Floats
    spread: Floats

    @classmethod
    def of(cls, field: FieldStats, given: FieldStats) -> _Summary:
        """Summarize a field by the statistics that `given` has."""
        if basis_of(given) == "mean and std":
            return cls(field.mean.ravel(), field.std.ravel())
        levels = sorted(given.quantiles)
        low, *_, high = map(field.quantile, levels) if len(levels) > 1 else (field.min, field.max)
        return cls((low + high).ravel() / 2, (high - low).ravel())

    @property
    def is_constant(self) -> Flags:
        # Other tools' float32 sums leave a constant column some spread.
        return self.spread <= NEARLY_CONSTANT * abs(self.centre)


class StatsMatch:
    """Compares a field's own statistics with the given ones. `clipped` counts values in each column."""

    def __init__(
        self,
        feed: CheckedFeed,
        own: FieldStats,
        given: FieldStats,
        normalizer: Normalizer,
        limits: Limits,
        clipped: Ints,
    ) -> None:
        self._feed, self._own, self._given, self._normalizer = feed, own, given, normalizer
        self._labels, self._max_clipped = feed.columns, limits.max_clipped
        self._data, self._stats = data, stats = _Summary.of(own, given), _Summary.of(given, given)
        self._used, unit = normalizer.mask.ravel(), normalizer.divisor.ravel()
        self._clipped = (clipped if normalizer.clips else np.nan) / np.maximum(own.count.ravel(), 1)
        with np.errstate(all="ignore"):
            self._shift = np.where(self._used, (data.centre - stats.centre) / unit, np.nan)
            self._ratio = np.where(self._used & ~stats.is_constant, data.spread / stats.spread, np.nan)
            # A column that is constant in the data has a finding of its own.
            varies = (np.maximum(data.spread, stats.spread) / abs(unit) > _NEGLIGIBLE) & ~data.is_constant
            self._newly_varies = self._used & varies & stats.is_constant
            stretch = np.where(varies, abs(np.log(self._ratio)), 0)
            stretch = np.where(self._newly_varies, np.log(np.maximum(data.spread / abs(unit), 1)), stretch)
            parts = [abs(self._shift) / limits.max_shift, stretch / math.log(limits.max_ratio)]
        self._misfit: Floats = np.nan_to_num(parts).max(axis=0)
        self._worst = np.argsort(-self._misfit, kind="stable")[:MAX_COMPARED]

    def judge(self, stats: Stats, was_normalized: bool, is_scaled: bool) -> tuple[Comparison, list[Finding]]:
        """Return the table and the findings. Quantiles count only if the field `is_scaled` for a network."""
        feed, phrase, outside = self._feed, self._labels.phrase, None
        found = list(self._mismatch(was_normalized))
        is_stored_action = feed.role == "action" and not isinstance(feed, CheckedChunks)
        if found and is_stored_action and "imported_from" in stats.origin:
            hint = " If the trainer subtracts the state from actions, pass --horizon H --delta-from STATE."
            found = [replace(found[0], remedy=found[0].remedy + hint)]
        if columns := np.flatnonzero(self._newly_varies & (self._misfit <= 1)).tolist():
            message = f"It is constant in the statistics, but varies in the data{phrase(columns)}."
            found.append(feed.finding("stats-constant", message, columns))
        if columns := np.flatnonzero(self._clipped > self._max_clipped).tolist():
            share = f"{'up to ' * (len(columns) > 1)}{self._clipped[columns].max():.1%}"
            message = f"The preset {self._normalizer.preset} clips {share} of the values{phrase(columns)}."
            found.append(feed.finding("stats-clipped", message, columns))
        if self._own.distribution and is_scaled:
            outside = np.where(self._used, self._outside(0), np.nan)
            same_data = "weights" not in stats.selection and self._moments_agree()
            # Other faults explain what lies outside the quantiles. And where the preset clips other data,
            # --max-clipped says how much may.
            if all(one.severity != FAULT for one in found) and (same_data or not self._normalizer.clips):
                found += self._quantile_findings(outside, same_data)
        return self._table(outside), found

    def _table(self, outside: Floats | None) -> Comparison:
        kept = np.sort(self._worst)

        def listed(part: Floats | None) -> tuple[float | None, ...]:
            return () if part is None else tuple(x if math.isfinite(x) else None for x in part[kept].tolist())

        return Comparison(
            self._normalizer.preset,
            basis_of(self._given),
            tuple(map(self._labels.at, kept)),
            listed(self._shift),
            listed(self._ratio),
            listed(self._clipped),
            tuple(self._misfit[kept].tolist()),
            len(self._misfit) - len(kept),
            listed(outside),
            tuple(map(self._labels.name, kept)) if self._labels.names else (),
        )

    def _mismatch(self, was_normalized: bool) -> Iterator[Finding]:
        """Yield at most one finding, which names the likely cause if one is recognised."""
        doubtful, columns = (np.flatnonzero(self._misfit > least).tolist() for least in (_WITH_A_CAUSE, 1))
        if not doubtful:
            return
        label = self._labels.label
        if was_normalized or self._looks_normalized():
            columns, cause = doubtful, " The data looks already normalized."
            remedy = "Do not normalize twice. Use the raw data with these statistics, or this data with none."
            if was_normalized:
                cause, remedy = " The data was already normalized by `rlstats apply`.", f"{remedy} {RESTORE}"
        elif (swaps := self._swaps()).keys() & doubtful:
            pairs = ", ".join([f"{label(i)} fits {label(j)}" for i, j in swaps.items()][:6])
            columns = sorted({*columns, *swaps})
            cause = f" The columns look swapped: the data's column {pairs} of the statistics."
            remedy = f"Put the columns in the order of the statistics, or fit again with {FIT_AGAIN}."
        else:
            cause, remedy = self._other_units(columns), ""
        if columns:
            worst = int(self._worst[0])
            ratio, name = self._ratio[worst], f"Column {label(worst)}" if len(self._misfit) > 1 else "It"
            spread = f"has {ratio:.3g} times the spread" if math.isfinite(ratio) else "should be constant"
            message = (
                f"The statistics do not fit the data{self._labels.phrase(columns)}. {name} is off by "
                f"{self._shift[worst]:.3g} normalized units and {spread}.{cause}"
            )
            yield self._feed.finding("stats-mismatch", message, columns, remedy=remedy)

    def _looks_normalized(self) -> bool:
        """Return whether every column that varies is standardized, or is stretched onto [-1, 1]."""
        own, (centre, spread) = self._own, self._stats
        varies = own.min < own.max
        standard = (abs(own.mean) < 0.1) & (abs(own.std - 1) < 0.1)
        stretched = (abs(own.min + 1) < 0.01) & (abs(own.max - 1) < 0.01)
        # Noise may be standard, and actions within [-1, 1], by nature. Then their statistics are too.
        were_standard = (abs(centre) < 0.25) & (abs(spread - 1) < 0.25)
        were_bounded = (abs(centre) <= 1) & (spread <= 2) & (self._misfit <= 1)
        signs = ((standard, were_standard), (stretched, were_bounded))
        return any(now[varies].all() and not before[varies.ravel()].all() for now, before in signs)

    def _swaps(self) -> dict[int, int]:
        """Map columns to those whose statistics they fit far better than their own, if that forms cycles."""
        columns = self._worst[self._misfit[self._worst] > 0]
        (centre, spread), (due_centre, due_spread) = np.array([self._data, self._stats])[..., columns]
        with np.errstate(all="ignore"):
            apart = abs(centre[:, None] - due_centre) + abs(spread[:, None] - due_spread)
            apart = np.nan_to_num(apart / np.maximum(spread[:, None], due_spread), nan=np.inf)
        nearest, best = apart.min(axis=1), apart.argmin(axis=1)
        good = (nearest < 0.25) & (4 * nearest < apart.diagonal())
        swaps = dict(sorted(zip(columns[good].tolist(), columns[best[good]].tolist(), strict=True)))
        while loose := swaps.keys() - swaps.values():
            swaps = {i: j for i, j in swaps.items() if i not in loose}
        return swaps

    def _other_units(self, columns: list[int]) -> str:
        data, stats = self._data, self._stats
        for (larger, units), power in itertools.product(UNITS.items(), (1, -1)):
            factor, (ours, theirs) = larger**power, units[::power]
            apart = abs(data.centre / factor - stats.centre) + abs(data.spread / factor - stats.spread)
            if np.all(apart[columns] <= 0.3 * stats.spread[columns]):
                return f" That would be explained by {ours} in the data and {theirs} in the statistics."
        return ""

    def _moments_agree(self) -> bool:
        allowed = _SAME * self._data.spread + 1e-5 * abs(self._data.centre) + 1e-7
        is_near = abs(np.array(self._data) - np.array(self._stats)) <= allowed
        return basis_of(self._given) == "mean and std" and bool(is_near[:, self._used].all())

    def _span(self) -> Floats:
        """Return the distance between the data's quantiles at the outermost given levels."""
        levels = self._given.quantiles
        return (self._own.quantile(max(levels)) - self._own.quantile(min(levels))).ravel()

    def _shares(self, level: float, margin: float) -> Floats:
        """Return the shares of values surely below (row 0) and above a given quantile, by `margin` spans."""
        assert self._own.distribution
        stored = self._given.quantile(level).ravel()
        gaps, shares = margin * self._span() + 1e-6 * abs(stored), np.zeros((2, len(stored)))
        for i, ranks in enumerate(self._own.distribution.columns):
            low = ranks.values.searchsorted(stored[i] - gaps[i])
            high = ranks.values.searchsorted(stored[i] + gaps[i], "right")
            below, rest = np.append(0, ranks.at_most)[low], np.append(ranks.below, ranks.count)[high]
            shares[:, i] = np.divide([below, ranks.count - rest], max(ranks.count, 1))
        return shares

    def _outside(self, margin: float) -> Floats:
        levels = self._given.quantiles
        return np.asarray(self._shares(min(levels), margin)[0] + self._shares(max(levels), margin)[1])

    def _quantile_findings(self, outside: Floats, same_data: bool) -> Iterator[Finding]:
        """Hold the given quantiles to the data. Averages of episodes' quantiles, for one, are too narrow."""
        levels, span, phrase = sorted(self._given.quantiles), self._span(), self._labels.phrase
        noise = 2 / np.maximum(self._own.count.ravel(), 1) + (self._given.quantile_rank_error or 0)
        due, slack = levels[0] + 1 - levels[-1], (_SLACK_SAME if same_data else _SLACK_OTHER) + noise
        if columns := np.flatnonzero(self._used & (self._outside(_ROUNDING) > due + slack)).tolist():
            share = f"{'Up to ' * (len(columns) > 1)}{outside[columns].max():.0%}"
            ends = f"{level_name(levels[0])} to {level_name(levels[-1])}"
            message = f"{share} of the values lie outside {ends}{phrase(columns)}, where {due:.0%} should."
            remedy = (
                f"Quantile scaling puts them beyond ±1, or clips them. Fit this data with {FIT_QUANTILES}."
            )
            unusual = {} if same_data else {"severity": WARNING, "remedy": remedy}
            yield self._feed.finding("stats-quantiles", message, columns, **unusual)
        elif same_data:
            displaced = {}
            for level in levels:
                apart = abs(self._given.quantile(level) - self._own.quantile(level)).ravel()
                below, above = self._shares(level, _ROUNDING)
                # A quantile in a gap of the data may lie anywhere in it, so the ranks must be wrong too.
                off_rank = np.maximum(below - level, above - (1 - level)) > 0.005 + noise
                displaced[level_name(level)] = (apart > _MATERIAL * span) & off_rank & (span > 0) & self._used
            if columns := np.flatnonzero(np.any(list(displaced.values()), axis=0)).tolist():
                names = ", ".join(name for name, wrong in displaced.items() if wrong.any())
                message = f"The data and the statistics differ in {names}{phrase(columns)}."
                yield self._feed.finding("stats-quantiles", message, columns, severity=WARNING)
