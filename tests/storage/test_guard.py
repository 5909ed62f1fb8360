"""No command, and no function, harms an input: whatever its kind, and by whatever route it is named."""

import errno
import fcntl
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import builders
import rlstats
from rlstats import RlstatsError
from rlstats.files import staging
from rlstats.index.array_files import write_draws, write_probabilities
from rlstats.pipelines.stats_files import write_picture
from storage.tables.builders import write_lerobot

EPISODES = builders.make_episodes([4, 6, 5])


def folder_of_files(path):
    builders.write_act(path, EPISODES)
    (path / "notes.png").write_text("mine")


def linked_store(path):
    builders.write_replay_buffer(path, EPISODES)
    (path / "data/state").rename(path.with_name("elsewhere"))
    (path / "data/state").symlink_to(path.with_name("elsewhere"))


def minari_file(path):
    builders.write_minari(path, EPISODES)
    return path / "data/main_data.hdf5"


# How to write it, and the places whose writing would harm it. Some do not exist yet.
INPUTS = {
    "d.h5": (lambda path: builders.write_d4rl(path, EPISODES), ["d.h5", "."]),
    "d.npz": (lambda path: np.savez(path, **builders.flat_arrays(EPISODES)), ["d.npz"]),
    "d.zarr": (
        lambda path: builders.write_replay_buffer(path, EPISODES),
        [
            "d.zarr",
            "d.zarr/data",
            "d.zarr/data/state/0.0",
            "d.zarr/data/state/1.0",
            "d.zarr/.zgroup",
            "d.zarr/zarr.json",
        ],
    ),
    "v3.zarr": (
        lambda path: builders.write_replay_buffer(path, EPISODES, zarr_format=3),
        ["v3.zarr/zarr.json", "v3.zarr/data/state/c/0/0"],
    ),
    "linked.zarr": (linked_store, ["elsewhere/0.0"]),
    "folder": (folder_of_files, ["folder", "folder/episode_1.hdf5"]),
    "trajectory.h5": (lambda path: builders.write_maniskill(path, EPISODES), ["trajectory.json"]),
    "minari": (minari_file, ["minari/data/metadata.json", "minari"]),
    "lerobot": (
        lambda path: write_lerobot(path, EPISODES, "v2.1"),
        [
            "lerobot/meta/info.json",
            "lerobot/meta/episodes.jsonl",
            "lerobot/data/chunk-000/episode_000000.parquet",
        ],
    ),
}
WRITERS = {
    "fit": lambda data, stats, out: rlstats.fit(data, output=out, force=True),
    "save": lambda data, stats, out: stats.save(out),
    "merge": lambda data, stats, out: rlstats.merge([stats], output=out, force=True),
    "apply": lambda data, stats, out: rlstats.apply(data, stats, out, format="zarr", force=True),
    "export": lambda data, stats, out: rlstats.export_stats(stats, out, to="csv", force=True),
    "export as JSON": lambda data, stats, out: rlstats.export_stats(stats, out, to="lerobot", force=True),
    "index": lambda data, stats, out: rlstats.build_index(data, out, "uniform", force=True),
    "draws": lambda data, stats, out: write_draws("../index", out, 3, seed=0, force=True),
    "weights": lambda data, stats, out: write_probabilities("../index", out, force=True),
}


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize("name", INPUTS)
def test_no_writer_harms_an_input(tmp_path, monkeypatch, name):
    home, (write, places) = tmp_path / "home", INPUTS[name]
    home.mkdir()
    (tmp_path / "link").symlink_to(home)
    data = minari_file(home / name) if write is minari_file else (write(home / name), home / name)[1]
    stats = rlstats.fit(data)
    rlstats.build_index(data, tmp_path / "index", "uniform").close()
    before = contents(home)
    monkeypatch.chdir(home)
    for number, place in enumerate(places):
        for turn, (command, writer) in enumerate(WRITERS.items()):
            route = [home, Path(), tmp_path / "link", Path("../link/../home")][(number + turn) % 4]
            with pytest.raises(RlstatsError, match=r"input|does not delete"):
                writer([data, os.path.relpath(data)][turn % 2], stats, route / place)
            assert contents(home) == before, (command, place)


