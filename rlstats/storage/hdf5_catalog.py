"""Describe the arrays of an HDF5 file, through h5py's low-level calls, which are several times cheaper."""

from __future__ import annotations

import contextlib
import functools
import math
import os
from typing import Any, NamedTuple

import h5py
import numpy as np
from h5py import h5d, h5g, h5l, h5o, h5t, h5z

from rlstats.errors import RlstatsError
from rlstats.storage import decoders
from rlstats.storage.base import MAX_DEPTH, Array, Shape, Spec, oversized_chunk

# Fewer chunks than this are located while the dataset is open anyway, so a scan need not open it again.
FEW_CHUNKS = 64
MAX_REVISITS = 10_000
_DECODERS = {1: "zlib", 2: "shuffle", 3: "fletcher32", 32001: "blosc", 32015: "zstd"}
_FILTER_NAMES = {
    **_DECODERS,
    1: "gzip",
    4: "szip",
    5: "n-bit",
    6: "scale-offset",
    307: "bzip2",
    32000: "lzf",
    32004: "lz4",
    32008: "bitshuffle",
    32013: "zfp",
    32019: "jpeg",
    32026: "blosc2",
}
_OPAQUE = np.dtype(object)
H5_ERRORS = (KeyError, OSError, RuntimeError, ValueError)


class _Element(NamedTuple):
    dtype: np.dtype[Any]
    hidden_axes: Shape
    """The axes of an array-typed element."""
    plain: bool
    """Whether the stored bytes are exactly NumPy's."""


class Catalog:
    def __init__(self, file: h5py.File, linked_files: set[str]) -> None:
        self.file, self.linked_files = file, linked_files
        self._home = file.id.fileno
        self._raw_access = not file.userblock_size  # Some HDF5 versions report offsets short by the block.
        self._elements: dict[bytes, _Element] = {}
        self._specs: dict[Any, Spec] = {}

    def arrays(self, path: str) -> list[Array]:
        found: list[Array] = []
        self._visited: set[int] = set()
        self._revisits = 0
        self._visit(self.file.id, encode(path) or b"/", path, None, (), found)
        return found

    def _visit(
        self,
        parent: Any,
        name: bytes,
        path: str,
        local: bool | None,
        above: tuple[Any, ...],
        found: list[Array],
    ) -> None:
        """`local` says whether the object is in this file, if that is known."""
        try:
            node = h5o.open(parent, name)
        except H5_ERRORS as error:
            found.append(Array(path, _unreachable(parent, name, error)))
            return
        if local is None:
            local = node.fileno == self._home
            if not local:
                self.linked_files.add(os.path.abspath(os.fsdecode(h5py.h5f.get_name(node))))
        if isinstance(node, h5d.DatasetID):
            found.append(self._describe(node, path, local and self._raw_access))
        elif isinstance(node, h5g.GroupID) and not (above and self._is_loop(node, path, above)):
            links: list[tuple[bytes, bool]] = []
            node.links.iterate(lambda name, info: links.append((name, info.type == h5l.TYPE_HARD)), info=True)
            for child, hard in links:
                below = f"{path}/{decode(child)}" if path else decode(child)
                self._visit(node, child, below, local if hard else None, (*above, node), found)

    def _is_loop(self, group: Any, path: str, above: tuple[Any, ...]) -> bool:
        identity = hash(group)
        self._revisits += identity in self._visited
        self._visited.add(identity)
        if len(above) > MAX_DEPTH or self._revisits > MAX_REVISITS:
            raise RlstatsError(
                f"{self.file.filename}: {path[:80]}: groups nest deeper than {MAX_DEPTH}, or links lead to "
                f"the same groups more than {MAX_REVISITS:,} times. Copy the arrays that you need to a "
                "plainer file."
            )
        return any(hash(ancestor) == identity for ancestor in above)

    def _describe(self, dataset: Any, path: str, raw_access: bool) -> Array:
        shape, kind = dataset.shape, dataset.get_type()
        if shape is None:
            return Array(path, Spec((), _OPAQUE, storage="no dataspace"))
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
        # Equal dtypes may differ in h5py's marks, as ragged bytes and text do, so the key has the type.
        spec = self._specs.setdefault((spec, code), spec)
        few = spec.decoding is not None and math.prod(spec.grid) <= FEW_CHUNKS
        return Array(path, spec, chunk_table(dataset, spec).tobytes() if few else None)

    def _stored_otherwise(self, dataset: Any, shape: Shape, element: _Element, raw_access: bool) -> Spec:
        properties = dataset.get_create_plist()
        layout, dtype = properties.get_layout(), element.dtype
        shape += element.hidden_axes
        if layout == h5d.CHUNKED:
            chunks = properties.get_chunk() + element.hidden_axes
            filters = tuple(properties.get_filter(i)[0] for i in range(properties.get_nfilters()))
            storage, missing, encoding = _pipeline(chunks, filters)
            problem = missing or oversized_chunk(chunks, dtype)
            return Spec(
                shape,
                dtype,
                chunks,
                storage,
                problem,
                None,
                32019 in filters,
                encoding if raw_access else None,
            )
        if layout == h5d.VIRTUAL:
            whole = h5py.Dataset(dataset)
            problem = self._check_virtual(whole, 0)
            return Spec(shape, dtype, None, "virtual", problem, None if problem else _unmapped(whole))
        if properties.get_external_count():
            return Spec(shape, dtype, None, "external files", self._check_external(h5py.Dataset(dataset)))
        return Spec(shape, dtype, None, "compact" if layout == h5d.COMPACT else "contiguous")

    def _check_virtual(self, dataset: h5py.Dataset, depth: int) -> str | None:
        """HDF5 reads a missing source as the fill value without a word, so open every one first."""
        if depth > 8:
            return "its virtual sources refer to each other in a loop. Rebuild the virtual dataset."
        home = dataset.file.filename
        for file_name, name in sorted({(s.file_name, s.dset_name) for s in dataset.virtual_sources()}):
            file_name, name = (text.replace("%b", "0").replace("%%", "%") for text in (file_name, name))
            path = home if file_name == "." else _find_virtual_source(file_name, home)
            if path is None:
                return f"its virtual source {file_name} is missing. Put that file beside {home}."
            if file_name != ".":
                self.linked_files.add(os.path.abspath(path))
            try:
                with h5py.File(path, "r") as file:
                    source = file[name]
                    problem = self._check_virtual(source, depth + 1) if source.is_virtual else None
                    filters = source.id.get_create_plist()
                    ids = tuple(filters.get_filter(i)[0] for i in range(filters.get_nfilters()))
                    if problem := problem or _pipeline((), ids)[1]:
                        return problem
            except (*H5_ERRORS, AttributeError) as error:
                return f"its virtual source {name} in {path} does not open ({error}). Restore that file."
        return None

    def _check_external(self, dataset: h5py.Dataset) -> str | None:
        """HDF5 reads zeros past the end of an external file."""
        due = dataset.size * dataset.id.get_type().get_size()
        prefix = os.fsdecode(dataset.id.get_access_plist().get_efile_prefix() or b"")
        for name, offset, size in dataset.external:
            path, needed = os.path.join(prefix, name), min(size, due)
            due -= needed
            if needed and not (os.path.isfile(path) and os.path.getsize(path) >= offset + needed):
                return (
                    f"its data is in {path}, which is missing or too short. Restore it, or run from its "
                    "folder: HDF5 looks in the current one."
                )
            if needed:
                self.linked_files.add(os.path.abspath(path))
        return None


