"""A camera that is stored as video or as encoded pictures, read like a field of images."""

from __future__ import annotations

import itertools
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rlstats.datasets.cameras import Camera, CameraError
from rlstats.datasets.stream import Stream


class DecodedFrames:
    """Reads rows of a stream of video or of encoded pictures as images."""

    def __init__(self, stream: Stream) -> None:
        self._stream, self._camera = stream, Camera(stream)
        _, first = next(self._camera.frames(0, 1))
        self.field = replace(
            stream.field, kind="image", row_shape=first.shape, dtype=first.dtype, channel_order="rgb"
        )

    def read(self, start: int, stop: int) -> NDArray[Any]:
        out, bounds = np.empty((stop - start, *self.field.row_shape), self.field.dtype), self._stream.bounds
        inner = bounds[bounds.searchsorted(start, "right") : bounds.searchsorted(stop)].tolist()
        for low, high in itertools.pairwise([start, *inner, stop]):
            for row, frame in self._camera.frames(low, high):
                if (frame.shape, frame.dtype) != (out.shape[1:], out.dtype):
                    first = f"the first frame is {out.dtype} {out.shape[1:]}"
                    raise CameraError(
                        self._stream.describe(row), f"is {frame.dtype} {frame.shape}, but {first}"
                    )
                out[row - start] = frame
        return out
