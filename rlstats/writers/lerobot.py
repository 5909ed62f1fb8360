"""LeRobot's layouts: version 3.0, and version 2.1, which has the same columns in a file for each episode."""

from __future__ import annotations

import functools
import itertools
import json
import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rlstats.aliases import Json
from rlstats.copying.steps import grouped
from rlstats.datasets.names import TASK_FIELD
from rlstats.describe.purposes import LEROBOT_COUNTERS, Purpose
from rlstats.errors import RlstatsError, UsageError, import_extra
from rlstats.storage.writer import to_json
from rlstats.tuning import TUNING
from rlstats.writers import lerobot_stats
from rlstats.writers.extras import COUNTS
from rlstats.writers.lerobot_cameras import CameraWriter, is_picture
from rlstats.writers.lerobot_meta import DATA_FILE_BYTES, Meta
from rlstats.writers.recording import Column, Recording, Target, Work
from rlstats.writers.steps import runs_of

# The list of a batch's episodes is held in memory, with the statistics of each.
_MOST_EPISODES_A_BATCH = 250
_Rows = tuple[int, dict[str, NDArray[Any]]]
"""An episode, and some or all of its rows by column."""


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
        if "/" in column.name:
            raise UsageError(f"{column.name} cannot be a name in LeRobot. Choose another with --rename.")
        if cause := _why_it_cannot_be_held(column):
            recording.losses.append(f"{column.made_from}: {cause}.")
            del recording.columns[column.name]
        elif column.kind == "frames" and not is_picture(column):
            recording.notes.append(f"{column.name} is stored as numbers, since no picture holds its frames.")
    for name, role in (("observation.state", "observation"), ("action", "action")):
        try:
            recording.require(name, role, LEROBOT)
        except RlstatsError as error:  # The dataset opens without it, but few policies train on that.
            recording.notes.append(f"for training, {error}")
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
        return "only the frame after each episode's last step is lost, since LeRobot has no place for it"
    if column.kind == "text" and column.row_shape:
        return "LeRobot holds one text a step"
    if column.kind == "pictures" and not is_picture(column):
        return "it holds bytes that are no pictures"
    if len(column.row_shape) > 5:
        return f"LeRobot has no feature of the shape {column.row_shape}"
    if column.dtype.itemsize > 8:
        return f"LeRobot has no type for {column.dtype}"
    return None


