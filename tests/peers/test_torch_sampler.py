import json
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import rlstats
from index.support import make_index
from rlstats.torch import PrioritizedBatchSampler
from support import PATIENCE

PRIORITIES = np.arange(200) % 10


@pytest.fixture
def path(tmp_path):
    return make_index(tmp_path, PRIORITIES, [120, 80])


def rows_of(batch):
    return batch["actions"][:, 0].long().tolist()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"num_workers": 2, "multiprocessing_context": "fork"},
        {"num_workers": 2, "multiprocessing_context": "spawn", "persistent_workers": True},
    ],
)
def test_workers_change_nothing(path, options):
    index = rlstats.PriorityIndex.open(path, beta=0.5, anneal=10)
    alone, sampler = (PrioritizedBatchSampler(index, 32, seed=1) for _ in range(2))
    expected = [*alone, *alone]
    loader = DataLoader(index.reader(), batch_sampler=sampler, **options)
    pairs = [pair for _ in range(2) for pair in sampler.with_draws(loader)]
    assert len(loader) == 7 and len({tuple(rows) for rows in expected}) == 14
    assert [rows_of(batch) for batch, _ in pairs] == [draws.rows.tolist() for _, draws in pairs] == expected
    for number, (_, draws) in enumerate(pairs):
        np.testing.assert_allclose(draws.weights, PRIORITIES[draws.rows] ** -min(1.0, 0.5 + number / 20))


def test_whole_batches_without_collation(path):
    index = rlstats.PriorityIndex.open(path)
    sampler = PrioritizedBatchSampler(index, 8, batches=2)
    pairs = list(sampler.with_draws(DataLoader(index.reader(), sampler=sampler, batch_size=None)))
    assert len(pairs) == 2 and all(rows_of(batch) == draws.rows.tolist() for batch, draws in pairs)


def test_updates_with_tensors_reach_later_batches_and_the_disk(path):
    index = rlstats.PriorityIndex.open(path, writable=True)
    sampler = PrioritizedBatchSampler(index, 16, batches=12)
    loader = DataLoader(index.reader(), batch_sampler=sampler, num_workers=2, multiprocessing_context="fork")
    errors = (torch.arange(200) == 7).to(torch.bfloat16).requires_grad_()
    seen = []
    for batch, _ in sampler.with_draws(loader):
        seen.append(set(rows_of(batch)))
        index.update(torch.arange(200), errors[:, None] * 3)
        index.save()
    assert len(seen[0]) > 1 and seen[5:] == [{7}] * 7
    assert rlstats.PriorityIndex.open(path).probabilities([7]) == [1]


def test_a_state_resumes_after_the_batches_used_and_not_those_fetched_ahead(path):
    index = rlstats.PriorityIndex.open(path)
    whole, sampler, resumed = (PrioritizedBatchSampler(index, 8, batches=9, seed=s) for s in (1, 1, 2))
    expected = [*whole, *whole, *whole]
    sampler.set_epoch(1)
    loader = DataLoader(index.reader(), batch_sampler=sampler, num_workers=2, multiprocessing_context="fork")
    for _ in zip(range(3), sampler.with_draws(loader), strict=False):
        state = json.loads(json.dumps(sampler.state_dict()))
    resumed.load_state_dict(state)
    resumed.set_epoch(1)
    assert [*resumed, *resumed] == expected[12:]
    with pytest.raises(rlstats.RlstatsError, match="batch_size"):
        PrioritizedBatchSampler(index, 4, batches=9).load_state_dict(state)


def test_a_loader_that_cannot_be_paired_is_refused(path):
    sampler = PrioritizedBatchSampler(rlstats.PriorityIndex.open(path), 8)
    for loader in (DataLoader(range(200)), DataLoader(range(200), batch_sampler=sampler, in_order=False)):
        with pytest.raises(rlstats.RlstatsError, match=r"batch_sampler=|in_order"):
            next(sampler.with_draws(loader))


RANK = """
import json, sys, torch.distributed, rlstats, rlstats.torch
meeting = f"file://{sys.argv[1]}.group"
torch.distributed.init_process_group("gloo", meeting, rank=int(sys.argv[2]), world_size=2)
print(json.dumps(list(rlstats.torch.PrioritizedBatchSampler(rlstats.PriorityIndex.open(sys.argv[1]), 25))))
torch.distributed.destroy_process_group()
"""


def test_each_rank_has_its_own_reproducible_stream(path, monkeypatch):
    commands = [[sys.executable, "-c", RANK, path, str(rank)] for rank in range(2)]
    loopback = os.environ | {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
    ranks = [subprocess.Popen(command, stdout=subprocess.PIPE, env=loopback) for command in commands]
    streams = [json.loads(rank.communicate(timeout=PATIENCE)[0].splitlines()[-1]) for rank in ranks]
    index = rlstats.PriorityIndex.open(path)
    assert streams == [list(PrioritizedBatchSampler(index, 25, batches=4, rank=rank)) for rank in range(2)]
    assert len({tuple(batch) for stream in streams for batch in stream}) == 8
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert list(PrioritizedBatchSampler(index, 25)) == streams[1]
