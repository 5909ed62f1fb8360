"""Files that other programs wrote: each gives a faithful copy, or a message that names the cause."""

import re

import h5py
import hdf5plugin  # noqa: F401
import numpy as np
import pytest

import rlstats
from pipelines.apply.copies import assert_same, read_all, zscored
from rlstats import RlstatsError
from support import AS_FILLED

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
CAUSES = "no field is left to fit|holds no episodes|open for writing|lacks a codec|dangling link"


def copy_of(source, output, **options):
    """The arrays that the copy should hold, with every other numeric one normalized; and its notes."""
    fields = rlstats.inspect(source).fields
    keys = [
        name for name, field in fields.items() if field.kind == "numeric" and field.rows and not field.problem
    ]
    stats = rlstats.fit(source, keys=keys[::2], nonfinite="skip", description=AS_FILLED)
    result = rlstats.apply(source, stats, output, keys=keys[::2], description=AS_FILLED, **options)
    due = read_all(source)
    for name in stats:
        path = name if name in due else ""
        with np.errstate(invalid="ignore"):
            changed = zscored(due[path], stats[name], options.get("dtype"))
        due[path] = np.where(stats[name].count > 0, changed, due[path]).astype(changed.dtype)
    return due, result.notes


@pytest.mark.parametrize("options", [{}, {"dtype": "float64"}], ids=["as it is", "rebuilt"])
def test_hdf5(tmp_path, public_data, options):
    copied = 0
    for number, source in enumerate(sorted(public_data.glob("formats/hdf5*/*"))):
        try:
            due, _ = copy_of(source, tmp_path / str(number), **options)
        except RlstatsError as error:
            assert re.search(CAUSES, str(error)), error
        else:
            assert_same(read_all(tmp_path / str(number)), due)
            copied += 1
    assert copied >= 30


def test_hdf5_as_zarr(tmp_path, public_data):
    copied = 0
    for number, source in enumerate(sorted(public_data.glob("formats/hdf5*/*"))):
        try:
            due, notes = copy_of(source, tmp_path / str(number), format="zarr", allow_loss=True)
        except RlstatsError as error:
            assert re.search(CAUSES, str(error)), error
            continue
        found = read_all(tmp_path / str(number))
        for name in [name for name in due if name not in found]:
            assert any(f"{name} is left out" in note for note in notes), (source, name)
            del due[name]
        for name in [name for name in due if found[name].dtype.kind in "OT"]:
            texts = np.ravel(np.array(due.pop(name), object))
            assert [text.encode() for text in found.pop(name).ravel().tolist()] == texts.tolist()
        assert_same(found, due)
        copied += 1
    assert copied >= 30


@pytest.mark.parametrize("format", [None, "hdf5"])
def test_zarr(tmp_path, public_data, format):
    copied = 0
    for number, source in enumerate(sorted(public_data.glob("formats/zarr*/*"))):
        output = tmp_path / str(number)
        if source.name in ("nested_legacy.zarr", "hierarchy.zarr"):
            continue  # zarr misreads the first, and the second is 160 MB of absent chunks.
        if source.name == "sharded_array_write_read.zarr":
            source /= "group/array"
        try:
            due, _ = copy_of(source, output, format=format, allow_loss=True)
        except RlstatsError as error:
            assert re.search(CAUSES, str(error)), error
        else:
            assert_same(read_all(output), {name or "data": v for name, v in due.items()} if format else due)
            copied += 1
    assert copied >= 15


def test_legacy_chunk_keys_come_out_readable(tmp_path, public_data):
    folder = public_data / "formats/zarr-python-nested"
    due, _ = copy_of(folder / "nested.zarr", tmp_path / "declared")
    copy_of(folder / "nested_legacy.zarr", tmp_path / "legacy")
    assert_same(read_all(tmp_path / "legacy"), due)


@pytest.mark.parametrize(
    "kind",
    [
        "compound_datasets",
        "test_scalar_empty_datasets",
        "test_string_datasets",
        "test_vlen_datasets",
        "test_userblock",
    ],
)
def test_arrays_of_other_things_survive_beside_numbers(tmp_path, public_data, kind):
    source = tmp_path / "in.h5"
    source.write_bytes((public_data / f"formats/hdf5-jhdf/{kind}_latest.hdf5").read_bytes())
    with h5py.File(source, "a") as file:
        file["obs"] = np.float32([1, 3])
    due, notes = copy_of(source, tmp_path / "out.h5", dtype="float64")
    assert_same(read_all(tmp_path / "out.h5"), due)
    assert not notes
    due, notes = copy_of(source, tmp_path / "out.zarr", allow_loss=True)
    left_out = {name for name in due if any(f"{name} is left out" in note for note in notes)}
    found = read_all(tmp_path / "out.zarr")
    assert found.keys() == due.keys() - left_out
    assert all(
        np.array_equal(values, due[name])
        for name, values in found.items()
        if np.asarray(values).dtype.kind in "biufV"
    )
