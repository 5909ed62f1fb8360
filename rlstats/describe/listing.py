"""Open every store of a dataset and list its parts. Workers share this, since it can outlast the scan."""

from __future__ import annotations

import collections
import contextlib
import functools
import hashlib
import itertools
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from rlstats.aliases import Ints
from rlstats.datasets.dataset import CORE_ROLES, Layout, Part, Source
from rlstats.datasets.description import Description, Fact, Guess, Question
from rlstats.datasets.provenance import Record, read_record
from rlstats.datasets.views import ViewStore
from rlstats.describe import layouts
from rlstats.describe.boundaries import (
    close_episodes,
    marked_ends,
    owners_numbers,
    steps_implied,
    tables_of_ends,
)
from rlstats.describe.conventions import GivenRoles, is_image, likely_role, role_of
from rlstats.describe.episode_ends import guess_flat
from rlstats.describe.layouts.episode_axis import FOLDED, guess_axis
from rlstats.describe.layouts.named import FLAT, PLAIN, REPLAY_BUFFER
from rlstats.describe.layouts.step_files import STEP_FILES
from rlstats.describe.markers import flags_within, is_column, usual_length
from rlstats.describe.padding import last_step, without_tail
from rlstats.describe.saved import descriptions_beside, naming_the_description
from rlstats.errors import RlstatsError, io_errors, log, some
from rlstats.files.fingerprints import Fingerprint, fingerprint
from rlstats.files.location import Location
from rlstats.files.threads import thread_map, threads_for
from rlstats.parallel.job import Job
from rlstats.selectors import matches
from rlstats.storage.base import Array, Store
from rlstats.storage.discovery import candidates, kind_of
from rlstats.storage.registry import known_formats, open_store
from rlstats.storage.shards import refuse_loose_shards
from rlstats.tuning import TUNING

_SAMPLE = 8
# Up to this size an episode costs more in requests than in bytes.
_SMALL_EPISODE_BYTES = 1 << 20
_HEADER_BYTES, _LEAST_SHARE = 2 << 10, 0.85


