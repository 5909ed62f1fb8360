"""LeRobot datasets, against the arrays that they were written from."""

import json
import shutil
import subprocess
import sys
from contextlib import closing
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

import rlstats
from builders import joined, make_episodes
from pipelines.apply.copies import read_all
from properties import seeded
from rlstats.errors import RlstatsError
from rlstats.files.buffers import DECODED_CACHE, Cache
from rlstats.files.places import locate
from rlstats.storage.tables import table_files as tables
from rlstats.storage.tables.lerobot import LeRobotStore
from rlstats.tuning import TUNING
from storage.tables.builders import BOOKKEEPING, edit_column, edit_json, lerobot_columns, write_lerobot

EPISODES = make_episodes()
COLUMNS = lerobot_columns(EPISODES)
FITTED = {"observation.state", "observation.pose", "action", "next.reward", *BOOKKEEPING}


@pytest.fixture(scope="module", params=["v2.1", "v3.0"])
def pristine(request, tmp_path_factory):
    return write_lerobot(tmp_path_factory.mktemp("robot"), EPISODES, request.param)


@pytest.fixture
def root(pristine, tmp_path):
    return shutil.copytree(pristine, tmp_path / "robot")


def data_files(root):
    return sorted(root.glob("data/*/*.parquet"))


def test_inspect(root):
    found = rlstats.inspect(root)
    assert (found.layout, found.format, found.episodes, found.steps) == ("lerobot", "parquet", 12, 57)
    assert {name for name, field in found.fields.items() if field.fit} == FITTED
    assert {name for name, f in found.fields.items() if f.apply} == {"observation.state", "observation.pose"}
    assert {found.fields[name].role for name in BOOKKEEPING} == {"info"}
    assert [found.fields[name].role for name in ("action", "next.reward", "next.done")] == [
        "action",
        "reward",
        "flag",
    ]
    assert found.fields["observation.images.wrist"].kind == "encoded"
    assert (found.fields["observation.pose"].shape, found.fields["index"].shape) == ((2, 3), ())


def test_fit(root):
    stats = rlstats.fit(root, quantiles=True, episodes="1:11")
    assert set(stats.fields) == FITTED
    for name in FITTED:
        values = joined(COLUMNS[1:11], name).astype(np.float64)
        np.testing.assert_allclose(stats[name].mean, values.mean(0), rtol=1e-12)
        np.testing.assert_allclose(stats[name].quantiles[0.9], np.quantile(values, 0.9, axis=0), rtol=1e-12)


def test_action_chunks_stay_inside_their_episodes(root):
    stats = rlstats.fit(root, keys="action", horizon=4, delta_from="observation.state", delta_columns=[0, 1])
    chunks = [
        one["action"][min(t + h, len(one["action"]) - 1)].astype(np.float64) - one["observation.state"][t, :2]
        for one in COLUMNS
        for t in range(len(one["action"]))
        for h in range(4)
    ]
    np.testing.assert_allclose(stats["action"].std, np.std(chunks, axis=0), rtol=1e-12)


def test_pictures_are_not_read(root):
    before = rlstats.fit(root)
    for path in data_files(root):
        data, metadata = bytearray(path.read_bytes()), pq.read_metadata(path)
        groups = map(metadata.row_group, range(metadata.num_row_groups))
        for chunk in (group.column(i) for group in groups for i in range(group.num_columns)):
            if "wrist" in chunk.path_in_schema:
                start, size = chunk.dictionary_page_offset, chunk.total_compressed_size
                data[start : start + size] = b"\xff" * size
        path.write_bytes(data)
        with pytest.raises((OSError, pa.ArrowException)):
            pq.read_table(path)
    assert json.loads(rlstats.fit(root).to_json())["fields"] == json.loads(before.to_json())["fields"]


def test_pictures_and_text_can_be_copied(root):
    with closing(LeRobotStore(locate(root))) as store:
        pictures = store.read(store.arrays("observation.images.wrist")[0], 4, 57)
        assert [row.tobytes() for row in pictures] == [b"\x89PNG" + b"%d" % n * 9 for n in range(4, 57)]
        assert store.read_whole(store.arrays("note")[0]).tolist() == ["é"] * 57


