"""Write an HDF5 file from many workers, with a library that allows one writer.

The library only lays out the structure, in `assemble`. Unfiltered values then go straight to their offsets
in the file. Filtered chunks are encoded beforehand into spool files, which `assemble` takes in.

Where each new array fits the place of the old one, the file is cloned: its bytes are copied, but for those to
be replaced. For a file of many episodes that is four to five times as fast as rebuilding it.
"""

from __future__ import annotations

import collections
import contextlib
import errno
import functools
import json
import math
import os
import re
import struct
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import h5py
import numpy as np
from h5py import h5f, h5o, h5p

import rlstats.storage.writer as writing
from rlstats.errors import RlstatsError
from rlstats.files.writes import Unflushed, copies_of, opened, start_flush, write_at
from rlstats.storage.base import Array, Store, piece_shape
from rlstats.storage.hdf5 import encoding, rebuild
from rlstats.storage.hdf5.catalog import encode
from rlstats.storage.hdf5.chunks import BUILT_IN, byte_offset, chunk_bytes, chunk_table, has_tiny_chunks
from rlstats.storage.hdf5.opening import H5_ERRORS, mark_as_ours
from rlstats.storage.hdf5.store import Hdf5Store
from rlstats.storage.writer import Compression, Edits, NewArray, Output, Produce, Units, WritePlan

# A chunk that is encoded again may not fit its old place. A clone may waste this share of the file so.
_MOST_WASTE = 0.03
# A logger that appends a step at a time leaves millions of chunks, and each costs as much as 50 kB of values.
_MOST_TINY_CHUNKS = 1 << 15
# A clone copies shorter runs of old values along with their neighbours, and overwrites them afterwards.
_LEAST_SKIP_BYTES = 256 << 10
_CACHED_BYTES = 16 << 20
# Before each chunk in a spool: its output, its number, its filter mask and its size.
_HEADER = struct.Struct("<4Q")
# The name for a store that is one array. Its attributes go to the root.
_BARE_ARRAY = "data"


