"""Findings about metadata that rlstats can do without, but from which LeRobot would train wrongly."""

from __future__ import annotations

import contextlib
import io
import itertools
import shlex
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rlstats.aliases import Flags, Ints
from rlstats.datasets.cameras import Camera
from rlstats.datasets.dataset import Dataset
from rlstats.datasets.names import TASK_FIELD, read_tasks, stored_info
from rlstats.datasets.stream import Stream
from rlstats.diagnosis.cohorts import marked
from rlstats.diagnosis.passes import Profile
from rlstats.diagnosis.reading import CheckedFeed, place_of
from rlstats.diagnosis.report import (
    DATASET,
    FAULT,
    LEAVE_OUT,
    OUT,
    REWRITE,
    WARNING,
    Finding,
    Place,
    finding,
    listing,
)
from rlstats.errors import RlstatsError, some
from rlstats.files.location import Location
from rlstats.files.places import reporting_damage
from rlstats.scan.identity import episodes_by_source
from rlstats.trainers import lerobot

# LeRobot allows a row's time to be off by this many seconds.
_TOLERANCE = 1e-4
# Stored statistics are stale if a mean or a std is off by this share of the std.
_STALE = 0.05
_RETIME = (
    "rlstats cannot tell which frame goes with which row. If the videos have one frame for each row, set "
    "timestamp to frame_index / fps in the parquet files. To train without the videos, leave them out with "
    f"`rlstats copy {DATASET} --exclude VIDEOS --allow-loss {OUT}`."
)
_EVEN_OUT = (
    "If the steps were even and only the clock was not, write even times with "
    f"`rlstats copy {DATASET} --allow-loss {OUT}`."
)


def metadata_findings(
    dataset: Dataset, chosen: Ints | None, feeds: Mapping[str, CheckedFeed], profiles: Mapping[str, Profile]
) -> Iterator[Finding]:
    """Examine each LeRobot source, as far as it holds the chosen episodes."""
    is_whole = chosen is None and dataset is dataset.untrimmed and len(dataset.sources) == 1
    dataset, seen = dataset.untrimmed, [f for f in feeds.values() if is_whole and _is_normalized(f)]
    for number, own in enumerate(episodes_by_source(dataset)):
        episodes = np.array(own) if chosen is None else np.intersect1d(own, chosen)
        if dataset.sources[number].kind == "lerobot" and len(episodes):
            source = _Source(dataset, number, episodes)
            for found in (source.lists(), source.tasks(), source.statistics(seen, profiles)):
                try:
                    yield from found
                except RlstatsError as error:
                    yield source.fault(str(error))
            # Rows and videos that cannot be read have findings of their own.
            for found in (source.rows(), source.spans()) if dataset.has_episodes else ():
                with contextlib.suppress(RlstatsError):
                    yield from found


def _is_normalized(feed: CheckedFeed) -> bool:
    is_vector = feed.dtype.kind == "f" and feed.per == "element" and len(feed.row_shape) < 2
    return is_vector and feed.role in ("observation", "action")


