"""LeRobot's layouts: version 3.0, and version 2.1 with GR00T's `modality.json`.

They hold the same columns. Version 2.1 has a file for each episode, and lists episodes and tasks as lines of
JSON where version 3.0 has tables.
"""

from __future__ import annotations

import collections
import functools
import itertools
import json
import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rlstats.aliases import Ints, Json
from rlstats.copying.steps import grouped
from rlstats.datasets.names import TASK_FIELD
from rlstats.describe.purposes import LEROBOT_COUNTERS, Purpose
from rlstats.errors import RlstatsError, UsageError, import_extra
from rlstats.files.writes import write_whole
from rlstats.selectors import format_ranges
from rlstats.tuning import TUNING
from rlstats.writers import lerobot_stats
from rlstats.writers.extras import records, to_json
from rlstats.writers.lerobot_cameras import VIDEO_FILE_BYTES, CameraWriter, is_picture
from rlstats.writers.lerobot_source import EPISODE_COLUMNS, MODALITY
from rlstats.writers.recording import Column, Recording, Target, Work
from rlstats.writers.steps import FieldReader, runs_of

_CHUNK_FILES, _DATA_FILE_BYTES = 1000, 100 << 20
# The list of a data file's episodes is held in memory, with the statistics of each.
_MOST_EPISODES_A_FILE = 250
_PATHS = {
    3: (
        "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet",
        "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4",
    ),
    2: (
        "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet",
        "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4",
    ),
}
_EPISODES_PATH = "meta/episodes/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
# LeRobot finds a task's text as the index of a pandas table.
_TASKS_INDEX = {
    "index_columns": ["task"],
    "column_indexes": [],
    "columns": [
        {
            "name": TASK_FIELD,
            "field_name": TASK_FIELD,
            "pandas_type": "int64",
            "numpy_type": "int64",
            "metadata": None,
        },
        {
            "name": "task",
            "field_name": "task",
            "pandas_type": "unicode",
            "numpy_type": "object",
            "metadata": None,
        },
    ],
}


def _name(field: Purpose) -> str:
    key = field.key.replace("/", ".")
    if field.role == "observation":
        return f"observation.{'images.' + key if field.is_camera else 'state' if field.is_main else key}"
    if field.role == "action":
        return "action" if field.is_main else f"action.{key}"
    if field.role == "reward" and field.is_main:
        return "next.reward"
    return f"source.{key}" if key in (*LEROBOT_COUNTERS, "task") else key


def _adapt(recording: Recording) -> None:
    import_extra("pyarrow", "parquet", "writing a LeRobot dataset")
    kept, fps = recording.kept, recording.fps
    if not fps:
        raise RlstatsError(f"{kept.dataset.name} does not say how many steps it has a second. Pass --fps.")
    if fps % 1 and kept.every > 1:
        raise UsageError(
            f"--every {kept.every} gives {fps:g} steps a second, and LeRobot needs a whole number."
        )
    for column in list(recording.columns.values()):
        if "/" in column.name or column.name in LEROBOT_COUNTERS[:-1]:
            raise UsageError(f"{column.name} cannot be a name in LeRobot. Choose another with --rename.")
        if column.attributes:
            recording.extras.attributes[f"{column.name} attributes"] = column.attributes
        cause = _why_it_cannot_be_held(column)
        if cause:
            recording.losses.append(f"{column.reader.field.name if column.reader else column.name}: {cause}.")
            del recording.columns[column.name]
    if recording.keeps_layout and "timestamp" in kept.dataset.fields:
        _note_irregular_times(recording, fps)
    starts = np.cumsum(kept.lengths) - kept.lengths
    counters = {
        "timestamp": lambda _, steps: (steps / fps).astype(np.float32),
        "frame_index": lambda _, steps: steps,
        "episode_index": lambda episodes, _: episodes,
        "index": lambda episodes, steps: starts[episodes] + steps,
    }
    for name, read in counters.items():
        recording.add(
            Column(name, "info", (), np.dtype(np.float32 if name == "timestamp" else np.int64), read)
        )
    recording.add(recording.columns.pop(TASK_FIELD))


def _why_it_cannot_be_held(column: Column) -> str | None:
    if column.next_of and column.kind in ("frames", "pictures"):
        return "LeRobot would train on the frames after each step as on a camera of their own"
    if column.kind == "text" and column.row_shape:
        return "LeRobot holds one text a step"
    if column.kind == "pictures" and not is_picture(column):
        return "it holds bytes that are no pictures"
    if not is_picture(column) and (len(column.row_shape) > 5 or 0 in column.row_shape):
        return f"LeRobot has no feature of the shape {column.row_shape}"
    return None


