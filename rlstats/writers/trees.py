"""Write columns as the arrays of HDF5 files or Zarr stores, in blocks that threads and ranks share.

An HDF5 file has one writer. So the structure is made once, with room for the plain arrays, whose blocks are
then written at their offsets. Compressed chunks and texts have no size in advance, and wait in spool files.
"""

from __future__ import annotations

import collections
import dataclasses
import json
import zipfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import numpy as np
from numpy.typing import NDArray

from rlstats.aliases import Json, Shape
from rlstats.errors import RlstatsError, UsageError
from rlstats.files.writes import opened, start_flush, write_at
from rlstats.segments import Segments
from rlstats.storage.base import BYTES, TEXT, is_within
from rlstats.storage.hdf5.writer import set_attributes
from rlstats.storage.writer import (
    Compression,
    ancestors,
    deflated,
    is_compressed,
    object_array,
    padded,
    to_json,
)
from rlstats.storage.zarr.writer import check_name
from rlstats.tuning import TUNING
from rlstats.writers.extras import records
from rlstats.writers.recording import ROOT, TASKS_ATTRIBUTE, Column, Recording, Work

_CHUNK_BYTES, _USUAL_GZIP = 256 << 10, 4


@dataclass
class Tree:
    """One file or store of a copy."""

    file: Path
    episodes: range
    path_of: Callable[[str, int], str]
    """Given the name of a column and an episode, the path of the array that holds its rows."""
    is_flat: bool = False
    """Whether each column is one array through all episodes."""
    attributes: dict[str, Json] = dataclasses.field(default_factory=dict)
    """By the path of their group or array."""
    arrays: dict[str, NDArray[Any]] = dataclasses.field(default_factory=dict)
    """The small ones, which are not per step."""


