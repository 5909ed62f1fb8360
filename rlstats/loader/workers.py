"""Living inside torch's DataLoader, without importing torch.

A DataLoader tells its dataset neither which pass a worker is in, nor how many batches the loop has taken.
Workers learn the first from a `Ledger`. The second is read from the DataLoader's own iterator.
"""

from __future__ import annotations

import inspect
import os
import sys
import tempfile
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any

Position = tuple[int, int]
"""An epoch, and a batch of it."""


def torch_data() -> Any:
    """`torch.utils.data`, if the program has imported it."""
    module = sys.modules.get("torch.utils.data")
    return module if hasattr(module, "IterableDataset") else None


def calling_iterator(depth: int = 32) -> dict[str, Any] | None:
    """The live attributes of the DataLoader iterator among the callers, which outlast a `break`.

    Holding these does not keep the iterator, and with it the workers, alive.
    """
    data, frame = torch_data(), inspect.currentframe()
    for _ in range(depth + 2 if data else 0):
        if frame is None:
            break
        if frame.f_globals is vars(data.dataloader) and "_num_yielded" in getattr(
            frame.f_locals.get("self"), "__dict__", ()
        ):
            attributes: dict[str, Any] = vars(frame.f_locals["self"])
            return attributes
        frame = frame.f_back
    return None


def batches_taken(iterator: Mapping[str, Any]) -> int:
    """In its latest pass."""
    return int(iterator["_num_yielded"])


class Ledger:
    """A file that holds where the first pass starts, and then a line for each pass that a worker began."""

    def __init__(self, start: Position) -> None:
        descriptor, name = tempfile.mkstemp(prefix="rlstats-", suffix=".passes")
        os.close(descriptor)
        self._path = Path(name)
        weakref.finalize(self, _remove, self._path, os.getpid())
        self.restart(start)

    def restart(self, start: Position) -> None:
        self._path.write_text("{} {}\n".format(*start))

    def passes(self) -> int:
        return sum(worker == 0 for _, worker in self._lines()[1:])

    def start_of(self, number: int) -> Position:
        epoch, batch = self._lines()[0]
        return (epoch + number, 0) if number else (epoch, batch)

    def join(self, workers: int, worker: int) -> Position:
        """Where the pass starts that this worker is beginning."""
        earlier = self._lines()[1:]
        with self._path.open("a") as file:
            file.write(f"{workers} {worker}\n")
        return self.start_of(sum(who == (worker if team == workers else 0) for team, who in earlier))

    def _lines(self) -> list[Position]:
        return [(int(a), int(b)) for a, b in map(str.split, self._path.read_text().split("\n")[:-1])]


def _remove(path: Path, owner: int) -> None:
    if os.getpid() == owner:
        path.unlink(missing_ok=True)
