"""Findings about metadata that rlstats can do without, but from which LeRobot would train wrongly."""

from __future__ import annotations

import contextlib
import io
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rlstats.aliases import Flags, Ints
from rlstats.datasets.cameras import Camera
from rlstats.datasets.dataset import Dataset
from rlstats.datasets.names import TASK_FIELD, read_tasks, stored_info
from rlstats.datasets.stream import Stream
from rlstats.diagnosis.passes import Profile
from rlstats.diagnosis.reading import CheckedFeed, place_of
from rlstats.diagnosis.report import FAULT, LEAVE_OUT, REWRITE, WARNING, Finding, Place, finding, listing
from rlstats.errors import RlstatsError, some
from rlstats.files.location import Location
from rlstats.files.places import reporting_damage
from rlstats.scan.identity import episodes_by_source
from rlstats.trainers import lerobot

# LeRobot allows a row's time to be off by this many seconds.
_TOLERANCE = 1e-4
# Stored statistics are stale if a mean or a std is off by this share of the std.
_STALE = 0.05


def metadata_findings(
    dataset: Dataset, chosen: Ints | None, feeds: Mapping[str, CheckedFeed], profiles: Mapping[str, Profile]
) -> Iterator[Finding]:
    """Examine each LeRobot source, as far as it holds the chosen episodes."""
    is_whole = chosen is None and dataset is dataset.untrimmed and len(dataset.sources) == 1
    dataset = dataset.untrimmed
    for number, own in enumerate(episodes_by_source(dataset)):
        episodes = np.array(own) if chosen is None else np.intersect1d(own, chosen)
        if dataset.sources[number].kind == "lerobot" and len(episodes):
            source = _Source(dataset, number, episodes)
            for found in (
                source.lists(),
                source.tasks(),
                source.statistics(feeds if is_whole else {}, profiles),
            ):
                try:
                    yield from found
                except RlstatsError as error:
                    yield source.fault(str(error))
            for found in (source.rows(), source.spans()) if dataset.has_episodes else ():
                with contextlib.suppress(
                    RlstatsError
                ):  # Rows and videos that cannot be read have own findings.
                    yield from found


