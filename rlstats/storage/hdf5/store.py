"""HDF5 files. h5py says where the bytes are; reading and decoding them happens outside its global lock."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn, TypeVar, cast

import cachetools
import h5py
import numpy as np
from numpy.typing import NDArray

from rlstats.aliases import Shape
from rlstats.errors import RlstatsError
from rlstats.files.location import Blob, Location
from rlstats.files.scratch import PIECE_BYTES, Scratch
from rlstats.files.stopping import stop_if_asked
from rlstats.storage import decoders
from rlstats.storage.base import Array, Box, Run, Store
from rlstats.storage.hdf5.catalog import Catalog, decode, encode
from rlstats.storage.hdf5.chunk_reading import chunks_at_once, read_chunks
from rlstats.storage.hdf5.chunks import chunk_table, has_tiny_chunks, is_listed_rightly, portions
from rlstats.storage.hdf5.filters import load_plugins
from rlstats.storage.hdf5.opening import has_no_writer, open_hdf5
from rlstats.storage.hdf5.scouting import DENSE_BYTES, DENSE_BYTES_IF_MOST_IS_READ, IndexFollower, scout
from rlstats.storage.hdf5.skeleton import Skeleton, known_skeleton, learn_skeleton
from rlstats.storage.hdf5.sources import H5_ERRORS

T = TypeVar("T")
_REMEMBERED = 64
_FAULTS = (*H5_ERRORS, SystemError)


class Hdf5Store(Store):
    format = "hdf5"

    def __init__(self, location: Location) -> None:
        super().__init__(location)
        self._lock = threading.RLock()
        self._blob: Blob | None = None
        self._file: h5py.File | None = None
        self._catalog: Catalog | None = None
        self._is_quiet: bool | None = None
        self._skeleton: Skeleton | None = None

    @functools.cached_property
    def _datasets(self) -> cachetools.LRUCache[str, h5py.Dataset]:
        return cachetools.LRUCache(_REMEMBERED)

    @functools.cached_property
    def _tables(self) -> cachetools.LRUCache[str, NDArray[np.int64]]:
        return cachetools.LRUCache(_REMEMBERED)

    @property
    def blob(self) -> Blob:
        if self._blob is None:  # `cached_property` would have one lock for all stores.
            with self._lock:
                self._blob = self._blob or self.location.open()
        return self._blob

    @property
    def is_quiet(self) -> bool:
        """Whether it is a local file that nothing writes to, and so may be read without the library."""
        if self._is_quiet is None:
            self._is_quiet = has_no_writer(self.blob)
            self._skeleton = known_skeleton(self.blob) if self._is_quiet else None
        return self._is_quiet

    @property
    def skeleton(self) -> Skeleton | None:
        """Known once this file, or one like it, has been listed whole."""
        return self._skeleton if self.is_quiet else None

    @property
    def file(self) -> h5py.File:
        with self._lock:
            if self._file is None:
                self._file = open_hdf5(self.location, self._distant_reader() if self.is_distant else None)
            return self._file

    def _distant_reader(self) -> IndexFollower:
        dense_bytes = DENSE_BYTES_IF_MOST_IS_READ if self.expects_most else DENSE_BYTES
        if not self.blob.is_whole:
            scout(self.blob, [b""], dense_bytes)
        return IndexFollower(self.blob, dense_bytes)

    def scout(self, paths: Sequence[str]) -> None:
        if not self.blob.is_whole:
            scout(self.blob, map(encode, paths))

    def prefetch(self, runs: Sequence[Run]) -> None:
        if not self.blob.is_whole:
            self.blob.prefetch(span for run in runs for span in self._stored_ranges(*run))

    def _stored_ranges(self, array: Array, start: int, stop: int) -> list[range]:
        spec = array.spec
        if type(array.address) is int:
            row_bytes = spec.nbytes // spec.shape[0]
            return [range(array.address + start * row_bytes, array.address + stop * row_bytes)]
        if spec.chunks is None or spec.problem:
            return []
        if array.address is None and array.path not in self._tables:
            scout(self.blob, [encode(array.path)], chunks=True)
        table, across = self.chunk_table(array), math.prod(spec.grid[1:])
        # Tiny chunks are read in whole tiles, which span many of them.
        height = self.tile_shape(array)[0]
        start, stop = start - start % height, stop + -stop % height
        bands = start // spec.chunks[0], -(-stop // spec.chunks[0])
        first, last = table[:, 0].searchsorted([band * across for band in bands])
        return [range(offset, offset + size) for offset, size in table[first:last, 1:3].tolist()]

    @property
    def catalog(self) -> Catalog:
        with self._lock:
            if self._catalog is None:
                # Without a cycle of references, a store that is dropped closes its file at once.
                self._catalog = Catalog(weakref.proxy(self))
            return self._catalog

    def members(self, group: str = "") -> list[str]:
        return list(self._answer(Hdf5Store._members, group))

    def arrays(self, path: str = "") -> list[Array]:
        return list(self._answer(Hdf5Store._arrays, path))

    def attributes(self, path: str = "") -> dict[str, Any]:
        return dict(self._answer(Hdf5Store._attributes, path))

    def may_have_attribute(self, name: str) -> bool:
        return self._answer(Hdf5Store._may_have_attribute, name)

    def _may_have_attribute(self, name: str) -> bool:
        root = self.catalog.links(b"")
        return root is None or encode(name) in root[0].attributes

    def _answer(self, question: Callable[[Hdf5Store, str], T], path: str) -> T:
        with self._lock:
            try:
                skeleton = self.skeleton
                if skeleton and (question, path) in skeleton.answers:
                    return cast("T", skeleton.answers[question, path])
                answer = question(self, path)
            except _FAULTS as error:
                self._blame_structure(error)
            if self._skeleton:
                self._skeleton.answers[question, path] = answer
            return answer

    def _members(self, group: str) -> list[str]:
        names = self.catalog.names(encode(group))
        if names is None:
            names = []
            try:
                node = h5py.h5o.open(self.file.id, encode(group) or b"/")
            except KeyError:
                return []
            if isinstance(node, h5py.h5g.GroupID):
                node.links.iterate(names.append)
        return sorted(map(decode, names))

    def _arrays(self, path: str) -> list[Array]:
        arrays = self.catalog.arrays(path)
        if not (path or self._skeleton or self.linked_files) and self._is_quiet:
            self._skeleton = learn_skeleton(self.blob, arrays)
        return arrays

    def _attributes(self, path: str) -> dict[str, Any]:
        found: dict[str, Any] = {}
        if (group := self.catalog.links(encode(path))) and not group[0].attributes:
            return {}
        attributes = self.file[encode(path) or b"/"].attrs
        for name in attributes:
            found[name] = NotImplemented  # For a type that NumPy lacks, so that a conversion sees its loss.
            with contextlib.suppress(*H5_ERRORS, TypeError):
                found[name] = attributes[name]
        self.location.raise_failure()
        return found

    def _blame_structure(self, error: Exception) -> NoReturn:
        if isinstance(error, RlstatsError):
            raise error
        if isinstance(error.__cause__, KeyboardInterrupt):  # It arrived inside a callback of h5py's.
            raise error.__cause__ from None
        raise RlstatsError(f"{self.location} is damaged ({error}). Restore it from a good copy.") from error

    def read_whole(self, array: Array) -> NDArray[Any]:
        spec = self._readable(array)
        if has_tiny_chunks(spec):
            return self._read_in_portions(array, tuple(slice(0, n) for n in spec.shape))
        return self._library_read(array, ())

    def absent_chunks(self, array: Array) -> int:
        spec = array.spec
        if isinstance(array.address, int) or not spec.nbytes:
            return 0
        if spec.chunks is None:
            return int(not spec.elsewhere and not self._dataset(array).id.get_storage_size())
        stored = len(self.chunk_table(array)) if array.address else self._dataset(array).id.get_num_chunks()
        return max(0, math.prod(spec.grid) - int(stored))

    def can_locate(self, array: Array) -> bool:
        """Whether `chunk_table` can be trusted for this array, and for a new one that can grow as it can."""
        spec = array.spec
        return not spec.chunks or spec.decoding is not None or is_listed_rightly(self._dataset(array).id)

    def absent_rows(self, array: Array) -> Iterator[int]:
        return super().absent_rows(array) if self.can_locate(array) else iter(())

    def _lacks_chunk(self, array: Array, origin: Shape) -> bool:
        spec, stored = array.spec, self.chunk_table(array)[:, 0]
        number = np.ravel_multi_index(tuple(np.floor_divide(origin, spec.chunks or ())), spec.grid)
        return number not in stored[stored.searchsorted(number) :][:1]

    def tile_shape(self, array: Array) -> Shape:
        spec = array.spec
        if spec.chunks and has_tiny_chunks(spec):
            band = spec.chunks[0] * math.prod(spec.shape[1:]) * spec.dtype.itemsize
            if band <= 16 * PIECE_BYTES:
                return (spec.chunks[0] * max(1, PIECE_BYTES // band), *spec.shape[1:])
        return super().tile_shape(array)

    def read_into(self, array: Array, start: int, out: NDArray[Any]) -> None:
        spec = array.spec
        if type(array.address) is int and out.dtype == spec.dtype and out.flags.c_contiguous and out.size:
            try:
                self.blob.read_into(array.address + start * (out.nbytes // len(out)), out)
            except (OSError, EOFError) as error:
                raise self.damaged(array, (slice(start, start + len(out)),), error) from error
        else:
            super().read_into(array, start, out)

    def read_runs(self, runs: Sequence[Run], out: NDArray[Any]) -> None:
        dtype, row_bytes = out.dtype, out.nbytes // len(out)
        spans = [
            (array.address + start * row_bytes, (stop - start) * row_bytes)
            for array, start, stop in runs
            if type(array.address) is int and array.spec.dtype == dtype
        ]
        if len(spans) == len(runs) > 1 and out.flags.c_contiguous and out.size:
            with contextlib.suppress(OSError, EOFError):  # One by one, they tell which array is damaged.
                self.blob.read_joined(spans, out.reshape(-1).view(np.uint8))
                return
        super().read_runs(runs, out)

    def read_box(self, array: Array, box: Box, scratch: Scratch) -> NDArray[Any]:
        stop_if_asked()
        spec = array.spec
        if type(array.address) is int:
            out = scratch.array("stored", tuple([side.stop - side.start for side in box]), spec.dtype)
            first = 0
            for side, n in zip(box, spec.shape, strict=True):
                first = first * n + side.start
            try:
                self.blob.read_into(array.address + first * out.itemsize, out)
            except (OSError, EOFError) as error:
                raise self.damaged(array, box, error) from error
            return out
        if has_tiny_chunks(spec):
            return self._read_in_portions(array, box)
        if spec.decoding is None:
            return self._library_read(array, box)
        return next(self._decoded(array, iter([box]), scratch))[1]

    def read_boxes(
        self, array: Array, boxes: Iterator[Box], scratch: Scratch
    ) -> Iterator[tuple[Box, NDArray[Any]]]:
        is_decoded_here = array.spec.decoding is not None and not has_tiny_chunks(array.spec)
        return (self._decoded if is_decoded_here else super().read_boxes)(array, boxes, scratch)

    def _read_in_portions(self, array: Array, box: Box) -> NDArray[Any]:
        out = np.empty([side.stop - side.start for side in box], array.spec.dtype)
        for portion in portions(box, array.spec.chunks or ()):
            stop_if_asked()
            within = tuple(
                slice(p.start - b.start, p.stop - b.start) for p, b in zip(portion, box, strict=True)
            )
            out[within] = self._library_read(array, portion)
        return out

    def _decoded(
        self, array: Array, boxes: Iterator[Box], scratch: Scratch
    ) -> Iterator[tuple[Box, NDArray[Any]]]:
        spec, table = array.spec, self.chunk_table(array)
        while batch := list(itertools.islice(boxes, chunks_at_once(spec))):
            box: Box = (
                slice(batch[0][0].start, batch[-1][0].stop),
            )  # What is to blame if the reading fails.
            try:
                for box, chunk in zip(
                    batch, read_chunks(self.blob, spec, table, batch, scratch), strict=True
                ):
                    stop_if_asked()
                    values = chunk.values(spec, box, scratch) if chunk else None
                    yield box, self._library_read(array, box) if values is None else values
            except RlstatsError:
                raise
            except decoders.DECODING_ERRORS as error:
                raise self.damaged(array, box, error) from error

    def chunk_table(self, array: Array) -> NDArray[np.int64]:
        """The stored chunks in order: number in the grid, offset, size, and the mask of filters skipped."""
        if isinstance(array.address, bytes):
            return np.frombuffer(array.address, np.int64).reshape(-1, 4)
        with self._lock:
            if array.path not in self._tables:
                try:
                    self._tables[array.path] = chunk_table(self._dataset(array).id.chunk_iter, array.spec)
                except _FAULTS as error:
                    self._blame_structure(error)
            return self._tables[array.path]

    def _library_read(self, array: Array, box: Box) -> NDArray[Any]:
        try:
            dataset = self._dataset(array)
            # The axes of an array-typed element cannot be sliced in the file.
            within: Any = (..., *box[dataset.ndim :])
            values: NDArray[Any] = np.asarray(dataset[box[: dataset.ndim]])[within]
            return values
        except RlstatsError:
            raise
        except (*H5_ERRORS, TypeError) as error:
            raise self.damaged(array, box, error) from error

    def close(self) -> None:
        with self._lock:
            self._catalog, self._is_quiet, file, self._file = None, None, self._file, None
            if file is not None:
                self._datasets.clear()
                file.close()

    def _dataset(self, array: Array) -> h5py.Dataset:
        with self._lock:
            if array.path not in self._datasets:
                load_plugins_for(array)
                self._datasets[array.path] = self.file[encode(array.path)]
            return self._datasets[array.path]


def load_plugins_for(array: Array) -> None:
    """Another process may have listed the array, in which case this one has not loaded its filters."""
    if not {"gzip", "shuffle", "fletcher32", "lzf"}.issuperset(array.spec.codecs):
        load_plugins()
