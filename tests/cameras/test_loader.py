import functools
import io
import os
from pathlib import Path

import h5py
import numpy as np
import pytest
import simplejpeg
from PIL import Image

import rlstats
from cameras.footage import (
    CODECS,
    TOP,
    in_aloha,
    read_video,
    scene,
    still,
    video_of,
    write_filmed,
    write_video,
)
from index.support import fork, wait, write_d4rl
from loader.naive import epoch, rows_of
from rlstats.loader.cache import clear_caches, list_caches
from rlstats.loader.frames import wait_for_threads
from support import AS_FILLED

pytestmark = pytest.mark.usefixtures("cache_home")


def test_a_video_is_decoded_when_named_and_again_when_replaced(tmp_path):
    root = write_filmed(tmp_path / "data", [scene(5), scene(3, 1)])
    assert TOP not in rlstats.Loader(root).sample()
    for seed in (2, 3):
        frames = np.concatenate([read_video(video_of(root, number)) for number in range(2)])
        found = epoch(rlstats.Loader(root, keys=[TOP, "action"], steps={TOP: [-1, 0]}))
        assert np.array_equal(found[TOP], frames[np.transpose([[0, 0, 1, 2, 3, 5, 5, 6], range(8)])])
        write_video(video_of(root, 1), scene(3, seed))


def test_pictures_are_normalized_by_channel(tmp_path):
    films = [scene(4), scene(2, 1)]
    name = in_aloha(tmp_path / "data", [[still(frame, "png") for frame in film] for film in films])
    stats = rlstats.fit(tmp_path / "data", keys=name)
    found = epoch(rlstats.Loader(tmp_path / "data", keys=name, stats=stats, preset={name: "zscore"}))
    frames = np.concatenate(films)[..., ::-1]  # ALOHA's recorder exchanges red and blue.
    np.testing.assert_allclose(
        found[name], (frames - frames.mean((0, 1, 2))) / frames.std((0, 1, 2)), atol=1e-5
    )


def test_selections_share_frames_and_pass_over_a_broken_video(tmp_path, cache_home):
    root = write_filmed(tmp_path / "data", [scene(3, seed) for seed in range(4)])
    video_of(root, 0).write_bytes(b"no video")
    for chosen in ([1, 2], [2, 3]):
        frames = np.concatenate([read_video(video_of(root, number)) for number in chosen])
        assert np.array_equal(epoch(rlstats.Loader(root, keys=TOP, episodes=chosen))[TOP], frames)
    assert len(list(cache_home.glob("*/*.table"))) == 2  # The frames, and the numbers of their slots.


def shrunk(frames, size=(24, 20)):
    return np.stack([rlstats.resize_frame(one, size) for one in frames])


