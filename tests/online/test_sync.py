"""Syncing under the real mpiexec, and its arithmetic on threads that stand for ranks."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from rlstats import EwmaStats, RlstatsError, RunningStats
from support import BIN, PATIENCE, run

DATA = np.random.default_rng(0).normal(5, 2, (60, 2))


def test_ranks_count_every_row_once():
    result = run([BIN / "mpiexec", "-n", 3, sys.executable, Path(__file__).with_name("sync_ranks.py")])
    assert result.stdout.strip() == "agreed on 3 ranks"


def sync(trackers):
    messages, barrier = [None] * len(trackers), threading.Barrier(len(trackers), timeout=PATIENCE)

    def as_rank(rank):
        def gather(message):
            messages[rank] = message
            barrier.wait()
            everyone = list(messages)
            barrier.wait()
            return np.stack(everyone)

        trackers[rank]._sync(gather)

    with ThreadPoolExecutor(len(trackers)) as pool:
        list(pool.map(as_rank, range(len(trackers))))


@pytest.mark.parametrize("cuts", [[], [3], [3, 3]])
@pytest.mark.parametrize(
    "make", [lambda: RunningStats(2), lambda: EwmaStats(2, 0.9), lambda: EwmaStats(2, 0.9, per_element=True)]
)
def test_ranks_that_sync_have_what_one_would_of_their_joined_batches(make, cuts):
    alone, ranks = make(), [make() for _ in range(len(cuts) + 1)]
    for batch in np.split(DATA, 3):
        alone.update(batch)
        for tracker, share in zip(ranks, np.split(batch, cuts), strict=True):
            tracker.update(share)
        sync(ranks)
        for tracker in ranks:
            np.testing.assert_allclose([tracker.mean, tracker.var], [alone.mean, alone.var], rtol=1e-10)


def test_moving_statistics_of_one_number_sync_too():
    ranks = [EwmaStats((), 0.5), EwmaStats((), 0.5)]
    ranks[0].update([1, 1, 1]), ranks[1].update(5), sync(ranks)
    assert (ranks[0].mean, ranks[1].var, ranks[1].total_weight) == pytest.approx((2, 3, 0.5))


def test_ranks_that_differ_in_shape_setting_or_start_are_refused():
    for ranks in ([RunningStats((2, 3)), RunningStats((3, 2))], [EwmaStats(2, 0.5), EwmaStats(2, 0.9)]):
        with pytest.raises(RlstatsError, match="different shape or setting"):
            sync(ranks)
    for number, tracker in enumerate(ranks := [RunningStats(), RunningStats()]):
        tracker.update(number), sync([tracker])
    with pytest.raises(RlstatsError, match="started from different statistics"):
        sync(ranks)
