"""RunningStats, EwmaStats and ObservationFilter against plain definitions."""

import copy
import doctest
import math
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import numpy as np
import pytest
from gymnasium.wrappers.utils import RunningMeanStd

from rlstats import FieldStats, RlstatsError, Stats
from rlstats.online.ewma import EwmaStats
from rlstats.online.filters import ObservationFilter
from rlstats.online.running import RunningStats
from rlstats.stats.field import MovingStats
from rlstats.stats.presets import PRESETS
from stats.fitted import fitted, stats_of

DATA = np.random.default_rng(0).normal([0, 50, 0.75], [1, 0.01, 0], (240, 3))
BATCHES = np.split(DATA, [1, 1, 7, 100, 101])
STANDARDIZING = [name for name, preset in PRESETS.items() if preset.formula.basis == "std"]


def assert_describes(running, data):
    assert running.count == len(data)
    np.testing.assert_allclose(running.mean, data.mean(0), rtol=1e-13, atol=1e-15)
    np.testing.assert_allclose(running.var, data.var(0), rtol=1e-10)
    assert (running.min == data.min(0)).all() and (running.max == data.max(0)).all()


def fed(tracker, batches):
    for batch in batches:
        tracker.update(batch)
    return tracker


def moving_average(batches, beta, per_element):
    """The textbook recurrences, in exact arithmetic."""
    mean = square = weight = 0
    for batch in filter(len, batches):
        rows = np.vectorize(Fraction)(batch)
        keep = Fraction(beta) ** (len(batch) if per_element else 1)
        mean = keep * mean + (1 - keep) * rows.sum(0) / len(batch)
        square = keep * square + (1 - keep) * (rows**2).sum(0) / len(batch)
        weight = keep * weight + 1 - keep
    return (
        (mean / weight).astype(float),
        (square / weight - (mean / weight) ** 2).astype(float),
        float(weight),
    )


@pytest.mark.parametrize("tracker", [RunningStats, EwmaStats, ObservationFilter])
def test_the_examples_in_docstrings(tracker):
    result = doctest.testmod(sys.modules[tracker.__module__])
    assert result.attempted and not result.failed


@pytest.mark.parametrize("batches", [BATCHES, DATA, [DATA.reshape(4, 6, 10, 3)], [DATA.tolist()]])
def test_any_batching_gives_the_statistics_of_all_rows(batches):
    assert_describes(fed(RunningStats(3), batches), DATA)


def test_strided_and_foreign_byte_order_batches():
    assert_describes(fed(RunningStats(3), [DATA[::2], np.asfortranarray(DATA[1::2]).astype(">f8")]), DATA)


def test_merging_is_counting_both():
    left, right = fed(RunningStats(3), [DATA[:30]]), fed(RunningStats(3), [DATA[30:]])
    assert_describes(left.merge(right).merge(RunningStats(3)), DATA)
    assert_describes(right, DATA[30:])
    assert_describes(left.merge(left), np.vstack([DATA, DATA]))
    with pytest.raises(RlstatsError, match="same shape"):
        left.merge(RunningStats((3, 1)))


def through_a_file(tracker, folder):
    np.savez(folder / "state.npz", **tracker.state_dict())
    twin = type(tracker)(3, preset="td3bc")
    with np.load(folder / "state.npz") as state:
        twin.load_state_dict(state)
    return twin


@pytest.mark.parametrize("make", [RunningStats, lambda *a, **k: EwmaStats(*a, 0.9, per_element=True, **k)])
@pytest.mark.parametrize(
    "clone",
    [
        through_a_file,
        lambda tracker, _: tracker.copy(),
        lambda tracker, _: copy.deepcopy(tracker),
        lambda tracker, _: pickle.loads(pickle.dumps(tracker)),
    ],
)
def test_a_copy_is_equal_and_independent(make, clone, tmp_path):
    original = fed(make(3, preset="td3bc"), BATCHES)
    before = original.normalize(DATA)
    twin = clone(original, tmp_path)
    assert (twin.normalize(DATA) == before).all()
    twin.update(DATA[:9] + 1)
    assert (original.normalize(DATA) == before).all()
    original.update(DATA[:9] + 1)
    np.testing.assert_allclose(twin.normalize(DATA), original.normalize(DATA), rtol=1e-11, atol=1e-12)


