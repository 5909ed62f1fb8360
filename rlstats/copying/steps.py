"""Take the writers through their steps, and record which items of work are safely on the disk.

The items are numbered and do not depend on who does them, so any number of workers can resume a run.
"""

from __future__ import annotations

import collections
import contextlib
import hashlib
import json
import math
import os
import time
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from rlstats import __version__
from rlstats.copying.metadata import MirrorPlan
from rlstats.datasets.dataset import Dataset
from rlstats.errors import RlstatsError, log
from rlstats.files.buffers import borrow
from rlstats.files.staging import Stage, flush_path, remove
from rlstats.files.writes import COPY_BYTES, Copy, Unflushed, copy_bytes, opened, write_at, write_whole
from rlstats.parallel.job import Job, staged_together
from rlstats.storage.guard import GuardedOutput
from rlstats.storage.writer import Output, Units, Writer
from rlstats.tuning import TUNING

CHECKPOINT_SECONDS = 1.0
_MOST_LOSSES = 20
Results = dict[str, dict[int, Any]]


def refuse_losses(found: Iterable[str], are_allowed: bool, remedy: str) -> None:
    if (losses := list(dict.fromkeys(found))) and not are_allowed:
        listed = "".join(f"\n  {loss}" for loss in losses[:_MOST_LOSSES])
        more = f"\n  and {len(losses) - _MOST_LOSSES:,} more" * (len(losses) > _MOST_LOSSES)
        raise RlstatsError(
            f"the copy cannot hold all of the input. {remedy}, or pass --allow-loss to leave these out:"
            f"{listed}{more}"
        )


@contextlib.contextmanager
def journaled(
    dataset: Dataset, guard: GuardedOutput, job: Job, resume: bool, plan: object, beside: Callable[[], object]
) -> Iterator[Journal]:
    """Give the journal of a staged output, and publish that if the input is still the same afterwards.

    A run is resumed only with an equal `plan`. `beside` gives the state of the input's other files.
    """
    marks = [source.fingerprint for source in dataset.sources if source.fingerprint]
    before = job.team.on_root(lambda: _digest(beside()))
    identity = {
        "input": _digest([[(mark.digest, mark.sampled and mark.dates) for mark in marks], before]),
        "statistics or options": _digest(plan),
        "version of rlstats": __version__,
    }
    keep_on = (BaseException,) if resume else (KeyboardInterrupt,)
    with staged_together(job, guard, resume=resume, keep_on=keep_on) as stage:
        try:
            yield (journal := Journal(stage, identity, job))
        except KeyboardInterrupt:
            log.info("the work so far is in %s; pass --resume to carry on", stage.folder)
            raise
        except RlstatsError:
            if job.team.size == 1:
                dataset.verify_unchanged(job)  # If a file changed, that is the cause worth telling.
            raise
        dataset.verify_unchanged(job)
        if job.team.on_root(lambda: _digest(beside())) != before:
            raise RlstatsError(f"a file beside {dataset.name} changed while it was being copied. Run again.")
        job.team.on_root(journal.close)


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, default=str).encode()).hexdigest()


