"""`rlstats copy` beside `cp`, encoding alone and LeRobot's own tools, as whole commands.

The recordings have two cameras of 640 by 480. Only rlstats and `cp` flush their output.
"""

from __future__ import annotations

import json
import os
import shutil
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import av
import h5py
import numpy as np
import pyarrow.parquet as pq
import simplejpeg
from PIL import Image, ImageDraw, ImageFilter

from benchmarks import harness
from benchmarks.apply import size_of
from benchmarks.copy_peers import CAMERAS, FPS, HEIGHT, TASK, WIDTH

LEROBOT = harness.ROOT / ".venv-lerobot/bin"
# For each peer, the least ratio of its time to ours.
TARGETS = {"cp": 1 / 2, "lerobot-edit-dataset": 3.0, "encode": 1 / 1.3, "add_frames": 3.0}


def scene(seed: int) -> Image.Image:
    """A table with things on it. Its texture has equal contrast at each scale, as photographs have."""
    random = np.random.default_rng(seed)
    size = (2 * WIDTH, 2 * HEIGHT)
    table = Image.new("RGB", size, (150, 130, 110))
    for x, y, width, height in random.integers([0, 0, 15, 15], [*size, 150, 150], (150, 4)).tolist():
        ImageDraw.Draw(table).ellipse((x, y, x + width, y + height), tuple(random.integers(40, 215, 3)))
    pixels = np.asarray(table.filter(ImageFilter.GaussianBlur(0.8)), np.float32)
    for scale in 2 ** np.arange(1, 8):
        grain = random.normal(0, 4, (size[1] // scale, size[0] // scale)).astype(np.float32)
        pixels += np.asarray(Image.fromarray(grain).resize(size))[..., None]
    return Image.fromarray(pixels.clip(8, 240).astype(np.uint8))


def film(camera: str, steps: int, seed: int) -> Iterator[np.ndarray]:
    """An arm moves before the top camera, and the wrist camera moves with it. Both have a sensor's noise."""
    table = scene(seed)
    noise = np.random.default_rng(seed).binomial(8, 0.5, (2 * HEIGHT, WIDTH, 3)).astype(np.uint8)
    for step in range(steps):
        x, y = (1 + np.sin([step / 50, step / 70 + seed])) / 2 * (WIDTH, HEIGHT)
        left, top = (x, y) if camera == "wrist" else (0, 0)
        image = table.resize((WIDTH, HEIGHT), Image.BILINEAR, (left, top, left + WIDTH, top + HEIGHT))
        ImageDraw.Draw(image).line([(WIDTH / 2, HEIGHT), (x / 2 + 100, 300), (x, y)], (40, 40, 45), 40)
        yield np.asarray(image) + noise[37 * step % HEIGHT :][:HEIGHT]


def write_aloha(folder: Path, lengths: list[int], jpeg: bool = False) -> Path:
    folder.mkdir()
    for number, steps in enumerate(lengths):
        joints = np.random.default_rng(number).normal(0, 0.02, (steps + 1, 14)).cumsum(0).astype(np.float32)
        with h5py.File(folder / f"episode_{number}.hdf5", "w") as file:
            file["observations/qpos"], file["action"] = joints[:-1], joints[1:]
            for camera in CAMERAS:
                name, frames = f"observations/images/{camera}", film(camera, steps, number)
                if jpeg:
                    files = [simplejpeg.encode_jpeg(frame, 50, colorsubsampling="420") for frame in frames]
                    file[name] = np.array(files).view(np.uint8).reshape(steps, -1)
                else:
                    file.create_dataset(name, data=list(frames), chunks=(1, HEIGHT, WIDTH, 3))
    return folder


def in_lerobot(*arguments: object) -> harness.Command:
    return [LEROBOT / "python", "-m", "benchmarks.copy_peers", *arguments]


def environment(folder: Path) -> dict[str, str]:
    return {"HF_HUB_OFFLINE": "1", "HF_HOME": str(folder / "hub"), "SVT_LOG": "1"}


def recorded(folder: Path, scale: float) -> Path:
    """Return a dataset that LeRobot wrote, which the cases share. At full size it has 200 episodes."""
    if not (folder / "robot").exists():
        takes = write_aloha(folder / "takes", [max(6, round(steps * min(scale, 1))) for steps in (250, 351)])
        copies = max(2, round(20 * scale))
        harness.measure(in_lerobot("record", takes, folder / "robot", 5, copies), environment(folder))
        shutil.rmtree(takes)
    return folder / "robot"


def described(root: Path) -> dict[str, Any]:
    return json.loads((root / "meta/info.json").read_text())


def contents(root: Path) -> tuple[np.ndarray, list[list[int]]]:
    """Return a LeRobot dataset's actions, and for each camera the checksums of its packets."""
    tables = [pq.read_table(path, columns=["action"]) for path in sorted(root.glob("data/*/*"))]
    checksums: list[list[int]] = []
    for camera in CAMERAS:
        checksums.append([])
        for path in sorted(root.glob(f"videos/*.{camera}/*/*")):
            with av.open(path) as file:
                checksums[-1] += [zlib.crc32(packet) for packet in file.demux() if packet.size]
    return np.concatenate([table["action"].to_pylist() for table in tables]), checksums


def compare(
    folder: Path, source: Path, commands: Mapping[str, harness.Command], rounds: int
) -> dict[str, Any]:
    """Time the commands, each of which writes to the folder that is named after it."""

    def prepare(side: str) -> None:
        shutil.rmtree(folder / side, ignore_errors=True)
        os.sync()
        harness.warm(source)

    prepare("rlstats")
    harness.measure(commands["rlstats"])  # It compiles the kernels, which happens once on a machine.
    runs = harness.in_turn(commands, rounds, prepare, environment(folder))
    frames = described(folder / "rlstats")["total_frames"] * len(CAMERAS)
    figures: dict[str, Any] = {"frames": frames, "output_gb": size_of(folder / "rlstats") / 1e9}
    figures["kb_a_frame"] = size_of(folder / "rlstats/videos") / frames / 1000
    for side, own in runs.items():
        figures[side] = {"seconds": harness.median(own), "peak_mb": harness.peak_mb(own)}
        if side != "rlstats":
            figures[side] |= {"ratio": harness.ratio(own, runs["rlstats"]), "target": TARGETS.get(side)}
    return figures


def edit(
    folder: Path, sources: list[Path], ours: list[str], theirs: list[str], rounds: int
) -> dict[str, Any]:
    tool = "lerobot-edit-dataset"
    flushed_copy = 'mkdir "$0" && cp -r --reflink=never "$@" "$0" && find "$0" -exec sync {} +'
    commands = {
        "rlstats": harness.rlstats("copy", *sources, *ours, "-o", folder / "rlstats"),
        "cp": ["sh", "-c", flushed_copy, folder / "cp", *sources],
        tool: [LEROBOT / tool, *theirs, "--new_repo_id=local/edited", f"--new_root={folder / tool}"],
    }
    figures = compare(folder, sources[0].parent if sources[1:] else sources[0], commands, rounds)
    found, due = contents(folder / "rlstats"), contents(folder / tool)
    np.testing.assert_array_equal(found[0], due[0])
    assert found[1] == due[1], "The packets of the videos differ."
    return figures


def drop(folder: Path, scale: float, rounds: int) -> dict[str, Any]:
    """Drop every tenth episode."""
    source = recorded(folder, scale)
    dropped = list(range(3, described(source)["total_episodes"], 10))
    ours = ["--exclude-episodes", ",".join(map(str, dropped))]
    theirs = ["--repo_id=local/robot", f"--root={source}", "--operation.type=delete_episodes"]
    return edit(folder, [source], ours, [*theirs, f"--operation.episode_indices={dropped}"], rounds)


def join(folder: Path, scale: float, rounds: int) -> dict[str, Any]:
    sources = [shutil.copytree(recorded(folder, scale), folder / "pair" / name) for name in "ab"]
    theirs = ["--operation.type=merge", "--operation.repo_ids=[local/a, local/b]"]
    return edit(folder, sources, [], [*theirs, f"--operation.roots={list(map(str, sources))}"], rounds)


def converting(source: Path, output: Path, *options: object) -> harness.Command:
    return harness.rlstats(
        "copy", source, "--to", "lerobot", "--fps", FPS, "--task", TASK, "-o", output, *options
    )


def convert(folder: Path, scale: float, rounds: int, jpeg: bool = False) -> dict[str, Any]:
    source = write_aloha(folder / "aloha", [max(6, round(300 * scale))] * 2, jpeg)
    commands = {
        "rlstats": converting(source, folder / "rlstats"),
        "encode": harness.python("copy_peers", "encode", source, folder / "encode"),
        **{side: in_lerobot(side, source, folder / side) for side in ("add_frames", "stream_frames")},
    }
    figures = compare(folder, source, commands, rounds)
    found, due = contents(folder / "rlstats"), contents(folder / "add_frames")
    np.testing.assert_array_equal(found[0], due[0])
    assert [len(packets) for packets in found[1]] == [len(packets) for packets in due[1]]
    figures["our_size_over_lerobots"] = size_of(folder / "rlstats") / size_of(folder / "add_frames")
    return figures


def memory(folder: Path, scale: float, rounds: int) -> dict[str, Any]:
    """Measure the peaks for a tenth of the episodes, and for all."""
    robot, output = recorded(folder, scale), folder / "rlstats"
    aloha = write_aloha(folder / "aloha", [max(4, round(40 * scale))] * 20)
    tenth = described(robot)["total_episodes"] // 10
    harness.measure(harness.rlstats("copy", robot, "--episodes", f"0:{tenth}", "-o", folder / "tenth"))
    jobs = {
        "drop": [
            harness.rlstats("copy", source, "--exclude-episodes", 1, "-o", output, "--force")
            for source in (folder / "tenth", robot)
        ],
        "convert": [converting(aloha, output, "--force", "--episodes", f"0:{stop}") for stop in (2, 20)],
    }
    figures = {}
    for job, commands in jobs.items():
        harness.measure(commands[0])  # Compiling takes more memory than copying.
        few, many = (harness.measure(command).peak_mb for command in commands)
        figures[job] = {"peak_mb": few, "peak_mb_at_ten_times": many}
    return figures


CASES = {
    "drop": drop,
    "join": join,
    "aloha": convert,
    "aloha-jpeg": lambda *arguments: convert(*arguments, jpeg=True),
    "memory": memory,
}


def main() -> None:
    arguments = harness.parse_arguments(__doc__, cases=list(CASES))
    with harness.data_folder() as folder:
        for name in arguments.cases:
            harness.report({"case": name} | CASES[name](folder, arguments.scale, arguments.rounds))
            for path in folder.iterdir():
                if path.name != "robot":
                    shutil.rmtree(path)


if __name__ == "__main__":
    main()
