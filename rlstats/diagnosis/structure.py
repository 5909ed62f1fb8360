"""Findings that need no values: lengths, missing fields, absent chunks, and what the storage reports."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence

import numpy as np

from rlstats.aliases import Ints
from rlstats.datasets.dataset import Dataset, Field
from rlstats.datasets.description import UNMARKED, Choice, Question, commands_for
from rlstats.datasets.stream import Stream
from rlstats.describe.boundaries import tables_of_ends
from rlstats.describe.needs import about_lost_chunks, absent_chunks
from rlstats.diagnosis.reading import place_of
from rlstats.diagnosis.report import DATASET, MAX_LISTED, OUT, WARNING, Finding, Place, finding, listing
from rlstats.errors import RlstatsError, counted
from rlstats.parallel.job import Job
from rlstats.selectors import format_ranges
from rlstats.storage.columns import specs_of

# An array of unknown purpose is reported if its length differs from the steps by no more than this share.
_NEARLY_PER_STEP = 0.1


def sole_rule(dataset: Dataset) -> str:
    """Return the rule that ends the episodes of every file, or nothing if there is no such rule."""
    return dataset.boundary if dataset.boundary == dataset.answer("episode_ends") else ""


def stating(dataset: Dataset, choices: Sequence[Choice]) -> str:
    """Return the commands that save one of these choices in the dataset's description."""
    return " or ".join(f"`{one}`" for one in commands_for(choices, dataset.arguments, dataset.said))


