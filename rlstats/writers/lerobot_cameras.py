"""Write a LeRobot copy's cameras, and measure them.

Colour becomes video. A camera that video cannot hold as asked, such as grey or depth, or any camera of a
lossless copy that would have to be encoded, becomes pictures in the data files.
"""

from __future__ import annotations

import functools
import io
import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rlstats.aliases import Floats, Ints, Json
from rlstats.datasets.names import stored_info
from rlstats.errors import RlstatsError, counted, import_extra
from rlstats.files.location import Location
from rlstats.files.places import locate
from rlstats.files.writes import copies_of, copy_bytes
from rlstats.storage.base import BYTES, Clip
from rlstats.storage.frames import Frame, channel_axis
from rlstats.storage.writer import object_array
from rlstats.writers import video
from rlstats.writers.lerobot_source import stored_statistics
from rlstats.writers.lerobot_stats import Histogram, is_sound, pooled
from rlstats.writers.recording import Column, Recording, Work
from rlstats.writers.video import Packets

VIDEO_FILE_BYTES = 200 << 20
_ENCODER_BYTES = 128 << 20
# Up to this many values, decoding takes a few seconds, so even frames that are only copied are measured.
_ALWAYS_MEASURED_VALUES = 1 << 30
_SPOT_FRAMES, _SPOT_TOLERANCE = 4, 0.1
# Encoding may move the mean colours of a frame's sixteenths by this much on average, of 255.
_TOLERANCE = 10


def channels_last(frame: Frame) -> Frame:
    axis = channel_axis(frame.shape)
    return frame[..., None] if axis is None else np.moveaxis(frame, axis, -1)


def is_picture(column: Column) -> bool:
    """Return whether a camera's frames fit a picture: bytes in 1, 3 or 4 channels, or depth of 16 bits."""
    if column.kind != "frames" or column.change or len(column.row_shape) > 3:
        return column.kind == "pictures" and bool(column.reader and column.reader.is_camera)
    channels = channels_last(np.empty(column.row_shape, np.uint8)).shape[-1]
    is_filmed = column.reader and column.reader.field.kind == "video"
    return bool(is_filmed) or (column.dtype.name, channels) in {
        ("uint8", 1),
        ("uint8", 3),
        ("uint8", 4),
        ("uint16", 1),
    }


class Place(NamedTuple):
    file: int
    first_frame: int


