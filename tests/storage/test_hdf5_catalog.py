"""How the arrays of an HDF5 file of any format are found, and when the library is spared."""

import h5py
import numpy as np
import pytest
from h5py import h5d, h5f, h5p, h5s, h5t

from builders import write_hdf5
from rlstats.storage import batches
from rlstats.storage.hdf5 import catalog, headers
from rlstats.tuning import TUNING
from storage.test_hdf5_store import X, opened, shortcuts, write_groups, write_virtual  # noqa: F401


@pytest.mark.parametrize(("sizes", "block"), [(8, 0), (4, 0), (8, 512)])
def test_headers_are_parsed_only_with_long_addresses_and_no_user_block(tmp_path, monkeypatch, sizes, block):
    (creation := h5p.create(h5p.FILE_CREATE)).set_sizes(sizes, sizes)
    creation.set_userblock(block)
    (access := h5p.create(h5p.FILE_ACCESS)).set_libver_bounds(h5f.LIBVER_EARLIEST, h5f.LIBVER_LATEST)
    with h5py.File(h5f.create(bytes(tmp_path / "a.h5"), fcpl=creation, fapl=access)) as file:
        file.update({"x": X, "g/x": -X})
    monkeypatch.setattr("rlstats.storage.hdf5.store.has_no_writer", lambda blob: False)
    parsed, read_header = [], headers.read_header
    monkeypatch.setattr(headers, "read_header", lambda *given: parsed.append(given) or read_header(*given))
    with opened(tmp_path / "a.h5") as store:
        for name, due in (("x", X), ("g/x", -X)):
            parsed.clear()
            (array,) = store.arrays(name)
            assert np.array_equal(store.read(array, 0, 6), due) and (array.address is None) == bool(block)
            assert bool(parsed) == ((sizes, block) == (8, 0))


def test_a_file_of_known_forms_is_listed_and_checked_without_the_library(tmp_path):
    with h5py.File(write_hdf5(tmp_path / "a.h5", {"g/x": X}), "a") as file:
        file.create_dataset("g/chunked", data=X, chunks=(2, 4))
        file.create_dataset("g/empty", (0, 4), "f4", chunks=(2, 4), maxshape=(None, 4))
    with opened(tmp_path / "a.h5") as store:
        due = store.arrays()
    with opened(tmp_path / "a.h5") as store:
        arrays = store.arrays()
        assert [array[:2] for array in arrays] == [array[:2] for array in due]
        assert store.members("g/x") == store.members("g/absent") == []
        assert all(store.can_locate(array) and not store.absent_chunks(array) for array in arrays)
        assert store._file is None


def test_only_few_chunks_of_plain_bytes_are_part_of_an_address(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        for name, rows in (("a", 65), ("b", 64)):
            file.create_dataset(name, data=np.ones(rows), chunks=(1,))
        (narrow := h5t.STD_I16LE.copy()).set_precision(12)
        (chunked := h5p.create(h5p.DATASET_CREATE)).set_chunk((2,))
        h5py.Dataset(h5d.create(file.id, b"c", narrow, h5s.create_simple((2,)), dcpl=chunked))[:] = [-1, 5]
    with opened(tmp_path / "a.h5") as store:
        arrays = store.arrays()
        assert [bool(array.address) for array in arrays] == [False, True, False]
        assert store.read(arrays[2], 0, 2).tolist() == [-1, 5] and all(map(store.can_locate, arrays))


def test_columns_keep_to_the_limit_on_depth(tmp_path, monkeypatch):
    with opened(write_hdf5(tmp_path / "a.h5", {"e/a/b/x": X})) as store:
        assert [column.name for column in store.columns(["e"])] == ["a/b/x"]
        monkeypatch.setattr(catalog, "MAX_DEPTH", 1)
        assert store.columns(["e"]) is None


def test_a_virtual_source_needs_its_filter_and_only_a_sound_mapping_has_a_caution(tmp_path):
    path = write_virtual(tmp_path / "v.h5", "s.h5", rows=7)
    with h5py.File(tmp_path / "s.h5", "w") as file:
        file.create_dataset("x", X.shape, X.dtype, chunks=(3, 4), compression=399, allow_unknown_filter=True)
    with opened(path) as store:
        (array,) = store.arrays()
        assert "filter 399" in array.spec.problem and array.spec.caution is None
    write_hdf5(tmp_path / "s.h5", {"x": X})
    with opened(path) as store:
        assert store.arrays()[0].spec.caution.startswith("4 of its values")


@pytest.mark.parametrize("least", [0, 1 << 60])
def test_kernels_are_loaded_only_for_many_objects(tmp_path, monkeypatch, least):
    monkeypatch.setattr(TUNING, "kernel_from_objects", least)
    called, out = set(), np.empty((12, 4))

    def watch(owner, name):
        function = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *given: called.add(name) or function(*given))

    watch(batches, "read_runs"), watch(batches, "read_column"), watch(headers._WORKSPACE, "_compiled")
    with opened(write_groups(tmp_path / "a.h5", [X, -X])) as store:
        (column,) = store.columns(["episode_0", "episode_1"])
        store.read_runs([(column[1], 0, 6), (column[0], 0, 6)], out)
        assert np.array_equal(out, [*-X, *X])
        store.read_column(column, np.array([[0, 0, 6], [1, 0, 6]]), out)
        assert np.array_equal(out, [*X, *-X])
    assert called == (set() if least else {"read_runs", "read_column", "_compiled"})


def test_attributes_and_enums_are_those_of_the_named_object(tmp_path):
    with h5py.File(write_hdf5(tmp_path / "a.h5", {"g/x": X}), "a") as file:
        file["g/x"].attrs.create("phase", 1, dtype=h5py.enum_dtype({"grasp": 1}, "u1"))
    with opened(tmp_path / "a.h5") as store:
        found = [(store.attributes(path), store.enums(path)) for path in ("", "g/x")]
    assert found == [({}, []), ({"phase": 1}, ["phase"])]
