"""The one transform behind every preset: a shift, a divisor, an offset, a clip and a column mask."""

from __future__ import annotations

import functools
import math
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from rlstats.aliases import Floats, Shape
from rlstats.errors import RlstatsError
from rlstats.kernels.derived import normalize

NUMBERS = ("shift", "divisor", "offset", "low", "high", "mask")
_NEUTRAL = {"shift": 0.0, "divisor": 1.0, "offset": 0.0, "low": -np.inf, "high": np.inf}


class Normalizer:
    """y = clip((x - shift) / divisor + offset, low, high), computed in float64.

    Get one from `Stats.normalizer`. The five arrays and `mask` are read-only, C-contiguous and of `shape`,
    which lines up with the last axes of x. Where `mask` is false a value passes through, and the arrays hold
    numbers that change nothing. The offset is what lets a range land exactly on -1 and 1.
    """

    shift: Floats
    divisor: Floats
    offset: Floats
    low: Floats
    high: Floats
    mask: NDArray[np.bool_]

    def __init__(
        self,
        shift: ArrayLike,
        divisor: ArrayLike,
        *,
        offset: ArrayLike = 0.0,
        low: ArrayLike = -np.inf,
        high: ArrayLike = np.inf,
        mask: ArrayLike = True,
        pooled: bool = False,
        name: str = "data",
        preset: str = "custom",
        formula: str = "clip((x - shift) / divisor + offset, low, high)",
    ) -> None:
        """`pooled` lets an axis of length 1 stand for any length, as statistics per channel need."""
        self.pooled, self.name, self.preset, self.formula = pooled, name, preset, formula
        chosen, *arrays = np.broadcast_arrays(mask, shift, divisor, offset, low, high)
        self.mask = _frozen(chosen, np.bool_)
        for (part, neutral), array in zip(_NEUTRAL.items(), arrays, strict=True):
            setattr(self, part, _frozen(np.where(self.mask, array, neutral), np.float64))
        finite = np.isfinite([self.shift, self.divisor, self.offset]).all()
        if not (finite and self.divisor.all() and (self.low <= self.high).all()):
            raise RlstatsError(
                f"the normalizer of {name!r} has a divisor of 0, a value that is not finite, or a clip that "
                "is out of order. Check the statistics and the preset's parts."
            )
        self.clips = bool(np.isfinite([self.low, self.high]).any())
        """Whether there is a clip, beyond which `inverse` cannot bring a value back."""
        self._untouched = None if self.mask.all() else ~self.mask
        self._has_offset = bool(self.offset.any())

    @property
    def shape(self) -> tuple[int, ...]:
        return self.shift.shape

    def __repr__(self) -> str:
        return f"Normalizer({self.name!r}, {self.preset}: {self.formula})"

    def __call__(self, values: ArrayLike, dtype: DTypeLike | None = None) -> NDArray[Any]:
        """Normalize one row or any batch of rows. Floats keep their dtype, and integers become float32."""
        source = self._checked(values)
        result = apply_formula(source.astype(np.float64), *self.numbers())
        return self._finished(np.asarray(result), source, dtype)

    def inverse(self, values: ArrayLike, dtype: DTypeLike | None = None) -> NDArray[Any]:
        """Map normalized values back. One that was clipped comes back as the bound that it hit."""
        source = self._checked(values)
        return self._finished(undo_formula(source.astype(np.float64), *self.numbers()[:3]), source, dtype)

    def numbers(self) -> tuple[Any, ...]:
        """Return the arrays as `apply_formula` takes them, without those that would change nothing."""
        offset = self.offset if self._has_offset else None
        return self.shift, self.divisor, offset, *(self.low, self.high) * self.clips

    def table(self) -> Floats:
        """Return the shift, divisor, offset and both bounds as one new array."""
        return np.array([self.shift, self.divisor, self.offset, self.low, self.high])

    def check_shape(self, shape: tuple[int, ...]) -> None:
        """Refuse an array whose last axes are not those of the statistics, even if it would broadcast."""
        own = self.shape
        tail = shape[max(0, len(shape) - len(own)) :]
        if tail == own:
            return
        if self.pooled and len(tail) == len(own) and all(n in (1, m) for n, m in zip(own, tail, strict=True)):
            return
        raise RlstatsError(
            f"the statistics of {self.name!r} have shape {own}, but the values have shape {shape}, which "
            "does not end in that. Check that both come from the same field, or reshape the values."
        )

    def _checked(self, values: ArrayLike) -> NDArray[Any]:
        array = real_array(values, self.name)
        self.check_shape(array.shape)
        return array

    def _finished(self, result: Floats, source: NDArray[Any], dtype: DTypeLike | None) -> NDArray[Any]:
        if self._untouched is not None:
            np.copyto(result, source, where=self._untouched)
        return narrowed(result, output_dtype(source.dtype) if dtype is None else np.dtype(dtype), self.name)

    def to_json(self) -> dict[str, Any]:
        """Return the formula in words and in numbers, as strict JSON: a missing bound is null."""
        return {key: as_lists(v) if isinstance(v, np.ndarray) else v for key, v in parts_of(self).items()}

    @classmethod
    def from_json(cls, record: Mapping[str, Any]) -> Normalizer:
        """The inverse of `to_json`, bit for bit."""
        try:
            arrays: dict[str, Any] = {part: np.array(record[part], np.float64) for part in _NEUTRAL}
            for part in ("low", "high"):
                arrays[part] = np.where(np.isnan(arrays[part]), _NEUTRAL[part], arrays[part])
            labels = {key: str(record[key]) for key in ("name", "preset", "formula")}
            return cls(**arrays, **labels, mask=np.array(record["mask"], bool), pooled=bool(record["pooled"]))
        except (KeyError, TypeError, ValueError) as error:
            raise RlstatsError(
                f"the record of a normalizer is damaged ({error}). Restore the file that holds it."
            ) from None


