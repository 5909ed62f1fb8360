"""Find the packets that show an episode, and join such clips into MP4 files. Nothing here decodes.

A clip is a run of packets that begins at a keyframe and needs no other packet. So the frames that it gives in
a new file are the same, bit for bit.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from isal.isal_zlib import crc32

from rlstats.aliases import Floats, Ints
from rlstats.errors import RlstatsError, import_extra
from rlstats.files.location import Blob, Location
from rlstats.files.places import locate
from rlstats.files.threads import stop_if_asked
from rlstats.files.writes import COPY_BYTES, Unflushed, copies_of, copy_bytes, opened, start_flush
from rlstats.storage.frames import BadFrameError, Video, open_video

# Room for the index at a file's front, so that the file need not be written twice.
_INDEX_BYTES, _INDEX_BYTES_A_FRAME = 4096, 32


class Packets(NamedTuple):
    """A clip within its file. It is plain JSON, so that a run can be resumed."""

    first: int
    """The time of its first frame, in the file's unit."""
    period: float
    """The time from one frame to the next, in that unit."""
    frames: int
    size: int
    checksum: int
    """Of the packets' bytes, and of which frame each of them shows."""
    delay: int
    """By how many frames at most a packet is stored later than it is shown."""
    codec: str
    shape: Sequence[int]
    setup: str
    """What the decoder is set up with. Only clips that agree in this can share a file."""
    file_frames: int
    """All frames of the file if it is timed as LeRobot times its own, and else 0."""

    @property
    def identity(self) -> str:
        """What is equal for clips that decode alike, in whichever file they lie."""
        return f"{self.size}-{self.checksum:08x}-{crc32(self.setup.encode()):08x}"


def find_clips(file: Location, wanted: Sequence[Floats], fps: float) -> list[Packets | None]:
    """Return the clip that shows each run of seconds in a file, or None where it needs other packets."""
    try:
        with open_video(file) as video:
            blob, is_mp4 = file.open(), "mp4" in video.stream.container.format.name
            return [_find(video, blob, seconds, fps) if is_mp4 else None for seconds in wanted]
    except BadFrameError:  # Decoding will say what is wrong, and in which episode.
        return [None] * len(wanted)


def _find(video: Video, blob: Blob, seconds: Floats, fps: float) -> Packets | None:
    stream, count, decoder = video.stream, len(seconds), video.stream.codec_context
    period = float(1 / stream.time_base / as_rate(fps))
    due = seconds * fps * period
    listed = np.array([*itertools.islice(_listed_from(video, int(due[0] + period / 2)), count)], np.int64)
    if len(listed) < count:
        return None
    times, places, sizes, is_unfit = listed.T
    numbers = np.rint((times - times[0]) / period).astype(np.int64)
    is_on_time = (abs(np.sort(times) - due) < period / 2).all()
    is_complete = np.array_equal(np.sort(numbers), np.arange(count)) and (places + sizes).max() <= blob.size
    if is_unfit.any() or not (is_on_time and is_complete):
        return None
    shape = decoder.height, decoder.width
    setup = *shape, decoder.pix_fmt, decoder.color_range, decoder.colorspace, crc32(decoder.extradata or b"")
    is_regular = stream.time_base == _time_base(fps) and not (times % period).any()
    return Packets(
        int(times[0]),
        period,
        count,
        int(sizes.sum()),
        crc32(numbers.tobytes() + sizes.tobytes(), _checksum(blob, places, sizes)),
        int((np.arange(count) - numbers).max()),
        decoder.codec.canonical_name,
        shape,
        repr(setup),
        stream.frames if is_regular else 0,
    )


def _listed_from(video: Video, time: int) -> Iterator[tuple[int, int, int, bool]]:
    """Give each packet's time, place and size, and whether it is unfit, from the keyframe before a time.

    An unfit one is hidden, or cut short by the end of the file.
    The file's index spares reading the packets, but has their times only if none is shown out of order.
    """
    packets, index = _stored_from(video, time), video.stream.index_entries
    if (first := next(packets, None)) is None:
        return iter(())
    if first.pts == first.dts and not video.stream.codec_context.has_b_frames and video.stream.frames:
        entries = map(index.__getitem__, range(index.search_timestamp(first.pts), len(index)))
        return ((one.timestamp, one.pos, one.size, one.is_discard) for one in entries)
    stored = itertools.chain([first], packets)
    return ((one.pts, one.pos, one.size, one.is_discard or one.is_corrupt) for one in stored)