@seeded(8)
@given(
    row_group=st.sampled_from([None, 1, 7, 1000]),
    per_file=st.sampled_from([1, 5, 12]),
    batch_bytes=st.sampled_from([8, 60, 200]),
    capacity=st.sampled_from([1, 20 << 20]),
    spans=st.lists(st.tuples(st.integers(0, 57), st.integers(0, 57)).map(sorted), min_size=3, max_size=6),
)
def test_any_rows_in_any_order(tmp_path_factory, row_group, per_file, batch_bytes, capacity, spans):
    root = tmp_path_factory.mktemp("robot")
    write_lerobot(root, EPISODES, "v3.0", per_file=per_file, row_group=row_group, pictures=False)
    with pytest.MonkeyPatch.context() as patch, closing(LeRobotStore(locate(root))) as store:
        patch.setattr(TUNING, "parquet_batch_bytes", batch_bytes)
        patch.setattr(DECODED_CACHE, "entries", Cache(capacity).entries)
        for start, stop in spans:
            for name in ("observation.pose", "action", "next.done", "episode_index"):
                found = store.read(store.arrays(name)[0], start, stop)
                np.testing.assert_array_equal(found, joined(COLUMNS, name)[start:stop], strict=True)


def test_a_large_row_group_is_streamed(tmp_path, monkeypatch):
    values = np.random.default_rng(0).integers(0, 9, (20_000, 128)).astype(np.float32)
    monkeypatch.setattr(TUNING, "parquet_batch_bytes", 200_000)
    pq.write_table(pa.table({"x": pa.FixedSizeListArray.from_arrays(values.ravel(), 128)}), tmp_path / "a")
    monkeypatch.setattr(DECODED_CACHE, "entries", Cache(8 << 20).entries)
    table, out = tables.ParquetFile(locate(tmp_path / "a"), object()), np.empty((1000, 128), np.float32)
    before, peak = pa.total_allocated_bytes(), 0
    for start in range(0, len(values), len(out)):
        table.read(tables.TableColumn(("x",), (128,), out.dtype), start, out, len(values))
        assert np.array_equal(out, values[start : start + len(out)])
        peak = max(peak, pa.total_allocated_bytes() - before)
    assert peak < values.nbytes / 2


def with_row(row, value):
    return lambda rows: [*rows[:row], value, *rows[row + 1 :]]


FLOATS = pa.list_(pa.float32())


@pytest.mark.parametrize(
    ("name", "change", "kind", "message"),
    [
        ("timestamp", with_row(2, None), pa.float32(), "timestamp: row 2 has a null"),
        ("action", with_row(1, None), FLOATS, "action: row 1 has a null"),
        ("action", with_row(2, [1, None]), pa.list_(pa.float32(), 2), "action: row 2 has a null"),
        ("action", lambda rows: [[1], [1, 2, 3], *rows[2:]], FLOATS, "row 0 has a list of 1 values where 2"),
        ("observation.pose", with_row(1, [[1, 2], [3, 4, 5, 6]]), None, "row 1 has a list of 2 values"),
        ("action", lambda rows: [1] * len(rows), pa.float32(), "has 1 value where 2 are due"),
        ("action", list, pa.list_(pa.float64()), "where other files have float32"),
        ("action", lambda rows: None, None, "action: this file lacks the column"),
        ("episode_index", with_row(2, 0), None, "episode_index 0 in row 2, but the list of episodes"),
        ("episode_index", with_row(2, None), None, "episode_index: row 2 has a null"),
    ],
)
def test_bad_columns_are_refused(root, name, change, kind, message):
    path = data_files(root)[1]
    edit_column(path, name, change, kind)
    with pytest.raises(RlstatsError, match=f"{path.name}.*{message}"):
        rlstats.fit(root, keys=name)


def test_a_bad_column_can_be_left_out(root):
    edit_column(data_files(root)[1], "action", with_row(1, None), FLOATS)
    assert set(rlstats.fit(root, exclude="action").fields) == FITTED - {"action"}


