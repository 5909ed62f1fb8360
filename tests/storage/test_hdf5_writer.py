"""When an HDF5 file is cloned, what that takes, and what either kind of copy holds, against h5py."""

import errno
import os
import sys
import zlib
from contextlib import closing
from pathlib import Path

import h5py
import hdf5plugin
import numcodecs
import numpy as np
import pytest
import zarr
from h5py import h5a, h5o, h5s, h5t
from isal import isal_zlib

from builders import write_hdf5, write_zarr
from rlstats import RlstatsError
from rlstats.files.places import locate
from rlstats.files.writes import Unflushed
from rlstats.storage import writer as writing
from rlstats.storage.base import Array, Spec
from rlstats.storage.hdf5 import encoding, writer
from rlstats.storage.hdf5.store import Hdf5Store
from rlstats.storage.registry import open_store
from rlstats.storage.writer import Compression, NewArray, WritePlan
from rlstats.tuning import TUNING
from storage.tables.builders import write_parquet

X = np.arange(1.0, 25.0).reshape(6, 4)
GZIP = {"chunks": (3, 4), "compression": "gzip"}
LZF = GZIP | {"compression": "lzf"}


def copied(source, kind="hdf5", names=("x",), dtype="f8", how=None, added=None, edits=None):
    """Write out.h5 beside a source, with some arrays negated. Return the writer and its later notes."""
    (scratch := source.with_name("scratch")).mkdir(exist_ok=True)
    with closing(open_store(locate(source), kind)) as store:
        arrays = [
            NewArray(added or name, store.arrays(name)[0], np.dtype(dtype), "negated") for name in names
        ]
        plan = WritePlan(source.with_name("out.h5"), scratch, "hdf5", False, how, arrays)
        own = writer.Hdf5Writer(store, plan)

        def produce(new, box):
            return store.read_whole(new.like)[box] * (-1 if new.formula else True)

        return own, own.write_whole(store, produce, edits or {}, Unflushed())


def ballasted(path, prepare, values=X, ballast=1 << 15, **options):
    with h5py.File(path, "w") as file:
        file.create_dataset("x", data=values, **options)
        file["ballast"] = np.zeros(ballast, "u1")
        prepare and prepare(file)
    return path


def raw_chunk(content, mask):
    return lambda file: file["x"].id.write_direct_chunk((3, 0), content, mask)


def with_virtual_text(file):
    file["text"], layout = np.array([b"ab", b"cd"]), h5py.VirtualLayout((2,), "S2")
    layout[:] = h5py.VirtualSource(".", "text", (2,))
    file.create_virtual_dataset("virtual", layout)


def far_from(file):
    return write_hdf5(Path(file.filename).with_name("far.h5"), {"y": X}).name


def checksummed(values):
    return bytes(numcodecs.Fletcher32().encode(values.tobytes()))


