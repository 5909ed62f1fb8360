"""Strict JSON, written readably and read defensively."""

from __future__ import annotations

import base64
import json
import math
import reprlib
import zlib
from collections.abc import Iterator, Mapping
from typing import Any, get_args, get_origin

import numpy as np
from numpy.typing import DTypeLike, NDArray

from rlstats.aliases import Json, PathLike
from rlstats.errors import RlstatsError
from rlstats.files.places import MAX_BYTES

_KINDS = {int: "a whole number", float: "a number from 0 to 1", bool: "true or false", str: "text"}
_KINDS |= {list: "a list", dict: "an object"}


def dumps(value: Any) -> str:
    """Return JSON with one key on each line, and each list of numbers on one line."""
    return "".join(pieces(value))


def pieces(value: Any, depth: int = 0) -> Iterator[str]:
    """Yield the text of `dumps` in pieces, so that it is never held whole."""
    inner = "\n" + " " * (depth + 1)
    if isinstance(value, Mapping) and value:
        for number, (key, item) in enumerate(value.items()):
            yield f"{',' if number else '{'}{inner}{compact(str(key))}: "
            yield from pieces(item, depth + 1)
        yield inner[:-1] + "}"
    elif isinstance(value, list | tuple) and value and isinstance(value[0], Mapping):
        yield "[" + inner + f",{inner}".join(compact(item) for item in value) + inner[:-1] + "]"
    else:
        yield _on_one_line(value)


def _on_one_line(value: Any) -> str:
    if not isinstance(value, np.ndarray) or value.dtype.kind not in "iuf":
        return compact(value)
    # Most of a file with many groups. Python writes finite numbers just as JSON does, in half the time.
    text = repr(value.tolist())
    return compact(value) if "n" in text else text


def _plain(value: Any) -> Any:
    """Return NumPy values as lists. NaN, which stands for "no value", becomes null."""
    if not isinstance(value, np.ndarray | np.generic):
        raise TypeError(f"{type(value).__name__} cannot be written as JSON")
    array = np.asarray(value)
    if array.dtype.kind == "f" and np.isnan(array).any():
        return np.where(np.isnan(array), None, array.astype(object)).tolist()  # type: ignore[call-overload]
    return array.tolist()


compact = json.JSONEncoder(allow_nan=False, default=_plain).encode


def check_header(document: Any, name: PathLike, expected: str, newest: int) -> None:
    """Refuse a document of another format, or of a version that this release does not know."""
    if not isinstance(document, dict) or document.get("format") != expected:
        raise RlstatsError(
            f'{name} is not an {expected} file: it lacks "format": "{expected}". Check the path.'
        )
    version = document.get("version")
    if type(version) is not int or version < 1:
        raise RlstatsError(f"{name} is damaged: its version is {version!r}. Restore it or write it again.")
    if version > newest:
        raise RlstatsError(
            f"{name} is {expected} version {version}, and this rlstats reads up to version {newest}. "
            "Upgrade rlstats."
        )


def typed(value: Any, kind: Any, what: str) -> Any:
    """Return a value from JSON if it is of the `kind`, and otherwise raise a ValueError that names it `what`.

    A kind is bool, str, int (a count, from 0), float (a share, from 0 to 1), dict, list, `list[kind]`,
    `dict[str, kind]`, or a tuple of the values that are allowed.
    """
    if isinstance(kind, tuple):
        if value not in kind:
            raise ValueError(f"{what} is {value!r}, not one of {', '.join(kind)}")
        return value
    outer = get_origin(kind) or kind
    fits = type(value) is outer or (outer, type(value)) == (float, int)
    if not fits or (outer in (int, float) and not 0 <= value <= (1 if outer is float else 2**63 - 1)):
        raise ValueError(f"{what} is {reprlib.repr(value)}, not {_KINDS[outer]}")
    for inner in get_args(kind)[-1:]:
        for item in value.values() if outer is dict else value:
            typed(item, inner, f"an entry of {what}")
    return float(value) if outer is float else value


def members(entry: Any, **kinds: Any) -> Json:
    """Return those of the named members of a JSON object that it has, each checked by `typed`."""
    present = {key: entry[key] for key in kinds if entry.get(key) is not None}
    return {key: typed(value, kinds[key], key) for key, value in present.items()}


def pack(array: NDArray[Any], dtype: DTypeLike) -> str:
    """Return an array as text: its little-endian bytes, grouped by significance, deflated, in base 64."""
    data = np.ascontiguousarray(array, np.dtype(dtype).newbyteorder("<")).ravel()
    planes = data.view(np.uint8).reshape(-1, data.itemsize).T
    return base64.b64encode(zlib.compress(planes.tobytes(), 1)).decode()


def unpack(text: str, dtype: DTypeLike, shape: tuple[int, ...]) -> NDArray[Any]:
    """Undo `pack`. Damaged text raises ValueError."""
    stored = np.dtype(dtype).newbyteorder("<")
    size = math.prod(shape) * stored.itemsize
    if not 0 <= size <= 4 * MAX_BYTES:
        raise ValueError("a packed array has an impossible size")
    inflater = zlib.decompressobj()
    try:
        data = inflater.decompress(base64.b64decode(text, validate=True), size + 1)
    except zlib.error as error:
        raise ValueError(f"a packed array does not inflate: {error}") from None
    if len(data) != size or not inflater.eof:
        raise ValueError("a packed array has the wrong length")
    planes = np.frombuffer(data, np.uint8).reshape(stored.itemsize, -1)
    return np.ascontiguousarray(planes.T).view(stored).astype(dtype).reshape(shape)
