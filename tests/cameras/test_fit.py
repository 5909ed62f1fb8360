"""Statistics of cameras, against NumPy over frames that PyAV and Pillow decode plainly."""

import io
import json
import struct
import zlib

import h5py
import numpy as np
import pytest
from PIL import Image

import rlstats
from cameras.footage import TOP, in_aloha, read_video, scene, still, video_of, write_filmed, write_video
from memory_location import in_memory
from rlstats.files.places import locate
from rlstats.pipelines.stats_files import export_stats
from rlstats.scan import feeds
from rlstats.storage.tables.lerobot import LeRobotStore
from storage.rlds.writer import Pictures, robot_episode, write_rlds
from storage.tables.builders import edit_column, write_lerobot
from support import rlstats_command

LENGTHS = (17, 23, 1, 12, 19)
FILMS = [scene(steps, seed) for seed, steps in enumerate(LENGTHS)]


@pytest.fixture(scope="module", params=["v2.1 h264", "v3.0 h264", "v3.0 av1"])
def filmed(request, tmp_path_factory):
    root = write_filmed(tmp_path_factory.mktemp("filmed") / "d", FILMS, *request.param.split())
    frames = np.concatenate([read_video(path) for path in sorted(video_of(root, 0).parent.iterdir())])
    return root, np.split(frames, np.cumsum(LENGTHS)[:-1])


def assert_describes(stats, frames):
    pixels = np.concatenate(frames).astype(np.float64)
    assert stats.rows == len(pixels)
    for key in ("mean", "std", "min", "max"):
        np.testing.assert_allclose(getattr(stats, key), getattr(pixels, key)((0, 1, 2)), 1e-10, err_msg=key)


@pytest.mark.parametrize("stride", [1, 9])
def test_videos_count_exactly_the_chosen_frames(filmed, stride):
    root, episodes = filmed
    stats = rlstats.fit(root, keys=TOP, episodes="1:4", image_stride=stride)
    assert list(stats) == [TOP] and stats.selection.get("image_stride", 1) == stride
    assert_describes(stats[TOP], [frames[::stride] for frames in episodes[1:4]])


def test_blocks_within_an_episode_quantiles_and_groups(filmed, monkeypatch):
    monkeypatch.setitem(feeds._BLOCK_ROWS, "video", 5)
    root, episodes = filmed
    stats = rlstats.fit(in_memory(root), images=True, image_stride=3, quantiles=[0.1], group_by="task_index")
    chosen = [frames[::3] for frames in episodes]
    assert "action" in stats
    assert_describes(stats[TOP], chosen)
    assert_describes(stats.groups["1"][TOP], chosen[1::2])
    np.testing.assert_allclose(stats[TOP].quantile(0.1), np.quantile(np.concatenate(chosen), 0.1, (0, 1, 2)))


@pytest.fixture
def recorded(tmp_path):
    return write_filmed(tmp_path / "d", FILMS[:2])


def test_videos_are_opened_only_when_asked_for(recorded):
    video_of(recorded, 1).unlink()
    assert TOP not in rlstats.fit(recorded) and TOP not in rlstats.fit(recorded, keys="observation.*")
    assert TOP not in rlstats.fit(recorded, images=True, exclude=TOP)
    for options in ({"keys": "observation.images.*"}, {"keys": "action", "images": True}):
        with pytest.raises(rlstats.RlstatsError, match=r"episode 1: .*1\.mp4 is missing"):
            rlstats.fit(recorded, **options)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:2000]), "cut short or damaged"),
        (lambda path: write_video(path, FILMS[1][:22]), "has 22 frames for 23 steps"),
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n"), "git lfs pull"),
        (lambda path: path.write_text("ffconcat version 1.0\nfile 0.mp4\n"), "cut short or damaged"),
        (
            lambda path: path.write_bytes(path.read_bytes()[:1500] + bytes(600) + path.read_bytes()[2100:]),
            "damaged",
        ),
    ],
)
def test_a_bad_video_is_named(recorded, spoil, cause):
    spoil(video_of(recorded, 1))
    with pytest.raises(rlstats.RlstatsError, match=rf"1\.mp4 .*{cause}"):
        rlstats.fit(recorded, keys=TOP)


