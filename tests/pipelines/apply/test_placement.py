"""Where the stores and files of a mirror go, and what their metadata says there."""

import json
import re
import shutil

import h5py
import numpy as np
import pytest

import rlstats
from builders import make_episodes, write_hdf5, write_maniskill, write_minari, write_zarr
from pipelines.apply.copies import noise, read_all
from pipelines.apply.test_rules import HALVED, STEPS, minari_metadata
from rlstats import RlstatsError
from rlstats.copying import placement
from rlstats.files.places import LFS_POINTER, locate
from rlstats.tuning import TUNING
from storage.tables.builders import edit_json, write_minari_tables
from writers.test_lerobot import with_tasks


def files_in(folder):
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())


def test_a_linked_file_is_neither_copied_nor_lost_but_its_neighbours_are(tmp_path):
    (source := tmp_path / "in").mkdir()
    write_hdf5(source / "far.bin", {"x": noise(6)})
    with h5py.File(write_hdf5(source / "a.h5", STEPS), "a") as file:
        file["states"] = h5py.ExternalLink("far.bin", "x")
    (source / "notes.txt").write_text("mine")
    (source / "a/b").mkdir(parents=True)
    notes = rlstats.apply(source, None, tmp_path / "out", **HALVED).notes
    assert files_in(tmp_path / "out") == ["a.h5", "notes.txt"]
    assert (tmp_path / "out/a/b").is_dir() and "far.bin is not copied" in notes[0]
    with pytest.raises(RlstatsError) as refusal:
        rlstats.apply(source, None, tmp_path / "out.zarr", **HALVED)
    assert re.findall(r"far\.bin|notes", str(refusal.value).rpartition("/in:")[2]) == ["notes"]


@pytest.mark.parametrize(("size", "is_data"), [(1024, False), (1025, True)])
def test_a_git_lfs_pointer_has_at_most_1024_bytes(tmp_path, size, is_data):
    (tmp_path / "x").write_bytes(LFS_POINTER.ljust(size))
    assert placement._has_contents(locate(tmp_path / "x")) is is_data


def test_a_folder_that_is_named_like_a_store_stays_one_unless_its_only_store_is_converted(tmp_path):
    (source := tmp_path / "in").mkdir()
    write_hdf5(source / "a.h5", STEPS)
    rlstats.apply(source, None, tmp_path / "same.h5", **HALVED)
    assert files_in(tmp_path / "same.h5") == ["a.h5"]
    write_hdf5(source / "b.h5", STEPS)
    rlstats.apply(source, None, tmp_path / "two.zarr", **HALVED)
    assert files_in(tmp_path / "two.zarr") == ["a.h5", "b.h5"]
    rlstats.apply(source / "a.h5", None, tmp_path / "plain", format="zarr", **HALVED)
    rlstats.apply(source, None, tmp_path / "plain", format="zarr", force=True, **HALVED)
    assert {path.name: path.is_dir() for path in (tmp_path / "plain").iterdir()} == {
        "a.zarr": True,
        "b.zarr": True,
    }


def test_force_replaces_a_zarr_store_that_is_no_copy(tmp_path):
    output = write_zarr(tmp_path / "out.zarr", {"old": noise(2)})
    rlstats.apply(write_hdf5(tmp_path / "in.h5", {"rewards": noise(2)}), None, output, force=True, **HALVED)
    assert list(read_all(output)) == ["rewards"]


def test_folders_are_entered_only_to_a_depth(tmp_path, monkeypatch):
    monkeypatch.setattr(placement, "MAX_DEPTH", 1)
    (tmp_path / "a/b/c/d").mkdir(parents=True)
    assert [entry.name for entry in placement._contents(locate(tmp_path), set(), lambda _: False)] == ["c"]


