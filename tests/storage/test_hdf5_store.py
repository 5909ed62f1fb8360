"""What an HDF5 store says of each kind of array, and reads of it, against h5py."""

import os
import tarfile
import zlib
from contextlib import closing

import h5py
import numpy as np
import pytest
from h5py import h5d, h5f, h5p, h5s, h5t

import rlstats
from builders import write_hdf5
from memory_location import in_memory
from rlstats import RlstatsError
from rlstats.files.places import locate
from rlstats.storage import batches
from rlstats.storage.base import Spec, oversized_chunk, piece_shape, refuse_unwritten
from rlstats.storage.columns import ArrayColumn, first_of_each_spec, is_whole, lengths_of, specs_of
from rlstats.storage.hdf5 import catalog, encoding, headers
from rlstats.storage.hdf5.store import Hdf5Store
from rlstats.storage.writer import Compression
from rlstats.tuning import TUNING

X = np.arange(1.0, 25.0).reshape(6, 4)


@pytest.fixture(autouse=True)
def shortcuts(monkeypatch):
    """Files that earlier tests left open would turn the shortcuts off, and their forms would be known."""
    monkeypatch.setattr(headers, "_FORMS", {})
    monkeypatch.setattr(headers, "_KINDS", {})
    monkeypatch.setattr("rlstats.storage.hdf5.store.has_no_writer", lambda blob: True)
    monkeypatch.setattr(TUNING, "kernel_from_objects", 0)


def opened(path):
    return closing(Hdf5Store(locate(path)))


def write_groups(path, parts, **options):
    return write_hdf5(path, {f"episode_{n}/actions": part for n, part in enumerate(parts)}, **options)


@pytest.mark.parametrize("first", [{"compression": "lzf"}, {"scaleoffset": 0}, {"compression": "gzip"}])
def test_files_with_different_filters_are_each_read_at_their_own_places(tmp_path, first):
    parts = np.arange(160).reshape(4, 10, 4) * 1000
    paths = [write_groups(tmp_path / "a.h5", parts[:2], **first), write_groups(tmp_path / "b.h5", parts[2:])]
    found = [episode["actions"] for episode in rlstats.open(paths)]
    np.testing.assert_array_equal(found, parts)
    assert rlstats.fit(paths)["actions"].mean.tolist() == parts.mean((0, 1)).tolist()


def test_a_column_stands_for_the_arrays_that_it_holds(tmp_path):
    parts, groups = [X[:3], X, X[:0], X[:3] + 1, np.float64(5)], [f"episode_{n}" for n in range(5)]
    with opened(write_groups(tmp_path / "a.h5", parts)) as store:
        (column,), (start,) = store.columns(groups), store.columns(groups[:2])
        arrays = [array for group in groups for array in store.arrays(group)]
        assert (list(column), column[1:3], column[-1]) == (arrays, arrays[1:3], arrays[4])
        assert list(ArrayColumn.joined([start, column], groups[:2] + groups)) == arrays[:2] + arrays
        assert start.is_located and not column.is_located
        for held in (column, arrays):
            assert lengths_of(held).tolist() == [3, 6, 0, 3, 0] and len(specs_of(held)) == 4
            assert list(first_of_each_spec(held).items()) == [(n, arrays[n].spec) for n in (0, 1, 2, 4)]
        store.read_column(column, np.array([[1, 4, 6], [2, 0, 0], [3, 0, 1]]), out := np.empty((3, 4)))
        assert out.tolist() == [*X[4:].tolist(), (X[0] + 1).tolist()]
        assert store.columns(["episode_0/actions"] * 2) is store.columns(["episode_0", "absent"]) is None


def test_a_column_is_not_made_of_arrays_that_are_read_in_different_ways(tmp_path):
    with h5py.File(write_groups(tmp_path / "a.h5", [X]), "a") as file:
        file.create_dataset("episode_1/actions", data=X, compression="lzf")
    with opened(tmp_path / "a.h5") as store:
        assert store.columns(["episode_0", "episode_1"]) is None


