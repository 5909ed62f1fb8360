"""Pictures and videos of unusual kinds, against the pixels that were encoded."""

import io
import struct
import zlib

import av
import numpy as np
import pytest
from PIL import Image

from cameras.footage import read_video, scene, still, write_video
from rlstats.files.places import locate
from rlstats.images import MAX_PIXELS
from rlstats.storage.frames import BadFrameError, Timeline, decode_still, open_video, refuse_enormous


def deep_png(pixels):
    def part(content):
        return struct.pack(">I", len(content) - 4) + content + struct.pack(">I", zlib.crc32(content))

    height, width, channels = pixels.shape
    header = struct.pack(">2I5B", width, height, 16, {1: 0, 3: 2, 4: 6}[channels], 0, 0, 0)
    lines = zlib.compress(b"".join(b"\0" + line.astype(">u2").tobytes() for line in pixels))
    return b"\x89PNG\r\n\x1a\n" + b"".join(map(part, (b"IHDR" + header, b"IDAT" + lines, b"IEND")))


@pytest.mark.parametrize("channels", [1, 3, 4])
def test_a_png_of_16_bits_keeps_them_all(channels):
    pixels = np.random.default_rng(0).integers(0, 2**16, (5, 6, channels))
    assert np.array_equal(decode_still(deep_png(pixels)), pixels)
    with pytest.raises(BadFrameError, match="does not decode"):
        decode_still(deep_png(pixels)[:60])


@pytest.mark.parametrize(("mode", "shown"), [("1", "L"), ("P", "RGB"), ("RGBA", "RGBA")])
def test_a_png_gives_the_colours_that_it_shows(mode, shown):
    picture = Image.fromarray(scene(1, size=8)[0]).convert(mode)
    picture.save(file := io.BytesIO(), "png")
    assert np.array_equal(decode_still(file.getvalue()), np.atleast_3d(picture.convert(shown)))


def test_a_jpeg_may_be_padded_as_by_a_webcam():
    data = still(scene(1, size=16)[0], "jpeg")
    assert np.array_equal(decode_still(data[:-2] + bytes(40) + data[-2:]), decode_still(data))


def test_a_grey_jpeg_has_one_channel():
    assert decode_still(still(np.full((8, 8), 128, "u1"), "jpeg")).tolist() == [[[128]] * 8] * 8


def test_the_limit_on_pixels_is_allowed():
    refuse_enormous(MAX_PIXELS, 1)
    with pytest.raises(BadFrameError, match=f"{MAX_PIXELS + 1:,} by 1"):
        refuse_enormous(MAX_PIXELS + 1, 1)


def test_each_frame_lies_between_its_keyframes():
    timeline = Timeline([10, 20, 30, 40, 50], [20, 40], 1.0)
    assert list(map(timeline.between_keyframes, range(5))) == [
        range(1),
        *[range(1, 3)] * 2,
        *[range(3, 5)] * 2,
    ]


@pytest.mark.parametrize("name", ["v.mp4", "v.mkv"])
def test_a_timeline_has_its_start_and_not_its_stop_and_frames_come_in_any_order(tmp_path, name):
    write_video(tmp_path / name, scene(24))
    due, order = read_video(tmp_path / name), [3, 3, 4, 2, 9, 8, 0]
    with open_video(locate(tmp_path / name)) as video:
        timeline = video.timeline(0, 0.5)
        assert len(timeline.frames) == 15 and len(video.timeline(0.5, 9).frames) == 9
        assert np.array_equal(list(video.frames(timeline, order)), due[order])
        for absent in (timeline.frames[1] + 1, 10**9):
            with pytest.raises(BadFrameError, match="is damaged at"):
                list(video.frames(timeline._replace(frames=[absent]), [0]))


def test_a_file_of_sound_alone_is_no_video(tmp_path):
    with av.open(tmp_path / "v.mkv", "w") as file:
        stream = file.add_stream("pcm_s16le", 8000)
        sound = av.AudioFrame.from_ndarray(np.zeros((1, 800), "i2"), "s16", "stereo")
        sound.sample_rate = 8000
        file.mux(stream.encode(sound))
    with pytest.raises(BadFrameError, match="holds no video"), open_video(locate(tmp_path / "v.mkv")):
        pass
