"""Decode cameras' frames from pictures and videos. The decoders come with the extra `video`."""

from __future__ import annotations

import array
import bisect
import contextlib
import functools
import io
import itertools
import math
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from rlstats.aliases import Floats
from rlstats.errors import RlstatsError, import_extra
from rlstats.files.buffers import Cache, Key
from rlstats.files.location import BlobReader, Location
from rlstats.files.places import LFS_POINTER
from rlstats.images import MAX_PIXELS, channel_axis

Frame = NDArray[Any]
"""An image of shape (height, width, channels), in stored units. Colours are in the order RGB."""


class BadFrameError(ValueError):
    """A frame cannot be decoded. The message continues a sentence that begins with the file's name."""


@functools.cache
def _library(module: str) -> Any:
    """Import a decoder on first use, so that work without cameras needs none."""
    package = "pillow" if module.startswith("PIL") else ""
    return import_extra(
        module, "video", "decoding videos" if module == "av" else "decoding pictures", package
    )


@functools.cache
def decoder_versions() -> list[str]:
    """Return the versions of the installed decoders. Another version may give slightly other pixels."""
    import importlib.metadata  # It is slow to import, and few commands need it.

    names = "av", "pillow", "simplejpeg"
    return [one.version for name in names for one in importlib.metadata.distributions(name=name)]


def refuse_enormous(width: int, height: int) -> None:
    """Refuse a huge frame before decoding allocates it. A tiny file can declare any size."""
    if width * height > MAX_PIXELS:
        raise BadFrameError(
            f"declares {width:,} by {height:,} pixels, and the limit is {MAX_PIXELS:,} a frame"
        )


def swap_red_and_blue(image: Frame) -> Frame:
    """Turn BGR into RGB, also with alpha or in a stack of frames. Grey stays as it is."""
    if (axis := channel_axis(image.shape)) is None:
        return image
    order = np.arange(image.shape[axis])
    colours = len(order) // 3 * 3
    order[:colours] = order[:colours].reshape(-1, 3)[:, ::-1].ravel()
    return image.take(order, axis)


_PILLOW_FORMATS = {b"\x89P": "Png", b"II": "Tiff"}
_PNG_DEPTH = 24  # Where the header has the bits of a channel.


def decode_still(data: bytes, *, floats: bool = False) -> Frame:
    """Decode JPEG, PNG, or the TIFF in which LeRobot keeps depth. Padding, as in ALOHA, is ignored.

    With `floats`, the four channels of a pixel are the bytes of one float32, as TFDS stores depth.
    """
    if not data.startswith((b"\xff\xd8", *_PILLOW_FORMATS)):
        raise BadFrameError("is neither JPEG nor PNG" if data.strip(b"\0") else "is empty")
    try:
        frame = _lossless(data) if data[:2] in _PILLOW_FORMATS else _jpeg(data)
        return frame.view("<f4") if floats else frame
    except (BadFrameError, RlstatsError):
        raise
    except (OSError, SyntaxError, ValueError, EOFError) as error:
        raise BadFrameError(f"does not decode ({error})") from None


def _jpeg(data: bytes) -> Frame:
    # Pillow decodes JPEG more slowly, holds the GIL for part of it, and hides damage.
    simplejpeg = _library("simplejpeg")
    height, width, colours, _ = simplejpeg.decode_jpeg_header(data, strict=False)
    refuse_enormous(width, height)
    decode = functools.partial(simplejpeg.decode_jpeg, data, "GRAY" if colours == "Gray" else "RGB")
    try:
        frame: Frame = decode()
    except ValueError as error:
        if "extraneous bytes before marker" not in str(error):  # Webcams pad their frames like this.
            raise
        frame = decode(strict=False)
    return frame


def _lossless(data: bytes) -> Frame:
    name = _PILLOW_FORMATS[data[:2]]
    picture = getattr(_library(f"PIL.{name}ImagePlugin"), f"{name}ImageFile")(io.BytesIO(data))
    refuse_enormous(*picture.size)
    if picture.format == "PNG" and data[_PNG_DEPTH] == 16 and len(picture.getbands()) > 1:
        return _deep_colours(data, picture.mode)
    if picture.mode in ("1", "P"):
        picture = picture.convert("L" if picture.mode == "1" else "RGB")
    return np.asarray(picture).reshape(picture.height, picture.width, -1)


def _deep_colours(data: bytes, mode: str) -> Frame:
    """Decode a 16-bit colour PNG with FFmpeg. Pillow would keep only the upper 8 bits."""
    av = _library("av")
    try:
        (decoded,) = av.CodecContext.create("png", "r").decode(av.Packet(data))
    except av.FFmpegError as error:
        raise ValueError(error.strerror) from None
    frame: Frame = decoded.to_ndarray(format="rgb48le" if mode == "RGB" else "rgba64le")
    return frame


