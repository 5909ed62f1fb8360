import numpy as np
import pytest

import rlstats
from cameras.footage import TOP, in_aloha, read_video, scene, still, video_of, write_filmed, write_video
from loader.naive import epoch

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
    assert len(list(cache_home.glob("*/*.table"))) == 1
