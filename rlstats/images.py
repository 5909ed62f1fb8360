"""Resize a camera's frame. The loader and a running robot both do it here, so they get the same pixels.

This module needs only NumPy and Pillow.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from rlstats.aliases import Shape
from rlstats.errors import UsageError, import_extra, whole_number

MAX_PIXELS = 1 << 25  # 8K video just fits.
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

    A frame of uint8 or with three channels gets Pillow's `BILINEAR`, which antialiases. Any other is taken
    for depth and gets `NEAREST`, since a blend of two distances is a point where nothing is.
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
    image = import_extra("PIL.Image", "video", "resizing frames", "pillow")

    def scaled(pixels: NDArray[Any], method: int = image.BILINEAR) -> NDArray[Any]:
        return np.asarray(image.fromarray(pixels).resize(size[::-1], method))

    is_bytes, is_colour = frame.dtype == np.uint8, frame.shape[2] == 3
    if is_bytes and is_colour:
        return scaled(frame)
    if not is_bytes and not is_colour:
        places = np.arange(frame.shape[0] * frame.shape[1], dtype=np.int32).reshape(frame.shape[:2])
        return frame.reshape(places.size, -1).take(scaled(places, image.NEAREST), axis=0)
    # Each channel goes alone, since Pillow would take a fourth one for transparency.
    channels = np.moveaxis(frame if is_bytes else frame.astype(np.float32), -1, 0)
    blended = np.stack([scaled(channel) for channel in channels], axis=-1)
    return (blended if is_bytes or frame.dtype.kind == "f" else blended.round()).astype(frame.dtype)
