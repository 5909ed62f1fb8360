import json
import shutil
import zipfile

import numcodecs
import numpy as np
import pytest
import zarr
from zarr import codecs

import rlstats
from builders import make_episodes, write_replay_buffer, write_zarr
from pipelines.apply.copies import assert_same, checksum, noise, normalize, open_zarr, read_all, zscored
from support import AS_FILLED

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
NESTED = {"name": "v2", "separator": "/"}
STORAGES = [
    {"zarr_format": 2, "compressors": None, "order": "F"},
    {"zarr_format": 2, "compressors": numcodecs.Blosc("zstd", 5, 2), "chunk_key_encoding": NESTED},
    {"zarr_format": 2, "compressors": numcodecs.Zlib(), "filters": [numcodecs.Adler32()]},
    {"zarr_format": 2, "compressors": numcodecs.GZip()},
    {"zarr_format": 2, "compressors": numcodecs.LZ4()},
    {"zarr_format": 2, "compressors": numcodecs.BZ2()},
    {"zarr_format": 3},
    {
        "zarr_format": 3,
        "compressors": [codecs.GzipCodec(), codecs.Crc32cCodec()],
        "chunk_key_encoding": NESTED,
    },
    {
        "zarr_format": 3,
        "compressors": codecs.BloscCodec(shuffle="bitshuffle"),
        "serializer": codecs.BytesCodec(endian="big"),
    },
    {"zarr_format": 3, "compressors": None, "filters": [codecs.TransposeCodec(order=(2, 0, 1))]},
]