def drop_last_row(path):
    pq.write_table(pq.read_table(path)[:-1], path)


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (lambda path: path.unlink(), "lacks data/chunk-000/.*1.parquet"),
        (lambda path: path.write_bytes(path.read_bytes()[:-9]), "1.parquet.* is truncated"),
        (lambda path: path.write_bytes(b""), "1.parquet.* is truncated"),
        (lambda path: path.write_text("version https://git-lfs.github.com/"), "1.parquet.*git lfs pull"),
        (drop_last_row, "has 2 rows, but .* says 3|56 frames in data/, but .* lists 57"),
        (lambda path: shutil.copy(path, path.with_name("copy.parquet")), "copy.parquet, but|frames in data/"),
    ],
)
def test_bad_files_are_refused(root, harm, message):
    harm(data_files(root)[1])
    with pytest.raises(RlstatsError, match=message):
        rlstats.fit(root)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"total_episodes": 13}, "12 episodes in its list of episodes, but meta/info.json says 13"),
        ({"total_frames": 50}, "57 frames in its list of episodes, but meta/info.json says 50"),
        ({"total_episodes": 0}, "holds no episodes"),
        ({"codebase_version": "v4.0"}, "Upgrade rlstats"),
        ({"codebase_version": "v1.6"}, "Convert it"),
        ({"features": None}, "info.json is damaged"),
        ({"features": {"action": {"dtype": "float32", "shape": [3]}}}, r"metadata says \(3,\)"),
        ({"features": {"action.grip": {"dtype": "float32", "shape": [3]}}}, "has no such column"),
    ],
)
def test_bad_metadata_is_refused(root, changes, message):
    edit_json(root / "meta/info.json", **changes)
    with pytest.raises(RlstatsError, match=message):
        rlstats.fit(root)


def test_the_dataset_may_be_the_current_folder_or_a_copy(root, tmp_path, monkeypatch):
    stats = rlstats.fit(root)
    monkeypatch.chdir(shutil.copytree(root, tmp_path / "copy"))
    assert rlstats.fit(".").sources[0].fingerprint == stats.sources[0].fingerprint


def test_the_tables_alone_are_read_as_bare_parquet(root):
    assert rlstats.inspect(root / "data").episodes == rlstats.inspect(root).episodes


def test_update_sees_the_data_and_nothing_else(root, tmp_path):
    stats = rlstats.fit(root)
    (root / "meta/stats.json").write_text("{}")
    shutil.rmtree(root / "videos")
    write_lerobot(tmp_path / "other", make_episodes([6, 2], seed=1), "v3.0")
    assert rlstats.fit([root, tmp_path / "other"], update=stats)["action"].rows == 57 + 8
    edit_column(data_files(root)[1], "next.reward", with_row(0, 9), pa.float32())
    assert rlstats.fit(root, update=stats)["next.reward"].max == 9


def test_without_pyarrow_the_install_line_is_given(tmp_path):
    root = write_lerobot(tmp_path, EPISODES, "v3.0")
    script = "import sys; sys.modules['pyarrow'] = None; from rlstats_cli.main import main; main()"
    result = subprocess.run([sys.executable, "-c", script, "inspect", root], capture_output=True, text=True)
    assert result.returncode == 1
    assert "pip install pyarrow" in " ".join(result.stderr.split())


def test_a_download_of_some_episodes(root):
    chosen = "5:10"
    due = json.loads(rlstats.fit(root, episodes=chosen).to_json())["fields"]
    for file in data_files(root):
        if not set(pq.read_table(file)["episode_index"].to_pylist()) <= set(range(5, 10)):
            file.unlink()
    assert json.loads(rlstats.fit(root, episodes=chosen).to_json())["fields"] == due
    assert rlstats.check(root, episodes=chosen, exclude="observation.images.*").faults == 0
    with pytest.raises(RlstatsError, match=r"lacks data/chunk-000/.*--episodes"):
        rlstats.fit(root, episodes="4:10")
    shutil.rmtree(root / "data")
    with pytest.raises(RlstatsError, match=r"lacks data/chunk-000/\D*0+\.parquet"):
        rlstats.fit(root, episodes=chosen)


def test_a_wrong_data_path_is_named(tmp_path):
    root = write_lerobot(tmp_path, EPISODES, "v2.1")
    edit_json(root / "meta/info.json", data_path="data/{episode_index}.parquet")
    with pytest.raises(RlstatsError, match=r"holds data/chunk-000/episode_000000.parquet.*Correct data_path"):
        rlstats.fit(root)


