"""Streams, segments and terminations against plain loops."""

import io

import numpy as np
import pytest
from PIL import Image

import rlstats
from builders import write_hdf5
from rlstats import RlstatsError
from rlstats.datasets.description import Description
from rlstats.datasets.field_choice import read_records
from rlstats.datasets.steps import StepReader, Terminations, fields_in, step_counts
from rlstats.datasets.stream import Stream
from rlstats.describe.opening import open_dataset
from rlstats.parallel.job import Job
from rlstats.segments import Segments
from rlstats.storage.memory import in_memory
from rlstats.tuning import TUNING


def opened(arrays, **said):
    return open_dataset(in_memory(arrays), said=Description.of(**said))


@pytest.mark.parametrize("seed", range(5))
def test_segments_agree_with_a_label_for_each_row(seed):
    random = np.random.default_rng(seed)
    lengths = random.permutation([0, 0, 1, 2, 3, 5])
    segments, labels, values = Segments.of_lengths(lengths), np.repeat(range(6), lengths), random.random(11)
    steps = np.concatenate([np.arange(n) for n in lengths])
    np.testing.assert_array_equal(segments.locate(np.arange(11)), [labels, steps])
    for start, stop in ((a, b) for a in range(11) for b in range(a + 1, 12)):
        touched, sums = segments.sums(start, values[start:stop])
        assert (touched.start, touched.stop) == (labels[start], labels[stop - 1] + 1)
        np.testing.assert_allclose(sums, np.bincount(labels[start:stop], values[start:stop], 6)[touched])
        assert segments.spread(np.arange(6), range(start, stop)).tolist() == labels[start:stop].tolist()


@pytest.mark.parametrize("seed", range(8))
def test_every_way_of_reading_a_stream_gives_the_kept_rows(tmp_path, monkeypatch, seed):
    random, final = np.random.default_rng(seed), seed % 2
    monkeypatch.setattr(TUNING, "gathered_below_bytes", [1, 50, 1000][seed % 3])
    monkeypatch.setattr(TUNING, "least_block_bytes", 64)
    monkeypatch.setattr("rlstats.datasets.stream.PIECE_BYTES", 40)
    lengths = random.integers(2, 8, 7)
    stored = np.split(np.arange((lengths + final).sum()), np.cumsum(lengths + final)[:-1])
    arrays = {"obs": np.concatenate(stored)[:, None] + [0.0, 0.5], "actions": np.ones(lengths.sum())}
    path = write_hdf5(tmp_path / "x.h5", arrays | {"n": lengths}, **({"chunks": True} if seed > 3 else {}))
    chosen = np.sort(random.choice(7, 5, replace=False))
    first, stop = np.array([np.sort(random.choice(lengths[n] + 1, 2, replace=False)) for n in chosen]).T
    kept = [
        (n, step, stored[n][step])
        for n, low, high in zip(chosen, first, stop, strict=True)
        for step in range(low, high + final)
    ]
    expected = arrays["obs"][[row for _, _, row in kept]]
    with open_dataset(path, said=Description.of(episode_ends="lengths:n")) as whole:
        view = whole.trimmed(chosen, first, stop, stop == lengths[chosen])
        stream = Stream(view, view.fields["obs"], chosen)
        assert [stream.locate(row)[2:] for row in range(stream.rows)] == kept
        rows = random.integers(0, len(kept), 9)
        np.testing.assert_array_equal(stream.take(rows), expected[rows])
        for low, high in [(0, len(kept)), *np.sort(random.integers(0, len(kept) + 1, (6, 2))).tolist()]:
            tiled = np.zeros_like(expected)
            for tile in stream.tiles(low, high):
                tiled[tile.box] += tile.values
            np.testing.assert_array_equal([stream.read(low, high), tiled[low:high]], [expected[low:high]] * 2)
            assert not tiled[:low].any() and not tiled[high:].any()
        assert stream.cuts[[0, -1]].tolist() == [0, len(kept)] and (np.diff(stream.cuts) > 0).all()
        with pytest.raises(IndexError):
            stream.read(0, len(kept) + 1)


