"""Prioritized experience replay in memory, for live training."""

from __future__ import annotations

import threading
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from rlstats.aliases import Floats, Ints
from rlstats.errors import RlstatsError, some
from rlstats.sampling import sampler
from rlstats.sampling.sampler import Correction, Draws, DrawSequence, Seed, Weighting
from rlstats.sampling.tree import Tree, as_priorities, as_rows, check_count, check_number, leaves_for
from rlstats.storage.decoders import first_rounded

_LABEL = "the replay buffer"
Columns = dict[str | None, NDArray[Any]]
"""One array for each field. Items that are not mappings are kept whole, as objects under the key None."""


class PrioritizedReplayBuffer:
    """The last `capacity` items, drawn in proportion to priority ** `alpha`. Threads may share it.

    Rows are numbered in the order pushed and a number is never used again, so a late update cannot land on
    the item that has since taken the slot. `beta`, `anneal` and `correction` are as in `PriorityIndex.open`.

    ```pycon
    >>> buffer = PrioritizedReplayBuffer(2, alpha=1, seed=0)
    >>> [buffer.push({"reward": r}, priority=r) for r in (5.0, 1.0, 3.0)]
    [0, 1, 2]
    >>> sorted(buffer.sample(4).data["reward"].tolist())
    [1.0, 3.0, 3.0, 3.0]

    ```
    """

    _columns: Columns
    _count: int
    _largest: float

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
        return int(self.extend([item], priority)[0])

    def extend(self, items: Mapping[str, Any] | Sequence[Any], priorities: ArrayLike | None = None) -> Ints:
        """Push a sequence of items, or a mapping of arrays with a row for each, and return their rows."""
        new = _as_columns(items)
        count = _length_of(new)
        with self._lock:
            rows = np.arange(self._pushed, self._pushed + count, dtype=np.int64)
            values = as_priorities(self._largest if priorities is None else priorities, rows)
            if not count:
                return rows
            held = _with_room_for(new, self._columns, self._capacity)
            self._assign(rows % self._capacity, values)
            kept = slice(-self._capacity, None)
            slots = rows[kept] % self._capacity
            for key, column in held.items():
                column[slots] = new[key][kept]
            self._count += int(np.count_nonzero(self._row_in[slots] < 0))
            self._row_in[slots] = rows[kept]
            self._columns, self._pushed = held, self._pushed + count
            return rows

    def sample(self, n: int, beta: float | None = None) -> Draws:
        """Draw `n` items. `.data` is a dict of stacked arrays if they are mappings, and otherwise a list."""
        with self._lock:
            if not self._count:
                raise RlstatsError(f"{_LABEL} is empty. Push some items first.")
            slots, weights, probabilities = self._stream.next(self._tree, n, beta)
            data = {key: column.take(slots, axis=0) for key, column in self._columns.items()}
            items = data[None].tolist() if None in data else data
            return Draws(self._row_in[slots], weights, probabilities, items)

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
            slots = np.unique(slots[held])
            self._tree.assign(slots, np.zeros(len(slots)))
            self._row_in[slots] = -1
            self._count -= len(slots)

    def clear(self) -> None:
        """Remove every item, and start the largest priority and beta afresh."""
        with self._lock:
            self._tree = Tree.over(np.zeros(self._capacity), _LABEL)
            self._row_in = np.full(self._capacity, -1, np.int64)
            self._columns, self._count, self._largest, self._stream.batches = {}, 0, 1.0, 0

    def state_dict(self) -> dict[str, Any]:
        """Return a copy of the items, priorities, settings and random state."""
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
            held = _with_room_for(state["data"], {}, capacity)
            if len(rows) and _length_of(state["data"]) != len(rows):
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

    def _assign(self, slots: Ints, priorities: Floats) -> None:
        self._tree.assign(slots, leaves_for(priorities, self._alpha))
        self._largest = float(priorities.max(initial=self._largest))

    def _slots(self, rows: Ints) -> tuple[Ints, Any]:
        """Return each row's slot, and whether the row is still in it."""
        unknown = rows.view(np.uint64) >= self._pushed
        if unknown.any():
            raise RlstatsError(
                f"{_LABEL} has never held a row {rows[unknown][0]}. Use the rows that push or sample gave."
            )
        slots = rows % self._capacity
        return slots, self._row_in[slots] == rows