def test_annotations_are_no_fault_and_are_copied(root, tmp_path):
    said = [{"role": "user", "content": "süß", "timestamp": 0.5, "tool_calls": None}]
    for file in data_files(root):
        table = pq.read_table(file)
        pq.write_table(table.append_column("language_persistent", pa.array([said] * len(table))), file)
    features = json.loads((root / "meta/info.json").read_text())["features"]
    edit_json(
        root / "meta/info.json",
        features=features | {"language_persistent": {"dtype": "language", "shape": [1]}},
    )
    assert rlstats.check(root, exclude="observation.images.*").faults == 0
    rlstats.apply(root, rlstats.fit(root), tmp_path / "copy.h5", format="hdf5")
    assert list(map(json.loads, read_all(tmp_path / "copy.h5")["language_persistent"])) == [said] * 57


def test_metadata_as_an_editor_on_windows_saves_it(root):
    due = replace(rlstats.fit(root), sources=()).to_json()
    for file in (root / "meta").glob("*.json*"):
        file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n") + b"\r\n")
    assert replace(rlstats.fit(root), sources=()).to_json() == due


@pytest.mark.parametrize("name", ["dataset_from_index", "dataset_to_index"])
def test_row_ranges_that_contradict_the_episodes_are_a_fault(tmp_path, name):
    root = write_lerobot(tmp_path, EPISODES, "v3.0")
    assert rlstats.check(root, keys="action").faults == 0
    edit_column(root / "meta/episodes/chunk-000/file-000.parquet", name, with_row(3, 2))
    (finding,) = [
        finding for finding in rlstats.check(root, keys="action").findings if finding.severity == "fault"
    ]
    assert f"episode 3 the {name} 2," in finding.message


LISTED = "meta/episodes/chunk-000/file-000.parquet"


@pytest.fixture
def small(tmp_path):
    """Three files of v3, with an episode each."""
    return write_lerobot(tmp_path, make_episodes([2, 2, 3]), "v3.0", per_file=1, pictures=False)


def without_file(root, number):
    data_files(root)[number].unlink()
    return root


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (lambda root: edit_column(root / LISTED, "episode_index", with_row(2, 1)), "lists episode 1 twice"),
        (
            lambda root: edit_column(root / LISTED, "length", lambda _: [5, -1, 3]),
            "episode 1 a negative length",
        ),
        (lambda root: edit_column(root / LISTED, "length", lambda _: None), "it lacks 'length'"),
        (lambda root: edit_column(root / LISTED, "length", with_row(1, np.nan)), "length: row 1 has a null"),
        (lambda root: (root / LISTED).unlink(), "no list of episodes"),
        (
            lambda root: drop_last_row(data_files(without_file(root, 0))[0]),
            "4 frames in data/, but .* lists 7",
        ),
        (
            lambda root: edit_column(without_file(root, 2) / LISTED, "data/chunk_index", lambda _: [0, 0, 0]),
            "4 frames in data/, but .* lists 7",
        ),
    ],
)
def test_a_bad_list_of_episodes_is_refused(small, harm, message):
    harm(small)
    with pytest.raises(RlstatsError, match=message):
        LeRobotStore(locate(small))


def test_features_shape_the_columns_and_hidden_files_are_no_data(small):
    (small / "data/chunk-000/._file-000.parquet").write_text("litter")
    edit_column(data_files(small)[1], "next.reward", lambda rows: [[row] for row in rows])
    edit_column(data_files(small)[1], "frame_index", lambda rows: [{"a": row} for row in rows])
    features = {"next.reward": {"dtype": "float32", "shape": [1]}, "action": {"dtype": "float32"}}
    features |= {"task": {"dtype": "string"}, "top": {"dtype": "video"}, "frame_index": {"dtype": "note"}}
    edit_json(small / "meta/info.json", features=features)
    store = LeRobotStore(locate(small))
    specs = {array.path: array.spec for array in store.arrays()}
    assert [specs[name].shape for name in ("next.reward", "action", "index")] == [(7, 1), (7, 2), (7,)]
    assert "task" not in specs and specs["frame_index"].content == "text"
    with pytest.raises(RlstatsError, match="top: it is a video"):
        store.read(store.arrays("top")[0], 0, 1)


