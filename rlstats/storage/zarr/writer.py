"""Write a Zarr store. A unit of work is a whole file, a chunk or a shard, so no two workers share one."""

from __future__ import annotations

import itertools
import json
import math
import os
import warnings
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from rlstats.aliases import Json
from rlstats.errors import RlstatsError
from rlstats.files.local import LocalPath
from rlstats.files.scratch import borrow
from rlstats.files.stopping import stop_if_asked
from rlstats.files.writes import (
    COPY_BYTES,
    Copy,
    Unflushed,
    copies_of,
    opened,
    start_flush,
    write_at,
    write_whole,
)
from rlstats.storage import decoders
from rlstats.storage.base import Array, Box, Store
from rlstats.storage.writing import conversion
from rlstats.storage.writing.base import (
    BEST_RATIO,
    LEFT_OUT,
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
from rlstats.storage.zarr import documents
from rlstats.storage.zarr import encoding as zarr_encoding
from rlstats.storage.zarr.encoding import Encoding
from rlstats.storage.zarr.keys import METADATA_FILES, FolderKeys, ZipKeys, is_litter, join
from rlstats.storage.zarr.store import ZarrStore

_CRC32C = '[{"id": "crc32c"}]'
_NAME_BYTES = 255
_NO_TYPE = "Zarr has no type for its values."


class ZarrWriter(Writer):
    def __init__(self, store: Store, order: Order) -> None:
        super().__init__(order)
        self._version, self._zipped = int(order.format[-1]), order.zipped
        self._root = str(order.scratch if order.zipped else order.destination)
        """Where new files go. A zip is put together at the end, from these and from the input's."""
        self._metadata: dict[str, Json] = {}
        self._kept: dict[str, int] = {}
        """The keys that stay as they are, with their sizes."""
        self._contents: conversion.Conversion | None = None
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
            if not key.endswith(documents.CONSOLIDATED) and (
                owner not in replaced or key == join(owner or "", ".zattrs")
            ):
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
            if _is_document(key):
                continue
            source, target = store.location.child(key), f"{self._root}/{key}"
            is_folder = isinstance(store.keys, FolderKeys)
            self.copies += (
                copies_of(source, target, 0, size) if is_folder else [Copy(source, target, 0, size)]
            )

    def _plan_conversion(self, store: Store, order: Order) -> None:
        contents = self._contents = conversion.Conversion(store, order)
        self.notes += contents.notes
        # Losses are found now, so that a conversion does not stop after hours of work.
        for array in () if isinstance(store, ZarrStore) else contents.others:
            if array.spec.content == "values" and _is_unwritable(array.spec.dtype):
                self.notes.append(f"{array.path}{LEFT_OUT}{_NO_TYPE}")
        added = {new.path for new in contents.arrays if new.path != new.like.path}
        for path in (
            *contents.groups,
            *(a.path for a in contents.arrays),
            *(a.path for a in contents.others),
        ):
            _check_names(store, path)
            documents.as_json(store.attributes(path) if path not in added else {}, path, self.notes)
        total = sum(new.like.spec.nbytes for new in contents.arrays)
        ratio = min(1.0, store.stored_bytes() / max(total, 1))
        for new in contents.arrays:
            spec = new.like.spec
            usual = (
                zarr_encoding.DEFAULTS[self._version]
                if conversion.is_compressed(spec)
                else Compression("none")
            )
            chunks, how = conversion.chunks_for(spec, new.dtype), order.compression or usual
            metadata = zarr_encoding.new_metadata(self._version, spec.shape, chunks, new.dtype, how)
            self._add(new, metadata, int(spec.nbytes * ratio))

    def copy(self, store: Store, copy: Copy, unflushed: Unflushed) -> None:
        assert isinstance(store, ZarrStore)
        if isinstance(store.keys, FolderKeys):
            super().copy(store, copy, unflushed)
            return
        with opened(copy.target, unflushed) as descriptor:
            at = 0
            for piece in _pieces(store, copy.target.removeprefix(f"{self._root}/"), copy.size):
                at = write_at(descriptor, at, piece)
            start_flush(descriptor, 0, at)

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
            found = documents.converted(store, self._contents, self._metadata, self._version, edits, notes)
            for array in self._contents.others:
                attributes = documents.as_json(store.attributes(array.path), array.path, notes)
                if not _convert_other(store, array, Path(self._root, array.path), self._version, attributes):
                    notes.append(f"{array.path}{LEFT_OUT}{_NO_TYPE}")
                for key in FolderKeys(LocalPath(self._root)).below(array.path):
                    unflushed.add(f"{self._root}/{key}")
        else:
            assert isinstance(store, ZarrStore)
            kept = {
                key: b"".join(map(bytes, _pieces(store, key, size)))
                for key, size in self._kept.items()
                if _is_document(key)
            }
            found = documents.copied(store, kept, self._metadata, edits)
        for key, document in found.items():
            content = document if isinstance(document, bytes) else json.dumps(document, indent=2).encode()
            write_whole(f"{self._root}/{key}", content, unflushed)
        if self._zipped:
            self._write_zip(store, unflushed)
        return notes

    def _write_zip(self, store: Store, unflushed: Unflushed) -> None:
        """Stored, not deflated, as zarr's own are: the chunks are compressed already."""
        own = ZarrStore(LocalPath(self._root))
        sources: dict[str, tuple[Any, int]] = {key: (store, size) for key, size in self._kept.items()}
        sources |= {key: (own, own.keys.size(key) or 0) for key in own.keys.below("")}
        folder = store.keys.root if isinstance(store, ZarrStore) and isinstance(store.keys, ZipKeys) else ""
        self.destination.parent.mkdir(parents=True, exist_ok=True)
        with zipfile.ZipFile(self.destination, "w") as archive:
            for key, (source, size) in sorted(sources.items()):
                entry = zipfile.ZipInfo(join(folder, key))
                entry.external_attr, entry.file_size = 0o644 << 16, size
                with archive.open(entry, "w") as member:
                    member.writelines(_pieces(source, key, size))
        unflushed.add(self.destination)


def _is_document(key: str) -> bool:
    return key.rpartition("/")[2] in METADATA_FILES


def _pieces(store: ZarrStore, key: str, size: int) -> Iterator[memoryview]:
    """The bytes of a key. Each piece is valid until the next."""
    with borrow() as scratch:
        for at in range(0, size, COPY_BYTES):
            try:
                data = store.keys.read(key, at, min(COPY_BYTES, size - at), scratch)
            except decoders.DECODING_ERRORS as error:
                raise RlstatsError(
                    f"{store.location}: {key} cannot be read ({error}). Restore it from a good copy."
                ) from error
            yield data.data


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
        stop_if_asked()
        chunk = padded(produce(output.array, inner), encoding.chunks, encoding.dtype)
        start, at = at, write_at(descriptor, at, encoding.encode(chunk))
        index[place] = start, at - start
    checked = zarr_encoding.steps(_CRC32C)[0](index.tobytes())
    return max(at, write_at(descriptor, 0 if sharding.index_first else at, checked))


def _check_names(store: Store, path: str) -> None:
    """A name from a file becomes a folder's, and must not lead out of the store or pass for metadata."""
    for name in path.split("/") if path else ():
        reserved = name in ("", ".", "..", documents.CONSOLIDATED, *METADATA_FILES) or is_litter(name)
        if reserved or "\0" in name or "\\" in name or len(os.fsencode(name)) > _NAME_BYTES:
            raise RlstatsError(
                f"{store.location}: {path[:200]}: {name[:80]!r} cannot be a name in Zarr. Rename it, or "
                "write HDF5."
            )


def _is_unwritable(dtype: np.dtype[Any]) -> bool:
    """zarr writes nested records, but then cannot list the group that holds them."""
    return dtype.hasobject or any(dtype[name].kind == "V" for name in dtype.names or ())


def _convert_other(store: Store, array: Array, folder: Path, version: Any, attributes: Json) -> bool:
    """A scalar, or an array of text, bytes or records. zarr itself writes these, if it can."""
    import zarr
    from zarr.dtype import VariableLengthBytes

    new = None
    # zarr warns of every type that its format 3 has yet to specify.
    with warnings.catch_warnings(action="ignore"):
        for rows, kind, values in conversion.slabs(store, array):
            if new is None:
                plain = values.dtype if values.dtype.names else values.dtype.str
                dtype: Any = {"text": str, "bytes": VariableLengthBytes(), "values": plain}[kind]
                shape = values.shape if rows is ... else array.spec.shape
                options: Json = {"zarr_format": version, "attributes": attributes, "overwrite": True}
                options["chunks"] = "auto" if rows is ... else values.shape
                if kind == "values" and _is_unwritable(values.dtype):
                    return False
                try:
                    new = zarr.create_array(folder, shape=shape, dtype=dtype, **options)
                except (ValueError, TypeError):
                    return False
            new[rows] = values
    return True
