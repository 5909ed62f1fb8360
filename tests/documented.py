"""Run the examples of a page, in order, beside a copy of the sample data."""

import os
import re
import shutil
import sys

from support import BIN, ROOT, SAMPLE_DATA, own_cache, run

PAGES = [
    "README.md",
    "CONTRIBUTING.md",
    *sorted(str(path.relative_to(ROOT)) for path in ROOT.glob("docs/**/*.md")),
]
_BLOCK = re.compile(r"(<!-- peers -->\n+)?```(sh|python)\n(.*?)```", re.DOTALL)


def examples(page):
    """(needs the peers, language, code)"""
    return [
        (bool(mark), language, code) for mark, language, code in _BLOCK.findall((ROOT / page).read_text())
    ]


def run_page(page, folder, with_peers):
    shutil.copytree(SAMPLE_DATA, folder / "sample_data")
    # One Python process for the page, so that names carry over from block to block.
    script = ["import subprocess as _subprocess"]
    for needs_peers, language, code in examples(page):
        if with_peers or not needs_peers:
            script.append(
                code if language == "python" else f"_subprocess.run(['bash', '-ec', {code!r}], check=True)"
            )
    (folder / "page.py").write_text("\n".join(script))
    run(
        [sys.executable, "page.py"],
        cwd=folder,
        env={
            "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}",
            **(own_cache(folder / "cache") if "Loader(" in "".join(script) else {}),
        },
    )