def stored_as(kind, root, lengths=(9, 2, 12)):
    """Write a camera. Return its name, and its frames as another decoder gives them."""
    films = [scene(length, seed) for seed, length in enumerate(lengths)]
    if kind in CODECS:
        write_filmed(root, films, "v3.0", kind)
        files = range(-(-len(films) // 2))
        return TOP, np.concatenate([read_video(video_of(root, number)) for number in files])
    if kind == "raw":
        name = in_aloha(root, films, np.asarray)
        return name, np.concatenate(films)
    files = [[still(frame, kind) for frame in film] for film in films]
    decode = simplejpeg.decode_jpeg if kind == "jpeg" else lambda file: np.array(Image.open(io.BytesIO(file)))
    return in_aloha(root, files), np.stack([decode(file)[..., ::-1] for own in files for file in own])


def forbid_decoding(monkeypatch):
    monkeypatch.setattr("rlstats.loader.columns.StoredColumn.frames", None)


@pytest.mark.parametrize("kind", ["av1", "h264-open", "jpeg", "raw"])
def test_batches_are_the_same_without_a_cache_with_a_cold_one_and_with_a_full_one(
    kind, tmp_path, monkeypatch
):
    name, frames = stored_as(kind, root := tmp_path / "data")
    timesteps = np.concatenate([np.arange(length) for length in (9, 2, 12)])
    small = shrunk(frames)
    earlier = np.roll(small, 2, axis=0) * (timesteps >= 2)[:, None, None, None]
    for limit in ("0", "1GB", "1000MB"):
        monkeypatch.setenv("RLSTATS_CACHE_LIMIT", limit)
        if limit == "1000MB":
            forbid_decoding(monkeypatch)
        loader = rlstats.Loader(root, 8, steps={name: [-2, 0]}, pad="zero", resize=(24, 20))
        for _ in range(1 + (limit == "1GB")):
            assert np.array_equal(epoch(loader)[name], np.stack([earlier, small], axis=1))
        if limit != "0":
            assert np.array_equal(epoch(rlstats.Loader(root, 12, name))[name], frames)


@pytest.mark.parametrize("kind", ["h264", "jpeg", "raw"])
def test_a_trimmed_episode_has_the_frames_of_its_kept_steps(kind, tmp_path):
    name, frames = stored_as(kind, root := tmp_path / "data")
    for kept, rows in [
        ({0: (1, 3), 2: (8, 10)}, [1, 2, 9, 10, 19, 20]),
        ({0: (2, 4), 2: (3, 5)}, [2, 3, 9, 10, 14, 15]),
    ]:
        found = epoch(rlstats.Loader(root, 2, [name, "timesteps"], keep_steps=kept))
        assert found["rows"].tolist() == rows and found["timesteps"].tolist() == [0, 1] * 3
        assert np.array_equal(found[name], frames[rows])
        episodes = rlstats.open(root).select(keep_steps=kept)
        assert np.array_equal(np.concatenate([episode[name] for episode in episodes]), frames[rows])


@pytest.mark.parametrize("is_in_memory", [False, True])
def test_stored_next_frames_with_a_window_and_goals(is_in_memory, tmp_path):
    frames, path = scene(7), tmp_path / "data.h5"
    write_d4rl(path, [6], observations=frames[:-1], next_observations=frames[1:])
    if is_in_memory:
        with h5py.File(path) as file:
            path = {name: values[:] for name, values in file.items()}
    options = {"n_step": 1, "steps": {"observations": [-2, 0]}, "goals": {"goal": rlstats.Goals(future=1)}}
    found, small = (
        epoch(rlstats.Loader(path, 2, resize={"observations": (24, 20)}, **options)),
        shrunk(frames),
    )
    assert np.array_equal(found["next_observations"], small[np.transpose([[0, 0, 1, 2, 3, 4], range(1, 7)])])
    assert np.array_equal(found["goal"][:, 1], small[found["goal_rows"]])


def test_resized_frames_take_the_statistics_of_their_channels(tmp_path):
    name, frames = stored_as("raw", root := tmp_path / "data")
    stats = rlstats.fit(root, keys=name)
    found = epoch(rlstats.Loader(root, keys=name, stats=stats, preset={name: "zscore"}, resize=(24, 20)))
    expected = (shrunk(frames) - frames.mean((0, 1, 2))) / frames.std((0, 1, 2))
    np.testing.assert_allclose(found[name], expected, atol=1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"resize": 224}, "a height and a width"),
        ({"resize": (8, 8), "keys": "action"}, "no camera to resize"),
        ({"resize": {"action": (8, 8)}}, "action is no camera"),
    ],
)
def test_a_bad_resize_is_explained(options, message, tmp_path):
    stored_as("raw", tmp_path / "data", [2])
    with pytest.raises(rlstats.RlstatsError, match=message):
        rlstats.Loader(tmp_path / "data", **options)


def test_only_the_batch_that_needs_a_broken_video_fails(tmp_path):
    root = write_filmed(tmp_path / "data", [scene(4, seed) for seed in range(3)])
    video_of(root, 2).write_bytes(b"no video")
    batches = iter(rlstats.Loader(root, 4, TOP, shuffle=False))
    assert all(np.array_equal(next(batches)[TOP], read_video(video_of(root, number))) for number in (0, 1))
    with pytest.raises(rlstats.RlstatsError, match=r"episode 2.*damaged"):
        next(batches)


