import json
import os
import sys
from xml.etree import ElementTree

import numpy as np
import pytest

import rlstats
from builders import write_hdf5
from rlstats.stats.field import histogram
from rlstats_cli.console import number
from rlstats_cli.main import run
from support import SAMPLE_DATA, command_line
from support import run as run_process

NASTY = "a$\\frac{$ [red]<b>&\x1b[2J"


@pytest.fixture(scope="module")
def arrays():
    random = np.random.default_rng(0)
    wide = random.normal(size=(600, 120)) * 10.0 ** random.integers(-7, 8, 120)
    wide[:, 100:110], wide[:, 2], wide[5, 1] = 0, 0.7, np.nan
    return {
        "observations": wide,
        "actions": np.stack([random.uniform(-1, 1, 600), np.full(600, 3.0), np.full(600, np.nan)], axis=1),
        "rewards": random.normal(size=600),
        "image": random.integers(0, 256, (600, 4, 4, 3), np.uint8),
        NASTY: random.normal(size=(600, 2, 2)),
        "terminals": np.arange(600) % 200 == 199,
    }


@pytest.fixture(scope="module")
def path(tmp_path_factory, arrays):
    folder = tmp_path_factory.mktemp("show")
    data = write_hdf5(folder / "d.h5", arrays)
    rlstats.fit(data, keys="*", quantiles=True, nonfinite="skip", output=folder / "stats.json")
    return folder / "stats.json"