@pytest.mark.parametrize(
    ("options", "prepare", "changes", "is_cloned"),
    [
        ({}, None, {}, True),
        ({}, None, {"dtype": "f4"}, False),
        ({}, None, {"added": "y"}, True),
        ({}, None, {"how": Compression("gzip")}, False),
        ({}, lambda file: file.update(twin=X), {}, True),
        ({}, lambda file: file.update(twin=file["x"]), {}, False),
        ({}, with_virtual_text, {}, False),
        ({}, lambda file: file.update(far=h5py.ExternalLink(far_from(file), "y")), {}, False),
        (LZF, lambda file: file.create_dataset("twin", data=X, **LZF), {}, True),
        (LZF, lambda file: file.update(twin=file["x"]), {}, False),
        ({"values": X[:0], "ballast": 1 << 19}, None, {}, True),
        ({"values": X[:0], "chunks": (2, 4), "maxshape": (None, 4)}, None, {"dtype": "f4"}, False),
        ({"chunks": (4, 3), "ballast": 0}, None, {}, True),
        ({"chunks": (4, 3), "maxshape": (None, 4)}, None, {"added": "y"}, True),
        ({"chunks": (4, 3), "maxshape": (6, None)}, None, {"added": "y"}, False),
        ({"chunks": (3, 4)}, lambda file: file["x"].resize((3, 4)) or file["x"].resize((6, 4)), {}, False),
        (GZIP, None, {}, True),
        (GZIP | {"ballast": 0, "values": np.sqrt(np.arange(96.0)).reshape(24, 4)}, None, {}, False),
        (GZIP, None, {"how": Compression("gzip", 9)}, False),
        (GZIP, lambda file: file["x"].resize((3, 4)) or file["x"].resize((6, 4)), {}, False),
        (GZIP | {"values": X.astype("i1")}, None, {"dtype": "i1"}, True),
        (GZIP | {"values": X.astype(h5py.enum_dtype({"a": 1}, "i1"))}, None, {"dtype": "i1"}, False),
        (GZIP, raw_chunk(X[3:].tobytes(), 1), {}, True),
        (GZIP, raw_chunk(zlib.compress(X[3:].tobytes()).ljust(96), 0), {}, False),
        ({"chunks": (3, 4), **hdf5plugin.Zstd()}, None, {}, False),
        ({"chunks": (6, 4), "shuffle": True}, lambda file: skip_shuffle(file, X.tobytes()), {}, True),
        (
            {"chunks": (6, 4), "shuffle": True, "fletcher32": True},
            lambda file: skip_shuffle(file, checksummed(X)),
            {},
            True,
        ),
    ],
)
def test_a_file_is_cloned_only_if_each_new_array_fits_the_old_place(
    tmp_path, options, prepare, changes, is_cloned
):
    source = ballasted(tmp_path / "in.h5", prepare, **options)
    own, _ = copied(source, **changes)
    assert (own.edits_copies, own.assembly_bytes) == (is_cloned, 0 if is_cloned else source.stat().st_size)
    with h5py.File(source) as old, h5py.File(tmp_path / "out.h5") as new:
        name = changes.get("added", "x")
        assert np.array_equal(new[name], -old["x"][()].astype(changes.get("dtype", "f8")))
        assert all(np.array_equal(new[other], old[other]) for other in old if other != name)
        assert not any(array.is_virtual for array in new.values())


def skip_shuffle(file, content):
    file["x"].id.write_direct_chunk((0, 0), b"\0")
    file["x"].id.write_direct_chunk((0, 0), content, 1)


@pytest.mark.parametrize("options", [{}, GZIP, LZF])
@pytest.mark.parametrize("added", [None, "y"])
def test_the_disk_holds_the_rest_of_the_file_and_a_compressed_array_twice(tmp_path, options, added):
    source = ballasted(tmp_path / "in.h5", None, **options)
    with h5py.File(source) as file:
        stored = file["x"].id.get_storage_size()
    rest = source.stat().st_size - (0 if added else stored)
    assert copied(source, added=added)[0].disk_bytes == rest + (2 * stored if options else X.nbytes)


@pytest.mark.parametrize(("how", "due"), [(None, X.nbytes), (Compression("gzip"), 2 * X.nbytes)])
def test_a_conversion_needs_room_for_a_compressed_array_twice(tmp_path, how, due):
    np.save(tmp_path / "in.npy", X)
    assert copied(tmp_path / "in.npy", "npy", ["data"], how=how)[0].disk_bytes == due


@pytest.mark.parametrize("chunks", [None, (16,)])
@pytest.mark.parametrize(("least", "skipped"), [(256, "abd"), (257, "ab"), (513, "")])
def test_a_clone_does_not_copy_long_runs_of_replaced_values(tmp_path, monkeypatch, chunks, least, skipped):
    monkeypatch.setattr(writer, "_LEAST_SKIP_BYTES", least)
    arrays = {name: np.arange(32.0) + 100 * number for number, name in enumerate("abcd")}
    with h5py.File(tmp_path / "in.h5", "w", rdcc_nbytes=0) as file:
        for array in [file.create_dataset(name, (32,), "f8", chunks=chunks) for name in arrays]:
            array[:] = arrays[array.name[1:]]
    content = (tmp_path / "in.h5").read_bytes()
    assert arrays["a"].tobytes() + arrays["b"].tobytes() in content
    found, due = np.zeros(len(content), int), np.ones(len(content), int)
    for name in skipped:
        due[content.index(arrays[name].tobytes()) :][:256] = 0
    for copy in copied(tmp_path / "in.h5", names="dab")[0].copies:
        found[copy.start : copy.start + copy.size] += 1
    assert np.array_equal(found, due)