def test_lost_chunks_are_looked_for_when_their_episode_is_first_needed(tmp_path):
    name, frames = stored_as("raw", root := tmp_path / "data", [4, 4])
    with h5py.File(root / "episode_1.hdf5", "r+") as file:
        del file[name]
        file.create_dataset(name, frames[4:].shape, np.uint8, chunks=frames[:1].shape)[:2] = frames[4:6]
    batches = iter(rlstats.Loader(root, 4, name, shuffle=False))
    assert np.array_equal(next(batches)[name], frames[:4])
    with pytest.raises(rlstats.RlstatsError, match=r"episode_1.hdf5 lacks chunks, first at row 2"):
        next(batches)
    assert np.array_equal(epoch(rlstats.Loader(root, 4, name, episodes=[0]))[name], frames[:4])
    frames[6:] = 0
    assert np.array_equal(epoch(rlstats.Loader(root, 4, name, description=AS_FILLED))[name], frames)


def test_processes_that_fill_the_cache_together_keep_its_limit(tmp_path, monkeypatch, caplog):
    name, frames = stored_as("raw", root := tmp_path / "data", [100, 100])  # These take 3 MB.
    monkeypatch.setenv("RLSTATS_CACHE_LIMIT", "1MB")
    loader = rlstats.Loader(root, 8, name)
    next(iter(loader))  # The threads are now at work on further batches.

    def is_wrong(seed):
        own = rlstats.Loader(root, 8, name, seed=seed) if seed else loader
        return not np.array_equal(epoch(own)[name], frames)

    assert [*map(wait, [fork(functools.partial(is_wrong, seed)) for seed in range(4)]), is_wrong(0)] == [
        0
    ] * 5
    assert 0.6e6 < list_caches()[0].bytes <= 1e6 and "RLSTATS_CACHE_LIMIT" in caplog.text


def test_frames_that_a_kill_or_a_power_cut_left_unfinished_are_decoded_again(
    tmp_path, cache_home, monkeypatch
):
    name, frames = stored_as("png", root := tmp_path / "data")
    rlstats.Loader(root, keys=name)

    def killed_in_a_write():
        def write_half(descriptor, offset, content):
            os.pwrite(descriptor, content.tobytes()[:5000], offset)
            os.kill(os.getpid(), 9)

        monkeypatch.setattr("rlstats.loader.frames.write_at", write_half)
        epoch(rlstats.Loader(root, keys=name))

    assert wait(fork(killed_in_a_write)) == -9
    assert np.array_equal(epoch(rlstats.Loader(root, keys=name))[name], frames)
    with max(cache_home.glob("*/*.table"), key=os.path.getsize).open("r+b") as table:
        table.seek(50_000)
        table.write(bytes(40_000))  # The checksums reached the disk, and these pages did not.
    assert np.array_equal(epoch(rlstats.Loader(root, keys=name))[name], frames)
    forbid_decoding(monkeypatch)
    assert np.array_equal(epoch(rlstats.Loader(root, keys=name))[name], frames)


def test_a_file_that_changes_during_training_is_noticed(tmp_path):
    name, _ = stored_as("raw", root := tmp_path / "data")
    loader = rlstats.Loader(root, keys=name)
    os.utime(root / "episode_1.hdf5", ns=(0, 0))
    with pytest.raises(rlstats.RlstatsError, match="changed while"):
        loader.sample()


def test_batches_that_are_begun_ahead_follow_states_mixtures_and_priorities(tmp_path):
    name, frames = stored_as("jpeg", root := tmp_path / "data")
    rlstats.build_index(root, tmp_path / "index", "uniform", epsilon=0).close()

    def run(key):
        index = rlstats.PriorityIndex.open(tmp_path / "index", writable=True)
        plain, prioritized = rlstats.Loader(root, 5, key), rlstats.Loader(index, 5, key)
        mixture = rlstats.mix([plain, prioritized], [1, 2], 5)
        batches = [next(iter(plain)), plain.sample(), plain.sample(3), mixture.sample(), prioritized.sample()]
        index.update(range(23), np.arange(23) == 7)
        plain.load_state_dict(plain.state_dict() | {"seed": 9})
        batches += [*plain, plain.sample(), prioritized.sample(), *mixture]
        index.close()
        return batches

    batches = run(name)
    assert rows_of(batches) == rows_of(run("action"))
    assert all(np.array_equal(batch[name], frames[batch["rows"]]) for batch in batches)


