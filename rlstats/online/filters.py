"""Observation filters in the manner of RLlib's: workers filter and buffer, a learner gathers the buffers."""

from __future__ import annotations

import copy
import threading
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from rlstats.aliases import PathLike
from rlstats.errors import RlstatsError, UsageError, suggest
from rlstats.formats.stats import Stats
from rlstats.online.running import RunningStats, ShapeLike

_NAMES = ("MeanStdFilter", "ConcurrentMeanStdFilter", "NoFilter")


class ObservationFilter:
    """clip((x - mean) / (std + 1e-8)) with the sample std, updated before it is applied. Safe under threads.

    `parts` override those of the preset `rllib`. A column that has not varied yet has divisor 1, where RLlib
    multiplies by 1e8; `constant="formula"` brings that back.

    ```pycon
    >>> observe = ObservationFilter(())
    >>> [round(float(observe(x)), 3) for x in (1.0, 2.0, 3.0)]
    [0.0, 0.707, 1.0]

    ```
    """

    def __init__(
        self,
        shape: ShapeLike,
        demean: bool = True,
        destd: bool = True,
        clip: float | None = 10.0,
        **parts: Any,
    ) -> None:
        self.lock = threading.RLock()
        """Held during every call."""
        formula: dict[str, Any] = {"center": demean, "scale": destd, "clip": clip, "constant": "unit"}
        self.stats = RunningStats(shape, preset="rllib", **formula | parts)
        """All samples that were seen, here or through `apply_changes`."""
        self.buffer = RunningStats(shape)
        """The samples that were seen here, and have not been passed on."""

    @staticmethod
    def from_name(name: str, shape: ShapeLike) -> ObservationFilter:
        """Return what RLlib's `get_filter` would, without a clip. Every filter here is safe under threads."""
        if name not in _NAMES:
            raise UsageError(f"there is no filter {name!r}. {suggest(str(name), _NAMES)}")
        return PassThrough(shape) if name == "NoFilter" else ObservationFilter(shape, clip=None)

    @classmethod
    def from_stats(
        cls, stats: Stats | PathLike, key: str, *, count: int | None = None, **options: Any
    ) -> Self:
        """Carry on from a field of a fit, with an empty buffer. `count` is as for `RunningStats`."""
        start = RunningStats.from_stats(stats, key, count=count)
        observe = cls(start.shape, **options)
        observe.stats.load_state_dict(start.state_dict())
        return observe

    def __repr__(self) -> str:
        return f"ObservationFilter(shape={self.stats.shape}, count={self.stats.count})"

    def __call__(self, values: ArrayLike, update: bool = True) -> NDArray[Any]:
        with self.lock:
            if update:
                self.stats.update(values)
                self.buffer.update(values)
            return self.stats.normalize(values)

    def apply_changes(self, other: ObservationFilter, with_buffer: bool = False) -> None:
        """Move the buffer of `other` into these statistics, so that a second call adds nothing.

        `with_buffer` also keeps it in this filter's buffer, to be passed further on.
        """
        self._check_peer(other)
        if other is self:
            raise UsageError("a filter already counts its own changes. Pass another filter.")
        # One lock at a time, so that two threads working opposite ways cannot wait on each other.
        with other.lock:
            changes = other.buffer
            other.clear_buffer()
        with self.lock:
            self.stats.merge(changes)
            if with_buffer:
                self.buffer.merge(changes)

    def sync(self, other: ObservationFilter) -> None:
        """Take over the statistics and settings of `other`. The buffer starts afresh."""
        self._check_peer(other)
        with other.lock:
            stats = other.stats.copy()
        with self.lock:
            self.stats = stats
            self.clear_buffer()

    def clear_buffer(self) -> None:
        with self.lock:
            self.buffer = RunningStats(self.stats.shape)

    def copy(self) -> Self:
        return copy.copy(self)

    def __getstate__(self) -> dict[str, RunningStats]:
        with self.lock:
            return {"stats": self.stats.copy(), "buffer": self.buffer.copy()}

    def __setstate__(self, state: dict[str, RunningStats]) -> None:
        self.lock, self.stats, self.buffer = threading.RLock(), state["stats"], state["buffer"]

    def _check_peer(self, other: ObservationFilter) -> None:
        if type(other) is not type(self) or other.stats.shape != self.stats.shape:
            raise RlstatsError(f"{other!r} does not go with {self!r}. Build both filters alike.")


class PassThrough(ObservationFilter):
    """A filter that returns its input and counts nothing."""

    def __repr__(self) -> str:
        return "NoFilter()"

    def __call__(self, values: ArrayLike, update: bool = True) -> NDArray[Any]:
        return np.asarray(values)