# A playlist under the name of a video would have FFmpeg open whatever it lists.
_CONTAINERS = {"format_whitelist": "mov,matroska,avi"}
_DECODING = {"max_pixels": str(MAX_PIXELS), "threads": "1"}
# By default a decoder hides damage. That of H.264 marks such frames, and with this option
# it would also fail on entering a sound open GOP, whose frames release references that it has never seen.
_STRICT = {"err_detect": "explode"}
# Frames are stored out of order, but by no more than this many.
_REORDERING = 16
_WINDOW_BYTES = 1 << 20
IDLE_VIDEOS = Cache(384 << 20)
"""Videos and decoders that nobody is using, in lists. An idle video has no open file."""
_AV1, _CONTAINER_BYTES = "libdav1d", 256 << 10


class Timeline(NamedTuple):
    """The times of a video's frames and keyframes, in ascending order and in the video's own units."""

    frames: Sequence[int]
    keyframes: Sequence[int]
    unit: float
    """The length of that unit in seconds."""

    @property
    def seconds(self) -> Floats:
        return np.array(self.frames, np.float64) * self.unit

    def between_keyframes(self, number: int) -> range:
        """Return the numbers of the frames from the keyframe before this frame up to the next keyframe."""
        after = bisect.bisect_right(self.keyframes, self.frames[number])
        start = self.keyframes[after - 1] if after else -math.inf
        stop = self.keyframes[after] if after < len(self.keyframes) else math.inf
        return range(bisect.bisect_left(self.frames, start), bisect.bisect_left(self.frames, stop))


class _ReadingAhead(BlobReader):
    """Prefetches a few MB. FFmpeg asks for a few kB at a time, and each would otherwise be a request."""

    def read(self, size: int | None = -1) -> bytes:
        start = self.tell() - self.tell() % _WINDOW_BYTES
        self.blob.prefetch([range(start, start + 3 * _WINDOW_BYTES)])
        return super().read(size)


class _Decoder:
    """Turns packets into pixels. Making one takes half as long as decoding a frame."""

    def __init__(self, codec: Any, width: int, height: int) -> None:
        self.codec, self.nbytes = codec, 8 * width * height + _CONTAINER_BYTES
        codec.options = _DECODING | ({} if codec.name == "h264" else _STRICT)
        self._converter = _library("av").video.reformatter.VideoReformatter()

    def pixels(self, frame: Any) -> Frame:
        """Convert a frame to RGB. Grey of more than 8 bits is depth, and stays as it is."""
        parts = frame.format.components
        is_depth = len(parts) == 1 and parts[0].bits > 8
        converted = frame if is_depth else self._converter.reformat(frame, format="rgb24", threads=1)
        pixels: Frame = converted.to_ndarray()
        return pixels[..., None] if is_depth else pixels


