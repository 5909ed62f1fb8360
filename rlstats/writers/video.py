"""Make a camera's MP4 files. Frames that are video already are copied as packets, and stay identical.

Each episode becomes a clip: a run of packets that begins at a keyframe. It lies in a file of the dataset if
the episode can be cut there, and is otherwise encoded into a file of its own. Clips are then joined.
"""

from __future__ import annotations

import itertools
import os
import zlib
from collections.abc import Iterable, Iterator, Sequence
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rlstats.aliases import Floats, Json
from rlstats.errors import RlstatsError, import_extra
from rlstats.files.location import Location
from rlstats.files.threads import stop_if_asked
from rlstats.storage.base import Clip
from rlstats.storage.frames import BadFrameError, Frame, Video, open_video

_ENCODERS = {"av1": "libsvtav1", "h264": "libx264", "hevc": "libx265"}
# Room for the index at a file's front, so that the file need not be written twice.
_INDEX_BYTES, _INDEX_BYTES_A_FRAME = 4096, 32


class Packets(NamedTuple):
    """A clip. It is plain JSON, so that a run can be resumed."""

    first: int
    """The time of its first frame in its file, in the file's unit."""
    period: float
    """The time from one frame to the next, in that unit."""
    count: int
    size: int
    checksum: int
    """Of the packets, and of which frame each shows."""
    delay: int
    """By how many frames at most a packet is stored later than it is shown."""
    codec: str
    setup: str
    """What the decoder is set up with. Only clips that agree in this can share a file."""
    is_whole_file: bool
    """Whether it is all of a file that is timed as LeRobot times its own, so that the file can be copied."""


def find_packets(video: Video, times: Floats, period: float) -> Packets | None:
    """Return the clip that shows these seconds, or None if it cannot be decoded without other frames."""
    stream, count = video.stream, len(times)
    unit, size, checksum, shown = float(stream.time_base), 0, 0, []
    for packet in itertools.islice(_stored_from(video, int((times[0] + period / 2) / unit)), count):
        if packet.is_corrupt or packet.is_discard:
            return None
        size, checksum = size + packet.size, zlib.crc32(packet, checksum)
        shown.append(packet.pts)
    if len(shown) < count or (abs(np.sort(shown) * unit - times) >= period / 2).any():
        return None
    numbers = np.rint((np.array(shown) - shown[0]) * unit / period).astype(np.int64)
    if not np.array_equal(np.sort(numbers), np.arange(count)):
        return None
    decoder, delay = stream.codec_context, int((np.arange(count) - numbers).max())
    setup = decoder.width, decoder.height, decoder.pix_fmt, decoder.color_range, decoder.colorspace
    is_regular = stream.time_base == _time_base(period) and np.array_equal(
        shown, np.rint(numbers * period / unit)
    )
    return Packets(
        shown[0],
        period / unit,
        count,
        size,
        zlib.crc32(numbers.tobytes(), checksum),
        delay,
        decoder.codec.canonical_name,
        repr((*setup, zlib.crc32(decoder.extradata or b""))),
        bool(is_regular and stream.frames == count),
    )


def _time_base(period: float) -> Fraction:
    """Return the unit of time that FFmpeg, and so LeRobot, gives an MP4 file of this frame rate."""
    ticks = _rate(1 / period).numerator
    while ticks < 10_000:
        ticks *= 2
    return Fraction(1, ticks)


def _rate(fps: float) -> Fraction:
    return Fraction(fps).limit_denominator(1001)


def _stored_from(video: Video, time: int) -> Iterator[Any]:
    return (packet for packet in video.packets_from(time) if packet.pts is not None)


def find_clips(file: Location, wanted: Sequence[tuple[Clip, Floats]], period: float) -> list[Packets | None]:
    """Return the clips of some episodes of one file, each given with the seconds of its frames."""
    try:
        with open_video(file) as video:
            return [
                find_packets(video, times, period) if times[-1] < clip.limit else None
                for clip, times in wanted
            ]
    except BadFrameError:  # Decoding will say what is wrong, and in which episode.
        return [None] * len(wanted)


