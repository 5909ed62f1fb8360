"""`check --images` finds each planted fault, and none in sound videos."""

import dataclasses
import json
import shutil
import sys

import h5py
import numpy as np
import pytest

import rlstats
from builders import write_hdf5
from cameras.footage import TOP, in_aloha, scene, still, video_of, write_filmed, write_video
from pipelines.check.test_rules import circling, paused
from pipelines.check.test_thresholds import stated
from rlstats.datasets.stream import Stream
from rlstats.describe.opening import open_dataset
from rlstats.diagnosis import cameras
from rlstats.storage.frames import _library

FILMS = [scene(24, seed) for seed in range(4)]


def found(root, name=TOP, **options):
    findings = rlstats.check(root, images=True, **options).findings
    return {(one.kind, one.severity, one.episodes) for one in findings if one.field == name}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return write_filmed(tmp_path_factory.mktemp("filmed") / "d", FILMS)


@pytest.fixture
def root(original, tmp_path):
    return shutil.copytree(original, tmp_path / "d")


def test_sound_videos_pass_and_are_opened_only_when_asked_for(root):
    report = rlstats.check(root, image_stride=6)
    assert TOP in report.checked and TOP not in {*report.skipped, *(one.field for one in report.findings)}
    video_of(root, 0).unlink()
    assert not rlstats.check(root).faults and rlstats.check(root, keys=TOP).faults == 1
    assert not found(root, episodes="1:")


def test_missing_cut_and_miscounted_videos(root):
    video_of(root, 0).unlink()
    video_of(root, 1).write_bytes(video_of(root, 1).read_bytes()[:3000])
    write_video(video_of(root, 2), scene(25))
    write_video(video_of(root, 3), FILMS[3], movflags="faststart")
    video_of(root, 3).write_bytes(video_of(root, 3).read_bytes()[:-2000])
    assert found(root) == {("camera-unreadable", "fault", (0, 1)), ("camera-frames", "fault", (2, 3))}
    assert {suspect.episode for suspect in rlstats.check(root, images=True).suspects} == {0, 1, 2, 3}


