"""How an epoch is cut into ranks and batches."""

from __future__ import annotations

from dataclasses import dataclass

from rlstats.errors import UsageError
from rlstats.sampling.tree import check_count


@dataclass
class EpochOrder:
    """Rank r gets the places r, r + `ranks`, ... of the epoch's order."""

    batch_size: int
    shuffle: bool
    drop_last: bool
    rank: int
    ranks: int

    def __post_init__(self) -> None:
        self.batch_size, self.ranks = (
            check_count("batch_size", self.batch_size),
            check_count("world_size", self.ranks),
        )
        self.rank, self.shuffle, self.drop_last = (
            check_count("rank", self.rank, 0),
            bool(self.shuffle),
            bool(self.drop_last),
        )
        if self.rank >= self.ranks:
            raise UsageError(
                f"rank counts from 0, so it must be below world_size={self.ranks}, not {self.rank}."
            )

    def batches(self, count: int) -> int:
        """The same on every rank, or the others would wait for ever, as long as it has a row for each."""
        if self.drop_last:
            return count // self.ranks // self.batch_size
        return min(-(-count // (self.ranks * self.batch_size)), self._own(count))

    def places(self, count: int, number: int) -> range:
        """Counted among this rank's own. One that is a row short keeps one back for its last batch."""
        start, own = number * self.batch_size, self._own(count)
        if start + self.batch_size < own or self.drop_last:
            return range(start, start + self.batch_size)
        return range(min(start, own - 1), own - (number + 1 < self.batches(count)))

    def _own(self, count: int) -> int:
        return len(range(self.rank, count, self.ranks))
