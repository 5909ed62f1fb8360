"""How a fit is cut into blocks, what each block hands over, and which work is spared."""

import contextlib
import itertools

import numpy as np
import pytest

import rlstats
from builders import flat_arrays, make_episodes, write_hdf5
from pacing import run_with_a_checkpoint_after_each_item
from rlstats import RlstatsError, Stats
from rlstats.datasets.description import Description
from rlstats.describe.opening import open_dataset
from rlstats.parallel.job import Job
from rlstats.scan import feeds, quantile_passes, sums
from rlstats.scan.groups import find_groups
from rlstats.scan.measure import Scan, _finders
from rlstats.scan.options import FitOptions
from rlstats.scan.plan import plan_work
from rlstats.stats.moments import Moments
from rlstats.tuning import TUNING
from robots import assert_describes
from storage.rlds.writer import robot_episode, write_rlds

LENGTHS = [5, 2, 9]
ARRAYS = flat_arrays(make_episodes(LENGTHS, width=2)) | {"image": np.ones((16, 32, 32, 3), "u1")}


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    with open_dataset(write_hdf5(tmp_path_factory.mktemp("feeds") / "x.h5", ARRAYS)) as opened:
        yield opened


def planned(dataset, transform=None, **options):
    grouping = find_groups(dataset, None, options["group_by"], [], Job()) if "group_by" in options else None
    return plan_work(dataset, None, FitOptions(**options), Job(), grouping, transform)


def feed_of(dataset, key, **options):
    return planned(dataset, keys=[key], **options).measured[0].feed


@pytest.mark.parametrize(
    "options", [{}, {"quantiles": [0.5]}, {"ewma": 0.5}, {"horizon": 2}, {"group_by": "episode"}], ids=str
)
def test_bytes_are_read_once_only_if_nothing_else_needs_them(dataset, options):
    once = [one.feed.name for one in planned(dataset, **options).measured if one.feed.is_read_once]
    assert once == ([] if options else ["actions", "observations"])


def test_records_that_all_fields_share_are_not_read_once(tmp_path):
    write_rlds(tmp_path / "d", {"train": [[robot_episode(np.random.default_rng(0), 2)]]})
    with open_dataset(tmp_path / "d") as records:
        assert {one.feed.is_read_once for one in planned(records).measured} == {False}


def test_views_of_shared_arrays_are_not_read_once(tmp_path):
    arrays = {"actions": np.arange(24.0).reshape(3, 4, 2)}
    with open_dataset(
        write_hdf5(tmp_path / "x.h5", arrays), Job(), Description.of(layout="episode-axis")
    ) as views:
        assert {one.feed.is_read_once for one in planned(views).measured} == {False}


@pytest.mark.parametrize(
    ("options", "kinds"),
    [
        ({}, "field length returns"),
        ({"nonfinite": "skip"}, "field length returns"),
        ({"transform": dict}, "field length returns"),
        ({"transform": dict, "nonfinite": "skip"}, "field rows length returns"),
        ({"group_by": "episode"}, "field length returns"),
        ({"row_axes": 2}, "field"),
    ],
)
def test_only_the_sums_that_a_result_needs_are_planned(dataset, options, kinds):
    work = planned(dataset, keys=["actions"], **options)
    assert [one.recipe["kind"] for one in work.sums] == kinds.split() and len(work.scopes) == 1


def test_a_table_without_steps_has_no_lengths(tmp_path):
    assert not rlstats.fit(write_hdf5(tmp_path / "x.h5", {"a": np.ones(3), "b": np.ones(7)})).episodes


def test_a_stride_alone_asks_for_the_cameras(dataset):
    assert "image" in [one.feed.name for one in planned(dataset, image_stride=2).measured]


def test_chunks_or_compression_make_a_field_packed(dataset, tmp_path):
    np.savez_compressed(tmp_path / "x.npz", actions=ARRAYS["actions"])
    for path in (tmp_path / "x.npz", write_hdf5(tmp_path / "x.h5", ARRAYS, chunks=True)):
        with open_dataset(path) as packed:
            assert feed_of(packed, "actions").is_packed
    assert not feed_of(dataset, "actions").is_packed


def test_the_quantiles_of_short_columns_take_no_pass_of_their_own():
    phases = set()
    rlstats.fit([{"actions": [1.0, 2, 4]}], quantiles=True, progress=lambda phase, *_: phases.add(phase))
    assert "fit" in phases and "quantiles of actions" not in phases


@pytest.mark.parametrize(
    "options",
    [
        {"keys": ["actions"], "ewma": 0.5},
        {"keys": ["actions"], "horizon": 2, "group_by": "episode"},
        {"keys": ["actions"], "transform": dict},
        {"keys": ["image"], "image_stride": 2},
    ],
)
def test_each_sum_reserves_more_memory_than_its_reading_takes(dataset, options):
    work = planned(dataset, **options)
    reading, feed = feed_of(dataset, *options["keys"]).stream.bytes_to_read, work.measured[0].feed
    assert reading <= feed.bytes_each < work.sums[0].bytes_each
    assert all(one.bytes_each > reading for one in work.sums if one.recipe["kind"] != "length")


