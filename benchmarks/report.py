"""The size of a report, the time to write it beside that of `check`, and the time to open it in Chromium.

The targets are 25 MB and 3 s for 10,000 episodes.
"""

from __future__ import annotations

import io
import shutil
import statistics
import time
from pathlib import Path

import h5py
import numpy as np
from PIL import Image
from playwright.sync_api import Browser, sync_playwright

from benchmarks import harness

_PLOTS_IN_VIEW_ARE_DRAWN = """() => document.querySelector(".canvas svg")
    && [...document.querySelectorAll(".canvas")]
    .every((one) => one.getBoundingClientRect().top > innerHeight - 10 || one.querySelector("svg"))"""


def _motion(random: np.random.Generator, steps: int, width: int) -> np.ndarray:
    phases = np.linspace(0, 6, steps)[:, None] * (1 + np.arange(width) % 3) + random.normal(0, 0.3, width)
    return (np.sin(phases) + random.normal(0, 0.02, phases.shape)).astype(np.float32)


def write_rollouts(folder: Path, episodes: int, steps: int, width: int, actions: int) -> Path:
    """One flat file, as D4RL has it. Every twentieth episode has a glitch, which makes it a suspect."""
    random, rows = np.random.default_rng(0), episodes * steps
    with h5py.File(folder / "rollouts.hdf5", "w") as file:
        for name, columns in {"observations": width, "actions": actions}.items():
            values = np.concatenate([_motion(random, steps, columns) for _ in range(episodes)])
            values[steps // 2 :: 20 * steps, -1] += 30 * (name == "observations")
            file[name] = values
        file["rewards"] = random.normal(1, 0.3, rows).astype(np.float32)
        file["terminals"], file["timeouts"] = np.zeros(rows, bool), np.arange(rows) % steps == steps - 1
    return folder / "rollouts.hdf5"


def write_robot(folder: Path, episodes: int, steps: int) -> Path:
    """A file an episode with three JPEG cameras of 640 by 480, as ALOHA has it."""
    random, files = np.random.default_rng(0), []
    scene = np.asarray(Image.fromarray(random.integers(0, 256, (24, 32, 3), np.uint8)).resize((640, 480)))
    for step in range(steps):
        files.append(io.BytesIO())
        Image.fromarray(np.roll(scene, 3 * step, 1)).save(files[-1], "JPEG", quality=30)
    longest = max(file.tell() for file in files)
    frames = np.array([np.frombuffer(file.getvalue().ljust(longest, b"\0"), np.uint8) for file in files])
    (folder / "robot").mkdir()
    for number in range(episodes):
        with h5py.File(folder / "robot" / f"episode_{number}.hdf5", "w") as file:
            file["observations/qpos"] = file["action"] = _motion(random, steps, 14)
            for camera in ("top", "left_wrist", "right_wrist"):
                file[f"observations/images/{camera}"] = frames
    return folder / "robot"


CASES = {
    "10000-episodes": lambda folder, scale: write_rollouts(folder, max(5, int(10_000 * scale)), 200, 17, 6),
    "376-columns": lambda folder, scale: write_rollouts(folder, max(5, int(150 * scale)), 1000, 376, 17),
    "3-cameras": lambda folder, scale: write_robot(folder, max(2, int(50 * scale)), 100),
}


def _processor_seconds(browser: Browser) -> float:
    processes = browser.new_browser_cdp_session().send("SystemInfo.getProcessInfo")["processInfo"]
    return sum(process["cpuTime"] for process in processes)


def seconds_to_open(browser: Browser, report: Path) -> dict[str, float]:
    """Time the page until it answers, and then until it has drawn the plots of the worst episode."""
    figures = {}
    with browser.new_context(viewport={"width": 1440, "height": 900}) as context:
        page = context.new_page()
        steps = {
            "to open": (lambda: page.goto(report.as_uri()), "() => 'ready' in document.body.dataset"),
            "more to the first plots": (lambda: page.keyboard.press("2"), _PLOTS_IN_VIEW_ARE_DRAWN),
        }
        for name, (begin, is_done) in steps.items():
            used, began = _processor_seconds(browser), time.perf_counter()
            begin()
            page.wait_for_function(is_done, polling=50, timeout=0)
            figures[f"seconds {name}"] = time.perf_counter() - began
            figures[f"processor seconds {name}"] = _processor_seconds(browser) - used
    return figures


def main() -> None:
    arguments = harness.parse_arguments(__doc__, rounds=1, cases=list(CASES))
    for name in arguments.cases:
        with harness.data_folder() as folder, sync_playwright() as playwright:
            path, report = CASES[name](folder, arguments.scale), folder / "report.html"
            commands = {
                "check": harness.rlstats("check", path, "--json"),
                "report": harness.rlstats("report", path, "-o", report, "--force", "--json"),
            }
            runs = harness.in_turn(commands, arguments.rounds)
            assert runs["report"][0].report == runs["check"][0].report
            browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
            visits = [seconds_to_open(browser, report) for _ in range(3)]
            figures = {
                "case": name,
                "MB": report.stat().st_size / 1e6,
                **{key: statistics.median(visit[key] for visit in visits) for key in visits[0]},
                "seconds to write": harness.median(runs["report"]),
                "times check": harness.ratio(runs["report"], runs["check"]),
                "peak MB": harness.peak_mb(runs["report"]),
            }
            harness.report(figures)


if __name__ == "__main__":
    main()
