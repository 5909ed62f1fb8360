"""Decode cameras' frames from pictures and videos. The decoders come with the extra `video`."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rlstats.aliases import Shape
from rlstats.errors import import_extra

Frame = NDArray[Any]
"""An image of shape (height, width, channels), in stored units. Colours are in the order RGB."""

MAX_PIXELS = 1 << 25  # 8K video just fits.


class BadFrameError(ValueError):
    """A frame cannot be decoded. The message continues a sentence that begins with the file's name."""


@functools.cache
def _library(module: str) -> Any:
    """Import a decoder on first use, so that work without cameras needs none."""
    package = "pillow" if module.startswith("PIL") else ""
    return import_extra(
        module, "video", "decoding videos" if module == "av" else "decoding pictures", package
    )


def refuse_enormous(width: int, height: int) -> None:
    """Refuse a huge frame before decoding allocates it. A tiny file can declare any size."""
    if width * height > MAX_PIXELS:
        raise BadFrameError(
            f"declares {width:,} by {height:,} pixels, and the limit is {MAX_PIXELS:,} a frame"
        )


def channel_axis(shape: Shape) -> int | None:
    """Return the axis of an image's channels, or None for a grey one that has no such axis."""
    if len(shape) < 3:
        return None
    first = shape[-1] > 4 and shape[-3] < shape[-1]
    return len(shape) - (3 if first else 1)


def swap_red_and_blue(image: Frame) -> Frame:
    """Turn BGR into RGB, also with alpha or in a stack of frames. Grey stays as it is."""
    if (axis := channel_axis(image.shape)) is None:
        return image
    order = np.arange(image.shape[axis])
    colours = len(order) // 3 * 3
    order[:colours] = order[:colours].reshape(-1, 3)[:, ::-1].ravel()
    return image.take(order, axis)