@pytest.mark.parametrize("tracker", [RunningStats, EwmaStats])
@pytest.mark.parametrize("bad", [np.nan, np.inf, 1e200, "shape", "text", "ragged"])
def test_a_bad_batch_is_refused_and_changes_nothing(tracker, bad):
    batch = {"shape": np.ones((3, 2)), "text": ["a", "b", "c"], "ragged": [[1, 2, 3], [1]]}.get(bad)
    if batch is None:
        batch = np.ones((5000, 3))
        batch[-1, -1] = bad
    running = fed(tracker(3), BATCHES)
    before = pickle.dumps(running)
    with pytest.raises(RlstatsError):
        running.update(batch)
    assert pickle.dumps(running) == before


@pytest.mark.parametrize("tracker", [RunningStats, EwmaStats])
def test_a_foreign_or_damaged_state_is_refused(tracker):
    state = fed(tracker(3), BATCHES).state_dict()
    with pytest.raises(RlstatsError, match=r"shape \(3,\), not \(4,\)"):
        tracker(4).load_state_dict(state)
    with pytest.raises(RlstatsError, match="has no array"):
        tracker(3).load_state_dict({})
    with pytest.raises(RlstatsError, match="damaged"):
        tracker(3).load_state_dict({key: value * np.nan for key, value in state.items()})
    with pytest.raises(RlstatsError, match="damaged"):
        tracker(3).load_state_dict({key: value * -1 for key, value in state.items()})


def test_what_is_read_is_a_snapshot():
    running = fed(RunningStats(3), [DATA[:5]])
    mean, frozen = running.mean, running.normalizer("minmax")
    running.mean[:] = 7
    running.update(DATA[5:])
    np.testing.assert_allclose(mean, DATA[:5].mean(0))
    assert (frozen.shift == DATA[:5].min(0)).all()
    assert_describes(running, DATA)


@pytest.mark.parametrize("preset", STANDARDIZING)
@pytest.mark.parametrize("parts", [{}, {"center": False}, {"scale": False}, {"constant": "unit"}])
def test_online_and_offline_normalize_alike(preset, parts):
    running = fed(RunningStats(3, preset=preset, **parts), BATCHES)
    offline, probe = stats_of({"x": DATA}).normalizer("x", preset, **parts), DATA + 0.02
    np.testing.assert_allclose(running.normalize(probe), offline(probe), rtol=1e-9, atol=1e-10)
    np.testing.assert_allclose(running.denormalize(probe), offline.inverse(probe), rtol=1e-9)
    np.testing.assert_allclose(running.normalizer()(probe), running.normalize(probe), rtol=2e-15)


def test_the_gymnasium_preset_follows_gymnasium_at_every_step():
    ours, theirs = RunningStats(3, preset="gymnasium"), RunningMeanStd(shape=(3,))
    for batch in filter(len, BATCHES):
        ours.update(batch), theirs.update(batch)
        np.testing.assert_allclose(
            ours.normalize(DATA), (DATA - theirs.mean) / np.sqrt(theirs.var + 1e-8), 1e-8
        )


@pytest.mark.parametrize("tracker", [RunningStats(3, preset="rllib"), RunningStats(3), EwmaStats(3)])
def test_before_any_data_values_pass_through(tracker):
    assert tracker.normalize(np.float32([1, 2, 3])).tolist() == [1, 2, 3]


def test_accumulated_samples_wait_for_a_recompute():
    running = fed(RunningStats(3, preset="her"), [DATA[:40]])
    running.accumulate(DATA[40:])
    assert_describes(running, DATA[:40])
    saved = running.copy()
    for tracker in (running, running, saved):
        tracker.recompute()
        assert_describes(tracker, DATA)


