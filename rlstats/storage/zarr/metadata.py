"""Read an array's Zarr 2 or 3 metadata. Listing a store this way needs no codec and no import of zarr."""

from __future__ import annotations

import contextlib
import re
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
    shape: Shape
    index_first: bool
    index_checksum: bool


class Recipe(NamedTuple):
    """Where an array's chunks are and how to decode them."""

    prefix: str
    separator: str
    file_shape: Shape
    """The part of the array that one file holds: a shard, or else a chunk."""
    fill: bytes
    steps: tuple[str, ...] | None
    """None leaves decoding to the library."""
    axes: Shape | None = None
    """The stored order of the axes, unless it is C order."""
    sharding: Sharding | None = None
    bfloat16: bool = False
    """Stored as the upper half of each float32."""

    def key(self, index: Shape) -> str:
        parts = [self.prefix, *map(str, index)] if self.prefix else list(map(str, index))
        return self.separator.join(parts) or "0"


def spec_from_v2(metadata: Json, separator: str) -> Spec:
    shape, chunks = _shapes(metadata["shape"], metadata["chunks"])
    kind = metadata["dtype"]
    dtype = np.dtype(kind.replace("bfloat16", "<f4")) if isinstance(kind, str) else _OPAQUE
    if metadata.get("order", "C") not in ("C", "F"):
        raise ValueError("its order is neither C nor F")
    codecs = [codec for codec in (*(metadata.get("filters") or ()), metadata.get("compressor")) if codec]
    names = tuple(str(codec["id"]) for codec in codecs)
    fast = len(names) <= 1 and set(names) <= set(decoders.COMPRESSORS)
    axes = tuple(reversed(range(len(shape)))) if metadata.get("order") == "F" else None
    recipe = Recipe(
        "",
        separator,
        chunks,
        _fill(metadata.get("fill_value"), dtype),
        names if fast else None,
        axes,
        None,
        kind == "bfloat16",
    )
    labels = [f"{codec['id']} {codec['cname']}" if "cname" in codec else str(codec["id"]) for codec in codecs]
    return _spec(shape, dtype, chunks, recipe, [*labels, *(["F order"] if axes else [])], names)


def spec_from_v3(metadata: Json) -> Spec:
    kind, grid, keys = metadata["data_type"], metadata["chunk_grid"], _named(metadata["chunk_key_encoding"])
    dtype = (
        np.dtype(kind.replace("bfloat16", "f4"))
        if isinstance(kind, str) and _NUMERIC.fullmatch(kind)
        else _OPAQUE
    )
    problem = unknown_extension(metadata)
    if grid["name"] != "regular" or keys[0] not in ("default", "v2") or metadata.get("storage_transformers"):
        problem = (
            "it uses a chunk grid, key encoding or transformer that is not supported. Rewrite it with zarr."
        )
    if problem:
        return Spec(_shapes(metadata["shape"], metadata["shape"], 0)[0], dtype, problem=problem)
    shape, file_shape = _shapes(metadata["shape"], grid["configuration"]["chunk_shape"])
    codecs, chunks, sharding, labels = [_named(codec) for codec in metadata["codecs"]], file_shape, None, []
    if len(codecs) == 1 and codecs[0][0] == "sharding_indexed" and _is_understood(*codecs[0]):
        options = codecs[0][1]
        index_codecs = [_named(codec) for codec in options["index_codecs"]]
        index_steps = [name for name, _ in index_codecs]
        if index_steps in (["bytes"], ["bytes", "crc32c"]) and index_codecs[0][1].get("endian") != "big":
            sharding = Sharding(file_shape, options.get("index_location") == "start", "crc32c" in index_steps)
            codecs, chunks = (
                [_named(codec) for codec in options["codecs"]],
                _shapes(shape, options["chunk_shape"])[1],
            )
            if any(outer % inner for outer, inner in zip(file_shape, chunks, strict=True)):
                raise ValueError("its chunks do not divide its shards")
            labels = [f"shards {'x'.join(map(str, file_shape))}"]
    names = tuple(name for name, _ in codecs)
    labels += [
        f"{name} {options['cname']}" if "cname" in options else name
        for name, options in codecs
        if name != "bytes"
    ]
    axes = steps = None
    understood = all(_is_understood(*codec) for codec in codecs)
    if names[:2] == ("transpose", "bytes") and sorted(codecs[0][1]["order"]) == list(range(len(shape))):
        axes = tuple(codecs.pop(0)[1]["order"])
    if codecs[0][0] == "bytes" and understood:
        dtype = dtype.newbyteorder(">" if codecs[0][1].get("endian") == "big" else "<")
        rest = tuple(name for name, _ in codecs[1:])
        steps = (
            rest if set(rest) <= {"blosc", "gzip", "zstd", "crc32c"} and decoders.is_supported(rest) else None
        )
    separator = keys[1].get("separator", "/" if keys[0] == "default" else ".")
    if separator not in ("/", "."):
        raise ValueError(f"{separator!r} is not a key separator")
    fill = _fill(metadata.get("fill_value"), dtype)
    recipe = Recipe(
        "c" if keys[0] == "default" else "",
        separator,
        file_shape,
        fill,
        steps,
        axes,
        sharding,
        kind == "bfloat16",
    )
    spec = _spec(shape, dtype, chunks, recipe, labels, names)
    return spec._replace(content="text") if _named(kind)[0] == "fixed_length_utf32" else spec


