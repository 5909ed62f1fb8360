"""The one mergeable summary: count, mean, sum of squared deviations, minimum and maximum."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rlstats.aliases import Floats
from rlstats.kernels import moments as kernels
from rlstats.kernels.moments import COUNT, LANES, M2, MAX, MEAN, MIN, RESIDUAL

PARTS = ("count", "mean", "mean_residual", "m2", "min", "max")
_BRIEF_BYTES = 128 << 10
_KERNEL_DTYPES = {np.dtype(name) for name in ("uint8", "float32", "float64")}


class Moments:
    """Moments of `width` columns, in float64. A new one is empty, and is the identity of `merge`.

    Counts are floats: exact up to 2**53, free of overflow in products, and able to hold weights.
    One object is not safe under threads.
    """

    __slots__ = ("_adders", "_all_columns", "state")

    def __init__(self, width: int) -> None:
        self.state: Floats = np.zeros((len(PARTS), width))
        self.state[MIN], self.state[MAX] = np.inf, -np.inf
        self._all_columns = _numbered(width)
        self._adders: dict[tuple[np.dtype[Any], bool], Any] = {}

    @classmethod
    def from_state(cls, state: Floats) -> Moments:
        """Copy an array of shape (6, width), whose rows are `PARTS`."""
        moments = cls(state.shape[1])
        moments.state[:] = state
        return moments

    @classmethod
    def of(cls, values: Floats) -> Moments:
        """Return the moments of one column. It uses NumPy, which spares compiling a float64 kernel."""
        moments = cls(1)
        if len(values):
            with np.errstate(all="ignore"):
                mean = values.mean()
                apart = values - mean
                residual = apart.mean()
                m2 = np.maximum(np.einsum("i,i", apart, apart) - residual**2 * len(values), 0.0)
            moments.state[:, 0] = len(values), mean, residual, m2, values.min(), values.max()
        return moments

    def __reduce__(self) -> tuple[Any, ...]:
        return Moments.from_state, (self.state,)

    def copy(self) -> Moments:
        return Moments.from_state(self.state)

    def set_aside(self) -> None:
        """Move the state to a temporary file, from which it is paged in when it is next used."""
        import tempfile

        with contextlib.suppress(OSError), tempfile.TemporaryFile() as file:
            file.write(self.state.data)
            file.flush()
            self.state = np.asarray(np.memmap(file, np.float64, "r+", shape=self.state.shape))
            self._adders = {}

    @property
    def width(self) -> int:
        return int(self.state.shape[1])

    @property
    def count(self) -> Floats:
        return self._part(COUNT)

    @property
    def mean(self) -> Floats:
        return self._part(MEAN)

    @property
    def m2(self) -> Floats:
        return self._part(M2)

    @property
    def min(self) -> Floats:
        return self._part(MIN)

    @property
    def max(self) -> Floats:
        return self._part(MAX)

    @property
    def var(self) -> Floats:
        """The population variance; 0 in a column without values."""
        variance: Floats = np.divide(self.m2, self.count, out=np.zeros(self.width), where=self.count > 0)
        return variance

    def _part(self, row: int) -> Floats:
        part: Floats = self.state[row]
        return part

    def add(self, values: NDArray[Any], columns: NDArray[np.int64] | None = None) -> bool:
        """Add rows of any real dtype, laid out in C order as (rows, columns).

        Returns False if a value is NaN, infinite or too large to square; the state is then spoilt.
        """
        columns = self._all_columns if columns is None else columns
        if not values.size:
            return True
        if values.itemsize == 8 and values.dtype.kind in "iu":
            return self._add_wide_integers(values.reshape(-1, len(columns)), columns)
        values = as_kernel_input(values).ravel()
        kind = values.dtype, values.nbytes <= _BRIEF_BYTES
        adder = self._adders.get(kind)
        if adder is None:
            sums = np.empty(3 * LANES, np.int32 if values.itemsize == 1 else np.float64)
            ends = np.empty(2 * LANES, values.dtype)
            adder = self._adders[kind] = kernels.accumulate.bind(self.state, sums, ends, is_brief=kind[1])
        return bool(adder(columns, values))

    def add_finite(self, values: NDArray[Any], columns: NDArray[np.int64] | None = None) -> bool:
        """Add rows as `add` does, but leave NaN and infinity out of each column's count."""
        columns = self._all_columns if columns is None else columns
        finite = np.isfinite(values).reshape(-1, len(columns))
        if finite.all():
            return self.add(values, columns)
        table = np.where(finite, values.reshape(finite.shape), np.nan).astype(np.float64).T.copy()
        part = Moments(len(columns))
        part.state[COUNT] = finite.sum(axis=0)
        divisor = np.maximum(part.count, 1)
        with np.errstate(over="ignore", invalid="ignore"):
            part.state[MIN] = np.fmin.reduce(table, axis=1, initial=np.inf)
            part.state[MAX] = np.fmax.reduce(table, axis=1, initial=-np.inf)
            part.state[MEAN] = np.nansum(table / divisor[:, None], axis=1)
            part.state[MEAN] = np.where(part.min == part.max, part.min, part.mean)
            table -= part.mean[:, None]
            part.state[RESIDUAL] = np.nansum(table, axis=1) / divisor
            part.state[M2] = np.nansum((table - part.state[RESIDUAL][:, None]) ** 2, axis=1)
        self.merge(part, columns)
        return bool(np.isfinite(part.m2).all())

    def _add_wide_integers(self, table: NDArray[Any], columns: NDArray[np.int64]) -> bool:
        """Add 64-bit integers. Beyond 2**53 a cast would round, so an origin is subtracted first."""
        if int(table.min()) > -(2**53) and int(table.max()) < 2**53:
            return self.add(table.astype(np.float64), columns)
        high, low = (table >> 32).astype(np.float64), (table & 0xFFFFFFFF).astype(np.float64)
        origin = np.rint(high.mean(axis=0))
        part = Moments(len(columns))
        part.add((high - origin) * 2.0**32 + low)
        part.state[RESIDUAL] += part.mean
        part.state[MEAN] = origin * 2.0**32
        part.state[MIN], part.state[MAX] = table.min(axis=0), table.max(axis=0)
        self.merge(part, columns)
        return True

    def merge(self, other: Moments, columns: NDArray[np.int64] | None = None) -> Moments:
        """Add `other` in place, weighted by true counts, and return self."""
        columns = self._all_columns if columns is None else columns
        if other.width != len(columns):
            raise ValueError(f"cannot merge {other.width} columns into {len(columns)}")
        kernels.merge_states(self.state, other.state, columns)
        return self

    def reweight(self, factor: float | Floats) -> Moments:
        """Multiply the weight of every value seen, in place, and return self."""
        self.state[COUNT] *= factor
        self.state[M2] *= factor
        return self


