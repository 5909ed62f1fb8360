"""Zarr's metadata and chunks, as its specification allows them and as it does not."""

import bz2
import gzip
import json
import struct
import zipfile
import zlib

import numcodecs
import numpy as np
import pytest

from rlstats import RlstatsError
from rlstats.files.buffers import Scratch
from rlstats.files.places import locate
from rlstats.storage import decoders
from rlstats.storage.writer import Compression
from rlstats.storage.zarr.encoding import Encoding, changed_metadata, new_metadata
from rlstats.storage.zarr.metadata import missing_codec, spec_from_v2, spec_from_v3
from rlstats.storage.zarr.store import ZarrStore


def codec(name, **options):
    return {"name": name, "configuration": options} if options else {"name": name}


BYTES, CRC, F4 = codec("bytes", endian="little"), codec("crc32c"), np.dtype("<f4")
V2 = {
    "zarr_format": 2,
    "shape": [4, 6],
    "chunks": [2, 3],
    "dtype": "<f4",
    "filters": None,
    "compressor": None,
}
V3 = {"zarr_format": 3, "node_type": "array", "shape": [4, 6], "data_type": "float32", "fill_value": 0}
V3 |= {"chunk_grid": codec("regular", chunk_shape=[2, 3]), "chunk_key_encoding": "default", "codecs": [BYTES]}


def sharded(**options):
    usual = {"chunk_shape": [1, 3], "codecs": [BYTES], "index_codecs": [BYTES]}
    return {"codecs": [codec("sharding_indexed", **usual | options)]}


def store_of(root, metadata, files=None):
    name = ".zarray" if metadata["zarr_format"] == 2 else "zarr.json"
    for key, content in ({name: json.dumps(metadata).encode()} | (files or {})).items():
        (root / key).parent.mkdir(parents=True, exist_ok=True)
        (root / key).write_bytes(content)
    store = ZarrStore(locate(root))
    return store, store.arrays()[0]


@pytest.mark.parametrize(
    ("metadata", "problem"),
    [
        (V2 | {"order": "K"}, "neither C nor F"),
        *((V2 | {"shape": shape}, "impossible") for shape in ([4], [4, -1], [4, 6.0], [4, 2**62])),
        (V2 | {"chunks": [2, 0]}, "chunks are empty"),
        (V2 | {"shape": [4, 0], "chunks": [2, 0]}, None),
        (V2 | {"dtype": "bfloat16", "compressor": {"id": "bz2"}}, "bfloat16 under an unusual codec"),
        (V3 | {"chunk_grid": codec("rectilinear")}, "not supported"),
        (V3 | {"chunk_key_encoding": "hashed"}, "not supported"),
        (V3 | {"storage_transformers": [codec("a")]}, "not supported"),
        (V3 | {"storage_transformers": []}, None),
        (V3 | {"chunk_key_encoding": codec("v2", separator="-")}, "not a key separator"),
        (V3 | sharded(chunk_shape=[1, 2]), "do not divide"),
    ],
)
def test_impossible_metadata_is_the_problem_of_its_array(tmp_path, metadata, problem):
    found = store_of(tmp_path, metadata)[1].spec.problem
    assert problem in found if problem else found is None


@pytest.mark.parametrize(
    ("changes", "steps", "chunks"),
    [
        ({"codecs": [BYTES, codec("gzip", level=1), CRC]}, ("gzip", "crc32c"), (2, 3)),
        ({"codecs": [codec("transpose", order=[1, 0]), BYTES, "zstd"]}, ("zstd",), (2, 3)),
        ({"codecs": [codec("transpose", order=[1, 1]), BYTES]}, None, (2, 3)),
        ({"codecs": [BYTES, CRC, "gzip"]}, None, (2, 3)),
        ({"codecs": [BYTES, "lz4"]}, None, (2, 3)),
        ({"codecs": [BYTES, codec("gzip", window=3)]}, None, (2, 3)),
        (sharded(), (), (1, 3)),
        (sharded(index_codecs=[BYTES, CRC], index_location="start"), (), (1, 3)),
        (sharded(index_location="middle"), None, (2, 3)),
        (sharded(index_codecs=[BYTES, "gzip"]), None, (2, 3)),
        (sharded(index_codecs=[codec("bytes", endian="big")]), None, (2, 3)),
        ({"codecs": [*sharded()["codecs"], "gzip"]}, None, (2, 3)),
        ({"compressor": {"id": "lz4"}}, ("lz4",), (2, 3)),
        ({"compressor": {"id": "bz2"}}, None, (2, 3)),
        ({"compressor": {"id": "lz4"}, "filters": [{"id": "zlib"}]}, None, (2, 3)),
    ],
)
def test_only_codecs_that_are_fully_understood_are_undone_without_zarr(changes, steps, chunks):
    spec = spec_from_v3(V3 | changes) if "codecs" in changes else spec_from_v2(V2 | changes, ".")
    assert (spec.decoding.steps, spec.chunks) == (steps, chunks)


