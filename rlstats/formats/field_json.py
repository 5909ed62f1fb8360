"""One field of the statistics file, to and from JSON. Readers raise ValueError, KeyError or TypeError."""

from __future__ import annotations

import itertools
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rlstats.aliases import Json
from rlstats.formats.jsonfile import members, pack, typed, unpack
from rlstats.stats.distribution import Distribution, Ranks
from rlstats.stats.field import STATISTICS, FieldStats, MovingStats

_PER = ("element", "channel", "field")


def field_to_json(field: FieldStats) -> tuple[Json, Json]:
    """Return a field's entry under `fields`, and that under `state`, which merges and plots need."""
    entry: Json = {"rows": field.rows, "row_shape": field.row_shape, "dtype": field.dtype}
    entry |= {"per": field.per, "role": field.role, "skipped": field.skipped or None}
    entry |= {"names": field.names, "column_groups": field.column_groups}
    entry |= {"per_step": field.per_step or None, "derivation": field.derivation}
    entry |= {"stored_dtype": field.stored_dtype}
    entry |= {key: field.values.get(key) for key in STATISTICS}
    if field.quantiles:
        entry["quantiles"] = {repr(float(level)): field.quantiles[level] for level in sorted(field.quantiles)}
    if field.quantile_rank_error is not None:
        entry |= {"quantiles_approximate": True, "quantile_rank_error": field.quantile_rank_error}
    if field.ewma:
        entry["ewma"] = dict(vars(field.ewma))
    state: Json = {"mean_residual": field.mean_residual}
    if field.distribution:
        state["distribution"] = _distribution_to_json(field.distribution)
    if field.stored:
        entry["stored"], state["stored"] = field_to_json(field.stored)
    return _known(entry), _known(state)


def _known(entry: Json) -> Json:
    return {key: value for key, value in entry.items() if value is not None}


def field_from_json(name: str, entry: Json, state: Json) -> FieldStats:
    values = {key: numbers(entry[key], key) for key in STATISTICS if key in entry}
    quantiles = {
        float(level): numbers(row, "a quantile") for level, row in entry.get("quantiles", {}).items()
    }
    arrays = [*values.values(), *quantiles.values()]
    if not arrays:
        raise ValueError("it holds no statistic")
    shape = arrays[0].shape
    ewma = _moving_from_json(entry["ewma"]) if "ewma" in entry else None
    residual = numbers(state["mean_residual"], "mean_residual") if "mean_residual" in state else None
    arrays += [ewma.weight, ewma.mean, ewma.var] if ewma else []
    if any(array.shape != shape for array in arrays) or (residual is not None and residual.shape != shape):
        raise ValueError("its statistics differ in shape")
    if not math.prod(shape) or not all(0 <= level <= 1 for level in quantiles):
        raise ValueError("it has no columns, or a quantile level outside [0, 1]")
    _check_values(values, [*quantiles.values()])
    if residual is not None and "mean" in values and np.any(abs(residual) > np.spacing(abs(values["mean"]))):
        residual = None  # The mean was edited, and what is visible wins.
    if "count" in values:
        values["count"] = values["count"].astype(np.int64)
    details = members(entry, rows=int, row_shape=list[int], dtype=str, role=str, skipped=int, per=_PER)
    details |= members(entry, per_step=bool, derivation=dict, stored_dtype=str, quantile_rank_error=float)
    details |= members(entry, names=list[str], column_groups=dict[str, list[int]])
    _check_names(details, shape)
    details |= {key: tuple(details[key]) for key in ("row_shape", "names") if key in details}
    if "distribution" in state:
        details["distribution"] = _distribution_from_json(state["distribution"], shape)
    if "stored" in entry:
        details["stored"] = field_from_json(name, entry["stored"], state.get("stored", {}))
    residual = None if residual is None else np.nan_to_num(residual)
    return FieldStats(name, shape, values, quantiles=quantiles, ewma=ewma, mean_residual=residual, **details)


def _check_names(details: Json, shape: tuple[int, ...]) -> None:
    if details.get("per_step") and not shape:
        raise ValueError("it is per_step, but has no axis of steps")
    width = math.prod(shape[details.get("per_step", False) :])
    if "names" in details and len(details["names"]) != width:
        raise ValueError("its names are not one text for each column")
    if any(column >= width for columns in details.get("column_groups", {}).values() for column in columns):
        raise ValueError("a group of columns reaches beyond them")


