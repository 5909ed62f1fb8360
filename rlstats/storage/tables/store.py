"""What the stores share that are a folder of tables with JSON beside them."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterable
from typing import Any

from numpy.typing import NDArray

from rlstats.aliases import Shape
from rlstats.errors import RlstatsError
from rlstats.files.cache import DECODED
from rlstats.files.location import Location
from rlstats.files.scratch import Scratch
from rlstats.storage.base import Array, Box, Store, is_within
from rlstats.storage.tables.columns import TableColumn
from rlstats.storage.tables.table_files import OBJECT_ROWS


class TableStore(Store):
    def __init__(self, location: Location) -> None:
        super().__init__(location)
        self.owner = object()
        """Stands for this store in the cache, without keeping it alive."""

    @abstractmethod
    def read_column(self, array: Array, column: TableColumn, start: int, out: NDArray[Any]) -> None: ...

    def read_into(self, array: Array, start: int, out: NDArray[Any]) -> None:
        column = self._readable(array).decoding
        assert isinstance(column, TableColumn)
        if out.size:
            self.read_column(array, column, start, out)

    def tile_shape(self, array: Array) -> Shape:
        """Always whole rows, as they are decoded."""
        height = OBJECT_ROWS if array.spec.dtype.hasobject else super().tile_shape(array)[0]
        return (height, *array.spec.shape[1:])

    def read_box(self, array: Array, box: Box, scratch: Scratch) -> NDArray[Any]:
        spec, rows = array.spec, box[0]
        if spec.dtype.hasobject:
            return self.read(array, rows.start, rows.stop)
        out = scratch.array("stored", (rows.stop - rows.start, *spec.shape[1:]), spec.dtype)
        self.read_into(array, rows.start, out)
        return out[(slice(None), *box[1:])]

    def close(self) -> None:
        DECODED.forget(self.owner)


def names_in(group: str, arrays: Iterable[Array]) -> list[str]:
    below = [array.path[len(group) :].lstrip("/") for array in arrays if is_within(array.path, group)]
    return sorted({path.partition("/")[0] for path in below if path})


def disagreement(where: object, found: str, said: str) -> RlstatsError:
    return RlstatsError(
        f"{where} has {found}, but {said}. Download the dataset again, or correct its metadata. If it is "
        "being recorded, wait until that is done."
    )
