"""The statistics of a field with its columns in another order."""

from __future__ import annotations

import math

import numpy as np

from rlstats.stats.field import FieldStats, take_columns
from rlstats.stats.naming import Names, order_of


def reordered(field: FieldStats, names: Names) -> FieldStats:
    """Return the field with its columns in the order of `names`, or as it is if it has other names."""
    if not (order := order_of(field.names, names)):
        return field
    columns = np.arange(math.prod(field.shape)).reshape(-1, len(order))[:, order].reshape(field.shape)
    groups = {name: list(map(order.index, own)) for name, own in (field.column_groups or {}).items()}
    stored = field.stored and reordered(field.stored, names)
    return take_columns(field, columns, names=names, column_groups=groups or None, stored=stored)
