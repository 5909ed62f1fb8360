"""The ways in which h5py and zarr give wrong data silently. Each must be right, or be named."""

import json
import os
import resource
import sys
import zipfile
import zlib

import h5py
import hdf5plugin
import numcodecs
import numpy as np
import pytest
import zarr

import rlstats
from builders import make_episodes, write_d4rl, write_hdf5, write_robomimic, write_zarr
from rlstats import RlstatsError
from support import rlstats_command, run

VALUES = np.arange(1.0, 41.0).reshape(20, 2)


def refused(path, pattern, **options):
    with pytest.raises(RlstatsError, match=pattern) as caught:
        rlstats.fit(path, **options)
    assert str(path) in str(caught.value)


def virtual(folder, rows=20):
    write_hdf5(folder / "source.h5", {"x": VALUES})
    layout = h5py.VirtualLayout((rows, 2), "f8")
    layout[:20] = h5py.VirtualSource("source.h5", "x", VALUES.shape)
    with h5py.File(folder / "virtual.h5", "w") as file:
        file.create_virtual_dataset("x", layout)
    return folder / "virtual.h5"


def flip(path, offset):
    content = bytearray(path.read_bytes())
    content[offset] ^= 0x10
    path.write_bytes(content)


def test_virtual_dataset_needs_its_sources(tmp_path):
    path = virtual(tmp_path)
    assert rlstats.fit(path)["x"].mean.tolist() == [20, 21]
    write_hdf5(tmp_path / "source.h5", {"y": VALUES})
    refused(path, "virtual source x in .* does not open")
    (tmp_path / "source.h5").unlink()
    refused(path, "virtual source source.h5 is missing")


def test_unmapped_virtual_rows_are_reported(tmp_path, caplog):
    rlstats.fit(virtual(tmp_path, rows=25))
    assert "10 of its values have no virtual source" in caplog.text


def test_a_folder_with_a_virtual_dataset_and_its_source_counts_once(tmp_path):
    virtual(tmp_path)
    assert rlstats.fit(tmp_path)["x"].rows == 20


def test_links(tmp_path, caplog):
    write_hdf5(tmp_path / "other.h5", {"padding": np.ones(99), "group/x": VALUES})
    with h5py.File(write_hdf5(tmp_path / "main.h5", {"own": VALUES * 2}), "a") as file:
        file["outside"] = h5py.ExternalLink("other.h5", "/group")
        file["through"] = h5py.SoftLink("/outside/x")
        file["broken"] = h5py.SoftLink("/nowhere")
        file.create_group("loop")["back"] = file["/"]
    means = {name: field.mean.tolist() for name, field in rlstats.fit(tmp_path / "main.h5").items()}
    assert means == {"own": [40, 42], "outside/x": [20, 21], "through": [20, 21]}
    assert "broken: it is a dangling link to /nowhere" in caplog.text
    refused(tmp_path / "main.h5", "dangling link", keys="broken")


@pytest.mark.parametrize("name", ["data/demo_3", "data/demo_3/actions", "data/demo_3/obs"])
def test_a_dangling_link_in_an_episode_is_an_error(tmp_path, name):
    with h5py.File(write_robomimic(tmp_path / "x.h5", make_episodes()), "a") as file:
        del file[name]
        file[name] = h5py.ExternalLink("gone.h5", "/")
    refused(tmp_path / "x.h5", f"{name}: it is a dangling link to / in gone.h5")


def test_a_dangling_link_in_a_zarr_store(tmp_path):
    (write_zarr(tmp_path / "x.zarr", {"x": VALUES}) / "y").symlink_to(tmp_path / "gone")
    refused(tmp_path / "x.zarr", "y is a dangling link")


def test_short_external_storage(tmp_path):
    with h5py.File(tmp_path / "x.h5", "w") as file:
        file.create_dataset("x", data=VALUES, external=[(str(tmp_path / "raw"), 0, VALUES.nbytes)])
    assert rlstats.fit(tmp_path / "x.h5")["x"].max.tolist() == [39, 40]
    os.truncate(tmp_path / "raw", 100)
    refused(tmp_path / "x.h5", "missing or too short")


@pytest.mark.parametrize("options", [{}, {"chunks": (1, 2)}, {"compression": "gzip"}])
@pytest.mark.parametrize("change", ["truncate", "rewrite"])
def test_a_file_that_changes_during_the_scan(tmp_path, options, change):
    path = write_hdf5(tmp_path / "x.h5", {"x": np.ones((5000, 2))}, **options)

    def interfere(phase, done, total):
        if not done:
            os.truncate(path, path.stat().st_size - 200) if change == "truncate" else flip(path, -9)

    refused(path, "changed while it was being read", progress=interfere)


