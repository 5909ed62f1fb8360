"""The kernel that decodes small row groups gives what Arrow gives, and leaves all else to Arrow."""

import itertools

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import rlstats
from rlstats.files.buffers import DECODED_CACHE
from rlstats.files.location import LocalPath
from rlstats.storage.tables import table_files
from rlstats.storage.tables.store import ParquetStore
from rlstats.tuning import TUNING

LENGTHS = (300, 1, 7, 8, 9, 1500, 64)


@pytest.fixture
def verdicts(monkeypatch):
    """Whether the kernel could read each batch that it was offered."""
    monkeypatch.setattr(TUNING, "kernel_from_bytes", 0)
    found, read = [], table_files._read_with_kernel
    monkeypatch.setattr(table_files, "_read_with_kernel", lambda *a: found.append(read(*a)) or found[-1])
    return found


def write(path, table, lengths=LENGTHS, **options):
    with pq.ParquetWriter(path, table.schema, **options) as writer:
        for start, stop in itertools.pairwise(np.cumsum([0, *lengths])):
            writer.write_table(table.slice(start, stop - start))
    return path


def as_table(columns, fixed=True):
    def column(values):
        if values.ndim == 1:
            return values
        lists = pa.FixedSizeListArray.from_arrays(values.ravel(), values.shape[1])
        return lists if fixed else lists.cast(pa.list_(lists.type.value_type))

    return pa.table({name: column(values) for name, values in columns.items()})


def read_all(path):
    store = ParquetStore(LocalPath(str(path)))
    return {array.path: store.read(array, 0, array.spec.shape[0]) for array in store.arrays()}


def varied(rows):
    random = np.random.default_rng(0)
    columns = {f"wide{n}": random.normal(size=(rows, n)).astype("f4") for n in (1, 2, 7, 8, 9, 14, 33)}
    return columns | {
        "steps": np.round(random.normal(size=(rows, 3)).cumsum(axis=0) / 9),
        "index": np.arange(rows) - 2**40,
        "constant": np.full(rows, 3, np.int32),
        "periodic": np.arange(rows, dtype="f4") % 50,
    }


@pytest.mark.parametrize("version", ["1.0", "2.0"])
@pytest.mark.parametrize("fixed", [True, False])
@pytest.mark.parametrize(
    "options",
    [{}, {"use_dictionary": False}, {"dictionary_pagesize_limit": 2000, "data_page_size": 1000}],
    ids=["dictionary", "plain", "many pages"],
)
def test_the_usual_files_are_read_by_the_kernel(tmp_path, verdicts, version, fixed, options):
    columns = varied(sum(LENGTHS))
    path = write(tmp_path / "t.parquet", as_table(columns, fixed), data_page_version=version, **options)
    found = read_all(path)
    assert verdicts == [True] * len(columns)
    for name, values in columns.items():
        np.testing.assert_array_equal(found[name], values, strict=True)


@pytest.mark.parametrize(
    "options",
    [
        {"compression": "zstd"},
        {"write_page_checksum": True},
        {"use_dictionary": False, "use_byte_stream_split": True},
    ],
)
def test_other_files_are_left_to_arrow(tmp_path, verdicts, options):
    values = varied(sum(LENGTHS))["wide7"]
    found = read_all(write(tmp_path / "t.parquet", as_table({"x": values}), **options))
    assert verdicts == [False]
    np.testing.assert_array_equal(found["x"], values)


@pytest.mark.parametrize("version", ["1.0", "2.0"])
@pytest.mark.parametrize("width", [2, 20])
@pytest.mark.parametrize("fault", ["null row", "null value", "ragged"])
def test_nulls_and_ragged_rows_are_still_refused(tmp_path, verdicts, version, width, fault):
    rows = [[float(i)] * width for i in range(100)]
    if fault == "ragged":  # The number of values is right.
        rows[61].append(rows[60].pop())
    else:
        rows[60] = None if fault == "null row" else [None, *rows[60][1:]]
    path = write(tmp_path / "t.parquet", pa.table({"x": rows}), (50, 50), data_page_version=version)
    with pytest.raises(rlstats.RlstatsError, match="row 60 has a"):
        read_all(path)
    assert verdicts == [False]


