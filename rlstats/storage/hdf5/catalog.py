"""Describe the arrays of an HDF5 file, through h5py's low-level calls, which are several times cheaper."""

from __future__ import annotations

import contextlib
import functools
import math
import os
from collections.abc import Hashable
from typing import Any, NamedTuple, Protocol

import h5py
import numpy as np
from h5py import h5d, h5f, h5g, h5l, h5o, h5t

from rlstats.aliases import Shape
from rlstats.errors import RlstatsError
from rlstats.files.local import LocalPath, OpenFile
from rlstats.files.location import MAX_DEPTH, Blob, Location
from rlstats.storage.base import Array, Content, Spec, oversized_chunk
from rlstats.storage.hdf5.chunks import FEW_CHUNKS, chunk_table, is_listed_rightly
from rlstats.storage.hdf5.filters import JPEG, filter_ids, pipeline
from rlstats.storage.hdf5.headers import MAX_REMEMBERED, Headers, Links, Stored
from rlstats.storage.hdf5.sources import H5_ERRORS, check_external, check_virtual, unmapped
from rlstats.storage.hollow import refuse_hollow

MAX_REVISITS = 10_000
_GROUPS_KEPT = 16
_KINDS: dict[bytes, Spec] = {}
"""What the library has said of each kind of header, in whichever file."""
_OPAQUE = np.dtype(object)
_OUT_OF_REACH = "it refers to other arrays or files, which HDF5 follows only on a local disk. Download them."
_LINK_OUT_OF_REACH = Spec((), _OPAQUE, storage="external link", problem=_OUT_OF_REACH)


class _Element(NamedTuple):
    dtype: np.dtype[Any]
    hidden_axes: Shape
    """The axes of an array-typed element."""
    plain: bool
    """Whether the stored bytes are exactly NumPy's."""


class _Link(NamedTuple):
    """A way to an object: from an open group, and by its header's address if that is in this file."""

    path: str
    parent: Any
    """None for the root."""
    name: bytes
    address: int | None


class Opened(Protocol):
    location: Location
    linked_files: set[Location]

    @property
    def blob(self) -> Blob: ...

    @property
    def is_quiet(self) -> bool: ...
    @property
    def file(self) -> h5py.File:
        """Opened on first use."""


