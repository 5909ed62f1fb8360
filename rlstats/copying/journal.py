"""Record which items of work are safely on the disk, so that a killed run can go on from there."""

from __future__ import annotations

import contextlib
import json
import os
import time
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rlstats.errors import RlstatsError, log
from rlstats.files.staging import Stage, flush_one, remove
from rlstats.files.writes import Unflushed, opened, write_at, write_whole
from rlstats.parallel.job import Job

CHECKPOINT_SECONDS = 1.0
Results = dict[str, dict[int, Any]]


class Journal:
    """Each process appends to a file of its own, and only once the files that an entry speaks of are flushed.

    `identity` holds digests of what must be the same for a run to be resumed.
    """

    def __init__(self, stage: Stage, identity: dict[str, str], job: Job) -> None:
        self._stage, self._job = stage, job
        self._plan = stage.scratch / "plan.json"
        self._file, self._size = stage.scratch / f"done-{os.urandom(8).hex()}", 0
        self._pending: list[tuple[str, int, Any]] = []
        self._due = time.monotonic() + CHECKPOINT_SECONDS
        self.unflushed = Unflushed()
        self._done: Results = job.team.on_root(lambda: self._begin(identity))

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
        """Return the results of an earlier run by step and item, or None if there is nothing to build on."""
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
            line for file in self._stage.scratch.glob("done-*") for line in file.read_bytes().splitlines()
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
                self._job.run(phase, sizes, do, tick=self._tick, **how)
            except BaseException:
                with contextlib.suppress(OSError):
                    self._checkpoint()
                raise
            # The next step must not begin anywhere before this one is on the disk.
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

    def was_begun(self, name: str) -> bool:
        """Leave a lasting sign that something has begun, and return whether an earlier run had left it."""
        sign = self._stage.scratch / f"begun-{name}"
        found = sign.exists()
        sign.touch()
        flush_one(self._stage.scratch)
        return found

    def close(self) -> None:
        """Make the work impossible to resume. Its entries are deleted next, and some alone would mislead."""
        self._plan.unlink()
        flush_one(self._stage.scratch)


def _checksum(content: bytes) -> bytes:
    return b"%08x" % zlib.crc32(content)
