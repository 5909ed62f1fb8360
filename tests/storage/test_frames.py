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
from rlstats.storage.frames import (
    IDLE_VIDEOS,
    BadFrameError,
    Timeline,
    decode_still,
    open_video,
    refuse_enormous,
)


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


def test_a_tiff_is_not_taken_for_a_png_of_16_bits():
    pixels = np.arange(1, 49, dtype="u1").reshape(2, 8, 3)
    Image.fromarray(pixels).save(file := io.BytesIO(), "tiff", compression="packbits")
    assert file.getvalue()[24] == 16 and np.array_equal(decode_still(file.getvalue()), pixels)


def write_plain_video(path, codec, pixels, count=1, options=None, **container):
    with av.open(path, "w", options=container) as file:
        stream = file.add_stream(codec, 30, options or {}, width=16, height=16, pix_fmt=pixels)
        for number in range(count):
            frame = av.VideoFrame.from_ndarray(np.full((16, 16, 3), 9 * number, "u1"), "rgb24")
            file.mux(stream.encode(frame.reformat(format=pixels)))
        file.mux(stream.encode())
    return locate(path)


@pytest.mark.parametrize(("pixels", "channels"), [("gray", 3), ("gray12le", 1), ("yuv420p10le", 3)])
def test_only_grey_of_more_than_8_bits_is_depth(tmp_path, pixels, channels):
    with open_video(write_plain_video(tmp_path / "v.mkv", "ffv1", pixels)) as video:
        (frame,) = video.frames(video.timeline(0, 1), [0])
    assert (frame.shape, frame.itemsize) == ((16, 16, channels), 1 if channels == 3 else 2)


def test_a_video_of_an_unknown_codec_is_no_video(tmp_path):
    content = write_plain_video(tmp_path / "v.avi", "ffv1", "gray").read_bytes()
    (tmp_path / "v.avi").write_bytes(content.replace(b"FFV1", b"Q9Q9"))
    with pytest.raises(BadFrameError, match="holds no video"), open_video(locate(tmp_path / "v.avi")):
        pass


@pytest.mark.parametrize(("cut", "count"), [(0, 12), (1, 11)])
def test_the_index_of_an_mp4_lists_the_frames_only_if_all_are_there(tmp_path, cut, count):
    place = write_plain_video(tmp_path / "v.mp4", "mpeg4", "yuv420p", 12, movflags="faststart")
    (tmp_path / "v.mp4").write_bytes(place.read_bytes()[: place.state().size - cut])
    with open_video(place) as video:
        read, packets_from = [], video.packets_from
        video.packets_from = lambda time: (read.append(1) or packet for packet in packets_from(time))
        assert video.timeline(0, 9).seconds * 30 == pytest.approx(range(count))
        assert (len(read) > 1) == bool(cut)


def test_decoding_starts_anew_only_to_go_back_or_to_skip_frames(tmp_path):
    place = write_plain_video(tmp_path / "v.mp4", "mpeg4", "yuv420p", 12, {"g": "4", "sc_threshold": "1e9"})
    with open_video(place) as video:
        timeline, starts, decoded_from = video.timeline(0, 9), [], video._decoded_from
        video._decoded_from = lambda key, time: (
            starts.append(timeline.frames.index(key)) or decoded_from(key, time)
        )
        order = [1, 3, 5, 5, 6, 9, 2]
        assert np.array_equal(list(video.frames(timeline, order)), read_video(tmp_path / "v.mp4")[order])
    assert starts == [0, 8, 0]


def test_a_video_stays_open_only_for_an_owner(tmp_path):
    place, owner, videos = write_plain_video(tmp_path / "v.mkv", "ffv1", "gray"), object(), []
    for own in (None, None, owner, owner):
        with open_video(place, own) as video:
            videos.append(video)
    IDLE_VIDEOS.forget(owner)
    assert (
        list(map(videos.index, videos)) == [0, 1, 2, 2] and video.nbytes > video.decoder.nbytes > 16 * 16 * 3
    )


@pytest.mark.parametrize("marker", [b"\xe0", b"\xdb", b"\xc0", b"\xc4", b"\xda", b"\xd9"])
@pytest.mark.parametrize("count", [1, 4])
def test_any_marker_of_a_jpeg_may_follow_fill_bytes(marker, count):
    data = still(scene(1, size=16)[0], "jpeg")
    at = data.index(b"\xff" + marker)
    assert np.array_equal(decode_still(data[:at] + b"\xff" * count + data[at:]), decode_still(data))


@pytest.mark.parametrize("flags", ["frag_keyframe", "frag_keyframe+empty_moov+dash+global_sidx"])
def test_all_fragments_of_an_mp4_are_listed(tmp_path, flags):
    place = write_plain_video(tmp_path / "v.mp4", "mpeg4", "yuv420p", 12, {"g": "4"}, movflags=flags)
    with open_video(place) as video:
        assert video.timeline(0, 9).seconds * 30 == pytest.approx(range(12))