@pytest.mark.parametrize("version", ["1.0", "2.0"])
def test_what_the_kernel_reads_of_a_damaged_file_is_what_arrow_reads(tmp_path, verdicts, version):
    columns = {name: values for name, values in varied(60).items() if name in ("wide9", "steps", "index")}
    path = write(tmp_path / "t.parquet", as_table(columns), (20, 40), data_page_version=version)
    sound, random = path.read_bytes(), np.random.default_rng(1)
    pages = len(sound) - pq.read_metadata(path).serialized_size - 8
    compared = 0
    for at in random.integers(4, pages, 50).tolist():
        path.write_bytes(sound[:at] + bytes([sound[at] ^ 1 << at % 8]) + sound[at + 1 :])
        try:
            found, due = read_all(path), pq.read_table(path, use_threads=False)
        except (rlstats.RlstatsError, OSError, pa.ArrowException):
            continue
        compared += 1
        for name, values in found.items():
            np.testing.assert_array_equal(values, due[name].to_pylist())
    assert compared and {True, False} == set(verdicts)


def test_a_scan_does_not_keep_what_it_has_read(tmp_path, monkeypatch):
    monkeypatch.setattr(TUNING, "parquet_batch_bytes", 4000)
    path = write(tmp_path / "t.parquet", pa.table({"x": np.arange(5000.0)}), [100] * 50)
    store = ParquetStore(LocalPath(str(path)))
    (array,) = store.arrays()
    assert sum(store.read(array, at, at + 250).sum() for at in range(0, 5000, 250)) == np.arange(5000).sum()
    kept = [value for key, (value, _) in DECODED_CACHE.entries.items() if key[0] is store.owner]
    assert not any(isinstance(value, table_files.Batch) for value in kept)


def test_only_row_groups_that_fit_a_batch_are_offered_to_the_kernel(tmp_path, verdicts, monkeypatch):
    monkeypatch.setattr(TUNING, "parquet_batch_bytes", 80)
    path = write(tmp_path / "t.parquet", pa.table({"x": np.arange(55.0)}), (4, 6, 35, 10))
    assert read_all(path)["x"].tolist() == list(range(55)) and verdicts == [True, True]


def test_lists_of_another_nesting_are_not_taken_for_flat_rows(tmp_path, verdicts):
    rows = [[[1.0, 2.0], [3.0, 4.0]], [[5.0], [6.0, 7.0, 8.0]]]
    with pytest.raises(rlstats.RlstatsError, match="row 1 has a list of 1 values"):
        read_all(write(tmp_path / "t.parquet", pa.table({"x": rows}), (2,)))
    assert verdicts == [False]


@pytest.mark.parametrize(
    ("lengths", "edges"),
    [((3, 3, 3, 3, 3, 3, 3), [0, 9, 18, 21]), ((11, 5, 5, 1), [0, 11, 21, 22]), ((4, 6), [0, 10])],
)
def test_small_row_groups_are_decoded_together_up_to_a_batch(tmp_path, lengths, edges):
    path = write(tmp_path / "t.parquet", pa.table({"x": np.arange(float(sum(lengths)))}), lengths)
    assert table_files.ParquetFile(LocalPath(str(path)), object())._stretches(10, sum(lengths)) == edges


def test_batches_that_arrow_cuts_short_are_joined_at_any_row(tmp_path, monkeypatch):
    monkeypatch.setattr(TUNING, "parquet_batch_bytes", 4 * 16)
    values = np.arange(60.0).reshape(30, 2)
    store = ParquetStore(LocalPath(str(write(tmp_path / "t.parquet", as_table({"x": values}), (5, 3, 22)))))
    whole = pq.ParquetFile.iter_batches
    monkeypatch.setattr(pq.ParquetFile, "iter_batches", lambda file, _, *a, **k: whole(file, 3, *a, **k))
    for start, stop in ((17, 19), (6, 30), (0, 30)):
        assert np.array_equal(store.read(store.arrays()[0], start, stop), values[start:stop])


def test_a_row_of_padding_is_not_offered_to_the_kernel(tmp_path, verdicts, monkeypatch):
    monkeypatch.setattr(TUNING, "parquet_batch_bytes", 32)
    path = write(tmp_path / "t.parquet", pa.table({"x": [0.0, 1, 2, 3, 4, 5, None]}), (4, 3))
    column, out = table_files.TableColumn(("x",), (), np.dtype("f8"), is_large=True), np.empty(6)
    table_files.ParquetFile(LocalPath(str(path)), object()).read(column, 0, out, 6)
    assert out.tolist() == list(range(6)) and verdicts == [True]


def test_the_first_rows_of_a_large_row_group_are_read_without_the_others(tmp_path, monkeypatch):
    monkeypatch.setattr(TUNING, "parquet_batch_bytes", 32)
    path = write(tmp_path / "t.parquet", pa.table({"x": [*map(float, range(11)), None]}), (12,))
    store = ParquetStore(LocalPath(str(path)))
    assert store.read(store.arrays()[0], 2, 8).tolist() == list(range(2, 8))