def test_frames_of_floats_are_checked_for_nan(tmp_path):
    frames = scene(3).astype(np.float32)
    frames[1, 2, 3] = np.nan
    write_d4rl(path := tmp_path / "data.h5", [3], observations=frames)
    with pytest.raises(rlstats.RlstatsError, match=r"row 1 .*NaN"):
        epoch(rlstats.Loader(path))
    np.testing.assert_array_equal(epoch(rlstats.Loader(path, nonfinite="skip"))["observations"], frames)


def test_a_view_that_is_kept_of_a_batch_never_changes(tmp_path):
    name, frames = stored_as("raw", root := tmp_path / "data")
    loader = rlstats.Loader(root, 2, name)
    kept = [(batch["rows"][0], batch[name][0, ::2].T) for _ in range(3) for batch in loader]
    assert all(np.array_equal(view, frames[row, ::2].T) for row, view in kept)


@pytest.mark.parametrize("block_bytes", [1 << 20, 1000])
def test_frames_that_are_compressed_together(block_bytes, tmp_path, monkeypatch):
    monkeypatch.setattr("rlstats.datasets.cameras._MOST_BLOCK_BYTES", block_bytes)
    frames, path = scene(12), tmp_path / "data.npz"
    np.savez_compressed(path, observations=frames, actions=np.ones((12, 2)), terminals=np.arange(12) == 11)
    loader = rlstats.Loader(path, 1, resize=(24, 20))
    # The second batch brings the whole block into the cache. A block that is too large is there at once.
    loader.sample(), loader.sample()
    wait_for_threads()
    forbid_decoding(monkeypatch)
    assert np.array_equal(epoch(loader)["observations"], shrunk(frames))


@pytest.mark.parametrize("form", ["memory", "episode axis", "channels first", "grey", "tiny"])
def test_other_shapes_of_plain_frames(form, tmp_path):
    frames = scene(12)
    frames = {
        "channels first": frames.transpose(0, 3, 1, 2),
        "grey": frames[..., 0],
        "tiny": frames[:, :8, :8],
    }.get(form, frames)
    source = {"observations": frames, "actions": np.ones((12, 2)), "terminals": np.arange(12) % 6 == 5}
    source["rewards"] = np.arange(12.0)
    if form in ("channels first", "grey", "tiny"):
        np.savez(tmp_path / "d.npz", **source)
        source = tmp_path / "d.npz"
    if form == "episode axis":
        np.savez(
            tmp_path / "d.npz", **{key: one.reshape(2, 6, *one.shape[1:]) for key, one in source.items()}
        )
        source = rlstats.open(tmp_path / "d.npz", layout="episode-axis", padding="none")
    assert np.array_equal(epoch(rlstats.Loader(source, 3))["observations"], frames)
    assert np.array_equal(epoch(rlstats.Loader(source, 3, resize=(24, 20)))["observations"], shrunk(frames))


def test_frames_in_memory_are_served_as_they_were_when_the_loader_was_made():
    frames = scene(6)
    loader = rlstats.Loader([{"observations": frames, "actions": np.ones((6, 2)), "rewards": np.arange(6.0)}])
    frames[:] = 0
    assert np.array_equal(epoch(loader)["observations"], scene(6))


def test_the_loaders_of_a_process_share_their_open_files(tmp_path, monkeypatch):
    monkeypatch.setattr("rlstats.datasets.dataset._OPEN_STORES", 8)
    key = in_aloha(tmp_path / "many", [[still(scene(1, size=16)[0], "PNG")] * 3] * 12)
    loaders = [rlstats.Loader(tmp_path / "many", 36, key, resize=(8, size)) for size in (6, 7, 8)]
    assert [len(epoch(loader)[key]) for loader in loaders] == [36] * 3
    opened = [os.path.realpath(f"/proc/self/fd/{number}") for number in os.listdir("/proc/self/fd")]
    assert 0 < sum(path.startswith(str(tmp_path / "many")) for path in opened) <= 2 * 8


