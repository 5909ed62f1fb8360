"""Turn the paths and URLs that a user names into locations."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextvars import ContextVar
from pathlib import Path
from typing import Any, cast

from rlstats.aliases import PathLike
from rlstats.errors import UsageError
from rlstats.files.local import LocalPath
from rlstats.files.location import Location

Paths = PathLike | Location | Iterable[PathLike | Location]


_URL = re.compile(r"[A-Za-z][A-Za-z0-9+]+://")
# What `pathlib.Path` makes of one.
_FLATTENED_URL = re.compile(r"(s3|gs|az|hf|https?):/[^/]")
_ANONYMOUS = ContextVar("anonymous", default=False)


def is_url(path: object) -> bool:
    return (
        not path.is_local if isinstance(path, Location) else isinstance(path, str) and bool(_URL.match(path))
    )


def locate(path: PathLike | Location) -> Location:
    """Return the location of a path or a URL. The remote clients are imported only for a URL."""
    if isinstance(path, Location):
        return path
    if not is_url(path):
        return LocalPath(str(local_path(path)))
    from rlstats.files.remote.location import locate_url

    return locate_url(str(path), _ANONYMOUS.get())


@contextlib.contextmanager
def anonymously(anonymous: bool = True) -> Iterator[None]:
    """Send no credentials to the URLs that are located within this block, then or later."""
    token = _ANONYMOUS.set(bool(anonymous) or _ANONYMOUS.get())
    try:
        yield
    finally:
        _ANONYMOUS.reset(token)


def is_anonymous() -> bool:
    return _ANONYMOUS.get()


def locate_datasets(datasets: object) -> list[Location]:
    """Return the locations of one path or several, and refuse anything else."""
    # An open file or a dict of arrays is a mapping, whose keys would pass for paths.
    several = isinstance(datasets, Iterable) and not isinstance(datasets, str | bytes | Mapping)
    paths: list[Any] = list(cast("Iterable[Any]", datasets)) if several else [datasets]
    if not all(isinstance(path, str | os.PathLike | Location) for path in paths):
        raise UsageError(
            f"a dataset is a path, a dict of arrays or a list of episodes, not {type(datasets).__name__}."
        )
    if not paths or "" in paths:
        raise UsageError("no dataset was named. Give a file, a Zarr store or a folder of them.")
    return [locate(path) for path in paths]


def local_path(path: PathLike) -> Path:
    """Return the path of something that can only lie on this machine, such as an index. A URL is refused."""
    if not isinstance(path, str | os.PathLike) and not is_url(path):
        raise UsageError(f"a file is named by its path, not given as {type(path).__name__}.")
    if is_url(path):
        raise UsageError(
            f"{path} is a URL, where a local path is needed. Normalized copies and indices lie on this "
            "machine: name a path here, and copy it afterwards."
        )
    if (flattened := _FLATTENED_URL.match(str(path))) and not os.path.lexists(f"{flattened[1]}:"):
        raise UsageError(f"a path begins with {flattened[1]}:/. Write a URL with two slashes, and as text.")
    return Path(os.path.expanduser(path))


def cache_folder(purpose: str) -> Path:
    """Return the folder for one purpose below RLSTATS_CACHE_DIR, or else below the user's cache."""
    usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "rlstats")
    return Path(os.environ.get("RLSTATS_CACHE_DIR") or usual, purpose).expanduser().absolute()


def unpinned(recorded: str) -> str:
    """Drop the revision from a URL of the Hub, since a file is the same place at every commit."""
    return re.sub("^(hf://datasets/[^/]+/[^/@]+)@[^/]+", r"\1", recorded)
