"""Where the frames of an array that is stored as video lie. Nothing here decodes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from numpy.typing import NDArray

from rlstats.aliases import Floats, Ints
from rlstats.files.location import Location


class Clip(NamedTuple):
    """The part of a video file that shows one episode. Times are seconds within the file."""

    location: Location
    start: float
    """The time from which the episode's timestamps count."""
    stop: float
    """Where the metadata says that the episode ends."""
    limit: float
    """Where another episode begins, at or after `stop`. No row may take a frame from there on."""


class Footage(NamedTuple):
    """Which video file, and which seconds of it, show each row of a camera. Nothing here decodes."""

    clips: list[Clip]
    ends: Ints
    """For each clip, the row of the array at which it ends."""
    period: float
    """The seconds from one row to the next."""
    timestamps: Callable[[range], Floats]
    """Given all rows of a clip, it returns their seconds since the clip's start."""
    depths: Floats | None = None
    """For a depth camera, the distance that each 12-bit code stands for."""

    def in_units(self, frame: NDArray[Any]) -> NDArray[Any]:
        """Turn a depth camera's codes into distances. Other frames are returned as they are."""
        return frame if self.depths is None or frame.itemsize == 1 else self.depths.take(frame, mode="clip")