@pytest.fixture
def film(tmp_path):
    """A maker of loaders of plain frames, each a chunk of its own, and those frames."""
    frames = np.random.default_rng(0).integers(1, 256, (12, 32, 32, 3), np.uint8)
    with h5py.File(write_d4rl(tmp_path / "film.h5", [5, 7], observations=None), "r+") as file:
        file.create_dataset("observations", data=frames, chunks=(1, 32, 32, 3))
    return functools.partial(rlstats.Loader, tmp_path / "film.h5", batch_size=12, keys="observations"), frames


@pytest.mark.parametrize("in_place_bytes", [0, 1 << 20])
def test_cached_frames_are_checked_and_copied_in_place_or_by_a_thread(in_place_bytes, film, monkeypatch):
    monkeypatch.setattr("rlstats.loader.frames._COPIED_IN_PLACE_BYTES", in_place_bytes)
    monkeypatch.setattr("rlstats.loader.frames._WRITTEN_AT_ONCE_BYTES", 5000)  # Two frames.
    monkeypatch.setattr("rlstats.loader.frames._TASKS_A_THREAD", 1)
    load, frames = film
    assert np.array_equal(epoch(load())["observations"], frames)
    forbid_decoding(monkeypatch)
    monkeypatch.setattr("rlstats.loader.frames.CameraFrames.tasks", None)
    found = epoch(load(steps={"observations": [0, 9]}, pad="zero"))["observations"]
    assert np.array_equal(found, np.stack([frames, 0 * frames], axis=1))


def test_a_spoiled_frame_is_not_replaced_from_a_file_that_has_changed(film, tmp_path, cache_home):
    epoch(film[0]())
    with max(cache_home.glob("*/*.table"), key=os.path.getsize).open("r+b") as table:
        table.seek(10_000), table.write(bytes(8))
    loader = film[0]()
    os.utime(tmp_path / "film.h5", ns=(0, 0))
    with pytest.raises(rlstats.RlstatsError, match="changed while"):
        epoch(loader)


def test_frames_beyond_the_largest_table_are_decoded_each_time(film, monkeypatch):
    load, frames = film
    monkeypatch.setattr("rlstats.loader.frames._MOST_TABLE_BYTES", 4 * frames[0].nbytes)
    assert all(np.array_equal(epoch(load())["observations"], frames) for _ in range(2))
    forbid_decoding(monkeypatch)
    assert np.array_equal(next(iter(load(batch_size=3, shuffle=False)))["observations"], frames[:3])


@pytest.mark.parametrize("cause", ["was removed", "cannot be written", None])
def test_training_goes_on_with_one_warning_when_frames_cannot_be_cached(cause, film, monkeypatch, caplog):
    load, frames = film
    monkeypatch.setenv("RLSTATS_CACHE_LIMIT", "1GB" if cause else "0")
    loader = load()
    if cause == "was removed":
        clear_caches()
    elif cause:
        (Path(list_caches()[0].path) / "about.json").unlink()
        (Path(list_caches()[0].path) / "about.json").mkdir()
        loader = load()
    assert all(np.array_equal(epoch(loader)["observations"], frames) for _ in range(2))
    assert [cause in record.message for record in caplog.records] == [True] * bool(cause)


def test_all_frames_can_be_cached_ahead_of_a_fork(film, monkeypatch):
    monkeypatch.setattr("rlstats.loader.frames._WRITTEN_AT_ONCE_BYTES", 14_000)  # Five frames.
    load, frames = film
    loader = load(episodes=[1])
    for task in loader._maker.cameras._cameras[0].tasks_for_all():
        task()
    forbid_decoding(monkeypatch)
    assert np.array_equal(epoch(loader)["observations"], frames[5:])


def test_frames_in_memory_are_served_in_rgb():
    frames = scene(3, size=8)
    source = {"observations": frames, "actions": np.ones((3, 2)), "rewards": np.arange(3.0)}
    loader = rlstats.Loader([source], description={"fields": {"observations": {"channel_order": "bgr"}}})
    assert np.array_equal(epoch(loader)["observations"], frames[..., ::-1])
