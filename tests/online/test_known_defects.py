"""Inputs on which the usual running normalizers go wrong. Those that need ranks are in test_sync.py."""

import threading

import numpy as np
import pytest
from pytest import approx

from rlstats import RlstatsError
from rlstats.online.ewma import EwmaStats
from rlstats.online.filters import ObservationFilter
from rlstats.online.running import RunningStats


def fed(tracker, *batches):
    for batch in batches:
        tracker.update(batch)
    return tracker


def test_unequal_shards_weigh_by_their_rows():
    total = fed(RunningStats(), [0, 0, 0]).merge(fed(RunningStats(), [4]))
    assert (total.mean, total.var, total.count) == (1, 3, 4)


def test_a_copy_keeps_its_count():
    assert fed(fed(RunningStats(), np.full(100, 10)).copy(), [0]).mean == approx(1000 / 101)


def test_a_long_float32_batch_is_summed_in_float64():
    running = fed(RunningStats(2), np.full((10**6, 2), 100.1, np.float32))
    assert (running.mean == np.float32(100.1)).all() and not running.var.any()


@pytest.mark.parametrize("tracker", [RunningStats, EwmaStats])
@pytest.mark.parametrize("empty", [[], np.empty((0, 1)), np.empty((4, 0, 1))])
def test_an_empty_batch_changes_nothing(tracker, empty):
    after, before = fed(tracker(1), [[1], [2], [3]], empty), fed(tracker(1), [[1], [2], [3]])
    np.testing.assert_equal(after.state_dict(), before.state_dict())
    assert after.mean == 2


def test_there_is_no_prior_and_no_phantom_row():
    assert fed(RunningStats(), [1000, 1000]).var == 0
    ten = fed(RunningStats(preset="her", prior_count=0), [10, 10])
    assert (ten.mean, ten.normalize(10.01)) == (10, approx(1))


@pytest.mark.parametrize("tracker", [RunningStats, EwmaStats])
def test_float32_far_from_zero_does_not_cancel(tracker):
    assert fed(tracker(), np.float32([10000, 10001, 10002])).var == approx(2 / 3, rel=1e-14)


def test_moving_statistics_do_not_drift_over_a_million_rows():
    # With per_element, a batch of n rows fades the past as n updates would.
    pairs = np.tile(np.float32([99, 101]), 50)
    moving = fed(EwmaStats(per_element=True), *[pairs] * 10_000)
    assert (moving.mean, moving.var) == approx((100, 1), rel=1e-11)
    assert moving.total_weight == approx(1 - 0.99999**1e6, rel=1e-11)


def test_debiasing_holds_for_a_beta_close_to_one():
    moving = fed(EwmaStats(beta=0.999999), [5, 5])
    assert (moving.mean, moving.var, moving.normalize(6.0)) == (5, 0, approx(10))


def test_what_batching_means_for_moving_statistics():
    assert fed(EwmaStats(), [0, 0, 0], [4]).mean == approx(2, rel=1e-4)
    assert fed(EwmaStats(per_element=True), [0, 0, 0], [4]).mean == approx(1, rel=1e-4)
    assert fed(EwmaStats(per_element=True), [0, 0], [0, 4]).mean == approx(1, rel=1e-4)
    assert fed(EwmaStats(beta=0.5, per_element=True), [0, 0, 0, 4]).mean == 1
    assert fed(EwmaStats(beta=0.5, per_element=True), 0, 0, 0, 4).mean == approx(32 / 15)


def test_the_floor_is_not_in_the_statistics_and_can_be_lifted():
    moving = fed(EwmaStats(floor=0), [-0.01, 0.01])
    assert (moving.std, moving.normalize(0.01)) == approx((0.01, 1))


def test_squares_do_not_wrap_or_overflow():
    assert fed(RunningStats(), np.tile(np.uint8([0, 200]), 500)).std == 100
    assert fed(RunningStats(), np.float16([300, 300])).std == 0


def test_the_count_passes_float32s_limit():
    running = fed(RunningStats(), 1.0)
    for _ in range(24):
        running.merge(running)
    assert fed(running, 1.0).count == 16777217


@pytest.mark.parametrize(
    ("guarded", "method"),
    [
        (RunningStats(), "update"),
        (RunningStats(), "accumulate"),
        (EwmaStats(), "update"),
        (ObservationFilter.from_name("ConcurrentMeanStdFilter", ()), "__call__"),
    ],
)
def test_a_held_lock_blocks(guarded, method):
    getattr(guarded, method)(1.0)
    thread = threading.Thread(target=getattr(guarded, method), args=(1.0,))
    with guarded.lock:
        thread.start()
        thread.join(0.05)
        assert thread.is_alive()
    thread.join()


@pytest.mark.parametrize("call", [RunningStats(2).update, EwmaStats(2).update, ObservationFilter(2)])
def test_a_wrong_width_is_an_error(call):
    with pytest.raises(RlstatsError, match=r"shape \(2, 3\)"):
        call(np.zeros((2, 3)))


def test_one_sample_has_no_variance():
    observe = ObservationFilter(())
    assert (observe(5.0), observe.stats.var) == (0, 0)


def test_a_scalar_filter_copies_merges_once_and_goes_on():
    learner, worker = ObservationFilter(()), ObservationFilter(())
    learner([1, 2]), worker(10)
    learner.apply_changes(worker), learner.apply_changes(worker)
    assert (learner.stats.count, learner.stats.mean) == (3, approx(13 / 3))
    twin = learner.copy()
    twin(1)
    assert (twin.stats.mean, learner.stats.count) == (3.5, 3)


def test_a_filter_does_not_blow_up_a_column_that_was_constant():
    bounded, literal = ObservationFilter((), clip=None), ObservationFilter((), clip=None, constant="formula")
    bounded([5, 5]), literal([5, 5])
    assert (bounded(5.001, update=False), literal(5.001, update=False)) == approx((0.001, 100000))


def test_online_output_differs_from_two_passes():
    observe = ObservationFilter(())
    assert [observe(x) for x in (1.0, 2.0, 3.0)] == approx([0, 0.5**0.5, 1])
    assert observe([1.0, 2.0, 3.0], update=False) == approx([-1, 0, 1])