def _as_columns(batch: Mapping[str, Any] | Sequence[Any]) -> Columns:
    if isinstance(batch, Mapping):
        return {key: _column(values, key) for key, values in batch.items()}
    if not any(isinstance(item, Mapping) for item in batch):
        return {None: _objects(batch)}
    if not all(isinstance(item, Mapping) and item.keys() == batch[0].keys() for item in batch):
        raise RlstatsError("the items of this batch have different fields. Give every item the same ones.")
    return {key: _column([item[key] for item in batch]) for key in batch[0]}


def _length_of(columns: Columns) -> int:
    lengths = {key: len(values) for key, values in columns.items()}
    if len(set(lengths.values())) != 1:
        raise RlstatsError(f"items need one or more fields, all with as many rows, but have {lengths}.")
    return next(iter(lengths.values()))


def _with_room_for(new: Columns, held: Columns, capacity: int) -> Columns:
    """Return the columns `held`, allocated or widened so that they can take `new` without loss."""
    if not held:
        return {key: np.zeros((capacity, *values.shape[1:]), values.dtype) for key, values in new.items()}
    if new.keys() != held.keys():
        raise RlstatsError(
            f"this item has {_fields(new)}, but the buffer's items have {_fields(held)}. Give every item "
            "the same fields."
        )
    for key, values in new.items():
        if values.shape[1:] != held[key].shape[1:]:
            raise RlstatsError(
                f"{key} has shape {values.shape[1:]} in this item, but {held[key].shape[1:]} in the buffer. "
                "Use push for one item and extend for a batch."
            )
    return {key: _widened(column, new[key]) for key, column in held.items()}


def _widened(column: NDArray[Any], values: NDArray[Any]) -> NDArray[Any]:
    """Return the column in a dtype that holds the values too, so that 0.5 after an integer 0 stays 0.5."""
    if values.dtype == column.dtype:
        return column
    dtype = np.result_type(column, values)
    with np.errstate(all="ignore"):
        fits = not dtype.hasobject and np.array_equal(values.astype(column.dtype), values, equal_nan=True)
    if fits and first_rounded(values, column.dtype) is None:
        return column
    is_lossy = any(first_rounded(own, dtype) is not None for own in (values, column))
    return column.astype(object if is_lossy else dtype, copy=False)


def _column(values: Any, batch_key: str | None = None) -> NDArray[Any]:
    try:
        array = np.asarray(values)
    except ValueError:  # Ragged.
        return _objects(values)
    if array.ndim == 0:
        raise RlstatsError(f"{batch_key} is a single value, not a batch. Use push for one item.")
    # NumPy makes float64 of a list that mixes integers with floats, or int64 with uint64.
    if array.dtype == np.float64 and _is_rounded(values, array):
        return np.array(values, object)
    return array if array.dtype.kind in "biuf" else _objects(values)


def _is_rounded(values: Any, floats: NDArray[Any]) -> bool:
    """Return whether an integer in nested sequences changed when they became these floats."""
    if not isinstance(values, list | tuple):
        return first_rounded(np.asarray(values), floats.dtype) is not None
    # The search for large values spares a loop over a batch, but would slow the push of one item.
    may_be = len(values) == 1 or bool((abs(floats) >= 2.0**53).any())
    return may_be and any(map(_is_rounded, values, floats))


def _objects(values: Any) -> NDArray[Any]:
    return np.fromiter(values, object, len(values))


def _fields(columns: Columns) -> str:
    return "no fields" if None in columns else f"the fields {some(columns)}"
