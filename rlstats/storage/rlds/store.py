"""A TFDS folder as the tree episode_N/FIELD, numbered through its splits in order.

Listing an episode reads and verifies its whole record, pictures and all. Each array remembers where its
feature lies, so that reading it takes those bytes alone.
"""

from __future__ import annotations

import bisect
import functools
import itertools
import json
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rlstats.aliases import Shape
from rlstats.errors import RlstatsError
from rlstats.files.cache import DECODED
from rlstats.files.location import Location
from rlstats.files.scratch import Scratch, borrow
from rlstats.storage.base import Array, Box, Run, Spec, Store, is_within
from rlstats.storage.rlds import values
from rlstats.storage.rlds.examples import features_in
from rlstats.storage.rlds.features import Leaf
from rlstats.storage.rlds.folder import read_folder
from rlstats.storage.rlds.records import MAX_RECORD_BYTES, RecordFile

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
        inner = group.partition("/")[2]
        below = [leaf.path[len(inner) :].lstrip("/") for leaf in self._leaves_at(group)]
        return sorted({path.partition("/")[0] for path in below if path})

    def arrays(self, path: str = "") -> list[Array]:
        if not path:
            return [array for number in range(self._starts[-1]) for array in self.arrays(f"episode_{number}")]
        leaves, episode = self._leaves_at(path), path.partition("/")[0]
        return self._list(episode, leaves) if leaves else []

    def attributes(self, path: str = "") -> dict[str, Any]:
        """What a converted copy needs to be read as this is: the splits, and which pictures hold floats."""
        if not path:
            lengths = {name: [shard.episodes for shard in shards] for name, shards in self._splits.items()}
            return {"rlds_splits": json.dumps(lengths)}
        own = next((leaf for leaf in self._leaves_at(path) if leaf.path == path.partition("/")[2]), None)
        return {"pixel_type": own.dtype} if own and own.encoding == "picture" else {}

    def files(self) -> list[Location]:
        return [shard.location for shard in self._shards]

    def scout(self, paths: Sequence[str]) -> None:
        """A record is found through the headers before it, so its shard is read from the start."""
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
        DECODED.forget(self._owner)

    def _leaves_at(self, path: str) -> list[Leaf]:
        episode, _, inner = path.partition("/")
        match = re.fullmatch("episode_(0|[1-9][0-9]*)", episode)
        known = match and int(match[1]) < self._starts[-1]
        return [leaf for leaf in self._leaves if is_within(leaf.path, inner)] if known else []

    def _place(self, path: str) -> tuple[int, int]:
        """The number of the shard, and of the record within it."""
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
        """A feature decodes only as a whole, so it is kept if other rows of it are likely to be wanted."""
        leaf, key = self._readable(array).decoding, (self._owner, array.path)
        assert isinstance(leaf, Leaf)
        result: NDArray[Any] | None = DECODED.get(key)
        if result is None:
            offset, size = divmod(array.address, _SIZES)
            file = self._file(self._place(array.path)[0])
            try:
                result = values.decode(leaf, file.blob.read(offset, size).data)
            except (ValueError, EOFError, OSError) as error:
                raise file.fault(f"does not give {array.path} ({error})") from error
            if again:
                DECODED.put(key, result, max(size, result.nbytes))
        return result


def _describe(leaf: Leaf, feature: memoryview | None) -> Spec:
    if leaf.encoding == "unknown":
        cause = f"it is a {leaf.dtype}, which only its own Python class decodes"
    elif feature is None:
        cause = "features.json lists it, but the record lacks it"
    else:
        try:
            return _spec(leaf, values.shape_of(leaf, feature))
        except ValueError as error:
            cause = str(error)
    return Spec(
        (0,), np.dtype(object), storage="tf.Example", problem=f"{cause}. Leave it out with --exclude."
    )


@functools.lru_cache(maxsize=1 << 14)
def _spec(leaf: Leaf, shape: Shape) -> Spec:
    codecs = ("zlib",) if leaf.encoding == "zlib" else ()
    return Spec(
        shape,
        values.dtype_of(leaf),
        chunks=shape if shape and all(shape) else None,
        storage=", ".join(("tf.Example", *codecs)),
        decoding=leaf,
        content="bytes" if leaf.encoding == "picture" else "text" if leaf.dtype == "string" else "values",
        codecs=codecs,
    )
