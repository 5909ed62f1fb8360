"""Lay out an HDF5 file anew after another, with room for the new arrays.

Every path that is not replaced reads as it did. So a link survives where both its ends get the same values,
and is otherwise replaced by what it led to. Nothing in the new file leads to another file. Attributes keep
their exact types, and references point at the objects of the new file.
"""

from __future__ import annotations

import collections
import posixpath
from collections.abc import Sequence
from typing import Any

import h5py
import numpy as np
from h5py import h5a, h5d, h5g, h5l, h5o, h5p, h5r, h5s, h5t
from numpy.typing import NDArray

from rlstats.storage.hdf5.catalog import decode, encode
from rlstats.storage.hdf5.encoding import create
from rlstats.storage.hdf5.opening import H5_ERRORS
from rlstats.storage.writer import LEFT_OUT, Output, ancestors

_UNCOPYABLE = (*H5_ERRORS, TypeError)
_Changes = tuple[tuple[str, str], ...]
"""The relative path and the `formula` of each changed array at or below a path."""
_Groups = dict[int, str]
"""The new path of each group that leads to an object, by the hash of the old group."""


class Rebuild:
    def __init__(self, old: h5py.File, new: h5py.File, outputs: Sequence[Output]) -> None:
        self.old, self.new = old, new
        self.notes: list[str] = []
        self._outputs = {output.array.path: output for output in outputs}
        self._changes: dict[str, list[tuple[str, str]]] = collections.defaultdict(list)
        self._added: dict[str, list[Output]] = collections.defaultdict(list)
        for path, output in sorted(self._outputs.items()):
            if output.array.is_added:
                self._added[path.rpartition("/")[0]].append(output)
            for above in (path, *ancestors(path)) if output.array.formula else ():
                self._changes[above].append((path[len(above) :], output.array.formula))
        self._copies: dict[int, dict[_Changes, str]] = collections.defaultdict(dict)
        """For each old object, the paths of its copies by how they were changed."""
        self._followed: set[str] = set()
        """The paths of the soft and external links that became copies."""
        self._at_home: set[int] = set()
        """The old objects that have been reached by hard links alone."""
        self._references: list[tuple[Any, str, bytes | None]] = []
        """The old object, path and attribute name of each holder of references. They are written last."""
        self._other_files: list[Any] = []
        self._without_attributes = h5p.create(h5p.OBJECT_COPY)
        self._without_attributes.set_copy_object(h5o.COPY_WITHOUT_ATTR_FLAG)

    def run(self) -> list[str]:
        """Fill the new file, and return notes on what it could not keep."""
        root = h5g.open(self.old.id, b"/")
        self._copies[hash(root)][tuple(self._changes.get("", ()))] = ""
        self._fill(root, h5g.open(self.new.id, b"/"), "", {hash(root): ""})
        for old, path, name in self._references:
            self._write_references(old, path, name)
        return self.notes

    def _fill(self, old: Any, new: Any, path: str, above: _Groups) -> None:
        self._copy_attributes(old, new, path)
        links: list[tuple[int, bytes, int, int]] = []
        old.links.iterate(
            lambda name, info: links.append((info.corder * info.corder_valid, name, info.type, info.cset)),
            info=True,
        )
        for _, name, kind, charset in sorted(links):
            link = h5p.create(h5p.LINK_CREATE)
            link.set_char_encoding(charset)
            self._member(old, new, name, kind, link, posixpath.join(path, decode(name)), above)
        for output in self._added.get(path, ()):
            add_array(self.old, self.new, output)

    def _member(
        self, old: Any, new: Any, name: bytes, kind: int, link: Any, path: str, above: _Groups
    ) -> None:
        try:
            node = h5o.open(old, name)
        except H5_ERRORS:
            if kind == h5l.TYPE_HARD:
                raise
            node = None
        changes = tuple(self._changes.get(path, ()))
        if kind == h5l.TYPE_SOFT and (node is None or self._survives(old, name, path, node, above)):
            new.links.create_soft(name, old.links.get_val(name), lcpl=link)
        elif node is None and kind == h5l.TYPE_EXTERNAL:
            new.links.create_external(name, *old.links.get_val(name), lcpl=link)
        elif node is None:
            self.notes.append(f"{path}{LEFT_OUT}it is a link of a user-defined kind.")
        else:
            if kind == h5l.TYPE_EXTERNAL:
                # An object is known by its file's number, which lasts only while that file is open.
                self._other_files.append(node)
            copies = self._copies[hash(node)]
            same = above.get(hash(node), copies.get(changes))
            is_twin = False
            if kind != h5l.TYPE_HARD:
                self._followed.add(path)
            elif self._followed.isdisjoint(ancestors(path)):
                is_twin = same is None and hash(node) in self._at_home
                self._at_home.add(hash(node))
            if is_twin or path in self._followed:
                self.notes.append(f"{path} was a link, and is now a copy of its own.")
            if same is None:
                copies[changes] = path
                self._object(node, new, name, link, path, above)
            else:
                new.links.create_hard(name, self.new.id, encode(same) or b"/", lcpl=link)

    def _survives(self, group: Any, name: bytes, path: str, node: Any, above: _Groups) -> bool:
        """Return whether a soft link can stay one: its target gets the values that its own path should."""
        if group.fileno != self.old.id.fileno:
            return False
        target = posixpath.normpath(posixpath.join("/", path, "..", decode(group.links.get_val(name))))
        return self._changes.get(target.lstrip("/")) == self._changes.get(path) or hash(node) in above

    def _object(self, node: Any, parent: Any, name: bytes, link: Any, path: str, above: _Groups) -> None:
        if isinstance(node, h5g.GroupID):
            properties = h5p.create(h5p.GROUP_CREATE)
            copy_creation_order(node, properties)
            self._fill(node, h5g.create(parent, name, link, properties), path, above | {hash(node): path})
            return
        output, is_array = self._outputs.get(path), isinstance(node, h5d.DatasetID)
        if output:
            new = create(parent, name, output.shape, output.storage, node, link)
        elif is_array and _is_stored_elsewhere(node):
            dataset = h5py.Dataset(node)
            new = h5py.Group(parent).create_dataset(name, data=dataset[()], dtype=dataset.dtype).id
        else:
            h5o.copy(node, b".", parent, name, self._without_attributes, link)
            new = h5o.open(parent, name)
        if is_array and node.get_type().detect_class(h5t.REFERENCE) and node.shape is not None:
            self._references.append((node, path, None))
        self._copy_attributes(node, new, path)

    def _copy_attributes(self, old: Any, new: Any, path: str) -> None:
        if not h5a.get_num_attrs(old):
            return
        found: list[tuple[int, bytes]] = []
        h5a.iterate(old, lambda name, info: found.append((info.corder * info.corder_valid, name)), info=True)
        for _, name in sorted(found):
            try:
                source = h5a.open(old, name)
                kind = source.get_type().copy()
                target = h5a.create(new, name, kind, source.get_space())
                if source.shape is not None and kind.detect_class(h5t.REFERENCE):
                    self._references.append((old, path, name))
                elif source.shape is not None:
                    target.write(*_read_attribute(source))
            except _UNCOPYABLE as error:
                self._lose_attribute(new, path, name, error)

    def _lose_attribute(self, owner: Any, path: str, name: bytes, error: Exception) -> None:
        if h5a.exists(owner, name):
            h5a.delete(owner, name)
        self.notes.append(f"the attribute {decode(name)} of /{path}{LEFT_OUT}{error}.")

    def _write_references(self, old: Any, path: str, name: bytes | None) -> None:
        """Write an attribute that holds references or, without a `name`, an array of them."""
        new = h5o.open(self.new.id, encode(path) or b"/")
        try:
            if name is None:
                values = np.array(h5py.Dataset(old)[()], old.dtype.base)
                new.write(h5s.ALL, h5s.ALL, self._redirect(values, old), h5t.py_create(old.dtype))
            else:
                values, kind = _read_attribute(h5a.open(old, name))
                h5a.open(new, name).write(self._redirect(values, old), kind)
        except _UNCOPYABLE as error:
            if name is None:
                self.notes.append(f"each reference in {path}{LEFT_OUT}{error}.")
            else:
                self._lose_attribute(new, path, name, error)

    def _redirect(self, values: NDArray[Any], old: Any) -> NDArray[Any]:
        """Point references at the copies, in place. They may lie in records, or in a scale's ragged rows."""
        for member in values.dtype.names or ():
            self._redirect(values[member], old)
        for index in np.ndindex(values.shape) if values.dtype.kind == "O" else ():
            cell = values[index]
            if isinstance(cell, np.ndarray):
                self._redirect(cell, old)
            elif isinstance(cell, h5py.Reference) and cell:
                if not (copies := self._copies[hash(h5r.dereference(cell, old))]):
                    raise KeyError("its target is not in the copy")
                target = encode(next(iter(copies.values()))) or b"/"
                is_region = isinstance(cell, h5py.RegionReference)
                kind = (h5r.DATASET_REGION, h5r.get_region(cell, old)) if is_region else (h5r.OBJECT,)
                values[index] = h5r.create(self.new.id, target, *kind)
        return values


def _read_attribute(attribute: Any) -> tuple[NDArray[Any], Any]:
    """Return the values and their type in memory. Values without pointers in them stay raw bytes."""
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


def _is_stored_elsewhere(dataset: Any) -> bool:
    if dataset.get_offset() is not None and dataset.get_storage_size():
        return False
    properties = dataset.get_create_plist()
    return bool(properties.get_layout() == h5d.VIRTUAL or properties.get_external_count())


def copy_creation_order(group: Any, properties: Any) -> None:
    """Track the order of creation as `group` does. Its other properties hold addresses in the old file."""
    old = group.get_create_plist()
    properties.set_link_creation_order(old.get_link_creation_order())
    properties.set_attr_creation_order(old.get_attr_creation_order())
    properties.set_obj_track_times(False)


def add_array(old: h5py.File, new: h5py.File, output: Output) -> None:
    """Create an array that the old file does not have."""
    model = h5o.open(old.id, encode(output.array.like.path))
    create(new.id, encode(output.array.path), output.shape, output.storage, model)
