"""Read small files whole, such as JSON, and recognize the pointers that Git LFS leaves in place of a file."""

from __future__ import annotations

import codecs
import contextlib
import json
from collections.abc import Iterator
from typing import Any

from rlstats.aliases import Json, PathLike
from rlstats.errors import RlstatsError, io_errors
from rlstats.files.location import Location
from rlstats.files.places import locate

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
            content = file.read(MAX_BYTES)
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
def interpreting(path: Location) -> Iterator[None]:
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
    with interpreting(path):
        yield {**read_json(path)}
