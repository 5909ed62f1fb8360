"""What a Zarr copy takes, and the files that it is made of, against zarr itself."""

import json
import shutil
import zipfile
from contextlib import closing

import numcodecs
import numpy as np
import pytest
import zarr

from builders import write_hdf5, write_zarr
from pipelines.apply.copies import open_zarr
from rlstats.files.places import locate
from rlstats.files.writes import Unflushed
from rlstats.storage.registry import open_store
from rlstats.storage.writer import Compression, NewArray, WritePlan
from rlstats.storage.zarr import writer
from rlstats.storage.zarr.encoding import Encoding, changed_metadata, encoders, new_metadata
from rlstats.storage.zarr.metadata import spec_from_v3
from rlstats.tuning import TUNING
from storage.test_zarr_metadata import BYTES, F4, V3, codec, sharded

pytestmark = pytest.mark.filterwarnings("ignore")
X = np.arange(1.0, 25.0).reshape(6, 4)


def copied(source, format, *, zipped=False, names=("x",), edits=None):
    """Write `out` beside a source, with some arrays negated. Return the writer and its later notes."""
    with closing(open_store(locate(source), "hdf5" if source.suffix == ".h5" else "zarr")) as store:
        arrays = [NewArray(name, store.arrays(name)[0], X.dtype, "negated") for name in names]
        plan = WritePlan(source.with_name("out"), source.with_name("scratch"), format, zipped, None, arrays)
        own = writer.ZarrWriter(store, plan)
        return own, own.write_whole(store, lambda new, box: -X[box], edits or {}, Unflushed())


def size_of(path):
    return sum(file.stat().st_size for file in path.rglob("*") if file.is_file())


@pytest.mark.parametrize("zipped", [False, True])
@pytest.mark.parametrize("compressors", [None, "auto"])
def test_a_copy_keeps_other_files_and_a_zip_needs_room_for_new_arrays_twice(tmp_path, zipped, compressors):
    source = write_zarr(tmp_path / "in", {"x": X, "y": X}, compressors=compressors)
    (source / "x/.zattrs").write_text(attributes := '{"unit": "m"}')
    (source / "empty").touch()
    own, _ = copied(source, "zarr2", zipped=zipped)
    new = size_of(source / "x") if compressors else X.nbytes
    due = size_of(source) - size_of(source / "x") + len(attributes) + new * (2 if zipped else 1)
    assert (own.disk_bytes, own.assembly_bytes) == (due, due if zipped else 0)
    assert sorted(copy.source.name for copy in own.copies) == ([] if zipped else ["0.0", "empty"])
    root = open_zarr(tmp_path / "out")
    assert np.array_equal([root["x"][...], root["y"][...]], [-X, X]) and root["x"].attrs["unit"] == "m"
    if zipped:
        with zipfile.ZipFile(tmp_path / "out") as archive:
            assert {member.external_attr >> 16 for member in archive.infolist()} == {0o644}
            assert archive.read("empty") == b"" and not (tmp_path / "scratch/empty").exists()


@pytest.mark.parametrize(
    ("version", "format", "due"),
    [
        (2, "zarr2", ".zattrs .zgroup x/.zarray x/.zattrs x/0.0"),
        (2, "zarr3", "x/c/0/0 x/zarr.json zarr.json"),
        (3, "zarr2", ".zattrs .zgroup x/.zarray x/0.0"),
        (3, "zarr3", "x/c/0/0 x/zarr.json zarr.json"),
    ],
)
def test_a_copy_has_the_files_of_one_version_and_none_that_are_stale(tmp_path, version, format, due):
    source, out = write_zarr(tmp_path / "in", {"x": X}, version), tmp_path / "out"
    (source / "x/9.9").touch(), (source / "old").mkdir(), (source / "old/.zmetadata").write_text("{}")
    copied(source, format, edits={"": {"note": 1}})
    found = sorted(str(file.relative_to(out)) for file in out.rglob("*") if file.is_file())
    assert [key for key in found if key not in ("old/.zgroup", "old/zarr.json")] == due.split()
    if format == f"zarr{version}":
        name = "x/.zarray" if version == 2 else "x/zarr.json"
        assert json.loads((out / name).read_text()) == json.loads((source / name).read_text())


@pytest.mark.parametrize("name", ["x", ""])
def test_a_dropped_filter_is_noted_under_the_name_of_its_array(tmp_path, name):
    source = write_zarr(tmp_path / "in", {"x": X}, filters=[numcodecs.Delta("f8")])
    own, _ = copied(source if name else (source / "x").rename(tmp_path / "bare"), "zarr2", names=[name])
    assert own.notes == [f"{name or 'data'} is now stored without delta, which could round it."]


def test_arrays_without_an_address_are_not_taken_for_links_to_each_other(tmp_path):
    source = write_hdf5(tmp_path / "in.h5", {"x": X, "y": X}, compression="lzf")
    assert copied(source, "zarr2")[0].notes == []