def test_a_zarr_store_that_loses_a_chunk_during_the_scan(tmp_path):
    path = write_zarr(tmp_path / "x.zarr", {"x": VALUES}, chunks=(5, 2))
    refused(path, "changed while", progress=lambda *_: (path / "x/1.0").unlink(missing_ok=True))


def test_truncated_file(tmp_path):
    path = write_d4rl(tmp_path / "x.h5", make_episodes())
    os.truncate(path, path.stat().st_size - 1)
    refused(path, "truncated")


@pytest.mark.parametrize(
    ("options", "cause"), [({"fletcher32": True}, "rows 0 to 19"), ({"compression": "gzip"}, "rows 0 to 19")]
)
def test_a_damaged_hdf5_chunk(tmp_path, options, cause):
    path = write_hdf5(tmp_path / "x.h5", {"x": VALUES}, **options)
    with h5py.File(path) as file:
        offset = file["x"].id.get_chunk_info(0).byte_offset
    flip(path, offset + 20)
    refused(path, f"x: {cause} cannot be read")


def test_a_short_gzip_chunk_which_h5py_reads_as_garbage(tmp_path):
    with h5py.File(write_hdf5(tmp_path / "x.h5", {"x": VALUES}, compression="gzip"), "a") as file:
        file["x"].id.write_direct_chunk((0, 0), zlib.compress(VALUES[:3].tobytes()))
    refused(tmp_path / "x.h5", "48 bytes where 320 are due")


def test_locked_file(tmp_path):
    path = write_hdf5(tmp_path / "x.h5", {"x": VALUES})
    with h5py.File(path, "a"):
        result = rlstats_command("fit", path, "-o", tmp_path / "s.json", status=1)
    assert "locked by a program that is writing it" in result.stderr


def test_a_file_with_unflushed_changes_in_the_same_program(tmp_path):
    with h5py.File(write_hdf5(tmp_path / "x.h5", {"x": VALUES}), "a") as file:
        array = file["x"]
        array[0, 0] = 99
        refused(tmp_path / "x.h5", "open for writing in this program")


def test_missing_hdf5_filter_names_the_package_and_spares_other_fields(tmp_path):
    with h5py.File(write_hdf5(tmp_path / "x.h5", {"x": VALUES}, **hdf5plugin.LZ4()), "a") as file:
        file["y"] = VALUES
    without_plugin = "import sys; sys.modules['hdf5plugin'] = None; from rlstats_cli.main import main; main()"
    words = [sys.executable, "-c", without_plugin, "fit", tmp_path / "x.h5", "-o", tmp_path / "s.json"]
    assert (
        "filter lz4, which is not installed. Install it with: pip install hdf5plugin"
        in run(words, status=1).stderr
    )
    run([*words, "-k", "y"])


def test_an_unknown_image_codec_spares_other_fields(tmp_path):
    arrays = {
        "data/camera0_rgb": np.ones((20, 8, 8, 3), np.uint8),
        "data/pos": VALUES,
        "meta/episode_ends": [20],
    }
    path = write_zarr(tmp_path / "umi.zarr", arrays)
    metadata = path / "data/camera0_rgb/.zarray"
    metadata.write_text(
        json.dumps(json.loads(metadata.read_text()) | {"compressor": {"id": "imagecodecs_jpegxl"}})
    )
    assert list(rlstats.fit(path)) == ["pos"]
    assert rlstats.inspect(path).fields["camera0_rgb"].kind == "image"
    refused(path, "pip install imagecodecs", keys="camera0_rgb")


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.filterwarnings("ignore")
def test_stale_consolidated_metadata(tmp_path, zarr_format, caplog):
    path = write_zarr(tmp_path / "x.zarr", {"x": VALUES}, zarr_format)
    zarr.consolidate_metadata(path)
    rlstats.fit(path)
    assert "stale" not in caplog.text
    zarr.open_array(path / "x", mode="a").append(VALUES)
    assert rlstats.fit(path)["x"].rows == 40
    assert "consolidated metadata is stale" in caplog.text


def test_legacy_nested_keys(tmp_path, caplog):
    path = write_zarr(tmp_path / "x.zarr", {"x": VALUES}, chunk_key_encoding={"name": "v2", "separator": "/"})
    metadata = json.loads((path / "x/.zarray").read_text())
    del metadata["dimension_separator"]
    (path / "x/.zarray").write_text(json.dumps(metadata))
    assert rlstats.fit(path)["x"].mean.tolist() == [20, 21]
    assert "dimension_separator" in caplog.text


@pytest.mark.parametrize("size", [0, 10, -1])
@pytest.mark.parametrize(
    ("options", "key"),
    [
        ({"zarr_format": 3, "shards": (10, 2)}, "x/c/1/0"),
        ({"zarr_format": 3}, "x/c/1/0"),
        ({"compressors": numcodecs.Blosc()}, "x/1.0"),
        ({"compressors": numcodecs.BZ2()}, "x/1.0"),
        ({"compressors": None}, "x/1.0"),
    ],
)
def test_an_empty_or_truncated_chunk_or_shard(tmp_path, options, key, size):
    path = write_zarr(tmp_path / "x.zarr", {"x": VALUES}, chunks=(5, 2), **options)
    os.truncate(path / key, size % (path / key).stat().st_size)
    refused(path, "cannot be read")


