"""One of the two processes that test_loader_in_torch.py starts with torchrun."""

import os
import sys

import torch.distributed as dist
from torch.utils.data import DataLoader

import rlstats
from rlstats.torch import PrioritizedBatchSampler

data, index = sys.argv[1], rlstats.PriorityIndex.open(sys.argv[2])
launched = rlstats.Loader(data, 1)
# As under torch.multiprocessing.spawn, nothing tells these their rank until the group is made.
rank, ranks = int(os.environ.pop("RANK")), int(os.environ.pop("WORLD_SIZE"))
early, sampler = rlstats.Loader(data, 8), PrioritizedBatchSampler(index, 8)
mixture = rlstats.mix([rlstats.Loader(data)], batch_size=8)
dist.init_process_group("gloo", rank=rank, world_size=ranks)


def of_all_ranks(batches):
    """A rank with fewer batches than the other would leave it waiting."""
    steps = []
    for batch in batches:
        steps.append([None] * ranks)
        dist.all_gather_object(steps[-1], batch if isinstance(batch, list) else batch["rows"].tolist())
    return steps


def rows_in(steps):
    return sorted(row for step in steps for rows in step for row in rows)


steps = of_all_ranks(launched)
assert len(steps) == 36 and set(rows_in(steps)) == set(range(71))
assert rows_in(of_all_ranks(DataLoader(early, batch_size=None, num_workers=2))) == list(range(71))
for source in (mixture, sampler, rlstats.Loader(index, 8)):
    steps = of_all_ranks(source)
    assert len(steps) == 5 and all(first != second for first, second in steps)
dist.destroy_process_group()
print("agreed")
