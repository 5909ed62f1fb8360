"""Chosen frames of a video file, decoded on the calling thread alone."""

from __future__ import annotations

import bisect
import contextlib
import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from rlstats.errors import import_extra
from rlstats.files.documents import LFS_POINTER
from rlstats.files.location import BlobReader, Location
from rlstats.storage.pictures.frames import MAX_PIXELS, BadFrameError, Frame, refuse_enormous

av: Any = import_extra("av", "video", "decoding videos")

# A playlist under the name of a video would have FFmpeg open whatever it lists.
_CONTAINERS = {"format_whitelist": "mov,matroska,avi"}
# By default a decoder paints over damage in silence.
_DECODING = {"max_pixels": str(MAX_PIXELS), "err_detect": "explode", "threads": "1"}
# Frames are stored out of order, but by no more than this many.
_REORDERING = 16
_WINDOW_BYTES = 1 << 20


class Timeline(NamedTuple):
    """Timestamps in ascending order, in the video's own units."""

    frames: list[int]
    keyframes: list[int]


class _ReadingAhead(BlobReader):
    """FFmpeg asks for a few kB at a time, and from a distant file each would be a request."""

    def read(self, size: int | None = -1) -> bytes:
        start = self.tell() - self.tell() % _WINDOW_BYTES
        self.blob.prefetch([range(start, start + 3 * _WINDOW_BYTES)])
        return super().read(size)


class Video:
    """Not safe under threads."""

    def __init__(self, container: Any) -> None:
        if not container.streams.video or not container.streams.video[0].codec_context:
            raise BadFrameError("holds no video that FFmpeg decodes")
        self._container, self._stream = container, container.streams.video[0]
        decoder = self._stream.codec_context
        refuse_enormous(decoder.width, decoder.height)
        decoder.options = dict(_DECODING)
        self._converter = av.video.reformatter.VideoReformatter()

    def timeline(self, start: float, stop: float) -> Timeline:
        """Of the frames from `start` to `stop` seconds that the file really holds. Nothing is decoded."""
        low, high = (seconds / float(self._stream.time_base) for seconds in (start, stop))
        if low > 0:
            self._container.seek(math.floor(low), stream=self._stream)
        frames, keyframes, beyond = [], [], 0
        for packet in self._container.demux(self._stream):
            if packet.pts is None or packet.is_corrupt or packet.is_discard:
                continue
            keyframes += [packet.pts] * packet.is_keyframe
            frames += [packet.pts] * (low <= packet.pts < high)
            if (beyond := beyond + (packet.pts >= high)) > _REORDERING:
                break
        return Timeline(sorted(frames), sorted(keyframes))

    def frames(self, timeline: Timeline, numbers: Iterable[int]) -> Iterator[Frame]:
        """`numbers` ascend. What lies between two of them is decoded only if no keyframe does."""
        decoded: Iterator[Any] = iter(())
        following = None
        for number in numbers:
            time = timeline.frames[number]
            keyframe = timeline.keyframes[max(bisect.bisect_right(timeline.keyframes, time) - 1, 0)]
            if following is None or keyframe > timeline.frames[following]:
                self._container.seek(keyframe, stream=self._stream)
                decoded = self._container.decode(self._stream)
            frame = next((frame for frame in decoded if frame.pts >= time), None)
            if frame is None or frame.pts != time or frame.is_corrupt:
                raise BadFrameError(f"is damaged at {float(time * self._stream.time_base):.2f} s")
            following = number + 1
            yield self._pixels(frame)

    def _pixels(self, frame: Any) -> Frame:
        """Grey of more than 8 bits is depth, and stays as it is."""
        parts = frame.format.components
        is_depth = len(parts) == 1 and parts[0].bits > 8
        converted = frame if is_depth else self._converter.reformat(frame, format="rgb24", threads=1)
        pixels: Frame = converted.to_ndarray()
        return pixels[..., None] if is_depth else pixels


@contextlib.contextmanager
def open_video(location: Location) -> Iterator[Video]:
    """Every fault of the file, now or later, is a `BadFrameError`."""
    if location.stat() is None:
        raise BadFrameError("is missing")
    with _ReadingAhead(location.open()) as file:
        if file.read(len(LFS_POINTER)) == LFS_POINTER:
            raise BadFrameError("is a Git LFS pointer (run `git lfs pull`)")
        file.seek(0)
        try:
            with av.open(file, "r", container_options=_CONTAINERS, options=_DECODING) as container:
                yield Video(container)
        except av.FFmpegError as error:
            raise BadFrameError(f"is cut short or damaged ({error.strerror})") from None
