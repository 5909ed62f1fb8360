import json
import shutil
import zipfile

import h5py
import numpy as np
import pytest

import rlstats
from builders import LAYOUTS, make_episodes, write_d4rl, write_maniskill, write_minari, write_replay_buffer
from pipelines.apply.copies import assert_same, checksum, normalize, open_zarr, read_all, zscored
from support import SAMPLE_DATA, rlstats_here


def is_observation(path, field):
    return field.rpartition("/")[2] in path.rpartition("/")[2]


def expected(source, stats, field):
    return {
        path: zscored(values, stats[field]) if is_observation(path, field) else values
        for path, values in read_all(source).items()
    }


@pytest.mark.parametrize("layout", LAYOUTS)
def test_observations_and_their_twins_change_and_nothing_else(tmp_path, layout):
    write, field, _ = LAYOUTS[layout]
    source = write(tmp_path / "in", make_episodes((5, 3, 8, 4)))
    before = checksum(source)
    stats, result = normalize(source, tmp_path / "out")
    assert_same(read_all(tmp_path / "out"), expected(source, stats, field))
    assert rlstats.inspect(tmp_path / "out") == rlstats.inspect(source)
    assert field in result.fields
    assert not result.notes
    assert checksum(source) == before
    assert not list(tmp_path.glob(".*"))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_conversion_keeps_the_layout_and_the_values(tmp_path, layout):
    write, field, _ = LAYOUTS[layout]
    source = write(tmp_path / "in", make_episodes((5, 3)))
    stats, _ = normalize(source, tmp_path / "out", format="hdf5" if layout == "replay-buffer" else "zarr")
    due, found = expected(source, stats, field), read_all(tmp_path / "out")
    if layout == "d3rlpy":
        assert (found.pop("version"), due.pop("version")) == ("2.1", b"2.1")
    assert_same(found, due)
    old, new = rlstats.inspect(source), rlstats.inspect(tmp_path / "out")
    assert (new.layout, new.episodes, new.steps) == (old.layout, old.episodes, old.steps)
    assert new.format != old.format


@pytest.mark.parametrize(
    ("name", "field"),
    [
        ("minari-door-human-v2", "observations"),
        ("d3rlpy-cartpole.h5", "observations"),
        ("maze2d-umaze.hdf5", "observations"),
        ("soccer-expert.hdf5", "observations"),
        ("maniskill/trajectory.h5", "obs"),
    ],
)
def test_public_datasets(tmp_path, public_data, name, field):
    source = public_data / "datasets" / name
    stats, _ = normalize(source, tmp_path / "out")
    assert_same(read_all(tmp_path / "out"), expected(source, stats, field))


def test_public_npz_needs_a_format(tmp_path, public_data):
    source = public_data / "datasets" / "gail-pendulum.npz"
    with pytest.raises(rlstats.RlstatsError, match="--format hdf5"):
        normalize(source, tmp_path / "out.npz")
    for format in ("hdf5", "zarr"):
        stats, _ = normalize(source, tmp_path / format, format=format)
        due = dict(np.load(source))
        assert_same(read_all(tmp_path / format), due | {"obs": zscored(due["obs"], stats["obs"])})
        assert rlstats.inspect(tmp_path / format).episodes == 100


def test_command_line(tmp_path):
    source, stats = SAMPLE_DATA / "pendulum.hdf5", tmp_path / "stats.json"
    rlstats.fit(source, output=stats)
    words = [
        "--preset",
        "minmax",
        "--preset",
        "rewards=affine",
        "--add",
        "rewards=-1",
        "--clip",
        "observations=0.5",
    ]
    done = rlstats_here("apply", source, "--stats", stats, "-o", tmp_path / "out.h5", *words, "--json")
    old, new = read_all(source), read_all(tmp_path / "out.h5")
    x = old["observations"].astype(np.float64)
    scaled = 2 * (x - x.min(0)) / np.ptp(x, axis=0) - 1
    np.testing.assert_allclose(new["observations"], scaled.clip(-0.5, 0.5), atol=1e-7)
    np.testing.assert_array_equal(new["rewards"], old["rewards"] - 1)
    assert json.loads(done.stdout)["fields"]["observations"]["clipped"] == np.count_nonzero(abs(scaled) > 0.5)
    back = rlstats_here("apply", tmp_path / "out.h5", "--inverse", "-o", tmp_path / "back.h5")
    assert "observations: clipping lost information" in back.stderr
    assert "rewards: clipping" not in back.stderr
    again = rlstats_here(
        "apply", tmp_path / "out.h5", "--stats", stats, "-o", tmp_path / "twice.h5", status=1
    )
    assert "normalized already" in again.stderr


def test_maniskill_gets_its_json_under_the_new_name(tmp_path):
    source = write_maniskill(tmp_path / "in.h5", make_episodes((5, 3, 8, 4)))
    normalize(source, tmp_path / "out.h5")
    assert (tmp_path / "out.json").read_bytes() == (tmp_path / "in.json").read_bytes()
    (tmp_path / "mine.json").write_text("{}")
    with pytest.raises(rlstats.RlstatsError, match=r"mine\.json already exists"):
        normalize(source, tmp_path / "mine.h5")
    assert not (tmp_path / "mine.h5").exists()


