"""One of two processes, started by test_torch_normalizers.py."""

import sys

import torch
import torch.distributed as dist

from rlstats.torch import EwmaNormalizer, RunningNormalizer

if sys.argv[1] == "mpi":
    from mpi4py import MPI

    group, rank = MPI.COMM_WORLD, MPI.COMM_WORLD.Get_rank()
else:
    group, rank = None, int(sys.argv[3])
    dist.init_process_group("gloo", init_method=f"file://{sys.argv[2]}", rank=rank, world_size=2)

data = torch.randn(40, 2, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
running, moving, pooled = RunningNormalizer(2), EwmaNormalizer(2, 0.9), EwmaNormalizer(2, 0.9)
model = torch.nn.Sequential(running, torch.nn.Linear(2, 1).double())
if group is None:
    # It overwrites the other rank's buffers before every forward pass.
    model = torch.nn.parallel.DistributedDataParallel(model)

for step, (batch, cut) in enumerate(zip(data.split(10), (3, 0, 9, 10), strict=True)):
    own = batch[cut:] if rank else batch[:cut]
    model(own).sum().backward()
    moving(own), pooled(batch), moving.sync(group)
    if step % 2:
        running.sync(group), running.sync(group)

assert running.count == 40
torch.testing.assert_close([running.mean, running.var], [data.mean(0), data.var(0, correction=0)])
torch.testing.assert_close([moving.mean, moving.var], [pooled.mean, pooled.var])
if group is None:
    dist.destroy_process_group()
print("agreed")
