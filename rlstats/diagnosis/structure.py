"""Findings that need no values: lengths, missing fields, absent chunks, and what the storage reports."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from rlstats.aliases import Ints
from rlstats.datasets.dataset import Dataset
from rlstats.datasets.facts import Question, commands_for
from rlstats.datasets.field import Field
from rlstats.datasets.stream import Stream
from rlstats.describe.boundaries import tables_of_ends
from rlstats.describe.episode_ends import UNMARKED
from rlstats.describe.needs import about_lost_chunks, absent_chunks
from rlstats.diagnosis.hits import place_of
from rlstats.diagnosis.report import FAULT, MAX_LISTED, WARNING, Finding, Place, listing
from rlstats.errors import RlstatsError, counted
from rlstats.parallel.job import Job

# An array of unknown purpose whose length is this close to the number of steps was meant to be per step.
_NEARLY = 0.1


class Structure:
    """The parts of a dataset that hold the chosen episodes."""

    def __init__(self, dataset: Dataset, chosen: Ints | None) -> None:
        self._dataset, self._numbers = dataset, dataset.episodes.numbers
        self._episodes = np.arange(len(dataset.episodes)) if chosen is None else chosen
        self._parts = dataset.episodes.part[self._episodes]
        self._wanted = np.zeros(len(dataset.part_names), bool)
        self._wanted[self._parts] = True
        self._first_episodes = dataset.episodes.part.searchsorted(np.arange(len(dataset.part_names) + 1))

    def of_field(self, field: Field) -> Iterator[Finding]:
        if field.problem:
            broken = [i for i, array in enumerate(field.arrays) if array.spec.problem]
            remedy = "None of this field's values were checked."
            yield self._in_arrays(
                WARNING if field.optional else FAULT, "unreadable-field", field, broken, field.problem, remedy
            )
        for caution in sorted({array.spec.caution or "" for array in field.arrays} - {""}):
            affected = [i for i, array in enumerate(field.arrays) if array.spec.caution == caution]
            remedy = "Put that right in the store: a trainer's loader may read other values than you expect."
            yield self._in_arrays(WARNING, "storage", field, affected, f"{caution}.", remedy)
        if self._dataset.layout.stepped and self._is_per_step(field):
            yield from self._lengths(field)
            yield from self._missing(field)

    def _is_per_step(self, field: Field) -> bool:
        if field.per_step or field.name.startswith(self._dataset.layout.static):
            return field.per_step
        if field.name in tables_of_ends(self._dataset.boundary):
            return False
        steps = self._dataset.part_steps[field.parts]
        return bool(np.all((field.lengths > 0) & (abs(field.lengths - steps) <= _NEARLY * steps)))

    def _lengths(self, field: Field) -> Iterator[Finding]:
        counts_steps = field.role in ("action", "reward") or field.signal not in (None, "start")
        extra = 0 if counts_steps else field.extra_rows
        steps = self._dataset.part_steps[field.parts]
        due = self._dataset.due_rows(field) if extra else steps
        differs = (field.lengths != due) & self._wanted[field.parts]
        odd = [i for i in np.flatnonzero(differs).tolist() if not field.arrays[i].spec.problem]
        if not odd:
            return
        first, final = odd[0], " and a final observation" * extra
        message = (
            f"{self._name(field.parts[first])} has {counted(field.lengths[first], 'row')} for "
            f"{counted(steps[first], 'step')}{final}."
        )
        if len(odd) > 1:
            message += f" It disagrees with the other fields in {len(odd):,} {self._noun}s in all."
        remedy = (
            "Rows will be paired with the wrong steps. Cut the fields to one length, or drop those episodes."
        )
        rows = np.minimum(field.lengths, due)
        yield self._in_arrays(FAULT, "length", field, odd, message, remedy, rows=rows)

    def _missing(self, field: Field) -> Iterator[Finding]:
        lacking = self._wanted.copy()
        lacking[field.parts] = False
        parts = np.flatnonzero(lacking).tolist()
        if parts:
            episodes = self._episodes[lacking[self._parts]]
            shown = tuple(self._numbers[episodes[:MAX_LISTED]].tolist())
            yield Finding(
                FAULT,
                "missing-field",
                field.name,
                f"missing from {listing('episode', shown, len(episodes))}, of {len(self._episodes):,}.",
                "A loader will fail there. Add it, drop those episodes, or --exclude the field.",
                len(episodes),
                episodes=shown,
                places=tuple(self._place(p, self._dataset.part_names[p]) for p in parts[:MAX_LISTED]),
            )

    def unfinished(self) -> Iterator[Finding]:
        table = self._dataset.episodes
        open_ended = self._episodes[~table.finished[self._episodes]].tolist()
        if not open_ended or not self._dataset.has_episodes:
            return
        shown = open_ended[:MAX_LISTED]
        what = (
            f"the last {counted(table.length[shown[0]], 'step')} (episode {self._numbers[shown[0]]}) "
            f"have no end"
            if len(open_ended) == 1
            else f"{len(open_ended):,} recordings stop within an episode"
        )
        yield Finding(
            WARNING,
            "unfinished-episode",
            None,
            f"{what} under the rule `{self._dataset.boundary}`.",
            "Its return is partial, and loaders differ on keeping it. Mark its end, leave it out with "
            "--episodes, or add a step limit, as in --episode-ends terminals+every:1000.",
            len(open_ended),
            episodes=tuple(self._numbers[shown].tolist()),
            places=tuple(
                Place(self._file(table.part[e]), int(self._numbers[e]), 0, int(table.start[e])) for e in shown
            ),
        )

    def copies(self) -> Iterator[Finding]:
        seen: dict[str, str] = {}
        pairs = []
        for source in self._dataset.sources:
            path = str(source.location)
            earlier = seen.setdefault(source.fingerprint.digest if source.fingerprint else path, path)
            pairs += [(path, earlier)] * (earlier != path)
        if pairs:
            more = f" There are {len(pairs):,} such files." * (len(pairs) > 1)
            message = f"{pairs[0][0]} looks like a copy of {pairs[0][1]}.{more}"
            places = tuple(Place(path) for path, _ in pairs[:MAX_LISTED])
            remedy = "Its episodes count twice. Remove it, unless you mean that."
            yield Finding(WARNING, "copy", None, message, remedy, len(pairs), places=places)

    def contradictions(self, job: Job) -> list[Finding]:
        """Every rank must call this."""
        dataset = self._dataset
        found = job.map(
            "", np.ones(len(dataset.sources), np.int64), lambda i: dataset.store(i).contradictions()
        )
        remedy = "The dataset's own loader will take the wrong rows. Correct the metadata."
        return [
            Finding(FAULT, "metadata", None, message, remedy, places=(Place(str(source.location)),))
            for source, messages in zip(dataset.sources, found, strict=True)
            for message in messages
        ]

    def absent_chunks(self, fields: Sequence[Field], job: Job) -> list[Finding]:
        """Every rank must call this."""
        findings, absent = [], absent_chunks(self._dataset, fields, job)
        for field in fields:
            own = {i: count for i, count in absent[field.name].items() if self._wanted[field.parts[i]]}
            ask = functools.partial(about_lost_chunks, self._dataset, field, own, self._episodes)
            if own and (lost := job.team.on_root(ask)):
                places = job.team.on_root(functools.partial(self._absent_places, field, list(own)))
                episodes = tuple(dict.fromkeys(p.episode for p in places if p.episode is not None))
                message, remedy = f"{lost.doubt}.", self._answers(lost)
                findings.append(
                    Finding(
                        FAULT,
                        "absent-chunks",
                        field.name,
                        message,
                        remedy,
                        sum(own.values()),
                        (),
                        episodes,
                        places,
                    )
                )
        return findings

    def questions(self) -> Iterator[Finding]:
        """Report the doubts that the data raises. Its rows were checked as they are stored."""
        for key, question in self._dataset.facts.items():
            if isinstance(question, Question) and question.doubt != UNMARKED:
                is_damage = key == "episode_ends" and question.spoils_rows
                severity, kind = (FAULT, "episode-ends") if is_damage else (WARNING, "open-question")
                yield Finding(severity, kind, None, f"{question.doubt}.", self._answers(question))

    def _answers(self, question: Question) -> str:
        commands = commands_for(question.all_choices(), self._dataset.arguments, self._dataset.said)
        return f"Say which is right with: {'; or '.join(commands)}"

    def _absent_places(self, field: Field, numbers: Sequence[int]) -> tuple[Place, ...]:
        whole = Stream(self._dataset, field)
        starts = np.cumsum(field.lengths) - field.lengths
        rows = (
            int(starts[i]) + row
            for i in numbers
            for row in self._dataset.store_of_part(field.parts[i]).absent_rows(field.arrays[i])
        )
        return tuple(place_of(whole, row) for row in itertools.islice(rows, MAX_LISTED))

    def changes(self, job: Job) -> list[Finding]:
        """Every rank must call this, after all reading."""

        def look() -> list[Finding]:
            try:
                self._dataset.verify_unchanged(Job())
            except RlstatsError as error:
                return [
                    Finding(FAULT, "changed", None, str(error), "The other findings cannot be relied on.")
                ]
            return []

        job.team.barrier()
        return job.team.on_root(look)

    def _in_arrays(
        self,
        severity: str,
        kind: str,
        field: Field,
        numbers: Sequence[int],
        message: str,
        remedy: str,
        rows: Ints | None = None,
    ) -> Finding:
        places = tuple(
            self._place(field.parts[i], field.arrays[i].path, None if rows is None else int(rows[i]))
            for i in numbers[:MAX_LISTED]
        )
        episodes = tuple(place.episode for place in places if place.episode is not None)
        count = max(1, len(numbers))
        return Finding(severity, kind, field.name, message, remedy, count, (), episodes, places)

    def _place(self, part: int, path: str, row: int | None = None) -> Place:
        episode = self._sole_episode(part)
        return Place(
            self._file(part),
            None if episode is None else int(self._numbers[episode]),
            row=row,
            path=path or None,
        )

    def _sole_episode(self, part: int) -> int | None:
        first, after = self._first_episodes[part : part + 2].tolist()
        return first if self._dataset.has_episodes and after == first + 1 else None

    def _file(self, part: int) -> str:
        return str(self._dataset.sources[self._dataset.part_sources[part]].location)

    def _name(self, part: int) -> str:
        episode = self._sole_episode(part)
        return self._file(part) if episode is None else self._dataset.describe_episode(episode)

    @property
    def _noun(self) -> str:
        return "episode" if len(self._dataset.episodes) == len(self._dataset.part_names) else "file"
