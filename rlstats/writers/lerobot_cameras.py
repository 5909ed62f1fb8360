"""Write a LeRobot copy's cameras, and measure them.

Colour becomes video, which is copied where it is video already. What video cannot hold as asked, such as grey
frames or those of a lossless copy that would have to be encoded, becomes pictures in the data files.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rlstats.aliases import Floats, Ints, Json
from rlstats.datasets.names import stored_info
from rlstats.errors import RlstatsError, counted
from rlstats.files.location import Location
from rlstats.files.places import locate
from rlstats.formats.jsonfile import pack, unpack
from rlstats.storage.base import BYTES, VideoIndex
from rlstats.storage.frames import Frame
from rlstats.storage.writer import object_array
from rlstats.trainers.lerobot import _pooled as pooled
from rlstats.writers.clips import Packets, find_clips, write_clips
from rlstats.writers.encoding import ENCODERS, as_picture, channels_last, encoded, encoder_settings
from rlstats.writers.extras import stored_counts, stored_statistics
from rlstats.writers.lerobot_stats import KEYS, Histogram, is_sound
from rlstats.writers.recording import Column, Recording, Work
from rlstats.writers.steps import FieldReader

VIDEO_FILE_BYTES = 200 << 20
_ENCODER_BYTES = 128 << 20
# Up to this many values, decoding takes a second or two, so even frames that are only copied are measured.
_ALWAYS_MEASURED_VALUES = 1 << 29
_SPOT_FRAMES, _SPOT_TOLERANCE = 4, 0.1
_PICTURES = {("uint8", 1), ("uint8", 3), ("uint8", 4), ("uint16", 1)}
"""The types and numbers of channels that PNG or TIFF holds."""
_USUAL_COMPRESSION = 50

Clips = dict[int, tuple[Location, Packets]]
"""By episode, a file and the clip in it."""


def is_picture(column: Column) -> bool:
    """Return whether a column is a camera whose frames LeRobot can hold as video or as pictures."""
    reader = column.reader
    if not reader or not reader.is_camera or column.change:
        return False
    if column.kind == "pictures" or reader.field.kind == "video":
        return True
    channels = channels_last(np.empty(column.row_shape, np.uint8)).shape[-1]
    return len(column.row_shape) <= 3 and (column.dtype.name, channels) in _PICTURES


class _Footage(NamedTuple):
    """Where the kept frames of an episode that is video lie."""

    file: Location
    seconds: Floats
    videos: VideoIndex
    is_apart: bool
    """Whether they end before the next episode of the file begins."""


class CameraWriter:
    """One camera. Every rank makes one, and takes it through `write`."""

    def __init__(self, recording: Recording, work: Work, column: Column, number: int) -> None:
        assert column.reader_of and recording.fps
        self._recording, self._work, self._kept, self._fps = recording, work, recording.kept, recording.fps
        self._reader_of: Callable[[int], FieldReader] = column.reader_of
        self._label, self._episodes = f"camera-{number}", range(len(recording.kept))
        self._video_index = functools.lru_cache(maxsize=4)(lambda store, array: store.video_index(array))
        first = next(self._frames(0))
        self.column, self.shape, self._dtype = column, first.shape, first.dtype
        self._depths = self._shared_depths()
        self.places: list[tuple[int, int]] = []
        """For each episode, the number of its video and its first frame there. Empty for pictures."""
        self.details: Json = {"is_depth_map": True, "depth_unit": "mm"} if self._dtype == np.uint16 else {}
        """The feature's `info`."""
        self._clips: Clips = {}
        self._counts: dict[int, str] = {}
        """By episode, its packed `Histogram.counts`. An episode has either those or inherited statistics."""
        self._inherited: dict[int, Json] = {}

    def write(self, path_of: Callable[[int], Path], one_file_each: bool) -> None:
        """Write the videos, if the camera gets any. `path_of` gives the path of a video by its number."""
        clips, is_depth = self._stored_clips(), self._depths is not None
        codecs = list(dict.fromkeys(clip.codec for _, clip in clips.values()))
        is_all_copied = len(clips) == len(self._episodes) and len(codecs) == 1
        is_colour = (self.column.kind, self._dtype.name, self.shape[-1]) == ("frames", "uint8", 3)
        if not (is_depth or is_all_copied or (is_colour and not self._work.lossless)):
            self._measure({}, None)
            if self.column.kind == "frames":
                read = functools.partial(_as_pictures, self.column)
                self.column = replace(self.column, read=read, dtype=BYTES, row_shape=(), kind="pictures")
            return
        # A feature has one codec, so new clips get that of the copied ones.
        codec = codecs[0] if codecs and (is_all_copied or codecs[0] in ENCODERS) else "av1"
        clips = {episode: (file, clip) for episode, (file, clip) in clips.items() if clip.codec == codec}
        settings = encoder_settings(codec, is_depth)
        self._describe(settings, len(self._episodes) - len(clips))
        if not self._work.measures_cameras:
            self._recall(clips)
            self._inherit([episode for episode in clips if episode not in self._counts])
        self._clips = clips | self._measure(clips, settings)
        self._join(path_of, one_file_each)

    def _shared_depths(self) -> Floats | None:
        """Return the distance that each code of a depth video stands for. A feature has one such table."""
        kept, firsts = self._kept, np.unique(self._kept.sources, return_index=True)[1].tolist()
        tables = [self._footage(i).videos.depths if self._is_filmed(i) else None for i in firsts]
        for episode, table in zip(firsts, tables, strict=True):
            if not np.array_equal(np.asarray(table), np.asarray(tables[0])):
                one, other = (kept.dataset.sources[kept.sources[i]].location for i in (0, episode))
                raise RlstatsError(
                    f"{self.column.made_from} has one range or unit of depth in {one} and another in "
                    f"{other}, and LeRobot has room for one. Keep the datasets apart, or pass --exclude "
                    f"{self.column.made_from}."
                )
        return tables[0]

    def _frames(self, episode: int, steps: Ints | None = None) -> Iterator[Frame]:
        """Yield an episode's frames, or some of them, with their channels last."""
        stored = self._kept.stored(
            episode, np.arange(self._kept.lengths[episode]) if steps is None else steps
        )
        return map(channels_last, self._reader_of(episode).frames(int(self._kept.episodes[episode]), stored))

    def _codes(self, frames: Iterable[Frame]) -> Iterable[Frame]:
        """Turn a depth video's distances back into the codes that it stores."""
        if (depths := self._depths) is None:
            return frames
        return (np.minimum(depths.searchsorted(frame), len(depths) - 1).astype(np.uint16) for frame in frames)

    def _is_filmed(self, episode: int) -> bool:
        return self._reader_of(episode).field.kind == "video"

    def _footage(self, episode: int) -> _Footage:
        steps, kept = self._reader_of(episode).steps, self._kept
        (row,) = steps.rows(kept.episodes[[episode]], kept.first[episode])
        (piece,) = steps.stream.pieces(row, row + 1)
        index = self._video_index(piece.store, piece.array)
        number = int(index.ends.searchsorted(piece.start, "right"))
        clip, span = index.clips[number], range(index.ends[number - 1] if number else 0, index.ends[number])
        seconds = clip.start + index.timestamps(span)[piece.start - span.start :][: kept.lengths[episode]]
        return _Footage(clip.location, seconds, index, bool((seconds < clip.limit - index.period / 2).all()))

    def _stored_clips(self) -> Clips:
        """Return the clips of the episodes whose video can be copied as it is."""
        filmed = [episode for episode in self._episodes if self._kept.every == 1 and self._is_filmed(episode)]
        files = {episode: own.file for episode in filmed if (own := self._footage(episode)).is_apart}
        runs = [list(run) for _, run in itertools.groupby(files, files.__getitem__)]

        def find(number: int) -> list[Packets | None]:
            wanted = [self._footage(episode).seconds for episode in runs[number]]
            return find_clips(files[runs[number][0]], wanted, self._fps)

        costs = [
            int(self._kept.lengths[run].sum()) * math.prod(self.shape) // _USUAL_COMPRESSION for run in runs
        ]
        found = itertools.chain(*self._work.journal.run(f"{self._label}-find", "reading video", costs, find))
        clips = {episode: Packets(*clip) for episode, clip in zip(files, found, strict=True) if clip}
        # Frames of another size are left to decoding, which names them.
        return {i: (files[i], clip) for i, clip in clips.items() if (*clip.shape,) == self.shape[:2]}

    def _describe(self, settings: Json, to_encode: int) -> None:
        """Set the feature's `info`, and tell the user of what is encoded with a loss."""
        info = stored_info(self._kept.dataset.store(int(self._kept.sources[0]))) if self._is_filmed(0) else {}
        feature = info.get("features", {}).get(self._reader_of(0).field.name, {})
        former = feature.get("info") or feature.get("video_info") or {}
        merged = former | settings if to_encode == len(self._episodes) else settings | former
        sizes = dict(zip(("video.height", "video.width", "video.channels"), self.shape, strict=True))
        facts = sizes | {"video.codec": settings["video.codec"], "video.fps": self._fps, "has_audio": False}
        self.details = {"video.is_depth_map": self._depths is not None} | merged | facts
        if to_encode and self._depths is None:
            self._recording.notes.append(
                f"{self.column.name}: {counted(to_encode, 'episode')} encoded as {settings['video.codec']} "
                "video, which is lossy. With --lossless the frames are stored exactly, as PNG pictures."
            )

    def _recall(self, clips: Clips) -> None:
        """Take the counts that an earlier copy made of these very packets."""
        shape = self._histogram().counts.shape
        for source, run in itertools.groupby(clips, self._kept.sources.__getitem__):
            known = stored_counts(self._kept.dataset.sources[source].location)
            for episode in run:
                with contextlib.suppress(KeyError, TypeError, ValueError):
                    unpack(counts := known[clips[episode][1].identity], np.int64, shape)
                    self._counts[episode] = counts

    def counts_by_clip(self) -> dict[str, str]:
        """Return what a copy of this copy can `_recall`."""
        return {clip.identity: self._counts[i] for i, (_, clip) in self._clips.items() if i in self._counts}

    def _inherit(self, copied: list[int]) -> None:
        """Take the listed statistics of each episode that is copied whole, unless those are few."""
        kept, dataset = self._kept, self._kept.dataset
        whole = [i for i in copied if kept.lengths[i] == dataset.episodes.length[kept.episodes[i]]]
        if int(kept.lengths[whole].sum()) * math.prod(self.shape) <= _ALWAYS_MEASURED_VALUES:
            return
        for source, run in itertools.groupby(whole, lambda episode: int(kept.sources[episode])):
            own, positions = list(run), kept.episodes_of(source)
            listed = stored_statistics(dataset.sources[source].location, self._reader_of(own[0]).field.name)
            if len(listed) != len(positions):
                continue
            # Some converters give every episode the statistics of its whole dataset, dropped episodes
            # included, and several such datasets may have been merged.
            owners = collections.Counter(str(one.get("mean")) for one in listed)
            entries = {i: listed[kept.episodes[i] - positions.start] for i in own}
            sound = [i for i in own if is_sound(entries[i], self.shape[-1])]
            sound = [i for i in sound if owners[str(entries[i]["mean"])] == 1]
            if all(self._is_plausible(i, entries[i]) for i in {*sound[:1], *sound[-1:]}):
                self._inherited |= {i: entries[i] | {"count": [int(kept.lengths[i])]} for i in sound}
        if self._inherited:
            self._recording.notes.append(
                f"{self.column.name}: the statistics of {counted(len(self._inherited), 'episode')} are those "
                "that the dataset lists for each, which LeRobot takes from a sample, since their video was "
                "not decoded. With --images every frame is measured."
            )

    def _is_plausible(self, episode: int, entry: Json) -> bool:
        """Return whether a few frames bear out an episode's statistics, which converters may leave blank."""
        steps = np.unique(np.linspace(0, self._kept.lengths[episode] - 1, _SPOT_FRAMES, dtype=np.int64))
        seen = self._histogram(self._codes(self._frames(episode, steps))).entry()
        margin = _SPOT_TOLERANCE * (1 if self._depths is None else self._depths[-1])
        return all(np.allclose(seen[key], entry[key], 0, margin) for key in ("mean", "std"))

    def _scratch(self, episode: int) -> Path:
        return self._work.stage.scratch / f"{self._label}-{episode}.mp4"

    def _histogram(self, frames: Iterable[Frame] = ()) -> Histogram:
        usual = np.arange(256) / 255 if self._dtype == np.uint8 else np.arange(1 << 16, dtype=np.float64)
        histogram = Histogram(self.shape[-1], usual if self._depths is None else self._depths)
        for frame in frames:
            histogram.add(frame)
        return histogram

    def _measure(self, clips: Clips, settings: Json | None) -> Clips:
        """Count each episode's values as the copy has them. With `settings`, encode those without a clip."""
        job, journal = self._work.job, self._work.journal
        unmeasured = [i for i in self._episodes if i not in self._counts and i not in self._inherited]
        at_once = min(job.threads(_ENCODER_BYTES), -(-len(unmeasured) // job.team.size) or 1)

        def measure(number: int) -> tuple[str, Packets | None]:
            episode = unmeasured[number]
            frames, path = self._codes(self._frames(episode)), self._scratch(episode)
            if not settings or episode in clips:
                return pack(self._histogram(frames).counts, np.int64), None
            frames = encoded(frames, path, self._fps, settings, max(1, job.workers // at_once))
            counts = pack(self._histogram(frames).counts, np.int64)
            journal.unflushed.add(path)
            seconds = np.arange(self._kept.lengths[episode]) / self._fps
            return counts, find_clips(locate(path), [seconds], self._fps)[0]

        costs = (self._kept.lengths[unmeasured] * math.prod(self.shape)).tolist()
        phase = "encoding" if settings and len(clips) < len(self._episodes) else "measuring"
        # The input's counts may be lost before a run is resumed, which would number these items anew.
        made = journal.run(
            f"{self._label}-encode-{len(costs)}", phase, costs, measure, bytes_each=_ENCODER_BYTES
        )
        found = dict(zip(unmeasured, made, strict=True))
        self._counts |= {episode: counts for episode, (counts, _) in found.items()}
        return {i: (locate(self._scratch(i)), Packets(*clip)) for i, (_, clip) in found.items() if clip}

    def _join(self, path_of: Callable[[int], Path], one_file_each: bool) -> None:
        """Put the clips into files. Episodes that shared a file stay together, and others fill new ones."""
        files: list[list[tuple[Location, Packets]]] = []
        latest: dict[object, tuple[int, int, int]] = {}
        for episode in self._episodes:
            file, clip = self._clips[episode]
            is_alone = clip.frames == clip.file_frames
            key = episode if one_file_each else clip.setup if is_alone else file
            number, size, frames = latest.get(key, (-1, 0, 0))
            if number < 0 or (is_alone and size + clip.size > VIDEO_FILE_BYTES):
                number, size, frames = len(files), 0, 0
                files.append([])
            files[number].append((file, clip))
            self.places.append((number, frames))
            latest[key] = number, size + clip.size, frames + clip.frames

        def write(number: int) -> None:
            write_clips(files[number], path_of(number), self._fps, self._work.journal.unflushed)

        costs = [sum(clip.size for _, clip in own) for own in files]
        self._work.require_space(sum(costs))
        self._work.journal.run(f"{self._label}-join", "writing video", costs, write)

    @functools.cached_property
    def _shared_keys(self) -> list[str]:
        """The statistics that every episode has. Older datasets have no quantiles."""
        return [key for key in KEYS if all(key in entry for entry in self._inherited.values())]

    def statistics(self, episodes: Iterable[int]) -> Json:
        """Return the statistics of some episodes together. Quantiles cannot be pooled from inherited ones."""
        histogram, entries, measured = self._histogram(), [], 0
        for episode in episodes:
            if episode in self._inherited:
                entries.append(self._inherited[episode])
            else:
                histogram.counts += unpack(self._counts[episode], np.int64, histogram.counts.shape)
                measured += int(self._kept.lengths[episode])
        entries += [histogram.entry() | {"count": [measured]}] if measured else []
        return pooled([{key: entry[key] for key in (*self._shared_keys, "count")} for entry in entries])


def _as_pictures(column: Column, episodes: Ints, steps: Ints) -> NDArray[Any]:
    return object_array([as_picture(frame) for frame in column.read(episodes, steps)], (-1,))