def test_failing_zarr_checksums(tmp_path):
    path = write_zarr(tmp_path / "x.zarr", {"x": VALUES}, 3, compressors=[zarr.codecs.Crc32cCodec()])
    flip(path / "x/c/0/0", 30)
    refused(path, "crc32c checksum fails")
    with zipfile.ZipFile(tmp_path / "y.zip", "w") as archive:
        for file in write_zarr(tmp_path / "y", {"x": VALUES}, compressors=None).rglob("*"):
            archive.write(file, file.relative_to(tmp_path / "y"))
    flip(tmp_path / "y.zip", (tmp_path / "y.zip").read_bytes().index(VALUES.tobytes()) + 30)
    refused(tmp_path / "y.zip", "checksum in the zip fails")


@pytest.mark.parametrize("options", [{}, {"zarr_format": 3}, {"zarr_format": 3, "shards": (10, 2)}])
def test_absent_zarr_chunks_are_counted(tmp_path, options):
    values = np.where(VALUES > 33, VALUES, 0)
    stats = rlstats.fit(write_zarr(tmp_path / "x.zarr", {"x": values}, chunks=(5, 2), **options))
    assert stats["x"].mean.tolist() == values.mean(0).tolist()
    assert stats.origin["absent_chunks"] == {"x": 3}


@pytest.mark.parametrize("name", ["", "x/.zarray", "x/0.0"])
def test_git_lfs_pointer(tmp_path, name):
    path = write_zarr(tmp_path / "x.zarr", {"x": VALUES}) if name else tmp_path / "x.hdf5"
    (path / name).write_text("version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n")
    refused(path, "git lfs pull")


def test_pickles_are_never_loaded(tmp_path):
    path = write_zarr(tmp_path / "x.zarr", {"x": VALUES, "y": VALUES}, compressors=None)
    metadata = path / "x/.zarray"
    metadata.write_text(json.dumps(json.loads(metadata.read_text()) | {"filters": [{"id": "pickle"}]}))
    assert list(rlstats.fit(path)) == ["y"]
    refused(path, "never loaded", keys="x")


def nested(path):
    write_hdf5(path, {"/".join("g" * 200): VALUES})


def exploding_links(path):
    with h5py.File(path, "w") as file:
        below = file.create_group("level")
        for level in range(40):
            group = file.create_group(f"level{level}")
            group["a"] = group["b"] = below
            below = group


def zarr_loop(path):
    write_zarr(path, {"a/x": VALUES, "b/x": VALUES})
    for link, target in {"a/one": "b", "a/two": "b", "b/one": "a", "b/two": "a"}.items():
        (path / link).symlink_to(path / target)


def folder_loop(path):
    path.mkdir()
    (path / "again").symlink_to(path)


def huge_chunk(path):
    zarr.create_array(path, shape=(10**10,), chunks=(10**10,), dtype="f4")


def too_long(path):
    zarr.create_array(path, shape=(10**15,), chunks=(10**6,), dtype="f4")


def too_wide(path):
    zarr.create_array(path, shape=(3, 10**9), chunks=(1, 10**6), dtype="f4")


LIMITS = {
    nested: "deeper than 64",
    exploding_links: "more than 10,000 times",
    zarr_loop: "links back",
    folder_loop: "links back",
    huge_chunk: "the limit is 2 GiB",
    too_long: "the limit of 100 TB",
    too_wide: "the limit is 1,048,576",
}
FIT_EACH = """
import sys, rlstats
for path in sys.argv[1:]:
    try:
        rlstats.fit(path)
    except rlstats.RlstatsError as error:
        print(repr(error))
"""


def test_limits_are_refused_within_a_cap_on_memory_and_time(tmp_path):
    paths = [tmp_path / write.__name__ for write in LIMITS]
    for write, path in zip(LIMITS, paths, strict=True):
        write(path)

    def cap():
        resource.setrlimit(resource.RLIMIT_DATA, (1 << 30, 1 << 30))
        resource.setrlimit(resource.RLIMIT_CPU, (20, 20))

    errors = run([sys.executable, "-c", FIT_EACH, *paths], preexec_fn=cap).stdout.splitlines()
    for message, error in zip(LIMITS.values(), errors, strict=True):
        assert message in error


def test_an_oversized_statistics_file_is_refused_unread(tmp_path):
    with open(tmp_path / "s.json", "wb") as file:
        file.truncate(2**30 + 1)
    with pytest.raises(RlstatsError, match="larger than 1 GiB"):
        rlstats.Stats.load(tmp_path / "s.json")
