"""Columns of every kind that Arrow has, in parquet files and in memory."""

import numpy as np
import pytest

import rlstats
from rlstats import RlstatsError
from rlstats.files.buffers import Scratch
from rlstats.files.places import locate
from rlstats.storage.shards import Shards
from rlstats.storage.tables.columns import describe, tensor_axes
from rlstats.storage.tables.store import ParquetStore
from rlstats.tuning import TUNING

pa = pytest.importorskip("pyarrow")
parquet = pytest.importorskip("pyarrow.parquet")
STAMP = 1_700_000_000_000_000_001


def shards(folder, *columns, metadata=None):
    for number, values in enumerate(columns):
        parquet.write_table(pa.table({"x": values}, metadata=metadata), folder / f"part-{number}.parquet")
    return folder


def read(source, name="x"):
    return rlstats.open(source, episode_ends="none")[0][name]


@pytest.mark.parametrize("axes", [[0, 1, 2], [1, 0, 2], [2, 0, 1]])
@pytest.mark.parametrize("kernel_from_bytes", [0, 1 << 30])
def test_tensors_keep_the_order_of_their_axes(tmp_path, monkeypatch, axes, kernel_from_bytes):
    monkeypatch.setattr(TUNING, "kernel_from_bytes", kernel_from_bytes)
    stored = np.arange(5 * 18.0).reshape(5, 3, 3, 2)
    kind = pa.fixed_shape_tensor(pa.float64(), stored.shape[1:], permutation=axes)
    values = pa.ExtensionArray.from_storage(kind, pa.FixedSizeListArray.from_arrays(stored.ravel(), 18))
    for source in (shards(tmp_path, values), pa.table({"x": values})):
        np.testing.assert_array_equal(read(source), stored.transpose(0, *np.add(axes, 1)), strict=True)


@pytest.mark.parametrize("types", [("i8", "f8"), ("f8", "i8"), ("f4", "f8"), ("?", "u1", "i2")])
def test_shards_of_different_types_give_the_widest(tmp_path, types):
    parts = [np.array([0, 1.1]).astype(dtype) for dtype in types]
    np.testing.assert_array_equal(read(shards(tmp_path, *parts)), np.concatenate(parts), strict=True)


@pytest.mark.parametrize("large", [STAMP, -STAMP, 2**63 - 1])
def test_an_integer_is_not_rounded_to_the_type_of_another_shard(tmp_path, large):
    assert read(shards(tmp_path, [0.5], [1, 2**60])).tolist() == [0.5, 1, 2**60]
    with pytest.raises(RlstatsError, match=f"part-1.parquet: x: row 1 has {large}, .* would round"):
        read(shards(tmp_path, [0.5], [1, large]))


def test_a_member_that_only_a_later_shard_has_is_not_dropped(tmp_path):
    with pytest.raises(RlstatsError, match=r"part-0\.parquet: x/b: this file lacks the column"):
        read(shards(tmp_path, [{"a": 1.0}], [{"a": 2.0, "b": 3.0}]), "x/b")


@pytest.mark.parametrize("names", [["x", "x/a"], ["x", "x"]])
def test_two_columns_of_one_path_are_refused(tmp_path, names):
    parquet.write_table(pa.table([[{"a": 1.0}], [2.0]], names), tmp_path / "d.parquet")
    with pytest.raises(RlstatsError, match="has two columns"):
        rlstats.open(tmp_path)


def test_only_pandas_means_nan_by_a_null(tmp_path):
    rows = pa.array([[1, 2], [None, 4]], pa.list_(pa.float32()))
    found = read(shards(tmp_path, rows, metadata={"pandas": "{}"}))
    np.testing.assert_array_equal(found, np.float32([[1, 2], [np.nan, 4]]), strict=True)
    for values, metadata in ((rows, None), ([1, None], {"pandas": "{}"})):
        with pytest.raises(RlstatsError, match="row 1 has a null"):
            read(shards(tmp_path, values, metadata=metadata))