@pytest.mark.skipif(not hasattr(os, "posix_fadvise"), reason="the system cannot be told")
def test_a_large_array_is_written_in_pieces_and_gives_back_the_pages_behind(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "piece_shape", lambda shape, itemsize: (2, 4))
    monkeypatch.setattr(writer, "_CACHED_BYTES", 64)
    source, released = ballasted(tmp_path / "in.h5", None), []
    own, _ = copied(source)
    monkeypatch.setattr(writer, "start_flush", lambda _, start, stop: released.append(range(start, stop)))
    monkeypatch.setattr(os, "posix_fadvise", lambda _, start, size, advice: released.append((start, size)))
    for unit in (1, 2):
        own.write(0, [(0, range(unit, unit + 1))], lambda new, box: X[box], Unflushed())
    with h5py.File(tmp_path / "out.h5") as file:
        assert np.array_equal(file["x"], [*-X[:2], *X[2:]])
        at = file["x"].id.get_offset()
    assert released == [range(at + 64, at + 128), range(at + 128, at + 192), (at, 64)]


def test_only_plain_whole_arrays_of_very_many_chunks_get_larger_ones(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "_MOST_TINY_CHUNKS", 5)

    def prepare(file):
        file.create_dataset("plain", data=X, chunks=(1, 4))
        file.create_dataset("lzf", data=X, chunks=(1, 4), compression="lzf")
        file.create_dataset("holed", (6,), "f8", chunks=(1,))[1:] = 1

    own, _ = copied(ballasted(tmp_path / "in.h5", prepare), dtype="f4")
    assert own.notes == ["plain is now stored in larger chunks: it had 6."]
    with h5py.File(tmp_path / "out.h5") as file:
        assert (file["plain"].chunks, file["plain"][()].tolist()) == ((6, 4), X.tolist())
    specs = [Spec((2,), X.dtype), Spec((), X.dtype), Spec((2,), np.dtype("S2"))]
    arrays = [Array("plain", spec) for spec in (*specs, specs[0]._replace(problem="a filter is missing"))]
    with closing(Hdf5Store(locate(tmp_path / "in.h5"))) as store:
        assert [new.like for new in writer._unchanged(store, arrays, set())] == arrays[:1]


@pytest.mark.parametrize(("libver", "version"), [("earliest", 0), ("v108", 2), ("latest", 2)])
def test_a_rebuilt_file_has_the_oldest_format_that_will_do_and_no_times(tmp_path, libver, version):
    with h5py.File(tmp_path / "in.h5", "w", libver=libver, userblock_size=512) as file:
        file.create_dataset("g/x", data=X, maxshape=(None, 4))
        file["g"].attrs.update(kept=1, gone=2, changed=3)
        with_virtual_text(file)
    with open(tmp_path / "in.h5", "r+b") as file:
        file.write(b"MATLAB")
    copied(tmp_path / "in.h5", names=["g/x"], dtype="f4", edits={"g": {"gone": None, "changed": 4}})
    with h5py.File(tmp_path / "out.h5") as file:
        assert file.id.get_create_plist().get_version()[0] == version and file["g/x"].maxshape == (None, 4)
        assert (tmp_path / "out.h5").read_bytes()[:6] == b"MATLAB"
        assert dict(file["g"].attrs) == {"kept": 1, "changed": 4} and not file["virtual"].is_virtual
        assert [h5o.get_info(file[name].id).ctime for name in ("g", "g/x")] == [0, 0]


