"""RLDS datasets, as TensorFlow Datasets writes them to TFRecord files.

They are presented as the tree episode_N/FIELD, numbered through the splits in order. Listing an episode reads
and verifies its whole record, pictures included. Each array remembers where its feature lies, so that reading
it takes only those bytes.
"""

from __future__ import annotations

import bisect
import functools
import itertools
import json
import re
import struct
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rlstats.aliases import Bytes, Json, Shape
from rlstats.errors import RlstatsError, import_extra, some
from rlstats.files.buffers import DECODED_CACHE, Scratch, borrow
from rlstats.files.location import Location
from rlstats.files.places import LFS_POINTER, metadata_json, refuse_lfs_pointer
from rlstats.storage.base import Array, Box, Run, Spec, Store, is_within, names_in
from rlstats.storage.registry import tfds_versions
from rlstats.storage.tf_features import STEPS, Leaf, decode, dtype_of, features_in, leaves_of, shape_of

_USUAL_TEMPLATE = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}"


class TfdsShard(NamedTuple):
    location: Location
    episodes: int
    episode_bytes: int
    """The average size of an episode."""


def read_folder(root: Location) -> tuple[dict[str, list[TfdsShard]], list[Leaf]]:
    """Return the shards of each split, and the arrays that each episode has."""
    names = {entry.name for entry in root.entries()}
    if "dataset_info.json" not in names and (versions := tfds_versions(root, names)):
        raise RlstatsError(f"{root} holds the versions {some(versions)} of one dataset. Name one of them.")
    with metadata_json(root.child("dataset_info.json")) as info:
        # Converting in place keeps the first format, and lists the new one as an alternative.
        container = info.get("fileFormat") or "tfrecord"
        if "tfrecord" not in (container, *info.get("alternativeFileFormats", ())):
            # `tfds convert_format` is no remedy: TFDS 4.9 fails to convert array_record and parquet.
            raise RlstatsError(
                f"{root} is stored as {container}, and rlstats reads RLDS only from TFRecord files. Prepare "
                "it again with `tfds build --file_format tfrecord`, or convert it with the script in "
                "docs/reference/rlds.md."
            )
        splits = {str(split["name"]): _shards(root, info["name"], split) for split in info.get("splits", [])}
    with metadata_json(root.child("features.json")) as features:
        leaves = leaves_of(features)
    if not any(leaf.key.startswith(f"{STEPS}/") for leaf in leaves):
        raise RlstatsError(f"{root} is a TFDS dataset without `steps`, and so not RLDS. Check the path.")
    files = [shard.location for shards in splits.values() for shard in shards]
    if missing := [file.name for file in files if file.name not in names and not file.stat()]:
        raise RlstatsError(
            f"{root} lacks {some(missing, 3)}, which dataset_info.json lists. Download all shards."
        )
    return splits, leaves


def _shards(root: Location, dataset: str, split: Json) -> list[TfdsShard]:
    lengths = [int(length) for length in split.get("shardLengths", [])]
    if min(lengths, default=0) < 0:
        raise ValueError("a shard's length is negative")
    each = int(split.get("numBytes", 0)) // max(sum(lengths), 1)
    shards = []
    for number, length in enumerate(lengths):
        index, count = (f"{n:0{max(5, len(str(len(lengths))))}}" for n in (number, len(lengths)))
        name = (split.get("filepathTemplate") or _USUAL_TEMPLATE).format(
            DATASET=dataset,
            SPLIT=split["name"],
            FILEFORMAT="tfrecord",
            SHARD_INDEX=index,
            NUM_SHARDS=count,
            SHARD_X_OF_Y=f"{index}-of-{count}",
        )
        shards.append(TfdsShard(root.child(name), length, each))
    return shards


_crc32c = import_extra("google_crc32c", "rlds", "reading RLDS", package="google-crc32c")
_HEADER, _CHECKSUM = struct.Struct("<QI"), struct.Struct("<I")
MAX_RECORD_BYTES = 2**31 - 1  # Protobuf's own limit.


def masked_checksum(data: Bytes) -> int:
    crc: int = _crc32c.value(data)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


