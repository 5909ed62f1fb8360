import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from index.support import cli, contents, normalized, write_d4rl
from rlstats.errors import RlstatsError
from rlstats.index.array_files import NumberFile
from rlstats.index.priority_index import PriorityIndex
from support import PATIENCE

SCORES = np.array([1.0, 0, 4, 1, 2])


@pytest.fixture(autouse=True)
def index(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_d4rl("data.h5", [2, 1, 2], score=SCORES)
    assert cli("index", "build", "data.h5", "-o", "my index/", "--by", "field:score", "--alpha", 1) == 0
    assert "5 rows in 3 episodes" in capsys.readouterr().out
    return "my index"


def test_show(index, capsys):
    assert cli("index", "show", index, "--beta", 1) == 0
    text = " ".join(capsys.readouterr().out.split())
    for fact in ("sample size 2.9 ", "never drawn 1 rows (20.0%)", "0.25 to 1 at beta 1", "draws 1 1 50.00%"):
        assert fact in text
    assert cli("index", "show", index, "--json") == 0
    assert json.loads(capsys.readouterr().out) == PriorityIndex.open(index).summary()


def test_sample_gives_the_draws_of_the_library(index):
    assert cli("index", "sample", index, "-n", 16, "--seed", 5, "--beta", 1, "-o", "draws") == 0
    with np.load("draws") as draws:
        rows = draws["rows"]
        assert sorted(draws) == ["episodes", "rows", "steps", "weights"]
        assert np.array_equal(rows, PriorityIndex.open(index, seed=5).sample(16).rows)
        assert np.array_equal(np.bincount(rows), 2 * SCORES)
        assert np.array_equal(draws["weights"], 1 / SCORES[rows])
        assert np.array_equal(np.array([0, 2, 3])[draws["episodes"]] + draws["steps"], rows)


def test_a_seed_that_was_chosen_is_reported(index, capsys):
    assert cli("index", "sample", index, "-n", 50, "-o", "draws.npz", "--json") == 0
    expected = PriorityIndex.open(index, seed=json.loads(capsys.readouterr().out)["seed"]).sample(50)
    assert np.array_equal(np.load("draws.npz")["rows"], expected.rows)


def test_update_and_weights(index):
    np.save("rows.npy", np.array([1, 2, 1], np.int32)), np.save("new.npy", np.array([9, 0, 3], np.float32))
    assert cli("index", "update", index, "--rows", "rows.npy", "--priorities", "new.npy") == 0
    assert cli("index", "weights", index, "-o", "p.npy", "--dataset", "data.h5") == 0
    assert np.load("p.npy").dtype == np.float64
    np.testing.assert_allclose(np.load("p.npy"), normalized([1, 3 + 1e-5, 1e-5, 1, 2]), rtol=1e-14)


@pytest.mark.parametrize(
    ("rows", "priorities", "cause"),
    [
        ([0, 5], [1, 1], "no row 5"),
        ([0, 3], [1, -1], "row 3 is -1"),
        ([0.0], [1], "integers"),
        ([0], [1, 2], "1 rows"),
    ],
)
def test_a_refused_update_changes_nothing(index, capsys, rows, priorities, cause):
    np.save("rows.npy", rows), np.save("new.npy", priorities)
    before = contents(index)
    assert cli("index", "update", index, "--rows", "rows.npy", "--priorities", "new.npy") == 1
    (message,) = capsys.readouterr().err.splitlines()
    assert cause in message and contents(index) == before


@pytest.mark.parametrize(
    ("words", "status", "cause"),
    [
        ("show absent", 1, "No such file"),
        ("show data.h5", 1, "not an index"),
        ("show INDEX --dataset other.h5", 1, "not built from"),
        ("weights INDEX -o out --dataset other.h5", 1, "not built from"),
        ("sample INDEX -n 1 -o out --dataset other.h5", 1, "not built from"),
        ("weights INDEX -o other.h5", 1, "--force"),
        ("build data.h5 -o INDEX --by uniform", 1, "--force"),
        ("weights INDEX -o out.csv", 2, "in .npy"),
        ("sample INDEX -n 1 -o out.npy", 2, "in .npz"),
        ("sample INDEX -n 0 -o out", 2, "at least 1"),
        ("sample INDEX -n 1 --seed -1 -o out", 2, "seed"),
        ("sample INDEX -n 1 --beta 2 -o out", 2, "between 0 and 1"),
        ("build data.h5 -o out --by uniform --dataset-weights x", 2, "3,1"),
        ("build data.h5 -o out --by best", 2, "no scheme"),
    ],
)
def test_exit_statuses(index, capsys, words, status, cause):
    write_d4rl("other.h5", [2, 1, 2], score=SCORES + 1)
    assert cli("index", *(index if word == "INDEX" else word for word in words.split())) == status
    assert cause in capsys.readouterr().err
    assert sorted(os.listdir()) == ["data.h5", index, "other.h5"]


def test_an_index_may_be_kept_in_the_folder_of_its_dataset():
    os.mkdir("demos")
    write_d4rl("demos/1.h5", [3])
    for _ in range(2):
        assert cli("index", "build", "demos", "-o", "demos/index", "--by", "uniform", "--force") == 0
    assert PriorityIndex.open("demos/index").reader()[2]["actions"] == 2


def test_names_from_files_stay_text(capsys):
    write_d4rl("\x1b[31m.h5", [2], **{"\x1b[2J": [1, 2]})
    assert cli("index", "build", "\x1b[31m.h5", "-o", "odd", "--by", "field:\x1b[2J") == 0
    text = capsys.readouterr().out
    assert "\x1b" not in text and r"field:\x1b[2J" in text


def under_mpi(*arguments):
    launcher = Path(sys.executable).with_name("mpiexec")
    if not launcher.exists():
        pytest.skip("mpiexec is not installed")
    command = [launcher, "-n", "2", sys.executable, "-m", "rlstats_cli", "index", "build", *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)


@pytest.mark.parametrize("scheme", [["rank:score", "--window", "3"], ["aw", "--dataset-weights", "2,1"]])
def test_ranks_write_the_same_bytes(scheme):
    generator = np.random.default_rng(0)
    fields = {name: generator.normal(size=270_000) for name in ("score", "rewards")}
    arguments = [str(write_d4rl("large.h5", [1000] * 270, **fields)), "data.h5", "--by", *scheme]
    assert cli("index", "build", *arguments, "-o", "alone") == 0
    result = under_mpi(*arguments, "-o", "together", "--json")
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout)["rows"] == 270_005 and contents("together") == contents("alone")


