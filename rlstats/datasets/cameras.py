"""The frames of a camera, whether they are stored as video, as encoded pictures or as plain arrays."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rlstats.aliases import Floats, Ints
from rlstats.datasets.dataset import Dataset, Field, looks_encoded
from rlstats.datasets.field_choice import matching, select_fields
from rlstats.datasets.stream import Piece, Stream
from rlstats.datasets.views import is_view, stored
from rlstats.errors import RlstatsError, counted, io_errors, log
from rlstats.files.buffers import DECODED_CACHE
from rlstats.files.location import FileState, Location
from rlstats.images import Size, resize_frame
from rlstats.selectors import Patterns, as_list
from rlstats.storage.base import Array, Clip, VideoIndex
from rlstats.storage.frames import (
    IDLE_VIDEOS,
    BadFrameError,
    Frame,
    Timeline,
    Video,
    decode_still,
    open_video,
    swap_red_and_blue,
)

COMPRESSED_KINDS = ("encoded", "video")
CAMERA_KINDS = (*COMPRESSED_KINDS, "image")
_STILLS_AT_ONCE, _ROWS_SAMPLED = 32, 8
_TIFF = b"II*\0"
_PLAIN_BYTES_AT_ONCE, _NEAR_BYTES = 8 << 20, 256 << 10
# Reaching one picture in a table or a record costs about as much as decoding this many.
_STILLS_TOGETHER, _REMOTE_FRAMES_TOGETHER = 8, 32
_MOST_BLOCK_BYTES = 128 << 20
# Keyframes that are this close make any frame cheap to reach.
_FEW_FRAMES = 4
# LeRobot's loader refuses a frame that is further than this from its row's time, in seconds.
_LEROBOT_TOLERANCE = 1e-4
# Matroska rounds times to milliseconds.
_ROUNDING_SECONDS = 1.5e-3


class CameraError(RlstatsError):
    """Frames that cannot be had."""

    def __init__(self, place: str, cause: str = "") -> None:
        remedy = "Restore the file, or leave the episode out with --exclude-episodes."
        super().__init__(f"{place} {cause}. {remedy}" if cause else place)
        self.finding = f"{place} {cause}"


class _Match(NamedTuple):
    """The frames of a clip, and the one that is nearest in time to each of its rows."""

    timeline: Timeline
    numbers: Ints
    misfit: str | None
    """Why the frames do not go with the rows, in words that go on from the video's name."""
    is_usable: bool
    """Whether each row has a frame all the same."""


def is_read_by_frame(field: Field) -> bool:
    """Return whether a field's values differ from what is stored, so that only a `Camera` gives them."""
    return field.kind in COMPRESSED_KINDS or (field.kind == "image" and field.channel_order == "bgr")


