"""From what a user names to the `Location` that it is."""

from __future__ import annotations

from pathlib import Path

from rlstats.aliases import PathLike
from rlstats.files.local import LocalPath
from rlstats.files.location import Location


def locate(path: PathLike | Location) -> Location:
    return path if isinstance(path, Location) else LocalPath(str(local_path(path)))


def local_path(path: PathLike) -> Path:
    """For what can only lie on this machine, as an index does."""
    return Path(path).expanduser()