class Hdf5Writer(writing.Writer):
    """It clones if `edits_copies` is set, converts if it has `_contents`, and otherwise rebuilds."""

    def __init__(self, store: Store, plan: WritePlan) -> None:
        super().__init__(plan)
        self._size = store.stored_bytes()
        self._contents: writing.Conversion | None = None
        if isinstance(store, Hdf5Store):
            self._plan_copy(store, plan)
        else:
            self._plan_conversion(store, plan)
        self.disk_bytes += sum(output.nbytes for output in self.outputs if output.in_place)
        self.assembly_bytes = 0 if self.edits_copies else self._size

    def _add(self, new: NewArray, storage: encoding.Storage) -> None:
        spec = new.like.spec
        unit = storage.chunks or piece_shape(spec.shape, max(storage.dtype.itemsize, spec.dtype.itemsize))
        self.outputs.append(Output(new, tuple(max(side, 1) for side in unit), storage, not storage.filters))

    def _plan_conversion(self, store: Store, plan: WritePlan) -> None:
        self._contents = writing.Conversion(store, plan)
        self.notes += self._contents.notes
        for new in self._contents.arrays:
            spec = new.like.spec
            how = plan.compression or Compression("gzip" if writing.is_compressed(spec) else "none")
            chunks = writing.chunks_for(spec, new.dtype) if spec.chunks and all(spec.shape) else None
            self._add(new, encoding.compressed(spec, new.dtype, chunks, how))
        self.disk_bytes = 2 * min(self._size, sum(o.nbytes for o in self.outputs if not o.in_place))

    def _plan_copy(self, store: Hdf5Store, plan: WritePlan) -> None:
        everything, planned = store.arrays(), {new.path for new in plan.arrays}
        # A copy of the mapping alone would read the input's files, or zeros once they are out of reach.
        elsewhere = [array for array in everything if array.spec.elsewhere]
        for array in elsewhere:
            if array.spec.problem:
                raise store.fault(array, array.spec.problem)
            self.notes.append(
                f"{array.path} was stored elsewhere ({array.spec.storage}), and is now in the file."
            )
        for new in (*plan.arrays, *_unchanged(store, elsewhere, planned)):
            self._add(new, self._storage(store, new, plan.compression))
        sizes = [(output, _stored_bytes(store, output.array.like)) for output in self.outputs]
        self.disk_bytes = max(self._size - sum(size for o, size in sizes if not o.array.is_added), 0)
        self.disk_bytes += 2 * sum(o.compressed_bytes(size) for o, size in sizes if not o.in_place)
        replaced = [output for output in self.outputs if not output.array.is_added]
        self.edits_copies = (
            not (store.linked_files or elsewhere)
            and sum(size for o, size in sizes if not o.in_place) <= _MOST_WASTE * self._size
            and all(store.can_locate(output.array.like) for output in self.outputs)
            and all(_fits_its_place(store, output) for output in replaced)
            and not _has_second_names(store, replaced, everything)
        )
        if self.edits_copies:
            for start, stop in _kept_ranges(store, replaced, self._size):
                self.copies += copies_of(store.location, str(self.destination), start, stop)
            return
        # The library would copy each of these in one call, deaf to signals and with its index in memory.
        tiny = [array for array in everything if has_tiny_chunks(array.spec, _MOST_TINY_CHUNKS)]
        whole = [one for one in tiny if one.spec.decoding is not None and not store.absent_chunks(one)]
        for new in _unchanged(store, whole, planned):
            self._add(new, self._storage(store, new, None))

    def _storage(self, store: Hdf5Store, new: NewArray, how: Compression | None) -> encoding.Storage:
        """Store a new array as its model is stored, unless that would be slow or could round its values."""
        spec, chunks = new.like.spec, new.like.spec.chunks
        dtype = spec.dtype if spec.dtype.newbyteorder("=") == new.dtype else new.dtype
        if has_tiny_chunks(spec, _MOST_TINY_CHUNKS):
            chunks = writing.chunks_for(spec, dtype)
            self.notes.append(f"{new.path} is now stored in larger chunks: it had {math.prod(spec.grid):,}.")
        if not how and not encoding.LOSSLESS.issuperset(spec.codecs):
            self.notes.append(
                f"{new.path} is now stored with gzip: its filter ({spec.storage}) could round it."
            )
            how = Compression("gzip")
        if how:
            return encoding.compressed(spec, dtype, chunks, how)
        filters = encoding.stored_filters(_open(store.file, new.like.path)) if spec.codecs else ()
        return encoding.Storage(dtype, chunks, filters)

    def write(self, batch: int, units: Sequence[Units], produce: Produce, unflushed: Unflushed) -> None:
        in_place, spans, end = self.outputs[units[0][0]].in_place, [], 0
        path = self.destination if in_place else self.scratch / str(batch)
        with opened(path, unflushed, afresh=not in_place) as descriptor:
            for index, number in ((index, number) for index, numbers in units for number in numbers):
                output = self.outputs[index]
                box, (dtype, chunks, _) = output.box(number), output.storage
                values = produce(output.array, box)
                data = writing.padded(values, chunks or values.shape, dtype)
                if not in_place:
                    mask, data = encoding.encode_chunk(output.storage, data)
                    start = write_at(descriptor, end, _HEADER.pack(index, number, mask, len(data)))
                elif chunks:
                    start = int(self.places[index][number])
                else:
                    start = self.places[index] + byte_offset(box, output.shape, dtype.itemsize)
                end = write_at(descriptor, start, data)
                spans.append((start, end))
            start_flush(descriptor, min(spans)[0], max(spans)[1])
            if in_place and hasattr(os, "posix_fadvise"):
                # The earlier part of a large array is on the disk by now. Giving its pages back lets the next
                # batches reuse them, and fresh memory can take longer to get than to write.
                first = int(self.places[index][0] if chunks else self.places[index])
                if (behind := min(spans)[0] - _CACHED_BYTES - first) > 0:
                    os.posix_fadvise(descriptor, first, behind, os.POSIX_FADV_DONTNEED)

    def assemble(self, store: Store, batches: int, edits: Edits, unflushed: Unflushed) -> list[str]:
        with opened(self.destination, unflushed) as descriptor:
            os.ftruncate(descriptor, self._size if self.edits_copies else 0)
        with _explaining_errors(store), contextlib.closing(mark_as_ours(self._open_output(store))) as file:
            notes = self._lay_out(store, file)
            self._take_in_spools(file, batches)
            for path, values in edits.items():
                node = h5py.HLObject(_open(file, path or "/"))
                for name in values.keys() & node.attrs.keys():
                    del node.attrs[name]
                set_attributes(node, {name: value for name, value in values.items() if value is not None})
        # Opening it again also notes that it has to be flushed, now that the library is done with it.
        with opened(self.destination, unflushed) as descriptor:
            if isinstance(store, Hdf5Store) and not self.edits_copies:
                write_at(descriptor, 0, store.blob.read(0, store.file.userblock_size))
        return notes

    def _open_output(self, store: Store) -> h5py.File:
        access, creation = h5p.create(h5p.FILE_ACCESS), h5p.create(h5p.FILE_CREATE)
        access.set_fclose_degree(h5f.CLOSE_STRONG)
        access.set_file_locking(False, True)  # The stage has a lock of its own.
        access.set_cache(0, 0, 0, 0.0)
        is_old = isinstance(store, Hdf5Store) and (
            store.catalog.is_classic or store.file.id.get_create_plist().get_version()[0] < 2
        )
        # Write the oldest format that will do, so that whatever read the input reads the copy.
        access.set_libver_bounds(h5f.LIBVER_EARLIEST if is_old else h5f.LIBVER_V18, h5f.LIBVER_LATEST)
        name = os.fsencode(self.destination)
        if self.edits_copies:
            return h5py.File(h5f.open(name, h5f.ACC_RDWR, fapl=access))
        if isinstance(store, Hdf5Store):
            creation.set_userblock(store.file.userblock_size)
            rebuild.copy_creation_order(_open(store.file, "/"), creation)
        return h5py.File(h5f.create(name, h5f.ACC_TRUNC, fapl=access, fcpl=creation))

    def _lay_out(self, store: Store, file: h5py.File) -> list[str]:
        if self._contents:
            return _lay_out_conversion(store, self._contents, file, self.outputs)
        assert isinstance(store, Hdf5Store)
        if not self.edits_copies:
            return rebuild.Rebuild(store.file, file, self.outputs).run()
        for output in self.outputs:
            if output.array.is_added:
                rebuild.add_array(store.file, file, output)
        return []

    def _take_in_spools(self, file: h5py.File, batches: int) -> None:
        open_array, taken = functools.lru_cache(1)(functools.partial(_open, file)), 0
        for batch in range(batches):
            with open(self.scratch / str(batch), "rb") as spool:
                while len(header := spool.read(_HEADER.size)) == _HEADER.size:
                    index, number, mask, size = _HEADER.unpack(header)
                    output, data = self.outputs[index], spool.read(size)
                    dataset = open_array(output.array.path or _BARE_ARRAY)
                    origin = [side.start for side in output.box(number)]
                    raw_size = math.prod(output.unit) * output.array.dtype.itemsize
                    if self.edits_copies and size in (raw_size, raw_size + 4):
                        # HDF5 keeps the old mask for a chunk of the old size, so give it another size first.
                        dataset.write_direct_chunk(origin, b"\0")
                    dataset.write_direct_chunk(origin, data, mask)
                    taken += len(data) == size
        if taken != sum(output.units for output in self.outputs if not output.in_place):
            raise RlstatsError(
                f"the unfinished work in {self.scratch} is damaged. Run again without --resume."
            )

    def locate(self, store: Store) -> dict[int, Any]:
        """Return the offset of the values, or of each chunk, of the outputs that are written in place."""
        places: dict[int, Any] = {}
        with contextlib.ExitStack() as stack:
            file = None
            for index, output in enumerate(self.outputs):
                like, chunks = output.array.like, output.storage.chunks
                if not (output.in_place and output.units):
                    continue
                if isinstance(store, Hdf5Store) and self.edits_copies and not output.array.is_added:
                    places[index] = store.chunk_table(like)[:, 1] if chunks else like.address
                    continue
                file = file or stack.enter_context(h5py.File(self.destination, "r", locking=False))
                new, spec = _open(file, output.array.path or _BARE_ARRAY), like.spec._replace(chunks=chunks)
                places[index] = chunk_table(new.chunk_iter, spec)[:, 1] if chunks else new.get_offset()
        return places