def test_the_library_describes_one_array_of_each_kind(tmp_path, monkeypatch):
    described, describe = [], catalog.Catalog._describe
    monkeypatch.setattr(catalog.Catalog, "_describe", lambda *a: described.append(a[2]) or describe(*a))
    kinds = {"a": {}, "b": {"dtype": "f4"}, "c": {"compression": "gzip"}}
    kinds["d"] = {"compression": "lzf", "chunks": (2, 4)}
    with h5py.File(tmp_path / "a.h5", "w") as file:
        for rows in (2, 3, 6):
            for name, options in kinds.items():
                file.create_dataset(f"{name}{rows}", data=X[:rows], **options)
    with opened(tmp_path / "a.h5") as store:
        arrays = store.arrays()
        assert described == ["a2", "b2", "c2", "d2"]
        assert [is_whole(array) for array in arrays] == [True] * 9 + [False] * 3
        monkeypatch.setattr(headers, "read_header", lambda file, address: None)
    with opened(tmp_path / "a.h5") as store:
        assert store.arrays() == arrays


@pytest.mark.parametrize(
    ("small", "large", "problem"),
    [((100, 1), (2**25, 1), "nothing is stored"), ((100, 1), (2**36, 2**29), "the limit is 2 GiB")],
)
def test_a_known_kind_does_not_hide_the_problem_of_a_huge_array(tmp_path, small, large, problem):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        for name, (rows, height) in zip("abc", (small, large, large), strict=True):
            file.create_dataset(name, (rows,), "f8", chunks=(height,))
    with opened(tmp_path / "a.h5") as store:
        first, *others = (array.spec.problem for array in store.arrays())
    assert first is None and all(problem in one for one in others)


