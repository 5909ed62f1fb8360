"""Build an HDF5 file anew from another, with room for the new arrays.

Every path that is not replaced reads as it did. So a link survives where both its ends get the same values,
and is otherwise replaced by what it led to. Nothing in the new file leads to another file.
"""

from __future__ import annotations

import collections
import posixpath
from collections.abc import Iterable, Sequence
from typing import Any

import h5py
from h5py import h5d, h5g, h5l, h5o, h5p

from rlstats.storage.hdf5.attributes import Copier
from rlstats.storage.hdf5.catalog import decode, encode
from rlstats.storage.hdf5.slots import create
from rlstats.storage.hdf5.sources import H5_ERRORS
from rlstats.storage.writing.base import LEFT_OUT, Output, ancestors

Changes = tuple[tuple[str, str], ...]


class Rebuild:
    def __init__(
        self, old: h5py.File, new: h5py.File, outputs: Sequence[Output], known: Iterable[str]
    ) -> None:
        self.old, self.new = old, new
        self.notes: list[str] = []
        self._outputs = {output.array.path: output for output in outputs}
        self._known = {above for path in known for above in (path, *ancestors(path))}
        self._changes: dict[str, list[tuple[str, str]]] = collections.defaultdict(list)
        self._added: dict[str, list[Output]] = collections.defaultdict(list)
        for path, output in sorted(self._outputs.items()):
            if path != output.array.like.path:
                self._added[path.rpartition("/")[0]].append(output)
            for above in (path, *ancestors(path)) if output.array.maker else ():
                self._changes[above].append((path[len(above) :], output.array.maker))
        self._copies: dict[int, dict[Changes, str]] = collections.defaultdict(dict)
        self._other_files: list[Any] = []
        self._copier = Copier(new, self.notes)
        self._without_attributes = h5p.create(h5p.OBJECT_COPY)
        self._without_attributes.set_copy_object(h5o.COPY_WITHOUT_ATTR_FLAG)

    def run(self) -> list[str]:
        root = h5g.open(self.old.id, b"/")
        self._copies[hash(root)][tuple(self._changes.get("", ()))] = ""
        self._fill(root, h5g.open(self.new.id, b"/"), "", {hash(root): ""})
        self._copier.finish(
            lambda node: next(iter(self._copies[hash(node)].values()), None) or self._root(node)
        )
        return self.notes

    def _root(self, node: Any) -> str:
        if hash(node) != hash(h5g.open(self.old.id, b"/")):
            raise KeyError("its target is not in the copy")
        return ""

    def _fill(self, old: Any, new: Any, path: str, above: dict[int, str]) -> None:
        self._copier.attributes(old, new, path)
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
        self, old: Any, new: Any, name: bytes, kind: int, link: Any, path: str, above: dict[int, str]
    ) -> None:
        try:
            node = h5o.open(old, name)
        except H5_ERRORS:
            if kind == h5l.TYPE_HARD:
                raise
            node = None
        changes = tuple(self._changes.get(path, ()))
        if kind == h5l.TYPE_SOFT and (node is None or self._survives(old, name, path, changes, node, above)):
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
            if kind != h5l.TYPE_HARD or (copies and same is None):
                self.notes.append(f"{path} was a link, and is now a copy of its own.")
            if same is None:
                copies[changes] = path
                self._object(node, new, name, link, path, above)
            else:
                new.links.create_hard(name, self.new.id, encode(same) or b"/", lcpl=link)

    def _survives(
        self, group: Any, name: bytes, path: str, changes: Changes, node: Any, above: dict[int, str]
    ) -> bool:
        if group.fileno != self.old.id.fileno:
            return False
        target = posixpath.normpath(posixpath.join("/", path, "..", decode(group.links.get_val(name))))
        same = tuple(self._changes.get(target.lstrip("/"), ())) == changes
        return same or hash(node) in above or path not in self._known

    def _object(
        self, node: Any, parent: Any, name: bytes, link: Any, path: str, above: dict[int, str]
    ) -> None:
        if isinstance(node, h5g.GroupID):
            properties = h5p.create(h5p.GROUP_CREATE)
            copy_creation_order(node, properties)
            self._fill(node, h5g.create(parent, name, link, properties), path, above | {hash(node): path})
            return
        output, is_array = self._outputs.get(path), isinstance(node, h5d.DatasetID)
        if output:
            new = create(parent, name, output.shape, output.recipe, node, link)
        elif is_array and _is_stored_elsewhere(node):
            dataset = h5py.Dataset(node)
            new = h5py.Group(parent).create_dataset(name, data=dataset[()], dtype=dataset.dtype).id
        else:
            h5o.copy(node, b".", parent, name, self._without_attributes, link)
            new = h5o.open(parent, name)
        if is_array:
            self._copier.references_in(node, path)
        self._copier.attributes(node, new, path)


def _is_stored_elsewhere(dataset: Any) -> bool:
    if dataset.get_offset() is not None and dataset.get_storage_size():
        return False
    properties = dataset.get_create_plist()
    return bool(properties.get_layout() == h5d.VIRTUAL or properties.get_external_count())


def copy_creation_order(group: Any, properties: Any) -> None:
    """Only this is taken over: a group's own property list holds addresses within its file."""
    old = group.get_create_plist()
    properties.set_link_creation_order(old.get_link_creation_order())
    properties.set_attr_creation_order(old.get_attr_creation_order())
    properties.set_obj_track_times(False)


def add_array(old: h5py.File, new: h5py.File, output: Output) -> None:
    model = h5o.open(old.id, encode(output.array.like.path))
    create(new.id, encode(output.array.path), output.shape, output.recipe, model)