def test_rows_without_timestamps_follow_the_frame_rate(tmp_path):
    root = write_lerobot(tmp_path, EPISODES[:1], "v2.1", pictures=False)
    edit_column(data_files(root)[0], "timestamp", lambda _: None)

    def index(fps=4, **details):
        edit_json(
            root / "meta/info.json",
            fps=fps,
            video_path="v.mp4",
            features={"top": {"dtype": "video"} | details},
        )
        store = LeRobotStore(locate(root))
        return store.video_index(store.arrays("top")[0])

    colour = index(video_info={"video.is_depth_map": False})
    assert (colour.period, colour.timestamps(range(5, 8)).tolist()) == (0.25, [0, 0.25, 0.5])
    linear = {"video.depth_min": 1, "video.depth_max": 4, "video.use_log": False, "depth_unit": "m"}
    depth, codes = index(info={"is_depth_map": True} | linear), np.uint16([0, 1365, 5000])
    np.testing.assert_allclose(depth.in_units(codes), [1, 2, 4])
    assert colour.in_units(codes) is codes and depth.in_units(np.uint8([7])) == 7
    assert index(0.5).period == 2
    for fps in (0, "inf"):
        with pytest.raises(RlstatsError, match="fps is"):
            index(fps)


def test_an_episode_may_be_empty_and_a_list_of_episodes_may_not(tmp_path):
    root = write_lerobot(tmp_path, make_episodes([2, 3]), "v2.1", pictures=False)
    pq.write_table(pq.read_table(data_files(root)[0])[:0], data_files(root)[0])
    lines = [{"episode_index": 0, "length": 0}, {"episode_index": 1, "length": 3}]
    (root / "meta/episodes.jsonl").write_text("\n".join(map(json.dumps, lines)))
    edit_json(root / "meta/info.json", total_frames=3, chunks_size=1)
    (root / "data/chunk-001").mkdir()
    data_files(root)[1].rename(root / "data/chunk-001/episode_000001.parquet")
    store = LeRobotStore(locate(root))
    assert store.read(store.arrays("episode_index")[0], 0, 3).tolist() == [1, 1, 1]
    (root / "meta/episodes.jsonl").write_text("")
    with pytest.raises(RlstatsError, match="has no such episode"):
        LeRobotStore(locate(root))


def test_episodes_that_return_to_an_earlier_file_are_refused(small):
    edit_column(small / LISTED, "data/chunk_index", lambda _: [0, 0, 0])
    edit_column(small / LISTED, "data/file_index", lambda _: [0, 1, 0])
    for file in data_files(small)[1:]:
        file.unlink()
    with pytest.raises(RlstatsError, match=r"2 frames in data/, but .* lists 7"):
        LeRobotStore(locate(small))


def test_only_a_declared_camera_has_videos_and_numbers_are_never_taken_for_annotations(small):
    def store_with(features):
        edit_json(
            small / "meta/info.json", video_path="videos/chunk-{chunk_index:03d}/a.mp4", features=features
        )
        return LeRobotStore(locate(small))

    (small / "elsewhere.mp4").touch()
    edit_column(data_files(small)[0], "action", lambda rows: [{"a": 1}] * len(rows))
    stores = [store_with({"top": {"dtype": "video"}}), store_with({"action": {"dtype": "float32"}})]
    videos = [[file.name for file in store.side_files() if file.name.endswith(".mp4")] for store in stores]
    assert videos == [["top.mp4"], []] and "no fixed rows" in stores[1].arrays("action")[0].spec.problem


def test_a_dataset_without_a_path_for_its_videos_has_only_meta_as_side_files(tmp_path):
    store = LeRobotStore(locate(write_lerobot(tmp_path, EPISODES[:1], "v2.1")))
    assert [file.name for file in store.side_files()] == ["info.json", "episodes.jsonl"]


def test_a_column_of_single_numbers_has_the_declared_width_or_is_refused(tmp_path):
    root = write_lerobot(tmp_path, EPISODES[:1], "v2.1")
    edit_json(root / "meta/info.json", features={"next.reward": {"dtype": "float32", "shape": [2]}})
    assert "metadata says (2,)" in LeRobotStore(locate(root)).arrays("next.reward")[0].spec.problem
