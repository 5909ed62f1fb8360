"""How rows are reached: which are read together, where blocks are cut, and what views stand for."""

import itertools
from dataclasses import replace

import numpy as np
import pytest

import memory_location
from builders import write_hdf5, write_zarr
from rlstats import RlstatsError
from rlstats.datasets import stream as streams
from rlstats.datasets.cameras import Camera, _rows_together, has_random_access, is_camera
from rlstats.datasets.description import Description
from rlstats.datasets.stream import Stream
from rlstats.describe.opening import open_dataset
from rlstats.parallel.job import Job
from rlstats.storage import batches
from rlstats.storage.base import Array, Spec
from rlstats.storage.columns import ArrayColumn
from rlstats.storage.memory import in_memory
from rlstats.tuning import TUNING

ROWS = np.arange(1.0, 25)[:, None] + [0, 0.5]


def opened(source, **said):
    return open_dataset(
        in_memory(source) if isinstance(source, dict) else source, said=Description.of(**said)
    )


def calls_of(monkeypatch, owner, name):
    calls, real = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *given: calls.append(given) or real(*given))
    return calls


def a_file_each(folder, count, rows=4):
    for n in range(count):
        np.savez(folder / f"episode_{n}.npz", obs=ROWS[rows * n :][:rows], actions=ROWS[:rows])
    return folder


@pytest.mark.parametrize(
    ("chunks", "start", "expected"),
    [
        (None, 8, False),
        (None, 9, True),
        (None, 10, False),
        ((8, 2), 10, False),
        ((7, 2), 13, True),
        ((7, 2), 14, False),
        ((7, 2), 7, False),
        ((7, 2), 8, True),
        ((9, 2), 10, False),
    ],
)
def test_runs_are_near_one_row_apart_or_in_one_chunk(chunks, start, expected):
    array = Array("x", Spec((20, 2), np.dtype("f4"), chunks))
    assert streams._are_near((array, 0, 8), (array, start, 20)) == expected
    assert not streams._are_near((array, 0, 8), (array._replace(path="y"), start, 20))


def test_chosen_episodes_are_read_and_cut_by_stored_chunks(tmp_path, monkeypatch):
    monkeypatch.setattr(TUNING, "least_block_bytes", 16)
    with opened(
        write_hdf5(tmp_path / "x.h5", {"actions": ROWS}, chunks=(8, 2)), episode_ends="every:2"
    ) as data:
        chosen = np.array([1, 3, 4, 5, 9, 11])
        stream, rows = Stream(data, data.fields["actions"], chosen), (2 * chosen[:, None] + [0, 1]).ravel()
        assert [piece[2:] for piece in stream.pieces(0, 12)] == [
            (2, 4, 0),
            (6, 12, 2),
            (18, 20, 8),
            (22, 24, 10),
        ]
        assert not [*stream.pieces(3, 3)] and not len(stream.take(rows[:0]))
        with monkeypatch.context() as patch:
            patch.setattr(streams, "PIECE_BYTES", 0)
            patch.setattr(TUNING, "gathered_below_bytes", 4 * 16)
            assert [tile.origin[0] for tile in stream.tiles(0, 12)] == [0, 2, 4, 8]
        assert stream.cuts.tolist() == [0, 2, 4, 8, 10, 12]
        assert [stream.episode_cuts(n).tolist() for n in (0, 5)] == [[*range(7)], [0, 3, 5, 6]]
        assert stream.bytes_to_read == (2 << 20) + 8 * 2 * (8 + 8 + 8)
        near, reads = calls_of(monkeypatch, streams, "_read_near"), calls_of(monkeypatch, Stream, "read")
        np.testing.assert_array_equal(stream.read(0, 12), ROWS[rows])
        assert [[run[1] for run in runs] for _, runs, _ in near] == [[2, 6], [18, 22]]
        np.testing.assert_array_equal(stream.take(np.array([7, 2, 4, 3])), ROWS[[11, 6, 8, 7]])
        assert [call[1:] for call in reads[1:]] == [(2, 4), (4, 8)]


