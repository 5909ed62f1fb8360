"""The processes that share a job. This one is a team of one; `mpi.MpiTeam` has the same verbs."""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")


class Team:
    """Every rank must make the same calls in the same order, except for `poll`."""

    rank = 0
    size = 1

    @property
    def is_root(self) -> bool:
        return self.rank == 0

    def cores(self) -> int:
        """The cores that this process really has."""
        return min(len(own_cores()), _core_quota())

    def collect(self, value: T, while_waiting: Callable[[], None] | None = None) -> Iterator[T]:
        """On the root, each rank's value in turn; elsewhere nothing. Always exhaust it."""
        yield value

    def broadcast(self, value: T) -> T:
        """The root's value, on every rank, once all have arrived."""
        return value

    def all_gather(self, value: T) -> list[T]:
        return self.broadcast(list(self.collect(value)))

    def barrier(self) -> None:
        self.broadcast(None)

    def on_root(self, work: Callable[[], T]) -> T:
        """Do `work` on the root alone, and give its result to all."""
        result: T = self.broadcast(work() if self.is_root else None)  # type: ignore[assignment]
        return result

    def poll(self, phase: int = 0, done: int = 0) -> int:
        """Raise if another rank has failed. On the root, return what all ranks have `done` in this phase."""
        return done

    @contextlib.contextmanager
    def guard(self) -> Iterator[None]:
        """If any rank fails inside, stop them all and raise on each, before any clean-up outside runs."""
        yield


def own_cores() -> frozenset[int]:
    if hasattr(os, "sched_getaffinity"):
        return frozenset(os.sched_getaffinity(0))
    return frozenset(range(os.cpu_count() or 1))


def _core_quota() -> int:
    """A container may see every core of its host and be allowed a few."""
    with contextlib.suppress(OSError, ValueError):
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return max(1, math.ceil(int(quota) / int(period)))
    return 1 << 20