def fetch_whole_if_wanted(store: Store, layout: Layout, parts: Sequence[Part], keys: Sequence[str]) -> None:
    """Download a file of many small episodes whole, if the fields of `keys` take up nearly all of it."""
    state = store.location.stat()
    if len(parts) <= 2 * _SAMPLE or not state or state.size > len(parts) * _SMALL_EPISODE_BYTES:
        return

    def is_wanted(name: str, array: Array) -> bool:
        if keys:
            return any(matches(name, pattern) for pattern in keys)
        return array.spec.numeric and not is_image(name, array.spec)

    sample = parts[:: len(parts) // _SAMPLE]
    store.prefetch_listing([path for part in sample for path in part.paths])
    listed = [(part, array) for part in sample for path in part.paths for array in store.arrays(path)]
    wanted = sum(a.spec.nbytes for part, a in listed if is_wanted(layout.field_name(part.name, a.path), a))
    # The arrays' sizes leave out ragged rows, and the file's size is after compression.
    due = max(sum(array.spec.nbytes for _, array in listed), state.size * len(sample) / len(parts))
    if wanted + _HEADER_BYTES * len(listed) >= _LEAST_SHARE * due:
        store.location.open().prefetch_whole()


_BYTES_AT_ONCE = 64 << 20
_FILES_FOR_A_PROCESS, _SAMPLED_GROUPS = 200, 64
# A shape costs a file nothing to declare, and a plan grows with it.
MAX_ARRAY_BYTES = 10**14


class ListingOptions(NamedTuple):
    said: Description
    fallback: Description = Description()
    """Answers for whatever neither the command nor the dataset's own description states."""
    fingerprints: bool = True
    wanted: tuple[str, ...] = ()
    """Patterns of the fields that will be read. They decide what is fetched, and never a meaning."""
    renews: bool = False
    """Whether its description is being written anew, and so need not fit any more."""


class ListedPart(NamedTuple):
    name: str
    fields: tuple[str, ...]
    arrays: tuple[Array, ...]
    steps: int
    rule: str | None = None
    ends: Ints | None = None
    """None if the part is one episode."""
    unfinished: tuple[int, ...] = ()
    """The ends at which the recording stops within an episode."""
    numbers: Ints | None = None
    """What the data calls its episodes, if that may differ from their positions."""
    padding: Fact | Question | None = None
    """Why the arrays of a group are cut short, or may need to be."""


class Candidate(NamedTuple):
    location: Location
    argument: int
    was_named: bool
    saved: Description = Description()
    """The description that lies beside it, or beside a folder above."""


class StoreListing(NamedTuple):
    source: Source
    parts: list[ListedPart]
    postponed: list[Part]


def list_candidates(datasets: Sequence[Location], said: Description, job: Job) -> list[Candidate]:
    def list_all() -> list[Candidate]:
        below = thread_map(candidates, datasets, threads_for(*datasets))
        refuse_loose_shards(datasets)
        saved = {} if said.is_named else descriptions_beside(datasets, below)
        return [
            Candidate(found, argument, found == named, *([saved[found]] if found in saved else []))
            for argument, named in enumerate(datasets)
            for found in below[argument]
        ]

    return job.team.on_root(list_all)


def survey(datasets: Sequence[Location], options: ListingOptions, job: Job) -> list[StoreListing]:
    job.reach(datasets)
    listed = list_candidates(datasets, options.said, job)
    outlines = job.map_in_processes(functools.partial(_outline, options), listed, _FILES_FOR_A_PROCESS)
    with_data = {outline.source.argument for outline in outlines if outline}
    for argument, named in enumerate(datasets):
        if argument not in with_data:
            raise RlstatsError(
                f"{named} holds no {known_formats()} data, and so no episodes. Check the path."
            )
    if pattern := _shared_pattern([one for one in outlines if one]):
        shared = Description({"episode_pattern": pattern}).over(options.fallback)
        return survey(datasets, options._replace(fallback=shared), job)
    listings = _list_large_stores([outline for outline in outlines if outline], job)
    listings = without_linked(listings, set(datasets))
    if strays := [f"{name} of {found.source.location}" for found in listings for name in found.source.strays]:
        log.warning("%s: not named like an episode, and so not read as one", some(strays, 3))
    _split_long_parts(listings, job)
    return [
        StoreListing(_with_linked_fingerprint(_with_padding_of_groups(source, parts)), parts, rest)
        for source, parts, rest in listings
    ]


def _shared_pattern(outlines: Sequence[StoreListing]) -> str | None:
    """Return the pattern that the files show together. A file with a single episode cannot show it alone."""
    guesses = [outline.source.guess for outline in outlines]
    unpatterned = [guess for guess in guesses if not guess.pattern]
    is_stated = any(outline.source.said.layout for outline in outlines)
    if is_stated or not unpatterned or any(guess.layout not in layouts.GENERIC for guess in unpatterned):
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
            path.raise_transfer_failure()


def _outline(options: ListingOptions, candidate: Candidate) -> StoreListing | None:
    path, argument, was_named, saved = candidate
    kind = kind_of(path, required=was_named)
    if kind is None:
        return None
    with naming_the_description(options.said.over(saved), path), _opened(path, kind) as store:
        mark = fingerprint(store.files(), path) if options.fingerprints else None
        store.will_read_most = options.fingerprints and not options.wanted
        record = read_record(store)
        said = options.said.over(saved).over(record.description).over(options.fallback)
        if _was_normalized_as_stored(store, record):
            said = said.over(Description({"layout": PLAIN.name}))
        guess = layouts.detect(store, said)
        layout = layouts.named(guess.layout, guess.pattern)
        parts = layout.parts(store)
        if store.is_remote and options.fingerprints:
            fetch_whole_if_wanted(store, layout, parts, options.wanted)
        is_small = len(parts) < 2 or (len(parts) <= TUNING.listed_parts and len(_batches(parts)) < 2)
        now = parts if is_small else []
        listed, reader = _list_parts(store, layout, now), store
        if len(listed) == 1 and not listed[0].name:
            guess, listed[0], reader = _by_values(store, listed[0], guess, said)
        surveyed = _split_parts(reader, guess, said, listed)
        linked, strays = _in_order(store.linked_files), tuple(layout.strays(store))
        source = Source(path, argument, kind, store.format, guess.layout, mark, linked, strays, guess, said)
        source = source._replace(normalized=frozenset(record.fields), remarks=tuple(layout.remarks(store)))
    return StoreListing(source, surveyed, parts[len(now) :])


def _was_normalized_as_stored(store: Store, record: Record) -> bool:
    """Return whether an older copy was normalized array by array, which only its record shows."""
    if not record.fields or record.description.answers:
        return False
    name, entry = next(iter(record.fields.items()))
    array = next((one for one in store.arrays(name) if one.path == name and not one.spec.problem), None)
    if not array:
        return False
    shape = np.shape(entry.get("statistics", {}).get("mean"))
    has_one_for_each_step = len(shape) > 1 and shape == array.spec.shape[1:]
    if has_one_for_each_step and guess_axis(store, {one.path: one for one in store.arrays()}, ()):
        return True
    return bool(layouts.detect(store, Description()).pattern)


def _by_values(
    store: Store, part: ListedPart, guess: Guess, said: Description
) -> tuple[Guess, ListedPart, Store]:
    """Go on with a store that is one part. Also return that part without its padding, and what reads it."""
    fields, is_generic = fields_of(part), guess.layout in (*layouts.GENERIC, FLAT.name)
    if is_generic and not said.layout and (axis := guess_axis(store, fields, said.roles)):
        return axis, part, store
    padding = said.answers.get("padding")
    if guess.layout in (*FOLDED, STEP_FILES.name) or (said.layout == PLAIN.name and not padding):
        return guess, part, store
    # A table or ids vouch for every row, and ALOHA's recorder sizes its arrays before it fills them.
    if is_generic or padding or guess.layout == "act" or _has_unlisted_rows(store, fields, guess.layout):
        kept, verdict = without_tail(store, fields, said.roles, padding)
        guess = guess.with_facts({"padding": verdict})
        if kept is not fields:
            own, fields = store, kept
            store, part = ViewStore(lambda _: own, 0), part._replace(arrays=tuple(kept.values()))
    if is_generic and not said.episode_ends and said.layout != PLAIN.name and "layout" not in _open(guess):
        found = guess_flat(store, fields, said.roles, guess.layout)
        guess = found._replace(
            layout=said.layout or found.layout, lone_pattern=guess.lone_pattern
        ).with_facts(guess.facts)
    return guess, part, store


def _has_unlisted_rows(store: Store, fields: Mapping[str, Array], layout: str) -> bool:
    """Return whether a replay buffer has rows after its last episode, as when its writer was interrupted."""
    ends, actions = fields.get("meta/episode_ends"), fields.get("action")
    if layout != REPLAY_BUFFER.name or not (ends and actions and is_column(ends.spec) and actions.spec.shape):
        return False
    return bool(store.read_whole(ends).max(initial=0) < actions.spec.shape[0])


def _open(guess: Guess) -> list[object]:
    return [key for key, fact in guess.facts.items() if isinstance(fact, Question)]


def _list_large_stores(listings: list[StoreListing], job: Job) -> list[StoreListing]:
    batches = [
        (index, found.source, batch)
        for index, found in enumerate(listings)
        if found.postponed
        for batch in _batches(found.postponed)
    ]
    results = []
    # Listing RLDS reads all of it. Processes report nothing until they end, so they go in rounds.
    costs = [sum(part.cost for part in batch[2]) for batch in batches]
    stride = TUNING.listed_batches * job.team.size
    tell = job.progress if job.team.is_root and any(costs) else None
    for first in range(0, len(batches), stride):
        if tell:
            tell("verify", sum(costs[:first]), sum(costs))
        held: dict[int, Store] = {}
        try:
            work = functools.partial(_list_batch, held)
            results += job.map_in_processes(work, batches[first : first + stride], 2)
        finally:
            for store in held.values():
                store.close()
    if tell:
        tell("verify", sum(costs), sum(costs))
    for (index, _, _), (parts, linked) in zip(batches, results, strict=True):
        source, earlier, _ = listings[index]
        earlier += parts
        linked_files = _in_order([*linked, *source.linked_files])
        listings[index] = StoreListing(source._replace(linked_files=linked_files), earlier, [])
    return listings


def _list_batch(
    held: dict[int, Store], batch: tuple[int, Source, list[Part]]
) -> tuple[list[ListedPart], set[Location]]:
    """List a batch of parts. Each thread's store is `held` for its next batch, since opening it is slow."""
    (_, source, parts), thread = batch, threading.get_ident()
    with io_errors(f"read {source.location}"):
        if thread in held and held[thread].location != source.location:
            held.pop(thread).close()
        store = held.get(thread) or held.setdefault(thread, open_store(source.location, source.kind))
        try:
            listed = _list_parts(store, layouts.named(source.layout, source.guess.pattern), parts)
            return _split_parts(store, source.guess, source.said, listed), store.linked_files
        finally:
            source.location.raise_transfer_failure()


def _list_parts(store: Store, layout: Layout, parts: list[Part]) -> list[ListedPart]:
    if store.is_remote:
        store.prefetch_listing([path for part in parts for path in part.paths])
    return [_list_part(store, layout, part) for part in parts]


def _list_part(store: Store, layout: Layout, part: Part) -> ListedPart:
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
    return ListedPart(part.name, names, arrays, 0)


def _split_parts(store: Store, guess: Guess, said: Description, parts: list[ListedPart]) -> list[ListedPart]:
    layout, given = layouts.named(guess.layout), said.episode_ends or guess.rule
    if layout.name in (*FOLDED, STEP_FILES.name):
        return [part._replace(steps=1) for part in parts]  # Known only once the dataset is assembled.

    padding, own = said.answers.get("padding"), store
    if padding != "none" and (padding or layout.name == "numbered" or _look_padded(store, parts, said)):
        parts = _unpadded(store, parts, said)
        store = ViewStore(lambda _: own, 0) if any(part.padding for part in parts) else store

    def split(part: ListedPart) -> ListedPart:
        rule = given or (layout.rule and layout.rule(fields_of(part)))
        steps = guess.steps or _count_steps(store, layout, rule, said.roles, part)
        if not rule and layout.name == "numbered":
            rule = flags_within(fields_of(part), said.roles, steps)
        part = ListedPart(part.name, part.fields, part.arrays, steps, rule, padding=part.padding)
        is_long = (
            steps > TUNING.marked_steps and layout.name != "numbered" and not isinstance(store, ViewStore)
        )
        if rule is None or is_long:
            return part
        return closed(store, part, marked_ends(store, fields_of(part), rule, steps, range(steps), said.roles))

    return list(map(split, parts))


def _look_padded(store: Store, parts: list[ListedPart], said: Description) -> bool:
    """Return whether a sample of groups is padded. Known layouts never are, unless a script wrote them."""
    sample = [part for part in parts[:: len(parts) // _SAMPLED_GROUPS + 1] if part.name and part.arrays]
    are_equally_long = len(sample) > 1 and len({part.arrays[0].spec.shape for part in sample}) == 1
    return are_equally_long and any(part.padding for part in _unpadded(store, sample, said))


def _unpadded(store: Store, parts: list[ListedPart], said: Description) -> list[ListedPart]:
    """Return the parts, with the arrays of groups cut short where they are padded."""

    def cut(part: ListedPart) -> ListedPart:
        fields = fields_of(part)
        kept, verdict = without_tail(store, fields, said.roles, said.answers.get("padding"))
        is_whole = kept is fields and isinstance(verdict, Fact)
        return part if is_whole else part._replace(arrays=tuple(kept.values()), padding=verdict)

    if store.is_remote:
        store.prefetch([run for part in parts if part.name and (run := last_step(fields_of(part)))])
    return [cut(part) if part.name else part for part in parts]


def _with_padding_of_groups(source: Source, parts: list[ListedPart]) -> Source:
    found = [(part.name, part.padding) for part in parts if part.padding]
    if not found:
        return source
    name, verdict = max(found, key=lambda pair: isinstance(pair[1], Question))
    if isinstance(verdict, Question):
        verdict = verdict._replace(doubt=f"in {name}, {verdict.doubt}")
    elif verdict.because:
        verdict = verdict._replace(because=f"in {some(dict(found), 2)}, the last rows were never filled")
    return source._replace(guess=source.guess.with_facts({"padding": verdict}))


def _batches(parts: list[Part]) -> list[list[Part]]:
    most = TUNING.listed_parts
    weights = itertools.accumulate(max(1.0, most * part.cost / _BYTES_AT_ONCE) for part in parts)
    numbered = zip(weights, parts, strict=True)
    return [
        [part for _, part in run]
        for _, run in itertools.groupby(numbered, lambda pair: (pair[0] - 1) // most)
    ]


@functools.lru_cache(maxsize=256)
def _shared(names: tuple[str, ...]) -> tuple[str, ...]:
    """Return one tuple for all episodes with the same fields, to save memory."""
    return names


def _count_steps(store: Store, layout: Layout, rule: str | None, given: GivenRoles, part: ListedPart) -> int:
    """Count a part's steps by its actions, rewards and flags, since observations may have a row more."""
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
    stepping = [i for i in stepped if role_of(names[i], given) in ("action", "reward", "flag")]
    # A start pose, a goal or a point cloud may lie beside the steps, and has no say in their number.
    return stepping, [i for i in stepped if likely_role(names[i], given) in CORE_ROLES] or stepped


def fields_of(part: ListedPart) -> Mapping[str, Array]:
    return dict(zip(part.fields, part.arrays, strict=True))


def closed(store: Store, part: ListedPart, marked: Ints) -> ListedPart:
    """Return the part with its episodes, from the ends that its rule marks."""
    rule = part.rule or "none"
    ends, finished = close_episodes(marked, rule, part.steps)
    numbers = owners_numbers(store, fields_of(part), rule, ends)
    return part._replace(ends=ends, unfinished=() if finished else (part.steps,), numbers=numbers)


def _split_long_parts(listings: list[StoreListing], job: Job) -> None:
    long = [(s, i) for s in listings for i, part in enumerate(s.parts) if part.rule and part.ends is None]
    pieces = [
        (n, start)
        for n, (s, i) in enumerate(long)
        for start in range(0, s.parts[i].steps, TUNING.marked_steps)
    ]

    @functools.lru_cache(maxsize=8)
    def store_of(path: Location, kind: str) -> Store:
        return open_store(path, kind)

    def find(piece: int) -> Ints:
        number, start = pieces[piece]
        found, index = long[number]
        part, store = found.parts[index], store_of(found.source.location, found.source.kind)
        rows = range(start, min(start + TUNING.marked_steps, part.steps))
        return marked_ends(
            store, fields_of(part), part.rule or "none", part.steps, rows, found.source.said.roles
        )

    marks = collections.defaultdict(list)
    results = (
        job.map("", np.ones(len(pieces), np.int64), find, bytes_each=8 * TUNING.marked_steps)
        if pieces
        else []
    )
    for (number, _), result in zip(pieces, results, strict=True):
        marks[number].append(result)
    for number, (found, index) in enumerate(long):
        store = store_of(found.source.location, found.source.kind)
        found.parts[index] = closed(store, found.parts[index], np.concatenate(marks[number]))


def _in_order(files: Iterable[Location]) -> tuple[Location, ...]:
    return tuple(sorted(set(files), key=str))


def without_linked(listings: list[StoreListing], named: set[Location]) -> list[StoreListing]:
    """Leave out the files that others link to, such as a virtual dataset's sources, or they count twice."""
    linked = {path.resolved() for found in listings for path in found.source.linked_files}
    if not linked:
        return listings
    passed = {s.source.location for s in listings if s.source.location.resolved() in linked} - named
    if len(passed) == len(listings):
        return listings
    if passed:
        log.warning("%s: read only through the file that links there", some(sorted(passed, key=str)))
    return [found for found in listings if found.source.location not in passed]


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
