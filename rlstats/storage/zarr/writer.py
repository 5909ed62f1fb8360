"""Write a Zarr store. A unit of work is a whole file, a chunk or a shard, so no two workers share one."""

from __future__ import annotations

import itertools
import json
import os
import warnings
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import rlstats.storage.writer as writing
from rlstats.aliases import Json
from rlstats.errors import RlstatsError
from rlstats.files.buffers import borrow
from rlstats.files.location import LocalPath
from rlstats.files.threads import stop_if_asked
from rlstats.files.writes import COPY_BYTES, Unflushed, copies_of, opened, start_flush, write_at, write_whole
from rlstats.storage import decoders
from rlstats.storage.base import Array, Box, Store
from rlstats.storage.writer import LEFT_OUT, Edits, NewArray, Output, Produce, Units, WritePlan
from rlstats.storage.zarr.encoding import DEFAULTS, Encoding, changed_metadata, encoders, new_metadata
from rlstats.storage.zarr.keys import METADATA_FILES, FolderKeys, ZipKeys, is_litter, join
from rlstats.storage.zarr.store import ZarrStore

_CONSOLIDATED = ".zmetadata"
_NAME_BYTES = 255
_NO_TYPE = f"{LEFT_OUT}Zarr has no type for its values."


class ZarrWriter(writing.Writer):
    def __init__(self, store: Store, plan: WritePlan) -> None:
        super().__init__(plan)
        self._version, self._zipped = int(plan.format[-1]), plan.zipped
        self._root = str(plan.scratch if plan.zipped else plan.destination)
        """Where new files go. A zip is put together at the end, from these and from the input's."""
        self._metadata: dict[str, Json] = {}
        """Of each new array."""
        self._kept: dict[str, int] = {}
        """In a copy, the keys that stay as they are, with their sizes."""
        self._attributes: dict[str, Json] = {}
        """In a conversion, those of each group and array of the input."""
        self._others: dict[str, Array] = {}
        if isinstance(store, ZarrStore) and store.format == plan.format:
            self._plan_copy(store, plan)
        else:
            self._plan_conversion(store, plan)
        self.assembly_bytes = self.disk_bytes if plan.zipped else 0

    def _add(self, new: NewArray, metadata: Json, stored: int) -> None:
        self._metadata[new.path], encoding = metadata, Encoding.of(metadata)
        output = Output(new, encoding.files.shape, encoding)
        self.outputs.append(output)
        size = output.nbytes if encoding.codecs == "[]" else output.compressed_bytes(stored)
        self.disk_bytes += size * (1 + self._zipped)

    def _plan_copy(self, store: ZarrStore, plan: WritePlan) -> None:
        stored, replaced = {new.like.path: 0 for new in plan.arrays}, {new.path for new in plan.arrays}
        for key in sorted(store.keys.below("")):
            size = store.keys.size(key) or 0
            owner = next((group for group in writing.ancestors(key) if group in stored), None)
            if owner is not None:
                stored[owner] += size
            if key.endswith(_CONSOLIDATED) or (owner in replaced and key != join(owner or "", ".zattrs")):
                continue
            self._kept[key] = size
            if isinstance(store.keys, FolderKeys) and not (self._zipped or _is_document(key)):
                self.copies += copies_of(store.location.child(key), f"{self._root}/{key}", 0, size)
        self.disk_bytes = sum(self._kept.values())
        for new in plan.arrays:
            old = store.array_metadata(new.like.path) or {}
            metadata, lossy = changed_metadata(old, new.like.spec, new.dtype, plan.compression)
            if new.is_added:
                metadata.pop("attributes", None)
            if lossy:
                self.notes.append(
                    f"{new.path or 'data'} is now stored without {lossy[0]}, which could round it."
                )
            self._add(new, metadata, stored[new.like.path])

    def _plan_conversion(self, store: Store, plan: WritePlan) -> None:
        """Losses are found here, so that a conversion does not stop after hours of work."""
        contents = writing.Conversion(store, plan)
        self.notes += contents.notes
        for array in contents.others:
            is_typed = array.spec.content == "values" and not isinstance(store, ZarrStore)
            if is_typed and _is_unwritable(array.spec.dtype):
                self.notes.append(array.path + _NO_TYPE)
            else:
                self._others[array.path] = array
        for path in (*contents.groups, *(new.like.path for new in contents.arrays), *self._others):
            check_name(store.location, path)
            self._attributes[path] = _as_json(store.attributes(path), path, self.notes)
        if store.format == "hdf5":
            self.notes += _links_and_enums(store, list(self._attributes))
        ratio = min(1.0, store.stored_bytes() / max(sum(new.like.spec.nbytes for new in contents.arrays), 1))
        for new in contents.arrays:
            spec = new.like.spec
            usual = DEFAULTS[self._version] if writing.is_compressed(spec) else writing.Compression("none")
            chunks, how = writing.chunks_for(spec, new.dtype), plan.compression or usual
            self._add(
                new, new_metadata(self._version, spec.shape, chunks, new.dtype, how), int(spec.nbytes * ratio)
            )

    def write(self, batch: int, units: Sequence[Units], produce: Produce, unflushed: Unflushed) -> None:
        for index, numbers in units:
            output = self.outputs[index]
            encoding: Encoding = output.storage
            for box in map(output.box, numbers):
                key = join(output.array.path, encoding.files.key([side.start for side in box]))
                if encoding.files.sharding:
                    with opened(f"{self._root}/{key}", unflushed, afresh=True) as descriptor:
                        start_flush(descriptor, 0, _write_shard(descriptor, output, box, produce))
                else:
                    write_whole(f"{self._root}/{key}", encoding.encode(produce(output.array, box)), unflushed)

    def assemble(self, store: Store, batches: int, edits: Edits, unflushed: Unflushed) -> list[str]:
        documents: dict[str, Any] = {}
        notes = []
        if isinstance(store, ZarrStore) and not self._attributes:
            documents = self._copy_the_rest(store, edits, unflushed)
        for path in sorted({*self._attributes, *self._metadata}) if self._attributes else ():
            attributes = _edited(self._attributes.get(path, {}), edits.get(path, {}))
            if path not in self._others:
                documents |= _documents(self._version, path, self._metadata.get(path), attributes or None)
                continue
            if not _convert_other(
                store, self._others[path], Path(self._root, path), self._version, attributes
            ):
                notes.append(path + _NO_TYPE)
            for key in FolderKeys(LocalPath(self._root)).below(path):
                unflushed.add(f"{self._root}/{key}")
        for key, document in documents.items():
            content = document if isinstance(document, bytes) else json.dumps(document, indent=2).encode()
            write_whole(f"{self._root}/{key}", content, unflushed)
        if self._zipped:
            self._write_zip(store, unflushed)
        return notes

    def _copy_the_rest(self, store: ZarrStore, edits: Edits, unflushed: Unflushed) -> dict[str, Any]:
        """Unpack the unchanged chunks of a zip, and return the metadata files of the copy by key.

        Those are JSON values, or bytes where a file stays as it is.
        """
        documents: dict[str, Any] = {}
        for key, size in self._kept.items():
            if _is_document(key):
                documents[key] = b"".join(map(bytes, _pieces(store, key, size)))
            elif isinstance(store.keys, ZipKeys) and not self._zipped:
                with opened(f"{self._root}/{key}", unflushed) as descriptor:
                    for number, piece in enumerate(_pieces(store, key, size)):
                        write_at(descriptor, number * COPY_BYTES, piece)
        # zarr's migration leaves the metadata of both versions, and older readers go on using theirs.
        is_migrated = self._version == 3 and any(store.document("", name) for name in (".zgroup", ".zarray"))
        for path in sorted({*self._metadata, *edits}):
            new = self._metadata.get(path)
            metadata = new or store.document(path, "zarr.json" if self._version == 3 else ".zarray")
            attributes = _edited(store.attributes(path), edits[path]) if path in edits else None
            documents |= _documents(self._version, path, metadata, attributes)
            if is_migrated:
                older = Encoding.of(new).as_version_2(new) if new else store.document(path, ".zarray")
                if older or metadata is None or metadata["node_type"] == "group":
                    documents |= _documents(2, path, older, attributes)
        _consolidate(store, documents)
        return documents

    def _write_zip(self, store: Store, unflushed: Unflushed) -> None:
        """The members are not deflated, as in zarr's own zips: the chunks are compressed already."""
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


