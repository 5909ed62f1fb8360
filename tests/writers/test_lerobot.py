"""What LeRobot copies hold, read with pyarrow and PyAV. LeRobot's own loaders read them in tests/peers."""

import json
import shutil

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import builders
import rlstats
from cameras import footage
from cameras.footage import TOP, in_aloha, read_video, scene, still
from rlstats import RlstatsError
from rlstats.writers import lerobot_cameras
from robots import arm_episodes, write_robot
from storage.rlds.writer import Pictures, robot_episode, write_rlds
from storage.tables.builders import edit_column, edit_json

FILMS = [scene(steps, steps) for steps in (14, 9, 16, 8)]


def write_filmed(root, *arguments, **details):
    footage.write_filmed(root, *arguments, **details)
    (root / "meta/tasks.jsonl").write_text(
        "\n".join(json.dumps({"task_index": n, "task": f"Do {n}"}) for n in range(9))
    )
    return root


def meta(root, name="info.json"):
    return json.loads((root / "meta" / name).read_text())


def listed(root):
    return [row for file in sorted(root.glob("meta/episodes/*/*")) for row in pq.read_table(file).to_pylist()]


def data(root):
    return pa.concat_tables(map(pq.read_table, sorted(root.glob("data/*/*")))).to_pydict()


def filmed(root):
    """Each episode's frames, taken by their numbers in their file, as torchcodec takes them."""
    if meta(root)["codebase_version"] == "v2.1":
        return [read_video(file) for file in sorted(root.glob(f"videos/*/{TOP}/*"))]
    films = []
    for row in listed(root):
        file = root / f"videos/{TOP}/chunk-000/file-{row[f'videos/{TOP}/file_index']:03d}.mp4"
        first, stop = (row[f"videos/{TOP}/{end}_timestamp"] * 30 for end in ("from", "to"))
        with av.open(file) as video:
            assert [frame.pts for frame in video.decode(video=0)] == [
                *range(0, 512 * video.streams[0].frames, 512)
            ]
        films.append(read_video(file)[round(first) : round(stop)])
    return films


def camera_statistics(frames):
    pixels = np.concatenate(frames).reshape(-1, 3) / 255
    moments = {"mean": pixels.mean(0), "std": pixels.std(0), "min": pixels.min(0), "max": pixels.max(0)}
    found = moments | {"q01": np.quantile(pixels, 0.01, 0), "q50": np.median(pixels, 0)}
    return {key: values.reshape(3, 1, 1) for key, values in found.items()}


def assert_camera_statistics(found, frames):
    for key, values in camera_statistics(frames).items():
        np.testing.assert_allclose(found[key], values, 1e-9, err_msg=key)
    assert found["count"] == [sum(map(len, frames))]


@pytest.mark.parametrize(
    ("version", "codec", "to"),
    [
        ("v3.0", "av1", "lerobot"),
        ("v2.1", "h264", "lerobot"),
        ("v3.0", "av1", "lerobot-v2"),
        ("v2.1", "hevc-open", "lerobot"),
    ],
)
def test_whole_episodes_keep_their_frames_bit_for_bit(tmp_path, version, codec, to):
    source = write_filmed(tmp_path / "in", FILMS, version, codec)
    result = rlstats.copy(source, tmp_path / "out", exclude_episodes="2", to=to)
    stored = [episode[TOP] for episode in rlstats.open(source).select("0,1,3")]
    for found, expected in zip(filmed(tmp_path / "out"), stored, strict=True):
        np.testing.assert_array_equal(found, expected)
    assert not result.notes
    assert_camera_statistics(meta(tmp_path / "out", "stats.json")[TOP], stored)
    assert not rlstats.check(tmp_path / "out", images=True).faults
    details = meta(tmp_path / "out")["features"][TOP]["info"]
    assert [details[f"video.{key}"] for key in ("codec", "height", "width", "channels", "fps")] == [
        codec.partition("-")[0],
        64,
        80,
        3,
        30,
    ]
    assert not (details["has_audio"] or details["video.is_depth_map"])
    assert len([*tmp_path.glob("out/videos/**/*.mp4")]) == (
        3 if "v2" in to else 2 if version == "v3.0" else 1
    )


