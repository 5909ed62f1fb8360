"""Arrays that a program holds, as a location and a store that are read like any other."""

from __future__ import annotations

import dataclasses
import errno
import hashlib
import uuid
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rlstats.errors import UsageError
from rlstats.files.buffers import PIECE_BYTES, Scratch
from rlstats.files.location import Blob, Entry, FileState, Location
from rlstats.storage.base import Array, Box, ListedStore, Spec

_NAME = "the data in memory"
_STEP_KEYS = ("reward", "rewards", "action", "actions")
Values = NDArray[Any] | Spec
"""An array, or for a value that makes no array, a `Spec` that states the problem."""


@dataclass(frozen=True)
class MemoryLocation(Location):
    """A folder without files, whose state is a hash of the arrays as they are at that moment."""

    arrays: Mapping[str, Values] = dataclasses.field(compare=False, repr=False)
    token: str
    """A random name that tells this data from all other, also after pickling."""
    text: str = dataclasses.field(default=_NAME, compare=False)
    is_local = True

    def __str__(self) -> str:
        return self.text

    @property
    def parent(self) -> Location:
        return self.child("..")

    def child(self, name: str) -> Location:
        return MemoryLocation({}, f"{self.token}/{name}", f"{self}/{name}") if name else self

    def is_folder(self) -> bool:
        return bool(self.arrays)

    def entries(self) -> Iterator[Entry]:
        return iter(())

    def open(self) -> Blob:
        raise FileNotFoundError(errno.ENOENT, f"{self} is no file")

    def stat(self) -> FileState | None:
        if not self.arrays:
            return None
        digest, size = hashlib.sha256(), 0
        for path, values in sorted(self.arrays.items()):
            digest.update(ascii((path, values.shape, values.dtype)).encode())
            if isinstance(values, np.ndarray) and values.nbytes:
                size += values.nbytes
                rows = np.atleast_1d(values)
                height = max(1, PIECE_BYTES // rows[:1].nbytes)
                for top in range(0, len(rows), height):
                    digest.update(rows[top : top + height].tobytes())
        content = digest.hexdigest()
        return FileState(size, content, content, content)

    def absolute(self) -> Location:
        """Add a hash to the name, since records and caches tell datasets apart by their names."""
        if self.text != _NAME:
            return self
        return dataclasses.replace(self, text=f"{_NAME}/{self.state().tag[:12]}")


class MemoryStore(ListedStore):
    format = "memory"

    def __init__(self, location: MemoryLocation) -> None:
        super().__init__(location, location.arrays)
        self._arrays = location.arrays

    def _array(self, path: str) -> Array:
        own = self._arrays[path]
        return Array(path, own if isinstance(own, Spec) else Spec(own.shape, own.dtype, storage="in memory"))

    def read_box(self, array: Array, box: Box, scratch: Scratch) -> NDArray[Any]:
        values = self._arrays[array.path]
        assert isinstance(values, np.ndarray)
        # Readers expect contiguous memory that they may write to.
        part = values[box] if box else values
        out = scratch.array("stored", part.shape, part.dtype)
        out[...] = part
        return out


def is_data(given: object) -> bool:
    """Tell arrays in memory, of the kinds that `in_memory` takes, from a path or a list of paths."""
    return _is_table(given) or (isinstance(given, list | tuple) and any(map(is_data, given)))


def in_memory(data: object) -> Location:
    """Wrap a mapping of arrays, or a list of episodes, each a mapping of arrays or a list of steps.

    NumPy arrays and tensors on the CPU are shared with the caller. Other values are converted here, once.
    """
    groups = _episodes(data) if isinstance(data, list | tuple) else {"": data}
    arrays: dict[str, Values] = {}
    for group, content in groups.items():
        if not (_is_table(content) or _is_steps(content)):
            raise UsageError(
                f"{group or _NAME} is of type {type(content).__name__}. Give a mapping of arrays, such as "
                '{"observations": ..., "actions": ...}, or a list of such mappings, one for each episode.'
            )
        for path, values in _flattened(group, content):
            if path in arrays:
                raise UsageError(f"{_NAME} has two fields called {path!r}. Rename one of them.")
            arrays[path] = values
    if not arrays:
        raise UsageError(f"{_NAME} is empty. Give at least one array.")
    return MemoryLocation(arrays, uuid.uuid4().hex)


def _episodes(items: list[Any] | tuple[Any, ...]) -> dict[str, Any]:
    """Name each item of a list as an episode. Refuse items that look like single steps."""
    for key in _STEP_KEYS if _is_steps(items) else ():
        cells = (dict(_columns(item)).get(key, ()) for item in items)
        if all(not _is_table(cell) and not _array(cell).shape for cell in cells):
            raise UsageError(
                f"each item of {_NAME} has a single number as its {key!r}, so the items look like steps and "
                "not like episodes. Give [steps] for one episode, or pandas.DataFrame(steps) for several. If "
                f"they are episodes, rename {key!r}."
            )
    return {f"episode_{number}": item for number, item in enumerate(items)}


def _is_table(value: Any) -> bool:
    """Return whether a value maps names to fields. A pandas Series has `items` too, but is one array."""
    if hasattr(value, "__array__") and not isinstance(value, Mapping):
        return hasattr(type(value), "columns")
    return callable(getattr(value, "items", None))


def _columns(table: Any) -> Iterable[tuple[Any, Any]]:
    """Return the names and values in a mapping, or in a table of pandas, Polars or Arrow."""
    if not hasattr(table, "items"):
        return [(name, table[name]) for name in getattr(table, "column_names", table.columns)]
    # As in a parquet file, the levels of an index that have names are fields.
    levels = getattr(table.index, "names", ()) if hasattr(type(table), "columns") else ()
    named = [name for name in levels if name is not None and name not in table.columns]
    return [*((name, table.index.get_level_values(name)) for name in named), *table.items()]


def _is_steps(value: Any) -> bool:
    return isinstance(value, list | tuple) and bool(value) and all(map(_is_table, value))


def _flattened(path: str, value: Any) -> Iterator[tuple[str, Values]]:
    """Yield the path and the values of each array in nested mappings, records or lists of steps."""
    value = value if _is_table(value) else _plain(value)
    if _is_steps(value):
        steps = [dict(_columns(step)) for step in value]
        keys = dict.fromkeys(key for step in steps for key in step)
        value = {key: [step.get(key) for step in steps] for key in keys}
    elif isinstance(value, np.ndarray) and value.dtype.names:
        value = {name: value[name] for name in value.dtype.names}
    if not _is_table(value):
        yield path, _array(value)
        return
    for key, inner in _columns(value):
        parts = [path, *map(str, key if isinstance(key, tuple) else [key])]
        name = "/".join(piece for part in parts for piece in part.split("/") if piece)
        if name == path:
            raise UsageError(f"{path or _NAME} has a field without a name. Give it one.")
        yield from _flattened(name, inner)


def _plain(value: Any) -> Any:
    """Turn tensors, columns and arrays of objects into NumPy arrays of numbers, or lists of them."""
    if hasattr(value, "detach") and hasattr(value, "numpy"):
        is_narrow = "bfloat16" in str(value.dtype) or "float8" in str(value.dtype)
        return (value.float() if is_narrow else value).numpy(force=True)
    if hasattr(value, "__array__") and not _is_table(value):
        if np.ma.is_masked(value) and isinstance(value, np.ma.MaskedArray):
            return value.tolist()
        kind = str(getattr(value, "dtype", getattr(value, "type", ""))).lower()
        if kind.startswith("struct("):  # Polars would give its members as the columns of one array.
            return value.struct.unnest()
        if kind.startswith("extension<arrow.fixed_shape_tensor") and hasattr(value, "null_count"):
            if value.null_count:
                return [None] * len(value)
            # pyarrow's own conversion fails on some orders of the axes.
            shape, axes = value.type.shape, value.type.permutation or range(len(value.type.shape))
            return np.reshape(np.asarray(value).tolist(), (len(value), *shape)).transpose(0, *np.add(axes, 1))
        if kind.startswith("datetime64[") and "," in kind:  # pandas would give objects for a time zone.
            return np.asarray(value, f"{kind.partition(',')[0]}]")
        value = np.asarray(value)
        if kind.startswith(("int", "uint")) and value.dtype.kind == "f":
            return [None] * len(value)  # Some are missing, and the others may have been rounded.
        if not value.dtype.hasobject or value.dtype.names:
            return value.astype(np.float32) if value.dtype.name == "bfloat16" else value
        value = value.tolist()
    if isinstance(value, list | tuple) and not set(map(type, value)) <= {bool, int, float}:
        return [_plain(item) for item in value]
    return value


def _array(value: Any) -> Values:
    value = _plain(value)
    try:
        values = np.asarray(value)
    except ValueError:
        cause = "its rows differ in shape, or some steps lack it. Pad them to one shape"
    else:
        # NumPy turns numbers into text where a list has both.
        is_mixed = values.dtype.kind in "US" and not _is_text(value)
        if not values.dtype.hasobject and not is_mixed:
            return values
        cause = "it holds None, Python objects, or numbers among text. Make it an array of numbers"
    shape = (len(value),) if isinstance(value, list | tuple) else ()
    return Spec(shape, np.dtype(object), storage="objects", problem=f"{cause}, or leave the field out.")


def _is_text(value: Any) -> bool:
    return all(map(_is_text, value)) if isinstance(value, list) else np.asarray(value).dtype.kind in "US"