def test_what_is_no_plain_number_is_described_and_read_as_h5py_does(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("axes", (6,), ("f8", (4,)), chunks=(2,))[:] = X
        file.create_dataset("bytes", (2,), h5py.vlen_dtype("u1"))[0] = [1, 2]
        file.create_dataset("enum", data=[0, 1], dtype=h5py.enum_dtype({"a": 0, "b": 1}, "u1"))
        file.create_dataset("ragged", (2,), h5py.vlen_dtype("f4"))[0] = [1, 2]
        file["flag"], file["nothing"], file["text"] = [True], h5py.Empty("f4"), ["a", "b"]
        file["type"] = np.dtype("f4")
        file.create_dataset("rows", (6,), ("f8", (4,)))[:] = X
        h5d.create(file.id, b"time", h5t.UNIX_D32LE, h5s.create_simple((2,)))
        pair = [("a", "f4"), ("b", h5py.enum_dtype({"a": 0}, "u1"), (2,))]
        file["flag"].attrs.update(plain=1, pair=np.zeros(1, pair))
    with opened(tmp_path / "a.h5") as store:
        arrays = {array.path: array for array in store.arrays()}
        assert {name: (a.spec.shape, a.spec.dtype.kind, a.spec.content) for name, a in arrays.items()} == {
            "axes": ((6, 4), "f", "values"),
            "bytes": ((2,), "O", "bytes"),
            "enum": ((2,), "u", "values"),
            "flag": ((1,), "b", "values"),
            "nothing": ((), "O", "nothing"),
            "ragged": ((2,), "O", "values"),
            "rows": ((6, 4), "f", "values"),
            "text": ((2,), "O", "text"),
            "time": ((2,), "O", "values"),
        }
        assert all(np.array_equal(store.read(arrays[name], 1, 5), X[1:5]) for name in ("axes", "rows"))
        assert [store.enums(name) for name in ("enum", "flag", "")] == [[""], ["pair"], []]
        assert store.members("flag") == store.members("absent/below") == []


@pytest.mark.parametrize("sizes", [(4, 4), (8, 4)])
def test_a_file_with_short_addresses_is_read_by_the_library(tmp_path, sizes):
    (properties := h5p.create(h5p.FILE_CREATE)).set_sizes(*sizes)
    with h5py.File(h5f.create(bytes(tmp_path / "a.h5"), fcpl=properties)) as file:
        file["g/x"], file["g/y"] = X, -X
    with opened(tmp_path / "a.h5") as store:
        assert np.array_equal([store.read(array, 0, 6) for array in store.arrays()], [X, -X])


@pytest.mark.parametrize("options", [{}, {"chunks": (4, 3)}, {"chunks": (4, 3), "compression": "gzip"}])
def test_rows_are_read_into_any_array(tmp_path, options):
    arrays = {"a": X, "b": X[:, :0], "c": X.reshape(6, 1, 1, 1, 1, 1, 4)}
    with h5py.File(write_hdf5(tmp_path / "a.h5", {"a": X}, **options), "a") as file:
        file.update(b=arrays["b"], c=arrays["c"])
    with opened(tmp_path / "a.h5") as store:
        for array in store.arrays():
            due = np.concatenate([arrays[array.path][1:5], arrays[array.path][:2]])
            for out in (np.zeros(due.shape), np.zeros(due.shape, "i8"), np.zeros(due.shape, order="F")):
                store.read_runs([(array, 1, 5), (array, 3, 3), (array, 0, 2)], out)
                assert np.array_equal(out, due)
        with pytest.raises(IndexError):
            store.read(array, -1, 2)


def test_a_chunk_that_skipped_one_filter_is_not_decoded_by_it(tmp_path):
    path = write_hdf5(tmp_path / "a.h5", {"x": X}, chunks=(3, 4), compression="gzip", shuffle=True)
    with h5py.File(path, "a") as file:
        file["x"].id.write_direct_chunk((3, 0), zlib.compress(X[3:].tobytes()), filter_mask=1)
    with opened(path) as store:
        runs, out = [(store.arrays()[0], 0, 6)], np.empty_like(X)
        assert not batches.read_runs(store.blob, runs, out)
        store.read_runs(runs, out)
        assert np.array_equal(out, X)


@pytest.mark.parametrize(("size", "cause"), [(4288, "4,288 bytes where 96"), (4289, "recorded as 4,289")])
def test_a_chunk_of_an_absurd_size_is_not_read(tmp_path, size, cause):
    with h5py.File(write_hdf5(tmp_path / "a.h5", {"x": X}, chunks=(3, 4), shuffle=True), "a") as file:
        file["x"].id.write_direct_chunk((3, 0), bytes(size))
    with opened(tmp_path / "a.h5") as store, pytest.raises(RlstatsError, match=f"x: rows 3 to 5 .*{cause}"):
        store.read(store.arrays()[0], 0, 6)


def test_absent_values_are_counted_and_placed(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("few", (6, 4), "f8", chunks=(2, 2))[:4, :] = 1
        file.create_dataset("many", (99,), "f8", chunks=(1,), fillvalue=3)[2:] = 1
        file.create_dataset("none", (6,), "f8")
        file["text"], file["void"] = ["a"], np.empty(0)
    with opened(tmp_path / "a.h5") as store:
        found = [(store.absent_chunks(array), list(store.absent_rows(array))) for array in store.arrays()]
        assert found == [(2, [4]), (2, [0, 1]), (1, [0]), (0, []), (0, [])]
        assert store.read_whole(store.arrays("many")[0]).tolist() == [3, 3] + [1] * 97


@pytest.mark.parametrize(
    ("shape", "chunks", "tile"),
    [
        ((64, 8), (1, 8), (1, 8)),
        ((65, 8), (1, 8), (2**18, 8)),
        ((65, 8192), (1, 8192), (1, 8192)),
        ((2, 2**24), (2, 64), (2, 2**24)),
        ((2, 2**24 + 1), (2, 64), (2, 64)),
    ],
)
def test_many_tiny_chunks_are_read_together_unless_a_band_is_huge(tmp_path, shape, chunks, tile):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", shape, "u1", chunks=chunks)
    with opened(tmp_path / "a.h5") as store:
        assert store.tile_shape(store.arrays()[0]) == tile


def test_unchunked_values_are_read_in_pieces_of_a_bounded_size():
    pieces = {(9,): (2**21,), (9, 2**15): (128, 2**15), (9, 2**18): (32, 2**18), (9, 2**23): (1, 2**23)}
    pieces |= {
        (9, 2**23 + 1): (1, 2**21),
        (9, 2**9, 2**9): (8, 2**9, 2**9),
        (9, 2**11, 2**11): (1, 2**11, 2**11),
    }
    assert {shape: piece_shape(shape, 1) for shape in pieces} == pieces


@pytest.mark.parametrize(
    ("rows", "height", "stored", "problem"),
    [
        (2**36, 2**20, 0, None),
        (2**36 + 1, 2**20, 0, "but nothing is stored"),
        (2**24, 1, 0, None),
        (17_000_000, 1, 17_000, "(17,000 of 17,000,000 chunks)"),
        (17_000_000, 1, 17_001, None),
    ],
)
def test_the_documented_limits_on_unwritten_arrays(rows, height, stored, problem):
    spec = Spec((rows,), np.dtype("u1"), (height,))
    found = refuse_unwritten(spec, spec.grid[0], lambda most: min(most, stored)).problem
    assert problem in found if problem else found is None
    assert refuse_unwritten(spec._replace(problem="another"), 1, lambda _: 0).problem == "another"


def test_a_chunk_may_have_2_gib():
    assert oversized_chunk((2**14, 2**14), np.dtype("f8")) is None
    assert "to 2.0 GiB" in oversized_chunk((2**31 + 1,), np.dtype("u1"))


def test_a_remote_file_is_asked_for_the_bytes_of_the_rows(tmp_path):
    with h5py.File(write_hdf5(tmp_path / "a.h5", {"chunked": X}, chunks=(2, 3)), "a") as file:
        file.update(plain=X, text=["a"] * 6)
        chunks = [file["chunked"].id.get_chunk_info_by_coord((top, at)) for top in (2, 4) for at in (0, 3)]
        due = [range(one.byte_offset, one.byte_offset + 48) for one in chunks]
        due += [range(file["plain"].id.get_offset() + 3 * 32, file["plain"].id.get_offset() + 5 * 32)]
    with closing(Hdf5Store(in_memory(tmp_path / "a.h5"))) as store:
        arrays, asked = store.arrays(), []
        store.blob.prefetch = asked.extend
        store.prefetch([(array, 3, 5) for array in arrays])
    assert asked == due


def write_virtual(path, source, name="x", rows=6):
    layout = h5py.VirtualLayout((rows, 4), "f8")
    layout[:3], layout[3:6] = (h5py.VirtualSource(source, name, (9, 4))[at : at + 3] for at in (0, 3))
    with h5py.File(path, "a") as file:
        file.create_virtual_dataset("v", layout)
    return path


def outcome(path, name="v"):
    """Return the problem of an array or else its values, and the names of the files that it needs."""
    with opened(path) as store:
        (array,) = store.arrays(name)
        return array.spec.problem or store.read_whole(array).tolist(), {f.name for f in store.linked_files}


@pytest.mark.parametrize("options", [{}, {"chunks": (2, 3)}])
def test_a_virtual_source_must_hold_all_that_is_mapped(tmp_path, options):
    path = write_virtual(tmp_path / "v.h5", "s.h5")
    for values in (X[:5], X[:, :3]):
        write_hdf5(tmp_path / "s.h5", {"x": values}, **options)
        assert f"s.h5 is too small, {values.shape}" in outcome(path)[0]
    write_hdf5(tmp_path / "s.h5", {"x": X}, **options)
    assert outcome(path) == (X.tolist(), {"s.h5"})


def test_a_virtual_dataset_may_grow_with_its_source(tmp_path):
    write_hdf5(tmp_path / "s.h5", {"x": X}, maxshape=(None, 4))
    layout, source = (
        h5py.VirtualLayout((9, 4), "f8", (None, 4)),
        h5py.VirtualSource("s.h5", "x", (9, 4), maxshape=(None, 4)),
    )
    layout[: h5s.UNLIMITED] = source[: h5s.UNLIMITED]
    with h5py.File(tmp_path / "v.h5", "w") as file:
        file.create_virtual_dataset("v", layout)
    assert outcome(tmp_path / "v.h5") == (X.tolist(), {"s.h5"})


def test_a_virtual_source_is_followed_to_its_values(tmp_path):
    path = write_virtual(tmp_path / "v.h5", "inner.h5", "v")
    write_virtual(tmp_path / "inner.h5", "link.h5")
    with h5py.File(tmp_path / "link.h5", "w") as file:
        file["x"] = h5py.ExternalLink("far.h5", "x")
    raw = [(tmp_path / "a", 8, 100), (tmp_path / "b", 0, 1000), (tmp_path / "unused", 0, 1000)]
    write_hdf5(tmp_path / "far.h5", {"x": X}, external=raw)
    assert outcome(path) == (X.tolist(), {"inner.h5", "link.h5", "far.h5", "a", "b"})
    for name, harm in (
        ("b", lambda f: os.truncate(f, 91)),
        ("a", lambda f: os.truncate(f, 107)),
        ("a", os.remove),
    ):
        harm(tmp_path / name)
        assert f"{tmp_path / name}, which is missing or too short" in outcome(path)[0]


def test_a_virtual_source_is_looked_for_where_hdf5_looks(tmp_path):
    own = write_virtual(write_hdf5(tmp_path / "own.h5", {"x": X}), ".")
    assert outcome(own) == (X.tolist(), set())
    for number, name in enumerate((str(own), str(tmp_path / "moved/own.h5"))):
        assert outcome(write_virtual(tmp_path / f"{number}.h5", name)) == (X.tolist(), {"own.h5"})
    with opened(own) as whole, opened(write_virtual(tmp_path / "long.h5", "own.h5", rows=7)) as partial:
        assert whole.arrays("v")[0].spec.caution is None and whole.absent_chunks(whole.arrays("v")[0]) == 0
        assert partial.arrays("v")[0].spec.caution.startswith("4 of its values")


@pytest.mark.parametrize("libver", ["earliest", "latest"])
def test_an_array_behind_a_link_is_read_from_the_file_that_holds_it(tmp_path, libver):
    write_hdf5(tmp_path / "far.h5", {"g/x": -X})
    with h5py.File(tmp_path / "a.h5", "w", libver=libver) as file:
        file.update({"g/x": X, "soft": h5py.SoftLink("/g/x"), "out": h5py.ExternalLink("far.h5", "g")})
    for name in ("g", "g/x", "soft"):
        assert outcome(tmp_path / "a.h5", name) == (X.tolist(), set())
        with opened(tmp_path / "a.h5") as store:
            assert is_whole(store.arrays(name)[0])
    for name in ("out", "out/x"):
        assert outcome(tmp_path / "a.h5", name) == ((-X).tolist(), {"far.h5"})
        with opened(tmp_path / "a.h5") as store:
            assert np.array_equal(store.read(store.arrays(name)[0], 0, 6), -X)


def test_a_dangling_soft_link_in_a_remote_file_is_named(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["x"] = h5py.SoftLink("/gone")
    with closing(Hdf5Store(in_memory(tmp_path / "a.h5"))) as store:
        assert "dangling link to /gone" in store.arrays()[0].spec.problem


def test_groups_may_nest_64_deep(tmp_path):
    with opened(write_hdf5(tmp_path / "a.h5", {"g/" * 64 + "x": X})) as store:
        assert len(store.arrays()) == 1
    with opened(write_hdf5(tmp_path / "b.h5", {"g/" * 65 + "x": X})) as store:
        assert store.members("g/" * 64 + "g") == ["x"]
        with pytest.raises(RlstatsError, match="deeper than 64"):
            store.arrays()


def test_a_signature_alone_is_no_file(tmp_path):
    (tmp_path / "a.h5").write_bytes(b"\x89HDF\r\n\x1a\n" + b"\xff" * 600)
    with pytest.raises(RlstatsError, match=r"a\.h5 does not open as HDF5"):
        rlstats.inspect(tmp_path / "a.h5")


def test_a_tar_archive_is_not_its_first_member(tmp_path):
    with tarfile.open(tmp_path / "all.tar", "w", format=tarfile.GNU_FORMAT) as archive:
        archive.add(write_hdf5(tmp_path / "a.h5", {"x": X}), "a.h5")
    assert rlstats.fit(tmp_path)["x"].rows == len(X)
    with pytest.raises(RlstatsError, match=r"all\.tar is not HDF5"):
        rlstats.fit(tmp_path / "all.tar")


@pytest.mark.parametrize(
    ("shape", "how", "filters"),
    [
        ((6, 4), Compression("none"), []),
        ((6, 0), Compression("gzip"), []),
        ((6, 4), Compression("gzip"), [(1, (4,))]),
        ((6, 4), Compression("gzip", 9), [(1, (9,))]),
        ((6, 4), Compression("zstd"), [(32015, (3,))]),
        ((6, 4), Compression("zstd", 7), [(32015, (7,))]),
        ((6, 4), Compression("lzf"), [(32000, ())]),
    ],
)
def test_a_compression_becomes_one_filter_with_its_level(shape, how, filters):
    storage = encoding.compressed(Spec(shape, X.dtype), X.dtype, None, how)
    assert [(step.code, step.options) for step in storage.filters] == filters
    assert bool(storage.chunks) == bool(filters)
