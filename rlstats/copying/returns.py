"""The added field `returns_to_go`: each step's discounted sum of the rewards to the end of its episode."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rlstats.aliases import Json
from rlstats.datasets.dataset import Dataset
from rlstats.datasets.views import is_view
from rlstats.errors import RlstatsError, log, some
from rlstats.kernels.normalize import returns_to_go
from rlstats.storage.base import Array
from rlstats.storage.writing.base import NewArray

NAME = "returns_to_go"
# Within a long episode the sum is remembered at every so many rows, so that no block reads far ahead twice.
_STRIDE = 1 << 17
Rewards = Callable[[str, Array, int, int], NDArray[Any]]


class ReturnsToGo:
    """Every block gets the bits that one backward pass over its episode gives. Safe under threads."""

    def __init__(self, dataset: Dataset, gamma: float) -> None:
        if not dataset.has_episodes:
            raise RlstatsError(f"{dataset.name} has no episodes for returns to end in. Pass --episode-ends.")
        found = [
            f for f in dataset.with_role("reward") if f.kind == "numeric" and math.prod(f.row_shape) == 1
        ]
        if len(found) != 1:
            has = f"are several: {some(field.name for field in found)}" if found else "is none"
            raise RlstatsError(
                f"{dataset.name}: --returns-to-go needs one reward field of one number a step, and there "
                f"{has}. Leave the option out."
            )
        self.dataset, self.rewards, self.gamma = dataset, found[0], gamma
        if self.rewards.problem:
            raise RlstatsError(self.rewards.problem)
        if is_view(self.rewards.arrays[0]):
            raise RlstatsError(
                f"{dataset.name}: --returns-to-go cannot add a field to the {dataset.layout.name} "
                f"layout. Ask rlstats.Loader for the key {NAME}."
            )
        self._last_name = self.rewards.name.rpartition("/")[2]
        self.name = self._renamed(self.rewards.name)
        if self.name in dataset.fields:
            raise RlstatsError(f"{dataset.name} has {self.name} already. Apply to the original instead.")
        if unfinished := int((~dataset.episodes.finished).sum()):
            log.warning(
                "%s: in %s unfinished episode(s) the sum stops at the last stored row", NAME, unfinished
            )
        sources = dataset.part_sources[self.rewards.parts].tolist()
        keys = zip(sources, (array.path for array in self.rewards.arrays), strict=True)
        self._parts = dict(zip(keys, self.rewards.parts.tolist(), strict=True))
        self._known: dict[tuple[int, int], float] = {}
        self._lock = threading.Lock()

    def _renamed(self, path: str) -> str:
        before, _, after = path.rpartition(self._last_name)
        return before + NAME + after

    def to_json(self) -> Json:
        return {"kind": NAME, "from": self.rewards.name, "gamma": self.gamma}

    def arrays(self, dtype_of: Callable[[np.dtype[Any]], np.dtype[Any]]) -> Iterator[tuple[int, NewArray]]:
        """With the source of each. `dtype_of` gives the dtype of the copy's rewards from the stored one."""
        for (source, path), array in zip(self._parts, self.rewards.arrays, strict=True):
            dtype = np.promote_types(dtype_of(array.spec.dtype), np.float32)
            yield source, NewArray(self._renamed(path), array, dtype, NAME, self.name)

    def values(self, source: int, new: NewArray, rows: slice, read: Rewards) -> NDArray[Any]:
        part, table = self._parts[source, new.like.path], self.dataset.episodes
        first, last = table.part.searchsorted([part, part + 1]).tolist()
        starts, total = table.start[first:last], new.like.spec.shape[0]

        def sums(start: int, stop: int, carry: float) -> NDArray[np.float64]:
            rewards = read(self.rewards.name, new.like, start, stop).astype(np.float64).reshape(-1)
            if not np.isfinite(rewards).all():
                row = start + int(np.isfinite(rewards).argmin())
                raise self.dataset.store(source).fault(
                    new.like, f"row {row} is NaN or infinite, so its episode has no return. Repair the data."
                )
            lasts = np.zeros(stop - start, bool)
            low, high = starts.searchsorted([start, stop], "right").tolist()
            lasts[starts[low:high] - 1 - start] = True
            returns_to_go(rewards, lasts, self.gamma, carry)
            return rewards

        following = int(starts.searchsorted(rows.stop))
        end = min(int(starts[following]), total) if following < len(starts) else total
        stop, carry = min(-(-rows.stop // _STRIDE) * _STRIDE, end), 0.0
        if stop < end:
            with self._lock:
                marks = range(stop, end, _STRIDE)
                nearest = next((mark for mark in marks if (part, mark) in self._known), end)
                for mark in reversed(range(stop, nearest, _STRIDE)):
                    after = self._known[part, mark + _STRIDE] if mark + _STRIDE < end else 0.0
                    self._known[part, mark] = float(sums(mark, min(mark + _STRIDE, end), after)[0])
                carry = self._known[part, stop]
        result = sums(rows.start, stop, carry)[: rows.stop - rows.start]
        with np.errstate(over="ignore"):
            out = result.astype(new.dtype)
        if not np.isfinite(out).all():
            raise self.dataset.store(source).fault(
                new.like, f"its returns overflow {new.dtype}. Scale the rewards."
            )
        return out.reshape(-1, *new.like.spec.shape[1:])
