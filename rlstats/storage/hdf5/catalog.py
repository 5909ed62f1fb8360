"""List the arrays of an HDF5 file: from their headers where possible, and otherwise by asking h5py."""

from __future__ import annotations

import contextlib
import functools
import math
import os
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import h5py
import numpy as np
from h5py import h5d, h5f, h5g, h5l, h5o, h5t

from rlstats.aliases import Ints, Shape
from rlstats.errors import RlstatsError
from rlstats.files.location import MAX_DEPTH, LocalPath
from rlstats.kernels.hdf5 import FEW_CHUNKS
from rlstats.storage.base import Array, Content, Spec, oversized_chunk, refuse_unwritten
from rlstats.storage.columns import ArrayColumn, address_of
from rlstats.storage.hdf5 import chunks, headers
from rlstats.storage.hdf5.headers import ArrayHeader, GroupHeader
from rlstats.storage.hdf5.opening import H5_ERRORS, check_external, check_virtual, files_passed, unmapped

if TYPE_CHECKING:
    from rlstats.storage.hdf5.store import Hdf5Store

MAX_REVISITS = 10_000
_GROUPS_KEPT, _MOST_COLUMNS = 16, 2000
_OPAQUE = np.dtype(object)
_OUT_OF_REACH = "it refers to other arrays or files, which HDF5 follows only on a local disk. Download them."
_LINK_OUT_OF_REACH = Spec((), _OPAQUE, storage="external link", problem=_OUT_OF_REACH)


_Groups = tuple[Hashable, ...]
"""The identities of the groups that lead to an object."""
_Members = Mapping[str, int]


class _Element(NamedTuple):
    """The type of an array's elements."""

    dtype: np.dtype[Any]
    hidden_axes: Shape
    """The axes of an array-typed element."""
    plain: bool
    """Whether the stored bytes are exactly NumPy's."""


class _Link(NamedTuple):
    """An object's name below an open group, and the address of its header if that is in this file."""

    path: str
    parent: Any
    """None for the root."""
    name: bytes
    address: int | None


