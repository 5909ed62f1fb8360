"""Frames, their encodings, and LeRobot datasets that hold them."""

import io
import json
from fractions import Fraction

import av
import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from storage.tables.builders import edit_json, write_lerobot

TOP = "observation.images.top"
CODECS = {
    "h264": ("libx264", {"g": "7", "bf": "2", "preset": "veryfast"}),
    "av1": ("libsvtav1", {"g": "2", "crf": "30", "preset": "12"}),
    "h264-open": ("libx264", {"x264-params": "keyint=10:open-gop=1:b-adapt=0:bframes=3:scenecut=0"}),
    "h264-refresh": ("libx264", {"x264-params": "keyint=10:intra-refresh=1"}),
    "hevc-open": ("libx265", {"x265-params": "log-level=none:keyint=10:b-adapt=0"}),
    "depth": ("libx265", {"x265-params": "lossless=1:bframes=0:log-level=0", "preset": "ultrafast"}),
}


def scene(steps, seed=0, size=64):
    """A texture that drifts, in colours whose channels differ."""
    coarse = np.random.default_rng(seed).integers([120, 60, 0], [256, 180, 90], (12, 12, 3), np.uint8)
    texture = np.asarray(Image.fromarray(coarse).resize((size + 16, size), Image.BICUBIC))
    return np.stack([np.roll(texture, 2 * step, 1) // (1 + step % 3) for step in range(steps)])


def still(frame, kind):
    file = io.BytesIO()
    Image.fromarray(frame).save(file, kind)
    return file.getvalue()


def write_video(path, frames, codec="h264", hidden=0, **container_options):
    """An edit list hides the first `hidden` frames, as after `ffmpeg -ss T -c copy`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    (name, options), is_depth = CODECS[codec], codec == "depth"
    with av.open(path, "w", options=container_options) as file:
        stream = file.add_stream(name, 30, options)
        stream.height, stream.width = frames.shape[1:3]
        stream.pix_fmt = "gray12le" if is_depth else "yuv420p"
        for number, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(pixels, "gray12le" if is_depth else "rgb24")
            frame.pts, frame.time_base = number - hidden, Fraction(1, 30)
            file.mux(stream.encode(frame))
        file.mux(stream.encode())


def read_video(path):
    with av.open(path) as file:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in file.decode(video=0)])


def video_of(root, number):
    return root / f"videos/{TOP}/{number}.mp4"


def write_filmed(root, films, version="v2.1", codec="h264", **details):
    """One film an episode. In v3, two episodes share a file."""
    rng = np.random.default_rng(0)
    episodes = [
        {
            "observations": rng.random((len(film) + 1, 3), "f"),
            "actions": rng.random((len(film), 2), "f"),
            "rewards": rng.random(len(film), "f"),
        }
        for film in films
    ]
    write_lerobot(root, episodes, version, pictures=False)
    features = json.loads((root / "meta/info.json").read_text())["features"]
    features[TOP] |= {"names": ["height", "width", "channels"], "info": details}
    number = "episode_index" if version < "v3" else "file_index"
    edit_json(root / "meta/info.json", features=features, video_path=f"videos/{{video_key}}/{{{number}}}.mp4")
    share = 1 if version < "v3" else 2
    for file, first in enumerate(range(0, len(films), share)):
        write_video(video_of(root, file), np.concatenate(films[first : first + share]), codec)
    if share > 1:
        listed = root / "meta/episodes/chunk-000/file-000.parquet"
        rows = pq.read_table(listed).to_pylist()
        for number, row in enumerate(rows):
            start = len(films[number - 1]) / 30 if number % 2 else 0.0
            place = {
                "chunk_index": 0,
                "file_index": number // 2,
                "from_timestamp": start,
                "to_timestamp": start + row["length"] / 30,
            }
            row |= {f"videos/{TOP}/{name}": value for name, value in place.items()}
        pq.write_table(pa.Table.from_pylist(rows), listed)
    return root


def padded(files):
    return np.stack([np.frombuffer(file.ljust(max(map(len, files)) + 9, b"\0"), np.uint8) for file in files])


def in_aloha(root, episodes, arrange=padded):
    root.mkdir()
    for number, files in enumerate(episodes):
        with h5py.File(root / f"episode_{number}.hdf5", "w") as file:
            file["action"] = file["observations/qpos"] = np.ones((len(files), 2))
            file["observations/images/top"] = arrange(files)
    return "observations/images/top"