def test_a_flag_for_the_start_moves_to_the_first_kept_step():
    steps = np.arange(12) % 6
    arrays = {"obs": steps + 1.0, "actions": steps + 1.0, "is_first": steps == 0}
    view = rlstats.open(arrays, last_row="step").select(keep_steps={0: (2, 5), 1: (5, 6)})
    assert [episode["is_first"].tolist() for episode in view] == [[True, False, False], [True]]


def test_what_is_not_per_step_is_whole_in_a_trimmed_dataset_and_has_no_episodes():
    steps = {"actions": np.ones(6), "dones": np.arange(6) == 5}
    dataset = opened(steps | {"metadata/w": np.arange(4.0), "metadata/empty": np.ones(0)})
    view, field = dataset.trimmed(*np.array([[0], [1], [3], [0]])), dataset.fields["metadata/w"]
    assert Stream(view, field).read(0, 4).tolist() == [0, 1, 2, 3]
    assert Stream(dataset, dataset.fields["metadata/empty"]).cuts.tolist() == [0]
    with pytest.raises(RlstatsError, match="metadata/w is not per step"):
        Stream(dataset, field, np.array([0]))


def test_an_episode_has_only_its_own_fields_and_one_that_cannot_be_read_says_why():
    episodes = [{"actions": np.ones((4, width)), "obs": np.ones((4, 3))} for width in (2, 3)]
    dataset = rlstats.open([episodes[0] | {"x": np.ones(4)}, episodes[1]])
    assert ["x" in episode for episode in dataset] == [True, False]
    others = [{"actions": np.ones(4), "sim": np.ones((4, width)), "seed": 1} for width in (2, 3)]
    assert list(rlstats.open(others)[0]) == ["actions"]
    with pytest.raises(RlstatsError, match=r"its rows are float64 \(3,\)"):
        dataset[0]["actions"]


def test_a_key_counts_the_steps_only_where_no_episodes_are_known():
    arrays = {"x": np.ones(4), "y": np.ones(9), "z": np.ones(9)}
    assert step_counts(opened(arrays), "x").tolist() == [4]
    assert step_counts(opened(arrays, layout="plain", episode_ends="every:5"), "x").tolist() == [5, 4]
    assert step_counts(
        opened(arrays | dict.fromkeys(["obs", "actions", "rewards"], np.ones(9))), "x"
    ).tolist() == [9]


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        ("ends", [1, 1, 0]),
        ("each", [0, 1, 1]),
        *((name, [0, 0, 0]) for name in ("none", "few", "counts", "text")),
    ],
)
def test_a_flag_for_each_episode_needs_one_0_or_1_for_each(rule, expected):
    tables = {"each": [0, 1, 1], "few": [1, 1], "counts": [1, 2, 1], "text": ["1", "1", "1"]}
    arrays = {"obs": np.ones(20), "dones": np.isin(np.arange(20), [7, 15])} | tables
    terminations = Terminations(opened(arrays, episode_ends="dones"), np.arange(3), rule, "none")
    assert terminations.at_last_steps().tolist() == expected


def test_a_picture_is_no_flag():
    with pytest.raises(RlstatsError, match="terminations names no flag: 'rgb'"):
        opened({"actions": np.ones(4), "rgb": np.ones((4, 8, 8, 3), "u1")}, terminations="rgb")


def test_a_file_that_is_gone_has_changed(tmp_path):
    with open_dataset(path := write_hdf5(tmp_path / "x.h5", {"x": [1.0]})) as dataset:
        dataset.verify_unchanged(Job())
        path.unlink()
        with pytest.raises(RlstatsError, match=r"x\.h5 changed while"):
            dataset.verify_unchanged(Job())


def png(side):
    Image.new("RGB", (side, side), (1, 2, 3)).save(content := io.BytesIO(), "PNG")
    return np.frombuffer(content.getvalue().ljust(200, b"\0"), np.uint8)