def sum_of(parts: Iterable[Moments]) -> Moments:
    """Merge moments in an order of their own, so that the order of the parts cannot reach the last bits."""
    ordered = sorted(parts, key=lambda moments: moments.state.tobytes())
    return functools.reduce(Moments.merge, ordered, Moments(ordered[0].width))


@functools.lru_cache(maxsize=64)
def _numbered(width: int) -> NDArray[np.int64]:
    """Return the numbers of so many columns. The array is shared, and must not be written to."""
    return np.arange(width, dtype=np.int64)


def kernel_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Return the first of uint8, float32 and float64 that holds `dtype`.

    Each further dtype would cost a second to compile.
    """
    if dtype.kind in "bu" and dtype.itemsize == 1:
        return np.dtype(np.uint8)
    return np.dtype(np.float32 if dtype.itemsize <= (4 if dtype.kind == "f" else 2) else np.float64)


def as_kernel_input(values: NDArray[Any]) -> NDArray[Any]:
    """Return the same numbers, contiguous, aligned and in their `kernel_dtype`. It seldom has to copy."""
    dtype = values.dtype if values.dtype in _KERNEL_DTYPES else kernel_dtype(values.dtype)
    values = np.ascontiguousarray(values, dtype)
    return values if values.flags.aligned else values.copy()