def test_a_rebuilt_file_keeps_its_links_references_and_odd_attributes(tmp_path):
    with h5py.File(write_hdf5(tmp_path / "far.h5", {"y": X}), "a") as file:
        file["h/dangling"] = h5py.SoftLink("/nowhere")
    with h5py.File(tmp_path / "in.h5", "w") as file:
        file["h"], file["bare"] = h5py.ExternalLink("far.h5", "h"), X
        file["bare"].attrs["none"] = h5py.Empty(h5py.ref_dtype)
        file.update({"g/x": X, "g/up": h5py.SoftLink("/g"), "none": h5py.Empty(h5py.ref_dtype)})
        file.update({name: h5py.ExternalLink("far.h5", "y") for name in ("first", "second")})
        file.create_dataset("filled", data=X, fillvalue=7)
        record = np.dtype([("name", h5py.string_dtype()), ("target", h5py.ref_dtype)])
        file.attrs["record"] = np.array([("it", file["filled"].ref)], record)
        for name, kind in ((b"time", h5t.UNIX_D32LE), (b"times", h5t.vlen_create(h5t.UNIX_D32LE))):
            h5a.create(file.id, name, kind, h5s.create_simple((1,)))
    _, notes = copied(tmp_path / "in.h5", names=["g/x"], added="g/y")
    assert [note.split(" is left out")[0] for note in notes if "was a link" not in note] == [
        "the attribute times of /"
    ]
    with h5py.File(tmp_path / "out.h5") as file:
        assert np.array_equal(file["g/y"], -X) and file["g"].get("up", getlink=True).path == "/g"
        assert file["first"] == file["second"] and file["filled"].fillvalue == 7
        assert file["h"].get("dangling", getlink=True).path == "/nowhere"
        assert file["bare"].attrs.get_id("none").shape is None
        ((name, target),) = file.attrs["record"]
        assert (name, file[target], list(file.attrs)) == (b"it", file["filled"], ["record", "time"])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["x", ""])
def test_text_and_attributes_are_converted_from_a_group_or_a_bare_array(tmp_path, name):
    words = np.array(["a", "bé", "c"], "T")
    source = write_zarr(tmp_path / "in", {"x": words, "y": X}, 3)
    zarr.open_array(source / "y", mode="a").attrs["unit"] = "m"
    copied(source if name else (source / "x").rename(tmp_path / "bare"), "zarr", [])
    with h5py.File(tmp_path / "out.h5") as file:
        assert file[name or "data"].asstr()[()].tolist() == words.tolist()
        assert not name or dict(file["y"].attrs) == {"unit": "m"}


def test_a_chosen_compression_keeps_the_chunks_and_replaces_a_lossy_filter_without_a_note(tmp_path):
    source = ballasted(tmp_path / "in.h5", None, chunks=(2, 3), scaleoffset=0)
    assert copied(source, how=Compression("lzf"))[0].notes == []
    with h5py.File(tmp_path / "out.h5") as file:
        assert (file["x"].chunks, file["x"].compression, file["x"].scaleoffset) == ((2, 3), "lzf", None)


def test_a_conversion_gives_chunks_only_to_arrays_that_had_chunks_and_have_values(tmp_path):
    np.savez(tmp_path / "in.npz", x=X)
    write_zarr(tmp_path / "in.zarr", {"x": X, "y": X[:0]}, chunks=(2, 4), compressors=None)
    for kind, due in (("npz", [None]), ("zarr", [(6, 4), None])):
        copied(tmp_path / f"in.{kind}", kind)
        with h5py.File(tmp_path / "out.h5") as file:
            assert [array.chunks for array in file.values()] == due


def test_only_long_arrays_of_objects_outside_zarr_are_converted_in_parts(tmp_path, monkeypatch):
    monkeypatch.setattr(TUNING, "converted_rows", 2)
    arrays = {"fixed": np.array([b"a"] * 3), "long": ["a"] * 3, "one": "a", "short": ["a"] * 2}
    with closing(Hdf5Store(locate(write_hdf5(tmp_path / "a.h5", arrays)))) as store:
        parts = [[rows for rows, _, _ in writing.read_other(store, array)] for array in store.arrays()]
    assert parts == [[...], [slice(0, 2), slice(2, 3)], [...], [...]]
    store = open_store(locate(write_zarr(tmp_path / "z", {"long": np.array(["a"] * 3, "T")}, 3)), "zarr")
    assert [rows for rows, _, _ in writing.read_other(store, store.arrays()[0])] == [...]


def test_text_in_parts_and_flags_are_converted(tmp_path, monkeypatch):
    monkeypatch.setattr(TUNING, "converted_rows", 2)
    source = write_parquet(tmp_path / "in.parquet", {"text": "abc", "flag": [True, False, True]})
    monkeypatch.setitem(sys.modules, "hdf5plugin", None)
    with pytest.raises(RlstatsError, match="pip install hdf5plugin"):
        copied(source, "parquet", [], how=Compression("zstd"))
    copied(source, "parquet", [], how=Compression("gzip"))
    with h5py.File(tmp_path / "out.h5") as file:
        assert file["text"].asstr()[()].tolist() == list("abc")
        assert (file["flag"].dtype, file["flag"][()].tolist()) == (bool, [True, False, True])


