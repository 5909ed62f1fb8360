"""Judge every episode, and rank those that deserve a look."""

from __future__ import annotations

import hashlib
import itertools
import re
import shlex
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from rlstats.aliases import Flags, Floats, Ints
from rlstats.datasets.dataset import Dataset
from rlstats.datasets.description import FINAL_OBSERVATION, Key, as_flags
from rlstats.datasets.episode_lists import Marks
from rlstats.datasets.names import TASK_FIELD
from rlstats.diagnosis import defects, timing
from rlstats.diagnosis.cohorts import PAUSE, PEERS, Cohort, StepTable, marked
from rlstats.diagnosis.defects import Flagged
from rlstats.diagnosis.report import (
    DATASET,
    FAULT,
    LOOK,
    OUT,
    PATHS,
    UNUSED,
    Finding,
    Sign,
    Steps,
    Suspect,
    finding,
    listing,
)
from rlstats.errors import counted, printable
from rlstats.parallel.job import Job

# How much each reason weighs in the ranking. A fault of another kind outweighs them all.
_WEIGHTS = {"units": 20, "flipped": 9, "lag": 8, "time": 7, "camera": 6, "duplicated": 5, "aborted": 4}
_WEIGHTS |= {"dropped": 3, "jumping": 3, "range": 2, "frozen": 2, "saturated": 1, "idle": 1}
_FAULT_WEIGHT = 100
_OF_COLUMNS = {"jumping", "range", "frozen", "saturated"}
# Each reason, with those that it would cause as well.
_EXPLAINS = {
    "units": {"flipped", "lag", "aborted", "dropped", "idle", *_OF_COLUMNS},
    "flipped": {"lag", "dropped", *_OF_COLUMNS},
    "time": {"dropped", "jumping"},
    "dropped": {"jumping"},
}
# These may be the nature of one task among several.
_OF_TASKS = {"aborted", "flipped", "idle", *_OF_COLUMNS}
_REPORTED = {
    "units": "seem to be in other units",
    "flipped": "have a column that is negated or inverted",
    "lag": "have actions that are out of step with the state",
    "time": "have gaps or reversals in time",
}
_FAULT_DETAILS = {
    "nonfinite": "{} holds NaN, infinite or enormous values",
    "length": "{} has a wrong number of rows, as if its recorder stopped at another time",
    "missing-field": "it lacks {}",
    "unreadable-chunks": "part of {} cannot be read",
    "absent-chunks": "part of {} is not stored",
}
_IDLE_DATASET, _MOST_SIGNS = 0.2, 8
_HEADING = b"# Episodes that deserve a look, worst first. Delete the lines of those that are fine.\n"


class _Judged(NamedTuple):
    """What the rules found in one cohort."""

    flagged: list[Flagged]
    digests: dict[int, bytes]
    """A checksum of each episode, by its position."""
    idle_steps: int
    leads: Floats
    """By how many steps the actions of each episode run ahead of its state."""
    moving: dict[int, Flags]
    resets: list[Finding]


def _judge(table: StepTable, positions: Ints, for_cameras: bool) -> _Judged:
    """Apply every rule to one cohort."""
    with np.errstate(all="ignore"):
        cohort, leads, moving = Cohort(table, positions), np.empty(0), dict[int, Flags]()
        if resets := list(timing.misplaced_resets(cohort)):
            # An episode that holds a row of its neighbour would seem to have many defects.
            return _Judged([], {}, 0, leads, moving, resets)
        flagged = [*timing.clock_faults(cohort), *defects.idle(cohort)]
        if has_peers := np.sum(cohort.lengths > 2 * PAUSE) >= PEERS:
            flagged += [*defects.other_units(cohort), *defects.odd_columns(cohort)]
        if cohort.is_demonstration:
            leads, late = timing.late_actions(cohort)
            flagged += late
        if cohort.is_demonstration and has_peers:
            flagged += [*defects.flipped(cohort), *defects.aborted(cohort)]
            flagged += [*timing.dropped_frames(cohort), *timing.near_copies(cohort)]
    # Short or wholly discrete episodes may be equal by chance.
    long = marked((cohort.lengths >= PAUSE) & cohort.continuous.any())
    seen = np.add(cohort.rows[:, : np.sum(~cohort.is_reward)], 0, order="C")  # This turns -0 into 0.
    digests = {int(positions[e]): hashlib.sha256(cohort.own(seen, e).data).digest()[:16] for e in long}
    if for_cameras and cohort.gliding.any():
        is_moving = (cohort.glide > np.repeat(cohort.speed / 4, cohort.lengths)) & ~cohort.idle
        moving = dict(zip(positions.tolist(), np.split(is_moving, cohort.bounds[1:-1]), strict=True))
    return _Judged(flagged, digests, int(cohort.idle.sum()), leads, moving, [])


