"""Take the writers through their steps, as numbered items that depend on neither workers nor ranks."""

from __future__ import annotations

import collections
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from rlstats.copying.journal import Journal
from rlstats.copying.values import Producer
from rlstats.datasets.dataset import Dataset
from rlstats.files.scratch import Scratch, borrow
from rlstats.files.writes import COPY_BYTES, Copy, copy_bytes
from rlstats.parallel.job import Job
from rlstats.storage.writing.base import Edits, Output, Run, Writer
from rlstats.tuning import TUNING

T = TypeVar("T")
MAX_BATCH_BYTES, BATCHES_WANTED = 64 << 20, 256
# What it costs to handle an array or a file at all, as so many bytes.
_OVERHEAD_BYTES = 32 << 10
# A smaller store costs more in the interpreter than in copying and arithmetic.
_TINY_BYTES = 256 << 10


class Batch(NamedTuple):
    source: int
    number: int
    runs: list[Run]
    size: int


class Outcome(NamedTuple):
    clipped: collections.Counter[str]
    notes: list[str]


def write_all(
    dataset: Dataset,
    writers: Sequence[Writer],
    other_files: Sequence[Copy],
    producer: Callable[[int, Scratch], Producer],
    edits: Callable[[int], Edits],
    journal: Journal,
    job: Job,
) -> Outcome:
    made = [sum([output.nbytes for output in writer.outputs]) for writer in writers]
    size = min(max(sum(made) // BATCHES_WANTED, TUNING.least_write_bytes), MAX_BATCH_BYTES)
    # A store that is no more than a batch is written in one go. Steps would each open and flush it again.
    weights = [
        max(own, writer.needed, writer.assembly_bytes) for own, writer in zip(made, writers, strict=True)
    ]
    small = {source: weight for source, weight in enumerate(weights) if weight <= TUNING.least_write_bytes}
    large = {
        source: writers[source] for source, weight in enumerate(weights) if weight > TUNING.least_write_bytes
    }
    clipped, notes = _write_small(dataset, writers, small, producer, edits, journal)

    def write(step: str, batches: list[Batch]) -> None:
        def work(item: int) -> dict[str, int]:
            source, number, runs, _ = batches[item]
            with borrow() as scratch:
                produce = producer(source, scratch)
                writers[source].write(number, runs, produce, journal.unflushed)
            return +produce.clipped

        memory = max(
            (_memory(writers[b.source].outputs[run.output]) for b in batches for run in b.runs), default=0
        )
        for counts in journal.run(step, "normalizing", [b.size for b in batches], work, bytes_each=memory):
            clipped.update(counts)

    early, late = (
        [b for i, w in large.items() for b in _batches(i, w, when, size)] for when in (False, True)
    )
    spools, sources = collections.Counter(batch.source for batch in early), list(large)
    _copy(dataset, large, other_files, journal)
    write("early", early)
    if any(writer.edits_copies for writer in large.values()):
        journal.mark("assembling")

    def assemble(source: int) -> list[str]:
        return writers[source].assemble(
            dataset.store(source), spools[source], edits(source), journal.unflushed
        )

    told = journal.run(
        "assemble",
        "assembling" if any(writer.assembly_bytes for writer in large.values()) else "",
        [writer.assembly_bytes or _OVERHEAD_BYTES for writer in large.values()],
        lambda item: assemble(sources[item]),
        bytes_each=2 * COPY_BYTES,
    )
    notes.update(zip(sources, told, strict=True))
    if late:
        places = job.map(
            "", np.ones(len(large), np.int64), lambda i: large[sources[i]].locate(dataset.store(sources[i]))
        )
        for writer, own in zip(large.values(), places, strict=True):
            writer.places = own
        write("late", late)
    return Outcome(clipped, notes_of(dataset, writers, notes))


def notes_of(
    dataset: Dataset, writers: Sequence[Writer], later: Mapping[int, list[str]] | None = None
) -> list[str]:
    """Return the notes of each writer's plan, and its `later` ones, each with the name of its source."""
    return [
        f"{dataset.sources[number].location}: {note}"
        for number, writer in enumerate(writers)
        for note in dict.fromkeys([*writer.notes, *(later[number] if later else ())])
    ]


def _write_small(
    dataset: Dataset,
    writers: Sequence[Writer],
    weights: Mapping[int, int],
    producer: Callable[[int, Scratch], Producer],
    edits: Callable[[int], Edits],
    journal: Journal,
) -> tuple[collections.Counter[str], dict[int, list[str]]]:
    """The sources in `weights`. Returns how many values were clipped, and the notes on each."""
    groups = list(
        _grouped(
            ((source, max(weight, _OVERHEAD_BYTES)) for source, weight in weights.items()),
            TUNING.least_write_bytes,
        )
    )

    def work(item: int) -> tuple[dict[str, int], list[list[str]]]:
        counts, told = collections.Counter[str](), []
        with borrow() as scratch:
            for source in groups[item]:
                store, produce = dataset.store(source), producer(source, scratch)
                told.append(writers[source].write_whole(store, produce, edits(source), journal.unflushed))
                counts.update(produce.clipped)
        return +counts, told

    results = journal.run(
        "whole",
        "normalizing",
        [sum(weights[source] for source in group) for group in groups],
        work,
        bytes_each=max(
            (_memory(output) for source in weights for output in writers[source].outputs), default=0
        ),
        holds_gil=sum(weights.values()) < _TINY_BYTES * len(weights),
    )
    clipped, notes = collections.Counter[str](), dict[int, list[str]]()
    for group, (counts, told) in zip(groups, results, strict=True):
        clipped.update(counts)
        notes.update(zip(group, told, strict=True))
    return clipped, notes


def _copy(
    dataset: Dataset, writers: Mapping[int, Writer], other_files: Sequence[Copy], journal: Journal
) -> None:
    owners = [*((source, writer.copies) for source, writer in writers.items()), (-1, other_files)]
    items = [
        (source, group)
        for source, copies in owners
        for group in _grouped(((copy, max(copy.size, _OVERHEAD_BYTES)) for copy in copies), COPY_BYTES)
    ]

    def work(item: int) -> None:
        source, copies = items[item]
        for copy in copies:
            if source < 0:
                copy_bytes(copy, journal.unflushed)
            else:
                writers[source].copy(dataset.store(source), copy, journal.unflushed)

    # A file whose assembly may have been cut short is in no known state.
    assembled, begun = journal.done.get("assemble", {}), journal.is_marked("assembling")
    spoilt = {
        source
        for i, (source, writer) in enumerate(writers.items())
        if begun and writer.edits_copies and i not in assembled
    }
    again = {item for item, (source, _) in enumerate(items) if source in spoilt}
    costs = [sum(copy.size for copy in copies) for _, copies in items]
    journal.run("copy", "copying" if sum(costs) else "", costs, work, again=again)


def _batches(source: int, writer: Writer, late: bool, size: int) -> Iterator[Batch]:
    def runs() -> Iterator[tuple[tuple[Run, int], int]]:
        for index, output in enumerate(writer.outputs):
            if output.late == late and (count := output.units):
                each = output.nbytes / count
                step = max(1, int(size // max(each, _OVERHEAD_BYTES / 8)))
                for start in range(0, count, step):
                    units = range(start, min(start + step, count))
                    cost = int(each * len(units))
                    yield (Run(index, units), cost), max(cost, _OVERHEAD_BYTES)

    for number, group in enumerate(_grouped(runs(), size)):
        yield Batch(source, number, [run for run, _ in group], sum(cost for _, cost in group))


def _grouped(weighed: Iterable[tuple[T, int]], most: int) -> Iterator[list[T]]:
    group: list[T] = []
    held = 0
    for item, weight in weighed:
        if group and held + weight > most:
            yield group
            group, held = [], 0
        group.append(item)
        held += weight
    if group:
        yield group


def _memory(output: Output) -> int:
    """A chunk as read, in float64, as written and as encoded, with room to spare."""
    chunk = getattr(output.recipe, "chunks", None) or output.unit
    return 32 * max(math.prod(chunk), math.prod(output.array.like.spec.chunks or ()))