def _pieces(store: ZarrStore, key: str, size: int) -> Iterator[memoryview]:
    """Yield the bytes of a key. Each piece is valid until the next."""
    with borrow() as scratch:
        for at in range(0, size, COPY_BYTES):
            try:
                data = store.keys.read(key, at, min(COPY_BYTES, size - at), scratch)
            except decoders.DECODING_ERRORS as error:
                message = f"{store.location}: {key} cannot be read ({error}). Restore it from a good copy."
                raise RlstatsError(message) from error
            yield data.data


def _write_shard(descriptor: int, output: Output, box: Box, produce: Produce) -> int:
    """Write the chunks of a shard and their index, and return the size of the file."""
    encoding: Encoding = output.storage
    sharding = encoding.files.sharding
    assert sharding
    index = np.full((*sharding.grid, 2), 2**64 - 1, "<u8")
    at = index.nbytes + 4 if sharding.index_first else 0
    sides = [
        [slice(start, min(start + n, side.stop)) for start in range(side.start, side.stop, n)]
        for side, n in zip(box, encoding.chunks, strict=True)
    ]
    for place, inner in zip(np.ndindex(*map(len, sides)), itertools.product(*sides), strict=True):
        stop_if_asked()
        start, at = at, write_at(descriptor, at, encoding.encode(produce(output.array, inner)))
        index[place] = start, at - start
    checked = encoders('[{"id": "crc32c"}]')[0](index.tobytes())
    return max(at, write_at(descriptor, 0 if sharding.index_first else at, checked))


