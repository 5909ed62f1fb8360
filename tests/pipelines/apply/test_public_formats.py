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
# These hold the same numbers in many ways, of which a conversion keeps none.
ABOUT_CHUNKS = "blosc|bitshuffle|lz4|compressed|fletcher32|fixed_array"


def copier(source):
    """Normalizes every other numeric array. A call gives what a copy should hold, and its notes."""
    fields = rlstats.inspect(source).fields
    keys = [
        name for name, field in fields.items() if field.kind == "numeric" and field.rows and not field.problem
    ]
    stats, stored = rlstats.fit(source, keys=keys[::2], nonfinite="skip", description=AS_FILLED), {}

    def copy(output, **options):
        result = rlstats.apply(source, stats, output, keys=keys[::2], description=AS_FILLED, **options)
        stored.update({} if stored else read_all(source))
        due = {**stored}
        for name in stats:
            path = name if name in due else ""
            with np.errstate(invalid="ignore"):
                changed = zscored(due[path], stats[name], options.get("dtype"))
            due[path] = np.where(stats[name].count > 0, changed, due[path]).astype(changed.dtype)
        return due, result.notes

    return copy


def copy_of(source, output, **options):
    return copier(source)(output, **options)


def assert_converted(found, due, notes):
    for name in [name for name in due if name not in found]:
        assert any(f"{name} is left out" in note for note in notes), name
        del due[name]
    for name in [name for name in due if found[name].dtype.kind in "OT"]:
        texts = np.ravel(np.array(due.pop(name), object))
        assert [text.encode() for text in found.pop(name).ravel().tolist()] == texts.tolist()
    assert_same(found, due)


def test_hdf5_as_it_is_rebuilt_and_as_zarr(tmp_path, public_data):
    copied = 0
    for source in sorted(public_data.glob("formats/hdf5*/*")):
        try:
            copy = copier(source)
            for options in ({}, {"dtype": "float64"}):
                due, _ = copy(tmp_path / "out.h5", force=True, **options)
                assert_same(read_all(tmp_path / "out.h5"), due)
            if re.search(ABOUT_CHUNKS, source.name):
                continue
            due, notes = copy(output := tmp_path / f"{copied}.zarr", allow_loss=True, force=True)
        except RlstatsError as error:
            assert re.search(CAUSES, str(error)), error
        else:
            assert_converted(read_all(output), due, notes)
            copied += 1
    assert copied >= 24


def test_zarr_as_it_is_and_as_hdf5(tmp_path, public_data):
    copied = 0
    for number, source in enumerate(sorted(public_data.glob("formats/zarr*/*"))):
        if source.name in ("nested_legacy.zarr", "hierarchy.zarr"):
            continue  # zarr misreads the first, and the second is 160 MB of absent chunks.
        if source.name == "sharded_array_write_read.zarr":
            source /= "group/array"
        try:
            copy = copier(source)
            due, _ = copy(tmp_path / str(number))
            copy(tmp_path / f"{number}.h5", allow_loss=True)
        except RlstatsError as error:
            assert re.search(CAUSES, str(error)), error
        else:
            assert_same(read_all(tmp_path / str(number)), due)
            assert_same(read_all(tmp_path / f"{number}.h5"), {name or "data": v for name, v in due.items()})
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
    copy = copier(source)
    due, notes = copy(tmp_path / "out.h5", dtype="float64")
    assert_same(read_all(tmp_path / "out.h5"), due)
    assert not notes
    due, notes = copy(tmp_path / "out.zarr", allow_loss=True)
    left_out = {name for name in due if any(f"{name} is left out" in note for note in notes)}
    found = read_all(tmp_path / "out.zarr")
    assert found.keys() == due.keys() - left_out
    assert all(
        np.array_equal(values, due[name])
        for name, values in found.items()
        if np.asarray(values).dtype.kind in "biufV"
    )