@pytest.mark.parametrize("dtype", ["M8[ns]", "m8[ns]"])
def test_times_are_exact(tmp_path, dtype):
    values = np.array([STAMP, STAMP + 1]).view(dtype)
    np.testing.assert_array_equal(read(shards(tmp_path, values)), values, strict=True)


def column_of(folder):
    """Return the rows of the only column, taken tile by tile, or else what is wrong with it."""
    try:
        store = ParquetStore(Shards(locate(folder), "part-*.parquet"))
        (array,) = store.arrays()
        return [row for tile in store.tiles(array, 0, array.spec.shape[0]) for row in tile.values.tolist()]
    except RlstatsError as error:
        return str(error)


@pytest.mark.parametrize(
    ("columns", "due"),
    [
        ([["a"] * 40, ["b"]], ["a"] * 40 + ["b"]),
        ([pa.array([3, 4, 3]).dictionary_encode(), pa.array([], pa.string())], [3, 4, 3]),
        ([pa.array([], pa.list_(pa.string())), [[1, 2]]], [[1, 2]]),
        ([pa.array([], pa.list_(pa.int8()))], "has no fixed rows"),
        ([[["a"]]], "has no fixed rows"),
        ([[[b"a"]]], "has no fixed rows"),
        ([[None, [1]]], "has no fixed rows"),
        ([[[[1], [2, 3]]]], "has no fixed rows"),
        ([pa.array([1], pa.date32())], "has no fixed rows"),
        ([[1], pa.array([1], pa.date32())], "part-1.parquet: x: row 0 is of type date32"),
        ([[1], ["a"]], "row 0 is of type string, where other files have int64"),
        ([["a"], [1]], "row 0 is of type int64"),
        ([["a"], [b"a"]], "row 0 is of type binary"),
        ([[{"a": 1}, None]], "x/a: row 1 has a null"),
        ([[[[1, 2], [3, 4]], [[5, 6], [7, None]]]], "row 1 has a null"),
        ([[[1, 2]], [[1, 2], [1, 2, 3]]], "part-1.parquet: x: row 1 has a list of 3 values where 2"),
        ([], "matches no shards"),
    ],
)
def test_a_column_is_read_whole_or_its_fault_is_named(tmp_path, columns, due):
    found = column_of(shards(tmp_path, *columns))
    assert due in found if isinstance(due, str) else found == due


def test_the_headings_and_the_index_of_pandas(tmp_path):
    names = ["('obs', 'x')", "('reward', '')", "__index_level_0__", "(a, b)"]
    parquet.write_table(pa.table([[1]] * 4, names), tmp_path / "d.parquet")
    store = ParquetStore(locate(tmp_path / "d.parquet"))
    assert [array.path for array in store.arrays()] == ["(a, b)", "obs/x", "reward"]
    (tmp_path / "d.parquet").unlink()
    with pytest.raises(RlstatsError, match=r"d\.parquet.* is missing"):
        store.read(store.arrays("reward")[0], 0, 1)


@pytest.mark.parametrize(
    "values",
    [
        np.int16([1, -2]),
        np.uint32([1, 2**32 - 1]),
        np.float16([1, 2]),
        [[[1.0], [2.0]], [[3.0], [4.0]]],
        [{"a": 1.0}, {"a": 2.0}],
        [True, False],
    ],
)
def test_columns_that_the_kernel_does_not_know_come_out_right(tmp_path, monkeypatch, values):
    monkeypatch.setattr(TUNING, "kernel_from_bytes", 0)
    due = [row["a"] if isinstance(row, dict) else row for row in values]
    assert column_of(shards(tmp_path, values)) == due
    if np.ndim(due) == 1 and not isinstance(values[0], dict):
        assert "row 0 has 1 value where 2" in column_of(shards(tmp_path, [[1.0, 2.0]], np.float64(values)))


