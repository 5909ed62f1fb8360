"""What a check returns, and the kinds of its findings. Its size is bounded, however bad the data is."""

from __future__ import annotations

import math
import shlex
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import islice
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
    """The step within the episode."""
    row: int | None = None
    """The row within the stored array."""
    column: Column | None = None
    value: float | str | None = None
    """The value as stored. "NaN", "inf" and "-inf" are text, since JSON has no such numbers."""
    path: str | None = None
    """The path of the array, or of the episode's group, within the file."""


@dataclass(frozen=True)
class Finding:
    """One fault or warning, with what to do about it."""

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
    """The names of the columns, if the dataset has any."""


Steps = tuple[tuple[int, int], ...]
"""Ranges [start, stop) of an episode's original steps. None at all stands for the whole episode."""


@dataclass(frozen=True)
class Sign:
    """One thing that is wrong with an episode."""

    reason: str
    """A short name, such as `idle` or `units`. docs/reference/findings.md lists them."""
    detail: str
    """What was seen and its likely cause, in plain words."""
    field: str | None = None
    columns: tuple[int, ...] = ()
    """Flat positions in the field's rows. Empty if it concerns all columns."""
    steps: Steps = ()


@dataclass(frozen=True)
class Suspect:
    """An episode that deserves a look."""

    episode: int
    reasons: tuple[str, ...]
    """The most serious first, each once."""
    details: tuple[str, ...]
    """A phrase for each reason."""
    name: str = ""
    """Its file or group. Empty if one flat file holds all episodes."""
    steps: Steps = ()
    """The steps of all its signs together, in order."""
    signs: tuple[Sign, ...] = ()
    """Each reason with its field, columns and steps. A reason comes once for each field that shows it."""


@dataclass(frozen=True)
class Change:
    """One way in which the data has drifted from the statistics."""

    kind: str
    """shift, spread, speed, length or camera."""
    field: str | None
    column: Column | None
    old: float
    new: float
    score: float
    """The size of the change as a multiple of what chance allows, so above 1."""
    message: str
    """A whole sentence, which names the field and the column."""


@dataclass(frozen=True)
class CheckReport:
    """The result of `rlstats.check`."""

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
    verdict: str = ""
    """One sentence on whether the data has drifted from the statistics. Empty without statistics."""
    drift: tuple[Change, ...] = ()
    """Worst first."""

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)


