"""Write a Zarr store. A unit of work is a whole file, a chunk or a shard, so no two workers share one."""

from __future__ import annotations

import itertools
import json
import math
import os
import warnings
import zipfile
from collections.abc import Sequence
from typing import Any

import numpy as np

from rlstats.errors import RlstatsError
from rlstats.storage import decoders
from rlstats.storage.base import Array, Box, Store
from rlstats.storage.scratch import borrow
from rlstats.storage.writers import foreign, zarr_encoding
from rlstats.storage.writers.base import (
    BEST_RATIO,
    Compression,
    Edits,
    NewArray,
    Order,
    Output,
    Produce,
    Run,
    Writer,
    ancestors,
    padded,
)
from rlstats.storage.writers.files import (
    COPY_BYTES,
    Copy,
    Unflushed,
    copies_of,
    opened,
    start_flush,
    write_at,
    write_whole,
)
from rlstats.storage.writers.zarr_encoding import Encoding
from rlstats.storage.zarr_keys import METADATA_FILES, FolderKeys, ZipKeys, is_litter, join
from rlstats.storage.zarr_metadata import Json
from rlstats.storage.zarr_store import ZarrStore

_CONSOLIDATED = ".zmetadata"
_CRC32C = '[{"id": "crc32c"}]'
_NAME_BYTES = 255


