"""A normalizer for large batches: one pass, with the same bits."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rlstats.aliases import Floats, Shape
from rlstats.kernels.normalize import normalize
from rlstats.stats.normalizer import Normalizer, output_dtype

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