def test_the_clip_can_be_set_per_call():
    running = fed(RunningStats(clip=2), [[-1.0, 1.0]])
    assert [running.normalize(9.0, **clip) for clip in ({}, {"clip": 5}, {"clip": None})] == [2, 5, 9]


def test_threads_lose_nothing():
    running, observe = RunningStats(3), ObservationFilter(3)
    learner, big = ObservationFilter(3), np.tile(DATA, (20, 1))

    def work(_):
        running.update(big), running.normalize(DATA), observe(DATA), learner.apply_changes(observe)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(200)))
    assert running.count == 200 * len(big) and learner.stats.count == observe.stats.count == 200 * len(DATA)
    np.testing.assert_allclose([running.var, learner.stats.var], [DATA.var(0)] * 2, rtol=1e-9)


def test_fine_tuning_carries_on_from_a_file(tmp_path):
    stats_of({"obs": DATA[:100]}).save(tmp_path / "stats.json")
    assert_describes(fed(RunningStats.from_stats(tmp_path / "stats.json", "obs"), [DATA[100:]]), DATA)
    observe = ObservationFilter.from_stats(tmp_path / "stats.json", "obs", clip=None)
    observe(DATA[100:])
    assert_describes(observe.stats, DATA), assert_describes(observe.buffer, DATA[100:])
    lighter = fed(RunningStats.from_stats(tmp_path / "stats.json", "obs", count=1), [[4, 4, 4]])
    np.testing.assert_allclose(lighter.mean, (DATA[:100].mean(0) + 4) / 2)


def test_statistics_without_a_count_need_one():
    stats = Stats({"x": FieldStats("x", (), {"mean": np.array(1.0), "var": np.array(4.0)})})
    with pytest.raises(RlstatsError, match="Pass count="):
        RunningStats.from_stats(stats, "x")
    assert RunningStats.from_stats(stats, "x", count=10).normalize(5.0) == 2


def test_axes_of_one_stay_unless_they_were_pooled():
    assert RunningStats.from_stats(stats_of({"x": DATA[:, None, :, None]}), "x").shape == (1, 3, 1)


def test_a_column_that_a_fit_never_saw_starts_afresh():
    mean, var = np.array([[1, np.nan], [4, np.nan]])
    field = fitted(DATA[:, :2], ewma=MovingStats(0.5, 1, False, np.array([0.5, 0]), mean, var))
    moving = EwmaStats.from_stats(Stats({"x": field}), "x").copy()
    assert fed(moving, [[4, 4]]).mean.tolist() == pytest.approx([3, 4])
    stats = Stats({"x": FieldStats("x", (2,), {"mean": mean, "var": var})})
    assert fed(RunningStats.from_stats(stats, "x", count=2), [[4, 4]]).mean.tolist() == [2, 4]


def test_statistics_per_channel_carry_on_over_whole_images():
    field = fitted(DATA[:120].reshape(-1, 1, 1, 3), per="channel", row_shape=(4, 5, 3))
    assert_describes(
        fed(RunningStats.from_stats(Stats({"x": field}), "x"), [DATA[120:].reshape(6, 4, 5, 3)]), DATA
    )


@pytest.mark.parametrize("per_element", [False, True])
@pytest.mark.parametrize("beta", [0.0, 0.5, 0.99, 0.999999])
def test_moving_statistics_follow_the_recurrence(beta, per_element):
    mean, var, weight = moving_average(BATCHES, beta, per_element)
    moving = fed(EwmaStats(3, beta, per_element=per_element), [batch[None] for batch in BATCHES])
    np.testing.assert_allclose([moving.mean, moving.var], [mean, var], rtol=1e-10)
    assert moving.total_weight == pytest.approx(weight, rel=1e-12)
    np.testing.assert_allclose(moving.normalize(DATA), (DATA - mean) / np.sqrt(np.maximum(var, 1e-2)), 1e-7)
    np.testing.assert_allclose(moving.denormalize(moving.normalize(DATA)), DATA, atol=1e-13)


