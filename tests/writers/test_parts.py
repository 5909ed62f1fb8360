"""The arithmetic of the writers, against NumPy, zlib and plain loops."""

import gzip
import json
import zlib
from fractions import Fraction

import av
import h5py
import numpy as np
import pytest

from cameras.footage import read_video, scene, write_video
from rlstats import RlstatsError
from rlstats.copying.steps import grouped, refuse_losses
from rlstats.files.places import locate
from rlstats.files.writes import Unflushed
from rlstats.storage.base import Spec
from rlstats.storage.hdf5.writer import set_attributes
from rlstats.storage.writer import Compression, chunks_for, deflated, to_json
from rlstats.storage.zarr.writer import check_name
from rlstats.writers import clips, encoding
from rlstats.writers.lerobot_stats import Histogram, is_sound, of_episode

LEVELS = {"q01": 0.01, "q10": 0.1, "q50": 0.5, "q90": 0.9, "q99": 0.99}


def statistics(table):
    found = {key: getattr(np, f"nan{key}")(table, 0) for key in ("min", "max", "mean", "std")}
    return found | {key: np.nanquantile(table, level, 0) for key, level in LEVELS.items()}


def assert_close(found, due):
    assert found.keys() == due.keys()
    for key, values in due.items():
        np.testing.assert_allclose(np.ravel(found[key]), values, 1e-12, 1e-12, err_msg=key)


@pytest.mark.parametrize("shape", [(1,), (7,), (7, 3), (5, 2, 3)])
@pytest.mark.parametrize("bad", [None, np.nan, np.inf, -np.inf])
def test_an_episode_s_statistics_are_those_of_its_finite_values(shape, bad):
    values = np.random.default_rng(0).normal(size=shape)
    table = values.reshape(-1, 3 if len(shape) > 1 else 1).copy()
    if bad is not None and len(table) > 1:
        values.flat[0], table.flat[0] = bad, np.nan
    assert_close(of_episode(values), statistics(table) | {"count": [shape[0]]})


def test_a_column_without_a_finite_value_has_statistics_of_zero():
    assert of_episode(np.array([[np.nan, 2], [np.inf, 4]]))["mean"].tolist() == [0, 3]


@pytest.mark.parametrize(("dtype", "channels", "size"), [("u1", 3, 256), ("u2", 1, 400)])
def test_a_histogram_gives_the_statistics_of_its_pixels(dtype, channels, size):
    frames = (
        np.random.default_rng(0).integers(0, size + 50 * (dtype == "u2"), (2, 4, 5, channels)).astype(dtype)
    )
    histogram = Histogram(channels, table := np.arange(size) ** 2.0)
    for frame in frames:
        histogram.add(frame)
    assert_close(histogram.entry(), statistics(table[frames.clip(0, size - 1)].reshape(-1, channels)))


@pytest.mark.parametrize(
    ("change", "is_taken"),
    [
        ({}, True),
        ({"count": [3]}, True),
        ({"std": [[[0.2]], [[0]]]}, False),
        ({"mean": [[[0.5]], [[0]]]}, False),
        ({"mean": [[[0.5]], [[1]]]}, False),
        ({"mean": [0.5, 0.5]}, False),
        ({"q50": [[[0.5]], [[np.nan]]]}, False),
        ({"mean": "none"}, False),
    ],
)
def test_listed_statistics_of_a_camera_are_taken_only_if_they_could_be_true(change, is_taken):
    entry = {key: [[[value]]] * 2 for key, value in {"min": 0, "max": 1, "mean": 0.5, "std": 0.2}.items()}
    assert is_sound(entry | change, 2) is is_taken
    assert not is_sound(entry | change, 3) and not is_sound(change, 2)