@pytest.mark.parametrize(("codec", "stride"), [("h264", 1), ("av1", 3)])
def test_black_and_frozen_cameras(tmp_path, codec, stride):
    nearly_still = FILMS[0][[0] * 24]
    for step, frame in enumerate(nearly_still):
        frame[20:26, 2 * step : 2 * step + 6] = 255
    hung = FILMS[2][np.minimum(np.arange(24), 9)]
    root = write_filmed(
        tmp_path / "d", [nearly_still, FILMS[1][[0] * 24], hung, FILMS[3] // 100], "v3.0", codec
    )
    assert found(root, image_stride=stride) == {
        ("camera-frozen", "fault", (1,)),
        ("camera-frozen", "warning", (2,)),
        ("camera-black", "fault", (3,)),
    }


@pytest.mark.parametrize(("file", "is_right"), [("stats.json", True), ("episodes_stats.jsonl", False)])
def test_stored_statistics(root, file, is_right):
    pixels = np.concatenate(FILMS).transpose(3, 0, 1, 2) / 255
    entry = {
        key: getattr(pixels, key)((1, 2, 3)).reshape(3, 1, 1).tolist()
        for key in ("min", "max", "mean", "std")
    }
    stats = {TOP: entry | {"count": [96]} | ({} if is_right else {"std": [[[0.004]]] * 3})}
    (root / "meta" / file).write_text(json.dumps(stats if file == "stats.json" else {"stats": stats}))
    assert found(root) == (set() if is_right else {("camera-stats", "fault", ())})
    assert not found(root, episodes="0")
    video_of(root, 0).unlink()
    assert found(root) == {("camera-unreadable", "fault", (0,))}


def test_given_statistics(root, tmp_path):
    assert not found(root, stats=rlstats.fit(root, images=True))
    dim = write_filmed(tmp_path / "dim", [FILMS[0] // 20])
    assert found(root, stats=rlstats.fit(dim, images=True)) == {("camera-stats", "fault", ())}


def test_encoded_pictures_are_frozen_only_if_they_are_equal(tmp_path):
    noisy = FILMS[0][[0] * 12] // 2 + np.random.default_rng(0).integers(
        3, size=FILMS[0][:12].shape, dtype="u1"
    )
    episodes = [[still(frame, "jpeg") for frame in film] for film in (noisy, noisy[[0] * 12], noisy[:3])]
    episodes[2][1] = b""
    name = in_aloha(tmp_path / "d", episodes)
    assert found(tmp_path / "d", name) == {
        ("camera-frozen", "fault", (1,)),
        ("camera-unreadable", "fault", (2,)),
    }


def test_episodes_go_by_the_numbers_of_their_files(tmp_path):
    films = FILMS[0][:2], FILMS[1][:2] * 0
    name = in_aloha(tmp_path / "d", [[still(frame, "jpeg") for frame in film] for film in films])
    (tmp_path / "d/episode_1.hdf5").rename(tmp_path / "d/episode_7.hdf5")
    assert found(tmp_path / "d", name) == {("camera-black", "fault", (7,))}
    assert [one.episode for one in rlstats.check(tmp_path / "d", images=True).suspects] == [7]


def test_a_slow_fade_is_no_freeze(tmp_path):
    fading = FILMS[0][[0] * 24] // 2 + np.arange(24, dtype=np.uint8)[:, None, None, None]
    assert not found(write_filmed(tmp_path / "d", [fading]))


def plain(*episodes):
    """Plain frames of one grey each. An episode is a list of those levels."""
    levels, ends = np.concatenate(episodes), np.cumsum([len(one) for one in episodes]) - 1
    frames = np.broadcast_to(levels[:, None, None, None], (len(levels), 8, 8, 3)).astype("u1")
    return {"observations": frames, "terminals": np.isin(np.arange(len(levels)), ends)}


def hanging(frames, steps):
    return [*[200] * frames, *range(20, 20 + steps - frames)]


def test_frames_are_black_up_to_8_and_a_fault_from_nine_in_ten():
    data = plain([8] * 9 + [50], [50, 51] + [8] * 8, [9, 50])
    assert found(data, "observations") == {("camera-black", "fault", (0,)), ("camera-black", "warning", (1,))}
    suspects = rlstats.check(data, images=True).suspects
    assert {one.episode: one.steps for one in suspects} == {0: ((0, 9),), 1: ((2, 10),)}


def test_a_picture_is_frozen_from_10_steps_and_two_fifths_or_5_steps_among_others():
    data = plain(hanging(10, 25), hanging(9, 20), hanging(10, 26), hanging(18, 20))
    assert found(data, "observations") == {
        ("camera-frozen", "warning", (0,)),
        ("camera-frozen", "fault", (3,)),
    }
    assert rlstats.check(data).findings == ()  # A glance goes only by how the episodes differ.
    for usual, least in ((1, 5), (2, 7)):
        data = plain(hanging(least - 1, 30), hanging(least, 30), *[hanging(usual, 30)] * 8)
        assert [(one.severity, one.episodes) for one in rlstats.check(data).findings] == [("warning", (1,))]


@pytest.mark.parametrize(
    ("levels", "rows"),
    [([0, 0.25, 9, 16, 17], range(4)), ([0, 0.3, 9, 16], range(0)), ([0, 0, 1, 2, 3, 4], range(4))],
)
def test_a_frozen_video_wanders_a_little_and_repeats_a_third_of_its_frames(levels, rows):
    freezes = cameras._Freezes(True, 0, np.ones(len(levels), bool))
    for row, level in enumerate(levels):
        freezes.see(row, np.full((1, 1), level))
    assert freezes.worst == (rows, len(rows), len(rows) / len(levels))


@pytest.mark.parametrize(
    ("room", "note"), [(1536, "frames"), (1535, "one frame in 2"), (192, "in 8"), (191, "-k)")]
)
def test_a_glance_at_pictures_skips_frames_and_then_gives_up(monkeypatch, room, note):
    monkeypatch.setattr(cameras, "_GLANCE_BYTES", room)
    assert rlstats.check(plain(range(20, 28))).skipped["observations"].endswith(note)


@pytest.mark.parametrize(
    ("frames", "pixels", "is_seen"), [(96, 9999, True), (95, 9999, False), (96, 3071, False)]
)
def test_a_glance_decodes_only_small_videos(original, monkeypatch, frames, pixels, is_seen):
    monkeypatch.setattr(cameras, "_GLANCE_FRAMES", frames)
    monkeypatch.setattr(cameras, "_SMALL_FRAME", pixels)
    assert ("frozen frames" in rlstats.check(original).skipped[TOP]) == is_seen


@pytest.mark.parametrize(
    ("values", "dtype", "wrong"),
    [
        ({"mean": [100, 161.9, 162.1], "std": [20] * 3}, "uint8", 1),
        ({"mean": [100] * 3, "std": [101.9, 102.1, 3.5]}, "uint8", 2),
        ({"mean": np.divide([100, 161.9, 162.1], 255), "std": [20 / 255] * 3}, None, 1),
        ({"mean": [100] * 3, "std": [20] * 3}, None, 0),
        ({"mean": [0.4] * 3, "std": [0.08] * 3}, "uint8", 3),
        ({"mean": [0] * 3}, "uint8", 0),
        ({"mean": [0] * 2, "std": [1] * 2}, "uint8", 0),
    ],
)
def test_statistics_of_a_camera_are_held_to_the_thresholds_and_two_levels(tmp_path, values, dtype, wrong):
    frames = [still(np.full((8, 8, 3), level, "u1"), "png") for level in (80, 120)]
    name = in_aloha(tmp_path / "d", [frames])
    stats = rlstats.Stats({name: dataclasses.replace(stated(name, **values)[name], dtype=dtype)})
    findings = rlstats.check(tmp_path / "d", images=True, stats=stats).findings
    assert [one.count for one in findings if one.kind == "camera-stats"] == [wrong] * bool(wrong)


def test_frames_in_a_damaged_chunk_are_a_finding(tmp_path):
    path = write_hdf5(tmp_path / "d.h5", plain(range(20, 24), range(30, 34)))
    with h5py.File(path, "a") as file:
        frames = file.pop("observations")[:]
        array = file.create_dataset("observations", data=frames, chunks=(4, 8, 8, 3), compression=1)
        array.id.write_direct_chunk((4, 0, 0, 0), b"not deflated")
    assert found(path, "observations") == {("camera-unreadable", "fault", (1,))}


def test_damaged_statistics_are_a_finding_and_a_missing_decoder_is_an_error(root, monkeypatch):
    (root / "meta/stats.json").write_text("{")
    assert ("camera-stats", "fault", ()) in found(root, None, episodes="0")
    monkeypatch.setitem(sys.modules, "av", None)
    _library.cache_clear()
    with pytest.raises(rlstats.RlstatsError, match="pip install av"):
        rlstats.check(root, images=True)
    report = rlstats.check(root)
    assert TOP not in {one.field for one in report.findings} and "a video (" in report.skipped[TOP]


def test_a_finding_names_its_first_episode_and_then_the_others(tmp_path):
    dark, lit = ([still(np.full((8, 8, 3), level, "u1"), "png")] for level in (0, 99))
    name = in_aloha(tmp_path / "d", [lit, dark, dark, dark, [*lit, b""]])
    report = rlstats.check(tmp_path / "d", images=True)
    messages = {one.kind: one.message for one in report.findings if one.field == name}
    assert (
        messages["camera-black"].startswith("In episode 1")
        and "episodes 2, 3 too" in messages["camera-black"]
    )
    assert not messages["camera-unreadable"].startswith("In ") and " too" not in messages["camera-unreadable"]
    details = {one.episode: one.details[0] for one in report.suspects}
    assert (details[1], details[4]) == (f"{name}: 1 of 1 frame are black", f"{name}: it cannot be read")
    assert "encoded pictures" in rlstats.check(tmp_path / "d").skipped[name]


def test_a_freeze_is_the_first_of_the_longest():
    data = plain([*hanging(12, 14), *hanging(12, 14)])
    assert rlstats.check(data, images=True).suspects[0].steps == ((0, 12),)


def test_pictures_that_differ_a_little_are_not_frozen_and_a_glance_with_a_stride_places_a_freeze(monkeypatch):
    assert not found(plain([100, 100, 101, 101] * 5), "observations")
    data = plain([20, 21, *hanging(13, 28)], *[range(20, 50)] * 4)
    monkeypatch.setattr(cameras, "_GLANCE_BYTES", data["observations"].nbytes // 2)
    assert [(one.episode, one.steps) for one in rlstats.check(data).suspects] == [(0, ((2, 15),))]


def test_the_channels_of_a_bgr_array_are_found_on_its_first_axis():
    frames = np.random.default_rng(0).integers(90, 110, (4, 3, 16, 16), dtype="u1")
    stats = stated("observations", mean=[100, 100, 9], std=[5] * 3)
    options = {"stats": stats, "description": {"fields": {"observations": {"channel_order": "bgr"}}}}
    assert found([{"observations": frames}], "observations", **options) == {("camera-stats", "fault", ())}


def camera_of(data, name="observations"):
    dataset = rlstats.open(data)._opened if isinstance(data, list) else open_dataset(data)
    return Stream(dataset, dataset.field(name))


@pytest.mark.parametrize("axes", [(0, 1, 2, 3), (0, 3, 1, 2)])
def test_brightness_is_the_mean_of_up_to_four_frames_of_each_episode(axes):
    frames = np.random.default_rng(0).integers(256, size=(27, 16, 24, 3), dtype="u1")
    stream = camera_of([{"observations": own.transpose(axes)} for own in (frames[:19], frames[19:])])
    due = [frames[own].mean(axis=(0, 1, 2)) for own in ([0, 5, 10, 15], [19, 22, 25])]
    np.testing.assert_allclose(cameras.brightness(stream), due, rtol=1e-6)


def test_values_that_are_not_finite_count_as_black_and_a_grey_frame_has_one_channel():
    frames = np.zeros((2, 3, 16, 16), "f4")
    frames[:, 0, 0, :3] = np.nan, np.inf, -np.inf
    assert found([{"observations/image": frames}], "observations/image") >= {("camera-black", "fault", (0,))}
    grey = np.arange(16 * 24.0).reshape(16, 24)
    due = grey.reshape(2, 8, 3, 8, 1).mean(axis=(1, 3))
    np.testing.assert_allclose(cameras._cell_means(cameras._channels_last(grey)), due)


def test_the_stored_size_of_a_frame_is_its_share_of_the_files(original, tmp_path):
    videos = sum(file.stat().st_size for file in original.glob("videos/**/*.mp4"))
    assert videos < 96 * cameras.stored_bytes(camera_of(original, TOP)) < videos + 5000
    data = plain(range(20), range(20))
    raw, packed = (write_hdf5(tmp_path / f"{n}.h5", data, compression=n or None) for n in (0, 4))
    assert cameras.stored_bytes(camera_of(raw)) == 8 * 8 * 3
    data["observations"] = data["observations"].repeat(8, 1).repeat(8, 2)
    assert (
        cameras.stored_bytes(camera_of(write_hdf5(packed, data, compression=4))) == packed.stat().st_size / 40
    )


@pytest.mark.parametrize("images", [False, True])
def test_a_picture_may_stay_while_the_robot_rests(images):
    episodes = circling(6, times={1: paused(40, 15), 2: paused(40, 15)})
    for number, one in enumerate(episodes):
        levels = 20 + (paused(40, 15) if number in (1, 3) else np.arange(100))
        one["observations_image"] = plain(levels)["observations"]
    suspects = rlstats.check(episodes, images=images).suspects
    assert [one.episode for one in suspects if "camera" in one.reasons] == [3]


def test_a_glance_needs_episodes_and_does_not_judge_darkness(root):
    assert "frozen" not in rlstats.check({"image": plain(range(20, 28))["observations"]}).skipped["image"]
    write_video(video_of(root, 0), FILMS[0] // 100)
    assert "camera-black" not in {one.kind for one in rlstats.check(root).findings}