@pytest.mark.parametrize(
    ("options", "repeated"),
    [
        ({"horizon": 2}, [0, 1]),
        ({"horizon": 3, "stride": 3, "tail": "drop"}, [0, 1]),
        ({"horizon": 4, "delta_from": "observations", "delta_columns": "0"}, [1]),
        ({"horizon": 4, "delta_from": "observations"}, []),
        ({"horizon": 4, "per_step": True}, []),
        ({"horizon": 1}, []),
    ],
)
def test_stored_actions_that_chunks_repeat_are_listed_once(dataset, monkeypatch, options, repeated):
    monkeypatch.setattr(TUNING, "chunk_source_bytes", 8 * 2 * 2)
    feed, listed = feed_of(dataset, "actions", **options), set()
    assert feed.cuts.tolist() == list(range(0, 17, 2))
    assert feed.costs.tolist() == [8 * 2 * 2 * options["horizon"]] * 8
    for block in range(8):
        found, expected = [], []
        for values, columns, repeats in feed.counted_rows(block):
            assert repeats.all()
            listed.update(columns.tolist() if len(repeats) else ())
            found += zip(itertools.cycle(columns), values.repeat(repeats if len(repeats) else 1))
        for values, columns in feed.tables(block):
            expected += zip(itertools.cycle(columns), values.ravel().tolist())
        assert sorted(found) == sorted(expected)
    assert sorted(listed) == repeated


def test_a_block_of_frames_lies_within_one_episode(dataset, monkeypatch):
    monkeypatch.setitem(feeds._BLOCK_ROWS, "image", 4)
    feed = feed_of(dataset, "image", image_stride=2)
    assert feed.cuts.tolist() == [0, 2, 5, 7, 10, 13, 16]
    rows = [list(rows) for block in range(6) for _, rows in feed.placed(block)]
    assert rows == [[0], [2], [4], [5], [7], [9], [11], [13], [15]]
    assert isinstance(feed_of(dataset, "image"), feeds.StoredFeed)


def test_a_transform_runs_once_for_all_its_outputs_and_keeps_its_groups(monkeypatch):
    monkeypatch.setattr(TUNING, "transform_block_bytes", 8)
    episodes, calls, totals = [{"actions": np.arange(steps) + 1.0} for steps in LENGTHS], [], []
    stats = rlstats.fit(
        episodes,
        transform=lambda one: calls.append(1) or {"a": one["actions"], "b": -one["actions"]},
        group_by="episode",
        workers=1,
        progress=lambda phase, done, total: totals.append(total),
    )
    assert len(calls) == 1 + 3 and totals[-1] == 8 * (2 * sum(LENGTHS) + 3)
    for group, episode in zip(stats.groups.values(), episodes, strict=True):
        assert_describes(group["b"], -episode["actions"])


def test_a_bad_output_of_a_transform_is_traced_to_its_episode():
    with pytest.raises(RlstatsError, match=r"episode 1 .*transform's actions, row 0 is NaN"):
        rlstats.fit([{"actions": [value, 2]} for value in (1, np.nan, 3)], transform=dict)


def test_moving_statistics_read_only_the_rows_that_have_not_faded(dataset, monkeypatch):
    monkeypatch.setattr(TUNING, "ewma_block_values", 1)
    for batch, rows in ((1, 1), (4, 4), (5, 1), (16, 16)):
        moving = planned(dataset, keys=["actions"], ewma=0.0, ewma_batch=batch).sums[1]
        assert moving.costs.tolist() == [8] * rows


def test_returns_of_groups_carry_on_from_block_to_block(monkeypatch):
    monkeypatch.setattr(sums, "_REWARD_ROWS", 3)
    monkeypatch.setattr(sums, "_REWARD_BLOCK_ROWS", 8)
    episodes = [{"actions": np.ones(n), "rewards": np.arange(n) + 1.0} for n in (2, 4, 1, 3, 7, 1, 2)]
    stats = rlstats.fit(episodes, keys="actions", group_by="episode", gamma=1)
    for group, episode in zip(stats.groups.values(), episodes, strict=True):
        assert_describes(group.episodes["return"], [episode["rewards"].sum()])
        assert_describes(group.episodes["discounted_return"], episode["rewards"].cumsum())


def test_returns_that_overflow_only_together_are_not_recorded(monkeypatch, caplog):
    monkeypatch.setattr(sums, "_REWARD_BLOCK_ROWS", 1)
    stats = rlstats.fit([{"actions": [1.0], "rewards": [value]} for value in (1e200, -1e200)], keys="actions")
    assert list(stats.episodes) == ["length"] and "rewards is not finite everywhere" in caplog.text