class Journal:
    """Each process appends to a file of its own, and only once the files that an entry speaks of are flushed.

    `identity` holds digests of what must be the same for a run to be resumed.
    """

    def __init__(self, stage: Stage, identity: dict[str, str], job: Job) -> None:
        self.stage, self.job = stage, job
        self._plan = stage.scratch / "plan.json"
        self._file, self._size = stage.scratch / f"done-{os.urandom(8).hex()}", 0
        self._pending: list[tuple[str, int, Any]] = []
        self._due = time.monotonic() + CHECKPOINT_SECONDS
        self.unflushed = Unflushed()
        self._done: Results = job.team.on_root(lambda: self._begin(identity))
        self.is_resumed = bool(self._done)

    def _begin(self, identity: dict[str, str]) -> Results:
        done = self._read(identity)
        if done is not None:
            log.info("resuming: %s items of work are done", f"{sum(map(len, done.values())):,}")
            return done
        self._plan.unlink(missing_ok=True)
        for folder in (self.stage.scratch, self.stage.output.parent):
            remove(folder)
            folder.mkdir()
        write_whole(self._plan, json.dumps(identity).encode(), self.unflushed)
        self.unflushed.flush(self.stage.folder)
        return {}

    def _read(self, identity: dict[str, str]) -> Results | None:
        """Return the results of an earlier run by step and item, or None if there is nothing to build on."""
        try:
            earlier = {**json.loads(self._plan.read_bytes())}
        except (FileNotFoundError, ValueError, TypeError):
            return None
        if changed := [name for name, digest in identity.items() if earlier.get(name) != digest]:
            raise RlstatsError(
                f"cannot resume {self.stage.target}: the {' and the '.join(changed)} changed since the run "
                "that was interrupted. Repeat that run exactly, or leave out --resume to start again."
            )
        done: Results = {}
        lines = (
            line for file in self.stage.scratch.glob("done-*") for line in file.read_bytes().splitlines()
        )
        # A line that a kill has cut short fails its checksum.
        for entries, files in (json.loads(line[9:]) for line in lines if line[:8] == _checksum(line[9:])):
            # Clusters purge old files from their scratch disks, and a lost chunk would read as zeros.
            if not all(os.path.exists(f"{self.stage.folder}{file}") for file in files):
                log.warning("some of the work in %s has been deleted; starting again", self.stage.folder)
                return None
            for step, item, result in entries:
                done.setdefault(step, {})[item] = result
        return done

    def run(
        self, step: str, phase: str, costs: Sequence[int], work: Callable[[int], Any], **how: Any
    ) -> list[Any]:
        """Like `Job.map`, but only for the items that are not done yet. The results must be JSON values."""
        results = self._done.get(step, {})
        left = [item for item in range(len(costs)) if item not in results]
        own: dict[int, Any] = {}

        def do(number: int) -> None:
            item = left[number]
            own[item] = work(item)
            self._pending.append((step, item, own[item]))

        if left:
            sizes = np.array([costs[item] for item in left], np.int64)
            try:
                self.job.run(phase, sizes, do, tick=self._tick, **how)
            except BaseException:
                with contextlib.suppress(OSError):
                    self._checkpoint()
                raise
            # The next step must not begin anywhere before this one is on the disk.
            self._checkpoint()
            for part in self.job.team.all_gather(own):
                results |= part
        return [results[item] for item in range(len(costs))]

    def _tick(self) -> None:
        if time.monotonic() >= self._due:
            self._checkpoint()

    def _checkpoint(self) -> None:
        count, began = len(self._pending), time.monotonic()
        if self._size < 0 or not count:
            return
        # A flush that fails does so once, and must not be taken for a success when it is tried again.
        size, self._size = self._size, -1
        files = [path[len(str(self.stage.folder)) :] for path in self.unflushed.flush(self.stage.folder)]
        line = json.dumps([self._pending[:count], files]).encode()
        with opened(self._file, Unflushed()) as descriptor:
            end = write_at(descriptor, size, _checksum(line) + b" " + line + b"\n")
            os.fsync(descriptor)
        del self._pending[:count]
        self._size = end
        self._due = time.monotonic() + max(CHECKPOINT_SECONDS, time.monotonic() - began)

    def was_begun(self, name: str) -> bool:
        """Leave a lasting sign that something has begun, and return whether an earlier run had left it."""
        sign = self.stage.scratch / f"begun-{name}"
        found = sign.exists()
        sign.touch()
        flush_path(self.stage.scratch)
        return found

    def close(self) -> None:
        """Make the work impossible to resume. Its entries are deleted next, and some alone would mislead."""
        self._plan.unlink()
        flush_path(self.stage.scratch)


def _checksum(content: bytes) -> bytes:
    return b"%08x" % zlib.crc32(content)


T = TypeVar("T")
_MOST_BATCH_BYTES, _BATCHES_WANTED = 64 << 20, 256
# What it costs to handle an array or a file at all, as so many bytes.
_OVERHEAD_BYTES = 32 << 10
# A smaller store costs more in the interpreter than in copying and arithmetic.
_TINY_BYTES = 256 << 10


class Outcome(NamedTuple):
    clipped: collections.Counter[str]
    """The number of clipped values by field."""
    notes: list[str]


