"""What a LeRobot copy says about its features, episodes and videos."""

import io
import json
import zlib

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import rlstats
from cameras.footage import CODECS, TOP, read_video, scene, write_video
from rlstats import RlstatsError
from rlstats.files.places import locate
from rlstats.files.writes import Unflushed
from rlstats.tuning import TUNING
from rlstats.writers import clips, encoding, extras, lerobot, lerobot_meta
from rlstats.writers.lerobot_stats import Histogram
from rlstats.writers.recording import Column, Recording
from storage.tables.builders import edit_column, edit_json
from writers.test_lerobot import data, listed, meta, with_tasks, write_filmed
from writers.test_meaning import demos
from writers.test_rules import LEROBOT, filled


def column(name, role="info", shape=(), dtype="f4", kind="numbers", **more):
    return Column(name, role, shape, np.dtype(dtype), None, kind, **more)


def test_each_kind_of_column_is_described_and_listed_as_lerobot_does(tmp_path, monkeypatch):
    monkeypatch.setattr(TUNING, "copy_block_bytes", 100)
    monkeypatch.setattr(lerobot, "DATA_FILE_BYTES", 1)
    more = {
        "said": filled(value=b"a"),
        "obs/depth_image": filled(32, 32, 1, dtype="u2"),
        "obs/rgb": filled(4, 4, 3, dtype="u1"),
    }
    more |= {"obs/heat_image": filled(4, 4, 3), "obs/stack_image": filled(2, 4, 4, 3, dtype="u1")}
    path, root = demos(tmp_path / "in", **more), tmp_path / "out"
    result = rlstats.copy(path, root, lossless=True, episodes=":2", **LEROBOT)
    info = meta(root)
    features = {result.fields[name]: own for name, own in info["features"].items()}
    assert {name: (features[name]["dtype"], features[name].get("info")) for name in more} == {
        "said": ("string", None),
        "obs/depth_image": ("image", {"is_depth_map": True, "depth_unit": "mm"}),
        "obs/rgb": ("image", None),
        "obs/heat_image": ("float64", None),
        "obs/stack_image": ("uint8", None),
    }
    assert "stack_image" in result.notes[0] and not any("rgb" in note for note in result.notes)
    assert (info["data_files_size_in_mb"], info["video_files_size_in_mb"], info["video_path"]) == (
        100,
        200,
        None,
    )
    keys = "dataset_from_index", "dataset_to_index", "data/file_index", "stats/observation.images.rgb/count"
    assert [[row[key] for key in keys] for row in listed(root)] == [[0, 4, 0, [4]], [4, 10, 1, [6]]]
    assert data(root)["index"] == [*range(10)] and not (root / "meta/modality.json").exists()
    marks = json.loads(pq.read_schema(next(root.glob("data/*/*"))).metadata[b"huggingface"])
    assert sorted(marks["info"]["features"]) == ["observation.images.depth_image", "observation.images.rgb"]
    assert "fps" not in meta(root, "rlstats.json")["stated"]
    rlstats.copy(root, tmp_path / "again", episodes="0", keys=["*rgb", "*depth_image"])
    for name in marks["info"]["features"]:
        assert meta(tmp_path / "again")["features"][name] == info["features"][name]


def test_a_feature_keeps_its_spelling_while_its_type_shape_and_names_hold(tmp_path):
    source = with_tasks(
        tmp_path / "in", ["A"], action={"motors": ["x", "y"]}, state=["a", "b", "c"], lab="north"
    )
    features = meta(source)["features"]
    for name in ("action", "observation.state", "next.reward"):
        features[name] |= {"unit": "m"} | ({"fps": 30} if name == "action" else {})
    edit_json(source / "meta/info.json", features=features, blank=None)
    for file in source.glob("data/*/*"):
        edit_column(file, "timestamp", lambda times: [time + 5 for time in times], pa.float32())
    opened = rlstats.open(source, column_names={"observation.state": "p,q,r"})
    rlstats.copy(opened, root := tmp_path / "out", every=2, episodes=":2")
    info = meta(root)
    assert (info["codebase_version"], info["fps"], info["splits"]) == ("v2.1", 15, {"train": "0:2"})
    due = json.loads(json.dumps(features))
    assert info["features"]["action"] == due["action"] | {"fps": 15}
    assert info["features"]["next.reward"] == due["next.reward"]
    assert info["features"]["observation.state"] == {
        "dtype": "float32",
        "shape": [3],
        "names": ["p", "q", "r"],
    }
    assert meta(root, "rlstats_origin.json")["attributes"] == {"lab": "north"}
    with pytest.raises(RlstatsError, match=r"30 steps a second.*--fps 20 --save"):
        rlstats.copy(source, tmp_path / "other", fps=20)


