"""The added field `returns_to_go`: each step's discounted sum of the rewards to the end of its episode."""

from __future__ import annotations

import functools
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rlstats.aliases import Flags, Json
from rlstats.copying.changes import Change
from rlstats.datasets.dataset import Dataset, Field
from rlstats.datasets.provenance import Record
from rlstats.datasets.views import Cropped, is_view
from rlstats.errors import RlstatsError, log, some
from rlstats.kernels.derived import returns_to_go
from rlstats.storage.base import Array, Store
from rlstats.storage.writer import NewArray
from rlstats.tuning import TUNING

NAME = "returns_to_go"
# What storing a return as float32 may have changed, as a share of it and near zero.
_ROUNDING, _LEAST_ERROR = 1e-6, 1e-30
Rewards = Callable[[str, Array, int, int], NDArray[Any]]


class ReturnsToGo:
    """Computes any rows of the returns, with the bits of one backward pass. Threads may share it."""

    def __init__(self, dataset: Dataset, gamma: float, remakes: bool = False, verifies: bool = False) -> None:
        """With `remakes` it may replace returns that an earlier `apply` added.

        With `verifies` it first compares those with the stored rewards, which shows that episodes end where
        they did then.
        """
        dataset.require_episodes("returns")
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
        if any(is_view(array) and not isinstance(array.address, Cropped) for array in self.rewards.arrays):
            raise RlstatsError(
                f"{dataset.name}: --returns-to-go cannot add a field to the {dataset.layout.name} "
                f"layout. Ask rlstats.Loader for the key {NAME}."
            )
        self.name = self._renamed(self.rewards.name)
        self._earlier, self._verifies = dataset.fields.get(self.name), verifies
        if self._earlier and not (
            remakes and _stored_rows(dataset, self._earlier) == _stored_rows(dataset, self.rewards)
        ):
            raise RlstatsError(f"{dataset.name} has {self.name} already. Apply to the original instead.")
        if unfinished := int((~dataset.episodes.finished).sum()):
            log.warning(
                "%s: in %s unfinished episode(s) the sum stops at the last stored row", NAME, unfinished
            )
        self._arrays = {
            (source, self._renamed(array.path)): (number, array)
            for number, (source, array) in enumerate(dataset.stored_arrays(self.rewards))
        }
        self._known: dict[tuple[int, int], float] = {}
        """Returns by part and row, at every so many rows of long episodes."""
        self._lock = threading.Lock()

    def _renamed(self, path: str) -> str:
        before, _, after = path.rpartition(self.rewards.name.rpartition("/")[2])
        return before + NAME + after

    def to_json(self) -> Json:
        return {"kind": NAME, "from": self.rewards.name, "gamma": self.gamma}

    def arrays(self, dtype_of: Callable[[np.dtype[Any]], np.dtype[Any]]) -> Iterator[tuple[int, NewArray]]:
        """Yield the source and plan of each array. `dtype_of` gives the dtype of the rewards in the copy."""
        models = (array for _, array in self.dataset.stored_arrays(self._earlier or self.rewards))
        for ((source, path), (_, array)), like in zip(self._arrays.items(), models, strict=True):
            dtype = np.promote_types(dtype_of(array.spec.dtype), np.float32)
            yield source, NewArray(path, like, dtype, NAME, self.name)

    def values(self, source: int, new: NewArray, rows: slice, read: Rewards) -> NDArray[Any]:
        """Return some rows of a new array. `read` gives the rewards as the copy will hold them."""
        (number, stored), table, field = self._arrays[source, new.path], self.dataset.episodes, self.rewards
        part = int(field.parts[number])
        first, last = table.part.searchsorted([part, part + 1]).tolist()
        starts = table.start[first:last] + field.blank_rows * np.arange(last - first)
        total, store = new.like.spec.shape[0], self.dataset.store(source)

        def of_steps(start: int, stop: int, values: Callable[..., NDArray[Any]]) -> NDArray[np.float64]:
            """Return the reward of the step on each of these rows, which is 0 where there is no step."""
            own = slice(start + field.offset, min(stop + field.offset, total))
            rewards = np.zeros(stop - start)
            if own.start < own.stop:
                is_no_step = self.dataset.is_no_data(field, number, (own,))
                rewards[: own.stop - own.start] = np.where(is_no_step, 0, values(own.start, own.stop).ravel())
            return rewards

        def lasts(start: int, stop: int) -> Flags:
            """Return which of these rows end an episode."""
            flags = np.zeros(stop - start, bool)
            low, high = starts.searchsorted([start, stop], "right").tolist()
            flags[starts[low:high] - 1 - start] = True
            return flags

        if self._verifies:
            old = of_steps(rows.start, rows.stop, functools.partial(store.read, stored))
            self._verify(store, new.like, old, rows, lasts(rows.start, rows.stop))

        def sums(start: int, stop: int, carry: float) -> NDArray[np.float64]:
            """Return the returns of these rows, given that of the row after them."""
            rewards = of_steps(start, stop, functools.partial(read, field.name, stored))
            if not np.isfinite(rewards).all():
                row = start + field.offset + int(np.isfinite(rewards).argmin())
                raise store.fault(
                    stored, f"row {row} is NaN or infinite, so its episode has no return. Repair the data."
                )
            returns_to_go(rewards, lasts(start, stop), self.gamma, carry)
            return rewards

        following = int(starts.searchsorted(rows.stop))
        end = min(int(starts[following]), total) if following < len(starts) else total
        stride = TUNING.returns_stride
        stop, carry = min(-(-rows.stop // stride) * stride, end), 0.0
        if stop < end:  # Work back from the end of the episode, or from the nearest return that is known.
            with self._lock:
                nearest = next((at for at in range(stop, end, stride) if (part, at) in self._known), end)
                carry = self._known[part, nearest] if nearest < end else 0.0
                for at in reversed(range(stop, nearest, stride)):
                    carry = self._known[part, at] = float(sums(at, min(at + stride, end), carry)[0])
        result = sums(rows.start, stop, carry)[: rows.stop - rows.start]
        with np.errstate(over="ignore"):
            out = result.astype(new.dtype)
        if not np.isfinite(out).all():
            raise store.fault(new.like, f"its returns overflow {new.dtype}. Scale the rewards.")
        return out.reshape(-1, *new.like.spec.shape[1:])

    def _verify(self, store: Store, returns: Array, rewards: NDArray[Any], rows: slice, lasts: Flags) -> None:
        """Require that each stored return is its stored reward plus the discounted next return."""
        stored = store.read(returns, rows.start, min(rows.stop + 1, returns.spec.shape[0])).ravel()
        wide = np.append(stored.astype(np.float64), 0.0)
        own, following = wide[: len(lasts)], np.where(lasts, 0.0, wide[1 : len(lasts) + 1])
        error = own - self.gamma * following - rewards
        if (wrong := abs(error) > _ROUNDING * (abs(own) + abs(following)) + _LEAST_ERROR).any():
            raise store.fault(
                returns,
                f"it has to follow the changed rewards, but row {rows.start + int(wrong.argmax())} does not "
                "match the episodes and rewards as they are read now. Pass the --episode-ends that it was "
                f"made with, or --returns-to-go {self.gamma:g} to make it anew.",
            )


def _stored_rows(dataset: Dataset, field: Field) -> list[int]:
    return [array.spec.shape[0] for _, array in dataset.stored_arrays(field)]


def plan_returns(
    dataset: Dataset, records: Sequence[Record], changes: Sequence[Change], gamma: float | None
) -> ReturnsToGo | None:
    """Return the returns to write: those asked for, or earlier ones that the changes would leave false.

    Returns that have a normalization of their own stay as they are until that is undone.
    """
    earlier = [
        (name, how) for record in records for name, how in record.added.items() if name in dataset.fields
    ]
    if not earlier:
        return None if gamma is None else ReturnsToGo(dataset, float(gamma))
    name, how = earlier[0]
    changed = {change.field.name: change for change in changes}
    was_normalized = any(name in record.fields for record in records)
    is_plain = changed[name].inverse if name in changed else not was_normalized
    if gamma is not None:
        return ReturnsToGo(dataset, float(gamma), remakes=is_plain)
    if not is_plain or changed.keys().isdisjoint([name, how.get("from")]):
        return None
    if earlier != [(name, how)] * len(records) or not isinstance(how.get("gamma"), int | float):
        raise RlstatsError(
            f"{dataset.name}: {name} has to follow the changed rewards, but the files do not record one "
            "discount for it. Pass --returns-to-go GAMMA, or apply to each file on its own."
        )
    return ReturnsToGo(dataset, float(how["gamma"]), remakes=True, verifies=not was_normalized)
