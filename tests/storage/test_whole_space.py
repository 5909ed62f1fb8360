"""Reading and copying against h5py and zarr, over whatever those can write. Each seed is one file."""

import itertools
import os
import random
import shutil
import warnings

import h5py
import hdf5plugin
import numcodecs
import numpy as np
import pytest
import zarr
from h5py import h5d, h5p, h5s, h5t
from zarr import codecs

import rlstats
from pipelines.apply.copies import assert_same, read_all, zscored
from rlstats.files.places import locate
from rlstats.storage.discovery import kind_of
from rlstats.storage.registry import open_store
from support import AS_FILLED

SEEDS = range(int(os.environ.get("RLSTATS_FUZZ_FILES", 6)))
DTYPES = ["?", "u1", "i1", "<i2", ">u2", "<i4", ">i4", "<u8", ">i8", "<f2", ">f2", "<f4", ">f4", "<f8", ">f8"]
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")


def random_array(chance):
    shape = (chance.randint(1, 24), *(chance.randint(1, 6) for _ in range(chance.choice([0, 1, 1, 2]))))
    chunks = tuple(chance.randint(max(1, n // 4), n) for n in shape)
    values = np.random.default_rng(chance.getrandbits(32)).integers(0, 120, shape)
    written = tuple(slice(chance.choice([0, 0, 0, n // 2]), chance.choice([n] * 5 + [n // 2])) for n in shape)
    return values.astype(chance.choice(DTYPES)), chunks, written


def assert_reads_and_copies(path, due, chance, absent_rows=None):
    store = open_store(locate(path), kind_of(locate(path), required=True))
    arrays = store.arrays()
    assert {array.path for array in arrays} == due.keys()
    for array in arrays:
        values = due[array.path]
        start, stop = sorted(chance.choices(range(len(values) + 1), k=2))
        assert np.array_equal(store.read(array, 0, len(values)), values), array
        assert np.array_equal(store.read(array, start, stop), values[start:stop]), array
        if absent_rows and array.spec.chunks and store.can_locate(array):
            assert list(store.absent_rows(array)) == absent_rows[array.path], array
    store.close()
    keys = chance.sample(sorted(due), len(due) // 2 + 1)
    stats = rlstats.fit(path, keys=keys, layout="plain", workers=1, description=AS_FILLED)
    for name in keys:
        np.testing.assert_allclose(
            stats[name].mean, due[name].astype(float).mean(0), rtol=1e-13, err_msg=name
        )
        due[name] = zscored(due[name], stats[name])
    output, kind = path.with_name("copy"), chance.choice([None, None, "hdf5", "zarr2", "zarr3"])
    rlstats.apply(
        path, stats, output, keys=keys, layout="plain", format=kind, workers=1, description=AS_FILLED
    )
    assert_same(read_all(output), due)


HDF5_FILTERS = {
    "gzip": lambda plist: plist.set_deflate(1),
    "shuffle": lambda plist: plist.set_shuffle(),
    "fletcher32": lambda plist: plist.set_fletcher32(),
    "lzf": lambda plist: plist.set_filter(h5py.h5z.FILTER_LZF, h5py.h5z.FLAG_OPTIONAL),
    **{
        type(codec).__name__: lambda plist, c=codec: plist.set_filter(c.filter_id, 1, c.filter_options)
        for codec in (hdf5plugin.Zstd(), hdf5plugin.Blosc(), hdf5plugin.LZ4())
    },
}


def random_hdf5_array(file, name, chance):
    """Returns the first rows of the bands that lack a chunk."""
    values, chunks, written = random_array(chance)
    plist, limits = h5p.create(h5p.DATASET_CREATE), values.shape
    layout, early = chance.choice([h5d.CHUNKED] * 6 + [h5d.CONTIGUOUS, h5d.COMPACT]), chance.random() < 0.3
    plist.set_layout(layout)
    if layout == h5d.CHUNKED:
        plist.set_chunk(chunks)
        limits = tuple(chance.choice([n, n, n + 5, h5s.UNLIMITED]) for n in values.shape)
        names = [*HDF5_FILTERS, "gzip", "shuffle"]
        for step in dict.fromkeys(chance.sample(names, chance.choice([0, 1, 1, 2, 3]))):
            HDF5_FILTERS[step](plist)
    if layout != h5d.COMPACT:
        plist.set_alloc_time(h5d.ALLOC_TIME_EARLY if early else h5d.ALLOC_TIME_DEFAULT)
    plist.set_fill_time(chance.choice([h5d.FILL_TIME_IFSET, h5d.FILL_TIME_ALLOC]))
    plist.set_fill_value(np.array(chance.choice([0, 1, 7]), values.dtype))
    kind, space = h5t.py_create(values.dtype, logical=True), h5s.create_simple(values.shape, limits)
    h5py.Dataset(h5d.create(file.id, name.encode(), kind, space, dcpl=plist))[written] = values[written]
    touched = np.full(values.shape, early)
    touched[written] = True
    corners = itertools.product(*(range(0, n, side) for n, side in zip(values.shape, chunks, strict=True)))
    boxes = (tuple(slice(at, at + side) for at, side in zip(c, chunks, strict=True)) for c in corners)
    return sorted({box[0].start for box in boxes if not touched[box].any()})


@pytest.mark.parametrize("seed", SEEDS)
def test_hdf5(tmp_path, seed):
    chance, version = random.Random(seed), ["latest", "earliest", "v110", "v108", "v114", "v112"][seed % 6]
    with h5py.File(
        tmp_path / "d.h5", "w", libver=(version, "latest"), userblock_size=512 * (seed % 7 == 5)
    ) as file:
        absent = {f"x{n}": random_hdf5_array(file, f"x{n}", chance) for n in range(16)}
    assert_reads_and_copies(tmp_path / "d.h5", read_all(tmp_path / "d.h5"), chance, absent)


@pytest.mark.parametrize("kind", ["hdf5", "zarr"])
@pytest.mark.parametrize("compression", [None, "gzip"])
def test_an_unlimited_axis_that_is_not_the_first(tmp_path, kind, compression):
    x = np.arange(8.0)[:, None] + [0, 10, 20]
    with h5py.File(tmp_path / "d.h5", "w", libver="latest") as file:
        file.create_dataset("x", data=x, maxshape=(8, None), chunks=(4, 1), compression=compression)
    stats = rlstats.fit(tmp_path / "d.h5")
    assert stats["x"].mean.tolist() == [3.5, 13.5, 23.5]
    rlstats.apply(tmp_path / "d.h5", stats, tmp_path / "copy", keys="x", format=kind)
    np.testing.assert_allclose(read_all(tmp_path / "copy")["x"], (x - x.mean(0)) / x.std(0))


V2_COMPRESSORS = [None, numcodecs.Blosc("lz4"), numcodecs.Blosc("zstd", shuffle=2), numcodecs.Zstd()]
V2_COMPRESSORS += [numcodecs.Zlib(), numcodecs.GZip(), numcodecs.LZ4(), numcodecs.BZ2()]
V2_FILTERS = [[], [], [], [numcodecs.Shuffle(1)], [numcodecs.CRC32()], [numcodecs.Zlib()]]
V3_STEPS = [codecs.ZstdCodec(), codecs.ZstdCodec(checksum=True), codecs.BloscCodec(), codecs.GzipCodec()]
V3_STEPS += [codecs.Crc32cCodec(), codecs.numcodecs.BZ2]


def random_zarr_options(chance, version, chunks):
    keys = {"name": chance.choice(["v2", "default"][: version - 1]), "separator": chance.choice("./")}
    options = {"chunk_key_encoding": keys, "chunks": chunks, "fill_value": chance.choice([0, 1, 7])}
    if version == 2:
        steps = {"compressors": chance.choice(V2_COMPRESSORS), "filters": chance.choice(V2_FILTERS)}
        return options | steps | {"order": chance.choice("CF")}
    steps = chance.sample(V3_STEPS, chance.choice([0, 1, 1, 2]))
    options["compressors"] = [step() if isinstance(step, type) else step for step in steps]
    options["serializer"] = codecs.BytesCodec(endian=chance.choice(["little", "big"]))
    orders = [chance.sample(range(len(chunks)), len(chunks)) for _ in range(chance.choice([0, 0, 1, 2]))]
    options["filters"] = [codecs.TransposeCodec(order=order) for order in orders]
    if chance.random() < 0.4:
        shape = tuple(chance.randint(1, 3) * n for n in chunks)
        options["shards"] = {"shape": shape, "index_location": chance.choice(["start", "end"])}
    return options


@pytest.mark.parametrize("seed", SEEDS)
def test_zarr(tmp_path, seed):
    chance, path, version = random.Random(seed), tmp_path / "d.zarr", [3, 2, 3][seed % 3]
    root = zarr.open_group(path, mode="w", zarr_format=version)
    for number in range(4):
        values, chunks, written = random_array(chance)
        options = random_zarr_options(chance, version, chunks)
        with warnings.catch_warnings(action="ignore"):
            array = root.create_array(f"x{number}", shape=values.shape, dtype=values.dtype, **options)
        array[written] = values[written]
    due = read_all(path)
    if seed % 4 == 3:
        path = type(path)(shutil.make_archive(str(path), "zip", path))
    assert_reads_and_copies(path, due, chance)
