"""Exact running statistics, safe under threads and over MPI."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from rlstats.aliases import Floats, PathLike
from rlstats.errors import RlstatsError, UsageError
from rlstats.formats.stats import Stats, as_stats
from rlstats.online.tracker import Gather, ShapeLike, Tracker, distinct_states, not_finite, online_shape
from rlstats.stats.field import FieldStats
from rlstats.stats.moments import PARTS, Moments
from rlstats.stats.normalizer import Normalizer
from rlstats.stats.presets import DEFAULT_PRESET, build_normalizer


class RunningStats(Tracker):
    """Count, mean, variance, minimum and maximum of samples of one `shape`, in float64.

    `preset` and its parts choose what `normalize` does; they never touch the statistics.

    >>> running = RunningStats(2)
    >>> running.update([[1, 10], [3, 10]])
    >>> running.count, running.mean.tolist(), running.normalize([3, 10]).tolist()
    (2, [2.0, 10.0], [1.0, 0.0])
    """

    def __init__(self, shape: ShapeLike = (), *, preset: str = DEFAULT_PRESET, **parts: Any) -> None:
        super().__init__(shape, preset, parts)
        if self._formula.basis == "ewma":
            raise UsageError("the preset ewma needs moving statistics. Use EwmaStats.")
        # Each row is in exactly one of these, which is why no sync can count it twice.
        self._shared = Moments(self._width)  # Known to every rank.
        self._restored = Moments(self._width)  # Not yet synced when it was saved.
        self._fresh = Moments(self._width)  # Seen here since.
        self._held = Moments(self._width)  # Seen here, and invisible until a recompute.

    @classmethod
    def from_stats(
        cls,
        stats: Stats | PathLike,
        key: str,
        *,
        count: int | None = None,
        preset: str = DEFAULT_PRESET,
        **parts: Any,
    ) -> Self:
        """Carry on from a field of a fit. With `count`, the fit weighs as that many samples."""
        field = as_stats(stats)[key]
        running = cls(online_shape(field), preset=preset, **parts)
        running._shared = starting_moments(field, count)
        return running

    def __repr__(self) -> str:
        return f"RunningStats(shape={self.shape}, count={self.count})"

    @property
    def count(self) -> int:
        with self.lock:
            return round(float(self._visible().count.max()))

    @property
    def min(self) -> Floats:
        return self._read("min")

    @property
    def max(self) -> Floats:
        return self._read("max")

    def update(self, values: ArrayLike) -> None:
        """Add one sample, or samples along any leading axes. A bad batch is refused whole."""
        rows = self._rows(values)
        with self.lock:
            self._changed()
            _add(self._fresh, rows)

    def accumulate(self, values: ArrayLike) -> None:
        """Like `update`, but the statistics stay as they are until `recompute` or `sync`."""
        rows = self._rows(values)
        with self.lock:
            _add(self._held, rows)

    def recompute(self) -> None:
        """Let the accumulated samples take effect."""
        with self.lock:
            self._absorb(self._held)
            self._held = Moments(self._width)

    def merge(self, other: RunningStats) -> Self:
        """Add all that `other` has seen, in place, and return self. Between MPI ranks use `sync`."""
        if not isinstance(other, RunningStats) or other.shape != self.shape:
            raise RlstatsError(f"cannot merge {other!r} into {self!r}. Both must be of the same shape.")
        # One lock at a time, so that two threads merging opposite ways cannot wait on each other.
        with other.lock:
            visible, held = other._visible().copy(), other._held.copy()
        with self.lock:
            self._absorb(visible)
            self._held.merge(held)
        return self

    def normalizer(self, preset: str | None = None, **parts: Any) -> Normalizer:
        """Return a fixed transform from the statistics as they are now, by default with this preset."""
        with self.lock:
            field = FieldStats.from_moments("running statistics", self.shape, self._visible().copy())
        if preset is None:
            preset, parts = self._preset, self._parts | parts
        return build_normalizer(field, preset, **parts)

    def state_dict(self) -> dict[str, NDArray[Any]]:
        """Return the whole state as plain arrays, which `np.savez` can store."""
        with self.lock:
            unsynced = _merged([self._restored, self._fresh])
            sections = {"shared": self._shared, "unsynced": unsynced, "held": self._held}
            return {key: self._to_save(moments) for key, moments in sections.items()}

    def load_state_dict(self, state: Mapping[str, ArrayLike]) -> None:
        sections = [self._saved(state, key) for key in ("shared", "unsynced", "held")]
        with self.lock:
            self._shared, self._restored, self._held = sections
            self._fresh = Moments(self._width)
            self._changed()

    def _combined(self) -> Moments:
        # In the order of `state_dict`, so that a restored copy has the very same bits.
        parts = [part for part in (self._restored, self._fresh, self._shared) if np.count_nonzero(part.count)]
        return _merged(parts) if len(parts) > 1 else parts[0] if parts else self._fresh

    def _absorb(self, batch: Moments) -> None:
        with self.lock:
            self._fresh.merge(batch)
            self._changed()

    def _exchange(self, gather: Gather) -> None:
        own = [self._shared, self._restored, _merged([self._fresh, self._held])]
        everyone = gather(np.concatenate([part.state.ravel() for part in own]))
        shared, restored, fresh = everyone.reshape(-1, len(own), len(PARTS), self._width).swapaxes(0, 1)
        if len(distinct_states(shared)) > 1:
            raise RlstatsError(
                "the ranks cannot sync: they started from different statistics, or last synced in different "
                "groups. Start them all from the same file or checkpoint, and use one communicator."
            )
        # Ranks that loaded the same checkpoint hold the same rows, which count once.
        states = [*distinct_states(shared), *distinct_states(restored), *fresh]
        self._shared = _merged(map(Moments.from_state, states))
        self._restored, self._fresh, self._held = (Moments(self._width) for _ in range(3))


def starting_moments(field: FieldStats, count: int | None) -> Moments:
    """Return the field as an accumulator, optionally with another weight. Unknown extremes are infinite."""
    if count is None and not field.has("count"):
        raise RlstatsError(
            f"the statistics of {field.name!r} have no count, so new samples cannot be weighed against them. "
            "Pass count=, the number of samples that they should weigh as."
        )
    if count is not None and not 0 < count < math.inf:
        raise UsageError(f"count must be a positive number of samples, not {count!r}.")
    values = {"min": np.full(field.shape, -np.inf), "max": np.full(field.shape, np.inf), **field.values}
    if count is not None:
        values["count"] = np.where(np.isnan(field.mean), 0, count)
    return FieldStats(field.name, field.shape, values, mean_residual=field.mean_residual).moments()


def _add(moments: Moments, rows: NDArray[Any]) -> None:
    before = moments.state.copy()
    if not moments.add(rows):
        moments.state[:] = before
        raise not_finite()


def _merged(parts: Iterable[Moments]) -> Moments:
    first, *rest = parts
    total = first.copy()
    for part in rest:
        total.merge(part)
    return total
