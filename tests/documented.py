"""Run the examples of a page, in order, beside a copy of the sample data, and compare what they print.

A `text` block that directly follows an example is that example's output. Each of its lines must be printed,
in that order. `...` stands for lines that are left out, or within a line for a part that varies.

`python tests/documented.py [PAGE]...` rewrites the outputs that are stale, and fills those that are empty.
"""

import difflib
import os
import re
import shutil
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np

from storage.rlds.writer import robot_episode, write_rlds
from support import BIN, ROOT, SAMPLE_DATA, own_cache, run

PAGES = [
    "README.md",
    "CONTRIBUTING.md",
    *sorted(str(path.relative_to(ROOT)) for path in ROOT.glob("docs/**/*.md")),
]
_BLOCK = re.compile(r"(<!-- peers -->\n+)?```(sh|python)\n(.*?)```(?:\n+```text\n(.*?)```)?", re.DOTALL)
_TIMING = re.compile(r" in [\d.]+ s \(.*/s\)$")
_NEXT_EXAMPLE = "--- the next example ---"


class Example(NamedTuple):
    needs_peers: bool
    language: str
    code: str
    shown: str | None  # the output that the page shows
    place: tuple[int, int]  # where in the page that output stands


def examples(page):
    return [
        Example(bool(block[1]), block[2], block[3], block[4], block.span(4))
        for block in _BLOCK.finditer((ROOT / page).read_text())
    ]


def run_page(page, folder, with_peers, programs=BIN):
    """Fail if an example fails, or does not print what the page shows."""
    for example, printed in _outputs(page, folder, with_peers, programs):
        missing = missing_lines(example.shown, printed)
        assert not missing, "\n".join(
            [
                f"{page} shows output that is not printed. Run `python tests/documented.py {page}`.",
                *["The example:", example.code, "The page shows:", *missing, "", "It prints:", *printed],
            ]
        )


def missing_lines(shown, printed):
    """The lines of `shown` that are not among the lines `printed`, or not in their order."""
    missing, start = [], 0
    for line in shown.splitlines():
        if line.strip() in ("", "..."):
            continue
        found = [n for n in range(start, len(printed)) if _matches(line, printed[n])]
        if found:
            start = found[0] + 1
        else:
            missing.append(line)
    return missing


def refreshed(shown, printed):
    """What the page should show now. It leaves out the same parts of the output as `shown` does."""
    printed = [line for line in printed if not _TIMING.search(line)]
    parts = [part.splitlines() for part in re.split(r"^\.\.\.\n", shown, flags=re.MULTILINE)]
    lines, stop = [], 0
    for number, part in enumerate(parts):
        if number:
            lines.append("...")
        filled = [line for line in part if line.strip()]
        if filled or len(parts) == 1:
            start = _nearest(filled[0], printed, stop) if number else 0
            stop = len(printed) if number == len(parts) - 1 else _nearest(filled[-1], printed, start) + 1
            varying = [line for line in filled if "..." in line]
            lines += [
                next((old for old in varying if _matches(old, new)), new) for new in printed[start:stop]
            ]
    return "".join(f"{line}\n" for line in lines)


def _matches(shown, printed):
    pattern = ".*".join(map(re.escape, " ".join(shown.split()).split("...")))
    return re.fullmatch(pattern, " ".join(printed.split())) is not None


def _nearest(line, printed, start):
    def likeness(n):
        return _matches(line, printed[n]), difflib.SequenceMatcher(None, line, printed[n]).ratio()

    return max(range(start, len(printed)), key=likeness, default=start)


def _outputs(page, folder, with_peers, programs=BIN):
    """Each example whose output the page shows, with the lines that it prints."""
    shutil.copytree(SAMPLE_DATA, folder / "sample_data")
    if page == "docs/guides/rlds.md":
        _write_rlds(folder / "pick_place")
    chosen = [example for example in examples(page) if with_peers or not example.needs_peers]
    # One Python process for the page, so that names carry over from block to block. Both of its streams go
    # to one pipe, so that their lines come in the order in which a terminal shows them.
    script = ["import os as _os, subprocess as _subprocess", "_os.dup2(2, 1)"]
    for _, language, code, *_ in chosen:
        script.append(f"print({_NEXT_EXAMPLE!r})")
        script.append(
            code if language == "python" else f"_subprocess.run(['bash', '-ec', {code!r}], check=True)"
        )
    (folder / "page.py").write_text("\n".join(script))
    result = run(
        [programs / "python", "page.py"],
        cwd=folder,
        env={
            "PATH": f"{programs}{os.pathsep}{os.environ['PATH']}",
            "PYTHONUNBUFFERED": "1",
            "COLUMNS": "100",
            **(own_cache(folder / "cache") if "Loader(" in "".join(script) else {}),
        },
    )
    outputs = result.stderr.replace(str(folder), "...").split(f"{_NEXT_EXAMPLE}\n")[1:]
    return [
        (example, [line.rstrip() for line in output.splitlines()])
        for example, output in zip(chosen, outputs, strict=True)
        if example.shown is not None
    ]


def _write_rlds(folder):
    """The sample data has no RLDS dataset, so the guide to RLDS gets a small one."""
    random, episodes = np.random.default_rng(0), []
    for steps in random.integers(30, 60, 24):
        episode = robot_episode(random, steps)
        episode["steps/action"][-1] = episode["steps/reward"][-1] = 0
        episodes.append(episode)
    splits = {"train": [episodes[:10], episodes[10:20]], "val": [episodes[20:]]}
    write_rlds(folder / "1.0.0", splits, name=folder.name)


def _refresh(page):
    text = (ROOT / page).read_text()
    with tempfile.TemporaryDirectory() as folder:
        outputs = _outputs(page, Path(folder), with_peers=False)
    for example, printed in reversed(outputs):
        if not example.shown or missing_lines(example.shown, printed):
            start, stop = example.place
            text = text[:start] + refreshed(example.shown, printed) + text[stop:]
    if text != (ROOT / page).read_text():
        (ROOT / page).write_text(text)
        print(f"Rewrote {page}. Check that its text still agrees with its outputs.")


if __name__ == "__main__":
    for name in sys.argv[1:] or PAGES:
        if any(example.shown is not None for example in examples(name)):
            _refresh(name)