def test_a_folder_keeps_its_other_files_and_gets_no_new_data(tmp_path):
    folder_of_files(tmp_path / "d")
    for name in ("notes.png", "episode_9.hdf5"):
        with pytest.raises(RlstatsError, match="input"):
            rlstats.fit(tmp_path / "d", output=tmp_path / "d" / name, force=True)
    assert (tmp_path / "d/notes.png").read_text() == "mine"


def test_earlier_outputs_inside_an_input_are_replaced(tmp_path):
    store = builders.write_replay_buffer(tmp_path / "d.zarr", EPISODES)
    for episodes in (1, 2):
        stats = rlstats.fit(store, episodes=episodes, output=store / "stats.json", force=True)
        rlstats.export_stats(stats, store / "stats.csv", to="csv", force=True)
        write_picture(stats, store / "stats.svg", source=store / "stats.json", force=True)
    assert rlstats.Stats.load(store / "stats.json")["action"].rows == 5
    (store / "frame.png").write_bytes(b"\x89PNG a camera's")
    with pytest.raises(RlstatsError, match="no earlier output"):
        write_picture(stats, store / "frame.png", source=store / "stats.json", force=True)


def test_missing_folders_are_made_and_a_tilde_is_home(tmp_path, monkeypatch):
    builders.write_d4rl(tmp_path / "d.h5", EPISODES)
    monkeypatch.setenv("XDG_CACHE_HOME", os.environ.get("XDG_CACHE_HOME", os.path.expanduser("~/.cache")))
    monkeypatch.setenv("HOME", str(tmp_path))
    rlstats.fit("~/d.h5", output="~/a/b/s.json")
    rlstats.apply("~/d.h5", "~/a/b/s.json", "~/c/copy.h5")
    rlstats.build_index("~/c/copy.h5", "~/d/index", "uniform").close()
    with rlstats.PriorityIndex.open("~/d/index") as index:
        assert len(index) == 15


@pytest.mark.parametrize("code", [524, errno.ENOLCK, errno.ENOSYS])
def test_a_file_system_without_locks_gets_one_warning(tmp_path, monkeypatch, caplog, code):
    def flock(*arguments):
        raise OSError(code, "not supported")

    path = builders.write_d4rl(tmp_path / "d.h5", EPISODES)
    monkeypatch.setattr(fcntl, "flock", flock)
    rlstats.fit(path, output=tmp_path / "s.json")
    assert sorted(os.listdir(tmp_path)) == ["d.h5", "s.json"]
    assert caplog.text.count("has no locks") == 1


def test_the_lock_is_closed_before_it_is_unlinked(tmp_path, monkeypatch):
    unlink, seen = Path.unlink, []

    def watching(path, **options):
        if path.name == "lock":
            seen.append(str(path) in {os.path.realpath(link) for link in Path("/dev/fd").iterdir()})
        unlink(path, **options)

    monkeypatch.setattr(staging.Path, "unlink", watching)
    rlstats.fit(builders.write_d4rl(tmp_path / "d.h5", EPISODES), output=tmp_path / "s.json")
    assert seen == [False]


@pytest.mark.parametrize("keeps_times", [True, False])
def test_a_copy_resumes_after_its_input_was_copied_with_its_times(tmp_path, keeps_times):
    path = builders.write_hdf5(
        tmp_path / "d.h5", {"observations": np.random.default_rng(0).random((99_999, 4))}
    )
    stats, copy = rlstats.fit(path), tmp_path / "copy.h5"

    def interrupt(phase, done, total):
        if phase == "normalizing":
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        rlstats.apply(path, stats, copy, progress=interrupt)
    (shutil.copy2 if keeps_times else shutil.copy)(path, tmp_path / "moved.h5")
    if keeps_times:
        rlstats.apply(tmp_path / "moved.h5", stats, copy, resume=True)
        np.testing.assert_allclose(rlstats.fit(copy)["observations"].std, 1)
    else:
        with pytest.raises(RlstatsError, match="the input changed"):
            rlstats.apply(tmp_path / "moved.h5", stats, copy, resume=True)