def test_only_an_episode_that_is_cut_between_keyframes_is_encoded_again(tmp_path):
    source = write_filmed(tmp_path / "in", FILMS, "v3.0", "av1")
    spans = {0: (4, 11), 1: (3, 9), 2: (0, 16), 3: (0, 5)}
    (note,) = rlstats.copy(source, tmp_path / "out", keep_steps=spans).notes
    assert "1 episode" in note and "--lossless" in note
    stored = [episode[TOP][slice(*spans[episode.number])] for episode in rlstats.open(source)]
    errors = [
        abs(found - own.astype(int)).mean()
        for found, own in zip(filmed(tmp_path / "out"), stored, strict=True)
    ]
    assert errors[0] == errors[2] == errors[3] == 0 < errors[1] < 4
    rlstats.copy(source, tmp_path / "exact", keep_steps=spans, lossless=True)
    assert meta(tmp_path / "exact")["features"][TOP]["dtype"] == "image"
    np.testing.assert_array_equal(rlstats.open(tmp_path / "exact")[1][TOP], stored[1])


def test_aloha_becomes_video_in_the_right_colours_with_exact_statistics(tmp_path):
    in_aloha(tmp_path / "in", [[still(frame[..., ::-1], "JPEG") for frame in film] for film in FILMS])
    for missing, options in (("--fps", {"task": "Wave"}), ("--task", {"fps": 30})):
        with pytest.raises(RlstatsError, match=missing):
            rlstats.copy(tmp_path / "in", tmp_path / "out", to="lerobot", **options)
    result = rlstats.copy(
        tmp_path / "in", root := tmp_path / "out", to="lerobot", fps=60, every=2, task="Wave"
    )
    assert result.fields["observation.state"] == "observations/qpos" and meta(root)["fps"] == 30
    films = filmed(root)
    assert (
        max(abs(found - film[::2].astype(int)).mean() for found, film in zip(films, FILMS, strict=True)) < 6
    )
    assert_camera_statistics(meta(root, "stats.json")[TOP], films)
    prefix = f"stats/{TOP}/"
    assert_camera_statistics(
        {key.removeprefix(prefix): own for key, own in listed(root)[2].items()}, films[2:3]
    )


def test_depth_video_survives_a_cut_exactly(tmp_path):
    codes = [(film[..., 0].astype("u2") * 16) for film in FILMS[:2]]
    source = write_filmed(tmp_path / "in", codes, "v2.1", "depth", is_depth_map=True)
    assert not rlstats.copy(source, tmp_path / "out", keep_steps={1: (3, 8)}, to="lerobot").notes
    stored, copied = rlstats.open(source), rlstats.open(tmp_path / "out")
    np.testing.assert_array_equal(copied[1][TOP], stored[1][TOP][3:8])
    mean = np.concatenate([episode[TOP] for episode in copied]).mean()
    np.testing.assert_allclose(meta(tmp_path / "out", "stats.json")[TOP]["mean"], [[[mean]]])


def test_grey_depth_and_channels_first_cameras_and_tables_keep_their_values(tmp_path):
    film, random = FILMS[0], np.random.default_rng(0)
    fields = {
        "grey_image": film[..., 0],
        "depth": film[..., :1].astype("u2") * 99,
        "rgb": film.transpose(0, 3, 1, 2),
    }
    episode = {f"obs/{name}": values for name, values in fields.items()}
    episode |= {"obs/keypoints": random.random((14, 5, 2)), "actions": random.random((14, 2), "f")}
    rlstats.copy([episode], tmp_path / "out", to="lerobot", fps=5, task="Look", lossless=True)
    (found,) = rlstats.open(tmp_path / "out")
    for name, expected in (("grey_image", film[..., :1]), ("depth", fields["depth"]), ("rgb", film)):
        np.testing.assert_array_equal(found[f"observation.images.{name}"], expected)
    np.testing.assert_array_equal(found["observation.state"], episode["obs/keypoints"])
    marks = json.loads(pq.read_schema(next(tmp_path.glob("out/data/*/*"))).metadata[b"huggingface"])
    assert marks["info"]["features"] == {name: {"_type": "Image"} for name in found if "images" in name}
    mean = meta(tmp_path / "out", "stats.json")["observation.state"]["mean"]
    np.testing.assert_allclose(mean, episode["obs/keypoints"].mean((0, 1)))


