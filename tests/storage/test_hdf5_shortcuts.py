"""The ways around the HDF5 library are taken where they are safe, and only there."""

import errno
import os
import zlib
from contextlib import closing

import h5py
import numpy as np
import pytest
from h5py import h5d, h5p, h5s, h5t

from builders import write_hdf5
from memory_location import MemoryBlob, in_memory
from rlstats import RlstatsError
from rlstats.files.buffers import PIECE_BYTES, Scratch
from rlstats.files.location import OpenFile
from rlstats.files.places import locate
from rlstats.kernels.rows import MOST_AXES
from rlstats.storage import batches
from rlstats.storage.base import Array, NpyHeader, Spec
from rlstats.storage.hdf5 import catalog, chunks, headers, opening
from rlstats.storage.hdf5.store import Hdf5Store
from storage.test_hdf5_store import X, opened, outcome, shortcuts, write_groups, write_virtual  # noqa: F401


@pytest.mark.parametrize(
    "options", [{}, {"chunks": (2, 3)}, {"chunks": (2, 3), "compression": "gzip", "shuffle": True}]
)
def test_the_kernel_reads_ordinary_runs_and_columns(tmp_path, monkeypatch, options):
    due = np.concatenate([X[1:5], -X[:2]])
    with opened(write_groups(tmp_path / "a.h5", [X, -X[:3]], **options)) as store:
        (column,), out = store.columns(["episode_0", "episode_1"]), np.empty_like(due)
        runs = [(column[0], 1, 5), (column[1], 0, 2)]
        assert batches.read_runs(store.blob, runs, out) and np.array_equal(out, due)
        table, out = np.array([[0, 1, 5], [1, 0, 2]]), np.empty_like(due)
        assert batches.read_column(store.blob, column, table, out) and np.array_equal(out, due)
        assert not batches.read_runs(store.blob, [(column[0], 2, 2)], out[:0])
        with monkeypatch.context() as patch:  # The bytes of a remote file may be displaced meanwhile.
            places = iter([store.blob.on_disk(), None])
            patch.setattr(OpenFile, "on_disk", lambda _: next(places))
            assert not batches.read_runs(store.blob, runs, out)
        offered = []
        monkeypatch.setattr(batches, "read_runs", lambda _, runs, out: offered.append(len(runs)))
        store.read_runs(runs, out), store.read_runs(runs[:1], out[:4])
        assert offered == ([2, 1] if options else [2])


@pytest.mark.parametrize(
    ("shape", "sides", "decoding", "due"),
    [
        ((2,) * MOST_AXES, None, None, True),
        ((2,) * (MOST_AXES + 1), None, None, False),
        ((PIECE_BYTES + 1,), None, None, True),
        ((PIECE_BYTES + 1,), (PIECE_BYTES,), (), True),
        ((PIECE_BYTES + 1,), (PIECE_BYTES + 1,), (), False),
        ((2, 2), (2, 2), ("zstd",), False),
        ((2, 2), None, NpyHeader(128, False), True),
        ((2, 2), None, NpyHeader(128, True), False),
    ],
)
def test_the_kernel_is_not_given_what_it_would_misread_or_has_no_room_for(shape, sides, decoding, due):
    assert bool(batches._plan(Spec(shape, np.dtype("u1"), sides, decoding=decoding), np.dtype("u1"))) == due


def test_a_table_of_chunks_is_in_the_order_of_the_grid_and_has_none_from_beyond_it():
    spec = Spec((4, 4), X.dtype, (2, 2))
    listed = [((2, 2), 0, 100, 5), ((0, 4), 0, 200, 6), ((0, 2), 1, 300, 7), ((4, 0), 0, 400, 8)]
    table = chunks.chunk_table(lambda note: list(map(note, listed)), spec)
    assert table.tolist() == [[1, 300, 7, 1], [3, 100, 5, 0]]
    found = [chunks.find_chunk(table, spec, origin) for origin in ((0, 0), (0, 2), (2, 0), (2, 2))]
    assert found == [[], [300, 7, 1], [], [100, 5, 0]]


@pytest.mark.parametrize(
    ("rows", "steps", "content", "due"),
    [
        (1, (), b"ab", b"a"),
        (1, ("zlib",), zlib.compress(b"ab"), b"a"),
        (2, ("shuffle",), b"ab", b"ab"),
        (1, ("shuffle",), b"ab", None),
    ],
)
def test_an_edge_chunk_that_may_be_unfiltered_is_left_to_the_library(rows, steps, content, due):
    spec, table = Spec((rows,), np.dtype("u1"), (2,), decoding=steps), np.array([[0, 0, len(content), 0]])
    found = chunks.read_chunk(MemoryBlob(content), spec, table, (slice(0, rows),), Scratch())
    assert (None if found is None else found.tobytes()) == due
    with pytest.raises(ValueError, match="recorded as 0"):
        chunks.read_chunk(MemoryBlob(content), spec, table * 0, (slice(0, rows),), Scratch())