def test_bad_data_on_another_rank_stops_all_and_leaves_nothing():
    write_d4rl("large.h5", [270_000], score=np.append(np.ones(269_999), np.nan))
    result = under_mpi("large.h5", "--by", "field:score", "-o", "out")
    assert result.returncode == 1 and result.stderr.count("row 269999 is nan") == 1
    assert not [name for name in os.listdir() if "out" in name]


@pytest.mark.parametrize("rows", [range(2, 5), range(3, 3), range(7)])
def test_a_file_of_numbers_is_read_in_pieces(tmp_path, rows):
    np.save(tmp_path / "scores.npy", np.arange(7.0))
    assert NumberFile(tmp_path / "scores.npy").read(rows).tolist() == list(rows)


@pytest.mark.parametrize("length", [2, 9])
def test_a_file_of_numbers_that_changes_is_not_read_on(length):
    np.save("scores.npy", np.arange(7.0))
    file = NumberFile("scores.npy")
    np.save("scores.npy", np.ones(length))
    with pytest.raises(RlstatsError, match="changed while it was being read"):
        file.read()


def test_the_space_for_the_draws_is_checked_first(index, monkeypatch):
    usage = shutil.disk_usage(".")._replace(free=4 * 8 * 10)  # Four arrays of ten numbers.
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    assert [cli("index", "sample", index, "-n", n, "-o", f"{n}.npz") for n in (10, 11)] == [0, 1]
