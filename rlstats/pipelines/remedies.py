"""Fill in the commands of a check's remedies, so that they run as they are printed."""

from __future__ import annotations

import glob
import itertools
import os
import re
import shlex
from collections.abc import Mapping, Sequence
from typing import Any

from rlstats.arguments import ReadingKeywords
from rlstats.datasets.dataset import Dataset
from rlstats.datasets.description import Description, as_flags
from rlstats.derived.chunks import ChunkOptions
from rlstats.diagnosis.report import DATASET, LEAVE_OUT, LEAVE_OUT_FILMED, LOOK, OUT, PATHS, UNUSED, Finding
from rlstats.errors import RlstatsError
from rlstats.keywords import pick
from rlstats.selectors import as_list

_ALL_ARE_SUSPECTS = f"Every episode is a suspect, so none would be left without them. {LOOK}"
_NO_EPISODES = (
    "Only whole episodes can be left out, and it is not known which rows and steps they have. See why with "
    f"`rlstats inspect {DATASET}`."
)
_DAMAGED = "No episodes can be left out while those of a file are unknown. Mend that first, and check again."
_OFFER_OF_A_COPY = re.compile(rf"(?<=\.) [^.`]*`[^`]*{OUT}`\.")


def filled_in(
    dataset: Dataset,
    options: Mapping[str, Any],
    chunks: ChunkOptions,
    findings: Sequence[Finding],
    has_sound: bool,
    remedy: str,
) -> str:
    """Return a remedy for this dataset. `has_sound` says whether any of its episodes is no suspect."""
    if OUT in remedy:
        # The writers would add a tenth to every check's start.
        from rlstats.writers.targets import stand_in
        from rlstats.writers.tasks import task_field

        obstacle = ""
        try:
            dataset.require_episodes("a copy")
            dataset.require_steps("a copy")
        except RlstatsError:
            obstacle = _NO_EPISODES
        if any(one.kind in ("unreadable-file", "episode-ends") for one in findings):
            obstacle = _DAMAGED
        instead = obstacle or _ALL_ARE_SUSPECTS * (not has_sound)
        if not instead and (file := options.get("suspects")):
            listed = shlex.quote(f"@{file}")
            instead = (
                f"Leave the episodes out with `rlstats copy {DATASET} --exclude-episodes {listed} {OUT}`."
            )
        for usual in (LEAVE_OUT, LEAVE_OUT_FILMED) if instead else ():
            remedy = remedy.replace(usual, instead)
        remedy = _OFFER_OF_A_COPY.sub("", remedy) if obstacle else remedy
        words = f"--to {layout} " if (layout := stand_in(dataset)) else ""
        if dataset.layout.name == "lerobot" and not task_field(dataset):
            words += "--task TASK " * ("--task" not in remedy)
        remedy = remedy.replace(OUT, f"{words}-o {UNUSED.format('OUT')}")
        remedy += " Put what the robot does in place of TASK." * ("--task TASK" in remedy)
    remedy = re.sub(UNUSED.format(r"([\w.-]+)"), lambda found: _unused(found[1]), remedy)
    fields = [word for key in as_list(options["keys"]) for word in ("-k", key)]
    fields += [word for key in as_list(options["exclude"]) for word in ("--exclude", key)]
    for command, own in ((f"rlstats fit {DATASET}", []), (f"rlstats check {DATASET}", fields)):
        remedy = remedy.replace(command, f"{command} {shlex.join(own + _chunk_flags(chunks))}".rstrip())
    if DATASET in remedy:
        file = options["description"]
        flags = shlex.join(["--description", str(file)]) if isinstance(file, str | os.PathLike) else ""
        said = Description.of(**pick(options, ReadingKeywords) | {"description": None})
        remedy = remedy.replace(DATASET, " ".join(filter(None, [PATHS, flags, as_flags(said.answers)])))
    return remedy.replace(PATHS, _paths(dataset, "positions=" in remedy)) if PATHS in remedy else remedy


def _chunk_flags(chunks: ChunkOptions) -> list[str]:
    """Return the words that ask for the action chunks of these options."""
    said, words = chunks.record(), list[str]()
    if columns := said.pop("state_columns", None):
        said["delta_from"] += f"[{columns}]"
    for name, value in said.items():
        for one in value if isinstance(value, list) else [value]:
            words += [f"--{name.replace('_', '-')}", *([] if one is True else [str(one)])]
    return words


def _unused(name: str) -> str:
    """Return a name for an output, with a number in it if the plain one is taken."""
    stem, suffix = os.path.splitext(name)
    names = (f"{stem}-{number}{suffix}" if number > 1 else name for number in itertools.count(1))
    return next(one for one in names if not os.path.lexists(one))


def _paths(dataset: Dataset, needs_order: bool) -> str:
    """Return the words that name the datasets. Many are named by a pattern, if one matches just those."""
    if not all(one.has_address for one in dataset.arguments):
        return "DATASET"
    paths = [f"./{one}" if str(one).startswith("-") else str(one) for one in dataset.arguments]
    folder, suffix = os.path.join(os.path.dirname(paths[0]), ""), os.path.splitext(paths[0])[1]
    # A shell orders the matches by its locale.
    if len(paths) > 3 and not needs_order and {*glob.glob(f"{glob.escape(folder)}*{suffix}")} == {*paths}:
        return "*".join(shlex.quote(part) if part else "" for part in (folder, suffix))
    return shlex.join(paths)