class Structure:
    """Examines the parts of a dataset that hold the chosen episodes."""

    def __init__(self, dataset: Dataset, chosen: Ints | None) -> None:
        self._dataset, self._numbers = dataset, dataset.episodes.numbers
        self._episodes = np.arange(len(dataset.episodes)) if chosen is None else chosen
        self._parts = dataset.episodes.part[self._episodes]
        self._wanted = np.isin(np.arange(len(dataset.part_names)), self._parts)

    def of_field(self, field: Field) -> Iterator[Finding]:
        # ALOHA's `compress_len` has a column for each step, so its shape differs from file to file.
        if field.problem and not field.is_uneven_metadata:
            broken = [i for i, array in enumerate(field.arrays) if array.spec.problem]
            severity = WARNING if field.optional else ""
            yield self._in_arrays("unreadable-field", field, broken, field.problem, severity)
        for caution in sorted({spec.caution or "" for spec in specs_of(field.arrays)} - {""}):
            affected = [i for i, array in enumerate(field.arrays) if array.spec.caution == caution]
            yield self._in_arrays("storage", field, affected, f"{caution}.")
        if self._dataset.layout.stepped and (field.per_step or self._is_nearly_per_step(field)):
            yield from self._lengths(field)
            yield from self._missing(field)

    def _is_nearly_per_step(self, field: Field) -> bool:
        dataset, steps = self._dataset, self._dataset.part_steps[field.parts]
        tables = tables_of_ends(dataset.boundary, dataset.fields)
        if field.name.startswith(dataset.layout.static) or field.name in tables:
            return False
        return bool(np.all((field.lengths > 0) & (abs(field.lengths - steps) <= _NEARLY_PER_STEP * steps)))

    def _lengths(self, field: Field) -> Iterator[Finding]:
        dataset, steps = self._dataset, self._dataset.part_steps[field.parts]
        counts_steps = field.role in ("action", "reward") or field.signal not in (None, "start")
        has_final_row = bool(field.final_rows) and not counts_steps
        due = dataset.due_rows(field) if has_final_row else steps
        differs = (field.lengths != due) & self._wanted[field.parts]
        if odd := [i for i in np.flatnonzero(differs).tolist() if not field.arrays[i].spec.problem]:
            first, part = odd[0], field.parts[odd[0]]
            episode = self._sole_episode(part)
            where = self._file(part) if episode is None else dataset.describe_episode(episode)
            rows, final = counted(field.lengths[first], "row"), " and a final observation" * has_final_row
            message = f"In {where} it has {rows} for {counted(steps[first], 'step')}{final}."
            more = f" {len(odd):,} of its arrays have a wrong length." * (len(odd) > 1)
            yield self._in_arrays("length", field, odd, message + more, rows=np.minimum(field.lengths, due))

    def _missing(self, field: Field) -> Iterator[Finding]:
        if lacking := np.setdiff1d(self._parts, field.parts).tolist():
            numbers = self._numbers[self._episodes[np.isin(self._parts, lacking)]].tolist()
            message = f"It is missing from {listing('episode', numbers, len(numbers))}."
            places = (self._place(part, self._dataset.part_names[part]) for part in lacking)
            yield finding("missing-field", field.name, message, len(numbers), episodes=numbers, places=places)

    def unfinished(self) -> Iterator[Finding]:
        table = self._dataset.episodes
        found = self._episodes[~table.finished[self._episodes]]
        if len(found) and self._dataset.has_episodes:
            first, steps = self._numbers[found[0]], counted(table.length[found[0]], "step")
            what = f"{len(found):,} episodes have" if len(found) > 1 else f"Episode {first} ({steps}) has"
            message = f"{what} no end under the rule `{self._dataset.boundary}`."
            places = (
                Place(self._file(table.part[e]), int(table.numbers[e]), 0, int(table.start[e])) for e in found
            )
            remedy = "Its return is partial, and only some loaders keep it. If episodes have a step limit, "
            remedy += "add that to the rule, as in --episode-ends FLAG+every:1000."
            if len(found) < min(len(self._episodes), MAX_LISTED):
                listed = f"--exclude-episodes positions={format_ranges(found)}"
                remedy += f" Otherwise leave it out with `rlstats copy {DATASET} {listed} {OUT}`."
            yield finding("unfinished-episode", None, message, len(found), remedy=remedy, places=places)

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
            yield finding("copy", None, message, len(pairs), places=(Place(path) for path, _ in pairs))

    def absent_chunks(self, fields: Sequence[Field], job: Job) -> Iterator[Finding]:
        """Report chunks that are not stored, if they seem to be lost. Every rank must call this."""
        absent = absent_chunks(self._dataset, fields, job)
        for field in fields:
            yield from job.team.on_root(functools.partial(self._lost_chunks, field, absent[field.name]))

    def _lost_chunks(self, field: Field, absent: dict[int, int]) -> list[Finding]:
        """`absent` says how many chunks each of the field's arrays lacks."""
        dataset, starts = self._dataset, np.cumsum(field.lengths) - field.lengths
        counts = {i: count for i, count in absent.items() if self._wanted[field.parts[i]]}
        if not counts or not (lost := about_lost_chunks(dataset, field, absent, self._episodes)):
            return []
        stream = Stream(dataset, field)
        places = [
            place_of(stream, int(starts[i]) + row)
            for i in counts
            for row in dataset.store_of_part(field.parts[i]).absent_rows(field.arrays[i])
        ]
        chosen = set(self._numbers[self._episodes].tolist())
        places = [place for place in places if place.episode is None or place.episode in chosen]
        total, remedy = sum(counts.values()), self._answers(lost)
        return [finding("absent-chunks", field.name, f"{lost.doubt}.", total, remedy=remedy, places=places)]

    def questions(self) -> Iterator[Finding]:
        """Report what the data leaves open. Its rows were checked as they are stored."""
        for key, question in self._dataset.facts.items():
            if isinstance(question, Question) and question.doubt != UNMARKED:
                kind = "episode-ends" if key == "episode_ends" and question.spoils_rows else "open-question"
                yield finding(kind, None, f"{question.doubt}.", remedy=self._answers(question))

    def _answers(self, question: Question) -> str:
        return f"Say which is right with {stating(self._dataset, question.all_choices())}."

    def changes(self, job: Job) -> list[Finding]:
        """Report a file that changed meanwhile. Every rank must call this, after all reading."""

        def look() -> list[Finding]:
            try:
                self._dataset.verify_unchanged(Job())
            except RlstatsError as error:
                return [finding("changed", None, str(error))]
            return []

        job.team.barrier()
        return job.team.on_root(look)

    def _in_arrays(
        self,
        kind: str,
        field: Field,
        arrays: list[int],
        text: str,
        severity: str = "",
        rows: Ints | None = None,
    ) -> Finding:
        """Return a finding that counts some of a field's arrays, and places each at its one of `rows`."""
        places = [
            self._place(field.parts[i], field.arrays[i].path, None if rows is None else int(rows[i]))
            for i in arrays
        ]
        return finding(kind, field.name, text, max(1, len(arrays)), severity=severity, places=places)

    def _place(self, part: int, path: str, row: int | None = None) -> Place:
        episode = self._sole_episode(part)
        number = None if episode is None else int(self._numbers[episode])
        return Place(self._file(part), number, None if number is None else row, row, path=path or None)

    def _sole_episode(self, part: int) -> int | None:
        """Return the position of a part's episode, if it holds exactly one."""
        first, after = self._dataset.episodes.part.searchsorted([part, part + 1]).tolist()
        return first if self._dataset.has_episodes and after == first + 1 else None

    def _file(self, part: int) -> str:
        return str(self._dataset.sources[self._dataset.part_sources[part]].location)
