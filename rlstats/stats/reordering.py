"""The statistics of a field with its columns in another order."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from numpy.typing import NDArray

from rlstats.stats.distribution import Distribution
from rlstats.stats.field import FieldStats
from rlstats.stats.naming import Names, order_of


def reordered(field: FieldStats, names: Names) -> FieldStats:
    """Return the field with its columns in the order of `names`, or as it is if it has other names."""
    order = order_of(field.names, names)
    if not order:
        return field

    def moved(array: NDArray[Any]) -> NDArray[Any]:
        return array.reshape(-1, len(order))[:, order].reshape(array.shape)

    moving, ranks = field.ewma, field.distribution.columns if field.distribution else ()
    ranks = [ranks[step + column] for step in range(0, len(ranks), len(order)) for column in order]
    groups = {name: list(map(order.index, columns)) for name, columns in (field.column_groups or {}).items()}
    return replace(
        field,
        names=names,
        values={key: moved(array) for key, array in field.values.items()},
        mean_residual=None if field.mean_residual is None else moved(field.mean_residual),
        quantiles={level: moved(array) for level, array in field.quantiles.items()},
        distribution=Distribution(ranks) if ranks else None,
        ewma=moving
        and replace(moving, weight=moved(moving.weight), mean=moved(moving.mean), var=moved(moving.var)),
        column_groups=groups or None,
        stored=field.stored and reordered(field.stored, names),
    )