# In a remedy these stand for the dataset with the options that it was read by, its paths alone, the words
# that end a copy, and the name of a new file. `pipelines/remedies.py` fills them in, and `finding` the field.
DATASET, PATHS, OUT, UNUSED, _FIELD = "<dataset>", "<paths>", "<out>", "<unused:{}>", "<field>"
_NEW_STATS, _LIST = UNUSED.format("new-stats.json"), UNUSED.format("suspects.txt")
FIT_AGAIN = f"`rlstats fit {DATASET} -o {_NEW_STATS}`"
FIT_QUANTILES = f"`rlstats fit {DATASET} --quantiles -o {_NEW_STATS}`"
LOOK = f"Look at the episodes with `rlstats report {DATASET} -o {UNUSED.format('report.html')}`."
RESTORE = f"Get the raw data back with `rlstats apply {DATASET} --inverse -o {UNUSED.format('OUT')}`."
LEAVE_OUT = (
    f"List the episodes with `rlstats check {DATASET} --suspects {_LIST}`, and leave them out with "
    f"`rlstats copy {DATASET} --exclude-episodes @{_LIST} {OUT}`."
)
LEAVE_OUT_FILMED = LEAVE_OUT.replace("--suspects", "--images --suspects")
_WITHOUT = f"`rlstats copy {DATASET} --exclude {_FIELD} {OUT}`"
REWRITE = f"Write the dataset anew, with sound metadata, with `rlstats copy {DATASET} {OUT}`."
# Each kind of finding, with its usual remedy. An empty one depends on the case, and is given by the caller.
_FAULTS = {
    "nonfinite": f"One is enough to make a loss NaN. {LEAVE_OUT}",
    "overflow": f"They are infinite in float32, and overflow a variance. {LEAVE_OUT}",
    "length": f"Rows will be paired with the wrong steps. {LEAVE_OUT}",
    "missing-field": f"A loader will fail there. {LEAVE_OUT}",
    "unreadable-chunks": f"The other rows were checked. Restore the file if you can. {LEAVE_OUT}",
    "units": f"That spoils the statistics of all episodes. Convert the values if you can. {LEAVE_OUT}",
    "unreadable-field": f"None of its values were checked. Restore it, or else drop it with {_WITHOUT}.",
    "absent-chunks": "",
    "episode-ends": "",
    "reset-offset": "Each episode holds a row of its neighbour. Move the flags by one row.",
    "column-order": "A model would take one joint for another. If only the order differs, join the "
    f"datasets in one order with `rlstats copy {DATASET} {OUT}`.",
    "metadata": f"LeRobot would train on the wrong values. {REWRITE}",
    "changed": "The other findings cannot be relied on.",
    "stats-mismatch": "Check that the statistics are of this data, in its units and order, or fit again with "
    f"{FIT_AGAIN}.",
    "stats-clipped": "Clipped values are lost. Widen --clip, raise --max-clipped, or fit on this data with "
    f"{FIT_QUANTILES}.",
    "stats-shape": f"They come from other data, or were padded for a model. Fit again with {FIT_AGAIN}.",
    "stats-quantiles": "The means and stds fit this data, so the quantiles were miscalculated, as by "
    f"averaging those of episodes. Unless a checkpoint depends on them, fit anew with {FIT_QUANTILES}.",
    "camera-unreadable": f"Restore the file if you can. {LEAVE_OUT_FILMED}",
    "camera-frames": f"The frames are out of step with the actions. {LEAVE_OUT_FILMED}",
    "camera-black": f"Check the camera and its lens. {LEAVE_OUT_FILMED}",
    "camera-frozen": f"The camera hung, unless nothing moved in its view. {LEAVE_OUT_FILMED}",
    "camera-stats": "A policy would see its images on another scale. Export the statistics from "
    f"`rlstats fit {DATASET} --images -o {_NEW_STATS}`.",
}
_WARNINGS = {
    "constant": "It carries no information, and a trainer that divides by its std or range gets NaN or "
    "noise. Drop it, or look for a dead sensor. The presets of rlstats keep it finite.",
    "nearly-constant": "Normalizing makes its rounding noise as large as a signal. Drop it, leave it out of "
    "--columns, or set a --floor under the spread.",
    "equal-quantiles": "Quantile scaling, as in openpi or OpenVLA, divides these by an epsilon or clips "
    "them. If they are glitches, repair them. If not, use minmax or leave the column out of --columns.",
    "huge": f"They will dominate their batches. If they are no glitches, consider --clip. {LOOK}",
    "next-observation": "The two fields were shuffled, shifted or normalized separately, so a loader will "
    f"learn wrong transitions from one of them. If the observations are right, drop these with {_WITHOUT}.",
    "idle": "A policy that imitates pauses learns to get stuck in them. Unless waiting is part of the task, "
    f"cut the rest at both ends with `rlstats copy {DATASET} --trim-idle {OUT}`.",
    "flipped": f"A policy would learn to do the opposite. {LEAVE_OUT}",
    "lag": f"A policy would learn to act at the wrong moment. {LEAVE_OUT}",
    "time": f"Action chunks run across those steps as if nothing were missing. {LEAVE_OUT}",
    "drift": "Check the robot's calibration, its cameras and how it is driven. If the change is meant, "
    f"take new statistics with {FIT_AGAIN}.",
    "unfinished-episode": "",
    "storage": "A trainer's loader may read other values than you expect. Write a sound store with "
    f"`rlstats copy {DATASET} {OUT}`.",
    "copy": "Its episodes count twice. Remove it, unless that is what you want.",
    "open-question": "",
    "unchecked": f"Compare with statistics of the stored values, which {FIT_AGAIN} takes.",
    "stats-missing": "",
    "stats-constant": f"A model trained with them has never seen it move. Fit this data with {FIT_AGAIN}.",
}