def _open(file: h5py.File, path: str) -> Any:
    return h5o.open(file.id, encode(path))


def _unchanged(store: Hdf5Store, arrays: Sequence[Array], planned: set[str]) -> Iterator[NewArray]:
    """Yield those of the arrays that can be written anew, in pieces, and stay exactly what they are."""
    for array in arrays:
        is_plain = array.spec.numeric and array.spec.shape and not array.spec.problem
        if is_plain and array.path not in planned and "" not in store.enums(array.path):
            yield NewArray.unchanged(array)


def _stored_bytes(store: Hdf5Store, array: Array) -> int:
    if type(array.address) is int:
        return array.spec.nbytes
    if array.address is not None:
        return int(store.chunk_table(array)[:, 2].sum())
    return int(_open(store.file, array.path).get_storage_size())


def _fits_its_place(store: Hdf5Store, output: Output) -> bool:
    """Return whether a new array can overwrite the old one in a copy of the file's bytes."""
    array, (dtype, chunks, filters) = output.array.like, output.storage
    spec = array.spec
    if (dtype, chunks) != (spec.dtype, spec.chunks):
        return False
    if not chunks:
        return type(array.address) is int or not spec.nbytes
    if not filters:
        return spec.decoding == () and len(store.chunk_table(array)) == output.units
    dataset = _open(store.file, array.path)
    if filters != encoding.stored_filters(dataset) or not BUILT_IN.issuperset(spec.codecs):
        return False
    # A file may have been told to leave its edge chunks unfiltered, and only their size shows that.
    _, _, sizes, masks = store.chunk_table(array).T
    all_filtered = not np.any((sizes == chunk_bytes(spec)) & (masks == 0))
    is_plain = dataset.get_type() == h5py.h5t.py_create(dtype, logical=True)
    return all_filtered and is_plain and len(sizes) == output.units


