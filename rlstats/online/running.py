"""Exact running statistics, safe under threads and over MPI, and the base that moving statistics share."""

from __future__ import annotations

import copy
import itertools
import math
import operator
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Self, SupportsIndex

import numpy as np
from numpy.typing import ArrayLike, NDArray

from rlstats.aliases import Floats, PathLike
from rlstats.errors import RlstatsError, UsageError
from rlstats.formats.stats import Stats, as_stats
from rlstats.kernels.moments import COUNT, M2, MEAN, RESIDUAL
from rlstats.stats.coefficients import build_normalizer, standardize
from rlstats.stats.field import FieldStats
from rlstats.stats.moments import PARTS, Moments
from rlstats.stats.normalizer import (
    Normalizer,
    apply_formula,
    narrowed,
    output_dtype,
    real_array,
    undo_formula,
)
from rlstats.stats.presets import DEFAULT_PRESET, NO_CLIP, check_part, preset_formula

ShapeLike = SupportsIndex | Iterable[SupportsIndex]
Gather = Callable[[Floats], Floats]
"""Takes one flat array on every process, and returns them all on each, stacked in rank order."""

PRESET_CLIP: Any = "preset"
_NAME = "the batch"


class Tracker(ABC):
    """The base of `RunningStats` and `EwmaStats`: checked input, a lock, normalizing, and syncing."""

    def __init__(self, shape: ShapeLike, preset: str, parts: Mapping[str, Any]) -> None:
        self.shape = _as_shape(shape)
        self.lock = threading.RLock()
        """Held during every call. Hold it yourself to make several calls one step."""
        self._preset, self._parts = preset, dict(parts)
        self._formula = formula = preset_formula(preset, **parts)
        plain = formula.multiply == 1 and not formula.add and formula.constant != "zero"
        if formula.basis not in ("std", "ewma") or not plain:
            raise UsageError(
                f"online statistics normalize by a mean and a standard deviation, not by {formula}. Choose "
                "another preset, or take a fixed transform from RunningStats.normalizer()."
            )
        self._width = math.prod(self.shape)
        self._total: Moments | None = None
        self._scaling: tuple[Floats, Floats] | None = None

    @abstractmethod
    def update(self, values: ArrayLike) -> None: ...

    @abstractmethod
    def state_dict(self) -> dict[str, NDArray[Any]]: ...

    @abstractmethod
    def load_state_dict(self, state: Mapping[str, ArrayLike]) -> None: ...

    @abstractmethod
    def _combined(self) -> Moments:
        """Return the moments that normalizing uses now. The caller must not change them."""

    @abstractmethod
    def _absorb(self, batch: Moments) -> None:
        """Do what `update` does, for a batch that is already summarized. It may keep or change `batch`."""

    @abstractmethod
    def _exchange(self, gather: Gather) -> None:
        """Pool the state with that of the other ranks."""

    def _visible(self) -> Moments:
        if self._total is None:
            self._total = self._combined()
        return self._total

    def _changed(self) -> None:
        self._total = self._scaling = None

    def _read(self, statistic: str) -> Floats:
        with self.lock:
            return np.array(getattr(self._visible(), statistic)).reshape(self.shape)

    @property
    def mean(self) -> Floats:
        return self._read("mean")

    @property
    def var(self) -> Floats:
        """The population variance, without epsilon, floor or prior."""
        return self._read("var")

    @property
    def std(self) -> Floats:
        return np.asarray(np.sqrt(self.var))

    def normalize(self, values: ArrayLike, clip: Any = PRESET_CLIP) -> NDArray[Any]:
        """Apply the preset, without updating. `clip` is a bound, a pair or None, for this call only."""
        source = self._rows(values)
        bounds = self._formula.clip if clip is PRESET_CLIP else check_part("clip", clip)
        numbers = *self._shift_and_divisor(), None, *(() if bounds == NO_CLIP else bounds)
        result = np.asarray(apply_formula(source.astype(np.float64), *numbers))
        return narrowed(result, output_dtype(source.dtype), _NAME)

    def denormalize(self, values: ArrayLike) -> NDArray[Any]:
        source = self._rows(values)
        result = undo_formula(source.astype(np.float64), *self._shift_and_divisor())
        return narrowed(result, output_dtype(source.dtype), _NAME)

    def _shift_and_divisor(self) -> tuple[Floats, Floats]:
        with self.lock:
            if self._scaling is None:
                shift, divisor = standardize(self._visible(), self._formula)
                self._scaling = shift.reshape(self.shape), divisor.reshape(self.shape)
            return self._scaling

    def sync(self, comm: Any) -> None:
        """Pool what each rank of an mpi4py communicator has seen since the last sync. All must call it."""
        self._sync(mpi_gather(comm))

    def _sync(self, gather: Gather) -> None:
        # Messages of unequal length would crash or hang the exchange, so compare fixed-length labels first.
        labels = gather(np.array([self._width, hash(self.shape) % 2**53, *self._settings()], np.float64))
        if (labels != labels[0]).any():
            raise RlstatsError(
                f"the ranks cannot sync: this one has {self!r}, and another has a different shape or "
                "setting. Build it alike on every rank, and sync in the same order."
            )
        with self.lock:
            self._exchange(gather)
            self._changed()

    def _settings(self) -> tuple[float, float]:
        """Return the settings, other than the shape, that have to agree between ranks."""
        return -1.0, -1.0

    def _rows(self, values: ArrayLike) -> NDArray[Any]:
        array = real_array(values, _NAME)
        array = array.reshape(0, *self.shape) if array.shape == (0,) else array
        self._check_shape(array.shape)
        return array

    def _check_shape(self, shape: tuple[int, ...]) -> None:
        if self.shape and shape[-len(self.shape) :] != self.shape:
            raise RlstatsError(
                f"these statistics have shape {self.shape}, but the values have shape {shape}, which does "
                "not end in that. Pass one sample, or samples along leading axes."
            )

    def _saved(self, state: Mapping[str, ArrayLike], key: str) -> Moments:
        try:
            array = np.array(state[key], np.float64)
        except (KeyError, ValueError, TypeError):
            raise RlstatsError(f"this state has no array {key!r}. Pass what state_dict() returned.") from None
        if array.shape != (len(PARTS), *self.shape):
            raise RlstatsError(
                f"this state is of shape {array.shape[1:]}, not {self.shape}. Load it into statistics of "
                "its own shape."
            )
        if not np.isfinite(array[[COUNT, MEAN, RESIDUAL, M2]]).all() or (array[[COUNT, M2]] < 0).any():
            raise RlstatsError(f"this state is damaged: {key!r} holds impossible values. Restore it.")
        return Moments.from_state(array.reshape(len(PARTS), -1))

    def _to_save(self, moments: Moments) -> Floats:
        return moments.state.reshape(len(PARTS), *self.shape).copy()

    def __getstate__(self) -> dict[str, Any]:
        return {"preset": self._preset, "parts": self._parts, "shape": self.shape} | self.state_dict()

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__init__(state["shape"], preset=state["preset"], **state["parts"])  # type: ignore[misc]
        self.load_state_dict(state)

    def copy(self) -> Self:
        return copy.copy(self)


