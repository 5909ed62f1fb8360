"""Run under mpiexec by test_sync.py, with any number of ranks above 1."""

import traceback
from unittest import TestCase

import numpy as np
from mpi4py import MPI

from rlstats import FieldStats, RlstatsError, Stats
from rlstats.online.ewma import EwmaStats
from rlstats.online.running import RunningStats

comm = MPI.COMM_WORLD
rank, ranks = comm.Get_rank(), comm.Get_size()
DATA = np.random.default_rng(0).normal(1e6, 1, (90, 2))


def share(data):
    """Unequal, and empty on the last of three ranks."""
    return [data[:3], data[3:], data[:0]][min(rank, 2)]


def check(running, data):
    assert running.count == len(data)
    np.testing.assert_allclose([running.mean, running.var], [data.mean(0), data.var(0)], rtol=1e-9)
    assert len(set(comm.allgather(running.mean.tobytes() + running.var.tobytes()))) == 1


def unequal_shards_and_one_prior():
    running = RunningStats(preset="her")
    running.accumulate(share(np.array([0, 0, 0, 4])))
    running.sync(comm)
    assert (running.mean, running.var, running.count) == (1, 3, 4)
    np.testing.assert_allclose(running.denormalize(0.0), 0.8, rtol=1e-6)


def repeated_syncs_after_a_fit():
    known = {"count": np.full(2, 30), "mean": DATA[:30].mean(0), "var": DATA[:30].var(0)}
    running = RunningStats.from_stats(Stats({"x": FieldStats("x", (2,), known)}), "x")
    for end in (50, 70, 90):
        running.update(share(DATA[end - 20 : end]))
        running.sync(comm), running.sync(comm)
        check(running, DATA[:end])


def checkpoints():
    own = RunningStats(2)
    own.update(share(DATA))
    each_their_own, all_the_first = own.copy(), RunningStats(2)
    all_the_first.load_state_dict(comm.bcast(own.state_dict()))
    each_their_own.sync(comm), all_the_first.sync(comm)
    check(each_their_own, DATA), check(all_the_first, DATA[:3])


def moving_statistics():
    for per_element in (False, True):
        pooled, moving = (EwmaStats(2, 0.9, per_element=per_element) for _ in range(2))
        for step, batch in enumerate(np.split(DATA, 9)):
            pooled.update(batch), moving.update(share(batch))
            if per_element or step % 3 == 2:
                moving.sync(comm), moving.sync(comm)
        np.testing.assert_allclose([moving.mean, moving.var], [pooled.mean, pooled.var], rtol=1e-9)
        np.testing.assert_allclose(moving.total_weight, pooled.total_weight)


def disagreements_fail_on_every_rank():
    for tracker in (
        RunningStats(rank + 1),
        RunningStats((2, 3) if rank else (3, 2)),
        EwmaStats(2, rank / 10),
    ):
        with TestCase().assertRaisesRegex(RlstatsError, "different shape or setting"):
            tracker.sync(comm)
    apart = RunningStats()
    apart.update(rank)
    apart.sync(MPI.COMM_SELF)
    with TestCase().assertRaisesRegex(RlstatsError, "started from different statistics"):
        apart.sync(comm)


try:
    unequal_shards_and_one_prior()
    repeated_syncs_after_a_fit()
    checkpoints()
    moving_statistics()
    disagreements_fail_on_every_rank()
except BaseException:
    traceback.print_exc()
    comm.Abort(1)
comm.Barrier()
if rank == 0:
    print(f"agreed on {ranks} ranks")