def _has_second_names(store: Hdf5Store, replaced: Sequence[Output], everything: Sequence[Array]) -> bool:
    """Return whether a link leads to one of the arrays that are to be replaced."""
    specs = {output.array.like.spec for output in replaced}

    def identity(array: Array) -> Any:
        return array.address or (hash(_open(store.file, array.path)),)

    names = collections.Counter(identity(array) for array in everything if array.spec in specs)
    return any(names[identity(output.array.like)] > 1 for output in replaced)


def _kept_ranges(store: Hdf5Store, replaced: Sequence[Output], size: int) -> Iterator[tuple[int, int]]:
    """Yield the ranges of bytes that a clone copies: all but the long runs of values that are replaced."""
    likes = [output.array.like for output in replaced if output.units and size > _LEAST_SKIP_BYTES]
    whole = np.array([(like.address, like.spec.nbytes) for like in likes if not like.spec.chunks], np.int64)
    table = np.concatenate(
        [whole.reshape(-1, 2), *(store.chunk_table(a)[:, 1:3] for a in likes if a.spec.chunks)]
    )
    starts, stops = np.sort(table[:, 0]), np.sort(table.sum(axis=1))
    # A run of values ends wherever the next piece does not start at once.
    ends_run, at = stops != np.roll(starts, -1), 0
    for start, stop in np.column_stack([starts[np.roll(ends_run, 1)], stops[ends_run]]).tolist():
        if stop - start >= _LEAST_SKIP_BYTES:
            yield at, start
            at = stop
    yield at, size


def _lay_out_conversion(
    store: Store, contents: writing.Conversion, file: h5py.File, outputs: Sequence[Output]
) -> list[str]:
    for path in contents.groups:
        set_attributes(file.require_group(encode(path)) if path else file, store.attributes(path))
    for output in outputs:
        array = output.array
        dataset = encoding.create(file.id, encode(array.path or _BARE_ARRAY), output.shape, output.storage)
        if attributes := store.attributes(array.path):
            set_attributes(h5py.Dataset(dataset) if array.path else file, attributes)
    lost = [other for other in contents.others if not _convert_other(store, other, file)]
    return [f"{other.path}{writing.LEFT_OUT}HDF5 has no type for its values." for other in lost]


def _convert_other(store: Store, array: Array, file: h5py.File) -> bool:
    """Write a scalar, or an array of text, bytes or records. Return whether HDF5 can hold it."""
    dataset = None
    for rows, kind, values in writing.read_other(store, array):
        if kind == "text":
            values = values.astype(h5py.string_dtype())
        elif kind == "bytes":
            cells = [np.frombuffer(cell, np.uint8) for cell in values.ravel()]
            values = writing.object_array(cells, values.shape).astype(h5py.vlen_dtype(np.uint8))
        if dataset is None:
            try:
                h5py.h5t.py_create(values.dtype, logical=True)
            except TypeError:
                return False
            shape = values.shape if rows is ... else array.spec.shape
            dataset = file.create_dataset(encode(array.path or _BARE_ARRAY), shape, values.dtype)
        if values.size:
            # Plain assignment would take rows of equal length for one rectangular array.
            dataset.write_direct(np.array(values, order="C"), dest_sel=None if rows is ... else rows)
    set_attributes(dataset, store.attributes(array.path))
    return True


def set_attributes(node: Any, values: Mapping[str, Any]) -> None:
    """Set values of any origin. What HDF5 has no type for, such as a dictionary, becomes JSON text."""
    for name, given in values.items():
        value = given.text if isinstance(given, writing.Document) else given
        try:
            kinds = set(map(type, np.array(value, object).flat)) if isinstance(value, list) else set()
            is_mixed = len(kinds) > 1 and kinds != {int, float}
            node.attrs[name] = json.dumps(value) if is_mixed else value
        except (TypeError, ValueError, OverflowError):
            node.attrs[name] = json.dumps(value)


@contextlib.contextmanager
def _explaining_errors(store: Store) -> Iterator[None]:
    """Raise a failure of the disk as an `OSError`. HDF5 has its number only in the text of its exception."""
    try:
        yield
    except RlstatsError:
        raise
    except (*H5_ERRORS, RecursionError) as error:
        found = re.search(r"errno = ([0-9]+)", f"{error} {error.__context__}")
        code = int(found[1]) if found else getattr(error, "errno", None)
        if code in errno.errorcode:
            raise OSError(code, os.strerror(code or 0)) from error
        message = f"{store.location} cannot be copied as HDF5 ({error}). If it is damaged, restore it."
        raise RlstatsError(message) from error