def test_a_copy_of_a_copy_has_exact_statistics_without_decoding(tmp_path, monkeypatch):
    for name, films, version in (("a", FILMS, "v2.1"), ("b", [film // 3 for film in FILMS[:2]], "v3.0")):
        source = write_filmed(tmp_path / f"{name}-in", films, version, "h264")
        rlstats.copy(source, tmp_path / name, keep_steps={1: (3, 9)}, to="lerobot")
    monkeypatch.setattr(lerobot_cameras, "_ALWAYS_MEASURED_VALUES", 0)
    root = tmp_path / "fewer"
    with monkeypatch.context() as patch:
        patch.delattr(lerobot_cameras.Histogram, "add")
        assert not rlstats.copy([tmp_path / "a", tmp_path / "b"], tmp_path / "both").notes
        assert not rlstats.copy(tmp_path / "both", root, episodes="1,3,5").notes
    assert_camera_statistics(meta(root, "stats.json")[TOP], filmed(root))
    (root / "meta/rlstats_pixels.jsonl").write_text("{")
    assert len(rlstats.copy(root, tmp_path / "both", force=True).notes) == 1


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    """A dataset whose episodes grow brighter, their frames, and the true statistics of each."""
    films = [film[:4, :32, :32] + 10 * n for n, film in enumerate(np.minimum(f, 200) for f in FILMS)]
    source = write_filmed(tmp_path_factory.mktemp("recorded"), films, "v2.1", "h264")
    films = [episode[TOP] for episode in rlstats.open(source)]
    return source, films, [{k: v.tolist() for k, v in camera_statistics([film]).items()} for film in films]


@pytest.mark.parametrize(
    ("spoil", "options", "inherited"),
    [
        (lambda entries: entries, {}, 3),
        (lambda entries: entries, {"images": True}, 0),
        (lambda entries: [*entries[:2], entries[2] | {"std": [[[0]]] * 3}, entries[3]], {}, 2),
        (lambda entries: [*entries[:3], entries[3] | {"std": [[[0.5]]] * 3}], {}, 0),
        (lambda entries: [entries[0], entries[0], *entries[2:]], {}, 2),
        (lambda entries: entries[1:], {}, 0),
    ],
    ids=["sound", "measured", "overflowed", "false", "shared with a dropped episode", "too few"],
)
def test_a_large_copy_pools_only_the_plausible_statistics_of_its_own_episodes(
    tmp_path, monkeypatch, recorded, spoil, options, inherited
):
    source, films, entries = recorded
    lines = (json.dumps({"episode_index": n, "stats": {TOP: one}}) for n, one in enumerate(spoil(entries)))
    (source / "meta/episodes_stats.jsonl").write_text("\n".join(lines))
    monkeypatch.setattr(lerobot_cameras, "_ALWAYS_MEASURED_VALUES", 0)
    notes = rlstats.copy(source, tmp_path / "out", episodes="1:", **options).notes
    assert [f"{inherited} episodes" in note for note in notes] == [True] * bool(inherited)
    found = meta(tmp_path / "out", "stats.json")[TOP]
    assert ("q50" in found) == (not inherited)
    assert_camera_statistics(camera_statistics(films[1:]) | found, films[1:])


def test_episodes_fill_video_files_up_to_a_size_and_lossless_video_stays_video(
    tmp_path, monkeypatch, recorded
):
    source, films, _ = recorded
    sizes = []
    for number in range(2):
        with av.open(footage.video_of(source, number)) as file:
            sizes.append(sum(packet.size for packet in file.demux()))
    monkeypatch.setattr(lerobot_cameras, "VIDEO_FILE_BYTES", sum(sizes))
    rlstats.copy(source, root := tmp_path / "out", episodes=":3", to="lerobot", lossless=True)
    assert [row[f"videos/{TOP}/file_index"] for row in listed(root)] == [0, 0, 1]
    np.testing.assert_array_equal(filmed(root), films[:3])
    assert meta(root)["features"][TOP]["shape"] == [32, 32, 3]


def test_a_join_of_two_codecs_is_encoded_in_the_first(tmp_path, recorded):
    other = write_filmed(tmp_path / "in", recorded[1][:1], "v2.1", "hevc-open")
    (note,) = rlstats.copy([recorded[0], other], root := tmp_path / "out", episodes="3:").notes
    assert "1 episode encoded as h264" in note
    np.testing.assert_array_equal(filmed(root)[0], recorded[1][3])
    details = meta(root)["features"][TOP]["info"]
    assert (details["video.g"], details["video.crf"], meta(root)["total_videos"]) == (2, 30, 2)


def test_depth_videos_of_different_ranges_are_not_joined(tmp_path):
    codes = [FILMS[1][..., 0].astype("u2") * 16]
    sources = [
        write_filmed(
            tmp_path / str(far), codes, "v2.1", "depth", is_depth_map=True, **{"video.depth_max": far}
        )
        for far in (10, 2)
    ]
    with pytest.raises(RlstatsError, match="range or unit of depth"):
        rlstats.copy(sources, tmp_path / "out")


def with_tasks(root, texts, **options):
    features = meta(write_robot(root, arm_episodes(), **options))["features"]
    edit_json(root / "meta/info.json", features={name: one for name, one in features.items() if name != TOP})
    lines = (json.dumps({"task_index": number, "task": text}) for number, text in enumerate(texts))
    (root / "meta/tasks.jsonl").write_text("\n".join(lines))
    for number, file in enumerate(sorted(root.glob("data/*/*"))):
        edit_column(file, "task_index", lambda rows, number=number: [number % len(texts)] * len(rows))
    return root


def test_joining_unifies_tasks_by_text_and_columns_by_name(tmp_path):
    first = with_tasks(tmp_path / "a", ["Open", "=Close"], action=["x", "y"], robot_type="arm")
    second = with_tasks(tmp_path / "b", ["Wipe", "Open"], action=["y", "x"], robot_type="arm")
    rlstats.copy([first, second], root := tmp_path / "out", to="lerobot")
    table, rows, episodes = data(root), listed(root), arm_episodes()
    assert pq.read_table(root / "meta/tasks.parquet").to_pydict()["task"] == ["Open", "=Close", "Wipe"]
    assert [row["tasks"] for row in rows][3:8] == [["=Close"], ["Open"], ["Wipe"], ["Open"], ["Wipe"]]
    assert [table["task_index"][row["dataset_from_index"]] for row in rows][3:8] == [1, 0, 2, 0, 2]
    actions = builders.joined(episodes, "actions")
    actions = np.concatenate([actions, actions[:, ::-1]]).astype("f8")
    np.testing.assert_array_equal(table["action"], actions)
    assert table["index"] == list(range(66)) and rows[-1]["dataset_to_index"] == 66
    info, stats = meta(root), meta(root, "stats.json")
    assert (info["features"]["action"]["names"], info["robot_type"], info["splits"]) == (
        ["x", "y"],
        "arm",
        {"train": "0:10"},
    )
    np.testing.assert_allclose(stats["action"]["q10"], np.quantile(actions, 0.1, 0))
    np.testing.assert_allclose(rows[2]["stats/action/q90"], np.quantile(actions[13:25], 0.9, 0))
    np.testing.assert_allclose(rows[2]["stats/action/std"], actions[13:25].std(0))
    assert stats["index"]["max"] == [65] and stats.keys() == info["features"].keys()


@pytest.mark.parametrize(
    ("change", "named"), [({"fps": 15}, "--every"), ({"robot_type": "leg"}, "robot_type")]
)
def test_datasets_that_do_not_match_are_not_joined(tmp_path, change, named):
    first, second = (with_tasks(tmp_path / name, ["Open"], robot_type="arm") for name in "ab")
    edit_json(second / "meta/info.json", **change)
    with pytest.raises(RlstatsError, match=named):
        rlstats.copy([first, second], tmp_path / "out")


def test_what_groot_and_users_added_to_meta_survives_or_is_named(tmp_path):
    source = with_tasks(
        tmp_path / "in", ["Open", "Close", "Wipe"], modality={"state": {"arm": (0, 2), "grip": (2, 3)}}
    )
    lines = source / "meta/episodes.jsonl"
    rows = [
        json.loads(line) | {"success": n % 2 == 0} for n, line in enumerate(lines.read_text().splitlines())
    ]
    lines.write_text("\n".join(map(json.dumps, rows)))
    rlstats.copy(source, tmp_path / "out", episodes="1,2")
    assert meta(tmp_path / "out", "modality.json")["state"] == meta(source, "modality.json")["state"]
    assert data(tmp_path / "out")["task_index"] == [0] * 4 + [1] * 12
    rlstats.copy(tmp_path / "out", tmp_path / "newer", to="lerobot")
    assert [(row["tasks"], row["success"]) for row in listed(tmp_path / "newer")] == [
        (["Close"], False),
        (["Wipe"], True),
    ]
    (source / "meta/scores.csv").write_text("0.5")
    edit_column(
        next(source.glob("data/*/*2.parquet")),
        "timestamp",
        lambda times: [2 * time for time in times],
        pa.float32(),
    )
    with pytest.raises(RlstatsError, match=r"(?s)timestamp.*scores\.csv"):
        rlstats.copy(source, tmp_path / "other")


def test_rlds_brings_its_instructions_cameras_and_splits(tmp_path):
    random = np.random.default_rng(0)
    episodes = [
        robot_episode(random, len(film), wrist=Pictures([still(frame, "PNG") for frame in film]))
        for film in FILMS
    ]
    source = write_rlds(tmp_path / "in", {"train": [episodes[:3]], "val": [episodes[3:]]})
    rlstats.copy(source, root := tmp_path / "out", to="lerobot", fps=5, lossless=True)
    assert listed(root)[0]["tasks"] == ["öffne die Tür"] and meta(root)["splits"] == {
        "train": "0:3",
        "val": "3:4",
    }
    (last,) = rlstats.open(root).select(split="val")
    np.testing.assert_array_equal(last["observation.images.wrist"], FILMS[3])
    np.testing.assert_array_equal(last["action"], episodes[3]["steps/action"])
    assert last["next.done"].tolist() == [False] * 7 + [True]
    kept = meta(root, "rlstats_origin.json")["episodes"][3]["arrays"]["episode_metadata/episode_id"]
    assert kept["values"] == episodes[3]["episode_metadata/episode_id"]


def test_tiny_frames_of_noise_can_be_encoded(tmp_path):
    source = builders.write_robomimic(tmp_path / "in.hdf5", builders.make_episodes((9, 12)))
    rlstats.copy(source, tmp_path / "out", to="lerobot", fps=20, task="Lift")
    assert rlstats.open(tmp_path / "out")[1]["observation.images.agentview_image"].shape == (12, 6, 5, 3)


@pytest.mark.parametrize("width", [48, 50])
def test_narrow_hevc_video_is_copied_but_never_encoded(tmp_path, monkeypatch, width):
    # Without its look-ahead, libx265 can make the input.
    options = {"x265-params": "log-level=none:cutree=0:pools=1"}
    monkeypatch.setitem(footage.CODECS, "narrow", ("libx265", options))
    films = [film[:, :32, :width].copy() for film in FILMS[:2]]
    sources = [write_filmed(tmp_path / "a", films[:1], "v2.1", "narrow")]
    assert not rlstats.copy(sources, tmp_path / "whole").notes
    sources.append(write_filmed(tmp_path / "b", films[1:], "v2.1", "h264"))
    if width == 48:
        with pytest.raises(RlstatsError, match=r"48 pixels wide .* hevc.* --lossless"):
            rlstats.copy(sources, tmp_path / "out")
    rlstats.copy(sources, tmp_path / "out", lossless=width == 48)
    assert meta(tmp_path / "out")["features"][TOP]["dtype"] == ("image" if width == 48 else "video")


def test_a_join_inherits_the_statistics_of_whole_episodes_from_each_one_s_dataset(
    tmp_path, monkeypatch, recorded
):
    source, films, entries = recorded
    lines = (json.dumps({"episode_index": n, "stats": {TOP: one}}) for n, one in enumerate(entries))
    (source / "meta/episodes_stats.jsonl").write_text("\n".join(lines))
    monkeypatch.setattr(lerobot_cameras, "_ALWAYS_MEASURED_VALUES", 0)
    other = shutil.copytree(source, tmp_path / "in")
    notes = rlstats.copy(
        [source, other], root := tmp_path / "out", episodes="5:", keep_steps={7: (0, 1)}
    ).notes
    assert "statistics of 2 episodes" in notes[-1]
    kept = [*films[1:3], films[3][:1]]
    assert_camera_statistics(camera_statistics(kept) | meta(root, "stats.json")[TOP], kept)


def test_sound_is_not_lost_in_silence(tmp_path):
    source = write_filmed(tmp_path / "in", FILMS, "v3.0", "h264")
    info = meta(source)
    info["features"][TOP]["info"] = {"has_audio": True}
    (source / "meta/info.json").write_text(json.dumps(info))
    with pytest.raises(RlstatsError, match=f"sound of {TOP}"):
        rlstats.copy(source, tmp_path / "out", episodes="1:")
    rlstats.copy(source, tmp_path / "out", episodes="1:", allow_loss=True)
    assert meta(tmp_path / "out")["features"][TOP]["info"]["has_audio"] is False
