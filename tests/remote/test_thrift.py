"""Only what is needed is fetched, once, in few round trips and bounded room."""

import gc
import os
import re
import threading
import weakref

import h5py
import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet

import builders
import rlstats
from pacing import wait_until
from remote.answers import fields, noise
from rlstats.files.places import locate
from rlstats.files.remote import blob as blobs
from rlstats.files.remote.blob import RemoteBlob, Spool
from rlstats.files.threads import thread_map
from rlstats.kernels import rows
from rlstats.tuning import TUNING
from storage.test_every_store import WRITERS, zipped

ARRAYS = {"x": noise(200_000, 2), "y": noise(200_000, 4, seed=1)}
FLAT = {
    "hdf5": lambda at: builders.write_hdf5(at / "d.h5", ARRAYS),
    "hdf5 chunks": lambda at: builders.write_hdf5(at / "d.h5", ARRAYS, chunks=(500, 2)),
    "zarr": lambda at: builders.write_zarr(at / "d.zarr", ARRAYS, chunks=(50_000, 2)),
    "shards": lambda at: builders.write_zarr(at / "d.zarr", ARRAYS, 3, chunks=(5000, 2), shards=(100_000, 2)),
    "zip": lambda at: zipped(builders.write_zarr(at / "d.zarr", ARRAYS, chunks=(50_000, 2))),
    "npz": lambda at: np.savez(at / "d.npz", **ARRAYS) or at / "d.npz",
}


class Crowd:
    """Holds the requests for chunks up until five are there at once, or for `seconds`."""

    def __init__(self, seconds):
        self.formed, self._seconds, self._waiting = threading.Event(), seconds, []

    def __call__(self, request):
        self._waiting.append(request)
        if len(self._waiting) >= 5:
            self.formed.set()
        # The first chunk is also read alone, before the scan.
        is_held = request.path.endswith(".0") and not request.path.endswith("/0.0")
        self.formed.wait(self._seconds if is_held else 0)
        self._waiting.pop()


@pytest.mark.parametrize("kind", FLAT)
def test_one_field_is_fetched_once_in_few_requests(kind, upload, proxy, tmp_path):
    path, options = FLAT[kind](tmp_path), {"keys": "x", "quantiles": True, "memory": "2MB"}
    assert fields(upload(path), **options) == fields(path, **options)
    assert proxy.fetched() < 1.2 * ARRAYS["x"].nbytes and len(proxy.requests) < 30