@pytest.mark.parametrize(
    ("columns", "due"),
    [
        ([np.float32([0.5]), np.float64([0.1])], [0.5, 0.1]),
        ([np.int64([3]), np.float64([0.1])], [3, 0.1]),
        ([[2**60 + 1], np.float64([])], [2**60 + 1]),
        ([np.int32([2**31 - 1]), np.float64([0.1])], [2**31 - 1, 0.1]),
        ([[[1.0]], pa.array([[]], pa.list_(pa.float64()))], "row 0 has a list of 0 values"),
        ([[[]], pa.array([[]], pa.list_(pa.float64()))], "has no fixed rows"),
        ([[[1.0, 2.0]], [[[1.0], [2.0]]]], [[1, 2], [1, 2]]),
        ([[[1.0, 2.0]], [[[1.0, 2.0]]]], "row 0 has a list of 1 values"),
    ],
)
def test_shards_that_differ_are_read_alike_with_and_without_the_kernel(tmp_path, monkeypatch, columns, due):
    for least in (0, 1 << 30):
        monkeypatch.setattr(TUNING, "kernel_from_bytes", least)
        found = column_of(shards(tmp_path, *columns))
        assert due in found if isinstance(due, str) else found == due


@pytest.mark.parametrize("least", [0, 1 << 30])
def test_a_column_is_not_taken_for_one_whose_name_is_like_its_own(tmp_path, monkeypatch, least):
    monkeypatch.setattr(TUNING, "kernel_from_bytes", least)
    first = {"x": [1.0], "x.y": [2.0], "s": [{"a": 3.0}], "t": [{"a": 1.0}], "z": [4.0]}
    second = {"x": [5.0], "x.y": [6.0], "s": [7.0], "t": [{"b": 1.0}], "z.y": [8.0], "last": [9.0]}
    for number, columns in enumerate((first, second)):
        parquet.write_table(pa.table(columns), tmp_path / f"part-{number}.parquet")
    store = ParquetStore(Shards(locate(tmp_path), "part-*.parquet"))
    assert store.read(store.arrays("x")[0], 0, 2).tolist() == [1, 5]
    for name in ("s/a", "t/a", "z"):
        with pytest.raises(RlstatsError, match=f"part-1.parquet: {name}: this file lacks the column"):
            store.read(store.arrays(name)[0], 0, 2)


def test_text_bytes_and_plain_tensors_are_described_and_a_tile_may_start_anywhere(tmp_path):
    tensors = pa.FixedShapeTensorArray.from_storage(
        pa.fixed_shape_tensor(pa.int8(), [1, 2]), pa.array([[1, 2], [3, 4]], pa.list_(pa.int8(), 2))
    )
    parquet.write_table(pa.table({"a": ["a", "b"], "b": [b"a", b"b"], "c": tensors}), tmp_path / "d.parquet")
    store = ParquetStore(locate(tmp_path / "d.parquet"))
    assert [array.spec.content for array in store.arrays()] == ["text", "bytes", "values"]
    assert store.read_box(store.arrays("c")[0], (slice(1, 2),), Scratch()).tolist() == [[[3, 4]]]


def test_a_failed_checksum_of_a_page_and_a_file_that_does_not_open_are_named(tmp_path):
    path, options = tmp_path / "part-0.parquet", {"compression": "none", "write_statistics": False}
    parquet.write_table(pa.table({"x": [0x4141414141]}), path, write_page_checksum=True, **options)
    path.write_bytes(path.read_bytes().replace(b"AAAAA", b"AAAAB"))
    assert "damaged" in column_of(tmp_path)
    path.unlink(), path.mkdir()
    assert "does not open: Is a directory." in column_of(tmp_path)


@pytest.mark.parametrize(("folder", "beside"), [("2024", "notes.json"), ("run", "metadata.json")])
def test_a_number_or_metadata_alone_makes_no_episode_of_minari(tmp_path, folder, beside):
    (tmp_path / folder).mkdir(), (tmp_path / folder / beside).write_text("{}")
    assert column_of(shards(tmp_path / folder, [1, 2])) == [1, 2]


def test_text_has_no_declared_shape_and_tensors_in_order_need_no_transposing():
    spec = describe(("x",), pa.string(), 5, (3,), "columnar")
    assert (spec.shape, spec.problem) == ((5,), None)
    kinds = [pa.fixed_shape_tensor(pa.int8(), [2, 3], permutation=axes) for axes in ([0, 1], [1, 0])]
    assert list(map(tensor_axes, kinds)) == [None, [1, 0]]
