"""How an epoch is cut into ranks and batches."""

from __future__ import annotations

import os
import sys
from dataclasses import dataclass

from rlstats.errors import UsageError
from rlstats.parallel.launch import detect
from rlstats.sampling.tree import check_count


def group_place() -> tuple[int, int] | None:
    """Return this process's rank and the number of ranks in torch.distributed, once it has joined a group."""
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    return None


def own_place() -> tuple[int, int]:
    """Return the rank and the number of ranks from torch.distributed, or from torchrun, mpirun or srun."""
    if place := group_place():
        return place
    rank, ranks = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    if rank.isdecimal() and ranks.isdecimal():
        return int(rank), max(int(ranks), 1)
    launch = detect()
    return (launch.rank, launch.size) if launch and launch.size else (0, 1)


@dataclass
class EpochOrder:
    """Rank r gets the places r, r + `ranks`, ... of the epoch's order."""

    batch_size: int
    shuffle: bool
    drop_last: bool
    rank: int
    ranks: int
    is_automatic: bool = False
    """Whether the rank and the number of ranks are those of whichever process uses the order."""

    @classmethod
    def of(
        cls, batch_size: int, shuffle: bool, drop_last: bool, rank: int | None, ranks: int | None
    ) -> EpochOrder:
        """Check the options. A rank or a number of ranks that is None comes from `own_place`."""
        is_automatic, own = rank is None and ranks is None, (0, 1) if ranks == 1 else own_place()
        rank = check_count("rank", own[0] if rank is None else rank, 0)
        ranks = check_count("world_size", own[1] if ranks is None else ranks)
        if rank >= ranks:
            raise UsageError(f"rank counts from 0, so it must be below world_size={ranks}, not {rank}.")
        size = check_count("batch_size", batch_size)
        return cls(size, bool(shuffle), bool(drop_last), rank, ranks, is_automatic)

    def batches(self, count: int) -> int:
        """Return the batches in an epoch of `count` rows. Every rank has as many, or some would wait."""
        if self.drop_last:
            return count // self.ranks // self.batch_size
        return -(-count // (self.ranks * self.batch_size))

    def places(self, count: int, number: int) -> range:
        """Return the places of a batch, counted among those of this rank.

        A rank that would have no row for its last batch keeps one back. If batches are of one row, it
        repeats one.
        """
        start, own = number * self.batch_size, max(len(range(self.rank, count, self.ranks)), 1)
        if start + self.batch_size < own or self.drop_last:
            return range(start, start + self.batch_size)
        keeps_one = self.batch_size > 1 and number + 1 < self.batches(count)
        return range(min(start, own - 1), own - keeps_one)
