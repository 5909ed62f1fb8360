"""Open every store of a dataset and list its parts. This is shared out, since it can outlast the scan."""

from __future__ import annotations

import collections
import contextlib
import functools
import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from rlstats.aliases import Ints
from rlstats.datasets import layouts
from rlstats.datasets.boundaries import close_episodes, marked_ends, tables_of_ends
from rlstats.datasets.layouts.base import Layout, Part
from rlstats.datasets.reading import Reading
from rlstats.datasets.roles import role_by_name
from rlstats.errors import RlstatsError, io_errors, log, some
from rlstats.files.fingerprints import Fingerprint, fingerprint
from rlstats.files.location import Location
from rlstats.files.places import locate
from rlstats.parallel.job import Job
from rlstats.storage.base import Array, Store
from rlstats.storage.discovery import candidates, kind_of
from rlstats.storage.registry import known_formats, open_store

# A store with more parts, or a part with more steps, is itself split among the workers.
PARTS_AT_ONCE = 1000
STEPS_AT_ONCE = 1 << 22
_FILES_FOR_A_PROCESS = 200
# A shape costs a file nothing to declare, and a plan grows with it.
MAX_ARRAY_BYTES = 10**14


class SurveyOptions(NamedTuple):
    reading: Reading
    fingerprints: bool = True
    known: frozenset[str] = frozenset()
    """Digests of stores that need not be looked into."""


class PartSurvey(NamedTuple):
    name: str
    fields: tuple[str, ...]
    arrays: tuple[Array, ...]
    steps: int
    rule: str | None = None
    ends: Ints | None = None
    """None if the part is one episode."""
    finished: bool = True


@dataclass(frozen=True, slots=True)
class Source:
    """One file or store of a dataset."""

    location: Location
    argument: int
    """Which of the datasets that the user named it belongs to."""
    kind: str
    """Its row of the registry."""
    format: str
    layout: str
    fingerprint: Fingerprint | None
    linked_files: tuple[Location, ...] = ()
    strays: tuple[str, ...] = ()

    @property
    def path(self) -> Path:  # TRANSITIONAL: use location
        return self.location.local or self.location  # type: ignore[return-value]


class Candidate(NamedTuple):
    location: Location
    argument: int
    was_named: bool


class Survey(NamedTuple):
    source: Source
    parts: list[PartSurvey]
    postponed: list[Part]


def list_candidates(datasets: Sequence[Location], job: Job) -> list[Candidate]:
    return job.team.on_root(
        lambda: [
            Candidate(found, argument, found == named)
            for argument, named in enumerate(datasets)
            for found in candidates(named)
        ]
    )


def survey(datasets: Sequence[Location], options: SurveyOptions, job: Job) -> list[Survey]:
    datasets = [locate(path) for path in datasets]  # TRANSITIONAL
    listed = list_candidates(datasets, job)
    outlines = job.map_in_processes(functools.partial(_outline, options), listed, _FILES_FOR_A_PROCESS)
    with_data = {outline.source.argument for outline in outlines if outline}
    for argument, named in enumerate(datasets):
        if argument not in with_data:
            raise RlstatsError(
                f"{named} holds no {known_formats()} data, and so no episodes. Check the path."
            )
    surveys = _list_large_stores([outline for outline in outlines if outline], options, job)
    surveys = without_linked(surveys, set(datasets))
    if strays := [f"{name} of {found.source.location}" for found in surveys for name in found.source.strays]:
        log.warning("%s: not named like an episode, and so not read as one", some(strays, 3))
    _split_long_parts(surveys, job)
    return [found._replace(source=_with_linked_fingerprint(found.source)) for found in surveys]


@contextlib.contextmanager
def _opened(path: Location, kind: str) -> Iterator[Store]:
    with io_errors(f"read {path}"), contextlib.closing(open_store(path, kind)) as store:
        yield store


def _outline(options: SurveyOptions, candidate: Candidate) -> Survey | None:
    path, argument, was_named = candidate
    kind = kind_of(path, required=was_named)
    if kind is None:
        return None
    with _opened(path, kind) as store:
        mark = fingerprint(store.files(), path) if options.fingerprints else None
        if mark and mark.digest in options.known:
            return Survey(Source(path, argument, kind, store.format, "", mark), [], [])
        layout = layouts.named(options.reading.layout) if options.reading.layout else layouts.detect(store)
        parts = layout.parts(store)
        now = parts if len(parts) <= PARTS_AT_ONCE else []
        surveyed = [_survey_part(store, layout, options, part) for part in now]
        linked, strays = _in_order(store.linked_files), tuple(layout.strays(store))
        source = Source(path, argument, kind, store.format, layout.name, mark, linked, strays)
    return Survey(source, surveyed, parts[len(now) :])


