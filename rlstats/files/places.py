"""Turn the paths and URLs that a user names into locations, and read small files such as JSON from them."""

from __future__ import annotations

import codecs
import contextlib
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextvars import ContextVar
from pathlib import Path
from typing import Any, cast

from rlstats.aliases import Json, PathLike
from rlstats.errors import RlstatsError, UsageError, io_errors
from rlstats.files.location import LocalPath, Location

Paths = PathLike | Location | Iterable[PathLike | Location]


_URL = re.compile(r"[A-Za-z][A-Za-z0-9+]+://")
# What `pathlib.Path` makes of one.
_FLATTENED_URL = re.compile(r"(s3|gs|az|hf|https?):/[^/]")
_ANONYMOUS = ContextVar("anonymous", default=False)


def is_url(path: object) -> bool:
    return (
        not path.is_local if isinstance(path, Location) else isinstance(path, str) and bool(_URL.match(path))
    )


def locate(path: PathLike | Location, run: str = "") -> Location:
    """Return the location of a path or a URL. The remote clients are imported only for a URL.

    URLs of one `run` give a file the same stamp even if its server tells no versions apart.
    """
    if isinstance(path, Location):
        return path
    if not is_url(path):
        return LocalPath(str(local_path(path)))
    from rlstats.files.remote.location import locate_url

    return locate_url(str(path), _ANONYMOUS.get(), run or os.urandom(8).hex())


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
    # A glob finds the description that is saved beside a dataset too, and that is read with its dataset.
    run = os.urandom(8).hex()
    named = [locate(path, run) for path in paths]
    descriptions = {f"{one}.rlstats.json" for one in named}
    return [one for one in named if str(one) not in descriptions]


def local_path(path: PathLike) -> Path:
    """Return the path of something that can only lie on this machine, such as an index. A URL is refused."""
    if is_url(path):
        raise UsageError(
            f"{path} is a URL, where a local path is needed. Normalized copies and indices lie on this "
            "machine: name a path here, and copy it afterwards."
        )
    if not isinstance(path, str | os.PathLike):
        raise UsageError(f"a file is named by its path, not given as {type(path).__name__}.")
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


MAX_BYTES = 1 << 30
LFS_POINTER = b"version https://git-lfs"


def refuse_lfs_pointer(head: bytes, name: object) -> None:
    """Raise if `head`, the start of a file, shows that it is a Git LFS pointer."""
    if head.startswith(LFS_POINTER):
        raise RlstatsError(f"{name} is a Git LFS pointer, not the file itself. Run `git lfs pull`.")


def read_document(path: PathLike | Location) -> bytes:
    with io_errors(f"read {path}"):
        location = locate(path)
        if (state := location.stat()) and state.size > MAX_BYTES:
            raise RlstatsError(f"{path} is larger than 1 GiB, the limit for a JSON file. Check the path.")
        with location.as_file() as file:
            content = file.read(-1 if state else MAX_BYTES)  # A read reserves all that it asks for.
    refuse_lfs_pointer(content, path)
    return content


def read_json(path: PathLike | Location) -> Any:
    return parse_json(_decoded(read_document(path)), path)


def _decoded(content: bytes) -> str | bytes:
    """Decode before parsing, so that the bytes of a large file are freed before its numbers are made."""
    try:
        return content.decode(json.detect_encoding(content), "surrogatepass")
    except UnicodeError:
        return content  # The parser says what is wrong.


def read_json_lines(path: PathLike | Location) -> list[Any]:
    lines = read_document(path).removeprefix(codecs.BOM_UTF8).splitlines()
    return [parse_json(line, path) for line in lines if line.strip()]


def parse_json(content: bytes | str, name: object) -> Any:
    """Parse JSON and refuse repeated keys. Bytes may begin with a byte-order mark."""
    if isinstance(content, bytes):
        refuse_lfs_pointer(content, name)
    try:
        return json.loads(content, object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError) as error:
        raise RlstatsError(
            f"{name} is not valid JSON ({error}). Check the path, or restore the file."
        ) from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> Json:
    result: Json = {}
    for key, value in pairs:
        if key in result:
            raise ValueError(f"the key {key!r} appears twice")
        result[key] = value
    return result


@contextlib.contextmanager
def reporting_damage(path: object) -> Iterator[None]:
    """Report any error in making sense of a document, within this block, as damage to its file."""
    try:
        yield
    except RlstatsError:
        raise
    except (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise RlstatsError(f"{path} is damaged ({cause}). Restore it from a good copy.") from None


@contextlib.contextmanager
def metadata_json(path: Location) -> Iterator[dict[str, Any]]:
    """Give the object in a JSON file. Errors within the block are reported as damage to the file."""
    with reporting_damage(path):
        yield {**read_json(path)}