def unknown_extension(metadata: Json) -> str | None:
    """A member that a Zarr 3 reader does not know may change what the bytes mean, unless it says
    otherwise.
    """
    for name, value in metadata.items():
        if name not in _MEMBERS and not (isinstance(value, dict) and value.get("must_understand") is False):
            return f"its metadata has the extension {name!r}, which rlstats does not know. Rewrite it."
    return None


def _is_understood(name: str, options: Json) -> bool:
    """Whether the direct reader knows all that a codec's configuration says."""
    sound = options.get("endian") in (None, "little", "big") and options.get("index_location") in (
        None,
        "start",
        "end",
    )
    return sound and (name not in _CODEC_OPTIONS or options.keys() <= _CODEC_OPTIONS[name])


def _spec(
    shape: Shape,
    dtype: np.dtype[Any],
    chunks: Shape,
    recipe: Recipe,
    labels: list[str],
    names: tuple[str, ...],
) -> Spec:
    problem = oversized_chunk(chunks, dtype)
    if recipe.bfloat16:
        labels = [*labels, "bfloat16"]
        # The fill value is given in decimal, and stands for the nearest bfloat16.
        bits = int(np.frombuffer(recipe.fill, dtype).astype("f4").view("u4")[0])
        nearest = np.array((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000, "u4").view("f4")
        recipe = recipe._replace(fill=nearest.astype(dtype).tobytes())
        if recipe.steps is None:
            problem = "it is bfloat16 under an unusual codec. Rewrite it as float32."
    if any(name.removeprefix("numcodecs.") in _OBJECT_CODECS for name in names):
        dtype, problem = _OPAQUE, "it holds serialized Python objects, which are never loaded. Leave it out."
    storage = ", ".join([f"chunks {'x'.join(map(str, chunks))}", *labels])
    content: Content = "text" if "vlen-utf8" in names else "bytes" if "vlen-bytes" in names else "values"
    image_codec = any(map(_IMAGE_CODEC.search, names))
    return Spec(shape, dtype, chunks, storage, problem, None, image_codec, recipe, content, names)


def needs_image_codecs(spec: Spec) -> bool:
    return spec.image_codec or any("imagecodecs" in name for name in spec.codecs)


def missing_codec(error: Exception, spec: Spec) -> str:
    """Say which package to install, for an array that the library would not open."""
    package = next((p for name, p in _PACKAGES.items() if any(name in codec for codec in spec.codecs)), None)
    package = "imagecodecs" if needs_image_codecs(spec) else package
    remedy = f"Install it with: pip install {package}" if package else "Install its package, or a newer zarr."
    return f"zarr lacks a codec that it needs ({spec.storage}: {str(error)[:120]}). {remedy}"


def register_image_codecs() -> None:
    from importlib import import_module

    with contextlib.suppress(ImportError):
        import_module("imagecodecs.numcodecs").register_codecs(verbose=False)


def _named(entry: Any) -> tuple[str, Json]:
    return (entry, {}) if isinstance(entry, str) else (str(entry["name"]), entry.get("configuration") or {})


def _shapes(shape: Any, chunks: Any, least: int = 1) -> tuple[Shape, Shape]:
    if len(shape) != len(chunks) or not all(type(n) is int and 0 <= n < 2**62 for n in (*shape, *chunks)):
        raise ValueError("its shape or chunk shape is impossible")
    if any(side < least and n for side, n in zip(chunks, shape, strict=True)):
        raise ValueError("its chunks are empty")
    return tuple(shape), tuple(max(side, 1) for side in chunks)


def _fill(value: Any, dtype: np.dtype[Any]) -> bytes:
    if dtype.kind not in "biuf":
        return b""
    if isinstance(value, str) and value.startswith("0x"):
        value = np.frombuffer(bytes.fromhex(value[2:]).ljust(dtype.itemsize, b"\0"), dtype.newbyteorder(">"))[
            0
        ]
    return np.array(float(value) if isinstance(value, str) else value or 0, dtype).tobytes()