class Catalog:
    """Opening a file costs the library more than reading a small one, so it is asked only when needed."""

    def __init__(self, opened: Opened) -> None:
        self._opened, self.location, self.linked_files = opened, opened.location, opened.linked_files
        self._is_distant = not isinstance(opened.blob, OpenFile)
        headers = Headers(opened.blob)
        self._root = headers.root() if opened.is_quiet else None
        # Some HDF5 versions report offsets short by the user block.
        self._raw_access = self.is_classic or not opened.file.userblock_size
        usual = self.is_classic or (
            self._raw_access and opened.file.id.get_create_plist().get_sizes() == (8, 8)
        )
        self._headers = headers if usual else None
        self._elements: dict[bytes, _Element] = {}
        self._specs: dict[Any, Spec] = {}
        self._containers: dict[bytes, Any] = {}
        self._groups: dict[bytes, tuple[Links, dict[bytes, int | None]] | None] = {}

    @property
    def is_classic(self) -> bool:
        return self._root is not None

    @functools.cached_property
    def _home(self) -> Any:
        return self._opened.file.id.fileno

    def links(self, path: bytes) -> tuple[Links, dict[bytes, int | None]] | None:
        """A group and its members' addresses, if the shortcut reaches it."""
        if path not in self._groups:
            address = self._address_of(path)
            header = self._header(address)
            if len(self._groups) > _GROUPS_KEPT:  # The first are those that hold the others.
                self._groups.popitem()
            self._groups[path] = (header, dict(header.members)) if isinstance(header, Links) else None
        return self._groups[path]

    def _address_of(self, path: bytes) -> int | None:
        container, _, name = path.rpartition(b"/")
        if not path or path.count(b"/") > MAX_DEPTH:
            return None if path else self._root
        group = self.links(container)
        return group[1].get(name) if group else None

    def names(self, path: bytes) -> list[bytes] | None:
        """In a group, if the shortcut can tell."""
        if group := self.links(path):
            return list(group[1])
        container, _, name = path.rpartition(b"/")
        above = self.links(container) if name not in (b"", b".") else None
        return [] if above and name not in above[1] else None

    def arrays(self, path: str) -> list[Array]:
        self._found: list[Array] = []
        self._visited: set[Hashable] = set()
        self._revisits = 0
        link = self._link_to(path)
        header = self._header(link.address)
        if not self._take_known(path, header):
            self._visit(link, (), header)
        return self._found

    def _link_to(self, path: str) -> _Link:
        encoded = encode(path)
        if (address := self._address_of(encoded)) is not None:
            return _Link(path, None, encoded or b"/", address)
        file, (container, _, name) = self._opened.file, encoded.rpartition(b"/")
        with contextlib.suppress(*H5_ERRORS):
            if container not in self._containers:
                group = h5g.open(file.id, container or b"/")
                self._containers = {container: group if group.fileno == self._home else None}
            if name and (group := self._containers[container]) is not None:
                link = group.links.get_info(name)
                return _Link(path, group, name, link.u if link.type == h5l.TYPE_HARD else None)
        return _Link(path, None, encoded or b"/", None)

    def _header(self, address: int | None) -> Links | Stored | None:
        return self._headers.read(address) if self._headers and address is not None else None

    def _take_known(self, path: str, header: Links | Stored | None) -> bool:
        if type(header) is Stored and (spec := _KINDS.get(header.kind)):
            address = header.data if spec.chunks is None else self._address(header, spec)
            if address:
                self._found.append(Array(path, spec, address))
                return True
        return False

    def _visit(self, link: _Link, above: tuple[Hashable, ...], header: Links | Stored | None) -> None:
        if isinstance(header, Links):
            self._enter(link, link.address, above, header.members, None)
        else:
            self._ask_library(link._replace(parent=link.parent or self._opened.file.id), above, header)

    def _address(self, header: Stored, spec: Spec) -> int | bytes | None:
        if spec.chunks is None:
            return header.data
        chunks = self._headers.chunks(header.data, len(spec.chunks)) if self._headers else None
        return None if chunks is None else chunk_table(lambda note: [*map(note, chunks)], spec).tobytes()

    def _ask_library(self, link: _Link, above: tuple[Hashable, ...], header: Stored | None) -> None:
        try:
            node = h5o.open(link.parent, link.name)
        except H5_ERRORS as error:
            self._found.append(Array(link.path, _unreachable(link, error, self._is_distant)))
            return
        status = h5g.get_objinfo(node) if link.address is None else None
        local = status is None or status.fileno == self._home
        if not local:
            if self._is_distant:  # The library has opened this very file again, under the other's name.
                self._found.append(Array(link.path, _LINK_OUT_OF_REACH))
                return
            self.linked_files.add(LocalPath(os.fsdecode(h5f.get_name(node))).absolute())
        if isinstance(node, h5d.DatasetID):
            array = self._describe(node, link.path, local and self._raw_access)
            self._found.append(array)
            # The shortcut is trusted for a kind of dataset only once it has agreed with the library.
            if header and array.address and array.address == self._address(header, array.spec):
                if len(_KINDS) >= MAX_REMEMBERED:
                    _KINDS.clear()
                _KINDS[header.kind] = array.spec
        elif isinstance(node, h5g.GroupID):
            members: list[tuple[bytes, int | None]] = []

            def note(name: bytes, info: Any) -> None:
                members.append((name, info.u if local and info.type == h5l.TYPE_HARD else None))

            node.links.iterate(note, info=True)
            identity = link.address if status is None else status.objno[0] if local else hash(node)
            self._enter(link, identity, above, members, node)

    def _enter(
        self,
        link: _Link,
        group: Hashable,
        above: tuple[Hashable, ...],
        members: list[tuple[bytes, int | None]],
        opened: Any,
    ) -> None:
        self._revisits += group in self._visited
        self._visited.add(group)
        if len(above) > MAX_DEPTH or self._revisits > MAX_REVISITS:
            raise RlstatsError(
                f"{self.location}: {link.path[:80]}: groups nest deeper than {MAX_DEPTH}, or links "
                f"lead to the same groups more than {MAX_REVISITS:,} times. Copy the arrays that you need "
                "to a plainer file."
            )
        if group not in above:  # A link back up adds nothing.
            prefix = link.path and f"{link.path}/"
            for name, address in members:
                path, header = prefix + decode(name), self._header(address)
                if not self._take_known(path, header):
                    way = (link.parent, b"%s/%s" % (link.name, name)) if opened is None else (opened, name)
                    self._visit(_Link(path, *way, address), (*above, group), header)

    def _describe(self, dataset: Any, path: str, raw_access: bool) -> Array:
        shape, kind = dataset.shape, dataset.get_type()
        if shape is None:
            return Array(path, Spec((), _OPAQUE, storage="no dataspace", content="nothing"))
        code = kind.encode()
        element = self._elements.get(code) or self._elements.setdefault(code, _element(kind))
        raw_access = raw_access and element.plain
        offset = dataset.get_offset() if raw_access else None
        if offset is not None and dataset.get_storage_size() == math.prod(shape) * element.dtype.itemsize:
            key = (shape, code)
            return Array(
                path, self._specs.get(key) or self._specs.setdefault(key, Spec(shape, element.dtype)), offset
            )
        spec = self._stored_otherwise(dataset, shape, element, raw_access)
        spec = spec._replace(content=_content(spec.dtype))
        if spec.chunks:
            spec = refuse_hollow(spec, math.prod(spec.grid), lambda _: dataset.get_num_chunks())
        elif spec.nbytes and not spec.elsewhere:
            spec = refuse_hollow(spec, 1, lambda _: dataset.get_storage_size())
        # Equal dtypes may differ in h5py's marks, as ragged bytes and text do, so the key has the type.
        spec = self._specs.setdefault((spec, code), spec)
        few = spec.decoding is not None and math.prod(spec.grid) <= FEW_CHUNKS
        return Array(path, spec, chunk_table(dataset.chunk_iter, spec).tobytes() if few else None)

    def _stored_otherwise(self, dataset: Any, shape: Shape, element: _Element, raw_access: bool) -> Spec:
        properties = dataset.get_create_plist()
        layout, dtype = properties.get_layout(), element.dtype
        shape += element.hidden_axes
        if layout == h5d.CHUNKED:
            chunks = properties.get_chunk() + element.hidden_axes
            filters = filter_ids(properties)
            codecs, storage, missing, steps = pipeline(chunks, filters)
            spec = Spec(
                shape, dtype, chunks, storage, missing or oversized_chunk(chunks, dtype), codecs=codecs
            )
            return spec._replace(
                image_codec=JPEG in filters,
                decoding=steps if raw_access and is_listed_rightly(dataset) else None,
            )
        if layout == h5d.VIRTUAL or properties.get_external_count():
            whole, is_virtual = h5py.Dataset(dataset), layout == h5d.VIRTUAL
            check = check_virtual if is_virtual else check_external
            problem = _OUT_OF_REACH if self._is_distant else check(whole, self.linked_files)
            caution = unmapped(whole) if is_virtual and not problem else None
            storage = "virtual" if is_virtual else "external files"
            return Spec(shape, dtype, None, storage, problem, caution, elsewhere=True)
        return Spec(shape, dtype, None, "compact" if layout == h5d.COMPACT else "contiguous")