def _stored_from(video: Video, time: int) -> Iterator[Any]:
    return (packet for packet in video.packets_from(time) if packet.pts is not None)


def _checksum(blob: Blob, places: Ints, sizes: Ints) -> int:
    """Return the checksum of packets, reading those that lie end to end together."""
    checksum, ends = 0, places + sizes
    is_first = np.append(True, places[1:] != ends[:-1])
    for start, stop in zip(places[is_first].tolist(), ends[np.roll(is_first, -1)].tolist(), strict=True):
        for at in range(start, stop, COPY_BYTES // 32):
            checksum = crc32(blob.read(at, min(stop - at, COPY_BYTES // 32)), checksum)
    return checksum


def as_rate(fps: float) -> Fraction:
    return Fraction(fps).limit_denominator(1001)


def _time_base(fps: float) -> Fraction:
    """Return the unit of time that FFmpeg, and so LeRobot, gives an MP4 file of this frame rate."""
    ticks = as_rate(fps).numerator
    while ticks < 10_000:
        ticks *= 2
    return Fraction(1, ticks)


def write_clips(
    clips: Sequence[tuple[Location, Packets]], path: Path, fps: float, unflushed: Unflushed
) -> None:
    """Write clips end to end, at a constant rate from time 0, and check that they read back as they were."""
    (file, first), starts = clips[0], np.cumsum([0, *(clip.frames for _, clip in clips)]).tolist()
    path.parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)
    places = [(own, clip.first / clip.period) for own, clip in clips]
    if starts[-1] == first.file_frames and places == [(file, start) for start in starts[:-1]]:
        for piece in copies_of(file, str(path), 0, file.state().size):
            copy_bytes(piece, unflushed)
    else:
        _join(clips, path, fps)
        with opened(path, unflushed) as descriptor:
            start_flush(descriptor, 0, path.stat().st_size)
    found = find_clips(locate(path), [np.arange(*span) / fps for span in itertools.pairwise(starts)], fps)
    if [clip and clip.checksum for clip in found] != [clip.checksum for _, clip in clips]:
        raise RlstatsError(
            f"the video that was cut from {file} did not read back as written, so nothing was published. "
            "Pass --lossless to store its frames as pictures."
        )


def _join(clips: Sequence[tuple[Location, Packets]], path: Path, fps: float) -> None:
    av = import_extra("av", "video", "writing videos")
    unit, delay = 1 / as_rate(fps), max(clip.delay for _, clip in clips)
    room = _INDEX_BYTES + _INDEX_BYTES_A_FRAME * sum(clip.frames for _, clip in clips)
    with av.open(str(path), "w", format="mp4", options={"moov_size": str(room)}) as container:
        for number, (source, stored, ahead) in enumerate(_packets(clips)):
            if not number:
                stream = container.add_stream_from_template(source, opaque=True)
                stream.time_base = unit
            packet = av.Packet(stored)  # The reader still goes by the times of its own packets.
            packet.stream, packet.time_base, packet.is_keyframe = stream, unit, stored.is_keyframe
            packet.pts, packet.dts, packet.duration = number + ahead, number - delay, 1
            container.mux_one(packet)


def _packets(clips: Sequence[tuple[Location, Packets]]) -> Iterator[tuple[Any, Any, int]]:
    """Yield each packet with its stream, and with how many frames later it is shown than it is stored."""
    for file, own in itertools.groupby(clips, lambda pair: pair[0]):
        try:
            with open_video(file) as video:
                for _, clip in own:
                    stop_if_asked()
                    for number, packet in zip(
                        range(clip.frames), _stored_from(video, clip.first), strict=False
                    ):
                        yield video.stream, packet, round((packet.pts - clip.first) / clip.period) - number
        except BadFrameError as error:
            raise RlstatsError(f"{file} {error}. Restore it from a good copy.") from None
