"""How a report names files and episodes, and the command that it offers for writing a cleaned copy."""

from __future__ import annotations

import itertools
import os
import re
import shlex
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from rlstats.aliases import Ints, Json
from rlstats.datasets.dataset import Dataset
from rlstats.datasets.description import as_flags, as_json
from rlstats.datasets.episode_choice import as_positions, choose
from rlstats.datasets.episode_lists import episodes_by_name, listed_in
from rlstats.errors import flags_of, without_keywords, without_secrets
from rlstats.files.location import Location

# A list would take a name such as 1e-3 for a number.
_PLAIN_NAME = re.compile(r"(?![0-9.]+[eE]-?[0-9]+$)(?=.*[A-Za-z])\w[\w./-]*")
_WRITTEN_SUFFIXES = (".h5", ".hdf5", ".zarr", ".zip")


class Paths:
    """Shortens absolute paths, since a report is mailed and they tell of the sender's machine.

    They become relative to the report. If the user gave any by a relative path, they all lead from here.
    """

    def __init__(self, dataset: Dataset, output: Location, others: Iterable[str]) -> None:
        named = [*map(str, dataset.arguments), *[dataset.said.file] * dataset.said.is_named]
        are_absolute = {os.path.isabs(path) for path in named if "://" not in path} == {True}
        beside = output.local.parent if output.local else None
        folder = beside if beside and are_absolute else Path.cwd()
        self.folder = folder.resolve()
        """Where the page's command is to be run."""
        self.where = "beside this report" if folder == beside else "in the folder where the report was made"
        absolute = {os.path.dirname(path) for path in [*named, *others] if os.path.isabs(path)} - {"/"}
        self._short = {f"{path}/": _seen_from(self.folder, path) for path in sorted(absolute, reverse=True)}
        self._pattern = re.compile(rf"(?<![\w./-])({'|'.join(map(re.escape, self._short)) or '(?!)'})")

    def shorten(self, value: Any) -> Any:
        """Return text, or JSON that holds text, without absolute paths and without the secrets of URLs."""
        if isinstance(value, dict):
            return {key: self.shorten(own) for key, own in value.items()}
        if isinstance(value, list | tuple):
            return [self.shorten(own) for own in value]
        if not isinstance(value, str):
            return value
        return self._pattern.sub(
            lambda found: self._short[found[0]], without_secrets(without_keywords(value))
        )


def _seen_from(folder: Path, path: str) -> str:
    """Return a short way to a folder, ending in a slash unless it is empty."""
    real, home = Path(path).resolve(), Path.home()
    if real.is_relative_to(home) and not folder.is_relative_to(home):
        return f"{'~' / real.relative_to(home)}/"
    relative = os.path.relpath(real, folder)
    return "" if relative == "." else f"{relative}/"


def episode_names(dataset: Dataset, chosen: Ints) -> list[str]:
    """Return the file or group of each episode, without the folders that all the datasets lie in."""
    folders = zip(*(str(one).split("/")[:-1] for one in dataset.arguments), strict=False)
    shared = [names[0] for names in itertools.takewhile(lambda names: len({*names}) == 1, folders)]
    return [
        dataset.episode_name(episode).removeprefix("/".join([*shared, ""])) for episode in chosen.tolist()
    ]


def list_keys(dataset: Dataset, chosen: Ints, names: list[str]) -> tuple[list[str], list[str]]:
    """Return the lines that a list begins with, and what it calls each episode.

    Names are best, since they survive the deletion of other episodes. They serve only if each one means just
    its own episode and needs no quotes.
    """
    meanings = episodes_by_name(dataset) if all(map(_PLAIN_NAME.fullmatch, names)) else {}
    if all(
        meanings.get(name) == [episode] and listed_in(name, "") == [name]
        for name, episode in zip(names, chosen.tolist(), strict=True)
    ):
        return [], names
    table = dataset.episodes
    is_plain = table.numbers_in_names is None and np.array_equal(table.numbers, np.arange(len(table)))
    return [] if is_plain else ["positions="], [str(episode) for episode in chosen]


def clean_up(
    dataset: Dataset, chosen: Ints, options: Mapping[str, Any], paths: Paths, is_folder: bool
) -> Json:
    """Return what the page needs to offer a copy of the chosen episodes and steps, which may be a folder."""
    first = dataset.arguments[0]
    own = Path("data" if _is_in_memory(dataset) else (first.local.resolve() if first.local else first).name)
    stem = re.sub(r"[^A-Za-z0-9_]+", "-", own.stem).strip("-") or "data"
    files = {"drop": f"{stem}-drop.txt", "keep": f"{stem}-keep.txt"}
    output = f"{stem}-clean{own.suffix * (own.suffix in _WRITTEN_SUFFIXES and not is_folder)}"
    if first.local and paths.folder.is_relative_to(first.local.resolve()):
        output = os.path.relpath(first.local.resolve().with_name(output), paths.folder)
    kept = choose(dataset, {"keep_steps": options["keep_steps"]}, chosen)
    lengths = dataset.untrimmed.episodes.length
    cut = np.flatnonzero(kept.stop - kept.first < lengths[chosen]).tolist()
    keywords: Json = {name: options[name] for name in ("to", "trim_idle", "anonymous") if options[name]}
    if len(chosen) < len(lengths):
        keywords["episodes"] = as_positions(chosen, len(lengths))
    return {
        "where": paths.where,
        "files": files,
        "ranges": {row: (int(kept.first[row]), int(kept.stop[row])) for row in cut},
        "trimsIdle": options["trim_idle"],
        "command": _command(dataset, output, keywords, files, paths),
    }


def _is_in_memory(dataset: Dataset) -> bool:
    return not all(one.has_address for one in dataset.arguments)


def _command(dataset: Dataset, output: str, keywords: Json, files: dict[str, str], paths: Paths) -> Json:
    """Return the command in parts, with one for each list. Where flags cannot say it all, it is Python."""
    said, sources = dataset.said, [paths.shorten(str(one)) for one in dataset.arguments]
    flags = said.only("layout", "episode_ends", "episode_pattern", "role").answers
    if _is_in_memory(dataset) or (flags != said.answers and not said.is_named):
        keywords |= {"description": as_json(said.answers)} if said.answers else {}
        start = f"rlstats.copy({'data' if _is_in_memory(dataset) else sources}, {output!r}"
        start += "".join(f", {name}={value!r}" for name, value in keywords.items())
        drop, keep = f", exclude_episodes='@{files['drop']}'", f", keep_steps='@{files['keep']}'"
        return {"start": start, "drop": drop, "keep": keep, "end": ")"}
    words = [*(f"./{one}" if one.startswith("-") else one for one in sources), "-o", output]
    keywords |= {"description": paths.shorten(said.file)} if said.is_named else {}
    for name, value in keywords.items():
        words += [*flags_of(name), *[value] * (value is not True)]
    start = f"rlstats copy {shlex.join(words)} {as_flags(flags)}".rstrip()
    drop, keep = f" --exclude-episodes @{files['drop']}", f" --keep-steps @{files['keep']}"
    return {"start": start, "drop": drop, "keep": keep, "end": ""}