def test_a_sidecar_may_be_absent_or_there_already_but_minari_s_is_never_left_stale(tmp_path):
    source = write_maniskill(tmp_path / "in.h5", make_episodes((3, 4)))
    shutil.move(tmp_path / "in.json", tmp_path / "aside")
    rlstats.apply(source, None, tmp_path / "bare.h5", **HALVED)
    assert files_in(tmp_path) == ["aside", "bare.h5", "in.h5"]
    data = write_minari(tmp_path / "minari", make_episodes((3,))) / "data"
    edit_json(data / "metadata.json", ref_max_score=8)
    (tmp_path / "out/data").mkdir(parents=True)
    shutil.copy(data / "metadata.json", tmp_path / "out/data")
    with pytest.raises(RlstatsError, match=r"metadata\.json already exists"):
        rlstats.apply(data / "main_data.hdf5", None, tmp_path / "out/data/main_data.hdf5", **HALVED)


@pytest.mark.parametrize(("format", "stated"), [("hdf5", "hdf5"), ("zarr", "parquet")])
def test_minari_s_tables_become_the_store_beside_its_metadata(tmp_path, format, stated):
    write_minari_tables(tmp_path / "in", make_episodes((3,)), "parquet")
    rlstats.apply(tmp_path / "in", None, tmp_path / "out", format=format, **HALVED)
    assert {path.name for path in (tmp_path / "out/data").iterdir()} == {
        f"main_data.{format}",
        "metadata.json",
    }
    assert minari_metadata(tmp_path / "out")["data_format"] == stated


def test_a_mirror_of_lerobot_s_tables_has_the_texts_of_its_tasks(tmp_path):
    source = with_tasks(tmp_path / "in", ["A", "B"])
    rlstats.apply(source, None, tmp_path / "out.h5", **HALVED | {"keys": "action"})
    with h5py.File(tmp_path / "out.h5") as file:
        assert json.loads(file.attrs["lerobot_tasks"]) == {"0": "A", "1": "B"}


def test_minari_s_empty_episodes_unknown_scores_and_undeclared_members_stay_as_they_are(
    tmp_path, monkeypatch, caplog
):
    monkeypatch.setattr(TUNING, "least_write_bytes", 1)
    source = write_minari(tmp_path / "in", make_episodes((3, 0)))
    edit_json(source / "data/metadata.json", ref_min_score=-np.inf, ref_max_score=8, env_spec="{}")
    with h5py.File(source / "data/main_data.hdf5", "a") as file:
        for episode in file.values():
            episode.attrs["rewards_max"] = 9.0
            episode.move("observations", "arm")
            episode.move("arm", "observations/arm")
        largest = file["episode_0/rewards"][:].max()
    formula = {"keys": ["rewards", "observations/arm"], "preset": "affine", "add": 1}
    rlstats.apply(source, None, tmp_path / "out", **formula)
    due = {"total_episodes": 2, "total_steps": 3, "ref_min_score": -np.inf, "env_spec": "{}"}
    assert minari_metadata(tmp_path / "out") == due
    assert re.findall(r"(\w+) is left out", caplog.text) == ["ref_max_score"]
    with h5py.File(tmp_path / "out/data/main_data.hdf5") as file:
        assert [episode.attrs["rewards_max"] for episode in file.values()] == [largest + 1, 9]
    rlstats.apply(tmp_path / "out", None, tmp_path / "back", inverse=True)
    assert minari_metadata(tmp_path / "back") == minari_metadata(source)


def test_a_zip_that_changes_its_version_of_zarr_becomes_a_folder(tmp_path):
    folder = write_zarr(tmp_path / "in.zarr", {"rewards": noise(2)})
    rlstats.apply(
        shutil.make_archive(str(folder), "zip", folder), None, tmp_path / "out", format="zarr3", **HALVED
    )
    assert (tmp_path / "out/zarr.json").is_file()


@pytest.mark.parametrize("odd", [np.array([], "S1"), 0.0])
def test_whatever_an_episode_without_steps_holds_is_only_copied(tmp_path, odd):
    source = write_minari(tmp_path / "in", make_episodes((3, 0)))
    with h5py.File(source / "data/main_data.hdf5", "a") as file:
        del file["episode_1/rewards"]
        file["episode_1/rewards"] = odd
    rlstats.apply(source, None, tmp_path / "out", **HALVED)
    found = read_all(tmp_path / "out/data/main_data.hdf5")["episode_1/rewards"]
    np.testing.assert_array_equal(found, odd, strict=True)