def test_a_zip_is_unpacked_in_pieces(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "COPY_BYTES", 50)
    folder = write_zarr(tmp_path / "in", {"x": X, "y": X}, compressors=None)
    with zipfile.ZipFile(tmp_path / "in.zip", "w") as archive:
        for file in folder.rglob("*"):
            archive.write(file, file.relative_to(folder))
    assert copied(tmp_path / "in.zip", "zarr2", zipped=True)[0].copies == []
    assert not (tmp_path / "scratch/y/0.0").exists()
    (tmp_path / "out").unlink()
    assert copied(tmp_path / "in.zip", "zarr2")[0].copies == []
    assert (tmp_path / "out/y/0.0").read_bytes() == X.tobytes()


@pytest.mark.parametrize("end", ["start", "end"])
def test_a_shard_has_its_chunks_and_its_index_and_no_byte_more(tmp_path, end):
    shards = {"shape": (4, 4), "index_location": end}
    source = write_zarr(tmp_path / "in", {"x": X}, 3, chunks=(2, 4), shards=shards, compressors=None)
    (tmp_path / "out/x/c/1").mkdir(parents=True)
    (tmp_path / "out/x/c/1/0").write_bytes(bytes(999))  # As a run that was killed may leave it.
    copied(source, "zarr3")
    assert np.array_equal(open_zarr(tmp_path / "out")["x"][...], -X)
    content, due = (tmp_path / "out/x/c/1/0").read_bytes(), (source / "x/c/1/0").read_bytes()
    assert content.replace((-X[4:]).tobytes(), X[4:].tobytes()) == due


def test_consolidated_metadata_of_any_group_lists_only_the_documents_below_it(tmp_path):
    source = write_zarr(tmp_path / "in", {"x": X, "-inner/y": X})
    for folder in (source, source / "-inner"):
        zarr.consolidate_metadata(folder)
    copied(source, "zarr2", edits={"-inner": {"note": 1}, "-inner/y": {"unit": "m"}})
    for folder in (tmp_path / "out", tmp_path / "out/-inner"):
        files = [file for name in (".zgroup", ".zarray", ".zattrs") for file in folder.rglob(name)]
        due = {str(file.relative_to(folder)): json.loads(file.read_text()) for file in files}
        assert json.loads((folder / ".zmetadata").read_text())["metadata"] == due
    assert open_zarr(tmp_path / "out")["-inner/y"].attrs["unit"] == "m"


def test_a_group_without_metadata_gets_that_of_both_versions_in_a_migrated_store(tmp_path):
    source = write_zarr(tmp_path / "in", {"g/x": X}, 3)
    (source / ".zgroup").write_text('{"zarr_format": 2}')
    (source / "g/zarr.json").unlink()
    copied(source, "zarr3", names=["g/x"], edits={"g": {"note": 1}})
    for version in (2, 3):
        assert dict(zarr.open_group(tmp_path / "out/g", mode="r", zarr_format=version).attrs) == {"note": 1}


def test_what_zarr_has_no_type_for_is_noted_as_early_as_it_is_known(tmp_path, monkeypatch):
    monkeypatch.setattr(TUNING, "converted_rows", 2)
    nested = np.zeros(2, [("a", [("b", "i1")])])
    own, notes = copied(write_hdf5(tmp_path / "in.h5", {"x": X, "n": nested, "text": ["a"] * 3}), "zarr2")
    assert (own.notes, notes) == (["n is left out: Zarr has no type for its values."], [])
    assert open_zarr(tmp_path / "out")["text"].chunks == (2,)
    shutil.rmtree(tmp_path / "out")
    source = write_zarr(tmp_path / "in", {"x": X, "pair": np.ones(2, [("a", "i1"), ("b", "f4")])}, 3)
    own, notes = copied(source, "zarr2")
    assert own.notes == notes == [] and open_zarr(tmp_path / "out")["pair"][...].tolist() == [(1, 1)] * 2


def test_new_codecs_have_the_documented_settings_and_shards_hold_no_shards():
    def compressor(name):
        return new_metadata(2, (4,), (2,), F4, Compression(name))["compressor"]

    assert (compressor("gzip"), compressor("lz4")["shuffle"]) == ({"id": "gzip", "level": 4}, 1)
    blosc = codec("blosc", cname="zstd", clevel=2, shuffle="shuffle", typesize=4, blocksize=0)
    due = {"id": "blosc", "cname": "zstd", "clevel": 2, "shuffle": 1, "blocksize": 0}
    assert json.loads(Encoding.of(V3 | {"codecs": [BYTES, blosc]}).codecs) == [due]
    for inner, last in (
        ([BYTES, blosc], blosc),
        (sharded()["codecs"], codec("zstd", level=3, checksum=False)),
    ):
        old = V3 | sharded(codecs=inner)
        (outer,) = changed_metadata(old, spec_from_v3(old), F4, None)[0]["codecs"]
        assert outer["configuration"]["codecs"] == [BYTES, last]
    levels = [encoders(json.dumps([{"id": "zlib"} | own]))[0] for own in ({}, {"level": 0}, {"level": -1})]
    assert [step.keywords["level"] for step in levels] == [1, 0, 6]  # As numcodecs and zlib have them.
