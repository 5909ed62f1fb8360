"""What every decoder of frames agrees on."""

from __future__ import annotations

from typing import Any

from numpy.typing import NDArray

Frame = NDArray[Any]
"""Shaped (height, width, channels), in stored units. Colours are in the order RGB."""

MAX_PIXELS = 1 << 25  # 8K video just fits.


class BadFrameError(ValueError):
    """The message goes on from the name of the picture or the video."""


def refuse_enormous(width: int, height: int) -> None:
    """A size costs a file nothing to declare, and decoding allocates it."""
    if width * height > MAX_PIXELS:
        raise BadFrameError(
            f"declares {width:,} by {height:,} pixels, and the limit is {MAX_PIXELS:,} a frame"
        )