def chunk_table(dataset: Any, spec: Spec) -> np.ndarray[Any, np.dtype[np.int64]]:
    """The stored chunks in order: number in the grid, offset, size, and the mask of filters skipped."""
    assert spec.chunks
    grid, rows = spec.grid, []

    def note(chunk: Any) -> None:
        number = 0
        for at, side, count in zip(chunk.chunk_offset, spec.chunks or (), grid, strict=True):
            if at // side >= count:
                return
            number = number * count + at // side
        rows.append((number, chunk.byte_offset, chunk.size, chunk.filter_mask))

    dataset.chunk_iter(note)
    return np.array(sorted(rows), np.int64).reshape(-1, 4)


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


@functools.lru_cache(maxsize=4096)
def _pipeline(chunks: Shape, filters: tuple[int, ...]) -> tuple[str, str | None, tuple[str, ...] | None]:
    """A description, what is missing to read it, and the fast path's steps if it knows them all."""
    names = [_FILTER_NAMES.get(code, f"filter {code}") for code in filters]
    if not all(map(h5z.filter_avail, filters)):
        load_plugins()
    missing = [name for name, code in zip(names, filters, strict=True) if not h5z.filter_avail(code)]
    remedy = "Install it with: pip install hdf5plugin"
    problem = f"it needs the HDF5 filter {missing[0]}, which is not installed. {remedy}" if missing else None
    steps = tuple(_DECODERS.get(code, "") for code in filters)
    storage = ", ".join([f"chunks {'x'.join(map(str, chunks))}", *names])
    return storage, problem, steps if decoders.is_supported(steps) else None


def load_plugins() -> None:
    with contextlib.suppress(ImportError):
        import hdf5plugin  # noqa: F401


def _unreachable(parent: Any, name: bytes, error: Exception) -> Spec:
    problem = f"it does not open ({error}). Restore the file from a good copy."
    with contextlib.suppress(*H5_ERRORS, TypeError):
        target = parent.links.get_val(name)
        place = " in ".join(map(decode, target[::-1])) if isinstance(target, tuple) else decode(target)
        problem = f"it is a dangling link to {place}. Restore the target, or remove the link."
    return Spec((), _OPAQUE, storage="broken link", problem=problem)


def _find_virtual_source(name: str, home: str) -> str | None:
    """Look where HDF5 does, in its order."""
    folder = os.path.dirname(os.path.abspath(home))
    prefixes = [p.replace("${ORIGIN}", folder) for p in os.environ.get("HDF5_VDS_PREFIX", "").split(":") if p]
    short = os.path.basename(name) if os.path.isabs(name) else name
    places = [name] if os.path.isabs(name) else []
    places += [
        os.path.join(place, short)
        for place in (*prefixes, folder, "", os.path.dirname(os.path.realpath(home)))
    ]
    return next(filter(os.path.isfile, places), None)


def _unmapped(dataset: h5py.Dataset) -> str | None:
    try:
        mapped = sum(source.vspace.get_select_npoints() for source in dataset.virtual_sources())
    except H5_ERRORS:  # An unlimited selection has no size.
        return None
    if not 0 <= mapped < dataset.size:
        return None
    return f"{dataset.size - mapped:,} of its values have no virtual source and read as {dataset.fillvalue}"


def encode(path: str) -> bytes:
    return path.encode("utf-8", "surrogateescape")


def decode(name: bytes) -> str:
    return name.decode("utf-8", "surrogateescape")
