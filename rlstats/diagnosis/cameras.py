"""Findings about cameras: frames that are missing, black or frozen, and wrong statistics of them.

Cameras that nobody asked for get a glance, where that is cheap. It finds a picture that freezes in some
episodes, and a video that is short. Pictures are not decoded for it, since a frozen one repeats its bytes.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from rlstats.aliases import Flags, Floats
from rlstats.datasets.cameras import Camera, CameraError, is_read_by_frame
from rlstats.datasets.dataset import Dataset
from rlstats.datasets.names import stored_info
from rlstats.datasets.stream import Stream
from rlstats.diagnosis.comparison import Limits, basis_of
from rlstats.diagnosis.defects import Flagged, unusual
from rlstats.diagnosis.reading import place_of
from rlstats.diagnosis.report import FAULT, WARNING, Finding, Sign, finding, listing
from rlstats.errors import RlstatsError, counted
from rlstats.files.threads import thread_map
from rlstats.formats.stats import Stats
from rlstats.images import channel_axis
from rlstats.parallel.folds import Fold, run_folds
from rlstats.parallel.job import Job
from rlstats.stats.field import FieldStats
from rlstats.stats.moments import Moments
from rlstats.storage.frames import Frame
from rlstats.trainers.lerobot import stored_features

# Frames are compared by the means of squares of this side, in which a codec's noise cancels out.
_CELL = 8
# In levels of 255. A frozen picture, once encoded, wanders by up to `_WANDER` in its worst square, and a
# third of its frames repeat the one before to within `_REPEAT` on average. Other frozen pictures are exactly
# equal.
_BLACK, _WANDER, _REPEAT = 8.0, 16.0, 0.25
# Only steps in which the robot moves count towards a freeze. One that stands out from the other episodes
# needs `_BRIEF_FREEZE` of them, and any other needs `_FREEZE_STEPS` and this share of its episode's.
_BRIEF_FREEZE, _FREEZE_STEPS, _FREEZE_SHARE = 4.5, 10, 0.4
# From this share of an episode on, a camera has failed.
_FAILED = 0.9
# LeRobot samples frames before it compresses them, so its right statistics differ a little from the video's.
_STORED_SHIFT, _STORED_RATIO = 0.25, 1.5
# A glance reads this many bytes of pictures, at no more than this stride, or decodes this many frames of
# video. A frame of `_SMALL_FRAME` pixels or fewer counts as one, and a larger one as several.
_GLANCE_BYTES, _GLANCE_STRIDE, _GLANCE_FRAMES, _SMALL_FRAME = 1 << 30, 8, 50_000, 128 * 128
_WORKING_BYTES = 32 << 20

# With these troubles some frames were not seen, so the moments are not those of the whole dataset.
_UNSEEN = ("camera-unreadable", "camera-frames")


class Trouble(NamedTuple):
    """What is wrong with a camera in one episode."""

    kind: str
    severity: str
    rows: range
    """The rows of the stream that it concerns."""
    message: str


class _Still(NamedTuple):
    """The run of rows of an episode in which the picture stays while the robot moves most."""

    rows: range
    moving_steps: int
    share: float
    """Those steps as a share of all in which the robot moves."""


@dataclass
class _Viewing:
    """What the frames of a run of episodes showed."""

    troubles: list[Trouble] = field(default_factory=list)
    stills: list[_Still] = field(default_factory=list)
    moments: dict[tuple[int, int, bool], Moments] = field(default_factory=dict)
    """By source, number of channels, and whether the pixels are bytes."""

    def merge(self, other: _Viewing) -> _Viewing:
        self.troubles += other.troubles
        self.stills += other.stills
        for key, moments in other.moments.items():
            self.moments[key] = self.moments[key].merge(moments) if key in self.moments else moments
        return self


class CameraCheck:
    """Decodes the frames of some cameras, and reports what is wrong with them."""

    def __init__(
        self, asked: Sequence[Camera], glanced: Sequence[Camera], moving: Mapping[int, Flags], job: Job
    ) -> None:
        """Every rank must call this. `moving` says in which steps of an episode the robot moves."""
        cameras, self._glanced, folds = [*asked, *glanced], glanced, []
        for camera in cameras:
            costs = (np.diff(camera.stream.bounds) * stored_bytes(camera.stream) / camera.stride).astype(int)
            view = functools.partial(_view, camera, camera in glanced, moving)
            folds.append(Fold(costs, view, _Viewing.merge, _WORKING_BYTES))
        self._viewings = dict(zip(cameras, run_folds("cameras", folds, job), strict=True))
        self.names = tuple(camera.stream.field.name for camera in asked)
        self.flagged: list[Flagged] = []
        for camera, viewing in self._viewings.items():
            viewing.troubles += _freezes(viewing.stills, camera in glanced)
            if camera in glanced:
                # The numbers alone are often downloaded first, and serve well without the videos.
                troubles = viewing.troubles if viewing.stills else []
                viewing.troubles = [trouble._replace(severity=WARNING) for trouble in troubles]
            self.flagged += [_flagged(camera.stream, trouble) for trouble in viewing.troubles]

    def notes(self) -> Iterator[tuple[str, str]]:
        """Yield the name of each camera that got a glance, with what that left out."""
        for camera in self._glanced:
            if self._viewings[camera].stills:
                stride = f", at one frame in {camera.stride}" * (camera.stride > 1)
                yield camera.stream.field.name, f"it was only searched for frozen frames{stride}"

    def findings(self, dataset: Dataset, given: Stats, limits: Limits) -> Iterator[Finding]:
        stored: dict[int, list[Stats]] = {}  # What each source's own files say.
        for number, one in enumerate(dataset.sources if self.names else ()):
            try:
                if one.kind == "lerobot":
                    stored[number] = stored_features(one.location.child("meta"), self.names)
            except RlstatsError as error:
                yield finding("camera-stats", None, str(error))
        for camera, viewing in self._viewings.items():
            name = camera.stream.field.name
            for kind in sorted({trouble[:2] for trouble in viewing.troubles}):
                yield _finding(camera.stream, [one for one in viewing.troubles if one[:2] == kind])
            if not is_read_by_frame(camera.stream.field):
                continue  # Plain arrays are compared as any other numbers are.
            is_whole = camera.stream.rows >= dataset.untrimmed.steps
            is_whole &= not any(trouble.kind in _UNSEEN for trouble in viewing.troubles)
            pooled: dict[tuple[int, bool], Moments] = {}
            for (source, width, is_bytes), own in viewing.moments.items():
                pooled.setdefault((width, is_bytes), Moments(width)).merge(own)
                for theirs in stored.get(source, ()) if is_whole else ():
                    yield from _compared(own, theirs, name, is_bytes, _STORED_SHIFT, _STORED_RATIO)
            for (_, is_bytes), own in pooled.items():
                yield from _compared(own, given, name, is_bytes, limits.max_shift, limits.max_ratio)


def glance_at(streams: Sequence[Stream]) -> list[Camera]:
    """Return those of the cameras that are cheap to search, each with the stride that makes it so."""
    streams = [stream for stream in streams if stream.dataset.has_episodes and not stream.dataset.is_remote]
    videos = [stream for stream in streams if stream.field.kind == "video"]
    pictures = [stream for stream in streams if stream.field.kind != "video"]
    sizes = (one.nbytes if one.field.dtype.kind != "O" else one.rows * stored_bytes(one) for one in pictures)
    stride = max(1, math.ceil(sum(sizes) / _GLANCE_BYTES))
    frames = sum(stream.rows * max(1, _pixels(stream) / _SMALL_FRAME) for stream in videos)
    cheap = [Camera(stream, stride) for stream in pictures if stride <= _GLANCE_STRIDE]
    return cheap + [Camera(stream) for stream in videos if frames <= _GLANCE_FRAMES]


def _pixels(video: Stream) -> float:
    shape = stored_info(video.dataset.store(0)).get("features", {}).get(video.field.name, {}).get("shape")
    return math.prod(sorted(shape)[-2:]) if shape else math.inf


def stored_bytes(stream: Stream) -> float:
    """Return about how many bytes a frame takes on disk, if the cameras share their files equally."""
    dataset, own = stream.dataset, stream.field
    size = sum(source.fingerprint.size for source in dataset.sources if source.fingerprint)
    if own.kind == "video":
        files = [file for i in range(len(dataset.sources)) for file in dataset.store(i).side_files()]
        size = sum(state.size for state in thread_map(lambda file: file.stat(), files) if state)
    each = size / sum(one.rows for one in dataset.fields.values() if one.kind == own.kind)
    return each if own.dtype.kind == "O" else min(each, own.row_bytes)


class _Freezes:
    """Watches the frames of one episode for a run in which nothing happens, though the robot moves."""

    def __init__(self, is_video: bool, start: int, moving: Flags) -> None:
        self._is_lossy, self._origin, self._moved = is_video, start, np.append(0, np.cumsum(moving)).tolist()
        self._first = self._previous = np.empty(0)
        self.worst = _Still(range(0), 0, 0.0)

    def see(self, row: int, cells: Frame) -> None:
        """Take the next frame, as the means of its squares or as a checksum."""
        if cells.shape != self._first.shape or abs(cells - self._first).max() > _WANDER * self._is_lossy:
            self._first, self._start, self._frames, self._repeats = cells, row, 0, 0
        else:
            self._frames += 1
            self._repeats += bool(abs(cells - self._previous).mean() <= _REPEAT)
            moved = self._moved[row + 1 - self._origin] - self._moved[self._start - self._origin]
            if 3 * self._repeats >= self._frames and moved > self.worst.moving_steps:
                self.worst = _Still(range(self._start, row + 1), moved, moved / self._moved[-1])
        self._previous = cells


def _view(camera: Camera, is_glance: bool, moving: Mapping[int, Flags], number: int) -> _Viewing:
    """Look at the frames of the stream's episode at this position."""
    stream, viewing, black = camera.stream, _Viewing(), []
    episode, rows = int(stream.episodes[number]), range(*stream.bounds[number : number + 2].tolist())
    source = int(stream.dataset.part_sources[stream.dataset.episodes.part[episode]])
    moves = np.append(moving.get(episode, np.ones(0, bool)), np.ones(len(rows), bool))[: len(rows)]
    freezes = _Freezes(stream.field.kind == "video", rows.start, moves)
    try:
        if misfit := camera.misfit(rows.start, rows.stop):
            return _Viewing([Trouble("camera-frames", FAULT, rows, misfit)])
        if is_glance and stream.field.kind != "video":
            for row, checksum in _checksums(camera, rows):
                freezes.see(row, np.array([checksum]))
            return _Viewing(stills=[freezes.worst])
        for row, stored in camera.frames(rows.start, rows.stop):
            frame = _channels_last(stored) if stream.field.kind == "image" else stored
            is_bytes, cells, width = frame.dtype == np.uint8, _cell_means(frame), frame.shape[-1]
            if not is_glance:
                moments = viewing.moments.setdefault((source, width, is_bytes), Moments(width))
                (moments.add_finite if frame.dtype.kind == "f" else moments.add)(frame)
            if not is_glance and abs(cells).max() <= _BLACK * is_bytes:
                black.append(row)
            else:
                freezes.see(row, cells)
    except RlstatsError as error:
        if isinstance(error.__cause__, ImportError) and not is_glance:
            raise  # A decoder that is not installed is no fault of the data.
        cause = error.finding if isinstance(error, CameraError) else str(error)
        return _Viewing([Trouble("camera-unreadable", FAULT, rows, cause)])
    if black:
        seen, dark = len(camera.rows(rows.start, rows.stop)), range(black[0], black[-1] + 1)
        message = f"{len(black):,} of {counted(seen, 'frame')} are black"
        viewing.troubles.append(Trouble("camera-black", _severity(len(black) / seen), dark, message))
    viewing.stills.append(freezes.worst)
    return viewing


