"""What every store has to do, on a local disk and in a place that has no local path."""

import json
import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import h5py
import numcodecs
import numpy as np
import pytest

import builders
import rlstats
from memory_location import in_memory
from rlstats.datasets.description import Description
from rlstats.describe.listing import ListingOptions, survey
from rlstats.describe.opening import collector_paused
from rlstats.files.places import locate
from rlstats.parallel.job import Job
from rlstats.storage import registry
from rlstats.storage.base import Array, Spec, Store
from rlstats.storage.discovery import candidates, kind_of
from storage.rlds.writer import write_rlds
from storage.tables.builders import write_lerobot, write_minari_tables, write_parquet, write_shards

EPISODES = builders.make_episodes([5, 3, 8, 1, 4, 6])
FLAT = builders.flat_arrays(EPISODES)
RECORDS = [{"steps/action": one["actions"], "steps/reward": one["rewards"]} for one in EPISODES]


def zipped(folder):
    archive = shutil.make_archive(str(folder), "zip", folder.parent, folder.name)
    shutil.rmtree(folder)
    return folder.with_name(archive.rpartition("/")[2])


def npz(save, path):
    save(path, **FLAT)
    return path


def npy(folder):
    folder.mkdir()
    for name, values in FLAT.items():
        (folder / name).parent.mkdir(exist_ok=True)
        np.save(folder / name, values)
    return folder


WRITERS = {
    "hdf5": lambda at: builders.write_hdf5(at / "d.h5", FLAT),
    "hdf5 gzip": lambda at: builders.write_hdf5(at / "d.h5", FLAT, compression="gzip"),
    "hdf5 lzf": lambda at: builders.write_hdf5(at / "d.h5", FLAT, compression="lzf"),
    "hdf5 groups": lambda at: builders.write_robomimic(at / "d.h5", EPISODES),
    "hdf5 files": lambda at: builders.write_act(at / "d", EPISODES),
    "zarr2": lambda at: builders.write_zarr(at / "d.zarr", FLAT),
    "zarr2 bz2": lambda at: builders.write_zarr(at / "d.zarr", FLAT, compressors=numcodecs.BZ2()),
    "zarr3": lambda at: builders.write_zarr(at / "d.zarr", FLAT, 3),
    "zarr zip": lambda at: zipped(builders.write_zarr(at / "d.zarr", FLAT, compressors=numcodecs.BZ2())),
    "npz": lambda at: npz(np.savez, at / "d.npz"),
    "npz deflated": lambda at: npz(np.savez_compressed, at / "d.npz"),
    "npy": lambda at: npy(at / "d"),
    "parquet": lambda at: write_parquet(at / "d.parquet", FLAT),
    "parquet shards": lambda at: write_shards(at / "d", FLAT, "part-{}.parquet"),
    "lerobot2": lambda at: write_lerobot(at / "d", EPISODES, "v2.1"),
    "lerobot3": lambda at: write_lerobot(at / "d", EPISODES, "v3.0"),
    "minari arrow": lambda at: write_minari_tables(at / "d", EPISODES, "arrow"),
    "minari parquet": lambda at: write_minari_tables(at / "d", EPISODES, "parquet"),
    "rlds": lambda at: write_rlds(at / "d", {"train": [RECORDS[:3], RECORDS[3:]]}),
}


@pytest.fixture(scope="module", params=WRITERS)
def written(request, tmp_path_factory):
    return WRITERS[request.param](tmp_path_factory.mktemp("store"))


def stores(location):
    kinds = [(found, kind_of(found, required=False)) for found in candidates(location)]
    return [registry.open_store(found, kind) for found, kind in kinds if kind]


def test_listing_leaves_no_file_open_for_the_garbage_collector(written):
    """The collector is paused meanwhile, so thousands of files would reach the limit of open ones."""
    with collector_paused():
        for _ in range(2):  # The first time, libraries open files of their own.
            before = len(os.listdir("/dev/fd"))
            survey([locate(written)], ListingOptions(Description()), Job())
        assert len(os.listdir("/dev/fd")) == before


