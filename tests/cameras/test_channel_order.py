"""A camera that is described as BGR gives RGB to every command."""

import numpy as np
import pytest

import rlstats
from cameras.footage import in_aloha, scene, still
from loader.naive import epoch
from rlstats.storage.frames import swap_red_and_blue

pytestmark = pytest.mark.usefixtures("cache_home")
FILMS = [scene(5), scene(3, 1)]
FRAMES = np.concatenate(FILMS)


def as_pictures(root, films):
    return in_aloha(root, [[still(np.ascontiguousarray(frame), "png") for frame in film] for film in films])


def as_arrays(root, films):
    return in_aloha(root, films, np.array)


@pytest.mark.parametrize("write", [as_pictures, as_arrays])
def test_fit_check_and_loader_give_rgb(write, tmp_path):
    name, root = write(tmp_path / "d", [film[..., ::-1] for film in FILMS]), tmp_path / "d"
    rlstats.inspect(root, channel_order={name: "rgb"}, save=True)
    as_stored = rlstats.fit(root, keys=name)
    assert np.array_equal(epoch(rlstats.Loader(root, keys=name))[name], FRAMES[..., ::-1])
    rlstats.inspect(root, channel_order={name: "bgr"}, save=True)
    stats = rlstats.fit(root, keys=name)
    np.testing.assert_allclose(stats[name].mean, FRAMES.mean((0, 1, 2)))
    assert np.array_equal(epoch(rlstats.Loader(root, keys=name))[name], FRAMES)
    normalized = epoch(rlstats.Loader(root, keys=name, stats=stats, preset={name: "zscore"}))[name]
    np.testing.assert_allclose(normalized.mean((0, 1, 2)), 0, atol=1e-4)
    for given, kinds in ((stats, set()), (as_stored, {"camera-stats"})):
        findings = rlstats.check(root, keys=name, images=True, stats=given, max_shift=0.1).findings
        assert {one.kind for one in findings if one.field == name} == kinds


def test_apply_does_not_put_rgb_statistics_on_bgr_arrays(tmp_path):
    name = as_arrays(tmp_path / "d", FILMS)
    rlstats.inspect(tmp_path / "d", channel_order={name: "bgr"}, save=True)
    with pytest.raises(rlstats.RlstatsError, match="stored as BGR"):
        rlstats.apply(tmp_path / "d", rlstats.fit(tmp_path / "d", keys=name), tmp_path / "out", keys=name)


@pytest.mark.parametrize("order", [[0], [2, 1, 0], [2, 1, 0, 3], [2, 1, 0, 5, 4, 3]])
def test_grey_alpha_and_stacked_frames(order):
    image = np.random.default_rng(0).random((16, 20, len(order)))
    assert np.array_equal(swap_red_and_blue(image), image[..., order])
    assert np.array_equal(swap_red_and_blue(image.transpose(2, 0, 1)), image.transpose(2, 0, 1)[order])
    assert np.array_equal(swap_red_and_blue(image[..., 0]), image[..., 0])
