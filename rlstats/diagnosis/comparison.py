"""Do these statistics fit this data?"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rlstats.aliases import Floats
from rlstats.diagnosis.hits import Hits
from rlstats.diagnosis.reading import CheckedFeed
from rlstats.diagnosis.report import (
    FAULT,
    MAX_COMPARED,
    WARNING,
    Comparison,
    Finding,
)
from rlstats.diagnosis.values import NEARLY_CONSTANT
from rlstats.errors import UsageError
from rlstats.stats.field import FieldStats
from rlstats.stats.normalizer import Normalizer

# A recognised cause makes a fault of this share of a threshold.
_TELLING = 0.25
# Spreads below this, in normalized units, make no difference to a network, whatever their ratio.
_NEGLIGIBLE = 0.01
_MAX_SWAP_CANDIDATES = 512
_UNITS = {
    180 / math.pi: "degrees in the data against radians in the statistics",
    math.pi / 180: "radians in the data against degrees in the statistics",
    255.0: "0 to 255 in the data against 0 to 1 in the statistics",
    1 / 255: "0 to 1 in the data against 0 to 255 in the statistics",
    1000.0: "a unit 1000 times smaller in the data, such as millimetres against metres",
    1 / 1000: "a unit 1000 times larger in the data, such as metres against millimetres",
}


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
        for rule, holds in rules.items():
            if not holds:
                raise UsageError(f"{rule}.")


class Summary(NamedTuple):
    centre: Floats
    spread: Floats

    @property
    def flat(self) -> NDArray[np.bool_]:
        """Other tools' float32 sums leave a constant column some spread."""
        return self.spread <= NEARLY_CONSTANT * abs(self.centre)


def basis_of(given: FieldStats) -> str | None:
    """The best that the statistics have to stand for centre and spread."""
    if given.has("mean") and given.has("std"):
        return "mean and std"
    if len(given.quantiles) > 1:
        return "quantiles"
    return "min and max" if given.has("min") and given.has("max") else None


def _summary(field: FieldStats, given: FieldStats) -> Summary:
    basis = basis_of(given)
    if basis == "mean and std":
        return Summary(field.mean.ravel(), field.std.ravel())
    if basis == "quantiles":
        low, high = field.quantile(min(given.quantiles)), field.quantile(max(given.quantiles))
    else:
        low, high = field.min, field.max
    return Summary((low + high).ravel() / 2, (high - low).ravel())