def test_small_files_are_read_together_by_a_kernel(tmp_path, monkeypatch):
    monkeypatch.setattr(streams, "PIECE_BYTES", 48)
    monkeypatch.setattr(TUNING, "gathered_below_bytes", 80)
    with opened(a_file_each(tmp_path, 5)) as dataset:
        stream, calls = Stream(dataset, dataset.fields["obs"]), calls_of(monkeypatch, batches, "read_runs")
        for least, together in ((10**12, []), (0, [2, 2])):
            monkeypatch.setattr(TUNING, "kernel_from_objects", least)
            tiles = [(tile.origin[0], tile.values.tolist()) for tile in stream.tiles(0, 20)]
            assert tiles == [(top, ROWS[:20][top : top + 8].tolist()) for top in (0, 8, 16)]
            assert [len(files) for files, _, _ in calls if isinstance(files, list)] == together
    assert opened(sorted(tmp_path.iterdir())[:2]).is_in_many_files
    assert not opened(tmp_path / "episode_0.npz").is_in_many_files


@pytest.mark.parametrize(
    ("rows", "stores", "expected"),
    [(6, 9, [(0, 4), (0, 2)]), (8, 9, [(0, 4)] * 2), (9, 9, [(0, 4), (0, 4), (0, 1)]), (99, 3, [(0, 4)] * 3)],
)
def test_only_so_many_remote_rows_and_files_are_sent_for_at_once(
    tmp_path, monkeypatch, rows, stores, expected
):
    monkeypatch.setattr(streams, "AHEAD_BYTES", 16 * rows)
    monkeypatch.setattr(streams, "_STORES_AHEAD", stores)
    with opened(memory_location.in_memory(a_file_each(tmp_path, 4) / "x").parent) as dataset:
        stream, calls = (
            Stream(dataset, dataset.fields["obs"]),
            calls_of(monkeypatch, type(dataset.store(0)), "prefetch"),
        )
        assert len(stream._send_for(stream.pieces(0, 16))) == len(expected)
        assert sorted((run[1:] for _, runs in calls for run in runs), reverse=True) == expected
        calls.clear()
        np.testing.assert_array_equal(stream.read(0, 16), ROWS[:16])
        assert len(calls) >= 4


def test_like_groups_of_several_files_are_one_column(tmp_path):
    for name, rows in (("a", ROWS[:12]), ("b", ROWS[12:])):
        write_hdf5(
            tmp_path / f"{name}.h5", {f"traj_{n}/actions": own for n, own in enumerate(np.split(rows, [5]))}
        )
    with opened(tmp_path) as dataset:
        assert isinstance(dataset.fields["actions"].arrays, ArrayColumn)
        np.testing.assert_array_equal(Stream(dataset, dataset.fields["actions"]).read(2, 22), ROWS[2:22])


@pytest.mark.parametrize("layout", ["episode-axis", "environment-axis"])
def test_a_view_gives_any_run_of_its_steps_and_knows_where_each_is_stored(tmp_path, monkeypatch, layout):
    monkeypatch.setattr("rlstats.describe.layouts.episode_axis._TRANSPOSED_BLOCK_BYTES", 2 * 16)
    steps = np.arange(4) < np.c_[[4, 2, 1, 4]]
    rows = np.where(steps, steps.cumsum().reshape(4, 4) - 1, -1)
    rows = rows if layout == "episode-axis" else rows.T
    path = write_hdf5(tmp_path / "x.h5", {"actions": (rows[..., None] + 1) * [1.0, 2]}, chunks=(2, 2, 1))
    with opened(path, layout=layout, padding="zeros") as dataset:
        stream = Stream(dataset, field := dataset.fields["actions"])
        for start, stop in itertools.combinations([0, 1, 3, 5, 7, 8, 10, 11], 2):
            assert stream.read(start, stop).tolist() == [[n + 1, 2 * n + 2] for n in range(start, stop)]
        assert field.arrays[0].address.rows_of(np.s_[1:4, 1:3]).tolist() == rows[1:4, 1:3].tolist()


