"""The metadata of a new Zarr array, and the encoding of its chunks by that metadata."""

from __future__ import annotations

import functools
import json
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rlstats.aliases import Json, Shape
from rlstats.errors import UsageError
from rlstats.storage.base import Spec
from rlstats.storage.writing.base import Compression
from rlstats.storage.writing.deflating import deflated
from rlstats.storage.zarr.metadata import Recipe, spec_from_v2, spec_from_v3

_CHECKSUMS = {"adler32", "crc32", "crc32c", "fletcher32", "jenkins_lookup3"}
# Any other codec may round, or be tied to the dtype and range that the values had before.
_LOSSLESS = {"blosc", "bz2", "gzip", "lz4", "lzma", "shuffle", "zlib", "zstd", *_CHECKSUMS}
_LITTLE_ENDIAN = {"name": "bytes", "configuration": {"endian": "little"}}
_BLOSC_SHUFFLES = {"noshuffle": 0, "shuffle": 1, "bitshuffle": 2}
DEFAULTS = {2: Compression("lz4"), 3: Compression("zstd")}


def new_metadata(version: int, shape: Shape, chunks: Shape, dtype: np.dtype[Any], how: Compression) -> Json:
    if version == 2:
        metadata: Json = {
            "zarr_format": 2,
            "shape": shape,
            "chunks": chunks,
            "dtype": dtype.str,
            "order": "C",
        }
        return metadata | {"fill_value": _zero(dtype), "filters": None, "compressor": _compressor_v2(how)}
    return {
        "zarr_format": 3,
        "node_type": "array",
        "shape": shape,
        "data_type": dtype.name,
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": chunks}},
        "chunk_key_encoding": {"name": "default", "configuration": {"separator": "/"}},
        "fill_value": _zero(dtype),
        "codecs": [_LITTLE_ENDIAN, *_compressors_v3(how, dtype)],
    }


def changed_metadata(
    old: Json, spec: Spec, dtype: np.dtype[Any], how: Compression | None
) -> tuple[Json, list[str]]:
    """The old metadata for other values, and the names of the codecs that could not be trusted with them."""
    assert isinstance(spec.decoding, Recipe)
    new, dropped = {**old}, list[str]()
    retyped = spec.dtype.newbyteorder("=") != dtype or spec.decoding.bfloat16
    if retyped:
        new["fill_value"] = _zero(dtype)
    if old["zarr_format"] == 3:
        new |= {"data_type": dtype.name, "codecs": _changed_codecs(old["codecs"], dtype, how, dropped)}
        return new, dropped
    filters = [] if how else old.get("filters") or []
    dropped += [codec["id"] for codec in filters if codec["id"] not in _LOSSLESS]
    new["filters"] = [_resized(codec, dtype) for codec in filters if codec["id"] in _LOSSLESS] or None
    if not how and old["compressor"] and old["compressor"]["id"] not in _LOSSLESS:
        dropped.append(old["compressor"]["id"])
        how = DEFAULTS[2]
    if how:
        new["compressor"] = _compressor_v2(how)
    if retyped:
        new["dtype"] = dtype.str
    if spec.decoding.separator != old.get("dimension_separator", "."):
        new["dimension_separator"] = spec.decoding.separator
    return new, dropped


def _changed_codecs(
    codecs: list[Any], dtype: np.dtype[Any], how: Compression | None, dropped: list[str]
) -> Any:
    kept: list[Json] = []
    for name, options in map(_named, codecs):
        if name == "sharding_indexed":
            inner = [codec for codec in options["codecs"] if _named(codec)[0] != name]
            index = [_LITTLE_ENDIAN, {"name": "crc32c"}]
            options = options | {"codecs": _changed_codecs(inner, dtype, how, dropped), "index_codecs": index}
            return [{"name": name, "configuration": options}]
        if name == "bytes":
            options = {"endian": "little"} | options
        elif name == "transpose":
            if kept:
                continue
        elif how:
            continue
        elif name.removeprefix("numcodecs.") not in _LOSSLESS:
            dropped.append(name)
            continue
        kept.append(
            {"name": name} | ({"configuration": _resized(options, dtype)} if options or "." in name else {})
        )
    if not any(codec["name"] == "bytes" for codec in kept):
        return [_LITTLE_ENDIAN, *_compressors_v3(how or DEFAULTS[3], dtype)]
    return kept + (_compressors_v3(how, dtype) if how else [])


