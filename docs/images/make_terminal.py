"""Draw terminal.svg from real output at 80 columns. Run it from the repository's root."""

from __future__ import annotations

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from rich.console import Console
from rich.text import Text

COMMANDS = (
    "inspect pendulum.hdf5",
    "fit pendulum.hdf5 --quantiles --quiet -o stats.json",
    "show stats.json -k observations",
)

with tempfile.TemporaryDirectory() as folder, open(os.devnull, "w") as nowhere:
    Path(folder, "pendulum.hdf5").symlink_to(Path("sample_data/pendulum.hdf5").resolve())
    console = Console(record=True, width=80, file=nowhere)
    for command in COMMANDS:
        words = [sys.executable, "-m", "rlstats_cli", *command.split()]
        output = subprocess.check_output(words, cwd=folder, env=os.environ | {"COLUMNS": "80"}, text=True)
        console.print(Text(f"$ rlstats {command}", "bold green"), Text(output), sep="\n")
    picture = console.export_svg(title="rlstats")
# Without the web fonts, which would be fetched.
Path("docs/images/terminal.svg").write_text(re.sub(r"@font-face \{.*?\}", "", picture, flags=re.DOTALL))