@pytest.fixture
def show(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")

    def call(*arguments, status=0):
        capsys.readouterr()
        assert run(["show", *map(str, arguments)]) == status
        captured = capsys.readouterr()
        return captured.err if status else captured.out

    return call


def table(text, title):
    """The rows under a title, by their first cell."""
    block = next(block for block in text.split("\n\n") if block.startswith(title)).splitlines()
    return {line.split()[0]: line.split()[1:] for line in block[1:]}


def test_the_table_holds_the_numbers(show, path, arrays):
    text, column = show(path, "--all"), arrays["actions"][:, 0]
    rows = table(text, "actions")
    assert rows["col"] == [
        "count",
        "mean",
        "std",
        "min",
        "q01",
        "q10",
        "q50",
        "q90",
        "q99",
        "max",
        "histogram",
    ]
    due = [600, column.mean(), column.std(), *np.quantile(column, [0, 0.01, 0.1, 0.5, 0.9, 0.99, 1])]
    np.testing.assert_allclose([float(cell) for cell in rows["0"][:10]], due, rtol=0.05)
    assert rows["1"][-1] == "constant" and rows["2"][-2:] == ["no", "values"]
    assert len(table(text, "observations")) == 121
    returns, episodes = arrays["rewards"].reshape(3, 200).sum(axis=1), table(text, "episodes")
    assert episodes["length"] == ["3", "200", "0", "200", "200"]
    due = [3, returns.mean(), returns.std(), returns.min(), returns.max()]
    np.testing.assert_allclose([float(cell) for cell in episodes["return"]], due, rtol=1e-2)


def test_it_fits_80_columns(show, path, monkeypatch):
    monkeypatch.chdir(path.parent)
    text = show(path.name)
    assert max(map(len, text.splitlines())) <= 80 and len(text.splitlines()) < 70
    assert "11 constant columns: 2, 100-109" in text and "100 more" in text
    assert {"q01", "q99", "histogram"} <= set(table(text, "observations")["col"])
    assert list(table(text, "image")) == ["ch", "0", "1", "2"] and "count 9,600" in text
    assert "a$\\frac{$ [red]<b>&\\x1b[2J" in text and "\x1b" not in text


def test_numbers_are_short_and_true():
    random = np.random.default_rng(0)
    for value in (random.normal(size=600) * 10.0 ** random.integers(-9, 10, 600)).tolist():
        for digits in (3, 4):
            text = number(value, digits)
            assert len(text) <= 8 and float(text) == pytest.approx(value, rel=0.051)


def test_histograms_are_close_and_keep_the_void_before_a_glitch(tmp_path):
    values = np.random.default_rng(0).normal(size=(50_000, 2))
    values[9, 1] = 1e4
    arrays = {"x": values, "bytes": np.arange(2560).astype(np.uint8)}
    stats = rlstats.fit(write_hdf5(tmp_path / "d.h5", arrays), quantiles=True)
    edges, shares = histogram(stats["x"], 0, 20)
    np.testing.assert_allclose(shares, np.histogram(values[:, 0], edges)[0] / 50_000, atol=0.002)
    assert np.flatnonzero(histogram(stats["x"], 1, 20)[1]).tolist() == [0, 19]
    np.testing.assert_allclose(histogram(stats["bytes"], 0, 24)[1], 11 / 256)


@pytest.mark.parametrize("keys", [("mean", "std"), ("min", "max"), ("quantiles",), ("count", "mean")])
def test_partial_statistics(show, path, tmp_path, keys):
    entry = json.loads(path.read_text())["fields"]["rewards"]
    fields = {"state": {key: entry[key] for key in keys}}
    (tmp_path / "s.json").write_text(json.dumps({"format": "rlstats-stats", "version": 1, "fields": fields}))
    text = show(tmp_path / "s.json", "--plot", tmp_path / "p.svg")
    lacking = [key for key in ("count", "mean", "std", "min", "max") if key not in keys]
    assert text.endswith(f"Wrote {tmp_path / 'p.svg'}\n") and "Wrote" not in show(tmp_path / "s.json")
    assert f"The file has no {', '.join(lacking)} " in text
    assert not set(lacking) & set(table(text, "state")["col"])


def test_choosing_fields(show, path):
    assert list(json.loads(show(path, "-k", "*s", "--exclude", "obs*", "--json"))["fields"]) == [
        "actions",
        "rewards",
        "terminals",
    ]
    assert "Did you mean actions" in show(path, "-k", "action", status=1)


def test_a_shard_is_refused(show, tmp_path):
    rlstats.fit(SAMPLE_DATA / "pendulum.hdf5", shard="0/2", output=tmp_path / "s.json")
    assert "rlstats merge" in show(tmp_path / "s.json", status=1)


def test_names_stay_text_in_a_picture(show, path, tmp_path):
    show(path, "-k", "observations", "-k", "a*", "--plot", tmp_path / "p.svg")
    texts = {node.text for node in ElementTree.parse(tmp_path / "p.svg").iter()}
    assert {"observations", "actions[0]", "constant at 3", "no finite value"} <= texts
    assert any(text and text.endswith("\\frac{$ [red]<b>&\\x1b[2J[1,0]"[-27:]) for text in texts)


def test_a_picture_replaces_nothing_unasked(show, path, tmp_path):
    target = tmp_path / "p.PNG"
    target.write_text("mine")
    assert "--force" in show(path, "-k", "rewards", "--plot", target, status=1)
    assert target.read_text() == "mine"
    assert list(json.loads(show(path, "-k", "rewards", "--plot", target, "--force", "--json"))["fields"])
    assert target.read_bytes().startswith(b"\x89PNG") and os.listdir(tmp_path) == ["p.PNG"]
    assert ".png or .svg" in show(path, "--plot", tmp_path / "p.jpg", status=2)
    (tmp_path / "link.png").symlink_to(path)
    assert "input" in show(path, "--plot", tmp_path / "link.png", "--force", status=1)


def test_without_matplotlib(show, path, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    assert "pip install matplotlib" in show(path, "--plot", tmp_path / "p.png", status=1)
    assert not os.listdir(tmp_path)


def test_it_starts_light_and_survives_an_ascii_pipe(path):
    environment = {"PYTHONPROFILEIMPORTTIME": "1", "PYTHONIOENCODING": "ascii"}
    result = run_process(command_line("show", path), env=environment)
    loaded = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "numpy" in loaded and not loaded & {"numba", "llvmlite", "h5py", "zarr", "matplotlib", "rich"}
    assert "@" in result.stdout and "\\u" not in result.stdout