def library_of(values: Any) -> Any:
    """Return the module torch for a tensor, and NumPy for all else. This never imports torch."""
    torch = None if isinstance(values, np.ndarray) else sys.modules.get("torch")
    return torch if torch is not None and isinstance(values, torch.Tensor) else np


def apply_formula(values: Any, shift: Any, divisor: Any, offset: Any = None, *bounds: Any) -> Any:
    """Return normalized values, and overwrite `values`. It takes NumPy arrays or tensors alike."""
    values -= shift
    values /= divisor
    if offset is not None:
        values += offset
    xp = library_of(values)
    return xp.minimum(xp.maximum(values, bounds[0]), bounds[1]) if bounds else values


def undo_formula(values: Any, shift: Any, divisor: Any, offset: Any = None) -> Any:
    """Undo `apply_formula` in place, apart from its clip, and return the values."""
    if offset is not None:
        values -= offset
    values *= divisor
    values += shift
    return values


def parts_of(normalizer: Normalizer) -> dict[str, Any]:
    """Return the members of a normalizer's JSON, with the arrays still as arrays."""
    return {
        key: getattr(normalizer, key) for key in ("name", "preset", "formula", "pooled", *_NEUTRAL, "mask")
    }


def as_lists(array: NDArray[Any]) -> Any:
    """Return nested lists for strict JSON, in which a value that is not finite becomes null."""
    cells = array.astype(object)
    cells[~np.isfinite(array)] = None
    return cells.tolist()