def _note_irregular_times(recording: Recording, fps: float) -> None:
    """Timestamps are written anew, which would hide that frames were dropped."""
    kept = recording.kept
    stored = FieldReader(kept.dataset, kept.dataset.fields["timestamp"], kept.episodes, True).read

    def leaps(episodes: Ints, steps: Ints) -> NDArray[Any]:
        own, before = (kept.picking(stored)(episodes, at).ravel() for at in (steps, np.maximum(steps - 1, 0)))
        return np.where((abs((own - before) * fps - 1) >= 0.5) & (steps > 0), kept.episodes[episodes], -1)

    column = Column("", "info", (), np.dtype(np.int64), leaps)
    for rows in recording.blocks(column):
        if (episode := recording.read(column, rows).max()) >= 0:
            where = kept.dataset.describe_episode(int(episode))
            recording.losses.append(
                f"timestamp: it has a gap or goes back in {where}, and the copy's is even."
            )
            return


class _Writer:
    def __init__(self, recording: Recording, work: Work, version: int) -> None:
        self._recording, self._work, self._version = recording, work, version
        self._lengths, self._starts = (
            recording.kept.lengths,
            np.cumsum(recording.kept.lengths) - recording.kept.lengths,
        )
        pictures = [column for column in recording.columns.values() if is_picture(column)]
        self._cameras = {
            c.name: CameraWriter(recording, work, c, number) for number, c in enumerate(pictures)
        }
        self._unusual = [
            json.loads(own.attributes.pop(EPISODE_COLUMNS, "{}")) for own in recording.episode_extras
        ]

    def _path(self, template: str, number: int, **more: str) -> Path:
        chunk, within = divmod(number, _CHUNK_FILES)
        numbers = {
            "chunk_index": chunk,
            "file_index": within,
            "episode_chunk": chunk,
            "episode_index": number,
        }
        return self._work.stage.output / template.format(**numbers, **more)

    def write(self) -> None:
        recording, work = self._recording, self._work
        for name, camera in self._cameras.items():
            camera.write(
                functools.partial(self._path, _PATHS[self._version][1], video_key=name), self._version == 2
            )
        columns = [self._cameras[n].column if n in self._cameras else c for n, c in recording.columns.items()]
        self._columns = [c for c in columns if not (c.name in self._cameras and self._cameras[c.name].places)]
        self._row_bytes = sum(column.row_bytes for column in self._columns)
        sizes = np.maximum(self._lengths * self._row_bytes, _DATA_FILE_BYTES // _MOST_EPISODES_A_FILE)
        self._batches = [
            range(run[0], run[-1] + 1) for run, _ in grouped(enumerate(sizes.tolist()), _DATA_FILE_BYTES)
        ]
        costs = [
            int(self._lengths[batch.start : batch.stop].sum()) * self._row_bytes for batch in self._batches
        ]
        work.journal.run("data", "writing", costs, self._write_batch, bytes_each=8 * TUNING.copy_block_bytes)
        work.job.team.on_root(self._write_metadata)
        numbers = [column for column in self._columns if column.kind in ("numbers", "frames")]
        stats = lerobot_stats.of_dataset(work, numbers, int(self._lengths.sum()))
        work.job.team.on_root(lambda: self._write_statistics(stats))

    def _write_statistics(self, of_numbers: Json) -> None:
        of_cameras = {name: one.statistics(range(len(self._lengths))) for name, one in self._cameras.items()}
        self._put("stats.json", to_json(of_numbers | of_cameras))

    def _put(self, name: str, text: str) -> None:
        write_whole(self._work.stage.output / "meta" / name, text.encode(), self._work.journal.unflushed)

    def _row_groups(self, batch: range) -> Iterator[tuple[int, dict[str, NDArray[Any]]]]:
        """Yield each episode's rows, in several parts if they are large."""
        rows, step = (
            self._recording.rows(self._columns[-1], batch),
            max(1, TUNING.copy_block_bytes // self._row_bytes),
        )
        edges = np.arange(0, rows.rows, step)
        starts = rows.starts[rows.holding(edges)]
        edges = np.unique([*(edges - (edges - starts) % step), rows.rows]).tolist()
        for block in map(range, edges, edges[1:]):
            values = {column.name: self._recording.read(column, block, batch) for column in self._columns}
            for run in runs_of(values["episode_index"]):
                yield int(values["episode_index"][run][0]), {name: own[run] for name, own in values.items()}

    def _write_batch(self, number: int) -> None:
        """Write the data of some episodes, and their part of the list of episodes."""
        import pyarrow as pa
        import pyarrow.parquet as pq

        batch, listed, writer = self._batches[number], [], None
        # Version 2.1 takes its features from the data files.
        images = {column.name: {"_type": "Image"} for column in self._columns if column.kind == "pictures"}
        marks = {"huggingface": json.dumps({"info": {"features": images}})} if images else None
        for episode, parts in itertools.groupby(self._row_groups(batch), lambda part: part[0]):
            numbers = collections.defaultdict(list)
            for _, values in parts:
                table = pa.table(
                    {c.name: _as_arrow(c, values[c.name]) for c in self._columns}, metadata=marks
                )
                if not writer:
                    path = self._path(_PATHS[self._version][0], episode if self._version == 2 else number)
                    path.parent.mkdir(parents=True, exist_ok=True)
                    writer = pq.ParquetWriter(path, table.schema, use_dictionary=list(LEROBOT_COUNTERS))
                writer.write_table(table)
                for name in (name for name, own in values.items() if not own.dtype.hasobject):
                    numbers[name].append(values[name])
            if writer and (self._version == 2 or episode == batch[-1]):
                writer = writer.close()
                self._work.journal.unflushed.add(path)
            listed.append(
                self._entry(episode, number, {name: np.concatenate(own) for name, own in numbers.items()})
            )
        if self._version == 2:
            content = "".join(f"{to_json(entry)}\n" for entry in listed).encode()
            write_whole(
                self._work.stage.scratch / f"episodes-{number}", content, self._work.journal.unflushed
            )
        else:
            rows = [self._as_row(entry) for entry in json.loads(to_json(listed))]
            self._put_table(self._path(_EPISODES_PATH, number), pa.Table.from_pylist(rows), batch)

    def _put_table(self, path: Path, table: Any, batch: range | None = None) -> None:
        import pyarrow.parquet as pq

        for name, values in self._unusual_columns.items() if batch else ():
            table = table.append_column(name, values[batch.start : batch.stop])  # type: ignore[union-attr]
        path.parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(table, path)
        self._work.journal.unflushed.add(path)

    @functools.cached_property
    def _unusual_columns(self) -> Json:
        """The columns that the input's list of episodes had beside LeRobot's, typed alike for all files."""
        import pyarrow as pa

        names = dict.fromkeys(name for own in self._unusual for name in own)
        return {name: pa.array([own.get(name) for own in self._unusual]) for name in names}

    def _entry(self, episode: int, file: int, numbers: dict[str, NDArray[Any]]) -> Json:
        stats = {name: lerobot_stats.of_episode(values) for name, values in numbers.items()}
        stats |= {name: camera.statistics([episode]) for name, camera in self._cameras.items()}
        tasks = [self._recording.tasks[task] for task in dict.fromkeys(numbers[TASK_FIELD].tolist())]
        entry = {"episode_index": episode, "tasks": tasks, "length": self._lengths[episode], "stats": stats}
        return entry | ({"file": file} if self._version == 3 else self._unusual[episode])

    def _as_row(self, entry: Json) -> Json:
        """Return an episode's row in meta/episodes of version 3."""
        stats, file, episode = entry.pop("stats"), entry.pop("file"), entry["episode_index"]
        start, fps, files = (
            int(self._starts[episode]),
            self._recording.fps or 1,
            {"data": file, "meta/episodes": file},
        )
        entry |= {"dataset_from_index": start, "dataset_to_index": start + entry["length"]}
        for name, camera in self._cameras.items():
            if camera.places:
                files[f"videos/{name}"], first = camera.places[episode]
                entry[f"videos/{name}/from_timestamp"] = first / fps
                entry[f"videos/{name}/to_timestamp"] = (first + entry["length"]) / fps
        for name, number in files.items():
            entry[f"{name}/chunk_index"], entry[f"{name}/file_index"] = divmod(number, _CHUNK_FILES)
        return entry | {f"stats/{name}/{key}": own for name, one in stats.items() for key, own in one.items()}

    def _write_metadata(self) -> None:
        import pyarrow as pa

        recording, count, attributes = self._recording, len(self._lengths), self._recording.extras.attributes
        features = {name: self._feature(column) for name, column in recording.columns.items()}
        videos = sum(feature["dtype"] == "video" for feature in features.values())
        info = {
            "codebase_version": "v3.0" if self._version == 3 else "v2.1",
            "robot_type": attributes.pop("robot_type", None),
            "total_episodes": count,
            "total_frames": int(self._lengths.sum()),
            "total_tasks": len(recording.tasks),
            "chunks_size": _CHUNK_FILES,
            "fps": recording.fps,
            "splits": {name: _as_ranges(own) for name, own in recording.splits.items() if own}
            or {"train": f"0:{count}"},
            "data_path": _PATHS[self._version][0],
            "video_path": _PATHS[self._version][1] if videos else None,
            "features": features,
        }
        if self._version == 3:
            info |= {
                "data_files_size_in_mb": _DATA_FILE_BYTES >> 20,
                "video_files_size_in_mb": VIDEO_FILE_BYTES >> 20,
            }
            table = pa.table({TASK_FIELD: range(len(recording.tasks)), "task": recording.tasks})
            self._put_table(
                self._work.stage.output / "meta/tasks.parquet",
                table.replace_schema_metadata({"pandas": json.dumps(_TASKS_INDEX)}),
            )
        else:
            info |= {"total_videos": videos * count, "total_chunks": -(-count // _CHUNK_FILES)}
            self._write_lines()
        info |= {"tools": attributes.pop("tools")} if "tools" in attributes else {}
        self._put("info.json", json.dumps(info, indent=4))
        if modality := _modality(recording, features, self._version):
            self._put("modality.json", json.dumps(modality, indent=4))
        for name, text in records(recording, range(count)).items():
            self._put(f"{name}.json", text)

    def _write_lines(self) -> None:
        tasks = ({TASK_FIELD: number, "task": text} for number, text in enumerate(self._recording.tasks))
        self._put("tasks.jsonl", "".join(f"{json.dumps(task)}\n" for task in tasks))
        meta, scratch = self._work.stage.output / "meta", self._work.stage.scratch
        with (
            (meta / "episodes.jsonl").open("w") as listed,
            (meta / "episodes_stats.jsonl").open("w") as measured,
        ):
            for number in range(len(self._batches)):
                for entry in map(json.loads, (scratch / f"episodes-{number}").read_bytes().splitlines()):
                    print(
                        json.dumps({"episode_index": entry["episode_index"], "stats": entry.pop("stats")}),
                        file=measured,
                    )
                    print(json.dumps(entry), file=listed)

    def _feature(self, column: Column) -> Json:
        if camera := self._cameras.get(column.name):
            feature = {
                "dtype": "video" if camera.places else "image",
                "shape": camera.shape,
                "names": ["height", "width", "channels"],
            }
            return feature | ({"info": camera.details} if camera.details else {})
        dtype = "string" if column.kind == "text" else column.dtype.name
        return {"dtype": dtype, "shape": column.row_shape or (1,), "names": column.names}


def _as_ranges(episodes: list[int]) -> str:
    return ",".join(
        word if ":" in word else f"{word}:{int(word) + 1}" for word in format_ranges(episodes).split(",")
    )


def _as_arrow(column: Column, values: NDArray[Any]) -> Any:
    import pyarrow as pa

    if column.kind == "pictures":
        parts = pa.array(map(bytes, values), pa.binary()), pa.nulls(len(values), pa.string())
        return pa.StructArray.from_arrays(parts, ["bytes", "path"])
    items, shape = pa.array(values.ravel(), pa.string() if column.kind == "text" else None), column.row_shape
    if len(shape) < 2:
        return items if math.prod(shape) == 1 else pa.FixedSizeListArray.from_arrays(items, shape[0])
    for side in reversed(shape):
        items = pa.ListArray.from_arrays(np.arange(0, len(items) + 1, side, dtype=np.int32), items)
    return items


def _modality(recording: Recording, features: Json, version: int) -> Json:
    """Return what GR00T takes each feature for: what the dataset said, as far as its features remain."""
    former = json.loads(recording.extras.attributes.pop(MODALITY, "{}"))
    if not former and version == 3:
        return {}
    made: Json = {
        "state": {},
        "action": {},
        "video": {},
        "annotation": {"human.task_description": {"original_key": TASK_FIELD}},
    }
    for name, column in recording.columns.items():
        if features[name]["dtype"] == "video":
            made["video"][name.rpartition(".")[2]] = {"original_key": name}
        elif (
            column.role in ("observation", "action")
            and column.kind == "numbers"
            and len(column.row_shape) == 1
        ):
            group = {"start": 0, "end": column.row_shape[0], "original_key": name}
            made["action" if column.role == "action" else "state"][name.partition(".")[2] or name] = group
    usual = {
        "state": "observation.state",
        "action": "action",
        "video": "observation.images.{}",
        "annotation": "annotation.{}",
    }
    for kind, groups in former.items():
        own = {
            name: group.get("original_key") or usual.get(kind, "").format(name)
            for name, group in groups.items()
        }
        made[kind] = {
            name: groups[name] for name, key in own.items() if key in features or kind not in usual
        } or made.get(kind, {})
    return made


LEROBOT = Target(
    "LeRobot",
    "lerobot",
    ("parquet",),
    _name,
    ("next.done", "next.truncated"),
    _adapt,
    lambda recording, work: _Writer(recording, work, 3).write(),
    next_prefix="next.",
    is_folder=True,
)
LEROBOT_V2 = replace(LEROBOT, write=lambda recording, work: _Writer(recording, work, 2).write())