def test_tiny_chunks_are_read_in_portions_from_any_row(tmp_path, monkeypatch):
    monkeypatch.setattr(chunks, "_CHUNKS_AT_ONCE", 5)
    values = np.arange(140, dtype="u1").reshape(70, 2)
    with h5py.File(write_hdf5(tmp_path / "a.h5", {"x": values}, chunks=(1, 1)), "a") as file:
        file["y"] = values[:0]
        file.create_dataset("z", data=values[:3, 0], chunks=(1,))
    with opened(tmp_path / "a.h5") as store:
        x, empty, few = store.arrays()
        assert np.array_equal(store.read_box(x, (slice(3, 9), slice(1, 2)), Scratch()), values[3:9, 1:])
        assert store.read_whole(empty).shape == (0, 2) and store.read(few, 0, 3).tolist() == [0, 2, 4]


def test_each_layout_and_type_is_named_and_only_plain_bytes_are_read_directly(tmp_path):
    with h5py.File(write_virtual(write_hdf5(tmp_path / "a.h5", {"x": X}), ".", rows=2**32), "a") as file:
        (compact := h5p.create(h5p.DATASET_CREATE)).set_layout(h5d.COMPACT)
        (narrow := h5t.STD_I16LE.copy()).set_precision(12)
        for name, kind, properties in ((b"compact", h5t.STD_I16LE, compact), (b"narrow", narrow, None)):
            array = h5d.create(
                file.require_group("g").id, name, kind, h5s.create_simple((2,)), dcpl=properties
            )
            h5py.Dataset(array)[:] = [-1, 5]
        file.create_dataset("huge", (2**34,), "f8")
        file["flags"], file["wide"] = [True, False], np.ones(2, np.longdouble)
        file.create_dataset("enum", data=[0, 1], dtype=h5py.enum_dtype({"a": 0, "b": 1}, "u1"))
    with opened(tmp_path / "a.h5") as store:
        arrays = {array.path: array for array in store.arrays()}
        direct = {name for name, array in arrays.items() if array.address}
        assert direct == {"enum", "flags", "x"} | ({"wide"} if np.longdouble().itemsize == 8 else set())
        assert [arrays[name].spec.storage for name in ("g/compact", "g/narrow")] == ["compact", "contiguous"]
        assert [store.read(arrays[name], 0, 2).tolist() for name in ("g/compact", "g/narrow")] == [
            [-1, 5]
        ] * 2
        assert arrays["v"].spec.problem is None and "nothing is stored" in arrays["huge"].spec.problem


def test_headers_spare_the_library_even_in_a_file_that_it_has_to_open(tmp_path, monkeypatch):
    with h5py.File(write_groups(tmp_path / "a.h5", [X, -X]), "a") as file:
        file.attrs["present"] = 1
    with opened(tmp_path / "a.h5") as store:
        assert [store.may_have_attribute(name) for name in ("present", "absent")] == [True, False]
        assert store.members("g/" * 2000 + "g") == []
        due = store.arrays()
    monkeypatch.delattr(catalog.Catalog, "_describe")
    with closing(Hdf5Store(in_memory(tmp_path / "a.h5"))) as store:
        assert store.arrays() == due and store.may_have_attribute("absent")
        assert store.catalog.columns(["episode_0", "episode_1"], 1) is None


def test_groups_behind_soft_links_are_told_apart_and_each_revisit_counts(tmp_path, monkeypatch):
    with h5py.File(tmp_path / "a.h5", "w", libver="latest") as file:
        file.update({"a/to": h5py.SoftLink("/b"), "b/to": h5py.SoftLink("/c"), "c/x": X})
    monkeypatch.setattr(catalog, "MAX_REVISITS", 3)
    with opened(tmp_path / "a.h5") as store:
        assert sorted(array.path for array in store.arrays()) == ["a/to/to/x", "b/to/x", "c/x"]
        monkeypatch.setattr(catalog, "MAX_REVISITS", 2)
        with pytest.raises(RlstatsError, match="more than 2 times"):
            store.arrays()


def test_the_interpreted_parser_reads_only_what_fits():
    def read(at, size, offset):
        words = np.zeros(3, np.int64)
        return headers._read_from_blob(MemoryBlob(b"x" * 30), words.data, at, size, offset), words.tobytes()

    assert read(1, 16, 0) == (16, bytes(8) + b"x" * 16) and read(1, 16, 29)[0] == 1 and read(3, 0, 0)[0] == 0
    assert read(1, 17, 0) == read(0, -1, 0) == read(0, 8, -1) == (-1, bytes(24))