def _is_document(key: str) -> bool:
    return key.rpartition("/")[2] in METADATA_FILES


def _edited(attributes: Json, edits: Any) -> Json:
    return {name: value for name, value in (attributes | edits).items() if edits.get(name, True) is not None}


def _documents(version: int, path: str, metadata: Json | None, attributes: Json | None) -> dict[str, Json]:
    """Return the metadata files of an array or, without `metadata`, a group. None keeps its attributes."""
    if version == 3:
        document = metadata or {"zarr_format": 3, "node_type": "group"}
        return {
            join(path, "zarr.json"): document | ({} if attributes is None else {"attributes": attributes})
        }
    documents = {join(path, ".zarray" if metadata else ".zgroup"): metadata or {"zarr_format": 2}}
    return documents | ({} if attributes is None else {join(path, ".zattrs"): attributes})


def _consolidate(store: ZarrStore, documents: dict[str, Any]) -> None:
    """Make consolidated metadata afresh wherever the input has it. Readers trust it over the real one."""

    def below(prefix: str, version_3: bool) -> Json:
        return {
            key.removeprefix(prefix): store.document(*key.rpartition("/")[::2])
            if isinstance(own, bytes)
            else own
            for key, own in sorted(documents.items())
            if key.startswith(prefix) and _is_document(key) and key.endswith("zarr.json") == version_3
        }

    for prefix in [key.removesuffix(".zgroup") for key in documents if key.endswith(".zgroup")]:
        if store.keys.size(prefix + _CONSOLIDATED) is not None:
            documents[prefix + _CONSOLIDATED] = {
                "zarr_consolidated_format": 1,
                "metadata": below(prefix, False),
            }
    for key, node in below("", True).items():
        if node.get("consolidated_metadata"):
            members = {
                other.rpartition("/")[0]: {k: v for k, v in entry.items() if k != "consolidated_metadata"}
                for other, entry in below(key.removesuffix("zarr.json"), True).items()
                if other != "zarr.json"
            }
            inline = {"kind": "inline", "must_understand": False, "metadata": members}
            documents[key] = node | {"consolidated_metadata": inline}


def _as_json(attributes: dict[str, Any], path: str, notes: list[str]) -> Json:
    """Return the attributes that JSON can hold, and add a note for each of the others."""
    kept = {}
    for name, value in attributes.items():
        try:
            kept[name] = json.loads(writing.to_json(value))
        except (TypeError, ValueError):
            notes.append(f"the attribute {name} of /{path}{LEFT_OUT}JSON has no type for it.")
    return kept


def _links_and_enums(store: Any, paths: Sequence[str]) -> Iterator[str]:
    """Yield notes on the two things in an HDF5 file that Zarr holds only the values of."""
    first_names: dict[Any, str] = {}
    for array in store.arrays():
        if array.address and (first := first_names.setdefault(array.address, array.path)) != array.path:
            yield f"{array.path} was a link to {first}, and is now a copy of its own."
    for path in paths:
        for name in store.enums(path):
            owner = f"the attribute {name} of /{path}" if name else path
            yield f"each name in the enum of {owner}{LEFT_OUT}Zarr has no enums, and keeps only the numbers."


def check_name(owner: object, path: str) -> None:
    """A name from a file becomes a folder's, and must not lead out of the store or pass for metadata."""
    for name in path.split("/") if path else ():
        reserved = name in ("", ".", "..", _CONSOLIDATED, *METADATA_FILES) or is_litter(name)
        if reserved or "\0" in name or "\\" in name or len(os.fsencode(name)) > _NAME_BYTES:
            raise RlstatsError(
                f"{owner}: {path[:200]}: {name[:80]!r} cannot be a name in Zarr. Rename it, or write HDF5."
            )


def _is_unwritable(dtype: np.dtype[Any]) -> bool:
    """zarr does write nested records, but then cannot list the group that holds them."""
    return dtype.hasobject or any(dtype[name].kind == "V" for name in dtype.names or ())


def _convert_other(store: Store, array: Array, folder: Path, version: Any, attributes: Json) -> bool:
    """Have zarr write a scalar, or an array of text, bytes or records. Return whether it can."""
    import zarr
    from zarr.dtype import VariableLengthBytes

    new = None
    # zarr warns of every type that its format 3 has yet to specify.
    with warnings.catch_warnings(action="ignore"):
        for rows, kind, values in writing.read_other(store, array):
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
