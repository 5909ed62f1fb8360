"""Where a replay buffer keeps its items: one array a field, with a slot for each item."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rlstats.aliases import Ints
from rlstats.errors import RlstatsError, some

# Items that are not mappings are kept whole, as objects under the key None.
Columns = dict[str | None, NDArray[Any]]


def of_item(item: Any) -> Columns:
    if not isinstance(item, Mapping):
        return {None: _objects([item])}
    return {key: _column([value]) for key, value in item.items()}


def of_batch(batch: Mapping[str, Any] | Sequence[Any]) -> Columns:
    if isinstance(batch, Mapping):
        return {key: _column(values, key) for key, values in batch.items()}
    if not any(isinstance(item, Mapping) for item in batch):
        return {None: _objects(batch)}
    if not all(isinstance(item, Mapping) and item.keys() == batch[0].keys() for item in batch):
        raise RlstatsError("the items of this batch have different fields. Give every item the same ones.")
    return {key: _column([item[key] for item in batch]) for key in batch[0]}


def length_of(columns: Columns) -> int:
    lengths = {key: len(values) for key, values in columns.items()}
    if len(set(lengths.values())) != 1:
        raise RlstatsError(f"items need one or more fields, all with as many rows, but have {lengths}.")
    return next(iter(lengths.values()))


def with_room_for(new: Columns, held: Columns, capacity: int) -> Columns:
    """Columns that can take `new` without loss: `held`, allocated or widened where need be."""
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


def gather(held: Columns, slots: Ints) -> Any:
    if None in held:
        return held[None][slots].tolist()
    return {key: column.take(slots, axis=0) for key, column in held.items()}


def _widened(column: NDArray[Any], values: NDArray[Any]) -> NDArray[Any]:
    """A first reward of 0 must not turn a later one of 0.5 into 0."""
    if values.dtype == column.dtype or column.dtype == object:
        return column
    if values.dtype != object:
        with np.errstate(all="ignore"):
            if np.array_equal(values.astype(column.dtype), values, equal_nan=True):
                return column
    return column.astype(np.result_type(column, values))


def _column(values: Any, batch_key: str | None = None) -> NDArray[Any]:
    try:
        array = np.asarray(values)
    except ValueError:  # Ragged.
        return _objects(values)
    if array.ndim == 0:
        raise RlstatsError(f"{batch_key} is a single value, not a batch. Use push for one item.")
    return array if array.dtype.kind in "biuf" else _objects(values)


def _objects(values: Any) -> NDArray[Any]:
    return np.fromiter(values, object, len(values))


def _fields(columns: Columns) -> str:
    return "no fields" if None in columns else f"the fields {some(columns)}"