def test_an_enormous_video_is_refused(recorded, monkeypatch):
    monkeypatch.setattr("rlstats.storage.frames.MAX_PIXELS", 5000)
    with pytest.raises(rlstats.RlstatsError, match="declares 80 by 64 pixels"):
        rlstats.fit(recorded, keys=TOP)


def test_ranks_and_shards_agree_and_the_export_is_lerobots(recorded, tmp_path):
    whole = rlstats.fit(recorded, images=True)
    rlstats_command("fit", recorded, "--images", "-o", tmp_path / "s.json", ranks=2)
    merged = rlstats.merge([rlstats.fit(recorded, images=True, shard=(i, 2)) for i in range(2)])
    for other in (rlstats.Stats.load(tmp_path / "s.json"), merged):
        assert json.loads(other.to_json())["fields"] == json.loads(whole.to_json())["fields"]
    export_stats(whole, tmp_path / "stats.json", to="lerobot")
    entry = json.loads((tmp_path / "stats.json").read_text())[TOP]
    pixels = np.concatenate([read_video(video_of(recorded, n)) for n in range(2)]).transpose(0, 3, 1, 2) / 255
    np.testing.assert_allclose(entry["std"], pixels.std((0, 2, 3), keepdims=True)[0], 1e-6, strict=True)
    assert entry["count"] == [40]


@pytest.mark.parametrize(("unit", "scale"), [("m", 1), ("mm", 1000)])
def test_depth_video_keeps_its_units(tmp_path, unit, scale):
    metres = np.random.default_rng(0).uniform(0.3, 2, (4, 64, 64))
    codes = np.rint(np.log((metres + 3.5) / 3.51) / np.log(13.5 / 3.51) * 4095).astype(np.uint16)
    root = write_filmed(tmp_path / "d", [codes], "v3.0", "depth", is_depth_map=True, depth_unit=unit)
    export_stats(rlstats.fit(root, keys=TOP), tmp_path / "stats.json", to="lerobot")
    entry = json.loads((tmp_path / "stats.json").read_text())[TOP]
    for key in ("mean", "std", "max"):
        np.testing.assert_allclose(entry[key], [[[getattr(metres, key)() * scale]]], 1e-3, strict=True)


def in_vlen_rows(root, episodes):
    return in_aloha(
        root,
        episodes,
        lambda files: np.fromiter((np.frombuffer(f, "u1") for f in files), h5py.vlen_dtype("u1")),
    )


def in_rlds(root, episodes):
    rng = np.random.default_rng(0)
    write_rlds(
        root, {"train": [[robot_episode(rng, len(files), image=Pictures(files)) for files in episodes]]}
    )
    return "observation/image"


def in_parquet(root, episodes):
    steps = [
        {
            "observations": np.ones((len(f) + 1, 2)),
            "actions": np.ones((len(f), 2)),
            "rewards": np.ones(len(f)),
        }
        for f in episodes
    ]
    write_lerobot(root, steps, "v2.1")
    for path, files in zip(sorted(root.glob("data/*/*")), episodes, strict=True):
        edit_column(
            path, "observation.images.wrist", lambda _, files=files: [{"bytes": f, "path": ""} for f in files]
        )
    return "observation.images.wrist"


@pytest.mark.parametrize(
    ("write", "kind"),
    [(in_aloha, "jpeg"), (in_aloha, "png"), (in_vlen_rows, "jpeg"), (in_rlds, "jpeg"), (in_parquet, "png")],
)
def test_encoded_pictures(tmp_path, write, kind):
    episodes = [[still(frame, kind) for frame in film] for film in (scene(37), *FILMS[2:])]
    name = write(tmp_path / "d", episodes)
    assert name not in rlstats.fit(tmp_path / "d")
    frames = [[np.asarray(Image.open(io.BytesIO(file))) for file in files[::2]] for files in episodes[:3]]
    if write in (in_aloha, in_vlen_rows):  # ALOHA's recorder exchanges red and blue.
        frames = [[frame[..., ::-1] for frame in film] for film in frames]
    assert_describes(rlstats.fit(tmp_path / "d", keys=name, episodes="0:3", image_stride=2)[name], frames)