class _Arrays(NamedTuple):
    """The arrays that one column has in one tree."""

    tree: Tree
    column: Column
    rows: Segments
    compression: Compression | None

    @property
    def height(self) -> int:
        """The rows in a chunk, unless the array is shorter. A camera has a chunk for each frame."""
        return 1 if self.column.kind == "frames" else max(1, _CHUNK_BYTES // self.column.row_bytes)

    def shapes(self, recording: Recording) -> Iterator[tuple[str, Shape, Shape]]:
        """Yield the path, the shape and the chunk shape of each array."""
        column = self.column
        for episode, rows in zip(self.tree.episodes, self.rows.lengths.tolist(), strict=False):
            row, position = column.row_shape, int(recording.kept.episodes[episode])
            if column.reader_of and column.reader_of(episode).is_ragged:
                row = column.reader_of(episode).row_shape_in(position)
            chunks = tuple(max(n, 1) for n in (min(self.height, rows), *row))
            yield self.tree.path_of(column.name, episode), (rows, *row), chunks

    def pieces(self, recording: Recording, block: range) -> Iterator[tuple[int, int, NDArray[Any]]]:
        """Yield the number of each array that a block touches, its first row there, and those rows."""
        values, at = recording.read(self.column, block, self.tree.episodes), 0
        touched, counts = self.rows.touched(block)
        for number, count in enumerate(counts.tolist(), touched.start):
            yield number, block.start + at - int(self.rows.starts[number]), values[at : at + count]
            at += count


def write_trees(recording: Recording, work: Work, trees: Sequence[Tree]) -> None:
    first = trees[0]
    paths = [*(first.path_of(name, 0) for name in recording.columns), *first.arrays]
    groups = {group for path in paths for group in ancestors(path)}
    if taken := [path for path, count in collections.Counter(paths).items() if count > 1 or path in groups]:
        raise RlstatsError(
            f"two fields would both be stored at {taken[0]}. Give one another name with --rename."
        )
    for tree in trees:
        _add_attributes(recording, tree)
    for name in [*_placeable(recording, recording.extras.members), ROOT]:
        recording.extras.members.pop(name, None)
    tasks = {TASKS_ATTRIBUTE: json.dumps(dict(enumerate(recording.tasks)))} if recording.tasks else {}
    for tree in trees:
        tree.attributes[""] |= tasks | records(recording, tree.episodes)
    planned = [
        [_plan(recording, work, tree, column) for column in recording.columns.values()] for tree in trees
    ]
    (_write_hdf5 if work.format == "hdf5" else _write_zarr)(recording, work, planned)


def _placeable(recording: Recording, members: Json) -> list[str]:
    """Return the names that are columns of the copy, or groups around them."""
    return [name for name in members if any(is_within(column, name) for column in recording.columns)]


def _add_attributes(recording: Recording, tree: Tree) -> None:
    """Put the attributes of arrays and groups on them. A flat array gets those that all episodes share."""
    shared = recording.extras.members
    placed = {name: shared[name] for name in _placeable(recording, shared)}
    tree.attributes[""] = shared.get(ROOT, {}) | tree.attributes.get("", {})
    for episode in tree.episodes:
        own = recording.episode_extras[episode].members if len(tree.episodes) == 1 or not tree.is_flat else {}
        found = placed | {name: own.pop(name) for name in _placeable(recording, own)}
        tree.attributes |= {tree.path_of(name, episode): attributes for name, attributes in found.items()}


def _plan(recording: Recording, work: Work, tree: Tree, column: Column) -> _Arrays:
    """Compress a column if the user says so, or else if it was compressed."""
    rows, field = recording.rows(column, tree.episodes), column.reader and column.reader.field
    was_compressed = field and (is_compressed(field.arrays[0].spec) or field.kind in ("video", "encoded"))
    usual = "gzip" if work.format == "hdf5" else "lz4"
    how = work.compression or Compression(usual if was_compressed and column.kind != "pictures" else "none")
    if how.name not in ("none", "gzip", *(() if work.format == "hdf5" else ("lz4", "zstd"))):
        raise UsageError(f"this copy cannot be compressed with {how.name}. Pass --compression gzip, or none.")
    is_plain = how.name == "none" or column.dtype.hasobject
    rows = Segments(rows.ends[-1:]) if tree.is_flat else rows
    return _Arrays(tree, column, rows, None if is_plain else how)


def _blocks(recording: Recording, all_arrays: Sequence[_Arrays]) -> list[tuple[_Arrays, range]]:
    return [
        (arrays, block)
        for arrays in all_arrays
        for block in recording.blocks(arrays.column, arrays.tree.episodes, arrays.rows.starts, arrays.height)
    ]


def _run(work: Work, step: str, blocks: list[tuple[_Arrays, range]], write: Callable[[int], None]) -> None:
    costs = [len(block) * arrays.column.row_bytes for arrays, block in blocks]
    work.journal.run(step, "writing", costs, write, bytes_each=4 * TUNING.copy_block_bytes)


def _is_spooled(arrays: _Arrays) -> bool:
    return bool(arrays.compression) or arrays.column.dtype.hasobject


def _write_hdf5(recording: Recording, work: Work, planned: list[list[_Arrays]]) -> None:
    every, unflushed = [arrays for own in planned for arrays in own], work.journal.unflushed
    early = _blocks(recording, [arrays for arrays in every if _is_spooled(arrays)])
    late = _blocks(recording, [arrays for arrays in every if not _is_spooled(arrays)])
    work.require_space(sum(len(block) * arrays.column.row_bytes for arrays, block in late))
    spools: dict[int, list[Path]] = {id(arrays): [] for arrays in every}
    for number, (arrays, _) in enumerate(early):
        spools[id(arrays)].append(work.stage.scratch / f"spool-{number}")

    def spool(number: int) -> None:
        arrays, block = early[number]
        with (path := work.stage.scratch / f"spool-{number}").open("wb") as file:
            for index, start, values in arrays.pieces(recording, block):
                cells = _encoded(arrays, values, min(arrays.height, int(arrays.rows.lengths[index])))
                np.save(file, np.array([index, start, *map(len, cells)]))
                file.writelines(cells)
        unflushed.add(path)

    def lay_out(number: int) -> list[list[int | None]]:
        tree = planned[number][0].tree
        tree.file.parent.mkdir(parents=True, exist_ok=True)
        with h5py.File(tree.file, "w", locking=False) as file:
            offsets = [_create(recording, file, arrays, spools[id(arrays)]) for arrays in planned[number]]
            for path, values in tree.arrays.items():
                file[path] = values.astype(TEXT) if values.dtype.hasobject else values
            for path, attributes in tree.attributes.items():
                set_attributes(file[path or "/"], attributes)
        unflushed.add(tree.file)
        return offsets

    _run(work, "spool", early, spool)
    laid_out = work.journal.run("structure", "", [1] * len(planned), lay_out, holds_gil=True)
    offsets = dict(zip(map(id, every), (own for tree in laid_out for own in tree), strict=True))

    def fill(number: int) -> None:
        arrays, block = late[number]
        with opened(arrays.tree.file, unflushed) as descriptor:
            for index, start, values in arrays.pieces(recording, block):
                if values.size:
                    at = offsets[id(arrays)][index] + start * values[0].nbytes
                    start_flush(descriptor, at, write_at(descriptor, at, np.ascontiguousarray(values)))

    _run(work, "fill", late, fill)


def _encoded(arrays: _Arrays, values: NDArray[Any], height: int) -> list[bytes]:
    """Return the compressed chunks of some rows, or the bytes of each of their texts or pictures."""
    if not arrays.compression:
        return [cell.encode() if isinstance(cell, str) else cell for cell in values.flat]
    shape, level = (height, *values.shape[1:]), arrays.compression.level or _USUAL_GZIP
    chunks = (padded(values[at : at + height], shape, values.dtype) for at in range(0, len(values), height))
    return [deflated("zlib", chunk.reshape(-1).view(np.uint8), level) for chunk in chunks]


def _create(recording: Recording, file: h5py.File, arrays: _Arrays, spools: list[Path]) -> list[int | None]:
    """Create a column's arrays, with what was spooled for them. Return the offset of each plain one."""
    column, how, offsets = arrays.column, arrays.compression, []
    allocated = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    allocated.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
    pieces = (piece for path in spools for piece in _unspooled(path))
    piece = next(pieces, None)
    for index, (path, shape, chunks) in enumerate(arrays.shapes(recording)):
        plain = {} if column.dtype.hasobject else {"dcpl": allocated, "fill_time": "never"}
        storage = {"chunks": chunks, "compression": how.level or _USUAL_GZIP} if how else plain
        array = file.create_dataset(path, shape, column.dtype, **storage)
        while piece and piece[0] == index:
            _put(array, *piece[1:])
            piece = next(pieces, None)
        offsets.append(None if _is_spooled(arrays) else array.id.get_offset())
    return offsets


def _unspooled(path: Path) -> Iterator[tuple[int, int, list[bytes]]]:
    with path.open("rb") as file:
        while file.peek(1):
            index, start, *sizes = np.load(file).tolist()
            yield index, start, [file.read(size) for size in sizes]


def _put(array: h5py.Dataset, start: int, cells: list[bytes]) -> None:
    if array.dtype.metadata == BYTES.metadata:
        # Given in one call, h5py would take pictures of equal size for a table.
        for row, cell in enumerate(cells, start):
            array[row] = np.frombuffer(cell, np.uint8)
    elif array.dtype.hasobject:
        values = object_array(cells, (-1, *array.shape[1:]))
        array[start : start + len(values)] = values
    else:
        for number, chunk in enumerate(cells):
            array.id.write_direct_chunk((start + number * array.chunks[0], *[0] * (array.ndim - 1)), chunk)


def _write_zarr(recording: Recording, work: Work, planned: list[list[_Arrays]]) -> None:
    import zarr
    from zarr.dtype import VariableLengthBytes

    ((first, *_),) = planned
    tree, version = first.tree, 3 if work.format == "zarr3" else 2
    is_zipped, unflushed = tree.file.suffix == ".zip", work.journal.unflushed
    root = work.stage.scratch / "store" if is_zipped else tree.file

    def lay_out(_: int) -> None:
        top = zarr.open_group(root, mode="w", zarr_format=version)  # type: ignore[arg-type]

        def create(path: str, shape: Shape, dtype: np.dtype[Any], **more: Any) -> Any:
            check_name(tree.file.name, path)
            kind: Any = str if dtype.hasobject else dtype
            if dtype.metadata == BYTES.metadata:
                kind = VariableLengthBytes()
            return top.create_array(path, shape=shape, dtype=kind, **more)

        for arrays in planned[0]:
            codec = _zarr_codec(arrays.compression, version)
            for path, shape, chunks in arrays.shapes(recording):
                create(path, shape, arrays.column.dtype, chunks=chunks, compressors=codec)
        for path, values in tree.arrays.items():
            is_text = values.dtype.kind in "OS"
            create(path, values.shape, np.dtype(object) if is_text else values.dtype)[...] = (
                values.astype(str).astype(object) if is_text else values
            )
        for path, attributes in tree.attributes.items():
            (top[path] if path else top).update_attributes(json.loads(to_json(attributes)))
        for file in root.rglob("*"):
            unflushed.add(file)

    def fill(number: int) -> None:
        arrays, block = blocks[number]
        for index, start, values in arrays.pieces(recording, block):
            path = root / tree.path_of(arrays.column.name, index)
            array = zarr.open_array(path, mode="r+", zarr_format=version)  # type: ignore[arg-type]
            array[start : start + len(values)] = values
            for row in range(start, start + len(values), array.chunks[0]) if values.size else ():
                unflushed.add(
                    path / array.metadata.encode_chunk_key((row // array.chunks[0], *[0] * (array.ndim - 1)))
                )

    def pack(_: int) -> None:
        with zipfile.ZipFile(tree.file, "w") as archive:
            for path in sorted(path for path in root.rglob("*") if path.is_file()):
                archive.write(path, path.relative_to(root))
        unflushed.add(tree.file)

    blocks = _blocks(recording, planned[0])
    # A chunk that is left out for holding only zeros could not be told from a lost one.
    with zarr.config.set({"array.write_empty_chunks": True}):
        work.journal.run("structure", "", [1], lay_out)
        _run(work, "fill", blocks, fill)
    work.journal.run("pack", "", [1] * is_zipped, pack)


def _zarr_codec(how: Compression | None, version: int) -> Any:
    import numcodecs
    import zarr.codecs

    if not how:
        return None
    name, level = "zlib" if how.name == "gzip" else how.name, min(how.level or 5, 9)
    if version == 2:
        return numcodecs.Blosc(name, level)
    return zarr.codecs.BloscCodec(cname=name, clevel=level)  # type: ignore[arg-type]