class Judgement:
    """What the rules find in all episodes of a table. Every rank must make it.

    If it is made `for_cameras`, `moving` says in which steps of each episode the robot moves.
    """

    def __init__(self, table: StepTable, job: Job, for_cameras: bool = False) -> None:
        self.table, cohorts = table, table.cohorts()
        costs = np.array([table.lengths[own].sum() for own in cohorts], np.int64) * table.step_bytes
        self._parts = parts = job.map(
            "episodes" * bool(cohorts),
            costs,
            lambda i: _judge(table, cohorts[i], for_cameras),
            bytes_each=table.bytes_each,
        )
        self.moving = {episode: flags for part in parts for episode, flags in part.moving.items()}
        flagged = [*self._copies(), *(one for part in parts for one in part.flagged)]
        explained = {(e, other) for e, sign in flagged for other in _EXPLAINS.get(sign.reason, ())}
        flagged = [one for one in flagged if (one.episode, one.sign.reason) not in explained]
        self.flagged = self._beyond_tasks(flagged)

    def _copies(self) -> Iterator[Flagged]:
        firsts: dict[bytes, int] = {}
        for episode, digest in (item for part in self._parts for item in part.digests.items()):
            if (first := firsts.setdefault(digest, episode)) != episode:
                number = self.table.dataset.episodes.numbers[first]
                yield Flagged(episode, Sign("duplicated", f"the same steps as episode {number}"))

    def _beyond_tasks(self, flagged: list[Flagged]) -> list[Flagged]:
        """Leave out a reason that most episodes of a task have, and at least three. It is their nature."""
        table = self.table
        reader = next((reader for feed, reader in table.readers.items() if feed.name == TASK_FIELD), None)
        if not (reader and flagged):
            return flagged
        tasks = np.zeros(len(table.lengths), np.int64)
        tasks[table.positions] = reader.take(table.positions, 0).ravel()
        sizes, shown = Counter(tasks[table.positions]), {(e, sign.reason) for e, sign in flagged}
        counts = Counter((tasks[e], reason) for e, reason in shown if reason in _OF_TASKS)
        shared = {key for key, count in counts.items() if count > max(2, sizes[key[0]] / 2)}
        return [one for one in flagged if (tasks[one.episode], one.sign.reason) not in shared]

    def findings(self) -> Iterator[Finding]:
        """Yield a finding for each reason that spoils training, and for defects that most episodes have."""
        yield from itertools.islice((one for part in self._parts for one in part.resets), 1)
        table, numbers = self.table, self.table.dataset.episodes.numbers
        for reason, words in _REPORTED.items():
            if own := {int(numbers[e]): sign for e, sign in self.flagged[::-1] if sign.reason == reason}:
                listed = sorted(own)
                first, which = own[listed[0]], listing("Episode", listed, len(own))
                message = f"{which} {words}. " * (len(own) > 1) + f"In episode {listed[0]}, {first.detail}."
                labels = next(feed.columns for feed in table.readers if feed.name == first.field)
                columns = labels.listed(first.columns)
                yield finding(reason, first.field, message, len(own), columns=columns, episodes=listed)
        steps = sum(part.idle_steps for part in self._parts)
        if (share := steps / max(table.lengths[table.positions].sum(), 1)) >= _IDLE_DATASET:
            message = f"{share:.0%} of the steps are idle: nothing moves for {PAUSE} steps or more."
            worst = (numbers[e] for e, sign in self.flagged if sign.reason == "idle")
            yield finding("idle", None, message, steps, episodes=worst)
        leads = np.concatenate([np.empty(0), *(part.leads for part in self._parts)])
        if 2 * np.sum(leads < -0.5) > len(table.positions):
            late = max(1, round(-np.median(leads)))
            message = f"In most episodes the state moves {counted(late, 'step')} before the action that "
            message += "should cause it."
            remedy = (
                "A policy would learn to repeat the past. Make the recorder store each action with the state "
                f"in which it was chosen. {_earlier_actions(table.dataset, late)}"
            )
            yield finding("lag", table.feeds[0].name, message, int(np.sum(leads < -0.5)), remedy=remedy)


def _earlier_actions(dataset: Dataset, late: int) -> str:
    """Return the commands that move actions a step earlier, and with them the rewards that they earned."""
    fields = [field for field in dataset.fields.values() if field.per_step]
    if any(field.final_rows or field.blank_rows for field in fields):
        # An offset uses the last row as the final observation, and these episodes have one already.
        return LOOK
    offsets: dict[Key, int] = {
        (field.name, "offset"): 1 for field in fields if field.role in ("action", "reward")
    }
    stated, file = as_flags({"last_row": FINAL_OBSERVATION, **offsets}), UNUSED.format("late.json")
    # The copy makes the next observations anew.
    stale = "".join(f" --exclude {shlex.quote(field.name)}" for field in fields if field.next_of)
    return (
        f"To move these one step earlier, state that they are late with `rlstats inspect {DATASET} {stated} "
        f"-o {file}`, and write them so with `rlstats copy {PATHS} --description {file}{stale} {OUT}`."
    ) + f" Then check the copy, since that has to be done {late} times." * (late > 1)