class Match:
    """A field's own statistics beside the given ones."""

    def __init__(
        self, feed: CheckedFeed, own: FieldStats, given: FieldStats, normalizer: Normalizer, limits: Limits
    ) -> None:
        self._name, self._columns, self._limits = feed.name, feed.columns, limits
        self._own, self._preset, self._basis = own, normalizer.preset, basis_of(given) or ""
        self._data, self._stats = data, stats = _summary(own, given), _summary(given, given)
        unit, used = normalizer.divisor.ravel(), normalizer.mask.ravel()
        with np.errstate(all="ignore"):
            self.shift = np.where(used, (data.centre - stats.centre) / unit, np.nan)
            self.ratio = np.where(used & ~stats.flat, data.spread / stats.spread, np.nan)
            matters = np.maximum(data.spread, stats.spread) / abs(unit) > _NEGLIGIBLE
            # A column that stands still is reported as such, and in a few episodes it may well do so.
            stretch = np.where(matters & ~data.flat, abs(np.log(self.ratio)), 0)
            self._woken = used & matters & stats.flat & ~data.flat
            stretch = np.where(self._woken, np.log(np.maximum(data.spread / abs(unit), 1)), stretch)
            parts = [abs(self.shift) / limits.max_shift, stretch / math.log(limits.max_ratio)]
        self.misfit: Floats = np.nan_to_num(parts).max(axis=0)

    def clipped(self, hits: Hits | None) -> Floats:
        counts = self._own.count.ravel()
        if hits is None:
            return np.full(len(counts), np.nan)
        shares: Floats = (0 if hits.counts is None else hits.counts.sum(axis=0)) / np.maximum(counts, 1)
        return shares

    def table(self, clipped: Floats, outside: Floats | None) -> Comparison:
        kept = np.sort(np.argsort(-self.misfit, kind="stable")[:MAX_COMPARED])

        def listed(part: Floats | None) -> tuple[float | None, ...]:
            return () if part is None else tuple(x if math.isfinite(x) else None for x in part[kept].tolist())

        return Comparison(
            self._preset,
            self._basis,
            tuple(map(self._columns.at, kept)),
            listed(self.shift),
            listed(self.ratio),
            listed(clipped),
            tuple(self.misfit[kept].tolist()),
            len(self.misfit) - len(kept),
            listed(outside),
            tuple(map(self._columns.name, kept)) if self._columns.names else (),
        )

    def findings(self, clipped: Floats, marked_normalized: bool) -> Iterator[Finding]:
        yield from self._mismatch(marked_normalized)
        if woken := np.flatnonzero(self._woken & (self.misfit <= 1)).tolist():
            message = f"constant in the statistics but not in the data{self._columns.phrase(woken)}."
            remedy = "A model trained with them has never seen it move. Fit again, with this data included."
            yield self._finding(WARNING, "stats-constant", woken, message, remedy)
        if cut := np.flatnonzero(clipped > self._limits.max_clipped).tolist():
            share = f"{'up to ' * (len(cut) > 1)}{clipped[cut].max():.1%}"
            message = f"{self._preset} would clip {share} of the values{self._columns.phrase(cut)}."
            remedy = "What is clipped is lost. Fit on this data, widen --clip, or raise --max-clipped."
            yield self._finding(FAULT, "stats-clipped", cut, message, remedy)

    def _mismatch(self, marked_normalized: bool) -> Iterator[Finding]:
        suspect, gross = np.flatnonzero(self.misfit > _TELLING), np.flatnonzero(self.misfit > 1)
        if not len(suspect):
            return
        columns, cause = gross.tolist(), ""
        remedy = (
            "Check that these are the statistics of this data, in the same units and order; or fit again."
        )
        if marked_normalized or self._looks_normalized():
            columns = suspect.tolist()
            cause = "It was" if marked_normalized else "It looks"
            cause = f" {cause} already normalized{', by `rlstats apply`' * marked_normalized}."
            remedy = (
                "Do not normalize it twice: use the raw data with these statistics, or this data with none."
            )
        elif moved := self._moved(suspect):
            columns = sorted({*columns, *moved})
            pairs = [f"{self._columns.label(i)} fits {self._columns.label(j)}" for i, j in moved.items()]
            cause = f" Columns look swapped: data column {', '.join(pairs[:6])} of the statistics."
            remedy = "Put the columns of the data and of the statistics in the same order."
        elif columns:
            cause = self._other_units(gross)
        if columns:
            message = f"the statistics do not fit{self._columns.phrase(columns)}: {self._worst()}.{cause}"
            yield self._finding(FAULT, "stats-mismatch", columns, message, remedy)

    def _worst(self) -> str:
        worst = int(self.misfit.argmax())
        subject = f"column {self._columns.label(worst)}" if len(self.misfit) > 1 else "the data"
        ratio = self.ratio[worst]
        spread = f"has {ratio:.3g} times the spread" if math.isfinite(ratio) else "should be constant"
        return f"{subject} is off by {self.shift[worst]:.3g} normalized units and {spread}"

    def _looks_normalized(self) -> bool:
        """Standardized, or stretched onto [-1, 1], in every column that varies."""
        own = self._own
        varies = own.min < own.max
        standard = (abs(own.mean) < 0.1) & (abs(own.std - 1) < 0.1)
        stretched = (abs(own.min + 1) < 0.01) & (abs(own.max - 1) < 0.01)
        centre, spread = self._stats
        # Noise may be standard, and actions within [-1, 1], by nature. Then their statistics are too.
        were_standard = (abs(centre) < 0.25) & (abs(spread - 1) < 0.25)
        were_bounded = (abs(centre) <= 1) & (spread <= 2) & (self.misfit <= 1)
        signs = ((standard, were_standard), (stretched, were_bounded))
        return any(now[varies].all() and not before[varies.ravel()].all() for now, before in signs)

    def _moved(self, suspect: NDArray[np.intp]) -> dict[int, int]:
        """Columns that fit each other's statistics far better than their own, as a closed exchange."""
        columns = np.flatnonzero(self.misfit > 0)
        columns = columns[np.argsort(-self.misfit[columns], kind="stable")[:_MAX_SWAP_CANDIDATES]]
        (centre, spread), (due_centre, due_spread) = (
            np.array(s)[:, columns] for s in (self._data, self._stats)
        )
        with np.errstate(all="ignore"):
            apart = abs(centre[:, None] - due_centre) + abs(spread[:, None] - due_spread)
            apart = np.nan_to_num(apart / np.maximum(spread[:, None], due_spread), nan=np.inf)
        best = apart.argmin(axis=1)
        nearest = apart[np.arange(len(columns)), best]
        good = (nearest < 0.25) & (4 * nearest < apart.diagonal())
        moved = dict(sorted(zip(columns[good].tolist(), columns[best[good]].tolist(), strict=True)))
        while loose := moved.keys() - moved.values() or {i for i, j in moved.items() if j not in moved}:
            moved = {i: j for i, j in moved.items() if i not in loose}
        return moved if moved.keys() & set(suspect.tolist()) else {}

    def _other_units(self, columns: NDArray[np.intp]) -> str:
        data, stats = self._data, self._stats
        for factor, words in _UNITS.items():
            apart = abs(data.centre / factor - stats.centre) + abs(data.spread / factor - stats.spread)
            if np.all(apart[columns] <= 0.3 * stats.spread[columns]):
                return f" That would fit {words}."
        return ""

    def _finding(self, severity: str, kind: str, columns: list[int], message: str, remedy: str) -> Finding:
        return Finding(
            severity, kind, self._name, message, remedy, len(columns), self._columns.listed(columns)
        )