def _named(codec: Any) -> tuple[str, Json]:
    return (codec, {}) if isinstance(codec, str) else (codec["name"], codec.get("configuration") or {})


def _resized(options: Json, dtype: np.dtype[Any]) -> Json:
    """A shuffle by whole elements of the old dtype might not divide a chunk of the new one."""
    return options | {key: dtype.itemsize for key in ("typesize", "elementsize") if key in options}


def _zero(dtype: np.dtype[Any]) -> Any:
    return np.zeros((), dtype).item()


def _compressor_v2(how: Compression) -> Json | None:
    if how.name == "lzf":
        raise UsageError("Zarr has no lzf. Choose another --compression, such as lz4.")
    if how.name == "lz4":
        return {"id": "blosc", "cname": "lz4", "clevel": how.level or 5, "shuffle": 1, "blocksize": 0}
    return (
        None
        if how.name == "none"
        else {"id": how.name, "level": how.level or {"gzip": 4, "zstd": 3}[how.name]}
    )


def _compressors_v3(how: Compression, dtype: np.dtype[Any]) -> list[Json]:
    options = _compressor_v2(how)
    if options is None:
        return []
    name = options.pop("id")
    extra: dict[str, Json] = {
        "blosc": {"shuffle": "shuffle", "typesize": dtype.itemsize},
        "zstd": {"checksum": False},
    }
    return [{"name": name, "configuration": options | extra.get(name, {})}]


class Encoding(NamedTuple):
    """What it takes to write the files of an array."""

    dtype: np.dtype[Any]
    chunks: Shape
    recipe: Recipe
    codecs: str
    """The JSON of numcodecs' configurations."""

    @classmethod
    def of(cls, metadata: Json) -> Encoding:
        if metadata["zarr_format"] == 2:
            spec = spec_from_v2(metadata, metadata.get("dimension_separator") or ".")
            codecs = [codec for codec in (*(metadata["filters"] or ()), metadata["compressor"]) if codec]
        else:
            spec, listed = spec_from_v3(metadata), metadata["codecs"]
            if listed[0]["name"] == "sharding_indexed":
                listed = listed[0]["configuration"]["codecs"]
            codecs = [_as_numcodecs(*_named(c)) for c in listed if c["name"] not in ("transpose", "bytes")]
        assert spec.chunks and isinstance(spec.decoding, Recipe)
        return cls(spec.dtype, spec.chunks, spec.decoding, json.dumps(codecs))

    def encode(self, chunk: NDArray[Any]) -> Any:
        data = chunk if self.recipe.axes is None else np.ascontiguousarray(chunk.transpose(self.recipe.axes))
        data = data.reshape(-1)
        for step in steps(self.codecs):
            data = step(data)
        return data

    def as_version_2(self, metadata: Json) -> Json | None:
        """A .zarray for the same files, if Zarr 2 can describe them."""
        recipe, codecs = self.recipe, json.loads(self.codecs)
        forward = tuple(range(len(self.chunks)))
        if recipe.prefix or recipe.sharding or recipe.axes not in (None, forward, forward[::-1]):
            return None
        # Older releases of numcodecs do not know zstd's checksum, and a reader need not be told of it.
        codecs = [{key: value for key, value in codec.items() if key != "checksum"} for codec in codecs]
        return new_metadata(2, metadata["shape"], self.chunks, self.dtype, Compression("none")) | {
            "order": "C" if recipe.axes in (None, forward) else "F",
            "dimension_separator": recipe.separator,
            "fill_value": metadata["fill_value"],
            "filters": codecs[:-1] or None,
            "compressor": codecs[-1] if codecs else None,
        }


def _as_numcodecs(name: str, options: Json) -> Json:
    if name == "blosc":
        options = {key: value for key, value in options.items() if key != "typesize"}
        options["shuffle"] = _BLOSC_SHUFFLES[options.get("shuffle", "noshuffle")]
    return options | {"id": name.removeprefix("numcodecs.")}


@functools.lru_cache(maxsize=64)
def steps(codecs: str) -> list[Callable[[Any], Any]]:
    return [_step(options) for options in json.loads(codecs)]


def _step(options: Json) -> Callable[[Any], Any]:
    if options["id"] in ("gzip", "zlib"):
        level = options.get("level", 1)
        return functools.partial(deflated, options["id"], level=level if level >= 0 else 6)
    import numcodecs

    encode: Callable[[Any], Any] = numcodecs.get_codec(options).encode
    return encode