@pytest.mark.parametrize("stride", [1, 4])
def test_plain_arrays_take_the_stride_too(tmp_path, stride):
    name = in_aloha(tmp_path / "d", FILMS, np.array)
    assert_describes(
        rlstats.fit(tmp_path / "d", images=True, image_stride=stride)[name], [f[::stride] for f in FILMS]
    )


def test_sixteen_bit_depth_keeps_its_units(tmp_path):
    depths = np.random.default_rng(0).integers(300, 5000, (3, 16, 24), np.uint16)
    name = in_vlen_rows(tmp_path / "d", [[still(depth, "png") for depth in depths]])
    assert_describes(rlstats.fit(tmp_path / "d", keys=name)[name], [depths[..., None]])


def enormous_png(file):
    header = b"IHDR" + struct.pack(">II", 60000, 60000) + file[24:29]
    return file[:12] + header + struct.pack(">I", zlib.crc32(header)) + file[33:]


def enormous_jpeg(file):
    at = file.index(b"\xff\xc0") + 5
    return file[:at] + struct.pack(">HH", 60000, 60000) + file[at + 4 :]


@pytest.mark.parametrize(
    ("kind", "spoil", "cause"),
    [
        ("png", enormous_png, "declares 60,000 by 60,000 pixels"),
        ("jpeg", enormous_jpeg, "declares 60,000 by 60,000 pixels"),
        ("jpeg", lambda file: file[:-300], "does not decode"),
        ("png", lambda file: file[:-300], "does not decode"),
        ("png", lambda file: b"", "is empty"),
        ("png", lambda file: still(FILMS[0][0, :32], "png"), r"is uint8 \(32, 80, 3\), but the first"),
    ],
)
def test_a_bad_picture_is_named(tmp_path, kind, spoil, cause):
    files = [still(frame, kind) for frame in FILMS[0][:4]]
    name = in_aloha(tmp_path / "d", [files, [*files[:2], spoil(files[2])]])
    with pytest.raises(rlstats.RlstatsError, match=f"episode_1.hdf5: .* row 2 {cause}"):
        rlstats.fit(tmp_path / "d", keys=name)


def test_tiff_depth_and_bytes_that_are_no_pictures(tmp_path):
    depths = np.random.default_rng(0).random((3, 16, 24), np.float32)
    name = in_parquet(tmp_path / "depth", [[still(depth, "tiff") for depth in depths]])
    assert_describes(rlstats.fit(tmp_path / "depth", keys=name)[name], [depths[..., None]])
    name = in_vlen_rows(tmp_path / "blobs", [[b"no picture"] * 3])
    assert name not in rlstats.fit(tmp_path / "blobs", images=True)


def test_a_bad_first_picture_does_not_hide_its_camera(tmp_path):
    in_vlen_rows(tmp_path / "d", [[b"lost", still(FILMS[0][0], "png")]])
    with pytest.raises(rlstats.RlstatsError, match="row 0 is neither JPEG nor PNG"):
        rlstats.fit(tmp_path / "d", images=True)


@pytest.mark.parametrize("version", ["v2.1", "v3.0"])
def test_a_store_lists_its_videos_and_metadata_but_no_statistics(tmp_path, version):
    root = write_filmed(tmp_path / "d", FILMS[:3], version)
    (root / "meta/stats.json").write_text("{}")
    video_of(root, 0).unlink()
    due = {file for file in root.glob("[mv]*/**/*") if file.is_file() and "stats" not in file.name}
    assert video_of(root, 1) in due
    assert {file.local for file in LeRobotStore(locate(root)).side_files()} == due
