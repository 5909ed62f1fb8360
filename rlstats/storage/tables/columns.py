"""Convert Arrow columns to rows of NumPy values. A missing value or a ragged list is refused."""

from __future__ import annotations

import json
import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rlstats.aliases import Shape
from rlstats.errors import import_extra
from rlstats.storage.base import BYTES, TEXT, Spec
from rlstats.storage.decoders import first_rounded
from rlstats.tuning import TUNING

pa: Any = import_extra(
    "pyarrow", "parquet", "reading parquet and arrow files, as LeRobot and Minari have them,"
)

ARROW_ERRORS = (pa.ArrowException, OSError, UnicodeDecodeError)


class TableColumn(NamedTuple):
    names: tuple[str, ...]
    """The column's name, and then that of the member within each struct."""
    row_shape: Shape
    dtype: np.dtype[Any]
    as_json: bool = False
    """Whether each row is given as text, since NumPy has no type for it."""
    is_large: bool = False
    """Whether reading it is worth loading a kernel for."""

    @property
    def row_bytes(self) -> int:
        return math.prod(self.row_shape) * self.dtype.itemsize


class BadRowError(ValueError):
    """A row cannot be converted. The message continues a sentence that begins with the row's number."""

    def __init__(self, row: int, cause: str) -> None:
        super().__init__(cause)
        self.row = row


def _plain(kind: Any) -> Any:
    if isinstance(kind, pa.BaseExtensionType):
        return kind.storage_type
    return kind.value_type if pa.types.is_dictionary(kind) else kind


def _is_list(kind: Any) -> bool:
    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def nesting(kind: Any) -> tuple[tuple[int | None, ...], np.dtype[Any] | None]:
    """Return the length of each level of lists in an Arrow type, and the dtype of the innermost items.

    A length is None unless the type fixes it. The dtype is None if NumPy has no equivalent.
    """
    lengths: list[int | None] = []
    while _is_list(kind := _plain(kind)):
        lengths.append(getattr(kind, "list_size", None))
        kind = kind.value_type
    dtype: np.dtype[Any] | None = None
    if pa.types.is_boolean(kind):
        dtype = np.dtype(bool)
    elif pa.types.is_integer(kind) or pa.types.is_floating(kind):
        letter = "f" if pa.types.is_floating(kind) else "i" if pa.types.is_signed_integer(kind) else "u"
        dtype = np.dtype(f"{letter}{kind.bit_width // 8}")
    elif pa.types.is_timestamp(kind) or pa.types.is_duration(kind):
        dtype = np.dtype(f"{'M' if pa.types.is_timestamp(kind) else 'm'}8[{kind.unit}]")
    elif not lengths and str(kind) in ("binary", "large_binary", "binary_view"):
        dtype = BYTES
    elif not lengths and str(kind) in ("string", "large_string", "string_view"):
        dtype = TEXT
    return tuple(lengths), dtype


def describe(names: tuple[str, ...], kind: Any, rows: int, declared: Shape | None, storage: str) -> Spec:
    """Return the `Spec` of a column of Arrow type `kind`.

    `declared` is the shape of a row according to the dataset. Lists of no fixed length need one.
    """
    lengths, dtype = nesting(kind)
    fixed = tuple(n for n in lengths if n is not None)
    if dtype is None or (declared is None and fixed != lengths):
        problem = f"its type, {kind}, has no fixed rows of numbers. Leave it out with --exclude."
        return Spec((rows,), np.dtype(object), storage=storage, problem=problem)
    shape = fixed if declared is None or dtype.hasobject else declared
    is_large = 8 * rows * math.prod(shape) >= TUNING.kernel_from_bytes
    column = TableColumn(names, shape, dtype, is_large=is_large)
    spec = Spec((rows, *shape), dtype, storage=storage, decoding=column)
    if dtype.hasobject:
        spec = spec._replace(content="bytes" if dtype is BYTES else "text")
    if fixed == lengths and math.prod(fixed) != math.prod(shape):
        problem = f"its rows are {fixed}, but the dataset's metadata says {shape}. Correct the metadata."
        return spec._replace(problem=problem)
    return spec


def tensor_axes(kind: Any) -> list[int] | None:
    """Return how to transpose the stored rows of a type of tensors, or None if they are stored in order."""
    axes = getattr(kind, "permutation", None)
    return axes if axes and axes != sorted(axes) else None