def encoder_settings(codec: str, is_depth: bool) -> Json:
    """Return LeRobot's defaults, under the keys that meta/info.json has for them."""
    if is_depth:
        return {"video.codec": "hevc", "video.pix_fmt": "gray12le", "video.g": 2}
    preset = {"video.preset": 12} if codec == "av1" else {}
    return {"video.codec": codec, "video.pix_fmt": "yuv420p", "video.g": 2, "video.crf": 30} | preset


def can_encode(codec: str) -> bool:
    return codec in _ENCODERS


def encode(frames: Iterable[Frame], path: Path, fps: float, settings: Json, threads: int) -> None:
    """Encode RGB frames, or the 12-bit codes of a depth camera."""
    av = import_extra("av", "video", "writing videos")
    os.environ.setdefault("SVT_LOG", "1")  # It would print twenty lines for each episode.
    codec, pixels = settings["video.codec"], settings["video.pix_fmt"]
    options = {
        key: str(settings[f"video.{key}"]) for key in ("g", "crf", "preset") if f"video.{key}" in settings
    }
    is_depth = pixels.startswith("gray")
    options |= {
        "av1": {"svtav1-params": f"lp={min(threads, 6)}"},
        "h264": {"threads": str(threads)},
        "hevc": {"x265-params": f"log-level=none:open-gop=0:pools={threads}:lossless={int(is_depth)}"},
    }[codec]
    converter = av.video.reformatter.VideoReformatter()
    with av.open(str(path), "w", format="mp4") as container:
        stream = container.add_stream(_ENCODERS[codec], _rate(fps), options)
        for number, frame in enumerate(frames):
            stop_if_asked()
            if not number:
                stream.height, stream.width, stream.pix_fmt = *frame.shape[:2], pixels
            picture = av.VideoFrame.from_numpy_buffer(
                np.ascontiguousarray(frame), pixels if is_depth else "rgb24"
            )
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


def join(clips: Sequence[tuple[Location, Packets]], path: Path, fps: float) -> None:
    """Write clips end to end, at a constant rate from time 0."""
    av = import_extra("av", "video", "writing videos")
    unit, delay, done = 1 / _rate(fps), max(clip.delay for _, clip in clips), 0
    room = _INDEX_BYTES + _INDEX_BYTES_A_FRAME * sum(clip.count for _, clip in clips)
    with av.open(str(path), "w", format="mp4", options={"moov_size": str(room)}) as container:
        for source, stored, ahead in _all_packets(clips):
            if not done:
                stream = container.add_stream_from_template(source, opaque=True)
                stream.time_base = unit
            packet = av.Packet(stored)  # The reader still goes by the times of its own packets.
            packet.stream, packet.time_base, packet.duration = stream, unit, 1
            packet.is_keyframe = stored.is_keyframe
            packet.pts, packet.dts, done = done + ahead, done - delay, done + 1
            container.mux_one(packet)


def _all_packets(clips: Sequence[tuple[Location, Packets]]) -> Iterator[tuple[Any, Any, int]]:
    """Yield each packet with its stream, and with how many frames later it is shown than it is stored."""
    for file, own in itertools.groupby(clips, lambda pair: pair[0]):
        try:
            with open_video(file) as video:
                for _, clip in own:
                    stop_if_asked()
                    for number, packet in enumerate(
                        itertools.islice(_stored_from(video, clip.first), clip.count)
                    ):
                        yield video.stream, packet, round((packet.pts - clip.first) / clip.period) - number
        except BadFrameError as error:
            raise RlstatsError(f"{file} {error}. Restore it from a good copy.") from None


def decoded(file: Location, count: int) -> Iterator[Frame]:
    """Yield the frames of a file that was just written."""
    with open_video(file) as video:
        timeline = video.timeline(0, 1e9)
        yield from video.frames(timeline, range(min(count, len(timeline.frames))))