def episodes_file(path, count, image_bytes=0, **options):
    with h5py.File(path, "w", **options) as file:
        for number in range(count):
            group = file.create_group(f"episode_{number}", track_order=options.get("track_order"))
            group["observations"], group["actions"] = noise(100, 40, seed=number), noise(100, 8, seed=number)
            if image_bytes:
                group["image"] = np.zeros((100, 32, image_bytes // 9600, 3), "u1")
    return path


@pytest.mark.parametrize("options", [{}, {"libver": "latest", "track_order": True}])
def test_small_episodes_between_images(options, web, tmp_path, monkeypatch):
    path, waits = episodes_file(tmp_path / "d.h5", 70, 120_000, **options), []
    monkeypatch.setattr(blobs, "SMALL_EPISODE_BYTES", 100_000)

    def noting_waits(blob, offset, out, read_into=RemoteBlob.read_into):
        waits.append(not any(e.start <= offset < e.stop and e.started for e in list(blob._extents)))
        read_into(blob, offset, out)

    monkeypatch.setattr(RemoteBlob, "read_into", noting_waits)
    assert fields(f"{web.url}/d.h5") == fields(path)
    assert web.fetched() < 1.5 * 70 * 100 * 48 * 4 and len(web.requests) < 5 * 70
    # Reads that had not been sent for, each a round trip. Unaided, there are several an episode.
    assert sum(waits) < 70 / 2


@pytest.mark.parametrize("keys", [None, "actions"])
@pytest.mark.parametrize("options", [{}, {"libver": "latest", "track_order": True}])
def test_a_file_of_small_episodes_comes_whole(web, tmp_path, monkeypatch, keys, options):
    monkeypatch.setattr(TUNING, "kernel_from_objects", 0)
    url, path = f"{web.url}/d.h5", episodes_file(tmp_path / "d.h5", 100, **options)
    assert fields(url, keys=keys) == fields(path, keys=keys)
    assert len(web.requests) < 20 and web.fetched() < 1.1 * path.stat().st_size


def test_kernels_do_not_trust_a_whole_file_that_was_displaced_while_they_read_it(web, tmp_path, monkeypatch):
    monkeypatch.setattr(TUNING, "kernel_from_objects", 0)
    path, read_rows = episodes_file(tmp_path / "d.h5", 40), rows.read_rows
    expected, place = fields(path), locate(f"{web.url}/d.h5")
    spool, displaced = place.backend.transfers.spool, []

    def displacing(calls, file, *rest):
        displaced.append(spool.reserve(spool.capacity))
        os.pwrite(file[0], bytes(path.stat().st_size), file[1])
        return read_rows(calls, file, *rest)

    monkeypatch.setattr(rows, "read_rows", displacing)
    assert fields(str(place), workers=1) == expected and displaced


def test_a_whole_file_of_which_a_part_fails_to_come_is_an_error(web, tmp_path, monkeypatch):
    monkeypatch.setattr(TUNING, "kernel_from_objects", 0)
    monkeypatch.setattr(blobs, "EXTENT_BYTES", 300_000)
    episodes_file(tmp_path / "d.h5", 40)

    def deny_the_middle(request):
        first, last = map(int, re.findall("[0-9]+", request.headers.get("Range", "0-0")))
        return 403 if first < 500_000 and last > 400_000 else None

    web.fault = deny_the_middle
    with pytest.raises(rlstats.RlstatsError, match=r"denied|403"):
        rlstats.fit(f"{web.url}/d.h5")


def test_a_file_of_small_episodes_that_outgrows_the_spool_names_the_remedy(
    web, tmp_path, monkeypatch, caplog
):
    monkeypatch.setattr("rlstats.files.remote.blob._LEAST_BYTES", 0)
    monkeypatch.setattr(blobs, "_SHARED", {})
    monkeypatch.setenv("RLSTATS_SPOOL_MB", "1")
    path = episodes_file(tmp_path / "d.h5", 40)
    assert fields(f"{web.url}/d.h5") == fields(path)
    assert caplog.text.count("RLSTATS_SPOOL_MB to at least 2.") == 1


def test_one_column_of_a_table(upload, proxy, tmp_path):
    path = WRITERS["lerobot3"](tmp_path)
    for file in path.glob("data/*/*.parquet"):
        table, bulk = parquet.read_table(file), np.random.default_rng(0).bytes
        parquet.write_table(
            table.append_column("bulk", pa.array([bulk(50_000) for _ in table["action"]])), file
        )
    assert fields(upload(path), keys="action") == fields(path, keys="action")
    assert proxy.fetched() < 0.25 * sum(file.stat().st_size for file in path.glob("data/*/*"))


def test_memory_bounds_the_requests_in_flight(upload, proxy, tmp_path):
    url = upload(builders.write_zarr(tmp_path / "d.zarr", {"x": noise(3600, 2)}, chunks=(300, 2)))
    for memory, seconds, is_crowded in (("32MiB", 0.1, False), (None, 20, True)):
        proxy.fault = Crowd(seconds)
        rlstats.fit(url, memory=memory)
        assert proxy.fault.formed.is_set() == is_crowded


def test_reads_are_right_while_a_small_spool_is_written_over(web, tmp_path, monkeypatch):
    monkeypatch.setattr("rlstats.files.remote.blob.EXTENT_BYTES", 30_000)
    monkeypatch.setattr("rlstats.files.remote.blob._LEAST_BYTES", 0)
    monkeypatch.setattr(blobs, "Spool", lambda _: Spool(100_000))
    monkeypatch.setattr(blobs, "_SHARED", {})
    (tmp_path / "bytes").write_bytes(content := np.random.default_rng(0).bytes(400_000))
    blob = locate(f"{web.url}/bytes").open()

    def reads_rightly(seed):
        for start, size in np.random.default_rng(seed).integers(0, [400_000, 70_000], (15, 2)).tolist():
            blob.prefetch([range(start + size, start + 2 * size)])
            assert blob.read_up_to(start, size) == content[start : start + size]

    thread_map(reads_rightly, range(4))
    assert web.fetched() > 2 * len(content)


def test_a_video_beside_the_data_is_not_touched(hub, tmp_path):
    path = WRITERS["hdf5 files"](tmp_path)
    (path / "episode_0.mp4").write_bytes(bytes(100))
    hub.upstream.commit(path)
    assert fields("hf://datasets/lab/robot") == fields(path)
    assert not any("mp4" in request.path for request in hub.requests)


def test_the_spool_keeps_its_bounds_and_knows_what_it_has_lost(monkeypatch):
    monkeypatch.setattr("rlstats.files.remote.blob._LEAST_BYTES", 0)
    spool, random, written = Spool(10), np.random.default_rng(0), []
    for number in range(200):
        content = bytes([number] * random.integers(1, 6))
        written.append((spool.reserve(len(content)), content))
        spool.write(*written[-1])
        assert spool.holds(written[-1][0])
        for position, content in written[-12:]:
            if spool.read(position, 0, out := np.zeros(len(content), "u1")):
                assert out.tobytes() == content
            else:
                spool.write(position, content)  # As a slow response would.
    assert os.fstat(spool._file.fileno()).st_size == 10


def test_a_finished_call_keeps_no_connection_open_while_another_url_is_in_use(web, tmp_path):
    (tmp_path / "bytes").write_bytes(bytes(100))
    in_use, finished = locate(f"{web.url}/bytes"), locate(f"{web.url}/bytes")
    assert in_use.read_bytes() == finished.read_bytes()
    backend = weakref.ref(finished.backend)
    del finished
    wait_until(lambda: gc.collect() is not None and backend() is None)


@pytest.mark.parametrize("kind", ["hdf5", "zarr"])
def test_a_single_pass_reuses_its_room_and_quantiles_keep_theirs(upload, proxy, tmp_path, monkeypatch, kind):
    monkeypatch.setattr(TUNING, "least_block_bytes", 100_000)
    reserved, reserve = [], Spool.reserve
    monkeypatch.setattr(Spool, "reserve", lambda *words: reserved.append(reserve(*words)) or reserved[-1])
    arrays = {"x": noise(500_000, 2)}
    path = getattr(builders, f"write_{kind}")(tmp_path / f"d.{kind}", arrays, chunks=(12_500, 2))
    url = upload(path)
    for quantiles in (False, True):
        reserved.clear()
        proxy.requests.clear()
        assert fields(url, workers=1, quantiles=quantiles) == fields(path, quantiles=quantiles)
        assert (len(set(reserved)) == len(reserved)) == quantiles
        assert proxy.fetched() < 1.1 * arrays["x"].nbytes