class Video:
    """An open video, which decodes on the calling thread alone. It is not safe under threads."""

    def __init__(self, location: Location) -> None:
        self.file = file = _ReadingAhead(location.open())
        if file.read(len(LFS_POINTER)) == LFS_POINTER:
            raise BadFrameError("is a Git LFS pointer (run `git lfs pull`)")
        file.seek(0)
        container = _library("av").open(file, "r", container_options=_CONTAINERS, options=_DECODING)
        weakref.finalize(self, container.close)
        if not container.streams.video or not container.streams.video[0].codec_context:
            raise BadFrameError("holds no video that FFmpeg decodes")
        self._container, self.stream = container, container.streams.video[0]
        codec = self.stream.codec_context
        refuse_enormous(codec.width, codec.height)
        self.size, self.decoder = (codec.width, codec.height), _Decoder(codec, codec.width, codec.height)
        self.is_av1 = codec.name == _AV1
        """Each keyframe of AV1 has all the settings, so one decoder serves any number of files."""
        self.nbytes = _CONTAINER_BYTES + 64 * self.stream.frames + self.decoder.nbytes * (not self.is_av1)
        """About the memory that it holds while it is idle."""

    def timeline(self, start: float, stop: float) -> Timeline:
        """List the frames that the file shows from `start` to `stop` seconds. Nothing is decoded."""
        unit = float(self.stream.time_base)
        low, high = float(start) / unit, float(stop) / unit
        frames, keyframes, beyond = [], [], 0
        for time, is_keyframe, is_hidden in self._listed_from(math.ceil(low)):
            # An edit list hides frames, but those that are shown may be decoded from a hidden keyframe.
            keyframes += [time] * is_keyframe
            frames += [time] * (low <= time < high and not is_hidden)
            if (beyond := beyond + (time >= high)) > _REORDERING:
                break
        return Timeline(array.array("q", sorted(frames)), array.array("q", sorted(keyframes)), unit)

    def _listed_from(self, time: int) -> Iterator[tuple[int, bool, bool]]:
        """Give each frame's time, whether it is a keyframe, and whether it is hidden, from a keyframe on.

        Reading an episode's packets takes longer than decoding a frame. The index of an MP4 spares that if it
        is complete, and if frames are shown when they are decoded, since it has only the times of decoding.
        """
        index, packets = self.stream.index_entries, self.packets_from(time)
        if (first := next(packets, None)) is None:
            return iter(())
        is_complete = 0 < self.stream.frames == len(index) and "mp4" in self._container.format.name
        is_in_order = first.pts == first.dts and not self.stream.codec_context.has_b_frames
        if is_complete and is_in_order and index[-1].pos + index[-1].size <= self.file.blob.size:
            entries = map(index.__getitem__, range(max(index.search_timestamp(first.pts), 0), len(index)))
            return ((one.timestamp, one.is_keyframe, one.is_discard) for one in entries)
        sound = (
            one for one in itertools.chain([first], packets) if one.pts is not None and not one.is_corrupt
        )
        return ((one.pts, one.is_keyframe, one.is_discard) for one in sound)

    def frames(self, timeline: Timeline, numbers: Iterable[int]) -> Iterator[Frame]:
        """Decode the frames of these numbers. Frames in between are skipped where a keyframe allows it."""
        decoded: Iterator[Any] = iter(())
        frame, previous = None, 0
        for number in numbers:
            time = timeline.frames[number]
            keyframe = timeline.keyframes[bisect.bisect_right(timeline.keyframes, time) - 1]
            if frame is None or number != previous:
                if frame is None or number < previous or keyframe > timeline.frames[previous + 1]:
                    decoded = self._decoded_from(keyframe, time)
                frame = next((one for one in decoded if one.pts >= time or one.is_corrupt), None)
            if frame is None or frame.pts != time or frame.is_corrupt:
                raise BadFrameError(f"is damaged at {time * timeline.unit:.2f} s")
            previous = number
            yield self.decoder.pixels(frame)

    def _decoded_from(self, keyframe: int, time: int) -> Iterator[Any]:
        """Give the frames from a keyframe on, if they begin by `time`.

        With intra refresh a picture is whole only some frames after a keyframe, so the one before is needed.
        """
        for start in (keyframe, keyframe - 1):
            self.decoder.codec.flush_buffers()
            decoded = itertools.chain.from_iterable(map(self.decoder.codec.decode, self.packets_from(start)))
            if (first := next(decoded, None)) is not None and first.pts <= time:
                return itertools.chain([first], decoded)
        return iter(())

    def packets_from(self, time: int) -> Iterator[Any]:
        """Give the packets from a keyframe that is shown no later than `time`, or else from the first one.

        In an open GOP, frames that are shown before a keyframe are stored after it, and depend on the GOP
        before. So a seek may land too late, and such frames cannot be decoded from where it has landed.
        """
        second, back = math.ceil(1 / self.stream.time_base), 0
        while True:
            self._container.seek(time - back, stream=self.stream)
            packets = self._container.demux(self.stream)
            first = next((one for one in packets if one.is_keyframe and one.pts is not None), None)
            if (first is not None and first.pts <= time) or time - back < -second:
                break
            back = 2 * back or second // 8 + 1
        if first is None:
            return iter(())
        return itertools.chain([first], (one for one in packets if one.pts is None or one.pts >= first.pts))


Idle = TypeVar("Idle", Video, _Decoder)


@contextlib.contextmanager
def open_video(location: Location, owner: Hashable = None) -> Iterator[Video]:
    """Open a video. Every fault of the file, now or within the block, raises `BadFrameError`.

    With an `owner` it then stays open in `IDLE_VIDEOS`, for that owner's next call on any thread.
    """
    av = _library("av")
    if (state := location.stat()) is None:
        raise BadFrameError("is missing")
    try:
        with (
            _borrowed((owner, location, state), lambda: Video(location)) as video,
            contextlib.ExitStack() as stack,
        ):
            video.file.blob, own = location.open(), video.decoder
            if video.is_av1:
                shared = _borrowed(
                    (owner, *video.size), lambda: _Decoder(av.CodecContext.create(_AV1, "r"), *video.size)
                )
                video.decoder = stack.enter_context(shared)
            yield video
            video.decoder = own
            del video.file.blob
    except av.FFmpegError as error:
        raise BadFrameError(f"is cut short or damaged ({error.strerror})") from None


@contextlib.contextmanager
def _borrowed(key: Key, make: Callable[[], Idle]) -> Iterator[Idle]:
    """Lend an idle video or decoder, or a new one. It is kept if it has an owner and nothing went wrong."""
    idle = IDLE_VIDEOS.get(key) or []
    try:
        item = idle.pop()
    except IndexError:
        item = make()
    yield item
    if key[0] is not None:
        (idle := IDLE_VIDEOS.get(key) or []).append(item)
        IDLE_VIDEOS.put(key, idle, len(idle) * item.nbytes)
