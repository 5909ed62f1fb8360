"""`check --images` finds each planted fault, and none in sound videos."""

import json

import numpy as np
import pytest

import rlstats
from cameras.footage import TOP, in_aloha, scene, still, video_of, write_filmed, write_video

FILMS = [scene(24, seed) for seed in range(4)]


def found(root, name=TOP, **options):
    findings = rlstats.check(root, images=True, **options).findings
    return {(one.kind, one.severity, one.episodes) for one in findings if one.field == name}


@pytest.fixture
def root(tmp_path):
    return write_filmed(tmp_path / "d", FILMS)


def test_sound_videos_pass_and_are_opened_only_when_asked_for(root):
    assert not found(root) and TOP in rlstats.check(root, images=True).checked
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


@pytest.mark.parametrize(("codec", "stride"), [("h264", 1), ("av1", 1), ("av1", 3)])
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


@pytest.mark.parametrize("file", ["stats.json", "episodes_stats.jsonl"])
@pytest.mark.parametrize("is_right", [True, False])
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
