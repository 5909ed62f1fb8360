"""Zarr 2 and 3 stores. Chunk files are read and decoded directly; unusual codecs go through zarr itself."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import re
import threading
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rlstats.aliases import Bytes, Json, Shape
from rlstats.errors import RlstatsError
from rlstats.files.cache import Cache
from rlstats.files.documents import LFS_POINTER, parse_json, refuse_lfs_pointer
from rlstats.files.location import MAX_DEPTH, Location
from rlstats.files.scratch import Scratch
from rlstats.files.stopping import stop_if_asked
from rlstats.files.waiting import side_by_side
from rlstats.storage import decoders
from rlstats.storage.base import Array, Box, Run, Spec, Store
from rlstats.storage.hollow import refuse_hollow
from rlstats.storage.signatures import ZARR_NODE_FILES
from rlstats.storage.zarr.keys import METADATA_FILES, FolderKeys, Keys, ZipKeys, join
from rlstats.storage.zarr.metadata import (
    Recipe,
    missing_codec,
    needs_image_codecs,
    register_image_codecs,
    spec_from_v2,
    spec_from_v3,
    unknown_extension,
)

MAX_METADATA_BYTES = 256 << 20
_INDEX_BYTES = 16 << 20
_WHOLE = range(MAX_METADATA_BYTES)
_NOT_STORED = 2**64 - 1
_CHUNK_KEY = re.compile(r"c?[0-9./]*")


class ZarrStore(Store):
    def __init__(self, location: Location) -> None:
        super().__init__(location)
        self.keys: Keys = FolderKeys(location) if location.is_folder() else ZipKeys(location)
        tops = ["", *(name for name, is_folder in self.keys.entries("") if is_folder)]
        is_v3 = any(
            self.keys.size(join(top, "zarr.json")) is not None
            for top in tops[: 1 if self._is_node("") else None]
        )
        self.format = "zarr3" if is_v3 else "zarr2"
        self._lock = threading.Lock()
        self._opened: dict[str, Any] = {}
        self._indices = Cache(_INDEX_BYTES)

    def _is_node(self, path: str) -> bool:
        return any(self.keys.size(join(path, name)) is not None for name in ZARR_NODE_FILES)

    def document(self, path: str, name: str) -> Json | None:
        """A node's metadata file. Consolidated copies are never consulted, since they go stale."""
        key = join(path, name)
        try:
            size = self.keys.size(key)
            if size is None:
                return None
            if size > MAX_METADATA_BYTES:
                raise ValueError("it is larger than 256 MiB")
            content = self.keys.read(key, 0, size, Scratch()).tobytes()
            return {**parse_json(content, f"{self.location}: {key}")}
        except RlstatsError:
            raise
        except (*decoders.DECODING_ERRORS, TypeError) as error:
            raise RlstatsError(f"{self.location}: {key} is unreadable ({error}). Restore it.") from error

    def array_metadata(self, path: str) -> Json | None:
        if self.format == "zarr2":
            return self.document(path, ".zarray")
        metadata = self.document(path, "zarr.json")
        if metadata and metadata.get("node_type") != "array":
            if problem := unknown_extension(metadata):
                raise RlstatsError(f"{self.location}: /{path}: {problem}")
            return None
        return metadata or None

    def members(self, group: str = "") -> list[str]:
        if self.array_metadata(group) is not None:
            return []
        names = sorted(name for name, is_folder in self.keys.entries(group) if is_folder)
        if self.is_distant:
            document = ".zarray" if self.format == "zarr2" else "zarr.json"
            self.keys.prefetch({join(group, f"{name}/{document}"): [_WHOLE] for name in names})
        return names

    def scout(self, paths: Sequence[str]) -> None:
        side_by_side(self.arrays, paths)

    def prefetch(self, runs: Sequence[Run]) -> None:
        wanted: dict[str, list[range]] = {}
        for array, start, stop in runs:
            spec, recipe = array.spec, _recipe(array.spec)
            assert spec.chunks is not None
            tops = range(start - start % spec.chunks[0], stop, spec.chunks[0])
            across = (range(0, n, side) for n, side in zip(spec.shape[1:], spec.chunks[1:], strict=True))
            for origin in itertools.product(tops, *across):
                index = tuple([at // n for at, n in zip(origin, recipe.file_shape, strict=True)])
                key, box = join(array.path, recipe.key(index)), tuple([slice(at, at + 1) for at in origin])
                with contextlib.suppress(*decoders.DECODING_ERRORS):  # The read will tell.
                    offset, size = self._locate(key, spec, box, Scratch())
                    wanted.setdefault(key, []).append(range(offset, offset + (size or 0)))
                self.location.raise_failure()
        self.keys.prefetch(wanted)

    def arrays(self, path: str = "") -> list[Array]:
        metadata = self.array_metadata(path)
        if metadata is not None:
            return [Array(path, self._describe(path, metadata))]
        if path.count("/") >= MAX_DEPTH:
            raise RlstatsError(
                f"{self.location}: {path[:80]}: groups nest deeper than {MAX_DEPTH}. Flatten the store."
            )
        return [array for name in self.members(path) for array in self.arrays(join(path, name))]

    def _describe(self, path: str, metadata: Json) -> Spec:
        try:
            spec = spec_from_v3(metadata) if self.format == "zarr3" else self._describe_v2(path, metadata)
        except (ValueError, TypeError, LookupError, AttributeError, OverflowError) as error:
            problem = f"its metadata is damaged ({error!r}). Restore it from a good copy."
            return Spec((), np.dtype(object), storage="damaged", problem=problem)
        if spec.numeric and not spec.problem and _recipe(spec).steps is None:
            try:
                self._open(Array(path, spec))
            except Exception as error:  # Each codec package fails in its own way.
                spec = spec._replace(problem=missing_codec(error, spec))
        if spec.chunks:
            files = math.prod(
                -(-n // side) for n, side in zip(spec.shape, _recipe(spec).file_shape, strict=True)
            )
            keys = (
                key for key in self.keys.below(path) if _CHUNK_KEY.fullmatch(key[len(path) :].lstrip("/"))
            )
            spec = refuse_hollow(spec, files, lambda most: sum(1 for _ in itertools.islice(keys, most)))
        listed = self._consolidated
        if listed is not None and listed.get(path) != list(spec.shape):
            spec = spec._replace(caution="the store's consolidated metadata is stale, and was ignored")
        return spec

    def _describe_v2(self, path: str, metadata: Json) -> Spec:
        """Old nested stores do not declare their separator, and zarr then reads only the fill value."""
        declared = metadata.get("dimension_separator")
        first = next((entry for entry in self.keys.entries(path) if entry[0][0].isdigit()), None)
        found = None if first is None or len(metadata["shape"]) < 2 else "/" if first[1] else "."
        spec = spec_from_v2(metadata, found or "/" if declared == "/" else found or ".")
        if found in (None, declared or "."):
            return spec
        remedy = f'Set "dimension_separator": "{found}" in its .zarray'
        if _recipe(spec).steps is None:
            return spec._replace(
                problem=f"its chunk keys are not those that its metadata declares. {remedy}."
            )
        return spec._replace(
            caution=f"its chunk keys are legacy ones, which zarr 3 would read as empty. {remedy}"
        )

    @functools.cached_property
    def _consolidated(self) -> dict[str, Any] | None:
        """The shape of each array according to the consolidated metadata, if there is any."""
        try:
            if self.format == "zarr2":
                entries = (self.document("", ".zmetadata") or {})["metadata"].items()
                return {
                    k.removesuffix(".zarray").rstrip("/"): v["shape"]
                    for k, v in entries
                    if k.endswith(".zarray")
                }
            entries = (self.document("", "zarr.json") or {})["consolidated_metadata"]["metadata"].items()
            return {key: value.get("shape") for key, value in entries}
        except (RlstatsError, LookupError, TypeError, AttributeError):
            return None

    def attributes(self, path: str = "") -> dict[str, Any]:
        if self.format == "zarr2":
            return self.document(path, ".zattrs") or {}
        return {**((self.document(path, "zarr.json") or {}).get("attributes") or {})}

    def files(self) -> list[Location]:
        if isinstance(self.keys, ZipKeys):
            return super().files()
        keys = [k for k in self.keys.below("") if _is_store_file(k.rpartition("/")[2])]
        return [self.location.child(key) for key in sorted(keys)]

    def read_whole(self, array: Array) -> NDArray[Any]:
        spec = self._readable(array)
        if spec.numeric:
            return super().read_whole(array) if spec.shape else self.read_box(array, (), Scratch()).copy()
        return self._library_read(array, ())

    def absent_chunks(self, array: Array) -> int:
        spec, recipe = array.spec, _recipe(array.spec)
        assert spec.chunks is not None
        stored, grid = 0, spec.grid
        per_file = [outer // inner for outer, inner in zip(recipe.file_shape, spec.chunks, strict=True)]
        for key in self.keys.below(array.path):
            name = key[len(array.path) :].lstrip("/")
            index = (
                [int(number) for number in re.findall("[0-9]+", name)] if _CHUNK_KEY.fullmatch(name) else []
            )
            if len(index) == len(grid) and recipe.key(tuple(index)) == name:
                inside = [
                    max(0, min(n, total - i * n)) for i, n, total in zip(index, per_file, grid, strict=True)
                ]
                if recipe.sharding and all(inside):
                    try:
                        offsets = self._shard_index(key, spec, Scratch())[..., 0][tuple(map(slice, inside))]
                    except decoders.DECODING_ERRORS as error:
                        raise self.damaged(array, (), f"{key}: {error}") from error
                    stored += int(np.count_nonzero(offsets != _NOT_STORED))
                else:
                    stored += math.prod(inside)
        return math.prod(grid) - stored

    def _lacks_chunk(self, array: Array, origin: Shape) -> bool:
        recipe, box = _recipe(array.spec), tuple(slice(at, at + 1) for at in origin)
        key = recipe.key(tuple(at // n for at, n in zip(origin, recipe.file_shape, strict=True)))
        try:
            return self._locate(join(array.path, key), array.spec, box, Scratch())[1] is None
        except decoders.DECODING_ERRORS:
            return False  # It is there, and damaged.

    def read_box(self, array: Array, box: Box, scratch: Scratch) -> NDArray[Any]:
        stop_if_asked()
        spec, recipe = array.spec, _recipe(array.spec)
        assert spec.chunks is not None
        shape = tuple([side.stop - side.start for side in box])
        key = join(
            array.path, recipe.key(tuple([s.start // n for s, n in zip(box, recipe.file_shape, strict=True)]))
        )
        due = math.prod(spec.chunks) * (2 if recipe.bfloat16 else spec.dtype.itemsize)
        try:
            start, size = self._locate(key, spec, box, scratch)
            if size is None:
                return np.broadcast_to(np.frombuffer(recipe.fill, spec.dtype).reshape(()), shape)
            if recipe.steps is not None:
                if size > 2 * due + 4096:
                    raise ValueError(f"a chunk of {due:,} bytes is stored as {size:,}")
                data = decoders.decode(
                    self.keys.read(key, start, size, scratch), recipe.steps, due, 1, scratch
                )
                if recipe.bfloat16:
                    order = spec.dtype.str[0]
                    data = (data.view(f"{order}u2").astype("u4") << 16).astype(f"{order}u4").view(np.uint8)
                chunk = _arrange(data, spec, recipe.axes)
                return chunk if chunk.shape == shape else chunk[tuple(map(slice, shape))]
        except decoders.DECODING_ERRORS as error:
            refuse_lfs_pointer(self._head(key), f"{self.location}: {key}")
            raise self.damaged(array, box, f"{key}: {error}") from error
        return self._library_read(array, box)

    def _head(self, key: str) -> bytes:
        try:
            return self.keys.read(key, 0, len(LFS_POINTER), Scratch()).tobytes()
        except (*decoders.DECODING_ERRORS, KeyError):
            return b""

    def _locate(self, key: str, spec: Spec, box: Box, scratch: Scratch) -> tuple[int, int | None]:
        """The offset and size of a chunk in its file. The size is None for a chunk that is not stored."""
        sharding = _recipe(spec).sharding
        if not (sharding and self._indices.get((key,)) is not None):
            size = self.keys.size(key)
            if size == 0:
                raise ValueError("the file is empty")
            if size is None or not sharding:
                return 0, size
        assert spec.chunks
        inner = zip(box, sharding.shape, spec.chunks, strict=True)
        start, size = self._shard_index(key, spec, scratch)[
            tuple([s.start % n // c for s, n, c in inner])
        ].tolist()
        return start, None if start == size == _NOT_STORED else size

    def _shard_index(self, key: str, spec: Spec, scratch: Scratch) -> NDArray[np.uint64]:
        index: NDArray[np.uint64] | None = self._indices.get((key,))
        sharding = _recipe(spec).sharding
        assert spec.chunks and sharding
        if index is None:
            grid = [outer // inner for outer, inner in zip(sharding.shape, spec.chunks, strict=True)]
            due, size = 16 * math.prod(grid), self.keys.size(key) or 0
            stored = due + 4 * sharding.index_checksum
            if size < stored:
                raise ValueError("the shard is empty or truncated")
            data = self.keys.read(key, 0 if sharding.index_first else size - stored, stored, scratch)
            data = decoders.decode(data, ["crc32c"] * sharding.index_checksum, due, 8, scratch)
            index = data.copy().view("<u8").reshape(*grid, 2)
            present = index[(index != _NOT_STORED).any(axis=-1)]
            if np.any(present > size) or np.any(present.sum(axis=-1) > size):
                raise ValueError("the shard's index points outside it")
            self._indices.put((key,), index, index.nbytes)
        return index

    def _library_read(self, array: Array, box: Box) -> NDArray[Any]:
        try:
            return np.asarray(self._open(array)[box or ...])
        except Exception as error:  # Each codec package fails in its own way.
            raise self.damaged(array, box, error) from error

    def _open(self, array: Array) -> Any:
        with self._lock, warnings.catch_warnings(action="ignore"):
            if array.path not in self._opened:
                from rlstats.storage.zarr.library import open_array

                if needs_image_codecs(array.spec):
                    register_image_codecs()
                self._opened[array.path] = open_array(self.keys, array.path, int(self.format[-1]))
            return self._opened[array.path]


def _recipe(spec: Spec) -> Recipe:
    assert isinstance(spec.decoding, Recipe)
    return spec.decoding


def _arrange(data: Bytes, spec: Spec, axes: Shape | None) -> NDArray[Any]:
    assert spec.chunks is not None
    if axes is None:
        return np.ndarray(spec.chunks, spec.dtype, data)
    return np.ndarray([spec.chunks[axis] for axis in axes], spec.dtype, data).transpose(np.argsort(axes))


def _is_store_file(name: str) -> bool:
    return name in METADATA_FILES or bool(_CHUNK_KEY.fullmatch(name))
