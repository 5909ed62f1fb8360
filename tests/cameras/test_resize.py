import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from cameras.footage import scene
from rlstats import RlstatsError, resize_frame
from rlstats.images import channel_axis, checked_size

RANDOM = np.random.default_rng(0)


def weights(old, new):
    """The triangle filter, as wide as a new pixel, that antialiased bilinear resizing uses."""
    centres, width = (np.arange(new)[:, None] + 0.5) * old / new, max(old / new, 1)
    table = np.maximum(1 - abs(np.arange(old) + 0.5 - centres) / width, 0)
    return table / table.sum(axis=1, keepdims=True)


@pytest.mark.parametrize("size", [(9, 14), (50, 8), (30, 40)])
@pytest.mark.parametrize(("channels", "dtype"), [(1, "u1"), (3, "u1"), (4, "u1"), (3, "f4"), (3, "u2")])
def test_pictures_get_the_triangle_filter_in_any_order_of_axes(size, channels, dtype):
    frame = RANDOM.integers(0, 256, (30, 40, channels)).astype(dtype)
    found = resize_frame(frame, size)
    assert found.dtype == dtype and found.flags.writeable and not np.shares_memory(found, frame)
    expected = np.einsum("ah,bw,hwc->abc", weights(30, size[0]), weights(40, size[1]), frame)
    np.testing.assert_allclose(found, expected, atol=2.5)
    assert np.array_equal(resize_frame(frame.transpose(2, 0, 1), size), found.transpose(2, 0, 1))
    assert np.array_equal(resize_frame([[frame] * 2], size), [[found] * 2])


@pytest.mark.parametrize("size", [(224, 224), (96, 128), (7, 500), (1, 1), (600, 700)])
def test_pillow_agrees_but_for_rounding(size):
    (frame,) = scene(1, size=480)
    expected = np.asarray(Image.fromarray(frame).resize(size[::-1], Image.BILINEAR), int)
    assert abs(resize_frame(frame, size) - expected).max() <= 1
    assert (resize_frame(np.full_like(frame, 255), size) == 255).all()


@pytest.mark.parametrize("dtype", ["u2", "f8"])
def test_depth_is_never_blended(dtype):
    depth = RANDOM.uniform(0, 5000, (30, 45)).astype(dtype)
    assert np.array_equal(resize_frame(depth, (10, 9)), depth[1::3, 2::5])
    assert np.array_equal(resize_frame(depth[..., None], (10, 9)), depth[1::3, 2::5, None])


def test_a_robot_needs_no_storage_library():
    program = (
        "import sys; from rlstats import resize_frame; resize_frame([[1, 2]], (2, 2));"
        "sys.exit(len({'h5py', 'zarr', 'pyarrow', 'av', 'PIL', 'numba', 'llvmlite'} & set(sys.modules)))"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize(
    ("shape", "axis"),
    [((9, 9), None), ((2, 9, 4), 2), ((2, 9, 5), 0), ((5, 9, 5), 2), ((9, 2, 6), 2), ((7, 3, 9, 9), 1)],
)
def test_channels_come_first_only_if_they_are_fewer_than_a_last_axis_of_over_four(shape, axis):
    assert channel_axis(shape) == axis


def test_sizes_and_frames_are_checked():
    assert checked_size([4096, 8192]) == (4096, 8192) and checked_size((1, 2)) == (1, 2)
    for size in (224, "12", (5,), (5, 5, 3), (0, 5), (5, 0), (4097, 8192)):
        with pytest.raises(RlstatsError, match="takes a height and a width"):
            checked_size(size)
    for frame in ([1, 2], np.ones((0, 4))):
        with pytest.raises(RlstatsError, match="has the shape"):
            resize_frame(frame, (2, 2))


@pytest.mark.parametrize("dtype", ["u1", "u2", "f4"])
def test_a_blend_is_rounded_to_the_nearest_value_of_its_type(dtype):
    frame = np.array([[[0, 0, 254]], [[3, 1, 255]]], dtype)
    blends = np.array([[[0, 0, 254]], [[0.75, 0.25, 254.25]], [[2.25, 0.75, 254.75]], [[3, 1, 255]]])
    assert np.array_equal(resize_frame(frame, (4, 1)), blends if dtype == "f4" else blends.round())


def test_an_axis_that_keeps_its_size_keeps_its_pixels():
    frame = RANDOM.random((2, 2, 3))
    expected = np.einsum("bw,hwc->hbc", weights(2, 4), frame)
    np.testing.assert_allclose(resize_frame(frame, (2, 4)), expected)
    frame[1, 1] = np.nan
    np.testing.assert_array_equal(resize_frame(frame, (2, 2)), frame)