def not_finite() -> RlstatsError:
    return RlstatsError(
        "the batch holds NaN, infinity or a value too large to square, so none of it was counted. Drop or "
        "repair those rows."
    )


def online_shape(field: FieldStats) -> tuple[int, ...]:
    """Return the shape of one sample for a field of a fit: its own, without the leading axes it pooled."""
    if field.per == "element":
        return field.shape
    if 1 in (shape := tuple(itertools.dropwhile(lambda length: length == 1, field.shape))):
        raise RlstatsError(
            f"the statistics of {field.name!r} pool trailing axes (shape {field.shape}), and online "
            "statistics pool leading axes only. Run `rlstats fit` again with --per element."
        )
    return shape


def distinct_states(states: Floats) -> list[Floats]:
    """Return the states of moments that hold any samples, and equal ones only once."""
    return list({state.tobytes(): state for state in states if state[COUNT].any()}.values())


def mpi_gather(comm: Any) -> Gather:
    if not hasattr(comm, "Allgather"):
        raise UsageError(f"sync needs an mpi4py communicator such as MPI.COMM_WORLD, not {comm!r}.")

    def gather(message: Floats) -> Floats:
        everyone = np.empty((comm.Get_size(), message.size))
        comm.Allgather(message, everyone)
        return everyone

    return gather


def _as_shape(shape: ShapeLike) -> tuple[int, ...]:
    try:
        lengths = tuple(map(operator.index, shape if isinstance(shape, Iterable) else [shape]))
        if all(length > 0 for length in lengths):
            return lengths
    except TypeError:
        pass
    raise UsageError(f"the shape of one sample must be positive whole numbers, as in (17,), not {shape!r}.")


class RunningStats(Tracker):
    """Count, mean, variance, minimum and maximum of samples of one `shape`, in float64.

    `preset` and its parts choose what `normalize` does; they never touch the statistics.

    ```pycon
    >>> running = RunningStats(2)
    >>> running.update([[1, 10], [3, 10]])
    >>> running.count, running.mean.tolist(), running.normalize([3, 10]).tolist()
    (2, [2.0, 10.0], [1.0, 0.0])

    ```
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
        if len(starts := distinct_states(shared)) > 1:
            raise RlstatsError(
                "the ranks cannot sync: they started from different statistics, or last synced in different "
                "groups. Start them all from the same file or checkpoint, and use one communicator."
            )
        # Ranks that loaded the same checkpoint hold the same rows, which count once.
        states = [*starts, *distinct_states(restored), *fresh]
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
