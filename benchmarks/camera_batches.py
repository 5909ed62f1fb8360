"""Batches of two 640 by 480 cameras, beside `LeRobotDataset` in a DataLoader with a worker on each core.

The videos are encoded with LeRobot's defaults, and show photographs under a moving camera with a sensor's
noise. LeRobot runs as its training script runs it: with torchcodec, giving uint8. Each contender has a fresh
process. `ratio` is our samples a second over LeRobot's, and `cpu_ratio` is the same by processor time.
"""

from __future__ import annotations

import json
import os
import statistics
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image
from sklearn.datasets import load_sample_image

from benchmarks import harness

LEROBOT = harness.ROOT / ".venv-lerobot/bin/python"
PHOTOGRAPHS = {"observation.images.top": "china.jpg", "observation.images.wrist": "flower.jpg"}
FPS, STEPS, EPISODES_A_FILE = 30, 300, 8
FILES = {"small": 1, "large": 420}  # The large dataset has a million steps, or nine hours.


def film(photograph: str, steps: int) -> Iterator[np.ndarray]:
    random, picture = np.random.default_rng(0), Image.fromarray(load_sample_image(photograph))
    noise = random.normal(0, 2, (480, 640, 3)).round().astype(np.int16)
    for step in range(steps):
        left, top = 60 + 60 * np.sin(step / 40), 20 + 20 * np.cos(step / 55)
        view = picture.resize((640, 480), Image.BILINEAR, (left, top, left + 512, top + 384))
        yield (np.asarray(view) + np.roll(noise, 37 * step, 0)).clip(0, 255).astype(np.uint8)


def write_video(path: Path, photograph: str, steps: int) -> None:
    """Encode one episode, and join its copies into one file as LeRobot joins episodes."""
    with av.open(episode := path.with_suffix(".episode.mp4"), "w") as file:
        stream = file.add_stream("libsvtav1", FPS, {"g": "2", "crf": "30", "preset": "12"})
        stream.width, stream.height = 640, 480
        for frame in film(photograph, steps):
            file.mux(stream.encode(av.VideoFrame.from_ndarray(frame)))
        file.mux(stream.encode())
    with av.open(path, "w", options={"movflags": "faststart"}) as file:
        for number in range(EPISODES_A_FILE):
            with av.open(episode) as source:
                if not number:
                    stream = file.add_stream_from_template(source.streams.video[0], opaque=True)
                for packet in filter(lambda packet: packet.size, source.demux(video=0)):
                    packet.pts += int(Fraction(number * steps, FPS) / packet.time_base)
                    packet.dts, packet.stream = packet.pts, stream
                    file.mux(packet)


