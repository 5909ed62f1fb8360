"""Which frames a loader decodes when, and what it spares itself. None of it changes a batch."""

import mmap
import os
from types import SimpleNamespace

import h5py
import numpy as np
import pytest

from index.support import write_d4rl
from loader.naive import epoch
from rlstats import Loader
from rlstats.datasets.dataset import Dataset
from rlstats.kernels.batches import GIVEN
from rlstats.loader import columns, frames
from rlstats.loader.cache import clear_caches

FILM = np.random.default_rng(0).integers(1, 256, (13, 32, 32, 3), np.uint8)


@pytest.fixture(autouse=True)
def film(tmp_path, monkeypatch, cache_home):
    """Chunks of four frames, in episodes whose slots are 0 to 5 and 6 to 13."""
    monkeypatch.chdir(tmp_path)
    with h5py.File(write_d4rl("film.h5", [5, 7], observations=None), "r+") as file:
        for name, values in (("observations", FILM[:-1]), ("next_observations", FILM[1:])):
            file.create_dataset(name, data=values, chunks=(4, 32, 32, 3), compression="lzf")


def camera_of(loader):
    return loader._maker.cameras._cameras[0]


def cached_slots(loader):
    frames.wait_for_threads()
    return np.flatnonzero(camera_of(loader)._table.checked[1:]).tolist()


@pytest.mark.parametrize(
    ("key", "slots", "expected"),
    [
        ("observations", [0, 3], range(4)),
        ("observations", [4], range(4, 6)),
        ("observations", [7], range(6, 9)),
        ("observations", [7, 8, 9], range(6, 13)),
        ("next_observations", [4], range(1, 5)),
    ],
)
def test_the_frames_of_a_chunk_are_decoded_together_within_their_episode(key, slots, expected):
    column = camera_of(Loader("film.h5", keys=key))._column
    assert column.decoded_with(np.array(slots)).tolist() == list(expected)


def test_only_batches_after_the_first_cache_the_frames_around_theirs():
    loader = Loader("film.h5", keys="observations")
    for row, slots in ((1, [1]), (7, [1, 6, 7, 8]), (8, [1, *range(6, 13)])):
        batch = loader._maker.begin(loader._maker.gathered(1, GIVEN, 0, 0, np.array([row])))()
        assert np.array_equal(batch["observations"], FILM[[row]]) and cached_slots(loader) == slots


@pytest.mark.parametrize(("size", "cores", "begun"), [(2, 1, 3), (1, 3, 6)])
def test_two_batches_are_begun_ahead_and_more_if_cores_would_idle(size, cores, begun, monkeypatch):
    monkeypatch.setattr("rlstats.pipelines.load.thread_count", lambda: cores)
    loader, numbers = Loader("film.h5", size, "observations"), []
    real = loader._batch
    loader._batch = lambda epoch, number: numbers.append(number) or real(epoch, number)
    next(loop := iter(loader))
    assert numbers == list(range(begun))
    next(loop)
    assert numbers == list(range(begun + 1))
    frames.wait_for_threads()


@pytest.mark.parametrize(
    ("shape", "options", "is_on_demand"),
    [((16, 32, 4), {}, False), ((16, 33, 4), {}, True), ((16, 32, 4), {"resize": (8, 8)}, True)],
)
def test_tiny_frames_are_cached_like_numbers_unless_they_are_resized(shape, options, is_on_demand):
    write_d4rl("tiny.h5", [2], observations=np.ones((2, *shape), np.uint8), actions=np.ones((2, 600), "f4"))
    cameras = Loader("tiny.h5", **options)._maker.cameras
    assert [one._column.name for one in cameras._cameras] == ["observations"] if is_on_demand else not cameras


def test_a_size_for_all_cameras_passes_over_pictures_that_belong_to_no_step():
    with h5py.File("film.h5", "r+") as file:
        file["metadata/goal_images"] = FILM[:3]
    assert epoch(Loader("film.h5", resize=(8, 8)))["observations"].shape == (12, 8, 8, 3)


def test_the_memory_of_a_batch_that_is_gone_serves_one_of_half_its_size_or_more():
    camera = camera_of(Loader("film.h5", keys="observations"))
    for size, is_reused in ((100, True), (50, True), (49, False), (101, False)):
        camera._spare.append(memory := np.empty(100, np.uint8))
        assert np.shares_memory(camera._empty((size,)), memory) == is_reused


def test_an_array_is_searched_for_lost_chunks_once(monkeypatch):
    column, searches, real = (
        camera_of(Loader("film.h5", keys="observations"))._column,
        [],
        columns.absent_chunks,
    )
    monkeypatch.setattr(columns, "absent_chunks", lambda *arguments: searches.append(1) or real(*arguments))
    assert all(np.array_equal([*column.frames(np.array([slot]))], FILM[[slot]]) for slot in (0, 1))
    assert searches == [1]


def test_a_frame_in_another_slot_fails_its_checksum(cache_home):
    epoch(Loader("film.h5", keys="observations"))
    with max(cache_home.glob("*/*.table"), key=os.path.getsize).open("r+b") as table:
        for start, size in ((0, 8), (mmap.PAGESIZE, FILM[0].nbytes)):
            os.pwrite(table.fileno(), os.pread(table.fileno(), size, start + size), start + 2 * size)
    assert np.array_equal(epoch(Loader("film.h5", keys="observations"))["observations"], FILM[:-1])


def test_threads_that_all_find_no_room_warn_once(caplog):
    table = camera_of(Loader("film.h5", keys="observations"))._table
    clear_caches()
    table.keep(np.array([1]), FILM[:1]), table.keep(np.array([2]), FILM[1:2])
    assert len(caplog.records) == 1 and not table.checked[1:].any()


def test_looking_for_changes_takes_a_hundredth_of_the_time(monkeypatch):
    def look(*_):
        looks.append(clock.now)
        clock.now += 1

    cameras, looks = Loader("film.h5", keys="observations")._maker.cameras, []
    clock = SimpleNamespace(monotonic=lambda: clock.now)
    monkeypatch.setattr(frames, "time", clock), monkeypatch.setattr(Dataset, "verify_unchanged", look)
    for clock.now in (1000, 1099, 1100, 1199):
        cameras._verify_unchanged()
    assert looks == [1000, 1100]
