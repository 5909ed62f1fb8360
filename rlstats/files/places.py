"""From what a user names to the `Location` that it is."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, cast

from rlstats.aliases import PathLike
from rlstats.errors import UsageError
from rlstats.files.local import LocalPath
from rlstats.files.location import Location

Paths = PathLike | Location | Iterable[PathLike | Location]


def locate(path: PathLike | Location) -> Location:
    return path if isinstance(path, Location) else LocalPath(str(local_path(path)))


def locate_datasets(datasets: Paths) -> list[Location]:
    # An open file or a dict of arrays is a mapping, whose keys would pass for paths.
    several = isinstance(datasets, Iterable) and not isinstance(datasets, str | bytes | Mapping)
    paths: list[Any] = list(cast("Iterable[Any]", datasets)) if several else [datasets]
    if not all(isinstance(path, str | os.PathLike | Location) for path in paths):
        raise UsageError(f"datasets are named by their paths, not given as {type(datasets).__name__}.")
    if not paths or "" in paths:
        raise UsageError("no dataset was named. Give a file, a Zarr store or a folder of them.")
    return [locate(path) for path in paths]


def local_path(path: PathLike) -> Path:
    """For what can only lie on this machine, as an index does."""
    return Path(os.path.expanduser(path))