class _Source:
    """One LeRobot dataset, and the positions of its episodes that are checked."""

    def __init__(self, dataset: Dataset, number: int, episodes: Ints) -> None:
        self._dataset, self._episodes, self._store = dataset, episodes, dataset.store(number)
        self._root, self._info = dataset.sources[number].location, stored_info(self._store)
        self._is_v3 = str(self._info.get("codebase_version")).lstrip("v").startswith("3")
        self._videos = [
            field for field in dataset.fields.values() if field.kind == "video" and not field.problem
        ]

    def fault(self, message: str, field: str | None = None, **details: Any) -> Finding:
        details.setdefault("places", [Place(str(self._root))])
        return finding("metadata", field, message, **details)

    def lists(self) -> Iterator[Finding]:
        """Hold the list of episodes to the rows. LeRobot 3 takes episode i from row i of the list."""
        yield from map(self.fault, self._store.contradictions())
        folder = f"{self._root.child('meta/episodes')}"
        files = [
            file for file in self._store.side_files() if self._is_v3 and str(file).startswith(f"{folder}/")
        ]
        numbers = [
            int(n) for file in files for n in _table(file, ["episode_index"])["episode_index"].to_pylist()
        ]
        if wrong := [row for row, number in enumerate(numbers) if row != number]:
            yield self.fault(
                f"The list of episodes in {folder} is out of order or has gaps: row {wrong[0]} is episode "
                f"{numbers[wrong[0]]}. LeRobot looks episodes up by row, and so takes the frames of others."
            )

    def tasks(self) -> Iterator[Finding]:
        """LeRobot 3 takes the prompt of task i from the pandas index of row i."""
        if self._is_v3 and (file := self._root.child("meta/tasks.parquet")).stat():
            table = _table(file)
            indexed = (table.schema.pandas_metadata or {}).get("index_columns", [])
            if not (
                table.schema.names.count("__index_level_0__")
                or any(isinstance(n, str) and n != TASK_FIELD for n in indexed)
            ):
                yield self.fault(
                    f"{file} lacks the pandas index of its texts, so each prompt becomes a number."
                )
            elif list(read_tasks(self._root)) != list(map(str, range(len(table)))):
                yield self.fault(
                    f"{file} does not have task i in row i, so episodes get the prompts of other tasks."
                )

    def statistics(
        self, feeds: Mapping[str, CheckedFeed], profiles: Mapping[str, Profile]
    ) -> Iterator[Finding]:
        """Hold the statistics that LeRobot normalizes by to the `feeds`, which cover the whole dataset."""
        meta, is_pooled = self._root.child("meta"), self._info.get("codebase_version") == "v2.1"
        name = lerobot.BY_EPISODE if is_pooled and lerobot.holds(meta, lerobot.BY_EPISODE) else lerobot.WHOLE
        if not lerobot.holds(meta, name):
            return
        with lerobot.reading(file := meta.child(name)):
            entries = lerobot.entries_of(lerobot.load(file))
            seen = [
                name
                for name, feed in feeds.items()
                if feed.role in ("observation", "action")
                and feed.dtype.kind == "f"
                and feed.per == "element"
                and len(feed.row_shape) < 2
            ]
            given = {name: lerobot.read_feature(name, entries[name]) for name in seen if name in entries}
        if not entries or (len(given) < len(seen) and file.name == lerobot.WHOLE):
            lacks = f"lacks {some([name for name in seen if name not in given])}" if entries else "is empty"
            yield self.fault(f"{file} {lacks}, and LeRobot silently leaves such features unnormalized.")
        for name, theirs in given.items():
            own = profiles[name].moments
            if not theirs.has("std") or theirs.mean.size != own.width or profiles[name].damaged_blocks:
                continue
            mean, std, true_std = theirs.mean.ravel(), theirs.std.ravel(), np.sqrt(own.var)
            # LeRobot sums in float32, which leaves a constant column some spread.
            allowed = _STALE * np.maximum(std, true_std) + 2e-3 * abs(own.mean) + 1e-6
            if columns := np.flatnonzero(
                np.maximum(abs(mean - own.mean), abs(std - true_std)) > allowed
            ).tolist():
                at, rows = columns[0], feeds[name].stream.rows
                counts = (
                    f" It counts {theirs.rows:,} of {rows:,} rows." if theirs.rows not in (None, rows) else ""
                )
                message = (
                    f"{file} is stale{feeds[name].columns.phrase(columns)}. "
                    f"It has a mean of {mean[at]:.4g} and a std of {std[at]:.4g}, "
                    f"where the data has {own.mean[at]:.4g} and {true_std[at]:.4g}.{counts}"
                )
                # The statistics of relative actions are kept under the name of the stored ones.
                is_relative = feeds[name].role == "action" and bool(np.all(abs(mean) < std + 1e-6))
                remedy = f"Unless they were fitted so on purpose, LeRobot would normalize wrongly. {REWRITE}"
                listed, severity = feeds[name].columns.listed(columns), WARNING if is_relative else FAULT
                yield self.fault(
                    message, name, count=len(columns), columns=listed, severity=severity, remedy=remedy
                )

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
            yield self.fault(
                f"In {where}, {what}.",
                stream.field.name,
                count=len(rows),
                places=places,
                episodes=numbers,
                **details,
            )

    def rows(self) -> Iterator[Finding]:
        """Hold the columns that LeRobot finds things by to the rows that they are in."""
        fields, table = self._dataset.fields, self._dataset.episodes
        if "index" in fields:
            stream, values, steps = self._column("index")
            wrong = values != steps + np.repeat(table.start[stream.episodes], np.diff(stream.bounds))
            what = "it is not the number of its row, so LeRobot takes action chunks from other rows"
            yield from self._in_rows(stream, values, wrong, what, severity=FAULT if self._is_v3 else WARNING)
        if TASK_FIELD in fields and (tasks := read_tasks(self._root)):
            stream, values, _ = self._column(TASK_FIELD)
            wrong = ~np.isin(values, list(map(int, tasks)))
            yield from self._in_rows(stream, values, wrong, "it names a task that meta/ does not list")
        if "timestamp" in fields and (fps := self._dataset.answer("fps") or self._info.get("fps")):
            stream, values, steps = self._column("timestamp")
            slack, ticks = _TOLERANCE + np.spacing(values), np.diff(values.astype(float), prepend=0) - 1 / fps
            wrong = (abs(ticks) > slack) & (steps > 0)
            if self._videos:
                wrong |= abs(values - steps / fps) > slack
                self._excuse_matching_videos(stream, wrong)
            what = f"it is over {_TOLERANCE} s away from where {fps:g} frames a second put it"
            is_refused = bool(self._videos) or not self._is_v3
            what += ", which LeRobot refuses" if is_refused else ", but LeRobot takes the steps to be even"
            # A copy gives each row its nearest frame, and stops if there is none.
            is_lost = self._videos and abs(values - steps / fps).max() * fps >= 0.5
            remedy = (
                "If the videos have one frame for each row, set it to frame_index / fps." if is_lost else ""
            )
            severity = FAULT if is_refused else WARNING
            yield from self._in_rows(stream, values, wrong, what, severity=severity, remedy=remedy)

    def _excuse_matching_videos(self, times: Stream, wrong: Flags) -> None:
        """Clear `wrong` for the episodes whose videos have a frame at each row's uneven time."""
        cameras = [
            Camera(Stream(self._dataset, field, self._episodes)) for field in self._videos if self._is_v3
        ]
        for start, stop in itertools.pairwise(times.bounds.tolist()) if cameras else ():
            with contextlib.suppress(RlstatsError):
                if wrong[start:stop].any() and not any(camera.misfit(start, stop) for camera in cameras):
                    wrong[start:stop] = False

    def spans(self) -> Iterator[Finding]:
        """Report episodes that take their frames from the same seconds of a video."""
        table, first = self._dataset.episodes, self._episodes[0]
        for field in self._videos if self._is_v3 else ():
            index = self._store.video_index(field.arrays[list(field.parts).index(table.part[first])])
            owners, lengths = (
                index.ends.searchsorted(table.start[self._episodes], "right"),
                table.length[self._episodes],
            )
            clips, numbers = [index.clips[owner] for owner in owners], table.numbers[self._episodes].tolist()
            spans = sorted(
                (str(c.location), c.start, c.start + (n - 0.5) * index.period, e)
                for c, n, e in zip(clips, lengths, numbers, strict=True)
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
