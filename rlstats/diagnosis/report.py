"""What a check returns. Its size is bounded, however bad the data is."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

import numpy as np

from rlstats.aliases import Shape

MAX_FINDINGS, MAX_LISTED, MAX_COMPARED, MAX_SUSPECTS = 100, 20, 512, 1000
FAULT, WARNING = "fault", "warning"

Column = int | tuple[int, ...]
"""A position in a row: a number, or a tuple where a row has several axes."""


@dataclass(frozen=True)
class Place:
    """Where something was found. What does not apply is None."""

    file: str
    episode: int | None = None
    step: int | None = None
    """Within the episode."""
    row: int | None = None
    """Within the stored array."""
    column: Column | None = None
    value: float | str | None = None
    """As stored. "NaN", "inf" and "-inf" are text, since JSON has no such numbers."""
    path: str | None = None
    """Of the array, or of the episode's group, within the file."""


@dataclass(frozen=True)
class Finding:
    severity: str
    """fault or warning."""
    kind: str
    """docs/reference/findings.md lists the kinds, and what `count` counts in each."""
    field: str | None
    message: str
    remedy: str
    count: int = 1
    columns: tuple[Column, ...] = ()
    episodes: tuple[int, ...] = ()
    places: tuple[Place, ...] = ()


@dataclass(frozen=True)
class Comparison:
    """A field against given statistics, one entry a column. None stands for what cannot be known."""

    preset: str
    basis: str
    """What stands for centre and spread: "mean and std", "min and max" or "quantiles"."""
    columns: tuple[Column | None, ...]
    shift: tuple[float | None, ...]
    """The data's centre less that of the statistics, in normalized units."""
    ratio: tuple[float | None, ...]
    """The data's spread over that of the statistics."""
    clipped: tuple[float | None, ...]
    """The share of values that the preset would clip."""
    misfit: tuple[float, ...]
    """Shift or ratio, whichever is worse, as a share of its threshold. Above 1 it is a fault."""
    omitted_columns: int
    outside: tuple[float | None, ...] = ()
    """The share of values outside the outermost quantiles of the statistics, if they have any."""
    names: tuple[str, ...] = ()
    """Of the columns, where the dataset names them."""


@dataclass(frozen=True)
class Suspect:
    """An episode that deserves a look."""

    episode: int
    reasons: tuple[str, ...]
    """The weightiest first: nonfinite, duplicated, range, jumping, frozen, saturated or idle."""
    details: tuple[str, ...]
    """A phrase for each reason."""
    name: str = ""
    """Its file or group. Empty if one flat file holds all episodes."""


@dataclass(frozen=True)
class CheckReport:
    faults: int
    warnings: int
    findings: tuple[Finding, ...]
    """Faults first. At most `MAX_FINDINGS`, while `faults` and `warnings` count all."""
    comparisons: Mapping[str, Comparison]
    checked: tuple[str, ...]
    """The fields whose values were read."""
    skipped: Mapping[str, str]
    """What was not done for a field, and why."""
    episodes: int
    steps: int
    suspects: tuple[Suspect, ...] = ()
    """Worst first. At most `MAX_SUSPECTS`."""
    omitted_suspects: int = 0

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)


def most_telling(findings: Sequence[Finding]) -> tuple[Finding, ...]:
    """Faults first. If there are too many, kinds take turns, so that a flood of one hides no other."""
    seen: dict[str, int] = {}
    turns = []
    for number, finding in enumerate(findings):
        seen[finding.kind] = seen.get(finding.kind, 0) + 1
        turns.append((seen[finding.kind], finding.severity != FAULT, number))
    kept = sorted(turn[1:] for turn in sorted(turns)[:MAX_FINDINGS])
    return tuple(findings[number] for _, number in kept)


def listing(noun: str, items: Sequence[object], total: int, most: int = 6) -> str:
    """`column 3`, `columns 1, 2`, or `columns 1, 2 and 7 more`."""
    rest = f" and {total - min(most, len(items)):,} more" if total > min(most, len(items)) else ""
    return f"{noun}{'s' * (total != 1)} {', '.join(map(str, items[:most]))}{rest}"


class ColumnLabels(NamedTuple):
    """What a report calls the columns of a field, given their flat positions."""

    shape: Shape = ()
    names: tuple[str, ...] | None = None
    """Of one step, where the dataset names them."""

    def at(self, flat: int) -> Column | None:
        if len(self.shape) < 2:
            return int(flat) if self.shape else None
        return tuple(int(i) for i in np.unravel_index(flat, self.shape))

    def name(self, flat: int) -> str:
        return self.names[flat % len(self.names)] if self.names else ""

    def label(self, flat: int) -> str:
        """`5`, or `5 (gripper)`."""
        return f"{self.at(flat)} ({self.name(flat)})" if self.names else str(self.at(flat))

    def listed(self, flat: Iterable[int]) -> tuple[Column, ...]:
        named = map(self.at, list(flat)[:MAX_LISTED])
        return tuple(column for column in named if column is not None)

    def phrase(self, flat: Sequence[int]) -> str:
        """` in columns 1, 2`, or nothing where the field has only the one."""
        width = math.prod(self.shape)
        if width == 1:
            return ""
        if len(flat) == width:
            return f" in all {width:,} columns"
        return f" in {listing('column', [self.label(i) for i in flat[:MAX_LISTED]], len(flat))}"
