"""Prioritized experience replay in memory, for live training."""

from __future__ import annotations

import threading
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from rlstats.aliases import Floats, Ints
from rlstats.errors import RlstatsError
from rlstats.sampling import columns, sampler
from rlstats.sampling.sampler import Correction, Draws, DrawSequence, Seed, Weighting
from rlstats.sampling.tree import (
    Tree,
    as_priorities,
    as_rows,
    check_count,
    check_number,
    distinct,
    leaves_for,
)

_LABEL = "the replay buffer"


class PrioritizedReplayBuffer:
    """The last `capacity` items, drawn in proportion to priority ** `alpha`. Threads may share it.

    Rows are numbered in the order pushed and a number is never used again, so a late update cannot land on
    the item that has since taken the slot. `beta`, `anneal` and `correction` are as in `PriorityIndex.open`.

    >>> buffer = PrioritizedReplayBuffer(2, alpha=1, seed=0)
    >>> [buffer.push({"reward": r}, priority=r) for r in (5.0, 1.0, 3.0)]
    [0, 1, 2]
    >>> sorted(buffer.sample(4).data["reward"].tolist())
    [1.0, 3.0, 3.0, 3.0]
    """

    def __init__(
        self,
        capacity: int,
        *,
        alpha: float = sampler.ALPHA,
        epsilon: float = sampler.EPSILON,
        beta: float = sampler.BETA,
        anneal: int | None = None,
        correction: Correction = "global",
        seed: Seed = None,
    ) -> None:
        self._capacity = check_count("capacity", capacity)
        self._alpha, self._epsilon = check_number("alpha", alpha), check_number("epsilon", epsilon)
        self._stream = DrawSequence(Weighting.checked(beta, anneal, correction), sampler.generator_for(seed))
        self._lock = threading.RLock()
        self._pushed = 0
        self.clear()

    def __len__(self) -> int:
        return self._count

    def __repr__(self) -> str:
        return f"PrioritizedReplayBuffer({self._count:,} of {self._capacity:,} items)"

    @property
    def capacity(self) -> int:
        return self._capacity

    @property
    def beta(self) -> float:
        """The exponent that the next batch will be weighted with."""
        return self._stream.beta

    def push(self, item: Any, priority: float | None = None) -> int:
        """Store one item, over the oldest if the buffer is full, and return its row.

        The fields of a mapping are copied into arrays; any other object is kept as it is. The default
        priority is the largest seen so far, and 1 at first.
        """
        return int(self._append(columns.of_item(item), priority)[0])

    def extend(self, items: Mapping[str, Any] | Sequence[Any], priorities: ArrayLike | None = None) -> Ints:
        """`push` for a sequence of items, or for a mapping of arrays with one row an item."""
        return self._append(columns.of_batch(items), priorities)

    def sample(self, n: int, beta: float | None = None) -> Draws:
        """Draw `n` items. `.data` is a dict of stacked arrays if they are mappings, and otherwise a list."""
        with self._lock:
            if not self._count:
                raise RlstatsError(f"{_LABEL} is empty. Push some items first.")
            slots, weights, probabilities = self._stream.next(self._tree, n, beta)
            return Draws(self._row_in[slots], weights, probabilities, columns.gather(self._columns, slots))

    def update(self, rows: ArrayLike, priorities: ArrayLike) -> None:
        """Give rows the priority + epsilon. Of repeats the last counts; rows that are gone are skipped."""
        numbers = as_rows(rows)
        values = as_priorities(priorities, numbers)
        with self._lock:
            slots, held = self._slots(numbers)
            self._assign(slots[held], values[held] + self._epsilon)

    def delete(self, rows: ArrayLike) -> None:
        """Remove these rows and no others."""
        with self._lock:
            slots, held = self._slots(as_rows(rows))
            slots = distinct(slots[held])
            self._tree.assign(slots, np.zeros(len(slots)))
            self._row_in[slots] = -1
            self._count -= len(slots)

    def clear(self) -> None:
        """Remove every item, and start the largest priority and beta afresh."""
        with self._lock:
            self._tree = Tree.over(np.zeros(self._capacity), _LABEL)
            self._row_in = np.full(self._capacity, -1, np.int64)
            self._columns: columns.Columns = {}
            self._count, self._largest, self._stream.batches = 0, 1.0, 0

    def state_dict(self) -> dict[str, Any]:
        """A copy of the items, priorities, settings and random state."""
        with self._lock:
            slots = np.flatnonzero(self._row_in >= 0)
            return {
                "capacity": self._capacity,
                "alpha": self._alpha,
                "epsilon": self._epsilon,
                "pushed": self._pushed,
                "largest": self._largest,
                "rows": self._row_in[slots],
                "leaves": self._tree.leaves[slots],
                "data": {key: column[slots] for key, column in self._columns.items()},
                **self._stream.state(),
            }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Become the buffer that gave `state`, settings included, and go on with the same draws."""
        stream = DrawSequence.from_state(state)
        try:
            capacity, pushed = check_count("capacity", state["capacity"]), state["pushed"]
            alpha, epsilon, largest = (check_number(k, state[k]) for k in ("alpha", "epsilon", "largest"))
            rows = as_rows(state["rows"])
            slots, row_in = rows % capacity, np.full(capacity, -1, np.int64)
            row_in[slots] = rows
            oldest = max(0, check_count("pushed", pushed, 0) - capacity)
            if np.count_nonzero((row_in >= oldest) & (row_in < pushed)) != len(rows):
                raise ValueError("its rows are not among the last ones pushed")
            tree = Tree.over(np.zeros(capacity), _LABEL)
            tree.assign(slots, as_priorities(state["leaves"], rows))
            held = columns.with_room_for(state["data"], {}, capacity)
            if len(rows) and columns.length_of(state["data"]) != len(rows):
                raise ValueError("its data and rows differ in length")
            for key, column in held.items():
                column[slots] = state["data"][key]
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise sampler.bad_state(error) from None
        with self._lock:
            self._capacity, self._alpha, self._epsilon, self._largest = capacity, alpha, epsilon, largest
            self._tree, self._row_in, self._columns, self._stream = tree, row_in, held, stream
            self._pushed, self._count = int(pushed), len(rows)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (1,), self.state_dict()

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        self.load_state_dict(state)

    def _append(self, new: columns.Columns, priorities: ArrayLike | None) -> Ints:
        count = columns.length_of(new)
        with self._lock:
            rows = np.arange(self._pushed, self._pushed + count, dtype=np.int64)
            values = as_priorities(self._largest if priorities is None else priorities, rows)
            if not count:
                return rows
            held = columns.with_room_for(new, self._columns, self._capacity)
            self._assign(rows % self._capacity, values)
            kept = slice(-self._capacity, None)
            slots = rows[kept] % self._capacity
            for key, column in held.items():
                column[slots] = new[key][kept]
            self._count += int(np.count_nonzero(self._row_in[slots] < 0))
            self._row_in[slots] = rows[kept]
            self._columns, self._pushed = held, self._pushed + count
            return rows

    def _assign(self, slots: Ints, priorities: Floats) -> None:
        self._tree.assign(slots, leaves_for(priorities, self._alpha))
        self._largest = float(priorities.max(initial=self._largest))

    def _slots(self, rows: Ints) -> tuple[Ints, Any]:
        """Each row's slot, and whether the row is still in it."""
        unknown = rows.view(np.uint64) >= self._pushed
        if unknown.any():
            raise RlstatsError(
                f"{_LABEL} has never held a row {rows[unknown][0]}. Use the rows that push or sample gave."
            )
        slots = rows % self._capacity
        return slots, self._row_in[slots] == rows
