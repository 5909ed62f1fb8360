"""Read datasets that store the same named columns in different orders as if all had the first one's."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rlstats.aliases import Ints
from rlstats.datasets.column_names import names_by_source
from rlstats.datasets.dataset import Dataset
from rlstats.datasets.field import Field
from rlstats.datasets.stream import Stream
from rlstats.files.scratch import PIECE_BYTES
from rlstats.scan.sources import rows_by_source
from rlstats.stats.naming import matched_names, order_of
from rlstats.storage.base import Tile


def stream_by_names(dataset: Dataset, field: Field, chosen: Ints | None) -> Stream:
    """Return the stream of a field. Datasets that give its columns other names are refused."""
    names = names_by_source(dataset, field)
    wanted = matched_names(field.name, names)
    orders = [order_of(own, wanted) for own in names.values()]
    return _ReorderedStream(dataset, field, chosen, orders) if any(orders) else Stream(dataset, field, chosen)


class _ReorderedStream(Stream):
    def __init__(
        self, dataset: Dataset, field: Field, chosen: Ints | None, orders: list[list[int] | None]
    ) -> None:
        super().__init__(dataset, field, chosen)
        self._orders = [(rows, own) for rows, own in zip(rows_by_source(self), orders, strict=True) if own]
        self.bytes_to_read += 2 * int(self.costs.max(initial=0))

    def read(self, start: int, stop: int, out: NDArray[Any] | None = None) -> NDArray[Any]:
        values = super().read(start, stop, out)
        for rows, order in self._orders:
            own = values[max(rows.start - start, 0) : max(rows.stop - start, 0)]
            own[...] = np.take(own.reshape(-1, len(order)), order, axis=1).reshape(own.shape)
        return values

    def tiles(self, start: int, stop: int) -> Iterator[Tile]:
        values, height = self.read(start, stop), max(1, PIECE_BYTES // self.field.row_bytes)
        for at in range(0, len(values), height):
            yield Tile((start + at, *(0,) * len(self.field.row_shape)), values[at : at + height])
