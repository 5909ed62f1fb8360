"""A command that is given the wrong kind of thing names the command that was meant."""

import os
import re
import shutil

import pytest

from rlstats_cli.mistakes import _kind_of
from support import SAMPLE_DATA, rlstats_here

ARM = SAMPLE_DATA / "arm"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kinds")
    data = shutil.copy(SAMPLE_DATA / "pendulum.hdf5", folder / "data")
    rlstats_here("fit", data, "-o", folder / "stats.json")
    rlstats_here("inspect", data, "-o", folder / "said.json")
    rlstats_here("index", "build", data, "-o", folder / "index", "--by", "uniform")
    return folder


@pytest.mark.parametrize(
    ("words", "meant"),
    [
        (["show", ARM / "episode_0.hdf5"], "rlstats report"),
        (["show", ARM], "rlstats report"),
        (["merge", ARM, SAMPLE_DATA / "pendulum.zarr", "-o", "out"], "rlstats copy"),
        (["export", ARM, "--to", "npz", "-o", "out"], "rlstats fit"),
        (["apply", ARM, "--stats", ARM, "-o", "out"], "rlstats fit"),
        (["apply", ARM, ARM, "--stats", "stats.json", "-o", "out"], "rlstats copy"),
        (["import", "stats.json", "--from", "lerobot", "-o", "out"], "rlstats export"),
        (["import", ARM / "episode_0.hdf5", "--from", "openpi", "-o", "out"], "rlstats fit"),
        (["fit", "stats.json", "-o", "out"], "rlstats show"),
        (["inspect", "stats.json"], "rlstats show"),
        (["copy", "stats.json", "-o", "out"], "rlstats merge"),
    ],
)
def test_the_right_command_is_named(words, meant, folder, monkeypatch):
    monkeypatch.chdir(folder)
    assert meant in rlstats_here(*words, status=2 if words[:3] == ["apply", ARM, ARM] else 1).stderr


def test_an_option_of_another_command_names_that_command():
    assert "inspect, copy, apply" in rlstats_here("fit", ARM, "--fps", 30, status=2).stderr


@pytest.mark.parametrize(
    ("line", "status", "meant"),
    [
        ("show index", 1, "rlstats index show index`"),
        ("inspect index/index.json", 1, "rlstats index show index`"),
        ("fit index -o out", 1, "rlstats index show index`"),
        ("index show stats.json", 1, "rlstats show stats.json"),
        ("apply data stats.json -o out", 1, "--stats stats.json"),
        ("check data stats.json", 1, "--stats stats.json"),
        ("fit data --description stats.json -o out", 1, "holds statistics"),
        ("show said.json", 1, "--description said.json"),
        ("data", 2, "rlstats inspect data"),
        ("stats.json", 2, "rlstats show stats.json"),
        ("./index", 2, "rlstats index show ./index"),
        ("index data", 2, "rlstats index build data"),
        ("convert data", 2, "rlstats copy"),
        ("build data", 2, "rlstats index build"),
        ("fitt data", 2, "Did you mean fit?"),
        ("index show index --alpha 1", 2, "but of index build."),
        ("copy data -o out -q", 2, "--quiet"),
        ("copy data --to zarr -o out", 2, "rlstats copy --format zarr"),
        ("copy data --to openpi -o out", 2, "rlstats export --to openpi"),
        ("export stats.json --to d4rl -o out", 2, "rlstats copy --to d4rl"),
        ("export stats.json -o out", 2, "Choose from: lerobot, openpi, "),
    ],
)
def test_a_misplaced_word_is_answered_with_the_right_one(line, status, meant, folder, monkeypatch):
    monkeypatch.chdir(folder)
    assert meant in rlstats_here(*line.split(), status=status).stderr
    assert not (folder / "out").exists()


@pytest.mark.parametrize("path", ["index.json", "."])
def test_an_index_is_named_by_a_dot_from_within(path, folder, monkeypatch):
    monkeypatch.chdir(folder / "index")
    assert re.search(
        r" \. is a sampling index. `rlstats index show \.`", rlstats_here("inspect", path, status=1).stderr
    )


def test_only_a_regular_json_file_is_looked_into(folder, tmp_path):
    os.mkfifo(tmp_path / "pipe.json")
    # With a writer that stays, reading the pipe would succeed and use up its bytes.
    with open(tmp_path / "pipe.json", "r+b", buffering=0) as pipe:
        pipe.write((folder / "stats.json").read_bytes()[:64])
        paths = (
            folder / "stats.json",
            shutil.copy(folder / "stats.json", tmp_path / "a.h5"),
            tmp_path / "pipe.json",
        )
        assert [_kind_of(str(path)) for path in paths] == ["stats", None, None]
