"""Where the frames of an array that is stored as video lie. Nothing here decodes."""

from __future__ import annotations

from typing import Any, NamedTuple

from numpy.typing import NDArray

from rlstats.aliases import Floats, Ints
from rlstats.files.location import Location


class Clip(NamedTuple):
    """The frames of one episode: those of a file from `start` to `stop` seconds."""

    location: Location
    start: float
    stop: float


class Footage(NamedTuple):
    clips: list[Clip]
    ends: Ints
    """For each clip, the row of the array at which it ends."""
    depths: Floats | None = None
    """Of a depth camera: the distance that each 12-bit code stands for."""

    def in_units(self, frame: NDArray[Any]) -> NDArray[Any]:
        return frame if self.depths is None or frame.itemsize == 1 else self.depths.take(frame, mode="clip")
