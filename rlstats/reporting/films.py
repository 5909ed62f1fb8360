"""A camera's frames in one episode as a film: thumbnails, one below the other in a single picture."""

from __future__ import annotations

import base64
import io
import math

import numpy as np
from numpy.typing import NDArray

from rlstats.aliases import Json
from rlstats.datasets.cameras import Camera
from rlstats.datasets.stream import Stream
from rlstats.errors import RlstatsError
from rlstats.images import channel_axis
from rlstats.storage.frames import Frame

# WebP takes no taller picture. It encodes squares of 16 pixels, which must not span two frames.
_TALLEST, _SQUARE = 16383, 16
# With so many bytes for each, frames are made larger and sharper.
_AMPLE_BYTES = 8000


def film(stream: Stream, episode: int, frames: int, size: int) -> Json:
    """Return up to so many evenly spaced frames of the episode at this position, in at most `size` bytes."""
    from PIL import Image

    start, stop = stream.bounds[stream.episodes.searchsorted([episode, episode + 1])].tolist()
    side, quality = (256, 70) if size / max(min(frames, stop - start), 1) > _AMPLE_BYTES else (160, 45)
    stride = max(1, math.ceil((stop - start) / min(frames, _TALLEST // side)))
    thumbnails: list[NDArray[np.uint8]] = []
    shape, problem = (side, side), "This episode has no frames."
    try:
        for _, frame in Camera(stream, stride).frames(start, stop):
            picture = Image.fromarray(_as_bytes(frame)).convert("RGB")
            if not thumbnails:
                aspect, scale = picture.width / picture.height, min(1, side / max(picture.size))
                shape = (
                    math.ceil(picture.width * scale),
                    math.ceil(picture.height * scale / _SQUARE) * _SQUARE,
                )
            thumbnails.append(np.asarray(picture.resize(shape, Image.Resampling.BILINEAR, reducing_gap=1)))
    except RlstatsError as error:
        problem = str(error)
    if not thumbnails:
        return {"name": stream.field.name, "problem": problem}
    steps = min(len(thumbnails) * stride, stop - start)
    while len(strip := _encoded(thumbnails, quality)) > size and len(thumbnails) > 1:
        thumbnails, stride = thumbnails[::2], 2 * stride
    facts = {"name": stream.field.name, "aspect": aspect, "steps": steps, "stride": stride}
    return facts | {"frames": len(thumbnails), "strip": strip}


def _as_bytes(frame: Frame) -> NDArray[np.uint8]:
    """Return a frame, or the last of a stack, as RGB or grey bytes. Depth is stretched to its range."""
    axis = channel_axis(frame.shape)
    frame = np.atleast_3d(frame) if axis is None else np.moveaxis(frame, axis, -1)
    frame = frame.reshape(-1, *frame.shape[-3:])[-1]
    channels = frame.shape[-1]
    frame = frame[..., -3:] if channels % 3 == 0 else frame[..., :3] if channels == 4 else frame[..., -1]
    if frame.dtype == np.uint8:
        return np.ascontiguousarray(frame)
    values = np.nan_to_num(frame.astype(float), posinf=0, neginf=0)
    low, high = values.min(), values.max()
    if frame.ndim == 3 and low >= 0 and high <= 255:
        low, high = 0, 1 if high <= 1 else 255
    return np.asarray(255 * (values - low) / ((high - low) or 1), np.uint8)


def _encoded(thumbnails: list[NDArray[np.uint8]], quality: int) -> str:
    from PIL import Image

    file = io.BytesIO()
    Image.fromarray(np.concatenate(thumbnails)).save(file, "WEBP", quality=quality, method=2)
    return base64.b64encode(file.getvalue()).decode()