def _list_large_stores(surveys: list[Survey], options: SurveyOptions, job: Job) -> list[Survey]:
    # Few batches, since each opens its store anew and learns its kinds of array again.
    size = max(
        PARTS_AT_ONCE, min(5 * PARTS_AT_ONCE, sum(len(s.postponed) for s in surveys) // (4 * job.team.size))
    )
    batches = [
        (index, found.source, found.postponed[start : start + size])
        for index, found in enumerate(surveys)
        for start in range(0, len(found.postponed), size)
    ]
    results = job.map_in_processes(functools.partial(_survey_batch, options), batches, 2) if batches else []
    for (index, _, _), (parts, linked) in zip(batches, results, strict=True):
        source, earlier, _ = surveys[index]
        earlier += parts
        linked_files = _in_order([*linked, *source.linked_files])
        surveys[index] = Survey(replace(source, linked_files=linked_files), earlier, [])
    return surveys


def _survey_batch(
    options: SurveyOptions, batch: tuple[int, Source, list[Part]]
) -> tuple[list[PartSurvey], set[Location]]:
    _, source, parts = batch
    with _opened(source.location, source.kind) as store:
        layout = layouts.named(source.layout)
        return [_survey_part(store, layout, options, part) for part in parts], store.linked_files


def _survey_part(store: Store, layout: Layout, options: SurveyOptions, part: Part) -> PartSurvey:
    arrays = tuple([array for path in part.paths for array in store.arrays(path)])
    if part.name and len(arrays) == 1 and arrays[0].path == part.name and arrays[0].spec.problem:
        raise store.fault(arrays[0], arrays[0].spec.problem)
    for array in arrays:
        if array.spec.nbytes > MAX_ARRAY_BYTES:
            raise store.fault(
                array,
                f"its shape {array.spec.shape} is beyond the limit of 100 TB for one array. Check its "
                "metadata, or split it among several files.",
            )
    names = _shared(tuple([layout.field_name(part.name, array.path) for array in arrays]))
    rule = options.reading.episode_ends or (
        layout.rule and layout.rule(dict(zip(names, arrays, strict=True)))
    )
    surveyed = PartSurvey(part.name, names, arrays, _count_steps(layout.name, rule, names, arrays), rule)
    if rule is None or surveyed.steps > STEPS_AT_ONCE:
        return surveyed
    return _closed(
        surveyed, marked_ends(store, fields_of(surveyed), rule, surveyed.steps, range(surveyed.steps))
    )


@functools.lru_cache(maxsize=256)
def _shared(names: tuple[str, ...]) -> tuple[str, ...]:
    """One tuple for all episodes with the same fields."""
    return names


def _count_steps(layout: str, rule: str | None, names: tuple[str, ...], arrays: tuple[Array, ...]) -> int:
    """Observations may have a row more than there are steps, so they are asked last."""
    for witnesses in _witnesses(layout, rule, names):
        lengths = [arrays[i].spec.shape[0] for i in witnesses if arrays[i].spec.shape]
        if lengths and lengths.count(lengths[0]) == len(lengths):
            return lengths[0]
        if lengths:
            return collections.Counter(sorted(lengths, key=lambda n: n or np.inf)).most_common(1)[0][0]
    return 0


@functools.lru_cache(maxsize=256)
def _witnesses(layout: str, rule: str | None, names: tuple[str, ...]) -> tuple[list[int], list[int]]:
    static, tables = layouts.named(layout).static, tables_of_ends(rule)
    stepped = [i for i, name in enumerate(names) if not name.startswith(static) and name not in tables]
    return [i for i in stepped if role_by_name(names[i]) in ("action", "reward", "flag")], stepped


def fields_of(part: PartSurvey) -> Mapping[str, Array]:
    return dict(zip(part.fields, part.arrays, strict=True))


def _closed(part: PartSurvey, marked: Ints) -> PartSurvey:
    ends, finished = close_episodes(marked, part.rule or "none", part.steps)
    return part._replace(ends=ends, finished=finished)


def _split_long_parts(surveys: list[Survey], job: Job) -> None:
    long = [(s, i) for s in surveys for i, part in enumerate(s.parts) if part.rule and part.ends is None]
    pieces = [
        (n, start) for n, (s, i) in enumerate(long) for start in range(0, s.parts[i].steps, STEPS_AT_ONCE)
    ]

    @functools.lru_cache(maxsize=8)
    def store_of(path: Location, kind: str) -> Store:
        return open_store(path, kind)

    def find(piece: int) -> Ints:
        number, start = pieces[piece]
        found, index = long[number]
        part, store = found.parts[index], store_of(found.source.location, found.source.kind)
        rows = range(start, min(start + STEPS_AT_ONCE, part.steps))
        return marked_ends(store, fields_of(part), part.rule or "none", part.steps, rows)

    marks = collections.defaultdict(list)
    results = (
        job.map("", np.ones(len(pieces), np.int64), find, bytes_each=8 * STEPS_AT_ONCE) if pieces else []
    )
    store_of.cache_clear()
    for (number, _), result in zip(pieces, results, strict=True):
        marks[number].append(result)
    for number, (found, index) in enumerate(long):
        found.parts[index] = _closed(found.parts[index], np.concatenate(marks[number]))


def _in_order(files: Iterable[Location]) -> tuple[Location, ...]:
    return tuple(sorted({locate(file) for file in files}, key=str))  # TRANSITIONAL locate


def without_linked(surveys: list[Survey], named: set[Location]) -> list[Survey]:
    """A folder may hold a virtual dataset beside its sources. Counting both would count every row twice."""
    linked = {path.resolved() for found in surveys for path in found.source.linked_files}
    if not linked:
        return surveys
    passed = {s.source.location for s in surveys if s.source.location.resolved() in linked} - named
    if len(passed) == len(surveys):
        return surveys
    if passed:
        log.warning("%s: read only through the file that links there", some(sorted(passed, key=str)))
    return [found for found in surveys if found.source.location not in passed]


def _with_linked_fingerprint(source: Source) -> Source:
    if not source.linked_files or not source.fingerprint:
        return source
    with io_errors(f"read the files that {source.location} links to"):
        own, linked = source.fingerprint, fingerprint(source.linked_files)
    digest = hashlib.sha256(f"{own.digest}{linked.digest}".encode()).hexdigest()[:32]
    both = Fingerprint(
        own.size + linked.size, digest, own.sampled or linked.sampled, f"{own.stamp}:{linked.stamp}"
    )
    return replace(source, fingerprint=both)