class CameraWriter:
    """One camera. Every rank makes one, and takes it through `write`."""

    def __init__(self, recording: Recording, work: Work, column: Column, number: int) -> None:
        self._recording, self._work, self.column, self._label = recording, work, column, f"camera-{number}"
        self._kept, self._count = recording.kept, len(recording.kept)
        first = next(self._frames(0))
        self.shape, self._dtype = first.shape, first.dtype
        self._depths = self._stored_clip(0)[2] if self._is_filmed(0) else None
        self.places: list[Place] = []
        """Where each episode lies among the videos. It is empty for a camera of pictures."""
        self.details: Json = {"is_depth_map": True, "depth_unit": "mm"} if self._dtype == np.uint16 else {}
        self._inherited: dict[int, Json] = {}

    def _frames(self, episode: int) -> Iterator[Frame]:
        return map(channels_last, self._recording.frames(self.column, episode))

    def _is_filmed(self, episode: int) -> bool:
        return bool(self.column.reader_of and self.column.reader_of(episode).field.kind == "video")

    def _stored_clip(self, episode: int) -> tuple[Clip, Floats, Floats | None, float]:
        """Return where a filmed episode lies, the seconds of its kept frames, its depths and its period."""
        assert self.column.reader_of
        steps, kept = self.column.reader_of(episode).steps, self._kept
        row = int(steps.rows(kept.episodes[episode : episode + 1], kept.first[episode])[0])
        piece = next(steps.stream.pieces(row, row + 1))
        index = _video_index(piece.store, piece.array)
        number = int(index.ends.searchsorted(piece.start, "right"))
        span = range(index.ends[number - 1] if number else 0, index.ends[number])
        times = index.timestamps(span)[piece.start - span.start :][: kept.lengths[episode]]
        return index.clips[number], index.clips[number].start + times, index.depths, index.period

    def write(self, path_of: Any, one_file_each: bool) -> None:
        """Write the videos, if the camera gets any. `path_of` gives the path of a file by its number."""
        sources, clips = self._find_clips()
        is_colour = self.shape[-1] == 3 and self._dtype == np.uint8 and self.column.kind == "frames"
        is_video = self._depths is not None or (is_colour and (all(clips) or not self._work.lossless))
        codec = next((clip.codec for clip in clips if clip), "av1")
        if not all(clip and clip.codec == codec for clip in clips) and not video.can_encode(codec):
            codec = "av1"
        clips = [clip if is_video and clip and clip.codec == codec else None for clip in clips]
        settings = video.encoder_settings(codec, self._depths is not None) if is_video else None
        self._inherit([episode for episode, clip in enumerate(clips) if clip])
        if settings:
            self._describe(settings, clips)
        made = self._measure_and_encode(clips, settings)
        if settings:
            files = [sources[i] if clips[i] else locate(self._scratch(i, "mp4")) for i in range(self._count)]
            self._join(files, [clip or made[i] for i, clip in enumerate(clips)], path_of, one_file_each)
        elif self.column.kind == "frames":
            read = self.column.read
            pictures = lambda *steps: object_array([_as_picture(frame) for frame in read(*steps)], (-1,))  # noqa: E731
            self.column = replace(self.column, read=pictures, dtype=BYTES, row_shape=(), kind="pictures")

    def _find_clips(self) -> tuple[dict[int, Location], list[Packets | None]]:
        """Return the file of each episode that is video, and the clips that can be copied as they are."""
        kept, clips = self._kept, dict[int, Packets | None]()
        filmed = [episode for episode in range(self._count) if kept.every == 1 and self._is_filmed(episode)]
        files = {episode: self._stored_clip(episode)[0].location for episode in filmed}
        runs = [list(run) for _, run in itertools.groupby(filmed, files.__getitem__)]

        def find(number: int) -> list[Packets | None]:
            found = [self._stored_clip(episode) for episode in runs[number]]
            return video.find_clips(found[0][0].location, [one[:2] for one in found], found[0][3])

        costs = [int(kept.lengths[run].sum()) * self.column.row_bytes // 50 for run in runs]
        for run, found in zip(
            runs, self._work.journal.run(f"{self._label}-find", "cutting", costs, find), strict=True
        ):
            clips |= {episode: Packets(*clip) for episode, clip in zip(run, found, strict=True) if clip}
        size = f"({self.shape[1]}, {self.shape[0]},"
        return files, [
            clip if (clip := clips.get(i)) and clip.setup.startswith(size) else None
            for i in range(self._count)
        ]

    def _describe(self, settings: Json, clips: list[Packets | None]) -> None:
        """Set the feature's `info`, and tell the user of what is encoded with a loss."""
        assert self.column.reader_of
        store, field = self._kept.dataset.store(int(self._kept.sources[0])), self.column.reader_of(0).field
        former = stored_info(store).get("features", {}).get(field.name, {}) if self._is_filmed(0) else {}
        former = former.get("info") or former.get("video_info") or {}
        self.details = {"video.is_depth_map": False, "has_audio": False} | (
            settings | former | {"video.codec": settings["video.codec"]} if any(clips) else former | settings
        )
        sizes = dict(zip(("video.height", "video.width", "video.channels"), self.shape, strict=True))
        self.details |= sizes | {"video.fps": self._recording.fps}
        if (encoded := clips.count(None)) and self._depths is None:
            self._recording.notes.append(
                f"{self.column.name}: {counted(encoded, 'episode')} encoded as {settings['video.codec']} "
                "video, which is lossy. With --lossless the frames are stored exactly, as PNG pictures."
            )

    def _inherit(self, copied: list[int]) -> None:
        """Take the dataset's own statistics of the episodes that are copied whole, unless they are few."""
        kept, dataset = self._kept, self._kept.dataset
        whole = [i for i in copied if kept.lengths[i] == dataset.episodes.length[kept.episodes[i]]]
        values = int(kept.lengths[whole].sum()) * math.prod(self.shape)
        if self._work.measures_cameras or values <= _ALWAYS_MEASURED_VALUES or not self.column.reader_of:
            return
        for source, run in itertools.groupby(whole, lambda episode: int(kept.sources[episode])):
            own, first = (
                list(run),
                dataset.episodes.part.searchsorted(dataset.part_sources.searchsorted(source)),
            )
            stored = stored_statistics(
                dataset.sources[source].location, self.column.reader_of(own[0]).field.name
            )
            entries = {i: stored[at] for i in own if (at := kept.episodes[i] - first) < len(stored)}
            entries = {i: entry for i, entry in entries.items() if is_sound(entry, self.shape[-1])}
            if entries and self._is_plausible(*next(iter(entries.items()))):
                self._inherited |= {
                    i: entry | {"count": [int(kept.lengths[i])]} for i, entry in entries.items()
                }
        if self._inherited:
            self._recording.notes.append(
                f"{self.column.name}: the statistics of {counted(len(self._inherited), 'episode')} are the "
                "dataset's own, since their video was not decoded. With --images every frame is measured."
            )

    def _is_plausible(self, episode: int, entry: Json) -> bool:
        """Return whether a few frames bear out an episode's statistics, which converters may leave blank."""
        assert self.column.reader_of
        steps = np.unique(np.linspace(0, self._kept.lengths[episode] - 1, _SPOT_FRAMES, dtype=np.int64))
        seen = self._histogram(
            self.column.reader_of(episode).frames(self._kept.episodes[episode], steps)
        ).entry()
        spread = _SPOT_TOLERANCE * (1 if self._depths is None else self._depths[-1])
        return all(np.allclose(seen[key], entry[key], 0, spread) for key in ("mean", "std"))

    def _scratch(self, episode: int, suffix: str) -> Path:
        return self._work.stage.scratch / f"{self._label}-{episode}.{suffix}"

    def _histogram(self, frames: Iterable[Frame] = ()) -> Histogram:
        """Count frames as they are read. Those of a depth video are counted by their codes."""
        usual = np.arange(256) / 255 if self._dtype == np.uint8 else np.arange(1 << 16, dtype=np.float64)
        histogram = Histogram(self.shape[-1], usual if self._depths is None else self._depths)
        for frame in frames:
            histogram.add(self._codes(frame))
        return histogram

    def _codes(self, frame: Frame) -> Frame:
        if self._depths is None:
            return frame
        return np.minimum(self._depths.searchsorted(frame), len(self._depths) - 1).astype(np.uint16)

    def _measure_and_encode(self, clips: list[Packets | None], settings: Json | None) -> dict[int, Packets]:
        """Count the values of each episode as the copy has them, after encoding it if it has no clip."""
        job, todo = self._work.job, [i for i in range(self._count) if i not in self._inherited]
        at_once = min(job.threads(_ENCODER_BYTES), -(-len(todo) // job.team.size) or 1)

        def prepare(number: int) -> Packets | None:
            episode, clip = todo[number], None
            if settings and not clips[episode]:
                clip, histogram = self._encode(episode, settings, max(1, job.workers // at_once))
            else:
                histogram = self._histogram(self._frames(episode))
            np.save(self._scratch(episode, "npy"), histogram.counts)
            self._work.journal.unflushed.add(self._scratch(episode, "npy"))
            return clip

        costs = (self._kept.lengths[todo] * math.prod(self.shape)).tolist()
        phase = "encoding" if settings and not all(clips) else "measuring"
        made = self._work.journal.run(
            f"{self._label}-encode", phase, costs, prepare, bytes_each=_ENCODER_BYTES
        )
        return {episode: Packets(*clip) for episode, clip in zip(todo, made, strict=True) if clip}

    def _encode(self, episode: int, settings: Json, threads: int) -> tuple[Packets, Histogram]:
        """Encode an episode, decode it again, and compare each frame with the one that went in."""
        path, fps, count = (
            self._scratch(episode, "mp4"),
            self._recording.fps or 1,
            int(self._kept.lengths[episode]),
        )
        given, histogram, errors = list[Floats](), self._histogram(), []

        def noted() -> Iterator[Frame]:
            for frame in map(self._codes, self._frames(episode)):
                given.append(_sketch(frame))
                yield frame if self._depths is None else frame[..., 0]

        video.encode(noted(), path, fps, settings, threads)
        self._work.journal.unflushed.add(path)
        for sketch, frame in zip(given, video.decoded(locate(path), count), strict=False):
            errors.append(abs(_sketch(frame) - sketch).mean())
            histogram.add(frame)
        (clip,) = video.find_clips(
            locate(path), [(Clip(locate(path), 0, math.inf, math.inf), np.arange(count) / fps)], 1 / fps
        )
        if not clip or len(errors) != count or max(errors) > _TOLERANCE:
            where = self._kept.dataset.describe_episode(int(self._kept.episodes[episode]))
            raise RlstatsError(
                f"{self.column.name}: the video of {where} came out unlike its frames, so nothing was "
                "published. Pass --lossless to store them as pictures."
            )
        return clip, histogram

    def _join(self, files: list[Location], clips: list[Packets], path_of: Any, one_file_each: bool) -> None:
        """Put the clips into files, and check that each can be read back, bit for bit and on time."""
        members: list[list[int]] = []
        growing: dict[object, tuple[int, int, int]] = {}
        for episode, clip in enumerate(clips):
            # The episodes of one of the dataset's files stay together, as far as they are kept.
            key = episode if one_file_each else clip.setup if clip.is_whole_file else files[episode]
            number, size, frames = growing.get(key, (-1, VIDEO_FILE_BYTES, 0))
            if size + clip.size > VIDEO_FILE_BYTES and (number < 0 or clip.is_whole_file):
                number, size, frames = len(members), 0, 0
                members.append([])
            members[number].append(episode)
            self.places.append(Place(number, frames))
            growing[key] = number, size + clip.size, frames + clip.count
        fps, unflushed = self._recording.fps or 1, self._work.journal.unflushed

        def write(number: int) -> None:
            own, path = members[number], path_of(number)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.unlink(missing_ok=True)
            if len(own) == 1 and clips[own[0]].is_whole_file and self._is_filmed(own[0]):
                for piece in copies_of(files[own[0]], str(path), 0, files[own[0]].state().size):
                    copy_bytes(piece, unflushed)
            else:
                video.join([(files[episode], clips[episode]) for episode in own], path, fps)
                unflushed.add(path)
            unlimited = Clip(locate(path), 0, math.inf, math.inf)
            times = [(self.places[i].first_frame + np.arange(clips[i].count)) / fps for i in own]
            found = video.find_clips(locate(path), [(unlimited, one) for one in times], 1 / fps)
            if [clip and clip.checksum for clip in found] != [clips[episode].checksum for episode in own]:
                raise RlstatsError(
                    f"{path.name} of {self.column.name} was not read back as it was written. Run again."
                )

        costs = [sum(clips[episode].size for episode in own) for own in members]
        self._work.require_space(sum(costs))
        self._work.journal.run(f"{self._label}-join", "writing video", costs, write)

    @functools.cached_property
    def _shared_keys(self) -> list[str]:
        """The statistics that every episode has. Older datasets have no quantiles."""
        keys = self._histogram([np.zeros(self.shape, self._dtype)]).entry()
        return [key for key in keys if all(key in entry for entry in self._inherited.values())]

    def statistics(self, episodes: Iterable[int]) -> Json:
        """Return the statistics of some episodes together."""
        histogram, entries, measured = self._histogram(), [], 0
        for episode in episodes:
            if episode in self._inherited:
                entries.append(self._inherited[episode])
            else:
                histogram.counts += np.load(self._scratch(episode, "npy"))
                measured += int(self._kept.lengths[episode])
        entries += [histogram.entry() | {"count": [measured]}] if measured else []
        return pooled([{key: entry[key] for key in (*self._shared_keys, "count")} for entry in entries])


@functools.lru_cache(maxsize=8)
def _video_index(store: Any, array: Any) -> Any:
    return store.video_index(array)


def _sketch(frame: Frame) -> NDArray[np.float64]:
    """Return the mean colour of each sixteenth of a frame, from a sample of its pixels."""
    sample = frame[:: max(1, len(frame) // 64), :: max(1, frame.shape[1] // 64)]
    rows, columns = (np.unique(np.arange(4) * n // 4) for n in sample.shape[:2])
    sums: Ints = np.add.reduceat(np.add.reduceat(sample, rows, dtype=np.int64), columns, axis=1)
    return sums * (len(rows) * len(columns) / math.prod(sample.shape[:2]))


def _as_picture(frame: Frame) -> bytes:
    """Encode a frame as PNG, or as TIFF if it is depth, as LeRobot does."""
    frame, file = channels_last(frame), io.BytesIO()
    picture = import_extra("PIL.Image", "video", "writing pictures", "pillow").fromarray(
        frame.squeeze(-1) if frame.shape[-1] == 1 else frame
    )
    picture.save(file, "PNG", compress_level=1) if frame.itemsize == 1 else picture.save(file, "TIFF")
    return file.getvalue()
