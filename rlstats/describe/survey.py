"""Open every store of a dataset and list its parts. This is shared out, since it can outlast the scan."""

from __future__ import annotations

import collections
import contextlib
import functools
import hashlib
import itertools
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from rlstats.aliases import Ints
from rlstats.datasets.assumptions import Guess
from rlstats.datasets.dataset import Source
from rlstats.datasets.layout import Layout, Part
from rlstats.datasets.reading import Reading
from rlstats.describe import layouts
from rlstats.describe.boundaries import close_episodes, marked_ends, steps_implied, tables_of_ends
from rlstats.describe.flat_arrays import usual_length
from rlstats.describe.layouts.episode_axis import EPISODE_AXIS
from rlstats.describe.layouts.rlds import BEFORE_LAST
from rlstats.describe.layouts.step_files import STEP_FILES
from rlstats.describe.roles import GivenRoles, role_of
from rlstats.describe.scouting import fetch_whole_if_wanted
from rlstats.errors import RlstatsError, io_errors, log, some
from rlstats.files.fingerprints import Fingerprint, fingerprint
from rlstats.files.location import Location
from rlstats.files.waiting import side_by_side, threads_for
from rlstats.parallel.job import Job
from rlstats.storage.base import Array, Store
from rlstats.storage.discovery import candidates, kind_of
from rlstats.storage.registry import known_formats, open_store

# A store with more parts, or a part with more steps, is itself split among the workers.
PARTS_AT_ONCE = 1000
STEPS_AT_ONCE = 1 << 22
_BYTES_AT_ONCE, _ROUND_BATCHES = 64 << 20, 256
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


class Candidate(NamedTuple):
    location: Location
    argument: int
    was_named: bool


class Survey(NamedTuple):
    source: Source
    parts: list[PartSurvey]
    postponed: list[Part]


def list_candidates(datasets: Sequence[Location], job: Job) -> list[Candidate]:
    def list_all() -> list[Candidate]:
        below = side_by_side(candidates, datasets, threads_for(*datasets))
        return [
            Candidate(found, argument, found == named)
            for argument, named in enumerate(datasets)
            for found in below[argument]
        ]

    return job.team.on_root(list_all)


def survey(datasets: Sequence[Location], options: SurveyOptions, job: Job) -> list[Survey]:
    job.reach(datasets)
    listed = list_candidates(datasets, job)
    outlines = job.map_in_processes(functools.partial(_outline, options), listed, _FILES_FOR_A_PROCESS)
    with_data = {outline.source.argument for outline in outlines if outline}
    for argument, named in enumerate(datasets):
        if argument not in with_data:
            raise RlstatsError(
                f"{named} holds no {known_formats()} data, and so no episodes. Check the path."
            )
    if pattern := _shared_pattern([one for one in outlines if one and one.source.layout], options.reading):
        return survey(
            datasets, options._replace(reading=replace(options.reading, episode_pattern=pattern)), job
        )
    surveys = _list_large_stores([outline for outline in outlines if outline], options, job)
    surveys = without_linked(surveys, set(datasets))
    if strays := [f"{name} of {found.source.location}" for found in surveys for name in found.source.strays]:
        log.warning("%s: not named like an episode, and so not read as one", some(strays, 3))
    _split_long_parts(surveys, job)
    return [Survey(_with_linked_fingerprint(source), parts, rest) for source, parts, rest in surveys]


def _shared_pattern(outlines: Sequence[Survey], reading: Reading) -> str | None:
    """A file with a single episode is read by a pattern if other files show it too."""
    guesses = [outline.source.guess for outline in outlines]
    unpatterned = [guess for guess in guesses if not guess.pattern]
    if reading.layout or not unpatterned or any(guess.layout not in layouts.GENERIC for guess in unpatterned):
        return None
    patterns = {guess.pattern for guess in guesses if guess.pattern}
    if not patterns and len({outline.parts[0].fields for outline in outlines}) > 1:
        patterns = {guess.lone_pattern or "" for guess in guesses}
    return patterns.pop() if len(patterns) == 1 else None


@contextlib.contextmanager
def _opened(path: Location, kind: str) -> Iterator[Store]:
    with io_errors(f"read {path}"), contextlib.closing(open_store(path, kind)) as store:
        try:
            yield store
        finally:
            path.raise_failure()


def _outline(options: SurveyOptions, candidate: Candidate) -> Survey | None:
    path, argument, was_named = candidate
    kind = kind_of(path, required=was_named)
    if kind is None:
        return None
    with _opened(path, kind) as store:
        mark = fingerprint(store.files(), path) if options.fingerprints else None
        if mark and mark.digest in options.known:
            return Survey(Source(path, argument, kind, store.format, "", mark), [], [])
        store.expects_most = options.fingerprints and not options.reading.keys
        guess = layouts.detect(store, options.reading)
        layout = layouts.named(guess.layout, guess.pattern)
        guess = guess._replace(assumptions=(*guess.assumptions, *layout.conventions(store, options.reading)))
        parts = layout.parts(store)
        if store.is_distant and options.fingerprints:
            fetch_whole_if_wanted(store, layout, parts, options.reading.keys)
        is_small = len(parts) < 2 or (len(parts) <= PARTS_AT_ONCE and len(_batches(parts)) < 2)
        now = parts if is_small else []
        listed = _list_parts(store, layout, now)
        if len(listed) == 1:
            guess = layouts.refine(store, fields_of(listed[0]), guess, options.reading)
        surveyed = _split_parts(store, guess, options.reading, listed)
        linked, strays = _in_order(store.linked_files), tuple(layout.strays(store))
        source = Source(path, argument, kind, store.format, guess.layout, mark, linked, strays, guess)
    return Survey(source, surveyed, parts[len(now) :])


