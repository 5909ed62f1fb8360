"""What tables and pictures of a field's statistics both need."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from rlstats.aliases import Floats
from rlstats.stats.field import FieldStats


def constant_columns(field: FieldStats) -> NDArray[np.bool_]:
    """Return which flat columns are constant. Imported statistics may have only their std to go by."""
    if field.has("min") and field.has("max"):
        return np.ravel(field.min == field.max)
    return np.ravel(field.std == 0) if field.has("std") else np.zeros(field.shape, bool).ravel()


def column_label(field: FieldStats, flat: int) -> str:
    """Return a column's position as `3`, or as `1,2` if a row has several axes that are not pooled."""
    shape = field.shape if field.per == "element" else tuple(n for n in field.shape if n > 1)
    return ",".join(map(str, np.unravel_index(flat, shape))) if shape else ""


def column_name(field: FieldStats, flat: int) -> str:
    """Return the dataset's name for a column, at any step of a chunk, or "" if it has none."""
    return field.names[flat % len(field.names)] if field.names else ""


def level_name(level: float) -> str:
    return f"q{f'{100 * level:.10g}'.zfill(2)}"


def histogram(field: FieldStats, column: int, bins: int) -> tuple[Floats, Floats]:
    """Return the edges of bins from minimum to maximum, and the share of the values in each.

    The distribution knows only that a thousandth of the values lie somewhere between two of its points.
    Spread evenly, they would fill the empty stretch before an outlier. So a bin is empty unless it holds one
    of the points.
    """
    assert field.distribution
    ranks = field.distribution.columns[column]
    low, high = ranks.values[[0, -1]]
    edges, stretch = np.linspace(low, high, bins + 1), np.ones(bins)
    if (field.dtype or "").startswith(("int", "uint")) and high - low < 4096 and abs(low) < 2**50:
        # Bins that hold unequal numbers of integers would show a comb that is not in the data.
        step = -(-(high - low + 1) // bins)
        bins = int((high - low) // step) + 1
        edges = np.minimum(low - 0.5 + step * np.arange(bins + 1), high + 0.5)
        stretch = step / np.diff(edges)
    seen = np.zeros(bins, bool)
    seen[np.clip(edges.searchsorted(ranks.values, "right") - 1, 0, bins - 1)] = True
    return edges, np.where(seen, np.maximum(ranks.histogram(edges), 1), 0) * stretch / ranks.count