class Steps:
    """Writes each source's copy. `outcome` begins with the notes of the plans, and grows as work is done."""

    def __init__(self, writers: Sequence[Writer], plan: MirrorPlan, journal: Journal) -> None:
        self._dataset, self._writers, self._mirror = plan.dataset, writers, plan
        self._journal = journal
        planned = [self._named(source, writer.notes) for source, writer in enumerate(writers)]
        self.outcome = Outcome(collections.Counter(), [note for notes in planned for note in notes])
        made = [sum([output.nbytes for output in writer.outputs]) for writer in writers]
        self._batch_bytes = min(
            max(sum(made) // _BATCHES_WANTED, TUNING.least_write_bytes), _MOST_BATCH_BYTES
        )
        self._weights = [max(n, w.disk_bytes, w.assembly_bytes) for n, w in zip(made, writers, strict=True)]
        self._memory = max((_memory(output) for writer in writers for output in writer.outputs), default=0)

    def run(self, other_files: Sequence[Copy]) -> None:
        weights, writers, most = self._weights, self._writers, TUNING.least_write_bytes
        # A small store is written in one go. Steps would each open and flush it again.
        small = [(source, max(n, _OVERHEAD_BYTES)) for source, n in enumerate(weights) if n <= most]
        is_tiny = sum(weights[source] for source, _ in small) < _TINY_BYTES * len(small)
        self._step("whole", "normalizing", grouped(small, most), self._write_whole, self._memory, is_tiny)

        large = [source for source, weight in enumerate(weights) if weight > most]
        copies = [*(copy for source in large for copy in writers[source].copies), *other_files]
        sizes = ((copy, max(copy.size, _OVERHEAD_BYTES)) for copy in copies)
        self._step("copy", "copying", grouped(sizes, COPY_BYTES), self._copy)

        batches = [batch for source in large for batch in self._batches(source, in_place=False)]
        self._step("early", "normalizing", batches, self._write, self._memory)
        counts = collections.Counter(source for (source, _, _), _ in batches)
        stores = [
            ((source, counts[source]), writers[source].assembly_bytes or _OVERHEAD_BYTES) for source in large
        ]
        phase = "assembling" if any(writers[source].assembly_bytes for source in large) else ""
        self._step("assemble", phase, stores, self._assemble, 2 * COPY_BYTES)

        if batches := [batch for source in large for batch in self._batches(source, in_place=True)]:
            ones, store = np.ones(len(large), np.int64), self._dataset.store
            places = self._journal.job.map("", ones, lambda i: writers[large[i]].locate(store(large[i])))
            for source, own in zip(large, places, strict=True):
                writers[source].places = own
            self._step("late", "normalizing", batches, self._write, self._memory)

    def _step(
        self,
        name: str,
        phase: str,
        weighed: Iterable[tuple[T, int]],
        work: Callable[[T], Any],
        memory: int = 0,
        holds_gil: bool = False,
    ) -> None:
        """Do the items, which come with their costs. `work` returns counts of clipped values, and notes."""
        items = list(weighed)
        costs, how = [cost for _, cost in items], {"bytes_each": memory, "holds_gil": holds_gil}
        for clipped, notes in self._journal.run(name, phase, costs, lambda i: work(items[i][0]), **how):
            self.outcome.clipped.update(clipped)
            self.outcome.notes.extend(notes)

    def _named(self, source: int, notes: Iterable[str]) -> list[str]:
        return [f"{self._dataset.sources[source].location}: {note}" for note in dict.fromkeys(notes)]

    def _write_whole(self, sources: list[int]) -> Outcome:
        outcome = Outcome(collections.Counter(), [])
        with borrow() as scratch:
            for source in sources:
                produce, edits = self._mirror.producer(source, scratch), self._mirror.edits(source)
                store, writer = self._dataset.store(source), self._writers[source]
                notes = writer.write_whole(store, produce, edits, self._journal.unflushed)
                outcome.clipped.update(produce.clipped)
                outcome.notes.extend(self._named(source, notes))
        return outcome

    def _copy(self, copies: list[Copy]) -> Outcome:
        for copy in copies:
            copy_bytes(copy, self._journal.unflushed)
        return Outcome(collections.Counter(), [])

    def _write(self, batch: tuple[int, int, list[Units]]) -> Outcome:
        source, number, units = batch
        with borrow() as scratch:
            produce = self._mirror.producer(source, scratch)
            self._writers[source].write(number, units, produce, self._journal.unflushed)
        return Outcome(produce.clipped, [])

    def _assemble(self, item: tuple[int, int]) -> Outcome:
        (source, batches), writer = item, self._writers[item[0]]
        if writer.edits_copies and self._journal.was_begun(str(source)):
            self._copy(writer.copies)  # A file whose assembly may have been cut short is in no known state.
        store, edits = self._dataset.store(source), self._mirror.edits(source)
        notes = writer.assemble(store, batches, edits, self._journal.unflushed)
        return Outcome(collections.Counter(), self._named(source, notes))

    def _batches(self, source: int, in_place: bool) -> Iterator[tuple[tuple[int, int, list[Units]], int]]:
        """Yield the source, the number and the units of each batch of one step, with its cost."""
        pieces: list[tuple[Units, int]] = []
        for index, output in enumerate(self._writers[source].outputs):
            if output.in_place == in_place and (count := output.units):
                each = output.nbytes / count
                step = max(1, int(self._batch_bytes // max(each, _OVERHEAD_BYTES / 8)))
                for units in (range(at, min(at + step, count)) for at in range(0, count, step)):
                    pieces.append(((index, units), max(int(each * len(units)), _OVERHEAD_BYTES)))
        for number, (group, cost) in enumerate(grouped(pieces, self._batch_bytes)):
            yield (source, number, group), cost


def grouped(weighed: Iterable[tuple[T, int]], most: int) -> Iterator[tuple[list[T], int]]:
    """Yield runs of items that weigh at most `most` together, or else are one item, with their weights."""
    group: list[T] = []
    held = 0
    for item, weight in weighed:
        if group and held + weight > most:
            yield group, held
            group, held = [], 0
        group.append(item)
        held += weight
    if group:
        yield group, held


def _memory(output: Output) -> int:
    """Return the bytes for one chunk as read, in float64, as written and as encoded, with room to spare."""
    chunk = output.storage.chunks or output.unit
    return 32 * max(math.prod(chunk), math.prod(output.array.like.spec.chunks or ()))
