"""The feed of a camera's decoded frames."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from rlstats.datasets.cameras import Camera, CameraError
from rlstats.scan.feeds import RowFeed, describe_value
from rlstats.scan.options import Pooling
from rlstats.stats.reduction import Table
from rlstats.storage.pictures.frames import Frame

# A block of video begins by opening a file and decoding from a keyframe, which should be a small part of it.
_BLOCK_ROWS = {"video": 1024, "encoded": 256, "image": 256}
# A decoder holds this many frames to predict others from.
_FRAMES_HELD = 16


class CameraFeed(RowFeed):
    """No block spans two episodes."""

    def __init__(self, camera: Camera, pooling: Pooling) -> None:
        self.camera, self.stream = camera, (stream := camera.stream)
        field, lengths = stream.field, np.diff(stream.bounds)
        _, example = next(camera.frames(0, 1))
        super().__init__(field.name, example.shape, example.dtype, field.role, True, pooling)
        blocks = -(-lengths // _BLOCK_ROWS[field.kind])
        episode = np.repeat(np.arange(len(lengths)), blocks)
        within = np.arange(len(episode)) - (np.cumsum(blocks) - blocks)[episode]
        self.cuts = np.append(
            stream.bounds[episode] + lengths[episode] * within // blocks[episode], stream.rows
        )
        self.costs = np.diff(self.cuts) * example.nbytes // camera.stride
        self.rows = int((-(-lengths // camera.stride)).sum())
        self.bytes_each = stream.bytes_to_read * (field.kind == "image") + _FRAMES_HELD * example.nbytes

    def frames(self, block: int) -> Iterator[tuple[int, Frame]]:
        for row, frame in self.camera.frames(*self.span(block)):
            if (frame.shape, frame.dtype) != (self.row_shape, self.dtype):
                cause = (
                    f"is {frame.dtype} {frame.shape}, but the first frame is {self.dtype} {self.row_shape}"
                )
                raise CameraError(self.stream.describe(row), cause)
            yield row, frame

    def placed(self, block: int) -> Iterator[tuple[Table, range]]:
        corner = (0,) * (1 + len(self.row_shape))
        return (
            (self.reduction.table(corner, frame[None]), range(row, row + 1))
            for row, frame in self.frames(block)
        )

    def find_nonfinite(self, block: int) -> str | None:
        for row, frame in self.frames(block):
            for at in np.argwhere(~np.isfinite(frame))[:1].tolist():
                return f"{self.stream.describe(row)}{describe_value(at, float(frame[tuple(at)]))}"
        return None