def _checksums(camera: Camera, rows: range) -> Iterator[tuple[int, int]]:
    """Yield the rows that the camera's stride chooses, each with a checksum of its stored bytes."""
    stream = camera.stream
    # Rows that lie side by side are read together. Each array is read alone, since their paddings differ.
    at_once = 1 if camera.stride > 1 else min(64, _WORKING_BYTES // 8 // stream.field.row_bytes + 1)
    for store, array, start, stop, position in stream.pieces(rows.start, rows.stop):
        for at in range(start, stop, at_once * camera.stride):
            cells = store.read(array, at, min(at + at_once, stop))
            yield from enumerate(map(zlib.crc32, cells), position + at - start)


def _freezes(stills: Sequence[_Still], is_glance: bool) -> Iterator[Trouble]:
    """Yield the still pictures that last far longer than in other episodes, or for much of their own."""
    steps = np.array([still.moving_steps for still in stills], float)
    for still, is_unusual in zip(stills, unusual(steps, _BRIEF_FREEZE, 3) if stills else (), strict=True):
        is_long = still.moving_steps >= _FREEZE_STEPS and still.share >= _FREEZE_SHARE
        if is_unusual or (is_long and not is_glance):
            message = f"the picture does not change for {len(still.rows):,} steps, though the robot moves"
            yield Trouble("camera-frozen", _severity(still.share), still.rows, message)


def _flagged(stream: Stream, trouble: Trouble) -> Flagged:
    number, name = int(stream.bounds.searchsorted(trouble.rows.start, "right")) - 1, stream.field.name
    first, stop = (row - int(stream.bounds[number]) for row in (trouble.rows.start, trouble.rows.stop))
    detail = f"{name}: {'it cannot be read' if trouble.kind == 'camera-unreadable' else trouble.message}"
    steps = () if trouble.kind in _UNSEEN else ((first, stop),)
    return Flagged(int(stream.episodes[number]), Sign("camera", detail, name, (), steps))


def brightness(stream: Stream) -> Floats:
    """Return the mean of each channel in a few frames of each episode, shaped (episodes, channels).

    Episodes that cannot be decoded are left out.
    """
    means = []
    for start, stop in itertools.pairwise(stream.bounds.tolist()):
        with contextlib.suppress(RlstatsError):
            frames = [frame for _, frame in Camera(stream, (stop - start) // 4 + 1).frames(start, stop)]
            frames = list(map(_channels_last, frames)) if stream.field.kind == "image" else frames
            if frames:
                means.append(np.mean([_cell_means(frame).mean(axis=(0, 1)) for frame in frames], axis=0))
    return np.array([one for one in means if one.shape == means[0].shape], np.float64)


def _severity(share: float) -> str:
    return FAULT if share >= _FAILED else WARNING


def _channels_last(image: Frame) -> Frame:
    axis = channel_axis(image.shape)
    frame = image[..., None] if axis is None else np.moveaxis(image, axis, -1)
    return frame.reshape(-1, *frame.shape[-2:])


def _cell_means(frame: Frame) -> Frame:
    side = min(_CELL, *frame.shape[:2])
    rows, columns = (length // side for length in frame.shape[:2])
    whole = frame[: rows * side, : columns * side]
    whole = np.nan_to_num(whole, posinf=0, neginf=0) if frame.dtype.kind == "f" else whole
    bands = whole.reshape(rows, side, -1).sum(axis=1, dtype=np.float32)
    means: Frame = np.einsum("rcsk->rck", bands.reshape(rows, columns, side, -1)) / side**2
    return means


def _finding(stream: Stream, troubles: list[Trouble]) -> Finding:
    """Return one finding for troubles of one kind and severity."""
    kind, severity, rows, message = troubles[0]
    message, name = message.removeprefix(f"{stream.field.name}: "), stream.field.name
    if kind != "camera-unreadable":
        message = f"In {stream.dataset.describe_episode(stream.locate(rows.start).episode)}, {message}"
    places = [place_of(stream, trouble.rows.start) for trouble in troubles]
    if others := [place.episode for place in places[1:] if place.episode is not None]:
        message += f". The camera has this trouble in {listing('episode', others, len(others))} too"
    return finding(kind, name, f"{message}.", len(troubles), severity=severity, places=places)


def holds_shares(given: FieldStats) -> bool:
    """Return whether colours go from 0 to 1, as trainers keep them. A fit keeps them as they are stored."""
    return given.dtype is None and bool(given.mean.max() <= 1)


def _compared(
    own: Moments, stats: Stats, name: str, is_bytes: bool, shift: float, ratio: float
) -> Iterator[Finding]:
    """Report statistics that are off by more than `shift` stds in a mean, or by `ratio` in a std."""
    given = stats.fields.get(name)
    if not given or basis_of(given) != "mean and std" or given.mean.size != own.width:
        return
    white = 255 if is_bytes and holds_shares(given) else 1
    mean, std, slack = given.mean.ravel(), given.std.ravel(), 2 * is_bytes / white + 1e-9
    true_mean, true_std = own.mean / white, np.sqrt(own.var) / white
    wide, narrow = np.maximum(std, true_std), np.minimum(std, true_std)
    wrong = (abs(mean - true_mean) > shift * wide + slack) | (wide > ratio * narrow + slack)
    if wrong.any():
        theirs = f"{stats.label} has mean {by_channel(mean)} and std {by_channel(std)}"
        message = f"{theirs}, but the frames have {by_channel(true_mean)} and {by_channel(true_std)}."
        yield finding("camera-stats", name, message, int(wrong.sum()))


def by_channel(values: Floats) -> str:
    return "/".join(f"{value:.3g}" for value in values)