class ZarrWriter(Writer):
    def __init__(self, store: Store, order: Order) -> None:
        super().__init__(order)
        self._version, self._zipped = int(order.format[-1]), order.zipped
        self._root = str(order.scratch if order.zipped else order.destination)
        """Where new files go. A zip is put together at the end, from these and from the input's."""
        self._metadata: dict[str, Json] = {}
        self._kept: dict[str, int] = {}
        """The keys that stay as they are, with their sizes."""
        self._contents: foreign.Foreign | None = None
        if isinstance(store, ZarrStore) and store.format == order.format:
            self._plan_copy(store, order)
        else:
            self._plan_conversion(store, order)
        self.assembly_bytes = self.needed if order.zipped else 0

    def _add(self, new: NewArray, metadata: Json, stored: int) -> None:
        self._metadata[new.path] = metadata
        encoding = Encoding.of(metadata)
        output = Output(new, encoding.recipe.file_shape, encoding)
        self.outputs.append(output)
        guess = max(stored * new.dtype.itemsize // new.like.spec.dtype.itemsize, output.nbytes // BEST_RATIO)
        self.needed += (output.nbytes if encoding.codecs == "[]" else guess) * (1 + self._zipped)

    def _plan_copy(self, store: ZarrStore, order: Order) -> None:
        stored = dict.fromkeys((new.like.path for new in order.arrays), 0)
        replaced = {new.path for new in order.arrays}
        for key in sorted(store.keys.below("")):
            size = store.keys.size(key) or 0
            owner = next((group for group in ancestors(key) if group in stored), None)
            if owner is not None:
                stored[owner] += size
            if key != _CONSOLIDATED and (owner not in replaced or key == join(owner or "", ".zattrs")):
                self._kept[key] = size
        self.needed = sum(self._kept.values())
        for new in order.arrays:
            old = store.array_metadata(new.like.path) or {}
            metadata, dropped = zarr_encoding.changed_metadata(
                old, new.like.spec, new.dtype, order.compression
            )
            if new.path != new.like.path:
                metadata.pop("attributes", None)
            if dropped:
                self.notes.append(
                    f"{new.path or 'data'} is now stored without {dropped[0]}, which could round it."
                )
            self._add(new, metadata, stored[new.like.path])
        for key, size in () if self._zipped else self._kept.items():
            if key.rpartition("/")[2] in METADATA_FILES:
                continue
            target = f"{self._root}/{key}"
            is_folder = isinstance(store.keys, FolderKeys)
            self.copies += (
                copies_of(f"{store.path}/{key}", target, 0, size)
                if is_folder
                else [Copy(key, target, 0, size)]
            )

    def _plan_conversion(self, store: Store, order: Order) -> None:
        contents = self._contents = foreign.Foreign(store, order)
        self.notes += contents.notes
        for path in (*contents.groups, *(array.path for array in (*contents.arrays, *contents.others))):
            _check_names(store, path)
        total = sum(new.like.spec.nbytes for new in contents.arrays)
        ratio = min(1.0, sum(map(os.path.getsize, store.files())) / max(total, 1))
        for new in contents.arrays:
            spec = new.like.spec
            usual = (
                zarr_encoding.DEFAULTS[self._version] if foreign.is_compressed(spec) else Compression("none")
            )
            chunks, how = foreign.chunks_for(spec, new.dtype), order.compression or usual
            metadata = zarr_encoding.new_metadata(self._version, spec.shape, chunks, new.dtype, how)
            self._add(new, metadata, int(spec.nbytes * ratio))

    def copy(self, store: Store, copy: Copy, unflushed: Unflushed) -> None:
        assert isinstance(store, ZarrStore)
        if isinstance(store.keys, FolderKeys):
            super().copy(store, copy, unflushed)
            return
        with opened(copy.target, unflushed) as descriptor:
            _pour(store, copy.source, copy.size, lambda at, data: write_at(descriptor, at, data))
            start_flush(descriptor, 0, copy.size)

    def write(self, batch: int, runs: Sequence[Run], produce: Produce, unflushed: Unflushed) -> None:
        for index, units in runs:
            output = self.outputs[index]
            encoding: Encoding = output.recipe
            for box in map(output.box, units):
                key = encoding.recipe.key(tuple(s.start // n for s, n in zip(box, output.unit, strict=True)))
                path = f"{self._root}/{join(output.array.path, key)}"
                if encoding.recipe.sharding:
                    with opened(path, unflushed, afresh=True) as descriptor:
                        start_flush(descriptor, 0, _write_shard(descriptor, output, box, produce))
                else:
                    chunk = padded(produce(output.array, box), encoding.chunks, encoding.dtype)
                    write_whole(path, encoding.encode(chunk), unflushed)

    def assemble(self, store: Store, batches: int, edits: Edits, unflushed: Unflushed) -> list[str]:
        notes: list[str] = []
        if self._contents:
            documents = self._converted_documents(store, self._contents, edits, notes, unflushed)
        else:
            assert isinstance(store, ZarrStore)
            documents = self._copied_documents(store, edits)
        for key, document in documents.items():
            content = document if isinstance(document, bytes) else json.dumps(document, indent=2).encode()
            write_whole(f"{self._root}/{key}", content, unflushed)
        if self._zipped:
            self._write_zip(store, unflushed)
        return notes

    def _node(self, path: str, metadata: Json | None, attributes: Json | None) -> dict[str, Json]:
        """The documents of an array, or without metadata of a group. Without attributes, those stay."""
        if self._version == 3:
            document = metadata or {"zarr_format": 3, "node_type": "group"}
            return {
                join(path, "zarr.json"): document | ({} if attributes is None else {"attributes": attributes})
            }
        name = ".zarray" if metadata and "shape" in metadata else ".zgroup"
        documents = {join(path, name): metadata or {"zarr_format": 2}}
        return documents | ({} if attributes is None else {join(path, ".zattrs"): attributes})

    def _copied_documents(self, store: ZarrStore, edits: Edits) -> dict[str, Any]:
        documents: dict[str, Any] = {}
        for key, size in self._kept.items():
            if key.rpartition("/")[2] in METADATA_FILES:
                documents[key] = content = bytearray()
                _pour(store, key, size, lambda at, data, content=content: content.extend(data))  # type: ignore[misc]
                documents[key] = bytes(content)
        for path in sorted({*self._metadata, *edits}):
            metadata = (
                self._metadata.get(path) or store.array_metadata(path) or store.document(path, "zarr.json")
            )
            documents |= self._node(
                path, metadata, foreign.attributes_of(store, path, edits) if path in edits else None
            )
        _consolidate(store, documents)
        return documents

    def _converted_documents(
        self, store: Store, contents: foreign.Foreign, edits: Edits, notes: list[str], unflushed: Unflushed
    ) -> dict[str, Any]:
        def attributes(path: str) -> Json:
            return _as_json(foreign.attributes_of(store, path, edits), path, notes)

        documents: dict[str, Any] = {}
        for path in contents.groups:
            documents |= self._node(path, None, attributes(path))
        for new in contents.arrays:
            own = attributes(new.path) if new.path == new.like.path else {}
            documents |= self._node(new.path, self._metadata[new.path], own)
        for array in contents.others:
            try:
                files = _other_array(store, array, self._version, attributes(array.path))
            except RlstatsError:
                raise
            except (ValueError, TypeError):
                notes.append(f"{array.path} is left out: Zarr has no type for its values.")
            else:
                documents |= {join(array.path, key): content for key, content in files.items()}
        return documents

    def _write_zip(self, store: Store, unflushed: Unflushed) -> None:
        """Stored, not deflated, as zarr's own are: the chunks are compressed already."""
        new = FolderKeys(self.scratch)
        own = set(new.below(""))
        folder = store.keys.root if isinstance(store, ZarrStore) and isinstance(store.keys, ZipKeys) else ""
        self.destination.parent.mkdir(parents=True, exist_ok=True)
        with zipfile.ZipFile(self.destination, "w") as archive:
            for key in sorted(own | self._kept.keys()):
                entry = zipfile.ZipInfo(join(folder, key))
                entry.external_attr = 0o644 << 16
                entry.file_size = (new.size(key) or 0) if key in own else self._kept[key]
                with archive.open(entry, "w") as member:
                    if key in own:
                        with open(self.scratch / key, "rb") as file:
                            while data := file.read(COPY_BYTES):
                                member.write(data)
                    else:
                        assert isinstance(store, ZarrStore)
                        _pour(store, key, entry.file_size, lambda at, data, to=member: to.write(data))  # type: ignore[misc]
        unflushed.add(self.destination)


def _pour(store: ZarrStore, key: str, size: int, into: Any) -> None:
    """Hand the bytes of a key to `into(offset, bytes)`."""
    with borrow() as scratch:
        for at in range(0, size, COPY_BYTES):
            try:
                data = store.keys.read(key, at, min(COPY_BYTES, size - at), scratch)
            except decoders.DECODING_ERRORS as error:
                raise RlstatsError(
                    f"{store.path}: {key} cannot be read ({error}). Restore it from a good copy."
                ) from error
            into(at, data.data)


def _write_shard(descriptor: int, output: Output, box: Box, produce: Produce) -> int:
    encoding: Encoding = output.recipe
    sharding = encoding.recipe.sharding
    assert sharding
    grid = [outer // inner for outer, inner in zip(sharding.shape, encoding.chunks, strict=True)]
    index = np.full((*grid, 2), 2**64 - 1, "<u8")
    at = 16 * math.prod(grid) + 4 if sharding.index_first else 0
    sides = [
        [slice(start, min(start + n, side.stop)) for start in range(side.start, side.stop, n)]
        for side, n in zip(box, encoding.chunks, strict=True)
    ]
    for place, inner in zip(np.ndindex(*map(len, sides)), itertools.product(*sides), strict=True):
        chunk = padded(produce(output.array, inner), encoding.chunks, encoding.dtype)
        start, at = at, write_at(descriptor, at, encoding.encode(chunk))
        index[place] = start, at - start
    checked = zarr_encoding.steps(_CRC32C)[0](index.tobytes())
    return max(at, write_at(descriptor, 0 if sharding.index_first else at, checked))


def _consolidate(store: ZarrStore, documents: dict[str, Any]) -> None:
    """Readers trust consolidated metadata over the real one, so the input's is replaced, never copied."""

    def parsed(key: str) -> Any:
        if isinstance(documents[key], bytes):
            return store.document(*key.rpartition("/")[::2])
        return documents[key]

    if store.keys.size(_CONSOLIDATED) is not None and store.format == "zarr2":
        listed = {key: parsed(key) for key in sorted(documents)}
        documents[_CONSOLIDATED] = {"zarr_consolidated_format": 1, "metadata": listed}
    nodes = {key.rpartition("/")[0]: parsed(key) for key in sorted(documents) if key.endswith("zarr.json")}
    for path, node in nodes.items():
        if node.get("consolidated_metadata"):
            below = {
                other[len(join(path, "")) :]: {k: v for k, v in entry.items() if k != "consolidated_metadata"}
                for other, entry in nodes.items()
                if other != path and other.startswith(join(path, ""))
            }
            inline = {"kind": "inline", "must_understand": False, "metadata": below}
            documents[join(path, "zarr.json")] = node | {"consolidated_metadata": inline}


def _check_names(store: Store, path: str) -> None:
    """A name from a file becomes that of a folder, and must not lead out of the store or pass for metadata."""
    for name in path.split("/") if path else ():
        reserved = name in ("", ".", "..", _CONSOLIDATED, *METADATA_FILES) or is_litter(name)
        if reserved or "\0" in name or "\\" in name or len(os.fsencode(name)) > _NAME_BYTES:
            raise RlstatsError(
                f"{store.path}: {path[:200]}: {name[:80]!r} cannot be a name in Zarr. Rename it, or write HDF5."
            )


def _as_json(attributes: dict[str, Any], path: str, notes: list[str]) -> Json:
    def plain(value: Any) -> Any:
        if isinstance(value, bytes):
            return value.decode()
        if isinstance(value, np.ndarray | np.generic) and not isinstance(value, np.longdouble):
            return value.tolist()
        raise TypeError

    kept = {}
    for name, value in attributes.items():
        try:
            kept[name] = json.loads(json.dumps(value, default=plain))
        except (TypeError, ValueError):
            notes.append(f"the attribute {name} of /{path} is left out: JSON has no type for it.")
    return kept


def _other_array(store: Store, array: Array, version: Any, attributes: Json) -> dict[str, bytes]:
    """The files of a scalar, or of an array of text, bytes or records, as zarr itself writes them."""
    import zarr

    values = store.read_whole(array)
    dtype: Any = values.dtype
    if (texts := foreign.as_text(values)) is not None:
        values, dtype = texts, str
    elif (blobs := foreign.as_bytes(values)) is not None:
        values, dtype = foreign.object_array(blobs, values.shape), "variable_length_bytes"
    elif values.dtype.hasobject:
        raise TypeError
    elif not values.dtype.names:
        dtype = values.dtype.str
    files: dict[str, Any] = {}
    # zarr warns of every type that its format 3 has yet to specify.
    with warnings.catch_warnings(action="ignore"):
        new = zarr.create_array(
            files, shape=values.shape, dtype=dtype, zarr_format=version, attributes=attributes
        )
        new[...] = values
    return {key: content.to_bytes() for key, content in files.items()}