@pytest.mark.parametrize("place", [locate, in_memory])
def test_the_protocol(written, place):
    actions = []
    for store in stores(place(written)):
        arrays = store.arrays()
        assert store.members() == sorted({array.path.partition("/")[0] for array in arrays})
        assert store.members("absent") == [] and store.stored_bytes() > 0
        assert store.contradictions() == []
        for array in arrays:
            if array.path.rpartition("/")[2] in ("action", "actions"):
                assert store.arrays(array.path) == [array] and store.absent_chunks(array) == 0
                assert not list(store.absent_rows(array))
                rows = range(array.spec.shape[0])
                with ThreadPoolExecutor(2) as pool:
                    one_by_one = list(pool.map(lambda row, s=store, a=array: s.read(a, row, row + 1), rows))
                tiled = [tile.values.copy() for tile in store.tiles(array, 0, len(rows))]
                assert np.array_equal(np.concatenate(one_by_one), np.concatenate(tiled))
                actions += tiled
                with pytest.raises(IndexError):
                    store.read(array, 0, len(rows) + 1)
        store.close()
    assert np.array_equal(np.sort(np.concatenate(actions), axis=0), np.sort(FLAT["actions"], axis=0))


def test_a_fit_needs_no_local_path(written):
    here, there = (json.loads(rlstats.fit(path).to_json()) for path in (written, in_memory(written)))
    assert here["fields"] == there["fields"] and len(here["fields"]) >= 2


@pytest.mark.parametrize("kind", ["link", "link to a name that is here too", "virtual"])
def test_hdf5_never_reads_itself_for_a_file_that_is_out_of_reach(tmp_path, kind):
    builders.write_hdf5(tmp_path / "other.h5", {"x": np.ones(4), "y": np.ones(4)})
    with h5py.File(builders.write_hdf5(tmp_path / "d.h5", {"x": np.zeros(4)}), "a") as file:
        if kind == "virtual":
            layout = h5py.VirtualLayout((4,), float)
            layout[:] = h5py.VirtualSource("other.h5", "x", (4,))
            file.create_virtual_dataset("far", layout)
        else:
            file["far"] = h5py.ExternalLink("other.h5", "y" if kind == "link" else "x")
    with pytest.raises(rlstats.RlstatsError, match="only on a local disk"):
        rlstats.fit(in_memory(tmp_path / "d.h5"), keys="far")


class DigitStore(Store):
    """After its signature, a file is one array with a digit for each row."""

    format = "digits"

    def members(self, group=""):
        return [] if group else ["x"]

    def arrays(self, path=""):
        return [Array("x", Spec((self.location.state().size - 6,), np.dtype(np.int8)))]

    def attributes(self, path=""):
        return {}

    def read_box(self, array, box, scratch):
        return self.location.open().read(6 + box[0].start, box[0].stop - box[0].start).view(np.int8) - 48


def test_a_new_format_is_one_row(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "digits", sys.modules[__name__])
    row = registry.Format(
        "digits", "Digits", (), lambda seen: seen.head[:6] == b"DIGITS", "digits:DigitStore"
    )
    monkeypatch.setitem(registry.FORMATS, row.name, row)
    (tmp_path / "d").write_text("DIGITS1236")
    stats = rlstats.fit(tmp_path / "d", keys="x")
    assert (stats["x"].rows, stats["x"].mean) == (4, 3)
    rlstats.apply(tmp_path / "d", stats=stats, output=tmp_path / "n.h5", keys="x", format="hdf5")
    with h5py.File(tmp_path / "n.h5") as file:
        np.testing.assert_allclose(file["x"], np.array([-2, -1, 0, 3]) / np.sqrt(3.5), atol=1e-3)