def member(batch: Any, names: tuple[str, ...]) -> Any:
    """Return a column of a record batch, or a member of its structs. Raise KeyError if there is none."""
    values = batch.column(names[0])
    for name in names[1:]:
        if not isinstance(values, pa.StructArray) or values.type.get_field_index(name) < 0:
            raise KeyError(name)
        _refuse_nulls(values, 1)
        values = values.field(name)
    return values


def to_rows(batch: Any, column: TableColumn) -> NDArray[Any]:
    """Convert a column of a record batch to shape (rows, *row_shape). The result may share its memory."""
    values = member(batch, column.names)
    kind = values.type
    if column.as_json:
        texts = [json.dumps(row, ensure_ascii=False, default=str) for row in values.to_pylist()]
        return _objects(texts, TEXT)
    lengths, dtype = nesting(kind)
    if dtype is None or not np.can_cast(dtype, column.dtype) or dtype.metadata != column.dtype.metadata:
        raise BadRowError(0, f"is of type {kind}, where other files have {column.dtype}")
    rows, shape, size = len(values), column.row_shape, math.prod(column.row_shape)
    if not rows:
        return np.empty((0, *shape), column.dtype)
    # A row may be stored flat, or as one level of lists for each axis.
    due = shape if len(lengths) == len(shape) else (size, *[1] * len(lengths))[: len(lengths)]
    if math.prod(due) != size:
        raise BadRowError(0, f"has 1 value where {size:,} are due")
    each = 1
    for length in due:
        values = _items(_unwrapped(values), length, each)
        each *= length
    values = _unwrapped(values)
    # pandas writes each NaN as a null.
    if dtype.kind != "f" or b"pandas" not in (batch.schema.metadata or {}):
        _refuse_nulls(values, each)
    if dtype.hasobject:
        return _objects(values.to_pylist(), column.dtype)
    flat = _numbers(values, dtype)
    if values.null_count:
        flat = np.where(_bits(values.buffers()[0], values.offset, len(values)), flat, dtype.type("nan"))
    if (at := first_rounded(flat, column.dtype)) is not None:
        raise BadRowError(at // size, f"has {flat[at]}, which the {column.dtype} of other files would round")
    if axes := tensor_axes(kind):
        flat = flat.reshape(rows, *kind.shape).transpose(0, *np.add(axes, 1))
    return flat.astype(column.dtype, copy=False).reshape(rows, *shape)


def _unwrapped(values: Any) -> Any:
    if isinstance(values, pa.ExtensionArray):
        return values.storage
    return values.dictionary_decode() if isinstance(values, pa.DictionaryArray) else values


def _items(lists: Any, length: int, lists_a_row: int) -> Any:
    """Return the items of lists, end to end. Each list must have this length."""
    _refuse_nulls(lists, lists_a_row)
    if isinstance(lists, pa.FixedSizeListArray):
        first, found = lists.offset * length, np.array([lists.type.list_size])
    else:
        offsets = _numbers(lists.offsets, np.dtype(f"i{lists.offsets.type.bit_width // 8}"))
        first, found = int(offsets[0]), np.diff(offsets)
    if (found != length).any():
        at = int((found != length).argmax())
        raise BadRowError(at // lists_a_row, f"has a list of {found[at]:,} values where {length:,} are due")
    return lists.values.slice(first, len(lists) * length)


def _numbers(values: Any, dtype: np.dtype[Any]) -> NDArray[Any]:
    """View an Arrow array's buffer. pyarrow's own conversion imports pandas wherever that is installed."""
    start, count = values.offset, len(values)
    if dtype.kind == "b":
        return _bits(values.buffers()[1], start, count)
    return np.frombuffer(values.buffers()[1], dtype, count, start * dtype.itemsize)


def _bits(buffer: Any, start: int, count: int) -> NDArray[np.bool_]:
    bits = np.unpackbits(np.frombuffer(buffer, np.uint8), count=start + count, bitorder="little")
    return bits[start:].view(np.bool_)


def _refuse_nulls(values: Any, items_a_row: int) -> None:
    if values.null_count:
        valid = _bits(values.buffers()[0], values.offset, len(values))
        raise BadRowError(int(valid.argmin()) // items_a_row, "has a null")


def _objects(items: list[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    cells = (item if isinstance(item, str) else np.frombuffer(item, np.uint8) for item in items)
    return np.fromiter(cells, dtype, len(items))
