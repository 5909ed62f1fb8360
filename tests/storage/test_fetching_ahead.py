"""What each store asks of a remote file before it reads, and how often it then has to wait."""

import re
import zipfile
from contextlib import closing
from dataclasses import dataclass, field

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from builders import make_episodes, write_hdf5, write_zarr
from memory_location import MemoryBlob, MemoryLocation, in_memory
from rlstats.files.places import locate
from rlstats.storage import base, frames
from rlstats.storage.discovery import kind_of
from rlstats.storage.hdf5 import prefetch
from rlstats.storage.registry import open_store
from storage.rlds.writer import write_rlds
from storage.tables.builders import write_lerobot

X = np.arange(1.0, 25.0).reshape(6, 4)


class FarBlob(MemoryBlob):
    """What has been requested arrives, all at once, when a read waits for any of it."""

    def __init__(self, content):
        super().__init__(content)
        self.requested, self.arrived = np.zeros((2, self.size), bool)
        self.prefetched, self.expected, self.waits, self.surprises = [], [], 0, 0

    def prefetch(self, ranges):
        for span in ranges:
            self.prefetched.append(span)
            self.requested[span.start : span.stop] = True

    def expect_episodes(self, count):
        self.expected.append(count)

    def has(self, span):
        self.requested[span.start : span.stop] = True
        return self.arrived[span.start : span.stop].all()

    def read_into(self, offset, out):
        self.surprises += not self.requested[offset : offset + out.nbytes].all()
        if not self.has(range(offset, offset + out.nbytes)):
            self.waits, self.arrived = self.waits + 1, self.requested.copy()
        super().read_into(offset, out)


@dataclass(frozen=True)
class FarLocation(MemoryLocation):
    blobs: dict = field(compare=False, repr=False)

    @property
    def parent(self):
        return FarLocation(super().parent.key, self.files, self.blobs)

    def child(self, name):
        return FarLocation(super().child(name).key, self.files, self.blobs)

    def open(self):
        return self.blobs.setdefault(self.key, FarBlob(super().open().content))


def far_store(path, kind):
    return closing(open_store(FarLocation(path.name, in_memory(path).files, {}), kind))


def asked_for(store, runs):
    """Return the ranges that a store requests for some runs, by the name of their file."""
    for blob in store.location.blobs.values():
        blob.prefetched.clear()
    store.prefetch(runs)
    return {key: blob.prefetched for key, blob in store.location.blobs.items() if blob.prefetched}


def places_of(signature, content):
    return [found.start() for found in re.finditer(signature, content)]


def write_episodes(path, count, libver="earliest", **options):
    with h5py.File(path, "w", libver=libver) as file:
        for number in range(count):
            file.create_dataset(f"episode_{number}/x", data=X, **options)
        file["soft"] = h5py.SoftLink("/episode_0")
    return path.read_bytes()


@pytest.mark.parametrize("libver", ["earliest", "latest"])
def test_the_headers_of_more_episodes_take_hardly_more_round_trips(tmp_path, libver):
    blob = FarBlob(write_episodes(tmp_path / "a.h5", 24, libver, chunks=(2, 4)))
    with h5py.File(prefetch.reader_for(blob)) as file:
        waits = blob.waits
        assert [file[name]["x"].id.get_num_chunks() for name in file] == [3] * 25
    assert blob.waits == waits < 24


@pytest.mark.parametrize(
    ("members", "depth", "chunks", "asks", "is_fetched"),
    [
        (64, 1, 2, False, True),
        (65, 1, 2, False, False),
        (1, 8, 2, False, True),
        (1, 9, 2, False, False),
        (1, 1, 64, False, True),
        (1, 1, 65, False, False),
        (1, 1, 65, True, True),
    ],
)
def test_large_groups_deep_ones_and_long_indices_are_not_fetched_unasked(
    tmp_path, members, depth, chunks, asks, is_fetched
):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        group = file.create_group("g/" * (depth - 1) + "g")
        array = group.create_dataset("x", data=np.ones(chunks), chunks=(1,))
        group.update({f"name{number}": array for number in range(members - 1)})
    blob = FarBlob((tmp_path / "a.h5").read_bytes())
    prefetch.prefetch_headers(blob, [b""], chunks=asks)
    assert blob.arrived[places_of(b"TREE\1", blob.content)].all() == is_fetched


def test_fetching_headers_ends_at_its_limits(tmp_path, monkeypatch):
    content = write_episodes(tmp_path / "a.h5", 3, chunks=(2, 4))
    for most, due in ((2, 0), (7, 3)):  # The root, three groups and three arrays.
        monkeypatch.setattr(prefetch, "_MOST_OBJECTS", most)
        prefetch.prefetch_headers(blob := FarBlob(content), [b""])
        assert blob.arrived[places_of(b"TREE\1", content)].sum() == due
    tries, blob = [], FarBlob(content)
    blob.has = tries.append  # Nothing ever arrives.
    monkeypatch.setattr(blob, "read", lambda offset, size: None)
    prefetch.prefetch_headers(blob, [b""])
    assert 1 < len(tries) < 100


