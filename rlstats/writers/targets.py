"""Every layout that can be written, and which of them, in which format, an output gets."""

from __future__ import annotations

from pathlib import Path

from rlstats.datasets.dataset import Dataset
from rlstats.datasets.names import stored_info
from rlstats.errors import UsageError, some
from rlstats.storage.registry import FORMATS, writable
from rlstats.writers.act import ACT
from rlstats.writers.flat import D4RL, REPLAY_BUFFER
from rlstats.writers.lerobot import LEROBOT, LEROBOT_V2
from rlstats.writers.minari import MINARI
from rlstats.writers.recording import Target
from rlstats.writers.robomimic import ROBOMIMIC

TARGETS = {one.layout: one for one in (D4RL, ROBOMIMIC, REPLAY_BUFFER, ACT, MINARI, LEROBOT)}
TARGETS["lerobot-v2"] = LEROBOT_V2


def stand_in(dataset: Dataset) -> str | None:
    """Return the target to suggest for a dataset whose own layout is not written, or None if it is."""
    return None if dataset.layout.name in (*TARGETS, "flat") else ROBOMIMIC.layout


def own_target(dataset: Dataset) -> str:
    """Return the target that keeps a dataset's layout. Flat arrays under any names are D4RL's."""
    name = "d4rl" if dataset.layout.name == "flat" else dataset.layout.name
    if stand_in(dataset):
        raise UsageError(
            f"{dataset.name} has the {name} layout, which rlstats reads but does not write. Choose one with "
            f"--to: {some(TARGETS)}."
        )
    is_old = name == "lerobot" and str(stored_info(dataset.store(0)).get("codebase_version")).startswith("v2")
    return "lerobot-v2" if is_old else name


def format_of(dataset: Dataset, target: Target, output: Path, asked: str | None) -> str:
    """Return the format that is asked for, or that the output is named like, or else the most fitting one."""
    named = next(
        (row.name for row in FORMATS.values() if row.suffixes and output.name.lower().endswith(row.suffixes)),
        None,
    )
    if target.is_folder and named:
        raise UsageError(
            f"a copy for {target.title} is a folder. Name it without the ending of {output.name}."
        )
    own = dataset.sources[0].format if dataset.layout.name == target.layout else ""
    for choice in (asked, "zarr" if output.suffix == ".zip" else named):
        if choice and (choice if not (row := writable(choice)) else row.name) not in target.formats:
            raise UsageError(f"{target.title} is written as {' or '.join(target.formats)}, not as {choice}.")
        if choice:
            return own if own.startswith(choice) else choice
    return own if own.startswith(tuple(target.formats)) else target.formats[0]
