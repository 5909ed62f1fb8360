"""Which items of work are safely on the disk, so that a killed run can go on with any number of ranks."""

from __future__ import annotations

import contextlib
import json
import os
import time
import zlib
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from rlstats.errors import RlstatsError, log
from rlstats.files.staging import Stage, flush_one, remove
from rlstats.files.writes import Unflushed, opened, write_at, write_whole
from rlstats.parallel.job import Job

CHECKPOINT_SECONDS = 1.0
Results = dict[str, dict[int, Any]]


class Journal:
    """Each rank appends to a file of its own, and only once the files that an entry speaks of are flushed."""

    def __init__(self, stage: Stage, identity: dict[str, str], job: Job) -> None:
        self._stage, self._job = stage, job
        self._plan = stage.scratch / "plan.json"
        self._file, self._size = stage.scratch / f"done-{os.urandom(8).hex()}", 0
        self._pending: list[tuple[str, int, Any]] = []
        self._due = time.monotonic() + CHECKPOINT_SECONDS
        self.unflushed = Unflushed()
        self.done: Results = job.team.on_root(lambda: self._begin(identity))

    def _begin(self, identity: dict[str, str]) -> Results:
        done = self._read(identity)
        if done is not None:
            log.info("resuming: %s items of work are done", f"{sum(map(len, done.values())):,}")
            return done
        self._plan.unlink(missing_ok=True)
        for folder in (self._stage.scratch, self._stage.output.parent):
            remove(folder)
            folder.mkdir()
        write_whole(self._plan, json.dumps(identity).encode(), self.unflushed)
        self.unflushed.flush(self._stage.folder)
        return {}

    def _read(self, identity: dict[str, str]) -> Results | None:
        """None if there is nothing to build on."""
        try:
            earlier = {**json.loads(self._plan.read_bytes())}
        except (FileNotFoundError, ValueError, TypeError):
            return None
        if changed := [name for name, digest in identity.items() if earlier.get(name) != digest]:
            raise RlstatsError(
                f"cannot resume {self._stage.target}: the {' and the '.join(changed)} changed since the run "
                "that was interrupted. Repeat that run exactly, or leave out --resume to start again."
            )
        done: Results = {}
        lines = (
            line for path in self._stage.scratch.glob("done-*") for line in path.read_bytes().splitlines()
        )
        # A line that a kill has cut short fails its checksum.
        for entries, files in (json.loads(line[9:]) for line in lines if line[:8] == _checksum(line[9:])):
            # Clusters purge old files from their scratch disks, and a lost chunk would read as zeros.
            if not all(os.path.exists(f"{self._stage.folder}{file}") for file in files):
                log.warning("some of the work in %s has been deleted; starting again", self._stage.folder)
                return None
            for step, item, result in entries:
                done.setdefault(step, {})[item] = result
        return done

    def run(
        self,
        step: str,
        phase: str,
        costs: Sequence[int],
        work: Callable[[int], Any],
        *,
        bytes_each: int = 0,
        again: Collection[int] = (),
        holds_gil: bool = False,
    ) -> list[Any]:
        """Do the items that are not done, and those to be done `again`. Returns all results, as JSON."""
        results = {item: result for item, result in self.done.get(step, {}).items() if item not in again}
        left = [item for item in range(len(costs)) if item not in results]
        own: dict[int, Any] = {}

        def do(number: int) -> None:
            item = left[number]
            own[item] = work(item)
            self._pending.append((step, item, own[item]))

        if left:
            sizes = np.array([costs[item] for item in left], np.int64)
            try:
                self._job.run(phase, sizes, do, bytes_each=bytes_each, tick=self._tick, holds_gil=holds_gil)
            except BaseException:
                with contextlib.suppress(OSError):
                    self._checkpoint()
                raise
            # No rank may build on another's work before that is on the disk.
            self._checkpoint()
            for part in self._job.team.all_gather(own):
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
        files = [path[len(str(self._stage.folder)) :] for path in self.unflushed.flush(self._stage.folder)]
        line = json.dumps([self._pending[:count], files]).encode()
        with opened(self._file, Unflushed()) as descriptor:
            end = write_at(descriptor, size, _checksum(line) + b" " + line + b"\n")
            os.fsync(descriptor)
        del self._pending[:count]
        self._size = end
        self._due = time.monotonic() + max(CHECKPOINT_SECONDS, time.monotonic() - began)

    def mark(self, name: str) -> None:
        """Leave a lasting sign that something has begun. Every rank must call this."""

        def write() -> None:
            (self._stage.scratch / name).touch()
            flush_one(self._stage.scratch)

        self._job.team.on_root(write)

    def is_marked(self, name: str) -> bool:
        return self._job.team.on_root((self._stage.scratch / name).exists)

    def close(self) -> None:
        """From here on the entries are deleted, and some of them without the rest would mislead."""
        if self._job.team.is_root:
            self._plan.unlink()
            flush_one(self._stage.scratch)


def _checksum(content: bytes) -> bytes:
    return b"%08x" % zlib.crc32(content)