def test_a_conversion_streams_ordinary_numbers_and_keeps_empty_groups(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.update(x=X, wide=X.astype(np.longdouble))
        group = file.create_group("a/b")
        group["loop"] = group
    with closing(Hdf5Store(locate(tmp_path / "a.h5"))) as store:
        found = writing.Conversion(store, WritePlan(tmp_path, tmp_path, "zarr2", False, None, []))
    assert [new.path for new in found.arrays] == ["wide", "x"][np.longdouble().itemsize > 8 :]
    assert found.groups == ["", "a", "a/b"]
    assert found.notes == ["a/b/loop is left out: it is a link to a group above it."]


@pytest.mark.parametrize("kind", ["hdf5", "zarr"])
def test_empty_groups_of_any_depth_are_converted_and_only_links_upwards_are_not(tmp_path, kind):
    groups, lost = ["/".join("abcdefgh"[:depth]) for depth in range(9)], []
    if kind == "zarr":
        (write_zarr(tmp_path / "in", {"x": X}) / groups[-1]).mkdir(parents=True)
    else:
        with h5py.File(tmp_path / "in", "w") as file:
            file.update({"x": X, "none": h5py.Empty("f4"), "a/soft": h5py.SoftLink("/")})
            file.create_group(groups[-1]).update(hard=file["a/b"])
        lost = ["none is left out: it has no shape or values."]
        for link in ("a/soft", f"{groups[-1]}/hard"):
            lost.append(f"{link} is left out: it is a link to a group above it.")
    with closing(open_store(locate(tmp_path / "in"), kind)) as store:
        found = writing.Conversion(store, WritePlan(tmp_path, tmp_path, "zarr3", False, None, []))
    assert (found.groups, found.notes) == (groups, lost)


@pytest.mark.parametrize("names", [("gzip",), ("shuffle", "gzip", "fletcher32"), ("fletcher32",)])
def test_the_usual_filters_need_no_library_and_give_what_it_reads(tmp_path, monkeypatch, names):
    monkeypatch.delattr(encoding, "_encode_by_library")
    options = {"compression" if name == "gzip" else name: True for name in names}
    with h5py.File(tmp_path / "a.h5", "w") as file:
        array = file.create_dataset("x", X.shape, X.dtype, chunks=X.shape, **options)
        mask, data = encoding.encode_chunk(
            encoding.Storage(X.dtype, X.shape, encoding.stored_filters(array.id)), X
        )
        array.id.write_direct_chunk((0, 0), bytes(data), mask)
    with h5py.File(tmp_path / "a.h5") as file:
        assert np.array_equal(file["x"], X)


@pytest.mark.parametrize(
    ("size", "level", "kind", "is_quick"),
    [
        *((1 << 16, level, "noise", 1 <= level <= 6) for level in (0, 1, 6, 7)),
        ((1 << 16) - 1, 4, "noise", False),
        (1 << 16, 4, "ramp", False),
    ],
)
def test_long_noise_at_a_moderate_level_is_left_to_the_quickest_compressor(size, level, kind, is_quick):
    data = np.random.default_rng(0).normal(size=size // 4 + 1).astype("f4").tobytes()[:size]
    data = data if kind == "noise" else np.arange(size // 4, dtype="i4").tobytes()
    found = writing.deflated("zlib", data, level)
    assert zlib.decompress(found) == data and (found == isal_zlib.compress(data, 1)) == is_quick


@pytest.mark.parametrize(
    ("error", "due"),
    [
        (RuntimeError(f"file write failed: errno = {errno.ENOSPC}, error message"), errno.ENOSPC),
        (OSError(errno.EIO, "unable to write"), errno.EIO),
        (KeyError("bad object header"), None),
    ],
)
def test_a_failure_of_the_disk_is_told_from_damage(error, due):
    store = Hdf5Store(locate("a.h5"))
    with pytest.raises(OSError if due else RlstatsError) as raised, writer._explaining_errors(store):
        raise error
    assert raised.value.args == (due, os.strerror(due)) if due else "a.h5 cannot be" in str(raised.value)
