"""Statistics of a camera of 640 by 480, against decoding alone on all cores. Both are whole commands."""

from __future__ import annotations

import json
import shutil
from collections.abc import Iterator
from pathlib import Path

import av
import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import simplejpeg
from PIL import Image

from benchmarks import harness

EPISODES, STEPS = 48, 200
# As LeRobot encodes, but for the preset.
ENCODERS = {"av1": ("libsvtav1", "12"), "h264": ("libx264", "veryfast")}


def film(steps: int) -> Iterator[np.ndarray]:
    """A drifting texture with a sensor's noise."""
    random = np.random.default_rng(0)
    texture = np.asarray(
        Image.fromarray(random.integers(240, size=(30, 40, 3), dtype="u1")).resize((640, 480))
    )
    noise = random.integers(8, size=texture.shape, dtype="u1")
    return (np.roll(texture, step, 1) + np.roll(noise, 37 * step, 0) for step in range(steps))


def write_lerobot(root: Path, codec: str, episodes: int, steps: int) -> str:
    for folder in ("meta", "data/chunk-000", "videos"):
        (root / folder).mkdir(parents=True)
    with av.open(root / "videos/0.mp4", "w") as file:
        stream = file.add_stream(
            ENCODERS[codec][0], 30, {"g": "2", "crf": "30", "preset": ENCODERS[codec][1]}
        )
        stream.width, stream.height = 640, 480
        for frame in film(steps):
            file.mux(stream.encode(av.VideoFrame.from_ndarray(frame)))
        file.mux(stream.encode())
    for number in range(episodes):
        table = pa.table({"episode_index": [number] * steps, "frame_index": range(steps)})
        pq.write_table(table, root / f"data/chunk-000/{number}.parquet")
        if number:
            shutil.copyfile(root / "videos/0.mp4", root / f"videos/{number}.mp4")
    lines = (json.dumps({"episode_index": number, "length": steps}) for number in range(episodes))
    (root / "meta/episodes.jsonl").write_text("\n".join(lines))
    info = {
        "codebase_version": "v2.1",
        "fps": 30,
        "total_episodes": episodes,
        "total_frames": episodes * steps,
        "data_path": "data/chunk-000/{episode_index}.parquet",
        "video_path": "videos/{episode_index}.mp4",
        "features": {"observation.images.top": {"dtype": "video"}},
    }
    (root / "meta/info.json").write_text(json.dumps(info))
    return "observation.images.top"


def write_aloha(root: Path, episodes: int, steps: int) -> str:
    root.mkdir()
    files = [simplejpeg.encode_jpeg(frame, 50, colorsubsampling="420") for frame in film(steps)]
    rows = np.array(files).view(np.uint8).reshape(steps, -1)
    for number in range(episodes):
        with h5py.File(root / f"episode_{number}.hdf5", "w") as file:
            file["action"] = file["observations/qpos"] = np.full((steps, 14), number, np.float32)
            file["observations/images/top"] = rows
    return "observations/images/top"


def main() -> None:
    options = harness.parse_arguments(__doc__, rounds=2, cases=[*ENCODERS, "jpeg"])
    sizes = (
        max(1, round(EPISODES * options.scale)),
        max(2, min(STEPS, round(STEPS * EPISODES * options.scale))),
    )
    for case in options.cases:
        with harness.data_folder() as folder:
            root, output = folder / "robot", folder / "stats.json"
            name = write_aloha(root, *sizes) if case == "jpeg" else write_lerobot(root, case, *sizes)
            ours = harness.rlstats("fit", root, "-k", name, "-o", output, "--force", "--quiet")
            harness.measure(
                [*ours, "--episodes", 0]
            )  # Compiles the kernels, which an installation does once.
            runs = harness.in_turn(
                {"rlstats": ours, "decoding": harness.python("cameras_decode", root)}, options.rounds
            )
            assert sum(json.loads(output.read_text())["fields"][name]["count"]) == runs["decoding"][-1].report
        harness.report(
            {"case": case, "frames": sizes[0] * sizes[1], "time_over_decoding": harness.ratio(*runs.values())}
            | {
                who: {"seconds": harness.median(own), "peak_mb": harness.peak_mb(own)}
                for who, own in runs.items()
            }
        )


if __name__ == "__main__":
    main()
