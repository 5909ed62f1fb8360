"""Encode frames as LeRobot does: as a video, which is then decoded and compared with them, or as pictures."""

from __future__ import annotations

import io
import math
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from rlstats.aliases import Floats, Json
from rlstats.errors import RlstatsError, import_extra
from rlstats.files.places import locate
from rlstats.files.threads import stop_if_asked
from rlstats.images import channel_axis
from rlstats.storage.frames import Frame, open_video
from rlstats.writers.clips import as_rate

ENCODERS = {"av1": "libsvtav1", "h264": "libx264", "hevc": "libx265"}
# Encoding may move the mean colours of a frame's sixteenths by this much on average, of 255. It may blur a
# single pixel by far more, which a tiny frame has too few pixels to average out.
_TOLERANCE, _PIXEL_TOLERANCE = 10, 100


def channels_last(frame: Frame) -> Frame:
    axis = channel_axis(frame.shape)
    return frame[..., None] if axis is None else np.moveaxis(frame, axis, -1)


def as_picture(frame: Frame) -> bytes:
    """Encode a frame without a loss: as PNG, or as TIFF if it is depth."""
    images = import_extra("PIL.Image", "video", "writing pictures", "pillow")
    frame, file = channels_last(frame), io.BytesIO()
    options = {"format": "PNG", "compress_level": 1} if frame.itemsize == 1 else {"format": "TIFF"}
    images.fromarray(frame[..., 0] if frame.shape[-1] == 1 else frame).save(file, **options)
    return file.getvalue()


def encoder_settings(codec: str, is_depth: bool) -> Json:
    """Return LeRobot's defaults, under the keys that meta/info.json has for them."""
    if is_depth:
        return {"video.codec": "hevc", "video.pix_fmt": "gray12le", "video.g": 2}
    preset = {"video.preset": 12} if codec == "av1" else {}
    return {"video.codec": codec, "video.pix_fmt": "yuv420p", "video.g": 2, "video.crf": 30} | preset


def _require_encodable(settings: Json, width: int) -> None:
    """Refuse colour frames of up to 48 columns for HEVC: libx265 then writes past its memory."""
    if (settings["video.codec"], settings["video.pix_fmt"]) == ("hevc", "yuv420p") and width <= 48:
        raise RlstatsError(
            f"frames that are {width} pixels wide cannot be encoded as hevc, whose encoder needs more than "
            "48. Pass --lossless to store them as PNG pictures."
        )


def encoded(frames: Iterable[Frame], path: Path, fps: float, settings: Json, threads: int) -> Iterator[Frame]:
    """Write RGB frames, or a depth camera's 12-bit codes, to a file. Yield the frames that it gives back."""
    given: list[Floats] = []

    def noted() -> Iterator[Frame]:
        for frame in frames:
            stop_if_asked()
            given.append(_sketch(frame))
            yield frame

    _encode(noted(), path, fps, settings, threads)
    with open_video(locate(path)) as video:
        timeline = video.timeline(0, (len(given) + 1) / fps)
        is_whole = len(timeline.frames) == len(given)
        for number, frame in enumerate(video.frames(timeline, range(len(timeline.frames)))):
            margin = max(_TOLERANCE, _PIXEL_TOLERANCE / math.sqrt(math.prod(frame.shape[:2]) / 16))
            if not is_whole or abs(_sketch(frame) - given[number]).mean() > margin:
                raise RlstatsError(
                    f"frame {number} of a video came out unlike the one that went in, so nothing was "
                    "published. Pass --lossless to store the frames as pictures."
                )
            yield frame


def _encode(frames: Iterable[Frame], path: Path, fps: float, settings: Json, threads: int) -> None:
    av = import_extra("av", "video", "writing videos")
    os.environ.setdefault("SVT_LOG", "1")  # It would print twenty lines for each episode.
    codec, pixels = settings["video.codec"], settings["video.pix_fmt"]
    is_depth = pixels.startswith("gray")
    options = {key: str(value) for key in ("g", "crf", "preset") if (value := settings.get(f"video.{key}"))}
    options |= {
        "av1": {"svtav1-params": f"lp={min(threads, 6)}"},
        "h264": {"threads": str(threads)},
        "hevc": {"x265-params": f"log-level=none:open-gop=0:pools={threads}:lossless={int(is_depth)}"},
    }[codec]
    converter = av.video.reformatter.VideoReformatter()
    with av.open(str(path), "w", format="mp4", options={"movflags": "faststart"}) as container:
        stream = container.add_stream(ENCODERS[codec], as_rate(fps), options)
        for number, frame in enumerate(frames):
            if not number:
                _require_encodable(settings, frame.shape[1])
                stream.height, stream.width, stream.pix_fmt = *frame.shape[:2], pixels
            values = np.ascontiguousarray(frame[..., 0] if is_depth else frame)
            picture = av.VideoFrame.from_numpy_buffer(values, pixels if is_depth else "rgb24")
            picture = converter.reformat(picture, format=pixels, threads=1)
            picture.pts = number
            try:
                packets = stream.encode(picture)
            except av.FFmpegError as error:
                raise RlstatsError(
                    f"frames of {stream.width} by {stream.height} pixels cannot be encoded as {codec} "
                    f"({error.strerror}). Pass --lossless to store them as pictures."
                ) from None
            container.mux(packets)
        container.mux(stream.encode())


def _sketch(frame: Frame) -> Floats:
    """Return the mean colour of each sixteenth of a frame, from a sample of its pixels."""
    sample = frame[:: max(1, len(frame) // 64), :: max(1, frame.shape[1] // 64)]
    rows, columns = (np.unique(np.arange(4) * n // 4) for n in sample.shape[:2])
    sums: Floats = np.add.reduceat(np.add.reduceat(sample, rows, dtype=np.float64), columns, axis=1)
    return sums * (len(rows) * len(columns) / math.prod(sample.shape[:2]))