@pytest.mark.parametrize(
    ("changes", "due"),
    [
        ({"fill_value": "0x3fc00000"}, 1.5),
        ({"fill_value": "0x3fc0", "data_type": "bfloat16"}, 1.5),
        ({"fill_value": "-Infinity", "codecs": [codec("bytes", endian="big")]}, -np.inf),
        ({"fill_value": None}, 0),
        # Halfway between two values of bfloat16, the even one is taken.
        ({"fill_value": 257, "data_type": "bfloat16"}, 256),
        ({"fill_value": 259, "data_type": "bfloat16"}, 260),
    ],
)
def test_an_absent_chunk_holds_the_fill_value(tmp_path, changes, due):
    store, array = store_of(tmp_path, V3 | changes)
    assert store.read_whole(array).tolist() == [[due] * 6] * 4


def test_files_that_are_no_chunks_of_the_array_do_not_make_up_for_absent_ones(tmp_path):
    files = dict.fromkeys(["0.0", "0.1", "1.0", "2.0", "01.1", "1.1.0", "1", "notes"], bytes(24))
    store, array = store_of(tmp_path / "a", V2, files)
    assert (store.absent_chunks(array), list(store.absent_rows(array))) == (1, [2])
    store, array = store_of(tmp_path / "b", V2 | {"shape": [], "chunks": []}, {"0": np.float32(3).tobytes()})
    assert (store.absent_chunks(array), store.read_whole(array), store.attributes()) == (0, 3, {})
    store, array = store_of(tmp_path / "c", V2 | {"shape": [1], "chunks": [1], "dtype": "|u1"}, {"0": b"\7"})
    assert store.read_whole(array).tolist() == [7]
    store, array = store_of(tmp_path / "d", V2 | {"shape": [2], "chunks": [1]}, {"0": b"x", "5": b"x"})
    assert store.absent_chunks(array) == 1


@pytest.mark.parametrize(
    ("index", "cause"),
    [((0, 12), None), ((32, 12), None), ((33, 12), "points outside"), ((2**64 - 1, 12), "points outside")],
)
def test_the_index_of_a_shard_stays_within_it(tmp_path, index, cause):
    shard = bytes(12) + struct.pack("<4Q", *index, 2**64 - 1, 2**64 - 1)
    files = {"c/0/0": shard, "c/0/1": b"\xff" * 32, "c/9/0": b"beyond the array"}
    store, array = store_of(tmp_path, V3 | sharded(), files)
    if cause:
        with pytest.raises(RlstatsError, match=f"c/0/0: .*{cause}"):
            store.absent_chunks(array)
    else:
        assert store.absent_chunks(array) == 7
        assert store.read(array, 0, 1).tobytes() == shard[index[0] :][:12] + bytes(12)


@pytest.mark.parametrize(("size", "cause"), [(4144, "4,144 bytes where 24"), (4145, "stored as 4,145")])
def test_a_chunk_of_an_absurd_size_is_not_read(tmp_path, size, cause):
    store, array = store_of(tmp_path, V2, {"1.0": bytes(size)})
    with pytest.raises(RlstatsError, match=f": data: rows 2 to 3 .*{cause}"):
        store.read_whole(array)