def _element(kind: Any) -> _Element:
    try:
        dtype = kind.dtype
    except (TypeError, ValueError):
        return _Element(_OPAQUE, (), False)
    base = dtype.base
    if base.kind not in "biuf":
        return _Element(base, dtype.shape, False)
    plain = not dtype.shape and base.itemsize <= 8 and kind == h5t.py_create(dtype, logical=True)
    return _Element(np.dtype(base.str), dtype.shape, plain)


def _content(dtype: np.dtype[Any]) -> Content:
    if dtype.kind != "O":
        return "values"
    if h5py.check_string_dtype(dtype):
        return "text"
    return "bytes" if h5py.check_vlen_dtype(dtype) == np.uint8 else "values"


def _unreachable(link: _Link, error: Exception, is_distant: bool) -> Spec:
    problem = f"it does not open ({error}). Restore the file from a good copy."
    with contextlib.suppress(*H5_ERRORS, TypeError):
        target = link.parent.links.get_val(link.name)
        if is_distant and isinstance(target, tuple):
            return _LINK_OUT_OF_REACH
        place = " in ".join(map(decode, target[::-1])) if isinstance(target, tuple) else decode(target)
        problem = f"it is a dangling link to {place}. Restore the target, or remove the link."
    return Spec((), _OPAQUE, storage="broken link", problem=problem)


def encode(path: str) -> bytes:
    return path.encode("utf-8", "surrogateescape")


def decode(name: bytes) -> str:
    return name.decode("utf-8", "surrogateescape")
