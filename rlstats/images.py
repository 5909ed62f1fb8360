"""Resize a camera's frame. The loader and a running robot both do it here, so they get the same pixels.

This module needs only NumPy. It counts in integers, so every machine gives the same bytes.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from rlstats.aliases import Ints, Shape
from rlstats.errors import UsageError, whole_number

MAX_PIXELS = 1 << 25  # 8K video just fits.
# The weights of a new pixel add up to this, so that sums of bytes fit 16 bits.
_WHOLE = 256
Size = tuple[int, int]
"""A height and a width."""


def channel_axis(shape: Shape) -> int | None:
    """Return the axis of an image's channels, or None for a grey one that has no such axis."""
    if len(shape) < 3:
        return None
    first = shape[-1] > 4 and shape[-3] < shape[-1]
    return len(shape) - (3 if first else 1)


def checked_size(size: Any) -> Size:
    is_list = isinstance(size, Iterable) and not isinstance(size, str)
    sides = [whole_number(side, "resize") for side in size] if is_list else []
    if len(sides) != 2 or min(sides) < 1 or sides[0] * sides[1] > MAX_PIXELS:
        raise UsageError(f"resize takes a height and a width in pixels, such as (224, 224), not {size!r}.")
    return sides[0], sides[1]


def resize_frame(frame: ArrayLike, size: Size) -> NDArray[Any]:
    """Return a frame at a new height and width, exactly as `Loader(resize=size)` serves it.

    The frame is (height, width), (height, width, channels) or (channels, height, width). With channels, it
    may have more axes in front, as a batch does. The order of its axes and its dtype stay.

    A frame of uint8 or with three channels is resized bilinearly with antialiasing, as by Pillow and
    torchvision but for rounding. Any other is taken for depth, and each pixel is the nearest old one, since a
    blend of two distances is a point where nothing is.
    """
    pixels, size = np.asarray(frame), checked_size(size)
    if pixels.ndim < 2 or not pixels.size:
        raise UsageError(f"a frame has a height and a width, but this one has the shape {pixels.shape}.")
    if (axis := channel_axis(pixels.shape)) is None:
        return _resized(pixels[..., None], size)[..., 0]
    stack = np.moveaxis(pixels, axis, -1)
    frames = np.stack([_resized(one, size) for one in stack.reshape(-1, *stack.shape[-3:])])
    return np.ascontiguousarray(np.moveaxis(frames.reshape(*stack.shape[:-3], *size, -1), -1, axis))


def _resized(frame: NDArray[Any], size: Size) -> NDArray[Any]:
    """Resize one frame of shape (height, width, channels)."""
    if frame.shape[:2] == size:
        return frame.copy()
    if frame.dtype != np.uint8 and frame.shape[2] != 3:
        rows, columns = (
            (2 * np.arange(new) + 1) * old // (2 * new) for old, new in zip(frame.shape, size, strict=False)
        )
        return np.asarray(frame[rows[:, None], columns])
    # Whole rows are blended at a time, so the columns take their turn as rows. Pillow takes twice as long.
    blended = _blended(_blended(frame, size[0]).transpose(1, 2, 0), size[1])
    return blended.transpose(2, 0, 1)


def _blended(rows: NDArray[Any], count: int) -> NDArray[Any]:
    """Return `count` rows, each a weighted mean of the old rows around it."""
    sources, weights = _filter(len(rows), count)
    near = np.ascontiguousarray(rows).reshape(len(rows), -1).take(sources, axis=0)
    if rows.dtype == np.uint8:
        sums = np.einsum("nk,nkx->nx", weights, near)
        sums += _WHOLE // 2
        sums //= _WHOLE
    else:
        sums = (weights[..., None] / _WHOLE * near).sum(axis=1)
        sums = sums if rows.dtype.kind == "f" else sums.round()
    return np.asarray(sums, rows.dtype).reshape(count, *rows.shape[1:])


@functools.lru_cache(maxsize=64)
def _filter(old: int, new: int) -> tuple[Ints, NDArray[np.uint16]]:
    """Return the old rows that make up each new one, and their weights. Both have the shape (new, taps).

    The weights form a triangle that reaches to the next row on each side, old or new, whichever is further.
    """
    # Places count in halves of 1 / (old * new) of the side, which makes the middle of every row whole.
    middles, reach = (2 * np.arange(new)[:, None] + 1) * old, 2 * max(old, new)
    sources = (middles - reach + new) // (2 * new) + np.arange(-(-reach // new))
    heights = np.maximum(reach - abs((2 * sources + 1) * new - middles), 0) * (
        (sources >= 0) & (sources < old)
    )
    # Rounding the running sums keeps the total exact.
    sums = heights.cumsum(axis=1)
    rounded = (2 * _WHOLE * sums + sums[:, -1:]) // (2 * sums[:, -1:])
    return sources.clip(0, old - 1), np.diff(rounded, prepend=0).astype(np.uint16)
