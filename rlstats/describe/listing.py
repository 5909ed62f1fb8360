"""Open every store of a dataset and list its parts. Workers share this, since it can outlast the scan."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import itertools
import threading
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from rlstats.aliases import Ints
from rlstats.datasets.dataset import Part, Source
from rlstats.datasets.description import Description, Guess, Question
from rlstats.datasets.provenance import Record, read_record
from rlstats.datasets.views import ViewStore
from rlstats.describe import layouts, listing_cache
from rlstats.describe.boundaries import marked_ends
from rlstats.describe.conventions import is_named_as_an_episode
from rlstats.describe.episode_ends import guess_flat
from rlstats.describe.layouts.episode_axis import FOLDED, guess_axis
from rlstats.describe.layouts.named import FLAT, PLAIN
from rlstats.describe.layouts.step_files import STEP_FILES
from rlstats.describe.like_files import Decision, Models, decided
from rlstats.describe.markers import is_column
from rlstats.describe.padding import without_tail
from rlstats.describe.parts import (
    ListedPart,
    as_table,
    closed,
    fields_of,
    list_parts,
    split_parts,
    that_may_differ,
)
from rlstats.describe.saved import descriptions_beside, naming_the_description
from rlstats.errors import RlstatsError, io_errors, log, some
from rlstats.files.fingerprints import Fingerprint, fingerprint
from rlstats.files.location import Location
from rlstats.files.threads import thread_map, threads_for
from rlstats.parallel.job import Job
from rlstats.storage.base import Array, Store
from rlstats.storage.discovery import candidates, kind_of
from rlstats.storage.registry import ONE_FILE_KINDS, known_formats, open_store
from rlstats.storage.shards import refuse_loose_shards
from rlstats.tuning import TUNING

_BYTES_AT_ONCE = 64 << 20
_FILES_FOR_A_PROCESS = 200


class ListingOptions(NamedTuple):
    said: Description
    fallback: Description = Description()
    """Answers for whatever neither the command nor the dataset's own description states."""
    fingerprints: bool = True
    renews: bool = False
    """Whether its description is being written anew, and so need not fit any more."""


class Candidate(NamedTuple):
    location: Location
    argument: int
    was_named: bool
    saved: Description = Description()
    """The description that lies beside it, or beside a folder above."""


class StoreListing(NamedTuple):
    source: Source
    parts: Sequence[ListedPart]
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
    subject = [str(one.absolute()) for one in datasets], options._replace(renews=False)
    kept = job.team.on_root(lambda: listing_cache.recall(subject, listed))
    fresh = [number for number in range(len(listed)) if number not in kept.listings]
    threads = job.workers if len(fresh) < 2 * _FILES_FOR_A_PROCESS else 1
    work = functools.partial(_outline, options, threads, {} if len(fresh) > 1 else None)
    made = job.map_in_processes(work, [listed[number] for number in fresh], _FILES_FOR_A_PROCESS)
    outlines = kept.listings | dict(zip(fresh, made, strict=True))
    with_data = {outline.source.argument for outline in outlines.values() if outline}
    for argument, named in enumerate(datasets):
        if argument not in with_data:
            raise RlstatsError(
                f"{named} holds no {known_formats()} data, and so no episodes. Check the path."
            )
    found = {number: outline for number in range(len(listed)) if (outline := outlines[number])}
    if pattern := _shared_pattern(list(found.values())):
        shared = Description({"episode_pattern": pattern}).over(options.fallback)
        return survey(datasets, options._replace(fallback=shared), job)
    listings = _list_large_stores(list(found.values()), job)
    outlines |= zip(found, listings, strict=True)
    if job.team.is_root:
        listing_cache.keep(subject, listed, kept, outlines)
    listings = without_linked(listings, set(datasets))
    if strays := [f"{name} of {one.source.location}" for one in listings for name in one.source.strays]:
        log.warning("%s: not named like an episode, and so not read as one", some(strays, 3))
    _split_long_parts(listings, job)
    return [_with_linked_fingerprint(_with_padding_of_groups(listing)) for listing in listings]


def _shared_pattern(outlines: Sequence[StoreListing]) -> str | None:
    """Return the pattern that the files show together. A file with a single episode cannot show it alone."""
    guesses = [outline.source.guess for outline in outlines]
    unpatterned = [guess for guess in guesses if not guess.pattern]
    is_stated = any(outline.source.said.layout for outline in outlines)
    if is_stated or not unpatterned or any(guess.layout not in layouts.GENERIC for guess in unpatterned):
        return None
    patterns: set[str | None] = {guess.pattern for guess in guesses if guess.pattern}
    if not patterns and len({outline.parts[0].fields for outline in outlines}) > 1:
        patterns = {guess.lone_pattern for guess in guesses}
    return patterns.pop() if len(patterns) == 1 else None


