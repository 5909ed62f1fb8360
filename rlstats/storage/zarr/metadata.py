"""Read an array's Zarr 2 or 3 metadata. Listing a store this way needs no codec and no import of zarr."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from rlstats.aliases import Json, Shape
from rlstats.storage import decoders
from rlstats.storage.base import Content, Spec, oversized_chunk

_NUMERIC = re.compile(r"bool|u?int(8|16|32|64)|float(16|32|64)|bfloat16")
_IMAGE_CODEC = re.compile(r"jpe?g|jxl|png|webp|avif|heif|gif|qoi")
_OBJECT_CODECS = {"pickle", "msgpack", "msgpack2", "json", "json2"}
_PACKAGES = {"pcodec": "pcodec", "zfpy": "zfpy", "zfp": "zfpy"}
_OPAQUE = np.dtype(object)
_Codecs = list[tuple[str, Json]]
_MEMBERS = {
    *("zarr_format", "node_type", "attributes", "consolidated_metadata", "shape", "data_type", "chunk_grid"),
    *("chunk_key_encoding", "fill_value", "codecs", "storage_transformers", "dimension_names"),
}
_CODEC_OPTIONS = {
    "blosc": {"cname", "clevel", "shuffle", "typesize", "blocksize"},
    "bytes": {"endian"},
    "crc32c": set[str](),
    "gzip": {"level"},
    "sharding_indexed": {"chunk_shape", "codecs", "index_codecs", "index_location"},
    "transpose": {"order"},
    "zstd": {"level", "checksum"},
}


class Sharding(NamedTuple):
    grid: Shape
    """The number of chunks along each axis of a shard."""
    index_first: bool
    index_checksum: bool


class ChunkFiles(NamedTuple):
    """Where an array's chunks are and how to decode them. It is the `decoding` of the array's `Spec`."""

    prefix: str
    separator: str
    shape: Shape
    """The part of the array that one file holds: a shard, or else a chunk."""
    fill: bytes
    steps: tuple[str, ...] | None
    """What `decoders` has to undo. None leaves decoding to the library."""
    axes: Shape | None
    """The stored order of the axes, unless it is C order."""
    sharding: Sharding | None
    bfloat16: bool
    """Whether only the upper half of each float32 is stored."""

    def key(self, position: Sequence[int]) -> str:
        """Return the name of the file that holds the value at a position in the array."""
        index = [str(at // side) for at, side in zip(position, self.shape, strict=True)]
        return self.separator.join([self.prefix, *index] if self.prefix else index) or "0"

    def all_keys(self, grid: Shape) -> Iterator[str]:
        """Yield the names of all files, given their number along each axis."""
        sides = [[self.prefix]] * bool(self.prefix) + [list(map(str, range(n))) for n in grid]
        return map(self.separator.join, itertools.product(*sides or [["0"]]))


def files_of(spec: Spec) -> ChunkFiles:
    assert isinstance(spec.decoding, ChunkFiles)
    return spec.decoding


def spec_from_v2(metadata: Json, separator: str) -> Spec:
    (shape, chunks), kind = _shapes(metadata["shape"], metadata["chunks"]), metadata["dtype"]
    dtype = np.dtype(kind.replace("bfloat16", "<f4")) if isinstance(kind, str) else _OPAQUE
    if metadata.get("order", "C") not in ("C", "F"):
        raise ValueError("its order is neither C nor F")
    codecs = [codec for codec in (*(metadata.get("filters") or ()), metadata.get("compressor")) if codec]
    names = tuple(str(codec["id"]) for codec in codecs)
    steps = names if len(names) <= 1 and set(names) <= set(decoders.COMPRESSORS) else None
    axes = tuple(reversed(range(len(shape)))) if metadata.get("order") == "F" else None
    files = ChunkFiles("", separator, chunks, _fill(metadata, dtype), steps, axes, None, kind == "bfloat16")
    labels = [f"{codec['id']} {codec['cname']}" if "cname" in codec else str(codec["id"]) for codec in codecs]
    return _spec(shape, dtype, chunks, files, [*labels, *(["F order"] if axes else [])], names)


def spec_from_v3(metadata: Json) -> Spec:
    kind, grid, keys = metadata["data_type"], metadata["chunk_grid"], named(metadata["chunk_key_encoding"])
    is_numeric = isinstance(kind, str) and _NUMERIC.fullmatch(kind)
    dtype = np.dtype(kind.replace("bfloat16", "f4")) if is_numeric else _OPAQUE
    problem = unknown_extension(metadata)
    if grid["name"] != "regular" or keys[0] not in ("default", "v2") or metadata.get("storage_transformers"):
        problem = "its chunk grid, key encoding or transformer is not supported. Rewrite it with zarr."
    if problem:
        return Spec(_shapes(metadata["shape"], metadata["shape"])[0], dtype, problem=problem)
    shape, file_shape = _shapes(metadata["shape"], grid["configuration"]["chunk_shape"])
    chunks, codecs, sharding = _within_shards(shape, file_shape, list(map(named, metadata["codecs"])))
    names = tuple(name for name, _ in codecs)
    labels = [f"shards {'x'.join(map(str, file_shape))}"] if sharding else []
    labels += [
        f"{name} {own['cname']}" if "cname" in own else name for name, own in codecs if name != "bytes"
    ]
    axes, steps, understood = None, None, all(_is_understood(*codec) for codec in codecs)
    if names[:2] == ("transpose", "bytes") and sorted(codecs[0][1]["order"]) == list(range(len(shape))):
        axes = tuple(codecs.pop(0)[1]["order"])
    if codecs[0][0] == "bytes" and understood:
        dtype = dtype.newbyteorder(">" if codecs[0][1].get("endian") == "big" else "<")
        rest = tuple(name for name, _ in codecs[1:])
        if set(rest) <= {"blosc", "gzip", "zstd", "crc32c"} and decoders.is_supported(rest):
            steps = rest
    prefix, usual = ("c", "/") if keys[0] == "default" else ("", ".")
    if (separator := keys[1].get("separator", usual)) not in ("/", "."):
        raise ValueError(f"{separator!r} is not a key separator")
    fill = _fill(metadata, dtype)
    files = ChunkFiles(prefix, separator, file_shape, fill, steps, axes, sharding, kind == "bfloat16")
    spec = _spec(shape, dtype, chunks, files, labels, names)
    return spec._replace(content="text") if named(kind)[0] == "fixed_length_utf32" else spec


def _within_shards(
    shape: Shape, file_shape: Shape, codecs: _Codecs
) -> tuple[Shape, _Codecs, Sharding | None]:
    """Return the chunks and codecs inside an array's shards, or its own if it has none of a usual kind."""
    name, options = codecs[0]
    if len(codecs) > 1 or name != "sharding_indexed" or not _is_understood(name, options):
        return file_shape, codecs, None
    index = list(map(named, options["index_codecs"]))
    is_usual = [name for name, _ in index] in (["bytes"], ["bytes", "crc32c"])
    if not is_usual or index[0][1].get("endian") == "big":
        return file_shape, codecs, None
    chunks = _shapes(shape, options["chunk_shape"])[1]
    if any(outer % inner for outer, inner in zip(file_shape, chunks, strict=True)):
        raise ValueError("its chunks do not divide its shards")
    grid = tuple(outer // inner for outer, inner in zip(file_shape, chunks, strict=True))
    sharding = Sharding(grid, options.get("index_location") == "start", len(index) == 2)
    return chunks, list(map(named, options["codecs"])), sharding


def unknown_extension(metadata: Json) -> str | None:
    """Return a message about an unknown member of Zarr 3 metadata, which may change what the bytes mean."""
    for name, value in metadata.items():
        if name not in _MEMBERS and not (isinstance(value, dict) and value.get("must_understand") is False):
            return f"its metadata has the extension {name!r}, which rlstats does not know. Rewrite it."
    return None


def _is_understood(name: str, options: Json) -> bool:
    """Return whether the direct reader knows all that a codec's configuration says."""
    return (
        options.get("endian") in (None, "little", "big")
        and options.get("index_location") in (None, "start", "end")
        and (name not in _CODEC_OPTIONS or options.keys() <= _CODEC_OPTIONS[name])
    )


def _spec(
    shape: Shape, dtype: Any, chunks: Shape, files: ChunkFiles, labels: list[str], names: tuple[str, ...]
) -> Spec:
    problem = oversized_chunk(chunks, dtype)
    if files.bfloat16:
        labels = [*labels, "bfloat16"]
        # The fill value is given in decimal, and stands for the nearest bfloat16.
        bits = int(np.frombuffer(files.fill, dtype).astype("f4").view("u4")[0])
        nearest = np.array((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000, "u4").view("f4")
        files = files._replace(fill=nearest.astype(dtype).tobytes())
        if files.steps is None:
            problem = "it is bfloat16 under an unusual codec. Rewrite it as float32."
    if any(name.removeprefix("numcodecs.") in _OBJECT_CODECS for name in names):
        dtype, problem = _OPAQUE, "it holds serialized Python objects, which are never loaded. Leave it out."
    storage = ", ".join([f"chunks {'x'.join(map(str, chunks))}", *labels])
    content: Content = "text" if "vlen-utf8" in names else "bytes" if "vlen-bytes" in names else "values"
    image_codec = any(map(_IMAGE_CODEC.search, names))
    return Spec(shape, dtype, chunks, storage, problem, None, image_codec, files, content, names)


def needs_image_codecs(spec: Spec) -> bool:
    return spec.image_codec or any("imagecodecs" in name for name in spec.codecs)


def missing_codec(error: Exception, spec: Spec) -> str:
    """Say which package to install, for an array that the library would not open."""
    package = next((p for name, p in _PACKAGES.items() if any(name in codec for codec in spec.codecs)), None)
    package = "imagecodecs" if needs_image_codecs(spec) else package
    remedy = f"Install it with: pip install {package}" if package else "Install its package, or a newer zarr."
    return f"zarr lacks a codec that it needs ({spec.storage}: {str(error)[:120]}). {remedy}"


def named(entry: Any) -> tuple[str, Json]:
    """Return the name and configuration of a codec, or of a like entry of Zarr 3 metadata."""
    return (entry, {}) if isinstance(entry, str) else (str(entry["name"]), entry.get("configuration") or {})


def _shapes(shape: Any, chunks: Any) -> tuple[Shape, Shape]:
    if len(shape) != len(chunks) or not all(type(n) is int and 0 <= n < 2**62 for n in (*shape, *chunks)):
        raise ValueError("its shape or chunk shape is impossible")
    if any(n and not side for side, n in zip(chunks, shape, strict=True)):
        raise ValueError("its chunks are empty")
    return tuple(shape), tuple(max(side, 1) for side in chunks)


def _fill(metadata: Json, dtype: np.dtype[Any]) -> bytes:
    """Return the bytes of the value that an absent chunk holds."""
    value = metadata.get("fill_value")
    if dtype.kind not in "biuf":
        return b""
    if isinstance(value, str) and value.startswith("0x"):
        bits = bytes.fromhex(value[2:]).ljust(dtype.itemsize, b"\0")
        value = np.frombuffer(bits, dtype.newbyteorder(">"))[0]
    return np.array(float(value) if isinstance(value, str) else value or 0, dtype).tobytes()