def test_an_order_of_channels_changes_only_cameras_and_frames_must_be_alike():
    actions = np.arange(1.0, 7).reshape(2, 3)
    episodes = [{"actions": actions, "obs/cam": np.stack([png(4), png(side)])} for side in (4, 5)]
    first, second = rlstats.open(episodes, channel_order={"*": "bgr"})
    np.testing.assert_array_equal(first["actions"], actions)
    np.testing.assert_array_equal(first["obs/cam"], np.full((2, 4, 4, 3), [3, 2, 1]))
    with pytest.raises(RlstatsError, match=r"episode 1.*row 1 is uint8 \(5, 5, 3\).* uint8 \(4, 4, 3\)"):
        second["obs/cam"]


def test_a_trimmed_episode_ends_as_the_stored_one_only_if_it_keeps_its_ending():
    marks = np.array([0, 0, 0, 1, 1] * 3, bool)
    whole = opened({"actions": np.arange(1.0, 16), "x": marks}, episode_ends="every:5", roles={"x": "flag"})
    assert whole.episodes.keeps_ending.all() and whole.episodes.finished.all()
    view = whole.trimmed(np.arange(2), np.array([1, 0]), np.array([3, 3]), np.array([True, False]))
    assert (view.steps, view.episodes.start.tolist()) == (10, [1, 5, 10])
    assert Stream(view, view.fields["x"]).read(0, 5).tolist() == [0, 1, 0, 0, 0]
    terminations = Terminations(view, np.arange(3), "x", "none")
    assert terminations.read(np.repeat([0, 1], [2, 3]), np.array([0, 1, 0, 1, 2])).tolist() == [0, 1, 0, 0, 0]
    assert Terminations(view, np.arange(3), "ends", "none").at_last_steps().tolist() == [1, 0, 1]
    assert terminations.among(np.zeros(0, int)).at_last_steps().tolist() == []
    reader = StepReader(Stream(whole, whole.fields["actions"]))
    assert reader.read(np.zeros(3, int), np.array([0, 0, 2])).tolist() == [1, 1, 3]


def test_rows_beyond_the_steps_stay_with_an_episode_that_is_not_cut():
    whole = opened({"actions": np.ones(6), "obs": np.arange(9.0)}, episode_ends="every:3")
    view = whole.trimmed(np.array([1]), np.array([1]), np.array([3]), np.array([True]))
    assert Stream(view, view.fields["obs"]).read(3, 8).tolist() == [4, 5, 6, 7, 8]


def test_a_flag_with_a_final_row_tells_of_the_step_before_and_may_be_called_ends():
    dataset = opened([{"actions": np.ones(3), "ends": np.arange(4) == 3}] * 2)
    assert [field.name for field in fields_in(dataset, "ends")] == ["ends"]
    assert Terminations(dataset, np.arange(2), "ends", "none").at_last_steps().tolist() == [1, 1]


def test_a_place_in_one_of_several_files_names_that_file_once(tmp_path):
    for n in (0, 1):
        write_hdf5(tmp_path / f"a{n}.h5", {"traj_0/actions": np.ones(4), "traj_0/obs": np.ones(4 - 2 * n)})
    with open_dataset(tmp_path) as dataset:
        place = Stream(dataset, dataset.fields["obs"]).describe(5)
        assert place == f"{tmp_path}/a1.h5: obs: episode 1 (traj_0), row 1"
        with pytest.raises(RlstatsError, match=r"a1\.h5: obs: episode 1 \(traj_0\) has 2 rows for 4"):
            StepReader.of(dataset, dataset.fields["obs"], np.ones(2, bool))
        assert len(read_records(dataset)) == 2


@pytest.mark.parametrize(
    ("counts", "groups"),
    [([1, 1], [[0, 1]]), ([2, 1, 1], [[0, 1], [2, 3]]), ([1, 2, 2], [[0], [1, 2], [3, 4]])],
)
def test_named_datasets_are_described_apart_unless_each_is_one_episode(tmp_path, counts, groups):
    paths = [
        write_hdf5(tmp_path / f"{n}.h5", {f"traj_{i}/actions": np.ones(4) for i in range(count)})
        for n, count in enumerate(counts)
    ]
    with open_dataset(paths) as dataset:
        assert [episodes.tolist() for _, episodes in dataset.described_apart()] == groups
