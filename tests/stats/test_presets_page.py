"""The table in docs/reference/presets.md comes from the code. Run this file to bring it up to date."""

import re
from pathlib import Path

from rlstats.stats.presets import PRESETS, Formula, flag

PAGE = Path(__file__).parents[2] / "docs/reference/presets.md"


def current_page():
    lines = ["| Preset | Follows | Formula | Also |", "|---|---|---|---|"]
    for name, (follows, formula) in PRESETS.items():
        lines.append(f"| `{name}` | {follows} | `{formula}` | {'; '.join(formula.remarks())} |")
    head, start, _, end, tail = re.split(
        r"(<!-- table.*-->\n|<!-- end of table -->)", PAGE.read_text("utf-8")
    )
    return head + start + "\n" + "\n".join(lines) + "\n\n" + end + tail


def test_the_table_is_current():
    assert PAGE.read_text("utf-8") == current_page()


def test_every_part_is_explained():
    names = {"center": "no_center", "scale": "no_scale", "basis": "preset"}
    assert all(f"`{flag(names.get(part, part))}" in PAGE.read_text("utf-8") for part in vars(Formula()))


if __name__ == "__main__":
    PAGE.write_text(current_page(), "utf-8")