class _Source:
    """One LeRobot dataset, and the positions of its episodes that are checked."""

    def __init__(self, dataset: Dataset, number: int, episodes: Ints) -> None:
        self._dataset, self._episodes, self._store = dataset, episodes, dataset.store(number)
        self._root, self._info = dataset.sources[number].location, stored_info(self._store)
        self._is_v3 = str(self._info.get("codebase_version")).lstrip("v").startswith("3")
        self._videos = [one for one in dataset.fields.values() if one.kind == "video" and not one.problem]

    def fault(self, message: str, field: str | None = None, **details: Any) -> Finding:
        details.setdefault("places", [Place(str(self._root))])
        return finding("metadata", field, message, **details)

    def lists(self) -> Iterator[Finding]:
        """Hold the list of episodes to the rows. LeRobot 3 takes episode i from row i of the list."""
        yield from map(self.fault, self._store.contradictions())
        folder = f"{self._root.child('meta/episodes')}"
        files = [one for one in self._store.side_files() if self._is_v3 and str(one).startswith(f"{folder}/")]
        numbers = [int(n) for file in files for n in _table(file, ["episode_index"])[0].to_pylist()]
        if wrong := [row for row, number in enumerate(numbers) if row != number]:
            yield self.fault(
                f"The list of episodes in {folder} is out of order or has gaps: row {wrong[0]} is episode "
                f"{numbers[wrong[0]]}. LeRobot looks episodes up by row, and so takes the frames of others."
            )

    def tasks(self) -> Iterator[Finding]:
        """LeRobot 3 takes the prompt of task i from the pandas index of row i."""
        if not (self._is_v3 and (file := self._root.child("meta/tasks.parquet")).stat()):
            return
        table = _table(file)
        indexed = (table.schema.pandas_metadata or {}).get("index_columns", [])
        if not any(
            name != TASK_FIELD and name in [*indexed, "__index_level_0__"] for name in table.schema.names
        ):
            yield self.fault(f"{file} lacks the pandas index of its texts, so each prompt becomes a number.")
        elif list(read_tasks(self._root)) != list(map(str, range(len(table)))):
            yield self.fault(f"{file} does not have task i in row i, so episodes get the wrong prompts.")

    def statistics(self, feeds: Sequence[CheckedFeed], profiles: Mapping[str, Profile]) -> Iterator[Finding]:
        """Hold the statistics that LeRobot normalizes by to the `feeds`, which cover the whole dataset."""
        meta, is_pooled = self._root.child("meta"), self._info.get("codebase_version") == "v2.1"
        name = lerobot.BY_EPISODE if is_pooled and lerobot.holds(meta, lerobot.BY_EPISODE) else lerobot.WHOLE
        if not lerobot.holds(meta, name):
            return
        with reporting_damage(file := meta.child(name)):
            entries = lerobot.entries_of(lerobot.load(file))
            given = {f: lerobot.read_feature(f.name, entries[f.name]) for f in feeds if f.name in entries}
        absent = [feed.name for feed in feeds if feed not in given and name == lerobot.WHOLE]
        if absent or not entries:
            lacks = f"lacks {some(absent)}" if entries else "is empty"
            yield self.fault(f"{file} {lacks}, and LeRobot silently leaves such features unnormalized.")
        for feed, theirs in given.items():
            own, rows = profiles[feed.name].moments, feed.stream.rows
            if not theirs.has("std") or theirs.mean.size != own.width or profiles[feed.name].damaged_blocks:
                continue
            mean, std, true_std = theirs.mean.ravel(), theirs.std.ravel(), np.sqrt(own.var)
            # LeRobot sums in float32, which leaves a constant column some spread.
            allowed = _STALE * np.maximum(std, true_std) + 2e-3 * abs(own.mean) + 1e-6
            errors = np.maximum(abs(mean - own.mean), abs(std - true_std)) / allowed
            columns, at, is_miscounted = marked(errors > 1), errors.argmax(), theirs.rows not in (None, rows)
            # The statistics of relative actions are kept under the name of the stored ones.
            is_relative = feed.role == "action" and bool(np.all(abs(mean) < std + 1e-6))
            if columns or is_miscounted:
                message = f"{file} is stale{feed.columns.phrase(columns) if columns else ''}. "
                message += f"It counts {theirs.rows:,} of {rows:,} rows. " if is_miscounted else ""
                message += f"It has a mean of {mean[at]:.4g} and a std of {std[at]:.4g}, "
                message += f"where the data has {own.mean[at]:.4g} and {true_std[at]:.4g}."
                remedy = f"Unless they were fitted so on purpose, LeRobot would normalize wrongly. {REWRITE}"
                severity = FAULT if columns and not is_relative else WARNING
                yield self.fault(message, feed.name, columns=columns, severity=severity, remedy=remedy)

    def _column(self, name: str) -> tuple[Stream, NDArray[Any], Ints]:
        """Return a scalar column's stream, its values, and the step of each within its episode."""
        stream = Stream(self._dataset, self._dataset.field(name), self._episodes)
        steps = np.arange(stream.rows) - np.repeat(stream.bounds[:-1], np.diff(stream.bounds))
        return stream, stream.read(0, stream.rows).reshape(stream.rows, -1)[:, 0], steps

    def _in_rows(
        self, stream: Stream, values: NDArray[Any], wrong: Flags, what: str, **details: Any
    ) -> Iterator[Finding]:
        """Yield a finding at the first wrong row of each episode. If all have one, none is singled out."""
        if len(rows := np.flatnonzero(wrong)):
            rows = rows[np.unique(stream.bounds.searchsorted(rows, "right"), return_index=True)[1]]
            places = [place_of(stream, row, None, values[row].item()) for row in rows.tolist()]
            numbers = [place.episode for place in places] if len(rows) < len(self._episodes) else []
            if numbers and stream.field.name != "index" and details.get("severity") != WARNING:
                details["remedy"] = f"LeRobot cannot train on them as they are. {LEAVE_OUT}"
            where = listing("episode", numbers, len(numbers)) if numbers else "every episode"
            details |= {"count": len(rows), "places": places, "episodes": numbers}
            yield self.fault(f"In {where}, {stream.field.name} {what}.", stream.field.name, **details)

    def rows(self) -> Iterator[Finding]:
        """Hold the columns that LeRobot finds things by to the rows that they are in."""
        fields, table = self._dataset.fields, self._dataset.episodes
        if "index" in fields:
            stream, values, steps = self._column("index")
            wrong = values != steps + np.repeat(table.start[stream.episodes], np.diff(stream.bounds))
            what = "is not the number of its row, so LeRobot takes action chunks from other rows"
            yield from self._in_rows(stream, values, wrong, what, severity=FAULT if self._is_v3 else WARNING)
        if TASK_FIELD in fields and (tasks := read_tasks(self._root)):
            stream, values, _ = self._column(TASK_FIELD)
            wrong = ~np.isin(values, list(map(int, tasks)))
            remedy = f"Give those rows a task with `rlstats copy {DATASET} --task TASK {OUT}`."
            what = "names a task that meta/ does not list"
            yield from self._in_rows(stream, values, wrong, what, remedy=remedy)
        if "timestamp" in fields and (fps := self._info.get("fps")):
            stream, values, steps = self._column("timestamp")
            slack, ticks = _TOLERANCE + np.spacing(values), np.diff(values.astype(float), prepend=0) - 1 / fps
            wrong = (abs(ticks) > slack) & (steps > 0)
            if self._videos:
                wrong |= abs(values - steps / fps) > slack
                self._excuse_matching_videos(stream, wrong)
            what = f"is over {_TOLERANCE} s away from where {fps:g} frames a second put it"
            is_refused = bool(self._videos) or not self._is_v3
            what += ", which LeRobot refuses" if is_refused else ", but LeRobot takes the steps to be even"
            # A copy gives each row its nearest frame, and drops no uneven times unless it is allowed to.
            off = values * fps - steps
            remedy = _EVEN_OUT * bool(abs(off - off[np.arange(len(off)) - steps]).max() >= 0.5)
            if self._videos and abs(off).max() >= 0.5:
                names = " --exclude ".join(shlex.quote(one.name) for one in self._videos)
                remedy = _RETIME.replace("VIDEOS", names)
            severity = FAULT if is_refused else WARNING
            yield from self._in_rows(stream, values, wrong, what, severity=severity, remedy=remedy)

    def _excuse_matching_videos(self, times: Stream, wrong: Flags) -> None:
        """Clear `wrong` for the episodes whose videos have a frame at each row's uneven time."""
        cameras = [Camera(Stream(self._dataset, one, self._episodes)) for one in self._videos if self._is_v3]
        for start, stop in itertools.pairwise(times.bounds.tolist()) if cameras else ():
            with contextlib.suppress(RlstatsError):
                if wrong[start:stop].any() and not any(camera.misfit(start, stop) for camera in cameras):
                    wrong[start:stop] = False

    def spans(self) -> Iterator[Finding]:
        """Report episodes that take their frames from the same seconds of a video."""
        table, first = self._dataset.episodes, self._episodes[0]
        for field in self._videos if self._is_v3 else ():
            index = self._store.video_index(field.arrays[list(field.parts).index(table.part[first])])
            owners = index.ends.searchsorted(table.start[self._episodes], "right")
            clips, numbers = [index.clips[owner] for owner in owners], table.numbers[self._episodes].tolist()
            spans = sorted(
                (str(c.location), c.start, c.start + (n - 0.5) * index.period, e)
                for c, n, e in zip(clips, table.length[self._episodes], numbers, strict=True)
            )
            pairs = [(a[3], b[3]) for a, b in itertools.pairwise(spans) if a[0] == b[0] and b[1] < a[2]]
            if episodes := sorted({number for pair in pairs for number in pair}):
                message = (
                    f"Episodes {pairs[0][0]} and {pairs[0][1]} claim the same frames of a video, "
                    f"as after a bad merge. That concerns {listing('episode', episodes, len(episodes))}."
                )
                remedy = f"Merge the originals again if you can. {LEAVE_OUT}"
                yield self.fault(message, field.name, count=len(episodes), episodes=episodes, remedy=remedy)


def _table(file: Location, columns: list[str] | None = None) -> Any:
    import pyarrow.parquet as pq

    with reporting_damage(file):
        return pq.ParquetFile(io.BytesIO(file.read_bytes())).read(columns)
