"""Write an HDF5 file from many threads and ranks, with a library that allows one writer.

The library only lays out the structure, in `assemble`. Unfiltered values then go straight to their offsets
in the file. Filtered chunks are encoded beforehand into spool files, which `assemble` takes in.

Where the structure can stay as it is, the file is cloned: its bytes are copied, but for those to be replaced.
That is the fastest way, and keeps everything. Otherwise it is rebuilt.
"""

from __future__ import annotations

import contextlib
import errno
import math
import os
import re
import struct
from collections.abc import Iterator, Sequence
from typing import Any

import h5py
from h5py import h5f, h5o, h5p

from rlstats.errors import RlstatsError
from rlstats.files.local import OpenFile
from rlstats.files.writes import COPY_BYTES, Unflushed, copies_of, opened, start_flush, write_at
from rlstats.storage.base import Array, Store, piece_shape
from rlstats.storage.hdf5 import rebuild as hdf5_rebuild
from rlstats.storage.hdf5 import slots as hdf5_slots
from rlstats.storage.hdf5.attributes import set_attributes
from rlstats.storage.hdf5.catalog import encode
from rlstats.storage.hdf5.chunks import chunk_table, has_tiny_chunks
from rlstats.storage.hdf5.cloning import LEAST_SKIP_BYTES, fits_its_place, has_aliases, replaced_extents
from rlstats.storage.hdf5.conversion import BARE_ARRAY, convert
from rlstats.storage.hdf5.opening import accounted_for
from rlstats.storage.hdf5.skeleton import MOST_ARRAYS, Skeleton
from rlstats.storage.hdf5.slots import Slot
from rlstats.storage.hdf5.sources import H5_ERRORS
from rlstats.storage.hdf5.store import Hdf5Store
from rlstats.storage.writing.base import (
    BEST_RATIO,
    Compression,
    Edits,
    NewArray,
    Order,
    Output,
    Produce,
    Run,
    Writer,
    ancestors,
    padded,
)
from rlstats.storage.writing.conversion import Conversion, chunks_for, is_compressed

# A chunk that is encoded again may not fit its old place. A clone may waste this share of the file so.
_MOST_WASTE = 0.03
# A logger that appends a step at a time leaves millions, and each costs as much as 50 kB of values.
_MOST_TINY_CHUNKS = 1 << 15
# Before each chunk in a spool: its output, its number, its filter mask and its size.
_HEADER = struct.Struct("<4Q")


