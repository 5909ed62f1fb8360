"""What `check --images` finds: frames that are missing, black or frozen, and wrong statistics of them."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from rlstats.aliases import Floats, Ints
from rlstats.datasets.cameras import Camera, CameraError, is_read_by_frame
from rlstats.datasets.dataset import Dataset, Field
from rlstats.datasets.stream import Stream
from rlstats.diagnosis.comparison import Limits
from rlstats.diagnosis.reading import episode_numbers, place_of
from rlstats.diagnosis.report import FAULT, WARNING, Finding, finding
from rlstats.errors import RlstatsError, counted
from rlstats.formats.stats import Stats
from rlstats.parallel.folds import Fold, run_folds
from rlstats.parallel.job import Job
from rlstats.stats.moments import Moments
from rlstats.storage.frames import Frame, channel_axis
from rlstats.trainers.lerobot import stored_features

# Frames are compared by the means of squares of this side, in which a codec's noise cancels out.
_CELL = 8
# In levels of 255. A frozen picture, once encoded, wanders by up to `_WANDER` in its worst square, and a
# third of its frames repeat the one before to within `_REPEAT` on average. Other frozen pictures are exactly
# equal.
_BLACK, _WANDER, _REPEAT = 8.0, 16.0, 0.25
# A robot may stand still for a while, so a freeze is at least this many steps and this share of its episode.
_FREEZE_STEPS, _FREEZE_SHARE = 10, 0.4
# From this share of an episode on, a camera has failed.
_FAILED = 0.9
# LeRobot samples frames before it compresses them, so its right statistics differ a little from the video's.
_STORED_SHIFT, _STORED_RATIO = 0.25, 1.5
_FRAME_BYTES = 1 << 20  # A guess, since the first frame may be the one that is missing.

# With these troubles some frames were not seen, so the moments are not those of the whole dataset.
_UNSEEN = ("camera-unreadable", "camera-frames")


class Trouble(NamedTuple):
    """What is wrong with a camera in one episode."""

    kind: str
    severity: str
    row: int
    """The row of the stream at which it begins."""
    message: str


@dataclass
class _Viewing:
    """What the frames of a run of episodes showed."""

    troubles: list[Trouble] = field(default_factory=list)
    moments: dict[tuple[int, int, bool], Moments] = field(default_factory=dict)
    """By source, number of channels, and whether the pixels are bytes."""

    def merge(self, other: _Viewing) -> _Viewing:
        self.troubles += other.troubles
        for key, moments in other.moments.items():
            self.moments[key] = self.moments[key].merge(moments) if key in self.moments else moments
        return self


class CameraCheck:
    """Decodes the frames of some cameras, and reports what is wrong with them."""

    def __init__(
        self, dataset: Dataset, fields: Sequence[Field], chosen: Ints | None, stride: int, job: Job
    ) -> None:
        """Every rank must call this."""
        streams = [Stream(dataset, one, chosen) for one in fields if not one.problem]
        self._cameras = [Camera(stream, stride) for stream in streams if stream.rows]
        self._dataset, self._is_whole = dataset, chosen is None
        folds = []
        for camera in self._cameras:
            costs = np.diff(camera.stream.bounds) * _FRAME_BYTES // stride
            folds.append(Fold(costs, functools.partial(_view, camera), _Viewing.merge, 32 * _FRAME_BYTES))
        self._viewings = run_folds("cameras", folds, job)
        self.names = tuple(camera.stream.field.name for camera in self._cameras)

    def findings(self, given: Stats | None, limits: Limits) -> Iterator[Finding]:
        stored: dict[int, list[Stats]] = {}  # What each source's own files say.
        for number, one in enumerate(self._dataset.sources if self.names else ()):
            try:
                if one.kind == "lerobot":
                    stored[number] = stored_features(one.location.child("meta"), self.names)
            except RlstatsError as error:
                yield finding("camera-stats", None, str(error))
        for camera, viewing in zip(self._cameras, self._viewings, strict=True):
            name = camera.stream.field.name
            for _, alike in itertools.groupby(sorted(viewing.troubles), lambda trouble: trouble[:2]):
                yield _finding(camera.stream, list(alike))
            if not is_read_by_frame(camera.stream.field):
                continue  # Plain arrays are compared as any other numbers are.
            is_whole = self._is_whole and not any(trouble.kind in _UNSEEN for trouble in viewing.troubles)
            pooled: dict[tuple[int, bool], Moments] = {}
            for (source, width, is_bytes), own in viewing.moments.items():
                pooled.setdefault((width, is_bytes), Moments(width)).merge(own)
                for theirs in stored.get(source, ()) if is_whole else ():
                    yield from _compared(own, theirs, name, is_bytes, _STORED_SHIFT, _STORED_RATIO)
            for (_, is_bytes), own in pooled.items():
                if given is not None:
                    yield from _compared(own, given, name, is_bytes, limits.max_shift, limits.max_ratio)

    def troubled(self) -> dict[str, Ints]:
        """Return, for each camera, the numbers of the episodes in which it has any trouble."""
        return {
            name: episode_numbers(camera.stream, np.array([one.row for one in viewing.troubles], np.int64))
            for name, camera, viewing in zip(self.names, self._cameras, self._viewings, strict=True)
        }


class _Freezes:
    """Watches the frames of one episode for the longest run in which nothing happens."""

    def __init__(self, is_video: bool) -> None:
        self._is_lossy = is_video
        self._first = self._previous = np.empty(0)
        self.longest = range(0)

    def see(self, rows: range, cells: Frame) -> None:
        """Take the next frame, as the means of its squares, with the rows that it stands for."""
        if cells.shape != self._first.shape or abs(cells - self._first).max() > _WANDER * self._is_lossy:
            self._first, self._start, self._frames, self._repeats = cells, rows.start, 0, 0
        else:
            self._frames += 1
            self._repeats += bool(abs(cells - self._previous).mean() <= _REPEAT)
            if 3 * self._repeats >= self._frames:
                self.longest = max(self.longest, range(self._start, rows.stop), key=len)
        self._previous = cells


def _view(camera: Camera, number: int) -> _Viewing:
    """Decode the frames of the stream's episode at this position."""
    stream, viewing, black = camera.stream, _Viewing(), []
    start, stop = stream.bounds[number : number + 2].tolist()
    source = int(stream.dataset.part_sources[stream.dataset.episodes.part[stream.episodes[number]]])
    freezes = _Freezes(stream.field.kind == "video")
    try:
        if misfit := camera.misfit(start, stop):
            return _Viewing([Trouble("camera-frames", FAULT, start, misfit)])
        for row, stored in camera.frames(start, stop):
            frame = _channels_last(stored) if stream.field.kind == "image" else stored
            is_bytes, cells, width = frame.dtype == np.uint8, _cell_means(frame), frame.shape[-1]
            moments = viewing.moments.setdefault((source, width, is_bytes), Moments(width))
            (moments.add_finite if frame.dtype.kind == "f" else moments.add)(frame)
            if abs(cells).max() <= _BLACK * is_bytes:
                black.append(row)
            else:
                freezes.see(range(row, min(row + camera.stride, stop)), cells)
    except CameraError as error:
        return _Viewing([Trouble("camera-unreadable", FAULT, start, error.finding)])
    if black:
        seen = len(camera.rows(start, stop))
        message = f"{len(black):,} of {counted(seen, 'frame')} are black"
        viewing.troubles.append(Trouble("camera-black", _severity(len(black) / seen), black[0], message))
    if len(frozen := freezes.longest) >= max(_FREEZE_STEPS, _FREEZE_SHARE * (stop - start)):
        message = f"the picture does not change for {len(frozen):,} of {stop - start:,} steps"
        severity = _severity(len(frozen) / (stop - start))
        viewing.troubles.append(Trouble("camera-frozen", severity, frozen.start, message))
    return viewing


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
    kind, severity, row, message = troubles[0]
    message, name = message.removeprefix(f"{stream.field.name}: "), stream.field.name
    if kind != "camera-unreadable":
        message = f"In {stream.dataset.describe_episode(stream.locate(row).episode)}, {message}"
    others = f" It is the same in {counted(len(troubles) - 1, 'more episode')}." * (len(troubles) > 1)
    places = (place_of(stream, trouble.row) for trouble in troubles)
    return finding(kind, name, f"{message}.{others}", len(troubles), severity=severity, places=places)