def test_a_folder_keeps_its_other_files(tmp_path):
    source = tmp_path / "déjà vu"
    for folder in ("notes/empty", ".git", "runs"):
        (source / folder).mkdir(parents=True)
    write_d4rl(source / "runs" / "a.H5", make_episodes((5, 3, 8, 4)))
    for name in ("README.md", ".gitattributes", "notes/x.txt", ".DS_Store", "runs/._a.H5", ".git/HEAD"):
        (source / name).write_text(name)
    (source / "blank").touch()
    (source / "linked").symlink_to("README.md")
    _, result = normalize(f"{source}/", tmp_path / "out")
    old, new = checksum(source), checksum(tmp_path / "out")
    assert new.pop("runs/a.H5") != old["runs/a.H5"]
    assert new == {
        name: old[name] for name in ("README.md", ".gitattributes", "notes/x.txt", "blank", "linked")
    }
    assert (tmp_path / "out/notes/empty").is_dir()
    assert not (tmp_path / "out/linked").is_symlink()
    assert [note for note in result.notes if ".git " in note] == result.notes != []


def test_a_folder_becomes_one_store_only_if_its_other_files_may_be_lost(tmp_path):
    (source := tmp_path / "in").mkdir()
    write_d4rl(source / "a.h5", make_episodes((5, 3, 8, 4)))
    (source / ".gitattributes").touch()
    assert not normalize(source, tmp_path / "whole.zarr")[1].notes
    (source / "LICENSE").write_text("terms")
    with pytest.raises(rlstats.RlstatsError, match=r"(?s)--allow-loss.*LICENSE"):
        normalize(source, tmp_path / "out.zarr")
    assert "LICENSE is left out" in normalize(source, tmp_path / "out.zarr", allow_loss=True)[1].notes[0]
    assert not normalize(source, tmp_path / "folder", format="zarr")[1].notes
    assert (tmp_path / "folder/LICENSE").read_text() == "terms"


def test_a_zip_gives_a_zip_unless_the_name_says_otherwise(tmp_path):
    folder = write_replay_buffer(tmp_path / "in.zarr", make_episodes((5, 3, 8, 4)))
    source = shutil.make_archive(str(folder), "zip", folder)
    for name, is_zip in (("out.zarr.zip", True), ("out", True), ("out.zarr", False)):
        stats, _ = normalize(source, tmp_path / name)
        assert (tmp_path / name).is_file() == is_zip
        assert_same(read_all(tmp_path / name), expected(folder, stats, "state"))
    with zipfile.ZipFile(tmp_path / "out.zarr.zip") as archive:
        assert len(set(archive.namelist())) == len(archive.namelist())
        assert archive.read("data/action/0.0") == (folder / "data/action/0.0").read_bytes()
    assert open_zarr(tmp_path / "out.zarr.zip").attrs["rlstats"]["version"] == 1


def box(low, high, width):
    return {"type": "Box", "dtype": "float32", "shape": [width], "low": [low] * width, "high": [high] * width}


def test_minari_metadata_follows_the_values_and_comes_back(tmp_path):
    source = write_minari(tmp_path / "in", make_episodes((5, 3, 8, 4)))
    sidecar = source / "data/metadata.json"
    old = json.loads(sidecar.read_text()) | {"ref_min_score": -2.0, "ref_max_score": 8.0}
    old |= {
        "observation_space": json.dumps(box(-np.inf, 40.0, 3)),
        "action_space": json.dumps(box(-1.0, 1.0, 2)),
    }
    sidecar.write_text(json.dumps(old))
    with h5py.File(source / "data/main_data.hdf5", "a") as file:
        for episode in file.values():
            episode.attrs.update(rewards_sum=0.0, rewards_std=0.0, rewards_max=0.0)
    stats, _ = normalize(source, tmp_path / "out", preset={"rewards": "affine"}, multiply={"rewards": 0.25})
    new = json.loads((tmp_path / "out/data/metadata.json").read_text())
    space = json.loads(new["observation_space"])
    assert space["low"] == [-np.inf] * 3
    assert space["high"] == zscored(np.full(3, 40, np.float32), stats["observations"]).tolist()
    assert (new["action_space"], new["ref_min_score"], new["ref_max_score"]) == (
        old["action_space"],
        -0.5,
        2.0,
    )
    with h5py.File(tmp_path / "out/data/main_data.hdf5") as file:
        for episode in file.values():
            rewards = episode["rewards"][()].astype(np.float64)
            summaries = {name: value for name, value in episode.attrs.items() if name.startswith("rewards")}
            assert summaries == {
                "rewards_sum": rewards.sum(),
                "rewards_std": rewards.std(),
                "rewards_max": rewards.max(),
            }
    rlstats.apply(tmp_path / "out", None, tmp_path / "back", inverse=True)
    assert json.loads((tmp_path / "back/data/metadata.json").read_text()) == old
    normalize(source, tmp_path / "shifted", keys="rewards", preset="iql-antmaze")
    assert "ref_min_score" not in json.loads((tmp_path / "shifted/data/metadata.json").read_text())