def _check_values(values: dict[str, NDArray[Any]], quantiles: list[NDArray[Any]]) -> None:
    """Refuse statistics that contradict each other, and fill in `var` or `std` from the other."""
    count = values.get("count")
    if count is not None and not np.all((count >= 0) & (count < 2.0**63) & (count == np.floor(count))):
        raise ValueError("a count is not a whole number")
    counted = True if count is None else count > 0
    if any(np.any(np.isnan(array) & counted) for array in [*values.values(), *quantiles]):
        raise ValueError("a value is missing")
    if any(np.any(values[key] < 0) for key in ("var", "std") if key in values):
        raise ValueError("a variance is negative")
    if "min" in values and "max" in values and np.any(values["min"] > values["max"]):
        raise ValueError("a minimum is above its maximum")
    if "var" in values and "std" in values:
        if not np.allclose(np.sqrt(values["var"]), values["std"], rtol=1e-5, atol=1e-150, equal_nan=True):
            raise ValueError("std is not the square root of var")
    elif "std" in values:
        values["var"] = values["std"] ** 2
    elif "var" in values:
        values["std"] = np.sqrt(values["var"])


def numbers(value: Any, what: str) -> NDArray[np.float64]:
    """Return a rectangular array of finite numbers from JSON, in which null reads as NaN."""
    cells = np.array(value, dtype=object)
    if not {type(cell) for cell in cells.ravel()} <= {int, float, type(None)}:
        raise ValueError(f"{what} is not a rectangular array of numbers")
    array = cells.astype(np.float64)
    if np.isinf(array).any():
        raise ValueError(f"{what} is infinite")
    return array


def whole(value: Any, what: str) -> int:
    return int(typed(value, int, what))


def _moving_from_json(entry: Json) -> MovingStats:
    weight, mean, var = (numbers(entry[key], f"ewma {key}") for key in ("weight", "mean", "var"))
    with np.errstate(over="ignore", invalid="ignore"):
        mergeable = np.isfinite(mean) & np.isfinite(var * weight)
    if np.any(var < 0) or not np.all(weight >= 0) or np.any((weight > 0) & ~mergeable):
        raise ValueError("its moving statistics are negative, missing or too large")
    beta, batch = typed(entry["beta"], float, "ewma beta"), whole(entry["batch"], "ewma batch")
    if not batch:
        raise ValueError("its ewma batch is 0")
    return MovingStats(beta, batch, bool(entry["per_element"]), weight, mean, var)


def _distribution_to_json(distribution: Distribution) -> Json:
    values, below, at_most = (np.concatenate(part) for part in zip(*distribution.columns, strict=True))
    with np.errstate(over="ignore"):
        dtype = "float32" if np.array_equal(values.astype(np.float32), values) else "float64"
    return {
        "points": [len(column.values) for column in distribution.columns],
        "dtype": dtype,
        "values": pack(values, dtype),
        "below_steps": pack(np.diff(below, prepend=0), np.int64),
        "at_most_minus_below": pack(at_most - below, np.int64),
    }


def _distribution_from_json(entry: Json, shape: tuple[int, ...]) -> Distribution:
    points = typed(entry["points"], list[int], "points")
    if len(points) != math.prod(shape) or entry["dtype"] not in ("float32", "float64"):
        raise ValueError("its distribution does not match its shape")
    total = (sum(points),)
    values = unpack(entry["values"], entry["dtype"], total).astype(np.float64)
    below = unpack(entry["below_steps"], np.int64, total).cumsum()
    at_most = below + unpack(entry["at_most_minus_below"], np.int64, total)
    bounds = itertools.pairwise([0, *itertools.accumulate(points)])
    columns = [Ranks(values[a:b], below[a:b], at_most[a:b]) for a, b in bounds]
    ordered = all(np.all(part[1:] >= part[:-1]) for column in columns for part in column)
    if not ordered or not np.isfinite(values).all() or np.any(below < 0) or np.any(at_most < 1):
        raise ValueError("its distribution is out of order")
    return Distribution(columns)