@pytest.mark.parametrize("declared", [None, ".", "/"])
@pytest.mark.parametrize("key", ["0", "0.0", "0/0"])
def test_keys_get_a_caution_only_if_they_show_another_separator_than_is_declared(tmp_path, declared, key):
    changes = {"dimension_separator": declared} | ({"shape": [4], "chunks": [2]} if key == "0" else {})
    _, array = store_of(tmp_path, V2 | changes, {key: b"x"})
    assert bool(array.spec.caution) == ((key, declared) in [("0.0", "/"), ("0/0", None), ("0/0", ".")])


def test_zarr_itself_is_asked_for_one_chunk_at_a_time(tmp_path):
    values = np.arange(24, dtype=F4).reshape(4, 6)
    files = {f"{n}.0": bz2.compress(values[2 * n : 2 * n + 2]) for n in range(2)}
    changes = {"chunks": [2, 6], "compressor": {"id": "bz2"}, "fill_value": 0, "order": "C"}
    store, array = store_of(tmp_path, V2 | changes, files)
    assert np.array_equal(store.read(array, 1, 4), values[1:])


def test_a_group_of_zarr_3_may_have_no_metadata_or_an_empty_one(tmp_path):
    for name in "ab":
        store_of(tmp_path / name / "x", V3)
    (tmp_path / "b/zarr.json").write_text("{}")
    store = ZarrStore(locate(tmp_path))
    assert [array.path for array in store.arrays()] == ["a/x", "b/x"]
    assert store.attributes("a") == store.attributes("b") == {}


def test_undeclared_nested_keys_are_refused_where_zarr_would_read_them_as_absent(tmp_path):
    _, array = store_of(tmp_path, V2 | {"compressor": {"id": "bz2"}}, {"0/0": b"x"})
    assert '"dimension_separator": "/"' in array.spec.problem
    with pytest.raises(RlstatsError, match=r"\.zattrs is unreadable"):
        store_of(tmp_path, V2, {".zattrs": b"[1]"})[0].attributes()


@pytest.mark.parametrize("name", ["d/../0", "d//0", "d/./0", "__MACOSX/d/._.zarray", "d/.DS_Store"])
def test_a_zip_may_hold_litter_but_no_unsafe_name(tmp_path, name):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("d/.zarray", json.dumps(V2)), archive.writestr(name, "")
    if name.endswith("0"):
        with pytest.raises(RlstatsError, match="unsafe name"):
            ZarrStore(locate(tmp_path / "a.zip"))
    else:
        assert list(ZarrStore(locate(tmp_path / "a.zip")).keys.members) == [".zarray"]


@pytest.mark.parametrize(
    ("name", "package"), [("jpeg2k", "imagecodecs"), ("imagecodecs_lerc", "imagecodecs"), ("zfpy", "zfpy")]
)
def test_a_missing_codec_names_its_package(name, package):
    spec = spec_from_v2(V2 | {"compressor": {"id": name}}, ".")
    assert missing_codec(KeyError(name), spec).endswith(f"pip install {package}")


def test_a_copy_drops_the_codecs_that_may_round_and_keeps_the_others():
    def changed(old, how=None, dtype=F4):
        spec = spec_from_v3(old) if "codecs" in old else spec_from_v2(old, ".")
        return changed_metadata(old, spec, dtype, how)

    shuffle, gzip_9 = {"id": "shuffle", "elementsize": 4}, Compression("gzip", 9)
    lossy = V2 | {"filters": [{"id": "quantize"}, shuffle], "compressor": {"id": "zfpy"}, "fill_value": 7}
    new, dropped = changed(lossy)
    assert (new["filters"], new["compressor"]["cname"], new["fill_value"]) == ([shuffle], "lz4", 7)
    assert dropped == ["quantize", "zfpy"]
    due = {"filters": None, "compressor": {"id": "gzip", "level": 9}, "dtype": "<f8", "fill_value": 0}
    assert changed(lossy, gzip_9, np.dtype("f8")) == (V2 | due, [])
    assert changed(V3 | {"codecs": ["numcodecs.bitround", BYTES, CRC]}) == (
        V3 | {"codecs": [BYTES, CRC]},
        ["numcodecs.bitround"],
    )
    for how, last in ((None, codec("zstd", level=3, checksum=False)), (gzip_9, codec("gzip", level=9))):
        assert changed(V3 | {"codecs": ["numcodecs.zfpy"]}, how)[0] == V3 | {"codecs": [BYTES, last]}
    for how, level in ((Compression("lz4"), 5), (Compression("lz4", 2), 2)):
        assert new_metadata(2, (4,), (2,), F4, how)["compressor"]["clevel"] == level