class RecordFile:
    """A TFRecord file, safe under threads.

    Each record is a length, its checksum, a payload and its checksum. There is no index, so a record is found
    through the headers before it.
    """

    def __init__(self, location: Location, count: int) -> None:
        """`count` is the number of records according to the dataset's metadata."""
        self.location, self.blob, self._count = location, location.open(), count
        self._size, self._starts, self._lock = self.blob.size, [0], threading.Lock()

    def read(self, number: int, scratch: Scratch) -> tuple[int, memoryview]:
        """Verify a record, and return the offset of its payload and the payload."""
        with self._lock:
            while len(self._starts) < number + 2:
                self._starts.append(self._end_of(len(self._starts) - 1))
        start, stop = self._starts[number] + _HEADER.size, self._starts[number + 1]
        data = scratch.bytes("record", stop - start)
        self.blob.read_into(start, data)
        payload = data[: -_CHECKSUM.size]
        if (masked_checksum(payload),) != _CHECKSUM.unpack(data[-_CHECKSUM.size :].data):
            raise self.fault(f"is damaged: record {number} fails its checksum")
        return start, payload.data

    def _end_of(self, number: int) -> int:
        start = self._starts[number]
        cut = f"is cut short: it ends after {number:,} of the {self._count:,} episodes in dataset_info.json"
        if start + _HEADER.size > self._size:
            raise self.fault(cut)
        header = self.blob.read(start, _HEADER.size)
        length, checksum = _HEADER.unpack(header.data)
        if masked_checksum(header[:8]) != checksum:
            refuse_lfs_pointer(self.blob.read_up_to(0, len(LFS_POINTER)), self.location)
            raise self.fault(f"is damaged: the length of record {number} fails its checksum")
        end: int = start + _HEADER.size + length + _CHECKSUM.size
        if end > self._size:
            raise self.fault(cut)
        if length > MAX_RECORD_BYTES:
            raise self.fault(f"is damaged: record {number} is beyond the 2 GiB that protobuf allows")
        if number == self._count - 1 and end < self._size:
            raise self.fault(f"holds more than the {self._count:,} episodes in dataset_info.json")
        return end

    def fault(self, cause: str) -> RlstatsError:
        return RlstatsError(f"{self.location} {cause}. Download or copy this shard again.")


# An address is one number, offset * _SIZES + size, since there is one for each field of each episode.
_SIZES = MAX_RECORD_BYTES + 1
_OPEN_SHARDS = 8