def test_a_clip_is_found_only_where_it_needs_no_other_packet_and_keeps_its_frames(tmp_path):
    write_video(path := tmp_path / "in.mp4", scene(16, size=16), "h264")
    with av.open(path) as file:
        shown = [(packet.pts // 512, packet.is_keyframe) for packet in file.demux() if packet.size]
    spans = [(first, stop) for first in range(16) for stop in range(first + 1, 18, 3)] + [(0, 16), (40, 41)]
    found = dict(
        zip(spans, clips.find_clips(locate(path), [np.arange(*s) / 30 for s in spans], 30), strict=True)
    )
    for (first, stop), clip in found.items():
        stands_alone = shown[first : first + 1] == [(first, True)]
        stands_alone &= sorted(number for number, _ in shown[first:stop]) == [*range(first, stop)]
        assert (clip and (clip.first, clip.frames, clip.file_frames)) == (
            (512 * first, stop - first, 16) if stands_alone else None
        ), (first, stop)
    chosen = [span for span, clip in found.items() if clip][::-2]
    clips.write_clips([(locate(path), found[span]) for span in chosen], tmp_path / "out.mp4", 30, Unflushed())
    frames = read_video(path)
    due = np.concatenate([frames[slice(*span)] for span in chosen])
    np.testing.assert_array_equal(read_video(tmp_path / "out.mp4"), due)
    whole = [(locate(path), found[0, 16])]
    clips.write_clips(whole, tmp_path / "out.mp4", 30, Unflushed())
    assert (tmp_path / "out.mp4").read_bytes() == path.read_bytes()
    with pytest.raises(RlstatsError, match=r"did not read back.*--lossless"):
        clips.write_clips(
            [(locate(path), found[0, 16]._replace(checksum=0))], tmp_path / "x.mp4", 30, Unflushed()
        )
    assert clips.find_clips(locate(path), [np.arange(16) / 15], 15) == [None]
    write_video(path, scene(16, size=16), "h264", hidden=3)
    assert clips.find_clips(locate(path), [np.arange(4) / 30], 30) == [None]
    path.write_bytes(b"no video")
    assert clips.find_clips(locate(path), [np.arange(2) / 30], 30) == [None]
    with pytest.raises(RlstatsError, match=r"in\.mp4"):
        clips.write_clips(whole * 2, tmp_path / "x.mp4", 30, Unflushed())


@pytest.mark.parametrize(("fps", "ticks"), [(30, 15360), (25, 12800), (625, 10000), (30000 / 1001, 30000)])
def test_a_video_s_unit_of_time_is_ffmpeg_s(fps, ticks):
    assert clips._time_base(fps) == Fraction(1, ticks)


@pytest.mark.parametrize(
    ("size", "spoil", "is_kept"),
    [
        (48, lambda frames: frames + 6, True),
        (48, lambda frames: frames + 14, False),
        (16, lambda frames: frames + 20, True),
        (16, lambda frames: frames + 30, False),
        (16, lambda frames: frames[:1], False),
    ],
)
def test_encoded_frames_must_all_come_back_within_the_tolerance(tmp_path, monkeypatch, size, spoil, is_kept):
    encode, frames = encoding._encode, np.full((2, size, size, 3), 100, "u1")
    monkeypatch.setattr(encoding, "_encode", lambda given, *rest: encode(spoil(np.array([*given])), *rest))
    found = encoding.encoded(frames, tmp_path / "x.mp4", 30, encoding.encoder_settings("h264", False), 1)
    if is_kept:
        assert np.array([*found]).shape == frames.shape
    else:
        with pytest.raises(RlstatsError, match=r"frame 0 .*--lossless"):
            list(found)


def test_frames_that_the_codec_refuses_are_named_with_their_size(tmp_path):
    settings = encoding.encoder_settings("h264", False)
    with pytest.raises(RlstatsError, match=r"7 by 5 pixels .* h264.*--lossless"):
        list(encoding.encoded(np.zeros((1, 5, 7, 3), "u1"), tmp_path / "x.mp4", 30, settings, 1))


def test_items_are_grouped_up_to_a_weight_and_a_heavier_one_is_alone():
    found = grouped(zip("abcdef", [9, 2, 3, 1, 5, 4], strict=True), 5)
    assert list(found) == [(["a"], 9), (["b", "c"], 5), (["d"], 1), (["e"], 5), (["f"], 4)]
    assert list(grouped([], 5)) == []


@pytest.mark.parametrize(("count", "last"), [(20, "19"), (21, "and 1 more")])
def test_twenty_losses_are_listed_once_each_and_the_others_counted(count, last):
    with pytest.raises(RlstatsError) as refusal:
        refuse_losses(map(str, [0, *range(count)]), False, "Choose")
    lines = [line.strip() for line in str(refusal.value).splitlines() if line.startswith("  ")]
    assert (lines[:20], lines[-1]) == ([*map(str, range(20))], last)


@pytest.mark.parametrize(("container", "inflate"), [("gzip", gzip.decompress), ("zlib", zlib.decompress)])
def test_noise_text_and_their_mixture_are_deflated_about_as_well_as_by_zlib(container, inflate):
    noise = np.random.default_rng(0).normal(size=1 << 14).astype("f4").tobytes()
    for content in (
        noise,
        noise + b"x",
        b"step " * 20_000,
        b"".join([bytes(12288) + noise[:4096]] * 4),
        b"x",
    ):
        for level in (1, 7):
            found = deflated(container, content, level)
            assert inflate(found) == content and len(found) <= 1.05 * len(zlib.compress(content, level)) + 64


@pytest.mark.parametrize(
    ("shape", "chunks", "due"),
    [
        ((9000, 4), (1024, 4), (1024, 4)),
        ((9000, 4), (1023, 4), (9000, 4)),
        ((5, 4), (4096, 4), (5, 4)),
        ((0, 4), None, (1, 4)),
    ],
)
def test_a_conversion_keeps_chunks_of_16_kib_or_more(shape, chunks, due):
    assert chunks_for(Spec(shape, np.dtype("f4"), chunks), np.dtype("f4")) == due


def test_each_compression_has_its_own_levels():
    for name, most in {"gzip": 9, "lz4": 9, "zstd": 22, "lzf": 0, "none": 0}.items():
        assert Compression.parse(name.upper()) == (name, None)
        for level in (1, most) if most else ():
            assert Compression.parse(f"{name}:{level}") == (name, level)
        for text in (f"{name}:0", f"{name}:{most + 1}", f"{name}x", f"{name}:"):
            with pytest.raises(RlstatsError, match="--compression"):
                Compression.parse(text)


def test_attributes_that_hdf5_has_no_type_for_become_json(tmp_path):
    native = {"a": [1, 2.5], "b": [[1, 2]], "c": "text", "d": [True, False], "e": ["x", "y"]}
    other = {"f": [1, "x"], "g": {"x": 1}, "h": None, "i": [[1], [2, 3]], "j": 2**70, "k": [True, 2]}
    with h5py.File(tmp_path / "x.h5", "w") as file:
        set_attributes(file, native | other)
        assert {name: np.array(file.attrs[name]).tolist() for name in native} == native
        assert {name: json.loads(file.attrs[name]) for name in other} == other


def test_json_takes_numpy_values_and_bytes_but_no_long_double():
    assert json.loads(to_json([np.int8(1), np.ones((1, 1)), b"a"])) == [1, [[1]], "a"]
    with pytest.raises(TypeError, match="longdouble"):
        to_json(np.longdouble(1))


@pytest.mark.parametrize(
    "name", ["..", ".", "", ".zattrs", ".zmetadata", "zarr.json", "._x", "a\\b", "a\0", "é" * 128]
)
def test_a_name_that_could_steer_a_write_is_refused(name):
    check_name("in.h5", f"group/{'x' * 255}/.hidden")
    with pytest.raises(RlstatsError, match="cannot be a name in Zarr"):
        check_name("in.h5", f"group/{name}/x")