def signs_of_faults(dataset: Dataset, findings: Iterable[Finding]) -> Iterator[Flagged]:
    """Yield a sign for each episode of each fault, except the faults that were made from signs."""
    table = dataset.episodes
    for one in (f for f in findings if f.severity == FAULT and f.kind.partition("-")[0] not in _WEIGHTS):
        reason = "nonfinite" if one.kind == "overflow" else one.kind
        # A sign is about one episode, so it does without the list of all that a message may begin with.
        message = re.sub(r"^In episodes? .*?, (?=\D)", "", one.message).rstrip(".")
        for number in one.episodes:
            episode = int(table.numbers.searchsorted(number))
            own = [place for place in one.places if place.episode == number]
            skipped, stop = int(table.first_step[episode]), int(table.length[episode])
            starts = [place.step - skipped for place in own if place.step is not None]
            steps = tuple((at, stop if reason == "length" else at + 1) for at in starts if 0 <= at < stop)
            # A column of a pooled field has fewer axes than its rows, and is no one position in them.
            shape = dataset.fields[one.field].row_shape if one.field else ()
            cells = dict.fromkeys(place.column for place in own if place.column is not None)
            whole = (np.ravel(cell) for cell in cells if np.size(cell) == len(shape))
            columns = tuple(int(np.ravel_multi_index(tuple(at), shape, "clip")) for at in whole)
            detail = _FAULT_DETAILS.get(reason, "").format(one.field) or message
            if reason == "length" and steps:
                lost = counted(stop - starts[0], "step")
                detail = f"{one.field} ends {lost} early, as if its sensor failed"
            yield Flagged(episode, Sign(reason, detail, one.field, columns, steps))


def ranked(dataset: Dataset, flagged: Sequence[Flagged]) -> list[tuple[int, Suspect]]:
    """Return the position and the record of each suspect, worst first."""

    def weight(reason: str) -> int:
        return _WEIGHTS.get(reason, _FAULT_WEIGHT)

    suspects, table = [], dataset.episodes
    in_order = sorted(flagged, key=lambda one: (one.episode, -weight(one.sign.reason)))
    for episode, own in itertools.groupby(in_order, lambda one: one.episode):
        signs: dict[object, Sign] = {}
        details: dict[str, str] = {}
        skipped = int(table.first_step[episode])
        for _, sign in own:
            steps = tuple((start + skipped, stop + skipped) for start, stop in sign.steps)
            if len(signs) < _MOST_SIGNS or sign.reason not in details:
                signs.setdefault((sign.reason, sign.field, sign.columns), replace(sign, steps=steps))
            details.setdefault(sign.reason, sign.detail)
        steps = _joined(span for sign in signs.values() for span in sign.steps)
        number, name = int(table.numbers[episode]), dataset.episode_name(episode)
        record = Suspect(number, tuple(details), tuple(details.values()), name, steps, tuple(signs.values()))
        suspects.append((-sum(map(weight, details)), -sum(b - a for a, b in steps), episode, record))
    return [one[2:] for one in sorted(suspects)]


def _joined(spans: Iterable[tuple[int, int]]) -> Steps:
    joined: list[tuple[int, int]] = []
    for start, stop in sorted(spans):
        if joined and start <= joined[-1][1]:
            start, stop = joined[-1][0], max(stop, joined.pop()[1])
        joined.append((start, stop))
    return tuple(joined)


def as_file(dataset: Dataset, suspects: Sequence[tuple[int, Suspect]]) -> bytes:
    """Return the `ranked` suspects as the file that `--exclude-episodes @FILE` reads, each with its mark."""
    numbers, marks, lines = dataset.episodes.numbers, Marks(dataset.untrimmed), []
    for position, one in suspects:
        mark = marks.of(position) + "+" * any(detail.startswith("the same steps") for detail in one.details)
        name = f"{printable(one.name)}: " if one.name else ""
        lines.append(f"{one.episode}  # {name}{', '.join(one.reasons)} [{mark}]\n")
    # Where the dataset's numbers have gaps, a line that the user adds could be taken for a position.
    has_gaps = bool(suspects) and bool(numbers[-1] >= len(numbers))
    return _HEADING + "".join(["numbers=\n" * has_gaps, *lines]).encode()


def is_suspect_list(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(_HEADING)) == _HEADING
