"""Write a LeRobot copy's folder `meta`. Version 2.1 has lines of JSON where version 3.0 has tables."""

from __future__ import annotations

import functools
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from rlstats.aliases import Json
from rlstats.datasets.names import TASK_FIELD, stored_info
from rlstats.files.writes import write_whole
from rlstats.pairing import listed_names
from rlstats.selectors import format_ranges
from rlstats.storage.writer import to_json
from rlstats.writers.extras import EPISODE_COLUMNS, MODALITY, modality_key, records
from rlstats.writers.lerobot_cameras import VIDEO_FILE_BYTES, CameraWriter
from rlstats.writers.recording import Column, Recording, Work

DATA_FILE_BYTES = 100 << 20
_CHUNK_FILES = 1000
_FILE, _CHUNK = "chunk-{chunk_index:03d}/file-{file_index:03d}", "chunk-{episode_chunk:03d}"
_EPISODE = "episode_{episode_index:06d}"
_PATHS = {
    3: {"data_path": f"data/{_FILE}.parquet", "video_path": f"videos/{{video_key}}/{_FILE}.mp4"},
    2: {
        "data_path": f"data/{_CHUNK}/{_EPISODE}.parquet",
        "video_path": f"videos/{_CHUNK}/{{video_key}}/{_EPISODE}.mp4",
    },
}
# LeRobot finds a task's text as the index of a pandas table.
_TASKS_INDEX = {
    "index_columns": ["task"],
    "column_indexes": [],
    "columns": [
        {"name": name, "field_name": name, "pandas_type": kind, "numpy_type": held, "metadata": None}
        for name, kind, held in ((TASK_FIELD, "int64", "int64"), ("task", "unicode", "object"))
    ],
}


