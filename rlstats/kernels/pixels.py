"""Count how often each channel of a picture has each value."""

from __future__ import annotations

from typing import Any

from numpy.typing import NDArray

from rlstats.aliases import Ints
from rlstats.kernels.compiler import kernel


@kernel
def count_values(pixels: NDArray[Any], counts: Ints) -> None:
    """Add unsigned `pixels`, shaped (pixel, channel), to `counts`, which has a column for every value."""
    if pixels.shape[1] == 3:  # Unrolled, the three channels' counts do not wait for each other.
        for pixel in range(pixels.shape[0]):
            counts[0, pixels[pixel, 0]] += 1
            counts[1, pixels[pixel, 1]] += 1
            counts[2, pixels[pixel, 2]] += 1
        return
    for pixel in range(pixels.shape[0]):
        for channel in range(pixels.shape[1]):
            counts[channel, pixels[pixel, channel]] += 1