def test_headers_that_were_displaced_while_they_were_parsed_are_parsed_again(tmp_path, monkeypatch):
    blob, other = (locate(write_hdf5(tmp_path / name, {name: X})).open() for name in ("a", "b"))
    places = iter([other.on_disk(), None])
    monkeypatch.setattr(OpenFile, "on_disk", lambda _: next(places))
    assert list(headers.read_header(blob, headers.root_address(blob)).members) == ["a"]


def test_a_form_is_remembered_only_if_the_library_agrees_and_the_array_is_ordinary(tmp_path, monkeypatch):
    with opened(write_hdf5(tmp_path / "a.h5", {"x": X})) as store:
        (array,), header = (
            store.arrays(),
            headers.read_header(store.blob, store.catalog.group("").members["x"]),
        )
    for told, is_kept in [
        (array, True),
        (array._replace(address=array.address + 8), False),
        (Array("x", array.spec._replace(problem="any"), array.address), False),
        (Array("x", array.spec._replace(shape=(2**25, 4)), array.address), True),
        (Array("x", array.spec._replace(shape=(2**25 + 1, 4)), array.address), False),
    ]:
        monkeypatch.setattr(headers, "_FORMS", {}), monkeypatch.setattr(headers, "_KINDS", {})
        headers.learn(header, told)
        assert bool(headers.known(header.form)) == is_kept


@pytest.mark.parametrize(
    ("rows", "height", "due"),
    [(1, 2**30, True), (1, 2**30 + 1, False), (2**20 - 1, 1, True), (2**20, 1, False), (0, 1, False)],
)
def test_an_unusual_shape_is_not_described_by_its_kind(rows, height, due):
    form = np.int64([1, 0, rows, *[0] * 5, height, *[0] * 5]).tobytes()
    found = headers._reshaped(Spec((9,), np.dtype("u1"), (3,)), form)
    assert (found and (found.shape, found.chunks)) == (((rows,), (height,)) if due else None)


def test_a_file_that_this_program_reads_without_a_lock_opens_too(tmp_path):
    path = write_hdf5(tmp_path / "a.h5", {"x": X})
    with h5py.File(path, locking=False), opening.open_hdf5(locate(path)) as file:
        assert np.array_equal(file["x"], X) and file not in opening._READ_THROUGH_PYTHON
    assert not opening.has_no_writer(MemoryBlob(b""))


@pytest.mark.parametrize(
    ("code", "text", "does_open"),
    [
        (errno.ENOSYS, "Unable to lock file", True),
        (errno.ENOSYS, "Unable to read", False),
        (errno.EIO, "Unable to lock file", False),
    ],
)
def test_only_a_lack_of_locks_is_a_reason_to_do_without_one(monkeypatch, code, text, does_open):
    def file_system(*_, locking=True, **__):
        if locking:
            raise OSError(code, text)
        return "the file"

    monkeypatch.setattr(h5py, "File", file_system)
    if does_open:
        assert opening._open("a.h5") == "the file"
    else:
        with pytest.raises(OSError, match=text):
            opening._open("a.h5")


def test_virtual_datasets_may_be_nine_deep_or_without_sources(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["v0"], layout = X, h5py.VirtualLayout(X.shape, X.dtype)
        file.create_virtual_dataset("none", layout, fillvalue=3)
        for depth in range(10):
            layout = h5py.VirtualLayout(X.shape, X.dtype)
            layout[:] = h5py.VirtualSource(".", f"v{depth}", X.shape)
            file.create_virtual_dataset(f"v{depth + 1}", layout)
    assert (
        outcome(tmp_path / "a.h5", "v9")[0] == X.tolist() and "loop" in outcome(tmp_path / "a.h5", "v10")[0]
    )
    with h5py.File(tmp_path / "a.h5") as file:
        assert opening.unmapped(file["none"]).startswith("24 of its values")


def test_external_values_are_looked_for_under_their_prefix(tmp_path):
    (tmp_path / "raw").write_bytes(X.tobytes())
    with h5py.File(tmp_path / "a.h5", "w") as file:
        array = file.create_dataset("x", (24,), "f8", external="raw", efile_prefix=str(tmp_path))
        assert opening.check_external(array, found := set()) is None and found == {locate(tmp_path / "raw")}


def test_damage_names_its_rows_and_is_told_from_a_lack_of_descriptors(tmp_path):
    with opened(write_hdf5(tmp_path / "a.h5", {"x": X})) as store:
        (array,) = store.arrays()
        os.truncate(tmp_path / "a.h5", array.address + 40)
        with pytest.raises(RlstatsError, match="x: rows 1 to 2 cannot be read"):
            store.read(array, 1, 3)
        for code, is_damage in ((errno.EIO, True), (errno.EMFILE, False)):
            with pytest.raises(RlstatsError) as raised, store._reading_structure():
                raise OSError(code, os.strerror(code))
            assert ("is damaged" in str(raised.value)) == is_damage
