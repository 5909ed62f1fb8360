"""Stores that are valid, and that a reader could get wrong or spend for ever on."""

import json
import signal
import subprocess
import sys
import time

import h5py
import numcodecs
import numpy as np
import pytest
import zarr
from zarr.metadata.migrate_v3 import migrate_v2_to_v3

import rlstats
from builders import make_episodes, write_hdf5, write_minari, write_zarr
from pipelines.apply.copies import assert_same, noise, normalize, read_all, zscored
from rlstats import RlstatsError
from rlstats.storage.hdf5.chunks import portions
from storage.tables.builders import edit_json
from support import AS_FILLED, rlstats_command

X = noise(12, 3)


@pytest.mark.parametrize("node", ["", "x"])
@pytest.mark.parametrize("extension", [{"must_understand": True}, {"name": "offset"}, 5])
def test_an_extension_that_must_be_understood(tmp_path, node, extension):
    path = write_zarr(tmp_path / "d.zarr", {"x": X}, 3)
    edit_json(path / node / "zarr.json", novel=extension)
    with pytest.raises(RlstatsError, match="extension 'novel'"):
        rlstats.fit(path, keys="x")
    edit_json(path / node / "zarr.json", novel={"must_understand": False})
    assert rlstats.fit(path)["x"].rows == 12


def test_a_codec_option_that_is_unknown(tmp_path):
    path = write_zarr(tmp_path / "d.zarr", {"x": X}, 3, compressors=None)
    edit_json(path / "x/zarr.json", codecs=[{"name": "bytes", "configuration": {"endian": "middle"}}])
    with pytest.raises(RlstatsError, match="codec"):
        rlstats.fit(path)


@pytest.mark.parametrize("kind", ["zarr2", "zarr3", "hdf5"])
def test_bfloat16(tmp_path, kind):
    halves = (X.view("u4") >> 16).astype("u2")
    due, path = (halves.astype("u4") << 16).view("f4"), tmp_path / "d"
    if kind == "hdf5":
        element = h5py.h5t.IEEE_F32LE.copy()
        element.set_fields(15, 7, 8, 0, 7)
        element.set_size(2)
        with h5py.File(path, "w") as file:
            array = h5py.h5d.create(file.id, b"x", element, h5py.h5s.create_simple(X.shape))
            array.write(h5py.h5s.ALL, h5py.h5s.ALL, halves, element)
    else:
        write_zarr(path, {"x": halves}, int(kind[-1]), chunks=(6, 3))
        name, key, chunk = (
            (".zarray", "dtype", "1.0") if kind == "zarr2" else ("zarr.json", "data_type", "c/1/0")
        )
        edit_json(path / "x" / name, **{key: "bfloat16", "fill_value": 0.1})
        (path / "x" / chunk).unlink()
        due[6:] = 0.10009765625
    stats, _ = normalize(path, tmp_path / "copy", "x", description=AS_FILLED)
    np.testing.assert_allclose(stats["x"].mean, due.mean(0, float), rtol=1e-14)
    assert_same(read_all(tmp_path / "copy"), {"x": zscored(due, stats["x"])})


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("options", [{}, {"compression": "zstd", "dtype": "float64"}])
def test_a_migrated_store_opens_as_either_version(tmp_path, options):
    path = write_zarr(tmp_path / "d.zarr", {"x": X, "y": X}, order="F", compressors=numcodecs.Blosc())
    migrate_v2_to_v3(input_store=zarr.storage.LocalStore(path))
    zarr.consolidate_metadata(path, zarr_format=2)
    stats, _ = normalize(path, tmp_path / "copy.zarr", "x", **options)
    copies = [zarr.open_group(tmp_path / "copy.zarr", mode="r", zarr_format=version) for version in (2, 3)]
    for copy in copies:
        due = {"x": zscored(X, stats["x"], options.get("dtype")), "y": X}
        assert_same({name: array[:] for name, array in copy.arrays()}, due)
    assert copies[0].attrs.asdict() == copies[1].attrs.asdict() != {}


def test_text_or_bytes_is_decided_once_a_column(tmp_path):
    with h5py.File(write_hdf5(tmp_path / "d.h5", {"x": X}), "a") as file:
        file.create_dataset("text", data=["é"] * 300, dtype=h5py.string_dtype())
        file.create_dataset("latin", data=[b"a"] * 299 + [b"\xe9"], dtype=h5py.string_dtype("ascii"))
        file.create_dataset("bytes", (300,), h5py.vlen_dtype(np.uint8))[299] = [255, 0]
    normalize(tmp_path / "d.h5", tmp_path / "copy.zarr", "x", format="zarr3")
    found = {name: values.tolist() for name, values in read_all(tmp_path / "copy.zarr").items()}
    assert found["text"] == ["é"] * 300
    assert found["latin"] == [b"a"] * 299 + [b"\xe9"]
    assert found["bytes"] == [b""] * 299 + [b"\xff\0"]


