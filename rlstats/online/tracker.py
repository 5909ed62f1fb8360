"""What running and moving statistics share: checked input, a lock, and normalizing with the present state."""

from __future__ import annotations

import copy
import math
import operator
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Self, SupportsIndex

import numpy as np
from numpy.typing import ArrayLike, NDArray

from rlstats.aliases import Floats
from rlstats.errors import RlstatsError, UsageError
from rlstats.kernels.moments import COUNT, M2, MEAN, RESIDUAL
from rlstats.stats.coefficients import standardize
from rlstats.stats.field import FieldStats
from rlstats.stats.formula import NO_CLIP, check_part
from rlstats.stats.moments import PARTS, Moments
from rlstats.stats.normalizer import narrowed, output_dtype, real_array
from rlstats.stats.presets import preset_formula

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
        shift, divisor = self._shift_and_divisor()
        result = source.astype(np.float64)
        result -= shift
        result /= divisor
        bounds = self._formula.clip if clip is PRESET_CLIP else check_part("clip", clip)
        if bounds != NO_CLIP:
            np.minimum(np.maximum(result, bounds[0], out=result), bounds[1], out=result)
        return narrowed(result, output_dtype(source.dtype), _NAME)

    def denormalize(self, values: ArrayLike) -> NDArray[Any]:
        source = self._rows(values)
        shift, divisor = self._shift_and_divisor()
        return narrowed(
            np.asarray(source.astype(np.float64) * divisor + shift), output_dtype(source.dtype), _NAME
        )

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
    shape = field.shape
    while field.per != "element" and shape[:1] == (1,):
        shape = shape[1:]
    if field.per != "element" and 1 in shape:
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