class Camera:
    """Every `stride`-th frame of each episode of a stream, from its first, in RGB. Safe under threads.

    With `keeps_open`, videos stay open between reads, for a caller that takes a frame here and there.
    """

    def __init__(self, stream: Stream, stride: int = 1, keeps_open: bool = False) -> None:
        self.stream, self.stride, self._keeps_open = stream, stride, keeps_open
        self._owner = object()  # In the caches it stands for the camera, without keeping its dataset alive.
        self._video_index = functools.lru_cache(maxsize=16)(lambda store, array: store.video_index(array))
        self._states: dict[Location, FileState | None] = {}
        weakref.finalize(self, IDLE_VIDEOS.forget, self._owner)

    def rows(self, start: int, stop: int) -> range:
        """Return the rows that the stride chooses, among rows of the stream that lie in one episode."""
        first = int(self.stream.bounds[self.stream.bounds.searchsorted(start, "right") - 1])
        return range(start + (first - start) % self.stride, stop, self.stride)

    def frames(self, start: int, stop: int) -> Iterator[tuple[int, Frame]]:
        """Yield each of `rows(start, stop)` with its frame."""
        rows = self.rows(start, stop)
        return zip(rows, self.at(np.array(rows, np.int64)), strict=True)

    def at(self, rows: Ints) -> Iterator[Frame]:
        """Yield the frames of these rows of the stream, which are in ascending order."""
        field, episodes = self.stream.field, self.stream.bounds.searchsorted(rows, "right")
        read = self._filmed if field.kind == "video" else self._stored
        for own in np.split(rows, np.flatnonzero(np.diff(episodes)) + 1) if len(rows) else ():
            (piece,) = self.stream.pieces(own[0], own[-1] + 1)
            with io_errors(f"read {field.name} of {piece.store.location}"):
                frames = read(piece, own + piece.start - piece.position)
                yield from map(swap_red_and_blue, frames) if field.channel_order == "bgr" else frames

    def decoded_with(self, row: int) -> range:
        """Return the rows that cost little more once this one is reached. They may pass the episode's ends.

        These are the rows of its stored chunk, or those between the keyframes around it.
        """
        (piece,) = self.stream.pieces(row, row + 1)
        height = max(
            _rows_together(self.stream.field, piece.array), _REMOTE_FRAMES_TOGETHER * piece.store.is_remote
        )
        if self.stream.field.kind == "video":
            videos = self._video_index(piece.store, piece.array)
            ((clip, span),) = _clips(videos, piece)
            with self._opened(videos, clip, span, piece) as (_, match):
                number = int(match.numbers[piece.start - span.start])
                near = match.timeline.between_keyframes(number) if match.is_usable else range(0)
            if len(near) > max(height, _FEW_FRAMES):
                return range(row - number + near.start, row - number + near.stop)
        return range(row - piece.start % height, row - piece.start % height + height)

    def misfit(self, start: int, stop: int) -> str | None:
        """Say how a video does not go with the episode of these rows, or return None if it does."""
        for piece in self.stream.pieces(start, stop) if self.stream.field.kind == "video" else ():
            videos = self._video_index(piece.store, piece.array)
            for clip, span in _clips(videos, piece):
                with self._opened(videos, clip, span, piece) as (_, match):
                    if match.misfit:
                        return f"its video {match.misfit}"
        return None

    def _stored(self, piece: Piece, rows: Ints) -> Iterator[Frame]:
        store, array, field = piece.store, piece.array, self.stream.field
        if field.kind == "image":
            height = _rows_together(field, piece.array)
            at_once = height * max(1, _PLAIN_BYTES_AT_ONCE // (height * field.row_bytes))
            for _, values in _cells(piece, rows, at_once, height):
                yield values.astype(field.dtype, copy=False)
            return
        floats = store.attributes(array.path).get("pixel_type") == "float32"
        for row, cell in _cells(piece, rows, _STILLS_AT_ONCE, _STILLS_TOGETHER):
            try:
                yield decode_still(bytes(cell), floats=floats)
            except BadFrameError as error:
                raise CameraError(
                    self.stream.describe(row - piece.start + piece.position), str(error)
                ) from None

    def _filmed(self, piece: Piece, rows: Ints) -> Iterator[Frame]:
        videos = self._video_index(piece.store, piece.array)
        for clip, span in _clips(videos, piece):
            with self._opened(videos, clip, span, piece) as (video, match):
                if not match.is_usable:
                    raise BadFrameError(match.misfit)
                numbers = match.numbers[rows[(rows >= span.start) & (rows < span.stop)] - span.start]
                yield from map(videos.in_units, video.frames(match.timeline, numbers.tolist()))

    @contextlib.contextmanager
    def _opened(
        self, videos: VideoIndex, clip: Clip, span: range, piece: Piece
    ) -> Iterator[tuple[Video, _Match]]:
        try:
            if self._states.setdefault(clip.location, state := clip.location.stat()) != state:
                raise BadFrameError("changed while it was being read")
            with open_video(clip.location, self._owner if self._keeps_open else None) as video:
                key = self._owner, clip, span
                match = DECODED_CACHE.get(key) or _match(video, clip, videos.timestamps(span), videos.period)
                DECODED_CACHE.put(key, match, 16 * len(match.timeline.frames) + match.numbers.nbytes)
                yield video, match
        except BadFrameError as error:
            episode = self.stream.dataset.describe_episode(self.stream.locate(piece.position).episode)
            raise CameraError(f"{self.stream.field.name}: {episode}: {clip.location}", str(error)) from None


def _match(video: Video, clip: Clip, timestamps: Floats, period: float) -> _Match:
    """Give each row the frame nearest to its time, as LeRobot does. It must be within half a period."""
    times, half = clip.start + timestamps, period / 2
    if not np.isfinite(times).all():
        raise BadFrameError(f"cannot be matched to step {np.isfinite(times).argmin()}, which has no time")
    # The edges are sums of rounded durations, so each is put a little before its frame.
    stop, limit = clip.stop - _ROUNDING_SECONDS, clip.limit - _ROUNDING_SECONDS
    timeline = video.timeline(max(times.min(), clip.start) - half, min(max(stop, times.max() + half), limit))
    shown = timeline.seconds
    count = f"has {counted(int((shown < stop).sum()), 'frame')} for {counted(len(times), 'step')}"
    numbers = ((shown[:-1] + shown[1:]) / 2).searchsorted(times)
    gaps = abs(shown[numbers] - times) if len(shown) else np.full(len(times), np.inf)
    if len(lacking := np.flatnonzero(gaps >= half)):
        misfit = f"{count}, and none near {times[lacking[0]]:.3f} s for step {lacking[0]}"
        return _Match(timeline, numbers, misfit, False)
    last = shown[numbers.max()]
    if last >= stop or ((shown >= last + period - _ROUNDING_SECONDS) & (shown < stop)).any():
        return _Match(timeline, numbers, count, True)
    if gaps.max() > _LEROBOT_TOLERANCE:
        misfit = (
            f"has its nearest frame {gaps.max():.2g} s from the time of step {gaps.argmax()}, and LeRobot "
            f"allows {_LEROBOT_TOLERANCE} s"
        )
        return _Match(timeline, numbers, misfit, True)
    return _Match(timeline, numbers, None, True)


def _clips(videos: VideoIndex, piece: Piece) -> Iterator[tuple[Clip, range]]:
    """Yield the clips that a piece touches, each with all its rows."""
    first, last = videos.ends.searchsorted([piece.start, piece.stop - 1], "right").tolist()
    for number in range(first, last + 1):
        span = range(videos.ends[number - 1] if number else 0, videos.ends[number])
        yield from [(videos.clips[number], span)] * bool(span)


def has_random_access(field: Field) -> bool:
    """Return whether a frame can be reached without decoding far more, as it cannot in a large .npz."""
    longest = field.arrays[int(field.lengths.argmax())]
    return all(_block_bytes(array) <= _MOST_BLOCK_BYTES for _, array in stored(0, longest))


def _block_bytes(array: Array) -> int:
    """Return the bytes of the rows that are compressed together with any one."""
    spec = array.spec
    if spec.chunks:
        return spec.nbytes * min(spec.chunks[0], spec.shape[0]) // max(spec.shape[0], 1)
    return spec.nbytes if spec.codecs else 0


def _rows_together(field: Field, array: Array) -> int:
    """Return how many stored rows are read for about the price of one."""
    if field.kind == "image":
        # A view may read a whole episode for any row of it.
        size = _MOST_BLOCK_BYTES if is_view(array) else _block_bytes(array) or _NEAR_BYTES
        return max(1, min(size, _MOST_BLOCK_BYTES) // (array.spec.nbytes // array.spec.shape[0]))
    is_packed = field.dtype.hasobject or _block_bytes(array) > field.row_bytes
    return _STILLS_TOGETHER if field.kind == "encoded" and is_packed else 1


def _cells(piece: Piece, rows: Ints, at_once: int, gap: int) -> Iterator[tuple[int, Any]]:
    """Yield each row with its stored value. Rows that are at most `gap` apart are read together."""
    for near in np.split(rows, np.flatnonzero((np.diff(rows) > gap) | (np.diff(rows // at_once) > 0)) + 1):
        wanted = near.tolist()
        values = piece.store.read(piece.array, wanted[0], wanted[-1] + 1)
        yield from ((row, values[row - wanted[0]]) for row in wanted)


def is_camera(dataset: Dataset, field: Field) -> bool:
    """Return whether a field has one frame a row. Bytes may be anything, so some rows are looked at."""
    if field.kind not in CAMERA_KINDS or not field.rows or (field.dtype.kind == "O" and field.row_shape):
        return False
    if field.kind != "encoded" or field.dtype.kind != "O":
        return True
    try:
        stream = Stream(dataset, field)
        rows = np.linspace(0, field.rows - 1, _ROWS_SAMPLED, dtype=int).tolist()
        cells = (bytes(stream.read(row, row + 1)[0]) for row in rows)
        return any(looks_encoded(cell) or cell.startswith(_TIFF) for cell in cells)
    except RlstatsError:
        return True  # Whoever reads its frames will say so.


def chosen_cameras(dataset: Dataset, keys: Patterns, exclude: Patterns, images: bool) -> list[Field]:
    """Return the cameras to decode. With `images`, those that the keys match, or all if they match none.

    Without it, a pattern chooses compressed cameras only if it matches no numbers, since decoding is slow.
    """
    asked: list[Field] = []
    for pattern in as_list(keys):
        found = matching(dataset, pattern)
        if images or not _has_numbers(found):
            asked += [field for field in found if is_camera(dataset, field)]
    if images and not asked:
        asked = [field for field in dataset.fields.values() if field.per_step and is_camera(dataset, field)]
        if not asked:
            log.warning("%s has no cameras for --images", dataset.name)
    excluded = matching(dataset, exclude)
    return [field for field in dataset.fields.values() if field in asked and field not in excluded]


def with_cameras(
    dataset: Dataset,
    keys: Patterns,
    exclude: Patterns,
    default: Callable[[Field], bool],
    cameras: list[Field],
) -> list[Field]:
    """Return what `select_fields` gives, and the cameras. A key may match nothing but cameras."""
    others = [
        pattern
        for pattern in as_list(keys)
        if _has_numbers(found := matching(dataset, pattern))
        or not any(is_camera(dataset, one) for one in found)
    ]
    fields = select_fields(dataset, others, exclude, default) if others or not keys else []
    wanted = {*fields, *cameras} - {*matching(dataset, exclude)}
    return [field for field in dataset.fields.values() if field in wanted]


def _has_numbers(fields: list[Field]) -> bool:
    return any(field.kind in ("numeric", "image") for field in fields)


class DecodedFrames:
    """Reads rows of a camera's stream as images of one shape, resized if there is a `size`."""

    def __init__(self, stream: Stream, size: Size | None = None, keeps_open: bool = False) -> None:
        self._stream, self._size, self.camera = stream, size, Camera(stream, keeps_open=keeps_open)
        (first,) = self._resized(np.zeros(1, np.int64))
        self.field = replace(
            stream.field, kind="image", row_shape=first.shape, dtype=first.dtype, channel_order="rgb"
        )

    def at(self, rows: Ints) -> Iterator[Frame]:
        """Yield the frames of these rows, which are in ascending order."""
        for row, frame in zip(rows.tolist(), self._resized(rows), strict=True):
            if (frame.shape, frame.dtype) != (self.field.row_shape, self.field.dtype):
                first = f"the first frame is {self.field.dtype} {self.field.row_shape}"
                raise CameraError(self._stream.describe(row), f"is {frame.dtype} {frame.shape}, but {first}")
            yield frame

    def read(self, start: int, stop: int) -> NDArray[Any]:
        out = np.empty((stop - start, *self.field.row_shape), self.field.dtype)
        for number, frame in enumerate(self.at(np.arange(start, stop))):
            out[number] = frame
        return out

    def _resized(self, rows: Ints) -> Iterator[Frame]:
        return (resize_frame(frame, self._size) if self._size else frame for frame in self.camera.at(rows))