def test_moving_statistics_carry_on_from_a_fit():
    mean, var, weight = moving_average(BATCHES[:4], 0.9, False)
    field = fitted(DATA, ewma=MovingStats(0.9, 1, False, np.full(3, weight), mean, var))
    moving = fed(EwmaStats.from_stats(Stats({"x": field}), "x"), BATCHES[4:])
    np.testing.assert_allclose([moving.mean, moving.var], moving_average(BATCHES, 0.9, False)[:2], rtol=1e-10)


@pytest.mark.parametrize(
    "build",
    [
        lambda: EwmaStats(3, 1.0),
        lambda: EwmaStats(3, math.nan),
        lambda: EwmaStats(3, preset="rllib"),
        lambda: RunningStats(3, preset="minmax"),
        lambda: RunningStats(3, preset="ewma"),
        lambda: EwmaStats(3, preset="gymnasium"),
        lambda: RunningStats(3, multiply=2),
        lambda: RunningStats(3, add=1),
        lambda: RunningStats(3, constant="zero"),
        lambda: RunningStats(3).merge(EwmaStats(3)),
        lambda: EwmaStats(3).load_state_dict({"moments": EwmaStats(3).state_dict()["moments"], "beta": 0.5}),
        lambda: RunningStats.from_stats(stats_of({"x": DATA}), "x", count=0),
        lambda: RunningStats.from_stats(stats_of({"x": DATA}), "x", count=math.inf),
        lambda: RunningStats.from_stats(Stats({"x": fitted(DATA[..., None], per="channel")}), "x"),
        lambda: ObservationFilter(3).sync(ObservationFilter.from_name("NoFilter", 3)),
        lambda: (observe := ObservationFilter(3)).apply_changes(observe),
        lambda: RunningStats(None),
        lambda: RunningStats((3, 0)),
        lambda: RunningStats(3).sync(None),
        lambda: ObservationFilter.from_name("MeanFilter", 3),
        lambda: ObservationFilter(3).sync(ObservationFilter(4)),
    ],
)
def test_senseless_settings_are_refused(build):
    with pytest.raises(RlstatsError):
        build()


@pytest.mark.parametrize(("demean", "destd", "clip"), [(True, True, 10), (False, True, 3), (True, False, 0)])
def test_a_filter_updates_and_then_normalizes(demean, destd, clip):
    data, observe = DATA[:30, :2], ObservationFilter(2, demean, destd, clip)
    observe(data[0])
    for end in range(2, len(data)):
        expected = (data[end - 1] - demean * data[:end].mean(0)) / (
            data[:end].std(0, ddof=1) + 1e-8 if destd else 1
        )
        np.testing.assert_allclose(observe(data[end - 1]), expected.clip(-(clip or 99), clip or 99), 1e-8)
        observe(data[0] + 100, update=False)


def test_workers_and_a_learner_count_each_row_once():
    learner, relay = ObservationFilter(3), ObservationFilter(3)
    workers = [learner.copy(), pickle.loads(pickle.dumps(learner))]
    for shares in DATA.reshape(4, 3, 20, 3):
        learner(shares[2])
        for worker, share in zip(workers, shares, strict=False):
            worker(share)
            relay.apply_changes(worker, with_buffer=True)
        learner.apply_changes(relay)
        for worker in workers:
            worker.sync(learner)
    for observe in (learner, *workers):
        assert_describes(observe.stats, DATA)
    assert [each.buffer.count for each in (learner, relay, *workers)] == [80, 0, 0, 0]
    learner.clear_buffer()
    assert (learner.buffer.count, learner.stats.count) == (0, 240)


def test_filters_by_name():
    for name in ("MeanStdFilter", "ConcurrentMeanStdFilter"):
        observe = ObservationFilter.from_name(name, ())
        observe([-1.0, 0.0, 1.0])
        assert observe(500.0, update=False) == pytest.approx(500)
    idle = pickle.loads(pickle.dumps(ObservationFilter.from_name("NoFilter", 3)))
    idle.apply_changes(idle.copy()), idle.sync(idle.copy())
    assert idle(DATA) is DATA and idle.stats.count == 0
