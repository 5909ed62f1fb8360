"""Files whose headers are equal, or nearly so, against h5py."""

import random

import h5py
import numpy as np
import pytest

import rlstats
from pipelines.apply.copies import noise, read_all
from rlstats.files.places import locate
from rlstats.storage.hdf5.store import Hdf5Store

# Each leaves the file's size as it is.
VARIANTS = [{}, {"shape": (6, 4)}, {"dtype": ">f4"}, {"dtype": "<i4"}, {"name": "qvel"}, {"seed": 2}]


@pytest.fixture
def unwritten(monkeypatch):
    """Files that earlier tests left open would turn the shortcuts off."""
    monkeypatch.setattr("rlstats.storage.hdf5.store.has_no_writer", lambda blob: True)


def write(path, number, libver="earliest", shape=(8, 3), dtype="<f4", name="qacc", seed=1):
    values = np.random.default_rng(number).normal(0, 50, (3, 24))
    with h5py.File(path, "w", libver=libver) as file:
        file.attrs["seed"] = seed
        for group in ("observations", "infos"):
            file.create_group(group)  # Made on the way to an array, it would be stamped with the time.
        file["action"], file["observations/qpos"] = values[:2].reshape(2, 8, 3).astype("f4")
        file[f"infos/{name}"] = values[2].reshape(shape).astype(dtype)
    return path


@pytest.mark.parametrize("libver", ["earliest", "latest"])
def test_files_of_one_size_are_each_read_as_h5py_reads_them(tmp_path, unwritten, libver):
    order = [variant for variant in random.Random(0).choices(VARIANTS, k=20) for _ in range(2)]
    paths = [write(tmp_path / f"{n}.h5", n, libver, **variant) for n, variant in enumerate(order)]
    assert len({path.stat().st_size for path in paths}) == 1
    for path, variant in zip(paths, order, strict=True):
        store = Hdf5Store(locate(path))
        assert store.attributes() == {"seed": variant.get("seed", 1)}
        assert store.members("infos") == [variant.get("name", "qacc")]
        found = {array.path: store.read(array, 0, array.spec.shape[0]) for array in store.arrays()}
        store.close()
        due = read_all(path)
        assert found.keys() == due.keys()
        assert all(np.array_equal(found[name], due[name]) for name in due)


def test_a_known_kind_of_file_does_not_hide_a_writer(tmp_path):
    rlstats.fit(write(tmp_path / "a.h5", 0))
    for locking in (None, True, False):
        held = h5py.File(write(tmp_path / f"{locking}.h5", 1), "a", locking=locking)
        with held, pytest.raises(rlstats.RlstatsError, match="in this program"):
            rlstats.fit(tmp_path / f"{locking}.h5")


def test_equal_links_lead_to_each_folders_own_file(tmp_path, unwritten):
    for name, rows in (("a", 3), ("b", 5)):
        (tmp_path / name).mkdir()
        with h5py.File(tmp_path / name / "far.h5", "w") as file:
            file["x"] = noise(rows)
        with h5py.File(tmp_path / name / "near.h5", "w") as file:
            file["x"] = h5py.ExternalLink("far.h5", "x")
        assert rlstats.fit(tmp_path / name / "near.h5")["x"].rows == rows


@pytest.mark.parametrize("others", [0, 1, 40])
def test_the_record_is_found_among_other_attributes(tmp_path, unwritten, others):
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        file.attrs.update({f"note{n}": np.arange(n) for n in range(others)})
        file["obs"] = noise(5)
    rlstats.apply(path, rlstats.fit(path), tmp_path / "b.h5")
    found = [Hdf5Store(locate(tmp_path / name)).may_have_attribute("rlstats") for name in ("a.h5", "b.h5")]
    assert found == [False, True]