def write_dataset(root: Path, videos: dict[str, Path], files: int, steps: int) -> None:
    """Write LeRobot's format v3.0. All files of a camera are links to one video, which saves disk."""
    episodes = np.arange(files * EPISODES_A_FILE)
    rows, starts = np.arange(len(episodes) * steps), episodes % EPISODES_A_FILE * steps / FPS
    joints = np.random.default_rng(0).random((len(rows), 6), np.float32)
    columns = {"timestamp": np.float32(rows % steps / FPS), "frame_index": rows % steps}
    columns |= {"episode_index": rows // steps, "index": rows, "task_index": 0 * rows}
    features = {name: {"dtype": own.dtype.name, "shape": [1], "names": None} for name, own in columns.items()}
    cells = pa.FixedSizeListArray.from_arrays(joints.ravel(), 6)
    for name in ("observation.state", "action"):
        columns[name], features[name] = cells, {"dtype": "float32", "shape": [6], "names": None}
    listed = {
        "episode_index": episodes,
        "length": np.full_like(episodes, steps),
        "tasks": [["look"]] * len(episodes),
    }
    listed |= {"dataset_from_index": episodes * steps, "dataset_to_index": (episodes + 1) * steps}
    listed |= {
        f"{at}/{unit}_index": 0 * episodes for at in ("data", "meta/episodes") for unit in ("chunk", "file")
    }
    for name, video in videos.items():
        features[name] = {"dtype": "video", "shape": [480, 640, 3], "names": ["height", "width", "channels"]}
        place = {"chunk_index": 0 * episodes, "file_index": episodes // EPISODES_A_FILE}
        place |= {"from_timestamp": starts, "to_timestamp": starts + steps / FPS}
        listed |= {f"videos/{name}/{key}": value for key, value in place.items()}
        (folder := root / "videos" / name / "chunk-000").mkdir(parents=True)
        for number in range(files):
            os.link(video, folder / f"file-{number:03d}.mp4")
    for folder, table, group in (("data", columns, steps), ("meta/episodes", listed, None)):
        (root / folder / "chunk-000").mkdir(parents=True)
        pq.write_table(pa.table(table), root / folder / "chunk-000/file-000.parquet", group)
    pq.write_table(pa.table({"task_index": [0], "task": ["look"]}), root / "meta/tasks.parquet")
    info = {
        "codebase_version": "v3.0",
        "fps": FPS,
        "total_episodes": len(episodes),
        "total_frames": len(rows),
        "total_tasks": 1,
        "data_path": "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet",
        "video_path": "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4",
        "features": features,
    }
    (root / "meta/info.json").write_text(json.dumps(info))


def run(who: str, root: Path, *arguments: object, limit: str = "50GB") -> Any:
    words = harness.python("camera_batches_run", who, root, *arguments)
    settings = {"RLSTATS_CACHE_LIMIT": limit, "HF_HOME": str(root.parent / "hub"), "HF_HUB_OFFLINE": "1"}
    return harness.measure([LEROBOT, *words[1:]] if who == "lerobot" else words, settings).report


def assert_same_frames(root: Path) -> None:
    """The two convert colours with other versions of FFmpeg, and resize with other rounding."""
    for theirs in root.parent.glob("lerobot-*.npy"):
        ours = np.load(theirs.with_name(theirs.name.replace("lerobot", "rlstats")))
        assert np.abs(ours.astype(int) - np.load(theirs)).mean() < 0.5


def compared(ours: list[Any], theirs: list[Any]) -> dict[str, float]:
    def ratio(key: str) -> float:
        return statistics.median(own[key] / other[key] for own, other in zip(ours, theirs, strict=True))

    return {
        "first_batch_s": max(own["first_batch_s"] for own in ours),
        "samples_per_s": statistics.median(own["samples_per_s"] for own in ours),
        "lerobot_samples_per_s": statistics.median(other["samples_per_s"] for other in theirs),
        "ratio": ratio("samples_per_s"),
        "cpu_ratio": ratio("samples_per_cpu_s"),
    }


def main() -> None:
    options = harness.parse_arguments(__doc__, rounds=1, cases=list(FILES))
    steps, batches = max(8, round(STEPS * min(options.scale, 1))), max(1, round(20 * min(options.scale, 1)))
    os.environ["SVT_LOG"] = "1"
    with harness.data_folder() as folder:
        videos = {name: folder / f"{name}.mp4" for name in PHOTOGRAPHS}
        for name, video in videos.items():
            write_video(video, PHOTOGRAPHS[name], steps)
        kilobytes = [video.stat().st_size / (1000 * steps * EPISODES_A_FILE) for video in videos.values()]
        harness.report({"kb_a_frame": dict(zip(videos, kilobytes, strict=True))})
        for case in options.cases:
            files = max(1, round(FILES[case] * options.scale))
            write_dataset(root := folder / case, videos, files, steps)
            runs: dict[tuple[str, str], list[Any]] = {}
            for _ in range(options.rounds):
                theirs = run("lerobot", root, batches, "480x640", "224x224")
                for size, figures in theirs.items():
                    runs.setdefault(("lerobot", size), []).append(figures)
                    runs.setdefault(("no cache", size), []).append(
                        run("rlstats", root, batches, size, limit="0")[size]
                    )
                assert_same_frames(root)
                if case == "small":
                    runs.setdefault(("cached", "224x224"), []).append(
                        run("cached", root, 10 * batches, "224x224")["224x224"]
                    )
                    assert_same_frames(root)
            for (cache, size), ours in runs.items():
                if cache != "lerobot":
                    about = {"steps": files * EPISODES_A_FILE * steps, "size": size, "case": cache}
                    harness.report(about | compared(ours, runs["lerobot", size]))


if __name__ == "__main__":
    main()