def test_only_the_latest_stores_stay_open(tmp_path, monkeypatch):
    dataset = opened(a_file_each(tmp_path, 4))
    monkeypatch.setattr("rlstats.datasets.dataset._STORES_OF_ALL", {})
    for most, expected in ((3, [2, 0, 3]), (1, [0, 3])):
        monkeypatch.setattr("rlstats.datasets.dataset._OPEN_STORES", most)
        dataset.close()
        for source in (0, 1, 2, 0, 3):
            dataset.store(source)
        assert list(dataset._stores) == expected


def test_a_chunk_that_is_rewritten_changes_its_store(tmp_path):
    with opened(write_zarr(tmp_path / "x.zarr", {"x": ROWS})) as dataset:
        dataset.verify_unchanged(Job())
        (tmp_path / "x.zarr/x/0.0").write_bytes(b"")
        with pytest.raises(RlstatsError, match="changed while"):
            dataset.verify_unchanged(Job())


FRAMES = np.arange(24, dtype="u1")[:, None, None, None] * np.ones((4, 4, 3), "u1")


@pytest.mark.parametrize(
    ("kind", "dtype", "chunks", "codecs", "together", "is_reachable"),
    [
        ("image", "u1", None, (), 4, True),
        ("image", "u1", (6, 256, 256), (), 6, True),
        ("image", "u1", (2048, 256, 256), (), 2048, True),
        ("image", "u1", (2049, 256, 256), (), 2048, False),
        ("image", "u1", None, ("deflate",), 2048, False),
        ("encoded", "u1", (1, 256, 256), (), 1, True),
        ("encoded", "u1", (2, 256, 256), (), 8, True),
        ("encoded", "O", None, (), 8, True),
        ("video", "O", None, (), 1, True),
    ],
)
def test_frames_that_are_stored_together_are_read_together(
    kind, dtype, chunks, codecs, together, is_reachable
):
    array = Array("rgb", Spec((4000, 256, 256), np.dtype(dtype), chunks, codecs=codecs))
    field = opened({"rgb": FRAMES}).fields["rgb"]
    field = replace(field, kind=kind, dtype=array.spec.dtype, row_shape=(256, 256), arrays=[array])
    assert (_rows_together(field, array), has_random_access(field)) == (together, is_reachable)


def test_a_camera_reads_near_frames_at_once(tmp_path, monkeypatch):
    monkeypatch.setattr("rlstats.datasets.cameras._PLAIN_BYTES_AT_ONCE", 8 * 48)
    path = write_hdf5(tmp_path / "x.h5", {"rgb": FRAMES}, chunks=(2, 4, 4, 3))
    with opened(path, layout="flat", episode_ends="every:12") as dataset:
        camera = Camera(Stream(dataset, field := dataset.fields["rgb"], np.array([1])), stride=3)
        reads = calls_of(monkeypatch, type(dataset.store(0)), "read")
        assert [frame.max() for frame in camera.at(np.array([0, 2, 3, 4, 6, 9]))] == [12, 14, 15, 16, 18, 21]
        assert [call[2:] for call in reads] == [(12, 16), (16, 19), (21, 22)]
        assert (list(camera.rows(4, 12)), camera.decoded_with(5)) == ([6, 9], range(4, 6))
        for other in ({"lengths": np.zeros(1, int)}, {"dtype": np.dtype(object)}):
            assert is_camera(dataset, field) and not is_camera(dataset, replace(field, **other))
        damaged = replace(
            field, kind="encoded", dtype=np.dtype(object), row_shape=(), problem="It is damaged."
        )
        assert is_camera(dataset, damaged)