class Meta:
    def __init__(
        self, recording: Recording, work: Work, version: int, cameras: Mapping[str, CameraWriter]
    ) -> None:
        self._recording, self._work, self._version, self._cameras = recording, work, version, cameras
        self._starts = np.cumsum(recording.kept.lengths) - recording.kept.lengths
        self._unusual = [
            json.loads(own.attributes.pop(EPISODE_COLUMNS, "{}")) for own in recording.episode_extras
        ]
        """For each episode, what the input's list of episodes had beside LeRobot's own columns."""

    def path(self, kind: str, number: int, video_key: str = "") -> Path:
        """Return where a data file or a video goes. `kind` is the key of its template in info.json."""
        chunk, within = divmod(number, _CHUNK_FILES)
        template = _PATHS[self._version].get(kind, f"meta/episodes/{_FILE}.parquet")
        numbers = {"chunk_index": chunk, "file_index": within, "episode_chunk": chunk}
        return self._work.stage.output / template.format(**numbers, episode_index=number, video_key=video_key)

    def write_text(self, name: str, text: str) -> None:
        write_whole(self._work.stage.output / "meta" / name, text.encode(), self._work.journal.unflushed)

    def _write_table(self, path: Path, table: Any) -> None:
        import pyarrow.parquet as pq

        path.parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(table, path)
        self._work.journal.unflushed.add(path)

    def list_episodes(self, batch: int, entries: list[Json]) -> None:
        """Write a batch's part of the list of episodes. An entry is as in episodes.jsonl, with `stats`."""
        import pyarrow as pa

        if self._version == 2:
            content = to_json([entry | self._unusual[entry["episode_index"]] for entry in entries]).encode()
            write_whole(self._work.stage.scratch / f"episodes-{batch}", content, self._work.journal.unflushed)
            return
        table = pa.Table.from_pylist([self._as_row(entry, batch) for entry in entries])
        for name, values in self._unusual_columns.items():
            table = table.append_column(name, values.slice(entries[0]["episode_index"], len(entries)))
        self._write_table(self.path("episodes", batch), table)

    @functools.cached_property
    def _unusual_columns(self) -> Json:
        """These are made for all episodes at once, so that every file gives them the same types."""
        import pyarrow as pa

        names = dict.fromkeys(name for own in self._unusual for name in own)
        return {name: pa.array([own.get(name) for own in self._unusual]) for name in names}

    def _as_row(self, entry: Json, batch: int) -> Json:
        row, episode, files = {**entry}, entry["episode_index"], {"data": batch, "meta/episodes": batch}
        start, fps = int(self._starts[episode]), self._recording.fps
        row |= {"dataset_from_index": start, "dataset_to_index": start + entry["length"]}
        for name, camera in self._cameras.items():
            if camera.places and fps:
                files[f"videos/{name}"], first = camera.places[episode]
                row[f"videos/{name}/from_timestamp"] = first / fps
                row[f"videos/{name}/to_timestamp"] = (first + entry["length"]) / fps
        for name, number in files.items():
            row[f"{name}/chunk_index"], row[f"{name}/file_index"] = divmod(number, _CHUNK_FILES)
        for name, stats in row.pop("stats").items():
            row |= {f"stats/{name}/{key}": np.asarray(values).tolist() for key, values in stats.items()}
        return row

    def describe(self, batches: int) -> None:
        """Write all but the statistics of the whole dataset, once the batches have listed their episodes."""
        recording, attributes, count = self._recording, self._recording.extras.attributes, len(self._starts)
        features = {
            name: self._as_before(column, self._feature(column)) for name, column in recording.columns.items()
        }
        videos = sum(feature["dtype"] == "video" for feature in features.values())
        splits = {name: _as_ranges(sorted(members)) for name, members in recording.splits.items() if members}
        recording.splits = {}
        info: Json = {
            "codebase_version": "v3.0" if self._version == 3 else "v2.1",
            "robot_type": attributes.pop("robot_type", None),
            "total_episodes": count,
            "total_frames": int(recording.kept.lengths.sum()),
            "total_tasks": len(recording.tasks),
            "chunks_size": _CHUNK_FILES,
            "fps": recording.fps,
            "splits": splits or {"train": f"0:{count}"},
            **_PATHS[self._version],
        }
        info |= {} if videos else {"video_path": None}
        info |= {"tools": attributes.pop("tools")} if "tools" in attributes else {}
        info |= self._write_tasks() if self._version == 3 else self._write_lines(batches, videos)
        self.write_text("info.json", json.dumps(info | {"features": features}, indent=4))
        former = json.loads(attributes.pop(MODALITY, "{}"))
        if former or self._version == 2:
            self.write_text("modality.json", json.dumps(_modality(recording, features, former), indent=4))
        for name, text in records(recording, range(count)).items():
            self.write_text(f"{name}.json", text)

    def _write_tasks(self) -> Json:
        """Write the tasks of version 3, and return the keys that only its info.json has."""
        import pyarrow as pa

        tasks, marks = self._recording.tasks, {"pandas": json.dumps(_TASKS_INDEX)}
        table = pa.table({TASK_FIELD: range(len(tasks)), "task": tasks}, metadata=marks)
        self._write_table(self._work.stage.output / "meta/tasks.parquet", table)
        return {
            "data_files_size_in_mb": DATA_FILE_BYTES >> 20,
            "video_files_size_in_mb": VIDEO_FILE_BYTES >> 20,
        }

    def _write_lines(self, batches: int, videos: int) -> Json:
        """Write the tasks and episodes of version 2, and return the keys that only its info.json has."""
        tasks = ({TASK_FIELD: number, "task": text} for number, text in enumerate(self._recording.tasks))
        self.write_text("tasks.jsonl", "".join(f"{json.dumps(task)}\n" for task in tasks))
        meta, scratch, count = self._work.stage.output / "meta", self._work.stage.scratch, len(self._starts)
        with (
            (meta / "episodes.jsonl").open("w") as listed,
            (meta / "episodes_stats.jsonl").open("w") as measured,
        ):
            for batch in range(batches):
                for entry in json.loads((scratch / f"episodes-{batch}").read_bytes()):
                    stats = {"episode_index": entry["episode_index"], "stats": entry.pop("stats")}
                    print(json.dumps(stats), file=measured)
                    print(json.dumps(entry), file=listed)
        return {"total_videos": videos * count, "total_chunks": -(-count // _CHUNK_FILES)}

    def _as_before(self, column: Column, feature: Json) -> Json:
        """Spell a feature as the dataset did, since LeRobot merges only datasets that spell theirs alike."""
        kept = self._recording.kept
        features = stored_info(kept.dataset.store(int(kept.sources[0]))).get("features", {})
        former: Json = features.get(column.made_from or column.name, {})
        # A camera's channels may be listed first.
        arranged = sorted if column.name in self._cameras else list
        is_alike = former.get("dtype") == feature["dtype"]
        is_alike = is_alike and arranged(former.get("shape", ())) == arranged(feature["shape"])
        if not is_alike or (column.names and [*column.names] != [*listed_names(former.get("names"))]):
            return feature
        rate = {"fps": self._recording.fps} if "fps" in former else {}
        return former | feature | {key: former[key] for key in ("shape", "names") if former.get(key)} | rate

    def _feature(self, column: Column) -> Json:
        if camera := self._cameras.get(column.name):
            feature = {"dtype": "video" if camera.places else "image", "shape": camera.shape}
            details = {"info": camera.details} if camera.details else {}
            return feature | {"names": ["height", "width", "channels"]} | details
        dtype = "string" if column.kind == "text" else column.dtype.name
        return {"dtype": dtype, "shape": column.row_shape or (1,), "names": column.names}


def _as_ranges(episodes: list[int]) -> str:
    words = format_ranges(episodes).split(",")
    return ",".join(word if ":" in word else f"{word}:{int(word) + 1}" for word in words)


def _modality(recording: Recording, features: Json, former: Json) -> Json:
    """Return what GR00T takes each feature for: what the input said, as far as its features remain."""
    made: Json = {"state": {}, "action": {}, "video": {}}
    made["annotation"] = {"human.task_description": {"original_key": TASK_FIELD}}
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
    names = {column.made_from: name for name, column in recording.columns.items()} | {TASK_FIELD: TASK_FIELD}
    for kind, groups in former.items():
        keys = {name: modality_key(kind, name, group) for name, group in groups.items()}
        moved = {
            name: {"original_key": names[key]} for name, key in keys.items() if names.get(key, key) != key
        }
        remaining = {
            name: groups[name] | moved.get(name, {}) for name, key in keys.items() if key in names or not key
        }
        made[kind] = remaining or made.get(kind, {})
    return made