def _list_large_stores(surveys: list[Survey], options: SurveyOptions, job: Job) -> list[Survey]:
    batches = [
        (index, found.source, batch)
        for index, found in enumerate(surveys)
        if found.postponed
        for batch in _batches(found.postponed)
    ]
    results = []
    # Listing RLDS reads all of it. Processes report nothing until they end, so they go in rounds.
    costs, stride = [sum(part.cost for part in batch[2]) for batch in batches], _ROUND_BATCHES * job.team.size
    tell = job.progress if job.team.is_root and any(costs) else None
    for first in range(0, len(batches), stride):
        if tell:
            tell("verify", sum(costs[:first]), sum(costs))
        held: dict[int, Store] = {}
        try:
            work = functools.partial(_survey_batch, options, held)
            results += job.map_in_processes(work, batches[first : first + stride], 2)
        finally:
            for store in held.values():
                store.close()
    if tell:
        tell("verify", sum(costs), sum(costs))
    for (index, _, _), (parts, linked) in zip(batches, results, strict=True):
        source, earlier, _ = surveys[index]
        earlier += parts
        linked_files = _in_order([*linked, *source.linked_files])
        surveys[index] = Survey(source._replace(linked_files=linked_files), earlier, [])
    return surveys


def _survey_batch(
    options: SurveyOptions, held: dict[int, Store], batch: tuple[int, Source, list[Part]]
) -> tuple[list[PartSurvey], set[Location]]:
    """Each thread's store is `held` for its next batch, since opening it means listing its episodes."""
    (_, source, parts), thread = batch, threading.get_ident()
    with io_errors(f"read {source.location}"):
        if thread in held and held[thread].location != source.location:
            held.pop(thread).close()
        store = held.get(thread) or held.setdefault(thread, open_store(source.location, source.kind))
        try:
            listed = _list_parts(store, layouts.named(source.layout, source.guess.pattern), parts)
            return _split_parts(store, source.guess, options.reading, listed), store.linked_files
        finally:
            source.location.raise_failure()


def _list_parts(store: Store, layout: Layout, parts: list[Part]) -> list[PartSurvey]:
    if store.is_distant:
        store.scout([path for part in parts for path in part.paths])
    return [_list_part(store, layout, part) for part in parts]


def _list_part(store: Store, layout: Layout, part: Part) -> PartSurvey:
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
    return PartSurvey(part.name, names, arrays, 0)


def _split_parts(store: Store, guess: Guess, reading: Reading, parts: list[PartSurvey]) -> list[PartSurvey]:
    layout, given = layouts.named(guess.layout), reading.episode_ends or guess.rule
    given = None if given == BEFORE_LAST else given  # That takes views, which `arranged` makes.
    if layout in (EPISODE_AXIS, STEP_FILES) or any(one.weight == "ambiguous" for one in guess.assumptions):
        return [part._replace(steps=1) for part in parts]  # Known only once the dataset is assembled.

    def split(part: PartSurvey) -> PartSurvey:
        rule = given or (layout.rule and layout.rule(fields_of(part)))
        steps = guess.steps or _count_steps(store, layout, rule, reading.roles, part)
        part = PartSurvey(part.name, part.fields, part.arrays, steps, rule)
        if rule is None or steps > STEPS_AT_ONCE:
            return part
        if any(one.stops(reading) for one in guess.assumptions):
            return part._replace(rule=None)
        return _closed(part, marked_ends(store, fields_of(part), rule, steps, range(steps)))

    return list(map(split, parts))


def _batches(parts: list[Part]) -> list[list[Part]]:
    most = PARTS_AT_ONCE
    weights = itertools.accumulate(max(1.0, most * part.cost / _BYTES_AT_ONCE) for part in parts)
    numbered = zip(weights, parts, strict=True)
    return [
        [part for _, part in run]
        for _, run in itertools.groupby(numbered, lambda pair: (pair[0] - 1) // most)
    ]


@functools.lru_cache(maxsize=256)
def _shared(names: tuple[str, ...]) -> tuple[str, ...]:
    """One tuple for all episodes with the same fields."""
    return names


def _count_steps(store: Store, layout: Layout, rule: str | None, given: GivenRoles, part: PartSurvey) -> int:
    """Observations may have a row more than there are steps, so they are asked last."""
    first, last = _witnesses(layout.name, rule, given, part.fields)
    if stepping := [shape[0] for i in first if (shape := part.arrays[i].spec.shape)]:
        return stepping[0] if stepping.count(stepping[0]) == len(stepping) else usual_length(stepping)
    if rule and (steps := steps_implied(store, fields_of(part), rule)):
        return steps
    others = [shape[0] for i in last if (shape := part.arrays[i].spec.shape)]
    if layout.inferred and others:
        return max(others) - (max(others) - 1 in others)
    return usual_length(others or [0])


@functools.lru_cache(maxsize=256)
def _witnesses(
    layout: str, rule: str | None, given: GivenRoles, names: tuple[str, ...]
) -> tuple[list[int], list[int]]:
    static, tables = layouts.named(layout).static, tables_of_ends(rule)
    stepped = [i for i, name in enumerate(names) if not name.startswith(static) and name not in tables]
    return [i for i in stepped if role_of(names[i], given) in ("action", "reward", "flag")], stepped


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
    return tuple(sorted(set(files), key=str))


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
        own.size + linked.size,
        digest,
        own.sampled or linked.sampled,
        f"{own.stamp}:{linked.stamp}",
        own.dates + linked.dates,
    )
    return source._replace(fingerprint=both)
