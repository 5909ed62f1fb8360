"""Each row gets the frame at its timestamp, as in LeRobot, however the video was encoded or cut."""

import itertools
import json

import av
import numpy as np
import pytest

import rlstats
from cameras.footage import TOP, read_video, scene, video_of, write_filmed, write_video
from loader.naive import epoch
from rlstats.datasets.cameras import Camera, DecodedFrames
from rlstats.datasets.description import Description
from rlstats.datasets.stream import Stream
from rlstats.describe.opening import open_dataset
from rlstats.files.places import locate
from rlstats.storage.frames import open_video
from storage.tables.builders import edit_column, edit_json

pytestmark = pytest.mark.usefixtures("cache_home")
LISTED = "meta/episodes/chunk-000/file-000.parquet"


def served(root):
    return epoch(rlstats.Loader(root, keys=TOP))[TOP]


def misfits(root):
    return [one.message for one in rlstats.check(root, images=True).findings if one.kind == "camera-frames"]


def with_timestamps(root, seconds, fps=30):
    """Write one episode with these timestamps, and a video of 30 frames at 30 a second."""
    write_filmed(root, [scene(len(seconds))])
    write_video(video_of(root, 0), scene(30))
    edit_column(next(root.glob("data/*/*")), "timestamp", lambda _: np.float32(seconds).tolist())
    edit_json(root / "meta/info.json", fps=fps)
    return root


@pytest.mark.parametrize(
    ("numbers", "fps"),
    [(range(0, 30, 3), 10), (range(12, 30), 30), ([0, 1, 2, 9, 10, 29], 30), ([4, 4, 20, 3, 29, 29], 30)],
    ids=["slower rows", "trimmed rows", "dropped rows", "repeated and reordered rows"],
)
def test_frames_follow_the_timestamps(tmp_path, numbers, fps):
    root = with_timestamps(tmp_path / "d", np.array(numbers) / 30, fps)
    due = read_video(video_of(root, 0))[list(numbers)]
    assert np.array_equal(served(root), due)
    np.testing.assert_allclose(
        rlstats.fit(root, keys=TOP, image_stride=2)[TOP].mean, due[::2].mean((0, 1, 2))
    )
    assert not misfits(root)


def test_a_time_between_frames_takes_the_nearest_and_check_reports_it(tmp_path):
    root = with_timestamps(tmp_path / "d", np.arange(30) / 30 + np.resize([0.015, -0.005], 30))
    assert np.array_equal(served(root), read_video(video_of(root, 0)))
    assert "LeRobot allows 0.0001 s" in misfits(root)[0]


@pytest.mark.parametrize(("late", "cause"), [(1.0, "none near 1.000 s for step 1"), (np.nan, "has no time")])
def test_a_row_without_a_frame_is_refused(tmp_path, late, cause):
    with pytest.raises(rlstats.RlstatsError, match=rf"0\.mp4 .*{cause}"):
        rlstats.fit(with_timestamps(tmp_path / "d", [0, late]), keys=TOP)


def test_a_stale_end_is_passed_over_but_the_next_episode_is_never_served(tmp_path):
    root = write_filmed(tmp_path / "d", [scene(6), scene(5, 1)], "v3.0")
    edit_column(root / LISTED, f"videos/{TOP}/to_timestamp", lambda _: [3 / 30, 7 / 30])
    assert np.array_equal(served(root), read_video(video_of(root, 0)))
    assert "has 3 frames for 6 steps" in misfits(root)[0]
    edit_column(root / LISTED, f"videos/{TOP}/from_timestamp", lambda _: [0, 5 / 30])
    with pytest.raises(rlstats.RlstatsError, match=r"episode 0: .* for step 5"):
        rlstats.fit(root, keys=TOP)


@pytest.mark.parametrize(
    ("codec", "hidden"),
    [
        ("h264", 3),
        ("h264-open", 0),
        ("h264-open", 13),
        ("h264-refresh", 0),
        ("hevc-open", 0),
        ("hevc-open", 3),
    ],
)
def test_an_episode_may_begin_at_any_frame(tmp_path, codec, hidden):
    write_video(path := tmp_path / "v.mp4", scene(26 + hidden), codec, hidden)
    due = read_video(path)
    assert len(due) == 26
    for first in range(26):
        with open_video(locate(path)) as video:
            timeline = video.timeline((first - 0.5) / 30, (first + 4.5) / 30)
            found = list(video.frames(timeline, range(len(timeline.frames))))
        assert np.array_equal(found, due[first : first + 5]), first


@pytest.mark.parametrize(
    "marker",
    [
        {"info": {"is_depth_map": True, "video.shift": None}},
        {"info": {"video.is_depth_map": True}},
        {"info": None, "video_info": {"video.is_depth_map": True}},
    ],
)
def test_each_spelling_of_the_depth_marker(tmp_path, marker):
    # With only two frames, writing the video fails now and then.
    root = write_filmed(tmp_path / "d", [np.full((6, 64, 64), 4095, np.uint16)], codec="depth")
    features = json.loads((root / "meta/info.json").read_text())["features"]
    edit_json(root / "meta/info.json", features=features | {TOP: features[TOP] | marker})
    np.testing.assert_allclose(rlstats.fit(root, keys=TOP)[TOP].mean, [10_000])


def test_lance_storage_is_named(tmp_path):
    root = write_filmed(tmp_path / "d", [scene(2)], "v3.0")
    (root / "data").rename(root / "frames.lance")
    edit_json(root / "meta/info.json", storage_format="lance")
    with pytest.raises(rlstats.RlstatsError, match="storage format 'lance'"):
        rlstats.fit(root)


def test_rows_may_span_videos_and_those_between_two_keyframes_are_decoded_together(tmp_path):
    root = write_filmed(tmp_path / "d", [scene(3), scene(16, 1)])
    with open_dataset(root, said=Description.of(episode_ends="none")) as dataset:
        stream = Stream(dataset, dataset.fields[TOP])
        due = np.concatenate([read_video(video_of(root, number)) for number in (0, 1)])
        assert np.array_equal(DecodedFrames(stream).read(1, 5), due[1:5])
        with av.open(video_of(root, 1)) as file:
            keys = [3 + number for number, frame in enumerate(file.decode(video=0)) if frame.key_frame]
        for first, stop in itertools.pairwise([0, *keys, 19]):
            row = stop - 2 + (stop - first == 1)
            assert Camera(stream).decoded_with(row) == (
                range(first, stop) if stop - first > 4 else range(row, row + 1)
            )
