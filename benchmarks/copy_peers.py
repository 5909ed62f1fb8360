"""What `rlstats copy` is compared with. The arguments are the name of a function here, and then its own.

All but `encode` run in LeRobot's environment.
"""

from __future__ import annotations

import io
import os
import shutil
import sys
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import h5py

FPS, TASK = 30, "Sort the blocks"
CAMERAS = ("top", "wrist")
HEIGHT, WIDTH = 480, 640


def episode_files(folder: str) -> list[Path]:
    return sorted(Path(folder).glob("*.hdf5"), key=lambda path: int(path.stem.partition("_")[2]))


def encode_camera(source: Path, camera: str, output: Path) -> None:
    import av
    import simplejpeg

    converter = av.video.reformatter.VideoReformatter()
    with h5py.File(source) as file, av.open(output, "w") as video:
        options = {"g": "2", "crf": "30", "preset": "12", "svtav1-params": "lp=1"}
        stream = video.add_stream("libsvtav1", FPS, options, width=WIDTH, height=HEIGHT)
        for row in file[f"observations/images/{camera}"]:
            frame = av.VideoFrame.from_numpy_buffer(row if row.ndim == 3 else simplejpeg.decode_jpeg(row))
            video.mux(stream.encode(converter.reformat(frame, format="yuv420p", threads=1)))
        video.mux(stream.encode())


def encode(source: str, output: str) -> None:
    """Read the frames and encode them with LeRobot's settings, one video at a time on each core."""
    Path(output).mkdir()
    jobs = [
        (path, camera, Path(output, f"{path.stem}-{camera}.mp4"))
        for path in episode_files(source)
        for camera in CAMERAS
    ]
    with ProcessPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        list(pool.map(encode_camera, *zip(*jobs, strict=True)))


def frames_of(path: Path) -> Iterator[dict[str, Any]]:
    import numpy as np
    from PIL import Image

    with h5py.File(path) as file:
        for step, (state, action) in enumerate(zip(file["observations/qpos"], file["action"], strict=True)):
            frame = {"observation.state": state, "action": action, "task": TASK}
            for camera in CAMERAS:
                row = file[f"observations/images/{camera}"][step]
                pixels = row if row.ndim == 3 else np.asarray(Image.open(io.BytesIO(row)))
                frame[f"observation.images.{camera}"] = pixels
            yield frame


def add_frames(source: str, output: str, **options: Any) -> None:
    """The usual conversion script, with threads that write its temporary images."""
    from lerobot.datasets import LeRobotDataset

    joints = {"dtype": "float32", "shape": (14,), "names": None}
    camera = {"dtype": "video", "shape": (HEIGHT, WIDTH, 3), "names": ["height", "width", "channels"]}
    features = {"observation.state": joints, "action": joints}
    features |= {f"observation.images.{name}": dict(camera) for name in CAMERAS}
    options = options or {"image_writer_threads": 4 * len(CAMERAS)}
    dataset = LeRobotDataset.create("local/robot", FPS, features, output, **options)
    for path in episode_files(source):
        for frame in frames_of(path):
            dataset.add_frame(frame)
        dataset.save_episode()
    dataset.finalize()


def stream_frames(source: str, output: str) -> None:
    """The same loop with LeRobot's option of encoding the frames as they come."""
    add_frames(source, output, streaming_encoding=True, encoder_drop_on_full=False)


def record(source: str, output: str, *factors: str) -> None:
    """Write a large dataset with LeRobot's own code: convert a few episodes, then merge copies of them."""
    from lerobot.datasets import LeRobotDataset, merge_datasets

    stream_frames(source, output)
    for factor in factors:
        merge_datasets(
            [LeRobotDataset("local/robot", output)] * int(factor), "local/robot", Path(f"{output}-merged")
        )
        shutil.rmtree(output)
        os.rename(f"{output}-merged", output)


if __name__ == "__main__":
    functions = {one.__name__: one for one in (encode, add_frames, stream_frames, record)}
    functions[sys.argv[1]](*sys.argv[2:])
