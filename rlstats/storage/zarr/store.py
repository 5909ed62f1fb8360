"""Zarr 2 and 3 stores. Chunk files are read and decoded directly; unusual codecs go through zarr itself."""

from __future__ import annotations

import contextlib
import functools
import importlib
import itertools
import math
import operator
import re
import threading
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rlstats.aliases import Json, Shape
from rlstats.errors import RlstatsError
from rlstats.files.buffers import Cache, Scratch
from rlstats.files.location import MAX_DEPTH, Location
from rlstats.files.places import LFS_POINTER, parse_json, refuse_lfs_pointer
from rlstats.files.threads import stop_if_asked, thread_map
from rlstats.storage import decoders
from rlstats.storage.base import Array, Box, Run, Spec, Store, refuse_unwritten
from rlstats.storage.registry import ZARR_NODE_FILES
from rlstats.storage.zarr import metadata as parsing
from rlstats.storage.zarr.keys import METADATA_FILES, FolderKeys, Keys, ZipKeys, join, open_with_zarr
from rlstats.storage.zarr.metadata import files_of

MAX_METADATA_BYTES = 256 << 20
_INDEX_BYTES = 16 << 20
_WHOLE = range(MAX_METADATA_BYTES)
_NOT_STORED = 2**64 - 1
_CHUNK_KEY = re.compile(r"c?[0-9./]*")