def _write(recording: Recording, work: Work, version: int) -> None:
    """Write the videos, then the data in batches of episodes, and then what describes them."""
    pictures = [column for column in recording.columns.values() if is_picture(column)]
    cameras = {column.name: CameraWriter(recording, work, column, n) for n, column in enumerate(pictures)}
    meta, lengths = Meta(recording, work, version, cameras), recording.kept.lengths
    columns = {**recording.columns}
    for name, camera in cameras.items():
        camera.write(functools.partial(meta.path, "video_path", video_key=name), one_file_each=version == 2)
        columns[name] = camera.column
    stored = [column for name, column in columns.items() if not (name in cameras and cameras[name].places)]
    sizes = lengths * sum(column.row_bytes for column in stored)
    weights = np.maximum(sizes, DATA_FILE_BYTES // _MOST_EPISODES_A_BATCH).tolist()
    batches = [range(run[0], run[-1] + 1) for run, _ in grouped(enumerate(weights), DATA_FILE_BYTES)]

    def write_batch(number: int) -> list[str]:
        """Return the columns that have a finite number in these episodes."""
        entries, finite = [], set[str]()
        files = itertools.groupby(
            _row_groups(recording, stored, batches[number]), lambda part: part[0] if version == 2 else number
        )
        for file, parts in files:
            path = meta.path("data_path", file)
            for episode, numbers in _write_rows(path, stored, parts):
                finite.update(name for name, values in numbers.items() if np.isfinite(values).any())
                stats = {name: lerobot_stats.of_episode(values) for name, values in numbers.items()}
                stats |= {name: camera.statistics([episode]) for name, camera in cameras.items()}
                tasks = [recording.tasks[task] for task in dict.fromkeys(numbers[TASK_FIELD].tolist())]
                entries.append(
                    {
                        "episode_index": episode,
                        "tasks": tasks,
                        "length": int(lengths[episode]),
                        "stats": {name: own for name, own in stats.items() if _can_pool(name, own, version)},
                    }
                )
            work.journal.unflushed.add(path)
        meta.list_episodes(number, entries)
        return sorted(finite)

    def write_statistics() -> None:
        of_cameras = {name: camera.statistics(range(len(lengths))) for name, camera in cameras.items()}
        meta.write_text("stats.json", to_json(of_numbers | of_cameras))
        if counts := [pair for camera in cameras.values() for pair in camera.counts_by_clip().items()]:
            meta.write_text(COUNTS, "".join(f"{json.dumps({'clip': a, 'counts': b})}\n" for a, b in counts))

    costs = [int(sizes[batch.start : batch.stop].sum()) for batch in batches]
    finite = work.journal.run("data", "writing", costs, write_batch, bytes_each=8 * TUNING.copy_block_bytes)
    work.job.team.on_root(lambda: meta.describe(len(batches)))
    measured = [column for column in stored if any(column.name in own for own in finite)]
    of_numbers = lerobot_stats.of_dataset(work, measured, int(lengths.sum()))
    work.job.team.on_root(write_statistics)


def _can_pool(name: str, stats: Json, version: int) -> bool:
    """LeRobot takes a feature with "image" in its name for a camera, and fails on other statistics."""
    return "image" not in name or np.shape(stats["mean"]) in [(3, 1, 1), *([(1, 1, 1)] * (version == 3))]


def _row_groups(recording: Recording, columns: list[Column], batch: range) -> Iterator[_Rows]:
    """Yield the rows of each episode of a batch, in several parts if they are large."""
    rows = recording.rows(columns[-1], batch)
    step = max(1, TUNING.copy_block_bytes // sum(column.row_bytes for column in columns))
    edges = np.arange(0, rows.rows, step)
    edges = np.unique([*(edges - rows.locate(edges)[1] % step), rows.rows]).tolist()
    for block in map(range, edges, edges[1:]):
        values = {column.name: recording.read(column, block, batch) for column in columns}
        for run in runs_of(values["episode_index"]):
            yield int(values["episode_index"][run][0]), {name: own[run] for name, own in values.items()}


def _write_rows(path: Path, columns: list[Column], parts: Iterable[_Rows]) -> Iterator[_Rows]:
    """Write a data file. On the way, yield all the numbers of each of its episodes."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    # Version 2.1 takes its features from the data files, and has to be told there which are pictures.
    images = {column.name: {"_type": "Image"} for column in columns if column.kind == "pictures"}
    marks = {"huggingface": json.dumps({"info": {"features": images}})} if images else None
    types = {
        column.name: _as_arrow(column, np.empty((0, *column.row_shape), column.dtype)).type
        for column in columns
    }
    schema = pa.schema(types, marks)
    path.parent.mkdir(parents=True, exist_ok=True)
    with pq.ParquetWriter(path, schema, use_dictionary=list(LEROBOT_COUNTERS)) as writer:
        for episode, own in itertools.groupby(parts, lambda part: part[0]):
            numbers: dict[str, list[NDArray[Any]]] = {c.name: [] for c in columns if not c.dtype.hasobject}
            for _, values in own:
                writer.write_batch(
                    pa.record_batch([_as_arrow(c, values[c.name]) for c in columns], schema=schema)
                )
                for name, held in numbers.items():
                    held.append(values[name])
            yield episode, {name: np.concatenate(held) for name, held in numbers.items()}


def _as_arrow(column: Column, values: NDArray[Any]) -> Any:
    import pyarrow as pa

    if column.kind == "pictures":
        parts = pa.array(list(map(bytes, values)), pa.binary()), pa.nulls(len(values), pa.string())
        return pa.StructArray.from_arrays(parts, ["bytes", "path"])
    items, shape = pa.array(values.ravel(), pa.string() if column.kind == "text" else None), column.row_shape
    if len(shape) < 2:
        return items if math.prod(shape) == 1 else pa.FixedSizeListArray.from_arrays(items, shape[0])
    for side in reversed(shape):
        items = pa.ListArray.from_arrays(np.arange(0, len(items) + 1, side, dtype=np.int32), items)
    return items


LEROBOT = Target(
    "LeRobot",
    "lerobot",
    ("parquet",),
    _name,
    ("next.done", "next.truncated"),
    _adapt,
    functools.partial(_write, version=3),
    next_prefix="next.",
    is_folder=True,
)
LEROBOT_V2 = replace(LEROBOT, write=functools.partial(_write, version=2))