class Hdf5Writer(Writer):
    def __init__(self, store: Store, order: Order) -> None:
        super().__init__(order)
        self._size = store.stored_bytes()
        self._contents: Conversion | None = None
        self._known: list[str] = []
        self._is_clone = False
        self._kept: list[tuple[int, int]] = []
        if not isinstance(store, Hdf5Store):
            self._plan_conversion(store, order)
        elif (known := store.skeleton) and known.plan and known.plan[0] == order[2:]:
            vars(self).update(known.plan[1], destination=order.destination, scratch=order.scratch)
        else:
            self._plan_copy(store, order)
            if store.skeleton:
                store.skeleton.plan = order[2:], dict(vars(self))
        self.copies = [
            copy for span in self._kept for copy in copies_of(store.location, str(self.destination), *span)
        ]
        self.assembly_bytes = 0 if self._is_clone else self._size

    def _plan_conversion(self, store: Store, order: Order) -> None:
        self._contents = Conversion(store, order)
        self.notes += self._contents.notes
        for new in self._contents.arrays:
            spec = new.like.spec
            how = order.compression or Compression("gzip" if is_compressed(spec) else "none")
            chunks = chunks_for(spec, new.dtype) if spec.chunks and all(spec.shape) else None
            self.outputs.append(_output(new, hdf5_slots.compressed_slot(spec, new.dtype, chunks, how)))
        encoded = sum(output.nbytes for output in self.outputs if not output.late)
        self.needed = sum(output.nbytes for output in self.outputs if output.late)
        self.needed += 2 * max(min(encoded, self._size), encoded // BEST_RATIO)

    def _plan_copy(self, store: Hdf5Store, order: Order) -> None:
        is_small = len(order.known) <= MOST_ARRAYS and self._size <= COPY_BYTES
        everything = store.arrays() if is_small else [*order.known, *_beyond(store, order.known)]
        arrays = [*order.arrays, *self._stored_elsewhere(store, everything, order)]
        self.outputs = [_output(new, self._slot(store, new, order.compression)) for new in arrays]
        replaced = [output for output in self.outputs if output.array.path == output.array.like.path]
        stored = [_stored_bytes(store, output.array.like) for output in self.outputs]
        encoded = sum(
            max(size * output.nbytes // max(output.array.like.spec.nbytes, 1), output.nbytes // BEST_RATIO)
            for output, size in zip(self.outputs, stored, strict=True)
            if not output.late
        )
        freed = sum(n for o, n in zip(self.outputs, stored, strict=True) if o.array.path == o.array.like.path)
        self.needed = max(self._size - freed, 0) + 2 * encoded + sum(o.nbytes for o in self.outputs if o.late)
        self._is_clone = self.edits_copies = (
            not store.linked_files
            and not any(array.spec.elsewhere for array in everything)
            and sum(n for o, n in zip(self.outputs, stored, strict=True) if not o.late)
            <= _MOST_WASTE * self._size
            and all(store.can_locate(output.array.like) for output in self.outputs)
            and all(fits_its_place(store, output) for output in replaced)
            and not has_aliases(store, replaced, everything)
        )
        if not self._is_clone:
            self._known = [array.path for array in order.known]
            for new in _slow_to_copy(store, everything, {new.path for new in arrays}):
                self.outputs.append(_output(new, self._slot(store, new, None)))
            return
        at = 0
        skipped = replaced_extents(store, replaced) if self._size > LEAST_SKIP_BYTES else []
        for start, stop in [*skipped, (self._size, self._size)]:
            self._kept += [(at, start)] if at < start else []
            at = stop

    def _stored_elsewhere(self, store: Store, everything: list[Array], order: Order) -> Iterator[NewArray]:
        """A copy of the mapping alone would read the input's files, or zeros once they are out of reach."""
        ordered = {new.path for new in order.arrays}
        for array in everything:
            spec = array.spec
            if spec.elsewhere:
                if spec.problem:
                    raise store.fault(array, spec.problem)
                self.notes.append(
                    f"{array.path} was stored elsewhere ({spec.storage}), and is now in the file."
                )
                if spec.numeric and spec.shape and array.path not in ordered:
                    yield NewArray(array.path, array, spec.dtype.newbyteorder("="))

    def _slot(self, store: Hdf5Store, new: NewArray, how: Compression | None) -> Slot:
        spec = new.like.spec
        dtype = spec.dtype if spec.dtype.newbyteorder("=") == new.dtype else new.dtype
        chunks = spec.chunks
        if has_tiny_chunks(spec, _MOST_TINY_CHUNKS):
            chunks = chunks_for(spec, dtype)
            self.notes.append(f"{new.path} is now stored in larger chunks: it had {math.prod(spec.grid):,}.")
        if how:
            return hdf5_slots.compressed_slot(spec, dtype, chunks, how)
        if not spec.codecs:
            return Slot(dtype, chunks)
        filters = hdf5_slots.stored_filters(_open(store.file, new.like.path))
        if hdf5_slots.is_lossless(filters):
            return Slot(dtype, chunks, filters)
        self.notes.append(f"{new.path} is now stored with gzip: its filter ({spec.storage}) could round it.")
        return hdf5_slots.compressed_slot(spec, dtype, chunks, Compression("gzip"))

    def write(self, batch: int, runs: Sequence[Run], produce: Produce, unflushed: Unflushed) -> None:
        if self.outputs[runs[0].output].late:
            with opened(self.destination, unflushed) as descriptor:
                spans = [span for run in runs for span in self._write_in_place(descriptor, run, produce)]
                start_flush(descriptor, min(spans)[0], max(spans)[1])
            return
        with opened(self.scratch / str(batch), unflushed, afresh=True) as descriptor:
            at = 0
            for index, units in runs:
                output = self.outputs[index]
                for number in units:
                    chunk = padded(
                        produce(output.array, output.box(number)), output.unit, output.recipe.dtype
                    )
                    mask, data = hdf5_slots.encoder(output.recipe)(chunk)
                    at = write_at(descriptor, at, _HEADER.pack(index, number, mask, len(data)))
                    at = write_at(descriptor, at, data)
            start_flush(descriptor, 0, at)

    def _write_in_place(self, descriptor: int, run: Run, produce: Produce) -> Iterator[tuple[int, int]]:
        output, place = self.outputs[run.output], self.places[run.output]
        slot: Slot = output.recipe
        for number in run.units:
            box = output.box(number)
            values = produce(output.array, box)
            if slot.chunks:
                start = int(place[number])
            else:
                first = 0
                for side, n in zip(box, output.shape, strict=True):
                    first = first * n + side.start
                start = place + first * slot.dtype.itemsize
            yield start, write_at(descriptor, start, padded(values, slot.chunks or values.shape, slot.dtype))

    def assemble(self, store: Store, batches: int, edits: Edits, unflushed: Unflushed) -> list[str]:
        # The library would do to a clone what it did to that of the last file with the same skeleton.
        only_edits = (
            self._is_clone and not batches and all(o.array.path == o.array.like.path for o in self.outputs)
        )
        skeleton = store.skeleton if only_edits and isinstance(store, Hdf5Store) else None
        former, edited = skeleton.edited if skeleton else (None, None)
        if edited and former is edits:
            with opened(self.destination, unflushed) as descriptor:
                os.ftruncate(descriptor, edited.size)
                for at, bone in edited.bones:
                    write_at(descriptor, at, bone)
            return []
        notes = self._assemble_by_library(store, batches, edits, unflushed)
        if skeleton:
            skeleton.edited = edits, Skeleton.of(OpenFile(self.destination), skeleton.holes)
        return notes

    def _assemble_by_library(
        self, store: Store, batches: int, edits: Edits, unflushed: Unflushed
    ) -> list[str]:
        with opened(self.destination, unflushed, afresh=not self._is_clone) as descriptor:
            os.ftruncate(descriptor, self._size if self._is_clone else 0)
        with _reported(store), contextlib.closing(accounted_for(self._open_output(store))) as file:
            notes = self._lay_out(store, file)
            self._take_in_spools(file, batches)
            for path, values in edits.items():
                node = file[encode(path)] if path else file
                for name in values.keys() & node.attrs.keys():
                    del node.attrs[name]
                set_attributes(node, {name: value for name, value in values.items() if value is not None})
        with opened(self.destination, unflushed) as descriptor:
            if isinstance(store, Hdf5Store) and not self._is_clone and store.file.userblock_size:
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
        # The oldest format that will do, so that whatever read the input reads the copy.
        access.set_libver_bounds(h5f.LIBVER_EARLIEST if is_old else h5f.LIBVER_V18, h5f.LIBVER_LATEST)
        name = os.fsencode(self.destination)
        if self._is_clone:
            return h5py.File(h5f.open(name, h5f.ACC_RDWR, fapl=access))
        if isinstance(store, Hdf5Store):
            creation.set_userblock(store.file.userblock_size)
            hdf5_rebuild.copy_creation_order(_open(store.file, "/"), creation)
        return h5py.File(h5f.create(name, h5f.ACC_TRUNC, fapl=access, fcpl=creation))

    def _lay_out(self, store: Store, file: h5py.File) -> list[str]:
        if self._contents:
            return convert(store, self._contents, file, self.outputs)
        assert isinstance(store, Hdf5Store)
        if not self._is_clone:
            return hdf5_rebuild.Rebuild(store.file, file, self.outputs, self._known).run()
        for output in self.outputs:
            if output.array.path != output.array.like.path:
                hdf5_rebuild.add_array(store.file, file, output)
        return []

    def _take_in_spools(self, file: h5py.File, batches: int) -> None:
        current, dataset, taken = -1, None, 0
        for batch in range(batches):
            with open(self.scratch / str(batch), "rb") as spool:
                while len(header := spool.read(_HEADER.size)) == _HEADER.size:
                    index, number, mask, size = _HEADER.unpack(header)
                    output, data = self.outputs[index], spool.read(size)
                    if dataset is None or index != current:
                        current, dataset = index, _open(file, output.array.path or BARE_ARRAY)
                    origin = [side.start for side in output.box(number)]
                    if self._is_clone and size - math.prod(output.unit) * output.array.dtype.itemsize in (
                        0,
                        4,
                    ):
                        # HDF5 keeps the old mask for a chunk of the old size, so give it another size first.
                        dataset.write_direct_chunk(origin, b"\0")
                    dataset.write_direct_chunk(origin, data, mask)
                    taken += len(data) == size
        if taken != sum(output.units for output in self.outputs if not output.late):
            raise RlstatsError(
                f"the unfinished work in {self.scratch} is damaged. Run again without --resume."
            )

    def locate(self, store: Store) -> dict[int, Any]:
        """For each late output, the offset of its values, or of each of its chunks."""
        places: dict[int, Any] = {}
        with contextlib.ExitStack() as stack:
            file = None
            for index, output in enumerate(self.outputs):
                like = output.array.like
                if not (output.late and output.units):
                    continue
                if self._is_clone and output.array.path == like.path:
                    assert isinstance(store, Hdf5Store)
                    places[index] = store.chunk_table(like)[:, 1] if like.spec.chunks else like.address
                    continue
                file = file or stack.enter_context(h5py.File(self.destination, "r", locking=False))
                dataset, chunks = _open(file, output.array.path or BARE_ARRAY), output.recipe.chunks
                spec = like.spec._replace(chunks=chunks)
                places[index] = (
                    chunk_table(dataset.chunk_iter, spec)[:, 1] if chunks else dataset.get_offset()
                )
        return places


def _output(new: NewArray, slot: Slot) -> Output:
    spec = new.like.spec
    unit = slot.chunks or piece_shape(spec.shape, max(slot.dtype.itemsize, spec.dtype.itemsize))
    return Output(new, tuple(max(side, 1) for side in unit), slot, late=not slot.filters)


def _open(file: h5py.File, path: str) -> Any:
    return h5o.open(file.id, encode(path))


def _beyond(store: Store, known: Sequence[Array]) -> Iterator[Array]:
    """The arrays that the caller's walk did not reach. That walk took whole groups, or single arrays."""
    paths = {array.path for array in known}
    groups = {group for path in paths for group in ancestors(path)}
    # An episode's group lies at most two deep, and listing each of those would double the cost of the walk.
    for group in ("", *(["data"] if "data" in groups else [])):
        for name in store.members(group):
            path = f"{group}/{name}" if group else name
            if path not in paths and path not in groups:
                yield from store.arrays(path)


def _stored_bytes(store: Hdf5Store, array: Array) -> int:
    if type(array.address) is int:
        return array.spec.nbytes
    if array.address is not None:
        return int(store.chunk_table(array)[:, 2].sum())
    return int(_open(store.file, array.path).get_storage_size())


def _slow_to_copy(store: Hdf5Store, everything: Sequence[Array], taken: set[str]) -> Iterator[NewArray]:
    """The library would copy each of these in one call, deaf to signals and with its whole index in
    memory.
    """
    for array in everything:
        spec = array.spec
        if array.path not in taken and spec.decoding is not None and has_tiny_chunks(spec, _MOST_TINY_CHUNKS):
            is_enum = h5py.check_enum_dtype(_open(store.file, array.path).dtype)
            if not (spec.problem or is_enum or store.absent_chunks(array)):
                yield NewArray(array.path, array, spec.dtype.newbyteorder("="))


@contextlib.contextmanager
def _reported(store: Store) -> Iterator[None]:
    """HDF5 puts the system's error number in the text of whichever exception it raises."""
    try:
        yield
    except RlstatsError:
        raise
    except (*H5_ERRORS, RecursionError) as error:
        found = re.search(r"errno = ([0-9]+)", f"{error} {error.__context__}")
        code = int(found[1]) if found else getattr(error, "errno", None)
        if code in errno.errorcode:
            raise OSError(code, os.strerror(code or 0)) from error
        raise RlstatsError(
            f"{store.location} cannot be copied as HDF5 ({error}). If it is damaged, restore it."
        ) from error