def _outline(
    options: ListingOptions, threads: int, models: Models | None, candidate: Candidate
) -> StoreListing | None:
    path, argument, was_named, saved = candidate
    kind = kind_of(path, required=was_named)
    if kind is None:
        return None
    with (
        naming_the_description(options.said.over(saved), path),
        io_errors(f"read {path}"),
        contextlib.closing(open_store(path, kind)) as store,
    ):
        try:
            mark = fingerprint(store.files(), path) if options.fingerprints else None
            record = read_record(store)
            said = options.said.over(saved).over(record.description).over(options.fallback)
            if _was_normalized_as_stored(store, record):
                said = said.over(Description({"layout": PLAIN.name}))
            decide = functools.partial(_decide, threads, said)
            if models is not None and path.is_local and kind in ONE_FILE_KINDS:
                context = kind, repr(said.answers), is_named_as_an_episode(path.name)
                guess, strays, parts, later = decided(models, store, context, decide)
            else:
                guess, strays, parts, later = decide(store)
            remarks = tuple(layouts.named(guess.layout, guess.pattern).remarks(store))
            linked = _in_order(store.linked_files)
        finally:
            path.raise_transfer_failure()
    found = (mark, linked, strays, guess, said, frozenset(record.fields), remarks)
    return StoreListing(Source(path, argument, kind, store.format, guess.layout, *found), parts, later)


def _decide(threads: int, said: Description, store: Store) -> Decision:
    guess = layouts.detect(store, said)
    layout = layouts.named(guess.layout, guess.pattern)
    strays = tuple(layout.strays(store))
    if table := as_table(store, layout, said, threads):
        return Decision(guess, strays, table, [])
    parts = layout.parts(store)
    if store.is_remote and store.location.stat():
        store.location.open().expect_episodes(len(parts))
    if len(_batches(parts)) > 1:
        return Decision(guess, strays, [], parts)
    listed = list_parts(store, layout, parts)
    if len(listed) == 1 and not listed[0].name:
        guess, listed[0], store = _by_values(store, listed[0], guess, said)
    return Decision(guess, strays, split_parts(store, guess, said, listed), [])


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
    if is_generic or padding or guess.layout == "act" or _has_unlisted_rows(store, fields):
        kept, verdict = without_tail(store, fields, said.roles, padding)
        guess = guess.with_facts({"padding": verdict})
        if kept is not fields:
            own, fields = store, kept
            store, part = ViewStore(lambda _: own, 0), part._replace(arrays=tuple(kept.values()))
    is_open = isinstance(guess.facts.get("layout"), Question)
    if is_generic and not (said.episode_ends or is_open) and said.layout != PLAIN.name:
        found = guess_flat(store, fields, said.roles, guess.layout)
        guess = found._replace(
            layout=said.layout or found.layout, lone_pattern=guess.lone_pattern
        ).with_facts(guess.facts)
    return guess, part, store


def _has_unlisted_rows(store: Store, fields: Mapping[str, Array]) -> bool:
    """Return whether a replay buffer has rows after its last episode, as when its writer was interrupted."""
    ends, actions = fields.get("meta/episode_ends"), fields.get("action")
    if not (ends and actions and is_column(ends.spec) and actions.spec.shape):
        return False
    return bool(store.read_whole(ends).max(initial=0) < actions.spec.shape[0])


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
        assert isinstance(earlier, list)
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
            listed = list_parts(store, layouts.named(source.layout, source.guess.pattern), parts)
            return split_parts(store, source.guess, source.said, listed), store.linked_files
        finally:
            source.location.raise_transfer_failure()


def _with_padding_of_groups(listing: StoreListing) -> StoreListing:
    source, parts, _ = listing
    found = [(part.name, part.padding) for part in that_may_differ(parts) if part.padding]
    if not found:
        return listing
    name, verdict = max(found, key=lambda pair: isinstance(pair[1], Question))
    if isinstance(verdict, Question):
        verdict = verdict._replace(doubt=f"in {name}, {verdict.doubt}")
    elif verdict.because:
        verdict = verdict._replace(because=f"in {some(dict(found), 2)}, the last rows were never filled")
    return listing._replace(source=source._replace(guess=source.guess.with_facts({"padding": verdict})))


def _batches(parts: list[Part]) -> list[list[Part]]:
    most = TUNING.listed_parts
    weights = itertools.accumulate(max(1.0, most * part.cost / _BYTES_AT_ONCE) for part in parts)
    numbered = zip(weights, parts, strict=True)
    return [
        [part for _, part in run]
        for _, run in itertools.groupby(numbered, lambda pair: (pair[0] - 1) // most)
    ]


def _split_long_parts(listings: list[StoreListing], job: Job) -> None:
    long = [
        (found, index, part)
        for found in listings
        for index, part in enumerate(that_may_differ(found.parts))
        if part.rule and part.ends is None
    ]
    pieces = [
        (n, start) for n, own in enumerate(long) for start in range(0, own[2].steps, TUNING.marked_steps)
    ]
    store_of = functools.lru_cache(8)(
        lambda n: open_store(long[n][0].source.location, long[n][0].source.kind)
    )

    def find(piece: int) -> Ints:
        number, start = pieces[piece]
        found, _, part = long[number]
        rows, roles = range(part.steps)[start : start + TUNING.marked_steps], found.source.said.roles
        return marked_ends(store_of(number), fields_of(part), part.rule or "none", part.steps, rows, roles)

    costs = np.ones(len(pieces), np.int64)
    marks = iter(job.map("", costs, find, bytes_each=8 * TUNING.marked_steps) if pieces else [])
    for number, (found, index, part) in enumerate(long):
        assert isinstance(found.parts, list)
        own = [next(marks) for _ in range(0, part.steps, TUNING.marked_steps)]
        found.parts[index] = closed(store_of(number), part, np.concatenate(own))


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


def _with_linked_fingerprint(listing: StoreListing) -> StoreListing:
    source = listing.source
    if not source.linked_files or not source.fingerprint:
        return listing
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
    return listing._replace(source=source._replace(fingerprint=both))