@pytest.mark.parametrize(
    ("count", "is_packed", "memory", "is_held"),
    [
        (200_000, False, 1 << 30, True),
        (200_001, False, 1 << 30, False),
        (1_600_000, True, 1 << 30, True),
        (1_600_001, True, 1 << 30, False),
        (200_000, False, 3_200_000, True),
        (200_000, False, 3_199_998, False),
        (1 << 16, False, 1_000_000, True),
        ((1 << 16) + 1, False, 1_000_000, False),
    ],
)
def test_a_column_is_held_if_it_is_short_and_fits_or_a_sample_would_save_nothing(
    dataset, monkeypatch, count, is_packed, memory, is_held
):
    monkeypatch.setattr(TUNING, "quantile_held_values", 200_000)
    monkeypatch.setattr(TUNING, "quantile_search_bytes", 0)
    feed = feed_of(dataset, "rewards")
    feed.is_packed, feed.costs = is_packed, np.array([4 * count])
    finder = quantile_passes.QuantileFinder(feed, np.arange(1), [0.5], Job(memory=memory))
    assert (finder.first_bytes == 4 * count) == is_held


@pytest.mark.parametrize(("memory", "watched"), [(640, 3), (638, 2), (128, 1), (126, 0)])
def test_the_scan_gathers_quantiles_of_as_many_fields_as_half_the_memory_holds(dataset, memory, watched):
    work, options = planned(dataset), FitOptions(quantiles=[0.5])  # Five columns of 64 bytes.
    finders = _finders(work, Scan(work.sums, Stats({}), (0, 1), None), options, Job(memory=memory))
    held = [one.finder.first_bytes for one in finders if work.measured[one.owner].watchers.whole]
    assert len(held) == watched and sum(held) <= memory // 2


def test_a_sample_that_outgrows_its_memory_is_drawn_again_at_a_lower_rate(monkeypatch):
    monkeypatch.setattr(quantile_passes, "SAMPLE_SIZE", 2000)
    monkeypatch.setattr(TUNING, "quantile_held_values", 8)
    monkeypatch.setattr(TUNING, "quantile_search_bytes", 0)
    values = np.random.default_rng(0).normal(size=400_000)
    # The first episode suggests a far smaller output than the second gives.
    episodes = [{"actions": np.ones(1)}, {"actions": np.full(4001, 2.0)}]
    stats = rlstats.fit(
        episodes,
        transform=lambda one: {"x": values[:1] if one["actions"][0] == 1 else values[1:]},
        quantiles=[0.3],
    )
    assert stats["x"].quantile(0.3) == np.quantile(values, 0.3)


def test_a_plan_depends_on_what_shapes_numbers_and_not_on_notes():
    def plan(**recipe):
        return Scan([sums.Sum(recipe, np.arange(2), Moments)], Stats({}), (0, 1), None).as_shard().plan

    assert plan(name="x", shape=[]) == plan(shape=[], names=["a"], name="x") != plan(name="y", shape=[])


def test_a_resumed_scan_skips_all_that_any_checkpoint_holds(tmp_path, monkeypatch):
    monkeypatch.setattr(Job, "run", run_with_a_checkpoint_after_each_item)

    def scanned(most, resume=False):
        done = []

        def summarize(block):
            if len(done) == most:
                raise KeyboardInterrupt
            done.append(block)
            return Moments.of(np.array([float(block)]))

        own = [sums.Sum({"shape": []}, np.ones(blocks, int), summarize) for blocks in (8, 3)]
        scan = Scan(own, Stats({}), (0, 1), tmp_path)
        scan.resume(Job()) if resume else None
        with contextlib.suppress(KeyboardInterrupt):
            scan.run(Job())
        return len(done), [total.mean[0] for total in scan.totals()]

    scanned(2)
    assert not list(tmp_path.iterdir())
    monkeypatch.setenv("RLSTATS_CHECKPOINT_SECONDS", "0")
    scanned(1)
    (tmp_path / "rank-0.checkpoint").rename(tmp_path / "rank-1.checkpoint")
    scanned(6)
    assert scanned(None, resume=True) == (5, [3.5, 1])


@pytest.mark.parametrize("has_output", [False, True])
def test_checkpoints_that_are_too_large_are_warned_of_once(tmp_path, monkeypatch, caplog, has_output):
    monkeypatch.setattr(Job, "run", run_with_a_checkpoint_after_each_item)
    monkeypatch.setattr("rlstats.scan.measure.DEFAULT_MEMORY", 0)
    monkeypatch.setenv("RLSTATS_CHECKPOINT_SECONDS", "0")
    one = sums.Sum({"shape": []}, np.ones(3, int), lambda block: Moments.of(np.ones(1)))
    Scan([one], Stats({}), (0, 1), tmp_path if has_output else None).run(Job(memory=100))
    assert len(caplog.records) == has_output and not list(tmp_path.iterdir())
