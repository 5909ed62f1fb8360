"""Copy HDF5 attributes with their exact types, and point references at the objects of the new file."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from typing import Any

import h5py
import numpy as np
from h5py import h5a, h5r, h5t
from numpy.typing import NDArray

from rlstats.storage.hdf5.catalog import decode, encode
from rlstats.storage.hdf5.sources import H5_ERRORS
from rlstats.storage.writing.base import LEFT_OUT, JsonValue

UNCOPYABLE = (*H5_ERRORS, TypeError)


class Copier:
    """References can be written only when every object exists, so they wait for `finish`."""

    def __init__(self, file: h5py.File, notes: list[str]) -> None:
        self.file, self.notes = file, notes
        self._waiting: list[tuple[Any, str, bytes | None]] = []

    def attributes(self, old: Any, new: Any, path: str) -> None:
        if not h5a.get_num_attrs(old):
            return
        found: list[tuple[int, bytes]] = []
        h5a.iterate(old, lambda name, info: found.append((info.corder * info.corder_valid, name)), info=True)
        for _, name in sorted(found):
            try:
                source = h5a.open(old, name)
                kind = source.get_type().copy()
                target = h5a.create(new, name, kind, source.get_space())
                if kind.detect_class(h5t.REFERENCE):
                    self._waiting.append((old, path, name))
                elif source.shape is not None:
                    target.write(*_read(source))
            except UNCOPYABLE as error:
                self._lose(new, path, name, error)

    def references_in(self, old: Any, path: str) -> None:
        if old.get_type().detect_class(h5t.REFERENCE) and old.shape is not None:
            self._waiting.append((old, path, None))

    def finish(self, new_path: Callable[[Any], str]) -> None:
        """`new_path` says where the copy of an object is."""
        for old, path, name in self._waiting:
            new = h5py.h5o.open(self.file.id, encode(path) or b"/")

            def redirect(reference: Any, old: Any = old) -> Any:
                target = encode(new_path(h5r.dereference(reference, old))) or b"/"
                if isinstance(reference, h5py.RegionReference):
                    return h5r.create(
                        self.file.id, target, h5r.DATASET_REGION, h5r.get_region(reference, old)
                    )
                return h5r.create(self.file.id, target, h5r.OBJECT)

            try:
                if name is None:
                    values = np.array(h5py.Dataset(old)[()], old.dtype.base)
                    new.write(
                        h5py.h5s.ALL, h5py.h5s.ALL, _redirected(values, redirect), h5t.py_create(old.dtype)
                    )
                elif h5a.open(old, name).shape is not None:
                    values, kind = _read(h5a.open(old, name))
                    h5a.open(new, name).write(_redirected(values, redirect), kind)
            except UNCOPYABLE as error:
                if name is None:
                    self.notes.append(f"each reference in {path}{LEFT_OUT}{error}.")
                else:
                    self._lose(new, path, name, error)

    def _lose(self, owner: Any, path: str, name: bytes, error: Exception) -> None:
        if h5a.exists(owner, name):
            h5a.delete(owner, name)
        self.notes.append(f"the attribute {decode(name)} of /{path}{LEFT_OUT}{error}.")


def _read(attribute: Any) -> tuple[NDArray[Any], Any]:
    """The values and their type in memory. Without pointers in them they stay raw bytes."""
    kind = attribute.get_type()
    try:
        has_pointers = attribute.dtype.hasobject
    except TypeError:
        if kind.detect_class(h5t.VLEN) or kind.detect_class(h5t.REFERENCE):
            raise
        has_pointers = False
    values = np.zeros(attribute.shape, attribute.dtype if has_pointers else f"V{kind.get_size()}")
    kind = h5t.py_create(attribute.dtype) if has_pointers else kind
    attribute.read(values, kind)
    return values, kind


def _redirected(values: NDArray[Any], redirect: Callable[[Any], Any]) -> NDArray[Any]:
    """In place, through the members of compounds and the ragged rows that dimension scales use."""
    for member in values.dtype.names or ():
        _redirected(values[member], redirect)
    if values.dtype.kind == "O":
        for index in np.ndindex(values.shape):
            cell = values[index]
            if isinstance(cell, np.ndarray):
                _redirected(cell, redirect)
            elif isinstance(cell, h5py.Reference) and cell:
                values[index] = redirect(cell)
    return values


def set_attributes(node: Any, values: Mapping[str, Any]) -> None:
    """Set values of any origin. What HDF5 has no type for, such as a dictionary, becomes JSON text."""
    for name, value in values.items():
        try:
            if isinstance(value, list) and len({type(cell) for cell in np.array(value, object).ravel()}) > 1:
                value = (
                    np.array(value, np.float64) if np.array(value).dtype.kind == "f" else json.dumps(value)
                )
            node.attrs[name] = value.text if isinstance(value, JsonValue) else value
        except (TypeError, ValueError, OverflowError):
            node.attrs[name] = json.dumps(value)
