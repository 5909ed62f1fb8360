"""HDF5 files. h5py says where the bytes are; reading and decoding them happens outside its global lock."""

from __future__ import annotations

import contextlib
import errno
import functools
import itertools
import math
import operator
import threading
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import cachetools
import h5py
import numpy as np
from numpy.typing import NDArray

from rlstats.aliases import Ints, Shape
from rlstats.errors import RlstatsError, explain_os_error
from rlstats.files.buffers import PIECE_BYTES, Scratch
from rlstats.files.location import Location
from rlstats.files.threads import stop_if_asked
from rlstats.storage import batches, decoders
from rlstats.storage.base import Array, Box, Run, Store
from rlstats.storage.columns import ArrayColumn
from rlstats.storage.hdf5 import chunks, prefetch
from rlstats.storage.hdf5.catalog import Catalog, encode
from rlstats.storage.hdf5.opening import H5_ERRORS, has_no_writer, open_hdf5

_ARRAYS_KEPT = 64


class Hdf5Store(Store):
    """An array's `address` is the offset of its values, the bytes of its chunk table, or None."""

    format = "hdf5"

    def __init__(self, location: Location) -> None:
        super().__init__(location)
        self._lock = threading.RLock()
        self._file: h5py.File | None = None
        self._catalog: Catalog | None = None

    @functools.cached_property
    def _datasets(self) -> cachetools.LRUCache[str, h5py.Dataset]:
        return cachetools.LRUCache(_ARRAYS_KEPT)

    @functools.cached_property
    def _tables(self) -> cachetools.LRUCache[str, Ints]:
        return cachetools.LRUCache(_ARRAYS_KEPT)

    @property
    def file(self) -> h5py.File:
        """The file as the library sees it, which is opened on first use."""
        with self._lock:
            if self._file is None:
                reader = prefetch.reader_for(self.blob) if self.is_remote else None
                self._file = open_hdf5(self.location, reader)
            return self._file

    @property
    def catalog(self) -> Catalog:
        with self._lock:
            if self._catalog is None:
                # Opening a remote file decides whether it is fetched whole.
                is_at_hand = (
                    bool(self.file and self.blob.is_whole) if self.is_remote else has_no_writer(self.blob)
                )
                # Without a cycle of references, a store that is dropped closes its file at once.
                self._catalog = Catalog(weakref.proxy(self), is_at_hand)
            return self._catalog

    def close(self) -> None:
        with self._lock:
            super().close()
            self._catalog, file, self._file = None, self._file, None
            if file is not None:
                self._datasets.clear()
                file.close()

    @contextlib.contextmanager
    def _reading_structure(self) -> Iterator[None]:
        """Hold the lock, and report whatever the library raises as damage to the file."""
        try:
            with self._lock:
                yield
        except RlstatsError:
            raise
        except (*H5_ERRORS, SystemError) as error:
            if isinstance(error.__cause__, KeyboardInterrupt):  # It arrived inside a callback of h5py's.
                raise error.__cause__ from None
            if isinstance(error, OSError) and error.errno == errno.EMFILE:
                raise RlstatsError(f"cannot read {self.location}: {explain_os_error(error)}") from error
            message = f"{self.location} is damaged ({error}). Restore it from a good copy."
            raise RlstatsError(message) from error

    def members(self, group: str = "") -> list[str]:
        with self._reading_structure():
            return sorted(self.catalog.names(group))

    def arrays(self, path: str = "") -> list[Array]:
        with self._reading_structure():
            return self.catalog.arrays(path)

    def columns(self, groups: Sequence[str], threads: int = 1) -> list[ArrayColumn] | None:
        with self._reading_structure():
            return self.catalog.columns(groups, threads) if self.catalog.is_classic else None

    def leads_back(self, group: str) -> bool:
        with self._reading_structure():
            *above, own = itertools.accumulate(encode(group).split(b"/"), operator.getitem, initial=self.file)
            return own in above

    def may_have_attribute(self, name: str) -> bool:
        with self._reading_structure():
            root = self.catalog.group("")
        return root is None or encode(name) in root.attributes

    def attributes(self, path: str = "") -> dict[str, Any]:
        found: dict[str, Any] = {}
        with self._reading_structure():
            if (group := self.catalog.group(path)) and not group.attributes:
                return {}
            attributes = self.file[encode(path) or b"/"].attrs
            for name in attributes:
                found[name] = NotImplemented  # For a type that NumPy lacks, so that a conversion sees a loss.
                with contextlib.suppress(*H5_ERRORS, TypeError):
                    found[name] = attributes[name]
        self.location.raise_transfer_failure()
        return found

    def enums(self, path: str) -> list[str]:
        """Name what has an enum type in a group or array: its values as "", and its attributes by name."""
        with self._reading_structure():
            node = self.file[encode(path) or b"/"]
            typed = {name: node.attrs.get_id(name) for name in node.attrs}
            typed |= {"": node.id} if isinstance(node, h5py.Dataset) else {}
            return [name for name, holder in typed.items() if _has_enum(holder.get_type())]

    def prefetch_listing(self, paths: Sequence[str]) -> None:
        prefetch.prefetch_headers(self.blob, map(encode, paths))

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
            prefetch.prefetch_headers(self.blob, [encode(array.path)], chunks=True)
        table, across = self.chunk_table(array), math.prod(spec.grid[1:])
        # Tiny chunks are read in whole tiles, which span many of them.
        height = self.tile_shape(array)[0]
        start, stop = start - start % height, stop + -stop % height
        bands = start // spec.chunks[0], -(-stop // spec.chunks[0])
        first, last = table[:, 0].searchsorted([band * across for band in bands])
        return [range(offset, offset + size) for offset, size in table[first:last, 1:3].tolist()]

    def chunk_table(self, array: Array) -> Ints:
        """Return the array's stored chunks, as `chunks.chunk_table` lists them."""
        if isinstance(array.address, bytes):
            return np.frombuffer(array.address, np.int64).reshape(-1, 4)
        with self._lock:
            if (table := self._tables.get(array.path)) is None:
                with self._reading_structure():
                    table = chunks.chunk_table(self._dataset(array).id.chunk_iter, array.spec)
                self._tables[array.path] = table
            return table

    def can_locate(self, array: Array) -> bool:
        """Return whether `chunk_table` is right for this array, and for a new one that can grow as it can."""
        is_known = not array.spec.chunks or array.spec.decoding is not None
        return is_known or chunks.is_listed_rightly(self._dataset(array).id)

    def absent_chunks(self, array: Array) -> int:
        spec = array.spec
        if isinstance(array.address, int) or not spec.nbytes:
            return 0
        if spec.chunks is None:
            return int(not spec.elsewhere and not self._dataset(array).id.get_storage_size())
        stored = len(self.chunk_table(array)) if array.address else self._dataset(array).id.get_num_chunks()
        return max(0, math.prod(spec.grid) - int(stored))

    def absent_rows(self, array: Array) -> Iterator[int]:
        return super().absent_rows(array) if self.can_locate(array) else iter(())

    def _lacks_chunk(self, array: Array, origin: Shape) -> bool:
        return not chunks.find_chunk(self.chunk_table(array), array.spec, origin)

    def tile_shape(self, array: Array) -> Shape:
        spec = array.spec
        if spec.chunks and chunks.has_tiny_chunks(spec):
            band = spec.chunks[0] * math.prod(spec.shape[1:]) * spec.dtype.itemsize
            if band <= 16 * PIECE_BYTES:
                return (spec.chunks[0] * max(1, PIECE_BYTES // band), *spec.shape[1:])
        return super().tile_shape(array)

    def read_whole(self, array: Array) -> NDArray[Any]:
        spec = self._readable(array)
        if chunks.has_tiny_chunks(spec):
            return self._read_in_portions(array, tuple(slice(0, n) for n in spec.shape))
        return self._library_read(array, ())

    def read_into(self, array: Array, start: int, out: NDArray[Any]) -> None:
        is_as_stored = type(array.address) is int and out.dtype == array.spec.dtype
        if is_as_stored and out.flags.c_contiguous and out.size:
            self._read_bytes(array, (slice(start, start + len(out)),), start * (out.nbytes // len(out)), out)
        else:
            super().read_into(array, start, out)

    def read_runs(self, runs: Sequence[Run], out: NDArray[Any]) -> None:
        is_batch = batches.is_worth_a_kernel(len(runs)) and (len(runs) > 1 or runs[0][0].spec.chunks)
        if not (is_batch and batches.read_runs(self.blob, runs, out)):
            super().read_runs(runs, out)  # Read one by one, they tell which array is damaged.

    def read_column(self, column: ArrayColumn, runs: Ints, out: NDArray[Any]) -> None:
        if not (batches.is_worth_a_kernel(len(runs)) and batches.read_column(self.blob, column, runs, out)):
            super().read_column(column, runs, out)

    def read_box(self, array: Array, box: Box, scratch: Scratch) -> NDArray[Any]:
        stop_if_asked()
        spec, values = array.spec, None
        if type(array.address) is int:
            values = scratch.array("stored", tuple([side.stop - side.start for side in box]), spec.dtype)
            self._read_bytes(array, box, chunks.byte_offset(box, spec.shape, values.itemsize), values)
        elif chunks.has_tiny_chunks(spec):
            values = self._read_in_portions(array, box)
        elif spec.decoding is not None:
            try:
                values = chunks.read_chunk(self.blob, spec, self.chunk_table(array), box, scratch)
            except decoders.DECODING_ERRORS as error:
                raise self.damaged(array, box, error) from error
        return self._library_read(array, box) if values is None else values

    def _read_bytes(self, array: Array, box: Box, offset: int, out: NDArray[Any]) -> None:
        try:
            self.blob.read_into(array.address + offset, out)
        except (OSError, EOFError) as error:
            raise self.damaged(array, box, error) from error

    def _read_in_portions(self, array: Array, box: Box) -> NDArray[Any]:
        out = np.empty([side.stop - side.start for side in box], array.spec.dtype)
        for portion in chunks.portions(box, array.spec.chunks or ()):
            stop_if_asked()
            within = [slice(p.start - b.start, p.stop - b.start) for p, b in zip(portion, box, strict=True)]
            out[tuple(within)] = self._library_read(array, portion)
        return out

    def _library_read(self, array: Array, box: Box) -> NDArray[Any]:
        try:
            dataset = self._dataset(array)
            # The axes of an array-typed element cannot be sliced in the file.
            within: Any = (..., *box[dataset.ndim :])
            values: NDArray[Any] = np.asarray(dataset[box[: dataset.ndim]])[within]
            return values
        except (*H5_ERRORS, TypeError) as error:
            raise self.damaged(array, box, error) from error

    def _dataset(self, array: Array) -> h5py.Dataset:
        with self._lock:
            if array.path not in self._datasets:
                # Another process may have listed the array, and then this one has not loaded its filters.
                if not chunks.BUILT_IN.issuperset(array.spec.codecs):
                    chunks.load_plugins()
                self._datasets[array.path] = self.file[encode(array.path)]
            return self._datasets[array.path]


def _has_enum(kind: Any) -> bool:
    """Return whether a type gives names to numbers. h5py stores booleans as an enum, which does not count."""
    if isinstance(kind, h5py.h5t.TypeCompoundID):
        return any(_has_enum(kind.get_member_type(i)) for i in range(kind.get_nmembers()))
    if isinstance(kind, h5py.h5t.TypeArrayID):
        return _has_enum(kind.get_super())
    return isinstance(kind, h5py.h5t.TypeEnumID) and kind.dtype.kind != "b"