@pytest.mark.parametrize(
    ("options", "end"),
    [(options, None) for options in STORAGES] + list(zip(STORAGES[-4:], ["start", "end"] * 2, strict=True)),
)
def test_any_chunks_shards_and_codecs_survive(tmp_path, options, end):
    random = np.random.default_rng([STORAGES.index(options), bool(end)])
    shape = tuple(random.integers([2, 1, 1], [13, 4, 3]).tolist())
    chunks = tuple(int(random.integers(-(-n // 3), n + 2)) for n in shape)
    dtype, written = str(random.choice(["f4", ">f8", "i4"])), int(random.choice([1, shape[0]]))
    if end:
        options = options | {"shards": {"shape": (2 * chunks[0], *chunks[1:]), "index_location": end}}
    array = zarr.create_array(
        tmp_path / "in", shape=shape, dtype=dtype, chunks=chunks, fill_value=7, **options
    )
    array[:written] = noise(*shape, dtype=dtype)[:written]
    array.attrs["unit"] = "m"
    stats, _ = normalize(tmp_path / "in", tmp_path / "out", "data", description=AS_FILLED)
    new = open_zarr(tmp_path / "out")
    assert_same({"": new[...]}, {"": zscored(array[...], stats["data"])})
    old_metadata, new_metadata = array.metadata.to_dict(), new.metadata.to_dict()
    assert new_metadata.pop("attributes").keys() == {"rlstats", *old_metadata.pop("attributes")}
    if dtype != "i4":
        assert new_metadata == old_metadata


@pytest.mark.parametrize("how", ["none", "gzip", "lz4", "zstd:9"])
@pytest.mark.parametrize("options", [{}, {"zarr_format": 3, "chunks": (300, 3), "shards": (600, 3)}])
def test_compression(tmp_path, how, options):
    raw = noise(900, 3).round(-2)
    source = write_zarr(tmp_path / "in", {"obs": raw}, **options)
    stats, _ = normalize(source, tmp_path / "out", compression=how)
    assert_same(read_all(tmp_path / "out"), {"obs": zscored(raw, stats["obs"])})
    assert (open_zarr(tmp_path / "out")["obs"].nbytes_stored() < raw.nbytes) == (how != "none")


@pytest.mark.parametrize("lossy", [numcodecs.Quantize(1, "f4"), numcodecs.Delta("f4"), numcodecs.BitRound(3)])
def test_a_lossy_filter_is_dropped(tmp_path, lossy):
    source = write_zarr(tmp_path / "in", {"obs": noise(50, 2)}, filters=[lossy])
    stats, result = normalize(source, tmp_path / "out")
    assert_same(read_all(tmp_path / "out"), {"obs": zscored(read_all(source)["obs"], stats["obs"])})
    assert "could round" in result.notes[0]


def test_images_of_an_unknown_codec_are_copied_as_bytes(tmp_path):
    source = write_replay_buffer(tmp_path / "in", make_episodes((2,)))
    (source / "data/camera").mkdir()
    metadata = json.loads((source / "data/state/.zarray").read_text())
    metadata |= {"shape": [2, 8, 8, 3], "chunks": [1, 8, 8, 3], "dtype": "|u1", "fill_value": 0}
    (source / "data/camera/.zarray").write_text(
        json.dumps(metadata | {"compressor": {"id": "imagecodecs_jpegxl"}})
    )
    (source / "data/camera/1.0.0.0").write_bytes(b"a picture")
    normalize(source, tmp_path / "out")
    for name in ("data/camera", "data/action", "meta"):
        assert checksum(tmp_path / "out" / name) == checksum(source / name)


@pytest.mark.parametrize("version", [2, 3])
def test_stale_consolidated_metadata_is_made_true(tmp_path, version):
    source = write_zarr(tmp_path / "in", {"obs/x": np.arange(4), "y": noise(2)}, version)
    zarr.consolidate_metadata(source)
    zarr.open_array(source / "obs/x", mode="a").append(np.arange(4, 8))
    stats, _ = normalize(source, tmp_path / "out", "obs/x")
    root = zarr.open_consolidated(tmp_path / "out", mode="r")
    np.testing.assert_array_equal(root["obs/x"][...], zscored(np.arange(8), stats["obs/x"]))
    assert "rlstats" in root.attrs
    if version == 3:  # A reader that knows nothing of it may pass it over.
        inline = json.loads((tmp_path / "out/zarr.json").read_text())["consolidated_metadata"]
        assert inline["must_understand"] is False


def test_between_the_two_formats(tmp_path):
    source = write_replay_buffer(tmp_path / "in", make_episodes((2, 3)))
    zarr.open_group(source).create_group("empty").attrs["nested"] = {"a": [1, None]}
    normalize(source, tmp_path / "same")
    normalize(source, tmp_path / "three.zarr.zip", format="zarr3")
    new = open_zarr(tmp_path / "three.zarr.zip")
    assert (new.metadata.zarr_format, new["empty"].attrs["nested"]) == (3, {"a": [1, None]})
    assert_same(read_all(tmp_path / "three.zarr.zip"), read_all(tmp_path / "same"))


def test_a_damaged_member_of_a_zip_is_not_copied_in_silence(tmp_path):

    folder = write_zarr(tmp_path / "in", {"obs": noise(5), "x": np.full(64, 65, np.uint8)}, compressors=None)
    stats = rlstats.fit(folder)
    with zipfile.ZipFile(tmp_path / "in.zip", "w") as archive:
        for name in checksum(folder):
            archive.write(folder / name, name)
    shutil.rmtree(folder)
    (tmp_path / "in.zip").write_bytes((tmp_path / "in.zip").read_bytes().replace(b"A" * 64, b"B" * 64))
    with pytest.raises(rlstats.RlstatsError, match=r"x/0 cannot be read \(its checksum"):
        rlstats.apply(tmp_path / "in.zip", stats, tmp_path / "out.zip")


def test_a_store_of_very_many_files(tmp_path):
    source = write_zarr(tmp_path / "in", {"obs": noise(3)}, chunks=(1,))
    for number in range(1100):
        (source / f"note-{number}.txt").write_text(str(number))
    normalize(source, tmp_path / "out")
    assert checksum(tmp_path / "out").items() >= {(k, v) for k, v in checksum(source).items() if "note" in k}