def test_only_files_that_zarr_2_can_describe_get_its_metadata():
    def older(changes):
        metadata = V3 | {"chunk_key_encoding": "v2"} | changes
        return Encoding.of(metadata).as_version_2(metadata)

    cube = {"shape": [2] * 3, "chunk_grid": codec("regular", chunk_shape=[2] * 3)}
    orders = [
        older(cube | {"codecs": [codec("transpose", order=o), BYTES]})
        for o in ([0, 1, 2], [2, 1, 0], [1, 0, 2])
    ]
    assert [one and one["order"] for one in orders] == ["C", "F", None]
    assert orders[0]["filters"] is orders[0]["compressor"] is None
    assert older(sharded()) is older({"chunk_key_encoding": "default"}) is None
    found = older({"codecs": [BYTES, codec("zstd", level=1, checksum=True), CRC]})
    assert (found["filters"], found["compressor"]) == ([{"id": "zstd", "level": 1}], {"id": "crc32c"})


def in_two_frames(data):
    return numcodecs.Zstd().encode(data[:9]) + numcodecs.Zstd().encode(data[9:])


def streamed(data):
    """A frame of zstd that declares no size, with one raw block."""
    return b"\x28\xb5\x2f\xfd\0\x50" + (8 * len(data) + 1).to_bytes(3, "little") + data


@pytest.mark.parametrize(
    ("step", "encode"),
    [
        ("zlib", zlib.compress),
        ("gzip", gzip.compress),
        ("zstd", in_two_frames),
        ("zstd", streamed),
        ("blosc", numcodecs.Blosc(clevel=0).encode),
        ("shuffle", numcodecs.Shuffle(4).encode),
        *(
            (n, numcodecs.get_codec({"id": n}).encode)
            for n in ("blosc", "lz4", "zstd", "crc32c", "fletcher32")
        ),
    ],
)
def test_a_chunk_decodes_to_exactly_its_size_or_not_at_all(step, encode):
    def decoded(stored, size):
        return decoders.decode(np.frombuffer(stored, np.uint8), [step], size, 4, Scratch()).tobytes()

    for size in (40, 256, 70_000):
        data = (np.arange(size) % 7).astype("u1").tobytes()
        stored = bytes(encode(data))
        assert decoded(stored, size) == data
        for wrong in ((stored, size - 4), (stored, size + 4), (stored[:-1], size), (stored[:4], size)):
            with pytest.raises(decoders.DECODING_ERRORS):
                decoded(*wrong)


@pytest.mark.parametrize(
    ("header", "size"),
    [
        (b"\x20\xc8", 200),
        (b"\x23abcd\xc8", 200),
        (b"\x60\x01\x00", 257),
        (b"\x81\x50\x07\0\0\0\1", 2**24),
        (b"\xe2ab" + bytes(7) + b"\1", 2**56),
    ],
)
def test_a_frame_of_zstd_that_declares_too_much_is_not_decoded(header, size):
    with pytest.raises(ValueError, match=f"holds {size:,} bytes where 8"):
        decoders.decode(
            np.frombuffer(b"\x28\xb5\x2f\xfd" + header + b"\1", np.uint8), ["zstd"], 8, 1, Scratch()
        )


def test_a_chunk_that_blosc_did_not_shrink_is_not_copied_and_one_byte_has_a_checksum_too():
    stored = np.frombuffer(numcodecs.Blosc(clevel=0).encode(bytes(40)), np.uint8).copy()
    assert np.shares_memory(decoders.decode(stored, ["blosc"], 40, 1, Scratch()), stored)
    stored[0] = 9  # A version that may mean something else by its flags.
    with pytest.raises(decoders.DECODING_ERRORS):
        decoders.decode(stored, ["blosc"], 40, 1, Scratch())
    stored = np.frombuffer(numcodecs.CRC32C().encode(b"a"), np.uint8)
    assert decoders.decode(stored, ["crc32c"], 1, 1, Scratch()).tobytes() == b"a"
    assert decoders._zstd_content_size(np.frombuffer(b"none\x20\xc8", np.uint8)) == 0


