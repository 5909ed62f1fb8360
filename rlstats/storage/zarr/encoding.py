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
from rlstats.storage.writer import Compression, deflated, padded
from rlstats.storage.zarr.metadata import ChunkFiles, files_of, named, spec_from_v2, spec_from_v3

_CHECKSUMS = {"adler32", "crc32", "crc32c", "fletcher32", "jenkins_lookup3"}
# Any other codec may round, or be tied to the dtype and range that the values had before.
_LOSSLESS = {"blosc", "bz2", "gzip", "lz4", "lzma", "shuffle", "zlib", "zstd", *_CHECKSUMS}
_LITTLE_ENDIAN = {"name": "bytes", "configuration": {"endian": "little"}}
_BLOSC_SHUFFLES = {"noshuffle": 0, "shuffle": 1, "bitshuffle": 2}
DEFAULTS = {2: Compression("lz4"), 3: Compression("zstd")}


def new_metadata(version: int, shape: Shape, chunks: Shape, dtype: np.dtype[Any], how: Compression) -> Json:
    """Return the metadata of an array that has no model in this version of Zarr."""
    if version == 2:
        metadata = {"zarr_format": 2, "shape": shape, "chunks": chunks, "dtype": dtype.str, "order": "C"}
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
    """Return the old metadata adapted to new values, and the codecs left out since they may round."""
    new, dropped, files = {**old}, list[str](), files_of(spec)
    retyped = spec.dtype.newbyteorder("=") != dtype or files.bfloat16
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
    if files.separator != old.get("dimension_separator", "."):
        new["dimension_separator"] = files.separator
    return new, dropped


def _changed_codecs(
    codecs: list[Any], dtype: np.dtype[Any], how: Compression | None, dropped: list[str]
) -> Any:
    """Return the Zarr 3 codecs for new values, and add the names of the lossy ones to `dropped`."""
    kept: list[Json] = []
    for name, options in map(named, codecs):
        if name == "sharding_indexed":
            inner = [codec for codec in options["codecs"] if named(codec)[0] != name]
            index = [_LITTLE_ENDIAN, {"name": "crc32c"}]
            options = options | {"codecs": _changed_codecs(inner, dtype, how, dropped), "index_codecs": index}
            return [{"name": name, "configuration": options}]
        if name == "bytes":
            options = {"endian": "little"} | options
        elif name == "transpose":
            if kept:  # The encoder applies only one.
                continue
        elif how:
            continue
        elif name.removeprefix("numcodecs.") not in _LOSSLESS:
            dropped.append(name)
            continue
        configuration = {"configuration": _resized(options, dtype)} if options or "." in name else {}
        kept.append({"name": name} | configuration)
    if not any(codec["name"] == "bytes" for codec in kept):
        return [_LITTLE_ENDIAN, *_compressors_v3(how or DEFAULTS[3], dtype)]
    return kept + (_compressors_v3(how, dtype) if how else [])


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
    if how.name == "none":
        return None
    return {"id": how.name, "level": how.level or {"gzip": 4, "zstd": 3}[how.name]}


def _compressors_v3(how: Compression, dtype: np.dtype[Any]) -> list[Json]:
    options = _compressor_v2(how)
    if options is None:
        return []
    name = options.pop("id")
    extra: Json = {"blosc": {"shuffle": "shuffle", "typesize": dtype.itemsize}, "zstd": {"checksum": False}}
    return [{"name": name, "configuration": options | extra.get(name, {})}]


class Encoding(NamedTuple):
    """What it takes to write the files of an array."""

    dtype: np.dtype[Any]
    chunks: Shape
    files: ChunkFiles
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
            codecs = [_as_numcodecs(*named(c)) for c in listed if c["name"] not in ("transpose", "bytes")]
        assert spec.chunks
        return cls(spec.dtype, spec.chunks, files_of(spec), json.dumps(codecs))

    def encode(self, values: NDArray[Any]) -> Any:
        """Return the bytes to store for a chunk, given the part of it that lies within the array."""
        chunk = padded(values, self.chunks, self.dtype)
        data = chunk if self.files.axes is None else np.ascontiguousarray(chunk.transpose(self.files.axes))
        data = data.reshape(-1)
        for step in encoders(self.codecs):
            data = step(data)
        return data

    def as_version_2(self, metadata: Json) -> Json | None:
        """Return a .zarray for the same files, if Zarr 2 can describe them."""
        files, codecs = self.files, json.loads(self.codecs)
        forward = tuple(range(len(self.chunks)))
        if files.prefix or files.sharding or files.axes not in (None, forward, forward[::-1]):
            return None
        # Older releases of numcodecs do not know zstd's checksum, and a reader need not be told of it.
        codecs = [{key: value for key, value in codec.items() if key != "checksum"} for codec in codecs]
        return new_metadata(2, metadata["shape"], self.chunks, self.dtype, Compression("none")) | {
            "order": "C" if files.axes in (None, forward) else "F",
            "dimension_separator": files.separator,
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
def encoders(codecs: str) -> list[Callable[[Any], Any]]:
    """Return a function for each codec in the JSON of numcodecs' configurations."""
    return [_encoder(options) for options in json.loads(codecs)]


def _encoder(options: Json) -> Callable[[Any], Any]:
    if options["id"] in ("gzip", "zlib"):
        level = options.get("level", 1)
        return functools.partial(deflated, options["id"], level=level if level >= 0 else 6)
    import numcodecs

    encode: Callable[[Any], Any] = numcodecs.get_codec(options).encode
    return encode