def finding(
    kind: str,
    field: str | None,
    message: str,
    count: int = 1,
    *,
    remedy: str = "",
    severity: str = "",
    columns: Iterable[Column] = (),
    episodes: Iterable[int] | None = None,
    places: Iterable[Place] = (),
) -> Finding:
    """Return a finding, by default with the severity and remedy of its kind, and the episodes of its places.

    Only the first `MAX_LISTED` columns and places are taken, so they may be generators. It keeps all its
    episodes until `most_telling`, since each episode of a fault is a suspect.
    """
    usual, advice = (FAULT, _FAULTS[kind]) if kind in _FAULTS else (WARNING, _WARNINGS[kind])
    if episodes is None:
        places = list(places)
        episodes = [place.episode for place in places if place.episode is not None]
    shown = tuple(islice(places, MAX_LISTED))
    lists = tuple(islice(columns, MAX_LISTED)), tuple(dict.fromkeys(map(int, episodes))), shown
    remedy = remedy or advice.replace(_FIELD, shlex.quote(field or ""))
    return Finding(severity or usual, kind, field, message, remedy, count, *lists)


def most_telling(findings: Sequence[Finding], fill_in: Callable[[str], str]) -> tuple[Finding, ...]:
    """Return up to `MAX_FINDINGS`, faults first. Kinds take turns, so that a flood of one hides no other."""
    seen, turns = Counter[str](), []
    for number, one in enumerate(findings):
        seen[one.kind] += 1
        turns.append((seen[one.kind], one.severity != FAULT, number))
    kept = sorted(turn[1:] for turn in sorted(turns)[:MAX_FINDINGS])
    shown = (findings[number] for _, number in kept)
    return tuple(replace(f, episodes=f.episodes[:MAX_LISTED], remedy=fill_in(f.remedy)) for f in shown)


def listing(noun: str, items: Sequence[object], total: int) -> str:
    """Return a phrase such as `column 3`, `columns 1, 2`, or `columns 1, 2 and 7 more`."""
    shown = items[:6]
    rest = f" and {total - len(shown):,} more" if total > len(shown) else ""
    return f"{noun}{'s' * (total != 1)} {', '.join(map(str, shown))}{rest}"


class ColumnLabels(NamedTuple):
    """What a report calls the columns of a field, given their flat positions."""

    shape: Shape = ()
    names: tuple[str, ...] | None = None
    """The names of one step's columns, if the dataset has any."""

    def at(self, flat: int) -> Column | None:
        if len(self.shape) < 2:
            return int(flat) if self.shape else None
        return tuple(int(i) for i in np.unravel_index(flat, self.shape))

    def name(self, flat: int) -> str:
        return self.names[flat % len(self.names)] if self.names else ""

    def label(self, flat: int) -> str:
        """Return `5`, or `5 (gripper)`."""
        return f"{self.at(flat)} ({self.name(flat)})" if self.names else str(self.at(flat))

    def listed(self, flat: Iterable[int]) -> Iterable[Column]:
        return (column for column in map(self.at, flat) if column is not None)

    def phrase(self, flat: Sequence[int]) -> str:
        """Return ` in columns 1, 2`, or nothing if the field has only one column."""
        if len(flat) == math.prod(self.shape):
            return f" in all {len(flat):,} columns" if len(flat) > 1 else ""
        return f" in {listing('column', [self.label(i) for i in flat[:MAX_LISTED]], len(flat))}"