@pytest.mark.parametrize("kind", ["hdf5", "zarr2", "zarr3"])
@pytest.mark.parametrize(("height", "written"), [(1, 0), (65_536, 0), (65_536, 1)])
def test_an_array_that_stores_next_to_nothing(tmp_path, kind, height, written):
    path = tmp_path / "d"
    root = h5py.File(path, "w") if kind == "hdf5" else zarr.open_group(path, zarr_format=int(kind[-1]))
    create = root.create_dataset if kind == "hdf5" else root.create_array
    array = create("x", shape=(10**12, 4), dtype="f4", chunks=(height, 4))
    if written:
        array[0] = 1
    if kind == "hdf5":
        root.close()
    assert "nothing is stored" in rlstats.inspect(path).fields["x"].problem
    with pytest.raises(RlstatsError, match="nothing is stored"):
        rlstats.fit(path)


@pytest.mark.parametrize("chunks", [(1, 1, 1), (3, 2, 700), (1, 50, 1)])
def test_portions_cover_a_box_once(chunks):
    seen, box = np.zeros((40, 50, 700), int), (slice(4, 39), slice(1, 50), slice(0, 700))
    for portion in portions(box, chunks):
        seen[portion] += 1
        assert np.prod([-(-(s.stop - s.start) // n) for s, n in zip(portion, chunks, strict=True)]) <= 512
    assert (seen[box] == 1).all() and seen.sum() == seen[box].size


PEAK = """
import re, sys, rlstats
def peak():
    return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) // 1000
for path in sys.argv[1:]:
    before, options = peak(), {"memory": "64MiB", "keys": "x"}
    rlstats.apply(path, rlstats.fit(path, **options), path + ".copy", **options)
    rlstats.check(path, **options)
print(peak() - before)
"""


def test_tiny_chunks_keep_to_the_memory(tmp_path):
    """Reading them in one call takes 200 MB."""
    x = noise(34_000, 4)
    small = write_hdf5(tmp_path / "small.h5", {"x": x[:100]}, chunks=(1, 4))
    with h5py.File(tmp_path / "d.h5", "w") as file:
        for name in "xy":
            array = file.create_dataset(name, x.shape, x.dtype, chunks=(1, 4), maxshape=(None, 4))
            for start in range(0, len(x), 500):
                array[start : start + 500] = x[start : start + 500]
    assert int(subprocess.check_output([sys.executable, "-c", PEAK, small, tmp_path / "d.h5"])) < 60
    found = read_all(tmp_path / "d.h5.copy")
    np.testing.assert_allclose(found["x"], (x - x.mean(0, float)) / x.std(0, float), atol=1e-6)
    assert np.array_equal(found["y"], x)


def test_a_signal_ends_a_long_block(tmp_path):
    """The one block of this array takes minutes to read."""
    path = write_zarr(tmp_path / "d.zarr", {"x": np.ones(1, "u1")}, chunks=(1,))
    rlstats.fit(path)
    edit_json(path / "x/.zarray", shape=[4_000_000])
    # This timer counts processor time, so the load on the machine does not move the moment.
    signal.signal(signal.SIGPROF, lambda *_: signal.raise_signal(signal.SIGINT))
    began = time.process_time()
    with pytest.raises(KeyboardInterrupt):
        signal.setitimer(signal.ITIMER_PROF, 0.3)
        rlstats.fit(path)
    assert time.process_time() - began < 2


def test_hdf5_on_a_file_system_without_locks(tmp_path):
    (tmp_path / "deny.c").write_text(
        "#include <errno.h>\nint flock(int f, int o) { errno = 524; return -1; }"
    )
    subprocess.run(["cc", "-shared", "-fPIC", "-o", tmp_path / "deny.so", tmp_path / "deny.c"], check=True)
    paths = [write_hdf5(tmp_path / f"{n}.h5", {"x": X + n}) for n in range(2)]
    result = rlstats_command("inspect", *paths, "--json", env={"LD_PRELOAD": str(tmp_path / "deny.so")})
    assert json.loads(result.stdout)["fields"]["x"]["rows"] == 24
    assert result.stderr.count("has no locks") == 1


def test_minaris_jpeg_rows_are_no_fault(tmp_path):
    """Minari stores an episode's pictures as ragged rows only if their lengths differ."""
    episodes = make_episodes([3, 3, 3])
    with h5py.File(write_minari(tmp_path, episodes) / "data/main_data.hdf5", "a") as file:
        for group, sizes in zip(file.values(), ([40] * 4, [40, 41, 42, 43], [50] * 4), strict=True):
            rows = [np.frombuffer(b"\xff\xd8\xff".ljust(size), np.uint8) for size in sizes]
            del group["observations"]
            kind = h5py.vlen_dtype(np.uint8) if len(set(sizes)) > 1 else None
            group.create_dataset("observations", data=rows, dtype=kind, chunks=True)
    report = rlstats.check(tmp_path)
    assert report.faults == 0 and "observations" in report.skipped
