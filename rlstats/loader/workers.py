"""Work inside torch's DataLoader, without importing torch.

A DataLoader tells its dataset neither which pass a worker is in, nor how many batches the loop has taken.
Workers agree on the first through a `Ledger`. The second is read from the DataLoader's own iterator.
"""

from __future__ import annotations

import contextlib
import fcntl
import inspect
import json
import os
import sys
import tempfile
import threading
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

from rlstats.files.writes import write_at

Position = tuple[int, int]
"""An epoch, and a batch of it."""
_MOST_TEAMS = 32


def torch_data() -> Any:
    """Return `torch.utils.data`, if the program has imported it."""
    module = sys.modules.get("torch.utils.data")
    return module if hasattr(module, "IterableDataset") else None


def calling_iterator() -> dict[str, Any] | None:
    """Return the live attributes of the DataLoader iterator among the callers, which outlast a `break`.

    Holding these does not keep the iterator, and with it the workers, alive.
    """
    data = torch_data()
    frame = inspect.currentframe() if data else None
    while frame:
        if frame.f_globals.get("__name__", "").startswith("torch"):
            caller = frame.f_locals.get("self")
            if isinstance(caller, data.dataloader._BaseDataLoaderIter):
                attributes: dict[str, Any] = vars(caller)
                return attributes
        frame = frame.f_back
    return None


def batches_taken(iterator: Mapping[str, Any]) -> int:
    """Return how many batches the loop has taken in the iterator's latest pass."""
    return int(iterator["_num_yielded"])


class SharedFile:
    """A nameless file that workers inherit, whether forked or spawned. `with` locks out everyone else."""

    def __init__(self, descriptor: int | None = None) -> None:
        if descriptor is None:
            descriptor, name = tempfile.mkstemp(prefix="rlstats-")
            os.unlink(name)
        self.descriptor = descriptor
        self._threads: dict[int, threading.Lock] = {}
        weakref.finalize(self, os.close, descriptor)

    def __enter__(self) -> None:
        # A lock for each process, since a fork may copy one that is held.
        self._threads.setdefault(os.getpid(), threading.Lock()).acquire()
        try:
            fcntl.lockf(self.descriptor, fcntl.LOCK_EX)
        except BaseException:
            self._threads[os.getpid()].release()
            raise

    def __exit__(self, *_: object) -> None:
        fcntl.lockf(self.descriptor, fcntl.LOCK_UN)
        self._threads[os.getpid()].release()

    def __reduce__(self) -> tuple[Any, ...]:
        from multiprocessing.reduction import DupFd

        return _inherited, (DupFd(self.descriptor),)


def _inherited(duplicate: Any) -> SharedFile:
    return SharedFile(duplicate.detach())


class Ledger:
    """Where the next pass starts, and where the latest pass of each team started.

    A team is the workers that one DataLoader iterator starts. Persistent workers make several passes.
    """

    def __init__(self, start: Position) -> None:
        self.owner, self._file = os.getpid(), SharedFile()
        self._write({"next": start, "latest": None, "teams": {}})

    def restart(self, start: Position) -> None:
        with self._record() as record:
            record.update(next=start, latest=None)

    def upcoming(self) -> Position:
        with self._record() as record:
            return tuple(record["next"])

    def latest(self) -> tuple[str, Position] | None:
        """Return the team and the start of the latest pass, if there was one since the last restart."""
        with self._record() as record:
            team = record["latest"]
            return team and (team, tuple(record["teams"][team]["start"]))

    def knows(self, team: str) -> bool:
        with self._record() as record:
            return team in record["teams"]

    def join(self, team: str, number: int, stated: Position | None = None) -> Position:
        """Return where a team's pass starts. The first worker to ask takes the upcoming position.

        A start that a worker has `stated` overrules that. If several do, the latest one holds.
        """
        with self._record() as record:
            teams, own = record["teams"], record["teams"].get(team)
            is_new = own is None or own["number"] < number
            if is_new or (stated and not (own["stated"] and tuple(own["start"]) >= stated)):
                start = stated or record["next"]
                teams.pop(team, None)
                teams[team] = own = {"number": number, "start": start, "stated": bool(stated)}
                recent = dict(list(teams.items())[-_MOST_TEAMS:])
                record.update(next=(start[0] + 1, 0), latest=team, teams=recent)
            return tuple(own["start"])

    @contextlib.contextmanager
    def _record(self) -> Iterator[dict[str, Any]]:
        with self._file:
            text = os.pread(self._file.descriptor, os.fstat(self._file.descriptor).st_size, 0)
            record = json.loads(text.partition(b"\n")[0])
            yield record
            self._write(record)

    def _write(self, record: dict[str, Any]) -> None:
        write_at(self._file.descriptor, 0, json.dumps(record).encode() + b"\n")


class WorkerPlace:
    """Where one worker is in its epochs. Its position is its next batch minus the worker's own number."""

    def __init__(self, ledger: Ledger, team: str) -> None:
        self._ledger, self._team, self._passes = ledger, team, 0
        self._wanted: Position | None = None
        self._position: Position | None = None
        self._first = 0

    def state(self) -> dict[str, int]:
        if self._position is None:
            self._position = self._ledger.join(self._team, self._passes + 1)
            self._first = self._position[1]
        return {"epoch": self._position[0], "batch": self._position[1], "first": self._first}

    def move(self, position: Position, first: int) -> None:
        """Go on from `position`, in a pass that started at the batch `first`."""
        self._ledger.join(self._team, self._passes + 1, (position[0], first))
        self._wanted, self._position, self._first = position, position, first

    def set_epoch(self, epoch: int) -> None:
        if epoch != self._ledger.join(self._team, self._passes + 1)[0]:
            self.move((epoch, 0), 0)

    def begin(self, worker: Any, batches: int) -> Iterator[Position]:
        """Start a pass at once, and return this worker's batches of it."""
        self._passes += 1
        epoch, self._first = self._ledger.join(self._team, self._passes)
        # A worker's saved state is of the pass before, if it had not yet made a batch of this one.
        start = self._wanted[1] if self._wanted and self._wanted[0] == epoch else self._first
        self._wanted, self._position = None, (epoch, start)

        def positions() -> Iterator[Position]:
            for number in range(start + worker.id, batches, worker.num_workers):
                self._position = epoch, number - worker.id + worker.num_workers
                yield epoch, number

        return positions()