def output_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Return the dtype of normalized values. Floats keep their width, and all else becomes float32."""
    if dtype.kind != "f":
        return np.dtype(np.float32)
    return dtype if dtype.isnative else dtype.newbyteorder("=")


def real_array(values: ArrayLike, name: str) -> NDArray[Any]:
    try:
        array = np.asarray(values)
    except (ValueError, TypeError, RuntimeError) as error:
        raise RlstatsError(f"the values of {name!r} are not an array ({error}).") from None
    if array.dtype.kind not in "biuf":
        raise RlstatsError(f"the values of {name!r} are {array.dtype}. Pass an array of real numbers.")
    return array


def narrowed(result: Floats, dtype: np.dtype[Any], name: str) -> NDArray[Any]:
    """Round to `dtype`, and refuse to turn a finite value into infinity."""
    if dtype == result.dtype:
        return result
    if dtype.kind != "f":
        raise RlstatsError(
            f"normalized values of {name!r} cannot be {dtype}. Ask for a floating-point dtype."
        )
    try:
        with np.errstate(over="raise", under="ignore"):
            return result.astype(dtype)
    except FloatingPointError:
        raise RlstatsError(
            f"a result for {name!r} is too large for {dtype}. Ask for a wider dtype, or set a clip."
        ) from None


def _frozen(values: ArrayLike, dtype: DTypeLike) -> NDArray[Any]:
    array = np.array(values, dtype, order="C")
    array.flags.writeable = False
    return array


KERNEL_TYPES = {np.dtype(name) for name in ("float32", "float64", "uint8", "uint16", "int32", "int64")}
# For less, NumPy is done before a kernel is loaded.
_KERNEL_FROM_VALUES, _LANES = 1 << 16, 256


def kernel_parts(normalizer: Normalizer, inverse: bool = False) -> Floats:
    """Return the shift, divisor, offset and both bounds of each position, as the kernel takes them."""
    # Only 0.0 is neutral to subtract and only -0.0 to add: otherwise a -0.0 would lose its sign.
    shift_zero, offset_zero = (-0.0, 0.0) if inverse else (0.0, -0.0)
    shift = np.where(normalizer.mask, normalizer.shift, shift_zero)
    offset = np.where(normalizer.mask & normalizer.offset.any(), normalizer.offset, offset_zero)
    return np.array([shift, normalizer.divisor, offset, normalizer.low, normalizer.high])


def kernel_table(parts: Floats, period: Shape) -> Floats:
    """Lay the five numbers out along flat values, in which an array of shape `period` repeats."""
    table = np.broadcast_to(parts, (5, *period)).reshape(5, -1)
    return np.ascontiguousarray(
        np.tile(table, -(-_LANES // table.shape[1])) if table.shape[1] < _LANES else table
    )


class BulkNormalizer:
    """Normalizes large batches in one pass of a kernel, with the same bits as `Normalizer`."""

    def __init__(self, normalizer: Normalizer, row_shape: Shape) -> None:
        self.normalizer, self._row_shape = normalizer, row_shape

    @functools.cached_property
    def _table(self) -> Floats:
        own = self.normalizer.shape
        parts = kernel_parts(self.normalizer).reshape(5, *(1,) * (len(self._row_shape) - len(own)), *own)
        same = sum(math.prod(parts.shape[1 : axis + 2]) == 1 for axis in range(len(self._row_shape)))
        return kernel_table(parts, (1,) * same + self._row_shape[same:])

    def __call__(self, values: NDArray[Any], dtype: np.dtype[Any] | None = None) -> NDArray[Any]:
        """Normalize values whose last axes are those of a row."""
        dtype = output_dtype(values.dtype) if dtype is None else dtype
        if values.size >= _KERNEL_FROM_VALUES and {values.dtype, dtype} <= KERNEL_TYPES:
            out = aligned_empty(values.shape, dtype)
            if normalize(np.ascontiguousarray(values).reshape(-1), self._table, out.reshape(-1)) >= 0:
                return out
        return self.normalizer(values, dtype)


def aligned_empty(shape: Shape, dtype: np.dtype[Any]) -> NDArray[Any]:
    """Return an empty array that begins on a cache line, since JAX copies any other."""
    spare = np.empty(math.prod(shape) * dtype.itemsize + 64, np.uint8)
    return np.ndarray(shape, dtype, spare, -spare.ctypes.data % 64)


def rounded(values: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    """Return the nearest values of a type of integers. A cast would turn 2.9999998 into 2."""
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    # The largest integers of 64 bits round up as floats, to beyond their type.
    top = float(high) if float(high) <= high else np.nextafter(float(high), 0)
    return np.asarray(np.clip(np.rint(values), low, top)).astype(dtype)