class RldsStore(Store):
    format = "tfrecord"

    def __init__(self, location: Location) -> None:
        super().__init__(location)
        self._splits, self._leaves = read_folder(location)
        self._shards = shards = [shard for split in self._splits.values() for shard in split]
        self._starts = [0, *itertools.accumulate(shard.episodes for shard in shards)]
        self._file = functools.lru_cache(_OPEN_SHARDS)(lambda n: RecordFile(*shards[n][:2]))
        self._owner = object()

    def members(self, group: str = "") -> list[str]:
        if not group:
            return sorted(f"episode_{number}" for number in range(self._starts[-1]))
        return names_in(group.partition("/")[2], (leaf.path for leaf in self._leaves_at(group)))

    def arrays(self, path: str = "") -> list[Array]:
        if not path:
            return [array for number in range(self._starts[-1]) for array in self.arrays(f"episode_{number}")]
        leaves, episode = self._leaves_at(path), path.partition("/")[0]
        return self._list(episode, leaves) if leaves else []

    def attributes(self, path: str = "") -> dict[str, Any]:
        """Return what a converted copy needs to be read alike: the splits, and which pictures hold floats."""
        if not path:
            lengths = {name: [shard.episodes for shard in shards] for name, shards in self._splits.items()}
            return {"rlds_splits": json.dumps(lengths)}
        own = next((leaf for leaf in self._leaves_at(path) if leaf.path == path.partition("/")[2]), None)
        return {"pixel_type": own.dtype} if own and own.encoding == "picture" else {}

    def files(self) -> list[Location]:
        return [shard.location for shard in self._shards]

    def prefetch_listing(self, paths: Sequence[str]) -> None:
        """Prefetch whole shards, since a record is found through the headers before it."""
        for shard in dict.fromkeys(self._place(path)[0] for path in paths if self._leaves_at(path)):
            blob = self._file(shard).blob
            blob.prefetch([range(blob.size)])

    def prefetch(self, runs: Sequence[Run]) -> None:
        for shard, own in itertools.groupby(runs, lambda run: self._place(run[0].path)[0]):
            places = (divmod(array.address, _SIZES) for array, _, _ in own if array.address)
            self._file(shard).blob.prefetch(range(offset, offset + size) for offset, size in places)

    def listing_bytes(self, path: str) -> int:
        return self._shards[self._place(path)[0]].episode_bytes

    def close(self) -> None:
        self._file.cache_clear()
        DECODED_CACHE.forget(self._owner)

    def _leaves_at(self, path: str) -> list[Leaf]:
        episode, _, inner = path.partition("/")
        match = re.fullmatch("episode_(0|[1-9][0-9]*)", episode)
        known = match and int(match[1]) < self._starts[-1]
        return [leaf for leaf in self._leaves if is_within(leaf.path, inner)] if known else []

    def _place(self, path: str) -> tuple[int, int]:
        """Return the number of an episode's shard, and that of its record within the shard."""
        episode = int(path.partition("/")[0].removeprefix("episode_"))
        shard = bisect.bisect_right(self._starts, episode) - 1
        return shard, episode - self._starts[shard]

    def _list(self, episode: str, leaves: list[Leaf]) -> list[Array]:
        shard, number = self._place(episode)
        file, arrays = self._file(shard), []
        with borrow() as scratch:
            try:
                start, payload = file.read(number, scratch)
                places = features_in(payload)
            except RlstatsError:
                raise
            except (ValueError, EOFError) as error:
                raise file.fault(f"has no episode in record {number}: {error}") from None
            for leaf in leaves:
                path, place = f"{episode}/{leaf.path}", places.get(leaf.key)
                if place:
                    address = (start + place.start) * _SIZES + place.stop - place.start
                    arrays.append(Array(path, _describe(leaf, payload[place]), address))
                elif not leaf.optional:
                    arrays.append(Array(path, _describe(leaf, None)))
        return arrays

    def read_whole(self, array: Array) -> NDArray[Any]:
        return self._decoded(array).copy()

    def read_box(self, array: Array, box: Box, scratch: Scratch) -> NDArray[Any]:
        return self._decoded(array)[box]

    def read_into(self, array: Array, start: int, out: NDArray[Any]) -> None:
        if out.size:
            out[:] = self._decoded(array, again=len(out) < array.spec.shape[0])[start : start + len(out)]

    def _decoded(self, array: Array, again: bool = False) -> NDArray[Any]:
        """Return a whole array, since a feature decodes only as a whole. With `again` it is cached."""
        leaf, key = self._readable(array).decoding, (self._owner, array.path)
        assert isinstance(leaf, Leaf)
        result: NDArray[Any] | None = DECODED_CACHE.get(key)
        if result is None:
            offset, size = divmod(array.address, _SIZES)
            file = self._file(self._place(array.path)[0])
            try:
                result = decode(leaf, file.blob.read(offset, size).data)
            except (ValueError, EOFError, OSError) as error:
                raise file.fault(f"does not give {array.path} ({error})") from error
            if again:
                DECODED_CACHE.put(key, result, max(size, result.nbytes))
        return result


def _describe(leaf: Leaf, feature: memoryview | None) -> Spec:
    if leaf.encoding == "unknown":
        cause = f"it is a {leaf.dtype}, which only its own Python class decodes"
    elif feature is None:
        cause = "features.json lists it, but the record lacks it"
    else:
        try:
            return _spec(leaf, shape_of(leaf, feature))
        except ValueError as error:
            cause = str(error)
    problem = f"{cause}. Leave it out with --exclude."
    return Spec((0,), np.dtype(object), storage="tf.Example", problem=problem)


@functools.lru_cache(maxsize=1 << 14)
def _spec(leaf: Leaf, shape: Shape) -> Spec:
    codecs = ("zlib",) if leaf.encoding == "zlib" else ()
    return Spec(
        shape,
        dtype_of(leaf),
        chunks=shape if shape and all(shape) else None,
        storage=", ".join(("tf.Example", *codecs)),
        decoding=leaf,
        content="bytes" if leaf.encoding == "picture" else "text" if leaf.dtype == "string" else "values",
        codecs=codecs,
    )