@pytest.mark.parametrize(
    ("name", "shape", "versions"),
    [("state", (4,), [2, 3]), ("image", (3, 1, 1), [2, 3]), ("image", (1, 1, 1), [3]), ("image", (3,), [])],
)
def test_an_episode_lists_only_the_statistics_that_lerobot_can_pool(name, shape, versions):
    assert [n for n in (2, 3) if lerobot._can_pool(name, {"mean": np.zeros(shape)}, n)] == versions


def test_bytes_that_are_no_pictures_and_wide_numbers_have_no_feature():
    kinds = [column("x", dtype="O", kind="pictures"), column("x", dtype="c16"), column("x", dtype="f8")]
    assert [bool(lerobot._why_it_cannot_be_held(one)) for one in kinds] == [True, True, False]


def test_a_lone_episode_of_a_split_is_a_range_too():
    assert lerobot_meta._as_ranges([0, 1, 2, 5]) == "0:3,5:6"


def test_groot_is_told_of_vectors_and_videos_and_of_former_groups_whose_features_remain():
    columns = [
        column("observation.arm", "observation", (3,), made_from="observation.state"),
        column("observation.words", "observation", (3,), kind="text"),
        column("observation.points", "observation", (3, 2)),
        column("observation.images.top", "observation", (4, 4, 3)),
        column("action", "action", (2,)),
        column("force", "info", (2,)),
    ]
    recording = Recording(None, False, {one.name: one for one in columns})
    features = {name: {"dtype": "video" if "images" in name else "float32"} for name in recording.columns}
    due = {
        "state": {"arm": {"start": 0, "end": 3, "original_key": "observation.arm"}},
        "action": {"action": {"start": 0, "end": 2, "original_key": "action"}},
        "video": {"top": {"original_key": "observation.images.top"}},
        "annotation": {"human.task_description": {"original_key": "task_index"}},
    }
    assert lerobot_meta._modality(recording, features, {}) == due
    former = {"video": {"gone": {}}, "touch": {"skin": {"end": 1}}}
    assert lerobot_meta._modality(recording, features, former) == due | {"touch": former["touch"]}


def test_listed_statistics_come_in_the_order_of_their_episodes_and_from_tables_alone(tmp_path):
    (folder := tmp_path / "meta/episodes/chunk-000").mkdir(parents=True)
    pq.write_table(
        pa.table({"episode_index": [1, 0], "stats/x/mean": [5, 7], "length": [2, 2]}), folder / "a.parquet"
    )
    for name in ("._a.parquet", "notes.txt"):
        (folder / name).write_text("litter")
    assert extras.stored_statistics(locate(tmp_path), "x") == [{"mean": 7}, {"mean": 5}]


@pytest.mark.parametrize(("key", "every", "crf"), [("info", 1, 18), ("video_info", 1, 18), ("info", 2, 30)])
def test_a_video_s_details_are_its_own_until_it_is_encoded_anew(tmp_path, key, every, crf):
    source = write_filmed(tmp_path / "in", [scene(4, size=16)], "v2.1", "h264")
    features = meta(source)["features"]
    features[TOP] |= {
        "info": None,
        "shape": [3, 16, 32],
        "names": ["c", "h", "w"],
        key: {"video.crf": 18, "lens": 4},
    }
    edit_json(source / "meta/info.json", features=features)
    phases = set()
    rlstats.copy(source, root := tmp_path / "out", every=every, progress=lambda phase, *_: phases.add(phase))
    feature = meta(root)["features"][TOP]
    due = {
        "video.crf": crf,
        "lens": 4,
        "video.is_depth_map": False,
        "has_audio": False,
        "video.fps": 30 // every,
    }
    assert feature["info"].items() >= due.items() and feature["shape"] == [3, 16, 32]
    assert phases & {"encoding", "measuring"} == {"encoding" if every > 1 else "measuring"}
    assert meta(root)["total_videos"] == 1