@pytest.mark.parametrize("members", [20, 300])
def test_the_root_of_a_group_leads_to_all_its_lists_of_members(tmp_path, members):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.update({f"m{number}": h5py.SoftLink("/") for number in range(members)})
    blob = FarBlob((tmp_path / "a.h5").read_bytes())
    with h5py.File(prefetch.IndexFollower(blob)) as file:
        assert len(list(file)) == members
    (_, *inner), leaves = places_of(b"TREE", blob.content), places_of(b"SNOD", blob.content)
    # By the specification, with the default fanouts, a node has 544 bytes and a list of members 328.
    due = [(at, 544) for at in inner] + [(at, 328) for at in leaves]
    assert sorted((span.start, len(span)) for span in blob.prefetched) == sorted(due)
    assert len(blob.expected) == 1 and members / 2 < blob.expected[0] < 2 * members


@pytest.mark.parametrize("shape", [(200,), (20, 5, 2)])
def test_the_root_of_an_index_of_chunks_leads_to_all_its_nodes(tmp_path, shape):
    blob = FarBlob(
        write_hdf5(tmp_path / "a.h5", {"x": np.ones(shape)}, chunks=(1,) * len(shape)).read_bytes()
    )
    with h5py.File(prefetch.IndexFollower(blob)) as file:
        array = file["x"]
        blob.prefetched.clear(), blob.expected.clear()
        assert array.id.get_num_chunks() == 200
    due = places_of(b"TREE\1\0", blob.content)
    assert len(due) > 2 and sorted(span.start for span in blob.prefetched) == due and not blob.expected