@pytest.mark.parametrize(
    ("changes", "storage", "content"),
    [
        ({"codecs": [BYTES, "gzip"]}, "chunks 2x3, gzip", "values"),
        ({"data_type": codec("fixed_length_utf32", length_bytes=8)}, "chunks 2x3", "text"),
        ({"data_type": "string", "codecs": ["vlen-utf8"]}, "chunks 2x3, vlen-utf8", "text"),
        ({"data_type": "bytes", "codecs": ["vlen-bytes"]}, "chunks 2x3, vlen-bytes", "bytes"),
    ],
)
def test_the_codecs_and_the_type_tell_the_storage_and_the_content(changes, storage, content):
    spec = spec_from_v3(V3 | changes)
    assert (spec.storage, spec.content) == (storage, content)


def test_a_shard_of_one_chunk_may_lack_it_and_a_damaged_chunk_is_not_absent(tmp_path):
    files = {"c/0/0": b"\xff" * 16, "c/0/1": bytes(24) + struct.pack("<2Q", 0, 24)}
    store, array = store_of(tmp_path / "a", V3 | {"shape": [2, 6]} | sharded(chunk_shape=[2, 3]), files)
    assert store.absent_chunks(array) == 1
    files = {"0/0": b"", "0/1": b"x", "notes.txt": b"", "1/0.partial": b""}
    store, array = store_of(tmp_path / "b", V2 | {"dimension_separator": "/"}, files)
    assert list(store.absent_rows(array)) == [2] and "1/0.partial" not in store.keys.below("")
    assert [file.path_below(store.location) for file in store.files()] == [".zarray", "0/0", "0/1"]


def test_a_store_without_chunks_or_a_root_is_known_by_its_metadata(tmp_path):
    for declared in ("/", "."):
        _, array = store_of(tmp_path / "a", V2 | {"dimension_separator": declared})
        assert array.spec.decoding.key((2, 3)) == f"1{declared}1"
    store_of(tmp_path / "b/x", V3)
    assert ZarrStore(locate(tmp_path / "b")).format == "zarr3"
    _, array = store_of(tmp_path / "c", V3 | {"data_type": "unheard of"})
    assert array.spec.problem is None  # It is no number, so zarr is not asked whether it opens.


def test_the_limits_on_depth_and_on_the_size_of_metadata(tmp_path, monkeypatch):
    for module in ("keys", "store"):
        monkeypatch.setattr(f"rlstats.storage.zarr.{module}.MAX_DEPTH", 2)
    store, _ = store_of(tmp_path / "a", V2, {"a/b/0": b"", "a/b/c/0": b""})
    assert sorted(store.keys.below("")) == [".zarray", "a/b/0"]
    store_of(tmp_path / "b/a/b/x", V2)
    assert len(ZarrStore(locate(tmp_path / "b")).arrays()) == 1
    (tmp_path / "b/a/b/c").mkdir()
    with pytest.raises(RlstatsError, match="a/b/c: groups nest deeper than 2"):
        ZarrStore(locate(tmp_path / "b")).arrays()
    for name in ("a/b/c/0", "a/b/c/d/0"):
        with zipfile.ZipFile(tmp_path / "a.zip", "a") as archive:
            archive.writestr(name, "")
        if name == "a/b/c/0":
            assert list(ZarrStore(locate(tmp_path / "a.zip")).keys.members) == [name]
    with pytest.raises(RlstatsError, match="unsafe name 'a/b/c/d/0'"):
        ZarrStore(locate(tmp_path / "a.zip"))
    monkeypatch.setattr("rlstats.storage.zarr.store.MAX_METADATA_BYTES", len(json.dumps(V2)))
    assert store.document("", ".zarray") == V2
    with pytest.raises(RlstatsError, match="larger than"):
        store_of(tmp_path / "a", V2 | {"order": "C"})


def test_an_encrypted_member_of_a_zip_is_not_taken_for_values(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr(".zarray", json.dumps(V2)), archive.writestr("0.0", bytes(24))
        archive.getinfo("0.0").flag_bits |= 1
    store = ZarrStore(locate(tmp_path / "a.zip"))
    with pytest.raises(RlstatsError, match="encrypted"):
        store.read(store.arrays()[0], 0, 1)