def test_lerobot_s_own_settings_are_used():
    assert encoding.encoder_settings("av1", False)["video.preset"] == 12
    assert encoding.encoder_settings("av1", True)["video.g"] == 2
    for dtype, kind in (("u1", "PNG"), ("u2", "TIFF")):
        assert Image.open(io.BytesIO(encoding.as_picture(np.ones((4, 4, 1), dtype)))).format == kind


@pytest.mark.parametrize(("shape", "step"), [((8, 12), (1, 1)), ((128, 256), (2, 4))])
def test_a_sketch_is_the_mean_of_each_sixteenth_of_a_sample(shape, step):
    frame = np.random.default_rng(0).integers(0, 256, (*shape, 3), "u1")
    sample = frame[:: step[0], :: step[1]]
    due = sample.reshape(4, len(sample) // 4, 4, -1, 3).mean((1, 3))
    np.testing.assert_allclose(encoding._sketch(frame), due)


def test_a_camera_s_statistics_have_lerobot_s_shape():
    (histogram := Histogram(3, np.arange(256.0))).add(np.ones((2, 2, 3), "u1"))
    assert {values.shape for values in histogram.entry().values()} == {(3, 1, 1)}


def test_packets_are_checksummed_without_what_lies_between_them(tmp_path):
    (tmp_path / "x").write_bytes(b"-abcde--fg-")
    found = clips._checksum(locate(tmp_path / "x").open(), np.array([1, 3, 8]), np.array([2, 3, 2]))
    assert found == zlib.crc32(b"abcdefg")


def test_a_clip_is_whole_and_within_half_a_frame_and_is_joined_in_the_order_given(tmp_path):
    write_video(path := tmp_path / "in.mp4", scene(14, size=16), "h264", movflags="faststart")
    file, spans = locate(path), [np.arange(7), np.arange(7, 14)]
    late = clips.find_clips(file, [(spans[1] + lag) / 30 for lag in (-0.6, -0.4, 0.4, 0.6)], 30)
    assert [clip and clip.first for clip in late] == [None, 7 * 512, 7 * 512, None]
    first, second = clips.find_clips(file, [span / 30 for span in spans], 30)
    with av.open(path) as video:
        shown = [packet.pts // 512 for packet in video.demux() if packet.size]
    assert first.delay == max(stored - number for stored, number in enumerate(shown[:7]))
    clips.write_clips([(file, second), (file, first)], tmp_path / "out.mp4", 30, Unflushed())
    np.testing.assert_array_equal(read_video(tmp_path / "out.mp4"), np.roll(read_video(path), 7, 0))
    with av.open(tmp_path / "out.mp4") as video:
        assert video.streams[0].duration == 14 * 512
    assert clips.find_clips(file, [np.arange(14) / 30.1], 30.1)[0].file_frames == 0


@pytest.mark.parametrize("reordered", ["0", "2"])
def test_a_video_that_is_cut_within_its_last_packet_has_no_last_clip(tmp_path, monkeypatch, reordered):
    monkeypatch.setitem(CODECS, "own", ("libx264", CODECS["h264"][1] | {"bf": reordered}))
    write_video(path := tmp_path / "in.mp4", scene(14, size=16), "own", movflags="faststart")
    path.write_bytes(path.read_bytes()[:-1])
    found = clips.find_clips(locate(path), [np.arange(7) / 30, np.arange(7, 14) / 30], 30)
    assert [bool(clip) for clip in found] == [True, False]


def test_episodes_without_a_list_of_tasks_or_timestamps_get_the_copy_s_own(tmp_path):
    first, second = (with_tasks(tmp_path / name, ["A", "B"]) for name in "ab")
    (second / "meta/tasks.jsonl").unlink()
    for source, episodes in ((second, "1"), ([first, second], "6")):
        rlstats.copy(
            source, root := tmp_path / "out", episodes=episodes, task="C", exclude="timestamp", force=True
        )
        assert (data(root)["task_index"], meta(root)["total_tasks"]) == ([0] * 4, 1)