def _compared(
    own: Moments, stats: Stats, name: str, is_bytes: bool, shift: float, ratio: float
) -> Iterator[Finding]:
    """Report statistics that are off by more than `shift` stds in a mean, or by `ratio` in a std."""
    given = stats.fields.get(name)
    if not (given and given.has("mean") and given.has("std")) or given.mean.size != own.width:
        return
    # Trainers keep colours from 0 to 1, and a fit keeps them as they are stored.
    white = 255 if is_bytes and given.dtype is None and given.mean.max() <= 1 else 1
    mean, std, slack = given.mean.ravel(), given.std.ravel(), 2 * is_bytes / white + 1e-9
    true_mean, true_std = own.mean / white, np.sqrt(own.var) / white
    wide, narrow = np.maximum(std, true_std), np.minimum(std, true_std)
    wrong = (abs(mean - true_mean) > shift * wide + slack) | (wide > ratio * narrow + slack)
    if wrong.any():
        theirs = f"{stats.label} has mean {_listed(mean)} and std {_listed(std)}"
        message = f"{theirs}, but the frames have {_listed(true_mean)} and {_listed(true_std)}."
        yield finding("camera-stats", name, message, int(wrong.sum()))


def _listed(values: Floats) -> str:
    return "/".join(f"{value:.3g}" for value in values)