class Catalog:
    """Lists a file. Opening it costs the library more than reading a small one, so that is put off."""

    def __init__(self, store: Hdf5Store, is_at_hand: bool) -> None:
        """A file `is_at_hand` if it is local and has no writer, or is remote and is fetched whole."""
        self._store, self._blob = store, store.blob
        self._root = headers.root_address(self._blob) if is_at_hand else None
        self.is_classic = self._root is not None
        """Whether the file is of the oldest format, and can be listed from its root without the library."""
        # Some HDF5 versions report offsets short by the user block.
        self._raw_access = self.is_classic or not store.file.userblock_size
        self._is_parsed = self.is_classic or (
            self._raw_access and store.file.id.get_create_plist().get_sizes() == (8, 8)
        )
        self._elements: dict[bytes, _Element] = {}
        self._specs: dict[Any, Spec] = {}
        self._groups: dict[str, GroupHeader | None] = {}

    @functools.cached_property
    def _home(self) -> Any:
        return self._store.file.id.fileno

    def group(self, path: str) -> GroupHeader | None:
        """Return the header of a group, if it can be read without the library."""
        if path not in self._groups:
            header = self._header(self._address_of(path))
            if len(self._groups) > _GROUPS_KEPT:  # Drop the latest: the first ones hold the others.
                self._groups.popitem()
            self._groups[path] = header if isinstance(header, GroupHeader) else None
        return self._groups[path]

    def _address_of(self, path: str) -> int | None:
        container, _, name = path.rpartition("/")
        if not path or path.count("/") > MAX_DEPTH:
            return None if path else self._root
        group = self.group(container)
        return _hard(group.members.get(name, -1)) if group else None

    def names(self, path: str) -> Iterable[str]:
        """Return the names in a group, or none if there is no such group."""
        if group := self.group(path):
            return group.members
        container, _, name = path.rpartition("/")
        above = self.group(container) if name not in ("", ".") else None
        if above and (name not in above.members or type(self._header(above.members[name])) is ArrayHeader):
            return []
        try:
            node = h5o.open(self._store.file.id, encode(path) or b"/")
        except KeyError:
            return []
        names: list[bytes] = []
        if isinstance(node, h5g.GroupID):
            node.links.iterate(names.append)
        if len(set(names)) < len(names):
            raise ValueError(f"a name occurs twice in /{path}")
        return map(decode, names)

    def arrays(self, path: str) -> list[Array]:
        """Return the array at `path`, or every array below it."""
        return self._list(self._link_to(path))

    def _list(self, link: _Link) -> list[Array]:
        self._found: list[Array] = []
        self._visited: set[Hashable] = set()
        self._revisits = 0
        header = self._groups.get(link.path) or self._header(link.address)
        if not self._take_known(link.path, header):
            self._visit(link, (), header)
        return self._found

    def columns(self, groups: Sequence[str], threads: int) -> list[ArrayColumn] | None:
        """Return the arrays below some groups, if all have the same names and headers that can be parsed."""
        addresses = np.fromiter((self._address_of(group) or -1 for group in groups), np.int64)
        self._groups.clear()  # Their names may take more memory than all the columns.
        columns, pending = [], [("", addresses)]
        # Links may lead in a circle.
        for _ in range(_MOST_COLUMNS):
            name, addresses = pending.pop()
            read = headers.read_headers(self._blob, addresses, threads)
            if not read or name.count("/") > MAX_DEPTH:
                return None
            names = list(map(headers.names_of, read.forms))
            if names[0] is not None and names.count(names[0]) == len(names):
                below = zip(names[0], read.found.reshape(len(groups), -1).T, strict=True)
                pending += [(f"{name}/{own}".lstrip("/"), at) for own, at in below][::-1]
            elif name and (column := self._column(groups, name, addresses, read)):
                columns.append(column)
            else:
                return None
            if not pending:
                return columns
        return None

    def _column(
        self, groups: Sequence[str], name: str, addresses: Ints, read: headers.ManyHeaders
    ) -> ArrayColumn | None:
        specs, are_raw = [], set()
        for number, form in enumerate(read.forms):
            if form and not headers.known(form):  # The library describes the first array of this form.
                first = int((read.kinds == number).argmax())
                path, address = f"{groups[first]}/{name}", int(addresses[first])
                self._list(_Link(path, None, encode(path), address))
            if not (known := headers.known(form)):
                return None
            specs.append(known.spec)
            are_raw |= {known.is_raw} if known.spec.nbytes else set()
        bounds = (read.bounds // 2 * (are_raw == {True})).astype(np.min_scalar_type(-len(read.found) - 1))
        # Places that no array owns would shift those of the next file when columns are joined.
        column = ArrayColumn(groups, name, specs, read.kinds, bounds, read.found.reshape(-1, 2)[: bounds[-1]])
        return column if len(are_raw) < 2 else None

    def _link_to(self, path: str) -> _Link:
        encoded = encode(path)
        if (address := self._address_of(path)) is not None:
            return _Link(path, None, encoded or b"/", address)
        file, (container, _, name) = self._store.file, encoded.rpartition(b"/")
        with contextlib.suppress(*H5_ERRORS):
            if (group := h5g.open(file.id, container or b"/")).fileno == self._home:
                link = group.links.get_info(name)
                return _Link(path, group, name, link.u if link.type == h5l.TYPE_HARD else None)
        return _Link(path, None, encoded or b"/", None)

    def _header(self, address: int | None) -> GroupHeader | ArrayHeader | None:
        return headers.read_header(self._blob, address) if self._is_parsed and address is not None else None

    def _take_known(self, path: str, header: GroupHeader | ArrayHeader | None) -> bool:
        """List an array whose kind of header the library has described before. Return whether it was one."""
        if type(header) is ArrayHeader and (known := headers.known(header.form)):
            address = address_of(known.spec, header.places) if known.is_raw else None
            self._found.append(Array(path, known.spec, address))
            return True
        return False

    def _visit(self, link: _Link, above: _Groups, header: GroupHeader | ArrayHeader | None) -> None:
        if isinstance(header, GroupHeader):
            self._enter(link, link.address, above, header.members, None)
        else:
            self._ask_library(link._replace(parent=link.parent or self._store.file.id), above, header)

    def _ask_library(self, link: _Link, above: _Groups, header: ArrayHeader | None) -> None:
        try:
            node = h5o.open(link.parent, link.name)
        except H5_ERRORS as error:
            self._found.append(Array(link.path, _unreachable(link, error, self._store.is_remote)))
            return
        status = h5g.get_objinfo(node) if link.address is None else None
        local = status is None or status.fileno == self._home
        if not local:
            if self._store.is_remote:  # The library has opened this very file again, under the other's name.
                self._found.append(Array(link.path, _LINK_OUT_OF_REACH))
                return
            self._store.linked_files.add(LocalPath(os.fsdecode(h5f.get_name(node))).absolute())
        if status is not None and not self._store.is_remote:
            passed = (LocalPath(name).absolute() for name in files_passed(link.parent, link.name))
            self._store.linked_files.update(one for one in passed if not one.is_same(self._store.location))
        if isinstance(node, h5d.DatasetID):
            array = self._describe(node, link.path, local and self._raw_access)
            self._found.append(array)
            if header:
                headers.learn(header, array)
        elif isinstance(node, h5g.GroupID):
            members: dict[str, int] = {}

            def note(name: bytes, info: Any) -> None:
                members[decode(name)] = info.u if local and info.type == h5l.TYPE_HARD else -1

            node.links.iterate(note, info=True)
            identity = link.address if status is None else status.objno[0] if local else hash(node)
            self._enter(link, identity, above, members, node)

    def _enter(self, link: _Link, group: Hashable, above: _Groups, members: _Members, opened: Any) -> None:
        """List the members of a group. `opened` is that group, if the library has opened it."""
        self._revisits += group in self._visited
        self._visited.add(group)
        if len(above) > MAX_DEPTH or self._revisits > MAX_REVISITS:
            raise RlstatsError(
                f"{self._store.location}: {link.path[:80]}: groups nest deeper than {MAX_DEPTH}, or links "
                f"lead to the same groups more than {MAX_REVISITS:,} times. Copy the arrays that you need "
                "to a plainer file."
            )
        if group not in above:  # A link back up adds nothing.
            prefix = link.path and f"{link.path}/"
            for name, address in members.items():
                path = prefix + name
                header = self._groups.get(path) or self._header(address)
                if not self._take_known(path, header):
                    own = encode(name)
                    way = (link.parent, b"%s/%s" % (link.name, own)) if opened is None else (opened, own)
                    self._visit(_Link(path, *way, _hard(address)), (*above, group), header)

    def _describe(self, dataset: Any, path: str, raw_access: bool) -> Array:
        shape, kind = dataset.shape, dataset.get_type()
        if shape is None:
            return Array(path, Spec((), _OPAQUE, storage="no dataspace", content="nothing"))
        code = kind.encode()
        element = self._elements.get(code) or self._elements.setdefault(code, _element(kind))
        raw_access = raw_access and element.plain
        offset = dataset.get_offset() if raw_access else None
        if offset is not None and dataset.get_storage_size() == math.prod(shape) * element.dtype.itemsize:
            spec = Spec(shape, element.dtype)
            return Array(path, self._specs.setdefault((spec, code), spec), offset)
        spec = self._stored_otherwise(dataset, shape, element, raw_access)
        spec = spec._replace(content=_content(spec.dtype))
        if spec.chunks:
            spec = refuse_unwritten(spec, math.prod(spec.grid), lambda _: dataset.get_num_chunks())
        elif spec.nbytes and not spec.elsewhere:
            spec = refuse_unwritten(spec, 1, lambda _: dataset.get_storage_size())
        # Equal dtypes may differ in h5py's marks, as ragged bytes and text do, so the key has the type.
        spec = self._specs.setdefault((spec, code), spec)
        few = spec.decoding is not None and math.prod(spec.grid) <= FEW_CHUNKS
        return Array(path, spec, chunks.chunk_table(dataset.chunk_iter, spec).tobytes() if few else None)

    def _stored_otherwise(self, dataset: Any, shape: Shape, element: _Element, raw_access: bool) -> Spec:
        properties = dataset.get_create_plist()
        layout, dtype = properties.get_layout(), element.dtype
        shape += element.hidden_axes
        if layout == h5d.CHUNKED:
            sides, codes = properties.get_chunk() + element.hidden_axes, chunks.filter_codes(properties)
            names = tuple(map(chunks.filter_name, codes))
            storage = headers.storage_text(sides, names)
            problem = chunks.missing_filter(codes) or oversized_chunk(sides, dtype)
            steps = chunks.decoding_steps(codes) if raw_access and chunks.is_listed_rightly(dataset) else None
            return Spec(shape, dtype, sides, storage, problem, None, "jpeg" in names, steps, codecs=names)
        if layout == h5d.VIRTUAL or properties.get_external_count():
            whole, is_virtual = h5py.Dataset(dataset), layout == h5d.VIRTUAL
            check = check_virtual if is_virtual else check_external
            problem = _OUT_OF_REACH if self._store.is_remote else check(whole, self._store.linked_files)
            caution = unmapped(whole) if is_virtual and not problem else None
            storage = "virtual" if is_virtual else "external files"
            return Spec(shape, dtype, None, storage, problem, caution, elsewhere=True)
        return Spec(shape, dtype, None, "compact" if layout == h5d.COMPACT else "contiguous")


def _hard(address: int) -> int | None:
    """Return a member's address, or None if it is reached by a soft or an external link."""
    return address if address >= 0 else None


def _element(kind: Any) -> _Element:
    with contextlib.suppress(TypeError, ValueError):
        dtype = kind.dtype
        base = dtype.base
        if base.kind not in "biuf":
            return _Element(base, dtype.shape, False)
        plain = not dtype.shape and base.itemsize <= 8 and kind == h5t.py_create(dtype, logical=True)
        return _Element(np.dtype(base.str), dtype.shape, plain)
    return _Element(_OPAQUE, (), False)


def _content(dtype: np.dtype[Any]) -> Content:
    if dtype.kind != "O":
        return "values"
    if h5py.check_string_dtype(dtype):
        return "text"
    return "bytes" if h5py.check_vlen_dtype(dtype) == np.uint8 else "values"


def _unreachable(link: _Link, error: Exception, is_remote: bool) -> Spec:
    problem = f"it does not open ({error}). Restore the file from a good copy."
    with contextlib.suppress(*H5_ERRORS, TypeError):
        target = link.parent.links.get_val(link.name)
        if is_remote and isinstance(target, tuple):
            return _LINK_OUT_OF_REACH
        place = " in ".join(map(decode, target[::-1])) if isinstance(target, tuple) else decode(target)
        problem = f"it is a dangling link to {place}. Restore the target, or remove the link."
    return Spec((), _OPAQUE, storage="broken link", problem=problem)


def encode(path: str) -> bytes:
    return path.encode("utf-8", "surrogateescape")


def decode(name: bytes) -> str:
    return name.decode("utf-8", "surrogateescape")