class ZarrStore(Store):
    def __init__(self, location: Location) -> None:
        super().__init__(location)
        self._keys: Keys | None = None
        # A store without a group at its root shows its version one level down.
        has_root = any(self.keys.size(name) is not None for name in ZARR_NODE_FILES)
        tops = [""] if has_root else [name for name, is_folder in self.keys.entries("") if is_folder]
        is_v3 = any(self.keys.size(join(top, "zarr.json")) is not None for top in tops)
        self.format = "zarr3" if is_v3 else "zarr2"
        self._lock = threading.Lock()
        self._opened: dict[str, Any] = {}
        self._indices = Cache(_INDEX_BYTES)

    @property
    def keys(self) -> Keys:
        self._keys = keys = self._keys or (FolderKeys if self.location.is_folder() else ZipKeys)(
            self.location
        )
        return keys

    def close(self) -> None:
        self._keys, self._opened = None, {}

    def document(self, path: str, name: str) -> Json | None:
        """Return a node's metadata file. Consolidated copies are never consulted, since they go stale."""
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
            if problem := parsing.unknown_extension(metadata):
                raise RlstatsError(f"{self.location}: /{path}: {problem}")
            return None
        return metadata or None

    def members(self, group: str = "") -> list[str]:
        if self.array_metadata(group) is not None:
            return []
        names = sorted(name for name, is_folder in self.keys.entries(group) if is_folder)
        if self.is_remote:
            document = ".zarray" if self.format == "zarr2" else "zarr.json"
            self.keys.prefetch({join(group, f"{name}/{document}"): [_WHOLE] for name in names})
        return names

    def prefetch_listing(self, paths: Sequence[str]) -> None:
        thread_map(self.arrays, paths)

    def prefetch(self, runs: Sequence[Run]) -> None:
        wanted: dict[str, list[range]] = {}
        for array, start, stop in runs:
            spec, files = array.spec, files_of(array.spec)
            assert spec.chunks is not None
            tops = range(start - start % spec.chunks[0], stop, spec.chunks[0])
            across = (range(0, n, side) for n, side in zip(spec.shape[1:], spec.chunks[1:], strict=True))
            for origin in itertools.product(tops, *across):
                key = join(array.path, files.key(origin))
                with contextlib.suppress(*decoders.DECODING_ERRORS):  # The read will report it.
                    offset, size = self._locate(key, spec, origin)
                    wanted.setdefault(key, []).append(range(offset, offset + (size or 0)))
                self.location.raise_transfer_failure()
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
            is_v3 = self.format == "zarr3"
            spec = parsing.spec_from_v3(metadata) if is_v3 else self._describe_v2(path, metadata)
        except (ValueError, TypeError, LookupError, AttributeError, OverflowError) as error:
            problem = f"its metadata is damaged ({error!r}). Restore it from a good copy."
            return Spec((), np.dtype(object), storage="damaged", problem=problem)
        if spec.numeric and not spec.problem and files_of(spec).steps is None:
            try:
                self._open(Array(path, spec))
            except Exception as error:  # Each codec package fails in its own way.
                spec = spec._replace(problem=parsing.missing_codec(error, spec))
        if spec.chunks:
            count = math.prod(-(-n // side) for n, side in zip(spec.shape, files_of(spec).shape, strict=True))
            keys = self._chunk_keys(path)
            spec = refuse_unwritten(spec, count, lambda most: sum(1 for _ in itertools.islice(keys, most)))
        listed = self._consolidated
        if listed is not None and listed.get(path) != list(spec.shape):
            spec = spec._replace(caution="the store's consolidated metadata is stale, and was ignored")
        return spec

    def _chunk_keys(self, path: str) -> Iterator[str]:
        """Yield the names, below an array, of the files that could be its chunks."""
        return filter(_CHUNK_KEY.fullmatch, (key[len(path) :].lstrip("/") for key in self.keys.below(path)))

    def _describe_v2(self, path: str, metadata: Json) -> Spec:
        """Old nested stores do not declare their separator, and zarr then reads only the fill value."""
        declared = metadata.get("dimension_separator")
        first = next((entry for entry in self.keys.entries(path) if entry[0][0].isdigit()), None)
        found = None if first is None or len(metadata["shape"]) < 2 else "/" if first[1] else "."
        spec = parsing.spec_from_v2(metadata, found or ("/" if declared == "/" else "."))
        if found in (None, declared or "."):
            return spec
        remedy = f'Set "dimension_separator": "{found}" in its .zarray'
        if files_of(spec).steps is None:
            return spec._replace(
                problem=f"its chunk keys are not those that its metadata declares. {remedy}."
            )
        return spec._replace(caution=f"its chunk keys are legacy ones, which zarr 3 reads as empty. {remedy}")

    @functools.cached_property
    def _consolidated(self) -> dict[str, Any] | None:
        """The shape of each array according to the consolidated metadata, if there is any."""
        try:
            if self.format == "zarr2":
                entries = (self.document("", ".zmetadata") or {})["metadata"].items()
                return {
                    key.rpartition("/")[0]: own["shape"] for key, own in entries if key.endswith(".zarray")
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
        names = {key: key.rpartition("/")[2] for key in self.keys.below("")}
        keys = [key for key, name in names.items() if name in METADATA_FILES or _CHUNK_KEY.fullmatch(name)]
        return [self.location.child(key) for key in sorted(keys)]

    def read_whole(self, array: Array) -> NDArray[Any]:
        return super().read_whole(array) if self._readable(array).numeric else self._library_read(array, ())

    def absent_chunks(self, array: Array) -> int:
        spec, files, stored = array.spec, files_of(array.spec), 0
        grid, per_file = spec.grid, files.sharding.grid if files.sharding else (1,) * len(spec.shape)
        names = set(self._chunk_keys(array.path))
        # As a rule all are there, and spelling their names is far quicker than parsing them.
        if not files.sharding and len(names) >= math.prod(grid) and names.issuperset(files.all_keys(grid)):
            return 0
        for name in sorted(names):
            index = [int(number) for number in re.findall("[0-9]+", name)]
            if len(index) != len(grid) or files.key([*map(operator.mul, index, files.shape)]) != name:
                continue
            # The chunks of this file that lie within the array, along each axis.
            inside = [
                max(0, min(n, total - i * n)) for i, n, total in zip(index, per_file, grid, strict=True)
            ]
            if not (files.sharding and all(inside)):
                stored += math.prod(inside)
                continue
            key = join(array.path, name)
            try:
                offsets = self._shard_index(key, files.sharding)[..., 0][tuple(map(slice, inside))]
            except decoders.DECODING_ERRORS as error:
                raise self.damaged(array, (), f"{key}: {error}") from error
            stored += int(np.count_nonzero(offsets != _NOT_STORED))
        return math.prod(grid) - stored

    def _lacks_chunk(self, array: Array, origin: Shape) -> bool:
        key = join(array.path, files_of(array.spec).key(origin))
        try:
            return self._locate(key, array.spec, origin)[1] is None
        except decoders.DECODING_ERRORS:
            return False  # It is there, and damaged.

    def read_box(self, array: Array, box: Box, scratch: Scratch) -> NDArray[Any]:
        stop_if_asked()
        spec, files, origin = array.spec, files_of(array.spec), [side.start for side in box]
        shape, key = tuple([side.stop - side.start for side in box]), join(array.path, files.key(origin))
        try:
            start, size = self._locate(key, spec, origin)
            if size is None:
                return np.broadcast_to(np.frombuffer(files.fill, spec.dtype).reshape(()), shape)
            if files.steps is not None:
                chunk = self._decode(key, start, size, spec, scratch)
                return chunk if chunk.shape == shape else chunk[tuple(map(slice, shape))]
        except decoders.DECODING_ERRORS as error:
            head = b""
            with contextlib.suppress(*decoders.DECODING_ERRORS, KeyError):
                head = self.keys.read(key, 0, len(LFS_POINTER), scratch).tobytes()
            refuse_lfs_pointer(head, f"{self.location}: {key}")
            raise self.damaged(array, box, f"{key}: {error}") from error
        return self._library_read(array, box)

    def _decode(self, key: str, start: int, size: int, spec: Spec, scratch: Scratch) -> NDArray[Any]:
        """Return a whole chunk, given where it lies in its file."""
        files, chunks = files_of(spec), spec.chunks or ()
        due = math.prod(chunks) * (2 if files.bfloat16 else spec.dtype.itemsize)
        if size > 2 * due + 4096:
            raise ValueError(f"a chunk of {due:,} bytes is stored as {size:,}")
        data = decoders.decode(self.keys.read(key, start, size, scratch), files.steps or (), due, 1, scratch)
        if files.bfloat16:
            order = spec.dtype.str[0]
            data = (data.view(f"{order}u2").astype("u4") << 16).astype(f"{order}u4").view(np.uint8)
        if files.axes is None:
            return np.ndarray(chunks, spec.dtype, data)
        stored: NDArray[Any] = np.ndarray([chunks[axis] for axis in files.axes], spec.dtype, data)
        return stored.transpose(np.argsort(files.axes))

    def _locate(self, key: str, spec: Spec, origin: Sequence[int]) -> tuple[int, int | None]:
        """Return the offset and size of a chunk in its file. The size is None if it is not stored."""
        sharding = files_of(spec).sharding
        if not (sharding and self._indices.get((key,)) is not None):
            size = self.keys.size(key)
            if size == 0:
                raise ValueError("the file is empty")
            if size is None or not sharding:
                return 0, size
        place = [at // side % n for at, side, n in zip(origin, spec.chunks or (), sharding.grid, strict=True)]
        start, size = self._shard_index(key, sharding)[tuple(place)].tolist()
        return start, None if start == size == _NOT_STORED else size

    def _shard_index(self, key: str, sharding: parsing.Sharding) -> NDArray[np.uint64]:
        """Return the offset and size of each chunk of a shard, with shape (*grid, 2)."""
        index: NDArray[np.uint64] | None = self._indices.get((key,))
        if index is None:
            due, size, scratch = 16 * math.prod(sharding.grid), self.keys.size(key) or 0, Scratch()
            stored = due + 4 * sharding.index_checksum
            if size < stored:
                raise ValueError("the shard is empty or truncated")
            data = self.keys.read(key, 0 if sharding.index_first else size - stored, stored, scratch)
            data = decoders.decode(data, ["crc32c"] * sharding.index_checksum, due, 8, scratch)
            index = data.copy().view("<u8").reshape(*sharding.grid, 2)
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
                if parsing.needs_image_codecs(array.spec):
                    with contextlib.suppress(ImportError):
                        importlib.import_module("imagecodecs.numcodecs").register_codecs(verbose=False)
                self._opened[array.path] = open_with_zarr(self.keys, array.path, int(self.format[-1]))
            return self._opened[array.path]