def test_the_newer_indices_tell_the_members_and_lead_to_whatever_may_be_an_address(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w", libver="latest") as file:
        file.update({f"m{number}": h5py.SoftLink("/") for number in range(30)})
    with h5py.File(prefetch.IndexFollower(blob := FarBlob((tmp_path / "a.h5").read_bytes()))) as file:
        assert "m7" in file and blob.expected == [30]
    numbers = np.array([1024, 1025, 2**40, 70_001, 70_000], "<u8").tobytes()
    reader = prefetch.IndexFollower(blob := FarBlob((b"EAIB\0" + numbers).ljust(70_001, b"\xff")))
    reader.readinto(bytearray(5 + len(numbers)))
    assert blob.prefetched == [range(1025, 1025 + 4096), range(70_000, 70_000 + 4096)]


def test_tiny_chunks_are_requested_in_whole_tiles_after_their_index(tmp_path):
    with h5py.File(write_hdf5(tmp_path / "a.h5", {"x": np.ones((70, 2))}, chunks=(1, 1)), "a") as file:
        due = [file["x"].id.get_chunk_info(number).byte_offset for number in range(140)]
        file.create_dataset("y", (4,), "u1", chunks=(2,), compression=399, allow_unknown_filter=True)
        file["y"].id.write_direct_chunk((2,), b"no filter reads this")
    with far_store(tmp_path / "a.h5", "hdf5") as store:
        arrays = store.arrays()
        surprises = store.blob.surprises
        asked = asked_for(store, [(array, 3, 4) for array in arrays])["a.h5"]
        assert asked[-140:] == [range(at, at + 8) for at in due]
        assert store.read(arrays[0], 3, 4).tolist() == [[1, 1]] and store.blob.surprises == surprises


@pytest.mark.parametrize(
    ("chunks", "rows", "due"),
    [
        ((2, 4), (2, 4), []),
        ((2, 4), (1, 3), [(1, 3)]),
        ((2, 2), (2, 4), [(2, 4)]),
        ((2, 4), (1, 12), [(1, 8), (4, 12), (8, 12)]),
        ((6, 4), (0, 18), [(0, 12), (6, 18), (12, 18)]),
        ((2, 2), (3, 3), []),
    ],
)
def test_tiles_are_requested_a_stride_or_two_ahead_unless_there_is_only_one(
    tmp_path, monkeypatch, chunks, rows, due
):
    monkeypatch.setattr(base, "AHEAD_BYTES", 4 * 32)  # Four rows.
    values, asked = np.arange(72.0).reshape(18, 4), []
    path = write_hdf5(tmp_path / "a.h5", {"x": values}, chunks=chunks)
    with far_store(path, "hdf5") as far, closing(open_store(locate(path), "hdf5")) as near:
        for store in (far, near):
            store.prefetch = lambda runs: asked.extend(run[1:] for run in runs)
            assert np.array_equal(store.read(store.arrays()[0], *rows), values[slice(*rows)])
        assert all(tile.values.size for tile in near.tiles(near.arrays()[0], *rows))
    assert asked == due


@pytest.mark.parametrize("version", [2, 3])
def test_zarr_asks_for_the_metadata_of_members_and_the_chunks_of_rows(tmp_path, version):
    root = write_zarr(tmp_path / "d", {"x": X}, version, chunks=(2, 2), compressors=None)
    names = {2: [".zarray", "1.0", "1.1", "2.0", "2.1"], 3: ["zarr.json", "c/1/0", "c/1/1", "c/2/0", "c/2/1"]}
    document, *kept, absent = names[version]
    (root / "x" / absent).unlink()
    with far_store(root, "zarr") as store:
        assert store.members() == ["x"] and store.location.blobs[f"d/x/{document}"].requested.all()
        assert asked_for(store, [(store.arrays()[0], 3, 5)]) == {f"d/x/{key}": [range(32)] for key in kept}


def test_a_shard_in_a_zip_is_requested_and_read_at_the_place_of_each_chunk(tmp_path):
    options = {"chunks": (1, 4), "shards": (3, 4), "compressors": None}
    root = write_zarr(tmp_path / "d", {"x": X}, 3, **options)
    with zipfile.ZipFile(tmp_path / "d.zip", "w") as archive:
        for key in ("zarr.json", "x/zarr.json", "x/c/0/0"):
            archive.write(root / key, key)
    with far_store(tmp_path / "d.zip", "zarr") as store:
        (span,) = asked_for(store, [(array := store.arrays()[0], 2, 4)])["d.zip"]
        at = store.location.open().content.index(X[2].tobytes())
        assert at in span and at + 31 in span
        assert store.read(array, 1, 4).tolist() == [*X[1:3].tolist(), [0] * 4]


def test_an_archive_is_asked_for_whole_members(tmp_path):
    np.savez(tmp_path / "a.npz", x=np.arange(2000.0), y=X)
    with far_store(tmp_path / "a.npz", "npz") as store:
        (span,) = asked_for(store, [(store.arrays("x")[0], 3, 4)])["a.npz"]
        assert span.start == 0 and 16_128 < span.stop < 17_000


def test_rlds_asks_for_the_bytes_of_one_feature(tmp_path):
    episode = {"steps/action": X.astype("f4"), "steps/reward": np.zeros(600, "f4")}
    with far_store(write_rlds(tmp_path / "d", {"train": [[episode]]}), "rlds") as store:
        ((name, (span,)),) = asked_for(store, [(store.arrays("episode_0/action")[0], 0, 1)]).items()
        content = store.location.files[name][span.start : span.stop]
        assert content.endswith(X.astype("f4").tobytes()) and len(content) < 110


def test_parquet_asks_for_the_row_groups_of_one_column(tmp_path):
    pq.write_table(pa.table({"x": X[:, 0], "y": X[:, 1]}), tmp_path / "a.parquet", row_group_size=2)
    chunks = [pq.read_metadata(tmp_path / "a.parquet").row_group(group).column(1) for group in (1, 2)]
    due = [(chunk.dictionary_page_offset, chunk.total_compressed_size) for chunk in chunks]
    with far_store(tmp_path / "a.parquet", "parquet") as store:
        (blob,) = store.location.blobs.values()
        assert store.read(store.arrays("y")[0], 3, 5).tolist() == X[3:5, 1].tolist()
        assert [(span.start, len(span)) for span in blob.prefetched[:2]] == due


def test_a_file_that_was_not_downloaded_is_not_asked_for(tmp_path):
    root = write_lerobot(tmp_path / "d", make_episodes([2, 2]), "v2.1", pictures=False)
    (root / "data/chunk-000/episode_000000.parquet").unlink()
    with far_store(root, "lerobot") as store:
        asked = asked_for(store, [(store.arrays("action")[0], 0, 4)])
        assert list(asked) == ["d/data/chunk-000/episode_000001.parquet"]


def test_a_video_is_requested_in_three_whole_megabytes():
    reader = frames._ReadingAhead(blob := FarBlob(bytes(2**20 + 9)))
    reader.seek(2**20 + 5)
    assert reader.read(2) == bytes(2) and blob.prefetched == [range(2**20, 4 * 2**20)]


def test_only_local_media_are_opened_to_see_what_they_are(tmp_path):
    path = write_hdf5(tmp_path / "a.mp4", {"x": X})
    assert [kind_of(one, required=False) for one in (locate(path), in_memory(path))] == ["hdf5", None]
    assert kind_of(in_memory(path), required=True) == "hdf5"
    assert kind_of(in_memory(path.rename(tmp_path / "a.bin")), required=False) == "hdf5"


def test_only_the_headers_below_the_named_groups_are_fetched(tmp_path):
    blob = FarBlob(write_episodes(tmp_path / "a.h5", 3, chunks=(2, 4)))
    prefetch.prefetch_headers(blob, [b"episode_1"])
    assert blob.arrived[places_of(b"TREE\1", blob.content)].tolist() == [False, True, False]
