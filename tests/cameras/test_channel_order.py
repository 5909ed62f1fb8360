"""A camera that is described as BGR gives RGB to every command."""

import numpy as np
import pytest

import rlstats
from cameras.footage import in_aloha, scene, still
from loader.naive import epoch
from rlstats.datasets.field import Field
from rlstats.storage.pictures.frames import swap_red_and_blue

pytestmark = pytest.mark.usefixtures("cache_home")
FILMS = [scene(5), scene(3, 1)]
FRAMES = np.concatenate(FILMS)


def as_pictures(root, films):
    return in_aloha(root, [[still(np.ascontiguousarray(frame), "png") for frame in film] for film in films])


def describe_all_as_bgr(monkeypatch):
    monkeypatch.setattr(Field, "channel_order", property(lambda _: "bgr", lambda *_: None))


@pytest.mark.parametrize("write", [as_pictures])
def test_fit_check_and_loader_give_rgb(write, tmp_path, monkeypatch):
    name, root = write(tmp_path / "d", [film[..., ::-1] for film in FILMS]), tmp_path / "d"
    as_stored = rlstats.fit(root, keys=name)
    assert np.array_equal(epoch(rlstats.Loader(root, keys=name))[name], FRAMES[..., ::-1])
    describe_all_as_bgr(monkeypatch)
    stats = rlstats.fit(root, keys=name)
    np.testing.assert_allclose(stats[name].mean, FRAMES.mean((0, 1, 2)))
    assert np.array_equal(epoch(rlstats.Loader(root, keys=name))[name], FRAMES)
    for given, kinds in ((stats, set()), (as_stored, {"camera-stats"})):
        findings = rlstats.check(root, keys=name, images=True, stats=given, max_shift=0.1).findings
        assert {one.kind for one in findings if one.field == name} == kinds


@pytest.mark.parametrize("order", [[0], [2, 1, 0], [2, 1, 0, 3], [2, 1, 0, 5, 4, 3]])
def test_grey_alpha_and_stacked_frames(order):
    image = np.random.default_rng(0).random((16, 20, len(order)))
    assert np.array_equal(swap_red_and_blue(image), image[..., order])
    assert np.array_equal(swap_red_and_blue(image.transpose(2, 0, 1)), image.transpose(2, 0, 1)[order])
    assert np.array_equal(swap_red_and_blue(image[..., 0]), image[..., 0])
